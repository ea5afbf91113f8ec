"""Model selection: the eligibility of each candidate for a curve, and the selection criteria."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from eadrm_dist.core.points import BoolArray, FloatArray, IntArray
from eadrm_dist.fitting.batch import CurveBatch
from eadrm_dist.fitting.candidates import CandidateModel
from eadrm_dist.fitting.likelihood import get_likelihood
from eadrm_dist.fitting.scaling import ModelFit
from eadrm_dist.models.curves import Curves
from eadrm_dist.settings import Settings

AICC_MIN_RESIDUAL_DOF = 3  # with fewer, its penalty is infinite
COMPLEX_MODEL_PARAMETER_COUNT = 5


class NoisePrior(NamedTuple):
    """The prior's addition to the residuals under the pooled criterion. Each field is a scalar or per curve."""

    sum_of_squares: FloatArray | float
    dof: FloatArray | float

    def take(self, rows: IntArray) -> NoisePrior:
        """Return the prior of the curves in `rows`."""
        return NoisePrior(*(field[rows] if isinstance(field, np.ndarray) else field for field in self))


class ModelSelection(NamedTuple):
    """The criterion as (candidate, curve), and the candidate indices of each curve's selected and potency model."""

    scores: FloatArray
    model_index: IntArray
    potency_model_index: IntArray  # the best sigmoid if the selected model is neither constant nor a sigmoid


def is_eligible(candidate: CandidateModel, batch: CurveBatch, settings: Settings) -> BoolArray:
    """Return whether each curve has enough doses and points for `candidate` to be fitted and compared."""
    parameter_count = candidate.free_parameter_count
    if len(settings.models) == 1:
        min_residual_dof = 0
    elif settings.criterion == "aicc":
        min_residual_dof = AICC_MIN_RESIDUAL_DOF
    else:
        # With one residual degree of freedom, a complex model would be selected by nearly interpolating the noise.
        min_residual_dof = 2 if parameter_count >= COMPLEX_MODEL_PARAMETER_COUNT else 1
    is_constant = not candidate.model.family.genes
    has_enough_doses = batch.dose_count >= parameter_count and (len(batch.positive_dose) > 0 or is_constant)
    return has_enough_doses & (batch.point_count >= parameter_count + min_residual_dof)


def select_models(
    fits: Sequence[ModelFit],
    candidates: Sequence[CandidateModel],
    batch: CurveBatch,
    settings: Settings,
    prior: NoisePrior | None,
) -> ModelSelection:
    """Select each curve's model by `settings.criterion`. A tie selects the earlier, simpler candidate."""
    scores = np.array([compute_criterion(*pair, batch, settings, prior) for pair in zip(fits, candidates, strict=True)])
    costs = np.fmin(-scores if settings.criterion == "r2" else scores, np.finfo(float).max)
    families = [candidate.model.family for candidate in candidates]
    for cost, fit, family in zip(costs, fits, families, strict=True):
        if family.reports_potency and not family.monotone and not batch.has_zero_dose:
            # The doses show only a sigmoid of a bell whose first transition precedes them, which it would report.
            first_ec50 = Curves(family, fit.parameters, settings).compute_effective_dose(0.5)
            cost[first_ec50 < batch.extent.min_dose] = np.finfo(float).max
    model_index = costs.argmin(axis=0)
    potency_indices = np.flatnonzero([family.reports_potency for family in families])
    needs_potency_model = np.array([bool(family.genes) and not family.reports_potency for family in families])
    if not (len(potency_indices) and needs_potency_model.any()):
        return ModelSelection(scores, model_index, model_index)
    best_potency_index = potency_indices[costs[potency_indices].argmin(axis=0)]
    potency_model_index = np.where(needs_potency_model[model_index], best_potency_index, model_index)
    return ModelSelection(scores, model_index, potency_model_index)


def compute_criterion(
    fit: ModelFit, candidate: CandidateModel, batch: CurveBatch, settings: Settings, prior: NoisePrior | None
) -> FloatArray:
    """Return `settings.criterion` of each curve's `fit`. Lower is better, except for R²."""
    likelihood = get_likelihood(settings)
    if settings.criterion == "r2":
        return 1 - likelihood.compute_effective_rss(fit, batch) / np.maximum(batch.total_ss, batch.exact_fit_rss)
    penalty = compute_criterion_penalty(
        settings.criterion, candidate.free_parameter_count, batch.point_count, likelihood.noise_parameter_count
    )
    if settings.criterion == "pooled" and prior is not None:
        pooled_ss = likelihood.compute_effective_rss(fit, batch) + prior.sum_of_squares
        return (batch.point_count + prior.dof) * np.log(pooled_ss) + penalty
    return likelihood.compute_deviance(fit, batch) + penalty


def compute_bic(fit: ModelFit, candidate: CandidateModel, batch: CurveBatch, settings: Settings) -> FloatArray:
    """Return the Bayesian information criterion of each curve's `fit`."""
    likelihood = get_likelihood(settings)
    penalty = compute_criterion_penalty(
        "bic", candidate.free_parameter_count, batch.point_count, likelihood.noise_parameter_count
    )
    return likelihood.compute_deviance(fit, batch) + penalty


def compute_criterion_penalty(
    criterion: str, free_parameter_count: Any, point_count: Any, noise_parameter_count: int = 1
) -> Any:
    """Return the complexity penalty that `criterion` adds to the deviance, broadcast over the two counts."""
    parameter_count = free_parameter_count + noise_parameter_count
    match criterion:
        case "bic":
            return parameter_count * np.log(point_count)
        case "aic":
            return 2 * parameter_count + 0 * point_count
        case "aicc":
            return 2 * parameter_count * point_count / np.maximum(point_count - parameter_count - 1, 0)
        case "pooled":
            return free_parameter_count * np.log(point_count)
    return 0 * parameter_count * point_count
