"""A scheduler and two workers in three network namespaces, which the test creates and links only to each other."""

import os
import shutil
import subprocess
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.cluster.support import (
    EADRM_EXECUTABLE,
    TIMEOUT_SECONDS,
    count_fitted_blocks,
    run_process,
    skip_without_network_namespaces,
    wait_until,
)
from tests.store.support import create_simulated_store, fit_inline, hash_files

DASK_EXECUTABLE = EADRM_EXECUTABLE.with_name("dask")
SCHEDULER_HOST = "192.0.2.1"  # in a range that is reserved for documentation
SCHEDULER_ADDRESS = f"tcp://{SCHEDULER_HOST}:8786"
BLOCK_COUNT = 200
CURVES_PER_BLOCK = 5


@dataclass
class Node:
    """An anonymous network namespace, which exists as long as the process `pid`."""

    pid: int
    stack: ExitStack

    @classmethod
    def create_namespace(cls, stack):
        process = stack.enter_context(run_process("unshare", "--net", "sleep", 5 * TIMEOUT_SECONDS))
        wait_until(lambda: process.name() == "sleep")
        assert Path(f"/proc/{process.pid}/ns/net").readlink() != Path("/proc/self/ns/net").readlink()
        return cls(process.pid, stack)

    @property
    def prefix(self):
        return ("nsenter", f"--target={self.pid}", "--net")

    def run_ip(self, *commands):
        subprocess.run([*self.prefix, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)

    def start_process(self, *command, **options):
        return self.stack.enter_context(run_process(*self.prefix, *command, **options))


@pytest.fixture
def nodes():
    """The head node and two worker nodes, whose links `link1` and `link2` join a bridge on the head node."""
    skip_without_network_namespaces()
    with ExitStack() as stack:
        head, *worker_nodes = (Node.create_namespace(stack) for _ in range(3))
        try:
            head.run_ip("link add name switch type bridge", "link add name probe type veth peer name probe-peer")
        except subprocess.CalledProcessError:
            pytest.skip("the kernel has no bridge or veth devices")
        head.run_ip("link set lo up", f"address add {SCHEDULER_HOST}/24 dev switch", "link set switch up")
        for number, node in enumerate(worker_nodes, start=1):
            head.run_ip(
                f"link add name link{number} type veth peer name eth0 netns {node.pid}",
                f"link set link{number} master switch up",
            )
            node.run_ip("link set lo up", f"address add 192.0.2.{number + 1}/24 dev eth0", "link set eth0 up")
        yield head, *worker_nodes


def test_a_cut_link_and_a_killed_worker_change_no_byte(nodes, store, tmp_path):
    head, *worker_nodes = nodes
    create_simulated_store(store, BLOCK_COUNT * CURVES_PER_BLOCK)
    reference_store = shutil.copytree(store, tmp_path / "reference.zarr")
    fit_inline(reference_store, block_size=CURVES_PER_BLOCK)

    scheduler_log = tmp_path / "scheduler.log"
    with scheduler_log.open("w") as stream:
        head.start_process(DASK_EXECUTABLE, "scheduler", "--host", SCHEDULER_HOST, "--no-dashboard", stderr=stream)
    worker_command = (DASK_EXECUTABLE, "worker", SCHEDULER_ADDRESS, "--nthreads=1", "--no-nanny", "--no-dashboard")
    workers = [node.start_process(*worker_command, stderr=subprocess.DEVNULL) for node in worker_nodes]
    wait_until(lambda: scheduler_log.read_text().count("Starting worker compute stream") == 2)
    driver = head.start_process(
        *(EADRM_EXECUTABLE, "fit", store, "--scheduler", SCHEDULER_ADDRESS, "--block-size", CURVES_PER_BLOCK, "-q"),
        stderr=subprocess.PIPE,
        env=os.environ | {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": f"{TIMEOUT_SECONDS}s"},
    )

    def wait_for_blocks(block_count):
        target_count = count_fitted_blocks(store) + block_count
        wait_until(lambda: count_fitted_blocks(store) >= target_count or driver.poll() is not None)

    wait_for_blocks(10)
    head.run_ip("link set link1 down")
    wait_for_blocks(20)
    workers[1].kill()
    assert count_fitted_blocks(store) < BLOCK_COUNT
    head.run_ip("link set link1 up")  # only the worker that was cut off can finish the fit
    assert driver.communicate(timeout=TIMEOUT_SECONDS)[1] == ""
    assert driver.returncode == 0
    assert hash_files(store) == hash_files(reference_store)
