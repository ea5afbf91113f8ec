"""Prints the results of a fit as a table in the terminal."""

from typing import NamedTuple

import numpy as np
import xarray as xr
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from eadrm_dist.analysis.hits import DEFAULT_RANKING_ORDER, RANKING_ORDERS, find_top_hit_rows, resolve_ranking_order
from eadrm_dist.analysis.selection import select_curves_by_index
from eadrm_dist.core.blockwise import count_curves
from eadrm_dist.core.schema import get_fit_settings
from eadrm_dist.plots import text_formatting
from eadrm_dist.plots.curves import get_dose_unit
from eadrm_dist.viewer.labels import CurveLabelIndex

MAX_TABLE_ROWS = 50  # for a larger screen, only the top hits are printed
TOP_HIT_COUNT = 20
NON_TERMINAL_WIDTH = 10_000  # characters, so that lines in a file or a pipe never wrap
MIN_WRAPPED_WIDTH = 12  # characters


class _Column(NamedTuple):
    title: str
    cells: list[str]
    is_numeric: bool


def print_results(fitted: xr.Dataset) -> None:
    """Print every curve of a small screen, or the top hits of a large one, on standard output."""
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = NON_TERMINAL_WIDTH
    curve_count = count_curves(fitted)
    is_truncated = curve_count > MAX_TABLE_ROWS
    rows = find_top_hit_rows(fitted, TOP_HIT_COUNT, DEFAULT_RANKING_ORDER) if is_truncated else np.arange(curve_count)
    if len(rows):
        labels = CurveLabelIndex.from_dataset(fitted)
        label_columns = [
            _Column(labels.by_name[name].title, labels.by_name[name].format_rows(rows), is_numeric=False)
            for name in dict.fromkeys([*labels.key_names, *labels.identifying_names])
        ]
        result_columns = _format_result_columns(select_curves_by_index(fitted, rows).compute())
        with console.capture() as capture:
            console.print(_build_table(label_columns + result_columns))
        print(*map(str.rstrip, capture.get().splitlines()), sep="\n")
    if is_truncated:
        order = RANKING_ORDERS[resolve_ranking_order(fitted, DEFAULT_RANKING_ORDER)].description
        hit_count_text = text_formatting.format_count(len(rows), "hit")
        caption = f"These are the best {hit_count_text} by {order}," if len(rows) else "There is no hit"
        advice = "For all of them, add --export RESULTS.csv, or run `eadrm view` on the table."
        console.print(f"\n{caption} among {curve_count:,} curves. {advice}", soft_wrap=True)


def _format_result_columns(curves: xr.Dataset) -> list[_Column]:
    """Format the EC50 of `curves`, and each other result that at least one of them has."""
    records = text_formatting.get_curve_records(curves)
    unit = get_dose_unit(curves)
    unit_suffix = f" ({unit})" if unit else ""
    confidence = get_fit_settings(curves).confidence

    def format_potencies(name: str) -> _Column:
        cells = [
            text_formatting.format_censored_dose(record.get(f"{name}_relation", ""), record.get(name, np.nan))
            for record in records
        ]
        return _Column(f"{name.upper()}{unit_suffix}", cells, is_numeric=True)

    def format_numbers(title: str, name: str, hits_only: bool = True) -> _Column:
        values = (record.get(name, np.nan) if record["active"] or not hits_only else np.nan for record in records)
        cells = ["" if np.isnan(value) else text_formatting.format_number(value) for value in values]
        return _Column(title, cells, is_numeric=True)

    intervals = [text_formatting.format_potency_interval(record) for record in records]
    optional_columns = [
        _Column(f"{100 * confidence:g}% limits", intervals, is_numeric=True),
        format_potencies(text_formatting.get_absolute_potency_name(set(map(str, curves.data_vars)))),
        format_numbers("Plateau", "plateau"),
        format_numbers("Hill", "hill"),
        format_numbers("Area", "activity_area", hits_only=False),
        _Column("Note", [_format_note(record, confidence) for record in records], is_numeric=False),
    ]
    return [format_potencies("ec50"), *(column for column in optional_columns if any(column.cells))]


def _format_note(record: text_formatting.CurveRecord, confidence: float) -> str:
    """Return the curve's flags, or the reason why it has no EC50."""
    if not record["ec50_relation"]:
        return text_formatting.format_headline(record, None, confidence)
    return text_formatting.format_flags(record["flags"])


def _build_table(columns: list[_Column]) -> Table:
    """Build a table in which only text columns wrap, so that a narrow terminal never splits a number."""
    table = Table(box=None, pad_edge=False, header_style="bold")
    for title, cells, is_numeric in columns:
        table.add_column(
            _sanitise_text(title),
            justify="right" if is_numeric else "left",
            overflow="fold",
            min_width=None if is_numeric else min(max(map(cell_len, cells)), MIN_WRAPPED_WIDTH),
            no_wrap=is_numeric,
        )
    for row in zip(*(column.cells for column in columns), strict=True):
        table.add_row(*map(_sanitise_text, row))
    return table


def _sanitise_text(text: str) -> Text:
    """Wrap `text` so that it is interpreted neither as Rich markup nor as terminal control sequences."""
    return Text("".join(character if character.isprintable() else " " for character in text))
