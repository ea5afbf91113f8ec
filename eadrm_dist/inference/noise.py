"""The noise of a screen: how it depends on the response, and how its variance is distributed between curves."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple, Self

import numpy as np
lazy from scipy.special import betaln

from eadrm_dist.core.points import FloatArray, Points
from eadrm_dist.fitting.selection import NoisePrior

# The variances follow a free mixture on this grid of logarithms, about the screen's own centre. Each component is a
# scaled inverse χ² that is just wide enough to overlap its neighbours.
COMPONENT_LOG_VARIANCES = np.arange(-24, 24) / 2
COMPONENT_DOF = 32
KNOTS = np.arange(-60, 61) / 4  # the log mean squares at which the mixture's density is tabulated
# Per unit of log variance. It lets a curve that is unlike all others be judged by its own points.
BACKGROUND_DENSITY = 1e-3
NEIGHBOURHOOD_SD = 2.0  # of log variances: a curve borrows from those whose SD is within about threefold of its own
DECONVOLUTION_STEPS = 15  # in each round of learning; many more would fit the sample's own scatter


class VarianceTransform(NamedTuple):
    """A transform of the responses after which their noise does not depend on their level.

    The SD is least at `origin`, and is proportional to the distance from there beyond `knee`. Curves whose signal is
    greater than `reference` have more noise, by the ratio to the power `exponent`. Proportions of trials get the
    arcsine transform instead. The default is the identity.
    """

    origin: float = 0.0
    knee: float = np.inf
    reference: float = 1.0
    exponent: float = 0.0
    is_binomial: bool = False

    @property
    def is_homoscedastic(self) -> bool:
        """Whether the noise is the same at every level within a curve."""
        return self.knee == np.inf and not self.is_binomial

    def compute_curve_units(self, points: Points) -> FloatArray:
        """Return the factor by which each curve's noise exceeds that of a curve at the reference level."""
        if not self.exponent:
            return np.ones(points.curve_count)
        levels = compute_signal_levels(points, self.origin)
        return np.where(levels > 0, levels / self.reference, 1.0) ** self.exponent

    def apply(self, response: FloatArray, unit: FloatArray) -> FloatArray:
        """Transform the responses of curves with this `unit`."""
        if self.is_binomial:
            return 2 * np.arcsin(np.sqrt(response))
        signal = (response - self.origin) / unit
        return signal if self.is_homoscedastic else self._gain * np.arcsinh(signal / self.knee)

    def invert(self, transformed: FloatArray, unit: FloatArray) -> FloatArray:
        """Return the responses that `apply` turns into `transformed`."""
        if self.is_binomial:
            return np.sin(np.clip(transformed, 0, np.pi) / 2) ** 2
        return self.origin + unit * (
            transformed if self.is_homoscedastic else self.knee * np.sinh(transformed / self._gain)
        )

    def compute_sd_factor(
        self, response: FloatArray, unit: FloatArray, trials: FloatArray | float = np.inf
    ) -> FloatArray:
        """Return the SD at a mean `response` over the SD after the transform."""
        if self.is_binomial:
            probability = response + (1 - 2 * response) / (trials + 2)  # one more event of either kind, so never zero
            return np.sqrt(probability * (1 - probability))
        if self.is_homoscedastic:
            return unit
        return np.hypot(response - self.origin, unit * self.knee) / self._gain

    @property
    def _gain(self) -> float:
        """Keeps the noise at the reference level as it is."""
        return float(np.hypot(self.reference, self.knee))


def compute_signal_levels(points: Points, origin: float) -> FloatArray:
    """Return the upper quartile of each curve's distances from `origin`, which no effect or error moves far."""
    is_valid = points.valid_mask
    distances = np.sort(np.where(is_valid, np.abs(points.response - origin), np.inf))
    levels = np.take_along_axis(distances, (3 * (is_valid.sum(axis=1, keepdims=True) - 1) + 2) // 4, axis=1)[:, 0]
    return np.where(np.isfinite(levels), levels, 0.0)


@dataclass(frozen=True, eq=False)
class VariancePrior:
    """The distribution of the curves' variances, at unit weight and after the transform."""

    log_centre: float
    weights: FloatArray  # of the components

    @classmethod
    def from_lognormal(cls, variance: float, log_sd: float = 8.0) -> Self:
        """Return the prior whose log variances are normal about log `variance`. The default is nearly flat."""
        weights = np.exp(-0.5 * (COMPONENT_LOG_VARIANCES / log_sd) ** 2)
        return cls(float(np.log(variance)), weights / weights.sum())

    def get_quantile(self, probability: float) -> float:
        """Return the variance that this fraction of the curves stays below."""
        cumulative = self.weights.cumsum() - self.weights / 2
        return float(np.exp(self.log_centre + np.interp(probability, cumulative, COMPONENT_LOG_VARIANCES)))

    @cached_property
    def typical_variance(self) -> float:
        """The median."""
        return self.get_quantile(0.5)

    def compute_density(self, max_dof: int) -> FloatArray:
        """Return (degrees of freedom − 1, knot): the density of the log of a curve's mean square."""
        return np.einsum("dkc,c", _tabulate_component_densities()[:max_dof], self.weights) + BACKGROUND_DENSITY

    def update(self, sum_of_squares: FloatArray, dof: FloatArray, curve_weights: FloatArray, base: FloatArray) -> Self:
        """Take steps of expectation and maximisation on weighted residuals. `base` holds the pseudo-counts."""
        is_used = (dof >= 1) & (sum_of_squares > 0) & np.isfinite(sum_of_squares) & (curve_weights > 0)
        coordinate = (np.log(sum_of_squares[is_used] / dof[is_used]) - self.log_centre - KNOTS[0]) / (
            KNOTS[1] - KNOTS[0]
        )
        coordinate = np.clip(coordinate, 0, len(KNOTS) - 1.001)
        cell = (np.minimum(dof[is_used], COMPONENT_DOF).astype(int) - 1) * len(KNOTS) + coordinate.astype(int)
        upper_weight = curve_weights[is_used] * (coordinate % 1)
        histogram = np.bincount(np.r_[cell, cell + 1], np.r_[curve_weights[is_used] - upper_weight, upper_weight])
        cells = np.flatnonzero(histogram)
        likelihood = _tabulate_component_densities().reshape(-1, len(self.weights))[cells]
        weights = self.weights
        for _ in range(DECONVOLUTION_STEPS):
            # Not by BLAS, whose sums vary with its threads.
            density = np.einsum("ic,c", likelihood, weights) + BACKGROUND_DENSITY
            counts = weights * np.einsum("ic,i", likelihood, histogram[cells] / density) + base
            weights = counts / counts.sum()
        return replace(self, weights=weights)

    def get_local_prior(self, variance: FloatArray) -> NoisePrior:
        """Return the scaled inverse χ² that stands for the mixture near each curve's own `variance`."""
        coordinate = np.log(variance) - self.log_centre
        offset, dof = (np.interp(coordinate, KNOTS, values) for values in self._local_moments)
        return NoisePrior(dof * variance * np.exp(offset), dof)

    @cached_property
    def _local_moments(self) -> tuple[FloatArray, FloatArray]:
        """At each knot: the distance to the log scale of the local prior, and its degrees of freedom."""
        distance = COMPONENT_LOG_VARIANCES - KNOTS[:, None]
        mass = self.weights * np.exp(-0.5 * (distance / NEIGHBOURHOOD_SD) ** 2)
        background = BACKGROUND_DENSITY * NEIGHBOURHOOD_SD * np.sqrt(2 * np.pi)
        total = mass.sum(axis=1) + background
        mean = (mass * distance).sum(axis=1) / total
        spread = ((mass * distance**2).sum(axis=1) + background * NEIGHBOURHOOD_SD**2) / total - mean**2
        dof = 2 / spread
        # The mean log of a scaled inverse χ² exceeds the log of its scale by about 1 / dof.
        return mean + 1 / COMPONENT_DOF - 1 / (dof + 1), dof


@cache
def _tabulate_component_densities() -> FloatArray:
    """(degrees of freedom − 1, knot, component): the density of the log of an F variate. More degrees change little."""
    half_dof = np.arange(1, COMPONENT_DOF + 1)[:, None, None] / 2
    log_odds = KNOTS[:, None] - COMPONENT_LOG_VARIANCES + np.log(2 * half_dof / COMPONENT_DOF)
    log_density = half_dof * log_odds - (half_dof + COMPONENT_DOF / 2) * np.log1p(np.exp(log_odds))
    return np.exp(log_density - betaln(half_dof, COMPONENT_DOF / 2))
