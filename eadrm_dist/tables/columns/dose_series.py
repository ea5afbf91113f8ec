"""The doses of a wide table: in its column names, in a row next to them, in an option, or in paired columns."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from eadrm_dist.core.units import DoseMatch, find_dose, split_header_unit
from eadrm_dist.tables.cells.values import is_number
from eadrm_dist.tables.columns import name_patterns
from eadrm_dist.tables.columns.header import (
    MIN_SERIES_LENGTH,
    MissingMeasurementsError,
    TableHeader,
    is_consecutive_integers,
    is_dilution_series,
    parse_unitless_numbers,
)
from eadrm_dist.tables.options import MAX_ALTERNATIVES, TableOptions, format_cli_option

logger = logging.getLogger(__name__)

PROPORTIONAL_TOLERANCE = 0.02  # relative; it allows for rounded doses
MAX_HEADING_WORDS = 12  # searched for the name of a vehicle
HEADER_ORIGIN = "the column names"
VEHICLE_TEXT = "vehicle"

_PUBCHEM_DOSE_TAG = "RESULT_ATTR_CONC_MICROMOL"
_NUMBERED_NAME_PATTERN = re.compile(r"(.*?)[\s_.#-]*(\d{1,3})(\s*[(\[].*|_\D*)?")
_VEHICLE_PATTERN = re.compile(f"0|{name_patterns.ZERO_DOSE_PATTERN}")
_SEPARATOR_PATTERN = re.compile(r"[\W_]")
_CONTROL_PATTERNS = (*name_patterns.NEGATIVE_CONTROL_PATTERNS, *name_patterns.POSITIVE_CONTROL_PATTERNS)


class DoseSeries(NamedTuple):
    """The doses that all rows of a wide table share."""

    doses_by_column: dict[int, DoseMatch]  # keyed by the response column
    title: str = ""  # the table's name for the doses, which may give their unit
    origin: str = HEADER_ORIGIN  # for messages


def find_dose_series(header: TableHeader, options: TableOptions, reserved_columns: list[int]) -> DoseSeries | None:
    """Return the doses of the columns in `options.response`, or else of all columns but `reserved_columns`."""
    selected = header.require_matching_columns(*options.response)
    columns = selected or [column for column in header.columns if column not in reserved_columns]
    if options.doses:
        return _assign_option_doses(header, options.doses, selected or list(filter(header.is_numeric, columns)))
    if not (series := _find_doses_in_header(header, columns) or _find_doses_in_other_row(header, columns)):
        return None
    undosed_columns = [column for column in columns if column not in series.doses_by_column]
    if not selected:
        doses = {
            column: dose for column, dose in series.doses_by_column.items() if not header.is_summary_statistic(column)
        }
        series = series._replace(doses_by_column=doses)
        if not series.title and not any(dose.unit for dose in doses.values()):
            _check_bare_numbers_are_doses(header, series, options)
        if not options.curves_in_columns:
            _check_single_measure(header, series)
    templates = {dose.template for dose in series.doses_by_column.values()}
    _warn_of_undosed_responses(header, undosed_columns, templates, are_selected=bool(selected))
    return series


def find_dose_response_pairs(header: TableHeader, options: TableOptions) -> dict[int, int]:
    """Return the dose column of each response column, in a table such as `Conc 1, Conc 2, Data 1, Data 2`."""
    matches = {
        column: match for column, cell in enumerate(header.cells) if (match := _NUMBERED_NAME_PATTERN.fullmatch(cell))
    }
    stems = {column: match[1] for column, match in matches.items()}
    numbers = {column: int(match[2]) for column, match in matches.items()}
    if options.dose:
        doses = header.require_matching_columns(options.dose)
    elif header.find_conventional_columns(name_patterns.DOSE_PATTERNS):
        return {}
    else:
        doses = name_patterns.find_best_matches(name_patterns.DOSE_PATTERNS, stems)
    if len(doses) < 2 or not set(doses) <= numbers.keys():
        return {}
    responses = (
        header.require_matching_columns(*options.response)
        or name_patterns.find_best_matches((*name_patterns.RESPONSE_PATTERNS, "data"), stems)
        or header.find_conventional_columns(name_patterns.RESPONSE_PATTERNS)
    )
    if len(responses) == 1 and responses[0] not in numbers:  # a long table of drug combinations
        return {}
    doses_by_number = {numbers[column]: column for column in doses}
    has_same_numbers = set(map(numbers.get, responses)) == doses_by_number.keys() and len(doses_by_number) == len(doses)
    if not has_same_numbers or len(set(map(stems.get, responses))) > 1:
        raise header.make_error(
            f"the doses {header.format_column_names(doses)} need one kind of response columns with the same numbers, "
            f"and found {header.format_column_names(responses) or 'none'}. Name them with --dose and --response, in "
            "which * matches any text.",
            MissingMeasurementsError,
        )
    first_row_doses = {header.sample_rows[0][column] for column in doses}
    if len(first_row_doses) == 1 and all(first_row_doses):
        raise header.make_error(
            f"{header.format_column_names(doses)} hold the same dose in a row, so a row is not a curve. If they are "
            f"the same throughout, give {format_cli_option('dose', header.get_column_name(doses[0]))} "
            f"{format_cli_option('response', *map(header.get_column_name, responses))}, "
            "and add --curves-in-columns unless they are replicates."
        )
    pairs = {column: doses_by_number[numbers[column]] for column in responses}
    unpaired_columns = [column for column in header.columns if column not in (*doses, *responses)]
    _warn_of_undosed_responses(header, unpaired_columns, {f"{stems[responses[0]]}*"})
    return pairs


def _parse_dose(text: str) -> DoseMatch | None:
    """Return the dose in `text`. A name of the vehicle is a dose too."""
    if name_patterns.matches_pattern(name_patterns.ZERO_DOSE_PATTERN, text):
        return DoseMatch(VEHICLE_TEXT, None, "*")
    return find_dose(text)


def _get_measure(dose: DoseMatch) -> str:
    """Return the normalised text around `dose`, without a replicate number: `signal` for `Signal at 3 nM rep 2`."""
    return _SEPARATOR_PATTERN.sub("", name_patterns.strip_replicate_suffix(dose.remaining_text))


def _assign_option_doses(header: TableHeader, texts: tuple[str, ...], columns: list[int]) -> DoseSeries:
    doses = [dose for dose in map(_parse_dose, texts) if dose]
    if len(doses) < len(texts):
        raise header.make_error(f"--doses takes numbers, with or without units, but got {', '.join(texts)}.")
    if len(doses) != len(columns):
        raise header.make_error(
            f"--doses gives {len(doses)} doses for the {len(columns)} columns {header.format_column_names(columns)}. "
            "Give one dose a column, or name the columns with --response, in which * matches any text."
        )
    stems = {name_patterns.strip_replicate_suffix(header.cells[column]) for column in columns}
    template = f"{stems.pop()} *" if len(stems) == 1 else "*"
    doses_by_column = {column: dose._replace(template=template) for column, dose in zip(columns, doses, strict=True)}
    return DoseSeries(doses_by_column, origin="the option")


def _find_doses_in_header(header: TableHeader, columns: list[int]) -> DoseSeries | None:
    if not (doses := _parse_dose_row(header, header.cells, columns)):
        return None
    neighbours = [row[min(doses)] for row in header.preamble_rows[-1:]] + header.cells[: min(doses)]
    titles = (cell for cell in neighbours if name_patterns.matches_any_pattern(name_patterns.DOSE_PATTERNS, cell))
    return DoseSeries(doses, next(titles, ""))


def _find_doses_in_other_row(header: TableHeader, columns: list[int]) -> DoseSeries | None:
    tagged_rows = (row for row in header.annotation_rows if row[0] == _PUBCHEM_DOSE_TAG)
    for row in [*reversed(header.preamble_rows), *tagged_rows]:
        doses = _parse_dose_row(header, row, columns)
        # Text between the numbers makes it a row of metadata, such as `Plate, 3, Day, 2`.
        if doses and all(_parse_dose(cell) for cell in row[min(doses) : max(doses)] if cell):
            return DoseSeries(doses, " ".join(filter(_is_dose_title, row)), "a row beside the column names")
    return None


def _is_dose_title(cell: str) -> bool:
    if is_number(cell) or find_dose(cell):
        return False
    return bool(split_header_unit(cell)[1]) or name_patterns.matches_any_pattern(name_patterns.DOSE_PATTERNS, cell)


def _parse_dose_row(header: TableHeader, row: list[str], columns: list[int]) -> dict[int, DoseMatch]:
    """Return the dose that `row` gives each of `columns`, or nothing if it has fewer than two doses."""
    doses = {column: dose for column in columns if (dose := find_dose(row[column]))}
    # In `Signal 0.1% DMSO`, the percentage belongs to the vehicle.
    vehicle_matches = {
        column: matches
        for column in columns
        if (column not in doses or doses[column].unit == "%") and (matches := _find_vehicle_names(row[column]))
    }
    doses = {column: dose for column, dose in doses.items() if column not in vehicle_matches} or doses
    if len(doses) < 2:
        return {}
    templates = {_get_measure(dose): dose.template for dose in reversed(doses.values())}
    templates.setdefault("", next(iter(doses.values())).template)
    for column, matches in vehicle_matches.items():
        measure = next((measure for measure in map(_get_measure, matches) if measure in templates), None)
        if measure is not None and column not in doses and header.is_numeric(column):
            doses[column] = DoseMatch(VEHICLE_TEXT, None, templates[measure])
    return _expand_merged_cells(dict(sorted(doses.items())), {column for column in columns if not row[column]})


def _find_vehicle_names(text: str) -> list[DoseMatch]:
    """Return a match for each run of words in `text` that is a name of the vehicle, the longest first."""
    words = list(re.finditer(r"[^\W_]+", text))[:MAX_HEADING_WORDS]
    spans = [(first.start(), last.end()) for index, first in enumerate(words) for last in words[index:]]
    return [
        DoseMatch(VEHICLE_TEXT, None, f"{text[:start]}*{text[stop:]}")
        for start, stop in sorted(spans, key=lambda span: span[0] - span[1])
        if _VEHICLE_PATTERN.fullmatch(_SEPARATOR_PATTERN.sub("", text[start:stop].casefold()))
    ]


def _expand_merged_cells(doses: dict[int, DoseMatch], empty_columns: set[int]) -> dict[int, DoseMatch]:
    """Repeat evenly spaced `doses` over the `empty_columns` after each, as a merged cell spans its replicates."""
    steps = {right - left for left, right in pairwise(doses)}
    expanded = {column + offset: dose for column, dose in doses.items() for offset in range(min(steps))}
    return expanded if len(steps) == 1 and expanded.keys() - doses.keys() <= empty_columns else doses


def _warn_of_undosed_responses(
    header: TableHeader, columns: list[int], templates: set[str], *, are_selected: bool = False
) -> None:
    """Warn of the numeric `columns` that were selected as responses, match one of `templates`, or name a control."""
    stems = {name_patterns.strip_replicate_suffix(template + " ").strip() for template in templates} - {"*", ""}
    patterns = [".+".join(name_patterns.normalise_name(part) for part in stem.split("*")) + ".*" for stem in stems]

    def resembles_response(column: int) -> bool:
        name = header.cells[column]
        words = [name, *re.findall(r"[^\W\d_]+", name)]
        is_control = any(name_patterns.matches_any_pattern(_CONTROL_PATTERNS, word) for word in words)
        return are_selected or is_control or name_patterns.matches_any_pattern(patterns, name)

    if undosed := [column for column in filter(resembles_response, columns) if header.is_numeric(column)]:
        logger.warning(
            "%s: these columns resemble the responses but have no dose, so they are not fitted: %s. To fit one, "
            "give it a dose, which is 0 for the vehicle.",
            header.source.name,
            header.format_column_names(undosed, max_count=6),
        )


def _is_proportional(first: list[float], second: list[float]) -> bool:
    """Return whether `first` is a multiple of `second`, as the same dilutions of two stocks are."""
    if len(first) != len(second) or len(first) < MIN_SERIES_LENGTH or not sum(first) or not sum(second):
        return False
    return all(
        math.isclose(left / sum(first), right / sum(second), rel_tol=PROPORTIONAL_TOLERANCE)
        for left, right in zip(first, second, strict=True)
    )


def _check_bare_numbers_are_doses(header: TableHeader, series: DoseSeries, options: TableOptions) -> None:
    """Raise unless `series`, which has no unit or title, is a dilution series or is next to a conventional name.

    Also raise if it numbers the columns of a plate, if the first row of data repeats it, or if a matrix has no corner.
    """
    columns = list(series.doses_by_column)
    texts = [dose.number_text for dose in series.doses_by_column.values()]
    values = parse_unitless_numbers(texts)
    preview = ", ".join(texts[:4]) + ", ..." * (len(texts) > 4)
    doses_option = f"{format_cli_option('doses', *texts)} {format_cli_option('header_row', str(header.row_index + 1))}"
    is_named = series.origin == HEADER_ORIGIN and name_patterns.has_conventional_name(header.cells)
    row_labels = [row[columns[0] - 1] for row in header.sample_rows[:2]] if columns[0] else []
    is_plate = len(row_labels) == 2 and all(re.fullmatch("[A-Z]", label) for label in row_labels) and not is_named
    if is_consecutive_integers(values) and (is_plate or (len(values) > 3 and not options.log_dose)):
        message = (
            f"the numbers {preview} seem to count the columns of a plate. Say what each well holds with a layout: "
            f"--layout MAP. If they are doses, give {doses_option}."
        )
    elif is_named:
        return
    elif not is_dilution_series(values):
        message = (
            f"found no doses: the numbers {preview} are not a dilution series, and may be readings. If the table has "
            f"no header and its first column of numbers holds doses, give {format_cli_option('header_row', '0')} "
            f"{format_cli_option('dose', f'column {columns[0] + 1}')} {format_cli_option('response', 'column *')}. "
            "If each row is a curve, list its doses with --doses. If it is a plate, give its map with --layout. "
            f"If they are doses, give {doses_option}."
        )
    elif _is_proportional(values, parse_unitless_numbers(header.sample_rows[0][column] for column in columns)):
        message = (
            "every row is a series of doses, so this is a plate's layout, with no readings. Give it as --layout, "
            "beside the file of readings."
        )
    elif columns[0] == 0 and header.holds_dose_series(0):
        message = (
            "both the first row and the first column are series of doses. If this is a matrix of two drugs, start the "
            f"first row with an empty corner cell. If the first column holds responses, give {doses_option}."
        )
    else:
        return
    raise header.make_error(message, MissingMeasurementsError)


def _check_single_measure(header: TableHeader, series: DoseSeries) -> None:
    """Raise if the columns of `series` hold different measures, such as `Mean at 1 uM` and `SD at 1 uM`."""
    columns_by_measure = defaultdict(list)
    for column, dose in series.doses_by_column.items():
        columns_by_measure[name_patterns.strip_replicate_suffix(dose.template)].append(column)
    if len(columns_by_measure) > 1:
        groups = list(columns_by_measure.values())[:MAX_ALTERNATIVES]
        choices = " or ".join(_format_response_option(header, series, columns) for columns in groups)
        raise header.make_error(
            f"there are doses for several kinds of column. Choose {choices}. "
            "If each kind is a curve, give --curves-in-columns."
        )


def _format_response_option(header: TableHeader, series: DoseSeries, columns: Sequence[int]) -> str:
    """Format the `--response` that selects exactly `columns`: a pattern if one does, or else their names."""
    pattern = series.doses_by_column[columns[-1]].template.rstrip("*") + "*"
    if [column for column in header.match_columns(pattern) if column in series.doses_by_column] == columns:
        return format_cli_option("response", pattern)
    return format_cli_option("response", *dict.fromkeys(map(header.get_column_name, columns)))
