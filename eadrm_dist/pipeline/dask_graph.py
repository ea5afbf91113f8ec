"""The block source, result sink and task runner for a Dask-backed screen, which record the pipeline as a graph."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from operator import getitem
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask.array.core import slices_from_chunks
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias, DataNode, List, Task, TaskRef

from eadrm_dist.core.schema import get_result_shapes
from eadrm_dist.core.screen import Region, Screen
from eadrm_dist.core.variables import BlockResults, Stage, get_result_variables
from eadrm_dist.inference.prior import Priors, get_serialised_dtype, serialise_priors
from eadrm_dist.pipeline.blocks import BlockInput
from eadrm_dist.pipeline.stages import ResultSink, TaskRunner
from eadrm_dist.settings import Settings

MIN_GRAPH_BLOCK_CURVES = 1_000  # below this, the graph would cost more than the fit
MAX_GRAPH_BLOCK_CURVES = 262_144


class GraphBuilder(TaskRunner):
    """A runner that records tasks and returns references to them. Each `function` must be a `functools.partial`.

    All tasks share one materialised layer, so the cost of building the graph is linear in the number of blocks.
    """

    def __init__(self, screen: Screen) -> None:
        self.token = uuid.uuid4().hex
        self.shape = screen.shape
        self.chunks = _choose_curve_chunks(screen)
        self.tasks: dict[Any, Any] = {}
        chunks_by_dim = dict(zip(screen.curve_dims, self.chunks, strict=True))
        self.inputs = {
            name: da.asarray(variable.chunk({dim: chunks_by_dim.get(dim, -1) for dim in variable.dims}).data)
            for name, variable in screen.variables.items()
        }
        dims = {name: variable.dims for name, variable in screen.variables.items()}
        self.blocks = []
        regions = zip(np.ndindex(*map(len, self.chunks)), slices_from_chunks(self.chunks), strict=True)
        for block_index, (position, region) in enumerate(regions):
            chunk_indices = dict(zip(screen.curve_dims, position, strict=True))
            input_chunks = [
                TaskRef((array.name, *(chunk_indices.get(dim, 0) for dim in dims[name])))
                for name, array in self.inputs.items()
            ]
            read_block = partial(_build_block_input, dims, screen.shape, region)
            self.blocks.append(self._add_task("read-curves", block_index, read_block, input_chunks))

    def map(self, name: str, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
        """Add one task per item, and yield each item with a reference to its task."""
        return ((item, self._add_task(name, index, function, item)) for index, item in enumerate(items))

    def run_task(self, name: str, function: Callable[[Any], Any], item: Any) -> Any:
        """Add a single task, and return a reference to it."""
        return self._add_task(name, 0, function, item)

    def run_partition_task(self, name: str, function: Callable[[Any], Any], item: Any, part_count: int) -> list[Any]:
        """Add a task that returns `part_count` items, and return a reference to each item."""
        parts = self.run_task(name, function, item)
        return [self._add_task(f"{name}-part", index, partial(getitem, parts), index) for index in range(part_count)]

    def build_result_arrays(self, stage_tasks: dict[Stage, list[TaskRef]], settings: Settings) -> dict[str, da.Array]:
        """Build a Dask array for each result, from the tasks of the stage that produces it."""
        stage_arrays = {
            stage: self._build_array(f"{stage}-results", tasks, self.chunks, object)
            for stage, tasks in stage_tasks.items()
        }
        arrays = {}
        for name, shape in get_result_shapes(self.shape, settings).items():
            variable = get_result_variables(settings)[name]
            extra_shape = shape[len(self.shape) :]
            arrays[name] = stage_arrays[variable.stage].map_blocks(
                _extract_result_chunk,
                name,
                token=name,
                chunks=self.chunks + extra_shape,
                new_axis=[len(self.shape)] if extra_shape else None,
                meta=np.empty((0,) * len(shape), variable.dtype),
            )
        return arrays

    def build_prior_array(self, priors: Any, groups: Iterable[str]) -> da.Array:
        """Build the serialised `priors` of `groups`, which may be a task reference, as a scalar Dask array."""
        task = self._add_task("serialise-priors", 0, partial(serialise_priors), priors)
        return self._build_array("prior", [task], (), get_serialised_dtype(groups))

    def _add_task(self, name: str, index: int, function: Any, item: Any) -> TaskRef:
        key = (f"{name}-{self.token}", index)
        self.tasks[key] = Task(key, function.func, *map(_to_graph_node, (*function.args, item)))
        return TaskRef(key)

    def _build_array(
        self, name: str, tasks: list[TaskRef], chunks: tuple[tuple[int, ...], ...], dtype: type | np.dtype
    ) -> da.Array:
        """Build a Dask array whose chunks, in C order, are the values of `tasks`."""
        array_name = f"{name}-{self.token}"
        stages_name = f"stages-{self.token}"
        stages = HighLevelGraph.from_collections(stages_name, self.tasks, list(self.inputs.values()))
        keys = [(array_name, *position) for position in np.ndindex(*map(len, chunks))]
        layer: dict[Any, Alias] = {key: Alias(key, task.key) for key, task in zip(keys, tasks, strict=True)}
        graph = HighLevelGraph({**stages.layers, array_name: layer}, {**stages.dependencies, array_name: {stages_name}})
        return da.Array(graph, array_name, chunks, meta=np.empty((0,) * len(chunks), dtype))


class GraphSource:
    """A `BlockSource` whose blocks are task references, which Dask replaces by their `BlockInput`."""

    def __init__(self, blocks: Sequence[TaskRef] = ()) -> None:
        self.blocks = blocks

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return GraphSource, ()  # no task needs the list of all blocks

    def read_block(self, block: BlockInput) -> BlockInput:
        """Return `block`, which Dask has already resolved."""
        return block


class GraphSink(ResultSink):
    """A sink that stores nothing: a block's results are the value of its task."""

    def write_fit_results(self, block: Any, results: BlockResults, inputs: BlockInput, priors: Priors) -> BlockResults:
        """Return `results`, which later stages receive as the block."""
        return results

    def write_hit_calls(self, block: Any, results: BlockResults) -> BlockResults:
        """Return `results` as the value of the task."""
        return results

    def read_result(self, block: BlockResults, name: str) -> np.ndarray:
        """Return the result `name` from the value of the block's fit task."""
        return block[name]


def _to_graph_node(argument: Any) -> Any:
    if isinstance(argument, list):
        return List(*map(_to_graph_node, argument))
    return argument if isinstance(argument, TaskRef) else DataNode(None, argument)


def _choose_curve_chunks(screen: Screen) -> tuple[tuple[int, ...], ...]:
    """Return the input's chunks along the curve dimensions, or new ones if those are too small or too large."""
    input_chunks = next(variable for variable in screen.variables.values() if variable.chunks).chunksizes
    chunks = tuple(input_chunks.get(dim, (size,)) for dim, size in zip(screen.curve_dims, screen.shape, strict=True))
    max_chunk_curves = np.prod([max(sizes) for sizes in chunks])
    if min(MIN_GRAPH_BLOCK_CURVES, screen.curve_count) <= max_chunk_curves <= MAX_GRAPH_BLOCK_CURVES:
        return chunks
    return da.core.normalize_chunks(
        "auto", screen.shape, limit=MAX_GRAPH_BLOCK_CURVES // 4, dtype="u1", previous_chunks=chunks
    )


def _build_block_input(
    dims: dict[str, Any], screen_shape: tuple[int, ...], region: Region, arrays: list[np.ndarray]
) -> BlockInput:
    screen = Screen({name: xr.Variable(dims[name], array) for name, array in zip(dims, arrays, strict=True)})
    return BlockInput.from_screen(screen, region, screen_shape)


def _extract_result_chunk(results: BlockResults, name: str, block_info: Any = None) -> np.ndarray:
    return results[name].reshape(block_info[None]["chunk-shape"])
