"""Plots that compare curves by their labels: box plots of a measure by group, and heat maps over two labels."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import xarray as xr
lazy from matplotlib.axes import Axes
lazy from matplotlib.axis import Axis
lazy from matplotlib.cbook import boxplot_stats
lazy from matplotlib.colors import to_rgba_array
lazy from matplotlib.patches import Patch
lazy from matplotlib.ticker import LogLocator

from eadrm_dist.analysis.comparison import GroupedSamples
from eadrm_dist.analysis.hits import has_pending_curves
from eadrm_dist.analysis.options import POTENCY_NAMES, RANKING_DESCRIPTIONS
from eadrm_dist.analysis.selection import factorise_curve_label, get_curve_label
from eadrm_dist.core.blockwise import VariableBlock, count_curves, get_curve_sizes, scan_blocks
from eadrm_dist.core.points import FloatArray, IntArray
from eadrm_dist.core.variables import Status
from eadrm_dist.errors import InputError, SettingsError
from eadrm_dist.plots import style, text_formatting

MAX_TICK_LABEL_LENGTH = 24

MAX_BOX_PLOT_PANELS = 6
MAX_BOX_PLOT_GROUPS = 60
MIN_GROUPS_FOR_FULL_WIDTH = 12  # with this many, each panel takes a whole row of the figure
MAX_HORIZONTAL_LABELS = 7
MAX_HORIZONTAL_LABEL_CHARACTERS = 45  # over all groups
MAX_DECADES_WITH_INTERMEDIATE_TICKS = 2.5
RELATION_MARKERS = frozendict({"=": "o", ">": "^", "<": "v", "": "^"})  # "" is a resistant sample
INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples modulo 1 give an even, deterministic jitter

MAX_HEATMAP_CELLS_PER_AXIS = 1_000
MAX_HEATMAP_TICKS = 60
# The states of a cell in which no curve has a value. If its curves differ, the state that comes last here is shown.
MISSING_STATE_COLOURS = frozendict(
    {
        "not tested": "#FFFFFF",
        "no fit": "#F4E3EC",
        "not a hit": style.LIGHT_GREY,
        "no value": "#BDBDBD",
        "above the doses": style.GREY,
        "below the doses": style.VERMILION,
    }
)


def plot_groups(
    fitted: xr.Dataset,
    by: str,
    per: str | None = None,
    censored: str = "beyond",
    ax: Axes | None = None,
    *,
    measure: str = "ec50",
    unit: str | Sequence[str] | None = None,
) -> Axes | np.ndarray:
    """Plot the samples of `compare_groups`, with its test. Triangles mark censored values, and grey ones resistance.

    Parameters
    ----------
    by, per, censored, measure, unit
        As in `compare_groups`. The six values of `per` with the least p-values get a panel each.
    ax
        The axes to draw on. Default: those of a new figure.

    Returns
    -------
    Axes, or ndarray of Axes

    Examples
    --------
    >>> fitted.eadrm.plot_groups("tissue", per="compound")
    """
    grouping = GroupedSamples.from_dataset(fitted, by, per, censored, measure, unit)
    group_count = len(grouping.group_labels)
    strata = grouping.stratum_labels
    if group_count > MAX_BOX_PLOT_GROUPS:
        raise InputError(
            f"{by!r} has {group_count:,} values, and a plot holds {MAX_BOX_PLOT_GROUPS}. Select some of them first."
        )
    if ax is not None and len(strata) > 1:
        raise InputError(f"ax holds one {strata.name}, and there are {len(strata):,}. Select one, or leave out ax.")
    anova = grouping.compute_anova()
    plotted_strata = np.argsort(np.ravel(anova["p_value"]), kind="stable")[:MAX_BOX_PLOT_PANELS]
    default_width, default_height = style.DEFAULT_FIGURE_SIZE
    size = max(default_width, 0.3 * group_count), default_height + 0.06 * _get_max_label_length(grouping)
    if len(plotted_strata) == 1:
        panels = np.array([style.prepare_axes(ax, size)])
    else:
        panels = style.create_panels(len(plotted_strata), 3 if group_count < MIN_GROUPS_FOR_FULL_WIDTH else 1, size)
    for stratum, panel in zip(plotted_strata, panels, strict=True):
        test = anova.isel({strata.name: stratum}, missing_dims="ignore")
        _draw_box_plot(panel, grouping, stratum, test["sample_count"].to_numpy())
        title = f"{strata.name} {strata[stratum]}" if strata.name else f"{RANKING_DESCRIPTIONS[measure]} by {by}"
        style.set_heading(panel, style.escape_text(title, 50), _format_anova(test, grouping, stratum))
        panel.set(xlabel=style.escape_text(by), ylabel=style.escape_text(style.format_axis_label(fitted[measure])))
    return panels[0] if len(panels) == 1 else panels


def _get_max_label_length(grouping: GroupedSamples) -> int:
    return min(max(len(str(name)) for name in grouping.group_labels), MAX_TICK_LABEL_LENGTH)


def _draw_box_plot(ax: Axes, grouping: GroupedSamples, stratum: int, sample_counts: IntArray) -> None:
    """Draw a box and the jittered samples of each group in `stratum`."""
    mask = (grouping.stratum_index == stratum) & np.isfinite(grouping.observations.value)
    if not mask.any():
        style.draw_placeholder(ax, "No curve has a value to compare.")
        return
    group_index = grouping.group_index[mask]
    samples = grouping.observations.take(mask)
    is_potency = grouping.measure in POTENCY_NAMES
    nonempty_groups = np.flatnonzero(sample_counts)
    ax.bxp(
        [_compute_box_statistics(samples.value[group_index == group], is_potency) for group in nonempty_groups],
        nonempty_groups,
        widths=0.6,
        showfliers=False,
        showcaps=False,
        manage_ticks=False,
        boxprops={"color": style.TEXT_COLOUR},
        whiskerprops={"color": style.TEXT_COLOUR},
        medianprops={"color": style.VERMILION, "linewidth": 2},
    )

    x = group_index + 0.44 * (np.arange(len(group_index)) * INVERSE_GOLDEN_RATIO % 1 - 0.5)
    y = 10**samples.value if is_potency else samples.value
    relations = np.where(samples.is_resistant, "", samples.relation)
    for relation, marker in RELATION_MARKERS.items():
        has_relation = relations == relation
        colour = style.BLUE if relation else style.GREY
        ax.scatter(x[has_relation], y[has_relation], 16, colour, marker=marker, alpha=0.5, linewidths=0)

    _set_group_ticks(ax, grouping, sample_counts)
    if is_potency:
        ax.set_yscale("log")
        has_intermediate_ticks = np.ptp(samples.value) < MAX_DECADES_WITH_INTERMEDIATE_TICKS
        ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if has_intermediate_ticks else (1,)))
        ax.yaxis.set_major_formatter("{x:g}")
        ax.yaxis.set_minor_formatter("")


def _set_group_ticks(ax: Axes, grouping: GroupedSamples, sample_counts: IntArray) -> None:
    """Label each group with its name and sample count, rotated if the labels would collide."""
    group_count = len(sample_counts)
    is_rotated = (
        group_count > MAX_HORIZONTAL_LABELS
        or group_count * _get_max_label_length(grouping) > MAX_HORIZONTAL_LABEL_CHARACTERS
    )
    template, angle, alignment = ("{} ({:,})", 45, "right") if is_rotated else ("{}\nn = {:,}", 0, "center")
    labels = [
        template.format(style.escape_text(name, MAX_TICK_LABEL_LENGTH), count)
        for name, count in zip(grouping.group_labels, sample_counts, strict=True)
    ]
    ax.set_xticks(range(group_count), labels, rotation=angle, ha=alignment, rotation_mode="anchor")
    ax.set_xlim(-0.6, group_count - 0.4)


def _compute_box_statistics(values: FloatArray, is_log10: bool) -> dict[str, float]:
    """Compute quartiles and whiskers on the scale of the test, and convert them back to doses if `is_log10`."""
    (box,) = boxplot_stats(values)
    return {name: 10 ** box[name] if is_log10 else box[name] for name in ("med", "q1", "q3", "whislo", "whishi")}


def _format_anova(test: xr.Dataset, grouping: GroupedSamples, stratum: int) -> str:
    """Format the F test of `stratum`, above the counts of its censored, resistant and excluded samples."""
    between_dof, within_dof, f_statistic, p_value, q_value = (
        test[name].item() for name in ("between_degrees", "within_degrees", "f_statistic", "p_value", "q_value")
    )
    unit = style.escape_text(grouping.unit)
    test_text = f"ANOVA by {unit}: F({between_dof}, {within_dof}) = {f_statistic:.3g}, p = {p_value:.2g}"
    if (test_count := len(grouping.stratum_labels)) > 1:
        test_text += f", q = {q_value:.2g} among {test_count:,}"
    samples = grouping.observations.take(grouping.stratum_index == stratum)
    is_included = np.isfinite(samples.value)
    masks = {
        "censored (triangles)": is_included & (samples.side != 0) & ~samples.is_resistant,
        "resistant (grey, at the top dose)": is_included & samples.is_resistant,
        "left out": ~is_included,
    }
    counts_text = " · ".join(f"{mask.sum():,} {description}" for description, mask in masks.items() if mask.any())
    return f"{test_text if np.isfinite(p_value) else 'Too few distinct values for a test'}\n{counts_text}".strip()


class HeatmapAxis(NamedTuple):
    """The assignment of curves to the rows, or to the columns, of a heat map."""

    label: str
    label_values: np.ndarray
    cell_index: IntArray  # of each curve
    cell_count: int

    @classmethod
    def from_label(cls, fitted: xr.Dataset, label: str) -> Self:
        """Give each value of `label` a cell, which adjacent values share if there are too many."""
        codes, values = factorise_curve_label(fitted, label)
        cell_count = min(len(values), MAX_HEATMAP_CELLS_PER_AXIS)
        return cls(label, values, (codes * cell_count // len(values)).astype(np.int32), cell_count)

    def label_axis(self, axis: Axis) -> None:
        """Give `axis` a tick for each label value, or if there are too many, state their count in its label."""
        value_count = len(self.label_values)
        if value_count <= MAX_HEATMAP_TICKS:
            tick_labels = [style.escape_text(value, MAX_TICK_LABEL_LENGTH) for value in self.label_values]
            note = ""
        else:
            tick_labels = []
            note = f" ({value_count:,}{', neighbours averaged' if value_count > self.cell_count else ''})"
        axis.set_ticks(range(len(tick_labels)), tick_labels)
        axis.set_label_text(style.escape_text(self.label) + note)


def plot_heatmap(
    fitted: xr.Dataset,
    rows: str | None = None,
    columns: str | None = None,
    *,
    value: str = "ec50",
    ax: Axes | None = None,
) -> Axes:
    """Plot a result over two labels as a heat map.

    Curves that share a cell are averaged, as are neighbours along an axis of more than 1,000 label values.

    Parameters
    ----------
    rows, columns
        The labels. Default: the two curve dimensions, or else `compound` and `cell_line`.
    value
        The result. For a potency the mean is geometric and leaves censored values out; a cell with only censored
        values has its own colour.
    ax
        The axes to draw on. Default: those of a new figure.

    Returns
    -------
    Axes

    Examples
    --------
    >>> fitted.eadrm.plot_heatmap("compound", "cell_line", value="auc")
    """
    labels = _resolve_heatmap_labels(fitted, rows, columns)
    if get_curve_label(fitted, value).dtype.kind not in "fiub":
        raise SettingsError(f"A heat map shows numbers, and {value} holds none. Choose another, such as ec50 or auc.")
    if not count_curves(fitted):
        raise InputError("There are no curves to plot. Select some others.")
    row_axis, column_axis = (HeatmapAxis.from_label(fitted, label) for label in labels)
    means, missing_states = _aggregate_cells(fitted, value, row_axis, column_axis)
    width = np.clip(3.5 + 0.16 * column_axis.cell_count, 6, 12)
    height = np.clip(2.4 + 0.16 * row_axis.cell_count, 3.8, 11)
    ax = style.prepare_axes(ax, (width, height))
    _draw_cells(ax, means, missing_states, fitted[value])
    row_axis.label_axis(ax.yaxis)
    column_axis.label_axis(ax.xaxis)
    ax.tick_params(length=0)
    ax.tick_params("x", labelrotation=90)
    ax.spines[:].set_visible(False)
    if has_pending_curves(fitted):
        style.set_heading(ax, "", text_formatting.INCOMPLETE_FIT_MESSAGE)
    return ax


def _resolve_heatmap_labels(fitted: xr.Dataset, rows: str | None, columns: str | None) -> tuple[str, str]:
    """Return `rows` and `columns`, with a default label in place of each that is None."""
    dims = list(map(str, get_curve_sizes(fitted)))
    defaults = dims if len(dims) > 1 else [name for name in ("compound", "cell_line") if name in fitted.variables]
    unused_defaults = iter([name for name in defaults if name not in (rows, columns)])
    rows = rows or next(unused_defaults, None)
    columns = columns or next(unused_defaults, None)
    if not (rows and columns):
        raise SettingsError("A heat map needs two labels. Name them with rows= and columns= (--rows, --columns).")
    return rows, columns


def _aggregate_cells(
    fitted: xr.Dataset, value: str, row_axis: HeatmapAxis, column_axis: HeatmapAxis
) -> tuple[FloatArray, IntArray]:
    """Return the mean of the result `value` in each cell, and each cell's index in `MISSING_STATE_COLOURS`."""
    is_potency = value in POTENCY_NAMES
    relation_name = f"{value if is_potency else 'ec50'}_relation"

    def aggregate_block(block: VariableBlock) -> tuple[np.ndarray, ...]:
        results = block.values
        is_fitted = results["status"] == Status.OK
        is_tested = is_fitted | (results["status"] == Status.PENDING) | (results["n_points"] > 0)
        values = results[value].astype(float)
        if is_potency:
            relation = results[relation_name]
            values = np.log(np.where(relation == "=", values, np.nan))
            state_masks = [is_tested, is_fitted, results["active"], relation == ">", relation == "<"]
        else:
            state_masks = [is_tested, is_fitted, is_fitted]

        # Return only the cells that the block touches, since the outputs of all blocks are in memory at once.
        curve_indices = block.get_flat_indices()
        flat_cells = row_axis.cell_index[curve_indices] * column_axis.cell_count + column_axis.cell_index[curve_indices]
        cells, inverse = np.unique(flat_cells, return_inverse=True)
        states = np.zeros(len(cells), np.int8)
        for state, mask in enumerate(state_masks, 1):
            states[inverse[mask]] = state
        has_value = is_fitted & np.isfinite(values)
        sums = np.bincount(inverse, np.where(has_value, values, 0))
        return cells, sums, np.bincount(inverse, has_value).astype(np.int32), states

    shape = row_axis.cell_count, column_axis.cell_count
    sums = np.zeros(shape)
    counts = np.zeros(shape)
    states = np.zeros(shape, np.int64)
    variable_names = {value, "status", "n_points", "active", relation_name}
    for cells, block_sums, block_counts, block_states in scan_blocks(fitted, variable_names, aggregate_block):
        sums.flat[cells] += block_sums
        counts.flat[cells] += block_counts
        states.flat[cells] = np.maximum(states.flat[cells], block_states)
    means = sums / np.where(counts, counts, np.nan)
    return np.exp(means) if is_potency else means, states


def _draw_cells(ax: Axes, means: FloatArray, missing_states: IntArray, result: xr.DataArray) -> None:
    """Draw `means` with a colour bar, over the colours of `missing_states`, which show where a mean is NaN."""
    state_names, state_colours = zip(*MISSING_STATE_COLOURS.items(), strict=True)
    ax.imshow(to_rgba_array(state_colours)[missing_states], aspect="auto", interpolation="none")
    if not np.isnan(means).all():
        norm = "log" if result.name in POTENCY_NAMES else "linear"
        image = ax.imshow(means, "viridis", norm, aspect="auto", interpolation="none")
        style.add_colour_bar(ax, image, style.escape_text(style.format_axis_label(result)))
    if names := [state_names[state] for state in np.unique(missing_states[np.isnan(means)])]:
        patches = [Patch(facecolor=MISSING_STATE_COLOURS[name], edgecolor=style.GREY, linewidth=0.5) for name in names]
        style.add_legend(ax, patches, names, loc="lower right", ncols=3 if len(names) > 4 else 4, borderaxespad=0.2)
