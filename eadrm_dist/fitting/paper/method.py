"""The settings and starting values of the paper's method, and the conversion of batches to and from its kernel."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from eadrm_dist.core.points import FloatArray, IntArray
from eadrm_dist.errors import SettingsError
from eadrm_dist.fitting.batch import CurveBatch
from eadrm_dist.fitting.candidates import CandidateModel, build_candidates
from eadrm_dist.fitting.memetic import fit_constant_model
from eadrm_dist.fitting.paper.evolution import (
    EVOLUTION_DTYPE,
    PENALTY_FACTOR_FIELD,
    Lineages,
    PopulationSizes,
    evolve_lineages,
    generate_paper_draws,
)
from eadrm_dist.fitting.scaling import ModelFit, ScaledProblem
from eadrm_dist.fitting.selection import compute_criterion_penalty
from eadrm_dist.kernels.objective import Population
from eadrm_dist.models import PARAMETERS
from eadrm_dist.models.curves import Curves
from eadrm_dist.models.parameters import BOTTOM, TOP, Coefficient, Gene, Parameter
from eadrm_dist.option_types import make_unknown_name_error
from eadrm_dist.settings import Settings

# The paper's Table 1.
PRESETS = frozendict(
    {
        1: PopulationSizes(5_000, 200, 25),
        2: PopulationSizes(20_000, 200, 25),
        3: PopulationSizes(5_000, 1_000, 25),
        4: PopulationSizes(5_000, 200, 100),
        5: PopulationSizes(20_000, 5_000, 500),
        6: PopulationSizes(10_000, 1_000, 300),
    }
)
LOCAL_SEARCH_SETTINGS = ("effort", "loss")
PAPER_ONLY_SETTINGS = (*PopulationSizes._fields, "preset", "tournaments", "generations", "patience", "start")
MAX_TOURNAMENT_COUNT = 10**7  # per run, since all winners are drawn in advance


def get_population_sizes(settings: Settings) -> PopulationSizes:
    """Return the sizes of `settings.preset`, overridden by any that `settings` specifies."""
    return PopulationSizes(
        *(getattr(settings, name) or size for name, size in PRESETS[settings.preset]._asdict().items())
    )


def validate_paper_settings(settings: Settings) -> None:
    """Raise a SettingsError for `settings` that the paper's method cannot honour."""
    changed_settings = Settings().get_refit_differences(settings)
    for name in LOCAL_SEARCH_SETTINGS:
        if name in changed_settings:
            raise SettingsError(
                f"{name}={getattr(settings, name)!r} needs local refinement, which the paper's method does not do. "
                "Omit it, or use method='memetic'."
            )
    if settings.criterion == "pooled":
        raise SettingsError("The paper's method scores each curve alone. Choose another criterion than 'pooled'.")
    if settings.generations * settings.tournaments > MAX_TOURNAMENT_COUNT:
        raise SettingsError(f"generations × tournaments must be at most {MAX_TOURNAMENT_COUNT:,}. Lower one of them.")
    candidates = _get_evolved_candidates(build_candidates(settings))
    min_population = len(candidates) * max((len(_list_variants(candidate)) for candidate in candidates), default=0)
    if get_population_sizes(settings).first_population < min_population:
        raise SettingsError(
            f"Each model needs an individual in each direction. Raise first_population to {min_population} or more."
        )
    families = (candidate.model.family for candidate in candidates)
    _validate_start(settings, [parameter.name for family in families for parameter in family.parameters])


def _validate_start(settings: Settings, parameter_names: Sequence[str]) -> None:
    for name, value in settings.start.items():
        if name not in parameter_names:
            raise make_unknown_name_error("starting value", name, dict.fromkeys(parameter_names))
        parameter = PARAMETERS[name]
        if isinstance(parameter, Gene) and parameter.is_positive and value <= 0:
            raise SettingsError(f"The start of {name} is a magnitude, but is {value:g}. Use a value above zero.")
        if value == 0:
            raise SettingsError(f"Percentage mutation cannot move {name} from zero. Use another start, or fix it.")


def fit_candidates(batch: CurveBatch, candidates: Sequence[CandidateModel], settings: Settings) -> list[ModelFit]:
    """Evolve all `candidates` in one population per curve, and return each candidate's best individual as a fit."""
    problems = [_UnwarpedProblem(batch, candidate, settings) for candidate in _get_evolved_candidates(candidates)]
    evolved_fits = _evolve_problems(problems, settings)
    return [
        next(evolved_fits) if candidate.model.family.genes else fit_constant_model(batch, candidate)
        for candidate in candidates
    ]


def compute_penalty_factors(free_parameter_counts: IntArray, point_count: IntArray, criterion: str) -> FloatArray:
    """Return (candidate, curve) factors such that RSS × factor ranks candidates as n ln RSS + penalty does."""
    penalty = compute_criterion_penalty(criterion, free_parameter_counts[:, None], point_count)
    penalty_per_point = np.nan_to_num(penalty / point_count, posinf=0.0)
    return np.exp(penalty_per_point - penalty_per_point.min(axis=0))


def _get_evolved_candidates(candidates: Sequence[CandidateModel]) -> list[CandidateModel]:
    return [candidate for candidate in candidates if candidate.model.family.genes]


class _StartVariant(NamedTuple):
    """One orientation of a model's starting values. Mutation never changes a sign, so each is a separate lineage."""

    branch: int
    signs: tuple[int, ...]
    swaps_levels: bool  # reverses the curve's direction when only one sign of the slope is searched


def _list_variants(candidate: CandidateModel) -> list[_StartVariant]:
    family = candidate.model.family
    signs = [(1, -1) if _is_signed(parameter) else (1,) for parameter in family.parameters]
    levels_set_direction = (
        family.coefficients[:2] == (TOP, BOTTOM) and len(family.directions) == 1 and not family.ordered
    )
    swaps = (False, True) if candidate.sorts_levels or levels_set_direction else (False,)
    combinations = itertools.product(range(len(candidate.branches)), itertools.product(*signs), swaps)
    return list(itertools.starmap(_StartVariant, combinations))


def _is_signed(parameter: Parameter) -> bool:
    """Return whether `parameter` needs starting values of both signs."""
    if isinstance(parameter, Gene):
        return not parameter.is_positive
    return isinstance(parameter, Coefficient) and not parameter.is_level


def _get_start_value(parameter: Parameter, batch: CurveBatch, settings: Settings) -> Any:
    """Return the user's starting value of `parameter`, or else the paper's, or else one on the scale of the data."""
    start_values = {
        "top": batch.max_response,
        "bottom": batch.min_response,
        "location": (batch.dose[0] + batch.dose[-1]) / 2,
        "slope": 2.5,
        "asymmetry": 1.0,
        "scale": 1.0,
        "rate": 2.5,
        **settings.start,
    }
    if parameter.name in start_values:
        return start_values[parameter.name]
    if isinstance(parameter, Gene) and parameter.is_positive:
        return np.sqrt(np.multiply(*parameter.domain(batch.extent)))
    height = 1.0 if isinstance(parameter, Gene) else batch.max_response - batch.min_response
    return height * batch.extent.max_dose**parameter.dose_power


class _UnwarpedProblem(ScaledProblem):
    """A problem that is scaled but neither centred nor warped, so percentage mutation acts as in the user's units."""

    is_centred = False

    def __init__(self, batch: CurveBatch, candidate: CandidateModel, settings: Settings) -> None:
        super().__init__(batch, candidate, settings)
        self.variants = _list_variants(candidate)
        self.rss_unit = self.response_unit**2 * batch.total_weight

    def build_start_values(self) -> list[FloatArray]:
        """Return the unwarped starting values of each variant, as (curve, parameter)."""
        curve_count = self.batch.curve_count
        parameters = {
            parameter.name: np.broadcast_to(_get_start_value(parameter, self.batch, self.settings), curve_count)
            for parameter in self.family.parameters
        }
        start = self._transform_genes(self.encode_parameters(parameters, np.arange(curve_count)).values, "unwarp")
        swapped = np.column_stack([start[:, 1::-1], start[:, 2:]])
        return [(swapped if variant.swaps_levels else start) * variant.signs for variant in self.variants]

    def get_warped_bounds(self, branch: Any) -> FloatArray:
        """Return the bounds in `branch` as (curve, lower or upper, parameter), with the genes warped."""
        bounds = np.concatenate(
            [self.problem.coefficient_bounds, self.problem.expand_shared_columns().gene_bounds], axis=2
        )
        return bounds[branch, ..., np.arange(self.batch.curve_count)]

    def get_unwarped_bounds(self, branch: Any) -> Any:
        """Return the bounds in `branch` in the units and the precision of the kernel."""
        return self._transform_genes(self.get_warped_bounds(branch), "unwarp").astype(EVOLUTION_DTYPE)

    def decode_best(self, values: Any, variant_index: IntArray, history: FloatArray) -> ModelFit:
        """Convert each curve's best `values` to a fit. `history` is their scaled RSS by generation."""
        batch = self.batch
        branch = np.array([variant.branch for variant in self.variants])[variant_index]
        values = values[:, : len(self.family.parameters)]
        lower, upper = self.get_warped_bounds(branch).swapaxes(0, 1)
        kernel_lower, kernel_upper = self.get_unwarped_bounds(branch).swapaxes(0, 1)
        warped = np.clip(self._transform_genes(values, "warp"), lower, upper)
        # A value on a bound in float32 must be exactly on it in float64.
        warped = np.select([values == kernel_lower, values == kernel_upper], [lower, upper], warped)
        population = Population(np.arange(batch.curve_count), branch, warped, np.zeros(batch.curve_count))
        fit = self.decode_population(population)
        rss = batch.compute_rss(Curves(self.family, fit.parameters, self.settings).predict_response(batch.dose))
        return fit._replace(rss=rss, history=np.maximum(history * self.rss_unit, rss) if len(history) else None)

    def _transform_genes(self, values: Any, method_name: str) -> FloatArray:
        """Return `values` in float64, with the method "warp" or "unwarp" of each gene applied to its column."""
        transformed = values.astype(float)
        for index, gene in enumerate(self.family.genes, len(self.family.coefficients)):
            transformed[..., index] = getattr(gene, method_name)(transformed[..., index])
        return transformed


def _evolve_problems(problems: Sequence[_UnwarpedProblem], settings: Settings) -> Iterator[ModelFit]:
    """Run the kernel on all `problems` together, and yield the fit of each."""
    sizes = get_population_sizes(settings)
    families = {scaled.family.name: scaled.family for scaled in problems}
    lineages = _build_lineages(problems, list(families), settings)
    parameter_count = lineages.start_values.shape[2]
    draws = generate_paper_draws(sizes, settings.tournaments, settings.generations, parameter_count, settings.seed)
    best = evolve_lineages(
        list(families.values()), lineages, draws, sizes.population, settings.patience, settings.history
    )
    for index, scaled in enumerate(problems):
        variant_index = best.lineage[:, index] - lineages.candidate_index.searchsorted(index)
        history = best.history[:, index].T / lineages.loss_terms[:, index, PENALTY_FACTOR_FIELD].astype(float)
        yield scaled.decode_best(best.values[:, index], variant_index, history)


def _build_lineages(problems: Sequence[_UnwarpedProblem], family_names: list[str], settings: Settings) -> Lineages:
    """Divide the first population equally among the `problems`, and each problem's part equally among its variants."""
    batch = problems[0].batch
    rss_unit = problems[0].rss_unit
    variant_counts = np.array([len(scaled.variants) for scaled in problems])
    variant_sizes = get_population_sizes(settings).first_population / (len(problems) * variant_counts)
    cumulative_sizes = np.cumsum(np.repeat(variant_sizes, variant_counts))
    branches = [(scaled, variant.branch) for scaled in problems for variant in scaled.variants]
    parameter_counts = np.array([scaled.candidate.free_parameter_count for scaled in problems])
    loss_terms = [
        np.column_stack([batch.pure_error_ss / rss_unit, batch.exact_fit_rss / rss_unit, factor])
        for factor in compute_penalty_factors(parameter_counts, batch.point_count, settings.criterion)
    ]
    return Lineages(
        candidate_index=np.repeat(np.arange(len(problems)), variant_counts),
        family_index=np.array([family_names.index(scaled.family.name) for scaled, _ in branches]),
        direction=np.array([scaled.problem.directions[branch] for scaled, branch in branches]),
        initial_size=np.diff(cumulative_sizes.round().astype(int), prepend=0),
        start_values=_stack_padded([start for scaled in problems for start in scaled.build_start_values()]),
        bounds=_stack_padded([scaled.get_unwarped_bounds(branch) for scaled, branch in branches]),
        response=np.array(problems[0].problem.response.T, EVOLUTION_DTYPE, order="C"),
        design=_stack_padded(
            [np.moveaxis(scaled.problem.expand_shared_columns().design, -1, 0) for scaled in problems]
        ),
        loss_terms=_stack_padded(loss_terms),
    )


def _stack_padded(arrays: Sequence[FloatArray]) -> Any:
    """Stack `arrays` along a new second axis, padding their last axis with zeros to the maximum length."""
    curve_count, *inner_shape, _ = arrays[0].shape
    max_length = max(array.shape[-1] for array in arrays)
    stacked = np.zeros((curve_count, len(arrays), *inner_shape, max_length), EVOLUTION_DTYPE)
    for index, array in enumerate(arrays):
        stacked[:, index, ..., : array.shape[-1]] = array
    return stacked
