"""Take the README's screenshot of the viewer, on simulated plates: python benchmarks/viewer_picture.py"""

import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from playwright.sync_api import sync_playwright

import eadrm_dist as ed

OUTPUT_PATH = Path(__file__).parents[1] / "docs" / "images" / "viewer.png"
VIEWPORT = {"width": 1400, "height": 1200}
PAGE_TIMEOUT_MS = 120_000
COMPOUND_COUNT = 32  # a 384-well plate holds every compound on one cell line
CELL_LINE_COUNT = 60
REPLICATE_COUNT = 3
DOSES = np.geomspace(1e-3, 10, 10)


def simulate_plates() -> pd.DataFrame:
    """Return a row for each well. Negative controls fill the first two columns, and positive ones the last two."""
    rng = np.random.default_rng(1)
    cell_line, replicate, row, column = np.indices((CELL_LINE_COUNT, REPLICATE_COUNT, 16, 24)).reshape(4, -1)
    role = np.select([column < 2, column > 21], ["DMSO", "kill"], "sample")
    compound = 2 * row + (column > 11)
    dose = DOSES[(column - 2) % len(DOSES)]
    log_ec50 = rng.normal(0.8, 1.5, (COMPOUND_COUNT, 1)) + rng.normal(0, 0.4, CELL_LINE_COUNT)
    log_ec50 += rng.normal(0, 0.3, log_ec50.shape)
    efficacy = rng.uniform(0.6, 1, COMPOUND_COUNT)
    hill = rng.lognormal(0.1, 0.3, COMPOUND_COUNT)
    viability = 1 - efficacy[compound] / (1 + (10 ** log_ec50[compound, cell_line] / dose) ** hill[compound])
    viability = np.select([role == "DMSO", role == "kill"], [1, 0], viability)
    return pd.DataFrame(
        {
            "plate": [f"P{index + 1:03}" for index in cell_line * REPLICATE_COUNT + replicate],
            "well": [f"{chr(ord('A') + y)}{x + 1:02}" for y, x in zip(row, column, strict=True)],
            "role": role,
            "compound": np.where(role == "sample", [f"CPD-{101 + index}" for index in compound], ""),
            "cell_line": [f"Line {index + 1}" for index in cell_line],
            "dose (µM)": np.where(role == "sample", dose, np.nan),
            "signal": 2_000 + 40_000 * rng.normal(viability, 0.02 + 0.03 * viability),
        }
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        table = Path(directory, "plates.csv")
        store = Path(directory, "Pilot screen.zarr")
        simulate_plates().to_csv(table, index=False)
        options = {"negative": "DMSO", "positive": "kill", "curve": "compound,cell_line,plate"}
        ed.fit_table(table, store, reading=options | {"normalise": "viability"})
        viewer = subprocess.Popen(["eadrm", "view", store, "--no-browser"], stdout=subprocess.PIPE, text=True)
        try:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(viewport=VIEWPORT)
            page.set_default_timeout(PAGE_TIMEOUT_MS)
            page.goto(viewer.stdout.readline().strip() + "#search=Line+12")
            page.wait_for_selector("body[data-ready]")
            page.locator("#curves tbody tr").nth(10).click()
            page.wait_for_selector("body[aria-busy=false]")
            page.screenshot(path=OUTPUT_PATH)
        finally:
            viewer.terminate()


if __name__ == "__main__":
    main()
