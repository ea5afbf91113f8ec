"""The island-model evolutionary search, with one curve per lane.

Each island evaluates its initial population, and then runs generations of tournament selection and mutation with
elitism. The islands' best individuals (elites) are ranked, and those that meet the survival criteria are returned.
Initial individuals are positioned relative to landmarks: values of the first gene near which local optima lie.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from eadrm_dist.core.points import FloatArray, IntArray
from eadrm_dist.kernels import algebra
from eadrm_dist.kernels.objective import (
    LOWER,
    UPPER,
    WEIGHT,
    OptimisationProblem,
    Population,
    compute_survival_threshold,
    get_gene_bounds,
    make_term_evaluator,
    project_response,
    solve_coefficients,
)
from eadrm_dist.models.family import Family, Values
from eadrm_dist.simd.compilation import kernel, kernel_helper
from eadrm_dist.simd.lanewise import allocate_workspace, lanewise, load_lanes, single_lane, store_lanes

RSS, GENES = range(2)  # the fields of an individual
ISLAND = 1  # the field after RSS in a ranking entry

# The fields that specify an initial individual. Its first gene lies at LANDMARK_FRACTION of the distance from its
# landmark to the next, plus LOCATION_OFFSET / slope. The other genes lie at RELATIVE_POSITIONS within their bounds.
# TAIL_THRESHOLD is zero unless the individual lies outside the dose range: see `_adjust_tail_individual`.
LANDMARK_FRACTION, LOCATION_OFFSET, TAIL_THRESHOLD, RELATIVE_POSITIONS = range(4)

MAX_SHARED_TERM_COUNT = 2**21  # limits the memory of a `SharedTermCache`


class SurvivalCriteria(NamedTuple):
    """Which elites the search returns: those whose RSS is within the margins of their curve's minimum."""

    relative_margin: float = 0.0
    absolute_margin: float = np.inf
    max_rank: int = 0  # if positive, at most this many per curve are returned, sorted by RSS


class SearchRandomDraws(NamedTuple):
    """All random draws of a search. Curves share them, so they cost no run time and chunking cannot change results."""

    island_branch: IntArray  # (island,), ascending
    island_start: IntArray  # (island + 1,): the index of each island's first initial individual
    landmark_index: IntArray  # (initial individual,)
    initial_individuals: FloatArray  # (initial individual, field)
    tournament_participants: IntArray  # (island, generation, child, participant): candidates for the child's parent
    mutations: FloatArray  # (island, generation, child, gene)


class SharedTermCache(NamedTuple):
    """The weighted terms of those initial individuals that are identical for all curves, which are computed once."""

    row_index: IntArray  # (initial individual,): its row here and in the workspace; the scratch row if not shared
    terms: Any  # (row, dose, coefficient), without a lane axis so that many rows fit in the CPU cache


class EvolutionWorkspace(NamedTuple):
    """The lanes of the search. The shapes omit the lane axis."""

    response: Any
    design: Any
    lower: Any
    upper: Any
    direction: Any
    landmarks: Any
    total_ss: Any  # the weighted sum of squared responses
    individuals: Any  # (buffer, individual, field); the two buffers alternate as parents and offspring
    initial_genes: Any  # (row, gene); the last row is the scratch row, for an individual that is not shared
    weighted_terms: Any  # (dose, coefficient), of the latest initial individual
    rhs: Any  # (coefficient,): the right-hand side of its normal equations
    normal_matrices: Any  # (row, entry)
    winner: Any  # (field,): the best participant so far in the current tournament
    ranking: Any  # (rank, RSS or ISLAND)
    elites: Any  # (island, field)
    min_rss: Any  # (generation,), over all islands


def evolve_islands(
    family: Family,
    problem: OptimisationProblem,
    landmarks: FloatArray,
    draws: SearchRandomDraws,
    criteria: SurvivalCriteria,
    precision: Any = np.float32,
) -> tuple[Population, FloatArray]:
    """Run the search. Return the elites that meet `criteria`, and the minimum RSS as (generation, curve).

    `landmarks` is (landmark, curve), with one column if all curves share them. The elites' coefficients are zero.
    """
    parameter_count = len(family.parameters)
    coefficient_count = len(family.coefficients)
    field_count = GENES + len(family.genes)
    dose_count = len(problem.design)
    island_count, generation_count, child_count, _ = draws.tournament_participants.shape
    max_island_size = max(np.diff(draws.island_start).max(), child_count + 1)
    cache = _allocate_shared_term_cache(problem, draws, precision)
    row_count = len(cache.terms) + 1
    workspace = allocate_workspace(
        EvolutionWorkspace,
        precision,
        response=(dose_count,),
        design=problem.design.shape[:2],
        lower=(parameter_count,),
        upper=(parameter_count,),
        landmarks=(len(landmarks) + 1,),
        individuals=(2, max_island_size, field_count),
        initial_genes=(row_count, len(family.genes)),
        weighted_terms=(dose_count, coefficient_count),
        rhs=(coefficient_count,),
        normal_matrices=(row_count, algebra.get_packed_system_size(coefficient_count) - coefficient_count),
        winner=(field_count,),
        ranking=(min(max(criteria.max_rank, 1), island_count), 2),
        elites=(island_count, field_count),
        min_rss=(generation_count + 1,),
    )
    capacity = problem.curve_count * (criteria.max_rank or island_count) + 1
    history = np.empty((generation_count + 1, problem.curve_count))
    elites = Population(
        np.empty(capacity, int), np.empty(capacity, int), np.empty((capacity, parameter_count)), np.empty(capacity)
    )
    landmarks = np.array(landmarks, order="C")
    elite_count = _evolve_curves(family, problem, landmarks, draws, cache, criteria, workspace, elites, history)
    return elites.take_rows(slice(elite_count)), history


def _allocate_shared_term_cache(
    problem: OptimisationProblem, draws: SearchRandomDraws, precision: Any
) -> SharedTermCache:
    """Assign a cache row to each initial individual whose terms are identical for all curves.

    That requires a shared design and shared gene bounds, and for a tail individual no level bound far from the data.
    """
    row_shape = len(problem.design), problem.coefficient_bounds.shape[2]
    fits_in_memory = len(draws.initial_individuals) * math.prod(row_shape) <= MAX_SHARED_TERM_COUNT
    can_share = fits_in_memory and problem.design.shape[-1] == problem.gene_bounds.shape[-1] == 1
    bounds = problem.coefficient_bounds
    can_share_tails = can_share and bounds[:, LOWER].max() <= 1 and bounds[:, UPPER].min() >= -1
    is_shared = np.where(draws.initial_individuals[:, TAIL_THRESHOLD] == 0, can_share, can_share_tails)
    shared_count = is_shared.sum()
    row_index = np.where(is_shared, is_shared.cumsum() - 1, shared_count)
    return SharedTermCache(row_index, np.empty((shared_count, *row_shape), precision))


@kernel
def _evolve_curves(
    family: Family,
    problem: OptimisationProblem,
    landmarks: FloatArray,
    draws: SearchRandomDraws,
    cache: SharedTermCache,
    criteria: SurvivalCriteria,
    workspace: EvolutionWorkspace,
    elites: Population,
    history: FloatArray,
) -> int:
    """Fill `elites` and `history`, one vector of curves at a time. Return the number of elites."""
    curve_count = problem.response.shape[1]
    lane_count = len(workspace.total_ss)
    elite_count = 0
    for first_curve in range(0, curve_count, lane_count):
        load_lanes(problem.response, first_curve, workspace.response)
        for dose in range(len(problem.design)):
            load_lanes(problem.design[dose], first_curve, workspace.design[dose])
        load_lanes(landmarks, first_curve, workspace.landmarks)
        _compute_total_ss(workspace)

        for island in range(len(draws.island_branch)):
            if island == 0 or draws.island_branch[island] != draws.island_branch[island - 1]:
                _load_branch_bounds(problem, draws.island_branch[island], first_curve, workspace)
            _initialise_island(family, draws, cache, island, first_curve == 0, workspace)
            _evolve_island(family, draws, island, workspace)
            _rank_elite(family, workspace, island, float(island), island == 0)

        store_lanes(workspace.min_rss, first_curve, history)
        for lane in range(min(lane_count, curve_count - first_curve)):
            curve = first_curve + lane
            elite_count = _append_elites(family, draws, criteria, workspace, lane, curve, elites, elite_count)
    return elite_count


@kernel_helper
def _load_branch_bounds(
    problem: OptimisationProblem, branch: int, first_curve: int, workspace: EvolutionWorkspace
) -> None:
    """Load the bounds of `branch`. Branches overwrite each other's bounds, so even shared ones are reloaded."""
    coefficient_count = problem.coefficient_bounds.shape[2]
    gene_column = first_curve * (problem.gene_bounds.shape[3] > 1)
    for side, target in ((LOWER, workspace.lower), (UPPER, workspace.upper)):
        load_lanes(problem.coefficient_bounds[branch, side], first_curve, target)
        load_lanes(problem.gene_bounds[branch, side], gene_column, target[coefficient_count:])
    workspace.direction[:] = problem.directions[branch]


@lanewise
def _compute_total_ss(workspace: Any) -> None:
    def compute_summands(dose: Any) -> list[Any]:
        return [workspace.design[dose][WEIGHT] * workspace.response[dose] * workspace.response[dose]]

    (workspace.total_ss,) = workspace.design.sum_over(compute_summands)


def _get_fields(family: Family, individual: Any) -> Values:
    return individual[: GENES + len(family.genes)]


def _compute_rss(workspace: Any, explained_ss: Any) -> Any:
    return np.minimum(workspace.total_ss - explained_ss, np.inf)  # maps NaN to infinity


@kernel_helper
def _initialise_island(
    family: Family,
    draws: SearchRandomDraws,
    cache: SharedTermCache,
    island: int,
    is_first_vector: bool,
    workspace: EvolutionWorkspace,
) -> None:
    """Create and evaluate the initial population of `island`. The first vector of curves fills `cache`."""
    scratch_row = len(workspace.initial_genes) - 1
    start = draws.island_start[island]
    for individual in range(start, draws.island_start[island + 1]):
        row = cache.row_index[individual]
        if row == scratch_row or is_first_vector:
            landmark = draws.landmark_index[individual]
            spec = draws.initial_individuals[individual]
            _set_initial_genes(family, workspace, row, landmark, landmark + 1, spec)
            if spec[TAIL_THRESHOLD]:
                _adjust_tail_individual(family, workspace, row, landmark, spec)
            _compute_initial_terms(family, workspace, row)
            if row != scratch_row:
                _cache_terms(family, workspace, cache.terms, row, 0)
        if row == scratch_row:
            _compute_rhs_from_workspace(family, workspace)
        else:
            _compute_rhs_from_cache(family, workspace, cache.terms, row)
        _evaluate_initial_individual(family, workspace, row, individual - start)


@lanewise
def _set_initial_genes(family: Family, workspace: Any, row: Any, landmark: Any, next_landmark: Any, spec: Any) -> None:
    lower, upper = get_gene_bounds(family, workspace)
    starts = [workspace.landmarks[landmark], *lower[1:]]
    stops = [workspace.landmarks[next_landmark], *upper[1:]]
    fractions = [spec[LANDMARK_FRACTION], *spec[RELATIVE_POSITIONS : RELATIVE_POSITIONS + len(lower) - 1]]
    genes = [start + fraction * (stop - start) for start, stop, fraction in zip(starts, stops, fractions, strict=True)]
    if len(genes) > 1:
        genes[0] = genes[0] + spec[LOCATION_OFFSET] * np.exp(-genes[1])
    workspace.initial_genes[row] = genes


@lanewise
def _adjust_tail_individual(family: Family, workspace: Any, row: Any, landmark: Any, spec: Any) -> None:
    """Adjust an initial individual that lies outside the dose range, on the side of the sign of TAIL_THRESHOLD.

    A level that is constrained to lie over exp(|TAIL_THRESHOLD|) from the data fits only through a thinner tail, so
    the location moves outward. Where its bound prevents that, the slope increases instead.
    """
    if len(family.genes) < 2:
        return
    lower, upper = get_gene_bounds(family, workspace)
    edge = workspace.landmarks[landmark]
    log_location, log_slope = workspace.initial_genes[row][:2]
    side = spec[TAIL_THRESHOLD] / np.abs(spec[TAIL_THRESHOLD])
    level_distance = 1.0
    for level in range(len(family.coefficients)):
        level_distance = np.maximum(level_distance, np.maximum(workspace.lower[level], -workspace.upper[level]))
    tail_depth = side * (log_location - edge) * np.exp(log_slope)
    tail_depth = tail_depth + np.maximum(np.log(level_distance) - np.abs(spec[TAIL_THRESHOLD]), 0.0)
    distance_to_bound = np.where(side > 0, upper[0] - edge, edge - lower[0])
    required_slope = np.maximum(tail_depth, 1e-6) / np.maximum(distance_to_bound, 1e-3)  # floored for the logarithm
    log_slope = np.clip(np.log(required_slope), log_slope, upper[1])
    workspace.initial_genes[row] = [edge + side * tail_depth * np.exp(-log_slope), log_slope]


@lanewise
def _compute_initial_terms(family: Family, workspace: Any, row: Any) -> None:
    """Clip the genes in `row` to their bounds, and compute their weighted terms and their normal matrix."""
    coefficient_count = len(family.coefficients)
    genes = algebra.clip_vector(workspace.initial_genes[row][: len(family.genes)], *get_gene_bounds(family, workspace))
    workspace.initial_genes[row] = genes
    evaluate_terms = make_term_evaluator(family, workspace, family.compute_shape(genes, workspace.direction))

    def compute_summands(dose: Any) -> list[Any]:
        regressors = evaluate_terms(dose)[:coefficient_count]
        system = algebra.compute_normal_equation_terms(regressors, 1.0, workspace.design[dose][WEIGHT])
        workspace.weighted_terms[dose] = system[-coefficient_count:]
        return system[:-coefficient_count]

    workspace.normal_matrices[row] = workspace.design.sum_over(compute_summands)


@single_lane
def _cache_terms(family: Family, workspace: Any, cached_terms: Any, row: Any) -> None:
    cached_terms[row].fill(lambda dose: workspace.weighted_terms[dose][: len(family.coefficients)])


@lanewise
def _compute_rhs_from_workspace(family: Family, workspace: Any) -> None:
    _compute_rhs(family, workspace, workspace.weighted_terms)


@lanewise
def _compute_rhs_from_cache(family: Family, workspace: Any, cached_terms: Any, row: Any) -> None:
    _compute_rhs(family, workspace, cached_terms[row])


def _compute_rhs(family: Family, workspace: Any, weighted_terms: Any) -> None:
    workspace.rhs = weighted_terms.sum_over(
        lambda dose: [term * workspace.response[dose] for term in weighted_terms[dose][: len(family.coefficients)]]
    )


@lanewise
def _evaluate_initial_individual(family: Family, workspace: Any, row: Any, individual: Any) -> None:
    coefficient_count = len(family.coefficients)
    matrix_size = algebra.get_packed_system_size(coefficient_count) - coefficient_count
    system = [*workspace.normal_matrices[row][:matrix_size], *workspace.rhs[:coefficient_count]]
    _, explained_ss = solve_coefficients(family, workspace, *algebra.unpack_system(system, coefficient_count))
    rss = _compute_rss(workspace, explained_ss)
    workspace.individuals[0][individual] = [rss, *workspace.initial_genes[row][: len(family.genes)]]


@kernel_helper
def _evolve_island(family: Family, draws: SearchRandomDraws, island: int, workspace: EvolutionWorkspace) -> None:
    """Run all generations of `island`, and leave its elite in `workspace.winner`."""
    generation_count, child_count, tournament_size = draws.tournament_participants.shape[1:]
    population_size = draws.island_start[island + 1] - draws.island_start[island]
    for generation in range(generation_count + 1):
        parent_buffer = generation % 2
        child_buffer = 1 - generation % 2
        for individual in range(population_size):
            _update_winner(family, workspace, parent_buffer, individual, individual == 0)
        _record_min_rss(workspace, generation, island == 0)
        if generation < generation_count:
            _copy_winner(family, workspace, child_buffer, child_count)
            for child in range(child_count):
                for participant in range(tournament_size):
                    individual = draws.tournament_participants[island, generation, child, participant]
                    _update_winner(family, workspace, parent_buffer, individual, participant == 0)
                _mutate_winner(family, workspace, child_buffer, child, draws.mutations[island, generation, child])
            for child in range(child_count):
                _evaluate_child(family, workspace, child_buffer, child)
            population_size = child_count + 1


@lanewise
def _update_winner(family: Family, workspace: Any, buffer: Any, individual: Any, is_first: Any) -> None:
    """Make `individual` the tournament's winner in the lanes where it has the lower RSS, or in all if `is_first`."""
    candidate = _get_fields(family, workspace.individuals[buffer][individual])
    winner = _get_fields(family, workspace.winner)
    workspace.winner = algebra.select_vector(is_first | (candidate[RSS] < winner[RSS]), candidate, winner)


@lanewise
def _record_min_rss(workspace: Any, generation: Any, is_first_island: Any) -> None:
    rss = workspace.winner[RSS]
    workspace.min_rss[generation] = np.where(is_first_island, rss, np.minimum(rss, workspace.min_rss[generation]))


@lanewise
def _copy_winner(family: Family, workspace: Any, buffer: Any, individual: Any) -> None:
    workspace.individuals[buffer][individual] = _get_fields(family, workspace.winner)


@lanewise
def _mutate_winner(family: Family, workspace: Any, buffer: Any, child: Any, mutation: Any) -> None:
    rss, *genes = _get_fields(family, workspace.winner)
    sensitivities = family.compute_gene_sensitivities(family.compute_shape(genes, workspace.direction))
    mutated_genes = [gene + mutation[index] / sensitivities[index] for index, gene in enumerate(genes)]
    workspace.individuals[buffer][child] = [rss, *mutated_genes]


@lanewise
def _evaluate_child(family: Family, workspace: Any, buffer: Any, child: Any) -> None:
    genes = _get_fields(family, workspace.individuals[buffer][child])[GENES:]
    genes = algebra.clip_vector(genes, *get_gene_bounds(family, workspace))
    evaluate_terms = make_term_evaluator(family, workspace, family.compute_shape(genes, workspace.direction))
    _, explained_ss = project_response(family, workspace, evaluate_terms)
    workspace.individuals[buffer][child] = [_compute_rss(workspace, explained_ss), *genes]


@lanewise
def _rank_elite(family: Family, workspace: Any, island: Any, island_as_float: Any, is_first_island: Any) -> None:
    """Store the winner as the elite of `island`, and add it to the ranking by insertion sort."""
    workspace.elites[island] = _get_fields(family, workspace.winner)
    workspace.winner = [workspace.winner[RSS], island_as_float]

    def compare_and_swap(rank: Any) -> None:
        candidate = workspace.winner[:2]
        entry = algebra.select_vector(is_first_island, [np.inf, island_as_float], workspace.ranking[rank][:2])
        workspace.ranking[rank] = algebra.select_vector(candidate[RSS] < entry[RSS], candidate, entry)
        workspace.winner = algebra.select_vector(candidate[RSS] < entry[RSS], entry, candidate)

    workspace.ranking.for_each_index(compare_and_swap)


@kernel_helper
def _append_elites(
    family: Family,
    draws: SearchRandomDraws,
    criteria: SurvivalCriteria,
    workspace: EvolutionWorkspace,
    lane: int,
    curve: int,
    elites: Population,
    start: int,
) -> int:
    """Write the elites in `lane` that meet `criteria` to `elites`, from row `start`. Return the next free row."""
    stop = start
    min_rss = workspace.ranking[0, RSS, lane]
    threshold = compute_survival_threshold(min_rss, criteria.relative_margin, criteria.absolute_margin)
    # List the surviving islands in `elites.branch` first, without a branch instruction that would be mispredicted.
    for rank in range(len(workspace.ranking) if criteria.max_rank else len(workspace.elites)):
        island = int(workspace.ranking[rank, ISLAND, lane]) if criteria.max_rank else rank
        elites.branch[stop] = island
        stop += not workspace.elites[island, RSS, lane] > threshold
    for row in range(start, stop):
        island = elites.branch[row]
        elites.branch[row] = draws.island_branch[island]
        elites.curve[row] = curve
        _copy_elite(family, workspace, island, elites, row, lane)
    return stop


@single_lane
def _copy_elite(family: Family, workspace: Any, island: Any, elites: Any, row: Any) -> None:
    rss, *genes = _get_fields(family, workspace.elites[island])
    elites.rss[row] = rss
    elites.values[row] = [*[rss.like(0.0)] * len(family.coefficients), *genes]
