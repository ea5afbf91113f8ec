"""The evolutionary algorithm of the paper: one population of mixed models per curve, with one individual per lane.

Each generation applies tournament selection and percentage mutation. The winners' ranks are drawn in advance from the
seed, and located by quickselect without sorting the population. A vector holds offspring of one parent, which share a
model. The loss is the RSS times the model's penalty factor, which ranks individuals as the criterion does.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numba import literal_unroll

from eadrm_dist.core.points import FloatArray, IntArray
from eadrm_dist.kernels import algebra
from eadrm_dist.kernels.objective import LOWER, UPPER, WEIGHT, get_covariates
from eadrm_dist.models.family import Family
from eadrm_dist.simd.compilation import kernel, kernel_helper
from eadrm_dist.simd.lanes import get_lane_count
from eadrm_dist.simd.lanewise import allocate_workspace, lanewise

PURE_ERROR_FIELD, EXACT_FIT_RSS_FIELD, PENALTY_FACTOR_FIELD = range(3)  # the fields of `Lineages.loss_terms`
EVOLUTION_DTYPE = np.float32
MAX_LOSS = 1e38
SENTINEL_KEY = np.iinfo(np.int64).max  # greater than the sort key of any individual
MUTATION_DRAW_COUNT = 1_024  # few enough to stay in the CPU cache
MUTATION_CYCLE_LENGTH = 2**16  # the number of combinations of those draws
# The maximum size of a mutation, as a fraction of the parameter.
INITIAL_MUTATION_SCALE = 1.0
MUTATION_SCALE = 0.1


class PaperWorkspace(NamedTuple):
    """The lanes of the algorithm. The shapes omit the lane axis."""

    lane_index: Any
    draws: Any  # (draw,): uniform from −1 to 1
    members: Any  # (vector, parameter)
    loss: Any  # (vector,)


@lanewise
def generate_offspring(
    family: Family,
    workspace: Any,
    vector: Any,
    parent: Any,
    survivor_count: Any,
    mutation_scale: Any,
    draw_indices: Any,
    bounds: Any,
    direction: Any,
    response: Any,
    design: Any,
    loss_terms: Any,
) -> None:
    """Fill `vector` with mutants of `parent`, and compute their loss. The first `survivor_count` do not mutate."""
    parameter_count = len(family.parameters)
    coefficient_count = len(family.coefficients)
    mutation_scale = np.where(workspace.lane_index < survivor_count, 0.0, mutation_scale)
    mutants = [
        value * (1 + mutation_scale * workspace.draws[draw_index])
        for value, draw_index in zip(parent[:parameter_count], draw_indices[:parameter_count], strict=True)
    ]
    lower, upper = bounds[LOWER][:parameter_count], bounds[UPPER][:parameter_count]
    values = algebra.clip_vector(mutants, lower, upper)
    if family.ordered:
        top, bottom = values[:2]
        values[:2] = algebra.clip_vector([np.maximum(top, bottom), np.minimum(top, bottom)], lower[:2], upper[:2])
    shape = family.compute_shape(
        [gene.warp(value) for gene, value in zip(family.genes, values[coefficient_count:], strict=False)], direction
    )

    def compute_squared_residual(dose: Any) -> list[Any]:
        row = design[dose]
        terms = family.compute_terms(get_covariates(family, row), shape)
        residual = response[dose] - algebra.dot(values[:coefficient_count], terms)
        return [row[WEIGHT] * residual * residual]

    (lack_of_fit_ss,) = design.sum_over(compute_squared_residual)
    rss = np.maximum(loss_terms[EXACT_FIT_RSS_FIELD], lack_of_fit_ss + loss_terms[PURE_ERROR_FIELD])
    workspace.members[vector] = values
    workspace.loss[vector] = np.minimum(rss * loss_terms[PENALTY_FACTOR_FIELD], MAX_LOSS)  # NaN also becomes MAX_LOSS


class PopulationSizes(NamedTuple):
    """The sizes that a preset defines. The field names are those of the settings."""

    first_population: int
    population: int  # the number of children, excluding their surviving parents
    tournament_size: int


class PaperRandomDraws(NamedTuple):
    """All random draws of a run. Curves share them, so they cost no run time and chunking cannot change results."""

    winner_ranks: IntArray  # (generation, tournament): the rank of each tournament's winner, ascending
    mutation_draws: FloatArray  # (draw, lane): uniform from −1 to 1
    mutation_indices: Any  # (cycle position, parameter): the draws that mutate successive vectors


@lru_cache(maxsize=4)
def generate_paper_draws(
    sizes: PopulationSizes, tournament_count: int, generation_count: int, parameter_count: int, seed: int
) -> PaperRandomDraws:
    """Draw the mutations and the tournament winners' ranks of a whole run from `seed`."""
    rng = np.random.default_rng(seed)
    draws = rng.uniform(-1, 1, (MUTATION_DRAW_COUNT, get_lane_count(EVOLUTION_DTYPE)))
    draw_indices = rng.integers(MUTATION_DRAW_COUNT, size=(MUTATION_CYCLE_LENGTH, parameter_count), dtype=np.int16)
    first_quantiles, later_quantiles = np.split(np.sort(rng.random((generation_count, tournament_count))), [1])
    winner_ranks = [
        compute_winner_ranks(first_quantiles, sizes.first_population, sizes.tournament_size),
        compute_winner_ranks(later_quantiles, sizes.population + tournament_count, sizes.tournament_size),
    ]
    return PaperRandomDraws(np.concatenate(winner_ranks), draws, draw_indices)


def compute_winner_ranks(quantiles: FloatArray, population_size: int, tournament_size: int) -> IntArray:
    """Return these `quantiles` of the best rank among `tournament_size` individuals drawn without replacement."""
    rank = np.arange(population_size)
    survival_function = np.cumprod(np.maximum(population_size - tournament_size - rank, 0) / (population_size - rank))
    return np.searchsorted(1 - survival_function, quantiles, side="right")


@kernel_helper
def make_sort_key(loss: Any, index: int) -> int:
    """Return an integer that sorts by `loss` and then by `index`. Non-negative floats sort as their bits do."""
    return np.int64(np.float32(loss).view(np.int32)) << 32 | index  # type: ignore[return-value]


@kernel_helper
def get_key_index(key: int) -> int:
    """Return the index that `make_sort_key` stored in `key`."""
    return key & 0xFFFFFFFF


@kernel_helper
def partition_at_ranks(keys: IntArray, key_count: int, ranks: IntArray) -> None:
    """Quickselect in the first `key_count` `keys`, so that each of the ascending `ranks` holds its sorted value."""
    stop = key_count
    for index in range(len(ranks) - 1, -1, -1):
        rank = ranks[index]
        start = 0
        while start <= rank < stop:
            pivot_index = _partition_keys(keys, start, stop)
            start, stop = (pivot_index + 1, stop) if pivot_index < rank else (start, pivot_index)


@kernel_helper
def _partition_keys(keys: IntArray, start: int, stop: int) -> int:
    """Partition `keys[start:stop]` about its middle key, and return that key's new index.

    The loop is branchless, because comparisons of keys are unpredictable.
    """
    middle = (start + stop) // 2
    last = stop - 1
    pivot = keys[middle]
    keys[middle] = keys[last]
    boundary = np.uint64(start)  # unsigned, which avoids Numba's check for negative indices
    for index in range(boundary, np.uint64(last)):
        key = keys[index]
        keys[index], keys[boundary] = keys[boundary], key
        boundary += np.uint64(key < pivot)
    keys[last], keys[boundary] = keys[boundary], pivot
    return np.int64(boundary)  # type: ignore[return-value]


class Lineages(NamedTuple):
    """The descendants of each starting point. They keep its model and the signs of its parameters."""

    candidate_index: IntArray  # (lineage,)
    family_index: IntArray
    direction: FloatArray
    initial_size: IntArray  # the number of members in the first population
    start_values: Any  # (curve, lineage, parameter)
    bounds: Any  # (curve, lineage, lower or upper, parameter)
    response: Any  # (curve, dose)
    design: Any  # (curve, candidate, dose, field)
    loss_terms: Any  # (curve, candidate, field)


class BestIndividuals(NamedTuple):
    """The best individual so far of each candidate."""

    values: Any  # (curve, candidate, parameter)
    lineage: IntArray  # (curve, candidate)
    loss: Any
    history: Any  # (curve, candidate, generation): the minimum loss so far


class OffspringGroups(NamedTuple):
    """The offspring of each distinct parent of a generation."""

    parent: Any  # (group, parameter)
    lineage: IntArray
    size: IntArray
    survivor_count: IntArray  # copies of the parent, which the size includes


class PopulationIndex(NamedTuple):
    """The lineage and size of each vector of the current population, and the sort keys of its members."""

    lineage: IntArray  # (vector,)
    used_lane_count: IntArray  # (vector,): how many of its lanes belong to the population
    sort_keys: IntArray  # (member,)


def evolve_lineages(
    families: Sequence[Family],
    lineages: Lineages,
    draws: PaperRandomDraws,
    child_count: int,
    patience: int,
    history_length: int,
) -> BestIndividuals:
    """Evolve each curve's population until `patience` generations bring no improvement, or `draws` run out."""
    curve_count, lineage_count, parameter_count = lineages.start_values.shape
    candidate_count = lineages.design.shape[1]
    tournament_count = draws.winner_ranks.shape[1]
    draw_count, lane_count = draws.mutation_draws.shape
    max_groups = max(lineage_count, tournament_count)
    max_vectors = max(lineages.initial_size.sum(), child_count + tournament_count) // lane_count + max_groups
    workspace = allocate_workspace(
        PaperWorkspace,
        EVOLUTION_DTYPE,
        draws=(draw_count,),
        members=(max_vectors, parameter_count),
        loss=(max_vectors,),
    )
    workspace.lane_index[:] = np.arange(lane_count)
    workspace.draws[:] = draws.mutation_draws
    groups = OffspringGroups(np.zeros((max_groups, parameter_count), EVOLUTION_DTYPE), *np.zeros((3, max_groups), int))
    population = PopulationIndex._make(
        np.zeros(size, int) for size in (max_vectors, max_vectors, max_vectors * lane_count)
    )
    best = BestIndividuals(
        np.zeros((curve_count, candidate_count, parameter_count), EVOLUTION_DTYPE),
        np.zeros((curve_count, candidate_count), int),
        np.full((curve_count, candidate_count), np.inf, EVOLUTION_DTYPE),
        np.full((curve_count, candidate_count, history_length), np.inf, EVOLUTION_DTYPE),
    )
    _run_generations(tuple(families), lineages, draws, child_count, patience, workspace, groups, population, best)
    return best._replace(history=np.minimum.accumulate(best.history, axis=2))


@kernel
def _run_generations(
    families: tuple[Family, ...],
    lineages: Lineages,
    draws: PaperRandomDraws,
    child_count: int,
    patience: int,
    workspace: PaperWorkspace,
    groups: OffspringGroups,
    population: PopulationIndex,
    best: BestIndividuals,
) -> None:
    lane_count = len(workspace.lane_index)
    for curve in range(len(lineages.start_values)):
        group_count = _initialise_groups(lineages, curve, groups)
        cycle_position = 0
        min_loss = np.inf
        last_improvement = 0
        for generation in range(len(draws.winner_ranks) + 1):
            mutation_scale = MUTATION_SCALE if generation else INITIAL_MUTATION_SCALE
            vector_count = 0
            for group in range(group_count):
                lineage = groups.lineage[group]
                candidate = lineages.candidate_index[lineage]
                for generated_count in range(0, groups.size[group], lane_count):
                    family_index = 0
                    for family in literal_unroll(families):
                        if family_index == lineages.family_index[lineage]:
                            generate_offspring(
                                family,
                                workspace,
                                vector_count,
                                groups.parent[group],
                                float(groups.survivor_count[group] - generated_count),
                                mutation_scale,
                                draws.mutation_indices[cycle_position],
                                lineages.bounds[curve, lineage],
                                lineages.direction[lineage],
                                lineages.response[curve],
                                lineages.design[curve, candidate],
                                lineages.loss_terms[curve, candidate],
                            )
                        family_index += 1  # noqa: SIM113 (Numba cannot unroll `enumerate`)
                    population.lineage[vector_count] = lineage
                    population.used_lane_count[vector_count] = min(lane_count, groups.size[group] - generated_count)
                    vector_count += 1
                    cycle_position = cycle_position + 1 if cycle_position + 1 < len(draws.mutation_indices) else 0

            member_count = _index_population(lineages, curve, workspace, vector_count, population, best)
            for candidate in range(best.loss.shape[1]):
                loss = best.loss[curve, candidate]
                if loss < min_loss:
                    min_loss = loss
                    last_improvement = generation
                if generation < best.history.shape[2]:
                    best.history[curve, candidate, generation] = loss
            if generation == len(draws.winner_ranks) or generation - last_improvement >= patience:
                break
            partition_at_ranks(population.sort_keys, member_count, draws.winner_ranks[generation])
            group_count = _select_parents(draws.winner_ranks[generation], child_count, workspace, population, groups)


@kernel_helper
def _initialise_groups(lineages: Lineages, curve: int, groups: OffspringGroups) -> int:
    """Make each lineage's starting values the parent of a group, and return the number of groups."""
    for lineage in range(len(lineages.initial_size)):
        groups.lineage[lineage] = lineage
        groups.size[lineage] = lineages.initial_size[lineage]
        groups.survivor_count[lineage] = 0
        for parameter in range(groups.parent.shape[1]):
            groups.parent[lineage, parameter] = lineages.start_values[curve, lineage, parameter]
    return len(lineages.initial_size)


@kernel_helper
def _index_population(
    lineages: Lineages,
    curve: int,
    workspace: PaperWorkspace,
    vector_count: int,
    population: PopulationIndex,
    best: BestIndividuals,
) -> int:
    """Compute each member's sort key, update each candidate's `best` individual, and return the number of members."""
    lane_count = len(workspace.lane_index)
    member_count = 0
    for vector in range(vector_count):
        keys = population.sort_keys[member_count:]
        loss = workspace.loss[vector]
        min_key = SENTINEL_KEY
        for lane in range(population.used_lane_count[vector]):
            keys[lane] = make_sort_key(loss[lane], vector * lane_count + lane)
            min_key = min(min_key, keys[lane])
        member_count += population.used_lane_count[vector]
        best_lane = get_key_index(min_key) - vector * lane_count
        lineage = population.lineage[vector]
        candidate = lineages.candidate_index[lineage]
        if loss[best_lane] < best.loss[curve, candidate]:
            best.loss[curve, candidate] = loss[best_lane]
            best.lineage[curve, candidate] = lineage
            _copy_member(workspace, vector, best_lane, best.values[curve, candidate])
    return member_count


@kernel_helper
def _select_parents(
    winner_ranks: IntArray,
    child_count: int,
    workspace: PaperWorkspace,
    population: PopulationIndex,
    groups: OffspringGroups,
) -> int:
    """Fill `groups` so that each tournament's winner survives and has equally many children. Return the group count."""
    group = -1
    tournament_count = len(winner_ranks)
    for tournament, rank in enumerate(winner_ranks):
        if tournament == 0 or rank != winner_ranks[tournament - 1]:
            group += 1
            vector, lane = divmod(get_key_index(population.sort_keys[rank]), len(workspace.lane_index))
            _copy_member(workspace, vector, lane, groups.parent[group])
            groups.lineage[group] = population.lineage[vector]
            groups.size[group] = 0
            groups.survivor_count[group] = 0
        groups.survivor_count[group] += 1
        groups.size[group] += 1 + child_count // tournament_count + (tournament < child_count % tournament_count)
    return group + 1


@kernel_helper
def _copy_member(workspace: PaperWorkspace, vector: int, lane: int, destination: Any) -> None:
    for parameter in range(len(destination)):
        destination[parameter] = workspace.members[vector, parameter, lane]
