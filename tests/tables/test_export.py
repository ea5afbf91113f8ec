"""Results as DataFrames, delimited text, Parquet files and workbooks."""

import csv
from functools import partial

import numpy as np
import openpyxl
import pandas as pd
import pytest
import xarray as xr
from openpyxl.utils.escape import unescape
from python_calamine import CalamineWorkbook

from eadrm_dist import InputError, fit, read_table, simulate
from eadrm_dist.tables import check_export_path, export, to_table, writing

LABELS = ["=SUM(A1)", "@cmd", "-2+3", "+x", "007", "-4.5", 'β, "b"']
SIGNATURE_COLUMNS = ("model", "potency_model", "q_value", "n_points")  # needed to recognise an earlier export


@pytest.fixture
def fitted():
    flags = {"flag_masks": [1, 2], "flag_meanings": "steep open_plateau"}
    return xr.Dataset(
        {
            "response": (("curve", "dose"), np.ones((7, 2)), {"units": "%"}),
            "status": ("curve", ["ok"] * 7),
            "active": ("curve", [True, False] * 3 + [True]),
            "ec50": ("curve", [0.1, np.nan, np.inf, 1 / 3, 5, 6, 7]),
            "ec50_relation": ("curve", list("=<>====")),
            **dict.fromkeys(SIGNATURE_COLUMNS, ("curve", [1] * 7)),
            "flags": ("curve", np.arange(7) % 4, flags),
            "candidate_score": (("curve", "candidate"), np.arange(14.0).reshape(7, 2)),
            "evidence": (("curve", "statistic"), np.zeros((7, 3))),
        },
        {"curve": LABELS, "dose": ("dose", [1, 2], {"units": "µM"}), "candidate": ["ll3", "ll4"]},
    )


def test_a_row_has_labels_results_units_and_named_flags(fitted):
    assert to_table(fitted).iloc[3].to_dict() == {
        "curve": "+x",
        "status": "ok",
        "active": False,
        "ec50": 1 / 3,
        "ec50_relation": "=",
        "flags": "steep open_plateau",
        "score_ll3": 6,
        "score_ll4": 7,
        "dose_unit": "µM",
        "response_unit": "%",
    } | dict.fromkeys(SIGNATURE_COLUMNS, 1)


def test_csv_holds_no_formula(fitted, tmp_path):
    export(fitted, path := tmp_path / "results.csv")
    rows = list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))
    assert [row["curve"] for row in rows] == [f"'{label}" for label in LABELS[:4]] + LABELS[4:]
    assert [row["ec50_relation"] for row in rows[:3]] == ["=", "<", ">"]
    assert [row["ec50"] for row in rows[:4]] == ["0.1", "", "inf", repr(1 / 3)]


def test_a_csv_tells_excel_that_it_is_utf_8(fitted, tmp_path):
    for name, start in (("results.csv", '\ufeff"curve"'), ("results.tsv", '"curve"')) * 2:
        export(fitted, tmp_path / name)
        assert (text := (tmp_path / name).read_text()).startswith(start)
        assert '"µM"' in text


def test_whole_numbers_stay_whole(tmp_path):
    ids = {"drug id": [1003.0, 12345678901234.0], "batch": [7, np.nan]}
    pd.DataFrame(ids | {"dose": 1, "signal": 5}).to_parquet(path := tmp_path / "table.parquet")
    table = to_table(read_table(path).assign(status=("curve", ["ok"] * 2)))
    assert table[["curve", "drug id", "batch"]].astype(str).values.tolist() == [
        ["1003", "1003", "7"],
        ["12345678901234", "12345678901234", ""],
    ]


def test_a_workbook_holds_labels_as_text(fitted, tmp_path):
    export(fitted, path := tmp_path / "results.xlsx")
    sheet = openpyxl.load_workbook(path).active
    assert [(cell.value, cell.data_type) for cell in sheet["A"][1:]] == [(label, "s") for label in LABELS]
    assert [cell.value for cell in sheet["D"][:4]] == ["ec50", 0.1, None, "inf"]


@pytest.mark.parametrize(
    ("suffix", "read_file"),
    [
        ("csv", pd.read_csv),
        ("parquet", pd.read_parquet),
        ("xlsx", partial(pd.read_excel, sheet_name="results", engine="openpyxl")),
    ],
)
def test_hits_keeps_only_active_curves(fitted, tmp_path, suffix, read_file):
    path = tmp_path / f"hits.{suffix}"
    assert export(fitted, path, hits=True) == len(read_file(path)) == 4
    export(fitted.assign(active=fitted.active & False), path, hits=True)
    assert read_file(path).shape == (0, 14)


@pytest.mark.parametrize("block_row_count", [1, 4, 7, 1000])
def test_rows_are_in_c_order_for_any_block_size(tmp_path, monkeypatch, block_row_count):
    monkeypatch.setattr(writing, "MAX_EXPORT_BLOCK_CELLS", 6 * block_row_count)
    dims = ("drug", "cell", "day")
    top = np.arange(24.0).reshape(4, 3, 2)
    grid = xr.Dataset(
        {"status": (dims, np.full(top.shape, "ok")), "top": (dims, top)},
        {"drug": list("abcd"), "cell": [7, 8, 9], "tissue": ("cell", list("xyz"))},
    )
    export(grid.chunk(drug=3), path := tmp_path / "results.parquet")
    expected = grid.to_dataframe(dims).reset_index()
    pd.testing.assert_frame_equal(pd.read_parquet(path), expected, check_like=True, check_dtype=False)


def test_more_rows_than_excel_holds_are_rejected(tmp_path):
    with pytest.raises(InputError, match="1,048,575"):
        export(xr.Dataset({"status": ("curve", np.broadcast_to("ok", 2**20))}), tmp_path / "results.xlsx")
    assert not list(tmp_path.iterdir())


def test_a_failure_keeps_the_earlier_file(fitted, tmp_path, monkeypatch):
    def fill_disk(path, *_):
        path.write_text("half")
        raise OSError("No space left on device")

    export(fitted, path := tmp_path / "results.csv")
    earlier_text = path.read_text()
    monkeypatch.setattr(writing, "_write_delimited_text", fill_disk)
    with pytest.raises(InputError, match="No space"):
        export(fitted, path)
    assert [file.read_text() for file in path.parent.iterdir()] == [earlier_text]


def test_invalid_paths_and_unfitted_screens_are_rejected(fitted, write_text_file, tmp_path):
    table = write_text_file("data")
    for target, message in [("a.json", r"\.parquet"), ("no/a.csv", "missing"), (table.name, "overwrite the data")]:
        with pytest.raises(InputError, match=message):
            check_export_path(tmp_path / target, [table])
    with pytest.raises(InputError, match="Fit it first"):
        to_table(fitted[["response"]])


def read_with_openpyxl(path):
    return list(map(list, openpyxl.load_workbook(path)["results"].values))


def read_with_calamine(path):
    with CalamineWorkbook.from_path(path) as workbook:
        return workbook.get_sheet_by_name("results", load_merged_cells=False).to_python()


@pytest.mark.parametrize("read_rows", [read_with_openpyxl, read_with_calamine])
def test_a_workbook_keeps_long_ids_and_any_text_over_many_rows(tmp_path, read_rows):
    ids = np.arange(9000) + 2**60
    texts = np.resize(np.array([" a<b> & c ", "<r>x</r>", "two\nlines", "β"], object), 9000)
    results = {"status": ("curve", np.full(9000, "ok")), "active": ("curve", ids % 2 == 0), "rss": ("curve", 1 / ids)}
    export(xr.Dataset(results, {"curve": ids, "note": ("curve", texts)}), path := tmp_path / "results.xlsx")
    headings, *rows = read_rows(path)
    expected = {"curve": list(map(str, ids)), "note": texts, "active": ids % 2 == 0, "status": "ok", "rss": 1 / ids}
    pd.testing.assert_frame_equal(pd.DataFrame(rows, columns=headings), pd.DataFrame(expected), check_exact=True)


def test_a_workbook_escapes_what_xml_cannot_hold(tmp_path):
    labels = ["bell\x07", "_x0041_", "return\r"]
    export(xr.Dataset({"status": ("curve", ["ok"] * 3)}, {"curve": labels}), path := tmp_path / "results.xlsx")
    assert [unescape(cell.value) for cell in openpyxl.load_workbook(path).active["A"][1:]] == labels


@pytest.fixture(scope="module")
def fitted_simulation():
    screen = simulate(12, seed=1)
    screen.dose.attrs["units"] = "µM"
    return fit(screen[["response"]]).eadrm.derive(ec=[90], pec50=True)


def test_a_subset_of_the_results_makes_a_table(fitted_simulation):
    expected = to_table(fitted_simulation)
    actual = fitted_simulation[["ec50", "active"]].eadrm.to_table(hits=True)
    assert list(actual) == ["curve", "active", "ec50", "dose_unit"]
    pd.testing.assert_frame_equal(actual, expected.query("active")[list(actual)].reset_index(drop=True))
    assert fitted_simulation[["ec90"]].eadrm.to_table()["ec90"].equals(expected["ec90"])


def test_a_workbook_has_a_summary_of_reported_columns_and_the_full_table(fitted_simulation, tmp_path):
    for _ in range(2):  # the second export replaces the first
        export(fitted_simulation, path := tmp_path / "results.xlsx")
    expected = to_table(fitted_simulation)
    sheets = pd.read_excel(path, sheet_name=None, engine="openpyxl")
    assert list(sheets) == ["summary", "results"]
    assert list(sheets["results"]) == list(expected)
    assert {"curve", "active", "ec50", "dose_unit", "flags", "ec90", "pec50"} <= set(sheets["summary"])
    assert not {"rss", "location", "score_ll4"} & set(sheets["summary"])
    np.testing.assert_array_equal(sheets["summary"]["ec50"], expected["ec50"])  # rounded for display only
    for sheet in openpyxl.load_workbook(path):
        assert (sheet.freeze_panes, sheet.auto_filter.ref, sheet["A1"].font.b) == ("B2", sheet.dimensions, True)


def test_a_summary_shows_three_significant_digits_and_the_unit(tmp_path):
    formats = {0.0: "0", 1.234e-5: "0.00E+00", 0.01234: "0.0000", -0.5: "0.000", 1.234: "0.00", 12.34: "0.0", 1234: "0"}
    values = list(formats)
    results = {"status": ("curve", ["ok"] * len(values)), "effect": ("curve", values, {"units": "%"})}
    export(xr.Dataset(results, {"curve": values}), path := tmp_path / "results.xlsx")
    sheet = openpyxl.load_workbook(path)["summary"]
    assert {cell.value: cell.number_format for cell in sheet["B"][1:]} == {
        value: f'{number_format}" %"' for value, number_format in formats.items()
    }
    assert {cell.number_format for cell in sheet["A"][1:]} == {"General"}


def test_a_workbook_to_which_a_sheet_was_added_is_not_replaced(fitted, tmp_path):
    export(fitted, path := tmp_path / "results.xlsx")
    workbook = openpyxl.load_workbook(path)
    workbook.create_sheet("notes")
    workbook.save(path)
    with pytest.raises(InputError, match="not an earlier output"):
        export(fitted, path)


@pytest.mark.parametrize(
    ("suffix", "read_file"), [("parquet", pd.read_parquet), ("xlsx", partial(pd.read_excel, engine="openpyxl"))]
)
def test_any_frame_can_be_exported(tmp_path, suffix, read_file):
    frame = pd.DataFrame({"feature": ["=A1", "BRAF"], "p_value": [1e-9, np.nan], "sample_count": [3, 40]})
    writing.export_frame(frame, path := tmp_path / f"frame.{suffix}")
    pd.testing.assert_frame_equal(read_file(path), frame)
