"""Reruns the paper's experiments: python -m benchmarks.paper [TABLE]"""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click

import eadrm_dist as ed
from benchmarks.paper import genotypes, rivals, selection, sizes, starts
from benchmarks.paper.design import MarkdownTables
from benchmarks.peers.problem import CurveSample

REPORT_DIRECTORY = Path(__file__).parent


def replace_marked_section(page: Path, name: str, markdown: str) -> None:
    """Replace the text between the two markers called `name` in `page` with `markdown`."""
    pattern = rf"(?<=<!-- begin {name} -->\n).*?(?=<!-- end {name} -->)"
    text, match_count = re.subn(pattern, lambda _: f"\n{markdown}\n\n", page.read_text(), flags=re.DOTALL)
    if match_count != 1:
        raise click.ClickException(f"{page} needs one pair of markers for {name}, and has {match_count}.")
    page.write_text(text)


@click.command()
@click.argument("table", required=False, type=click.Path(exists=True, path_type=Path))
def main(table: Path | None) -> None:
    """Rerun the paper's experiments, and rewrite the tables and pictures of benchmarks/paper/README.md.

    TABLE holds the real curves for the paper's Table 12, which is otherwise left as it is.
    """
    experiments: dict[str, Callable[[], MarkdownTables | None]] = {
        "Figures 1 and 2": partial(sizes.draw_figures, REPORT_DIRECTORY / "images"),
        "Tables 1 to 4": sizes.tabulate_presets,
        "Table 5": rivals.tabulate_random_search,
        "Tables 6 and 7": starts.tabulate_start_sensitivity,
        "Table 8": selection.tabulate_selection_frequencies,
        "Tables 9 to 11": rivals.tabulate_simulated_screen,
        "Figure 3": partial(genotypes.draw_figure, REPORT_DIRECTORY / "images"),
    }
    if table:
        experiments["Table 12"] = partial(
            rivals.tabulate_real_screen, CurveSample.from_screen(ed.read_table(table)), table.stem
        )
    for title, run_experiment in experiments.items():
        click.echo(f"{title}\n")
        for name, markdown in (run_experiment() or {}).items():
            replace_marked_section(REPORT_DIRECTORY / "README.md", name, markdown)
            click.echo(f"{markdown}\n")


if __name__ == "__main__":
    main()
