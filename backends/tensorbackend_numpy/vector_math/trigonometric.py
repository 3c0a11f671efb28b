"""sin, cos and tan. Each writes |x| as n pi/2 + r; arguments too large for that go to the C library."""

from __future__ import annotations

import math

from tensorbackend_numpy.vector_math import c_library, large_angles
from tensorbackend_numpy.vector_math.arithmetic import (
    Pair,
    exact_product,
    exact_sum,
    flip_sign,
    mul_add,
    nearest_integer,
    pieces,
    polynomial,
    quotient,
)
from tensorbackend_numpy.vector_math.builder import DOUBLE, SINGLE, Bits, Float, Mask
from tensorbackend_numpy.vector_math.coefficients import PI

# How many bits n may have. Up to there, the pieces of pi/2 give r in full even where it nearly vanishes.
_SINGLE_BITS = 17
_DOUBLE_BITS = 36
_DOUBLE_BITS_WITHOUT_FMA = 20


def _unless_too_large(x: Float, result: Float) -> Float:
    if x.format == SINGLE:
        return c_library.unless(abs(x) > 2.0**_SINGLE_BITS, result)
    bits = _DOUBLE_BITS if x.function.has_fma else _DOUBLE_BITS_WITHOUT_FMA
    return c_library.unless(abs(x) > 2.0**bits, result, large_angles.refiner(x.function))


def _remainder(size: Float, n: Float) -> Float:
    """size - n pi/2."""
    if size.function.has_fma:
        parts = pieces(PI / 2, size.format, 3)
    elif size.format == SINGLE:
        return _remainder(size.widened(), n.widened()).narrowed()
    else:
        parts = pieces(PI / 2, DOUBLE, 4, _DOUBLE_BITS_WITHOUT_FMA)
    for part in parts:
        size = mul_add(n, -part, size)
    return size


def _is_odd(n: Bits) -> Mask:
    return n & 1 >= 1


def _reduced_sin_cos(x: Float) -> tuple[Bits, Float, Float]:
    """n, sin(r) and cos(r). sin and cos emit this alike, so LLVM computes it once for an argument that has both."""
    size = abs(x)
    n, quadrant = nearest_integer(size, 2 / math.pi)
    r = _remainder(size, n)
    square = r * r
    sine = mul_add(r * square, polynomial("sin", square), r)
    cosine = mul_add(mul_add(polynomial("cos", square), square, -0.5), square, 1)
    return quadrant, sine, cosine


def sin(x: Float) -> Float:
    quadrant, sine, cosine = _reduced_sin_cos(x)
    sign = (quadrant << (x.format.width - 2)) ^ x.bits()
    return _unless_too_large(x, flip_sign(_is_odd(quadrant).select(cosine, sine), sign))


def cos(x: Float) -> Float:
    quadrant, sine, cosine = _reduced_sin_cos(x)
    sign = (quadrant + 1) << (x.format.width - 2)
    return _unless_too_large(x, flip_sign(_is_odd(quadrant).select(sine, cosine), sign))


def _precise_remainder(size: Float, n: Float) -> Pair:
    first, second, third = pieces(PI / 2, size.format, 3)
    product = exact_product(n, -second)
    r = exact_sum(mul_add(n, -first, size), product.head)
    return exact_sum(r.head, mul_add(n, -third, r.tail + product.tail))


def tan(x: Float) -> Float:
    """sin(r) / cos(r), or -cos(r) / sin(r) for an odd n, all in pairs."""
    size = abs(x)
    n, quadrant = nearest_integer(size, 2 / math.pi)
    r, r_tail = _precise_remainder(size, n)
    square, minus_half = r * r, r * -0.5
    parabola = mul_add(minus_half, r, 1)
    sine = exact_sum(r, mul_add(r * square, polynomial("tan_sin", square), r_tail * parabola))
    lost = mul_add(-r, r_tail, mul_add(minus_half, r, 1 - parabola))
    cosine = exact_sum(parabola, mul_add(square * square, polynomial("cos", square), lost))

    odd = _is_odd(quadrant)
    above = Pair(*map(odd.select, cosine, sine))
    below = Pair(*map(odd.select, sine, cosine))
    ratio = quotient(above, below)
    sign = (quadrant << (x.format.width - 1)) ^ x.bits()
    return _unless_too_large(x, flip_sign(ratio.head + ratio.tail, sign))
