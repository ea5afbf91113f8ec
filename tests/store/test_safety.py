"""Nothing of the user's is lost, and nothing stale is served."""

import shutil
import subprocess
import sys
import warnings

import numpy as np
import pytest
import xarray as xr
import zarr
from zarr.storage import LocalStore, MemoryStore

import eadrm_dist as ed
from eadrm_dist import store_api, tables
from eadrm_dist.errors import StoreError
from eadrm_dist.store import create_store, get_fit_status
from eadrm_dist.store.fit_plan import StoreSink
from tests.store.plates import PLATE_OPTIONS, make_plate
from tests.store.support import (
    BLOCK_SIZE,
    CURVE_COUNT,
    assert_matches_in_memory_fit,
    fit_inline,
    hash_files,
    load_raw_dataset,
    run_cli,
    write_with_xarray,
)

PLATE_ARGUMENTS = ("--negative", "DMSO", "--positive", "blank")


@pytest.fixture
def table(tmp_path):
    make_plate("P1", "ABC").to_csv(path := tmp_path / "plates.csv", index=False)
    return path


def test_what_was_computed_from_a_result_is_the_users(store):
    first = ed.fit(screen := ed.simulate(40)[["response"]])
    write_with_xarray(user_screen := screen.assign(weight=(first.r2 > 0.5) * 1.0, pilot=first.ec50 * 2), store)
    fit_inline(store)
    fit_inline(store, overwrite=True)
    np.testing.assert_array_equal(load_raw_dataset(store).pilot, user_screen.pilot)
    np.testing.assert_array_equal(load_raw_dataset(store).status == "ok", user_screen.weight > 0)


@pytest.mark.parametrize("name", [None, "named"])
def test_results_of_edited_responses_are_refused_where_they_are_read(store, screen, tmp_path, name):
    fit_inline(store, name)
    zarr.open_array(store / "response")[2 * BLOCK_SIZE] = 1.0
    fitted = ed.open_fit(store, name)
    named = ("--name", name) if name else ()
    assert (fitted.status[: 2 * BLOCK_SIZE] == "ok").all()
    for command in (("export", tmp_path / "a.csv"), ("report", "-o", tmp_path / "a.html")):
        stderr = run_cli(command[0], store, *command[1:], *named, status=1).stderr
        assert "curve 60 to 89, changed" in stderr
        assert "Run that fit again" in stderr
    assert "curve 60 to 89" in get_fit_status(store, name).stale_reason
    assert ed.open_fit(store, name, allow_stale=True).status.count() == CURVE_COUNT


def test_a_new_unit_is_refused_until_a_fit_has_taken_it(store, screen):
    fit_inline(store)
    before = ed.open_fit(store).eadrm.pec50().load()
    dose = zarr.open_array(store / "dose")
    dose[:] = dose[:] * 1000
    dose.attrs["units"] = "nM"
    with pytest.raises(StoreError, match="unit of `dose` changed from µM to nM"):
        ed.open_fit(store)
    fit_inline(store)
    assert ed.open_fit(store).ec50.units == "nM"
    np.testing.assert_allclose(ed.open_fit(store).eadrm.pec50(), before, atol=0.01)


def test_a_column_added_with_xarray_leaves_the_fit_whole(store, screen):
    fit_inline(store)
    write_with_xarray(xr.Dataset({"note": ("curve", np.arange(CURVE_COUNT))}), store, mode="a")
    assert get_fit_status(store).is_complete
    assert ed.open_fit(store).eadrm.to_table().note.tolist() == list(range(CURVE_COUNT))


def test_a_users_label_stays_in_the_export_of_a_named_fit(store):
    create_store(ed.simulate(3).assign_coords(model=("curve", ["PDX1", "PDX2", "PDX3"])), store)
    fit_inline(store, "named")
    assert ed.open_fit(store, "named").eadrm.to_table().model_input.tolist() == ["PDX1", "PDX2", "PDX3"]


def test_overwrite_replaces_only_the_fit_that_it_names(store, table):
    fit = ("fit", table, *PLATE_ARGUMENTS, "--store", store, "--name")
    run_cli(*fit, "first")
    write_with_xarray(xr.Dataset({"note": ("curve", [7, 8, 9])}), store, mode="a")
    ed.exclude(store, {"plate": "P1"}, well="A01")
    run_cli(*fit, "second")
    run_cli(*fit, "second", "--overwrite", "--seed", 1)
    assert get_fit_status(store).named_fits == ["first", "second"]
    assert load_raw_dataset(store).note.values.tolist() == [7, 8, 9]

    before = hash_files(store)
    make_plate("P2", "DE").to_csv(table, index=False)
    for options in ((), ("--overwrite",)):
        stderr = run_cli(*fit, "second", *options, status=1).stderr
        assert "destroy the fit 'first', your 'note', the record of exclusions" in stderr
        assert "--overwrite" not in stderr
    assert "--overwrite" not in run_cli("import", table, store, *PLATE_ARGUMENTS, status=1).stderr
    assert hash_files(store) == before


def test_overwrite_keeps_foreign_files_in_a_stores_directory(store, screen, table):
    inside = shutil.copy(table, store)
    before = hash_files(store)
    assert "lies in" in run_cli("import", inside, store, *PLATE_ARGUMENTS, "--overwrite", status=1).stderr
    assert (
        "'plates.csv', which is no part"
        in run_cli("import", table, store, *PLATE_ARGUMENTS, "--overwrite", status=1).stderr
    )
    assert hash_files(store) == before


def test_a_store_in_memory_with_several_blocks_is_fitted():
    create_store(screen := ed.simulate(CURVE_COUNT), memory := MemoryStore())
    assert_matches_in_memory_fit(ed.fit_store(memory, block_size=BLOCK_SIZE, progress=False).load(), screen)


def test_a_fit_whose_writes_never_arrived_is_not_marked_complete(store, screen, monkeypatch):
    monkeypatch.setattr(StoreSink, "write_hit_calls", lambda self, block, results: block)
    with pytest.raises(StoreError, match="4 of 4 blocks never reached"):
        fit_inline(store)
    assert not get_fit_status(store).is_complete


def test_read_only_and_zip_stores_open_and_refuse_changes(store, screen):
    fit_inline(store)
    for location in (LocalStore(store, read_only=True), shutil.make_archive(store, "zip", store)):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            xr.testing.assert_identical(ed.open_fit(location).load(), load_raw_dataset(store))
        assert get_fit_status(location).is_complete
        with pytest.raises(StoreError, match="read-only"):
            ed.exclude(location, positions=[0])


def test_icechunk_is_refused_with_a_remedy(store):
    (store / "snapshots").mkdir(parents=True)
    assert "Icechunk repository" in run_cli("fit", store, status=1).stderr


def test_reading_a_store_does_not_wait_for_distributed():
    code = "import sys, eadrm_dist.store.reader; sys.exit('distributed' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_fit_of_a_small_table_imports_neither_distributed_nor_zarr(table, tmp_path):
    code = (
        "import sys; from eadrm_dist.cli import main; main(standalone_mode=False);"
        "print(sorted({'distributed', 'zarr'} & sys.modules.keys()))"
    )
    command = [sys.executable, "-c", code, "fit", table, *PLATE_ARGUMENTS, "--export", tmp_path / "results.csv", "-q"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "[]\n"


def test_a_large_table_below_the_home_directory_is_not_fitted_in_memory(table, tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.setattr(store_api, "MAX_IN_MEMORY_TABLE_BYTES", 10)
    monkeypatch.setattr(tables, "read_table", lambda *_, **__: pytest.fail("The table was read into memory."))
    assert ed.fit_table(f"~/{table.name}", reading=PLATE_OPTIONS, progress=False).active.all()
