"""From anything to an array of some dtype and memory order: `array`, `asarray`, `copy`, `astype` and their like."""

from __future__ import annotations

from itertools import islice
from typing import Any

import numpy as np

from tensorbackend import array_api as xp
from tensorbackend.array_api.devices import placed
from tensorbackend.errors import ArgumentError
from tensorbackend.numpy_api.arguments import (
    array_of,
    axes_in_order,
    check_cast,
    dtype_of,
    kind_kept,
    lies_in_order,
    order_letter,
    require,
)
from tensorbackend.tracing import layout
from tensorbackend.tracing.array import Array, Kind, implements
from tensorbackend.tracing.convert import as_array, cast
from tensorbackend.tracing.layout import arranged
from tensorbackend.tracing.trace import refuse
from tensorbackend.tracing.ufuncs import ufunc


@implements("array")
def array(
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
    ndmax: int = 0,
    like: Any = None,
) -> Any:
    if ndmax:
        raise refuse("np.array is not supported with ndmax=")
    if _is_text(object) and dtype is None:
        return np.array(object, copy=copy, order=order, ndmin=ndmin)
    letter = order_letter(order, "K")
    was_array = hasattr(object, "shape") and as_array(object)._kind is Kind.ARRAY
    x = array_of(object) if was_array else array_of(object, dtype)
    wanted = x.dtype if dtype is None else dtype_of(dtype)
    must_copy = wanted != x.dtype or not (letter == "A" or lies_in_order(x, letter))
    if copy is False and (must_copy or not was_array):
        raise ArgumentError("unable to avoid a copy while creating an array as requested")
    if copy or must_copy:
        x = layout.copy(cast(x, wanted), axes_in_order(x, letter))
    return with_rank(x, ndmin)


def _is_text(obj: Any) -> bool:
    """Labels are no part of a program, so NumPy can keep them."""
    return bool(obj) and all(map(_is_text, obj)) if type(obj) in (list, tuple) else type(obj) is str


def with_rank(x: Array, ndim: int) -> Array:
    """`x` itself, or a view with leading axes of length 1 if it has fewer than `ndim`."""
    return x if x.ndim >= ndim else arranged(x, [*[None] * (ndim - x.ndim), *range(x.ndim)])


@implements("asarray", "asanyarray")
def asarray(
    a: Any, dtype: Any = None, order: Any = None, *, device: Any = None, copy: bool | None = None, like: Any = None
) -> Array:
    with placed(device):
        return array(a, dtype, copy=copy, order=order)


@implements("ascontiguousarray")
def ascontiguousarray(a: Any, dtype: Any = None, *, like: Any = None) -> Array:
    return array(a, dtype, copy=None, order="C", ndmin=1)


@implements("asfortranarray")
def asfortranarray(a: Any, dtype: Any = None, *, like: Any = None) -> Array:
    return array(a, dtype, copy=None, order="F", ndmin=1)


@implements("asarray_chkfinite")
def asarray_chkfinite(a: Any, dtype: Any = None, order: Any = None) -> Array:
    x = asarray(a, dtype, order)
    require(ufunc("isfinite", x), "array must not contain infs or NaNs")
    return x


@implements("copy")
def copy(a: Any, order: Any = "K", subok: bool = False) -> Array:
    return array(a, order=order)


@implements("ndarray.copy")
def _copy_method(x: Array, /, order: Any = "C") -> Array:
    return kind_kept(array(x, order=order_letter(order, "C")), x)


@implements("ndarray.astype")
def _astype_method(
    x: Array, /, dtype: Any, order: Any = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True
) -> Array:
    check_cast(x.dtype, dtype_of(dtype), casting)
    letter = order_letter(order, "K")
    must_copy = bool(copy) or not lies_in_order(x, letter)
    return kind_kept(array(x, dtype_of(dtype), copy=must_copy or None, order=letter), x)


@implements("astype")
def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Array:
    return xp.astype(x, dtype_of(dtype), copy=copy, device=device)


@implements("require")
def require_layout(a: Any, dtype: Any = None, requirements: Any = None, *, like: Any = None) -> Array:
    letters = {flag[0].upper() for flag in requirements or ()}
    if not letters <= set("CFAWE") or {"C", "F"} <= letters:
        raise refuse(f"np.require is not supported with {requirements!r}")
    x = asarray(a, dtype, order := "F" if "F" in letters else "C" if "C" in letters else "A")
    return array(x, order=order) if "W" in letters and not x._writeable else x


@implements("fromiter")
def fromiter(iter: Any, dtype: Any, count: Any = -1, *, like: Any = None) -> Array:
    items = list(iter if count < 0 else islice(iter, int(count)))
    x = array(items, dtype_of(dtype))
    if len(items) < count or x.ndim != 1:
        raise ArgumentError(f"the iterator must give {count} numbers, but gave an array of shape {x.shape}")
    return x
