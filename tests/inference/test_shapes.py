"""Curves that no sigmoid follows: bells, two phases, gross errors, and effects that begin before the doses."""

import numpy as np
import pytest

import eadrm_dist as ed
from tests.screen_kinds import NOISES, PROCESSINGS, score_hit_call
from tests.screens import DOSES, evaluate_hill, get_flag_names, make_noisy_curves, make_screen

JITTER = np.array([1, -1.5, 0.5, 2, -1, -0.5, 1.5, -2])
KILL = 100 * evaluate_hill(DOSES, 0.2, 1.2) + JITTER
BELL = 90 * (1 - evaluate_hill(DOSES, 0.02, 2)) * evaluate_hill(DOSES, 2.5, 2) + JITTER
VIABILITY = {"control": 100, "full_response": 0}


def fit_among_others(response, other_count=5, is_rising=False, **settings):
    """Return the results of `response`, fitted beside ordinary percentages of which a third respond."""
    others = 100 * make_noisy_curves(other_count, noise=0.02, active=0.35)[0]
    screen = make_screen(DOSES, np.vstack([response, 100 - others if is_rising else others]))
    return ed.fit(screen, **settings).isel(curve=0)


@pytest.mark.parametrize("noise", NOISES)
def test_no_kind_of_noise_loses_a_screen(noise):
    assert [score for seed in range(3) if (score := score_hit_call(seed, noise, curve_count=600)).has_failed] == []


@pytest.mark.parametrize("processing", PROCESSINGS)
def test_no_kind_of_processing_loses_a_screen(processing):
    scores = [score_hit_call(seed, processing=processing, curve_count=600) for seed in range(10, 13)]
    assert [score for score in scores if score.has_failed] == []


@pytest.mark.parametrize("seed", range(3))
def test_rare_kills_are_found_in_a_clipped_screen(seed):
    random = np.random.default_rng(seed)
    mean = np.ones((3000, 8))
    mean[:30] = make_noisy_curves(30, noise=0, seed=seed)[0]
    is_hit = ed.fit(make_screen(DOSES, 100 * random.normal(mean, 0.07).clip(0, 1))).active
    assert is_hit[:30].all()
    assert is_hit[30:].sum() <= 4


@pytest.mark.parametrize("other_count", [3, 200])
@pytest.mark.parametrize("models", [None, ["constant", "ll4", "ll5", "gain_loss"]])
def test_a_bell_is_a_hit_with_the_ec50_of_its_first_transition(other_count, models):
    bell = fit_among_others(BELL, other_count, is_rising=True, models=models)
    assert (bell.active, bell.ec50_relation) == (True, "=")
    assert bell.ec50.item() == pytest.approx(0.02, rel=0.25)
    assert "non_monotone" in get_flag_names(bell)


def test_gain_loss_costs_no_sigmoid_its_ec50():
    response = 100 - 100 * make_noisy_curves(300, noise=0.02)[0]
    fitted = ed.fit(make_screen(DOSES, response), models=["constant", "ll4", "gain_loss"])
    assert (fitted.ec50_relation == "=").all()


def test_a_kill_after_a_stimulus_keeps_its_ic50():
    hormesis = fit_among_others([101, 99, 122, 149, 158, 135, 52, 4], **VIABILITY)
    assert "non_monotone" in get_flag_names(hormesis)
    assert hormesis.ic50.item() == pytest.approx(DOSES[-2], rel=0.4)


def test_two_phases_are_flagged_and_sigmoids_are_not():
    dose = np.geomspace(1e-4, 100, 12)
    response = make_noisy_curves(1000, dose, noise=0.02)[0]
    response[:20] = (evaluate_hill(dose, 0.002, 2) + evaluate_hill(dose, 8, 2)) / 2 + 0.02 * (-1) ** np.arange(12)
    fitted = ed.fit(make_screen(dose, response))
    rows = [row for row in range(100) if "biphasic" in get_flag_names(fitted.isel(curve=row))]
    assert rows == list(range(20))


@pytest.mark.parametrize(("index", "value"), [(1, 25), (2, 5000), (5, 90), (7, 96), (0, -900)])
def test_a_gross_error_is_flagged_and_costs_no_hit(index, value):
    response = KILL.copy()
    response[index] = value
    fitted = fit_among_others(response, **VIABILITY)
    assert "outlier_downweighted" in get_flag_names(fitted)
    assert fitted.ec50.item() == pytest.approx(0.2, rel=0.25)
    assert fitted.ec50_high / fitted.ec50_low < 2.5


@pytest.mark.parametrize("power", [1, -1])
def test_the_end_of_a_series_that_has_not_levelled_off_is_no_gross_error(power):
    fitted = ed.fit_curve(DOSES, 40 + DOSES**power * 900 * (1 + JITTER / 50))
    assert "outlier_downweighted" not in get_flag_names(fitted)


def test_a_vehicle_entered_as_a_tiny_dose_costs_no_hit():
    dose = np.r_[1e-9, 2.0 ** np.arange(-1, 5)]
    response = np.random.default_rng(0).normal(evaluate_hill(dose, 3, 2), 0.01, (100, 7))
    assert ed.fit(make_screen(dose, response)).active.all()


def test_ordinary_hits_are_seldom_flagged():
    fitted = ed.fit(make_screen(DOSES, make_noisy_curves(2000, noise=0.06, active=0.5)[0]), control=1, full_response=0)
    assert (fitted["flags"][fitted.active] > 0).mean() < 0.03


def test_a_large_effect_without_a_trend_is_inconclusive():
    response = make_noisy_curves(3000, noise=0.15, active=0.03)[0]
    fitted = ed.fit(make_screen(DOSES, response), control=1, full_response=0, fdr=1e-9)
    has_ic50 = (fitted.ic50_relation == "=") & ~fitted.active
    assert has_ic50.sum() > 20
    assert set(fitted.reason[has_ic50].to_numpy()) == {"inconclusive"}


def test_growth_is_flagged_and_ranks_last():
    growth = 135 - 0.35 * KILL[[0, 2, 4, 5, 6, 7, 7, 7]]
    fitted = ed.fit(make_screen(DOSES, [growth, KILL, 100 + JITTER]), **VIABILITY).assign_coords(curve=list("gkf"))
    assert "opposite_direction" in get_flag_names(fitted.sel(curve="g"))
    assert fitted.ec50.sel(curve="g") < fitted.ec50.sel(curve="k")
    assert fitted.eadrm.top_hits(2).curve.to_numpy().tolist() == ["k", "g"]


@pytest.mark.parametrize("settings", [{}, VIABILITY])
@pytest.mark.parametrize("response", [[30, 55, 98, 101, 99, 102, 100, 98], [55, 54, 56, 52, 40, 15, 3, 1]], ids=str)
def test_a_curve_that_begins_far_from_the_baseline_gets_no_tight_ec50(response, settings):
    fitted = fit_among_others(response, 300, **settings)
    assert "shifted_at_lowest_dose" in get_flag_names(fitted)
    assert fitted.ec50_relation != "=" or fitted.ec50_high > 10 * fitted.ec50_low


def test_a_curve_without_a_baseline_is_flagged():
    substrate = np.array([8, 25, 45, 70, 100, 130])
    fitted = ed.fit_curve(substrate, 400 * substrate / (12 + substrate) + 3 * JITTER[:6])
    assert "baseline_not_determined" in get_flag_names(fitted)


def test_a_full_effect_at_every_dose_has_a_benchmark_dose_below_them():
    fitted = fit_among_others(np.zeros(8), **VIABILITY).eadrm.benchmark_dose()
    assert (fitted.bmd, fitted.bmd_relation) == (DOSES[0], "<")


def test_counts_without_a_partial_kill_have_limits_that_span_the_gap():
    fitted = ed.fit_curve([0, 2, 5, 12, 40, 100], [0, 0, 0, 0, 1, 1], trials=[25] * 6)
    assert (fitted.ec50_low, fitted.ec50_high, fitted.ic50_low, fitted.ic50_high) == (12, 40, 12, 40)


@pytest.mark.parametrize("counts_survivors", [False, True])
def test_the_ic50_of_counts_affects_half_of_those_otherwise_unaffected(counts_survivors):
    dose = np.r_[0, 2.0 ** np.arange(8)]
    dead = np.round(2000 * (0.2 + 0.8 * 0.7 * (1 - evaluate_hill(dose, 8, 2)))) / 2000
    fitted = ed.fit_curve(dose, 1 - dead if counts_survivors else dead, trials=[2000] * 9)
    assert fitted.ic50_low < 8 * np.sqrt(0.5 / 0.2) < fitted.ic50_high < 1.5 * fitted.ic50_low


def test_the_bookkeeping_adds_no_dimension():
    fitted = ed.fit(ed.simulate(30, doses=8))
    assert len(fitted.to_dataframe()) == 30 * 8 * fitted.sizes["candidate"]
