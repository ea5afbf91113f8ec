"""The quality control of curves from Ma, Bair and Motsinger-Reif (2020). It masks points, and deletes none."""

from enum import IntFlag

import numpy as np
import pandas as pd
import xarray as xr

from eadrm_dist.core.points import BoolArray, FloatArray, IntArray
from eadrm_dist.core.response_scale import ResponseScale
from eadrm_dist.tables.building.rows import ArraysByName
from eadrm_dist.tables.options import TableOptions


class CurveQcFailure(IntFlag):
    """The bits of the variable `qc`."""

    NOT_MONOTONIC = 1
    NOT_SCALABLE = 2
    OUT_OF_RANGE = 4


def is_curve_qc_enabled(options: TableOptions) -> bool:
    """Return whether `options` ask for any step of the quality control."""
    return bool(options.monotonic or options.scale_to_lowest or options.valid_range)


def apply_curve_qc(block: ArraysByName, scale: ResponseScale, options: TableOptions) -> ArraysByName:
    """Return the scaled `response` of `block`, a `weight` that masks failed curves, and their failures as `qc`."""
    response = block["response"]
    dose = block["dose"]
    weight = block.get("weight", (~np.isnan(dose)).astype(float))
    is_measured = np.isfinite(response) & (weight > 0)
    failures = np.zeros(len(response), np.uint8)
    if options.monotonic:
        indices = _find_non_monotonic_curves(response, dose, is_measured, options.monotonic)
        failures[indices] |= CurveQcFailure.NOT_MONOTONIC.value
    if options.scale_to_lowest:
        responses, doses, weights = (xr.Variable(("curve", "point"), values) for values in (response, dose, weight))
        baseline = _compute_lowest_dose_fraction(responses, doses, weights, scale)
        failures[baseline.to_numpy() <= 0] |= CurveQcFailure.NOT_SCALABLE.value
        response = scale_to_lowest_dose(responses, doses, weights, scale).to_numpy()
    if options.valid_range:
        is_outside = is_measured & (response != np.clip(response, *options.valid_range))
        failures[is_outside.any(axis=1)] |= CurveQcFailure.OUT_OF_RANGE.value
    return {"response": response, "weight": np.where(failures[:, None], 0, weight), "qc": failures}


def scale_to_lowest_dose(
    response: xr.Variable, dose: xr.Variable, weight: xr.Variable, scale: ResponseScale
) -> xr.Variable:
    """Rescale each curve so that its lowest dose shows no effect, unless that dose shows the full effect."""
    baseline = _compute_lowest_dose_fraction(response, dose, weight, scale)
    return scale.from_fraction(scale.to_fraction(response) / baseline.where(baseline > 0, 1))


def _compute_lowest_dose_fraction(
    response: xr.Variable, dose: xr.Variable, weight: xr.Variable, scale: ResponseScale
) -> xr.Variable:
    """Return each curve's mean response at its lowest dose, as a fraction in which 1 is no effect."""
    is_used = response.notnull() & ((weight > 0) | (weight == 0).all("point"))  # a fully masked curve is scaled too
    used_doses = dose.set_dims(response.sizes).where(is_used, np.inf)
    is_lowest = is_used & (used_doses == used_doses.min("point"))
    point_count = is_lowest.sum("point").where(is_used.any("point"))
    return scale.to_fraction(response).where(is_lowest, 0).sum("point") / point_count


def _find_non_monotonic_curves(
    response: FloatArray, dose: FloatArray, is_measured: BoolArray, tolerance: float
) -> IntArray:
    """Return the indices of the curves whose means by dose both rise and fall by more than `tolerance`."""
    keys = [np.nonzero(is_measured)[0], dose[is_measured]]
    means = pd.Series(response[is_measured]).groupby(keys).mean().droplevel(1)
    means_by_curve = means.groupby(level=0)
    has_risen = means - means_by_curve.cummin() > tolerance
    has_fallen = means_by_curve.cummax() - means > tolerance
    return np.intersect1d(means.index[has_risen], means.index[has_fallen])
