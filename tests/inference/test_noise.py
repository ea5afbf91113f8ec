"""The hit call keeps its promises whatever the noise is like, and however few the curves are."""

import numpy as np
import pytest

import eadrm_dist as ed
from eadrm_dist.store.stored_priors import get_priors
from tests.screens import DOSES, evaluate_hill, get_flag_names, make_noisy_curves, make_screen

SHAPE_FLAGS = {"non_monotone", "poor_fit", "plateau_not_reached", "slope_not_determined", "parameter_at_bound"}


def add_gaussian_noise(random, mean):
    return random.normal(mean, 0.06)


def add_noise_clipped_above(random, mean):
    return np.minimum(add_gaussian_noise(random, mean), 1.0)


def add_noise_clipped_at_both_ends(random, mean):
    return np.clip(add_gaussian_noise(random, mean), 0.0, 1.05)


def add_proportional_noise(random, mean):
    return (mean + 0.03) * random.lognormal(0, 0.1, mean.shape)


def draw_counts(random, mean):
    return random.poisson((mean + 0.02) * random.lognormal(7, 0.8, (len(mean), 1))).astype(float)


def mix_scales(random, mean):
    return add_gaussian_noise(random, mean) * random.choice([1, 100, 1e6], (len(mean), 1), p=[0.1, 0.3, 0.6])


def mix_noise_levels(random, mean):
    return random.normal(mean, random.choice([0.03, 0.18], (len(mean), 1), p=[0.8, 0.2]))


@pytest.mark.parametrize(
    "noise",
    [
        add_gaussian_noise,
        add_noise_clipped_above,
        add_noise_clipped_at_both_ends,
        add_proportional_noise,
        draw_counts,
        mix_scales,
    ],
)
def test_the_false_discovery_rate_holds(noise):
    mean = make_noisy_curves(20_000, noise=0, active=0.1)[0]
    fitted, killed = ed.fit(make_screen(DOSES, noise(np.random.default_rng(0), mean))), mean[:, -1] < 1
    assert (fitted.p_value[~killed] < 0.01).mean() < 0.0125
    assert (~killed[fitted.active]).mean() <= 0.05
    assert fitted.active[killed].mean() > 0.97


def add_faulty_wells(random, mean):
    return add_gaussian_noise(random, mean) * random.choice([1, 0, 2], mean.shape, p=[0.96, 0.02, 0.02])


@pytest.mark.parametrize("noise", [mix_noise_levels, add_faulty_wells])
def test_noisy_curves_do_not_hide_the_clean_ones(noise):
    mean = make_noisy_curves(5000, noise=0, active=0.3)[0]
    response, killed = noise(np.random.default_rng(0), mean), mean[:, -1] < 1
    fitted = ed.fit(make_screen(DOSES, response))
    assert fitted.active[killed & (abs(response - mean).max(axis=1) < 0.15)].mean() > 0.9
    assert (~killed[fitted.active]).mean() <= 0.05


@pytest.mark.parametrize(("level", "settings"), [(0, {}), (100, {}), (100, {"control": 100, "full_response": 0})])
def test_few_small_files_of_pure_noise_have_a_hit(level, settings):
    random, with_hits = np.random.default_rng(level), 0
    for _ in range(250):
        curves, doses = random.integers(1, 13), random.integers(4, 9)
        screen = make_screen(np.geomspace(0.01, 100, doses), random.normal(level, 8, (curves, doses)))
        with_hits += ed.fit(screen, **settings).active.any().item()
    assert with_hits / 250 <= 0.06


def test_flat_neighbours_do_not_hide_a_clear_curve():
    dose, clear = np.geomspace(0.01, 100, 5), [98, 88, 52, 13, 4]
    flat = [[101, 97, 103, 98, 100], [96, 102, 99, 104, 98], [100, 103, 97, 99, 102]]
    fitted = ed.fit(make_screen(dose, [clear, *flat]))
    assert fitted.active.to_numpy().tolist() == [True, False, False, False]
    assert fitted.ec50[0] == pytest.approx(ed.fit_curve(dose, clear).ec50.item(), rel=0.1)
    assert not any(get_flag_names(fitted.isel(curve=row)) & SHAPE_FLAGS for row in (1, 2, 3))
    assert set(fitted.reason.to_numpy()[1:]) == {"no significant trend"}


def test_flat_noise_gets_no_flags_about_shape():
    fitted = ed.fit(make_screen(DOSES, make_noisy_curves(3000, active=0)[0]))
    assert (fitted["flags"] > 0).mean() < 0.002


def test_replicates_make_a_small_effect_a_hit():
    dose = DOSES.repeat(30)
    response = np.random.default_rng(0).normal(evaluate_hill(dose, bottom=0.9), 0.1, (20, len(dose)))
    assert ed.fit(make_screen(dose, response)).active.all()


@pytest.mark.parametrize("noise", [0.001, 0.004, 0.015])
def test_the_noise_of_a_clean_screen_of_responders_is_found(noise):
    fitted = ed.fit(make_screen(DOSES, make_noisy_curves(60, noise=noise)[0]), control=1, full_response=0)
    assert fitted.noise.median().item() == pytest.approx(noise, rel=0.25)


def test_a_stated_noise_follows_the_weights():
    mean = 100 * make_noisy_curves(500, noise=0, active=0.3)[0] + 5
    screen = make_screen(DOSES, mean * np.random.default_rng(0).lognormal(0, 0.05, mean.shape))
    hits = ed.fit(screen, noise=5, weighting="relative").active
    assert (hits == (mean[:, -1] < 100)).mean() > 0.97


def test_a_bell_is_a_flagged_hit():
    response = make_noisy_curves(200, active=0.2)[0]
    response[0] = 1 + np.array([0, 0.1, 0.7, 1.5, 1.6, 0.8, 0.1, 0]) + 0.05 * (-1) ** np.arange(8)
    bell = ed.fit(make_screen(DOSES, response)).isel(curve=0)
    assert "non_monotone" in get_flag_names(bell)
    assert bell.active
    assert bell.noise < 0.15


def test_each_assay_gets_what_it_gets_alone():
    response = make_noisy_curves(90, active=0.4)[0] * np.repeat([1, 100, 1e6], 30)[:, None]
    screen = make_screen(DOSES, response).assign_coords(
        assay=("curve", np.repeat(["fraction", "percent", "light"], 30))
    )
    together = ed.fit(screen)
    assert sorted(get_priors(together)) == ["fraction", "light", "percent"]
    for rows in np.arange(90).reshape(3, 30):
        alone = ed.fit(screen.isel(curve=rows))
        np.testing.assert_array_equal(together.midpoint[rows], alone.midpoint)
        np.testing.assert_array_equal(together.p_value[rows], alone.p_value)


def test_an_exact_curve_has_limits_of_some_width():
    fitted = ed.fit_curve(DOSES, evaluate_hill(DOSES))
    assert fitted.ec50.item() == pytest.approx(0.1, rel=0.02)
    assert 1.005 < fitted.ec50_high / fitted.ec50_low < 1.5


def test_regulated_phosphopeptides_lead_the_hits(shared_data):
    screen = ed.read_table(shared_data / "omics" / "decryptm_dasatinib.parquet")
    fitted = ed.fit(screen)
    regulated = (fitted.published == "regulated").to_numpy()
    assert fitted.active[regulated].sum() >= 105
    assert fitted.active.sum() <= 300
    assert regulated[np.argsort(-fitted.activity_area.where(fitted.active, 0).to_numpy())[:30]].sum() >= 20


def test_one_stray_dose_neither_hides_a_kill_nor_makes_a_hit():
    response = make_noisy_curves(2000, noise=0.03, active=0)[0]
    response[:20] = make_noisy_curves(20, noise=0.03)[0]
    random = np.random.default_rng(0)
    response[np.arange(40), random.integers(1, 7, 40)] += random.choice([-0.3, 0.3], 40)
    fitted = ed.fit(make_screen(DOSES, response))
    assert fitted.active[:20].sum() >= 18
    assert fitted.active[20:].sum() <= 5
