"""The averaged curve, its limits, and the prior that it is averaged under."""

import numpy as np
import pytest
import xarray as xr

import eadrm_dist as ed
from eadrm_dist.errors import InputError
from eadrm_dist.kernels.posterior.density import PriorComponent
from eadrm_dist.store.stored_priors import get_priors
from tests.screens import DOSES, evaluate_hill, make_noisy_curves, make_screen


def compute_error(fitted, location):
    return np.mean(np.log(fitted.eadrm.ec(50, extrapolate=True).fillna(10).clip(1e-3, 10) / location) ** 2).item()


def compute_coverage(fitted, location):
    return ((fitted.ec50_low <= location) & (location <= fitted.ec50_high))[fitted.active].mean().item()


@pytest.mark.parametrize("curves", [30, 1000])
def test_the_estimate_errs_less_than_the_best_fit(curves):
    response, location = make_noisy_curves(curves, noise=0.12)
    screen = make_screen(DOSES, response)
    assert compute_error(ed.fit(screen), location) < 0.75 * compute_error(ed.fit(screen, estimate="best"), location)


def test_the_layers_agree_where_the_points_determine_the_curve():
    dose = np.geomspace(1e-3, 10, 14).repeat(4)
    screen = make_screen(dose, make_noisy_curves(50, dose, noise=0.005)[0])
    average, best = ed.fit(screen), ed.fit(screen, estimate="best")
    np.testing.assert_allclose(average.ec50, best.ec50, rtol=0.02)
    np.testing.assert_allclose(average.hill, best.hill, rtol=0.04)
    np.testing.assert_allclose(average.plateau, best.plateau, atol=0.01)
    xr.testing.assert_equal(
        *(fitted[["model", "rss", "location"]].reset_coords(drop=True) for fitted in (average, best))
    )


def test_the_posterior_is_that_of_a_plain_grid():
    """With known noise, the posterior of the midpoint sums over slopes and components, as Gaussian likelihoods."""
    screen = make_screen(DOSES, make_noisy_curves(200, noise=0.08)[0])
    fitted = ed.fit(screen, noise=0.08, models=["ll4"], estimate="average")
    prior = get_priors(fitted)[""]
    span = np.log(1e4)
    midpoint, slope = np.linspace(-span - 2, 2, 500)[:, None], np.linspace(-2.5, np.log(10), 80)
    share = 1 - evaluate_hill(DOSES, 10 * np.exp(midpoint[..., None]), np.exp(slope[:, None]))
    design = np.stack([np.ones_like(share), share], axis=-1)
    for row in range(5):
        density = 0
        for part in map(PriorComponent._make, prior.components[:5]):
            levels = np.array([part.baseline, part.height]) * prior.levels.height + [prior.levels.baseline, 0]
            spread = [[part.baseline_variance, part.covariance], [part.covariance, part.height_variance]]
            covariance = design @ spread @ design.swapaxes(-1, -2) * prior.levels.height**2 + 0.08**2 * np.eye(8)
            miss = screen.response[row].to_numpy() - design @ levels
            squares = (miss * np.linalg.solve(covariance, miss[..., None])[..., 0]).sum(axis=-1)
            squares += (midpoint / span - part.midpoint) ** 2 / part.midpoint_variance
            squares += (slope - part.hill) ** 2 / part.hill_variance
            volume = np.linalg.det(covariance) * part.midpoint_variance * part.hill_variance
            density = density + (part.weight * np.exp(-squares / 2) / np.sqrt(volume)).sum(axis=1)
        chance = np.cumsum(density) / density.sum() - density / density.sum() / 2
        low, high = np.interp([0.025, 0.975], chance, midpoint[:, 0])
        actual = np.log([fitted[name][row] / 10 for name in ("ec50_low", "ec50", "ec50_high")])
        np.testing.assert_allclose(
            actual, [low, density @ midpoint[:, 0] / density.sum(), high], atol=0.06 * (high - low)
        )


@pytest.mark.parametrize(
    ("settings", "outliers"),
    [
        ({}, 0),
        ({"fixed": {"baseline": 1}}, 0),
        ({"loss": "student"}, 0),
        ({"loss": "student"}, 1),
        ({"loss": "huber"}, 1),
    ],
)
def test_the_limits_cover_the_truth(settings, outliers):
    dose, random = DOSES.repeat(2), np.random.default_rng(1)
    response, location = make_noisy_curves(1500, dose)
    response[np.arange(1500), random.integers(0, 16, 1500)] += outliers * random.choice([-0.6, 0.6], 1500)
    assert 0.92 < compute_coverage(ed.fit(make_screen(dose, response), **settings), location) < 0.985


def test_weights_count():
    sd = np.tile([0.02, 0.3], 8)
    response, location = make_noisy_curves(500, DOSES.repeat(2), noise=sd)
    weighted = ed.fit(make_screen(DOSES.repeat(2), response, weight=sd**-2))
    assert 0.92 < compute_coverage(weighted, location) < 0.985
    assert compute_error(weighted, location) < 0.1 * compute_error(
        ed.fit(make_screen(DOSES.repeat(2), response)), location
    )


def test_pins_and_bounds_hold():
    screen = make_screen(DOSES, make_noisy_curves(100)[0])
    fitted = ed.fit(screen, fixed={"baseline": 1, "slope": 1.2}, bounds={"plateau": (0.05, 0.3), "location": (0.05, 1)})
    assert (fitted.baseline == 1).all()
    np.testing.assert_allclose(fitted.hill, 1.2)
    assert ((fitted.plateau >= 0.05) & (fitted.plateau <= 0.3) & (fitted.ec50 >= 0.05) & (fitted.ec50 <= 1)).all()


def test_the_stored_values_redraw_the_estimate():
    fitted = ed.fit(make_screen(DOSES, make_noisy_curves(40)[0]))
    np.testing.assert_allclose(fitted.eadrm.ec(50), fitted.ec50)
    for one in (fitted.isel(curve=row) for row in range(5)):
        at_ec50 = one.eadrm.predict(one.ec50.item() * np.exp([-1e-4, 0, 1e-4])).to_numpy()
        share = (at_ec50 - one.baseline.item()) / (one.plateau - one.baseline).item()
        assert (share[1], 4 * (share[2] - share[0]) / 2e-4) == pytest.approx((0.5, one.hill.item()), rel=1e-4)


def test_the_direction_and_the_units_change_nothing():
    screen = make_screen(DOSES, make_noisy_curves(600, noise=0.08, active=0.6)[0])
    viability = ed.fit(screen)
    inhibition = ed.fit(screen.assign(response=100 - 100 * screen.response, dose=screen.dose * 1e-6))
    same = (viability.ec50_relation == inhibition.ec50_relation) & (
        abs(np.log(inhibition.ec50 * 1e6 / viability.ec50)) < 0.02
    )
    assert same[viability.active].mean() >= 0.99


@pytest.mark.parametrize("mirror", [False, True])
def test_a_complete_kill_is_never_above_the_doses(mirror):
    """Least squares continues such a line far beyond zero."""
    response = np.array([100, 101, 98, 95, 86, 68, 40, 1])
    fitted = ed.fit_curve(DOSES, 100 - response if mirror else response)
    assert fitted.ec50_relation == "="
    assert 1 < fitted.ec50 < 7


def test_a_clear_and_unusual_curve_is_not_pulled_to_the_crowd():
    random = np.random.default_rng(0)
    mean = evaluate_hill(DOSES, random.lognormal(np.log(3), 0.3, (2000, 1)), 3)
    mean[0], mean[1] = evaluate_hill(DOSES, 0.02, 1, bottom=0.5), evaluate_hill(DOSES, 0.1, 1.5, bottom=5)
    fitted = ed.fit(make_screen(DOSES, random.normal(mean, 0.02))).isel(curve=[0, 1])
    np.testing.assert_allclose(fitted.ec50, [0.02, 0.1], rtol=0.3)
    np.testing.assert_allclose(fitted.plateau, [0.5, 5], atol=0.06)


def test_raw_signals_keep_their_own_baselines():
    random, (share, location) = np.random.default_rng(0), make_noisy_curves(500, noise=0)
    baseline = random.lognormal(9, 1, (500, 1))
    fitted = ed.fit(make_screen(DOSES, baseline * (0.1 + 0.9 * share) * random.lognormal(0, 0.06, share.shape)))
    assert np.median(abs(np.log(fitted.baseline / baseline[:, 0]))) < 0.05
    assert 0.92 < compute_coverage(fitted, location) < 0.985


def test_no_count_of_curves_makes_a_jump():
    screen = make_screen(DOSES, make_noisy_curves(40, noise=0.08)[0])
    fits = [ed.fit(screen.isel(curve=slice(count))).isel(curve=0) for count in range(1, 41)]
    logs = np.log([[fitted.ec50, fitted.ec50_low, fitted.ec50_high] for fitted in fits])
    assert np.abs(np.diff(logs[:, 0])).max() < 0.15 * np.median(logs[:, 2] - logs[:, 1])


def test_named_models_report_the_best_fit():
    fitted = ed.fit(make_screen(DOSES, make_noisy_curves(20)[0]), models=["ll4"])
    np.testing.assert_allclose(fitted.ec50, fitted.location)


def test_a_prior_gives_one_curve_its_screens_treatment(tmp_path):
    screen = make_screen(DOSES, make_noisy_curves(300, noise=0.1, active=0.5)[0])
    fitted = ed.fit(screen, control=1, full_response=0)
    fitted.to_zarr(tmp_path / "fitted.zarr", consolidated=False)
    row = int(fitted.active.argmax("curve"))
    for prior in (fitted.isel(curve=[]), tmp_path / "fitted.zarr"):
        one = ed.fit_curve(DOSES, screen.response[row], prior=prior)
        for name in ("ec50", "ec50_low", "ic50", "plateau", "p_value"):
            assert one[name] == fitted[name][row]


def test_a_prior_for_another_scale_or_group_is_refused():
    screen = make_screen(DOSES, make_noisy_curves(20)[0]).assign_coords(assay=("curve", ["a", "b"] * 10))
    fitted = ed.fit(screen, control=1, full_response=0)
    with pytest.raises(InputError, match="one scale"):
        ed.fit(screen, prior=fitted, control=100)
    with pytest.raises(InputError, match="none for 'c'"):
        ed.fit(screen.assign_coords(assay=("curve", ["a", "c"] * 10)), prior=fitted)


def test_the_hit_call_survives_selecting_sorting_joining_and_saving(tmp_path):
    first, second = (
        ed.fit(make_screen(DOSES, scale * make_noisy_curves(200, active=0.4, seed=scale)[0])) for scale in (1, 100)
    )
    joined = xr.concat([first, second], "curve", data_vars="minimal", coords="different", compat="equals")
    hits = np.r_[first.active, second.active]
    np.testing.assert_array_equal(joined.isel(curve=slice(None, None, -1)).eadrm.call_hits().active, hits[::-1])
    np.testing.assert_array_equal(joined.isel(curve=slice(190, 210)).eadrm.call_hits().active, hits[190:210])
    with pytest.raises(InputError, match="joins fits"):
        ed.fit(make_screen(DOSES, make_noisy_curves(5)[0]), prior=joined)

    ed.fit(make_screen(DOSES, make_noisy_curves(200, active=0.4, seed=1)[0]).chunk(curve=60)).to_zarr(
        tmp_path / "lazy.zarr", consolidated=False
    )
    reopened = ed.open_fit(tmp_path / "lazy.zarr")
    np.testing.assert_array_equal(reopened.ec50, first.ec50)
    np.testing.assert_array_equal(reopened.isel(curve=slice(9)).eadrm.call_hits().active, first.active[:9])


@pytest.mark.parametrize("label", ["value", "relation"])
def test_no_label_gets_in_the_way_of_a_derived_dose(label):
    fitted = ed.fit(make_screen(DOSES, make_noisy_curves(5)[0]).assign_coords({label: ("curve", list("abcde"))}))
    np.testing.assert_allclose(fitted.eadrm.ec(50), fitted.ec50)


def test_a_curve_of_very_many_doses_is_estimated_as_exactly():
    dose = np.r_[0, np.geomspace(1e-3, 10, 5000)]
    response = np.random.default_rng(0).normal(evaluate_hill(dose), 0.02)
    average, best = (ed.fit_curve(dose, response, models=["ll4"], estimate=name) for name in ("average", "best"))
    assert average.ec50.item() == pytest.approx(best.ec50.item(), rel=0.003)
    assert 0.98 * best.ec50_low < average.ec50_low < 0.1 < average.ec50_high < 1.02 * best.ec50_high
