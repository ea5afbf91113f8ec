"""The hits of a fitted screen: calling them with new thresholds, ranking them, and summarising the fit."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np
import xarray as xr

from eadrm_dist.analysis.curvewise import FittedBlock, get_result_inputs, map_fitted_blocks
from eadrm_dist.analysis.options import DEFAULT_RANKING_ORDER, POTENCY_NAMES, RANKING_DESCRIPTIONS
from eadrm_dist.analysis.selection import select_curves_by_index
from eadrm_dist.core.blockwise import VariableBlock, scan_blocks
from eadrm_dist.core.points import BoolArray, FloatArray, IntArray
from eadrm_dist.core.schema import SETTINGS_ATTRIBUTE, get_fit_settings, is_fit_complete
from eadrm_dist.core.variables import Stage, Status, get_result_variables
from eadrm_dist.errors import InputError, SettingsError
from eadrm_dist.inference import hits
from eadrm_dist.inference.summary import Summary
from eadrm_dist.option_types import make_unknown_name_error
from eadrm_dist.settings import Settings
from eadrm_dist.store.stored_priors import get_priors_or_empty

type Direction = Literal["falling", "rising"]

DIRECTION_SIGNS = frozendict(falling=-1, rising=1)
DIRECTION_RESULT_NAMES = ("effect", "activity_area", "ec50_relation")
MISSING_POTENCY_MESSAGES = frozendict(
    ic50="There is no IC50, as the scale is not known. Fit with control and full_response, or use ec50.",
    gr50="There is no GR50, as the responses are not growth rates. Import with --day0, or use ec50.",
)


def call_hits(
    fitted: xr.Dataset, fdr: float | None = None, min_effect: float | None = None, min_share: float | None = None
) -> xr.Dataset:
    """Call the hits again with other thresholds, without fitting again.

    Each curve keeps the noise and the q-value from its original screen, also after a selection or a concatenation.

    Parameters
    ----------
    fdr, min_effect, min_share : float, optional
        As for `fit`. A threshold that is omitted keeps its value.

    Returns
    -------
    xarray.Dataset
        The screen with the results that a fit with these settings would give.

    Examples
    --------
    >>> fitted.eadrm.call_hits(min_share=1.5).eadrm.summary().hits  # no curve exceeds the full effect
    0
    """
    thresholds = {"fdr": fdr, "min_effect": min_effect, "min_share": min_share}
    overrides = {name: value for name, value in thresholds.items() if value is not None}
    settings = Settings.from_keywords(vars(get_fit_settings(fitted)) | overrides)
    dtypes = {
        name: variable.dtype
        for name, variable in get_result_variables(settings).items()
        if variable.stage == Stage.HIT_CALL
    }

    def call_block(block: FittedBlock) -> list[np.ndarray]:
        return list(hits.call_hits(block.evidence, block["q_value"], settings).values())

    results = map_fitted_blocks(
        call_block, fitted, get_result_inputs(fitted, *hits.HIT_CALL_INPUT_NAMES, "q_value"), dtypes
    )
    updates = {name: results[name].assign_attrs(fitted[name].attrs).variable for name in dtypes if name in fitted}
    return fitted.assign(updates).assign_attrs({SETTINGS_ATTRIBUTE: settings.to_json()})


class RankingOrder(NamedTuple):
    """The order of hits by the result `name`. The magnitude of `effect` breaks ties."""

    name: str

    @property
    def description(self) -> str:
        """The name of the order in prose."""
        return RANKING_DESCRIPTIONS[self.name]

    @property
    def required_result_names(self) -> tuple[str, ...]:
        """The results that `compute_sort_keys` reads."""
        return "active", "effect", self.name, *([f"{self.name}_relation"] if self.name in POTENCY_NAMES else [])

    def compute_sort_keys(
        self, block: VariableBlock, direction: Direction | None = None, full_effect_sign: int = 0
    ) -> FloatArray:
        """Return ascending sort keys of the hits in `block` as (key, hit). The last key is the hit's flat index.

        Unless `full_effect_sign` is 0, opposite hits sort last, and `block` must also hold `DIRECTION_RESULT_NAMES`.
        """
        mask = block.values["active"]
        if direction:
            mask = mask & (DIRECTION_SIGNS[direction] * block.values["effect"] > 0)
        effect = block.values["effect"][mask]
        value = block.values[self.name][mask]
        is_opposite = is_opposite_direction(block.values, full_effect_sign)[mask]
        if self.name in POTENCY_NAMES:
            keys = [rank_censoring_relation(block.values[f"{self.name}_relation"][mask]), value]
        elif self.name == "activity_area":
            # The area of an opposite hit is negative. If such hits were requested, the most negative is the best.
            keys = [np.where(is_opposite & bool(direction), value, -value)]
        else:
            keys = [value] if self.name == "p_value" else []
        return np.array([is_opposite, *keys, -np.abs(effect), block.get_flat_indices()[mask]], float)


RANKING_ORDERS = frozendict({name: RankingOrder(name) for name in RANKING_DESCRIPTIONS})


def is_opposite_direction(results: Mapping[str, np.ndarray], full_effect_sign: int) -> BoolArray:
    """Return the mask of curves that move away from the full response. `results` holds `DIRECTION_RESULT_NAMES`."""
    is_opposite = full_effect_sign * results["effect"] < 0
    if not full_effect_sign:
        return is_opposite
    # If the transition lies below the tested doses, the change within them is noise, and the area has the direction.
    return np.where(results["ec50_relation"] == "<", results["activity_area"] < 0, is_opposite)


def rank_censoring_relation(relation: np.ndarray) -> IntArray:
    """Map the relations "<", "=", ">" and "" to 0, 1, 2 and 3. This outranks the dose, which may be only a bound."""
    return (relation == "=") + 2 * (relation == ">") + 3 * (relation == "")


def top_hits(
    fitted: xr.Dataset, count: int = 20, by: str = DEFAULT_RANKING_ORDER, direction: Direction | None = None
) -> xr.Dataset:
    """Select the best hits, best first.

    If the response scale is known, hits that move away from the full response rank last in every order.

    Parameters
    ----------
    count
        The maximum number of hits.
    by
        `activity_area` or `effect` (the largest first), `p_value`, or `ec50`, `ic50` or `gr50` (potencies below the
        tested doses first, then those within them, then those above them, then hits without a potency).
    direction
        Keep only the hits whose response is `falling` with the dose, or only those where it is `rising`.

    Returns
    -------
    Dataset
        A fitted screen along one dimension `curve`, with a coordinate `rank`.

    Examples
    --------
    >>> fitted.eadrm.top_hits(3, by="ec50", direction="falling").ec50.round(2).values.tolist()
    [0.03, 0.03, 0.03]
    """
    rows = find_top_hit_rows(fitted, count, by, direction)
    rank = xr.Variable(
        "curve", np.arange(1, len(rows) + 1), {"long_name": f"rank by {resolve_ranking_order(fitted, by)}"}
    )
    return select_curves_by_index(fitted, rows).assign_coords(rank=rank)


def resolve_ranking_order(fitted: xr.Dataset, by: str) -> str:
    """Validate `by`, and return its key in `RANKING_ORDERS`. A fit without activity areas is ranked by EC50."""
    if by not in RANKING_ORDERS:
        raise make_unknown_name_error("order", by, RANKING_ORDERS)
    if by in MISSING_POTENCY_MESSAGES and by not in fitted:
        raise InputError(MISSING_POTENCY_MESSAGES[by])
    return "ec50" if by == DEFAULT_RANKING_ORDER and by not in fitted else by


def get_full_effect_sign(fitted: xr.Dataset) -> int:
    """Return 1 if the full response is above the control level, −1 if it is below, and 0 if the scale is unknown."""
    if "activity_area" not in fitted:  # as in store format 1, which has no response scale
        return 0
    settings = get_fit_settings(fitted)
    if settings.control is not None and settings.full_response is not None:
        return 1 if settings.full_response > settings.control else -1
    priors = get_priors_or_empty(fitted).values()
    changes = [prior.levels.full_change for prior in priors if not prior.levels.is_bidirectional]
    return int(np.sign(np.nansum(np.sign(changes))))


def find_top_hit_rows(fitted: xr.Dataset, count: int, by: str, direction: Direction | None = None) -> IntArray:
    """Return the flat indices of the best `count` hits. The lower index wins a tie, so chunking has no influence."""
    order = RANKING_ORDERS[resolve_ranking_order(fitted, by)]
    if direction is not None and direction not in DIRECTION_SIGNS:
        raise make_unknown_name_error("direction", direction, DIRECTION_SIGNS)
    if not isinstance(count, int | np.integer) or count < 0:
        raise SettingsError(f"count must be a whole number of hits, not {count!r}.")
    full_effect_sign = get_full_effect_sign(fitted)

    def select_best_keys(block: VariableBlock) -> FloatArray:
        keys = order.compute_sort_keys(block, direction, full_effect_sign)
        return sort_key_columns(keys, count) if keys.shape[1] > count else keys

    result_names = (*order.required_result_names, *(DIRECTION_RESULT_NAMES if full_effect_sign else ()))
    candidate_keys = np.hstack(scan_blocks(fitted, result_names, select_best_keys))
    return sort_key_columns(candidate_keys, count)[-1].astype(np.int64)


def sort_key_columns(keys: FloatArray, count: int | None = None) -> FloatArray:
    """Sort the columns of `keys`, from `RankingOrder.compute_sort_keys`, and return the first `count`."""
    return keys[:, np.lexsort(keys[::-1])[:count]]


def summary(fitted: xr.Dataset) -> Summary:
    """Count the statuses, selected models, flags and hits, and describe the screen's estimated prior.

    Returns
    -------
    Summary
        Print it, or call `to_dict()`.

    Examples
    --------
    >>> fitted.eadrm.summary().hits
    48
    """
    names = [name for name in ("status", "model", "flags", "active") if name in fitted]
    block_summaries = scan_blocks(fitted, names, lambda block: Summary.from_results(block.values))
    return sum(block_summaries, Summary()).with_priors(get_priors_or_empty(fitted))


def has_pending_curves(fitted: xr.Dataset) -> bool:
    """Return whether any curve has not been fitted yet, or has no hit call yet."""

    def is_block_pending(block: VariableBlock) -> bool:
        status, q_value = block.values.values()
        return bool(np.any((status == Status.PENDING) | ((status == Status.OK) & np.isnan(q_value))))

    return not is_fit_complete(fitted.attrs) and any(scan_blocks(fitted, ("status", "q_value"), is_block_pending))
