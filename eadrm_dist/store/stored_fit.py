"""One fit's part of a store: its group, the arrays and attributes in it, and its records."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any, Self

import xarray as xr
import zarr

from eadrm_dist.core.schema import (
    COMPLETE_ATTRIBUTE,
    FIT_ATTRIBUTE_NAMES,
    SETTINGS_ATTRIBUTE,
    is_fit_complete,
    is_result,
)
from eadrm_dist.core.screen import EXCLUSION_COUNT_VARIABLE
from eadrm_dist.core.variables import RESULT_VARIABLES
from eadrm_dist.errors import StoreError
from eadrm_dist.settings import Settings
from eadrm_dist.store import StoreLocation, legacy_formats
from eadrm_dist.store.exclusions import ExclusionLog
from eadrm_dist.store.metadata import (
    CHUNK_INVENTORY_KEY,
    METADATA_FILES_BY_FORMAT,
    BlockMarkers,
    Manifest,
    check_format_version,
    format_block_name,
    get_records_prefix,
    join_key,
)
from eadrm_dist.store.snapshot import Snapshot
from eadrm_dist.store.storage import Storage

_ROOT_CHUNK_KEY_PATTERN = re.compile(r"([^/]+)/[c\d][\d./]*")  # the group is the name of an array at the root


class StoredFit:
    """The fit `name` in a snapshot, in the current format. Changes take effect when the snapshot is committed."""

    def __init__(self, snapshot: Snapshot, name: str | None = None) -> None:
        self.snapshot = snapshot
        self.storage = snapshot.storage
        self.name = name
        self.path = name or ""
        self.records_prefix = get_records_prefix(name)
        self.manifest_key = f"{self.records_prefix}/manifest.json"

    @classmethod
    def from_location(cls, location: StoreLocation, name: str | None = None) -> Self:
        """Open a fit for reading. It need not exist."""
        return cls(Snapshot.open_for_reading(Storage.from_location(location), name), name)

    def __str__(self) -> str:
        return f"the fit {self.name!r} in {self.storage}" if self.name else f"the fit in {self.storage}"

    def open_dataset(self, drop_variables: Collection[str] = ()) -> xr.Dataset:
        """Open the fit's group without indexes or Dask graphs, whose size would grow with the screen's."""
        with self.snapshot.wrap_metadata_errors():
            dataset = xr.open_zarr(
                self.snapshot.store,
                group=self.path,
                consolidated=False,
                zarr_format=self.snapshot.zarr_format,
                drop_variables=list(drop_variables),
                chunks=None,
                create_default_indexes=False,
            )
        return legacy_formats.upgrade_metadata(dataset)

    def open_inputs(self) -> xr.Dataset:
        """Open the root group without the unnamed fit's results, which may no longer have the screen's shape."""
        snapshot = self.snapshot
        root = StoredFit(snapshot)
        root._check_lost_inputs()
        if snapshot.has_node(EXCLUSION_COUNT_VARIABLE) and snapshot.has_node("response"):
            # xarray's `append_dim` extends the responses but not the mask.
            snapshot.resize_array(EXCLUSION_COUNT_VARIABLE, snapshot.open_array("response").shape)
        dataset = root.open_dataset(drop_variables=root.list_result_names())
        dataset.attrs = _drop_fit_attributes(dataset.attrs)
        return dataset

    def open_results(self) -> xr.Dataset:
        """Open only the fit's results."""
        return self.open_dataset(drop_variables=self.snapshot.get_members(self.path).keys() - self.list_result_names())

    def open_array(self, name: str) -> zarr.Array:
        """Open the array `name` in the fit's group."""
        return self.snapshot.open_array(join_key(self.path, name))

    def list_result_names(self) -> list[str]:
        """List the arrays that the fit created. A copy that xarray wrote has no manifest, so attributes decide."""
        marked_names = self._list_marked_arrays()
        if manifest := self.read_manifest():
            return [name for name in marked_names if name in manifest.results]
        return marked_names if self.get_attributes() else []

    def has_results(self) -> bool:
        """Return whether the fit has begun to write results."""
        return "status" in self.list_result_names()

    def list_named_fits(self) -> list[str]:
        """List the names of all named fits in the store."""
        return [
            name
            for name, attributes in self.snapshot.get_members().items()
            if self.snapshot.is_group(name)
            and (
                SETTINGS_ATTRIBUTE in attributes or _is_result("status", self.snapshot.get_attributes(f"{name}/status"))
            )
        ]

    def read_manifest(self) -> Manifest | None:
        """Return the fit's manifest. A copy that xarray wrote has none."""
        if (record := self.snapshot.read_record(self.manifest_key)) is None:
            return None
        check_format_version(record["format_version"], self.storage)
        return Manifest(**legacy_formats.upgrade_manifest(record, self._list_marked_arrays))

    def get_markers(self, manifest: Manifest) -> BlockMarkers:
        """Return the completion markers of the blocks that `manifest` describes."""
        format_name = legacy_formats.LEGACY_BLOCK_NAME_FUNCTIONS.get(manifest.format_version, format_block_name)
        return BlockMarkers(self.storage, self.records_prefix, manifest.blocks, format_name)

    def list_active_exclusion_numbers(self) -> list[int]:
        """List the numbers of the store's exclusions that have not been undone."""
        return [entry.number for entry in ExclusionLog(self.snapshot).active_entries]

    def get_attributes(self) -> dict[str, Any]:
        """Return the fit's attributes. Adding a variable with xarray drops them; they are then rebuilt from records."""
        attributes = {key: value for key, value in self._get_group_attributes().items() if key in FIT_ATTRIBUTE_NAMES}
        check_format_version(attributes.get("eadrm_format_version", 0), self.storage)
        if attributes or not (manifest := self.read_manifest()):
            return attributes
        attributes = {
            SETTINGS_ATTRIBUTE: json.dumps(manifest.settings),
            "eadrm_seed": manifest.settings["seed"],
            "eadrm_version": manifest.version,
            "eadrm_format_version": manifest.format_version,
        }
        if len(self.get_markers(manifest).list_marked_blocks("closed")) == len(manifest.blocks):
            attributes[COMPLETE_ATTRIBUTE] = 1
        return attributes

    def read_settings(self) -> Settings | None:
        """Return the fit's settings, or None if it has not begun."""
        if manifest := self.read_manifest():
            return Settings.from_json(json.dumps(manifest.settings))
        # A copy of only the inputs may have kept all of a fit's attributes; `delete_results` leaves just this one.
        attributes = self.get_attributes()
        text = attributes.get(SETTINGS_ATTRIBUTE)
        return Settings.from_json(text) if text and (len(attributes) == 1 or self.list_result_names()) else None

    def is_complete(self) -> bool:
        """Return whether the fit is marked as complete."""
        return is_fit_complete(self.get_attributes())

    def make_not_found_error(self) -> StoreError:
        """Return the error for a fit that does not exist, which lists those that do."""
        missing = f"no fit named {self.name!r}" if self.name else "no unnamed fit"
        if names := self.list_named_fits():
            return StoreError(f"{self.storage} has {missing}. Choose one with --name (name=): {', '.join(names)}.")
        return StoreError(f"{self.storage} has {missing if self.name else 'no results'}. Run `eadrm fit` on it first.")

    def check_name_conflicts(self, array_names: Collection[str]) -> None:
        """Raise `StoreError` if the fit's group, or one of `array_names` in it, would replace the user's data."""
        if self.name and self.name not in self.list_named_fits() and not self.storage.is_empty(self.path):
            raise StoreError(f"{self.storage} holds something else under {self.name!r}. Give the fit another name.")
        result_names = self.list_result_names()
        new_names = {name.casefold(): name for name in array_names if name not in result_names}
        for user_name in sorted(self.snapshot.get_members(self.path).keys() - result_names):
            # On a case-insensitive file system, as on macOS and Windows, `EC50` and `ec50` are one directory.
            if (new_name := new_names.get(user_name.casefold())) and self._has_stored_node(new_name):
                raise StoreError(f"{self.storage} has its own {user_name!r}, and a result takes that name. Use --name.")

    def delete_results(self, next_settings: Settings) -> None:
        """Delete the fit's arrays, records and attributes, and record only the settings of the fit that follows.

        If the run is killed now, the next one inherits them, and does not mistake a named fit's group for the user's.
        """
        array_paths = [join_key(self.path, name) for name in self.list_result_names()]
        self.snapshot.remove_nodes(self.records_prefix, *array_paths)
        self.set_attributes({SETTINGS_ATTRIBUTE: next_settings.to_json()})

    def write_manifest(self, manifest: Manifest) -> None:
        """Replace the fit's manifest."""
        self.snapshot.write_record(self.manifest_key, vars(manifest))

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        """Replace the fit's attributes, and keep the user's."""
        self.snapshot.set_attributes(self.path, _drop_fit_attributes(self._get_group_attributes()) | dict(attributes))

    def _check_lost_inputs(self) -> None:
        """Raise `StoreError` if an input in the chunk inventory is gone. Without `weight`, a refit would be wrong."""
        matches = map(_ROOT_CHUNK_KEY_PATTERN.fullmatch, self.storage.read_json(CHUNK_INVENTORY_KEY) or ())
        absent_names = {match[1] for match in matches if match} - set(self.snapshot.store.list_nodes(""))
        manifest = self.read_manifest() if absent_names else None
        for name in sorted(absent_names.difference(RESULT_VARIABLES, manifest.results if manifest else ())):
            if not self._has_stored_node(name):  # a writer may have added it since the snapshot was taken
                raise StoreError(
                    f"{self.storage} has lost the array `{name}`. Restore it from a copy, or import the screen again. "
                    f"If you deleted it on purpose, delete {CHUNK_INVENTORY_KEY} from the store."
                )

    def _get_group_attributes(self) -> dict[str, Any]:
        return legacy_formats.upgrade_group_attributes(self.snapshot.get_attributes(self.path))

    def _list_marked_arrays(self) -> list[str]:
        members = self.snapshot.get_members(self.path)
        return [name for name, attributes in members.items() if _is_result(name, attributes)]

    def _has_stored_node(self, name: str) -> bool:
        """Ask the storage itself, which may ignore letter case."""
        file_names = METADATA_FILES_BY_FORMAT[self.snapshot.zarr_format]
        return self.storage.has_any_key(*(f"{join_key(self.path, name)}/{file_name}" for file_name in file_names))


def _is_result(name: str, stored_attributes: Mapping[str, Any]) -> bool:
    return is_result(name, legacy_formats.upgrade_array_attributes(name, stored_attributes))


def _drop_fit_attributes(attributes: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in attributes.items() if key not in FIT_ATTRIBUTE_NAMES}
