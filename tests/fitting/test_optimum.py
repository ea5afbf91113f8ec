"""The search finds the global least-squares optimum."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import eadrm_dist as ed
from tests.screens import (
    DOSES,
    evaluate_hill,
    make_noisy_curves,
    make_ragged_screen,
    make_screen,
    predict_selected_mean,
)

SEARCHED_MODELS = ("exp", "ll3", "ll4", "ll5")


def compute_multistart_rss(dose, response, model):
    """Return SciPy's minimum RSS within the default domain, starting from the best points of a grid."""
    is_valid = np.isfinite(response)
    x = dose[is_valid] / dose[is_valid].max()
    y = response[is_valid] / np.ptp(response[is_valid])
    low = x[x > 0].min()
    level = (min(0, y.min() - 10), max(0, y.max() + 10))
    shape = [np.log([low / 100, 100]), np.log([0.05, max(10, -50 / np.log(low))]), np.log([0.1, 10])]
    gene_bounds = {"exp": [np.arcsinh([-30 / low, 30])], "ll3": shape[:2], "ll4": shape[:2], "ll5": shape}[model]
    coefficient_count = 2 if model in ("ll4", "ll5") else 1

    def compute_terms(genes, sign):
        if model == "exp":
            return np.exp(np.sinh(genes[0]) * x)[..., None]
        fraction = evaluate_hill(
            x, np.exp(genes[0]), sign * np.exp(genes[1]), asymmetry=np.exp(genes[2]) if len(genes) > 2 else 1
        )
        return np.stack([fraction, 1 - fraction], axis=-1)[..., :coefficient_count]

    min_rss = np.inf
    bounds = np.transpose([level] * coefficient_count + gene_bounds)
    grid = np.array(
        list(itertools.product(*(np.linspace(*pair, n) for pair, n in zip(gene_bounds, (60, 8, 3), strict=False))))
    )
    for sign in (1, -1):
        terms = compute_terms(grid.T[..., None], sign)
        levels = np.clip(np.linalg.pinv(terms) @ y, *level)
        for cell in np.argsort((((terms @ levels[..., None])[..., 0] - y) ** 2).sum(axis=1))[:2]:
            solution = optimize.least_squares(
                lambda p, sign=sign: compute_terms(p[coefficient_count:], sign) @ p[:coefficient_count] - y,
                np.r_[levels[cell], grid[cell]],
                bounds=bounds,
                max_nfev=40,
            )
            min_rss = min(min_rss, 2 * solution.cost)
    return min_rss * np.ptp(response[is_valid]) ** 2


@pytest.mark.parametrize("model", SEARCHED_MODELS)
def test_no_worse_than_scipy_from_many_starts(model):
    screen = make_ragged_screen(40, seed=5)
    dose, response = screen.dose.to_numpy(), screen.response.to_numpy()
    fitted = ed.fit(screen, models=[model])
    assert np.isfinite(fitted.rss).all()
    np.testing.assert_allclose(
        fitted.rss, np.nansum((response - predict_selected_mean(fitted, dose)) ** 2, axis=1), rtol=1e-6
    )
    oracle = np.array([compute_multistart_rss(*curve, model) for curve in zip(dose, response, strict=True)])
    assert (fitted.rss <= oracle * 1.001).all()


@pytest.mark.parametrize("model", ["exp", "ll4"])
def test_a_curve_searched_on_coarsened_doses_is_fitted_to_every_point(model):
    dose = np.geomspace(10, 1e-3, 1200)
    response = make_noisy_curves(1, dose, noise=0.2, seed=3)[0][0]
    assert ed.fit_curve(dose, response, models=[model]).rss == pytest.approx(
        compute_multistart_rss(dose, response, model), 1e-6
    )


def test_parameters_stay_in_the_default_domain():
    screen = make_ragged_screen(500, seed=6)
    fitted = ed.fit(screen, models=["ll5"])
    positive_dose = screen.dose.where((screen.dose > 0) & screen.response.notnull())
    is_fitted = (fitted.status == "ok").to_numpy()
    assert is_fitted.mean() > 0.95
    screen, fitted, positive_dose = (values.isel(curve=is_fitted) for values in (screen, fitted, positive_dose))
    tolerance_factor = 1 + 1e-9
    low, high = positive_dose.min("point"), positive_dose.max("point")
    min_response, max_response = screen.response.min("point"), screen.response.max("point")
    margin = 10 * (max_response - min_response)
    levels = (
        np.minimum(0, min_response - margin) * tolerance_factor,
        np.maximum(0, max_response + margin) * tolerance_factor,
    )
    for value, lower, upper in [
        (fitted.location, low / 100 / tolerance_factor, high * 100 * tolerance_factor),
        (abs(fitted.slope), 0.05 / tolerance_factor, np.maximum(10, 50 / np.log(high / low)) * tolerance_factor),
        (fitted.asymmetry, 0.1 / tolerance_factor, 10 * tolerance_factor),
        (fitted.top, *levels),
        (fitted.bottom, *levels),
    ]:
        assert ((lower <= value) & (value <= upper)).all()


def test_a_larger_model_is_never_worse_than_a_nested_one():
    r2 = ed.fit(make_ragged_screen(3000, seed=7), criterion="r2").candidate_score
    ll3, ll4, ll5 = r2.sel(candidate=["ll3", "ll4", "ll5"]).dropna("curve").to_numpy().T
    assert len(ll5) > 2500
    assert (ll4 >= ll3 - 1e-12).all()
    assert (ll5 >= ll4 - 1e-12).all()


@pytest.mark.parametrize("criterion", ["aic", "bic"])
@pytest.mark.parametrize("noise", [1e-4, 0.05])
def test_the_score_of_ll5_is_exact_if_selected_and_close_otherwise(criterion, noise):
    screen = make_screen(DOSES, make_noisy_curves(1000, noise=noise)[0])
    fitted = ed.fit(screen, criterion=criterion)
    alone = ed.fit(screen, models=["ll5"], criterion=criterion)
    # The score is the point count times the log of the RSS, plus a constant.
    excess = (fitted.candidate_score.sel(candidate="ll5") - alone.candidate_score.squeeze()).to_numpy() / len(DOSES)
    assert (excess < 0.01).all()
    assert (excess[(fitted.model == "ll5").to_numpy()] < 1e-8).all()


def test_finds_the_optimum_of_a_weak_trend_across_a_wide_dose_range():
    dose = np.geomspace(1e-8, 1, 18)
    response = np.random.default_rng(0).normal(np.linspace(1, 0.7, len(dose)), 0.1, (10_000, len(dose)))
    screen = make_screen(dose, response)
    default, thorough = (ed.fit(screen, models=["ll4"], effort=effort).rss for effort in (1, 4))
    assert (default <= thorough * 1.01).mean() >= 0.9995


@pytest.mark.parametrize("model", SEARCHED_MODELS)
def test_more_effort_or_another_seed_finds_almost_nothing_better(model):
    screen = make_ragged_screen(2000, seed=8)
    default, thorough = (1 - ed.fit(screen, models=[model], **options).r2 for options in ({}, {"effort": 4, "seed": 1}))
    assert (default <= thorough * 1.01 + 1e-9).mean() >= 0.999
    assert (thorough <= default * 1.01 + 1e-9).all()


@pytest.mark.parametrize("model", SEARCHED_MODELS)
@pytest.mark.parametrize("level", [0.0, 100.0, -0.3])
def test_a_flat_curve_is_fitted_exactly(model, level):
    fitted = ed.fit(make_screen(np.r_[0, DOSES], np.full(9, level)), models=[model])
    assert fitted.rss.item() == 0
    np.testing.assert_array_equal(predict_selected_mean(fitted, np.r_[0, DOSES]), level)


def test_history_increases_to_the_final_fit():
    fitted = ed.fit(make_screen(DOSES, make_noisy_curves(50)[0]), models=["ll4"], history=8)
    assert (fitted.best_r2.diff("generation") >= 0).all()
    assert (fitted.best_r2.isel(generation=2) > fitted.best_r2.isel(generation=0)).any()
    np.testing.assert_allclose(fitted.best_r2.isel(generation=-1), fitted.r2)


@pytest.mark.parametrize("name", ["gdsc_raw", "cc_ctrp", "toxcast_acea_ar"])
def test_reaches_the_known_optima_of_real_screens(shared_data, name):
    screen = ed.read_table(pd.read_parquet(shared_data / "screens" / f"{name}.parquet")[["curve", "dose", "response"]])
    best = pd.read_parquet(shared_data / "optimum" / f"{name}.parquet").set_index("curve").loc[screen.curve]
    for model in SEARCHED_MODELS:
        rss = ed.fit(screen, models=[model]).rss.to_numpy()
        assert np.mean(rss <= best[model] * 1.01 + best["constant"] * 1e-5) >= 0.999
