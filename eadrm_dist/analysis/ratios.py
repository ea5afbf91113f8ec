"""Potency ratios: the potency under each condition divided by that under a reference condition."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
lazy from scipy.special import stdtr, stdtrit

from eadrm_dist.analysis.censored_regression import compute_q_values
from eadrm_dist.analysis.measures import RELATIONS_BY_SIDE, Observations, load_observations, load_residual_dof
from eadrm_dist.analysis.options import POTENCY_NAMES
from eadrm_dist.analysis.random_effects import compute_sample_moments
from eadrm_dist.analysis.replicates import Samples, find_varying_labels, list_crossed_dims, parse_label_names
from eadrm_dist.analysis.selection import check_grid_size
from eadrm_dist.core.points import FloatArray
from eadrm_dist.core.schema import get_fit_settings
from eadrm_dist.errors import InputError, SettingsError
from eadrm_dist.option_types import make_unknown_name_error


class LogPotency(NamedTuple):
    """Fields of `Observations` on a grid whose last axis is the condition. A cell without a potency is NaN."""

    value: FloatArray
    side: FloatArray
    lower_margin: FloatArray
    upper_margin: FloatArray
    dof: FloatArray  # of the margins


def potency_ratio(
    fitted: xr.Dataset, by: str, reference: object, per: str | Sequence[str] | None = None, *, measure: str = "ec50"
) -> xr.Dataset:
    """Divide each potency by that under a reference condition. A ratio above 1 is a loss of potency.

    Parameters
    ----------
    by : str
        The label whose values are the conditions.
    reference
        The value of that label to divide by.
    per : str or list of str
        The labels that pair a curve with its reference, such as the compound. Default: any other curve dimensions,
        except those of plates or runs. Curves that differ only in those are combined as in `combine_replicates`.
    measure : str
        `ec50`, `ic50` or `gr50`.

    Returns
    -------
    xarray.Dataset
        Over `per` and `by`: `ratio`; `ratio_relation`, which is `>` or `<` where one curve is censored or resistant;
        `ratio_low` and `ratio_high`, at the confidence level of the fit; `p_value` against no shift, and `q_value`.

    Examples
    --------
    >>> ratios = fitted.eadrm.potency_ratio("condition", reference="control", per=["compound", "cell_line"])
    >>> ratios.ratio.sel(compound="X", cell_line="A", condition="treated").round().item()
    2.0
    """
    if measure not in POTENCY_NAMES:
        raise SettingsError(
            f"A potency ratio needs the measure {', '.join(POTENCY_NAMES[:-1])} or {POTENCY_NAMES[-1]}, got "
            f"{measure!r}. To compare areas or effects, use compare_groups (leave out --reference)."
        )
    pairing_labels = list_crossed_dims(fitted, by) if per is None else parse_label_names(per)
    if by in pairing_labels:
        raise SettingsError(f"by and per both name {by!r}. Name the conditions with by, and the compounds with per.")
    labels = [*pairing_labels, by]
    samples = Samples.from_labels(fitted, labels)
    reference_index = _find_reference_index(by, samples.label_values[by], reference)
    potency = _load_potency_grid(fitted, samples, measure)
    reference_potency = LogPotency(*(field[..., [reference_index]] for field in potency))

    settings = get_fit_settings(fitted)
    has_separate_variances = settings.estimate == "best" and settings.loss != "binomial" and not samples.has_replicates
    low, high, p_value = _test_shift(potency, reference_potency, settings.confidence, has_separate_variances)
    # Two potencies beyond the same end of their doses may be in either order.
    ratio = np.where(potency.side * reference_potency.side > 0, np.nan, 10 ** (potency.value - reference_potency.value))
    side = np.sign(np.nan_to_num(potency.side - reference_potency.side)).astype(int)
    relation = np.where(np.isnan(ratio), "", np.take(RELATIONS_BY_SIDE, side))
    low[..., reference_index] = high[..., reference_index] = ratio[..., reference_index]
    p_value[..., reference_index] = np.nan
    low, high, p_value = np.where(np.isnan(ratio), np.nan, [low, high, p_value])

    columns = {
        "ratio": (ratio, f"{measure.upper()} over that with {by} {samples.label_values[by][reference_index]}"),
        "ratio_relation": (relation, "relation of the true ratio to ratio"),
        "ratio_low": (low, "lower confidence limit of the ratio"),
        "ratio_high": (high, "upper confidence limit of the ratio"),
        "p_value": (p_value, "p-value for no shift"),
        "q_value": (compute_q_values(p_value), "false discovery rate over these comparisons"),
    }
    variables = {name: (labels, array, {"long_name": long_name}) for name, (array, long_name) in columns.items()}
    return xr.Dataset(variables, samples.label_values)


def _load_potency_grid(fitted: xr.Dataset, samples: Samples, measure: str) -> LogPotency:
    """Combine the runs of each of `samples`, and arrange the potencies along the samples' labels."""
    sizes = {name: len(values) for name, values in samples.label_values.items()}
    check_grid_size(sizes, samples.sample_count)
    runs = load_observations(fitted, measure, limits_mask=True)
    is_used = samples.curve_sample >= 0
    dof = np.bincount(samples.curve_sample[is_used], load_residual_dof(fitted)[is_used])
    if samples.has_replicates:
        _check_replicates(fitted, samples)
        # The variance between runs is shared, so each of the two potencies is given half of its degrees of freedom.
        between_run_dof = compute_sample_moments(runs.value, samples.curve_sample, samples.sample_count).pooled_dof
        dof = np.full(samples.sample_count, max(between_run_dof, 1) / 2)
    combined = samples.combine_observations(fitted, runs)
    grid = np.full((len(LogPotency._fields), *sizes.values()), np.nan)
    for field, values in zip(grid, (combined.value, combined.side, *_complete_margins(combined), dof), strict=True):
        field[tuple(samples.codes.values())] = values
    return LogPotency(*grid)


def _check_replicates(fitted: xr.Dataset, samples: Samples) -> None:
    """Raise `InputError` if the curves of one of `samples` differ in a label that does not describe a run."""
    for name, sample in find_varying_labels(fitted, samples).items():
        description = (
            f"{label} {samples.label_values[label][codes[sample]]}" for label, codes in samples.codes.items()
        )
        raise InputError(
            f"Several curves have {' and '.join(description)}, but they differ in {name}, so they are not replicates. "
            "Name the labels that distinguish them with per (--per), or select some first. To compare groups of "
            "curves, use compare_groups."
        )


def _complete_margins(potencies: Observations) -> FloatArray:
    """Return the margins as (2, sample). A bound without limits is open on one side, and typical on the other."""
    margins = np.array([potencies.lower_margin, potencies.upper_margin])
    measured_margins = margins[np.isfinite(margins) & potencies.is_measured]
    typical_margin = np.median(measured_margins) if len(measured_margins) else 0.0
    bound_margins = np.where([potencies.side < 0, potencies.side > 0], np.inf, typical_margin)
    return np.where(np.isnan(margins) & (potencies.side != 0), bound_margins, margins)


@np.errstate(all="ignore")
def _test_shift(
    potency: LogPotency, reference: LogPotency, confidence: float, has_separate_variances: bool
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the limits and the p-value of the ratio. On each side, the margins of the two potencies add in squares.

    If each potency's limits rest on the residuals of its curve alone (`has_separate_variances`), the degrees of
    freedom are Welch's.
    """

    def compute_t_quantile(dof: FloatArray) -> FloatArray:
        return stdtrit(dof, (1 + confidence) / 2)

    def compute_error_and_dof(margin: FloatArray, reference_margin: FloatArray) -> tuple[FloatArray, FloatArray]:
        if not has_separate_variances:
            dof = potency.dof + reference.dof
            return np.hypot(margin, reference_margin) / compute_t_quantile(dof), dof
        variance = (margin / compute_t_quantile(potency.dof)) ** 2
        reference_variance = (reference_margin / compute_t_quantile(reference.dof)) ** 2
        total_variance = variance + reference_variance
        dof = total_variance**2 / (variance**2 / potency.dof + reference_variance**2 / reference.dof)
        return np.sqrt(total_variance), np.fmax(dof, 1)

    shift = potency.value - reference.value
    lower_error, lower_dof = compute_error_and_dof(potency.lower_margin, reference.upper_margin)
    upper_error, upper_dof = compute_error_and_dof(potency.upper_margin, reference.lower_margin)
    t_statistic = np.abs(shift) / np.where(shift > 0, lower_error, upper_error)
    return (
        10 ** (shift - lower_error * compute_t_quantile(lower_dof)),
        10 ** (shift + upper_error * compute_t_quantile(upper_dof)),
        2 * stdtr(np.where(shift > 0, lower_dof, upper_dof), -t_statistic),
    )


def _find_reference_index(by: str, conditions: np.ndarray, reference: object) -> int:
    """Return the index of `reference` in `conditions`, compared as text or else as a number."""
    names = [str(condition) for condition in conditions]
    if len(names) < 2:
        raise InputError(f"A ratio needs two conditions, and {by!r} has {len(names)}. Choose another label.")
    if str(reference) in names:
        return names.index(str(reference))
    numbers = pd.to_numeric(pd.Series([str(reference), *names]), errors="coerce").to_numpy()
    if not (is_reference := numbers[1:] == numbers[0]).any():
        raise make_unknown_name_error(f"reference {by}", str(reference), names)
    return int(is_reference.argmax())
