"""Small test screens, and model formulas that are implemented independently of the package."""

import numpy as np
import xarray as xr

DOSES = np.geomspace(1e-3, 10, 8)


def make_screen(dose, response, **extra_variables):
    """Build a screen from `response` (curve, point). `dose` and `extra_variables` are shared or per curve."""
    response = np.atleast_2d(np.asarray(response, float))
    variables = {"response": response, "dose": np.asarray(dose, float), **extra_variables}
    return xr.Dataset({name: (("curve", "point")[-np.ndim(values) :], values) for name, values in variables.items()})


def evaluate_hill(dose, location=0.1, slope=1.0, top=1.0, bottom=0.0, asymmetry=1.0):
    """Return the five-parameter log-logistic function at `dose`."""
    with np.errstate(divide="ignore"):
        logit = slope * (np.log(dose) - np.log(location))
    return bottom + (top - bottom) * np.exp(-asymmetry * np.logaddexp(0, logit))


def predict_selected_mean(fitted, dose):
    """Return the mean response of each curve's selected default model at `dose`, as (curve, point)."""
    columns = {name: fitted[name].to_numpy()[:, None] for name in fitted.data_vars if fitted[name].dims == ("curve",)}
    with np.errstate(all="ignore"):
        sigmoid = evaluate_hill(dose, *(columns[name] for name in ("location", "slope", "top", "bottom", "asymmetry")))
        exponential = columns["scale"] * np.exp(columns["rate"] * dose)
    return np.select(
        [columns["model"] == "constant", columns["model"] == "exp"], [columns["top"], exponential], sigmoid
    )


def make_noisy_curves(curve_count, dose=DOSES, noise=0.05, seed=0, active=1.0):
    """Return the responses and true locations of falling curves whose transitions lie within the dose range."""
    rng = np.random.default_rng(seed)
    positive_dose = dose[dose > 0]
    shape = (curve_count, 1)
    location = positive_dose.min() * (positive_dose.max() / positive_dose.min()) ** rng.uniform(0.25, 0.75, shape)
    is_active = rng.random(shape) < active
    mean = np.where(is_active, evaluate_hill(dose, location, rng.uniform(0.8, 2, shape)), 1.0)
    return rng.normal(mean, noise), location[:, 0]


def make_ragged_screen(curve_count, seed):
    """Build a screen of diverse curves: zero doses, replicates, missing points, steps, tails, outliers, pure noise."""
    rng = np.random.default_rng(seed)
    dose, response = np.full((2, curve_count, 40), np.nan)
    for row in range(curve_count):
        dose_count = rng.integers(6, 14)
        x = np.geomspace(10 ** -rng.uniform(1, 6), 1, dose_count) if row % 4 else np.linspace(0, 1, dose_count)
        x = np.repeat(x, rng.integers(1, 4))
        location = 10 ** rng.uniform(-4, 0.5)
        slope = rng.choice([-1, 1]) * rng.lognormal(0.3, 1)
        y = evaluate_hill(x, location, slope, 1, rng.choice([0, 0.4, 1]), rng.choice([1, 0.3, 4]))
        y += rng.standard_t(3, len(x)) * 10 ** rng.uniform(-3, -0.7)
        y[rng.integers(len(y))] = rng.choice([y[0], np.nan])
        dose[row, : len(x)] = x * 10 ** rng.uniform(-9, 6)
        response[row, : len(x)] = y * 10 ** rng.uniform(-6, 6)
    return make_screen(dose, response)


def make_responses_with_optimum(mean_function, parameters, rss):
    """Return responses whose least-squares fit by `mean_function` has these `parameters` and this `rss`.

    The residuals are orthogonal to the Jacobian, so the estimates, likelihoods and standard errors that are published
    for a design also hold for these responses.
    """
    parameters = np.array(parameters, complex)
    steps = 1e-30j * np.eye(len(parameters))
    jacobian = np.transpose([mean_function(*parameters + step).imag / 1e-30 for step in steps])
    residuals = np.random.default_rng(0).standard_normal(len(jacobian))
    residuals -= jacobian @ np.linalg.lstsq(jacobian, residuals)[0]
    return mean_function(*parameters.real) + residuals * np.sqrt(rss / (residuals @ residuals))


def get_flag_names(fitted):
    """Return the names of the flags that are set for a single fitted curve."""
    attributes = fitted["flags"].attrs
    pairs = zip(attributes["flag_masks"], attributes["flag_meanings"].split(), strict=True)
    return {name for mask, name in pairs if fitted["flags"].item() & mask}
