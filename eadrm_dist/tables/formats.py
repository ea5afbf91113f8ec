"""The file formats that tables are read from and exported to, identified by their suffixes."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path

from eadrm_dist.core.output_files import check_output_path
from eadrm_dist.errors import InputError, SettingsError, import_optional_dependency

type FilePath = str | os.PathLike[str]

TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zip")
PARQUET_SUFFIXES = (".parquet", ".pq")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PRISM_SUFFIXES = (".pzfx",)
UNSUPPORTED_PRISM_SUFFIXES = (".prism", ".pzf")
SUPPORTED_SUFFIXES_TEXT = ", ".join(TEXT_SUFFIXES + PARQUET_SUFFIXES + WORKBOOK_SUFFIXES + PRISM_SUFFIXES)
EXPORT_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx")
MAX_EXCEL_ROWS = 1_048_576
HEADING_ATTRIBUTE = "heading"  # of a label: its column name in exports, which need not be a valid name in a store


def get_suffix(path: FilePath) -> str:
    """Return the last suffix of `path`, in lower case."""
    return Path(path).suffix.lower()


def is_text_path(path: FilePath) -> bool:
    """Return whether `path` names a delimited text file, which may be compressed."""
    return get_suffix(Path(path).stem if get_suffix(path) in COMPRESSION_SUFFIXES else path) in TEXT_SUFFIXES


def is_table_path(path: FilePath) -> bool:
    """Return whether `path` has the suffix of a table, as opposed to a store."""
    binary_suffixes = PARQUET_SUFFIXES + WORKBOOK_SUFFIXES + PRISM_SUFFIXES + UNSUPPORTED_PRISM_SUFFIXES
    return is_text_path(path) or get_suffix(path) in binary_suffixes


def check_export_path(
    path: FilePath, sources: Iterable[FilePath] = (), curve_count: int = 0, headings: Collection[str] = ()
) -> None:
    """Raise if `export` could not write `curve_count` rows of `headings` to `path`, or if it is in `sources`."""
    target = Path(path).expanduser()
    if get_suffix(target) not in EXPORT_SUFFIXES:
        raise SettingsError(f"Cannot export to {path}: end the name with one of {', '.join(EXPORT_SUFFIXES)}.")
    source_paths = (Path(source).expanduser() for source in sources)
    if target.exists() and any(source.exists() and target.samefile(source) for source in source_paths):
        raise InputError(f"Exporting to {path} would overwrite the data that is being read. Choose another name.")
    check_output_path(path, headings)
    if get_suffix(target) == ".xlsx":
        import_optional_dependency("xlsxwriter", "excel")
        if curve_count >= MAX_EXCEL_ROWS:
            raise InputError(
                f"An Excel sheet holds {MAX_EXCEL_ROWS - 1:,} curves, and there are {curve_count:,}. "
                "Export to .parquet or .csv, or only the hits (--hits)."
            )
