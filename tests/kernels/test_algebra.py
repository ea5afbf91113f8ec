"""The small linear solvers, against SciPy."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import lsq_linear

from eadrm_dist.kernels import algebra


@given(seed=st.integers(0, 2**32), unknown_count=st.integers(1, 3))
def test_the_bounded_solution_matches_scipy(seed, unknown_count):
    rng = np.random.default_rng(seed)
    regressors = rng.normal(size=(6, unknown_count))
    target = rng.normal(size=6)
    lower, upper = np.sort(rng.normal(0, 0.5, (2, unknown_count)), axis=0)
    system = list(np.sum(algebra.compute_normal_equation_terms(list(regressors.T), target, 1.0), axis=1))
    solution = algebra.solve_bounded_system(*algebra.unpack_system(system, unknown_count), list(lower), list(upper))
    np.testing.assert_allclose(solution, lsq_linear(regressors, target, (lower, upper), "bvls").x, atol=1e-9)
