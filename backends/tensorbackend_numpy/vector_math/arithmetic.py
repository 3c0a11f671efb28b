"""Steps that the functions share: polynomials, rounding to integers, signs, and sums that keep their error."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import NamedTuple

from tensorbackend_numpy.vector_math.builder import Bits, Float, Format
from tensorbackend_numpy.vector_math.coefficients import POLYNOMIALS


def mul_add(a: Float, b: Float | float, c: Float | float) -> Float:
    """`a * b + c`, rounded once if the processor can."""
    return a.apply("fma", b, c) if a.function.has_fma else a * b + c


def polynomial(name: str, x: Float) -> Float:
    """The fitted polynomial `name`, at the degree that the function's dtype needs."""
    coefficients = POLYNOMIALS[name, x.function.dtype]
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = mul_add(total, x, coefficient)
    return total


def pieces(value: Fraction, format: Format, count: int = 2, spare_bits: int = 0) -> list[float]:
    """Floats that add up to `value`. All but the last, times an integer of `spare_bits` bits, are exact."""
    found = []
    for _ in range(count - 1):
        unit = Fraction(2) ** (math.frexp(value)[1] - format.fraction_bits - 1 + spare_bits)
        found.append(float(round(value / unit) * unit))
        value -= Fraction(found[-1])
    return [*found, format.rounded(float(value))]


def nearest_integer(x: Float, factor: float, offset: int = 0) -> tuple[Float, Bits]:
    """The integer n nearest to `x * factor`, and a word with `n + offset` in its low bits."""
    # At this size the spacing of floats is 1, so the addition itself rounds.
    shifter = 1.5 * 2.0**x.format.fraction_bits + offset
    shifted = mul_add(x, factor, shifter)
    return shifted - shifter, shifted.bits()


def power_of_two(biased_exponent: Bits) -> Float:
    """Reads only the low bits of its argument."""
    return (biased_exponent << biased_exponent.format.fraction_bits).as_float()


def flip_sign(x: Float, sign: Bits) -> Float:
    """`x`, negated where the top bit of `sign` is set."""
    return (x.bits() ^ (sign & (1 << (x.format.width - 1)))).as_float()


class Pair(NamedTuple):
    """A number held as a sum, for more precision than one float has."""

    head: Float
    tail: Float


def exact_sum(larger: Float, smaller: Float) -> Pair:
    head = larger + smaller
    return Pair(head, (larger - head) + smaller)


def exact_product(a: Float, b: Float | float) -> Pair:
    """Needs fused multiply-add, as do the two below."""
    head = a * b
    return Pair(head, mul_add(a, b, -head))


def quotient(numerator: Float | Pair, denominator: Pair) -> Pair:
    leading = numerator.head if isinstance(numerator, Pair) else numerator
    head = leading / denominator.head
    remainder = mul_add(-head, denominator.tail, mul_add(-head, denominator.head, leading))
    if isinstance(numerator, Pair):
        remainder += numerator.tail
    return Pair(head, remainder / denominator.head)


def careful_mul_add(a: Float, b: Float | float, c: Float, small: Float) -> Float:
    """`a * b + c + small` with little more than one rounding. `c` is 0 or not much less than the product."""
    head = mul_add(a, b, c)
    return head + (mul_add(a, b, c - head) + small)
