"""Reading tables of any shape as uniform batches of validated points, with linear doses in one unit."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from eadrm_dist.core import units
from eadrm_dist.core.points import BoolArray, FloatArray, IntArray
from eadrm_dist.errors import InputError
from eadrm_dist.tables.building.plates import WellColumns, WellReader
from eadrm_dist.tables.building.rows import ArraysByName, TableRows, broadcast_columns
from eadrm_dist.tables.cells.sources import TableSource
from eadrm_dist.tables.cells.values import (
    ARROW_STRING_TYPE,
    InvalidCellError,
    NumberFormat,
    cast_to_string,
    factorise_strings,
    is_in_ignoring_case,
    is_number_or_missing,
    join_key_columns,
    reject_invalid_cells,
)
from eadrm_dist.tables.columns import name_patterns
from eadrm_dist.tables.columns.header import TableHeader
from eadrm_dist.tables.columns.schema import COLUMN_LABEL, FILE_LABEL, SERIES_LABEL, DoseSeries, TableSchema
from eadrm_dist.tables.compatibility import (
    ResponseSummary,
    check_compatible_scales,
    compute_response_magnitude,
    has_assay_label,
)
from eadrm_dist.tables.options import TableOptions

logger = logging.getLogger(__name__)

MAX_DOSE_GAP_DECADES = 3  # no dilution series has a larger step
MAX_SPARSE_FILL_FRACTION = 0.5  # of a table's response cells; below it, empty cells do not become points


class DosesWithUnits(NamedTuple):
    """Linear doses, in which `values[i]` has the unit `units[unit_indices[i]]`."""

    values: FloatArray
    units: Sequence[str | None]
    unit_indices: IntArray


class DoseReader:
    """Converts doses to `unit`, which is the option `dose_unit` or else follows the first doses that have a unit."""

    def __init__(self, options: TableOptions) -> None:
        self.unit = options.dose_unit and units.parse_unit(options.dose_unit).symbol
        self._options = options
        self._unitless_source_name: str | None = None  # of a table that has doses without a unit

    def read_doses(self, rows: TableRows) -> FloatArray:
        """Return the doses with the shape (1, responses) for a `DoseSeries`, and otherwise (rows, dose columns)."""
        schema = rows.schema
        if isinstance(schema.dose_source, DoseSeries):
            return self._convert_units(self._parse_series(schema.dose_source, schema), schema)[None, :]
        return np.column_stack(
            [self._convert_units(self._parse_column(rows, column), schema) for column in schema.dose_source]
        )

    def _parse_column(self, rows: TableRows, column: int) -> DosesWithUnits:
        """Parse the doses in `column`, with the unit in each cell, else in the unit column, else in the header."""
        schema = rows.schema
        doses = rows.parse_column(column, lambda cells: _parse_doses(cells, schema.number_format, schema.log_base))
        if schema.dose_unit_column is not None and not any(doses.units):
            texts, indices = factorise_strings(rows.columns[schema.dose_unit_column])
            column_units = [None if is_number_or_missing(text) else text for text in texts]
            doses = DosesWithUnits(doses.values, column_units, indices)
        return doses._replace(units=[unit or schema.header.get_column_unit(column) for unit in doses.units])

    def _parse_series(self, series: DoseSeries, schema: TableSchema) -> DosesWithUnits:
        numbers = [dose.number_text for dose in series.doses_by_column.values()]
        # Column names are text, which keeps its decimal mark when a spreadsheet saves the numbers with another.
        decimal_mark = NumberFormat.from_cells(numbers).decimal_mark or schema.number_format.decimal_mark
        number_format = NumberFormat("." if self._options.doses else decimal_mark)
        try:
            values = _parse_doses(pa.array(numbers, ARROW_STRING_TYPE), number_format, schema.log_base).values
        except InvalidCellError as error:
            raise schema.header.make_error(f"the dose {numbers[error.index]!r} {error.reason}.") from None
        title_unit = units.split_header_unit(series.title)[1]
        dose_units = [dose.unit or title_unit for dose in series.doses_by_column.values()]
        return DosesWithUnits(values, dose_units, np.arange(len(values)))

    def _convert_units(self, doses: DosesWithUnits, schema: TableSchema) -> FloatArray:
        converted = doses.values.copy()
        is_positive = doses.values > 0  # zero is zero in any unit
        unit_array = np.array(doses.units, object)
        masks = {unit: (unit_array == unit)[doses.unit_indices] & is_positive for unit in set(doses.units)}
        if stated_units := {unit for unit in masks if unit and masks[unit].any()}:
            self.unit = self.unit or units.select_common_unit(stated_units)
            for unit in stated_units:
                converted[masks[unit]] = units.convert_doses(doses.values[masks[unit]], unit, self.unit)
        if None in masks and masks[None].any():
            self._unitless_source_name = schema.header.source.name
        if self._unitless_source_name and self.unit and not self._options.dose_unit:
            raise InputError(
                f"Some doses are in {self.unit}, but others in {self._unitless_source_name} have no unit. "
                "Write it there, or give it with --dose-unit."
            )
        return converted


def _parse_doses(cells: pa.Array, number_format: NumberFormat, log_base: float | None) -> DosesWithUnits:
    """Parse `cells` that are numbers, numbers with a unit such as `10 nM`, or names of the vehicle such as `DMSO`."""
    try:
        values = _convert_to_linear(number_format.parse_numbers(cells), log_base)
        return DosesWithUnits(values, [None], np.zeros(len(cells), np.int64))
    except InvalidCellError:
        texts, indices = factorise_strings(cells)
    is_vehicle = np.array([name_patterns.matches_pattern(name_patterns.ZERO_DOSE_PATTERN, text) for text in texts])
    numbers, cell_units = zip(*map(units.split_dose_unit, np.where(is_vehicle, "", texts).tolist()), strict=True)
    number_cells = pa.array(numbers, ARROW_STRING_TYPE).take(indices)
    values = _convert_to_linear(number_format.parse_numbers(number_cells), log_base)
    return DosesWithUnits(np.where(is_vehicle[indices], 0.0, values), cell_units, indices)


def _convert_to_linear(doses: FloatArray, log_base: float | None) -> FloatArray:
    """Return validated linear doses. With a `log_base`, `doses` are logs, and negative logs if it is below 1."""
    if log_base:
        if log_base < 1 and not (doses > 0).any():
            reject_invalid_cells(
                doses < 0, "is negative, as are all these negative logs. Correct their signs, or the column's name"
            )
        log10_doses = doses * np.log10(log_base)
        max_log10_dose = log10_doses.max(where=np.isfinite(log10_doses) & (doses != 0), initial=-np.inf)
        if -np.inf < max_log10_dose < -MAX_DOSE_GAP_DECADES:
            reject_invalid_cells(
                doses == 0, "is the log of a dose far above all others. If it is the vehicle, write `vehicle` there"
            )
        with np.errstate(over="ignore"):
            doses = log_base**doses if log_base > 1 else (1 / log_base) ** -doses
    reject_invalid_cells(
        doses < 0, "is negative. If these are log doses, give their base with log_dose=10 (--log-dose 10)"
    )
    reject_invalid_cells(np.isinf(doses), "gives an infinite dose. Correct it, or leave the cell empty")
    return doses


@dataclass(frozen=True)
class MeasurementBatch:
    """Table rows that belong to curves, and the control wells that were among them."""

    curve_names: pa.Array  # one for each row
    labels: dict[str, pa.Array]
    points: ArraysByName  # each of the shape (rows, responses in a row)
    point_mask: BoolArray  # the cells of `points` that become points of the screen; at least one in each row
    controls: ArraysByName


class MeasurementReader:
    """An iterable of the `MeasurementBatch`es of all tables that form one screen."""

    def __init__(self, sources: Sequence[TableSource], options: TableOptions, *, add_file_label: bool = False) -> None:
        """With `add_file_label`, even a single table gets the label `file`, unless it has a column of that name."""
        add_file_label = add_file_label and FILE_LABEL not in TableHeader.from_source(sources[0], options).cells
        is_generated = {
            FILE_LABEL: len(sources) > 1 or add_file_label,
            SERIES_LABEL: bool(options.samples and re.compile(options.samples).groups),
            COLUMN_LABEL: options.curves_in_columns,
        }
        self._generated_labels = [name for name in is_generated if is_generated[name]]
        first, *others = (TableSchema.from_source(source, options, self._generated_labels) for source in sources)
        self.schemas = [first, *(_align_label_case(schema, first) for schema in others)]
        self.options = options
        self.dose_reader = DoseReader(options)
        self.well_reader = WellReader(options, has_multiple_files=bool(others))
        self.response_magnitudes = [0.0] * len(sources)  # by table: an upper quantile of its absolute responses
        self._label_names = list(dict.fromkeys(name for schema in self.schemas for name in schema.label_columns))
        self._skipped_counts: Counter[str] = Counter()  # by description

    def __iter__(self) -> Iterator[MeasurementBatch]:
        for index, schema in enumerate(self.schemas):
            logger.info("%s", schema)
            well_columns = self._find_well_columns(schema)
            is_sparse = _has_sparse_responses(schema)
            controls = []
            for rows in self._iter_rows(schema):
                for batch in self._iter_batches(rows, well_columns, is_sparse):
                    controls += [batch.controls] if batch.controls else []
                    magnitude = compute_response_magnitude(batch.points["response"])
                    self.response_magnitudes[index] = max(self.response_magnitudes[index], magnitude)
                    yield batch
            if well_columns:
                self.well_reader.check_duplicate_wells(controls, self._iter_rows(schema), well_columns)
        self._check_scales()
        for description, count in (+self._skipped_counts).items():
            logger.warning("Left out %s %s.", f"{count:,}", description)

    def reread_batches(self) -> Iterator[MeasurementBatch]:
        """Yield the batches again, without the checks and warnings of the first pass."""
        for schema in self.schemas:
            well_columns = self._find_well_columns(schema)
            for rows in self._iter_rows(schema):
                yield from self._iter_batches(rows, well_columns, is_sparse=False)

    def _find_well_columns(self, schema: TableSchema) -> WellColumns | None:
        has_wells = self.options.negative or self.options.samples or self.options.layout is not None
        return WellColumns.from_schema(schema, self.options) if has_wells else None

    def _iter_rows(self, schema: TableSchema) -> Iterator[TableRows]:
        """Yield the data rows of one table that pass the option `only`."""
        header = schema.header
        accepted_values: dict[int, list[str]] = defaultdict(list)
        for name, values in self.options.only.items():
            accepted_values[header.get_column_index(name)] += values
        start_row = header.data_start_row
        for columns in header.source.iter_batches(start_row):
            rows = TableRows(schema, columns, start_row + np.arange(len(columns[0])))
            start_row += len(rows.indices)
            for column, column_values in accepted_values.items():
                rows = rows.filter_rows(is_in_ignoring_case(rows.columns[column], column_values))
            yield rows

    def _iter_batches(
        self, rows: TableRows, well_columns: WellColumns | None, is_sparse: bool
    ) -> Iterator[MeasurementBatch]:
        """Yield `rows` as one batch or, if curves are in columns, as one batch for each curve."""

        def make_batch(labels: dict[str, pa.Array], points: ArraysByName, controls: ArraysByName) -> MeasurementBatch:
            point_mask = _select_points(points, is_sparse)
            return MeasurementBatch(_make_curve_names(rows, labels), labels, points, point_mask, controls)

        rows, controls = self.well_reader.split_samples_and_controls(rows, well_columns) if well_columns else (rows, {})
        rows, points = self._parse_points(rows)
        if well_columns and (self.options.negative or self.options.layout is not None):
            points |= self.well_reader.parse_well_locations(rows, well_columns)
        points = broadcast_columns(**points)
        labels = self._collect_labels(rows, well_columns)
        if not rows.schema.columns_by_curve:
            yield make_batch(labels, points, controls)
        positions = {column: position for position, column in enumerate(rows.schema.response_columns)}
        for index, (name, columns) in enumerate(rows.schema.columns_by_curve.items()):
            curve_positions = [positions[column] for column in columns]
            yield make_batch(
                labels | {COLUMN_LABEL: rows.make_constant_column(name)},
                {field: values[:, curve_positions] for field, values in points.items()},
                {} if index else controls,
            )

    def _parse_points(self, rows: TableRows) -> tuple[TableRows, ArraysByName]:
        """Return the rows that have points, and the numeric fields of those points.

        Empty rows and footnotes are dropped. A named curve without responses is kept, so that it gets a status.
        """
        schema = rows.schema
        dose = self.dose_reader.read_doses(rows)
        response = rows.parse_responses()
        is_infinite = np.isinf(response)
        self._skipped_counts["responses that are infinite"] += int(np.count_nonzero(is_infinite))
        np.copyto(response, np.nan, where=is_infinite)
        if isinstance(schema.dose_source, DoseSeries):
            has_response = np.asarray(~np.isnan(response).all(axis=1))
            has_names = list(map(rows.find_named_cells, schema.identity_columns)) or [has_response]
            row_mask = has_response | np.logical_and.reduce(has_names)
        else:
            self._skipped_counts["responses that have no dose"] += int((np.isnan(dose) & ~np.isnan(response)).sum())
            row_mask = np.asarray(~np.isnan(dose).all(axis=1))
            dose = dose if row_mask.all() else dose[row_mask]
        rows = rows.filter_rows(row_mask)
        points = {"response": response if row_mask.all() else response[row_mask], "dose": dose}
        for name, column in schema.auxiliary_columns.items():
            points[name] = rows.parse_weights() if name == "weight" else rows.parse_numbers(column)
        return rows, points | (_compute_proportions(rows, points) if "trials" in points else {})

    def _check_scales(self) -> None:
        """Raise if the tables have different response scales, and no column names their assays."""
        if self.options.negative or self.options.day0 or self.options.trials:
            return
        if not has_assay_label(self.schemas[0].label_columns):
            check_compatible_scales(
                ResponseSummary(schema.header.source.name, schema.response_name, schema.response_unit, magnitude)
                for schema, magnitude in zip(self.schemas, self.response_magnitudes, strict=True)
            )

    def _collect_labels(self, rows: TableRows, well_columns: WellColumns | None) -> dict[str, pa.Array]:
        labels = {name: rows.columns[column] for name, column in rows.schema.label_columns.items()}
        if FILE_LABEL in self._generated_labels:
            # Tables may differ in their columns, and in the types of those columns.
            labels = {
                name: cast_to_string(labels[name]) if name in labels else rows.make_constant_column("")
                for name in self._label_names
            }
            labels[FILE_LABEL] = rows.make_file_column()
        if well_columns and SERIES_LABEL in self._generated_labels:
            labels[SERIES_LABEL] = self.well_reader.extract_series_labels(rows, well_columns)
        return labels


def _has_sparse_responses(schema: TableSchema) -> bool:
    """Return whether a table has several response columns, and most of their cells in its first rows are empty."""
    columns = schema.response_columns
    rows = [row for row in schema.header.source.head_rows[schema.header.data_start_row :] if any(row)]
    filled_count = sum(len(schema.header.get_sample_cells(column)) for column in columns)
    return len(columns) > 1 and filled_count < MAX_SPARSE_FILL_FRACTION * len(rows) * len(columns)


def _select_points(points: ArraysByName, is_sparse: bool) -> BoolArray:
    """Return a mask of the cells that become points: those with a dose and, if `is_sparse`, also a response.

    In a dense table a missing response remains a point, so that all curves can share one array of doses.
    """
    has_dose = ~np.isnan(points["dose"])
    if not is_sparse:
        return has_dose
    mask = has_dose & ~np.isnan(points["response"])
    empty_rows = np.flatnonzero(~mask.any(axis=1))
    mask[empty_rows, has_dose[empty_rows].argmax(axis=1)] = True  # a curve needs a point to get a status
    return mask


def _compute_proportions(rows: TableRows, points: ArraysByName) -> ArraysByName:
    """Validate the counts of affected and exposed individuals, and return their ratio as `response`."""
    affected = points["response"][:, 0]
    trials = points["trials"]
    trials_column = rows.schema.auxiliary_columns["trials"]
    is_count = np.isnan(trials) | (np.isfinite(trials) & (trials >= 0) & (trials == np.floor(trials)))
    rows.reject_invalid_cells(trials_column, ~is_count, "is no count. Give a whole number of zero or more")
    rows.reject_invalid_cells(trials_column, np.isnan(trials) & ~np.isnan(affected), "must say how many were exposed")
    rows.reject_invalid_cells(
        rows.schema.response_columns[0],
        (affected < 0) | (affected > trials) | (affected % 1 > 0),
        "is no count of the affected. Give a whole number up to the trials",
    )
    return {"response": affected / np.where(trials > 0, trials, np.nan), "trials": np.nan_to_num(trials)}


def _align_label_case(schema: TableSchema, reference: TableSchema) -> TableSchema:
    """Return `schema` with its label names in the letter case of `reference`. Raise if their roles differ."""
    reference_names = {name.casefold(): name for name in reference.label_columns}

    def align_name(name: str) -> str:
        return name if name in reference.label_columns else reference_names.get(name.casefold(), name)

    identity_names = [align_name(name) for name in schema.identity_names]
    has_same_auxiliaries = schema.auxiliary_columns.keys() == reference.auxiliary_columns.keys()
    if identity_names != reference.identity_names or not has_same_auxiliaries:
        raise InputError(f"The tables differ. {reference} {schema} Name their columns alike, or read each alone.")
    label_columns = {align_name(name): column for name, column in schema.label_columns.items()}
    return replace(schema, identity_names=identity_names, label_columns=label_columns)


def _make_curve_names(rows: TableRows, labels: dict[str, pa.Array]) -> pa.Array:
    """Return the name of each row's curve: its identity labels joined, or else its location in the file."""
    schema = rows.schema
    if not schema.identity_names:
        source = schema.header.source
        if not schema.is_wide:
            return rows.make_constant_column(source.file_stem)
        names = [f"{source.file_stem} {source.format_row_location(index)}" for index in rows.indices]
        return pa.array(names, ARROW_STRING_TYPE)
    empty_masks = {column: rows.find_empty_cells(column) for column in schema.identity_columns}
    for column, is_empty in empty_masks.items():
        # Among columns that the user chose, some may be empty on purpose, such as that of a second drug.
        is_invalid = is_empty if schema.is_identity_inferred else np.logical_and.reduce(list(empty_masks.values()))
        rows.reject_invalid_cells(
            column,
            is_invalid,
            "is empty, so the row has no curve. Fill it in, delete the row, or change --curve",
        )
    return join_key_columns([labels[name] for name in schema.identity_names])
