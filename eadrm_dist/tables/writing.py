"""Results as a table with one row for each curve: a DataFrame, or a file that is written a block at a time."""

import codecs
import logging
import math
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import xarray as xr
lazy from pyarrow import parquet

from eadrm_dist.core.blockwise import iter_regions
from eadrm_dist.core.output_files import replace_atomically
from eadrm_dist.core.packed_labels import PACKED_LABELS_VARIABLE, get_packed_label_attributes, unpack_labels
from eadrm_dist.core.schema import RESULT_ATTRIBUTE, SETTINGS_ATTRIBUTE, is_fit_complete
from eadrm_dist.core.screen import POINT_DIMS
from eadrm_dist.core.variables import BOOKKEEPING_NAMES, RESULT_VARIABLES
from eadrm_dist.errors import InputError
from eadrm_dist.tables.cells.values import ARROW_STRING_TYPE
from eadrm_dist.tables.formats import HEADING_ATTRIBUTE, FilePath, check_export_path, get_suffix
from eadrm_dist.tables.workbook_export import SummaryColumn, write_workbook

logger = logging.getLogger(__name__)

MAX_EXPORT_BLOCK_CELLS = 2**23
CSV_BATCH_ROW_COUNT = 8192
MAX_SUMMARY_LABELS = 8  # with more, a workbook's summary identifies curves by their dimensions alone
# The results that people report. They follow the labels, and make up a workbook's summary.
LEADING_RESULT_COLUMNS = (
    *("active", "ec50_relation", "ec50", "ec50_low", "ec50_high"),
    *("gr50_relation", "gr50", "ic50_relation", "ic50", "ic50_low", "ic50_high", "dose_unit"),
    *("hill", "baseline", "plateau", "effect", "activity_area", "auc", "response_unit"),
    *("q_value", "p_value", "reason", "flags", "status", "model"),
)
# The variables that may state each unit, in order of preference. A subset of the results has no dose or response.
_UNIT_SOURCES = frozendict(dose_unit=("dose", "ec50", "ic50", "gr50"), response_unit=("response", "baseline", "effect"))

# A spreadsheet evaluates text that starts like this, unless it is a number or a lone sign such as the relation `=`.
_FORMULA_REGEX = r"(?s)^\s*[=+\-@].|^[\t\r]"
_SIGNED_NUMBER_REGEX = r"^[-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"


def to_table(fitted: xr.Dataset, *, hits: bool = False, all_labels: bool = False) -> pd.DataFrame:
    """Return the labels and results of every curve, one row each.

    Parameters
    ----------
    fitted : xarray.Dataset
        A fitted screen, or some of its results.
    hits : bool
        Whether to keep only the active curves.
    all_labels : bool
        Whether to include the labels that were packed because the table had over 100.

    Returns
    -------
    pandas.DataFrame
        Labels, the results that people report with their units, then the other results. Flags are in words.

    Examples
    --------
    >>> table = fitted[["ec50", "active"]].eadrm.to_table()
    >>> table.loc[0, ["compound", "active", "dose_unit"]].to_dict()
    {'compound': 'X', 'active': True, 'dose_unit': 'µM'}
    """
    columns = _select_columns(fitted, hits, all_labels).compute()
    return pa.concat_tables(_iter_blocks(columns, _get_row_sizes(fitted), hits)).to_pandas()


def export(fitted: xr.Dataset, path: FilePath, *, hits: bool = False, all_labels: bool = False) -> int:
    """Write the table of `to_table` to a file, a block of curves at a time.

    Parameters
    ----------
    fitted : xarray.Dataset
        A fitted screen, in memory or opened from a store, or some of its results.
    path : path
        A name that ends with .csv, .tsv, .parquet or .xlsx. A workbook starts with a sheet of the reported columns.
    hits : bool
        Whether to write only the active curves.
    all_labels : bool
        Whether to include the labels that were packed because the table had over 100.

    Returns
    -------
    int
        The number of curves written.

    Examples
    --------
    >>> fitted.eadrm.export("hits.xlsx", hits=True)
    48
    """
    columns = _select_columns(fitted, hits, all_labels)
    _check_complete_fit(fitted, path, hits)
    row_sizes = _get_row_sizes(fitted)
    row_count = int((columns["active"] == 1).sum()) if hits else math.prod(row_sizes.values())
    check_export_path(path, curve_count=row_count, headings=_get_headings(columns).values())
    _write_blocks(path, _iter_blocks(columns, row_sizes, hits), row_count, _select_summary(fitted, columns))
    if not all_labels and (packed_count := len(get_packed_label_attributes(fitted))):
        logger.info("To export the table's %s other columns too, add --all-labels.", f"{packed_count:,}")
    return row_count


def export_frame(frame: pd.DataFrame, path: FilePath) -> None:
    """Write the columns of `frame` to `path`, in any format of `export`. A workbook's summary shows them rounded."""
    check_export_path(path, curve_count=len(frame), headings=list(map(str, frame)))
    columns = {
        str(name): _convert_to_arrow(xr.Variable("row", column.to_numpy()), {"row": len(frame)})
        for name, column in frame.items()
    }
    summary = [SummaryColumn(heading, is_result=True, unit="") for heading in columns]
    _write_blocks(path, iter([pa.table(columns)]), len(frame), summary)


def format_csv(frame: pd.DataFrame) -> str:
    """Return `frame` and its index as CSV, with no text that a spreadsheet would evaluate as a formula."""
    flat_frame = frame.reset_index()
    text_columns = {name: column for name, column in flat_frame.items() if pd.api.types.is_string_dtype(column)}
    for name, column in text_columns.items():
        flat_frame[name] = _escape_formulas(pa.array(column.tolist(), ARROW_STRING_TYPE, from_pandas=True)).to_pylist()
    return flat_frame.to_csv(index=False, lineterminator="\n")


def _is_result(name: Hashable, variable: xr.Variable) -> bool:
    return name in RESULT_VARIABLES or RESULT_ATTRIBUTE in variable.attrs


def _check_complete_fit(fitted: xr.Dataset, path: FilePath, hits: bool) -> None:
    """Refuse to export an incomplete fit, which has no hit calls yet, as a hit list or over an earlier export."""
    if SETTINGS_ATTRIBUTE not in fitted.attrs or is_fit_complete(fitted.attrs):
        return
    if hits or Path(path).expanduser().exists():
        raise InputError(
            f"The fit is not complete, so its hits are not called and {path} is not written. Run the same fit again "
            "to finish it, or export all curves to a new file."
        )


def _get_row_sizes(fitted: xr.Dataset) -> dict[Hashable, int]:
    """Return the sizes of the curve dimensions, from `status` or else from any result in `fitted`."""
    names = [name for name in fitted.data_vars if _is_result(name, fitted.variables[name])]
    if not names:
        raise InputError("The screen has no results. Fit it first, with `fit` or `eadrm fit`.")
    other_dims = {*POINT_DIMS, *(variable.extra_dim for variable in RESULT_VARIABLES.values())}
    sizes = fitted.variables["status" if "status" in names else names[0]].sizes
    return {dim: size for dim, size in sizes.items() if dim not in other_dims}


def _select_columns(fitted: xr.Dataset, hits: bool, all_labels: bool) -> xr.Dataset:
    """Return the columns of the table, in order, as the variables of a Dataset without indexes."""
    dims = list(_get_row_sizes(fitted))
    if hits and "active" not in fitted:
        raise InputError("The screen has no hit call (`active`) to filter by. Fit it again, or export every curve.")
    fitted = unpack_labels(fitted) if all_labels else fitted.drop_vars(PACKED_LABELS_VARIABLE, errors="ignore")
    # Variables, because an index would be aligned in every block. A dimension without labels gets its positions.
    columns = {dim: fitted[dim].variable for dim in dims}
    columns |= {name: fitted.variables[name] for name in (*fitted.coords, *fitted.data_vars)}
    if "candidate_score" in columns:
        for index, model in enumerate(fitted["candidate"].to_numpy()):
            columns[f"score_{model}"] = columns["candidate_score"].isel(candidate=index)
    for unit_column, names in _UNIT_SOURCES.items():
        source = next((fitted.variables[name] for name in names if name in fitted.variables), None)
        if source is not None and (unit := source.attrs.get("units")):
            columns[unit_column] = xr.Variable((), np.array(unit, object))
    ordered_columns = {
        name: columns[name].to_base_variable()
        for name in (*dims, *fitted.coords, *LEADING_RESULT_COLUMNS, *columns)
        if name in columns and name not in BOOKKEEPING_NAMES and set(columns[name].dims) <= set(dims)
    }
    return xr.Dataset(coords=xr.Coordinates(ordered_columns, indexes={}))


def _get_headings(columns: xr.Dataset) -> dict[Hashable, str]:
    """Return each column's heading: the one that it had in the imported table, or else its name."""
    headings = {name: column.attrs.get(HEADING_ATTRIBUTE, str(name)) for name, column in columns.variables.items()}
    if len(set(headings.values())) < len(headings):  # a variable that was derived from a label has its attributes
        return {name: str(name) for name in headings}
    return headings


def _select_summary(fitted: xr.Dataset, columns: xr.Dataset) -> list[SummaryColumn]:
    """Return the columns of a workbook's first sheet: labels, reported results, and derived values."""
    labels = [name for name in columns.variables if name in fitted.coords or name in fitted.dims]
    if len(labels) > MAX_SUMMARY_LABELS:
        labels = [name for name in labels if name in fitted.dims or name == "rank"]
    summary = []
    for name, heading in _get_headings(columns).items():
        attributes = columns.variables[name].attrs
        is_derived = name not in RESULT_VARIABLES and attributes.get(RESULT_ATTRIBUTE) == name
        if name in labels:
            summary.append(SummaryColumn(heading, is_result=False, unit=""))
        elif name in (*LEADING_RESULT_COLUMNS, "qc") or is_derived:
            summary.append(SummaryColumn(heading, is_result=True, unit=str(attributes.get("units", ""))))
    return summary


def _iter_blocks(columns: xr.Dataset, row_sizes: dict[Hashable, int], hits: bool) -> Iterator[pa.Table]:
    """Compute `columns` a region at a time, and yield the rows in C order: all of them, or only the `hits`."""
    headings = list(_get_headings(columns).values())
    chunks = next((column.chunksizes for name, column in columns.variables.items() if _is_result(name, column)), {})
    pending_count = 0
    for region in iter_regions(row_sizes, max(1, MAX_EXPORT_BLOCK_CELLS // len(headings)), chunks):
        block = columns.isel(region).compute()
        block_sizes = {dim: block.sizes[dim] for dim in row_sizes}
        table = pa.table(
            [_convert_to_arrow(block.variables[name], block_sizes) for name in columns.variables], headings
        )
        if "status" in headings:
            pending_count += pc.sum(pc.equal(table["status"], "pending"), min_count=0).as_py()
        yield table.filter(pc.cast(table["active"], pa.bool_())) if hits else table
    if pending_count:
        logger.warning("%s curves are not fitted yet, and have the status pending.", f"{pending_count:,}")


def _convert_to_arrow(variable: xr.Variable, sizes: dict[Hashable, int]) -> pa.Array:
    """Broadcast `variable` to `sizes` and flatten it. Bit flags become their names, and NaN becomes null."""
    values = variable.set_dims(sizes).to_numpy().ravel()
    if {"flag_masks", "flag_meanings"} <= variable.attrs.keys():
        masks = np.atleast_1d(variable.attrs["flag_masks"])
        flag_names = list(zip(masks, variable.attrs["flag_meanings"].split(), strict=True))
        indices, distinct_values = pd.factorize(np.nan_to_num(values).astype(np.int64))
        texts = [" ".join(name for mask, name in flag_names if value & mask) for value in distinct_values]
        return pa.array(texts, ARROW_STRING_TYPE).take(indices)
    if values.dtype.kind == "U":
        return pa.array(values, pa.string()).cast(ARROW_STRING_TYPE)
    if values.dtype.kind in "OST":
        return pa.array(pd.array(values.astype(object), "string"), ARROW_STRING_TYPE)
    return pa.array(values, from_pandas=True)


def _escape_formulas(column: pa.Array) -> pa.Array:
    """Prefix `'` to each text in `column` that a spreadsheet would evaluate as a formula."""
    if column.type != ARROW_STRING_TYPE:
        return column
    is_formula = pc.match_substring_regex(column, _FORMULA_REGEX)
    if not pc.any(is_formula).as_py():
        return column
    is_formula = pc.and_not(is_formula, pc.match_substring_regex(column, _SIGNED_NUMBER_REGEX))
    return pc.if_else(is_formula, pc.utf8_replace_slice(column, 0, 0, "'"), column)


def _write_blocks(path: FilePath, blocks: Iterator[pa.Table], row_count: int, summary: list[SummaryColumn]) -> None:
    """Write `blocks` atomically in the format of `path`. Only a workbook uses `row_count` and `summary`."""
    first_block = next(blocks)
    blocks = chain([first_block], blocks)
    with replace_atomically(path, first_block.column_names) as temporary_path:
        match get_suffix(path):
            case ".xlsx":
                write_workbook(temporary_path, first_block, blocks, row_count, summary)
            case ".parquet":
                _write_parquet(temporary_path, first_block.schema, blocks)
            case _:
                _write_delimited_text(temporary_path, first_block.schema, blocks)


def _write_delimited_text(path: Path, schema: pa.Schema, blocks: Iterable[pa.Table]) -> None:
    is_csv = get_suffix(path) == ".csv"
    headings = _escape_formulas(pa.array(schema.names, ARROW_STRING_TYPE)).to_pylist()
    escaped_schema = pa.schema(zip(headings, schema.types, strict=True))
    options = pyarrow.csv.WriteOptions(delimiter="," if is_csv else "\t", batch_size=CSV_BATCH_ROW_COUNT)
    with path.open("wb") as file:
        if is_csv:
            file.write(codecs.BOM_UTF8)  # without it, Excel shows µM as ÂµM
        with pyarrow.csv.CSVWriter(file, escaped_schema, write_options=options) as writer:
            for block in blocks:
                writer.write_table(pa.table(list(map(_escape_formulas, block.columns)), headings))


def _write_parquet(path: Path, schema: pa.Schema, blocks: Iterable[pa.Table]) -> None:
    # Fitted numbers hardly ever repeat, so dictionary encoding pays only for text.
    text_columns = [field.name for field in schema if field.type == ARROW_STRING_TYPE]
    with parquet.ParquetWriter(path, schema, use_dictionary=text_columns) as writer:
        for block in blocks:
            writer.write_table(block)
