"""Compares eadrm_dist with other curve fitters: python -m benchmarks.peers [TABLE]"""

from pathlib import Path

import click
import numpy as np
from llvmlite.binding import get_host_cpu_name
from tabulate import tabulate

import eadrm_dist as ed
from benchmarks.peers.chart import draw_chart, format_duration
from benchmarks.peers.problem import CurveSample
from benchmarks.peers.scoring import score_tools
from benchmarks.peers.tools import TOOLS

README_CHART_PATH = Path(__file__).parents[2] / "docs" / "images" / "peers.png"


@click.command()
@click.argument("table_path", metavar="[TABLE]", required=False, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--curves",
    "curve_count",
    type=click.IntRange(1),
    default=1_000,
    show_default=True,
    help="The maximum number of curves to score.",
)
@click.option(
    "--chart",
    "chart_path",
    type=click.Path(path_type=Path),
    help="Default: the README's, or TABLE's name with .png, here.",
)
def main(table_path: Path | None, curve_count: int, chart_path: Path | None) -> None:
    """Fit ll4 with eadrm_dist and its peers, to the curves of TABLE or to a simulated screen."""
    try:
        screen = (
            ed.read_table(table_path)
            if table_path
            else ed.simulate(curve_count * max(tool.workload_factor for tool in TOOLS), seed=1)
        )
    except ed.EadrmError as error:
        raise click.ClickException(str(error)) from error
    sample = CurveSample.from_screen(screen)
    if not sample.curve_count:
        raise click.ClickException("No curve has four doses and a response that varies. Give another table.")
    curve_count = min(curve_count, sample.curve_count)
    scores = score_tools(sample.take_curves(np.random.default_rng(0).permutation(sample.curve_count)), curve_count)

    source = f"curves of {table_path.name}" if table_path else f"simulated curves of {screen.sizes['dose']} doses"
    caption = f"Four-parameter log-logistic fits, judged on {curve_count:,} {source}. CPU: {get_host_cpu_name()}."
    rows = [
        (
            f"{tool.name}, {tool.method}",
            format_duration(seconds),
            f"{seconds / scores[0].seconds_per_curve:,.0f}×",
            f"{fraction:.1%}",
        )
        for tool, seconds, fraction in scores
    ]
    click.echo(caption)
    click.echo(tabulate(rows, ("Tool", "CPU time a curve", "Against the first", "At the optimum"), "github"))
    draw_chart(scores, caption, chart_path or (Path(f"{table_path.stem}.png") if table_path else README_CHART_PATH))


if __name__ == "__main__":
    main()
