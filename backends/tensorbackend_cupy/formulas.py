"""Scalar code for the ufuncs that CuPy lacks or gets differently, and that a CPU leaves to NumPy.

They are not the ops' own `element`, which would take NumPy's exact bits away from programs on a CPU.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorbackend.kernels.scalars import Complex, Scalar
from tensorbackend.ops.elementwise import complex_math
from tensorbackend.ops.elementwise.half import from_half, to_half
from tensorbackend.ops.elementwise.scalar_math import (
    choose,
    copysign,
    fma,
    is_finite,
    is_infinite,
    is_nan,
    is_signed,
    is_zero,
    two_product,
    two_sum,
    width,
)

_LEAST_GENERAL_EXPONENT = 100  # NumPy multiplies for the integers below this.


def _reciprocal(x: Scalar) -> Scalar:
    with np.errstate(all="ignore"):
        of_zero = int(np.reciprocal(np.zeros(1, x.dtype))[0])  # It converts an infinity, so the processor decides.
    is_unit = x.eq(1) | x.eq(-1) if is_signed(x) else x.eq(1)
    return is_unit.select(x, x.eq(0).select(of_zero, x.constant(0)))


def _is_half(x: Scalar) -> bool:
    return x.dtype == "uint16"


def _value(x: Scalar) -> Scalar:
    return from_half(x) if _is_half(x) else x


def _nextafter(x: Scalar, toward: Scalar) -> Scalar:
    """Floats of one sign are ordered as their bits are."""
    unsigned, here, there = f"uint{width(x)}", _value(x), _value(toward)
    bits, least = x.bitcast(unsigned), (toward.bitcast(unsigned) & (1 << width(x) - 1)) | 1
    stepped = here.eq(0).select(least, ((here < there) ^ (here < 0)).select(bits + 1, bits - 1)).bitcast(x.dtype)
    # Of two zeros, NumPy's own code for float16 gives the first.
    stepped = here.eq(there).select(x if _is_half(x) else toward, stepped)
    return is_nan(here).select(x, is_nan(there).select(toward, stepped))


def _spacing(x: Scalar) -> Scalar:
    """The step away from zero, but for float16 the step upwards."""
    here = _value(x)
    end = to_half(here.constant(math.inf)) if _is_half(x) else (x < 0).select(-math.inf, x.constant(math.inf))
    step = is_finite(here).select(_value(_nextafter(x, end)) - here, math.nan)
    return to_half(step) if _is_half(x) else step


def _expm1(z: Complex) -> Complex:
    x, y = z
    half_sine = (y * 0.5).call("sin")
    return Complex(x.call("expm1") * y.call("cos") - 2 * half_sine * half_sine, x.call("exp") * y.call("sin"))


def _log1p(z: Complex) -> Complex:
    x, y = z.real + 1, z.imag
    return Complex(_rounded_size(x, y).call("log"), y.call("atan2", x))


def _rounded_size(x: Scalar, y: Scalar) -> Scalar:
    """`hypot`, rounded correctly near 1, where a logarithm magnifies its last bit."""
    size = x.call("hypot", y)
    (xx, xx_lost), (yy, yy_lost) = two_product(x, x), two_product(y, y)
    total, total_lost = two_sum(xx, yy)
    excess = fma(size, size, -total) - (total_lost + xx_lost + yy_lost)
    return ((size > 0.25) & (size < 4)).select(size - excess / (size + size), size)


def _power(z: Complex, w: Complex) -> Complex:
    zero, one = z.real.constant(0), Complex(z.real.constant(1), z.real.constant(0))
    # The exponential magnifies the rounding of its argument, so single precision is done in double.
    base, exponent = _cast(z, "float64"), _cast(w, "float64")
    general = _cast(complex_math.exp(_product_in_c(exponent, complex_math.log(base))), zero.dtype)
    is_whole = w.imag.eq(0) & (abs(w.real) < _LEAST_GENERAL_EXPONENT) & w.real.eq(w.real.call("trunc"))
    power = choose(is_whole, _whole_power(z, is_whole.select(w.real, 0).cast("int32"), one), general)
    of_zero = (w.real > 0).select(zero, math.nan)
    return choose(is_zero(w), one, choose(is_zero(z), Complex(of_zero, of_zero), power))


def _whole_power(z: Complex, n: Scalar, one: Complex) -> Complex:
    """In NumPy's order of products, which decides where infinities turn into NaN."""
    count, total, square = (n < 0).select(-n, n), one, z
    for bit in range(_LEAST_GENERAL_EXPONENT.bit_length()):
        total = choose((count & (1 << bit)).ne(0), complex_math.multiply_unfused(total, square), total)
        square = complex_math.multiply_unfused(square, square)
    total = choose(n < 0, complex_math.divide(one, total), total)
    square = complex_math.multiply_unfused(z, z)
    return choose(n.eq(1), z, choose(n.eq(2), square, choose(n.eq(3), complex_math.multiply_unfused(z, square), total)))


def _cast(z: Complex, dtype: str) -> Complex:
    return Complex(z.real.cast(dtype), z.imag.cast(dtype))


def _product_in_c(z: Complex, w: Complex) -> Complex:
    """As in annex G of the C standard: an infinite factor gives an infinity, even beside a NaN."""

    def direction(x: Complex) -> Complex:
        units = (copysign(is_infinite(part).select(1, part.constant(0)), part) for part in x)
        return choose(is_infinite(x), Complex(*units), Complex(*(is_nan(p).select(copysign(0, p), p) for p in x)))

    plain = complex_math.multiply_unfused(z, w)
    is_lost = is_nan(plain.real) & is_nan(plain.imag) & (is_infinite(z) | is_infinite(w))
    return choose(
        is_lost, complex_math.scaled(complex_math.multiply_unfused(direction(z), direction(w)), math.inf), plain
    )


FORMULAS: dict[tuple[str, str], Callable[..., Any]] = {
    ("reciprocal", "i"): _reciprocal,
    ("reciprocal", "u"): _reciprocal,
    ("nextafter", "f"): _nextafter,
    ("spacing", "f"): _spacing,
    ("expm1", "c"): _expm1,
    ("log1p", "c"): _log1p,
    ("power", "c"): _power,
}
"""By NumPy's name for the ufunc and its letter for the kind of dtype."""
