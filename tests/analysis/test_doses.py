import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate

import eadrm_dist as ed
from eadrm_dist.analysis.doses import auc, benchmark_dose, ec, ic, pec50, pic50
from eadrm_dist.analysis.prediction import predict, residuals
from eadrm_dist.analysis.uncertainty import standard_errors
from eadrm_dist.errors import InputError
from tests.screens import evaluate_hill

DOSE = np.geomspace(0.01, 100, 13)


def compute_response(dose=DOSE, ec50=1.0):
    return 20 + 80 / (1 + dose / ec50)


def get_relation_and_dose(dose):
    return dose["relation"].item(), pytest.approx(dose.item(), rel=1e-5, nan_ok=True)


@pytest.fixture(scope="module")
def fitted():
    return ed.fit(ed.simulate(400, replicates=2, seed=3))


@pytest.fixture(scope="module")
def best():
    return ed.fit(ed.simulate(400, replicates=2, seed=3), estimate="best")


def test_prediction_follows_the_contract_formulas(fitted):
    dose = xr.DataArray([1e-3, 0.3, 40.0], dims="dose")
    sigmoid = (
        fitted.bottom
        + (fitted.top - fitted.bottom) / (1 + (dose / fitted.location) ** fitted.slope) ** fitted.asymmetry
    )
    expected = sigmoid.where(fitted.model != "exp", fitted.scale * np.exp(fitted.rate * dose))
    assert set(fitted.model.values) == {"constant", "exp", "ll3", "ll4", "ll5"}
    np.testing.assert_allclose(
        predict(fitted, dose.values, layer="best"), expected.where(fitted.model != "constant", fitted.top), atol=1e-12
    )
    np.testing.assert_allclose(predict(fitted, 0), fitted.baseline)


def test_squared_residuals_sum_to_the_rss(best):
    fitted = best
    actual = residuals(fitted)
    assert actual.dims == fitted.response.dims
    np.testing.assert_allclose((actual**2).sum(["dose", "replicate"]), fitted.rss)
    assert (actual + predict(fitted, fitted.dose.values) - fitted.response).max() < 1e-12


def test_ec_50_is_the_stored_ec50(fitted, best):
    for screen in (fitted, best):
        assert {"", "=", ">"} <= set(screen.ec50_relation.values)
        np.testing.assert_allclose(ec(screen, 50), screen.ec50, rtol=1e-12)
        np.testing.assert_array_equal(ec(screen, 50).relation, screen.ec50_relation)
    assert (ec(best, 50, extrapolate=True).notnull() == (best.model != "constant")).all()


@given(st.floats(1, 99))
def test_response_at_ecx_is_that_percentage_of_the_effect(fitted, percent):
    sigmoids = fitted.isel(curve=np.isin(fitted.model, ["ll3", "ll4", "ll5"]))
    reached = predict(sigmoids, ec(sigmoids, percent, extrapolate=True))
    np.testing.assert_allclose(100 * (reached - sigmoids.baseline) / (sigmoids.plateau - sigmoids.baseline), percent)


@given(st.floats(0.3, 1.3))
def test_ic_is_where_the_curve_has_that_response(fitted, level):
    dose = ic(fitted, level, extrapolate=True)
    crosses = (predict(fitted, 0) - level) * (predict(fitted, 1e3) - level) < 0
    assert np.isfinite(dose[crosses]).all()
    np.testing.assert_allclose(predict(fitted, dose.where(crosses))[crosses], level)


def test_relative_and_absolute_doses_differ_and_are_censored():
    curve = ed.fit_curve(DOSE, compute_response(), models="ll4")
    assert get_relation_and_dose(ec(curve, 50)) == ("=", 1)
    assert get_relation_and_dose(ic(curve, 50)) == ("=", 5 / 3)
    assert get_relation_and_dose(ec(curve, 99.9)) == get_relation_and_dose(ic(curve, 10)) == (">", 100)
    assert get_relation_and_dose(ec(curve, 99.9, extrapolate=True)) == ("=", 999)
    assert get_relation_and_dose(ec(curve, 0.1)) == get_relation_and_dose(ic(curve, 120)) == ("", np.nan)
    assert get_relation_and_dose(
        ec(ed.fit_curve(DOSE, compute_response(), models="ll4", fixed={"baseline": 100}), 0.1)
    ) == ("<", 0.01)


def test_a_saturated_curve_is_censored_below_the_doses():
    screen = ed.simulate(200, seed=1)
    screen.response[0] -= screen.response[0].mean()
    fitted = ed.fit(screen, control=1, estimate="best").isel(curve=0)
    assert get_relation_and_dose(ec(fitted, 50)) == get_relation_and_dose(ic(fitted, 0.5)) == ("<", 1e-3)
    assert get_relation_and_dose(ec(fitted, 90)) == ("", np.nan)
    for dose in (ec(fitted, 20, limits=True), ic(fitted, 0.5, limits=True)):
        assert (dose.low, dose.high) == (0, 1e-3)
    assert [value.item() for value in benchmark_dose(fitted).values()][:4] == [1e-3, "<", 0, 1e-3]


def test_a_curve_with_a_peak_gives_its_first_crossing():
    curve = ed.fit_curve(DOSE, (1 + 3 * DOSE) / (1 + DOSE**2), models="bc4")
    for level, root in ((1.5, min), (0.5, max)):
        assert get_relation_and_dose(ic(curve, level)) == ("=", root(np.roots([level, -3, level - 1])))
    assert get_relation_and_dose(ic(curve, 3)) == (">", 100)
    assert benchmark_dose(curve, change=0.5).bmd == pytest.approx(ic(curve, 1.5).item())
    assert benchmark_dose(curve, change=0.5).bmr == 0.5


def test_the_benchmark_response_is_in_noise_sds_by_default(fitted):
    actual = benchmark_dose(fitted)
    is_measured = actual.bmd_relation == "="
    assert is_measured.sum() > 100
    change = predict(fitted, actual.bmd) - fitted.baseline
    np.testing.assert_allclose(abs(change)[is_measured], 1.349 * fitted.noise[is_measured])
    assert ((actual.bmdl <= actual.bmd) & (actual.bmd <= actual.bmdu))[is_measured].all()
    assert actual.bmdl[~fitted.active].isnull().all()


def test_an_unreachable_benchmark_response_has_only_a_lower_limit():
    curve = ed.fit_curve(DOSE, np.random.default_rng(1).normal(compute_response(), 3), models="ll4")
    actual = benchmark_dose(curve, change=abs(curve.plateau - curve.baseline).item() + 1)
    assert (actual.bmd_relation, actual.bmd, actual.bmdu) == (">", 100, np.inf)
    assert 3 < actual.bmdl < 1e3


def test_pec50_needs_a_molar_unit_and_reverses_the_relation(fitted):
    actual = pec50(fitted)
    np.testing.assert_allclose(actual, -np.log10(fitted.ec50 * 1e-6))
    assert "units" not in actual.attrs
    assert list(actual.relation.values) == [
        {">": "<", "<": ">"}.get(sign, sign) for sign in fitted.ec50_relation.values
    ]
    with pytest.raises(InputError, match="needs molar doses, but their unit is mg/kg"):
        pec50(ed.fit_curve(xr.DataArray(DOSE, attrs={"units": "mg/kg"}), compute_response()))


def test_pic50_is_the_molar_logarithm_of_the_stored_ic50(fitted):
    derived = fitted.eadrm.derive(pic50=True)
    np.testing.assert_allclose(derived.pic50, -np.log10(fitted.ic50 * 1e-6))
    assert (fitted.ic50_relation == ">").any()
    np.testing.assert_array_equal(derived.pic50_relation == "<", fitted.ic50_relation == ">")
    with pytest.raises(InputError, match="scale is not known"):
        pic50(fitted.drop_vars("ic50"))


def test_auc_is_the_mean_over_log_dose(fitted):
    np.testing.assert_allclose(auc(fitted, 1e-3, 10), fitted.auc, rtol=1e-5)  # the estimate is summed in float32
    log_dose = np.linspace(np.log(0.02), np.log(3), 2001)
    expected = integrate.simpson(predict(fitted, np.exp(log_dose)), x=log_dose) / np.ptp(log_dose)
    np.testing.assert_allclose(auc(fitted, 0.02, 3), expected, atol=1e-4)


def load_public_curve(data_directory, screen, name):
    points = pd.read_parquet(data_directory / "screens" / f"{screen}.parquet").query("curve == @name")
    return points.dose, points.response


def test_ryegrass_matches_drc(shared_data):
    curve = ed.fit_curve(*load_public_curve(shared_data, "drc_classics", "ryegrass"), models="ll4")
    assert [ec(curve, 10), ec(curve, 90)] == pytest.approx([1.46371, 6.38864], rel=1e-5)
    errors = standard_errors(curve)[["slope", "bottom", "top", "location"]]
    assert errors.to_dataarray().values == pytest.approx([0.46506, 0.21219, 0.18857, 0.18573], rel=0.03)


def test_ic_of_incomplete_and_step_like_curves(shared_data):
    unfinished = ed.fit_curve(*load_public_curve(shared_data, "awkward", "no_lower_plateau"), estimate="best")
    assert ic(unfinished, 50) == pytest.approx(0.333, abs=5e-4)
    assert unfinished.ec50 > 0.5
    dose, response = load_public_curve(shared_data, "awkward", "quantal_top_dose_jump")
    for proportion in (response, 1 - response):
        assert 8.37 < ic(ed.fit_curve(dose, proportion), 0.5) < 16.1


def test_a_return_to_the_screens_baseline_has_no_derived_potency():
    screen = ed.simulate(200, active=0.3).drop_attrs()
    screen.response[0] = evaluate_hill(screen.dose, 0.005, 2, top=0.2, bottom=1)
    fitted = ed.fit(screen)
    assert fitted.active[0]
    assert fitted.ec50[0].isnull()
    np.testing.assert_array_equal(fitted.eadrm.ec(50).relation, fitted.ec50_relation)
    assert fitted.eadrm.ec(20, limits=True)[0].isnull()
    assert fitted.eadrm.benchmark_dose()[["bmd", "bmdl", "bmdu"]].isel(curve=0).to_dataarray().isnull().all()
    assert fitted.eadrm.ec(50, extrapolate=True)[0] == pytest.approx(0.005, rel=0.3)
