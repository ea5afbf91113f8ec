"""How often the 95% intervals hold the true EC50, over simulated designs.

python benchmarks/interval_coverage.py [--interval bootstrap] [--loss huber] [--curves N]
"""

import itertools

import click
import numpy as np
import pandas as pd
import xarray as xr

import eadrm_dist as ed
from eadrm_dist.settings import DEFAULT_MODELS

# Doses, replicates and the SD of the noise.
DESIGNS = [(6, 1, 0.05), (8, 1, 0.05), (8, 1, 0.1), (12, 1, 0.05), (6, 3, 0.05), (8, 3, 0.1), (12, 3, 0.03)]
TRUE_MODELS = ("ll3", "ll4", "ll5")


def simulate_screen(
    curve_count: int, true_model: str, dose_count: int, replicate_count: int, noise: float
) -> xr.Dataset:
    """Simulate curves that fall from 1, with the EC50 in the middle two of four decades of dose."""
    rng = np.random.default_rng([TRUE_MODELS.index(true_model), dose_count, replicate_count, round(1000 * noise)])
    dose = np.geomspace(1e-3, 10, dose_count).repeat(replicate_count)
    shape = (curve_count, 1)
    ec50 = 10 ** rng.uniform(-2, 0, shape)
    slope = rng.lognormal(0.2, 0.4, shape)
    bottom = rng.uniform(0, 0.4, shape) * (true_model != "ll3")
    asymmetry = 3 ** rng.uniform(-1, 1, shape) if true_model == "ll5" else 1.0
    mean = bottom + (1 - bottom) / (1 + (2 ** (1 / asymmetry) - 1) * (dose / ec50) ** slope) ** asymmetry
    response = rng.normal(mean, noise)
    return xr.Dataset(
        {"response": (("curve", "point"), response), "dose": ("point", dose), "truth": ("curve", ec50[:, 0])}
    )


def score_intervals(fitted: xr.Dataset) -> dict[str, float]:
    """Return the percentage of hits, and the coverage and width of their EC50 intervals."""
    hits = fitted[["truth", "ec50_low", "ec50_high", "active"]].to_dataframe().query("active")
    decades = np.log10(hits.ec50_high / hits.ec50_low)
    return {
        "hits %": 100 * len(hits) / fitted.sizes["curve"],
        "covered %": 100 * hits.truth.between(hits.ec50_low, hits.ec50_high).mean(),
        "open %": 100 * np.isinf(decades).mean(),
        "median decades": decades.quantile(0.5, interpolation="lower"),
    }


@click.command(help=__doc__)
@click.option("--interval", default="profile", show_default=True)
@click.option("--loss", default="squared", show_default=True)
@click.option("--curves", "curve_count", default=2_000, show_default=True, help="For each design.")
def main(interval: str, loss: str, curve_count: int) -> None:
    for models, true_models in ((DEFAULT_MODELS, TRUE_MODELS), (("ll4",), TRUE_MODELS[:2])):
        scores = {
            (true_model, *design): score_intervals(
                ed.fit(simulate_screen(curve_count, true_model, *design), models=models, interval=interval, loss=loss)
            )
            for true_model, design in itertools.product(true_models, DESIGNS)
        }
        table = pd.DataFrame(scores).T.rename_axis(["truth", "doses", "replicates", "noise"])
        click.echo(f"Candidates: {', '.join(models)}\n{table.round(2)}\n")


if __name__ == "__main__":
    main()
