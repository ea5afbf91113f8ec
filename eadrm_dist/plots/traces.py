"""The arrays from which curves are drawn, for matplotlib and for the viewer."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import xarray as xr

from eadrm_dist.analysis.hits import get_full_effect_sign
from eadrm_dist.analysis.prediction import predict
from eadrm_dist.analysis.uncertainty import band
from eadrm_dist.core.points import BoolArray, FloatArray, Points
from eadrm_dist.core.schema import get_fit_settings
from eadrm_dist.core.screen import Screen
from eadrm_dist.core.variables import EVIDENCE_PREFIX, PRIOR_VARIABLE, Flag
from eadrm_dist.fitting.likelihood import apply_weighting
from eadrm_dist.inference.examination import Examination
from eadrm_dist.pipeline.inference import find_outliers
from eadrm_dist.plots.text_formatting import CurveRecord, get_curve_records
from eadrm_dist.store.legacy_formats import upgrade_results
from eadrm_dist.store.stored_priors import parse_prior_variable

MIN_RESPONSE_SPAN_SD = 10  # noise SDs on the response axis of a non-hit, so that scatter does not look like an effect
MIN_RELATIVE_RESPONSE_SPAN = 1e-9  # a smaller range of responses is rounding error
RESPONSE_MARGIN_FRACTION = 0.07
MIN_VISIBLE_DIFFERENCE_FRACTION = 0.03  # of the response axis
MAX_UNFITTED_POINT_DISTANCE = 1.0  # beyond the range of the rest of a curve, in multiples of that range


@dataclass(frozen=True)
class CurveTraces:
    """The points and lines of some curves, with a row for each curve.

    The first column of a line is at dose zero, and the others span the curve's positive doses.
    """

    results: list[CurveRecord]
    dose: FloatArray
    response: FloatArray  # NaN where there is no point
    masked: BoolArray
    is_gross_error: BoolArray  # the points that the estimate leaves out as outliers
    is_detour: BoolArray  # the points that it leaves out because they are on a hump or beyond a bell's peak
    line_dose: FloatArray
    estimate_response: FloatArray
    best_fit_response: FloatArray
    band_low: FloatArray
    band_high: FloatArray
    ec50_response: FloatArray
    confidence: float
    reference_levels: FloatArray  # the control level and the full response, or NaN if the scale is unknown

    @classmethod
    def from_dataset(cls, curves: xr.Dataset, sample_count: int = 200, with_band: bool = True) -> Self:
        """Evaluate the flat, in-memory `curves` at zero and at `sample_count` log-spaced doses each."""
        points = Screen.from_dataset(curves).read_points()
        confidence = get_fit_settings(curves).confidence
        dose = np.broadcast_to(points.dose, points.response.shape)
        response = np.where(np.isfinite(points.response) & (dose >= 0), points.response, np.nan)
        positive_dose = np.where((dose > 0) & ~np.isnan(response), dose, np.nan)
        min_dose, max_dose = (
            np.nan_to_num(ufunc.reduce(positive_dose, axis=1, initial=np.nan), nan=1.0) for ufunc in (np.fmin, np.fmax)
        )
        line_dose = np.insert(np.geomspace(min_dose, max_dose, sample_count, axis=1), 0, 0.0, axis=1)

        doses = xr.DataArray(line_dose, dims=("curve", "dose"))
        band_low = band_high = np.full_like(line_dose, np.nan)
        if with_band:
            limits = band(curves, doses, confidence)
            band_low, band_high = limits["low"].to_numpy(), limits["high"].to_numpy()
        ec50 = xr.DataArray(curves["ec50"].fillna(0).to_numpy()[:, None], dims=doses.dims)
        is_gross_error, is_detour = _find_ignored_points(curves, points)
        return cls(
            results=get_curve_records(curves),
            dose=dose,
            response=response,
            masked=~points.valid_mask & ~np.isnan(response),
            is_gross_error=is_gross_error,
            is_detour=is_detour,
            line_dose=line_dose,
            estimate_response=predict(curves, doses).to_numpy(),
            best_fit_response=predict(curves, doses, "best").to_numpy(),
            band_low=band_low,
            band_high=band_high,
            ec50_response=predict(curves, ec50).to_numpy()[:, 0],
            confidence=confidence,
            reference_levels=_get_reference_levels(curves),
        )

    @property
    def has_zero_dose(self) -> BoolArray:
        """Whether each curve has a point at dose zero."""
        return ((self.dose == 0) & ~np.isnan(self.response)).any(axis=1)

    @cached_property
    def is_included(self) -> BoolArray:
        """Whether each point was measured, and is neither masked nor a gross error."""
        return np.isfinite(self.response) & ~self.masked & ~self.is_gross_error

    @cached_property
    def is_estimated(self) -> BoolArray:
        """Whether the estimate applies at each of `line_dose`. That of a bell-shaped curve ends at its peak."""
        followed_dose = np.where(self.is_detour | self.masked | np.isnan(self.response), 0, self.dose)
        max_dose = np.where(self.is_detour.any(axis=1), followed_dose.max(axis=1, initial=0), np.inf)
        return self.line_dose <= max_dose[:, None]

    @cached_property
    def best_fit_differs(self) -> BoolArray:
        """Whether each curve's best fit is visibly different from its estimate."""
        max_difference = np.fmax.reduce(np.abs(self.best_fit_response - self.estimate_response)[:, 1:], axis=1)
        return max_difference > MIN_VISIBLE_DIFFERENCE_FRACTION * np.ptp(self.compute_response_limits(), axis=1)

    def summarise_replicates(self, row: int) -> pd.DataFrame:
        """Return the `mean` and `std` of the included points of the curve `row`, by dose. One point has a NaN `std`."""
        mask = self.is_included[row]
        return pd.Series(self.response[row, mask]).groupby(self.dose[row, mask]).agg(["mean", "std"])

    def compute_response_limits(self, include_extreme_points: bool = True) -> FloatArray:
        """Return (curve, 2) axis limits that hold the points, the estimate and a known scale, but not always the band.

        Unless `include_extreme_points`, a masked point or a gross error is left out if it would flatten the curve.
        """
        if include_extreme_points:
            return self._compute_limits(self.response)
        fitted_limits = self._compute_limits(np.where(self.is_included, self.response, np.nan))
        distance = np.maximum(fitted_limits[:, :1] - self.response, self.response - fitted_limits[:, 1:])
        is_extreme = distance > MAX_UNFITTED_POINT_DISTANCE * np.ptp(fitted_limits, axis=1, keepdims=True)
        is_extreme &= np.isfinite(self.estimate_response[:, -1:])  # without a fit there is no curve to flatten
        return self._compute_limits(np.where(is_extreme, np.nan, self.response))

    def _compute_limits(self, response: FloatArray) -> FloatArray:
        values = np.hstack([response, self.estimate_response[:, 1:], self.reference_levels])
        low, high = (np.nan_to_num(ufunc.reduce(values, axis=1)) for ufunc in (np.fmin, np.fmax))
        noise = np.array([0 if result["active"] else result["noise"] for result in self.results])
        is_scale_unknown = np.isnan(self.reference_levels[:, 1])
        span = np.fmax(high - low, MIN_RESPONSE_SPAN_SD * noise * is_scale_unknown)
        span = np.where(span > MIN_RELATIVE_RESPONSE_SPAN * np.abs(high), span, np.maximum(np.abs(high), 1))
        centre = (low + high) / 2
        half_height = (0.5 + RESPONSE_MARGIN_FRACTION) * span
        return np.column_stack([centre - half_height, centre + half_height])


def _get_reference_levels(curves: xr.Dataset) -> FloatArray:
    """Return each curve's control level and full response as (curve, 2), or NaN if the scale is unknown."""
    if not (sign := get_full_effect_sign(curves)):
        return np.full((curves.sizes["curve"], 2), np.nan)
    curves = upgrade_results(curves)
    control, full_effect = (curves[EVIDENCE_PREFIX + name].to_numpy() for name in ("control", "full_effect"))
    return np.column_stack([control, control + sign * full_effect])


@np.errstate(all="ignore")
def _find_ignored_points(curves: xr.Dataset, points: Points) -> tuple[BoolArray, BoolArray]:
    """Return the masks of the gross errors and of the detours from a sigmoid, which the estimate leaves out.

    A fit stores only a flag for each curve, so the flagged curves are tested again with their stored priors. The
    estimates of store formats 1 and 2 used every point, and their variables are deliberately not upgraded here.
    """
    is_gross_error, is_detour = np.zeros((2, *points.response.shape), bool)
    digest_name = f"{EVIDENCE_PREFIX}prior_digest"
    if not {PRIOR_VARIABLE, digest_name, "midpoint"} <= set(curves.variables):
        return is_gross_error, is_detour
    results = {str(name): variable.to_numpy() for name, variable in curves.items() if variable.dims == ("curve",)}
    flags = np.nan_to_num(results["flags"]).astype(int)
    is_flagged = (flags & (Flag.OUTLIER_DOWNWEIGHTED | Flag.NON_MONOTONE) > 0) & np.isfinite(results["midpoint"])
    if not is_flagged.any():
        return is_gross_error, is_detour

    fit_settings = get_fit_settings(curves)
    fits = parse_prior_variable(curves[PRIOR_VARIABLE].to_numpy())
    for prior in (prior for priors in fits for prior in priors.values()):
        if not len(rows := np.flatnonzero(is_flagged & (results[digest_name] == prior.digest))):
            continue
        settings = prior.apply_scale(fit_settings)
        group_points = apply_weighting(points.take_curves(rows), fit_settings)
        group_results = {name: values[rows] for name, values in results.items()}
        outliers = find_outliers(group_points, group_results, settings)
        examination = Examination(group_points, prior, settings, outliers, group_results.get("dispersion"))
        is_gross_error[rows] = examination.outliers & group_points.valid_mask
        is_detour[rows] = examination.find_detours(np.arange(len(rows))) & group_points.valid_mask
    return is_gross_error, is_detour
