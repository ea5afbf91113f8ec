"""The data of the page's plots of many curves: the scatter plots, the heat map and the plate maps."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from eadrm_dist.analysis.selection import select_curves_by_index
from eadrm_dist.core.blockwise import VariableBlock
from eadrm_dist.core.points import BoolArray, FloatArray, IntArray
from eadrm_dist.plots.overview import POTENCY_SCATTER, VOLCANO_SCATTER, ScatterSpec, compute_bin_indices
from eadrm_dist.plots.plates import format_plate_quality, infer_plate_shape, load_wells
from eadrm_dist.tables.wells import format_row_label
from eadrm_dist.viewer.encoding import Json, encode_binary, encode_floats
from eadrm_dist.viewer.screen_index import ScreenIndex

SCATTER_SPECS = frozendict({spec.name: spec for spec in (VOLCANO_SCATTER, POTENCY_SCATTER)})
MAX_MARKERS = 5_000
MARKER_BIN_COUNTS = (130, 80)  # along x and y; a bin is about the size of a marker
MIN_MARKER_OPACITY = 0.2
MAX_HEAT_MAP_SHAPE = (500, 1_000)
MIN_HEAT_MAP_FILL = 0.05  # the fraction of cells that have a result
HEAT_MAP_COLOUR_QUANTILES = (0.005, 0.995)


def serialise_scatter_plot(index: ScreenIndex, spec: ScatterSpec) -> Json:
    """Return the axes, categories and whole-screen density of a scatter plot. A logarithmic x is given as log10."""
    density = spec.compute_density(index.scan_results)
    x_edges, y_edges = spec.transform_coordinates(density.x_edges, density.y_edges)
    opacities = density.compute_rgba(spec.categories)[::-1, :, 3]
    return {
        "name": spec.name,
        "title": spec.title,
        "emptyMessage": None if density.totals.any() else spec.empty_message,
        "axisLabels": spec.get_axis_labels(index.fitted),
        "isLogX": spec.is_log_x,
        "domain": [encode_floats(edges[[0, -1]]) for edges in (x_edges, y_edges)],
        "categories": [
            {"name": category.name, "colour": category.colour, "marker": category.marker, "count": int(count)}
            for category, count in zip(spec.categories, density.totals, strict=True)
        ],
        "densityShape": opacities.shape,
        "density": encode_binary(opacities, "u1"),
    }


def select_markers(
    index: ScreenIndex, spec: ScatterSpec, row_mask: BoolArray, domain: FloatArray, max_markers: int = MAX_MARKERS
) -> Json:
    """Return markers for the curves in `row_mask` that lie within `domain`, whose rows are the limits of x and y.

    Above `max_markers`, one curve represents each occupied bin, with an opacity that grows with the bin's count. An
    isolated curve is therefore never dropped, and zooming in reaches every curve.
    """
    edges = [np.linspace(start, end, count + 1) for (start, end), count in zip(domain, MARKER_BIN_COUNTS, strict=True)]
    bin_counts = np.zeros(math.prod(MARKER_BIN_COUNTS), np.int64)
    representative_rows = np.zeros_like(bin_counts)

    def accumulate_block(block: VariableBlock) -> IntArray:
        x, y, _ = spec.compute_points(block.values)
        bins = compute_bin_indices(*spec.transform_coordinates(x, y), *edges)
        is_visible = row_mask[block.region] & (bins >= 0)
        rows = block.get_flat_indices()[is_visible]
        bin_counts[:] += np.bincount(bins[is_visible], minlength=len(bin_counts))
        representative_rows[bins[is_visible]] = rows
        return rows[:max_markers].copy()

    leading_rows = index.scan_results(spec.required_variables, accumulate_block)
    if bin_counts.sum() <= max_markers:
        return serialise_markers(index, spec, np.concatenate(leading_rows))
    is_occupied = bin_counts > 0
    weights = np.log(bin_counts[is_occupied]) / np.log(bin_counts.max(initial=2))
    opacities = encode_floats(MIN_MARKER_OPACITY + (1 - MIN_MARKER_OPACITY) * weights, 1)
    return serialise_markers(index, spec, representative_rows[is_occupied]) | {"opacity": opacities}


def serialise_markers(index: ScreenIndex, spec: ScatterSpec, rows: IntArray) -> Json:
    """Return the name, position and category in the scatter plot `spec` of each curve at `rows`."""
    points = spec.compute_points({name: index.results[name][rows] for name in spec.required_variables})
    x, y = spec.transform_coordinates(points.x, points.y)
    return {
        "row": rows.tolist(),
        "name": index.labels.format_names(rows),
        "x": encode_floats(x),
        "y": encode_floats(y),
        "category": points.category_index.tolist(),
    }


class HeatMapAxis(NamedTuple):
    """The values of one label that a heat map shows, and each curve's position among them, or −1."""

    description: Json
    positions: np.ndarray


def serialise_heat_map(index: ScreenIndex) -> Json | None:
    """Return the mean activity over the first two key labels, or None if there are fewer or the grid is sparse."""
    if len(index.labels.key_names) < 2:
        return None
    has_area = "activity_area" in index.results
    activity = index.results["activity_area"] if has_area else np.abs(index.results["effect"])
    has_result = np.isfinite(activity)
    activity = activity[has_result]
    row_axis, column_axis = axes = [
        _build_heat_map_axis(index, name, has_result, activity, max_length)
        for name, max_length in zip(index.labels.key_names, MAX_HEAT_MAP_SHAPE, strict=False)
    ]
    row_count, column_count = (len(axis.description["values"]) for axis in axes)
    is_shown = (row_axis.positions >= 0) & (column_axis.positions >= 0)
    cells = row_axis.positions[is_shown] * column_count + column_axis.positions[is_shown]
    means = _compute_group_means(cells, activity[is_shown], row_count * column_count)
    if np.isfinite(means).mean() < MIN_HEAT_MAP_FILL:
        return None
    return {
        "title": "activity area" if has_area else "size of effect",
        "axes": [axis.description for axis in axes],
        "colourLimits": encode_floats(np.nanquantile(means, HEAT_MAP_COLOUR_QUANTILES)),
        "means": encode_binary(means, "<f4"),
    }


def _build_heat_map_axis(
    index: ScreenIndex, name: str, row_mask: BoolArray, activity: FloatArray, max_length: int
) -> HeatMapAxis:
    """Keep the `max_length` values of the label `name` with the highest mean `activity`, highest first."""
    label = index.labels.by_name[name]
    codes = label.codes[row_mask]
    order = np.argsort(-_compute_group_means(codes, activity, len(label.values)), kind="stable")[:max_length]
    positions = np.full(len(label.values), -1, np.int32)
    positions[order] = np.arange(len(order))
    values = np.array(label.format_values(), object)[order].tolist()
    description = {"name": name, "title": label.title, "values": values, "totalCount": len(label.values)}
    return HeatMapAxis(description, positions[codes])


@np.errstate(invalid="ignore")
def _compute_group_means(groups: np.ndarray, values: FloatArray, group_count: int) -> FloatArray:
    return np.bincount(groups, values, group_count) / np.bincount(groups, minlength=group_count)


def serialise_plate_maps(index: ScreenIndex, plates: IntArray) -> dict[int, Json]:
    """Return the wells of each of `plates` whose positions are known. A well's `curve` is its row, or −1."""
    rows = np.unique(np.concatenate([index.find_plate_rows(plate) for plate in plates]))
    wells = load_wells(select_curves_by_index(index.fitted, rows), plates).dropna(subset="raw")
    wells["curve"] = np.append(rows, -1)[wells["curve"]]

    def serialise_map(plate_wells: pd.DataFrame) -> Json:
        row_count, column_count = infer_plate_shape(plate_wells)
        return {
            "rowNames": [format_row_label(row + 1) for row in range(row_count)],
            "columnCount": column_count,
            "wells": {name: plate_wells[name].tolist() for name in ("row", "column", "role", "curve")}
            | {"raw": encode_floats(plate_wells["raw"].to_numpy())},
        }

    return {int(plate): serialise_map(plate_wells) for plate, plate_wells in wells.groupby("plate")}


def serialise_plate_summaries(
    index: ScreenIndex, plates: IntArray, available_rows: IntArray | None = None
) -> dict[int, Json]:
    """Return the name, quality and curves of each of `plates`. The listed curves are limited to `available_rows`."""
    assert index.plate_quality is not None
    summaries = {}
    for plate, quality in zip(plates.tolist(), index.plate_quality.loc[plates].to_dict("records"), strict=True):
        rows = index.find_plate_rows(plate)
        summaries[plate] = {
            "index": plate,
            "name": str(quality["plates"]),
            "quality": format_plate_quality(quality),
            "excluded": index.describe_plate_exclusions(plate),
            "curveCount": len(rows),
            "rows": (rows if available_rows is None else rows[np.isin(rows, available_rows)]).tolist(),
        }
    return summaries
