"""The types of model parameter, and the common parameters with their default domains."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from eadrm_dist.core.points import FloatArray

ASYMPTOTE_MARGIN_FACTOR = 10.0  # how far an asymptote may lie outside the data, in ranges of the response
LOCATION_MARGIN_FACTOR = 100  # the factor by which a location may lie outside the dose range
MIN_SLOPE = 0.05
MAX_SLOPE = 10.0
MAX_SLOPE_TIMES_SPAN = 50.0  # raises the maximum slope if the span of the log doses is narrow


class DataExtent(NamedTuple):
    """The range of each curve's data, from which the default domains are derived."""

    min_dose: FloatArray  # of the positive doses
    max_dose: FloatArray
    min_response: FloatArray
    max_response: FloatArray


type DomainFunction = Callable[[DataExtent], tuple[Any, Any]]


@dataclass(frozen=True)
class Parameter:
    """A model parameter. `domain` computes its default lower and upper bound."""

    name: str
    description: str
    domain: DomainFunction
    dose_power: int = 0  # the exponent of the dose unit in the parameter's unit


@dataclass(frozen=True)
class Coefficient(Parameter):
    """A parameter in which the mean is linear. It is solved for exactly, not searched."""

    is_level: bool = True  # whether adding a constant to all responses adds it to this parameter


@dataclass(frozen=True)
class Gene(Parameter):
    """A nonlinear parameter. The search uses `warp` of its value, with doses in units of the curve's maximum dose."""

    warp: Callable[[Any], Any] = np.log
    unwarp: Callable[[Any], Any] = np.exp
    # The starting values of a gene after the slope, as fractions of its warped domain.
    initial_relative_positions: tuple[float, ...] = (0.04, 0.5, 0.96)
    directed: bool = False  # whether the gene is only a magnitude, whose sign is the curve's direction

    @property
    def is_positive(self) -> bool:
        """Whether the gene is searched on a log scale, and so must be positive."""
        return self.warp is np.log

    @np.errstate(all="ignore")
    def supports_bounds(self, lower: float | None, upper: float | None) -> bool:
        """Return whether `warp` is defined at the bounds, and leaves a finite value between them. None is unbounded."""
        warped_lower, warped_upper = (0.0 if end is None else self.warp(np.float64(end)) for end in (lower, upper))
        return bool(warped_lower < np.inf and warped_upper > -np.inf)

    def encode(self, value: Any, dose_unit: Any) -> Any:
        """Convert `value` from the user's units to the search scale, on which `dose_unit` is a dose of 1."""
        magnitude = np.abs(value) if self.directed else value
        return self.warp(magnitude / dose_unit**self.dose_power if self.dose_power else magnitude)

    def decode(self, gene: Any, direction: Any, dose_unit: Any) -> Any:
        """Convert `gene` from the search scale to the user's units: the inverse of `encode`."""
        magnitude = self.unwarp(gene) * dose_unit**self.dose_power if self.dose_power else self.unwarp(gene)
        return direction * magnitude if self.directed else magnitude


def compute_level_domain(extent: DataExtent) -> tuple[FloatArray, FloatArray]:
    """Compute the default bounds of an asymptote: the response range with a margin, extended to include zero."""
    margin = ASYMPTOTE_MARGIN_FACTOR * (extent.max_response - extent.min_response)
    return np.minimum(0.0, extent.min_response - margin), np.maximum(0.0, extent.max_response + margin)


def compute_slope_domain(extent: DataExtent) -> tuple[float, FloatArray]:
    """Compute the default bounds of the magnitude of a slope."""
    log_dose_span = np.log(extent.max_dose / extent.min_dose)
    return MIN_SLOPE, np.maximum(MAX_SLOPE, MAX_SLOPE_TIMES_SPAN / np.where(log_dose_span > 0, log_dose_span, np.inf))


TOP = Coefficient(
    "top",
    "level at zero dose if the slope is positive, else at infinite dose; it may lie below bottom",
    compute_level_domain,
)
BOTTOM = Coefficient("bottom", "level at the other end from top", compute_level_domain)
LOCATION = Gene(
    "location",
    "dose that locates the transition",
    lambda extent: (extent.min_dose / LOCATION_MARGIN_FACTOR, extent.max_dose * LOCATION_MARGIN_FACTOR),
    dose_power=1,
)
SLOPE = Gene("slope", "Hill slope (positive goes from top to bottom)", compute_slope_domain, directed=True)
