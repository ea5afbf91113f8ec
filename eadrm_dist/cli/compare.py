"""`eadrm combine`, `eadrm compare` and `eadrm associate`."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import click
from click.core import ParameterSource
lazy import pandas as pd

from eadrm_dist import tables
from eadrm_dist.analysis.options import MEASURE_NAMES
from eadrm_dist.cli.explore import add_sources_argument, open_sources
from eadrm_dist.cli.options import (
    CommandFunction,
    SectionedCommand,
    add_name_option,
    add_setting_options,
    add_table_options,
)
lazy from eadrm_dist.analysis.associations import scan_associations
lazy from eadrm_dist.analysis.comparison import compare_groups
lazy from eadrm_dist.analysis.feature_files import read_features
lazy from eadrm_dist.analysis.ratios import potency_ratio
lazy from eadrm_dist.analysis.replicates import combine_replicates, is_identity_label
lazy from eadrm_dist.plots.comparisons import plot_groups
lazy from eadrm_dist.plots.dispatch import check_plot_path, save_pages, save_plot
lazy from eadrm_dist.tables.reading import find_run_columns
lazy from eadrm_dist.tables.writing import export_frame, format_csv

logger = logging.getLogger(__name__)

add_export_option = click.option(
    "--export", metavar="FILE", help="Write the table to a .csv, .tsv, .parquet or .xlsx file instead of printing it."
)


def _make_measure_option(default: str) -> Callable[[CommandFunction], CommandFunction]:
    help_text = "The result to analyse. Potencies are analysed as logarithms, with their censoring."
    return click.option(
        "--measure", type=click.Choice(MEASURE_NAMES), default=default, show_default=True, help=help_text
    )


def _split_labels(_context: click.Context, _option: click.Parameter, text: str | None) -> list[str]:
    return [label.strip() for label in (text or "").split(",") if label.strip()]


def _write_table(frame: pd.DataFrame, export_path: str | None) -> None:
    """Write `frame` with its index to `export_path`, or print it as CSV if that is None."""
    if export_path:
        export_frame(frame.reset_index(), export_path)
        logger.info("Wrote %s rows to %s.", f"{len(frame):,}", export_path)
    else:
        click.echo(format_csv(frame), nl=False)


@click.command(cls=SectionedCommand)
@add_sources_argument
@click.option(
    "--by",
    required=True,
    metavar="LABEL,...",
    callback=_split_labels,
    help="The labels that replicates share, such as compound,cell_line.",
)
@_make_measure_option("ec50")
@add_export_option
@add_name_option
@add_setting_options
@add_table_options
def combine(
    sources: tuple[str, ...],
    by: list[str],
    measure: str,
    export: str | None,
    name: str | None,
    settings: dict[str, Any],
    table_options: dict[str, Any],
) -> None:
    """Combine replicate curves into one potency, with limits that include the variation between runs. Prints CSV."""
    if export:
        tables.check_export_path(export, sources)
    if by and "curve" not in table_options and all(map(tables.is_table_path, sources)):
        table_options = {"curve": (*by, *find_run_columns(sources, curve=by, **table_options)), **table_options}
    with open_sources(sources, name, settings, table_options) as fitted:
        combined = combine_replicates(fitted, by, measure)
    _write_table(combined.to_dataframe()[list(combined.data_vars)], export)
    if combined["run_count"].max() < 2:
        logger.warning(
            "No two curves share their %s, so the variation between runs is unknown. If runs were pooled into one "
            "curve, import the table with the column that distinguishes them in --curve.",
            " and ".join(by),
        )
    elif combined.attrs.get("msr", 0) > 0:
        logger.info("Minimum significant ratio of two single runs: %.3g.", combined.attrs["msr"])


@click.command(cls=SectionedCommand)
@add_sources_argument
@click.option("--by", required=True, metavar="LABEL", help="The label whose values are the groups, such as tissue.")
@click.option("--reference", metavar="VALUE", help="Give each potency's ratio to that with this value of the label.")
@click.option(
    "--per",
    metavar="LABEL",
    multiple=True,
    help="Compare within each of its values. Default: the other curve dimension. With --reference it may be repeated.",
)
@_make_measure_option("ec50")
@click.option(
    "--unit",
    metavar="LABEL,...",
    callback=_split_labels,
    help="The label of an independent sample, whose curves are combined. Default: the one that subdivides the groups.",
)
@click.option(
    "--censored",
    type=click.Choice(["beyond", "limit", "exclude"]),
    default="beyond",
    show_default=True,
    help="A potency outside the tested doses lies somewhere beyond them, as does a resistant curve's. Or, without the "
    "resistant curves: it enters at its limit, or is excluded.",
)
@click.option("--plot", metavar="FILE", help="Also draw box plots, as .png, .svg or .pdf.")
@add_export_option
@add_name_option
@add_setting_options
@add_table_options
def compare(
    sources: tuple[str, ...],
    by: str,
    reference: str | None,
    per: tuple[str, ...],
    measure: str,
    unit: list[str],
    censored: str,
    plot: str | None,
    export: str | None,
    name: str | None,
    settings: dict[str, Any],
    table_options: dict[str, Any],
) -> None:
    """Compare groups of samples by ANOVA, or give potency ratios to a --reference. Prints CSV."""
    if export:
        tables.check_export_path(export, sources)
    if plot:
        check_plot_path(plot)
    if reference is not None:
        has_censored_option = click.get_current_context().get_parameter_source("censored") != ParameterSource.DEFAULT
        if plot or unit or has_censored_option:
            raise click.UsageError("--plot, --unit and --censored are for groups. Leave them out with --reference.")
        if "curve" not in table_options and all(map(tables.is_table_path, sources)):
            # Runs are pooled. Different compounds or conditions are not, so that `potency_ratio` asks for --per.
            separating_names = find_run_columns(sources, curve=(*per, by), **table_options)
            table_options = {"curve": (*per, by, *filter(is_identity_label, separating_names)), **table_options}
        with open_sources(sources, name, settings, table_options) as fitted:
            ratios = potency_ratio(fitted, by, reference, per or None, measure=measure)
        _write_table(ratios.to_dataframe(ratios["ratio"].dims), export)
        return

    if len(per) > 1:
        raise click.UsageError("Groups are compared within one label. Give --per once, or add --reference.")
    stratum_label = per[0] if per else None
    with open_sources(sources, name, settings, table_options) as fitted:
        comparison = compare_groups(fitted, by, stratum_label, censored, measure=measure, unit=unit)
        if plot:
            draw_page = partial(plot_groups, by=by, per=stratum_label, censored=censored, measure=measure, unit=unit)
            save_pages(plot, draw_page, [fitted])
    _write_table(comparison.to_dataframe(comparison["curves"].dims), export)
    unit_text = f"The unit of analysis is {comparison.attrs['unit']}; --unit sets another."
    logger.info(f"{unit_text} {comparison.attrs['treatment']}".strip())


@click.command(cls=SectionedCommand)
@add_sources_argument
@click.option(
    "--features",
    "features_path",
    required=True,
    metavar="FILE",
    help="A table with a row for each sample and a numeric column for each feature, or a Zarr store of such an array.",
)
@click.option("--on", required=True, metavar="LABEL", help="The label that identifies a sample, such as cell_line.")
@click.option("--per", metavar="LABEL", help="Test each of its values separately. Default: the other curve dimension.")
@click.option("--covariates", metavar="NAME,...", callback=_split_labels, help="Columns or labels to adjust for.")
@_make_measure_option("activity_area")
@click.option("--plot", metavar="FILE", help="Also draw a volcano plot, as .png, .svg or .pdf.")
@add_export_option
@add_name_option
@add_setting_options
@add_table_options
def associate(
    sources: tuple[str, ...],
    features_path: str,
    on: str,
    per: str | None,
    covariates: list[str],
    measure: str,
    plot: str | None,
    export: str | None,
    name: str | None,
    settings: dict[str, Any],
    table_options: dict[str, Any],
) -> None:
    """Test every feature of the samples, such as a mutation, against every compound. Prints CSV in order of p-value."""
    if export:
        tables.check_export_path(export, (*sources, features_path))
    if plot:
        check_plot_path(plot)
    features = read_features(features_path, on)
    with open_sources(sources, name, settings, table_options) as fitted:
        associations = scan_associations(fitted, features, on=on, per=per, covariates=covariates, measure=measure)
    all_tests = associations.to_dataframe(associations["p_value"].dims)
    tests = all_tests.dropna(subset="p_value").sort_values("p_value", kind="stable")
    _write_table(tests, export)
    if plot:
        save_plot(associations, plot)
        logger.info("Wrote %s.", plot)
    logger.info(
        "Tests: %s, of which %s have a q-value under 0.05. Skipped for too few carriers or no variation: %s.",
        *(f"{count:,}" for count in (len(tests), (tests["q_value"] < 0.05).sum(), len(all_tests) - len(tests))),
    )
