"""The commands `eadrm view`, `eadrm plot` and `eadrm report`, and the options that select and rank curves."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePath
from typing import Any
from urllib.parse import urlsplit
lazy import asyncio

import click
lazy import xarray as xr

from eadrm_dist import tables
from eadrm_dist.analysis.options import DEFAULT_RANKING_ORDER, MEASURE_NAMES, RANKING_DESCRIPTIONS
from eadrm_dist.cli.options import (
    CommandFunction,
    SectionedCommand,
    add_name_option,
    add_setting_options,
    add_table_options,
    make_options_decorator,
)
from eadrm_dist.cluster.options import ClusterOptions
from eadrm_dist.cluster.signals import handle_termination_signals
from eadrm_dist.errors import InputError
from eadrm_dist.plots import PLOT_KINDS
from eadrm_dist.settings import Settings
from eadrm_dist.viewer import DEFAULT_MAX_REPORT_CURVES
lazy from eadrm_dist.analysis.hits import Direction
lazy from eadrm_dist.cluster.progress import ProgressReporter, format_ssh_tunnel_command
lazy from eadrm_dist.core.blockwise import count_curves
lazy from eadrm_dist.plots.dispatch import choose_plot_kind, save_plot
lazy from eadrm_dist.store import open_fit, open_screen
lazy from eadrm_dist.store_api import FitRequest
lazy from eadrm_dist.viewer.server import ViewerServer
lazy from eadrm_dist.viewer.session import ViewerSession
lazy from eadrm_dist.viewer.stored_screen import StoredScreen

logger = logging.getLogger(__name__)

PLATE_PLOT_KINDS = ("plates", "z_prime")  # these need no fit
RANKING_HELP = f"What ranks the hits: {', '.join(RANKING_DESCRIPTIONS)}."

add_sources_argument = click.argument("sources", metavar="SCREEN.zarr|TABLE...", nargs=-1, required=True)
add_ranking_option = click.option(
    "--by",
    type=click.Choice(RANKING_DESCRIPTIONS),
    default=DEFAULT_RANKING_ORDER,
    metavar="ORDER",
    show_default=True,
    help=RANKING_HELP,
)


def add_top_hits_options(command: CommandFunction) -> CommandFunction:
    """Add --top and --direction to `command`."""
    add_top = click.option("--top", type=click.IntRange(1), metavar="N", help="Only the best N hits, best first.")
    add_direction = click.option(
        "--direction", type=click.Choice(["falling", "rising"]), help="With --top: only such hits."
    )
    return add_top(add_direction(command))


def apply_top_hits_options(fitted: xr.Dataset, top: int | None, by: str, direction: Direction | None) -> xr.Dataset:
    """Select the curves of `fitted` that --top, --by and --direction ask for."""
    if direction and not top:
        raise click.UsageError("--direction chooses among the best hits. Add --top N.")
    if top and not (fitted := fitted.eadrm.top_hits(top, by, direction)).sizes["curve"]:
        raise InputError(f"There are no {f'{direction} ' if direction else ''}hits to rank. Leave out --top.")
    return fitted


def _parse_label_pairs(context: click.Context, option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, list[str]]:
    """Group the values of the LABEL=VALUE `pairs` by label."""
    labels: dict[str, list[str]] = {}
    for pair in pairs:
        label, separator, value = pair.partition("=")
        if not separator:
            raise click.BadParameter(f"{pair!r} is not LABEL=VALUE, such as compound=aspirin.")
        labels.setdefault(label, []).append(value)
    return labels


add_select_option = click.option(
    "--select",
    "labels",
    multiple=True,
    metavar="LABEL=VALUE",
    callback=_parse_label_pairs,
    help="Only the curves with this label. Repeat it for further values or labels.",
)


def _add_plot_table_options(command: CommandFunction) -> CommandFunction:
    """Add the table options, with --plate renamed to --plate-column: in `eadrm plot`, --plate is a plate to show."""
    command = make_options_decorator("table_options", tables.TableOptions, "Reading tables")(command)
    next(option for option in vars(command)["__click_params__"] if option.name == "plate").opts = ["--plate-column"]
    return command


def _validate_base_url(context: click.Context, option: click.Parameter, url: str | None) -> str | None:
    if url is None:
        return None
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and not parts.query and not parts.fragment:
            return url
    raise click.BadParameter(
        f"{url!r} is not the proxy's whole address for the viewer, such as https://HUB/user/NAME/proxy/{{port}}/."
    )


@contextmanager
def open_sources(
    sources: tuple[str, ...],
    name: str | None,
    settings: dict[str, Any],
    table_options: dict[str, Any],
    needs_fit: bool = True,
) -> Iterator[xr.Dataset]:
    """Yield the fit `name` of one store, or a temporary fit of tables. Unless `needs_fit`, yield the screen alone."""
    if not all(map(tables.is_table_path, sources)):
        # A store holds no formula, so --models may name the files of its custom models, which are loaded by now.
        loads_models = ".py:" in str(click.get_current_context().params["models"])
        if len(sources) > 1 or settings.keys() - ({"models"} if loads_models else set()) or table_options:
            raise click.UsageError("Give one store, or else tables. Settings and reading options are for tables.")
        yield open_fit(sources[0], name) if needs_fit else open_screen(sources[0])
    elif name:
        raise click.UsageError("--name picks a fit in a store, and a table holds none. Leave it out.")
    elif not needs_fit:
        yield tables.read_table(sources, **table_options)
    else:
        request = FitRequest(Settings.from_keywords(settings), ClusterOptions(), ProgressReporter(True))
        with request.fit_tables(sources, table_options, None) as fitted:
            yield fitted


def _format_title(sources: tuple[str, ...], *qualifiers: str | None) -> str:
    """Name `sources` without their directory or host, since a report is passed on."""
    source_name = PurePath(sources[0]).stem + (f" and {len(sources) - 1} more" if len(sources) > 1 else "")
    return " · ".join(filter(None, [source_name, *qualifiers]))


@click.command(cls=SectionedCommand)
@add_sources_argument
@click.option("--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="Default: any free port.")
@click.option(
    "--base-url",
    metavar="URL",
    callback=_validate_base_url,
    help="The viewer's address behind a proxy, such as JupyterHub's. {port} stands for the port.",
)
@click.option("--no-browser", is_flag=True, help="Only print the address.")
@click.option("--read-only", is_flag=True, help="Allow no points to be excluded.")
@add_ranking_option
@add_name_option
@add_setting_options
@add_table_options
def view(
    sources: tuple[str, ...],
    port: int,
    base_url: str | None,
    no_browser: bool,
    read_only: bool,
    by: str,
    name: str | None,
    settings: dict[str, Any],
    table_options: dict[str, Any],
) -> None:
    """Search, see and curate every curve in a browser. The page is served to this machine alone, until Ctrl-C."""
    with handle_termination_signals(), open_sources(sources, name, settings, table_options) as fitted:
        store = None if tables.is_table_path(sources[0]) else StoredScreen(sources[0], name, fitted, read_only)
        server = ViewerServer(ViewerSession(fitted, _format_title(sources, name), by, store), port, base_url)
        with suppress(KeyboardInterrupt):
            click.echo(server.url)
            logger.info("Keep that address to yourself. Press Ctrl-C to stop.")
            if not base_url:
                logger.info("From another machine, first run: %s", format_ssh_tunnel_command(server.port))
            asyncio.run(server.serve_forever(open_browser=not (no_browser or base_url)))
        if store:
            store.save_pending_edits()


@click.command(cls=SectionedCommand)
@add_sources_argument
@click.option("-o", "--output", required=True, metavar="PLOT.png|.svg|.pdf", help="The file to write.")
@click.option("--kind", type=click.Choice(PLOT_KINDS), help="Default: what suits the number of curves.")
@add_select_option
@add_top_hits_options
@click.option("--by", metavar="ORDER|LABEL", help=f"{RANKING_HELP} Groups: the label to compare.")
@click.option("--label", metavar="LABEL", help="What to call the curves by.")
@click.option("--measure", type=click.Choice(MEASURE_NAMES), help="Overlay and groups: what to show instead of ec50.")
@click.option("--per", metavar="LABEL", help="Groups: a panel for each value of this label.")
@click.option("--rows", metavar="LABEL", help="Heat map: the label of the rows.")
@click.option("--columns", metavar="LABEL", help="Heat map: the label of the columns.")
@click.option("--value", metavar="RESULT", help="Heat map: what to show instead of ec50.")
@click.option("--plate", "plates", multiple=True, metavar="NAME", help="Plate maps: a plate to show. Repeatable.")
@add_name_option
@add_setting_options
@_add_plot_table_options
def plot(
    sources: tuple[str, ...],
    output: str,
    kind: str | None,
    labels: dict[str, list[str]],
    top: int | None,
    direction: Direction | None,
    by: str | None,
    name: str | None,
    settings: dict[str, Any],
    table_options: dict[str, Any],
    **plot_options: object,
) -> None:
    """Plot some curves, or the whole screen. A PDF takes as many pages as the curves need."""
    if (plot_options["rows"] or plot_options["columns"]) and kind != "heatmap":
        raise click.UsageError("--rows and --columns lay out a heat map. Add --kind heatmap.")
    if kind == "groups":
        plot_options["by"] = by
        by = None
    needs_fit = bool(kind not in PLATE_PLOT_KINDS or top or labels)
    with open_sources(sources, name, settings, table_options, needs_fit) as screen:
        selection = apply_top_hits_options(screen.eadrm.select(**labels), top, by or DEFAULT_RANKING_ORDER, direction)
        prefers_grid = top or (labels and output.lower().endswith(".pdf"))
        if prefers_grid and not kind and choose_plot_kind(count_curves(selection)) == "screen":
            kind = "grid"
        save_plot(selection, output, kind, **{option: value for option, value in plot_options.items() if value})
    logger.info("Wrote %s.", output)


@click.command(cls=SectionedCommand)
@add_sources_argument
@click.option("-o", "--output", required=True, metavar="REPORT.html", help="The file to write.")
@click.option(
    "--curves",
    type=click.IntRange(1),
    default=DEFAULT_MAX_REPORT_CURVES,
    show_default=True,
    help="The maximum number of curves in the report.",
)
@add_ranking_option
@add_select_option
@click.option("--title", help="Default: the store's name, without its directory or host.")
@add_name_option
@add_setting_options
@add_table_options
def report(
    sources: tuple[str, ...],
    output: str,
    curves: int,
    by: str,
    labels: dict[str, list[str]],
    title: str | None,
    name: str | None,
    settings: dict[str, Any],
    table_options: dict[str, Any],
) -> None:
    """Write the viewer's page as one HTML file that works offline, with the best hits and a sample of the rest."""
    selections = (f"{label} {', '.join(values)}" for label, values in labels.items())
    title = title or _format_title(sources, name, *selections)
    with open_sources(sources, name, settings, table_options) as fitted:
        curve_count = fitted.eadrm.select(**labels).eadrm.report(output, title=title, curves=curves, by=by)
    logger.info("Wrote %s, which holds %s curve%s.", output, f"{curve_count:,}", "s" * (curve_count != 1))
