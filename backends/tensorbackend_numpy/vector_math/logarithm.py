"""Logarithms. Each writes x as 2^k (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).

With s = f / (2 + f), log(1 + f) is log((1 + s) / (1 - s)): an odd series that starts with 2s and converges fast.
"""

from __future__ import annotations

import math
from fractions import Fraction

from tensorbackend_numpy.vector_math.arithmetic import careful_mul_add, mul_add, pieces, polynomial
from tensorbackend_numpy.vector_math.builder import Float
from tensorbackend_numpy.vector_math.coefficients import LN2, LN10


def decompose(x: Float) -> tuple[Float, Float]:
    """k and f, both exact. Where log(x) is not finite, k is log(x) and f is some small number."""
    format = x.format
    # An integer that is put in the low bits of this float is added to it.
    carrier = 2.0**format.fraction_bits
    excess = carrier + format.bias

    def mend() -> list[Float]:
        tiny = x < format.least_normal
        finite_excess = tiny.select(excess + format.fraction_bits, excess)
        positive_excess = (x < math.inf).select(finite_excess, -math.inf)
        other_excess = x.equals(0).select(math.inf, math.nan)
        return [x * tiny.select(carrier, 1), (x > 0).select(positive_excess, other_excess)]

    least = format.bits(format.least_normal)
    unusual = x.bits() - least >= format.bits(math.inf) - least
    normal, mended_excess = x.function.rarely(unusual, [x, x.like(excess)], mend)

    # Shifted so that the exponent field steps at sqrt(2), not at 2.
    lowest = format.bits(math.sqrt(0.5))
    shifted = normal.bits() + (format.bits(1.0) - lowest)
    k = ((shifted >> format.fraction_bits) | format.bits(carrier)).as_float() - mended_excess
    return k, ((shifted & ((1 << format.fraction_bits) - 1)) + lowest).as_float() - 1


def log(x: Float) -> Float:
    k, f = decompose(x)
    s = f / (f + 2)
    square = s * s
    # 2s is f - sf, and in that form the rounding of s touches only the smaller term.
    return mul_add(k, float(LN2), mul_add(s, mul_add(square, polynomial("log", square), -f), f))


def _beyond_linear(f: Float) -> Float:
    """log(1 + f) - f, with its leading term -f^2 / 2 free of the rounding of s."""
    s = f / (f + 2)
    square, half = s * s, f * 0.5
    return mul_add(-half, f, s * mul_add(half, f, square * polynomial("log", square)))


def _in_base(k: Float, f: Float, rest: Float, log_of_base: Fraction) -> Float:
    """(k log(2) + f + rest) / log_of_base."""
    format = k.format
    k_high, k_low = pieces(LN2 / log_of_base, format, spare_bits=format.width - format.fraction_bits)
    f_high, f_low = pieces(1 / log_of_base, format)
    small = mul_add(rest, f_high, mul_add(f, f_low, k * k_low))
    return (abs(k) < math.inf).select(careful_mul_add(f, f_high, k * k_high, small), k)


def log2(x: Float) -> Float:
    k, f = decompose(x)
    return _in_base(k, f, _beyond_linear(f), LN2)


def log10(x: Float) -> Float:
    k, f = decompose(x)
    return _in_base(k, f, _beyond_linear(f), LN10)


def log1p(x: Float) -> Float:
    rounded = x + 1
    k, f = decompose(rounded)
    # Where k is 0, x itself is the exact f. Elsewhere, what the sum lost enters through the derivative.
    near_zero = k.equals(0)
    f = near_zero.select(x, f)
    lost = near_zero.select(0, (x - (rounded - 1)) / rounded)
    return _in_base(k, f, _beyond_linear(f) + lost, Fraction(1)).apply("copysign", x)
