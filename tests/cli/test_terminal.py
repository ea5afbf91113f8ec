"""The table of results that `eadrm fit` prints."""

import pytest

import eadrm_dist as ed
from eadrm_dist.cli.terminal import print_results


@pytest.fixture(scope="module")
def fitted():
    labels = {"compound": [f"C{row // 10}" for row in range(120)], "cell_line": [row % 10 for row in range(120)]}
    screen = ed.simulate(120, seed=2)
    return ed.fit(screen.assign_coords({name: ("curve", values) for name, values in labels.items()}))


def test_a_small_screen_is_printed_whole_with_its_labels_as_plain_text(fitted, capsys):
    small = fitted.isel(curve=slice(10)).assign_coords(compound=("curve", ["[red]x\x1b[2J\n", *"bcdefghij"]))
    print_results(small)
    header, *lines = capsys.readouterr().out.splitlines()
    assert "EC50 (µM)" in header
    assert (len(lines), lines[0].startswith("[red]x [2J")) == (10, True)
    row = int((small["ec50_relation"] == "=").argmax("curve"))
    assert f"{small['ec50'][row]:.3g}" in lines[row].split()


def test_only_the_best_hits_of_a_large_screen_are_printed(fitted, capsys):
    print_results(fitted)
    _, *lines, _, note = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines] == list(fitted.eadrm.top_hits(20)["compound"].values)
    assert "best 20 hits" in note
