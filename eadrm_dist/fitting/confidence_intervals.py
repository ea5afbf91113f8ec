"""Standard errors of best fits, and confidence limits of a dose that allow for model selection.

The limits of one model come from the delta method, the profile likelihood or a parametric bootstrap.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
lazy from scipy.special import chdtri, fdtrc

from eadrm_dist.core.points import FloatArray, IntArray, collapse_identical_columns, stack_rows
from eadrm_dist.fitting.batch import MAX_BATCH_ELEMENTS, CurveBatch
from eadrm_dist.fitting.candidates import CandidateModel, resolve_constraints
from eadrm_dist.fitting.likelihood import LEAST_SQUARES, exclude_outliers, get_likelihood
from eadrm_dist.fitting.memetic import fit_candidates, search_optimum
from eadrm_dist.fitting.methods import CandidateFits
from eadrm_dist.fitting.profile_likelihood import compute_profile_limits, replace_unbounded_doses
from eadrm_dist.fitting.response_targets import EC50_TARGET, ResponseTarget
from eadrm_dist.fitting.scaling import ModelFit, ScaledProblem
from eadrm_dist.kernels import algebra
from eadrm_dist.kernels.information import RELATIVE_RIDGE, LinearisedFits, compute_jacobian, compute_unscaled_variances
from eadrm_dist.kernels.objective import build_design
from eadrm_dist.models.curves import Curves
from eadrm_dist.models.formula import FormulaFamily
from eadrm_dist.models.parameters import LOCATION
from eadrm_dist.settings import Settings

# A parameter is undetermined if its variance exceeds this multiple of its variance with all other parameters known.
MAX_VARIANCE_INFLATION = 0.01 / RELATIVE_RIDGE
MAX_FINITE_VARIANCE = 1e199  # a greater variance means that the data have no information on the parameter
LOG_DOSE_DIFFERENCE_STEP = 1e-4
GENE_DIFFERENCE_STEP = 1e-5

# Returns one model's lower and upper limits, given the margin by which its minimum RSS may be exceeded.
type IntervalMethod = Callable[
    [CurveBatch, CandidateModel, ModelFit, Settings, ResponseTarget, FloatArray], tuple[FloatArray, FloatArray]
]


class LinearisedModel:
    """The inverse of JᵀWJ at a fit, with genes in their warped form. Its variances assume a noise variance of 1."""

    def __init__(self, curves: Curves, candidate: CandidateModel, batch: CurveBatch, weight: FloatArray) -> None:
        self.curves = curves
        self.candidate = candidate
        self.batch = batch
        self.family = curves.family
        self._shape_parameters = curves.shape_parameters
        self._coefficients = [curves.parameters[coefficient.name] for coefficient in self.family.coefficients]
        design = build_design(collapse_identical_columns(weight), self._compute_covariates(batch.compact_dose))
        values = stack_rows([*self._coefficients, *self._shape_parameters], batch.curve_count)
        self.linearisation = LinearisedFits(design, values, stack_rows(self._get_fixed_masks()))

    def propagate_variance(self, gradient: algebra.Vector) -> FloatArray:
        """Return the variance of a quantity with this `gradient`, whose entries may have axes before the curve's."""
        stacked = np.stack(np.broadcast_arrays(*map(np.atleast_1d, gradient)), axis=-2, dtype=float)
        flattened = np.ascontiguousarray(stacked).reshape(-1, *stacked.shape[-2:])
        variances = compute_unscaled_variances(self.family, self.linearisation, flattened)[:, 0]
        return variances.reshape(*stacked.shape[:-2], self.batch.curve_count)

    def compute_mean_gradient(self, dose: Any) -> list[FloatArray]:
        """Return the gradient of the mean response at `dose` with respect to the parameters."""
        return compute_jacobian(self.family, self._compute_covariates(dose), self._shape_parameters, self._coefficients)

    def compute_log_dose_gradient(self, target: ResponseTarget, dose: FloatArray) -> list[Any]:
        """Return the gradient of the log of `dose`, where the curve crosses `target`, by implicit differentiation."""
        if target.is_ec50 and self.family.symmetric:
            return [float(parameter is LOCATION) for parameter in self.family.parameters]
        step = LOG_DOSE_DIFFERENCE_STEP
        slope = np.subtract(*self.curves.predict_response(dose * np.exp([[step], [-step]]))) / (2 * step)
        gradients = zip(*self._compute_level_gradients(), self.compute_mean_gradient(dose), strict=True)
        return [
            (target.baseline * baseline + target.plateau * plateau - mean) / slope
            for baseline, plateau, mean in gradients
        ]

    def _compute_level_gradients(self) -> list[list[Any]]:
        """Return the gradients of the two levels that define an ECx. A peak is flat, so its dose counts as fixed."""
        if isinstance(self.family, FormulaFamily):
            doses = self.family.compute_endpoint_doses(self.curves.parameters, self.batch.extent)
        elif self.family.returns_to_baseline:
            doses = np.zeros(self.batch.curve_count), self.curves.find_peak()[0]
        else:
            return [self._get_parameter_masks([level]) for level in ("baseline", "plateau")]
        return [self.compute_mean_gradient(dose) for dose in doses]

    def _compute_covariates(self, dose: Any) -> list[FloatArray]:
        return self.family.compute_covariates(dose, 1.0, self.curves.settings)

    def _get_fixed_masks(self) -> list[Any]:
        """Return, for each parameter, whether the model or the user fixes it."""
        constraints = resolve_constraints(self.curves.settings)
        fixed_names = (name for name, (low, high) in constraints.items() if low is not None and low == high)
        return self._get_parameter_masks([*self.candidate.model.pinned, *fixed_names])

    def _get_parameter_masks(self, names: list[str]) -> list[Any]:
        """Return, for each parameter, whether `names` refer to it. For a level, this depends on each curve's slope."""
        positive_slope_names, negative_slope_names = (
            {self.family.get_level_sources(direction).get(name, name) for name in names} for direction in (1, -1)
        )
        masks: list[Any] = []
        for parameter in self.family.parameters:
            if_positive = parameter.name in positive_slope_names
            if_negative = parameter.name in negative_slope_names
            if if_positive == if_negative:
                masks.append(if_positive)
            else:
                masks.append(np.where(self.curves.parameters.get("slope", 1.0) > 0, if_positive, if_negative))
        return masks


class ParameterCovariance(LinearisedModel):
    """A linearised model with the noise variance that the likelihood estimates from the residuals."""

    def __init__(self, curves: Curves, candidate: CandidateModel, batch: CurveBatch, scale: FloatArray) -> None:
        residual_dof = batch.point_count - candidate.free_parameter_count
        weight, self.noise_variance, self.dof = get_likelihood(curves.settings).compute_information_weights(
            batch, curves.predict_response(batch.dose), residual_dof, scale
        )
        super().__init__(curves, candidate, batch, weight)

    def compute_standard_errors(self) -> dict[str, Any]:
        """Return each parameter's standard error in the user's units: zero if fixed, and infinite if undetermined."""
        family = self.family
        errors: dict[str, Any] = dict.fromkeys(self.candidate.model.pinned, 0.0)
        unit_gradients = np.eye(len(family.parameters))[..., None].copy()
        variances = compute_unscaled_variances(family, self.linearisation, unit_gradients)
        for parameter, (variance, information) in zip(family.parameters, variances, strict=True):
            is_undetermined = (variance * information > MAX_VARIANCE_INFLATION) | (variance > MAX_FINITE_VARIANCE)
            errors[parameter.name] = np.where(is_undetermined, np.inf, np.sqrt(variance * self.noise_variance))
        step = GENE_DIFFERENCE_STEP
        for gene in family.genes:
            warped = gene.encode(self.curves.parameters[gene.name], 1.0)
            errors[gene.name] *= (gene.unwarp(warped + step) - gene.unwarp(warped - step)) / (2 * step)
        return {name: errors[name] for name in self.candidate.model.parameter_names}

    def compute_mean_standard_error(self, dose: FloatArray) -> FloatArray:
        """Return the standard error of the fitted response at `dose`."""
        return np.sqrt(self.propagate_variance(self.compute_mean_gradient(dose)) * self.noise_variance)


def compute_delta_limits(
    batch: CurveBatch,
    candidate: CandidateModel,
    fit: ModelFit,
    settings: Settings,
    target: ResponseTarget,
    margin: FloatArray,
) -> tuple[FloatArray, FloatArray]:
    """Return the limits of the dose of `target` by the delta method in log dose.

    They are the profile limits of the linearised model. Like those, they are open beyond the location's domain.
    """
    curves = Curves(candidate.model.family, fit.parameters, settings)
    linearised = LinearisedModel(curves, candidate, batch, batch.weight)
    dose = target.find_dose(curves)
    variance = linearised.propagate_variance(linearised.compute_log_dose_gradient(target, dose))
    factor = np.exp(np.sqrt((batch.compute_rss_threshold(fit.rss, margin) - fit.rss) * variance))
    low, high = dose / factor, dose * factor
    min_dose, max_dose = LOCATION.domain(batch.extent)
    return np.where(low > min_dose, low, 0.0), np.where(high < max_dose, high, np.inf)


def compute_bootstrap_limits(
    batch: CurveBatch,
    candidate: CandidateModel,
    _: ModelFit,
    settings: Settings,
    target: ResponseTarget,
    margin: FloatArray,
) -> tuple[FloatArray, FloatArray]:
    """Return percentile limits of the dose of `target`, from refits of the fitted curve plus Gaussian noise.

    The confidence level is that of the F test that `margin` represents. Each resample also draws its noise variance
    given the residuals, which widens the limits of short curves as Student's t does. All curves share the random
    draws, so the limits do not depend on chunking.
    """
    resample_count = settings.resamples
    scaled = ScaledProblem(batch, candidate, settings)
    fit = scaled.decode_population(search_optimum(scaled))
    predicted = Curves(scaled.family, fit.parameters, settings).predict_response(batch.dose)
    deviates = np.random.default_rng(settings.seed).standard_normal((batch.dose_count, 1, resample_count))
    dof = batch.point_count - candidate.free_parameter_count
    distinct_dof, dof_index = np.unique(dof, return_inverse=True)
    chi_squares = chdtri(distinct_dof[:, None], (np.arange(resample_count) + 0.5) / resample_count)
    tail_probability = fdtrc(1, dof, margin * dof) / 2
    ranks = np.maximum(np.round((resample_count + 1) * tail_probability), 1).astype(int)

    limits = np.empty((2, batch.curve_count))
    chunk_size = max(MAX_BATCH_ELEMENTS // (batch.dose_count * resample_count), 1)
    for rows in np.split(np.arange(batch.curve_count), range(chunk_size, batch.curve_count, chunk_size)):
        noise = deviates * np.sqrt(fit.rss[rows, None] / chi_squares[dof_index[rows]] / batch.weight[:, rows, None])
        means = (predicted[:, rows, None] + noise).reshape(batch.dose_count, -1)
        repeated_rows = rows.repeat(resample_count)
        resamples = ScaledProblem(replace(batch.take(repeated_rows), mean=means), candidate, settings)
        doses = np.sort(_fit_target_doses(resamples, target.take(repeated_rows)).reshape(len(rows), resample_count))
        limits[:, rows] = doses[np.arange(len(rows)), [ranks[rows] - 1, -ranks[rows]]]
    return limits[0], limits[1]


def _fit_target_doses(scaled: ScaledProblem, target: ResponseTarget) -> FloatArray:
    """Fit each curve of `scaled`, and return the dose at which it crosses `target`."""
    best = search_optimum(scaled)
    dose = target.find_dose(Curves(scaled.family, scaled.decode_population(best).parameters, scaled.settings))
    return replace_unbounded_doses(dose, scaled, best.curve, best.values)


INTERVAL_METHODS: Mapping[str | None, IntervalMethod] = frozendict(
    {None: compute_delta_limits, "profile": compute_profile_limits, "bootstrap": compute_bootstrap_limits}
)


def compute_dose_limits(
    fitted: CandidateFits, model_index: IntArray, method: IntervalMethod, target: ResponseTarget, confidence: float
) -> tuple[FloatArray, FloatArray]:
    """Return the union of the intervals of the candidate at `model_index` and of the other sigmoids.

    An open limit is zero or infinity. The selected model's RSS margin is that of an F test. Another model's margin is
    reduced by the excess of its AIC, so a model that the data clearly reject does not widen the interval.
    """
    candidates = fitted.candidates
    settings = fitted.settings
    likelihood = get_likelihood(settings)
    batch = fitted.batch
    fits = fitted.fits
    if likelihood.has_outliers:
        batch = exclude_outliers(batch, fitted.points.take_curves(batch.rows), fitted.detect_outliers(model_index))
        fits = fit_candidates(batch, candidates, settings)
        likelihood = LEAST_SQUARES
    selected = model_index, np.arange(batch.curve_count)  # indexes (candidate, curve) arrays
    parameter_counts = np.array([candidate.free_parameter_count for candidate in candidates])
    dispersion = np.array([likelihood.get_dispersion(fit) for fit in fits])[selected]
    aic = (
        np.array([likelihood.compute_deviance(fit, batch) for fit in fits]) / dispersion + 2 * parameter_counts[:, None]
    )
    aic_excess = np.maximum(aic - aic[selected], 0.0)
    has_shape = np.array([bool(candidate.model.family.genes) for candidate in candidates])[model_index]
    has_noise_estimate = np.array([likelihood.has_noise_estimate(fit.rss, batch) for fit in fits])[selected]
    has_limits = has_shape & (batch.point_count > parameter_counts[model_index]) & has_noise_estimate

    low, high = np.where(has_limits, np.nan, [[0.0], [np.inf]])
    if method is not compute_delta_limits or likelihood is not get_likelihood(settings):
        # The interval must contain the estimate, even a robust or paper-method one that is no least-squares optimum.
        for index, rows in fitted.group_by_candidate(np.where(has_limits, model_index, -1)):
            low[rows] = high[rows] = target.take(rows).find_dose(fitted.get_curves(index, rows))
    search_batch = likelihood.make_search_batch(batch)
    for index, candidate in enumerate(candidates):
        # With few points, a larger model's own count would accept almost any dose, and the selected model's too few.
        model_dof = (parameter_counts[index] + np.minimum(parameter_counts[index], parameter_counts[model_index])) / 2
        margin = likelihood.compute_rss_margin(batch.point_count, model_dof, aic_excess[index], dispersion, confidence)
        is_plausible = candidate.is_sigmoid & (margin > 0) & (batch.point_count > parameter_counts[index])
        if (is_included := has_limits & ((model_index == index) | is_plausible)).any():
            rows = slice(None) if is_included.all() else np.flatnonzero(is_included)
            model_low, model_high = method(
                search_batch.take(rows), candidate, fits[index].take(rows), settings, target.take(rows), margin[rows]
            )
            low[rows] = np.fmin(low[rows], model_low)
            high[rows] = np.fmax(high[rows], model_high)
    return low, high


def compute_ec50_limits(fitted: CandidateFits, model_index: IntArray) -> tuple[FloatArray, FloatArray]:
    """Return the confidence limits of the EC50, with the `interval` and `confidence` in the settings of `fitted`."""
    method = INTERVAL_METHODS[fitted.settings.interval]
    return compute_dose_limits(fitted, model_index, method, EC50_TARGET, fitted.settings.confidence)
