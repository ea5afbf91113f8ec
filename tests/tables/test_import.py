"""Streaming into a store, and the limits on size."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

from eadrm_dist import InputError, fit, fit_store, open_fit, read_table
from eadrm_dist.errors import StoreError
from eadrm_dist.tables import import_table, to_table
from eadrm_dist.tables.building import assembly, grouping
from eadrm_dist.tables.cells import sources


def make_ragged_table(lengths):
    rng = np.random.default_rng(0)
    curve = rng.permutation(np.repeat(np.arange(len(lengths)), lengths))
    dose = rng.permutation(len(curve)) % 1000 + 1.0  # no two are nearly equal
    response = rng.random(len(curve))
    return pd.DataFrame({"curve": [f"c{i}" for i in curve], "dose": dose, "response": response, "group": curve % 7})


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_many_small_batches_give_the_same_screen(tmp_path, monkeypatch, get_curve_points, suffix):
    frame = make_ragged_table(np.arange(200) % 9 + 1)
    frame["late"] = frame["curve"].where(frame.index < len(frame) - 1, "changed")
    getattr(frame, f"to_{suffix}")(path := tmp_path / f"table.{suffix}", index=False)
    in_memory = read_table(path)
    monkeypatch.setattr(sources, "BATCH_CHARACTER_COUNT", 2000)
    monkeypatch.setattr(sources, "BATCH_CELL_COUNT", 200)
    monkeypatch.setattr(grouping, "SORT_RUN_BYTES", 1)
    monkeypatch.setattr(assembly, "MAX_BLOCK_CELLS", 300)
    import_table(path, tmp_path / "screen.zarr")

    stored = xr.open_zarr(tmp_path / "screen.zarr").load()
    expected = {name: sorted(zip(rows.dose, rows.response, strict=True)) for name, rows in frame.groupby("curve")}
    assert get_curve_points(stored) == get_curve_points(in_memory) == expected
    assert set(stored.coords) == {"curve", "dose", "group"}
    assert [int(group) for group in stored.group.values] == [int(name[1:]) % 7 for name in frame["curve"].unique()]


def test_a_long_curve_does_not_inflate_the_store(tmp_path):
    frame = make_ragged_table([5] * 2000 + [3000])
    import_table(frame, store := tmp_path / "screen.zarr")
    assert sum(file.stat().st_size for file in store.rglob("*") if file.is_file()) < 3 * 16 * len(frame)
    assert xr.open_zarr(store).response.count() == len(frame)


def test_column_names_that_are_invalid_file_names_survive_a_store(write_text_file, tmp_path):
    import_table(write_text_file("id,Cell line,mg/kg,__x,..,1,2\na,b,c,d,e,5,4"), store := tmp_path / "screen.zarr")
    screen = xr.open_zarr(store)
    assert (list(screen.data_vars), screen.Cell_line.values.tolist()) == (["response"], ["b"])
    assert {"Cell line", "mg/kg", "__x", ".."} < set(to_table(screen.assign(status=("curve", ["ok"]))))


def test_point_and_padding_limits_raise_errors():
    with pytest.raises(InputError, match="more than 100,000 points"):
        read_table(make_ragged_table([100_001]))
    with pytest.raises(InputError, match="'c5000' has 50,000 points"):
        read_table(make_ragged_table([1] * 5000 + [50_000]))


def test_a_store_is_replaced_only_with_overwrite_and_a_valid_table(write_text_file, tmp_path):
    import_table(make_ragged_table([3]), store := tmp_path / "screen.zarr")
    with pytest.raises(StoreError, match="--overwrite"):
        import_table(make_ragged_table([4]), store)
    with pytest.raises(InputError):
        import_table(write_text_file("curve,dose,response\na,1,x"), store, overwrite=True)
    assert xr.open_zarr(store).response.shape == (1, 3)
    import_table(make_ragged_table([4]), store, overwrite=True)
    assert xr.open_zarr(store).response.shape == (1, 4)


@pytest.mark.parametrize("settings", [{}, {"loss": "huber", "weighting": "relative"}])
def test_skipping_the_padding_changes_no_result(tmp_path, settings):
    frame = make_ragged_table([6] * 30 + [600] + [7] * 30).sort_values("curve")
    import_table(frame, store := tmp_path / "screen.zarr")
    actual = fit_store(store, block_size=16, models=["constant", "ll4"], progress=False, **settings)
    unmarked = read_table(frame)
    del unmarked.dose.attrs["mean_point_count"]
    expected = fit(unmarked, models=["constant", "ll4"], **settings)
    pd.testing.assert_frame_equal(to_table(actual), to_table(expected), check_exact=True)


def test_a_change_within_the_padding_makes_the_fit_stale(tmp_path):
    import_table(make_ragged_table([6] * 30 + [600]).sort_values("curve"), store := tmp_path / "screen.zarr")
    fit_store(store, block_size=4, models=["constant"], progress=False)
    for name in ("dose", "response"):
        zarr.open_array(store / name)[0, 450] = 1
    with pytest.raises(StoreError, match="changed"):
        to_table(open_fit(store))


def test_a_lost_chunk_is_not_taken_for_padding(tmp_path):
    import_table(make_ragged_table([2] * 30 + [200]), store := tmp_path / "screen.zarr")
    max((store / "response" / "c" / "0").iterdir()).unlink()
    with pytest.raises(StoreError, match="lost the chunk"):
        fit_store(store, models=["constant"], progress=False)
