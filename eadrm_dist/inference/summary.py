"""Counts of what a fit found, which add up over blocks."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from eadrm_dist.core.variables import Flag
from eadrm_dist.inference.prior import Priors

MAX_DESCRIBED_GROUPS = 6


@dataclass(frozen=True)
class Summary:
    """The numbers of curves with each status, model and flag. Its field names are stored."""

    statuses: Counter[str] = field(default_factory=Counter)
    models: Counter[str] = field(default_factory=Counter)
    flags: Counter[str] = field(default_factory=Counter)
    hits: int = 0
    possibly_missed: int = 0  # curves that are no hits, but are shifted at the lowest dose
    priors: Priors = field(default_factory=dict, compare=False)

    @classmethod
    def from_results(cls, results: Mapping[str, np.ndarray]) -> Self:
        """Count whichever of `status`, `model`, `flags` and `active` are among the `results`."""
        masks = np.asarray(results.get("flags", 0))
        is_hit = np.asarray(results.get("active", False))
        flags = +Counter({name.lower(): int(np.count_nonzero(masks & flag)) for name, flag in Flag.__members__.items()})
        missed_count = np.count_nonzero((masks & Flag.SHIFTED_AT_LOWEST_DOSE > 0) & ~is_hit)
        statuses, models = (_count_names(results.get(name, [])) for name in ("status", "model"))
        return cls(statuses, models, flags, int(is_hit.sum()), int(missed_count))

    def with_priors(self, priors: Priors) -> Self:
        """Return this summary, which then also describes `priors`."""
        return replace(self, priors=priors)

    def __add__(self, other: Self) -> Self:
        return replace(self, **{name: count + other._counts[name] for name, count in self._counts.items()})

    @property
    def _counts(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "priors"}

    def to_dict(self) -> dict[str, Any]:
        """Return the counts as plain data."""
        return {name: dict(value) if isinstance(value, Counter) else value for name, value in self._counts.items()}

    @classmethod
    def from_dict(cls, counts: Mapping[str, Any]) -> Self:
        """Return the summary that `to_dict` describes."""
        values: dict[str, Any] = {
            name: Counter(value) if isinstance(value, dict) else value for name, value in counts.items()
        }
        return cls(**values)

    def format_lines(self) -> list[str]:
        """Describe the priors and the counts, a line each."""
        groups = list(self.priors)
        lines = [
            f"{group}{': ' * bool(group)}{self.priors[group].describe()}" for group in groups[:MAX_DESCRIBED_GROUPS]
        ]
        if groups[MAX_DESCRIBED_GROUPS:]:
            lines.append(f"The result `prior` holds the same for {len(groups) - MAX_DESCRIBED_GROUPS:,} more groups.")
        lines += [
            f"{title}: {', '.join(f'{name} {count:,}' for name, count in counts.most_common())}"
            for title, counts in (("Statuses", self.statuses), ("Models", self.models), ("Flags", self.flags))
            if counts
        ]
        lines.append(f"Hits: {self.hits:,}")
        if self.possibly_missed and any(np.isnan(prior.levels.control) for prior in self.priors.values()):
            lines.append(
                f"Not hits, but far from the usual response even at the lowest dose: {self.possibly_missed:,} (flag "
                "shifted_at_lowest_dose). They may be active at every dose. To test against the untreated level, "
                "state the scale: --control LEVEL --full-response LEVEL, or control= and full_response=."
            )
        return lines

    def __repr__(self) -> str:
        return "\n".join(self.format_lines())


def _count_names(names: Any) -> Counter[str]:
    """Count each name but the empty one. There are few distinct names, so removing them in turn beats sorting."""
    counts: Counter[str] = Counter()
    remaining = np.ravel(names)
    while len(remaining):
        is_same = remaining == remaining[0]
        counts[str(remaining[0])] = int(is_same.sum())
        remaining = remaining[~is_same]
    del counts[""]
    return counts
