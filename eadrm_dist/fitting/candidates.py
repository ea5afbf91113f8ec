"""Candidate models: the requested models, with the user's constraints translated into bounds on their parameters."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

from eadrm_dist.errors import SettingsError
from eadrm_dist.models import PARAMETERS, get_requested_models
from eadrm_dist.models.family import Model, Sigmoid
from eadrm_dist.models.parameters import Coefficient, Gene, Parameter
from eadrm_dist.option_types import make_unknown_name_error
from eadrm_dist.settings import DEFAULT_MODELS, Settings

ParameterBounds = tuple[float | None, float | None]  # None selects the bound of the default domain


@dataclass(frozen=True)
class SlopeBranch:
    """One sign of the slope, and the bounds on the family's parameters that apply with that sign."""

    direction: int
    bounds: Mapping[str, ParameterBounds]

    def is_fixed(self, name: str) -> bool:
        """Return whether the parameter `name` has equal lower and upper bounds."""
        low, high = self.bounds.get(name, (None, None))
        return low is not None and low == high

    def get_bound_values(self, parameter: Parameter) -> list[float | None]:
        """Return the signed value of `parameter` at its lower and upper bound, or None for a default or open bound."""
        sign = self.direction if isinstance(parameter, Gene) and parameter.directed else 1
        open_bounds = (-math.inf, math.inf, 0 if isinstance(parameter, Gene) and parameter.is_positive else None)
        return [
            None if bound is None or bound in open_bounds else sign * bound
            for bound in self.bounds.get(parameter.name, (None, None))
        ]


@dataclass(frozen=True, eq=False)
class CandidateModel:
    """A model under the user's constraints."""

    model: Model
    branches: tuple[SlopeBranch, ...]
    sorts_levels: bool  # whether only one direction is searched, and fits are mirrored to make top ≥ bottom
    has_proportion_levels: bool = False  # whether the levels lie from 0 to 1

    def is_natural_bound(self, parameter: Parameter, bound: float | None) -> bool:
        """Return whether `bound` is 0 or 1 for a proportion, so that a fit at that bound needs no flag."""
        return self.has_proportion_levels and bound in (0, 1) and isinstance(parameter, Coefficient)

    @cached_property
    def is_sigmoid(self) -> bool:
        """Whether the model's family is a `Sigmoid`."""
        return isinstance(self.model.family, Sigmoid)

    @cached_property
    def has_constrained_coefficient(self) -> bool:
        """Whether any linear coefficient has a bound, which may keep it away from the data."""
        coefficients = self.model.family.coefficients
        return any(coefficient.name in branch.bounds for coefficient in coefficients for branch in self.branches)

    @cached_property
    def free_parameter_count(self) -> int:
        """The number of parameters that are not fixed, in the branch that has the most."""
        names = [parameter.name for parameter in self.model.family.parameters]
        return max(sum(not branch.is_fixed(name) for name in names) for branch in self.branches)


@lru_cache(maxsize=64)
def build_candidates(settings: Settings) -> tuple[CandidateModel, ...]:
    """Apply the constraints in `settings` to its models.

    A default model that cannot satisfy them is omitted. An explicitly named one raises a SettingsError.
    """
    models = get_requested_models(settings)
    constraints = resolve_constraints(settings)
    for name in constraints:
        if not any(name in model.parameter_names or name in model.family.get_level_sources(1) for model in models):
            raise SettingsError(f"None of the models {', '.join(settings.models)} has {name!r}. Remove its constraint.")
    for model, name in itertools.product(models, {"baseline", "plateau"} & constraints.keys()):
        if name not in model.family.get_level_sources(1):
            raise SettingsError(f"The {name} of {model.name} is not a parameter. Constrain the formula's parameters.")
    is_binomial = settings.loss == "binomial"
    candidates = {model.name: constrain_model(model, constraints, is_binomial) for model in models}
    infeasible = [name for name, candidate in candidates.items() if candidate is None]
    if infeasible and (set(settings.models) != set(DEFAULT_MODELS) or "ll5" in infeasible):
        hint = " With `trials`, levels are proportions from 0 to 1." if is_binomial else ""
        raise SettingsError(
            f"The constraints on {', '.join(constraints)} contradict each other or the definition of "
            f"{', '.join(infeasible)}. Relax them, or choose other models.{hint}"
        )
    return tuple(filter(None, candidates.values()))


def resolve_constraints(settings: Settings) -> dict[str, ParameterBounds]:
    """Merge `settings.fixed` into `settings.bounds`, and validate the parameter names and the values."""
    constraints = dict(settings.bounds)
    for name, value in settings.fixed.items():
        if (bounds := _intersect_bounds(constraints.get(name, (None, None)), (value, value))) is None:
            raise SettingsError(f"{name} is fixed at {value:g}, outside its bounds {constraints[name]}. Remove one.")
        constraints[name] = bounds
    parameters = PARAMETERS | {
        parameter.name: parameter for model in get_requested_models(settings) for parameter in model.family.parameters
    }
    valid_names = ["baseline", "plateau", *parameters]
    for name, (low, high) in constraints.items():
        if name not in valid_names:
            raise make_unknown_name_error("parameter", name, valid_names)
        if not isinstance(gene := parameters.get(name), Gene):
            continue
        if gene.is_positive and ((low or 0) < 0 or (high is not None and high <= 0)):
            reason = "apply to its magnitude, and both directions are searched" if gene.directed else "must be positive"
            raise SettingsError(f"Constraints on {name} {reason}. Use values above zero.")
        if not gene.supports_bounds(low, high):
            raise SettingsError(f"Constraints on {name}, {(low, high)}, lie outside its valid range. Correct them.")
    return constraints


def constrain_model(
    model: Model, constraints: Mapping[str, ParameterBounds], has_proportion_levels: bool = False
) -> CandidateModel | None:
    """Apply the `constraints` on parameters that `model` has, or return None if it cannot satisfy them."""
    family = model.family
    sorts_levels = family.mirrored and not {"top", "bottom"} & {*constraints, *model.pinned}
    directions = family.directions[:1] if sorts_levels else family.directions
    branches = [_build_branch(model, direction, constraints, has_proportion_levels) for direction in directions]
    feasible_branches = tuple(filter(None, branches))
    return CandidateModel(model, feasible_branches, sorts_levels, has_proportion_levels) if feasible_branches else None


def _build_branch(
    model: Model, direction: int, constraints: Mapping[str, ParameterBounds], has_proportion_levels: bool
) -> SlopeBranch | None:
    """Intersect all bounds on `model` for one slope `direction`, or return None if they are infeasible."""
    family = model.family
    bounds: dict[str, ParameterBounds] = {name: (value, value) for name, value in model.pinned.items()}
    requirements = list(family.plateau_constraints.items()) if "plateau" in constraints else []
    if has_proportion_levels:
        requirements += [(coefficient.name, (0.0, 1.0)) for coefficient in family.coefficients if coefficient.is_level]
    for name, required_bounds in constraints.items():
        source = family.get_level_sources(direction).get(name, name)
        if isinstance(source, float):  # the level is a constant of the formula
            bounds[name] = (source, source)
            requirements.append((name, required_bounds))
        elif source in model.parameter_names:
            requirements.append((source, required_bounds))
    for name, required_bounds in requirements:
        if (intersection := _intersect_bounds(bounds.get(name, (None, None)), required_bounds)) is None:
            return None
        bounds[name] = intersection
    _, max_top = bounds.get("top", (None, None))
    min_bottom, _ = bounds.get("bottom", (None, None))
    if family.ordered and not _intersect_bounds((min_bottom, None), (None, max_top)):
        return None
    return SlopeBranch(direction, bounds)


def _intersect_bounds(first: ParameterBounds, second: ParameterBounds) -> ParameterBounds | None:
    """Return the intersection of two intervals, or None if it is empty."""
    low = max((bound for bound in (first[0], second[0]) if bound is not None), default=None)
    high = min((bound for bound in (first[1], second[1]) if bound is not None), default=None)
    return None if low is not None and high is not None and low > high else (low, high)
