"""Overlays, the shared axis of a grid, and the points that the estimate leaves out."""

import numpy as np
import pytest
import xarray as xr

import eadrm_dist as ed
from eadrm_dist.errors import InputError
from eadrm_dist.plots.curves import SERIES_STYLES

DOSE = np.geomspace(0.001, 100, 11)
SCALE = {"control": 100, "full_response": 0}


def simulate_responses(ec50s, replicate_count=3):
    """Return viabilities in percent, as (curve, dose, replicate)."""
    mean = 100 / (1 + DOSE / np.array(ec50s)[:, None])
    return np.random.default_rng(0).normal(mean[..., None], 2, (*mean.shape, replicate_count))


def fit_responses(response, **settings):
    return ed.fit(xr.Dataset({"response": (("curve", "dose", "replicate"), response)}, {"dose": DOSE}), **settings)


def get_lines(ax, gid):
    return [line for line in ax.lines if line.get_gid() == gid]


def test_an_overlay_shows_the_mean_and_sd_of_the_replicates():
    response = simulate_responses([0.1, 1])
    response[0, 3, :2] = np.nan  # one replicate has no SD
    ax = fit_responses(response).eadrm.plot_overlay()
    for curve, means, error_bars in zip(response, get_lines(ax, "points"), ax.containers, strict=True):
        np.testing.assert_allclose(means.get_xydata(), np.c_[DOSE, np.nanmean(curve, axis=1)])
        bar_ends = np.array(error_bars.lines[2][0].get_segments())[..., 1]
        expected_sd = curve.std(axis=1, ddof=1)
        np.testing.assert_allclose(np.ptp(bar_ends, axis=1) / 2, expected_sd[np.isfinite(expected_sd)])
        assert ax.get_ylim()[0] <= bar_ends.min() < bar_ends.max() <= ax.get_ylim()[1]


@pytest.mark.parametrize("measure", ["ec50", "ic50"])
def test_an_overlay_lists_potencies_with_their_limits(measure):
    fitted = fit_responses(simulate_responses([0.1, np.inf]), **SCALE).assign_coords(curve=["potent", "inert"])
    legend = fitted.eadrm.plot_overlay(measure=measure).get_legend()
    value, low, high = (fitted[measure + suffix][0].item() for suffix in ("", "_low", "_high"))
    assert legend.get_title().get_text() == f"{measure.upper()} (95% CI)"
    assert [text.get_text() for text in legend.get_texts()] == [
        f"potent: {value:.3g} ({low:.3g} to {high:.3g})",
        "inert: not a hit" if measure == "ec50" else "inert: > 100",
    ]
    with pytest.raises(InputError, match="no gr50"):
        fitted.eadrm.plot_overlay(measure="gr50")


def test_overlaid_curves_differ_without_colour_and_without_lines():
    assert len({(series.marker, series.line_style) for series in SERIES_STYLES}) == len(SERIES_STYLES)
    assert len({(series.marker, series.colour) for series in SERIES_STYLES}) == len(SERIES_STYLES)


@pytest.mark.parametrize(("factor", "offset"), [(4, 0), (1e4, 0), (1, -300)])
@pytest.mark.parametrize("curve_count", [2, 4])
def test_a_wild_curve_gets_its_own_axis_in_a_grid(curve_count, factor, offset):
    response = simulate_responses(np.geomspace(0.1, 1, curve_count))
    response[-1] = response[-1] * factor + offset
    *limits, wild_limits = (ax.get_ylim() for ax in fit_responses(response).eadrm.plot_grid(band=False))
    assert len(set(limits)) == 1
    assert np.ptp(limits[0]) < 140
    assert wild_limits[0] < response[-1].min() < response[-1].max() < wild_limits[1]


@pytest.mark.parametrize("plot_name", ["plot_curve", "plot_overlay"])
def test_a_gross_error_is_marked_at_the_edge_and_does_not_flatten_its_curve(plot_name):
    response = simulate_responses([0.3])
    response[0, 6, 1] = 5000
    ax = getattr(fit_responses(response).eadrm, plot_name)()
    (gross_errors,) = get_lines(ax, "gross_errors")
    assert gross_errors.get_xdata() == pytest.approx([DOSE[6]])
    assert gross_errors.get_ydata()[0] < ax.get_ylim()[1] < 130
    assert get_lines(ax, "points")[0].get_ydata().max() < 130
    assert "↑ 5000" in [text.get_text() for text in ax.texts]


def test_the_estimate_of_a_bell_ends_near_its_peak():
    fall, recovery = simulate_responses([0.02, 10])
    fitted = fit_responses(np.array([fall + 100 - recovery, fall]), **SCALE)
    bell_ax, sigmoid_ax = fitted.eadrm.plot_grid()
    dose, response = get_lines(bell_ax, "fit")[0].get_data()
    assert 0.1 < dose[np.isfinite(response)].max() < 3.2
    assert len(get_lines(bell_ax, "points")[0].get_xdata()) == fall.size
    assert np.isfinite(get_lines(sigmoid_ax, "fit")[0].get_ydata()).all()
