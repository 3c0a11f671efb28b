"""Differences, integrals, interpolation and convolution of sampled functions."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorbackend import array_api as xp
from tensorbackend.array_api.indexing import taken
from tensorbackend.array_api.manipulation import along, flattened, section
from tensorbackend.errors import ArgumentError, DTypeError, IndexingError, ShapeError
from tensorbackend.numpy_api.arguments import array_of, check_cast, copy_in_order, on_axis, one_of, unboxed
from tensorbackend.numpy_api.conversion import with_rank
from tensorbackend.numpy_api.empties import is_empty
from tensorbackend.numpy_api.joining import concatenate
from tensorbackend.ops import installed
from tensorbackend.ops.elementwise import MakeComplex
from tensorbackend.ops.indexing import Scatter
from tensorbackend.program.dtypes import DTYPES, FLOAT64, INT64
from tensorbackend.program.sizes import Extent
from tensorbackend.tracing.apply import apply
from tensorbackend.tracing.array import Array, implements, wrap
from tensorbackend.tracing.convert import as_array, cast, iota
from tensorbackend.tracing.layout import copy, failure, memory_order, normal_axes, normal_axis, trace_for
from tensorbackend.tracing.numbers import expect
from tensorbackend.tracing.trace import refuse
from tensorbackend.tracing.ufuncs import common_dtype, select, ufunc, weak_type


def _part(x: Array, axis: int, start: int | None, stop: int | None) -> Array:
    return x[on_axis(axis, slice(start, stop))]


@implements("diff")
def diff(a: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None) -> Any:
    return a if n == 0 else xp.diff(a, axis=axis, n=n, prepend=prepend, append=append)


@implements("ediff1d")
def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Array:
    x = flattened(array_of(ary))
    return concatenate(
        [flattened(array_of(p)) for p in (to_begin, x[1:] - x[:-1], to_end) if p is not None], dtype=x.dtype
    )


@implements("gradient")
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: Any = 1) -> Any:
    f = array_of(f)
    f = f if f.dtype.kind in "fcb" else cast(f, FLOAT64)
    axes = normal_axes(axis, f.ndim)
    spacings = [step if weak_type(step) else as_array(step) for step in varargs or (1.0,)]
    spacings = [step * 1.0 if as_array(step).dtype.kind in "biu" else step for step in spacings]  # Lest they overflow.
    if len(spacings) == 1 and not as_array(spacings[0]).ndim:
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise DTypeError("invalid number of arguments")
    if edge_order > 2:
        raise ArgumentError("'edge_order' greater than 2 not supported")
    slopes = [_slope(f, a, spacing, int(edge_order)) for a, spacing in zip(axes, spacings, strict=True)]
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


def _slope(f: Array, axis: int, spacing: Any, edge_order: int) -> Array:
    if f.shape[axis] < edge_order + 1:
        if as_array(spacing).ndim == 1 and spacing.shape[0] == f.shape[axis] <= 1:
            raise failure(IndexingError("there is no distance between the coordinates"), "gradient", spacing)
        raise failure(ShapeError("at least (edge_order + 1) elements are required"), "gradient", f)
    before, here, after = _part(f, axis, None, -2), _part(f, axis, 1, -1), _part(f, axis, 2, None)
    if as_array(spacing).ndim:
        if spacing.ndim != 1 or spacing.shape[0] != f.shape[axis]:
            raise failure(ShapeError("distances must be scalars, or vectors as long as the axis"), "gradient", spacing)
        gaps = diff(spacing)
        # Between even coordinates NumPy never looks at the middle element, whose weight is zero.
        here = select((gaps == gaps[0]).all() & ~ufunc("isfinite", here), here.dtype.type(0), here)
        left, right = along(gaps[:-1], axis, f.ndim), along(gaps[1:], axis, f.ndim)
        span = left + right
        inside = -right / (left * span) * before + (right - left) / (left * right) * here
        inside = inside + left / (right * span) * after
        steps = [[sign * gaps[::sign][i] for i in range(edge_order)] for sign in (1, -1)]
    else:
        inside = (after - before) / (2.0 * spacing)
        steps = [[spacing] * edge_order, [-spacing] * edge_order]
    first, last = (
        _one_sided(f[on_axis(axis, slice(None, None, sign))], axis, *near)
        for sign, near in zip((1, -1), steps, strict=True)
    )
    return copy(concatenate([first, inside, last], axis, dtype=f.dtype, casting="unsafe"), memory_order(f))


def _one_sided(f: Array, axis: int, near: Any, far: Any = None) -> Array:
    """The slope at the first element, from the steps to the second and on to the third."""
    first, second = _part(f, axis, 0, 1), _part(f, axis, 1, 2)
    if far is None:
        return (second - first) / near
    near, far = as_array(near), as_array(far)
    span = near + far
    return (
        -(near + span) / (near * span) * first
        + span / (near * far) * second
        - near / (far * span) * _part(f, axis, 2, 3)
    )


@implements("trapezoid")
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Array:
    y = array_of(y)
    if x is not None:
        x = array_of(x)
        dx = along(diff(x), normal_axis(axis, y.ndim), y.ndim) if x.ndim == 1 else diff(x, axis=axis)
    position = normal_axis(axis, y.ndim)
    return (dx * (_part(y, position, 1, None) + _part(y, position, None, -1)) / 2.0).sum(axis)


@implements("unwrap")
def unwrap(p: Any, discont: Any = None, axis: Any = -1, *, period: Any = 2 * np.pi) -> Array:
    p = array_of(p)
    is_gufunc, along_axis = installed.unwrap_is_a_gufunc(), normal_axis(axis, p.ndim)
    if is_gufunc and any(array_of(x).ndim for x in (discont, period) if x is not None):
        raise refuse("unwrap is supported only for a single discont and period")
    steps, dtype = diff(p, axis=axis), common_dtype(p, period)
    half = period // 2 if dtype.kind in "iu" else period / 2
    wrapped = (steps + half) % period - half
    if dtype.kind not in "iu" or period % 2 == 0:
        wrapped = select((wrapped == -half) & (steps > 0), half, wrapped)
    corrections = select(abs(steps) < (period / 2 if discont is None else discont), 0, wrapped - steps)
    order = tuple(sorted(memory_order(p), key=lambda each: is_gufunc and each == along_axis))
    unwrapped = copy(cast(p, dtype), order)
    unwrapped[on_axis(along_axis, slice(1, None))] += corrections.cumsum(axis)
    return unwrapped


@implements("interp")
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Array:
    x, knots, heights = array_of(x), array_of(xp), array_of(fp)
    for real in (x, knots):
        check_cast(real.dtype, FLOAT64, "safe")
    dtype = DTYPES["complex128"] if heights.dtype.kind == "c" else FLOAT64
    x, knots, heights = cast(x, FLOAT64), cast(knots, FLOAT64), cast(heights, dtype)
    if knots.ndim == heights.ndim == 1 and is_empty(knots) and is_empty(heights) and is_empty(x):
        np.interp([], [], [])  # Not every release takes this.
        return copy_in_order(cast(x, dtype))
    if knots.ndim != 1 or knots.shape != heights.shape or knots.size == 0:
        raise failure(ShapeError("xp and fp must be vectors of one length, and not empty"), "interp", knots, heights)
    if period is not None:
        if period == 0:
            raise ArgumentError("period must be a non-zero value")
        period, left, right = abs(period), None, None
        x, order = x % period, (knots % period).argsort()
        knots, heights = (knots % period)[order], heights[order]
        knots = concatenate([knots[-1:] - period, knots, knots[:1] + period])
        heights = concatenate([heights[-1:], heights, heights[:1]])
    if not expect((knots[:-1] <= knots[1:]).all()):
        raise refuse("np.interp cannot be traced with points that do not ascend, for which its result means nothing")
    y = _between_knots(x, knots, heights) if knots.size > 1 else heights[0]
    y = select(x < knots[0], as_array(heights[0] if left is None else left, dtype), y)
    y = select(x > knots[-1], as_array(heights[-1] if right is None else right, dtype), y)
    return unboxed(copy_in_order(y))


def _searched(x: Array, knots: Array) -> Array:
    """The interval between knots that holds each of `x`, or else the nearest."""
    return ufunc("clip", knots.searchsorted(x, "right") - 1, 0, knots.size - 2)


def _guessed(x: Array, knots: Array) -> Array:
    """As `_searched`, for a vector. Knots are mostly even, so it searches only where a division goes wrong."""
    last = knots.size - 2
    place = (x - knots[0]) / (knots[-1] - knots[0]) * (last + 1)
    piece = cast(select(place > 0, ufunc("minimum", place, last), 0), INT64)
    is_right = ((piece == 0) | (taken(knots, piece, 0) <= x)) & ((piece == last) | (x < taken(knots, piece + 1, 0)))
    (missed,) = xp.nonzero(~is_right)
    found = _searched(taken(x, missed, 0), knots)
    return wrap(apply(Scatter(), piece._value, found._value, missed._value))


def _between_knots(x: Array, knots: Array, heights: Array) -> Array:
    piece = xp.reshape(_guessed(flattened(x), knots), x.shape) if x.ndim else _searched(x, knots)
    if heights.dtype.kind == "c":
        # An infinity in one part must not spoil the other.
        real, imag = (_on_line(x, knots, part, piece) for part in (heights.real, heights.imag))
        return MakeComplex()(real, select(x == x, imag, 0))
    return _on_line(x, knots, heights, piece)


def _on_line(x: Array, knots: Array, heights: Array, piece: Array) -> Array:
    x0, x1, y0, y1 = (taken(table, piece + end, 0) for table in (knots, heights) for end in (0, 1))
    slope = (y1 - y0) / (x1 - x0)
    y = slope * (x - x0) + y0
    # An infinite height spoils the line from one end, but perhaps not from the other.
    other = slope * (x - x1) + y1
    rescued = select(x == x1, y1, select(x == x0, y0, select((other != other) & (y0 == y1) & (x == x), y0, other)))
    return select((y != y) | (x == x1), rescued, y)


@implements("convolve")
def convolve(a: Any, v: Any, mode: Any = "full") -> Array:
    signal, kernel = with_rank(array_of(a), 1), with_rank(array_of(v), 1)
    if kernel.size > signal.size:
        signal, kernel = kernel, signal
    return _as_dot_gives(_slid(signal, kernel[::-1], mode))


@implements("correlate")
def correlate(a: Any, v: Any, mode: Any = "valid") -> Array:
    signal, kernel = array_of(a), array_of(v).conj()
    is_swapped = kernel.size > signal.size
    return _as_dot_gives(copy(_slid(kernel, signal, mode)[::-1]) if is_swapped else _slid(signal, kernel, mode))


def _as_dot_gives(sums: Array) -> Array:
    """NumPy leaves each of these sums to its BLAS."""
    if sums.dtype.kind != "c" or not installed.dot_mixes_parts(sums.dtype):
        return sums
    return MakeComplex()(select(ufunc("isfinite", sums.imag), sums.real, np.nan), sums.imag)


def _slid(signal: Array, kernel: Array, mode: Any) -> Array:
    """The sum of products at each place of a kernel that is no longer than the signal."""
    one_of("mode", mode, ("valid", "same", "full"))
    if signal.ndim != 1 or kernel.ndim != 1 or kernel.size == 0:
        raise failure(ShapeError("the operands must be vectors, and not empty"), "correlate", signal, kernel)
    dtype, trace = common_dtype(signal, kernel), trace_for(signal, kernel)
    (n,), (m,) = signal._spec.shape, kernel._spec.shape
    signal, kernel, zero = cast(signal, dtype), cast(kernel, dtype), dtype.type(0)
    inside = (taken(signal, iota(n - m + 1, trace)[:, None] + iota(m, trace), 0) * kernel).sum(1, dtype)
    if mode == "valid":
        return inside
    # With the signal's ends joined, what hangs over one lies on the other. So one set of products serves both.
    seam = concatenate([_stretch(signal, n - m + 1, m - 1), _stretch(signal, 0, m - 1)])
    places = iota(m - 1, trace)[:, None]
    terms = taken(seam, places + iota(m, trace), 0) * kernel
    in_tail = iota(m, trace) < kernel.size - 1 - places
    if mode == "full":
        head, tail = (select(in_tail, *pair).sum(1, dtype) for pair in ((zero, terms), (terms, zero)))
    else:
        ends = select(in_tail == (places < (kernel.size - 1) // 2), terms, zero).sum(1, dtype)
        head, tail = _stretch(ends, (m - 1) // 2, m - 1 - (m - 1) // 2), _stretch(ends, 0, (m - 1) // 2)
    return concatenate([head, inside, tail])


def _stretch(vector: Array, start: Extent, length: Extent) -> Array:
    return wrap(section(vector._value, 0, start, length))
