"""The error of potencies, relative to that of a bounded SciPy fit, on simulated screens and on GDSC's replicates.

    python -m benchmarks.accuracy [--gdsc FILE] [--seed N]

FILE is a Parquet table of viabilities on seven doses, with `curve`, `dose`, `response`, `compound` and `cell_line`.
Potencies are log doses, clipped to the tested range. A tool that gives none is taken to say "above the top dose".
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
import xarray as xr

import eadrm_dist as ed
from benchmarks.accuracy import rivals
from benchmarks.accuracy.populations import MIN_SCORED_EFFECT, POPULATIONS, SimulatedScreen
from benchmarks.peers.tools import MissingPeerError
from eadrm_dist.core.points import FloatArray

REFERENCE_TOOL = "Bounded SciPy"
GDSC_DOSE_COUNT = 7


def fit_arrays(dose: FloatArray, response: FloatArray, **settings: Any) -> xr.Dataset:
    """Fit `response` of shape (curve, point), whose `dose` has that shape or is shared by all curves."""
    dims = ("curve", "point")
    return ed.fit(xr.Dataset({"dose": (dims[-dose.ndim :], dose), "response": (dims, response)}), **settings)


def clip_to_doses(log_potency: FloatArray, dose: FloatArray) -> FloatArray:
    """Clip `log_potency` to the range of the log doses. NaN becomes the top dose."""
    log_dose = np.log(np.where(dose > 0, dose, np.nan))
    return np.clip(np.nan_to_num(log_potency, nan=np.inf), np.nanmin(log_dose, axis=-1), np.nanmax(log_dose, axis=-1))


def compute_relative_errors(
    tools: dict[str, Callable[[], FloatArray]], compute_error: Callable[[FloatArray], float]
) -> dict[str, float]:
    """Return the error of each installed tool, divided by that of `REFERENCE_TOOL`."""
    errors_by_tool = {}
    for name, estimate_potency in tools.items():
        try:
            errors_by_tool[name] = compute_error(estimate_potency())
        except MissingPeerError as error:
            click.echo(f"{name} is left out: {error}.", err=True)
    return {name: value / errors_by_tool[REFERENCE_TOOL] for name, value in errors_by_tool.items()}


def score_against_truth(screens: list[SimulatedScreen]) -> dict[str, float]:
    """Return the relative mean squared errors of the log EC50, and the coverage of the default limits."""
    dose = screens[0].dose
    response, true_ec50, untreated = (
        np.concatenate([getattr(screen, name)[screen.is_scored] for screen in screens])
        for name in ("response", "ec50", "untreated")
    )
    doses = np.broadcast_to(dose, response.shape)
    fits = {}

    def estimate_log_ec50(estimate: str) -> FloatArray:
        fitted = (
            fit_arrays(dose, screen.response, estimate=estimate).isel(curve=screen.is_scored) for screen in screens
        )
        fits[estimate] = xr.concat(
            [
                screen.assign(uncensored_ec50=screen.eadrm.ec(50, extrapolate=True)).reset_coords(drop=True)
                for screen in fitted
            ],
            "curve",
            data_vars="minimal",
        )
        return np.log(fits[estimate].uncensored_ec50.to_numpy())

    tools = {
        "eadrm_dist": lambda: estimate_log_ec50("average"),
        'estimate="best"': lambda: estimate_log_ec50("best"),
        "drc": lambda: rivals.fit_drc(doses, response)[:, 2],
        REFERENCE_TOOL: lambda: rivals.fit_bounded_scipy(doses, response, untreated, screens[0].plateau_bounds)[:, 2],
    }
    relative_errors = compute_relative_errors(
        tools,
        lambda log_potency: np.mean((clip_to_doses(log_potency, dose) - clip_to_doses(np.log(true_ec50), dose)) ** 2),
    )
    fitted = fits["average"]
    is_covered = ((fitted.ec50_low <= true_ec50) & (true_ec50 <= fitted.ec50_high))[fitted.active]
    return {"Scored": len(true_ec50)} | relative_errors | {"Covered": float(is_covered.mean())}


def compute_log_ic50(parameters: FloatArray) -> FloatArray:
    """Return the log dose at which each ll4 curve first falls to half of the control level."""
    top, bottom, log_location, slope = parameters.T
    start = np.where(slope > 0, top, bottom)
    return np.where(start < 0.5, -np.inf, log_location + np.log((top - 0.5) / (0.5 - bottom)) / slope)


def score_between_replicates(path: Path) -> dict[str, float]:
    """Return each tool's relative 1 − ICC of the log IC50 between replicates, which shrinkage cannot lower."""
    table = pd.read_parquet(path).sort_values(["curve", "dose"])
    dose, response = (table[name].to_numpy().reshape(-1, GDSC_DOSE_COUNT) for name in ("dose", "response"))
    top_dose_rows = table.iloc[GDSC_DOSE_COUNT - 1 :: GDSC_DOSE_COUNT].reset_index()
    cell_line = top_dose_rows.cell_line.to_numpy()
    drug = (top_dose_rows.compound.astype(str) + top_dose_rows.dose.map(" {:.3f}".format)).to_numpy()
    replicate_indices = top_dose_rows.index.to_series().groupby([cell_line, drug]).agg(["first", "last"]).to_numpy().T
    pairs = replicate_indices[:, replicate_indices[0] != replicate_indices[1]]
    mean = response[pairs].mean(axis=0)
    rows = pairs[:, mean[:, :2].mean(axis=1) - mean[:, -2:].mean(axis=1) > MIN_SCORED_EFFECT].ravel()

    def estimate_multilevel() -> FloatArray:
        """Fit first and last replicates separately, since the model would pool them."""
        log_potency = np.full(len(dose), np.nan)
        for indices in replicate_indices:
            log_potency[indices] = compute_log_ic50(
                rivals.fit_multilevel(dose[indices], response[indices], cell_line[indices], drug[indices])
            )
        return log_potency[rows]

    def compute_error(log_potency: FloatArray) -> float:
        first, second = (clip_to_doses(log_potency, dose[rows]) - np.log(dose[rows, -1])).reshape(2, -1)
        return np.mean((first - second) ** 2) / 2 / np.var(np.r_[first, second])

    scale = {"control": 1, "full_response": 0}
    tools = {
        "eadrm_dist": lambda: np.log(fit_arrays(dose, response, **scale).ic50.to_numpy()[rows]),
        'estimate="best"': lambda: np.log(fit_arrays(dose, response, estimate="best", **scale).ic50.to_numpy()[rows]),
        "drc": lambda: compute_log_ic50(rivals.fit_drc(dose[rows], response[rows])),
        REFERENCE_TOOL: lambda: compute_log_ic50(
            rivals.fit_bounded_scipy(dose[rows], response[rows], np.ones(len(rows)), (0.0, 1.0))
        ),
        "nlme": estimate_multilevel,
    }
    return {"Scored": len(rows) // 2} | compute_relative_errors(tools, compute_error)


def iter_scores(gdsc: Path | None, seed: int) -> Iterator[tuple[str, dict[str, float]]]:
    """Yield the name and the scores of each simulated population, and of GDSC if its table is given."""
    for name, (simulate, curve_count, screen_count) in POPULATIONS.items():
        rng = np.random.default_rng(seed)
        yield name, score_against_truth([simulate(rng, curve_count) for _ in range(screen_count)])
    if gdsc:
        yield "GDSC replicates, IC50", score_between_replicates(gdsc)


@click.command(help=__doc__)
@click.option("--gdsc", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--seed", default=0)
def main(gdsc: Path | None, seed: int) -> None:
    with np.errstate(all="ignore"):
        table = pd.DataFrame.from_dict(dict(iter_scores(gdsc, seed)), orient="index")
    click.echo(table.drop(columns=REFERENCE_TOOL).to_string(float_format="{:.2f}".format, na_rep=""))


if __name__ == "__main__":
    main()
