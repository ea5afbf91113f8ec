"""Kills appends, exclusions, workers and the driver at random points, and compares each store with a reference."""

import hashlib
import multiprocessing
import random
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import xarray as xr

import eadrm_dist as ed
from eadrm_dist.store import open_screen
from tests.cluster.support import EADRM_EXECUTABLE
from tests.store.support import run_cli

BLOCK_COUNT = 32
CURVES_PER_BLOCK = 500
FIT_OPTIONS = ("--quiet", "--block-size", str(CURVES_PER_BLOCK))
IMPORT_OPTIONS = ("--negative", "DMSO")
TIMEOUT_SECONDS = 300
TIMESTAMP_PATTERN = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d")


def hash_store(store: Path) -> dict[Path, bytes]:
    """Hash every file of `store`, ignoring the timestamps in the record of exclusions."""
    return {
        path.relative_to(store): hashlib.sha256(
            mask_timestamps(path.read_text()).encode() if path.suffix == ".json" else path.read_bytes()
        ).digest()
        for path in store.rglob("*")
        if path.is_file()
    }


def mask_timestamps(text: str) -> str:
    return TIMESTAMP_PATTERN.sub("", text)


def load_screen(store: Path) -> xr.Dataset:
    """Load the screen in `store`, without the timestamps in the record of exclusions that its attributes hold."""
    screen = open_screen(store).load()
    for variable in screen.variables.values():
        variable.attrs = {name: mask_timestamps(str(value)) for name, value in variable.attrs.items()}
    return screen


def is_newer(path: Path, timestamp: float) -> bool:
    with suppress(FileNotFoundError):
        return path.stat().st_mtime > timestamp
    return False


def count_markers(store: Path, start_time: float) -> int:
    """Count the markers of both stages written after `start_time`. A complete fit has two per block."""
    with suppress(FileNotFoundError):
        return sum(is_newer(path, start_time) for path in store.glob("_eadrm/records/fits/_root/*/*.json"))
    return 0


def wait_for_markers(marker_count: int, store: Path, driver: psutil.Popen, start_time: float) -> None:
    """Wait by progress instead of by time, so that a kill falls inside the run on a machine of any speed."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while count_markers(store, start_time) < marker_count and driver.poll() is None:
        if time.monotonic() > deadline:
            raise TimeoutError(f"The fit stalled at {count_markers(store, start_time)} markers.")
        time.sleep(0.01)


def kill_fit(store: Path, rng: random.Random) -> str:
    """Kill one of two worker processes, and later the driver. Return a description of when."""
    start_time = time.time()
    worker_kill_markers = rng.randrange(1, BLOCK_COUNT)
    driver_kill_markers = rng.randrange(worker_kill_markers + 1, 2 * BLOCK_COUNT - 4)
    command = [EADRM_EXECUTABLE, "fit", store, *FIT_OPTIONS, "--workers", "2", "--processes", "2"]
    driver = psutil.Popen(command, stderr=subprocess.DEVNULL)
    children = []
    try:
        wait_for_markers(worker_kill_markers, store, driver, start_time)
        children = driver.children()
        time.sleep(rng.uniform(0, 0.02))
        rng.choice([child for child in children if "spawn_main" in " ".join(child.cmdline())]).kill()
        wait_for_markers(driver_kill_markers, store, driver, start_time)
        time.sleep(rng.uniform(0, 0.01))
        if driver.poll():
            raise RuntimeError("The fit failed after it lost a worker.")
    finally:
        with suppress(psutil.NoSuchProcess):
            children += driver.children()
            driver.kill()
        driver.wait()
    for child in children if rng.random() < 0.5 else ():  # either the whole node fails, or the workers outlive it
        with suppress(psutil.NoSuchProcess):
            child.kill()
    marker_count = count_markers(store, start_time)
    return f"worker killed at {worker_kill_markers} markers, driver at {marker_count} of {2 * BLOCK_COUNT}"


def kill_transaction(store: Path, command: Sequence[str | Path], rng: random.Random) -> str:
    """Kill `command` while it stages or commits its change. Return the phase that it had reached."""
    records = store / "_eadrm/records"
    trigger_name = rng.choice(["draft", "change.json"])
    start_time = time.time()
    context = multiprocessing.get_context("forkserver")  # avoids repeating the imports
    context.set_forkserver_preload([__name__, "eadrm_dist.curation", "eadrm_dist.tables.reading"])
    (process := context.Process(target=run_cli, args=command)).start()
    while not is_newer(records / trigger_name, start_time) and process.is_alive():
        time.sleep(0.002)
    time.sleep(rng.uniform(0, 0.05 if trigger_name == "draft" else 0.02))
    process.kill()
    process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        raise RuntimeError(f"{command} failed by itself.")
    return "committing" if (records / "change.json").exists() else "staging" if (records / "draft").exists() else "done"


def write_plates(path: Path, first_curve: int, doses: int) -> Path:
    """Write a table with half of the curves, ten per plate, and two control wells on each plate."""
    screen = ed.simulate(BLOCK_COUNT * CURVES_PER_BLOCK // 2, doses=doses, seed=first_curve)
    wells = screen.response.to_dataframe().reset_index()
    wells = wells.assign(curve=wells.curve + first_curve, type="sample", well=wells.index % (10 * doses) + 3)
    wells["plate"] = wells.curve // 10
    noise = np.random.default_rng(first_curve).normal(1, 0.02, (2, wells.plate.nunique()))
    controls = [{"plate": wells.plate.unique(), "well": well, "response": noise[well - 1]} for well in (1, 2)]
    table = pd.concat([wells, *(pd.DataFrame(control).assign(type="DMSO") for control in controls)])
    table.astype({"curve": "Int64"}).to_csv(path, index=False)
    return path


def run_trials(directory: Path, trials: int, seed: int = 0) -> list[bool]:
    """Append longer curves to a fitted store, exclude a control well and a plate, and refit, killing each command.

    Return per trial whether every kill left the old screen or the new one, and the result equals the reference.
    """
    initial_store = directory / "initial.zarr"
    rng = random.Random(seed)
    outcomes = []
    run_cli("import", write_plates(directory / "first.csv", 0, 6), initial_store, *IMPORT_OPTIONS)
    run_cli("fit", initial_store, *FIT_OPTIONS)
    appended_table = write_plates(directory / "more.csv", BLOCK_COUNT * CURVES_PER_BLOCK // 2, 7)

    def list_transactions(store: Path) -> list[tuple[str | Path, ...]]:
        return [
            ("import", appended_table, store, *IMPORT_OPTIONS, "--append"),
            ("exclude", store, "--well", "A01"),
            ("exclude", store, "--select", "plate=900"),
        ]

    reference_store = shutil.copytree(initial_store, directory / "reference.zarr")
    screens = [load_screen(reference_store)]
    for command in list_transactions(reference_store):
        run_cli(*command)
        screens.append(load_screen(reference_store))
    run_cli("fit", reference_store, *FIT_OPTIONS)

    for trial in range(1, trials + 1):
        store = shutil.copytree(initial_store, directory / f"{trial}.zarr")
        phases = []
        is_atomic = True
        for command, (old, new) in zip(list_transactions(store), pairwise(screens), strict=True):
            phases.append(kill_transaction(store, command, rng))
            actual = load_screen(store)
            is_atomic &= actual.identical(old) or actual.identical(new)
            xr.open_zarr(store)  # which fails if the arrays' sizes conflict
            if not actual.identical(new):
                run_cli(*command)
        kill_report = kill_fit(store, rng)
        run_cli("fit", store, *FIT_OPTIONS)
        outcomes.append(is_atomic and hash_store(store) == hash_store(reference_store))
        outcome = "identical" if outcomes[-1] else "DIFFERENT"
        print(f"{trial:3}: changes killed when {', '.join(phases)}; {kill_report}: {outcome}", flush=True)
        if outcomes[-1]:
            shutil.rmtree(store)
    return outcomes
