"""Selection of the readings among the grids of an export: which are plates, and which are reads of one plate."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import numpy as np
import pyarrow as pa

from eadrm_dist.errors import InputError, SettingsError
from eadrm_dist.tables.cells.sources import TableSource, TextRows
from eadrm_dist.tables.cells.values import ARROW_STRING_TYPE, InvalidCellError, is_number
from eadrm_dist.tables.columns import name_patterns
from eadrm_dist.tables.columns.header import parse_unitless_numbers
from eadrm_dist.tables.options import MAX_ALTERNATIVES, TableOptions, format_cli_option
from eadrm_dist.tables.readers.grids import (
    INVALID_READING_PATTERN,
    WellGrid,
    drop_overlapping_grids,
    find_grid_title,
    find_labelled_grids,
    find_unlabelled_grids,
    read_sheet_rows,
)
from eadrm_dist.tables.wells import PLATE_SHAPES, SMALL_PLATE_SHAPES, WellPosition, format_well_name, parse_well_name

logger = logging.getLogger(__name__)

ALL_READS = "all"
MIN_RELATIVE_COVERAGE = 0.9  # of the layout's wells, relative to the best candidate; a few wells may be empty
MIN_UNLABELLED_FRACTION = 0.5  # of a plate's wells; a smaller block of numbers next to it is metadata

# Captions such as `Plate ID: 7`, `Plate 2`, or `Barcode` next to its value.
_CAPTION_VALUE = r"\s*(?:[:=]\s*(.*)|[\s_#-]*(\d\S*|\b[a-z])?)"
_PLATE_CAPTION_PATTERN = re.compile(
    rf"((?:assay )?plate(?:[\s_-]*(?:id|name|number|no\.?|barcode))?|barcode|id\d)(?: \(.*\))?{_CAPTION_VALUE}",
    re.IGNORECASE,
)
_READ_CAPTION_PATTERN = re.compile(
    rf"(label|read|wavelength|channel|chromatic|cycle(?: nr\.?)?){_CAPTION_VALUE}", re.IGNORECASE
)
_METADATA_COLUMN_PATTERNS = (
    f"(?!raw$)({name_patterns.POINT_METADATA_PATTERN})",
    *name_patterns.DOSE_PATTERNS,
    name_patterns.TIME_PATTERN,
    "temp(erature)?",
)
_LAYOUT_TITLE_PATTERNS = (".*(map|layout|template)", *name_patterns.DOSE_PATTERNS, *name_patterns.SUBSTANCE_PATTERNS)


@dataclass(frozen=True)
class PlateReadings:
    """One read of one plate."""

    name: str
    aliases: list[str]  # the names by which a layout may refer to the plate
    read_name: str
    values: dict[WellPosition, float]


def find_plates(
    sources: list[TableSource], layout_wells: set[WellPosition], options: TableOptions
) -> list[PlateReadings]:
    """Return the selected read of every plate in `sources`. Raise if a file has no plate."""
    sheets = [(source, _group_reads_by_plate(source, layout_wells, options)) for source in sources]
    sheet_counts = Counter(source.file_stem for source, reads in sheets if reads)
    for source, reads_by_plate in sheets:
        if not (reads_by_plate or (source.sheet_name and sheet_counts[source.file_stem])):
            raise InputError(
                f"{source.name}: found no readings of a plate. They are a grid of numbers, or a table with a row or a "
                "column for each well, such as B07. For a table that has its own doses, leave out --layout."
            )
    if empty_sheets := [source.name for source, reads in sheets if not reads]:
        logger.info("No plate is in %s.", "; ".join(empty_sheets))

    plates = []
    for source, reads_by_plate in sheets:
        file_name = source.file_stem if len(sheet_counts) > 1 else ""
        sheet_name = (source.sheet_name or source.name) if sheet_counts[source.file_stem] > 1 else ""
        for caption, reads in reads_by_plate.items():
            for suffix, grid in _select_reads(source, reads, _get_requested_read(options)).items():
                parts = [file_name, sheet_name, caption if len(reads_by_plate) > 1 else "", suffix]
                name = " ".join(filter(None, parts)) or source.file_stem
                aliases = [name, suffix, caption, *caption.split(" / "), source.sheet_name, source.file_stem]
                values = _parse_readings(source, grid, layout_wells, options.decimal)
                plates.append(PlateReadings(name, aliases, "" if suffix else grid.name, values))
    name_counts = Counter(plate.name for plate in plates)
    return [
        plate if name_counts[plate.name] == 1 else replace(plate, name=f"{plate.name} ({number})")
        for number, plate in enumerate(plates, 1)
    ]


def _get_requested_read(options: TableOptions) -> str | None:
    return options.read or next(iter(options.response), None)


def _group_reads_by_plate(
    source: TableSource, layout_wells: set[WellPosition], options: TableOptions
) -> dict[str, list[WellGrid]]:
    """Return the named reads of each plate in `source`. Only a column or a caption separates two plates."""
    rows = read_sheet_rows(source)
    grids = _select_reading_grids(source, rows, layout_wells, options)
    has_several_blocks = len({grid.row_range.start for grid in grids}) > 1
    plate_names = _find_captions(rows, grids, _PLATE_CAPTION_PATTERN)
    read_names = _find_captions(rows, grids, _READ_CAPTION_PATTERN)
    reads_by_plate = defaultdict(list)
    for grid, plate_name, read_name in zip(grids, plate_names, read_names, strict=True):
        corner = _PLATE_CAPTION_PATTERN.fullmatch(grid.name)
        name = " ".join(filter(None, ["" if corner else grid.name, read_name]))
        name = name or (find_grid_title(rows, grid) if has_several_blocks else "")
        corner_name = grid.name if corner and (corner[2] or corner[3]) else ""
        reads_by_plate[grid.plate_name or corner_name or plate_name].append(replace(grid, name=name))
    return reads_by_plate


def _select_reading_grids(
    source: TableSource, rows: TextRows, layout_wells: set[WellPosition], options: TableOptions
) -> list[WellGrid]:
    """Find the grids of every arrangement in `rows`, and return those that may be readings, in the sheet's order.

    An arrangement is rejected if it is text, is titled as a plate map, covers less of `layout_wells` than another,
    or repeats the readings of an earlier one.
    """
    labelled, error = find_labelled_grids(source.name, rows, options.well)
    unlabelled = drop_overlapping_grids(find_unlabelled_grids(rows), labelled)
    candidates = []
    layouts: list[WellGrid] = []  # used only if nothing else may be readings
    for grids in labelled:
        numeric = [grid for grid in grids if grid.is_numeric]
        readings = [grid for grid in numeric if not _is_metadata(grid)]
        if not all(_is_layout_title(grid.name or find_grid_title(rows, grid)) for grid in readings):
            candidates.append(readings)
        layouts = layouts or readings or numeric
    candidates = list(filter(None, candidates))
    if error and not candidates:
        raise error

    positioned = [_position_grid(source, rows, grid, layout_wells, options.first_well) for grid in unlabelled]
    plate_size = max([len(layout_wells), *(len(grid.cells) for grid in positioned if grid)])
    for grid, result in zip(unlabelled, positioned, strict=True):
        is_metadata = (any(positioned) or layouts) and len(grid.cells) < MIN_UNLABELLED_FRACTION * plate_size
        if not (result or candidates or is_metadata):
            height, width = _get_bounding_box(set(grid.cells))[1]
            raise InputError(
                f"{source.name}: the {height} by {width} numbers from row {grid.row_range.start + 1} on have no "
                "labels, and are not a whole plate. Name their top left well with --first-well WELL."
            )
    candidates.append([grid for grid in positioned if grid])

    coverages = [len(layout_wells & set().union(*(grid.cells for grid in grids))) for grids in candidates]
    selected: list[WellGrid] = []
    for grids, coverage in zip(candidates, coverages, strict=True):
        is_repeat = grids and selected and set(map(_get_fingerprint, grids)) & set(map(_get_fingerprint, selected))
        if coverage >= MIN_RELATIVE_COVERAGE * max(coverages) and not is_repeat:
            selected += grids
    return sorted(selected or layouts, key=lambda grid: grid.row_range.start)


def _is_metadata(grid: WellGrid) -> bool:
    return grid.is_long_format and name_patterns.matches_any_pattern(_METADATA_COLUMN_PATTERNS, grid.name)


def _is_layout_title(title: str) -> bool:
    return name_patterns.matches_any_pattern(_LAYOUT_TITLE_PATTERNS, title)


def _get_fingerprint(grid: WellGrid) -> tuple[float, ...]:
    """Return the numbers of `grid` in the order of its wells, so that `1.5` and `1.50` compare equal."""
    return tuple(parse_unitless_numbers(grid.cells[well] for well in sorted(grid.cells)))


def _find_captions(rows: TextRows, grids: list[WellGrid], pattern: re.Pattern[str]) -> list[str]:
    """Return, for each of `grids`, the latest values above it of the captions that differ between the grids."""
    latest: dict[str, str] = {}
    snapshots = []
    next_row = 0
    for grid in grids:
        for index in range(next_row, grid.row_range.start):
            latest.update(_parse_captions(rows[index], rows[index + 1], pattern))
        snapshots.append(dict(latest))
        next_row = max(next_row, grid.row_range.stop)
    keys = [key for key in latest if len({snapshot.get(key) for snapshot in snapshots}) > 1]
    keys = keys or (list(latest) if pattern is _PLATE_CAPTION_PATTERN else [])
    return [" / ".join(snapshot[key] for key in keys if key in snapshot) for snapshot in snapshots]


def _parse_captions(row: list[str], next_row: list[str], pattern: re.Pattern[str]) -> Iterator[tuple[str, str]]:
    """Yield the key and value of each caption in `row`. The value is in its cell, to its right, or below it."""
    is_header = sum(map(bool, row)) > 2 and not any(map(is_number, row)) and sum(map(bool, next_row)) > 2
    for column, cell in enumerate(row):
        if match := pattern.fullmatch(cell):
            neighbours = next_row[column : column + 1] if is_header else row[column + 1 :]
            if value := match[2] or (match[3] and cell) or next(filter(None, neighbours), ""):
                yield match[1].lower(), value


def _select_reads(source: TableSource, reads: list[WellGrid], requested: str | None) -> dict[str, WellGrid]:
    """Return the `requested` reads of one plate, each under the suffix that makes its plate's name unique."""
    if len(reads) == 1 and (not requested or requested == ALL_READS or not reads[0].name):
        return {"": reads[0]}
    name_counts = Counter(grid.name for grid in reads)
    numbers = [str(number) for number in range(1, len(reads) + 1)]
    keys = [
        grid.name if grid.name and name_counts[grid.name] == 1 else number
        for number, grid in zip(numbers, reads, strict=True)
    ]
    reads_by_key = dict(zip(keys if len(set(keys)) == len(keys) else numbers, reads, strict=True))
    if requested == ALL_READS:
        return reads_by_key
    if requested:
        matches = (
            [grid for key, grid in reads_by_key.items() if key.casefold() == requested.casefold()]
            or [grid for number, grid in zip(numbers, reads, strict=True) if number == requested]
            or [grid for grid in reads if fnmatchcase(grid.name.casefold(), requested.casefold())]
        )
    else:  # an export may print its plate map too, or one read twice
        matches = [grid for grid in reads if not _is_layout_title(grid.name)]
        matches = matches[:1] if len(set(map(_get_fingerprint, matches))) == 1 else []
    if len(matches) == 1:
        return {"": matches[0]}
    choices = " or ".join(
        format_cli_option("read", key)
        + (f" (rows {grid.row_range.start + 1} to {grid.row_range.stop})" if key != grid.name else "")
        for key, grid in list(reads_by_key.items())[:MAX_ALTERNATIVES]
    )
    problem = f"no single read is called {requested!r}" if requested else f"there are {len(reads)} reads of a plate"
    raise InputError(
        f"{source.name}: {problem}. Choose {choices}{' or a later one' * (len(reads) > MAX_ALTERNATIVES)}. If each is "
        f"a separate plate, give {format_cli_option('read', ALL_READS)}."
    )


def _get_bounding_box(wells: set[WellPosition]) -> tuple[WellPosition, tuple[int, int]]:
    """Return the top left corner of `wells`, and the numbers of rows and columns that they span."""
    rows, columns = zip(*wells, strict=True)
    return (min(rows), min(columns)), (max(rows) - min(rows) + 1, max(columns) - min(columns) + 1)


def _position_grid(
    source: TableSource, rows: TextRows, grid: WellGrid, layout_wells: set[WellPosition], first_well: str | None
) -> WellGrid | None:
    """Move an unlabelled `grid` to its wells, or return None if they are unknown.

    Without `first_well`, it must have the shape of the layout or of a whole plate, counting its empty cells.
    """
    (_, left), shape = _get_bounding_box(set(grid.cells))
    layout_corner, layout_shape = _get_bounding_box(layout_wells)
    top = grid.row_range.start
    bottom = grid.row_range.stop
    width = len(rows[top])
    while top and rows[top - 1] == [""] * width:
        top -= 1
    while bottom < len(rows) and rows[bottom] == [""] * width:
        bottom += 1
    if width % 2 and left + shape[1] <= width:  # the lines end in a delimiter
        width -= 1
    last_row, last_column = map(max, zip(*layout_wells, strict=True))
    plate_shapes = [
        size for size in SMALL_PLATE_SHAPES + PLATE_SHAPES if size[0] >= last_row and size[1] >= last_column
    ]

    if first_well:
        if not (corner := parse_well_name(first_well)):
            raise SettingsError(f"first_well must be a well, such as B02, not {first_well!r}.")
    elif shape == layout_shape:
        corner = layout_corner
    elif shape in plate_shapes:
        corner = (1, 1)
    elif not source.sheet_name and (bottom - top, width) in plate_shapes:
        corner = (grid.row_range.start - top + 1, left)
    else:
        return None
    cells = {(row + corner[0] - 1, column + corner[1] - left): cell for (row, column), cell in grid.cells.items()}
    return replace(grid, cells=cells)


def _parse_readings(
    source: TableSource, grid: WellGrid, layout_wells: set[WellPosition], decimal_mark: str | None
) -> dict[WellPosition, float]:
    """Parse the cells of `grid`. Wells outside `layout_wells` may hold anything, and become NaN."""
    cells = {well: cell for well, cell in grid.cells.items() if well in layout_wells}
    if invalid_wells := [well for well, cell in cells.items() if INVALID_READING_PATTERN.fullmatch(cell)]:
        example = f"{cells[invalid_wells[0]]!r} in {format_well_name(invalid_wells[0])}"
        logger.warning("%s: left out %s wells with no number, such as %s.", source.name, len(invalid_wells), example)
        cells |= dict.fromkeys(invalid_wells, "")
    number_format = source.resolve_number_format(list(grid.cells.values()), decimal_mark)
    try:
        values = number_format.parse_numbers(pa.array(list(cells.values()), ARROW_STRING_TYPE))
    except InvalidCellError as error:
        well = list(cells)[error.index]
        raise InputError(f"{source.name}, well {format_well_name(well)}: {cells[well]!r} {error.reason}.") from None
    return dict.fromkeys(grid.cells, np.nan) | dict(zip(cells, values.tolist(), strict=True))
