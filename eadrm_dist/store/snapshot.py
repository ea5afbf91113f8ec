"""A consistent view of a store, and atomic changes to it.

No store can write several keys atomically. A transaction therefore stages its chunks, then writes one record that
declares the whole change, and only then copies everything to its final keys. Readers that find the record see the
change as applied, and the next writer completes it.
"""

import json
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, Self

import numpy as np
import xarray as xr
import zarr
from zarr.abc.codec import ArrayArrayCodec
from zarr.buffer import cpu
from zarr.storage import StorePath

from eadrm_dist.errors import StoreError
from eadrm_dist.store.metadata import (
    CHUNK_INVENTORY_KEY,
    CONSOLIDATED_METADATA_KEYS,
    RECORDS_PREFIX,
    fetch_documents,
    is_group,
    join_key,
    make_compressors,
    make_dimension_kwargs,
    read_metadata_documents,
    suppress_format_warnings,
)
from eadrm_dist.store.overlays import STAGING_PREFIX, ChangeSet, StagingStore
from eadrm_dist.store.storage import ZARR_JSON, Storage, run_concurrently

CHANGE_SET_KEY = f"{RECORDS_PREFIX}/change.json"
MAX_NODE_DEPTH = 3  # the root, a named fit, and its arrays
# Every finished block then has its chunks, so a missing one was lost; and no write scans for fill values.
ARRAY_WRITE_CONFIG: Any = {"write_empty_chunks": True}


class Snapshot:
    """A store's metadata, held in memory. Zarr and xarray use `store`, whose writes take effect on `commit`."""

    def __init__(self, storage: Storage, *, use_consolidated: bool = False, group: str | None = None) -> None:
        self.storage = storage
        with self.wrap_metadata_errors():
            self.zarr_format, self._stored_documents = read_metadata_documents(
                storage, use_consolidated=use_consolidated, group=group
            )
        self._change = _read_change_set(storage)
        self.store = StagingStore(storage, self._stored_documents, self._change)

    @classmethod
    def open_for_reading(cls, storage: Storage, group: str | None = None) -> Self:
        """Open without the lock. Consolidated metadata is used only off the local disk, where requests are slow."""
        return cls(storage, use_consolidated=storage.local_directory is None, group=group)

    @classmethod
    def open_for_writing(cls, storage: Storage) -> Self:
        """Open under the lock, after completing or discarding the transaction of a killed writer."""
        change = _read_change_set(storage)
        _delete_partial_files(storage, change)
        if change != ChangeSet():
            _apply_change_set(storage, change)
        storage.delete_prefixes(STAGING_PREFIX)
        return cls(storage)

    def wrap_metadata_errors(self) -> AbstractContextManager[None]:
        """Convert a failure to decode metadata into `StoreError`."""
        remedy = "A screen is a Zarr group that xarray.open_zarr can open."
        return self.storage.wrap_decode_errors("the metadata", remedy)

    def get_members(self, path: str = "") -> dict[str, dict[str, Any]]:
        """Return the attributes of each array and group in the group at `path`, by name."""
        return {name: self.get_attributes(join_key(path, name)) for name in self.store.list_nodes(path)}

    def has_node(self, path: str) -> bool:
        """Return whether there is an array or a group at `path`."""
        parent, _, name = path.rpartition("/")
        return name in self.store.list_nodes(parent)

    def is_group(self, path: str) -> bool:
        """Return whether the node at `path` is a group."""
        return is_group(self.store.documents, path)

    def get_attributes(self, path: str) -> dict[str, Any]:
        """Return a copy of the attributes of the node at `path`, which is empty if there is no such node."""
        key = join_key(path, ZARR_JSON if self.zarr_format == 3 else ".zattrs")
        with self.wrap_metadata_errors():
            document = json.loads(self.store.documents.get(key) or "{}")
        return dict(document.get("attributes") or {} if self.zarr_format == 3 else document)

    def set_attributes(self, path: str, attributes: dict[str, Any]) -> None:
        """Replace all attributes of the node at `path`, unless they are unchanged."""
        if json.dumps(attributes, sort_keys=True) != json.dumps(self.get_attributes(path), sort_keys=True):
            with suppress_format_warnings():
                node = self._open_group(path) if self.is_group(path) else self.open_array(path)
                node.attrs.put(attributes)

    def set_coordinate(self, name: str, owner_path: str = "response", *, is_coordinate: bool = True) -> None:
        """Add `name` to, or remove it from, the `coordinates` attribute of `owner_path`, which xarray reads."""
        attributes = self.get_attributes(owner_path)
        coordinates = set(attributes.pop("coordinates", "").split()) - {name}
        if is_coordinate:
            coordinates.add(name)
        if coordinates:
            attributes["coordinates"] = " ".join(sorted(coordinates))
        self.set_attributes(owner_path, attributes)

    def open_array(self, path: str) -> zarr.Array:
        """Open an array whose writes are part of the transaction."""
        with self.wrap_metadata_errors(), suppress_format_warnings():
            array = zarr.open_array(self.store, path=path, mode="r+", zarr_format=self.zarr_format)
        return array.with_config(ARRAY_WRITE_CONFIG)

    def create_array(
        self,
        path: str,
        template: xr.Variable,
        chunks: tuple[int, ...],
        fill_value: object = None,
        filters: Sequence[ArrayArrayCodec] = (),
    ) -> zarr.Array:
        """Create an empty array like `template`, replacing any other. Text is fixed-width only with a `fill_value`."""
        is_variable_length = template.dtype.kind in "OT" or (template.dtype.kind == "U" and fill_value is None)
        if template.dtype.kind == "f":
            fill_value = np.nan
        elif self.zarr_format == 2:
            fill_value = None  # xarray would treat it as a mask, and decode flags and text as NaN

        separator: Literal["/", "."] = "/" if self.zarr_format == 3 else "."
        if is_replacement := self.has_node(path):
            # With other chunk keys, the old chunks stay intact for readers of the old metadata.
            old_array = self.open_array(path)
            has_nested_keys = "/" in old_array.metadata.encode_chunk_key((0, 0))
            separator = "." if has_nested_keys or old_array.ndim < template.ndim else "/"
        with suppress_format_warnings():
            return zarr.create_array(
                self.store,
                name=path,
                shape=template.shape,
                chunks=tuple(max(1, extent) for extent in chunks),
                dtype=str if is_variable_length else template.dtype,
                fill_value=fill_value,
                filters=list(filters) or "auto",
                compressors=make_compressors(self.zarr_format),
                chunk_key_encoding={"name": "default" if self.zarr_format == 3 else "v2", "separator": separator},
                config=ARRAY_WRITE_CONFIG,
                zarr_format=self.zarr_format,
                overwrite=is_replacement,
                **make_dimension_kwargs(template.dims, template.attrs, self.zarr_format),
            )

    def update_shape_and_units(self, path: str, template: xr.Variable) -> zarr.Array:
        """Give the array at `path` the shape and the `units` attribute of `template`."""
        attributes = self.get_attributes(path)
        attributes.pop("units", None)
        if "units" in template.attrs:
            attributes["units"] = template.attrs["units"]
        self.set_attributes(path, attributes)
        return self.resize_array(path, template.shape)

    def resize_array(self, path: str, shape: tuple[int, ...]) -> zarr.Array:
        """Open the array at `path`, resized to `shape`."""
        if (array := self.open_array(path)).shape != shape:
            with suppress_format_warnings():
                array.resize(shape)
        return array

    def make_write_through_array(self, array: zarr.Array) -> zarr.Array:
        """Return a handle of `array` whose reads and writes bypass the transaction."""
        store_path = StorePath(self.storage.store, array.path)
        return zarr.Array(zarr.AsyncArray(array.metadata, store_path, config=ARRAY_WRITE_CONFIG))

    def remove_nodes(self, *paths: str) -> None:
        """Delete everything below `paths`."""
        run_concurrently(map(self.store.delete_dir, paths))

    def read_record(self, key: str) -> Any:
        """Return the JSON record at `key`, or None if there is none."""
        return self.read_records([key])[0]

    def read_records(self, keys: Collection[str]) -> list[Any]:
        """Return the JSON record at each key, or None. Those not read before are fetched concurrently."""
        documents = self.store.documents
        self._stored_documents.update(fetch_documents(self.storage, [key for key in keys if key not in documents]))
        return [_parse_record(self.storage, key, documents[key]) for key in keys]

    def write_record(self, key: str, record: Any) -> None:
        """Write a JSON record, or delete it if `record` is None."""
        self._change.documents[key] = None if record is None else json.dumps(record)

    def commit(self) -> None:
        """Apply all changes so far atomically. Nothing is written if nothing has changed."""
        with self.wrap_metadata_errors(), suppress_format_warnings():
            zarr.consolidate_metadata(self.store, zarr_format=self.zarr_format)
        change = self._change
        if change.chunks or change.cleared:
            self._update_chunk_inventory()
        change.documents = {
            key: text
            for key, text in change.documents.items()
            if text != self._stored_documents.get(key, "") or change.is_cleared(key)
        }
        if change != ChangeSet():
            self.storage.write_json(CHANGE_SET_KEY, vars(change))
            _apply_change_set(self.storage, change)
        self._stored_documents.update(change.documents)
        vars(change).update(vars(ChangeSet()))  # in place, since open arrays refer to it

    def _update_chunk_inventory(self) -> None:
        change = self._change
        listed_keys = self.storage.read_json(CHUNK_INVENTORY_KEY) or []
        kept_keys = {key for key in listed_keys if key not in change.documents and not change.is_cleared(key)}
        self.write_record(CHUNK_INVENTORY_KEY, sorted(kept_keys | change.chunks.keys()) or None)

    def _open_group(self, path: str) -> zarr.Group:
        return zarr.open_group(self.store, path=path, zarr_format=self.zarr_format, use_consolidated=False)


def read_committed_records(storage: Storage, keys: Collection[str]) -> list[Any]:
    """Return what `Snapshot.read_records` of a new snapshot would, without reading any Zarr metadata."""
    documents = _read_change_set(storage).documents
    documents = fetch_documents(storage, keys) | documents
    return [_parse_record(storage, key, documents[key]) for key in keys]


def _parse_record(storage: Storage, key: str, text: str | None) -> Any:
    with storage.wrap_decode_errors(f"the record {key}", "Restore it from a copy."):
        return json.loads(text or "null")


def _read_change_set(storage: Storage) -> ChangeSet:
    """Return the change that is declared but not yet fully applied, which is normally empty."""
    return ChangeSet(**storage.read_json(CHANGE_SET_KEY) or {})


def _delete_partial_files(storage: Storage, change: ChangeSet) -> None:
    """Delete the temporary files of metadata, records and `change` that Zarr had yet to rename when it was killed."""
    if (root := storage.local_directory) is None:
        return
    paths = [path for depth in range(MAX_NODE_DEPTH) for path in root.glob("*/" * depth + "*z*.*.partial")]
    paths += [path for path in (root / RECORDS_PREFIX).rglob("*.partial") if path.parent.parent.name != "lock"]
    for directory in {(root / key).parent for key in change.chunks}:
        paths += directory.glob("*.partial")
    storage.delete_keys({path.relative_to(root).as_posix() for path in paths})


def _apply_change_set(storage: Storage, change: ChangeSet) -> None:
    """Copy a declared change to its final keys. This is idempotent."""
    store = storage.store

    async def copy_staged_chunk(key: str) -> None:
        staged_key = f"{STAGING_PREFIX}/{key}"
        if (chunk := await store.get(staged_key, cpu.buffer_prototype)) is None:
            raise StoreError(f"{storage} has lost {staged_key} in the middle of a change. Restore it from a copy.")
        await store.set(key, chunk)

    documents = {key: cpu.Buffer.from_bytes(text.encode()) for key, text in change.documents.items() if text}
    # Plain xarray reads the consolidated metadata, so writing it last hides a partial change.
    last_keys = [key for key in documents if key in CONSOLIDATED_METADATA_KEYS.values()]
    with storage.wrap_io_errors("write to"):
        run_concurrently(map(copy_staged_chunk, change.chunks))
        run_concurrently(store.set(key, buffer) for key, buffer in documents.items() if key not in last_keys)
        run_concurrently(store.set(key, documents[key]) for key in last_keys)

    storage.delete_keys(key for key in change.documents if key not in documents)
    written_keys = {*documents, *change.chunks}
    refilled_paths = [path for path in change.cleared if any(key.startswith(f"{path}/") for key in documents)]
    storage.delete_keys([key for path in refilled_paths for key in storage.list_keys(path) if key not in written_keys])
    storage.delete_prefixes(*(path for path in change.cleared if path not in refilled_paths))
    storage.delete_keys([CHANGE_SET_KEY])
    if change.chunks or change.cleared:
        storage.delete_prefixes(STAGING_PREFIX)
