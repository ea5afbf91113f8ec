"""Appending a table's curves and plates to a store, in the store's units, label names and layout."""

import logging
from collections.abc import Collection, Hashable

import numpy as np
import pandas as pd
import xarray as xr

from eadrm_dist.core import units
from eadrm_dist.core.labels import add_input_suffix
from eadrm_dist.core.points import IntArray
from eadrm_dist.core.screen import EXCLUSION_COUNT_VARIABLE, MAX_POINTS_PER_CURVE, RUN_VARIABLE, Screen
from eadrm_dist.errors import InputError
from eadrm_dist.store.array_resize import ArrayResizer
from eadrm_dist.store.snapshot import Snapshot
from eadrm_dist.store.stored_fit import StoredFit
from eadrm_dist.tables.append_validation import (
    check_compatible_responses,
    check_duplicate_curves,
    check_duplicate_plates,
)
from eadrm_dist.tables.building.assembly import MAX_PADDED_CELLS, PADDING_VALUES, RUN_LONG_NAME
from eadrm_dist.tables.formats import HEADING_ATTRIBUTE

logger = logging.getLogger(__name__)

DOSE_RELATIVE_TOLERANCE = 1e-3
MAX_WIDTH_GROWTH_FACTOR = 10  # beyond it, the padding of a store is limited to MAX_PADDED_CELLS
PLATE_DIMS = ("plates", "controls")
# A weight of 1 is harmless where there is no response, and is what absent weights meant for the stored curves.
APPEND_FILL_VALUES = frozendict({**PADDING_VALUES, "weight": 1, "control_weight": 1, EXCLUSION_COUNT_VARIABLE: 0})

type PointIndices = tuple[IntArray, IntArray]  # of the curve, and of the point within it


def append_screen(snapshot: Snapshot, new: xr.Dataset, *, allow_pooling: bool, source_name: str) -> None:
    """Stage the append of `new`. With `allow_pooling`, a curve that the store has already gains the new points."""
    stored = StoredFit(Snapshot(snapshot.storage)).open_inputs()
    screen = Screen.from_dataset(stored)
    if len(screen.curve_dims) != 1:
        raise InputError(
            f"A table's curves can join only a store with one dimension of curves, and this has {screen.curve_dims}. "
            "Extend it with xarray instead: to_zarr(store, append_dim=...)."
        )
    (curve_dim,) = screen.curve_dims
    if curve_dim not in stored.variables:
        stored = stored.assign_coords(xr.Coordinates({curve_dim: np.arange(screen.curve_count)}, indexes={}))

    check_compatible_responses(stored, new, source_name)
    new = _align_label_names(stored, _convert_dose_unit(stored, new), snapshot.get_members())
    stored_rows = _find_stored_rows(stored[curve_dim].to_numpy(), new["curve"].to_numpy())
    if "control_raw" in new.variables:
        check_duplicate_plates(stored, new)
    if "plates" not in stored.dims:
        new = new.drop_vars(["plates", "well_plate"], errors="ignore")
    if "plates" in new.dims:
        new = _renumber_plates(stored, new, stored_rows, source_name)
    check_duplicate_curves(stored, new, stored_rows, allow_pooling)
    if "weight" in stored.variables and "weight" not in new:
        new["weight"] = xr.ones_like(new["response"].variable)
    if RUN_VARIABLE in stored.variables or (stored_rows >= 0).any():
        new[RUN_VARIABLE] = _renumber_runs(stored, new, curve_dim, stored_rows)
    if screen.point_dims != ("point",):
        new = _align_to_dose_grid(stored, new)
    if curve_dim != "curve":
        new = new.rename({"curve": curve_dim})
    _write_curves(snapshot, stored, new, curve_dim, stored_rows)

    pooled_count = int((stored_rows >= 0).sum())
    suffix = f"; curves that gained points: {pooled_count:,}" if pooled_count else ""
    added_count = len(stored_rows) - pooled_count
    logger.info("Curves added to the %s there: %s%s.", f"{screen.curve_count:,}", f"{added_count:,}", suffix)


def _convert_dose_unit(stored: xr.Dataset, new: xr.Dataset) -> xr.Dataset:
    """Return `new` with its doses in the unit of `stored`."""
    stored_unit = stored["dose"].attrs.get("units")
    new_unit = new["dose"].attrs.get("units")
    if stored_unit and not new_unit:
        raise InputError(
            f"The store's doses are in {stored_unit}, and the table's have no unit. Give it with --dose-unit."
        )
    if new_unit and not stored_unit:
        raise InputError(
            f"The table's doses are in {new_unit}, and the store's have no unit. "
            "Import the store again with --dose-unit."
        )
    if not (new_unit and stored_unit):
        return new
    doses = units.convert_doses(new["dose"].to_numpy(), new_unit, stored_unit)
    return new.assign_coords(dose=new["dose"].variable.copy(data=doses))


def _align_label_names(stored: xr.Dataset, new: xr.Dataset, member_names: Collection[str]) -> xr.Dataset:
    """Give the labels of `new` the letter case of the stored ones, and a suffix if another member has their name."""
    curve_dims = set(Screen.from_dataset(stored).curve_dims)
    stored_labels = {
        str(name).casefold(): str(name)
        for name, variable in stored.variables.items()
        if set(variable.dims) <= curve_dims and name not in curve_dims
    }
    reserved_names = {str(name).casefold() for name in (*member_names, *stored.dims)} - stored_labels.keys()
    new_names = {}
    for name, label in new.coords.items():
        if label.dims == ("curve",) and name != "curve":
            free_name = add_input_suffix(str(name), lambda candidate: candidate.casefold() in reserved_names)
            new_names[name] = stored_labels.get(free_name.casefold(), free_name)
    return new.rename_vars(new_names)


def _find_stored_rows(stored_names: np.ndarray, new_names: np.ndarray) -> IntArray:
    """Return the index of each of `new_names` in `stored_names`, or −1."""
    keys = pd.Series(new_names, dtype=object)
    if stored_names.dtype.kind in "iu":  # far quicker than converting all stored names to text
        keys = keys.map(lambda name: int(name) if name.isdecimal() and str(int(name)) == name else name)
    elif stored_names.dtype.kind not in "OT":
        stored_names = stored_names.astype(str)
    matches = pd.Index(keys, object).get_indexer(pd.Index(stored_names.astype(object), object))
    rows = np.full(len(new_names), -1)
    rows[matches[matches >= 0]] = np.flatnonzero(matches >= 0)
    return rows


def _renumber_plates(stored: xr.Dataset, new: xr.Dataset, stored_rows: IntArray, source_name: str) -> xr.Dataset:
    """Number the plates of `new` after the stored ones, and prefix `source_name` to any name that is taken.

    Files often count their plates from 1, so a name alone does not make a plate a duplicate.
    """
    stored_names = list(map(str, stored["plates"].to_numpy()))
    plates_of_pooled_curves = stored["well_plate"].variable[stored_rows[stored_rows >= 0]].to_numpy()
    unique_names = []
    for name in new["plates"].to_numpy():
        if name in stored_names and stored_names.index(name) in plates_of_pooled_curves:
            raise InputError(
                f"The store has a plate {name!r} with the same curves already. If this is another plate, rename it."
            )
        unique_name = name
        while unique_name in stored_names:
            unique_name = f"{source_name}|{unique_name}"
        if unique_name != name:
            logger.warning("The store has another plate %r, so this one is called %r.", name, unique_name)
        unique_names.append(unique_name)

    def shift_indices(name: str) -> xr.Variable:
        return new[name].variable.copy(data=np.where(new[name] < 0, new[name], new[name] + len(stored_names)))

    coordinates = {name: shift_indices(name) for name in ("control_plate", "plate_culture") if name in new.variables}
    coordinates["plates"] = new["plates"].variable.to_base_variable().copy(data=np.array(unique_names, object))
    return new.assign(well_plate=shift_indices("well_plate")).assign_coords(coordinates)


def _renumber_runs(stored: xr.Dataset, new: xr.Dataset, curve_dim: Hashable, stored_rows: IntArray) -> xr.Variable:
    """Return the runs of `new`, numbered after those of the curves that they join. Points without one are in run 0."""
    runs = new.variables.get(RUN_VARIABLE, xr.zeros_like(new["response"].variable, np.int32))
    last_run = 0
    if RUN_VARIABLE in stored.variables:
        if stored[RUN_VARIABLE].dtype.kind not in "fiu":
            raise InputError(
                f"The store's `{RUN_VARIABLE}` is of type {stored[RUN_VARIABLE].dtype}, so a table's runs cannot "
                "follow it. Save the screen again with its runs as numbers."
            )
        pooled = stored.variables[RUN_VARIABLE].isel({curve_dim: stored_rows[stored_rows >= 0]}, missing_dims="ignore")
        last_run = int(np.fmax.reduce(pooled.to_numpy(), axis=None, initial=0))
    return xr.Variable(runs.dims, runs.data + last_run + 1, {"long_name": RUN_LONG_NAME})


def _align_to_dose_grid(stored: xr.Dataset, new: xr.Dataset) -> xr.Dataset:
    """Rearrange the points of `new` onto the (dose, replicate) grid that all stored curves share."""
    sizes = {dim: stored.sizes[dim] for dim in Screen.from_dataset(stored).point_dims}
    has_shared_grid = stored["dose"].dims == ("dose",) and "point" not in sizes
    grid = stored["dose"].to_numpy() if has_shared_grid else np.full(1, np.nan)
    doses = new["dose"].variable.set_dims(new["response"].sizes).to_numpy()
    curve_indices, point_indices = np.nonzero(~np.isnan(doses))
    distinct_doses, distinct_indices = np.unique(doses[curve_indices, point_indices], return_inverse=True)
    nearest_indices = np.abs(distinct_doses[:, None] - grid).argmin(axis=1)
    dose_indices = nearest_indices[distinct_indices]
    replicate_indices = pd.Series(dose_indices).groupby([curve_indices, dose_indices]).cumcount().to_numpy()
    has_grid_doses = np.allclose(grid[nearest_indices], distinct_doses, DOSE_RELATIVE_TOLERANCE, atol=0)
    if not has_grid_doses or replicate_indices.max() >= sizes.get("replicate", 1):
        raise InputError(
            f"The store's curves lie on a grid ({', '.join(f'{size} × {dim}' for dim, size in sizes.items())}), and "
            "the table has other doses or more replicates. Import all the tables into a new store, which has no grid."
        )
    grid_indices = (curve_indices, dose_indices, replicate_indices)[: 1 + len(sizes)]
    variables = {}
    for name, variable in new.items():
        if "point" in variable.dims:
            values = np.full((len(doses), *sizes.values()), PADDING_VALUES[str(name)], variable.dtype)
            values[grid_indices] = variable.to_numpy()[curve_indices, point_indices]
            variables[name] = xr.Variable(("curve", *sizes), values, variable.attrs)
    return new.drop_dims("point").assign(variables)


def _write_curves(
    snapshot: Snapshot, stored: xr.Dataset, new: xr.Dataset, curve_dim: Hashable, stored_rows: IntArray
) -> None:
    """Grow every array, write the new curves after the stored ones, and add the points of pooled curves."""
    is_pooled = stored_rows >= 0
    sizes: dict[Hashable, int] = {dim: stored.sizes[dim] + new.sizes[dim] for dim in PLATE_DIMS if dim in new.dims}
    sizes[curve_dim] = stored.sizes[curve_dim] + int((~is_pooled).sum())
    names = {*map(str, stored.variables), *map(str, new.variables)}
    if "point" not in new.dims or (not is_pooled.any() and _has_same_shared_doses(stored, new)):
        names.remove("dose")
    else:
        new = new.assign_coords(dose=new["dose"].variable.set_dims(new["response"].sizes))
        source_indices, target_indices = _locate_pooled_points(stored, new, curve_dim, stored_rows)
        max_point_count = max(new.sizes["point"], 1 + int(target_indices[1].max(initial=0)))
        _check_padding(stored.sizes["point"], max_point_count, sizes[curve_dim])
        sizes["point"] = max(stored.sizes["point"], max_point_count)

    resizer = ArrayResizer(snapshot, stored, sizes)
    new_curves = new.isel({curve_dim: ~is_pooled})
    for name in sorted(names):
        appended = new_curves.variables[name].to_base_variable() if name in new_curves.variables else None
        variable = stored.variables[name] if appended is None else appended
        is_new_array = not snapshot.has_node(name)
        if set(variable.dims) & sizes.keys():
            append_dim = next((dim for dim in PLATE_DIMS if dim in variable.dims), curve_dim)
            is_label = HEADING_ATTRIBUTE in variable.attrs
            resizer.extend_array(name, append_dim, appended, fill_value=APPEND_FILL_VALUES.get(name), is_label=is_label)
        if name in new.coords and (is_new_array or name == "dose") and name not in new.dims:
            snapshot.set_coordinate(name, owner_path="response" if curve_dim in variable.dims else "")
        if is_pooled.any() and appended is not None and "point" in appended.dims:
            indices = target_indices if stored["response"].dims[0] == curve_dim else target_indices[::-1]
            snapshot.open_array(name).vindex[indices] = new.variables[name].to_numpy()[source_indices]
    resizer.extend_results(curve_dim)


def _has_same_shared_doses(stored: xr.Dataset, new: xr.Dataset) -> bool:
    return stored["dose"].dims == new["dose"].dims == ("point",) and np.array_equal(stored["dose"], new["dose"])


def _locate_pooled_points(
    stored: xr.Dataset, new: xr.Dataset, curve_dim: Hashable, stored_rows: IntArray
) -> tuple[PointIndices, PointIndices]:
    """Return the indices in `new` of the points that stored curves gain, and their indices in the store.

    They follow the stored points, which must not move, since exclusions refer to them by index.
    """
    curve_indices, point_indices = np.nonzero(new["dose"].notnull().to_numpy() & (stored_rows >= 0)[:, None])
    pooled_rows, pooled_indices = np.unique(stored_rows[curve_indices], return_inverse=True)
    width = stored.sizes["point"]
    doses = stored["dose"].variable.isel({curve_dim: pooled_rows}, missing_dims="ignore").compute()
    has_dose = doses.set_dims({curve_dim: len(pooled_rows), "point": width}).notnull().to_numpy()
    point_counts = (has_dose * np.arange(1, width + 1)).max(axis=1)
    return (curve_indices, point_indices), (stored_rows[curve_indices], point_counts[pooled_indices] + point_indices)


def _check_padding(stored_width: int, max_point_count: int, curve_count: int) -> None:
    """Raise `InputError` if padding all curves to `max_point_count` points passes a limit."""
    max_cells = MAX_PADDED_CELLS["store"]
    is_mostly_padding = max_point_count > MAX_WIDTH_GROWTH_FACTOR * stored_width
    if max_point_count > MAX_POINTS_PER_CURVE or (is_mostly_padding and curve_count * max_point_count > max_cells):
        raise InputError(
            f"A curve would have {max_point_count:,} points, and all {curve_count:,} would be padded to that, which "
            f"passes the limit of {MAX_POINTS_PER_CURVE:,} points or {max_cells:,} cells. Give it a store of its own."
        )
