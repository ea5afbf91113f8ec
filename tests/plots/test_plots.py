import re

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import eadrm_dist as ed
from eadrm_dist.plots import PLOT_KINDS, overview
from eadrm_dist.plots.dispatch import PLOT_FUNCTIONS


@pytest.fixture(scope="module")
def fitted():
    labels = {"compound": ("curve", np.arange(120) // 10), "cell_line": ("curve", np.arange(120) % 10)}
    return ed.fit(ed.simulate(120, seed=2).assign_coords(labels))


@pytest.fixture(scope="module")
def single_curve():
    dose = [0, 0.01, 0.1, 0.3, 1, 3, 10, 100, 1]
    response = [1, 0.98, 0.92, 0.76, 0.5, 0.26, 0.08, 0.02, 2]
    return ed.fit_curve(dose, response, [1] * 8 + [0], bounds={"slope": (0.3, 5)})


def get_lines_by_gid(ax):
    return {line.get_gid(): line for line in ax.lines}


def get_text(ax):
    legend_texts = ax.get_legend().get_texts() if ax.get_legend() else []
    return " ".join(text.get_text() for text in [*ax.texts, *legend_texts])


def test_one_curve_shows_its_fit_zero_dose_masked_point_and_ec50(single_curve):
    ax = single_curve.eadrm.plot()
    lines = get_lines_by_gid(ax)
    np.testing.assert_allclose(lines["fit"].get_ydata(), single_curve.eadrm.predict(lines["fit"].get_xdata()))
    assert lines["masked"].get_xydata().tolist() == [[1, 2]]
    assert lines["ec50"].get_xdata()[0] == single_curve["ec50"]
    zero = lines["points"].get_xdata()[0]
    assert zero < lines["break"].get_xdata()[0] < 0.01
    assert {label.get_position()[0]: label.get_text() for label in ax.get_xticklabels()}[zero] == "0"


def test_the_estimate_is_drawn_and_a_best_fit_that_differs(fitted):
    difference = abs(fitted.eadrm.predict([0.1, 1, 3], "best") - fitted.eadrm.predict([0.1, 1, 3])).max("dose")
    curve = fitted.isel(curve=difference.where(fitted["active"]).argmax("curve"))
    ax = curve.eadrm.plot()
    for name, layer in (("fit", "estimate"), ("best", "best")):
        x, y = get_lines_by_gid(ax)[name].get_data()
        np.testing.assert_allclose(y, curve.eadrm.predict(x, layer))
    assert f"95% CI {curve['ec50_low']:.3g} to" in get_text(ax)
    assert "best" not in get_lines_by_gid(ed.fit(curve, estimate="best").eadrm.plot())


def test_a_weak_curve_is_shown_on_the_whole_scale_with_its_reason():
    ax = ed.fit_curve([1, 2, 4, 8], [1, 0, 2, 1], response_type="inhibition", control=0, full_response=100).eadrm.plot()
    assert ax.get_ylim()[0] < 0 < 100 < ax.get_ylim()[1]
    assert "not a hit: no significant trend" in get_text(ax)
    assert "IC50 > 8" in get_text(ax)


def test_the_prior_shows_each_groups_plateau_and_noise():
    rng = np.random.default_rng(0)
    dose = np.geomspace(1e-3, 10, 9)
    plateau, noise = np.repeat([[20, 60], [2, 1]], 100, axis=1)[..., None]
    mean = plateau + (100 - plateau) / (1 + dose / 10 ** rng.normal(-1.5, 0.3, (200, 1)))
    coords = {"dose": dose, "assay": ("curve", np.repeat(["a", "b"], 100))}
    screen = xr.Dataset({"response": (("curve", "dose"), rng.normal(mean, noise))}, coords)
    rows = ed.fit(screen, control=100, full_response=0).eadrm.plot_prior().reshape(2, 4)
    for (levels_ax, _, hill_ax, noise_ax), expected in zip(rows, [(100, 20, 2), (100, 60, 1)], strict=True):
        peaks = [line.get_xdata()[line.get_ydata().argmax()] for line in (*levels_ax.lines, *hill_ax.lines)]
        np.testing.assert_allclose(peaks[:2], expected[:2], atol=2)
        assert np.exp(peaks[2]) == pytest.approx(1, abs=0.2)
        assert noise_ax.lines[0].get_ydata().mean() == pytest.approx(expected[2], rel=0.15)


def test_a_prior_that_was_not_learnt_is_not_drawn():
    panels = ed.fit_curve([1, 2, 4, 8], [1, 0.8, 0.3, 0], estimate="best", noise=0.1).eadrm.plot_prior()
    assert all("Not learnt" in get_text(ax) and not ax.lines for ax in panels)


def test_every_candidate_model_is_drawn(single_curve):
    ax = single_curve.eadrm.plot_candidates()
    assert len({tuple(line.get_ydata()) for line in ax.lines if line.get_gid() == "fit"}) == 5
    assert re.search(rf"{single_curve['model'].item()}: \S+ \(selected\)", get_text(ax))


@pytest.mark.parametrize(("curve_count", "panel_count"), [(1, 1), (4, 1), (7, 7), (120, 3)])
def test_plot_chooses_its_kind_by_curve_count(fitted, curve_count, panel_count):
    assert np.size(fitted.isel(curve=slice(curve_count)).chunk().eadrm.plot()) == panel_count


def test_censored_potencies_and_missing_fits_are_labelled(fitted):
    ax = fitted.eadrm.select(ec50_relation=">").isel(curve=0).eadrm.plot()
    assert "EC50 > 10 µM" in get_text(ax)
    assert "ec50" not in get_lines_by_gid(ax)
    assert "no fit: too few points" in get_text(ed.fit_curve([1], [1]).eadrm.plot())
    assert "No hit has an EC50" in get_text(fitted.eadrm.select(active=False).eadrm.plot_potency())


def test_a_large_screen_is_drawn_as_a_density(fitted, monkeypatch):
    monkeypatch.setattr(overview, "MAX_SCATTER_MARKERS", 10)
    ax = fitted.chunk(curve=50).eadrm.plot_volcano()
    assert [type(collection).__name__ for collection in ax.collections] == ["QuadMesh"]
    assert f" hit ({int(fitted['active'].sum())})" in get_text(ax)


def test_the_heat_map_colours_only_measured_potencies(fitted):
    image = fitted.chunk(curve=50).eadrm.plot_heatmap().images[-1].get_array().filled(np.nan)
    np.testing.assert_allclose(image.ravel(), fitted["ec50"].where(fitted["ec50_relation"] == "="))


def test_a_plate_map_shows_each_well_at_its_row_and_column():
    wells = {"well": ["A1", "B1", "A2", "B2", "C3", "C4", "C5", "C6"], "role": [*"nnpp", *"ssss"], "curve": "x"}
    table = pd.DataFrame(
        wells | {"plate": "P", "dose": [0] * 4 + [1, 2, 4, 8], "response": [99, 101, 1, 3, 90, 60, 30, 9]}
    )
    fitted = ed.fit(ed.read_table(table, negative="n", positive="p"))
    (ax,) = fitted.eadrm.plot_plates()
    assert ax.collections[0].get_array()[2, 2:6].tolist() == [90, 60, 30, 9]
    assert "Z′ = 0.91" in get_text(ax)
    assert fitted.eadrm.plot_z_prime().lines[0].get_ydata() == pytest.approx([0.913], abs=1e-3)


def test_a_label_is_not_parsed_as_mathtext(single_curve, tmp_path):
    single_curve.assign_coords(compound=r"$\nope{$ 5").eadrm.save_plot(tmp_path / "a.svg")
    assert r"$\nope{$ 5" in (tmp_path / "a.svg").read_text()


def test_a_pdf_takes_as_many_pages_as_it_needs(fitted, tmp_path):
    assert fitted.isel(curve=slice(17)).eadrm.save_plot(tmp_path / "a.pdf", "grid") == 2
    assert b"/Count 2" in (tmp_path / "a.pdf").read_bytes()


def test_the_command_line_offers_every_kind():
    assert set(PLOT_KINDS) == PLOT_FUNCTIONS.keys() - {"associations"}  # `eadrm associate` draws that


def test_grid_titles_are_truncated_to_their_panels(fitted):
    names = [f"WWW-{'M' * 30}-{index}" for index in range(6)]
    panels = fitted.isel(curve=slice(6)).assign_coords(curve=names).eadrm.plot_grid()
    panels[0].figure.draw_without_rendering()
    titles = [next(child for child in ax.get_children() if str(child).count("WWW")) for ax in panels]
    assert titles[0].get_text().endswith("-0")
    assert all(
        title.get_window_extent().x1 <= ax.get_window_extent().x1 for title, ax in zip(titles, panels, strict=True)
    )


@pytest.mark.parametrize("min_dose", [1.0e-6, 1.0001, 123456.0])
@pytest.mark.parametrize("ratio", [1.001, 1.6])
def test_close_ticks_have_distinct_labels(min_dose, ratio):
    ax = ed.fit_curve(np.geomspace(min_dose, min_dose * ratio, 6), [1, 0.9, 0.7, 0.3, 0.1, 0]).eadrm.plot()
    labels = [label.get_text() for label in ax.get_xticklabels()]
    assert len(set(labels)) == len(labels) > 1
