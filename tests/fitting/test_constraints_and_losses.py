"""Constraints, weights and robust losses."""

import numpy as np
import pytest
from scipy import integrate, optimize, stats

import eadrm_dist as ed
from eadrm_dist.kernels.losses import HuberLoss, StudentTLoss
from tests.screens import DOSES, evaluate_hill, get_flag_names, make_noisy_curves, make_screen, predict_selected_mean

FALLING_RESPONSES = make_noisy_curves(200)[0]
BIDIRECTIONAL_SCREEN = make_screen(DOSES, np.r_[FALLING_RESPONSES, 2 - FALLING_RESPONSES])


@pytest.mark.parametrize(
    "constraints",
    [
        {"fixed": {"baseline": 1.0}},
        {"fixed": {"plateau": 0.0}},
        {"fixed": {"baseline": 1.0, "plateau": 0.1}},
        {"fixed": {"top": 1.1, "slope": 1.3}},
        {"fixed": {"location": 0.07, "asymmetry": 2.0}},
        {"bounds": {"slope": (0.3, 1.1), "plateau": (0.2, 1.5)}},
        {"bounds": {"location": (0.05, np.inf), "bottom": (None, -0.1)}},
        {"bounds": {"rate": (-0.5, 0), "scale": (0.9, 1), "slope": (0, 1000)}},
    ],
)
def test_reported_values_satisfy_the_constraints(constraints):
    fitted = ed.fit(BIDIRECTIONAL_SCREEN, **constraints)
    assert (fitted.status == "ok").all()
    fixed_bounds = {name: (value, value) for name, value in constraints.get("fixed", {}).items()}
    limits = fixed_bounds | constraints.get("bounds", {})
    for name, (low, high) in limits.items():
        values = abs(fitted[name]) if name == "slope" else fitted[name]
        assert not ((values < (-np.inf if low is None else low)) | (values > high)).any()
    np.testing.assert_allclose(
        fitted.rss,
        ((BIDIRECTIONAL_SCREEN.response - predict_selected_mean(fitted, DOSES)) ** 2).sum("point"),
        rtol=1e-7,
    )


def test_a_constrained_fit_is_the_optimum_and_counts_only_free_parameters():
    fitted = ed.fit(
        make_screen(DOSES, FALLING_RESPONSES[:20]), models=["ll4"], fixed={"baseline": 1}, bounds={"slope": (0.5, 1.2)}
    )
    for y, rss in zip(FALLING_RESPONSES, fitted.rss, strict=False):
        oracle = optimize.least_squares(
            lambda p, y=y: evaluate_hill(DOSES, np.exp(p[0]), p[1], 1, p[2]) - y,
            [-2, 1, 0],
            bounds=([-9, 0.5, -9], [6, 1.2, 9]),
        )
        assert rss == pytest.approx(2 * oracle.cost, rel=1e-6)
    np.testing.assert_allclose(fitted.bic, 8 * (np.log(2 * np.pi * fitted.rss / 8) + 1) + 4 * np.log(8))


def test_top_and_bottom_are_not_sorted_when_a_level_is_constrained():
    free, pinned = (ed.fit(BIDIRECTIONAL_SCREEN, models=["ll4"], fixed=fixed) for fixed in ({}, {"top": 1}))
    assert (free.top >= free.bottom).all()
    assert (pinned.bottom[200:] > 1.5).all()


def test_infeasible_default_candidates_are_omitted():
    scores = ed.fit(BIDIRECTIONAL_SCREEN, fixed={"baseline": 1, "plateau": 0.1}).candidate_score
    assert list(scores.dropna("candidate").candidate) == ["ll4", "ll5"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fixed": {"slope": 9}, "bounds": {"slope": (1, 2)}}, "outside its bounds"),
        ({"bounds": {"slope": (2, 1)}}, "low ≤ high"),
        ({"fixed": {"slope": -1}}, "its magnitude"),
        ({"fixed": {"location": 0}}, "must be positive"),
        ({"fixed": {"hill": 1}}, "Unknown parameter 'hill'"),
        ({"fixed": {"bottom": 5}, "models": ["ll3"]}, "definition of ll3"),
        ({"fixed": {"rate": 1}, "models": ["ll4"]}, "None of the models"),
        ({"fixed": {"top": 1, "baseline": 2, "plateau": 3}}, "contradict"),
    ],
)
def test_infeasible_constraints_are_rejected(settings, message):
    with pytest.raises(ed.InputError, match=message):
        ed.fit(BIDIRECTIONAL_SCREEN, **settings)


def test_a_weight_acts_as_repetition_and_zero_masks():
    counts = np.array([1, 3, 0, 1, 2, 1, 1, 2])
    weighted = ed.fit(make_screen(DOSES, FALLING_RESPONSES, weight=counts), models=["ll4"])
    repeated = ed.fit(make_screen(DOSES.repeat(counts), FALLING_RESPONSES.repeat(counts, axis=1)), models=["ll4"])
    np.testing.assert_allclose(weighted.rss, repeated.rss, rtol=1e-8)
    assert (weighted.n_points == 7).all()


def test_relative_weighting_fits_the_small_signals():
    y = evaluate_hill(DOSES, 5, -1.5, 1e6, 20) * np.random.default_rng(0).lognormal(0, 0.05, (100, 8))
    equal, relative = (
        ed.fit(make_screen(DOSES, y), models=["ll4"], weighting=weighting) for weighting in ("equal", "relative")
    )
    np.testing.assert_allclose(relative.rss, ((1 - predict_selected_mean(relative, DOSES) / y) ** 2).sum(axis=1))
    assert abs(relative.bottom - 20).median() < 2 < abs(equal.bottom - 20).median()


@pytest.mark.parametrize("loss", ["huber", "student"])
def test_a_robust_loss_halves_the_error_that_an_outlier_causes(loss):
    dose = np.geomspace(1e-3, 10, 10)
    rng = np.random.default_rng(1)
    y, location = make_noisy_curves(500, dose, noise=0.04)
    y[np.arange(500), rng.integers(10, size=500)] += rng.choice([-0.7, 0.7], 500)
    # The averaged estimate leaves out a gross error under any loss, so only best fits show what the loss does.
    least_squares, robust = (ed.fit(make_screen(dose, y), loss=name, estimate="best") for name in ("squared", loss))
    errors = [np.nanmedian(abs(np.log(fitted.ec50 / location))) for fitted in (least_squares, robust)]
    assert errors[1] < errors[0] / 2
    assert robust.active.mean() > 0.97
    np.testing.assert_allclose(robust.rss, ((y - predict_selected_mean(robust, dose)) ** 2).sum(axis=1))


def test_student_loss_reaches_the_maximum_likelihood():
    dose = DOSES.repeat(2)
    y = make_noisy_curves(1, dose)[0][0] + 0.8 * (np.arange(16) == 3)
    fitted = ed.fit_curve(dose, y, models=["ll4"], loss="student")
    oracle = optimize.minimize(
        lambda p: -2 * stats.t.logpdf(y, 4, evaluate_hill(dose, np.exp(p[0]), *p[1:4]), np.exp(p[4])).sum(),
        [-2, 1, 1, 0, -3],
    )
    assert fitted.bic.item() == pytest.approx(oracle.fun + 5 * np.log(16), abs=1e-5)
    assert fitted.loss_scale.item() == pytest.approx(np.exp(oracle.x[4]), rel=1e-3)
    assert fitted.n_outliers == 1
    assert "outlier_downweighted" in get_flag_names(fitted)


@pytest.mark.parametrize("loss", [HuberLoss(), StudentTLoss()])
def test_each_likelihood_is_a_density(loss):
    assert integrate.quad(lambda z: np.exp(-loss.compute_deviance(z * z) / 2), -np.inf, np.inf)[0] == pytest.approx(1)
