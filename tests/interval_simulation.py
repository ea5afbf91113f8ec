"""Screens whose true curves are known, and the coverage of each kind of interval on them."""

from typing import NamedTuple

import numpy as np
import xarray as xr

import eadrm_dist as ed

CONDITIONS = ["control", "treated"]
BAND_DOSES = [0.003, 0.1, 3]


class SimulationDesign(NamedTuple):
    """The doses and the noise of a simulated screen."""

    doses: int = 8  # over four decades, besides a zero dose
    replicates: int = 2
    noise: float = 0.05
    trials: int = 0  # if positive, the responses are counts
    correlation: float = 0.0  # within a group of trials
    max_asymmetry: float = 1.0


def compute_true_mean(screen, dose):
    """Return each curve's true mean response at `dose`."""
    odds = (2 ** (1 / screen.true_skew) - 1) * (dose / screen.true_ec50) ** screen.true_slope
    return screen.true_plateau + (screen.true_baseline - screen.true_plateau) / (1 + odds) ** screen.true_skew


def compute_true_dose(screen, fraction):
    """Return the dose at which each true curve reaches `fraction` of its effect."""
    odds = ((1 - fraction) ** (-1 / screen.true_skew) - 1) / (2 ** (1 / screen.true_skew) - 1)
    return screen.true_ec50 * odds ** (1 / screen.true_slope)


def simulate_paired_screen(compounds, design, seed=0):
    """Simulate each compound under both `CONDITIONS`.

    Measurements fall from about 1. Counts rise from a natural mortality, and reach 1 for half of the compounds.
    """
    rng = np.random.default_rng(seed)
    shape = (compounds, 1)
    has_trials = design.trials > 0
    truth = {
        "ec50": 10 ** (rng.uniform(-1.7, -0.3, shape) + rng.normal(0, 0.2, (compounds, 2))),
        "slope": rng.lognormal(0.3, 0.35, shape),
        "skew": design.max_asymmetry ** rng.uniform(-1, 1, shape),
        "baseline": rng.uniform(0, 0.15, shape) if has_trials else rng.normal(1, 0.03, shape),
        "plateau": np.minimum(rng.uniform(0.7, 1.3, shape), 1) if has_trials else rng.uniform(0, 0.35, shape),
    }
    dims = ("compound", "condition")
    screen = xr.Dataset({f"true_{name}": (dims, values + np.zeros(2)) for name, values in truth.items()})
    screen.coords["condition"] = CONDITIONS
    screen.coords["dose"] = np.r_[0, np.geomspace(1e-3, 10, design.doses)]
    mean = compute_true_mean(screen, screen.dose).expand_dims(replicate=design.replicates).transpose(*dims, "dose", ...)
    if not has_trials:
        return screen.assign(response=mean.copy(data=rng.normal(mean, design.noise)))
    probability = mean.values.clip(1e-9, 1 - 1e-9)
    if design.correlation:
        concentration = 1 / design.correlation - 1
        probability = rng.beta(probability * concentration, (1 - probability) * concentration)
    response = mean.copy(data=rng.binomial(design.trials, probability) / design.trials)
    return screen.assign(response=response, trials=xr.full_like(response, design.trials))


def measure_interval_coverage(screen, **settings):
    """Fit `screen`, and return the percentage of hits for which each kind of interval contains the true value.

    The one-sided limits of the benchmark dose are each at 97.5%, so together they form a 95% interval.
    """
    fitted = ed.fit(screen, **settings)
    accessor = fitted.eadrm
    baseline = screen.true_baseline
    height = screen.true_plateau - screen.true_baseline

    def compute_coverage(low, truth, high, mask=fitted.active):
        return 100 * float(((low <= truth) & (truth <= high)).where(mask).mean())

    coverage = {}
    for percent in (10, 50, 90):
        dose = accessor.ec(percent, limits=True)
        coverage[f"ec{percent}"] = compute_coverage(dose.low, compute_true_dose(screen, percent / 100), dose.high)
    dose = accessor.ic(0.5, limits=True)
    coverage["ic"] = compute_coverage(dose.low, compute_true_dose(screen, (0.5 - baseline) / height), dose.high)
    band = accessor.band(BAND_DOSES)
    coverage["band"] = compute_coverage(band.low, compute_true_mean(screen, band.dose), band.high)
    if "trials" in screen:
        bmd = accessor.benchmark_dose(extra_risk=0.1, confidence=0.975)
        change = 0.1 * (1 - baseline)
    else:
        bmd = accessor.benchmark_dose(percent=10, confidence=0.975)
        change = -0.1 * baseline
    coverage["bmd"] = compute_coverage(bmd.bmdl, compute_true_dose(screen, change / height), bmd.bmdu)
    ratios = accessor.potency_ratio("condition", "control").sel(condition="treated", drop=True)
    ratio = screen.true_ec50.sel(condition="treated") / screen.true_ec50.sel(condition="control")
    coverage["ratio"] = compute_coverage(ratios.ratio_low, ratio, ratios.ratio_high, ratios.ratio.notnull())
    return coverage
