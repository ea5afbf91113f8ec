"""Writing a new store."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any

import xarray as xr
from numpy.dtypes import StringDType

from eadrm_dist.core.screen import Screen
from eadrm_dist.core.temporary_directories import create_temporary_directory
from eadrm_dist.errors import InputError, StoreError
from eadrm_dist.pipeline.blocks import BlockGrid, choose_block_size
from eadrm_dist.settings import Settings
from eadrm_dist.store import StoreLocation
from eadrm_dist.store.lock import raise_if_locked
from eadrm_dist.store.metadata import (
    CHUNK_INVENTORY_KEY,
    EXCLUSIONS_KEY,
    FITS_PREFIX,
    PRIVATE_GROUP,
    create_records_array,
    get_index_chunk_size,
    is_metadata_key,
    make_compressors,
    suppress_format_warnings,
)
from eadrm_dist.store.overlays import DeferredRootStore
from eadrm_dist.store.storage import (
    GROUP_METADATA_FILES,
    NODE_METADATA_FILES,
    ZARR_JSON,
    Storage,
    run_concurrently,
)

type Encoding = dict[Hashable, dict[str, Any]]  # the argument of `Dataset.to_zarr`


def create_store(dataset: xr.Dataset, location: StoreLocation, *, overwrite: bool = False) -> None:
    """Write a screen, fitted or not, as a Zarr format 3 store. Dask-backed variables are streamed."""
    storage = Storage.from_location(location)
    dataset, encoding = _prepare_encoding(dataset)
    check_store_target(location, overwrite=overwrite)
    with storage.wrap_io_errors("write to"):
        if storage.local_directory is None:
            storage.delete_keys(GROUP_METADATA_FILES)  # first, so that a partly deleted store does not open
            storage.delete_keys(storage.list_keys())
            _write_dataset(dataset, encoding, storage)
        else:
            _write_and_rename(dataset, encoding, storage.local_directory)


def check_store_target(location: StoreLocation, *, overwrite: bool = False) -> None:
    """Raise `StoreError` unless `location` is empty, or `overwrite` is set and it holds only an unlocked store."""
    storage = Storage.from_location(location)
    if storage.is_empty() and not (storage.local_directory and storage.local_directory.is_file()):
        return
    if not storage.has_any_key(*GROUP_METADATA_FILES, f"response/{ZARR_JSON}", f"dose/{ZARR_JSON}"):
        raise StoreError(f"{storage} exists and is not a Zarr store, so it is not replaced. Choose another location.")
    if storage.has_any_key(*GROUP_METADATA_FILES) and (foreign_names := _list_foreign_files(storage)):
        raise StoreError(
            f"{storage} exists, and holds {foreign_names[0]!r}, which is no part of a store. "
            "Choose another location, or move that out first."
        )
    if not overwrite:
        result_keys = (EXCLUSIONS_KEY, f"status/{ZARR_JSON}", "status/.zarray")
        has_fits_or_exclusions = storage.has_any_key(*result_keys) or not storage.is_empty(FITS_PREFIX)
        overwrite_hint = "" if has_fits_or_exclusions else ", or replace all of it with --overwrite"
        raise StoreError(
            f"{storage} exists already. Choose another location{overwrite_hint}. `eadrm import --append` adds to it."
        )
    raise_if_locked(storage)


def _list_foreign_files(storage: Storage) -> list[str]:
    """List the entries in a store's root directory that are not part of the store."""
    return sorted(
        name
        for name in storage.list_children()
        if not (name == PRIVATE_GROUP or is_metadata_key(name) or name.endswith(".partial"))
        and not storage.has_any_key(*(f"{name}/{file_name}" for file_name in NODE_METADATA_FILES))
    )


def _prepare_encoding(dataset: xr.Dataset) -> tuple[xr.Dataset, Encoding]:
    """Return `dataset` with variable-length labels and regular Dask chunks, and the encoding of each variable."""
    dataset = dataset.drop_encoding()
    screen = Screen.from_dataset(dataset)
    blocks = BlockGrid.from_screen(screen, choose_block_size(screen, Settings()))
    block_sizes = dict(zip(screen.curve_dims, blocks.block_shape, strict=True))
    labels = {name: coord.variable for name, coord in dataset.coords.items() if coord.dtype.kind == "U"}
    dataset = dataset.assign_coords({name: label.astype(StringDType()) for name, label in labels.items()})

    encoding: Encoding = {}
    for name, variable in list(dataset.variables.items()):
        if variable.chunks:  # Zarr's chunks must be regular, and no two tasks may share one
            chunks = {dim: max(1, *sizes) for dim, sizes in variable.chunksizes.items()}
            dataset[name] = variable.chunk(chunks)
        else:
            index_chunk_size = get_index_chunk_size(name, variable)
            chunks = {
                dim: index_chunk_size or block_sizes.get(dim, max(1, size)) for dim, size in variable.sizes.items()
            }
        encoding[name] = {"chunks": tuple(chunks.values()), "compressors": make_compressors(3)}
    return dataset, encoding


def _write_dataset(dataset: xr.Dataset, encoding: Encoding, storage: Storage) -> None:
    """Write the arrays, then the inventory of their chunks, and the root document last."""
    store = DeferredRootStore(storage)
    try:
        with suppress_format_warnings():
            dataset.to_zarr(store, mode="a", encoding=encoding, zarr_format=3, consolidated=True)
    except (TypeError, NotImplementedError) as error:
        raise InputError(f"The screen holds something that Zarr cannot store. Drop or convert it: {error}") from error
    root_document = store.deferred[ZARR_JSON]
    create_records_array(store, 3)
    storage.write_json(CHUNK_INVENTORY_KEY, sorted(key for key in storage.list_keys() if not is_metadata_key(key)))
    run_concurrently([storage.store.set(ZARR_JSON, root_document)])


def _write_and_rename(dataset: xr.Dataset, encoding: Encoding, directory: Path) -> None:
    """Write beside `directory` and then rename, since `dataset` may be read from the store that it replaces."""
    prefix = f".{directory.name}."
    directory.parent.mkdir(parents=True, exist_ok=True)
    with create_temporary_directory(prefix, directory.parent, mode=0o777) as new_directory:
        _write_dataset(dataset, encoding, Storage.from_location(new_directory))
        if not directory.exists():
            new_directory.rename(directory)
            return
        with create_temporary_directory(prefix, directory.parent) as trash_directory:
            old_directory = directory.rename(trash_directory / directory.name)
            try:
                new_directory.rename(directory)
            except BaseException:
                old_directory.rename(directory)
                raise
