"""Runs every example in the README, the manual and the docstrings, each in an empty directory."""

import doctest
import inspect
import io
import itertools
import shutil

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import eadrm_dist as ed
from tests.examples import ROOT, iter_example_blocks, run_examples

PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
FUNCTIONS = {name: member for name in ed.__all__ if inspect.isfunction(member := getattr(ed, name))}
PUBLIC_CALLABLES = FUNCTIONS | {
    name: getattr(ed.Accessor, name) for name in dir(ed.Accessor) if not name.startswith("_")
}


@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if any(iter_example_blocks(text))])
def test_examples_run(page, tmp_path):
    process = run_examples(PAGES[page].replace("--curves 1000000", "--curves 20000"), tmp_path)
    assert process.returncode == 0, process.stderr[-4000:]


def test_the_readme_finds_its_biomarkers_in_raw_plates(shared_data, tmp_path):
    shutil.copyfile(shared_data / "plates" / "gdsc_raw.parquet", tmp_path / "plates.parquet")
    features = pd.read_csv(shared_data / "omics" / "gdsc_features.csv.gz")
    features.rename(columns={"cell_line": "CELL_LINE_NAME"}).to_csv(tmp_path / "mutations.csv", index=False)
    [commands] = [code for _, options, code, _ in iter_example_blocks(PAGES["README.md"]) if "gdsc" in options.values()]

    process = run_examples(f"```sh\n{commands}```\n", tmp_path)

    assert process.returncode == 0, process.stderr[-4000:]
    strongest = pd.read_csv(io.StringIO(process.stdout), nrows=4)
    assert list(strongest.DRUG_ID) == [1036, 1032, 1060, 1060]
    assert list(strongest.feature.str.extract("(BRAF|ERBB2|KRAS)")[0]) == ["BRAF", "ERBB2", "BRAF", "KRAS"]
    assert (strongest.effect > 0).all()


def test_blocks_run_in_order_and_share_their_directory_and_namespace(tmp_path):
    page = (
        '```csv title="a.csv"\n7\n```\n```python\nx = 1\n```\n```sh\ncp a.csv b.csv\n```\n'
        '```sh needs="slurm"\nfalse\n```\n```python\nprint(x + int(open("b.csv").read()))\n```\n'
    )
    assert run_examples(page, tmp_path).stdout == "8\n"


@pytest.mark.parametrize(
    "block", ["python\n1 / 0", "sh\nfalse | cat\ntrue", "sh\neadrm status absent", 'sh needs="slurm"\neadrm fit a --b']
)
def test_a_broken_example_fails(block, tmp_path):
    assert run_examples(f"```{block}\n```\n", tmp_path).returncode == 1


def test_the_reference_lists_every_function():
    assert [name for name in FUNCTIONS if f"autofunction:: {name}\n" not in PAGES["api.md"]] == []


def make_example_wells():
    """Return the raw wells of the screen that docs/api.md describes: a plate for each cell line and condition."""
    doses = np.logspace(-3, 2, 11)
    wells = []
    for number, (cell_line, condition) in enumerate(itertools.product("ABCDEFGH", ["control", "treated"]), 1):
        tissue = "skin" if cell_line in "ABCD" else "lung"
        plate = (f"P{number}", cell_line, tissue, condition)
        ec50s = {"X": 0.1 if cell_line in "BDFH" else 1, "Y": 0.03, "Z": 0.1 if tissue == "lung" else 1}
        for row, (compound, ec50) in zip("ABC", ec50s.items(), strict=True):
            signals = 1000 / (1 + doses / (2 * ec50 if condition == "treated" else ec50))
            wells.append((*plate, f"{row}01", "DMSO", None, None, 1000))
            for column, (dose, signal) in enumerate(zip(doses, signals, strict=True), 2):
                wells.append((*plate, f"{row}{column:02}", "sample", compound, dose, signal))
    columns = ["Plate", "cell_line", "tissue", "condition", "Well", "Type", "compound", "Conc (uM)", "Signal"]
    table = pd.DataFrame(wells, columns=columns)
    return table.assign(Signal=table.Signal + np.random.default_rng(0).normal(0, 2, len(table)))


@pytest.fixture(scope="module")
def docstring_example_environment(tmp_path_factory):
    """The directory of files, and the namespace, that the examples in docstrings assume."""
    directory = tmp_path_factory.mktemp("examples")
    table = make_example_wells()
    controls = table.query("condition == 'control'").drop(columns="condition")
    controls.to_csv(directory / "plates.csv", index=False)
    further_plate = controls.query("Plate == 'P1'").assign(Plate="P17", cell_line="I")
    further_plate["Signal"] += 1  # an append refuses readings that the store already has
    further_plate.to_csv(directory / "more.csv", index=False)
    ed.fit_table(directory / "plates.csv", directory / "screen.zarr", reading={"negative": "DMSO"}, progress=False)
    screen = ed.read_table(table, negative="DMSO", curve=["compound", "cell_line", "condition"])
    fitted = ed.fit(screen)
    curve = fitted.sel(curve="X|A|control")
    return directory, {"ed": ed, "pd": pd, "xr": xr, "screen": screen, "fitted": fitted, "curve": curve}


@pytest.mark.parametrize("name", PUBLIC_CALLABLES)
def test_a_docstring_is_complete_and_its_example_gives_its_output(
    name, docstring_example_environment, tmp_path, monkeypatch
):
    docstring = inspect.getdoc(PUBLIC_CALLABLES[name])
    signature = inspect.signature(PUBLIC_CALLABLES[name])
    documented_names = [parameter for parameter in signature.parameters if parameter not in ("fitted", "screen")]
    assert [parameter for parameter in documented_names if parameter not in docstring] == []
    assert "\nReturns\n" in docstring or signature.return_annotation is None

    directory, namespace = docstring_example_environment
    monkeypatch.chdir(shutil.copytree(directory, tmp_path / "copy"))
    test = doctest.DocTestParser().get_doctest(docstring, namespace, name, None, 0)
    if name.startswith("plot"):  # the output is matplotlib's, and would only clutter the docstring
        test.examples[-1].want = "...<Axes...\n"
    assert test.examples[-1].want
    failure_reports = []
    doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test, out=failure_reports.append)
    plt.close("all")
    assert not failure_reports, "".join(failure_reports)
