import numpy as np
import pytest
import xarray as xr
from scipy import optimize, stats

import eadrm_dist as ed
from eadrm_dist.analysis.prediction import predict
from eadrm_dist.analysis.uncertainty import band, standard_errors
from tests.screens import make_screen

DOSE = np.r_[0, np.geomspace(10, 1e5, 9)].repeat(2)
WEIGHT = np.tile([1.0, 2.5], 10)
FORMULAS = {
    "ll5": lambda x, top, bottom, location, slope, asymmetry=1: (
        bottom + (top - bottom) / (1 + (x / location) ** slope) ** asymmetry
    ),
    "bc4": lambda x, top, hormesis_rate, location, slope: (top + hormesis_rate * x) / (1 + (x / location) ** slope),
    "exp": lambda x, scale, rate: scale * np.exp(rate * x),
}


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize(
    ("settings", "formula", "free", "pinned"),
    [
        ({"models": "ll4"}, "ll5", {"top": 90, "bottom": 10, "location": 800, "slope": 1.3}, {"asymmetry": 1}),
        (
            {"models": "ll4", "fixed": {"baseline": 10}},
            "ll5",
            {"top": 90, "location": 800, "slope": -1},
            {"bottom": 10},
        ),
        ({"models": "ll5"}, "ll5", {"top": 90, "bottom": 10, "location": 400, "slope": 2, "asymmetry": 0.4}, {}),
        ({"models": "bc4"}, "bc4", {"top": 50, "hormesis_rate": 0.1, "location": 800, "slope": 2}, {}),
        ({"models": "exp"}, "exp", {"scale": 90, "rate": -1e-3}, {}),
    ],
)
def test_standard_errors_match_scipy(settings, formula, free, pinned):
    def compute_mean(dose, *values):
        return FORMULAS[formula](dose, **dict(zip(free, values, strict=True)), **pinned)

    response = np.random.default_rng(0).normal(compute_mean(DOSE, *free.values()), 1)
    fitted = ed.fit_curve(DOSE, response, WEIGHT, **settings)
    _, covariance = optimize.curve_fit(
        compute_mean, DOSE, response, fitted[list(free)].to_dataarray().values, WEIGHT**-0.5
    )
    errors = standard_errors(fitted)
    np.testing.assert_allclose(errors[list(free)].to_dataarray(), np.sqrt(np.diag(covariance)), rtol=2e-3)
    assert [errors[name] for name in pinned] == [0] * len(pinned)


def test_a_constant_has_the_band_of_a_mean():
    response = np.random.default_rng(0).normal(5, 1, len(DOSE))
    limits = band(ed.fit_curve(DOSE, response, models="constant"), 3.0, confidence=0.9)
    expected = stats.ttest_1samp(response, 0).confidence_interval(0.9)
    assert (limits.low, limits.high) == pytest.approx(tuple(expected))


@pytest.mark.parametrize(("settings", "power"), [({}, 0), ({"weighting": "relative"}, 1)])
def test_bands_cover_the_true_curve(settings, power):
    truth = {"top": 90, "bottom": 10, "location": 800, "slope": 1.0}
    mean = FORMULAS["ll5"](DOSE, **truth)
    doses = np.array([0, 50, 800, 3e4])
    response = np.random.default_rng(1).normal(mean, (mean / 40) ** power, (2000, len(DOSE)))
    screen = make_screen(DOSE, response)
    limits = band(ed.fit(screen, models="ll4", **settings), doses)
    expected = FORMULAS["ll5"](doses, **truth)
    np.testing.assert_allclose(((limits.low < expected) & (expected < limits.high)).mean("curve"), 0.95, atol=0.015)


@pytest.mark.parametrize("chunks", [None, {"curve": 2}])
def test_a_band_is_centred_on_the_prediction_at_new_doses(chunks):
    fitted = ed.fit(ed.simulate(5), estimate="best")
    limits = band(fitted.chunk(chunks) if chunks else fitted, [0, 0.1, 1])
    np.testing.assert_allclose((limits.low + limits.high) / 2, predict(fitted, [0, 0.1, 1]))
    assert list(limits.dose) == [0, 0.1, 1]


def test_an_undetermined_parameter_has_an_infinite_error():
    dose = np.array([1e-6, 1e-5, 1e-4, 1e4, 1e5, 1e6])
    fitted = ed.fit_curve(dose, [1.01, 0.99, 1, 0, 0.01, -0.01], models="ll4", fixed={"slope": 10})
    errors = standard_errors(fitted.assign(location=1.0, top=1.0, bottom=0.0))
    assert errors.location > 1e30
    assert 0.005 < errors.top < 0.01
    assert standard_errors(ed.fit_curve(DOSE, np.ones_like(DOSE), models="ll4")).location == np.inf


def test_a_robust_fit_leaves_out_its_outlier():
    response = np.random.default_rng(0).normal(FORMULAS["ll5"](DOSE, 90, 10, 800, 1), 1) + 60 * (np.arange(20) == 9)
    robust = standard_errors(ed.fit_curve(DOSE, response, models="ll4", loss="student"))
    masked = standard_errors(ed.fit_curve(DOSE, response, np.arange(20) != 9, models="ll4"))
    xr.testing.assert_allclose(robust, masked, rtol=0.1)
