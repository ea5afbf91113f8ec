"""Helpers for the tests of stores and of clusters."""

import hashlib
import math
import warnings
from contextlib import nullcontext

import numpy as np
import xarray as xr
from click.testing import CliRunner
from zarr.storage import LocalStore

import eadrm_dist as ed
from eadrm_dist.cli import main
from eadrm_dist.cluster.driver import ProgressReporter
from eadrm_dist.cluster.options import ClusterOptions
from eadrm_dist.pipeline.stages import InlineRunner
from eadrm_dist.store import create_store
from eadrm_dist.store_api import FitRequest

CURVE_COUNT = 120
BLOCK_SIZE = 30


def create_simulated_store(location, curves=CURVE_COUNT):
    """Write a simulated screen to `location`, and return it."""
    screen = ed.simulate(curves, seed=3).assign_attrs(lab="B4")
    create_store(screen, location)
    return screen


def make_panel():
    """Return a screen with two curve dimensions between its point dimensions, per-compound doses, weights and a gap."""
    values = ed.simulate(35, doses=6, replicates=2, seed=1).response.to_numpy().reshape(7, 5, 6, 2).copy()
    values[2, 3] = np.nan
    response = xr.DataArray(values, dims=("compound", "line", "point", "replicate"))
    return xr.Dataset(
        {
            "response": response.transpose("point", "compound", "replicate", "line"),
            "dose": (("compound", "point"), np.outer(np.arange(1, 8), np.geomspace(1e-3, 10, 6)), {"units": "µM"}),
            "weight": ("replicate", [1.0, 0.5]),
        },
        {"compound": np.array(list("abcdefg"), object)},
        {"lab": "B4"},
    )


def make_curve_table(prefix, curve_count, doses=8, seed=0, **labels):
    """Return simulated curves as a long table, with names that start with `prefix`."""
    table = ed.simulate(curve_count, doses=doses, seed=seed).response.to_dataframe().reset_index()
    return table.assign(curve=prefix + table.curve.astype(str), **labels)


def write_with_xarray(screen, location, **options):
    """Call `to_zarr`, without its warnings about the Zarr specification."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        screen.to_zarr(location, **options)


class FailingStore(LocalStore):
    """A real store that fails after `max_write_count` writes and deletions, as if its writer were killed."""

    write_count = 0
    max_write_count = math.inf

    def with_read_only(self, read_only=False):
        return LocalStore(self.root, read_only=True) if read_only else self

    def count_write(self):
        self.write_count += 1
        if self.write_count > self.max_write_count:
            raise OSError("killed")

    async def set(self, key, value):
        self.count_write()
        await super().set(key, value)

    async def delete(self, key):
        self.count_write()
        await super().delete(key)

    async def delete_dir(self, prefix):
        self.count_write()
        await super().delete_dir(prefix)


class FailingAtSecondBlockStore(FailingStore):
    """Fails from the moment that the status of block 1 is written."""

    async def set(self, key, value):
        if key == "status/c/1":
            self.max_write_count = 0
        await super().set(key, value)


class RecordingRunner(InlineRunner):
    def __init__(self):
        self.items_by_task = {}

    def map(self, name, function, items):
        self.items_by_task[name] = list(items)
        return super().map(name, function, items)


def fit_inline(location, name=None, overwrite=False, force_unlock=False, block_size=BLOCK_SIZE, prior=None, **settings):
    """Run `fit_store` without a cluster, and return the items that each kind of task processed."""
    runner = RecordingRunner()

    class InlineFitRequest(FitRequest):
        def open_runner(self, block_count):
            return nullcontext(runner)

    InlineFitRequest(
        ed.Settings(**settings),
        ClusterOptions(),
        ProgressReporter(False),
        name=name,
        overwrite=overwrite,
        force_unlock=force_unlock,
        block_size=block_size,
        prior=prior,
        provided_settings=settings,
    ).fit_store(location)
    return runner.items_by_task


def assert_matches_in_memory_fit(stored, screen, **settings):
    """Assert that every result equals that of `fit` bit for bit, with the same dtype and attributes."""
    expected = ed.fit(screen.compute(), **settings)
    for name, variable in expected.data_vars.items():
        if "eadrm_result" in variable.attrs:
            assert (stored[name].dims, stored[name].dtype) == (variable.dims, variable.dtype), name
            assert stored[name].attrs == variable.attrs
            np.testing.assert_array_equal(stored[name], variable, err_msg=name)
    assert stored.attrs == expected.attrs


def hash_files(directory):
    """Return the SHA-256 of every file below `directory`, by relative path."""
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


def load_raw_dataset(location):
    """Load a store with plain xarray, which checks nothing."""
    return xr.open_zarr(location, chunks=None).load()


def run_cli(*arguments, status=0):
    """Run a command in this process. An exception that would print a traceback fails the test."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result
