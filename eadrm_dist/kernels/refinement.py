"""Local refinement by damped Gauss-Newton (Levenberg-Marquardt) steps, within the bounds of every parameter."""

from typing import Any, NamedTuple

import numpy as np

from eadrm_dist.core.points import BoolArray, IntArray
from eadrm_dist.kernels import algebra
from eadrm_dist.kernels.losses import SQUARED_LOSS, Loss
from eadrm_dist.kernels.objective import OptimisationProblem, Population, load_bounds, load_points
from eadrm_dist.models.family import Family, Values
from eadrm_dist.simd.compilation import kernel
from eadrm_dist.simd.lanewise import allocate_workspace, lanewise, single_lane

# Damping is relative to the RSS, which limits the length of a step to 1 / (2 √damping).
INITIAL_DAMPING = 0.02
MIN_DAMPING = 1e-8
MIN_DAMPING_AFTER_POOR_STEP = 0.01
DAMPING_FACTOR = 5
# The gain ratio is the actual reduction in RSS divided by the predicted one.
GOOD_GAIN_RATIO = 0.6
POOR_GAIN_RATIO = 0.25

RIDGE_EPSILONS = 8  # the relative ridge on the normal matrix, in machine epsilons
RESIDUAL_ROUNDING_EPSILONS = 16  # the rounding error of a residual, in machine epsilons
MIN_RELATIVE_IMPROVEMENT = 1e-3  # as a fraction of the RSS
RSS_ROUNDING_TOLERANCE = 1e-7  # as a fraction of the total sum of squares

# The rows of the lane table: each lane's individual, the output row of its group, and a list of the free lanes.
CURRENT_INDIVIDUAL, OUTPUT_INDEX, FREE_LANES = range(3)
IDLE = -1


class StoppingCriteria(NamedTuple):
    """When to stop refining an individual. The incumbent is the best individual already refined for the same curve."""

    max_steps: int
    tolerance: float  # stop if the predicted reduction is below this fraction of the RSS
    rss_gap_tolerance: float = 0.0  # or below this fraction of the gap to the incumbent's RSS
    duplicate_radius: float = 0.0  # or if the genes are within this L1 distance of a fitter incumbent's


class RefinementWorkspace(NamedTuple):
    """The lanes of refinement. Each lane holds one individual."""

    response: Any
    design: Any
    terms: Any
    lower: Any
    upper: Any
    direction: Any
    trial: Any  # the parameters to evaluate next
    best: Any  # the individual's best parameters so far
    rss: Any  # at `best`
    system: Any  # the packed normal equations at `best`
    damping: Any
    predicted_reduction: Any  # in RSS, from `best` to `trial`
    remaining_steps: Any
    incumbent: Any  # its RSS, its direction and its genes


def refine_population(
    family: Family,
    problem: OptimisationProblem,
    population: Population,
    precision: Any,
    max_steps: int,
    tolerance: float,
    loss: Loss = SQUARED_LOSS,
) -> None:
    """Refine each individual in place, until the predicted reduction is below `tolerance` times its RSS."""
    criteria = StoppingCriteria(max_steps, tolerance)
    _run_refinement(family, loss, problem, population, population, np.empty(0, bool), precision, criteria)


def refine_and_select_best(
    family: Family, problem: OptimisationProblem, candidates: Population, criteria: StoppingCriteria
) -> tuple[Population, BoolArray]:
    """Refine each curve's `candidates` in order, in float32.

    Return the best individual of each curve, and whether its last candidate was clearly better than all earlier ones.
    """
    curve_count = problem.curve_count
    is_last_best = np.empty(curve_count, bool)
    values = np.empty((curve_count, len(family.parameters)))
    best = Population(np.arange(curve_count), np.empty(curve_count, int), values, np.empty(curve_count))
    _run_refinement(family, SQUARED_LOSS, problem, candidates, best, is_last_best, np.float32, criteria)
    return best, is_last_best


def _run_refinement(
    family: Family,
    loss: Loss,
    problem: OptimisationProblem,
    candidates: Population,
    output: Population,
    is_last_best: BoolArray,
    precision: Any,
    criteria: StoppingCriteria,
) -> None:
    parameter_count = len(family.parameters)
    dose_count = len(problem.design)
    workspace = allocate_workspace(
        RefinementWorkspace,
        precision,
        response=(dose_count,),
        design=problem.design.shape[:2],
        terms=(dose_count, family.term_count),
        system=(algebra.get_packed_system_size(parameter_count),),
        incumbent=(2 + len(family.genes),),
        **dict.fromkeys(("lower", "upper", "trial", "best"), (parameter_count,)),
    )
    lane_table = np.full((FREE_LANES + 1, len(workspace.rss)), IDLE)
    _refine_groups(family, loss, problem, candidates, output, is_last_best, workspace, lane_table, criteria)


@kernel
def _refine_groups(
    family: Family,
    loss: Loss,
    problem: OptimisationProblem,
    candidates: Population,
    output: Population,
    is_last_best: BoolArray,
    workspace: RefinementWorkspace,
    lane_table: IntArray,
    criteria: StoppingCriteria,
) -> None:
    """Refine each group of `candidates` in one lane, and write the group's best to `output`.

    A group is a curve's candidates, or a single candidate if `is_last_best` is empty. A lane starts the next group as
    soon as it is free, so a slow group delays no other.
    """
    groups_by_curve = len(is_last_best) > 0
    candidate_count = len(candidates.rss)
    free_lanes = lane_table[FREE_LANES]
    next_candidate = started_group_count = busy_lane_count = 0
    while True:
        free_lane_count = 0
        for lane in range(len(free_lanes)):  # listed first, without a branch instruction that would be mispredicted
            free_lanes[free_lane_count] = lane
            free_lane_count += not workspace.remaining_steps[lane] > 0
        for lane in free_lanes[:free_lane_count]:
            current = lane_table[CURRENT_INDIVIDUAL, lane]
            group = lane_table[OUTPUT_INDEX, lane]
            if current != IDLE:
                rss = workspace.rss[lane]
                incumbent_rss = workspace.incumbent[0, lane]
                if rss < incumbent_rss or incumbent_rss == np.inf:
                    output.branch[group] = candidates.branch[current]
                    _replace_incumbent(family, workspace, output, group, lane)
                if groups_by_curve and current + 1 < candidate_count and candidates.curve[current + 1] == group:
                    lane_table[CURRENT_INDIVIDUAL, lane] = current + 1
                    if candidates.branch[current + 1] != candidates.branch[current]:
                        load_bounds(family, problem, group, candidates.branch[current + 1], workspace, lane)
                    _load_individual(family, workspace, candidates.values, current + 1, float(criteria.max_steps), lane)
                    continue
                if groups_by_curve:
                    is_last_best[group] = (incumbent_rss < np.inf) & (
                        rss * (1 + MIN_RELATIVE_IMPROVEMENT) + RSS_ROUNDING_TOLERANCE < incumbent_rss
                    )
                lane_table[CURRENT_INDIVIDUAL, lane] = IDLE
                busy_lane_count -= 1
            if next_candidate < candidate_count:
                curve = candidates.curve[next_candidate]
                load_points(problem, curve, workspace, lane, current == IDLE)
                load_bounds(family, problem, curve, candidates.branch[next_candidate], workspace, lane)
                _load_individual(family, workspace, candidates.values, next_candidate, float(criteria.max_steps), lane)
                lane_table[CURRENT_INDIVIDUAL, lane] = next_candidate
                lane_table[OUTPUT_INDEX, lane] = started_group_count
                workspace.incumbent[0, lane] = np.inf
                next_candidate += 1
                started_group_count += 1
                busy_lane_count += 1
                while (
                    groups_by_curve and next_candidate < candidate_count and candidates.curve[next_candidate] == curve
                ):
                    next_candidate += 1
        if busy_lane_count == 0:
            return
        _run_iteration(
            family, loss, workspace, criteria.tolerance, criteria.rss_gap_tolerance, criteria.duplicate_radius
        )


@single_lane
def _load_individual(family: Family, workspace: Any, values: Any, individual: Any, max_steps: Any) -> None:
    workspace.trial = workspace.best = values[individual][: len(family.parameters)]
    workspace.rss = max_steps.like(np.inf)
    workspace.damping = max_steps.like(INITIAL_DAMPING)
    workspace.remaining_steps = max_steps + 1


@single_lane
def _replace_incumbent(family: Family, workspace: Any, output: Any, group: Any) -> None:
    rss = workspace.rss
    values = workspace.best[: len(family.parameters)]
    output.rss[group] = rss
    output.values[group] = values
    workspace.incumbent = [rss, workspace.direction, *values[len(family.coefficients) :]]


@lanewise
def _run_iteration(
    family: Family, loss: Loss, workspace: Any, tolerance: Any, rss_gap_tolerance: Any, duplicate_radius: Any
) -> None:
    """Evaluate the trial, accept it where it is better, propose the next one, and apply the stopping criteria."""
    trial = loss.evaluate_trial(family, workspace)
    parameter_count = len(trial.values)
    rss, *system = trial.sums
    workspace.damping = _adapt_damping(workspace.damping, workspace.rss, trial.rss, workspace.predicted_reduction)
    workspace.best = algebra.select_vector(trial.is_improved, trial.values, workspace.best[:parameter_count])
    workspace.system = algebra.select_vector(trial.is_improved, system, workspace.system[: len(system)])
    workspace.rss = np.where(trial.is_improved, rss, workspace.rss)
    _propose_trial(family, loss, workspace, trial.shape)

    rss_change = np.abs(workspace.predicted_reduction) + trial.reweighting_rss_change
    rounding_error = (RESIDUAL_ROUNDING_EPSILONS * float(np.finfo(rss.dtype).eps)) ** 2
    incumbent_rss, *incumbent_position = workspace.incumbent[: 2 + len(family.genes)]
    position = [workspace.direction, *workspace.best[len(family.coefficients) : parameter_count]]
    rss_gap = workspace.rss - incumbent_rss
    distance = algebra.sum_terms(np.abs(a - b) for a, b in zip(position, incumbent_position, strict=True))
    is_duplicate = (distance < duplicate_radius) & (rss_gap > 0)
    min_change = np.maximum(rss_gap_tolerance * rss_gap, tolerance * workspace.rss + rounding_error)
    workspace.remaining_steps = np.where((rss_change > min_change) & ~is_duplicate, workspace.remaining_steps - 1, 0.0)


def _propose_trial(family: Family, loss: Loss, workspace: Any, shape: Values) -> None:
    """Set `workspace.trial` and `workspace.predicted_reduction` from the damped normal equations."""
    coefficient_count = len(family.coefficients)
    parameter_count = len(family.parameters)
    best = workspace.best[:parameter_count]
    lower = workspace.lower[:parameter_count]
    upper = workspace.upper[:parameter_count]
    system = workspace.system[: algebra.get_packed_system_size(parameter_count)]
    matrix, rhs = algebra.unpack_system(system, parameter_count)
    damping_terms = [
        *(0.0 if loss.solves_coefficients else workspace.damping * row[-1] for row in matrix[:coefficient_count]),
        *(workspace.damping * workspace.rss * scale * scale for scale in family.compute_gene_sensitivities(shape)),
    ]
    ridge = 1 + RIDGE_EPSILONS * float(np.finfo(workspace.rss.dtype).eps)
    damped_matrix = [[*row[:-1], row[-1] * ridge + term] for row, term in zip(matrix, damping_terms, strict=True)]
    min_step, max_step = ([bound - value for bound, value in zip(side, best, strict=True)] for side in (lower, upper))
    step = algebra.compute_bounded_step(damped_matrix, rhs, min_step, max_step)
    workspace.predicted_reduction = algebra.compute_rss_reduction(matrix, rhs, step)
    proposal = [
        *map(np.add, best[:coefficient_count], step[:coefficient_count], strict=True),
        *family.apply_step(best[coefficient_count:], step[coefficient_count:]),
    ]
    for index in range(coefficient_count if loss.solves_coefficients else 0, parameter_count):
        # A step to a bound must end exactly on it, despite rounding and the curvature of `apply_step`.
        value = np.where(step[index] <= min_step[index], lower[index], proposal[index])
        workspace.trial[index] = np.where(step[index] >= max_step[index], upper[index], value)


def _adapt_damping(damping: Any, old_rss: Any, new_rss: Any, predicted_reduction: Any) -> Any:
    """Decrease `damping` after a step with a good gain ratio, and increase it after one with a poor gain ratio."""
    gain_ratio = (old_rss - new_rss) / np.abs(predicted_reduction)
    decreased = damping * (1 / DAMPING_FACTOR)
    increased = np.maximum(damping * DAMPING_FACTOR, MIN_DAMPING_AFTER_POOR_STEP)
    adapted = np.where(
        gain_ratio > GOOD_GAIN_RATIO, decreased, np.where(gain_ratio > POOR_GAIN_RATIO, damping, increased)
    )
    return np.where(old_rss < np.inf, np.maximum(adapted, MIN_DAMPING), damping)
