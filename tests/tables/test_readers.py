"""A plate reader's export and a plate map give each well's reading to its compound and dose."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from eadrm_dist import InputError, exclude, import_table, read_table
from eadrm_dist.cli import main
from eadrm_dist.store import open_screen
from eadrm_dist.tables.wells import format_row_label
from tests.tables.support import run_suggestions, write_workbook

DOSES = [0.1, 1, 10]
PREAMBLE = [["Reader 3000"], ["Gain", 50, "Flashes", 10], []]
FOOTER = [[], ["Ended", "12:03"]]


def make_reading(row, column, plate=0):
    return 1000 * plate + 100 * row + column + 0.5


def make_layout(rows=(2, 3), columns=(4, 5, 6)):
    wells = [(f"{format_row_label(r)}{c}", f"drug {r}", DOSES[i % 3]) for r in rows for i, c in enumerate(columns)]
    return pd.DataFrame(wells, columns=["Well", "Compound", "Conc (uM)"])


def make_expected_curves(rows=(2, 3), columns=(4, 5, 6), plate=0, suffix=""):
    return {
        f"drug {r}{suffix}": sorted((DOSES[i % 3], make_reading(r, c, plate)) for i, c in enumerate(columns))
        for r in rows
    }


def make_bare_grid(rows=range(1, 9), columns=range(1, 13), plate=0):
    return [[make_reading(row, column, plate) for column in columns] for row in rows]


def make_grid(rows=range(1, 9), columns=range(1, 13), plate=0, corner=""):
    lines = zip(rows, make_bare_grid(rows, columns, plate), strict=True)
    return [[corner, *columns], *([format_row_label(row), *values] for row, values in lines)]


def format_csv(rows, delimiter=","):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


WELLS = [(row, column) for row in range(1, 9) for column in range(1, 13)]
EXPORTS = {
    "whole": make_grid(),
    "partial": make_grid(range(2, 5), range(3, 8), corner="<>"),
    "indented": [["", "", *row] for row in make_grid()],
    "without a corner": [make_grid()[0][1:], *make_grid()[1:]],
    "turned": list(zip(*make_grid(), strict=True)),
    "bare": make_bare_grid(),
    "only letters": make_grid()[1:],
    "only numbers": [row[1:] for row in make_grid()],
    "numbers, and a temperature": [
        ["", "Temperature", *range(1, 13)],
        *(["", "" if index else 24.5, *row] for index, row in enumerate(make_bare_grid())),
    ],
    "numbers with exponents": [["", *(f"{column:.2E}" for column in range(1, 13))], *make_grid()[1:]],
    "bare, in the layout's shape": make_bare_grid((2, 3), (4, 5, 6)),
    "bare, among empty wells": [
        [""] * 12,
        *([""] * 2 + row + [""] * 4 for row in make_bare_grid((2, 3, 4), range(3, 9))),
        *[[""] * 12] * 4,
    ],
    "a row for each well": [
        ["Well", "OD"],
        *([f"{format_row_label(r)}{c:02}", make_reading(r, c)] for r, c in WELLS[::-1]),
    ],
    "rows and columns": [
        ["Row", "Col", "Content", "Raw"],
        *([format_row_label(r), c, "x", make_reading(r, c)] for r, c in WELLS),
    ],
    "a column for each well": [
        ["Temp", *(f"{format_row_label(r)}{c}" for r, c in WELLS)],
        [25, *(make_reading(*w) for w in WELLS)],
    ],
}


@pytest.mark.parametrize("rows", EXPORTS.values(), ids=EXPORTS)
@pytest.mark.parametrize(("delimiter", "decimal"), [",.", ";,", "\t,"])
def test_every_export_form_gives_the_same_curves(write_text_file, get_curve_points, rows, delimiter, decimal):
    path = write_text_file(format_csv([*PREAMBLE, *rows, *FOOTER], delimiter).replace(".", decimal))
    assert get_curve_points(read_table(path, layout=make_layout())) == make_expected_curves()


@pytest.mark.parametrize("shape", [(2, 3), (4, 6), (16, 24), (32, 48)])
@pytest.mark.parametrize("make_rows", [make_grid, make_bare_grid])
def test_every_plate_size_is_read(write_text_file, get_curve_points, shape, make_rows):
    rows, columns = (range(1, size + 1) for size in shape)
    screen = read_table(
        write_text_file(format_csv(make_rows(rows, columns))), layout=make_layout(rows[-2:], columns[-3:])
    )
    assert get_curve_points(screen) == make_expected_curves(rows[-2:], columns[-3:])


def test_a_bare_part_of_a_plate_needs_its_first_well(write_text_file, get_curve_points):
    path = write_text_file(format_csv(make_bare_grid(range(2, 7), range(3, 8))))
    with pytest.raises(InputError, match="--first-well"):
        read_table(path, layout=make_layout())
    assert get_curve_points(read_table(path, layout=make_layout(), first_well="B3")) == make_expected_curves()


def test_every_layout_form_gives_the_same_curves(write_text_file, tmp_path, get_curve_points):
    compounds = [["drug 2"] * 3, ["drug 3"] * 3]
    doses = [DOSES, DOSES]

    def label_grid(corner, values):
        return [[corner, 4, 5, 6], ["B", *values[0]], ["C", *values[1]]]

    def pad_from_a1(values):
        return [[None], *([None] * 3 + row for row in values)]

    side_by_side = [
        [*left, "", *right]
        for left, right in zip(label_grid("Drug", compounds), label_grid("Dose", doses), strict=True)
    ]
    layouts = [
        write_text_file(make_layout().to_csv(index=False, sep=";", decimal=","), "long.csv"),
        write_text_file(
            "Well,Drug,Conc\n,,uM\n" + make_layout().to_csv(index=False, header=False) + "Made by Ann", "units.csv"
        ),
        write_text_file(format_csv([*label_grid("Drug", compounds), [], *label_grid("Dose", doses)]), "stacked.csv"),
        write_text_file(
            format_csv([["Drug"], *label_grid("", compounds), [], ["Dose"], *label_grid("", doses)]), "titled.csv"
        ),
        write_text_file(format_csv(side_by_side), "beside.csv"),
        write_text_file(
            format_csv(label_grid("Treatment", [[f"drug {row} ({dose} uM)" for dose in DOSES] for row in (2, 3)])),
            "one.csv",
        ),
        write_workbook(tmp_path / "sheets.xlsx", Drug=label_grid(None, compounds), Dose=label_grid(None, doses)),
        write_workbook(
            tmp_path / "bare.xlsx", Notes=[["By Ann"]], Drug=pad_from_a1(compounds), Dose=pad_from_a1(doses)
        ),
    ]
    for layout in layouts:
        assert (
            get_curve_points(read_table(write_text_file(format_csv(make_grid())), layout=layout))
            == make_expected_curves()
        ), layout.name


def test_one_layout_serves_sheets_files_and_captioned_grids(write_text_file, tmp_path, get_curve_points):
    expected = make_expected_curves(suffix="|P1") | make_expected_curves(plate=1, suffix="|P2")
    list_rows = [[f"P{p + 1}", f"{format_row_label(r)}{c}", make_reading(r, c, p)] for r, c in WELLS for p in (0, 1)]
    exports = [
        write_workbook(tmp_path / "book.xlsx", P1=make_grid(), Notes=[["Read me"]], P2=make_grid(plate=1)),
        [
            write_text_file(format_csv(make_grid()), "P1.csv"),
            write_text_file(format_csv(make_bare_grid(plate=1)), "P2.csv"),
        ],
        write_text_file(
            format_csv([["Plate ID:", "P1"], *make_grid(), [], ["Plate ID:", "P2"], *make_grid(plate=1)]),
            "captions.csv",
        ),
        write_text_file(
            format_csv([["Barcode: P1"], *make_bare_grid(), ["Barcode: P2"], *make_bare_grid(plate=1)]), "bare.csv"
        ),
        write_text_file(format_csv([["Plate", "Well", "Signal"], *list_rows]), "listed.csv"),
    ]
    for export in exports:
        assert get_curve_points(read_table(export, layout=make_layout())) == expected
    assert read_table(exports[0], layout=make_layout(), curve="Compound").response.shape == (2, 6)


def test_plates_are_matched_with_their_maps(tmp_path, get_curve_points):
    workbook = write_workbook(tmp_path / "book.xlsx", **{"Plate 1": make_grid(), "Plate 2": make_grid(plate=1)})
    maps = pd.concat([make_layout([3]).assign(Plate=2), make_layout([2]).assign(Plate=1)])
    assert get_curve_points(read_table(workbook, layout=maps)) == make_expected_curves([2]) | make_expected_curves(
        [3], plate=1
    )
    with pytest.raises(InputError, match="no map of the plate 'Plate 2'"):
        read_table(workbook, layout=maps.replace({"Plate": {2: 7}}))


INTERLEAVED = [
    line
    for a, b in zip(make_grid()[1:], make_bare_grid(plate=1), strict=True)
    for line in ([*a, "Lum"], ["", *b, "Abs"])
]
READS = {
    "captioned": [["Label: Lum"], *make_grid(), [], ["Label: Abs"], *make_grid(plate=1)],
    "unnamed": [*make_bare_grid(), [], *make_bare_grid(plate=1)],
    "side by side": [[*left, "", *right] for left, right in zip(make_grid(), make_grid(plate=1), strict=True)],
    "interleaved": [make_grid()[0], *INTERLEAVED],
    "numbered": [
        ["Time", *range(1, 13)],
        *([0, *row] for row in make_bare_grid()),
        [],
        *([5, *row] for row in make_bare_grid(plate=1)),
    ],
    "columns": [
        ["Well", "Lum", "Abs"],
        *([f"{format_row_label(r)}{c}", make_reading(r, c), make_reading(r, c, 1)] for r, c in WELLS),
    ],
    "repeated wells": [
        ["Well", "nm", "OD"],
        *([f"{format_row_label(r)}{c}", 450 + 170 * p, make_reading(r, c, p)] for r, c in WELLS for p in (0, 1)),
    ],
}


@pytest.mark.parametrize("rows", READS.values(), ids=READS)
def test_several_reads_need_a_choice(write_text_file, get_curve_points, rows):
    first, second, all_reads = run_suggestions(
        write_text_file(format_csv(rows)), "--layout", write_text_file(make_layout().to_csv(index=False), "map.csv")
    )
    assert (get_curve_points(first), get_curve_points(second), all_reads.sizes["curve"]) == (
        make_expected_curves(),
        make_expected_curves(plate=1),
        4,
    )


def make_layout_with_controls(*roles):
    controls = pd.DataFrame({"Well": [well for well, _ in roles], "Compound": [role for _, role in roles]})
    return pd.concat([make_layout(), controls.assign(**{"Conc (uM)": 0})])


def test_usual_controls_normalise_the_plate(write_text_file):
    roles = [("H1", "DMSO"), ("H3", "DMSO"), ("A1", "Blank"), ("A2", "empty")]
    screen = read_table(write_text_file(format_csv(make_grid())), layout=make_layout_with_controls(*roles))
    assert screen.curve.values.tolist() == ["drug 2", "drug 3"]
    np.testing.assert_allclose(screen.response, (np.array(make_bare_grid((2, 3), (4, 5, 6))) - 101.5) / (802.5 - 101.5))


def make_layout_with_roles(*controls):
    return pd.concat(
        [make_layout().assign(Type="sample"), pd.DataFrame(controls, columns=[*make_layout(), "Type"])]
    ).fillna("")


@pytest.mark.parametrize(
    ("vehicle", "blank"),
    [
        (("DMSO", "", "control"), ("Blank", "", "control")),
        (("DMSO", "", ""), ("", "", "blank")),
        (("DMSO", 0, "control"), ("DMSO", 0, "no cells")),
        (("drug 2", "DMSO", "sample"), ("drug 2", "Blank", "sample")),
    ],
)
@pytest.mark.parametrize("columns", [4, 3])
def test_controls_may_be_named_in_any_column(write_text_file, vehicle, blank, columns):
    wells = make_layout_with_roles(("H1", *vehicle), ("A1", *blank))
    if columns == 3:  # the roles stand with the compounds or the doses
        wells = wells.assign(Compound=wells.Compound.mask(wells.Type.isin(["blank", "no cells"]), wells.Type))
    screen = read_table(write_text_file(format_csv(make_grid())), layout=wells.iloc[:, :columns])
    np.testing.assert_allclose(screen.response, (np.array(make_bare_grid((2, 3), (4, 5, 6))) - 101.5) / (801.5 - 101.5))


@pytest.mark.parametrize(
    ("controls", "levels"),
    [
        ([("H1", "ethanol", "", "control"), ("A1", "poison", 10, "control")], [801.5, 101.5]),
        ([("H1", "", "", "negative"), ("A1", "", "", "positive")], [101.5, 801.5]),
    ],
)
def test_ambiguous_controls_need_a_choice(write_text_file, controls, levels):
    screens = run_suggestions(
        write_text_file(format_csv(make_grid())),
        "--layout",
        write_text_file(make_layout_with_roles(*controls).to_csv(index=False), "map.csv"),
    )
    assert [screen.plate_negative.item() for screen in screens] == levels


def test_each_cell_line_of_a_plate_has_its_own_vehicle(write_text_file):
    wells = make_layout_with_controls(("G1", "DMSO"), ("H1", "DMSO"), ("A1", "Blank")).assign(Cells=[*"xxxyyyxy", ""])
    assert read_table(write_text_file(format_csv(make_grid())), layout=wells).plate_negative.values.tolist() == [
        701.5,
        801.5,
    ]


def test_a_vehicle_without_signal_is_the_zero_dose(write_text_file, get_curve_points):
    rows = make_grid()
    rows[1][1] = 0.5
    curves = get_curve_points(
        read_table(write_text_file(format_csv(rows)), layout=make_layout_with_controls(("A1", "vehicle")))
    )
    assert curves == {name: [(0, 0.5), *points] for name, points in make_expected_curves().items()}


def test_overflow_is_skipped_and_other_text_raises(write_text_file, caplog):
    export = format_csv(make_grid()).replace("204.5", "OVRFLW").replace("801.5", "anything")
    assert read_table(write_text_file(export), layout=make_layout()).response.count() == 5
    assert "'OVRFLW' in B04" in caplog.text
    with pytest.raises(InputError, match="well B05: 'oops'"):
        read_table(write_text_file(export.replace("205.5", "oops")), layout=make_layout())


@pytest.mark.parametrize(
    ("rows", "wells", "message"),
    [
        (make_grid((2, 3), (4, 5, 6)), make_layout((3, 4)), "readings from B04 to C06, but its layout runs from C04"),
        (make_grid(), pd.concat([make_layout(), make_layout()]), "a well twice"),
        (make_grid(), make_layout().drop(columns="Well"), "is not a layout"),
        (make_grid(), make_layout().astype(str).replace("10.0", "high"), "well B06 of the plate table, column 'Conc"),
        (make_grid(), make_layout().replace("B6", "B 6x"), "row 4: 'B 6x' is not a well"),
        (make_grid(), make_layout().rename(columns={"Conc (uM)": "Amount"}), "--dose 'Amount'"),
        (make_grid(range(1, 17), range(1, 25)), make_layout(range(1, 9), range(1, 13)), "same size of plate"),
        (PREAMBLE, make_layout(), "found no readings"),
    ],
)
def test_mismatched_readings_and_layout_raise(write_text_file, rows, wells, message):
    with pytest.raises(InputError, match=message):
        read_table(write_text_file(format_csv(rows)), layout=wells)


def make_map(get_cell):
    return [["", *range(1, 13)], *([letter, *map(get_cell, range(1, 13))] for letter in "ABCDEFGH")]


def make_well_list(header, get_cells):
    return [header, *([f"{format_row_label(row)}{column}", *get_cells(row, column)] for row, column in WELLS)]


READING_LIST = make_well_list(["Well", "OD"], lambda *well: [make_reading(*well)])
EXPORTS_WITH_OTHER_GRIDS = {
    "text map below": [*make_bare_grid(), [], *make_map(lambda _: "U")],
    "numeric map below": [*make_bare_grid(), [], ["Plate map"], *make_map(str)],
    "numeric map above a grid": [["Layout"], *make_map(str), [], ["Results"], *make_grid()],
    "text map above a list": [*make_map(lambda _: "U"), [], *READING_LIST],
    "comments on wells": [*make_bare_grid(), [], *make_well_list(["Well", "Status"], lambda *_: ["ok"])],
    "statistics of a few wells": [
        *make_bare_grid(),
        [],
        ["Well", "CV"],
        *([f"B{column}", 3] for column in range(1, 6)),
    ],
    "small block of numbers": [*make_bare_grid(), [], [0.5, 7, 3], [0.7, 9, 4], [0.1, 8, 6]],
    "one grid twice": [*make_bare_grid(), [], *make_bare_grid()],
    "grid and its list": [
        *make_grid(),
        [],
        *make_well_list(["Well", "OD", "Blanked"], lambda *well: [f"{make_reading(*well):.3f}", 1]),
    ],
}


@pytest.mark.parametrize("rows", EXPORTS_WITH_OTHER_GRIDS.values(), ids=EXPORTS_WITH_OTHER_GRIDS)
def test_readings_are_chosen_among_other_grids(write_text_file, get_curve_points, rows):
    screen = read_table(write_text_file(format_csv(rows)), layout=make_layout())
    assert get_curve_points(screen) == make_expected_curves()


def test_different_readings_in_two_arrangements_need_a_choice(write_text_file, get_curve_points):
    export = write_text_file(format_csv([*make_grid(plate=1), [], *READING_LIST]))
    layout = write_text_file(make_layout().to_csv(index=False), "map.csv")
    from_grid, from_list, _ = map(get_curve_points, run_suggestions(export, "--layout", layout))
    assert (from_grid, from_list) == (make_expected_curves(plate=1), make_expected_curves())


@pytest.mark.parametrize("heading", ["Well address", "Location", "#"])
def test_well_column_is_recognised_by_its_cells(write_text_file, get_curve_points, heading):
    path = write_text_file(format_csv(row[::-1] for row in [[heading, 450], *READING_LIST[1:]]))
    for options in ({}, {"well": heading}):
        assert get_curve_points(read_table(path, layout=make_layout(), **options)) == make_expected_curves()


def test_two_columns_of_wells_need_a_choice(write_text_file, get_curve_points):
    def get_cells(row, column):
        return [f"{format_row_label(9 - row)}{column}", make_reading(row, column)]

    export = write_text_file(format_csv(make_well_list(["X", "Y", "OD"], get_cells)))
    first, second = run_suggestions(export, "--layout", write_text_file(make_layout().to_csv(index=False), "map.csv"))
    assert get_curve_points(first) == make_expected_curves()
    assert second.response.values.tolist() == make_bare_grid((7, 6), (4, 5, 6))


def test_dispenser_report_is_a_layout(write_text_file, get_curve_points):
    header = "Source Plate,Source Well,Destination Plate,Destination Well,Sample ID,Source Conc,Destination Conc,Volume"
    transfers = [
        ["stocks", f"A{index + 1}", "assay", well, compound, 1000, dose, 25]
        for index, (well, compound, dose) in enumerate(make_layout().values)
    ]
    backfills = [["stocks", "P1", "assay", well, "", "", "", 75] for well in make_layout().Well]
    report = write_text_file(format_csv([*PREAMBLE, header.split(","), *backfills, *transfers, *FOOTER]), "report.csv")
    screen = read_table(write_text_file(format_csv(make_grid())), layout=report)
    assert get_curve_points(screen) == make_expected_curves()


def test_well_can_be_excluded_on_a_plate_without_controls(write_text_file, tmp_path):
    store = tmp_path / "plate.zarr"
    export = write_text_file(format_csv(make_grid()))
    layout = write_text_file(make_layout().to_csv(index=False), "map.csv")
    commands = [
        ["import", export, store, "--layout", layout],
        ["exclude", store, "--well", "C04", "--reason", "bubble"],
        ["fit", store, "--models", "constant", "--export", tmp_path / "results.csv"],
    ]
    for arguments in commands:
        result = CliRunner().invoke(main, list(map(str, arguments)))
        assert result.exit_code == 0, result.output
    results = pd.read_csv(tmp_path / "results.csv")
    assert results.n_points.tolist() == [3, 2]
    assert results.top.tolist() == pytest.approx([make_reading(2, 5), (make_reading(3, 5) + make_reading(3, 6)) / 2])


@pytest.mark.parametrize("first_import_size", [1, 2])
@pytest.mark.parametrize(("select", "expected_plates"), [({}, [0, 1]), ({"plate": "second"}, [1])])
def test_well_can_be_excluded_on_pooled_plates_without_controls(
    write_text_file, tmp_path, select, expected_plates, first_import_size
):
    exports = [
        write_text_file(format_csv(make_grid(plate=plate)), f"{name}.csv")
        for plate, name in enumerate(("first", "second"))
    ]
    options = {"layout": make_layout(), "curve": "Compound"}
    import_table(exports[:first_import_size], store := tmp_path / "plates.zarr", **options)
    for export in exports[first_import_size:]:
        import_table(export, store, append=True, **options)
    exclude(store, select, well="C04")
    screen = open_screen(store).load()
    assert screen.response.shape == (2, 6)
    masked_responses = screen.response.values[screen.eadrm_excluded.values > 0]
    assert masked_responses.tolist() == [make_reading(3, 4, plate) for plate in expected_plates]
