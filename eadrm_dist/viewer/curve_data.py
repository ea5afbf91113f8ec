"""The coordinates and texts with which the page draws a curve."""

from functools import cache

import numpy as np
import xarray as xr

from eadrm_dist.core.points import BoolArray, FloatArray, IntArray
from eadrm_dist.plots import text_formatting
from eadrm_dist.plots.text_formatting import CurveRecord, format_number
from eadrm_dist.plots.traces import CurveTraces
from eadrm_dist.tables.wells import format_well_name
from eadrm_dist.viewer.dose_units import DoseUnits
from eadrm_dist.viewer.encoding import Json, encode_floats
from eadrm_dist.viewer.screen_index import ScreenIndex
from eadrm_dist.viewer.tables import list_notes

LINE_SAMPLE_COUNT = 56
LINE_STEPS = 2_000  # lines are quantised to this many steps of the response axis, as integers keep a report small
MAX_LINE_OVERSHOOT = 2  # in heights of the response axis
POINT_FIGURES = 5  # significant figures of the response axis to which points are rounded
LOG_DOSE_DECIMALS = 5
MAX_REPLICATES = 12  # that are drawn with a curve
MAX_OVERLAID_CURVES = 14


def serialise_curves(index: ScreenIndex, rows: IntArray, curves: xr.Dataset) -> list[Json]:
    """Return the texts and the geometry of each of `curves`, which were loaded from `rows` of `index`."""
    traces = CurveTraces.from_dataset(curves, LINE_SAMPLE_COUNT)
    limits = traces.compute_response_limits(include_extreme_points=False)
    columns = {
        "row": rows.tolist(),
        "name": index.labels.format_names(rows),
        "replicateName": index.labels.format_replicate_names(rows),
        "notes": list_notes(index, rows),
        "labels": list(zip(*(label.format_rows(rows) for label in index.labels.by_name.values()), strict=True)),
        **_serialise_lines(traces, limits),
        "points": _serialise_points(traces, limits, None if index.plate_quality is None else curves),
    }
    return [
        dict(zip(columns, values, strict=True)) | _describe_result(result, index.dose_units, traces.confidence)
        for result, *values in zip(traces.results, *columns.values(), strict=True)
    ]


def _describe_result(result: CurveRecord, units: DoseUnits, confidence: float) -> Json:
    """Format the hit call, potencies and levels of one curve. Each potency is given in its own readable unit."""

    def convert_potency(name: str) -> tuple[CurveRecord, str]:
        symbol, factor = units.select_unit(result.get(name, np.nan))
        return result | {
            key: result[key] / factor for key in (name, f"{name}_low", f"{name}_high") if key in result
        }, symbol

    ec50_result, ec50_unit = convert_potency("ec50")
    details = [text_formatting.format_details(*convert_potency(text_formatting.get_absolute_potency_name(result)))]
    # The levels of a curve without a trend are extrapolations of noise.
    levels = {name: result[name] for name in ("baseline", "plateau") if result["active"] and np.isfinite(result[name])}
    details += [f"{name} {format_number(level)}" for name, level in levels.items()]
    return {
        "active": bool(result["active"]),
        "relation": result["ec50_relation"],
        "hitCall": text_formatting.format_hit_call(ec50_result, ec50_unit),
        "headline": text_formatting.format_headline(ec50_result, ec50_unit, confidence),
        "details": " · ".join(filter(None, details)),
        "levels": levels,
    }


@np.errstate(divide="ignore", invalid="ignore")
def _serialise_lines(traces: CurveTraces, limits: FloatArray) -> dict[str, list]:
    """Return each curve's axis limits, lines and EC50 marker, with doses as log10.

    A line's first sample is at dose zero, and the others are evenly spaced over `logDoseRange`. Its values count
    `LINE_STEPS` from the lower to the upper of the response `limits`, and are None where the line does not apply.
    """
    dose_ranges = traces.line_dose[:, [1, -1]]

    def quantise_lines(responses: FloatArray, mask: BoolArray) -> list[list[int] | None]:
        fractions = np.where(mask, (responses - limits[:, :1]) / np.ptp(limits, axis=1, keepdims=True), np.nan)
        steps = LINE_STEPS * np.clip(np.nan_to_num(fractions), -MAX_LINE_OVERSHOOT, 1 + MAX_LINE_OVERSHOOT)
        lines = np.rint(steps).astype(int).astype(object)
        lines[np.isnan(fractions)] = None
        return [
            line if is_drawn else None
            for line, is_drawn in zip(lines.tolist(), np.isfinite(fractions).any(axis=1), strict=True)
        ]

    ec50, low, high = (
        np.array([result.get(name, np.nan) for result in traces.results]) for name in ("ec50", "ec50_low", "ec50_high")
    )
    intervals = np.clip(np.column_stack([low, high]), dose_ranges[:, :1], dose_ranges[:, 1:])
    return {
        "responseLimits": encode_floats(limits),
        "logDoseRange": encode_floats(np.log10(dose_ranges), LOG_DOSE_DECIMALS),
        "estimate": quantise_lines(traces.estimate_response, traces.is_estimated),
        "bandLow": quantise_lines(traces.band_low, traces.is_estimated),
        "bandHigh": quantise_lines(traces.band_high, traces.is_estimated),
        "bestFit": quantise_lines(traces.best_fit_response, traces.best_fit_differs[:, None]),
        "detour": np.select([~traces.is_estimated[:, -1], traces.is_detour.any(axis=1)], ["bell", "hump"], "").tolist(),
        "ec50Point": encode_floats(np.column_stack([np.log10(ec50), traces.ec50_response])),
        "ec50Interval": encode_floats(np.log10(intervals), LOG_DOSE_DECIMALS),
    }


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def _serialise_points(traces: CurveTraces, limits: FloatArray, plate_curves: xr.Dataset | None) -> list[Json]:
    """Return the measured points of each curve, with their plates if `plate_curves` is given. Dose zero is None."""
    curve_indices, point_indices = np.nonzero(is_measured := ~np.isnan(traces.response))
    scales = 10.0 ** (POINT_FIGURES - np.ceil(np.log10(np.ptp(limits, axis=1))))[curve_indices]
    doses = traces.dose[is_measured]
    columns = {
        "index": point_indices.tolist(),
        "logDose": encode_floats(np.where(doses > 0, np.log10(doses), np.nan), LOG_DOSE_DECIMALS),
        "response": encode_floats(np.rint(traces.response[is_measured] * scales) / scales),
        "masked": traces.masked[is_measured].astype(int).tolist(),
        "outlier": traces.is_gross_error[is_measured].astype(int).tolist(),
    }
    if plate_curves is not None:
        plates, well_rows, well_columns = (
            plate_curves[f"well_{part}"].to_numpy().reshape(is_measured.shape)[is_measured].tolist()
            for part in ("plate", "row", "column")
        )
        columns |= {"plate": plates, "well": list(map(_format_well, well_rows, well_columns, strict=True))}
    ends = np.cumsum(is_measured.sum(axis=1)).tolist()
    return [
        {name: values[start:end] for name, values in columns.items()}
        for start, end in zip([0, *ends], ends, strict=False)
    ]


@cache
def _format_well(row: int, column: int) -> str:
    return format_well_name((row, column)) if row > 0 else ""
