"""Stores of older formats stay readable.

format_1.zip was written by eadrm_dist 0.1.0 and format_2.zip by 0.2.0, and neither is ever written again. `plates.csv`
held the plates P1 (compounds ABC) and P2 (CDE) of `tests.store.plates`. Only format 2 has the two exclusions.

    eadrm import plates.csv plates.zarr --negative DMSO --positive blank --normalise viability
    eadrm exclude plates.zarr --select Compound=E --dose 10 --reason precipitate
    eadrm exclude plates.zarr --select plate=P2 --well D12 --reason bubble
    eadrm fit plates.zarr --block-size 3 --export root.csv
    eadrm fit plates.zarr --name simple --models constant,ll4 --interval profile --export simple.csv
"""

import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import eadrm_dist as ed
from eadrm_dist.errors import StoreError
from eadrm_dist.store import get_fit_status
from eadrm_dist.version import FORMAT_VERSION
from tests.store.plates import PLATE_OPTIONS, make_plate
from tests.store.support import fit_inline, hash_files, load_raw_dataset, run_cli

FIT_NAMES = (None, "simple")


@pytest.fixture(params=[1, 2], ids=["format 1", "format 2"])
def format_version(request):
    return request.param


@pytest.fixture
def legacy_store(tmp_path, format_version):
    shutil.unpack_archive(Path(__file__).with_name(f"format_{format_version}.zip"), tmp_path)
    return tmp_path / "plates.zarr"


def read_plates(format_version, *further_plates):
    """Return the table of the archived store, without the wells that are excluded in it."""
    table = pd.concat([make_plate("P1", "ABC"), make_plate("P2", "CDE"), *further_plates])
    return table if format_version == 1 else table.query("Plate != 'P2' or Well not in ('D12', 'C09')")


@pytest.mark.parametrize("name", FIT_NAMES)
def test_opens_whole_and_exports_the_values_of_its_release(legacy_store, format_version, tmp_path, name):
    original_files = hash_files(legacy_store)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fitted = ed.open_fit(legacy_store, name).load()
        stored = xr.open_zarr(legacy_store, group=name).load()
    for key, variable in stored.variables.items():
        xr.testing.assert_equal(fitted.variables[key], variable)
        marker = {"eadrm_result": key} if "eadrm_result" in variable.attrs else {}
        assert fitted.variables[key].attrs.items() >= (variable.attrs | marker).items()
    assert fitted.attrs["eadrm_format_version"] == format_version
    status = get_fit_status(legacy_store, name)
    assert (status.is_complete, status.fitted_curve_count, status.named_fits) == (True, 5, ["simple"])

    run_cli("export", legacy_store, tmp_path / "now.csv", *(("--name", name) if name else ()))
    expected = pd.read_csv(tmp_path / f"{name or 'root'}.csv")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "now.csv")[list(expected)], expected, check_exact=True)
    assert hash_files(legacy_store) == original_files


@pytest.mark.parametrize("open_dataset", [ed.open_fit, load_raw_dataset])
def test_derived_values_and_hit_calls_agree_with_the_stored_ones(legacy_store, open_dataset):
    fitted = open_dataset(legacy_store)
    np.testing.assert_allclose(fitted.eadrm.ec(50), fitted.ec50, rtol=1e-6)
    np.testing.assert_array_equal(fitted.eadrm.call_hits().active, fitted.active)
    assert ed.fit(fitted.compute()).ic50.notnull().all()


def test_edited_responses_are_detected(legacy_store):
    zarr.open_array(legacy_store / "response")[4, 0] = 1.0
    assert "curve 3 to 4, changed" in get_fit_status(legacy_store).stale_reason


def test_takes_a_new_named_fit_and_keeps_its_own(legacy_store, format_version):
    old_fits = [ed.open_fit(legacy_store, name).load() for name in FIT_NAMES]
    if format_version < FORMAT_VERSION:
        with pytest.raises(StoreError, match=rf"0\.{format_version}\.0 made.*--name"):
            fit_inline(legacy_store)
    fit_inline(legacy_store, "today")
    new_fit = ed.open_fit(legacy_store, "today")
    assert new_fit.attrs["eadrm_format_version"] == FORMAT_VERSION
    np.testing.assert_allclose(new_fit.ec50, old_fits[0].ec50, rtol=0.25)
    for name, expected in zip(FIT_NAMES, old_fits, strict=True):
        xr.testing.assert_identical(ed.open_fit(legacy_store, name).load(), expected)


def test_can_be_curated(legacy_store, format_version):
    (entry,) = ed.exclude(legacy_store, {"plate": "P1"}, well="A01")
    with pytest.raises(StoreError, match="out of date"):
        ed.open_fit(legacy_store)
    expected = ed.read_table(read_plates(format_version).query("Plate != 'P1' or Well != 'A01'"), **PLATE_OPTIONS)
    np.testing.assert_allclose(ed.open_fit(legacy_store, allow_stale=True).response[:4], expected.response[:4])
    ed.exclude(legacy_store, undo=True, number=entry.number)
    assert ed.open_fit(legacy_store).active.all()


@pytest.mark.parametrize("format_version", [2])
def test_exclusions_without_an_index_are_found_and_undone(legacy_store):
    assert [entry.reason for entry in ed.exclusions(legacy_store, position=4)] == ["precipitate"]
    assert ed.exclude(legacy_store, {"Compound": "E"}, dose=10) == []
    assert [entry.number for entry in ed.exclude(legacy_store, dose=10, undo=True)] == [1]
    assert not load_raw_dataset(legacy_store).eadrm_excluded.any()


def test_can_grow(legacy_store, format_version):
    old_fit = ed.open_fit(legacy_store).load()
    ed.import_table(new_plate := make_plate("P3", "FG"), legacy_store, append=True, **PLATE_OPTIONS)
    np.testing.assert_array_equal(ed.open_fit(legacy_store, allow_stale=True).ec50, old_fit.ec50)
    fit_inline(legacy_store, "today")
    expected = ed.fit(ed.read_table(read_plates(format_version, new_plate), **PLATE_OPTIONS))
    np.testing.assert_allclose(ed.open_fit(legacy_store, "today").ec50, expected.ec50, rtol=1e-6)
