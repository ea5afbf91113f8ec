"""The array layouts of the posterior kernel, and the unnormalised posterior density of a shape.

The density is the prior times the likelihood, with the coefficients and the noise variance integrated out.
"""

import math
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from eadrm_dist.core.points import FloatArray
from eadrm_dist.kernels import algebra
from eadrm_dist.kernels.objective import COVARIATES, WEIGHT
from eadrm_dist.models.family import Values
from eadrm_dist.models.logistic import LL5, convert_midpoint_to_location
from eadrm_dist.simd.lanewise import StaticArgument, allocate_workspace, lanewise

COMPONENT_COUNT = 6
SHAPE_SIZE = 3

# Floors that keep float32 divisions and logarithms finite.
UNDERFLOW_FLOOR = 1e-18
MIN_EFFECT_VARIANCE = 1e-6
MIN_LEVEL_VARIANCE = 1e-9
MIN_MIXTURE_DENSITY = 1e-30
MIN_LOG_WEIGHT = -1e20


class PriorComponent(NamedTuple):
    """One Gaussian component of the prior. The midpoint is in units of the span of the log doses."""

    weight: Any
    own_frame: Any  # 1 if the coefficients are in the curve's frame (origin and unit), 0 if in the screen's
    baseline: Any
    height: Any
    baseline_variance: Any
    height_variance: Any
    covariance: Any
    midpoint: Any
    hill: Any
    asymmetry: Any
    midpoint_variance: Any
    hill_variance: Any
    asymmetry_variance: Any


class ScaledComponent(NamedTuple):
    """A `PriorComponent` in the units of one curve, and restricted to that curve's bounds."""

    normalised_weight: Any  # the weight times the normalising constant of the shape's density
    weight: Any
    baseline: Any
    height: Any
    baseline_variance: Any
    height_variance: Any
    covariance: Any
    midpoint: Any
    hill: Any
    asymmetry: Any
    midpoint_precision: Any  # each precision is zero if its parameter is fixed
    hill_precision: Any
    asymmetry_precision: Any


class CurveHyperparameters(NamedTuple):
    """The inputs for a curve other than its points, whose weights sum to 1 and which have mean 0 and variance 1."""

    prior_noise_ss: Any  # what the noise prior adds to the RSS
    degrees_of_freedom: Any  # of the noise prior and the residuals together
    isotonic_rss: Any
    has_trend: Any
    screen_origin: Any
    screen_unit: Any
    curve_origin: Any
    curve_unit: Any
    min_log_dose: Any  # the maximum log dose is 0
    log_dose_span: Any
    log_hill_offset: Any  # added to the prior mean of the log Hill slope
    null_prior_odds: Any  # the prior odds of no effect
    tail_probability: Any  # the posterior probability beyond each credible limit
    lower_baseline: Any
    upper_baseline: Any
    lower_plateau: Any
    upper_plateau: Any
    lower_midpoint: Any
    lower_hill: Any
    lower_asymmetry: Any
    upper_midpoint: Any
    upper_hill: Any
    upper_asymmetry: Any


class PosteriorPointEstimate(NamedTuple):
    """The single curve that summarises a posterior. The shape and the credible limits are logarithms."""

    midpoint: Any
    hill: Any
    asymmetry: Any
    low: Any  # the lower credible limit of the midpoint
    high: Any
    baseline: Any
    height: Any
    mean_effect_fraction: Any  # the fraction of the height, averaged over the range of log doses


class CoefficientPosterior(NamedTuple):
    """The Gaussian posterior of the baseline and the height, conditional on a shape."""

    baseline: Any
    height: Any
    baseline_variance: Any
    height_variance: Any
    covariance: Any


class CoefficientBoundsMode(StaticArgument):
    """Whether the baseline or the plateau is bounded. It is static, because enforcing bounds slows every node."""

    def __init__(self, is_bounded: bool) -> None:
        self.is_bounded = is_bounded
        self.name = f"levels bounded: {is_bounded}"


COEFFICIENT_BOUNDS_MODES = frozendict({is_bounded: CoefficientBoundsMode(is_bounded) for is_bounded in (False, True)})

# The fields of a node: its shape; the weighted mean and variance over the doses of its effect fraction, and that
# fraction's weighted cross product with the response; and its importance weight.
MIDPOINT, HILL, ASYMMETRY, MEAN, VARIANCE, CROSS_PRODUCT, LOG_WEIGHT, NORMALISED_WEIGHT = range(8)
DRAW_FIELD_COUNT = SHAPE_SIZE + 1 + len(CoefficientPosterior._fields)  # the shape, its probability, the coefficients
# The fields of a proposal: the mean shape (3), the rows of its Cholesky factor (6), the precision of the mean response,
# and the ESS per node in the round that produced it.
NOISE_PRECISION, ESS_FRACTION = range(9, 11)
PROPOSAL_SD_FIELDS = [3, 5, 8, 3, 5, 5, 8, 8, 8]  # for each field of the mean and the factor, the diagonal of its row
# The probability, the means of the 2 coefficients and 3 shape parameters, their mean squares, and E[baseline · height].
MOMENT_COUNT = 12


class PosteriorWorkspace(NamedTuple):
    """The lanes of the posterior kernel. The shapes omit the lane axis."""

    response: Any
    design: Any
    hyperparameters: Any
    components: Any  # (component, field of `ScaledComponent`)
    proposal: Any
    nodes: Any  # (node, field); the node after the lattice holds the point estimate
    max_log_weight: Any
    loop_state: Any  # values that a run-time loop carries from one iteration to the next
    log_evidence: Any  # the log of the mean importance weight
    estimate: Any
    moments: Any  # (component, moment)
    draw: Any


class PosteriorOutputs(NamedTuple):
    """The arrays that a round fills, with the curve as last axis. An array with zero curves is not computed."""

    proposals: FloatArray  # for the next round
    estimate: FloatArray
    moments: FloatArray  # (component, moment, curve), in the screen's frame
    draws: Any  # (node, field, curve), in float32


class PosteriorInputs(NamedTuple):
    """The arrays that a round reads."""

    response: FloatArray  # (dose, curve)
    design: FloatArray  # (dose, field, curve), with one column if all curves share it
    hyperparameters: FloatArray  # (field, curve)
    components: FloatArray  # (component, field)
    proposals: FloatArray  # (field, curve), with zero curves in the first round


def allocate_posterior_workspace(inputs: PosteriorInputs, max_node_count: int) -> PosteriorWorkspace:
    """Allocate a float32 workspace for `inputs`, for lattices of up to `max_node_count` nodes."""
    return allocate_workspace(
        PosteriorWorkspace,
        np.float32,
        response=inputs.design.shape[:1],
        design=inputs.design.shape[:2],
        hyperparameters=(len(CurveHyperparameters._fields),),
        components=inputs.components.shape,
        proposal=(ESS_FRACTION + 1,),
        nodes=(max_node_count + 1, NORMALISED_WEIGHT + 1),
        loop_state=(4,),
        estimate=(len(PosteriorPointEstimate._fields),),
        moments=(COMPONENT_COUNT, MOMENT_COUNT),
        draw=(DRAW_FIELD_COUNT,),
    )


def get_hyperparameters(workspace: Any) -> CurveHyperparameters:
    """Return the hyperparameters of the curves in `workspace`."""
    return CurveHyperparameters(*workspace.hyperparameters[: len(CurveHyperparameters._fields)])


def get_shape_bounds(curve: CurveHyperparameters) -> tuple[Values, Values]:
    """Return the lower and the upper bounds of the shape."""
    return curve[-2 * SHAPE_SIZE : -SHAPE_SIZE], curve[-SHAPE_SIZE:]


def convert_to_ll5_shape(shape: Values) -> Values:
    """Convert (log midpoint, log Hill slope, log asymmetry) to the (log location, slope, asymmetry) of `ll5`."""
    asymmetry = np.exp(shape[ASYMMETRY])
    return *convert_midpoint_to_location(shape[MIDPOINT], np.exp(shape[HILL]), asymmetry), asymmetry


def compute_effect_fraction(log_dose: Any, ll5_shape: Values) -> Any:
    """Compute the fraction of its height that a curve has reached at `log_dose`."""
    return LL5.family.compute_terms([log_dose], ll5_shape)[1]


@lanewise
def prepare_component(workspace: Any, index: Any, fields: Any) -> None:
    """Convert the `PriorComponent` in `fields` to a `ScaledComponent`, and store it as component `index`."""
    curve = get_hyperparameters(workspace)
    prior = PriorComponent(*fields[: len(PriorComponent._fields)])
    coefficient_prior = _scale_coefficient_prior(prior, curve)
    means = prior.midpoint * curve.log_dose_span, prior.hill + curve.log_hill_offset, prior.asymmetry
    variances = (
        prior.midpoint_variance * curve.log_dose_span * curve.log_dose_span,
        prior.hill_variance,
        prior.asymmetry_variance,
    )
    free_masks = [upper > lower for lower, upper in zip(*get_shape_bounds(curve), strict=True)]
    weight = prior.weight
    precisions = []
    for is_free, variance in zip(free_masks, variances, strict=True):
        weight = np.where(is_free, weight / np.sqrt(2 * math.pi * variance), weight)
        precisions.append(np.where(is_free, 1 / variance, 0.0))
    workspace.components[index] = [weight, prior.weight, *coefficient_prior, *means, *precisions]


def _scale_coefficient_prior(prior: PriorComponent, curve: CurveHyperparameters) -> Values:
    """Return the prior means, variances and covariance of the baseline and the height, in the curve's units."""
    origin, unit = algebra.select_vector(
        prior.own_frame > 0, (curve.curve_origin, curve.curve_unit), (curve.screen_origin, curve.screen_unit)
    )
    baseline = origin + unit * prior.baseline
    plateau = origin + unit * (prior.baseline + prior.height)
    baseline = np.clip(baseline, curve.lower_baseline, curve.upper_baseline)
    plateau = np.clip(plateau, curve.lower_plateau, curve.upper_plateau)
    baseline_variance, height_variance, covariance = (
        moment * unit * unit for moment in (prior.baseline_variance, prior.height_variance, prior.covariance)
    )
    # In terms of baseline and plateau, a fixed level has zero variance and the other keeps its marginal variance.
    plateau_variance = baseline_variance + 2 * covariance + height_variance
    level_covariance = baseline_variance + covariance
    is_baseline_free = curve.upper_baseline > curve.lower_baseline
    is_plateau_free = curve.upper_plateau > curve.lower_plateau
    baseline_variance = np.where(is_baseline_free, baseline_variance, 0.0)
    plateau_variance = np.where(is_plateau_free, plateau_variance, 0.0)
    level_covariance = np.where(is_baseline_free & is_plateau_free, level_covariance, 0.0)
    height = plateau - baseline
    height_variance = baseline_variance - 2 * level_covariance + plateau_variance
    return baseline, height, baseline_variance, height_variance, level_covariance - baseline_variance


@lanewise
def compute_node_statistics(workspace: Any, node: Any) -> None:
    """Compute the sufficient statistics MEAN, VARIANCE and CROSS_PRODUCT of `node` from its shape."""
    ll5_shape = convert_to_ll5_shape(workspace.nodes[node][:SHAPE_SIZE])

    def compute_summands(dose: Any) -> list[Any]:
        row = workspace.design[dose]
        fraction = compute_effect_fraction(row[COVARIATES], ll5_shape)
        weighted_fraction = row[WEIGHT] * fraction
        return [weighted_fraction, weighted_fraction * fraction, weighted_fraction * workspace.response[dose]]

    mean, mean_square, cross_product = workspace.design.sum_over(compute_summands)
    variance = np.maximum(mean_square - mean * mean, MIN_EFFECT_VARIANCE)
    workspace.nodes[node][MEAN] = mean
    workspace.nodes[node][VARIANCE] = variance
    workspace.nodes[node][CROSS_PRODUCT] = cross_product


def _compute_coefficient_posterior(
    bounds_mode: CoefficientBoundsMode, workspace: Any, prior: ScaledComponent, statistics: Values
) -> tuple[CoefficientPosterior, Any, Any]:
    """Update one component's coefficient prior with a node's `statistics`, by two scalar Kalman updates.

    The first observes the mean response, which measures the centre: baseline + mean · height. The second observes the
    regression slope on the effect fraction, which measures the height. Return the posterior, the squared Mahalanobis
    distance of the observations from the prior, and the ratio of posterior to prior volume (the Occam factor).
    """
    mean, variance, cross_product = statistics
    noise_variance = 1 / workspace.proposal[NOISE_PRECISION]
    centre = prior.baseline + mean * prior.height
    centre_covariance = prior.covariance + mean * prior.height_variance  # with the height
    centre_variance = prior.baseline_variance + mean * (prior.covariance + centre_covariance)
    mean_precision = 1 / (centre_variance + noise_variance)
    determinant = np.maximum(prior.baseline_variance * prior.height_variance - prior.covariance * prior.covariance, 0.0)
    height = prior.height - centre_covariance * centre * mean_precision
    height_variance = (determinant + prior.height_variance * noise_variance) * mean_precision
    slope_precision = 1 / (noise_variance + variance * height_variance)
    innovation = cross_product / variance - height
    squared_distance = centre * centre * mean_precision + variance * innovation * innovation * slope_precision
    correction = variance * innovation * slope_precision

    centre_covariance = centre_covariance * noise_variance * mean_precision
    centre = centre * noise_variance * mean_precision + centre_covariance * correction
    height = height + height_variance * correction
    centre_variance = (
        centre_variance * noise_variance * mean_precision
        - centre_covariance * centre_covariance * variance * slope_precision
    )
    height_variance = height_variance * noise_variance * slope_precision
    centre_covariance = centre_covariance * noise_variance * slope_precision
    covariance = centre_covariance - mean * height_variance
    baseline = centre - mean * height
    baseline_variance = centre_variance - mean * (centre_covariance + covariance)
    posterior = CoefficientPosterior(baseline, height, baseline_variance, height_variance, covariance)
    if bounds_mode.is_bounded:
        posterior, penalty = _project_onto_bounds(posterior, get_hyperparameters(workspace))
        squared_distance = squared_distance + penalty
    return posterior, squared_distance, np.sqrt(mean_precision * slope_precision) * noise_variance


def _project_onto_bounds(
    posterior: CoefficientPosterior, curve: CurveHyperparameters
) -> tuple[CoefficientPosterior, Any]:
    """Move the plateau, then the baseline, onto any violated bound. Also return the squared Mahalanobis distance."""
    squared_distance = 0.0
    for height_fraction, lower, upper in (
        (1.0, curve.lower_plateau, curve.upper_plateau),
        (0.0, curve.lower_baseline, curve.upper_baseline),
    ):
        level = posterior.baseline + height_fraction * posterior.height
        baseline_covariance = posterior.baseline_variance + height_fraction * posterior.covariance
        height_covariance = posterior.covariance + height_fraction * posterior.height_variance
        shift = np.clip(level, lower, upper) - level
        level_variance = np.maximum(baseline_covariance + height_fraction * height_covariance, MIN_LEVEL_VARIANCE)
        multiplier = np.where(upper > lower, shift / level_variance, 0.0)
        posterior = posterior._replace(
            baseline=posterior.baseline + baseline_covariance * multiplier,
            height=posterior.height + height_covariance * multiplier,
        )
        squared_distance = squared_distance + shift * multiplier
    return posterior, squared_distance


def evaluate_mixture(
    bounds_mode: CoefficientBoundsMode, workspace: Any, node: Values, is_null_model: bool = False
) -> tuple[list[CoefficientPosterior], Values, Any]:
    """Return each component's coefficient posterior and responsibility, and the log of prior · likelihood at `node`.

    The null model has no shape, so `is_null_model` omits the shape's prior density.
    """
    curve = get_hyperparameters(workspace)
    posteriors = []
    squared_distances = []
    weights = []
    for index in range(COMPONENT_COUNT):
        component = ScaledComponent(*workspace.components[index][: len(ScaledComponent._fields)])
        posterior, squared_distance, occam_factor = _compute_coefficient_posterior(
            bounds_mode, workspace, component, node[MEAN : CROSS_PRODUCT + 1]
        )
        if not is_null_model:
            means = component.midpoint, component.hill, component.asymmetry
            precisions = component.midpoint_precision, component.hill_precision, component.asymmetry_precision
            for value, mean, precision in zip(node[:SHAPE_SIZE], means, precisions, strict=True):
                squared_distance = squared_distance + (value - mean) * (value - mean) * precision
        posteriors.append(posterior)
        squared_distances.append(squared_distance)
        weights.append((component.weight if is_null_model else component.normalised_weight) * occam_factor)
    min_squared_distance = reduce(np.minimum, squared_distances)
    densities = [
        weight * np.exp(0.5 * (min_squared_distance - squared_distance))
        for weight, squared_distance in zip(weights, squared_distances, strict=True)
    ]
    total_density = np.maximum(algebra.sum_terms(densities), MIN_MIXTURE_DENSITY)
    # Integrating out the noise variance gives a Student's t likelihood.
    log_likelihood = -0.5 * curve.degrees_of_freedom * np.log1p(compute_node_rss(node) / curve.prior_noise_ss)
    responsibilities = [density / total_density for density in densities]
    return posteriors, responsibilities, np.log(total_density) - 0.5 * min_squared_distance + log_likelihood


def compute_node_rss(node: Values) -> Any:
    """Compute the RSS of the node's shape with least-squares coefficients."""
    return np.maximum(1 - node[CROSS_PRODUCT] * node[CROSS_PRODUCT] / node[VARIANCE], 0.0)


@lanewise
def compute_log_weight(bounds_mode: CoefficientBoundsMode, workspace: Any, node: Any, is_first_node: Any) -> None:
    """Add the log posterior density to the LOG_WEIGHT of `node`, and update `workspace.max_log_weight`."""
    fields = workspace.nodes[node][:NORMALISED_WEIGHT]
    _, _, log_density = evaluate_mixture(bounds_mode, workspace, fields)
    log_weight = np.maximum(fields[LOG_WEIGHT] + log_density, MIN_LOG_WEIGHT)  # also replaces NaN
    workspace.nodes[node][LOG_WEIGHT] = log_weight
    workspace.max_log_weight = np.where(is_first_node, log_weight, np.maximum(log_weight, workspace.max_log_weight))
