"""Symbolic expressions: a NumPy formula is traced once, then differentiated, and evaluated on arrays or SIMD lanes."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from numbers import Real
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from eadrm_dist.models.normal import Normal
from eadrm_dist.simd.lanes import Lanes, exp_full_range, log_full_range

MAX_EXPANDED_EXPONENT = 16  # a constant integer or half-integer power up to this is expanded into products
SERIES_THRESHOLD = 1e-5  # `expm1` and `log1p` use their Taylor series for arguments of lower magnitude

_BOOLEAN_OPERATIONS = ("less", "less_equal", "equal", "bitwise_and", "bitwise_or", "invert")
_PRIMITIVES: frozendict[str, Callable[..., Any]] = frozendict(
    {
        **{name: getattr(np, name) for name in (*_BOOLEAN_OPERATIONS, "add", "subtract", "multiply", "divide")},
        **{name: getattr(np, name) for name in ("where", "sqrt", "sin", "cos", "arctan")},
        "exp": exp_full_range,
        "log": log_full_range,
        "ndtr": lambda z: Normal().decline(-z)[0],
    }
)


class UntraceableError(Exception):
    """A formula uses an unsupported operation. The message names the operation."""


class Expression(NDArrayOperatorsMixin):
    """A variable, a constant, or a primitive operation on other expressions. Other ufuncs are lowered to primitives."""

    variable_names: frozenset[str]  # the variables that it depends on
    key: str  # a structural hash that is the same in every process; stores record it as a formula's digest

    def __init__(self, operation: str, *operands: Expression, value: Any = None, is_nonnegative: bool = False) -> None:
        self.operation = operation
        self.operands = operands
        self.value = value  # the name of a variable, or the value of a constant
        self.is_nonnegative = is_nonnegative
        self.variable_names = frozenset([value] if operation == "variable" else ()).union(
            *(operand.variable_names for operand in operands)
        )
        structure = repr((operation, value, [operand.key for operand in operands]))
        self.key = hashlib.sha256(structure.encode()).hexdigest()[:32]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Expression:
        name = ufunc.__name__
        if method != "__call__" or options.keys() - {"out"} or name not in _PRIMITIVES | _LOWERING_RULES:
            raise UntraceableError(name if method == "__call__" else f"{name}.{method}")
        operands = tuple(map(to_expression, operands))
        if not name.startswith(("bitwise", "logical", "invert")):
            operands = tuple(map(to_numeric_expression, operands))
        return _LOWERING_RULES[name](*operands) if name in _LOWERING_RULES else _apply_primitive(name, *operands)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Expression:
        if function.__name__ not in _ARRAY_FUNCTIONS or kwargs:
            raise UntraceableError(function.__name__)
        return _ARRAY_FUNCTIONS[function.__name__](*args)

    def __bool__(self) -> NoReturn:
        raise UntraceableError("if, and, or, min or max (use np.where, &, |, np.minimum or np.maximum)")

    def __float__(self) -> NoReturn:
        raise UntraceableError("float, or a function of the math module (use NumPy's)")

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise UntraceableError("np.array or np.asarray (the dose is already an array)")

    def __getitem__(self, _: Any) -> NoReturn:
        raise UntraceableError("indexing")

    @property
    def is_boolean(self) -> bool:
        """Whether the expression's value is a boolean instead of a number."""
        return self.operation in _BOOLEAN_OPERATIONS

    def equals_constant(self, value: float) -> bool:
        """Return whether the expression is the constant `value`."""
        return self.operation == "number" and self.value == value

    def find_subexpressions(self, predicate: Callable[[Expression], bool]) -> Iterator[Expression]:
        """Yield each maximal subexpression that satisfies `predicate`, once."""
        stack = [self]
        visited_keys = set()
        while stack:
            if (expression := stack.pop()).key not in visited_keys:
                visited_keys.add(expression.key)
                if predicate(expression):
                    yield expression
                else:
                    stack += expression.operands

    def evaluate(self, memo: dict[str, Any], like: Any = None) -> Any:
        """Evaluate the expression. `memo` maps keys to values: it supplies the variables, and gains every result.

        Constants are broadcast to lanes if `like` is `Lanes`.
        """
        if self.key not in memo:
            if self.operation == "number":
                memo[self.key] = like.like(self.value) if isinstance(like, Lanes) else np.float64(self.value)
            else:
                arguments = [operand.evaluate(memo, like) for operand in self.operands]
                memo[self.key] = _PRIMITIVES[self.operation](*arguments)
        return memo[self.key]

    def substitute_variables(
        self, replacements: Mapping[str, Expression], memo: dict[str, Expression] | None = None
    ) -> Expression:
        """Return the expression with each variable that is named in `replacements` replaced."""
        memo = {} if memo is None else memo
        if self.variable_names.isdisjoint(replacements):
            return self
        if self.key not in memo:
            operands = [operand.substitute_variables(replacements, memo) for operand in self.operands]
            memo[self.key] = _apply_primitive(self.operation, *operands) if operands else replacements[self.value]
        return memo[self.key]

    def differentiate(self, name: str, memo: dict[str, Expression] | None = None) -> Expression:
        """Return the partial derivative with respect to the variable `name`."""
        memo = {} if memo is None else memo
        if name not in self.variable_names:
            return ZERO
        if self.is_boolean:
            return self  # a placeholder, which the rule for `where` ignores
        if self.key not in memo:
            derivatives = [operand.differentiate(name, memo) for operand in self.operands]
            memo[self.key] = _DERIVATIVE_RULES[self.operation](self, *self.operands, *derivatives)
        return memo[self.key]


def make_variable(name: str, is_nonnegative: bool = False) -> Expression:
    """Create the variable `name`. `is_nonnegative` permits splitting the logarithm of its products."""
    return Expression("variable", value=name, is_nonnegative=is_nonnegative)


def to_expression(value: Any) -> Expression:
    """Convert a scalar `value` to a constant. An `Expression` is returned unchanged."""
    if isinstance(value, Expression):
        return value
    if not isinstance(value, Real) and not (isinstance(value, np.ndarray) and value.ndim == 0):
        raise UntraceableError(f"a {type(value).__name__} instead of a single number")
    return Expression("number", value=float(value), is_nonnegative=float(value) >= 0)


def to_numeric_expression(value: Any) -> Expression:
    """Like `to_expression`, but convert a boolean to 1 or 0, as NumPy's arithmetic does."""
    expression = to_expression(value)
    return _apply_primitive("where", expression, ONE, ZERO) if expression.is_boolean else expression


ZERO = to_expression(0)
ONE = to_expression(1)


def _apply_primitive(operation: str, *operands: Expression) -> Expression:
    """Build an operation, folding constants and identities so that spurious dependencies on variables disappear."""
    first, last = operands[0], operands[-1]
    if operation not in _BOOLEAN_OPERATIONS and all(operand.operation == "number" for operand in operands):
        with np.errstate(all="ignore"):
            return to_expression(_PRIMITIVES[operation](*(np.float64(operand.value) for operand in operands)))
    if operation in ("bitwise_and", "bitwise_or", "invert", "where"):
        conditions = operands[: 1 if operation == "where" else 2]
        if not all(condition.is_boolean for condition in conditions):
            raise UntraceableError(f"{operation} on a number instead of a comparison")
    match operation:
        case "add" if first.equals_constant(0):
            return last
        case "add" | "subtract" if last.equals_constant(0):
            return first
        case "multiply" if first.equals_constant(1) or last.equals_constant(0):
            return last
        case "multiply" | "divide" if last.equals_constant(1) or first.equals_constant(0):
            return first
        case "log" if first.operation == "exp":
            return first.operands[0]
        case "log" if first.operation in ("multiply", "divide") and first.is_nonnegative:
            # This makes the log dose a covariate, which is computed once instead of for every individual.
            logs = (_apply_primitive("log", operand) for operand in first.operands)
            return _apply_primitive("add" if first.operation == "multiply" else "subtract", *logs)
    preserves_sign = operation in ("add", "multiply", "divide") and first.is_nonnegative and last.is_nonnegative
    return Expression(operation, *operands, is_nonnegative=preserves_sign or operation in ("exp", "sqrt"))


def _build_power(base: Any, exponent: Any) -> Expression:
    if exponent.operation != "number" or abs(exponent.value) > MAX_EXPANDED_EXPONENT or 2 * exponent.value % 1:
        return np.exp(exponent * np.log(base))
    integer_part, fractional_part = divmod(abs(exponent.value), 1)
    product = reduce(np.multiply, [base] * int(integer_part), np.sqrt(base) if fractional_part else ONE)
    return product if exponent.value >= 0 else 1 / product


def _build_where(condition: Any, if_true: Any, if_false: Any) -> Any:
    return _apply_primitive(
        "where", to_expression(condition), to_numeric_expression(if_true), to_numeric_expression(if_false)
    )


def _build_clip(x: Any, lower: Any, upper: Any) -> Any:
    return np.minimum(x if lower is None else np.maximum(x, lower), math.inf if upper is None else upper)


def _build_normal_cdf(z: Expression) -> Any:
    return _apply_primitive("ndtr", z)


_LOWERING_RULES: frozendict[str, Callable[..., Any]] = frozendict(
    {
        "positive": lambda x: x,
        "negative": lambda x: 0 - x,
        "reciprocal": lambda x: 1 / x,
        "square": lambda x: x * x,
        **dict.fromkeys(("power", "float_power"), _build_power),
        **dict.fromkeys(("absolute", "fabs"), lambda x: _build_where(x < 0, -x, x)),
        **dict.fromkeys(("minimum", "fmin"), lambda a, b: _build_where(a < b, a, b)),
        **dict.fromkeys(("maximum", "fmax"), lambda a, b: _build_where(a < b, b, a)),
        "sign": lambda x: (x > 0) - (x < 0),
        "greater": lambda a, b: b < a,
        "greater_equal": lambda a, b: b <= a,
        "not_equal": lambda a, b: ~(a == b),
        "logical_and": np.bitwise_and,
        "logical_or": np.bitwise_or,
        "logical_not": np.invert,
        "exp2": lambda x: 2**x,
        "expm1": lambda x: _build_where(abs(x) < SERIES_THRESHOLD, x + x * x / 2, np.exp(x) - 1),
        "log2": lambda x: np.log(x) / math.log(2),
        "log10": lambda x: np.log(x) / math.log(10),
        "log1p": lambda x: _build_where(abs(x) < SERIES_THRESHOLD, x - x * x / 2, np.log(1 + x)),
        "sinh": lambda x: (np.exp(x) - np.exp(-x)) / 2,
        "cosh": lambda x: (np.exp(x) + np.exp(-x)) / 2,
        "tanh": lambda x: 1 - 2 / (np.exp(2 * x) + 1),
        "expit": lambda x: 1 / (1 + np.exp(-x)),
        "erf": lambda x: 1 - 2 * _build_normal_cdf(-math.sqrt(2) * x),
        "erfc": lambda x: 2 * _build_normal_cdf(-math.sqrt(2) * x),
    }
)
_ARRAY_FUNCTIONS: frozendict[str, Callable[..., Any]] = frozendict(
    where=_build_where,
    clip=_build_clip,
    ones_like=lambda _: ONE,
    zeros_like=lambda _: ZERO,
    full_like=lambda _, value: to_expression(value),
)
# A rule takes the expression itself, then its operands, then their derivatives.
_DERIVATIVE_RULES: frozendict[str, Callable[..., Any]] = frozendict(
    variable=lambda f: ONE,
    add=lambda f, a, b, da, db: da + db,
    subtract=lambda f, a, b, da, db: da - db,
    multiply=lambda f, a, b, da, db: da * b + a * db,
    divide=lambda f, a, b, da, db: (da - f * db) / b,
    where=lambda f, condition, a, b, _, da, db: _build_where(condition, da, db),
    exp=lambda f, x, dx: f * dx,
    log=lambda f, x, dx: dx / x,
    sqrt=lambda f, x, dx: dx / (2 * f),
    sin=lambda f, x, dx: np.cos(x) * dx,
    cos=lambda f, x, dx: -np.sin(x) * dx,
    arctan=lambda f, x, dx: dx / (1 + x * x),
    ndtr=lambda f, x, dx: np.exp(-x * x / 2) / math.sqrt(2 * math.pi) * dx,
)
