"""The hormesis models: a log-logistic curve whose top is raised, or lowered, by a stimulus that grows with the dose."""

import math
from typing import Any

import numpy as np

from eadrm_dist.core.points import FloatArray
from eadrm_dist.models.family import (
    LOG_DOSE_SEARCH_RADIUS,
    Biphasic,
    Model,
    Parameters,
    Values,
    find_decreasing_root,
    make_fixed_slope_guesses,
)
from eadrm_dist.models.logistic import compute_logistic_pair
from eadrm_dist.models.parameters import ASYMPTOTE_MARGIN_FACTOR, BOTTOM, TOP, Coefficient, DataExtent
from eadrm_dist.settings import Settings


def _compute_symmetric_domain(extent: DataExtent, divisor: Any = 1.0) -> tuple[FloatArray, FloatArray]:
    """Compute bounds of ± the asymptote margin, divided by `divisor`."""
    margin = ASYMPTOTE_MARGIN_FACTOR * (extent.max_response - extent.min_response) / divisor
    return -margin, margin


HORMESIS = Coefficient(
    "hormesis", "size of the stimulus (Cedergreen-Ritz-Streibig)", _compute_symmetric_domain, is_level=False
)
HORMESIS_RATE = Coefficient(
    "hormesis_rate",
    "stimulus per unit of dose (Brain-Cousens)",
    lambda extent: _compute_symmetric_domain(extent, divisor=extent.min_dose),
    dose_power=-1,
    is_level=False,
)


class Hormetic(Biphasic):
    """bottom + (top − bottom + f · stimulus) / (1 + u), where f is the third coefficient."""

    covariate_count = 2
    term_count = 3
    directions = (1,)  # the top is the baseline, and may be below the bottom

    def compute_stimulus(self, dose: FloatArray, dose_unit: Any, settings: Settings) -> FloatArray:
        """Compute the function of `dose` that the third coefficient multiplies."""
        raise NotImplementedError

    def compute_covariates(self, dose: FloatArray, dose_unit: Any, settings: Settings) -> list[FloatArray]:
        return [
            *super().compute_covariates(dose, dose_unit, settings),
            self.compute_stimulus(dose, dose_unit, settings),
        ]

    def decline(self, z: Any, *extra_genes: Any) -> Values:
        return compute_logistic_pair(z)

    def decline_gradient(self, z: Any, terms: Values, *extra_genes: Any) -> Values:
        return [-(terms[0] * terms[1])]

    def compute_terms(self, covariates: Values, shape: Values) -> Values:
        g, complement = super().compute_terms(covariates, shape)
        return g, complement, covariates[1] * g

    def compute_gradient(self, covariates: Values, shape: Values, terms: Values, coefficients: Values) -> Values:
        top, bottom, amplitude = coefficients
        return super().compute_gradient(covariates, shape, terms, [top + amplitude * covariates[1], bottom])

    def guesses(self, landmarks: FloatArray) -> FloatArray:
        """Start from a slope of 1, near which the decline can cancel the stimulus and so create narrow optima."""
        return make_fixed_slope_guesses(1.0, landmarks)

    def compute_effective_dose(self, fraction: Any, parameters: Parameters, settings: Settings) -> FloatArray:
        """Compute the dose at `fraction` of the distance from top to bottom, after a peak. Infinite if not reached."""
        top, bottom, amplitude, location, slope = (parameters[parameter.name] for parameter in self.parameters)
        log_location = np.log(location)
        relative_amplitude = amplitude / (top - bottom)

        def compute_shortfall(log_dose: FloatArray) -> FloatArray:
            height = 1 + relative_amplitude * self.compute_stimulus(np.exp(log_dose), 1.0, settings)
            return height / (1 + np.exp(slope * (log_dose - log_location))) - (1 - fraction)

        log_peak_dose = self.find_extremum_log_dose(parameters, settings)
        peak_shortfall = compute_shortfall(log_peak_dose)
        lower = np.where(peak_shortfall > 0, log_peak_dose, log_location - LOG_DOSE_SEARCH_RADIUS)
        upper = np.where(peak_shortfall <= 0, log_peak_dose, log_location + LOG_DOSE_SEARCH_RADIUS)
        dose = np.exp(find_decreasing_root(compute_shortfall, lower, upper))
        return np.where(compute_shortfall(upper) > 0, np.inf, dose)


class BrainCousens(Hormetic):
    """Hormesis with a stimulus that is proportional to the dose."""

    name = "Brain-Cousens"
    coefficients = (TOP, BOTTOM, HORMESIS_RATE)
    plateau_constraints = frozendict(slope=(math.nextafter(1, 2), None))

    def compute_stimulus(self, dose: FloatArray, dose_unit: Any, settings: Settings) -> FloatArray:
        return dose / dose_unit

    def compute_levels(self, parameters: Parameters) -> tuple[FloatArray, FloatArray]:
        """Compute the levels. The stimulus term vanishes at infinite dose only if the slope exceeds 1."""
        top, bottom, rate, location, slope = (parameters[parameter.name] for parameter in self.parameters)
        return top, np.where((slope > 1) | (rate == 0), bottom, np.where(slope == 1, bottom + rate * location, np.nan))

    def find_extremum_log_dose(self, parameters: Parameters, settings: Settings) -> FloatArray:
        top, bottom, rate, location, slope = (parameters[parameter.name] for parameter in self.parameters)
        amplitude = rate * location
        sign = np.sign(rate * (slope - 1))

        def compute_scaled_derivative(log_ratio: FloatArray) -> FloatArray:
            """Compute the derivative, scaled and signed to be a decreasing function of ln(dose / location)."""
            stimulus_term = np.exp((1 - slope) * log_ratio) + (1 - slope) * np.exp(log_ratio)
            return sign * (amplitude * stimulus_term - slope * (top - bottom))

        return np.log(location) + find_decreasing_root(
            compute_scaled_derivative, -LOG_DOSE_SEARCH_RADIUS, LOG_DOSE_SEARCH_RADIUS
        )


class CedergreenRitzStreibig(Hormetic):
    """Hormesis with the bounded stimulus exp(−(dose / reference dose)^−alpha)."""

    name = "Cedergreen-Ritz-Streibig"
    coefficients = (TOP, BOTTOM, HORMESIS)

    def compute_stimulus(self, dose: FloatArray, dose_unit: Any, settings: Settings) -> FloatArray:
        with np.errstate(divide="ignore", over="ignore"):
            return np.exp(-np.power(dose / settings.reference_dose, -settings.alpha))

    def locate_second_transition(self, parameters: Parameters, settings: Settings) -> tuple[Any, Any]:
        return np.log(settings.reference_dose), settings.alpha

    def find_extremum_log_dose(self, parameters: Parameters, settings: Settings) -> FloatArray:
        """Find the last extremum, after which the transition dominates the stimulus."""
        top, bottom, amplitude, location, slope = (parameters[parameter.name] for parameter in self.parameters)
        log_location = np.log(location)
        log_onset, alpha = self.locate_second_transition(parameters, settings)
        height = (top - bottom) / amplitude

        def compute_scaled_derivative(log_dose: Any) -> FloatArray:
            """Compute the derivative in the direction of the stimulus, up to a positive factor."""
            exponent = np.exp(alpha * (log_onset - log_dose))
            stimulus = np.exp(-exponent)
            decline_rate = (height + stimulus) * slope / (1 + np.exp(slope * (log_location - log_dose)))
            return alpha * exponent * stimulus - decline_rate

        # The curve may fall before the stimulus starts. A rise can begin only below the reference dose, and at
        # 4 / alpha below its logarithm the stimulus is under 1e-23.
        start = np.full_like(log_location, np.nan)
        for log_dose in log_onset + np.linspace(-4, 0, 33) / alpha:
            start = np.where(compute_scaled_derivative(log_dose) > 0, log_dose, start)
        return find_decreasing_root(
            compute_scaled_derivative, start, np.maximum(log_location, log_onset) + LOG_DOSE_SEARCH_RADIUS
        )


BC4 = Model("bc4", BrainCousens(), "(top + hormesis_rate · x) / (1 + u)", "hormesis, to zero", {"bottom": 0.0})
BC5 = Model("bc5", BrainCousens(), "bottom + (top − bottom + hormesis_rate · x) / (1 + u)", "hormesis", nests=BC4)
CRS4 = Model(
    "crs4",
    CedergreenRitzStreibig(),
    "(top + hormesis · exp(−r^−α)) / (1 + u)",
    "bounded hormesis, to zero",
    {"bottom": 0.0},
)
CRS5 = Model(
    "crs5",
    CedergreenRitzStreibig(),
    "bottom + (top − bottom + hormesis · exp(−r^−α)) / (1 + u)",
    "bounded hormesis",
    nests=CRS4,
)
