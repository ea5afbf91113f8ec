"""The options of the analyses, declared once for Python and the command line. Importing this loads no NumPy."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from eadrm_dist.errors import SettingsError
from eadrm_dist.option_types import (
    FRACTION,
    POSITIVE_FLOAT,
    BooleanOption,
    FloatOption,
    OptionSet,
    OptionType,
    declare_option,
    parse_option,
)

PERCENTAGE = FloatOption("a percentage above 0 and below 100", exclusive_minimum=0, exclusive_maximum=100)
ONE_SIDED_CONFIDENCE = FloatOption("a number between 0.5 and 1", exclusive_minimum=0.5, exclusive_maximum=1)
NONNEGATIVE_DOSE = FloatOption("a dose of zero or more", exclusive_minimum=-math.ulp(0))
DEFAULT_BENCHMARK_SDS = 1.349
DEFAULT_EXTRA_RISK = 0.1
DEFAULT_CLASS_SDS = 3.0
DEFAULT_CLASS_SD_PERCENT = 10.0

POTENCY_NAMES = ("ec50", "ic50", "gr50")
MEASURE_NAMES = (*POTENCY_NAMES, "activity_area", "effect")
DEFAULT_RANKING_ORDER = "activity_area"
RANKING_DESCRIPTIONS = frozendict(
    activity_area="activity area", ec50="EC50", ic50="IC50", gr50="GR50", effect="size of effect", p_value="p-value"
)


def validate_benchmark_response(**arguments: float | None) -> dict[str, float]:
    """Return the one argument that is not None, as a dict that is empty if there is none. Raise if there are more."""
    provided = {name: parse_option(name, POSITIVE_FLOAT, size) for name, size in arguments.items() if size is not None}
    if len(provided) > 1:
        raise SettingsError(f"The benchmark response is given as {' and as '.join(provided)}. Keep one.")
    return provided


@dataclass
class SequenceOption(OptionType):
    """A sequence of values of `item_type`, or a string of them separated by commas."""

    item_type: OptionType
    metavar = "X,Y,..."

    def __post_init__(self) -> None:
        self.expected = f"one or more values, each {self.item_type.expected}"

    def parse_value(self, value: Any) -> tuple[Any, ...]:
        """Parse each item of `value`. A scalar counts as one item."""
        items = value.split(",") if isinstance(value, str) else value if isinstance(value, Iterable) else [value]
        return tuple(map(self.item_type.parse_value, items))


class DoseRangeOption(OptionType):
    """A pair of positive doses in ascending order."""

    metavar = "LOW,HIGH"
    expected = "two positive doses, the lower first"

    def parse_value(self, value: Any) -> tuple[float, float]:
        """Parse `value` as (low, high), and raise `ValueError` unless low < high."""
        low, high = SequenceOption(POSITIVE_FLOAT).parse_value(value)
        if low >= high:
            raise ValueError(value)
        return low, high


@dataclass(frozen=True, kw_only=True)
class DerivedOptions(OptionSet):
    """The keyword arguments of `derive`, and the options of an export."""

    ec: tuple[float, ...] = declare_option(
        (), SequenceOption(PERCENTAGE), "Add the doses for these percentages of each curve's effect."
    )
    ic: tuple[float, ...] = declare_option(
        (), SequenceOption(FloatOption()), "Add the doses at which the response equals these levels."
    )
    limits: bool = declare_option(False, BooleanOption(), "Add confidence limits to the doses of --ec and --ic.")
    pec50: bool = declare_option(False, BooleanOption(), "Add −log10 of the molar EC50.")
    pic50: bool = declare_option(False, BooleanOption(), "Add −log10 of the molar IC50.")
    extrapolate: bool = declare_option(False, BooleanOption(), "Give the added doses as uncensored estimates.")
    predict: tuple[float, ...] = declare_option(
        (), SequenceOption(NONNEGATIVE_DOSE), "Add the fitted response at these doses."
    )
    auc_range: tuple[float, float] | None = declare_option(
        None, DoseRangeOption(), "Add the mean response over these log doses."
    )
    standard_errors: bool = declare_option(False, BooleanOption(), "Add the standard errors of the parameters.")
    lack_of_fit: bool = declare_option(
        False, BooleanOption(), "Add the p-value for lack of fit, where there are replicates."
    )

    bmd: bool = declare_option(False, BooleanOption(), "Add the benchmark dose, with BMDL and BMDU.")
    bmr_sds: float | None = declare_option(
        None, POSITIVE_FLOAT, f"Benchmark response in noise SDs. Default: {DEFAULT_BENCHMARK_SDS}."
    )
    bmr_change: float | None = declare_option(None, POSITIVE_FLOAT, "Benchmark response in the response's unit.")
    bmr_percent: float | None = declare_option(
        None, POSITIVE_FLOAT, "Benchmark response as a percentage of the baseline."
    )
    bmr_extra_risk: float | None = declare_option(
        None, FRACTION, f"Benchmark response of counts. Default: {DEFAULT_EXTRA_RISK}."
    )
    bmd_confidence: float | None = declare_option(
        None, ONE_SIDED_CONFIDENCE, "One-sided level of BMDL and of BMDU. Default: 0.95."
    )

    curve_class: bool = declare_option(False, BooleanOption(), "Add the NCATS curve class.")
    class_sds: float | None = declare_option(
        None, POSITIVE_FLOAT, f"Classification SDs that make a dose active. Default: {DEFAULT_CLASS_SDS:g}."
    )
    class_sd_percent: float | None = declare_option(
        None,
        PERCENTAGE,
        f"The classification SD, in percent of the full effect. Default: {DEFAULT_CLASS_SD_PERCENT:g}.",
    )
    class_r2: float | None = declare_option(None, FRACTION, "A minimum R² of a good fit, besides its p-value.")
    class_full_effect: float | None = declare_option(
        None, POSITIVE_FLOAT, "The change of response that is 100% efficacy."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_benchmark_response(
            bmr_sds=self.bmr_sds,
            bmr_change=self.bmr_change,
            bmr_percent=self.bmr_percent,
            bmr_extra_risk=self.bmr_extra_risk,
        )
