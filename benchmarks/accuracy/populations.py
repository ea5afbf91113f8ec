"""Simulated screens whose true potencies are known. Most of them break an assumption of the estimate's prior."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from eadrm_dist.core.points import BoolArray, FloatArray

DOSES = np.geomspace(3e-3, 10, 8)
MIN_SCORED_EFFECT = 0.3  # of the untreated level, over the tested doses


class SimulatedScreen(NamedTuple):
    """A screen with its true EC50s, and what an analyst would know about it."""

    dose: FloatArray
    response: FloatArray  # (curve, point)
    ec50: FloatArray
    is_scored: BoolArray
    untreated: FloatArray  # each curve's untreated level, as far as an analyst can know it
    plateau_bounds: tuple[float, float]  # for the bounded SciPy fit, as multiples of the untreated level


def _sample_log_uniform(rng: Generator, low: float, high: float, curve_count: int) -> FloatArray:
    return np.exp(rng.uniform(np.log(low), np.log(high), curve_count))


def _compute_mean_response(
    ec50: FloatArray, slope: FloatArray, plateau: FloatArray, dose: FloatArray = DOSES
) -> FloatArray:
    return plateau[:, None] + (1 - plateau[:, None]) / (1 + (dose / ec50[:, None]) ** slope[:, None])


def _sample_typical_parameters(rng: Generator, curve_count: int) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Sample the EC50s, slopes and plateaus of a screen in which half of the compounds are inactive."""
    plateau = np.where(rng.random(curve_count) < 0.5, 1.0, 0.7 * rng.beta(0.6, 1.6, curve_count))
    return _sample_log_uniform(rng, 0.01, 30, curve_count), rng.lognormal(0.2, 0.45, curve_count), plateau


def _simulate_viability(
    rng: Generator, ec50: FloatArray, slope: FloatArray, plateau: FloatArray, noise: float = 0.07
) -> SimulatedScreen:
    mean = _compute_mean_response(ec50, slope, plateau)
    response = rng.normal(mean * rng.normal(1, noise / 2, (len(mean), 1)), noise)
    return SimulatedScreen(
        DOSES, response, ec50, np.ptp(mean, axis=1) > MIN_SCORED_EFFECT, np.ones(len(mean)), (0.0, 1.0)
    )


def simulate_typical(rng: Generator, curve_count: int) -> SimulatedScreen:
    """Simulate viabilities with constant noise, where half of the compounds are inactive."""
    return _simulate_viability(rng, *_sample_typical_parameters(rng, curve_count))


def simulate_two_compound_classes(rng: Generator, curve_count: int) -> SimulatedScreen:
    """Simulate targeted drugs that are potent, shallow and partial, and toxins that kill steeply near the top dose."""
    is_targeted = rng.random(curve_count) < 0.35
    ec50 = np.where(
        is_targeted, rng.lognormal(np.log(0.04), 0.8, curve_count), rng.lognormal(np.log(4), 0.6, curve_count)
    )
    slope = np.where(is_targeted, 0.7, 3.0) * rng.lognormal(0, 0.2, curve_count)
    return _simulate_viability(rng, ec50, slope, np.where(is_targeted, rng.normal(0.45, 0.08, curve_count), 0.02))


def simulate_raw_counts(rng: Generator, curve_count: int) -> SimulatedScreen:
    """Simulate cell counts with a baseline for each curve, noise that grows with the count, and two untreated wells."""
    dose = np.r_[0, 0, DOSES]
    ec50, slope, plateau = _sample_typical_parameters(rng, curve_count)
    viability = _compute_mean_response(ec50, slope, plateau, dose)
    mean = viability * rng.lognormal(np.log(3000), 0.9, (curve_count, 1))
    counts = rng.poisson(mean * rng.lognormal(0, 0.09, mean.shape)).astype(float)
    return SimulatedScreen(
        dose, counts, ec50, np.ptp(viability, axis=1) > MIN_SCORED_EFFECT, counts[:, :2].mean(axis=1), (0.0, 1.0)
    )


def simulate_rare_stimulation(rng: Generator, curve_count: int) -> SimulatedScreen:
    """Simulate a screen in which one compound in fifty multiplies the signal. Only those are scored."""
    ec50, slope, plateau = _sample_typical_parameters(rng, curve_count)
    is_stimulant = rng.random(curve_count) < 0.02
    screen = _simulate_viability(rng, ec50, slope, np.where(is_stimulant, rng.uniform(3, 6, curve_count), plateau))
    return screen._replace(is_scored=screen.is_scored & is_stimulant, plateau_bounds=(0.0, 6.0))


def simulate_faulty_wells(rng: Generator, curve_count: int) -> SimulatedScreen:
    """Simulate a screen in which one well in thirty is empty or doubly seeded."""
    screen = simulate_typical(rng, curve_count)
    factor = rng.choice([1, 0, 2], screen.response.shape, p=[29 / 30, 1 / 60, 1 / 60])
    return screen._replace(response=screen.response * factor)


# The simulator, the number of curves in a screen, and the number of screens.
POPULATIONS: dict[str, tuple[Callable[[Generator, int], SimulatedScreen], int, int]] = {
    "3,000 curves": (simulate_typical, 3000, 1),
    "300 curves": (simulate_typical, 300, 8),
    "30 curves": (simulate_typical, 30, 80),
    "Two kinds of compound": (simulate_two_compound_classes, 1500, 1),
    "Raw counts": (simulate_raw_counts, 3000, 1),
    "Rare rises far above the usual": (simulate_rare_stimulation, 15_000, 1),
    "Faulty wells": (simulate_faulty_wells, 3000, 1),
}
