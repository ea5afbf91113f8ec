"""Curves under their screen's prior: the test of each, and the points and the posterior that follow from it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from eadrm_dist.core.points import BoolArray, FloatArray, IntArray, Points
from eadrm_dist.fitting.batch import CurveBatch, iter_batches
from eadrm_dist.fitting.estimate import CurveOutline, CurvePrior, Posterior
from eadrm_dist.fitting.likelihood import OUTLIER_WEIGHT, get_likelihood
from eadrm_dist.fitting.selection import NoisePrior
from eadrm_dist.inference.effect_model import build_shape_grid
from eadrm_dist.inference.prior import FAR_SPREADS, Prior
from eadrm_dist.kernels.bayes_factor import NON_MONOTONE, POSITION_STEPS
from eadrm_dist.settings import Settings

# An effect that is complete at the lowest dose shifts the whole curve. Such shifts are uniform from this fraction of
# the full effect onward, since a smaller one is likelier to be a plate's offset, and are this fraction of all effects.
MIN_SHIFT_FRACTION = 0.2
SHIFT_PRIOR_PROBABILITY = 0.05
BASELINE_DOF = 10  # of Student's t, for the heavy tails of baselines
BASELINE_LOG_NORMALISER = -0.9439  # of that density

MIN_OUTLIER_FRACTION = (
    0.15  # of the effect; the estimate stays Gaussian about smaller errors, which real replicates favour
)
LEVELLED_FRACTION = 0.1  # a sigmoid has levelled off once it is this close to an asymptote
GRID_ERROR = 0.03  # of a level, as a fraction of the full effect
SIGMOID_PARAMETER_COUNT = 3  # that the grid spends in effect, as the slope matters little
MAX_BORROWED_DOF = 24.0  # by the estimate, since real curves miss their model by more than their noise
MIN_REPLICATE_DOF = 6  # with fewer, replicates agree closely by chance too often
STATED_NOISE_DOF = 10_000.0
TREND_P_VALUE = 0.25  # above it the posterior stays near the prior, and a few nodes integrate it
DIRECTION_P_VALUE = 0.02


class Examination:
    """The test of curves that have the weights of the fit. `settings` hold the scale of `prior`.

    `outliers` are those that a robust loss found, and `dispersion` is that of each curve's counts. Sums of squares and
    variances are those of the transformed responses; levels are in the response's own unit.
    """

    def __init__(
        self,
        points: Points,
        prior: Prior,
        settings: Settings,
        outliers: BoolArray | None = None,
        dispersion: FloatArray | None = None,
    ) -> None:
        self.prior = prior
        self.settings = settings
        self.dispersion = dispersion
        self.untreated_weight = _get_untreated_weight(points)
        if settings.noise:  # it is the SD of an untreated point
            points = points._replace(weight=points.weight / self.untreated_weight[:, None])
            self.untreated_weight = np.ones(1)
        self.points = points
        self.unit = prior.transform.compute_curve_units(points)
        self.transformed = points._replace(response=prior.transform.apply(points.response, self.unit[:, None]))
        self.evidence, self.outliers = prior.model.evaluate(self.transformed)
        self.shape_index = np.nan_to_num(self.evidence.shape_index).astype(int)
        self.has_zero_dose = self.evidence.has_zero_dose == 1
        if len(rows := np.flatnonzero(self.outliers.any(axis=1))):
            self.outliers[rows] &= self._find_large_residuals(rows)
        if outliers is not None:
            self.outliers |= outliers

    def _find_large_residuals(self, rows: IntArray) -> BoolArray:
        """Return the mask of the points that miss the best shape by enough to mislead the estimate."""
        points = self.points.take_curves(rows)
        position = _compute_grid_positions(points)
        predicted = self._predict_shapes(position, rows)
        residual = points.response.T - predicted
        effect_size = np.fmax(np.ptp(predicted, axis=0), abs(self.prior.levels.full_change))
        is_large = np.abs(residual) > MIN_OUTLIER_FRACTION * effect_size

        # Where the other points have not levelled off, they set no bound on how far the next one can go.
        is_kept = (points.valid_mask & ~self.outliers[rows]).T
        first = position.min(axis=0, where=is_kept, initial=POSITION_STEPS + 1)
        last = position.max(axis=0, where=is_kept, initial=0)
        first_shape, last_shape = build_shape_grid().values[[first, last], self.shape_index[rows]]
        is_onward = residual * self.evidence.height[rows] > 0
        is_extrapolated = (position > last) & is_onward & (last_shape < 1 - LEVELLED_FRACTION)
        is_extrapolated |= (position < first) & ~is_onward & (first_shape > LEVELLED_FRACTION)
        return (is_large & ~(is_extrapolated & (self.effect_probability[rows] > 0.5))).T

    @cached_property
    def effect_probability(self) -> FloatArray:
        """The posterior probability that the response changes over the doses."""
        return self.prior.model.compute_effect_probability(self.evidence.log_bayes_factor)

    @cached_property
    def noise_prior(self) -> NoisePrior:
        """What each curve borrows from those that are about as noisy."""
        if self.settings.noise:
            dof = np.full(self.points.curve_count, STATED_NOISE_DOF)
            return NoisePrior(self.settings.noise**2 * dof, dof)
        variances = self.prior.model.variances
        variance = self.evidence.residual_ss / self.residual_dof
        return variances.get_local_prior(
            np.where((variance > 0) & (variance < np.inf), variance, variances.typical_variance)
        )

    @cached_property
    def residual_dof(self) -> FloatArray:
        """The degrees of freedom about the best shape."""
        return np.maximum(self.evidence.point_count - SIGMOID_PARAMETER_COUNT, 0)

    @cached_property
    def variance(self) -> FloatArray:
        """The estimate of each curve's variance at unit weight, from its residuals and the screen."""
        return (self.noise_prior.sum_of_squares + self.evidence.residual_ss) / (
            self.noise_prior.dof + self.residual_dof
        )

    @cached_property
    def mean(self) -> FloatArray:
        """The level of each curve if it is constant."""
        return self.prior.transform.invert(self.evidence.mean, self.unit)

    @cached_property
    def end_levels(self) -> FloatArray:
        """(2, curve): the best shape at the lowest and the highest dose."""
        return self._predict_shapes(np.array([1 - self.has_zero_dose, np.full(len(self.unit), POSITION_STEPS + 1)]))

    @cached_property
    def first_level(self) -> FloatArray:
        """The expected response at the lowest dose, whether or not the curve is constant."""
        return self.mean + self.effect_probability * (self.end_levels[0] - self.mean)

    @cached_property
    def shift_log_bayes_factor(self) -> FloatArray:
        """The evidence that a curve's mean has left the control level. It is −inf if that level is not known."""
        levels = self.prior.levels
        if np.isnan(levels.control + levels.baseline_sd):
            return np.full(len(self.unit), -np.inf)
        shift = self.mean - levels.control
        direction = np.sign(shift if levels.is_bidirectional or np.isnan(levels.full_change) else levels.full_change)
        # A zero dose that is shifted too shows an offset, not an effect.
        shift = np.where(
            self.has_zero_dose,
            np.minimum(direction * shift, direction * (self.mean - self.end_levels[0])),
            direction * shift,
        )
        error = self.prior.transform.compute_sd_factor(self.mean, self.unit) ** 2 / self.evidence.total_weight
        sd = np.sqrt(levels.baseline_sd**2 + error * self.variance)
        log_null_density = BASELINE_LOG_NORMALISER - (BASELINE_DOF + 1) / 2 * np.log1p((shift / sd) ** 2 / BASELINE_DOF)
        log_factor = np.log(sd / levels.full_effect) - log_null_density
        return np.where(shift >= MIN_SHIFT_FRACTION * levels.full_effect, log_factor, -np.inf)

    def add_shift(self, log_bayes_factor: FloatArray, rows: IntArray | slice = slice(None)) -> FloatArray:
        """Return the log Bayes factor of any effect, from that of a change over the doses of the curves at `rows`."""
        return np.logaddexp(log_bayes_factor, np.log(SHIFT_PRIOR_PROBABILITY) + self.shift_log_bayes_factor[rows])

    @cached_property
    def p_value(self) -> FloatArray:
        """The calibrated p-value of no effect."""
        return self.prior.calibration.compute_p_values(self.add_shift(self.evidence.log_bayes_factor))

    @cached_property
    def is_saturated(self) -> BoolArray:
        """Whether a curve has made most of its move from the control level before the lowest dose."""
        control = self.prior.levels.control
        last_level = self.mean + self.effect_probability * (self.end_levels[1] - self.mean)
        first_change = (self.first_level - control) * np.sign(self.mean - control)
        shift_log_bayes_factor = np.log(SHIFT_PRIOR_PROBABILITY) + self.shift_log_bayes_factor
        is_shifted = (self.prior.model.compute_effect_probability(shift_log_bayes_factor) > 0.5) & ~self.has_zero_dose
        return is_shifted & (2 * first_change >= np.maximum(np.abs(self.mean - control), np.abs(last_level - control)))

    @cached_property
    def is_non_monotone(self) -> BoolArray:
        """Whether a curve probably turns round."""
        is_best = build_shape_grid().hypothesis[self.shape_index] == NON_MONOTONE
        return is_best & (self.effect_probability * self.evidence.non_monotone_probability > 0.5)

    @cached_property
    def is_bell(self) -> BoolArray:
        """Whether a curve turns round after its main transition, so that the estimate must stop at the turn."""
        first, last = self.end_levels
        excursion = self.peak_level - first
        overshoot = (first - last) * np.sign(excursion)
        # After a stimulus, a change toward the known full response is the effect of interest, however small.
        levels = self.prior.levels
        is_stimulus = (excursion * levels.full_change < 0) & (not levels.is_bidirectional)
        min_overshoot = np.where(is_stimulus, MIN_SHIFT_FRACTION * levels.full_effect, np.abs(excursion))
        return self.is_non_monotone & ~self.is_saturated & (overshoot < min_overshoot)

    @cached_property
    def peak_position(self) -> IntArray:
        """Where the best shape is farthest along its first transition."""
        return build_shape_grid().peak_position[self.shape_index]

    @cached_property
    def peak_level(self) -> FloatArray:
        """The best shape at `peak_position`."""
        return self._predict_shapes(self.peak_position)

    def is_far_from_baseline(self, level: FloatArray, sd: FloatArray | float = 0.0) -> BoolArray:
        """Return whether each curve's untreated `level`, measured with this `sd`, is unlike those of the screen."""
        levels = self.prior.levels
        is_far = np.abs(level - levels.baseline) > FAR_SPREADS * np.sqrt(
            levels.baseline_sd**2 + sd**2 + (GRID_ERROR * levels.full_effect) ** 2
        )
        return is_far & ~self.has_zero_dose & (levels.has_common_baseline or not np.isnan(levels.control))

    def find_detours(self, rows: IntArray) -> BoolArray:
        """Return the mask of the points that a sigmoid cannot follow, in the curves at `rows`.

        They lie beyond a bell's peak, or on the hump before a greater change.
        """
        points = self.points.take_curves(rows)
        position = _compute_grid_positions(points)
        distance = np.where(points.valid_mask.T, np.abs(position - self.peak_position[rows]), np.inf)
        last_position = np.take_along_axis(position, distance.argmin(axis=0, keepdims=True), axis=0)
        is_detour = self.is_bell[rows] & (position > last_position)
        shape = build_shape_grid().values[position, self.shape_index[rows]]
        peak = build_shape_grid().values[self.peak_position[rows], self.shape_index[rows]]
        is_detour |= self.is_non_monotone[rows] & ~self.is_bell[rows] & ~self.is_saturated[rows] & (shape > peak / 2)
        return is_detour.T

    def weight_points(self, rows: IntArray) -> tuple[Points, IntArray]:
        """Return the curves at `rows` as the estimate takes them, and the number of points that count in each.

        Gross errors and detours have a negligible weight. The other points are weighted by their variance.
        """
        points = self.points.take_curves(rows)
        is_ignored = self.outliers[rows] | self.find_detours(rows)
        weight = points.weight * np.where(is_ignored, OUTLIER_WEIGHT, 1.0)
        if not self.prior.transform.is_homoscedastic:
            factor = self.prior.transform.compute_sd_factor(
                self._predict_shapes(_compute_grid_positions(points), rows), self.unit[rows], points.weight.T
            )
            weight = weight * np.square(self.unit[rows] / factor).T
        return points._replace(weight=np.ascontiguousarray(weight)), (points.valid_mask & ~is_ignored).sum(axis=1)

    def iter_posteriors(self, mask: BoolArray) -> Iterator[tuple[IntArray, Posterior]]:
        """Yield the posteriors of the curves in `mask` that have a positive dose, in batches, with their rows."""
        is_reweighted = self.outliers.any(axis=1) | self.is_non_monotone | (not self.prior.transform.is_homoscedastic)
        # Curves that keep their weights stay apart, since they can share one design.
        if len(rows := np.flatnonzero(mask & ~is_reweighted)):
            yield from self._iter_batch_posteriors(rows, self.points.take_curves(rows), self.evidence.point_count[rows])
        if len(rows := np.flatnonzero(mask & is_reweighted)):
            yield from self._iter_batch_posteriors(rows, *self.weight_points(rows))

    def _iter_batch_posteriors(
        self, rows: IntArray, points: Points, point_count: np.ndarray
    ) -> Iterator[tuple[IntArray, Posterior]]:
        for batch in iter_batches(points):
            if len(batch.positive_dose):
                counted_batch = replace(batch, point_count=point_count[batch.rows].astype(int))
                yield rows[batch.rows], self._make_posterior(counted_batch, rows[batch.rows])

    def _make_posterior(self, batch: CurveBatch, rows: IntArray) -> Posterior:
        levels = self.prior.levels
        noise_ss, noise_dof = self.noise_prior.take(rows)
        replicate_dof = batch.point_count - batch.dose_count
        if not self.settings.noise and (has_replicates := replicate_dof >= MIN_REPLICATE_DOF).any():
            # Replicates can show that a curve is cleaner than the grid resolves, and so unlike its noisier neighbours.
            grid_variance = self.variance[rows]
            variance = np.clip(
                batch.pure_error_ss / (replicate_dof * self.unit[rows] ** 2), GRID_ERROR * grid_variance, grid_variance
            )
            local_prior = self.prior.model.variances.get_local_prior(np.where(has_replicates, variance, grid_variance))
            noise_ss = np.where(has_replicates, local_prior.sum_of_squares, noise_ss)
            noise_dof = np.where(has_replicates, local_prior.dof, noise_dof)
        variance = noise_ss / noise_dof * self.unit[rows] ** 2
        dof = noise_dof if self.settings.noise else np.minimum(noise_dof, MAX_BORROWED_DOF)
        if self.prior.transform.is_binomial:
            variance = np.fmax(
                max(self.prior.model.variances.typical_variance, 1.0),
                1.0 if self.dispersion is None else self.dispersion[rows],
            )
            dof = np.full(len(rows), MAX_BORROWED_DOF)

        is_saturated = self.is_saturated[rows]
        first = np.where(is_saturated, levels.control, self.end_levels[0, rows])
        last = np.where(self.is_bell[rows], self.peak_level[rows], self.end_levels[1, rows])
        outline = CurveOutline(
            np.array([first, np.where(is_saturated, self.mean[rows], last)]),
            np.minimum(self.evidence.residual_ss[rows] / self.evidence.total_ss[rows], 1.0),
            self.p_value[rows] < TREND_P_VALUE,
            self.p_value[rows] < DIRECTION_P_VALUE,
            is_saturated,
            self.is_bell[rows],
        )
        origin, unit = (first, -first) if levels.is_proportional else (levels.baseline, levels.height)
        flat_fraction = (levels.curve_count - levels.responder_count + 1) / (levels.curve_count + 2)
        prior = CurvePrior(variance * dof, dof, origin, unit, flat_fraction, self.prior.components)
        return Posterior(batch, outline, prior, self.settings, get_likelihood(self.settings).mean_bounds)

    def _predict_shapes(self, position: IntArray, rows: IntArray | slice = slice(None)) -> FloatArray:
        """Return the response of each curve's best shape at `position`, whose last axis is the curve."""
        shape = build_shape_grid().values[position, self.shape_index[rows]]
        return self.prior.transform.invert(
            self.evidence.baseline[rows] + self.evidence.height[rows] * shape, self.unit[rows]
        )


def _compute_grid_positions(points: Points) -> IntArray:
    """Return the position of each dose on the shape grid, as (point, curve). The zero dose has position 0."""
    log_dose = np.log(np.where(points.valid_mask & (points.dose > 0), points.dose, np.nan))
    low, high = (extreme.reduce(log_dose, axis=1, keepdims=True) for extreme in (np.fmin, np.fmax))
    return (
        np.nan_to_num(1 + POSITION_STEPS * (1 - (high - log_dose) / np.maximum(high - low, 1e-9))).round().astype(int).T
    )


def _get_untreated_weight(points: Points) -> FloatArray:
    """Return the weight of a point at each curve's lowest dose, or one weight if all points share it."""
    if points.weight.min() == points.weight.max():
        return points.weight[0, :1]
    lowest = np.where(points.valid_mask, points.dose, np.inf).argmin(axis=1, keepdims=True)
    return np.take_along_axis(points.weight, lowest, axis=1)[:, 0]
