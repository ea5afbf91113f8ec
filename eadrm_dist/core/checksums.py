"""Per-curve checksums of measurements, which stay valid when curves are selected, reordered, padded or copied."""

import numpy as np
from numpy.typing import NDArray

from eadrm_dist.core.points import BoolArray, FloatArray, Points

CHECKSUM_VARIABLE = "eadrm_checksum"
# The multipliers of the SplitMix64 generator.
_MULTIPLIERS = (np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB))
_HALF_WIDTH = np.uint64(32)


def hash_curves(is_included: BoolArray, *fields: FloatArray) -> NDArray[np.uint64]:
    """Return a 64-bit hash of each row's included points, whatever their order.

    A point is its value in each of `fields`, which broadcast against `is_included` (curve, point). Values are rounded
    to single precision, so that a copy stored as float32 has the same hash. Fields that all curves share are cheapest
    to give first.
    """
    hashes = np.ones((1, 1), np.uint64)
    for values in fields:
        with np.errstate(over="ignore"):
            hashes = hashes ^ values.astype(np.float32).view(np.uint32)
        for multiplier in _MULTIPLIERS:
            hashes *= multiplier
            hashes ^= hashes >> _HALF_WIDTH
    return np.asarray((hashes * is_included).sum(axis=1))


def compute_curve_checksums(points: Points) -> NDArray[np.uint32]:
    """Return the value of `CHECKSUM_VARIABLE` for each curve: a hash of the points that a fit uses.

    It is never 0, the fill value of a pending curve. It has 32 bits, which survive xarray's casts to float64.
    """
    hashes = hash_curves(points.valid_mask, points.weight, points.dose, points.response)
    return np.maximum(hashes.astype(np.uint32), 1)
