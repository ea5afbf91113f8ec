"""Times adding 1% to a fitted store and fitting again with its own prior, beside a whole fit.

python benchmarks/appending.py [--curves 1000000] [--workers N]

Figures are wall seconds of whole commands, with a warm kernel cache.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np

import eadrm_dist as ed

EADRM_PATH = Path(sys.executable).with_name("eadrm")


def write_table(path: Path, prefix: str, curve_count: int, seed: int) -> Path:
    """Write `curve_count` simulated curves, whose names begin with `prefix`, to the Parquet file `path`."""
    table = ed.simulate(curve_count, seed=seed).response.to_dataframe("viability").reset_index()
    table.assign(curve=prefix + table["curve"].astype(str)).to_parquet(path)
    return path


def time_command(*arguments: str | Path) -> float:
    """Run `eadrm` with `arguments`, and return its wall seconds."""
    start = time.perf_counter()
    subprocess.run([EADRM_PATH, *arguments], check=True, capture_output=True)
    return time.perf_counter() - start


@click.command(help=__doc__)
@click.option("--curves", "curve_count", type=click.IntRange(min=100), default=1_000_000, show_default=True)
@click.option("--workers", "worker_count", type=click.IntRange(min=1), help="By default, all cores.")
def main(curve_count: int, worker_count: int | None) -> None:
    options = ("--workers", str(worker_count)) if worker_count else ()
    with tempfile.TemporaryDirectory() as directory:
        store = Path(directory, "screen.zarr")
        new_table = write_table(Path(directory, "more.parquet"), "new-", curve_count // 100, seed=1)
        time_command("fit", new_table)  # fills the kernel cache
        time_command("import", write_table(Path(directory, "first.parquet"), "old-", curve_count, seed=0), store)
        full_fit_seconds = time_command("fit", store, *options)
        original_midpoints = ed.open_fit(store)["midpoint"].to_numpy()
        append_seconds = time_command("import", new_table, store, "--append")
        refit_seconds = time_command("fit", store, "--prior", store, *options)
        is_unchanged = np.array_equal(ed.open_fit(store)["midpoint"][:curve_count], original_midpoints, equal_nan=True)
    click.echo(f"Whole fit of {curve_count:,} curves: {full_fit_seconds:.1f} s")
    click.echo(f"Appending {curve_count // 100:,}: {append_seconds:.1f} s; fitting again: {refit_seconds:.1f} s")
    fraction = (append_seconds + refit_seconds) / full_fit_seconds
    click.echo(f"Together: {fraction:.2f} of the whole fit. Old estimates are unchanged: {is_unchanged}.")


if __name__ == "__main__":
    main()
