"""How `eadrm fit` scales with the screen and with the workers, and what the scheduler costs.

python -m benchmarks.scaling [--curves 1000000] [--times 10]
"""

import importlib
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import psutil
import xarray as xr

import eadrm_dist as ed
from benchmarks.speed import measure_scipy_seconds
from eadrm_dist.cluster.clients import start_local_cluster
from eadrm_dist.core.screen import Screen
from eadrm_dist.pipeline.blocks import BlockGrid, choose_block_size
from eadrm_dist.pipeline.stages import MAX_COUNT_TASKS

EADRM_PATH = Path(sys.executable).with_name("eadrm")
PROJECTED_CURVES = 100_000_000
# Upper bounds on the sizes of the arguments and results of tasks.
ARGUMENT_BYTES = 20_000
SAMPLE_BYTES = 30_000
HISTOGRAM_BYTES = 4_000_000


class FitMeasurement(NamedTuple):
    """The wall time and the peak resident memory of one `eadrm fit`."""

    seconds: float
    driver_megabytes: float
    worker_megabytes: float  # of the largest process, or zero if the workers are threads of the driver


def simulate_store(store: Path, curve_count: int) -> Path:
    """Simulate `curve_count` curves into `store`, and return its path."""
    subprocess.run([EADRM_PATH, "simulate", store, "--curves", str(curve_count)], check=True, capture_output=True)
    return store


def measure_fit(store: Path, worker_count: int, process_count: int) -> FitMeasurement:
    """Run `eadrm fit` on a fresh copy of `store`, sampling the memory of the driver and the workers."""
    copy = shutil.copytree(store, store.with_name("copy.zarr"))
    start = time.perf_counter()
    peak_bytes: dict[int, int] = {}
    driver = psutil.Popen(
        [EADRM_PATH, "fit", copy, "--quiet", f"--workers={worker_count}", f"--processes={process_count}"]
    )
    while driver.poll() is None:
        with suppress(psutil.Error):
            for process in (driver, *(driver.children() if process_count > 1 else ())):
                peak_bytes[process.pid] = max(peak_bytes.get(process.pid, 0), process.memory_info().rss)
        time.sleep(0.05)
    seconds = time.perf_counter() - start
    shutil.rmtree(copy)
    if driver.returncode:
        raise click.ClickException("The fit failed.")
    return FitMeasurement(seconds, peak_bytes.pop(driver.pid) / 1e6, max(peak_bytes.values(), default=0) / 1e6)


def run_empty_task(payload: bytes, result_bytes: int, task_index: int) -> bytes | None:
    """Return `result_bytes` zero bytes without doing any work, so that only a task's overhead is measured."""
    return bytes(result_bytes) or None


def measure_scheduling(curve_count: int) -> tuple[int, float]:
    """Return the task count of a fit of `curve_count` curves, and the CPU seconds of the driver and its scheduler."""
    response = (("curve", "dose"), np.broadcast_to(0.0, (curve_count, 8)))
    screen = Screen.from_dataset(xr.Dataset({"response": response}, {"dose": np.arange(8)}))
    block_count = len(BlockGrid.from_screen(screen, choose_block_size(screen, ed.Settings())))
    batch_count = min(block_count, MAX_COUNT_TASKS)
    stages = [
        (block_count, ARGUMENT_BYTES, SAMPLE_BYTES),
        (block_count, ARGUMENT_BYTES, 0),
        (batch_count, ARGUMENT_BYTES, HISTOGRAM_BYTES),
        (block_count, HISTOGRAM_BYTES, 0),
    ]
    with start_local_cluster(2, processes=2) as runner:
        list(runner.map("warm-up", partial(run_empty_task, b"", 0), range(8)))
        start = time.process_time()
        for task_count, payload_bytes, result_bytes in stages:
            list(runner.map("idle", partial(run_empty_task, bytes(payload_bytes), result_bytes), range(task_count)))
        return sum(stage[0] for stage in stages), time.process_time() - start


@click.command(help=__doc__)
@click.option("--curves", "curve_count", default=1_000_000, show_default=True, help="Of the smaller screen.")
@click.option(
    "--times", "size_ratio", type=click.IntRange(2), default=10, show_default=True, help="How much larger the other is."
)
def main(curve_count: int, size_ratio: int) -> None:
    tiny_count = 100
    large_count = size_ratio * curve_count
    # Curves, workers, processes. The driver's memory can be told from the workers' only where they are processes.
    cases = [
        (tiny_count, 2, 1),
        (curve_count, 1, 1),
        (curve_count, 2, 1),
        (tiny_count, 2, 2),
        (curve_count, 2, 2),
        (large_count, 2, 2),
    ]
    seconds = {}
    with tempfile.TemporaryDirectory() as directory:
        stores = {
            count: simulate_store(Path(directory, f"{count}.zarr"), count)
            for count in (tiny_count, curve_count, large_count)
        }
        # Compile the kernels, including those that only rare curves need.
        measure_fit(stores[tiny_count], 1, 1)
        measure_fit(simulate_store(Path(directory, "warm.zarr"), 5000), 1, 1)
        click.echo("    curves  workers  processes  seconds  µs a curve  driver MB  worker MB")
        for count, worker_count, process_count in cases:
            measurement = measure_fit(stores[count], worker_count, process_count)
            seconds[count, worker_count, process_count] = measurement.seconds
            click.echo(
                f"{count:10,}  {worker_count:7}  {process_count:9}  {measurement.seconds:7.1f}"
                f"  {measurement.seconds / count * 1e6:10.2f}"
                f"  {measurement.driver_megabytes:9.0f}  {measurement.worker_megabytes:9.0f}"
            )

    net_seconds = {case: total - seconds[tiny_count, 2, case[2]] for case, total in seconds.items()}
    for title, case_seconds in (("Whole process", seconds), (f"Less a fit of {tiny_count} curves", net_seconds)):
        speedup = case_seconds[curve_count, 1, 1] / case_seconds[curve_count, 2, 1]
        slowdown = case_seconds[large_count, 2, 2] / size_ratio / case_seconds[curve_count, 2, 2]
        click.echo(
            f"{title}: two workers are {speedup:.2f} times as fast as one; "
            f"a curve of the larger screen takes {slowdown:.2f} times as long."
        )
    ratio = measure_scipy_seconds() * curve_count / 2 / seconds[curve_count, 2, 1]
    click.echo(f"Two workers are {ratio:.0f} times as fast as SciPy's loop would be on two cores.")
    task_count, scheduling_seconds = measure_scheduling(PROJECTED_CURVES)
    work_seconds = 2 * net_seconds[large_count, 2, 2] * PROJECTED_CURVES / large_count
    click.echo(
        f"{PROJECTED_CURVES:,} curves are {task_count:,} tasks, and {scheduling_seconds:.1f} CPU seconds of "
        f"driver and scheduler. Projection: the {work_seconds:,.0f} core seconds of work would keep up to "
        f"{work_seconds / scheduling_seconds:,.0f} cores busy."
    )


if __name__ == "__main__":
    importlib.import_module("benchmarks.scaling").main()  # workers can import `run_empty_task` from there
