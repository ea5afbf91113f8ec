"""The block source, result sink and task runner for a screen that is in memory."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from dask.system import CPU_COUNT

from eadrm_dist.core.screen import Screen
from eadrm_dist.core.variables import BlockResults, Stage, get_result_variables
from eadrm_dist.inference.prior import Priors
from eadrm_dist.pipeline.best_fit import allocate_results
from eadrm_dist.pipeline.blocks import BlockGrid, BlockInput, BlockSizing, choose_block_size
from eadrm_dist.pipeline.stages import SHORT_TASK_NAMES, InlineRunner, ResultSink, TaskRunner
from eadrm_dist.settings import Settings

# With smaller blocks, threads mostly wait for the GIL; larger blocks do not fit in the CPU cache.
IN_MEMORY_BLOCK_SIZING = BlockSizing(CPU_COUNT, 2_048, 33_600)
MIN_THREADED_SHORT_TASKS = 8  # for fewer, starting the threads costs more than it saves


class MemorySource:
    """A `BlockSource` whose blocks are the indices of a grid over `screen`."""

    def __init__(self, screen: Screen, settings: Settings) -> None:
        self.screen = screen
        self.grid = BlockGrid.from_screen(screen, choose_block_size(screen, settings, IN_MEMORY_BLOCK_SIZING))
        self.blocks = range(len(self.grid))

    def read_block(self, block: int) -> BlockInput:
        """Return the inputs of the curves in `block`."""
        region = self.grid.get_region(block)
        return BlockInput.from_screen(self.screen.select_region(region), region, self.screen.shape)


class MemorySink(ResultSink):
    """A sink that collects the results of all blocks in `arrays`."""

    def __init__(self, grid: BlockGrid, settings: Settings) -> None:
        self.grid = grid
        self.variables = get_result_variables(settings)
        self.regions = [grid.get_region(block) for block in range(len(grid))]
        self.arrays = allocate_results(grid.shape, self.variables, settings)

    def get_result_buffers(self, block: int) -> BlockResults:
        """Return views of `arrays` if `block` is contiguous, so that NumPy skips the later write; otherwise copies."""
        names = (name for name, variable in self.variables.items() if variable.stage == Stage.FIT)
        return {name: self.read_result(block, name) for name in names}

    def write_fit_results(self, block: int, results: BlockResults, inputs: BlockInput, priors: Priors) -> int:
        """Copy the `results` of the fit stage into `arrays`."""
        return self.write_hit_calls(block, results)

    def write_hit_calls(self, block: int, results: BlockResults) -> int:
        """Copy `results` into the region of `block` in `arrays`."""
        region = self.regions[block]
        extents = self.grid.get_extents(block)
        for name, values in results.items():
            self.arrays[name][region] = values.reshape(extents + values.shape[1:])
        return block

    def read_result(self, block: int, name: str) -> np.ndarray:
        """Return the result `name`, flat over the curves of `block`."""
        array: Any = self.arrays[name]
        return array[*self.regions[block], ...].reshape(-1, *array.shape[len(self.grid.shape) :])


class ThreadRunner(TaskRunner):
    """A runner with one thread per CPU."""

    def map[Item, Result](
        self, name: str, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> Iterator[tuple[Item, Result]]:
        """Yield each item with `function(item)`, using threads if there are enough `items`."""
        if len(items) < (MIN_THREADED_SHORT_TASKS if name in SHORT_TASK_NAMES else 2):
            yield from InlineRunner().map(name, function, items)
        else:
            with ThreadPoolExecutor(CPU_COUNT) as pool:
                yield from zip(items, pool.map(function, items), strict=True)
