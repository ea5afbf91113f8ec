import numpy as np
import pytest
import xarray as xr

import eadrm_dist as ed
from eadrm_dist.analysis.curve_classes import CurveActivity, classify_activity, curve_class

DOSE = np.geomspace(1e-3, 100, 11)


def compute_hill(height, ec50):
    return height / (1 + (ec50 / DOSE) ** 1.5)


@pytest.mark.parametrize(("scale", "settings"), [(1, {}), (1, {"control": 0}), (0.01, {"control": 1})])
def test_fitted_curves_get_their_classes(scale, settings):
    cases = [
        (1.1, compute_hill(100, 0.3)),
        (-1.1, compute_hill(-100, 0.3)),
        (-1.2, compute_hill(-50, 0.3)),
        (-1.3, compute_hill(-100, 0.3) + 20 * (-1) ** np.arange(11)),
        (1.4, compute_hill(25, 0.3)),
        (-2.1, compute_hill(-100, 25)),
        (2.2, compute_hill(60, 25)),
        (-3, -70 * (DOSE > 50)),
        *[(4, 0 * DOSE)] * 30,
    ]
    expected, means = zip(*cases, strict=True)
    response = scale * np.random.default_rng(0).normal(means, 1) + settings.get("control", 0)
    screen = xr.Dataset({"response": (("curve", "dose"), response)}, {"dose": DOSE})
    fitted = ed.fit(screen, models="ll4", noise=scale, **settings)
    assert tuple(curve_class(fitted, good_r2=0.9).values) == expected
    assert list(curve_class(fitted, full_effect=40 * scale)[2:5]) == [-1.1, -1.1, 1.1]
    assert list(curve_class(fitted, sd_percent=4)[2:5]) == [-1.1, -1.1, 1.1]


@pytest.mark.parametrize(
    ("baseline", "height", "is_significant", "expected"),
    [
        (0, -6.5, True, -1.1),
        (0, -5.5, True, -1.2),
        (0, -2.5, True, -1.4),
        (0, -1.5, True, 4),
        (0, -6.5, False, -1.3),
        (0, -5.5, False, -1.4),
        (0, -2.5, False, 4),
        (-2, -5.5, True, -1.2),  # the efficacy counts from the offset baseline
        (-7, -4, True, 5),
        (-4, -1, False, 5),
        (5, -3.5, True, 5),
    ],
)
def test_thresholds_are_in_classification_sds(baseline, height, is_significant, expected):
    columns = baseline + compute_hill(height, 0.3)[:, None], DOSE[:, None] > 0.3
    activity = CurveActivity(*columns, np.array([baseline]), np.array([baseline + height]), np.array([is_significant]))
    assert classify_activity(activity, 3) == [expected]


def test_fractions_and_percentages_of_an_unknown_scale_get_the_same_classes():
    screen = ed.simulate(100, doses=10, noise=0.03)
    fraction, percent = (
        curve_class(ed.fit(screen.assign(response=(full_scale * (1 - screen.response)).drop_attrs())))
        for full_scale in (1, 100)
    )
    assert (percent == 1.1).any()
    np.testing.assert_array_equal(fraction, percent)
