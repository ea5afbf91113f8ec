"""Figure 3's analysis, on simulated cell lines."""

from pathlib import Path

import numpy as np
import xarray as xr

import eadrm_dist as ed
from benchmarks.paper.design import BOTTOM, DOSES, EC50, SLOPE, TOP
from benchmarks.peers.problem import evaluate_ll4
from eadrm_dist.plots.comparisons import plot_groups

CELL_LINE_COUNT = 516
ALLELE_FREQUENCY = 0.35
LOG_EC50_PER_ALLELE = 0.15
LOG_EC50_SD = 0.55
NOISE_SD = 0.03


def draw_figure(image_directory: Path) -> None:
    """Save the box plot of EC50 by genotype in `image_directory`."""
    rng = np.random.default_rng(0)
    alleles = rng.binomial(2, ALLELE_FREQUENCY, CELL_LINE_COUNT)
    log_ec50 = rng.normal(np.log(EC50) + LOG_EC50_PER_ALLELE * alleles, LOG_EC50_SD)
    response = rng.normal(evaluate_ll4(np.log(DOSES), TOP, BOTTOM, log_ec50[:, None], SLOPE), NOISE_SD)
    labels = {"genotype": ("line", np.array(["AA", "AG", "GG"])[alleles]), "dose": ("dose", DOSES, {"units": "mM"})}
    fitted = ed.fit(xr.Dataset({"response": (("line", "dose"), response)}, labels), models=["ll4"])
    plot_groups(fitted, "genotype").figure.savefig(image_directory / "paper-groups.png", dpi=130)
