"""Time eadrm on large input files, beside a process that only reads the same files with pandas.

Each case runs in a fresh process, so its time includes starting Python. The case tox21 needs --tox21, PubChem's data
table of AID 743085, and is timed from the table to an export. The other cases import generated files into a store.
"""

import gzip
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import click
lazy import numpy as np
lazy import pandas as pd
lazy import pyarrow as pa
lazy from pyarrow import compute as pc
lazy from pyarrow import csv

CASES = ("tox21", "long", "workbook", "plates")
DOSE_COUNT = 10
LONG_TABLE_ROW_COUNT = 10_000_000
WORKBOOK_ROW_COUNT = 200_000
PLATE_COUNT = 1000
PLATE_ROWS = list("ABCDEFGHIJKLMNOP")
PLATE_COLUMNS = range(1, 25)
BATCH_ROW_COUNT = 1_000_000
SHUFFLE_STRIDE = 2_654_435_761  # a prime, so its multiples modulo the number of rows visit every row once

EADRM_COMMAND = (sys.executable, "-c", "from eadrm_dist.cli import main; main()")
PANDAS_SCRIPT = """
import sys, pandas as pd
for path in sys.argv[1:]:
    pd.read_excel(path, engine="calamine") if path.endswith(".xlsx") else pd.read_csv(path, low_memory=False)
"""


class Case(NamedTuple):
    """The input files of a benchmark, and the arguments of the eadrm command that reads them."""

    description: str
    paths: Sequence[Path]
    arguments: Sequence[str | Path]


class Usage(NamedTuple):
    """The resources that a process used."""

    wall_seconds: float
    cpu_seconds: float
    peak_bytes: int


def make_long_rows(row_indices: np.ndarray, curve_count: int, rng: np.random.Generator) -> pa.Table:
    """Return the rows at `row_indices` of a long table that is sorted by dose and then by curve."""
    dose_indices, curve_indices = np.divmod(row_indices, curve_count)
    dose = np.geomspace(0.001, 30, DOSE_COUNT).round(4)[dose_indices]
    response = (100 / (1 + dose) + rng.normal(0, 5, len(dose))).round(3)
    names = pc.binary_join_element_wise("CPD", pc.utf8_lpad(pa.array(curve_indices).cast(pa.string()), 8, "0"), "-")
    return pa.table({"curve": names, "dose": dose, "response": response})


def write_long_table(path: Path, curve_count: int) -> None:
    """Write a long CSV table whose rows are in random order."""
    row_count = curve_count * DOSE_COUNT
    rng = np.random.default_rng(0)
    with csv.CSVWriter(path, make_long_rows(np.arange(1), 1, rng).schema) as writer:
        for start in range(0, row_count, BATCH_ROW_COUNT):
            row_indices = rng.permutation(np.arange(start, min(start + BATCH_ROW_COUNT, row_count)))
            writer.write_table(make_long_rows(row_indices * SHUFFLE_STRIDE % row_count, curve_count, rng))


def write_workbook(path: Path, curve_count: int) -> None:
    """Write a long table as a workbook."""
    rows = make_long_rows(np.arange(curve_count * DOSE_COUNT), curve_count, np.random.default_rng(0))
    rows.to_pandas().to_excel(path, index=False, engine="xlsxwriter")


def write_plates(layout_path: Path, plate_paths: Sequence[Path]) -> None:
    """Write a grid of 384 readings to each of `plate_paths`, and the plate map that they share."""
    wells = pd.MultiIndex.from_product([PLATE_ROWS, PLATE_COLUMNS], names=["row", "column"]).to_frame(index=False)
    series_index, dose_index = np.divmod(wells["column"] - 1, DOSE_COUNT)
    is_control = series_index == len(PLATE_COLUMNS) // DOSE_COUNT
    dose = (30 / 3.0**dose_index).round(4).mask(is_control)
    layout = {
        "Well": wells["row"] + wells["column"].astype(str),
        "Compound": ("CPD-" + wells["row"] + series_index.astype(str)).mask(is_control, "DMSO"),
        "Conc (uM)": dose,
    }
    pd.DataFrame(layout).to_csv(layout_path, index=False)
    mean_signal = (50_000 / (1 + dose.fillna(0))).to_numpy().reshape(len(PLATE_ROWS), -1)
    rng = np.random.default_rng(0)
    for path in plate_paths:
        pd.DataFrame(rng.normal(mean_signal, 1000).astype(int), PLATE_ROWS, PLATE_COLUMNS).to_csv(path)


def run_in_child_process(function: Callable[..., None], *arguments: object) -> None:
    """Run `function` in a child process. This one must stay small, as a child's peak memory starts from it."""
    process = multiprocessing.Process(target=function, args=arguments)
    process.start()
    process.join()


def iter_cases(names: Sequence[str], directory: Path, size: float, tox21_path: Path | None) -> Iterator[Case]:
    """Write the input files of each case in `names` to `directory`, and yield the case."""
    if "tox21" in names and tox21_path:
        path = directory / "tox21.csv"
        with (gzip.open if tox21_path.suffix == ".gz" else open)(tox21_path, "rb") as source, path.open("wb") as copy:
            shutil.copyfileobj(source, copy)
        arguments = ("fit", path, "--export", directory / "results.csv")
        measure_process([*EADRM_COMMAND, *arguments])  # compiles the kernels, if this is their first use
        yield Case("Tox21, to an export", [path], arguments)
        yield Case("Tox21, with --store", [path], [*arguments, "--store", directory / "tox21.zarr"])
    for name, suffix, full_row_count, write_table in (
        ("long", "csv", LONG_TABLE_ROW_COUNT, write_long_table),
        ("workbook", "xlsx", WORKBOOK_ROW_COUNT, write_workbook),
    ):
        if name in names:
            curve_count = max(1, round(size * full_row_count / DOSE_COUNT))
            run_in_child_process(write_table, path := directory / f"{name}.{suffix}", curve_count)
            yield Case(f"{curve_count * DOSE_COUNT:,} rows of {suffix}", [path], ["import", path, f"{path}.zarr"])
    if "plates" in names:
        paths = [directory / f"plate{number}.csv" for number in range(max(1, round(size * PLATE_COUNT)))]
        run_in_child_process(write_plates, layout_path := directory / "layout.csv", paths)
        yield Case(
            f"{len(paths):,} plate files", paths, ["import", *paths, directory / "plates.zarr", "--layout", layout_path]
        )


def measure_process(command: Sequence[str | Path]) -> Usage:
    """Run `command`, and raise with its messages if it fails."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        output = "".join(process.stdout or ())
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise click.ClickException(output)
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Usage(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak_bytes)


@click.command(help=__doc__)
@click.option("--case", "names", type=click.Choice(CASES), multiple=True, default=CASES, help="May be repeated.")
@click.option(
    "--size",
    type=click.FloatRange(0, 100, min_open=True),
    default=1.0,
    show_default=True,
    help="A factor on the generated inputs: 10 million rows, a workbook of 200,000 rows, and 1,000 plate files.",
)
@click.option("--tox21", "tox21_path", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def main(names: Sequence[str], size: float, tox21_path: Path | None) -> None:
    click.echo("| Input | pandas | eadrm | Ratio | Ratio of CPU time | Peak memory |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        for case in iter_cases(names, Path(directory), size, tox21_path):
            baseline = measure_process([sys.executable, "-c", PANDAS_SCRIPT, *case.paths])
            usage = measure_process([*EADRM_COMMAND, *case.arguments])
            click.echo(
                f"| {case.description} | {baseline.wall_seconds:.1f} s | {usage.wall_seconds:.1f} s "
                f"| {usage.wall_seconds / baseline.wall_seconds:.1f} | {usage.cpu_seconds / baseline.cpu_seconds:.1f} "
                f"| {usage.peak_bytes / 1e9:.2f} GB |"
            )


if __name__ == "__main__":
    main()
