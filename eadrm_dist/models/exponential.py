"""Exponential growth and decay."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from eadrm_dist.core.points import FloatArray
from eadrm_dist.models.family import Family, Model, Parameters, Values
from eadrm_dist.models.parameters import Coefficient, DataExtent, Gene, compute_level_domain
from eadrm_dist.settings import Settings

MAX_EXPONENT = 30  # bounds |rate · dose|: at the minimum dose for decay, and at the maximum dose for growth

SCALE = Coefficient("scale", "exponential's response at zero dose", compute_level_domain)
RATE = Gene(
    "rate",
    "exponential's rate of growth",
    lambda extent: (-MAX_EXPONENT / extent.min_dose, MAX_EXPONENT / extent.max_dose),
    dose_power=-1,
    warp=np.arcsinh,  # logarithmic for both signs, and smooth through zero
    unwarp=np.sinh,
)

# The landmarks, as |rate · dose|: decay at every dose (the scale reaches its bound at 2.8), growth at the maximum.
_DECAY_EXPONENTS = np.array([[2.8], [1.0], [0.3]])
_GROWTH_EXPONENTS = np.array([[0.0], [0.4], [1.5], [3.5], [7.0], [14.0], [30.0]])


class Exponential(Family):
    """scale · exp(rate · dose)"""

    name = "exponential"
    coefficients = (SCALE,)
    genes = (RATE,)
    term_count = 1
    plateau_constraints = frozendict(rate=(None, -math.ulp(0)))

    def compute_covariates(self, dose: FloatArray, dose_unit: Any, settings: Settings) -> list[FloatArray]:
        return [dose / dose_unit]

    def compute_shape(self, genes: Values, direction: Any) -> Values:
        return np.sinh(genes[0]), np.cosh(genes[0])

    def compute_terms(self, covariates: Values, shape: Values) -> Values:
        return [np.exp(shape[0] * covariates[0])]

    def compute_gradient(self, covariates: Values, shape: Values, terms: Values, coefficients: Values) -> Values:
        return [coefficients[0] * terms[0] * covariates[0] * shape[1]]

    def get_level_sources(self, direction: int) -> Mapping[str, str | float]:
        return {"baseline": "scale", "plateau": 0.0}

    def compute_levels(self, parameters: Parameters) -> tuple[FloatArray, FloatArray]:
        scale, rate = parameters["scale"], parameters["rate"]
        return scale, np.where(rate < 0, 0.0, np.where(rate == 0, scale, np.nan))

    def compute_effective_dose(self, fraction: Any, parameters: Parameters, settings: Settings) -> FloatArray:
        rate = parameters["rate"]
        return np.where(rate < 0, np.log1p(-fraction) / rate, np.inf)

    def get_flat_parameters(self, extent: DataExtent) -> Mapping[str, Any]:
        return {"scale": extent.min_response, "rate": 0.0}

    def locate_transition(self, parameters: Parameters, max_log_dose: FloatArray) -> tuple[FloatArray, Any]:
        rate = parameters["rate"]
        log_decay_dose = np.minimum(-np.log(np.abs(rate)), max_log_dose)
        return np.where(rate > 0, max_log_dose, log_decay_dose), np.maximum(rate * np.exp(max_log_dose), 1.0)

    def compute_start_locations(self, positive_dose: FloatArray) -> FloatArray:
        column_count = positive_dose.shape[1]
        decay_rates = (-_DECAY_EXPONENTS / positive_dose[:, None]).reshape(-1, column_count)
        growth_rates = np.broadcast_to(_GROWTH_EXPONENTS, (len(_GROWTH_EXPONENTS), column_count))
        return np.arcsinh(np.concatenate([decay_rates, growth_rates]))


EXP = Model("exp", Exponential(), "scale · exp(rate · x)", "a curve that has only begun to bend")
