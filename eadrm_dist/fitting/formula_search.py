"""The memetic search for a custom formula, which uses more islands and generations since its optima are unknown."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from eadrm_dist.core.points import FloatArray
from eadrm_dist.fitting.scaling import ScaledProblem
from eadrm_dist.kernels.evolution import (
    LANDMARK_FRACTION,
    RELATIVE_POSITIONS,
    SearchRandomDraws,
    SurvivalCriteria,
    evolve_islands,
)
from eadrm_dist.kernels.losses import SQUARED_LOSS
from eadrm_dist.kernels.objective import Population, select_survivors
from eadrm_dist.kernels.refinement import refine_population


class FormulaSearchSize(NamedTuple):
    """The number of islands, of initial individuals per island, and of generations."""

    island_count: int
    initial_island_size: int
    generation_count: int


# Keyed by the number of genes. Parameters in which the formula is linear are solved for, and need no search.
SEARCH_SIZES = frozendict(
    {
        1: FormulaSearchSize(4, 8, 2),
        2: FormulaSearchSize(9, 8, 4),
        3: FormulaSearchSize(27, 12, 8),
        4: FormulaSearchSize(64, 16, 12),
    }
)
MAX_SEARCH_SIZE = FormulaSearchSize(128, 32, 20)
OFFSPRING_COUNT = 3
TOURNAMENT_SIZE = 3
# As fractions of an island's width.
INITIAL_MUTATION_SD = 0.5
FINAL_MUTATION_SD = 0.05
# (precision, maximum steps, tolerance). A formula may need the range and the precision of float64.
FIRST_REFINEMENT = (np.float64, 4, 1e-4)
SECOND_REFINEMENT = (np.float64, 60, 1e-6)
FINAL_REFINEMENT = (np.float64, 1000, 1e-12)
# The arguments of `select_survivors` that choose the elites for the second refinement.
RELATIVE_RSS_MARGIN = 0.5
ABSOLUTE_RSS_MARGIN = 0.02
DUPLICATE_RADIUS = 0.02

# With one or two genes, a search of two islands suffices for a curve on which both converge to the same close fit.
FAST_SEARCH_SIZES = frozendict({1: FormulaSearchSize(2, 6, 1), 2: FormulaSearchSize(2, 10, 1)})
FAST_REFINEMENT = (np.float64, 20, 1e-4)  # enough to compare the two; only the better one is refined further
FAST_MAX_RSS_FRACTION = 0.05  # of the total sum of squares
FAST_RSS_TOLERANCE = 1e-3  # relative


def search_formula(scaled: ScaledProblem, history: list[FloatArray] | None) -> Population:
    """Return the best individual of each curve, and append each generation's minimum RSS to `history`."""
    size = FAST_SEARCH_SIZES.get(len(scaled.family.genes))
    if size is None or scaled.settings.effort > 1 or scaled.batch.loss is not SQUARED_LOSS:
        return _run_full_search(scaled, history)
    elites = _evolve_population(scaled, size, history)
    refine_population(scaled.family, scaled.problem, elites, *FAST_REFINEMENT)
    first_rss, second_rss = elites.rss.reshape(-1, 2).T
    best = elites.take_rows(2 * np.arange(len(first_rss)) + (second_rss < first_rss))
    islands_agree = np.abs(first_rss - second_rss) <= FAST_RSS_TOLERANCE * best.rss
    is_converged = (best.rss < FAST_MAX_RSS_FRACTION) & islands_agree
    refine_population(scaled.family, scaled.problem, best, *FINAL_REFINEMENT)
    if len(rows := np.flatnonzero(~is_converged)):
        best.replace_if_fitter(rows, _run_full_search(scaled.take(rows), None))
    return best


def _run_full_search(scaled: ScaledProblem, history: list[FloatArray] | None) -> Population:
    """Evolve all islands, refine their elites in three rounds, and return the best individual of each curve."""
    family = scaled.family
    gene_count = len(family.genes)
    effort = scaled.settings.effort
    size = SEARCH_SIZES.get(gene_count, MAX_SEARCH_SIZE)
    population = _evolve_population(scaled, size._replace(island_count=size.island_count * effort), history)
    refine_population(family, scaled.problem, population, *FIRST_REFINEMENT)
    population = select_survivors(
        population, gene_count, RELATIVE_RSS_MARGIN * effort, ABSOLUTE_RSS_MARGIN * effort, DUPLICATE_RADIUS
    )
    refine_population(family, scaled.problem, population, *SECOND_REFINEMENT, scaled.batch.loss)
    best = select_survivors(population, gene_count, 0.0, 0.0, np.inf)
    refine_population(family, scaled.problem, best, *FINAL_REFINEMENT, scaled.batch.loss)
    return best


def _evolve_population(scaled: ScaledProblem, size: FormulaSearchSize, history: list[FloatArray] | None) -> Population:
    """Run the evolutionary search, and return the elite of every island."""
    problem = scaled.initialisation_problem
    lower, upper = problem.gene_bounds[0]  # identical for all curves
    draws = _generate_draws(tuple(upper[:, 0] - lower[:, 0]), size, scaled.settings.seed)
    landmarks = np.stack([lower[0], upper[0]])
    elites, generation_rss = evolve_islands(scaled.family, problem, landmarks, draws, SurvivalCriteria(), np.float64)
    if history is not None:
        history.extend(generation_rss)
    return elites


@lru_cache(maxsize=64)
def _generate_draws(gene_widths: tuple[float, ...], size: FormulaSearchSize, seed: int) -> SearchRandomDraws:
    """Bisect the gene bounds into one cell per island, and draw a Latin hypercube of initial individuals in each."""
    rng = np.random.default_rng(seed)
    gene_count = len(gene_widths)
    island_count, island_size, generation_count = size
    cells = [(np.zeros(gene_count), np.ones(gene_count))]
    while len(cells) < island_count:
        corner, extent = cells.pop(0)
        offset = extent * (np.arange(gene_count) == np.argmax(extent * np.sqrt(gene_widths))) / 2
        cells += [(corner, extent - offset), (corner + offset, extent - offset)]
    corners, extents = np.array(cells).transpose(1, 0, 2)[:, :, None]
    shape = (island_count, island_size, gene_count)
    strata = rng.random(shape).argsort(axis=1) + rng.random(shape)
    positions = (corners + extents * strata / island_size).reshape(-1, gene_count)
    individuals = np.zeros((len(positions), RELATIVE_POSITIONS + gene_count - 1))
    individuals[:, LANDMARK_FRACTION] = positions[:, 0]
    individuals[:, RELATIVE_POSITIONS:] = positions[:, 1:]

    offspring_shape = (island_count, generation_count, OFFSPRING_COUNT)
    population_sizes = np.where(np.arange(generation_count) == 0, island_size, OFFSPRING_COUNT + 1)
    participants = rng.integers(population_sizes[:, None, None], size=(*offspring_shape, TOURNAMENT_SIZE))
    relative_sds = np.geomspace(INITIAL_MUTATION_SD, FINAL_MUTATION_SD, generation_count)
    mutation_sds = relative_sds[:, None, None] * (extents * gene_widths)[:, None]
    return SearchRandomDraws(
        island_branch=np.zeros(island_count, int),
        island_start=np.arange(island_count + 1) * island_size,
        landmark_index=np.zeros(len(positions), int),
        initial_individuals=individuals,
        tournament_participants=participants,
        mutations=rng.normal(0, mutation_sds, (*offspring_shape, gene_count)),
    )
