"""The commands that create, inspect and edit a store: `simulate`, `status`, `exclude`, `import` and `export`."""

import json
import logging
from typing import Any, Literal

import click

from eadrm_dist import tables
from eadrm_dist.cli.explore import add_ranking_option, add_select_option, add_top_hits_options, apply_top_hits_options
from eadrm_dist.cli.options import (
    SectionedCommand,
    add_custom_models_option,
    add_derived_options,
    add_name_option,
    add_table_options,
)
from eadrm_dist.cluster.signals import handle_termination_signals
lazy from eadrm_dist import curation, simulation
lazy from eadrm_dist.analysis.derived import derive
lazy from eadrm_dist.store import create_store, get_fit_status, open_fit

logger = logging.getLogger(__name__)

MAX_SIMULATION_CHUNK_CURVES = 65_536
MAX_SIMULATION_CHUNK_POINTS = 2**21


@click.command()
@click.argument("store")
@click.option("--curves", type=click.IntRange(min=1), required=True, metavar="N", help="The number of curves.")
@click.option("--doses", type=click.IntRange(min=1), default=8, show_default=True, help="Doses of each curve.")
@click.option("--replicates", type=click.IntRange(min=1), default=1, show_default=True, help="Points at each dose.")
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True, help="The random seed.")
@click.option("--overwrite", is_flag=True, help="Replace a store that exists.")
def simulate(store: str, curves: int, doses: int, replicates: int, seed: int, overwrite: bool) -> None:
    """Write a simulated screen, with its true parameters, to STORE. It may be larger than memory."""
    chunk_size = max(1, min(MAX_SIMULATION_CHUNK_CURVES, MAX_SIMULATION_CHUNK_POINTS // (doses * replicates)))
    screen = simulation.simulate(curves, doses=doses, replicates=replicates, seed=seed, chunks=chunk_size)
    create_store(screen, store, overwrite=overwrite)
    click.echo(f"Wrote {curves:,} curves to {store}.", err=True)


@click.command()
@click.argument("store")
@add_name_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")
def status(store: str, name: str | None, as_json: bool) -> None:
    """Show how far the fit of STORE has come, with its settings and counts. Works during a run."""
    fit_status = get_fit_status(store, name)
    click.echo(json.dumps(fit_status.to_dict(), indent=2) if as_json else "\n".join(fit_status.format_lines()))


@click.command()
@click.argument("store")
@add_select_option
@click.option("--dose", metavar="D", help="Only the points at this dose, in the store's unit or with one, as 100nM.")
@click.option("--well", metavar="B07", help="Only this well. A control well then no longer normalises its plate.")
@click.option("--reason", default="", metavar="TEXT", help="The reason to record.")
@click.option("--undo", is_flag=True, help="Restore what this selection excluded.")
@click.option("--number", type=int, metavar="N", help="With --undo, the exclusion of this number in the record.")
def exclude(
    store: str,
    labels: dict[str, list[str]],
    dose: str | None,
    well: str | None,
    reason: str,
    undo: bool,
    number: int | None,
) -> None:
    """Mask points, curves or plates (--select plate=NAME) in STORE. Without options, list what was excluded."""
    if not (labels or reason or undo) and dose is well is number is None:
        lines = [
            f"{exclusion.number}  {exclusion.time}  {'[undone] ' if exclusion.undone else ''}{exclusion}"
            for exclusion in curation.exclusions(store)
        ]
        click.echo("\n".join(lines) or "Nothing has been excluded.")
        return
    changed = curation.exclude(store, labels, dose=dose, well=well, reason=reason, undo=undo, number=number)
    for exclusion in changed:
        click.echo(f"{'Undid' if undo else 'Made'} exclusion {exclusion.number}: {exclusion}", err=True)
    click.echo("Run the fit again to update its results." if changed else "That is excluded already.", err=True)


@click.command("import", cls=SectionedCommand)
@click.argument("sources", metavar="TABLE...", nargs=-1, required=True)
@click.argument("store", metavar="SCREEN.zarr")
@click.option("--overwrite", is_flag=True, help="Replace a store that exists, with its fits and all else in it.")
@click.option("--append", is_flag=True, help="Add the curves and plates to a store that exists.")
@add_table_options
def import_(sources: tuple[str, ...], store: str, overwrite: bool, append: bool, table_options: dict[str, Any]) -> None:
    """Turn CSV, TSV, Parquet or Excel tables into a screen."""
    if tables.is_table_path(store):
        raise click.UsageError(f"{store} is the name of a table. Give the store last, such as screen.zarr.")
    with handle_termination_signals():  # so that temporary data is deleted at a batch job's time limit
        tables.import_table(sources, store, overwrite=overwrite, append=append, **table_options)
    logger.info("Wrote %s.", store)


@click.command(cls=SectionedCommand)
@click.argument("store", metavar="SCREEN.zarr")
@click.argument("path", metavar="RESULTS.csv|.tsv|.parquet|.xlsx")
@click.option("--hits", is_flag=True, help="Only the active curves.")
@click.option("--all-labels", is_flag=True, help="Export every label of a table that had over 100.")
@add_top_hits_options
@add_ranking_option
@add_name_option
@add_custom_models_option
@add_derived_options
def export(
    store: str,
    path: str,
    hits: bool,
    all_labels: bool,
    top: int | None,
    direction: Literal["falling", "rising"] | None,
    by: str,
    name: str | None,
    derived_options: dict[str, Any],
) -> None:
    """Write a fitted screen's results, one row per curve."""
    tables.check_export_path(path)
    fitted = apply_top_hits_options(open_fit(store, name), top, by, direction)
    row_count = tables.export(derive(fitted, **derived_options), path, hits=hits, all_labels=all_labels)
    logger.info("Curves written to %s: %s.", path, f"{row_count:,}")
