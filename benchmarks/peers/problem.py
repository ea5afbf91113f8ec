"""The log-logistic problem that every tool solves, written independently of the package's formulas.

A solution is a row of top, bottom, ln location, slope and asymmetry.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import xarray as xr
from scipy.special import expit

from eadrm_dist.core.points import BoolArray, FloatArray
from eadrm_dist.core.screen import Screen

LOG_OF_ZERO = -1e4  # finite, so that derivatives are too
MIN_DISTINCT_DOSES = 4
SLOPE_COLUMN = 3
BOUNDS_RELATIVE_TOLERANCE = 1e-9


def evaluate_ll4(log_dose: Any, top: Any, bottom: Any, log_location: Any, slope: Any) -> Any:
    """Return the response of the four-parameter log-logistic curve at `log_dose`."""
    return bottom + (top - bottom) * expit(slope * (log_location - log_dose))


def evaluate_ll5(log_dose: Any, top: Any, bottom: Any, log_location: Any, slope: Any, asymmetry: Any) -> Any:
    """Return the response of the five-parameter log-logistic curve at `log_dose`."""
    return bottom + (top - bottom) * evaluate_ll4(log_dose, 1, 0, log_location, slope) ** asymmetry


def append_unit_asymmetry(parameters: Any) -> FloatArray:
    """Convert rows of the four ll4 `parameters` to solutions."""
    return np.column_stack([parameters, np.ones(len(parameters))])


def get_solutions(fitted: xr.Dataset) -> FloatArray:
    """Return the best fit of each curve of `fitted` as a solution."""
    columns = fitted["top"], fitted["bottom"], np.log(fitted["location"]), fitted["slope"], fitted["asymmetry"]
    return np.column_stack(columns)


class CurveSample(NamedTuple):
    """Doses and responses as (curve, point), both NaN where a point is missing."""

    dose: FloatArray
    response: FloatArray

    @classmethod
    def from_screen(cls, screen: xr.Dataset) -> Self:
        """Take the curves of `screen` that can determine four parameters. Weights only mask points."""
        points = Screen.from_dataset(screen).read_points()
        dose, response = (np.where(points.valid_mask, values, np.nan) for values in (points.dose, points.response))
        distinct_dose_count = 1 + (np.diff(np.sort(dose)) > 0).sum(axis=1)
        has_variation = (np.diff(np.sort(response)) > 0).any(axis=1)
        return cls(dose, response).take_curves((distinct_dose_count >= MIN_DISTINCT_DOSES) & has_variation)

    @property
    def curve_count(self) -> int:
        """The number of curves."""
        return len(self.response)

    @property
    def log_dose(self) -> FloatArray:
        """The natural logarithm of each dose, with `LOG_OF_ZERO` for a zero dose."""
        with np.errstate(divide="ignore"):
            return np.maximum(np.log(self.dose), LOG_OF_ZERO)

    @property
    def total_sum_of_squares(self) -> FloatArray:
        """Each curve's sum of squares about its mean."""
        return np.nansum((self.response - np.nanmean(self.response, axis=1, keepdims=True)) ** 2, axis=1)

    def take_curves(self, rows: Any) -> Self:
        """Return the curves at `rows`."""
        return type(self)(self.dose[rows], self.response[rows])

    def iter_curves(self) -> Iterator[tuple[FloatArray, FloatArray]]:
        """Yield each curve's log doses and responses, without its missing points."""
        for log_dose, response in zip(self.log_dose, self.response, strict=True):
            is_measured = np.isfinite(response)
            yield log_dose[is_measured], response[is_measured]

    def to_screen(self) -> xr.Dataset:
        """Return the curves as a screen, with one row of doses if all curves share it."""
        dims = ("curve", "point")
        dose = ("point", self.dose[0]) if (self.dose == self.dose[0]).all() else (dims, self.dose)
        return xr.Dataset({"dose": dose, "response": (dims, self.response)})

    @np.errstate(all="ignore")
    def compute_rss(self, solutions: FloatArray) -> FloatArray:
        """Return the residual sum of squares of each curve's solution, or NaN where a tool failed."""
        residual = self.response - evaluate_ll5(self.log_dose, *solutions.T[..., None])
        return np.sum(residual**2, axis=1, where=np.isfinite(self.response))

    def compute_r2(self, solutions: FloatArray) -> FloatArray:
        """Return the R² of each curve's solution."""
        return 1 - self.compute_rss(solutions) / self.total_sum_of_squares

    def compute_initial_guesses(self) -> FloatArray:
        """Return ll4 starting values: the mean response at each end, the log dose nearest half way, and slope 1."""
        end_doses = (extreme(self.dose, axis=1, keepdims=True) for extreme in (np.nanmin, np.nanmax))
        top, bottom = (np.mean(self.response, axis=1, where=self.dose == end_dose) for end_dose in end_doses)
        distance = np.where(self.dose > 0, np.abs(self.response - (top + bottom)[:, None] / 2), np.inf)
        log_location = self.log_dose[np.arange(self.curve_count), distance.argmin(axis=1)]
        return np.column_stack([top, bottom, log_location, np.ones(self.curve_count)])

    def compute_bounds(self) -> tuple[FloatArray, FloatArray]:
        """Return the lower and the upper bounds of the package's default domain, for a positive slope."""
        log_dose = np.where(self.dose > 0, self.log_dose, np.nan)
        min_log_dose, max_log_dose = np.nanmin(log_dose, axis=1), np.nanmax(log_dose, axis=1)
        min_response, max_response = np.nanmin(self.response, axis=1), np.nanmax(self.response, axis=1)
        margin = 10 * (max_response - min_response)
        min_level, max_level = np.minimum(0, min_response - margin), np.maximum(0, max_response + margin)
        max_slope = np.maximum(10, 50 / (max_log_dose - min_log_dose))
        lower = min_level, min_level, min_log_dose - np.log(100), 0.05, 0.1
        upper = max_level, max_level, max_log_dose + np.log(100), max_slope, 10
        return np.column_stack(np.broadcast_arrays(*lower)), np.column_stack(np.broadcast_arrays(*upper))

    def is_within_bounds(self, solutions: FloatArray) -> BoolArray:
        """Return whether each curve's solution lies in the default domain, with a slope of either sign."""
        lower, upper = self.compute_bounds()
        values = solutions.copy()
        values[:, SLOPE_COLUMN] = np.abs(values[:, SLOPE_COLUMN])
        tolerance = BOUNDS_RELATIVE_TOLERANCE * (upper - lower)
        return ((values >= lower - tolerance) & (values <= upper + tolerance)).all(axis=1)
