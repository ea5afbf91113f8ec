import numpy as np
import pytest

import eadrm_dist as ed
from benchmarks.peers.optimum import compute_min_rss
from benchmarks.peers.problem import CurveSample, evaluate_ll4
from benchmarks.peers.scoring import compute_optimal_fractions
from benchmarks.peers.tools import MissingPeerError, fit_with_r

DOSE = np.geomspace(1e-3, 10, 8)[None]


def test_brute_force_agrees_with_the_package():
    sample = CurveSample.from_screen(ed.simulate(40, seed=1))
    np.testing.assert_allclose(compute_min_rss(sample), ed.fit(sample.to_screen(), models=["ll4"]).rss, rtol=1e-2)


def test_a_fit_outside_the_domain_may_reach_the_threshold_but_does_not_define_it():
    too_steep = np.array([[1.0, 0.0, np.log(0.05), 40.0, 1.0]])
    sample = CurveSample(DOSE, evaluate_ll4(np.log(DOSE), *too_steep[0, :4]))
    fitted = ed.fit(sample.to_screen(), models=["ll4"])
    best_within_bounds = np.column_stack([fitted.top, fitted.bottom, np.log(fitted.location), fitted.slope, [1.0]])
    too_shallow = too_steep * [1, 1, 1, 0.02, 1]
    failed = too_steep * np.nan
    assert compute_optimal_fractions(sample, [too_steep, best_within_bounds, too_shallow, failed]) == [1, 1, 0, 0]


def test_a_missing_peer_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(MissingPeerError, match="Rscript"):
        fit_with_r("drc", CurveSample(DOSE, DOSE))
