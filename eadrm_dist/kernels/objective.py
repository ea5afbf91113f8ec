"""The least-squares problem that the kernels solve, and the populations of its candidate solutions.

The objective uses variable projection: for given genes (nonlinear parameters), the coefficients (linear parameters)
are solved exactly within their bounds.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from eadrm_dist.core.points import FloatArray, IntArray, collapse_identical_columns
from eadrm_dist.kernels import algebra
from eadrm_dist.models.family import Family, Values
from eadrm_dist.simd.compilation import kernel, kernel_helper
from eadrm_dist.simd.lanewise import single_lane

WEIGHT, COVARIATES = range(2)  # the fields of a design row: the weight, then the family's covariates
LOWER, UPPER = range(2)
EXACT_FIT_RSS_FRACTION = 1e-13  # a fit is exact if its RSS is below this fraction of the total sum of squares
MAX_COARSE_DOSE_COUNT = 512  # enough for a curve's approximate shape; float32 sums lose accuracy over many more


class OptimisationProblem(NamedTuple):
    """Curves with equal dose counts, each scaled so that its weights sum to 1 and its responses have variance 1.

    A branch is one sign of the slope. `design` and `gene_bounds` have one column if all curves share them.
    """

    response: FloatArray  # (dose, curve)
    design: FloatArray  # (dose, field, curve)
    coefficient_bounds: FloatArray  # (branch, LOWER or UPPER, coefficient, curve)
    gene_bounds: FloatArray  # (branch, LOWER or UPPER, gene, curve)
    directions: FloatArray  # (branch,)

    @property
    def curve_count(self) -> int:
        """The number of curves."""
        return self.response.shape[1]

    def expand_shared_columns(self) -> OptimisationProblem:
        """Return the problem with one column of `design` and of `gene_bounds` per curve."""
        design, gene_bounds = (
            array.repeat(self.curve_count // array.shape[-1], axis=-1) for array in (self.design, self.gene_bounds)
        )
        return self._replace(design=design, gene_bounds=gene_bounds)


class Population(NamedTuple):
    """Candidate solutions (individuals) for many curves, one per row, sorted by curve."""

    curve: IntArray
    branch: IntArray
    values: FloatArray  # (individual, parameter)
    rss: FloatArray

    def take_rows(self, rows: Any) -> Population:
        """Return the individuals at the index `rows`."""
        return Population(*(array[rows] for array in self))

    def replace_rows(self, rows: Any, replacements: Population) -> None:
        """Overwrite `rows` with `replacements`, keeping the curve indices."""
        for array, values in zip(self[1:], replacements[1:], strict=True):
            array[rows] = values

    def replace_if_fitter(self, rows: IntArray, candidates: Population) -> None:
        """Overwrite each of `rows` whose RSS is NaN or higher than that of its counterpart in `candidates`."""
        is_fitter = (candidates.rss < self.rss[rows]) | np.isnan(self.rss[rows])
        self.replace_rows(rows[is_fitter], candidates.take_rows(is_fitter))


def build_design(weight: FloatArray, covariates: Values) -> FloatArray:
    """Stack `weight` and `covariates`, which broadcast to (dose, curve), into a (dose, field, curve) design."""
    fields = [weight, *covariates]
    column_count = max(np.shape(field)[-1] for field in fields if np.ndim(field))
    design = np.empty((len(weight), len(fields), column_count))
    for index, field in enumerate(fields):
        design[:, index] = field
    return collapse_identical_columns(design)


def coarsen_doses(response: FloatArray, design: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Pool adjacent doses as replicates, to at most `MAX_COARSE_DOSE_COUNT`. The first may be zero, and stays apart."""
    if len(design) <= MAX_COARSE_DOSE_COUNT:
        return response, design
    bin_starts = np.r_[0, np.linspace(1, len(design), MAX_COARSE_DOSE_COUNT - 1, endpoint=False).astype(int)]
    weight = np.add.reduceat(design[:, WEIGHT], bin_starts)
    pooled_design = np.add.reduceat(design * design[:, [WEIGHT]], bin_starts) / weight[:, None]
    pooled_design[:, WEIGHT] = weight
    return np.add.reduceat(response * design[:, WEIGHT], bin_starts) / weight, np.ascontiguousarray(pooled_design)


@kernel_helper
def load_points(problem: OptimisationProblem, curve: int, workspace: Any, lane: int, is_first_curve: bool) -> None:
    """Copy the responses and design of `curve` to `lane`. A shared design is copied only for the lane's first curve."""
    _load_response(workspace, problem.response, curve, lane)
    if is_first_curve or problem.design.shape[2] > 1:
        for field in range(problem.design.shape[1]):
            _load_design_field(workspace, problem.design, field, min(curve, problem.design.shape[2] - 1), lane)


@single_lane
def _load_response(workspace: Any, response: Any, curve: Any) -> None:
    workspace.response.fill(lambda dose: response[dose][curve])


@single_lane
def _load_design_field(workspace: Any, design: Any, field: Any, column: Any) -> None:
    def load_dose(dose: Any) -> None:
        workspace.design[dose][field] = design[dose][field][column]

    workspace.design.for_each_index(load_dose)


@kernel_helper
def load_bounds(
    family: Family, problem: OptimisationProblem, curve: int, branch: int, workspace: Any, lane: int
) -> None:
    """Copy the direction of `branch`, and the parameter bounds of `curve` on it, to `lane`."""
    _load_lane_bounds(family, workspace, problem, branch, curve, min(curve, problem.gene_bounds.shape[3] - 1), lane)


@single_lane
def _load_lane_bounds(family: Family, workspace: Any, problem: Any, branch: Any, curve: Any, gene_column: Any) -> None:
    workspace.direction = problem.directions[branch]
    for side, target in ((LOWER, workspace.lower), (UPPER, workspace.upper)):
        coefficients = [row[curve] for row in problem.coefficient_bounds[branch][side][: len(family.coefficients)]]
        genes = [row[gene_column] for row in problem.gene_bounds[branch][side][: len(family.genes)]]
        target.write([*coefficients, *genes])


def get_covariates(family: Family, design_row: Any) -> Values:
    """Return the covariates of `family` in one dose's `design_row`."""
    return design_row[COVARIATES : COVARIATES + family.covariate_count]


def get_gene_bounds(family: Family, workspace: Any) -> tuple[Values, Values]:
    """Return the lower and the upper bounds of the genes in `workspace`."""
    gene_slice = slice(len(family.coefficients), len(family.parameters))
    return workspace.lower[gene_slice], workspace.upper[gene_slice]


def make_term_evaluator(family: Family, workspace: Any, shape: Values) -> Callable[[Any], Values]:
    """Return a function from a dose index to the terms of `family` for `shape` at that dose."""
    return lambda dose: family.compute_terms(get_covariates(family, workspace.design[dose]), shape)


def project_response(family: Family, workspace: Any, evaluate_terms: Callable[[Any], Values]) -> tuple[Values, Any]:
    """Regress the response on `evaluate_terms(dose)`. Return the coefficients and the explained sum of squares."""
    coefficient_count = len(family.coefficients)

    def compute_summands(dose: Any) -> list[Any]:
        regressors = evaluate_terms(dose)[:coefficient_count]
        return algebra.compute_normal_equation_terms(
            regressors, workspace.response[dose], workspace.design[dose][WEIGHT]
        )

    system = workspace.design.sum_over(compute_summands)
    return solve_coefficients(family, workspace, *algebra.unpack_system(system, coefficient_count))


def solve_coefficients(family: Family, workspace: Any, matrix: algebra.Matrix, rhs: Values) -> tuple[Values, Any]:
    """Solve the normal equations within the bounds. Return the coefficients and the explained sum of squares."""
    # A term that is zero at every dose must not make the matrix singular.
    matrix = [[*row[:-1], np.maximum(row[-1], float(np.finfo(row[-1].dtype).tiny) ** 0.5)] for row in matrix]
    lower = workspace.lower[: len(rhs)]
    upper = workspace.upper[: len(rhs)]
    coefficients = algebra.solve_bounded_system(matrix, rhs, lower, upper)
    if family.ordered:
        flat_level = np.clip(0.0, np.maximum(lower[0], lower[1]), np.minimum(upper[0], upper[1]))
        is_inverted = coefficients[0] < coefficients[1]
        coefficients[:2] = algebra.select_vector(is_inverted, [flat_level, flat_level], coefficients[:2])
    return coefficients, algebra.compute_rss_reduction(matrix, rhs, coefficients)


def select_survivors(
    population: Population, gene_count: int, relative_margin: float, absolute_margin: float, duplicate_radius: float
) -> Population:
    """Keep the individuals whose RSS is within the margins of their curve's minimum, without duplicates.

    Two individuals of one branch are duplicates if their genes are within `duplicate_radius` in L1 distance, and the
    fitter one is kept. The survivors are moved in place to the front of the arrays of `population`.
    """
    survivor_count = _compact_survivors(population, gene_count, relative_margin, absolute_margin, duplicate_radius)
    return population.take_rows(slice(survivor_count))


@kernel_helper
def compute_survival_threshold(min_rss: float, relative_margin: float, absolute_margin: float) -> float:
    """Compute the highest RSS that refinement might still reduce below `min_rss`."""
    return min_rss + abs(min_rss) * relative_margin + absolute_margin


@kernel
def _compact_survivors(
    population: Population, gene_count: int, relative_margin: float, absolute_margin: float, duplicate_radius: float
) -> int:
    curve, branch, values, rss = population
    start = survivor_count = 0
    while start < len(rss):
        stop = start
        min_rss = rss[start]
        while stop < len(rss) and curve[stop] == curve[start]:
            min_rss = min(min_rss, rss[stop])
            stop += 1
        threshold = compute_survival_threshold(min_rss, relative_margin, absolute_margin)
        first_survivor = survivor_count
        for individual in range(start, stop):
            if rss[individual] > threshold:
                continue
            target = survivor_count
            for survivor in range(first_survivor, survivor_count):
                distance = _compute_gene_distance(population, individual, survivor, gene_count)
                target = survivor if distance <= duplicate_radius else target
            if target == survivor_count or rss[individual] < rss[target]:
                curve[target] = curve[individual]
                branch[target] = branch[individual]
                rss[target] = rss[individual]
                for parameter in range(values.shape[1]):
                    values[target, parameter] = values[individual, parameter]
            survivor_count += target == survivor_count
        start = stop
    return survivor_count


@kernel_helper
def _compute_gene_distance(population: Population, first: int, second: int, gene_count: int) -> float:
    """Compute the L1 distance between two individuals' genes, which is infinite across branches."""
    distance = 0.0 if population.branch[first] == population.branch[second] else np.inf
    for gene in range(population.values.shape[1] - gene_count, population.values.shape[1]):
        distance += abs(population.values[first, gene] - population.values[second, gene])
    return distance
