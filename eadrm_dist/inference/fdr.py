"""Storey's q-values over a screen of any size, in little memory.

p-values are rounded up to 11 significant bits. They then take few enough values to be counted, and the counts add up
alike however the screen is chunked. The q-values are exact for the p-values as reported.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from eadrm_dist.core.points import FloatArray, IntArray

MIN_P_VALUE = 2.0**-255
NULL_P_VALUE_THRESHOLD = 0.5  # Storey's λ: nearly all greater p-values are those of null curves
_DROPPED_BITS = 42
_BIN_OF_ONE = np.float64(1).view(np.int64) >> _DROPPED_BITS


def quantise_p_values(p_values: FloatArray) -> FloatArray:
    """Round `p_values` up to the edges of the histogram's bins."""
    bits = np.maximum(p_values, MIN_P_VALUE).view(np.int64) + (2**_DROPPED_BITS - 1)
    return np.where(np.isnan(p_values), np.nan, (bits >> _DROPPED_BITS << _DROPPED_BITS).view(np.float64))


def _get_bin_indices(p_values: FloatArray) -> IntArray:
    return _BIN_OF_ONE - (p_values.view(np.int64) >> _DROPPED_BITS)


@dataclass(frozen=True)
class PValueHistogram:
    """How often each quantised p-value occurs."""

    bins: IntArray  # rising from 0 for p = 1, so that p falls
    counts: IntArray

    @classmethod
    def from_p_values(cls, p_values: FloatArray) -> Self:
        """Count quantised `p_values`, ignoring NaN."""
        indices = _get_bin_indices(p_values[~np.isnan(p_values)]).astype(np.int32)  # which sorts faster
        bins, counts = np.unique(indices, return_counts=True)
        return cls(bins.astype(np.int64), counts)

    def __add__(self, other: PValueHistogram) -> PValueHistogram:
        bins = np.concatenate([self.bins, other.bins])
        order = np.argsort(bins, kind="stable")  # merges the two runs in one pass
        starts = np.flatnonzero(np.diff(bins[order], prepend=-1))
        totals = np.add.reduceat(np.concatenate([self.counts, other.counts])[order], starts)
        return PValueHistogram(bins[order[starts[totals != 0]]], totals[totals != 0])

    def get_q_values(self, p_values: FloatArray) -> FloatArray:
        """Return the q-value of each of the `p_values` that were counted. None is less than its p-value."""
        is_tested = ~np.isnan(p_values)
        return np.where(is_tested, self._q_value_by_bin[np.where(is_tested, _get_bin_indices(p_values), 0)], np.nan)

    @cached_property
    def _q_value_by_bin(self) -> FloatArray:
        p_values = ((_BIN_OF_ONE - self.bins) << _DROPPED_BITS).view(np.float64)
        null_count = (self.counts[p_values > NULL_P_VALUE_THRESHOLD].sum() + 1) / (1 - NULL_P_VALUE_THRESHOLD)
        rates = p_values * min(null_count, self.counts.sum()) / self.counts[::-1].cumsum()[::-1]
        table = np.ones(self.bins.max(initial=0) + 1)
        table[self.bins] = np.maximum(np.minimum.accumulate(rates), p_values)
        return table
