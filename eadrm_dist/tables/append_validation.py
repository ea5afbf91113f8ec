"""Refusing tables that do not belong in a store: those on another scale, and those that it holds already."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import xarray as xr

from eadrm_dist.core.checksums import hash_curves
from eadrm_dist.core.points import BoolArray, FloatArray, IntArray
from eadrm_dist.core.response_scale import CONTROL_ATTRIBUTE, FULL_RESPONSE_ATTRIBUTE
from eadrm_dist.core.screen import Screen
from eadrm_dist.errors import InputError
from eadrm_dist.pipeline.blocks import MAX_BLOCK_POINTS
from eadrm_dist.tables.building.plates import SCALED_TO_LOWEST_ATTRIBUTE, PlateControls
from eadrm_dist.tables.columns.schema import FILE_LABEL
from eadrm_dist.tables.compatibility import (
    ResponseSummary,
    check_compatible_scales,
    compute_response_magnitude,
    has_assay_label,
)
from eadrm_dist.tables.formats import HEADING_ATTRIBUTE

OPTION_MISMATCH_HINT = "Read it with the options that the store was imported with, or import it as a store of its own."
MIN_DUPLICATE_POINT_FRACTION = 0.75  # a curve with one corrected cell is still the same curve
MIN_DUPLICATE_CURVE_FRACTION = 0.5
MIN_DISTINCT_RESPONSES_FOR_DUPLICATE = 4  # fewer, as in a clipped curve, can recur by chance
MAX_LISTED_CURVES = 3


def check_compatible_responses(stored: xr.Dataset, new: xr.Dataset, source_name: str) -> None:
    """Raise `InputError` if the responses of `new` were normalised differently from `stored`, or have another scale."""
    new_conventions = _describe_conventions(new)
    for convention, stored_value in _describe_conventions(stored).items():
        new_value = new_conventions[convention]
        if stored_value != new_value and None not in (stored_value, new_value):
            raise InputError(
                f"The {convention} is {stored_value} in the store, and {new_value} in the table. {OPTION_MISMATCH_HINT}"
            )
    has_fixed_scale = "control_raw" in new.variables or "trials" in new or CONTROL_ATTRIBUTE in new["response"].attrs
    if not has_fixed_scale and not all(has_assay_label(map(str, screen.variables)) for screen in (stored, new)):
        check_compatible_scales([_summarise_responses(stored, "The store"), _summarise_responses(new, source_name)])


def _describe_conventions(screen: xr.Dataset) -> dict[str, object]:
    """Return the reading options that the responses depend on, by description. None means unknown."""
    attributes = screen["response"].attrs
    plates = PlateControls.from_dataset(screen) if "control_raw" in screen.variables else None
    scaling = "on" if attributes.get(SCALED_TO_LOWEST_ATTRIBUTE) else None if "qc" in screen.variables else "off"
    return {
        "normalisation to control wells (--negative)": "on" if plates else "off",
        "use of positive controls (--positive)": plates and ("on" if plates.has_positive_controls else "off"),
        "average of the controls (--average)": plates and plates.average,
        "response without effect (--normalise)": attributes.get(CONTROL_ATTRIBUTE),
        "response at full effect (--normalise)": attributes.get(FULL_RESPONSE_ATTRIBUTE),
        "use of day-0 counts (--day0)": "on" if attributes.get("units") == "GR" else "off",
        "scaling to the lowest dose (--scale-to-lowest)": scaling,
        "number of trials (--trials)": "given" if "trials" in screen.variables else "absent",
        "response's unit": attributes.get("units"),
    }


def _summarise_responses(screen: xr.Dataset, source_name: str) -> ResponseSummary:
    """Summarise the scale of `screen` from its first block of curves."""
    attributes = screen["response"].attrs
    magnitude = compute_response_magnitude(next(_iter_curve_rows(screen, "response"), np.empty(0)))
    return ResponseSummary(source_name, str(attributes.get("long_name", "")), attributes.get("units"), magnitude)


def check_duplicate_curves(stored: xr.Dataset, new: xr.Dataset, stored_rows: IntArray, allow_pooling: bool) -> None:
    """Raise `InputError` if `stored` has the measurements of `new` already, or cannot pool them with its curves.

    `stored_rows` is the index in `stored` of the curve with each new curve's name, or −1.
    """
    variable_name = "raw" if "raw" in stored and "raw" in new else "response"
    measurements = np.concatenate(list(_iter_curve_rows(new, variable_name)))
    names = new["curve"].to_numpy()
    is_pooled = stored_rows >= 0

    # Counts and proportions recur by chance in some curves; continuous measurements with distinct values do not.
    is_counted = "trials" in new or np.array_equal(measurements, measurements.round(), equal_nan=True)
    distinct_counts = 1 + (np.diff(np.sort(measurements), axis=1) > 0).sum(axis=1)
    is_distinctive = (distinct_counts >= MIN_DISTINCT_RESPONSES_FOR_DUPLICATE) & (not is_counted)
    identical_rows = _find_identical_curves(stored, measurements, variable_name)
    is_same_curve = _has_same_labels(stored, new, identical_rows)
    is_same_curve[is_pooled] = _has_same_points(stored, new, stored_rows, variable_name)
    is_duplicate = is_same_curve | (is_distinctive & (identical_rows >= 0))
    if (
        (is_same_curve & is_distinctive).any()
        or is_duplicate.mean() >= MIN_DUPLICATE_CURVE_FRACTION
        or (is_pooled.any() and is_duplicate[is_pooled].mean() >= MIN_DUPLICATE_CURVE_FRACTION)
    ):
        raise InputError(
            f"The store has these measurements already, of {_format_names(names[is_duplicate])}. "
            "Append only tables that are new."
        )
    if not is_pooled.any():
        return

    conflict = f"The store has the curves {_format_names(names[is_pooled])} already"
    separation_hint = "To keep them apart, add `file`, or a column that differs, to --curve"
    if "qc" in stored.variables or "qc" in new.variables or Screen.from_dataset(stored).point_dims != ("point",):
        raise InputError(f"{conflict}, and they cannot take more points. {separation_hint}.")
    if not allow_pooling:
        raise InputError(
            f"{conflict}. To pool the new points with them as replicates, name the columns that identify a curve "
            f"with --curve. {separation_hint}."
        )


def _find_identical_curves(stored: xr.Dataset, measurements: FloatArray, variable_name: str) -> IntArray:
    """Return, for each row of `measurements`, the index of a stored curve with the same values, or −1."""
    distinct_hashes, hash_indices = np.unique(hash_curves(np.isfinite(measurements), measurements), return_inverse=True)
    lookup = pd.Index(distinct_hashes)
    rows_by_hash = np.full(len(distinct_hashes), -1)
    offset = 0
    for block in _iter_curve_rows(stored, variable_name):
        matches = lookup.get_indexer(pd.Index(hash_curves(np.isfinite(block), block)))
        rows_by_hash[matches[matches >= 0]] = offset + np.flatnonzero(matches >= 0)
        offset += len(block)
    return np.where(np.isfinite(measurements).any(axis=1), rows_by_hash[hash_indices], -1)


def _has_same_labels(stored: xr.Dataset, new: xr.Dataset, stored_rows: IntArray) -> BoolArray:
    """Return whether each new curve agrees with the curve at `stored_rows` in every shared label but its file."""
    label_names = [
        name
        for name, label in new.variables.items()
        if HEADING_ATTRIBUTE in label.attrs
        and name != FILE_LABEL
        and name in stored.variables
        and stored[name].ndim == 1
    ]
    is_same = (stored_rows >= 0) & bool(label_names)
    for name in label_names:
        if len(rows := np.flatnonzero(is_same)):
            stored_values = stored.variables[name][stored_rows[rows]].to_numpy().tolist()
            new_values = new.variables[name][rows].to_numpy().tolist()
            is_same[rows] = [str(old) == str(value) for old, value in zip(stored_values, new_values, strict=True)]
    return is_same


def _has_same_points(stored: xr.Dataset, new: xr.Dataset, stored_rows: IntArray, variable_name: str) -> list[bool]:
    """Return, for each new curve that has a stored row, whether that row holds most of its points."""
    if not len(new_rows := np.flatnonzero(stored_rows >= 0)):
        return []
    stored_curves = _read_points(stored, variable_name, stored_rows[new_rows])
    new_curves = _read_points(new, variable_name, new_rows)
    return [
        int(np.isin(new_points, stored_points).sum()) > len(new_points) * MIN_DUPLICATE_POINT_FRACTION
        for stored_points, new_points in zip(stored_curves, new_curves, strict=True)
    ]


def _read_points(screen: xr.Dataset, variable_name: str, rows: IntArray) -> list[np.ndarray]:
    """Return the points of the curves at `rows` as complex numbers: the dose, and the measurement times i."""
    (curve_dim,) = Screen.from_dataset(screen).curve_dims
    curves = screen[[variable_name]].assign_coords(dose=screen["dose"].variable).isel({curve_dim: rows})
    points = curves["dose"].variable.to_base_variable() + 1j * curves[variable_name].variable
    return [row[np.isfinite(row)] for row in points.transpose(curve_dim, ...).to_numpy().reshape(len(rows), -1)]


def _iter_curve_rows(screen: xr.Dataset, variable_name: str) -> Iterator[FloatArray]:
    """Yield the values of a variable as (curve, point), in blocks of whole chunks."""
    validated = Screen.from_dataset(screen)
    (curve_dim,) = validated.curve_dims
    variable = screen.variables[variable_name]
    chunk_size = int(np.max(variable.encoding.get("preferred_chunks", {}).get(curve_dim, 1)))
    step = chunk_size * max(1, MAX_BLOCK_POINTS // (chunk_size * max(1, validated.points_per_curve)))
    for start in range(0, validated.curve_count, step):
        block = variable.isel({curve_dim: slice(start, start + step)}).compute().transpose(curve_dim, ...)
        yield np.asarray(block, float).reshape(block.sizes[curve_dim], -1)


def _format_names(names: np.ndarray) -> str:
    listed = ", ".join(map(repr, names[:MAX_LISTED_CURVES].tolist()))
    return f"{listed} and {len(names) - MAX_LISTED_CURVES:,} more" if len(names) > MAX_LISTED_CURVES else listed


def check_duplicate_plates(stored: xr.Dataset, new: xr.Dataset) -> None:
    """Raise `InputError` if a plate of `new` has the readings of a stored plate, under any name."""
    stored_controls, new_controls = (
        _hash_plates(screen["control_plate"], screen["control_raw"]) for screen in (stored, new)
    )
    candidates = [
        (new_plate, stored_plate)
        for new_plate, digest in new_controls.to_dict().items()
        for stored_plate in stored_controls.index[stored_controls == digest]
    ]
    if not candidates:  # the usual case, in which the stored sample wells need not be read
        return
    stored_samples, new_samples = (_hash_plates(screen["well_plate"], screen["raw"]) for screen in (stored, new))
    for new_plate, stored_plate in candidates:
        if new_plate in new_samples and stored_samples.get(stored_plate) == new_samples[new_plate]:
            raise InputError(
                f"The store has the plate {str(new['plates'].to_numpy()[new_plate])!r} already, as "
                f"{str(stored['plates'].to_numpy()[stored_plate])!r}, with the same readings. "
                "Append only plates that are new."
            )


def _hash_plates(plate_indices: xr.DataArray, readings: xr.DataArray) -> pd.Series:
    """Return a hash of each plate's readings, whatever their order."""
    values = readings.to_numpy().ravel()
    is_finite = np.isfinite(values)
    return pd.Series(pd.util.hash_array(values[is_finite])).groupby(plate_indices.to_numpy().ravel()[is_finite]).sum()
