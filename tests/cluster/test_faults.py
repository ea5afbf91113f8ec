"""Kills, signals, full disks and missing permissions."""

import os
import resource
import signal
import subprocess

import pytest

from eadrm_dist.store import get_fit_status
from tests.cluster.faults import run_trials
from tests.cluster.support import (
    EADRM_EXECUTABLE,
    TIMEOUT_SECONDS,
    count_fitted_blocks,
    make_permission_enforcing_prefix,
    run_process,
    wait_until,
)
from tests.store.support import (
    assert_matches_in_memory_fit,
    create_simulated_store,
    fit_inline,
    hash_files,
    load_raw_dataset,
    run_cli,
)


def test_killed_workers_and_drivers_change_no_byte(tmp_path):
    assert run_trials(tmp_path, trials=1) == [True]


def enable_sigint():
    """Restore the default handler, as a shell makes its background jobs ignore SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
def test_a_signal_stops_the_run_and_frees_the_store(store, long_fit_arguments, stop_signal):
    with run_process(EADRM_EXECUTABLE, *long_fit_arguments, stderr=subprocess.PIPE, preexec_fn=enable_sigint) as run:
        wait_until(lambda: count_fitted_blocks(store))
        assert f"being fitted by process {run.pid}" in run_cli("status", store).stdout
        assert f"being fitted by process {run.pid}" in run_cli(*long_fit_arguments, status=1).stderr
        run.send_signal(stop_signal)
        stderr = run.communicate(timeout=TIMEOUT_SECONDS)[1]
    assert run.returncode == 1
    assert stderr.endswith("Run the same command again to resume.\n")
    assert "Traceback" not in stderr
    assert "Warning" not in stderr
    status = get_fit_status(store)
    assert 0 < status.fitted_curve_count < status.curve_count
    assert not list(store.glob("_eadrm/records/lock/*/*"))


@pytest.mark.parametrize(
    ("stop_signals", "phase"), [([signal.SIGINT], "starting"), ([signal.SIGTERM, signal.SIGHUP], "fitting")]
)
def test_a_signal_that_reaches_the_workers_processes_too(store, long_fit_arguments, stop_signals, phase):
    command = (EADRM_EXECUTABLE, *long_fit_arguments, "--workers", 2, "--processes", 2, "--quiet")
    with run_process(*command, stderr=subprocess.PIPE, preexec_fn=enable_sigint, start_new_session=True) as run:
        wait_until(lambda: len(run.children()) >= 3 if phase == "starting" else count_fitted_blocks(store))
        for stop_signal in stop_signals:
            os.killpg(run.pid, stop_signal)
        assert run.communicate(timeout=TIMEOUT_SECONDS)[1] == "Error: Stopped. Run the same command again to resume.\n"
    assert not list(store.glob("_eadrm/records/lock/*/*"))


def test_a_full_disk_keeps_finished_work(store):
    """A limit on the size of files fails a write as a full disk does, and needs no privileges."""
    screen = create_simulated_store(store, 2000)
    fit_inline(store, block_size=1000)
    (store / "top/c/1").unlink()
    max_file_bytes = (store / "top/c/0").stat().st_size // 2
    limit = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))}
    run = subprocess.run(
        [EADRM_EXECUTABLE, "fit", store], capture_output=True, text=True, timeout=TIMEOUT_SECONDS, **limit
    )
    assert run.returncode == 1
    assert "Free some space" in run.stderr
    assert "Traceback" not in run.stderr
    assert fit_inline(store)["fit-curves"] == [1]
    assert_matches_in_memory_fit(load_raw_dataset(store), screen)


def test_a_read_only_store_is_refused_and_still_reports(store, screen):
    fit_inline(store)
    before = hash_files(store)
    prefix = make_permission_enforcing_prefix()
    subprocess.run(["chmod", "-R", "a-w", store], check=True)
    fit, status = (
        subprocess.run([*prefix, EADRM_EXECUTABLE, verb, store], capture_output=True, text=True)
        for verb in ("fit", "status")
    )
    subprocess.run(["chmod", "-R", "u+w", store], check=True)
    assert (fit.returncode, fit.stderr.count("\n")) == (1, 1)
    assert "Permission denied. Get permission, or work on a copy" in fit.stderr
    assert status.stdout.startswith("Complete")
    assert hash_files(store) == before


@pytest.mark.parametrize(
    ("path", "mode", "arguments"),
    [("top/c", 0o000, ["fit"]), ("top/c", 0o444, ["export", "results.csv"]), (".", 0o000, ["status"])],
)
def test_an_unreadable_directory_is_reported_and_not_treated_as_lost(store, screen, path, mode, arguments):
    fit_inline(store)
    before = hash_files(store)
    command = [*make_permission_enforcing_prefix(), EADRM_EXECUTABLE, arguments[0], store, *arguments[1:]]
    (store / path).chmod(mode)
    run = subprocess.run(command, cwd=store.parent, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    (store / path).chmod(0o755)
    assert (run.returncode, run.stderr.count("\n")) == (1, 1)
    assert "Permission denied" in run.stderr
    assert hash_files(store) == before
