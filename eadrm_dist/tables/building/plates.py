"""The plate, position and role of each well, normalisation to the plate's controls, and plate quality statistics."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr

from eadrm_dist.core.points import BoolArray, FloatArray, IntArray
from eadrm_dist.core.response_scale import GROWTH_RATE_SCALE, ResponseScale, compute_growth_rate
from eadrm_dist.errors import InputError
from eadrm_dist.store.legacy_formats import upgrade_metadata
from eadrm_dist.tables.building.curve_qc import scale_to_lowest_dose
from eadrm_dist.tables.building.rows import ArraysByName, TableRows, broadcast_columns
from eadrm_dist.tables.cells.values import (
    ARROW_STRING_TYPE,
    cast_to_string,
    convert_to_numpy,
    factorise_strings,
    is_in_ignoring_case,
    join_key_columns,
)
from eadrm_dist.tables.columns import name_patterns
from eadrm_dist.tables.columns.schema import TableSchema
from eadrm_dist.tables.options import TableOptions, format_cli_option
from eadrm_dist.tables.wells import parse_well_positions

logger = logging.getLogger(__name__)

MAX_EXAMPLE_ROLES = 20
MAX_LOGGED_PLATES = 10
MIN_GOOD_Z_PRIME = 0.5
SCALED_TO_LOWEST_ATTRIBUTE = "scaled_to_lowest"  # on `response`

PLATE_VARIABLE_DESCRIPTIONS = frozendict(
    {
        "plates": "name of the plate",
        "plate_usable": "whether the plate has controls to normalise to",
        "plate_negative": "average raw value of the negative controls",
        "plate_positive": "average raw value of the positive controls",
        "plate_negative_cv": "coefficient of variation of the negative controls",
        "plate_positive_cv": "coefficient of variation of the positive controls",
        "plate_z_prime": "Z′ factor of the controls",
        "plate_signal_to_background": "ratio of the greater mean of the controls to the lesser",
        "plate_day0": "average raw value of the day-0 wells",
        "plate_culture": "number shared by plates of the same cells, which may share day-0 wells",
        "control_raw": "raw value of the control well",
        "control_weight": "zero where the control well does not count",
        "control_is_positive": "whether the well is a positive control",
        "control_is_day0": "whether the well was measured at the start",
        "control_plate": "index of the control well's plate along `plates`",
        "control_row": "row of the control well, from 1; 0 if not known",
        "control_column": "column of the control well, from 1; 0 if not known",
    }
)
# The variables from which the others are computed.
_INPUT_VARIABLES = (
    "plates",
    "plate_culture",
    *(name for name in PLATE_VARIABLE_DESCRIPTIONS if name.startswith("control")),
)


class WellRole(IntEnum):
    """What a well is used for."""

    OTHER = 0
    NEGATIVE = 1
    POSITIVE = 2
    DAY0 = 3
    SAMPLE = 4


_CONTROL_ROLES = (WellRole.NEGATIVE, WellRole.POSITIVE, WellRole.DAY0)


@dataclass(frozen=True)
class WellColumns:
    """The indices of the columns that describe a well."""

    role: int
    plate: list[int]
    position: list[int]  # one column of well names, or a row and a column
    conditions: list[int]  # such as the cell line: controls under one condition cannot normalise another

    @classmethod
    def from_schema(cls, schema: TableSchema, options: TableOptions) -> Self:
        """Find the columns that `options` name, or else those with conventional names."""
        header = schema.header
        find_columns = header.find_conventional_columns

        def has_negative_controls(column: int) -> bool:
            cells = pa.array(header.get_sample_cells(column), ARROW_STRING_TYPE)
            return bool(is_in_ignoring_case(cells, options.negative).any())

        position = (
            list(map(header.get_column_index, options.well))
            or find_columns(name_patterns.WELL_PATTERNS)[:1]
            or name_patterns.find_row_and_column(dict(enumerate(header.cells)))
        )
        candidates = [
            *find_columns(name_patterns.ROLE_PATTERNS),
            *find_columns(name_patterns.SUBSTANCE_PATTERNS),
            *schema.identity_columns[:1],
        ]
        if options.role:
            roles = [header.get_column_index(options.role)]
        elif options.negative or options.samples:
            roles = [*filter(has_negative_controls, candidates), *candidates]
        else:  # every well is a sample, so any column serves
            roles = position
        if not roles:
            raise header.make_not_found_error("column of well roles", "Name it with --role.")
        plate = list(map(header.get_column_index, options.plate))
        if not plate and (options.negative or options.layout is not None):
            plate = find_columns(name_patterns.PLATE_PATTERNS)
            header.require_unambiguous("plate", plate)
        conditions = [column for group in name_patterns.CONDITION_PATTERN_GROUPS for column in find_columns(group)]
        conditions += [
            column
            for column in schema.identity_columns
            if plate
            and column not in (*candidates, *roles, *conditions)
            and not name_patterns.matches_any_pattern(name_patterns.PLATE_PATTERNS, header.cells[column])
        ]
        if options.layout is None:
            names = (header.format_column_names(columns) or "no column" for columns in (roles[:1], plate, position))
            logger.info("Roles from %s; plates from %s; positions from %s.", *names)
        return cls(roles[0], plate, position, conditions)


class WellReader:
    """Assigns the rows of one or more tables to plates and roles."""

    def __init__(self, options: TableOptions, has_multiple_files: bool) -> None:
        self.plate_indices: dict[str, int] = {}  # in order of first appearance
        self.example_roles: list[str] = []  # for the error if the controls are not found
        self._conditions_by_plate: dict[int, dict[str, str]] = {}  # keyed by the normalised column name
        self._options = options
        self._has_multiple_files = has_multiple_files

    def split_samples_and_controls(self, rows: TableRows, columns: WellColumns) -> tuple[TableRows, ArraysByName]:
        """Return the sample rows, and the raw value, role, weight and location of each control well."""
        roles = self._parse_roles(rows, columns)
        samples = rows.filter_rows(roles == WellRole.SAMPLE)
        if not self._options.negative:
            return samples, {}
        self._record_conditions(rows.filter_rows(np.isin(roles, (WellRole.NEGATIVE, WellRole.DAY0))), columns)
        is_control = np.isin(roles, _CONTROL_ROLES)
        controls = rows.filter_rows(is_control)
        locations = self.parse_well_locations(controls, columns)
        return samples, broadcast_columns(
            raw=controls.parse_responses(), role=roles[is_control], weight=controls.parse_weights(), **locations
        )

    def extract_series_labels(self, rows: TableRows, columns: WellColumns) -> pa.Array:
        """Return the part of each row's role that the first group of the option `samples` captures."""
        texts, indices = factorise_strings(rows.columns[columns.role])
        labels = [match and (match[1] or "") for match in self._match_samples(texts)]
        return pa.array(labels, ARROW_STRING_TYPE).take(indices)

    def parse_well_locations(self, rows: TableRows, columns: WellColumns) -> ArraysByName:
        """Return the `plate` index, `row` and `column` of each well. Unknown positions are 0."""
        # Files often number their plates from 1, so the same name in two files is not the same plate.
        keys = [rows.make_file_column()] if self._has_multiple_files or not columns.plate else []
        names, indices = factorise_strings(join_key_columns(keys + [rows.columns[index] for index in columns.plate]))
        plates = np.array([self.plate_indices.setdefault(name, len(self.plate_indices)) for name in names], np.int32)
        positions = [rows.parse_column(index, parse_well_positions) for index in columns.position]
        positions = positions or [np.zeros((len(indices), 2), int)]
        row, column = positions[0].T if len(positions) == 1 else (position.sum(axis=1) for position in positions)
        return {"plate": plates[indices], "row": row.astype(np.int16), "column": column.astype(np.int16)}

    def build_name_coordinate(self) -> xr.Variable:
        """Return the coordinate `plates`, into which the plate indices point."""
        names = np.array(list(self.plate_indices), object)
        return xr.Variable("plates", names, {"long_name": PLATE_VARIABLE_DESCRIPTIONS["plates"]})

    def compute_culture_ids(self) -> IntArray:
        """Return an ID for each plate, shared by the plates with the same conditions other than time."""
        keys = []
        for plate in self.plate_indices.values():
            conditions = sorted(self._conditions_by_plate.get(plate, {}).items())
            keys.append(str([item for item in conditions if not _is_time_name(item[0])]))
        return pd.factorize(np.array(keys, object))[0].astype(np.int32)

    def check_duplicate_wells(
        self, controls: list[ArraysByName], table: Iterable[TableRows], columns: WellColumns
    ) -> None:
        """Raise if a plate has a control well twice and other columns separate the duplicates, or else warn.

        `table` is read only if there are duplicates.
        """
        if not columns.position or not controls:
            return
        location_keys = ["plate", "row", "column"]
        wells = pd.DataFrame({key: np.concatenate([batch[key][:, 0] for batch in controls]) for key in location_keys})
        if not wells[wells["column"] > 0].duplicated().any():
            return
        labels = []
        for rows in table:
            control_rows = rows.filter_rows(np.isin(self._parse_roles(rows, columns), _CONTROL_ROLES))
            texts = {
                column: convert_to_numpy(cast_to_string(control_rows.columns[column]))
                for column in rows.schema.label_columns.values()
            }
            labels.append(pd.DataFrame(texts))
        wells = pd.concat([wells, pd.concat(labels, ignore_index=True)], axis=1)
        # A column that differs from well to well, such as a time stamp, does not identify plates.
        candidates = [column for column in labels[0] if 2 * wells.groupby(["plate", column]).ngroups <= len(wells)]
        separators: list[int] = []
        while duplicate_count := wells.duplicated([*location_keys, *separators]).sum():
            scores = {
                column: (wells.duplicated([*location_keys, *separators, column]).sum(), wells[column].nunique())
                for column in candidates
            }
            if not scores or min(scores.values())[0] == duplicate_count:
                break
            separators.append(min(scores, key=scores.__getitem__))
        if separators:
            header = rows.schema.header
            option = format_cli_option("plate", *map(header.get_column_name, [*separators, *columns.plate]))
            raise header.make_error(
                "a plate has the same well twice, so it is several plates, which differ in "
                f"{header.format_column_names(separators)}. Give {option}."
            )
        logger.warning(
            "%s control wells occur more than once on their plate, and count each time.", f"{duplicate_count:,}"
        )

    def _parse_roles(self, rows: TableRows, columns: WellColumns) -> np.ndarray:
        """Return the `WellRole` of each row."""
        options = self._options
        texts, indices = factorise_strings(rows.columns[columns.role])
        self.example_roles = self.example_roles or texts[:MAX_EXAMPLE_ROLES]
        day0 = [options.day0] if options.day0 and "day0" not in rows.schema.auxiliary_columns else []
        labels = pa.array(texts, ARROW_STRING_TYPE)
        masks = [is_in_ignoring_case(labels, names) for names in (options.negative, options.positive, day0)]
        masks.append(np.array(self._match_samples(texts), bool))
        return np.select(masks, [*_CONTROL_ROLES, WellRole.SAMPLE], WellRole.OTHER).astype(np.int8)[indices]

    def _match_samples(self, roles: list[str]) -> list[re.Match[str] | None]:
        return list(map(re.compile(self._options.samples or ".*", re.DOTALL).fullmatch, roles))

    def _record_conditions(self, controls: TableRows, columns: WellColumns) -> None:
        """Record the conditions of each plate's `controls`, and raise if they differ and no option allows it."""
        header = controls.schema.header
        plates = self.parse_well_locations(controls, columns)["plate"]
        for column in columns.conditions:
            texts, indices = factorise_strings(controls.columns[column])
            key = name_patterns.normalise_name(header.get_column_name(column))
            may_vary = self._options.plate or (self._options.day0 and _is_time_name(key) and "0" in texts)
            for plate, index in np.unique([plates, indices], axis=1).T.tolist():
                first_value = self._conditions_by_plate.setdefault(plate, {}).setdefault(key, texts[index])
                if first_value != texts[index] and not may_vary:
                    option = format_cli_option("plate", *map(header.get_column_name, [column, *columns.plate]))
                    raise header.make_error(
                        f"the controls of one plate differ in {header.format_column_names([column])}. Say which wells "
                        f"share their controls: {option} normalises each kind to its own."
                    )


def _is_time_name(name: str) -> bool:
    return name_patterns.matches_pattern(name_patterns.TIME_PATTERN, name)


def normalise_plates(screen: xr.Dataset) -> xr.Dataset:
    """Normalise a screen's wells again, from their raw values.

    Parameters
    ----------
    screen : xarray.Dataset
        A screen that was read from raw plates, or some of its curves. It may be lazy. A control well does not count
        if its `control_weight` is zero.

    Returns
    -------
    xarray.Dataset
        The screen with a new `response` and new `plate_` coordinates. Where no control changed, no value does.

    Examples
    --------
    >>> weight = screen.control_weight.where(screen.control_row != 1, 0)  # doctest: +SKIP
    >>> normalise_plates(screen.assign_coords(control_weight=weight))  # doctest: +SKIP
    """
    plates = PlateControls.from_dataset(screen)
    inputs = [screen[name].variable for name in ("raw", "well_plate", "day0") if name in screen.variables]
    response = xr.apply_ufunc(plates.normalise_signal, *inputs, dask="parallelized", output_dtypes=[float])
    if screen["response"].attrs.get(SCALED_TO_LOWEST_ATTRIBUTE):
        response = scale_to_lowest_dose(response, screen["dose"].variable, screen["weight"].variable, plates.scale)
    return screen.assign(response=screen["response"].copy(data=response.data)).assign_coords(plates.build_coordinates())


@dataclass(frozen=True)
class PlateControls:
    """The control wells of a screen, and the signal levels and quality statistics of each plate."""

    control_arrays: ArraysByName  # keyed by names in `PLATE_VARIABLE_DESCRIPTIONS`
    scale: ResponseScale
    average: str  # `mean` or `median`
    has_positive_controls: bool  # without them, the full effect is a raw value of zero

    @classmethod
    def from_dataset(cls, screen: xr.Dataset) -> Self:
        """Load the controls that `screen` records, and raise if it has none."""
        if "control_raw" not in screen.variables:
            raise InputError("The screen has no plates. Import it with its control wells: see --negative.")
        screen = upgrade_metadata(screen)
        arrays = {name: screen[name].to_numpy() for name in _INPUT_VARIABLES if name in screen.variables}
        scale = ResponseScale.from_attributes(screen["response"].attrs)
        has_positives = bool(arrays["control_is_positive"].any())
        if not (average := screen["plate_negative"].attrs.get("average")):
            raise InputError("The store does not say how its curves were normalised. Import its tables again.")
        return cls(arrays, scale, average, has_positives)

    @cached_property
    def no_effect_signal(self) -> FloatArray:
        """The average of each plate's negative controls."""
        return self._negative_statistics[self.average].to_numpy()

    @cached_property
    def full_effect_signal(self) -> FloatArray:
        """The average of each plate's positive controls, or zero if the screen has none."""
        if not self.has_positive_controls:
            return np.zeros(len(self.no_effect_signal))
        return self._positive_statistics[self.average].to_numpy()

    @cached_property
    def day0_signal(self) -> FloatArray | None:
        """The average of each plate's day-0 wells, or else of those of all plates of the same culture."""
        if (is_day0 := self.control_arrays.get("control_is_day0")) is None:
            return None
        cultures = self.control_arrays["plate_culture"]
        by_plate = self._compute_statistics(is_day0)[self.average].to_numpy()
        by_culture = self._compute_statistics(is_day0, cultures)[self.average].to_numpy()
        return np.where(np.isnan(by_plate), by_culture[cultures], by_plate)

    @cached_property
    def is_usable(self) -> BoolArray:
        """Whether each plate's controls differ and, for growth rates, its untreated cells grew."""
        if self.day0_signal is None:
            return np.abs(self.no_effect_signal - self.full_effect_signal) > 0
        return (self.no_effect_signal > self.day0_signal) & (self.day0_signal > self.full_effect_signal)

    def normalise_signal(self, raw: FloatArray, plate: IntArray, day0: FloatArray | None = None) -> FloatArray:
        """Convert `raw` to `scale` with the controls of each value's `plate`. Unusable plates give NaN."""
        no_effect = np.where(self.is_usable, self.no_effect_signal, np.nan)[plate]
        full_effect = self.full_effect_signal[plate]
        if self.scale == GROWTH_RATE_SCALE:
            initial = day0 if self.day0_signal is None else self.day0_signal[plate]
            assert initial is not None
            return compute_growth_rate(raw - full_effect, initial - full_effect, no_effect - full_effect)
        return self.scale.from_fraction((raw - full_effect) / (no_effect - full_effect))

    def build_coordinates(self) -> dict[str, xr.Variable]:
        """Return the plate and control variables. As data variables, `where` would broadcast them to every curve."""
        negative, positive = self._negative_statistics, self._positive_statistics
        means = pd.concat([negative["mean"], positive["mean"]], axis=1)
        values = self.control_arrays | {
            "plate_usable": self.is_usable,
            "plate_negative": self.no_effect_signal,
            "plate_positive": self.full_effect_signal,
            "plate_negative_cv": negative["std"] / negative["mean"].abs(),
            "plate_positive_cv": positive["std"] / positive["mean"].abs(),
            "plate_z_prime": self._z_prime,
            "plate_signal_to_background": means.max(axis=1, skipna=False) / means.min(axis=1, skipna=False),
            "plate_day0": self.day0_signal,
        }
        coordinates = {
            name: xr.Variable(
                "plates" if name.startswith("plate") else "controls", np.array(values[name]), {"long_name": description}
            )
            for name, description in PLATE_VARIABLE_DESCRIPTIONS.items()
            if values.get(name) is not None
        }
        coordinates["plate_negative"].attrs["average"] = self.average
        return coordinates

    def log_quality_summary(self, has_samples: BoolArray) -> None:
        """Log the plates' Z′ factors, and warn of the unusable plates among those in `has_samples`."""
        quality = ""
        if len(z_prime := self._z_prime.dropna()):
            poor_count = (z_prime < MIN_GOOD_Z_PRIME).sum()
            quality = f"; median Z′ {z_prime.median():.2f}, and {poor_count:,} below {MIN_GOOD_Z_PRIME}"
        logger.info("Plates normalised: %s%s.", f"{self.is_usable.sum():,}", quality)
        if len(unusable := self.control_arrays["plates"][has_samples & ~self.is_usable]):
            logger.warning(
                "Plates whose controls are missing or %s: %s (%s%s). Their wells keep their raw values, and have no "
                "response.",
                "do not differ" if self.day0_signal is None else "did not grow",
                f"{len(unusable):,}",
                ", ".join(unusable[:MAX_LOGGED_PLATES]),
                ", ..." if len(unusable) > MAX_LOGGED_PLATES else "",
            )

    @cached_property
    def _negative_statistics(self) -> pd.DataFrame:
        arrays = self.control_arrays
        return self._compute_statistics(~(arrays["control_is_positive"] | arrays.get("control_is_day0", False)))

    @cached_property
    def _positive_statistics(self) -> pd.DataFrame:
        return self._compute_statistics(self.control_arrays["control_is_positive"])

    @property
    def _z_prime(self) -> pd.Series:
        negative, positive = self._negative_statistics, self._positive_statistics
        return 1 - 3 * (negative["std"] + positive["std"]) / (negative["mean"] - positive["mean"]).abs()

    def _compute_statistics(self, mask: BoolArray, plate_groups: IntArray | None = None) -> pd.DataFrame:
        """Return the mean, median and SD of the unmasked controls in `mask`, by plate or by `plate_groups`."""
        arrays = self.control_arrays
        is_used = mask & (arrays["control_weight"] > 0)
        plates = arrays["control_plate"][is_used]
        keys = plates if plate_groups is None else plate_groups[plates]
        statistics = pd.Series(arrays["control_raw"][is_used]).groupby(keys).agg(["mean", "median", "std"])
        return statistics.reindex(range(len(arrays["plates"])))
