"""Figures 1 and 2, and Tables 1 to 4: the effect of the population and tournament sizes."""

from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from llvmlite.binding import get_host_cpu_name

import eadrm_dist as ed
from benchmarks.paper.design import SEEDS, MarkdownTables, format_numbers, format_table, simulate_sample
from benchmarks.peers.chart import format_duration
from benchmarks.peers.tools import fit_with_eadrm
from eadrm_dist.fitting.paper.method import PRESETS
from eadrm_dist.plots import style
from eadrm_dist.plots.diagnostics import plot_history

PUBLISHED_RESULTS = {  # R², and time
    1: ("0.99913 ± 0.0074", "23.8 s"),
    2: ("0.99951 ± 0.0056", "58.3 s"),
    3: ("0.99975 ± 0.0083", "482.9 s"),
    4: ("0.99983 ± 0.0027", "141.6 s"),
    5: ("0.99996 ± 0.0038", "2,612.1 s"),
    6: ("0.99992 ± 0.0021", "1,025.7 s"),
}
SIZES_BY_SETTING = {
    "first_population": (20, 200, 5_000, 20_000, 100_000),
    "population": (20, 50, 200, 1_000, 5_000),
    "tournament_size": (2, 5, 25, 100, 200),
}
PARAMETERS = ("top", "bottom", "location", "slope", "asymmetry")
ASYMMETRY = 0.5
GENERATION_COUNT = 100
REPEAT_COUNT = 50
TIMED_CURVE_COUNT = 300


def _fit_with_seeds(seeds: range, **settings: Any) -> xr.Dataset:
    """Fit one curve once with each of `seeds`, and concatenate the results along `curve`."""
    screen = simulate_sample(1, asymmetry=ASYMMETRY).to_screen()
    return xr.concat([ed.fit(screen, models=["ll5"], seed=seed, **settings) for seed in seeds], "curve", "minimal")


def _measure_seconds_per_curve(curve_count: int, **settings: Any) -> float:
    return (
        fit_with_eadrm(simulate_sample(curve_count, asymmetry=ASYMMETRY), models=["ll5"], **settings)[1] / curve_count
    )


def draw_figures(image_directory: Path) -> None:
    """Save the plots of convergence and of CPU time against each size in `image_directory`."""
    convergence_panels, time_panels = (
        style.create_panels(len(SIZES_BY_SETTING), len(SIZES_BY_SETTING), (3.7, 3.3)) for _ in range(2)
    )
    optimal_r2 = _fit_with_seeds(range(1))["r2"].item()
    default_seconds = _measure_seconds_per_curve(100 * TIMED_CURVE_COUNT)
    reference_style = {"color": style.TEXT_COLOUR, "linestyle": "--", "linewidth": 1, "label": "default method"}
    for (name, sizes), convergence_ax, time_ax in zip(
        SIZES_BY_SETTING.items(), convergence_panels, time_panels, strict=True
    ):
        # Early stopping is disabled, or a poor search would look fast.
        base_settings = {"method": "paper", "preset": 1, "generations": GENERATION_COUNT, "patience": GENERATION_COUNT}
        for size in sizes:
            plot_history(
                _fit_with_seeds(range(REPEAT_COUNT), history=GENERATION_COUNT + 1, **base_settings, **{name: size}),
                convergence_ax,
                f"{size:,}",
            )
        convergence_ax.axhline(1 - optimal_r2, **reference_style)
        convergence_ax.set_ylim((1 - optimal_r2) * 0.8, 0.3)
        time_ax.plot(
            sizes,
            [1e3 * _measure_seconds_per_curve(TIMED_CURVE_COUNT, **base_settings, **{name: size}) for size in sizes],
            "o-",
            c=style.BLUE,
        )
        time_ax.axhline(1e3 * default_seconds, **reference_style)
        time_ax.set(xlabel="size", ylabel="CPU time a curve (ms)")
        time_ax.xaxis.set_major_formatter("{x:,.0f}")
        for ax in (convergence_ax, time_ax):
            style.set_heading(ax, name)
        convergence_ax.legend(frameon=False, fontsize=style.SMALL_FONT_SIZE)
    time_panels[0].legend(frameon=False, fontsize=style.SMALL_FONT_SIZE)
    convergence_panels[0].figure.savefig(image_directory / "paper-convergence.png", dpi=130)
    time_panels[0].figure.savefig(image_directory / "paper-time.png", dpi=130)


def tabulate_presets() -> MarkdownTables:
    """Tabulate the R², CPU time and parameter estimates of each preset and of the default method."""
    results, estimates = [], []
    for preset in (*PRESETS, None):
        settings = {"method": "paper", "preset": preset} if preset else {}
        fitted = _fit_with_seeds(SEEDS, **settings)
        seconds = _measure_seconds_per_curve(TIMED_CURVE_COUNT * (1 if preset else 100), **settings)
        name = preset or "Default method"
        r2 = fitted["r2"].to_numpy()
        sizes = format_numbers(PRESETS[preset], ",") if preset else [""] * 3
        published = PUBLISHED_RESULTS[preset] if preset else ("", "")
        results.append((name, *sizes, f"{r2.mean():.5f} ± {r2.std(ddof=1):.5f}", format_duration(seconds), *published))
        columns = [fitted[parameter].to_numpy() for parameter in PARAMETERS]
        estimates.append(
            (name, *(f"{np.mean(values):.3g} ± {np.std(values, ddof=1).round(6):.2g}" for values in columns))
        )
    headers = (
        "Preset",
        "First population",
        "Population",
        "Tournament size",
        "R²",
        "Time",
        "Paper's R²",
        "Paper's time",
    )
    note = f"Times are CPU time a curve, on `{get_host_cpu_name()}`."
    return {
        "configurations": f"{format_table(headers, results)}\n\n{note}",
        "estimates": format_table(("Preset", *PARAMETERS), estimates),
    }
