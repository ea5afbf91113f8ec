"""Files as people save them give the clean file's result, or an error that names the cause."""

import bz2
import gzip
import lzma
import zipfile

import openpyxl
import pandas as pd
import pytest

from eadrm_dist import InputError, read_table
from eadrm_dist.tables import is_table_path
from eadrm_dist.tables.cells import sources
from tests.tables.support import write_workbook

CLEAN_CSV = "curve,dose,response\n007,0.5,1200.5\n007,2,-3\nNA,0.5,80\nβ-lapachone,2,7.25\n"
EXPECTED = {"007": [(0.5, 1200.5), (2, -3)], "NA": [(0.5, 80)], "β-lapachone": [(2, 7.25)]}
DECIMAL_COMMA_CSV = CLEAN_CSV.replace(",", ";").replace(".", ",")
ROWS = [["curve", "dose", "response"], *([name, *point] for name in EXPECTED for point in EXPECTED[name])]

FILE_VARIANTS = {
    "clean": CLEAN_CSV,
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "semicolons": CLEAN_CSV.replace(",", ";"),
    "decimal commas": DECIMAL_COMMA_CSV,
    "thousands points": DECIMAL_COMMA_CSV.replace("1200", "1.200"),
    "thousands spaces": DECIMAL_COMMA_CSV.replace("1200", "1\u00a0200"),
    "thousands commas": CLEAN_CSV.replace("1200.5", '"1,200.5"'),
    "byte-order mark": "\ufeff" + CLEAN_CSV,
    "Windows line ends": CLEAN_CSV.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN_CSV.replace("\n", "\r"),
    "title rows": 'Run 12\n"Made by\nAnn",2024\n\n' + CLEAN_CSV,
    "separator hint": "sep=;\n" + DECIMAL_COMMA_CSV,
    "blank rows": CLEAN_CSV.replace("\n", "\n\n  \n,,\n"),
    "stray spaces": CLEAN_CSV.replace(",", " , "),
    "spaces before quotes": CLEAN_CSV.replace(",", ", ").replace("7.25", '"7.25"'),
    "capitals": CLEAN_CSV.replace("curve,dose,response", "Curve,DOSE,Response"),
    "trailing separators": CLEAN_CSV.replace("\n", ",\n"),
    "missing values": CLEAN_CSV + "007,3,NA\n007,4,null\n007,5,\n007,6\n007,7,#N/A\n",
    "percent signs": CLEAN_CSV.replace("80", "80%").replace("7.25", "7.25 %"),
    "typographic minus": CLEAN_CSV.replace("-3", "−3"),
    "row of units": CLEAN_CSV.replace("response\n", "response\n,uM,%\n"),
    "spaces": CLEAN_CSV.replace(",", "  "),
    "R's row names": '"curve" "dose" "response"\n'
    + "".join(f'"{index}" "{curve}" {dose} {response}\n' for index, (curve, dose, response) in enumerate(ROWS[1:], 1)),
    "footnote": CLEAN_CSV + "Exported on Monday\n",
}


@pytest.mark.parametrize("text", FILE_VARIANTS.values(), ids=FILE_VARIANTS)
def test_file_variants_give_the_same_points(write_text_file, get_curve_points, text):
    assert get_curve_points(read_table(write_text_file(text))) == EXPECTED


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("XZ", lzma)])
def test_compressed_files_are_read(tmp_path, get_curve_points, suffix, module):
    (path := tmp_path / f"table [1].CSV.{suffix}").write_bytes(module.compress(CLEAN_CSV.encode()))
    assert get_curve_points(read_table(path)) == EXPECTED


def test_zip_archives_are_read(tmp_path, get_curve_points):
    with zipfile.ZipFile(path := tmp_path / "table.csv.zip", "w") as archive:
        archive.writestr("table.csv", CLEAN_CSV)
    assert get_curve_points(read_table(path)) == EXPECTED


def test_another_encoding_needs_the_encoding_option(write_text_file, get_curve_points):
    path = write_text_file(CLEAN_CSV, encoding="utf-16")
    with pytest.raises(InputError, match="--encoding utf-16"):
        read_table(path)
    assert get_curve_points(read_table(path, encoding="utf-16")) == EXPECTED


def test_dataframes_and_parquet_files_are_read(tmp_path, get_curve_points):
    frame = pd.DataFrame(ROWS[1:], columns=ROWS[0])
    frame.astype({"curve": "category"}).iloc[[3, 0, 2, 1]].to_parquet(tmp_path / "table.parquet")
    mixed = frame.assign(response=[1200.5, "-3", 80, "7.25%"], band=pd.cut(frame["dose"], 2))
    for table in (frame, frame.set_index("curve"), mixed, tmp_path / "table.parquet"):
        assert get_curve_points(read_table(table)) == EXPECTED


def test_the_only_sheet_with_numbers_is_read(tmp_path, get_curve_points):
    path = write_workbook(tmp_path / "book.xlsx", notes=[["Read me"]], data=[[], *([None, *row] for row in ROWS)])
    assert get_curve_points(read_table(path)) == EXPECTED


def test_several_sheets_need_a_choice(tmp_path, get_curve_points):
    path = write_workbook(tmp_path / "book.xlsx", first=ROWS, second=[ROWS[0], [1003, 1, 2]])
    with pytest.raises(InputError, match="--sheet 'first' or --sheet 'second'"):
        read_table(path)
    assert get_curve_points(read_table(path, sheet="second")) == {"1003": [(1, 2)]}
    assert get_curve_points(read_table(path, sheet=1)) == EXPECTED


def test_a_merged_cell_names_each_of_its_rows(tmp_path, get_curve_points):
    workbook = openpyxl.load_workbook(path := write_workbook(tmp_path / "book.xlsx", data=ROWS))
    workbook["data"].merge_cells("A2:A3")
    workbook.save(path)
    assert get_curve_points(read_table(path)) == EXPECTED


def test_an_error_cell_in_a_workbook_is_reported(tmp_path):
    with pytest.raises(InputError, match="row 6, column 'response': '#DIV/0!'"):
        read_table(write_workbook(tmp_path / "book.xlsx", data=[*ROWS, ["a", 1, "#DIV/0!"]]))


@pytest.mark.parametrize(("mark", "other_mark"), [",.", ".,"])
def test_an_ambiguous_number_needs_the_decimal_mark(write_text_file, get_curve_points, mark, other_mark):
    path = write_text_file(f"curve;dose;response\na;1;1{mark}234\n")
    with pytest.raises(InputError, match=r"'1.234'.*--decimal"):
        read_table(path)
    assert get_curve_points(read_table(path, decimal=mark)) == {"a": [(1, 1.234)]}
    assert get_curve_points(read_table(path, decimal=other_mark)) == {"a": [(1, 1234)]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\n" + CLEAN_CSV + "\nx,1,about 3\n", "row 9, column 'response': 'about 3' is not a number"),
        (DECIMAL_COMMA_CSV + "x;1;2.5\n", "row 6, column 'response'.*decimal mark"),
        (CLEAN_CSV + "x,-7,2\n", "row 6, column 'dose'.*--log-dose 10"),
        (CLEAN_CSV + "x,inf,2\n", "row 6.*infinite dose"),
        (CLEAN_CSV + ",1,2\n", "row 6, column 'curve'.*empty"),
        (CLEAN_CSV + "Total,5,1284.75\n", "summary"),
        (CLEAN_CSV + '"x,1,2\ny,1,2\n', "quote"),
        (CLEAN_CSV + "x,1,2\n" * 300 + "1,2-x,1,2\n", "row 306 has more cells"),
        ("curve,dose,response\n", "no data"),
        ("", "no data"),
    ],
    ids=range(10),
)
def test_invalid_tables_raise_an_error_that_names_the_cause(write_text_file, text, message):
    with pytest.raises(InputError, match=message):
        read_table(write_text_file(text))


@pytest.mark.parametrize("name", ["a.parquet", "a.xlsx", "a.csv.gz", "a.csv.zip", "a.csv.xz", "a.pdf", "a.prism"])
def test_a_file_whose_format_differs_from_its_suffix_is_rejected(write_text_file, name):
    with pytest.raises(InputError, match=name):
        read_table(write_text_file(CLEAN_CSV, name))


def test_multiline_cells_and_row_numbers_survive_batching(write_text_file, get_curve_points, monkeypatch):
    monkeypatch.setattr(sources, "BATCH_CHARACTER_COUNT", 64)
    text = "curve,dose,response\n" + "".join(f'"two\nlines, {i % 3}",{i},1\n' for i in range(60))
    assert get_curve_points(read_table(write_text_file(text)))["two\nlines, 1"] == [
        (dose, 1) for dose in range(1, 60, 3)
    ]
    with pytest.raises(InputError, match="row 62,"):
        read_table(write_text_file(text + "a,1,oops\n"))


def test_table_paths_are_distinguished_from_store_paths():
    assert all(map(is_table_path, ["a.csv", "A.TSV.GZ", "a.parquet", "a.xlsx"]))
    assert not any(map(is_table_path, ["a.zarr", "a.zarr.zip", "s3://bucket/screen"]))


def make_prism_xml(y_format, *tables):
    def make_column(tag, title, *subcolumns):
        cells = "".join(f"<Subcolumn>{''.join(f'<d>{x}</d>' for x in values)}</Subcolumn>" for values in subcolumns)
        return f"<{tag}><Title>{title}</Title>{cells}</{tag}>".replace("<d>99", '<d Excluded="1">99')

    columns = make_column("XColumn", "log[Agonist], M", [-8, -7]) + make_column("YColumn", "<B>a</B>", [1, 2], [3, 99])
    body = "".join(f'<Table YFormat="{y_format}"><Title>{name}</Title>{columns}</Table>' for name in tables)
    return f'<GraphPadPrismFile xmlns="http://graphpad.com/prism/Prism.htm">{body}</GraphPadPrismFile>'


def test_prism_xy_tables_are_read(write_text_file, get_curve_points):
    options = {"log_dose": 10, "dose_unit": "nM"}
    assert get_curve_points(read_table(write_text_file(make_prism_xml("replicates", "x"), "a.pzfx"), **options)) == {
        "a": [(10, 1), (10, 3), (100, 2)]
    }
    means = write_text_file(make_prism_xml("SD", "x", "y"), "b.pzfx")
    assert get_curve_points(read_table(means, sheet="y", **options)) == {"a": [(10, 1), (100, 2)]}
    for text, message in [
        (make_prism_xml("SD", "x", "y"), "--sheet 'y'"),
        (make_prism_xml("SD", "x"), "--log-dose"),
        (make_prism_xml("SD"), "no XY table"),
        ("<a", "cannot be read"),
    ]:
        with pytest.raises(InputError, match=message):
            read_table(write_text_file(text, "c.pzfx"))
