"""The Gaussian, robust and binomial likelihoods, which hold every step of a fit that differs between them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self, override

import numpy as np
lazy from scipy.special import fdtri, gammaln, xlogy

from eadrm_dist.core.points import BoolArray, FloatArray, IntArray, Points, sum_rows
from eadrm_dist.fitting.batch import CurveBatch, iter_batches, make_single_batch
from eadrm_dist.fitting.candidates import CandidateModel
from eadrm_dist.fitting.robust import RobustFitter
from eadrm_dist.fitting.scaling import ModelFit
from eadrm_dist.kernels.losses import BINOMIAL_LOSS, HuberLoss, Loss, RobustLoss, StudentTLoss, compute_unit_deviance
from eadrm_dist.models.curves import Curves
from eadrm_dist.settings import Settings

OUTLIER_THRESHOLD_SCALES = 5.0
OUTLIER_WEIGHT = 1e-20  # positive, so that every curve keeps its doses and its batch keeps its shape
KNOWN_VARIANCE_DOF = 1e7  # the degrees of freedom that represent a known variance
NOISELESS_RSS_FRACTION = 1e-8  # of the total sum of squares: a smaller RSS is rounding error or a chance exact fit
MIN_COUNT_VARIANCE = 1.0  # a floor when estimating dispersion, or a single unexpected event would dominate it
GAUSSIAN_DEVIANCE_CONSTANT = math.log(2 * math.pi) + 1  # per point

type FitMethod = Callable[[CurveBatch, Sequence[CandidateModel], Settings], list[ModelFit]]


class InformationWeights(NamedTuple):
    """The weights and the noise variance from which a parameter covariance is computed."""

    weight: FloatArray  # (dose, curve)
    variance: FloatArray  # of a response with unit weight
    dof: FloatArray | IntArray  # of `variance`


class Likelihood:
    """Gaussian noise of unknown variance, which gives least squares.

    In methods that take `points`, `mean` is the fitted response at each point. `scale` is each curve's value of the
    result `scale_result_name`.
    """

    has_outliers = False  # if false, callers can skip computing the means for `detect_outliers`
    noise_parameter_count = 1  # counted in the penalty of a criterion
    mean_bounds = (-math.inf, math.inf)
    scale_result_name: str | None = None

    def fit_candidates(
        self,
        method: FitMethod,
        batch: CurveBatch,
        points: Points,
        candidates: Sequence[CandidateModel],
        settings: Settings,
    ) -> list[ModelFit]:
        """Return the maximum likelihood fit of each of the `candidates`. `batch.rows` index `points`."""
        return method(batch, candidates, settings)

    def make_search_batch(self, batch: CurveBatch) -> CurveBatch:
        """Convert `batch` to the form that the search and the profile likelihood minimise."""
        return batch

    def get_dispersion(self, fit: ModelFit) -> FloatArray:
        """Return each curve's ratio of the observed variance to the variance that the likelihood assumes."""
        return np.ones(len(fit.rss))

    def has_noise_estimate(self, rss: FloatArray, batch: CurveBatch) -> BoolArray:
        """Return whether `rss` gives a noise estimate for confidence limits, which an exact fit does not."""
        return rss > NOISELESS_RSS_FRACTION * batch.total_ss

    def compute_rss_margin(
        self,
        point_count: IntArray,
        model_dof: FloatArray,
        aic_excess: FloatArray,
        dispersion: FloatArray,
        confidence: float,
    ) -> FloatArray:
        """Return the margin for `CurveBatch.compute_rss_threshold`, from an F test of one constraint.

        The margin is reduced by `aic_excess`, the model's AIC minus that of the selected model.
        """
        residual_dof = point_count - model_dof
        return (1 + _compute_f_quantile(residual_dof, confidence) / residual_dof) / np.exp(aic_excess / point_count) - 1

    def compute_information_weights(
        self, batch: CurveBatch, mean: FloatArray, residual_dof: IntArray, scale: FloatArray
    ) -> InformationWeights:
        """Return the inputs of a covariance, given the fitted response `mean` at each dose of `batch`."""
        variance = np.where(residual_dof > 0, batch.compute_rss(mean) / residual_dof, np.nan)
        return InformationWeights(batch.weight, variance, residual_dof)

    def compute_deviance(self, fit: ModelFit, batch: CurveBatch) -> FloatArray:
        """Return −2 ln likelihood of each curve's `fit`."""
        log_variance = np.log(self.compute_effective_rss(fit, batch) / batch.point_count)
        return batch.point_count * (log_variance + GAUSSIAN_DEVIANCE_CONSTANT)

    def compute_effective_rss(self, fit: ModelFit, batch: CurveBatch) -> FloatArray:
        """Return the RSS at which a Gaussian fit would have the same likelihood as `fit`."""
        return np.maximum(fit.rss, batch.exact_fit_rss)

    def compute_residual_results(
        self, fit: ModelFit, curves: Curves, batch: CurveBatch, rows: IntArray | slice
    ) -> dict[str, FloatArray]:
        """Return the results that describe the residuals of `curves`, which are the `rows` of `fit`."""
        return {"rss": fit.rss[rows]}

    def compute_robust_weights(self, points: Points, mean: FloatArray, scale: FloatArray) -> FloatArray:
        """Return the factor that the loss applies to each point's weight, or NaN for an invalid point."""
        return np.where(points.valid_mask, 1.0, np.nan)

    def detect_outliers(self, points: Points, mean: FloatArray, scale: FloatArray) -> BoolArray:
        """Return the (curve, point) mask of outliers."""
        return np.zeros(points.response.shape, bool)


@dataclass(frozen=True)
class RobustLikelihood(Likelihood):
    """Heavy-tailed noise of unknown scale."""

    loss: RobustLoss
    has_outliers = True
    scale_result_name = "loss_scale"

    @override
    def fit_candidates(
        self,
        method: FitMethod,
        batch: CurveBatch,
        points: Points,
        candidates: Sequence[CandidateModel],
        settings: Settings,
    ) -> list[ModelFit]:
        fits = method(batch, candidates, settings)
        return list(
            map(RobustFitter(batch, points, settings, self.loss).refit_candidate, candidates, fits, strict=True)
        )

    @override
    def compute_effective_rss(self, fit: ModelFit, batch: CurveBatch) -> FloatArray:
        assert fit.deviance is not None
        return np.exp(fit.deviance / batch.point_count - GAUSSIAN_DEVIANCE_CONSTANT) * batch.point_count

    @override
    def compute_residual_results(
        self, fit: ModelFit, curves: Curves, batch: CurveBatch, rows: IntArray | slice
    ) -> dict[str, FloatArray]:
        assert fit.loss_scale is not None
        subset = batch.take(rows)
        return {"rss": subset.compute_rss(curves.predict_response(subset.dose)), "loss_scale": fit.loss_scale[rows]}

    @override
    def compute_robust_weights(self, points: Points, mean: FloatArray, scale: FloatArray) -> FloatArray:
        weights = self.loss.compute_weight(_compute_squared_z(points, mean, scale)) / self.loss.compute_weight(0.0)
        return np.where(points.valid_mask, weights, np.nan)

    @override
    def detect_outliers(self, points: Points, mean: FloatArray, scale: FloatArray) -> BoolArray:
        return points.valid_mask & (_compute_squared_z(points, mean, scale) > OUTLIER_THRESHOLD_SCALES**2)


@dataclass(frozen=True)
class BinomialBatch(CurveBatch):
    """A batch of proportions, for which the search's RSS is the deviance from the pooled proportion at each dose.

    Evolution ranks by least squares. `weight` is each proportion's precision, so that this approximates the deviance.
    """

    loss: ClassVar[Loss] = BINOMIAL_LOSS

    trials: FloatArray

    @classmethod
    def from_batch(cls, batch: CurveBatch) -> Self:
        """Convert a `batch` whose responses are proportions and whose weights are numbers of trials."""
        trials = batch.weight
        proportion = np.clip(batch.mean, 0, 1)
        probability = (trials * proportion + 1) / (trials + 2)  # Laplace smoothing keeps the precision finite
        return cls(
            rows=batch.rows,
            dose=batch.dose,
            weight=trials / (probability * (1 - probability)),
            mean=proportion,
            point_count=batch.point_count,
            pure_error_ss=np.zeros(batch.curve_count),
            min_response=batch.min_response,
            max_response=batch.max_response,
            trials=trials,
        )

    @cached_property
    def grand_mean(self) -> FloatArray:
        """The maximum likelihood estimate of a constant proportion."""
        return self.mean[0] + sum_rows(self.trials * (self.mean - self.mean[0])) / sum_rows(self.trials)

    def compute_deviance(self, mean: FloatArray) -> FloatArray:
        """Return each curve's binomial deviance of the fitted proportions `mean` from the pooled ones."""
        return sum_rows(self.trials * compute_unit_deviance(self.mean, mean))

    @override
    def compute_rss_threshold(self, min_rss: FloatArray, margin: FloatArray) -> FloatArray:
        return min_rss + margin  # the noise is known, so the margin is a deviance

    @override
    def get_loss_fields(self, origin: Any, unit: FloatArray) -> list[Any]:
        return [self.mean, self.trials / self.total_weight, origin, unit]


class BinomialLikelihood(Likelihood):
    """Proportions whose weights are numbers of trials. Overdispersion widens the confidence limits."""

    noise_parameter_count = 0
    mean_bounds = (0.0, 1.0)
    scale_result_name = "dispersion"

    @override
    def fit_candidates(
        self,
        method: FitMethod,
        batch: CurveBatch,
        points: Points,
        candidates: Sequence[CandidateModel],
        settings: Settings,
    ) -> list[ModelFit]:
        binomial_batch = BinomialBatch.from_batch(batch)
        batch_points = points.take_curves(batch.rows)
        saturated_deviance = compute_saturated_deviance(binomial_batch, batch_points)
        fits = []
        for candidate, fit in zip(candidates, method(binomial_batch, candidates, settings), strict=True):
            curves = Curves(candidate.model.family, fit.parameters, settings)
            dose_means = curves.predict_response(batch.dose)
            point_means = curves.predict_response(batch_points.dose.T).T
            dispersion = estimate_dispersion(batch_points, point_means, candidate.free_parameter_count)
            deviance = saturated_deviance + binomial_batch.compute_deviance(dose_means)
            rss = batch.compute_rss(dose_means)
            fits.append(fit._replace(rss=rss, history=None, deviance=deviance, loss_scale=dispersion))
        return fits

    @override
    def make_search_batch(self, batch: CurveBatch) -> CurveBatch:
        return BinomialBatch.from_batch(batch)

    @override
    def get_dispersion(self, fit: ModelFit) -> FloatArray:
        assert fit.loss_scale is not None
        return fit.loss_scale

    @override
    def has_noise_estimate(self, rss: FloatArray, batch: CurveBatch) -> BoolArray:
        return np.ones(len(rss), bool)

    @override
    def compute_rss_margin(
        self,
        point_count: IntArray,
        model_dof: FloatArray,
        aic_excess: FloatArray,
        dispersion: FloatArray,
        confidence: float,
    ) -> FloatArray:
        residual_dof = np.where(dispersion > 1, point_count - model_dof, KNOWN_VARIANCE_DOF)
        return dispersion * (_compute_f_quantile(residual_dof, confidence) - aic_excess)

    @override
    def compute_information_weights(
        self, batch: CurveBatch, mean: FloatArray, residual_dof: IntArray, scale: FloatArray
    ) -> InformationWeights:
        min_probability = 0.5 / (batch.weight + 1)  # otherwise a level of 0 or 1 would have zero variance
        probability = np.clip(mean, min_probability, 1 - min_probability)
        precision = batch.weight / (probability * (1 - probability))
        return InformationWeights(precision, scale, np.where(scale > 1, residual_dof, KNOWN_VARIANCE_DOF))

    @override
    def compute_deviance(self, fit: ModelFit, batch: CurveBatch) -> FloatArray:
        assert fit.deviance is not None
        return fit.deviance

    @override
    def compute_residual_results(
        self, fit: ModelFit, curves: Curves, batch: CurveBatch, rows: IntArray | slice
    ) -> dict[str, FloatArray]:
        return {"rss": fit.rss[rows], "dispersion": self.get_dispersion(fit)[rows]}


LEAST_SQUARES = Likelihood()
LIKELIHOODS = frozendict(
    squared=LEAST_SQUARES,
    huber=RobustLikelihood(HuberLoss()),
    student=RobustLikelihood(StudentTLoss()),
    binomial=BinomialLikelihood(),
)


def get_likelihood(settings: Settings) -> Likelihood:
    """Return the likelihood that `settings.loss` names."""
    return LIKELIHOODS[settings.loss]


def compute_saturated_deviance(batch: BinomialBatch, points: Points) -> FloatArray:
    """Return −2 ln likelihood of the pooled proportions themselves, including the binomial coefficients of `points`."""
    trials = points.weight
    successes = points.weight * points.response
    log_coefficients = gammaln(trials + 1) - gammaln(successes + 1) - gammaln(trials - successes + 1)
    negative_entropy = xlogy(batch.mean, batch.mean) + xlogy(1 - batch.mean, 1 - batch.mean)
    return -2 * (_sum_valid_points(log_coefficients, points) + sum_rows(batch.trials * negative_entropy))


def estimate_dispersion(points: Points, mean: FloatArray, free_parameter_count: int) -> FloatArray:
    """Return Pearson's χ² per degree of freedom, and at least 1. A count with tiny variance adds little to either."""
    binomial_variance = points.weight * mean * (1 - mean)
    variance = np.maximum(binomial_variance, MIN_COUNT_VARIANCE)
    chi_square = _sum_valid_points((points.weight * (points.response - mean)) ** 2 / variance, points)
    residual_fraction = 1 - free_parameter_count / points.valid_mask.sum(axis=1)
    dof = _sum_valid_points(binomial_variance / variance, points) * residual_fraction
    return np.where(dof > 0, np.maximum(chi_square / dof, 1.0), 1.0)


def exclude_outliers(batch: CurveBatch, points: Points, outliers: BoolArray) -> CurveBatch:
    """Return `batch` without its `outliers`, for estimating uncertainty. `points` are those of the batch's curves.

    Robust weights would overstate the precision, because they favour the points that lie near the curve by chance.
    """
    pooled = make_single_batch(points._replace(weight=points.weight * np.where(outliers, OUTLIER_WEIGHT, 1.0)))
    return replace(pooled, rows=batch.rows, point_count=batch.point_count - outliers.sum(axis=1))


@np.errstate(all="ignore")
def apply_weighting(points: Points, settings: Settings) -> Points:
    """Under relative weighting, divide each weight by the squared mean response at its dose.

    A mean of zero is replaced by the curve's smallest non-zero absolute mean.
    """
    if settings.weighting == "equal":
        return points
    weight = np.array(np.broadcast_to(points.weight, points.response.shape))
    for batch in iter_batches(points):
        magnitude = np.abs(batch.mean)
        min_magnitude = np.nan_to_num(np.where(magnitude > 0, magnitude, np.inf).min(axis=0), posinf=1.0)
        magnitude = np.maximum(magnitude, min_magnitude)
        point_dose = points.take_curves(batch.rows).canonical_dose.T
        dose_index = np.zeros((len(point_dose), batch.curve_count), int)
        for dose in batch.dose[:-1]:
            dose_index += point_dose > dose
        weight[batch.rows] /= np.take_along_axis(magnitude, dose_index, axis=0).T ** 2
    return points._replace(weight=weight)


def _sum_valid_points(values: FloatArray, points: Points) -> FloatArray:
    return sum_rows(np.where(points.valid_mask, values, 0.0).T)


def _compute_squared_z(points: Points, mean: FloatArray, scale: FloatArray) -> FloatArray:
    """Return each point's weighted squared residual, in units of its curve's `scale`."""
    return points.weight * ((points.response - mean) / scale[:, None]) ** 2


def _compute_f_quantile(dof: FloatArray, confidence: float) -> FloatArray:
    """Return the `confidence` quantile of F(1, `dof`), evaluated once per distinct value."""
    if (dof == dof[:1]).all():  # the usual case, which needs no sort
        return fdtri(1, dof[:1], confidence)
    distinct_dof, dof_index = np.unique(dof, return_inverse=True)
    return fdtri(1, distinct_dof, confidence)[dof_index]
