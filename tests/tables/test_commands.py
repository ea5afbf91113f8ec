import inspect
import subprocess
import sys

import pandas as pd
import xarray as xr
from click.testing import CliRunner

from eadrm_dist import fit
from eadrm_dist.cli import main
from eadrm_dist.store import create_store
from eadrm_dist.tables import TableKeywords, TableOptions, import_table, read_table


def run_command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def test_import_then_export(write_text_file, tmp_path):
    table = write_text_file("log dose,batch,007,008\n0,x,5,6\n1,x,5,6\n2,y,9,9")
    store = tmp_path / "screen.zarr"
    assert (
        run_command("import", table, store, "--log-dose", 10, "--curves-in-columns", "--only", "batch=x").exit_code == 0
    )
    screen = xr.open_zarr(store).load()
    assert screen.dose.values.tolist() == [1, 10]

    create_store(fit(screen, models=["constant"]), store, overwrite=True)
    assert run_command("export", store, tmp_path / "results.parquet").exit_code == 0
    assert pd.read_parquet(tmp_path / "results.parquet").set_index("column")["top"].to_dict() == {"007": 5, "008": 6}


def test_failed_import_prints_a_message_and_writes_nothing(write_text_file, tmp_path):
    table = write_text_file("curve,dose,response\na,1,high")
    result = run_command("import", table, tmp_path / "screen.zarr")
    assert (result.exit_code, "row 2, column 'response'" in result.stderr) == (1, True)
    assert run_command("import", table, tmp_path / "screen.zarr", "--average", "mode").exit_code == 2
    assert run_command("import", table, tmp_path / "other.csv").exit_code == 2
    assert list(tmp_path.iterdir()) == [table]


def test_help_imports_no_numerical_library():
    code = "import sys, eadrm_dist.cli.stores; sys.exit(bool({'numpy', 'pyarrow'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_signatures_list_the_declared_options():
    declared = list(vars(TableOptions()))
    assert list(TableKeywords.__annotations__) == declared
    for function in (read_table, import_table):
        assert list(inspect.signature(function).parameters)[-len(declared) :] == declared
