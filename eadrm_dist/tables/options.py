"""The options for reading a table, declared once for Python and the command line."""

import codecs
import csv
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from eadrm_dist.errors import SettingsError
from eadrm_dist.option_types import (
    POSITIVE_FLOAT,
    BooleanOption,
    ChoiceOption,
    IntegerOption,
    OptionSet,
    OptionType,
    RangeOption,
    declare_option,
)
lazy from eadrm_dist.tables.cells.files import TableInput

# `dataclass` evaluates annotations, but not an alias: so `eadrm --help` does not import pandas.
type OptionalTableInput = TableInput | None

MAX_ALTERNATIVES = 12  # that an error message offers

_LIST_OPTIONS = ("curve", "response", "doses", "negative", "positive", "plate", "well")
_OPTIONS_EXCLUDED_BY_COUNTS = ("response", "negative", "day0", "scale_to_lowest", "curves_in_columns", "doses")


def format_cli_option(option: str, *values: str) -> str:
    """Format `option` for a message, quoted so that a shell and then `TextListOption` reproduce `values` exactly."""
    if option in _LIST_OPTIONS:
        values = tuple('"' + value.replace('"', '""') + '"' if re.search('[,"]', value) else value for value in values)
    return "--" + option.replace("_", "-") + " '" + ",".join(values).replace("'", "'\\''") + "'"


def format_cli_alternatives(option: str, values: Iterable[str]) -> str:
    """Format `option` once for each of the first `MAX_ALTERNATIVES` of `values`, joined by `or`."""
    choices = [format_cli_option(option, value) for value in values]
    omitted_count = len(choices) - MAX_ALTERNATIVES
    return " or ".join(choices[:MAX_ALTERNATIVES]) + (f" or one of {omitted_count} more" if omitted_count > 0 else "")


@dataclass
class TextOption(OptionType):
    """A non-empty string."""

    metavar: str = "TEXT"
    expected: str = "one piece of text"

    def parse_value(self, value: Any) -> str:
        if not isinstance(value, str | int) or not str(value).strip():
            raise ValueError(value)
        return str(value).strip()


@dataclass
class TextListOption(OptionType):
    """Strings separated by commas. Each may contain spaces, and also commas if it is in double quotes."""

    metavar: str = "A,B,..."
    expected = "one or more values"

    def parse_value(self, value: Any) -> tuple[str, ...]:
        if isinstance(value, str):
            value = next(csv.reader([value], skipinitialspace=True))
        return tuple(str(item).strip() for item in (value if isinstance(value, Iterable) else [value]))


class RowFilterOption(OptionType):
    """The accepted values of each of some columns."""

    metavar = "COLUMN=VALUE,..."
    expected = "columns, each with one or more values"
    repeatable = True

    def parse_value(self, value: Any) -> dict[str, tuple[str, ...]]:
        items = [value] if isinstance(value, str) else value
        filters: dict[str, tuple[str, ...]] = {}
        for name, values in items.items() if isinstance(items, Mapping) else (item.split("=", 1) for item in items):
            filters[name.strip()] = filters.get(name.strip(), ()) + TextListOption().parse_value(values)
        return filters


class TableSourceOption(OptionType):
    """A path or a DataFrame."""

    metavar = "FILE"
    expected = "the path of a table, or a DataFrame"

    def parse_value(self, value: Any) -> TableInput:
        if not isinstance(value, str | os.PathLike) and not hasattr(value, "iloc"):
            raise ValueError(value)
        return value


class LogBaseOption(OptionType):
    """A positive number other than 1, or `e`."""

    metavar = "BASE"
    expected = "the base of the logarithm, such as 10, 2 or e, or 0.1 for negative logs"

    def parse_value(self, value: Any) -> float:
        if (base := math.e if value == "e" else POSITIVE_FLOAT.parse_value(value)) == 1:
            raise ValueError(value)
        return base


class EncodingOption(OptionType):
    """The name of a text codec."""

    metavar = "NAME"
    expected = "the name of a text encoding, such as cp1252 or utf-16"

    def parse_value(self, value: Any) -> str:
        try:
            "".encode(value)
        except LookupError as error:
            raise ValueError(value) from error
        return codecs.lookup(value).name


class RegexOption(OptionType):
    """A regular expression that compiles."""

    metavar = "REGEX"
    expected = "a regular expression"

    def parse_value(self, value: Any) -> str:
        try:
            return re.compile(value).pattern
        except re.PatternError as error:
            raise ValueError(value) from error


COLUMN_OPTION = TextOption("COLUMN", "the name of one column")
COLUMN_LIST_OPTION = TextListOption("COLUMN,...")


@dataclass(frozen=True, kw_only=True)
class TableOptions(OptionSet):
    """The keyword arguments of `read_table`, and the options of `eadrm import` and `eadrm fit TABLE`."""

    curve: tuple[str, ...] = declare_option(
        (), COLUMN_LIST_OPTION, "The columns that together identify a curve.", heading="Columns of a table"
    )
    dose: str | None = declare_option(
        None, COLUMN_OPTION, "The column of doses; with `*`, the columns of each row's own doses."
    )
    response: tuple[str, ...] = declare_option(
        (), COLUMN_LIST_OPTION, "The column or columns of responses; `*` matches any text."
    )
    weight: str | None = declare_option(None, COLUMN_OPTION, "The column of weights.")
    affected: str | None = declare_option(None, COLUMN_OPTION, "The column that counts the affected, such as the dead.")
    trials: str | None = declare_option(None, COLUMN_OPTION, "The column that counts all who were exposed.")
    doses: tuple[str, ...] = declare_option(
        (), TextListOption("X,Y,..."), "The doses of a wide table, one for each response column."
    )
    curves_in_columns: bool = declare_option(False, BooleanOption(), "Each column beside the doses is a curve.")
    log_dose: float | None = declare_option(None, LogBaseOption(), "The doses are logarithms to this base.")
    dose_unit: str | None = declare_option(
        None, TextOption("UNIT"), "Convert doses to this unit, or name it if the table does not."
    )
    only: Mapping[str, tuple[str, ...]] = declare_option(
        {}, RowFilterOption(), "Read only the rows in which a column has one of these values."
    )

    sheet: str | None = declare_option(
        None, TextOption("NAME"), "The sheet of a workbook, by name or by number from 1.", heading="Files"
    )
    header_row: int | None = declare_option(
        None, IntegerOption(0, 100), "The row of the column names, from 1; 0 if there is none."
    )
    decimal: str | None = declare_option(
        None, ChoiceOption((".", ",")), "The decimal mark, where the numbers leave it open."
    )
    encoding: str = declare_option("utf-8-sig", EncodingOption(), "The encoding of a text file, if it is not UTF-8.")

    layout: OptionalTableInput = declare_option(  # noqa: RUF009
        None,
        TableSourceOption(),
        "The plate map that says what each well of the readings holds.",
        heading="Plate readers",
    )
    read: str | None = declare_option(
        None, TextOption("NAME"), "Which read of a plate, by name or number; `all` makes each a plate."
    )
    first_well: str | None = declare_option(
        None, TextOption("WELL"), "The top left well of a partial grid that has no labels."
    )
    layout_encoding: str = declare_option(
        "utf-8-sig", EncodingOption(), "The encoding of the layout, if it is not UTF-8."
    )

    negative: tuple[str, ...] = declare_option(
        (), TextListOption("ROLE,..."), "Normalise each plate: these wells show no effect.", heading="Raw plates"
    )
    positive: tuple[str, ...] = declare_option(
        (), TextListOption("ROLE,..."), "These wells show the full effect, or are blanks."
    )
    samples: str | None = declare_option(
        None, RegexOption(), "The roles of the wells to fit. A group in brackets becomes the column `series`."
    )
    role: str | None = declare_option(None, COLUMN_OPTION, "The column that says what each well is.")
    plate: tuple[str, ...] = declare_option((), COLUMN_LIST_OPTION, "The columns that identify a plate.")
    well: tuple[str, ...] = declare_option(
        (), COLUMN_LIST_OPTION, "The column of well positions, or the row's and the column's."
    )
    average: str = declare_option("mean", ChoiceOption(("mean", "median")), "How a plate's controls are averaged.")
    normalise: str = declare_option(
        "fraction", ChoiceOption(("fraction", "viability", "inhibition")), "The last two are in percent."
    )

    day0: str | None = declare_option(
        None,
        TextOption("COLUMN|ROLE"),
        "Fit GR values: the column, or the wells, measured at the start.",
        heading="Growth rates",
    )
    untreated: str | None = declare_option(None, COLUMN_OPTION, "The column of untreated counts at the end.")

    monotonic: float | None = declare_option(
        None,
        POSITIVE_FLOAT,
        "Mask curves that both rise and fall by more than this.",
        heading="Quality control of curves",
    )
    scale_to_lowest: bool = declare_option(
        False, BooleanOption(), "Scale each curve so that its lowest dose shows no effect."
    )
    valid_range: tuple[float | None, float | None] | None = declare_option(
        None, RangeOption(), "Mask curves with a response outside this range."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dose and self.doses:
            raise SettingsError("Give either the column of doses (--dose) or a wide table's doses (--doses), not both.")
        if len(self.well) > 2:
            raise SettingsError(f"well takes one column of positions, or a row and a column, not {self.well}.")
        if shared_roles := set(self.negative) & set(self.positive):
            raise SettingsError(
                f"negative and positive must name different wells, but both name {min(shared_roles)!r}."
            )
        has_scale = self.normalise != "fraction" and not self.scale_to_lowest
        if not (self.negative or self.layout is not None) and (self.positive or self.plate or self.well or has_scale):
            raise SettingsError("To normalise plates, name the role of the wells without effect: --negative ROLE.")
        if self.layout is None and (self.read or self.first_well):
            raise SettingsError("--read and --first-well are for the readings of plates. Give their map with --layout.")
        if self.layout is not None and (self.doses or self.curves_in_columns or len(self.response) > 1):
            raise SettingsError(
                "A layout gives each well one dose and one curve. Leave out --doses and --curves-in-columns, and give "
                "at most one --response."
            )
        if bool(self.affected) != bool(self.trials):
            raise SettingsError("Counts need both of their columns: --affected COLUMN and --trials COLUMN.")
        conflicts = [name for name in _OPTIONS_EXCLUDED_BY_COUNTS if getattr(self, name)]
        if self.affected and (conflicts or self.layout is not None):
            option = "--" + next(iter(conflicts), "layout").replace("_", "-")
            raise SettingsError(f"Counts come from a long table, and are not normalised. Leave out {option}.")
        if self.untreated and (not self.day0 or self.negative):
            raise SettingsError("--untreated is for growth rates: give it with --day0, and in place of --negative.")
        if self.day0 and (self.normalise != "fraction" or self.scale_to_lowest):
            raise SettingsError("Growth rates have a scale of their own. Leave out --normalise and --scale-to-lowest.")


class TableKeywords(TypedDict, total=False):
    """The accepted type of each field of `TableOptions`, for type checkers. A test keeps the two in sync."""

    curve: str | Sequence[str]
    dose: str | None
    response: str | Sequence[str]
    weight: str | None
    affected: str | None
    trials: str | None
    doses: str | Iterable[float | str]
    curves_in_columns: bool
    log_dose: float | Literal["e"] | None
    dose_unit: str | None
    only: Mapping[str, str | float | Sequence[str | float]]
    sheet: str | int | None
    header_row: int | None
    decimal: Literal[".", ","] | None
    encoding: str
    layout: OptionalTableInput
    read: str | int | None
    first_well: str | None
    layout_encoding: str
    negative: str | Sequence[str]
    positive: str | Sequence[str]
    samples: str | None
    role: str | None
    plate: str | Sequence[str]
    well: str | Sequence[str]
    average: Literal["mean", "median"]
    normalise: Literal["fraction", "viability", "inhibition"]
    day0: str | None
    untreated: str | None
    monotonic: float | None
    scale_to_lowest: bool
    valid_range: tuple[float | None, float | None] | None
