"""Curve classes by the rules of NCATS's CurveClass2, applied to this package's fits and p-values."""

from typing import NamedTuple

import numpy as np
import xarray as xr

from eadrm_dist.analysis.curvewise import (
    DERIVATION_EVIDENCE_NAMES,
    FittedBlock,
    annotate_array,
    get_measurement_inputs,
    get_model_inputs,
    map_fitted_blocks,
)
from eadrm_dist.analysis.options import DEFAULT_CLASS_SD_PERCENT, DEFAULT_CLASS_SDS, PERCENTAGE
from eadrm_dist.core.points import BoolArray, FloatArray
from eadrm_dist.fitting.batch import iter_batches
from eadrm_dist.option_types import FRACTION, POSITIVE_FLOAT, parse_option

MAX_P_VALUE = 0.05
HIGH_EFFICACY_SDS = 6.0
MIN_EFFICACY_SDS = 2.0  # for a curve with a significant fit
PLATEAU_FRACTION = 0.75
MIN_PLATEAU_DOSE_COUNT = 2


class CurveActivity(NamedTuple):
    """One batch of curves in the units of CurveClass2: classification SDs from the control level."""

    dose_means: FloatArray  # (dose, curve), in ascending order of dose
    is_above_ec50: BoolArray  # (dose, curve)
    baseline: FloatArray
    plateau: FloatArray
    is_significant: BoolArray


def curve_class(
    fitted: xr.Dataset,
    *,
    sds: float = DEFAULT_CLASS_SDS,
    sd_percent: float = DEFAULT_CLASS_SD_PERCENT,
    good_r2: float | None = None,
    full_effect: float | None = None,
) -> xr.DataArray:
    """Assign each curve its NCATS class, by the rules of CurveClass2.

    Class 1 reaches its plateau, 2 does not, 3 is active only at the top dose, 4 is inactive, and 5 is far from the
    control level already at low doses. Classes 1 and 2 add .1 (good fit, efficacy of at least 6 SDs), .2 (good fit),
    .3 (poor fit, at least 6 SDs) or .4 (poor fit, or a weak effect). Falling curves of classes 1 to 3 are negative.

    Parameters
    ----------
    sds : float
        The distance from the control level, in classification SDs, at which a dose is active.
    sd_percent : float
        The classification SD, as a percentage of the full effect.
    good_r2 : float, optional
        A minimum R² of a good fit, in addition to a p-value under 0.05.
    full_effect : float, optional
        The change of response that counts as 100% efficacy. Default: the screen's full effect.

    Returns
    -------
    xarray.DataArray
        NaN for a curve without a fit or a hit call.

    Examples
    --------
    >>> curve.eadrm.curve_class().item()
    -1.1
    """
    sds = parse_option("sds", POSITIVE_FLOAT, sds)
    sd_fraction = parse_option("sd_percent", PERCENTAGE, sd_percent) / 100
    min_r2 = -np.inf if good_r2 is None else parse_option("good_r2", FRACTION, good_r2)
    full_effect = None if full_effect is None else parse_option("full_effect", POSITIVE_FLOAT, full_effect)

    def classify_block(block: FittedBlock) -> list[FloatArray]:
        evidence = block.evidence
        classification_sd = np.broadcast_to(sd_fraction * (full_effect or evidence.full_effect), len(block))
        control = np.where(np.isnan(evidence.control), evidence.start_response, evidence.control)
        ec50 = block.evaluate_curves("potency_model", lambda curves, _: curves.compute_effective_dose(0.5))
        is_significant = (block["p_value"] < MAX_P_VALUE) & ~(block["r2"] < min_r2)
        classes = np.full(len(block), np.nan)
        for batch in iter_batches(block.points):
            rows = batch.rows
            dose_means, baseline, plateau = (
                (response - control[rows]) / classification_sd[rows]
                for response in (batch.mean, block["baseline"][rows], block["plateau"][rows])
            )
            activity = CurveActivity(dose_means, batch.dose > ec50[rows], baseline, plateau, is_significant[rows])
            classes[rows] = classify_activity(activity, sds)
        return [np.where(np.isnan(block["q_value"]), np.nan, classes)]

    result_names = ("potency_model", "baseline", "plateau", "r2", "p_value", "q_value", *DERIVATION_EVIDENCE_NAMES)
    inputs = get_model_inputs(fitted, *result_names) | get_measurement_inputs(fitted)
    outputs = map_fitted_blocks(classify_block, fitted, inputs, {"curve_class": float})
    return annotate_array(outputs["curve_class"], "NCATS curve class")


def classify_activity(activity: CurveActivity, active_sds: float) -> FloatArray:
    """Return the class of each curve. A dose is active if it is more than `active_sds` from the control level."""
    dose_means, is_above_ec50, baseline, plateau, is_significant = activity
    direction = np.where(plateau > baseline, 1.0, -1.0)
    is_flat_and_shifted = (np.abs(dose_means).min(axis=0) > active_sds) & (np.ptp(dose_means, axis=0) < active_sds)
    is_within_noise = ~is_significant & (np.abs(dose_means).max(axis=0) < active_sds)
    is_shifted = (np.abs(baseline) > HIGH_EFFICACY_SDS) | (direction * (baseline + plateau) / 2 < -active_sds)

    # From here on, activities count in the direction of the effect, and from the baseline if that is clearly offset.
    origin = np.where(is_significant & (np.abs(baseline) > 1), baseline, 0.0)
    dose_effects = direction * (dose_means - origin)
    plateau_effect = direction * (plateau - origin)
    efficacy = np.minimum(dose_effects.max(axis=0), plateau_effect)
    subclass = np.select(
        [efficacy >= HIGH_EFFICACY_SDS, efficacy >= active_sds, is_significant & (efficacy >= MIN_EFFICACY_SDS)],
        [np.where(is_significant, 1, 3), np.where(is_significant, 2, 4), 4],
    )
    plateau_dose_count = (is_above_ec50 & (dose_effects > PLATEAU_FRACTION * plateau_effect)).sum(axis=0)
    is_active_only_at_top_dose = (
        (dose_effects[-1] > active_sds)
        & (dose_effects[:-1] <= active_sds).all(axis=0)
        & (dose_effects[-2:-1] < 1).all(axis=0)
    )
    rules = [
        (is_flat_and_shifted, 5.0),
        (is_within_noise, 4.0),
        (is_shifted, 5.0),
        ((plateau_dose_count >= MIN_PLATEAU_DOSE_COUNT) & (subclass > 0), direction * (10 + subclass) / 10),
        (is_active_only_at_top_dose, direction * 3),
        (subclass > 0, direction * (20 + subclass) / 10),
    ]
    conditions, classes = zip(*rules, strict=True)
    return np.select(conditions, classes, 4.0)
