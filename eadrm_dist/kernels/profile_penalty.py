"""Families extended with a penalty row, which forces a curve through a target response at a specified dose."""

from functools import cache
from typing import Any

import numpy as np

from eadrm_dist.models.family import Family, Values
from eadrm_dist.models.formula import FormulaFamily


class PenalisedFamily(Family):
    """Wraps `family` with one extra covariate per coefficient, which is subtracted from that coefficient's term.

    These offsets are zero at real doses. In one heavily weighted row, they turn the mean into its distance from a
    weighted average of baseline and plateau. The unchanged kernels then find the best curve that has a specified EC50
    or benchmark dose.
    """

    def __init__(self, family: Family) -> None:
        self.family = family
        self.name = f"penalised {family.name}"
        self.coefficients = family.coefficients
        self.genes = family.genes
        self.ordered = family.ordered
        self.covariate_count = family.covariate_count + len(family.coefficients)
        self.term_count = len(family.coefficients) + family.term_count

    def compute_shape(self, genes: Values, direction: Any) -> Values:
        return self.family.compute_shape(genes, direction)

    def compute_terms(self, covariates: Values, shape: Values) -> Values:
        terms = self.family.compute_terms(covariates[: self.family.covariate_count], shape)
        offsets = covariates[self.family.covariate_count :]
        return [*(term - offset for term, offset in zip(terms, offsets, strict=False)), *terms]

    def compute_gradient(self, covariates: Values, shape: Values, terms: Values, coefficients: Values) -> Values:
        base_covariates = covariates[: self.family.covariate_count]
        return self.family.compute_gradient(base_covariates, shape, terms[len(self.coefficients) :], coefficients)

    def compute_gene_sensitivities(self, shape: Values) -> Values:
        return self.family.compute_gene_sensitivities(shape)

    def apply_step(self, genes: Values, step: Values) -> Values:
        return self.family.apply_step(genes, step)


class PenalisedFormula(PenalisedFamily):
    """Wraps a custom formula. Its baseline and plateau are not coefficients, so it is also evaluated at both endpoints.

    For each endpoint, the extra covariates are its weight in the target response, then the covariates at its dose.
    """

    def __init__(self, family: Family) -> None:
        super().__init__(family)
        self.covariate_count = 3 * family.covariate_count + 2
        self.term_count = 4 * family.term_count

    def compute_terms(self, covariates: Values, shape: Values) -> Values:
        weights, covariate_groups = self._split_covariates(covariates)
        terms, baseline_terms, plateau_terms = (self.family.compute_terms(group, shape) for group in covariate_groups)
        penalised_terms = _subtract_endpoints(weights, terms, baseline_terms, plateau_terms)
        return [*penalised_terms, *terms, *baseline_terms, *plateau_terms]

    def compute_gradient(self, covariates: Values, shape: Values, terms: Values, coefficients: Values) -> Values:
        weights, covariate_groups = self._split_covariates(covariates)
        group_size = self.family.term_count
        term_groups = (terms[start : start + group_size] for start in range(group_size, 4 * group_size, group_size))
        gradients = (
            self.family.compute_gradient(group_covariates, shape, group_terms, coefficients)
            for group_covariates, group_terms in zip(covariate_groups, term_groups, strict=True)
        )
        return _subtract_endpoints(weights, *gradients)

    def _split_covariates(self, covariates: Values) -> tuple[Values, list[Values]]:
        """Return the two endpoint weights, and the covariates at the row's dose and at the two endpoints."""
        group_size = self.family.covariate_count
        stride = group_size + 1
        return covariates[group_size::stride], [covariates[start:][:group_size] for start in (0, stride, 2 * stride)]


def _subtract_endpoints(weights: Values, values: Values, *endpoints: Values) -> Values:
    """Subtract weight · endpoint from `values`. A zero weight is skipped, as its endpoint may not be finite."""
    for weight, endpoint in zip(weights, endpoints, strict=True):
        values = [
            np.where(weight > 0, value - weight * end, value) for value, end in zip(values, endpoint, strict=True)
        ]
    return values


@cache
def get_penalised_family(family: Family) -> PenalisedFamily:
    """Return the penalised counterpart of `family`."""
    return PenalisedFormula(family) if isinstance(family, FormulaFamily) else PenalisedFamily(family)
