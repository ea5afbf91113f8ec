"""Detection of a table's header row, and lookup of its columns by name."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Self

from eadrm_dist.core.units import find_dose, parse_unit, split_header_unit
from eadrm_dist.errors import InputError
from eadrm_dist.tables.cells.sources import TableSource, TextRows
from eadrm_dist.tables.cells.values import is_number, is_number_or_missing
from eadrm_dist.tables.columns import name_patterns
from eadrm_dist.tables.options import TableOptions, format_cli_alternatives, format_cli_option

MAX_HEADER_SEARCH_ROWS = 30
MIN_SERIES_LENGTH = 4  # fewer numbers may look like doses by chance
MIN_DILUTION_FACTOR = 1.5
MAX_STEP_RATIO = 1.15  # between the largest and smallest step of an evenly spaced series, which allows for rounding

_ROUND_NUMBER_PATTERN = re.compile(r"(\d\.00|[127]\.50|1\.25)e.*")
_PANDAS_UNNAMED_PATTERN = re.compile(r"^Unnamed: \d+$")
_SUBCOLUMN_PATTERN = re.compile(r"(\w+:)?(y|r|rep|replicate)[\s_]?\d+|mean|average", re.IGNORECASE)
_PUBCHEM_TAG_PATTERN = re.compile(r"RESULT_(TYPE|DESCR|UNIT|IS_\w+|ATTR_\w+)")


class MissingMeasurementsError(InputError):
    """A table has no recognisable doses, or no recognisable responses."""


@dataclass(frozen=True)
class TableHeader:
    """The column names of a `TableSource`. Rows and columns are indexed from 0."""

    source: TableSource
    cells: list[str]  # the names, which are all empty in a table without a header
    row_index: int
    data_start_row: int

    @classmethod
    def from_source(cls, source: TableSource, options: TableOptions) -> Self:
        """Locate the header at `options.header_row`, or else by detection, and skip the annotation rows below it."""
        rows = source.head_rows
        row_index = 0
        if not source.is_typed:
            row_index = options.header_row - 1 if options.header_row else _detect_header_row(rows, options)
            if options.header_row == 0 or _is_data_row(source, row_index, options):
                row_index = next((index for index, row in enumerate(rows) if sum(map(is_number, row)) > 1), 0)
                return cls(source, [""] * len(rows[row_index]) if rows else [], row_index, row_index)
        if sum(map(any, rows)) < 2:
            raise InputError(f"{source.name} has no data. A table needs a row of column names, and rows below it.")
        data_start_row = row_index + 1
        while data_start_row < len(rows) and _is_annotation_row(rows[data_start_row]):
            data_start_row += 1
        if data_start_row >= len(rows):
            raise InputError(
                f"{source.name} has no numbers below the column names in row {row_index + 1}. Check the file."
            )
        names = [_PANDAS_UNNAMED_PATTERN.sub("", cell) for cell in rows[row_index]]
        return cls(source, names, row_index, data_start_row)

    @property
    def columns(self) -> range:
        """The indices of all columns."""
        return range(len(self.cells))

    @property
    def preamble_rows(self) -> TextRows:
        """The rows above the header."""
        return self.source.head_rows[: self.row_index]

    @property
    def annotation_rows(self) -> TextRows:
        """The rows between the header and the data."""
        return self.source.head_rows[self.row_index + 1 : self.data_start_row]

    @property
    def sample_rows(self) -> TextRows:
        """The first rows of data."""
        return self.source.head_rows[self.data_start_row :]

    def get_column_name(self, column: int) -> str:
        """Return the heading of `column`, or `column N` if it has none."""
        return self.cells[column] or f"column {column + 1}"

    def get_numbered_name(self, column: int) -> str:
        """Return a name for `column` that is unique even if its heading is not."""
        return f"{self.get_column_name(column)} (column {column + 1})"

    def format_option_choices(self, option: str, columns: Iterable[int]) -> str:
        """Format one alternative of `option` for each of `columns`, with a name that selects that column alone."""
        names = {column: self.get_column_name(column) for column in columns}
        unique_names = (
            name if len(self.match_columns(name)) == 1 else self.get_numbered_name(column)
            for column, name in names.items()
        )
        return format_cli_alternatives(option, unique_names)

    def format_column_names(self, columns: Iterable[int], max_count: int = 30) -> str:
        """Format the quoted names of the first `max_count` of `columns` for a message."""
        names = [repr(self.get_column_name(column)) for column in columns]
        return ", ".join(names[:max_count]) + (f" and {len(names) - max_count} more" if len(names) > max_count else "")

    def get_sample_cells(self, column: int) -> list[str]:
        """Return the non-empty cells of `column` in `sample_rows`."""
        return [row[column] for row in self.sample_rows if row[column]]

    def is_numeric(self, column: int) -> bool:
        """Return whether most sample cells of `column` are numbers. Other text is reported later, with its row."""
        cells = self.get_sample_cells(column)
        return any(map(is_number, cells)) and 2 * sum(map(is_number_or_missing, cells)) > len(cells)

    def holds_dose_series(self, column: int) -> bool:
        """Return whether the sample cells of `column` are a series of doses, and not row numbers or measurements."""
        values = parse_unitless_numbers(self.get_sample_cells(column))
        series = list(dict.fromkeys(value for value in values if value > 0))
        ratios = [right / left for left, right in pairwise(series)]
        if len(set(values)) < MIN_SERIES_LENGTH or not ratios or is_consecutive_integers(values):
            return False
        return is_dilution_series(values) or max(min(ratios), 1 / max(ratios)) >= MIN_DILUTION_FACTOR

    def is_summary_statistic(self, column: int) -> bool:
        """Return whether the heading or an annotation of `column` names an SD, an N or the like."""
        return any(
            name_patterns.matches_pattern(name_patterns.SUMMARY_STATISTIC_PATTERN, row[column])
            for row in (self.cells, *self.annotation_rows)
        )

    def get_column_unit(self, column: int) -> str | None:
        """Return the unit in the heading of `column`, or else in its annotations."""
        return split_header_unit(self.cells[column])[1] or self.get_annotation_unit(column)

    def get_annotation_unit(self, column: int) -> str | None:
        """Return the unit that an annotation row gives for `column`."""
        for row in self.annotation_rows:
            is_other_tag = _PUBCHEM_TAG_PATTERN.fullmatch(row[0]) and row[0] != "RESULT_UNIT"
            if not (is_other_tag or is_number_or_missing(row[column]) or _SUBCOLUMN_PATTERN.fullmatch(row[column])):
                return parse_unit(row[column].strip("()[]")).symbol
        return None

    def make_error(self, message: str, error_type: type[InputError] = InputError) -> InputError:
        """Return an error with `message`, prefixed with the table's name."""
        return error_type(f"{self.source.name}: {message}")

    def make_not_found_error(self, subject: str, remedy: str, error_type: type[InputError] = InputError) -> InputError:
        """Return an error which says that `subject` was not found, gives `remedy` and lists the columns."""
        names = self.format_column_names([column for column in self.columns if self.cells[column]] or self.columns)
        location = "" if self.source.is_typed else f" (in row {self.row_index + 1}; --header-row names another)"
        return self.make_error(f"found no {subject}. {remedy} The columns{location} are {names}.", error_type)

    def match_columns(self, pattern: str) -> list[int]:
        """Return the columns named exactly `pattern`, or else those that match it in any case, * being any text."""
        regex = re.compile(".*".join(map(re.escape, pattern.split("*"))), re.IGNORECASE | re.DOTALL)
        return [
            column
            for column in self.columns
            if pattern in (self.get_column_name(column), self.get_numbered_name(column))
        ] or [column for column in self.columns if regex.fullmatch(self.get_column_name(column))]

    def require_matching_columns(self, *patterns: str) -> list[int]:
        """Return the columns that match each of `patterns` in turn, and raise if a pattern matches none."""
        columns = []
        for pattern in patterns:
            if not (matches := self.match_columns(pattern)):
                raise self.make_not_found_error(f"column {pattern!r}", "Check its spelling.")
            columns += matches
        return columns

    def get_column_index(self, name: str) -> int:
        """Return the only column that matches `name`, or raise."""
        if len(columns := self.require_matching_columns(name)) > 1:
            raise self.make_error(
                f"{name!r} could be any of {self.format_column_names(columns)}. Give each column a unique name."
            )
        return columns[0]

    def find_conventional_columns(self, patterns: Sequence[str], among: Iterable[int] | None = None) -> list[int]:
        """Return the columns, of `among` or of all, that match the first of `patterns` to have any match."""
        columns = self.columns if among is None else among
        return name_patterns.find_best_matches(patterns, {column: self.cells[column] for column in columns})

    def require_unambiguous(self, option: str, candidates: list[int]) -> int | None:
        """Return the only one of `candidates`, or None. If there are several, raise and offer each as `option`."""
        if len(candidates) > 1:
            raise self.make_error(
                f"the {option} could be any of {self.format_column_names(candidates)}. "
                f"Choose {self.format_option_choices(option, candidates)}."
            )
        return candidates[0] if candidates else None


def parse_unitless_numbers(cells: Iterable[str]) -> list[float]:
    """Parse the `cells` that are bare numbers, taking the last point or comma of each as its decimal mark."""
    texts = (dose.number_text for dose in map(find_dose, cells) if dose and not dose.unit)
    return [float(re.sub(r"[.,](?=.*[.,])", "", text).replace(",", ".").replace("−", "-")) for text in texts]


def is_consecutive_integers(values: list[float]) -> bool:
    """Return whether `values` are three or more integers that count up by one, like the columns of a plate."""
    is_counting = all(right - left == 1 for left, right in pairwise(values))
    return len(values) > 2 and values[0] >= 0 and values[0] % 1 == 0 and is_counting


def is_dilution_series(values: list[float]) -> bool:
    """Return whether `values` are monotonic, and round or evenly spaced. Zeros and replicates are ignored."""
    runs = [value for value, _ in groupby(values) if value]
    series = list(dict.fromkeys(runs))
    is_monotonic = series in (sorted(series), sorted(series, reverse=True))
    if len(series) < 2 or not is_monotonic or runs != series * (len(runs) // len(series)):
        return False
    if all(_ROUND_NUMBER_PATTERN.fullmatch(f"{abs(value):.2e}") for value in series):
        return True
    return _is_evenly_spaced(series) or (min(series) > 0 and _is_evenly_spaced(list(map(math.log, series))))


def _is_evenly_spaced(values: list[float]) -> bool:
    steps = [abs(right - left) for left, right in pairwise(values)]
    return len(steps) > 1 and max(steps) <= MAX_STEP_RATIO * min(steps)


def _count_filled(row: list[str]) -> int:
    return sum(map(bool, row))


def _detect_header_row(rows: TextRows, options: TableOptions) -> int:
    """Return the first row that names doses and responses.

    Failing that, return the first row that spans the table and has no fuller row of text directly below it.
    """
    widths = {
        index: max(width for width, cell in enumerate(row, 1) if cell) for index, row in enumerate(rows) if any(row)
    }
    max_width = max(widths.values(), default=0)
    candidates = [index for index in widths if 2 * widths[index] > max_width and _count_filled(rows[index]) > 1]
    candidates = candidates or list(widths)
    for index in candidates[:MAX_HEADER_SEARCH_ROWS]:
        row = rows[index]
        names = {column: cell for column, cell in enumerate(row) if cell and not is_number(cell)}
        has_dose = options.dose in row or name_patterns.find_best_matches(name_patterns.DOSE_PATTERNS, names)
        if has_dose and (
            (options.curves_in_columns and _count_filled(row) > 1)
            or set(options.response) & set(row)
            or name_patterns.find_best_matches(name_patterns.RESPONSE_PATTERNS, names)
        ):
            return index
    for index, next_index in pairwise(candidates):
        next_cells = [cell for cell in rows[next_index] if cell]
        filled_count = _count_filled(rows[index])
        if (
            any(map(is_number_or_missing, next_cells))
            or len(next_cells) < filled_count
            or _PUBCHEM_TAG_PATTERN.fullmatch(next_cells[0])
            or (len(next_cells) == filled_count and sum(bool(find_dose(cell)) for cell in rows[index]) <= 1)
        ):
            return index
    return candidates[0] if candidates else 0


def _is_data_row(source: TableSource, row_index: int, options: TableOptions) -> bool:
    """Return whether the detected header holds readings, as it may when `options.doses` makes a header optional."""
    if not options.doses or options.header_row or options.response or not source.head_rows:
        return False
    cells = source.head_rows[row_index]
    values = parse_unitless_numbers(cells)
    texts = [cell for cell in cells if not is_number_or_missing(cell)]
    if len(values) <= len(texts) or name_patterns.has_conventional_name(cells) or is_consecutive_integers(values):
        return False
    has_empty_corner = not cells[0] and any(row[0] for row in source.head_rows[row_index:])
    if has_empty_corner or values == parse_unitless_numbers(options.doses):
        return False
    if texts or is_dilution_series(values):
        raise InputError(
            f"{source.name}: row {row_index + 1} may hold column names or the first curve. Give "
            f"{format_cli_option('header_row', str(row_index + 1))} for names, or "
            f"{format_cli_option('header_row', '0')} if there are none."
        )
    return True


def _is_annotation_row(row: list[str]) -> bool:
    """Return whether `row` is empty, or holds PubChem's descriptions, units, or the names of sub-columns."""
    if _PUBCHEM_TAG_PATTERN.fullmatch(row[0]) or not any(row):
        return True
    if not row[0] and all(_SUBCOLUMN_PATTERN.fullmatch(cell) for cell in row if cell):
        return True
    return not re.search(r"\d", "".join(row)) and (
        not row[0] or any(split_header_unit(cell)[0] == "" for cell in row if cell)
    )
