"""One curve or a few, as people really have them, judged as a scientist would."""

import numpy as np
import pytest

import eadrm_dist as ed
from tests.screens import DOSES, evaluate_hill, get_flag_names, make_noisy_curves, make_screen

NOISE = (-1.0) ** np.arange(8)
PERCENT = {"control": 100, "full_response": 0}


def fit_first_curve(response, neighbours=0, name="response", **settings):
    """A curve's results, beside some ordinary percent viabilities."""
    screen = make_screen(
        DOSES, np.vstack([response, 100 * make_noisy_curves(30, noise=0.03, active=0.3)[0][:neighbours]])
    )
    return ed.fit(screen.assign(response=screen.response.assign_attrs(long_name=name)), **settings).isel(curve=0)


@pytest.mark.parametrize("response", [0 * NOISE, 3 + 0.01 * NOISE, 4 - np.arange(8)[::-1] / 2], ids=str)
@pytest.mark.parametrize(
    "settings",
    [PERCENT, {"control": 100}, {"fixed": {"baseline": 100}}, PERCENT | {"bounds": {"top": (80, 120)}}],
    ids=str,
)
def test_a_kill_at_every_dose_falls_from_the_control_level(response, settings):
    kill = fit_first_curve(response, **settings)
    assert (kill.ec50_relation, kill.baseline) == ("<", 100)
    assert kill.plateau.item() == pytest.approx(response.mean(), abs=1.5)


@pytest.mark.parametrize(
    ("name", "response", "relation"),
    [
        ("% Viability", 1.2 + 0.8 * NOISE, "<"),
        ("% Viability", evaluate_hill(DOSES) + 0.02 * NOISE, "="),
        ("% Inhibition", 1.2 + 0.1 * NOISE, ""),
        ("Percent inhibition", 1 - evaluate_hill(DOSES) + 0.02 * NOISE, "="),
    ],
)
def test_small_percentages_are_told_from_fractions(name, response, relation):
    assert fit_first_curve(response, name=name).ec50_relation == relation


def test_a_file_of_nothing_but_kills_is_in_percent_if_it_says_so():
    screen = make_screen(DOSES, np.random.default_rng(0).normal(4, 1, (12, 8)))
    assert (ed.fit(screen, response_type="percent_viability").ec50_relation == "<").all()


def test_a_dead_well_at_the_lowest_dose_is_no_hit():
    assert not fit_first_curve(np.r_[0, 100 + 2 * NOISE[1:]], 20, **PERCENT).active
    assert fit_first_curve(200 - 100 * evaluate_hill(DOSES) + NOISE, 20, **PERCENT).active


def test_a_constant_curve_is_not_on_another_scale():
    assert not get_flag_names(fit_first_curve(np.full(8, 100.0), 20))


@pytest.mark.parametrize("curves", [1, 2, 3, 6, 24])
def test_curves_of_four_doses_are_hits_however_many_respond(curves):
    dose, random = np.geomspace(0.01, 10, 4), np.random.default_rng(curves)
    location = np.exp(random.uniform(-2, 0, (curves, 1)))
    fitted = ed.fit(make_screen(dose, random.normal(100 * evaluate_hill(dose, location), 2)))
    assert (fitted.ec50_relation == "=").all()
    assert ((fitted.ec50_low < location[:, 0]) & (location[:, 0] < fitted.ec50_high)).mean() > 0.8


@pytest.mark.parametrize("neighbours", [0, 12])
def test_a_bell_does_not_pass_for_noise(neighbours):
    bell = fit_first_curve(np.array([98, 89, 55, 21, 14, 28, 70, 101.0]), neighbours)
    assert "non_monotone" in get_flag_names(bell)
    assert bell.active


def test_a_wild_point_is_flagged_and_leaves_its_neighbours_noise_alone():
    response = 100 + 2 * NOISE
    response[3] = 10
    fitted = fit_first_curve(response, 15)
    assert "outlier_downweighted" in get_flag_names(fitted)
    assert fitted.noise < 5


def test_a_missing_group_label_does_not_lend_its_prior_to_the_others():
    response = make_noisy_curves(40, active=0.5)[0] * np.repeat([1, 1000], 20)[:, None]
    screen = make_screen(DOSES, response).assign_coords(assay=("curve", np.repeat(["", "light"], 20)))
    fitted = ed.fit(screen)
    np.testing.assert_array_equal(ed.fit(screen, prior=fitted).p_value, fitted.p_value)


def test_mortality_that_just_reaches_all_has_an_ec50():
    dose = np.r_[0, 2.0 ** np.arange(6)]
    fitted = ed.fit_curve(dose, np.round(0.1 + 0.9 * np.minimum(1.12 * (1 - evaluate_hill(dose, 6, 1.1)), 1), 2))
    assert fitted.ec50_relation == "="
    assert 3 < fitted.ec50 < 12


def test_inhibition_without_a_plateau_has_an_ec50_on_a_known_scale():
    response = 10 + 150 * (1 - evaluate_hill(DOSES, 6, 0.6)) + NOISE
    fitted = fit_first_curve(response, control=0, full_response=100)
    assert (fitted.ec50_relation, fitted.ic50_relation) == ("=", "=")
    assert fitted.ic50.item() == pytest.approx(6 * (40 / 110) ** (1 / 0.6), rel=0.2)


def test_a_late_fall_and_its_mirror_image_agree():
    response = 100 * evaluate_hill(DOSES, 4.5, 3) + NOISE
    falling, rising = fit_first_curve(response), fit_first_curve(100 - response)
    assert falling.ec50_relation == rising.ec50_relation == "="
    assert falling.ec50.item() == pytest.approx(rising.ec50.item(), rel=0.02)


def test_a_short_curve_over_a_narrow_range_has_an_ec50():
    dose = np.array([20.0, 24, 28, 32])
    assert ed.fit_curve(dose, evaluate_hill(dose, 30, 25)).ec50.item() == pytest.approx(30, rel=0.05)


def test_a_trend_in_wide_scatter_has_an_ec50():
    dose = DOSES.repeat(40)
    fitted = ed.fit_curve(dose, np.random.default_rng(0).normal(2.5 * (1 - evaluate_hill(dose)), 1))
    assert fitted.ec50.item() == pytest.approx(0.1, rel=0.4)


def test_two_phases_get_an_ec50_between_them_and_a_flag():
    dose = np.geomspace(1e-3, 1e3, 13).repeat(3)
    fitted = ed.fit_curve(
        dose, np.random.default_rng(0).normal(45 * evaluate_hill(dose, 0.02) + 50 * evaluate_hill(dose, 40), 1.5)
    )
    assert fitted.ec50_relation == "="
    assert 0.02 < fitted.ec50 < 40
    assert "biphasic" in get_flag_names(fitted)


def test_a_benchmark_dose_of_an_exact_fit_does_not_rest_on_zero_noise():
    dose = np.array([0, 2, 5, 10, 17, 30])
    benchmark_dose = ed.fit_curve(dose, [0, 0, 0, 0, 0.02, 0.25]).eadrm.benchmark_dose()
    assert benchmark_dose.bmdl > 10
    assert benchmark_dose.bmdu / benchmark_dose.bmdl > 1.15


@pytest.mark.parametrize("pins", [{"top": 100, "bottom": 0}, {"bottom": 0}])
def test_a_flat_curve_begins_at_the_pinned_level_that_it_lies_on(pins):
    fitted = ed.fit(make_screen(DOSES, 100 * make_noisy_curves(12, noise=0.03, active=0)[0]), fixed=pins)
    assert (fitted.baseline > 90).all()


@pytest.mark.parametrize("doses", [4, 5])
def test_a_short_standard_curve_follows_its_points_under_relative_weights(doses):
    dose = np.geomspace(0.01, 10, doses)
    absorbance = evaluate_hill(dose, 1, top=0.06, bottom=2.8) * (1 + 0.03 * NOISE[:doses])
    fitted = ed.fit_curve(dose, absorbance, weighting="relative")
    assert fitted.ec50.item() == pytest.approx(1, rel=0.3)
    np.testing.assert_allclose(fitted.eadrm.predict(dose), absorbance, rtol=0.2)
    assert "single_point_effect" not in get_flag_names(fitted)


def test_a_wild_point_that_would_hide_a_trend_is_left_out():
    response = 100 * evaluate_hill(DOSES) + NOISE
    response[3] = 400
    assert fit_first_curve(response).ec50.item() == pytest.approx(0.1, rel=0.2)
    assert fit_first_curve(response, loss="student").ec50.item() == pytest.approx(0.1, rel=0.2)
