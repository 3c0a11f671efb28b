"""The standard's elementwise functions. They promote and broadcast as NumPy does, and take every dtype that it does."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorbackend.array_api.dispatch import standard
from tensorbackend.program.dtypes import real_of
from tensorbackend.program.spec import Spec
from tensorbackend.tracing.array import Array, Kind, unchanged, wrap
from tensorbackend.tracing.convert import as_array, cast, constant, filled
from tensorbackend.tracing.layout import arranged, copy, is_contiguous, memory_order, trace_for
from tensorbackend.tracing.symint import extent_of, holds, trace_in
from tensorbackend.tracing.ufuncs import ufunc, weak_type
from tensorbackend.tracing.views import ComplexPart

__all__ = [
    "abs",
    "acos",
    "acosh",
    "add",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "ceil",
    "clip",
    "conj",
    "copysign",
    "cos",
    "cosh",
    "divide",
    "equal",
    "exp",
    "expm1",
    "floor",
    "floor_divide",
    "greater",
    "greater_equal",
    "hypot",
    "imag",
    "isfinite",
    "isinf",
    "isnan",
    "less",
    "less_equal",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "maximum",
    "minimum",
    "multiply",
    "negative",
    "nextafter",
    "not_equal",
    "positive",
    "pow",
    "real",
    "reciprocal",
    "remainder",
    "round",
    "sign",
    "signbit",
    "sin",
    "sinh",
    "sqrt",
    "square",
    "subtract",
    "tan",
    "tanh",
    "trunc",
]  # fmt: skip


@standard
def abs(x: Array, /) -> Array:
    """The magnitude, which is real for a complex array."""
    return ufunc("absolute", x)


@standard
def acos(x: Array, /) -> Array:
    """The inverse cosine, in radians."""
    return ufunc("arccos", x)


@standard
def acosh(x: Array, /) -> Array:
    """The inverse hyperbolic cosine."""
    return ufunc("arccosh", x)


@standard
def add(x1: Array | complex, x2: Array | complex, /) -> Array:
    """`x1 + x2`."""
    return ufunc("add", x1, x2)


@standard
def asin(x: Array, /) -> Array:
    """The inverse sine, in radians."""
    return ufunc("arcsin", x)


@standard
def asinh(x: Array, /) -> Array:
    """The inverse hyperbolic sine."""
    return ufunc("arcsinh", x)


@standard
def atan(x: Array, /) -> Array:
    """The inverse tangent, in radians."""
    return ufunc("arctan", x)


@standard
def atan2(x1: Array | float, x2: Array | float, /) -> Array:
    """The angle of the point `(x2, x1)`, from -pi to pi."""
    return ufunc("arctan2", x1, x2)


@standard
def atanh(x: Array, /) -> Array:
    """The inverse hyperbolic tangent."""
    return ufunc("arctanh", x)


@standard
def bitwise_and(x1: Array | int, x2: Array | int, /) -> Array:
    """`x1 & x2`."""
    return ufunc("bitwise_and", x1, x2)


@standard
def bitwise_invert(x: Array, /) -> Array:
    """`~x`."""
    return ufunc("invert", x)


@standard
def bitwise_left_shift(x1: Array | int, x2: Array | int, /) -> Array:
    """`x1 << x2`."""
    return ufunc("left_shift", x1, x2)


@standard
def bitwise_or(x1: Array | int, x2: Array | int, /) -> Array:
    """`x1 | x2`."""
    return ufunc("bitwise_or", x1, x2)


@standard
def bitwise_right_shift(x1: Array | int, x2: Array | int, /) -> Array:
    """`x1 >> x2`, which keeps the sign."""
    return ufunc("right_shift", x1, x2)


@standard
def bitwise_xor(x1: Array | int, x2: Array | int, /) -> Array:
    """`x1 ^ x2`."""
    return ufunc("bitwise_xor", x1, x2)


@standard
def ceil(x: Array, /) -> Array:
    """Rounded up to a whole number."""
    return ufunc("ceil", x)


@standard
def clip(x: Array, /, min: Array | float | None = None, max: Array | float | None = None) -> Array:
    """`x` held between the bounds, in its own dtype. A bound that is None, or beyond that dtype, does nothing."""
    x = as_array(x)
    name, bounds = clipping(x, min, max)
    return cast(ufunc(name, x, *bounds), x.dtype)


def clipping(x: Array, low: Any, high: Any) -> tuple[str, list[Any]]:
    """The ufunc that clips `x`, and the bounds for it. A Python int beyond the dtype's range is no bound at all."""
    if x.dtype.kind in "iu":
        limits = np.iinfo(x.dtype)
        if weak_type(low) is int and not holds(extent_of(low) >= limits.min, trace_in(low), "a bound"):
            low = None
        if weak_type(high) is int and not holds(extent_of(high) <= limits.max, trace_in(high), "a bound"):
            high = None
    bounds = [bound for bound in (low, high) if bound is not None]
    return ["positive", "minimum" if low is None else "maximum", "clip"][len(bounds)], bounds


@standard
def conj(x: Array, /) -> Array:
    """The complex conjugate."""
    return ufunc("conjugate", x)


@standard
def copysign(x1: Array | float, x2: Array | float, /) -> Array:
    """The magnitude of `x1` with the sign of `x2`."""
    return ufunc("copysign", x1, x2)


@standard
def cos(x: Array, /) -> Array:
    """The cosine of an angle in radians."""
    return ufunc("cos", x)


@standard
def cosh(x: Array, /) -> Array:
    """The hyperbolic cosine."""
    return ufunc("cosh", x)


@standard
def divide(x1: Array | complex, x2: Array | complex, /) -> Array:
    """`x1 / x2`."""
    return ufunc("divide", x1, x2)


@standard
def equal(x1: Array | complex, x2: Array | complex, /) -> Array:
    """`x1 == x2`."""
    return ufunc("equal", x1, x2)


@standard
def exp(x: Array, /) -> Array:
    """e to the power of `x`."""
    return ufunc("exp", x)


@standard
def expm1(x: Array, /) -> Array:
    """`exp(x) - 1`, accurate near zero."""
    return ufunc("expm1", x)


@standard
def floor(x: Array, /) -> Array:
    """Rounded down to a whole number."""
    return ufunc("floor", x)


@standard
def floor_divide(x1: Array | float, x2: Array | float, /) -> Array:
    """`x1 // x2`. An integer divided by zero gives 0."""
    return ufunc("floor_divide", x1, x2)


@standard
def greater(x1: Array | float, x2: Array | float, /) -> Array:
    """`x1 > x2`."""
    return ufunc("greater", x1, x2)


@standard
def greater_equal(x1: Array | float, x2: Array | float, /) -> Array:
    """`x1 >= x2`."""
    return ufunc("greater_equal", x1, x2)


@standard
def hypot(x1: Array | float, x2: Array | float, /) -> Array:
    """`sqrt(x1**2 + x2**2)`, without overflow on the way."""
    return ufunc("hypot", x1, x2)


@standard
def imag(x: Array, /) -> Array:
    """The imaginary parts, as a view; for a real array, read-only zeros."""
    x = x if type(x) is Array else as_array(x)
    if x.dtype.kind == "c":
        return _part(x, imaginary=True)
    zeros = filled(x._spec.shape, constant(np.zeros((), x.dtype)), trace_for(x))
    backwards = tuple(range(x.ndim))[::-1]
    if x.ndim > 1 and memory_order(x) == backwards and is_contiguous(arranged(x, backwards)):
        zeros = copy(zeros, backwards)
    zeros._kind, zeros._writeable = x._kind, x._kind is not Kind.ARRAY
    return zeros


@standard
def isfinite(x: Array, /) -> Array:
    """True where `x` is neither infinite nor NaN."""
    return ufunc("isfinite", x)


@standard
def isinf(x: Array, /) -> Array:
    """True where `x`, or either part of it, is infinite."""
    return ufunc("isinf", x)


@standard
def isnan(x: Array, /) -> Array:
    """True where `x`, or either part of it, is NaN."""
    return ufunc("isnan", x)


@standard
def less(x1: Array | float, x2: Array | float, /) -> Array:
    """`x1 < x2`."""
    return ufunc("less", x1, x2)


@standard
def less_equal(x1: Array | float, x2: Array | float, /) -> Array:
    """`x1 <= x2`."""
    return ufunc("less_equal", x1, x2)


@standard
def log(x: Array, /) -> Array:
    """The natural logarithm."""
    return ufunc("log", x)


@standard
def log10(x: Array, /) -> Array:
    """The logarithm to base 10."""
    return ufunc("log10", x)


@standard
def log1p(x: Array, /) -> Array:
    """`log(1 + x)`, accurate near zero for real `x`."""
    return ufunc("log1p", x)


@standard
def log2(x: Array, /) -> Array:
    """The logarithm to base 2."""
    return ufunc("log2", x)


@standard
def logaddexp(x1: Array | float, x2: Array | float, /) -> Array:
    """`log(exp(x1) + exp(x2))`, without overflow on the way."""
    return ufunc("logaddexp", x1, x2)


@standard
def logical_and(x1: Array | bool, x2: Array | bool, /) -> Array:
    """True where both are."""
    return ufunc("logical_and", x1, x2)


@standard
def logical_not(x: Array, /) -> Array:
    """True where `x` is not."""
    return ufunc("logical_not", x)


@standard
def logical_or(x1: Array | bool, x2: Array | bool, /) -> Array:
    """True where either is."""
    return ufunc("logical_or", x1, x2)


@standard
def logical_xor(x1: Array | bool, x2: Array | bool, /) -> Array:
    """True where exactly one is."""
    return ufunc("logical_xor", x1, x2)


@standard
def maximum(x1: Array | float, x2: Array | float, /) -> Array:
    """The greater of the two, or NaN if either is."""
    return ufunc("maximum", x1, x2)


@standard
def minimum(x1: Array | float, x2: Array | float, /) -> Array:
    """The lesser of the two, or NaN if either is."""
    return ufunc("minimum", x1, x2)


@standard
def multiply(x1: Array | complex, x2: Array | complex, /) -> Array:
    """`x1 * x2`."""
    return ufunc("multiply", x1, x2)


@standard
def negative(x: Array, /) -> Array:
    """`-x`."""
    return ufunc("negative", x)


@standard
def nextafter(x1: Array | float, x2: Array | float, /) -> Array:
    """The float next to `x1` on the way to `x2`."""
    return ufunc("nextafter", x1, x2)


@standard
def not_equal(x1: Array | complex, x2: Array | complex, /) -> Array:
    """`x1 != x2`."""
    return ufunc("not_equal", x1, x2)


@standard
def positive(x: Array, /) -> Array:
    """`+x`, a copy."""
    return ufunc("positive", x)


@standard
def pow(x1: Array | complex, x2: Array | complex, /) -> Array:
    """`x1 ** x2`."""
    return ufunc("power", x1, x2)


@standard
def real(x: Array, /) -> Array:
    """The real parts, as a view."""
    x = x if type(x) is Array else as_array(x)
    return _part(x, imaginary=False) if x.dtype.kind == "c" else unchanged(x)


@standard
def reciprocal(x: Array, /) -> Array:
    """`1 / x`."""
    return ufunc("reciprocal", x)


@standard
def remainder(x1: Array | float, x2: Array | float, /) -> Array:
    """`x1 % x2`, which has the sign of `x2`."""
    return ufunc("remainder", x1, x2)


@standard
def round(x: Array, /) -> Array:
    """Rounded to the nearest whole number, and a tie to the even one. The dtype stays."""
    x = as_array(x)
    return ufunc("positive" if x.dtype.kind in "iu" else "rint", x)


@standard
def sign(x: Array, /) -> Array:
    """-1, 0 or 1; for a complex number, `x / abs(x)`."""
    return ufunc("sign", x)


@standard
def signbit(x: Array, /) -> Array:
    """True where the sign bit is set, as it is in -0.0."""
    return ufunc("signbit", x)


@standard
def sin(x: Array, /) -> Array:
    """The sine of an angle in radians."""
    return ufunc("sin", x)


@standard
def sinh(x: Array, /) -> Array:
    """The hyperbolic sine."""
    return ufunc("sinh", x)


@standard
def sqrt(x: Array, /) -> Array:
    """The principal square root."""
    return ufunc("sqrt", x)


@standard
def square(x: Array, /) -> Array:
    """`x * x`."""
    return ufunc("square", x)


@standard
def subtract(x1: Array | complex, x2: Array | complex, /) -> Array:
    """`x1 - x2`."""
    return ufunc("subtract", x1, x2)


@standard
def tan(x: Array, /) -> Array:
    """The tangent of an angle in radians."""
    return ufunc("tan", x)


@standard
def tanh(x: Array, /) -> Array:
    """The hyperbolic tangent."""
    return ufunc("tanh", x)


@standard
def trunc(x: Array, /) -> Array:
    """Rounded toward zero to a whole number."""
    return ufunc("trunc", x)


def _part(z: Array, *, imaginary: bool) -> Array:
    view = z._viewed(ComplexPart(imaginary), Spec(real_of(z.dtype), z._spec.shape))
    return view if z._kind is Kind.ARRAY else unchanged(wrap(view._value, z._kind))
