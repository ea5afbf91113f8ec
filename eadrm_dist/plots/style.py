"""Colours, fonts and layout that all plots share. Matplotlib's global settings are not changed."""

import math
import re
import textwrap
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import xarray as xr
lazy from matplotlib.artist import Artist
lazy from matplotlib.axes import Axes
lazy from matplotlib.cm import ScalarMappable
lazy from matplotlib.font_manager import FontProperties
lazy from matplotlib.textpath import text_to_path

from eadrm_dist.errors import import_optional_dependency

# Okabe and Ito's palette for colour-blind readers, without its yellow, which is too faint on white.
BLUE = "#0072B2"
VERMILION = "#D55E00"
GREEN = "#009E73"
ORANGE = "#E69F00"
PURPLE = "#CC79A7"
SKY_BLUE = "#56B4E9"
BLACK = "#000000"
PALETTE = (BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY_BLUE, BLACK)
TEXT_COLOUR = "#333333"
GREY = "#8A8A8A"
LIGHT_GREY = "#E4E4E4"

TITLE_FONT_SIZE = 11  # points
PANEL_TITLE_FONT_SIZE = 9
SMALL_FONT_SIZE = 8.5
POINTS_PER_INCH = 72
DEFAULT_FIGURE_SIZE = (5.2, 3.8)  # inches
MIN_TEXT_LENGTH = 4  # characters, including the ellipsis
MAX_TEXT_LENGTH = 120


def prepare_axes(ax: Axes | None = None, size: tuple[float, float] = DEFAULT_FIGURE_SIZE) -> Axes:
    """Apply the shared style to `ax`, or if that is None, to the axes of a new figure of `size` inches."""
    if ax is None:
        _, ax = import_optional_dependency("matplotlib.pyplot", "plot").subplots(figsize=size, layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[:].set_color(TEXT_COLOUR)
    ax.tick_params(which="both", color=TEXT_COLOUR, labelsize=SMALL_FONT_SIZE)
    return ax


def create_panels(count: int, max_columns: int, panel_size: tuple[float, float] = DEFAULT_FIGURE_SIZE) -> np.ndarray:
    """Create a figure with `count` styled axes of `panel_size` inches, and return them as a flat array."""
    column_count = min(max_columns, count)
    row_count = math.ceil(count / column_count)
    pyplot = import_optional_dependency("matplotlib.pyplot", "plot")
    figure = pyplot.figure(figsize=(panel_size[0] * column_count, panel_size[1] * row_count), layout="constrained")
    return np.array([prepare_axes(figure.add_subplot(row_count, column_count, index + 1)) for index in range(count)])


def escape_text(text: object, max_length: int = 80) -> str:
    """Return `text` as one line of at most `max_length` characters, escaped so that it is not parsed as mathtext."""
    line = " ".join(str(text).split())
    if len(line) > max_length:  # names tend to differ at their ends, so the middle is cut
        line = f"{line[: max_length // 2]}…{line[-(max_length // 2 - 1) :]}"
    return line.replace("$", r"\$")


def truncate_to_width(text: str, inches: float, font_size: float, weight: Literal["normal", "bold"] = "normal") -> str:
    """Escape `text`, and shorten it until its rendered width is at most `inches`."""
    font = FontProperties(size=font_size, weight=weight)
    for length in range(min(max(len(text), MIN_TEXT_LENGTH), MAX_TEXT_LENGTH), MIN_TEXT_LENGTH - 1, -1):
        candidate = escape_text(text, length)
        width, _, _ = text_to_path.get_text_width_height_descent(candidate, font, ismath=False)
        if width <= POINTS_PER_INCH * inches:
            return candidate
    return "…"


def format_axis_label(array: xr.DataArray) -> str:
    """Return the long name of `array`, followed by its unit unless the name contains it."""
    name = str(array.attrs.get("long_name", array.name))
    unit = array.attrs.get("units")
    return f"{name} ({unit})" if unit and unit not in re.split(r"[\s()\[\]]+|(%)", name) else name


def set_heading(ax: Axes, title: str, subtitle: str = "", font_size: float = TITLE_FONT_SIZE) -> None:
    """Set `title` above the smaller lines of `subtitle`. Both must have been escaped with `escape_text`."""
    subtitle_height = 1.25 * SMALL_FONT_SIZE * len(subtitle.splitlines())
    ax.set_title(title, loc="left", fontsize=font_size, fontweight="bold", pad=subtitle_height + 7)
    ax.annotate(
        subtitle,
        xy=(0, 1),
        xycoords="axes fraction",
        xytext=(0, 4),
        textcoords="offset points",
        va="bottom",
        fontsize=SMALL_FONT_SIZE,
        color=TEXT_COLOUR,
    )


def draw_placeholder(ax: Axes, message: str) -> None:
    """Hide the ticks of `ax`, and show `message`, which says why it has no data."""
    ax.text(0.5, 0.5, textwrap.fill(message, 40), transform=ax.transAxes, ha="center", va="center", color=TEXT_COLOUR)
    ax.tick_params(which="both", left=False, bottom=False, labelleft=False, labelbottom=False)


def add_legend(ax: Axes, handles: Sequence[Artist], labels: Sequence[str], **options: Any) -> None:
    """Add a legend to the right of `ax`, where it hides no data. `options` override the arguments of `Axes.legend`."""
    defaults: dict[str, Any] = {
        "loc": "upper left",
        "bbox_to_anchor": (1, 1),
        "frameon": False,
        "fontsize": SMALL_FONT_SIZE,
        "alignment": "left",
    }
    ax.legend(handles, labels, **defaults | options)


def add_colour_bar(ax: Axes, mappable: ScalarMappable, label: str) -> None:
    """Add a colour bar for `mappable` beside `ax`."""
    colour_bar = ax.figure.colorbar(mappable, ax=ax, shrink=0.7, aspect=25, pad=0.02)
    colour_bar.set_label(label, fontsize=SMALL_FONT_SIZE)
    colour_bar.ax.tick_params(labelsize=SMALL_FONT_SIZE)
    colour_bar.ax.spines[:].set_visible(False)
