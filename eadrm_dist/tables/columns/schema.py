"""The schema of a table: which columns hold its doses, its responses, its labels and the identity of its curves."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Self

from eadrm_dist.core.units import find_dose, is_dose_unit, split_dose_unit
from eadrm_dist.errors import InputError
from eadrm_dist.tables.cells.files import TableInput
from eadrm_dist.tables.cells.sources import TableSource
from eadrm_dist.tables.cells.values import NumberFormat, is_number, is_number_list
from eadrm_dist.tables.columns import name_patterns
from eadrm_dist.tables.columns.dose_series import DoseSeries, find_dose_response_pairs, find_dose_series
from eadrm_dist.tables.columns.header import MissingMeasurementsError, TableHeader
from eadrm_dist.tables.columns.identity import infer_identity_columns
from eadrm_dist.tables.options import TableOptions, format_cli_alternatives, format_cli_option

# Labels that the reader generates. They can identify a curve, like the table's columns.
FILE_LABEL = "file"
SERIES_LABEL = "series"
COLUMN_LABEL = "column"

MIN_DATA_SHEET_NUMBERS = 3  # a sheet with fewer holds notes

_PRISM_SUBCOLUMN_PATTERN = re.compile(r":\s*Y?\d+$")

# The one dose column of a long table, a dose column for each response column, or the shared doses of a wide table.
type DoseSource = list[int] | DoseSeries


@dataclass(frozen=True)
class TableSchema:
    """The role of each column of a table. Columns are given by index, and labels by name."""

    header: TableHeader
    number_format: NumberFormat
    response_columns: list[int]
    dose_source: DoseSource
    log_base: float | None  # below 1 for negative logs
    dose_unit_column: int | None
    auxiliary_columns: dict[str, int]  # further numbers of each point: weight, trials, day0 and untreated
    columns_by_curve: dict[str, list[int]]  # the response columns of each curve, with `curves_in_columns`
    label_columns: dict[str, int]
    identity_names: list[str]
    is_identity_inferred: bool  # if so, a column that varies within a curve may be an error

    @classmethod
    def from_source(cls, source: TableSource, options: TableOptions, generated_labels: list[str]) -> Self:
        """Infer the schema of `source`, to which the reader will add `generated_labels`. Raise if it is ambiguous."""
        header = TableHeader.from_source(source, options)
        curve_columns = {
            name: header.get_column_index(name)
            for name in options.curve
            if name not in generated_labels or name in header.cells
        }
        auxiliary = _find_auxiliary_columns(header, options)
        doses, responses = _find_measurements(header, options, [*curve_columns.values(), *auxiliary.values()])
        measured = responses if isinstance(doses, DoseSeries) else [*doses, *responses]
        # Next to any other names, `weight` may be that of an animal or a molecule.
        names = [cell.lower() for cell in header.cells]
        if [names[column] for column in measured] == ["dose", "response"] and "weight" in names:
            auxiliary.setdefault("weight", names.index("weight"))
        number_format = _detect_number_format(header, measured, options.decimal)
        dose_unit_column = None if isinstance(doses, DoseSeries) else _find_dose_unit_column(header, doses[0])
        columns_by_curve = _group_columns_by_curve(header, doses, responses) if options.curves_in_columns else {}
        labels = _name_labels(header, {*measured, *auxiliary.values(), dose_unit_column}, generated_labels)

        label_names = {column: name for name, column in labels.items()}
        if invalid := [name for name, column in curve_columns.items() if column not in label_names]:
            raise header.make_error(
                f"{invalid[0]!r} holds measurements, so it cannot identify a curve. Change --curve."
            )
        identity = [label_names[curve_columns[name]] if name in curve_columns else name for name in options.curve]
        if not identity:
            columns = header.find_conventional_columns(name_patterns.CURVE_PATTERNS, label_names)
            identity = [label_names[column] for column in columns[:1]]
        if is_identity_inferred := not identity:
            dose_column = None if _is_wide(doses) else measured[0]
            identity = [label_names[column] for column in infer_identity_columns(header, [*label_names], dose_column)]
        # Another file may hold replicates, but the other generated labels exist only to separate curves.
        separators = [
            *(() if options.curve else source.default_identity_names),
            *(name for name in generated_labels if name != FILE_LABEL),
        ]
        return cls(
            header=header,
            number_format=number_format,
            response_columns=responses,
            dose_source=doses,
            log_base=_resolve_log_base(header, doses, options),
            dose_unit_column=dose_unit_column,
            auxiliary_columns=auxiliary,
            columns_by_curve=columns_by_curve,
            label_columns=labels,
            identity_names=identity + [name for name in separators if name not in identity],
            is_identity_inferred=is_identity_inferred,
        )

    @property
    def is_wide(self) -> bool:
        """Whether each row holds a whole curve."""
        return _is_wide(self.dose_source)

    @property
    def identity_columns(self) -> list[int]:
        """The columns of `identity_names`, without the generated labels."""
        return [self.label_columns[name] for name in self.identity_names if name in self.label_columns]

    @property
    def response_name(self) -> str:
        """The heading of the responses, without any dose or replicate number. It may be empty."""
        if self.columns_by_curve:
            return ""
        column = self.response_columns[-1]
        name = self.header.cells[column]
        if isinstance(self.dose_source, DoseSeries):
            name = self.dose_source.doses_by_column[column].remaining_text
        return name[: len(name_patterns.strip_replicate_suffix(name))] if len(self.response_columns) > 1 else name

    @property
    def response_unit(self) -> str | None:
        """The unit of the responses, from their heading, their cells or an annotation row."""
        header = self.header
        column = self.response_columns[0]
        name = header.cells[column]
        if isinstance(self.dose_source, DoseSeries):
            name = self.dose_source.doses_by_column[column].template
        if re.search("%|percent|pct", name.lower()) or any("%" in cell for cell in header.get_sample_cells(column)):
            return "%"
        return header.get_annotation_unit(column) if self.is_wide else header.get_column_unit(column)

    def __str__(self) -> str:
        format_names = self.header.format_column_names
        doses = self.dose_source
        unnamed_curves = "a curve in each row" if self.is_wide else "one curve"
        parts = [
            f"curves by {', '.join(map(repr, self.identity_names))}" if self.identity_names else unnamed_curves,
            f"doses from {doses.origin if isinstance(doses, DoseSeries) else format_names(doses, max_count=3)}",
            f"responses from {format_names(self.response_columns, max_count=3)}",
            *(f"{name} from {format_names([column])}" for name, column in self.auxiliary_columns.items()),
        ]
        return f"{self.header.source.name}: {'; '.join(parts)}."


def select_data_sources(table: TableInput, sources: list[TableSource], options: TableOptions) -> list[TableSource]:
    """Return the only sheet with numbers among the `sources` of the workbook `table`, or all of another file.

    If several sheets have numbers, raise and offer those that have both doses and responses.
    """
    if not sources[0].sheet_name:
        return sources
    numeric = [
        source
        for source in sources
        if sum(is_number(cell) for row in source.head_rows for cell in row) >= MIN_DATA_SHEET_NUMBERS
    ]
    if len(numeric) < 2:
        return (numeric or sources)[:1]
    plate_hint = "If they are the readings of plates, give their plate map with --layout."
    if complete := [source.sheet_name for source in numeric if _has_measurements(source, options)]:
        choices = format_cli_alternatives("sheet", complete)
        raise InputError(f"{table} has numbers on several sheets. Choose {choices}. {plate_hint}")
    raise InputError(
        f"{table} has numbers on several sheets ({', '.join(repr(source.sheet_name) for source in numeric)}), but none "
        "has both doses and responses. If those are on separate sheets, copy them to one, with columns such as "
        f"`Conc 1`, `Conc 2`, `Response 1`, `Response 2`. {plate_hint} For a sheet with other column names, give "
        "--sheet NAME with --dose COLUMN and --response COLUMN."
    )


def _has_measurements(source: TableSource, options: TableOptions) -> bool:
    """Return whether `source` has doses and responses, even if further options are needed to read them."""
    try:
        _find_measurements(TableHeader.from_source(source, options), options, [])
    except InputError as error:
        return not isinstance(error, MissingMeasurementsError)
    return True


def _is_wide(doses: DoseSource) -> bool:
    return isinstance(doses, DoseSeries) or len(doses) > 1


def _find_auxiliary_columns(header: TableHeader, options: TableOptions) -> dict[str, int]:
    names = {"weight": options.weight, "trials": options.trials, "untreated": options.untreated}
    columns = {role: header.get_column_index(name) for role, name in names.items() if name}
    # With control wells, `day0` may be the role of some wells instead.
    if options.day0 and (not options.negative or header.match_columns(options.day0)):
        columns["day0"] = header.get_column_index(options.day0)
    if options.day0 and not options.negative and not options.untreated:
        candidates = list(filter(header.is_numeric, header.find_conventional_columns(name_patterns.UNTREATED_PATTERNS)))
        if (column := header.require_unambiguous("untreated", candidates)) is not None:
            columns["untreated"] = column
    return columns


def _find_measurements(header: TableHeader, options: TableOptions, reserved: list[int]) -> tuple[DoseSource, list[int]]:
    """Return the doses and the response columns, which are not among the `reserved` columns."""
    dose = None
    if not options.doses:
        if pairs := find_dose_response_pairs(header, options):
            return list(pairs.values()), list(pairs)
        if name := options.dose or header.source.dose_column_name:
            dose = header.get_column_index(name)
        else:
            dose = header.require_unambiguous("dose", header.find_conventional_columns(name_patterns.DOSE_PATTERNS))
    if dose is not None and (responses := _find_response_columns(header, options, {dose, *reserved})):
        return [dose], responses
    # If there are numbers below a conventional dose name, they are the doses, and the numbers next to it are not.
    is_long = options.dose or options.affected or (dose is not None and header.is_numeric(dose))
    if not is_long and (series := find_dose_series(header, options, reserved)):
        return series, list(series.doses_by_column)

    if dose is None:
        candidates = [column for column in header.columns if column not in reserved and _holds_doses(header, column)]
        dose = header.require_unambiguous("dose", candidates)
        if dose is not None and (responses := _find_response_columns(header, options, {dose, *reserved})):
            return [dose], responses

    _reject_number_lists(header)
    sheet_hint = " Doses and responses must be on the same sheet." if header.source.sheet_name else ""
    if dose is None:
        remedy = (
            f"Name their column with --dose, or list a wide table's with --doses.{sheet_hint} "
            "If these are the readings of a plate, give its map with --layout."
        )
        raise header.make_not_found_error("doses", remedy, MissingMeasurementsError)
    numeric = [column for column in header.columns if column not in (dose, *reserved) and header.is_numeric(column)]
    choices = "name them with --response"
    if numeric and all(header.cells[column] for column in numeric):
        choices = f"choose {header.format_option_choices('response', numeric)}"
    remedy = f"Give --curves-in-columns if each column is a curve, or {choices}.{sheet_hint}"
    raise header.make_not_found_error("responses", remedy, MissingMeasurementsError)


def _holds_doses(header: TableHeader, column: int) -> bool:
    """Return whether the name of `column` has a word for doses, and any of its sample cells is a dose."""
    return name_patterns.is_dose_name(header.cells[column]) and any(map(find_dose, header.get_sample_cells(column)))


def _reject_number_lists(header: TableHeader) -> None:
    """Raise if most sample cells hold lists of numbers, in a dose column or in several columns."""
    samples = {column: header.get_sample_cells(column) for column in header.columns}
    columns = [column for column, cells in samples.items() if 2 * sum(map(is_number_list, cells)) > len(cells)]
    if len(columns) > 1 or any(name_patterns.is_dose_name(header.cells[column]) for column in columns):
        raise header.make_error(
            f"the cells of {header.format_column_names(columns)} hold lists of numbers, such as "
            f"{samples[columns[0]][0][:40]!r}. Cells must not hold lists: give each number its own cell."
        )


def _find_response_columns(header: TableHeader, options: TableOptions, reserved: set[int]) -> list[int]:
    """Return the response columns of a long table, which are not among the `reserved` columns."""
    columns = [column for column in header.columns if column not in reserved]
    if options.affected:
        return [header.get_column_index(options.affected)]
    if options.response:
        selected = set(header.require_matching_columns(*options.response)) - reserved
        return [column for column in sorted(selected) if header.cells[column] or header.is_numeric(column)]
    if options.curves_in_columns:
        return [column for column in columns if header.is_numeric(column) and not header.is_summary_statistic(column)]
    # A column called `readout` may hold the name of the assay instead of its values.
    columns = [
        column
        for column in columns
        if not name_patterns.matches_pattern(name_patterns.ASSAY_PATTERN, header.cells[column])
        or header.is_numeric(column)
    ]
    responses = header.find_conventional_columns(name_patterns.RESPONSE_PATTERNS, columns)
    if len({name_patterns.strip_replicate_suffix(header.cells[column]) for column in responses}) > 1:
        header.require_unambiguous("response", responses)
    if titles := set(_get_group_titles(header, responses)):
        raise header.make_error(
            f"the row above the column names divides them into {', '.join(map(repr, sorted(titles)))}. Give "
            "--curves-in-columns if those are curves, or name the replicates of one curve with --response."
        )
    return responses


def _group_columns_by_curve(header: TableHeader, doses: DoseSource, responses: list[int]) -> dict[str, list[int]]:
    """Return the response columns of each curve. As in Prism, an unnamed column is a replicate of the one before."""
    curves = defaultdict(list)
    if isinstance(doses, DoseSeries):
        # A column that is called just `DMSO` is the zero dose of every curve.
        shared = header.find_conventional_columns([name_patterns.ZERO_DOSE_PATTERN], responses)
        for column in (column for column in responses if column not in shared):
            curves[doses.doses_by_column[column].remaining_text or "response"].append(column)
        return {name: shared + columns for name, columns in curves.items()} or {"response": responses}
    name = ""
    follows_named_column = False
    for column, title in zip(responses, _get_group_titles(header, responses) or [""] * len(responses), strict=True):
        default_name = name if follows_named_column else header.get_column_name(column)
        name = title or _PRISM_SUBCOLUMN_PATTERN.sub("", header.cells[column]) or default_name
        follows_named_column |= bool(header.cells[column])
        curves[name].append(column)
    for name, columns in curves.items():
        counts = header.get_sample_cells(columns[-1])
        if len(columns) == 3 and len(counts) > 3 and len(set(counts)) == 1 and re.fullmatch("[2-9]", counts[0]):
            option = format_cli_option("response", *(header.get_column_name(group[0]) for group in curves.values()))
            raise header.make_error(
                f"the columns of {name!r} seem to be a mean, an SD and an N. Take the means: {option}."
            )
    return curves


def _get_group_titles(header: TableHeader, responses: list[int]) -> list[str]:
    """Return the title above each of `responses`, if the previous row divides repeated headings into groups."""
    names = [header.cells[column] for column in responses]
    if not header.preamble_rows or len(set(names)) == len(names) or not (row := header.preamble_rows[-1])[responses[0]]:
        return []
    titles = [next(filter(None, row[column::-1])) for column in responses]
    return titles if len(set(titles)) > 1 else []


def _resolve_log_base(header: TableHeader, doses: DoseSource, options: TableOptions) -> float | None:
    """Return `options.log_dose`, inverted for negative logs. Raise if it is missing and the heading names logs."""
    title = doses.title if isinstance(doses, DoseSeries) else header.get_column_name(doses[0])
    if base := options.log_dose:
        return min(base, 1 / base) if name_patterns.is_negative_log(title) else base
    if name_patterns.is_logarithmic(title):
        likely_base = "e" if name_patterns.contains_pattern(r"(?<![a-z])ln", title) else "10"
        likely_base = "2" if "log2" in name_patterns.normalise_name(title) else likely_base
        raise header.make_error(
            f"{title!r} names log doses. Give their base with log_dose={likely_base} (--log-dose {likely_base})."
        )
    return None


def _detect_number_format(header: TableHeader, columns: list[int], decimal_mark: str | None) -> NumberFormat:
    text_columns = [column for column in columns if column not in header.source.numeric_columns]
    cells = (cell for column in text_columns for cell in header.get_sample_cells(column))
    numbers = [cell if is_number(cell) else split_dose_unit(cell)[0] for cell in cells]
    return header.source.resolve_number_format(numbers, decimal_mark)


def _find_dose_unit_column(header: TableHeader, dose_column: int) -> int | None:
    """Return the column with the unit of `dose_column`. A plain `unit` may be the response's, so its cells decide."""
    dose_name = re.escape(name_patterns.normalise_name(header.cells[dose_column]))
    suffix = re.sub(r".*?(\d*)$", r"\1", dose_name, count=1)
    columns = header.find_conventional_columns(name_patterns.DOSE_UNIT_PATTERNS)
    if dose_name:
        columns = header.find_conventional_columns([f"{dose_name}units?|units?(of)?{dose_name}"]) or columns
    columns = columns or [
        column
        for column in header.find_conventional_columns([f"(dose|conc|concentration)?units?{suffix}", "units?"])
        if any(map(is_dose_unit, header.get_sample_cells(column)))
    ]
    return next(iter(columns), None)


def _name_labels(header: TableHeader, reserved: set[int | None], generated_labels: list[str]) -> dict[str, int]:
    """Return the columns that are not `reserved`, each under a unique name."""
    labels: dict[str, int] = {}
    for column in header.columns:
        if column not in reserved:
            name = header.get_column_name(column)
            labels[header.get_numbered_name(column) if name in labels or name in generated_labels else name] = column
    return labels
