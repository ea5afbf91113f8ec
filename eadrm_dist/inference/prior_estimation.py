"""Estimating a group's prior from a sample of its curves. With few curves it stays near a weak, built-in one."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from eadrm_dist.core.points import BoolArray, FloatArray, IntArray, Points
from eadrm_dist.core.response_scale import OUTLIER_QUANTILE, resolve_scale
from eadrm_dist.fitting import memetic
from eadrm_dist.fitting.batch import iter_batches
from eadrm_dist.fitting.candidates import build_candidates
from eadrm_dist.fitting.estimate import Posterior
from eadrm_dist.inference.effect_model import Calibration, EffectModel, make_decoys
from eadrm_dist.inference.examination import Examination
from eadrm_dist.inference.noise import COMPONENT_LOG_VARIANCES, VariancePrior, VarianceTransform, compute_signal_levels
from eadrm_dist.inference.prior import MIN_FLAT_CURVES, Prior, ResponseLevels
from eadrm_dist.kernels.posterior.density import PriorComponent
from eadrm_dist.settings import Settings

# How many of the sample's curves teach each part. More would cost time and change little.
TRANSFORM_CURVES = 500
MODEL_CURVES = 2_000
COMPONENT_CURVES = 1_000
MODEL_ROUNDS = 3  # of expectation and maximisation
COMPONENT_ROUNDS = 10
BUILT_IN_CURVES = 4.0  # the number of curves that each built-in part of the prior is worth

MIN_SIGNAL_TO_NOISE = 3.0  # noise can grow with a signal only if that is clear of zero
MIN_LOG_SIGNAL_SD = 0.2  # levels that differ by less than about 20% say nothing of how the noise grows
KNEE_FRACTIONS = (0.5, 0.12, 0.03)  # of the typical signal
KNEE_SDS = (6.0, 20.0)  # of the noise at the baseline; a sharper knee would compress real effects into the noise
# In log likelihood: no single curve decides on a transform, and it must be clearly better than none.
MAX_CURVE_GAIN = 5.0
MIN_TRANSFORM_GAIN = 12.0
# Assays' noise is about 5% of their signal, give or take twofold. Short curves in small files have no other guide.
TYPICAL_NOISE_FRACTION = 0.05
TYPICAL_LOG_VARIANCE_SD = 1.5
DISPERSION_LOG_SD = 0.5  # counts have about the binomial variance
ATYPICAL_NOISE_PROBABILITY = 0.2

# The SD of baselines, as fractions of the full effect or of the signal.
TYPICAL_BASELINE_SD = 0.1
MAX_BASELINE_SD = 0.2
RAW_BASELINE_SD = 0.15  # beyond it, each curve has a baseline of its own
FADING_CURVES = 60.0  # the number of responders at which the built-in components are worth half as much
_LL4_SETTINGS = Settings(models=("ll4",))


def _make_component(weight: float, height: float, sds: Sequence[float], midpoint: float = -0.35) -> PriorComponent:
    """`sds` are those of the baseline, the height, the midpoint, the log Hill slope and the log asymmetry."""
    baseline_variance, height_variance, *shape_variances = np.square(sds)
    level_moments = baseline_variance, height_variance, -baseline_variance / 2
    return PriorComponent(weight, 0.0, 0.0, height, *level_moments, midpoint, 0.2, 0.0, *shape_variances)


# Complete effects early and late, partial ones, and opposite ones. These four adapt to the screen.
ADAPTIVE_COMPONENTS = (
    _make_component(0.3, 1.0, (0.08, 0.15, 0.4, 0.5, 0.5), midpoint=-0.55),
    _make_component(0.3, 1.0, (0.08, 0.15, 0.35, 0.5, 0.5), midpoint=-0.15),
    _make_component(0.3, 0.6, (0.08, 0.25, 0.45, 0.5, 0.5)),
    _make_component(0.1, -0.6, (0.08, 0.4, 0.45, 0.5, 0.5)),
)
# These two stay wide, so that a clear curve that is unlike the rest is never pulled toward them.
ANY_HEIGHT_COMPONENT = _make_component(0.02, 0.4, (0.12, 1.3, 0.7, 0.9, 0.9))
ANY_BASELINE_COMPONENT = _make_component(0.005, 1.15, (0.3, 0.6, 0.6, 0.8, 0.8))
UNINFORMED_WEIGHT = 0.3  # what each of the two gains in a sample without responders
MIN_COMPONENT_VARIANCES = np.square([0.01, 0.02, 0.08, 0.15, 0.1])


@np.errstate(all="ignore")
def estimate_prior(points: Points, settings: Settings) -> Prior:
    """Estimate the prior of a group from a sample of its curves, which have the weights of the fit."""
    control, full_response = resolve_scale(points, settings)
    is_bidirectional = settings.response_type == "activity" and settings.full_response is None
    prior = Prior(ResponseLevels(points.curve_count, 0, control, full_response, is_bidirectional))
    settings = prior.apply_scale(settings)
    is_usable = np.where(points.valid_mask, np.square(points.response) * points.weight, 0.0).sum(axis=1) < np.inf
    if not len(rows := np.flatnonzero(is_usable & points.valid_mask.any(axis=1))):
        return prior
    points = points.take_curves(rows)

    prior = _estimate_noise_and_model(points, prior, settings)
    examination = Examination(points, prior, settings)
    examination.prior = prior = replace(prior, levels=_estimate_levels(examination))
    examination.prior = prior = replace(prior, calibration=calibrate_p_values(examination))

    probability = prior.model.compute_effect_probability(examination.add_shift(examination.evidence.log_bayes_factor))
    is_responder = probability > 0.5
    levels = prior.levels._replace(responder_count=float(is_responder.sum()))
    examination.prior = prior = replace(prior, levels=levels, components=_make_built_in_components(levels))
    if settings.estimate == "best":
        return prior
    is_sampled = np.zeros(len(is_responder), bool)
    is_sampled[thin_rows(np.flatnonzero(is_responder), COMPONENT_CURVES)] = True
    posteriors = [posterior for _, posterior in examination.iter_posteriors(is_sampled)]
    return replace(prior, components=_estimate_components(posteriors, prior))


def thin_rows(rows: IntArray, max_count: int) -> IntArray:
    """Return at most `max_count` of the `rows`, evenly spaced."""
    return rows[np.linspace(0, len(rows) - 1, min(max_count, len(rows))).astype(int)]


def calibrate_p_values(examination: Examination) -> Calibration:
    """Return the null distribution of the statistic, from decoys of the examined curves."""
    model = examination.prior.model
    null_probability = 1 - model.compute_effect_probability(
        examination.add_shift(examination.evidence.log_bayes_factor)
    )
    decoys, rows = make_decoys(examination.transformed, null_probability, model.variances)
    log_bayes_factor = model.evaluate(decoys)[0].log_bayes_factor
    return Calibration.from_decoys(np.where(rows < 0, log_bayes_factor, examination.add_shift(log_bayes_factor, rows)))


def _estimate_noise_and_model(points: Points, prior: Prior, settings: Settings) -> Prior:
    """Return `prior` with the transform and the model of the test."""
    all_rows = np.arange(points.curve_count)
    transform, variance = _estimate_transform(
        points.take_curves(thin_rows(all_rows, TRANSFORM_CURVES)), prior.levels, settings
    )
    if settings.noise:
        variances = VariancePrior.from_lognormal(settings.noise**2, 0.1)
    else:
        variances = _make_built_in_variances(points, prior.levels, transform, variance, settings)
    base_counts = BUILT_IN_CURVES * variances.weights
    prior = replace(prior, transform=transform, model=EffectModel(variances))

    points = points.take_curves(thin_rows(all_rows, MODEL_CURVES))
    exact_ss, exact_dof = np.full((2, points.curve_count), np.nan)
    for round_index in range(MODEL_ROUNDS):
        examination = Examination(points, prior, settings)
        evidence, probability = examination.evidence, examination.effect_probability
        if not settings.noise:
            if round_index == 0:
                exact_ss, exact_dof = _compute_sigmoid_residuals(examination, np.flatnonzero(probability > 0.5))
            sums_of_squares = np.r_[evidence.null_ss, np.where(np.isnan(exact_ss), evidence.residual_ss, exact_ss)]
            dofs = np.r_[evidence.null_dof, np.where(np.isnan(exact_ss), examination.residual_dof, exact_dof)]
            variances = variances.update(sums_of_squares, dofs, np.r_[1 - probability, probability], base_counts)
        prior = replace(prior, model=prior.model.update(evidence, variances))
    return prior


def _compute_sigmoid_residuals(examination: Examination, rows: IntArray) -> FloatArray:
    """Return (2, curve): the RSS of `ll4` and its degrees of freedom at `rows`, and NaN for other curves.

    The grid is too coarse to show the noise of a clean curve.
    """
    residuals = np.full((2, examination.points.curve_count), np.nan)
    if len(rows) and not examination.prior.transform.is_binomial:
        points, point_count = examination.weight_points(rows)
        for batch in iter_batches(points):
            if len(batch.positive_dose) and batch.dose_count >= 4:
                (fit,) = memetic.fit_candidates(batch, build_candidates(_LL4_SETTINGS), _LL4_SETTINGS)
                batch_rows = rows[batch.rows]
                rss = fit.rss / examination.unit[batch_rows] ** 2 + examination.evidence.tie_ss[batch_rows]
                residuals[:, batch_rows] = rss, point_count[batch.rows] - 4
    return residuals


def _examine_under_flat_prior(
    points: Points, transform: VarianceTransform, variance: float, settings: Settings
) -> Examination:
    model = EffectModel(VariancePrior.from_lognormal(variance))
    return Examination(points, Prior(transform=transform, model=model), settings)


def _compute_positive_median(values: FloatArray, default: float) -> float:
    values = values[(values > 0) & np.isfinite(values)]
    return float(np.median(values)) if len(values) else default


def _estimate_transform(points: Points, levels: ResponseLevels, settings: Settings) -> tuple[VarianceTransform, float]:
    """Return the transform under which the curves are most likely, and their median variance after it."""
    identity = VarianceTransform(is_binomial=settings.loss == "binomial")
    if identity.is_binomial or settings.noise:
        return identity, 1.0
    # A first guess, which only centres the flat prior: noise is about a fifth of a flat curve's range.
    response = np.where(points.valid_mask, points.response, np.nan)
    ranges = np.fmax.reduce(response, axis=1) - np.fmin.reduce(response, axis=1)
    variance = _compute_positive_median(ranges**2, 1.0) * float(np.median(points.weight[points.weight > 0])) / 25
    examination = _examine_under_flat_prior(points, identity, variance, settings)
    evidence = examination.evidence
    variances = np.fmin(evidence.residual_ss / examination.residual_dof, evidence.null_ss / evidence.null_dof)
    variance = _compute_positive_median(variances, variance)
    if settings.weighting != "equal":
        return identity, variance

    # Where the signal is clear of zero, the noise may grow with it, between curves and within each.
    candidates, curve_weights = [identity], [np.ones(points.curve_count)]
    sd = np.sqrt(variances / examination.untreated_weight)
    origin = 0.0 if np.isnan(levels.full_response) else levels.full_response
    signal = compute_signal_levels(points, origin)
    if _compute_positive_median(signal / sd, 0.0) >= MIN_SIGNAL_TO_NOISE:
        is_measured = (sd > 0) & np.isfinite(sd) & (signal > 0)
        log_signal, log_sd = np.log(signal[is_measured]), np.log(variances[is_measured]) / 2
        slope = np.mean((log_signal - log_signal.mean()) * log_sd) / log_signal.var()
        exponent = np.clip(round(4 * slope) / 4, 0, 1) if log_signal.std() > MIN_LOG_SIGNAL_SD else 0.0
        linear = VarianceTransform(origin, np.inf, float(np.exp(np.median(log_signal))), float(exponent))
        variance = _compute_positive_median(variances / linear.compute_curve_units(points) ** 2, variance)
        candidates = [linear._replace(knee=fraction * linear.reference) for fraction in (np.inf, *KNEE_FRACTIONS)]
        curve_weights *= len(candidates)
    # It may also grow with the effect, as in a reporter assay. Only responders can tell that from heavy tails.
    if not candidates[0].exponent:
        baseline = np.median(examination.end_levels[0]) if np.isnan(levels.control) else levels.control
        knees = np.multiply(KNEE_SDS, _compute_positive_median(sd, 1.0))
        candidates += [VarianceTransform(float(baseline), float(knee), 0.0) for knee in knees]
        curve_weights += [(evidence.log_bayes_factor > MAX_CURVE_GAIN).astype(float)] * len(knees)
    return _select_transform(points, candidates, np.array(curve_weights), variance, settings), variance


def _select_transform(
    points: Points,
    candidates: Sequence[VarianceTransform],
    curve_weights: FloatArray,
    variance: float,
    settings: Settings,
) -> VarianceTransform:
    """Return the first of the `candidates`, unless another is clearly more likely for the curves that it weights."""
    is_possible = curve_weights.sum(axis=1) * MAX_CURVE_GAIN > MIN_TRANSFORM_GAIN
    if not is_possible[1:].any():
        return candidates[0]
    log_likelihoods = np.full(curve_weights.shape, np.nan)
    examinations = {}
    for index in np.flatnonzero(is_possible).tolist():
        examinations[index] = examination = _examine_under_flat_prior(points, candidates[index], variance, settings)
        log_slope = -np.log(candidates[index].compute_sd_factor(points.response, examination.unit[:, None]))
        # The baseline's flat prior takes one point's share of the Jacobian.
        jacobian = np.where(points.valid_mask, log_slope, 0.0).sum(axis=1) * (1 - 1 / points.valid_mask.sum(axis=1))
        log_likelihoods[index] = examination.evidence.log_likelihood + jacobian
    curve_gains = log_likelihoods - log_likelihoods[0]

    def sum_gains(index: int) -> float:
        return float(np.nansum(np.clip(curve_gains[index], -MAX_CURVE_GAIN, MAX_CURVE_GAIN) * curve_weights[index]))

    best = max(examinations, key=sum_gains)
    if sum_gains(best) > MIN_TRANSFORM_GAIN:
        # A transform can also gain by hiding the grid's misfit to clean curves, so exact fits must confirm it.
        rows = np.flatnonzero(examinations[0].evidence.log_bayes_factor > MAX_CURVE_GAIN)
        (plain, plain_dof), (weighted, dof) = (_score_sigmoid_fits(examinations[index], rows) for index in (0, best))
        is_comparable = (dof == plain_dof) & (dof > 0)
        curve_gains[best, rows[is_comparable]] = (weighted - plain)[is_comparable]
    return candidates[best if sum_gains(best) > MIN_TRANSFORM_GAIN else 0]


def _score_sigmoid_fits(examination: Examination, rows: IntArray) -> tuple[FloatArray, FloatArray]:
    """Return the log likelihood of a weighted `ll4`, up to a constant, and its degrees of freedom, at `rows`."""
    if not len(rows):
        return np.zeros(0), np.zeros(0)
    rss, dof = _compute_sigmoid_residuals(examination, rows)[:, rows]
    points, point_count = examination.weight_points(rows)
    is_kept = points.valid_mask & ~examination.outliers[rows] & ~examination.find_detours(rows)
    mean_log_weight = np.where(is_kept, np.log(points.weight), 0.0).sum(axis=1) / point_count
    return dof / 2 * (mean_log_weight - np.log(rss)), dof


def _make_built_in_variances(
    points: Points, levels: ResponseLevels, transform: VarianceTransform, variance: float, settings: Settings
) -> VariancePrior:
    """Return what is known of the variances before any residual is seen, on a grid about `variance`."""
    flat = VariancePrior.from_lognormal(variance)
    low, high = np.quantile(points.response[points.valid_mask], [OUTLIER_QUANTILE, 1 - OUTLIER_QUANTILE])
    signal = abs(levels.full_change)
    if np.isnan(signal) and high - low < (1 + 2 * TYPICAL_NOISE_FRACTION) * max(high, -low):  # it keeps its sign
        signal = transform.reference if transform.exponent else max(high, -low)
    weight = signal**-2 if settings.weighting == "relative" else np.median(points.weight[points.weight > 0])
    log_mean, log_sd = np.log((TYPICAL_NOISE_FRACTION * signal) ** 2 * weight), TYPICAL_LOG_VARIANCE_SD
    if transform.is_binomial:
        log_mean, log_sd = 0.0, DISPERSION_LOG_SD
    typical = np.exp(-0.5 * ((flat.log_centre + COMPONENT_LOG_VARIANCES - log_mean) / log_sd) ** 2)
    weights = ATYPICAL_NOISE_PROBABILITY * flat.weights + np.nan_to_num(typical / max(typical.sum(), 1.0))
    return replace(flat, weights=weights / weights.sum())


def _estimate_levels(examination: Examination) -> ResponseLevels:
    """Return the prior's levels with the baseline and the height that the examined curves show."""
    levels, transform = examination.prior.levels, examination.prior.transform
    is_responder: BoolArray = examination.effect_probability > 0.5
    first, last = (
        examination.first_level,
        np.where(examination.is_bell, examination.peak_level, examination.end_levels[1]),
    )
    variance = examination.variance / examination.untreated_weight
    noise = float(np.median(np.sqrt(variance) * transform.compute_sd_factor(first, examination.unit)))

    # A flat curve lies at its baseline, while the first level of a potent one has left it.
    baselines = first[~is_responder] if np.sum(~is_responder) >= MIN_FLAT_CURVES else first
    has_control = not np.isnan(levels.control)
    baseline = levels.control if has_control else float(np.median(baselines))
    # The divisors turn these quantiles into SDs. The lower one allows for curves that are active at every dose.
    quantile, divisor = (0.25, 0.319) if has_control else (0.5, 0.674)
    baseline_sd = float(np.quantile(np.abs(baselines - baseline), quantile)) / divisor

    heights = (last - (baseline if has_control else first))[is_responder if is_responder.any() else ...]
    height = float(np.copysign(max(np.quantile(np.abs(heights), 0.8), noise), heights.sum())) or abs(baseline) or 1.0
    if transform.is_binomial:  # however little the doses show, the effect can go on until all are affected, or none
        height = (height > 0) - baseline or height
    height = height if np.isnan(levels.full_change) else levels.full_change
    is_proportional = not (has_control or transform.is_binomial) and bool(np.quantile(first, OUTLIER_QUANTILE) > 0)
    is_proportional &= baseline_sd > max(MIN_SIGNAL_TO_NOISE * noise, RAW_BASELINE_SD * baseline)

    size = abs(levels.full_change) if np.isfinite(levels.full_change) else abs(baseline) or abs(height)
    if has_control:
        sum_of_squares = len(baselines) * min(baseline_sd, MAX_BASELINE_SD * size) ** 2
        sum_of_squares += BUILT_IN_CURVES * (TYPICAL_BASELINE_SD * size) ** 2
        baseline_sd = float(np.sqrt(sum_of_squares / (len(baselines) + BUILT_IN_CURVES)))
    points = examination.points
    controls = np.unique(points.response[points.valid_mask & (points.dose == 0)])
    is_ratio = transform.knee < np.inf and len(controls) == 1 and controls[0] > 0
    return levels._replace(
        baseline=baseline,
        baseline_sd=baseline_sd,
        height=height,
        is_proportional=bool(is_proportional),
        is_ratio=bool(is_ratio),
    )


def _make_built_in_components(levels: ResponseLevels) -> FloatArray:
    """Return (component, field): the estimate's prior before the responders' shapes are seen."""
    has_control = not np.isnan(levels.control)
    # A curve has a frame of its own only where no control level speaks against it.
    any_baseline = (
        ANY_BASELINE_COMPONENT._replace(own_frame=0.0, height=0.5)
        if has_control
        else ANY_BASELINE_COMPONENT._replace(own_frame=1.0)
    )
    extra_weight = UNINFORMED_WEIGHT * BUILT_IN_CURVES / (BUILT_IN_CURVES + levels.responder_count)
    components = PriorComponent(*np.transpose([*ADAPTIVE_COMPONENTS, ANY_HEIGHT_COMPONENT, any_baseline]))
    components.weight[len(ADAPTIVE_COMPONENTS) :] += extra_weight
    components.weight[: len(ADAPTIVE_COMPONENTS)] *= 1 - components.weight[len(ADAPTIVE_COMPONENTS) :].sum()
    if not has_control and not levels.is_proportional:
        components.baseline_variance[:-1] += (levels.baseline_sd / levels.height) ** 2
    return np.transpose(components)


def _estimate_components(posteriors: Sequence[Posterior], prior: Prior) -> FloatArray:
    """Move each adaptive component to the moments of its curves, and of the curves that its built-in form is worth."""
    components, count = prior.components.copy(), len(ADAPTIVE_COMPONENTS)
    if not posteriors:
        return components
    built_in = PriorComponent(*prior.components[:count].T)
    built_in_means = np.array(
        [built_in.baseline, built_in.height, built_in.midpoint, built_in.hill, built_in.asymmetry]
    )
    built_in_variances = np.array([built_in.baseline_variance, built_in.height_variance, *built_in[-3:]])
    for _ in range(COMPONENT_ROUNDS):
        batch_moments = [np.nan_to_num(posterior.compute_moments(components)).sum(axis=2) for posterior in posteriors]
        moments = np.sum(batch_moments, axis=0)[:count].T
        curve_counts, sums, sums_of_squares, products = moments[0], moments[1:6], moments[6:11], moments[11]
        # A large screen can afford a narrow component for a rare kind of curve, as the wide ones catch all others.
        pseudo_count = BUILT_IN_CURVES / (1 + curve_counts.sum() / FADING_CURVES)
        totals = curve_counts + pseudo_count
        mean = (sums + pseudo_count * built_in_means) / totals
        variance = (sums_of_squares + pseudo_count * (built_in_variances + built_in_means**2)) / totals - mean**2
        variance = np.maximum(variance, MIN_COMPONENT_VARIANCES[:, None])
        built_in_product = built_in.covariance + built_in_means[0] * built_in_means[1]
        covariance = (products + pseudo_count * built_in_product) / totals - mean[0] * mean[1]
        weight = curve_counts + 2 * BUILT_IN_CURVES * built_in.weight
        weight = weight / weight.sum() * built_in.weight.sum()

        # An untreated well knows nothing of its compound, so all components share one distribution of baselines.
        baseline = np.average(mean[0], weights=totals)
        baseline_variance = np.average(variance[0] + (mean[0] - baseline) ** 2, weights=totals)
        height_per_baseline = covariance / variance[0]
        mean[1] += height_per_baseline * (baseline - mean[0])
        variance[1] += height_per_baseline**2 * (baseline_variance - variance[0])
        mean[0] = baseline
        variance[0] = baseline_variance
        covariance = height_per_baseline * baseline_variance
        components[:count] = np.transpose(
            [weight, built_in.own_frame, *mean[:2], *variance[:2], covariance, *mean[2:], *variance[2:]]
        )

    if prior.levels.is_proportional:  # each curve's frame is its own first level, which must not count twice
        fields = PriorComponent(*components.T)
        fields.baseline_variance[:] += RAW_BASELINE_SD**2
        fields.height_variance[:] += RAW_BASELINE_SD**2
        fields.covariance[:] -= RAW_BASELINE_SD**2
    return components
