"""Tables with mostly empty response cells, or with hundreds of other columns."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from eadrm_dist import InputError, fit, import_table, open_fit, read_table
from eadrm_dist.cli import main
from eadrm_dist.core.packed_labels import unpack_labels

DOSES = (0.01, 0.1, 1, 10, 100)


def make_sparse_table(replicate_counts):
    """Return a wide table with ten replicates of each dose, of which row i fills `replicate_counts[i]`."""
    rng = np.random.default_rng(0)
    columns = {"Compound": [f"c{index}" for index in range(len(replicate_counts))]}
    for replicate in range(10):
        for dose in DOSES:
            responses = rng.normal(100 / (1 + dose), 3, len(replicate_counts)).round(2)
            heading = f"Viability at {dose} uM-Replicate_{replicate + 1}"
            columns[heading] = np.where(replicate < np.array(replicate_counts), responses, np.nan)
    return pd.DataFrame(columns)


def make_annotated_table(names, annotation_count=150):
    """Return a wide table with many columns of text, of which the last is a cell line."""
    annotations = {
        f"Note {number}": [f"{name} {number}µ" if (row + number) % 3 else "" for row, name in enumerate(names)]
        for number in range(annotation_count)
    }
    responses = {f"{dose} uM": 100 / (1 + dose) + np.arange(len(names)) + ord(names[0]) / 100 for dose in DOSES}
    return pd.DataFrame({"Compound": list(names), **responses, **annotations, "Cell line": "HeLa"})


def assert_has_annotations(actual, table):
    headings = table.filter(regex="Note|Cell line").columns
    assert actual[headings].fillna("").to_dict("list") == table[headings].to_dict("list")


def test_empty_cells_of_a_sparse_table_are_not_points(tmp_path, get_curve_points, caplog):
    table = make_sparse_table([1, 3, 0, 1, 1])
    table.to_csv(path := tmp_path / "table.csv", index=False)
    screen = read_table(path)
    assert screen.sizes == {"curve": 5, "point": 15}
    doses = np.tile(DOSES, 10)
    expected = {
        name: sorted((dose, response) for dose, response in zip(doses, row, strict=True) if not np.isnan(response))
        for name, *row in table.itertuples(index=False)
    }
    assert {name: sorted(points) for name, points in get_curve_points(screen).items()} == expected
    assert "several rows" not in caplog.text
    assert fit(screen).status.values.tolist() == ["ok", "ok", "too_few_points", "ok", "ok"]


def test_repeated_rows_of_a_sparse_table_are_reported(caplog):
    assert read_table(make_sparse_table([1, 1, 3]).assign(Compound=list("aab"))).response.count() == 25
    assert "pooled as replicates: 1, such as 'a'" in caplog.text


def test_a_dense_table_with_gaps_keeps_shared_doses():
    assert read_table(make_sparse_table([10, 9, 8])).dose.dims == ("point",)


@pytest.mark.parametrize(("cell", "reason"), [("oops", "is not a number"), ("1;2", "is a list")])
def test_an_invalid_cell_among_empty_ones_is_located(tmp_path, cell, reason):
    table = make_sparse_table([1, 1, 1, 1]).astype(object)
    table.iloc[0, 30] = "NA"
    table.iloc[2, 38] = cell
    table.to_csv(path := tmp_path / "table.csv", index=False)
    with pytest.raises(InputError, match=f"row 4, column '{table.columns[38]}': '{cell}' {reason}"):
        read_table(path)


def test_surplus_labels_share_one_coordinate_and_can_be_restored():
    table = make_annotated_table("abcd")
    screen = read_table(table)
    assert len(screen.coords) < 20
    assert screen.Cell_line.values.tolist() == ["HeLa"] * 4
    assert screen.eadrm.unpack_labels("Note 77").Note_77.values.tolist() == table["Note 77"].tolist()
    assert unpack_labels(screen.isel(curve=2), ["Note_77"]).Note_77.item() == table["Note 77"][2]
    fitted = fit(screen)
    assert not {"Note 77", "packed_labels"} & set(fitted.eadrm.to_table())
    assert_has_annotations(fitted.eadrm.to_table(all_labels=True), table)
    assert fitted.eadrm.select(Note_77="c 77µ").curve.values.tolist() == ["c|HeLa"]


def test_a_table_with_fewer_labels_keeps_each_as_a_coordinate():
    assert "Note_97" in read_table(make_annotated_table("ab", annotation_count=98)).coords


def test_packed_labels_survive_a_store_and_appending(tmp_path):
    tables = [make_annotated_table("abcd"), make_annotated_table("ef", 20), make_annotated_table("gh", 152)]
    import_table(tables[0], store := tmp_path / "screen.zarr")
    assert len(list(store.iterdir())) < 20
    for table in tables[1:]:
        import_table(table, store, append=True)
    for arguments in (
        ["exclude", store, "--select", "Note 77=c 77µ"],
        ["fit", store, "--export", path := tmp_path / "results.parquet", "--all-labels"],
    ):
        result = CliRunner().invoke(main, list(map(str, arguments)))
        assert result.exit_code == 0, result.output
    expected = pd.concat(tables).fillna("")
    assert_has_annotations(pd.read_parquet(path), expected)
    fitted = open_fit(store)
    assert fitted.status.values[2] == "too_few_points"
    assert unpack_labels(fitted, "Note_77").Note_77.chunks
