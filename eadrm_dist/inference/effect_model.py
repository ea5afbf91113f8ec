"""The model that tests each curve for a dose effect, and the calibration of its p-values on decoys."""

from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple, Self

import numpy as np

from eadrm_dist.core.points import BoolArray, FloatArray, IntArray, Points
from eadrm_dist.inference.noise import COMPONENT_LOG_VARIANCES, KNOTS, VariancePrior
from eadrm_dist.kernels.bayes_factor import (
    BIPHASIC,
    NON_MONOTONE,
    POSITION_STEPS,
    SIGMOID,
    CurveEvidence,
    NoiseModel,
    compute_curve_evidence,
)
from eadrm_dist.kernels.shape_regression import ShapeBlocks

# A screen learns how common each class of shape is, falling and rising. The classes are sigmoids whose midpoints lie
# between these positions, then non-monotone shapes, then biphasic ones.
SIGMOID_CLASS_EDGES = (0.3, 0.6, 0.85)
BUILT_IN_CLASS_WEIGHTS = np.array([[0.1, 0.14, 0.13, 0.09, 0.025, 0.015]] * 2)
BUILT_IN_CLASS_CURVES = 10.0  # the number of responders that those weights are worth
BUILT_IN_OUTLIER_RATE = 0.003  # of points, as in the replicates of real screens; it is worth one gross error

DECOYS_PER_CURVE = 10
DECOY_COUNT_RANGE = (1_000, 10_000)  # enough for p-values near 0.02 in one curve, and near 0.002 in a screen
MAX_DECOY_POINTS = 64  # longer curves are thinned, which bounds the cost
GAUSSIAN_DECOY_CURVES = 5.0  # a small file has too few null curves to permute, so Gaussian noise counts as this many
TOP_DECOY_COUNT = 20  # fewer decoys give no reliable quantile
CALIBRATION_KNOT_COUNT = 24


class ShapeGrid(NamedTuple):
    """Sums of one or two logistic transitions, at positions from 0 at the lowest log dose to 1 at the highest."""

    values: np.ndarray  # (position, shape), in float32; the first position is the zero dose
    hypothesis: IntArray
    shape_class: IntArray
    prior: FloatArray  # within its class
    peak_position: IntArray
    blocks: ShapeBlocks  # `values`, arranged for the kernel


@cache
def build_shape_grid() -> ShapeGrid:
    """Return the grid, which is so fine that a sigmoid misses its nearest shape by about 3% of its height."""
    position = np.r_[-np.inf, np.linspace(0, 1, POSITION_STEPS + 1)][:, None]

    def compute_transitions(midpoints: FloatArray, slope: float) -> FloatArray:
        return 0.5 + 0.5 * np.tanh(0.5 * slope * (position - midpoints))

    parts: list[tuple[FloatArray, int, IntArray | int, FloatArray | float]] = []
    # Over four decades of dose these are Hill slopes from 0.4 to 10, of which those near 1.2 are the most common.
    for slope, count in ((4, 10), (6.5, 14), (10, 18), (16, 24), (26, 32), (40, 32), (96, 30)):
        midpoints = np.linspace(-1.5 / slope, 1 + 1.5 / slope, count)
        prior = np.exp(-0.5 * (np.log(slope / 11) / 0.8) ** 2) / count
        parts.append(
            (compute_transitions(midpoints, slope), SIGMOID, np.digitize(midpoints, SIGMOID_CLASS_EDGES), prior)
        )
    # The second transition's height is given as a multiple of the first one's.
    midpoints = np.linspace(0.05, 0.95, 9)
    for hypothesis, min_gap, ratios in ((NON_MONOTONE, 2, (-0.5, -1, -1.3, -2.2)), (BIPHASIC, 3, (0.4, 1, 2.5))):
        shape_class = len(SIGMOID_CLASS_EDGES) + hypothesis - SIGMOID
        for slope in (14, 30):
            early, late = (compute_transitions(midpoints[index], slope) for index in np.triu_indices(9, min_gap))
            parts += [(early + ratio * late, hypothesis, shape_class, 1.0) for ratio in ratios]

    hypotheses, classes, priors = (
        np.concatenate([np.broadcast_to(part[index], part[0].shape[1]) for part in parts]) for index in (1, 2, 3)
    )
    values = np.hstack([part[0] for part in parts]).astype(np.float32)
    priors = priors / np.bincount(classes, priors)[classes]
    blocks = ShapeBlocks.from_grid(values, hypotheses)
    return ShapeGrid(values, hypotheses, classes, priors, values.argmax(axis=0), blocks)


@dataclass(frozen=True, eq=False)
class EffectModel:
    """The priors of the test: how noisy a screen's curves are, how many respond, and how."""

    variances: VariancePrior
    null_fraction: float = 0.5
    outlier_rate: float = BUILT_IN_OUTLIER_RATE
    class_weights: FloatArray = field(default_factory=BUILT_IN_CLASS_WEIGHTS.copy)  # (direction, class)

    def evaluate(self, points: Points) -> tuple[CurveEvidence, BoolArray]:
        """Return the evidence of curves whose responses are transformed, and the mask of their gross errors."""
        grid = build_shape_grid()
        shape_priors = self.class_weights[:, grid.shape_class] * grid.prior
        noise_model = self._build_noise_model(max_dof=points.response.shape[1])
        return compute_curve_evidence(points, noise_model, grid.blocks, shape_priors)

    def compute_effect_probability(self, log_bayes_factor: FloatArray) -> FloatArray:
        """Return the posterior probability of an effect, or 0 for a curve without evidence."""
        null_odds = self.null_fraction / (1 - self.null_fraction) * np.exp(-log_bayes_factor)
        return np.nan_to_num(1 / (1 + null_odds))

    def update(self, evidence: CurveEvidence, variances: VariancePrior) -> EffectModel:
        """Take a step of expectation and maximisation on a sample's `evidence`, with these new `variances`."""
        is_valid = np.isfinite(evidence.log_bayes_factor)
        probability = self.compute_effect_probability(evidence.log_bayes_factor[is_valid])
        counts = BUILT_IN_CLASS_CURVES * BUILT_IN_CLASS_WEIGHTS
        shape_class = build_shape_grid().shape_class[evidence.shape_index[is_valid].astype(int)]
        np.add.at(counts, ((evidence.height[is_valid] > 0).astype(int), shape_class), probability)
        point_count = evidence.point_count[is_valid].sum()
        return EffectModel(
            variances,
            float((len(probability) - probability.sum() + 1) / (len(probability) + 2)),
            float((evidence.expected_outlier_count[is_valid].sum() + 1) / (point_count + 1 / BUILT_IN_OUTLIER_RATE)),
            counts / counts.sum(),
        )

    def _build_noise_model(self, max_dof: int) -> NoiseModel:
        return NoiseModel(
            np.log(self.variances.compute_density(max_dof)),
            float(self.variances.log_centre + KNOTS[0]),
            float(KNOTS[1] - KNOTS[0]),
            self.variances.typical_variance,
            self.variances.get_quantile(0.05),
            self.outlier_rate,
            self.null_fraction,
        )


def make_decoys(points: Points, null_probability: FloatArray, variances: VariancePrior) -> tuple[Points, IntArray]:
    """Return curves without an effect, and the row of `points` that each comes from, or −1 for Gaussian noise.

    Each curve is drawn in proportion to its `null_probability`, and its points are permuted between its doses. So the
    decoys have whatever ties, skew and faulty wells the screen's inactive curves have.
    """
    is_valid = points.valid_mask
    point_counts = is_valid.sum(axis=1, keepdims=True)
    dose, response, weight = (np.where(is_valid, values, np.nan) for values in points)
    # Curves and points are put in an order that their own does not affect, with the valid points first.
    width = min(int(point_counts.max()), MAX_DECOY_POINTS)
    ranks = np.arange(width) * np.maximum(point_counts, width) // width
    columns = np.take_along_axis(np.lexsort((response, dose)), ranks, axis=1)
    dose, response, weight = (np.take_along_axis(values, columns, axis=1) for values in (dose, response, weight))
    order = np.lexsort((np.nansum(response, axis=1), point_counts[:, 0]))

    decoy_count = int(np.clip(DECOYS_PER_CURVE * len(order), *DECOY_COUNT_RANGE))
    gaussian_count = round(decoy_count * GAUSSIAN_DECOY_CURVES / (GAUSSIAN_DECOY_CURVES + null_probability.sum()))
    rows = np.concatenate(
        [
            order[np.searchsorted(cumulative, (np.arange(count) + 0.5) / count * cumulative[-1])]
            for cumulative, count in (
                ((point_counts[order, 0] > 0).cumsum(), gaussian_count),
                (null_probability[order].cumsum(), decoy_count - gaussian_count),
            )
        ]
    )
    random = np.random.default_rng(0)
    dose = dose[rows]
    permutation = np.argsort(np.where(np.isnan(dose), np.inf, random.random(dose.shape)))
    response, weight = (values[rows[:, None], permutation] for values in (response, weight))
    log_variance = variances.log_centre + random.choice(
        COMPONENT_LOG_VARIANCES, (gaussian_count, 1), p=variances.weights / variances.weights.sum()
    )
    response[:gaussian_count] = random.normal(0, np.sqrt(np.exp(log_variance) / weight[:gaussian_count]))
    rows[:gaussian_count] = -1
    return Points(dose, response, weight), rows


class Calibration(NamedTuple):
    """The null distribution of the log Bayes factor. The default is Markov's bound, p = 1 / Bayes factor."""

    statistics: FloatArray = np.zeros(1)  # rising
    log_p_values: FloatArray = np.zeros(1)

    @classmethod
    def from_decoys(cls, decoy_statistics: FloatArray) -> Self:
        """Keep quantiles of the decoys' statistics, which crowd toward the upper tail."""
        ordered = np.sort(decoy_statistics[np.isfinite(decoy_statistics)])
        if len(ordered) < TOP_DECOY_COUNT:
            return cls()
        tail_counts = np.geomspace(len(ordered), TOP_DECOY_COUNT, CALIBRATION_KNOT_COUNT).round().astype(int)
        statistics = np.unique(ordered[len(ordered) - tail_counts])
        return cls(statistics, np.log1p(-np.searchsorted(ordered, statistics) / len(ordered)))

    def compute_p_values(self, statistic: FloatArray) -> FloatArray:
        """Return the fraction of decoys that reach each `statistic`. Beyond them, it is ∝ 1 / Bayes factor."""
        excess = np.maximum(statistic - self.statistics[-1], 0.0)
        return np.exp(np.interp(statistic, self.statistics, self.log_p_values) - excess)
