"""Functions of each element that are not ufuncs, and comparisons of whole arrays."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from tensorbackend import array_api as xp
from tensorbackend.array_api.elementwise import clipping
from tensorbackend.errors import ArgumentError, DTypeError
from tensorbackend.numpy_api.arguments import MISSING, array_of, copy_in_order, deliver, unboxed
from tensorbackend.numpy_api.creation import ones_like, zeros
from tensorbackend.numpy_api.ufunc_methods import call
from tensorbackend.ops import installed
from tensorbackend.ops.elementwise import MakeComplex
from tensorbackend.program.dtypes import BOOL, FLOAT64
from tensorbackend.tracing import layout
from tensorbackend.tracing.array import Array, implements
from tensorbackend.tracing.convert import as_array, cast
from tensorbackend.tracing.layout import failure, join_shapes, memory_order, trace_for
from tensorbackend.tracing.sides import side_of
from tensorbackend.tracing.ufuncs import common_dtype, elementwise, select, ufunc, weak_type


@implements("clip")
def clip(
    a: Any,
    a_min: Any = MISSING,
    a_max: Any = MISSING,
    out: Any = None,
    *,
    min: Any = MISSING,
    max: Any = MISSING,
    **kwargs: Any,
) -> Any:
    if (a_min is MISSING) != (a_max is MISSING):
        raise DTypeError("clip() needs both a_min and a_max, or neither")
    if a_min is MISSING:
        np.clip(0, min=0)  # Not every release has these names.
        a_min, a_max = (None if bound is MISSING else bound for bound in (min, max))
    elif min is not MISSING or max is not MISSING:
        raise ArgumentError("passing `min` or `max` when `a_min` and `a_max` are provided is forbidden")
    return _clip_method(as_array(a), a_min, a_max, out, **kwargs)


@implements("ndarray.clip")
def _clip_method(x: Array, /, min: Any = None, max: Any = None, out: Any = None, **kwargs: Any) -> Any:
    name, bounds = clipping(x, min, max)
    if len(bounds) < (min is not None) + (max is not None):
        np.zeros(1, np.int8).clip(0, 300)  # Not every release takes a bound that the dtype cannot hold,
    elif not bounds:
        np.clip(0, None, None)  # or none at all.
    return call(getattr(np._core.umath, name), x, *bounds, out=out, **kwargs)  # type: ignore[attr-defined]


@implements("real")
def real(val: Any) -> Any:
    return val * 1 if _is_pythons_int(val) else xp.real(val)


@implements("imag")
def imag(val: Any) -> Any:
    return 0 if _is_pythons_int(val) else xp.imag(val)


def _is_pythons_int(val: Any) -> bool:
    """Or a bool, whose parts are ints too. A traced one gives that class as its own."""
    return val.__class__ in (int, bool)


@implements("round", "around")
def round(a: Any, decimals: Any = 0, out: Any = None) -> Any:
    x, places = as_array(a), operator.index(decimals)
    if x.dtype.kind == "c":
        rounded = elementwise(MakeComplex(), round(x.real, places), round(x.imag, places))
        rounded = unboxed(
            copy_in_order(rounded) if installed.rounds_complex_in_c_order() else layout.copy(rounded, memory_order(x))
        )
    elif x.dtype.kind in "iu" and places >= 0 and installed.round_returns_its_integers():
        rounded = x
    elif places == 0 or (x.dtype.kind in "iu" and places > 0):
        rounded = xp.round(x)
    elif x.dtype == BOOL:
        raise failure(DTypeError("bools cannot be rounded to decimals"), "round", x)
    else:
        scale = 10.0 ** abs(places) if abs(places) <= 308 else np.inf
        rounded = ufunc("rint", x * scale) / scale if places > 0 else ufunc("rint", x / scale) * scale
        rounded = cast(rounded, x.dtype)
        rounded = unboxed(copy_in_order(rounded, "F" if x.ndim > 1 and x.flags.fnc else "C"))
    return deliver(rounded, out, "round", "same_kind")


@implements("fix")
def fix(x: Any, out: Any = None) -> Any:
    return call(np.trunc, x, out=out)


@implements("angle")
def angle(z: Any, deg: bool = False) -> Array:
    z = as_array(z)
    radians = ufunc("arctan2", z.imag if z.dtype.kind == "c" else 0, z.real)
    return radians * (180 / np.pi) if deg else radians


@implements("sinc")
def sinc(x: Any) -> Array:
    turned = np.pi * as_array(x)
    # Near zero the derivatives of the quotient cancel to noise. The first term that the series lacks is under 1e-21.
    is_small = abs(turned) <= 0.1
    small, safe = select(is_small, turned, 0), select(is_small, 1, turned)
    series: Any = 1
    for n in range(10, 0, -2):
        series = 1 - small * small * series / (n * (n + 1))
    return select(is_small, series, ufunc("sin", safe) / safe)[()]


@implements("i0")
def i0(x: Any) -> Array:
    from scipy import special

    x = as_array(x)
    if x.dtype.kind == "c":
        raise DTypeError("i0 not supported for complex values")
    return array_of(cast(special.i0(cast(x, FLOAT64)), x.dtype if x.dtype.kind == "f" else FLOAT64))


@implements("nan_to_num")
def nan_to_num(x: Any, copy: bool | None = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Array:
    new = copy_in_order(as_array(x), "K") if copy else array_of(x)
    for part in {"f": [new], "c": [new.real, new.imag]}.get(new.dtype.kind, []):
        largest = np.finfo(part.dtype).max
        cleaned = select(ufunc("isnan", part), as_array(nan, part.dtype), part)
        cleaned = select(part == np.inf, as_array(largest if posinf is None else posinf, part.dtype), cleaned)
        part[...] = select(part == -np.inf, as_array(-largest if neginf is None else neginf, part.dtype), cleaned)
    return unboxed(new)


@implements("isposinf")
def isposinf(x: Any, out: Any = None) -> Any:
    return call(np.logical_and, ufunc("isinf", x), ~ufunc("signbit", x), out=out)


@implements("isneginf")
def isneginf(x: Any, out: Any = None) -> Any:
    return call(np.logical_and, ufunc("isinf", x), ufunc("signbit", x), out=out)


@implements("isreal")
def isreal(x: Any) -> Any:
    is_real_array = as_array(x).ndim and as_array(x).dtype.kind != "c"
    return ones_like(x, BOOL, "A") if is_real_array else xp.imag(x) == 0


@implements("iscomplex")
def iscomplex(x: Any) -> Array:
    x = as_array(x)
    return x.imag != 0 if x.dtype.kind == "c" else unboxed(zeros(x.shape, BOOL))


@implements("real_if_close")
def real_if_close(a: Any, tol: Any = 100) -> Array:
    x = array_of(a)
    if x.dtype.kind != "c":
        return x
    return x.real if (abs(x.imag) < (np.finfo(x.dtype).eps * tol if tol > 1 else tol)).all() else x


@implements("isclose")
def isclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False) -> Array:
    a, rtol, atol = (x if weak_type(x) else as_array(x) for x in (a, rtol, atol))
    b = b * 1.0 if weak_type(b) else as_array(b, common_dtype(b, 1.0))
    near = ufunc("less_equal", abs(a - b), atol + rtol * abs(b))
    close = (near & ufunc("isfinite", b)) | ufunc("equal", a, b)
    return close | (ufunc("isnan", a) & ufunc("isnan", b)) if equal_nan else close


def _verdict(answer: Array | bool, a: Any, b: Any) -> Any:
    """Python's own bool, but CuPy gives an array."""
    is_on_device = any(type(x) is Array and side_of(x) == "device" for x in (a, b))
    return as_array(answer) if is_on_device else bool(answer)


@implements("allclose")
def allclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False) -> Any:
    return _verdict(isclose(a, b, rtol, atol, equal_nan).all(), a, b)


@implements("array_equal")
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    if a1 is None or a2 is None:
        return a1 is a2
    a, b = as_array(a1), as_array(a2)
    return _verdict(a.shape == b.shape and (((a != a) & (b != b)) | (a == b) if equal_nan else a == b).all(), a, b)


@implements("array_equiv")
def array_equiv(a1: Any, a2: Any) -> Any:
    a, b = as_array(a1), as_array(a2)
    fits = join_shapes([a._spec.shape, b._spec.shape], trace_for(a, b), "array_equiv") is not None
    return _verdict(fits and (a == b).all(), a, b)
