"""The constant model, in which the dose has no effect."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from eadrm_dist.core.points import FloatArray
from eadrm_dist.models.family import Family, Model, Parameters, Values
from eadrm_dist.models.parameters import TOP
from eadrm_dist.settings import Settings


class Constant(Family):
    """A mean that equals `top` at every dose."""

    name = "constant"
    coefficients = (TOP,)
    genes = ()
    term_count = 1
    shiftable = True

    def compute_covariates(self, dose: FloatArray, dose_unit: Any, settings: Settings) -> list[FloatArray]:
        return [dose]

    def compute_shape(self, genes: Values, direction: Any) -> Values:
        return ()

    def compute_terms(self, covariates: Values, shape: Values) -> Values:
        return [0 * covariates[0] + 1]

    def compute_gradient(self, covariates: Values, shape: Values, terms: Values, coefficients: Values) -> Values:
        return ()

    def get_level_sources(self, direction: int) -> Mapping[str, str | float]:
        return dict.fromkeys(("baseline", "plateau", "bottom"), "top")

    def compute_levels(self, parameters: Parameters) -> tuple[FloatArray, FloatArray]:
        return parameters["top"], parameters["top"]

    def compute_effective_dose(self, fraction: Any, parameters: Parameters, settings: Settings) -> FloatArray:
        return fraction * parameters["top"] * np.nan


CONSTANT = Model("constant", Constant(), "top", "no effect")
