"""Conventional column names, as regular expressions that match the result of `normalise_name`."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

from eadrm_dist.core.units import is_dose_unit, split_header_unit

NAME_CACHE_SIZE = 2**16  # cells are matched as well as headings, so the caches are bounded

_SUBSTANCE = "(compound|comp|cpd|cmpd|drug|chemical|substance|molecule|inhibitor|ligand|agent|treatment|sample|pert)"
_DOSE = "(doses?|conc|concn|concentrations?)"
_QUALIFIER = "(percent|pct|mean|avg|average|normali[sz]ed|norm|relative|rel|raw|cell|well|ofcontrol|fraction|frac)"
_MEASURE = (
    "(responses?|resp|viability|viab|inhibition|inh|activation|activity|effect|signal|intensity|rval|growth|survival"
    "|mortality|luminescence|fluorescence|absorbance|rlu|rfu|od)"
)
_OTHER_MEASURE = (
    r"(infectivity|infection|neutrali[sz]ation|binding|killing|death|(cyto)?toxicity|proliferation|confluence|counts?"
    r"|(log2?)?foldchange|l(og)?2?fc|reading|measurement|lum|(od|abs|a)\d{3}(nm)?)"
)
_REPLICATE_SUFFIX = r"((rep|replicate|r)?\d{1,2})?"
_DESTINATION = "(dest|destination|dispensed)"
_READOUT = "readout|sampledatatype"
_ASSAY = "assay(name|id)?"

# In each tuple, a match of an earlier pattern takes precedence.
CURVE_PATTERNS = ("curve", "curve(id|name)")
DOSE_PATTERNS = ("dose", f"(log(10|2)?|ln)?({_SUBSTANCE}|test|final)?{_DOSE}(log(10|2)?)?|logc")
DOSE_UNIT_PATTERNS = ("(dose|conc|concentration)units?",)
RESPONSE_PATTERNS = (
    "response",
    f"{_QUALIFIER}*{_MEASURE}{_QUALIFIER}*{_REPLICATE_SUFFIX}",
    rf"(value|raw|readout){_REPLICATE_SUFFIX}|rep(licate)?\d+",
    f"{_QUALIFIER}*{_OTHER_MEASURE}{_QUALIFIER}*{_REPLICATE_SUFFIX}",
    f"(percent|pct)?of(control|ctrl|dmso|vehicle){_REPLICATE_SUFFIX}",
)
SUMMARY_STATISTIC_PATTERN = "n|sd|se|sem|std|stdev|stddev|cv|error"
UNTREATED_PATTERNS = (".*(ctrl|control|untreated|vehicle|dmso)(count|signal|mean)?",)
DAY0_PATTERNS = (".*(day|time|d|t)(0|zero)(count|signal|mean)?",)
PLATE_PATTERNS = (
    "(assay)?plate(id|name|barcode|number|no)?|apid",
    "barcode",
    f"{_DESTINATION}plate(id|name|number|no)?",
    f"{_DESTINATION}(plate)?barcode",
)
EXPERIMENT_PATTERN = (
    "(assay|exp|experiment|run|test)?(run|day|date|batch)(id|name|number|no)?"
    "|(exp|expt|experiment|bio(logical)?(rep|repl|replicate))(id|name|number|no)?"
)
WELL_PATTERNS = ("well(id|position|name)?", "position|pos", f"{_DESTINATION}well(id|position|name)?")
WELL_ROW_PATTERNS = ("(well|plate)?row|rowi", f"{_DESTINATION}row")
WELL_COLUMN_PATTERNS = ("(well|plate)?col(umn)?|coli", f"{_DESTINATION}col(umn)?")
ROLE_PATTERNS = ("(well|sample|control)?(role|type)|tag|wllt|contents?",)
# A dispenser's report also describes the plate that each compound was drawn from.
SOURCE_PLATE_PATTERN = "(source|src|from|stock|mother)(well|plate|row|col|conc|pos|barcode).*"

ASSAY_PATTERN = f"{_READOUT}|{_ASSAY}"
TIME_PATTERN = "time(point)?(h|hr|hours)?"

# A curve is identified by one column from each group that the table has.
SUBSTANCE_PATTERNS = (f"{_SUBSTANCE}(id|no|number)|spid|(pubchem)?sid", f"{_SUBSTANCE}(name)?", "name", "id")
CONDITION_PATTERN_GROUPS = (
    ("cellline(name|id)?|cells?|celltype", "depmapid|cclename"),
    (_READOUT,),
    (_ASSAY,),
    ("target(name|id)?",),
    (TIME_PATTERN,),
)
IDENTITY_PATTERN_GROUPS = (SUBSTANCE_PATTERNS, *CONDITION_PATTERN_GROUPS)
COMBINED_SUBSTANCE_PATTERN = rf"{_SUBSTANCE}(name|id)?(\d|[abcr]|row|col)(name|id)?"  # as in `Drug 1`, `Drug 2`

# Columns that may differ between the points of one curve.
POINT_METADATA_PATTERN = "|".join(
    (
        *PLATE_PATTERNS,
        *WELL_PATTERNS,
        *WELL_ROW_PATTERNS,
        *WELL_COLUMN_PATTERNS,
        SOURCE_PLATE_PATTERN,
        "(transfer|actual|dispensed?)vol(ume)?",
        f"({_DOSE}|dilution)(id|index|idx|no|number|step|level|group|label|code)",
        "(bio|biological|tech|technical)?(rep|repl|replicate)(id|no|number)?",
        "notes?|comments?|remarks?|flags?|mask(ed)?|outlier|qc|wllq",
        SUMMARY_STATISTIC_PATTERN,
        "weight|raw|pubchemresulttag",
    )
)
ZERO_DOSE_PATTERN = r"\d*(dmso|vehicle|veh|solvent|untreated|nodrug|control|ctrl)(control|ctrl|only)?\d*"

# The names of control wells in a layout.
NEGATIVE_CONTROL_PATTERNS = (
    r"\d*(dmso|vehicle|veh|solvent)(control|ctrl|only)?\d*|neg(ative)?(control|ctrl)?|nc",
    ZERO_DOSE_PATTERN,
)
BLANK_PATTERN = "blanks?|blk|background|(medium|media)(only)?|nocells?"
POSITIVE_CONTROL_PATTERNS = ("pos(itive)?(control|ctrl)?|pc", BLANK_PATTERN)

SUMMARY_ROW_LABELS = ("total", "totals", "grand total", "sum", "mean", "average")

_WORD_PATTERN = re.compile("[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# With one of these words, a name describes the doses and does not hold them.
_DOSE_ATTRIBUTE_PATTERN = (
    "units?|id|index|idx|no|n|num|number|count|step|stock|source|src|range|response"
    "|(max|min)(imum)?|top|high(est)?|low(est)?|start(ing)?"
)


@lru_cache(NAME_CACHE_SIZE)
def normalise_name(name: str) -> str:
    """Return the lower-case letters and digits of `name`, without its unit."""
    return re.sub(r"[\W_]", "", split_header_unit(name)[0].casefold())


@lru_cache(NAME_CACHE_SIZE)
def matches_pattern(pattern: str, name: str) -> bool:
    """Return whether `pattern` matches the whole of the normalised `name`."""
    return bool(re.fullmatch(pattern, normalise_name(name)))


def matches_any_pattern(patterns: Sequence[str], name: str) -> bool:
    """Return whether any of `patterns` matches the whole of the normalised `name`."""
    return any(matches_pattern(pattern, name) for pattern in patterns)


def contains_pattern(pattern: str, name: str) -> bool:
    """Return whether `pattern` occurs anywhere in the lower-case `name`."""
    return bool(re.search(pattern, name.casefold()))


def find_best_matches[Key](patterns: Sequence[str], names: Mapping[Key, str]) -> list[Key]:
    """Return the keys of the `names` that match the first of `patterns` to have any match."""
    matches = ([key for key, name in names.items() if matches_pattern(pattern, name)] for pattern in patterns)
    return next(filter(None, matches), [])


def find_row_and_column(names: Mapping[int, str]) -> list[int]:
    """Return the keys of the `names` for a well's row and for its column, or nothing unless there are both."""
    keys = find_best_matches(WELL_ROW_PATTERNS, names)[:1] + find_best_matches(WELL_COLUMN_PATTERNS, names)[:1]
    return keys if len(keys) == 2 else []


@lru_cache(NAME_CACHE_SIZE)
def is_dose_name(name: str) -> bool:
    """Return whether `name` has a word for doses, as `Conc2` and `drug_a_dose` do but `doseID` and `Max dose` not."""
    words = [word.lower() for word in _WORD_PATTERN.findall(split_header_unit(name)[0])]
    return matches_any_pattern(DOSE_PATTERNS, name) or (
        any(re.fullmatch(f"{_DOSE}|dosage", word) for word in words)
        and not any(re.fullmatch(_DOSE_ATTRIBUTE_PATTERN, word) for word in words)
    )


def is_treatment_name(name: str) -> bool:
    """Return whether `name` is that of a substance or a dose, so that rows which differ in it are not replicates."""
    is_substance = matches_any_pattern((SUBSTANCE_PATTERNS[1], COMBINED_SUBSTANCE_PATTERN), name)
    return is_substance or is_dose_name(name) or is_dose_unit(split_header_unit(name)[1] or "")


def has_conventional_name(names: Sequence[str]) -> bool:
    """Return whether any of `names` is a conventional name for doses, or for a column that identifies curves."""
    groups = (CURVE_PATTERNS, DOSE_PATTERNS, *IDENTITY_PATTERN_GROUPS)
    return any(matches_any_pattern(patterns, name) for patterns in groups for name in names)


def is_logarithmic(name: str) -> bool:
    """Return whether `name` says that its values are logarithms."""
    return contains_pattern(r"(?<![a-z])(log|ln)(dose|c|[^a-z]|$)", name)


def is_negative_log(name: str) -> bool:
    """Return whether `name` says that its values are negative logarithms."""
    return contains_pattern(r"(?<!\w)[-−–](log|ln)|(?<![a-z])(neg(ative)?|minus)[\W_]*(log|ln)", name)


@lru_cache(NAME_CACHE_SIZE)
def strip_replicate_suffix(name: str) -> str:
    """Return `name` in lower case, without a final replicate number such as ` rep 2`."""
    return re.sub(r"[\W_]*(rep|replicate|r)?[\W_]*(?<!\d)\d{1,2}\W*$", "", name.casefold())
