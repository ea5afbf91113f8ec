"""Limits of ECx, IC, bands and benchmark doses, against simulations and published values."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import eadrm_dist as ed
from tests.interval_simulation import SimulationDesign, measure_interval_coverage, simulate_paired_screen
from tests.screens import evaluate_hill

DOSE = np.geomspace(0.01, 100, 9).repeat(2)
STANDARDS = np.random.default_rng(0).normal(evaluate_hill(DOSE, 2, -1, 2.5, 0.1), 0.02)


def get_limits(dose):
    return np.array([dose.low, dose.high])


@pytest.mark.parametrize("settings", [{}, {"models": ["ll4"]}], ids=["average", "best"])
@pytest.mark.parametrize(
    "design", [SimulationDesign(replicates=1), SimulationDesign(replicates=3, trials=20)], ids=["measured", "counts"]
)
def test_each_kind_of_limit_covers_the_truth(design, settings):
    actual = measure_interval_coverage(simulate_paired_screen(500, design), **settings)
    assert {kind: percentage for kind, percentage in actual.items() if not 92 <= percentage <= 98.5} == {}


def make_two_assay_screen():
    screen = ed.simulate(120, replicates=2, seed=2)
    second = xr.DataArray(np.arange(120) % 2, dims="curve")
    return screen.assign(response=screen.response * (1 + 50 * second)).assign_coords(assay=second)


@pytest.mark.parametrize(
    ("screen", "settings"),
    [
        (make_two_assay_screen(), {}),
        (make_two_assay_screen(), {"loss": "student", "confidence": 0.8}),
        (ed.simulate(60, seed=1), {"estimate": "best", "control": 1, "full_response": 0}),
        (ed.simulate(60, seed=1), {"interval": "profile"}),
        (simulate_paired_screen(30, SimulationDesign(trials=20, correlation=0.1)), {}),
    ],
)
def test_recomputed_limits_equal_the_stored_ones(screen, settings):
    fitted = ed.fit(screen, **settings)
    stored = np.array([fitted.ec50_low, fitted.ec50_high])
    assert_array_equal(~np.isnan(stored[0]), fitted.active)
    assert_array_equal(get_limits(fitted.eadrm.ec(50, limits=True)), stored)
    assert_allclose(get_limits(fitted.drop_vars("ec50_low").eadrm.ec(50, limits=True)), stored, rtol=1e-4)


def test_limits_depend_on_neither_chunks_nor_selection():
    def compute_limits(fitted):
        doses = {"ec": fitted.eadrm.ec(10, limits=True), "ic": fitted.eadrm.ic([0.6, 30], limits=True)}
        return xr.Dataset({name: dose.low.variable for name, dose in doses.items()}).assign(
            band=fitted.eadrm.band(1.0).high.variable, bmdl=fitted.eadrm.benchmark_dose().bmdl.variable
        )

    fitted = ed.fit(make_two_assay_screen())
    expected = compute_limits(fitted)
    lazy = compute_limits(fitted.chunk(curve=50))
    assert lazy.chunks
    xr.testing.assert_equal(lazy.compute(), expected)
    xr.testing.assert_equal(compute_limits(fitted.isel(curve=[7, 2])), expected.isel(curve=[7, 2]))
    with pytest.raises(ed.InputError, match="no longer holds"):
        compute_limits(fitted.assign(prior=ed.fit(ed.simulate(20)).prior))


def evaluate_hormesis(dose, top, hormesis_rate, location, slope):
    return (top + hormesis_rate * dose) / (1 + (dose / location) ** slope)


def evaluate_bell(dose, bottom, top, location, slope, loss_ratio, loss_slope):
    gain = 1 + (dose / location) ** slope
    loss = 1 + (dose / location / loss_ratio) ** loss_slope
    return bottom + (top - bottom) / (gain * loss)


def evaluate_saturation(dose, vmax, km):
    return vmax * dose / (km + dose)


@pytest.mark.parametrize(
    ("model", "formula", "truth"),
    [
        ("ll5", evaluate_hill, {"location": 1, "slope": -1.5, "top": 1, "bottom": 0.1, "asymmetry": 0.5}),
        ("bc4", evaluate_hormesis, {"top": 1, "hormesis_rate": 2, "location": 1, "slope": 2}),
        (
            "gain_loss",
            evaluate_bell,
            {"bottom": 0, "top": 1, "location": 0.1, "slope": -2, "loss_ratio": 100, "loss_slope": 2},
        ),
        (
            ed.custom_model("saturation", evaluate_saturation, {"vmax": (0.1, 9), "km": (0.1, 9)}),
            evaluate_saturation,
            {"vmax": 1, "km": 1},
        ),
    ],
)
def test_the_delta_method_is_scipys_covariance_carried_to_the_log_dose(model, formula, truth):
    response = np.random.default_rng(0).normal(formula(DOSE, *truth.values()), 0.01)
    fitted = ed.fit_curve(DOSE, response, models=[model])
    values, covariance = optimize.curve_fit(formula, DOSE, response, fitted[list(truth)].to_dataarray().values)

    def compute_log_ec20(parameters):
        return np.log(fitted.assign(dict(zip(truth, parameters, strict=True))).eadrm.ec(20, extrapolate=True).item())

    gradient = optimize.approx_fprime(values, compute_log_ec20, 1e-6)
    margin = stats.t.ppf(0.975, len(DOSE) - len(truth)) * np.sqrt(gradient @ covariance @ gradient)
    dose = fitted.eadrm.ec(20, limits=True)
    assert_allclose(np.log(get_limits(dose) / dose.item()), [-margin, margin], rtol=5e-3)


@pytest.mark.parametrize("interval", [None, "profile", "bootstrap"])
def test_an_exact_best_fit_has_open_limits(interval):
    fitted = ed.fit_curve(DOSE, evaluate_hill(DOSE, 1), models=["ll4"], interval=interval)
    bmd = fitted.eadrm.benchmark_dose(percent=10)
    assert [fitted.ec50_low, fitted.ec50_high] == [bmd.bmdl, bmd.bmdu] == [0, np.inf]
    assert get_limits(fitted.eadrm.ic(0.3, limits=True)).tolist() == [0, np.inf]
    assert fitted.eadrm.band(1.0).low.isnull()


def test_an_exact_curve_under_the_average_has_limits_of_some_width():
    fitted = ed.fit_curve(DOSE, evaluate_hill(DOSE, 1))
    for dose in (fitted.eadrm.ec(10, limits=True), fitted.eadrm.ic(0.3, limits=True)):
        assert 1.01 < dose.high / dose.low < 1.2


@pytest.mark.parametrize("settings", [{}, {"models": ["ll4"]}, {"fixed": {"baseline": 0.1}}])
def test_readings_become_concentrations_within_the_standards(settings):
    standards = ed.fit_curve(DOSE, STANDARDS, **settings)
    actual = standards.eadrm.ic([0.0, 0.105, 0.5, 2, 2.48, 9, np.nan], limits=True)
    assert actual.relation.values.tolist() == ["<", "<", "=", "=", ">", ">", ""]
    assert_allclose(actual, [0.01, 0.01, 0.4, 7.6, 100, 100, np.nan], rtol=0.1)
    assert ((actual.low < actual) & (actual < actual.high))[2:4].all()
    assert (actual.low[0], actual.high[5]) == (0, np.inf)
    assert actual.high[0] < 0.1
    assert actual.sel(level=0.5) == standards.eadrm.ic(0.5)


def test_readings_can_differ_between_plates():
    response = (("plate", "dose"), [STANDARDS, 2 * STANDARDS])
    standards = ed.fit(xr.Dataset({"response": response}, {"plate": ["a", "b"], "dose": DOSE}), models=["ll4"])
    readings = xr.DataArray([[0.5, 1], [2, 4]], {"sample": ["x", "y"], "plate": ["a", "b"]})
    actual = standards.eadrm.ic(readings)
    assert_allclose(actual.sel(sample="y"), 7.6, rtol=0.1)
    assert_allclose(actual.sel(plate="a"), actual.sel(plate="b"))
    for wrong, message in [
        (readings.assign_coords(plate=["a", "c"]), "other curves"),
        (readings.rename(sample="replicate"), "Rename"),
        (readings.astype(str), "must be numbers"),
        ([[1, 2], [3, 4]], "flat list"),
    ]:
        with pytest.raises(ed.InputError, match=message):
            standards.eadrm.ic(wrong)


def test_a_table_can_have_the_limits():
    fitted = ed.fit(ed.simulate(20, replicates=2))
    table = fitted.eadrm.derive(ec=10, ic=0.5, pec50=True, limits=True, lack_of_fit=True).eadrm.to_table()
    assert_array_equal(table.ec10_low, fitted.eadrm.ec(10, limits=True).low)
    assert_array_equal(table["dose_for_response_0.5_high"], fitted.eadrm.ic(0.5, limits=True).high)
    assert_array_equal(table.lack_of_fit, fitted.eadrm.lack_of_fit())


def test_dnase_gives_the_concentrations_of_nls(shared_data):
    table = pd.read_csv(shared_data / "textbook" / "DNase_runs1_2.csv").query("Run == 1")
    actual = ed.fit_curve(table.conc, table.density, models=["ll4"]).eadrm.ic([0.2, 0.5, 1, 1.5], limits=True)
    assert_allclose(actual, [0.3721907, 1.1256009, 3.2402497, 8.0284644], rtol=1e-5)
    assert_allclose(get_limits(actual), [[0.3374, 1.0694, 3.1147, 7.7094], [0.4070, 1.1818, 3.3658, 8.3475]], rtol=5e-3)


def test_the_liver_tumours_give_the_benchmark_dose_of_bmds(shared_data):
    table = pd.read_csv(shared_data / "textbook" / "liver.tumor.csv")
    counts = {"dose": table.conc, "response": table.incidence / table.total, "trials": table.total}
    averaged = ed.fit_curve(**counts).eadrm.benchmark_dose()
    assert_allclose([averaged.bmd, averaged.bmdl], [23.479, 20.229], rtol=0.15)
    logistic = ed.fit_curve(**counts, models=["ll4"], fixed={"plateau": 1}).eadrm.benchmark_dose()
    assert_allclose([logistic.bmd, logistic.bmdl, logistic.bmdu], [23.904, 20.313, 26.784], rtol=5e-3)
