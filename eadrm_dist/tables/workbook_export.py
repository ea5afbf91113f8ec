"""Writing results as an Excel workbook, with a formatted summary sheet and a sheet of all columns.

XlsxWriter makes a template without rows. Arrow generates the rows' XML a column at a time, which is many times faster
than XlsxWriter's call for each cell.
"""

import io
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.sax.saxutils import escape

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from eadrm_dist.core.output_files import WORKSHEET_NAMES, WORKSHEET_PATHS
from eadrm_dist.errors import import_optional_dependency
from eadrm_dist.tables.cells.values import ARROW_STRING_TYPE, cast_to_string, convert_to_numpy

EXCEL_BATCH_ROW_COUNT = 8192
MAX_EXCEL_TEXT_LENGTH = 32_767
MAX_EXCEL_INTEGER_DIGITS = 15  # Excel rounds an integer that has more
MAX_TYPICAL_CELL_BYTES = 256  # of XML; decides whether a sheet needs ZIP64
EMPTY_CELL_XML = "<c/>"
MIN_COLUMN_WIDTH = 12  # in characters
MAX_COLUMN_WIDTH = 40
FILTER_BUTTON_WIDTH = 4

# A number is shown with three significant digits: format i is for magnitudes from bound i - 1 up to bound i.
SCIENTIFIC_FORMAT = "0.00E+00"
MAGNITUDE_BOUNDS = (np.finfo(float).smallest_subnormal, 0.001, 0.01, 0.1, 1, 10, 100, 1e7)
NUMBER_FORMATS = ("0", SCIENTIFIC_FORMAT, "0.00000", "0.0000", "0.000", "0.00", "0.0", "0", SCIENTIFIC_FORMAT)

# Characters that XML cannot hold, and text that reads as Excel's own escape for one.
_UNWRITABLE_PATTERN = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_MAY_NEED_ESCAPING_REGEX = "[\\x00-\\x1f&<>\ufffe\uffff]|_x"


class SummaryColumn(NamedTuple):
    """A column of the summary sheet. Labels are shown as they are, and results rounded and with their unit."""

    heading: str
    is_result: bool
    unit: str


class WorkbookTemplate(NamedTuple):
    """The files of a workbook that has no rows yet, and the style attributes that its cells may have."""

    files: dict[str, bytes]
    header_style: str
    number_styles: Mapping[str, pa.Array]  # by unit: one for each of NUMBER_FORMATS


def write_workbook(
    path: Path, first_block: pa.Table, blocks: Iterable[pa.Table], row_count: int, summary: Sequence[SummaryColumn]
) -> None:
    """Write the `row_count` rows of `blocks` to `path`. `first_block` gives the headings and the column widths."""
    summary_headings = [column.heading for column in summary]
    template = _build_template(
        [first_block.select(summary_headings), first_block], row_count, {column.unit for column in summary}
    )
    summary_styles = [template.number_styles[column.unit] if column.is_result else None for column in summary]
    summary_path, results_path = WORKSHEET_PATHS
    summary_start, summary_end = _split_sheet(template, summary_path, summary_headings)
    results_start, results_end = _split_sheet(template, results_path, first_block.column_names)
    needs_zip64 = row_count * first_block.num_columns * MAX_TYPICAL_CELL_BYTES > zipfile.ZIP64_LIMIT

    # An archive takes one file at a time, so the summary is spooled while the blocks are read, once, for both sheets.
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        tempfile.TemporaryFile() as spool,
    ):
        for name in sorted(template.files.keys() - set(WORKSHEET_PATHS)):
            archive.writestr(name, template.files[name])
        with archive.open(results_path, "w", force_zip64=needs_zip64) as sheet:
            sheet.write(results_start)
            row_number = 2
            for batch in (batch for block in blocks for batch in block.to_batches(EXCEL_BATCH_ROW_COUNT)):
                sheet.write(_format_rows(list(map(_format_cells, batch.columns)), row_number))
                summary_cells = map(_format_cells, batch.select(summary_headings).columns, summary_styles, strict=True)
                spool.write(_format_rows(list(summary_cells), row_number))
                row_number += len(batch)
            sheet.write(results_end)
        with archive.open(summary_path, "w", force_zip64=needs_zip64) as sheet:
            sheet.write(summary_start)
            spool.seek(0)
            shutil.copyfileobj(spool, sheet)
            sheet.write(summary_end)


def _build_template(samples: Sequence[pa.Table], row_count: int, units: Iterable[str]) -> WorkbookTemplate:
    """Make a sheet for each of `samples`, with a frozen header, filters and column widths, and styles for `units`."""
    xlsxwriter = import_optional_dependency("xlsxwriter", "excel")
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer, {"in_memory": True}) as workbook:
        header_format = workbook.add_format({"bold": True, "bottom": 1})
        codes_by_unit = {unit: [code + _format_unit_suffix(unit) for code in NUMBER_FORMATS] for unit in sorted(units)}
        formats_by_code = {
            code: workbook.add_format({"num_format": code}) for codes in codes_by_unit.values() for code in codes
        }
        for name, sample in zip(WORKSHEET_NAMES, samples, strict=True):
            sheet = workbook.add_worksheet(name)
            sheet.freeze_panes(1, 1)
            sheet.autofilter(0, 0, row_count, sample.num_columns - 1)
            for index, heading in enumerate(sample.column_names):
                sheet.set_column(index, index, _compute_column_width(heading, sample.column(index)))
            # XlsxWriter saves only the formats that are in use. `_split_sheet` discards these cells.
            for row_index, cell_format in enumerate([header_format, *formats_by_code.values()]):
                sheet.write_number(row_index, 0, 0, cell_format)

    def format_style(cell_format: Any) -> str:
        return f' s="{cell_format.xf_index}"'

    with zipfile.ZipFile(buffer) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    styles = {
        unit: pa.array([format_style(formats_by_code[code]) for code in codes], ARROW_STRING_TYPE)
        for unit, codes in codes_by_unit.items()
    }
    return WorkbookTemplate(files, format_style(header_format), styles)


def _format_unit_suffix(unit: str) -> str:
    """Return the part of a number format that shows `unit`. In quotes, even `%` is literal text."""
    literal = re.sub(r'["\x00-\x1f]', "", unit)
    return f'" {literal}"' if literal else ""


def _compute_column_width(heading: str, values: pa.ChunkedArray) -> int:
    text_length = pc.max(pc.utf8_length(values)).as_py() if values.type == ARROW_STRING_TYPE else 0
    return min(max(MIN_COLUMN_WIDTH, len(heading) + FILTER_BUTTON_WIDTH, (text_length or 0) + 1), MAX_COLUMN_WIDTH)


def _split_sheet(template: WorkbookTemplate, sheet_path: str, headings: Sequence[str]) -> tuple[bytes, bytes]:
    """Return a sheet's XML up to the end of a header row with `headings`, and its XML after the last row."""
    start, end = re.split(b"(?<=<sheetData>).*(?=</sheetData>)", template.files[sheet_path])
    filter_range = end.partition(b'<autoFilter ref="')[2].partition(b'"')[0]  # the extent of the rows to come
    start = re.sub(b'(?<=<dimension ref=")[^"]*', filter_range, start)
    header_cells = _format_text_cells(pa.array(headings, ARROW_STRING_TYPE), template.header_style)
    return start + f'<row r="1">{"".join(header_cells.to_pylist())}</row>'.encode(), end


def _format_rows(cell_columns: Sequence[pa.Array], first_row_number: int) -> bytes:
    row_numbers = cast_to_string(pa.array(first_row_number + np.arange(len(cell_columns[0]))))
    return "".join(_concatenate_strings('<row r="', row_numbers, '">', *cell_columns, "</row>").to_pylist()).encode()


def _format_cells(column: pa.Array, number_styles: pa.Array | None = None) -> pa.Array:
    """Return the XML of each cell. Text is never a formula or a link, and floats take one of any `number_styles`.

    Numbers that Excel cannot hold, which are infinite ones and long IDs, become text.
    """
    if pa.types.is_boolean(column.type):
        digits = column.cast(pa.int8()).cast(ARROW_STRING_TYPE)
        return _concatenate_strings('<c t="b"><v>', digits, "</v></c>").fill_null(EMPTY_CELL_XML)
    text = column.cast(ARROW_STRING_TYPE)
    is_float = pa.types.is_floating(column.type)
    if not (is_float or pa.types.is_integer(column.type)):
        return _format_text_cells(text)
    magnitudes = np.abs(convert_to_numpy(column.cast(pa.float64(), safe=False)))
    styles = number_styles.take(np.digitize(magnitudes, MAGNITUDE_BOUNDS)) if number_styles and is_float else ""
    cells = _concatenate_strings("<c", styles, "><v>", text, "</v></c>")
    if (is_too_large := magnitudes >= (np.inf if is_float else 10.0**MAX_EXCEL_INTEGER_DIGITS)).any():
        cells = pc.if_else(is_too_large, _format_text_cells(text), cells)
    return cells.fill_null(EMPTY_CELL_XML)


def _format_text_cells(text: pa.Array, style: str = "") -> pa.Array:
    text = pc.utf8_slice_codeunits(text.fill_null(""), 0, MAX_EXCEL_TEXT_LENGTH)
    if pc.match_substring_regex(text, _MAY_NEED_ESCAPING_REGEX).true_count:
        text = pa.array(list(map(_escape_text, text.to_pylist())), ARROW_STRING_TYPE)
    cells = _concatenate_strings(f'<c{style} t="inlineStr"><is><t xml:space="preserve">', text, "</t></is></c>")
    return pc.if_else(pc.equal(text, ""), pa.scalar(EMPTY_CELL_XML, ARROW_STRING_TYPE), cells)


def _escape_text(text: str) -> str:
    return _UNWRITABLE_PATTERN.sub(lambda match: f"_x{ord(match[0]):04X}_", escape(text))


def _concatenate_strings(*parts: str | pa.Array) -> pa.Array:
    """Concatenate strings and string arrays element by element. A null in any part gives a null."""
    return pc.binary_join_element_wise(
        *(pa.scalar(part, ARROW_STRING_TYPE) if isinstance(part, str) else part for part in (*parts, ""))
    )
