"""The division of a screen into blocks, and the sampling of curves from them.

A block is the unit of work, of resuming and of result chunks. The sample for estimating priors depends only on curve
indices, so it is the same for any division.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from eadrm_dist.core.points import MEAN_POINT_COUNT_ATTRIBUTE, BoolArray, FloatArray, IntArray, Points
from eadrm_dist.core.screen import Region, Screen
from eadrm_dist.errors import InputError
from eadrm_dist.models import get_requested_models
from eadrm_dist.settings import Settings

MAX_BLOCK_CURVES = 65_536  # larger blocks are no cheaper to write
MAX_BLOCK_POINTS = 2**21  # bounds a task's memory
REFERENCE_POINTS_PER_CURVE = 16
LABEL_BLOCK_CURVES = 2**20
MAX_GROUPS = 2_000

# Approximate run times, relative to the default fit.
PROFILE_INTERVAL_COST = 16
HARD_OBJECTIVE_COST = 4  # a loss other than the squared one, or a rugged model
PAPER_METHOD_COST = 1000

MIN_SAMPLE_CURVES = 200  # per group
MAX_SAMPLE_CURVES = 6_000  # per group
MAX_SAMPLE_POINTS = 2**22  # over all groups
# Its multiples are evenly distributed modulo 2⁶⁴, so the sample does not alias with any plate size.
FIBONACCI_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
FLOAT64_MANTISSA_BITS = 53


class BlockSizing(NamedTuple):
    """The target number of blocks, and the range of curves per block for a fit with default settings."""

    target_block_count: int
    min_curves: int
    max_curves: int


STORE_BLOCK_SIZING = BlockSizing(16, 8_192, MAX_BLOCK_CURVES)  # with fewer curves, writing costs more than fitting


@dataclass(frozen=True)
class BlockGrid:
    """A regular grid over the curve dimensions. Blocks are numbered in C order."""

    shape: tuple[int, ...]
    block_shape: tuple[int, ...]

    @classmethod
    def from_screen(cls, screen: Screen, max_curves: int) -> Self:
        """Halve blocks until they have at most `max_curves`, which keeps them even and shaped like the input chunks."""
        chunk_shape = get_input_chunk_shape(screen)
        extents = [max(size, 1) for size in screen.shape]
        while math.prod(extents) > max_curves:
            axis = max(range(len(extents)), key=lambda axis: (extents[axis] > 1, extents[axis] / chunk_shape[axis]))
            extents[axis] = math.ceil(extents[axis] / 2)
        return cls(screen.shape, tuple(extents))

    @property
    def grid_shape(self) -> tuple[int, ...]:
        """The number of blocks along each curve dimension."""
        return tuple(math.ceil(size / extent) for size, extent in zip(self.shape, self.block_shape, strict=True))

    def __len__(self) -> int:
        return math.prod(self.grid_shape)

    def get_position(self, block: int) -> tuple[int, ...]:
        """Return the multi-index of `block` in the grid."""
        return tuple(map(int, np.unravel_index(block, self.grid_shape)))

    def find_block(self, curve: list[int]) -> int:
        """Return the block that contains the curve with the multi-index `curve`."""
        return int(np.ravel_multi_index(tuple(np.floor_divide(curve, self.block_shape)), self.grid_shape))

    def get_region(self, block: int) -> Region:
        """Return the slice of each curve dimension that `block` covers."""
        axes = zip(self.get_position(block), self.block_shape, self.shape, strict=True)
        return tuple(slice(index * extent, min((index + 1) * extent, size)) for index, extent, size in axes)

    def get_extents(self, block: int) -> tuple[int, ...]:
        """Return the shape of `block`, which may be smaller than `block_shape` at the edge of the grid."""
        return tuple(axis_slice.stop - axis_slice.start for axis_slice in self.get_region(block))

    def count_curves(self, block: int) -> int:
        """Return the number of curves in `block`."""
        return math.prod(self.get_extents(block))


class BlockInput(NamedTuple):
    """The inputs of a block, flat over its curves."""

    points: Points
    curve_indices: IntArray  # in the whole screen, in C order
    group_names: list[str]
    group_indices: IntArray  # each curve's index into `group_names`
    failed_plate_mask: BoolArray
    run: FloatArray | None = None  # (curve, point); None unless a curve has several runs

    @classmethod
    def from_screen(cls, block_screen: Screen, region: Region, screen_shape: tuple[int, ...]) -> BlockInput:
        """Load `block_screen`, which is the `region` of a screen whose curve dimensions have `screen_shape`."""
        if screen_shape:
            curve_indices = np.ravel(np.ravel_multi_index(tuple(np.ogrid[region]), screen_shape))
        else:
            curve_indices = np.zeros(1, int)
        if is_padded(block_screen):
            has_response = np.isfinite(block_screen.response.to_numpy()).any(axis=0)
            block_screen = truncate_points(block_screen, 1 + int(np.flatnonzero(has_response).max(initial=0)))
        points = block_screen.read_points()
        failed_plate_mask = block_screen.get_failed_plate_mask(points)
        run = block_screen.read_runs(points)
        return cls(points, curve_indices, *block_screen.factorise_groups(), failed_plate_mask, run)

    def take_curves(self, rows: IntArray) -> BlockInput:
        """Return the inputs of the curves in `rows`."""
        return BlockInput(
            self.points.take_curves(rows),
            self.curve_indices[rows],
            self.group_names,
            self.group_indices[rows],
            self.failed_plate_mask[rows],
            None if self.run is None else self.run[rows],
        )


class GroupSample(NamedTuple):
    """The curves from which a group's prior is estimated."""

    points: Points
    run: FloatArray | None


def is_padded(screen: Screen) -> bool:
    """Return whether an import padded the curves of `screen` to one length, and it still has that layout."""
    return MEAN_POINT_COUNT_ATTRIBUTE in screen.dose.attrs and screen.response.dims == ("curve", "point")


def truncate_points(screen: Screen, point_count: int) -> Screen:
    """Return the first `point_count` points of each curve of a padded `screen`, without loading them."""
    return Screen(
        {
            name: variable.isel(point=slice(point_count), missing_dims="ignore")
            for name, variable in screen.variables.items()
        }
    )


def count_curves_by_group(screen: Screen) -> dict[str, int]:
    """Return the number of curves in each group, sorted by group name. Only the labels are loaded."""
    if not screen.group_labels:
        return {"": screen.curve_count}
    group_sizes: Counter[str] = Counter()
    grid = BlockGrid.from_screen(screen, LABEL_BLOCK_CURVES)
    for block in range(len(grid)):
        group_names, group_indices = screen.select_region(grid.get_region(block)).factorise_groups()
        group_sizes.update(dict(zip(group_names, np.bincount(group_indices).tolist(), strict=True)))
        if len(group_sizes) > MAX_GROUPS:
            raise InputError(
                f"The screen splits into over {MAX_GROUPS:,} groups, each of which needs a separate prior. "
                "Name a label with fewer values, such as the assay, as group (--group)."
            )
    return dict(sorted(group_sizes.items()))


def get_input_chunk_shape(screen: Screen) -> tuple[int, ...]:
    """Return the largest stored chunk size of the inputs along each curve dimension, or its size if unchunked."""
    stored = [variable.encoding.get("preferred_chunks", {}) for variable in screen.variables.values()]
    return tuple(
        max(1, min(size, max((int(np.max(chunks[dim])) for chunks in stored if dim in chunks), default=size)))
        for dim, size in zip(screen.curve_dims, screen.shape, strict=True)
    )


def choose_block_size(screen: Screen, settings: Settings, sizing: BlockSizing = STORE_BLOCK_SIZING) -> int:
    """Return the maximum curves per block: enough to amortise writes, yet few enough to parallelise and to redo."""
    point_count = max(screen.points_per_curve, 1)
    # Padding takes memory, but almost no time.
    mean_point_count = min(screen.dose.attrs.get(MEAN_POINT_COUNT_ATTRIBUTE, point_count), point_count)
    cost = estimate_relative_cost(settings) * max(1, mean_point_count / REFERENCE_POINTS_PER_CURVE)
    target_size = max(math.ceil(screen.curve_count / sizing.target_block_count), sizing.min_curves / cost)
    time_limited_size = sizing.max_curves / math.sqrt(cost)
    memory_limited_size = MAX_BLOCK_POINTS / (point_count + settings.history)
    return max(1, int(min(target_size, time_limited_size, memory_limited_size)))


def estimate_relative_cost(settings: Settings) -> int:
    """Estimate the time to fit a curve with `settings`, as a multiple of the time with default settings."""
    cost = settings.effort
    if settings.interval:
        cost *= PROFILE_INTERVAL_COST if settings.interval == "profile" else settings.resamples
    if settings.loss != "squared" or any(model.family.rugged for model in get_requested_models(settings)):
        cost *= HARD_OBJECTIVE_COST
    if settings.method == "paper":
        cost *= PAPER_METHOD_COST
    return cost


def compute_sampling_rates(group_sizes: Mapping[str, int], points_per_curve: int) -> dict[str, float]:
    """Return the fraction of each group's curves to sample. A rate of 1 or more takes them all."""
    curves_per_group = MAX_SAMPLE_POINTS // max(len(group_sizes) * points_per_curve, 1)
    sample_size = float(np.clip(curves_per_group, MIN_SAMPLE_CURVES, MAX_SAMPLE_CURVES))
    return {group: sample_size / max(size, 1) for group, size in group_sizes.items()}


def sample_block(block: BlockInput, rates: Mapping[str, float]) -> BlockInput:
    """Return the curves of `block` whose hashed index, scaled to [0, 1), is below their group's sampling rate."""
    hashes = block.curve_indices.astype(np.uint64) * FIBONACCI_HASH_MULTIPLIER
    uniform = (hashes >> np.uint64(64 - FLOAT64_MANTISSA_BITS)).astype(np.int64) * 2.0**-FLOAT64_MANTISSA_BITS
    curve_rates = np.array([rates[group] for group in block.group_names])[block.group_indices]
    return block.take_curves(np.flatnonzero(uniform < curve_rates))


def gather_samples(samples: Sequence[BlockInput], groups: Sequence[str]) -> Iterator[tuple[str, GroupSample]]:
    """Yield each of the `groups` with its curves from all `samples`, ordered by their index in the screen."""
    index_by_group = {group: index for index, group in enumerate(groups)}
    group_indices = np.concatenate(
        [
            np.array([index_by_group[name] for name in sample.group_names], int)[sample.group_indices]
            for sample in samples
        ]
    )
    order = np.lexsort([np.concatenate([sample.curve_indices for sample in samples]), group_indices])
    group_starts = np.searchsorted(group_indices[order], range(1, len(groups)))
    points = Points.concatenate([sample.points for sample in samples])
    run = _concatenate_runs(samples, points.response.shape)
    for group, rows in zip(groups, np.split(order, group_starts), strict=True):
        yield group, GroupSample(points.take_curves(rows), None if run is None else run[rows])


def _concatenate_runs(samples: Sequence[BlockInput], shape: tuple[int, ...]) -> FloatArray | None:
    """Concatenate the runs of `samples` into an array of `shape`, padded with NaN. Return None if none has runs."""
    if all(sample.run is None for sample in samples):
        return None
    run = np.full(shape, np.nan)
    start = 0
    for sample in samples:
        if sample.run is not None:
            run[start : start + len(sample.run), : sample.run.shape[1]] = sample.run
        start += sample.points.curve_count
    return run
