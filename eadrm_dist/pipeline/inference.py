"""From a block's points and its priors to every result that comes before the hit call."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from eadrm_dist.core.points import BoolArray, FloatArray, IntArray, Points
from eadrm_dist.core.variables import BlockResults, Evidence, Flag, Status, combine_flags
from eadrm_dist.fitting.batch import MAX_BATCH_ELEMENTS, iter_batches, to_slice_if_contiguous
from eadrm_dist.fitting.estimate import evaluate_by_family, iter_fitted_curves, make_averaged_curves
from eadrm_dist.fitting.likelihood import apply_weighting, get_likelihood
from eadrm_dist.inference.examination import MIN_SHIFT_FRACTION, Examination
from eadrm_dist.inference.fdr import quantise_p_values
from eadrm_dist.inference.measures import compute_measures
from eadrm_dist.inference.prior import Prior, Priors, compute_prior_keys
from eadrm_dist.inference.prior_estimation import estimate_prior
from eadrm_dist.inference.run_variation import RunVariation, estimate_run_sd_weights, includes_run_variation
from eadrm_dist.models import get_requested_models
from eadrm_dist.models.curves import Curves
from eadrm_dist.pipeline.best_fit import (
    TRANSITION_EFFECT_FRACTIONS,
    compute_best_fits,
    compute_shape_flags,
)
from eadrm_dist.pipeline.blocks import BlockInput, GroupSample, estimate_relative_cost
from eadrm_dist.settings import Settings

MIN_PADDED_WIDTH = 16  # padding up to this many points costs less than splitting a block would
LENGTH_CLASS_RATIO = 4  # between the longest and the shortest curves that share an array
SAMPLED_LENGTH_QUANTILE = 0.9
FLAG_PROBABILITY = 0.9  # at which two phases are clear
CLEAN_FIT_VARIANCE_RATIO = 0.75  # selecting a model gains less than this by chance
POOR_FIT_SD_RATIO = 3.0  # of a curve's residuals to the screen's noise
OTHER_SCALE_SD_RATIO = 20.0  # sampling alone puts no curve's SD this far from the screen's
MIN_SPARE_POINTS = 3  # beyond a best fit's parameters
MIN_AVERAGED_POINTS = 5  # an estimate borrows its noise, so it needs only one point beyond a sigmoid's four parameters
BASELINE_EFFECT_FRACTION = 0.2  # two doses must lie below this much of the effect to show a baseline


@np.errstate(all="ignore")
def estimate_group_prior(sample: GroupSample, settings: Settings) -> Prior:
    """Estimate the prior of a group from a sample of its curves."""
    lengths = sample.points.lengths
    # The few longest curves would add little but padding.
    width = max(int(np.quantile(lengths, SAMPLED_LENGTH_QUANTILE)), MIN_PADDED_WIDTH) if len(lengths) else 1
    rows = np.flatnonzero(lengths <= LENGTH_CLASS_RATIO * width)
    points, run = _select_points(sample.points, sample.run, rows, int(lengths[rows].max(initial=1)))
    points = apply_weighting(points, settings)
    prior = estimate_prior(points, settings).round()
    if run is None or not points.curve_count or not includes_run_variation(settings):
        return prior
    examination = Examination(points, prior, prior.apply_scale(settings))
    return replace(prior, run_sd_weights=estimate_run_sd_weights(examination, run)).round()


@np.errstate(all="ignore")
def fit_and_test_block(
    inputs: BlockInput, settings: Settings, priors: Priors, results: BlockResults, has_best_fits: bool
) -> None:
    """Fill the block's `results`, which hold its best fits already if `has_best_fits`."""
    priors_by_index = [priors[group] for group in inputs.group_names]
    # Groups on one scale are searched together, which is far quicker where they are many.
    search_keys = (compute_prior_keys(prior, settings)["search"] for prior in priors_by_index)
    shares_search = len(priors_by_index) == 1 or len(set(search_keys)) == 1
    for rows, width in _split_by_length(inputs.points):
        points, run = _select_points(inputs.points, inputs.run, rows, width)
        points = apply_weighting(points, settings)
        with _select_results(results, rows) as class_results:
            if shares_search and not has_best_fits:
                _fill_best_fits(points, settings, priors_by_index[0], class_results)
            for group_rows, prior in _split_by_group(inputs.group_indices[rows], priors_by_index):
                group_points, group_run = _select_points(points, run, group_rows, width)
                with _select_results(class_results, group_rows) as group_results:
                    if not shares_search and not has_best_fits:
                        _fill_best_fits(group_points, settings, prior, group_results)
                    _fill_inferences(group_points, group_run, settings, prior, group_results)
    flags = Evidence.from_results(results).flags
    is_failed = inputs.failed_plate_mask
    flags[is_failed] = np.nan_to_num(flags[is_failed]).astype(np.uint16) | Flag.FAILED_PLATE.value


def _split_by_length(points: Points) -> list[tuple[IntArray | slice, int]]:
    """Return the rows and the width of each class of curves, so that a few long ones do not widen all arrays."""
    if (width := points.response.shape[1]) <= MIN_PADDED_WIDTH:
        return [(slice(None), width)]
    lengths = np.maximum(points.lengths, MIN_PADDED_WIDTH)
    classes = np.ceil(np.log(lengths) / np.log(LENGTH_CLASS_RATIO))
    if classes.min() == classes.max():
        return [(slice(None), lengths.max())]
    return [(np.flatnonzero(classes == value), lengths[classes == value].max()) for value in np.unique(classes)]


def _select_points(
    points: Points, run: FloatArray | None, rows: IntArray | slice, width: int
) -> tuple[Points, FloatArray | None]:
    """Return the first `width` points of the curves at `rows`, and their `run` indices if there are any."""
    selected = Points(*(values[:, :width] for values in points)).take_curves(rows)
    return Points(*map(np.ascontiguousarray, selected)), None if run is None else run[rows, :width]


def _split_by_group(group_indices: IntArray, priors: Sequence[Prior]) -> list[tuple[IntArray | slice, Prior]]:
    """Return the rows and the prior of each group that has a curve."""
    if len(priors) == 1:
        return [(slice(None), priors[0])]
    return [(np.flatnonzero(group_indices == index), priors[index]) for index in np.unique(group_indices)]


@contextmanager
def _select_results(results: BlockResults, rows: IntArray | slice) -> Iterator[BlockResults]:
    """Yield the `results` of the curves at `rows`, and write any changes back."""
    selected = {name: values[rows] for name, values in results.items()}
    yield selected
    if not isinstance(rows, slice):  # a slice gave views
        for name, values in selected.items():
            results[name][rows] = values


def find_outliers(points: Points, results: BlockResults, settings: Settings) -> BoolArray | None:
    """Return the mask of the points that a robust loss sets aside, or None for any other loss."""
    if not (likelihood := get_likelihood(settings)).has_outliers:
        return None
    dose = np.broadcast_to(points.dose, points.response.shape)
    best_fits = iter_fitted_curves(results, "model", settings, use_estimate=False)
    mean = evaluate_by_family(best_fits, lambda curves, rows: curves.predict_response(dose[rows].T), dose.shape[::-1])
    return likelihood.detect_outliers(points, mean, results["loss_scale"])


def _fill_best_fits(points: Points, settings: Settings, prior: Prior, results: BlockResults) -> None:
    # A cheap fit needs little memory for each curve, and larger batches to hide Python.
    batches = iter_batches(points, MAX_BATCH_ELEMENTS * (3 if estimate_relative_cost(settings) == 1 else 1))
    compute_best_fits(points, batches, prior.apply_scale(settings), prior, results)


def _fill_inferences(
    points: Points, run: FloatArray | None, settings: Settings, prior: Prior, results: BlockResults
) -> None:
    """Add the p-value, the estimate, the evidence and the measures to `results`, which hold the best fits."""
    settings = prior.apply_scale(settings)
    examination = Examination(
        points, prior, settings, find_outliers(points, results, settings), results.get("dispersion")
    )
    is_fitted = results["status"] == Status.OK.value
    evidence = Evidence.from_results(results)
    evidence.prior_digest[:] = np.where(is_fitted, prior.digest, np.nan)
    evidence.control[:] = np.where(is_fitted, prior.levels.control, np.nan)
    evidence.full_effect[:] = np.where(is_fitted, prior.levels.full_effect, np.nan)
    results["p_value"][:] = np.where(is_fitted, quantise_p_values(np.nan_to_num(examination.p_value, nan=1.0)), np.nan)

    _copy_best_fits(examination, evidence)
    is_averaged = np.zeros(len(is_fitted), bool)
    dose_gaps = np.full((2, len(is_fitted)), np.nan)
    if settings.estimate == "average":
        # A curve that selects a bell-shaped model or the user's own formula keeps its best fit.
        other_models = [model.name for model in get_requested_models(settings) if not model.family.can_be_averaged]
        is_averaged = is_fitted & ~np.isin(results["model"], other_models) if other_models else is_fitted
        _fill_estimates(examination, is_averaged, results, evidence, dose_gaps)
    _fill_effect_sizes(examination, is_averaged, results, evidence)
    for name, values in compute_measures(results, evidence, examination).items():
        results[name][:] = values
    if run is not None and includes_run_variation(settings):
        variation = RunVariation.from_results(examination, run, results)
        variation.widen_limits(evidence.ec50, evidence.ec50_low, evidence.ec50_high, settings.confidence)
        if "ic50" in results:
            variation.widen_limits(results["ic50"], results["ic50_low"], results["ic50_high"], settings.confidence)
    if not settings.interval:
        _widen_limits(evidence.ec50_low, evidence.ec50_high, dose_gaps)
        if "ic50" in results:
            _widen_limits(results["ic50_low"], results["ic50_high"], dose_gaps)


def _widen_limits(low: FloatArray, high: FloatArray, dose_gaps: FloatArray) -> None:
    """Extend the limits in place to the ends of each gap that holds them."""
    rows = np.flatnonzero((low < dose_gaps[1]) & (high > dose_gaps[0]))
    low[rows] = np.minimum(low[rows], dose_gaps[0, rows])
    high[rows] = np.maximum(high[rows], dose_gaps[1, rows])


def _copy_best_fits(examination: Examination, evidence: Evidence) -> None:
    """Fill the `evidence` that describes each curve's effect from its best fit."""
    first, last = examination.end_levels
    # A least-squares fit cannot show the size of a bell, nor of an effect beside a gross error.
    is_missed = examination.is_bell | examination.outliers.any(axis=1) | np.isnan(evidence.fit_effect)
    start = np.where(is_missed, first, evidence.fit_start_response)
    end = np.where(examination.is_bell, examination.peak_level, np.where(is_missed, last, start + evidence.fit_effect))
    is_saturated = examination.is_saturated
    is_fitted = ~np.isnan(evidence.prior_digest)
    evidence.start_response[:] = np.where(is_fitted, np.where(is_saturated, evidence.control, start), np.nan)
    evidence.effect[:] = end - evidence.start_response
    evidence.ec50[:] = np.where(is_saturated, 0.0, evidence.fit_ec50)
    evidence.ec50_low[:] = np.where(is_saturated, 0.0, evidence.fit_ec50_low)
    evidence.ec50_high[:] = np.where(is_saturated, evidence.min_dose, evidence.fit_ec50_high)
    evidence.is_baseline_known[:] = is_saturated | (evidence.fit_is_baseline_known == 1)
    has_few_points = evidence.fit_dof < MIN_SPARE_POINTS
    evidence.flags[:] = np.nan_to_num(evidence.fit_flags) + Flag.FEW_DEGREES_OF_FREEDOM.value * has_few_points


def _fill_estimates(
    examination: Examination, mask: BoolArray, results: BlockResults, evidence: Evidence, dose_gaps: FloatArray
) -> None:
    """For the curves in `mask`, replace the `results` and `evidence` by the posterior's, and fill `dose_gaps`."""
    settings, levels = examination.settings, examination.prior.levels
    for batch_rows, posterior in examination.iter_posteriors(mask):
        rows, batch = to_slice_if_contiguous(batch_rows), posterior.batch
        estimate = posterior.compute_estimate()
        low, high, last_response = (estimate.pop(name) for name in ("low", "high", "top"))
        for name, values in estimate.items():
            results[name][rows] = values
        curves = make_averaged_curves(estimate, settings)
        if settings.interval:
            low, high = evidence.ec50_low[rows], evidence.ec50_high[rows]
        evidence.start_response[rows] = estimate["baseline"]
        evidence.effect[rows] = last_response - estimate["baseline"]
        evidence.is_baseline_known[rows] = True
        evidence.ec50[rows] = estimate["midpoint"]

        is_slope_free = ~examination.is_saturated[rows] & ("slope" not in settings.fixed)
        flags = compute_shape_flags(curves, batch.positive_dose, is_slope_free)
        is_step = flags & Flag.SLOPE_NOT_DETERMINED > 0
        if len(steps := np.flatnonzero(is_step)):
            step_curves = make_averaged_curves({name: values[steps] for name, values in estimate.items()}, settings)
            dose_gaps[:, batch_rows[steps]] = _find_dose_gaps(step_curves, batch.positive_dose[:, steps])
        evidence.ec50_low[rows] = np.minimum(low, estimate["midpoint"])
        evidence.ec50_high[rows] = np.maximum(high, estimate["midpoint"])

        # A default bound matters only while the slope is in doubt.
        fit_flags = evidence.flags[rows].astype(np.uint16)
        flags |= fit_flags & combine_flags({Flag.PARAMETER_AT_BOUND: is_step | bool(settings.bounds)})
        flags |= fit_flags & Flag.OUTLIER_DOWNWEIGHTED.value
        flags |= combine_flags({Flag.FEW_DEGREES_OF_FREEDOM: results["n_points"][rows] < MIN_AVERAGED_POINTS})
        if not batch.has_zero_dose and np.isnan(levels.control) and not levels.has_common_baseline:
            second_dose = batch.dose[min(1, batch.dose_count - 1)]
            is_unseen = curves.compute_effective_dose(BASELINE_EFFECT_FRACTION) < second_dose
            flags |= combine_flags({Flag.BASELINE_NOT_DETERMINED: is_unseen})
        evidence.flags[rows] = flags


def _find_dose_gaps(curves: Curves, dose: FloatArray) -> FloatArray:
    """Return (2, curve): the neighbouring doses between which a curve makes its whole transition, or else NaN.

    The points of such a curve allow any steepness, and so any potency within the gap.
    """
    start, end = curves.compute_effective_dose(np.c_[[*TRANSITION_EFFECT_FRACTIONS]])
    before = np.where(dose < start, dose, 0.0).max(axis=0)
    after = np.where(dose >= start, dose, np.inf).min(axis=0)
    return np.where((before > 0) & (after > end) & (after < np.inf), [before, after], np.nan)


def _fill_effect_sizes(
    examination: Examination, is_averaged: BoolArray, results: BlockResults, evidence: Evidence
) -> None:
    """Fill the noise, the size of each effect beside the noise and the scale, and the flags that the test raises."""
    prior, test = examination.prior, examination.evidence
    levels, transform, unit = prior.levels, prior.transform, examination.unit
    start, effect = evidence.start_response, evidence.effect
    end = start + effect

    variance = examination.variance
    if transform.is_homoscedastic:  # the best fit shows the noise of a clean curve better than the grid does
        prior_ss, prior_dof = examination.noise_prior
        fit_variance = (prior_ss + test.tie_ss + results["rss"] / unit**2) / (prior_dof + evidence.fit_dof)
        variance = np.where(fit_variance < CLEAN_FIT_VARIANCE_RATIO * variance, fit_variance, variance)
    sd = np.sqrt(variance / examination.untreated_weight)
    noise = sd * transform.compute_sd_factor(start, unit, examination.untreated_weight)
    results["noise"][:] = np.where(np.isnan(start), np.nan, noise)
    dose_fraction = np.sqrt(test.dose_count / test.point_count)
    evidence.signal_to_noise[:] = np.abs(transform.apply(end, unit) - transform.apply(start, unit)) / (
        sd * dose_fraction
    )

    is_opposite = (effect * levels.full_change < 0) & (not levels.is_bidirectional)
    is_shifted = examination.is_far_from_baseline(examination.first_level, noise * dose_fraction)
    is_displaced = examination.is_far_from_baseline(start) & is_shifted
    # A return to the control level, as after carry-over or a dead well at the lowest dose, is no effect.
    beyond_control = np.clip((end - levels.control) * np.sign(effect), 0.0, np.abs(effect))
    size = np.where(is_opposite | is_displaced | levels.is_bidirectional, beyond_control, np.abs(effect))
    evidence.effect_fraction[:] = size / abs(levels.full_change)

    # An estimate that starts far from the screen's baseline has missed a transition below the doses, or an artefact.
    start_offset, end_offset = start - levels.baseline, end - levels.baseline
    typical_noise = prior.compute_noise_sd(start) / np.sqrt(examination.untreated_weight)
    is_displaced &= is_averaged & (np.abs(start_offset) > MIN_SHIFT_FRACTION * levels.full_effect)
    is_displaced &= np.abs(np.log(noise / typical_noise)) < np.log(OTHER_SCALE_SD_RATIO)
    if len(rows := np.flatnonzero(is_displaced)):
        remaining = end_offset[rows] / start_offset[rows]
        evidence.ec50[rows] = np.select(
            [np.abs(remaining) < 0.5, (remaining > 0) & (remaining < 2)], [np.nan, 0.0], evidence.ec50[rows]
        )
        evidence.ec50_low[rows] = 0.0

    residual_variance = test.residual_ss / np.maximum(examination.residual_dof, 1)
    total_sd = np.sqrt(test.total_ss / test.null_dof) * unit
    flags = {
        Flag.SINGLE_POINT_EFFECT: examination.add_shift(test.weakest_log_bayes_factor) < 0,
        Flag.POOR_FIT: residual_variance > POOR_FIT_SD_RATIO**2 * prior.model.variances.typical_variance,
        Flag.NON_MONOTONE: examination.is_non_monotone,
        Flag.BIPHASIC: test.biphasic_probability > FLAG_PROBABILITY,
        Flag.OPPOSITE_DIRECTION: is_opposite,
        Flag.OUTLIER_DOWNWEIGHTED: examination.outliers.any(axis=1) & is_averaged,
        Flag.SHIFTED_AT_LOWEST_DOSE: examination.is_saturated | is_shifted,
        Flag.SMALLER_SCALE_THAN_SCREEN: (
            OTHER_SCALE_SD_RATIO * total_sd < np.sqrt(prior.model.variances.typical_variance)
        )
        & (not levels.is_proportional),
    }
    # The best fit keeps a gross error, and is then a poor one.
    flags[Flag.POOR_FIT] |= examination.outliers.any(axis=1) & ~is_averaged & (examination.settings.loss == "squared")
    evidence.flags[:] = np.where(np.isnan(start), 0, evidence.flags.astype(np.uint16) | combine_flags(flags))
