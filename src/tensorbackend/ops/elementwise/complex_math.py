"""Functions of complex numbers in terms of real scalars, with NumPy's special values and branch cuts.

Kernels have no branches, so each function works out the ordinary case and then selects the few exceptions.
"""

from __future__ import annotations

import math

import numpy as np

from tensorbackend.kernels.scalars import Complex, Scalar
from tensorbackend.ops import installed
from tensorbackend.ops.elementwise.scalar_math import (
    choose,
    copysign,
    fma,
    is_finite,
    is_infinite,
    is_nan,
    is_zero,
    two_product,
    two_sum,
)

# Where exp is about to overflow, and a step back from there that leaves cosh and sinh equal to half of it.
_EXP_LIMITS = {"float32": (88, 64), "float64": (709, 660)}


def multiply(z: Complex, w: Complex) -> Complex:
    # NumPy's vector loop fuses the same two products.
    return Complex(fma(z.real, w.real, -(z.imag * w.imag)), fma(z.real, w.imag, z.imag * w.real))


def multiply_unfused(z: Complex, w: Complex) -> Complex:
    return Complex(z.real * w.real - z.imag * w.imag, z.real * w.imag + z.imag * w.real)


def divide(z: Complex, w: Complex) -> Complex:
    """Smith's method, rounded as in NumPy: the divisor is never squared, so it cannot overflow."""
    wide, ratio, divisor = _smith(w)
    scale = 1 / divisor
    real = wide.select(z.real + z.imag * ratio, z.real * ratio + z.imag)
    imag = wide.select(z.imag - z.real * ratio, z.imag * ratio - z.real)
    return choose(is_zero(w), scaled(z, math.inf), scaled(Complex(real, imag), scale))


def reciprocal(z: Complex) -> Complex:
    wide, ratio, divisor = _smith(z)
    real = wide.select(1, ratio) / divisor
    if installed.reciprocal_of_complex_zero_is_infinite():
        real = (z.real.eq(0) & z.imag.eq(0)).select(math.inf, real)
    return Complex(real, -wide.select(ratio, 1) / divisor)


def scaled(z: Complex, factor: Scalar | float) -> Complex:
    return Complex(z.real * factor, z.imag * factor)


def absolute(z: Complex) -> Scalar:
    large, small = _by_size(z)
    ratio = large.eq(0).select(small, small / large)
    return is_infinite(z).select(math.inf, fma(ratio, ratio, 1).call("sqrt") * large)


def sign(z: Complex) -> Complex:
    size = z.real.call("hypot", z.imag)
    along_real, along_imag = is_infinite(z.real), is_infinite(z.imag)
    axis = Complex(
        along_real.select((z.real > 0).select(z.real.constant(1), -1), 0),
        along_real.select(0, (z.imag > 0).select(z.imag.constant(1), -1)),
    )
    axis = choose(along_real & along_imag, scaled(z, math.nan), axis)
    unit = choose(is_infinite(size), axis, Complex(z.real / size, z.imag / size))
    return choose(size.eq(0), Complex(size, size), unit)


def sqrt(z: Complex) -> Complex:
    x, y = z
    huge, tiny, shift = _far_from_one(z)
    w = scaled(z, _power_of_two(x, huge, tiny, -shift))
    size = fma(w.real, w.real, w.imag * w.imag).call("sqrt")
    large = ((abs(w.real) + size) * 0.5).call("sqrt") * _power_of_two(x, huge, tiny, shift // 2)
    large = is_infinite(z).select(math.inf, large)
    small = (is_zero(z) | is_infinite(y)).select(abs(y), abs(y) / (large + large))
    return Complex((x < 0).select(small, large), copysign((x < 0).select(large, small), y))


def log(z: Complex) -> Complex:
    huge, tiny, shift = _far_from_one(z)
    high, low = _squared_size(scaled(z, _power_of_two(z.real, huge, tiny, -shift)))
    offset = z.real.constant(shift * math.log(2))
    real = (high.call("log") + low / high) * 0.5 + huge.select(offset, tiny.select(-offset, 0))
    real = is_infinite(z).select(math.inf, is_zero(z).select(-math.inf, real))
    return Complex(real, z.imag.call("atan2", z.real))


def exp(z: Complex) -> Complex:
    x, y = z
    reduced, cos, sin = _turn_and_grow(x, y)
    size = reduced.call("exp")
    angle_lost = is_infinite(x) & ~is_finite(y)
    flat = y.eq(0) | (angle_lost & (x < 0))
    return Complex(angle_lost.select(size, size * cos), flat.select(copysign(0, y), size * sin))


def sinh(z: Complex) -> Complex:
    x, y = z
    reduced, cos, sin = _turn_and_grow(abs(x), y)
    real = copysign(reduced.call("sinh"), x) * cos
    real = ((x.eq(0) | is_infinite(x)) & ~is_finite(y)).select(is_infinite(x).select(math.inf, x), real)
    return Complex(real, y.eq(0).select(y, reduced.call("cosh") * sin))


def cosh(z: Complex) -> Complex:
    x, y = z
    reduced, cos, sin = _turn_and_grow(abs(x), y)
    real = (is_infinite(x) & ~is_finite(y)).select(math.inf, reduced.call("cosh") * cos)
    imag = copysign(reduced.call("sinh"), x) * sin
    imag = y.eq(0).select(is_nan(x).select(y, y * copysign(1, x)), imag)
    return Complex(real, (x.eq(0) & ~is_finite(y)).select(0, imag))


def tanh(z: Complex) -> Complex:
    x, y = z
    cos, sin, sinh_x = y.call("cos"), y.call("sin"), x.call("sinh")
    # Out here the real part is 1 to the last bit, and the square of sinh may overflow.
    far = abs(x) > 22
    divisor = far.select(sinh_x, fma(sinh_x, sinh_x, cos * cos))
    real = far.select(copysign(1, x), sinh_x * x.call("cosh") / divisor)
    real = (is_finite(y) | is_infinite(x)).select(real, x.eq(0).select(x, math.nan))
    imag = sin * cos / divisor / far.select(sinh_x, 1)
    return Complex(real, (y.eq(0) | (is_infinite(x) & ~is_finite(y))).select(copysign(0, y), imag))


def sin(z: Complex) -> Complex:
    return _swapped(sinh(_swapped(z)))


def cos(z: Complex) -> Complex:
    return cosh(Complex(-z.imag, z.real))


def tan(z: Complex) -> Complex:
    return _swapped(tanh(_swapped(z)))


def _swapped(z: Complex) -> Complex:
    """i times the conjugate. Done before and after, it turns an odd hyperbolic function into its circular twin."""
    return Complex(z.imag, z.real)


def _smith(z: Complex) -> tuple[Scalar, Scalar, Scalar]:
    """Whether the real part is the larger, the ratio of the smaller part to the larger, and |z|**2 over the larger."""
    wide = abs(z.real) >= abs(z.imag)
    large, small = wide.select(z.real, z.imag), wide.select(z.imag, z.real)
    ratio = small / large
    return wide, ratio, large + small * ratio


def _by_size(z: Complex) -> tuple[Scalar, Scalar]:
    """The magnitudes of the parts, the larger first."""
    x, y = abs(z.real), abs(z.imag)
    return (x < y).select(y, x), (x < y).select(x, y)


def _far_from_one(z: Complex) -> tuple[Scalar, Scalar, int]:
    """Whether `z` is too huge or too tiny to square, and an even number of binary places that brings it into range."""
    range_in_bits = np.finfo(z.real.dtype).maxexp
    large, limit = _by_size(z)[0], 2.0 ** int(0.4 * range_in_bits)
    return large > limit, large < 1 / limit, 2 * int(0.35 * range_in_bits)


def _power_of_two(like: Scalar, huge: Scalar, tiny: Scalar, if_huge: int) -> Scalar:
    return huge.select(2.0**if_huge, tiny.select(2.0**-if_huge, like.constant(1)))


def _squared_size(z: Complex) -> tuple[Scalar, Scalar]:
    """|z|**2 as a rounded value and a remainder. On the unit circle the remainder is the whole logarithm."""
    (xx, xx_lost), (yy, yy_lost) = two_product(z.real, z.real), two_product(z.imag, z.imag)
    total, total_lost = two_sum(xx, yy)
    lost, first_crumb = two_sum(xx_lost, yy_lost)
    lost, second_crumb = two_sum(lost, total_lost)
    high = total + lost
    return high, (lost - (high - total)) + (first_crumb + second_crumb)


def _turn_and_grow(x: Scalar, y: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """`x - k`, `exp(k) * cos(y)` and `exp(k) * sin(y)`, where k is 0 unless `exp(x)` would overflow.

    A small sine can bring such a product back into range. Two steps reach as far as the smallest one can.
    """
    limit, step = _EXP_LIMITS[x.dtype]
    turn = Complex(y.call("cos"), y.call("sin"))
    for _ in range(2):
        over = x > limit
        x, turn = over.select(x - step, x), scaled(turn, over.select(math.exp(step), x.constant(1)))
    return x, turn.real, turn.imag
