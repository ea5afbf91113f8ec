"""Local clusters, and existing schedulers."""

import operator
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest.mock import patch

import dask
import pytest
from distributed import Client, Security
from distributed.comm import inproc

import eadrm_dist as ed
from eadrm_dist.cluster.clients import start_local_cluster
from eadrm_dist.errors import ClusterError, SettingsError
from eadrm_dist.simd.compilation import kernel
from tests.cluster.support import (
    EADRM_EXECUTABLE,
    TIMEOUT_SECONDS,
    count_fitted_blocks,
    get_listening_addresses,
    run_process,
    run_scheduler,
    run_worker,
    wait_until,
)
from tests.store.support import (
    BLOCK_SIZE,
    assert_matches_in_memory_fit,
    create_simulated_store,
    hash_files,
    load_raw_dataset,
    run_cli,
)


@pytest.mark.parametrize("workers", [1, 3])
def test_results_do_not_depend_on_the_worker_count(store, screen, workers):
    fitted = ed.fit_store(store, workers=workers, block_size=BLOCK_SIZE)
    assert fitted.ec50.chunks
    assert_matches_in_memory_fit(fitted, screen)


def test_a_provided_client_runs_named_and_metered_tasks(store, screen):
    """Guards `distributed.metrics.context_meter`."""
    with start_local_cluster(2) as runner:
        assert_matches_in_memory_fit(ed.fit_store(store, runner.client, block_size=BLOCK_SIZE, progress=False), screen)
        scheduler = runner.client.cluster.scheduler
        assert set(scheduler.task_prefixes) == {"fit-curves", "sample-curves", "count-p-values", "call-hits"}
        expected = {("fit-curves", activity, "seconds") for activity in ("read", "fit", "write")}
        wait_until(lambda: expected <= {key[-3:] for key in list(scheduler.cumulative_worker_metrics)})
        wait_until(lambda: not scheduler.tasks)
        with pytest.raises(SettingsError, match="either"):
            ed.fit_store(store, runner.client, workers=2)


def fail_on_first_call(marker):
    if not marker.exists():
        marker.touch()
        raise ConnectionResetError
    return True


def compile_kernel(number):
    return kernel(lambda x: x + 1)(number)


def test_the_driver_is_notified_when_a_worker_compiles(monkeypatch):
    monkeypatch.setattr("eadrm_dist.simd.cache.get_cache_directory", lambda: None)
    durations = []
    with start_local_cluster(1) as runner, runner.subscribe_to_compilation(durations.append):
        assert dict(runner.map("compile", compile_kernel, [1])) == {1: 2}
        wait_until(lambda: len(durations) == 2)
    assert 0 == durations[0] < durations[1]


def test_threads_are_named_without_a_route_to_the_internet():
    """Guards `distributed.comm.inproc.global_manager._ip`."""
    with patch.object(inproc.global_manager, "_ip", None), start_local_cluster(1) as runner:
        assert runner.client.scheduler.address.startswith("inproc://127.0.0.1/")


def test_a_task_is_retried_and_its_io_error_is_not_blamed_on_the_scheduler(tmp_path):
    with start_local_cluster(1) as runner:
        assert dict(runner.map("flaky", fail_on_first_call, [tmp_path / "called"])) == {tmp_path / "called": True}
        with pytest.raises(ClusterError, match="task failed on a worker: FileNotFoundError"):
            dict(runner.map("read", Path.read_text, [tmp_path / "absent"]))


def test_a_function_too_large_to_send_with_each_task():
    data = bytes(range(256)) * 4000
    with start_local_cluster(2) as runner:
        assert dict(runner.map("look-up", partial(operator.getitem, data), [3, 300])) == {3: 3, 300: 44}


@pytest.mark.parametrize("processes", [1, 2])
def test_a_local_run_listens_only_on_loopback(store, long_fit_arguments, processes):
    with run_process(EADRM_EXECUTABLE, *long_fit_arguments, "--workers", 2, "--processes", processes, "--quiet") as run:
        wait_until(lambda: count_fitted_blocks(store))
        assert {address.ip for address in get_listening_addresses(run)} == {"127.0.0.1"}


def test_a_script_without_a_main_guard_runs_once_on_processes(store, screen, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"import eadrm_dist as ed\nprint('ran')\ned.fit_store({str(store)!r}, workers=2, processes=2)")
    assert subprocess.check_output([sys.executable, script], text=True, timeout=TIMEOUT_SECONDS) == "ran\n"
    assert_matches_in_memory_fit(load_raw_dataset(store), screen)


def test_a_local_cluster_rejects_clients_without_its_keys():
    with start_local_cluster(1) as runner:
        assert runner.client.scheduler.address.startswith("inproc://")
    with start_local_cluster(2, processes=2) as runner:
        address = runner.client.scheduler.address
        assert {peer_address.partition(":")[0] for peer_address in (address, *runner.client.nthreads())} == {"tls"}
        with pytest.raises(OSError, match="certificate"):
            Client(address, security=Security.temporary(), timeout=1, set_as_default=False)


def test_a_scheduler_file_with_tls_and_a_report(store, screen, tmp_path, start_scheduler):
    security = Security.temporary()
    tls = []
    for role, text in {
        "ca-file": security.tls_ca_file,
        "cert": security.tls_client_cert,
        "key": security.tls_client_key,
    }.items():
        (tmp_path / role).write_text(text)
        tls += [f"--tls-{role}", tmp_path / role]
    scheduler_file = tmp_path / "scheduler.json"
    report = tmp_path / "report.html"
    cluster = start_scheduler(security=security, scheduler_kwargs={"scheduler_file": str(scheduler_file)})
    assert "--tls-ca-file" in run_cli("fit", store, "--scheduler", scheduler_file, status=1).stderr
    with run_worker(cluster.scheduler_address, *tls):
        run_cli(
            "fit",
            store,
            "--block-size",
            BLOCK_SIZE,
            "--scheduler",
            scheduler_file,
            *tls,
            "--performance-report",
            report,
        )
    assert_matches_in_memory_fit(load_raw_dataset(store), screen)
    assert "fit-curves" in report.read_text()


def test_an_unreachable_scheduler_leaves_the_store_unchanged(store, screen, tmp_path):
    before = hash_files(store)
    with socket.socket() as unlistening_socket, dask.config.set({"distributed.comm.timeouts.connect": "0.5s"}):
        unlistening_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unlistening_socket.getsockname()[1]}"
        assert f"Cannot reach the scheduler {address}" in run_cli("fit", store, "--scheduler", address, status=1).stderr
    assert "no scheduler file" in run_cli("fit", store, "--scheduler", tmp_path / "none.json", status=1).stderr
    assert hash_files(store) == before


def test_a_lost_worker_costs_no_finished_block(store, start_scheduler):
    screen = create_simulated_store(store, 200)
    address = start_scheduler().scheduler_address
    with ThreadPoolExecutor(1) as pool, Client(address, set_as_default=False) as client:
        with run_worker(address):
            run = pool.submit(ed.fit_store, store, client, block_size=10, progress=False)
            wait_until(lambda: count_fitted_blocks(store) >= 3)
        markers = {path: path.stat().st_mtime_ns for path in store.glob("_eadrm/**/fitted/*.json")}
        with run_worker(address):
            assert_matches_in_memory_fit(run.result(TIMEOUT_SECONDS).load(), screen)
    assert markers == {path: path.stat().st_mtime_ns for path in markers}


def test_a_lost_scheduler_raises_cluster_error(store, start_scheduler):
    """Guards `distributed.client.ClosedClientError`."""
    create_simulated_store(store, 1000)
    cluster = start_scheduler()
    address = cluster.scheduler_address
    with run_worker(address), ThreadPoolExecutor(1) as pool, Client(address, set_as_default=False) as client:
        run = pool.submit(ed.fit_store, store, client, block_size=10, progress=False)
        wait_until(lambda: count_fitted_blocks(store))
        cluster.close()
        with pytest.raises(ClusterError, match="scheduler was lost"):
            run.result(TIMEOUT_SECONDS)


@pytest.mark.parametrize("has_report", [False, True])
def test_a_killed_scheduler_gives_one_message(store, long_fit_arguments, tmp_path, has_report):
    scheduler_file = tmp_path / "scheduler.json"
    options = ("--quiet", "--scheduler", scheduler_file, *("--performance-report", tmp_path / "r.html") * has_report)
    with (
        run_scheduler(scheduler_file) as (scheduler, address),
        run_worker(address),
        run_process(EADRM_EXECUTABLE, *long_fit_arguments, *options, stderr=subprocess.PIPE) as run,
    ):
        wait_until(lambda: count_fitted_blocks(store))
        scheduler.kill()
        stderr = run.communicate(timeout=TIMEOUT_SECONDS)[1]
    assert run.returncode == 1
    assert stderr.startswith("Error: The scheduler was lost")
    assert stderr.count("\n") == 1


@pytest.mark.parametrize("installed", ["0.0.1", None])
def test_a_worker_with_another_version_or_none(store, screen, tmp_path, start_scheduler, installed):
    site = tmp_path / "site"
    package = shutil.copytree(Path(ed.__file__).parent, site / "eadrm_dist", ignore=shutil.ignore_patterns("*.pyc"))
    if installed:
        (package / "version.py").write_text(f"__version__, FORMAT_VERSION = {installed!r}, 1")
    else:
        (package / "__init__.py").write_text("raise ModuleNotFoundError(\"No module named 'eadrm_dist'\")")
    address = start_scheduler().scheduler_address
    before = hash_files(store)
    with run_worker(address, cwd=site):
        message = run_cli("fit", store, "--scheduler", address, status=1).stderr
    assert (f"has eadrm_dist {installed}, but" if installed else "Install eadrm_dist") in message
    assert hash_files(store) == before
