"""The results that count from the untreated level: the activity area, the IC50 with its limits, and the GR50."""

from collections.abc import Mapping

import numpy as np

from eadrm_dist.core.points import BoolArray, FloatArray, IntArray, sum_rows
from eadrm_dist.core.variables import BlockResults, Evidence
from eadrm_dist.fitting.confidence_intervals import INTERVAL_METHODS, IntervalMethod, compute_dose_limits
from eadrm_dist.fitting.credible_intervals import CredibleIntervals
from eadrm_dist.fitting.estimate import evaluate_by_family, iter_fitted_curves
from eadrm_dist.fitting.methods import fit_points
from eadrm_dist.fitting.response_targets import ResponseTarget
from eadrm_dist.inference.examination import Examination
from eadrm_dist.inference.hits import censor_dose
from eadrm_dist.models.curves import Curves
from eadrm_dist.settings import Settings

RATIO_QUADRATURE_STEPS = 32
MIN_RATIO = 0.01  # a greater fall is below what most assays can measure
GR50_LEVEL = 0.5


def compute_measures(results: BlockResults, evidence: Evidence, examination: Examination) -> BlockResults:
    """Return the activity area of the fitted `results`, and their IC50 and GR50 where the scale gives them."""
    settings, levels = examination.settings, examination.prior.levels
    untreated = np.where(np.isnan(evidence.control), evidence.start_response, evidence.control)
    full_change = np.full(len(untreated), levels.full_change)
    if levels.is_bidirectional:
        full_change = np.copysign(full_change, np.where(evidence.effect, evidence.effect, full_change))
    if np.isfinite(levels.full_change):
        measures = {"activity_area": (results["auc"] - untreated) / full_change}
    elif levels.is_ratio:
        measures = {"activity_area": _compute_log_ratio_area(results, evidence, untreated, settings)}
    else:
        measures = {"activity_area": np.abs(results["auc"] - untreated)}

    target = ResponseTarget(0.0, 0.0, untreated + full_change / 2)
    if settings.loss == "binomial":  # half of those that the baseline leaves unaffected
        untreated = np.clip(results["baseline"], 0, 1)
        full_change = (levels.height > 0) - untreated
        target = ResponseTarget(0.5, 0.0, np.full(len(untreated), (levels.height > 0) / 2))
    elif np.isnan(levels.full_change):
        return measures

    evidence = evidence._replace(control=untreated, is_baseline_known=np.ones(len(untreated)))
    for name, level in (("gr50", GR50_LEVEL), ("ic50", untreated + full_change / 2)):
        if name in results:
            dose = find_dose_at_response(results, evidence, level, settings)
            measures[name], measures[f"{name}_relation"] = censor_dose(dose, True, evidence)
    if "ic50" in results:
        is_within = measures["ic50_relation"] == "="
        is_averaged = np.isfinite(results.get("midpoint", np.nan)) & (not settings.interval)
        low, high = compute_target_limits(
            examination,
            is_within,
            is_averaged,
            results["model"],
            target,
            np.sign(full_change),
            settings.confidence,
            INTERVAL_METHODS[settings.interval or "profile"],
        )
        measures["ic50_low"], measures["ic50_high"] = np.minimum(low, dose), np.maximum(high, dose)
    return measures


def find_dose_at_response(
    results: Mapping[str, np.ndarray], evidence: Evidence, level: FloatArray | float, settings: Settings
) -> FloatArray:
    """Return the dose at which each curve reaches `level`, coming from the control level.

    It is zero if the curve is past `level` at its lowest dose, and infinite if it never reaches it.
    """
    level = np.broadcast_to(level, len(evidence.control))
    families = list(iter_fitted_curves(results, "model", settings))
    dose = evaluate_by_family(families, lambda curves, rows: curves.find_first_crossing(level[rows]), level.shape)
    first = evaluate_by_family(
        families, lambda curves, rows: curves.predict_response(evidence.min_dose[rows]), level.shape
    )
    side = (first - level) * (evidence.control - level)
    return np.where(side < 0, 0.0, np.where((side > 0) & ~(dose >= evidence.min_dose), np.inf, dose))


def compute_target_limits(
    examination: Examination,
    mask: BoolArray,
    is_averaged: BoolArray,
    model_names: np.ndarray,
    target: ResponseTarget,
    direction: FloatArray | None,
    confidence: float,
    method: IntervalMethod,
) -> FloatArray:
    """Return (2, curve): the limits of the dose at which each curve in `mask` reaches `target`.

    They come from the posterior where `is_averaged`, and else from the best fit of `model_names` by `method`.
    `direction` is None for an ECx, and otherwise 1 for a rise and −1 for a fall.
    """
    settings = examination.settings
    limits = np.full((2, len(mask)), np.nan)
    for batch_rows, posterior in examination.iter_posteriors(mask & is_averaged):
        for intervals in CredibleIntervals.iter_chunks(posterior, (1 - confidence) / 2):
            rows = batch_rows[intervals.curve_slice]
            if direction is None:
                limits[:, rows] = intervals.compute_ec_limits(target.plateau)
            else:
                limits[:, rows] = intervals.compute_target_dose_limits(target.take(rows), direction[rows])
    if len(best_fit_rows := np.flatnonzero(mask & ~is_averaged)):
        for fits in fit_points(examination.points.take_curves(best_fit_rows), settings):  # only one model is stored
            rows = best_fit_rows[fits.batch.rows]
            indices = fits.get_candidate_indices(model_names[rows])
            limits[:, rows] = compute_dose_limits(fits, indices, method, target.take(rows), confidence)
    return limits


def _compute_log_ratio_area(
    results: BlockResults, evidence: Evidence, untreated: FloatArray, settings: Settings
) -> FloatArray:
    """A ratio can rise without end but fall only to zero, so distances are folds: a halving equals a doubling."""
    positions = (np.arange(RATIO_QUADRATURE_STEPS)[:, None] + 0.5) / RATIO_QUADRATURE_STEPS

    def compute_area(curves: Curves, rows: IntArray) -> FloatArray:
        dose = evidence.min_dose[rows] * (evidence.max_dose[rows] / evidence.min_dose[rows]) ** positions
        ratio = np.maximum(curves.predict_response(dose) / untreated[rows], MIN_RATIO)
        return np.abs(untreated[rows]) * sum_rows(np.abs(np.log(ratio))) / RATIO_QUADRATURE_STEPS

    return evaluate_by_family(iter_fitted_curves(results, "model", settings), compute_area, untreated.shape)
