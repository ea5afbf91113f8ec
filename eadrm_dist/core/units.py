"""Dose units: their spellings and conversion, and the parsing of doses and units in headers and cells."""

import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple

from eadrm_dist.core.points import FloatArray
from eadrm_dist.errors import InputError

HEADER_CACHE_SIZE = 2**14  # the reader parses each column name many times, and again in each file


class DoseUnit(NamedTuple):
    """A unit, which converts to those with the same `canonical_symbol` by the difference of their `exponent`s."""

    symbol: str
    canonical_symbol: str
    exponent: int = 0  # of ten


class DoseMatch(NamedTuple):
    """A dose that was found in a text."""

    number_text: str  # not yet parsed, because its decimal mark is that of the whole table
    unit: str | None
    template: str  # the text, with * in place of the dose

    @property
    def remaining_text(self) -> str:
        """The text without its dose: `Inhibition` for `Inhibition at 3 nM`."""
        return re.sub(r"[\s_,(\[@-]*(\bat\b)?[\s_]*\*[)\]]?", "", self.template).strip(" _,-")


_SI_PREFIXES = (
    ("", "", 0),
    ("m", "milli", -3),
    ("µ", "micro", -6),
    ("n", "nano", -9),
    ("p", "pico", -12),
    ("f", "femto", -15),
)
_INCONVERTIBLE_SYMBOLS = ("mg/kg", "µg/kg", "g/ha", "ppm", "ppb", "Gy", "U/mL", "IU/mL", "%")


def _normalise_spelling(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().replace("μ", "u").replace("_", "/").replace(" ", "")


def _build_units_by_spelling() -> dict[str, DoseUnit]:
    units = {symbol: DoseUnit(symbol, symbol) for symbol in _INCONVERTIBLE_SYMBOLS}
    for prefix, prefix_name, exponent in _SI_PREFIXES:
        molar_spellings = (f"{prefix}M", f"{prefix}mol/L", f"{prefix_name}molar", f"{prefix_name}M")
        units |= dict.fromkeys(molar_spellings, DoseUnit(f"{prefix}M", "µM", exponent))
        for volume, volume_exponent in (("L", 0), ("mL", -3), ("µL", -6)):
            units[f"{prefix}g/{volume}"] = DoseUnit(f"{prefix}g/{volume}", "µg/mL", exponent - volume_exponent)
    units |= {"micromol": units["µM"], "percent": units["%"]}
    return {_normalise_spelling(spelling): unit for spelling, unit in units.items()}


_UNITS_BY_SPELLING = frozendict(_build_units_by_spelling())
_UNIT_REGEX = "|".join(
    re.escape(spelling).replace("u", "[uμ]").replace("/", "[/_]")
    for spelling in sorted(_UNITS_BY_SPELLING, key=len, reverse=True)
)
_NUMBER_REGEX = r"[-−+]?(?:\d+(?:[.,]\d+)*|[.,]\d+)(?:e[-+]?\d+)?"
_BARE_DOSE_PATTERN = re.compile(_NUMBER_REGEX, re.IGNORECASE)
# A point or comma after a letter is a separator and not a decimal mark, as in R's `Signal.10nM`.
_DOSE_START_REGEX = r"(?<!\d)(?<!\d[.,])(?!(?<=[^\W\d_])[.,])(?!(?<=[^\s(])-)"
_DOSE_PATTERN = re.compile(rf"{_DOSE_START_REGEX}({_NUMBER_REGEX})[\s_]*({_UNIT_REGEX})(?![a-zμ/])", re.IGNORECASE)
_WAVELENGTH_PATTERN = re.compile(
    r"(?<![a-z])(abs(orbance)?|od|fluor\w*|wavelength|em|ex|a|read)[\W_]*(at )?[2-9]\d\d ?nm", re.IGNORECASE
)
_TRAILING_UNIT_PATTERN = re.compile(rf"(?:^|[\s_.,(\[])({_UNIT_REGEX})[)\].]?$", re.IGNORECASE)
_BRACKETS_PATTERN = re.compile(r"[(\[]([^)\]]*)[)\]]")
_LOG_PATTERN = re.compile(r"log|\bln\b", re.IGNORECASE)


def parse_unit(text: str) -> DoseUnit:
    """Return the unit that `text` spells. An unknown unit keeps its spelling, and converts to no other."""
    return _UNITS_BY_SPELLING.get(_normalise_spelling(text), DoseUnit(text, text))


def is_dose_unit(text: str) -> bool:
    """Return whether `text` is a known unit other than percent, which is more often the unit of a response."""
    return _normalise_spelling(text) in _UNITS_BY_SPELLING and parse_unit(text).symbol != "%"


def select_common_unit(units: set[str]) -> str:
    """Return the symbol of `units` if they are all one unit, and otherwise their canonical symbol."""
    first_unit = parse_unit(min(units))
    return first_unit.symbol if len(set(map(parse_unit, units))) == 1 else first_unit.canonical_symbol


def convert_doses(doses: FloatArray, source: str, target: str) -> FloatArray:
    """Convert `doses` from the unit `source` to the unit `target`, or raise `InputError` if they are incompatible."""
    source_unit, target_unit = parse_unit(source), parse_unit(target)
    if source_unit.canonical_symbol != target_unit.canonical_symbol:
        raise InputError(
            f"Doses in {source_unit.symbol} cannot be converted to {target_unit.symbol}. "
            "Give them all in one kind of unit, or read one kind at a time (--only COLUMN=VALUE)."
        )
    exponent = source_unit.exponent - target_unit.exponent
    # Powers of ten are exact and their inverses are not, so only division makes 100 nM equal to 0.1 µM.
    return doses * 10.0**exponent if exponent >= 0 else doses / 10.0**-exponent


@lru_cache(HEADER_CACHE_SIZE)
def split_header_unit(header: str) -> tuple[str, str | None]:
    """Return `header` without its unit, and the unit's symbol: `Conc (uM)` and `conc_um` are both in µM."""
    header = unicodedata.normalize("NFKC", header)
    brackets = _BRACKETS_PATTERN.search(header)
    trailing_unit = None if _ends_with_wavelength(header) else _TRAILING_UNIT_PATTERN.search(header)
    if trailing_unit and brackets and trailing_unit.start() >= brackets.end():  # as in `log[agonist], M`
        brackets = None
    if brackets and brackets.start() and not _LOG_PATTERN.search(brackets[1]) and not _is_log_argument(brackets):
        return _BRACKETS_PATTERN.sub("", header), parse_unit(brackets[1].strip()).symbol
    if trailing_unit:
        return header[: trailing_unit.start()], parse_unit(trailing_unit[1]).symbol
    return header, None


@lru_cache(HEADER_CACHE_SIZE)
def find_dose(text: str) -> DoseMatch | None:
    """Return the last dose in `text`, such as `0.5`, `10 uM` or `Inhibition at 3 nM`. Among words it needs a unit."""
    text = unicodedata.normalize("NFKC", text).strip()
    if _BARE_DOSE_PATTERN.fullmatch(text):
        return DoseMatch(text, None, "*")
    matches = [match for match in _DOSE_PATTERN.finditer(text) if not _ends_with_wavelength(text[: match.end()])]
    if not matches:
        return None
    match = matches[-1]
    return DoseMatch(match[1], parse_unit(match[2]).symbol, f"{text[: match.start()]}*{text[match.end() :]}")


def split_dose_unit(text: str) -> tuple[str, str | None]:
    """Return the number and the unit of a cell such as `10 nM`. Any other `text` is returned with no unit."""
    dose = find_dose(text)
    return (dose.number_text, dose.unit) if dose and dose.template == "*" else (text, None)


def _ends_with_wavelength(text: str) -> bool:
    """Return whether `text` ends as `Absorbance 450 nm` does. With a capital, `Absorbance at 450 nM` is a dose."""
    return text.endswith("nm") and bool(_WAVELENGTH_PATTERN.search(text))


def _is_log_argument(brackets: re.Match[str]) -> bool:
    """Return whether `brackets` enclose the argument of a logarithm, as in `log(dose)`, and not a unit."""
    follows_log = re.fullmatch(r"[-−]?(log|ln)\d*", brackets.string[: brackets.start()].strip(), re.IGNORECASE)
    return bool(follows_log) and _normalise_spelling(brackets[1]) not in _UNITS_BY_SPELLING
