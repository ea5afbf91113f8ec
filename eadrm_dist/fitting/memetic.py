"""The default fitting method: an island-model evolutionary search, whose elites are refined by local optimisation.

For most curves it suffices to refine the best initial individuals (the fast search). The full search, with
generations, runs where those disagree, or where the model, the constraints or the doses make the problem hard.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from eadrm_dist.core.points import FloatArray
from eadrm_dist.fitting.batch import CurveBatch
from eadrm_dist.fitting.candidates import CandidateModel
from eadrm_dist.fitting.formula_search import search_formula
from eadrm_dist.fitting.scaling import ModelFit, ScaledProblem
from eadrm_dist.kernels.evolution import (
    LANDMARK_FRACTION,
    LOCATION_OFFSET,
    RELATIVE_POSITIONS,
    TAIL_THRESHOLD,
    SearchRandomDraws,
    SurvivalCriteria,
    evolve_islands,
)
from eadrm_dist.kernels.losses import SQUARED_LOSS, Loss
from eadrm_dist.kernels.objective import OptimisationProblem, Population, coarsen_doses, select_survivors
from eadrm_dist.kernels.refinement import StoppingCriteria, refine_and_select_best, refine_population
from eadrm_dist.models.family import Family, Model
from eadrm_dist.models.formula import FormulaFamily
from eadrm_dist.settings import DEFAULT_MODELS, Settings


class InteriorIslandSpec(NamedTuple):
    """Islands with one slope, whose transitions lie within the dose range."""

    relative_slope: float  # the position within the slope's bounds
    location_offsets: tuple[float, ...]  # of the initial individuals from each dose, in units of 1 / slope
    includes_midpoints: bool  # whether there is also an initial individual between adjacent doses
    max_site_count: int
    island_count: int  # the doses are assigned round-robin, so that neighbouring optima do not compete
    splits_by_extra_genes: bool = True  # true: an island per extreme of further genes; false: individuals alternate


class ExteriorIslandSpec(NamedTuple):
    """An island beyond each end of the dose range, for curves of which only a tail is observed."""

    relative_slopes: tuple[float, ...]
    tail_offsets: tuple[tuple[float, float], ...]  # the outward LOCATION_OFFSET and TAIL_THRESHOLD
    only_if_constrained: bool = False  # whether it is needed only when a coefficient has a bound
    splits_by_extra_genes: bool = True


class RefinementRound(NamedTuple):
    """The survival margins before a round of refinement, which `effort` multiplies, and its stopping criteria."""

    relative_rss_margin: float  # a fraction of the curve's minimum RSS
    absolute_rss_margin: float  # a fraction of the total sum of squares, which is added
    max_steps: int
    tolerance: float


# Noise creates a steep local optimum at each dose and between adjacent doses, but only a few shallow ones.
INTERIOR_ISLAND_SPECS = (
    InteriorIslandSpec(1.0, (-2.0, 0.0, 2.0), includes_midpoints=True, max_site_count=32, island_count=3),
    InteriorIslandSpec(
        0.75, (0.0,), includes_midpoints=True, max_site_count=32, island_count=2, splits_by_extra_genes=False
    ),
    InteriorIslandSpec(0.5, (0.0,), includes_midpoints=False, max_site_count=6, island_count=1),
    InteriorIslandSpec(  # for a gradual trend across a wide dose range
        0.3, (0.0,), includes_midpoints=False, max_site_count=4, island_count=1, splits_by_extra_genes=False
    ),
)
EXTERIOR_ISLAND_SPECS = (
    ExteriorIslandSpec((1.0, 0.8), ((1.5, 2.5), (2.5, 1.7)), only_if_constrained=True),
    ExteriorIslandSpec((0.6,), ((1.5, 2.5), (2.5, 1.7))),
    ExteriorIslandSpec((0.2,), ((0.9, 2.5), (1.5, 2.5), (2.3, 1.7), (3.5, 1.2)), only_if_constrained=True),
    ExteriorIslandSpec((0.0,), ((0.25, 0.0),)),
)
SINGLE_GENE_ISLAND_COUNT = 7
SINGLE_GENE_MAX_SITES = 108
OFFSPRING_COUNT = 2
TOURNAMENT_SIZE = 4
GENERATION_COUNT = 2
MUTATION_SD = 0.5
INITIAL_JITTER = 0.02  # of the relative positions, in the first set of islands
EXTRA_ISLAND_JITTER = 0.15  # in the sets that `effort` adds

FIRST_ROUND = RefinementRound(0.08, 0.09, 3, 1e-4)
SECOND_ROUND = RefinementRound(0.03, 0.005, 40, 2e-5)
DUPLICATE_RADIUS = 0.4  # refined individuals within this distance are duplicates
FINAL_REFINEMENT = (np.float64, 200, 1e-10)  # precision, maximum steps, tolerance

# The final refinement is skipped where a nested model would be selected even after these reductions in the RSS.
MAX_FINAL_RELATIVE_REDUCTION = 0.02
MAX_FINAL_ABSOLUTE_REDUCTION = 1e-4  # a fraction of the total sum of squares
INFORMATION_CRITERIA = ("aic", "aicc", "bic")
MIN_PARAMETER_PENALTY = 1.6  # of those criteria: the BIC's at five points, the fewest at which ll4 is compared

# The initial individuals that the fast search refines, keyed by the number of genes.
FAST_SURVIVAL_CRITERIA = frozendict(
    {
        1: SurvivalCriteria(0.05, 0.02, max_rank=2),
        2: SurvivalCriteria(0.05, 0.04, max_rank=5),
        3: SurvivalCriteria(0.05, 0.04, max_rank=9),
    }
)
TYPICAL_DOSE_COUNT = 8
MAX_SURVIVAL_FACTOR = 1.5  # by which more doses widen those criteria
FAST_MAX_DOSE_COUNT = 20
FAST_MAX_LOG_DOSE_STEP = 1.5  # with wider steps, every initial individual is too steep for a shallow curve
FAST_MIN_LOG_DOSE_SPAN = 3.0  # with a narrower span, the initial individuals are too similar
AGGRESSIVE_PRUNING_SCHEDULE = StoppingCriteria(40, 1e-6, rss_gap_tolerance=0.1, duplicate_radius=0.5)
# A third gene creates long, flat valleys, in which a worse individual may converge slowly to a better optimum.
CONSERVATIVE_PRUNING_SCHEDULE = StoppingCriteria(40, 4e-5, rss_gap_tolerance=0.005, duplicate_radius=0.5)


def fit_candidates(batch: CurveBatch, candidates: Sequence[CandidateModel], settings: Settings) -> list[ModelFit]:
    """Minimise the loss of `batch` for each of the `candidates`. A model must follow the models nested in it.

    The last fit may have only single precision where `settings.criterion` clearly prefers a model nested in it.
    """
    fits: dict[str, ModelFit] = {}
    for candidate in candidates:
        if candidate.model.family.genes:
            nested_fits = [fits[name] for name in _iter_nested_names(candidate.model) if name in fits]
            scaled = ScaledProblem(batch, candidate, settings)
            fits[candidate.model.name] = _fit_model(scaled, nested_fits, is_last=candidate is candidates[-1])
        else:
            fits[candidate.model.name] = fit_constant_model(batch, candidate)
    return list(fits.values())


def fit_constant_model(batch: CurveBatch, candidate: CandidateModel) -> ModelFit:
    """Fit the constant model in closed form: the mean response, clipped to the bounds of `top`."""
    (branch,) = candidate.branches
    low, high = branch.bounds.get("top", (None, None))
    level = np.clip(batch.grand_mean, -np.inf if low is None else low, np.inf if high is None else high)
    rss = batch.total_ss + batch.total_weight * (level - batch.grand_mean) ** 2
    return ModelFit({"top": level, "bottom": level}, rss, (level != batch.grand_mean) & (not branch.is_fixed("top")))


def search_optimum(
    scaled: ScaledProblem, history: list[FloatArray] | None = None, max_selectable_rss: FloatArray | float = np.inf
) -> Population:
    """Return the best individual of each curve. Append the minimum RSS of each generation and round to `history`.

    The final refinement may be skipped for a curve whose RSS, in the user's units, stays above `max_selectable_rss`.
    """
    if isinstance(scaled.family, FormulaFamily):
        return search_formula(scaled, history)
    if history is not None or (criteria := _get_fast_survival_criteria(scaled)) is None:
        return _run_full_search(scaled, history)
    return _run_fast_search(scaled, criteria, max_selectable_rss)


def _iter_nested_names(model: Model) -> Iterator[str]:
    """Yield the names of the models nested in `model`, from the most to the least complex."""
    while model.nests:
        model = model.nests
        yield model.name


def _fit_model(scaled: ScaledProblem, nested_fits: Sequence[ModelFit], is_last: bool) -> ModelFit:
    """Search for the optimum, which is at least as good as the `nested_fits`, and convert it to the user's units."""
    settings = scaled.settings
    history: list[FloatArray] | None = [] if settings.history else None
    # A later model must never fit worse than this one, which requires an exact RSS for every curve.
    max_selectable_rss = _compute_max_selectable_rss(scaled, nested_fits) if is_last else np.inf
    best = search_optimum(scaled, history, max_selectable_rss)
    if nested_fits:
        _restart_from_nested(scaled, best, nested_fits[0])
    fit = scaled.decode_population(best)
    fit.parameters.update(scaled.family.canonicalise_parameters(fit.parameters, scaled.candidate.branches[0].bounds))
    if not (settings.fixed or settings.bounds or isinstance(scaled.family, FormulaFamily)):
        _make_flat_curves_exact(scaled, fit)
    if history:
        # Rounding in the float32 rounds can give an RSS below the final one.
        running_min_rss = np.maximum(np.minimum.accumulate([*history, best.rss]), best.rss)
        return fit._replace(history=scaled.unscale_rss(running_min_rss) + scaled.batch.pure_error_ss)
    return fit


def _compute_max_selectable_rss(scaled: ScaledProblem, nested_fits: Sequence[ModelFit]) -> FloatArray | float:
    """Compute an RSS above which the criterion prefers one of the `nested_fits`, each a parameter simpler or more."""
    if not nested_fits or scaled.settings.criterion not in INFORMATION_CRITERIA:
        return np.inf
    rss_ratio = np.exp(-MIN_PARAMETER_PENALTY / scaled.batch.point_count)
    return np.min([fit.rss * rss_ratio**depth for depth, fit in enumerate(nested_fits, 1)], axis=0)


def _restart_from_nested(scaled: ScaledProblem, best: Population, nested_fit: ModelFit) -> None:
    """Where `nested_fit` has a lower RSS than `best`, refine from it and update `best` in place."""
    rows = np.flatnonzero(nested_fit.rss < scaled.unscale_rss(best.rss) + scaled.batch.pure_error_ss)
    if len(rows):
        restarted = scaled.encode_parameters(nested_fit.parameters, rows)
        refine_population(scaled.family, scaled.problem, restarted, *FINAL_REFINEMENT, scaled.batch.loss)
        best.replace_if_fitter(rows, restarted)


def _make_flat_curves_exact(scaled: ScaledProblem, fit: ModelFit) -> None:
    """Set the exact solution for curves with equal responses, which a search reaches only within rounding error."""
    batch = scaled.batch
    if len(rows := np.flatnonzero(batch.min_response == batch.max_response)):
        for name, value in scaled.family.get_flat_parameters(batch.take(rows).extent).items():
            if name not in scaled.candidate.model.pinned:
                fit.parameters[name][rows] = value
        fit.rss[rows] = 0.0
        fit.at_bound[rows] = False


def _get_fast_survival_criteria(scaled: ScaledProblem) -> SurvivalCriteria | None:
    """Return the survival criteria of the fast search, or None if that search is unreliable for this problem."""
    settings = scaled.settings
    dose_count = scaled.batch.dose_count
    is_default = not (settings.fixed or settings.bounds or settings.effort > 1) and scaled.batch.loss is SQUARED_LOSS
    has_typical_doses = len(scaled.family.parameters) < dose_count <= FAST_MAX_DOSE_COUNT
    if not (is_default and has_typical_doses and scaled.candidate.model.name in DEFAULT_MODELS):
        return None
    relative_margin, absolute_margin, max_rank = FAST_SURVIVAL_CRITERIA[len(scaled.family.genes)]
    dose_factor = float(np.clip(dose_count / TYPICAL_DOSE_COUNT, 1, MAX_SURVIVAL_FACTOR))  # more doses, more optima
    # A constrained coefficient narrows the valleys, so that initial individuals start further above their optima.
    is_constrained = scaled.candidate.has_constrained_coefficient
    return SurvivalCriteria(
        relative_margin * dose_factor,
        absolute_margin * dose_factor * (1 + is_constrained),
        round(max_rank * dose_factor) + is_constrained,
    )


def _run_fast_search(
    scaled: ScaledProblem, criteria: SurvivalCriteria, max_selectable_rss: FloatArray | float
) -> Population:
    """Refine the best initial individuals, and fall back to the full search for curves where that may not suffice."""
    family = scaled.family
    elites, _ = _evolve_population(scaled, 0, criteria)
    schedule = AGGRESSIVE_PRUNING_SCHEDULE if len(family.genes) < 3 else CONSERVATIVE_PRUNING_SCHEDULE
    best, is_last_best = refine_and_select_best(family, scaled.problem, elites, schedule)
    _finish_selectable_fits(scaled, best, max_selectable_rss)
    may_have_dropped_optimum = is_last_best & (np.bincount(elites.curve) >= criteria.max_rank)
    log_dose_span = np.log(scaled.dose_unit / scaled.batch.compact_extent.min_dose)
    max_log_dose_span = FAST_MAX_LOG_DOSE_STEP * (len(scaled.batch.positive_dose) - 1)
    has_atypical_span = (log_dose_span < FAST_MIN_LOG_DOSE_SPAN) | (log_dose_span > max_log_dose_span)
    if len(rows := np.flatnonzero(may_have_dropped_optimum | has_atypical_span)):
        best.replace_if_fitter(rows, _run_full_search(scaled.take(rows), None))
    return best


def _finish_selectable_fits(scaled: ScaledProblem, best: Population, max_selectable_rss: FloatArray | float) -> None:
    """Refine in double precision, in place, the individuals in `best` whose RSS might reach `max_selectable_rss`."""
    min_final_rss = best.rss * (1 - MAX_FINAL_RELATIVE_REDUCTION) - MAX_FINAL_ABSOLUTE_REDUCTION
    is_rejected = scaled.unscale_rss(min_final_rss) + scaled.batch.pure_error_ss > max_selectable_rss
    rows = np.flatnonzero(~is_rejected) if is_rejected.any() else slice(None)
    selectable = best.take_rows(rows)
    refine_population(scaled.family, scaled.problem, selectable, *FINAL_REFINEMENT)
    best.replace_rows(rows, selectable)


def _run_full_search(scaled: ScaledProblem, history: list[FloatArray] | None) -> Population:
    """Evolve all islands, refine their elites in three rounds, and return the best individual of each curve."""
    family = scaled.family
    gene_count = len(family.genes)
    effort = scaled.settings.effort
    loss = scaled.batch.loss

    def refine_survivors(survivors: Population, precision: type, refinement: RefinementRound, loss: Loss) -> None:
        refine_population(
            family, scaled.problem, survivors, precision, refinement.max_steps, refinement.tolerance, loss
        )
        if history is not None:
            curve_starts = np.flatnonzero(np.diff(survivors.curve, prepend=-1))
            history.append(np.minimum.reduceat(survivors.rss, curve_starts))

    constraint_factor = 2 if scaled.candidate.has_constrained_coefficient else 1
    absolute_margin = np.inf if family.rugged else FIRST_ROUND.absolute_rss_margin * effort * constraint_factor
    criteria = SurvivalCriteria(FIRST_ROUND.relative_rss_margin * effort, absolute_margin)
    population, generation_rss = _evolve_population(scaled, GENERATION_COUNT, criteria)
    if history is not None:
        history.extend(generation_rss)
    if (guesses := family.guesses(scaled.landmarks)) is not None:
        population = _add_guesses(population, np.broadcast_to(guesses, (*guesses.shape[:2], scaled.batch.curve_count)))
    refine_survivors(population, np.float32, FIRST_ROUND, SQUARED_LOSS)

    if loss is SQUARED_LOSS:
        margins = SECOND_ROUND.relative_rss_margin * effort, SECOND_ROUND.absolute_rss_margin * effort
    else:  # the RSS only approximates this loss, so only duplicates are dropped
        margins = 0.0, np.inf
    population = select_survivors(population, gene_count, *margins, DUPLICATE_RADIUS / effort)
    refine_survivors(population, np.float32 if loss is SQUARED_LOSS else np.float64, SECOND_ROUND, loss)

    best = select_survivors(population, gene_count, 0.0, 0.0, np.inf)
    refine_population(family, scaled.problem, best, *FINAL_REFINEMENT, loss)
    return best


def _add_guesses(population: Population, guesses: FloatArray) -> Population:
    """Add the family's `guesses`, of shape (guess, gene, curve), to `population`, which stays sorted by curve."""
    guess_count, gene_count, curve_count = guesses.shape
    values = np.zeros((guess_count * curve_count, population.values.shape[1]))
    values[:, -gene_count:] = guesses.transpose(0, 2, 1).reshape(-1, gene_count)
    curve = np.tile(np.arange(curve_count), guess_count)
    additions = Population(curve, np.zeros_like(curve), values, np.full(len(curve), np.inf))
    combined = Population(*(np.concatenate(pair) for pair in zip(population, additions, strict=True)))
    return combined.take_rows(np.argsort(combined.curve, kind="stable"))


def _evolve_population(
    scaled: ScaledProblem, generation_count: int, criteria: SurvivalCriteria
) -> tuple[Population, FloatArray]:
    """Return the island elites that meet `criteria`, and the minimum RSS of each generation."""
    draws = generate_search_draws(
        scaled.family,
        tuple(branch.direction for branch in scaled.candidate.branches),
        scaled.candidate.has_constrained_coefficient,
        len(scaled.landmarks),
        scaled.settings.effort,
        generation_count,
        scaled.settings.seed,
    )
    problem = scaled.initialisation_problem
    if not scaled.settings.history:  # the history must report the RSS at the original doses
        problem = OptimisationProblem(*coarsen_doses(problem.response, problem.design), *problem[2:])
    return evolve_islands(scaled.family, problem, scaled.landmarks, draws, criteria)


@lru_cache(maxsize=256)
def generate_search_draws(
    family: Family,
    directions: tuple[int, ...],
    is_constrained: bool,
    landmark_count: int,
    effort: int,
    generation_count: int,
    seed: int,
) -> SearchRandomDraws:
    """Draw the initial population, tournaments and mutations from `seed`, for `effort` sets of islands a direction."""
    rng = np.random.default_rng(seed)
    island_branches = []
    islands = []
    for (branch, direction), set_index in itertools.product(enumerate(directions), range(effort)):
        for island in _iter_initial_islands(family, is_constrained, landmark_count):
            if set_index:
                shifts = (island[:, TAIL_THRESHOLD] == 0) * rng.uniform(-0.5, 0.5, len(island))
                island[:, LANDMARK_FRACTION] = np.clip(island[:, LANDMARK_FRACTION] + shifts, 0, landmark_count - 1)
            jitter = EXTRA_ISLAND_JITTER if set_index else INITIAL_JITTER
            positions = island[:, RELATIVE_POSITIONS:]
            positions[:] = np.clip(positions + rng.uniform(-1, 1, positions.shape) * jitter, 0, 1)
            island[:, LOCATION_OFFSET] -= direction * family.estimate_midpoint_offset(positions[:, 1:])
            islands.append(island)
            island_branches.append(branch)
    individuals = np.concatenate(islands)
    landmark_index = individuals[:, LANDMARK_FRACTION].astype(int)
    individuals[:, LANDMARK_FRACTION] -= landmark_index
    island_sizes = np.array([len(island) for island in islands])
    population_sizes = np.where(np.arange(generation_count) == 0, island_sizes[:, None], OFFSPRING_COUNT + 1)
    offspring_shape = (*population_sizes.shape, OFFSPRING_COUNT)
    participants = rng.integers(population_sizes[..., None, None], size=(*offspring_shape, TOURNAMENT_SIZE))
    mutations = rng.normal(0, MUTATION_SD, (*offspring_shape, len(family.genes)))
    island_start = np.r_[0, island_sizes.cumsum()]
    return SearchRandomDraws(
        np.array(island_branches), island_start, landmark_index, individuals, participants, mutations
    )


def _iter_initial_islands(family: Family, is_constrained: bool, landmark_count: int) -> Iterator[FloatArray]:
    """Yield each island's initial individuals, with LANDMARK_FRACTION measured from the first landmark."""
    if len(family.genes) == 1:
        sites = np.linspace(0, landmark_count - 1, min(landmark_count, SINGLE_GENE_MAX_SITES)).round()
        individuals = np.c_[sites, np.zeros((len(sites), RELATIVE_POSITIONS - 1))]
        for island_index in range(min(SINGLE_GENE_ISLAND_COUNT, len(sites))):
            yield individuals[island_index::SINGLE_GENE_ISLAND_COUNT]
        return
    extra_positions = list(itertools.product(*(gene.initial_relative_positions for gene in family.genes[2:])))
    extreme_positions = dict.fromkeys([extra_positions[0], extra_positions[-1]])
    for spec, shapes in _iter_island_shapes(is_constrained or family.rugged, landmark_count):
        if family.rugged or spec.splits_by_extra_genes:
            for extra in extra_positions if family.rugged else extreme_positions:
                yield np.array([(*shape, *extra) for shape in shapes])
        else:
            pairs = zip(itertools.cycle(shapes), itertools.cycle(extra_positions))
            island_size = max(len(shapes), len(extra_positions))
            yield np.array([(*shape, *extra) for shape, extra in itertools.islice(pairs, island_size)])


def _iter_island_shapes(
    is_constrained: bool, landmark_count: int
) -> Iterator[tuple[InteriorIslandSpec | ExteriorIslandSpec, list[tuple[float, ...]]]]:
    """Yield each island's spec, and the fields that set the location and the slope of its initial individuals."""
    for interior in INTERIOR_ISLAND_SPECS:
        sites = np.linspace(0, landmark_count - 1, min(landmark_count, interior.max_site_count))
        midpoints = (sites[1:] + sites[:-1]) / 2 if interior.includes_midpoints else sites[:0]
        for island_index in range(min(interior.island_count, len(sites))):
            members = slice(island_index, None, interior.island_count)
            locations = [
                *itertools.product(sites[members], interior.location_offsets),
                *itertools.product(midpoints[members], [0.0]),
            ]
            yield interior, [(site, offset, 0.0, interior.relative_slope) for site, offset in locations]
    for exterior, (site, sign) in itertools.product(EXTERIOR_ISLAND_SPECS, ((0, -1), (landmark_count - 1, 1))):
        if is_constrained or not exterior.only_if_constrained:
            tails = itertools.product(exterior.tail_offsets, exterior.relative_slopes)
            yield exterior, [(site, sign * offset, sign * threshold, slope) for (offset, threshold), slope in tails]
