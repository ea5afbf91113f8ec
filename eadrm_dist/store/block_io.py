"""Reading a store's inputs and writing its results, one block of curves at a time."""

import math
import threading
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import compress, product
from typing import Any, Self

import numpy as np
import xarray as xr
import zarr
from numpy.typing import NDArray
from zarr.codecs import TransposeCodec

from eadrm_dist.core.points import check_doses, check_weights
from eadrm_dist.core.screen import Region, Screen
from eadrm_dist.core.variables import PRIOR_VARIABLE, Stage, Status, get_result_variables
from eadrm_dist.errors import StoreError
from eadrm_dist.pipeline.blocks import BlockGrid, BlockInput, get_input_chunk_shape, is_padded, truncate_points
from eadrm_dist.settings import Settings
from eadrm_dist.store.metadata import is_metadata_key, join_key
from eadrm_dist.store.snapshot import Snapshot
from eadrm_dist.store.storage import Storage, run_concurrently
from eadrm_dist.store.stored_fit import StoredFit

MIN_BLOCKS_PER_TILE = 4
COLUMN_MAJOR_CONFIG: Any = {"order": "F"}  # an extra dimension is stored first, so this order avoids a transposition


class StoreSource:
    """The pipeline's source of blocks from a store, however its inputs are chunked.

    If one input chunk spans many blocks, they are read as one tile and cached, so that the chunk is decoded once.
    With `response_array`, the stored form of the responses, chunks that hold only padding are not read.
    """

    def __init__(
        self, storage: Storage, screen: Screen, grid: BlockGrid, response_array: zarr.Array | None = None
    ) -> None:
        self._response_array = response_array
        self.storage = storage
        self.screen = screen
        self.grid = grid
        extents = zip(get_input_chunk_shape(screen), grid.block_shape, strict=True)
        tile_shape = tuple(block * max(1, round(chunk / block)) for chunk, block in extents)
        uses_tiles = math.prod(tile_shape) >= MIN_BLOCKS_PER_TILE * math.prod(grid.block_shape)
        self._tiles = BlockGrid(grid.shape, tile_shape) if uses_tiles else None
        self._tile_cache: dict[int, Screen] = {}  # holds at most one tile
        self._cache_lock = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return StoreSource, (self.storage, self.screen, self.grid, self._response_array)

    @property
    def blocks(self) -> list[int]:
        """All blocks, in the order that reads each tile once."""
        return self.sort_by_tile(range(len(self.grid)))

    @property
    def has_shared_design(self) -> bool:
        """Whether all curves have the same doses, weights and trial counts."""
        design = [self.screen.dose, self.screen.weight, self.screen.variables.get("trials", self.screen.weight)]
        return not {dim for variable in design for dim in variable.dims} & set(self.screen.curve_dims)

    def sort_by_tile(self, blocks: Iterable[int]) -> list[int]:
        """Return `blocks` in the order that reads each tile once."""
        return sorted(blocks, key=lambda block: (self._find_tile(block), block))

    def read_block(self, block: int) -> BlockInput:
        """Read and validate the points and groups of one block."""
        return BlockInput.from_screen(self._load_block(block), self.grid.get_region(block), self.grid.shape)

    def describe_region(self, region: Region) -> str:
        """Return a suffix for messages, such as ", curve 60 to 89"."""
        ranges = zip(self.screen.curve_dims, region, strict=True)
        return "".join(f", {dim} {indices.start:,} to {indices.stop - 1:,}" for dim, indices in ranges)

    def check_shared_design(self) -> None:
        """Validate the doses and weights, if all curves share them."""
        if not self.has_shared_design:
            return
        region = tuple(slice(0, size) for size in self.grid.shape)
        check_doses(self._load_variable("dose", self.screen.dose, region).to_numpy())
        check_weights(self._load_variable("weight", self.screen.weight, region).to_numpy())

    def _find_tile(self, block: int) -> int:
        if self._tiles is None:
            return 0
        return self._tiles.find_block([indices.start for indices in self.grid.get_region(block)])

    def _load_block(self, block: int) -> Screen:
        region = self.grid.get_region(block)
        if self._tiles is None:
            return self._load_region(region)
        tile_index = self._find_tile(block)
        tile_region = self._tiles.get_region(tile_index)
        with self._cache_lock:
            if tile_index not in self._tile_cache:
                self._tile_cache.clear()
                self._tile_cache[tile_index] = self._load_region(tile_region)
            tile = self._tile_cache[tile_index]
        ranges = zip(region, tile_region, strict=True)
        return tile.select_region(
            tuple(slice(inner.start - outer.start, inner.stop - outer.start) for inner, outer in ranges)
        )

    def _load_region(self, region: Region) -> Screen:
        screen = self.screen.select_region(region)
        if self._response_array is not None and is_padded(screen):
            with self.storage.wrap_io_errors("read"):
                screen = truncate_points(screen, _count_stored_points(self._response_array, *region))
        variables = screen.variables
        return Screen({name: self._load_variable(name, variable, region) for name, variable in variables.items()})

    def _load_variable(self, name: str, variable: xr.Variable, region: Region) -> xr.Variable:
        remedy = "Restore that chunk and run the same command again; finished work is kept."
        with self.storage.wrap_decode_errors(f"a chunk of `{name}`{self.describe_region(region)},", remedy):
            return xr.Variable(variable.dims, variable.to_numpy(), variable.attrs)


def _count_stored_points(array: zarr.Array, curves: slice) -> int:
    """Return the length along `point` beyond which `array` has no chunk for `curves`, and so only NaN."""
    if array.shards or array.fill_value is None or not np.isnan(array.fill_value):
        return array.shape[1]
    curve_extent, point_extent = array.chunks
    rows = range(curves.start // curve_extent, math.ceil(curves.stop / curve_extent))
    positions = list(product(rows, range(1, array.cdata_shape[1])))
    is_stored = run_concurrently(array.store.exists(get_chunk_key(array, position)) for position in positions)
    return point_extent * (1 + max((column for _, column in compress(positions, is_stored)), default=0))


@dataclass(frozen=True)
class ResultArrays:
    """A fit's per-curve arrays. A block is exactly one chunk of each, so no two tasks write to the same chunk."""

    storage: Storage
    blocks: BlockGrid
    arrays: Mapping[str, zarr.Array]
    stages: Mapping[str, Stage]  # the stage that writes each array

    def make_write_through(self, snapshot: Snapshot) -> Self:
        """Return the same arrays, with reads and writes that bypass the transaction of `snapshot`."""
        arrays = {name: snapshot.make_write_through_array(array) for name, array in self.arrays.items()}
        return replace(self, arrays=arrays)

    def select_stage(self, stage: Stage) -> Self:
        """Return only the arrays that `stage` writes."""
        return replace(self, arrays={name: array for name, array in self.arrays.items() if self.stages[name] == stage})

    def read_block(self, name: str, block: int) -> NDArray[Any]:
        """Read one block of the array `name`, with the curve dimensions flattened."""
        array = self.arrays[name]
        if len(self.blocks.shape) == 1:
            array = array.with_config(COLUMN_MAJOR_CONFIG)
        remedy = "Run the same fit again, which recomputes that block."
        with self.storage.wrap_decode_errors(f"block {block} of `{name}`", remedy):
            values = np.asarray(array[self.blocks.get_region(block)])
        return values.reshape(-1, *array.shape[len(self.blocks.shape) :])

    def write_block(self, block: int, results: Mapping[str, NDArray[Any]]) -> None:
        """Write one block of `results`, whose curve dimensions are flattened, concurrently."""
        region = self.blocks.get_region(block)
        extents = self.blocks.get_extents(block)
        with self.storage.wrap_io_errors("write to"):
            run_concurrently(
                self.arrays[name].async_array.setitem(region, values.reshape(extents + values.shape[1:]))
                for name, values in results.items()
            )

    def has_block(self, block: int) -> bool:
        """Return whether every array has its chunk of `block`."""
        return all(self.storage.has_any_key(self._get_key(array, block)) for array in self.arrays.values())

    def find_stored_blocks(self, candidates: Collection[int]) -> set[int]:
        """Return the `candidates` for which `has_block` holds, with one listing per array."""
        blocks = set(candidates)
        for array in self.arrays.values():
            keys = set(self.storage.list_keys(array.path)) if blocks else set()
            blocks = {block for block in blocks if self._get_key(array, block) in keys}
        return blocks

    def delete_blocks_except(self, kept_blocks: Collection[int]) -> None:
        """Delete the chunks of all other blocks, and the temporary files of a killed writer.

        `status` goes first, so that it never reports success for values that are gone.
        """
        for name in sorted(self.arrays, key=lambda name: name != "status"):
            array = self.arrays[name]
            kept_keys = {self._get_key(array, block) for block in kept_blocks}
            stored_keys = self.storage.list_keys(array.path)
            self.storage.delete_keys(key for key in stored_keys if key not in kept_keys and not is_metadata_key(key))
            if name == "status":
                self.write_pending_status(set(range(len(self.blocks))) - set(kept_blocks))

    def write_pending_status(self, empty_blocks: Collection[int]) -> None:
        """Make `empty_blocks` read as pending. That takes a write only in Zarr format 2, which has no fill value."""
        status = self.arrays["status"]
        if status.fill_value is not None:
            return
        for block in empty_blocks:
            pending = np.full(self.blocks.count_curves(block), Status.PENDING.value, status.dtype)
            self.write_block(block, {"status": pending})

    def _get_key(self, array: zarr.Array, block: int) -> str:
        return get_chunk_key(array, self.blocks.get_position(block))


def get_chunk_key(array: zarr.Array, position: tuple[int, ...]) -> str:
    """Return the key of the chunk of `array` at `position` in its grid. Omitted trailing indices are 0."""
    return f"{array.path}/{array.metadata.encode_chunk_key(position + (0,) * (array.ndim - len(position)))}"


def create_result_arrays(fit: StoredFit, template: xr.Dataset, blocks: BlockGrid, settings: Settings) -> ResultArrays:
    """Stage the coordinates of `template`, and empty arrays for its results. Existing results keep their chunks."""
    snapshot = fit.snapshot
    existing_names = fit.list_result_names()
    stored = fit.open_results() if existing_names else xr.Dataset()
    for name in map(str, template.coords):
        variable = template.variables[name]
        if not _has_equal_variable(stored, name, variable):
            snapshot.create_array(join_key(fit.path, name), variable, variable.shape)[...] = variable.to_numpy()

    declarations = get_result_variables(settings)
    curve_ndim = len(blocks.shape)
    arrays = {}
    for name, declaration in declarations.items():
        variable = template.variables[name].copy(deep=False)
        path = join_key(fit.path, name)
        if name == "status":
            variable.attrs["coordinates"] = PRIOR_VARIABLE  # so that xarray opens it as a coordinate
        if name in existing_names:
            arrays[name] = snapshot.update_shape_and_units(path, variable)
            continue
        # An extra dimension is stored first, which is the layout in memory and compresses best.
        is_transposed = variable.ndim > curve_ndim and snapshot.zarr_format == 3
        filters = [TransposeCodec(order=(curve_ndim, *range(curve_ndim)))] if is_transposed else []
        chunks = blocks.block_shape + variable.shape[curve_ndim:]
        arrays[name] = snapshot.create_array(path, variable, chunks, declaration.fill_value, filters)
    stages = {name: declaration.stage for name, declaration in declarations.items()}
    return ResultArrays(fit.storage, blocks, arrays, stages)


def _has_equal_variable(stored: xr.Dataset, name: str, variable: xr.Variable) -> bool:
    try:
        return name in stored.variables and variable.to_base_variable().equals(stored.variables[name])
    except StoreError:  # a lost chunk, which the caller writes again
        return False
