"""Detection of wells among a sheet's cells: in grids with or without labels, or with a row or a column per well."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, takewhile, zip_longest

from eadrm_dist.core.units import is_dose_unit
from eadrm_dist.errors import InputError
from eadrm_dist.tables.cells.sources import TableSource, TextRows
from eadrm_dist.tables.cells.values import is_number, is_number_or_missing, normalise_string
from eadrm_dist.tables.columns import name_patterns
from eadrm_dist.tables.options import format_cli_alternatives
from eadrm_dist.tables.wells import (
    LETTER_COUNT,
    MAX_PLATE_COLUMNS,
    MAX_PLATE_ROWS,
    PLATE_SHAPES,
    WellPosition,
    format_row_label,
    parse_row_label,
    parse_well_name,
)

MAX_SHEET_CELLS = 20_000_000
MIN_WELL_COUNT = 6

# What instruments write in place of a number.
INVALID_READING_PATTERN = re.compile(
    r"ovr?flw|over(flow)?|#?sat(urated)?|invalid|masked|range\?|[?*#]+|no ?meas", re.IGNORECASE
)

_ROW_LABEL_PATTERN = re.compile(r"[A-Za-z]|[AB][A-Za-z]")
_COLUMN_NUMBER_PATTERN = re.compile(r"\d{1,2}([.,]0+)?|\d([.,]0+)?e\+00|\d([.,]\d0*)?e\+01", re.IGNORECASE)
# For a column that holds well names under an unconventional heading, in order of precedence.
_WELL_HEADING_PATTERNS = ("(dest|dst|target|assay).*", ".*(well|pos|loc).*", r"(?!\d+$).*")
_SOLVENT_PATTERN = f"|.*backfill.*|{name_patterns.ZERO_DOSE_PATTERN}"

type WellValues = dict[WellPosition, str]


@dataclass(frozen=True)
class WellGrid:
    """One value for each of some wells of one plate."""

    cells: WellValues
    row_range: range  # the rows of the sheet that it occupies
    name: str = ""  # from its corner, the end of its rows, or the heading of its column
    plate_name: str = ""  # from a column of plate names
    is_long_format: bool = False  # whether it is a column of a table with one row per well
    has_duplicate_wells: bool = False  # whether that table lists a well of a plate more than once

    @cached_property
    def is_numeric(self) -> bool:
        """Whether most of its cells are numbers."""
        return 2 * sum(map(is_number, self.cells.values())) > len(self.cells)


def read_sheet_rows(source: TableSource) -> TextRows:
    """Read all rows of `source` as normalised text, and raise beyond `MAX_SHEET_CELLS`."""
    rows = []
    cell_count = 0
    for row in source.iter_rows():
        rows.append(list(map(normalise_string, row)))
        if (cell_count := cell_count + len(row) + 1) > MAX_SHEET_CELLS:
            raise InputError(f"{source.name} passes the limit of {MAX_SHEET_CELLS:,} cells for plates. Split it.")
    return rows


def find_labelled_grids(
    sheet_name: str, rows: TextRows, well_columns: Sequence[str]
) -> tuple[list[list[WellGrid]], InputError | None]:
    """Return the grids of `rows` whose wells are labelled, with one list for each arrangement that occurs.

    `well_columns` are the user's names for the columns of positions. A malformed list of wells may be a mere footer,
    so its error is returned, for the caller to raise if no grid serves.
    """
    error = None
    try:
        listed = list(_find_well_lists(sheet_name, rows, well_columns))
    except InputError as list_error:
        listed = []
        error = list_error
    arrangements = (_find_lettered_grids(rows), _find_well_columns(rows), listed, _find_lettered_grids(rows, True))
    candidates = [[grid for grid in grids if grid.cells] for grids in arrangements]
    candidates.append(drop_overlapping_grids(_find_letter_only_grids(rows), candidates))
    return list(filter(None, candidates)), error


def drop_overlapping_grids(grids: Iterable[WellGrid], others: Iterable[list[WellGrid]]) -> list[WellGrid]:
    """Return the `grids` that share no row of the sheet with any of `others`."""
    occupied_rows = set().union(*{other.row_range for arrangement in others for other in arrangement})
    return [grid for grid in grids if occupied_rows.isdisjoint(grid.row_range)]


def find_unlabelled_grids(rows: TextRows) -> Iterator[WellGrid]:
    """Yield each run of numeric rows as a grid, whose well A1 is the first cell of the run's first row.

    Below a line of column numbers, only the cells under those numbers are wells. Others hold a time or a temperature.
    """

    def holds_readings(index: int) -> bool:
        cells = [cell for cell in rows[index] if cell]
        if len(cells) < 2 or not (is_number_or_missing(cells[0]) or INVALID_READING_PATTERN.fullmatch(cells[0])):
            return False
        return 2 * sum(map(is_number, cells)) > len(cells) and not _find_numbered_spans(rows[index])

    line_indices = [index for index, row in enumerate(rows) if row]
    # Some programs end each line twice. Otherwise an empty line separates two plates.
    is_double_spaced = len(line_indices) > 2 and not any(rows[index - 1] for index in line_indices if index)
    spans: list[slice] = []
    for is_grid, indices in groupby(line_indices if is_double_spaced else range(len(rows)), holds_readings):
        run = list(indices)
        if not is_grid:
            spans = next((_find_numbered_spans(rows[index]) for index in reversed(run) if any(rows[index])), spans)
        elif len(run) > 1:
            for span in spans or [slice(None)]:
                if len(cells := index_cells_from_a1(rows[index][span] for index in run)) >= MIN_WELL_COUNT:
                    yield WellGrid(cells, range(run[0], run[-1] + 1))


def index_cells_from_a1(rows: Iterable[list[str]]) -> WellValues:
    """Return the non-empty cells of `rows` by position, the first cell of the first row being well A1."""
    return {(row, column): cell for row, cells in enumerate(rows, 1) for column, cell in enumerate(cells, 1) if cell}


def find_grid_title(rows: TextRows, grid: WellGrid) -> str:
    """Return the text that stands alone on one of the two lines above `grid`, if there is any."""
    start = grid.row_range.start
    cells = [cell for cell in next(filter(any, reversed(rows[max(start - 2, 0) : start])), []) if cell]
    return cells[0] if len(cells) == 1 else ""


def _get_cell(row: list[str], column: int) -> str:
    return row[column] if 0 <= column < len(row) else ""


def _find_numbered_spans(row: list[str]) -> list[slice]:
    """Return the spans in which `row` numbers the columns of a plate from 1, if it has no other numbers."""
    runs = [(start, len(numbers)) for start, numbers in _find_column_numbers(row) if numbers[-1] == len(numbers) > 2]
    is_numbering = runs and sum(length for _, length in runs) == sum(map(is_number, row))
    return [slice(start, start + length) for start, length in runs] if is_numbering else []


def _find_column_numbers(row: list[str]) -> Iterator[tuple[int, list[int]]]:
    """Yield the start and the values of each run of increasing integers in `row` that begins with a step of 1."""
    numbers = [round(float(cell.replace(",", "."))) if _COLUMN_NUMBER_PATTERN.fullmatch(cell) else 0 for cell in row]
    start = 0
    for stop in range(1, len(row) + 1) if any(numbers) else ():
        if stop == len(row) or not 0 < numbers[stop - 1] < numbers[stop] <= MAX_PLATE_COLUMNS:
            if stop - start > 1 and numbers[start + 1] == numbers[start] + 1:
                yield start, numbers[start:stop]
            start = stop


def _find_lettered_grids(rows: TextRows, transpose: bool = False) -> Iterator[WellGrid]:
    """Yield the grids with column numbers above row letters, or with `transpose` row letters above column numbers.

    Lines between the letters hold further values of the same wells, which become further grids.
    """
    if transpose:
        rows = [list(column) for column in zip_longest(*rows, fillvalue="")]
    used_lines: set[tuple[int, int]] = set()
    for top, header in enumerate(rows):
        for start, numbers in _find_column_numbers(header):
            left = max(start - 1, 0)  # the corner cell may be missing altogether
            if (top, left) in used_lines or len(lines := _find_lettered_lines(rows, top, left)) < 1 + transpose:
                continue
            line_indices = [index for indices in lines.values() for index in indices]
            used_lines.update((index, left) for index in line_indices)
            row_range = range(left, start + len(numbers)) if transpose else range(top, max(line_indices) + 1)
            corner = _get_cell(header, start - 1)
            for layer in range(max(map(len, lines.values()))):
                values = {row: rows[indices[layer]][left + 1 :] for row, indices in lines.items() if indices[layer:]}
                cells = {
                    (row, column): cell
                    for row, line in values.items()
                    for column, cell in zip(numbers, line, strict=False)
                    if cell
                }
                suffixes = {_get_cell(line, len(numbers)) for line in values.values()}
                name = suffixes.pop() if len(suffixes) == 1 and len(values) > 1 else ""
                if not name or is_number(name):
                    name = corner if re.search(r"\w\w", corner) else ""
                yield WellGrid(cells, row_range, name)


def _find_lettered_lines(rows: TextRows, top: int, left: int) -> dict[int, list[int]]:
    """Return the line indices of each plate row below the line `top`, whose letters are in the column `left`."""
    lines: dict[int, list[int]] = {}
    last_row = 0
    for index in range(top + 1, len(rows)):
        label = _get_cell(rows[index], left)
        row = parse_row_label(label) if _ROW_LABEL_PATTERN.fullmatch(label) else 0
        if last_row >= LETTER_COUNT and label.islower() and len(label) == 1:  # some instruments follow Z with a
            row += LETTER_COUNT
        if last_row < row <= MAX_PLATE_ROWS:
            lines[last_row := row] = [index]
        elif label or (any(rows[index][left:]) and not lines):
            break
        elif any(rows[index][left:]):
            lines[last_row].append(index)
    if lines:  # the last row has no more lines than the first, so the rest are a footer
        del lines[last_row][len(next(iter(lines.values()))) if len(lines) > 1 else 1 :]
    return lines


def _find_letter_only_grids(rows: TextRows) -> Iterator[WellGrid]:
    """Yield the grids with row letters and no column numbers. Only a whole plate has unambiguous columns."""
    for top, row in enumerate(rows):
        if next(filter(None, row), "") == "A":
            left = row.index("A")
            stop = top
            while stop < len(rows) and _get_cell(rows[stop], left) == format_row_label(stop - top + 1):
                stop += 1
            cells = index_cells_from_a1(line[left + 1 :] for line in rows[top:stop])
            if (shape := tuple(map(max, zip(*cells, strict=True)))) in PLATE_SHAPES:
                yield WellGrid(cells, range(top, top + shape[0]))


def _find_wells_in_row(row: list[str]) -> dict[int, WellPosition]:
    return {column: well for column, cell in enumerate(row) if cell[:1].isalpha() and (well := parse_well_name(cell))}


def _find_well_columns(rows: TextRows) -> Iterator[WellGrid]:
    """Yield a grid for each numeric line below a header of well names. It is a read, or a plate if it names one."""
    for top, header in enumerate(rows):
        wells = _find_wells_in_row(header)
        if len(set(wells.values())) < max(MIN_WELL_COUNT, len(wells)):
            continue
        plates = name_patterns.find_best_matches(name_patterns.PLATE_PATTERNS, dict(enumerate(header[: min(wells)])))
        for index in range(top + 1, len(rows)):
            row = rows[index]
            cells = {well: cell for column, well in wells.items() if (cell := _get_cell(row, column))}
            name = " ".join(cell for column, cell in enumerate(row[: min(wells)]) if cell and column not in plates)
            name = "" if is_number(name) and not header[0] else name
            grid = WellGrid(cells, range(top, index + 1), name, _get_cell(row, plates[0]) if plates else "")
            if any(row) and not grid.is_numeric:
                break
            yield grid


def _find_well_lists(sheet_name: str, rows: TextRows, well_columns: Sequence[str]) -> Iterator[WellGrid]:
    """Yield a grid for each column of each table with one row per well, and another where the wells start again."""
    filled_rows = {index: row for index, row in enumerate(rows) if any(row)}
    if len(filled_rows) >= MIN_WELL_COUNT and all(parse_well_name(row[0]) for row in filled_rows.values()):
        yield from _split_well_list([""] * len(filled_rows[min(filled_rows)]), filled_rows, [0])  # it has no header
        return
    last_index = -1
    for top, header in filled_rows.items():
        if top <= last_index:
            continue
        for position_columns in _iter_position_columns(sheet_name, rows, top, well_columns):
            if body := _read_well_list(sheet_name, rows, top, position_columns):
                units = (_get_cell(rows[top + 1], column).strip("()[]") for column in range(len(header)))
                names = [
                    f"{name} ({unit})" if top + 1 not in body and is_dose_unit(unit) else name
                    for name, unit in zip(header, units, strict=True)
                ]
                yield from _split_well_list(names, _drop_backfills(names, body, position_columns), position_columns)
                last_index = max(body)
                break


def _iter_position_columns(
    sheet_name: str, rows: TextRows, top: int, well_columns: Sequence[str]
) -> Iterator[list[int]]:
    """Yield the columns that may give the position of each well below the line `top`, the likeliest first."""
    names = {column: name for column, name in enumerate(rows[top]) if not is_number(name)}
    columns_by_name = {name.casefold(): column for column, name in names.items()}
    if well_columns and all(name.casefold() in columns_by_name for name in well_columns):
        yield [columns_by_name[name.casefold()] for name in well_columns]
    if columns := name_patterns.find_best_matches(name_patterns.WELL_PATTERNS, names)[:1]:
        yield columns
    if columns := name_patterns.find_row_and_column(names):
        yield columns
    # Under any other heading, the cells are the evidence. Sample names such as S1 and S2 lie in one row of a plate.
    excluded = (name_patterns.SOURCE_PLATE_PATTERN, *name_patterns.SUBSTANCE_PATTERNS, *name_patterns.ROLE_PATTERNS)
    wells_by_column = {}
    for column in _find_wells_in_row(rows[top + 1]) if top + 1 < len(rows) else ():
        if column in names and not (
            parse_well_name(names[column]) or name_patterns.matches_any_pattern(excluded, names[column])
        ):
            wells = list(takewhile(bool, (parse_well_name(_get_cell(row, column)) for row in rows[top + 1 :])))
            if len(set(wells)) >= MIN_WELL_COUNT and len({well[0] for well in wells if well}) > 1:
                wells_by_column[column] = tuple(wells)
    columns = name_patterns.find_best_matches(_WELL_HEADING_PATTERNS, {c: names[c] for c in wells_by_column})
    if len({wells_by_column[column] for column in columns}) > 1:
        choices = format_cli_alternatives("well", (names[column] for column in columns))
        raise InputError(f"{sheet_name}: several columns hold the names of wells. Choose {choices}.")
    if columns:
        yield columns[:1]


def _parse_position(row: list[str], position_columns: list[int]) -> WellPosition | None:
    parts = [_get_cell(row, column) for column in position_columns]
    if len(parts) == 2 and parts[0].isdecimal() and parts[1].isdecimal():
        return int(parts[0]), int(parts[1])
    return parse_well_name("".join(parts))


def _read_well_list(sheet_name: str, rows: TextRows, top: int, position_columns: list[int]) -> dict[int, list[str]]:
    """Return the rows of wells below the header `top`, by index. They end at a footer or at the next header."""
    body = {}
    footer_index = None
    column = position_columns[0]
    for index in range(top + 1, len(rows)):
        row = rows[index]
        if _get_cell(row, column) == rows[top][column] or (footer_index and not any(row)):
            break
        is_second_header = index == top + 1 and not _get_cell(row, column) and not any(map(is_number, row))
        if _parse_position(row, position_columns):
            if footer_index:
                raise InputError(
                    f"{sheet_name}, row {footer_index + 1}: {_get_cell(rows[footer_index], column)!r} is not a well, "
                    "such as B07, but stands among the wells. Correct it, or delete the row."
                )
            body[index] = row
        elif any(row) and not is_second_header:
            if not body:
                break
            footer_index = footer_index or index
    return body


def _drop_backfills(names: list[str], body: dict[int, list[str]], position_columns: list[int]) -> dict[int, list[str]]:
    """Drop the rows of a dispenser's report that only add solvent to a well, if another row gives it a substance."""
    substance_columns, plate_columns = (
        name_patterns.find_best_matches(patterns, dict(enumerate(names)))[:1]
        for patterns in (name_patterns.SUBSTANCE_PATTERNS, name_patterns.PLATE_PATTERNS)
    )
    if not substance_columns:
        return body

    def get_location(row: list[str]) -> tuple[str, ...]:
        return tuple(_get_cell(row, column) for column in (*plate_columns, *position_columns))

    def is_solvent(row: list[str]) -> bool:
        return name_patterns.matches_pattern(_SOLVENT_PATTERN, _get_cell(row, substance_columns[0]))

    treated = {get_location(row) for row in body.values() if not is_solvent(row)}
    return {index: row for index, row in body.items() if not (is_solvent(row) and get_location(row) in treated)}


def _split_well_list(names: list[str], body: dict[int, list[str]], position_columns: list[int]) -> Iterator[WellGrid]:
    """Yield a grid for each column of `body`, for each plate and each repetition of its wells."""
    names_by_column = dict(enumerate(names))
    plate_columns = name_patterns.find_best_matches(name_patterns.PLATE_PATTERNS, names_by_column)[:1]
    occurrences: Counter[tuple[str, WellPosition]] = Counter()
    rows_by_read: dict[tuple[str, int], dict[WellPosition, list[str]]] = defaultdict(dict)
    for row in body.values():
        if well := _parse_position(row, position_columns):
            plate = _get_cell(row, plate_columns[0]) if plate_columns else ""
            rows_by_read[plate, occurrences[plate, well]][well] = row
            occurrences[plate, well] += 1
    excluded = {*position_columns, *plate_columns, *name_patterns.find_row_and_column(names_by_column)}
    row_range = range(max(min(body) - 1, 0), max(body) + 1)
    has_duplicates = max(occurrences.values()) > 1
    for (plate, _), wells in rows_by_read.items():
        values = {
            column: {well: cell for well, row in wells.items() if (cell := _get_cell(row, column))}
            for column in names_by_column
            if column not in excluded
        }
        # Where wells repeat, a column that is constant within a read, such as its wavelength, names that read.
        constants = {
            column: distinct.pop()
            for column, cells in values.items()
            if has_duplicates and len(distinct := set(cells.values())) == 1
        }
        for column in (column for column in values if column not in constants):
            name = " ".join([names[column], *constants.values()]).strip()
            yield WellGrid(
                values[column], row_range, name, plate, is_long_format=True, has_duplicate_wells=has_duplicates
            )
