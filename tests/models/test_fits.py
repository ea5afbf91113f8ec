"""Every model through `fit`."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import eadrm_dist as ed
from eadrm_dist.errors import SettingsError
from eadrm_dist.models import MODELS
from eadrm_dist.models.parameters import Coefficient
from eadrm_dist.settings import Settings
from tests.models.formulas import compute_expected_mean
from tests.models.oracle import MAX_RSS_RATIO, compute_rss_ratios, draw_typical_parameters

DOSE = np.r_[0, np.geomspace(1e-3, 10, 15)]
MODEL_SETTINGS = frozendict(reference_dose=0.2, alpha=0.8, powers=(-0.5, 2))


def make_screen(model, noise, curve_count=20):
    rng = np.random.default_rng(2)
    truth = draw_typical_parameters(model, curve_count, rng)
    response = rng.normal(compute_expected_mean(model, DOSE[:, None], truth, Settings(**MODEL_SETTINGS)).T, noise)
    return xr.Dataset({"response": (("curve", "dose"), response)}, {"dose": DOSE}), truth


def fit_model(screen, model, **settings):
    return ed.fit(screen, models=[model.name], **MODEL_SETTINGS | settings)


def compute_fitted_mean(model, fitted):
    parameters = {parameter.name: fitted[parameter.name].values for parameter in model.family.parameters}
    return compute_expected_mean(model, DOSE[:, None], parameters, Settings(**MODEL_SETTINGS)).T


def test_parameters_are_recovered_from_noiseless_data(model):
    screen, truth = make_screen(model, noise=0)
    fitted = fit_model(screen, model)
    assert_allclose(compute_fitted_mean(model, fitted), screen.response, atol=1e-5)
    # A phase outside the dose range is not identifiable, so a few curves may fit with other parameters.
    recovered = [np.isclose(fitted[name], values, rtol=1e-3, atol=1e-5) for name, values in truth.items()]
    assert np.all(recovered, axis=0).mean() >= 0.9


def test_the_rss_is_that_of_the_stored_parameters(model):
    screen, _ = make_screen(model, noise=0.05)
    fitted = fit_model(screen, model)
    assert_allclose(fitted.rss, ((compute_fitted_mean(model, fitted) - screen.response) ** 2).sum("dose"), rtol=1e-9)
    assert ("peak_dose" in fitted) != model.family.monotone


@pytest.mark.parametrize("name", [name for name, model in MODELS.items() if model.family.genes])
def test_the_fit_is_as_good_as_multistart_scipy(name):
    assert compute_rss_ratios(MODELS[name], curve_count=4, dose_count=8).max() <= MAX_RSS_RATIO


def test_a_pinned_baseline_holds(model):
    screen, _ = make_screen(model, noise=0.05)
    fitted = fit_model(screen, model, fixed={"baseline": 0.9})
    assert_array_equal(fitted.baseline, 0.9)
    assert_allclose(compute_fitted_mean(model, fitted)[:, 0], 0.9)


def test_a_pinned_plateau_holds(model):
    assert_array_equal(fit_model(make_screen(model, noise=0.05)[0], model, fixed={"plateau": 0}).plateau, 0)


def test_each_parameter_can_be_pinned_or_bounded(model):
    screen, truth = make_screen(model, noise=0.05)
    unconstrained = fit_model(screen, model)
    for name in truth.keys() - model.pinned.keys():
        get_magnitude = np.abs if name == "slope" else np.asarray
        low, high = np.quantile(get_magnitude(truth[name]), [0.4, 0.6])
        pinned = fit_model(screen, model, fixed={name: low})
        bounded = fit_model(screen, model, bounds={name: (low, high)})
        assert_array_equal(get_magnitude(pinned[name]), low)
        assert ((low <= get_magnitude(bounded[name])) & (get_magnitude(bounded[name]) <= high)).all()
        assert (bounded.rss <= pinned.rss * MAX_RSS_RATIO).all()
        assert (
            unconstrained.rss <= bounded.rss * MAX_RSS_RATIO
        ).mean() >= 0.9  # a user's bounds may exceed the defaults


def test_the_fit_is_invariant_to_units(model):
    screen, _ = make_screen(model, noise=0.02)
    rescaled_screen = (screen * 1e4).assign_coords(dose=DOSE * 1e-6)
    original = fit_model(screen, model)
    rescaled = fit_model(rescaled_screen, model, reference_dose=MODEL_SETTINGS["reference_dose"] * 1e-6)
    assert_allclose(rescaled.rss, original.rss * 1e8, rtol=1e-5)
    assert_allclose(rescaled.auc, original.auc * 1e4, rtol=1e-4)
    for parameter in model.family.parameters:
        unit = 1e-6**parameter.dose_power * (1e4 if isinstance(parameter, Coefficient) else 1)
        assert np.isclose(rescaled[parameter.name], original[parameter.name] * unit, rtol=1e-3, atol=0).mean() >= 0.9


def test_a_fit_does_not_depend_on_other_curves(model):
    screen, _ = make_screen(model, noise=0.05)
    names = ["rss", "auc", *model.parameter_names]
    xr.testing.assert_equal(
        fit_model(screen.isel(curve=[7]), model)[names], fit_model(screen, model).isel(curve=[7])[names]
    )


def test_degenerate_curves_get_finite_fits(model):
    step = DOSE > 0.1
    spike = np.arange(len(DOSE)) == 8
    response = np.array([0 * DOSE, 0 * DOSE + 3, step, -1e9 * step, 1e-9 * spike, DOSE, DOSE == 0])
    fitted = fit_model(xr.Dataset({"response": (("curve", "dose"), response)}, {"dose": DOSE}), model)
    assert np.isfinite(fitted[["rss", "auc", "effect", *model.parameter_names]].to_dataarray()).all()
    assert (fitted.rss <= (response**2).sum(axis=1) * (1 + 1e-9)).all()


@pytest.mark.parametrize("name", [name for name, model in MODELS.items() if model.nests])
def test_a_model_fits_no_worse_than_its_special_case(name):
    screen = ed.simulate(200, seed=4)
    model_names = [name, MODELS[name].nests.name]
    full_r2, nested_r2 = (
        ed.fit(screen, models=model_names, criterion="r2").candidate_score.sel(candidate=model_names).values.T
    )
    assert (full_r2 >= nested_r2 - 1e-9).all()


def test_gain_loss_is_selected_for_a_bell_shape_and_reports_its_peak():
    truth = {"top": 80, "bottom": 0, "location": 0.01, "slope": -3, "loss_ratio": 200, "loss_slope": 3}
    dose = np.repeat(DOSE, 3)
    response = np.random.default_rng(0).normal(compute_expected_mean(MODELS["gain_loss"], dose, truth, Settings()), 1)
    fitted = ed.fit_curve(dose, response, models=list(MODELS))
    assert (fitted.model, fitted.active, fitted.ec50_relation) == ("gain_loss", True, "=")
    assert_allclose([fitted.ec50, fitted.peak_dose, fitted.peak_height], [0.01, 0.01 * 200**0.5, 80], rtol=0.1)


def test_the_powers_of_fpl4_must_differ_in_sign():
    with pytest.raises(SettingsError, match="negative"):
        ed.fit_curve(DOSE, DOSE, models=["fpl4"], powers=(1, 2))


@pytest.mark.parametrize(
    ("curve", "name", "rss", "ec50"),
    [
        ("ryegrass", "ll4", 5.4002146, 3.05795),
        ("ryegrass", "ll5", 5.2770474, 3.02355),
        ("ryegrass", "ln4", 5.462221, 3.04467),
        ("ryegrass", "weibull1", 6.0241509, 3.08896),
        ("ryegrass", "weibull2", 5.2925654, 2.99691),
        ("ryegrass", "fpl4", 5.2887208, 3.03879),
        ("lettuce", "bc4", 0.124975, None),
        ("lettuce", "bc5", 0.1188423, None),
        ("lettuce", "crs4", 0.18237246, None),
        ("lettuce", "crs5", 0.12277241, None),
    ],
)
def test_the_classic_curves_fit_no_worse_than_in_drc(shared_data, curve, name, rss, ec50):
    table = pd.read_parquet(shared_data / "screens" / "drc_classics.parquet").query("curve == @curve")
    fitted = ed.fit_curve(table.dose.to_numpy(), table.response.to_numpy(), models=[name])
    assert fitted.rss <= rss * (1 + 1e-8)  # drc's figures are rounded
    assert ec50 is None or float(fitted.ec50) == pytest.approx(ec50, rel=2e-4)


def test_two_site_is_selected_and_its_sites_are_sorted():
    dose = np.geomspace(1e-4, 100, 19).repeat(2)
    mean = 10 + 90 * (0.7 / (1 + dose / 3) + 0.3 / (1 + dose / 0.004))
    fitted = ed.fit_curve(dose, np.random.default_rng(0).normal(mean, 0.5), models=["ll4", "ll5", "two_site"])
    assert fitted.model == "two_site"
    assert_allclose([fitted.location, fitted.second_location, fitted.fraction], [0.004, 3, 0.3], rtol=0.1)
