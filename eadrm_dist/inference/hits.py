"""The hit call and what follows from it. It reads only each curve's evidence and q-value."""

from collections.abc import Mapping

import numpy as np

from eadrm_dist.core.points import BoolArray, FloatArray
from eadrm_dist.core.variables import (
    EVIDENCE_PREFIX,
    SHAPE_FLAGS,
    BlockResults,
    Evidence,
    Flag,
    Reason,
    Stage,
    get_result_variables,
)
from eadrm_dist.settings import Settings

HIT_CALL_INPUT_NAMES = tuple(
    EVIDENCE_PREFIX + field
    for field in (
        "min_dose",
        "max_dose",
        "signal_to_noise",
        "effect_fraction",
        "is_baseline_known",
        "ec50",
        "ec50_low",
        "ec50_high",
        "flags",
    )
)
INCONCLUSIVE_FLAGS = Flag.SINGLE_POINT_EFFECT | Flag.NON_MONOTONE  # these say why a large effect is in doubt
_RELATIONS = np.array(["", "=", ">", "<"])
_REASONS = np.array(["", *Reason])


@np.errstate(all="ignore")
def call_hits(evidence: Evidence, q_values: FloatArray, settings: Settings) -> BlockResults:
    """Return the results of the hit call stage under the thresholds in `settings`."""
    is_significant = q_values <= settings.fdr
    exceeds_noise = (evidence.signal_to_noise >= settings.min_effect) & (evidence.signal_to_noise > 0)
    is_large = ~(evidence.effect_fraction < settings.min_share)
    is_hit = is_significant & exceeds_noise & is_large
    ec50, relation = censor_dose(evidence.ec50, is_hit, evidence)

    lacks_ec50 = is_hit & np.isnan(ec50)
    lacks_baseline = lacks_ec50 & (evidence.ec50 < evidence.min_dose)
    flags = np.nan_to_num(evidence.flags).astype(np.uint16)
    moves_far = np.where(np.isnan(evidence.effect_fraction), exceeds_noise, is_large)
    is_inconclusive = moves_far & ~is_significant
    hidden_flags = np.where(is_inconclusive, SHAPE_FLAGS & ~INCONCLUSIVE_FLAGS, SHAPE_FLAGS).astype(np.uint16)
    flags = np.where(is_hit, flags, flags & ~hidden_flags) | np.uint16(Flag.EC50_BELOW_DOSES) * lacks_baseline
    is_shifted = flags & Flag.SHIFTED_AT_LOWEST_DOSE > 0
    reasons: Mapping[Reason, BoolArray] = {
        Reason.NO_FIT: np.isnan(q_values),
        Reason.BASELINE_SHIFTED: is_shifted & np.where(is_hit, lacks_ec50 & ~lacks_baseline, ~moves_far),
        Reason.INCONCLUSIVE: is_inconclusive,
        Reason.NO_TREND: ~is_significant,
        Reason.WITHIN_NOISE: ~exceeds_noise,
        Reason.BELOW_MIN_SHARE: ~is_large,
        Reason.NO_BASELINE: lacks_baseline,
        Reason.NO_MIDPOINT: lacks_ec50,
    }
    results = {
        "q_value": q_values,
        "active": is_hit,
        "ec50": ec50,
        "ec50_relation": relation,
        "ec50_low": np.where(is_hit, evidence.ec50_low, np.nan),
        "ec50_high": np.where(is_hit, evidence.ec50_high, np.nan),
        "flags": flags,
        "reason": _REASONS.take(np.select(list(reasons.values()), [list(Reason).index(key) + 1 for key in reasons])),
    }
    variables = get_result_variables(settings)
    return {name: results[name] for name, variable in variables.items() if variable.stage == Stage.HIT_CALL}


def censor_dose(estimate: FloatArray, mask: BoolArray | bool, evidence: Evidence) -> tuple[FloatArray, np.ndarray]:
    """Return a dose that is safe to report for the curves in `mask`, and its relation to the `estimate`.

    No dose lies outside the tested ones. Below them, even a bound needs a baseline that is known, not extrapolated.
    """
    is_within = mask & (estimate >= evidence.min_dose) & (estimate <= evidence.max_dose)
    is_above = mask & (estimate > evidence.max_dose)
    is_below = mask & (estimate < evidence.min_dose) & (evidence.is_baseline_known == 1)
    dose = np.where(is_within | is_above | is_below, np.clip(estimate, evidence.min_dose, evidence.max_dose), np.nan)
    return dose, _RELATIONS[is_within + 2 * is_above + 3 * is_below]
