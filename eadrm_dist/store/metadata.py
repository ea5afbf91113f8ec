"""A store's metadata: Zarr's documents and array encoding, and the records below `_eadrm`."""

import json
import re
import warnings
from collections.abc import Callable, Collection, Generator, Hashable, Iterable, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

import numcodecs
import xarray as xr
import zarr
from zarr.abc.store import Store
from zarr.buffer import cpu
from zarr.codecs import BloscCodec, Crc32cCodec
from zarr.errors import ContainsArrayError, UnstableSpecificationWarning, ZarrUserWarning

from eadrm_dist.core.screen import EXCLUSION_COUNT_VARIABLE, POINT_DIMS, RUN_VARIABLE
from eadrm_dist.errors import SettingsError, StoreError
from eadrm_dist.pipeline.blocks import BlockGrid
from eadrm_dist.store.storage import NODE_METADATA_FILES, ZARR_JSON, Storage, run_concurrently
from eadrm_dist.version import FORMAT_VERSION

type ZarrFormat = Literal[2, 3]
type MetadataDocuments = dict[str, str | None]  # JSON text by key; None if the key is known to be absent
type MarkerKind = Literal["fitted", "closed"]
type Marker = dict[str, Any]

METADATA_FILES_BY_FORMAT = frozendict({2: (".zgroup", ".zarray", ".zattrs"), 3: (ZARR_JSON,)})
CONSOLIDATED_METADATA_KEYS = frozendict({2: ".zmetadata", 3: ZARR_JSON})
STALENESS_CHECK_ARRAYS = ("response", "dose", "weight", "trials", RUN_VARIABLE, EXCLUSION_COUNT_VARIABLE, "status")
MAX_INDEXED_LABELS = 1_000_000  # reading more text labels takes seconds, and few operations need all of them

PRIVATE_GROUP = "_eadrm"
# An empty array, because Zarr warns about unknown keys in a group but not in an array.
RECORDS_PREFIX: str = f"{PRIVATE_GROUP}/records"
FITS_PREFIX = f"{RECORDS_PREFIX}/fits"
EXCLUSIONS_KEY = f"{RECORDS_PREFIX}/exclusions.json"
CHUNK_INVENTORY_KEY = f"{RECORDS_PREFIX}/chunks.json"
UNNAMED_FIT_KEY = "_root"


def get_index_chunk_size(name: Hashable, variable: xr.Variable) -> int | None:
    """Return the chunk size of a dimension coordinate that is loaded on opening, or None for any other variable.

    The chunks are large, so that opening a store takes few requests.
    """
    is_loaded_on_opening = variable.dims == (name,) and variable.size <= MAX_INDEXED_LABELS
    return max(1, min(variable.size, MAX_INDEXED_LABELS // 2)) if is_loaded_on_opening else None


def make_compressors(zarr_format: ZarrFormat) -> tuple[Any, ...]:
    """Return fast LZ4 compression, as noisy floats barely compress, and a checksum if `zarr_format` has one."""
    if zarr_format == 2:
        return (numcodecs.Blosc("lz4", clevel=1),)
    return BloscCodec(cname="lz4", clevel=1, shuffle="shuffle"), Crc32cCodec()


def make_dimension_kwargs(
    dims: Iterable[Hashable], attributes: dict[str, Any], zarr_format: ZarrFormat
) -> dict[str, Any]:
    """Return the arguments of `zarr.create_array` that set `attributes` and name `dims` as xarray expects."""
    if zarr_format == 2:
        return {"attributes": attributes | {"_ARRAY_DIMENSIONS": list(dims)}}
    return {"attributes": attributes, "dimension_names": list(dims)}


@contextmanager
def suppress_format_warnings() -> Generator[None]:
    """Suppress Zarr's warnings about fixed-width strings and consolidated metadata, both of which xarray needs."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UnstableSpecificationWarning)
        warnings.simplefilter("ignore", ZarrUserWarning)
        yield


def read_metadata_documents(
    storage: Storage, *, use_consolidated: bool, group: str | None = None
) -> tuple[ZarrFormat, MetadataDocuments]:
    """Return the Zarr format, and the metadata documents of all nodes outside the private group.

    Consolidated metadata goes stale when other programs edit a store. With `use_consolidated`, it is used only if it
    lists the root's actual members, and matches the documents of `group` and of `STALENESS_CHECK_ARRAYS`.
    """
    documents = fetch_documents(storage, [ZARR_JSON])
    zarr_format: ZarrFormat = 3 if documents[ZARR_JSON] else 2
    if zarr_format == 2:
        documents = fetch_documents(storage, [".zgroup", ".zattrs", CONSOLIDATED_METADATA_KEYS[2]])
    if not is_group(documents, ""):
        raise StoreError(f"There is no Zarr store with a root group at {storage}. Check the path.")
    members = _list_members(storage, "")
    if use_consolidated and (consolidated := _split_consolidated_metadata(documents, zarr_format)):
        listed_members = {key.partition("/")[0] for key in consolidated} - {PRIVATE_GROUP}
        checked_members = [name for name in members if name in (*STALENESS_CHECK_ARRAYS, group)]
        current = fetch_documents(storage, _get_document_keys(checked_members, zarr_format))
        if listed_members == set(members) and all(
            _normalise_document(text) == _normalise_document(consolidated.get(key)) for key, text in current.items()
        ):
            public = {key: text for key, text in consolidated.items() if key.partition("/")[0] in listed_members}
            return zarr_format, public | current | documents
    while members:
        documents |= fetch_documents(storage, _get_document_keys(members, zarr_format))
        members = [child for path in members if is_group(documents, path) for child in _list_members(storage, path)]
    return zarr_format, documents


def fetch_documents(storage: Storage, keys: Collection[str]) -> MetadataDocuments:
    """Read the text of `keys` concurrently."""
    with storage.wrap_io_errors("read"):
        buffers = run_concurrently(storage.store.get(key, cpu.buffer_prototype) for key in keys)
    return {
        key: None if buffer is None else buffer.to_bytes().decode() for key, buffer in zip(keys, buffers, strict=True)
    }


def is_group(documents: Mapping[str, str | None], path: str) -> bool:
    """Return whether `documents` describe the node at `path` as a group."""
    if text := documents.get(join_key(path, ZARR_JSON)):
        return bool(json.loads(text).get("node_type") == "group")
    return bool(documents.get(join_key(path, ".zgroup")))


def is_metadata_key(key: str) -> bool:
    """Return whether `key` names one of Zarr's metadata documents."""
    return key.rpartition("/")[2] in (*NODE_METADATA_FILES, CONSOLIDATED_METADATA_KEYS[2])


def join_key(path: str, name: str) -> str:
    """Return the key of `name` below `path`, which is empty for the root."""
    return f"{path}/{name}".lstrip("/")


def _get_document_keys(paths: Iterable[str], zarr_format: ZarrFormat) -> list[str]:
    return [join_key(path, name) for path in paths for name in METADATA_FILES_BY_FORMAT[zarr_format]]


def _list_members(storage: Storage, path: str) -> list[str]:
    names = storage.list_children(path)
    return [join_key(path, name) for name in names if name != PRIVATE_GROUP and not is_metadata_key(name)]


def _split_consolidated_metadata(documents: MetadataDocuments, zarr_format: ZarrFormat) -> MetadataDocuments:
    """Return the document of each non-root node in the consolidated metadata."""
    root = json.loads(documents[CONSOLIDATED_METADATA_KEYS[zarr_format]] or "{}")
    if zarr_format == 2:
        return {key: json.dumps(document) for key, document in root.get("metadata", {}).items() if "/" in key}
    nodes = (root.get("consolidated_metadata") or {}).get("metadata", {})
    return {join_key(path, ZARR_JSON): json.dumps(document) for path, document in nodes.items()}


def _normalise_document(text: str | None) -> str:
    """Return JSON with sorted keys and without consolidated metadata, for comparing documents."""
    document: dict[str, Any] = json.loads(text or "{}")
    document.pop("consolidated_metadata", None)
    return json.dumps(document, sort_keys=True)


@dataclass(frozen=True)
class Manifest:
    """The record of what all blocks of a fit have in common. The field names are stored."""

    format_version: int
    version: str
    settings: dict[str, Any]
    sizes: dict[str, int]  # of `response`, in the order of its dimensions
    block_shape: list[int]
    results: list[str]  # the names of all arrays that the fit created
    group: list[str]
    doses: str | None  # their digest, if all curves share them
    exclusions: list[int]  # the numbers of the active exclusions
    implied_settings: list[str]  # the names of the settings that were taken from the screen
    prior_digest: str
    has_external_prior: bool  # whether the prior came from another fit

    @property
    def curve_sizes(self) -> dict[str, int]:
        """The sizes of the curve dimensions at the time of the fit."""
        return {dim: size for dim, size in self.sizes.items() if dim not in POINT_DIMS}

    @property
    def blocks(self) -> BlockGrid:
        """The fit's partition of the curves into blocks."""
        return BlockGrid(tuple(self.curve_sizes.values()), tuple(self.block_shape))


def format_block_name(blocks: BlockGrid, block: int) -> str:
    """Name a block after its grid position, such as `3.0`, which stays the same when the screen grows."""
    return ".".join(map(str, blocks.get_position(block))) or "0"


@dataclass(frozen=True)
class BlockMarkers:
    """The completion markers of one fit: a JSON record for each block that a stage has finished."""

    storage: Storage
    prefix: str
    blocks: BlockGrid
    format_name: Callable[[BlockGrid, int], str] = format_block_name

    def get_key(self, kind: MarkerKind, block: int) -> str:
        """Return the key of a block's marker."""
        return f"{self.prefix}/{kind}/{self.format_name(self.blocks, block)}.json"

    def list_keys(self, kind: MarkerKind) -> set[str]:
        """List all stored markers of one kind, including those of blocks that no longer exist."""
        return set(self.storage.list_keys(f"{self.prefix}/{kind}"))

    def list_marked_blocks(self, kind: MarkerKind) -> list[int]:
        """List the blocks that have a marker of this kind."""
        keys = self.list_keys(kind)
        return [block for block in range(len(self.blocks)) if self.get_key(kind, block) in keys]

    def read_markers(self, kind: MarkerKind) -> dict[int, Marker]:
        """Read all valid markers of one kind, by block."""
        blocks = self.list_marked_blocks(kind)
        markers = self.storage.read_json_batch(self.get_key(kind, block) for block in blocks)
        return {block: marker for block, marker in zip(blocks, markers, strict=True) if marker}

    def read_marker(self, kind: MarkerKind, block: int) -> Marker:
        """Read a block's marker, which is empty if the stage has not finished the block."""
        return self.storage.read_json(self.get_key(kind, block)) or {}

    def write_marker(self, kind: MarkerKind, block: int, marker: Marker) -> None:
        """Record that a stage has finished `block`."""
        self.storage.write_json(self.get_key(kind, block), marker)

    def delete_marker(self, kind: MarkerKind, block: int) -> None:
        """Delete a block's marker, so that the next run repeats the stage."""
        self.storage.delete_keys([self.get_key(kind, block)])


def get_records_prefix(name: str | None) -> str:
    """Return the key prefix of the records of the fit `name`, or of the unnamed fit."""
    if name is not None and not re.fullmatch(r"[A-Za-z0-9][\w-]{0,99}", name, re.ASCII):
        raise SettingsError(
            f"Invalid fit name {name!r}. Start it with a letter or a digit, and use only letters, digits, - and _."
        )
    return f"{FITS_PREFIX}/{name or UNNAMED_FIT_KEY}"


def check_format_version(format_version: int, storage: Storage) -> None:
    """Raise `StoreError` if `format_version` is newer than this package can read."""
    if format_version > FORMAT_VERSION:
        raise StoreError(
            f"{storage} has format version {format_version}, and this eadrm_dist reads up to {FORMAT_VERSION}. "
            "Upgrade eadrm_dist."
        )


def create_records_array(store: Store, zarr_format: ZarrFormat) -> None:
    """Create the empty array at `RECORDS_PREFIX`."""
    dimensions = make_dimension_kwargs(["record"], {}, zarr_format)
    zarr.create_array(store, name=RECORDS_PREFIX, shape=(0,), dtype="u1", zarr_format=zarr_format, **dimensions)


@contextmanager
def ensure_records_array(storage: Storage) -> Generator[None]:
    """Create the records array if it is missing, and delete the private group on exit if it holds no record."""
    zarr_format = storage.detect_zarr_format()
    if storage.store.read_only:
        raise StoreError(f"Cannot change {storage}, which is read-only. Work on a copy of it in a directory.")
    with storage.wrap_io_errors("write to"), suppress(ContainsArrayError):  # a concurrent run may create it first
        if not storage.has_any_key(f"{RECORDS_PREFIX}/{ZARR_JSON if zarr_format == 3 else '.zarray'}"):
            create_records_array(storage.store, zarr_format)
    try:
        yield
    finally:
        with suppress(StoreError):
            names = [name for name in storage.list_children(RECORDS_PREFIX) if name not in NODE_METADATA_FILES]
            if not any(name.endswith(".json") or not storage.is_empty(f"{RECORDS_PREFIX}/{name}") for name in names):
                storage.delete_prefixes(PRIVATE_GROUP)
