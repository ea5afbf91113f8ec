"""Opening a store as Dask arrays that report damaged or stale data whenever and wherever they are computed."""

import logging
import uuid
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any

import dask
import dask.array as da
import numpy as np
import xarray as xr
import zarr
from zarr.errors import ChunkNotFoundError

from eadrm_dist.core.labels import add_input_suffix
from eadrm_dist.core.schema import is_fit_complete
from eadrm_dist.core.variables import PRIOR_VARIABLE, RESULT_VARIABLES, Stage
from eadrm_dist.errors import StoreError
from eadrm_dist.pipeline.blocks import BlockGrid
from eadrm_dist.store import StoreLocation
from eadrm_dist.store.block_io import get_chunk_key
from eadrm_dist.store.metadata import MAX_INDEXED_LABELS, BlockMarkers, Manifest
from eadrm_dist.store.staleness import (
    REVISION_ENCODING_KEY,
    ChecksumChecker,
    FingerprintChecker,
    Revision,
    detect_screen_change,
    format_stale_message,
)
from eadrm_dist.store.storage import Storage
from eadrm_dist.store.stored_fit import StoredFit

logger = logging.getLogger(__name__)

COMPLETED_STAGE_COUNTS = frozendict({Stage.FIT: 1, Stage.HIT_CALL: 2})
STRICT_READ_CONFIG: Any = {"read_missing_chunks": False}  # fill values would look like results


def open_fit(location: StoreLocation, name: str | None = None, *, allow_stale: bool = False) -> xr.Dataset:
    """Open the screen in a store, and its results, lazily.

    Results that no longer belong to the screen are refused: at once if its shape, units or exclusions have changed,
    and when they are read if the points of their block have, or if the store was curated or fitted again meanwhile.

    Parameters
    ----------
    location : path, URL or zarr store
        The store. It may be read-only, or a zip file.
    name : str, optional
        The fit that was given this name.
    allow_stale : bool
        Return the results as they were stored, unchecked. Curves that were appended since are left out.

    Returns
    -------
    xarray.Dataset

    Examples
    --------
    >>> ed.open_fit("screen.zarr").eadrm.summary().hits
    24
    """
    fit = StoredFit.from_location(location, name)
    if not fit.has_results():
        raise fit.make_not_found_error()
    attributes = fit.get_attributes()
    manifest = fit.read_manifest()
    inputs = fit.open_inputs()
    stored = fit.open_results()
    fitted_sizes = manifest.curve_sizes if manifest else dict(stored["status"].sizes)
    has_every_curve = all(inputs.sizes.get(dim, 0) >= size for dim, size in fitted_sizes.items())
    if not (allow_stale and has_every_curve) and (change := detect_screen_change(fit, inputs, stored)):
        raise StoreError(format_stale_message(change, fit))
    if not (allow_stale or is_fit_complete(attributes)):
        logger.warning("Hits and EC50s are missing, as %s is not complete. Run the same fit again to finish it.", fit)

    revision = Revision.from_fit(fit)
    if manifest:
        results = _make_lazy_results(fit, manifest, inputs, stored, None if allow_stale else revision)
    else:
        results = _make_lazy_copied_results(fit, inputs, stored, None if allow_stale else revision)
    result_labels = make_lazy_dataset(stored.drop_vars(stored.data_vars), fit.storage).coords
    fitted_region = {dim: slice(size) for dim, size in fitted_sizes.items() if inputs.sizes[dim] > size}
    screen = make_lazy_dataset(inputs, fit.storage).isel(fitted_region)
    ordered_results = {key: results[key] for key in [*RESULT_VARIABLES, *results] if key in results}
    fitted = _rename_conflicting_inputs(screen, fit.list_result_names())
    fitted = fitted.assign_coords(result_labels).assign(ordered_results).assign_attrs(attributes)
    fitted.encoding[REVISION_ENCODING_KEY] = revision.digest
    return fitted


def open_screen(location: StoreLocation) -> xr.Dataset:
    """Open the screen in a store lazily, without any results."""
    fit = StoredFit.from_location(location)
    return make_lazy_dataset(fit.open_inputs(), fit.storage)


def open_prior(location: StoreLocation) -> xr.Dataset:
    """Load the prior of a store's unnamed fit, which stays usable after the screen has changed."""
    return load_prior(StoredFit.from_location(location))


def load_prior(fit: StoredFit) -> xr.Dataset:
    """Load a Dataset with only the prior and the attributes of `fit`."""
    if not fit.has_results():
        raise fit.make_not_found_error()
    results = fit.open_results()
    prior = results[[PRIOR_VARIABLE]] if PRIOR_VARIABLE in results.variables else xr.Dataset()
    return make_lazy_dataset(prior, fit.storage).compute(scheduler="synchronous").assign_attrs(fit.get_attributes())


def make_lazy_dataset(unloaded: xr.Dataset, storage: Storage) -> xr.Dataset:
    """Add the Dask chunks and the indexes that `open_zarr` gives by default to a Dataset opened without them."""
    # Zarr lists arrays in no fixed order, and the columns of an export follow the order of the variables.
    names = sorted(unloaded.variables, key=str)
    variables = {name: _make_lazy_variable(name, unloaded.variables[name], storage) for name in names}
    indexes = {
        name: variable.compute(scheduler="synchronous")
        for name, variable in variables.items()
        if variable.dims == (name,) and (variable.dtype.kind not in "OSTU" or variable.size <= MAX_INDEXED_LABELS)
    }
    data_variables = {name: variable for name, variable in variables.items() if name in unloaded.data_vars}
    labels = {name: variables[name] for name in names if name not in data_variables and name not in indexes}
    return xr.Dataset(data_variables, xr.Coordinates(labels, indexes={}), unloaded.attrs).assign_coords(indexes)


def _make_lazy_variable(name: Hashable, variable: xr.Variable, storage: Storage) -> xr.Variable:
    chunks = variable.encoding.get("preferred_chunks", {})
    options = {"getitem": _ChunkReader(storage, name), "meta": np.empty((0,) * variable.ndim, variable.dtype)}
    return variable.to_base_variable().chunk(chunks, _make_task_name(f"read-{name}"), from_array_kwargs=options)


def _make_lazy_results(
    fit: StoredFit, manifest: Manifest, inputs: xr.Dataset, stored: xr.Dataset, revision: Revision | None
) -> dict[str, xr.Variable]:
    """Return results whose chunks depend on one check of their block. Without `revision`, stale blocks pass."""
    markers = fit.get_markers(manifest)
    checker = FingerprintChecker.from_fit(fit, manifest, inputs) if revision else None
    block_indices = _make_block_indices(markers.blocks)
    stage_counts = block_indices.map_blocks(
        _CompletedStageCounter(markers, fit.is_complete(), checker),
        _make_revision_task(revision),
        name=_make_task_name("check-block"),
        meta=block_indices,
    )
    curve_chunks = da.core.normalize_chunks(markers.blocks.block_shape, markers.blocks.shape)
    results = {}
    for name in map(str, stored.data_vars):
        variable = stored.variables[name].to_base_variable()
        array = fit.snapshot.make_write_through_array(fit.open_array(name))
        data = da.map_blocks(
            _ResultBlockReader(name, array.with_config(STRICT_READ_CONFIG), markers),
            block_indices,
            stage_counts,
            name=_make_task_name(f"read-{name}"),
            chunks=(*curve_chunks, *((size,) for size in variable.shape[block_indices.ndim :])),
            new_axis=list(range(block_indices.ndim, variable.ndim)) or None,
            meta=np.empty((0,) * variable.ndim, variable.dtype),
        )
        results[name] = xr.Variable(variable.dims, data, variable.attrs, variable.encoding)
    return results


def _make_lazy_copied_results(
    fit: StoredFit, inputs: xr.Dataset, stored: xr.Dataset, revision: Revision | None
) -> dict[str, xr.Variable]:
    """As `_make_lazy_results`, for a copy without a manifest, whose results may be chunked in any way."""
    results = {str(name): _make_lazy_variable(name, stored.variables[name], fit.storage) for name in stored.data_vars}
    if not (revision and (checker := ChecksumChecker.from_fit(fit, inputs, stored))):
        return results
    blocks = checker.source.grid
    block_checks = _make_block_indices(blocks).map_blocks(
        _check_copied_block,
        checker,
        _make_revision_task(revision),
        name=_make_task_name("check-block"),
        chunks=da.core.normalize_chunks(blocks.block_shape, blocks.shape),
        meta=np.empty((0,) * len(blocks.shape), bool),
    )
    curve_dims = checker.checksums.dims
    for name, variable in results.items():
        if set(curve_dims) <= set(variable.dims):
            operands = (variable.data, variable.dims, block_checks, curve_dims)
            data = da.blockwise(_pass_values, variable.dims, *operands, meta=variable.data)
            results[name] = variable.copy(data=data)
    return results


def _check_copied_block(block_index: np.ndarray, checker: ChecksumChecker, _revision_check: None) -> np.ndarray:
    block = int(block_index.item())
    checker.raise_if_stale(block)
    return np.ones(checker.source.grid.get_extents(block), bool)


def _pass_values(values: np.ndarray, _block_check: np.ndarray) -> np.ndarray:
    return values


def _make_block_indices(blocks: BlockGrid) -> da.Array:
    """Return an array in the shape of the grid, with one chunk that holds each block's index."""
    indices = np.arange(len(blocks)).reshape(blocks.grid_shape)
    return da.from_array(indices, chunks=1, name=_make_task_name("number-blocks"))


def _make_revision_task(revision: Revision | None) -> Any:
    """Return a task that all block checks depend on, so that each computation checks the revision once."""
    if revision is None:
        return None
    return dask.delayed(revision.raise_if_superseded)(dask_key_name=_make_task_name("check-revision"))


def _make_task_name(prefix: str) -> str:
    return f"{prefix}-{uuid.uuid4().hex}"


@dataclass(frozen=True)
class _CompletedStageCounter:
    """Counts the stages that have finished a block. With a `checker`, it refuses a block whose points changed."""

    markers: BlockMarkers
    is_fit_complete: bool
    checker: FingerprintChecker | None

    def __call__(self, block_index: np.ndarray, _revision_check: None) -> np.ndarray:
        return np.full(block_index.shape, self._count_stages(int(block_index.item())))

    def _count_stages(self, block: int) -> int:
        if self.is_fit_complete and not self.checker:
            return COMPLETED_STAGE_COUNTS[Stage.HIT_CALL]
        marker = self.markers.read_marker("fitted", block)
        if not marker and self.is_fit_complete:
            key = self.markers.get_key("fitted", block)
            raise StoreError(f"{self.markers.storage} has lost the record {key}. Run the same fit again to restore it.")
        if not marker or marker.get("awaits_test"):
            return 0
        if self.checker:
            self.checker.raise_if_stale(block, marker)
        has_hit_calls = self.is_fit_complete or self.markers.read_marker("closed", block)
        return COMPLETED_STAGE_COUNTS[Stage.HIT_CALL if has_hit_calls else Stage.FIT]


@dataclass(frozen=True)
class _ResultBlockReader:
    """Reads one block of a result, or returns fill values if its stage has not finished the block."""

    name: str
    array: zarr.Array
    markers: BlockMarkers

    def __call__(self, block_index: np.ndarray, stage_count: np.ndarray) -> np.ndarray:
        block = int(block_index.item())
        blocks = self.markers.blocks
        declaration = RESULT_VARIABLES.get(self.name)  # a custom model's parameter has none
        if stage_count.item() < COMPLETED_STAGE_COUNTS[declaration.stage if declaration else Stage.FIT]:
            # The chunk may be left from an earlier run.
            shape = blocks.get_extents(block) + self.array.shape[len(blocks.shape) :]
            return np.full(shape, declaration.fill_value if declaration else np.nan).astype(self.array.dtype)
        storage = self.markers.storage
        key = get_chunk_key(self.array, blocks.get_position(block))
        remedy = "Delete that file and run the same fit again to recompute it."
        with storage.wrap_decode_errors(f"the chunk {key}", remedy):
            try:
                return np.asarray(self.array[blocks.get_region(block)], self.array.dtype)
            except ChunkNotFoundError:
                raise StoreError(
                    f"{storage} has lost the chunk {key}. Run the same fit again to recompute it."
                ) from None


@dataclass(frozen=True)
class _ChunkReader:
    """Dask's `getitem` for the array `name`, which converts a decoding failure into `StoreError`."""

    storage: Storage
    name: Hashable

    def __call__(self, source: Any, region: tuple[slice, ...]) -> np.ndarray:
        remedy = "Restore it from a copy, or import the screen again."
        with self.storage.wrap_decode_errors(f"a chunk of `{self.name}`", remedy):
            return np.asarray(source[region])


def _rename_conflicting_inputs(screen: xr.Dataset, result_names: Collection[str]) -> xr.Dataset:
    """Append `_input` to each of the user's names at the root that a named fit uses for a result."""
    used_names = {*screen.variables, *screen.dims}
    conflicts = used_names.intersection(result_names)
    new_names = {name: add_input_suffix(str(name), used_names.__contains__) for name in conflicts}
    return screen.rename(new_names)
