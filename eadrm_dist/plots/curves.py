"""Plots of dose-response curves: one in full, a grid of panels, or an overlay."""

import math
from statistics import median_low
from typing import Literal, NamedTuple

import numpy as np
import xarray as xr
lazy from matplotlib.axes import Axes
lazy from matplotlib.lines import Line2D

from eadrm_dist.analysis.options import POTENCY_NAMES
from eadrm_dist.analysis.selection import select_curves_by_index
from eadrm_dist.core.blockwise import count_curves
from eadrm_dist.core.points import BoolArray, FloatArray
from eadrm_dist.core.variables import Flag, Status
from eadrm_dist.errors import InputError
from eadrm_dist.option_types import ChoiceOption, parse_option
from eadrm_dist.plots import style, text_formatting
from eadrm_dist.plots.dose_axis import DEFAULT_MAX_MAJOR_TICKS, DoseAxis
from eadrm_dist.plots.style import escape_text, format_axis_label
from eadrm_dist.plots.text_formatting import CurveRecord, join_phrases, wrap_phrases
from eadrm_dist.plots.traces import CurveTraces

SELECT_FEWER_HINT = "Pick some with `select` or `top_hits` (--select, --top)."
CURVE_TITLE_WIDTH_INCHES = 4.4
SUBTITLE_LINE_LENGTH = 70  # characters
LIMIT_MARKER_HEIGHT_FRACTION = 0.035  # of the response axis

MAX_GRID_CURVES = 100
MAX_SINGLE_ROW_PANELS = 3
GRID_PANEL_SIZE = (2.6, 2.2)  # inches
GRID_HEADING_WIDTH_INCHES = 2.05  # a panel's width without its response axis and tick labels
GRID_KEY_CHARACTERS_PER_COLUMN = 32
MAX_SHARED_SPAN_RATIO = 2  # of a grid's shared response axis to the axis that a typical curve needs

OVERLAY_FIGURE_SIZE = (7.6, 3.8)  # inches
LEGEND_ROW_HEIGHT_INCHES = 0.19
MAX_LEGEND_NAME_LENGTH = 28


type LineStyle = Literal["-", "--", ":"]


class SeriesStyle(NamedTuple):
    """The appearance of one curve in an overlay."""

    colour: str
    marker: str
    line_style: LineStyle


# Each cycle of the palette has another line style and shifts the markers, so that no two curves share a colour and a
# marker, and all can be told apart in greyscale.
LINE_STYLES: tuple[LineStyle, ...] = ("-", "--", ":")
MARKERS = "os^Dv*P"
SERIES_STYLES = tuple(
    SeriesStyle(colour, MARKERS[(index + cycle) % len(MARKERS)], line_style)
    for cycle, line_style in enumerate(LINE_STYLES)
    for index, colour in enumerate(style.PALETTE)
)
MARKER_SIZES = frozendict(zip(MARKERS, (5.5, 5, 6.2, 4.7, 6.2, 8.5, 6.5), strict=True))  # of about equal visual weight


def plot_curve(fitted: xr.Dataset, *, band: bool = True, label: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot one curve: its points, its estimate, its EC50 and, as a dotted line, a best fit that differs.

    Masked points are crosses, and gross errors are open circles.

    Parameters
    ----------
    band
        Whether to draw the confidence band.
    label
        The label that gives the title. Default: the curve's name.
    ax
        The axes to draw on. Default: those of a new figure.

    Returns
    -------
    Axes

    Examples
    --------
    >>> fitted.isel(curve=17).eadrm.plot_curve()
    """
    curves = load_flat_curves(fitted, 1, SELECT_FEWER_HINT)
    traces = CurveTraces.from_dataset(curves, with_band=band)
    ax = style.prepare_axes(ax)
    (limits,) = traces.compute_response_limits(include_extreme_points=False)
    _draw_curve(ax, traces, 0, limits, marker_size=5.5, max_ticks=DEFAULT_MAX_MAJOR_TICKS)

    (result,) = traces.results
    unit = get_dose_unit(curves)
    notes = join_phrases(text_formatting.format_flags(result["flags"]), *_describe_symbols(traces))
    lines = [
        text_formatting.format_headline(result, unit, traces.confidence),
        *wrap_phrases(text_formatting.format_details(result, unit), SUBTITLE_LINE_LENGTH),
        *wrap_phrases(notes, SUBTITLE_LINE_LENGTH),
    ]
    (name,) = text_formatting.format_curve_names(curves, label)
    title = style.truncate_to_width(name, CURVE_TITLE_WIDTH_INCHES, style.TITLE_FONT_SIZE, "bold")
    style.set_heading(ax, title, "\n".join(escape_text(line, style.MAX_TEXT_LENGTH) for line in lines))
    set_axis_labels(ax, curves)
    return ax


def plot_grid(
    fitted: xr.Dataset, *, columns: int | None = None, band: bool = True, label: str | None = None
) -> np.ndarray:
    """Plot up to 100 curves in panels with a shared response axis. A curve that would flatten the rest gets its own.

    Parameters
    ----------
    columns
        Panels in a row. Default: about as many as there are rows.
    band
        Whether to draw the confidence bands.
    label
        The label that names the curves. Default: their names.

    Returns
    -------
    ndarray of Axes

    Examples
    --------
    >>> fitted.eadrm.top_hits(12).eadrm.plot_grid(columns=4)
    """
    curves = load_flat_curves(fitted, MAX_GRID_CURVES, f"{SELECT_FEWER_HINT} `eadrm plot` writes any number to a PDF.")
    traces = CurveTraces.from_dataset(curves, with_band=band)
    names = text_formatting.format_curve_names(curves, label)
    limits, has_separate_axis = _compute_grid_limits(traces)
    default_columns = len(names) if len(names) <= MAX_SINGLE_ROW_PANELS else math.ceil(math.sqrt(len(names)))
    column_count = min(columns or default_columns, len(names))
    panels = style.create_panels(len(names), column_count, GRID_PANEL_SIZE)
    for row, (ax, name, result) in enumerate(zip(panels, names, traces.results, strict=True)):
        _draw_curve(ax, traces, row, limits[row], marker_size=4, max_ticks=4)
        _set_panel_heading(ax, name, result, get_dose_unit(curves))
        if has_separate_axis[row]:
            ax.spines["left"].set_color(style.VERMILION)
            ax.tick_params("y", colors=style.VERMILION)

    key = join_phrases(*_describe_symbols(traces), "orange axis: different scale" if has_separate_axis.any() else "")
    key_lines = wrap_phrases(key, GRID_KEY_CHARACTERS_PER_COLUMN * column_count)
    figure = panels[0].figure
    figure.supxlabel("\n".join([escape_text(format_axis_label(curves["dose"])), *key_lines]), fontsize=10)
    figure.supylabel(escape_text(format_axis_label(curves["response"])), fontsize=10)
    return panels


def _compute_grid_limits(traces: CurveTraces) -> tuple[FloatArray, BoolArray]:
    """Return the response limits of each panel as (curve, 2), and the mask of those that do not share the common ones.

    Curves join the shared axis in order of their distance from the median limits, unless that would stretch it beyond
    `MAX_SHARED_SPAN_RATIO` times the span of a typical curve.
    """
    limits = traces.compute_response_limits(include_extreme_points=False)
    has_separate_axis = np.isfinite(traces.response).any(axis=1)
    if not len(rows := np.flatnonzero(has_separate_axis)):
        return limits, has_separate_axis
    spans = np.ptp(limits, axis=1)
    typical_span = median_low(spans[rows])
    # Non-hits lose nothing on the wider axis of the hits. One hit alone does not show what is typical of them.
    if len(hit_spans := [spans[row] for row in rows if traces.results[row]["active"]]) > 1:
        typical_span = max(typical_span, median_low(hit_spans))

    distance = np.abs(limits[rows] - np.median(limits[rows], axis=0)).sum(axis=1)
    shared_rows: list[int] = []
    for row in rows[np.lexsort((spans[rows], distance))]:
        if np.ptp(limits[[*shared_rows, row]]) <= MAX_SHARED_SPAN_RATIO * typical_span:
            shared_rows.append(row)
    limits[shared_rows] = limits[shared_rows].min(), limits[shared_rows].max()
    has_separate_axis[shared_rows] = False
    return limits, has_separate_axis


def _set_panel_heading(ax: Axes, name: str, result: CurveRecord, unit: str | None) -> None:
    """Head a grid's panel with the curve's `name`, its hit call, and its interval or its reason."""
    interval = text_formatting.format_potency_interval(result)
    warning = ""
    if result["active"] and result["flags"]:
        warning = "failed plate" if result["flags"] & Flag.FAILED_PLATE else "flagged"
    lines = (
        text_formatting.format_hit_call(result, unit),
        join_phrases(f"CI {interval}" if interval else text_formatting.get_reason(result), warning),
    )
    width = GRID_HEADING_WIDTH_INCHES
    subtitle = "\n".join(style.truncate_to_width(line, width, style.SMALL_FONT_SIZE) for line in lines if line)
    title = style.truncate_to_width(name, width, style.PANEL_TITLE_FONT_SIZE, "bold")
    style.set_heading(ax, title, subtitle, style.PANEL_TITLE_FONT_SIZE)


def plot_overlay(
    fitted: xr.Dataset, *, label: str | None = None, measure: str = "ec50", ax: Axes | None = None
) -> Axes:
    """Plot up to 21 curves on the same axes, with the mean ± SD at each dose and a legend of their potencies.

    Parameters
    ----------
    label
        The label that names the curves. Default: their names.
    measure
        The potency in the legend: `ec50`, `ic50` or `gr50`.
    ax
        The axes to draw on. Default: those of a new figure.

    Returns
    -------
    Axes

    Examples
    --------
    >>> fitted.eadrm.select(compound="X").eadrm.plot_overlay(label="cell_line")
    """
    measure = parse_option("measure", ChoiceOption(POTENCY_NAMES), measure)
    curves = load_flat_curves(fitted, len(SERIES_STYLES), f"{SELECT_FEWER_HINT} Or use `plot_grid`.")
    if measure not in curves:
        raise InputError(f"This fit has no {measure}. Use measure='ec50', or fit again with the response's scale.")
    traces = CurveTraces.from_dataset(curves, with_band=False)
    names = text_formatting.format_curve_names(curves, label)
    width, height = OVERLAY_FIGURE_SIZE
    ax = style.prepare_axes(ax, (width, max(height, LEGEND_ROW_HEIGHT_INCHES * (len(names) + 5))))
    ax.set_ylim(_compute_overlay_limits(traces))
    axis = DoseAxis(ax, traces, slice(None))

    handles, labels = [], []
    for row, (name, (colour, marker, line_style)) in enumerate(zip(names, SERIES_STYLES, strict=False)):
        size = MARKER_SIZES[marker]
        axis.draw_means(row, colour, size, marker)
        axis.draw_estimate(row, color=colour, linestyle=line_style, linewidth=1.5)
        handles.append(Line2D([], [], color=colour, linestyle=line_style, marker=marker, markersize=size, mew=0))
        potency = _format_legend_potency(traces.results[row], measure)
        labels.append(f"{escape_text(name, MAX_LEGEND_NAME_LENGTH)}: {escape_text(potency)}")
    unit = get_dose_unit(curves)
    title = f"{measure.upper()}{f', {escape_text(unit)}' if unit else ''} ({100 * traces.confidence:g}% CI)"
    style.add_legend(ax, handles, labels, title=title, title_fontsize=style.PANEL_TITLE_FONT_SIZE, handlelength=2.6)
    key = join_phrases("mean ± SD" if ax.containers else "", *_describe_symbols(traces, with_best_fit=False))
    style.set_heading(ax, "", "\n".join(wrap_phrases(key, SUBTITLE_LINE_LENGTH)))
    set_axis_labels(ax, curves)
    return ax


def _compute_overlay_limits(traces: CurveTraces) -> tuple[float, float]:
    """Return response limits that hold every curve that has points, with its error bars."""
    has_points = np.isfinite(traces.response).any(axis=1)
    limits = traces.compute_response_limits(include_extreme_points=False)[has_points if has_points.any() else ...]
    bar_ends = [
        end
        for row in range(len(has_points))
        for _, mean, sd in traces.summarise_replicates(row).dropna().itertuples()
        for end in (mean - sd, mean + sd)
    ]
    return min([limits.min(), *bar_ends]), max([limits.max(), *bar_ends])


def _format_legend_potency(result: CurveRecord, measure: str) -> str:
    """Format the potency `measure` with its relation and interval, or else state why the curve has none."""
    if not (relation := result[f"{measure}_relation"]):
        is_hit = result["status"] == Status.OK and result["active"]
        return f"hit, with no {measure.upper()}" if is_hit else text_formatting.format_hit_call(result, None)
    potency = text_formatting.format_censored_dose(relation, result[measure])
    interval = text_formatting.format_potency_interval(result, measure)
    return f"{potency} ({interval})" if interval and relation == "=" else potency


def load_flat_curves(fitted: xr.Dataset, max_curves: int, remedy: str) -> xr.Dataset:
    """Load `fitted` along the one dimension `curve`. Above `max_curves`, raise an InputError that gives `remedy`."""
    curve_count = count_curves(fitted)
    if not curve_count:
        raise InputError("There are no curves to plot. Select some others.")
    if curve_count > max_curves:
        capacity = "one curve" if max_curves == 1 else f"up to {max_curves} curves"
        raise InputError(f"This plot shows {capacity}, and there are {curve_count:,}. {remedy}")
    return select_curves_by_index(fitted.compute(), np.arange(curve_count))


def get_dose_unit(fitted: xr.Dataset) -> str | None:
    """Return the unit of the doses, or None if it is unknown."""
    return fitted["dose"].attrs.get("units")


def set_axis_labels(ax: Axes, curves: xr.Dataset) -> None:
    """Label `ax` with the names and units of the dose and the response of `curves`."""
    ax.set_xlabel(escape_text(format_axis_label(curves["dose"])))
    ax.set_ylabel(escape_text(format_axis_label(curves["response"])))


def _describe_symbols(traces: CurveTraces, with_best_fit: bool = True) -> list[str]:
    """Explain each special marker and line that a plot of `traces` contains."""
    is_truncated = ~traces.is_estimated.all(axis=1)
    is_present = {
        "× masked point": traces.masked.any(),
        "open marker: outlier left out": traces.is_gross_error.any(),
        "a bell is fitted up to its peak": is_truncated.any(),
        "a hump is left out": (traces.is_detour.any(axis=1) & ~is_truncated).any(),
        "dotted: best fit": with_best_fit and traces.best_fit_differs.any(),
    }
    return [description for description, present in is_present.items() if present]


def _draw_curve(
    ax: Axes, traces: CurveTraces, row: int, limits: FloatArray, marker_size: float, max_ticks: int
) -> None:
    """Draw the curve `row` of `traces` on its own axes, whose response `limits` are given."""
    if np.isnan(traces.response[row]).all():
        style.draw_placeholder(ax, "no points")
        return
    result = traces.results[row]
    ax.set_ylim(*limits)
    axis = DoseAxis(ax, traces, slice(row, row + 1), max_ticks)
    colour = style.BLUE if result["active"] else style.GREY
    axis.draw_band(row, colour)
    if traces.best_fit_differs[row]:
        axis.draw_line(row, traces.best_fit_response[row], "best", color=style.GREY, linestyle=":", linewidth=1.1)
    axis.draw_estimate(row, color=colour, linewidth=1.8)
    axis.draw_points(row, style.TEXT_COLOUR, marker_size)

    ec50 = result["ec50"]
    relation = result["ec50_relation"]
    bottom = limits[0]
    if relation == "=":
        ax.plot([ec50, ec50], [bottom, traces.ec50_response[row]], "--", color=style.VERMILION, lw=1, gid="ec50")
    elif relation:  # the markers "<" and ">" are arrowheads that point out of the tested doses
        height = bottom + LIMIT_MARKER_HEIGHT_FRACTION * np.ptp(limits)
        ax.plot(ec50, height, relation, color=style.VERMILION, markersize=marker_size + 1, gid="limit")
    if not np.isnan(result.get("ec50_low", np.nan)):
        interval = np.clip([result["ec50_low"], result["ec50_high"]], *traces.line_dose[row, [1, -1]])
        ax.plot(interval, [bottom, bottom], color=style.VERMILION, linewidth=5, solid_capstyle="butt", gid="interval")
