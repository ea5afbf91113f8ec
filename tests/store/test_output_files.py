"""Outputs replace only earlier outputs, and temporary data does not outlive a killed process for long."""

import csv
import signal
import subprocess
import sys

import pandas as pd
import pytest

import eadrm_dist as ed
from eadrm_dist.core.temporary_directories import create_temporary_directory
from eadrm_dist.errors import InputError, StoreError
from tests.store.support import FailingAtSecondBlockStore, fit_inline, make_curve_table, run_cli

HOLD_DIRECTORIES_SCRIPT = """
import sys
from pathlib import Path
from eadrm_dist.core.temporary_directories import create_temporary_directory
with create_temporary_directory() as spill, create_temporary_directory(".screen.zarr.", Path(sys.argv[1])) as new:
    (spill / "0.npy").write_text("points")
    (new / "response").mkdir()
    print("ready", flush=True)
    sys.stdin.read()
"""
WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False, quoting=csv.QUOTE_NONNUMERIC),
    "tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False, quoting=csv.QUOTE_NONNUMERIC),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "xlsx": lambda frame, path: frame.to_excel(path),
}


@pytest.fixture(scope="module")
def fitted():
    return ed.fit(ed.simulate(5))


@pytest.mark.parametrize("suffix", WRITERS)
def test_an_export_replaces_an_earlier_export_and_no_other_table(fitted, tmp_path, suffix):
    path = tmp_path / f"results.{suffix}"
    fitted.eadrm.export(path)
    assert fitted.isel(curve=[0]).eadrm.export(path) == 1
    WRITERS[suffix](pd.DataFrame({"gene": ["TP53"], "status": ["validated"], "q_value": [0.01]}), path)
    expected = path.read_bytes()
    with pytest.raises(InputError, match="not an earlier output"):
        fitted.eadrm.export(path)
    assert path.read_bytes() == expected
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_subset_of_the_results_replaces_an_export_of_the_same_columns_only(fitted, tmp_path, suffix):
    subset = fitted[["ec50", "active"]].assign_coords({"R&D site": "north"})
    subset.eadrm.export(path := tmp_path / f"subset.{suffix}")
    assert subset.isel(curve=[0]).eadrm.export(path) == 1
    with pytest.raises(InputError, match="not an earlier output"):
        subset.drop_vars("active").eadrm.export(path)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_an_export_that_the_user_annotated_is_kept(fitted, tmp_path, suffix):
    WRITERS[suffix](fitted.eadrm.to_table().assign(note="retest"), path := tmp_path / f"results.{suffix}")
    with pytest.raises(InputError, match="not an earlier output"):
        fitted.eadrm.export(path)


def test_a_stopped_fit_replaces_no_export_and_gives_no_hit_list(store, screen, tmp_path):
    fit_inline(store)
    run_cli("export", store, earlier := tmp_path / "hits.csv", "--hits")
    expected = earlier.read_bytes()
    with pytest.raises(StoreError, match="killed"):
        fit_inline(FailingAtSecondBlockStore(store), overwrite=True, seed=1)
    for arguments in ((earlier, "--hits"), (earlier,), (tmp_path / "new.csv", "--hits")):
        assert "Run the same fit again" in run_cli("export", store, *arguments, status=1).stderr
    assert earlier.read_bytes() == expected
    run_cli("export", store, tmp_path / "new.csv")
    assert set(pd.read_csv(tmp_path / "new.csv").status) == {"ok", "pending"}


def test_an_unknown_ranking_is_refused_without_top(store, screen, tmp_path):
    fit_inline(store)
    assert "nonsense" in run_cli("export", store, tmp_path / "out.csv", "--by", "nonsense", status=2).stderr
    assert not (tmp_path / "out.csv").exists()


def test_an_import_deletes_the_temporary_data_of_a_killed_process_and_of_no_other(store, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    command = [sys.executable, "-c", HOLD_DIRECTORIES_SCRIPT, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        with create_temporary_directory() as directory_in_use:
            ed.import_table(make_curve_table("a", 2), store)
            assert directory_in_use.exists()
        assert list(scratch.glob("*/0.npy"))
        assert list(tmp_path.glob(".screen.zarr.*/response"))
        process.send_signal(signal.SIGTERM)
        process.wait()
    ed.import_table(make_curve_table("a", 2), store, overwrite=True)
    assert sorted(tmp_path.iterdir()) == [scratch, store]
    assert not list(scratch.iterdir())
