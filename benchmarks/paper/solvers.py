"""The methods that the paper compares itself with. Each returns a solution for each curve, or NaN if it fails."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import linalg, optimize

from benchmarks.peers.problem import CurveSample, evaluate_ll4, evaluate_ll5
from eadrm_dist.core.points import FloatArray

FREE_COLUMNS = {3: [0, 2, 3], 4: [0, 1, 2, 3], 5: [0, 1, 2, 3, 4]}  # the columns of a solution that each model has
FIXED_VALUES = np.array([np.nan, 0.0, np.nan, np.nan, 1.0])
MAX_GAUSS_NEWTON_STEPS = 50
MAX_STEP_HALVINGS = 10
STEP_RELATIVE_TOLERANCE = 1e-6

type ResidualFunction = Callable[[FloatArray], FloatArray]


def _expand_to_solution(values: Any) -> list[Any]:
    """Complete the free parameter `values` of ll3, ll4 or ll5 with the fixed ones."""
    free = dict(zip(FREE_COLUMNS[len(values)], values, strict=True))
    return [free.get(column, fixed_value) for column, fixed_value in enumerate(FIXED_VALUES)]


def fit_differential_evolution(sample: CurveSample, parameter_count: int) -> FloatArray:
    """Fit by the paper's scheme, a + (b − c) / 2, with DEoptim's default sizes, in the default domain."""

    def compute_rss(values: FloatArray, log_dose: FloatArray, response: FloatArray) -> FloatArray:
        return ((evaluate_ll5(log_dose[:, None], *_expand_to_solution(values)) - response[:, None]) ** 2).sum(axis=0)

    lower, upper = sample.compute_bounds()
    if parameter_count != 4:  # ll4 reverses its direction by swapping top and bottom
        lower[:, 3] = -upper[:, 3]
    options = {"strategy": "rand1bin", "mutation": 0.5, "recombination": 0.5, "popsize": 10, "maxiter": 200, "tol": 0}
    options |= {"polish": False, "vectorized": True, "updating": "deferred", "rng": np.random.default_rng(0)}
    curve_bounds = np.stack([lower, upper], axis=2)[:, FREE_COLUMNS[parameter_count]]
    results = (
        optimize.differential_evolution(compute_rss, bounds, curve, **options)
        for bounds, curve in zip(curve_bounds, sample.iter_curves(), strict=True)
    )
    return np.array([_expand_to_solution(result.x) for result in results])


@np.errstate(all="ignore")
def fit_least_squares(sample: CurveSample, parameter_count: int) -> FloatArray:
    """Fit by Levenberg-Marquardt without bounds, from starting values that are derived from the data."""

    def compute_residuals(values: FloatArray, log_dose: FloatArray, response: FloatArray) -> FloatArray:
        return evaluate_ll5(log_dose, *_expand_to_solution(values)) - response

    starts = np.column_stack([sample.compute_initial_guesses(), np.ones(sample.curve_count)])[
        :, FREE_COLUMNS[parameter_count]
    ]
    results = (
        optimize.least_squares(compute_residuals, start, args=curve, method="lm")
        for start, curve in zip(starts, sample.iter_curves(), strict=True)
    )
    return np.array([_expand_to_solution(result.x) for result in results])


def fit_uniform_search(sample: CurveSample, evaluation_count: int) -> FloatArray:
    """Return the best of `evaluation_count` ll5 solutions drawn uniformly from the default domain."""
    lower, upper = sample.compute_bounds()
    relative_positions = np.random.default_rng(0).random((evaluation_count, lower.shape[1]))
    solutions = []
    for (log_dose, response), low, high in zip(sample.iter_curves(), lower, upper, strict=True):
        doses, dose_index, counts = np.unique(log_dose, return_inverse=True, return_counts=True)
        candidates = low + relative_positions * (high - low)
        means = np.bincount(dose_index, response) / counts
        solutions.append(
            candidates[(counts @ (evaluate_ll5(doses[:, None], *candidates.T) - means[:, None]) ** 2).argmin()]
        )
    return np.array(solutions)


def fit_from_start(
    solver: Callable[[ResidualFunction, FloatArray], FloatArray], sample: CurveSample, ec50: float
) -> FloatArray:
    """Fit ll4 to one curve with `solver`, in the paper's parameters and from its starting values with this `ec50`."""
    ((log_dose, response),) = sample.iter_curves()
    with np.errstate(all="ignore"):
        top, bottom, location, slope = solver(
            lambda p: evaluate_ll4(log_dose, p[0], p[1], np.log(p[2]), p[3]) - response,
            np.array([response.max(), response.min(), ec50, 2.5]),
        )
    return np.array([[top, bottom, np.log(location), slope, 1.0]])


def solve_trust_region(compute_residuals: ResidualFunction, start: FloatArray) -> FloatArray:
    """Minimise the squared residuals from `start` by SciPy's trust-region method."""
    result = optimize.least_squares(compute_residuals, start, method="trf")
    return result.x if result.success else start * np.nan


def solve_gauss_newton(compute_residuals: ResidualFunction, start: FloatArray) -> FloatArray:
    """Minimise the squared residuals from `start`, with the step limits of R's `nls` and no singular Jacobian."""
    values = start
    for _ in range(MAX_GAUSS_NEWTON_STEPS):
        residual = compute_residuals(values)
        step, _, rank, _ = linalg.lstsq(optimize.approx_fprime(values, compute_residuals), -residual)
        if rank < len(values):
            break
        if (np.abs(step) < STEP_RELATIVE_TOLERANCE * np.abs(values)).all():
            return values
        trials = (values + step / 2**halvings for halvings in range(MAX_STEP_HALVINGS + 1))
        if (
            improved := next(
                (trial for trial in trials if (compute_residuals(trial) ** 2).sum() < residual @ residual), None
            )
        ) is None:
            break
        values = improved
    return start * np.nan
