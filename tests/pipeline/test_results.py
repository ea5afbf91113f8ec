"""The values, labels and errors of `fit` and `fit_curve`."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import eadrm_dist as ed
from eadrm_dist.core.variables import get_result_variables
from tests.screens import DOSES, evaluate_hill, get_flag_names, make_ragged_screen, make_screen, predict_selected_mean

PARAMETER_COUNTS = {"constant": 1, "exp": 2, "ll3": 3, "ll4": 4, "ll5": 5}


@pytest.fixture(scope="module")
def fitted():
    return ed.fit(make_ragged_screen(600, seed=1), estimate="best")


def test_results_follow_from_the_stored_parameters(fitted):
    dose = fitted.dose.where(fitted.response.notnull())
    n = fitted.response.count("point")
    parameter_count = np.vectorize(PARAMETER_COUNTS.get)(fitted.model)
    rss = ((fitted.response - predict_selected_mean(fitted, dose.to_numpy())) ** 2).sum("point")
    assert set(fitted.model.to_numpy()) == set(PARAMETER_COUNTS)
    np.testing.assert_array_equal(fitted.n_points, n)
    np.testing.assert_allclose(fitted.rss, rss, rtol=1e-7)
    np.testing.assert_allclose(fitted.r2, 1 - rss / fitted.response.var("point") / n, atol=1e-9)
    np.testing.assert_allclose(
        fitted.bic, n * (np.log(2 * np.pi * rss / n) + 1) + (parameter_count + 1) * np.log(n), atol=1e-5
    )
    np.testing.assert_array_equal(fitted.candidate_score.min("candidate"), fitted.bic)

    magnitude = abs(fitted.response).max("point").to_numpy()
    end_responses = predict_selected_mean(fitted, np.c_[0 * n, dose.min("point"), dose.max("point")]).T / magnitude
    np.testing.assert_allclose(fitted.baseline / magnitude, end_responses[0], atol=1e-9)
    np.testing.assert_allclose(fitted.effect / magnitude, end_responses[2] - end_responses[1], atol=1e-9)
    grid = np.geomspace(dose.where(dose > 0).min("point"), dose.max("point"), 4001, axis=1)
    np.testing.assert_allclose(
        fitted.auc / magnitude, np.trapezoid(predict_selected_mean(fitted, grid), dx=1 / 4000) / magnitude, atol=2e-4
    )


def test_each_model_stores_only_its_parameters(fitted):
    constant, exponential, ll3, ll4 = (
        fitted.isel(curve=fitted.model == name) for name in ("constant", "exp", "ll3", "ll4")
    )
    assert (constant.top == constant.bottom).all()
    assert constant[["slope", "location", "asymmetry", "scale", "rate", "ec50"]].to_dataarray().isnull().all()
    assert ((ll3.bottom == 0) & (ll3.asymmetry == 1) & ll3.rate.isnull()).all()
    assert (ll4.top >= ll4.bottom).all()
    assert (
        exponential.candidate_score.sel(candidate=["ll3", "ll4", "ll5"]).idxmin("candidate")
        == exponential.potency_model
    ).all()
    assert exponential.location.notnull().all()
    np.testing.assert_array_equal(exponential.plateau, np.where(exponential.rate < 0, 0, np.nan))


def test_results_are_labelled_and_work_in_xarray():
    screen = ed.simulate(300).assign_attrs(owner="lab")
    screen.response.attrs["units"] = "%"
    fitted = ed.fit(screen)
    assert all(fitted[name].attrs["long_name"] for name in get_result_variables(ed.Settings()))
    assert (fitted.ec50.units, fitted.top.units, fitted.rate.units) == ("µM", "%", "(µM)^-1")
    assert (fitted.owner, fitted.eadrm_seed, fitted.eadrm_version) == ("lab", 0, ed.__version__)
    xr.testing.assert_identical(fitted.response, screen.response)
    assert fitted.where(fitted.active, drop=True).sizes["curve"] == fitted.active.sum()
    assert fitted.rss.groupby(fitted.model).count().sum() == 300
    xr.testing.assert_identical(ed.fit(fitted, models=["ll3"]), ed.fit(screen, models=["ll3"]))


@pytest.mark.parametrize(
    ("response", "model"),
    [
        (np.full(8, 0.1), "constant"),
        (2 * np.exp(-0.4 * DOSES), "exp"),
        (evaluate_hill(DOSES, top=-3), "ll3"),
        (evaluate_hill(DOSES, slope=-2, bottom=0.2), "ll4"),
        (evaluate_hill(DOSES, bottom=0.2, asymmetry=0.4), "ll5"),
    ],
)
def test_among_exact_fits_the_simplest_wins(response, model):
    fitted_curve = ed.fit_curve(DOSES, response)
    assert (fitted_curve.model, fitted_curve.model.dims) == (model, ())
    assert np.isfinite(fitted_curve.bic)


def test_a_bad_curve_gets_a_status():
    response = np.tile(evaluate_hill(DOSES, bottom=0.2), (6, 1))
    response[0] = np.nan
    response[1, 3:] = np.nan
    response[2, 4:] = np.nan
    response[3, 2] = np.inf
    response[4] = DOSES * 1e200
    fitted = ed.fit(make_screen(DOSES, response))
    assert list(fitted.status) == ["too_few_points", "too_few_points", "ok", "ok", "overflow", "ok"]
    assert list(fitted.n_points) == [0, 3, 4, 7, 8, 8]
    assert list(fitted.candidate_score.notnull().sum("candidate")) == [0, 0, 3, 5, 0, 5]
    assert fitted[["rss", "p_value", "ec50"]].isel(curve=[0, 1, 4]).to_dataarray().isnull().all()


def test_model_eligibility_depends_on_dose_and_point_counts():
    def count_eligible_models(dose, **settings):
        return int(ed.fit_curve(dose, evaluate_hill(np.array(dose)), **settings).candidate_score.notnull().sum())

    assert [count_eligible_models(DOSES[:count]) for count in range(3, 8)] == [0, 3, 4, 4, 5]
    assert count_eligible_models(DOSES[:3].repeat(5)) == 3
    assert count_eligible_models(DOSES[:4], models=["ll4"]) == 1
    assert count_eligible_models(DOSES[:3], models=["constant", "exp"]) == 2
    assert count_eligible_models([0.0, 0.0], models=["constant"]) == 1


def test_an_empty_screen_gives_empty_results():
    assert ed.fit(make_screen(DOSES, np.empty((0, 8)))).ec50.shape == (0,)


VALID_SCREEN = make_screen(DOSES, evaluate_hill(DOSES))


@pytest.mark.parametrize(
    ("screen", "settings", "message"),
    [
        (VALID_SCREEN.rename(response="signal"), {}, "no `response`; it holds signal"),
        (VALID_SCREEN.assign(dose=np.log10(VALID_SCREEN.dose)), {}, "log_dose"),
        (VALID_SCREEN.assign(dose=VALID_SCREEN.dose * np.inf), {}, "infinite"),
        (VALID_SCREEN.assign(response=VALID_SCREEN.response.astype(str)), {}, "must hold numbers"),
        (VALID_SCREEN.assign(weight=-VALID_SCREEN.dose), {}, "weight is negative"),
        (VALID_SCREEN.rename(point="well"), {}, "none runs along a curve"),
        (VALID_SCREEN.assign(slope=1), {}, "its own 'slope'"),
        (VALID_SCREEN.to_dataframe(), {}, "read_table"),
        (VALID_SCREEN, {"models": ["LL4"]}, "Did you mean 'll4'"),
        (VALID_SCREEN, {"model": "ll4"}, "Did you mean 'models'"),
        (VALID_SCREEN, {"criterion": "best"}, "one of bic"),
        (VALID_SCREEN, {"seed": 1.5}, "whole number"),
    ],
)
def test_bad_input_gets_a_clear_error(screen, settings, message):
    with pytest.raises(ed.InputError, match=message):
        ed.fit(screen, **settings)


@pytest.mark.parametrize(("response", "message"), [([1, 2], "equal length"), ([1, "low", 3], "numbers only")])
def test_bad_input_to_fit_curve(response, message):
    with pytest.raises(ed.InputError, match=message):
        ed.fit_curve([1, 2, 3], response)


def test_masked_points_are_missing():
    assert ed.fit_curve(DOSES, np.ma.masked_greater(np.r_[evaluate_hill(DOSES[:7]), 999], 10)).n_points == 7


def fit_public_curve(data_directory, screen, curve, **settings):
    points = pd.read_parquet(data_directory / "screens" / f"{screen}.parquet").query("curve == @curve")
    return ed.fit_curve(points.dose, points.response, **settings)


def test_ryegrass_matches_drc(shared_data):
    fitted_curve = fit_public_curve(shared_data, "drc_classics", "ryegrass", models=["ll4"])
    expected = {"slope": 2.98222, "bottom": 0.48141, "top": 7.79296, "location": 3.05795, "ec50": 3.05795}
    assert {name: fitted_curve[name].item() for name in expected} == pytest.approx(expected, rel=1e-4)
    assert (fitted_curve.rss.item(), fitted_curve.bic.item()) == pytest.approx((5.4002146, 48.200556), rel=1e-7)


@pytest.mark.parametrize(
    ("curve", "model", "fixed", "rss"),
    [
        ("Rat42", "ll3", {}, 8.056522934),
        ("Rat43", "ll5", {"bottom": 0}, 8786.404908),
        ("Misra1d", "ll3", {"slope": 1}, 0.056419295),
    ],
)
def test_nist_certified_values(shared_data, curve, model, fixed, rss):
    assert fit_public_curve(shared_data, "nist_strd", curve, models=[model], fixed=fixed).rss.item() == pytest.approx(
        rss, rel=1e-8
    )


@pytest.mark.parametrize(
    ("curve", "model", "expected"),
    [
        ("many_zero_controls", "ll4", {"location": 2.197}),
        ("molar_shallow", "ll4", {"location": 4.889e-7, "slope": 0.474}),
        ("rising_bad_start", "ll4", {"location": 549.6}),
        ("steep_exponential", "exp", {"rate": 23.79}),
        ("wide_signal_range", "ll4", {"location": 1.708e4}),
        ("clean_triplicates", "ll4", {"location": 0.1203}),
    ],
)
def test_difficult_public_curves_reach_their_known_parameters(shared_data, curve, model, expected):
    fitted_curve = fit_public_curve(shared_data, "awkward", curve, models=[model])
    assert {name: fitted_curve[name].item() for name in expected} == pytest.approx(expected, rel=1e-3)


def test_underdetermined_public_curves_are_reported_with_caution(shared_data):
    weak, four_points, step, open_ended, unsaturated = (
        fit_public_curve(shared_data, "awkward", curve)
        for curve in ("three_doses_weak", "four_points", "step_means", "no_lower_plateau", "unsaturated_with_zero")
    )
    assert not weak.active
    assert all(
        fitted_curve.candidate_score.sel(candidate=["ll4", "ll5"]).isnull().all()
        for fitted_curve in (weak, four_points)
    )
    assert 2.5 < step.ec50 < 10
    assert np.isfinite(step.bic)
    assert "slope_not_determined" in get_flag_names(step)
    assert "plateau_not_reached" in get_flag_names(open_ended)
    assert unsaturated.ec50_high > 700
