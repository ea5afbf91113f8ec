"""A logarithmic dose axis with the zero dose beyond an axis break, and the drawing of curves' traces on it."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.lines import Line2D

from eadrm_dist.core.points import FloatArray
from eadrm_dist.plots import style
from eadrm_dist.plots.text_formatting import format_number
from eadrm_dist.plots.traces import CurveTraces

DOSE_PADDING_FRACTION = 0.05  # of the range of log dose
ZERO_DOSE_GAP_FRACTION = 0.22  # of the range of log dose
MIN_DOSE_RATIO = 10  # the least range from which the padding and the gap are computed
AXIS_BREAK_FRACTIONS = (0.44, 0.56)  # of the distance from the zero dose to the least positive dose
MIN_MAJOR_TICKS = 3
DEFAULT_MAX_MAJOR_TICKS = 7
MAX_DECADES_WITH_MINOR_TICKS = 10
TICK_DIGITS = range(3, 18)  # 17 significant digits distinguish any two floats
OFF_SCALE_INSET_FRACTION = 0.025  # of the response axis


class DoseAxisLayout(NamedTuple):
    """The positions along a dose axis, all as doses. The last three are None without a zero dose."""

    limits: tuple[float, float]
    major_ticks: FloatArray
    minor_ticks: FloatArray
    zero_position: float | None = None
    zero_span: tuple[float, float] | None = None  # the extent of a line at the zero dose
    break_span: FloatArray | None = None

    @classmethod
    def from_dose_range(cls, min_dose: float, max_dose: float, has_zero_dose: bool, max_ticks: int) -> Self:
        """Lay out an axis for the positive doses from `min_dose` to `max_dose`."""
        dose_ratio = max(max_dose / min_dose, MIN_DOSE_RATIO)
        padding = dose_ratio**DOSE_PADDING_FRACTION
        start, stop = min_dose / padding, max_dose * padding
        ticks = compute_log_ticks(start, stop, max_ticks)
        if not has_zero_dose:
            return cls((start, stop), *ticks)
        zero_position = min_dose / dose_ratio**ZERO_DOSE_GAP_FRACTION
        zero_span = zero_position / padding, zero_position * padding
        break_span = zero_position * (min_dose / zero_position) ** np.array(AXIS_BREAK_FRACTIONS)
        return cls((zero_span[0], stop), *ticks, zero_position, zero_span, break_span)


class DoseAxis:
    """Lays out the x axis of `ax` for the `rows` of `traces`, and draws on it. Set the y limits before drawing."""

    def __init__(self, ax: Axes, traces: CurveTraces, rows: slice, max_ticks: int = DEFAULT_MAX_MAJOR_TICKS) -> None:
        self.ax = ax
        self.traces = traces
        has_points = np.isfinite(traces.response[rows]).any(axis=1)
        doses = traces.line_dose[rows, 1:][has_points if has_points.any() else slice(None)]
        has_zero_dose = bool(traces.has_zero_dose[rows].any())
        self.layout = layout = DoseAxisLayout.from_dose_range(doses.min(), doses.max(), has_zero_dose, max_ticks)

        ax.set(xscale="log", xlim=layout.limits)
        labels = dict(zip(layout.major_ticks, format_mathtext_tick_labels(layout.major_ticks), strict=True))
        if layout.zero_position:
            labels[layout.zero_position] = "0"
        ax.set_xticks(list(labels), list(labels.values()))
        ax.set_xticks(layout.minor_ticks, [""] * len(layout.minor_ticks), minor=True)
        if layout.break_span is not None:
            self._draw_break(layout.break_span)

    def draw_points(self, row: int, colour: str, size: float) -> None:
        """Draw each point of the curve `row`."""
        is_included = self.traces.is_included[row]
        opacity = np.clip(6 / np.sqrt(max(is_included.sum(), 1)), 0.25, 0.85)
        x = self._convert_to_positions(self.traces.dose[row, is_included])
        y = self.traces.response[row, is_included]
        self.ax.plot(x, y, "o", color=colour, markersize=size, alpha=opacity, mew=0, zorder=3, gid="points")
        self._draw_excluded_points(row, colour, size, "o")

    def draw_means(self, row: int, colour: str, size: float, marker: str) -> None:
        """Draw the mean ± SD at each dose of the curve `row`. Masked points and gross errors are drawn separately."""
        dose, mean, sd = self.traces.summarise_replicates(row).reset_index().to_numpy().T
        x = self._convert_to_positions(dose)
        self.ax.plot(x, mean, marker, color=colour, markersize=size, mew=0, zorder=3, gid="points")
        if (has_sd := np.isfinite(sd)).any():
            self.ax.errorbar(x[has_sd], mean[has_sd], sd[has_sd], fmt="none", color=colour, elinewidth=0.9, capsize=2)
        self._draw_excluded_points(row, colour, size, marker)

    def draw_line(self, row: int, response: FloatArray, gid: str = "fit", **properties: Any) -> Line2D:
        """Draw `response` at the line doses of the curve `row`, and return the part over the positive doses."""
        if self.layout.zero_span and self.traces.has_zero_dose[row]:
            self.ax.plot(self.layout.zero_span, response[[0, 0]], gid="baseline", **properties)
        return self.ax.plot(self.traces.line_dose[row, 1:], response[1:], gid=gid, **properties)[0]

    def draw_estimate(self, row: int, **properties: Any) -> Line2D:
        """Draw the estimate of the curve `row`, over the doses at which it applies."""
        response = np.where(self.traces.is_estimated[row], self.traces.estimate_response[row], np.nan)
        return self.draw_line(row, response, **properties)

    def draw_band(self, row: int, colour: str) -> None:
        """Draw the confidence band of the curve `row`, over the doses at which its estimate applies."""
        low, high = self.traces.band_low[row], self.traces.band_high[row]
        properties: dict[str, Any] = {"color": colour, "alpha": 0.16, "linewidth": 0, "gid": "band"}
        if self.layout.zero_span:
            self.ax.fill_between(self.layout.zero_span, low[0], high[0], **properties)
        is_estimated = self.traces.is_estimated[row, 1:]
        self.ax.fill_between(self.traces.line_dose[row, 1:], low[1:], high[1:], is_estimated.tolist(), **properties)

    def _convert_to_positions(self, dose: FloatArray) -> FloatArray:
        return np.where(dose == 0, self.layout.zero_position or np.nan, dose)

    def _draw_excluded_points(self, row: int, colour: str, size: float, marker: str) -> None:
        """Draw masked points as crosses and gross errors as open markers. One off the scale is drawn at the edge."""
        bottom, top = self.ax.get_ylim()
        inset = OFF_SCALE_INSET_FRACTION * (top - bottom)
        x = self._convert_to_positions(self.traces.dose[row])
        response = self.traces.response[row]
        is_off_scale = (response < bottom) | (response > top)
        y = np.where(is_off_scale, np.clip(response, bottom + inset, top - inset), response)
        properties: dict[str, Any] = {"color": colour, "markersize": size, "markerfacecolor": "white", "zorder": 3}
        for gid, mask, symbol in (
            ("masked", self.traces.masked[row], "x"),
            ("gross_errors", self.traces.is_gross_error[row], marker),
        ):
            if mask.any():
                self.ax.plot(x[mask], y[mask], symbol, gid=gid, **properties)

        for is_above, arrow in ((True, "↑"), (False, "↓")):  # one label for each edge, so that labels cannot overlap
            if len(indices := np.flatnonzero(is_off_scale & ((response > top) == is_above))):
                index = indices[np.abs(response - y)[indices].argmax()]
                is_left_half = x[index] < math.sqrt(math.prod(self.layout.limits))
                self.ax.annotate(
                    f"{arrow} {format_number(response[index])}",
                    xy=(x[index], y[index]),
                    xytext=(size if is_left_half else -size, 0),
                    textcoords="offset points",
                    ha="left" if is_left_half else "right",
                    va="center",
                    color=colour,
                    fontsize=style.SMALL_FONT_SIZE - 1,
                )

    def _draw_break(self, span: FloatArray) -> None:
        """Erase the bottom spine over `span`, and mark both ends with a slash."""
        on_spine: dict[str, Any] = {"transform": self.ax.get_xaxis_transform(), "clip_on": False, "zorder": 4}
        self.ax.plot(span, [0, 0], color=self.ax.get_facecolor(), linewidth=3, solid_capstyle="butt", **on_spine)
        slash = [(-1, -2), (1, 2)]
        self.ax.plot(span, [0, 0], ls="", marker=slash, ms=7, mew=0.8, color=style.TEXT_COLOUR, gid="break", **on_spine)


def compute_log_ticks(
    start: float, stop: float, max_ticks: int = DEFAULT_MAX_MAJOR_TICKS
) -> tuple[FloatArray, FloatArray]:
    """Return at most `max_ticks` major ticks at round values from `start` to `stop`, and the minor ticks."""
    powers_of_ten = 10.0 ** np.arange(np.floor(np.log10(start)), np.ceil(np.log10(stop)) + 1)

    def get_multiples(*mantissas: int) -> FloatArray:
        ticks = np.outer(powers_of_ten, mantissas).ravel()
        return ticks[(ticks >= start) & (ticks <= stop)]

    all_multiples = get_multiples(*range(1, 10))
    evenly_spaced = np.geomspace(start, stop, MIN_MAJOR_TICKS + 2)[1:-1]
    candidates = get_multiples(1), get_multiples(1, 3), get_multiples(1, 2, 5), all_multiples, evenly_spaced
    major_ticks = next(ticks for ticks in candidates if len(ticks) >= MIN_MAJOR_TICKS)
    minor_ticks = all_multiples if len(powers_of_ten) <= MAX_DECADES_WITH_MINOR_TICKS else get_multiples(1)
    return major_ticks[:: math.ceil(len(major_ticks) / max_ticks)], minor_ticks


def format_mathtext_tick_labels(ticks: FloatArray) -> list[str]:
    """Format `ticks` with as many significant digits as distinguish them, and exponents as mathtext powers of ten."""

    def convert_exponent(label: str) -> str:
        mantissa, _, exponent = label.partition("e")
        return f"${'' if mantissa == '1' else mantissa + '×'}10^{{{exponent}}}$" if exponent else label

    candidates = ([format_number(tick, digits) for tick in ticks] for digits in TICK_DIGITS)
    return list(map(convert_exponent, next(labels for labels in candidates if len(set(labels)) == len(set(ticks)))))
