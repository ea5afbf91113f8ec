"""The Weibull models. Each is the other's reflection, so only the constraint top ≥ bottom distinguishes them."""

from typing import Any

import numpy as np

from eadrm_dist.models.family import Model, Sigmoid, Values

MAX_LOG_HAZARD = 7.0  # exp(−exp(z)) underflows to zero above this z; the cap keeps exp(z) finite


def _compute_survival(z: Any) -> tuple[Any, Any]:
    """Compute exp(−exp(z)) and its derivative."""
    hazard = np.exp(np.minimum(z, MAX_LOG_HAZARD))
    survival = np.exp(-hazard)
    return survival, -hazard * survival


class Weibull(Sigmoid):
    """The base class of both Weibull families, whose third term is the derivative of g."""

    term_count = 3
    ordered = True

    def decline_gradient(self, z: Any, terms: Values, *extra_genes: Any) -> Values:
        return [terms[2]]


class FirstWeibull(Weibull):
    """g(z) = exp(−exp(z)), which leaves the top gradually and reaches the bottom abruptly."""

    name = "first Weibull"

    def decline(self, z: Any, *extra_genes: Any) -> Values:
        g, derivative = _compute_survival(z)
        return g, 1 - g, derivative

    def decline_inverse(self, g: Any, *extra_genes: Any) -> Any:
        return np.log(-np.log(g))


class SecondWeibull(Weibull):
    """g(z) = 1 − exp(−exp(−z)), which leaves the top abruptly and reaches the bottom gradually."""

    name = "second Weibull"

    def decline(self, z: Any, *extra_genes: Any) -> Values:
        complement, derivative = _compute_survival(-z)
        return 1 - complement, complement, derivative

    def decline_inverse(self, g: Any, *extra_genes: Any) -> Any:
        return -np.log(-np.log1p(-g))


WEIBULL1 = Model("weibull1", FirstWeibull(), "bottom + (top − bottom) · exp(−u)", "meets the bottom abruptly")
WEIBULL2 = Model("weibull2", SecondWeibull(), "bottom + (top − bottom) · (1 − exp(−1 / u))", "meets the top abruptly")
