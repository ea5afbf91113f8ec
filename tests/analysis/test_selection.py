"""Selecting, ranking, reshaping and the summary."""

import numpy as np
import pytest
import xarray as xr

import eadrm_dist as ed


@pytest.fixture(scope="module")
def flat():
    labels = {"compound": [f"C{n // 10}" for n in range(120)], "cell_line": [n % 10 for n in range(120)]}
    return ed.fit(ed.simulate(120, seed=2).assign_coords({name: ("curve", values) for name, values in labels.items()}))


@pytest.fixture(scope="module", params=["flat", "chunked", "grid", "chunked grid"])
def layout(request, flat):
    fitted = flat.eadrm.reshape("compound", "cell_line") if "grid" in request.param else flat
    return (
        fitted.chunk(dict.fromkeys(fitted["status"].dims, 7 if "grid" in request.param else 50))
        if "chunked" in request.param
        else fitted
    )


def test_selection_by_label_on_any_layout(flat, layout):
    selected = layout.eadrm.select(compound="C3", cell_line=["7", 2])
    np.testing.assert_array_equal(selected["rss"], flat["rss"][[37, 32]])


def test_a_missing_label_is_named(layout):
    with pytest.raises(ed.InputError, match=r"No curve has compound 'C33'.*C3"):
        layout.eadrm.select(compound="C33")
    with pytest.raises(ed.InputError, match="Did you mean 'compound'"):
        layout.eadrm.select(compund="C3")


def test_summary_counts_on_any_layout(flat, layout):
    actual = layout.eadrm.summary()
    assert actual.hits == flat["active"].sum()
    assert actual.models == flat["model"].to_series().value_counts().to_dict()


def test_top_hits_match_a_full_sort(flat, layout):
    expected = np.sort(np.abs(flat["effect"][flat["active"]]))[::-1][:9]
    np.testing.assert_array_equal(np.abs(layout.eadrm.top_hits(9, by="effect")["effect"]), expected)


def test_the_default_order_is_the_area_and_ic50_needs_a_scale(flat):
    areas = flat["activity_area"][flat["active"]]
    np.testing.assert_array_equal(flat.eadrm.top_hits(9)["activity_area"], np.sort(areas)[::-1][:9])
    with pytest.raises(ed.InputError, match="scale is not known"):
        ed.fit(flat, response_type="other").eadrm.top_hits(by="ic50")
    assert flat.eadrm.top_hits(1, "ic50")["ic50"] == flat["ic50"][flat["active"]].min()


def test_potency_order_ranks_by_relation_before_dose(flat):
    four_hits = flat.isel(curve=slice(4)).assign(
        active=("curve", [True] * 4),
        effect=("curve", [-1.0] * 4),
        ec50=("curve", [np.nan, 0.1, 0.5, 1]),
        ec50_relation=("curve", ["", ">", "=", "<"]),
    )
    assert four_hits.eadrm.top_hits(by="ec50")["curve"].values.tolist() == [3, 2, 1, 0]


def test_direction_filters_by_the_sign_of_the_effect(flat):
    mixed = flat.assign(effect=flat["effect"] * np.resize([1, -1], 120))
    for direction, sign in (("falling", -1), ("rising", 1)):
        expected = mixed["curve"][mixed["active"] & (sign * mixed["effect"] > 0)]
        assert sorted(mixed.eadrm.top_hits(120, direction=direction)["curve"]) == list(expected)


def test_hits_away_from_the_full_effect_come_last_unless_they_are_asked_for(flat):
    areas = ("curve", [-0.2, 0.1, -0.6, 0.5])
    four_hits = flat.isel(curve=slice(4)).assign(active=("curve", [True] * 4), activity_area=areas)
    four_hits["effect"] = -four_hits["activity_area"]
    orders = [
        four_hits.eadrm.top_hits(direction=direction)["curve"].values.tolist()
        for direction in (None, "falling", "rising")
    ]
    assert orders == [[3, 1, 0, 2], [3, 1], [2, 0]]


def test_curves_masked_by_where_are_not_counted(flat):
    hits = flat.where(flat["active"])
    assert hits.eadrm.summary().statuses == {"ok": flat["active"].sum()}
    xr.testing.assert_equal(hits.eadrm.top_hits(3)["ec50"], flat.eadrm.top_hits(3)["ec50"])


def test_reshaping_keeps_repeats_and_marks_gaps(flat):
    grid = flat.isel(curve=[0, 0, 11]).eadrm.reshape("compound", "cell_line")
    assert grid["status"].sizes == {"compound": 2, "cell_line": 2, "repeat": 2}
    assert grid.eadrm.summary().statuses == {"ok": 3, "too_few_points": 5}
    assert grid["rss"].sel(compound="C1", cell_line=1, repeat=0) == flat["rss"][11]
    assert grid["response"].count() == 3 * 8
    assert (grid["active"].dtype, grid["ec50"].units) == (bool, "µM")
