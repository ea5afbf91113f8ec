"""The measurements of a set of curves as NumPy arrays, with their validation and array helpers."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from eadrm_dist.errors import InputError

FloatArray = NDArray[np.float64]
IntArray = NDArray[np.int64]
BoolArray = NDArray[np.bool_]

FLOAT32_RELATIVE_TOLERANCE = 2e-7
FLOAT64_RELATIVE_TOLERANCE = 1e-14
FLOAT32_SIGNIFICANT_DIGITS = 7
MIN_SIGNIFICANT_DIGITS = 3  # 0.333 is a rounded 0.3333, but 0.3 is a distinct dose
MAX_RELATIVE_ROUNDING_ERROR = 5 * 10.0**-MIN_SIGNIFICANT_DIGITS  # of a dose
DOSE_RELATIVE_TOLERANCE = 4e-4  # the error from a rounded dilution factor or molar mass, at any number of digits
MAX_LOOP_SUM_ROWS = 32  # with more rows, a cumulative sum is faster than a Python loop
MEAN_POINT_COUNT_ATTRIBUTE = "mean_point_count"  # on a padded `dose`: a hint for sizing blocks, without the padding


class Points(NamedTuple):
    """C-ordered float64 arrays of shape (curves, points). `dose` and `weight` have one row if all curves share it."""

    dose: FloatArray
    response: FloatArray
    weight: FloatArray

    @property
    def curve_count(self) -> int:
        """The number of curves."""
        return len(self.response)

    @property
    def valid_mask(self) -> BoolArray:
        """Whether each point is used in the fit."""
        return np.isfinite(self.response) & (self.dose >= 0) & (self.weight > 0)

    @property
    def canonical_dose(self) -> FloatArray:
        """`dose`, with a single value for the doses of a curve that differ only by rounding."""
        order = np.argsort(self.dose)
        sorted_dose = np.take_along_axis(self.dose, order, axis=1).ravel()
        curve_indices = np.repeat(np.arange(len(self.dose)), self.dose.shape[1])
        dose = np.empty(self.dose.shape)
        np.put_along_axis(dose, order, merge_rounded_doses(curve_indices, sorted_dose).reshape(dose.shape), axis=1)
        return dose

    def take_curves(self, rows: IntArray | slice) -> Points:
        """Return the curves in `rows`. A row that all curves share stays a single row."""
        return Points(*(values[rows] if len(values) == self.curve_count else values for values in self))

    @property
    def lengths(self) -> IntArray:
        """The number of points of each curve up to its last valid one."""
        is_valid = self.valid_mask
        return (is_valid.shape[1] - is_valid[:, ::-1].argmax(axis=1)) * is_valid.any(axis=1)

    def pad_to(self, point_count: int) -> Points:
        """Return the curves with `point_count` points each. Added points have no dose and no response."""
        if not (added_count := point_count - self.response.shape[1]):
            return self
        widths = ((0, 0), (0, added_count))
        dose, response = (np.pad(values, widths, constant_values=np.nan) for values in (self.dose, self.response))
        return Points(dose, response, np.pad(self.weight, widths, constant_values=1))

    @staticmethod
    def concatenate(parts: Sequence[Points]) -> Points:
        """Concatenate the curves of `parts`, padding them to the largest number of points per curve."""
        point_count = max(part.response.shape[1] for part in parts)
        padded_parts = [part.pad_to(point_count) for part in parts if part.curve_count] or [parts[0]]
        response = np.ascontiguousarray(np.concatenate([part.response for part in padded_parts]))
        curve_counts = [part.curve_count for part in padded_parts]
        dose = _concatenate_rows([part.dose for part in padded_parts], curve_counts)
        weight = _concatenate_rows([part.weight for part in padded_parts], curve_counts)
        return Points(dose, response, weight)


def _concatenate_rows(arrays: Sequence[FloatArray], row_counts: Sequence[int]) -> FloatArray:
    """Concatenate `arrays`, each broadcast to its row count, or return a single row if all rows are equal."""
    first_row = arrays[0][:1]
    if all((array == first_row).all() for array in arrays):
        return first_row.copy()
    shapes = ((row_count, first_row.shape[1]) for row_count in row_counts)
    return np.ascontiguousarray(np.concatenate(list(map(np.broadcast_to, arrays, shapes, strict=True))))


def sum_rows(values: Any) -> Any:
    """Sum `values` sequentially over the first axis. `np.sum` uses another order when there is a single curve."""
    return reduce(np.add, values) if len(values) <= MAX_LOOP_SUM_ROWS else np.cumsum(values, axis=0)[-1]


def collapse_identical_columns(values: FloatArray) -> FloatArray:
    """Return `values` as a contiguous array, with a last (curve) axis of length 1 if all its columns are equal."""
    are_identical = not values.strides[-1] or (values == values[..., :1]).all()
    return values[..., :1].copy() if are_identical else np.ascontiguousarray(values)


def stack_rows(rows: Sequence[Any], min_column_count: int = 1) -> FloatArray:
    """Stack `rows`, each a scalar or one value per curve, into an array of shape (row, curve)."""
    stacked = np.empty((len(rows), max([min_column_count, *map(np.size, rows)])))
    for index, row in enumerate(rows):
        stacked[index] = row
    return stacked


def merge_rounded_doses(group: IntArray, dose: FloatArray) -> FloatArray:
    """Within each `group`, replace a cluster of doses by its most precise member, if all are roundings of that one.

    The arrays must be sorted by `group` and then by `dose`.
    """
    steps = np.diff(dose)
    is_near_previous = (np.diff(group) == 0) & (steps <= MAX_RELATIVE_ROUNDING_ERROR * dose[1:])
    is_near_but_distinct = is_near_previous & (steps > 0)
    if not is_near_but_distinct.any():
        return dose
    cluster = np.concatenate([[0], np.cumsum(~is_near_previous)])
    members = np.flatnonzero(np.isin(cluster, cluster[1:][is_near_but_distinct]))
    values = dose[members]
    _, cluster_starts, cluster = np.unique(cluster[members], return_index=True, return_inverse=True)

    decade = 10.0 ** np.floor(np.log10(values))
    digit_counts, errors = _count_significant_digits(values, decade)
    is_float32 = (values == values.astype(np.float32)) & (
        (errors > FLOAT64_RELATIVE_TOLERANCE) | (digit_counts > FLOAT32_SIGNIFICANT_DIGITS)
    )
    # The reference is the value with the most digits, preferring values that were never cast to float32.
    reference = np.lexsort((errors, -digit_counts, is_float32, cluster))[cluster_starts][cluster]
    may_be_rounded = (digit_counts != digit_counts[reference]) & (values[reference] % 1 + values % 1 > 0)
    half_last_digit = 5.0001 * decade * 10.0 ** -np.minimum(digit_counts, digit_counts[reference])
    tolerance = np.maximum(
        np.where(may_be_rounded, half_last_digit, 0) + FLOAT32_RELATIVE_TOLERANCE * values,
        DOSE_RELATIVE_TOLERANCE * values,
    )
    is_mergeable = np.logical_and.reduceat(np.abs(values - values[reference]) <= tolerance, cluster_starts)
    merged = dose.copy()
    merged[members] = np.where(is_mergeable[cluster], values[reference], values)
    return merged


def _count_significant_digits(values: FloatArray, decade: FloatArray) -> tuple[IntArray, FloatArray]:
    """Return the fewest digits that reproduce each value to float32 precision, and the relative error with those."""
    digit_counts = np.full(len(values), FLOAT32_SIGNIFICANT_DIGITS + 1)
    errors = np.zeros(len(values))
    for digit_count in range(FLOAT32_SIGNIFICANT_DIGITS, MIN_SIGNIFICANT_DIGITS - 1, -1):
        relative_error = np.abs(np.round(values / decade, digit_count - 1) * decade / values - 1)
        is_reproduced = relative_error < FLOAT32_RELATIVE_TOLERANCE / 2
        digit_counts[is_reproduced] = digit_count
        errors[is_reproduced] = relative_error[is_reproduced]
    return digit_counts, errors


def check_doses(dose: FloatArray) -> None:
    """Raise an InputError if any `dose` is negative or infinite."""
    if (dose < 0).any():
        raise InputError(
            f"Doses must be zero or more, but one is {np.nanmin(dose):g}. If these are log doses, convert them to "
            "the linear scale, or read the table with log_dose=10 (--log-dose 10)."
        )
    if np.isinf(dose).any():
        raise InputError("A dose is infinite. Provide a finite dose, or NaN to omit the point.")


def check_weights(weight: FloatArray) -> None:
    """Raise an InputError if any `weight` is negative or infinite."""
    if (weight < 0).any() or np.isinf(weight).any():
        raise InputError("A weight is negative or infinite. Use finite weights of zero or more; zero masks a point.")


def weight_by_trials(points: Points, trials: FloatArray) -> Points:
    """Multiply the weights by `trials`, and check that the responses are proportions. Zero or NaN masks a point."""
    if (trials < 0).any() or np.isinf(trials).any():
        raise InputError("A number of trials is negative or infinite. Provide the number tested at each point.")
    weighted = points._replace(weight=points.weight * trials)
    proportions = points.response[weighted.valid_mask]
    if len(out_of_range := proportions[(proportions < 0) | (proportions > 1)]):
        raise InputError(
            f"With `trials`, each response is a proportion from 0 to 1, but one is {out_of_range[0]:g}. "
            "Divide the number affected by the trials."
        )
    return weighted
