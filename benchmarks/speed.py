"""CPU time a curve beside a loop of SciPy's curve_fit, which fits `ll4` alone: python -m benchmarks.speed

It counts every thread, so the ratios are for one core. To time AVX2 on a processor that has AVX-512, first set
NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES= NPY_DISABLE_CPU_FEATURES="X86_V4 AVX512_ICL AVX512_SPR".
"""

import time
import timeit
import warnings
from contextlib import suppress
from functools import partial
from typing import Any

import click
import numpy as np
from scipy.optimize import curve_fit

import eadrm_dist as ed

SCIPY_CURVE_COUNT = 500
FIT_SETTINGS: dict[str, dict[str, Any]] = {"ll4 alone": {"models": ["ll4"]}, "default": {}}

measure_cpu_seconds = partial(timeit.timeit, timer=time.process_time, number=1)


def evaluate_ll4(log_dose: Any, top: float, bottom: float, log_ec50: float, slope: float) -> Any:
    """Return the response of the four-parameter log-logistic curve at `log_dose`."""
    return bottom + (top - bottom) / (1 + np.exp(slope * (log_dose - log_ec50)))


def measure_scipy_seconds(seed: int = 0) -> float:
    """Return the CPU seconds for each curve of a loop of `curve_fit`, with starting values from the points."""
    screen = ed.simulate(SCIPY_CURVE_COUNT, seed=seed)
    log_dose = np.log(screen.dose.to_numpy())
    responses = screen.response.to_numpy()

    def fit_curves() -> None:
        for y in responses:
            log_ec50 = log_dose[np.argmin(np.abs(2 * y - y.max() - y.min()))]
            with suppress(RuntimeError):
                curve_fit(evaluate_ll4, log_dose, y, [y[0], y[-1], log_ec50, 1.0])

    with warnings.catch_warnings(action="ignore"):
        return measure_cpu_seconds(fit_curves) / SCIPY_CURVE_COUNT


@click.command(help=__doc__)
@click.option("--curves", "curve_count", default=65_536, show_default=True)
@click.option(
    "--turns", "round_count", default=9, show_default=True, help="The fits and the loop alternate, since speed drifts."
)
def main(curve_count: int, round_count: int) -> None:
    for settings in FIT_SETTINGS.values():
        ed.fit(ed.simulate(1000), **settings)  # compiles
    scipy_seconds = np.empty(round_count)
    eadrm_seconds = np.empty((len(FIT_SETTINGS), round_count))
    for round_index in range(round_count):
        scipy_seconds[round_index] = measure_scipy_seconds(round_index)
        screen = ed.simulate(curve_count, seed=round_index)
        eadrm_seconds[:, round_index] = [
            measure_cpu_seconds(partial(ed.fit, screen, **settings)) / curve_count for settings in FIT_SETTINGS.values()
        ]
    click.echo(f"SciPy loop: {np.median(scipy_seconds) * 1e6:.0f} µs a curve")
    for name, seconds in zip(FIT_SETTINGS, eadrm_seconds, strict=True):
        click.echo(f"{name}: {np.median(seconds) * 1e6:.2f} µs, {np.median(scipy_seconds / seconds):.0f} times as fast")


if __name__ == "__main__":
    main()
