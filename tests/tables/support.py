import re
import shlex
from unittest import mock

import openpyxl
from click.testing import CliRunner

from eadrm_dist import tables
from eadrm_dist.cli import main

# Consecutive options form one suggestion. An option with a placeholder, such as MAP, is not a suggestion.
SUGGESTION_PATTERN = re.compile(r"(?:--[a-z0-9-]+ (?:(?:'[^']*'|\\')+|\d+\b|cp1252|utf-16) ?|--curves-in-columns)+")


def write_workbook(path, **rows_by_sheet):
    """Write a workbook with one sheet per keyword, and return `path`."""
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def run_suggestions(table, *arguments):
    """Run `eadrm import`, which must fail, then rerun it with each suggestion in its error, and return the screens."""
    screens = []

    def read_screen(sources, store, overwrite, append, **options):
        screens.append(tables.read_table(sources, **options))

    def run_import(*extra_arguments):
        with mock.patch.object(tables, "import_table", read_screen):
            return CliRunner().invoke(main, ["import", str(table), "x.zarr", *map(str, arguments), *extra_arguments])

    failure = run_import()
    assert failure.exit_code == 1, failure.output
    for suggestion in SUGGESTION_PATTERN.findall(failure.stderr[failure.stderr.index("Error:") :]):
        result = run_import(*shlex.split(suggestion))
        assert result.exit_code == 0, (suggestion, result.output)
    return screens
