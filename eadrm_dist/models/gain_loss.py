"""The gain-loss model: an effect that appears at one dose, and disappears at a higher one."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from eadrm_dist.core.points import FloatArray
from eadrm_dist.models.family import LOG_DOSE_SEARCH_RADIUS, Biphasic, Model, Parameters, Values, find_decreasing_root
from eadrm_dist.models.logistic import compute_logistic_pair, softplus
from eadrm_dist.models.parameters import LOCATION, LOCATION_MARGIN_FACTOR, SLOPE, Gene, compute_slope_domain
from eadrm_dist.settings import Settings

MIN_LOSS_RATIO = 10**1.5  # if the phases overlap more, the height between them is not identifiable
LOSS_RATIO = Gene(
    "loss_ratio",
    "midpoint of the loss, as a multiple of location",
    lambda extent: (MIN_LOSS_RATIO, LOCATION_MARGIN_FACTOR * extent.max_dose / extent.min_dose),
    initial_relative_positions=(0.02, 0.2, 0.4, 0.65, 0.95),  # the loss has an optimum near each dose, like the gain
)
LOSS_SLOPE = Gene("loss_slope", "Hill slope of the loss", compute_slope_domain, initial_relative_positions=(0.3, 0.9))


class GainLoss(Biphasic):
    """The product of a rising and a falling logistic function. The shape is the log location and slope of each."""

    name = "gain-loss"
    genes = (LOCATION, SLOPE, LOSS_RATIO, LOSS_SLOPE)
    term_count = 4
    returns_to_baseline = True
    directions = (-1,)  # the gain goes from bottom to top; for a trough, top is below bottom

    def compute_shape(self, genes: Values, direction: Any) -> Values:
        log_location, log_slope, log_ratio, log_loss_slope = genes
        return log_location, direction * np.exp(log_slope), log_location + log_ratio, np.exp(log_loss_slope)

    def compute_terms(self, covariates: Values, shape: Values) -> Values:
        (gain, gain_complement), (loss_complement, loss) = map(
            compute_logistic_pair, _compute_exponents(covariates[0], shape)
        )
        return gain * loss_complement, gain_complement + gain * loss, gain_complement, loss

    def compute_gradient(self, covariates: Values, shape: Values, terms: Values, coefficients: Values) -> Values:
        gain_z, loss_z = _compute_exponents(covariates[0], shape)
        effect_fraction, _, gain_complement, loss = terms
        effect = (coefficients[1] - coefficients[0]) * effect_fraction
        gain_derivative = effect * gain_complement
        loss_derivative = effect * loss
        ratio_derivative = -shape[3] * loss_derivative
        location_derivative = ratio_derivative - shape[1] * gain_derivative
        return location_derivative, gain_z * gain_derivative, ratio_derivative, loss_z * loss_derivative

    def get_level_sources(self, direction: int) -> Mapping[str, str | float]:
        return dict.fromkeys(("baseline", "plateau"), "bottom")

    def compute_levels(self, parameters: Parameters) -> tuple[FloatArray, FloatArray]:
        return parameters["bottom"], parameters["bottom"]

    def locate_second_transition(self, parameters: Parameters, settings: Settings) -> tuple[Any, Any]:
        return _convert_to_shape(parameters)[2:]

    def find_extremum_log_dose(self, parameters: Parameters, settings: Settings) -> FloatArray:
        shape = _convert_to_shape(parameters)
        log_slope_ratio = np.log(-shape[1] / shape[3])

        def compute_log_rate_ratio(log_dose: FloatArray) -> FloatArray:
            """Compute ln(rate of gain / rate of loss), which remains accurate on a flat peak."""
            gain_z, loss_z = _compute_exponents(log_dose, shape)
            return log_slope_ratio - softplus(-gain_z) + softplus(-loss_z)

        log_peak_dose = find_decreasing_root(
            compute_log_rate_ratio, shape[0] - LOG_DOSE_SEARCH_RADIUS, shape[2] + LOG_DOSE_SEARCH_RADIUS
        )
        return np.where(parameters["top"] == parameters["bottom"], np.nan, log_peak_dose)

    def compute_effective_dose(self, fraction: Any, parameters: Parameters, settings: Settings) -> FloatArray:
        """Compute the dose in the gain phase that gives `fraction` of the distance from baseline to peak."""
        shape = _convert_to_shape(parameters)
        log_peak_dose = self.find_extremum_log_dose(parameters, settings)

        def compute_effect_fraction(log_dose: FloatArray) -> FloatArray:
            gain_z, loss_z = _compute_exponents(log_dose, shape)
            return 1 / ((1 + np.exp(gain_z)) * (1 + np.exp(loss_z)))

        target = fraction * compute_effect_fraction(log_peak_dose)
        return np.exp(
            find_decreasing_root(
                lambda log_dose: target - compute_effect_fraction(log_dose),
                shape[0] - LOG_DOSE_SEARCH_RADIUS,
                log_peak_dose,
            )
        )

    def compute_gene_sensitivities(self, shape: Values) -> Values:
        return [*super().compute_gene_sensitivities(shape)[:2], *super().compute_gene_sensitivities(shape[2:])[:2]]

    def apply_step(self, genes: Values, step: Values) -> Values:
        """Curve the step of each phase separately, as for a single sigmoid."""
        gain = super().apply_step(genes[:2], step[:2])
        loss = super().apply_step([genes[0] + genes[2], genes[3]], [step[0] + step[2], step[3]])
        return [*gain, loss[0] - gain[0], loss[1]]


def _convert_to_shape(parameters: Parameters) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
    """Convert `parameters` to the shape."""
    location, slope, ratio, loss_slope = (parameters[gene.name] for gene in GainLoss.genes)
    return np.log(location), slope, np.log(location * ratio), loss_slope


def _compute_exponents(log_dose: Any, shape: Values) -> tuple[Any, Any]:
    """Compute the z of the gain and of the loss at `log_dose`."""
    gain_log_location, gain_slope, loss_log_location, loss_slope = shape
    return gain_slope * (log_dose - gain_log_location), loss_slope * (log_dose - loss_log_location)


GAIN_LOSS = Model(
    "gain_loss",
    GainLoss(),
    "bottom + (top − bottom) / ((1 + u) · (1 + (x / (location · loss_ratio))^loss_slope))",
    "an effect that is lost at high doses",
)
