"""The log-normal models."""

import math
from functools import cache, reduce
from typing import Any

import numpy as np
lazy from scipy.special import erfcx, ndtri

from eadrm_dist.core.points import FloatArray
from eadrm_dist.models.family import Model, Sigmoid, Values

TAIL_POLYNOMIAL_PIVOT = 5.0  # the z at the centre of the polynomial's domain; this value minimises the degree needed
MAX_ABS_Z = 40.0  # the tail probability underflows to zero above this z


@cache
def _fit_tail_polynomial(precision: np.dtype) -> list[float]:
    """Approximate (z + pivot) · Φ(−z) / φ(z) by a polynomial in t = (z − pivot) / (z + pivot), highest power first.

    The function is smooth and bounded for all z ≥ 0, so interpolating it keeps the relative error small in the tail.
    """

    def compute_scaled_tail(t: Any) -> Any:
        z = TAIL_POLYNOMIAL_PIVOT * (1 + t) / (1 - t)
        return (z + TAIL_POLYNOMIAL_PIVOT) * erfcx(z / math.sqrt(2)) * math.sqrt(math.pi / 2)

    series = np.polynomial.chebyshev.chebinterpolate(compute_scaled_tail, 9 if precision == np.float32 else 20)
    return np.polynomial.chebyshev.cheb2poly(series)[::-1].tolist()


class Normal(Sigmoid):
    """g(z) = Φ(−z), where Φ is the standard normal distribution function."""

    name = "normal"
    term_count = 3
    mirrored = symmetric = True

    def decline(self, z: Any, *extra_genes: Any) -> Values:
        abs_z = np.minimum(np.abs(z), MAX_ABS_Z)
        density = np.exp(-0.5 * abs_z * abs_z) * (1 / math.sqrt(2 * math.pi))
        inverse = 1 / (abs_z + TAIL_POLYNOMIAL_PIVOT)
        t = (abs_z - TAIL_POLYNOMIAL_PIVOT) * inverse
        coefficients = _fit_tail_polynomial(abs_z.dtype)
        tail = density * inverse * reduce(lambda total, coefficient: total * t + coefficient, coefficients)
        return np.where(z > 0, tail, 1 - tail), np.where(z > 0, 1 - tail, tail), density

    def decline_gradient(self, z: Any, terms: Values, *extra_genes: Any) -> Values:
        return [-terms[2]]

    def decline_inverse(self, g: Any, *extra_genes: Any) -> Any:
        return -ndtri(g)

    def decline_integral(self, z: FloatArray, *extra_genes: Any) -> FloatArray:
        g, _, density = self.decline(z)
        return z * g - density


LN3 = Model("ln3", Normal(), "top · Φ(−ln u)", "log-normal, to or from zero", {"bottom": 0.0})
LN4 = Model("ln4", Normal(), "bottom + (top − bottom) · Φ(−ln u)", "log-normal (probit)", nests=LN3)
