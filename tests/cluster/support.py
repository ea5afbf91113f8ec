"""Helpers that run and observe real processes in the cluster tests."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

EADRM_EXECUTABLE = Path(sys.executable).with_name("eadrm")
TIMEOUT_SECONDS = 180  # reached only when something is broken


@contextmanager
def run_process(*command, **options):
    """Start `command`, and kill it and its descendants when the context exits."""
    with psutil.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, text=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for member in [*process.children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()


def wait_until(condition):
    """Poll `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"The condition was still false after {TIMEOUT_SECONDS} s."
        time.sleep(0.02)
    return value


def count_fitted_blocks(store):
    return len(list(store.glob("_eadrm/records/fits/_root/fitted/*.json")))


def get_listening_addresses(process):
    """Return the addresses on which `process` and its descendants accept connections."""
    process_tree = [process, *process.children(recursive=True)]
    return {socket.laddr for member in process_tree for socket in member.net_connections() if socket.status == "LISTEN"}


def run_worker(address, *options, **popen_options):
    loopback = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
    command = ("-m", "distributed.cli.dask_worker", address, "--nthreads", 1, "--no-nanny", *loopback, *options)
    return run_process(sys.executable, *command, stderr=subprocess.DEVNULL, **popen_options)


@contextmanager
def run_scheduler(scheduler_file, *options, **popen_options):
    """Run a scheduler on loopback in another process, and yield that process and the scheduler's address."""
    loopback = ("--host", "127.0.0.1", "--port", 0, "--dashboard-address", "127.0.0.1:0")
    command = ("-m", "distributed.cli.dask_scheduler", "--scheduler-file", scheduler_file, *loopback, *options)
    with run_process(sys.executable, *command, stderr=subprocess.DEVNULL, **popen_options) as process:
        wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().endswith("}"))
        yield process, json.loads(scheduler_file.read_text())["address"]


def make_permission_enforcing_prefix():
    """Return a command prefix under which file permissions apply, even to root."""
    if os.geteuid():
        return []
    prefix = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    if not shutil.which("setpriv") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("setpriv cannot make root obey permissions here")
    return prefix


def skip_without_network_namespaces(*programs):
    """Skip the test unless it can create network namespaces and run `programs`."""
    if missing := [program for program in ("ip", "nsenter", "unshare", *programs) if not shutil.which(program)]:
        pytest.skip(f"not installed: {', '.join(missing)}")
    if os.geteuid() or subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("only root, with CAP_SYS_ADMIN, can create network namespaces")
