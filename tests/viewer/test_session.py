"""The data that the page receives, for screens of every layout."""

import base64
import gzip
import json
import re

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import eadrm_dist as ed
from eadrm_dist.core.variables import FLAG_DESCRIPTIONS, REASON_DESCRIPTIONS, Flag, Reason
from eadrm_dist.viewer import report
from eadrm_dist.viewer.dose_units import DoseUnits
from eadrm_dist.viewer.labels import CurveLabelIndex
from eadrm_dist.viewer.plot_data import SCATTER_SPECS, select_markers
from eadrm_dist.viewer.screen_index import ScreenIndex
from eadrm_dist.viewer.session import ViewerSession


@pytest.fixture(scope="module")
def fitted():
    """Twelve compounds on ten cell lines, along one dimension."""
    labels = {"compound": [f"C{row // 10}" for row in range(120)], "cell_line": [row % 10 for row in range(120)]}
    screen = ed.simulate(120, seed=2)
    return ed.fit(screen.assign_coords({name: ("curve", values) for name, values in labels.items()}))


def read_report_excerpt(fitted, path, **options):
    fitted.eadrm.report(path, **options)
    packed_config = re.search(r'id="config">(.*?)<', path.read_text())[1]
    return json.loads(gzip.decompress(base64.b64decode(packed_config)))["excerpt"]


def get_curve(session, row):
    return session.get_curves([row], row)["curves"][0]


def test_a_chunked_grid_answers_as_the_flat_screen_does(fitted, tmp_path):
    grid = fitted.eadrm.reshape("compound", "cell_line").chunk(compound=5, cell_line=4)
    query = {"search": "c3", "predicates": ["hit"], "sort": "ec50"}
    expected = fitted.eadrm.select(compound="C3").eadrm.top_hits(10, by="ec50")
    for screen in (fitted, grid):
        session = ViewerSession(screen, "", "effect")
        page = session.get_rows("curves", query)
        cell_lines = page["cells"]["label.cell_line"]
        assert sorted(cell_lines) == sorted(map(str, expected["cell_line"].values))
        assert get_curve(session, page["rows"][0])["name"] == f"C3 · cell_line {cell_lines[0]}"
        session.export_rows(query, path := tmp_path / f"{screen['status'].ndim}.csv")
        np.testing.assert_allclose(pd.read_csv(path)["ec50"], expected["ec50"])


def test_labels_sort_in_natural_order(fitted):
    page = ViewerSession(fitted, "", "effect").get_rows("curves", {"sort": "label.compound", "descending": True})
    assert page["cells"]["label.compound"] == ["C11"] * 10 + ["C10"] * 10


@pytest.mark.parametrize(
    ("search", "expected"),
    [
        ("HCT116", ["HCT 116"]),
        ("hct-116", ["HCT 116"]),
        ("2,4-D", ["2,4-D"]),
        ("jq1", ["(+)-JQ1"]),
        ("(+)-JQ1", ["(+)-JQ1"]),
        ("57636", ["57636"]),
        ("57-63-6", ["57-63-6"]),
        ("1.5", ["1.5 Gy"]),
        ("TGF-Β", ["tgfβ"]),  # noqa: RUF001
        ("a*\\", []),
    ],
)
def test_a_search_ignores_punctuation_except_between_digits(fitted, search, expected):
    names = ["HCT 116", "2,4-D", "(+)-JQ1", "57636", "57-63-6", "1.5 Gy", "15 Gy", "tgfβ"]
    screen = fitted.isel(curve=slice(len(names))).drop_vars("cell_line").assign_coords(compound=("curve", names))
    page = ViewerSession(screen, "", "effect").get_rows("curves", {"search": search})
    assert (page["cells"]["label.compound"], page["substringTerms"]) == (expected, [])


@pytest.mark.parametrize(
    ("labels", "key_names", "other_names"),
    [
        ({}, [], ["curve"]),
        (
            {"BARCODE": "aabb", "DRUG_ID": "abab", "CELL_LINE_NAME": "abba"},
            ["DRUG_ID", "CELL_LINE_NAME"],
            ["BARCODE", "curve"],
        ),
        ({"compound_id": "aabb", "compound_name": "ccdd", "strain": "abab"}, ["compound_name", "strain"], ["curve"]),
        ({"compound": "aabb", "replicate": "abab"}, ["compound"], ["curve", "replicate"]),
        ({"curve": ["a|x", "a|y", "b|x", "b|y"], "serum": "aabb", "virus": "xyxy"}, [], ["serum", "virus"]),
    ],
)
def test_the_labels_that_identify_a_curve(fitted, labels, key_names, other_names):
    unlabelled = fitted.isel(curve=slice(4)).drop_vars(["compound", "cell_line"])
    coords = {name: ("curve", list(values)) for name, values in labels.items()}
    index = CurveLabelIndex.from_dataset(unlabelled.assign_coords(coords))
    assert (index.key_names, index.displayed_names) == (key_names, key_names + other_names)


@pytest.mark.parametrize(
    ("unit", "dose", "expected"),
    [
        ("µM", 7.31e-5, "73.1 pM"),
        ("uM", 0.99999, "1 µM"),
        ("M", 2e-3, "2 mM"),
        ("µg/mL", 0.02, "20 ng/mL"),
        ("mg/kg", 0.002, "0.002 mg/kg"),
        (None, 0.002, "0.002"),
        ("nM", np.nan, ""),
    ],
)
def test_a_dose_is_given_in_a_readable_unit(unit, dose, expected):
    screen = xr.Dataset(coords={"dose": ("dose", [1.0], {"units": unit} if unit else {})})
    assert DoseUnits.from_dataset(screen).format_dose(dose) == expected


def test_every_flag_and_reason_has_a_description():
    assert (set(FLAG_DESCRIPTIONS), set(REASON_DESCRIPTIONS)) == (set(Flag), set(Reason))


def test_crowded_markers_are_thinned_but_an_isolated_one_is_kept(fitted):
    index = ScreenIndex(fitted, "effect")
    index.results["effect"][77] = 900
    arguments = index, SCATTER_SPECS["volcano"], np.ones(120, bool), np.array([[-3.0, 1000], [0, 1e5]])
    assert len(select_markers(*arguments)["row"]) == 120
    thinned = select_markers(*arguments, max_markers=100)
    assert len(thinned["row"]) == 2
    assert thinned["opacity"][thinned["row"].index(77)] < max(thinned["opacity"])


def test_a_report_keeps_the_curves_that_it_warns_of(fitted, tmp_path):
    missed_rows = np.flatnonzero(~fitted["active"])[[3, -1]]
    flagged = fitted.assign(flags=fitted["flags"] * 0)
    flagged["flags"][missed_rows] = Flag.SHIFTED_AT_LOWEST_DOSE
    rows = read_report_excerpt(flagged, tmp_path / "a.html", curves=6)["tables"]["curves"]["rows"]
    assert (len(rows), set(missed_rows) <= set(rows)) == (6, True)


def test_a_report_is_limited_by_its_total_points_and_not_by_its_longest_curve(tmp_path, monkeypatch):
    screen = ed.simulate(40, doses=8, replicates=50, seed=1)
    screen["response"][1:, :, 1:] = np.nan  # one curve has 400 points, and the others 8
    fitted = ed.fit(screen)
    monkeypatch.setattr(report, "DEFAULT_MAX_REPORT_CURVES", 1)
    monkeypatch.setattr(report, "MAX_BATCH_POINTS", 15 * 400)
    excerpt = read_report_excerpt(fitted, tmp_path / "a.html", curves=40)
    assert [curve["row"] for curve in excerpt["curves"]] == list(range(40))
    assert [record.split(",")[0] for record in excerpt["csvRecords"]] == list(map(str, range(40)))
    monkeypatch.setattr(report, "POINT_BUDGET_PER_CURVE", 5)
    excerpt = read_report_excerpt(fitted, tmp_path / "a.html", curves=40)
    assert [len(curve["points"]["index"]) for curve in excerpt["curves"]] == [8] * 25


def test_a_hit_on_a_failed_plate_has_a_banner_and_a_non_hit_has_its_reason(fitted):
    flagged = fitted.assign(flags=fitted["flags"] * 0)
    flagged["flags"][fitted.eadrm.top_hits(1)["curve"].item()] = Flag.FAILED_PLATE | Flag.POOR_FIT
    session = ViewerSession(flagged, "", "activity_area")
    assert "controls overlap): 1." in session.render_page()
    page = session.get_rows("curves", {"predicates": ["hit on a failed plate"]})
    assert page["cells"]["notes"] == [["failed plate", "poor fit"]]
    page = session.get_rows("curves", {"predicates": ["no hit"]})
    assert page["cells"]["notes"] == [[reason] for reason in fitted["reason"].values[page["rows"]]]


def test_growth_rates_show_their_gr50_and_rank_by_it():
    dose = np.geomspace(0.001, 10, 9)
    tables = [
        pd.DataFrame({"drug": f"d{gr50}", "dose": dose, "count": 500 * (1 + 1 / (1 + dose / gr50)) ** 2})
        for gr50 in (1, 0.1)
    ]
    screen = ed.read_table(pd.concat(tables).assign(start=500, control=2000), day0="start")
    session = ViewerSession(ed.fit(screen), "", "gr50")
    page = session.get_rows("curves", {})
    assert list(map(float, page["cells"]["gr50"])) == pytest.approx([0.1, 1], rel=0.05)
    assert get_curve(session, page["rows"][0])["details"].startswith("GR50 = ")


@pytest.mark.parametrize("response", [[1, 0.9, 0.5, 0.1, 0], [np.nan] * 5, [1e200, 1e100, 1, 1, 0], [3] * 5])
def test_any_single_curve_has_a_report(response, tmp_path):
    assert len(read_report_excerpt(ed.fit_curve([0, 1, 2, 4, 8], response), tmp_path / "a.html")["curves"]) == 1
