import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import eadrm_dist as ed
from eadrm_dist.inference.fdr import PValueHistogram, quantise_p_values
from tests.screens import DOSES, evaluate_hill, get_flag_names, make_noisy_curves, make_screen

QUICK = ["constant", "ll4"]


@pytest.mark.parametrize(("doses", "replicates"), [(5, 1), (6, 3), (8, 1), (15, 1)])
@pytest.mark.parametrize("messy", [False, True])
def test_p_values_are_calibrated_and_kills_are_found(doses, replicates, messy):
    dose, random = np.geomspace(1e-3, 10, doses).repeat(replicates), np.random.default_rng(doses)
    mean = make_noisy_curves(20_000, dose, noise=0, active=0.05)[0]
    response = random.normal(mean, 0.05 * random.lognormal(0, 0.4 * messy, (len(mean), 1)))
    response[random.random(response.shape) < 0.1 * messy] = np.nan
    fitted = ed.fit(make_screen(dose, response)).assign(killed=("curve", mean[:, -1] < 1))
    fitted = fitted.isel(curve=fitted.status == "ok")
    assert 0.006 < (fitted.p_value[~fitted.killed] < 0.01).mean() < 0.013
    assert fitted.active[fitted.killed].mean() > 0.95
    assert (~fitted.killed[fitted.active]).mean() < 0.06


@pytest.mark.parametrize(
    "settings", [{"fixed": {"baseline": 1}}, {"control": 1}, {"noise": 0.05}, {"models": ["constant", "gain_loss"]}]
)
def test_p_values_stay_calibrated_under_other_settings(settings):
    fitted = ed.fit(
        make_screen(np.r_[0, DOSES], make_noisy_curves(10_000, np.r_[0, DOSES], active=0)[0]),
        **{"models": QUICK} | settings,
    )
    assert 0.006 < (fitted.p_value < 0.01).mean() < 0.013


def test_a_bell_is_a_hit_where_a_bell_competes():
    response = make_noisy_curves(300, active=0)[0]
    response[:10, 3:5] += 0.4
    assert ed.fit(make_screen(DOSES, response), models=["constant", "ll4", "gain_loss"]).active[:10].all()


def test_a_stated_noise_gives_one_short_curve_power():
    dose, response = [1, 3, 10, 30], [100, 99, 90, 88]
    assert not ed.fit_curve(dose, response).active
    assert ed.fit_curve(dose, response, noise=1.5).active


@given(st.integers(0, 2**32), st.integers(1, 500))
def test_q_values_are_benjamini_hochberg_times_the_null_fraction(seed, cut):
    raw = np.random.default_rng(seed).random(500) ** 6
    p = quantise_p_values(raw)
    assert ((p >= raw) & (p < raw * 1.001)).all()
    q = (PValueHistogram.from_p_values(p[:cut]) + PValueHistogram.from_p_values(np.r_[p[cut:], np.nan])).get_q_values(p)
    null_fraction = min(2 * ((p > 0.5).sum() + 1) / len(p), 1)
    np.testing.assert_allclose(q, np.maximum(null_fraction * stats.false_discovery_control(p), p), rtol=1e-12)


def fit_among_inactive_curves(response, dose=DOSES, **settings):
    """One curve's results in a screen whose other curves show noise of SD 0.01 about 1."""
    others = make_noisy_curves(300, dose, noise=0.01, active=0)[0]
    others[0] += response - 1
    return ed.fit(make_screen(dose, others), **settings).isel(curve=0)


WITH_ZERO = np.r_[0, DOSES]


@pytest.mark.parametrize(
    ("location", "dose", "settings", "relation", "ec50"),
    [
        (0.1, DOSES, {}, "=", 0.1),
        (30, DOSES, {"models": ["ll3"]}, ">", 10),
        (2e-4, WITH_ZERO, {}, "<", 1e-3),
        (2e-4, DOSES, {"fixed": {"baseline": 1}}, "<", 1e-3),
        (2e-4, DOSES, {"fixed": {"top": 1}, "models": ["ll4"]}, "<", 1e-3),
        (2e-4, DOSES, {"models": ["ll3"], "fixed": {"slope": 1}}, "", np.nan),
        (1e9, DOSES, {}, "", np.nan),
    ],
)
def test_ec50_is_censored(location, dose, settings, relation, ec50):
    fitted = fit_among_inactive_curves(evaluate_hill(dose, location), dose, **settings)
    assert (fitted.ec50_relation.item(), fitted.ec50.item()) == (relation, pytest.approx(ec50, rel=0.1, nan_ok=True))
    assert ("ec50_below_doses" in get_flag_names(fitted)) == (bool(fitted.active) and not relation)


def test_ec50_of_ll5_and_of_exp_alone():
    skewed = ed.fit_curve(DOSES, evaluate_hill(DOSES, 0.1, 2, asymmetry=0.3), models=["ll5"])
    assert skewed.ec50.item() == pytest.approx(0.1 * (2 ** (1 / 0.3) - 1) ** 0.5)
    decay, growth = (ed.fit_curve(DOSES, np.exp(rate * DOSES), models=["exp"]) for rate in (-0.5, 0.2))
    assert decay.ec50.item() == pytest.approx(np.log(2) / 0.5)
    assert (growth.ec50_relation, growth.ec50) == (">", 10)


@pytest.mark.parametrize("settings", [{"fixed": {"baseline": 1}}, {"control": 1}])
def test_full_effect_at_every_dose_is_a_hit_against_a_known_level(settings):
    fitted = fit_among_inactive_curves(np.full(8, 0.05), **settings)
    assert (fitted.active, fitted.ec50_relation, fitted.ec50) == (True, "<", 1e-3)


@pytest.mark.parametrize("pin", [{"fixed": {"baseline": 1}}, {"bounds": {"baseline": (1, 1)}}])
def test_a_partial_effect_at_every_dose_lies_below_the_doses(pin):
    response = make_noisy_curves(1000, active=0)[0]
    response[:200] -= 0.45
    assert (ed.fit(make_screen(DOSES, response), **pin).ec50_relation[:200] == "<").mean() > 0.97


def test_a_curve_on_a_far_smaller_scale_is_flagged():
    response = make_noisy_curves(300, active=0.3)[0]
    response[0] = make_noisy_curves(1)[0] / 1000
    fitted = ed.fit(make_screen(DOSES, response))
    assert [row for row in range(300) if "smaller_scale_than_screen" in get_flag_names(fitted.isel(curve=row))] == [0]


def test_rounded_noise_makes_no_hits():
    assert ed.fit(make_screen(DOSES, make_noisy_curves(4000, noise=0.04, active=0)[0].round(1))).active.sum() <= 2


def test_full_effect_at_every_dose_is_flagged_otherwise():
    fitted = fit_among_inactive_curves(np.full(8, 0.05))
    assert "shifted_at_lowest_dose" in get_flag_names(fitted)
    assert "--control" in str(fitted.eadrm.summary())


def test_the_hit_call_follows_its_settings():
    screen = make_screen(DOSES, make_noisy_curves(2000, noise=0.2, active=0.3)[0])
    for fdr, min_effect in ((0.05, 3), (0.001, 1), (0.2, 5)):
        fitted = ed.fit(screen, models=QUICK, fdr=fdr, min_effect=min_effect)
        np.testing.assert_array_equal(
            fitted.active, (fitted.q_value <= fdr) & (abs(fitted.effect) >= min_effect * fitted.noise)
        )


DENSE = np.geomspace(1e-3, 10, 12)


@pytest.mark.parametrize(
    ("response", "flag"),
    [
        (evaluate_hill(DENSE, 8), "plateau_not_reached"),
        (evaluate_hill(DENSE, 0.1, 60, bottom=0.2), "slope_not_determined"),
        (evaluate_hill(DENSE, 0.1, 60, bottom=0.2), "parameter_at_bound"),
        (1 - 0.8 * (np.arange(12) == 11), "single_point_effect"),
        (evaluate_hill(DENSE) + 0.15 * (-1) ** np.arange(12), "poor_fit"),
        (1 + np.sin(np.linspace(0, np.pi, 12)), "non_monotone"),
        (np.where(np.arange(12) % 3, np.nan, evaluate_hill(DENSE)), "few_degrees_of_freedom"),
    ],
)
def test_each_flag_is_raised_by_its_own_trouble(response, flag):
    assert flag in get_flag_names(fit_among_inactive_curves(response, DENSE))
    assert not get_flag_names(fit_among_inactive_curves(evaluate_hill(DENSE, bottom=0.2), DENSE))


@pytest.mark.parametrize("criterion", ["aic", "aicc", "r2"])
def test_other_criteria(criterion):
    screen, free = make_screen(DENSE, make_noisy_curves(100, DENSE)[0]), np.arange(1, 6)
    fitted = ed.fit(screen, criterion=criterion)
    rss = np.transpose([ed.fit(screen, models=[model]).rss for model in fitted.candidate.to_numpy()])
    aic = 12 * (np.log(2 * np.pi * rss / 12) + 1) + 2 * (free + 1)
    expected = {"aic": aic, "aicc": aic + 2 * (free + 1) * (free + 2) / (10 - free), "r2": 1 - rss / rss[:, :1]}[
        criterion
    ]
    # The largest model skips its final refinement where a nested model is clearly selected.
    is_approximate = ((fitted.candidate == "ll5") & (fitted.model != "ll5")).transpose("curve", "candidate").to_numpy()
    errors = np.abs(fitted.candidate_score.to_numpy() - expected)
    assert errors[~is_approximate].max() < 1e-4
    assert errors[is_approximate].max(initial=0) < 1e-2
    best = fitted.candidate_score.idxmax if criterion == "r2" else fitted.candidate_score.idxmin
    np.testing.assert_array_equal(fitted.model, best("candidate"))


@pytest.fixture(scope="module")
def ll3_recall(shared_data):
    """The fraction of six-point `ll3` curves for which each criterion selects `ll3`."""
    dose = np.unique(pd.read_parquet(shared_data / "screens" / "lcl_carboplatin.parquet").dose)
    screen = make_screen(
        dose, np.random.default_rng(0).normal(evaluate_hill(dose, 0.01012566, 2.004, 0.8493), 0.01, (4000, 6))
    )
    return {
        criterion: (ed.fit(screen, criterion=criterion).model == "ll3").mean().item() for criterion in ("bic", "pooled")
    }


def test_pooled_finds_a_true_ll3_on_six_points_more_often_than_bic(ll3_recall):
    assert ll3_recall["pooled"] > ll3_recall["bic"] + 0.1


@pytest.mark.xfail(strict=True, reason="The learnt variance prior is wider and slightly lower than uniform noise.")
def test_pooled_finds_four_in_five_true_ll3_curves_on_six_points(ll3_recall):
    assert ll3_recall["pooled"] >= 0.8


def test_clear_kills_in_a_real_screen_are_hits(shared_data):
    fitted = ed.fit(
        ed.read_table(pd.read_parquet(shared_data / "screens" / "gdsc_raw.parquet")[["curve", "dose", "response"]])
    )
    first, last = (fitted.response.isel(point=getattr(fitted.dose, end)("point")) for end in ("argmin", "argmax"))
    assert fitted.active[(first > 0.8) & (last < 0.3)].mean() >= 0.95
