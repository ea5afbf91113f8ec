"""Doses derived from fitted curves (ECx, absolute IC, pEC50, pIC50, benchmark dose), and the AUC over a dose range."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from eadrm_dist.analysis.curvewise import (
    DERIVATION_EVIDENCE_NAMES,
    FittedBlock,
    InputVariables,
    annotate_array,
    annotate_variables,
    get_model_inputs,
    get_result_inputs,
    map_fitted_blocks,
)
from eadrm_dist.analysis.hits import MISSING_POTENCY_MESSAGES
from eadrm_dist.analysis.options import (
    DEFAULT_BENCHMARK_SDS,
    DEFAULT_EXTRA_RISK,
    ONE_SIDED_CONFIDENCE,
    PERCENTAGE,
    DoseRangeOption,
    validate_benchmark_response,
)
from eadrm_dist.analysis.uncertainty import (
    LIMIT_DESCRIPTIONS,
    compute_dose_confidence_limits,
    get_confidence_limit_inputs,
    has_averaged_estimate,
)
from eadrm_dist.core.points import BoolArray, FloatArray, IntArray
from eadrm_dist.core.schema import get_fit_settings
from eadrm_dist.core.screen import POINT_DIMS
from eadrm_dist.core.units import parse_unit
from eadrm_dist.errors import InputError, SettingsError
from eadrm_dist.fitting.confidence_intervals import INTERVAL_METHODS, compute_profile_limits
from eadrm_dist.fitting.response_targets import ResponseTarget
from eadrm_dist.inference.hits import censor_dose
from eadrm_dist.inference.measures import find_dose_at_response
from eadrm_dist.models.curves import Curves
from eadrm_dist.option_types import FRACTION, FloatOption, parse_option
from eadrm_dist.settings import Settings

CENSORING_RESULT_NAMES = ("active", *DERIVATION_EVIDENCE_NAMES)  # the results that `censor_dose_estimate` reads
# A blank sample may read on the far side of the baseline by the greater of these two tolerances.
BLANK_TOLERANCE_SD = 3.0
BLANK_TOLERANCE_EFFECT_FRACTION = 0.1
BASELINE_OFFSET_FRACTION = 0.01  # of the change from the baseline to the response at the lowest dose

type DoseEstimator = Callable[[FittedBlock], FloatArray]
type DoseLimitsFunction = Callable[[FittedBlock, FloatArray], FloatArray]  # its second argument is the estimate
type BenchmarkTargetFactory = Callable[[FittedBlock, float], ResponseTarget]  # for a rise (1) or a fall (−1)


def ec(fitted: xr.Dataset, percent: float, extrapolate: bool = False, *, limits: bool = False) -> xr.DataArray:
    """Compute the relative ECx: the dose at which a curve reaches `percent` of its change from baseline to plateau.

    Parameters
    ----------
    percent : float
        Above 0 and below 100.
    extrapolate : bool
        Whether to return uncensored estimates, also for curves that are not hits.
    limits : bool
        Whether to add the coordinates `low` and `high`, with the method and confidence level of `ec50_low`.

    Returns
    -------
    xarray.DataArray
        Censored like `ec50`, as recorded in the coordinate `relation`.

    Examples
    --------
    >>> ec10 = curve.eadrm.ec(10, limits=True)
    >>> ec10.round(2).item(), ec10.relation.item()
    (0.11, '=')
    """
    fraction = parse_option("percent", PERCENTAGE, percent) / 100
    interval = get_fit_settings(fitted).interval

    def estimate_dose(block: FittedBlock) -> FloatArray:
        dose = block.evaluate_curves("potency_model", lambda curves, _: curves.compute_effective_dose(fraction))
        if extrapolate:
            return dose
        saturated_dose = 0.0 if fraction <= 0.5 else np.nan
        return np.select([is_saturated(block), _returns_to_baseline(block)], [saturated_dose, np.nan], dose)

    def compute_limits(block: FittedBlock, dose: FloatArray) -> FloatArray:
        if "ec50_low" in block.arrays:
            return np.array([block["ec50_low"], block["ec50_high"]])
        target = ResponseTarget.from_effect_fraction(fraction)
        return compute_dose_confidence_limits(
            block, dose, target, block.settings.confidence, INTERVAL_METHODS[interval], use_posterior=not interval
        )

    inputs = get_result_inputs(fitted, "potency_model")
    if limits and fraction == 0.5 and not extrapolate and {"ec50_low", "ec50_high"} <= fitted.variables.keys():
        inputs |= get_result_inputs(fitted, "ec50_low", "ec50_high")
    name = f"ec{100 * fraction:g}"
    doses = _map_doses(fitted, inputs, estimate_dose, compute_limits if limits else None, extrapolate, name.upper())
    return doses.rename(name)


def ic(fitted: xr.Dataset, level: ArrayLike, extrapolate: bool = False, *, limits: bool = False) -> xr.DataArray:
    """Compute the dose at which the fitted response first equals `level`, such as a reading's concentration.

    Parameters
    ----------
    level : number, list or DataArray
        In the unit of the response: the IC50 of a viability that falls from 1 is `ic(0.5)`. A list adds the dimension
        `level`. A DataArray keeps its dimensions, so levels can differ between curves.
    extrapolate : bool
        Whether to return uncensored estimates, also for curves that are not hits.
    limits : bool
        Whether to add the coordinates `low` and `high`, at the confidence level of the fit. `level` counts as exact.

    Returns
    -------
    xarray.DataArray
        Censored at the lowest and highest tested dose, as recorded in the coordinate `relation`.

    Examples
    --------
    >>> curve.eadrm.ic([0.9, 0.5]).round(1).values.tolist()
    [0.1, 1.0]
    """
    levels = _parse_levels(fitted, level)
    interval = get_fit_settings(fitted).interval

    def estimate_dose(block: FittedBlock) -> FloatArray:
        target_response = block["eadrm_level"]
        if extrapolate:
            return block.evaluate_curves(
                "model", lambda curves, rows: curves.find_first_crossing(target_response[rows])
            )
        dose = find_dose_at_response(dict(block.arrays), block.evidence, target_response, block.settings)
        return np.where(_is_reached_below_min_dose(block, target_response), 0.0, dose)

    def compute_limits(block: FittedBlock, dose: FloatArray) -> FloatArray:
        target_response = block["eadrm_level"]
        min_dose_response = block.predict_response(block.evidence.min_dose)
        baseline = _compute_baseline(block)
        direction = np.sign(target_response - min_dose_response) * np.where(dose < block.evidence.min_dose, -1, 1)
        # A refit cannot reach a level on the far side of its baseline. A level just inside it is conservative.
        is_refitted = ~has_averaged_estimate(block) | bool(interval)
        is_unreachable = is_refitted & (dose == 0) & ((baseline - target_response) * direction > 0)
        substitute = baseline + BASELINE_OFFSET_FRACTION * (min_dose_response - baseline)
        target = ResponseTarget(0.0, 0.0, np.where(is_unreachable, substitute, target_response))
        method = INTERVAL_METHODS[interval or "profile"]
        return compute_dose_confidence_limits(
            block, dose, target, block.settings.confidence, method, direction, use_posterior=not interval
        )

    inputs = get_result_inputs(fitted, "model", *(() if extrapolate else ["noise"]))
    inputs["eadrm_level"] = levels.variable.to_base_variable()
    if levels.dims:
        name = "dose_for_response"
        long_name = "dose for each response"
    else:
        name = f"dose_for_response_{float(levels):g}"
        long_name = f"dose for a response of {float(levels):g}"
    doses = _map_doses(fitted, inputs, estimate_dose, compute_limits if limits else None, extrapolate, long_name)
    level_labels = {key: label for key, label in levels.coords.variables.items() if key not in doses.coords}
    return doses.assign_coords(level_labels).rename(name)


def pec50(fitted: xr.Dataset, extrapolate: bool = False) -> xr.DataArray:
    """Compute −log10 of the EC50 in mol/L. The doses must have a molar unit.

    Parameters
    ----------
    extrapolate : bool
        Whether to return the uncensored estimate of every curve, even outside the tested doses.

    Returns
    -------
    xarray.DataArray
        With the coordinate `relation`, which is the reverse of `ec50_relation`.

    Examples
    --------
    >>> curve.eadrm.pec50().round(1).item()
    6.0
    """
    return _convert_to_negative_log_molar(ec(fitted, 50, extrapolate), "pEC50")


def pic50(fitted: xr.Dataset) -> xr.DataArray:
    """Compute −log10 of the result `ic50` in mol/L. The doses must have a molar unit, and the scale must be known.

    Returns
    -------
    xarray.DataArray
        With the coordinate `relation`, which is the reverse of `ic50_relation`.

    Examples
    --------
    >>> curve.eadrm.pic50().round(1).item()
    6.0
    """
    if "ic50" not in fitted:
        raise InputError(MISSING_POTENCY_MESSAGES["ic50"])
    relation = get_result_inputs(fitted, "ic50_relation")["ic50_relation"]
    return _convert_to_negative_log_molar(fitted["ic50"].assign_coords(relation=relation), "pIC50")


def _convert_to_negative_log_molar(dose: xr.DataArray, long_name: str) -> xr.DataArray:
    """Return −log10 of `dose` in mol/L, with its coordinate `relation` reversed."""
    unit = parse_unit(str(dose.attrs.get("units", "")))
    if unit.canonical_symbol != parse_unit("M").canonical_symbol:
        raise InputError(
            f"{long_name} needs molar doses, but their unit is {unit.symbol or 'not stated'}. "
            "If they are molar, set the `units` attribute of `dose` (--dose-unit on import) and fit again."
        )
    relation = dose["relation"].variable
    reversed_relation = relation.where(relation != ">", "<").where(relation != "<", ">")
    potency = (-xr.ufuncs.log10(dose) - unit.exponent).drop_attrs(deep=False)
    return annotate_array(potency, long_name).assign_coords(relation=reversed_relation).rename(long_name.lower())


def auc(fitted: xr.Dataset, low: float, high: float) -> xr.DataArray:
    """Compute the mean fitted response over the log doses from `low` to `high`, whether or not they were tested.

    Parameters
    ----------
    low, high : float
        Positive doses in the screen's dose unit.

    Returns
    -------
    xarray.DataArray
        In the unit of the response. Unlike the result `auc`, it is comparable between curves with different doses.

    Examples
    --------
    >>> curve.eadrm.auc(0.1, 10).round(1).item()
    0.5
    """
    low, high = parse_option("The range of the AUC", DoseRangeOption(), (low, high))

    def average_curves(curves: Curves, rows: IntArray) -> FloatArray:
        return curves.compute_average_response(np.full(len(rows), low), np.full(len(rows), high))

    inputs = get_model_inputs(fitted, "model")
    outputs = map_fitted_blocks(
        lambda block: [block.evaluate_curves("model", average_curves)], fitted, inputs, {"auc": float}
    )
    return annotate_array(outputs["auc"], f"mean fitted response from dose {low:g} to {high:g}", fitted.get("top"))


def is_saturated(block: FittedBlock) -> BoolArray:
    """Return the mask of hits that show most of their effect at every dose, so that their baseline is unobserved."""
    return block.evidence.ec50 == 0


def _returns_to_baseline(block: FittedBlock) -> BoolArray:
    """Return the mask of estimates without an EC50, which only return to the screen's baseline, as after carry-over."""
    return has_averaged_estimate(block) & np.isnan(block.evidence.ec50)


def censor_dose_estimate(estimate: FloatArray, block: FittedBlock, extrapolate: bool) -> tuple[FloatArray, np.ndarray]:
    """Censor `estimate` at the tested doses unless `extrapolate`, and return the dose and its relation.

    An estimate of zero is below the tested doses whether or not the baseline is known.
    """
    if extrapolate:
        return estimate, np.where(np.isnan(estimate), "", "=")
    baseline_known = np.fmax(block.evidence.is_baseline_known, estimate == 0)
    return censor_dose(estimate, block.active, block.evidence._replace(is_baseline_known=baseline_known))


def _map_doses(
    fitted: xr.Dataset,
    extra_inputs: InputVariables,
    estimate_dose: DoseEstimator,
    compute_limits: DoseLimitsFunction | None,
    extrapolate: bool,
    long_name: str,
) -> xr.DataArray:
    """Estimate and censor a dose for every curve. Its relation and any limits become coordinates."""

    def compute_block(block: FittedBlock) -> list[Any]:
        estimate = estimate_dose(block)
        dose, relation = censor_dose_estimate(estimate, block, extrapolate)
        if not compute_limits:
            return [dose, relation]
        limits = compute_limits(block, np.where(extrapolate or block.active, estimate, np.nan))
        saturated_limits = [np.zeros(len(block)), block.evidence.min_dose]
        return [dose, relation, *np.where(is_saturated(block) & (relation == "<"), saturated_limits, limits)]

    if compute_limits:
        inputs = get_confidence_limit_inputs(fitted, *CENSORING_RESULT_NAMES)
    else:
        inputs = get_model_inputs(fitted, *(() if extrapolate else CENSORING_RESULT_NAMES))
    limit_names = list(LIMIT_DESCRIPTIONS) if compute_limits else []
    dtypes = {"dose": float, "relation": "U1", **dict.fromkeys(limit_names, float)}
    # The prefix prevents collisions with the screen's labels.
    prefixed_dtypes = {f"eadrm_{name}": dtype for name, dtype in dtypes.items()}
    outputs = map_fitted_blocks(compute_block, fitted, inputs | extra_inputs, prefixed_dtypes)
    units_source = fitted.get("location")
    coords = {"relation": outputs["eadrm_relation"].variable}
    for name in limit_names:
        description = f"{LIMIT_DESCRIPTIONS[name]} confidence limit of the {long_name}"
        coords[name] = annotate_array(outputs[f"eadrm_{name}"], description, units_source).variable
    return annotate_array(outputs["eadrm_dose"].assign_coords(coords), long_name, units_source)


def _parse_levels(fitted: xr.Dataset, level: ArrayLike) -> xr.DataArray:
    """Validate `level`, and align it with the curves of `fitted`. An array may hold NaN for missing readings."""
    if not isinstance(level, xr.DataArray):
        if np.ndim(np.asarray(level, object)) == 0:
            return xr.DataArray(parse_option("level", FloatOption(), level))
        try:
            values = np.asarray(level, float)
            level = xr.DataArray(values, {"level": values}, "level")
        except TypeError, ValueError:
            raise InputError("Give the levels as one flat list of numbers, or as a labelled DataArray.") from None
    if level.dtype.kind not in "fiu":
        raise InputError(f"The levels must be numbers in the unit of the response, got the dtype {level.dtype}.")
    if reserved_dims := [dim for dim in level.dims if dim in POINT_DIMS]:
        raise InputError(f"The levels have the dimension {reserved_dims[0]!r}, which the fit uses. Rename it.")
    try:
        return xr.align(fitted["model"], level.astype(float), join="exact", copy=False)[1]
    except ValueError as error:
        raise InputError(f"The levels are labelled for other curves ({error}). Select the same ones in both.") from None


def _compute_baseline(block: FittedBlock) -> FloatArray:
    return block.evaluate_curves("model", lambda curves, _: curves.family.compute_levels(curves.parameters)[0])


def _is_reached_below_min_dose(block: FittedBlock, level: FloatArray) -> BoolArray:
    """Return where `level` lies between the untreated response, within a blank's tolerance, and the lowest dose's."""
    evidence = block.evidence
    min_dose_response = block.predict_response(evidence.min_dose)
    baseline = _compute_baseline(block)
    fitted_untreated = np.where(np.isnan(baseline), min_dose_response, baseline)
    untreated = np.where(np.isnan(evidence.control), fitted_untreated, evidence.control)
    tolerance = np.fmax(BLANK_TOLERANCE_SD * block["noise"], BLANK_TOLERANCE_EFFECT_FRACTION * np.abs(evidence.effect))
    direction = np.sign(evidence.effect)
    is_monotone = block.evaluate_curves("model", lambda curves, rows: np.full(len(rows), curves.family.monotone)) == 1
    return is_monotone & ((min_dose_response - level) * direction > 0) & ((untreated - level) * direction < tolerance)


def benchmark_dose(
    fitted: xr.Dataset,
    *,
    sds: float | None = None,
    change: float | None = None,
    percent: float | None = None,
    extra_risk: float | None = None,
    confidence: float = 0.95,
    extrapolate: bool = False,
) -> xr.Dataset:
    """Compute the lowest dose at which the estimate differs from its baseline, up or down, by a benchmark response.

    Parameters
    ----------
    sds, change, percent, extra_risk : float
        The benchmark response, in one of four ways: a multiple of the noise SD (the default, 1.349), a change in the
        unit of the response, a percentage of the baseline, or an extra risk (the default for counts, 0.1).
    confidence : float
        The one-sided level of each limit. Limits come from the posterior of an averaged estimate, or else from the
        profile likelihood.
    extrapolate : bool
        Whether to return uncensored estimates, also for curves that are not hits.

    Returns
    -------
    xarray.Dataset
        `bmd` and `bmd_relation`, censored like `ec50`; the limits `bmdl` and `bmdu`, which are 0 or infinity if open;
        and `bmr`, the signed benchmark response.

    Examples
    --------
    >>> curve.eadrm.benchmark_dose(percent=10).bmd.round(2).item()
    0.11
    """
    definition = validate_benchmark_response(sds=sds, change=change, percent=percent, extra_risk=extra_risk)
    make_target = _make_benchmark_target_factory(definition, get_fit_settings(fitted))
    two_sided_confidence = 2 * parse_option("confidence", ONE_SIDED_CONFIDENCE, confidence) - 1

    def compute_block(block: FittedBlock) -> list[np.ndarray]:
        target, estimate = _find_first_benchmark_crossing(block, make_target)
        response_change = (target.baseline - 1) * block["baseline"] + target.offset
        if not extrapolate:
            estimate[_returns_to_baseline(block)] = np.nan
        reported_estimate = np.where(block.active | extrapolate, estimate, np.nan)
        low, high = compute_dose_confidence_limits(
            block, reported_estimate, target, two_sided_confidence, compute_profile_limits, np.sign(response_change)
        )
        if not extrapolate:
            saturated = is_saturated(block)
            estimate[saturated] = low[saturated] = 0.0
            high[saturated] = block.evidence.min_dose[saturated]
        dose, relation = censor_dose_estimate(estimate, block, extrapolate)
        return [dose, relation, low, high, np.where(np.isnan(low), np.nan, response_change)]

    inputs = get_confidence_limit_inputs(fitted, "baseline", "noise", *CENSORING_RESULT_NAMES)
    dtypes = {"bmd": float, "bmd_relation": "U1", "bmdl": float, "bmdu": float, "bmr": float}
    annotations = {
        "bmd": ("benchmark dose", fitted["dose"]),
        "bmd_relation": ("relation of the true benchmark dose to bmd", None),
        "bmdl": ("lower confidence limit of the benchmark dose", fitted["dose"]),
        "bmdu": ("upper confidence limit of the benchmark dose", fitted["dose"]),
        "bmr": ("benchmark response, as a change from the baseline", fitted["baseline"]),
    }
    return annotate_variables(map_fitted_blocks(compute_block, fitted, inputs, dtypes), annotations)


def _make_benchmark_target_factory(definition: dict[str, float], settings: Settings) -> BenchmarkTargetFactory:
    """Translate `definition`, from `validate_benchmark_response`, into a function that builds response targets."""
    is_binomial = settings.loss == "binomial"
    if "extra_risk" in definition and not is_binomial:
        raise SettingsError("extra_risk is for counts, and this screen has no `trials`. Use sds, change or percent.")
    if is_binomial and (not definition or "extra_risk" in definition):
        risk = parse_option("extra_risk", FRACTION, definition.get("extra_risk", DEFAULT_EXTRA_RISK))
        # The target is the fraction `risk` of the distance from the baseline to 1 for a rise, and to 0 for a fall.
        return lambda block, direction: ResponseTarget(
            np.full(len(block), 1 - risk), 0.0, np.full(len(block), risk * (direction > 0))
        )
    sds = definition.get("sds", 0.0 if definition else DEFAULT_BENCHMARK_SDS)

    def make_target(block: FittedBlock, direction: float) -> ResponseTarget:
        baseline_factor = 1 + direction * np.sign(block["baseline"]) * definition.get("percent", 0.0) / 100
        return ResponseTarget(baseline_factor, 0.0, direction * (definition.get("change", 0.0) + sds * block["noise"]))

    return make_target


def _find_first_benchmark_crossing(
    block: FittedBlock, make_target: BenchmarkTargetFactory
) -> tuple[ResponseTarget, FloatArray]:
    """Return the rising or falling target that each curve reaches first, and its dose.

    If a curve reaches neither, the sign of its effect selects the target.
    """

    def find_dose(target: ResponseTarget) -> FloatArray:
        dose = block.evaluate_curves("model", lambda curves, rows: target.take(rows).find_dose(curves))
        # A change of zero, such as a percentage of a zero baseline, defines no dose.
        dose = np.where((target.baseline == 1) & (target.offset == 0), np.nan, dose)
        has_none_at_risk = (target.baseline < 1) & ((target.baseline - 1) * block["baseline"] + target.offset == 0)
        return np.where(has_none_at_risk, np.inf, dose)

    rise = make_target(block, 1.0)
    fall = make_target(block, -1.0)
    rise_dose = find_dose(rise)
    fall_dose = find_dose(fall)
    rises_first = np.where(rise_dose == fall_dose, block.evidence.effect > 0, rise_dose < fall_dose)
    first_target = ResponseTarget(
        np.where(rises_first, rise.baseline, fall.baseline), 0.0, np.where(rises_first, rise.offset, fall.offset)
    )
    return first_target, np.minimum(rise_dose, fall_dose)
