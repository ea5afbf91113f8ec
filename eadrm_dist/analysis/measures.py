"""The values that comparisons analyse: a measure of each curve, with its censoring and its confidence limits."""

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
import xarray as xr

from eadrm_dist.analysis.curvewise import get_result_inputs
from eadrm_dist.analysis.doses import ec, ic
from eadrm_dist.analysis.hits import (
    DIRECTION_RESULT_NAMES,
    MISSING_POTENCY_MESSAGES,
    get_full_effect_sign,
    is_opposite_direction,
)
from eadrm_dist.analysis.options import MEASURE_NAMES, POTENCY_NAMES
from eadrm_dist.analysis.prediction import predict
from eadrm_dist.analysis.selection import select_curves_by_index
from eadrm_dist.core.blockwise import get_curve_sizes, require_variable, restore_declared_dtype
from eadrm_dist.core.labels import broadcast_to_curves
from eadrm_dist.core.points import BoolArray, FloatArray, IntArray
from eadrm_dist.core.variables import EVIDENCE_PREFIX, Flag
from eadrm_dist.errors import InputError
from eadrm_dist.option_types import make_unknown_name_error

POSSIBLE_RESPONSE_FLAGS = Flag.SHIFTED_AT_LOWEST_DOSE | Flag.NON_MONOTONE  # such a non-hit is not known to be resistant
RELATIONS_BY_SIDE = ("=", ">", "<")  # indexed by `Observations.side`


@dataclass(frozen=True)
class Observations:
    """A measure of some curves, or of some samples of replicate curves, as flat arrays. Potencies are log10 doses."""

    value: FloatArray  # NaN if there is none
    side: IntArray  # 1 if the true value is above `value`, −1 if it is below, and 0 if it is not censored
    lower_margin: FloatArray  # the distances from `value` to its confidence limits, or NaN
    upper_margin: FloatArray
    lower_bound: FloatArray  # the range within which a value can be measured
    upper_bound: FloatArray
    is_resistant: BoolArray  # inactive or opposite in direction, and so censored at `upper_bound`

    @property
    def relation(self) -> np.ndarray:
        """The relation of the true value to `value`: "=", ">", "<", or "" if there is no value."""
        return np.where(np.isnan(self.value), "", np.take(RELATIONS_BY_SIDE, self.side))

    @property
    def is_measured(self) -> BoolArray:
        """The mask of values that exist and are not censored."""
        return np.isfinite(self.value) & (self.side == 0)

    def take(self, index: np.ndarray) -> Self:
        """Return the observations at `index`, an integer or Boolean array."""
        return replace(self, **{field.name: getattr(self, field.name)[index] for field in fields(self)})

    def where(self, mask: BoolArray) -> Self:
        """Return a copy without a value wherever `mask` is false."""
        return replace(self, value=np.where(mask, self.value, np.nan))


@np.errstate(divide="ignore", invalid="ignore")
def load_observations(fitted: xr.Dataset, measure: str, limits_mask: BoolArray | bool = False) -> Observations:
    """Load `measure` for every curve of `fitted`. Confidence limits are needed only for the curves in `limits_mask`.

    A resistant curve has a potency above its highest dose. It is one that moves away from the full response or, for
    the EC50, one that is not a hit and shows no other sign of a response.
    """
    if measure not in MEASURE_NAMES:
        raise make_unknown_name_error("measure", measure, MEASURE_NAMES)
    if measure in MISSING_POTENCY_MESSAGES and measure not in fitted:
        raise InputError(MISSING_POTENCY_MESSAGES[measure])
    value = load_result(fitted, measure).astype(float)
    if measure not in POTENCY_NAMES:
        no_margin = np.full(len(value), np.nan)
        no_bound = np.full(len(value), np.inf)
        side = np.zeros(len(value), int)
        return Observations(value, side, no_margin, no_margin, -no_bound, no_bound, side != 0)

    relation = load_result(fitted, f"{measure}_relation")
    is_resistant = _is_opposite_hit(fitted)
    if measure == "ec50":
        is_resistant |= _is_inactive(fitted)
    min_dose, max_dose = np.log10([_load_evidence(fitted, name) for name in ("min_dose", "max_dose")])
    value = np.where(is_resistant, max_dose, np.log10(value))
    side = np.where(is_resistant, 1, 1 * (relation == ">") - (relation == "<"))
    limits = np.log10(_load_limits(fitted, measure, limits_mask & (relation == "=")))
    low, high = np.where(is_resistant, np.nan, limits)
    margins = np.maximum([value - low, high - value], 0)
    return Observations(value, side, margins[0], margins[1], min_dose, max_dose, is_resistant)


def load_result(fitted: xr.Dataset, name: str) -> np.ndarray:
    """Load the result `name` with its declared dtype, flat in C order."""
    return restore_declared_dtype(name, broadcast_to_curves(require_variable(fitted, name), get_curve_sizes(fitted)))


def load_residual_dof(fitted: xr.Dataset) -> FloatArray:
    """Load the residual degrees of freedom of each curve's best fit, and raise them to at least 1."""
    return np.fmax(_load_evidence(fitted, "fit_dof"), 1)


def _load_evidence(fitted: xr.Dataset, name: str) -> FloatArray:
    (variable,) = get_result_inputs(fitted, EVIDENCE_PREFIX + name).values()
    return broadcast_to_curves(variable, get_curve_sizes(fitted))


def _load_limits(fitted: xr.Dataset, potency_name: str, required_mask: BoolArray) -> FloatArray:
    """Return the confidence limits of a potency as (2, curve): all stored ones, or else those in `required_mask`."""
    stored_names = (f"{potency_name}_low", f"{potency_name}_high")
    if all(name in fitted for name in stored_names):
        return np.array([load_result(fitted, name) for name in stored_names])
    limits = np.full((2, len(required_mask)), np.nan)
    if required_mask.any():
        curves = select_curves_by_index(fitted, np.flatnonzero(required_mask))
        if potency_name == "ec50":
            dose = ec(curves, 50, limits=True)
        else:
            level = predict(curves, curves[potency_name].reset_coords(drop=True))
            dose = ic(curves, level, extrapolate=True, limits=True)
        dose = dose.compute()
        limits[:, required_mask] = dose["low"], dose["high"]
    return limits


def _is_opposite_hit(fitted: xr.Dataset) -> BoolArray:
    if not (full_effect_sign := get_full_effect_sign(fitted)):
        return np.zeros(fitted["status"].size, bool)
    results = {name: load_result(fitted, name) for name in ("active", *DIRECTION_RESULT_NAMES)}
    return results["active"] & is_opposite_direction(results, full_effect_sign)


def _is_inactive(fitted: xr.Dataset) -> BoolArray:
    has_hit_call = np.isfinite(load_result(fitted, "q_value"))
    has_ic50 = "ic50_relation" in fitted and np.isin(load_result(fitted, "ic50_relation"), ["<", "="])
    may_respond = load_result(fitted, "flags") & POSSIBLE_RESPONSE_FLAGS.value != 0
    return has_hit_call & ~(load_result(fitted, "active") | has_ic50 | may_respond)
