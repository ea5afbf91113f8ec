"""The loss functions of refinement. Each evaluates trial parameters, and gives the normal equations for the next step.

Every loss is expressed in the units of a weighted residual sum of squares (RSS).
"""

import math
from typing import Any, NamedTuple

import numpy as np

from eadrm_dist.core.points import FloatArray
from eadrm_dist.kernels import algebra
from eadrm_dist.kernels.objective import (
    COVARIATES,
    EXACT_FIT_RSS_FRACTION,
    WEIGHT,
    get_covariates,
    get_gene_bounds,
    make_term_evaluator,
    project_response,
)
from eadrm_dist.models.family import Family, Values
from eadrm_dist.simd.lanewise import StaticArgument

REWEIGHTING_TOLERANCE_EPSILONS = 64  # the relative increase in RSS that counts as rounding error
MIN_PROBABILITY = 1e-12  # of either outcome, so that an impossible count has a finite deviance
BARRIER_WEIGHT = 1e4  # multiplies the squared distance by which a mean lies outside [0, 1]


class TrialEvaluation(NamedTuple):
    """The result of evaluating one set of trial parameters per lane."""

    values: Values  # the coefficients, then the genes
    shape: Values
    sums: Values  # the RSS, then the packed normal equations
    rss: Any  # under the weights of the best parameters so far
    is_improved: Any
    reweighting_rss_change: Any = 0.0  # the absolute change in RSS that the new weights caused


class Loss(StaticArgument):
    """The least-squares loss, and the base class of the others."""

    name = "squared"
    solves_coefficients = True  # if false, the coefficients take Gauss-Newton steps like the genes

    def evaluate_trial(self, family: Family, workspace: Any) -> TrialEvaluation:
        """Evaluate `workspace.trial`, and compare it with the best RSS so far, `workspace.rss`."""
        coefficients, genes, shape = _project_trial(family, workspace)
        sums = _linearise_model(family, workspace, shape, coefficients)
        return TrialEvaluation([*coefficients, *genes], shape, sums, sums[0], sums[0] < workspace.rss)


class RobustLoss(Loss):
    """Iteratively reweighted least squares. The design field after the covariates holds the user's weights.

    `z_squared` is the square of a residual divided by the scale.
    """

    def compute_weight(self, z_squared: Any) -> Any:
        """Compute the weight under which least squares has the same optimum and scale estimate as this loss."""
        raise NotImplementedError

    def compute_deviance(self, z_squared: FloatArray) -> FloatArray:
        """Compute −2 ln(density) at unit scale."""
        raise NotImplementedError

    def evaluate_trial(self, family: Family, workspace: Any) -> TrialEvaluation:
        """Evaluate `workspace.trial` under the current weights, and update them in the lanes where it is accepted."""
        coefficients, genes, shape = _project_trial(family, workspace)
        rss, is_improved = self._update_weights(family, workspace, coefficients)
        sums = _linearise_model(family, workspace, shape, coefficients)
        rss_change = np.where(is_improved, np.abs(sums[0] - rss), 0.0)
        return TrialEvaluation([*coefficients, *genes], shape, sums, rss, is_improved, rss_change)

    def _update_weights(self, family: Family, workspace: Any, coefficients: Values) -> tuple[Any, Any]:
        """Return the trial's RSS under the old weights and the lanes where it is no worse, and reweight those lanes.

        Such a step cannot decrease the likelihood. The weighted RSS per point is the next squared scale.
        """
        user_weight_field = COVARIATES + family.covariate_count

        def compute_summands(dose: Any) -> list[Any]:
            row = workspace.design[dose]
            residual = _compute_residual(workspace, dose, coefficients)
            return [row[WEIGHT] * residual * residual, np.where(row[user_weight_field] > 0, residual.like(1.0), 0.0)]

        def update_weight(dose: Any) -> None:
            row = workspace.design[dose]
            residual = _compute_residual(workspace, dose, coefficients)
            user_weight = row[user_weight_field]
            weight = user_weight * self.compute_weight(user_weight * residual * residual * inverse_variance)
            row[WEIGHT] = np.where(is_improved, weight, row[WEIGHT])

        rss, point_count = workspace.design.sum_over(compute_summands)
        is_improved = rss < workspace.rss * (1 + REWEIGHTING_TOLERANCE_EPSILONS * float(np.finfo(rss.dtype).eps))
        inverse_variance = point_count / np.maximum(rss, EXACT_FIT_RSS_FRACTION)
        workspace.design.for_each_index(update_weight)
        return rss, is_improved


class HuberLoss(RobustLoss):
    """Huber's loss: quadratic for |z| below `threshold`, and linear above it."""

    name = "huber"
    threshold = 1.0  # below the conventional 1.345, because among few points one outlier inflates the fitted scale

    def compute_weight(self, z_squared: Any) -> Any:
        return self.threshold / np.sqrt(np.maximum(z_squared, self.threshold**2))

    def compute_deviance(self, z_squared: FloatArray) -> FloatArray:
        k = self.threshold
        abs_z = np.sqrt(z_squared)
        normaliser = math.sqrt(2 * math.pi) * math.erf(k / math.sqrt(2)) + 2 * math.exp(-(k**2) / 2) / k
        return np.where(abs_z < k, z_squared, k * (2 * abs_z - k)) + 2 * math.log(normaliser)


class StudentTLoss(RobustLoss):
    """The negative log-likelihood of Student's t distribution."""

    name = "student"
    degrees_of_freedom = 4

    def compute_weight(self, z_squared: Any) -> Any:
        return (self.degrees_of_freedom + 1) / (self.degrees_of_freedom + z_squared)

    def compute_deviance(self, z_squared: FloatArray) -> FloatArray:
        dof = self.degrees_of_freedom
        log_normaliser = math.lgamma(dof / 2) - math.lgamma((dof + 1) / 2) + math.log(dof * math.pi) / 2
        return (dof + 1) * np.log1p(z_squared / dof) + 2 * log_normaliser


class BinomialLoss(Loss):
    """The binomial deviance. It needs float64, and four more fields after the covariates in each design row.

    They are the observed proportion, the number of trials, and the origin and unit that convert a scaled mean to a
    proportion. A row with zero trials, such as the penalty row of a profile, contributes its squared residual.
    """

    name = "binomial"
    solves_coefficients = False

    def evaluate_trial(self, family: Family, workspace: Any) -> TrialEvaluation:
        coefficient_count = len(family.coefficients)
        parameter_count = len(family.parameters)
        values = algebra.clip_vector(
            workspace.trial[:parameter_count], workspace.lower[:parameter_count], workspace.upper[:parameter_count]
        )
        if family.ordered:
            values[0] = np.clip(np.maximum(values[0], values[1]), workspace.lower[0], workspace.upper[0])
            values[1] = np.minimum(values[0], values[1])
        coefficients = values[:coefficient_count]
        shape = family.compute_shape(values[coefficient_count:], workspace.direction)
        first_count_field = COVARIATES + family.covariate_count

        def compute_summands(dose: Any) -> list[Any]:
            row = workspace.design[dose]
            covariates = get_covariates(family, row)
            observed, trials, origin, unit = row[first_count_field : first_count_field + 4]
            terms = family.compute_terms(covariates, shape)
            mean = algebra.dot(coefficients, terms)
            deviance, score, curvature = _compute_deviance_and_derivatives(observed, origin + unit * mean)
            residual = workspace.response[dose] - mean
            loss, working_residual, weight = algebra.select_vector(
                trials > 0,
                [trials * deviance / (unit * unit), score / (curvature * unit), trials * curvature],
                [row[WEIGHT] * residual * residual, residual, row[WEIGHT]],
            )
            jacobian = [*terms[:coefficient_count], *family.compute_gradient(covariates, shape, terms, coefficients)]
            return [loss, *algebra.compute_normal_equation_terms(jacobian, working_residual, weight)]

        sums = workspace.design.sum_over(compute_summands)
        return TrialEvaluation(values, shape, sums, sums[0], sums[0] < workspace.rss)


SQUARED_LOSS = Loss()
BINOMIAL_LOSS = BinomialLoss()


def compute_unit_deviance(observed: Any, mean: Any) -> Any:
    """Compute the binomial deviance per trial of the `observed` proportion from `mean`, on arrays or lanes."""
    return _compute_deviance_and_derivatives(observed, mean)[0]


def _compute_deviance_and_derivatives(observed: Any, mean: Any) -> tuple[Any, Any, Any]:
    """Return the unit deviance, and −1/2 of its first and 1/2 of its second derivative with respect to `mean`."""
    probability = np.clip(mean, MIN_PROBABILITY, 1 - MIN_PROBABILITY)
    success_ratio = observed / probability
    failure_ratio = (1 - observed) / (1 - probability)
    deviance = 2 * (
        observed * np.log(np.maximum(success_ratio, MIN_PROBABILITY))
        + (1 - observed) * np.log(np.maximum(failure_ratio, MIN_PROBABILITY))
    )
    # The expected information would trap a level at 0 or 1, and the observed information alone would leave it slowly.
    curvature = np.minimum(
        success_ratio / probability + failure_ratio / (1 - probability), 4 / (probability * (1 - probability))
    )
    excess = mean - probability
    barrier = np.where(np.abs(excess) > 2 * MIN_PROBABILITY, BARRIER_WEIGHT + 0 * excess, 0.0)
    deviance = np.maximum(deviance + barrier * excess * excess - 2 * (success_ratio - failure_ratio) * excess, 0.0)
    return deviance, success_ratio - failure_ratio - barrier * excess, curvature + barrier


def _project_trial(family: Family, workspace: Any) -> tuple[Values, Values, Values]:
    """Return the optimal coefficients, the clipped genes and the shape of the trial, and store its terms."""
    genes = workspace.trial[len(family.coefficients) : len(family.parameters)]
    genes = algebra.clip_vector(genes, *get_gene_bounds(family, workspace))
    shape = family.compute_shape(genes, workspace.direction)
    evaluate_terms = make_term_evaluator(family, workspace, shape)

    def evaluate_and_store_terms(dose: Any) -> Values:
        workspace.terms[dose] = terms = evaluate_terms(dose)
        return terms

    coefficients, _ = project_response(family, workspace, evaluate_and_store_terms)
    return coefficients, genes, shape


def _compute_residual(workspace: Any, dose: Any, coefficients: Values) -> Any:
    return workspace.response[dose] - algebra.dot(coefficients, workspace.terms[dose][: len(coefficients)])


def _linearise_model(family: Family, workspace: Any, shape: Values, coefficients: Values) -> list[Any]:
    """Return the RSS, then the normal equations of all parameters. Summing residuals avoids cancellation."""

    def compute_summands(dose: Any) -> list[Any]:
        row = workspace.design[dose]
        terms = workspace.terms[dose][: family.term_count]
        residual = _compute_residual(workspace, dose, coefficients)
        gene_gradient = family.compute_gradient(get_covariates(family, row), shape, terms, coefficients)
        jacobian = [*terms[: len(coefficients)], *gene_gradient]
        return [
            row[WEIGHT] * residual * residual,
            *algebra.compute_normal_equation_terms(jacobian, residual, row[WEIGHT]),
        ]

    return workspace.design.sum_over(compute_summands)
