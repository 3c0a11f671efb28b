"""Small functions of real scalars that several ops use."""

from __future__ import annotations

import math

import numpy as np

from tensorbackend.kernels.scalars import Complex, Element, Scalar


def width(x: Scalar) -> int:
    return 8 * np.dtype(x.dtype).itemsize


def is_signed(x: Scalar) -> bool:
    return x.dtype.startswith("int")


def is_nan(x: Element) -> Scalar:
    return is_nan(x.real) | is_nan(x.imag) if isinstance(x, Complex) else x.ne(x)


def is_infinite(x: Element) -> Scalar:
    return is_infinite(x.real) | is_infinite(x.imag) if isinstance(x, Complex) else abs(x).eq(math.inf)


def is_finite(x: Element) -> Scalar:
    return is_finite(x.real) & is_finite(x.imag) if isinstance(x, Complex) else abs(x) < math.inf


def is_zero(x: Element) -> Scalar:
    return x.real.eq(0) & x.imag.eq(0) if isinstance(x, Complex) else x.eq(0)


def truth(x: Element) -> Scalar:
    if isinstance(x, Complex):
        return truth(x.real) | truth(x.imag)
    return x if x.dtype == "bool" else x.ne(0)


def sign_bit(x: Scalar) -> Scalar:
    return x.bitcast(f"int{width(x)}") < 0


def copysign(size: Scalar | float, sign: Scalar) -> Scalar:
    return (size if isinstance(size, Scalar) else sign.constant(size)).call("copysign", sign)


def fma(x: Scalar, y: Scalar | float, z: Scalar | float) -> Scalar:
    """`x * y + z`, rounded once."""
    return x.call("fma", y, z)


def choose(condition: Scalar, if_true: Complex, if_false: Complex) -> Complex:
    return Complex(condition.select(if_true.real, if_false.real), condition.select(if_true.imag, if_false.imag))


def clamp(x: Scalar, low: float, high: float) -> Scalar:
    """A NaN stays one."""
    return (x < low).select(low, (x > high).select(high, x))


def two_product(x: Scalar, y: Scalar) -> tuple[Scalar, Scalar]:
    """The rounded product, and what the rounding lost."""
    product = x * y
    return product, fma(x, y, -product)


def two_sum(x: Scalar, y: Scalar) -> tuple[Scalar, Scalar]:
    """The rounded sum, and what the rounding lost."""
    total = x + y
    from_y = total - x
    return total, (x - (total - from_y)) + (y - from_y)
