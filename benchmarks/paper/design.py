"""The simulated data of the experiments, and the formatting of their tables."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from scipy import stats
from tabulate import tabulate

from benchmarks.peers.problem import CurveSample, evaluate_ll5
from eadrm_dist.core.points import FloatArray

type MarkdownTables = dict[str, str]  # by the name of the markers that enclose each table in benchmarks/paper/README.md

# The true curve, from the paper's Table 6.
TOP = 0.84931990
BOTTOM = 0.19263656
EC50 = 0.01012566
SLOPE = 2.00398890
TRUE_VALUES = {"Emin": BOTTOM, "Emax": TOP, "EC50": EC50, "slope": SLOPE}
DOSES = np.geomspace(0.0017, 0.042, 6)  # the range of the authors' carboplatin screen
NOISE = stats.truncnorm(-1.5, 1.5, scale=0.01)  # the paper's, read as percentage points of viability
MODELS = ("exp", "ll3", "ll4", "ll5")
METHODS = {"Paper method": "paper", "Default method": "memetic"}
SEEDS = range(20)


def simulate_sample(
    curve_count: int, noise: Any = NOISE, replicates: int = 4, bottom: float = BOTTOM, asymmetry: float = 1.0
) -> CurveSample:
    """Simulate `curve_count` copies of the true curve, with errors from the SciPy distribution `noise`, if any."""
    dose = np.tile(np.repeat(DOSES, replicates), (curve_count, 1))
    mean = evaluate_ll5(np.log(dose), TOP, bottom, np.log(EC50), SLOPE, asymmetry)
    return CurveSample(dose, mean + noise.rvs(mean.shape, random_state=0) if noise else mean)


@np.errstate(all="ignore")
def compute_errors(solutions: FloatArray) -> FloatArray:
    """Return each solution's estimates minus `TRUE_VALUES`, as (curve, quantity)."""
    top, bottom, log_location, slope, asymmetry = solutions.T
    ec50 = np.exp(log_location) * (2 ** (1 / asymmetry) - 1) ** (1 / slope)
    return np.column_stack([np.minimum(top, bottom), np.maximum(top, bottom), ec50, np.abs(slope)]) - [
        *TRUE_VALUES.values()
    ]


def format_table(headers: Sequence[Any], rows: Iterable[Sequence[Any]]) -> str:
    """Format `headers` and `rows` as a Markdown table."""
    return tabulate([list(map(str, row)) for row in rows], list(map(str, headers)), "github", disable_numparse=True)


def format_numbers(values: Iterable[float], format_spec: str) -> list[str]:
    """Format each of `values` with `format_spec`, or as "failed" if it is not finite."""
    return [format(value, format_spec) if np.isfinite(value) else "failed" for value in values]


def format_p_value(p: float) -> str:
    """Format `p` with three decimals."""
    return "< 0.001" if p < 0.001 else f"{p:.3f}"
