"""Dask's dashboard, and a page on the same server that shows a fit's progress in curves above it.

Dask counts tasks and has no hook for custom panels. The driver therefore adds a route to the scheduler's HTTP server,
and logs its progress as scheduler events, which that route returns. This works alike on every kind of cluster.
"""

import logging
import platform
import threading
import time
import uuid
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

from distributed import Client, Scheduler
from tornado.httputil import HTTPServerRequest
from tornado.web import Application, RequestHandler
lazy from distributed.dashboard.scheduler import connect as connect_dashboard

from eadrm_dist.cluster.progress import ProgressReporter, format_ssh_tunnel_command

PAGE_NAME = "eadrm"
PROGRESS_TOPIC = "eadrm-progress"
ANNOUNCEMENT_DELAY_SECONDS = 5  # a shorter fit ends before anyone could open the address
UPDATE_INTERVAL_SECONDS = 1
MAX_EVENT_AGE_SECONDS = 15  # a fit that has logged nothing for this long has ended
WEB_SERVER_LOGGERS = ("bokeh", "tornado.access", "tornado.application", "tornado.general")


def serve_dashboard(scheduler: Scheduler) -> int:
    """Enable the dashboard of `scheduler`, which runs in this process, and return its port."""
    scheduler.http_application.add_application(_LazyDashboard(scheduler))
    return scheduler.http_server.port


@contextmanager
def silence_web_server_logs() -> Generator[None]:
    """Hide the tracebacks that Bokeh and Tornado log for each connected browser while a scheduler closes."""
    with ExitStack() as stack:
        for logger in map(logging.getLogger, WEB_SERVER_LOGGERS):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield


class _LazyDashboard(Application):
    """Loads Dask's dashboard on the first request, because importing Bokeh takes longer than starting a cluster."""

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self.scheduler = scheduler

    def find_handler(self, request: HTTPServerRequest, **kwargs: Any) -> Any:
        router = self.scheduler.http_application
        router.applications = [application for application in router.applications if application is not self]
        connect_dashboard(router, self.scheduler.http_server, self.scheduler)
        return router.find_handler(request, **kwargs)


@contextmanager
def publish_progress(client: Client, local_port: int | None, reporter: ProgressReporter) -> Generator[None]:
    """After `ANNOUNCEMENT_DELAY_SECONDS`, print the dashboard's address, and keep the progress there up to date.

    `local_port` is the dashboard's port on this host, or None if this run did not start the cluster.
    """
    stop_event = threading.Event()
    run_id = uuid.uuid4().hex

    def publish_until_stopped() -> None:
        if stop_event.wait(ANNOUNCEMENT_DELAY_SECONDS):
            return
        with suppress(Exception):  # a lost scheduler is reported by the main thread
            lines = _format_address(client, local_port, has_progress_page=_install_progress_page(client))
            if not stop_event.is_set():
                reporter.print_lines(*lines)
            while not stop_event.is_set():
                event = {"run": run_id, **(reporter.stage.to_event() if reporter.stage else {})}
                client.log_event(PROGRESS_TOPIC, event)
                stop_event.wait(UPDATE_INTERVAL_SECONDS)

    # The thread is not joined, since a request to a lost scheduler blocks until Dask's connection timeout.
    threading.Thread(target=publish_until_stopped, name="eadrm-dashboard", daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()


def _format_address(client: Client, local_port: int | None, has_progress_page: bool) -> list[str]:
    status_url = f"http://127.0.0.1:{local_port}/status" if local_port else client.dashboard_link
    lines = [f"Dashboard: {urljoin(status_url, PAGE_NAME) if has_progress_page else status_url}"]
    if local_port:
        lines.append(f"  from another machine, first run: {format_ssh_tunnel_command(local_port)}")
    return lines


def _install_progress_page(client: Client) -> bool:
    """Add the page to the scheduler's HTTP server, and return whether the scheduler could accept it."""
    try:
        # The route is sent as bytecode, which only the same minor version of Python can run.
        if client.run_on_scheduler(platform.python_version_tuple)[:2] != platform.python_version_tuple()[:2]:
            return False
    except ValueError:  # the scheduler's configuration blocks `run_function`
        return False
    client.run_on_scheduler(_make_route_installer(Path(__file__).with_name("dashboard.html").read_text()))
    return True


def _make_route_installer(page_html: str) -> Callable[[Scheduler], None]:
    """Return a closure, which is pickled by value, so that the scheduler does not need this package."""

    def install_route(dask_scheduler: Scheduler) -> None:
        if PROGRESS_TOPIC in dask_scheduler.http_application.settings:
            return

        class ProgressHandler(RequestHandler):
            def get(self, json_suffix: str | None) -> None:
                if not json_suffix:
                    self.write(page_html)
                    return
                cutoff = time.time() - MAX_EVENT_AGE_SECONDS
                events = dask_scheduler.get_events(PROGRESS_TOPIC)
                latest_by_run = {event["run"]: event for timestamp, event in events if timestamp > cutoff}
                self.write({"fits": [latest_by_run[run_id] for run_id in sorted(latest_by_run)]})

        # The pattern allows for any --dashboard-prefix.
        dask_scheduler.http_application.add_handlers(".*", [(rf".*/{PAGE_NAME}(\.json)?", ProgressHandler)])
        dask_scheduler.http_application.settings[PROGRESS_TOPIC] = True

    return install_route
