"""Reading tables into a screen in memory, or streaming them into a store."""

import os
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Unpack

import xarray as xr
lazy import dask

from eadrm_dist.core.packed_labels import PACKED_LABELS_VARIABLE, parse_packed_label_attributes
from eadrm_dist.core.temporary_directories import create_temporary_directory
from eadrm_dist.errors import InputError, SettingsError
from eadrm_dist.tables.building.assembly import ScreenBuilder
from eadrm_dist.tables.building.grouping import SUGGESTION_SAMPLE_CURVES, GroupedCurves, read_curve_rows
from eadrm_dist.tables.building.measurements import MeasurementReader
from eadrm_dist.tables.cells.files import TableInput, list_unique_tables, open_table_sources
from eadrm_dist.tables.columns.identity import select_separating_columns
from eadrm_dist.tables.columns.name_patterns import PLATE_PATTERNS, POINT_METADATA_PATTERN, matches_any_pattern
from eadrm_dist.tables.columns.schema import FILE_LABEL, select_data_sources
from eadrm_dist.tables.formats import FilePath
from eadrm_dist.tables.options import TableKeywords, TableOptions
lazy from eadrm_dist.store import check_store_target, create_store
lazy from eadrm_dist.store.lock import open_transaction
lazy from eadrm_dist.store.storage import Storage
lazy from eadrm_dist.tables.appending import append_screen
lazy from eadrm_dist.tables.readers.layouts import join_layout

# In order of preference: any column that is not metadata of points, a plate, and a replicate number.
RUN_PATTERN_GROUPS = ((f"(?!(?:{POINT_METADATA_PATTERN})$).*",), PLATE_PATTERNS, (".*rep.*",))


@TableOptions.document_keywords
def read_table(source: TableInput | Iterable[TableInput], **options: Unpack[TableKeywords]) -> xr.Dataset:
    """Read a file, a DataFrame or several of them as one screen.

    Parameters
    ----------
    source : path, DataFrame or a list of them
        Text files, workbooks or Parquet files. Columns with usual names need no options.

    Returns
    -------
    xarray.Dataset
        `response` and `dose` along `curve` and `point`, with the table's other columns as labels.

    Examples
    --------
    >>> import pandas as pd
    >>> table = pd.DataFrame({"drug": "A", "conc (nM)": [10, 100, 1000], "viability": [98, 61, 7]})
    >>> ed.read_table(table, dose_unit="uM").dose.values.tolist()
    [0.01, 0.1, 1.0]
    """
    reader = _make_reader(list_unique_tables(source), options)
    return ScreenBuilder(reader, GroupedCurves(reader, spill_directory=None)).build_in_memory()


@TableOptions.document_keywords
def import_table(
    source: TableInput | Iterable[TableInput],
    location: FilePath,
    *,
    overwrite: bool = False,
    append: bool = False,
    **options: Unpack[TableKeywords],
) -> None:
    """Write the screen that `read_table` returns to a store, without holding all the points in memory.

    Parameters
    ----------
    source : path, DataFrame or a list of them
        The tables, as for `read_table`.
    location : path or URL
        The Zarr store.
    overwrite : bool
        Replace an existing store, with its fits and everything else in it.
    append : bool
        Add the curves and plates to an existing store, atomically. These tables are held in memory.

    Examples
    --------
    >>> ed.import_table("plates.csv", "plates.zarr", negative="DMSO")
    >>> ed.import_table("more.csv", "plates.zarr", negative="DMSO", append=True)
    >>> xr.open_zarr("plates.zarr").sizes["curve"]
    27
    """
    if append and overwrite:
        raise SettingsError("--append adds to a store and --overwrite replaces it. Give one of them.")
    tables = list_unique_tables(source)
    if append:
        _append_to_store(tables, location, options)
    else:
        _import_to_new_store(tables, location, options, overwrite)


def find_run_columns(source: TableInput | Iterable[TableInput], **options: Unpack[TableKeywords]) -> list[str]:
    """Return the columns that divide the curves of the option `curve` into runs, each with a dose series.

    Plates count as runs only if no other column does, and numbered replicates only if plates do not either.
    """
    reader = _make_reader(list_unique_tables(source), options)
    if not (names := next(filter(len, (batch.curve_names for batch in reader.reread_batches())), None)):
        return []
    curves, doses, labels = read_curve_rows(reader, names.unique()[:SUGGESTION_SAMPLE_CURVES])
    for patterns in RUN_PATTERN_GROUPS:
        candidates = {name: label for name, label in labels.items() if matches_any_pattern(patterns, name)}
        if run_columns := select_separating_columns(curves, doses, candidates):
            return run_columns
    return []


def _import_to_new_store(tables: list[TableInput], location: FilePath, options: TableKeywords, overwrite: bool) -> None:
    for path in (Path(table).expanduser() for table in tables if isinstance(table, str | os.PathLike)):
        if Path(location).expanduser().resolve() in path.resolve().parents:
            raise InputError(f"{path} lies in {location}, which the new store would replace. Choose another location.")
    check_store_target(location, overwrite=overwrite)
    reader = _make_reader(tables, options)
    # The sorted points are in local files, so the work must not go to a cluster that happens to be connected.
    with create_temporary_directory() as spill_directory, dask.config.set(scheduler="threads"):
        screen = ScreenBuilder(reader, GroupedCurves(reader, spill_directory)).build_lazy()
        create_store(screen, location, overwrite=overwrite)


def _append_to_store(tables: list[TableInput], location: FilePath, options: TableKeywords) -> None:
    with open_transaction(Storage.from_location(location)) as snapshot:
        identity_names = TableOptions.from_keywords(options).curve
        members = snapshot.get_members()
        reader = _make_reader(tables, options, add_file_label=FILE_LABEL in identity_names or FILE_LABEL in members)
        packed_labels = parse_packed_label_attributes(members.get(PACKED_LABELS_VARIABLE, {}))
        screen = ScreenBuilder(reader, GroupedCurves(reader, spill_directory=None), packed_labels).build_in_memory()
        source_name = reader.schemas[0].header.source.name
        append_screen(snapshot, screen, allow_pooling=bool(identity_names), source_name=source_name)


def _make_reader(tables: list[TableInput], keywords: TableKeywords, add_file_label: bool = False) -> MeasurementReader:
    """Open `tables`, join them with the plate map if there is one, and detect their columns."""
    options = TableOptions.from_keywords(keywords)
    sources_by_table = [
        open_table_sources(
            table, f"DataFrame {number}" if len(tables) > 1 else "the DataFrame", options.sheet, options.encoding
        )
        for number, table in enumerate(tables, 1)
    ]
    if options.layout is not None:
        wells, options = join_layout(list(chain.from_iterable(sources_by_table)), options.layout, options)
        return MeasurementReader([wells], options)
    data_sources = [
        source
        for table, sources in zip(tables, sources_by_table, strict=True)
        for source in select_data_sources(table, sources, options)
    ]
    return MeasurementReader(data_sources, options, add_file_label=add_file_label)
