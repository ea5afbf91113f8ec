"""Creates custom models from users' NumPy formulas, and loads them from Python files."""

import inspect
import runpy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from eadrm_dist.core.variables import RESULT_VARIABLES
from eadrm_dist.errors import EadrmError, SettingsError
from eadrm_dist.models import MODELS, PARAMETERS
from eadrm_dist.models.expressions import ZERO, Expression, UntraceableError, make_variable, to_numeric_expression
from eadrm_dist.models.family import OFFSET_COEFFICIENT_NAME
from eadrm_dist.models.formula import DOSE_VARIABLE, FormulaFamily
from eadrm_dist.option_types import FloatPairOption, parse_option
from eadrm_dist.settings import CustomModel, Settings

MAX_PARAMETERS = 6
MAX_LINEAR_PARAMETERS = 3  # each one doubles the cost of the exact bounded solve
MONOTONICITY_SAMPLE_COUNT = 512  # the random curves that are checked for an extremum
_RESERVED_NAMES = (
    "dose",
    "response",
    "weight",
    "trials",
    "curve",
    "point",
    "replicate",
    "candidate",
    "generation",
    "prior",
)


def custom_model(name: str, function: Callable[..., Any], bounds: Mapping[str, tuple[float, float]]) -> CustomModel:
    """Make a model from a NumPy formula. It needs no derivatives and no starting values.

    Parameters
    ----------
    name : str
        The model's name in the result `model`.
    function : callable
        The mean response. Its first argument is the dose, and up to six more are parameters, which become results
        under the same names. It is called once, to record its operations, so it must use `np.where` in place of `if`.
    bounds : mapping of str to (low, high)
        A finite range for every parameter. It may be wide: a range above zero is searched on a log scale.

    Returns
    -------
    CustomModel
        To list in `models`, alone or beside the names of built-in models.

    Examples
    --------
    >>> bounds = {"vmax": (1, 1e4), "km": (1e-4, 10)}
    >>> mm = ed.custom_model("mm", lambda dose, vmax, km: vmax * dose / (km + dose), bounds)
    >>> ed.fit_curve([0.02, 0.06, 0.2, 0.6, 2], [48, 99, 158, 196, 205], models=[mm]).km.round(2).item()
    0.07
    """
    if not isinstance(name, str) or not name.replace("-", "_").isidentifier() or name in MODELS:
        raise SettingsError(f"The name of a custom model must be one word, and not a built-in model's; got {name!r}.")
    parsed_bounds = _parse_bounds(_get_parameter_names(name, function), bounds)
    formula = _trace_formula(name, function, parsed_bounds)
    linear_names = _find_linear_parameters(formula, list(parsed_bounds))
    record = {"name": name, "digest": formula.key, "bounds": parsed_bounds, "linear": linear_names}
    family = FormulaFamily(CustomModel.from_record(record | {"monotone": False}, formula))
    return CustomModel.from_record(record | {"monotone": not _has_extremum(family)})


def load_custom_model(path: str, name: str) -> CustomModel:
    """Run the Python file `path`, and return the custom model whose variable name or model name is `name`."""
    try:
        namespace = runpy.run_path(path)
    except EadrmError:
        raise
    except Exception as error:
        raise SettingsError(
            f"Could not run {path} ({type(error).__name__}: {error}). Correct the file or its path."
        ) from None
    models_by_variable = {key: value for key, value in namespace.items() if isinstance(value, CustomModel)}
    models = {str(model): model for model in models_by_variable.values()} | models_by_variable
    if name not in models:
        raise SettingsError(f'{path} has no model {name!r}. Define it there: {name} = ed.custom_model("{name}", ...).')
    return models[name]


def _get_parameter_names(model_name: str, function: Callable[..., Any]) -> list[str]:
    """Return the names of the arguments of `function` after the dose, and check that they can be result names."""
    try:
        arguments = list(inspect.signature(function).parameters.values())
    except TypeError, ValueError:
        arguments = []
    keyword_kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    names = [argument.name for argument in arguments[1:] if argument.kind in keyword_kinds]
    if not 1 <= len(names) == len(arguments) - 1 <= MAX_PARAMETERS:
        raise SettingsError(
            f"The formula of {model_name} must be a function of the dose and of 1 to {MAX_PARAMETERS} named parameters."
        )
    for name in names:
        if name in _RESERVED_NAMES or (name in RESULT_VARIABLES and name not in PARAMETERS):
            raise SettingsError(
                f"A fit already has a variable or dimension {name!r}. "
                f"Give the parameter another name, such as {name}_{model_name}."
            )
    return names


def _parse_bounds(names: list[str], bounds: Mapping[str, tuple[float, float]]) -> dict[str, list[float]]:
    """Validate `bounds`, and return them as JSON-compatible lists in the order of `names`."""
    if not isinstance(bounds, Mapping) or bounds.keys() != set(names):
        raise SettingsError(
            f"Expected bounds to be a dict with (low, high) for each of {', '.join(names)} and no other key, "
            f"got {bounds!r}."
        )
    parsed_bounds = {
        name: list(parse_option(f"The bounds of {name}", FloatPairOption("two finite numbers"), bounds[name]))
        for name in names
    }
    for name, (low, high) in parsed_bounds.items():
        if low >= high:
            raise SettingsError(
                f"The bounds of {name} must have low < high, got ({low:g}, {high:g}). "
                f"To fix its value, pass fixed={{{name!r}: {low:g}}} to the fit."
            )
    return parsed_bounds


def _trace_formula(model_name: str, function: Callable[..., Any], bounds: Mapping[str, list[float]]) -> Expression:
    """Call `function` on symbolic variables, and check that the resulting expression uses all of them."""
    variables = {name: make_variable(name, is_nonnegative=low > 0) for name, (low, _) in bounds.items()}
    try:
        formula = to_numeric_expression(function(DOSE_VARIABLE, **variables))
    except UntraceableError as error:
        raise SettingsError(
            f"The formula of {model_name} cannot be compiled, because it uses {error}. Write it with arithmetic, "
            "comparisons, np.where and NumPy's elementary functions."
        ) from None
    except (AttributeError, TypeError) as error:
        raise SettingsError(
            f"The formula of {model_name} cannot be compiled: {error}. Use NumPy's functions."
        ) from error
    if unused_names := [name for name in (DOSE_VARIABLE.value, *bounds) if name not in formula.variable_names]:
        raise SettingsError(
            f"The formula of {model_name} does not depend on {unused_names[0].strip('()')}. It must use every argument."
        )
    return formula


def _find_linear_parameters(formula: Expression, names: list[str]) -> list[str]:
    """Greedily select the coefficients: parameters in which `formula` is jointly linear. At least one gene remains.

    The offset coefficient is appended if part of the formula is multiplied by none of them.
    """
    linear_names: list[str] = []
    for name in names:
        candidates = [*linear_names, name]
        if len(candidates) <= min(MAX_LINEAR_PARAMETERS, len(names) - 1) and all(
            formula.differentiate(candidate).variable_names.isdisjoint(candidates) for candidate in candidates
        ):
            linear_names = candidates
    offset = formula.substitute_variables(dict.fromkeys(linear_names, ZERO))
    return linear_names if offset.equals_constant(0) else [*linear_names, OFFSET_COEFFICIENT_NAME]


def _has_extremum(family: FormulaFamily) -> bool:
    """Return whether any curve in a seeded random sample from the bounds, including their faces, is non-monotone."""
    rng = np.random.default_rng(0)
    parameters = {}
    for parameter in family.parameters:
        low, high = family.bounds[parameter.name]
        fractions = rng.uniform(-0.1, 1.1, MONOTONICITY_SAMPLE_COUNT).clip(0, 1)
        is_logarithmic = low * high > 0
        parameters[parameter.name] = (
            low * (high / low) ** fractions if is_logarithmic else low + (high - low) * fractions
        )
    return bool(np.isfinite(family.find_extremum_log_dose(parameters, Settings())).any())
