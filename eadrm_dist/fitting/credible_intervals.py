"""Credible intervals of doses and responses that are derived from the model-averaged curve.

Samples stay in the scaled units and the float32 of the posterior kernel, and only the limits are converted.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from eadrm_dist.core.points import FloatArray, IntArray
from eadrm_dist.fitting.estimate import Posterior
from eadrm_dist.fitting.response_targets import ResponseTarget
from eadrm_dist.kernels.posterior.density import (
    SHAPE_SIZE,
    CoefficientPosterior,
    CurveHyperparameters,
    convert_to_ll5_shape,
)
from eadrm_dist.models.logistic import LL5, compute_log_decline

RESAMPLE_SIZE = 256  # equally weighted curves that represent a posterior
MAX_ARRAY_ELEMENTS = 2**16
MIN_PROBABILITY_STEP = 1e-18  # avoids division by zero between samples with zero probability
LOW_DISCREPANCY_STEPS = (0.6180339887498949, 0.7548776662466927)  # the inverse golden and plastic ratios


@dataclass(frozen=True)
class CredibleIntervals:
    """Limits for a slice of the curves. Methods return the quantiles at `probabilities` as (2, ..., curve)."""

    posterior: Posterior
    curve_slice: slice
    samples: np.ndarray  # (field, curve, sample), from `Posterior.draw_samples`
    probabilities: tuple[float, float]

    @classmethod
    def iter_chunks(cls, posterior: Posterior, tail_probability: float) -> Iterator[Self]:
        """Yield an instance for each chunk of curves, which is small enough for its samples to fit in the CPU cache."""
        samples = posterior.draw_samples()
        chunk_size = MAX_ARRAY_ELEMENTS // RESAMPLE_SIZE
        for start in range(0, posterior.batch.curve_count, chunk_size):
            curve_slice = slice(start, start + chunk_size)
            chunk = np.ascontiguousarray(samples[..., curve_slice].transpose(1, 2, 0))
            yield cls(posterior, curve_slice, chunk, (tail_probability, 1 - tail_probability))

    def compute_ec_limits(self, fraction: float) -> FloatArray:
        """Return the limits of the dose that gives `fraction` of the effect.

        An ECx depends only on the shape, so these are quantiles of the weighted samples, as `ec50_low` is.
        """
        *shape, probability = self.samples[: SHAPE_SIZE + 1].astype(float)
        log_location, slope, asymmetry = convert_to_ll5_shape(shape)
        log_dose = log_location + np.log(np.expm1(-np.log1p(-fraction) / asymmetry)) / slope
        order = log_dose.argsort(axis=1, kind="stable")
        log_dose = np.take_along_axis(log_dose, order, axis=1)
        probability = np.take_along_axis(probability, order, axis=1)
        cdf = probability.cumsum(axis=1) - probability / 2
        log_dose_steps = np.diff(log_dose)
        cdf_steps = np.maximum(np.diff(cdf), MIN_PROBABILITY_STEP)
        step_fractions = (np.clip((quantile - cdf[:, :-1]) / cdf_steps, 0, 1) for quantile in self.probabilities)
        limits = [log_dose[:, 0] + (log_dose_steps * fractions).sum(axis=1) for fractions in step_fractions]
        return self._take_curves(self.posterior.dose_unit) * np.exp(limits)

    @np.errstate(all="ignore")
    def compute_target_dose_limits(self, target: ResponseTarget, direction: FloatArray) -> FloatArray:
        """Return the limits of the dose at which a rising (`direction` 1) or falling (−1) curve reaches `target`.

        A sample whose baseline is already past the target has a dose of zero, and one that never reaches it infinity.
        """
        origin, unit = map(self._take_curves, (self.posterior.batch.grand_mean, self.posterior.response_unit))
        baseline_factor = target.baseline + target.plateau - 1
        baseline, height = self._resampled_levels
        change = _to_column(baseline_factor) * baseline + _to_column((baseline_factor * origin + target.offset) / unit)
        remaining_fraction = _to_column(1 - target.plateau) - change / height
        log_location, slope, asymmetry = map(self._resample, self._shapes)
        log_dose = log_location + np.log(np.exp(-np.log(remaining_fraction) / asymmetry) - 1) / slope
        log_dose = np.where(change * _to_column(direction) < 0, -np.inf, np.fmin(log_dose, np.inf))
        return self._take_curves(self.posterior.dose_unit) * np.exp(self._compute_quantiles(log_dose))

    def compute_mean_limits(self, dose: FloatArray) -> FloatArray:
        """Return the limits of the mean response at `dose`, which has the shape (dose, curve)."""
        posterior = self.posterior
        log_location, slope, asymmetry = self._shapes
        baseline, height = self._resampled_levels
        (log_dose,) = LL5.family.compute_covariates(dose, self._take_curves(posterior.dose_unit), posterior.settings)
        chunk_count = max(min(log_dose.size * RESAMPLE_SIZE // MAX_ARRAY_ELEMENTS, len(dose)), 1)
        limits = []
        for chunk in np.array_split(log_dose.astype(np.float32), chunk_count):
            effect_fraction = 1 - np.exp(compute_log_decline(slope * (chunk[..., None] - log_location), asymmetry))
            limits.append(self._compute_quantiles(baseline + height * self._resample(effect_fraction)))
        origin, unit = map(self._take_curves, (posterior.batch.grand_mean, posterior.response_unit))
        return origin + unit * np.concatenate(limits, axis=1)

    @cached_property
    def _shapes(self) -> list[np.ndarray]:
        """The log location, the slope and the asymmetry of each sample."""
        return list(convert_to_ll5_shape(list(self.samples[:SHAPE_SIZE])))

    @cached_property
    def _resample_indices(self) -> IntArray:
        """A systematic resample of the weighted samples: (curve, draw) indices into a flattened field."""
        cdf = self.samples[SHAPE_SIZE].cumsum(axis=1)
        repeats = np.diff(np.round(cdf / cdf[:, -1:] * RESAMPLE_SIZE), prepend=np.float32(0))
        repeats[np.isnan(repeats[:, -1])] = RESAMPLE_SIZE / cdf.shape[1]
        return np.arange(repeats.size).repeat(repeats.astype(int).ravel()).reshape(-1, RESAMPLE_SIZE)

    def _resample(self, values: np.ndarray) -> np.ndarray:
        """Convert `values` from (..., curve, sample) to (..., curve, draw)."""
        return values.reshape(*values.shape[:-2], -1).take(self._resample_indices, axis=-1)

    @cached_property
    def _resampled_levels(self) -> tuple[np.ndarray, np.ndarray]:
        """The baselines and heights as (curve, draw), drawn from their posterior given each resampled shape."""
        levels = CoefficientPosterior(*self.samples[SHAPE_SIZE + 1 :])
        curve = CurveHyperparameters(*_to_column(self.posterior.hyperparameters[:, self.curve_slice]))
        first_deviate, second_deviate = _generate_bivariate_t(curve.degrees_of_freedom)
        # The Cholesky factor of the covariance of the baseline and the height.
        baseline_sd = np.sqrt(np.maximum(levels.baseline_variance, 0))
        cross_factor = np.where(baseline_sd > 0, levels.covariance / baseline_sd, 0.0)
        conditional_height_sd = np.sqrt(np.maximum(levels.height_variance - cross_factor**2, 0))
        baseline = self._resample(levels.baseline) + self._resample(baseline_sd) * first_deviate
        height = (
            self._resample(levels.height)
            + self._resample(cross_factor) * first_deviate
            + self._resample(conditional_height_sd) * second_deviate
        )
        if self.posterior.result_bounds.keys() & {"baseline", "plateau"}:
            plateau = np.clip(baseline + height, curve.lower_plateau, curve.upper_plateau)
            baseline = np.clip(baseline, curve.lower_baseline, curve.upper_baseline)
            height = plateau - baseline
        return baseline, height

    def _take_curves(self, values: FloatArray) -> FloatArray:
        """Return this chunk of `values`, which are one per curve of the posterior, or one for all."""
        return np.broadcast_to(values, self.posterior.batch.curve_count)[self.curve_slice]

    def _compute_quantiles(self, values: np.ndarray) -> FloatArray:
        """Return both limits over the last axis of `values`, which are sorted in place."""
        tail_count = int(RESAMPLE_SIZE * self.probabilities[0])
        values.sort()
        return np.array([values[..., tail_count], values[..., -1 - tail_count]], float)


def _to_column(values: FloatArray | float) -> np.ndarray:
    """Return `values` in float32, with a last axis that broadcasts over the draws."""
    return np.asarray(values, np.float32)[..., None]


def _generate_bivariate_t(dof: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return quasi-random (curve, draw) deviates of the bivariate t, for a column of degrees of freedom."""
    tail_probability, angle_fraction = (np.arange(RESAMPLE_SIZE) + 0.5) * np.array(LOW_DISCREPANCY_STEPS)[:, None] % 1
    angle = (2 * np.pi * angle_fraction).astype(np.float32)
    radius = np.sqrt(dof * np.maximum(np.exp(-2 * np.log(tail_probability).astype(np.float32) / dof) - 1, 0))
    return radius * np.cos(angle), radius * np.sin(angle)
