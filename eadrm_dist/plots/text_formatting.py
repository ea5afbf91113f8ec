"""Curves' names and results as text, for the plots, the viewer and the terminal."""

import textwrap
from collections.abc import Container
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from eadrm_dist.analysis.selection import get_curve_label
from eadrm_dist.core.blockwise import restore_declared_dtype
from eadrm_dist.core.variables import Flag, Status

INCOMPLETE_FIT_MESSAGE = "The fit is not finished"
MAX_LABELS_PER_NAME = 3
TEXT_DTYPE_KINDS = "OUT"
PHRASE_SEPARATOR = " · "

type CurveRecord = dict[str, Any]  # one curve's results, by variable name


def format_curve_names(curves: xr.Dataset, label: str | None = None) -> list[str]:
    """Name each curve of a flat screen by `label`, by a text coordinate `curve`, or else by its first coordinates."""
    curve_count = curves.sizes["curve"]
    labels = _get_curve_coordinates(curves)
    if label:
        labels = {label: np.broadcast_to(get_curve_label(curves, label), curve_count)}
    elif "curve" in labels and labels["curve"].dtype.kind in TEXT_DTYPE_KINDS:
        labels = {"curve": labels["curve"]}
    columns = [
        [str(value) if values.dtype.kind in TEXT_DTYPE_KINDS else f"{name} {value}" for value in values]
        for name, values in list(labels.items())[:MAX_LABELS_PER_NAME]
    ]
    return [" · ".join(column[row] for column in columns) for row in range(curve_count)]


def _get_curve_coordinates(curves: xr.Dataset) -> dict[str, np.ndarray]:
    """Return each curve's value of the coordinates of a flat screen, with `curve` first and without `rank`."""
    names = [str(name) for name, coordinate in curves.coords.items() if coordinate.dims in ((), ("curve",))]
    names.sort(key=lambda name: name != "curve")
    return {name: np.broadcast_to(curves[name], curves.sizes["curve"]) for name in names if name != "rank"}


def get_curve_records(curves: xr.Dataset) -> list[CurveRecord]:
    """Return a record of the per-curve variables for each curve of a flat screen."""
    columns = {
        str(name): restore_declared_dtype(str(name), variable.to_numpy())
        for name, variable in curves.items()
        if variable.dims == ("curve",)
    }
    return pd.DataFrame(columns).to_dict("records")


def format_number(value: float, significant_digits: int = 3) -> str:
    """Round `value` to `significant_digits`, and format it without an exponent where that is as short."""
    rounded = float(f"{value:.{significant_digits}g}")
    text = f"{rounded:.{max(significant_digits, 6)}g}"
    return text.replace("e-0", "e-").replace("e+0", "e").replace("e+", "e").replace("inf", "∞")


def format_count(count: int, noun: str) -> str:
    """Format `count` followed by `noun`, which is made plural unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def join_phrases(*phrases: str) -> str:
    """Join the non-empty `phrases` with a middle dot."""
    return PHRASE_SEPARATOR.join(filter(None, phrases))


def wrap_phrases(text: str, line_length: int) -> list[str]:
    """Wrap the output of `join_phrases` into lines of `line_length`, breaking between phrases where possible."""
    lines: list[str] = []
    for phrase in text.split(PHRASE_SEPARATOR):
        if lines and len(joined := join_phrases(lines[-1], phrase)) <= line_length:
            lines[-1] = joined
        else:
            lines += textwrap.wrap(phrase, line_length)
    return lines


def format_censored_dose(relation: str, dose: float) -> str:
    """Format `dose`, preceded by `relation` unless that is "=". NaN gives ""."""
    return "" if np.isnan(dose) else f"{relation} {format_number(dose)}".lstrip("= ")


def format_potency_interval(result: CurveRecord, name: str = "ec50") -> str:
    """Format the confidence limits of the potency `name`, or return "" if it has none."""
    low, high = result.get(f"{name}_low", np.nan), result.get(f"{name}_high", np.nan)
    return "" if np.isnan(low) else f"{format_number(low)} to {format_number(high)}"


def format_hit_call(result: CurveRecord, unit: str | None) -> str:
    """Format the EC50 of a hit with its relation and `unit`, or else state why the curve has no EC50."""
    if result["status"] == Status.PENDING:
        return "not fitted yet"
    if result["status"] != Status.OK:
        return f"no fit: {result['status'].replace('_', ' ') or 'left out'}"
    if not result["active"]:
        return "hit call pending" if np.isnan(result["q_value"]) else "not a hit"
    if not result["ec50_relation"]:
        return "hit, with no EC50"
    return _format_potency(result, "ec50", unit)


def get_absolute_potency_name(result_names: Container[str]) -> str:
    """Return the potency to show beside the EC50: "gr50" for growth rates, and otherwise "ic50"."""
    return "gr50" if "gr50" in result_names else "ic50"


def get_reason(result: CurveRecord) -> str:
    """Return why a fitted curve is not a hit or has no EC50, or "" if that is not stored, as in store format 1."""
    return result.get("reason", "") if result["status"] == Status.OK else ""


def format_headline(result: CurveRecord, unit: str | None, confidence: float) -> str:
    """Format the hit call, followed by the EC50's confidence interval or else by the reason."""
    if interval := format_potency_interval(result):
        return f"{format_hit_call(result, unit)} ({100 * confidence:g}% CI {interval})"
    return ": ".join(filter(None, [format_hit_call(result, unit), get_reason(result)]))


def format_details(result: CurveRecord, unit: str | None) -> str:
    """Format the IC50 or GR50, the Hill slope, the q-value and the selected model on one line."""
    phrases = []
    potency_name = get_absolute_potency_name(result)
    if result.get(f"{potency_name}_relation"):
        interval = format_potency_interval(result, potency_name)
        phrases.append(_format_potency(result, potency_name, unit) + (f" (CI {interval})" if interval else ""))
    if result["active"] and np.isfinite(result.get("hill", np.nan)):
        phrases.append(f"Hill slope {format_number(result['hill'], 2)}")
    if not np.isnan(result["q_value"]):
        phrases.append(f"q = {format_number(result['q_value'], 2)}")
    if np.isfinite(result.get("midpoint", np.nan)):
        phrases.append(f"best fit {result['model']}")
    elif result["status"] == Status.OK:
        uses_other_model = result["ec50_relation"] and result["potency_model"] != result["model"]
        phrases.append(result["model"] + (f" (EC50 from {result['potency_model']})" if uses_other_model else ""))
    return join_phrases(*phrases)


def _format_potency(result: CurveRecord, name: str, unit: str | None) -> str:
    return f"{name.upper()} {result[f'{name}_relation']} {format_number(result[name])} {unit or ''}".rstrip()


@cache
def format_flags(flags: int) -> str:
    """List the names of the bits set in `flags`. A failed plate comes first, since a narrow column may cut the rest."""
    names = dict.fromkeys(["FAILED_PLATE", *Flag.__members__])
    return ", ".join(format_identifier(name) for name in names if flags & Flag[name])


def format_identifier(name: str) -> str:
    """Convert a snake_case `name` to lower-case words."""
    return name.lower().replace("_", " ").replace("ec50", "EC50")
