"""Click options that are generated from `OptionSet` declarations, and help pages that group them in sections."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

import click

from eadrm_dist.analysis.options import DerivedOptions
from eadrm_dist.cluster.options import ClusterOptions
from eadrm_dist.option_types import BooleanOption, OptionSet, describe_option
from eadrm_dist.settings import Settings
from eadrm_dist.tables.options import TableOptions
lazy from eadrm_dist.custom import load_custom_model

type CommandFunction = Callable[..., None]

OPTION_ALIASES = frozendict(scheduler=("--scheduler-file",))  # the spelling of Dask's own commands
COMMON_OPTIONS = frozendict(
    {
        "Options": "--export --hits --store --overwrite --quiet --help --help-all",
        "Reading a table": "--curve --dose --response --dose-unit --sheet --layout --negative --positive",
        "Fitting and calling hits": "--response-type --models --fixed --fdr",
        "Further columns of the export": "--ec --ic",
        "Where to run": "--workers --cluster",
    }
)


class SectionedOption(click.Option):
    """An option that the help page lists under `heading`."""

    heading = ""


class SectionedCommand(click.Command):
    """A command whose help page groups the options under their headings."""

    def group_options(self, context: click.Context) -> list[tuple[str, list[click.Option]]]:
        """Return each heading of the help page with its options, beginning with those that have no heading."""
        options = [parameter for parameter in self.get_params(context) if isinstance(parameter, click.Option)]
        options.sort(key=lambda option: isinstance(option, SectionedOption))
        sections = groupby(options, key=lambda option: getattr(option, "heading", "Options"))
        return [(heading, list(section)) for heading, section in sections]

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, options in self.group_options(context):
            with formatter.section(heading):
                formatter.write_dl([record for option in options if (record := option.get_help_record(context))])


class AbridgedHelpCommand(SectionedCommand):
    """A command whose `--help` lists only `COMMON_OPTIONS`, and whose `--help-all` lists every option."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.params.append(
            click.Option(
                ["--help-all"],
                is_flag=True,
                is_eager=True,
                expose_value=False,
                callback=_print_full_help,
                help="Show every option and exit.",
            )
        )

    def group_options(self, context: click.Context) -> list[tuple[str, list[click.Option]]]:
        sections = super().group_options(context)
        if context.meta.get("eadrm.help_all"):
            return sections
        by_flag = {flag: option for _, options in sections for option in options for flag in option.opts}
        return [(heading, [by_flag[flag] for flag in flags.split()]) for heading, flags in COMMON_OPTIONS.items()]


def _print_full_help(context: click.Context, option: click.Parameter, is_requested: bool) -> None:
    if is_requested and not context.resilient_parsing:
        context.meta["eadrm.help_all"] = True
        click.echo(context.get_help())
        context.exit()


def _make_options(declaration: type[OptionSet], heading: str) -> Iterator[SectionedOption]:
    """Yield an option for each field of `declaration`. Values stay text, which the declaration parses."""
    for field in dataclasses.fields(declaration):
        option_type = field.metadata["kind"]
        description = describe_option(field)
        names = [field.name, f"--{field.name.replace('_', '-')}", *OPTION_ALIASES.get(field.name, ())]
        if isinstance(option_type, BooleanOption):
            option = SectionedOption(names, is_flag=True, default=None, help=description)
        else:
            if option_type.repeatable:
                description += " May be repeated."
            option = SectionedOption(
                names, metavar=option_type.metavar, multiple=option_type.repeatable, help=description
            )
        option.heading = heading = field.metadata["heading"] or heading
        yield option


def resolve_model_names(text: str) -> list[str]:
    """Split the comma-separated `text` into model names, loading the custom model of each FILE.py:NAME entry."""
    entries = [entry.strip() for entry in text.split(",")]
    return [load_custom_model(*entry.rsplit(":", 1)) if ".py:" in entry else entry for entry in entries]


def make_options_decorator(
    parameter_name: str, declaration: type[OptionSet], heading: str = ""
) -> Callable[[CommandFunction], CommandFunction]:
    """Create a decorator that adds the options of `declaration` to a command.

    The options that the user provides are validated before the command runs, and are passed to it as one dict, in the
    parameter `parameter_name`.
    """
    options = list(_make_options(declaration, heading))

    def decorator(command: CommandFunction) -> CommandFunction:
        @functools.wraps(command)
        def wrapper(**arguments: object) -> None:
            values = {str(option.name): arguments.pop(str(option.name)) for option in options}
            provided_options = {name: value for name, value in values.items() if value not in (None, ())}
            if ".py:" in str(provided_options.get("models")):
                provided_options["models"] = resolve_model_names(str(provided_options["models"]))
            declaration.from_keywords(provided_options)
            command(**arguments, **{parameter_name: provided_options})

        # Decorators apply from the bottom up, so click keeps this list reversed.
        vars(wrapper)["__click_params__"] = [*getattr(command, "__click_params__", ()), *reversed(options)]
        return wrapper

    return decorator


add_name_option = click.option("--name", metavar="NAME", help="The named fit to use.")
# For a command that reads a stored fit, which does not contain its custom models' code.
add_custom_models_option = click.option(
    "--models",
    metavar="FILE.py:NAME,...",
    callback=lambda _context, _option, text: text and resolve_model_names(text),
    expose_value=False,
    help="The custom models of the fit, to draw or predict their curves.",
)
add_setting_options = make_options_decorator("settings", Settings)
add_cluster_options = make_options_decorator("cluster", ClusterOptions)
add_table_options = make_options_decorator("table_options", TableOptions, "Reading tables")
add_derived_options = make_options_decorator("derived_options", DerivedOptions, "Further columns of the export")
