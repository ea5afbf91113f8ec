"""The columns and filters of the page's two tables: the curves and the plates."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np

from eadrm_dist.analysis.hits import rank_censoring_relation
from eadrm_dist.core.points import BoolArray, IntArray
from eadrm_dist.core.variables import FLAG_DESCRIPTIONS, REASON_DESCRIPTIONS, Flag
from eadrm_dist.plots.text_formatting import format_identifier, format_number, get_absolute_potency_name
from eadrm_dist.viewer.labels import EncodedLabel
from eadrm_dist.viewer.screen_index import REASONS, ScreenIndex
from eadrm_dist.viewer.table_query import Column, QueryableTable, RangeFilter

CURVE_PAGE_SIZE = 20
PLATE_PAGE_SIZE = 10
MAX_LEADING_LABELS = 2  # label columns before the potency, which a phone must have room for
MAX_DECIMALS = 8
CENSORING_CLASS_OFFSET = 1000.0  # exceeds the range of log10 over all floats
EXCLUDED_NOTE = "excluded points"

# The predicates that get a banner if any curve meets them, with the banner's text.
WARNING_BANNERS = frozendict(
    {
        "possibly missed": "Curves that are not hits, but may be active at every dose",
        "hit on a failed plate": "Hits with wells on a plate that failed (its controls overlap)",
    }
)
NOTE_DESCRIPTIONS = frozendict(
    {format_identifier(str(flag.name)): description for flag, description in FLAG_DESCRIPTIONS.items()}
    | {reason.value: description for reason, description in REASON_DESCRIPTIONS.items()}
    | {EXCLUDED_NOTE: "Some of the curve's points were excluded from its fit. Its plot shows them as crosses."}
)
POTENCY_DESCRIPTIONS = frozendict(
    ec50="The dose at which a hit is half way from its baseline to its plateau.",
    ic50="The dose at which the curve is half way from the control level to the full response.",
    gr50="The dose at which the growth rate is halved.",
)


def build_curve_table(index: ScreenIndex) -> QueryableTable:
    """Build the table that has a row for each curve in `index`."""
    results = index.results
    potency_names = [
        name
        for name in ("ec50", get_absolute_potency_name(results))
        if name in results and np.isfinite(results[name]).any()
    ]
    label_columns = [Column.from_label(name, index.labels.by_name[name]) for name in index.labels.displayed_names]
    leading_count = min(len(index.labels.primary_names), MAX_LEADING_LABELS)
    columns = [
        Column.from_numbers(
            "rank",
            "Rank",
            f"The position among the hits, by {index.ranking_order.description}. Other curves have no rank.",
            np.where(results["active"], index.ranks, np.nan),
            "{:,.0f}".format,
        ),
        *label_columns[:leading_count],
        *(_build_potency_column(index, name) for name in potency_names),
        *_build_result_columns(index),
        *label_columns[leading_count:],
        Column(
            "notes",
            "Notes",
            "Why the curve is not a hit or has no EC50, and cautions about its fit. Point at a note for its meaning.",
            partial(list_notes, index),
            lambda: np.bitwise_count(results["flags"]).astype(np.float32),
            "notes",
        ),
    ]

    def get_effect_sizes() -> np.ndarray:
        return np.abs(results["effect_from_untreated"])

    ranges = {name: _build_potency_range(index, name) for name in potency_names}
    ranges["effect"] = RangeFilter("Size of max effect", get_effect_sizes, get_effect_sizes)
    if (area := results.get("activity_area")) is not None:
        ranges["activity_area"] = RangeFilter("Activity area", lambda: area, lambda: area)
    return QueryableTable(
        index.labels.by_name,
        columns,
        index.curve_count,
        default_sort="rank",
        page_size=CURVE_PAGE_SIZE,
        predicates=_build_predicates(results),
        ranges=ranges,
        find_plate_rows=None if index.plate_quality is None else index.find_plate_rows,
    )


def build_plate_table(index: ScreenIndex) -> QueryableTable | None:
    """Build the table that has a row for each plate, or return None if the screen has no plates."""
    if index.plate_quality is None:
        return None
    quality = index.plate_quality.sort_index()
    plate_count = len(quality)
    label = EncodedLabel.from_variable("plates", index.fitted["plates"].variable, {"plates": plate_count})
    z_prime = Column.from_numbers(
        "z_prime",
        "Z′",
        "How well the negative and positive controls are separated. Above 0.5 is good; below 0, they overlap.",
        quality["plate_z_prime"].to_numpy(),
        "{:.2f}".format,
    )
    columns = [
        Column.from_label("plates", label)._replace(title="Plate", description="The plate's name."),
        z_prime._replace(compute_sort_key=quality["plate_z_prime"].where(quality["plate_usable"], -np.inf).to_numpy),
        Column.from_numbers(
            "signal_to_background",
            "Signal / background",
            "The ratio between the raw levels of the two kinds of control.",
            quality["plate_signal_to_background"].to_numpy(),
        ),
        *(
            Column.from_numbers(
                f"{role}_cv",
                f"{role.capitalize()} CV (%)",
                f"The SD of the {role} controls, as a percentage of their mean.",
                100 * quality[f"plate_{role}_cv"].to_numpy(),
            )
            for role in ("negative", "positive")
        ),
        Column.from_numbers(
            "curve_count",
            "Curves",
            "The number of curves that have a well on the plate.",
            np.bincount(index.plate_wells.plates, minlength=plate_count).astype(float),
            "{:,.0f}".format,
        ),
        _build_exclusion_column(index),
    ]
    return QueryableTable({"plates": label}, columns, plate_count, default_sort="z_prime", page_size=PLATE_PAGE_SIZE)


def list_notes(index: ScreenIndex, rows: IntArray) -> list[list[str]]:
    """List the reason, the flags and any exclusion of each curve at `rows`, as keys of `NOTE_DESCRIPTIONS`."""
    results = index.results
    reasons = results["reason"][rows] if "reason" in results else np.zeros_like(rows)
    return [
        list(filter(None, [REASONS[reason], *_list_flag_names(flags), EXCLUDED_NOTE if excluded_count else ""]))
        for reason, flags, excluded_count in zip(
            reasons.tolist(), results["flags"][rows].tolist(), results["excluded_count"][rows].tolist(), strict=True
        )
    ]


@cache
def _list_flag_names(flags: int) -> list[str]:
    """A failed plate comes first, as it casts doubt on all the rest."""
    names = dict.fromkeys(["FAILED_PLATE", *Flag.__members__])
    return [format_identifier(name) for name in names if flags & Flag[name]]


def _build_potency_column(index: ScreenIndex, name: str) -> Column:
    doses = index.results[name]
    relations = index.results[f"{name}_relation"]
    return Column(
        name,
        name.upper(),
        f"{POTENCY_DESCRIPTIONS[name]} After > or <, it lies beyond that tested dose.",
        lambda rows: list(
            map(index.dose_units.format_dose, doses[rows].tolist(), relations[rows].tolist(), strict=True)
        ),
        lambda: CENSORING_CLASS_OFFSET * rank_censoring_relation(relations) + np.log10(doses),
    )


def _build_potency_range(index: ScreenIndex, name: str) -> RangeFilter:
    doses = index.results[name]
    relations = index.results[f"{name}_relation"]
    return RangeFilter(
        name.upper(),
        lambda: np.where(relations == "<", 0, doses),
        lambda: np.where(relations == ">", np.inf, doses),
        is_dose=True,
    )


def _build_result_columns(index: ScreenIndex) -> list[Column]:
    """Build the columns of the activity area, the effect, the Hill slope and the q-value, where they exist."""
    results = index.results
    columns = []
    for name, title, description in (
        ("activity_area", "Area", "The activity area: the mean distance from the untreated level over the log doses."),
        (
            "effect_from_untreated",
            "Max effect",
            "The largest fitted change from the untreated level. A fall is negative.",
        ),
    ):
        if name in results:
            formatter = _make_fixed_point_formatter(results[name]) if "ic50" in results else format_number
            columns.append(Column.from_numbers(name, title, description, results[name], formatter))
    format_two_figures = partial(format_number, significant_digits=2)
    if "hill" in results:
        hill = np.where(results["active"], results["hill"], np.nan)  # a flat curve's slope only reflects the prior
        description = "The Hill slope: the steepness of a hit at its EC50."
        columns.append(Column.from_numbers("hill", "Hill", description, hill, format_two_figures))
    description = "The q-value: the lowest false discovery rate at which the curve's trend is significant."
    return [*columns, Column.from_numbers("q_value", "q", description, results["q_value"], format_two_figures)]


def _make_fixed_point_formatter(values: np.ndarray) -> Callable[[float], str]:
    """Give the largest of `values` three figures and the others as many decimals, for values on one known scale."""
    largest = np.fmax.reduce(np.abs(values), initial=10.0**-MAX_DECIMALS)
    return f"{{:z.{np.clip(2 - np.floor(np.log10(largest)), 0, MAX_DECIMALS):.0f}f}}".format


def _build_predicates(results: dict[str, np.ndarray]) -> dict[str, Callable[[], BoolArray]]:
    active = results["active"]
    flags = results["flags"]

    def has_flag(flag: Flag) -> BoolArray:
        return flags & flag.value > 0

    return {
        "hit": lambda: active,
        "no hit": lambda: ~active,
        "falling": lambda: results["effect_from_untreated"] < 0,
        "rising": lambda: results["effect_from_untreated"] > 0,
        "flagged": lambda: flags > 0,
        "not flagged": lambda: flags == 0,
        EXCLUDED_NOTE: lambda: results["excluded_count"] > 0,
        "possibly missed": lambda: ~active & has_flag(Flag.SHIFTED_AT_LOWEST_DOSE),
        "hit on a failed plate": lambda: active & has_flag(Flag.FAILED_PLATE),
        **{name.lower(): partial(has_flag, flag) for name, flag in Flag.__members__.items()},
    }


def _build_exclusion_column(index: ScreenIndex) -> Column:
    counts = index.excluded_well_counts.sum(axis=0)
    return Column(
        "excluded",
        "Excluded",
        "The wells that were excluded from the fits or from the plate's controls.",
        lambda plates: list(map(index.describe_plate_exclusions, plates)),
        lambda: np.where(counts, -counts, np.nan),
        "label",
    )
