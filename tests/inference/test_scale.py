"""What follows from knowing the responses without treatment and at a complete effect."""

import numpy as np
import pandas as pd
import pytest

import eadrm_dist as ed
from eadrm_dist.core.response_scale import infer_response_type
from eadrm_dist.store.stored_priors import get_priors
from tests.screens import DOSES, evaluate_hill, make_noisy_curves, make_screen

VIABILITY = {"control": 1, "full_response": 0}


def table(name, response, dose=DOSES):
    curve = np.arange(len(response)).repeat(len(dose))
    return ed.read_table(pd.DataFrame({"curve": curve, "dose": np.tile(dose, len(response)), name: np.ravel(response)}))


@pytest.mark.parametrize(
    ("name", "control", "full"),
    [("% Viability", 100, 0), ("viability", 1, 0), ("Inhibition (%)", 0, 100), ("fraction inhibited", 0, 1)],
)
def test_a_column_name_gives_the_scale(name, control, full):
    share, location = make_noisy_curves(50)
    screen = table("response", full + (control - full) * share)
    fitted = ed.fit(screen.assign(response=screen.response.assign_attrs(long_name=name)))
    levels = get_priors(fitted)[""].levels
    assert (levels.control, levels.full_response) == (control, full)
    assert np.median(abs(np.log(fitted.ic50 / location))) < 0.15


def test_raw_signals_named_as_viability_have_no_scale():
    fitted = ed.fit(table("Viability", 30_000 * make_noisy_curves(50)[0]))
    assert fitted.active.all()
    assert fitted.ic50.isnull().all()


@pytest.mark.parametrize("neighbours", [0, 3, 200])
def test_a_kill_at_every_dose_is_a_hit_below_the_doses(neighbours):
    response = 100 * make_noisy_curves(1 + neighbours, noise=0.02, active=0.3)[0]
    response[0] = [4, 2, 3, 5, 2, 4, 3, 2]
    kill = ed.fit(table("% Viability", response)).isel(curve=0)
    assert kill.active
    assert (kill.ec50_relation, kill.ec50, kill.ic50_relation, kill.ic50) == ("<", 1e-3, "<", 1e-3)
    assert kill.activity_area > 0.9


def test_a_curve_that_is_mostly_down_at_the_lowest_dose_lies_below_the_doses():
    response = 100 * evaluate_hill(DOSES, 1.5e-4, 0.7) + (-1) ** np.arange(8)
    fitted = ed.fit(table("% Viability", [response])).isel(curve=0)
    assert (fitted.ec50_relation, fitted.ec50) == ("<", 1e-3)
    assert fitted.baseline > 80


def test_every_curve_has_an_ic50_or_a_limit_on_it():
    response = make_noisy_curves(400, active=0.5)[0]
    response[:20] = 0.7 + 0.3 * make_noisy_curves(20)[0]
    fitted = ed.fit(make_screen(DOSES, response), **VIABILITY)
    never = response[:, -2:].mean(axis=1) > 0.6
    assert fitted.ic50.notnull().all()
    assert set(fitted.ic50_relation[never].to_numpy()) == {">"}
    assert set(fitted.ic50_relation[~never].to_numpy()) == {"="}
    np.testing.assert_allclose(fitted.eadrm.ic(0.5)[~never], fitted.ic50[~never])


def test_a_hit_needs_a_share_of_the_full_effect():
    response = 1 - 0.08 * (1 - make_noisy_curves(100, noise=0.05)[0])
    fitted = ed.fit(make_screen(DOSES, response), **VIABILITY)
    assert set(fitted.reason.to_numpy()) == {"effect under min_share"}
    assert fitted.eadrm.call_hits(min_share=0.05).active.all()


def test_the_activity_area_is_the_mean_share_of_the_full_effect():
    fine, response = np.geomspace(1e-3, 10, 2001), make_noisy_curves(30, noise=0.02)[0]
    fitted = ed.fit(make_screen(DOSES, 100 * (1 - response)), control=0, full_response=100)
    np.testing.assert_allclose(fitted.activity_area, fitted.eadrm.predict(fine).mean("dose") / 100, atol=1e-3)


def test_the_summary_says_what_was_assumed_and_learnt():
    screen = make_screen(DOSES, make_noisy_curves(500, active=0.3)[0])
    assert "Scale: not known" in str(ed.fit(screen).eadrm.summary())
    summary = str(ed.fit(screen, **VIABILITY).eadrm.summary())
    assert "1 without treatment, 0 at the full effect. Learnt from 500 curves" in summary
    assert float(summary.split("the noise is ")[1].split(".\n")[0]) == pytest.approx(0.05, rel=0.1)


def test_a_halving_of_a_ratio_counts_as_much_as_a_doubling():
    dose, random = np.r_[0, DOSES], np.random.default_rng(0)
    fold = random.choice([1, 1, 0.2, 5], (600, 1))
    signal = fold ** (1 - evaluate_hill(dose, 0.01, 2)) * random.lognormal(0, 0.08, (600, 9))
    area = ed.fit(make_screen(dose, signal / signal[:, :1])).activity_area
    assert area[fold[:, 0] == 5].median().item() == pytest.approx(area[fold[:, 0] == 0.2].median().item(), rel=0.1)


def fit_under_heading(heading, response):
    screen = make_screen(DOSES, response)
    return ed.fit(screen.assign(response=screen.response.assign_attrs(long_name=heading)))


@pytest.mark.parametrize(
    ("heading", "response_type"),
    [
        ("Activity (% of uninhibited control)", "activity"),
        ("PercentInhibition", "percent_inhibition"),
        ("cell_viability", "viability"),
        ("Mortality (%)", "percent_inhibition"),
        ("% of control", "activity"),
        ("Mortality", None),
        ("Viability (OD570)", None),
        ("Activity", None),
        ("Inhibitor signal", None),
        ("log viability", None),
        ("Nonviable cells", None),
    ],
)
def test_a_heading_is_read_by_whole_words(heading, response_type):
    assert infer_response_type({"long_name": heading}) == response_type


@pytest.mark.parametrize(("start", "change"), [(100, -100), (0, 100), (0, -100)])
def test_the_data_show_where_an_activity_begins(start, change):
    remaining = make_noisy_curves(60, noise=0.02, active=0.3)[0]
    remaining[0] = 1 - 0.03 * (1 - evaluate_hill(DOSES))
    remaining[1] = 2 - evaluate_hill(DOSES)
    fitted = fit_under_heading("% Activity", start + change * (1 - remaining))
    np.testing.assert_array_equal(fitted.active, abs(remaining[:, -1] - 1) > 0.5)
    assert fitted.ic50[1].item() == pytest.approx(0.1, rel=0.2)


@pytest.mark.parametrize("heading", ["% Inhibition", "% Viability"])
@pytest.mark.parametrize(("curve_count", "active"), [(6, 0.5), (300, 0.1), (300, 0)])
def test_curves_that_contradict_their_heading_stop_the_run(heading, curve_count, active):
    remaining = 100 * make_noisy_curves(curve_count, noise=0.03, active=active)[0]
    with pytest.raises(ed.InputError, match=r"--control .* --full-response"):
        fit_under_heading(heading, remaining if heading == "% Inhibition" else 100 - remaining)


def test_an_inhibition_that_runs_to_minus_100_stops_the_run():
    with pytest.raises(ed.InputError, match="--full-response"):
        fit_under_heading("% Inhibition", 100 * make_noisy_curves(40, active=0.3)[0] - 100)


@pytest.mark.parametrize("untreated", [0.5, 2, 180])
def test_a_viability_that_does_not_begin_at_its_control_has_no_scale(untreated):
    remaining = make_noisy_curves(100, noise=0.03, active=0.3)[0]
    fitted = fit_under_heading("Viability", untreated * remaining)
    assert fitted.ic50.isnull().all()
    assert (fitted.active == (remaining[:, -1] < 0.5)).mean() >= 0.98


def test_the_advice_for_a_curve_far_from_the_baseline_works():
    response = make_noisy_curves(200, noise=0.03, active=0.2)[0]
    response[0] = 0.05 + 0.02 * (-1) ** np.arange(8)
    screen = make_screen(DOSES, response)
    fitted = ed.fit(screen)
    assert fitted.reason[0] == "far from usual baseline"
    assert "control= and full_response=" in str(fitted.eadrm.summary())
    assert ed.fit(screen, **VIABILITY).active[0]


@pytest.mark.parametrize("models", [None, ["ll4"]])
def test_the_limits_of_the_ic50_cover_the_truth(models):
    response, location = make_noisy_curves(1000)
    fitted = ed.fit(make_screen(DOSES, response), models=models, **VIABILITY)
    assert (fitted.ic50_relation == "=").all()
    assert 0.92 < ((fitted.ic50_low < location) & (location < fitted.ic50_high)).mean() < 0.98


def test_a_real_qhts_agrees_with_its_makers(shared_data):
    fitted = ed.fit(ed.read_table(shared_data / "as_saved" / "tox21_ahr_AID_743085.csv.gz"))
    is_active, is_inactive = (outcome == fitted.PUBCHEM_ACTIVITY_OUTCOME for outcome in ("Active", "Inactive"))
    assert fitted.active[is_active].mean() >= 0.88
    assert fitted.active[is_inactive].mean() <= 0.03
    assert fitted.active[is_active & ((fitted.response > 40).sum("point") >= 4)].mean() >= 0.98
