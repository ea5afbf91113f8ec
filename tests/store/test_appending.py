"""A store that grew holds what one import of all its tables would, and its next fit searches only what is new."""

import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import eadrm_dist as ed
from eadrm_dist.errors import InputError, StoreError
from eadrm_dist.store import create_store, get_fit_status
from eadrm_dist.store.fit_plan import FitPlan
from tests.store.plates import PLATE_OPTIONS, make_plate
from tests.store.support import (
    BLOCK_SIZE,
    CURVE_COUNT,
    FailingStore,
    assert_matches_in_memory_fit,
    fit_inline,
    hash_files,
    load_raw_dataset,
    make_curve_table,
    make_panel,
    run_cli,
    write_with_xarray,
)


def assert_store_equals(store, expected):
    stored = load_raw_dataset(store)
    assert set(expected.coords) <= set(stored.coords)
    for name, variable in expected.variables.items():
        assert stored[name].dims == variable.dims, name
        np.testing.assert_array_equal(stored[name].values.astype(variable.dtype), variable, err_msg=name)


@pytest.mark.parametrize("doses", [8, 5, 11], ids=["same doses", "shorter", "longer"])
def test_old_estimates_stay_and_only_new_blocks_are_searched(store, doses):
    first = make_curve_table("a", 70, lab="B4")
    second = make_curve_table("b", 30, doses, seed=1, lab="C1", batch=7)
    ed.import_table(first, store)
    fit_inline(store)
    before = load_raw_dataset(store)
    ed.import_table(second, store, append=True)
    assert_store_equals(store, combined := ed.read_table(pd.concat([first, second])))
    assert list(load_raw_dataset(store).status[69:71]) == ["ok", "pending"]
    assert not get_fit_status(store).is_complete
    with pytest.raises(StoreError, match="shape changed"):
        ed.open_fit(store)
    np.testing.assert_array_equal(ed.open_fit(store, allow_stale=True).ec50, before.ec50)

    assert fit_inline(store, prior=store)["fit-curves"] == [3, 4, 5]
    after = ed.open_fit(store).isel(curve=slice(70))
    for name in ("rss", "midpoint", "hill", "plateau", "p_value"):
        np.testing.assert_array_equal(after[name][:54], before[name][:54])
        np.testing.assert_allclose(after[name], before[name], rtol=1e-6)
    fit_inline(store)
    fitted = ed.open_fit(store)
    expected = ed.fit(combined)
    np.testing.assert_array_equal(fitted.active, expected.active)
    np.testing.assert_allclose(fitted.ec50, expected.ec50, rtol=1e-6)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_screen_that_xarray_extended_is_searched_only_where_it_is_new(store, zarr_format, monkeypatch):
    screen = ed.simulate(CURVE_COUNT + BLOCK_SIZE)[["response"]]
    write_with_xarray(screen.isel(curve=slice(CURVE_COUNT)), store, zarr_format=zarr_format)
    ed.exclude(store, positions=[0], points=[0])
    fit_inline(store)
    write_with_xarray(screen.isel(curve=slice(CURVE_COUNT, None)), store, append_dim="curve")
    pending_work = []
    monkeypatch.setattr(FitPlan, "prepare_store", record_results(FitPlan.prepare_store, pending_work))
    fit_inline(store)
    assert [work.blocks_to_search for work in pending_work] == [{4}]
    weight = xr.ones_like(screen.response)
    weight[0, 0] = 0
    np.testing.assert_array_equal(load_raw_dataset(store).ec50, ed.fit(screen.assign(weight=weight)).ec50)


def record_results(function, results):
    return lambda *arguments, **options: results.append(function(*arguments, **options)) or results[-1]


def test_appending_plates_preserves_exclusions(store):
    first = make_plate("P1", "ABC")
    second = make_plate("P2", "DE", doses=np.geomspace(0.01, 30, 10))
    ed.import_table(first, store, **PLATE_OPTIONS)
    ed.exclude(store, well="B03")
    ed.exclude(store, well="A01")
    ed.import_table(second, store, append=True, **PLATE_OPTIONS)
    assert np.argwhere(load_raw_dataset(store).eadrm_excluded.values).tolist() == [[1, 1]]
    ed.exclude(store, well="B03", undo=True)
    ed.exclude(store, {"plate": "P1"}, well="A01", undo=True)
    assert_store_equals(store, ed.read_table(pd.concat([first, second]), **PLATE_OPTIONS))


def test_a_replicate_plate_is_pooled_only_when_asked(store):
    first = make_plate("P1", "ABC")
    second = make_plate("P2", "CD")
    ed.import_table(first, store, **PLATE_OPTIONS)
    with pytest.raises(InputError, match=r"has the curves 'C' already.*--curve"):
        ed.import_table(second, store, append=True, **PLATE_OPTIONS)
    ed.import_table(second, store, append=True, curve="Compound", **PLATE_OPTIONS)
    fit_inline(store)
    expected = ed.fit(ed.read_table(pd.concat([first, second]), **PLATE_OPTIONS))
    assert load_raw_dataset(store).n_points.values.tolist() == [8, 8, 16, 8]
    np.testing.assert_allclose(load_raw_dataset(store).ec50, expected.ec50, rtol=1e-3)
    assert ed.exclude(store, {"Plate": "P1"})[0].points == 24


def test_files_that_count_their_plates_from_one_are_kept_apart(store, tmp_path):
    for day in (1, 2):
        make_plate("1", "AB", seed=day).to_csv(tmp_path / f"day{day}.csv", index=False)
    options = ("--negative", "DMSO", "--positive", "blank")
    run_cli("import", tmp_path / "day1.csv", store, *options)
    run_cli("import", tmp_path / "day2.csv", store, *options, "--append", "--curve", "Compound,file")
    screen = load_raw_dataset(store)
    assert [name.rpartition("/")[2] for name in screen.plates.values] == ["1", "day2.csv|1"]
    assert screen.Compound.values.tolist() == list("ABAB")


def test_doses_take_the_stores_unit_and_grid(store, screen):
    fit_inline(store)
    table = make_curve_table("new", 2, seed=5).iloc[1:]
    ed.import_table(table.assign(dose=table.dose * 1000), store, append=True, dose_unit="nM")
    grown = load_raw_dataset(store)
    assert grown.curve.values[CURVE_COUNT - 1 :].tolist() == [str(CURVE_COUNT - 1), "new0", "new1"]
    np.testing.assert_array_equal(grown.response[CURVE_COUNT:].values.ravel(), [np.nan, *table.response])
    np.testing.assert_array_equal(grown.true_active, [*screen.true_active.values, np.nan, np.nan])
    assert fit_inline(store, prior=store)["fit-curves"] == [4]
    with pytest.raises(InputError, match="lie on a grid"):
        ed.import_table(make_curve_table("other", 1, doses=5), store, append=True, dose_unit="uM")


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_packed_arrays_and_the_users_own_variables_lose_nothing(store, zarr_format):
    user_variables = {
        "when": ("curve", pd.to_datetime(["2024-05-01", "2024-05-02"])),
        "id": ("curve", [2**60, 2**60 + 1]),
    }
    screen = (
        ed.read_table(make_curve_table("a", 2))
        .assign(**user_variables, weight=("curve", [1, 3]))
        .assign_coords(curve=["a", "b"], lot=("curve", [4, 5]))
    )
    packing = {"response": {"dtype": "int16", "scale_factor": 1e-3, "_FillValue": -9999}}
    write_with_xarray(screen, store, encoding=packing, zarr_format=zarr_format)
    before = load_raw_dataset(store)
    table = make_curve_table("a longer name", 1, doses=9, lot="6", weight=2.0)
    ed.import_table(table, store, append=True)
    after = load_raw_dataset(store)
    np.testing.assert_array_equal(after.response[:2, :8], before.response)
    np.testing.assert_array_equal(after.response[2], table.response)
    np.testing.assert_array_equal(after.when, [*before.when.values, np.datetime64("NaT", "s")])
    assert after.curve.values.tolist() == ["a", "b", "a longer name0"]
    assert after.id.values.tolist() == [str(2**60), str(2**60 + 1), ""]
    assert (after.lot.values.tolist(), after.weight[:, 0].values.tolist()) == ([4, 5, 6], [1, 3, 2])


def test_undersized_chunks_are_replaced_when_a_store_grows(store):
    ed.import_table(make_curve_table("a", 2), store)
    ed.import_table(make_curve_table("b", 500), store, append=True)
    assert len(hash_files(store / "response")) == 2
    assert_store_equals(store, ed.read_table(pd.concat([make_curve_table("a", 2), make_curve_table("b", 500)])))


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (make_plate("P1", "ABC"), {}, "has the plate 'P1' already"),
        (make_plate("P1", "ABC").assign(Plate="renamed").iloc[::-1], {}, "'renamed' already, as 'P1'"),
        (make_plate("P1", "ABC", seed=1), {"curve": "Compound"}, "with the same curves"),
        (make_plate("P2", "D"), {"normalise": "fraction"}, "--normalise"),
        (make_plate("P2", "D"), {"average": "median"}, "--average"),
        (make_plate("P2", "D").rename(columns={"Conc (uM)": "Conc"}), {}, "--dose-unit"),
        (make_plate("P2", "D").rename(columns={"Conc (uM)": "Conc (mg/kg)"}), {}, "cannot be converted"),
    ],
)
def test_an_incompatible_table_is_refused_and_changes_nothing(store, table, options, message):
    ed.import_table(make_plate("P1", "ABC"), store, **PLATE_OPTIONS)
    before = hash_files(store)
    with pytest.raises(InputError, match=message):
        ed.import_table(table, store, append=True, **PLATE_OPTIONS | options)
    assert hash_files(store) == before


def test_a_table_without_plates_is_not_appended_twice_even_if_corrected(store):
    ed.import_table(table := make_curve_table("a", 1), store)
    table.loc[0, "response"] = 0.9
    with pytest.raises(InputError, match="has these measurements already"):
        ed.import_table(table, store, append=True, curve="curve")


def test_a_store_with_two_dimensions_of_curves_is_pointed_to_xarray(store):
    create_store(make_panel(), store)
    with pytest.raises(InputError, match="append_dim"):
        ed.import_table(make_curve_table("a", 1), store, append=True)


CHANGES = {
    "append": lambda store: ed.import_table(
        make_plate("P2", "D", doses=np.geomspace(1, 9, 9)), store, append=True, **PLATE_OPTIONS
    ),
    "exclude": lambda store: ed.exclude(store, {"plate": "P1"}, well="A01"),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_kill_between_two_writes_leaves_the_old_store_or_the_new(store, tmp_path, monkeypatch, change):
    monkeypatch.setattr(
        "eadrm_dist.curation._get_timestamp", lambda: "2030-01-01T00:00:00+00:00"
    )  # the mask records it
    ed.import_table(make_plate("P1", "ABC"), store, **PLATE_OPTIONS)
    change(uninterrupted := FailingStore(shutil.copytree(store, tmp_path / "uninterrupted")))
    old = load_raw_dataset(store)
    new = load_raw_dataset(uninterrupted.root)
    outcomes = set()
    for max_write_count in np.linspace(5, uninterrupted.write_count - 4, 6).astype(int):
        interrupted = FailingStore(shutil.copytree(store, tmp_path / str(max_write_count)))
        interrupted.max_write_count = max_write_count
        with pytest.raises(StoreError, match="killed"):
            change(interrupted)
        actual = ed.store.open_screen(interrupted.root).load()
        assert actual.identical(old) or actual.identical(new)
        outcomes.add(actual.identical(new))
        fit_inline(interrupted.root, force_unlock=True)
        assert_matches_in_memory_fit(load_raw_dataset(interrupted.root), actual)
    assert outcomes == {False, True}


def test_the_next_writer_clears_the_temporary_files_of_a_killed_change(store):
    class FailingDuringCopyStore(FailingStore):
        async def set(self, key, value):
            if key.startswith("raw/c/"):
                self.max_write_count = 0
                (self.root / key).parent.mkdir(exist_ok=True)
                (self.root / key).with_suffix(".5f3a.partial").write_bytes(b"half")
            await super().set(key, value)

    ed.import_table(make_plate("P1", "ABC"), store, **PLATE_OPTIONS)
    with pytest.raises(StoreError, match="killed"):
        CHANGES["append"](FailingDuringCopyStore(store))
    fit_inline(store, force_unlock=True)
    assert load_raw_dataset(store).sizes["curve"] == 4
    assert not list(store.rglob("*.partial"))


def make_scaled_table(prefix, heading, scale, seed, **labels):
    table = make_curve_table(prefix, 12, seed=seed, **labels)
    return table.assign(response=table.response * scale).rename(columns={"response": heading})


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (("Viability", 100), ("Viability", 1), "holds percentages, and .* fractions"),
        (("response", 1), ("response", 100), "holds percentages, and .* fractions"),
        (("Viability", 100), ("Signal", 30_000), "holds a viability, and .* values of about"),
        (("Signal", 30_000), ("Viability", 1), "holds a viability, and .* values of about"),
        (("Viability", 100), ("Inhibition", 100), "holds a viability, and .* an inhibition"),
    ],
)
def test_an_append_refuses_the_scales_that_one_import_refuses(store, first, second, message):
    tables = [make_scaled_table("a", *first, seed=1), make_scaled_table("b", *second, seed=2)]
    with pytest.raises(InputError, match=message):
        ed.import_table(tables, store)
    ed.import_table(tables[0], store)
    original_files = hash_files(store)
    with pytest.raises(InputError, match=message):
        ed.import_table(tables[1], store, append=True)
    assert hash_files(store) == original_files


@pytest.mark.parametrize(
    ("first", "second", "assays"),
    [(("Signal", 900), ("Signal", 30_000), None), (("Viability", 100), ("Viability", 1), ("ATP", "imaging"))],
    ids=["raw signals", "named assays"],
)
def test_an_append_accepts_the_scales_that_one_import_accepts(store, first, second, assays):
    tables = [make_scaled_table("a", *first, seed=1), make_scaled_table("b", *second, seed=2)]
    if assays:
        tables = [table.assign(assay=assay) for table, assay in zip(tables, assays, strict=True)]
    ed.import_table(tables[0], store)
    ed.import_table(tables[1], store, append=True)
    np.testing.assert_array_equal(load_raw_dataset(store).response, ed.read_table(tables).response)


def test_stored_measurements_are_refused_under_any_curve_name(store, tmp_path):
    monday = make_curve_table("a", 6).rename(columns={"curve": "Compound"})
    tuesday = make_curve_table("b", 20, seed=1).rename(columns={"curve": "Compound"})
    ed.import_table(monday, store)
    path = tmp_path / "table.csv"
    for table in (monday, monday.assign(Compound="renamed " + monday.Compound)[::-1], pd.concat([monday, tuesday])):
        table.to_csv(path, index=False)
        with pytest.raises(InputError, match="has these measurements already"):
            ed.import_table(path, store, append=True, curve=["Compound", "file"])
    tuesday.assign(Compound=tuesday.Compound.str.replace("b", "a")).to_csv(path, index=False)
    ed.import_table(path, store, append=True, curve=["Compound", "file"])
    assert load_raw_dataset(store).sizes["curve"] == 26


def test_equal_counts_of_another_compound_are_no_duplicate(store):
    table = pd.DataFrame({"Compound": "A", "dose": [1, 2, 4, 8, 16], "dead": [0, 2, 5, 9, 10], "n": 10})
    ed.import_table(table, store, affected="dead", trials="n")
    ed.import_table(table.assign(Compound="B"), store, append=True, affected="dead", trials="n")
    assert load_raw_dataset(store).curve.values.tolist() == ["A", "B"]


def test_an_append_under_the_fused_codec_pipeline_keeps_names_and_doses(store):
    tables = [make_curve_table("a", 3), make_curve_table("b", 4, doses=9, seed=1)]
    with zarr.config.set({"codec_pipeline.path": "zarr.core.codec_pipeline.FusedCodecPipeline"}):
        ed.import_table(tables[0], store)
        ed.import_table(tables[1], store, append=True)
    assert_store_equals(store, ed.read_table(pd.concat(tables)))
