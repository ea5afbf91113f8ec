"""Maximum likelihood fits of the parameters and the scale under a robust loss.

A least-squares fit can be pulled towards an outlier, which masks it. Reweighting therefore starts from the
least-squares fit, and also from a new search without each of the points with the largest residuals.
"""

from typing import NamedTuple

import numpy as np

from eadrm_dist.core.points import FloatArray, Points, sum_rows
from eadrm_dist.fitting import memetic
from eadrm_dist.fitting.batch import CurveBatch, make_single_batch
from eadrm_dist.fitting.candidates import CandidateModel
from eadrm_dist.fitting.scaling import ModelFit, ScaledProblem
from eadrm_dist.kernels.losses import RobustLoss
from eadrm_dist.kernels.objective import WEIGHT, OptimisationProblem, Population
from eadrm_dist.kernels.refinement import refine_population
from eadrm_dist.models.curves import Curves
from eadrm_dist.settings import Settings

MAX_SUSPECTED_OUTLIERS = 2
SUSPECTED_OUTLIER_WEIGHT = 1e-3  # positive, so that the curve keeps its doses
# (precision, maximum steps, tolerance)
COARSE_REFINEMENT = (np.float32, 8, 1e-2)
FINAL_REFINEMENT = (np.float64, 100, 1e-6)


class _RobustOptimum(NamedTuple):
    population: Population
    robust_weights: FloatArray  # the factor that the loss applies to each point's weight
    deviance: FloatArray


class RobustFitter:
    """Refits a batch under a robust `loss`. Its arrays hold unpooled points as (point, curve), valid points first."""

    def __init__(self, batch: CurveBatch, points: Points, settings: Settings, loss: RobustLoss) -> None:
        self.batch = batch
        self.settings = settings
        self.loss = loss
        batch_points = points.take_curves(batch.rows)
        sort_keys = np.where(batch_points.valid_mask, batch_points.dose, np.inf)
        order = np.argsort(sort_keys, kind="stable")[:, : batch.point_count.max()]
        self.valid_mask = np.arange(order.shape[1])[:, None] < batch.point_count
        paddings = batch.dose[-1], batch.grand_mean, np.zeros(1)
        self.dose, self.response, self.weight = (
            np.where(self.valid_mask, np.take_along_axis(values, order, axis=1).T, padding)
            for values, padding in zip(batch_points, paddings, strict=True)
        )

    def refit_candidate(self, candidate: CandidateModel, least_squares_fit: ModelFit) -> ModelFit:
        """Return the robust fit of `candidate`, given its `least_squares_fit`."""
        scaled = ScaledProblem(self.batch, candidate, self.settings)
        normalised_weight = self.weight / self.batch.total_weight
        response = np.ascontiguousarray((self.response - scaled.response_origin) / scaled.response_unit)
        design = scaled.build_design(self.dose, normalised_weight, normalised_weight)  # the last field never changes
        problem = scaled.problem._replace(response=response, design=design).expand_shared_columns()

        def refine_from_fit(start: ModelFit, robust_weights: FloatArray) -> _RobustOptimum:
            population = scaled.encode_parameters(start.parameters, np.arange(self.batch.curve_count))
            return self._refine_population(scaled, problem, population, robust_weights, COARSE_REFINEMENT)

        best = refine_from_fit(least_squares_fit, self.valid_mask.astype(float))
        residual_order = np.argsort(
            -self._compute_squared_residuals(candidate, least_squares_fit), axis=0, kind="stable"
        )
        for suspect_index in residual_order[:MAX_SUSPECTED_OUTLIERS]:
            weights = np.where(np.arange(len(self.dose))[:, None] == suspect_index, SUSPECTED_OUTLIER_WEIGHT, 1.0)
            (start,) = memetic.fit_candidates(self._pool_reweighted_points(weights), [candidate], self.settings)
            restarted = refine_from_fit(start, weights)
            is_better = restarted.deviance < best.deviance
            best.population.replace_rows(is_better, restarted.population.take_rows(is_better))
            best = best._replace(
                robust_weights=np.where(is_better, restarted.robust_weights, best.robust_weights),
                deviance=np.where(is_better, restarted.deviance, best.deviance),
            )
        best = self._refine_population(scaled, problem, best.population, best.robust_weights, FINAL_REFINEMENT)

        fit = scaled.decode_population(best.population)
        return fit._replace(
            rss=sum_rows(best.robust_weights * self._compute_squared_residuals(candidate, fit)),
            deviance=best.deviance,
            loss_scale=np.sqrt(self._estimate_variance(scaled, best.population)),
            history=least_squares_fit.history,
        )

    def _refine_population(
        self,
        scaled: ScaledProblem,
        problem: OptimisationProblem,
        population: Population,
        robust_weights: FloatArray,
        refinement: tuple[type, int, float],
    ) -> _RobustOptimum:
        """Refine `population` in place by iteratively reweighted least squares, starting from `robust_weights`."""
        problem.design[:, WEIGHT] = problem.design[:, -1] * robust_weights
        refine_population(scaled.family, problem, population, *refinement, loss=self.loss)
        variance = self._estimate_variance(scaled, population)
        squared_z = self._compute_squared_residuals(scaled.candidate, scaled.decode_population(population)) / variance
        standardised_deviance = sum_rows(self.valid_mask * self.loss.compute_deviance(squared_z))
        deviance = standardised_deviance + self.batch.point_count * np.log(variance)
        return _RobustOptimum(population, self.loss.compute_weight(squared_z), deviance)

    def _estimate_variance(self, scaled: ScaledProblem, population: Population) -> FloatArray:
        return np.maximum(scaled.unscale_rss(population.rss), self.batch.exact_fit_rss) / self.batch.point_count

    def _compute_squared_residuals(self, candidate: CandidateModel, fit: ModelFit) -> FloatArray:
        predicted = Curves(candidate.model.family, fit.parameters, self.settings).predict_response(self.dose)
        return self.weight * (self.response - predicted) ** 2

    def _pool_reweighted_points(self, robust_weights: FloatArray) -> CurveBatch:
        reweighted = (self.dose, self.response, self.weight * robust_weights)
        return make_single_batch(Points(*(np.ascontiguousarray(values.T) for values in reweighted)))
