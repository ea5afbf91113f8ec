"""`eadrm fit`."""

import atexit
import gc
import logging
import os
import sys
from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from typing import Any
lazy from multiprocessing import util as multiprocessing_util

import click

from eadrm_dist import tables
from eadrm_dist.cli.options import (
    AbridgedHelpCommand,
    add_cluster_options,
    add_derived_options,
    add_setting_options,
    add_table_options,
)
from eadrm_dist.cluster.options import ClusterOptions
from eadrm_dist.cluster.signals import handle_termination_signals
from eadrm_dist.settings import Settings
lazy from eadrm_dist.analysis.derived import derive
lazy from eadrm_dist.cli.terminal import print_results
lazy from eadrm_dist.cluster.progress import ProgressReporter
lazy from eadrm_dist.store import open_fit
lazy from eadrm_dist.store_api import FitRequest


@click.command(cls=AbridgedHelpCommand)
@click.argument("sources", metavar="SCREEN.zarr|TABLE...", nargs=-1, required=True)
@click.option("--export", metavar="FILE", help="Write the results as a .csv, .tsv, .parquet or .xlsx table.")
@click.option("--hits", is_flag=True, help="Export only the active curves.")
@click.option("--all-labels", is_flag=True, help="Export every label of a table that had over 100.")
@click.option("--store", metavar="SCREEN.zarr", help="Keep a table's screen and its results in this store.")
@click.option(
    "--overwrite", is_flag=True, help="Replace this fit's results; for a table, also other tables in --store."
)
@click.option("--name", metavar="NAME", help="Name this fit, so that the store can hold several.")
@click.option("--prior", metavar="STORE", help="Use that fit's prior instead of estimating one from this screen.")
@click.option("--force-unlock", is_flag=True, help="Take over the store's lock, even from a running fit.")
@click.option("--block-size", type=click.IntRange(min=1), metavar="N", help="The maximum curves in one task.")
@click.option("--quiet", "-q", is_flag=True, help="Show no progress and no summary.")
@add_setting_options
@add_derived_options
@add_cluster_options
@add_table_options
def fit(
    sources: tuple[str, ...],
    export: str | None,
    hits: bool,
    all_labels: bool,
    store: str | None,
    overwrite: bool,
    name: str | None,
    prior: str | None,
    force_unlock: bool,
    block_size: int | None,
    quiet: bool,
    settings: dict[str, Any],
    derived_options: dict[str, Any],
    cluster: dict[str, Any],
    table_options: dict[str, Any],
) -> None:
    """Fit a store in place, or resume its fit. Or fit tables, and print the results or keep them."""
    sources_are_tables = all(map(tables.is_table_path, sources))
    if not sources_are_tables and (len(sources) > 1 or store or table_options):
        raise click.UsageError("Give one store, or else tables. --store and the reading options are for tables.")
    if (hits or all_labels or derived_options) and not export:
        raise click.UsageError("--hits, and each option for further columns, needs --export.")
    if quiet:
        logging.getLogger("eadrm_dist").setLevel(logging.WARNING)

    def check_export(curve_count: int = 0) -> None:
        if export:
            tables.check_export_path(export, sources, 0 if hits else curve_count)

    check_export()
    with _stop_on_signal(is_resumable=bool(store) or not sources_are_tables), ExitStack() as stack:
        with _exempt_from_garbage_collection():  # the first use of `FitRequest` imports the numerical libraries
            request = FitRequest(
                Settings.from_keywords(settings),
                ClusterOptions.from_keywords(cluster),
                ProgressReporter(not quiet),
                name=name,
                overwrite=overwrite,
                force_unlock=force_unlock,
                block_size=block_size,
                prior=prior,
                check_curve_count=check_export,
                provided_settings=settings,
            )
        if sources_are_tables:
            fitted = stack.enter_context(request.fit_tables(sources, table_options, store))
        else:
            request.fit_store(sources[0])
        if export:
            fitted = derive(fitted if sources_are_tables else open_fit(sources[0], name), **derived_options)
            row_count = tables.export(fitted, export, hits=hits, all_labels=all_labels)
            request.reporter.print_lines(f"Wrote {row_count:,} curve{'s' * (row_count != 1)} to {export}.")
        elif sources_are_tables and not store:
            print_results(fitted)


@contextmanager
def _exempt_from_garbage_collection() -> Generator[None]:
    """Keep the garbage collector from scanning the objects created in this context, now or later."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def _stop_on_signal(is_resumable: bool) -> Generator[None]:
    """Treat SIGTERM, which batch systems send first, like Ctrl-C: cancel the jobs, unlock, and print one message."""
    try:
        with handle_termination_signals():
            yield
    except KeyboardInterrupt:
        message = "Stopped. Run the same command again to resume." if is_resumable else "Stopped."
        raise click.ClickException(message) from None
    finally:
        atexit.register(_exit_if_tasks_are_running)  # registered last, so that it runs first


def _exit_if_tasks_are_running() -> None:
    """Skip interpreter shutdown, which would finalise Zarr and LLVM while a stopped run's tasks still use them."""
    if (remote := sys.modules.get("eadrm_dist.cluster.remote")) and remote.has_running_tasks():
        # Without this cleanup, macOS warns that Blosc's semaphore has leaked.
        multiprocessing_util._exit_function()  # type: ignore[attr-defined]
        os._exit(1)
