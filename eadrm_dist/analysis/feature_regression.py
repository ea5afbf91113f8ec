"""Regression of many responses on each of many features, with covariates, as a few matrix products.

The covariates are projected out of each response once (Frisch–Waugh–Lovell). The test of a feature then needs only
weighted sums over the samples, which one matrix product gives for all responses and features. One categorical
covariate is absorbed as block means, so its cost does not grow with its number of levels.

For a censored response, the same sums give one Newton step from the Tobit fit without the feature: a score test. That
is accurate for weak effects, and strong ones are refitted by maximum likelihood.
"""

from typing import NamedTuple

import numpy as np
lazy from scipy.special import stdtr, stdtrit

from eadrm_dist.analysis.censored_regression import MAX_PRECISION, convert_to_f_statistic, fit_censored_regressions
from eadrm_dist.core.blockwise import MAX_BLOCK_ELEMENTS, iter_regions
from eadrm_dist.core.points import BoolArray, FloatArray, IntArray

MIN_CARRIER_COUNT = 3
COLLINEARITY_TOLERANCE = 1e-9  # the fraction of a sum of squares below which its residual is rounding error
GRAM_RIDGE = 1e-11
MAX_REFIT_P_VALUE = 0.01
MIN_WEIGHT = 1e-12  # of a censored value that the covariates predict to be far beyond its bound
MIN_CENSORED_INFORMATION = 1e-4  # in measured samples; with less, the censoring separates a feature's values


class Covariates(NamedTuple):
    """The covariates of the samples, which are sorted by the level of the absorbed categorical covariate."""

    level: IntArray  # ascending from 0
    columns: FloatArray  # (sample, column), each with a magnitude near 1

    def build_design(self) -> FloatArray:
        """Return the full design matrix, with an indicator column for each level."""
        return np.hstack([self.level[:, None] == np.arange(self.level[-1] + 1), self.columns])

    @property
    def level_starts(self) -> IntArray:
        """The index of the first sample of each level."""
        return np.flatnonzero(np.diff(self.level, prepend=-1))


class NullModels(NamedTuple):
    """The fit of each response to the covariates alone. Arrays are (response, sample), and 0 for a missing value."""

    covariates: Covariates
    scale: FloatArray  # (response,): the divisor that standardised each response
    value: FloatArray
    side: IntArray
    is_observed: BoolArray
    weight: FloatArray  # the information of each value, relative to an uncensored one
    residual: FloatArray  # its expectation, for a censored value
    squared_residual: FloatArray  # likewise
    # These two are an orthonormal basis of the weighted covariates, multiplied again by the square root of `weight`.
    level_basis: FloatArray  # its columns have disjoint supports, and so share one array
    column_basis: FloatArray  # (column, response, sample)
    rank: IntArray  # (response,)


class FeatureTests(NamedTuple):
    """The test of each feature against each response, as (response, feature). A skipped test is NaN."""

    effect: FloatArray
    effect_low: FloatArray
    effect_high: FloatArray
    p_value: FloatArray
    sample_count: IntArray


class ResidualSums(NamedTuple):
    """Weighted sums over the samples after the covariates are projected out, as (response, feature)."""

    feature_ss: FloatArray
    cross_product: FloatArray
    response_ss: FloatArray
    sample_count: np.ndarray
    residual_dof: np.ndarray  # of the model that includes the feature


@np.errstate(all="ignore")
def fit_null_models(value: FloatArray, side: IntArray, covariates: Covariates) -> NullModels:
    """Fit each row of `value`, which is (response, sample) with NaN for a missing value, to `covariates`."""
    is_observed = np.isfinite(value)
    is_observed &= (is_observed & (side == 0)).any(axis=1, keepdims=True)  # bounds alone determine no effect
    side = side * is_observed
    value = np.where(is_observed, value, 0.0)
    observed_count = np.maximum(is_observed.sum(axis=1, keepdims=True), 1)
    scale = np.maximum(np.abs(value).max(axis=1), np.finfo(float).tiny)
    value = (value - value.sum(axis=1, keepdims=True) / observed_count) * is_observed / scale[:, None]
    weight = is_observed.astype(float)
    residual = np.zeros_like(value)
    squared_residual = np.zeros_like(value)
    level_basis = np.zeros_like(value)
    column_basis = np.zeros((covariates.columns.shape[1], *value.shape))
    rank = np.zeros(len(value), int)
    level_starts = covariates.level_starts

    for row in range(len(value)):
        if is_censored := side[row].any():
            fit = fit_censored_regressions(covariates.build_design()[None], value[row], side[row], is_observed[[row]])
            weight[row] *= np.maximum(fit.terms.information[0], MIN_WEIGHT)
            residual[row] = fit.residual_sd * fit.terms.score[0] * is_observed[row]
            squared_residual[row] = residual[row] ** 2 + fit.residual_sd**2 * (is_observed[row] - weight[row])
        level_weight = np.add.reduceat(weight[row], level_starts)
        level_basis[row] = weight[row] / np.sqrt(np.where(level_weight, level_weight, 1))[covariates.level]
        root_weight = np.sqrt(weight[row])[:, None]
        columns = np.column_stack([value[row], covariates.columns])
        level_means = np.add.reduceat(weight[row, :, None] * columns, level_starts) / level_weight[:, None]
        centred = root_weight * (columns - np.nan_to_num(level_means)[covariates.level])
        basis = _compute_orthonormal_basis(centred[:, 1:])
        column_basis[: basis.shape[1], row] = (root_weight * basis).T
        rank[row] = np.count_nonzero(level_weight) + basis.shape[1]
        if not is_censored:
            residual[row] = centred[:, 0] - basis @ (basis.T @ centred[:, 0])
            squared_residual[row] = residual[row] ** 2
    return NullModels(
        covariates, scale, value, side, is_observed, weight, residual, squared_residual, level_basis, column_basis, rank
    )


def _compute_orthonormal_basis(columns: FloatArray) -> FloatArray:
    """Return a basis of `columns`. The rank tolerance is absolute, because centring may have left only rounding."""
    vectors, singular_values, _ = np.linalg.svd(columns, full_matrices=False)
    return vectors[:, singular_values**2 > COLLINEARITY_TOLERANCE]


def regress_on_features(
    features: np.ndarray, sample_rows: IntArray, models: NullModels, confidence: float
) -> FeatureTests:
    """Test each column of `features` against each response, in blocks of bounded size.

    `sample_rows` are the rows of `features` that hold the samples of `models`. NaN marks a missing value.
    """
    shape = len(models.value), features.shape[1]
    tests = FeatureTests._make([*np.empty((4, *shape)), np.empty(shape, np.int32)])
    for region in iter_regions({"feature": shape[1]}, max(MAX_BLOCK_ELEMENTS // max(models.value.shape), 1)):
        columns = region["feature"]
        block_tests = _test_block(features[sample_rows, columns].astype(float), models, confidence)
        for output, values in zip(tests, block_tests, strict=True):
            output[:, columns] = values
    return tests


@np.errstate(all="ignore")
def _test_block(features: FloatArray, models: NullModels, confidence: float) -> FeatureTests:
    is_present = np.isfinite(features)
    incomplete_columns = np.flatnonzero(~is_present.all(axis=0))
    features[~is_present] = np.nan
    has_carriers = _has_enough_carriers(features, is_present, models.is_observed)
    # Centring prevents cancellation in the sums of squares.
    features -= features.sum(axis=0, where=is_present) / is_present.sum(axis=0)
    features[~is_present] = 0

    total_ss = models.weight @ features**2
    sums = _compute_residual_sums(features, total_ss, models)
    if len(incomplete_columns):
        _restrict_to_complete_cases(sums, incomplete_columns, features, is_present, total_ss, models)
    effect = sums.cross_product / sums.feature_ss
    residual_ss = np.maximum(sums.response_ss - effect * sums.cross_product, 0)
    is_testable = (
        has_carriers
        & (sums.residual_dof > 0)
        & (sums.feature_ss > COLLINEARITY_TOLERANCE * total_ss)
        & (sums.response_ss > sums.sample_count / MAX_PRECISION**2)
    )
    effect[~is_testable] = np.nan
    standard_error = np.sqrt(residual_ss / sums.residual_dof / sums.feature_ss)
    p_value = 2 * stdtr(sums.residual_dof, -np.abs(effect) / standard_error)

    for row in np.flatnonzero(models.side.any(axis=1)).tolist():
        strong_columns = np.flatnonzero(p_value[row] < MAX_REFIT_P_VALUE)
        batch_size = max(MAX_BLOCK_ELEMENTS // (len(features) * (models.rank[row] + 1)), 1)
        for start in range(0, len(strong_columns), batch_size):
            columns = strong_columns[start : start + batch_size]
            refitted_effect, gain = _refit_censored(features[:, columns].T, is_present[:, columns].T, models, row)
            dof = sums.residual_dof[row, columns]
            t_statistic = np.sqrt(convert_to_f_statistic(gain, sums.sample_count[row, columns], 1, dof))
            p_value[row, columns] = 2 * stdtr(dof, -t_statistic)
            effect[row, columns] = np.where(np.isnan(refitted_effect), effect[row, columns], refitted_effect)
            standard_error[row, columns] = np.abs(effect[row, columns]) / t_statistic

    t_quantiles = stdtrit(np.arange(len(features) + 1), (1 + confidence) / 2)
    margin = t_quantiles[np.maximum(sums.residual_dof, 0)] * standard_error
    scale = models.scale[:, None]
    return FeatureTests(
        scale * effect, scale * (effect - margin), scale * (effect + margin), p_value, sums.sample_count
    )


def _has_enough_carriers(features: FloatArray, is_present: BoolArray, is_observed: BoolArray) -> BoolArray:
    """Return where `MIN_CARRIER_COUNT` observed samples differ from each of a feature's minimum, maximum and zero."""
    is_observed = is_observed.astype(np.float32)
    counts = [
        is_observed @ ((features != reference) & is_present).astype(np.float32)
        for reference in (np.fmin.reduce(features), np.fmax.reduce(features), 0)
    ]
    return np.min(counts, axis=0) >= MIN_CARRIER_COUNT


def _compute_residual_sums(features: FloatArray, total_ss: FloatArray, models: NullModels) -> ResidualSums:
    """Compute the sums for `features` without missing values. `total_ss` is their weighted sum of squares."""
    feature_ss = total_ss.copy()
    level_starts = models.covariates.level_starts[1:]
    level_blocks = zip(np.hsplit(models.level_basis, level_starts), np.vsplit(features, level_starts), strict=True)
    for basis, feature_rows in (*level_blocks, *((basis, features) for basis in models.column_basis)):
        feature_ss -= (basis @ feature_rows) ** 2
    sample_count = models.is_observed.sum(axis=1)
    response_sums: tuple[np.ndarray, ...] = (
        models.squared_residual.sum(axis=1),
        sample_count,
        sample_count - models.rank - 1,
    )
    return ResidualSums(
        feature_ss,
        models.residual @ features,
        *(np.repeat(values[:, None], features.shape[1], axis=1) for values in response_sums),
    )


def _restrict_to_complete_cases(
    sums: ResidualSums,
    columns: IntArray,
    features: FloatArray,
    is_present: BoolArray,
    total_ss: FloatArray,
    models: NullModels,
) -> None:
    """Overwrite `sums` at the features `columns`, by projecting out the covariates within their present samples."""
    design = models.covariates.build_design()
    for row, weight in enumerate(models.weight):
        root_weight = np.sqrt(weight)
        basis = _compute_orthonormal_basis(root_weight[:, None] * design)
        rank = basis.shape[1]
        basis_products = (basis[:, :, None] * basis[:, None, :]).reshape(len(basis), rank**2)
        weighted_residual = np.nan_to_num(models.residual[row] / root_weight)
        batch_size = max(MAX_BLOCK_ELEMENTS // max(rank**2, 1), 1)
        for start in range(0, len(columns), batch_size):
            batch = columns[start : start + batch_size]
            present = is_present[:, batch].T.astype(float)
            # The ridge allows for a level that has lost all of its samples, which the trace then counts.
            gram = (present @ basis_products).reshape(len(batch), rank, rank)
            inverse_gram = np.linalg.inv(gram + GRAM_RIDGE * np.eye(rank))
            lost_rank = np.rint(GRAM_RIDGE * np.linalg.trace(inverse_gram)).astype(int)
            feature_projection = features[:, batch].T @ (root_weight[:, None] * basis)
            response_projection = present @ (weighted_residual[:, None] * basis)
            feature_coefficients = np.matvec(inverse_gram, feature_projection)
            explained_ss = np.vecdot(response_projection, np.matvec(inverse_gram, response_projection))
            sums.feature_ss[row, batch] = total_ss[row, batch] - np.vecdot(feature_projection, feature_coefficients)
            sums.cross_product[row, batch] -= np.vecdot(response_projection, feature_coefficients)
            sums.response_ss[row, batch] = present @ models.squared_residual[row] - explained_ss
            sums.sample_count[row, batch] = present @ models.is_observed[row]
            sums.residual_dof[row, batch] = sums.sample_count[row, batch] - (rank - lost_rank) - 1


def _refit_censored(
    features: FloatArray, is_present: BoolArray, models: NullModels, row: int
) -> tuple[FloatArray, FloatArray]:
    """Fit the response `row` to each row of `features`, and return the effects and the gains in log likelihood.

    An effect is NaN if it has no finite estimate, as when all carriers are censored on one side.
    """
    is_observed = models.is_observed[row]
    value = models.value[row, is_observed]
    side = models.side[row, is_observed]
    is_present = is_present[:, is_observed]
    feature_scale = np.abs(features).max(axis=1)
    features = features[:, is_observed] / feature_scale[:, None]
    covariate_design = models.covariates.build_design()[is_observed]
    covariate_design = np.broadcast_to(covariate_design, (len(features), *covariate_design.shape))
    design = np.dstack([covariate_design, features])
    fit = fit_censored_regressions(design, value, side, is_present)
    distinct_masks, mask_index = np.unique(is_present, axis=0, return_inverse=True)
    null_fit = fit_censored_regressions(covariate_design[: len(distinct_masks)], value, side, distinct_masks)

    hessian = design.mT @ (design * (fit.terms.information * is_present)[..., None])
    effect_variance = np.linalg.inv(hessian + COLLINEARITY_TOLERANCE * np.eye(design.shape[2]))[:, -1, -1]
    effect = np.where(effect_variance < 1 / MIN_CENSORED_INFORMATION, fit.coefficients[:, -1] / feature_scale, np.nan)
    return effect, fit.log_likelihood - null_fit.log_likelihood[mask_index]
