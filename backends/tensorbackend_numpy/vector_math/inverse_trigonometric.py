"""atan, atan2, asin and acos. Each is a multiple of pi/4 plus a multiple of the function at an argument up to 1/2."""

from __future__ import annotations

from tensorbackend_numpy.vector_math import c_library
from tensorbackend_numpy.vector_math.arithmetic import (
    Pair,
    careful_mul_add,
    exact_sum,
    flip_sign,
    mul_add,
    pieces,
    polynomial,
    quotient,
)
from tensorbackend_numpy.vector_math.builder import Float, Mask
from tensorbackend_numpy.vector_math.coefficients import PI


def _angle(eighth_turns: Float, factor: Float, rest: Pair) -> Float:
    """eighth_turns pi/4 + factor rest."""
    high, low = pieces(PI / 4, factor.format, spare_bits=2)
    return careful_mul_add(factor, rest.head, eighth_turns * high, mul_add(factor, rest.tail, eighth_turns * low))


def _first_quadrant(y: Float, x: Float) -> tuple[Float, Float, Pair]:
    """The arguments of `_angle` that give atan(y / x), for x and y that are not negative."""
    steep = y > x
    smaller, larger = steep.select(x, y), steep.select(y, x)
    # Near the diagonal, measure from it. The difference is then exact.
    diagonal = smaller + smaller > larger
    t = quotient(smaller - diagonal.select(larger, 0), exact_sum(larger, diagonal.select(smaller, 0)))
    square = t.head * t.head
    rest = mul_add(square, mul_add(t.head, polynomial("atan", square), -t.tail), t.tail)
    return diagonal.select(1, steep.select(2, 0)), steep.select(-1, 1), Pair(t.head, rest)


def atan(x: Float) -> Float:
    # Long before the limit, the result has rounded to pi/2.
    return flip_sign(_angle(*_first_quadrant(abs(x).at_most(2.0**80), x.like(1))), x.bits())


def atan2(y: Float, x: Float) -> Float:
    eighth_turns, factor, rest = _first_quadrant(abs(y), abs(x))
    left = x < 0
    result = _angle(left.select(4 - eighth_turns, eighth_turns), left.select(-factor, factor), rest)
    # The origin, infinities and a sum that overflows all give NaN above.
    return c_library.unless(~result.equals(result), flip_sign(result, y.bits()))


def _reduced_asin(x: Float) -> tuple[Mask, Pair]:
    """Where |x| is over 1/2, and there asin(sqrt((1 - |x|) / 2)), which is acos(|x|) / 2. Elsewhere asin(|x|)."""
    size = abs(x)
    outer = size > 0.5
    square = outer.select(mul_add(size, -0.5, 0.5), size * size)
    root = square.apply("sqrt")
    root_tail = mul_add(-root, root, square) / (root + root).at_least(x.format.least_normal)
    head = outer.select(root, size)
    return outer, Pair(head, mul_add(head * square, polynomial("asin", square), outer.select(root_tail, 0)))


def asin(x: Float) -> Float:
    outer, rest = _reduced_asin(x)
    return flip_sign(_angle(outer.select(2, 0), outer.select(-2, 1), rest), x.bits())


def acos(x: Float) -> Float:
    outer, rest = _reduced_asin(x)
    return _angle(outer.select((x < 0).select(4, 0), 2), flip_sign(outer.select(2, -1), x.bits()), rest)
