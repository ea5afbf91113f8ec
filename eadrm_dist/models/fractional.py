"""The fractional polynomial model.

Its exponent b · L^p1 + e · L^p2, with L = ln(1 + dose / reference dose), is reparameterised by the dose at which it
is zero and its slope there. So `location` and `slope` have the same meaning, domain and search as in `ll4`.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from eadrm_dist.core.points import FloatArray
from eadrm_dist.models.family import (
    LOG_DOSE_SEARCH_RADIUS,
    LOG_OF_ZERO,
    Family,
    Model,
    Parameters,
    Sigmoid,
    Values,
    find_decreasing_root,
    make_fixed_slope_guesses,
)
from eadrm_dist.models.logistic import compute_logistic_pair, softplus
from eadrm_dist.models.parameters import LOCATION, SLOPE, DataExtent, compute_slope_domain
from eadrm_dist.settings import Settings

LINEAR_LOG_DOSE_THRESHOLD = -29.0  # below this ln x, ln(1 + x) equals x; float32 lanes flush exp to zero below −30
MAX_LOG_POWER = 30.0  # caps ln(L^p); the curve reaches its asymptote well before this
TWO_STEP_SLOPE = 0.1  # typical of a curve that falls in two steps


def _compute_extended_slope_domain(extent: DataExtent) -> tuple[FloatArray, FloatArray]:
    """Lower the minimum slope, because the curve can fall in two distant steps and be almost flat between them."""
    min_slope, max_slope = compute_slope_domain(extent)
    return min_slope * np.sqrt(extent.min_dose / extent.max_dose), max_slope


def _transform_location(log_location: Any) -> tuple[Any, Any, Any]:
    """At x = location / reference dose, compute ln L, the scale d ln x / d ln L, and its derivative by ln x."""
    clamped = np.maximum(log_location, LINEAR_LOG_DOSE_THRESHOLD)
    transformed = softplus(clamped)
    complement, softplus_derivative = compute_logistic_pair(clamped)
    scale = transformed / softplus_derivative
    return np.log(transformed) + (log_location - clamped), scale, 1 - scale * complement


def _evaluate_polynomial(distance: Any, low_power: Any, high_power: Any) -> tuple[Any, Any]:
    """Compute the polynomial and its derivative at `distance` in ln L from its root, at which its slope is 1."""
    low, high = (np.exp(np.minimum(power * distance, MAX_LOG_POWER)) for power in (low_power, high_power))
    scale = 1 / (high_power - low_power)
    return (high - low) * scale, (high_power * high - low_power * low) * scale


class FractionalPolynomial(Sigmoid):
    """A logistic function of a fractional polynomial. The covariates are ln L, the log dose unit and the powers."""

    name = "fractional polynomial"
    genes = (LOCATION, replace(SLOPE, domain=_compute_extended_slope_domain))
    covariate_count = 4
    term_count = 4
    mirrored = symmetric = True
    rugged = True

    def compute_covariates(self, dose: FloatArray, dose_unit: Any, settings: Settings) -> list[Any]:
        with np.errstate(divide="ignore"):
            log_transformed_dose = np.maximum(np.log(np.log1p(dose / settings.reference_dose)), LOG_OF_ZERO)
        return [log_transformed_dose, np.log(dose_unit / settings.reference_dose), *settings.powers]

    def compute_terms(self, covariates: Values, shape: Values) -> Values:
        log_transformed_dose, log_unit, *powers = covariates
        log_location, slope = shape
        log_root, scale, scale_derivative = _transform_location(log_location + log_unit)
        value, derivative = _evaluate_polynomial(log_transformed_dose - log_root, *powers)
        z = slope * scale * value
        return *compute_logistic_pair(z), slope * (scale_derivative * value - derivative), z

    def compute_gradient(self, covariates: Values, shape: Values, terms: Values, coefficients: Values) -> Values:
        g, complement, *z_gradient = terms
        z_derivative = (coefficients[1] - coefficients[0]) * g * complement
        return [z_derivative * derivative for derivative in z_gradient]

    def decline_inverse(self, g: Any, *extra_genes: Any) -> Any:
        return np.log((1 - g) / g)

    def compute_effective_dose(self, fraction: Any, parameters: Parameters, settings: Settings) -> FloatArray:
        log_root, scale, _ = _transform_location(np.log(parameters["location"] / settings.reference_dose))
        target = self.decline_inverse(1 - fraction) / (np.abs(parameters["slope"]) * scale)
        distance = find_decreasing_root(
            lambda trial_distance: target - _evaluate_polynomial(trial_distance, *settings.powers)[0],
            -LOG_DOSE_SEARCH_RADIUS,
            LOG_DOSE_SEARCH_RADIUS,
        )
        return settings.reference_dose * np.expm1(np.exp(log_root + distance))

    def guesses(self, landmarks: FloatArray) -> FloatArray:
        """Start from curves that fall in two steps."""
        return make_fixed_slope_guesses(TWO_STEP_SLOPE, landmarks)

    def compute_gene_sensitivities(self, shape: Values) -> Values:
        """Keep the location's sensitivity at least 1: even if the curve is flat there, both steps move with it."""
        location_sensitivity, slope_sensitivity = super().compute_gene_sensitivities(shape)
        return np.maximum(location_sensitivity, 1.0), slope_sensitivity

    def apply_step(self, genes: Values, step: Values) -> Values:
        """Take a straight step, because the valleys differ from those of a sigmoid in log dose."""
        return Family.apply_step(self, genes, step)


FPL4 = Model(
    "fpl4", FractionalPolynomial(), "bottom + (top − bottom) / (1 + exp(b · L^p1 + e · L^p2))", "fractional polynomial"
)
