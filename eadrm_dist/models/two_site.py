"""The two-site model: two log-logistic transitions in one direction, which divide the effect and share a slope."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from eadrm_dist.core.points import FloatArray
from eadrm_dist.models.family import (
    LOG_DOSE_SEARCH_RADIUS,
    Family,
    Model,
    Parameters,
    Sigmoid,
    Values,
    find_decreasing_root,
)
from eadrm_dist.models.logistic import compute_logistic_pair, softplus
from eadrm_dist.models.parameters import LOCATION, SLOPE, Gene
from eadrm_dist.settings import Settings

SECOND_LOCATION = replace(
    LOCATION,
    name="second_location",
    description="midpoint of the second site",
    initial_relative_positions=(0.25, 0.4, 0.5, 0.6, 0.75, 0.95),
)
FRACTION = Gene(
    "fraction",
    "share of the effect at the first site",
    lambda _: (0.02, 0.98),
    warp=lambda fraction: np.log(fraction / (1 - fraction)),
    unwarp=lambda log_odds: 1 / (1 + np.exp(-log_odds)),
    initial_relative_positions=(0.35, 0.65),
)


class TwoSite(Sigmoid):
    """A mixture of two logistic functions. The shape is (log location, slope, second log location, fraction)."""

    name = "two-site"
    genes = (LOCATION, SLOPE, SECOND_LOCATION, FRACTION)
    term_count = 6
    mirrored = rugged = True

    def compute_shape(self, genes: Values, direction: Any) -> Values:
        return genes[0], direction * np.exp(genes[1]), genes[2], FRACTION.unwarp(genes[3])

    def compute_terms(self, covariates: Values, shape: Values) -> Values:
        first, second = map(compute_logistic_pair, _compute_exponents(covariates[0], shape))
        mixed = [shape[3] * a + (1 - shape[3]) * b for a, b in zip(first, second, strict=True)]
        return *mixed, *first, *second

    def compute_gradient(self, covariates: Values, shape: Values, terms: Values, coefficients: Values) -> Values:
        _, slope, _, site_fraction = shape
        first_z, second_z = _compute_exponents(covariates[0], shape)
        first, first_complement, second, second_complement = terms[2:6]
        height = coefficients[0] - coefficients[1]
        first_derivative = height * site_fraction * first * first_complement
        second_derivative = height * (1 - site_fraction) * second * second_complement
        fraction_derivative = height * site_fraction * (1 - site_fraction) * (first - second)
        return (
            slope * first_derivative,
            -(first_z * first_derivative + second_z * second_derivative),
            slope * second_derivative,
            fraction_derivative,
        )

    def compute_effective_dose(self, fraction: Any, parameters: Parameters, settings: Settings) -> FloatArray:
        shape = _convert_to_shape(parameters)

        def compute_shortfall(log_dose: FloatArray) -> FloatArray:
            return fraction - self.compute_terms([log_dose], shape)[1]

        radius = 2 * LOG_DOSE_SEARCH_RADIUS
        return np.exp(find_decreasing_root(compute_shortfall, shape[0] - radius, shape[0] + radius))

    def compute_average_response(self, parameters: Parameters, start: FloatArray, stop: FloatArray) -> FloatArray:
        shape = _convert_to_shape(parameters)
        start_integral, stop_integral = (softplus(np.array(_compute_exponents(end, shape))) for end in (start, stop))
        first, second = stop_integral - start_integral
        mean_effect_fraction = (shape[3] * first + (1 - shape[3]) * second) / (shape[1] * (stop - start))
        baseline, plateau = self.compute_levels(parameters)
        return baseline + (plateau - baseline) * mean_effect_fraction

    def canonicalise_parameters(self, parameters: Parameters, constrained: Collection[str]) -> Parameters:
        """Order the sites by increasing location, unless a constraint distinguishes them."""
        if not {"location", "second_location", "fraction"}.isdisjoint(constrained):
            return {}
        first, _, second, site_fraction = (parameters[gene.name] for gene in self.genes)
        return {
            "location": np.minimum(first, second),
            "second_location": np.maximum(first, second),
            "fraction": np.where(first > second, 1 - site_fraction, site_fraction),
        }

    def estimate_midpoint_offset(self, relative_positions: FloatArray) -> Any:
        return 0.0

    def compute_gene_sensitivities(self, shape: Values) -> Values:
        location_sensitivity, slope_sensitivity, _, fraction_sensitivity = super().compute_gene_sensitivities(shape)
        return location_sensitivity, slope_sensitivity, location_sensitivity, fraction_sensitivity

    def apply_step(self, genes: Values, step: Values) -> Values:
        """Take a straight step, because the slope acts about both locations."""
        return Family.apply_step(self, genes, step)


def _convert_to_shape(parameters: Parameters) -> Values:
    """Convert `parameters` to a shape with a positive slope, whose second term is then the fraction of the effect."""
    first, slope, second, site_fraction = (parameters[gene.name] for gene in TwoSite.genes)
    return np.log(first), np.abs(slope), np.log(second), site_fraction


def _compute_exponents(log_dose: Any, shape: Values) -> tuple[Any, Any]:
    """Compute the z of each site at `log_dose`."""
    return shape[1] * (log_dose - shape[0]), shape[1] * (log_dose - shape[2])


TWO_SITE = Model(
    "two_site",
    TwoSite(),
    "bottom + (top − bottom) · (fraction / (1 + u) + (1 − fraction) / (1 + (x / second_location)^slope))",
    "two sites or populations, with a midpoint each",
)
