"""The normal random-effects model on plain arrays, conditional on a grid of variances between runs.

`side` is 1 where the true value is above `value`, −1 where it is below, and 0 otherwise.
"""

from typing import NamedTuple

import numpy as np
lazy from scipy.optimize.elementwise import find_root
lazy from scipy.special import log_ndtr, ndtr, ndtri

from eadrm_dist.core.points import FloatArray, IntArray

MAX_NEWTON_ITERATIONS = 60
MEAN_TOLERANCE = 1e-6  # in posterior SDs


class LikelihoodTerms(NamedTuple):
    """Each observation's log likelihood up to a constant, and its derivatives in the standardised mean."""

    log_likelihood: FloatArray
    score: FloatArray
    information: FloatArray  # the negated second derivative


def compute_likelihood_terms(standardised_residual: FloatArray, side: IntArray) -> LikelihoodTerms:
    """Evaluate the censored normal likelihood at `standardised_residual`, which is (value − mean) / SD."""
    side = np.broadcast_to(side, standardised_residual.shape)
    terms = LikelihoodTerms(-(standardised_residual**2) / 2, standardised_residual.copy(), np.ones(side.shape))
    is_censored = side != 0
    excess = -side[is_censored] * standardised_residual[is_censored]
    log_probability = log_ndtr(excess)
    hazard = np.exp(-(excess**2) / 2 - log_probability) / np.sqrt(2 * np.pi)
    terms.log_likelihood[is_censored] = log_probability
    terms.score[is_censored] = side[is_censored] * hazard
    terms.information[is_censored] = np.clip(hazard * (hazard + excess), 0, 1)
    return terms


class Runs(NamedTuple):
    """The runs of some samples, sorted by sample. Each sample has at least one."""

    value: FloatArray
    side: IntArray
    error_variance: FloatArray
    sample: IntArray  # consecutive indices from 0

    def take_samples(self, samples: IntArray) -> Runs:
        """Return the runs of the ascending indices `samples`, which are renumbered from 0."""
        mask = np.isin(self.sample, samples)
        return Runs(
            self.value[mask], self.side[mask], self.error_variance[mask], samples.searchsorted(self.sample[mask])
        )


class ConditionalPosterior(NamedTuple):
    """The normal approximation to the posterior of each mean given τ, as (sample, node). It is exact if uncensored."""

    mean: FloatArray
    sd: FloatArray
    log_marginal_likelihood: FloatArray


def compute_conditional_posterior(runs: Runs, between_variance: FloatArray) -> ConditionalPosterior:
    """Find the mode and curvature of each sample's likelihood at each `between_variance`, by Newton's method."""
    first_rows = np.flatnonzero(np.diff(runs.sample, prepend=-1))

    def sum_by_sample(addends: FloatArray) -> FloatArray:
        return np.add.reduceat(addends, first_rows)

    value = runs.value[:, None]
    side = runs.side[:, None]
    sd = np.sqrt(runs.error_variance[:, None] + between_variance)
    mean = sum_by_sample(value / sd**2) / sum_by_sample(1 / sd**2)
    # No mean is known less precisely than a run at the largest τ, though two opposite bounds may have no curvature.
    min_information = 1 / (2 * sd.max() ** 2)
    for _ in range(MAX_NEWTON_ITERATIONS):
        terms = compute_likelihood_terms((value - mean[runs.sample]) / sd, side)
        information = np.maximum(sum_by_sample(terms.information / sd**2), min_information)
        step = sum_by_sample(terms.score / sd) / information
        mean += step
        if np.all(step**2 * information < MEAN_TOLERANCE**2):
            break
    log_likelihood = sum_by_sample(terms.log_likelihood - (side == 0) * np.log(sd))
    return ConditionalPosterior(mean, information**-0.5, log_likelihood - np.log(information) / 2)


def find_mixture_quantile(posterior: ConditionalPosterior, node_probability: FloatArray, level: float) -> FloatArray:
    """Return the `level` quantile of each sample's mixture of conditional posteriors."""

    def compute_excess(quantile: FloatArray, sample_index: FloatArray) -> FloatArray:
        rows = sample_index.astype(int)  # `find_root` casts its arguments to floats
        node_levels = ndtr((quantile[:, None] - posterior.mean[rows]) / posterior.sd[rows])
        return np.average(node_levels, axis=1, weights=node_probability[rows]) - level

    node_quantiles = posterior.mean + ndtri(level) * posterior.sd
    bracket = (node_quantiles - posterior.sd).min(axis=1), (node_quantiles + posterior.sd).max(axis=1)
    return find_root(compute_excess, bracket, args=(np.arange(len(node_quantiles)),), tolerances={"fatol": 1e-9}).x
