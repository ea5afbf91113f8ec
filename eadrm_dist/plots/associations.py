"""The volcano plot of an association scan."""

import math

import numpy as np
import xarray as xr
lazy from matplotlib.axes import Axes
lazy from matplotlib.lines import Line2D
lazy from scipy.spatial import KDTree
lazy from scipy.spatial.distance import cdist

from eadrm_dist.core.points import FloatArray, IntArray
from eadrm_dist.errors import InputError, SettingsError
from eadrm_dist.plots import style
from eadrm_dist.plots.text_formatting import format_count, format_number, join_phrases

FIGURE_SIZE = (5.2, 4.4)  # inches, without the legend
LEGEND_INCHES_PER_CHARACTER = 0.068
MAX_LABELS = 20
MAX_NAME_LENGTH = 36
MAX_VECTOR_MARKERS = 5_000  # a category with more is thinned and rasterised
THINNING_GRID_SIZE = 300  # cells along each axis, so that a cell is much smaller than a marker
X_MARGIN_FRACTION = 0.12
Y_MARGIN_FRACTION = 0.1
RANK_RADIUS = 0.028  # the space that a rank label needs, as a fraction of the axes
RANK_DISTANCES = np.arange(0.05, 0.7, 0.02)  # from its point, as fractions of the axes
RANK_ANGLES = np.radians([0, 45, -45, 90, 180, 135, -135, -90])  # from the outward direction, in order of preference


def is_association_scan(dataset: xr.Dataset) -> bool:
    """Return whether `dataset` is a result of `scan_associations`, or a subset of one."""
    return "feature" in dataset.coords and {"effect", "p_value", "q_value", "sample_count"} <= set(dataset.data_vars)


def plot_associations(associations: xr.Dataset, *, fdr: float = 0.05, top: int = 10, ax: Axes | None = None) -> Axes:
    """Plot the result of `scan_associations` as a volcano plot: each test's effect against −log10 of its p-value.

    Of many markers that coincide only one is drawn, so a figure of millions of tests stays small.

    Parameters
    ----------
    fdr
        Tests with a q-value below this are coloured, and a dashed line marks the greatest p-value among them.
    top
        How many of those to number and name, up to 20, in order of p-value.
    ax
        The axes to draw on. Default: those of a new figure.

    Returns
    -------
    Axes

    Examples
    --------
    >>> features = pd.DataFrame({"cell_line": ["A", "B", "C", "D"], "BRAF": [1, 0, 1, 0]})
    >>> fitted.eadrm.scan_associations(features, on="cell_line", per="compound").eadrm.plot_associations(top=5)
    """
    if not is_association_scan(associations):
        raise InputError("plot_associations takes the result of scan_associations. For curves, use plot_volcano.")
    if not (0 < fdr <= 1 and top in range(MAX_LABELS + 1)):
        raise SettingsError(f"Expected 0 < fdr <= 1 and an integer top from 0 to {MAX_LABELS}, got {fdr=}, {top=}.")
    effect, p_value, q_value = (associations[name].to_numpy().ravel() for name in ("effect", "p_value", "q_value"))
    is_tested = np.isfinite(effect) & np.isfinite(p_value)
    is_significant = is_tested & (q_value < fdr)
    significant = np.flatnonzero(is_significant)
    top_indices = significant[np.argsort(p_value[significant], kind="stable")[: int(top)]]
    labels = [
        f"{rank}. {_format_test_name(associations, index)} (q = {format_number(q_value[index], 2)})"
        for rank, index in enumerate(top_indices, 1)
    ]

    width, height = FIGURE_SIZE
    ax = style.prepare_axes(ax, (width + LEGEND_INCHES_PER_CHARACTER * max(map(len, labels), default=0), height))
    ax.set(xlabel=style.escape_text(style.format_axis_label(associations["effect"])), ylabel="−log₁₀ p")
    if not is_tested.any():
        style.draw_placeholder(ax, "No feature could be tested")
        return ax

    log_p = -np.log10(np.maximum(p_value, np.finfo(p_value.dtype).tiny))  # a p-value may underflow to 0
    x_limit = (1 + X_MARGIN_FRACTION) * (np.abs(effect).max(where=is_tested, initial=0) or 1)
    y_limit = (1 + Y_MARGIN_FRACTION) * log_p.max(where=is_tested, initial=1)
    ax.set(xlim=(-x_limit, x_limit), ylim=(0, y_limit))
    ax.axvline(0, color=style.LIGHT_GREY, linewidth=0.8, zorder=0)
    _draw_markers(ax, effect, log_p, np.flatnonzero(is_tested & ~is_significant), style.GREY, area=9)
    _draw_markers(ax, effect, log_p, np.flatnonzero(is_significant & (effect < 0)), style.BLUE, area=18)
    _draw_markers(ax, effect, log_p, np.flatnonzero(is_significant & (effect >= 0)), style.VERMILION, area=18)

    subtitle = f"{len(significant):,} of {format_count(int(is_tested.sum()), 'test')} with q < {fdr:g}"
    if len(significant):
        ax.axhline(log_p[significant].min(), color=style.TEXT_COLOUR, linewidth=0.8, linestyle="--", gid="threshold")
        subtitle += ", from the dashed line up"
    style.set_heading(ax, "Associations", subtitle)

    if labels:
        _draw_ranks(ax, effect[top_indices], log_p[top_indices], log_p[significant].min())
        style.add_legend(ax, [Line2D([], [], linestyle="")] * len(labels), labels, handlelength=0, handletextpad=0)
    return ax


def _convert_to_axes_fraction(ax: Axes, x: FloatArray, y: FloatArray) -> FloatArray:
    """Return the points as (point, 2), in coordinates that run from 0 to 1 across `ax`."""
    return ax.transLimits.transform(np.column_stack([x, y]))


def _draw_markers(ax: Axes, x: FloatArray, y: FloatArray, indices: IntArray, colour: str, area: float) -> None:
    """Draw the points at `indices`. If there are many, draw one from each occupied cell of a fine grid."""
    is_thinned = len(indices) > MAX_VECTOR_MARKERS
    if is_thinned:
        cells = (THINNING_GRID_SIZE * _convert_to_axes_fraction(ax, x[indices], y[indices])).astype(np.int16)
        representatives = np.full((THINNING_GRID_SIZE, THINNING_GRID_SIZE), -1)
        representatives[*cells.T] = indices
        indices = representatives[representatives >= 0]
    ax.scatter(x[indices], y[indices], area, colour, alpha=0.7, linewidths=0, rasterized=is_thinned)


def _draw_ranks(ax: Axes, x: FloatArray, y: FloatArray, threshold: float) -> None:
    """Join each point to its rank, at the nearest position that is clear of ranks, markers and the `threshold` line."""
    line = np.linspace([ax.get_xlim()[0], threshold], [ax.get_xlim()[1], threshold])
    obstacles = np.vstack([line, *(np.asarray(markers.get_offsets()) for markers in ax.collections)])
    obstacle_tree = KDTree(ax.transLimits.transform(obstacles))
    offsets = np.column_stack([np.outer(RANK_DISTANCES, ufunc(RANK_ANGLES)).ravel() for ufunc in (np.cos, np.sin)])
    positions = np.empty((0, 2))
    for rank, point in enumerate(_convert_to_axes_fraction(ax, x, y), 1):
        candidates = point + offsets * [math.copysign(1, point[0] - 0.5), 1]
        is_outside = np.abs(candidates - 0.5).max(axis=1) > 0.5 - RANK_RADIUS
        covers_rank = cdist(candidates, positions).min(axis=1, initial=1) < 2 * RANK_RADIUS
        covers_obstacle = obstacle_tree.query(candidates)[0] < RANK_RADIUS
        position = candidates[np.lexsort((covers_obstacle, covers_rank, is_outside))[0]]
        positions = np.vstack([positions, position])
        ax.annotate(
            str(rank),
            xy=(x[rank - 1], y[rank - 1]),
            xytext=position,
            textcoords="axes fraction",
            ha="center",
            va="center",
            fontsize=style.SMALL_FONT_SIZE,
            arrowprops={"arrowstyle": "-", "color": style.GREY, "linewidth": 0.5, "shrinkA": 0, "shrinkB": 2},
            bbox={"boxstyle": "square,pad=0.05", "facecolor": "none", "edgecolor": "none"},
        )


def _format_test_name(associations: xr.Dataset, flat_index: int) -> str:
    """Name the test at `flat_index` by its compound, or other stratum, and its feature."""
    p_value = associations["p_value"]
    test = p_value[np.unravel_index(flat_index, p_value.shape)]
    dims = [*(dim for dim in p_value.dims if dim != "feature"), "feature"]
    return join_phrases(*(style.escape_text(test[dim].item(), MAX_NAME_LENGTH) for dim in dims))
