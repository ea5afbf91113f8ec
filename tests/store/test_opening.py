"""Reading a store that is damaged, or whose labels are too many to index."""

import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import eadrm_dist as ed
from eadrm_dist.errors import StoreError
from eadrm_dist.store import create_store, reader
from tests.store.support import (
    CURVE_COUNT,
    assert_matches_in_memory_fit,
    fit_inline,
    hash_files,
    load_raw_dataset,
    make_curve_table,
    run_cli,
)

COMMANDS = {
    "export": ("out.csv", "--curve-class"),
    "plot": ("--select", "curve=C61", "--output", "out.png"),
    "report": ("--output", "out.html"),
    "compare": ("--by", "tissue"),
}


@pytest.fixture
def screen(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = {
        "curve": [f"C{index}" for index in range(CURVE_COUNT)],
        "tissue": ("curve", np.resize(["gut", "lung"], CURVE_COUNT)),
    }
    screen = ed.simulate(CURVE_COUNT, seed=3).assign_coords(labels)
    create_store(screen, store)
    fit_inline(store)
    return screen


def test_a_damaged_result_is_named_with_a_remedy_that_works(store, screen, tmp_path):
    (store / "ec50/c/2").write_bytes(b"damaged")
    for command, options in COMMANDS.items():
        (message,) = run_cli(command, store, *options, status=1).stderr.splitlines()
        assert "the chunk ec50/c/2" in message
    assert not list(tmp_path.glob("out.*"))
    (store / "ec50/c/2").unlink()
    assert "has lost the chunk ec50/c/2" in run_cli("export", store, "out.csv", status=1).stderr
    fit_inline(store)
    assert_matches_in_memory_fit(load_raw_dataset(store), screen)


@pytest.mark.parametrize(
    ("name", "commands"),
    [("response", ["export", "plot", "report"]), ("tissue", ["compare"]), ("curve", ["export"])],
)
def test_a_damaged_input_is_named(store, screen, name, commands):
    next(path for path in (store / name / "c").rglob("*") if path.is_file()).write_bytes(b"damaged")
    for command in commands:
        (message,) = run_cli(command, store, *COMMANDS[command], status=1).stderr.splitlines()
        assert f"a chunk of `{name}`" in message


def test_an_ordinary_store_opens_as_xarray_opens_it(store, screen):
    opened = ed.open_fit(store)
    expected = xr.open_zarr(store)
    assert set(opened.xindexes) == set(expected.xindexes)
    assert opened["ec50"].chunks == expected["ec50"].chunks
    xr.testing.assert_identical(opened, expected)


def test_labels_are_exported_in_a_fixed_order(store, screen):
    columns = list(ed.open_fit(store).eadrm.to_table())
    assert columns[:7] == ["curve", "tissue", "active", "ec50_relation", "ec50", "ec50_low", "ec50_high"]
    truth = [name for name in columns if name.startswith("true_")]
    assert len(truth) == 5
    assert truth == sorted(truth)


def test_very_many_labels_stay_unread_and_still_serve(store, screen, tmp_path, monkeypatch):
    expected = ed.open_fit(store).eadrm.to_table()
    monkeypatch.setattr(reader, "MAX_INDEXED_LABELS", CURVE_COUNT - 1)
    fitted = ed.open_fit(store)
    assert fitted["curve"].chunks
    pd.testing.assert_frame_equal(fitted.eadrm.to_table(), expected)
    assert fitted.eadrm.select(curve="C7")["rss"] == expected["rss"][7]
    assert fitted.set_xindex("curve").sel(curve="C7")["rss"] == expected["rss"][7]
    for command, options in COMMANDS.items():
        run_cli(command, store, *options)
    assert list(pd.read_csv(tmp_path / "out.csv")["curve"]) == list(expected["curve"])


def test_a_reader_without_text_can_tell_the_relation_from_the_numbers(store):
    """By the rule in docs/store.md."""
    screen = ed.simulate(300, noise=0.02)
    screen.response[::2, -1] = np.nan
    screen.response[::3, :3] = np.nan
    create_store(screen, store)
    fit_inline(store)
    fitted = load_raw_dataset(store)
    dose = fitted.dose.where(fitted.response.notnull())
    for name in ("ec50", "ic50"):
        rules = [fitted[name] == dose.max("dose"), fitted[name] == dose.min("dose"), fitted[name] > 0]
        np.testing.assert_array_equal(np.select(rules, [">", "<", "="], ""), fitted[f"{name}_relation"])
        assert set(fitted[f"{name}_relation"].values) >= {">", "<", "="}


@pytest.mark.parametrize("name", ["response", "curve", "tissue"])
def test_a_lost_input_chunk_is_an_error_and_a_refit_keeps_the_results(store, screen, name):
    next(path for path in (store / name / "c").rglob("*") if path.is_file()).unlink()
    original_files = hash_files(store)
    assert f"has lost the chunk {name}/c/0" in run_cli("export", store, "out.csv", status=1).stderr
    if name == "response":
        for overwrite in (False, True):
            with pytest.raises(StoreError, match="has lost the chunk response/c/0/0"):
                fit_inline(store, overwrite=overwrite)
        assert hash_files(store) == original_files


@pytest.mark.parametrize("lost_path", ["weight", "weight/zarr.json", "eadrm_excluded", "tissue"])
def test_a_lost_optional_array_is_an_error_and_a_refit_keeps_the_results(tmp_path, lost_path):
    table = make_curve_table("a", 3, weight=0.5, tissue="lung")
    ed.import_table(table, store := tmp_path / "weighted.zarr", weight="weight")
    ed.exclude(store, positions=[0], points=[0])
    fit_inline(store)
    (store / lost_path).rename(tmp_path / "moved")
    original_files = hash_files(store)
    for operation in (fit_inline, ed.open_fit):
        with pytest.raises(StoreError, match=f"has lost the array `{lost_path.partition('/')[0]}`"):
            operation(store)
    assert hash_files(store) == original_files


def test_a_fit_that_was_deleted_by_hand_is_not_a_lost_input(store, screen):
    fit_inline(store, "named")
    for name in ("named", "prior"):
        shutil.rmtree(store / name)
    fit_inline(store)
    assert_matches_in_memory_fit(ed.open_fit(store).load(), screen)


def test_lost_chunks_of_a_later_change_are_errors_too(store, screen):
    ed.exclude(store, positions=[0])
    (store / "eadrm_excluded/c/0/0").unlink()
    with pytest.raises(StoreError, match="has lost the chunk eadrm_excluded/c/0/0"):
        fit_inline(store)


def test_a_chunk_that_was_never_written_reads_as_missing_values(tmp_path):
    screen = ed.simulate(20, chunks=10)[["response"]]
    screen["response"] = screen.response.where(screen.curve < 10)
    create_store(screen, store := tmp_path / "sparse.zarr")
    assert not (store / "response/c/1/0").exists()
    fit_inline(store)
    assert list(ed.open_fit(store).status.values) == ["ok"] * 10 + ["too_few_points"] * 10
