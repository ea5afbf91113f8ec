"""Linear models of normal values of which some are censored (Tobin 1958), fitted many at a time.

`side` is 1 where the true value is above `value`, −1 where it is below, and 0 otherwise. Newton's method works in the
precision 1 / SD and in the means times the precision, in which the log likelihood is concave (Olsen 1978). Tests
convert the likelihood ratio to the F statistic that has the same ratio, so without censoring they are exact F tests.
"""

from typing import NamedTuple

import numpy as np
lazy from scipy.stats import false_discovery_control

from eadrm_dist.core.points import FloatArray, IntArray
from eadrm_dist.inference.random_effects import MAX_NEWTON_ITERATIONS, LikelihoodTerms, compute_likelihood_terms

LOG_LIKELIHOOD_TOLERANCE = 1e-11  # on the gain that the next Newton step predicts
HESSIAN_RIDGE = 1e-12  # a group that is entirely censored has no finite mean, and so no curvature
MAX_PRECISION = 1e6  # a smaller residual SD is rounding error


def convert_to_f_statistic(
    log_likelihood_gain: FloatArray, sample_count: np.ndarray, numerator_dof: np.ndarray | int, residual_dof: np.ndarray
) -> FloatArray:
    """Return the F statistic of an uncensored linear model that has the same `log_likelihood_gain`."""
    return np.expm1(2 * np.maximum(log_likelihood_gain, 0) / sample_count) * residual_dof / numerator_dof


def _limit_precision_step(step: FloatArray, precision: FloatArray) -> FloatArray:
    """Clip `step` so that the precision at most halves or doubles, and stays finite."""
    return np.clip(step, -precision / 2, np.minimum(precision, 2 * MAX_PRECISION - precision))


class RegressionFit(NamedTuple):
    """The maximum-likelihood fits of a batch of censored regressions."""

    coefficients: FloatArray  # (regression, column)
    residual_sd: FloatArray
    log_likelihood: FloatArray
    terms: LikelihoodTerms  # (regression, sample)


@np.errstate(all="ignore")
def fit_censored_regressions(
    design: FloatArray, value: FloatArray, side: IntArray, is_used: np.ndarray
) -> RegressionFit:
    """Regress `value` on each matrix of `design`, which has the shape (regression, sample, column).

    `is_used` has the shape (regression, sample). The columns and `value` should have a magnitude near 1.
    """
    regression_count, _, column_count = design.shape
    measured_count = (is_used & (side == 0)).sum(axis=1)
    ridge = HESSIAN_RIDGE * design.shape[1] * np.eye(column_count)
    precision = np.ones(regression_count)
    scaled_coefficients = np.zeros((regression_count, column_count))
    for _ in range(MAX_NEWTON_ITERATIONS):
        terms = compute_likelihood_terms(precision[:, None] * value - np.matvec(design, scaled_coefficients), side)
        score = terms.score * is_used
        information = terms.information * is_used
        # The coefficients are eliminated first, by a weighted regression of both the score and `value`.
        gradient = np.vecmat(score, design)
        hessian = design.mT @ (design * information[..., None]) + ridge
        solutions = np.linalg.solve(hessian, np.stack([gradient, np.vecmat(information * value, design)], axis=-1))
        coefficient_step, value_coefficients = np.moveaxis(solutions, -1, 0)
        value_residual = value - np.matvec(design, value_coefficients)
        precision_gradient = measured_count / precision - np.vecdot(score, value_residual)
        precision_information = measured_count / precision**2 + np.vecdot(information, value_residual**2)
        step = _limit_precision_step(precision_gradient / (precision_information + HESSIAN_RIDGE), precision)
        predicted_gain = step * precision_gradient + np.vecdot(gradient, coefficient_step)
        is_running = (predicted_gain > LOG_LIKELIHOOD_TOLERANCE) & (precision < MAX_PRECISION)
        if not is_running.any():
            break
        precision = precision + is_running * step
        scaled_coefficients += is_running[:, None] * (coefficient_step + value_coefficients * step[:, None])
    log_likelihood = (terms.log_likelihood * is_used).sum(axis=1) + measured_count * np.log(precision)
    return RegressionFit(scaled_coefficients / precision[:, None], 1 / precision, log_likelihood, terms)


@np.errstate(all="ignore")
def compute_censored_f_statistics(
    value: FloatArray, side: IntArray, stratum: IntArray, group: IntArray, shape: tuple[int, int]
) -> FloatArray:
    """Compute the F statistic of a one-way ANOVA in each stratum, or NaN where there is no residual variance.

    `stratum` and `group` are each value's indices, and `shape` is the number of strata and of groups.
    """
    counts = np.bincount(stratum * shape[1] + group, minlength=shape[0] * shape[1]).reshape(shape)
    sample_count = counts.sum(axis=1)
    group_count = np.count_nonzero(counts, axis=1)
    centred = value - (np.bincount(stratum, value, shape[0]) / sample_count)[stratum]
    separate_means = _maximise_anova_likelihood(centred, side, stratum, group, shape)
    common_mean = _maximise_anova_likelihood(centred, side, stratum, np.zeros_like(group), (shape[0], 1))
    residual_dof = sample_count - group_count
    f_statistic = convert_to_f_statistic(separate_means - common_mean, sample_count, group_count - 1, residual_dof)
    is_entirely_censored = np.abs(np.bincount(stratum, side, shape[0])) == sample_count
    return np.where((group_count > 1) & (residual_dof > 0) & ~is_entirely_censored, f_statistic, np.nan)


def _maximise_anova_likelihood(
    value: FloatArray, side: IntArray, stratum: IntArray, group: IntArray, shape: tuple[int, int]
) -> FloatArray:
    """Return each stratum's maximum log likelihood, with a mean for each group and one SD.

    These are the steps of `fit_censored_regressions` for a diagonal Hessian and strata of unequal size.
    """
    cell = stratum * shape[1] + group

    def sum_by_group(addends: np.ndarray) -> FloatArray:
        return np.bincount(cell, addends, shape[0] * shape[1]).astype(float).reshape(shape)

    measured_count = sum_by_group(side == 0).sum(axis=1)
    precision = np.ones(shape[0])
    scaled_means = np.zeros(shape)
    for _ in range(MAX_NEWTON_ITERATIONS):
        terms = compute_likelihood_terms(precision[stratum] * value - scaled_means.flat[cell], side)
        log_likelihood = sum_by_group(terms.log_likelihood).sum(axis=1) + measured_count * np.log(precision)
        gradient = sum_by_group(terms.score)
        information = sum_by_group(terms.information) + HESSIAN_RIDGE
        value_means = sum_by_group(terms.information * value) / information
        value_residual = value - value_means.flat[cell]
        precision_gradient = measured_count / precision - sum_by_group(terms.score * value_residual).sum(axis=1)
        residual_ss = sum_by_group(terms.information * value_residual**2).sum(axis=1)
        precision_information = measured_count / precision**2 + residual_ss + HESSIAN_RIDGE
        step = _limit_precision_step(precision_gradient / precision_information, precision)
        predicted_gain = step * precision_gradient + (gradient**2 / information).sum(axis=1)
        if not np.any((predicted_gain > LOG_LIKELIHOOD_TOLERANCE) & (precision < MAX_PRECISION)):
            break
        precision = precision + step
        scaled_means += gradient / information + value_means * step[:, None]
    return np.where((precision < MAX_PRECISION) | (measured_count == 0), log_likelihood, np.nan)


def compute_q_values(p_value: FloatArray) -> FloatArray:
    """Apply the Benjamini–Hochberg adjustment to the p-values that are not NaN, and keep the shape of `p_value`."""
    q_value = p_value.copy()
    is_tested = ~np.isnan(p_value)
    q_value[is_tested] = false_discovery_control(p_value[is_tested])
    return q_value
