"""The regression of one curve on every shape of a grid. Each lane holds a shape, so a curve may have any design."""

from typing import Any, NamedTuple, Self

import numpy as np

from eadrm_dist.core.points import BoolArray, FloatArray, IntArray
from eadrm_dist.simd.compilation import kernel_helper
from eadrm_dist.simd.lanes import get_lane_count
from eadrm_dist.simd.lanewise import lanewise

LANE_COUNT = get_lane_count(np.float32)
VARIANCE_OFFSET = 1e-6  # added to a shape's variance, also in proportion to its size, to outweigh float32's rounding
# A shape's relative likelihood is Student's t with 32 degrees of freedom: (1 + deficit / 16)^−16, by four squarings.
SQUARING_COUNT = 4
MAX_LIKELIHOOD_BASE = 30.0  # keeps that power from underflowing
MAX_SHARPNESS = 1.6e10  # keeps a deficit finite
EXPLAINED, INDEX, MEAN, SLOPE = range(4)  # the fields of a shape's regression


class ShapeBlocks(NamedTuple):
    """The shapes of a grid in blocks of `LANE_COUNT`. A block holds shapes of one hypothesis."""

    values: Any  # (block, position, lane)
    indices: IntArray  # (block, lane): in the grid. The last shape of a hypothesis is repeated to fill its block.
    is_distinct: BoolArray  # false for those repeats
    starts: IntArray  # the blocks of hypothesis h are starts[h]:starts[h + 1]

    @classmethod
    def from_grid(cls, values: np.ndarray, hypothesis: IntArray) -> Self:
        """Arrange the `values` (position, shape) of shapes that are sorted by their `hypothesis`."""
        groups = [np.flatnonzero(hypothesis == value) for value in np.unique(hypothesis)]
        indices = np.concatenate([np.pad(group, (0, -len(group) % LANE_COUNT), "edge") for group in groups])
        indices = indices.reshape(-1, LANE_COUNT)
        starts = np.searchsorted(hypothesis[indices[:, 0]], np.arange(hypothesis[-1] + 2))
        block_values = np.ascontiguousarray(values[:, indices].swapaxes(0, 1), np.float32)
        return cls(block_values, indices, np.diff(indices, prepend=-1) > 0, starts)


class ShapeLanes(NamedTuple):
    """The float32 workspace of the regression. The shapes in the comments omit the lane axis."""

    values: Any  # (block, position)
    indices: Any  # (block,)
    priors: Any  # (direction, block), falling first
    explained: Any  # (block,): the fraction of the curve's sum of squares between doses
    directed_prior: Any  # (block,): the prior of the direction in which the shape fits the curve
    best: Any  # (field,): the regression of the best shape in each lane
    total: Any

    @classmethod
    def allocate(cls, blocks: ShapeBlocks, priors: FloatArray) -> Self:
        """Return a workspace for `blocks`, whose shapes have the `priors` (direction, shape)."""
        return cls(
            blocks.values,
            blocks.indices.astype(np.float32),
            np.ascontiguousarray(priors[:, blocks.indices] * blocks.is_distinct, np.float32),
            np.empty(blocks.indices.shape, np.float32),
            np.empty(blocks.indices.shape, np.float32),
            np.empty((SLOPE + 1, LANE_COUNT), np.float32),
            np.empty(LANE_COUNT, np.float32),
        )


@kernel_helper
def find_best_shape(lanes: ShapeLanes, start: int, stop: int, positions: IntArray, terms: np.ndarray) -> int:
    """Regress a curve on the blocks `start:stop`. Return the lane of `lanes.best` with the first of the best shapes.

    `terms` holds, for each of the `positions`, its fraction of the weight and that times the standardised response.
    """
    for block in range(start, stop):
        _regress_on_block(lanes, block, block == start, positions, terms)
    best, best_lane = lanes.best, 0
    for lane in range(1, LANE_COUNT):
        gain = best[EXPLAINED, lane] - best[EXPLAINED, best_lane]
        if gain > 0 or (gain == 0 and best[INDEX, lane] < best[INDEX, best_lane]):
            best_lane = lane
    return best_lane


@lanewise
def _regress_on_block(lanes: Any, block: Any, is_first_block: Any, positions: Any, terms: Any) -> None:
    def compute_summands(level: Any) -> list[Any]:
        value = lanes.values[block][positions[level]]
        weight, weighted_response = terms[level][:2]
        return [weight * value, weight * value * value, weighted_response * value]

    mean, mean_square, covariance = positions.sum_over(compute_summands)
    slope = covariance / (mean_square - mean * mean + VARIANCE_OFFSET * (1 + mean_square))
    explained = covariance * slope
    lanes.explained[block] = explained
    lanes.directed_prior[block] = np.where(covariance > 0, lanes.priors[1][block], lanes.priors[0][block])
    is_better = is_first_block | (explained > lanes.best[EXPLAINED])
    for field, value in enumerate([explained, lanes.indices[block], mean, slope]):
        lanes.best[field] = np.where(is_better, value, lanes.best[field])


@kernel_helper
def sum_over_shapes(lanes: ShapeLanes, start: int, stop: int, max_explained: float, sharpness: float) -> float:
    """Sum the priors of the regressed blocks `start:stop` times their likelihoods relative to the best shape.

    `sharpness` is the Gaussian log likelihood per unit of explained fraction.
    """
    for block in range(start, stop):
        _add_block_likelihoods(lanes, block, block == start, max_explained, sharpness)
    total = 0.0
    for lane in range(LANE_COUNT):
        total += lanes.total[lane]
    return total


@lanewise
def _add_block_likelihoods(lanes: Any, block: Any, is_first_block: Any, max_explained: Any, sharpness: Any) -> None:
    deficit = (max_explained - lanes.explained[block]) * np.minimum(sharpness, MAX_SHARPNESS)
    likelihood = 1 / np.minimum(1 + deficit * 0.5**SQUARING_COUNT, MAX_LIKELIHOOD_BASE)
    for _ in range(SQUARING_COUNT):
        likelihood = likelihood * likelihood
    lanes.total = np.where(is_first_block, 0.0, lanes.total) + likelihood * lanes.directed_prior[block]
