"""Identification of the control wells of a plate layout, which need no options if they have conventional names."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from eadrm_dist.core.units import split_dose_unit
from eadrm_dist.errors import InputError
from eadrm_dist.tables.cells.values import is_number
from eadrm_dist.tables.columns import name_patterns
from eadrm_dist.tables.columns.header import parse_unitless_numbers
from eadrm_dist.tables.options import TableOptions, format_cli_alternatives, format_cli_option

logger = logging.getLogger(__name__)

PLATE_COLUMN_NAME = "Plate"
WELL_COLUMN_NAME = "Well"
ROLE_COLUMN_NAME = "Role"

# Of the readings' range. With a smaller assay window, the vehicle is the bottom of the signal and not its top.
MIN_ASSAY_WINDOW_FRACTION = 0.25
SIGNAL_RANGE_QUANTILE = 0.95
LOW_DOSE_QUANTILE = 0.2


@dataclass(frozen=True)
class LayoutColumns:
    """The names of a layout's columns, by their roles."""

    dose: str
    substances: list[str]
    roles: list[str]
    conditions: list[str]  # such as the cell line
    control_label_columns: list[str]  # all in which a control may be named, the likeliest first

    @classmethod
    def from_wells(cls, wells: pd.DataFrame, reading_column: str, options: TableOptions) -> Self:
        """Classify the columns of `wells`, and raise unless exactly one holds doses."""
        columns = [name for name in wells if name not in (PLATE_COLUMN_NAME, WELL_COLUMN_NAME, reading_column)]
        doses = _filter_by_name(columns, [options.dose]) if options.dose else find_dose_names(columns)
        if len(doses) != 1:
            choices = doses or [name for name in columns if any(map(is_number, wells[name]))]
            raise InputError(
                f"The layout needs one column or grid of doses, with a name such as `Conc (uM)`, and has {len(doses)}. "
                + (f"Choose {format_cli_alternatives('dose', choices)}." if choices else "Add one.")
            )
        conditions = [
            name
            for patterns in name_patterns.CONDITION_PATTERN_GROUPS
            for name in _filter_by_patterns(columns, patterns)
        ]
        text_columns = [
            name
            for name in columns
            if name not in (*doses, *conditions)
            and not name_patterns.matches_pattern(name_patterns.SOURCE_PLATE_PATTERN, name)
            and not all(map(is_number, filter(None, wells[name].unique())))
        ]
        roles = _filter_by_name(columns, [options.role]) or _filter_by_patterns(columns, name_patterns.ROLE_PATTERNS)
        substances = _filter_by_patterns(columns, name_patterns.SUBSTANCE_PATTERNS)
        substances = substances or [name for name in text_columns if name not in roles][:1]
        label_columns = roles if options.role and roles else [*roles, *substances, *text_columns, *doses]
        return cls(doses[0], substances, roles, conditions, list(dict.fromkeys(label_columns)))


class LayoutControls(NamedTuple):
    """The wells of one kind of control, and the column and labels that identify them."""

    well_mask: pd.Series
    column: str = ""
    labels: tuple[str, ...] = ()


def find_dose_names(names: list[str]) -> list[str]:
    """Return the conventional dose names among `names`, or else those that have a word for doses."""
    return _filter_by_patterns(names, name_patterns.DOSE_PATTERNS) or list(filter(name_patterns.is_dose_name, names))


def assign_control_roles(
    wells: pd.DataFrame, reading_column: str, options: TableOptions
) -> tuple[pd.DataFrame, TableOptions]:
    """Return the table of `wells` to read, and `options` with the names of its controls.

    Vehicle wells that cannot normalise their plate become the zero dose of each curve on it.
    """
    columns = LayoutColumns.from_wells(wells, reading_column, options)
    doses_by_text = {
        text: max(parse_unitless_numbers([split_dose_unit(text)[0]]), default=np.nan)
        for text in wells[columns.dose].unique()
    }
    doses = wells[columns.dose].map(doses_by_text)
    readings = wells[reading_column]
    negative, positive, day0 = _find_controls(wells, doses, columns, options)
    is_control = negative.well_mask | positive.well_mask | day0.well_mask
    is_zero_dose = (doses == 0) & ~is_control & (not options.log_dose)
    is_sample = doses.notna() & ~is_zero_dose & ~is_control
    if columns.substances:  # wells such as `empty` would otherwise be curves with only a zero dose
        substances = wells[columns.substances[0]]
        is_sample_substance = substances.isin(substances[is_sample].unique())
        wells.loc[is_zero_dose & (substances != "") & ~is_sample_substance, columns.dose] = ""

    if negative.labels and (options.negative or options.day0 or _has_assay_window(readings, negative, positive)):
        if not options.negative:
            _check_single_substance(wells, columns, negative, is_sample)
            _check_controls_not_swapped(readings, doses.where(is_sample), negative, positive)
        full_effect = f", and the full effect in {', '.join(positive.labels)}" if positive.labels else ""
        logger.info("Controls: no effect in %s%s.", ", ".join(negative.labels), full_effect)
        role_column = _write_role_column(wells, columns, negative, positive, day0)
        options = replace(options, negative=negative.labels, positive=positive.labels, role=role_column)
        wells = _copy_shared_wells(wells, is_zero_dose, columns.substances, wells[is_sample], columns.conditions)
        return _split_plates_by_conditions(wells, columns.conditions, options)

    if options.positive or options.normalise != "fraction":
        raise InputError("To normalise the plates, name the wells without effect: --negative ROLE.")
    if negative.labels:
        labels = ", ".join(negative.labels)
        logger.info("The wells of %s have little signal, so they are each curve's zero dose.", labels)
    else:
        logger.info("The layout names no usual control, so the readings are not normalised. See --negative.")
    label_columns = [*columns.substances, *columns.roles]
    wells.loc[negative.well_mask, label_columns] = ""
    wells.loc[negative.well_mask, columns.dose] = "vehicle"
    wells.loc[positive.well_mask, columns.dose] = ""
    is_shared = is_zero_dose | negative.well_mask
    return _copy_shared_wells(wells, is_shared, label_columns, wells[is_sample], columns.conditions), options


def _filter_by_name(texts: Iterable[str], names: Iterable[str | None]) -> list[str]:
    lower_names = {name.lower() for name in names if name}
    return [text for text in texts if text.lower() in lower_names]


def _filter_by_patterns(texts: Iterable[str], patterns: Sequence[str]) -> list[str]:
    return name_patterns.find_best_matches(patterns, {text: text for text in texts})


def _find_controls(
    wells: pd.DataFrame, doses: pd.Series, columns: LayoutColumns, options: TableOptions
) -> tuple[LayoutControls, LayoutControls, LayoutControls]:
    """Return the negative, the positive and the day-0 wells. Each kind may be named in a different column."""
    dose_counts = {column: doses.groupby(wells[column]).nunique() for column in columns.control_label_columns}
    no_wells = pd.Series(False, wells.index)

    def find_wells(names: Sequence[str], default_patterns: Sequence[str], is_excluded: pd.Series) -> LayoutControls:
        for pattern in [""] if names else default_patterns:  # `DMSO` in any column outranks `control` in any other
            for column, counts in dose_counts.items():
                # By default, a substance with a series of doses is a sample, whatever its name.
                labels = (
                    _filter_by_name(counts.index, names)
                    if names
                    else _filter_by_patterns(counts.index[counts.to_numpy() < 2], [pattern])
                )
                if (mask := wells[column].isin(labels) & ~is_excluded).any():
                    return LayoutControls(mask, column, tuple(names or labels))
        return LayoutControls(no_wells, "", tuple(names))

    # Blanks and day-0 wells often contain the vehicle too, so they are found first.
    day0 = find_wells([options.day0] if options.day0 else [], (), no_wells)
    positive_patterns = () if options.negative else name_patterns.POSITIVE_CONTROL_PATTERNS
    positive = find_wells(options.positive, positive_patterns, day0.well_mask)
    is_assigned = day0.well_mask | positive.well_mask
    return find_wells(options.negative, name_patterns.NEGATIVE_CONTROL_PATTERNS, is_assigned), positive, day0


def _has_assay_window(readings: pd.Series, negative: LayoutControls, positive: LayoutControls) -> bool:
    """Return whether the controls span the effect. They do not for an agonist next to blanks, or for an inhibition."""
    if positive.labels and not _filter_by_patterns(positive.labels, [name_patterns.BLANK_PATTERN]):
        return True
    signal = readings - (readings[positive.well_mask].median() if positive.labels else 0)
    signal_range = signal.abs().quantile(SIGNAL_RANGE_QUANTILE)
    return abs(signal[negative.well_mask].median()) > MIN_ASSAY_WINDOW_FRACTION * signal_range


def _check_single_substance(
    wells: pd.DataFrame, columns: LayoutColumns, negative: LayoutControls, is_sample: pd.Series
) -> None:
    """Raise if wells with the generic role `control` hold several substances, such as a solvent and a poison."""
    is_specific = _filter_by_patterns(negative.labels, name_patterns.NEGATIVE_CONTROL_PATTERNS[:1])
    for column in columns.substances if negative.column in columns.roles and not is_specific else ():
        substances = sorted(set(wells[column][negative.well_mask]) - set(wells[column][is_sample]) - {""})
        if len(substances) > 1:
            raise InputError(
                f"The wells called {negative.labels[0]!r} hold several substances. Say which shows no effect, as "
                f"{format_cli_alternatives('negative', substances)}, and name any that shows the full effect with "
                "--positive."
            )


def _check_controls_not_swapped(
    readings: pd.Series, doses: pd.Series, negative: LayoutControls, positive: LayoutControls
) -> None:
    """Raise if the lowest `doses` read like the `positive` wells. Many labs call their highest signal positive."""
    if not _filter_by_patterns(positive.labels, name_patterns.POSITIVE_CONTROL_PATTERNS[:1]):
        return
    deviations = readings - readings[doses <= doses.quantile(LOW_DOSE_QUANTILE)].median()
    if abs(deviations[positive.well_mask].median()) < abs(deviations[negative.well_mask].median()):
        swapped, unchanged = (
            f"{format_cli_option('negative', *no_effect.labels)} {format_cli_option('positive', *full_effect.labels)}"
            for no_effect, full_effect in ((positive, negative), (negative, positive))
        )
        raise InputError(
            f"The lowest doses read more like the wells called {positive.labels[0]!r} than those called "
            f"{negative.labels[0]!r}. If the former show no effect, give {swapped}. Otherwise give {unchanged}."
        )


def _write_role_column(wells: pd.DataFrame, columns: LayoutColumns, *controls: LayoutControls) -> str:
    """Write the labels of all `controls` into one column of `wells`, and return its name."""
    candidates = (controls[0].column, *columns.control_label_columns)
    role_column = next((name for name in candidates if name and name != columns.dose), ROLE_COLUMN_NAME)
    roles = wells[role_column].copy() if role_column in wells else pd.Series("sample", wells.index)
    for control in controls:
        if control.column:
            roles[control.well_mask] = wells[control.column]
    wells[role_column] = roles
    return role_column


def _split_plates_by_conditions(
    wells: pd.DataFrame, conditions: list[str], options: TableOptions
) -> tuple[pd.DataFrame, TableOptions]:
    """Normalise each condition on a plate to its own vehicle wells. Blanks without a condition serve them all."""
    roles = wells[options.role]
    negative = wells[roles.isin(_filter_by_name(roles.unique(), options.negative))]
    varying = [column for column in conditions if negative.groupby(PLATE_COLUMN_NAME)[column].nunique().max() > 1]
    if not varying or options.plate:
        return wells, options
    is_positive = roles.isin(_filter_by_name(roles.unique(), options.positive))
    wells = _copy_shared_wells(wells, is_positive, varying, negative, [])
    return wells, replace(options, plate=(PLATE_COLUMN_NAME, *varying))


def _copy_shared_wells(
    wells: pd.DataFrame, mask: pd.Series, columns: list[str], targets: pd.DataFrame, match_columns: list[str]
) -> pd.DataFrame:
    """Copy each well in `mask` whose first of `columns` is empty, once for each value of `columns` in `targets`.

    A well is copied only for the targets on its plate, with which it also agrees in any of `match_columns` it fills.
    """
    if not columns or not (is_shared := mask & (wells[columns[0]] == "")).any():
        return wells
    unfilled = [column for column in match_columns if (wells.loc[is_shared, column] == "").any()]
    keys = targets[[PLATE_COLUMN_NAME, *match_columns, *columns]].drop_duplicates()
    copies = wells[is_shared].drop(columns=[*columns, *unfilled]).merge(keys)
    return pd.concat([wells[~is_shared], copies], ignore_index=True)
