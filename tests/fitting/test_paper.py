"""The paper's method, against a literal implementation and the default method."""

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import eadrm_dist as ed
from eadrm_dist.core.points import Points
from eadrm_dist.errors import SettingsError
from eadrm_dist.fitting import methods
from eadrm_dist.fitting.batch import iter_batches
from eadrm_dist.fitting.candidates import build_candidates
from eadrm_dist.fitting.paper import method as paper
from eadrm_dist.fitting.scaling import ModelFit
from eadrm_dist.fitting.selection import compute_criterion
from eadrm_dist.models import MODELS

DOSE = np.geomspace(0.0017, 0.042, 8)


def evaluate_hill(dose, top=0.85, bottom=0.19, location=0.01, slope=2.0):
    return bottom + (top - bottom) / (1 + (dose / location) ** slope)


def make_replicated_screen(mean, curves=12, noise=0.01, dose=DOSE):
    response = np.random.default_rng(0).normal(mean, noise, (curves, len(dose)))
    return xr.Dataset({"response": (("curve", "dose"), response)}, {"dose": dose})


def fit_paper(screen, **settings):
    return ed.fit(screen, **{"method": "paper", "models": ["ll4"]} | settings)


def compute_literal_r2(
    response, rng, first_population, child_count, tournament_size, tournament_count, generation_count
):
    """Return the best R² of a literal implementation of the paper's algorithm for ll4, with explicit tournaments."""
    start = [response.max(), response.min(), (DOSE[0] + DOSE[-1]) / 2, 2.5]
    members = start * rng.uniform(0, 2, (first_population, 4))
    members[:, 3] *= rng.choice([-1, 1], first_population)
    min_rss = np.inf
    for _ in range(generation_count + 1):
        rss = ((evaluate_hill(DOSE[:, None], *members.T) - response[:, None]) ** 2).sum(axis=0)
        min_rss = min(min_rss, rss.min())
        tournaments = [rng.choice(len(rss), tournament_size, replace=False) for _ in range(tournament_count)]
        parents = members[[participants[rss[participants].argmin()] for participants in tournaments]]
        mutations = rng.uniform(0.9, 1.1, (child_count, 4))
        mutants = np.repeat(parents, child_count // tournament_count, axis=0) * mutations
        members = np.concatenate([parents, mutants])
    return 1 - min_rss / (len(response) * response.var())


@pytest.mark.parametrize("generations", [0, 6])
def test_r2_is_distributed_as_in_a_literal_implementation(generations):
    sizes = {"first_population": 200, "population": 50, "tournament_size": 5, "tournaments": 10}
    screen = make_replicated_screen(evaluate_hill(DOSE), curves=1)
    rng = np.random.default_rng(1)
    actual = [fit_paper(screen, seed=seed, generations=generations, **sizes).r2.item() for seed in range(80)]
    expected = [compute_literal_r2(screen.response.values[0], rng, *sizes.values(), generations) for _ in range(300)]
    assert stats.ks_2samp(actual, expected).pvalue > 0.001


@pytest.mark.parametrize("slope", [2.0, -2.0])
def test_it_recovers_curves_of_both_directions(slope):
    fitted = fit_paper(make_replicated_screen(evaluate_hill(DOSE, slope=slope), curves=1, noise=0)).isel(curve=0)
    actual = [fitted[name] for name in ("top", "bottom", "location", "slope")]
    np.testing.assert_allclose(actual, [0.85, 0.19, 0.01, slope], rtol=0.1)


@pytest.mark.parametrize("rate", [-2.0, 2.0])
def test_the_exponential_wins_where_it_is_true(rate):
    fitted = fit_paper(
        make_replicated_screen(np.exp(rate * 25 * DOSE), curves=1, noise=0, dose=25 * DOSE), models=None
    ).isel(curve=0)
    assert fitted.model == "exp"
    assert fitted.rate == pytest.approx(rate, rel=0.01)


def test_a_user_start_replaces_the_papers():
    fitted = fit_paper(make_replicated_screen(evaluate_hill(DOSE)), start={"location": 1e-4}, generations=0)
    assert (fitted.location <= 2e-4).all()


@pytest.mark.parametrize("start", [1e-5, 1e-3, 0.1, 10])
def test_the_starting_ec50_hardly_matters(start):
    assert (
        fit_paper(make_replicated_screen(evaluate_hill(DOSE), curves=1, noise=0), start={"location": start}).r2 > 0.999
    )


def test_rss_is_weighted_and_comes_from_the_stored_parameters():
    dose = np.r_[0, DOSE, DOSE]
    screen = make_replicated_screen(evaluate_hill(dose), dose=dose).assign(weight=("dose", np.r_[0.0, 1:17]))
    screen.response[:, 0] = 50
    fitted = fit_paper(screen)
    residual = screen.response - evaluate_hill(screen.dose, fitted.top, fitted.bottom, fitted.location, fitted.slope)
    np.testing.assert_allclose(fitted.rss, (screen.weight * residual**2).sum("dose"), rtol=1e-10)
    assert (fitted.rss < 1.2 * fit_paper(screen, method="memetic").rss).all()


def test_constraints_hold_exactly():
    fitted = fit_paper(
        make_replicated_screen(evaluate_hill(DOSE)), models=None, fixed={"baseline": 0.85}, bounds={"slope": (0.3, 0.7)}
    )
    assert (fitted.baseline == 0.85).all()
    assert (abs(fitted.slope) <= 0.7).all()
    assert (fit_paper(make_replicated_screen(evaluate_hill(DOSE)), bounds={"slope": (0.3, 0.7)}).slope == 0.7).all()


def test_a_curve_does_not_depend_on_its_neighbours_or_on_chunks():
    screen = make_replicated_screen(evaluate_hill(DOSE), noise=0.05)
    names = ["model", "rss", "location", "candidate_score"]
    whole = fit_paper(screen, models=None, preset=1)[names]
    xr.testing.assert_equal(fit_paper(screen.chunk(curve=5), models=None, preset=1)[names].compute(), whole)
    alone = fit_paper(screen.isel(curve=[7]), models=None, preset=1)[names]
    xr.testing.assert_equal(alone.drop_vars("prior"), whole.isel(curve=[7]).drop_vars("prior"))
    assert (fit_paper(screen, models=None, preset=1, seed=1).rss != whole.rss).all()


def test_history_increases_to_the_final_fit_and_is_constant_after_early_stopping():
    fitted = fit_paper(make_replicated_screen(evaluate_hill(DOSE)), history=200, patience=3, first_population=20)
    history = fitted.best_r2
    improvements = history.diff("generation").values
    assert (improvements >= 0).all()
    assert improvements.any(axis=1).all()
    assert max(np.diff(np.flatnonzero(np.r_[1, row])).max() for row in improvements) <= 3
    np.testing.assert_allclose(history.isel(generation=-1), fitted.r2, atol=1e-6)


def test_every_model_competes_and_none_beats_its_optimum():
    dose = np.repeat(DOSE, 2)
    screen = make_replicated_screen(evaluate_hill(dose), curves=3, dose=dose)
    settings = {"models": list(MODELS), "criterion": "r2"}
    actual = fit_paper(screen, generations=0, first_population=200_000, **settings).candidate_score
    assert (actual.drop_sel(candidate=["constant", "exp"]) > 0.8).all()
    best = fit_paper(screen, method="memetic", models=None, criterion="r2").candidate_score
    assert (actual <= best + 1e-9).all()


def test_an_interval_surrounds_its_estimate():
    fitted = fit_paper(make_replicated_screen(evaluate_hill(DOSE)), interval="profile")
    assert ((fitted.ec50_low <= fitted.ec50) & (fitted.ec50 <= fitted.ec50_high)).all()
    assert (fitted.ec50_high < 2 * fitted.ec50_low).all()


def test_degenerate_curves_get_a_status_without_an_error():
    response = [
        np.zeros(8),
        np.full(8, 3.0),
        -evaluate_hill(DOSE),
        1e100 * evaluate_hill(DOSE),
        1e-100 * evaluate_hill(DOSE),
        np.full(8, np.nan),
    ]
    fitted = fit_paper(xr.Dataset({"response": (("curve", "dose"), response)}, {"dose": DOSE}), models=None)
    assert fitted.status.values.tolist() == ["ok"] * 5 + ["too_few_points"]
    assert fitted.model.values[:2].tolist() == ["constant"] * 2
    assert (fitted.r2[2:5] > 0.99).all()


@pytest.mark.parametrize("criterion", ["bic", "aic", "aicc", "r2"])
def test_penalty_factors_tie_exactly_where_the_criterion_does(criterion):
    settings = ed.Settings(criterion=criterion)
    (batch,) = iter_batches(Points(DOSE[None], evaluate_hill(DOSE)[None], np.ones((1, 8))))
    candidates = build_candidates(settings)
    factors = paper.compute_penalty_factors(
        np.array([candidate.free_parameter_count for candidate in candidates]), batch.point_count, criterion
    )
    fits = [ModelFit({}, 0.01 / factor, None) for factor in factors]
    assert (
        np.ptp([compute_criterion(*pair, batch, settings, None) for pair in zip(fits, candidates, strict=True)]) < 1e-9
    )


def test_sizes_override_their_preset():
    assert paper.get_population_sizes(ed.Settings()) == (10_000, 1_000, 300)
    assert paper.get_population_sizes(ed.Settings(preset=1, population=7)) == (5_000, 7, 25)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": "huber"}, "local refinement"),
        ({"effort": 2}, "local refinement"),
        ({"criterion": "pooled"}, "another criterion"),
        ({"first_population": 4}, "to 8 or more"),
        ({"generations": 10**5, "tournaments": 10**4}, "at most"),
        ({"start": {"ec50": 1}}, "location"),
        ({"start": {"slope": -1}}, "above zero"),
        ({"start": {"bottom": 0}}, "from zero"),
        ({"method": "memetic", "preset": 1}, "method='paper'"),
    ],
)
def test_unsupported_settings_are_rejected(settings, message):
    with pytest.raises(SettingsError, match=message):
        methods.validate_fit_settings(ed.Settings(**{"method": "paper"} | settings))


def test_it_comes_close_to_the_optimum_on_its_authors_data(shared_data):
    screen = ed.read_table(shared_data / "screens" / "lcl_carboplatin.parquet")
    assert 0 < fit_paper(screen, method="memetic").r2.mean() - fit_paper(screen).r2.mean() < 0.005


@pytest.mark.parametrize("model", ["weibull1", "bc5"])
def test_ordered_and_one_way_families_fit_rising_curves(model):
    fitted = fit_paper(make_replicated_screen(evaluate_hill(DOSE, slope=-2.0), curves=3), models=[model])
    assert (fitted.r2 > 0.99).all()
    assert model != "weibull1" or (fitted.top > fitted.bottom).all()
