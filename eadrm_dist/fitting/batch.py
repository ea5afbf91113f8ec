"""Rectangular batches of curves whose replicates are pooled."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from eadrm_dist.core.points import FloatArray, IntArray, Points, collapse_identical_columns, sum_rows
from eadrm_dist.kernels.losses import SQUARED_LOSS, Loss
from eadrm_dist.kernels.objective import EXACT_FIT_RSS_FRACTION
from eadrm_dist.kernels.pooling import DOSE, compute_weighted_totals, pool_replicates
from eadrm_dist.models.parameters import DataExtent

MAX_BATCH_ELEMENTS = 8 * 11_200  # doses × curves: amortises Python overhead, yet bounds the memory of a costly fit
MIN_BATCH_CAPACITY = 256  # curves, however many doses they have
CACHE_CONFLICT_STRIDE = 512  # curves: rows whose length is a multiple of this evict each other from the CPU cache
CACHE_CONFLICT_PADDING = 8  # curves
ROUNDING_RSS_FRACTION = 1e-29  # of the squared responses: the RSS that float64 rounding alone can cause
MIN_RSS = 1e-300


@dataclass(frozen=True)
class CurveBatch:
    """Curves with the same number of distinct doses. Doses ascend along the first axis; the curve is the last axis."""

    loss: ClassVar[Loss] = SQUARED_LOSS  # the objective of a search of these curves, whose value is called the RSS

    rows: IntArray  # indices of the curves in the source `Points`
    dose: FloatArray
    weight: FloatArray
    mean: FloatArray
    point_count: IntArray
    pure_error_ss: FloatArray
    min_response: FloatArray
    max_response: FloatArray

    def take(self, curves: Any) -> Self:
        """Return the sub-batch that `curves` (indices, a mask or a slice) selects."""
        return type(self)(*(take_curves(getattr(self, field.name), curves) for field in fields(self)))

    @property
    def dose_count(self) -> int:
        """The number of distinct doses of each curve."""
        return len(self.dose)

    @property
    def curve_count(self) -> int:
        """The number of curves."""
        return len(self.rows)

    @cached_property
    def has_zero_dose(self) -> bool:
        """Whether the first dose is zero, which holds for all curves of a batch or for none."""
        return bool(self.dose[0, 0] == 0)

    @property
    def positive_dose(self) -> FloatArray:
        """`dose` without the zero dose."""
        return self.dose[int(self.has_zero_dose) :]

    @cached_property
    def extent(self) -> DataExtent:
        """Each curve's range of positive doses (NaN if it has none) and of responses."""
        dose = self.positive_dose if len(self.positive_dose) else np.full((1, self.curve_count), np.nan)
        return DataExtent(dose[0], dose[-1], self.min_response, self.max_response)

    @cached_property
    def compact_dose(self) -> FloatArray:
        """`dose`, as one broadcastable column if all curves share it."""
        return collapse_identical_columns(self.dose)

    @cached_property
    def compact_extent(self) -> DataExtent:
        """`extent`, with a single dose range if all curves share their doses."""
        min_dose, max_dose, *response_range = self.extent
        column_count = self.compact_dose.shape[1]
        return DataExtent(min_dose[:column_count], max_dose[:column_count], *response_range)

    @property
    def total_weight(self) -> FloatArray:
        """The sum of each curve's weights."""
        return self._weighted_totals[0]

    @property
    def grand_mean(self) -> FloatArray:
        """The weighted mean response, which has no rounding error for a flat curve."""
        return self._weighted_totals[1]

    @cached_property
    def total_ss(self) -> FloatArray:
        """The weighted sum of squares about `grand_mean`."""
        return self._weighted_totals[2] + self.pure_error_ss

    @cached_property
    def response_sd(self) -> FloatArray:
        """The SD of the responses. For a flat curve it is the absolute response, or 1 if that is zero."""
        sd = np.sqrt(self.total_ss / self.total_weight)
        magnitude = np.abs(self.grand_mean)
        return np.where(sd > 0, sd, np.where(magnitude > 0, magnitude, 1.0))

    @cached_property
    def standardised_mean(self) -> FloatArray:
        """`mean`, centred on `grand_mean` and divided by `response_sd`."""
        return (self.mean - self.grand_mean) / self.response_sd

    @cached_property
    def normalised_weight(self) -> FloatArray:
        """Each dose's fraction of `total_weight`, as one column if all curves share it."""
        weight = collapse_identical_columns(self.weight)
        return weight / self.total_weight[: weight.shape[1]]

    @cached_property
    def exact_fit_rss(self) -> FloatArray:
        """The RSS below which a fit counts as exact, so that the simplest of several exact fits is selected."""
        rounding_rss = ROUNDING_RSS_FRACTION * self.grand_mean**2 * self.total_weight
        return EXACT_FIT_RSS_FRACTION * self.total_ss + rounding_rss + MIN_RSS

    def compute_rss(self, predicted: Any) -> FloatArray:
        """Return each curve's weighted residual sum of squares about the `predicted` mean responses."""
        return sum_rows(self.weight * (self.mean - predicted) ** 2) + self.pure_error_ss

    def compute_rss_threshold(self, min_rss: FloatArray, margin: FloatArray) -> FloatArray:
        """Return the maximum RSS within a confidence region. The noise is unknown, so `margin` is relative."""
        return (1 + margin) * np.maximum(min_rss, self.exact_fit_rss)

    def get_loss_fields(self, origin: Any, unit: FloatArray) -> list[Any]:
        """Return the extra per-dose arrays that `loss` reads, for responses scaled by `origin` and `unit`."""
        return []

    @cached_property
    def _weighted_totals(self) -> tuple[FloatArray, ...]:
        return compute_weighted_totals(self.mean, collapse_identical_columns(self.weight))


def iter_batches(points: Points, max_elements: int = MAX_BATCH_ELEMENTS) -> Iterator[CurveBatch]:
    """Yield batches of about `max_elements` pooled means at most, which hold each curve with a valid point once.

    The curves of a batch either all have a zero dose or all lack one.
    """
    pooled = pool_replicates(points)
    has_zero_dose = (pooled.design[DOSE, :1, : points.curve_count] == 0).any(axis=0)
    batch_keys = 2 * pooled.dose_count + has_zero_dose
    for batch_key in np.flatnonzero(np.bincount(batch_keys)[2:]) + 2:  # keys 0 and 1 have no dose
        members = np.flatnonzero(batch_keys == batch_key)
        dose_count = int(batch_key) // 2
        batch_count = math.ceil(len(members) / max(max_elements // dose_count, MIN_BATCH_CAPACITY))
        batch_size = math.ceil(len(members) / batch_count)
        if batch_size % CACHE_CONFLICT_STRIDE == 0:
            batch_size += CACHE_CONFLICT_PADDING
        for rows in np.split(members, range(batch_size, len(members), batch_size)):
            indexer = to_slice_if_contiguous(rows)
            mean = np.ascontiguousarray(take_curves(pooled.mean[:dose_count], indexer))
            design = take_curves(pooled.design[:, :dose_count], indexer if pooled.design.shape[2] > 1 else slice(None))
            dose, weight = np.broadcast_to(np.ascontiguousarray(design), (2, *mean.shape))
            summaries = pooled.pure_error_ss[indexer], pooled.min_response[indexer], pooled.max_response[indexer]
            yield CurveBatch(rows, dose, weight, mean, pooled.point_count[indexer], *summaries)


def make_single_batch(points: Points) -> CurveBatch:
    """Pool `points` that form exactly one batch, such as a batch's own points with new responses or weights."""
    (batch,) = iter_batches(points, points.response.size)
    return batch


def take_curves(values: np.ndarray, curves: Any) -> np.ndarray:
    """Return `values[..., curves]` with the curve axis still last in memory, which makes later sums much faster."""
    if isinstance(curves, slice):
        return values[..., curves]
    if not values.strides[-1] and values.size:  # keep a broadcast column broadcast
        selected_count = len(np.empty(values.shape[-1], bool)[curves])
        return np.broadcast_to(values[..., :1], (*values.shape[:-1], selected_count))
    return values.compress(curves, axis=-1) if np.asarray(curves).dtype == bool else values.take(curves, axis=-1)


def to_slice_if_contiguous(rows: IntArray) -> IntArray | slice:
    """Convert ascending `rows` without a gap to a slice, which indexes several times faster."""
    return slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] + 1 == len(rows) else rows
