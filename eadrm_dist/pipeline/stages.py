"""The pipeline: estimate priors from a sample, fit and test each block, then call the hits.

A source provides blocks of curves, a sink stores their results, and a runner executes the tasks. A block is an opaque
handle that only the source and the sink interpret: an index, or a reference to a task of a Dask graph.
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from functools import partial, reduce
from operator import add
from typing import Any, Protocol

import numpy as np

from eadrm_dist.core.checksums import CHECKSUM_VARIABLE, compute_curve_checksums
from eadrm_dist.core.screen import Screen
from eadrm_dist.core.variables import BlockResults, Evidence, Stage
from eadrm_dist.inference.fdr import PValueHistogram
from eadrm_dist.inference.hits import HIT_CALL_INPUT_NAMES, call_hits
from eadrm_dist.inference.prior import Priors, match_priors
from eadrm_dist.pipeline.best_fit import allocate_fit_results
from eadrm_dist.pipeline.blocks import BlockInput, GroupSample, compute_sampling_rates, gather_samples, sample_block
from eadrm_dist.pipeline.inference import estimate_group_prior, fit_and_test_block
from eadrm_dist.settings import Settings

SAMPLE_TASK_NAME = "sample-curves"
COUNT_TASK_NAME = "count-p-values"
SHORT_TASK_NAMES = (SAMPLE_TASK_NAME, COUNT_TASK_NAME, Stage.HIT_CALL)  # these take a few milliseconds per block
MAX_COUNT_TASKS = 32  # each returns a histogram of up to several megabytes
MAX_PRIOR_TASKS = 64  # each estimates the priors of a subset of the groups


class BlockSource(Protocol):
    """The inputs of a screen, by block."""

    @property
    def blocks(self) -> Sequence[Hashable]:
        """The handles of all blocks, in the order that is cheapest to read."""

    def read_block(self, block: Any) -> BlockInput:
        """Return the inputs of the curves in `block`."""


class ResultSink(Protocol):
    """The destination of results. The default methods suit a sink that keeps no state between runs."""

    def begin_run(self, priors: Priors) -> Mapping[Stage, Collection[Hashable]]:
        """Allocate the results, and return the blocks that each stage has already completed."""
        return {}

    def is_block_complete(self, stage: Stage, block: Any) -> bool:
        """Return whether `stage` is complete for `block`. Dask reruns even the completed tasks of a lost worker."""
        return False

    def read_best_fits(self, block: Any) -> BlockResults | None:
        """Return the results of `block` from an earlier run, if only its prior has changed since."""
        return None

    def get_result_buffers(self, block: Any) -> BlockResults | None:
        """Return arrays for the results of `block`, if the sink has some that avoid a later copy."""
        return None

    def write_fit_results(self, block: Any, results: BlockResults, inputs: BlockInput, priors: Priors) -> Any:
        """Store the `results` of the fit stage, and return the handle of `block` for later stages."""

    def write_hit_calls(self, block: Any, results: BlockResults) -> Any:
        """Store the `results` of the hit call stage, and return a handle of `block`."""

    def read_result(self, block: Any, name: str) -> np.ndarray:
        """Return the result `name`, flat over the curves of `block`."""


class TaskRunner(Protocol):
    """An executor of tasks. `name` identifies the kind of task, in graph keys and progress reports."""

    def map[Item, Result](
        self, name: str, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> Iterator[tuple[Item, Result]]:
        """Yield each item with `function(item)`, in any order. `function` may run more than once on an item."""

    def run_task[Item, Result](self, name: str, function: Callable[[Item], Result], item: Item) -> Result:
        """Return `function(item)`, a single short task such as a reduction."""
        return function(item)

    def run_partition_task[Item, Result](
        self, name: str, function: Callable[[Item], Sequence[Result]], item: Item, part_count: int
    ) -> Sequence[Result]:
        """Like `run_task`, for a `function` that returns `part_count` items for `map`."""
        return function(item)


class InlineRunner(TaskRunner):
    """A runner that uses the calling thread, for jobs too small to gain from parallelism."""

    def map[Item, Result](
        self, name: str, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> Iterator[tuple[Item, Result]]:
        """Yield each item with `function(item)`, in order."""
        return ((item, function(item)) for item in items)


def estimate_priors(
    source: BlockSource,
    runner: TaskRunner,
    screen: Screen,
    settings: Settings,
    group_sizes: Mapping[str, int],
    provided_priors: Priors | None,
) -> Priors:
    """Return each group's prior: from `provided_priors`, or else estimated from a sample independent of chunking."""
    groups = list(group_sizes)
    if provided_priors is not None:
        return match_priors(groups, provided_priors, settings)
    read_sample = partial(_read_sample, source, compute_sampling_rates(group_sizes, screen.points_per_curve))
    samples = [sample for _, sample in runner.map(SAMPLE_TASK_NAME, read_sample, source.blocks)]
    part_count = min(len(groups), MAX_PRIOR_TASKS)
    partition_samples = partial(_partition_samples, groups, part_count)
    partitions = runner.run_partition_task("share-samples", partition_samples, samples, part_count)
    estimate_partition = partial(_estimate_partition_priors, settings)
    if part_count == 1:
        return runner.run_task("learn-priors", estimate_partition, partitions[0])
    partition_priors = [priors for _, priors in runner.map("learn-priors", estimate_partition, partitions)]
    return runner.run_task("join-priors", partial(_merge_priors, groups), partition_priors)


def fit_and_call_hits(
    source: BlockSource, sink: ResultSink, runner: TaskRunner, settings: Settings, priors: Priors
) -> dict[Stage, list[Any]]:
    """Run the fit and the hit call on all incomplete blocks. Return the sink's block handles after each stage."""
    completed_blocks = sink.begin_run(priors)

    def run_stage(stage: Stage, function: Callable[[Any], Any], blocks: Sequence[Hashable]) -> list[Any]:
        completed = completed_blocks.get(stage, ())
        handles = dict(runner.map(stage, function, [block for block in blocks if block not in completed]))
        return [handles.get(block, block) for block in blocks]

    fitted_blocks = run_stage(Stage.FIT, partial(_fit_block, source, sink, settings, priors), source.blocks)
    called_blocks = fitted_blocks
    if len(completed_blocks.get(Stage.HIT_CALL, ())) < len(fitted_blocks):
        task_count = min(MAX_COUNT_TASKS, len(fitted_blocks))
        partitions = [fitted_blocks[start::task_count] for start in range(task_count)]
        histograms = [counts for _, counts in runner.map(COUNT_TASK_NAME, partial(_count_p_values, sink), partitions)]
        histogram = runner.run_task("add-counts", partial(reduce, add), histograms)
        called_blocks = run_stage(Stage.HIT_CALL, partial(_call_block_hits, sink, settings, histogram), fitted_blocks)
    return {Stage.FIT: fitted_blocks, Stage.HIT_CALL: called_blocks}


def _read_sample(source: BlockSource, rates: Mapping[str, float], block: Any) -> BlockInput:
    return sample_block(source.read_block(block), rates)


def _partition_samples(
    groups: Sequence[str], part_count: int, samples: Sequence[BlockInput]
) -> list[dict[str, GroupSample]]:
    """Regroup the per-block `samples` by group, and assign the groups round-robin to `part_count` partitions."""
    group_samples = list(gather_samples(samples, groups))
    return [dict(group_samples[start::part_count]) for start in range(part_count)]


def _estimate_partition_priors(settings: Settings, partition: Mapping[str, GroupSample]) -> Priors:
    return {group: estimate_group_prior(sample, settings) for group, sample in partition.items()}


def _merge_priors(groups: Sequence[str], partition_priors: Sequence[Priors]) -> Priors:
    merged = {group: prior for priors in partition_priors for group, prior in priors.items()}
    return {group: merged[group] for group in groups}


def _fit_block(source: BlockSource, sink: ResultSink, settings: Settings, priors: Priors, block: Any) -> Any:
    if sink.is_block_complete(Stage.FIT, block):
        return block
    inputs = source.read_block(block)
    best_fits = sink.read_best_fits(block)
    results = best_fits or sink.get_result_buffers(block) or allocate_fit_results(inputs.points.curve_count, settings)
    fit_and_test_block(inputs, settings, priors, results, has_best_fits=best_fits is not None)
    results[CHECKSUM_VARIABLE][...] = compute_curve_checksums(inputs.points)
    return sink.write_fit_results(block, results, inputs, priors)


def _count_p_values(sink: ResultSink, blocks: Sequence[Any]) -> PValueHistogram:
    return reduce(add, (PValueHistogram.from_p_values(sink.read_result(block, "p_value")) for block in blocks))


def _call_block_hits(sink: ResultSink, settings: Settings, histogram: PValueHistogram, block: Any) -> Any:
    if sink.is_block_complete(Stage.HIT_CALL, block):
        return block
    evidence = Evidence.from_results({name: sink.read_result(block, name) for name in HIT_CALL_INPUT_NAMES})
    q_values = histogram.get_q_values(sink.read_result(block, "p_value"))
    return sink.write_hit_calls(block, call_hits(evidence, q_values, settings))
