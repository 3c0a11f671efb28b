"""exp and the functions made from it. Each writes x as n log(2) + r, so that exp(x) is 2^n exp(r) with a small r."""

from __future__ import annotations

from tensorbackend_numpy.vector_math import c_library
from tensorbackend_numpy.vector_math.arithmetic import (
    Pair,
    careful_mul_add,
    exact_sum,
    flip_sign,
    mul_add,
    nearest_integer,
    pieces,
    polynomial,
    power_of_two,
)
from tensorbackend_numpy.vector_math.builder import SINGLE, Bits, Float, Format
from tensorbackend_numpy.vector_math.coefficients import LN2

_LN2 = float(LN2)


def ln2_pieces(format: Format) -> list[float]:
    """log(2) in two pieces, of which the first times any exponent is exact."""
    return pieces(LN2, format, spare_bits=format.width - format.fraction_bits - 1)


def reduce_by_ln2(x: Float) -> tuple[Bits, Pair]:
    """The biased exponent of 2^n, and r."""
    n, exponent = nearest_integer(x, 1 / _LN2, x.format.bias)
    high, low = ln2_pieces(x.format)
    return exponent, Pair(mul_add(n, -high, x), n * -low)


def _scale(x: Float, twice_biased: Bits) -> Float:
    """x 2^n, given n plus twice the bias. Two factors reach infinity and the subnormals without a branch."""
    first = power_of_two(twice_biased >> 1)
    second = (power_of_two(twice_biased).bits() - first.bits()).as_float()
    return x * first * second


def exp(x: Float) -> Float:
    bias = x.format.bias
    # At the lower limit both factors are 0, so masked entries of -inf do not pay for an underflow.
    x = x.at_least(-2 * bias * _LN2).at_most((bias + 2) * _LN2)
    n, exponent = nearest_integer(x, 1 / _LN2, 2 * bias)
    high, low = ln2_pieces(x.format)
    r = mul_add(n, -low, mul_add(n, -high, x))
    return _scale(mul_add(mul_add(polynomial("exp", r), r, 1), r, 1), exponent)


def exp2(x: Float) -> Float:
    bias = x.format.bias
    x = x.at_least(-2 * bias).at_most(bias + 2)
    n, exponent = nearest_integer(x, 1, 2 * bias)
    r = x - n
    return _scale(mul_add(polynomial("exp2", r), r, 1), exponent)


def expm1(x: Float) -> Float:
    exponent, (head, tail) = reduce_by_ln2(x.at_least(-50))
    r, scale = head + tail, power_of_two(exponent)
    small = scale * mul_add(r * r, polynomial("expm1", r), tail)
    result = careful_mul_add(scale, head, scale - 1, small)
    return c_library.unless(x > x.format.bias * _LN2, result.apply("copysign", x))


def _hyperbolic(x: Float, sign: int) -> Float:
    """(exp(|x|) + sign exp(-|x|)) / 2, by the addition formula around n log(2)."""
    exponent, (head, tail) = reduce_by_ln2(abs(x))
    rising = power_of_two(exponent - 1)
    falling = rising.like(sign / 4) / rising
    value, slope = exact_sum(rising, falling), rising - falling
    r = head + tail
    square = r * r
    sinh_rest = mul_add(r * square, polynomial("sinh", square), tail)
    cosh_rest = square * polynomial("cosh", square)
    small = mul_add(value.head, cosh_rest, mul_add(slope, sinh_rest, value.tail))
    return careful_mul_add(slope, head, value.head, small)


def sinh(x: Float) -> Float:
    return c_library.unless(abs(x) > x.format.bias * _LN2, flip_sign(_hyperbolic(x, -1), x.bits()))


def cosh(x: Float) -> Float:
    return c_library.unless(abs(x) > x.format.bias * _LN2, _hyperbolic(x, 1))


def tanh(x: Float) -> Float:
    """The addition formula around n log(2) / 2, where tanh is (2^n - 1) / (2^n + 1)."""
    # From the limit on, both sums round to 2^n and the quotient is exactly 1.
    size = abs(x).at_most(20)
    n, exponent = nearest_integer(size, 2 / _LN2, x.format.bias)
    # One piece of log(2) will do: tanh flattens faster than the error of this product grows.
    r = mul_add(n, -_LN2 / 2, size)
    square = r * r
    tanh_r = mul_add(r * square, polynomial("tanh", square), r)
    scale = power_of_two(exponent)
    below, above = scale - 1, scale + 1
    return flip_sign(mul_add(above, tanh_r, below) / mul_add(below, tanh_r, above), x.bits())


def erf(x: Float) -> Float:
    # At the limit the result has rounded to 1.
    size = abs(x).at_most(4 if x.format == SINGLE else 6)
    near = mul_add(size, polynomial("erf", size * size), size)
    far = 1 - exp(mul_add(-size, size, polynomial("erfc", size - 1)))
    return flip_sign((size < 1).select(near, far), x.bits())
