"""Elementary functions as fixed sequences of additions, multiplications and divisions, which IEEE 754 defines."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from samebits._reproduce.exact.jit.kernel import FusedKernel
from samebits._reproduce.exact.jit.tracer import TracedValue


class _FloatFormat(NamedTuple):
    integer_dtype: torch.dtype
    mantissa_bits: int
    exponent_bias: int
    exp_terms: int
    exp_range: tuple[float, float]


_FORMATS = {
    torch.float32: _FloatFormat(torch.int32, 23, 127, 7, (-87.0, 89.0)),
    torch.float64: _FloatFormat(torch.int64, 52, 1023, 13, (-708.0, 710.0)),
}
# Each constant is split so that the product of its first part with a small integer is exact.
_LN2 = (0.693359375, -0.00021219444005469057)
_HALF_PI = (1.570796325802803, 9.920935739593517e-10, 5.721188726109832e-18)
_LOG2_E, _TWO_OVER_PI = 1.4426950408889634, 0.6366197723675814
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD


def _evaluate_polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Evaluate by Horner's method. `coefficients` starts with the constant term."""
    value = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        value = value * x + coefficient
    return value


def _round_to_integer(x: Tensor) -> tuple[Tensor, Tensor]:
    """Round `x` by adding a constant that leaves no fraction bits. Return it as a float and in integer low bits."""
    float_format = _FORMATS[x.dtype]
    shifted = x + (shift := 3.0 * (1 << float_format.mantissa_bits - 1))
    return shifted - shift, shifted.view(float_format.integer_dtype)


def _decompose_exp(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return a power of two p and a small q such that exp(x) = p * (1 + q)."""
    float_format = _FORMATS[x.dtype]
    x = x.clamp(*float_format.exp_range)
    multiple, bits = _round_to_integer(x * _LOG2_E)
    remainder = x - multiple * _LN2[0] - multiple * _LN2[1]
    series = _evaluate_polynomial(remainder, [1 / math.factorial(term + 1) for term in range(float_format.exp_terms)])
    return ((bits + float_format.exponent_bias) << float_format.mantissa_bits).view(x.dtype), remainder * series


@FusedKernel
def exp(x: Tensor) -> Tensor:
    """Return exp(x): zero where it would be subnormal, and infinite from about 0.7 of the largest float."""
    power, remainder = _decompose_exp(x)
    return (power * (remainder + 1.0)).where((x < _FORMATS[x.dtype].exp_range[0]).eq(0), 0.0)


@FusedKernel
def sigmoid(x: Tensor) -> Tensor:
    """Return 1 / (1 + exp(-x))."""
    return (exp(-x) + 1.0).reciprocal()


@FusedKernel
def tanh(x: Tensor) -> Tensor:
    """Return tanh(x), computed from expm1 so that it is accurate near 0."""
    power, remainder = _decompose_exp(x.clamp(-20.0, 20.0) * 2.0)
    expm1 = power * remainder + (power - 1.0)
    return expm1 / (expm1 + 2.0)


@FusedKernel
def log(x: Tensor) -> Tensor:
    """Return the natural logarithm. A float64 `x` must not be subnormal."""
    x64 = x.to(torch.float64)
    bits = x64.view(torch.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> 52
    mantissa = (bits - (exponent << 52)).view(torch.float64)
    ratio, multiple = (mantissa - 1.0) / (mantissa + 1.0), exponent.to(torch.float64)
    series = ratio * _evaluate_polynomial(ratio * ratio, [2 / (2 * term + 1) for term in range(11)])
    value = (series + multiple * _LN2[1] + multiple * _LN2[0]).where(x64 < math.inf, x64)
    return value.where(x64 > 0.0, -math.inf).where((x64 < 0.0).eq(0), math.nan).where(x64.eq(x64), x64).to(x.dtype)


def _compute_sine(x: Tensor, quarter_turns: int) -> Tensor:
    """Return sin(x + quarter_turns * pi / 2). Accurate up to 10^8, far above any rotary embedding angle."""
    x64 = x.to(torch.float64)
    multiple, bits = _round_to_integer(x64 * _TWO_OVER_PI)
    remainder = x64 - multiple * _HALF_PI[0] - multiple * _HALF_PI[1] - multiple * _HALF_PI[2]
    square, quadrant = remainder * remainder, bits + quarter_turns
    odd = remainder * _evaluate_polynomial(square, [(-1) ** term / math.factorial(2 * term + 1) for term in range(9)])
    even = _evaluate_polynomial(square, [(-1) ** term / math.factorial(2 * term) for term in range(9)])
    value = odd.where((quadrant & 1).eq(0), even)
    return value.where((quadrant & 2).eq(0), -value).to(x.dtype)


@FusedKernel
def sin(x: Tensor) -> Tensor:
    """Return sin(x), for |x| up to 10^8."""
    return _compute_sine(x, 0)


@FusedKernel
def cos(x: Tensor) -> Tensor:
    """Return cos(x), for |x| up to 10^8."""
    return _compute_sine(x, 1)


@FusedKernel
def power(base: Tensor, exponent: Tensor) -> Tensor:
    """Return `base ** exponent` for a positive `base`."""
    return exp(log(base.to(torch.float64)) * exponent.to(torch.float64)).to(base.dtype)


@FusedKernel
def sqrt(x: Tensor) -> Tensor:
    """Return the correctly rounded square root of a float32 tensor.

    torch's result may be off by one ULP. In float64 that error cannot change the nearest float32.
    """
    assert x.dtype == torch.float32
    return x.sqrt() if isinstance(x, TracedValue) else x.double().sqrt().float()


@FusedKernel
def to_bfloat16(x: Tensor) -> Tensor:
    """Return the bits of the bfloat16 nearest to a finite float32. Some hardware casts flush subnormals."""
    bits = x.view(torch.int32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(torch.int16)


@FusedKernel
def from_bfloat16(bits: Tensor) -> Tensor:
    """Return the float32 values of the bfloat16 bit patterns `bits`."""
    return (bits.to(torch.int32) << 16).view(torch.float32)
