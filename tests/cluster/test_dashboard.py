"""The progress that a fit shows in the terminal and on the dashboard."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from unittest.mock import Mock
from urllib.parse import urlsplit

import pytest
from distributed import Client
from playwright.sync_api import sync_playwright

import eadrm_dist as ed
from eadrm_dist.cluster import dashboard, progress
from eadrm_dist.cluster.clients import start_local_cluster
from eadrm_dist.cluster.progress import ProgressReporter, StageProgress
from tests.cluster.support import (
    TIMEOUT_SECONDS,
    run_process,
    run_scheduler,
    wait_until,
)
from tests.store.support import BLOCK_SIZE, fit_inline

# Holds back the last block until the file `continue` exists.
PAUSED_FIT_SCRIPT = """
import os, time
from eadrm_dist.cli import main
from eadrm_dist.cluster import dashboard
from eadrm_dist.store.fit_plan import StoreSink

def write_fit_results(self, block, *arguments, original=StoreSink.write_fit_results):
    while block == 3 and not os.path.exists("continue"):
        time.sleep(0.05)
    return original(self, block, *arguments)

StoreSink.write_fit_results = write_fit_results
dashboard.ANNOUNCEMENT_DELAY_SECONDS = 0
main()
"""


def fetch_page(port, path):
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", path)
        return connection.getresponse().read().decode()


def make_recording_reporter():
    reporter = ProgressReporter(visible=True)
    reporter.console.file = io.StringIO()
    return reporter


@contextmanager
def publish_stage(client, stage):
    """Publish `stage` on the scheduler of `client`, and yield the printed address."""
    reporter = make_recording_reporter()
    reporter.stage = stage
    with dashboard.publish_progress(client, None, reporter):
        yield urlsplit(wait_until(reporter.console.file.getvalue).split()[-1])


def test_the_printed_address_shows_a_resumed_fit_in_curves_and_the_fit_ends_cleanly(store, screen, tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    fit_inline(store)
    for block in (2, 3):
        (store / f"top/c/{block}").unlink()
    command = (sys.executable, "-c", PAUSED_FIT_SCRIPT, "fit", store, "--workers", 2)
    with run_process(*command, cwd=tmp_path, stderr=subprocess.PIPE) as run, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.set_default_timeout(TIMEOUT_SECONDS * 1000)
        address = next(line for line in run.stderr if line.startswith("Dashboard: ")).split()[-1]
        assert f"ssh -N -L {urlsplit(address).port}:127.0.0.1:" in run.stderr.readline()
        page.goto(address)
        page.get_by_text(re.compile(r"Fitting: 90 of 120 curves, [\d.,]+ curves a second, 0:\d\d:\d\d left")).wait_for()
        task_names = "[...(window.Bokeh?.documents[0]?.all_models ?? [])].flatMap(model => model.data?.name ?? [])"
        page.frames[1].wait_for_function(f"{task_names}.includes('fit-curves')")
        (tmp_path / "continue").touch()
        page.get_by_text("The fit has ended").wait_for()
        stderr = run.stderr.read()
        assert run.wait(TIMEOUT_SECONDS) == 0
    assert "Traceback" not in stderr
    assert "ERROR" not in stderr
    assert "Fitted 60 curves" in stderr


def test_a_short_fit_prints_no_address(store, screen, monkeypatch, capsys):
    monkeypatch.setattr(dashboard, "ANNOUNCEMENT_DELAY_SECONDS", TIMEOUT_SECONDS)  # short on a machine of any speed
    ed.fit_store(store, workers=2, block_size=BLOCK_SIZE)
    stderr = capsys.readouterr().err
    assert "Fitted 120 curves" in stderr
    assert "Dashboard" not in stderr
    assert "ssh" not in stderr


def test_a_scheduler_without_the_package_shows_each_fit(tmp_path, monkeypatch):
    monkeypatch.setattr(dashboard, "ANNOUNCEMENT_DELAY_SECONDS", 0)
    (tmp_path / "eadrm_dist.py").write_text("raise ImportError")
    with (
        run_scheduler(tmp_path / "scheduler.json", "--no-dashboard", cwd=tmp_path) as (_, scheduler_address),
        Client(scheduler_address, set_as_default=False) as client,
        publish_stage(client, StageProgress("Fitting", 4000, 1000)) as address,
        publish_stage(client, StageProgress("Sampling", 50, 0)),
    ):
        assert "<iframe" in fetch_page(address.port, address.path)
        expected = {"Fitting: 1,000 of 4,000 curves", "Sampling: 0 of 50 curves"}
        wait_until(
            lambda: {fit["text"] for fit in json.loads(fetch_page(address.port, "/eadrm.json"))["fits"]} == expected
        )


def test_a_scheduler_that_runs_no_functions_gets_its_plain_address(tmp_path, monkeypatch):
    monkeypatch.setattr(dashboard, "ANNOUNCEMENT_DELAY_SECONDS", 0)
    environment = os.environ | {"DASK_DISTRIBUTED__SCHEDULER__BLOCKED_HANDLERS": '["run_function"]'}
    with (
        run_scheduler(tmp_path / "scheduler.json", "--no-dashboard", env=environment) as (_, scheduler_address),
        Client(scheduler_address, set_as_default=False) as client,
        publish_stage(client, None) as address,
    ):
        assert address.path == "/status"


def test_dasks_dashboard_is_loaded_on_the_first_request():
    """Guards `Scheduler.http_application.applications` and `distributed.dashboard.scheduler.connect`."""
    with start_local_cluster(1) as runner:
        assert "Bokeh" in fetch_page(runner.dashboard_port, "/status")


def test_the_rate_excludes_resumed_curves_and_follows_a_growing_cluster(monkeypatch):
    monkeypatch.setattr(progress, "time", Mock(perf_counter=iter([0, 10, 1000, 1100, 1400]).__next__))
    stage = StageProgress("Fitting", total=100_000, completed=50_000)
    assert str(stage) == "Fitting: 50,000 of 100,000 curves"
    stage.add_curves(1000)
    assert str(stage) == "Fitting: 51,000 of 100,000 curves, 100 curves a second, 0:08:10 left"
    for curve_count in (1000, 5000, 15_000):
        stage.add_curves(curve_count)
    assert str(stage) == "Fitting: 72,000 of 100,000 curves, 50 curves a second, 0:09:20 left"


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_counts_curves_and_text_is_not_markup(is_terminal, monkeypatch):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", -1)
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setenv("TERM", "xterm")
    reporter = make_recording_reporter()
    with reporter.track_progress("Fitting", total=4000, completed=1000) as add_curves:
        add_curves(1000)
        add_curves(1000)
    reporter.print_lines("[bold]plate :smile:")
    output = reporter.console.file.getvalue()
    assert all(text in output for text in ("3,000 of 4,000 curves", "left", "[bold]plate :smile:"))


@pytest.mark.parametrize(
    ("curve_count", "seconds", "expected"),
    [
        (1, 3.0, "Fitted 1 curve in 3.0 s."),
        (2, 9.0, "Fitted 2 curves in 9.0 s."),
        (3000, 1.5, "Fitted 3,000 curves in 1.5 s, 2,000 curves a second."),
    ],
)
def test_the_summary_formats_the_rate(curve_count, seconds, expected, capsys):
    summary = Mock(statuses=Counter(ok=curve_count), format_lines=list)
    ProgressReporter(visible=True).report_summary(summary, curve_count, seconds)
    assert capsys.readouterr().err.splitlines()[0] == expected


def test_compilation_is_announced_once_and_excluded_from_the_rate(capsys):
    reporter = ProgressReporter(visible=True)
    for seconds in (0, 0, 8.0, 8.0):  # two workers compile concurrently
        reporter.report_compilation(seconds)
    reporter.report_summary(Mock(statuses=Counter(ok=10), format_lines=list), 10, 10.0)
    notice, rate_line, *_ = capsys.readouterr().err.splitlines()
    assert notice.startswith("Compiling")
    assert rate_line == "Fitted 10 curves in 2.0 s, 5 curves a second, besides 8.0 s of compiling."
