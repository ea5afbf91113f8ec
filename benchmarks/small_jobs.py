"""What a small job and a first fit cost: python benchmarks/small_jobs.py"""

import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

import eadrm_dist as ed

EADRM_PATH = str(Path(sys.executable).with_name("eadrm"))


def time_process(*command: str, repeats: int = 7, **environment: str) -> float:
    """Return the median wall seconds of `repeats` runs of `command`, with the extra variables `environment`."""
    run = partial(subprocess.run, command, check=True, capture_output=True, env=os.environ | environment)
    return statistics.median(timeit.repeat(run, number=1, repeat=repeats))


def main() -> None:
    """Print the time of each job."""
    screen = ed.simulate(300).assign_coords(curve=range(300))
    fit_one_curve = partial(ed.fit_curve, screen.dose.to_numpy(), screen.response[0].to_numpy())
    fit_one_curve()
    curve_seconds = statistics.median(timeit.repeat(fit_one_curve, number=20, repeat=15)) / 20
    print(f"fit_curve, repeated: {curve_seconds * 1e3:.2f} ms")
    print(f"eadrm --help: {time_process(EADRM_PATH, '--help'):.2f} s")
    with tempfile.TemporaryDirectory() as directory:
        screen.response.to_dataframe().to_csv(f"{directory}/small.csv")
        fit_command = (EADRM_PATH, "fit", f"{directory}/small.csv", "--export", f"{directory}/results.csv")
        cold_seconds = time_process(*fit_command, repeats=1, EADRM_CACHE_DIR=f"{directory}/cache")
        warm_seconds = time_process(*fit_command, EADRM_CACHE_DIR=f"{directory}/cache")
    import_seconds = time_process(sys.executable, "-c", "import numba, xarray, zarr, distributed")
    print(
        f"eadrm fit, 300 curves: {warm_seconds:.2f} s, {warm_seconds / import_seconds:.2f} times "
        f"importing the stack ({import_seconds:.2f} s)"
    )
    print(f"the same, with compilation: {cold_seconds:.1f} s")


if __name__ == "__main__":
    main()
