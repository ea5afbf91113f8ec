"""Copying curves between arrays and lanes."""

from typing import NamedTuple

import numba
import numpy as np
import pytest

from eadrm_dist.simd.lanewise import allocate_workspace, load_lanes, store_lanes


class CopyWorkspace(NamedTuple):
    rows: object


@numba.njit
def copy_through_lanes(source, lanes, target):
    for first_curve in range(0, target.shape[1], lanes.shape[1]):
        load_lanes(source, first_curve, lanes)
        store_lanes(lanes, first_curve, target)


@pytest.mark.parametrize("precision", [np.float32, np.float64])
@pytest.mark.parametrize(("column_count", "curve_count"), [(1, 1), (1, 70), (5, 5), (64, 64), (70, 70)])
def test_a_round_trip_copies_every_curve_and_writes_nothing_out_of_bounds(precision, column_count, curve_count):
    source = np.random.default_rng(0).normal(size=(3, column_count))
    memory = np.full(3 * curve_count + 64, np.nan)
    target = memory[: 3 * curve_count].reshape(3, curve_count)
    copy_through_lanes(source, allocate_workspace(CopyWorkspace, precision, rows=(3,)).rows, target)
    np.testing.assert_array_equal(target, np.broadcast_to(source.astype(precision), target.shape))
    assert np.isnan(memory[3 * curve_count :]).all()
