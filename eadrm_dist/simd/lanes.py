"""A SIMD vector that behaves like a NumPy array at compile time.

Operators and ufuncs on `Lanes` compute nothing: they emit LLVM vector instructions. One formula therefore serves NumPy
arrays, the float32 search and the float64 refinement. No operation crosses lanes, so a curve's result is independent of
the other curves in its vector.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, codegen, config
from numpy.lib.mixins import NDArrayOperatorsMixin

_FEATURES = codegen.get_host_cpu_features() if vars(config)["CPU_FEATURES"] is None else vars(config)["CPU_FEATURES"]
# Two registers wide, so that one half computes while the other waits for a division.
VECTOR_BYTES = 128 if "+avx512f" in _FEATURES else 64

# Only fused multiply-add: approximate reciprocals differ between CPU vendors.
_FAST_MATH_FLAGS = ("contract",)

# The default domain of `exp` is narrow enough that products of its results remain normal floats.
_FLOAT32_EXP_DOMAIN = (-30.0, 40.0)
_FLOAT64_EXP_LIMIT = 300.0
_FULL_RANGE_EXP_LIMIT = 708.0


def get_lane_count(precision: Any) -> int:
    """Return the number of lanes in a vector of the dtype `precision`."""
    return VECTOR_BYTES // np.dtype(precision).itemsize


class Lanes(NDArrayOperatorsMixin):
    """An LLVM vector `value` with one float or boolean per lane, and the `builder` that emits operations on it."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder = builder
        self.value = value

    @property
    def dtype(self) -> np.dtype:
        """The NumPy dtype of a float lane."""
        return np.dtype(np.float32 if self.value.type.element == ir.FloatType() else np.float64)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, out: Any = None) -> Lanes:
        return _UFUNC_EMITTERS[ufunc](*map(self.like, operands))

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Lanes:
        return {np.where: _emit_where, np.clip: _emit_clip}[function](*args)

    def __bool__(self) -> bool:
        raise TypeError("The truth value of Lanes is ambiguous. Use np.where instead of `if`.")

    def like(self, operand: Any) -> Lanes:
        """Broadcast a scalar `operand` to this vector's type, as `np.full_like` does. Lanes are returned unchanged."""
        if isinstance(operand, Lanes):
            return operand
        return Lanes(self.builder, ir.Constant(self.value.type, float(operand)))

    def emit_instruction(self, instruction: str, *operands: Any, **options: Any) -> Lanes:
        """Call the `IRBuilder` method named `instruction` on `operands`, and wrap its result."""
        values = (operand.value if isinstance(operand, Lanes) else operand for operand in operands)
        return Lanes(self.builder, getattr(self.builder, instruction)(*values, **options))


def fence_select(x: Lanes) -> Lanes:
    """Put an optimisation fence after `x` if it is the result of a `select`.

    LLVM would otherwise turn storing a selection of new and old lanes into a masked store, which is slow on AMD CPUs.
    """
    return _make_intrinsic_emitter("arithmetic.fence")(x) if getattr(x.value, "opname", "") == "select" else x


def log1p_unit_interval(x: Any) -> Any:
    """Compute ln(1 + x) for 0 ≤ x ≤ 1. On float32 lanes, a polynomial of degree 8 is accurate enough."""
    if not isinstance(x, Lanes) or x.dtype != np.float32:
        return np.log1p(x)
    series = np.polynomial.Chebyshev.interpolate(lambda x: np.log1p(x) / x, 7, domain=(0, 1))
    return x * _emit_polynomial(x, list(series.convert(kind=np.polynomial.Polynomial, domain=(-1, 1)).coef))


def exp_full_range(x: Any) -> Any:
    """Compute exp(x) on arrays or float64 lanes, overflowing to infinity and propagating NaN as NumPy does."""
    if not isinstance(x, Lanes):
        return np.exp(x)
    return _emit_where(x <= _FULL_RANGE_EXP_LIMIT + 1, _emit_exp(x, _FULL_RANGE_EXP_LIMIT), x * np.inf)


def log_full_range(x: Any) -> Any:
    """Compute ln(x) on arrays or lanes, with NumPy's results for zero, infinity and negative `x`."""
    if not isinstance(x, Lanes):
        return np.log(x)
    return _emit_where((x > 0) & (x < np.inf), np.log(x), _emit_where(x == 0, x.like(-np.inf), np.sqrt(x)))


def _make_arithmetic_emitter(instruction: str) -> Callable[..., Lanes]:
    return lambda *operands: operands[0].emit_instruction(instruction, *operands, flags=_FAST_MATH_FLAGS)


def _make_logic_emitter(instruction: str) -> Callable[..., Lanes]:
    return lambda *operands: operands[0].emit_instruction(instruction, *operands)


def _make_comparison_emitter(operator: str) -> Callable[[Lanes, Lanes], Lanes]:
    return lambda left, right: left.emit_instruction("fcmp_ordered", operator, left, right)


def _make_intrinsic_emitter(name: str) -> Callable[[Lanes], Lanes]:
    def emit_call(x: Lanes) -> Lanes:
        vector_type = x.value.type
        symbol = f"llvm.{name}.v{vector_type.count}f{8 * x.dtype.itemsize}"
        function = cgutils.get_or_insert_function(x.builder.module, ir.FunctionType(vector_type, [vector_type]), symbol)
        return x.emit_instruction("call", function, [x.value])

    return emit_call


def _emit_where(condition: Lanes, if_true: Any, if_false: Any) -> Lanes:
    template = if_true if isinstance(if_true, Lanes) else if_false
    return condition.emit_instruction("select", condition, template.like(if_true), template.like(if_false))


def _emit_clip(x: Any, lower: Any, upper: Any) -> Lanes:
    """Clip `x`, mapping NaN to `lower` so that a singular solve still gives a point within the bounds."""
    return np.minimum(np.maximum(x, lower), upper)


def _bitcast_to_integers(x: Lanes) -> Lanes:
    return x.emit_instruction("bitcast", x, ir.VectorType(ir.IntType(8 * x.dtype.itemsize), x.value.type.count))


def _emit_polynomial(x: Lanes, coefficients: list[float]) -> Lanes:
    """Evaluate ascending `coefficients` by Horner's rule. Separate chains for even and odd powers halve the latency."""
    x_squared = x * x
    chains = []
    for chain_coefficients in (coefficients[::2], coefficients[1::2]):
        total = x.like(chain_coefficients[-1])
        for coefficient in reversed(chain_coefficients[:-1]):
            total = total * x_squared + coefficient
        chains.append(total)
    return chains[0] + x * chains[1]


def _emit_exp(x: Any, float64_limit: float = _FLOAT64_EXP_LIMIT) -> Lanes:
    """Compute exp(x) as 2^k · exp(remainder). The result is zero below the domain, and saturates above it."""
    is_float32 = x.dtype == np.float32
    mantissa_bit_count = np.finfo(x.dtype).nmant
    min_x, max_x = _FLOAT32_EXP_DOMAIN if is_float32 else (-float64_limit, float64_limit)
    term_count = 7 if is_float32 else 13
    clamped = np.minimum(x, max_x)
    rounding_bias = 1.5 * 2.0**mantissa_bit_count  # adding it leaves the nearest integer in the low bits
    biased_exponent = clamped * (1 / math.log(2)) + rounding_bias
    remainder = clamped - (biased_exponent - rounding_bias) * math.log(2)
    taylor_series = [1 / math.factorial(power) for power in range(term_count)]
    bits = _bitcast_to_integers(_emit_polynomial(remainder, taylor_series))
    emit = x.emit_instruction
    exponent_bits = emit("shl", _bitcast_to_integers(biased_exponent), bits.value.type(mantissa_bit_count))
    return _emit_where(x < min_x, 0.0, emit("bitcast", emit("add", bits, exponent_bits), x.value.type))


def _emit_log(x: Any, x_minus_one: Any) -> Lanes:
    """Compute ln(x) for positive `x`. The caller may know `x_minus_one` more accurately than a subtraction gives it."""
    mantissa_bit_count = np.finfo(x.dtype).nmant
    bits = _bitcast_to_integers(x)
    shift = bits.value.type(mantissa_bit_count)
    emit = x.emit_instruction
    integer_exponent = emit("ashr", emit("sub", bits, _bitcast_to_integers(x.like(math.sqrt(0.5)))), shift)
    mantissa = emit("bitcast", emit("sub", bits, emit("shl", integer_exponent, shift)), x.value.type)
    rounding_bias = x.like(1.5 * 2.0**mantissa_bit_count)
    biased_exponent = emit("add", integer_exponent, _bitcast_to_integers(rounding_bias))
    exponent = emit("bitcast", biased_exponent, x.value.type) - rounding_bias
    mantissa_minus_one = _emit_where(exponent == 0, x_minus_one, mantissa - 1)
    ratio = mantissa_minus_one / (2 + mantissa_minus_one)
    artanh_series = [2 / (2 * power + 1) for power in range(4 if x.dtype == np.float32 else 10)]
    return exponent * math.log(2) + ratio * _emit_polynomial(ratio * ratio, artanh_series)


def _emit_arcsinh(x: Any) -> Lanes:
    magnitude = np.log(np.abs(x) + np.sqrt(x * x + 1))
    return _emit_where(x < 0, -magnitude, magnitude)


_UFUNC_EMITTERS: frozendict[np.ufunc, Callable[..., Lanes]] = frozendict(
    {
        np.add: _make_arithmetic_emitter("fadd"),
        np.subtract: _make_arithmetic_emitter("fsub"),
        np.multiply: _make_arithmetic_emitter("fmul"),
        np.divide: _make_arithmetic_emitter("fdiv"),
        np.negative: _make_arithmetic_emitter("fneg"),
        np.less: _make_comparison_emitter("<"),
        np.less_equal: _make_comparison_emitter("<="),
        np.equal: _make_comparison_emitter("=="),
        np.greater: _make_comparison_emitter(">"),
        np.greater_equal: _make_comparison_emitter(">="),
        np.bitwise_and: _make_logic_emitter("and_"),
        np.bitwise_or: _make_logic_emitter("or_"),
        np.invert: _make_logic_emitter("not_"),
        np.minimum: lambda left, right: _emit_where(left < right, left, right),
        np.maximum: lambda left, right: _emit_where(left > right, left, right),
        np.absolute: _make_intrinsic_emitter("fabs"),
        np.sqrt: _make_intrinsic_emitter("sqrt"),
        np.sin: _make_intrinsic_emitter("sin"),
        np.cos: _make_intrinsic_emitter("cos"),
        np.arctan: _make_intrinsic_emitter("atan"),
        np.exp: _emit_exp,
        np.sinh: lambda x: (_emit_exp(x) - _emit_exp(-x)) * 0.5,
        np.cosh: lambda x: (_emit_exp(x) + _emit_exp(-x)) * 0.5,
        np.arcsinh: _emit_arcsinh,
        np.log: lambda x: _emit_log(x, x - 1),
        np.log1p: lambda x: _emit_log(1 + x, x),
    }
)
