"""Assembling grouped curves into a screen, a block at a time: responses, padding, labels and attributes."""

import logging
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import xarray as xr
lazy import dask
lazy from dask import array as da

from eadrm_dist.core.labels import INPUT_SUFFIX, add_input_suffix
from eadrm_dist.core.packed_labels import PACKED_LABELS_ATTRIBUTE, PACKED_LABELS_VARIABLE, LabelAttributes, pack_labels
from eadrm_dist.core.points import MEAN_POINT_COUNT_ATTRIBUTE, FloatArray, merge_rounded_doses
from eadrm_dist.core.response_scale import (
    CONTROL_ATTRIBUTE,
    FRACTION_INHIBITED_SCALE,
    FULL_RESPONSE_ATTRIBUTE,
    GROWTH_RATE_SCALE,
    MAX_FRACTION_RESPONSE,
    RESPONSE_SCALES,
    ResponseScale,
    compute_growth_rate,
    infer_measure,
)
from eadrm_dist.core.screen import POINT_DIMS, RUN_VARIABLE
from eadrm_dist.core.variables import RESULT_VARIABLES
from eadrm_dist.errors import InputError
from eadrm_dist.tables.building import curve_qc
from eadrm_dist.tables.building.grouping import GroupedCurves
from eadrm_dist.tables.building.measurements import MeasurementReader
from eadrm_dist.tables.building.plates import (
    PLATE_VARIABLE_DESCRIPTIONS,
    SCALED_TO_LOWEST_ATTRIBUTE,
    PlateControls,
    WellRole,
)
from eadrm_dist.tables.building.rows import ArraysByName
from eadrm_dist.tables.building.runs import select_runs
from eadrm_dist.tables.cells.values import (
    ARROW_STRING_TYPE,
    cast_to_string,
    convert_to_numpy,
    has_numeric_type,
    is_integer_valued,
)
from eadrm_dist.tables.columns import name_patterns
from eadrm_dist.tables.columns.schema import FILE_LABEL
from eadrm_dist.tables.formats import HEADING_ATTRIBUTE
from eadrm_dist.tables.wells import resolve_numbered_wells

logger = logging.getLogger(__name__)

MIN_UNTREATED_PERCENT = 30  # a screen that starts below it measures its effect upward from zero
MAX_BLOCK_CELLS = 2**20
MAX_BLOCK_CURVES = 2**16
# Every curve is padded to the length of the longest. Padding takes almost no space in a store, but it takes time and,
# unless it is streamed, memory. A screen may exceed MAX_PADDED_CELLS only if it is within MAX_CELLS_PER_POINT.
MAX_PADDED_CELLS = frozendict(store=2**31, memory=2**27)
MAX_CELLS_PER_POINT = 10
PADDED_POINT_CHUNK_COUNT = 8  # along `point`, in a screen that exceeds MAX_CELLS_PER_POINT
MAX_LABELS_WITHOUT_PACKING = 100
UNPACKED_LABEL_COUNT = 10  # the leading labels that remain coordinates when the others are packed
MAX_LOGGED_LABELS = 12
MAX_VARIABLE_NAME_LENGTH = 80


class InputVariable(NamedTuple):
    """The declaration of an array that an import creates."""

    padding: float
    long_name: str


RUN_LONG_NAME = "index of the point's run"
_INPUT_VARIABLES = frozendict(
    dose=InputVariable(np.nan, "dose"),
    response=InputVariable(np.nan, "response"),
    weight=InputVariable(0, "weight in the fit; zero masks a point"),
    trials=InputVariable(0, "number of individuals exposed"),
    day0=InputVariable(np.nan, "count at the start"),
    untreated=InputVariable(np.nan, "untreated count at the end"),
    raw=InputVariable(np.nan, "value in the table, before normalising and scaling"),
    point_run=InputVariable(0, RUN_LONG_NAME),
    well_plate=InputVariable(-1, "index of the well's plate along `plates`"),
    well_row=InputVariable(0, "row of the well, from 1; 0 if not known"),
    well_column=InputVariable(0, "column of the well, from 1; 0 if not known"),
    qc=InputVariable(0, "why quality control masked the curve"),
)
PADDING_VALUES: Mapping[str, object] = frozendict({name: item.padding for name, item in _INPUT_VARIABLES.items()})
_RESERVED_NAMES = (
    *("curve", "weight", "trials", "controls", "candidate"),
    *("dose_unit", "response_unit", "zarr.json", PACKED_LABELS_VARIABLE, RUN_VARIABLE),
)
# A variable's name is a file name in a store, and xarray separates the names of coordinates with spaces.
_INVALID_NAME_CHARACTERS_PATTERN = re.compile(r'(?:[\s\x00-\x1f/\\:*?"<>|_]|^\.|\.$)+')
_WINDOWS_DEVICE_PATTERN = re.compile(r"^(con|prn|aux|nul|com\d|lpt\d)(?=\.|$)", re.IGNORECASE)


def is_imported_variable(name: str, attributes: Mapping[Any, Any]) -> bool:
    """Return whether an import created this variable. One that a user derived has its attributes, but not its name."""
    if HEADING_ATTRIBUTE in attributes:
        header = attributes[HEADING_ATTRIBUTE].replace(INPUT_SUFFIX, "")
        return name.replace(INPUT_SUFFIX, "") == _make_variable_name(header)
    if PACKED_LABELS_ATTRIBUTE in attributes:
        return name == PACKED_LABELS_VARIABLE
    declared = _INPUT_VARIABLES.get(name)
    long_name = declared.long_name if declared else PLATE_VARIABLE_DESCRIPTIONS.get(name, "")
    return name in ("curve", "dose", "response") or attributes.get("long_name") == long_name


class ResponseBuilder:
    """Converts table values to the response that is fitted: unchanged, normalised to controls, or as growth rates.

    Points are records sorted by curve and dose, and `first_points` are those of the screen's first block.
    """

    def __init__(self, reader: MeasurementReader, curves: GroupedCurves, first_points: np.ndarray) -> None:
        self._options = reader.options
        self._schema = reader.schemas[0]
        self._response_kinds = {infer_measure(schema.response_name) for schema in reader.schemas}
        self._units = {schema.response_unit for schema in reader.schemas}
        self.scale = self._select_scale(first_points, max(reader.response_magnitudes))
        self.plate_controls = self._build_plate_controls(reader, curves) if self._options.negative else None
        header = self._schema.header
        if not self._options.day0:
            label_columns = self._schema.label_columns.values()
            if day0_columns := header.find_conventional_columns(name_patterns.DAY0_PATTERNS, label_columns):
                logger.info("For growth rates, add %s.", header.format_option_choices("day0", day0_columns))
        elif not self.plate_controls and np.isnan(_compute_untreated_counts(first_points)).all():
            raise header.make_not_found_error(
                "untreated counts", "Name their column with --untreated, or their wells with --negative."
            )

    def compute_responses(self, points: np.ndarray) -> ArraysByName:
        """Return `response` and `raw` for `points`, each only if it is needed besides the table's own values."""
        raw = points["response"]
        day0 = points["day0"] if "day0" in self._schema.auxiliary_columns else None
        if self.plate_controls:
            response = self.plate_controls.normalise_signal(raw, points["plate"], day0)
        elif day0 is not None:
            response = compute_growth_rate(raw, day0, _compute_untreated_counts(points))
        else:
            return {"raw": raw} if self._options.scale_to_lowest else {}
        if day0 is not None and (undefined_count := int((np.isnan(response) & ~np.isnan(raw)).sum())):
            logger.warning(
                "%s counts have no growth rate: their controls are missing or did not grow.", f"{undefined_count:,}"
            )
        return {"response": response, "raw": raw}

    def build_attributes(self) -> dict[str, object]:
        """Return the attributes of `response`: its name, its unit and, if it is normalised, its scale."""
        options = self._options
        name = self._schema.response_name or "response"
        if options.trials:
            trials_name = self._schema.header.get_column_name(self._schema.auxiliary_columns["trials"])
            return {"long_name": f"{name} / {trials_name}"}
        # The fit infers the scale from the name, so the first table's name is used only if all tables agree with it.
        name = name if len(self._response_kinds) == 1 else "response"
        unit = self._schema.response_unit if len(self._units - {None}) == 1 else None
        attributes: dict[str, object] = {"long_name": name, "units": unit}
        if options.scale_to_lowest:
            attributes |= {"units": self.scale.unit, SCALED_TO_LOWEST_ATTRIBUTE: 1}
        if options.day0 or self.plate_controls:
            name = "growth rate" if options.day0 else f"{name}, normalised"
            attributes |= {"long_name": name, "units": self.scale.unit}
            attributes |= {CONTROL_ATTRIBUTE: self.scale.no_effect, FULL_RESPONSE_ATTRIBUTE: self.scale.full_effect}
        return attributes

    def _select_scale(self, points: np.ndarray, magnitude: float) -> ResponseScale:
        options = self._options
        schema = self._schema
        if options.day0:
            return GROWTH_RATE_SCALE
        if options.negative or options.normalise != "fraction" or not options.scale_to_lowest:
            return RESPONSE_SCALES[options.normalise]
        if infer_measure(schema.response_name) == "inhibition":
            return RESPONSE_SCALES["inhibition"] if magnitude > MAX_FRACTION_RESPONSE else FRACTION_INHIBITED_SCALE
        if schema.response_unit != "%":
            return RESPONSE_SCALES["fraction"]
        baseline = pd.Series(points["response"]).groupby(points["curve"]).first().median()
        starts_low = baseline < MIN_UNTREATED_PERCENT and magnitude > MAX_FRACTION_RESPONSE
        if starts_low and infer_measure(schema.response_name) != "viability":
            raise schema.header.make_error(
                f"the curves start near {baseline:.0f}%, so scaling them to 100% there would inflate them. "
                "If 0% is no effect, add --normalise inhibition; if 100% is, add --normalise viability"
            )
        return RESPONSE_SCALES["viability"]

    def _build_plate_controls(self, reader: MeasurementReader, curves: GroupedCurves) -> PlateControls:
        options = self._options
        controls = curves.controls[np.isfinite(curves.controls["raw"])]
        rows, columns = resolve_numbered_wells(controls["row"], controls["column"], curves.max_well_number)
        control_arrays = {
            "plates": reader.well_reader.build_name_coordinate().to_numpy(),
            "control_raw": controls["raw"],
            "control_weight": controls["weight"],
            "control_is_positive": controls["role"] == WellRole.POSITIVE,
            "control_plate": controls["plate"],
            "control_row": rows,
            "control_column": columns,
        }
        roles = [*options.negative, *options.positive]
        if options.day0 and "day0" not in self._schema.auxiliary_columns:
            control_arrays |= {
                "control_is_day0": controls["role"] == WellRole.DAY0,
                "plate_culture": reader.well_reader.compute_culture_ids(),
            }
            roles.append(options.day0)
        plates = PlateControls(control_arrays, self.scale, options.average, bool(options.positive))
        if not plates.is_usable.any():
            growth_hint = " The untreated must have grown since day 0." if options.day0 else ""
            raise InputError(
                f"No plate has usable controls ({', '.join(roles)}).{growth_hint} Check --negative, --positive, --role "
                f"and --plate. The roles include {', '.join(map(repr, reader.well_reader.example_roles))}."
            )
        plates.log_quality_summary(np.isin(np.arange(len(plates.is_usable)), list(curves.sample_plate_indices)))
        return plates


class ScreenBuilder:
    """Builds the Dataset of `curves`, in which every curve is padded to the length of the longest.

    `packed_labels` are those of a store that the screen is to join. By default they follow from the table.
    """

    def __init__(
        self, reader: MeasurementReader, curves: GroupedCurves, packed_labels: LabelAttributes | None = None
    ) -> None:
        self._reader = reader
        self._curves = curves
        self._packed_labels = packed_labels
        self._curve_count = len(curves.names)
        self._padded_length = int(curves.point_counts.max())
        self._cell_count = self._curve_count * self._padded_length
        self._is_mostly_padding = self._cell_count > MAX_CELLS_PER_POINT * curves.point_counts.sum()
        block_size = int(np.clip(MAX_BLOCK_CELLS // self._padded_length, 1, MAX_BLOCK_CURVES))
        self._block_ranges = [
            (start, min(start + block_size, self._curve_count)) for start in range(0, self._curve_count, block_size)
        ]
        self._response_builder = ResponseBuilder(reader, curves, curves.points.read_curve_range(*self._block_ranges[0]))
        self._plates = self._response_builder.plate_controls

    def build_in_memory(self) -> xr.Dataset:
        """Return the screen with NumPy arrays."""
        self._check_padding("memory")
        blocks = [self._build_block(start, stop) for start, stop in self._block_ranges]
        arrays = {name: np.concatenate([block.pop(name) for block in blocks]) for name in list(blocks[0])}
        dose_blocks = (arrays["dose"][start:stop] for start, stop in self._block_ranges)
        return self._build_dataset(arrays, self._find_shared_doses(dose_blocks))

    def build_lazy(self) -> xr.Dataset:
        """Return the screen with Dask arrays, whose blocks are built from the sorted points when they are computed."""
        self._check_padding("store")
        build_block = dask.delayed(self._build_block, name="assemble-curves", pure=False)
        blocks = [(build_block(start, stop), stop - start) for start, stop in self._block_ranges]
        arrays = {
            name: da.concatenate(
                [da.from_delayed(block[name], (size, *template.shape[1:]), meta=template[:0]) for block, size in blocks]
            )
            for name, template in self._build_block(0, 1).items()
        }
        if self._is_mostly_padding:  # Zarr does not write a chunk that holds only padding
            chunk_length = math.ceil(self._padded_length / PADDED_POINT_CHUNK_COUNT)
            arrays |= {name: array.rechunk({1: chunk_length}) for name, array in arrays.items() if array.ndim == 2}
        dose_blocks = (self._curves.points.read_curve_range(start, stop)["dose"] for start, stop in self._block_ranges)
        return self._build_dataset(arrays, self._find_shared_doses(dose_blocks))

    def _check_padding(self, destination: str) -> None:
        point_counts = self._curves.point_counts
        if self._is_mostly_padding and self._cell_count > MAX_PADDED_CELLS[destination]:
            store_hint = ", or write a store with `eadrm import`" if destination == "memory" else ""
            raise InputError(
                f"The curve {self._curves.names[point_counts.argmax()].as_py()!r} has {self._padded_length:,} points "
                f"and most have {np.median(point_counts):,.0f}. Padding all {self._curve_count:,} to its length "
                f"exceeds the limit of {MAX_PADDED_CELLS[destination]:,} cells. Put the long curves in a table of "
                f"their own{store_hint}."
            )

    def _build_block(self, start: int, stop: int) -> ArraysByName:
        """Return the padded arrays of the curves from `start` to `stop`."""
        points = self._curves.points.read_curve_range(start, stop)
        field_names = points.dtype.names or ()
        values = {name: points[name] for name in field_names if name in _INPUT_VARIABLES}
        values |= self._response_builder.compute_responses(points)
        if self._curves.run_columns:
            values[RUN_VARIABLE] = select_runs(points)
        if "plate" in field_names:
            values["well_plate"] = points["plate"]
            values["well_row"], values["well_column"] = resolve_numbered_wells(
                points["row"], points["column"], self._curves.max_well_number
            )

        is_point = np.arange(self._padded_length) < self._curves.point_counts[start:stop, None]
        block = {
            name: np.full(is_point.shape, variable.padding, values[name].dtype)
            for name, variable in _INPUT_VARIABLES.items()
            if name in values
        }
        for name, array in block.items():
            array[is_point] = values[name]
        if curve_qc.is_curve_qc_enabled(self._reader.options):
            block |= curve_qc.apply_curve_qc(block, self._response_builder.scale, self._reader.options)
        return block

    def _find_shared_doses(self, dose_blocks: Iterable[FloatArray]) -> FloatArray | None:
        """Return the doses that all curves in `dose_blocks` have, up to rounding, or None if the curves differ."""
        if self._curves.point_counts.min() < self._padded_length:
            return None
        shared_doses = self._curves.points.read_curve_range(0, 1)["dose"].copy()
        for dose_block in dose_blocks:
            doses = dose_block.reshape(-1, self._padded_length)
            if (doses != shared_doses).any():
                doses_by_point = np.sort(np.vstack([shared_doses, doses]).T)
                point_indices = np.repeat(np.arange(self._padded_length), doses_by_point.shape[1])
                merged_doses = merge_rounded_doses(point_indices, doses_by_point.ravel()).reshape(doses_by_point.shape)
                shared_doses = merged_doses[:, 0]
                if (merged_doses != shared_doses[:, None]).any():
                    return None
        return shared_doses

    def _build_dataset(self, arrays: ArraysByName, shared_doses: FloatArray | None) -> xr.Dataset:
        variables = {
            name: xr.Variable(("curve", "point")[: array.ndim], array, self._build_attributes(name))
            for name, array in arrays.items()
        }
        if shared_doses is not None:
            variables["dose"] = xr.Variable("point", shared_doses, variables["dose"].attrs)
        labels = self._build_labels(variables)
        dose_unit = self._reader.dose_reader.unit
        label_list = ", ".join(list(labels)[:MAX_LOGGED_LABELS]) + ", ..." * (len(labels) > MAX_LOGGED_LABELS)
        logger.info(
            "Curves: %s; points: %s%s%s.",
            f"{self._curve_count:,}",
            f"{self._curves.point_counts.sum():,}",
            f"; doses in {dose_unit}" if dose_unit else "",
            f"; labels: {label_list}" if labels else "",
        )
        plate_coordinates = self._plates.build_coordinates() if self._plates else {}
        if "well_plate" in variables:  # plates without controls have names too, by which their wells are excluded
            plate_coordinates["plates"] = self._reader.well_reader.build_name_coordinate()
        coordinates = {"curve": convert_to_numpy(self._curves.names), **labels, **plate_coordinates}
        return xr.Dataset(variables, coordinates).set_coords("dose")

    def _build_attributes(self, name: str) -> dict[str, object]:
        attributes: dict[str, object] = {"long_name": _INPUT_VARIABLES[name].long_name}
        if name == "dose":
            attributes["units"] = self._reader.dose_reader.unit
            if self._curves.point_counts.min() < self._padded_length:
                attributes[MEAN_POINT_COUNT_ATTRIBUTE] = math.ceil(self._curves.point_counts.mean())
        elif name == "response":
            attributes |= self._response_builder.build_attributes()
        elif name == "qc":
            attributes["flag_masks"] = [failure.value for failure in curve_qc.CurveQcFailure]
            attributes["flag_meanings"] = " ".join(curve_qc.CurveQcFailure.__members__).lower()
        return {key: value for key, value in attributes.items() if value is not None}

    def _build_labels(self, variable_names: Iterable[str]) -> dict[str, xr.Variable]:
        """Return a coordinate for each label, except that the surplus ones of a very wide table share one."""
        columns, attributes = self._name_labels(variable_names)
        packed_labels = self._packed_labels
        if packed_labels is None:
            packed_names = _select_labels_to_pack(columns, attributes, self._reader.schemas[0].identity_names)
            packed_labels = {name: attributes[name] for name in packed_names}
        labels = {
            name: xr.Variable("curve", _convert_label_to_numpy(column), attributes[name])
            for name, column in columns.items()
            if name not in packed_labels
        }
        if packed_labels:
            empty_column = pa.repeat(pa.scalar("", ARROW_STRING_TYPE), self._curve_count)
            packed_columns = (cast_to_string(columns.get(name, empty_column)) for name in packed_labels)
            labels[PACKED_LABELS_VARIABLE] = pack_labels(packed_columns, packed_labels)
        return labels

    def _name_labels(self, variable_names: Iterable[str]) -> tuple[dict[str, pa.Array], LabelAttributes]:
        """Return the values and the attributes of each label, under a valid and unique variable name."""
        # Names are compared in any letter case, because each is a directory in a store and some file systems ignore it.
        used_names = {*variable_names, *POINT_DIMS, *RESULT_VARIABLES, *_RESERVED_NAMES}
        used_names.update(PLATE_VARIABLE_DESCRIPTIONS if "well_plate" in used_names else ())
        columns = {}
        attributes = {}
        for header, column in self._curves.labels.items():
            if header.lower() == "curve" and self._reader.schemas[0].identity_names == [header]:
                continue
            preferred_name = _make_variable_name(header)
            if preferred_name.casefold() == "replicate":  # a dimension in a screen, but free in a table of results
                preferred_name += INPUT_SUFFIX
            name = add_input_suffix(preferred_name, lambda candidate: candidate.casefold() in used_names)
            used_names.add(name.casefold())
            columns[name] = column
            attributes[name] = {"long_name": header, HEADING_ATTRIBUTE: header + name.removeprefix(preferred_name)}
        return columns, attributes


def _compute_untreated_counts(points: np.ndarray) -> FloatArray:
    """Return each point's untreated count: its field `untreated`, or else its curve's mean response at dose zero."""
    if "untreated" in (points.dtype.names or ()):
        return points["untreated"]
    zero_dose_responses = pd.Series(np.where(points["dose"] == 0, points["response"], np.nan))
    return zero_dose_responses.groupby(points["curve"]).transform("mean").to_numpy()


def _make_variable_name(header: str) -> str:
    """Return `header` as a name that is valid in a store on any file system."""
    name = _WINDOWS_DEVICE_PATTERN.sub(r"\1_", _INVALID_NAME_CHARACTERS_PATTERN.sub("_", header))
    return name[:MAX_VARIABLE_NAME_LENGTH]


def _select_labels_to_pack(
    columns: Mapping[str, pa.Array], attributes: LabelAttributes, identity_names: list[str]
) -> list[str]:
    """Return the names of the text labels to pack: all but the leading ones and those that can identify a curve."""
    text_labels = [name for name, column in columns.items() if not has_numeric_type(column)]
    if len(text_labels) <= MAX_LABELS_WITHOUT_PACKING:
        return []
    identity_pattern = "|".join(pattern for group in name_patterns.IDENTITY_PATTERN_GROUPS for pattern in group)
    headers = {name: attributes[name]["long_name"] for name in text_labels[UNPACKED_LABEL_COUNT:]}
    return [
        name
        for name, header in headers.items()
        if header not in (*identity_names, FILE_LABEL) and not name_patterns.matches_pattern(identity_pattern, header)
    ]


def _convert_label_to_numpy(column: pa.Array) -> np.ndarray:
    """Return `column` with integer-valued floats as integers. Integers and Booleans with nulls become text."""
    if pa.types.is_floating(column.type) and pc.all(is_integer_valued(column)).as_py():
        column = pc.cast(column, pa.int64())
    needs_text = column.null_count and not pa.types.is_floating(column.type)
    return convert_to_numpy(cast_to_string(column) if needs_text else column)
