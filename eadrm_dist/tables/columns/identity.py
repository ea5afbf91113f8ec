"""The identity of a table's curves: the columns whose values together name a curve."""

import logging
from collections.abc import Mapping

import numpy as np
import pandas as pd

from eadrm_dist.core.points import IntArray
from eadrm_dist.tables.cells.values import is_number, is_number_or_missing
from eadrm_dist.tables.columns import name_patterns
from eadrm_dist.tables.columns.header import (
    TableHeader,
)
from eadrm_dist.tables.options import format_cli_option

logger = logging.getLogger(__name__)

MIN_CURVE_DOSES = 3  # a group of rows with fewer distinct doses is not a dose-response curve
MIN_RETAINED_FRACTION = 0.5  # of the rows of the curves that a column splits, which must still be in curves
TYPE_SAMPLE_SIZE = 100  # values that decide whether a column is numeric


def infer_identity_columns(header: TableHeader, columns: list[int], dose_column: int | None) -> list[int]:
    """Return those of `columns` that identify a curve, judging by their names and the first rows.

    `dose_column` is None for a wide table. Raise if several columns could identify a curve and none has a
    conventional name.
    """
    filled = [column for column in columns if any(map(_has_value, header.get_sample_cells(column)))]
    # A substance column is used even if it starts empty, since the first rows of a plate may all be controls.
    groups = [
        header.find_conventional_columns(name_patterns.SUBSTANCE_PATTERNS, filled)
        or header.find_conventional_columns(name_patterns.SUBSTANCE_PATTERNS, columns),
        *(header.find_conventional_columns(patterns, filled) for patterns in name_patterns.CONDITION_PATTERN_GROUPS),
    ]
    identity = [group[0] for group in groups if group]
    candidates = [
        column
        for column in filled
        if not name_patterns.matches_pattern(name_patterns.POINT_METADATA_PATTERN, header.cells[column])
    ]
    if dose_column is not None and (combination := _find_combination(header, identity, candidates, dose_column)):
        return combination
    if identity:
        return identity

    numeric = list(filter(header.is_numeric, candidates))
    identity = [column for column in candidates if column not in numeric]
    if dose_column is None:
        identity = identity or _find_matrix_row_doses(header, numeric)
    elif not identity:  # numbers that never repeat are row numbers or measurements
        identity = [column for column in numeric if len(set(cells := header.get_sample_cells(column))) < len(cells)]
    if dose_column is not None:
        separators = _select_in_sample(header, [], identity, dose_column)
        identity = [column for column in identity if not _is_dose_index(header, column, separators, dose_column)]
    roles = header.find_conventional_columns(name_patterns.ROLE_PATTERNS)
    identity = [column for column in identity if column not in roles] or identity
    if len(identity) > 1:
        identity += [] if dose_column is None else _select_in_sample(header, identity, numeric, dose_column)
        option = format_cli_option(
            "curve", *map(header.get_column_name, identity), *header.source.default_identity_names
        )
        raise header.make_error(
            f"a curve could be identified by any of {header.format_column_names(identity)}. "
            f"Give {option}, or those of them that do."
        )
    return identity


def select_separating_columns(
    curves: IntArray, doses: np.ndarray | None, labels: Mapping[str, np.ndarray]
) -> list[str]:
    """Return a short list of `labels` that divides `curves` into all the dose-response curves that they pool.

    Each array has one value per row, `labels` hold text, and `doses` is None if each row is a whole curve. A label
    that would break curves into single doses is not selected, unless it is the dose of a second substance.
    """
    dose_codes = np.zeros(len(curves), np.int64) if doses is None else pd.factorize(doses, use_na_sentinel=False)[0]

    def count_doses(groups: IntArray) -> IntArray:
        return _count_subgroups(groups, _split_groups(groups, dose_codes))

    def rank_label(name: str) -> tuple[bool, float, np.integer]:
        groups = _split_groups(curves, labels[name])
        return (
            all(map(is_number_or_missing, labels[name][:TYPE_SAMPLE_SIZE])),
            -count_doses(groups).mean(),
            -groups.max(),
        )

    selected = []
    for name in sorted(labels, key=rank_label):
        groups = _split_groups(curves, labels[name])
        if not (is_split := _count_subgroups(curves, groups) > 1).any():
            continue
        is_retained = count_doses(groups) >= np.minimum(count_doses(curves), MIN_CURVE_DOSES)
        is_second_dose = name_patterns.is_dose_name(name) and (
            _split_groups(groups, dose_codes).max() > _split_groups(curves, dose_codes).max()
            and count_doses(groups).max() >= MIN_CURVE_DOSES
        )
        if is_second_dose or is_retained[is_split].mean() >= MIN_RETAINED_FRACTION:
            selected.append(name)
            curves = groups
    return [name for name in labels if name in selected]


def _split_groups(groups: IntArray, values: np.ndarray) -> IntArray:
    """Number the distinct pairs of `groups` and `values` from 0."""
    codes, unique_values = pd.factorize(values)
    return pd.factorize(groups.astype(np.int64) * len(unique_values) + codes)[0]


def _count_subgroups(groups: IntArray, subgroups: IntArray) -> IntArray:
    """Return, for each row, the number of distinct `subgroups` in its group."""
    return np.bincount(groups[np.unique(subgroups, return_index=True)[1]])[groups]


def _has_value(cell: str) -> bool:
    return is_number(cell) or not is_number_or_missing(cell)


def _select_in_sample(header: TableHeader, identity: list[int], candidates: list[int], dose_column: int) -> list[int]:
    """Apply `select_separating_columns` to `candidates`, in the sample curves that have a series of doses."""
    rows = np.array([row for row in header.sample_rows if row[dose_column]], object).reshape(-1, len(header.cells))
    curves = np.zeros(len(rows), np.int64)
    for column in identity:
        curves = _split_groups(curves, rows[:, column])
    # The sample may show only one dose of a curve, which is no evidence of how a column relates to the doses.
    has_series = _count_subgroups(curves, _split_groups(curves, rows[:, dose_column])) >= MIN_CURVE_DOSES
    if not has_series.any():
        return []
    rows, curves = rows[has_series], curves[has_series]
    columns = {header.get_column_name(column): column for column in candidates}
    labels = {name: rows[:, column] for name, column in columns.items()}
    return [columns[name] for name in select_separating_columns(curves, rows[:, dose_column], labels)]


def _find_combination(header: TableHeader, identity: list[int], candidates: list[int], dose_column: int) -> list[int]:
    """Return `identity` with the substances and further doses of a drug combination, or nothing if there is none."""
    complete = [column for column in candidates if all(row[column] for row in header.sample_rows if row[dose_column])]
    if not (doses := [column for column in complete if name_patterns.is_dose_name(header.cells[column])]):
        return []
    identity = identity + header.find_conventional_columns([name_patterns.COMBINED_SUBSTANCE_PATTERN], complete)
    if not identity or not (doses := _select_in_sample(header, identity, doses, dose_column)):
        return []
    _log_combination(header, doses)
    return identity + doses


def _find_matrix_row_doses(header: TableHeader, numeric_columns: list[int]) -> list[int]:
    """Return the first of `numeric_columns` if it holds doses, as in a dose-by-dose matrix."""
    if not numeric_columns or not header.holds_dose_series(numeric_columns[0]):
        return []
    _log_combination(header, numeric_columns[:1])
    return numeric_columns[:1]


def _log_combination(header: TableHeader, dose_columns: list[int]) -> None:
    logger.warning(
        "%s is read as a drug combination, with one curve for each second dose in %s. No synergy is computed.",
        header.source.name,
        header.format_column_names(dose_columns),
    )


def _is_dose_index(header: TableHeader, column: int, identity: list[int], dose_column: int) -> bool:
    """Return whether `column` determines the dose within each curve of `identity`, in the sample rows."""

    def count_distinct(*columns: int) -> int:
        rows = (row for row in header.sample_rows if row[dose_column])
        return len({tuple(row[index] for index in (*identity, *columns)) for row in rows})

    value_count = count_distinct(column)
    dose_count = count_distinct(dose_column)
    # On its own, a column with more values than there are doses may name the compounds of a large shuffled table.
    is_comparable = bool(identity) or value_count == dose_count
    has_series = dose_count >= MIN_CURVE_DOSES * count_distinct()
    return is_comparable and has_series and count_distinct(column, dose_column) == value_count
