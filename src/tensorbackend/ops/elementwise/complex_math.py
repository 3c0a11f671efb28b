"""Functions of complex numbers in terms of real scalars, with NumPy's special values and branch cuts."""

from __future__ import annotations

import math

from tensorbackend.loops.scalars import Complex, Scalar
from tensorbackend.ops.elementwise.scalar_math import choose, fma, is_infinite, is_zero


def multiply(z: Complex, w: Complex) -> Complex:
    # NumPy's vector loop fuses the same two products.
    return Complex(fma(z.real, w.real, -(z.imag * w.imag)), fma(z.real, w.imag, z.imag * w.real))


def divide(z: Complex, w: Complex) -> Complex:
    """Smith's method, rounded as in NumPy: the divisor is never squared, so it cannot overflow."""
    wide = abs(w.real) >= abs(w.imag)
    large, small = wide.select(w.real, w.imag), wide.select(w.imag, w.real)
    ratio = small / large
    scale = 1 / (large + small * ratio)
    real = wide.select(z.real + z.imag * ratio, z.real * ratio + z.imag)
    imag = wide.select(z.imag - z.real * ratio, z.imag * ratio - z.real)
    return choose(is_zero(w), Complex(z.real * math.inf, z.imag * math.inf), Complex(real * scale, imag * scale))


def absolute(z: Complex) -> Scalar:
    large, small = by_size(z)
    ratio = large.eq(0).select(small, small / large)
    return is_infinite(z).select(math.inf, fma(ratio, ratio, 1).call("sqrt") * large)


def by_size(z: Complex) -> tuple[Scalar, Scalar]:
    """The magnitudes of the parts, the larger first."""
    x, y = abs(z.real), abs(z.imag)
    return (x < y).select(y, x), (x < y).select(x, y)
