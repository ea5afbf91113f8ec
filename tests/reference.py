"""The reference tables in the docs, from their registries. `python -m tests.reference` rewrites them."""

import inspect
import re
from pathlib import Path

import click

from eadrm_dist.cli import main
from eadrm_dist.core.variables import EVIDENCE_NAMES, RESULT_VARIABLES, get_result_variables
from eadrm_dist.models import MODELS
from eadrm_dist.settings import Settings

DOCS = Path(__file__).parents[1] / "docs"


def build_results_table():
    """Return the Markdown lines for the results of every fit, followed by those that depend on the settings."""
    default_names = get_result_variables(Settings())
    default_rows = []
    optional_rows = []
    for name, variable in RESULT_VARIABLES.items():
        if name not in EVIDENCE_NAMES:
            along = f", along `{variable.extra_dim}`" if variable.extra_dim else ""
            rows = default_rows if name in default_names else optional_rows
            rows.append(f"| `{name}` | {variable.long_name}{along} |")
    header = ["| Variable | Meaning |", "|---|---|"]
    return [*header, *default_rows, "", "These depend on the scale, models or settings:", "", *header, *optional_rows]


def build_models_table():
    rows = ["| Model | Mean response | Free parameters | Use |", "|---|---|---|---|"]
    for name, model in MODELS.items():
        free_count = sum(parameter.name not in model.pinned for parameter in model.family.parameters)
        rows.append(f"| `{name}` | {model.formula} | {free_count} | {model.description} |")
    return rows


def build_options_table(options, context):
    records = (option.get_help_record(context) for option in options)
    rows = ["| `{}` | {} |".format(*(re.sub(r"\|", r"\\|", cell) for cell in record)) for record in records]
    return ["", "| Option | Meaning |", "|---|---|", *rows] if rows else []


def build_command_tables():
    """Return the Markdown lines for each command with its options, followed by each shared group of options."""
    rows = []
    shared = {}
    for name, command in main.commands.items():
        context = click.Context(command)
        groups = {}
        for option in command.params:
            if isinstance(option, click.Option):
                groups.setdefault(getattr(option, "heading", ""), []).append(option)
        usage = " ".join(command.collect_usage_pieces(context))
        rows += ["", f"## eadrm {name}", "", f"`eadrm {name} {usage}`", "", inspect.cleandoc(command.help)]
        rows += build_options_table(groups.pop("", []), context)
        if groups:
            links = (
                f"[{heading}](#{re.sub(r'[^a-z -]', '', heading.lower()).replace(' ', '-')})" for heading in groups
            )
            rows += ["", f"It also takes these groups of options: {', '.join(links)}."]
        shared |= {heading: build_options_table(options, context) for heading, options in groups.items()}
    rows += ["", "## Shared options"]
    for heading, table in shared.items():
        rows += ["", f"### {heading}", *table]
    return rows


def iter_generated_pages():
    """Yield the path of each page that has a generated table, and its text with that table up to date."""
    for page, marker, rows in (
        ("commands.md", "commands", build_command_tables()),
        ("models.md", "models", build_models_table()),
        ("results.md", "results", build_results_table()),
    ):
        table = "\n".join([f"<!-- {marker} -->", *rows, f"<!-- /{marker} -->"])
        text = (DOCS / page).read_text()
        before, after = re.split(f"<!-- {marker} -->.*<!-- /{marker} -->", text, flags=re.DOTALL)
        yield DOCS / page, before + table + after


if __name__ == "__main__":
    for path, text in iter_generated_pages():
        path.write_text(text)
