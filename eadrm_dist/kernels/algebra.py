"""Small linear systems with box constraints, one system per lane.

Vectors are lists of arrays or lanes. A symmetric matrix is the list of rows of its lower triangle. A packed system is
those rows concatenated, followed by the right-hand side (`rhs`).
"""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np

type Vector = Sequence[Any]
type Matrix = Sequence[Vector]


def sum_terms(terms: Iterable[Any]) -> Any:
    """Add `terms` from left to right, without the initial zero of the built-in `sum`."""
    return reduce(np.add, terms)


def dot(left: Vector, right: Vector) -> Any:
    """Compute the dot product, truncating the longer vector."""
    return sum_terms(a * b for a, b in zip(left, right, strict=False))


def select_vector(condition: Any, if_true: Vector, if_false: Vector) -> list[Any]:
    """Apply `np.where` to each pair of elements."""
    return [np.where(condition, a, b) for a, b in zip(if_true, if_false, strict=True)]


def clip_vector(values: Vector, lower: Vector, upper: Vector) -> list[Any]:
    """Clip each of `values` to its bounds."""
    return [np.clip(*operands) for operands in zip(values, lower, upper, strict=True)]


def get_packed_system_size(unknown_count: int) -> int:
    """Return the length of a packed system with `unknown_count` unknowns."""
    return unknown_count * (unknown_count + 3) // 2


def compute_normal_equation_terms(regressors: Vector, target: Any, weight: Any) -> list[Any]:
    """Compute one observation's contribution to the packed normal equations."""
    weighted = [weight * regressor for regressor in regressors]
    products = [left * right for row, left in enumerate(weighted) for right in regressors[: row + 1]]
    return products + [regressor * target for regressor in weighted]


def unpack_system(system: Vector, unknown_count: int) -> tuple[Matrix, Vector]:
    """Split a packed `system` into its matrix and its right-hand side."""
    return [system[row * (row + 1) // 2 :][: row + 1] for row in range(unknown_count)], system[-unknown_count:]


def get_column(matrix: Matrix, index: int) -> Vector:
    """Return the full column `index` of a symmetric `matrix`."""
    return [*matrix[index], *(row[index] for row in matrix[index + 1 :])]


def compute_rss_reduction(matrix: Matrix, rhs: Vector, x: Vector) -> Any:
    """Compute 2 rhs·x − x·matrix·x, the decrease in the residual sum of squares (RSS) from 0 to `x`."""
    half_products = (dot([*row[:-1], 0.5 * row[-1]], x) for row in matrix)
    return 2 * dot([value - product for value, product in zip(rhs, half_products, strict=True)], x)


def compute_inverse_quadratic_form(matrix: Matrix, rhs: Vector, is_fixed: Vector) -> Any:
    """Compute `dot(rhs, solve_system(matrix, rhs, is_fixed))` without the back substitution."""
    inverse_pivot = _invert_last_pivot(matrix, is_fixed)
    form = rhs[-1] * rhs[-1] * inverse_pivot
    if len(rhs) == 1:
        return form
    return form + compute_inverse_quadratic_form(*_eliminate_last(matrix, rhs, inverse_pivot), is_fixed[:-1])


def solve_system(matrix: Matrix, rhs: Vector, is_fixed: Vector) -> list[Any]:
    """Solve matrix·x = rhs by Gaussian elimination, with x = 0 for each unknown that `is_fixed`."""
    if not rhs:
        return []
    inverse_pivot = _invert_last_pivot(matrix, is_fixed)
    leading = solve_system(*_eliminate_last(matrix, rhs, inverse_pivot), is_fixed[:-1])
    return [*leading, _back_substitute(matrix, rhs, leading, inverse_pivot)]


def solve_bounded_system(matrix: Matrix, rhs: Vector, lower: Vector, upper: Vector) -> list[Any]:
    """Solve the normal equations exactly, subject to lower ≤ x ≤ upper.

    Minimised over the other unknowns, the RSS is convex in the last one. So its constrained optimum is its
    unconstrained optimum, clipped.
    """
    if not rhs:
        return []
    inverse_pivot = 1 / matrix[-1][-1]
    leading_bounds = lower[:-1], upper[:-1]
    leading = solve_bounded_system(*_eliminate_last(matrix, rhs, inverse_pivot), *leading_bounds)
    last = np.clip(_back_substitute(matrix, rhs, leading, inverse_pivot), lower[-1], upper[-1])
    remaining_rhs = [value - entry * last for value, entry in zip(rhs[:-1], matrix[-1], strict=False)]
    return [*solve_bounded_system(matrix[:-1], remaining_rhs, *leading_bounds), last]


def compute_bounded_step(matrix: Matrix, rhs: Vector, min_step: Vector, max_step: Vector) -> list[Any]:
    """Compute an active-set Newton step for the bounds `min_step` ≤ 0 ≤ `max_step`.

    The unknown that reaches its bound first is fixed there, and the system is solved again for the others.
    """
    is_fixed = [
        np.where(descent > 0, upper, -lower) <= 0 for descent, lower, upper in zip(rhs, min_step, max_step, strict=True)
    ]
    newton_step = solve_system(matrix, rhs, is_fixed)
    clipped_step = clip_vector(newton_step, min_step, max_step)
    # An unknown that is not clipped gets a fraction above 1, so that it never blocks.
    feasible_fractions = [
        np.where(clipped == full, 2.0, clipped / full) for clipped, full in zip(clipped_step, newton_step, strict=True)
    ]
    min_fraction = np.minimum(reduce(np.minimum, feasible_fractions), 1.0)
    is_blocking = [fraction <= min_fraction for fraction in feasible_fractions]
    step_to_bound = [np.where(blocks, clipped, 0.0) for blocks, clipped in zip(is_blocking, clipped_step, strict=True)]
    remaining_rhs = [value - dot(get_column(matrix, index), step_to_bound) for index, value in enumerate(rhs)]
    step_along_bound = solve_system(matrix, remaining_rhs, [a | b for a, b in zip(is_fixed, is_blocking, strict=True)])
    return [a + b for a, b in zip(step_to_bound, step_along_bound, strict=True)]


def _invert_last_pivot(matrix: Matrix, is_fixed: Vector) -> Any:
    """Return 1 / pivot, or 0 where the last unknown is fixed or its pivot is not positive."""
    return np.where(is_fixed[-1] | (matrix[-1][-1] <= 0), 0.0, 1 / matrix[-1][-1])


def _eliminate_last(matrix: Matrix, rhs: Vector, inverse_pivot: Any) -> tuple[Matrix, Vector]:
    """Return the system that remains after eliminating the last unknown (the Schur complement)."""
    factors = [entry * inverse_pivot for entry in matrix[-1][:-1]]
    reduced_matrix = [
        [entry - factor * pivot_row_entry for entry, pivot_row_entry in zip(row, matrix[-1], strict=False)]
        for row, factor in zip(matrix, factors, strict=False)
    ]
    return reduced_matrix, [value - factor * rhs[-1] for value, factor in zip(rhs, factors, strict=False)]


def _back_substitute(matrix: Matrix, rhs: Vector, leading: Vector, inverse_pivot: Any) -> Any:
    """Solve for the last unknown, given the `leading` ones."""
    return (rhs[-1] - dot(matrix[-1], leading) if leading else rhs[-1]) * inverse_pivot
