"""The run of each point of a table, from the columns that name experiments or plates.

The plates of one experiment share its errors, so they count as runs only in a curve that has a single experiment.
"""

from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa

from eadrm_dist.tables.building.measurements import MeasurementReader
from eadrm_dist.tables.building.rows import ArraysByName
from eadrm_dist.tables.cells.values import factorise_strings, join_key_columns
from eadrm_dist.tables.columns import name_patterns
from eadrm_dist.tables.columns.schema import FILE_LABEL

EXPERIMENT_FIELD = "experiment_index"
PLATE_FIELD = "plate_index"


class RunReader:
    """Numbers the experiments and the plates of the tables in `reader`. Each file has plates of its own."""

    def __init__(self, reader: MeasurementReader) -> None:
        schemas = reader.schemas
        names = dict.fromkeys(name for schema in schemas for name in schema.label_columns)
        experiments = [name for name in names if name_patterns.matches_pattern(name_patterns.EXPERIMENT_PATTERN, name)]
        plate_patterns = [*name_patterns.PLATE_PATTERNS, *map(name_patterns.normalise_name, reader.options.plate)]
        plates = [name for name in names if name_patterns.matches_any_pattern(plate_patterns, name)]
        plates += [FILE_LABEL] if len(schemas) > 1 else []
        self._columns_by_field = {
            field: [name for name in columns if name not in schemas[0].identity_names]
            for field, columns in ((EXPERIMENT_FIELD, experiments), (PLATE_FIELD, plates))
        }
        self._indices_by_key: dict[str, int] = {}

    def read_fields(self, labels: Mapping[str, pa.Array]) -> ArraysByName:
        """Return the index of each row's experiment and plate as a column, if the `labels` name them."""
        fields = {}
        for field, columns in self._columns_by_field.items():
            if columns:
                keys, key_indices = factorise_strings(join_key_columns([labels[name] for name in columns]))
                indices = [self._indices_by_key.setdefault(key, len(self._indices_by_key)) for key in keys]
                fields[field] = np.array(indices, np.int32)[key_indices, None]
        return fields

    def select_run_columns(self, varying_columns: Collection[str]) -> list[str]:
        """Return those of `varying_columns` that name runs."""
        return [name for columns in self._columns_by_field.values() for name in columns if name in varying_columns]


def select_runs(points: np.ndarray) -> np.ndarray:
    """Return the run of each of the `points`, which are records sorted by curve."""
    runs, *plates = (points[field] for field in (EXPERIMENT_FIELD, PLATE_FIELD) if field in (points.dtype.names or ()))
    if not plates:
        return runs
    curves = points["curve"]
    has_several_experiments = np.isin(curves, curves[1:][(np.diff(curves) == 0) & (np.diff(runs) != 0)])
    return np.where(has_several_experiments, runs, plates[0])
