"""The chart of each tool's CPU time and of the fraction of curves on which it reaches the optimum."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import PercentFormatter

from benchmarks.peers.scoring import RSS_RELATIVE_TOLERANCE, ToolScore
from eadrm_dist.plots import style

PEER_COLOUR = "#A9B1BA"


def format_duration(seconds: float) -> str:
    """Format `seconds` in µs, ms or s, to the two significant digits that are repeatable."""
    rounded = float(f"{seconds:.2g}")
    factor, unit = (1e6, "µs") if rounded < 1e-3 else (1e3, "ms") if rounded < 1 else (1, "s")
    return f"{rounded * factor:g} {unit}"


def draw_chart(scores: Sequence[ToolScore], caption: str, path: Path) -> None:
    """Save the chart of `scores` to `path`, with the fastest tool first."""
    tools, seconds, fractions = zip(*sorted(scores, key=lambda score: score.seconds_per_curve), strict=True)
    rows = np.arange(len(tools))
    colours = [style.BLUE if tool.is_highlighted else PEER_COLOUR for tool in tools]
    figure = Figure(figsize=(9.6, 1.5 + 0.46 * len(tools)), layout=ConstrainedLayoutEngine(w_pad=0.15, h_pad=0.1))
    speed_ax, optimum_ax = map(style.prepare_axes, figure.subplots(1, 2, sharey=True, width_ratios=(1.25, 1)))

    # Dots, since a bar on a log axis has no true length.
    speed_ax.scatter(seconds, rows, 130, colours, zorder=3)
    speed_ax.set(xscale="log", xlim=(min(seconds) / 3, max(seconds) * 7), ylim=(len(tools) - 0.5, -0.6), yticks=[])
    speed_ax.xaxis.set_major_formatter(lambda value, _: format_duration(value))
    speed_ax.hlines(rows, min(seconds) / 3, seconds, style.LIGHT_GREY, linewidth=1.5)
    style.set_heading(speed_ax, "CPU time a curve", "log scale; less is better", 12)
    optimum_ax.barh(rows, fractions, 0.52, color=colours)
    optimum_ax.set(xlim=(0, 1.17), xticks=np.linspace(0, 1, 5))
    optimum_ax.xaxis.set_major_formatter(PercentFormatter(1))
    optimum_ax.spines["bottom"].set_bounds(0, 1)
    style.set_heading(
        optimum_ax, "Curves at the optimum", f"RSS within {RSS_RELATIVE_TOLERANCE:.0%} of the least possible", 12
    )

    for row, tool, tool_seconds, fraction in zip(rows, tools, seconds, fractions, strict=True):
        font: dict[str, Any] = (
            {"color": style.BLUE, "weight": "bold"} if tool.is_highlighted else {"color": style.TEXT_COLOUR}
        )
        offset_text: dict[str, Any] = {"textcoords": "offset points", "va": "center"}
        row_label: dict[str, Any] = {
            "xy": (0, row),
            "xycoords": speed_ax.get_yaxis_transform(),
            "ha": "right",
            **offset_text,
        }
        speed_ax.annotate(tool.name, xytext=(-8, 5), size=10.5, **row_label, **font)
        speed_ax.annotate(tool.method, xytext=(-8, -7), size=8, color=style.GREY, **row_label)
        speed_ax.annotate(format_duration(tool_seconds), (tool_seconds, row), (10, 0), **offset_text, **font)
        optimum_ax.annotate(f"{fraction:.1%}", (fraction, row), (5, 0), **offset_text, **font)
    for ax in (speed_ax, optimum_ax):
        ax.spines["left"].set_visible(False)
        ax.tick_params(which="minor", bottom=False)
    figure.supxlabel(style.escape_text(caption, 160), size=style.SMALL_FONT_SIZE, color=style.GREY)
    figure.savefig(path, dpi=160)
