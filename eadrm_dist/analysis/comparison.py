"""Comparison of a measure between groups of samples, by a one-way ANOVA that includes resistant samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import xarray as xr
lazy from scipy.special import fdtrc

from eadrm_dist.analysis.censored_regression import compute_censored_f_statistics, compute_q_values
from eadrm_dist.analysis.measures import Observations, load_observations
from eadrm_dist.analysis.options import POTENCY_NAMES
from eadrm_dist.analysis.random_effects import compute_sample_moments
from eadrm_dist.analysis.replicates import Samples, infer_stratum_label, infer_unit_labels, parse_label_names
from eadrm_dist.core.blockwise import get_curve_sizes
from eadrm_dist.core.points import IntArray
from eadrm_dist.errors import InputError, SettingsError
from eadrm_dist.option_types import make_unknown_name_error

CENSORING_DESCRIPTIONS = frozendict(
    beyond="A censored {0} counts as lying beyond its bound, and a resistant curve's as above its top dose.",
    limit="Resistant curves and others without an {0} are left out. Censored {0}s enter at the nearest tested dose.",
    exclude="Resistant curves and others without an {0} are left out. So are censored {0}s.",
)


def compare_groups(
    fitted: xr.Dataset,
    by: str,
    per: str | None = None,
    censored: str = "beyond",
    *,
    measure: str = "ec50",
    unit: str | Sequence[str] | None = None,
) -> xr.Dataset:
    """Test whether a measure differs between groups. Replicate curves are combined first, and resistant ones count.

    Parameters
    ----------
    by
        The label whose values are the groups.
    per
        A label whose values are tested separately. Default: the curve dimension that `by` does not have, if any.
    censored
        With `beyond`, a potency outside the tested doses is known only to lie beyond them, and that of a resistant
        curve to lie above them. The other two leave out resistant curves: a censored potency enters at its `limit`,
        or is left out with `exclude`.
    measure
        `ec50`, `ic50`, `gr50`, `activity_area` or `effect`. Potencies are compared as logarithms.
    unit
        The label, or labels, of an independent sample, such as the cell line. Its curves are combined into one value.
        Default: the label that subdivides the groups, other than one of plates or runs; or else each curve.

    Returns
    -------
    Dataset
        Each group's counts, mean and SD, and each test's F statistic, p-value and q-value. The attribute `unit` names
        the unit that was used.

    Examples
    --------
    >>> tests = fitted.eadrm.select(condition="control").eadrm.compare_groups("tissue", per="compound")
    >>> tests.p_value.idxmin().item()
    'Z'
    """
    return GroupedSamples.from_dataset(fitted, by, per, censored, measure, unit).compute_anova()


@dataclass(frozen=True)
class GroupedSamples:
    """The independent samples of a comparison, as flat arrays. A stratum is one value of `per`."""

    group_labels: pd.Index
    stratum_labels: pd.Index  # one unnamed entry if all samples are compared together
    group_index: IntArray
    stratum_index: IntArray
    observations: Observations  # without a value for a sample that is left out
    curve_counts: dict[str, IntArray]  # each sample's curves that are "used", "censored" and "without_value"
    measure: str
    unit: str
    censoring_mode: str

    @classmethod
    def from_dataset(
        cls,
        fitted: xr.Dataset,
        by: str,
        per: str | None,
        censored: str,
        measure: str,
        unit: str | Sequence[str] | None,
    ) -> Self:
        """Combine the curves of `fitted` into samples. The parameters are those of `compare_groups`."""
        if censored not in CENSORING_DESCRIPTIONS:
            raise make_unknown_name_error("treatment of censored values", censored, CENSORING_DESCRIPTIONS)
        if not per and by not in fitted.dims:
            per = infer_stratum_label(fitted, by)
        if per == by:
            raise SettingsError(f"by and per are both {by!r}. Name the groups with by, and the compounds with per.")
        unit_labels = parse_label_names(unit) or infer_unit_labels(fitted, by, per)
        key_labels = [*filter(None, [per]), by, *(unit_labels or map(str, get_curve_sizes(fitted)))]
        samples = Samples.from_labels(fitted, key_labels)
        groups = pd.Index(samples.label_values[by].tolist(), name=by)
        if len(groups) < 2:
            raise InputError(f"A comparison needs two groups, and {by!r} has {len(groups)}. Choose another label.")

        runs = load_observations(fitted, measure, limits_mask=samples.has_replicates)
        has_value = np.isfinite(runs.value) & ~runs.is_resistant
        curve_masks = {"censored": has_value & (runs.side != 0), "without_value": ~has_value}
        if censored != "beyond":
            runs = runs.where(has_value if censored == "limit" else runs.is_measured)
        curve_masks["used"] = np.isfinite(runs.value)
        return cls(
            groups,
            pd.Index(samples.label_values[per].tolist(), name=per) if per else pd.Index([""]),
            samples.codes[by],
            samples.codes[per] if per else np.zeros(samples.sample_count, int),
            samples.combine_observations(fitted, runs, with_limits=False),
            {name: samples.count_curves(mask) for name, mask in curve_masks.items()},
            measure,
            ", ".join(unit_labels) or "curve",
            censored,
        )

    def compute_anova(self) -> xr.Dataset:
        """Test each stratum, and return the Dataset of `compare_groups`."""
        shape = len(self.stratum_labels), len(self.group_labels)
        cell = self.stratum_index * shape[1] + self.group_index
        moments = compute_sample_moments(self.observations.value, cell, shape[0] * shape[1])
        sample_count = moments.size.reshape(shape)
        group_count = np.count_nonzero(sample_count, axis=1)
        between_dof = np.maximum(group_count - 1, 0)
        within_dof = sample_count.sum(axis=1) - group_count

        is_used = np.isfinite(self.observations.value)
        is_potency = self.measure in POTENCY_NAMES
        value = self.observations.value[is_used]
        if not is_potency:  # the unit of the response is arbitrary, and the tolerances of the ANOVA are absolute
            value = value / (np.abs(value).max(initial=0) or 1)
        side = self.observations.side[is_used] * (self.censoring_mode == "beyond")
        f_statistic = compute_censored_f_statistics(
            value, side, self.stratum_index[is_used], self.group_index[is_used], shape
        )
        p_value = fdtrc(between_dof, within_dof, f_statistic)

        curve_counts = {
            name: np.bincount(cell, counts, shape[0] * shape[1]).astype(int).reshape(shape)
            for name, counts in self.curve_counts.items()
        }
        value_name = f"log_{self.measure}" if is_potency else self.measure
        description = (
            f"log10 {self.measure.upper()}, with censored values at their bounds" if is_potency else self.measure
        )
        columns = {
            "sample_count": (sample_count, "independent samples in the test"),
            "curves": (curve_counts["used"], "curves in the test"),
            "censored": (curve_counts["censored"], "curves with a potency beyond the tested doses"),
            f"without_{self.measure}": (curve_counts["without_value"], "resistant curves and others without a value"),
            f"mean_{value_name}": (moments.mean.reshape(shape), f"mean of {description}"),
            f"sd_{value_name}": (moments.sd.reshape(shape), f"SD of {description}"),
            "f_statistic": (f_statistic, "F statistic"),
            "between_degrees": (between_dof, "degrees of freedom between groups"),
            "within_degrees": (within_dof, "degrees of freedom within groups"),
            "p_value": (p_value, "p-value for equal means"),
            "q_value": (compute_q_values(p_value), "false discovery rate over these comparisons"),
        }
        treatment = CENSORING_DESCRIPTIONS[self.censoring_mode].format(self.measure.upper()) if is_potency else ""
        dims = (self.stratum_labels.name or "", self.group_labels.name)
        comparison = xr.Dataset(
            {
                name: (dims[: array.ndim], array, {"long_name": long_name})
                for name, (array, long_name) in columns.items()
            },
            {dims[0]: self.stratum_labels.to_numpy(), dims[1]: self.group_labels.to_numpy()},
            {"measure": self.measure, "unit": self.unit, "treatment": treatment},
        )
        return comparison if self.stratum_labels.name else comparison.squeeze("", drop=True)
