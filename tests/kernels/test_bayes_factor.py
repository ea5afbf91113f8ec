"""The kernel of the Bayes factor, and its regression on the grid of shapes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from eadrm_dist.core.points import Points
from eadrm_dist.inference.effect_model import EffectModel, build_shape_grid
from eadrm_dist.inference.noise import VariancePrior
from eadrm_dist.kernels.bayes_factor import POSITION_STEPS

NOISE_SD = 0.05
MODEL = EffectModel(VariancePrior.from_lognormal(NOISE_SD**2, 0.3))


@pytest.mark.parametrize("dose_row_count", [1, 20_000])
def test_a_curves_evidence_does_not_depend_on_the_previous_curve(dose_row_count):
    random = np.random.default_rng(0)
    shape = (20_000, 14)
    dose = random.choice([0, 0.01, 0.1, 0.3, 1, 3, 10, 100], (dose_row_count, shape[1]))
    response = random.integers(0, 2, (shape[0], 1)) / (1 + dose) + NOISE_SD * random.standard_t(2, shape)
    response[random.random(shape) < random.random((shape[0], 1)) ** 3] = np.nan
    points = Points(dose, response, random.uniform(0.5, 2, shape))
    order = random.permutation(shape[0])

    evidence, outliers = MODEL.evaluate(points)
    shuffled_evidence, shuffled_outliers = MODEL.evaluate(points.take_curves(order))
    assert_array_equal(shuffled_evidence, np.array(evidence)[:, order])
    assert_array_equal(shuffled_outliers, outliers[order])


def test_the_shapes_of_the_grid_are_recovered_from_their_values():
    positions = np.arange(1, POSITION_STEPS + 2, 4)
    response = 3 - 2 * build_shape_grid().values[positions].T.astype(float)
    dose = np.geomspace(0.001, 10, len(positions))[None]
    model = EffectModel(VariancePrior.from_lognormal(1e-6, 0.3))

    evidence, outliers = model.evaluate(Points(dose, response, np.ones_like(dose)))
    shape = build_shape_grid().values[positions][:, evidence.shape_index.astype(int)]
    is_whole = ~outliers.any(axis=1)  # a steep step at an end dose looks like a gross error
    assert is_whole.mean() > 0.95
    assert_allclose((evidence.baseline + evidence.height * shape).T[is_whole], response[is_whole], atol=0.01)
