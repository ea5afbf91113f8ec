"""Zarr stores that hold back writes from an underlying store."""

import builtins
import json
from collections import ChainMap
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from typing import Self

from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, Store
from zarr.buffer import cpu

from eadrm_dist.errors import StoreError
from eadrm_dist.store.metadata import CHUNK_INVENTORY_KEY, RECORDS_PREFIX, MetadataDocuments, is_metadata_key
from eadrm_dist.store.storage import NODE_METADATA_FILES, ZARR_JSON, Storage

STAGING_PREFIX = f"{RECORDS_PREFIX}/draft"


@dataclass
class ChangeSet:
    """The writes of one transaction. The field names are stored."""

    documents: MetadataDocuments = field(default_factory=dict)  # Zarr's metadata and records; None deletes the key
    chunks: dict[str, None] = field(default_factory=dict)  # an ordered set of keys, staged below STAGING_PREFIX
    cleared: list[str] = field(default_factory=list)  # paths that lose every key that this change does not write

    def is_cleared(self, key: str) -> bool:
        """Return whether `key` lies below one of the `cleared` paths."""
        return key.startswith(tuple(f"{path}/" for path in self.cleared))


class _OverlayStore(Store):
    """A store whose every read goes through `get`, and every write through `set` or `delete`.

    It must not derive from Zarr's `WrapperStore`, which forwards each method that is not overridden straight to the
    wrapped store. `Store` has no reference to `storage`, so a method that Zarr adds later cannot bypass the overlay.
    """

    supports_writes = True
    supports_deletes = True
    supports_listing = True

    def __init__(self, storage: Storage) -> None:
        super().__init__()
        self.storage = storage

    def __eq__(self, value: object) -> bool:
        return self is value

    def with_read_only(self, read_only: bool = False) -> Self:
        view = copy(self)
        view._read_only = read_only
        return view

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> builtins.list[Buffer | None]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return await self.get(key, cpu.buffer_prototype) is not None

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        return self.storage.store.list_prefix(prefix)

    def list_dir(self, prefix: str) -> AsyncIterator[str]:
        return self.storage.store.list_dir(prefix)


class DeferredRootStore(_OverlayStore):
    """Keeps the root document in memory, so that no reader opens a new store before it is complete."""

    def __init__(self, storage: Storage) -> None:
        super().__init__(storage)
        self.deferred: dict[str, Buffer] = {}

    async def get(self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None) -> Buffer | None:
        if key == ZARR_JSON:
            return self.deferred.get(key)
        return await self.storage.store.get(key, prototype, byte_range)

    async def set(self, key: str, value: Buffer) -> None:
        if key == ZARR_JSON:
            self.deferred[key] = value
        else:
            await self.storage.store.set(key, value)

    async def delete(self, key: str) -> None:
        await self.storage.store.delete(key)


class StagingStore(_OverlayStore):
    """Shows a store as if `change` were applied, and adds all writes to `change`.

    Reading a chunk that the store's inventory lists and the store lacks raises `StoreError`. Zarr would return the
    fill value, which cannot be told from missing measurements or empty labels.
    """

    def __init__(self, storage: Storage, stored_documents: MetadataDocuments, change: ChangeSet) -> None:
        super().__init__(storage)
        self.stored_documents = stored_documents
        self.change = change
        self._inventory: frozenset[str] | None = None

    def __copy__(self) -> Self:
        return type(self)(self.storage, self.stored_documents, self.change)

    def __reduce__(self) -> tuple[Callable[..., Store], tuple[object, ...]]:
        """Omit the documents: a pickled array carries its metadata, and reads only chunks."""
        return StagingStore, (self.storage, {}, ChangeSet({}, self.change.chunks, self.change.cleared))

    @property
    def documents(self) -> Mapping[str, str | None]:
        """The metadata documents and the records, with the change applied."""
        return ChainMap(self.change.documents, self.stored_documents)

    def list_nodes(self, path: str) -> builtins.list[str]:
        """List the names of the arrays and groups in the group at `path`."""
        keys = (key.rpartition("/") for key, text in self.documents.items() if text)
        nodes = (node.rpartition("/") for node, _, file_name in keys if node and file_name in NODE_METADATA_FILES)
        return sorted({name for parent, _, name in nodes if parent == path})

    async def get(self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None) -> Buffer | None:
        if is_metadata_key(key):
            text = self.documents.get(key)
            return None if text is None else prototype.buffer.from_bytes(text.encode())
        store = self.storage.store
        if key in self.change.chunks:
            # A writer may have applied the change since, and deleted the staged chunk.
            if (chunk := await store.get(f"{STAGING_PREFIX}/{key}", prototype, byte_range)) is not None:
                return chunk
        elif self.change.is_cleared(key):
            return None
        chunk = await store.get(key, prototype, byte_range)
        if chunk is None and key in await self._load_inventory():
            raise StoreError(
                f"{self.storage} has lost the chunk {key}. Restore it from a copy, or import the screen again. "
                f"If you erased its values on purpose, delete {CHUNK_INVENTORY_KEY} from the store."
            )
        return chunk

    async def set(self, key: str, value: Buffer) -> None:
        if is_metadata_key(key):
            self.change.documents[key] = value.to_bytes().decode()
        else:
            await self.storage.store.set(f"{STAGING_PREFIX}/{key}", value)
            self.change.chunks[key] = None

    async def delete(self, key: str) -> None:
        self.change.documents[key] = None  # Zarr also deletes chunks: those outside an array that shrinks

    async def delete_dir(self, prefix: str) -> None:
        path = prefix.rstrip("/")
        self.change.documents.update({key: None for key in self.documents if key.startswith(f"{path}/")})
        for key in [key for key in self.change.chunks if key.startswith(f"{path}/")]:
            del self.change.chunks[key]
        self.change.cleared.append(path)

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in self.list_nodes(prefix.rstrip("/")):
            yield name

    async def _load_inventory(self) -> frozenset[str]:
        """Read the inventory on the first absent chunk, so that reading an intact store costs no request."""
        if self._inventory is None:
            keys = []
            if (record := await self.storage.store.get(CHUNK_INVENTORY_KEY, cpu.buffer_prototype)) is not None:
                with suppress(ValueError):  # a truncated inventory must not make an intact store unreadable
                    keys = json.loads(record.to_bytes())
            self._inventory = frozenset(keys)
        return self._inventory
