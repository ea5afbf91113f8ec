"""Replicate curves: which curves are runs of one sample, and `combine_replicates`."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from eadrm_dist.analysis.measures import Observations, load_observations, load_result
from eadrm_dist.analysis.options import POTENCY_NAMES
from eadrm_dist.analysis.random_effects import combine_runs, compute_sample_moments
from eadrm_dist.analysis.selection import factorise_curve_label, get_curve_label
from eadrm_dist.core.blockwise import count_curves, get_curve_sizes
from eadrm_dist.core.packed_labels import PACKED_LABELS_VARIABLE
from eadrm_dist.core.points import IntArray
from eadrm_dist.core.schema import get_fit_settings
from eadrm_dist.errors import InputError, SettingsError
from eadrm_dist.tables.columns.name_patterns import (
    CURVE_PATTERNS,
    IDENTITY_PATTERN_GROUPS,
    POINT_METADATA_PATTERN,
    matches_any_pattern,
)

COMBINATION_DIM = "combination"
# The names of labels that distinguish runs of one sample, besides those of plates, wells and replicates.
RUN_PATTERN = (
    "(run|repeat|experiment|expt?|batch|day|week|operator|file|scan|(assay|test)?date)(id|no|number|name|date)?"
)


class Samples(NamedTuple):
    """A partition of the curves into samples: the distinct combinations of some labels, in sorted order."""

    curve_sample: IntArray  # each curve's sample, or −1 if it lacks a label or has no points
    codes: dict[str, IntArray]  # for each label, each sample's index into `label_values`
    label_values: dict[str, np.ndarray]
    sample_count: int

    @classmethod
    def from_labels(cls, fitted: xr.Dataset, labels: Iterable[str]) -> Samples:
        """Group the curves of `fitted` by `labels`."""
        curve_codes = {}
        label_values = {}
        for name in labels:
            curve_codes[name], label_values[name] = factorise_curve_label(fitted, name, skip_missing=True)
        is_used = np.all([load_result(fitted, "n_points") > 0, *(code >= 0 for code in curve_codes.values())], axis=0)
        groups = pd.DataFrame(curve_codes)[is_used].groupby(list(curve_codes))
        curve_sample = np.full(len(is_used), -1)
        curve_sample[is_used] = groups.ngroup()
        keys = groups.size().index
        return cls(
            curve_sample,
            {name: keys.get_level_values(name).to_numpy() for name in curve_codes},
            label_values,
            len(keys),
        )

    def count_curves(self, mask: np.ndarray | bool = True) -> IntArray:
        """Count the curves of each sample that are in `mask`."""
        return np.bincount(self.curve_sample[(self.curve_sample >= 0) & mask], minlength=self.sample_count)

    @property
    def has_replicates(self) -> bool:
        """Whether any sample has more than one curve."""
        return bool(np.count_nonzero(self.curve_sample >= 0) > self.sample_count)

    def combine_observations(self, fitted: xr.Dataset, runs: Observations, with_limits: bool = True) -> Observations:
        """Combine `runs`, the observations of the curves of `fitted`, into one observation for each sample."""
        return combine_runs(
            runs, self.curve_sample, self.sample_count, get_fit_settings(fitted).confidence, with_limits
        )


def combine_replicates(fitted: xr.Dataset, by: str | Sequence[str], measure: str = "ec50") -> xr.Dataset:
    """Combine the curves that have the same labels into a random-effects mean, with limits that include run variation.

    The variance between runs is estimated from the whole screen. A censored run counts as lying beyond its bound, and
    a resistant run as having a potency above its highest dose.

    Parameters
    ----------
    by : str or list of str
        The labels that identify what was tested, such as the compound and the cell line.
    measure : str
        `ec50`, `ic50`, `gr50`, `activity_area` or `effect`. Potencies are averaged as logarithms.

    Returns
    -------
    xarray.Dataset
        One entry for each tested combination of `by`; `unstack()` turns several labels into a matrix. It holds the
        measure, its `_low` and `_high` limits, `run_count` and `hit_count`. A potency also has its `_relation`,
        `log10_sd` and the attribute `msr`, the minimum significant ratio. Any other measure has `sd`.

    Examples
    --------
    >>> combined = fitted.eadrm.select(condition="control").eadrm.combine_replicates("compound")
    >>> combined.ec50.sel(compound="Y").round(2).item()
    0.03
    """
    if not (labels := parse_label_names(by)):
        raise SettingsError("by names no label. Name those that identify a sample, such as the compound.")
    samples = Samples.from_labels(fitted, labels)
    if not samples.sample_count:
        raise InputError(f"No curve has points and a value of {' and '.join(labels)}. Choose other labels.")
    runs = load_observations(fitted, measure, limits_mask=True)
    combined = samples.combine_observations(fitted, runs)
    moments = compute_sample_moments(runs.where(runs.is_measured).value, samples.curve_sample, samples.sample_count)
    is_potency = measure in POTENCY_NAMES
    estimates = np.array(
        [combined.value, combined.value - combined.lower_margin, combined.value + combined.upper_margin]
    )
    value, low, high = 10**estimates if is_potency else estimates
    units = {"units": fitted[measure].attrs["units"]} if "units" in fitted[measure].attrs else {}
    has_value = np.isfinite(runs.value)
    is_hit = load_result(fitted, "active") & has_value & ~runs.is_resistant

    variables = {measure: (value, {"long_name": f"mean {measure} of the runs", **units})}
    if is_potency:
        variables[f"{measure}_relation"] = combined.relation, {"long_name": f"relation of the true mean to {measure}"}
    variables |= {
        f"{measure}_low": (low, {"long_name": "lower confidence limit of the mean", **units}),
        f"{measure}_high": (high, {"long_name": "upper confidence limit of the mean", **units}),
        "log10_sd" if is_potency else "sd": (moments.sd, {"long_name": "SD of the uncensored runs"}),
        "run_count": (samples.count_curves(has_value), {"long_name": "runs that were combined"}),
        "hit_count": (samples.count_curves(is_hit), {"long_name": "runs that are hits"}),
    }
    if collisions := set(labels) & {*variables, COMBINATION_DIM}:
        raise InputError(f"The label {collisions.pop()!r} has the name of a result. Rename it first.")
    attributes = {"run_sd": moments.pooled_sd} | ({"msr": 10 ** (2 * 2**0.5 * moments.pooled_sd)} if is_potency else {})
    dim = COMBINATION_DIM if len(labels) > 1 else labels[0]
    coords = {name: (dim, samples.label_values[name][samples.codes[name]]) for name in labels}
    dataset = xr.Dataset({name: (dim, *variable) for name, variable in variables.items()}, coords, attributes)
    return dataset.set_xindex(labels) if len(labels) > 1 else dataset


def parse_label_names(names: str | Iterable[str] | None) -> list[str]:
    """Convert one name, several names or None to a list without duplicates."""
    return [names] if isinstance(names, str) else list(dict.fromkeys(names or ()))


def is_run_label(name: str) -> bool:
    """Return whether `name` is that of a label that distinguishes runs of one sample, such as a plate or a date."""
    return matches_any_pattern((RUN_PATTERN, POINT_METADATA_PATTERN), name)


def is_identity_label(name: str) -> bool:
    """Return whether `name` is a conventional name of a compound or a condition, such as a cell line or a target."""
    return any(matches_any_pattern(patterns, name) for patterns in IDENTITY_PATTERN_GROUPS)


def list_crossed_dims(fitted: xr.Dataset, label: str) -> list[str]:
    """Return the curve dimensions of more than one element that `label` does not have, except those of runs."""
    label_dims = get_curve_label(fitted, label).dims
    dims = (str(dim) for dim, size in get_curve_sizes(fitted).items() if dim not in label_dims and size > 1)
    return [dim for dim in dims if not is_run_label(dim)]


def infer_stratum_label(fitted: xr.Dataset, label: str) -> str | None:
    """Return the curve dimension that is crossed with `label` and does not index runs, as the default of `per`."""
    dims = list_crossed_dims(fitted, label)
    if len(dims) > 1:
        raise SettingsError(f"The curves also differ in {' and '.join(dims)}. Name one with per, or select first.")
    return dims[0] if dims else None


def list_discrete_labels(fitted: xr.Dataset) -> list[str]:
    """Return the curve dimensions, and the coordinates along them that do not hold floats."""
    dims = get_curve_sizes(fitted).keys()
    coords = (name for name, label in fitted.coords.items() if set(label.dims) <= dims and label.dtype.kind != "f")
    return [str(name) for name in dict.fromkeys([*dims, *coords]) if name not in ("rank", PACKED_LABELS_VARIABLE)]


def factorise_sample_labels(fitted: xr.Dataset, excluded: Collection[str | None]) -> pd.DataFrame:
    """Return each curve's code for the labels that could identify a sample, as columns, except those in `excluded`.

    They are the discrete labels other than those of runs and the curves' own identifiers.
    """
    columns = {
        name: factorise_curve_label(fitted, name, skip_missing=True)[0]
        for name in list_discrete_labels(fitted)
        if not (name in excluded or is_run_label(name) or matches_any_pattern(CURVE_PATTERNS, name))
    }
    return pd.DataFrame(columns, index=range(count_curves(fitted)))


def find_varying_labels(fitted: xr.Dataset, samples: Samples) -> dict[str, int]:
    """Map each label that differs within one of `samples`, and does not describe a run, to the first such sample."""
    is_used = samples.curve_sample >= 0
    codes = factorise_sample_labels(fitted, samples.codes)[is_used]
    is_varying = codes.groupby(samples.curve_sample[is_used]).nunique() > 1
    return {str(name): int(mask.idxmax()) for name, mask in is_varying.items() if mask.any()}


def infer_unit_labels(fitted: xr.Dataset, by: str, per: str | None) -> list[str]:
    """Return the labels that identify an independent sample within the groups `by`, or none if each curve is one.

    The first choice is a label that subdivides the groups, as cell lines do genotypes: one with a conventional name,
    and otherwise the finest. Failing that, curves are replicates if they differ only in labels of runs.
    """
    cells = Samples.from_labels(fitted, filter(None, [per, by]))
    is_used = cells.curve_sample >= 0
    cell = cells.curve_sample[is_used]
    stratum = cells.codes[per][cell] if per else np.zeros_like(cell)
    varying_names = []
    nested_label_ranks = {}
    for name, codes in factorise_sample_labels(fitted, [per, by])[is_used].items():
        unit_count = codes.groupby([cell, codes]).ngroups
        if unit_count == cells.sample_count or (codes < 0).any():  # a missing value would leave out its curve
            continue
        varying_names.append(str(name))
        if unit_count == codes.groupby([stratum, codes]).ngroups:
            nested_label_ranks[str(name)] = (is_identity_label(str(name)), unit_count)
    if nested_label_ranks:
        return [max(nested_label_ranks, key=nested_label_ranks.__getitem__)]
    return varying_names if any(map(is_run_label, list_discrete_labels(fitted))) else []
