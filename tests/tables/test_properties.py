"""Properties of reading and writing that hold for any labels and numbers."""

import csv
import io
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eadrm_dist import read_table
from eadrm_dist.core import units
from eadrm_dist.core.points import MAX_RELATIVE_ROUNDING_ERROR
from eadrm_dist.tables import export
from eadrm_dist.tables.cells.sources import HEAD_ROW_COUNT, open_delimited_text
from eadrm_dist.tables.cells.values import NumberFormat

EXPONENTS = {
    "M": 0,
    "mM": -3,
    "uM": -6,
    "µM": -6,
    "μM": -6,
    "UM": -6,
    "umol/L": -6,
    "nM": -9,
    "nanomolar": -9,
    "pM": -12,
}

finite_floats = st.floats(allow_nan=False, allow_infinity=False)
decimals = st.decimals("0.0001", 99_999, places=4)
# Each starts and ends with a letter or a digit, since spaces around a cell are dropped.
labels = st.from_regex(r"""[0-9aβN]([-0-9aAβ ,;|"'\n\t=]{0,6}[0-9aA])?""", fullmatch=True)
points = st.lists(st.tuples(st.floats(0, 1e9), finite_floats), min_size=1, max_size=5)


def has_no_near_doses(curves):
    """Return whether no two doses differ only by rounding, which the reader would merge."""
    doses = np.unique([dose for curve_points in curves.values() for dose, _ in curve_points])
    return (np.diff(doses) > MAX_RELATIVE_ROUNDING_ERROR * doses[1:]).all()


screens = st.dictionaries(labels, points, min_size=1, max_size=5).filter(has_no_near_doses)


@given(screens, st.sampled_from([",.", ";.", ";,", "\t.", "\t,"]), st.randoms(use_true_random=False))
def test_any_screen_survives_a_text_file(tmp_path_factory, get_curve_points, curves, marks, random):
    delimiter, decimal = marks
    rows = [[name, *(repr(x).replace(".", decimal) for x in point)] for name in curves for point in curves[name]]
    random.shuffle(rows)
    path = tmp_path_factory.getbasetemp() / "round-trip.csv"
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([["curve", "dose", "response"], *rows])
    actual = get_curve_points(read_table(path, decimal=decimal))
    assert list(actual) == list(dict.fromkeys(row[0] for row in rows))
    assert {name: sorted(actual[name]) for name in actual} == {name: sorted(curves[name]) for name in curves}


@given(
    st.lists(st.lists(st.text('a \t\n",;|\x1f\u00a0', max_size=3), min_size=2, max_size=2), min_size=1, max_size=3),
    st.sampled_from(",;|\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_every_cell_of_a_text_file_is_trimmed(rows, delimiter, quoting):
    leading_rows = [["1", "2"]] * HEAD_ROW_COUNT
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, quoting=quoting, lineterminator="\n").writerows(leading_rows + rows)
    source = open_delimited_text("table", lambda: io.StringIO(buffer.getvalue()))
    (columns,) = source.iter_batches(len(leading_rows))
    expected = [[cell.replace("\u00a0", " ").strip() for cell in column] for column in zip(*rows, strict=True)]
    assert [column.to_pylist() for column in columns] == expected


@given(st.dictionaries(st.text(min_size=1).map("x{}".format), finite_floats, min_size=1, max_size=5))
def test_parquet_keeps_any_label_and_number(tmp_path_factory, values):
    screen = read_table(pd.DataFrame({"curve": list(values), "dose": 1.0, "response": list(values.values())}))
    results = screen.assign(status=("curve", ["ok"] * len(values)), top=screen.response[:, 0])
    export(results, path := tmp_path_factory.mktemp("export") / "round-trip.parquet")
    assert pd.read_parquet(path).set_index("curve")["top"].to_dict() == values


@given(
    decimals,
    st.sampled_from(list(EXPONENTS)),
    st.sampled_from(["{}{}", "{} {}", "Inhibition at {} {}", "W2 ({} {})", "resp_{}_{}", "drug-{}{}", "{} {}-Rep_1"]),
)
def test_a_dose_in_text_is_parsed_and_converted(number, unit, template):
    dose = units.find_dose(template.format(number, unit))
    assert Decimal(dose.number_text) == number
    molar = units.convert_doses(np.array(float(number)), dose.unit, "M")
    assert molar == pytest.approx(float(number.scaleb(EXPONENTS[unit])), rel=1e-15, abs=0)


@given(st.integers(1, 10**6))
def test_the_same_dose_in_two_units_is_one_number(nanomolar):
    assert units.convert_doses(np.array(float(nanomolar)), "nM", "uM") == float(Decimal(nanomolar).scaleb(-3))


@pytest.mark.parametrize("header", ["IC50 (uM)", "Data10", "24 h", "10 min", "Plate 3 mean", "5 mg"])
def test_other_headers_are_not_doses(header):
    assert units.find_dose(header) is None


@given(st.lists(st.decimals(-(10**7), 10**7, places=2), min_size=1), st.sampled_from([",.", ".,", " ,", "'."]))
def test_the_decimal_mark_is_inferred(numbers, marks):
    cells = [f"{number:,}".translate(str.maketrans(",.", marks)) for number in numbers]
    assert NumberFormat.from_cells(cells).parse_numbers(pa.array(cells)).tolist() == list(map(float, numbers))
