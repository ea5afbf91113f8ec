import numpy as np
import pytest
import xarray as xr

import eadrm_dist as ed
from tests.screens import evaluate_hill


def test_responses_scatter_about_the_true_curves():
    screen = ed.simulate(5000, doses=6, replicates=2, seed=3)
    true_mean = evaluate_hill(
        screen.dose, screen.true_location.fillna(1), screen.true_slope.fillna(1), screen.true_top, screen.true_bottom
    )
    residuals = screen.response - true_mean.where(screen.true_active, 1)
    assert dict(residuals.sizes) == {"curve": 5000, "dose": 6, "replicate": 2}
    np.testing.assert_allclose(
        [residuals.mean(), residuals.std(), screen.true_active.mean() / 10], [0, 0.05, 0.06], atol=2e-3
    )


def test_values_depend_on_the_seed_but_not_on_chunks():
    xr.testing.assert_identical(ed.simulate(9000, chunks=1700).compute(), ed.simulate(9000))
    assert (ed.simulate(10, seed=1).response != ed.simulate(10).response).all()


def test_a_screen_larger_than_memory_streams():
    assert ed.simulate(10**9).response[-1].notnull().all()


def test_invalid_sizes_are_rejected():
    with pytest.raises(ed.InputError, match="curves must be"):
        ed.simulate(0)
