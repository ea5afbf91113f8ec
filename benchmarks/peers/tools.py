"""The tools that are compared, each fitting the four-parameter curve at its default settings."""

import contextlib
import shutil
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from scipy.optimize import curve_fit
lazy import jax
lazy import optimistix

import eadrm_dist as ed
from benchmarks.peers.problem import CurveSample, append_unit_asymmetry, evaluate_ll4, get_solutions
from eadrm_dist.core.points import FloatArray

PARAMETER_NAMES = ("top", "bottom", "log_location", "slope")
WARM_UP_CURVES = 100
MAX_JAX_STEPS = 100  # a vectorised loop runs as long as its slowest curve

type TimedSolutions = tuple[FloatArray, float]  # the solutions, and the CPU seconds of all threads


class MissingPeerError(Exception):
    """A tool that is not installed."""


def run_timed[T](function: Callable[[], T]) -> tuple[T, float]:
    """Call `function` with warnings suppressed, and return its result and its CPU seconds."""
    start = time.process_time()
    with warnings.catch_warnings(action="ignore"):
        return function(), time.process_time() - start


def fit_with_eadrm(sample: CurveSample, **settings: Any) -> TimedSolutions:
    """Fit `sample` with this package. Compilation is not timed."""
    screen = sample.to_screen()
    ed.fit(screen.isel(curve=slice(WARM_UP_CURVES)), **settings)
    fitted, seconds = run_timed(lambda: ed.fit(screen, **settings))
    return get_solutions(fitted), seconds


def fit_with_scipy(sample: CurveSample) -> TimedSolutions:
    """Fit `sample` with a loop of `scipy.optimize.curve_fit`."""
    parameters = np.full((sample.curve_count, len(PARAMETER_NAMES)), np.nan)

    def fit_curves() -> None:
        for row, (curve, guess) in enumerate(zip(sample.iter_curves(), sample.compute_initial_guesses(), strict=True)):
            with contextlib.suppress(RuntimeError):
                parameters[row], _ = curve_fit(evaluate_ll4, *curve, guess)

    _, seconds = run_timed(fit_curves)
    return append_unit_asymmetry(parameters), seconds


def fit_with_xarray(sample: CurveSample) -> TimedSolutions:
    """Fit `sample` with `xarray.DataArray.curvefit`."""
    response = xr.DataArray(sample.response, dims=("curve", "point"))
    log_dose = xr.DataArray(sample.log_dose, dims=response.dims)

    def fit_curves() -> xr.Dataset:
        columns = zip(PARAMETER_NAMES, sample.compute_initial_guesses().T, strict=True)
        guesses = {name: xr.DataArray(values, dims="curve") for name, values in columns}
        return response.curvefit(log_dose, evaluate_ll4, reduce_dims="point", p0=guesses, errors="ignore")

    fitted, seconds = run_timed(fit_curves)
    return append_unit_asymmetry(fitted["curvefit_coefficients"]), seconds


def fit_with_jax(sample: CurveSample) -> TimedSolutions:
    """Fit `sample` with Optimistix's Levenberg-Marquardt under `jax.vmap`. Compilation is not timed."""
    if not find_spec("optimistix"):
        raise MissingPeerError("it needs the packages jax and optimistix")
    jax.config.update("jax_enable_x64", True)

    def compute_residuals(parameters: Any, curve: Any) -> Any:
        top, bottom, log_location, slope = parameters
        log_dose, response, is_measured = curve
        return is_measured * (bottom + (top - bottom) * jax.nn.sigmoid(slope * (log_location - log_dose)) - response)

    def fit_curve(guess: Any, curve: Any) -> Any:
        solver = optimistix.LevenbergMarquardt(rtol=1e-6, atol=1e-6)
        solution = optimistix.least_squares(
            compute_residuals, solver, guess, curve, max_steps=MAX_JAX_STEPS, throw=False
        )
        return solution.value

    curves = np.nan_to_num(sample.log_dose), np.nan_to_num(sample.response), np.isfinite(sample.response)
    compiled = jax.jit(jax.vmap(fit_curve)).lower(sample.compute_initial_guesses(), curves).compile()
    parameters, seconds = run_timed(lambda: np.asarray(compiled(sample.compute_initial_guesses(), curves)))
    return append_unit_asymmetry(parameters), seconds


def require_r_package(package: str) -> None:
    """Raise `MissingPeerError` unless R and its `package` are installed."""
    if not shutil.which("Rscript"):
        raise MissingPeerError("Rscript is not on the PATH")
    if subprocess.run(["Rscript", "-e", f"library({package})"], capture_output=True).returncode:
        raise MissingPeerError(f"R lacks the package {package}")


def fit_with_r(package: str, sample: CurveSample, parameter_count: int = 4) -> TimedSolutions:
    """Fit `sample` with the R `package`, by the script `fit.R`, which prints its CPU seconds last."""
    require_r_package(package)
    with tempfile.TemporaryDirectory() as directory:
        arrays = *sample, *sample.compute_bounds()
        for name, array in zip(("dose", "response", "lower", "upper"), arrays, strict=True):
            np.savetxt(Path(directory, f"{name}.txt"), array)
        command = ["Rscript", str(Path(__file__).with_name("fit.R")), package, str(parameter_count), directory]
        stdout = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        return np.loadtxt(Path(directory, "solutions.txt"), ndmin=2), float(stdout.split()[-1])


class Tool(NamedTuple):
    """A curve fitter in the comparison."""

    name: str
    method: str
    fit: Callable[[CurveSample], TimedSolutions]
    workload_factor: int = 1  # timed curves for each scored one: a vectorised tool needs many to reach its speed
    is_highlighted: bool = False


TOOLS = (
    Tool("eadrm_dist", "default method", partial(fit_with_eadrm, models=["ll4"]), 128, is_highlighted=True),
    Tool("Published algorithm", 'eadrm_dist, method="paper"', partial(fit_with_eadrm, models=["ll4"], method="paper")),
    Tool("JAX", "vmap of Levenberg-Marquardt", fit_with_jax, 8),
    Tool("SciPy", "curve_fit in a loop", fit_with_scipy),
    Tool("xarray", "curvefit", fit_with_xarray),
    Tool("R drc", "drm", partial(fit_with_r, "drc")),
    Tool("R DEoptim", "differential evolution", partial(fit_with_r, "DEoptim")),
)
