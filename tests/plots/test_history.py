import numpy as np
import pytest
from matplotlib.figure import Figure

import eadrm_dist as ed
from eadrm_dist.errors import InputError
from eadrm_dist.plots import diagnostics
from eadrm_dist.plots.diagnostics import plot_history


@pytest.fixture(scope="module")
def fitted():
    screen = ed.simulate(9, seed=1)
    screen.response[4] = np.nan
    return ed.fit(screen, method="paper", models=["ll4"], preset=1, history=30)


def test_history_shows_the_median_and_can_share_axes(fitted):
    ax = plot_history(fitted, Figure().add_subplot(), label="all")
    plot_history(fitted.isel(curve=0), ax, label=r"$\one$").figure.draw_without_rendering()
    np.testing.assert_allclose(ax.lines[0].get_ydata(), 1 - fitted.best_r2.median("curve"))
    np.testing.assert_allclose(ax.lines[1].get_ydata(), 1 - fitted.best_r2[0])
    assert ax.lines[0].get_color() != ax.lines[1].get_color()


def test_a_large_screen_is_sampled(fitted, monkeypatch):
    monkeypatch.setattr(diagnostics, "MAX_HISTORY_CURVES", 2)
    (line,) = plot_history(fitted.chunk(curve=3), Figure().add_subplot()).lines
    np.testing.assert_allclose(line.get_ydata(), 1 - fitted.best_r2[[0, -1]].mean("curve"))


def test_a_missing_history_is_explained(fitted):
    assert "No curve" in plot_history(fitted.isel(curve=4), Figure().add_subplot()).texts[0].get_text()
    with pytest.raises(InputError, match="history=100"):
        plot_history(fitted.drop_vars("best_r2"))
