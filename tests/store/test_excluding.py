"""An exclusion gives the results of a table without those rows, deletes nothing, and can be undone."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from zarr.storage import LocalStore

import eadrm_dist as ed
from eadrm_dist.errors import EadrmError, StoreError
from eadrm_dist.store import get_fit_status
from tests.store.plates import DOSES, PLATE_OPTIONS, make_plate
from tests.store.support import (
    BLOCK_SIZE,
    assert_matches_in_memory_fit,
    fit_inline,
    hash_files,
    load_raw_dataset,
    make_panel,
    run_cli,
    write_with_xarray,
)


@pytest.fixture
def table(store):
    """C lies on both plates."""
    table = pd.concat([make_plate("P1", "ABC"), make_plate("P2", "CDE")])
    ed.import_table(table, store, **PLATE_OPTIONS)
    return table


def count_masked_points(store):
    screen = load_raw_dataset(store)
    return (screen.eadrm_excluded > 0).sum("point").to_series().to_dict()


def test_a_point_is_masked_refitted_alone_and_restored(store, screen):
    fit_inline(store)
    before = load_raw_dataset(store)
    stderr = run_cli(
        "exclude", store, "--select", f"curve={2 * BLOCK_SIZE}", "--dose", "10000nM", "--reason", "bubble"
    ).stderr
    assert "(1 point): bubble" in stderr
    with pytest.raises(StoreError, match=r"exclusions changed.*Run that fit again"):
        ed.open_fit(store)
    assert get_fit_status(store).stale_reason
    xr.testing.assert_equal(load_raw_dataset(store).response.variable, screen.response.variable)

    assert fit_inline(store, prior=store)["fit-curves"] == [2]
    fit_inline(store)
    screen.response[2 * BLOCK_SIZE, -1] = np.nan
    np.testing.assert_allclose(ed.open_fit(store).rss, ed.fit(screen).rss, rtol=1e-6)
    assert ed.open_fit(store).n_points[2 * BLOCK_SIZE] == 7

    run_cli("exclude", store, "--select", f"curve={2 * BLOCK_SIZE}", "--dose", 10, "--undo")
    fit_inline(store)
    xr.testing.assert_identical(load_raw_dataset(store), before)
    assert "[undone] curve=60, dose=10000nM (1 point): bubble" in run_cli("exclude", store).stdout


def test_results_are_current_again_once_an_exclusion_is_undone(store, screen):
    fit_inline(store)
    ed.exclude(store, positions=[3], points=[0, 2])
    assert np.argwhere(ed.open_fit(store, allow_stale=True).eadrm_excluded.values).tolist() == [[3, 0], [3, 2]]
    ed.exclude(store, undo=True, number=1)
    assert_matches_in_memory_fit(ed.open_fit(store).load(), screen)
    ed.exclude(store, positions=[5], points=[1])
    assert np.argwhere(load_raw_dataset(store).eadrm_excluded.values).tolist() == [[5, 1]]


@pytest.mark.parametrize("options", [{}, {"average": "median"}, {"scale_to_lowest": True}])
def test_a_masked_control_no_longer_normalises_its_plate(store, options):
    table = pd.concat([make_plate("P1", "ABC"), make_plate("P2", "CDE")], ignore_index=True)
    is_bad = (table.Plate == "P2") & (table.Well == "B01")
    table.loc[is_bad, "Signal"] = 100.0
    ed.import_table(table, store, **PLATE_OPTIONS, **options)
    before = load_raw_dataset(store)
    (entry,) = ed.exclude(store, {"Plate": "P2"}, well="b1", reason="dry")
    assert (entry.points, entry.control_wells) == (0, 1)
    after = load_raw_dataset(store)
    expected = ed.read_table(table[~is_bad], **PLATE_OPTIONS, **options)
    for name in ("response", "raw", "plate_negative", "plate_z_prime"):
        np.testing.assert_allclose(after[name], expected[name], rtol=1e-12)
    assert not np.allclose(after.response, before.response)
    np.testing.assert_array_equal(after.control_raw, before.control_raw)
    ed.exclude(store, {"plate": "P2"}, well="B01", undo=True)
    xr.testing.assert_identical(load_raw_dataset(store), before)


def test_a_curve_is_scaled_to_its_lowest_dose_that_is_not_masked(store):
    table = make_plate("P1", "AB")
    ed.import_table(table, store, **PLATE_OPTIONS, scale_to_lowest=True)
    ed.exclude(store, {"Compound": "B"}, well="B02")
    expected = ed.read_table(table[table.Well != "B02"], **PLATE_OPTIONS, scale_to_lowest=True)
    np.testing.assert_allclose(load_raw_dataset(store).response[1, 1:], expected.response[1, :-1])


def test_plates_curves_and_wells_overlap_and_are_undone_one_by_one(store, table):
    before = load_raw_dataset(store)
    ed.exclude(store, {"plate": "P1"})
    assert count_masked_points(store) == {"A": 8, "B": 8, "C": 8, "D": 0, "E": 0}
    assert ed.exclude(store, {"plate": "P1"}) == []
    ed.exclude(store, {"Compound": ["C"]}, dose=float(f"{DOSES[3]:.3g}"))
    ed.exclude(store, {"plate": "P2"}, well="B05")
    assert [entry.number for entry in ed.exclusions(store, position=2)] == [1, 2]
    ed.exclude(store, {"plate": "P1"}, undo=True)
    assert count_masked_points(store) == {"A": 0, "B": 0, "C": 2, "D": 1, "E": 0}
    assert [entry.number for entry in ed.exclude(store, {"Compound": ["C", "D"]}, undo=True)] == [2, 3]
    xr.testing.assert_identical(load_raw_dataset(store), before)
    assert [bool(entry.undone) for entry in ed.exclusions(store)] == [True] * 3


def test_a_control_that_two_exclusions_mask_returns_with_the_second_undoing(store, table):
    before = load_raw_dataset(store)
    ed.exclude(store, {"plate": "P1"}, well="A01")
    ed.exclude(store, well="A01")
    ed.exclude(store, undo=True, number=1)
    assert (load_raw_dataset(store).control_weight == 0).sum() == 2
    ed.exclude(store, undo=True, number=2)
    xr.testing.assert_identical(load_raw_dataset(store), before)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_any_layout_can_be_curated(store, zarr_format):
    write_with_xarray(screen := make_panel(), store, zarr_format=zarr_format)
    ed.exclude(store, {"compound": "b", "line": 4}, dose=20)
    fit_inline(store, block_size=10)
    expected = ed.fit(screen).n_points
    expected[1, 4] -= 2
    np.testing.assert_array_equal(ed.open_fit(store).n_points, expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"select": {"Compound": "Z"}}, "No curve has Compound 'Z'"),
        ({"select": {"Compund": "A"}}, "Compound"),
        ({"select": {"plate": "P3"}}, "No plate is called 'P3'"),
        ({"select": {"Compound": "A"}, "dose": 5}, r"doses 0\.003, .* 10 µM"),
        ({"select": {"Compound": "A"}, "dose": "ten"}, "is not a dose"),
        ({"select": {"Compound": "A"}, "well": "A01"}, "is a control well"),
        ({"well": "7"}, "is not a well"),
        ({"positions": [5]}, "from 0 to 4"),
        ({"select": {"Compound": "A"}, "undo": True}, "Nothing with Compound=A is excluded"),
        ({"select": {"Compound": "E"}, "dose": 10, "undo": True}, "--undo --number 1"),
        ({"undo": True, "number": 2}, "has the number 2"),
        ({}, "Nothing is selected"),
    ],
)
def test_an_invalid_selection_is_named_and_changes_nothing(store, table, arguments, message):
    ed.exclude(store, {"Compound": "E"})
    before = hash_files(store)
    with pytest.raises(EadrmError, match=message):
        ed.exclude(store, **arguments)
    assert hash_files(store) == before


def test_derived_values_leave_an_excluded_point_out(store):
    screen = ed.simulate(5, replicates=2, active=1)
    screen.response[0, 2, 0] = 5
    screen.to_zarr(store, consolidated=False)
    ed.exclude(store, positions=[0], points=[4])
    fit_inline(store)
    screen.response[0, 2, 0] = np.nan
    options = {"ec": 10, "limits": True, "bmd": True, "lack_of_fit": True, "standard_errors": True}
    actual, expected = (fitted.eadrm.derive(**options) for fitted in (ed.open_fit(store), ed.fit(screen)))
    for name in ("ec10_low", "bmdl", "lack_of_fit", "top_se"):
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-3)
    np.testing.assert_allclose(actual.eadrm.band([0.01]).high, expected.eadrm.band([0.01]).high, rtol=1e-3)


def test_the_number_of_reads_does_not_grow_with_the_number_of_exclusions(store, screen):
    class CountingStore(LocalStore):
        read_count = 0

        async def get(self, *arguments, **options):
            CountingStore.read_count += 1
            return await super().get(*arguments, **options)

    read_counts = []
    for position in range(6):
        CountingStore.read_count = 0
        ed.exclude(CountingStore(store), positions=[position], points=[1])
        assert [entry.number for entry in ed.exclusions(CountingStore(store), position=position)] == [position + 1]
        read_counts.append(CountingStore.read_count)
    assert read_counts[1] == read_counts[-1]
