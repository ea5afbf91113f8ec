"""A batch of table rows that keeps its row numbers, so that an error can name the invalid cell."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from eadrm_dist.core.points import BoolArray, FloatArray, IntArray
from eadrm_dist.errors import InputError
from eadrm_dist.tables.cells.sources import ArrowColumns
from eadrm_dist.tables.cells.values import (
    ARROW_STRING_TYPE,
    InvalidCellError,
    cast_to_string,
    concatenate_columns,
    convert_to_numpy,
    find_columns_with_text,
    find_filled_cells,
    reject_invalid_cells,
)
from eadrm_dist.tables.columns.schema import TableSchema

MAX_QUOTED_CELL_LENGTH = 80

type ArraysByName = dict[str, np.ndarray]


@dataclass(frozen=True)
class TableRows:
    """The `columns` of some rows of a table, and the `indices` of those rows in its source."""

    schema: TableSchema
    columns: ArrowColumns
    indices: IntArray

    def filter_rows(self, mask: BoolArray) -> Self:
        """Return the rows at which `mask` is true."""
        if mask.all():
            return self
        batch = pa.record_batch(self.columns, [""] * len(self.columns)).filter(mask)
        return type(self)(self.schema, batch.columns, self.indices[mask])

    def parse_column[T](self, column: int, parser: Callable[[pa.Array], T]) -> T:
        """Apply `parser` to `column`, and convert an `InvalidCellError` to an `InputError` that names the cell."""
        try:
            return parser(self.columns[column])
        except InvalidCellError as error:
            header = self.schema.header
            cell = cast_to_string(self.columns[column])[error.index].as_py()
            row_location = header.source.format_row_location(int(self.indices[error.index]))
            subject = repr(cell[:MAX_QUOTED_CELL_LENGTH]) if cell else "the cell"
            raise InputError(
                f"{header.source.name}, {row_location}, column {header.get_column_name(column)!r}: "
                f"{subject} {error.reason}."
            ) from None

    def reject_invalid_cells(self, column: int, is_invalid: BoolArray, reason: str) -> None:
        """Raise `InputError` for the first cell of `column` at which `is_invalid` is true, if there is one."""
        self.parse_column(column, lambda _: reject_invalid_cells(is_invalid, reason))

    def find_empty_cells(self, column: int) -> BoolArray:
        """Return a mask of the rows in which `column` is empty."""
        return ~find_filled_cells(self.columns[column])

    def find_named_cells(self, column: int) -> BoolArray:
        """Return a mask of the rows in which `column` has a letter or a digit, unlike a line such as `-----`."""
        return convert_to_numpy(pc.match_substring_regex(cast_to_string(self.columns[column]), r"[\pL\pN]"))

    def parse_numbers(self, column: int) -> FloatArray:
        """Return `column` as floats, with NaN for missing cells."""
        return self.parse_column(column, self.schema.number_format.parse_numbers)

    def parse_responses(self) -> FloatArray:
        """Return the response columns as a writable array of shape (rows, columns)."""
        columns = [self.columns[column] for column in self.schema.response_columns]
        if all(column.type == ARROW_STRING_TYPE for column in columns):
            # One call parses all columns. If a cell is invalid, the loop below finds and reports it.
            with suppress(InvalidCellError):
                indices = find_columns_with_text(columns)
                numbers = self.schema.number_format.parse_numbers(concatenate_columns(columns, indices))
                responses = np.full((len(columns), len(self.indices)), np.nan)
                responses[indices] = numbers.reshape(len(indices), len(self.indices))
                return responses.T
        return np.column_stack([self.parse_numbers(column) for column in self.schema.response_columns])

    def parse_weights(self) -> FloatArray:
        """Return each row's weight: 0 where its cell is missing, and 1 if the table has no weight column."""
        if (column := self.schema.auxiliary_columns.get("weight")) is None:
            return np.ones(len(self.indices))
        weights = self.parse_numbers(column)
        self.reject_invalid_cells(
            column, (weights < 0) | np.isinf(weights), "is not a valid weight. Give a finite number of zero or more"
        )
        return np.nan_to_num(weights)

    def make_constant_column(self, text: str) -> pa.Array:
        """Return a column with `text` in every row."""
        return pa.repeat(pa.scalar(text, ARROW_STRING_TYPE), len(self.indices))

    def make_file_column(self) -> pa.Array:
        """Return a column with the source's name in every row."""
        return self.make_constant_column(self.schema.header.source.name)


def broadcast_columns(**columns: np.ndarray) -> ArraysByName:
    """Broadcast `columns` to the shape (rows, responses in a row). A one-dimensional array has a value per row."""
    arrays = np.broadcast_arrays(*(values[:, None] if values.ndim == 1 else values for values in columns.values()))
    return dict(zip(columns, arrays, strict=True))
