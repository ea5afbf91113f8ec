"""Plots of a whole screen. A scatter plot with too many points is drawn as a two-dimensional histogram."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import xarray as xr
lazy from matplotlib.axes import Axes
lazy from matplotlib.cm import ScalarMappable
lazy from matplotlib.colors import LinearSegmentedColormap, LogNorm
lazy from matplotlib.lines import Line2D

from eadrm_dist.analysis.hits import has_pending_curves, summary
from eadrm_dist.core.blockwise import VariableBlock, count_curves, scan_blocks
from eadrm_dist.core.points import FloatArray, IntArray
from eadrm_dist.core.schema import get_fit_settings
from eadrm_dist.core.variables import Status
from eadrm_dist.plots import style, text_formatting
from eadrm_dist.plots.associations import is_association_scan, plot_associations
from eadrm_dist.plots.dose_axis import compute_log_ticks, format_mathtext_tick_labels

MAX_SCATTER_MARKERS = 10_000
DENSITY_BIN_COUNTS = (120, 80)  # along x and y
MIN_BIN_OPACITY = 0.2  # of a bin with one curve
EXTENT_PADDING_FRACTION = 0.04
SCATTER_FIGURE_SIZE = (5.2, 4.3)  # inches
SCREEN_PANEL_SIZE = (4.7, 4.3)

# Applies a function to each block of the named variables, as `scan_blocks` does for a given screen.
type BlockScanner = Callable[[Iterable[str], Callable[[VariableBlock], np.ndarray]], list[np.ndarray]]


class ScatterCategory(NamedTuple):
    """A legend entry of a scatter plot."""

    name: str
    colour: str
    marker: str = "o"


class ScatterPoints(NamedTuple):
    """The coordinates and the category of each curve in a scatter plot."""

    x: FloatArray
    y: FloatArray
    category_index: IntArray  # into `ScatterSpec.categories`


class ScatterDensity(NamedTuple):
    """A two-dimensional histogram for each category of a scatter plot."""

    counts: IntArray  # (category, y, x)
    x_edges: FloatArray
    y_edges: FloatArray

    @property
    def totals(self) -> IntArray:
        """The number of curves in each category."""
        return self.counts.sum(axis=(1, 2))

    @property
    def max_bin_count(self) -> int:
        """The count at full opacity, which is at least 2 so that its logarithm is positive."""
        return max(int(self.counts.sum(axis=0).max()), 2)

    def compute_rgba(self, categories: tuple[ScatterCategory, ...]) -> np.ndarray:
        """Return RGBA bytes: the colour of each bin's commonest category, with an opacity linear in its log count."""
        palette = np.array([list(bytes.fromhex(category.colour[1:])) for category in categories])
        count = self.counts.sum(axis=0)
        relative_log_count = np.log(np.maximum(count, 1)) / np.log(self.max_bin_count)
        opacity = np.where(count > 0, MIN_BIN_OPACITY + (1 - MIN_BIN_OPACITY) * relative_log_count, 0)
        return np.dstack([palette[self.counts.argmax(axis=0)], 255 * opacity]).astype(np.uint8)


@dataclass(frozen=True)
class ScatterSpec:
    """The definition of a scatter plot of curves. A curve with a coordinate that is not finite is left out."""

    name: str
    title: str
    required_variables: tuple[str, ...]
    compute_points: Callable[[Mapping[str, np.ndarray]], ScatterPoints]
    categories: tuple[ScatterCategory, ...]
    get_axis_labels: Callable[[xr.Dataset], tuple[str, str]]
    empty_message: str
    is_log_x: bool = False

    def collect_points(self, fitted: xr.Dataset) -> ScatterPoints:
        """Load the points of all curves of `fitted` into memory."""
        block_points = scan_blocks(fitted, self.required_variables, self._compute_finite_points)
        return ScatterPoints(*map(np.concatenate, zip(*block_points, strict=True)))

    def transform_coordinates(self, x: FloatArray, y: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the coordinates in which the axes are linear: `x` becomes its log10 if `is_log_x`."""
        return np.log10(x) if self.is_log_x else x, y

    def compute_density(self, scan: BlockScanner) -> ScatterDensity:
        """Bin all points in two passes of `scan`: one to find their extent, and one to count them."""

        def compute_block_extent(block: VariableBlock) -> FloatArray:
            x, y, _ = self._compute_finite_points(block)
            coordinates = np.array(self.transform_coordinates(x, y), float)
            return np.array([ufunc.reduce(coordinates, axis=1, initial=np.nan) for ufunc in (np.fmin, np.fmax)])

        extents = np.concatenate(scan(self.required_variables, compute_block_extent))
        minima, maxima = (np.nan_to_num(ufunc.reduce(extents)) for ufunc in (np.fmin, np.fmax))
        padding = EXTENT_PADDING_FRACTION * np.where(maxima > minima, maxima - minima, np.maximum(np.abs(maxima), 1))
        x_edges, y_edges = map(
            np.linspace, minima - padding, maxima + padding, np.add(DENSITY_BIN_COUNTS, 1), strict=True
        )
        bin_count = math.prod(DENSITY_BIN_COUNTS)

        def count_block_points(block: VariableBlock) -> IntArray:
            x, y, category_index = self._compute_finite_points(block)
            bin_index = compute_bin_indices(*self.transform_coordinates(x, y), x_edges, y_edges)
            flat_index = (category_index * bin_count + bin_index)[bin_index >= 0]
            return np.bincount(flat_index, minlength=len(self.categories) * bin_count).astype(np.int32)

        flat_counts = reduce(np.add, scan(self.required_variables, count_block_points), np.zeros(1, np.int64))
        counts = flat_counts.reshape(-1, *DENSITY_BIN_COUNTS[::-1])
        return ScatterDensity(counts, 10**x_edges if self.is_log_x else x_edges, y_edges)

    def _compute_finite_points(self, block: VariableBlock) -> ScatterPoints:
        x, y, category_index = self.compute_points(block.values)
        is_finite = np.isfinite(x) & np.isfinite(y)
        return ScatterPoints(x[is_finite], y[is_finite], category_index[is_finite])


def compute_bin_indices(x: FloatArray, y: FloatArray, x_edges: FloatArray, y_edges: FloatArray) -> IntArray:
    """Return each point's row-major index in the regular grid of `x_edges` and `y_edges`, or −1 outside it."""
    column_count, row_count = len(x_edges) - 1, len(y_edges) - 1
    column = np.floor((x - x_edges[0]) / np.ptp(x_edges) * column_count)
    row = np.floor((y - y_edges[0]) / np.ptp(y_edges) * row_count)
    is_inside = (column >= 0) & (column < column_count) & (row >= 0) & (row < row_count)
    return np.where(is_inside, row * column_count + column, -1).astype(np.int64)


def _format_effect_label(fitted: xr.Dataset) -> str:
    return style.format_axis_label(fitted["effect"].assign_attrs(long_name="effect"))


def _compute_potency_points(results: Mapping[str, np.ndarray]) -> ScatterPoints:
    relation = results["ec50_relation"]
    return ScatterPoints(results["ec50"], results["effect"], (relation == ">") + 2 * (relation == "<"))


def _compute_volcano_points(results: Mapping[str, np.ndarray]) -> ScatterPoints:
    return ScatterPoints(results["effect"], -np.log10(results["q_value"]), results["active"].astype(int))


POTENCY_SCATTER = ScatterSpec(
    name="potency",
    title="Potency of the hits",
    required_variables=("ec50", "effect", "ec50_relation"),
    compute_points=_compute_potency_points,
    categories=(
        ScatterCategory("measured", style.BLUE),
        ScatterCategory("above the doses", style.ORANGE, ">"),
        ScatterCategory("below them", style.PURPLE, "<"),
    ),
    get_axis_labels=lambda fitted: (style.format_axis_label(fitted["ec50"]), _format_effect_label(fitted)),
    empty_message="No hit has an EC50",
    is_log_x=True,
)
VOLCANO_SCATTER = ScatterSpec(
    name="volcano",
    title="Effect and significance",
    required_variables=("effect", "q_value", "active"),
    compute_points=_compute_volcano_points,
    categories=(ScatterCategory("not a hit", style.GREY), ScatterCategory("hit", style.BLUE)),
    get_axis_labels=lambda fitted: (_format_effect_label(fitted), "−log₁₀ q"),
    empty_message="No curve has a fit",
)


def plot_screen(fitted: xr.Dataset) -> np.ndarray:
    """Plot the volcano plot, potency against effect, and the selected models, side by side.

    Returns
    -------
    ndarray of Axes

    Examples
    --------
    >>> fitted.eadrm.plot_screen()
    """
    count_curves(fitted)  # rejects invalid input before a figure is opened
    panels = style.create_panels(3, 3, SCREEN_PANEL_SIZE)
    for draw, ax in zip((plot_volcano, plot_potency, plot_models), panels, strict=True):
        draw(fitted, ax=ax)
    return panels


def plot_potency(fitted: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Plot each hit's EC50 against its effect, with censored EC50s in other colours. Many points become a density.

    Parameters
    ----------
    ax
        The axes to draw on. Default: those of a new figure.

    Returns
    -------
    Axes

    Examples
    --------
    >>> fitted.eadrm.plot_potency()
    """
    ax, point_count = _plot_scatter(fitted, POTENCY_SCATTER, ax)
    hit_count = summary(fitted[["status", "active"]]).hits
    note = f", of which {hit_count - point_count:,} have no EC50" if hit_count > point_count else ""
    _set_screen_heading(ax, fitted, POTENCY_SCATTER.title, f"{hit_count:,} hits{note}")
    if point_count:
        major_ticks, _ = compute_log_ticks(*ax.get_xlim())
        ax.set_xticks(major_ticks, format_mathtext_tick_labels(major_ticks))
        ax.tick_params(which="minor", labelbottom=False)
    return ax


def plot_volcano(fitted: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Plot each curve's effect against its q-value, with a line at the false discovery rate. Many become a density.

    For the result of `scan_associations`, this is `plot_associations`.

    Parameters
    ----------
    ax
        The axes to draw on. Default: those of a new figure.

    Returns
    -------
    Axes

    Examples
    --------
    >>> fitted.eadrm.plot_volcano()
    """
    if is_association_scan(fitted):
        return plot_associations(fitted, ax=ax)
    fdr = get_fit_settings(fitted).fdr
    ax, point_count = _plot_scatter(fitted, VOLCANO_SCATTER, ax)
    ax.locator_params("x", nbins=6)
    notes = []
    if point_count:
        ax.axhline(-np.log10(fdr), color=style.TEXT_COLOUR, linewidth=0.8, linestyle="--")
        notes.append(f"dashed: q = {fdr:g}")
        if unfitted_count := count_curves(fitted) - point_count:
            notes.append(f"{unfitted_count:,} without a fit")
    _set_screen_heading(ax, fitted, VOLCANO_SCATTER.title, text_formatting.join_phrases(*notes))
    return ax


def plot_models(fitted: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Plot how many curves selected each model, and how many have no fit.

    Parameters
    ----------
    ax
        The axes to draw on. Default: those of a new figure.

    Returns
    -------
    Axes

    Examples
    --------
    >>> fitted.eadrm.plot_models()
    """
    screen_summary = summary(fitted.drop_vars(["flags", "active"], errors="ignore"))
    model_counts = {model: screen_summary.models[model] for model in get_fit_settings(fitted).models}
    unfitted_counts = {
        text_formatting.format_identifier(status): count
        for status, count in screen_summary.statuses.items()
        if status != Status.OK
    }
    counts = model_counts | unfitted_counts
    colours = [style.BLUE] * len(model_counts) + [style.GREY] * len(unfitted_counts)
    ax = style.prepare_axes(ax)
    bars = ax.barh(list(counts), list(counts.values()), height=0.65, color=colours)
    ax.bar_label(bars, [f"{count:,}" for count in counts.values()], padding=3, fontsize=style.SMALL_FONT_SIZE)
    ax.set(xlim=(0, 1.2 * max(*counts.values(), 1)), xticks=[], ylim=(len(counts) - 0.4, -0.6))
    ax.spines["bottom"].set_visible(False)
    ax.tick_params(left=False, labelsize=10)
    _set_screen_heading(ax, fitted, "Models chosen", f"{screen_summary.statuses.total():,} curves")
    return ax


def _set_screen_heading(ax: Axes, fitted: xr.Dataset, title: str, subtitle: str) -> None:
    """Set the heading, with a notice in place of `subtitle` if the fit is incomplete."""
    style.set_heading(ax, title, text_formatting.INCOMPLETE_FIT_MESSAGE if has_pending_curves(fitted) else subtitle)


def _plot_scatter(fitted: xr.Dataset, spec: ScatterSpec, ax: Axes | None) -> tuple[Axes, int]:
    """Draw the scatter plot `spec` as markers or as a density, and return its axes and its number of points."""
    density = spec.compute_density(partial(scan_blocks, fitted))
    ax = style.prepare_axes(ax, SCATTER_FIGURE_SIZE)
    x_label, y_label = map(style.escape_text, spec.get_axis_labels(fitted))
    ax.set(xlabel=x_label, ylabel=y_label)
    if not (point_count := int(density.totals.sum())):
        style.draw_placeholder(ax, "No hit calls yet" if has_pending_curves(fitted) else spec.empty_message)
        return ax, 0

    ax.set(xscale="log" if spec.is_log_x else "linear", xlim=density.x_edges[[0, -1]], ylim=density.y_edges[[0, -1]])
    if point_count > MAX_SCATTER_MARKERS:
        _draw_density(ax, density, spec)
    else:
        _draw_markers(ax, spec.collect_points(fitted), spec)
    handles = {
        f"{category.name} ({count:,})": Line2D([], [], ls="", marker=category.marker, color=category.colour, ms=5)
        for category, count in zip(spec.categories, density.totals, strict=True)
        if count
    }
    below_axes = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "borderaxespad": 4.2, "ncols": 2}
    style.add_legend(ax, list(handles.values()), list(handles), handletextpad=0, columnspacing=0.8, **below_axes)
    return ax, point_count


def _draw_markers(ax: Axes, points: ScatterPoints, spec: ScatterSpec) -> None:
    area = np.clip(400 / np.sqrt(len(points.x)), 5, 30)
    opacity = min(0.3 + area / 40, 1)
    for index, category in enumerate(spec.categories):
        mask = points.category_index == index
        ax.scatter(points.x[mask], points.y[mask], area, category.colour, marker=category.marker, alpha=opacity, lw=0)


def _draw_density(ax: Axes, density: ScatterDensity, spec: ScatterSpec) -> None:
    ax.pcolormesh(density.x_edges, density.y_edges, density.compute_rgba(spec.categories) / 255, rasterized=True)
    colour_map = LinearSegmentedColormap.from_list("count", [(style.BLUE, MIN_BIN_OPACITY), style.BLUE])
    style.add_colour_bar(ax, ScalarMappable(LogNorm(1, density.max_bin_count), colour_map), "curves in a cell")
