import numpy as np
import pytest
import xarray as xr
from scipy import stats
from scipy.spatial import KDTree

import eadrm_dist as ed
from eadrm_dist.errors import InputError


def make_scan(feature_count):
    """Return the tests of two compounds, with a true association of each sign and one skipped test."""
    rng = np.random.default_rng(0)
    z = rng.normal(size=(2, feature_count))
    z[1, 3] = 9
    z[0, 5] = -7
    p_value = 2 * stats.norm.sf(np.abs(z))
    effect = z * rng.uniform(0.05, 0.1, z.shape)
    results = {"effect": effect, "p_value": p_value, "q_value": stats.false_discovery_control(p_value, axis=None)}
    variables = {name: (("compound", "feature"), values.reshape(z.shape)) for name, values in results.items()}
    scan = xr.Dataset(variables, {"compound": ["a", r"$\b$"], "feature": np.arange(feature_count)})
    scan.p_value[0, 0] = scan.q_value[0, 0] = scan.effect[0, 0] = np.nan
    return scan.assign(sample_count=xr.full_like(scan.effect, 50, int))


def get_markers(ax):
    return np.vstack([collection.get_offsets() for collection in ax.collections])


def test_the_volcano_shows_every_test_the_threshold_and_the_top_names():
    scan = make_scan(100)
    ax = scan.transpose().eadrm.plot_associations(top=2)
    ax.figure.draw_without_rendering()  # fails if a name is parsed as mathtext
    np.testing.assert_allclose(np.sort(get_markers(ax)[:, 0]), np.sort(scan.effect.to_series().dropna()))
    (threshold,) = (line.get_ydata()[0] for line in ax.lines if line.get_gid() == "threshold")
    np.testing.assert_array_equal(-np.log10(scan.p_value) >= threshold, scan.q_value < 0.05)
    names = [text.get_text().partition(" (q")[0] for text in ax.get_legend().get_texts()]
    assert names == [r"1. \$\b\$ · 3", "2. a · 5"]


def test_many_tests_are_thinned_without_a_visible_loss():
    scan = make_scan(100_000)
    ax = scan.eadrm.plot()
    markers = ax.transLimits.transform(get_markers(ax))
    tests = scan.to_dataframe().dropna()
    distances, _ = KDTree(markers).query(ax.transLimits.transform(np.c_[tests.effect, -np.log10(tests.p_value)]))
    assert len(markers) < len(tests) / 10
    assert distances.max() < 0.005


def test_coinciding_tests_with_a_p_value_of_zero_get_separate_ranks():
    scan = make_scan(20).assign(p_value=lambda scan: 0 * scan.p_value, q_value=lambda scan: 0 * scan.q_value)
    ax = scan.assign(effect=xr.ones_like(scan.effect)).eadrm.plot_associations(top=20)
    assert np.isfinite(get_markers(ax)).all()
    assert len({tuple(text.get_position()) for text in ax.texts if text.get_text().isdigit()}) == 20


def test_scans_without_discoveries_or_tests_say_so():
    scan = make_scan(20)
    assert "0 of 2 tests" in scan.isel(feature=1).eadrm.plot_volcano().texts[0].get_text()
    assert "No feature" in scan.isel(compound=0, feature=0).eadrm.plot_associations().texts[0].get_text()


def test_invalid_arguments_are_rejected():
    with pytest.raises(InputError, match="fdr=5"):
        make_scan(20).eadrm.plot_associations(fdr=5)
    with pytest.raises(InputError, match="scan_associations"):
        ed.simulate(2).eadrm.plot_associations()
