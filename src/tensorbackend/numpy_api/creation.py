"""New arrays from a shape: filled ones, ranges and grids."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tensorbackend import array_api as xp
from tensorbackend.array_api.creation import grid_lines
from tensorbackend.array_api.devices import placed
from tensorbackend.array_api.manipulation import along
from tensorbackend.array_api.ranges import spaced
from tensorbackend.errors import DTypeError, ShapeError
from tensorbackend.numpy_api.arguments import (
    array_of,
    axes_in_order,
    copy_in_order,
    dtype_of,
    indices_of,
    order_letter,
    require,
)
from tensorbackend.numpy_api.shapes import broadcast_arrays
from tensorbackend.program.dtypes import BOOL, FLOAT64
from tensorbackend.tracing import layout
from tensorbackend.tracing.array import Array, implements
from tensorbackend.tracing.convert import as_array, cast, iota
from tensorbackend.tracing.indexing import nonzero
from tensorbackend.tracing.layout import failure
from tensorbackend.tracing.symint import SymInt, extent_of, larger, shape_of, trace_in
from tensorbackend.tracing.trace import CURRENT, refuse
from tensorbackend.tracing.ufuncs import common_dtype, ufunc


@implements("full")
def full(
    shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C", *, device: Any = None, like: Any = None
) -> Array:
    new = xp.full(shape, fill_value, dtype=None if dtype is None else dtype_of(dtype), device=device)
    return new if order_letter(order, "C", "CF") == "C" else copy_in_order(new, "F")


@implements("empty")
def empty(shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None, like: Any = None) -> Any:
    # An array of objects is a container, like a list, and may hold traced arrays.
    make: Callable[..., Any] = np.empty if np.dtype(dtype).kind == "O" else zeros
    return make(shape, dtype, order, device=device)


@implements("zeros")
def zeros(shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None, like: Any = None) -> Array:
    return full(shape, 0, dtype_of(dtype), order, device=device)


@implements("ones")
def ones(shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None, like: Any = None) -> Array:
    return full(shape, 1, dtype_of(dtype), order, device=device)


@implements("full_like")
def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Array:
    x, letter = as_array(a), order_letter(order, "K")
    dtype = x.dtype if dtype is None else dtype_of(dtype)
    if shape is None and letter == "K":
        return xp.full_like(x, fill_value, dtype=dtype, device=device)
    new = full(x.shape if shape is None else shape, fill_value, dtype, device=device)
    axes = axes_in_order(x, letter)
    if new.ndim != x.ndim:
        is_backwards = letter == "F" or (letter == "A" and axes != tuple(sorted(axes)))
        return copy_in_order(new, "F" if is_backwards else "C")
    return layout.copy(new, axes)


@implements("zeros_like", "empty_like")
def zeros_like(a: Any, *args: Any, **options: Any) -> Array:
    return full_like(a, 0, *args, **options)


@implements("ones_like")
def ones_like(a: Any, *args: Any, **options: Any) -> Array:
    return full_like(a, 1, *args, **options)


def count_to(length: Any) -> Array:
    """0, 1, ..., `length` - 1; nothing if that is negative."""
    trace, extent = CURRENT.get() or trace_in(length), extent_of(length)
    return iota(larger(extent, 0, trace.guards) if trace else max(int(length), 0), trace)


@implements("arange")
def arange(
    start: Any = None, stop: Any = None, step: Any = None, dtype: Any = None, *, device: Any = None, like: Any = None
) -> Array:
    if start is None and stop is None:
        raise DTypeError("arange() requires stop to be specified")
    dtype = None if dtype is None else dtype_of(dtype)
    return xp.arange(0 if start is None else start, stop, 1 if step is None else step, dtype=dtype, device=device)


@implements("linspace")
def linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: Any = 0,
    *,
    device: Any = None,
) -> Any:
    with placed(device):
        points, step = spaced(start, stop, num, endpoint, None if dtype is None else dtype_of(dtype))
    points = xp.moveaxis(points, 0, axis)
    return (points, step if num > bool(endpoint) else math.nan) if retstep else points


@implements("logspace")
def logspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, base: Any = 10.0, dtype: Any = None, axis: Any = 0
) -> Array:
    if as_array(base).ndim:
        raise refuse("np.logspace is not supported with an array of bases")
    points = ufunc("power", base, linspace(start, stop, num, endpoint, axis=axis))
    return points if dtype is None else cast(points, dtype_of(dtype))


@implements("geomspace")
def geomspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, dtype: Any = None, axis: Any = 0) -> Array:
    start, stop = array_of(start), array_of(stop)
    require((start != 0) & (stop != 0), "Geometric sequence cannot include zero")
    computed = common_dtype(start, stop, 1.0, zeros((), dtype))
    sign = ufunc("sign", cast(start, computed))
    start, stop = start / sign, stop / sign
    points = logspace(ufunc("log10", start), ufunc("log10", stop), num, endpoint)
    # The ends are exact, which their logarithms are not.
    points[-1:] = stop if endpoint else points[-1:]
    points[:1] = start
    return cast(xp.moveaxis(points * sign, 0, axis), computed if dtype is None else dtype_of(dtype))


@implements("meshgrid")
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: Any = "xy") -> Any:
    if copy and not sparse:
        return xp.meshgrid(*xi, indexing=indexing)
    grids: Any = grid_lines(xi, indexing)
    grids = grids if sparse else broadcast_arrays(*grids)
    container: Any = type(np.meshgrid([0], copy=bool(copy), sparse=bool(sparse)))
    return container(map(copy_in_order, grids) if copy else grids)


@implements("indices")
def indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    trace, shape = CURRENT.get() or trace_in(dimensions), shape_of(tuple(dimensions))
    lines = [along(cast(iota(extent, trace), dtype_of(dtype)), axis, len(shape)) for axis, extent in enumerate(shape)]
    if sparse:
        return tuple(lines)
    return copy_in_order(xp.stack([layout.broadcast_to(line, shape) for line in lines])) if lines else zeros(0, dtype)


@implements("fromfunction")
def fromfunction(
    function: Callable[..., Any], shape: Any, *, dtype: Any = float, like: Any = None, **kwargs: Any
) -> Any:
    return function(*indices(shape, dtype), **kwargs)


@implements("ndenumerate")
def ndenumerate(arr: Any) -> Iterator[tuple[tuple[int, ...], Array]]:
    x = array_of(arr)
    return ((index, x[index]) for index in np.ndindex(tuple(map(int, x.shape))))


@implements("ix_")
def ix_(*args: Any) -> tuple[Array, ...]:
    lines = []
    for axis, given in enumerate(args):
        line = indices_of(given)
        if line.ndim != 1:
            raise failure(ShapeError("cross index must be 1 dimensional"), "ix_", line)
        lines.append(along(nonzero(line)[0] if line.dtype == BOOL else line, axis, len(args)))
    return tuple(lines)


def _window(shape: Callable[[Array], Array]) -> Callable[[Any], Array]:
    """A window function, from its values at points that run from -1 to 1."""

    def window(M: Any) -> Array:
        length = M if type(M) is SymInt else int(M)
        return ones(max(length, 0)) if length <= 1 else shape(arange(1 - length, length, 2, FLOAT64) / (length - 1))

    return window


implements("hanning")(_window(lambda t: 0.5 + 0.5 * ufunc("cos", np.pi * t)))
implements("hamming")(_window(lambda t: 0.54 + 0.46 * ufunc("cos", np.pi * t)))
implements("blackman")(_window(lambda t: 0.42 + 0.5 * ufunc("cos", np.pi * t) + 0.08 * ufunc("cos", 2 * np.pi * t)))
implements("bartlett")(_window(lambda t: 1 - abs(t)))
