"""Reading of a plate layout, and its join with the readings."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pandas as pd

from eadrm_dist.core.units import find_dose
from eadrm_dist.errors import InputError
from eadrm_dist.tables.cells.files import TableInput, open_table_sources
from eadrm_dist.tables.cells.sources import TableSource, TextRows, make_source_from_dataframe
from eadrm_dist.tables.columns import name_patterns
from eadrm_dist.tables.options import MAX_ALTERNATIVES, TableOptions
from eadrm_dist.tables.readers.controls import (
    PLATE_COLUMN_NAME,
    WELL_COLUMN_NAME,
    assign_control_roles,
    find_dose_names,
)
from eadrm_dist.tables.readers.grids import (
    WellGrid,
    WellValues,
    find_grid_title,
    find_labelled_grids,
    index_cells_from_a1,
    read_sheet_rows,
)
from eadrm_dist.tables.readers.readings import PlateReadings, find_plates
from eadrm_dist.tables.wells import MAX_PLATE_ROWS, PLATE_SHAPES, WellPosition, format_well_name

logger = logging.getLogger(__name__)

DEFAULT_READING_COLUMN = "Reading"
MAX_LOGGED_PLATES = 6
MIN_EMBEDDED_DOSES = 3  # distinct doses in a column of cells such as `taxol 10 nM`
MAX_SHIFT_TOLERANCE_WELLS = 2
MIN_UNLABELLED_SHEET_FRACTION = 1 / 3  # of the cells of the largest grid; a smaller sheet holds notes

type PlateMap = dict[str, WellValues]  # keyed by the layout's column


def join_layout(
    sources: list[TableSource], layout: TableInput, options: TableOptions
) -> tuple[TableSource, TableOptions]:
    """Join the plates in `sources` with `layout`. Return a table with one row per well, and the options to read it."""
    sheets = open_table_sources(layout, "the layout", None, options.layout_encoding, "layout-encoding")
    layout_name = sheets[0].name if isinstance(layout, pd.DataFrame) else str(layout)
    maps = _read_plate_maps(layout_name, sheets, options)
    plates = find_plates(sources, set().union(*map(_get_wells, maps.values())), options)
    read_names = {plate.read_name for plate in plates}
    read_name = read_names.pop() if len(read_names) == 1 else ""
    reading_column = read_name if re.search("[A-Za-z]", read_name) else DEFAULT_READING_COLUMN

    wells = _join_plates(plates, maps, layout_name, reading_column)
    plate_names = ", ".join(plate.name for plate in plates[:MAX_LOGGED_PLATES])
    logger.info("Plates: %s (%s%s).", len(plates), plate_names, ", ..." * (len(plates) > MAX_LOGGED_PLATES))
    if not options.dose:
        wells = _extract_embedded_doses(wells, reading_column)
    wells, options = assign_control_roles(wells, reading_column, options)

    def format_well_location(row: int) -> str:
        return f"well {wells[WELL_COLUMN_NAME].iloc[row - 1]} of the plate {wells[PLATE_COLUMN_NAME].iloc[row - 1]}"

    source = replace(
        make_source_from_dataframe(layout_name, wells),
        format_row_location=format_well_location,
        file_stem=sources[0].file_stem,
        # Plates that share a map may hold different cells, so their curves are pooled only on request.
        default_identity_names=(PLATE_COLUMN_NAME,) if len(plates) > 1 and "" in maps else (),
        is_semicolon_delimited=sheets[0].is_semicolon_delimited,
    )
    return source, replace(options, response=(reading_column,), well=(WELL_COLUMN_NAME,))


def _get_wells(plate_map: PlateMap) -> set[WellPosition]:
    return set().union(*plate_map.values())


def _read_plate_maps(layout_name: str, sheets: list[TableSource], options: TableOptions) -> dict[str, PlateMap]:
    """Return the map of each plate that the layout names. A map for all plates has the empty name."""
    if not (grids := _find_layout_grids(sheets, options)):
        raise InputError(
            f"{layout_name} is not a layout. A layout is a table with a column of wells such as B07, or grids of "
            "wells, each named in its corner cell or by its sheet."
        )
    has_sheet_per_plate = max(Counter((grid.plate_name, grid.name) for _, grid in grids).values()) > 1
    maps: dict[str, PlateMap] = defaultdict(dict)
    for sheet, grid in grids:
        plate_map = maps[grid.plate_name or (sheet.sheet_name if has_sheet_per_plate else "")]
        if not grid.name:
            raise InputError(f"{sheet.name}: a grid has no name. Write one, such as Compound, in its corner cell.")
        if grid.name in plate_map:
            raise InputError(
                f"{sheet.name} gives {grid.name!r} twice for a well. For several plates, add a column `Plate`, or give "
                "each its own sheet."
            )
        plate_map[grid.name] = grid.cells
    return maps


def _find_layout_grids(sheets: list[TableSource], options: TableOptions) -> list[tuple[TableSource, WellGrid]]:
    """Return the named grids of each sheet. Of several arrangements on a sheet, the first with doses is used."""
    labelled = []
    unlabelled = []
    for sheet in sheets:
        rows = read_sheet_rows(sheet)
        candidates, error = find_labelled_grids(sheet.name, rows, options.well)
        named = [list(_name_grids(sheet, rows, grids)) for grids in candidates]
        with_doses = [grids for grids in named if find_dose_names([grid.name for grid in grids])]
        if error and not named:
            raise error
        if grids := next(iter(with_doses or named), []):
            if any(grid.has_duplicate_wells for grid in grids):
                raise InputError(f"{sheet.name} has a well twice. For several plates, add a column `Plate`.")
            labelled += [(sheet, grid) for grid in grids]
        elif sheet.sheet_name and (cells := index_cells_from_a1(rows)) and max(cells)[0] <= MAX_PLATE_ROWS:
            unlabelled.append((sheet, WellGrid(cells, range(0), sheet.sheet_name)))
    min_size = MIN_UNLABELLED_SHEET_FRACTION * max((len(grid.cells) for _, grid in labelled + unlabelled), default=0)
    return labelled + [
        (sheet, grid) for sheet, grid in unlabelled if len(grid.cells) > min_size or _is_conventional_name(grid.name)
    ]


def _is_conventional_name(name: str) -> bool:
    is_role = name_patterns.matches_any_pattern(name_patterns.ROLE_PATTERNS, name)
    return is_role or name_patterns.has_conventional_name([name])


def _name_grids(sheet: TableSource, rows: TextRows, grids: list[WellGrid]) -> Iterator[WellGrid]:
    """Name each of `grids` by its corner, its title or its sheet, preferring a conventional name."""
    for grid in grids:
        if not grid.is_long_format:
            names = [grid.name, find_grid_title(rows, grid), sheet.sheet_name if len(grids) == 1 else ""]
            yield replace(grid, name=next(filter(_is_conventional_name, names), "") or next(filter(None, names), ""))
        elif grid.name:
            yield grid


def _normalise_plate_name(name: str) -> str:
    return re.sub(r"^plate0*|^0+", "", re.sub(r"[\W_]", "", name.casefold()))


def _join_plates(
    plates: list[PlateReadings], maps: dict[str, PlateMap], layout_name: str, reading_column: str
) -> pd.DataFrame:
    """Return a row for each well of `plates` that its map covers. A plate's own map overrides the shared one."""
    map_names = {_normalise_plate_name(name): name for name in maps if name}
    shared_map = maps.get("", {})
    tables: list[dict[str, Sequence[object]]] = []
    for plate in plates:
        keys = (_normalise_plate_name(alias) for alias in plate.aliases if alias)
        map_name = next((map_names[key] for key in keys if key in map_names), "")
        if len(map_names) == len(plates) == 1:
            (map_name,) = map_names.values()
        if map_name not in maps:
            raise InputError(
                f"{layout_name} has no map of the plate {plate.name!r}, only of "
                f"{', '.join(list(maps)[:MAX_ALTERNATIVES])}. Call the plates as their files, sheets or captions do, "
                "or leave out the column of plates if one map serves all."
            )
        plate_map = shared_map | {name: shared_map.get(name, {}) | cells for name, cells in maps[map_name].items()}
        layout_wells = _get_wells(plate_map)
        _check_alignment(plate.name, set(plate.values), layout_wells)
        wells = sorted(layout_wells & plate.values.keys())
        tables.append(
            {
                **{name: [cells.get(well, "") for well in wells] for name, cells in plate_map.items()},
                PLATE_COLUMN_NAME: [plate.name] * len(wells),
                WELL_COLUMN_NAME: list(map(format_well_name, wells)),
                reading_column: [plate.values[well] for well in wells],
            }
        )
    return pd.DataFrame(
        {
            name: [value for table in tables for value in table.get(name, [""] * len(table[WELL_COLUMN_NAME]))]
            for name in dict.fromkeys(name for table in tables for name in table)
        }
    )


def _extract_embedded_doses(wells: pd.DataFrame, reading_column: str) -> pd.DataFrame:
    """Split cells such as `taxol 10 nM` into the substance and a new column `Dose`, if `wells` has no dose column."""
    columns = [name for name in wells if name not in (PLATE_COLUMN_NAME, WELL_COLUMN_NAME, reading_column)]
    if name_patterns.find_best_matches(name_patterns.DOSE_PATTERNS, dict(enumerate(columns))):
        return wells
    candidates = {}
    for name in columns:
        doses = {text: dose for text in wells[name].unique() if (dose := find_dose(text)) and dose.unit}
        if len({dose.number_text for dose in doses.values()}) >= MIN_EMBEDDED_DOSES:
            candidates[name] = doses
    if len(candidates) != 1:
        return wells
    name, doses = candidates.popitem()
    amounts = wells[name].map({text: f"{dose.number_text} {dose.unit}" for text, dose in doses.items()}).fillna("")
    substances = wells[name].replace({text: dose.remaining_text or name for text, dose in doses.items()})
    return wells.assign(**{name: substances, "Dose": amounts})


def _check_alignment(plate_name: str, read_wells: set[WellPosition], layout_wells: set[WellPosition]) -> None:
    """Raise if the layout is shifted or is for another size of plate, and log the wells that only one side has."""
    unread_wells = layout_wells - read_wells
    # A shifted layout has as many wells too many on one side as too few on the other.
    is_shifted = layout_wells.isdisjoint(read_wells) or (
        len(unread_wells) > MAX_SHIFT_TOLERANCE_WELLS and len(layout_wells) == len(read_wells)
    )
    last_wells = {max(read_wells), max(layout_wells)}
    if is_shifted or (len(last_wells) == 2 and last_wells <= set(PLATE_SHAPES)):
        read_span, layout_span = (
            f"{format_well_name(min(wells))} to {format_well_name(max(wells))}" for wells in (read_wells, layout_wells)
        )
        remedy = (
            "Correct the layout: a grid without labels starts at well A1 in the sheet's cell A1"
            if is_shifted
            else "Give a layout of the same size of plate, in which unused wells may be called `empty`"
        )
        raise InputError(
            f"The plate {plate_name!r} has readings from {read_span}, but its layout runs from {layout_span}. {remedy}."
        )
    if unread_wells:
        example = format_well_name(min(unread_wells))
        logger.warning(
            "%s: %s wells of the layout have no reading, such as %s.", plate_name, len(unread_wells), example
        )
    if unmapped_wells := read_wells - layout_wells:
        logger.info("%s: %s wells are not in the layout, and are left out.", plate_name, len(unmapped_wells))
