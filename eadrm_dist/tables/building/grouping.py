"""Grouping of table rows, in any order, into numbered curves with labels.

With a spill directory, memory grows with the number of curves and not with the number of points.
"""

import logging
import re
import unicodedata
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from eadrm_dist.core.points import FloatArray, IntArray, merge_rounded_doses
from eadrm_dist.core.screen import MAX_POINTS_PER_CURVE
from eadrm_dist.errors import InputError
from eadrm_dist.tables.building.measurements import MeasurementBatch, MeasurementReader
from eadrm_dist.tables.building.rows import ArraysByName
from eadrm_dist.tables.building.runs import RunReader
from eadrm_dist.tables.cells.values import (
    ARROW_STRING_TYPE,
    cast_to_string,
    convert_to_numpy,
    find_filled_cells,
    is_number,
)
from eadrm_dist.tables.columns import name_patterns
from eadrm_dist.tables.columns.identity import TYPE_SAMPLE_SIZE, select_separating_columns
from eadrm_dist.tables.columns.schema import FILE_LABEL
from eadrm_dist.tables.options import format_cli_option

logger = logging.getLogger(__name__)

MAX_CURVES = 50_000_000
SORT_RUN_BYTES = 48 * 2**20
MAX_TYPO_CHECK_NAMES = 50_000  # larger tables are written by programs, and have no typos
SUGGESTION_SAMPLE_CURVES = 1000  # on which a suggested --curve is checked
MAX_COINCIDENT_FRACTION = 0.25  # of points, at which a function of the dose may repeat its first value

_TYPO_PATTERN = re.compile(r"[\s\x00]|\.(?=\||$)")


class ExternalPointSorter:
    """An external merge sort of point records by their field `curve`.

    Each sorted run is written once to `spill_directory`, or kept in memory if that is None.
    """

    def __init__(self, spill_directory: Path | None) -> None:
        self._spill_directory = spill_directory
        self._runs: list[tuple[int, int, np.ndarray | Path]] = []  # first curve, last curve, records

    def add_run(self, records: np.ndarray) -> None:
        """Sort `records` by curve, and keep them as one run."""
        records = records.take(_argsort_integers(records["curve"]))
        path = self._spill_directory and self._spill_directory / f"{len(self._runs)}.npy"
        if path:
            np.save(path, records)
        self._runs.append((records["curve"][0], records["curve"][-1], path or records))

    def read_curve_range(self, start: int, stop: int) -> np.ndarray:
        """Return the points of curves `start` to `stop`, sorted by curve and dose. Replicates keep their order."""
        runs = (run for first_curve, last_curve, run in self._runs if first_curve < stop and last_curve >= start)
        records = np.concatenate([_slice_run(run, start, stop) for run in runs])
        dose_ranks, distinct_doses = pd.factorize(records["dose"], sort=True)
        curve_offsets = records["curve"].astype(np.int64) - start
        records = records.take(_argsort_integers(curve_offsets * len(distinct_doses) + dose_ranks))
        records["dose"] = merge_rounded_doses(records["curve"], records["dose"])
        return records


def _argsort_integers(keys: np.ndarray) -> IntArray:
    """Return the indices that sort the non-negative `keys` stably. A key and an index together must fit in 63 bits."""
    # NumPy sorts values with SIMD instructions, several times faster than its stable argsort.
    index_bits = len(keys).bit_length()
    return np.sort(keys.astype(np.int64) << index_bits | np.arange(len(keys))) & (2**index_bits - 1)


def _slice_run(run: np.ndarray | Path, start: int, stop: int) -> np.ndarray:
    # The file is mapped again for each slice, so that its pages do not accumulate in memory. `bisect` touches only a
    # few pages, whereas `searchsorted` would copy the whole field.
    records = np.load(run, mmap_mode="r") if isinstance(run, Path) else run
    return np.array(records[bisect_left(records["curve"], start) : bisect_left(records["curve"], stop)])


def _flatten_points(batch: MeasurementBatch, row_fields: ArraysByName) -> ArraysByName:
    """Return the fields of the points in `batch`, and the `row_fields`, which are columns with a value for each row."""
    mask = batch.point_mask
    fields = batch.points | {name: np.broadcast_to(values, mask.shape) for name, values in row_fields.items()}
    if mask.all():
        return fields
    cell_indices = np.nonzero(mask)
    return {name: values[cell_indices] for name, values in fields.items()}


def read_curve_rows(
    reader: MeasurementReader, curve_names: pa.Array, label_names: Sequence[str] = ()
) -> tuple[IntArray, FloatArray | None, ArraysByName]:
    """Read the rows of `curve_names` again, as the arguments of `select_separating_columns`. By default, all labels."""
    tables = []
    for batch in reader.reread_batches():
        labels = {name: cast_to_string(batch.labels[name]) for name in label_names or batch.labels}
        columns = [pc.index_in(batch.curve_names, curve_names), batch.points["dose"][:, 0], *labels.values()]
        tables.append(pa.table(columns, ["", "", *labels]).drop_null())
    curves, doses, *values = (column.to_numpy() for column in pa.concat_tables(tables).columns)
    return curves, None if reader.schemas[0].is_wide else doses, dict(zip(labels, values, strict=True))


class GroupedCurves:
    """All the curves of a `MeasurementReader`, numbered in order of first appearance."""

    def __init__(self, reader: MeasurementReader, spill_directory: Path | None) -> None:
        self.names = pa.array([], ARROW_STRING_TYPE)
        self.point_counts = np.zeros(0, np.int64)
        self.row_counts = np.zeros(0, np.int64)
        self.points = ExternalPointSorter(spill_directory)
        self.max_well_number = 0  # among wells that have a number and no row
        self.sample_plate_indices: set[int] = set()  # plates with at least one sample well
        self._schema = reader.schemas[0]
        self._run_reader = RunReader(reader)
        self._first_values: dict[str, pa.Array] = {}  # by column: its value in each curve's first row
        self._first_doses = np.zeros(0)
        self._varying_columns: dict[str, str] = {}  # by column: a curve within which it varies
        self._repeat_counts: Counter[str] = Counter()  # by column: rows that repeat its first value at another dose
        self._columns_varying_at_first_dose: set[str] = set()

        controls = []
        for batches in self._iter_runs(reader):
            controls.append(self._make_records([batch.controls for batch in batches if batch.controls]))
            self._add_batches([batch for batch in batches if len(batch.curve_names)])
        if not len(self.names):
            raise InputError(f"{self._schema} No row has a dose and a response. Check the table, and any filter.")
        self.controls = np.concatenate(controls)
        self.run_columns = self._run_reader.select_run_columns(self._varying_columns)
        self._check_identity(reader)
        self._check_names()

    @property
    def labels(self) -> dict[str, pa.Array]:
        """The columns that are constant within every curve and not empty throughout, with one value per curve."""
        return {
            name: values
            for name, values in self._first_values.items()
            if name not in self._varying_columns and find_filled_cells(values).any()
        }

    def _iter_runs(self, reader: MeasurementReader) -> Iterator[list[MeasurementBatch]]:
        """Yield the batches of each sort run.

        Each run hashes the known names again, so the run size grows with them to keep the total time linear.
        """
        batches = []
        byte_count = 0
        for batch in reader:
            batches.append(batch)
            arrays = (batch.curve_names, *batch.labels.values(), *batch.points.values())
            byte_count += sum(array.nbytes for array in arrays)
            if byte_count > max(SORT_RUN_BYTES, self.names.nbytes):
                yield batches
                batches = []
                byte_count = 0
        if batches:
            yield batches

    def _add_batches(self, batches: list[MeasurementBatch]) -> None:
        """Number the new curves in `batches`, and add their points as one sort run."""
        if not batches:
            return
        known_count = len(self.names)
        encoded = pa.concat_arrays([self.names, *(batch.curve_names for batch in batches)]).dictionary_encode()
        self.names = encoded.dictionary
        curve_indices = convert_to_numpy(encoded.indices)[known_count:]
        if len(self.names) > MAX_CURVES:
            raise InputError(f"There are more than {MAX_CURVES:,} curves, which is the limit. Import them in parts.")
        self._update_labels(batches, curve_indices, known_count)

        batch_ends = np.cumsum([len(batch.curve_names) for batch in batches[:-1]], dtype=int)
        records = self._make_records(
            [
                _flatten_points(batch, {"curve": indices[:, None]} | self._run_reader.read_fields(batch.labels))
                for batch, indices in zip(batches, np.split(curve_indices, batch_ends), strict=True)
            ]
        )
        if "plate" in batches[0].points:
            self.sample_plate_indices.update(np.unique(records["plate"]).tolist())
        self.row_counts = np.pad(self.row_counts, (0, len(self.names) - known_count))
        self.row_counts += np.bincount(curve_indices, minlength=len(self.names))
        self.point_counts = np.pad(self.point_counts, (0, len(self.names) - known_count))
        self.point_counts += np.bincount(records["curve"], minlength=len(self.names))
        if self.point_counts.max() > MAX_POINTS_PER_CURVE:
            raise InputError(
                f"The curve {self._longest_curve_name!r} has more than {MAX_POINTS_PER_CURVE:,} points, which is "
                "the limit. Check that --curve names every column that tells curves apart."
            )
        self.points.add_run(records)

    @property
    def _longest_curve_name(self) -> str:
        return self.names[self.point_counts.argmax()].as_py()

    def _make_records(self, parts: list[ArraysByName]) -> np.ndarray:
        """Flatten and concatenate `parts` into one structured array, and update `max_well_number`."""
        if not parts:
            return np.zeros(0)
        fields = {name: np.concatenate([part[name].ravel() for part in parts]) for name in parts[0]}
        if "row" in fields:
            self.max_well_number = fields["column"].max(where=fields["row"] == 0, initial=self.max_well_number)
        return np.asarray(np.rec.fromarrays(list(fields.values()), [(name, fields[name].dtype) for name in fields]))

    def _update_labels(self, batches: list[MeasurementBatch], curve_indices: IntArray, known_count: int) -> None:
        """Record the first values of new curves, and compare every row with its curve's first values."""
        # Curves are numbered in order of appearance, so a curve's first row is where the running maximum rises.
        running_max = np.maximum.accumulate(np.maximum(curve_indices, known_count - 1))
        first_rows = np.flatnonzero(np.diff(running_max, prepend=known_count - 1))
        doses = np.concatenate([batch.points["dose"][:, 0] for batch in batches])
        self._first_doses = np.concatenate([self._first_doses, doses[first_rows]])
        is_other_dose = doses != self._first_doses[curve_indices]
        for name in batches[0].labels:
            values = pa.concat_arrays([batch.labels[name] for batch in batches])
            first_values = pa.concat_arrays([self._first_values.get(name, values[:0]), values.take(first_rows)])
            self._first_values[name] = first_values
            if name in self._schema.identity_names or (self._schema.is_wide and len(first_rows) == len(values)):
                continue
            expected = first_values.take(curve_indices)
            is_equal = convert_to_numpy(
                pc.coalesce(pc.equal(values, expected), pc.and_(values.is_null(), expected.is_null()))
            )
            self._repeat_counts[name] += int((is_equal & is_other_dose).sum())
            if (~is_equal & ~is_other_dose).any():
                self._columns_varying_at_first_dose.add(name)
            if not is_equal.all():
                self._varying_columns.setdefault(name, self.names[curve_indices[is_equal.argmin()]].as_py())

    def _is_numeric(self, name: str) -> bool:
        texts = cast_to_string(self._first_values[name][:TYPE_SAMPLE_SIZE]).to_pylist()
        return all(is_number(text) for text in texts if text)

    def _may_identify_curves(self, name: str) -> bool:
        """Return whether the column `name` keeps its values across doses, as an identifier does and a reading not."""
        if name_patterns.matches_pattern(name_patterns.POINT_METADATA_PATTERN, name):
            return False
        if name_patterns.matches_pattern(name_patterns.EXPERIMENT_PATTERN, name):
            return False
        is_second_dose = name_patterns.is_dose_name(name) and name in self._columns_varying_at_first_dose
        if self._schema.is_wide or name == FILE_LABEL or is_second_dose:
            return True
        # A function of the dose, such as its rounded log, has the same value at two doses only occasionally.
        repeated_point_count = self._repeat_counts[name] * len(self._schema.response_columns)
        is_function_of_dose = (
            repeated_point_count < MAX_COINCIDENT_FRACTION * self.point_counts.sum()
            and name not in self._columns_varying_at_first_dose
            and self._is_numeric(name)
        )
        return self._repeat_counts[name] >= len(self.names) and not is_function_of_dose

    def _find_separating_columns(self, reader: MeasurementReader, candidates: list[str]) -> list[str]:
        """Read a sample of the curves again, and return the `candidates` that divide them into whole curves."""
        examples = pa.array([self._varying_columns[name] for name in candidates], ARROW_STRING_TYPE)
        sample_names = pa.concat_arrays([self.names[:SUGGESTION_SAMPLE_CURVES], examples])
        return select_separating_columns(*read_curve_rows(reader, sample_names, candidates))

    def _check_identity(self, reader: MeasurementReader) -> None:
        """Raise if an inferred identity pools rows that another column separates, and log what is pooled."""
        schema = self._schema
        candidates = list(filter(self._may_identify_curves, self._varying_columns))
        if candidates and schema.is_identity_inferred and (names := self._find_separating_columns(reader, candidates)):
            pooling_hint = f", and {format_cli_option('curve', *schema.identity_names)} pools them as replicates"
            may_be_replicates = schema.identity_names and not any(map(name_patterns.is_treatment_name, candidates))
            raise schema.header.make_error(
                f"the rows of {self._varying_columns[names[0]]!r} may be different curves, as they differ in "
                f"{', '.join(map(repr, names))}. Name the columns that identify a curve: "
                f"{format_cli_option('curve', *schema.identity_names, *names)} keeps them apart"
                f"{pooling_hint if may_be_replicates else ''}."
            )
        well_pattern = name_patterns.WELL_PATTERNS[0]
        if dropped := [name for name in self._varying_columns if not name_patterns.matches_pattern(well_pattern, name)]:
            logger.log(
                logging.WARNING if candidates else logging.INFO,
                "These vary within a curve, so they are no labels and their rows are pooled: %s.",
                ", ".join(map(repr, dropped)),
            )
        if self.run_columns:
            logger.info(
                "Runs from %s: limits include the variation between them. %s keeps them apart.",
                ", ".join(map(repr, self.run_columns)),
                format_cli_option("curve", *schema.identity_names, *self.run_columns),
            )
        has_curves_in_rows = schema.is_wide and not schema.columns_by_curve
        if has_curves_in_rows and (pooled_count := int((self.row_counts > 1).sum())):
            logger.warning(
                "Curves with several rows, pooled as replicates: %s, such as %r.",
                pooled_count,
                self.names[self.row_counts.argmax()].as_py(),
            )

    def _check_names(self) -> None:
        """Raise if the last row is a summary, and warn of names that differ only by case, spaces or a full stop."""
        last_name = self.names[-1].as_py()
        is_single_row = self.row_counts[-1] == 1
        if len(self.names) > 1 and is_single_row and last_name.lower() in name_patterns.SUMMARY_ROW_LABELS:
            raise self._schema.header.make_error(
                f"the last row, {last_name!r}, seems to be a summary. Delete or rename it."
            )
        names_by_key: dict[str, str] = {}
        for name in self.names[:MAX_TYPO_CHECK_NAMES].to_pylist():
            key = _TYPO_PATTERN.sub("", unicodedata.normalize("NFKC", name).lower())
            if (similar_name := names_by_key.setdefault(key, name)) != name:
                logger.warning("%r and %r look like one name, but are kept as different curves.", similar_name, name)
                break
