"""Pools each curve's replicates, so that the cost of later stages depends on its number of distinct doses."""

from typing import Any, NamedTuple

import numpy as np

from eadrm_dist.core.points import MAX_RELATIVE_ROUNDING_ERROR, FloatArray, IntArray, Points
from eadrm_dist.simd.compilation import kernel
from eadrm_dist.simd.lanewise import allocate_workspace, lanewise, load_lanes, store_lanes

DOSE, WEIGHT = range(2)
ROW_PADDING = 8  # extra columns, because rows with a power-of-two stride evict each other from the CPU cache


class PooledReplicates(NamedTuple):
    """The distinct doses of each curve in ascending order. Entries past a curve's `dose_count` are uninitialised."""

    design: FloatArray  # (DOSE or WEIGHT, dose, curve); one column if doses and weights are shared, and none is missing
    mean: FloatArray  # (dose, curve)
    dose_count: IntArray
    point_count: IntArray
    pure_error_ss: FloatArray  # the sum of squares within doses, which no model can explain
    min_response: FloatArray
    max_response: FloatArray


class PoolingWorkspace(NamedTuple):
    """The lanes of `compute_weighted_totals`."""

    mean: Any
    weight: Any
    totals: Any


def pool_replicates(points: Points) -> PooledReplicates:
    """Compute each curve's weighted mean response per dose. Doses that differ only by rounding are pooled."""
    curve_count, point_count = points.response.shape
    is_design_shared = len(points.dose) == len(points.weight) == 1 and np.isfinite(points.response).all()
    column_count = curve_count + ROW_PADDING * (curve_count > ROW_PADDING)
    pooled = PooledReplicates(
        np.empty((2, point_count, 1 if is_design_shared else column_count)),
        np.empty((point_count, column_count)),
        *np.empty((2, curve_count), int),
        *np.empty((3, curve_count)),
    )
    order = np.argsort(points.dose, kind="stable")
    has_near_duplicates = _pool_points(*map(_view_read_only, points), order, MAX_RELATIVE_ROUNDING_ERROR, pooled)
    if has_near_duplicates:
        canonical_points = points._replace(dose=points.canonical_dose)
        _pool_points(*map(_view_read_only, canonical_points), order, MAX_RELATIVE_ROUNDING_ERROR, pooled)
    return pooled


def _view_read_only(array: FloatArray) -> FloatArray:
    """Return a read-only view, so that writable and read-only inputs share one compiled signature."""
    view = array.view()
    view.setflags(write=False)
    return view


@kernel
def _pool_points(
    dose: FloatArray,
    response: FloatArray,
    weight: FloatArray,
    order: IntArray,
    relative_tolerance: float,
    pooled: PooledReplicates,
) -> bool:
    """Fill `pooled`. Return whether any curve has two unequal doses within `relative_tolerance` of each other."""
    design = pooled.design
    has_near_duplicates = False
    for row in range(len(dose)):
        for rank in range(1, dose.shape[1]):
            lower_dose = dose[row, order[row, rank - 1]]
            higher_dose = dose[row, order[row, rank]]
            has_near_duplicates |= 0 < higher_dose - lower_dose <= relative_tolerance * higher_dose
    for curve in range(len(response)):
        dose_row = min(curve, len(dose) - 1)
        weight_row = min(curve, len(weight) - 1)
        dose_count = point_count = 0
        pure_error_ss = total_weight = mean = 0.0
        min_response = np.inf
        max_response = -np.inf
        current_dose = -1.0
        for rank in range(response.shape[1]):
            point = order[dose_row, rank]
            x = dose[dose_row, point]
            y = response[curve, point]
            w = weight[weight_row, point]
            if not (abs(y) < np.inf and x >= 0 and w > 0):
                continue
            point_count += 1
            min_response = min(min_response, y)
            max_response = max(max_response, y)
            if x > current_dose:
                dose_count += 1
                current_dose = x
                total_weight = w
                mean = y
            else:  # Welford's update, which avoids cancellation
                deviation = y - mean
                weight_fraction = w / (total_weight + w)
                pure_error_ss += total_weight * weight_fraction * deviation * deviation
                total_weight += w
                mean += weight_fraction * deviation
            pooled.mean[dose_count - 1, curve] = mean
            if curve < design.shape[2]:
                design[DOSE, dose_count - 1, curve] = x
                design[WEIGHT, dose_count - 1, curve] = total_weight
        pooled.dose_count[curve] = dose_count
        pooled.point_count[curve] = point_count
        pooled.pure_error_ss[curve] = pure_error_ss
        pooled.min_response[curve] = min_response
        pooled.max_response[curve] = max_response
    return has_near_duplicates


def compute_weighted_totals(mean: FloatArray, weight: FloatArray) -> tuple[FloatArray, ...]:
    """Compute each curve's total weight, weighted grand mean, and weighted sum of squares about the grand mean.

    `mean` and `weight` are (dose, curve), and `weight` has one column if all curves share it.
    """
    totals = np.empty((3, mean.shape[1]))
    workspace = allocate_workspace(PoolingWorkspace, np.float64, mean=(len(mean),), weight=(len(mean),), totals=(3,))
    _fill_totals(*(_view_read_only(np.ascontiguousarray(array)) for array in (mean, weight)), workspace, totals)
    return tuple(totals)


@kernel
def _fill_totals(mean: FloatArray, weight: FloatArray, workspace: PoolingWorkspace, totals: FloatArray) -> None:
    for first_curve in range(0, mean.shape[1], workspace.mean.shape[1]):
        load_lanes(mean, first_curve, workspace.mean)
        load_lanes(weight, first_curve, workspace.weight)
        _compute_lane_totals(workspace)
        store_lanes(workspace.totals, first_curve, totals)


@lanewise
def _compute_lane_totals(workspace: Any) -> None:
    mean = workspace.mean
    weight = workspace.weight
    total_weight, deviation_sum = mean.sum_over(lambda dose: [weight[dose], weight[dose] * (mean[dose] - mean[0])])
    grand_mean = mean[0] + deviation_sum / total_weight
    (total_ss,) = mean.sum_over(lambda dose: [weight[dose] * (mean[dose] - grand_mean) * (mean[dose] - grand_mean)])
    workspace.totals = [total_weight, grand_mean, total_ss]
