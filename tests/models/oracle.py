"""Simulated curves for any model, and their optima by multistart least squares in SciPy."""

import numpy as np
import xarray as xr
from scipy.optimize import least_squares

import eadrm_dist as ed
from eadrm_dist.core.points import FloatArray
from eadrm_dist.models.curves import Curves
from eadrm_dist.models.family import Model
from eadrm_dist.models.parameters import DataExtent
from eadrm_dist.settings import Settings

EXTENT = DataExtent(*np.array([1e-3, 10.0, 0.0, 1.0]))
NOISE_SD = 0.05
SAMPLE_COUNT = 20_000  # random shapes per direction of the slope
START_COUNT = 12  # local fits, which start from the best of those shapes
MIN_START_DISTANCE = 0.15  # between any two starts, as a fraction of the domain
MAX_RSS_RATIO = 1.01


def draw_typical_parameters(model: Model, curve_count: int, rng: np.random.Generator) -> dict[str, FloatArray]:
    """Draw the parameters of curves with a clear effect at doses from 0.001 to 10."""
    location = 10 ** rng.uniform(-2.5, 0.5, curve_count)
    values = {
        "top": rng.uniform(0.8, 1.2, curve_count),
        "bottom": rng.uniform(0, 0.4, curve_count),
        "location": location,
        "slope": rng.lognormal(0.5, 0.4, curve_count) * rng.choice(model.family.directions, curve_count),
        "asymmetry": rng.lognormal(0, 0.7, curve_count),
        "scale": rng.uniform(0.8, 1.2, curve_count),
        "rate": -1 / location,
        "hormesis": rng.uniform(-0.5, 2, curve_count),
        "hormesis_rate": rng.uniform(-0.5, 2, curve_count) / location,
        "loss_ratio": 10 ** rng.uniform(1.5, 2.5, curve_count),
        "loss_slope": rng.lognormal(0.5, 0.4, curve_count),
    }
    values |= {name: np.full(curve_count, value) for name, value in model.pinned.items()}
    for parameter in model.family.parameters:
        if parameter.name not in values:  # draw from the middle of its warped domain
            warp = getattr(parameter, "warp", np.asarray)
            unwarp = getattr(parameter, "unwarp", np.asarray)
            lower, upper = map(warp, parameter.domain(EXTENT))
            values[parameter.name] = unwarp(lower + (upper - lower) * rng.uniform(0.35, 0.65, curve_count))
    parameters = {parameter.name: values[parameter.name] for parameter in model.family.parameters}
    return parameters | model.family.canonicalise_parameters(values, ())


def make_mixed_screen(model: Model, curve_count: int, dose_count: int) -> xr.Dataset:
    """Make a screen whose even rows follow `model`. The odd rows come from `simulate`: `ll4` curves and pure noise."""
    rng = np.random.default_rng(1)
    screen = ed.simulate(curve_count, dose_count, seed=1, noise=NOISE_SD)[["response"]].drop_attrs()
    even_rows = screen.response.values[::2]
    truth = Curves(model.family, draw_typical_parameters(model, len(even_rows), rng), Settings())
    even_rows[:] = rng.normal(truth.predict_response(screen.dose.values[:, None]).T, NOISE_SD)
    return screen


class MultistartFit:
    """Minimises one curve's RSS in the default domain. It uses the package's formulas, but none of its search."""

    def __init__(self, model: Model, dose: FloatArray, response: FloatArray) -> None:
        self.family = model.family
        self.response = response
        self.coefficient_count = len(model.family.coefficients)
        self.covariates = self.family.compute_covariates(dose[:, None], 1.0, Settings())
        extent = DataExtent(dose[dose > 0].min(), dose.max(), response.min(), response.max())
        bounds = [
            [model.pinned.get(coefficient.name, bound) for bound in coefficient.domain(extent)]
            for coefficient in self.family.coefficients
        ]
        bounds += [[gene.warp(bound) for bound in gene.domain(extent)] for gene in self.family.genes]
        self.lower, self.upper = np.array(bounds).T
        self.is_free = self.lower < self.upper

    def find_min_rss(self) -> float:
        """Return the lowest RSS of the local fits from all starts."""
        return min(
            self._fit_locally(start, direction)
            for direction in self.family.directions
            for start in self._select_starts(direction)
        )

    def _select_starts(self, direction: int) -> list[FloatArray]:
        """Select the best mutually distant random shapes, each with its least-squares coefficients."""
        count = self.coefficient_count
        positions = np.random.default_rng(0).uniform(-0.05, 1.05, (SAMPLE_COUNT, len(self.lower))).clip(0, 1)
        values = self.lower + positions * (self.upper - self.lower)
        terms = self.family.compute_terms(self.covariates, self.family.compute_shape([*values.T[count:]], direction))
        design = np.transpose(terms[:count]) * self.is_free[:count]
        normal_matrix = design.mT @ design + 1e-12 * np.eye(count)
        values[:, :count] = np.linalg.solve(normal_matrix, design.mT @ self.response[:, None])[..., 0]
        values = values.clip(self.lower, self.upper)
        rss = (((design @ values[:, :count, None])[..., 0] - self.response) ** 2).sum(axis=1)
        rss[~self._is_feasible(values.T)] = np.inf
        starts: list[FloatArray] = []
        while len(starts) < START_COUNT // len(self.family.directions) and np.isfinite(rss).any():
            best_index = rss.argmin()
            starts.append(values[best_index])
            rss[np.abs(positions - positions[best_index])[:, count:].max(axis=1) < MIN_START_DISTANCE] = np.inf
        return starts

    def _is_feasible(self, values: FloatArray) -> np.ndarray:
        return np.asarray(values[0] >= values[1]) | (not self.family.ordered)

    def _fit_locally(self, start: FloatArray, direction: int) -> float:
        count = self.coefficient_count
        values = start.copy()

        def compute_jacobian(free_values: FloatArray) -> FloatArray:
            values[self.is_free] = free_values
            shape = self.family.compute_shape([*values[count:]], direction)
            terms = self.family.compute_terms(self.covariates, shape)
            gene_gradient = self.family.compute_gradient(self.covariates, shape, terms, [*values[:count]])
            return np.hstack([*terms[:count], *gene_gradient])

        result = least_squares(
            lambda free_values: compute_jacobian(free_values)[:, :count] @ values[:count] - self.response,
            start[self.is_free],
            lambda free_values: compute_jacobian(free_values)[:, self.is_free],
            (self.lower[self.is_free], self.upper[self.is_free]),
            ftol=1e-6,
            max_nfev=150,
        )
        return 2 * result.cost if self._is_feasible(values) else np.inf


def compute_rss_ratios(model: Model, curve_count: int, dose_count: int) -> FloatArray:
    """Compute the package's RSS divided by SciPy's, for each curve of a mixed screen."""
    screen = make_mixed_screen(model, curve_count, dose_count)
    min_rss = [MultistartFit(model, screen.dose.values, response).find_min_rss() for response in screen.response.values]
    return ed.fit(screen, models=[model.name]).rss.values / min_rss
