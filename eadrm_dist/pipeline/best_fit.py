"""The best fit of each curve in a block, and the results that depend on that fit alone."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from eadrm_dist.core.points import BoolArray, FloatArray, IntArray, Points
from eadrm_dist.core.schema import get_result_shapes
from eadrm_dist.core.variables import (
    EVIDENCE_PREFIX,
    BlockResults,
    Flag,
    ResultVariable,
    Stage,
    Status,
    combine_flags,
    get_result_variables,
    reports_best_fit,
)
from eadrm_dist.fitting.batch import CurveBatch, take_curves, to_slice_if_contiguous
from eadrm_dist.fitting.candidates import CandidateModel
from eadrm_dist.fitting.confidence_intervals import compute_ec50_limits
from eadrm_dist.fitting.likelihood import get_likelihood
from eadrm_dist.fitting.methods import CandidateFits, fit_batch
from eadrm_dist.fitting.scaling import ModelFit
from eadrm_dist.fitting.selection import ModelSelection, NoisePrior, compute_bic, select_models
from eadrm_dist.inference.examination import STATED_NOISE_DOF
from eadrm_dist.inference.prior import Prior
from eadrm_dist.models.curves import Curves
from eadrm_dist.models.family import OFFSET_COEFFICIENT_NAME
from eadrm_dist.settings import Settings

RowIndexer = IntArray | slice
ALL_ROWS = slice(None)
PLATEAU_EFFECT_FRACTION = 0.75  # the plateau counts as reached at this fraction of the effect
TRANSITION_EFFECT_FRACTIONS = (0.05, 0.95)
MIN_TRANSITION_DOSES = 2  # needed to determine the slope
HILL_SLOPE_STEP = 1e-4  # the finite difference in effect fraction
HUGE_PAGE_THRESHOLD_BYTES = 2**22


class PartialResults(NamedTuple):
    """Result and evidence values for the `rows` of a batch. Any value that is never set keeps its fill value."""

    rows: RowIndexer
    results: dict[str, Any]
    evidence: dict[str, Any]


def allocate_fit_results(curve_count: int, settings: Settings) -> BlockResults:
    """Allocate uninitialised flat arrays for the results of the fit stage."""
    variables = get_result_variables(settings)
    fit_variables = {name: variable for name, variable in variables.items() if variable.stage == Stage.FIT}
    return allocate_results((curve_count,), fit_variables, settings)


def allocate_results(
    curve_shape: tuple[int, ...], variables: Mapping[str, ResultVariable], settings: Settings
) -> BlockResults:
    """Allocate an uninitialised array of `curve_shape` for each of the `variables`.

    An extra dimension is the last axis but the outermost in memory, so that each of its columns is contiguous. Small
    arrays share one allocation, for which NumPy requests huge pages; that avoids thousands of page faults.
    """
    shapes = {name: extra_shape + curve_shape for name, extra_shape in get_result_shapes((), settings).items()}
    small_fields = [
        (name, variable.dtype, shapes[name])
        for name, variable in variables.items()
        if math.prod(shapes[name]) * variable.dtype.itemsize < HUGE_PAGE_THRESHOLD_BYTES
    ]
    shared = np.empty((), np.dtype(small_fields, align=True))
    arrays = {}
    for name, variable in variables.items():
        array = shared[name] if name in (shared.dtype.names or ()) else np.empty(shapes[name], variable.dtype)
        arrays[name] = np.moveaxis(array, 0, -1) if variable.extra_dim else array
    return arrays


@np.errstate(all="ignore")
def compute_best_fits(
    points: Points, batches: Iterable[CurveBatch], settings: Settings, prior: Prior, results: BlockResults
) -> BlockResults:
    """Fit the `batches` of `points`, select each curve's model, and fill and return `results`.

    `points` must already have the weights of the fit. Only the pooled criterion uses `prior`.
    """
    variables = get_result_variables(settings)
    for name, array in results.items():
        array[...] = Status.TOO_FEW_POINTS.value if name == "status" else variables[name].fill_value
    for batch in batches:
        results["n_points"][to_slice_if_contiguous(batch.rows)] = batch.point_count
        results["status"][batch.rows[~np.isfinite(batch.total_ss)]] = Status.OVERFLOW
        for fitted in fit_batch(batch, points, settings):
            if not (is_finite := fitted.has_finite_fit).all():
                results["status"][fitted.batch.rows[~is_finite]] = Status.NOT_FINITE
                fitted = fitted.take(is_finite)
            if not fitted.batch.curve_count:
                continue
            noise_prior = _get_selection_noise_prior(fitted.batch, prior, settings)
            selection = select_models(fitted.fits, fitted.candidates, fitted.batch, settings, noise_prior)
            batch_rows = fitted.batch.rows
            for partial in _iter_partial_results(fitted, selection):
                is_whole_batch = isinstance(partial.rows, slice)
                rows = to_slice_if_contiguous(batch_rows) if is_whole_batch else batch_rows[partial.rows]
                values = partial.results | {EVIDENCE_PREFIX + name: value for name, value in partial.evidence.items()}
                for name in values.keys() & results.keys():
                    results[name][rows] = values[name]
    return results


def compute_shape_flags(curves: Curves, dose: FloatArray, slope_is_free: BoolArray | bool) -> IntArray:
    """Flag the `curves` whose plateau or slope is not covered by the tested `dose`, of shape (dose, curve)."""
    effect_fractions = np.c_[[*TRANSITION_EFFECT_FRACTIONS, PLATEAU_EFFECT_FRACTION]]
    transition_start, transition_end, plateau_dose = curves.compute_effective_dose(effect_fractions)
    transition_dose_count = ((dose >= transition_start) & (dose <= transition_end)).sum(axis=0)
    return combine_flags(
        {
            Flag.PLATEAU_NOT_REACHED: plateau_dose > dose[-1],
            Flag.SLOPE_NOT_DETERMINED: slope_is_free & (transition_dose_count < MIN_TRANSITION_DOSES),
        }
    )


def _get_selection_noise_prior(batch: CurveBatch, prior: Prior, settings: Settings) -> NoisePrior | None:
    """Return the noise prior of a typical curve for the pooled criterion, or None for another criterion."""
    if settings.criterion != "pooled":
        return None
    if settings.noise:
        return NoisePrior(settings.noise**2 * STATED_NOISE_DOF, STATED_NOISE_DOF)
    variances = prior.model.variances
    dof = variances.get_local_prior(np.array(variances.typical_variance)).dof
    return NoisePrior(dof * prior.compute_noise_sd(batch.grand_mean) ** 2, dof)


def _iter_partial_results(fitted: CandidateFits, selection: ModelSelection) -> Iterator[PartialResults]:
    """Yield the results of a batch. The selected model follows the potency model, to overwrite its parameters."""
    settings = fitted.settings
    curve_count = fitted.batch.curve_count
    flags = np.zeros(curve_count, int)
    for model_indices, summarise_model in (
        (selection.potency_model_index, _summarise_potency_model),
        (selection.model_index, _summarise_selected_model),
    ):
        for index, rows in fitted.group_by_candidate(model_indices):
            curves = fitted.get_curves(index, rows)
            partial = summarise_model(fitted, fitted.fits[index], fitted.candidates[index], rows, curves)
            flags[rows] |= partial.evidence.pop("fit_flags")
            parameters = {name: values for name, values in curves.parameters.items() if name != OFFSET_COEFFICIENT_NAME}
            yield partial._replace(results=parameters | partial.results)

    scores = np.full((len(settings.models), curve_count), np.nan)
    scores[[settings.models.index(candidate.model.name) for candidate in fitted.candidates]] = selection.scores
    results: dict[str, Any] = {"status": Status.OK.value, "candidate_score": scores.T}
    evidence: dict[str, Any] = {
        "fit_flags": flags,
        "min_dose": fitted.batch.extent.min_dose,
        "max_dose": fitted.batch.extent.max_dose,
    }
    if get_likelihood(settings).has_outliers:
        results["n_outliers"] = fitted.detect_outliers(selection.model_index).sum(axis=1)
        flags |= combine_flags({Flag.OUTLIER_DOWNWEIGHTED: results["n_outliers"] > 0})
    if reports_best_fit(settings):
        evidence["fit_ec50_low"], evidence["fit_ec50_high"] = compute_ec50_limits(fitted, selection.potency_model_index)
    if settings.history:
        results["best_r2"] = _compute_r2_history(fitted)
    yield PartialResults(ALL_ROWS, results, evidence)


def _compute_r2_history(fitted: CandidateFits) -> FloatArray:
    """Return the maximum R² over the candidates, as (curve, generation). A shorter history repeats its last value."""
    histories = [fit.rss[None] if fit.history is None else fit.history for fit in fitted.fits]
    generations = np.arange(max(map(len, histories)))
    min_rss = reduce(np.fmin, (history.take(generations, axis=0, mode="clip") for history in histories))
    return (1 - min_rss / fitted.batch.total_ss).take(range(fitted.settings.history), axis=0, mode="clip").T


def _summarise_potency_model(
    fitted: CandidateFits, fit: ModelFit, candidate: CandidateModel, rows: RowIndexer, curves: Curves
) -> PartialResults:
    """Compute the EC50, Hill slope and shape flags of the `rows` whose potency model is `candidate`."""
    fixed = fitted.settings.fixed
    results: dict[str, Any] = {"potency_model": candidate.model.name}
    is_baseline_known: Any = fitted.batch.has_zero_dose or "baseline" in fixed
    for branch in candidate.branches:
        if curves.family.get_level_sources(branch.direction).get("baseline") in fixed:
            is_baseline_known |= np.sign(curves.parameters.get("slope", 1)) == branch.direction
    evidence = {"fit_is_baseline_known": is_baseline_known, "fit_flags": 0}
    if curves.family.genes and reports_best_fit(fitted.settings):
        ec50, stepped_dose = curves.compute_effective_dose(np.c_[[0.5, 0.5 + HILL_SLOPE_STEP]])
        # The logit of the effect is linear in log dose for an ll4, so this finite difference is exactly its slope.
        results["hill"] = np.log((0.5 + HILL_SLOPE_STEP) / (0.5 - HILL_SLOPE_STEP)) / np.log(stepped_dose / ec50)
        slope_is_free = candidate.is_sigmoid and "slope" not in fixed
        flags = compute_shape_flags(curves, take_curves(fitted.batch.positive_dose, rows), slope_is_free)
        evidence |= {"fit_ec50": ec50, "fit_flags": flags}
    return PartialResults(rows, results, evidence)


def _summarise_selected_model(
    fitted: CandidateFits, fit: ModelFit, candidate: CandidateModel, rows: RowIndexer, curves: Curves
) -> PartialResults:
    """Compute the levels, effect and goodness of fit of the `rows` whose selected model is `candidate`."""
    batch = fitted.batch
    settings = fitted.settings
    family = curves.family
    baseline, plateau = family.compute_levels(curves.parameters)
    predicted = curves.predict_response(take_curves(batch.dose[[0, -1]] if family.monotone else batch.dose, rows))
    results = {
        "model": candidate.model.name,
        "baseline": baseline,
        "plateau": plateau,
        "effect": predicted[-1] - predicted[0],
        "bic": compute_bic(fit, candidate, batch, settings)[rows],
        **get_likelihood(settings).compute_residual_results(fit, curves, batch, rows),
    }
    if settings.estimate == "best" or not family.monotone:  # costly, and otherwise overwritten by the estimate
        results["auc"] = curves.compute_average_response(batch.extent.min_dose[rows], batch.extent.max_dose[rows])
    if not family.monotone:
        results["peak_dose"], results["peak_height"] = curves.find_peak()
    total_ss = batch.total_ss[rows]
    results["r2"] = np.where(total_ss > 0, 1 - results["rss"] / total_ss, np.nan)
    start_response = baseline if "baseline" in settings.fixed else predicted[0]
    max_change = predicted.max(axis=0) - start_response
    min_change = predicted.min(axis=0) - start_response
    evidence = {
        "fit_dof": batch.point_count[rows] - candidate.free_parameter_count,
        "fit_start_response": start_response,
        "fit_effect": np.where(max_change > -min_change, max_change, min_change),
        "fit_flags": combine_flags({Flag.PARAMETER_AT_BOUND: fit.at_bound[rows]}),
    }
    return PartialResults(rows, results, evidence)
