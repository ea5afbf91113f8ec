import pandas as pd
import pytest
from click.testing import CliRunner

import eadrm_dist as ed
from eadrm_dist.cli import main
from eadrm_dist.core.output_files import CREATOR_SIGNATURE
from eadrm_dist.store import create_store


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("private") / "pilot.zarr"
    create_store(ed.fit(ed.simulate(50, seed=1)), path)
    return path


def run_command(command, store, output, *options):
    return CliRunner().invoke(main, [command, str(store), "--output", str(output), *options])


def test_plot_writes_the_selected_curve(store, tmp_path):
    assert run_command("plot", store, tmp_path / "a.svg", "--select", "curve=17").exit_code == 0
    assert "curve 17" in (tmp_path / "a.svg").read_text()


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--select", "curve=99"], 1, "No curve has curve 99"),
        (["--select", "17"], 2, "LABEL=VALUE"),
        (["--kind", "plates"], 1, "no plates"),
        (["--kind", "curve"], 1, "shows one curve"),
        (["--kind", "groups"], 2, "--by tissue"),
        (["--direction", "rising"], 2, "Add --top"),
        (["--models", "ll4"], 2, "are for tables"),
        (["--kind", "volcano", "--value", "auc"], 2, "takes no value"),
    ],
)
def test_a_refused_plot_keeps_the_earlier_file(store, tmp_path, options, status, message):
    (tmp_path / "a.png").write_text(CREATOR_SIGNATURE)
    result = run_command("plot", store, tmp_path / "a.png", *options)
    assert (result.exit_code, (tmp_path / "a.png").read_text()) == (status, CREATOR_SIGNATURE)
    assert message in result.stderr


def test_export_ranks_the_best_hits(store, tmp_path):
    options = ["--top", "5", "--by", "effect", "--ec", "90"]
    assert CliRunner().invoke(main, ["export", str(store), str(tmp_path / "a.csv"), *options]).exit_code == 0
    ranked = pd.read_csv(tmp_path / "a.csv")
    all_hits = ed.open_fit(store).eadrm.to_table(hits=True)
    assert list(ranked["rank"]) == [1, 2, 3, 4, 5]
    assert list(ranked["curve"]) == list(all_hits["curve"][all_hits["effect"].abs().nlargest(5).index])
    assert "ec90" in ranked


def test_there_is_no_ranking_without_hits(tmp_path):
    create_store(ed.fit(ed.simulate(30, seed=1), min_effect=1e6), tmp_path / "a.zarr")
    result = CliRunner().invoke(main, ["export", str(tmp_path / "a.zarr"), str(tmp_path / "a.csv"), "--top", "5"])
    assert (result.exit_code, result.stderr) == (1, "Error: There are no hits to rank. Leave out --top.\n")


def test_the_report_names_the_store_but_not_its_directory(store, tmp_path):
    assert run_command("report", store, tmp_path / "a.html", "--curves", "20").exit_code == 0
    page = (tmp_path / "a.html").read_text()
    assert "<h1>pilot</h1>" in page
    assert "holds 20 of the 50 curves" in page
    assert str(store.parent) not in page


@pytest.mark.parametrize("output", ["a.png", "a.svg", "a.pdf", "a.html"])
def test_an_earlier_output_is_replaced(store, tmp_path, output):
    command = "report" if output.endswith("html") else "plot"
    assert [run_command(command, store, tmp_path / output, "--select", "curve=1").exit_code for _ in range(2)] == [0, 0]


def test_a_table_is_plotted_by_group_and_reported(tmp_path):
    table = ed.simulate(40, seed=1)["response"].to_dataframe().reset_index()
    table.assign(tissue=table["curve"] % 2).to_csv(tmp_path / "run.csv", index=False)
    assert (
        run_command("plot", tmp_path / "run.csv", tmp_path / "a.svg", "--kind", "groups", "--by", "tissue").exit_code
        == 0
    )
    assert "by tissue" in (tmp_path / "a.svg").read_text()
    assert "holds 40 curves" in run_command("report", tmp_path / "run.csv", tmp_path / "a.html", "--fdr", "0.01").stderr


def test_plates_are_plotted_before_any_fit(tmp_path):
    wells = {"well": ["A1", "B1", "A2", "B2", "C3", "C4"], "role": [*"nnppss"], "curve": "x", "tray": "P"}
    table = pd.DataFrame(wells | {"dose": [0] * 4 + [1, 2], "response": [99, 101, 1, 3, 90, 60]})
    table.to_csv(tmp_path / "run.csv", index=False)
    create_store(ed.read_table(table, negative="n", positive="p", plate="tray"), tmp_path / "a.zarr")
    table_options = ["--negative", "n", "--positive", "p", "--plate-column", "tray"]
    for source, options in (("a.zarr", []), ("run.csv", table_options)):
        plot = tmp_path / f"{source}.svg"
        assert run_command("plot", tmp_path / source, plot, "--kind", "plates", "--plate", "P", *options).exit_code == 0
        assert "Z′ = 0.91" in plot.read_text()


def test_an_export_begins_with_the_reported_results(store):
    columns = list(ed.open_fit(store).eadrm.to_table())
    assert columns[:4] == ["curve", "active", "ec50_relation", "ec50"]
    assert columns.index("dose_unit") < columns.index("plateau") < columns.index("status") < columns.index("rss")


@pytest.mark.parametrize("base_url", ["/user/ada/proxy/8000/", "hub.example", "https://hub.example/?a=1", "http://["])
def test_a_base_url_must_be_a_whole_address(store, base_url):
    result = CliRunner().invoke(main, ["view", str(store), "--base-url", base_url])
    assert (result.exit_code, "whole address" in result.stderr) == (2, True)
