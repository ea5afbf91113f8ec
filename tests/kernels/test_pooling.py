"""The pooling of replicates, against pandas."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eadrm_dist.core.points import Points
from eadrm_dist.fitting.batch import iter_batches


@pytest.mark.parametrize(
    ("repeated_doses", "expected_dose_count"),
    [(np.float32([1 / 3, 10.1]), 2), ([0.333, 10.1], 2), ([1.0003 / 3, 10.103], 2), ([1.00056 / 3, 10.2], 4)],
)
def test_doses_that_differ_by_rounding_are_pooled(repeated_doses, expected_dose_count):
    dose = np.array([[1 / 3, 10.1, *repeated_doses], [4, 3, 2, 1]])
    batches = iter_batches(Points(dose, dose, np.ones((1, 4))))
    assert {row: batch.dose_count for batch in batches for row in batch.rows} == {0: expected_dose_count, 1: 4}


def test_a_dense_series_keeps_its_doses():
    dose = np.linspace(2, 1, 100_000)[None]
    (batch,) = iter_batches(Points(dose, dose, np.ones_like(dose)))
    np.testing.assert_array_equal(batch.dose.T, dose[:, ::-1])


@given(seed=st.integers(0, 2**32), point_count=st.sampled_from([12, 300]))
def test_pooled_means_and_pure_error_match_pandas(seed, point_count):
    rng = np.random.default_rng(seed)
    dose = rng.choice([0, 1, 2, 5, 10, np.nan], (9, point_count))
    response = np.where(rng.random(dose.shape) < 0.2, np.inf, rng.normal(1e3, 1, dose.shape))
    weight = rng.choice([0, 1, 2.5], dose.shape)
    points = Points(dose, response, weight)
    pooled_rows = []
    for batch in iter_batches(points):
        for column, row in enumerate(batch.rows):
            table = pd.DataFrame({"x": dose[row], "y": response[row], "w": weight[row]})
            valid = table.query("x >= 0 & y < inf & w > 0")
            means = (valid.y * valid.w).groupby(valid.x).sum() / valid.w.groupby(valid.x).sum()
            pure_error_ss = valid.w @ (valid.y - valid.x.map(means)) ** 2
            np.testing.assert_array_equal(batch.dose[:, column], means.index)
            np.testing.assert_allclose(batch.mean[:, column], means)
            assert batch.pure_error_ss[column] == pytest.approx(pure_error_ss, abs=1e-9)
            assert batch.point_count[column] == len(valid)
            pooled_rows.append(row)
    assert sorted(pooled_rows) == list(np.flatnonzero(points.valid_mask.any(axis=1)))
