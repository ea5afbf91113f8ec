"""The one check that responses from several sources can share a screen, for imports and for appends."""

from collections.abc import Iterable
from itertools import permutations
from typing import NamedTuple

import numpy as np

from eadrm_dist.core.points import FloatArray
from eadrm_dist.core.response_scale import MAX_FRACTION_RESPONSE, infer_measure
from eadrm_dist.errors import InputError
from eadrm_dist.tables.columns import name_patterns

RESPONSE_MAGNITUDE_QUANTILE = 0.95
PERCENT_MAGNITUDE_RANGE = (20, 200)
MIN_FRACTION_MAGNITUDE_WITH_PERCENT_UNIT = 0.5  # percent inhibitions of inactive compounds can be smaller


class ResponseSummary(NamedTuple):
    """What the heading and the values of one table, or of a store, show about the scale of its responses."""

    source_name: str
    heading: str
    unit: str | None
    magnitude: float  # see `compute_response_magnitude`

    @property
    def measure(self) -> str | None:
        """The quantity that the heading names, if it names exactly one."""
        return {"viability": "a viability", "inhibition": "an inhibition"}.get(infer_measure(self.heading) or "")

    @property
    def scale(self) -> str | None:
        """Either "percentages" or "fractions", if the magnitude clearly suggests one."""
        is_percent_unit = self.unit == "%"
        low, high = PERCENT_MAGNITUDE_RANGE
        if low <= self.magnitude <= high or (is_percent_unit and self.magnitude > MAX_FRACTION_RESPONSE):
            return "percentages"
        min_magnitude = MIN_FRACTION_MAGNITUDE_WITH_PERCENT_UNIT if is_percent_unit else 0
        return "fractions" if min_magnitude < self.magnitude <= MAX_FRACTION_RESPONSE / 2 else None

    @property
    def max_magnitude(self) -> float:
        """The largest magnitude on the scale that the heading declares; infinite if it declares none."""
        if not (self.measure or self.unit == "%"):
            return np.inf
        is_fraction = self.scale == "fractions" and self.measure == "a viability"  # a small inhibition may be either
        return max(self.magnitude, MAX_FRACTION_RESPONSE * (1 if is_fraction else 100))


def compute_response_magnitude(response: FloatArray) -> float:
    """Return the absolute value that all but a few of the responses stay below, or 0 if there are none."""
    values = response.ravel("K")
    magnitudes = np.abs(values[~np.isnan(values)])
    return float(np.quantile(magnitudes, RESPONSE_MAGNITUDE_QUANTILE, method="higher")) if len(magnitudes) else 0.0


def has_assay_label(label_names: Iterable[str]) -> bool:
    """Return whether a label names each curve's assay, in which case each assay may have its own scale."""
    return any(name_patterns.matches_pattern(name_patterns.ASSAY_PATTERN, name) for name in label_names)


def check_compatible_scales(summaries: Iterable[ResponseSummary]) -> None:
    """Raise `InputError` if two sources hold different quantities, or the same quantity on different scales."""
    # Among sources of one kind, the largest stands for all, so that thousands of tables need few comparisons.
    by_magnitude = sorted(summaries, key=lambda summary: summary.magnitude)
    distinct = {(summary.measure, summary.scale, summary.unit): summary for summary in by_magnitude}
    for first, second in permutations(distinct.values(), 2):
        if conflict := _describe_conflict(first, second):
            raise InputError(
                f"{first.source_name} holds {conflict[0]}, and {second.source_name} {conflict[1]}. Put them on one "
                "scale, read each alone, or give each a column `assay` that distinguishes them."
            )


def _describe_conflict(first: ResponseSummary, second: ResponseSummary) -> tuple[str, str] | None:
    """Return what each source holds, if they conflict. The caller tries both orders."""
    if (scales := ("percentages", "fractions")) == (first.scale, second.scale):
        return scales
    if (measures := ("a viability", "an inhibition")) == (first.measure, second.measure):
        return measures
    if second.magnitude > first.max_magnitude and second.scale != "percentages":
        return first.measure or "percentages", f"values of about {second.magnitude:,.0f}"
    return None
