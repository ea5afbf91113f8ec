"""What Windows and macOS do differently, as far as it can be imitated here."""

import os
import subprocess
import sys

import pandas as pd

from tests.store.support import run_cli


def write_table(path, labels):
    points = {"dose": [0.1, 0.3, 1, 3, 10, 30], "response": [99, 90, 50, 12, 2, 1]}
    pd.DataFrame({"curve": "α-tocopherol", **points, **dict.fromkeys(labels, "x")}).to_csv(path, index=False)
    return path


def test_redirected_output_is_utf_8_in_any_locale(tmp_path):
    table = write_table(tmp_path / "table.csv", [])
    for arguments, expected in {(table, "--models", "ll4"): "α-tocopherol", ("--help",): "--export"}.items():
        command = [sys.executable, "-c", "from eadrm_dist.cli import main; main()", "fit", *arguments]
        printed = subprocess.check_output(command, env=os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0"})
        assert expected in printed.decode("utf-8")


def test_every_name_in_a_store_suits_every_file_system(tmp_path):
    labels = ["Lot", "lot", "Status", "a:b?", "Ref.", "Aux", "NUL.1"]
    store = tmp_path / "screen.zarr"
    results = tmp_path / "results.csv"
    run_cli(
        "fit", write_table(tmp_path / "table.csv", labels), "--models", "ll4", "--store", store, "--export", results
    )
    paths = list(store.rglob("*"))
    assert len({str(path).casefold() for path in paths}) == len(paths)
    for name in {path.name.casefold() for path in paths}:
        assert not set(name) & set('<>:"\\|?*')
        assert not name.endswith((".", " "))
        assert name.partition(".")[0] not in ("aux", "nul")
    assert {"a:b?", "Ref.", "Aux", "NUL.1"} <= set(pd.read_csv(results))
