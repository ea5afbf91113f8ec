"""The minimum RSS of the four-parameter curve in the default domain, by brute force."""

import numpy as np
from scipy.ndimage import minimum_filter
from scipy.optimize import least_squares, lsq_linear

from benchmarks.peers.problem import CurveSample, evaluate_ll4
from eadrm_dist.core.points import FloatArray

GRID_SHAPE = (300, 30)  # ln location, ln slope
LOCAL_MINIMUM_COUNT = 8
REFINEMENT_COUNT = 30
STEP_SHRINK_FACTOR = 0.7
STENCIL = np.mgrid[-2:2:7j, -2:2:7j].reshape(2, 1, -1)


def compute_min_rss(sample: CurveSample) -> FloatArray:
    """Return the minimum RSS of each curve of `sample`."""
    problems = zip(sample.iter_curves(), *sample.compute_bounds(), strict=True)
    return np.array([_search_grid(*curve, lower, upper) for curve, lower, upper in problems])


def _search_grid(log_dose: FloatArray, response: FloatArray, lower: FloatArray, upper: FloatArray) -> float:
    """Score a dense grid of shapes, refine its best local minima on shrinking stencils, and return the least RSS."""
    min_shape, max_shape = (np.array([bounds[2], np.log(bounds[3])])[:, None, None] for bounds in (lower, upper))
    step = (max_shape - min_shape) / (np.reshape(GRID_SHAPE, (2, 1, 1)) - 1)
    shapes = min_shape + step * np.indices(GRID_SHAPE)
    rss = _compute_profile_rss(log_dose, response, shapes, lower[0], upper[0])
    is_minimum = rss == minimum_filter(rss, 3, mode="nearest")
    centres = shapes[:, is_minimum][:, rss[is_minimum].argsort()[:LOCAL_MINIMUM_COUNT], None]
    for iteration in range(REFINEMENT_COUNT):
        shapes = np.clip(centres + step * STEP_SHRINK_FACTOR**iteration * STENCIL, min_shape, max_shape)
        rss = _compute_profile_rss(log_dose, response, shapes, lower[0], upper[0])
        centres = np.take_along_axis(shapes, rss.argmin(axis=1)[None, :, None], axis=2)
    log_location, log_slope = centres[:, rss.min(axis=1).argmin(), 0]
    return min(rss.min(), _minimise_locally(log_dose, response, log_location, np.exp(log_slope), lower[:4], upper[:4]))


def _minimise_locally(
    log_dose: FloatArray, response: FloatArray, log_location: float, slope: float, lower: FloatArray, upper: FloatArray
) -> float:
    """Return the RSS that a local solver reaches from this shape. Unlike a grid, it can follow a narrow valley."""
    basis = evaluate_ll4(log_dose, 1, 0, log_location, slope)
    levels = lsq_linear(np.column_stack([basis, 1 - basis]), response, (lower[:2], upper[:2]), "bvls").x
    start = np.clip([*levels, log_location, slope], lower, upper)
    options = {"bounds": (lower, upper), "x_scale": "jac", "gtol": 1e-14}
    return 2 * least_squares(lambda values: evaluate_ll4(log_dose, *values) - response, start, **options).cost


@np.errstate(all="ignore")
def _compute_profile_rss(
    log_dose: FloatArray, response: FloatArray, shapes: FloatArray, min_level: float, max_level: float
) -> FloatArray:
    """Return the RSS of each of `shapes` with its best top and bottom: unconstrained, or else with one on a bound."""
    basis = evaluate_ll4(log_dose, 1, 0, shapes[0, ..., None], np.exp(shapes[1, ..., None]))
    mean_basis = basis.mean(axis=-1)
    mean_response = response.mean()
    point_count = len(response)
    basis = basis - mean_basis[..., None]
    response = response - mean_response
    min_level, max_level = min_level - mean_response, max_level - mean_response
    basis_ss = np.einsum("...i,...i", basis, basis)
    cross_product = basis @ response

    def solve_level(mean_weight: FloatArray, sign: int, other_level: float) -> FloatArray:
        """Return the best level of the end that has `mean_weight`, with the other end fixed at `other_level`."""
        numerator = sign * cross_product - point_count * mean_weight * other_level
        return other_level + numerator / (basis_ss + point_count * mean_weight**2)

    candidates = [((1 - mean_basis) * cross_product / basis_ss, -mean_basis * cross_product / basis_ss)]
    for bound in (min_level, max_level):
        candidates += [(solve_level(mean_basis, 1, bound), bound), (bound, solve_level(1 - mean_basis, -1, bound))]
    min_rss = np.full(basis_ss.shape, np.inf)
    for levels in candidates:
        top, bottom = (np.clip(level, min_level, max_level) for level in levels)
        height = top - bottom
        offset = bottom + height * mean_basis
        rss = response @ response - 2 * height * cross_product + height**2 * basis_ss + point_count * offset**2
        min_rss = np.fmin(min_rss, rss)
    return np.maximum(min_rss, 0)
