"""`eadrm fit`, `status` and `simulate`, as a user types them."""

import dataclasses
import json
import re
import subprocess
import sys

import click
import pandas as pd
import pytest
import xarray as xr

import eadrm_dist as ed
from eadrm_dist.cli.fit import fit
from tests.store.support import assert_matches_in_memory_fit, hash_files, load_raw_dataset, run_cli

SCREEN_LINE_COUNT = 30


@pytest.fixture
def table(tmp_path):
    ed.simulate(12).response.to_dataframe().to_csv(tmp_path / "table.csv")
    return tmp_path / "table.csv"


def test_simulate_fit_and_status(store):
    run_cli("simulate", store, "--curves", 50, "--doses", 6, "--replicates", 2, "--seed", 4)
    screen = ed.simulate(50, doses=6, replicates=2, seed=4)
    xr.testing.assert_identical(load_raw_dataset(store), screen)
    before = json.loads(run_cli("status", store, "--json").stdout)
    assert (before["complete"], before["curves"], before["curves_done"]) == (False, 50, 0)

    run = run_cli(
        "fit", store, "--models", "ll3,ll4", "--fixed", "baseline=1", "--bounds", "slope=0.3:5", "--workers", 2
    )
    assert run.stdout == ""
    assert all(text in run.stderr for text in ("curves a second", "Statuses: ok 50", "Models: ll"))
    assert_matches_in_memory_fit(
        load_raw_dataset(store), screen, models=["ll3", "ll4"], fixed={"baseline": 1}, bounds={"slope": (0.3, 5)}
    )

    after = json.loads(run_cli("status", store, "--json").stdout)
    assert (after["complete"], after["curves_done"], after["running"]) == (True, 50, None)
    assert after["settings"]["models"] == ["ll3", "ll4"]
    assert after["counts"]["models"] == load_raw_dataset(store).model.to_series().value_counts().to_dict()
    assert after["counts"]["hits"] == load_raw_dataset(store).active.sum()
    assert "models=ll3,ll4" in run_cli("status", store).stdout
    assert "no fit named 'other'" in run_cli("status", store, "--name", "other", status=1).stderr


def test_a_table_gets_the_same_results_by_every_route(table, store, tmp_path):
    routes = {"memory": (), "temporary": ("--workers", 2, "--block-size", 5), "kept": ("--store", store)}
    for name, options in routes.items():
        assert run_cli("fit", table, "--export", tmp_path / f"{name}.csv", "--quiet", *options).stderr == ""
    assert len({(tmp_path / f"{name}.csv").read_text() for name in routes}) == 1
    assert len(pd.read_csv(tmp_path / "kept.csv").curve) == 12


def test_python_fits_a_table_by_every_route(table, store, capsys):
    expected = ed.fit(ed.read_table(table), models="ll4")
    for options in ({}, {"workers": 1}, {"store": store}, {"store": store}):
        fitted = ed.fit_table(table, models="ll4", reading={"response": "response"}, **options)
        assert bool(fitted.ec50.chunks) == ("store" in options)
        xr.testing.assert_equal(fitted.ec50.compute(), expected.ec50)
    assert capsys.readouterr().err.count("No curve needed fitting") == 1


def test_help_shows_the_papers_settings_in_a_separate_section():
    section = run_cli("fit", "--help-all").stdout.partition("The paper's method")[2].partition("\n\n")[0]
    expected = "preset first-population population tournament-size tournaments generations patience start"
    assert re.findall(r"^  --(\S+)", section, re.MULTILINE) == expected.split()


def test_a_fit_exports_what_the_export_command_does(table, store, tmp_path):
    run_cli("fit", table, "--store", store, "--export", tmp_path / "a.csv", "--hits", "--ec", 90)
    run_cli("export", store, tmp_path / "b.csv", "--hits", "--ec", 90)
    assert (tmp_path / "a.csv").read_text() == (tmp_path / "b.csv").read_text()
    assert "ec90" in pd.read_csv(tmp_path / "a.csv")


def test_a_tables_store_resumes_and_is_not_replaced_by_another_table(table, store):
    run_cli("fit", table, "--store", store)
    before = hash_files(store)
    assert "No curve needed fitting" in run_cli("fit", table, "--store", store).stderr
    pd.read_csv(table).head(40).to_csv(table, index=False)
    assert "--overwrite" in run_cli("fit", table, "--store", store, status=1).stderr
    assert hash_files(store) == before
    run_cli("fit", table, "--store", store, "--overwrite")
    assert load_raw_dataset(store).sizes["curve"] == 5


def test_the_real_gdsc_screen(shared_data, store, tmp_path):
    run_cli("fit", shared_data / "screens/gdsc_raw.parquet", "--store", store, "--export", tmp_path / "gdsc.csv")
    assert (
        (pd.read_csv(tmp_path / "gdsc.csv").status == "ok").sum()
        == (load_raw_dataset(store).status == "ok").sum()
        == 8271
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("table.csv --store new.zarr --models ll44", "Did you mean 'll4'"),
        ("table.csv --export out.csv --scheduler scheduler.json", "needs a --store"),
        ("screen.zarr --store new.zarr", "are for tables"),
        ("screen.zarr --export out.txt", "end the name with"),
        ("screen.zarr --hits", "needs --export"),
        ("screen.zarr --fdr 2", "between 0 and 1"),
        ("screen.zarr --workers 2 --scheduler scheduler.json", "--workers does not go with --scheduler"),
        ("screen.zarr --queue long", "--queue needs --cluster"),
        ("screen.zarr --performance-report missing/report.html", "Cannot write the report"),
    ],
)
def test_bad_usage_writes_nothing(table, screen, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    before = hash_files(tmp_path)
    assert message in run_cli("fit", *arguments.split(), status=2).stderr
    assert hash_files(tmp_path) == before


def test_every_setting_is_one_option():
    names = [parameter.name for parameter in fit.params]
    assert len(names) == len(set(names))
    assert {field.name for field in dataclasses.fields(ed.Settings)} <= set(names)


def test_help_imports_no_numerical_library():
    script = "import sys, eadrm_dist.cli; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"dask", "numba", "numpy", "pandas", "xarray", "zarr"} & set(modules)


def test_help_fits_two_screens_and_help_all_lists_every_option():
    short_help = run_cli("fit", "--help").stdout
    full_help = run_cli("fit", "--help-all").stdout
    assert len(short_help.splitlines()) <= 2 * SCREEN_LINE_COUNT
    assert {"--export", "--store", "--dose", "--negative", "--help-all"} <= set(short_help.split())
    flags = {flag for parameter in fit.params if isinstance(parameter, click.Option) for flag in parameter.opts}
    assert flags <= set(re.findall(r"--?[\w-]+", full_help))
