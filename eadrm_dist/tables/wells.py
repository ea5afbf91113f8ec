"""Plate shapes and well positions."""

import re
from functools import lru_cache

import numpy as np
import pyarrow as pa

from eadrm_dist.core.points import IntArray
from eadrm_dist.tables.cells.values import factorise_strings, reject_invalid_cells

SMALL_PLATE_SHAPES = ((2, 3), (3, 4), (4, 6), (6, 8))
PLATE_SHAPES = ((8, 12), (16, 24), (32, 48), (48, 72))
MAX_PLATE_ROWS, MAX_PLATE_COLUMNS = PLATE_SHAPES[-1]
LETTER_COUNT = 26

type WellPosition = tuple[int, int]  # the row and the column, from 1

_POSITION_PATTERN = re.compile(r"([a-z]{0,2})[\s:_-]?(\d{0,4})(?:\.0)?", re.IGNORECASE)


def parse_well_positions(column: pa.Array) -> IntArray:
    """Parse each cell of `column` into a row and a number, 0 where absent: `B07` is (2, 7) and `AA` is (27, 0)."""
    texts, indices = factorise_strings(column)
    positions = list(map(_parse_position, texts))
    is_invalid = np.array([position is None for position in positions], bool)
    reject_invalid_cells(is_invalid[indices], "is not a well position, such as B07 or 19. Correct it, or change --well")
    return np.array(positions, np.int64).reshape(-1, 2)[indices]


@lru_cache(2 * MAX_PLATE_ROWS * MAX_PLATE_COLUMNS)
def _parse_position(text: str) -> WellPosition | None:
    match = _POSITION_PATTERN.fullmatch(text)
    return (parse_row_label(match[1]), int(match[2] or 0)) if match else None


def parse_well_name(text: str) -> WellPosition | None:
    """Parse a name such as `B7` or `B07`. Return None if no plate has such a well."""
    well = _parse_position(text)
    return well if well and 0 < well[0] <= MAX_PLATE_ROWS and 0 < well[1] <= MAX_PLATE_COLUMNS else None


def format_well_name(well: WellPosition) -> str:
    """Format `well` as in `B07`."""
    return f"{format_row_label(well[0])}{well[1]:02}"


def parse_row_label(letters: str) -> int:
    """Return the number of the row `letters`: 1 for A, and 27 for AA."""
    digits = (ord(letter) - ord("A") + 1 for letter in reversed(letters.upper()))
    return sum(digit * LETTER_COUNT**power for power, digit in enumerate(digits))


def format_row_label(row: int) -> str:
    """Return the letters of `row`: A for 1, and AA for 27."""
    quotient, remainder = divmod(row - 1, LETTER_COUNT)
    return (format_row_label(quotient) if quotient > 0 else "") + chr(ord("A") + remainder)


def resolve_numbered_wells(row: IntArray, column: IntArray, max_well_number: int) -> tuple[IntArray, IntArray]:
    """Convert wells that have only a number, in `column`, to a row and a column.

    The numbers run along the rows of the smallest standard plate that has `max_well_number` wells.
    """
    width = next((width for height, width in PLATE_SHAPES if height * width >= max_well_number), MAX_PLATE_COLUMNS)
    is_numbered = (row == 0) & (column > 0)
    row_offset, column_offset = np.divmod(column - 1, width)
    return np.where(is_numbered, row_offset + 1, row), np.where(is_numbered, column_offset + 1, column)
