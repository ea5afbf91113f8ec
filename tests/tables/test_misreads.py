"""An ambiguous table is rejected, and every option that the error suggests gives a correct screen."""

import gzip
import itertools
import os
import zipfile

import numpy as np
import pandas as pd
import pytest

from eadrm_dist import InputError, fit, read_table
from eadrm_dist.store.stored_priors import get_priors
from tests.tables.support import run_suggestions, write_workbook

EXPECTED = {"a": [(1, 90), (10, 20)], "b": [(1, 80), (10, 70)]}
POINTS_A, POINTS_B = EXPECTED.values()

SUGGESTIONS = {
    "dose": ("id,conc,Concentration (it's nM),signal\na,1,10,90", [], [[[(1, 90)]], [[(10, 90)]]]),
    "response": ("id,dose,Viability (it's %),signal\na,1,90,80\na,10,20,70", [], [[POINTS_A], [POINTS_B]]),
    "unknown response": ('id,dose,"x, y",z\na,1,90,80\na,10,20,70', [], [[POINTS_A, POINTS_B], [POINTS_A], [POINTS_B]]),
    "commas in names": (
        "T\tP 1 nM,X\tP 10 nM,X\tQ 1 nM,X\tQ 10 nM,X\n72\t90\t20\t80\t70",
        [],
        [[POINTS_A], [POINTS_B], [POINTS_A, POINTS_B]],
    ),
    "one name within another": (
        "id,1 uM,10 uM,1 uM b,10 uM b\na,90,20,80,70",
        [],
        [[POINTS_A], [POINTS_B], [POINTS_A, POINTS_B]],
    ),
    "curve": (
        'drug,"strain, wild",dose,signal\na,x,1,90\na,x,10,20\na,y,1,80\na,y,10,70',
        [],
        [[POINTS_A, POINTS_B], [sorted(POINTS_A + POINTS_B, key=lambda point: point[0])]],
    ),
    "identity": ("serum,virus,dose,signal\na,x,1,90\na,x,10,20\na,y,1,80\na,y,10,70", [], [[POINTS_A, POINTS_B]]),
    "header or curve": ("a,90,20\nb,80,70", ["--doses", "1,10"], [[POINTS_B], [POINTS_A, POINTS_B]]),
    "decimal mark": ("dose;signal\n1;1.234", [], [[[(1, 1234)]], [[(1, 1.234)]]]),
    "logs": ("id,log2 dose,signal\na,3,90", [], [[[(8, 90)]]]),
    "groups above": (",a,,b,\nDose,Rep 1,Rep 2,Rep 1,Rep 2\n1,90,,80,\n10,20,,70,", [], [[POINTS_A, POINTS_B]]),
}


@pytest.mark.parametrize(("text", "arguments", "expected"), SUGGESTIONS.values(), ids=SUGGESTIONS)
def test_suggestions_work_when_pasted(write_text_file, get_curve_points, text, arguments, expected):
    assert [
        list(get_curve_points(screen).values()) for screen in run_suggestions(write_text_file(text), *arguments)
    ] == expected


def test_suggested_sheets_and_plates_work(write_text_file, tmp_path):
    sheet = [["dose", "signal"], [1, 2], [3, 4]]
    assert len(run_suggestions(write_workbook(tmp_path / "book.xlsx", **{"Ann's, 1": sheet, "b": sheet}))) == 2
    wells = "".join(
        f"{w},1,{line},{rest}\n" for line in "xy" for w, rest in (("A1", "n,,9"), ("A2", "n,,8"), ("B1", f"{line},1,4"))
    )
    (screen,) = run_suggestions(
        write_text_file('well,plate,"line, passage",drug,dose,signal\n' + wells), "--negative", "n"
    )
    assert screen.sizes["plates"] == 2


def test_table_without_a_header_is_read_with_options(write_text_file, get_curve_points):
    path = write_text_file("0,11,12.5\n1,31,33\n10,71,72")
    long_screen, _ = run_suggestions(path)
    assert get_curve_points(long_screen) == {"table": [(0, 11), (0, 12.5), (1, 31), (1, 33), (10, 71), (10, 72)]}
    assert read_table(path, doses=[1, 2, 3]).response.values.tolist() == [[0, 11, 12.5], [1, 31, 33], [10, 71, 72]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (",1,2,3\nA,5,6,7\nB,5,6,8", "--layout"),
        ("Compound,1,2,3,4,5\nx,5,6,7,8,9", "count the columns"),
        ("a,97,88,41,6\nb,99,93,60,13", "may be readings"),
        ("10,3.33,1.11,0.37\n1,0.333,0.111,0.037", "layout, with no readings"),
        ("Dose,1,2,3\n0.1,97,96,98\n1,50,51,52", "found no responses"),
        ("id,Abs 450 nm,Abs 620 nm\na,1,2", "found no doses"),
        ("id,dose,signal\na,1;3;10,9;5;1\nb,1;3;10,9;8;7", "list of numbers"),
        ("id,conc1,conc2,data1,data3\na,1,2,3,4", "same numbers"),
        ("Conc 1,Signal 1,Conc 2,Signal 2\n1,90,1,80", "a row is not a curve"),
    ],
)
def test_numbers_are_not_doses_without_evidence(write_text_file, text, message):
    with pytest.raises(InputError, match=message):
        read_table(write_text_file(text))


@pytest.mark.parametrize("doses", ["0,0,0.22,0.22,0.67,2,6", "50,10,5,1", "1,3,10,1,3,10", "0,20,40,60", "12.3,37,111"])
def test_dilution_series_is_accepted_as_doses(write_text_file, doses):
    values = sorted(map(float, doses.split(",")))
    assert read_table(write_text_file(f"Gene,{doses}\ng{',7' * len(values)}")).dose.values.tolist() == values


@pytest.mark.parametrize(
    ("text", "options", "doses"),
    [
        ("id,DMSO,-8,-7\na,1,2,3", {}, [0, 1e-8, 1e-7]),
        ("Log conc,DMSO,-8,-7\nid,x,y,z\na,1,2,3", {}, [0, 1e-8, 1e-7]),
        ("id,x,y,z\na,1,2,3", {"doses": "DMSO,-8,-7"}, [0, 1e-8, 1e-7]),
        ("log conc,signal\nvehicle,1\n-8,2\n-7,3", {}, [0, 1e-8, 1e-7]),
        ("Conc (-log M),signal\n9,1\n8,2\n7,3", {}, [1e-9, 1e-8, 1e-7]),
        ("Conc (-log M),9,8,7\na,1,2,3", {}, [1e-9, 1e-8, 1e-7]),
        ("pX,signal\n9,1\n8,2\n7,3", {"dose": "pX", "log_dose": 0.1}, [1e-9, 1e-8, 1e-7]),
        ("log conc,signal\n-1,1\n0,2\n1,3", {}, [0.1, 1, 10]),
    ],
)
def test_log_doses_are_converted(write_text_file, text, options, doses):
    screen = read_table(write_text_file(text), **{"log_dose": 10} | options)
    np.testing.assert_allclose(screen.dose, doses, rtol=1e-14)
    assert screen.response.values.tolist() == [[1, 2, 3]]


def test_a_zero_among_molar_logs_is_not_one_molar(write_text_file):
    with pytest.raises(InputError, match=r"row 2.*vehicle"):
        read_table(write_text_file("log conc,signal\n0,1\n-8,2\n-7,3"), log_dose=10)


def test_a_column_that_follows_the_dose_identifies_no_curve(write_text_file):
    rows = "".join(f"{max(i - 1, 0)},{10**i // 10},a,5\n" for i in range(6))
    assert read_table(write_text_file("Log,Conc,Compound,Signal\n" + rows * 2)).response.shape == (1, 12)


def test_every_table_of_an_archive_is_read(tmp_path, get_curve_points):
    with zipfile.ZipFile(path := tmp_path / "tables.csv.zip", "w") as archive:
        archive.writestr("day/1.csv", "id,1,10\na,90,20")
        archive.writestr("__MACOSX/._1.csv", "\0")
        archive.writestr("day/2.csv", "id,1,10\nb,80,70")
    assert get_curve_points(read_table(path)) == EXPECTED


@pytest.mark.parametrize(
    ("name", "responses", "message"),
    [("viability", [0.9, 0.2], "fractions"), ("inhibition", [10, 80], "an inhibition")],
)
def test_tables_on_different_scales_do_not_merge(name, responses, message):
    first = pd.DataFrame({"drug": "a", "dose": [1, 10], "viability": [90, 20]})
    second = pd.DataFrame({"drug": "b", "dose": [1, 10], name: responses})
    with pytest.raises(InputError, match=message):
        read_table([first, second])
    assert read_table([first.assign(assay="x"), second.assign(assay="y")]).assay.values.tolist() == ["x", "y"]


def test_assays_are_fitted_on_separate_scales():
    doses = np.geomspace(0.01, 100, 8)
    inhibition = 100 / (1 + 1 / doses) + np.random.default_rng(0).normal(0, 1, 8)
    tables = [
        pd.DataFrame({"drug": "a", "dose": doses, "Assay name": assay, measure: values})
        for assay, measure, values in (("x", "viability", 100 - inhibition), ("y", "inhibition", inhibition))
    ]
    fitted = fit(read_table(tables))
    assert len(get_priors(fitted)) == 2
    assert fitted.ec50_relation.values.tolist() == ["=", "="]
    np.testing.assert_allclose(fitted.ec50, 1, rtol=0.15)


def test_hard_linked_file_is_read_once(write_text_file, tmp_path):
    os.link(path := write_text_file("id,1,10\na,90,20"), tmp_path / "link.csv")
    assert read_table([path, tmp_path / "link.csv"], curve="id").identical(read_table(path, curve="id"))


def test_filters_on_one_column_are_united(write_text_file, get_curve_points):
    path = write_text_file("id,1,10\na,90,20\nb,80,70\nc,1,1")
    assert (
        get_curve_points(read_table(path, only=["id=a", "id=b"]))
        == get_curve_points(read_table(path, only=["id=a", "ID=b"]))
        == EXPECTED
    )


def test_infinite_responses_are_counted(write_text_file, caplog):
    assert read_table(write_text_file("dose,signal\n1,inf\n2,-inf\n3,1")).response.count() == 1
    assert "Left out 2 responses that are infinite" in caplog.text


@pytest.mark.parametrize("prefix", [b'"', b""])
def test_overlong_row_is_rejected_before_its_end(tmp_path, prefix):
    start = gzip.compress(b"id,dose,signal\n" + b"a,1,2\n" * 500 + prefix)
    (path := tmp_path / "table.csv.gz").write_bytes(start + gzip.compress(b"x" * 2**22) * 3 + b"never reached")
    with pytest.raises(InputError, match="double quote"):
        read_table(path)


def test_too_many_empty_lines_are_rejected(write_text_file):
    with pytest.raises(InputError, match="empty lines"):
        read_table(write_text_file("id,dose,signal\na,1,2\n" + "\n" * 2**21))


@pytest.mark.parametrize(
    ("vehicle", "template"),
    [
        ("Peak area DMSO", "Peak area {} nM"),
        ("vehicle_growth", "{}nM_growth"),
        ("Inhibition (untreated)", "Inhibition at {} nM"),
        ("Signal 0.5% DMSO", "Signal {} nM"),
        ("Signal 0", "Signal {} nM"),
        ("Signal.DMSO", "Signal.{}nM"),
        ("ctrl rep 2", "{} nM rep 1"),
        ("% of control DMSO", "% of control {} nM"),
    ],
)
def test_vehicle_named_like_the_responses_is_the_zero_dose(write_text_file, get_curve_points, vehicle, template):
    path = write_text_file(f"id,{vehicle},{template.format(1)},{template.format(10)}\na,99,90,20")
    assert get_curve_points(read_table(path)) == {"a": [(0, 99), *POINTS_A]}


def test_plain_vehicle_column_serves_every_curve_in_columns(write_text_file, get_curve_points):
    path = write_text_file("DMSO,a 1 nM,a 10 nM,b 1 nM,b 10 nM\n99,90,20,80,70")
    expected = {name: [(0, 99), *points] for name, points in EXPECTED.items()}
    assert get_curve_points(read_table(path, curves_in_columns=True)) == expected


@pytest.mark.parametrize(
    ("text", "undosed"),
    [
        ("id,Mass,Area mock,Area 1 nM,Area 10 nM\na,5,99,90,20", "Area mock"),
        ("id,Mass,Blank,1 nM,10 nM\na,5,99,90,20", "Blank"),
        ("id,Mass,Data ref,Data 1,Data 2,Conc 1,Conc 2\na,5,99,90,20,1,10", "Data ref"),
    ],
)
def test_response_column_without_a_dose_is_logged(write_text_file, get_curve_points, caplog, text, undosed):
    assert get_curve_points(read_table(write_text_file(text))) == {"a": POINTS_A}
    assert f"not fitted: {undosed!r}." in caplog.text


COMBINATION_DOSES = [0, 2, 6, 20]
COMBINATION_CURVES = [
    [(first, 100 - first - 2 * second) for first in COMBINATION_DOSES] for second in COMBINATION_DOSES
]


def format_combination(header, row_template):
    """Format a long table with each pair of `COMBINATION_DOSES` as `first` and `second`."""
    rows = (
        row_template.format(first=first, second=second, response=100 - first - 2 * second)
        for first, second in itertools.product(COMBINATION_DOSES, repeat=2)
    )
    return "\n".join([header, *rows])


@pytest.mark.parametrize(
    ("header", "dose"),
    [
        ("Drug A,Drug B,Dose A,Dose B,Viability", "Dose A"),
        ("drug_row,drug_col,conc_r,conc_c,inhibition", "conc_r"),
        ("Compound,Partner,Conc,Partner conc,Signal", None),
    ],
)
def test_combination_gives_a_curve_for_each_second_dose(write_text_file, get_curve_points, header, dose):
    path = write_text_file(format_combination(header, "p,q,{first},{second},{response}"))
    assert list(get_curve_points(read_table(path, dose=dose)).values()) == COMBINATION_CURVES


@pytest.mark.parametrize(
    ("header", "arguments"),
    [
        ("Compound,Partner,Conc,Partner (nM),Signal", []),
        ("left,right,x,y,Signal", ["--dose", "x"]),
    ],
)
def test_no_suggestion_pools_a_second_dose(write_text_file, get_curve_points, header, arguments):
    path = write_text_file(format_combination(header, "p,q,{first},{second},{response}"))
    (screen,) = run_suggestions(path, *arguments)
    assert list(get_curve_points(screen).values()) == COMBINATION_CURVES


def test_measured_concentration_is_not_a_second_dose():
    """The table is sorted by dose, so that its first rows show only one dose of each curve."""
    rows = itertools.product([1, 10, 100], range(150), range(2))
    table = pd.DataFrame(rows, columns=["Conc", "Compound", "Replicate"]).assign(Signal=1)
    table["Measured conc"] = table.Conc * np.random.default_rng(0).uniform(0.9, 1.1, len(table))
    assert read_table(table).response.shape == (150, 6)


def test_either_dose_of_a_combination_can_be_chosen(write_text_file):
    text = format_combination("Drug1,Drug2,Conc1,Conc2,Response", "p,q,{first},{second},{response}")
    by_first, by_second = run_suggestions(write_text_file(text))
    np.testing.assert_array_equal(by_first.response, by_second.response.T)
    assert by_first.response.shape == (4, 4)


@pytest.mark.parametrize("corner", ["", "P / Q"])
def test_dose_matrix_names_its_curves_by_the_second_dose(write_text_file, get_curve_points, caplog, corner):
    curves = dict(zip(map(str, COMBINATION_DOSES), COMBINATION_CURVES, strict=True))
    body = "".join(f"\n{name},{','.join(str(value) for _, value in points)}" for name, points in curves.items())
    assert get_curve_points(read_table(write_text_file(f"{corner},0,2,6,20{body}"))) == curves
    assert "drug combination" in caplog.text
    with pytest.raises(InputError, match="empty corner cell"):
        read_table(write_text_file(f"0,0,2,6,20{body}"))


@pytest.mark.parametrize("index_name", ["doseID", "rung"])
def test_no_suggestion_leaves_one_dose_in_a_curve(write_text_file, index_name):
    rows = "".join(
        f"\na,{run},d{step},{top / 3**step},{step}" for run, top in (("x", 27), ("y", 81)) for step in range(4)
    )
    separate, pooled = run_suggestions(write_text_file(f"drug,strain,{index_name},dose,signal{rows}"))
    assert (separate.response.shape, pooled.response.shape) == ((2, 4), (1, 8))
    (inferred,) = run_suggestions(write_text_file(f"serum,virus,{index_name},dose,signal{rows}"))
    assert inferred.curve.values.tolist() == ["a|x", "a|y"]


@pytest.mark.parametrize(
    ("header", "options"),
    [
        ("agent,agent_dose,agent_dose_unit,log2FC", {}),
        ("agent,nominal conc,nominal conc units,mortality", {}),
        ("agent,x,x unit,signal", {"dose": "x"}),
    ],
)
def test_qualified_dose_column_keeps_its_unit(write_text_file, get_curve_points, header, options):
    screen = read_table(write_text_file(f"{header}\na,1,nM,90\na,10,nM,20"), **options)
    assert (get_curve_points(screen), screen.dose.units) == ({"a": POINTS_A}, "nM")


@pytest.mark.parametrize("name", ["Stock conc", "Max dose", "doseID"])
def test_attribute_of_the_doses_is_not_taken_for_them(write_text_file, name):
    with pytest.raises(InputError, match="found no doses"):
        read_table(write_text_file(f"drug,{name},signal\na,1,90\na,10,20"))


@pytest.mark.parametrize(
    "text", ['drug,Doses,Medians,Best\na,"1,3,10","9,5,1",1', "drug,x,y,n\na,[1 3 10],[9 5 1],3\nb,[1 3 10],[9 8 7],3"]
)
def test_lists_in_cells_are_named_as_the_cause(write_text_file, text):
    with pytest.raises(InputError, match="hold lists"):
        read_table(write_text_file(text))


@pytest.mark.parametrize("rule", ["```", "~~~", "=====", "* * *"])
def test_a_line_without_a_name_or_a_response_is_not_a_curve(write_text_file, get_curve_points, rule):
    path = write_text_file(f"{rule}\nCompound,1 uM,10 uM\na,90,20\nβ,,\nb,80,70\n{rule}\n")
    assert get_curve_points(read_table(path)) == EXPECTED | {"β": []}


def test_only_sheets_with_doses_and_responses_are_suggested(tmp_path, get_curve_points):
    doses = [["id", "low", "high"], ["a", 1, 10], ["b", 1, 10]]
    responses = [["id", "low", "high"], ["a", 90, 20], ["b", 80, 70]]
    path = write_workbook(tmp_path / "split.xlsx", Doses=doses, Responses=responses)
    with pytest.raises(InputError, match="on separate sheets"):
        read_table(path)
    with pytest.raises(InputError, match="on the same sheet"):
        read_table(path, sheet="Responses")
    path = write_workbook(tmp_path / "joined.xlsx", Doses=doses, Joined=[["id", "1 nM", "10 nM"], *responses[1:]])
    assert list(map(get_curve_points, run_suggestions(path))) == [EXPECTED]
