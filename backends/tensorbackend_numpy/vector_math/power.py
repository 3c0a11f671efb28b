"""pow and hypot. For float32 both work in float64, which has precision and range to spare."""

from __future__ import annotations

import math
from fractions import Fraction

from tensorbackend_numpy.vector_math import c_library
from tensorbackend_numpy.vector_math.arithmetic import (
    Pair,
    exact_product,
    exact_sum,
    mul_add,
    nearest_integer,
    pieces,
    polynomial,
    power_of_two,
    quotient,
)
from tensorbackend_numpy.vector_math.builder import DOUBLE, SINGLE, Float, Mask
from tensorbackend_numpy.vector_math.coefficients import LN2
from tensorbackend_numpy.vector_math.exponential import ln2_pieces, reduce_by_ln2
from tensorbackend_numpy.vector_math.logarithm import decompose


def power(x: Float, y: Float) -> Float:
    """exp(y log|x|) with a sign. Zeros, infinities and NaN put the exponent out of range, and go to the C library."""
    size, in_range = (_single_power if x.format == SINGLE else _double_power)(*decompose(abs(x)), y)
    negative = x < 0

    def signed() -> list[Float]:
        whole = y.apply("trunc").equals(y)
        even = ((y * 0.5).apply("trunc") * 2).equals(y)
        return [negative.select(whole.select(even.select(size, -size), math.nan), size)]

    return c_library.unless(~in_range, x.function.rarely(negative, [size], signed)[0])


def _single_power(k: Float, f: Float, y: Float) -> tuple[Float, Mask]:
    f = f.widened()
    s = f / (f + 2)
    square = s * s
    log2 = mul_add(s * float(1 / LN2), mul_add(square, polynomial("pow_log", square), 2), k.widened())
    t = y.widened() * log2
    n, exponent = nearest_integer(t, 1, DOUBLE.bias)
    r = t - n
    return (mul_add(polynomial("pow_exp", r), r, 1) * power_of_two(exponent)).narrowed(), abs(t) < 1000


def _double_power(k: Float, f: Float, y: Float) -> tuple[Float, Mask]:
    log = _precise_log(k, f)
    t = exact_product(y, log.head)
    return _precise_exp(Pair(t.head, mul_add(y, log.tail, t.tail))), abs(t.head) < 708


def _precise_log(k: Float, f: Float) -> Pair:
    """log(2^k (1 + f)) to about 64 bits, since exp will magnify its error by up to 708."""
    # log(1 + f) = u + u^3 / 12 + u^5 P(u^2), and the first two terms need pairs.
    u = quotient(f, exact_sum(f.like(1), f * 0.5))
    square = exact_product(u.head, u.head)
    cube = exact_product(square.head, u.head)
    twelfth, twelfth_low = pieces(Fraction(1, 12), DOUBLE)
    cubic = exact_product(cube.head, twelfth)
    series = exact_sum(u.head, cubic.head)
    ln2, ln2_low = ln2_pieces(DOUBLE)
    total = exact_sum(k * ln2, series.head)

    slope = mul_add(mul_add(square.head, 1 / 16, 1 / 4), square.head, 1)
    small = mul_add(mul_add(square.tail, u.head, cube.tail), twelfth, cubic.tail)
    small = mul_add(u.tail, slope, small) + mul_add(k, ln2_low, series.tail + total.tail)
    small = mul_add(cube.head, mul_add(square.head, polynomial("pow_log", square.head), twelfth_low), small)
    return exact_sum(total.head, small)


def _precise_exp(t: Pair) -> Float:
    """Almost correctly rounded, so that a power which is a float comes out exact."""
    exponent, reduced = reduce_by_ln2(t.head)
    r, r_tail = exact_sum(reduced.head, reduced.tail + t.tail)
    half = r * 0.5
    quadratic = mul_add(half, r, r)
    total = exact_sum(r.like(1), quadratic)
    small = mul_add(r_tail, total.head, total.tail + mul_add(half, r, r - quadratic))
    return (total.head + mul_add(r * r * r, polynomial("pow_exp", r), small)) * power_of_two(exponent)


def hypot(x: Float, y: Float) -> Float:
    if x.format == SINGLE:
        x, y = x.widened(), y.widened()
        result = mul_add(x, x, y * y).apply("sqrt").narrowed()
        # An infinity wins over a NaN.
        return c_library.unless(~result.equals(result), result)
    x, y = abs(x), abs(y)
    swap = x < y
    larger, smaller = swap.select(y, x), swap.select(x, y)
    result = mul_add(larger, larger, smaller * smaller).apply("sqrt")
    underflows = (larger < 2.0**-480) & (larger > 0)
    return c_library.unless(underflows | ~(result < math.inf), result)
