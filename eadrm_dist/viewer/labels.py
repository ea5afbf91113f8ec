"""The labels of all curves, dictionary-encoded for in-memory search, and the choice of those that identify a curve."""

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import xarray as xr

from eadrm_dist.core.blockwise import get_curve_sizes, iter_flat_values
from eadrm_dist.core.labels import broadcast_to_curves, factorise_combinations
from eadrm_dist.core.packed_labels import PACKED_LABELS_VARIABLE
from eadrm_dist.core.points import BoolArray, FloatArray, IntArray
from eadrm_dist.tables.columns import name_patterns
from eadrm_dist.tables.formats import HEADING_ATTRIBUTE

MAX_DISPLAYED_LABELS = 4
MAX_NATURAL_SORT_VALUES = 100_000
NATURAL_SORT_DIGITS = 20
NAME_SAMPLE_SIZE = 100
UNINFORMATIVE_NAMES = ("curve", "rank", PACKED_LABELS_VARIABLE)
ID_SUFFIXES = ("id", "no", "number")


@dataclass(frozen=True)
class EncodedLabel:
    """One label, as its distinct `values` and each row's index (`codes`) into them."""

    title: str
    values: pa.Array
    codes: np.ndarray

    @classmethod
    def from_variable(cls, name: str, variable: xr.Variable, sizes: Mapping[Hashable, int]) -> Self:
        """Encode `variable` block by block, and broadcast its codes to `sizes`."""
        blocks = map(_convert_to_arrow, iter_flat_values(variable))
        if variable.dims == (name,):  # a dimension's labels rarely repeat, and there may be millions
            values = pa.concat_arrays(list(blocks))
            codes = np.arange(len(values), dtype=np.min_scalar_type(len(values)))
        else:
            encoded = pa.chunked_array([block.dictionary_encode("encode") for block in blocks]).combine_chunks()
            values = encoded.dictionary
            codes = encoded.indices.to_numpy().astype(np.min_scalar_type(len(values)))
        row_codes = broadcast_to_curves(xr.Variable(variable.dims, codes.reshape(variable.shape)), sizes)
        return cls(variable.attrs.get(HEADING_ATTRIBUTE, name), values, row_codes)

    @property
    def is_text(self) -> bool:
        """Whether the values are strings, not numbers or Booleans."""
        return self.values.type == pa.large_string()

    def format_rows(self, rows: IntArray) -> list[str]:
        """Return the label of each of `rows` as a string."""
        return _cast_to_text(self.values.take(self.codes[rows])).to_pylist()

    def format_values(self) -> list[str]:
        """Return the distinct values as strings."""
        return _cast_to_text(self.values).to_pylist()

    def match_rows(self, pattern: str) -> BoolArray:
        """Return the mask of the rows whose label contains a case-insensitive match of the RE2 `pattern`."""
        value_mask = np.array(pc.match_substring_regex(_cast_to_text(self.values), pattern, ignore_case=True))
        return value_mask[self.codes] if value_mask.any() else np.zeros(len(self.codes), bool)

    def compute_sort_key(self) -> FloatArray:
        """Return each row's rank in natural order, in which C2 precedes C10."""
        values = self.values
        if self.is_text and len(values) <= MAX_NATURAL_SORT_VALUES:
            values = pa.array(
                re.sub(r"\d+", lambda digits: digits[0].zfill(NATURAL_SORT_DIGITS), text.lower())
                for text in self.format_values()
            )
        return pc.rank(values, tiebreaker="dense").to_numpy().astype(np.float32)[self.codes]


@dataclass(frozen=True)
class CurveLabelIndex:
    """All labels of a screen's curves.

    Attributes
    ----------
    key_names
        The labels that say what was tested, such as the drug and the cell line. Curves that share them are replicates.
    displayed_names
        The labels for a table's columns: the keys, then the most informative others.
    identifying_names
        The labels that distinguish any two curves.
    """

    by_name: dict[str, EncodedLabel]
    key_names: list[str]
    displayed_names: list[str]
    identifying_names: list[str]

    @classmethod
    def from_dataset(cls, fitted: xr.Dataset) -> Self:
        """Encode the curve dimensions of `fitted` and the coordinates that lie along them."""
        sizes = get_curve_sizes(fitted)
        dims = list(map(str, sizes))
        coordinates = [str(name) for name, coord in fitted.coords.variables.items() if set(coord.dims) <= set(sizes)]
        labels = {
            name: EncodedLabel.from_variable(name, fitted[name].variable, sizes)
            for name in dict.fromkeys([*dims, *coordinates])
        }
        varying = {
            name: label for name, label in labels.items() if name not in UNINFORMATIVE_NAMES and len(label.values) > 1
        }
        key_names = _select_key_names(varying, dims)
        identifying_names = [name for dim in dims for name in _find_component_labels(labels[dim], varying) or [dim]]
        plate_names = [
            name for name in varying if name_patterns.matches_any_pattern(name_patterns.PLATE_PATTERNS, name)
        ]
        if len(key_names) < 2:
            # A text label with few values is a category, which says more than a measurement or another ID.
            by_priority = sorted(
                varying,
                key=lambda name: (name not in plate_names, not varying[name].is_text, len(varying[name].values)),
            )
            extra_names = [*identifying_names, *by_priority]
        else:
            extra_names = [*plate_names[:1], *identifying_names]
        displayed_names = list(dict.fromkeys([*key_names, *extra_names]))[: max(MAX_DISPLAYED_LABELS, len(key_names))]
        return cls(labels, key_names, displayed_names, identifying_names)

    @property
    def primary_names(self) -> list[str]:
        """The labels that name a curve: the keys, or else the first two of the keys and the identifying labels."""
        if len(self.key_names) > 1:
            return self.key_names
        return list(dict.fromkeys([*self.key_names, *self.identifying_names]))[:2]

    def format_names(self, rows: IntArray) -> list[str]:
        """Name the curves at `rows`."""
        return self._join_labels(rows, self.primary_names)

    def format_replicate_names(self, rows: IntArray) -> list[str]:
        """Name the curves at `rows` by the labels that distinguish them from their replicates."""
        names = [name for name in self.identifying_names if name not in self.key_names]
        return self._join_labels(rows, names or self.identifying_names)

    def find_replicates(self, row: int) -> IntArray:
        """Return the other rows that have the keys of `row`."""
        if not self.key_names:
            return np.zeros(0, np.int64)
        key_codes = [self.by_name[name].codes for name in self.key_names]
        return np.setdiff1d(np.flatnonzero(np.all([codes == codes[row] for codes in key_codes], axis=0)), row)

    def compute_replicate_groups(self, rows: IntArray) -> IntArray:
        """Return a group index for each of `rows`, which is equal for replicates."""
        if not self.key_names:
            return np.arange(len(rows))
        return factorise_combinations([self.by_name[name].codes[rows] for name in self.key_names])[0]

    def _join_labels(self, rows: IntArray, names: list[str]) -> list[str]:
        """Join the labels `names` of each row. A bare number is meaningless, so its label's title precedes it."""
        columns = [
            [text if label.is_text else f"{label.title} {text}" for text in label.format_rows(rows)]
            for label in map(self.by_name.__getitem__, names)
        ]
        return [" · ".join(texts) for texts in zip(*columns, strict=True)]


def _select_key_names(labels: dict[str, EncodedLabel], dims: list[str]) -> list[str]:
    """Select one label of each identity kind (a name in preference to an ID), and the labelled dimensions."""
    key_names = []
    for patterns in name_patterns.IDENTITY_PATTERN_GROUPS:
        matches = [name for pattern in patterns for name in labels if name_patterns.matches_pattern(pattern, name)]
        key_names += sorted(matches, key=lambda name: name_patterns.normalise_name(name).endswith(ID_SUFFIXES))[:1]
    candidates = [
        name
        for name in labels
        if name not in key_names and not name_patterns.matches_pattern(name_patterns.POINT_METADATA_PATTERN, name)
    ]
    key_names += [name for name in candidates if name in dims]
    if len(key_names) == 1:  # the second factor may have any name, such as "strain"
        key = labels[key_names[0]]
        key_names += [
            name for name in candidates if labels[name].is_text and not _is_functional_dependency(key, labels[name])
        ][:1]
    return key_names


def _is_functional_dependency(first: EncodedLabel, second: EncodedLabel) -> bool:
    """Whether rows with equal values of `first` always have equal values of `second`."""
    mapping = np.zeros(len(first.values), second.codes.dtype)
    mapping[first.codes] = second.codes
    return bool((mapping[first.codes] == second.codes).all())


def _find_component_labels(composite: EncodedLabel, labels: dict[str, EncodedLabel]) -> list[str]:
    """Return the `labels` that were joined with "|" to form `composite`, or [] if a varying component has none."""
    sample_rows = np.linspace(0, len(composite.codes) - 1, NAME_SAMPLE_SIZE).astype(int)
    name_by_texts = {tuple(label.format_rows(sample_rows)): name for name, label in reversed(labels.items())}
    components = zip_longest(*(text.split("|") for text in composite.format_rows(sample_rows)))
    varying = [texts for texts in components if len(set(texts)) > 1]
    return [name_by_texts[texts] for texts in varying] if all(texts in name_by_texts for texts in varying) else []


def _convert_to_arrow(values: np.ndarray) -> pa.Array:
    if values.dtype.kind in "biuf":
        return pa.array(values, from_pandas=True)
    if values.dtype.kind == "U":
        return pa.array(values).cast(pa.large_string())
    strings = pd.array(values.astype(object) if values.dtype.kind == "T" else values, "string")
    return pa.array(strings, pa.large_string())


def _cast_to_text(values: pa.Array) -> pa.Array:
    return values.cast(pa.large_string()).fill_null("")
