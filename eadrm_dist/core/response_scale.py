"""The scale of a response: its value without treatment and at the full effect, as a heading and the data imply it."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from eadrm_dist.core.points import FloatArray, Points
from eadrm_dist.errors import InputError
from eadrm_dist.settings import Settings

CONTROL_ATTRIBUTE = "control_level"  # on `response`: its value at zero effect
FULL_RESPONSE_ATTRIBUTE = "full_response"  # on `response`: its value at a complete effect
MAX_FRACTION_RESPONSE = 2.5  # greater responses are percentages
PERCENT_PREFIX = "percent_"

# Whole words of a heading. Those of the second kind also name counts and raw signals, and so need a percent sign.
MEASURE_WORDS = frozendict(viability="viab(le|ility)?|surviv(al|ing|ors?|ed)", inhibition="inh(ib(ition|ited)?)?")
PERCENT_MEASURE_WORDS = frozendict(
    inhibition="mortality|kill(ed|ing)?|death|(cyto)?toxicity|neutrali[sz]ation",
    activity="activity|activation|effect|efficacy|response|control",
)
PERCENT_WORDS = "%|percent(age)?|pct"
RAW_SIGNAL_WORDS = "log|ln|counts?|raw|rlu"
READOUT_WORDS = "absorbance|od|luminescence|fluorescence|signal"  # these name a raw signal unless it is in percent

OUTLIER_QUANTILE = 0.03  # this fraction of the responses may lie far outside the scale, at either end
# As fractions of the full effect: how far a plate's offset can move the start of curves, and a move that is no noise.
MAX_START_OFFSET = 0.25
MIN_CLEAR_CHANGE = 0.3
MIN_TYPICAL_CURVE_COUNT = 20  # fewer curves may all be fully active; as many are not


class ResponseScale(NamedTuple):
    """The responses that stand for no effect and for the full effect."""

    no_effect: float
    full_effect: float
    unit: str | None

    @classmethod
    def from_attributes(cls, attributes: Mapping[Any, Any]) -> Self:
        """Read the scale from the attributes of a normalised `response`."""
        no_effect = attributes[CONTROL_ATTRIBUTE]
        full_effect = attributes.get(FULL_RESPONSE_ATTRIBUTE, 0.0 if no_effect else 100.0)
        return cls(no_effect, full_effect, attributes.get("units"))

    def from_fraction(self, fraction: Any) -> Any:
        """Convert a fraction of the untreated signal to this scale."""
        return self.full_effect + fraction * (self.no_effect - self.full_effect)

    def to_fraction(self, response: Any) -> Any:
        """Convert a response on this scale to a fraction of the untreated signal."""
        return (response - self.full_effect) / (self.no_effect - self.full_effect)


RESPONSE_SCALES = frozendict(
    fraction=ResponseScale(1.0, 0.0, None),
    viability=ResponseScale(100.0, 0.0, "%"),
    inhibition=ResponseScale(0.0, 100.0, "%"),
)
FRACTION_INHIBITED_SCALE = ResponseScale(0.0, 1.0, None)
GROWTH_RATE_SCALE = ResponseScale(1.0, -1.0, "GR")


def compute_growth_rate(count: FloatArray, day0: FloatArray, untreated: FloatArray) -> FloatArray:
    """Return the GR value: 1 is full growth, 0 stasis and −1 death. It is NaN where the untreated did not grow."""
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        doublings = np.where((day0 > 0) & (untreated > day0), np.log2(untreated / day0), np.nan)
        return 2 ** (np.log2(np.maximum(count, 0) / day0) / doublings) - 1


def _contains_word(words: str, heading: str) -> bool:
    separated = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading).lower().replace("per cent", "percent")
    return any(re.fullmatch(words, word) for word in re.findall(r"%|[a-z]+", separated))


def infer_measure(heading: str, is_percent: bool = True) -> str | None:
    """Return "viability", "inhibition" or "activity" if the words of `heading` name one, and otherwise None."""
    measures = [measure for measure, words in MEASURE_WORDS.items() if _contains_word(words, heading)]
    if not measures and is_percent:
        measures = [measure for measure, words in PERCENT_MEASURE_WORDS.items() if _contains_word(words, heading)][:1]
    return measures[0] if len(measures) == 1 else None


def infer_response_type(attributes: Mapping[Any, Any]) -> str | None:
    """Return the setting `response_type` that the name and the unit in the attributes of `response` suggest."""
    heading = f"{attributes.get('long_name', '')} {attributes.get('units') or ''}"
    is_percent = _contains_word(PERCENT_WORDS, heading)
    is_raw = _contains_word(RAW_SIGNAL_WORDS, heading) or (_contains_word(READOUT_WORDS, heading) and not is_percent)
    measure = None if is_raw else infer_measure(heading, is_percent)
    return PERCENT_PREFIX + measure if is_percent and measure in MEASURE_WORDS else measure


def strip_percent_prefix(response_type: str | None) -> str | None:
    """Return the measure of a `response_type`, whatever its unit."""
    return response_type and response_type.removeprefix(PERCENT_PREFIX)


def resolve_scale(points: Points, settings: Settings) -> tuple[float, float]:
    """Return the control level and the full response: as stated, or as `response_type` and the data agree, or NaN.

    Raise `InputError` if the curves contradict `response_type`.
    """
    stated = [np.nan if level is None else level for level in (settings.control, settings.full_response)]
    measure = strip_percent_prefix(settings.response_type)
    if measure in (None, "other") or not np.isnan(stated).any() or not points.valid_mask.any():
        return stated[0], stated[1]

    first, last = _compute_end_responses(points)
    start = float(np.median(first))
    if measure == "activity":
        unit = _infer_unit(points, start, float(start > 1 - MAX_START_OFFSET), is_percent=True)
        control = unit * (start > unit / 2)
        changes = np.where(np.abs(last - first) > MIN_CLEAR_CHANGE * unit, last - first, 0.0)
        full = 0.0 if control else np.copysign(unit, changes.sum())
        if not abs(start - control) <= MAX_START_OFFSET * unit:
            control = full = np.nan
    else:
        untreated = float(measure == "viability")
        is_percent = measure != settings.response_type
        unit = _infer_unit(points, start, untreated, is_percent)
        control, full = unit * untreated, unit * (1 - untreated)
        first, last = (first - control) / (full - control), (last - control) / (full - control)
        if settings.control is None and np.isfinite(unit):
            begins_at_control = _begins_at_control(first)
            if _moves_backward(first, last, measure) or (is_percent and not begins_at_control):
                raise InputError(
                    f"The response is named as {str(settings.response_type).replace('_', ' ')}, but its curves do not "
                    f"run from {control:g} toward {full:g}; they begin near {start:.3g}. State the response without "
                    "treatment and that at the full effect with --control LEVEL --full-response LEVEL, or control= "
                    "and full_response=."
                )
            if not begins_at_control:  # a raw signal that happens to have the size of a fraction or a percentage
                control = full = np.nan
    return (control if np.isnan(stated[0]) else stated[0]), (full if np.isnan(stated[1]) else stated[1])


def _compute_end_responses(points: Points) -> list[FloatArray]:
    """Return the mean response at the lowest and at the highest dose of each curve that has a point."""
    is_valid = points.valid_mask
    means = []
    for signed_dose in (np.where(is_valid, points.dose, np.inf), np.where(is_valid, -points.dose, np.inf)):
        is_end = is_valid & (signed_dose == signed_dose.min(axis=1, keepdims=True))
        has_point = is_end.any(axis=1)
        means.append(np.where(is_end, points.response, 0.0).sum(axis=1)[has_point] / is_end.sum(axis=1)[has_point])
    return means


def _infer_unit(points: Points, start: float, untreated: float, is_percent: bool) -> float:
    """Return 1 for fractions, 100 for percentages, and NaN for anything else, such as raw signals or a mixture."""
    low, high = np.quantile(points.response[points.valid_mask], [OUTLIER_QUANTILE, 1 - OUTLIER_QUANTILE])
    sizes = np.sort(np.where(points.valid_mask, np.abs(points.response), 0.0))
    is_fraction = max(high, -low) <= MAX_FRACTION_RESPONSE
    if not untreated:  # inactive curves look alike in both units, so the active ones decide, by two points each
        is_fraction &= sizes[:, -2:].min(axis=1).max() <= 100 * MIN_CLEAR_CHANGE
    if is_percent:  # a spreadsheet saves 95% as 0.95, but then the curves begin and end as fractions do
        is_fraction &= abs(start - untreated) < 1.5 * MAX_START_OFFSET
        is_fraction &= len(sizes) >= MIN_TYPICAL_CURVE_COUNT or (low > -MIN_CLEAR_CHANGE and high < 1.5)
    unit = 1.0 if is_fraction else 100.0
    has_fractions_too = np.mean(np.abs(sizes[:, -1] - 1) < MAX_START_OFFSET) > 0.1 and len(sizes) > 3
    if untreated and not is_fraction and has_fractions_too:
        return np.nan
    reaches_control = is_percent or high > unit / 2 * untreated or len(sizes) < MIN_TYPICAL_CURVE_COUNT
    return unit if reaches_control and max(high, -low) <= MAX_FRACTION_RESPONSE * unit else np.nan


def _begins_at_control(first: FloatArray) -> bool:
    """Return whether curves can begin at the control level. `first` is the fraction of the full effect in each."""
    if len(first) < MIN_TYPICAL_CURVE_COUNT:
        return bool(first.max() > -2 * MAX_START_OFFSET)
    low, high = np.quantile(first, [0.1, 0.9])
    return bool(low < MAX_START_OFFSET and high > -MAX_START_OFFSET)


def _moves_backward(first: FloatArray, last: FloatArray, measure: str | None) -> bool:
    """Return whether curves run the wrong way. `first` and `last` are fractions of the full effect."""
    forward_count = np.sum(last - first > MIN_CLEAR_CHANGE)
    backward_count = np.sum(last - first < -MIN_CLEAR_CHANGE)
    if np.median(first) > 1 - MAX_START_OFFSET:  # from the full effect
        is_stationary = len(first) >= MIN_TYPICAL_CURVE_COUNT and forward_count <= OUTLIER_QUANTILE * len(first)
        return bool(backward_count > forward_count or is_stationary)
    # Growth can exceed the control in any number of curves, but a screen of negative inhibitions has another sign.
    return measure == "inhibition" and bool(np.sum(last < -2 * MAX_START_OFFSET) > 1 + 4 * forward_count)
