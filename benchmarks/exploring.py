"""Time and peak memory of exploring a fitted screen: python benchmarks/exploring.py STORE [--curves N]

If the store does not exist, a screen of compounds on 500 cell lines is simulated and fitted there first. The viewer is
timed in Chromium, from the user's action until the page has drawn the answer. Each other job is a whole command.
"""

import argparse
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import dask.array
import numpy as np
from playwright.sync_api import Page, sync_playwright

import eadrm_dist as ed
from eadrm_dist.store import create_store

CELL_LINE_COUNT = 500
CHUNK_SIZE = 2**16


def create_fitted_store(store: Path, curve_count: int) -> None:
    """Simulate `curve_count` labelled curves into `store`, and fit them."""
    curve_index = dask.array.arange(curve_count, chunks=CHUNK_SIZE)
    labels = {
        "compound": curve_index.map_blocks(
            lambda values: np.strings.add("CPD-", (values // CELL_LINE_COUNT).astype("U7")), dtype="U11"
        ),
        "cell_line": curve_index.map_blocks(
            lambda values: np.strings.add("L", (values % CELL_LINE_COUNT).astype("U3")), dtype="U4"
        ),
    }
    screen = ed.simulate(curve_count, doses=8, seed=1, chunks=CHUNK_SIZE)
    create_store(screen.assign_coords({name: ("curve", values) for name, values in labels.items()}), store)
    subprocess.run(["eadrm", "fit", store, "--quiet"], check=True)


def wait_for_peak_megabytes(process: subprocess.Popen) -> float:
    """Wait for `process` to exit, and return its peak resident memory, which Linux reports in KiB."""
    return os.wait4(process.pid, 0)[2].ru_maxrss * 1024 / 1e6


def time_request(page: Page, request: str, action: Callable[[], object]) -> float:
    """Return the wall seconds from `action` until `page` has rendered the response to `request`."""
    start = time.perf_counter()
    with page.expect_response(lambda response: f"/{request}?" in response.url):
        action()
    page.wait_for_selector("body[aria-busy=false]")
    assert page.is_hidden("#alert"), page.text_content("#alert")
    return time.perf_counter() - start


def exclude_first_point(page: Page) -> None:
    """Exclude the first point of the displayed curve."""
    page.locator("#curve-plot .points path").first.click(force=True)
    page.fill("#exclusion [name=reason]", "benchmark")
    page.keyboard.press("Enter")


def time_viewer(store: Path) -> None:
    """Print a table row for each action in the viewer of `store`."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_default_timeout(300_000)
        start = time.perf_counter()
        viewer = subprocess.Popen(["eadrm", "view", store, "--no-browser"], stdout=subprocess.PIPE, text=True)
        try:
            address = viewer.stdout.readline()
            address_time = time.perf_counter()
            page.goto(address)
            page.wait_for_selector("body[data-ready]")
            ready_time = time.perf_counter()
            row = page.locator("#curves tbody tr").nth(7)
            seconds = {
                "`eadrm view` prints its address": address_time - start,
                "The page then opens": ready_time - address_time,
                "Filter for hits": time_request(page, "rows", lambda: page.select_option("[name=call]", "hit")),
                "Sort by potency": time_request(page, "rows", lambda: page.click("#curves th [value=ec50]")),
                "Show a curve": time_request(page, "curves", row.click),
                "Search": time_request(page, "rows", lambda: page.fill("#curves [name=search]", "L17")),
                "Exclude a point, and refit its curve": time_request(page, "curves", lambda: exclude_first_point(page)),
                "Undo that": time_request(page, "curves", lambda: page.click("#exclusion-outcome button")),
            }
        finally:
            viewer.terminate()
    peak = wait_for_peak_megabytes(viewer)
    for job, job_seconds in seconds.items():
        print(f"| {job} | {job_seconds:.2f} | {peak:.0f} |")


def time_command(job: str, *arguments: object) -> None:
    """Run `eadrm` with `arguments`, and print its wall seconds and peak memory as the table row `job`."""
    start = time.perf_counter()
    process = subprocess.Popen(["eadrm", *map(str, arguments)])
    peak = wait_for_peak_megabytes(process)
    print(f"| {job} | {time.perf_counter() - start:.2f} | {peak:.0f} |")


def main() -> None:
    """Print the table of times and memory."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("--curves", type=int, default=1_000_000)
    options = parser.parse_args()
    if not options.store.exists():
        create_fitted_store(options.store, options.curves)
    print("| Job | Seconds | Peak MB |\n|---|--:|--:|")
    time_viewer(options.store)
    with tempfile.TemporaryDirectory() as directory:
        plot, report = Path(directory, "curve.png"), Path(directory, "report.html")
        time_command("Plot one curve", "plot", options.store, "--select", "curve=17", "--output", plot)
        time_command("Write the report", "report", options.store, "--output", report)
        print(f"The report has {report.stat().st_size / 1e6:.1f} MB.")


if __name__ == "__main__":
    main()
