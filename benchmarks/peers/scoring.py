"""Runs every tool, and scores all of them on the same curves."""

from typing import NamedTuple

import click
import numpy as np

from benchmarks.peers.optimum import compute_min_rss
from benchmarks.peers.problem import CurveSample
from benchmarks.peers.tools import TOOLS, MissingPeerError, Tool
from eadrm_dist.core.points import FloatArray

RSS_RELATIVE_TOLERANCE = 0.01
ROUNDING_TOLERANCE = 1e-12  # of the total sum of squares


class ToolScore(NamedTuple):
    """The speed and the reliability of one tool."""

    tool: Tool
    seconds_per_curve: float  # CPU time
    optimal_fraction: float  # of the curves


def score_tools(sample: CurveSample, curve_count: int) -> list[ToolScore]:
    """Score each tool on the first `curve_count` curves. One with a greater workload cycles through `sample`."""
    seconds_per_curve, solutions = {}, {}
    for tool in TOOLS:
        click.echo(f"Running {tool.name}, {tool.method}", err=True)
        workload = sample.take_curves(np.arange(curve_count * tool.workload_factor) % sample.curve_count)
        try:
            tool_solutions, seconds = tool.fit(workload)
        except MissingPeerError as error:
            click.echo(f"Skipped {tool.name}: {error}.")
        else:
            solutions[tool] = tool_solutions[:curve_count]
            seconds_per_curve[tool] = seconds / workload.curve_count
    click.echo("Searching by brute force", err=True)
    fractions = compute_optimal_fractions(sample.take_curves(slice(curve_count)), list(solutions.values()))
    return list(map(ToolScore, solutions, seconds_per_curve.values(), fractions, strict=True))


def compute_optimal_fractions(sample: CurveSample, solutions_by_tool: list[FloatArray]) -> list[float]:
    """Return the fraction of curves on which each tool reaches the least known RSS.

    Only solutions inside the default domain define that RSS, but any solution may reach it.
    """
    rss_by_tool = [sample.compute_rss(solutions) for solutions in solutions_by_tool]
    feasible_rss = np.where(list(map(sample.is_within_bounds, solutions_by_tool)), rss_by_tool, np.nan)
    min_rss = np.fmin.reduce([compute_min_rss(sample), *feasible_rss])
    threshold = (1 + RSS_RELATIVE_TOLERANCE) * min_rss + ROUNDING_TOLERANCE * sample.total_sum_of_squares
    return [np.mean(rss <= threshold) for rss in rss_by_tool]
