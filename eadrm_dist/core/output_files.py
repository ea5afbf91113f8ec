"""Writing exports, plots and reports atomically, without ever replacing a file that this package did not write."""

import codecs
import html
import os
import re
import shutil
import stat
import zipfile
from collections.abc import Collection, Generator
from contextlib import contextmanager, suppress
from pathlib import Path

lazy import pyarrow.parquet

from eadrm_dist.core.temporary_directories import create_temporary_directory
from eadrm_dist.errors import InputError

CREATOR_SIGNATURE = "Made by eadrm_dist"  # in the metadata of every plot and report
WORKSHEET_NAMES = ("summary", "results")  # of an exported workbook
WORKSHEET_PATHS = ("xl/worksheets/sheet1.xml", "xl/worksheets/sheet2.xml")
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx")
MAX_HEADER_BYTES = 2**20
# A table has no metadata in every format, so an export is recognised by all the columns of one of these sets.
EXPORT_SIGNATURES = (
    frozenset({"status", "model", "potency_model", "ec50_relation", "q_value", "n_points"}),  # fitted curves
    frozenset({"log10_sd", "run_count", "hit_count"}),  # combined potencies
    frozenset({"sd", "run_count", "hit_count"}),  # combined areas or effects
    frozenset({"feature", "effect_low", "effect_high", "q_value", "sample_count"}),  # associations
)


def check_output_path(path: str | os.PathLike[str], headings: Collection[str] = ()) -> None:
    """Raise `InputError` unless `path` is writable, and is absent, empty or an earlier output.

    An export with exactly the `headings` that are to be written counts as one, even if it has no signature.
    """
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise InputError(f"Cannot write {path}: it is a directory. Name a file.")
    if not target.parent.is_dir() or not os.access(target.parent, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write {path}: the directory {target.parent} is missing or read-only. Choose another.")
    if not target.exists():
        return
    if not os.access(target, os.W_OK):
        raise InputError(f"Cannot write {path}: the file is read-only. Choose another name.")
    status = target.stat()
    suffix = Path(path).suffix.lower()
    if not stat.S_ISREG(status.st_mode) or (status.st_size and not _is_output(target, suffix, headings)):
        raise InputError(
            f"{path} exists and is not an earlier output of eadrm, so it is left alone. "
            "Choose another name, or delete the file yourself."
        )


@contextmanager
def replace_atomically(path: str | os.PathLike[str], headings: Collection[str] = ()) -> Generator[Path]:
    """Yield a temporary path whose file then replaces `path`, with its permissions. A failure keeps the old file."""
    check_output_path(path, headings)
    target = Path(path).expanduser().resolve()
    try:
        with create_temporary_directory(".eadrm-export-", target.parent) as directory:
            temporary_path = directory / Path(path).name
            yield temporary_path
            if target.exists():
                shutil.copymode(target, temporary_path)
            temporary_path.replace(target)
    except OSError as error:
        raise InputError(
            f"Cannot write {path} ({error}). Close it if it is open, and check the free disk space."
        ) from error


def _is_output(path: Path, suffix: str, headings: Collection[str]) -> bool:
    with suppress(OSError, KeyError, ValueError, zipfile.BadZipFile):
        if suffix not in TABLE_SUFFIXES:
            return CREATOR_SIGNATURE.encode() in path.read_bytes()
        columns = set(_read_export_columns(path, suffix))
        has_same_headings = bool(columns) and columns == set(headings)
        return has_same_headings or any(signature <= columns for signature in EXPORT_SIGNATURES)
    return False


def _read_export_columns(path: Path, suffix: str) -> list[str]:
    """Return a table's column names, or none if its encoding shows that another program saved it.

    An export that the user has annotated and saved again has the same columns, and must not be replaced.
    """
    if suffix == ".parquet":
        schema = pyarrow.parquet.read_schema(path)
        return [] if b"pandas" in (schema.metadata or {}) else list(schema.names)
    if suffix == ".xlsx":
        with zipfile.ZipFile(path) as workbook:
            sheet_names = re.findall(r'<sheet [^>]*?name="([^"]*)"', workbook.read("xl/workbook.xml").decode())
            if not sheet_names or not set(sheet_names) <= set(WORKSHEET_NAMES):
                return []
            with workbook.open(WORKSHEET_PATHS[len(sheet_names) - 1]) as sheet:  # the last has all columns
                first_row = sheet.read(MAX_HEADER_BYTES).partition(b"</row>")[0].decode()
        # These are inline strings. Spreadsheet programs save shared ones.
        return list(map(html.unescape, re.findall(r">([^<]+)</t>", first_row)))
    with path.open("rb") as file:
        header = file.readline(MAX_HEADER_BYTES)
    if suffix == ".csv" and not header.startswith(codecs.BOM_UTF8):
        return []
    return re.findall(r'"([^"]*)"', header.decode())
