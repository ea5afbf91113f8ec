"""Conversion between the user's units and the kernels' scaled units, which make a fit independent of the former."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from eadrm_dist.core.points import BoolArray, FloatArray, IntArray, collapse_identical_columns, stack_rows
from eadrm_dist.fitting.batch import CurveBatch
from eadrm_dist.fitting.candidates import CandidateModel, SlopeBranch
from eadrm_dist.kernels.objective import LOWER, UPPER, OptimisationProblem, Population, build_design
from eadrm_dist.models.curves import Curves
from eadrm_dist.models.family import Family, Parameters
from eadrm_dist.models.parameters import Coefficient, Gene, Parameter
from eadrm_dist.settings import Settings

# The search needs finite bounds, so an infinite bound is replaced by the default one plus this margin, in scaled units.
UNBOUNDED_COEFFICIENT_MARGIN = 1e8
UNBOUNDED_GENE_MARGIN = 12.0
MAX_PLATEAU_OVERSHOOT = 0.1  # as a fraction of the full effect


class ModelFit(NamedTuple):
    """One model's fit to each curve of a batch."""

    parameters: dict[str, FloatArray]
    rss: FloatArray  # includes the weights of a robust loss
    at_bound: BoolArray
    history: FloatArray | None = None  # (generation, curve): the minimum RSS so far; the last row applies thereafter
    # Set only by likelihoods other than least squares.
    deviance: FloatArray | None = None  # −2 ln likelihood
    loss_scale: FloatArray | None = None  # for counts, the dispersion

    def take(self, rows: BoolArray | IntArray | slice) -> ModelFit:
        """Return the fits of the curves in `rows`."""
        parameters = {name: values[rows] for name, values in self.parameters.items()}
        return ModelFit(parameters, *(None if field is None else field[..., rows] for field in self[1:]))  # type: ignore[arg-type]

    def to_curves(self, family: Family, rows: IntArray | slice, settings: Settings) -> Curves:
        """Return the fitted curves in `rows`, as members of `family`."""
        return Curves(family, {name: values[rows] for name, values in self.parameters.items()}, settings)


class ScaledProblem:
    """A batch and a candidate, with doses divided by each curve's maximum dose and responses by their SD."""

    def __init__(self, batch: CurveBatch, candidate: CandidateModel, settings: Settings) -> None:
        self.batch = batch
        self.candidate = candidate
        self.settings = settings
        self.family = candidate.model.family
        self.dose_unit = batch.compact_extent.max_dose  # a single value if all curves share their doses
        self.response_unit = batch.response_sd

    @property
    def is_centred(self) -> bool:
        """Whether the mean response is subtracted, which requires a family that is closed under shifts."""
        return self.family.shiftable

    @property
    def response_origin(self) -> FloatArray | float:
        """The response that is zero in scaled units."""
        return self.batch.grand_mean if self.is_centred else 0.0

    def get_dose_unit(self, curves: IntArray) -> FloatArray:
        """Return the dose unit of each of the `curves`."""
        return self.batch.extent.max_dose[curves]

    def take(self, curves: IntArray) -> ScaledProblem:
        """Return the problem restricted to `curves`."""
        return ScaledProblem(self.batch.take(curves), self.candidate, self.settings)

    @cached_property
    def landmarks(self) -> FloatArray:
        """The values of the first gene around which the initial population is placed, as (landmark, curve)."""
        positive_dose = self.batch.compact_dose[int(self.batch.has_zero_dose) :]
        return self.family.compute_start_locations(positive_dose / self.dose_unit)

    @cached_property
    def problem(self) -> OptimisationProblem:
        """The responses, design and bounds in the form that the kernels take."""
        batch = self.batch
        response = batch.standardised_mean if self.is_centred else batch.mean / self.response_unit
        loss_fields = batch.get_loss_fields(self.response_origin, self.response_unit)
        design = self.build_design(batch.compact_dose, batch.normalised_weight, *loss_fields)
        coefficient_bounds = self._stack_bounds(self.family.coefficients, batch.curve_count)
        gene_bounds = collapse_identical_columns(self._stack_bounds(self.family.genes))
        directions = np.array([branch.direction for branch in self.candidate.branches], float)
        return OptimisationProblem(np.ascontiguousarray(response), design, coefficient_bounds, gene_bounds, directions)

    @cached_property
    def initialisation_problem(self) -> OptimisationProblem:
        """`problem` with gene bounds clipped to the default domain, so wide bounds do not dilute the population."""
        if not self.settings.bounds:
            return self.problem
        rows = [self.default_bounds[gene.name][side] for side in (LOWER, UPPER) for gene in self.family.genes]
        default_bounds = stack_rows(rows).reshape(2, len(self.family.genes), -1)
        clipped_bounds = np.clip(default_bounds, *np.split(self.problem.gene_bounds, 2, axis=1))
        return self.problem._replace(gene_bounds=collapse_identical_columns(clipped_bounds))

    @cached_property
    def default_bounds(self) -> dict[str, tuple[Any, ...]]:
        """Each parameter's default domain, in scaled units."""
        extent = self.batch.compact_extent
        return {
            parameter.name: tuple(self._encode_value(parameter, bound) for bound in parameter.domain(extent))
            for parameter in self.family.parameters
        }

    def build_design(self, dose: FloatArray, normalised_weight: FloatArray, *extra_fields: Any) -> FloatArray:
        """Build a kernel design from `normalised_weight`, the family's covariates at `dose`, and `extra_fields`."""
        covariates = self.family.compute_covariates(dose, self.dose_unit, self.settings)
        return build_design(normalised_weight, [*covariates, *extra_fields])

    def unscale_rss(self, rss: FloatArray) -> FloatArray:
        """Convert a kernel's `rss` to the user's units."""
        return rss * self.response_unit**2 * self.batch.total_weight

    def encode_parameters(self, parameters: Parameters, curves: IntArray) -> Population:
        """Convert the whole batch's `parameters` to a population with one individual for each of the `curves`."""
        if self.candidate.sorts_levels:
            parameters = {**parameters, **mirror_parameters(parameters, parameters["slope"] < 0)}
        columns = [
            self._encode_value(parameter, parameters[parameter.name])[curves] for parameter in self.family.parameters
        ]
        branch = np.zeros(len(curves), int)
        if len(self.candidate.branches) > 1:
            branch += parameters["slope"][curves] < 0
        return Population(curves, branch, np.stack(columns, 1), np.full(len(curves), np.inf))

    def decode_population(self, best: Population) -> ModelFit:
        """Convert `best`, which has one individual per curve, to a fit in the user's units."""
        parameters = {name: np.full(len(best.rss), value) for name, value in self.candidate.model.pinned.items()}
        direction = self.problem.directions[best.branch]
        at_bound = np.zeros(len(best.rss), bool)
        scaled_bounds = [
            *np.moveaxis(self.problem.coefficient_bounds, 2, 0),
            *np.moveaxis(self.problem.gene_bounds, 2, 0),
        ]
        branch_masks = [best.branch == index for index in range(len(self.candidate.branches))]
        for parameter, scaled, branch_bounds in zip(
            self.family.parameters, best.values.T.copy(), scaled_bounds, strict=True
        ):
            value = self._decode_value(parameter, scaled, direction)
            for branch, is_in_branch, bounds in zip(self.candidate.branches, branch_masks, branch_bounds, strict=True):
                for scaled_bound, user_bound in zip(bounds, branch.get_bound_values(parameter), strict=True):
                    is_on_bound = is_in_branch & (scaled == scaled_bound)
                    if user_bound is not None:
                        value = np.where(is_on_bound, user_bound, value)  # exactly, without rounding error
                    if not (branch.is_fixed(parameter.name) or self.candidate.is_natural_bound(parameter, user_bound)):
                        at_bound |= is_on_bound
            parameters[parameter.name] = value
        if self.candidate.sorts_levels:
            parameters |= mirror_parameters(parameters, parameters["top"] < parameters["bottom"])
        return ModelFit(parameters, self.unscale_rss(best.rss) + self.batch.pure_error_ss, at_bound)

    def _stack_bounds(self, parameters: Sequence[Parameter], min_column_count: int = 1) -> FloatArray:
        """Return the scaled bounds of `parameters`, as (branch, side, parameter, curve)."""
        rows = []
        for branch in self.candidate.branches:
            pairs = [self._compute_branch_bounds(branch, parameter) for parameter in parameters]
            rows += [pair[side] for side in (LOWER, UPPER) for pair in pairs]
        bounds = stack_rows(rows, min_column_count)
        return bounds.reshape(len(self.candidate.branches), 2, len(parameters), bounds.shape[1])

    def _compute_branch_bounds(self, branch: SlopeBranch, parameter: Parameter) -> tuple[Any, ...]:
        """Return the scaled bounds of `parameter` in `branch`: the user's, or else the default ones."""
        if parameter.name in branch.bounds:
            return self._encode_user_bounds(parameter, *branch.bounds[parameter.name])
        default_bounds = self.default_bounds[parameter.name]
        is_plateau = self.family.get_level_sources(branch.direction).get("plateau") == parameter.name
        is_sigmoid_plateau = is_plateau and self.candidate.is_sigmoid and self.family.monotone
        if is_sigmoid_plateau and (plateau_bounds := compute_plateau_bounds(self.batch, self.settings)):
            return tuple(np.clip(self._encode_value(parameter, bound), *default_bounds) for bound in plateau_bounds)
        return default_bounds

    def _encode_user_bounds(self, parameter: Parameter, low: float | None, high: float | None) -> tuple[Any, Any]:
        """Convert `low` and `high` to finite, ordered bounds in scaled units. None selects the default bound."""
        margin = UNBOUNDED_GENE_MARGIN if isinstance(parameter, Gene) else UNBOUNDED_COEFFICIENT_MARGIN

        def encode_bound(bound: float | None, default: Any, signed_margin: float) -> Any:
            if bound is None:
                return default
            encoded = self._encode_value(parameter, np.float64(bound))
            return np.where(np.isinf(encoded), default + signed_margin, encoded)

        default_lower, default_upper = self.default_bounds[parameter.name]
        lower = encode_bound(low, default_lower, -margin)
        upper = encode_bound(high, default_upper, margin)
        if low is None and high is not None:
            lower = np.minimum(lower, upper)
        return lower, np.maximum(lower, upper)

    def _encode_value(self, parameter: Parameter, value: Any) -> Any:
        if isinstance(parameter, Gene):
            return parameter.encode(value, self.dose_unit)
        origin, unit = self._get_origin_and_unit(parameter)
        return (value - origin) / unit

    def _decode_value(self, parameter: Parameter, scaled: FloatArray, direction: FloatArray) -> FloatArray:
        if isinstance(parameter, Gene):
            return parameter.decode(scaled, direction, self.dose_unit)
        origin, unit = self._get_origin_and_unit(parameter)
        return scaled * unit + origin

    def _get_origin_and_unit(self, parameter: Parameter) -> tuple[Any, FloatArray]:
        if isinstance(parameter, Coefficient) and parameter.is_level:
            return self.response_origin, self.response_unit
        return 0.0, self.response_unit * self.dose_unit**parameter.dose_power


def compute_plateau_bounds(
    batch: CurveBatch, settings: Settings
) -> tuple[FloatArray | float, FloatArray | float] | None:
    """Return the default bounds of the plateau, or None if the response scale is unknown.

    The plateau may pass `settings.full_response` by `MAX_PLATEAU_OVERSHOOT`, or as far as a measured response does.
    """
    if settings.control is None or settings.full_response is None:
        return None
    bound = settings.full_response + MAX_PLATEAU_OVERSHOOT * (settings.full_response - settings.control)
    if settings.full_response < settings.control:
        return np.minimum(bound, batch.min_response), np.inf
    return -np.inf, np.maximum(bound, batch.max_response)


def mirror_parameters(parameters: Parameters, mask: BoolArray) -> dict[str, FloatArray]:
    """Swap top and bottom and negate the slope where `mask` is true, which preserves a mirrored family's curves."""
    top, bottom, slope = (parameters[name] for name in ("top", "bottom", "slope"))
    return {
        "top": np.where(mask, bottom, top),
        "bottom": np.where(mask, top, bottom),
        "slope": np.where(mask, -slope, slope),
    }
