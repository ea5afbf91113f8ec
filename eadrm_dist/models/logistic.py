"""The log-logistic models."""

import math
from typing import Any

import numpy as np

from eadrm_dist.core.points import FloatArray
from eadrm_dist.models.family import Model, Sigmoid, Values
from eadrm_dist.models.parameters import LOCATION, SLOPE, Gene
from eadrm_dist.simd.lanes import log1p_unit_interval

MAX_ASYMMETRY = 10.0
ASYMMETRY = Gene("asymmetry", "asymmetry of the transition", lambda _: (1 / MAX_ASYMMETRY, MAX_ASYMMETRY))


def compute_logistic_pair(z: Any) -> tuple[Any, Any]:
    """Compute 1 / (1 + e^z) and its complement, both to full relative precision."""
    odds = np.exp(-np.abs(z))
    larger = 1 / (1 + odds)
    smaller = odds * larger
    is_positive = z > 0
    return np.where(is_positive, smaller, larger), np.where(is_positive, larger, smaller)


def softplus(z: Any) -> Any:
    """Compute ln(1 + e^z) without overflow."""
    return np.maximum(z, 0.0) + log1p_unit_interval(np.exp(-np.abs(z)))


def compute_log_decline(z: Any, asymmetry: Any) -> Any:
    """Compute ln g(z) for `ll5`, where g = (1 + e^z)^−asymmetry is the fraction of the effect that remains."""
    return -asymmetry * softplus(z)


def compute_hill_slope_ratio(asymmetry: Any) -> Any:
    """Compute hill / slope for `ll5`, where hill is the slope of the `ll4` that is equally steep at the midpoint."""
    return 2 * asymmetry * (1 - np.exp(-math.log(2) / asymmetry))


def convert_midpoint_to_location(log_midpoint: Any, hill: Any, asymmetry: Any) -> tuple[Any, Any]:
    """Compute the log location and the slope of the `ll5` curve with this `log_midpoint`, `hill` and `asymmetry`."""
    slope = hill / compute_hill_slope_ratio(asymmetry)
    return log_midpoint - np.log(np.exp(math.log(2) / asymmetry) - 1) / slope, slope


class Logistic(Sigmoid):
    """g(z) = 1 / (1 + e^z)"""

    name = "logistic"
    term_count = 2
    mirrored = symmetric = True

    def decline(self, z: Any, *extra_genes: Any) -> Values:
        return compute_logistic_pair(z)

    def decline_gradient(self, z: Any, terms: Values, *extra_genes: Any) -> Values:
        return [-(terms[0] * terms[1])]

    def decline_inverse(self, g: Any, *extra_genes: Any) -> Any:
        return np.log((1 - g) / g)

    def decline_integral(self, z: FloatArray, *extra_genes: Any) -> FloatArray:
        return -softplus(-z)


class AsymmetricLogistic(Sigmoid):
    """g(z) = (1 + e^z)^−asymmetry"""

    name = "asymmetric logistic"
    genes = (LOCATION, SLOPE, ASYMMETRY)
    term_count = 4

    def decline(self, z: Any, *extra_genes: Any) -> Values:
        log_g = compute_log_decline(z, extra_genes[0])
        g = np.exp(log_g)
        return g, 1 - g, log_g, compute_logistic_pair(z)[1]

    def decline_gradient(self, z: Any, terms: Values, *extra_genes: Any) -> Values:
        g, _, log_g, softplus_derivative = terms
        return -extra_genes[0] * softplus_derivative * g, log_g * g

    def decline_inverse(self, g: Any, *extra_genes: Any) -> Any:
        return np.log(np.expm1(-np.log(g) / extra_genes[0]))

    def estimate_midpoint_offset(self, relative_positions: FloatArray) -> Any:
        return self.decline_inverse(0.5, MAX_ASYMMETRY ** (2 * relative_positions[:, 0] - 1))


LL3 = Model("ll3", Logistic(), "top / (1 + u)", "log-logistic, to or from zero", {"bottom": 0.0, "asymmetry": 1.0})
LL4 = Model(
    "ll4", Logistic(), "bottom + (top − bottom) / (1 + u)", "log-logistic (Hill)", {"asymmetry": 1.0}, nests=LL3
)
LL5 = Model(
    "ll5", AsymmetricLogistic(), "bottom + (top − bottom) / (1 + u)^asymmetry", "asymmetric log-logistic", nests=LL4
)
