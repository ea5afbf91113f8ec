"""Random-effects means of replicate runs, with censoring, and with the variance between runs learnt from all samples.

A run's value is normal about its sample's mean, with the variance SE² + τ². Each sample has its own τ, from a
distribution whose location and spread are shared by the screen. All of these are integrated out on grids. So a large
screen of consistent runs gives normal limits with a common τ, a single sample gives nearly a t interval, and a sample
whose runs disagree gets wider limits than the others.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
lazy from scipy.special import ndtri, softmax

from eadrm_dist.analysis.measures import Observations
from eadrm_dist.core.blockwise import MAX_BLOCK_ELEMENTS, iter_regions
from eadrm_dist.core.points import FloatArray, IntArray
from eadrm_dist.inference.random_effects import Runs, compute_conditional_posterior, find_mixture_quantile

SD_NODE_COUNT = 48
SD_GRID_FACTOR = 30.0  # the grid of a run's total SD extends by this factor on each side of the pooled SD
MIN_SD = 1e-9  # keeps the grid positive if all runs are identical
LOG_SD_SPREADS = (0.03, 0.06, 0.12, 0.25, 0.5)  # the candidate scales of the variation in log SD between samples
LOG_SD_TAIL_DOF = 4  # that variation has Student's t distribution, so that a discordant sample affects no other
MAX_LEARNING_SAMPLES = 5_000
MIN_HYPERPARAMETER_PROBABILITY = 1e-9


def combine_runs(
    runs: Observations, sample: IntArray, sample_count: int, confidence: float, with_limits: bool = True
) -> Observations:
    """Combine the `runs` that have the same index in `sample`. The index −1 excludes a run.

    `confidence` is the level of the margins, both of `runs` and of the result. A sample whose runs are all censored
    on one side gets the most extreme of their bounds, and any other is censored at the range that its runs cover.
    If no sample has two runs, τ is unknown, and each keeps the margins of its run.
    """
    rows = np.flatnonzero((sample >= 0) & np.isfinite(runs.value))
    rows = rows[np.argsort(sample[rows], kind="stable")]
    runs = runs.take(rows)
    sample = sample[rows]
    run_count = np.bincount(sample, minlength=sample_count)

    def reduce_by_sample(function: np.ufunc, values: FloatArray) -> FloatArray:
        reduced = np.full(sample_count, np.nan)
        function.at(reduced, sample, values)
        return reduced

    side = np.trunc(np.bincount(sample, runs.side, sample_count) / np.maximum(run_count, 1)).astype(int)
    combined = Observations(
        np.where(side < 0, reduce_by_sample(np.fmin, runs.value), reduce_by_sample(np.fmax, runs.value)),
        side,
        np.where(run_count == 1, reduce_by_sample(np.fmax, runs.lower_margin), np.nan),
        np.where(run_count == 1, reduce_by_sample(np.fmax, runs.upper_margin), np.nan),
        reduce_by_sample(np.fmin, runs.lower_bound),
        reduce_by_sample(np.fmax, runs.upper_bound),
        reduce_by_sample(np.fmin, runs.is_resistant.astype(float)) == 1,
    )
    has_finite_mean = (run_count > 0) & (side == 0)
    if not np.any(has_finite_mean & (run_count > 1)):
        return combined

    standard_error, typical_error = _estimate_standard_errors(runs, confidence)
    if not (with_limits or typical_error or runs.side.any()):  # the weights are equal
        return replace(combined, value=compute_sample_moments(runs.value, sample, sample_count).mean)
    samples = np.flatnonzero(has_finite_mean & (with_limits | (run_count > 1)))
    sorted_runs = Runs(runs.value, runs.side, standard_error**2, sample).take_samples(samples)
    mean, low, high = _estimate_means(sorted_runs, typical_error, confidence if with_limits else None)
    combined.value[samples] = np.clip(mean, combined.lower_bound[samples], combined.upper_bound[samples])
    combined.side[samples] = np.sign(mean - combined.value[samples]) * (run_count[samples] > 1)
    combined.lower_margin[samples] = np.maximum(combined.value[samples] - low, 0)
    combined.upper_margin[samples] = np.maximum(high - combined.value[samples], 0)
    return combined


class SampleMoments(NamedTuple):
    """The number of values in each sample, their mean, and their sum of squares about it."""

    size: IntArray
    mean: FloatArray
    sum_of_squares: FloatArray

    @property
    def sd(self) -> FloatArray:
        """The SD of each sample, or NaN if it has fewer than two values."""
        return np.sqrt(self.sum_of_squares / np.where(self.size > 1, self.size - 1, np.nan))

    @property
    def pooled_dof(self) -> int:
        """The degrees of freedom within samples."""
        return int(np.maximum(self.size - 1, 0).sum())

    @property
    def pooled_sd(self) -> float:
        """The SD within samples, or NaN if no sample has two values."""
        return float(np.sqrt(self.sum_of_squares.sum() / (self.pooled_dof or np.nan)))


def compute_sample_moments(value: FloatArray, sample: IntArray, sample_count: int) -> SampleMoments:
    """Compute the moments of `value` within each index of `sample`. NaN values and the index −1 are ignored."""
    is_used = (sample >= 0) & np.isfinite(value)
    value = value[is_used]
    sample = sample[is_used]
    size = np.bincount(sample, minlength=sample_count)
    mean = np.bincount(sample, value, sample_count) / np.where(size, size, np.nan)
    return SampleMoments(size, mean, np.bincount(sample, (value - mean[sample]) ** 2, sample_count))


def _estimate_standard_errors(runs: Observations, confidence: float) -> tuple[FloatArray, float]:
    """Convert the margins to standard errors, and return these and their median.

    An open limit counts as the width of the tested range. A censored run, or one without limits, gets the median.
    """
    margins = np.minimum([runs.lower_margin, runs.upper_margin], runs.upper_bound - runs.lower_bound)
    standard_error = margins.mean(axis=0) / ndtri((1 + confidence) / 2)
    is_known = runs.is_measured & np.isfinite(standard_error)
    typical_error = float(np.median(standard_error[is_known])) if is_known.any() else 0.0
    return np.where(is_known, standard_error, typical_error), typical_error


def _estimate_means(runs: Runs, typical_error: float, confidence: float | None) -> FloatArray:
    """Return each sample's mean and its limits as (3, sample). The limits are NaN if `confidence` is None."""
    sample_count = runs.sample[-1] + 1
    moments = compute_sample_moments(runs.value, runs.sample, sample_count)
    # A uniform prior on these nodes is Jeffreys's prior for the total SD of a typical run.
    scale = max(moments.pooled_sd, typical_error, MIN_SD)
    total_sd = np.geomspace(max(typical_error, scale / SD_GRID_FACTOR), scale * SD_GRID_FACTOR, SD_NODE_COUNT)
    between_variance = np.maximum(total_sd**2 - typical_error**2, 0)

    replicated_samples = np.flatnonzero(moments.size > 1)
    learning_runs = runs.take_samples(replicated_samples[:: len(replicated_samples) // MAX_LEARNING_SAMPLES + 1])
    node_priors, prior_probability = _learn_node_priors(learning_runs, between_variance, np.log(total_sd))

    estimates = np.full((3, sample_count), np.nan)
    block_size = max(MAX_BLOCK_ELEMENTS * sample_count // (SD_NODE_COUNT * len(runs.value)), 1)
    for region in iter_regions({"sample": sample_count}, block_size):
        samples = region["sample"]
        rows = slice(*runs.sample.searchsorted([samples.start, samples.stop]))
        block = Runs(runs.value[rows], runs.side[rows], runs.error_variance[rows], runs.sample[rows] - samples.start)
        posterior = compute_conditional_posterior(block, between_variance)
        likelihood = softmax(posterior.log_marginal_likelihood, axis=1)
        node_probability = likelihood * ((prior_probability / (likelihood @ node_priors.T)) @ node_priors)
        # Weighting by precision approximates the posterior mode, which the long tail of τ does not move.
        estimates[0, samples] = np.average(posterior.mean, axis=1, weights=node_probability / posterior.sd**2)
        if confidence is not None:
            estimates[1, samples] = find_mixture_quantile(posterior, node_probability, (1 - confidence) / 2)
            estimates[2, samples] = find_mixture_quantile(posterior, node_probability, (1 + confidence) / 2)
    return estimates


def _learn_node_priors(runs: Runs, between_variance: FloatArray, log_sd: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the plausible distributions of τ as (distribution, node), and their posterior probabilities."""
    distances = (log_sd - log_sd[:, None]) / np.reshape(LOG_SD_SPREADS, (-1, 1, 1))
    node_priors = (1 + distances.reshape(-1, len(log_sd)) ** 2 / LOG_SD_TAIL_DOF) ** (-(LOG_SD_TAIL_DOF + 1) / 2)
    node_priors /= node_priors.sum(axis=1, keepdims=True)
    likelihood = softmax(compute_conditional_posterior(runs, between_variance).log_marginal_likelihood, axis=1)
    probability = softmax(np.log(likelihood @ node_priors.T).sum(axis=0))
    is_plausible = probability > MIN_HYPERPARAMETER_PROBABILITY
    return node_priors[is_plausible], probability[is_plausible]
