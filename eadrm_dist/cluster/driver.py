"""The driver: selects a cluster and runs the pipeline on a store, holding no per-curve data itself."""

import math
import multiprocessing
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.system import CPU_COUNT
from distributed import Client, performance_report
from distributed.metrics import context_meter
from zarr.storage import MemoryStore

from eadrm_dist.cluster.batch import start_batch_cluster
from eadrm_dist.cluster.clients import (
    DaskRunner,
    SchedulerLostError,
    connect_to_scheduler,
    get_current_client,
    start_local_cluster,
)
from eadrm_dist.cluster.dashboard import publish_progress
from eadrm_dist.cluster.options import ClusterOptions
from eadrm_dist.cluster.progress import ProgressReporter
from eadrm_dist.core.variables import BlockResults, Stage
from eadrm_dist.inference.prior import Priors
from eadrm_dist.pipeline.blocks import BlockGrid, BlockInput, count_curves_by_group
from eadrm_dist.pipeline.in_memory import ThreadRunner
from eadrm_dist.pipeline.stages import SAMPLE_TASK_NAME, InlineRunner, TaskRunner, estimate_priors, fit_and_call_hits
from eadrm_dist.store.block_io import StoreSource
from eadrm_dist.store.fingerprints import compute_fingerprint
from eadrm_dist.store.fit_plan import FitPlan, StoreSink
from eadrm_dist.store.lock import StoreLock

THREADS_PER_PROCESS = 8  # more threads contend for the GIL while they read and write
MIN_BLOCKS_FOR_MULTIPROCESSING = 32  # fewer blocks are fitted in less time than processes take to start
CHECK_INPUTS_TASK = "check-inputs"
PROGRESS_TITLES = frozendict(
    {
        CHECK_INPUTS_TASK: "Checking",
        SAMPLE_TASK_NAME: "Sampling",
        Stage.FIT: "Fitting",
        Stage.HIT_CALL: "Calling hits",
    }
)


@contextmanager
def open_runner(
    options: ClusterOptions, client: Client | None, block_count: int, reporter: ProgressReporter
) -> Generator[TaskRunner]:
    """Yield a runner on `client`, else on the cluster in `options`, else on Dask's current client, else locally."""
    if client is None and not options.selects_cluster:
        client = get_current_client()
    if client is None and options.is_default and block_count == 1:
        yield InlineRunner()
        return
    with (
        nullcontext(DaskRunner(client)) if client else _open_cluster(options, block_count) as runner,
        _record_performance(runner.client, options.performance_report) if options.performance_report else nullcontext(),
        runner.subscribe_to_compilation(reporter.report_compilation),
        publish_progress(runner.client, runner.dashboard_port, reporter),
    ):
        if not runner.client.nthreads():
            reporter.print_lines("Waiting for workers.")
        yield runner


def _open_cluster(options: ClusterOptions, block_count: int) -> AbstractContextManager[DaskRunner]:
    if options.scheduler:
        return connect_to_scheduler(options.scheduler, options.tls_ca_file, options.tls_cert, options.tls_key)
    if options.cluster:
        return start_batch_cluster(options.cluster, options.get_provided_options("cluster"))
    thread_count = options.workers or CPU_COUNT
    can_spawn = not multiprocessing.current_process().daemon  # the workers of a pool cannot have children
    use_processes = can_spawn and block_count >= MIN_BLOCKS_FOR_MULTIPROCESSING
    default_process_count = math.ceil(thread_count / THREADS_PER_PROCESS) if use_processes else 1
    return start_local_cluster(thread_count, options.processes or default_process_count)


@contextmanager
def _record_performance(client: Client, path: str) -> Generator[None]:
    """Write Dask's performance report to `path` on exit, unless the scheduler, which holds its data, was lost."""
    with client.as_current(), ExitStack() as stack:
        stack.enter_context(performance_report(path))
        try:
            yield
        except SchedulerLostError:
            stack.pop_all()
            raise


def execute_fit_plan(
    plan: FitPlan, lock: StoreLock, runner: TaskRunner, reporter: ProgressReporter, provided_priors: Priors | None
) -> tuple[int, Priors]:
    """Run the stages that `plan` still needs, and return the number of curves that were searched, and the priors."""
    if isinstance(lock.storage.store, MemoryStore):  # a cluster's tasks would each write to a copy of it
        runner = ThreadRunner()
    runner = _ProgressRunner(runner, reporter, plan.blocks)
    stored = StoreSource(lock.storage, plan.screen, plan.blocks, plan.fit.snapshot.open_array("response"))
    source = _WorkerSource(lock, stored)
    # Reading rejects invalid doses and weights, which must happen before anything is written.
    stored.check_shared_design()
    blocks_to_check = plan.fitted_markers if stored.has_shared_design else range(len(plan.blocks))
    fingerprints = dict(
        runner.map(CHECK_INPUTS_TASK, source.compute_block_fingerprint, stored.sort_by_tile(blocks_to_check))
    )
    priors = estimate_priors(
        source, runner, plan.screen, plan.settings, count_curves_by_group(plan.screen), provided_priors
    )
    lock.verify_ownership()
    with lock.storage.wrap_io_errors("write to"):
        remaining = plan.prepare_store(fingerprints, priors, has_provided_prior=provided_priors is not None)
    fit_and_call_hits(source, _MeteredSink(lock, plan.markers, plan.settings, remaining), runner, plan.settings, priors)
    if remaining.blocks_to_call:
        lock.verify_ownership()
        plan.mark_complete()
    return sum(map(plan.blocks.count_curves, remaining.blocks_to_search)), priors


@dataclass(frozen=True)
class _WorkerSource:
    """A `StoreSource` that verifies the lock before each read, and meters it for Dask's fine performance metrics."""

    lock: StoreLock
    stored: StoreSource

    @property
    def blocks(self) -> list[int]:
        return self.stored.blocks

    def read_block(self, block: int) -> BlockInput:
        with context_meter.meter("read"):
            self.lock.verify_ownership()  # a worker that cannot see the store would read every chunk as empty
            return self.stored.read_block(block)

    def compute_block_fingerprint(self, block: int) -> str:
        return compute_fingerprint(self.read_block(block))


class _MeteredSink(StoreSink):
    """A `StoreSink` that meters its reads and writes for Dask's fine performance metrics."""

    def read_result(self, block: int, name: str) -> np.ndarray:
        with context_meter.meter("read"):
            return super().read_result(block, name)

    def write_fit_results(self, block: int, results: BlockResults, inputs: BlockInput, priors: Priors) -> int:
        context_meter.digest_metric("fit", inputs.points.curve_count, "curves")
        with context_meter.meter("write"):
            return super().write_fit_results(block, results, inputs, priors)

    def write_hit_calls(self, block: int, results: BlockResults) -> int:
        with context_meter.meter("write"):
            return super().write_hit_calls(block, results)


@dataclass(frozen=True)
class _ProgressRunner(TaskRunner):
    """Wraps `runner`, and reports the progress of each stage in curves."""

    runner: TaskRunner
    reporter: ProgressReporter
    blocks: BlockGrid

    def map(self, name: str, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
        if name not in PROGRESS_TITLES:
            yield from self.runner.map(name, function, items)
            return
        total = sum(map(self.blocks.count_curves, range(len(self.blocks))))
        completed = total - sum(map(self.blocks.count_curves, items))
        with self.reporter.track_progress(PROGRESS_TITLES[name], total, completed) as add_curves:
            for block, result in self.runner.map(name, function, items):
                add_curves(self.blocks.count_curves(block))
                yield block, result
