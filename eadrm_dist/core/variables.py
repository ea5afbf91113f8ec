"""The registry of result variables: the name, dtype, fill value, unit and description of each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import IntFlag, StrEnum, auto
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np

from eadrm_dist.core.checksums import CHECKSUM_VARIABLE
from eadrm_dist.core.points import FloatArray
from eadrm_dist.models import MODELS, PARAMETERS, get_requested_models
from eadrm_dist.models.parameters import Coefficient, Parameter
from eadrm_dist.settings import Settings

ALWAYS_STORED_PARAMETERS = ("top", "bottom", "slope", "location", "asymmetry", "scale", "rate")
RESPONSE_UNIT_POWERS = (1, 0)
DOSE_UNIT_POWERS = (0, 1)

BlockResults = dict[str, np.ndarray]  # by result name; the first axis indexes a block's curves


class Stage(StrEnum):
    """The pipeline stages that write results. Each value is the name of the stage's tasks."""

    FIT = "fit-curves"
    HIT_CALL = "call-hits"


class Status(StrEnum):
    """The values of the result `status`."""

    PENDING = auto()  # not fitted yet
    OK = auto()
    TOO_FEW_POINTS = auto()
    OVERFLOW = auto()  # the responses are too large to square
    NOT_FINITE = auto()  # a custom model has no finite value at one of the doses


class Flag(IntFlag):
    """The bits of the result `flags`."""

    PLATEAU_NOT_REACHED = auto()
    PARAMETER_AT_BOUND = auto()
    SLOPE_NOT_DETERMINED = auto()
    SINGLE_POINT_EFFECT = auto()
    POOR_FIT = auto()
    NON_MONOTONE = auto()
    FEW_DEGREES_OF_FREEDOM = auto()
    EC50_BELOW_DOSES = auto()
    SHIFTED_AT_LOWEST_DOSE = auto()
    OUTLIER_DOWNWEIGHTED = auto()
    SMALLER_SCALE_THAN_SCREEN = auto()
    FAILED_PLATE = auto()
    OPPOSITE_DIRECTION = auto()
    BIPHASIC = auto()
    BASELINE_NOT_DETERMINED = auto()


# The viewer shows these as tooltips.
FLAG_DESCRIPTIONS = frozendict(
    {
        Flag.PLATEAU_NOT_REACHED: "The curve has not levelled off by the top dose, so its plateau is an extrapolation.",
        Flag.PARAMETER_AT_BOUND: "A parameter of the best fit lies on one of its bounds.",
        Flag.SLOPE_NOT_DETERMINED: "Fewer than two doses lie within the transition, so its steepness is not measured.",
        Flag.SINGLE_POINT_EFFECT: "The effect rests on one point, without which the curve looks like noise.",
        Flag.POOR_FIT: "The points miss the fit by much more than the noise.",
        Flag.NON_MONOTONE: "The response reverses its direction, by far more than noise would explain.",
        Flag.FEW_DEGREES_OF_FREEDOM: "There are hardly more points than free parameters.",
        Flag.EC50_BELOW_DOSES: "The hit has no EC50, because its baseline lies below the tested doses.",
        Flag.SHIFTED_AT_LOWEST_DOSE: "The response has already left the untreated level at the lowest dose.",
        Flag.OUTLIER_DOWNWEIGHTED: "A point is a gross error, and the estimate leaves it out.",
        Flag.SMALLER_SCALE_THAN_SCREEN: "The curve varies far less than the screen's noise, so it is judged alone.",
        Flag.FAILED_PLATE: "A point comes from a plate whose controls overlap (its Z′ is below 0).",
        Flag.OPPOSITE_DIRECTION: "The curve moves away from the full response.",
        Flag.BIPHASIC: "Two transitions fit clearly better than one, so the EC50 lies between their midpoints.",
        Flag.BASELINE_NOT_DETERMINED: "Fewer than two doses precede the transition, so the baseline is not measured.",
    }
)

# These describe the shape of a curve, so they do not apply to a curve without a trend.
SHAPE_FLAGS = (
    Flag.PLATEAU_NOT_REACHED
    | Flag.PARAMETER_AT_BOUND
    | Flag.SLOPE_NOT_DETERMINED
    | Flag.SINGLE_POINT_EFFECT
    | Flag.NON_MONOTONE
    | Flag.OPPOSITE_DIRECTION
    | Flag.BIPHASIC
    | Flag.BASELINE_NOT_DETERMINED
)


def combine_flags(masks: Mapping[Flag, Any]) -> Any:
    """Return each curve's bit field, given the boolean mask of the curves that have each flag."""
    return sum(np.uint16(flag) * mask for flag, mask in masks.items())


class Reason(StrEnum):
    """The values of the result `reason`: why a curve is not a hit, or why a hit has no EC50."""

    NO_FIT = "no fit: see status"
    BASELINE_SHIFTED = "far from usual baseline"
    INCONCLUSIVE = "inconclusive"
    NO_TREND = "no significant trend"
    WITHIN_NOISE = "effect within the noise"
    BELOW_MIN_SHARE = "effect under min_share"
    NO_BASELINE = "baseline not in sight"
    NO_MIDPOINT = "model has no midpoint"


REASON_DESCRIPTIONS = frozendict(
    {
        Reason.NO_FIT: "The curve could not be fitted. Its status says why.",
        Reason.BASELINE_SHIFTED: "The curve is flat, but far from the untreated level. It may be active at every dose.",
        Reason.INCONCLUSIVE: "The curve moves as far as a hit must, but its scatter leaves the trend in doubt.",
        Reason.NO_TREND: "The q-value is above the false discovery rate.",
        Reason.WITHIN_NOISE: "The trend is significant, but the effect is below min_effect.",
        Reason.BELOW_MIN_SHARE: "The effect is too small a fraction of the full effect.",
        Reason.NO_BASELINE: "The EC50 lies below the tested doses, and the baseline is only extrapolated.",
        Reason.NO_MIDPOINT: "The model never comes half way to a plateau.",
    }
)


class Evidence(NamedTuple):
    """What the hit call and the derived values need to know of a curve, so that they never read its points.

    Each field is stored as a result whose name has `EVIDENCE_PREFIX`.
    """

    min_dose: FloatArray  # positive
    max_dose: FloatArray
    # From the best fit, which depends on the curve's own points alone.
    fit_dof: FloatArray
    fit_flags: FloatArray
    fit_start_response: FloatArray  # at the lowest dose, or a fixed baseline
    fit_effect: FloatArray  # the greatest change from there
    fit_is_baseline_known: FloatArray
    fit_ec50: FloatArray
    fit_ec50_low: FloatArray
    fit_ec50_high: FloatArray
    # From the estimate and the screen.
    control: FloatArray  # NaN where it is not known
    full_effect: FloatArray  # its size: known, or as the screen's levels suggest
    prior_digest: FloatArray
    start_response: FloatArray  # without treatment
    effect: FloatArray  # the greatest change from there
    signal_to_noise: FloatArray  # the size of that change, in SDs of a dose's mean
    effect_fraction: FloatArray  # and as a fraction of the full effect
    is_baseline_known: FloatArray
    ec50: FloatArray  # before it is censored
    ec50_low: FloatArray
    ec50_high: FloatArray
    flags: FloatArray  # before the hit call

    @classmethod
    def from_results(cls, results: Mapping[str, np.ndarray]) -> Self:
        """Return the arrays of the flat `results` themselves, and NaN for any field that they lack."""
        arrays = [results.get(name) for name in EVIDENCE_NAMES]
        missing = np.broadcast_to(np.nan, next(array.shape for array in arrays if array is not None))
        return cls(*(missing if array is None else array for array in arrays))


EVIDENCE_PREFIX = "evidence_"
EVIDENCE_NAMES = tuple(EVIDENCE_PREFIX + name for name in Evidence._fields)
PRIOR_VARIABLE = "prior"
BOOKKEEPING_NAMES = frozenset({*EVIDENCE_NAMES, PRIOR_VARIABLE, CHECKSUM_VARIABLE})  # results that no table shows


@dataclass(frozen=True)
class ResultVariable:
    """The declaration of a result. A fit produces it if `is_enabled` is true for the fit's settings."""

    name: str
    dtype: np.dtype
    fill_value: Any
    long_name: str
    unit_powers: tuple[int, int] = (0, 0)  # powers of the response's unit and of the dose's
    extra_dim: str | None = None
    stage: Stage = Stage.FIT
    is_enabled: Callable[[Settings], bool] = lambda _: True


def _declare_float(name: str, long_name: str, unit_powers: tuple[int, int] = (0, 0), **options: Any) -> ResultVariable:
    return ResultVariable(name, np.dtype(np.float64), np.nan, long_name, unit_powers, **options)


def _declare_parameter(parameter: Parameter) -> ResultVariable:
    def is_enabled(settings: Settings) -> bool:
        return parameter.name in ALWAYS_STORED_PARAMETERS or any(
            parameter.name in model.parameter_names for model in get_requested_models(settings)
        )

    unit_powers = (isinstance(parameter, Coefficient), parameter.dose_power)
    return _declare_float(parameter.name, parameter.description, unit_powers, is_enabled=is_enabled)


def _has_peak_model(settings: Settings) -> bool:
    return any(not model.family.monotone for model in get_requested_models(settings))


def _has_robust_loss(settings: Settings) -> bool:
    return settings.loss in ("huber", "student")


def _is_averaged(settings: Settings) -> bool:
    return settings.estimate == "average"


def reports_best_fit(settings: Settings) -> bool:
    """Return whether any curve's potency or limits can be those of its best fit, rather than of the posterior."""
    can_be_averaged = all(model.family.can_be_averaged for model in get_requested_models(settings))
    return bool(settings.interval) or not (_is_averaged(settings) and can_be_averaged)


def _declare_evidence(field: str) -> ResultVariable:
    is_always_needed = not field.startswith("fit_") or field in ("fit_dof", "fit_flags")
    return _declare_float(
        EVIDENCE_PREFIX + field,
        "an input of the hit call and the derived values",
        is_enabled=lambda settings: is_always_needed or reports_best_fit(settings),
    )


def _has_ic50(settings: Settings) -> bool:
    return settings.loss == "binomial" or has_known_scale(settings)


def has_known_scale(settings: Settings) -> bool:
    """Return whether `settings` state the control level and the full response, or a type that implies them."""
    return settings.response_type not in (None, "other") or None not in (settings.control, settings.full_response)


def _is_growth_rate(settings: Settings) -> bool:
    """Whether the responses are GR values, which run from 1 for full growth to −1 for death."""
    return (settings.control, settings.full_response) == (1, -1)


_MODEL_NAME_DTYPE = np.dtype("U9")
_DECLARATIONS = (
    ResultVariable("status", np.array(list(Status)).dtype, Status.PENDING.value, "ok, or why there is no fit"),
    ResultVariable("model", _MODEL_NAME_DTYPE, "", "selected model"),
    ResultVariable("potency_model", _MODEL_NAME_DTYPE, "", "model that gives the EC50"),
    ResultVariable("active", np.dtype(bool), False, "hit call", stage=Stage.HIT_CALL),
    _declare_float("ec50", "EC50", DOSE_UNIT_POWERS, stage=Stage.HIT_CALL),
    ResultVariable("ec50_relation", np.dtype("U1"), "", "relation of the true EC50 to ec50", stage=Stage.HIT_CALL),
    _declare_float("ec50_low", "lower confidence limit of the EC50", DOSE_UNIT_POWERS, stage=Stage.HIT_CALL),
    _declare_float("ec50_high", "upper confidence limit of the EC50", DOSE_UNIT_POWERS, stage=Stage.HIT_CALL),
    _declare_float(
        "ic50",
        "dose half way from the control level to the full response",
        DOSE_UNIT_POWERS,
        is_enabled=_has_ic50,
    ),
    ResultVariable("ic50_relation", np.dtype("U1"), "", "relation of the true IC50 to ic50", is_enabled=_has_ic50),
    _declare_float("ic50_low", "lower confidence limit of the IC50", DOSE_UNIT_POWERS, is_enabled=_has_ic50),
    _declare_float("ic50_high", "upper confidence limit of the IC50", DOSE_UNIT_POWERS, is_enabled=_has_ic50),
    _declare_float("gr50", "dose at which the GR value is 0.5", DOSE_UNIT_POWERS, is_enabled=_is_growth_rate),
    ResultVariable(
        "gr50_relation", np.dtype("U1"), "", "relation of the true GR50 to gr50", is_enabled=_is_growth_rate
    ),
    _declare_float("activity_area", "mean distance from the untreated level over the tested log doses"),
    ResultVariable("reason", np.array(list(Reason)).dtype, "", "why there is no hit, or no EC50", stage=Stage.HIT_CALL),
    _declare_float("hill", "size of the slope at the EC50, as a Hill slope"),
    _declare_float(
        "midpoint", "EC50 of the averaged curve, wherever it lies", DOSE_UNIT_POWERS, is_enabled=_is_averaged
    ),
    _declare_float("skew", "asymmetry of the averaged curve", is_enabled=_is_averaged),
    _declare_float("effect", "fitted change over the tested doses", RESPONSE_UNIT_POWERS),
    _declare_float("auc", "mean fitted response over the tested log doses", RESPONSE_UNIT_POWERS),
    _declare_float("baseline", "fitted response at zero dose", RESPONSE_UNIT_POWERS),
    _declare_float("plateau", "fitted response at infinite dose", RESPONSE_UNIT_POWERS),
    _declare_float("peak_dose", "dose of the fitted peak", DOSE_UNIT_POWERS, is_enabled=_has_peak_model),
    _declare_float("peak_height", "fitted response at the peak", RESPONSE_UNIT_POWERS, is_enabled=_has_peak_model),
    _declare_float("p_value", "p-value for no dose effect"),
    _declare_float("q_value", "false discovery rate", stage=Stage.HIT_CALL),
    _declare_float("noise", "SD of one response", RESPONSE_UNIT_POWERS),
    ResultVariable("flags", np.dtype(np.uint16), 0, "cautions about the fit", stage=Stage.HIT_CALL),
    *(_declare_parameter(PARAMETERS[name]) for name in dict.fromkeys([*ALWAYS_STORED_PARAMETERS, *PARAMETERS])),
    _declare_float("rss", "residual sum of squares", (2, 0)),
    _declare_float("r2", "coefficient of determination"),
    _declare_float("bic", "Bayesian information criterion"),
    ResultVariable("n_points", np.dtype(np.int32), 0, "points in the fit"),
    _declare_float(
        "loss_scale", "scale of the robust loss, at unit weight", RESPONSE_UNIT_POWERS, is_enabled=_has_robust_loss
    ),
    ResultVariable(
        "n_outliers", np.dtype(np.int32), 0, "points more than five scales from the curve", is_enabled=_has_robust_loss
    ),
    _declare_float(
        "dispersion",
        "variance of the counts over the binomial one; above 1 it widens limits",
        is_enabled=lambda settings: settings.loss == "binomial",
    ),
    _declare_float("candidate_score", "criterion of each candidate", extra_dim="candidate"),
    _declare_float(
        "best_r2",
        "greatest R² by each generation",
        extra_dim="generation",
        is_enabled=lambda settings: settings.history > 0,
    ),
    ResultVariable(CHECKSUM_VARIABLE, np.dtype(np.uint32), 0, "checksum of the fitted points, which detects edits"),
    *map(_declare_evidence, Evidence._fields),
)
RESULT_VARIABLES = frozendict({variable.name: variable for variable in _DECLARATIONS})


@lru_cache(maxsize=64)
def get_result_variables(settings: Settings) -> Mapping[str, ResultVariable]:
    """Return the result variables of a fit with `settings`, by name."""
    model_name_dtype = np.promote_types(_MODEL_NAME_DTYPE, np.array(settings.models).dtype)
    variables = {
        name: replace(variable, dtype=model_name_dtype) if variable.dtype is _MODEL_NAME_DTYPE else variable
        for name, variable in RESULT_VARIABLES.items()
        if variable.is_enabled(settings)
    }
    # A custom model's parameter has no known unit, even if a built-in parameter has the same name.
    custom_parameters = {
        name: _declare_float(name, "parameter of a custom model")
        for model in get_requested_models(settings)
        if model.name not in MODELS
        for name in model.parameter_names
    }
    return frozendict(variables | custom_parameters)
