"""Conversion of table cells between text and numbers, a whole Arrow column at a time."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import filterfalse
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from eadrm_dist.core.points import BoolArray, FloatArray
from eadrm_dist.tables.options import format_cli_alternatives

ARROW_STRING_TYPE = pa.large_string()
MISSING_VALUE_TOKENS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "nd", "n.d.", "-", "--", "–", ".")
DECIMAL_OPTION_HINT = f"Give the decimal mark, as {format_cli_alternatives('decimal', ',.')}"
MAX_EXACT_FLOAT_INTEGER = 2.0**53

_NUMBER_PATTERN = re.compile(r"[-−+]?[.,]?\d[\d.,\s]*(e[-+]?\d+)?\s*%?|[-+]?inf(inity)?", re.IGNORECASE)
_ARROW_NUMBER_REGEX = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"  # what Arrow casts to a float
_NUMBER_LIST_PATTERN = re.compile(
    r"[\[(]?[-\d.e]+(\s*[|;,\s]\s*[-\d.e]+){2,}[\])]?|[-\d.e]+[|;][-\d.e]+", re.IGNORECASE
)


class InvalidCellError(Exception):
    """The cell at `index` of a column is invalid. The caller, which knows the row and column, reports it."""

    def __init__(self, index: int, reason: str) -> None:
        self.index = index
        self.reason = reason


def reject_invalid_cells(is_invalid: BoolArray, reason: str) -> None:
    """Raise `InvalidCellError` for the first cell at which `is_invalid` is true, if there is one."""
    if is_invalid.any():
        raise InvalidCellError(int(np.argmax(is_invalid)), reason)


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number in any supported format, such as `1.200,5` or `80%`."""
    return bool(_NUMBER_PATTERN.fullmatch(cell))


def is_number_or_missing(cell: str) -> bool:
    """Return whether `cell` is valid in a column of measurements."""
    return is_number(cell) or cell.lower() in MISSING_VALUE_TOKENS


def is_number_list(cell: str) -> bool:
    """Return whether `cell` holds several numbers, as `1;2` does, and not one number with thousands separators."""
    return bool(_NUMBER_LIST_PATTERN.fullmatch(cell)) and not re.match(_build_grouped_number_regex(",.", "[,.]"), cell)


def has_numeric_type(column: pa.Array) -> bool:
    """Return whether `column` has an integer, floating-point or Boolean type."""
    return pa.types.is_integer(column.type) or pa.types.is_floating(column.type) or pa.types.is_boolean(column.type)


def is_integer_valued(column: pa.Array) -> pa.Array:
    """Return a mask of the floats that are exact integers, as pandas makes of IDs once one of them is missing."""
    return pc.and_(pc.equal(pc.floor(column), column), pc.less_equal(pc.abs(column), MAX_EXACT_FLOAT_INTEGER))


def cast_to_string(column: pa.Array) -> pa.Array:
    """Return `column` as text. Nulls become empty strings, and integer-valued floats are written as integers."""
    text = column if column.type == ARROW_STRING_TYPE else pc.cast(column, ARROW_STRING_TYPE)
    if pa.types.is_floating(column.type):  # a long ID would get an exponent
        integer_text = pc.cast(pc.cast(column, pa.int64(), safe=False), ARROW_STRING_TYPE)
        text = pc.if_else(is_integer_valued(column), integer_text, text)
    return text.fill_null("") if text.null_count else text


def convert_to_numpy(column: pa.Array) -> np.ndarray:
    """Return `column` as a NumPy array, copying only where the layouts differ."""
    return column.to_numpy(zero_copy_only=False)


def find_filled_cells(column: pa.Array) -> BoolArray:
    """Return a mask of the cells of `column` that are neither null nor empty text."""
    return convert_to_numpy(pc.binary_length(cast_to_string(column))) > 0


def is_in_ignoring_case(column: pa.Array, values: Iterable[str]) -> BoolArray:
    """Return a mask of the cells of `column` that equal one of `values` in any letter case."""
    lowercase_values = pc.utf8_lower(pa.array(values, ARROW_STRING_TYPE))
    return convert_to_numpy(pc.is_in(pc.utf8_lower(cast_to_string(column)), lowercase_values))


def factorise_strings(column: pa.Array) -> tuple[list[str], np.ndarray]:
    """Return the distinct strings of `column`, and each cell's index among them."""
    encoded = cast_to_string(column).dictionary_encode()
    return encoded.dictionary.to_pylist(), convert_to_numpy(encoded.indices)


def normalise_string(text: str) -> str:
    """Trim `text`, compose its accents and replace no-break spaces, so that labels that look equal are equal."""
    return unicodedata.normalize("NFC", text).replace("\u00a0", " ").strip()


def find_columns_with_text(columns: Sequence[pa.Array]) -> list[int]:
    """Return the indices of the string `columns` that may hold text, without reading their cells."""
    return [index for index, column in enumerate(columns) if column.buffers()[2]]  # the buffer of characters


def concatenate_columns(columns: Sequence[pa.Array], indices: Iterable[int]) -> pa.Array:
    """Join the `columns` at `indices`, since an Arrow call for each of a thousand costs more than the work itself."""
    return pa.concat_arrays([columns[0][:0], *(columns[index] for index in indices)])


def normalise_string_columns(columns: Sequence[pa.Array]) -> list[pa.Array]:
    """Apply `normalise_string` to every cell of the equally long `columns`."""
    indices_with_text = find_columns_with_text(columns)
    cells = pc.utf8_trim_whitespace(concatenate_columns(columns, indices_with_text))
    if (is_non_ascii := pc.invert(pc.string_is_ascii(cells))).true_count:
        texts, indices = factorise_strings(cells.filter(is_non_ascii))
        normalised = pa.array(map(normalise_string, texts), ARROW_STRING_TYPE)
        cells = pc.replace_with_mask(cells, is_non_ascii, normalised.take(indices))
    row_count = len(columns[0])
    slices = {index: cells.slice(order * row_count, row_count) for order, index in enumerate(indices_with_text)}
    return [slices.get(index, column) for index, column in enumerate(columns)]


def join_key_columns(columns: Sequence[pa.Array]) -> pa.Array:
    """Join the values of each row with `|`. A `|` within a value is escaped, so distinct rows get distinct keys."""
    if len(columns) == 1:
        return cast_to_string(columns[0])
    escaped_columns = (
        pc.replace_substring(pc.replace_substring(cast_to_string(column), "\\", "\\\\"), "|", "\\|")
        for column in columns
    )
    return pc.binary_join_element_wise(*escaped_columns, pa.scalar("|", ARROW_STRING_TYPE))


@dataclass(frozen=True)
class NumberFormat:
    """The notation of a table's numbers. If `decimal_mark` is None, `1,234` is rejected and `1.234` is a fraction."""

    decimal_mark: str | None

    @classmethod
    def from_cells(cls, cells: Iterable[str]) -> Self:
        """Infer the decimal mark from the first of `cells` whose last mark cannot be a thousands separator."""
        for cell in filter(is_number, filterfalse(str.isdigit, cells)):
            number = cell.rstrip("% ").replace("−", "-")
            last_mark = max(".,", key=number.rfind)
            if last_mark in number and not re.match(_build_grouped_number_regex(last_mark, "$"), number):
                return cls(last_mark)
        return cls(None)

    def parse_numbers(self, column: pa.Array) -> FloatArray:
        """Return `column` as floats, with NaN for missing cells. Raise `InvalidCellError` for any other text."""
        if has_numeric_type(column):
            return convert_to_numpy(pc.cast(column, pa.float64(), safe=False))
        text = cast_to_string(column)
        is_filled = find_filled_cells(text)
        numbers = np.full(len(text), np.nan)
        try:
            numbers[is_filled] = self._parse_filled_cells(text if is_filled.all() else text.filter(is_filled))
        except InvalidCellError as error:
            raise InvalidCellError(int(np.flatnonzero(is_filled)[error.index]), error.reason) from None
        return numbers

    def _parse_filled_cells(self, text: pa.Array) -> FloatArray:
        """Cast `text` with Arrow, after rewriting only those cells that Arrow cannot cast as they are."""
        needs_rewrite = np.ones(len(text), bool)
        if self.decimal_mark != ",":
            try:
                return convert_to_numpy(pc.cast(text, pa.float64()))
            except pa.ArrowInvalid:
                needs_rewrite = ~convert_to_numpy(pc.match_substring_regex(text, _ARROW_NUMBER_REGEX))
        cells = text.filter(needs_rewrite)
        cells = self._rewrite_for_arrow(pc.if_else(is_in_ignoring_case(cells, MISSING_VALUE_TOKENS), None, cells))
        if (index := pc.index(pc.match_substring_regex(cells, _ARROW_NUMBER_REGEX), False).as_py()) >= 0:
            reason = self._describe_invalid_cell(cells[index].as_py())
            raise InvalidCellError(int(np.flatnonzero(needs_rewrite)[index]), reason)
        return convert_to_numpy(pc.cast(pc.replace_with_mask(text, needs_rewrite, cells), pa.float64()))

    def _rewrite_for_arrow(self, text: pa.Array) -> pa.Array:
        """Remove percent signs and thousands separators from `text`, and write its decimal mark as a point."""
        text = pc.replace_substring(pc.utf8_rtrim(text, "% \u00a0\u202f"), "−", "-")
        separators = {",": ".", ".": ",", None: ""}[self.decimal_mark] + " '\u00a0\u202f"
        grouped_number_regex = _build_grouped_number_regex(separators, re.escape(self.decimal_mark or "."))
        if (is_grouped := pc.match_substring_regex(text, grouped_number_regex)).true_count:
            text = pc.if_else(is_grouped, pc.replace_substring_regex(text, f"[{separators}]", ""), text)
        if self.decimal_mark == ",":
            # A remaining point is the wrong mark. Doubling it makes the cell invalid.
            text = pc.replace_substring(pc.replace_substring(text, ".", ".."), ",", ".")
        return text

    def _describe_invalid_cell(self, cell: str) -> str:
        """Return the cause and the remedy for a rewritten `cell` that is still not a number."""
        if is_number_list(cell.replace("..", ".")):
            return "is a list of numbers. Cells must not hold lists: give each dose and response a cell of its own"
        if not is_number(cell):
            return "is not a number. Correct it, or leave the cell empty"
        if self.decimal_mark:
            return f"does not match the decimal mark {self.decimal_mark!r}. Use one number format, or set --decimal"
        return f"may have a decimal comma or a comma between thousands. {DECIMAL_OPTION_HINT}"


def _build_grouped_number_regex(separators: str, decimal_regex: str) -> str:
    """Return a regular expression for numbers whose thousands are grouped by one of `separators`."""
    return rf"^[-+]?[1-9][0-9]{{0,2}}([{separators}][0-9]{{3}})+({decimal_regex}[0-9]*)?$"
