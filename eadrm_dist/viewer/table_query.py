"""A table of any length that can be searched, filtered, sorted and paged.

The viewer's server queries it. A report embeds some of its rows, which `assets/sources.js` queries by the same rules.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

import numpy as np

from eadrm_dist.core.packed_labels import FIELD_SEPARATOR
from eadrm_dist.core.points import BoolArray, FloatArray, IntArray
from eadrm_dist.plots.text_formatting import format_number
from eadrm_dist.viewer.encoding import Json, encode_floats
from eadrm_dist.viewer.labels import EncodedLabel

# Python's `re`, RE2 and JavaScript all read these character classes alike.
WORD_DELIMITER = rf"[\s,;|/()\[\]{FIELD_SEPARATOR}]"
OPTIONAL_PUNCTUATION = "[\\s_.'\N{HYPHEN}\N{EN DASH}\N{MINUS SIGN}-]"


class Column(NamedTuple):
    """A table's column. A cell is a string, or a list of strings if `kind` is "notes"."""

    name: str
    title: str
    description: str
    format_cells: Callable[[IntArray], Sequence[str | list[str]]]
    compute_sort_key: Callable[[], FloatArray]  # NaN sorts last in either direction
    kind: Literal["number", "label", "notes"] = "number"

    @classmethod
    def from_numbers(
        cls,
        name: str,
        title: str,
        description: str,
        values: FloatArray,
        formatter: Callable[[float], str] = format_number,
    ) -> Self:
        """Create a column of `values`, in which NaN is an empty cell."""

        def format_cells(rows: IntArray) -> list[str]:
            return ["" if value != value else formatter(value) for value in values[rows].tolist()]

        return cls(name, title, description, format_cells, lambda: values)

    @classmethod
    def from_label(cls, name: str, label: EncodedLabel) -> Self:
        """Create the column of the label `name`."""
        description = f"The label “{label.title}” of the input data."
        return cls(f"label.{name}", label.title, description, label.format_rows, label.compute_sort_key, "label")


class RangeFilter(NamedTuple):
    """A quantity to filter by range. The lower and upper bounds of its value differ where it is censored."""

    title: str
    get_lower_bounds: Callable[[], FloatArray]
    get_upper_bounds: Callable[[], FloatArray]
    is_dose: bool = False


@dataclass(frozen=True)
class Query:
    """The conditions that a row must all meet, and the sort order. An empty `sort` means the table's default."""

    search: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    predicates: Sequence[str] = ()
    ranges: Mapping[str, tuple[float | None, float | None]] = field(default_factory=dict)
    plate: int | None = None
    rows: Sequence[int] | None = None
    sort: str = ""
    descending: bool = False


class QueryMatch(NamedTuple):
    """The `mask` of matching rows, and the search terms that matched only as substrings of words."""

    mask: BoolArray
    substring_terms: list[str]


@dataclass
class QueryableTable:
    """Columns, and the labels, named predicates and ranges by which a `Query` can filter their rows."""

    labels: dict[str, EncodedLabel]
    columns: list[Column]
    row_count: int
    default_sort: str
    page_size: int
    predicates: dict[str, Callable[[], BoolArray]] = field(default_factory=dict)
    ranges: dict[str, RangeFilter] = field(default_factory=dict)
    find_plate_rows: Callable[[int], IntArray] | None = None
    _cached_order: tuple[tuple[str, bool], np.ndarray] | None = None
    _cached_match: tuple[Query, QueryMatch] | None = None  # the table and two scatter plots send the same query

    def match_rows(self, query: Query) -> QueryMatch:
        """Evaluate the conditions of `query` on every row."""
        if self._cached_match and self._cached_match[0] == query:
            return self._cached_match[1]
        mask, substring_terms = self._search_labels(query.search)
        for name, text in query.labels.items():
            mask &= self.labels[name].match_rows(f"^{_escape_pattern(text)}$")
        for name in query.predicates:
            mask &= self.predicates[name]()
        for name, (minimum, maximum) in query.ranges.items():
            if minimum is not None:
                mask &= self.ranges[name].get_lower_bounds() >= float(minimum)
            if maximum is not None:
                mask &= self.ranges[name].get_upper_bounds() <= float(maximum)
        if query.plate is not None and self.find_plate_rows:
            mask &= np.isin(np.arange(self.row_count), self.find_plate_rows(query.plate))
        if query.rows is not None:
            mask &= np.isin(np.arange(self.row_count), query.rows)
        self._cached_match = query, QueryMatch(mask, substring_terms)
        return self._cached_match[1]

    def find_rows(self, query: Query) -> IntArray:
        """Return the rows that match `query`, in its sort order."""
        sort = query.sort or self.default_sort, query.descending
        if not self._cached_order or self._cached_order[0] != sort:
            key = {column.name: column for column in self.columns}[sort[0]].compute_sort_key()
            self._cached_order = sort, np.argsort(-key if query.descending else key, kind="stable").astype(np.uint32)
        order = self._cached_order[1]
        return order[self.match_rows(query).mask[order]].astype(np.int64)

    def get_page(self, query: Query, page: int) -> Json:
        """Return the cells of one page of the rows that match `query`. `page` counts from 1, and is clamped."""
        mask, substring_terms = self.match_rows(query)
        rows = self.find_rows(query)
        page_count = max(1, -(-len(rows) // self.page_size))
        page = min(max(page, 1), page_count)
        page_rows = rows[(page - 1) * self.page_size : page * self.page_size]
        return {
            "rowCount": len(rows),
            "hitCount": int(np.count_nonzero(mask & self.predicates["hit"]())) if "hit" in self.predicates else None,
            "page": page,
            "pageCount": page_count,
            "substringTerms": substring_terms,
            "rows": page_rows.tolist(),
            "cells": {column.name: column.format_cells(page_rows) for column in self.columns},
        }

    def serialise_rows(self, rows: IntArray) -> Json:
        """Return the data that a report needs to answer queries on `rows`."""
        return {
            "pageSize": self.page_size,
            "defaultSort": self.default_sort,
            "rows": rows.tolist(),
            "cells": {column.name: column.format_cells(rows) for column in self.columns},
            "sortKeys": {column.name: encode_floats(column.compute_sort_key()[rows]) for column in self.columns},
            "labels": {name: label.format_rows(rows) for name, label in self.labels.items()},
            "predicates": {name: predicate()[rows].astype(int).tolist() for name, predicate in self.predicates.items()},
            "ranges": {
                name: [encode_floats(bounds.get_lower_bounds()[rows]), encode_floats(bounds.get_upper_bounds()[rows])]
                for name, bounds in self.ranges.items()
            },
        }

    def _search_labels(self, search: str) -> QueryMatch:
        """Match each term of `search` as a whole word, or as a substring if no label has that word."""
        mask = np.ones(self.row_count, bool)
        substring_terms = []
        for term in re.split(WORD_DELIMITER, search):
            if not (pattern := _build_term_pattern(term)):
                continue
            padded = f"{OPTIONAL_PUNCTUATION}*{pattern}{OPTIONAL_PUNCTUATION}*"
            term_mask = self._match_any_label(f"(^|{WORD_DELIMITER}){padded}($|{WORD_DELIMITER})")
            if not term_mask.any() and (term_mask := self._match_any_label(pattern)).any():
                substring_terms.append(term)
            mask &= term_mask
        return QueryMatch(mask, substring_terms)

    def _match_any_label(self, pattern: str) -> BoolArray:
        return np.any([label.match_rows(pattern) for label in self.labels.values()], axis=0)


def _build_term_pattern(term: str) -> str:
    """Return a pattern for `term` that ignores punctuation, except between digits: MCF-7 is MCF7, but 1.5 is not 15."""
    tokens = re.findall(rf"\d+(?:{OPTIONAL_PUNCTUATION}+\d+)*|(?!{OPTIONAL_PUNCTUATION}).", term)
    return f"{OPTIONAL_PUNCTUATION}*".join(map(_escape_pattern, tokens))


def _escape_pattern(text: str) -> str:
    """Escape `text` for RE2, which rejects the escaped control characters that `re.escape` emits."""
    return "".join(character if character.isalnum() else f"\\x{{{ord(character):x}}}" for character in text)
