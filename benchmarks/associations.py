"""Time an association scan beside a loop of statsmodels, and measure the memory of a scan of Dask-backed variants.

python benchmarks/associations.py speed [--drugs 300] [--lines 1000] [--features 20000]
python benchmarks/associations.py memory [--lines 1000] [--features 2000000]

Both scans adjust for tissue, and a fifth of the curves are missing. Fitting the curves is not timed.
"""

import resource
import time

import click
import dask.array
import numpy as np
import pandas as pd
import xarray as xr
lazy import statsmodels.api as sm

import eadrm_dist as ed

TISSUE_COUNT = 25
MISSING_FRACTION = 0.2
CARRIER_FRACTION = 0.05
FEATURES_PER_CHUNK = 10_000
REFERENCE_TEST_COUNT = 500

add_lines_option = click.option("--lines", "line_count", type=click.IntRange(100), default=1_000, show_default=True)


def fit_screen(drug_count: int, line_count: int) -> xr.Dataset:
    """Simulate and fit a screen of drugs and cell lines with gaps, along one dimension `curve`."""
    rng = np.random.default_rng(0)
    drug, line = np.nonzero(rng.random((drug_count, line_count)) > MISSING_FRACTION)
    labels = {"compound": drug, "cell_line": line, "tissue": (line % TISSUE_COUNT).astype(str)}
    screen = ed.simulate(len(drug)).assign_coords({name: ("curve", values) for name, values in labels.items()})
    return ed.fit(screen, control=1, full_response=0)


def scan_features(fitted: xr.Dataset, features: np.ndarray | dask.array.Array) -> xr.Dataset:
    """Scan `features`, of shape (cell line, feature), and print the time that it takes."""
    labelled = xr.DataArray(features, {"cell_line": np.arange(len(features))}, ("cell_line", "feature"))
    start = time.perf_counter()
    cpu_start = time.process_time()
    tests = fitted.eadrm.scan_associations(labelled, on="cell_line", per="compound", covariates=["tissue"])
    tests.attrs["seconds"] = time.perf_counter() - start
    cpu_seconds = time.process_time() - cpu_start
    click.echo(f"{tests['p_value'].count().item():,} tests in {tests.seconds:.1f} s ({cpu_seconds:.1f} s of CPU time)")
    return tests


@click.group(help=__doc__)
def main() -> None:
    """Run one of the two benchmarks."""


@main.command("speed")
@click.option("--drugs", "drug_count", type=click.IntRange(1), default=300, show_default=True)
@add_lines_option
@click.option("--features", "feature_count", type=click.IntRange(1), default=20_000, show_default=True)
def measure_speed(drug_count: int, line_count: int, feature_count: int) -> None:
    """Compare a whole scan with statsmodels on a random sample of its tests."""
    rng = np.random.default_rng(1)
    fitted = fit_screen(drug_count, line_count)
    features = rng.random((line_count, feature_count), np.float32) < CARRIER_FRACTION
    tests = scan_features(fitted, features)

    curves = fitted[["activity_area"]].to_dataframe()
    drugs, columns = np.nonzero(tests["p_value"].notnull().to_numpy())
    ols = sm.OLS  # resolves the lazy import before the timing
    reference_seconds = 0.0
    max_difference = 0.0
    for index in rng.integers(len(drugs), size=REFERENCE_TEST_COUNT):
        rows = curves[curves["compound"] == drugs[index]]
        design = np.column_stack([features[rows["cell_line"], columns[index]], pd.get_dummies(rows["tissue"])]) * 1.0
        response = rows["activity_area"].to_numpy()
        start = time.perf_counter()
        p_value = ols(response, design).fit().pvalues[0]
        reference_seconds += time.perf_counter() - start
        max_difference = max(max_difference, abs(tests["p_value"].data[drugs[index], columns[index]] / p_value - 1))
    seconds_per_test = reference_seconds / REFERENCE_TEST_COUNT
    click.echo(f"statsmodels: {1000 * seconds_per_test:.2f} ms a test, not counting the construction of its design")
    click.echo(f"The scan is {seconds_per_test * len(drugs) / tests.seconds:,.0f} times as fast.")
    click.echo(f"The p-values differ by at most {max_difference:.1e} of their size.")


@main.command("memory")
@add_lines_option
@click.option("--features", "feature_count", type=click.IntRange(1), default=2_000_000, show_default=True)
def measure_memory(line_count: int, feature_count: int) -> None:
    """Scan one drug against Dask-backed genotypes, and print the peak memory of the process (on Linux)."""
    rng = dask.array.random.default_rng(1)
    scan_features(
        fit_screen(1, line_count),
        rng.integers(0, 3, (line_count, feature_count), np.int8, chunks=(-1, FEATURES_PER_CHUNK)),
    )
    click.echo(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
