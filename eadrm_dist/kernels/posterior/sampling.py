"""One round of adaptive importance sampling, with one curve per lane.

A round maps the lattice through each curve's proposal and weights the nodes. From them it computes any of the point
estimate, posterior draws, the moments that prior estimation needs, and the next proposal.
"""

from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import numpy as np

from eadrm_dist.core.points import FloatArray, IntArray
from eadrm_dist.kernels import algebra
from eadrm_dist.kernels.objective import COVARIATES
from eadrm_dist.kernels.posterior.density import (
    ASYMMETRY,
    COEFFICIENT_BOUNDS_MODES,
    COMPONENT_COUNT,
    HILL,
    LOG_WEIGHT,
    MIDPOINT,
    MIN_EFFECT_VARIANCE,
    MIN_LOG_WEIGHT,
    MOMENT_COUNT,
    NOISE_PRECISION,
    NORMALISED_WEIGHT,
    SHAPE_SIZE,
    UNDERFLOW_FLOOR,
    CoefficientBoundsMode,
    CoefficientPosterior,
    PosteriorInputs,
    PosteriorOutputs,
    PosteriorWorkspace,
    compute_effect_fraction,
    compute_log_weight,
    compute_node_rss,
    compute_node_statistics,
    convert_to_ll5_shape,
    evaluate_mixture,
    get_hyperparameters,
    get_shape_bounds,
    prepare_component,
)
from eadrm_dist.models.family import Values
from eadrm_dist.simd.compilation import kernel, kernel_helper
from eadrm_dist.simd.lanewise import lanewise

LATTICE_SCALE = 0.6  # of the logistic deviates, which gives them an SD near 1
BOUNDS_TOLERANCE = 1e-4  # the L1 distance outside the bounds within which a node keeps its weight
MIN_TEMPERED_ESS_FRACTION = 0.13  # the ESS per node that refitting a proposal needs
MAX_TEMPERING_STEPS = 12  # halvings of the weights' exponent, for a proposal far wider than its posterior
PROPOSAL_INFLATION_FACTOR = 1.25  # the ratio of a proposal's SD to the posterior's
PREVIOUS_COVARIANCE_WEIGHT = 0.07  # added to a refitted proposal, because few nodes underestimate a covariance
MAX_PROPOSAL_GROWTH = 1.35  # a round whose midpoint SD grows by a larger factor has not converged
MIN_PROPOSAL_VARIANCE = 1e-12
OUT_OF_RANGE_PROBABILITY_THRESHOLD = 2 / 3
MIDPOINT_KERNEL_PRECISION = 40  # of the kernel that conditions on the estimated midpoint, per squared interval width
GAUSS_LEGENDRE_RULE = np.stack(np.polynomial.legendre.leggauss(12), axis=1)  # (node, abscissa or weight)


@cache
def build_lattice(node_count: int) -> FloatArray:
    """Build a (node, 6) array: three logistic deviates, the first ascending, then their negative log densities."""
    # Inverse powers of the plastic number give a low-discrepancy sequence in two dimensions.
    increments = np.array([1 / node_count, 0.7548776662466927, 0.5698402909980532])
    ranks = ((np.arange(node_count)[:, None] + 0.5) * increments % 1).argsort(axis=0).argsort(axis=0)
    quantiles = (ranks + 0.5) / node_count
    deviates = LATTICE_SCALE * np.log(quantiles / (1 - quantiles))
    return np.hstack([deviates, -np.log(quantiles * (1 - quantiles) / LATTICE_SCALE)])


@kernel
def run_sampling_round(
    bounds_mode: CoefficientBoundsMode,
    inputs: PosteriorInputs,
    curves: IntArray,
    lattice: FloatArray,
    quadrature: FloatArray,
    workspace: PosteriorWorkspace,
    outputs: PosteriorOutputs,
) -> None:
    """Run one round on `lattice` for the curve indices `curves`, and fill their columns of `outputs`."""
    lane_count = len(workspace.log_evidence)
    node_count = estimate_node = len(lattice)
    for start in range(0, len(curves), lane_count):
        lane_curves = curves[start : start + lane_count]
        _gather_columns(inputs.response, lane_curves, workspace.response)
        for dose in range(len(inputs.design) if start == 0 or inputs.design.shape[2] > 1 else 0):
            _gather_columns(inputs.design[dose], lane_curves, workspace.design[dose])
        _gather_columns(inputs.hyperparameters, lane_curves, workspace.hyperparameters)
        for component in range(len(inputs.components)):
            prepare_component(workspace, component, inputs.components[component])
        if inputs.proposals.shape[1]:
            _gather_columns(inputs.proposals, lane_curves, workspace.proposal)
        else:
            initialise_proposal(workspace, float(len(inputs.design)))
        for node in range(node_count):
            transform_node(workspace, node, lattice[node])
            compute_node_statistics(workspace, node)
        for node in range(node_count):
            compute_log_weight(bounds_mode, workspace, node, node == 0)

        needs_draws = outputs.moments.shape[2] or outputs.draws.shape[2]
        if outputs.estimate.shape[1] or needs_draws:
            estimate_shape(workspace, lattice, estimate_node, float(node_count))
        if outputs.estimate.shape[1]:
            compute_node_statistics(workspace, estimate_node)
            estimate_coefficients(bounds_mode, workspace, estimate_node, quadrature)
            _scatter_columns(workspace.estimate, lane_curves, outputs.estimate)
        for node in range(node_count if needs_draws else 0):
            record_draw_and_moments(bounds_mode, workspace, node, node == 0)
            _scatter_columns(workspace.draw, lane_curves, outputs.draws[node])
        for component in range(COMPONENT_COUNT):
            _scatter_columns(workspace.moments[component], lane_curves, outputs.moments[component])
        if outputs.proposals.shape[1]:
            adapt_proposal(workspace, lattice, float(node_count))
            _scatter_columns(workspace.proposal, lane_curves, outputs.proposals)


@kernel_helper
def _gather_columns(source: FloatArray, curves: IntArray, lanes: FloatArray) -> None:
    for field in range(len(source)):
        for lane in range(len(curves)):
            lanes[field, lane] = source[field, min(curves[lane], source.shape[1] - 1)]


@kernel_helper
def _scatter_columns(lanes: FloatArray, curves: IntArray, target: FloatArray) -> None:
    for field in range(len(target) if target.shape[1] else 0):
        for lane in range(len(curves)):
            target[field, curves[lane]] = lanes[field, lane]


@lanewise
def initialise_proposal(workspace: Any, dose_count: Any) -> None:
    """Set the first proposal: at the Spearman-Kärber midpoint for a curve with a trend, else as wide as the prior."""
    curve = get_hyperparameters(workspace)
    lower, upper = get_shape_bounds(curve)
    zero = curve.log_dose_span.like(0.0)

    def compute_trapezoid_area(dose: Any) -> list[Any]:
        previous_log_dose, previous_fraction = workspace.loop_state[:2]
        log_dose = np.maximum(workspace.design[dose][COVARIATES], curve.min_log_dose)
        fraction = np.clip((workspace.response[dose] - curve.curve_origin) / curve.curve_unit, 0.0, 1.0)
        workspace.loop_state = [log_dose, fraction]
        return [0.5 * (log_dose - previous_log_dose) * (fraction + previous_fraction)]

    log_dose_step = curve.log_dose_span / dose_count
    workspace.loop_state = [curve.min_log_dose, zero]
    noise_precision = curve.degrees_of_freedom / (curve.prior_noise_ss + curve.isotonic_rss + 1e-4)
    relative_noise = np.sqrt(dose_count / noise_precision) / np.abs(curve.curve_unit)
    # The constants below are only starting values, which `adapt_proposal` replaces.
    trend_midpoint = -workspace.design.sum_over(compute_trapezoid_area)[0]
    trend_sd = np.minimum(0.4 * log_dose_step + 5 * relative_noise * np.sqrt(log_dose_step), 0.45 * curve.log_dose_span)
    midpoint, midpoint_sd = algebra.select_vector(
        curve.has_trend > 0, (trend_midpoint, trend_sd), (0.3 * curve.min_log_dose, 0.4 * curve.log_dose_span)
    )
    means = algebra.clip_vector([midpoint, curve.log_hill_offset + 0.2, zero], lower, upper)
    sds = [
        np.minimum(sd, 0.4 * (high - low)) for sd, low, high in zip([midpoint_sd, 0.6, 0.5], lower, upper, strict=True)
    ]
    workspace.proposal = [*means, sds[0], zero, sds[1], zero, zero, sds[2], noise_precision]


def _get_proposal(workspace: Any) -> tuple[Values, algebra.Matrix]:
    """Return the mean and the Cholesky factor of the proposal."""
    fields = workspace.proposal[:NOISE_PRECISION]
    return fields[:SHAPE_SIZE], (fields[3:4], fields[4:6], fields[6:9])


@lanewise
def transform_node(workspace: Any, node: Any, lattice_row: Any) -> None:
    """Set the shape of `node` by mapping `lattice_row` through the proposal, and its LOG_WEIGHT to −ln(density).

    A node outside the bounds is clipped to them, and gets zero weight.
    """
    lower, upper = get_shape_bounds(get_hyperparameters(workspace))
    means, cholesky_factor = _get_proposal(workspace)
    deviates = lattice_row[:SHAPE_SIZE]
    sample = [mean + algebra.dot(row, deviates) for mean, row in zip(means, cholesky_factor, strict=True)]
    shape = algebra.clip_vector(sample, lower, upper)
    is_outside = algebra.sum_terms(np.abs(a - b) for a, b in zip(sample, shape, strict=True)) > BOUNDS_TOLERANCE
    negative_log_density = algebra.sum_terms(
        np.where(upper[axis] > lower[axis], lattice_row[SHAPE_SIZE + axis], 0.0) for axis in range(SHAPE_SIZE)
    )
    log_weight = np.where(is_outside, MIN_LOG_WEIGHT, negative_log_density)
    workspace.nodes[node] = shape
    workspace.nodes[node][LOG_WEIGHT] = log_weight


def compute_tempered_weights(workspace: Any, lattice: Any, exponent: Any) -> Any:
    """Set each node's NORMALISED_WEIGHT to (weight / maximum weight)^`exponent`. Return their sum, which is ≥ 1."""

    def store_weight(node: Any) -> list[Any]:
        fields = workspace.nodes[node]
        fields[NORMALISED_WEIGHT] = np.exp(exponent * (fields[LOG_WEIGHT] - workspace.max_log_weight))
        return [fields[NORMALISED_WEIGHT]]

    return lattice.sum_over(store_weight)[0]


def compute_weighted_means(workspace: Any, lattice: Any, compute_values: Callable[[Values], Values]) -> list[Any]:
    """Compute the weighted means over the nodes of `compute_values(node fields)`."""

    def compute_summands(node: Any) -> list[Any]:
        fields = workspace.nodes[node][: NORMALISED_WEIGHT + 1]
        weight = fields[NORMALISED_WEIGHT]
        return [weight, *(weight * value for value in compute_values(fields))]

    total_weight, *totals = lattice.sum_over(compute_summands)
    return [total / total_weight for total in totals]


@lanewise
def adapt_proposal(workspace: Any, lattice: Any, node_count: Any) -> None:
    """Refit the proposal to the nodes, with the weights tempered until the ESS reaches `MIN_TEMPERED_ESS_FRACTION`."""

    def compute_weight_powers(node: Any) -> list[Any]:
        powers = [np.exp((workspace.nodes[node][LOG_WEIGHT] - workspace.max_log_weight) * 0.5**MAX_TEMPERING_STEPS)]
        for _ in range(MAX_TEMPERING_STEPS + 1):
            powers.append(np.maximum(powers[-1], UNDERFLOW_FLOOR) * np.maximum(powers[-1], UNDERFLOW_FLOOR))
        return powers

    power_sums = lattice.sum_over(compute_weight_powers)  # each exponent is twice the previous one, and the last is 2
    curve = get_hyperparameters(workspace)
    _, old_factor = _get_proposal(workspace)
    exponent = curve.log_dose_span.like(0.5**MAX_TEMPERING_STEPS)
    for step in range(1, MAX_TEMPERING_STEPS + 1):
        has_min_ess = (
            power_sums[step] * power_sums[step] >= MIN_TEMPERED_ESS_FRACTION * node_count * power_sums[step + 1]
        )
        exponent = np.where(has_min_ess, 0.5 ** (MAX_TEMPERING_STEPS - step), exponent)
    compute_tempered_weights(workspace, lattice, exponent)
    *means, rss = compute_weighted_means(workspace, lattice, lambda node: [*node[:SHAPE_SIZE], compute_node_rss(node)])
    lower_triangle = [(row, column) for row in range(SHAPE_SIZE) for column in range(row + 1)]

    def compute_deviation_products(node: Values) -> list[Any]:
        deviations = [value - mean for value, mean in zip(node, means, strict=False)]
        return [deviations[row] * deviations[column] for row, column in lower_triangle]

    old_covariance = [algebra.dot(old_factor[row], old_factor[column]) for row, column in lower_triangle]
    sample_covariance = compute_weighted_means(workspace, lattice, compute_deviation_products)
    covariance = [
        PROPOSAL_INFLATION_FACTOR**2 * new + PREVIOUS_COVARIANCE_WEIGHT * old
        for new, old in zip(sample_covariance, old_covariance, strict=True)
    ]
    noise_precision = curve.degrees_of_freedom / (curve.prior_noise_ss + rss)
    # The ESS can be high although the nodes covered only part of the posterior. The proposal then grows.
    has_grown = covariance[0] > MAX_PROPOSAL_GROWTH**2 * old_covariance[0]
    ess_fraction = np.where(has_grown, 0.0, power_sums[-2] * power_sums[-2] / (power_sums[-1] * node_count))
    workspace.proposal = [*means, *_compute_cholesky_factor(covariance), noise_precision, ess_fraction]


def _compute_cholesky_factor(covariance: Values) -> Values:
    """Factorise a 3 × 3 matrix. Both `covariance` and the result are lower triangles, packed by rows."""

    def compute_sd(variance: Any) -> Any:
        return np.sqrt(np.maximum(variance, MIN_PROPOSAL_VARIANCE))

    l11 = compute_sd(covariance[0])
    l21 = covariance[1] / l11
    l31 = covariance[3] / l11
    l22 = compute_sd(covariance[2] - l21 * l21)
    l32 = (covariance[4] - l31 * l21) / l22
    l33 = compute_sd(covariance[5] - l31 * l31 - l32 * l32)
    return l11, l21, l22, l31, l32, l33


@lanewise
def estimate_shape(workspace: Any, lattice: Any, estimate_node: Any, node_count: Any) -> None:
    """Normalise the weights, and compute the log evidence, the credible limits and the shape of `estimate_node`."""
    curve = get_hyperparameters(workspace)
    zero = workspace.log_evidence.like(0.0)
    lower, upper = get_shape_bounds(curve)
    total_weight = compute_tempered_weights(workspace, lattice, 1.0)
    _, cholesky_factor = _get_proposal(workspace)
    determinant = reduce(
        np.multiply,
        (np.where(high > low, row[-1], 1.0) for low, high, row in zip(lower, upper, cholesky_factor, strict=True)),
    )
    workspace.log_evidence = workspace.max_log_weight + np.log(total_weight * determinant / node_count)

    def compute_quantile_increments(node: Any) -> list[Any]:
        """The midpoints ascend, so a quantile is the first midpoint plus a fraction of each interval to the next."""
        midpoint = workspace.nodes[node][MIDPOINT]
        weight = workspace.nodes[node][NORMALISED_WEIGHT] / total_weight
        previous_midpoint, previous_cdf, cumulative_weight = workspace.loop_state[:3]
        cdf = cumulative_weight + 0.5 * weight
        next_state = [midpoint, cdf, cumulative_weight + weight]
        workspace.nodes[node][NORMALISED_WEIGHT] = weight
        workspace.loop_state = next_state
        inverse_cdf_step = 1 / np.maximum(cdf - previous_cdf, UNDERFLOW_FLOOR)
        return [
            (midpoint - previous_midpoint) * np.clip((probability - previous_cdf) * inverse_cdf_step, 0.0, 1.0)
            for probability in (curve.tail_probability, 0.5, 1 - curve.tail_probability)
        ]

    workspace.loop_state = [workspace.nodes[0][MIDPOINT], zero, zero]
    increments = lattice.sum_over(compute_quantile_increments)
    low, median, high = (workspace.nodes[0][MIDPOINT] + increment for increment in increments)

    def clip_to_dose_range(node: Values) -> list[Any]:
        """Return the clipped midpoint, and indicators of whether it was below and above the dose range."""
        masks = node[MIDPOINT] < curve.min_log_dose, node[MIDPOINT] > 0
        indicators = [np.where(mask, zero + 1, zero) for mask in masks]
        return [np.clip(node[MIDPOINT], curve.min_log_dose, 0.0), *indicators]

    # Within the dose range the mean has the lowest error. A midpoint that is probably outside it gets the median.
    mean, probability_below, probability_above = compute_weighted_means(workspace, lattice, clip_to_dose_range)
    is_out_of_range = np.maximum(probability_below, probability_above) > OUT_OF_RANGE_PROBABILITY_THRESHOLD
    midpoint = np.where(is_out_of_range, median, np.clip(mean, low, high))
    kernel_precision = MIDPOINT_KERNEL_PRECISION / np.maximum((high - low) * (high - low), 1e-10)

    def weight_by_proximity(node: Values) -> list[Any]:
        log_weight = -kernel_precision * (node[MIDPOINT] - midpoint) * (node[MIDPOINT] - midpoint)
        weight = np.maximum(np.exp(log_weight), 1e-12)
        return [weight, weight * node[HILL], weight * node[ASYMMETRY]]

    kernel_weight, *totals = compute_weighted_means(workspace, lattice, weight_by_proximity)
    shape = algebra.clip_vector([midpoint, *(total / kernel_weight for total in totals)], lower, upper)
    workspace.nodes[estimate_node] = shape
    workspace.estimate = [*shape, low, high]


def _collapse_mixture(posteriors: list[CoefficientPosterior], responsibilities: Values) -> CoefficientPosterior:
    """Return the Gaussian with the same mean and covariance as the mixture of `posteriors`."""
    baseline = algebra.dot(responsibilities, [posterior.baseline for posterior in posteriors])
    height = algebra.dot(responsibilities, [posterior.height for posterior in posteriors])
    deviations = [(posterior.baseline - baseline, posterior.height - height) for posterior in posteriors]

    def compute_covariance(field: str, row: int, column: int) -> Any:
        moments = [
            getattr(posterior, field) + deviation[row] * deviation[column]
            for posterior, deviation in zip(posteriors, deviations, strict=True)
        ]
        return algebra.dot(responsibilities, moments)

    return CoefficientPosterior(
        baseline,
        height,
        compute_covariance("baseline_variance", 0, 0),
        compute_covariance("height_variance", 1, 1),
        compute_covariance("covariance", 0, 1),
    )


@lanewise
def estimate_coefficients(
    bounds_mode: CoefficientBoundsMode, workspace: Any, estimate_node: Any, quadrature: Any
) -> None:
    """Compute the baseline, height and mean effect fraction of the point estimate, given the shape of `estimate_node`.

    The coefficients are averaged with those of the null model, weighted by the posterior probability of an effect.
    """
    curve = get_hyperparameters(workspace)
    node = workspace.nodes[estimate_node][:LOG_WEIGHT]
    posterior = _collapse_mixture(*evaluate_mixture(bounds_mode, workspace, node)[:2])
    zero = curve.log_dose_span.like(0.0)
    null_node = [*node[:SHAPE_SIZE], zero, zero + MIN_EFFECT_VARIANCE, zero]
    null_posteriors, responsibilities, null_log_evidence = evaluate_mixture(
        COEFFICIENT_BOUNDS_MODES[False], workspace, null_node, is_null_model=True
    )
    effect_probability = 1 / (1 + curve.null_prior_odds * np.exp(null_log_evidence - workspace.log_evidence))
    baseline = (
        effect_probability * posterior.baseline
        + (1 - effect_probability) * _collapse_mixture(null_posteriors, responsibilities).baseline
    )

    # Gauss-Legendre quadrature in t = arcsinh(hill · (log dose − midpoint)), which is dense near the midpoint.
    ll5_shape = convert_to_ll5_shape(node)
    hill = np.exp(node[HILL])
    start, stop = (np.arcsinh(hill * (log_dose - node[MIDPOINT])) for log_dose in (curve.min_log_dose, zero))

    def compute_summands(index: Any) -> list[Any]:
        exp_t = np.exp(0.5 * (start + stop + (stop - start) * quadrature[index][0]))
        weight = quadrature[index][1] * (exp_t + 1 / exp_t)
        log_dose = node[MIDPOINT] + (exp_t - 1 / exp_t) / (2 * hill)
        return [weight, weight * compute_effect_fraction(log_dose, ll5_shape)]

    length, area = quadrature.sum_over(compute_summands)
    shape_and_limits = workspace.estimate[: SHAPE_SIZE + 2]
    workspace.estimate = [*shape_and_limits, baseline, effect_probability * posterior.height, area / length]


@lanewise
def record_draw_and_moments(bounds_mode: CoefficientBoundsMode, workspace: Any, node: Any, is_first_node: Any) -> None:
    """Store `node` as a weighted posterior draw, and add its contribution to each component's moments."""
    curve = get_hyperparameters(workspace)
    fields = workspace.nodes[node][: NORMALISED_WEIGHT + 1]
    weight = fields[NORMALISED_WEIGHT]
    posteriors, responsibilities, _ = evaluate_mixture(bounds_mode, workspace, fields)
    workspace.draw = [*fields[:SHAPE_SIZE], weight, *_collapse_mixture(posteriors, responsibilities)]
    shape = [fields[MIDPOINT] / curve.log_dose_span, fields[HILL] - curve.log_hill_offset, fields[ASYMMETRY]]
    scale = 1 / curve.screen_unit
    for index, (posterior, responsibility) in enumerate(zip(posteriors, responsibilities, strict=True)):
        baseline = (posterior.baseline - curve.screen_origin) * scale
        height = posterior.height * scale
        baseline_variance, height_variance, covariance = (moment * scale * scale for moment in posterior[2:])
        second_moments = [
            baseline * baseline + baseline_variance,
            height * height + height_variance,
            *(value * value for value in shape),
        ]
        moments = [1.0, baseline, height, *shape, *second_moments, baseline * height + covariance]
        workspace.moments[index] = [
            np.where(is_first_node, 0.0, total) + responsibility * weight * moment
            for total, moment in zip(workspace.moments[index][:MOMENT_COUNT], moments, strict=True)
        ]
