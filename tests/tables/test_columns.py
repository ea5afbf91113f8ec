"""Inference of the role of each column, and of the identity of curves."""

import logging

import numpy as np
import pandas as pd
import pytest

from eadrm_dist import InputError, fit, read_table
from eadrm_dist.errors import SettingsError

EXPECTED = {"a": [(0.1, 90), (10, 20)], "b": [(0.1, 80), (10, 70)]}
LONG_ROWS = "a,0.1,90\nb,10,70\na,10,20\nb,0.1,80\n"
WIDE_ROWS = "a,90,20\nb,80,70\n"
PUBCHEM_TEMPLATE = """
    PUBCHEM_RESULT_TAG,PUBCHEM_SID,Potency,{}
    RESULT_TYPE,,FLOAT,FLOAT,FLOAT
    RESULT_DESCR,,"At 50%, fitted",Low dose,High dose
    RESULT_UNIT,,MICROMOLAR,PERCENT,PERCENT
    RESULT_ATTR_CONC_MICROMOL,,,0.1,10
    1,a,2,90,20
    2,b,,80,70
"""

TABLE_FORMS = {
    "usual names": ("Compound,Conc (uM),% Viability\n" + LONG_ROWS, {}, "µM"),
    "unit as a suffix": ("drug_id,concentration_nM,inhibition_pct\n" + LONG_ROWS, {}, "nM"),
    "unknown unit": ("Strain,Dose [mg/plant],Growth\n" + LONG_ROWS, {}, "mg/plant"),
    "named": (
        "Who,x,y value\n" + LONG_ROWS,
        {"curve": "who", "dose": "x", "response": "y value", "dose_unit": "um"},
        "µM",
    ),
    "logs": ("id,log conc (nM),signal\na,2,90\na,4,20\nb,2,80\nb,4,70", {"log_dose": 10, "dose_unit": "uM"}, "µM"),
    "units in cells": ("id,dose,response\na,100 nM,90\na,10uM,20\nb,0.1 µM,80\nb,0.01 mM,70", {}, "µM"),
    "units in a column": ("id,dose,unit,signal\na,100,nM,90\na,10,uM,20\nb,.1,uM,80\nb,10,uM,70", {}, "µM"),
    "the response's unit": ("id,dose,signal,unit\n" + LONG_ROWS.replace("\n", ",RLU\n"), {}, None),
    "filtered": ("id,dose,signal,ok\n" + LONG_ROWS.replace("\n", ",y\n") + "a,1,x,n", {"only": {"ok": "y"}}, None),
    "wide": ("Name,0.1,10\n" + WIDE_ROWS, {}, None),
    "wide with mixed units": ("Name,Inhibition at 100 nM,Inhibition at 10.0 uM\n" + WIDE_ROWS, {}, "µM"),
    "wide with decimal commas": ("Name;0,1 uM;10 uM\n" + WIDE_ROWS.replace(",", ";"), {}, "µM"),
    "wide with points in names only": ("Name;0.1 uM;10 uM\na;90,0;20\nb;80;70", {}, "µM"),
    "wide under a title": ("Run 3\n\n,0.1,10\n" + WIDE_ROWS, {}, None),
    "doses above": ("Conc (nM),0.1,10\nName,low,high\n" + WIDE_ROWS, {}, "nM"),
    "doses given": ("Name,low,high\n" + WIDE_ROWS, {"doses": "100 nM, 10 uM"}, "µM"),
    "doses given for some": ("Name,MW,r1,r2\na,5,90,20\nb,6,80,70", {"doses": [0.1, 10], "response": "r*"}, None),
    "curves in columns": ("Dose,a,b\n0.1,90,80\n10,20,70", {"curves_in_columns": True}, None),
    "means and SDs in columns": (
        "Dose,a,,b,\n,Mean,SD,Mean,SD\n0.1,90,1,80,2\n10,20,3,70,4",
        {"curves_in_columns": True},
        None,
    ),
    "means and SDs below doses": (",0.1 uM,,10 uM,\nid,Mean,SD,Mean,SD\na,90,1,20,2\nb,80,3,70,4", {}, "µM"),
    "each row's doses": (
        "id,Conc1 (uM),Conc2 (uM),Conc3 (uM),Data3,Data1,Data2\na,0.1,10,,,90,20\nb,10,,0.1,80,70,",
        {},
        "µM",
    ),
    "PubChem": (PUBCHEM_TEMPLATE.format("Activity at 0.1 uM,Activity at 10 uM"), {}, "µM"),
    "PubChem without doses in names": (PUBCHEM_TEMPLATE.format("Low,High"), {}, "µM"),
}


@pytest.mark.parametrize(("text", "options", "unit"), TABLE_FORMS.values(), ids=TABLE_FORMS)
def test_every_table_form_gives_the_same_curves(write_text_file, get_curve_points, text, options, unit):
    screen = read_table(write_text_file(text), **options)
    assert get_curve_points(screen) == EXPECTED
    assert screen.dose.attrs.get("units") == unit
    assert screen.dose.dims == ("point",)


@pytest.mark.parametrize(
    "text",
    [
        "id,dose,Rep 1,Rep 2\na,1,5,6\na,2,7,8",
        "id,dose,replicate,response\na,1,1,5\na,2,1,7\na,1,2,6\na,2,2,8",
        "id,1 uM rep1,1 uM rep2,2 uM rep1,2 uM rep2\na,5,6,7,8",
        "id,1 uM,1 uM,2 uM,2 uM\na,5,6,7,8",
        "id,1 uM,,2 uM,\na,5,6,7,8",
        ",1 uM,,2 uM,\nid,x,y,x,y\na,5,6,7,8",
        "id,1 uM,2 uM\na,5,7\na,6,8",
    ],
)
def test_replicates_are_pooled_in_every_form(write_text_file, get_curve_points, text):
    assert get_curve_points(read_table(write_text_file(text))) == {"a": [(1, 5), (1, 6), (2, 7), (2, 8)]}


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("id,conc,concentration,signal\na,1,1,1", {}, "'conc', 'concentration'.*--dose"),
        ("id,dose,viability,signal\na,1,1,1", {}, "'viability', 'signal'.*--response"),
        ("this,that,dose,signal\na,b,1,1", {}, "'this', 'that'.*--curve"),
        ("id,x,y\na,1,1", {}, "--dose.*'id', 'x', 'y'"),
        ("id,dose,y\na,1,1", {"response": "z"}, "no column 'z'"),
        ("id,log_dose,signal\na,1,1", {}, "--log-dose 10"),
        ("id,-7,-6\na,1,1", {}, "--log-dose 10"),
        ("id,Mean 1 uM,Mean 2 uM,SD 1 uM,SD 2 uM\na,1,1,1,1", {}, r"'Mean \*' or --response 'SD \*'"),
        ("id,1 uM,2 ug/mL\na,1,1", {}, "cannot be converted"),
        ("id,1 uM,2\na,1,1", {}, "no unit"),
        ("id,a,b,c\nx,1,1,1", {"doses": [1, 2]}, "2 doses for the 3 columns"),
        ("Plate,3,Day,2\nid,w,x,y,z\na,1,2,3,4", {}, "found no doses"),
        ("drug,cell line,dose,signal\n,x,1,1", {}, "row 2, column 'drug'"),
        ("a,90,95,20\nb,80,85,70", {}, "found no doses"),
        ("id,strain,1 uM,2 uM\na,x,1,1\na,y,1,1", {}, "--curve 'id,strain'"),
    ],
)
def test_ambiguous_table_raises_with_the_choices(write_text_file, text, options, message):
    with pytest.raises(InputError, match=message):
        read_table(write_text_file(text), **options)


@pytest.fixture
def two_strains():
    rows = [("a", strain, dose, 10 * dose, "ours") for strain in ("x", "y") for dose in (1, 2, 3)]
    return pd.DataFrame(rows, columns=["drug", "strain", "dose", "signal", "origin"]).assign(noise=range(6))


def test_different_curves_are_pooled_only_on_request(two_strains, caplog):
    with pytest.raises(InputError, match="--curve 'drug,strain' keeps them apart"):
        read_table(two_strains)
    assert read_table(two_strains, curve="drug").sizes == {"curve": 1, "point": 6}
    assert "'strain'" in caplog.text


def test_constant_columns_become_labels(two_strains, caplog):
    caplog.set_level(logging.INFO, "eadrm_dist")
    screen = read_table(two_strains, curve=["drug", "strain"])
    labels = {name: label.values.tolist() for name, label in screen.drop_vars("dose").coords.items()}
    assert labels == {"curve": ["a|x", "a|y"], "drug": ["a", "a"], "strain": ["x", "y"], "origin": ["ours", "ours"]}
    assert "curves by 'drug', 'strain'; doses from 'dose'; responses from 'signal'" in caplog.text


def test_unnamed_curves_are_named_by_file_and_row(write_text_file):
    assert read_table(write_text_file(",dose,response\n0,1,5\n1,2,4", "one.csv")).curve.values.tolist() == ["one"]
    assert read_table(write_text_file("1 uM,2 uM\n5,4\n6,3", "two.csv")).curve.values.tolist() == [
        "two row 2",
        "two row 3",
    ]


def test_separator_in_labels_does_not_merge_curves(write_text_file):
    assert read_table(write_text_file("drug,cell line,dose,signal\na|b,c,1,1\na,b|c,1,1")).sizes["curve"] == 2


def test_probable_typo_in_a_name_is_logged(write_text_file, caplog):
    assert read_table(write_text_file("id,dose,signal\nMCF 7,1,1\nmcf7,2,1")).sizes["curve"] == 2
    assert "'MCF 7' and 'mcf7' look like one name" in caplog.text


def test_labels_are_renamed_on_collision_with_results(write_text_file):
    fitted = fit(read_table(write_text_file("id,Model,AUC,mg/kg,1,2,3\na,mouse,0.50,x,3,2,1")), models=["constant"])
    assert [fitted[name].item() for name in ("Model_input", "AUC_input", "mg_kg")] == ["mouse", "0.50", "x"]


def test_weights_are_read_and_validated(write_text_file):
    assert read_table(write_text_file("curve,dose,response,weight\na,1,1,2\na,2,1,")).weight.values.tolist() == [[2, 0]]
    assert "weight" not in read_table(write_text_file("drug,conc,growth,weight\na,1,1,2")).variables
    with pytest.raises(InputError, match="row 2, column 'w'"):
        read_table(write_text_file("drug,conc,growth,w\na,1,1,-2"), weight="w")


def test_files_of_different_forms_make_one_screen(write_text_file, get_curve_points):
    first = write_text_file("Drug,0.1 uM,10 uM\na,90,20", "1.csv")
    second = write_text_file("drug;dose (nM);signal\nb;100;80\nb;1e4;70")
    screen = read_table([first, second])
    assert get_curve_points(screen) == EXPECTED
    assert screen.file.values.tolist() == [str(first), str(second)]


def test_a_curve_in_two_files_needs_a_choice(write_text_file):
    files = [write_text_file("drug,1,2\na,90,20", name) for name in ("1.csv", "2.csv")]
    with pytest.raises(InputError, match="--curve 'drug,file'"):
        read_table(files)
    assert read_table(files, curve="drug,file").response.shape == (2, 2)
    assert read_table(files, curve="drug").response.shape == (1, 4)


@pytest.mark.parametrize("options", [{"dosis": "x"}, {"log_dose": True}, {"positive": "p"}, {"encoding": "none"}])
def test_invalid_options_raise(write_text_file, options):
    with pytest.raises(SettingsError):
        read_table(write_text_file("id,1,2\n" + WIDE_ROWS), **options)


@pytest.mark.parametrize(
    "header", ["Dose,a,,b,", "Dose,a:Y1,a:Y2,b:Y1,b:Y2", "Dose,a,,b,\n,Y1,Y2,Y1,Y2", "Dose,a,Unnamed: 2,b,Unnamed: 4"]
)
def test_sub_columns_are_replicates(write_text_file, get_curve_points, header):
    screen = read_table(write_text_file(f"{header}\n1,5,6,7,8"), curves_in_columns=True)
    assert get_curve_points(screen) == {"a": [(1, 5), (1, 6)], "b": [(1, 7), (1, 8)]}


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("dose,% Viability\n1,2", "% Viability"),
        ("dose,Viability 1,Viability 2\n1,2,3", "Viability"),
        ("id,Inhibition at 1 uM,Inhibition at 2 uM\na,2,3", "Inhibition"),
        ("id,1 uM,2 uM\na,2,3", "response"),
    ],
)
def test_the_response_keeps_its_name(write_text_file, text, name):
    assert read_table(write_text_file(text)).response.long_name == name


def test_a_readout_that_names_the_assay_is_a_label(write_text_file):
    assert read_table(write_text_file("id,readout,dose,value\na,ATP,1,2\na,LDH,1,3")).readout.values.tolist() == [
        "ATP",
        "LDH",
    ]


def test_integer_ids_are_not_formatted_as_floats():
    table = pd.DataFrame({"drug": [1003.0, 12345678901234.0], "lot": [7.0, None], "dose": 1, "response": 2})
    screen = read_table(table)
    assert screen.curve.values.tolist() == list(map(str, screen.drug.values)) == ["1003", "12345678901234"]
    assert screen.lot.values.tolist() == ["7", ""]


@pytest.mark.parametrize(
    ("doses", "expected"),
    [
        ([0.1, float(np.float32(0.1))], [0.1]),
        ([1 / 3, float(np.float32(1 / 3))], [1 / 3]),
        ([0.333, 0.3333, 0.33333], [0.33333]),
        ([0.037, 0.03704], [0.03704]),
        ([0.3, 0.333], [0.3, 0.333]),
        ([1000, 1001], [1000, 1001]),
        ([1.231, 1.232], [1.231, 1.232]),
    ],
)
def test_doses_that_differ_by_rounding_are_merged(doses, expected):
    for curve in ("a", range(len(doses))):
        screen = read_table(pd.DataFrame({"curve": curve, "dose": doses, "response": 1}))
        assert np.unique(screen.dose).tolist() == expected


def test_counts_become_validated_proportions(write_text_file):
    options = {"affected": "dead", "trials": "total"}
    screen = read_table(write_text_file("dose,total,dead\n1,20,5\n2,10,10\n3,0,0"), **options)
    np.testing.assert_array_equal(screen.response, [[0.25, 1, np.nan]])
    assert screen.trials.values.tolist() == [[20, 10, 0]]
    for row, column in [("20,21", "dead"), ("20,0.25", "dead"), ("-1,0", "total"), (",3", "total")]:
        with pytest.raises(InputError, match=f"row 2, column '{column}'"):
            read_table(write_text_file(f"dose,total,dead\n1,{row}"), **options)
    assert "trials" not in read_table(write_text_file("id,dose,signal,trials\na,1,2,3")).variables
