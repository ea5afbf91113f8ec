"""Signals during critical sections, forked children, and the subprocesses that compile kernels."""

import gc
import signal
import subprocess
import sys
import time
from unittest.mock import MagicMock

import pytest

import eadrm_dist as ed
from eadrm_dist.cluster import precompilation
from eadrm_dist.cluster.precompilation import precompile_kernels
from eadrm_dist.cluster.signals import defer_signals, handle_termination_signals
from eadrm_dist.fitting.estimate import Posterior
from eadrm_dist.fitting.methods import fit_points
from eadrm_dist.simd import compilation
from tests.cluster.support import TIMEOUT_SECONDS
from tests.store.support import assert_matches_in_memory_fit, create_simulated_store, load_raw_dataset

LONG_TASK_SCRIPT = """
import atexit, multiprocessing, os, signal, sys, time
from eadrm_dist.cli import main
from eadrm_dist.cluster import clients
from eadrm_dist.store.block_io import StoreSource

def read_block(self, block, original=StoreSource.read_block):
    original(self, block)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(1000)

multiprocessing.set_start_method("spawn")  # as on macOS
StoreSource.read_block = read_block
clients.WORKER_CLOSE_TIMEOUT_SECONDS = 0.01
atexit.register(print, "The interpreter shut down during a task.", file=sys.stderr)
main()
"""
FORKING_SCRIPT = """
import multiprocessing
import dask, distributed
import eadrm_dist as ed
from eadrm_dist import fit_curve

def run_in_child(function, *arguments):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(function, arguments).get({timeout})

def fit_one_curve():
    return float(fit_curve([0.1, 0.3, 1, 3, 10], [97, 81, 43, 12, 4], noise=2).ec50)

def count_hits(name):
    return int(ed.fit_store(name, block_size=30, progress=False).active.sum())

assert run_in_child(fit_one_curve) == fit_one_curve()
local = dict(processes=False, protocol="tcp://", host="127.0.0.1", dashboard_address="127.0.0.1:0")
with distributed.Client(**local, worker_dashboard_address="127.0.0.1:0"):
    hits = count_hits("parent.zarr")
    ed.open_fit("parent.zarr").compute(scheduler="threads")
    with dask.config.set(scheduler="threads"):
        assert run_in_child(count_hits, "child.zarr") == hits
"""


def assert_interrupted_during(action):
    with pytest.raises(KeyboardInterrupt), handle_termination_signals():  # noqa: PT012
        action()
        for _ in range(TIMEOUT_SECONDS * 100):
            time.sleep(0.01)


def test_a_signal_that_lands_in_the_garbage_collector_is_not_lost():
    def collect_garbage():
        gc.callbacks.append(lambda *_: (gc.callbacks.pop(), signal.raise_signal(signal.SIGTERM)))
        gc.collect(0)

    assert_interrupted_during(collect_garbage)


def test_a_repeated_signal_does_not_interrupt_cleanup_and_no_error_masks_the_first():
    cleanups = []

    def run_and_clean_up():
        try:
            signal.raise_signal(signal.SIGTERM)
        except KeyboardInterrupt:
            signal.raise_signal(signal.SIGTERM)
            cleanups.append(True)
            raise ImportError from None

    assert_interrupted_during(run_and_clean_up)
    assert cleanups


def test_a_signal_waits_for_a_cluster_to_start_or_close():
    finished = []

    def start_cluster():
        with defer_signals():
            signal.raise_signal(signal.SIGTERM)
            finished.append(True)
            raise RuntimeError("The same signal has killed a worker.")

    assert_interrupted_during(start_cluster)
    assert finished


def test_a_stopped_command_ends_with_its_message_though_a_task_runs_on(store, screen):
    """Guards `multiprocessing.util._exit_function`."""
    command = [sys.executable, "-c", LONG_TASK_SCRIPT, "fit", store, "--workers", "1"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert run.returncode == 1
    assert run.stderr.endswith("Run the same command again to resume.\n")
    assert not list(store.glob("_eadrm/records/lock/*/*"))


def test_forked_children_fit_whatever_their_parent_has_run(tmp_path):
    """Guards `distributed.utils._offload_executor`, and `default_pool` and `pools` in `dask.threaded`."""
    screen = create_simulated_store(tmp_path / "child.zarr")
    create_simulated_store(tmp_path / "parent.zarr")
    subprocess.run([sys.executable, "-c", FORKING_SCRIPT.format(timeout=TIMEOUT_SECONDS)], cwd=tmp_path, check=True)
    assert_matches_in_memory_fit(load_raw_dataset(tmp_path / "child.zarr"), screen)


@pytest.mark.parametrize(
    ("cores", "expected_targets"),
    [(1, []), (2, [["estimate", "ll5", "exp", "ll4"]]), (64, [["ll4"], ["exp"], ["ll5"], ["estimate"]])],
)
def test_subprocesses_compile_the_last_models_first_and_only_when_needed(monkeypatch, cores, expected_targets):
    monkeypatch.setattr(subprocess, "Popen", popen := MagicMock())
    with precompile_kernels(ed.Settings(control=1), cores):
        assert not popen.called
        for _ in range(2):
            with compilation._notify_listeners():
                pass
    commands = [call.args[0] for call in popen.call_args_list]
    assert [command[5:] for command in commands] == expected_targets
    assert popen.return_value.__enter__.return_value.kill.call_count == len(expected_targets)

    for _, _, option, program, *arguments in commands:
        monkeypatch.setattr(sys, "argv", [option, *arguments])
        monkeypatch.setattr(precompilation, "Posterior", estimate_spy := MagicMock(wraps=Posterior))
        monkeypatch.setattr(precompilation, "fit_points", fit_spy := MagicMock(wraps=fit_points))
        exec(program, {})
        models = [name for call in fit_spy.call_args_list for name in call.args[1].models]
        assert ["estimate"] * estimate_spy.call_count + models == arguments[1:]
        assert fit_spy.call_args is None or fit_spy.call_args.args[1].control == 1
