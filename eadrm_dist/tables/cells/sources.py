"""`TableSource`, the common form of every input, and its construction from rows, Arrow data and delimited text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import chain, filterfalse, islice, zip_longest
from typing import IO

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from eadrm_dist.errors import InputError
from eadrm_dist.tables.cells.values import (
    ARROW_STRING_TYPE,
    DECIMAL_OPTION_HINT,
    NumberFormat,
    cast_to_string,
    has_numeric_type,
    is_number,
    normalise_string_columns,
)

HEAD_ROW_COUNT = 200
BATCH_CELL_COUNT = 2**21
BATCH_CHARACTER_COUNT = 4 * 2**20
PREFETCH_CHUNK_COUNT = 2
MAX_COLUMNS = 16_384
MAX_ROW_CHARACTERS = 4 * 2**20
MAX_LINES_IN_CELL = 1000
MAX_EMPTY_LINES = 2**20  # consecutive ones; a spreadsheet has this many rows
DELIMITERS = "\t;|,"  # the comma is last, because in a tie it is a decimal mark
DELIMITER_SAMPLE_CHARACTERS = 2000  # of each line
MIN_SPACE_DELIMITER_ADVANTAGE = 2  # how many times as many numbers spaces must separate as any other delimiter

# A cell that matches `is_number` only because it was split at the wrong delimiter.
_UNSPLIT_NUMBERS_PATTERN = re.compile(r"\t|,$|\d \d{1,2}\b")

type ArrowColumns = list[pa.Array]
type TextRows = list[list[str]]


@dataclass(frozen=True)
class TableSource:
    """One table, with its first rows as text and its body as batches of columns. Row 0 is the first row of the file."""

    name: str
    head_rows: TextRows  # the first rows, trimmed and padded to one length
    iter_batches: Callable[[int], Iterator[ArrowColumns]]  # yields all rows from the given index on
    iter_rows: Callable[[], Iterable[Sequence[str]]]  # yields all rows, untrimmed
    format_row_location: Callable[[int], str] = lambda row_index: f"row {row_index + 1}"  # for error messages
    file_stem: str = ""
    sheet_name: str = ""
    is_typed: bool = False  # whether the columns have types; row 0 then holds their names
    numeric_columns: frozenset[int] = frozenset()  # the indices of columns with a numeric type
    is_semicolon_delimited: bool = False  # spreadsheets save this way where the decimal mark is a comma
    dose_column_name: str | None = None  # if the file format specifies it
    default_identity_names: tuple[str, ...] = ()  # columns that separate curves unless the option `curve` is set

    def resolve_number_format(self, numbers: list[str], decimal: str | None) -> NumberFormat:
        """Return the format with the decimal mark `decimal` or, if that is None, with the one in `numbers`."""
        number_format = NumberFormat(decimal) if decimal else NumberFormat.from_cells(numbers)
        if self.is_semicolon_delimited and not number_format.decimal_mark:
            for number in filter(is_number, numbers):
                if "." in number:
                    raise InputError(
                        f"{self.name}: the point in {number!r} may separate thousands. {DECIMAL_OPTION_HINT}."
                    )
        return number_format


def make_source_from_rows(name: str, iter_rows: Callable[[], Iterator[list[str]]]) -> TableSource:
    """Make a source of the text rows that each call of `iter_rows` yields from the start."""
    head_rows = _read_head_rows(name, iter_rows())

    def iter_batches(start_row: int) -> Iterator[ArrowColumns]:
        remaining_rows = islice(iter_rows(), start_row, None)
        column_count = len(head_rows[0])
        while rows := list(islice(remaining_rows, BATCH_CELL_COUNT // column_count)):
            yield normalise_string_columns(_convert_rows_to_columns(rows, column_count))

    return TableSource(name, head_rows, iter_batches, iter_rows)


def make_source_from_dataframe(name: str, frame: pd.DataFrame) -> TableSource:
    """Make a typed source of `frame`. An index that has a name or holds text becomes a column."""
    if any(frame.index.names) or pd.api.types.is_string_dtype(frame.index):
        frame = frame.reset_index(allow_duplicates=True)
    column_names = [str(heading) for heading in frame.columns]
    # A column that is not numeric may mix numbers with text, which an Arrow array cannot.
    columns = (
        column if column.dtype.kind in "biuf" else column.astype(pd.StringDtype("pyarrow"))
        for _, column in frame.items()
    )
    table = pa.table([pa.array(column, from_pandas=True) for column in columns], column_names)
    return make_source_from_arrow(name, column_names, table.combine_chunks().to_batches)


def make_source_from_arrow(
    name: str, column_names: list[str], read_batches: Callable[[int], Iterable[pa.RecordBatch]]
) -> TableSource:
    """Make a typed source of the record batches that `read_batches(batch_size)` yields."""

    def iter_batches(
        start_row: int, batch_size: int = BATCH_CELL_COUNT // (len(column_names) + 1)
    ) -> Iterator[ArrowColumns]:
        skip_count = start_row - 1
        for batch in read_batches(batch_size):
            yield [_cast_to_number_or_string(column) for column in batch.slice(min(skip_count, len(batch))).columns]
            skip_count = max(0, skip_count - len(batch))

    def iter_rows() -> Iterator[Sequence[str]]:
        yield column_names
        for batch in iter_batches(1, HEAD_ROW_COUNT):
            yield from zip(*(cast_to_string(column).to_pylist() for column in batch), strict=True)

    first_batch = next(iter_batches(1, 1), [])
    return TableSource(
        name,
        _read_head_rows(name, iter_rows()),
        iter_batches,
        iter_rows,
        lambda row_index: f"row {row_index}",
        is_typed=True,
        numeric_columns=frozenset(index for index, column in enumerate(first_batch) if has_numeric_type(column)),
    )


def open_delimited_text(name: str, open_file: Callable[[], AbstractContextManager[IO[str]]]) -> TableSource:
    """Make a source of the CSV-like text that `open_file` opens, and detect its delimiter."""
    with open_file() as file:
        leading_text = file.read(MAX_ROW_CHARACTERS)
    leading_lines = islice(io.StringIO(leading_text), HEAD_ROW_COUNT)
    delimiter = _detect_delimiter([line[:DELIMITER_SAMPLE_CHARACTERS] for line in leading_lines if line.strip()])
    leading_rows = list(islice(_split_lines(io.StringIO(leading_text), delimiter), HEAD_ROW_COUNT))
    if _has_r_row_names(leading_rows, leading_text):
        leading_rows[0].insert(0, "")
    head_rows = _read_head_rows(name, leading_rows)
    column_count = len(head_rows[0]) if head_rows else 0

    def split_rows(text: str) -> Iterator[list[str]]:
        return _split_lines(io.StringIO(text), delimiter, strict=text.count('"') % 2 == 1)

    def parse_irregular_rows(text: str, start_row: int) -> ArrowColumns:
        rows = list(split_rows(text))
        for row_number, row in enumerate(rows, start_row + 1):
            if "".join(row[column_count:]).strip():
                raise InputError(
                    f"{name}, row {row_number} has more cells than the header. Quote text that contains {delimiter!r}."
                )
        return normalise_string_columns(_convert_rows_to_columns(rows, column_count))

    def parse_regular_rows(text: str) -> tuple[str, ArrowColumns | None]:
        return text, _parse_with_arrow(text, delimiter, column_count)

    def iter_batches(start_row: int) -> Iterator[ArrowColumns]:
        # Arrow releases the GIL, so the next chunks are parsed while the caller processes this one.
        with open_file() as file, ThreadPoolExecutor(PREFETCH_CHUNK_COUNT) as executor:
            list(islice(_split_lines(file, delimiter), start_row))
            chunks = _iter_text_chunks(name, file)
            for text, regular_columns in executor.map(parse_regular_rows, chunks, buffersize=PREFETCH_CHUNK_COUNT):
                columns = regular_columns or parse_irregular_rows(text, start_row)
                start_row += len(columns[0])
                yield columns

    def iter_rows() -> Iterator[list[str]]:
        with open_file() as file:
            for text in _iter_text_chunks(name, file):
                yield from split_rows(text)

    return TableSource(name, head_rows, iter_batches, iter_rows, is_semicolon_delimited=delimiter == ";")


def _read_head_rows(name: str, rows: Iterable[Sequence[str]]) -> TextRows:
    head_rows = [list(map(str.strip, row)) for row in islice(rows, HEAD_ROW_COUNT)]
    column_count = max(map(len, head_rows), default=0)
    if column_count > MAX_COLUMNS:
        raise InputError(
            f"{name} has {column_count:,} columns, and the limit is {MAX_COLUMNS:,}. Save it as a long table."
        )
    return [row + [""] * (column_count - len(row)) for row in head_rows]


def _convert_rows_to_columns(rows: Sequence[Sequence[str]], column_count: int) -> ArrowColumns:
    """Transpose `rows` into exactly `column_count` columns, padding short rows with empty cells."""
    columns = islice(zip_longest([""] * column_count, *rows, fillvalue=""), column_count)
    return [pa.array(column[1:], ARROW_STRING_TYPE) for column in columns]


def _cast_to_number_or_string(column: pa.Array) -> pa.Array:
    """Return `column` as numbers, with null for NaN, or else as text."""
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    if pa.types.is_floating(column.type):
        return pc.if_else(pc.is_nan(column), None, column)
    return column if has_numeric_type(column) else cast_to_string(column)


def _split_lines(lines: Iterable[str], delimiter: str, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _detect_delimiter(lines: list[str]) -> str:
    """Return the delimiter that separates the most numbers, unless it only splits lists in another's cells."""
    scores = {delimiter: _score_delimiter(lines, delimiter) for delimiter in DELIMITERS}
    best_delimiter = max(scores, key=scores.__getitem__)
    if _score_delimiter(lines, " ")[0] > MIN_SPACE_DELIMITER_ADVANTAGE * scores[best_delimiter][0]:
        # Spaces also separate the doses in `Signal at 3 nM`, but only in the header.
        best_delimiter = max(" ", best_delimiter, key=partial(_count_lines_with_numbers, lines))
    if first_line_index := next((index for index, line in enumerate(lines) if best_delimiter in line.strip()), 0):
        for delimiter in DELIMITERS:
            header, *body = _split_lines(lines[first_line_index - 1 :], delimiter)
            if len(header) > 1 and all(header) and all(len(row) == len(header) for row in body):
                return delimiter
    return best_delimiter


def _score_delimiter(lines: list[str], delimiter: str) -> tuple[int, int]:
    """Return how many numbers, and how many cells, `delimiter` splits `lines` into."""
    cell_counts = Counter(map(str.strip, chain.from_iterable(_split_lines(lines, delimiter))))
    numbers = filterfalse(_UNSPLIT_NUMBERS_PATTERN.search, filter(is_number, cell_counts))
    return sum(map(cell_counts.__getitem__, numbers)), cell_counts.total()


def _count_lines_with_numbers(lines: list[str], delimiter: str) -> int:
    return sum(_score_delimiter([line], delimiter)[0] > 0 for line in lines)


def _has_r_row_names(rows: TextRows, text: str) -> bool:
    """Return whether each row starts with a name that has no cell in the header, as R's `write.table` writes it."""
    if len(rows) < 2 or any(len(row) != len(rows[0]) + 1 or not row[-1] for row in rows[1:]):
        return False
    row_names = [row[0] for row in rows[1:]]
    are_row_numbers = row_names == [str(number) for number in range(1, len(rows))]
    return are_row_numbers or (len(set(row_names)) == len(row_names) and f'\n"{row_names[0]}"' in text)


def _iter_text_chunks(name: str, file: IO[str]) -> Iterator[str]:
    """Yield the rest of `file` in chunks of whole rows. A line break between quotes does not end a row."""
    while text := file.read(BATCH_CHARACTER_COUNT):
        if "\n" * (MAX_EMPTY_LINES + 2) in text:
            raise InputError(f"{name} exceeds the limit of {MAX_EMPTY_LINES:,} empty lines in a row. Delete them.")
        parts = [text]
        quote_count = text.count('"')
        remaining_characters = MAX_ROW_CHARACTERS
        while len(parts) == 1 or (
            quote_count % 2 and len(parts) < MAX_LINES_IN_CELL and remaining_characters > MAX_ROW_CHARACTERS // 2
        ):
            parts.append(file.readline(remaining_characters))
            quote_count += parts[-1].count('"')
            remaining_characters -= len(parts[-1])
        if not remaining_characters:
            raise csv.Error(f"a row exceeds the limit of {MAX_ROW_CHARACTERS:,} characters")
        yield "".join(parts)


def _parse_with_arrow(text: str, delimiter: str, column_count: int) -> ArrowColumns | None:
    """Parse and normalise `text` with Arrow. Return None if it needs the more tolerant `csv` module.

    Arrow accepts neither short rows, runs of spaces as delimiters, unclosed quotes nor spaces before a quote.
    """
    if delimiter == " " or ('"' in text and (text.count('"') % 2 or f'{delimiter} "' in text)):
        return None
    column_names = [str(index) for index in range(column_count)]
    encoded_text = text.encode()
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(encoded_text),
            pyarrow.csv.ReadOptions(column_names=column_names, block_size=len(encoded_text) + 1, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(column_names, ARROW_STRING_TYPE), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    return normalise_string_columns(table.combine_chunks().to_batches()[0].columns)
