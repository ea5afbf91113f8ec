"""The Bayes factor of a dose effect against none, summed over a grid of shapes.

The response is baseline + height · shape + noise, and single points may be gross errors. The baseline, the height and
the variance of the noise are integrated out, so that a curve enters only through its sums of squares.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from eadrm_dist.core.points import BoolArray, FloatArray, IntArray, Points
from eadrm_dist.kernels.shape_regression import (
    EXPLAINED,
    INDEX,
    MEAN,
    SLOPE,
    ShapeBlocks,
    ShapeLanes,
    find_best_shape,
    sum_over_shapes,
)
from eadrm_dist.simd.compilation import kernel, kernel_helper

POSITION_STEPS = 256  # between a curve's lowest and highest log dose; position 0 is the zero dose
NULL, SIGMOID, NON_MONOTONE, BIPHASIC = range(4)
HYPOTHESIS_COUNT = 4
OUTLIER_CANDIDATE_COUNT = 3  # the roughest points: a gross error makes its two neighbours look rough too
GROSS_ERROR_SDS = 5.0  # a point that is less far from its neighbours is never removed, as tails are often heavy
POINTS_PER_OUTLIER = 5  # a curve with more gross errors than this allows is noisy instead
# Neither a grid nor a formula follows a real curve exactly. This variance, as a fraction of the explained sum of
# squares, allows each dose to miss by about 3% of the height.
DISCREPANCY = 0.006
# The prior of the signal is flat up to this many noise SDs, and uniform in its logarithm up to 100 times as many.
SIGNAL_SCALE = 5.0
SIGNAL_LOG_NORMALISER = -math.log(math.asinh(100.0))
# A gross error or a second transition has too low a prior to matter unless it can remove this many variances from
# the residuals. Most curves therefore need only the sigmoids.
MIN_RESIDUAL_GAIN = 16.0
MIN_LOG_RATIO = -690.0  # of two likelihoods; float64 holds no less
MIN_RATIO = math.exp(MIN_LOG_RATIO)
LAST_KNOT_MARGIN = 1e-3  # keeps an interpolation within its table
MIN_LOG_DOSE_SPAN = 1e-3  # gives a curve with one positive dose a position
MIN_REPLICATE_WEIGHT = 1e-6  # of a dose's other points, as a fraction of one point's; less is rounding error
MIN_RELATIVE_SS = 1e-30  # in typical variances; it gives an exact fit a finite likelihood
MIN_POSTERIOR_DOF_FRACTION = 0.1  # keeps the precision positive where the prior of the variance rises steeply
LOW_PURE_ERROR_FRACTION = 0.75  # of the replicates' mean square: a low estimate of the variance


class NoiseModel(NamedTuple):
    """The priors of the noise, of gross errors and of no effect."""

    log_variance_density: FloatArray  # (degrees of freedom − 1, knot): the log density of a log mean square
    first_knot: float
    knot_step: float
    typical_variance: float
    low_variance: float  # that of the screen's cleanest curves
    outlier_rate: float
    null_fraction: float


class CurveEvidence(NamedTuple):
    """What the model finds in each curve, without its gross errors."""

    log_bayes_factor: FloatArray
    log_likelihood: FloatArray
    weakest_log_bayes_factor: FloatArray  # without whichever rough point supports the effect most
    expected_outlier_count: FloatArray
    non_monotone_probability: FloatArray  # given an effect
    biphasic_probability: FloatArray
    shape_index: FloatArray  # of the best shape of the most probable alternative
    baseline: FloatArray
    height: FloatArray
    residual_ss: FloatArray  # about that shape, discounted by the discrepancy
    point_count: FloatArray
    dose_count: FloatArray
    has_zero_dose: FloatArray
    total_ss: FloatArray
    tie_ss: FloatArray  # the part of each sum of squares that stands for the noise of tied points
    # These describe the most probable constant, which may treat one more point as a gross error.
    mean: FloatArray
    total_weight: FloatArray
    null_ss: FloatArray
    null_dof: FloatArray


_LOG_LIKELIHOOD_FIELD = CurveEvidence._fields.index("log_likelihood")
_OUTLIER_COUNT_FIELD = CurveEvidence._fields.index("expected_outlier_count")


# Records are passed by one pointer, which compiles several times faster than an array for each field does.
def _define_record(integers: str, floats: str) -> np.dtype:
    return np.dtype([(name, int) for name in integers.split()] + [(name, float) for name in floats.split()])


# A valid point: its `column` in the input, and the index of its dose `level`. A removed point has no weight.
POINT = _define_record("column level", "dose response weight roughness")
# The points at one position. After one removal, a second error there is scatter instead.
LEVEL = _define_record("has_removal", "weight mean")
# A curve without the rough `point`, and its constant fit. Option 0 has all points.
OPTION = _define_record(
    "point point_count dose_count",
    "roughness log_density precision mean weight between_ss pure_error_ss tie_ss total_ss",
)
# One hypothesis for one option. `joint` is relative to the curve's greatest.
FIT = _define_record("", "log_joint joint shape_index baseline height residual_ss")


class Workspace(NamedTuple):
    """The arrays that describe the current curve."""

    points: Any
    levels: Any
    positions: IntArray  # (level,), rising
    level_by_position: IntArray  # −1 between curves
    terms: Any  # (level, 2): the input of `find_best_shape`
    options: Any
    fits: Any  # (option, hypothesis)


def compute_curve_evidence(
    points: Points, model: NoiseModel, shapes: ShapeBlocks, shape_priors: FloatArray
) -> tuple[CurveEvidence, BoolArray]:
    """Return each curve's evidence, which is NaN without a valid point, and the mask of its gross errors.

    `shape_priors` are (direction, shape), falling first, and sum to 1.
    """
    curve_count, width = points.response.shape
    level_count = POSITION_STEPS + 2
    option_count = OUTLIER_CANDIDATE_COUNT + 1
    work = Workspace(
        np.zeros(width, POINT),
        np.zeros(level_count, LEVEL),
        np.zeros(level_count, int),
        np.full(level_count, -1),
        np.empty((level_count, 2), np.float32),
        np.zeros(option_count, OPTION),
        np.zeros((option_count, HYPOTHESIS_COUNT), FIT),
    )
    fields = np.full((len(CurveEvidence._fields), curve_count), np.nan)
    outliers = np.zeros((curve_count, width), bool)
    points = Points(*(np.require(values, np.float64, ["C", "W"]) for values in points))
    lanes = ShapeLanes.allocate(shapes, shape_priors)
    _evaluate_curves(points, model, _tabulate_log_normalisers(width), shapes.starts, lanes, work, fields, outliers)
    return CurveEvidence(*fields), outliers


@lru_cache(maxsize=16)
def _tabulate_log_normalisers(max_dof: int) -> FloatArray:
    """Return, by degrees of freedom − 1, the log of the factor from a log mean square's density to the residuals'."""
    return np.array([math.lgamma(dof / 2) - dof / 2 * math.log(math.pi * dof) for dof in range(1, max_dof + 1)])


@kernel
def _evaluate_curves(
    curves: Points,
    model: NoiseModel,
    log_normalisers: FloatArray,
    block_starts: IntArray,
    lanes: ShapeLanes,
    work: Workspace,
    fields: FloatArray,
    outliers: BoolArray,
) -> None:
    point_count = level_count = 0
    for curve in range(len(curves.response)):
        point_count, is_new_design = _load_points(curves, curve, work.points, point_count)
        points = work.points[:point_count]
        if is_new_design:
            level_count = _assign_levels(points, work.positions, work.level_by_position)
        levels, positions = work.levels[:level_count], work.positions[:level_count]
        for level in levels:
            level.has_removal = False

        removed_count, removed_log_density = 0, 0.0
        option_index, option_count = 0, 1
        # Evaluate each option in turn. If one shows a gross error, remove that point and start again.
        while point_count:
            option, fits = work.options[option_index], work.fits[option_index]
            point = points[option.point]
            weight, log_density = point.weight, 0.0
            if option_index:
                log_density = _compute_outlier_log_density(points, weight, model.outlier_rate)
                point.weight = 0.0
            _pool_points(points, levels, option, model.typical_variance)
            point.weight = weight
            response_unit = _standardise_levels(levels, option, work.terms)
            option.log_density = log_density
            low_variance = _evaluate_hypotheses(
                model, log_normalisers, block_starts, lanes, positions, work.terms, response_unit, option, fits
            )
            if option_index == 0 and (removed_count + 1) * POINTS_PER_OUTLIER <= point_count:
                option_count += _select_rough_points(points, levels, work.options, MIN_RESIDUAL_GAIN * low_variance)
            option_index += 1
            if option_index < option_count:
                continue

            evidence, gross_index = _summarise_options(
                work.options[:option_count], work.fits, model.null_fraction, positions[0] == 0
            )
            if gross_index == 0:
                for field in range(len(evidence)):
                    fields[field, curve] = evidence[field]
                fields[_LOG_LIKELIHOOD_FIELD, curve] += removed_log_density
                fields[_OUTLIER_COUNT_FIELD, curve] += removed_count
                break
            point = points[work.options[gross_index].point]
            outliers[curve, point.column] = levels[point.level].has_removal = True
            point.weight = 0.0
            removed_count += 1
            removed_log_density += work.options[gross_index].log_density
            option_index, option_count = 0, 1


@kernel_helper
def _load_points(curves: Points, curve: int, points: Any, previous_count: int) -> tuple[int, bool]:
    """Gather the valid points of `curve`. Return their count, and whether their doses are not the last curve's."""
    dose_row = curve if len(curves.dose) > 1 else 0
    weight_row = curve if len(curves.weight) > 1 else 0
    count, is_new_design = 0, False
    for column in range(len(points)):
        dose, weight = curves.dose[dose_row, column], curves.weight[weight_row, column]
        response = curves.response[curve, column]
        if math.isfinite(response) and dose >= 0 and weight > 0:
            point = points[count]
            is_new_design |= point.dose != dose
            point.column = column
            point.dose = dose
            point.response = response
            point.weight = weight
            count += 1
    return count, is_new_design or count != previous_count


@kernel_helper
def _assign_levels(points: Any, positions: IntArray, level_by_position: IntArray) -> int:
    """List the distinct `positions` of the points in rising order, set each point's level, and return their count."""
    min_dose, max_dose = np.inf, 0.0
    for point in points:
        if point.dose > 0:
            min_dose, max_dose = min(min_dose, point.dose), max(max_dose, point.dose)
    steps_per_log = POSITION_STEPS / max(math.log(max_dose / min_dose), MIN_LOG_DOSE_SPAN)

    level_count = 0
    for point in points:
        steps = math.log(max_dose / point.dose) * steps_per_log + 0.5
        point.level = position = 1 + POSITION_STEPS - int(steps) if 0 <= steps < POSITION_STEPS + 1 else 0
        if level_by_position[position] < 0:
            level_by_position[position] = 0
            index = level_count
            while index and positions[index - 1] > position:
                positions[index] = positions[index - 1]
                index -= 1
            positions[index] = position
            level_count += 1

    for index in range(level_count):
        level_by_position[positions[index]] = index
    for point in points:
        point.level = level_by_position[point.level]
    for index in range(level_count):
        level_by_position[positions[index]] = -1
    return level_count


@kernel_helper
def _find_response_range(points: Any) -> tuple[float, float]:
    """Return the minimum and the maximum response of the `points` that have a weight."""
    min_response, max_response = np.inf, -np.inf
    for point in points:
        if point.weight > 0:
            min_response, max_response = min(min_response, point.response), max(max_response, point.response)
    return min_response, max_response


@kernel_helper
def _compute_outlier_log_density(points: Any, weight: float, outlier_rate: float) -> float:
    """A gross error is uniform over twice the curve's range, and replaces a Gaussian density of this `weight`."""
    min_response, max_response = _find_response_range(points)
    return math.log(outlier_rate / (2 * (max_response - min_response) * math.sqrt(weight)))


@kernel_helper
def _select_rough_points(points: Any, levels: Any, options: Any, min_roughness: float) -> int:
    """Make options of the points farthest from their replicates, or else their neighbours. Return their count."""
    last = len(levels) - 1
    for point in points:
        index, level = point.level, levels[point.level]
        replicate_weight = level.weight - point.weight
        if replicate_weight > MIN_REPLICATE_WEIGHT * point.weight:
            distance = (point.response - level.mean) * level.weight / replicate_weight
        else:
            before = levels[index - 1 if index else int(last > 0)].mean
            after = levels[index + 1 if index < last else index - int(last > 0)].mean
            distance = max(max(point.response - max(before, after), min(before, after) - point.response), 0.0)
        point.roughness = 0.0 if level.has_removal else point.weight * distance * distance
    for count in range(OUTLIER_CANDIDATE_COUNT):
        option = options[count + 1]
        option.roughness = min_roughness
        for index in range(len(points)):
            if points[index].roughness > option.roughness:
                option.point, option.roughness = index, points[index].roughness
        if not option.roughness > min_roughness:
            return count
        points[option.point].roughness = 0.0
    return OUTLIER_CANDIDATE_COUNT


@kernel_helper
def _pool_points(points: Any, levels: Any, option: Any, typical_variance: float) -> None:
    """Fill the weight and the mean of each of the `levels`, and the constant fit of `option`."""
    min_response, max_response = _find_response_range(points)
    for level in levels:
        level.weight = level.mean = 0.0
    for point in points:
        levels[point.level].weight += point.weight
        levels[point.level].mean += point.weight * point.response

    total = total_weight = 0.0
    dose_count, level_mean = 0, min_response
    for level in levels:
        total += level.mean
        total_weight += level.weight
        if level.weight > 0:
            level_mean = level.mean / level.weight
            dose_count += 1
        level.mean = level_mean  # a level without points repeats the previous one
    mean = min(max(total / total_weight, min_response), max_response)

    between_ss = pure_error_ss = 0.0
    point_count = extreme_count = 0
    for point in points:
        if point.weight > 0:
            level_mean = levels[point.level].mean
            between_ss += point.weight * (level_mean - mean) * (level_mean - mean)
            pure_error_ss += point.weight * (point.response - level_mean) * (point.response - level_mean)
            point_count += 1
            extreme_count += (point.response == min_response) | (point.response == max_response)
    # A point that ties with the least or the greatest one hides one of the two sides of its noise.
    option.tie_ss = 0.5 * typical_variance * max(extreme_count - 2.0, 0.0)
    option.between_ss = between_ss
    option.pure_error_ss = pure_error_ss + option.tie_ss
    option.total_ss = between_ss + option.pure_error_ss
    option.mean = mean
    option.weight = total_weight
    option.point_count = point_count
    option.dose_count = dose_count


@kernel_helper
def _standardise_levels(levels: Any, option: Any, terms: Any) -> float:
    """Fill the `terms` of the regression, and return the unit of their response."""
    response_unit = math.sqrt(option.between_ss / option.weight) if option.between_ss > 0 else 1.0
    weight_scale, response_scale = 1 / option.weight, 1 / response_unit
    for index in range(len(levels)):
        terms[index, 0] = weight = levels[index].weight * weight_scale
        terms[index, 1] = weight * (levels[index].mean - option.mean) * response_scale
    return response_unit


@kernel_helper
def _integrate_variance(
    model: NoiseModel, log_normalisers: FloatArray, sum_of_squares: float, dof: int
) -> tuple[float, float]:
    """Return the log likelihood of residuals with this sum of squares, and the posterior mean of their precision."""
    if dof < 1:
        return 0.0, 1 / model.typical_variance
    sum_of_squares = max(sum_of_squares, MIN_RELATIVE_SS * model.typical_variance)
    log_mean_square = math.log(sum_of_squares / dof)
    table = model.log_variance_density
    row = (dof if dof < len(table) else len(table)) - 1
    coordinate = (log_mean_square - model.first_knot) / model.knot_step
    coordinate = min(coordinate, table.shape[1] - 1 - LAST_KNOT_MARGIN) if coordinate > 0 else 0.0
    knot = int(coordinate)
    rise = table[row, knot + 1] - table[row, knot]
    log_likelihood = table[row, knot] + rise * (coordinate - knot) + log_normalisers[dof - 1]
    posterior_dof = max(dof - 2 * rise / model.knot_step, MIN_POSTERIOR_DOF_FRACTION * dof)
    return log_likelihood - 0.5 * dof * log_mean_square, posterior_dof / sum_of_squares


@kernel_helper
def _evaluate_hypotheses(
    model: NoiseModel,
    log_normalisers: FloatArray,
    block_starts: IntArray,
    lanes: ShapeLanes,
    positions: IntArray,
    terms: Any,
    response_unit: float,
    option: Any,
    fits: Any,
) -> float:
    """Fill the `fits` and the precision of `option`. Return a low estimate of the variance of the noise."""
    between_ss, pure_error_ss, dose_count = option.between_ss, option.pure_error_ss, option.dose_count
    log_density = option.log_density - 0.5 * math.log(option.weight)
    log_likelihood, _ = _integrate_variance(model, log_normalisers, option.total_ss, option.point_count - 1)
    fits[NULL].log_joint = log_density + log_likelihood
    fits[NON_MONOTONE].log_joint = fits[BIPHASIC].log_joint = -np.inf

    pure_error_dof = float(option.point_count - dose_count)
    noise_variance = max(model.typical_variance, pure_error_ss / max(pure_error_dof, 1.0))
    low_variance = LOW_PURE_ERROR_FRACTION * pure_error_ss / max(pure_error_dof, MIN_RESIDUAL_GAIN)
    low_variance = max(model.low_variance, low_variance)
    option.precision = 0.0
    for hypothesis in range(SIGMOID, HYPOTHESIS_COUNT):
        start, stop = block_starts[hypothesis], block_starts[hypothesis + 1]
        lane = find_best_shape(lanes, start, stop, positions, terms)
        explained = np.float64(lanes.best[EXPLAINED, lane])
        explained_ss = between_ss * min(explained, 1.0)
        inflation = 1 + DISCREPANCY * explained_ss / (dose_count * noise_variance)
        lack_of_fit_ss = max(between_ss - explained_ss, 0.5 * DISCREPANCY * explained_ss * (dose_count > 2)) / inflation
        fit = fits[hypothesis]
        fit.residual_ss = pure_error_ss + lack_of_fit_ss
        log_likelihood, precision = _integrate_variance(model, log_normalisers, fit.residual_ss, option.point_count - 2)
        shape_sum = sum_over_shapes(lanes, start, stop, explained, 0.5 * between_ss * precision / inflation)
        signal_density = shape_sum / math.sqrt(explained_ss + SIGNAL_SCALE * SIGNAL_SCALE / precision)
        log_likelihood += math.log(signal_density) - 0.5 * (dose_count - 2) * math.log(inflation)
        fit.log_joint = log_density + log_likelihood + SIGNAL_LOG_NORMALISER
        fit.shape_index = lanes.best[INDEX, lane]
        fit.height = response_unit * lanes.best[SLOPE, lane]
        fit.baseline = option.mean - fit.height * lanes.best[MEAN, lane]
        option.precision = max(option.precision, precision / inflation)
        if hypothesis == SIGMOID and lack_of_fit_ss < (dose_count - 3 + MIN_RESIDUAL_GAIN) * low_variance:
            break
    return low_variance


@kernel_helper
def _summarise_options(options: Any, fits: Any, null_fraction: float, has_zero_dose: bool) -> tuple[Any, int]:
    """Return the fields of `CurveEvidence`, and the option whose point is probably a gross error, or else 0."""
    offset = -np.inf
    for index in range(len(options)):
        for fit in fits[index]:
            offset = max(offset, fit.log_joint)

    weakest_factor = np.inf
    null_total = sigmoid_total = non_monotone_total = biphasic_total = best_mass = outlier_mass = 0.0
    best_index = best_null_index = 0
    for index in range(len(options)):
        row = fits[index]
        for fit in row:
            fit.joint = MIN_RATIO if fit.log_joint < offset + MIN_LOG_RATIO else math.exp(fit.log_joint - offset)
        null_total += row[NULL].joint
        sigmoid_total += row[SIGMOID].joint
        non_monotone_total += row[NON_MONOTONE].joint
        biphasic_total += row[BIPHASIC].joint
        effect = row[SIGMOID].joint + row[NON_MONOTONE].joint + row[BIPHASIC].joint
        weakest_factor = min(weakest_factor, effect / row[NULL].joint)
        mass = null_fraction * row[NULL].joint + (1 - null_fraction) * effect if index else 0.0
        outlier_mass += mass
        if mass > best_mass:
            best_index, best_mass = index, mass
        if row[NULL].joint > fits[best_null_index, NULL].joint:
            best_null_index = index

    effect_total = sigmoid_total + non_monotone_total + biphasic_total
    total = null_fraction * null_total + (1 - null_fraction) * effect_total
    hypothesis = SIGMOID
    # The reported shape is fitted to all points, so it must be of a hypothesis that was evaluated for them.
    if fits[0, NON_MONOTONE].log_joint > -np.inf and max(non_monotone_total, biphasic_total) > sigmoid_total:
        hypothesis = BIPHASIC if biphasic_total > non_monotone_total else NON_MONOTONE
    fit, whole, null = fits[0, hypothesis], options[0], options[best_null_index]
    evidence = (
        math.log(effect_total / null_total),
        math.log(total) + offset,
        math.log(weakest_factor),
        outlier_mass / total,
        non_monotone_total / effect_total,
        biphasic_total / effect_total,
        fit.shape_index,
        fit.baseline,
        fit.height,
        fit.residual_ss,
        float(whole.point_count),
        float(whole.dose_count),
        1.0 if has_zero_dose else 0.0,
        whole.total_ss,
        whole.tie_ss,
        null.mean,
        null.weight,
        null.total_ss,
        null.point_count - 1.0,
    )
    # An end point that is a curve's only sign of an effect stays if a sigmoid can follow it, however doubtful that is.
    option, row = options[best_index], fits[best_index]
    gain = fits[0, SIGMOID].residual_ss - row[SIGMOID].residual_ss
    is_misfit = gain * option.precision > MIN_RESIDUAL_GAIN or row[SIGMOID].joint > row[NULL].joint
    is_gross = outlier_mass > total / 2 and option.roughness * option.precision > GROSS_ERROR_SDS * GROSS_ERROR_SDS
    return evidence, best_index if is_gross and is_misfit else 0
