import io

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner

import eadrm_dist as ed
from eadrm_dist.cli.compare import associate, combine, compare
from eadrm_dist.store import create_store

DOSE = np.geomspace(0.01, 100, 9)


def run_command(command, *arguments, **read_options):
    """Run `command`, and parse the CSV that it prints."""
    result = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return pd.read_csv(io.StringIO(result.stdout), **read_options) if result.stdout else None


def write_curves(path, label_names, ec50s):
    """Write a long table with a noisy curve for each item of `ec50s`, which maps labels to an EC50."""
    rows = [(*labels, dose, 1 / (1 + dose / ec50)) for labels, ec50 in ec50s.items() for dose in DOSE]
    table = pd.DataFrame(rows, columns=[*label_names, "dose", "response"])
    table.assign(response=np.random.default_rng(0).normal(table.response, 0.01)).to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def fitted():
    drug, line, _ = np.indices((2, 30, 2)).reshape(3, -1)
    labels = {"drug": np.take(["a", "b"], drug), "line": line, "tissue": np.take(["gut", "lung", "skin"], line % 3)}
    screen = ed.simulate(120, seed=2).assign_coords({name: ("curve", values) for name, values in labels.items()})
    return ed.fit(screen, models=["ll4"])


@pytest.fixture(scope="module")
def store(fitted, tmp_path_factory):
    path = tmp_path_factory.mktemp("compare") / "screen.zarr"
    create_store(fitted, path)
    return path


@pytest.mark.parametrize(
    "options", [{"censored": "exclude"}, {"measure": "activity_area"}, {"measure": "effect", "unit": "curve"}]
)
def test_compare_prints_and_plots_the_comparison(fitted, store, tmp_path, options):
    arguments = [f"--{name}={value}" for name, value in options.items()]
    plot_path = tmp_path / "boxes.png"
    actual = run_command(compare, store, "--by=tissue", "--per=drug", "--plot", plot_path, *arguments, index_col=[0, 1])
    expected = fitted.eadrm.compare_groups("tissue", "drug", **options).to_dataframe(["drug", "tissue"])
    pd.testing.assert_frame_equal(actual, expected, check_index_type=False)
    assert plot_path.read_bytes().startswith(b"\x89PNG")


def test_compare_exports_the_table_that_it_prints(store, tmp_path):
    arguments = (compare, store, "--by=tissue", "--per=drug")
    assert run_command(*arguments, "--export", tmp_path / "groups.csv") is None
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "groups.csv"), run_command(*arguments))


def test_compare_prints_ratios_from_a_table(tmp_path):
    ec50s = {("a", "control"): 1, ("a", "serum"): 5, ("=b", "control"): 1, ("=b", "serum"): 1}
    path = write_curves(tmp_path / "shift.csv", ["compound", "medium"], ec50s)
    arguments = [str(path), "--by", "medium", "--reference", "control", "--per", "compound", "--models", "ll4"]
    ratios = run_command(compare, *arguments).query("medium == 'serum'").set_index("compound")
    ratios = ratios.loc[["a", "'=b"]]  # a spreadsheet must not evaluate the label
    np.testing.assert_allclose(ratios.ratio, [5, 1], rtol=0.1)
    assert (ratios.p_value < 0.01).tolist() == [True, False]
    assert "Leave them out" in CliRunner().invoke(compare, [*arguments, "--censored", "limit"]).output
    without_per = CliRunner().invoke(compare, [str(path), "--by=medium", "--reference=control", "--models=ll4"])
    assert "they differ in compound" in str(without_per.exception)


def test_combine_exports_one_row_for_each_combination(fitted, store, tmp_path):
    path = tmp_path / "combined.csv"
    run_command(combine, store, "--by", "drug,line", "--export", path)
    expected = fitted.eadrm.combine_replicates(["drug", "line"])
    actual = pd.read_csv(path)
    assert list(actual) == ["drug", "line", *expected]
    np.testing.assert_allclose(actual.ec50, expected.ec50)


@pytest.mark.parametrize("run_label", ["Plate", "Run", "Replicate"])
def test_combine_separates_the_runs_of_a_table(tmp_path, run_label):
    path = write_curves(tmp_path / "runs.csv", ["compound", run_label], {("a", 1): 0.5, ("a", 2): 1, ("a", 3): 2})
    (row,) = run_command(combine, path, "--by", "compound").itertuples()
    assert row.run_count == 3
    assert (row.ec50, row.log10_sd) == pytest.approx((1, np.log10(2)), rel=0.1)


def test_combine_keeps_a_dose_series_across_plates_as_one_run(tmp_path):
    path = write_curves(tmp_path / "runs.csv", ["compound", "Replicate"], {("a", 1): 1, ("a", 2): 2})
    pd.read_csv(path).assign(Plate=lambda table: table.dose.rank(method="dense")).to_csv(path, index=False)
    assert run_command(combine, path, "--by", "compound").run_count.tolist() == [2]


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".zarr"])
def test_associate_prints_the_tests_in_order_of_p_value(fitted, store, tmp_path, suffix):
    values = np.random.default_rng(0).integers(0, 2, (30, 4)) * [1, 1, 1, 0]
    features = xr.DataArray(values, {"line": np.arange(30), "feature": ["w", "x", "=y", "z"]}, name="genotype")
    path = tmp_path / f"features{suffix}"
    if suffix == ".zarr":
        features.to_zarr(path, consolidated=False)
    else:
        getattr(features.to_pandas().reset_index(), f"to_{suffix[1:]}")(path, index=False)
    actual = run_command(associate, store, "--features", path, "--on=line", "--per=drug", "--covariates=tissue")
    expected = fitted.eadrm.scan_associations(features, on="line", per="drug", covariates="tissue")
    assert list(actual) == ["drug", "feature", *expected]
    assert set(actual.feature) == {"w", "x", "'=y"}
    np.testing.assert_allclose(actual.p_value, expected.p_value.to_series().dropna().sort_values())


def test_associate_plots_a_volcano_and_checks_its_path_before_the_scan(store, tmp_path):
    features_path = tmp_path / "features.csv"
    pd.DataFrame({"line": np.arange(30), "mutation": np.arange(30) % 2}).to_csv(features_path, index=False)
    arguments = [str(store), f"--features={features_path}", "--on=line", "--per=drug", "--plot"]
    run_command(associate, *arguments, tmp_path / "volcano.svg")
    assert "of 2 tests" in (tmp_path / "volcano.svg").read_text()
    result = CliRunner().invoke(associate, [*arguments, str(tmp_path / "volcano.bmp")])
    assert "end the name with" in str(result.exception)
    assert not result.stdout
