"""Tables 5 and 9 to 12: against random search, differential evolution and least squares."""

from typing import Any

import click
import numpy as np
import xarray as xr
from scipy import stats

import eadrm_dist as ed
from benchmarks.paper import solvers
from benchmarks.paper.design import (
    METHODS,
    MODELS,
    TRUE_VALUES,
    MarkdownTables,
    compute_errors,
    format_numbers,
    format_p_value,
    format_table,
    simulate_sample,
)
from benchmarks.peers.optimum import compute_min_rss
from benchmarks.peers.problem import CurveSample, get_solutions
from benchmarks.peers.tools import MissingPeerError, fit_with_r
from eadrm_dist.core.points import FloatArray
from eadrm_dist.fitting.paper.method import get_population_sizes

CURVE_COUNT = 100
SOLVERS = {"Differential evolution": solvers.fit_differential_evolution, "Least squares": solvers.fit_least_squares}
PUBLISHED_SIMULATED = {  # mean and SD of R²
    "Paper method": (0.9899628, 0.008992174),
    "Differential evolution, ll3": (0.9757765, 0.01429076),
    "Differential evolution, ll4": (0.9815101, 0.004906434),
    "Differential evolution, ll5": (0.9880943, 0.004086065),
}
PUBLISHED_BIAS = {
    "Paper method": (-0.00070563, 0.000153412, -0.00016317, 0.002197609),
    "Differential evolution, ll3": (0.015759363, -0.00158113, 0.000400745, 0.113993234),
    "Differential evolution, ll4": (0.012794713, 0.002855443, -0.00030185, -0.11860746),
    "Differential evolution, ll5": (0.001259372, -0.00100964, 0.000286743, 0.091983837),
    "Least squares, ll3": (0.012450104, 0.000459162, -0.0003162, 0.009005562),
    "Least squares, ll4": (0.010108173, -0.00022554, 0.000238942, -0.00936991),
    "Least squares, ll5": (0.001011274, 0.000711825, -0.00022617, 0.007266751),
}
PUBLISHED_REAL = {
    "Paper method, selecting": (0.950719, 0.133827),
    "Differential evolution, ll3": (0.938364, 0.317398),
    "Differential evolution, ll4": (0.944635, 0.258635),
    "Differential evolution, ll5": (0.949041, 0.176714),
    "drc, ll3": (0.940046, 0.181264),
    "drc, ll4": (0.950469, 0.135672),
    "drc, ll5": (0.955128, 0.131873),
}


def _fit_sample(sample: CurveSample, **settings: Any) -> xr.Dataset:
    return ed.fit(sample.to_screen(), **{"models": MODELS} | settings)


def _format_mean_and_sd(r2: Any) -> str:
    return f"{np.nanmean(r2):.5f} ± {np.nanstd(r2, ddof=1):.5f}"


def _format_published(statistics: dict[str, tuple[float, float]], name: str) -> str:
    return "{:.5f} ± {:.5f}".format(*statistics[name]) if name in statistics else ""


def tabulate_random_search() -> MarkdownTables:
    """Tabulate the R² of both methods and of random searches with as many evaluations as the paper's method."""
    sample = simulate_sample(CURVE_COUNT)
    settings = ed.Settings(method="paper")
    fitted = _fit_sample(sample, method="paper", history=settings.generations + 1)
    sizes = get_population_sizes(settings)
    generations = np.minimum(fitted["best_r2"].argmax("generation") + settings.patience, settings.generations)
    evaluation_count = int(sizes.first_population + sizes.population * generations.mean())
    r2 = {
        "Paper method": fitted["r2"],
        "Default method": _fit_sample(sample)["r2"],
        "Random, about the starting values": _fit_sample(
            sample, method="paper", first_population=evaluation_count, generations=0
        )["r2"],
        "Random, in the default domain": sample.compute_r2(solvers.fit_uniform_search(sample, evaluation_count)),
    }
    published = {"Paper method": (0.9893765, 0.0076938), "Random, in the default domain": (0.3795297, 0.5957368)}
    tests = ["", *(format_p_value(stats.ttest_rel(fitted["r2"], values).pvalue) for values in list(r2.values())[1:])]
    rows = [
        (name, _format_mean_and_sd(r2[name]), p, _format_published(published, name))
        for name, p in zip(r2, tests, strict=True)
    ]
    markdown = format_table(("", "R²", "p against the paper method", "Paper's R²"), rows)
    return {"random": f"{markdown}\n\nEach random search scored {evaluation_count:,} individuals a curve."}


def tabulate_simulated_screen() -> MarkdownTables:
    """Tabulate each method's R² and bias on simulated curves, with Tukey's tests against the paper's method."""
    sample = simulate_sample(CURVE_COUNT)
    solutions = {name: get_solutions(_fit_sample(sample, method=method)) for name, method in METHODS.items()}
    solutions |= {f"{name}, ll{n}": solve(sample, n) for name, solve in SOLVERS.items() for n in solvers.FREE_COLUMNS}
    r2 = [sample.compute_r2(values) for values in solutions.values()]
    estimation_errors = np.array([compute_errors(values) for values in solutions.values()])  # (method, curve, quantity)
    fitness = [
        (name, _format_mean_and_sd(values), p, _format_published(PUBLISHED_SIMULATED, name))
        for name, values, p in zip(solutions, r2, _format_tukey_p_values(r2), strict=True)
    ]
    bias = [
        (
            name,
            *format_numbers(values.mean(axis=0), "z.5f"),
            " / ".join(format_numbers(PUBLISHED_BIAS.get(name, ()), ".4f")),
        )
        for name, values in zip(solutions, estimation_errors, strict=True)
    ]
    tests = list(zip(solutions, *map(_format_tukey_p_values, np.moveaxis(estimation_errors, 2, 0)), strict=True))[1:]
    return {
        "fitness": format_table(("", "R²", "Tukey p against the paper method", "Paper's R²"), fitness),
        "bias": format_table(("Bias", *TRUE_VALUES, "Paper's four"), bias),
        "tukey": format_table(("Tukey p against the paper method", *TRUE_VALUES), tests),
    }


def _format_tukey_p_values(groups: Any) -> list[str]:
    """Format the p-value of Tukey's test of each of `groups` against the first."""
    return ["", *map(format_p_value, stats.tukey_hsd(*groups).pvalue[0, 1:])]


def tabulate_real_screen(sample: CurveSample, source: str) -> MarkdownTables:
    """Tabulate each method's R² and failures on the real curves of `sample`, which came from `source`."""
    r2: dict[str, FloatArray] = {"Brute force, ll4": 1 - compute_min_rss(sample) / sample.total_sum_of_squares}
    for name, method in METHODS.items():
        r2[f"{name}, selecting"] = _fit_sample(sample, method=method)["r2"].to_numpy()
        r2 |= {
            f"{name}, ll{n}": _fit_sample(sample, method=method, models=f"ll{n}")["r2"].to_numpy()
            for n in solvers.FREE_COLUMNS
        }
    r2 |= {
        f"{name}, ll{n}": sample.compute_r2(solve(sample, n))
        for name, solve in SOLVERS.items()
        for n in solvers.FREE_COLUMNS
    }
    try:
        r2 |= {f"drc, ll{n}": sample.compute_r2(fit_with_r("drc", sample, n)[0]) for n in solvers.FREE_COLUMNS}
    except MissingPeerError as error:
        click.echo(f"Skipped drc: {error}.", err=True)
    rows = [
        (name, _format_mean_and_sd(values), np.isnan(values).sum(), _format_published(PUBLISHED_REAL, name))
        for name, values in r2.items()
    ]
    markdown = format_table(("", "R²", "Failed fits", "Paper's R², on temozolomide"), rows)
    return {"real": f"{markdown}\n\nOn the {sample.curve_count:,} curves of `{source}`."}
