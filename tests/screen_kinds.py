"""Screens of randomly drawn kinds, for testing the hit call on inputs that it was not designed around."""

from typing import NamedTuple

import numpy as np
from scipy import stats

import eadrm_dist as ed
from tests.screens import evaluate_hill, make_screen

# Each takes a random generator, the mean as a fraction of the untreated signal, and the SD of that signal.
NOISES = {
    "gaussian": lambda random, mean, sd: random.normal(mean, sd),
    "laplace": lambda random, mean, sd: random.laplace(mean, sd / np.sqrt(2)),
    "skewed": lambda random, mean, sd: mean + sd * (random.gamma(2, size=mean.shape) - 2) / np.sqrt(2),
    "proportional": lambda random, mean, sd: random.gamma(sd**-2, (mean + 0.01) * sd**2),
    "grows with the effect": lambda random, mean, sd: random.normal(mean, np.hypot(sd, 0.12 * (1 - mean))),
    "two kinds of plate": lambda random, mean, sd: random.normal(mean, sd * random.choice([0.5, 1.5], (len(mean), 1))),
    "empty wells": lambda random, mean, sd: random.normal(mean * (random.random(mean.shape) > 0.015), sd),
    "dust": lambda random, mean, sd: random.normal(mean, sd) + 50 * (random.random(mean.shape) < 0.005),
}
# Each takes a random generator and the noisy signal.
PROCESSINGS = {
    "fraction": lambda random, signal: signal,
    "inhibition": lambda random, signal: 100 * (1 - signal),
    "inhibition clipped at zero": lambda random, signal: np.maximum(100 * (1 - signal), 0),
    "mostly clipped": lambda random, signal: np.clip(105 * signal, 0, 100),
    "detection limit": lambda random, signal: np.where(signal < 0.15, 0, signal),
    "one decimal": lambda random, signal: signal.round(1),
    "raw signal": lambda random, signal: signal * 10 ** random.uniform(2, 5, (len(signal), 1)),
    "plate offsets": lambda random, signal: signal + random.normal(0, 0.2, (len(signal), 1)),
    "mixed units": lambda random, signal: (1 - signal) * random.choice([1, 100], (len(signal), 1), p=[0.3, 0.7]),
    "gaps": lambda random, signal: np.where(random.random(signal.shape) < 0.1, np.nan, signal),
}
OBVIOUS_SDS = 6
OBVIOUS_DOSE_COUNT = 3


class HitCallScore(NamedTuple):
    description: str
    obvious_count: int
    obvious_hit_count: int
    responder_count: int
    hit_count: int
    false_hit_count: int

    @property
    def has_failed(self):
        """Whether over a tenth of the obvious responders are lost, or clearly over a tenth of hits are false."""
        has_false_hits = stats.binom.sf(self.false_hit_count - 1, self.hit_count, 0.1) < 0.01
        return has_false_hits or self.obvious_hit_count < 0.9 * self.obvious_count - 1


def score_hit_call(seed, noise=None, processing=None, curve_count=None):
    """Draw a screen, of which any part that is not given is random, and compare its default hits with the truth."""
    random = np.random.default_rng(seed)
    noise = noise or random.choice(list(NOISES))
    processing = processing or random.choice(list(PROCESSINGS))
    curve_count = curve_count or int(10 ** random.uniform(1.3, 3.5))
    responder_fraction = random.choice([0.01, 0.05, 0.25, 0.6, 1.0])
    series = 30 / random.choice([2, 3, 4, 5]) ** np.arange(random.integers(5, 15))[::-1]
    replicate_count = random.choice([1, 1, 2, 4])
    dose = series.repeat(replicate_count)

    column = (curve_count, 1)
    is_responder = np.arange(curve_count) < max(responder_fraction * curve_count, 4)
    location = series[1] * (series[-1] / series[1]) ** random.uniform(0, 0.9, column)
    slope = random.lognormal(0.3, 0.5, column)
    effect = random.uniform(0.4, 1, column) * (1 - evaluate_hill(dose, location, slope))
    is_bell = random.random(column) < 0.1
    effect *= np.where(is_bell, evaluate_hill(dose, 100 * location, 2), 1)
    mean = 1 - effect * is_responder[:, None]
    sd = random.uniform(0.02, 0.1)
    response = PROCESSINGS[processing](random, NOISES[noise](random, mean, sd))

    is_hit = ed.fit(make_screen(dose, response)).active.to_numpy()
    is_changed = (mean[:, :1] - mean > OBVIOUS_SDS * sd) & np.isfinite(response)
    is_obvious = is_changed.sum(axis=1) >= OBVIOUS_DOSE_COUNT * replicate_count
    design = f"{curve_count} curves, {len(series)} doses × {replicate_count}, {responder_fraction:.0%} respond"
    counts = is_obvious, is_obvious & is_hit, is_responder, is_hit, is_hit & ~is_responder
    return HitCallScore(f"{noise}, {processing}, {design}", *(int(mask.sum()) for mask in counts))
