"""The variation in potency between the runs that one curve pools, and the limits that include it.

Each run follows the pooled curve, shifted along log dose. The shifts are normal, with the SD τ. A group's distribution
of τ is estimated from its sample, and each curve's own shifts update it. So a large screen of consistent runs has
normal limits with a common τ, while a lone curve, or one whose runs clearly disagree, has nearly a t interval.

`run` is an array of shape (curve, point). Points of a curve with equal values in it belong to one run.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

import numpy as np
lazy from scipy.special import ndtri, softmax

from eadrm_dist.core.points import BoolArray, FloatArray, IntArray, Points
from eadrm_dist.fitting.estimate import iter_fitted_curves, make_averaged_curves
from eadrm_dist.inference.examination import DIRECTION_P_VALUE, Examination
from eadrm_dist.inference.prior_estimation import thin_rows
from eadrm_dist.inference.random_effects import (
    ConditionalPosterior,
    Runs,
    compute_conditional_posterior,
    find_mixture_quantile,
)
from eadrm_dist.models.curves import Curves
from eadrm_dist.settings import Settings

MIN_SERIES_DOSES = 3  # a run with fewer distinct positive doses shows no potency
CURVE_PARAMETER_COUNT = 4
MAX_BORROWED_DOF = 4.0  # few, because the screen's noise includes the variation between runs
MIN_SHIFT_VARIANCE = 1e-8  # keeps the likelihood finite for runs without noise
MAX_SHIFT_VARIANCE = 1e8  # and for runs on a flat curve
DERIVATIVE_STEP = 1e-3  # in ln dose
MAX_SHIFT_STEPS = (1.5, 1.5, 1.0, 0.5, 0.25, 0.125)  # in ln dose, for each Gauss-Newton iteration

# The values of τ, in ln dose: zero, and 0.02 to 2.5 decades.
SD_NODES = np.log(10) * np.r_[0.0, np.geomspace(0.02, 2.5, 19)]
# The built-in distribution of τ is zero with this probability, and otherwise has Jeffreys's prior for the total SD of a
# run with this standard error.
ZERO_SD_PROBABILITY = 0.45
TYPICAL_SHIFT_ERROR = 0.07 * np.log(10)
BUILT_IN_CURVES = 1.0  # the number of curves that it is worth
MAX_LEARNING_CURVES = 1_000
LEARNING_ROUNDS = 200  # of expectation and maximisation


class RunShifts(NamedTuple):
    """The shifts of the runs of some curves. Each field has the curve as its first axis."""

    rows: IntArray
    log_likelihood: FloatArray  # (curve, node of τ)
    variance_fraction: FloatArray  # the variance of the pooled log potency over τ², which is 1 / n for n equal runs
    noise_fraction: FloatArray  # the SD of the residuals with the shifts over that without them


class RunVariation(NamedTuple):
    """The posterior of the error that variation between runs adds to the log potency of the curves at `rows`."""

    rows: IntArray
    probability: FloatArray  # (curve, node of τ)
    variance: FloatArray  # (curve, node of τ)
    noise_fraction: FloatArray

    @classmethod
    def from_results(cls, examination: Examination, run: FloatArray, results: Mapping[str, np.ndarray]) -> Self:
        """Estimate the variation about the fitted curves in `results`, for those with several dose series."""
        families = iter_fitted_curves(results, "model", examination.settings)
        shifts = _measure_shifts(examination, run, families)
        weights = examination.prior.run_sd_weights
        log_prior = np.log(weights if len(weights) else _make_built_in_weights())
        variance = shifts.variance_fraction[:, None] * SD_NODES**2
        return cls(shifts.rows, softmax(shifts.log_likelihood + log_prior, axis=1), variance, shifts.noise_fraction)

    def widen_limits(self, estimate: FloatArray, low: FloatArray, high: FloatArray, confidence: float) -> None:
        """Add this variation in place to the limits `low` and `high` of the doses `estimate`. None becomes narrower."""
        level = (1 + confidence) / 2
        for limit, sign in ((low, -1), (high, 1)):
            margin = sign * np.log(limit[self.rows] / estimate[self.rows])
            if not (is_closed := np.isfinite(margin)).any():
                continue
            # The pooled fit took the differences between runs for noise, and they must not count twice.
            within_variance = ((margin * self.noise_fraction)[is_closed, None] / ndtri(level)) ** 2
            sd = np.sqrt(np.maximum(within_variance + self.variance[is_closed], MIN_SHIFT_VARIANCE))
            errors = ConditionalPosterior(np.zeros(sd.shape), sd, np.zeros(sd.shape))
            total_margin = find_mixture_quantile(errors, self.probability[is_closed], level)
            limit[self.rows[is_closed]] *= np.exp(sign * np.maximum(total_margin - margin[is_closed], 0))


def includes_run_variation(settings: Settings) -> bool:
    """Return whether limits include the variation between runs. Those of a best fit describe only the pooled points."""
    return settings.estimate == "average" and not settings.interval


def estimate_run_sd_weights(examination: Examination, run: FloatArray) -> FloatArray:
    """Estimate the probability of each of `SD_NODES` from a group's sample. It is empty if no responder has runs."""
    rows = np.flatnonzero(examination.p_value < DIRECTION_P_VALUE)
    rows = rows[np.unique(_find_series(examination.points.take_curves(rows), run[rows]).curve)]
    mask = np.zeros(examination.points.curve_count, bool)
    mask[thin_rows(rows, MAX_LEARNING_CURVES)] = True
    families = (
        (batch_rows, make_averaged_curves(posterior.compute_estimate(), examination.settings))
        for batch_rows, posterior in examination.iter_posteriors(mask)
    )
    likelihood = softmax(_measure_shifts(examination, run, families).log_likelihood, axis=1)
    if not (curve_count := len(likelihood)):
        return np.zeros(0)
    weights = built_in_weights = _make_built_in_weights()
    for _ in range(LEARNING_ROUNDS):
        joint = likelihood * weights
        # A curve's own runs update these weights later, so the sample counts for one curve less.
        counts = (curve_count - 1) * np.mean(joint / joint.sum(axis=1, keepdims=True), axis=0)
        weights = (counts + BUILT_IN_CURVES * built_in_weights) / (curve_count - 1 + BUILT_IN_CURVES)
    return weights


def _make_built_in_weights() -> FloatArray:
    """Return the probability of each of `SD_NODES` before any run is seen."""
    density = SD_NODES[1:] ** 2 / (SD_NODES[1:] ** 2 + TYPICAL_SHIFT_ERROR**2)
    return np.r_[ZERO_SD_PROBABILITY, (1 - ZERO_SD_PROBABILITY) * density / density.sum()]


class DoseSeries(NamedTuple):
    """The runs that are dose series, in the curves that have several. They are sorted by curve."""

    curve: IntArray  # of each series
    point_series: IntArray  # (curve, point): the index of each point's series, or −1


def _find_series(points: Points, run: FloatArray) -> DoseSeries:
    """Find the runs with `MIN_SERIES_DOSES`, in the curves in which the dose ranges of such runs overlap.

    Plates that each hold one dose, or one part of the range, do not repeat the experiment.
    """
    dose = np.broadcast_to(points.dose, run.shape)
    curve, point = np.nonzero(points.valid_mask & (dose > 0) & ~np.isnan(run))
    order = np.lexsort((dose[curve, point], run[curve, point], curve))
    curve = curve[order]
    point = point[order]
    log_dose = np.log(dose[curve, point])
    is_run_start = (np.diff(curve, prepend=-1) != 0) | (np.diff(run[curve, point], prepend=np.nan) != 0)
    run_index = np.cumsum(is_run_start) - 1
    run_curve = curve[is_run_start]
    low = log_dose[is_run_start]
    high = log_dose[np.roll(is_run_start, -1)]
    is_new_dose = is_run_start | (np.diff(log_dose, prepend=np.nan) != 0)
    is_series: BoolArray = np.bincount(run_index[is_new_dose]) >= MIN_SERIES_DOSES

    # In order of their lowest doses, some series starts before its predecessor ends unless all are disjoint.
    ordered = np.flatnonzero(is_series)[np.lexsort((low[is_series], run_curve[is_series]))]
    earlier, later = ordered[:-1], ordered[1:]
    is_overlap = (run_curve[earlier] == run_curve[later]) & (low[later] < high[earlier])
    is_series &= np.isin(run_curve, run_curve[later[is_overlap]])
    point_series = np.full(dose.shape, -1)
    point_series[curve, point] = np.where(is_series, np.cumsum(is_series) - 1, -1)[run_index]
    return DoseSeries(run_curve[is_series], point_series)


def _measure_shifts(
    examination: Examination, run: FloatArray, families: Iterable[tuple[IntArray, Curves]]
) -> RunShifts:
    """Fit the shifts of the curves in `families` that have several dose series."""
    parts = [RunShifts(np.zeros(0, int), np.zeros((0, len(SD_NODES))), np.zeros(0), np.zeros(0))]
    for rows, curves in families:
        series = _find_series(examination.points.take_curves(rows), run[rows])
        indices, series_curve = np.unique(series.curve, return_inverse=True)
        if len(indices):
            series = DoseSeries(series_curve, series.point_series[indices])
            parts.append(_fit_shifts(examination, rows[indices], curves.take_rows(indices), series))
    shifts = RunShifts._make(map(np.concatenate, zip(*parts, strict=True)))
    is_finite = np.isfinite(shifts.log_likelihood).all(axis=1) & np.isfinite(shifts.variance_fraction)
    return RunShifts._make(field[is_finite] for field in shifts)


def _fit_shifts(examination: Examination, rows: IntArray, curves: Curves, series: DoseSeries) -> RunShifts:
    """Fit a shift along ln dose to each of the `series`, by least squares about the pooled `curves` at `rows`."""
    points, point_count = examination.weight_points(rows)
    is_used = series.point_series >= 0
    point_series = series.point_series[is_used]
    dose, response, weight = (np.broadcast_to(values, is_used.shape)[is_used] for values in points)
    point_curves = curves.take_rows(series.curve[point_series])

    def predict_shifted(shift: FloatArray) -> FloatArray:
        return point_curves.predict_response(dose * np.exp(-shift)[point_series])

    def sum_by_series(values: FloatArray) -> FloatArray:
        return np.bincount(point_series, weight * values)

    def sum_by_curve(values: FloatArray) -> FloatArray:
        return np.bincount(series.curve, values)

    shift = np.zeros(len(series.curve))
    mean = pooled_mean = predict_shifted(shift)
    influence = sum_by_series((predict_shifted(shift + DERIVATIVE_STEP) - mean) ** 2)
    for max_step in MAX_SHIFT_STEPS:
        derivative = (predict_shifted(shift + DERIVATIVE_STEP) - mean) / DERIVATIVE_STEP
        step = sum_by_series(derivative * (response - mean)) / sum_by_series(derivative**2)
        shift += np.clip(np.nan_to_num(step), -max_step, max_step)
        mean = predict_shifted(shift)
    # The secant, unlike the tangent, keeps the evidence of a run whose transition has left the tested doses.
    secant_end = np.where(np.abs(shift) < DERIVATIVE_STEP, DERIVATIVE_STEP, shift)
    information = sum_by_series((predict_shifted(secant_end) - pooled_mean) ** 2) / secant_end**2

    noise_ss, noise_dof = examination.noise_prior.take(rows)
    borrowed_dof = noise_dof if examination.settings.noise else np.minimum(noise_dof, MAX_BORROWED_DOF)
    borrowed_ss = borrowed_dof * noise_ss / noise_dof * examination.unit[rows] ** 2
    pooled_dof = borrowed_dof + np.minimum(is_used.sum(axis=1), point_count) - CURVE_PARAMETER_COUNT
    shifted_dof = np.maximum(pooled_dof - (np.bincount(series.curve) - 1), 1)
    pooled_variance = (borrowed_ss + sum_by_curve(sum_by_series((response - pooled_mean) ** 2))) / pooled_dof
    variance = (borrowed_ss + sum_by_curve(sum_by_series((response - mean) ** 2))) / shifted_dof

    shift_variance = np.clip(variance[series.curve] / information, MIN_SHIFT_VARIANCE, MAX_SHIFT_VARIANCE)
    runs = Runs(shift, np.zeros(len(shift), int), np.nan_to_num(shift_variance, nan=MAX_SHIFT_VARIANCE), series.curve)
    return RunShifts(
        rows,
        compute_conditional_posterior(runs, SD_NODES**2).log_marginal_likelihood,
        sum_by_curve(influence**2) / sum_by_curve(influence) ** 2,
        np.sqrt(np.fmin(variance / pooled_variance, 1.0)),
    )
