"""Profile and bootstrap limits, against constrained fits by SciPy."""

import numpy as np
import pytest
from scipy import optimize, stats

import eadrm_dist as ed
from tests.screens import make_screen

DOSE = np.geomspace(0.01, 100, 9).repeat(2)
LIMITS = ["ec50_low", "ec50_high"]


def add_noise(mean, seed=0, noise=0.04):
    return np.random.default_rng(seed).normal(mean, noise)


def evaluate_ll5(dose, ec50, top=1.0, bottom=0.2, slope=1.2, asymmetry=1.0):
    return bottom + (top - bottom) / (1 + (2 ** (1 / asymmetry) - 1) * (dose / ec50) ** slope) ** asymmetry


def evaluate_weibull1(dose, ec50, top, bottom, slope):
    return bottom + (top - bottom) * 0.5 ** ((dose / ec50) ** slope)


def evaluate_bc5(dose, ec50, top, bottom, slope, location):
    rate = (top - bottom) * ((ec50 / location) ** slope - 1) / (2 * ec50)
    return bottom + (top - bottom + rate * dose) / (1 + (dose / location) ** slope)


def minimise_rss(compute_residuals, start, bounds=(-np.inf, np.inf)):
    return 2 * optimize.least_squares(compute_residuals, start, bounds=bounds, xtol=1e-12, ftol=1e-12).cost


def compute_confidence_level(rss, fitted, parameter_count):
    """Return the confidence level at which an F test of one constraint has `rss` as its threshold."""
    residual_dof = fitted.n_points.item() - parameter_count
    return stats.f.cdf((rss / fitted.rss.item() - 1) * residual_dof, 1, residual_dof)


@pytest.mark.parametrize(
    ("settings", "formula", "truth"),
    [
        ({"models": "ll4"}, evaluate_ll5, [1, 0.2, 1.2]),
        ({"models": "ll4", "confidence": 0.8}, evaluate_ll5, [0.2, 1, 0.9]),
        (
            {"models": "ll4", "fixed": {"baseline": 1}},
            lambda x, ec50, *rest: evaluate_ll5(x, ec50, 1, *rest),
            [0.2, 1.2],
        ),
        ({"models": "ll3"}, lambda x, ec50, top, slope: evaluate_ll5(x, ec50, top, 0, slope), [1, 1.2]),
        ({"models": "ll5"}, evaluate_ll5, [1, 0.2, 2, 0.5]),
        ({"models": "weibull1"}, evaluate_weibull1, [1, 0.2, 1.0]),
        ({"models": "bc5"}, evaluate_bc5, [1, 0.2, 2.5, 0.5]),
        ({"models": "exp"}, lambda x, ec50, scale: scale * 0.5 ** (x / ec50), [1]),
    ],
)
def test_profile_limits_are_where_an_f_test_rejects(settings, formula, truth):
    weight = np.tile([1.0, 3.0], len(DOSE) // 2)
    response = add_noise(formula(DOSE, 1.0, *truth), noise=0.02)
    fitted = ed.fit_curve(DOSE, response, weight, interval="profile", **settings)
    assert fitted.ec50_low < fitted.ec50 < fitted.ec50_high
    bounds = ([-9, -9, 0.05, 0.1], [9, 9, 10, 10]) if settings["models"] == "ll5" else (-np.inf, np.inf)
    for limit in fitted[LIMITS].to_dataarray().values:
        rss = minimise_rss(
            lambda rest, ec50=limit: weight**0.5 * (formula(DOSE, ec50, *rest) - response), truth, bounds
        )
        assert compute_confidence_level(rss, fitted, len(truth) + 1) == pytest.approx(
            settings.get("confidence", 0.95), abs=0.002
        )


@pytest.mark.parametrize("height", [-0.8, 0.8])
@pytest.mark.parametrize(
    ("option", "compute_change"),
    [({"change": 0.1}, lambda baseline: 0.1), ({"percent": 15}, lambda baseline: 0.15 * baseline)],
)
def test_benchmark_limits_are_one_sided_profile_limits(height, option, compute_change):
    response = add_noise(evaluate_ll5(DOSE, 1.0, 1, 1 + height))
    fitted = ed.fit_curve(DOSE, response, models="ll4")
    actual = fitted.eadrm.benchmark_dose(**option)

    def compute_residuals(parameters, bmd):
        baseline, size, slope = parameters
        odds = compute_change(baseline) / (size - compute_change(baseline)) * (DOSE / bmd) ** slope
        return baseline + np.sign(height) * size * odds / (1 + odds) - response

    levels = [
        compute_confidence_level(
            minimise_rss(lambda values, bmd=dose: compute_residuals(values, bmd), [1, 0.8, 1.2]) + 1e-12, fitted, 4
        )
        for dose in actual[["bmdl", "bmd", "bmdu"]].to_dataarray().values
    ]
    assert levels == pytest.approx([0.9, 0.0, 0.9], abs=0.003)
    assert actual.bmr == pytest.approx(np.sign(height) * compute_change(fitted.baseline.item()))


@pytest.mark.parametrize(("doses", "replicates", "asymmetry"), [(6, 1, 1.0), (8, 3, 1.0), (12, 2, 0.4)])
def test_coverage_holds_although_a_model_was_selected(doses, replicates, asymmetry):
    rng = np.random.default_rng(doses)
    dose = np.geomspace(0.01, 100, doses).repeat(replicates)
    truth = 10 ** rng.uniform(-1, 1, 1500)
    bottom = rng.uniform(0, 0.3, (1500, 1))
    mean = evaluate_ll5(dose, truth[:, None], bottom=bottom, asymmetry=asymmetry)
    fitted = ed.fit(make_screen(dose, add_noise(mean, noise=0.06)), interval="profile")
    assert 0.92 <= ((fitted.ec50_low <= truth) & (truth <= fitted.ec50_high)).mean() <= 0.985


def test_the_bootstrap_agrees_with_the_profile_where_the_fit_is_nearly_linear():
    curves = make_screen(DOSE, add_noise(np.tile(evaluate_ll5(DOSE, 1.0), (5, 1)), noise=0.01))
    profile, bootstrap = (
        np.log(fitted[LIMITS] / fitted.ec50).to_dataarray()
        for fitted in (ed.fit(curves, models="ll4", interval=name, resamples=2000) for name in ("profile", "bootstrap"))
    )
    np.testing.assert_allclose(bootstrap, profile, rtol=0.12)


@pytest.mark.parametrize("interval", ["profile", "bootstrap"])
def test_a_limit_is_open_when_no_plateau_is_observed(interval):
    mean = evaluate_ll5(DOSE, np.array([[300.0], [0.004]]), top=3, slope=0.8)
    above_range, below_range = (
        ed.fit_curve(DOSE, response, models="ll4", interval=interval) for response in add_noise(mean)
    )
    assert 10 < above_range.ec50_low < above_range.ec50_high == np.inf
    assert 0 == below_range.ec50_low < below_range.ec50_high < 0.1


def test_a_step_is_bounded_by_the_doses_around_it():
    fitted = ed.fit_curve(
        DOSE,
        (DOSE < 2) + np.resize([0.01, -0.01], len(DOSE)),
        models="ll4",
        bounds={"slope": (None, 100)},
        interval="profile",
    )
    assert 1 < fitted.ec50_low < 1.1
    assert 2.9 < fitted.ec50_high < 3.17


@pytest.mark.parametrize("interval", ["profile", "bootstrap"])
def test_limits_keep_within_the_bounds_on_location(interval):
    fitted = ed.fit_curve(
        DOSE, add_noise(evaluate_ll5(DOSE, 1.0)), models="ll4", bounds={"location": (0.99, 1.01)}, interval=interval
    )
    assert fitted[LIMITS].to_dataarray().values == pytest.approx([0.99, 1.01], abs=2e-4)


def test_exact_and_interpolating_fits_have_open_limits():
    exact = ed.fit_curve(DOSE, evaluate_ll5(DOSE, 2.0), interval="profile", estimate="best")
    assert exact[LIMITS].to_dataarray().values.tolist() == [0, np.inf]
    dose = np.array([0.01, 0.5, 2, 100])
    interpolated = ed.fit_curve(dose, evaluate_ll5(dose, 1.0), models="ll4", noise=0.01, interval="profile")
    assert list(interpolated[LIMITS].to_dataarray()) == [0, np.inf]


def test_a_gain_loss_curve_gets_the_limits_of_its_gain():
    gain = add_noise(evaluate_ll5(DOSE, 0.1, 0, 1, 2), noise=0.02)
    reference = ed.fit_curve(DOSE, gain, models="ll4", interval="profile")
    bell = ed.fit_curve(DOSE, gain - evaluate_ll5(DOSE, 30, 0, 1, 3), models="gain_loss", interval="profile")
    np.testing.assert_allclose(bell[LIMITS].to_dataarray(), reference[LIMITS].to_dataarray(), rtol=0.04)


def test_a_robust_interval_leaves_out_an_outlier():
    response = add_noise(evaluate_ll5(DOSE, 1.0), noise=0.02)
    response[8] += 1
    robust, reference, masked = (
        ed.fit_curve(DOSE, response, models="ll4", interval="profile", **options)[LIMITS].to_dataarray()
        for options in ({"loss": "student"}, {}, {"weight": np.arange(len(DOSE)) != 8})
    )
    np.testing.assert_allclose(robust, masked, rtol=1e-3)
    assert reference[1] / reference[0] > 2 * robust[1] / robust[0]


@pytest.mark.parametrize("interval", ["profile", "bootstrap"])
def test_limits_are_independent_of_other_curves(interval):
    curves = ed.simulate(60, seed=2, active=1)
    curves.response.values[::7, 3] = np.nan
    curves.response.values[5] = np.nan

    def fit_limits(rows):
        fitted = ed.fit(curves.isel(curve=rows), interval=interval, resamples=40)
        return np.column_stack([fitted[f"evidence_fit_{name}"] for name in LIMITS])

    whole_screen_limits = fit_limits(slice(None))
    assert np.isfinite(whole_screen_limits).mean() > 0.5
    for rows in (slice(None, None, -3), [1], [14]):
        np.testing.assert_array_equal(fit_limits(rows), whole_screen_limits[rows])


def test_limits_follow_the_units():
    response = add_noise(evaluate_ll5(DOSE, 1.0))
    reference, scaled = (ed.fit_curve(DOSE * x, response * y, interval="profile") for x, y in ((1, 1), (1e-9, 1e6)))
    np.testing.assert_allclose(scaled[LIMITS].to_dataarray() * 1e9, reference[LIMITS].to_dataarray(), rtol=1e-3)
