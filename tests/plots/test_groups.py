import numpy as np
import pytest
from matplotlib.figure import Figure

import eadrm_dist as ed
from eadrm_dist.analysis.comparison import compare_groups
from eadrm_dist.errors import InputError
from eadrm_dist.plots.comparisons import plot_groups


@pytest.fixture(scope="module")
def fitted():
    labels = {"tissue": ("curve", np.resize(["lung", r"$\skin$", "gut"], 240)), "drug": ("curve", np.arange(240) % 8)}
    return ed.fit(ed.simulate(240, seed=2).assign_coords(labels), models=["ll4"])


def test_box_plot_shows_every_ec50_and_the_p_value(fitted):
    ax = plot_groups(fitted, "tissue", ax=Figure().add_subplot())
    ax.figure.draw_without_rendering()  # fails if a label is parsed as mathtext
    measured, above, _, resistant = (np.sort(points.get_offsets()[:, 1]) for points in ax.collections)
    np.testing.assert_allclose(measured, np.sort(fitted.ec50[fitted.ec50_relation == "="]))
    assert len(above) == (fitted.ec50_relation == ">").sum() > 0
    assert 0 < len(resistant) <= (~fitted.active).sum()
    assert f"p = {compare_groups(fitted, 'tissue').p_value.item():.2g}" in ax.texts[0].get_text()


def test_the_most_significant_compounds_get_panels(fitted):
    panels = plot_groups(fitted, "tissue", per="drug")
    order = compare_groups(fitted, "tissue", per="drug").p_value.argsort().values
    assert [ax.get_title("left") for ax in panels] == [f"drug {drug}" for drug in order[:6]]


def test_a_screen_without_hits_shows_a_placeholder(fitted):
    ax = plot_groups(fitted.isel(curve=~fitted.active), "tissue", censored="limit", ax=Figure().add_subplot())
    assert "No curve" in ax.texts[0].get_text()


@pytest.mark.parametrize("options", [{"by": "curve"}, {"by": "tissue", "per": "drug"}])
def test_too_many_groups_or_panels_are_rejected(fitted, options):
    with pytest.raises(InputError, match="Select"):
        plot_groups(fitted, ax=Figure().add_subplot(), **options)
