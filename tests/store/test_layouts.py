"""Any screen that xarray writes gets the results of `fit`, and nothing else changes."""

import warnings

import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import eadrm_dist as ed
from eadrm_dist.core.screen import Screen
from eadrm_dist.errors import InputError, SettingsError, StoreError
from eadrm_dist.pipeline.blocks import MAX_BLOCK_CURVES, BlockGrid, choose_block_size
from eadrm_dist.store.block_io import StoreSource
from eadrm_dist.store.storage import Storage
from eadrm_dist.store.stored_priors import get_priors
from tests.store.support import (
    assert_matches_in_memory_fit,
    fit_inline,
    hash_files,
    load_raw_dataset,
    make_curve_table,
    make_panel,
    write_with_xarray,
)


@settings(max_examples=8)
@given(
    chunks=st.tuples(st.integers(2, 6), st.integers(1, 7), st.integers(1, 2), st.integers(2, 5)),
    block=st.integers(4, 40),
    zarr_format=st.sampled_from([2, 3]),
    consolidated=st.booleans(),
)
def test_chunks_blocks_and_format_change_no_bit(tmp_path_factory, chunks, block, zarr_format, consolidated):
    store = tmp_path_factory.mktemp("layout")
    screen = make_panel()
    write_with_xarray(
        screen, store, encoding={"response": {"chunks": chunks}}, zarr_format=zarr_format, consolidated=consolidated
    )
    fit_inline(store, block_size=block)
    assert_matches_in_memory_fit(load_raw_dataset(store), screen)


@pytest.mark.parametrize(
    "encoding",
    [
        {"chunks": (3, 2, 1, 5), "shards": (6, 4, 2, 5)},
        {"dtype": "int16", "scale_factor": 1e-3, "add_offset": 0.5, "_FillValue": -9999},
        {"chunks": (6, 7, 2, 5)},
    ],
    ids=["sharded", "packed", "one chunk"],
)
def test_encodings(store, encoding):
    write_with_xarray(make_panel(), store, encoding={"response": encoding})
    decoded = load_raw_dataset(store)
    fit_inline(store, block_size=6)
    assert_matches_in_memory_fit(ed.open_fit(store), decoded)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_single_curve_has_no_curve_dimension(store, zarr_format):
    screen = ed.simulate(1, seed=2).isel(curve=0)
    write_with_xarray(screen, store, zarr_format=zarr_format)
    assert_matches_in_memory_fit(ed.fit_store(store, progress=False), screen)
    assert fit_inline(store)["fit-curves"] == []


@pytest.mark.parametrize(
    "options", [{"criterion": "pooled"}, {"models": ["ll4"], "method": "paper", "history": 3, "generations": 5}]
)
def test_settings_with_pooled_noise_or_extra_dimensions(store, screen, options):
    fit_inline(store, **options)
    assert_matches_in_memory_fit(load_raw_dataset(store), screen, **options)


def test_a_screen_larger_than_the_noise_sample(store):
    screen = xr.Dataset({"response": (("a", "b", "dose"), ed.simulate(21_000).response.values.reshape(30, 700, 8))})
    screen["dose"] = np.geomspace(1e-3, 10, 8)
    write_with_xarray(screen, store, encoding={"response": {"chunks": (30, 100, 8)}})
    fit_inline(store, block_size=6000, models=["constant", "ll3"])
    assert_matches_in_memory_fit(load_raw_dataset(store), screen, models=["constant", "ll3"])


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_plain_xarray_shows_results_and_the_users_data_is_untouched(store, zarr_format):
    write_with_xarray(make_panel(), store, zarr_format=zarr_format)
    before = hash_files(store)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fit_inline(store, block_size=10)
        fitted = xr.open_zarr(store)
        assert fitted.where(fitted.active).ec50.count() == fitted.ec50.count() > 0
        assert fitted.load().rss.groupby(fitted.model).count().sum() == 34
    assert fitted.attrs["lab"] == "B4"
    assert {name: digest for name, digest in before.items() if "/" in name}.items() <= hash_files(store).items()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        xr.open_zarr(store, consolidated=False)


@pytest.mark.parametrize(
    ("corrupt", "error", "message"),
    [
        (lambda screen: screen.assign(dose=screen.dose.where(screen.compound != "g", -1)), InputError, "zero or more"),
        (lambda screen: screen.assign(dose=("point", [1, 2, 3, 4, 5, np.inf])), InputError, "infinite"),
        (lambda screen: screen.assign(weight=("line", [1, 1, 1, 1, -1])), InputError, "weight is negative"),
        (lambda screen: screen.rename(response="signal"), InputError, "no `response`"),
        (lambda screen: screen.assign(top=("line", np.arange(5))), InputError, "its own 'top'"),
        (lambda screen: screen.isel(line=slice(0)), InputError, "no curves"),
    ],
)
def test_bad_input_is_refused_and_leaves_no_trace(store, corrupt, error, message):
    write_with_xarray(corrupt(make_panel()), store)
    before = hash_files(store)
    with pytest.raises(error, match=message):
        fit_inline(store, block_size=5)
    assert hash_files(store) == before
    assert not (store / "_eadrm").exists()


def test_an_unknown_model_leaves_no_trace(store, screen):
    before = hash_files(store)
    with pytest.raises(SettingsError, match="ll44"):
        ed.fit_store(store, models=["ll44"])
    assert hash_files(store) == before


def test_a_path_that_is_no_store(store, tmp_path):
    (tmp_path / "notes").write_text("text")
    zarr.create_array(tmp_path / "array", shape=(3,), dtype="f8")
    for path in (store, tmp_path, tmp_path / "notes", tmp_path / "array"):
        before = hash_files(tmp_path)
        with pytest.raises(StoreError, match=r"no Zarr store|Zarr group"):
            ed.fit_store(path)
        assert hash_files(tmp_path) == before
    assert not store.exists()


def make_chunked_screen(shape, chunks):
    dims = ("compound", "line")[: len(shape)]
    encoding = {"preferred_chunks": dict(zip(dims, chunks, strict=True))}
    response = xr.Variable((*dims, "dose"), np.broadcast_to(0.0, (*shape, 8)), encoding=encoding)
    return Screen.from_dataset(xr.Dataset({"response": response}, {"dose": np.arange(8)}))


@given(st.lists(st.tuples(st.integers(1, 12), st.integers(1, 12)), min_size=1, max_size=2), st.integers(1, 50))
def test_blocks_cover_each_curve_once(axes, max_curves):
    shape, chunks = zip(*axes, strict=True)
    blocks = BlockGrid.from_screen(make_chunked_screen(shape, chunks), max_curves)
    curves = np.arange(np.prod(shape))
    parts = [curves.reshape(shape)[blocks.get_region(block)].ravel() for block in range(len(blocks))]
    np.testing.assert_array_equal(np.sort(np.concatenate(parts)), curves)
    for block, part in enumerate(parts):
        assert len(part) == blocks.count_curves(block) <= max_curves
        assert {blocks.find_block(np.unravel_index(curve, shape)) for curve in part} == {block}


def test_blocks_are_even_and_follow_the_inputs_chunks():
    million = make_chunked_screen((10**6,), (65_536,))
    assert BlockGrid.from_screen(million, choose_block_size(million, ed.Settings())).block_shape == (62_500,)
    assert BlockGrid.from_screen(make_chunked_screen((50_000, 1000), (50_000, 1)), MAX_BLOCK_CURVES).block_shape == (
        50_000,
        1,
    )


def test_a_giant_chunk_is_decoded_once(store):
    write_with_xarray(ed.simulate(64), store, encoding={"response": {"chunks": (64, 8)}})
    screen = Screen.from_dataset(xr.open_zarr(store, chunks=None))
    expected = load_raw_dataset(store).response
    source = StoreSource(Storage.from_location(store), screen, BlockGrid.from_screen(screen, 8))
    first = source.read_block(0).points.response
    (store / "response/c/0/0").unlink()
    rest = [source.read_block(block).points.response for block in range(1, 8)]
    np.testing.assert_array_equal(np.vstack([first, *rest]), expected)


def test_group_labels_with_commas_and_spaces_stay_distinct(store):
    labels = {"cell line": ("curve", np.resize(["x, y", "x"], 8)), "medium": ("curve", np.resize(["z", "y, z"], 8))}
    screen = ed.simulate(8).assign_coords(labels)
    assert list(get_priors(ed.fit(screen, group="cell line"))) == ["x", "x, y"]
    assert list(get_priors(ed.fit(screen, group="cell line, medium"))) == ['"x, y", z', 'x, "y, z"']

    table = make_curve_table("a", 4).assign(**{"cell line": np.repeat(["HeLa", "A549"], 16)})
    ed.import_table(table, store)
    fit_inline(store, group="cell line")
    assert list(get_priors(ed.open_fit(store).load())) == ["A549", "HeLa"]
