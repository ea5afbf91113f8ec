"""Opening input files by their format: delimited text, archives, Parquet, workbooks and GraphPad Prism's XML."""

import bz2
import csv
import gzip
import io
import logging
import lzma
import os
import stat
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO
from xml.etree import ElementTree

import pandas as pd
import pyarrow as pa
lazy from pyarrow import parquet
lazy from python_calamine import CalamineSheet

from eadrm_dist.errors import InputError, import_optional_dependency
from eadrm_dist.option_types import make_unknown_name_error
from eadrm_dist.tables import formats
from eadrm_dist.tables.cells.sources import (
    TableSource,
    make_source_from_arrow,
    make_source_from_dataframe,
    make_source_from_rows,
    open_delimited_text,
)

logger = logging.getLogger(__name__)

MAX_WORKBOOK_BYTES = 100 * 10**6
PARQUET_BUFFER_BYTES = 2**20

type TableInput = formats.FilePath | pd.DataFrame

_OPENERS_BY_SUFFIX: Mapping[str, Callable[..., IO[str]]] = frozendict(
    {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
)
_CORRUPT_FILE_ERRORS = (
    OSError,
    EOFError,
    ElementTree.ParseError,
    lzma.LZMAError,
    zlib.error,
    zipfile.BadZipFile,
    pa.ArrowException,
)
_ZIP_ENCRYPTED_FLAG = 1


def list_unique_tables(source: TableInput | Iterable[TableInput]) -> list[TableInput]:
    """Return the table or tables in `source` as a list, in which no file occurs twice under any name."""
    is_collection = isinstance(source, Iterable) and not isinstance(source, str | pd.DataFrame)
    tables: list = list(source) if is_collection else [source]  # type: ignore[arg-type]
    is_supported = tables and all(isinstance(table, str | os.PathLike | pd.DataFrame) for table in tables)
    if not is_supported or isinstance(source, Mapping):  # iterating over a dict or a Dataset gives its keys
        raise InputError(
            f"Give a table's path, a pandas DataFrame or a list of those, not this {type(source).__name__}."
        )
    tables_by_identity: dict[object, TableInput] = {}
    for index, table in enumerate(tables):
        path = None if isinstance(table, pd.DataFrame) else _require_file(table)
        identity = (path.stat().st_dev, path.stat().st_ino or path.resolve()) if path else index
        if identity in tables_by_identity:
            logger.warning("%s and %s are one file, which is read once.", tables_by_identity[identity], table)
        tables_by_identity.setdefault(identity, table)
    return list(tables_by_identity.values())


def open_table_sources(
    table: TableInput, frame_name: str, sheet: str | None, encoding: str, encoding_option: str = "encoding"
) -> list[TableSource]:
    """Return a source for each sheet or archive member of `table`.

    Messages call a DataFrame `frame_name`, and name `encoding_option` as the remedy for a wrong `encoding`.
    """
    if isinstance(table, pd.DataFrame):
        return [replace(make_source_from_dataframe(frame_name, table), file_stem=frame_name)]
    path = _require_file(table)
    if not formats.is_table_path(path):
        raise InputError(
            f"The format of {table} is not known. "
            f"The name of a table ends with one of {formats.SUPPORTED_SUFFIXES_TEXT}."
        )
    if formats.get_suffix(path) in formats.UNSUPPORTED_PRISM_SUFFIXES:
        raise InputError(f"{table} is in a GraphPad Prism format that cannot be read. In Prism, save it as .pzfx.")
    with _wrap_read_errors(path):
        if formats.is_text_path(path):
            sources = []
            for member in _list_archive_members(path):
                open_file = partial(_open_text_file, path, member, encoding, encoding_option)
                source = open_delimited_text(str(path / member), open_file)
                sources.append(replace(source, file_stem=_get_file_stem(member or path)))
            return sources
        if formats.get_suffix(path) in formats.PARQUET_SUFFIXES:
            return [replace(_open_parquet_file(path), file_stem=path.stem)]
        if path.stat().st_size > MAX_WORKBOOK_BYTES:
            raise InputError(
                f"{path} exceeds the limit of {MAX_WORKBOOK_BYTES // 10**6} MB for a workbook. Save it as CSV."
            )
        open_sheets = _open_prism_file if formats.get_suffix(path) in formats.PRISM_SUFFIXES else _open_workbook
        return [replace(source, file_stem=path.stem) for source in open_sheets(path, sheet)]


def _require_file(table: formats.FilePath) -> Path:
    """Return the expanded path of `table`, and raise `InputError` if it is inaccessible or not a regular file."""
    path = Path(table).expanduser()
    # Unlike `Path.is_file`, `stat` distinguishes a missing file from a permission error.
    with _wrap_read_errors(path), suppress(FileNotFoundError, NotADirectoryError):
        if stat.S_ISREG(path.stat().st_mode):
            return path
    raise InputError(f"There is no file {table}. Check the name; to read a directory, name the files in it.")


def _get_file_stem(path: formats.FilePath) -> str:
    """Return the name of `path` without its format and compression suffixes."""
    stem = Path(path).stem
    return Path(stem).stem if formats.get_suffix(path) in formats.COMPRESSION_SUFFIXES else stem


@contextmanager
def _wrap_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check its permissions.") from error
    except csv.Error as error:
        raise InputError(f"{path} cannot be read ({error}). Look for a double quote that is not closed.") from error
    except _CORRUPT_FILE_ERRORS as error:
        raise InputError(
            f"{path} cannot be read ({error}). Check that it is complete, and that its format matches its suffix."
        ) from error


def _list_archive_members(path: Path) -> list[str]:
    """Return the names of the tables in a zip archive. Any other file has one member, whose name is empty."""
    if formats.get_suffix(path) != ".zip":
        return [""]
    with zipfile.ZipFile(path) as archive:
        members = [info for info in archive.infolist() if not info.is_dir() and Path(info.filename).name[0] != "."]
    names = [member.filename for member in members]
    table_names = [name for name in names if formats.is_table_path(name)] or names
    has_other_formats = len(table_names) > 1 and any(
        formats.get_suffix(name) not in formats.TEXT_SUFFIXES for name in table_names
    )
    if not table_names or has_other_formats or any(member.flag_bits & _ZIP_ENCRYPTED_FLAG for member in members):
        raise InputError(f"{path} must hold tables as plain text, with no password. Unpack it, and name its files.")
    return table_names


@contextmanager
def _open_text_file(path: Path, member: str, encoding: str, encoding_option: str) -> Iterator[IO[str]]:
    try:
        with _wrap_read_errors(path):
            if member:
                with zipfile.ZipFile(path) as archive, io.TextIOWrapper(archive.open(member), encoding) as text:
                    yield text
            else:
                with _OPENERS_BY_SUFFIX.get(formats.get_suffix(path), open)(path, "rt", encoding=encoding) as file:
                    yield file
    except UnicodeError as error:
        raise InputError(
            f"{path} is not text in the expected encoding. Save it as CSV UTF-8, or name its encoding: "
            f"--{encoding_option} cp1252 for a Western Windows file, --{encoding_option} utf-16 for Excel's "
            "Unicode text."
        ) from error


def _open_parquet_file(path: Path) -> TableSource:
    column_names = [
        field.name
        for field in parquet.read_schema(path)
        if not (pa.types.is_nested(field.type) or field.name.startswith("__index"))
    ]

    def read_batches(batch_size: int) -> Iterator[pa.RecordBatch]:
        with (
            _wrap_read_errors(path),
            parquet.ParquetFile(path, buffer_size=PARQUET_BUFFER_BYTES, pre_buffer=False) as file,
        ):
            yield from file.iter_batches(batch_size, columns=column_names)

    return make_source_from_arrow(str(path), column_names, read_batches)


def _select_sheet_indices(sheet_names: list[str], sheet: str | None) -> Sequence[int]:
    """Return the index of `sheet`, which is a name or a number from 1, or all indices if `sheet` is None."""
    if not sheet:
        return range(len(sheet_names))
    indices = {str(index + 1): index for index in range(len(sheet_names))}
    indices |= {name: index for index, name in enumerate(sheet_names)}
    if sheet not in indices:
        raise make_unknown_name_error("sheet", sheet, sheet_names)
    return [indices[sheet]]


def _format_source_name(path: Path, sheet_name: str, sheet_count: int) -> str:
    return f"{path}, sheet {sheet_name}" if sheet_count > 1 else str(path)


def _open_workbook(path: Path, sheet: str | None) -> list[TableSource]:
    calamine = import_optional_dependency("python_calamine", "excel")
    has_merged_ranges = formats.get_suffix(path) != ".ods"  # calamine cannot list those of OpenDocument
    sources = []
    try:
        with calamine.CalamineWorkbook.from_path(path) as workbook:
            sheet_names = workbook.sheet_names
            for sheet_name in (sheet_names[index] for index in _select_sheet_indices(sheet_names, sheet)):
                worksheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=has_merged_ranges)
                iter_rows = partial(_iter_text_rows, _read_sheet_cells(worksheet, has_merged_ranges))
                source = make_source_from_rows(_format_source_name(path, sheet_name, len(sheet_names)), iter_rows)
                sources.append(replace(source, sheet_name=sheet_name))
    except calamine.CalamineError as error:
        raise OSError(error) from error
    return sources


def _read_sheet_cells(worksheet: CalamineSheet, has_merged_ranges: bool) -> list[list[object]]:
    """Return the rows of `worksheet`, with the value of a merged range repeated in its cells.

    That applies to a range within one column, such as a compound's name, and to one across the wells of a plate grid,
    which has a row letter to its left.
    """
    rows: list[list[object]] = list(map(list, worksheet.to_python(skip_empty_area=False, preserve_errors=True)))
    for (top, left), (bottom, right) in (has_merged_ranges and worksheet.merged_cell_ranges) or ():
        for row in rows[top : bottom + 1]:
            is_grid_row = any(isinstance(cell, str) and len(cell) == 1 and cell.isupper() for cell in row[:left])
            if right < len(row) and (left == right or is_grid_row):
                row[left : right + 1] = [rows[top][left]] * (right + 1 - left)
    return rows


def _iter_text_rows(rows: list[list[object]]) -> Iterator[list[str]]:
    return (list(map(_format_cell, row)) for row in rows)


def _format_cell(cell: object) -> str:
    if isinstance(cell, float):  # workbooks store every number as a float, but the compound 1003 is not 1003.0
        return str(int(cell) if cell.is_integer() else cell)
    return str(getattr(cell, "value", cell))  # an error cell has a `value`, such as #DIV/0!


def _open_prism_file(path: Path, sheet: str | None) -> list[TableSource]:
    """Return each XY table of a Prism file as a long table, in which X is the dose and a data set is a curve."""
    tables = [table for table in ElementTree.parse(path).getroot() if table.find("{*}XColumn") is not None]
    if not tables:
        raise InputError(
            f"{path} is a GraphPad Prism file, but holds no XY table. Enter the doses as X and the responses as Y."
        )
    titles = [_get_prism_text(table.find("{*}Title")) or f"Table {number}" for number, table in enumerate(tables, 1)]
    sources = []
    for index in _select_sheet_indices(titles, sheet):
        dose_title = _get_prism_text(tables[index].find("{*}XColumn/{*}Title")) or "X"
        points = list(_iter_prism_points(tables[index]))
        rows = [["Data set", dose_title, "Response"], *(cells for _, cells in points)]
        locations = ["the titles", *(location for location, _ in points)]
        source = make_source_from_rows(_format_source_name(path, titles[index], len(titles)), rows.__iter__)
        sources.append(
            replace(
                source, sheet_name=titles[index], dose_column_name=dose_title, format_row_location=locations.__getitem__
            )
        )
    return sources


def _get_prism_text(element: ElementTree.Element | None) -> str:
    """Return the text of `element`, or an empty string if it is absent or excluded in Prism."""
    return "" if element is None or element.get("Excluded") == "1" else "".join(element.itertext()).strip()


def _iter_prism_points(table: ElementTree.Element) -> Iterator[tuple[str, list[str]]]:
    """Yield the location of each response in `table`, with its data set, dose and value."""
    doses = [_get_prism_text(cell) for cell in table.iterfind("{*}XColumn/{*}Subcolumn[1]/{*}d")]
    if excluded_count := len(table.findall(".//{*}d[@Excluded='1']")):
        logger.warning("Left out %s values that are excluded in Prism.", excluded_count)
    columns = table.findall("{*}YColumn")
    titles = [_get_prism_text(column.find("{*}Title")) for column in columns]
    for number, (title, column) in enumerate(zip(titles, columns, strict=True), 1):
        name = title if title and titles.count(title) == 1 else f"{title or 'Data set'} {number}"
        subcolumns = column.findall("{*}Subcolumn")
        # In any other format, the first subcolumn is a mean, and the others are its SD, N or limits.
        for subcolumn in subcolumns if table.get("YFormat", "replicates") == "replicates" else subcolumns[:1]:
            for row_index, response in enumerate(map(_get_prism_text, subcolumn)):
                if response:
                    dose = doses[row_index] if row_index < len(doses) else ""
                    yield f"row {row_index + 1} of {name}", [name, dose, response]
