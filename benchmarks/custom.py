"""Custom models beside SciPy: NIST's nonlinear regression problems, and the time for a screen.

python -m benchmarks.custom nist DIRECTORY [--seeds 5]     DIRECTORY holds NIST's .dat files, from its StRD
python -m benchmarks.custom speed [--curves 100000]
"""

import re
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import click
import numpy as np
import xarray as xr
from numpy import exp
from scipy.optimize import curve_fit, differential_evolution

import eadrm_dist as ed

FORMULAS: dict[str, Callable[..., np.ndarray]] = {
    "Bennett5": lambda x, b1, b2, b3: b1 * (b2 + x) ** (-1 / b3),
    **dict.fromkeys(("BoxBOD", "Misra1a"), lambda x, b1, b2: b1 * (1 - exp(-b2 * x))),
    **dict.fromkeys(("Chwirut1", "Chwirut2"), lambda x, b1, b2, b3: exp(-b1 * x) / (b2 + b3 * x)),
    "DanWood": lambda x, b1, b2: b1 * x**b2,
    "Eckerle4": lambda x, b1, b2, b3: b1 / b2 * exp(-0.5 * ((x - b3) / b2) ** 2),
    "Kirby2": lambda x, b1, b2, b3, b4, b5: (b1 + b2 * x + b3 * x**2) / (1 + b4 * x + b5 * x**2),
    "Lanczos3": lambda x, b1, b2, b3, b4, b5, b6: b1 * exp(-b2 * x) + b3 * exp(-b4 * x) + b5 * exp(-b6 * x),
    "MGH09": lambda x, b1, b2, b3, b4: b1 * (x**2 + x * b2) / (x**2 + x * b3 + b4),
    "MGH10": lambda x, b1, b2, b3: b1 * exp(b2 / (x + b3)),
    "MGH17": lambda x, b1, b2, b3, b4, b5: b1 + b2 * exp(-x * b4) + b3 * exp(-x * b5),
    "Misra1b": lambda x, b1, b2: b1 * (1 - (1 + b2 * x / 2) ** -2),
    "Misra1c": lambda x, b1, b2: b1 * (1 - (1 + 2 * b2 * x) ** -0.5),
    "Misra1d": lambda x, b1, b2: b1 * b2 * x / (1 + b2 * x),
    "Rat42": lambda x, b1, b2, b3: b1 / (1 + exp(b2 - b3 * x)),
    "Rat43": lambda x, b1, b2, b3, b4: b1 / (1 + exp(b2 - b3 * x)) ** (1 / b4),
}
MAX_RSS_RATIO = 1 + 1e-4  # times the certified RSS
SCIPY_CURVE_COUNT = 2_000


@click.group(help=__doc__)
def main() -> None:
    warnings.simplefilter("ignore")


def count_optimal_seeds(path: Path, seed_count: int, with_scipy: bool) -> list[int]:
    """Count the seeds with which the package, and `differential_evolution`, reach the certified RSS of `path`."""
    text = path.read_text()
    formula = FORMULAS[path.stem]
    certified = {name: float(value) for name, value in re.findall(r"(b\d) =\s+\S+\s+\S+\s+(\S+)", text)}
    certified_rss = float(re.findall(r"Residual Sum of Squares:\s+(\S+)", text)[0])
    y, x = np.loadtxt(path, skiprows=60, unpack=True)
    bounds = {name: tuple(sorted((value / 30, value * 300))) for name, value in certified.items()}
    model = ed.custom_model(path.stem, formula, bounds)

    def compute_rss(values: np.ndarray) -> float:
        return np.nan_to_num(((formula(x, *values) - y) ** 2).sum(), nan=1e300, posinf=1e300)

    def fit_with_eadrm(seed: int) -> list[float]:
        fitted = ed.fit_curve(x, y, models=[model], seed=seed)
        return [fitted[name].item() for name in bounds]

    solvers = [fit_with_eadrm, lambda seed: differential_evolution(compute_rss, list(bounds.values()), seed=seed).x][
        : 1 + with_scipy
    ]
    return [
        sum(compute_rss(solve(seed)) <= certified_rss * MAX_RSS_RATIO for seed in range(seed_count))
        for solve in solvers
    ]


@main.command("nist")
@click.argument("directory", type=click.Path(exists=True, path_type=Path))
@click.option("--seeds", "seed_count", default=5, show_default=True)
@click.option("--scipy/--no-scipy", default=True)
def score_nist_problems(directory: Path, seed_count: int, scipy: bool) -> None:
    """Fit NIST's problems, searching each parameter from 1/30 to 300 times its certified value."""
    click.echo(
        f"| Problem | Seeds of {seed_count} that reach the certified RSS | `differential_evolution` |\n|---|---|---|"
    )
    counts = []
    for name in sorted(FORMULAS):
        counts.append(count_optimal_seeds(directory / f"{name}.dat", seed_count, scipy))
        click.echo(f"| {name} | {' | '.join(map(str, counts[-1]))} |")
    click.echo(
        f"| Problems, on average | {' | '.join(f'{total / seed_count:g}' for total in np.sum(counts, axis=0))} |"
    )


def evaluate_hill(dose: np.ndarray, emax: float, half: float, power: float) -> np.ndarray:
    """Return the response of a Hill curve that rises from 0 to `emax`."""
    return emax / (1 + (half / dose) ** power)


@main.command("speed")
@click.option("--curves", "curve_count", default=100_000, show_default=True)
def measure_speed(curve_count: int) -> None:
    """Compare the CPU time of a whole fit, with EC50s and hits, with a loop of curve_fit with starts from the data."""
    rng = np.random.default_rng(0)
    dose = np.geomspace(0.01, 100, 8)
    true_parameters = (
        rng.uniform(50, 150, curve_count),
        10 ** rng.uniform(-1.5, 1.5, curve_count),
        rng.lognormal(0.2, 0.4, curve_count),
    )
    response = rng.normal(evaluate_hill(dose[:, None], *true_parameters).T, 5)
    screen = xr.Dataset({"response": (("curve", "dose"), response)}, {"dose": dose})
    model = ed.custom_model("hill3", evaluate_hill, {"emax": (1, 1e4), "half": (1e-4, 1e4), "power": (0.1, 10)})
    ed.fit(screen.isel(curve=slice(100)), models=[model])  # compiles

    start = time.process_time()
    rss = ed.fit(screen, models=[model]).rss.to_numpy()[:SCIPY_CURVE_COUNT]
    eadrm_seconds = (time.process_time() - start) / curve_count
    scipy_rss = np.full(len(rss), np.inf)
    start = time.process_time()
    for index, y in enumerate(response[:SCIPY_CURVE_COUNT]):
        with suppress(RuntimeError):
            parameters = curve_fit(evaluate_hill, dose, y, [y.max(), dose[np.abs(y - y.max() / 2).argmin()], 1])[0]
            scipy_rss[index] = ((evaluate_hill(dose, *parameters) - y) ** 2).sum()
    scipy_seconds = (time.process_time() - start) / len(rss)
    click.echo(
        f"{1e6 * eadrm_seconds:.2f} µs a curve, against {1e6 * scipy_seconds:.0f} µs: "
        f"{scipy_seconds / eadrm_seconds:.0f} times as fast."
    )
    click.echo(f"The loop's RSS is 1% worse on {np.mean(~(scipy_rss <= 1.01 * rss)):.1%} of curves.")
    click.echo(f"It is 1% better, if need be outside the bounds, on {np.mean(rss > 1.01 * scipy_rss):.1%}.")


if __name__ == "__main__":
    main()
