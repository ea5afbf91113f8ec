"""Other estimators of potency. Each takes arrays of (curve, point), and returns the ll4 parameters of each curve."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from benchmarks.peers.problem import CurveSample, evaluate_ll4
from benchmarks.peers.tools import fit_with_r, require_r_package
from eadrm_dist.core.points import FloatArray

SLOPE_BOUNDS = (0.3, 5.0)


def fit_bounded_scipy(
    dose: FloatArray, response: FloatArray, untreated: FloatArray, plateau_bounds: tuple[float, float]
) -> FloatArray:
    """Fit with SciPy from three starts, with the top fixed at `untreated` and the other parameters bounded."""
    parameters = np.empty((len(response), 4))
    for row, (doses, responses, top) in enumerate(zip(dose, response, untreated, strict=True)):
        x = np.log(doses[doses > 0])
        y = responses[doses > 0] / top
        bounds = (
            [plateau_bounds[0], x.min() - np.log(100), SLOPE_BOUNDS[0]],
            [plateau_bounds[1], x.max() + np.log(100), SLOPE_BOUNDS[1]],
        )
        fits = [
            least_squares(
                _compute_residuals, [np.clip(y[x.argmax()], *plateau_bounds), start, 1.0], bounds=bounds, args=(x, y)
            )
            for start in np.quantile(x, [0.15, 0.55, 0.95])
        ]
        plateau, *shape = min(fits, key=lambda fit: fit.cost).x
        parameters[row] = top, plateau * top, *shape
    return parameters


def _compute_residuals(parameters: FloatArray, log_dose: FloatArray, response: FloatArray) -> FloatArray:
    return evaluate_ll4(log_dose, 1.0, *parameters) - response


def fit_drc(dose: FloatArray, response: FloatArray) -> FloatArray:
    """Fit with R's `drm` and `LL.4`, at their default settings."""
    return fit_with_r("drc", CurveSample(dose, response))[0][:, :4]


def fit_multilevel(dose: FloatArray, response: FloatArray, cell_line: np.ndarray, drug: np.ndarray) -> FloatArray:
    """Fit GDSC's logistic from 1 to 0 (Vis and others 2016) to all curves at once, with R's `nlme`."""
    require_r_package("nlme")
    max_dose = dose.max(axis=1)
    point_count = dose.shape[1]
    labels = {"curve": np.arange(len(dose)), "line": pd.factorize(cell_line)[0], "drug": pd.factorize(drug)[0]}
    table = pd.DataFrame({name: np.repeat(values, point_count) for name, values in labels.items()})
    table["x"] = np.log2(dose / max_dose[:, None]).ravel()
    table["y"] = np.clip(1 - response, 0, 1).ravel()
    with tempfile.TemporaryDirectory() as directory:
        table.to_csv(Path(directory, "points.csv"), index=False)
        subprocess.run(["Rscript", Path(__file__).with_name("multilevel.R"), directory], check=True)
        midpoint, scale = pd.read_csv(Path(directory, "curves.csv"))[["midpoint", "scale"]].to_numpy().T
    log_location = np.log(max_dose) + midpoint * np.log(2)
    return np.c_[np.ones(len(dose)), np.zeros(len(dose)), log_location, 1 / (scale * np.log(2))]
