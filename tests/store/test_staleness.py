"""No reader is served results that do not belong to the screen: not from a copy, and not from an earlier opening."""

import json

import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st

import eadrm_dist as ed
from eadrm_dist.core.checksums import compute_curve_checksums
from eadrm_dist.core.points import Points
from eadrm_dist.errors import StoreError
from eadrm_dist.store import create_store, get_fit_status, get_result_state, staleness
from eadrm_dist.store.status import ResultState
from tests.store.support import fit_inline, load_raw_dataset, make_curve_table, run_cli, write_with_xarray


@pytest.fixture
def copy(tmp_path):
    return tmp_path / "copy.zarr"


@pytest.fixture(scope="module")
def fitted():
    return ed.fit(ed.simulate(40, seed=1))


@given(seed=st.integers(0, 2**32), field=st.sampled_from(Points._fields))
def test_a_checksum_depends_on_each_value_and_not_on_order_or_padding(seed, field):
    random = np.random.default_rng(seed)
    points = Points(*random.uniform(0.5, 2, (3, 4, 6)))
    expected = compute_curve_checksums(points)
    order = random.permutation(8)
    padded = Points(*(np.pad(values, [(0, 0), (0, 2)], constant_values=np.nan)[:, order] for values in points))
    np.testing.assert_array_equal(compute_curve_checksums(padded), expected)
    getattr(points, field)[1, random.integers(6)] *= 1.00001
    assert (compute_curve_checksums(points) != expected).tolist() == [False, True, False, False]


def test_a_copy_with_edited_responses_is_refused(fitted, copy, tmp_path):
    edited = fitted.copy(deep=True)
    edited.response[7, 3] = 1.0
    write_with_xarray(edited, copy)
    assert "out of date" in run_cli("export", copy, tmp_path / "hits.csv", "--hits", status=1).stderr
    status = json.loads(run_cli("status", copy, "--json").stdout)
    assert not status["complete"]
    assert "curve 0 to 39, changed" in status["stale"]
    np.testing.assert_array_equal(ed.open_fit(copy, allow_stale=True).active, fitted.active)
    fit_inline(copy)
    np.testing.assert_array_equal(ed.open_fit(copy).ec50, ed.fit(edited).ec50)


def test_an_edit_beyond_the_first_points_of_a_copy_is_refused_where_it_is_read(fitted, copy, monkeypatch):
    monkeypatch.setattr(staleness, "MAX_POINTS_COMPARED", 1)
    monkeypatch.setattr(staleness, "choose_block_size", lambda screen, settings: 10)
    write_with_xarray(fitted, copy, encoding={"ec50": {"chunks": (7,)}})
    zarr.open_array(copy / "response")[35, 0] = 2.0
    opened = ed.open_fit(copy)
    np.testing.assert_array_equal(opened.ec50[:30], fitted.ec50[:30])
    with pytest.raises(StoreError, match="curve 30 to 39, changed"):
        opened.ec50.load()


COPY_TRANSFORMS = {
    "reordered subset": lambda fitted: fitted.isel(curve=[9, 2, 30], dose=slice(None, None, -1)),
    "single curve": lambda fitted: fitted.isel(curve=3),
    "transposed": lambda fitted: fitted.transpose("dose", ...),
    "single precision": lambda fitted: fitted.assign(response=fitted.response.astype("f4")),
    "concatenated": lambda fitted: xr.concat([fitted, fitted.isel(curve=[0, 1])], "curve", data_vars="all"),
}


@pytest.mark.parametrize("transform", COPY_TRANSFORMS.values(), ids=COPY_TRANSFORMS)
def test_a_copy_with_the_same_points_opens(fitted, copy, transform):
    write_with_xarray(expected := transform(fitted), copy)
    np.testing.assert_array_equal(ed.open_fit(copy).ec50, expected.ec50)


def test_a_copy_keeps_its_exclusions_and_can_undo_them(store, screen, copy):
    fit_inline(store)
    ed.exclude(store, dose=10, reason="precipitate")
    ed.exclude(store, positions=[3], points=[0, 7])
    write_with_xarray(xr.open_zarr(store), copy)
    with pytest.raises(StoreError, match="out of date"):
        ed.open_fit(copy)
    assert ed.exclusions(copy) == ed.exclusions(store)
    assert [entry.number for entry in ed.exclusions(copy, position=4)] == [1]
    ed.exclude(copy, undo=True, number=1)
    assert np.argwhere(load_raw_dataset(copy).eadrm_excluded.values).tolist() == [[3, 0], [3, 7]]
    ed.exclude(copy, positions=[3], undo=True)
    np.testing.assert_array_equal(ed.open_fit(copy).ec50, load_raw_dataset(store).ec50)


@pytest.mark.parametrize("curves", [slice(2, 9), slice(None, None, -1)], ids=["subset", "reversed"])
def test_a_rearranged_copy_lists_its_exclusions_and_undoes_no_other_point(store, screen, copy, curves):
    ed.exclude(store, positions=[3], points=[0])
    create_store(xr.open_zarr(store).isel(curve=curves), copy)
    assert ed.exclusions(copy) == ed.exclusions(store)
    with pytest.raises(StoreError, match="undo it in the original"):
        ed.exclude(copy, undo=True, number=1)
    assert load_raw_dataset(copy).eadrm_excluded.sum() == 1


def test_results_opened_earlier_follow_the_state_of_their_store(store):
    ed.import_table(make_curve_table("a", 20), store)
    fit_inline(store)
    opened = ed.open_fit(store)
    fit_inline(store)
    fit_inline(store, "other", fdr=0.01)
    assert get_result_state(opened, store).is_current
    assert opened.active.any()

    ed.exclude(store, positions=[0])
    assert get_result_state(opened, store).is_superseded
    with pytest.raises(StoreError, match="Open it again"):
        opened.active.load()
    state = get_result_state(ed.open_fit(store, allow_stale=True), store)
    assert not state.is_superseded
    assert "exclusions changed" in state.stale_reason

    fit_inline(store)
    opened = ed.open_fit(store)
    fit_inline(store, fdr=0.001)
    assert get_result_state(opened, store) == ResultState(is_superseded=True, stale_reason="")
    with pytest.raises(StoreError, match="Open it again"):
        opened.active.load()

    opened = ed.open_fit(store)
    ed.import_table(make_curve_table("b", 5, seed=1), store, append=True)
    state = get_result_state(opened, store)
    assert state.is_superseded
    assert "shape changed" in state.stale_reason == get_fit_status(store).stale_reason
