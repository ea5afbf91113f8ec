"""An in-memory index of a screen's curves and plates (about 70 bytes a curve), to answer queries without the store."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from eadrm_dist.analysis.hits import (
    RANKING_ORDERS,
    RankingOrder,
    get_full_effect_sign,
    resolve_ranking_order,
    sort_key_columns,
)
from eadrm_dist.analysis.options import POTENCY_NAMES
from eadrm_dist.analysis.selection import select_curves_by_index
from eadrm_dist.core.blockwise import VariableBlock, count_curves, get_curve_sizes, scan_blocks, scan_variables
from eadrm_dist.core.points import FloatArray, IntArray
from eadrm_dist.core.schema import is_result
from eadrm_dist.core.screen import EXCLUSION_COUNT_VARIABLE, POINT_DIMS
from eadrm_dist.core.variables import EVIDENCE_PREFIX, Reason
from eadrm_dist.errors import InputError
from eadrm_dist.inference.summary import Summary
from eadrm_dist.plots.plates import get_plate_quality, has_plates
from eadrm_dist.plots.text_formatting import format_count
from eadrm_dist.store.legacy_formats import upgrade_results
from eadrm_dist.viewer.dose_units import DoseUnits
from eadrm_dist.viewer.labels import CurveLabelIndex

# Single precision suffices for three significant figures, but not for the range of q-values.
SINGLE_PRECISION_NAMES = (*POTENCY_NAMES, "activity_area", "effect", "effect_from_untreated", "hill")
INDEXED_NAMES = (
    *SINGLE_PRECISION_NAMES,
    *(f"{name}_relation" for name in POTENCY_NAMES),
    *("q_value", "active", "flags", "reason", "n_points", "excluded_count"),
)
REASONS = ("", *Reason)  # the index stores a reason as its position here
MAX_ORDERED_EXPORT_ROWS = 100_000


class PlateWells(NamedTuple):
    """Each pair of a plate and a curve that has wells on it, sorted by plate, with the number of those wells."""

    plates: np.ndarray
    rows: np.ndarray
    well_counts: np.ndarray


class ScreenIndex:
    """The results, ranks and labels of all curves. A row is a flat curve index; a plate is an index along `plates`."""

    def __init__(self, fitted: xr.Dataset, by: str) -> None:
        self.curve_count = count_curves(fitted)
        if not self.curve_count:
            raise InputError("The selection holds no curves. Select at least one.")
        self.source = fitted
        self.ranking_order = RANKING_ORDERS[resolve_ranking_order(fitted, by)]
        self.results, self.ranks, self.summary = _scan_results(self.fitted, self.ranking_order)
        self.labels = CurveLabelIndex.from_dataset(self.fitted)
        self.dose_units = DoseUnits.from_dataset(fitted)
        self.plate_quality = get_plate_quality(fitted) if has_plates(fitted) else None
        self._refitted_curves: dict[int, xr.Dataset] = {}

    @property
    def fitted(self) -> xr.Dataset:
        """`source`, with at least one curve dimension."""
        return self.source if get_curve_sizes(self.source) else select_curves_by_index(self.source, np.arange(1))

    def load_curves(self, rows: IntArray) -> xr.Dataset:
        """Load the curves at `rows`, with their points and the results of any `update_curve`."""
        curves = _load_rows(self.fitted.drop_dims(["generation", "controls", "plates"], errors="ignore"), rows)
        for index in np.flatnonzero(np.isin(rows, list(self._refitted_curves))):
            for name, refitted in self._refitted_curves[rows[index]].isel(curve=0).items():
                if name in curves and is_result(name, refitted.attrs):
                    curves.variables[name][{"curve": index}] = refitted.variable
        return curves

    def update_curve(self, fitted: xr.Dataset, row: int, curve: xr.Dataset) -> None:
        """Take the points from `fitted` and the results at `row` from the refitted `curve`. Its rank is unchanged."""
        self.source = fitted
        self._refitted_curves[row] = curve
        vars(self).pop("excluded_well_counts", None)
        curve = _assign_derived_values(curve)
        for name, values in self.results.items():
            values[row] = _compact_values(name, curve[name].to_numpy()).item()

    def select_for_export(self, rows: IntArray) -> xr.Dataset:
        """Select the curves at `rows`. More than `MAX_ORDERED_EXPORT_ROWS` stay lazy, and in the store's order."""
        if len(rows) > MAX_ORDERED_EXPORT_ROWS:
            return self.fitted if len(rows) == self.curve_count else select_curves_by_index(self.fitted, np.sort(rows))
        # An export needs the units of the points, but not their values.
        return _load_rows(self.fitted.isel(dict.fromkeys(POINT_DIMS, slice(1)), missing_dims="ignore"), rows)

    def scan_results[T](self, names: Iterable[str], function: Callable[[VariableBlock], T]) -> list[T]:
        """Apply `function` to each block of the indexed results `names`."""
        return scan_variables({name: xr.Variable("curve", self.results[name]) for name in names}, function)

    def find_plate_rows(self, plate: int) -> IntArray:
        """Return the rows of the curves that have a well on `plate`."""
        return self.plate_wells.rows[self._find_plate_slice(plate)].astype(np.int64)

    def describe_plate_exclusions(self, plate: int) -> str:
        """Return which wells of `plate` are excluded, or "" if none is."""
        sample_count, control_count = self.excluded_well_counts[:, plate].tolist()
        if sample_count and sample_count >= self.plate_wells.well_counts[self._find_plate_slice(plate)].sum():
            return "whole plate"
        counts = {"well": sample_count, "control well": control_count}
        return ", ".join(format_count(count, noun) for noun, count in counts.items() if count)

    @cached_property
    def excluded_well_counts(self) -> IntArray:
        """The numbers of excluded sample wells (row 0) and control wells (row 1) on each plate."""
        plate_count = self.fitted.sizes["plates"]
        sample_counts = control_counts = np.zeros(plate_count, np.int64)

        def count_samples(block: VariableBlock) -> IntArray:
            plate = block.values["well_plate"]
            return np.bincount(plate[(block.values[EXCLUSION_COUNT_VARIABLE] > 0) & (plate >= 0)], None, plate_count)

        if EXCLUSION_COUNT_VARIABLE in self.fitted.variables:
            sample_counts = np.sum(scan_blocks(self.fitted, ["well_plate", EXCLUSION_COUNT_VARIABLE], count_samples), 0)
        if "control_weight" in self.fitted.variables:
            is_excluded = self.fitted["control_weight"].to_numpy() == 0
            control_counts = np.bincount(self.fitted["control_plate"].to_numpy()[is_excluded], None, plate_count)
        return np.array([sample_counts, control_counts])

    @cached_property
    def plate_wells(self) -> PlateWells:
        """The measured sample wells, grouped by plate and curve."""
        points_per_curve = self.fitted["well_plate"].size // self.curve_count

        def count_pairs(block: VariableBlock) -> pd.Series:
            plate = block.values["well_plate"]
            pairs = plate.astype(np.int64) * self.curve_count + block.get_flat_indices() // points_per_curve
            return pd.Series(pairs[(plate >= 0) & ~np.isnan(block.values["raw"])]).value_counts(sort=False)

        counts = pd.concat(scan_blocks(self.fitted, ["well_plate", "raw"], count_pairs)).groupby(level=0).sum()
        plates, rows = np.divmod(counts.index.to_numpy(), self.curve_count)
        return PlateWells(plates.astype(np.int32), rows.astype(np.uint32), counts.to_numpy(np.int32))

    def _find_plate_slice(self, plate: int) -> slice:
        plates = self.plate_wells.plates
        return slice(*np.searchsorted(plates, np.array([plate, plate + 1], plates.dtype)))


def _assign_derived_values(fitted: xr.Dataset) -> xr.Dataset:
    """Add `effect_from_untreated` and `excluded_count`, the two values of a curve that only the page shows."""
    status = fitted["status"].variable
    if EXCLUSION_COUNT_VARIABLE in fitted.variables:
        is_excluded = fitted[EXCLUSION_COUNT_VARIABLE].variable > 0
        excluded_count = is_excluded.sum([dim for dim in is_excluded.dims if dim not in status.dims])
    else:
        excluded_count = xr.zeros_like(status, np.int32)
    return fitted.assign(effect_from_untreated=_compute_effect_from_untreated(fitted), excluded_count=excluded_count)


def _compute_effect_from_untreated(fitted: xr.Dataset) -> xr.Variable:
    """Return each curve's largest fitted change, measured from the control level or else from its own baseline.

    Unlike the result `effect`, it includes the part of the change that precedes the lowest dose.
    """
    names = [EVIDENCE_PREFIX + field for field in ("start_response", "effect", "control")]
    variables = upgrade_results(fitted).variables
    if not variables.keys() >= set(names):
        return fitted["effect"].variable
    start, effect, control = (variables[name] for name in names)
    return (start + effect - control).fillna(effect)


def _scan_results(fitted: xr.Dataset, order: RankingOrder) -> tuple[dict[str, np.ndarray], FloatArray, Summary]:
    """Read the indexed results, the ranks by `order` and the summary in one pass, as each pass validates the store."""
    fitted = _assign_derived_values(fitted)
    full_effect_sign = get_full_effect_sign(fitted)
    names = [name for name in INDEXED_NAMES if name in fitted]

    def reduce_block(block: VariableBlock) -> tuple[VariableBlock, FloatArray, Summary]:
        compacted = block._replace(values={name: _compact_values(name, block.values[name]) for name in names})
        return compacted, order.compute_sort_keys(block, None, full_effect_sign), Summary.from_results(block.values)

    required_names = {*names, *order.required_result_names, "status", "model"}
    blocks, sort_keys, summaries = zip(*scan_blocks(fitted, required_names, reduce_block), strict=True)
    results = {}
    for name in names:
        values = np.empty(blocks[0].full_shape, blocks[0].values[name].dtype)
        for block in blocks:
            values[block.region] = block.values.pop(name).reshape(values[block.region].shape)
        results[name] = values.ravel()

    curve_count = count_curves(fitted)
    hit_rows = sort_key_columns(np.hstack(sort_keys))[-1].astype(np.int64)
    ranks = np.full(curve_count, np.nan, np.float32 if curve_count < 2**24 else float)
    ranks[hit_rows] = np.arange(1, len(hit_rows) + 1)
    return results, ranks, sum(summaries, Summary())


@np.errstate(over="ignore")
def _compact_values(name: str, values: np.ndarray) -> np.ndarray:
    """Convert the result `name` to the dtype in which the index stores it."""
    if name == "reason":
        return np.select([values == reason for reason in REASONS], np.arange(len(REASONS), dtype=np.uint8))
    if name == "excluded_count":
        return values.astype(np.int32)
    return values.astype(np.float32) if name in SINGLE_PRECISION_NAMES else values


def _load_rows(fitted: xr.Dataset, rows: IntArray) -> xr.Dataset:
    """Load the curves at `rows`. They are read in sorted order, so that each chunk is read once."""
    order = np.argsort(rows)
    return select_curves_by_index(fitted, rows[order]).compute().isel(curve=np.argsort(order))
