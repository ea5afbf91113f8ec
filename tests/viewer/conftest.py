import asyncio
import shutil
import threading
from contextlib import suppress

import pytest
from playwright.sync_api import sync_playwright

from eadrm_dist.viewer.server import ViewerServer
from eadrm_dist.viewer.session import ViewerSession


@pytest.fixture
def start_server():
    """Start a viewer's server in a thread, and stop it after the test."""
    servers = []

    def start_thread(session, **options):
        server = ViewerServer(session, **options)
        loop = asyncio.new_event_loop()
        task = loop.create_task(server.serve_forever())

        def run_loop():
            with suppress(asyncio.CancelledError):
                loop.run_until_complete(task)
            loop.close()

        thread = threading.Thread(target=run_loop)
        thread.start()
        servers.append((loop, task, thread))
        return server

    yield start_thread
    for loop, task, thread in servers:
        loop.call_soon_threadsafe(task.cancel)
        thread.join()


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def desktop(browser):
    """A window that a blank tab keeps open, since a new tab takes half the time of a new window."""
    context = browser.new_context(viewport={"width": 1280, "height": 800})
    context.new_page()
    return context


@pytest.fixture
def open_url(browser, desktop, start_server):
    """Open a page. After the test, check that it logged no error, ran no label and contacted no other address.

    It depends on `start_server`, so that the pages close before their servers stop.
    """
    pages = []
    errors = []

    def open_page(url, device=None):
        allowed_prefixes = (url.partition("#")[0].partition("?")[0], "blob:", "data:")
        page = browser.new_page(**device) if device else desktop.new_page()
        pages.append(page)
        page.on("console", lambda message: message.type in ("error", "warning") and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("request", lambda request: request.url.startswith(allowed_prefixes) or errors.append(request.url))
        page.goto(url)
        page.wait_for_selector("body[data-ready]")
        return page

    yield open_page
    for page in pages:
        assert page.evaluate("window.injected") is None
        page.close()
    # The browser logs each request that the server refuses with a message.
    assert [error for error in errors if "409 (Conflict)" not in error] == []


@pytest.fixture
def open_screen(open_url, start_server, tmp_path):
    """Open the "report" or the "viewer" of a fitted screen."""

    def open_page(kind, fitted, title="Screen", device=None, **options):
        if kind == "viewer":
            return open_url(start_server(ViewerSession(fitted, title, "activity_area", **options)).url, device)
        fitted.eadrm.report(tmp_path / "report.html", title=title, **options)
        return open_url((tmp_path / "report.html").as_uri(), device)

    return open_page
