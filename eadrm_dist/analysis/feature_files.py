"""Reading the features of an association scan from a table or from a Zarr store."""

from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr

from eadrm_dist.errors import InputError
from eadrm_dist.tables.cells.files import open_table_sources
from eadrm_dist.tables.cells.values import (
    InvalidCellError,
    NumberFormat,
    cast_to_string,
    find_filled_cells,
    normalise_string_columns,
)
from eadrm_dist.tables.formats import FilePath, get_suffix


def read_features(path: FilePath, on: str) -> pd.DataFrame | xr.DataArray:
    """Open the Zarr store of one DataArray lazily, or read a table whose first row holds the column names.

    A table's column `on` stays text. Any other column becomes floats if all of its cells are numbers or missing.
    """
    if get_suffix(path) == ".zarr":
        try:
            return xr.open_dataarray(path, engine="zarr", chunks={}, consolidated=False)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot open {path} as one array of features ({error}). Save it with to_zarr.") from error
    source, *other_sources = open_table_sources(path, "features", None, "utf-8")
    if other_sources or len(source.head_rows) < 2:
        raise InputError(f"{path} must hold one table of features: a row of names, and then a row for each {on}.")
    names = source.head_rows[0]
    number_format = source.resolve_number_format(list(source.head_rows[1]), None)
    columns = (pa.concat_arrays(batches) for batches in zip(*source.iter_batches(1), strict=True))
    values = [
        _parse_text(column) if name == on else _parse_numbers_or_text(column, number_format)
        for name, column in zip(names, columns, strict=True)
    ]
    return pd.DataFrame(dict(enumerate(values))).set_axis(names, axis="columns")


def _parse_numbers_or_text(column: pa.Array, number_format: NumberFormat) -> np.ndarray:
    if pa.types.is_boolean(column.type):
        column = column.cast(pa.int8())
    with suppress(InvalidCellError):
        return number_format.parse_numbers(column)
    return _parse_text(column)


def _parse_text(column: pa.Array) -> np.ndarray:
    """Return `column` normalised like a screen's labels, with None for an empty cell."""
    (text,) = normalise_string_columns([cast_to_string(column)])
    return np.where(find_filled_cells(text), text.to_numpy(zero_copy_only=False), np.array(None))
