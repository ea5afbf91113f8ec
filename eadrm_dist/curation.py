"""`exclude` and `exclusions`: masking points and control wells in a store, and renormalising the affected plates."""

import difflib
import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import numpy as np
import xarray as xr

from eadrm_dist.analysis.selection import select
from eadrm_dist.core import units
from eadrm_dist.core.packed_labels import unpack_labels
from eadrm_dist.core.points import BoolArray, FloatArray, IntArray
from eadrm_dist.core.screen import EXCLUSION_COUNT_VARIABLE, Screen
from eadrm_dist.errors import InputError, SettingsError
from eadrm_dist.pipeline.blocks import BlockGrid, choose_block_size
from eadrm_dist.settings import Settings
from eadrm_dist.store import StoreLocation
from eadrm_dist.store.exclusions import Exclusion, ExclusionLog, ExclusionTargets
from eadrm_dist.store.lock import open_transaction
from eadrm_dist.store.snapshot import Snapshot
from eadrm_dist.store.storage import Storage
from eadrm_dist.store.stored_fit import StoredFit
from eadrm_dist.tables.building.plates import SCALED_TO_LOWEST_ATTRIBUTE, PlateControls, normalise_plates
from eadrm_dist.tables.columns import name_patterns
from eadrm_dist.tables.formats import HEADING_ATTRIBUTE
from eadrm_dist.tables.wells import format_well_name, parse_well_name

logger = logging.getLogger(__name__)

DOSE_RELATIVE_TOLERANCE = 5e-3  # the rounding error of three significant digits
POSITION_COORDINATE = "eadrm_position"
MAX_DISPLAYED_VALUES = 6
MAX_SUGGESTED_PLATES = 3


def exclude(
    location: StoreLocation,
    select: Mapping[str, object] | None = None,
    *,
    dose: float | str | None = None,
    well: str | None = None,
    positions: Sequence[int] | None = None,
    points: Sequence[int] | None = None,
    reason: str = "",
    undo: bool = False,
    number: int | None = None,
) -> list[Exclusion]:
    """Mask points, curves, plates or control wells in a store. No measurement is deleted.

    The store's fits are then out of date. The next run of each searches only the blocks that changed.

    Parameters
    ----------
    location : path, URL or zarr store
        The store.
    select : dict, optional
        A value, or a list of values, for each label of the curves. The label `plate` names plates.
    dose : float or str, optional
        Only the points at this dose: in the store's unit, or with one, as in ``"100 nM"``.
    well : str, optional
        Only this well, such as ``"B07"``. If it is a control, its plate is normalised again without it.
    positions, points : list of int, optional
        Only the curves at these positions in the screen, and the points at these positions in a curve, from 0 and in
        C order.
    reason : str
        The reason, for the record.
    undo : bool
        Undo the exclusion of exactly this selection, or else all that lie within it.
    number : int, optional
        With `undo`, the exclusion's number in the record, instead of a selection.

    Returns
    -------
    list of Exclusion
        The entries that were made or undone. It is empty if exactly this selection was excluded already.

    Examples
    --------
    >>> [exclusion] = ed.exclude("screen.zarr", {"plate": "P1"}, well="A01", reason="dry well")
    >>> exclusion.points, exclusion.control_wells
    (0, 1)
    """
    if not isinstance(select, Mapping | None):
        raise SettingsError(f'Select with a dict of labels, such as {{"compound": "X"}}, not with {select!r}.')
    selection = ExclusionFilter(select or {}, dose, well, positions, points)
    description = str(selection)
    if number is not None and (not undo or description):
        raise SettingsError("A number names the exclusion to undo: give it with --undo (undo=True) and nothing else.")
    if number is None and not description:
        raise SettingsError("Nothing is selected. Give --select LABEL=VALUE, --dose or --well.")

    with open_transaction(Storage.from_location(location)) as snapshot:
        inputs = StoredFit(snapshot).open_inputs()
        log = ExclusionLog(snapshot)
        if number is not None:
            changed_entries = _undo_entries(snapshot, log, [_find_entry_by_number(log, number)])
        else:
            with snapshot.storage.wrap_decode_errors("the screen", "Restore the damaged chunk from a copy."):
                targets = selection.find_targets(inputs)
            if undo:
                changed_entries = _undo_entries(snapshot, log, _find_entries_within(log, targets, description))
            else:
                counts = (len(targets.flat_indices), len(targets.control_weights))
                entry = Exclusion(log.next_number, description, str(reason), *counts, _get_timestamp())
                changed_entries = _add_entry(snapshot, log, entry, targets, Screen.from_dataset(inputs))
        if changed_entries:
            log.write_records()
        return changed_entries


def exclusions(location: StoreLocation, *, position: int | None = None) -> list[Exclusion]:
    """Return a store's record of exclusions, including those that were undone.

    Parameters
    ----------
    location : path, URL or zarr store
        The store.
    position : int, optional
        Return only the active exclusions that mask a point of the curve at this position.

    Returns
    -------
    list of Exclusion

    Examples
    --------
    >>> added = ed.exclude("screen.zarr", {"compound": "X"}, dose=10, reason="precipitate")
    >>> [(exclusion.what, exclusion.reason) for exclusion in ed.exclusions("screen.zarr")]
    [('compound=X, dose=10', 'precipitate')]
    """
    snapshot = Snapshot.open_for_reading(Storage.from_location(location))
    log = ExclusionLog(snapshot)
    if position is None:
        return log.entries
    if not log.active_entries:
        return []
    screen = Screen.from_dataset(StoredFit(snapshot).open_inputs())
    if not 0 <= position < screen.curve_count:
        return []
    curve = dict(zip(screen.curve_dims, np.unravel_index(position, screen.shape), strict=True))
    indices = np.ix_(*([curve[dim]] if dim in curve else range(size) for dim, size in screen.response.sizes.items()))
    flat_indices = np.ravel(np.ravel_multi_index(indices, screen.response.shape))
    return list(log.find_overlapping(ExclusionTargets(screen.response.shape, flat_indices, {})))


def _add_entry(
    snapshot: Snapshot, log: ExclusionLog, entry: Exclusion, targets: ExclusionTargets, screen: Screen
) -> list[Exclusion]:
    """Apply a new exclusion and return it, unless an active one has the same targets."""
    overlapping = log.find_overlapping(targets).values()
    if any(len(other) == len(targets) == other.count_overlap(targets) for other in overlapping):
        return []
    # A well that is masked already has the weight 0 now, and its original weight in the earlier exclusion.
    original_weights = {well: weight for other in overlapping for well, weight in other.control_weights.items()}
    control_weights = {well: original_weights.get(well, weight) for well, weight in targets.control_weights.items()}
    targets = replace(targets, control_weights=control_weights)
    log.add_entry(entry, targets, screen)
    renormalise_responses(snapshot, dict.fromkeys(control_weights, 0.0), targets)
    return [entry]


def _undo_entries(snapshot: Snapshot, log: ExclusionLog, entries: list[Exclusion]) -> list[Exclusion]:
    """Undo `entries`, and return them with the time of that."""
    undone_entries = []
    targets_by_entry = log.read_targets(entries)
    for entry in entries:
        undone_entries.append(replace(entry, undone=_get_timestamp()))
        log.undo_entry(undone_entries[-1], targets_by_entry.get(entry))
        targets = targets_by_entry[entry]
        masked_wells = log.read_masked_control_weights() if targets.control_weights else {}
        restored_weights = {
            well: weight for well, weight in targets.control_weights.items() if well not in masked_wells
        }
        renormalise_responses(snapshot, restored_weights, targets)
    return undone_entries


def _find_entry_by_number(log: ExclusionLog, number: int) -> Exclusion:
    for entry in log.active_entries:
        if entry.number == number:
            return entry
    raise InputError(f"No active exclusion has the number {number}. `eadrm exclude STORE` lists them.")


def _find_entries_within(log: ExclusionLog, targets: ExclusionTargets, description: str) -> list[Exclusion]:
    """Return the active exclusion of exactly `targets`, or else all that lie within them."""
    overlapping = log.find_overlapping(targets)
    contained = [entry for entry, other in overlapping.items() if other.count_overlap(targets) == len(other)]
    if contained:
        return [entry for entry in contained if len(overlapping[entry]) == len(targets)] or contained
    if larger := next(iter(overlapping), None):
        raise InputError(
            f"{description} is only a part of exclusion {larger.number}, {larger.what}. "
            f"Undo that with --undo --number {larger.number}, and exclude again what is to stay out."
        )
    raise InputError(f"Nothing with {description} is excluded. `eadrm exclude STORE` lists what is.")


def _get_timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass(frozen=True)
class ExclusionFilter:
    """The selection arguments of `exclude`. A point must match all that are not None."""

    labels: Mapping[str, object]
    dose: float | str | None
    well: str | None
    positions: Sequence[int] | None
    points: Sequence[int] | None

    def __post_init__(self) -> None:
        if self.dose is not None and self.well is not None:
            raise SettingsError("Give a dose or a well, not both.")
        if self.well is not None and not self._well_position:
            raise SettingsError(f"{self.well!r} is not a well name. Give its row and column, such as B07.")

    def __str__(self) -> str:
        criteria = {"dose": self.dose, "well": self.well, "position": self.positions, "point": self.points}
        pairs = (*self.labels.items(), *criteria.items())
        listed = [(name, _list_as_strings(value)) for name, value in pairs if value is not None]
        return ", ".join(
            f"{name}={'/'.join(values[:MAX_DISPLAYED_VALUES])}{'/...' * (len(values) > MAX_DISPLAYED_VALUES)}"
            for name, values in listed
        )

    def find_targets(self, inputs: xr.Dataset) -> ExclusionTargets:
        """Return the matching points and control wells. Only labels, and blocks with a selected curve, are read."""
        inputs = unpack_labels(inputs, self.labels)
        screen = Screen.from_dataset(inputs)
        curve_labels, plate_indices = self._split_labels(inputs)
        if self.well is not None and "well_row" not in inputs.variables:
            raise InputError(
                "The store has no wells, as it was imported with neither a plate map (--layout) nor --negative. "
                "Name the point by its dose instead (--dose)."
            )
        curve_mask = self._match_curves(inputs, screen, curve_labels)
        blocks = BlockGrid.from_screen(screen, choose_block_size(screen, Settings()))
        dims = screen.response.dims
        flat_indices = [np.zeros(0, np.int64)]
        for region in map(blocks.get_region, range(len(blocks))):
            if curve_mask[region].to_numpy().any():
                indexers = dict(zip(screen.curve_dims, region, strict=True))
                point_mask = curve_mask[region] & self._match_points(inputs.isel(indexers), screen, plate_indices)
                offsets = [[indexers[dim].start if dim in indexers else 0] for dim in dims]
                indices = np.add(np.nonzero(point_mask.transpose(*dims).to_numpy()), offsets)
                flat_indices.append(np.asarray(np.ravel_multi_index(tuple(indices), screen.response.shape)))
        control_weights = self._match_control_wells(inputs, curve_mask, plate_indices)
        targets = ExclusionTargets(screen.response.shape, np.sort(np.concatenate(flat_indices)), control_weights)
        if not targets:
            raise InputError(f"No measurement has {self}.{self._format_dose_hint(screen, curve_mask)}")
        return targets

    @property
    def _well_position(self) -> tuple[int, int] | None:
        return None if self.well is None else parse_well_name(str(self.well).strip())

    def _split_labels(self, inputs: xr.Dataset) -> tuple[dict[str, object], IntArray | None]:
        """Return the curve labels under their variable names, and the indices of the named plates if there are any."""
        names_by_heading = {variable.attrs.get(HEADING_ATTRIBUTE): name for name, variable in inputs.variables.items()}
        curve_labels = {}
        plate_indices = None
        for key, values in self.labels.items():
            name = key if key in inputs.variables else str(names_by_heading.get(key, key))
            is_plate = key == "plates" or any(
                name_patterns.matches_pattern(pattern, key) for pattern in name_patterns.PLATE_PATTERNS
            )
            if is_plate and "well_plate" in inputs.variables:
                is_curve_label = key != "plates" and name in inputs.variables  # its value may name several plates
                with suppress(InputError) if is_curve_label else nullcontext():
                    plate_names = list(map(str, inputs["plates"].to_numpy()))
                    plate_indices = np.array([_find_plate(value, plate_names) for value in _list_as_strings(values)])
                    continue
            curve_labels[name] = values
        return curve_labels, plate_indices

    def _match_curves(self, inputs: xr.Dataset, screen: Screen, labels: Mapping[str, object]) -> xr.Variable:
        positions = xr.Variable(screen.curve_dims, np.arange(screen.curve_count).reshape(screen.shape))
        selected = select(inputs.assign_coords({POSITION_COORDINATE: positions}), **labels)
        has_labels = np.isin(positions, selected[POSITION_COORDINATE].to_numpy())
        return xr.Variable(positions.dims, has_labels & _match_positions(positions, self.positions, "curve"))

    def _match_points(self, block: xr.Dataset, screen: Screen, plate_indices: IntArray | None) -> xr.Variable:
        def load_variable(name: str) -> xr.Variable:
            return block.variables[name].to_base_variable().compute()

        point_shape = [screen.response.sizes[dim] for dim in screen.point_dims]
        positions = xr.Variable(screen.point_dims, np.arange(screen.points_per_curve).reshape(point_shape))
        doses = load_variable("dose")
        mask = load_variable("raw" if "control_raw" in block.variables else "response").notnull() & doses.notnull()
        mask = mask & xr.Variable(positions.dims, _match_positions(positions, self.points, "point"))
        if self.dose is not None:
            dose = _parse_dose(self.dose, screen.dose.attrs.get("units"))
            mask = mask & (abs(doses - dose) <= DOSE_RELATIVE_TOLERANCE * dose)
        if plate_indices is not None:
            well_plates = load_variable("well_plate")
            mask = mask & well_plates.copy(data=np.isin(well_plates, plate_indices))
        if well := self._well_position:
            mask = mask & (load_variable("well_row") == well[0]) & (load_variable("well_column") == well[1])
        return mask

    def _match_control_wells(
        self, inputs: xr.Dataset, curve_mask: xr.Variable, plate_indices: IntArray | None
    ) -> dict[int, float]:
        """Return the weight of each matching control well on a plate whose curves are all selected.

        Without a `well`, only day-0 wells match. A plate keeps the controls that normalise it alone, so that its
        masked points can still be shown.
        """
        if "control_raw" not in inputs.variables or self.dose is not None or self.points is not None:
            return {}
        if well := self._well_position:
            mask = (inputs["control_row"].to_numpy() == well[0]) & (inputs["control_column"].to_numpy() == well[1])
        elif plate_indices is not None and "control_is_day0" in inputs.variables:
            mask = inputs["control_is_day0"].to_numpy()
        else:
            return {}
        control_plates = inputs["control_plate"].to_numpy()
        if plate_indices is not None:
            mask = mask & np.isin(control_plates, plate_indices)
        if mask.any() and not curve_mask.all():
            well_plates = inputs["well_plate"].transpose(*curve_mask.dims, ...).to_numpy()
            is_selected = curve_mask.to_numpy()
            serves_selected = mask & np.isin(control_plates, well_plates[is_selected])
            mask = serves_selected & ~np.isin(control_plates, well_plates[~is_selected])
            if well and serves_selected.any() and not mask.any():
                raise InputError(
                    f"{format_well_name(well)} is a control well, which serves other curves too. "
                    "Name its plate instead: --select plate=NAME."
                )
        weights = inputs["control_weight"].to_numpy()
        return {int(index): float(weights[index]) for index in np.flatnonzero(mask)}

    def _format_dose_hint(self, screen: Screen, curve_mask: xr.Variable) -> str:
        """List the doses of the first selected curve, if a dose was asked for."""
        if self.dose is None or not curve_mask.any():
            return ""
        curve = screen.select_region(tuple(slice(index, index + 1) for index in np.argwhere(curve_mask.to_numpy())[0]))
        doses = ", ".join(f"{dose:.4g}" for dose in np.unique(curve.dose) if dose >= 0)
        return f" The first such curve has the doses {doses} {screen.dose.attrs.get('units', '')}".rstrip() + "."


def _list_as_strings(values: object) -> list[str]:
    return list(map(str, values if isinstance(values, set) else np.ravel(np.asarray(values, object))))


def _match_positions(positions: xr.Variable, selected: Sequence[int] | None, noun: str) -> BoolArray:
    """Return which of `positions` are `selected`; all are if that is None."""
    if selected is None:
        return np.full(positions.shape, True)
    if not np.isin(selected, positions).all():
        raise InputError(f"A {noun}'s position is an integer from 0 to {positions.size - 1:,}, got {selected!r}.")
    return np.isin(positions, selected)


def _find_plate(name: str, plate_names: list[str]) -> int:
    """Return the index of a plate. Its full name may start with its file's, which is needed only if ambiguous."""
    if name in plate_names:
        return plate_names.index(name)
    matches = [full_name for full_name in plate_names if full_name.endswith(f"|{name}")]
    if len(matches) > 1:
        raise InputError(f"Several plates are called {name!r}. Choose: {', '.join(matches)}.")
    if not matches:
        suggestions = difflib.get_close_matches(name, plate_names) or plate_names[:MAX_SUGGESTED_PLATES]
        raise InputError(f"No plate is called {name!r}. The store's plates include: {', '.join(suggestions)}.")
    return plate_names.index(matches[0])


def _parse_dose(dose: float | str, stored_unit: str | None) -> float:
    """Return `dose`, a number with an optional unit, in `stored_unit`."""
    number_text, unit = units.split_dose_unit(str(dose))
    try:
        value = float(number_text)
    except ValueError:
        raise SettingsError(f"{dose!r} is not a dose. Give a number, such as 0.1, or with its unit, 100nM.") from None
    if not unit:
        return value
    if not stored_unit:
        raise InputError(f"The store's doses have no unit. Give the number alone, not {dose!r}.")
    return float(units.convert_doses(np.array(value), unit, stored_unit))


def renormalise_responses(snapshot: Snapshot, control_weights: Mapping[int, float], targets: ExclusionTargets) -> None:
    """Set `control_weights`, and recompute the responses that depend on those wells or on the mask of `targets`."""
    inputs = StoredFit(snapshot).open_inputs()
    # Such curves are scaled to their lowest dose that is not masked.
    is_scaled = inputs["response"].attrs.get(SCALED_TO_LOWEST_ATTRIBUTE)
    if "control_raw" not in inputs.variables or not (control_weights or is_scaled):
        return
    old_controls = PlateControls.from_dataset(inputs)
    weights = np.array(inputs["control_weight"], float)
    weights[list(control_weights)] = list(control_weights.values())
    arrays = old_controls.control_arrays | {"control_weight": weights}
    new_controls = PlateControls(arrays, old_controls.scale, old_controls.average, old_controls.has_positive_controls)
    if len(unusable_plates := arrays["plates"][old_controls.is_usable & ~new_controls.is_usable]):
        message = "Plates left without usable controls, whose wells now have no response: %s."
        logger.warning(message, ", ".join(unusable_plates))
    inputs = inputs.assign_coords(_write_plate_coordinates(snapshot, new_controls))

    signals = (_stack_reference_signals(old_controls), _stack_reference_signals(new_controls))
    is_changed_plate = ~np.isclose(*signals, rtol=0, atol=0, equal_nan=True).all(axis=0)
    rescaled_curves = targets.indices[0] if is_scaled else np.zeros(0, int)
    response = snapshot.open_array("response")
    for start in range(0, response.shape[0], response.chunks[0]):
        rows = slice(start, start + response.chunks[0])
        block = inputs.isel(curve=rows)
        well_plates = block["well_plate"].to_numpy()
        is_changed = is_changed_plate[well_plates].any(axis=1, where=well_plates >= 0)
        is_changed |= np.isin(np.arange(len(well_plates)) + start, rescaled_curves)
        if is_changed.any():
            values = np.array(response[rows])
            is_erased_by_user = (
                np.isnan(values) & old_controls.is_usable[well_plates] & np.isfinite(block["raw"].to_numpy())
            )
            recomputed = _normalise_unmasked(block.isel(curve=is_changed))
            values[is_changed] = np.where(is_erased_by_user[is_changed], np.nan, recomputed)
            response[rows] = values


def _write_plate_coordinates(snapshot: Snapshot, controls: PlateControls) -> Mapping[str, xr.Variable]:
    """Write the control weights and the plate statistics, and return all of the plates' coordinates."""
    coordinates = controls.build_coordinates()
    for name, variable in coordinates.items():
        if not snapshot.has_node(name):
            snapshot.create_array(name, variable, variable.shape)
            snapshot.set_coordinate(name, owner_path="")
        if name == "control_weight" or name.startswith("plate_"):
            snapshot.open_array(name)[...] = variable.to_numpy()
    snapshot.set_attributes("plate_negative", snapshot.get_attributes("plate_negative") | {"average": controls.average})
    return coordinates


def _stack_reference_signals(controls: PlateControls) -> FloatArray:
    """Return all the signals that normalise each plate, as (signal, plate)."""
    signals = (controls.no_effect_signal, controls.full_effect_signal, controls.day0_signal)
    return np.array([signal for signal in signals if signal is not None])


def _normalise_unmasked(curves: xr.Dataset) -> np.ndarray:
    """Return the responses of `curves`, normalised as if their masked points had the weight 0."""
    if "weight" in curves.variables and EXCLUSION_COUNT_VARIABLE in curves.variables:
        curves = curves.assign(
            weight=curves["weight"].variable.where(curves[EXCLUSION_COUNT_VARIABLE].variable == 0, 0)
        )
    return normalise_plates(curves)["response"].to_numpy()
