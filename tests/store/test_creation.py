"""Creating a store is atomic, and replaces nothing without `overwrite`."""

import warnings

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from zarr.storage import MemoryStore

import eadrm_dist as ed
from eadrm_dist.errors import InputError, StoreError
from eadrm_dist.store import create_store
from tests.store.support import hash_files, load_raw_dataset


def make_failing_screen():
    def raise_error(block):
        raise ZeroDivisionError

    screen = ed.simulate(10)
    return screen.assign(response=(screen.response.dims, da.ones((10, 8)).map_blocks(raise_error, dtype=float)))


@pytest.mark.parametrize("chunks", [None, (7, 13, 10)])
def test_a_fitted_screen_round_trips_without_warnings(store, chunks):
    fitted = ed.fit(ed.simulate(30).assign_coords(curve=[f"µ{index}" for index in range(30)]))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        create_store(fitted.chunk(curve=chunks) if chunks else fitted, store)
        stored = load_raw_dataset(store)
    for name, variable in fitted.variables.items():
        np.testing.assert_array_equal(stored[name].values.astype(variable.dtype), variable, err_msg=name)
    assert stored.attrs == fitted.attrs
    assert (stored.curve.dtype.kind, stored.model.dtype.kind) in [("T", "U"), ("O", "U")]


def test_nothing_is_replaced_without_overwrite(store, screen, tmp_path):
    before = hash_files(tmp_path)
    with pytest.raises(StoreError, match="--overwrite"):
        create_store(screen, store)
    for other in (tmp_path, store / "zarr.json"):
        with pytest.raises(StoreError, match="not a Zarr store"):
            create_store(screen, other, overwrite=True)
    assert hash_files(tmp_path) == before


def test_a_store_can_be_replaced_by_a_part_of_itself(store, screen):
    create_store(xr.open_zarr(store).isel(curve=slice(9)), store, overwrite=True)
    xr.testing.assert_identical(load_raw_dataset(store), screen.isel(curve=slice(9)))


def test_a_failure_keeps_the_earlier_store(store, screen, tmp_path):
    before = hash_files(tmp_path)
    with pytest.raises(ZeroDivisionError):
        create_store(make_failing_screen(), store, overwrite=True)
    with pytest.raises(InputError, match="cannot store"):
        create_store(screen.assign_attrs(options={1, 2}), store, overwrite=True)
    assert hash_files(tmp_path) == before


def test_a_failure_without_renaming_leaves_nothing_that_opens():
    objects = MemoryStore()
    with pytest.raises(ZeroDivisionError):
        create_store(make_failing_screen(), objects)
    with pytest.raises(StoreError, match="no Zarr store"):
        ed.fit_store(objects)
    create_store(ed.simulate(10), objects, overwrite=True)
    assert (ed.fit_store(objects, progress=False).status == "ok").all()
