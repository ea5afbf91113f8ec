"""Uncertainty of fitted curves: limits of doses, standard errors, confidence bands and the lack-of-fit test.

Limits come from the posterior if a curve's estimate is a posterior average, and otherwise from its best fit.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
lazy import dask.array
lazy from scipy.special import fdtrc, stdtrit

from eadrm_dist.analysis.curvewise import (
    DERIVATION_EVIDENCE_NAMES,
    FittedBlock,
    InputVariables,
    annotate_variables,
    get_measurement_inputs,
    get_model_inputs,
    get_parameter_names,
    map_fitted_blocks,
)
from eadrm_dist.analysis.prediction import evaluate_at_doses
from eadrm_dist.core.points import BoolArray, FloatArray, IntArray, Points, sum_rows
from eadrm_dist.core.schema import get_fit_settings
from eadrm_dist.core.screen import RUN_VARIABLE, encode_as_numbers
from eadrm_dist.core.variables import PRIOR_VARIABLE
from eadrm_dist.errors import InputError
from eadrm_dist.fitting.batch import CurveBatch, iter_batches
from eadrm_dist.fitting.candidates import CandidateModel, build_candidates
from eadrm_dist.fitting.confidence_intervals import IntervalMethod, ParameterCovariance
from eadrm_dist.fitting.credible_intervals import CredibleIntervals
from eadrm_dist.fitting.likelihood import KNOWN_VARIANCE_DOF, NOISELESS_RSS_FRACTION, exclude_outliers, get_likelihood
from eadrm_dist.fitting.response_targets import ResponseTarget
from eadrm_dist.inference.examination import Examination
from eadrm_dist.inference.measures import compute_target_limits
from eadrm_dist.inference.prior import Prior
from eadrm_dist.inference.run_variation import RunVariation, includes_run_variation
from eadrm_dist.kernels.losses import MIN_PROBABILITY
from eadrm_dist.models.curves import Curves
from eadrm_dist.option_types import FRACTION, parse_option
from eadrm_dist.pipeline.inference import find_outliers
from eadrm_dist.store.stored_priors import get_prior_variable, parse_prior_variable

POSTERIOR_BATCH_SIZE = 2_000  # the posterior samples of this many curves take 20 MB
MODEL_RESULT_NAMES = ("model", "potency_model")
LIMIT_DESCRIPTIONS = frozendict(low="lower", high="upper")
LACK_OF_FIT_DESCRIPTIONS = frozendict(
    lack_of_fit="p-value for lack of fit",
    f_statistic="lack-of-fit mean square over the noise variance",
    misfit_degrees="number of doses minus number of free parameters",
    noise_degrees="degrees of freedom of the noise; infinite where it is binomial",
)


def get_refit_inputs(fitted: xr.Dataset, *names: str) -> InputVariables:
    """Return the results `names`, and the parameters and measurements that re-evaluating the likelihood needs."""
    scale_name = get_likelihood(get_fit_settings(fitted)).scale_result_name
    return get_model_inputs(fitted, "model", *names, *filter(None, [scale_name])) | get_measurement_inputs(fitted)


def has_averaged_estimate(block: FittedBlock) -> BoolArray:
    """Return the mask of the curves whose estimate is a posterior average."""
    return np.isfinite(block["midpoint"]) if block.settings.estimate == "average" else np.zeros(len(block), bool)


def get_confidence_limit_inputs(fitted: xr.Dataset, *names: str) -> InputVariables:
    """Return the results `names`, and the inputs of `compute_dose_confidence_limits` and `iter_posteriors`.

    The priors are passed as one scalar object array, which is lazy if the result `prior` is.
    """
    priors = np.array({})
    if PRIOR_VARIABLE in fitted.variables or get_fit_settings(fitted).estimate == "average":
        prior_json = get_prior_variable(fitted).data
        if isinstance(prior_json, dask.array.Array):
            priors = dask.array.from_delayed(dask.delayed(_index_priors_by_digest, pure=True)(prior_json), (), object)
        else:
            priors = _index_priors_by_digest(prior_json)
    return get_refit_inputs(fitted, *DERIVATION_EVIDENCE_NAMES, *names) | {"eadrm_priors": xr.Variable((), priors)}


def compute_dose_confidence_limits(
    block: FittedBlock,
    estimate: FloatArray,
    target: ResponseTarget,
    confidence: float,
    method: IntervalMethod,
    direction: FloatArray | None = None,
    use_posterior: bool = True,
) -> FloatArray:
    """Compute two-sided limits of the dose that reaches `target`, as (2, curve), wherever `estimate` is not NaN.

    An open limit is zero or infinity. `method` applies to curves without a posterior, and to all curves if
    `use_posterior` is false. `direction` is None for an ECx, and otherwise 1 for a rise and −1 for a fall.
    """
    limits = np.full((2, len(block)), np.nan)
    has_estimate = ~np.isnan(estimate)
    is_averaged = has_averaged_estimate(block) & use_posterior
    model_names = block["potency_model" if direction is None else "model"]
    for rows, examination in _iter_examinations(block, has_estimate):
        low, high = compute_target_limits(
            examination,
            has_estimate[rows],
            is_averaged[rows],
            model_names[rows],
            target.take(rows),
            None if direction is None else direction[rows],
            confidence,
            method,
        )
        if RUN_VARIABLE in block.arrays and includes_run_variation(block.settings):
            batch = block.take_rows(rows)
            variation = RunVariation.from_results(examination, encode_as_numbers(batch[RUN_VARIABLE]), batch.arrays)
            variation.widen_limits(estimate[rows], low, high, confidence)
        limits[:, rows] = low, high
    low = np.minimum(limits[0], estimate)
    high = np.maximum(limits[1], estimate)
    # That the target is never reached, or is exceeded from the start, is established only within the tested doses.
    low = np.where(estimate == np.inf, np.minimum(low, block.evidence.max_dose), low)
    return np.array([low, np.where(high == 0, block.evidence.min_dose, high)])


def iter_posteriors(
    block: FittedBlock, mask: BoolArray, confidence: float
) -> Iterator[tuple[IntArray, CredibleIntervals]]:
    """Recompute the posteriors of the curves in `mask` in batches, and yield each batch's rows and intervals."""
    for rows, examination in _iter_examinations(block, mask):
        for batch_rows, posterior in examination.iter_posteriors(mask[rows]):
            for intervals in CredibleIntervals.iter_chunks(posterior, (1 - confidence) / 2):
                yield rows[batch_rows[intervals.curve_slice]], intervals


def _index_priors_by_digest(prior_json: np.ndarray) -> np.ndarray:
    """Return a scalar object array that holds a dict from digest to prior."""
    return np.array({prior.digest: prior for priors in parse_prior_variable(prior_json) for prior in priors.values()})


def _iter_examinations(block: FittedBlock, mask: BoolArray) -> Iterator[tuple[IntArray, Examination]]:
    """Examine the curves in `mask` again, each under the prior of its fit, and yield them in batches with their rows.

    A best fit needs no prior, so the default prior is used if the fit stored none.
    """
    digests = np.nan_to_num(block.evidence.prior_digest)
    for digest in np.unique(digests[mask]):
        if (priors := block["eadrm_priors"][0]) and digest not in priors:
            raise InputError(
                f"Some curves were fitted under a prior that the result `{PRIOR_VARIABLE}` no longer holds. "
                "Concatenate fits with data_vars='all', or compute the limits of each fit before you concatenate them."
            )
        prior = priors.get(digest) or Prior()
        settings = prior.apply_scale(block.settings)
        group_rows = np.flatnonzero(mask & (digests == digest))
        for rows in np.split(group_rows, range(POSTERIOR_BATCH_SIZE, len(group_rows), POSTERIOR_BATCH_SIZE)):
            batch = block.take_rows(rows)
            points = batch.points
            outliers = find_outliers(points, dict(batch.arrays), settings)
            yield rows, Examination(points, prior, settings, outliers, batch.arrays.get("dispersion"))


def standard_errors(fitted: xr.Dataset) -> xr.Dataset:
    """Compute the standard errors of the best fit's parameters.

    Returns
    -------
    xarray.Dataset
        One variable for each parameter, under its name. The error of a fixed parameter is zero, and that of a
        parameter which the doses do not determine is infinite.

    Examples
    --------
    >>> curve.eadrm.standard_errors()["slope"].item() < 0.05
    True
    """
    names = get_parameter_names(get_fit_settings(fitted))

    def compute_errors(block: FittedBlock) -> list[FloatArray]:
        errors = {name: np.full(len(block), np.nan) for name in names}
        for rows, curves, candidate, batch in iter_best_fits(block, MODEL_RESULT_NAMES):
            covariance = ParameterCovariance(curves, candidate, batch, _get_loss_scale(block)[rows])
            for name, values in covariance.compute_standard_errors().items():
                errors[name][rows] = values
        return list(errors.values())

    inputs = get_refit_inputs(fitted, *MODEL_RESULT_NAMES)
    outputs = map_fitted_blocks(compute_errors, fitted, inputs, dict.fromkeys(names, float))
    return annotate_variables(outputs, {name: (f"standard error of {name}", fitted.get(name)) for name in names})


def band(fitted: xr.Dataset, doses: ArrayLike, confidence: float = 0.95) -> xr.Dataset:
    """Compute pointwise confidence limits of the mean response that `predict` gives.

    Parameters
    ----------
    doses : number, list or DataArray
        As for `predict`.
    confidence : float
        The two-sided confidence level.

    Returns
    -------
    xarray.Dataset
        `low` and `high`, from the posterior of an averaged estimate or else from the linearised best fit. They are NaN
        for a best fit without residuals.

    Examples
    --------
    >>> band = curve.eadrm.band(1, confidence=0.9)
    >>> band.low.round(1).item(), band.high.round(1).item()
    (0.5, 0.5)
    """
    confidence = parse_option("confidence", FRACTION, confidence)
    is_averaged = get_fit_settings(fitted).estimate == "average"

    def compute_limits(block: FittedBlock, dose: FloatArray) -> list[FloatArray]:
        limits = np.full((2, *dose.shape), np.nan)
        best_fit_rows = np.flatnonzero(~has_averaged_estimate(block))
        limits[..., best_fit_rows] = _compute_wald_band(
            block.take_rows(best_fit_rows), dose[:, best_fit_rows], confidence
        )
        if not is_averaged:
            return [limits[0].T, limits[1].T]
        for rows, intervals in iter_posteriors(block, has_averaged_estimate(block), confidence):
            limits[..., rows] = intervals.compute_mean_limits(dose[:, rows])
        # The estimate gives weight to the flat model, which the posterior over sigmoids does not.
        mean = block.predict_response(dose)
        return [np.minimum(limits[0].T, mean), np.maximum(limits[1].T, mean)]

    inputs = get_confidence_limit_inputs(fitted) if is_averaged else get_refit_inputs(fitted)
    outputs = evaluate_at_doses(compute_limits, fitted, inputs, doses, list(LIMIT_DESCRIPTIONS))
    long_name = f"{100 * confidence:g}% confidence limit of the mean response"
    return annotate_variables(
        outputs, {name: (f"{side} {long_name}", fitted.get("top")) for name, side in LIMIT_DESCRIPTIONS.items()}
    )


def iter_best_fits(
    block: FittedBlock, model_result_names: Sequence[str]
) -> Iterator[tuple[IntArray, Curves, CandidateModel, CurveBatch]]:
    """Yield the rows, curves, model and points (without outliers) of the models named in `model_result_names`."""
    batches = _iter_batches_without_outliers(block) if len(block) else ()
    for candidate, batch in itertools.product(build_candidates(block.settings), batches):
        model = candidate.model
        uses_model = np.any([block[name][batch.rows] == model.name for name in model_result_names], axis=0)
        if len(batch_indices := np.flatnonzero(uses_model)):
            rows = batch.rows[batch_indices]
            curves = Curves.from_results(model, block.arrays, rows, block.settings)
            yield rows, curves, candidate, batch.take(batch_indices)


def _compute_wald_band(block: FittedBlock, dose: FloatArray, confidence: float) -> FloatArray:
    """Compute the limits of the best fit's mean response by the delta method, as (2, dose, curve)."""
    limits = np.full((2, *dose.shape), np.nan)
    likelihood = get_likelihood(block.settings)
    for rows, curves, candidate, batch in iter_best_fits(block, ["model"]):
        covariance = ParameterCovariance(curves, candidate, batch, _get_loss_scale(block)[rows])
        distinct_dofs, dof_index = np.unique(covariance.dof, return_inverse=True)
        t_quantile = stdtrit(distinct_dofs, (1 + confidence) / 2)[dof_index]
        has_noise_estimate = likelihood.has_noise_estimate(
            batch.compute_rss(curves.predict_response(batch.dose)), batch
        )
        margin = np.where(
            has_noise_estimate, t_quantile * covariance.compute_mean_standard_error(dose[:, rows]), np.nan
        )
        mean = curves.predict_response(dose[:, rows])
        limits[..., rows] = np.clip([mean - margin, mean + margin], *likelihood.mean_bounds)
    return limits


def _get_loss_scale(block: FittedBlock) -> FloatArray:
    """Return the likelihood's scale parameter for each curve, or 1 if the likelihood has none."""
    name = get_likelihood(block.settings).scale_result_name
    return block[name] if name else np.ones(len(block))


def _iter_batches_without_outliers(block: FittedBlock) -> Iterable[CurveBatch]:
    likelihood = get_likelihood(block.settings)
    points = block.points
    if not likelihood.has_outliers:
        return iter_batches(points)
    outliers = likelihood.detect_outliers(points, block.fitted_mean, block["loss_scale"])
    return (
        exclude_outliers(batch, points.take_curves(batch.rows), outliers[batch.rows]) for batch in iter_batches(points)
    )


def lack_of_fit(fitted: xr.Dataset) -> xr.DataArray:
    """Test the best fit of each curve against the mean response at each dose. A small p-value means a poor model.

    Continuous responses get an F test against the variance between replicates. Counts get Pearson's χ² test, which
    needs no replicates, and which is corrected for overdispersion where replicates show it.

    Returns
    -------
    xarray.DataArray
        The p-values, with the coordinates `f_statistic`, `misfit_degrees` and `noise_degrees`. They are NaN without
        replicates that differ, or without more doses than parameters.

    Examples
    --------
    >>> bell = ed.fit_curve([1, 1, 3, 3, 10, 10, 30, 30, 99, 99], [0, 1, 50, 51, 99, 98, 50, 49, 1, 0], models=["ll4"])
    >>> bell.eadrm.lack_of_fit().item() < 0.01
    True
    """
    dtypes = dict.fromkeys(LACK_OF_FIT_DESCRIPTIONS, float)
    outputs = map_fitted_blocks(_test_lack_of_fit, fitted, get_refit_inputs(fitted), dtypes)
    outputs = annotate_variables(outputs, {name: (text, None) for name, text in LACK_OF_FIT_DESCRIPTIONS.items()})
    return outputs.set_coords(list(LACK_OF_FIT_DESCRIPTIONS)[1:])["lack_of_fit"]


class LackOfFitTerms(NamedTuple):
    """The numerator and denominator of the lack-of-fit test, for each curve."""

    lack_of_fit_ss: FloatArray
    informative_dose_count: np.ndarray
    noise_variance: FloatArray
    noise_dof: np.ndarray


def _test_lack_of_fit(block: FittedBlock) -> list[FloatArray]:
    """Return the arrays of `LACK_OF_FIT_DESCRIPTIONS`, in that order."""
    f_statistic, lack_of_fit_dof, noise_dof = np.full((3, len(block)), np.nan)
    for rows, curves, candidate, batch in iter_best_fits(block, ["model"]):
        mean = curves.predict_response(batch.dose)
        if block.settings.loss == "binomial":
            terms = _compute_binomial_terms(batch, mean, block.take_rows(rows).points)
        else:
            terms = _compute_continuous_terms(batch, mean)
        dof = np.maximum(terms.informative_dose_count - candidate.free_parameter_count, 0)
        f_statistic[rows] = np.where(dof > 0, terms.lack_of_fit_ss / dof / terms.noise_variance, np.nan)
        lack_of_fit_dof[rows] = dof
        noise_dof[rows] = terms.noise_dof
    p_value = fdtrc(lack_of_fit_dof, np.minimum(noise_dof, KNOWN_VARIANCE_DOF), f_statistic)
    return [p_value, f_statistic, lack_of_fit_dof, noise_dof]


def _compute_continuous_terms(batch: CurveBatch, mean: FloatArray) -> LackOfFitTerms:
    # A dose that has only outliers has a negligible weight, and is not counted.
    dose_count = (batch.weight > NOISELESS_RSS_FRACTION**2 * batch.total_weight).sum(axis=0)
    noise_dof = batch.point_count - dose_count
    noise_variance = np.where(batch.pure_error_ss > batch.exact_fit_rss, batch.pure_error_ss / noise_dof, np.nan)
    return LackOfFitTerms(sum_rows(batch.weight * (batch.mean - mean) ** 2), dose_count, noise_variance, noise_dof)


def _compute_binomial_terms(batch: CurveBatch, mean: FloatArray, points: Points) -> LackOfFitTerms:
    probability = np.clip(mean, MIN_PROBABILITY, 1 - MIN_PROBABILITY)
    chi_squared = sum_rows(batch.weight * (batch.mean - probability) ** 2 / (probability * (1 - probability)))
    # A control whose fitted probability is exactly 0 or 1 cannot deviate from it.
    is_degenerate = (batch.mean == mean) & (batch.dose == 0) & (mean != probability)
    replicate_chi_squared, replicate_dof = _compute_replicate_chi_squared(batch, points)
    # Points with one trial each cannot vary more than the binomial distribution does.
    has_multiple_trials = batch.total_weight > batch.point_count
    is_overdispersed = (replicate_chi_squared > replicate_dof) & (replicate_dof > 0) & has_multiple_trials
    return LackOfFitTerms(
        chi_squared,
        batch.dose_count - is_degenerate.sum(axis=0),
        np.where(is_overdispersed, replicate_chi_squared / replicate_dof, 1.0),
        np.where(is_overdispersed, replicate_dof, np.inf),
    )


def _compute_replicate_chi_squared(batch: CurveBatch, points: Points) -> tuple[FloatArray, FloatArray]:
    """Return Pearson's χ² between replicates and its degrees of freedom, over doses with 0 < proportion < 1."""
    chi_squared, dof = np.zeros((2, batch.curve_count))
    point_dose = points.canonical_dose
    for dose, mean in zip(batch.dose[..., None], batch.mean[..., None], strict=True):
        mask = points.valid_mask & (point_dose == dose) & (mean > 0) & (mean < 1)
        terms = points.weight * (points.response - mean) ** 2 / (mean * (1 - mean))
        chi_squared += np.where(mask, terms, 0).sum(axis=1)
        dof += np.maximum(mask.sum(axis=1) - 1, 0)
    return chi_squared, dof
