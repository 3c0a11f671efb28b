"""The linear filters of `scipy.ndimage` that its others are built from.

SciPy adds in double precision whatever the dtypes, and then cuts off the fraction for an integer output. The last bit
of a sum can change that integer, so there the terms are added in SciPy's order.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from inspect import signature
from typing import Any

import numpy as np

from tensorbackend import array_api as xp
from tensorbackend.array_api.manipulation import along, section
from tensorbackend.errors import ArgumentError
from tensorbackend.numpy_api.arguments import array_of, copy_in_order, deliver, dtype_of, is_sequence, same_shape
from tensorbackend.numpy_api.empties import is_empty
from tensorbackend.ops.elementwise import MakeComplex
from tensorbackend.ops.filters import Correlate
from tensorbackend.ops.views import Slice
from tensorbackend.program.dtypes import DTYPES, FLOAT64, INT64, DType, real_of
from tensorbackend.program.sizes import Extent
from tensorbackend.scipy_api.margins import extended
from tensorbackend.tracing.array import Array, implements, wrap
from tensorbackend.tracing.convert import as_array, cast
from tensorbackend.tracing.layout import arranged, normal_axis, trace_for
from tensorbackend.tracing.numbers import look_at
from tensorbackend.tracing.symint import can_assume, extent_of, holds, public, trace_in
from tensorbackend.tracing.trace import refuse
from tensorbackend.tracing.ufuncs import select

_MODES = {
    "reflect": "symmetric",
    "grid-mirror": "symmetric",
    "mirror": "reflect",
    "nearest": "edge",
    "wrap": "wrap",
    "grid-wrap": "wrap",
    "constant": "constant",
}
"""What `np.pad` calls each."""

_EPSILON = float(np.finfo(np.float64).eps)
_MOST_ORDERED_TERMS = 256
_WIDEST_WINDOW = 48

_RealFilter = Callable[[Array, Array, Any, DType], Array]
"""From a real array, real weights and a real `cval`, to the result in that dtype."""


@implements("scipy.ndimage.correlate1d")
def correlate1d(
    input: Any,
    weights: Any,
    axis: Any = -1,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
) -> Any:
    x, weights = array_of(input), array_of(weights)
    if weights.ndim != 1 or is_empty(weights):
        raise refuse("scipy.ndimage.correlate1d needs a vector of weights that is not empty")
    axis = normal_axis(axis, x.ndim)
    widths = [_widths(weights._spec.shape[0], origin, x) if each == axis else (0, 0) for each in range(x.ndim)]

    def real_filter(x: Array, weights: Array, cval: Any, dtype: DType) -> Array:
        padded = _extended(x, widths, mode, cval)
        if _needs_order(x, weights, cval, dtype):
            return _as_output(_line_in_order(padded, cast(weights, FLOAT64), axis), dtype)
        return _as_output(Correlate()(padded, along(cast(weights, FLOAT64), axis, x.ndim)), dtype)

    return _filtered("correlate1d", real_filter, x, weights.conj(), output, cval)


def _correlate(
    name: str,
    input: Any,
    weights: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    from scipy import ndimage

    if axes is not None:
        signature(getattr(ndimage, name)).bind(input, weights, axes=axes)  # Not every release takes it.
    x, weights = array_of(input), array_of(weights)
    axes = [normal_axis(axis, x.ndim) for axis in (range(x.ndim) if axes is None else _listed(axes, 1))]
    origins = _listed(origin, len(axes))
    if not 0 < weights.ndim == len(axes) == len(set(axes)) == len(origins) or is_empty(weights):
        raise refuse(f"scipy.ndimage.{name} needs weights that are not empty, with an origin and an axis for each axis")
    if axes != sorted(axes):
        raise refuse(f"scipy.ndimage.{name} is supported only with axes in ascending order")
    weights = arranged(weights, [axes.index(axis) if axis in axes else None for axis in range(x.ndim)])
    shifts = dict(zip(axes, origins, strict=True))
    widths = [_widths(width, shifts.get(axis, 0), x) for axis, width in enumerate(weights._spec.shape)]
    if name == "convolve":
        weights, widths = xp.flip(weights), [(after, before) for before, after in widths]

    def real_filter(x: Array, weights: Array, cval: Any, dtype: DType) -> Array:
        padded, factors = _extended(x, widths, mode, cval), cast(weights, FLOAT64)
        if weights.dtype.kind == "f":
            factors = select(factors == factors, factors, 0)  # SciPy leaves out a weight that is NaN.
        if _needs_order(x, weights, cval, dtype):
            return _as_output(_block_in_order(padded, factors), dtype)
        return _as_output(Correlate(negligible=_EPSILON)(padded, factors), dtype)

    return _filtered(name, real_filter, x, weights if name == "convolve" else weights.conj(), output, cval)


for _name in ("correlate", "convolve"):
    implements(f"scipy.ndimage.{_name}")(partial(_correlate, _name))


@implements("scipy.ndimage.uniform_filter1d")
def uniform_filter1d(
    input: Any, size: Any, axis: Any = -1, output: Any = None, mode: Any = "reflect", cval: Any = 0.0, origin: Any = 0
) -> Any:
    x, width = array_of(input), extent_of(size)
    axis = normal_axis(axis, x.ndim)
    if not holds(width >= 1, trace_in(size)):
        raise refuse("scipy.ndimage.uniform_filter1d needs a size of at least 1")
    widths = [_widths(width, origin, x) if each == axis else (0, 0) for each in range(x.ndim)]

    def real_filter(x: Array, one: Array, cval: Any, dtype: DType) -> Array:
        is_narrow = can_assume(width <= _WIDEST_WINDOW, trace_for(x), "the way to add up a window")
        add_up = _window_sums if is_narrow and not _needs_order(x, one, cval, dtype) else _running_sums
        return _as_output(add_up(_extended(x, widths, mode, cval), axis, width) / size, dtype)

    return _filtered("uniform_filter1d", real_filter, x, as_array(1), output, cval)


def _running_sums(padded: Array, axis: int, width: Extent) -> Array:
    """SciPy's way, whose cost does not grow with the width: add what enters the window, less what leaves it."""
    steps = padded._spec.shape[axis] - width
    first = _part(xp.cumulative_sum(_part(padded, axis, 0, width), axis=axis), axis, width - 1, 1)
    changes = _part(padded, axis, width, steps) - _part(padded, axis, 0, steps)
    return xp.cumulative_sum(xp.concat([first, changes], axis=axis), axis=axis)


def _window_sums(padded: Array, axis: int, width: Extent) -> Array:
    """Each by itself. As in a running sum, all are NaN once something that is not finite has left the window."""
    sums = Correlate()(padded, along(xp.ones(public(width, trace_for(padded)), dtype=FLOAT64), axis, padded.ndim))
    places, windows = (along(cast(xp.arange(z.shape[axis]), FLOAT64), axis, z.ndim) for z in (padded, sums))
    spoiled = select(xp.isfinite(padded), np.inf, places).min(axis, keepdims=True)
    return select(windows > spoiled, np.nan, sums)


@implements("scipy.ndimage.gaussian_filter1d")
def gaussian_filter1d(
    input: Any,
    sigma: Any,
    axis: Any = -1,
    order: Any = 0,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    truncate: Any = 4.0,
    *,
    radius: Any = None,
) -> Any:
    from scipy import ndimage

    x, order = array_of(input), operator.index(order)
    is_exact = _output_dtype("gaussian_filter1d", x, output, x.dtype.kind == "c").kind in "iu"
    if is_exact or not trace_in(sigma, truncate, radius):
        sigma, truncate, radius = (_known(number) for number in (sigma, truncate, radius))
        reach = int(truncate * float(sigma) + 0.5) if radius is None else radius
        # SciPy's answer to an impulse is its weights, to the last bit.
        impulse = 1.0 * (np.arange(-abs(reach), abs(reach) + 1) == 0)
        weights = ndimage.gaussian_filter1d(impulse, sigma, order=order, mode="constant", radius=reach)
    else:
        reach = extent_of(
            cast(as_array(truncate * as_array(sigma, FLOAT64) + 0.5), INT64) if radius is None else radius
        )
        if order < 0 or not holds(reach >= 0, trace_for(x)):
            raise ArgumentError("the order and the radius of a Gaussian filter cannot be negative")
        weights = _gaussian(sigma, order, public(reach, trace_for(x)))
    return correlate1d(x, weights[::-1], axis, output, mode, cval)


def _known(number: Any) -> Any:
    if type(number) is Array:
        return (
            look_at(number).item()
            if isinstance(number, int | float) and number.dtype == FLOAT64
            else look_at(number)[()]
        )
    return int(number) if isinstance(number, int) else number


def _gaussian(sigma: Any, order: int, radius: int) -> Array:
    """A derivative of the bell, by the recurrence of Hermite's polynomials."""
    places, variance = cast(xp.arange(2 * radius + 1) - radius, FLOAT64), sigma * sigma
    bell = xp.exp(-0.5 / variance * places**2)
    before, current = 0 * bell, bell / bell.sum()
    for n in range(order):
        before, current = current, -(places * current + n * before) / variance
    return current


def _listed(given: Any, count: int) -> list[Any]:
    return list(given) if is_sequence(given) else [given] * count


def _widths(width: Extent, origin: Any, x: Array) -> tuple[Extent, Extent]:
    """How far a filter reaches to either side."""
    before = width // 2 + extent_of(origin)
    if not (holds(before >= 0, trace_for(x)) and holds(before <= width - 1, trace_for(x))):
        raise ArgumentError(f"the origin {origin} lies outside the filter")
    return before, width - 1 - before


def _extended(x: Array, widths: list[tuple[Extent, Extent]], mode: Any, cval: Any) -> Array:
    if not isinstance(mode, str) or mode not in _MODES:
        raise refuse(f"the filters of scipy.ndimage are not supported with mode={mode!r}")
    if mode == "constant":
        return extended(cast(x, FLOAT64), widths, fill=cval)
    return cast(extended(x, widths, _MODES[mode]), FLOAT64)


def _output_dtype(name: str, x: Array, output: Any, is_complex: bool) -> DType:
    if output is None:
        dtype = np.promote_types(x.dtype, np.complex64) if is_complex else x.dtype
    elif isinstance(output, type | np.dtype | str):
        dtype = dtype_of(output)
    elif same_shape(as_array(output), x._spec.shape):
        dtype = output.dtype
    else:
        raise refuse(f"scipy.ndimage.{name} needs an output with the shape of its input")
    if x.dtype == np.float16 or dtype.char in "?e" or (dtype.kind == "c") != is_complex:
        raise refuse(f"scipy.ndimage.{name} is not supported from {x.dtype} to {dtype}")
    return dtype


def _filtered(name: str, real_filter: _RealFilter, x: Array, weights: Array, output: Any, cval: Any) -> Any:
    """Applies a filter to the parts of complex numbers, and hands over the result as `output` asks."""
    dtype, cval = _output_dtype(name, x, output, "c" in (x.dtype.kind, weights.dtype.kind)), as_array(cval)
    if is_empty(x) or cval.ndim or (cval.dtype.kind == "c" and x.dtype.kind != "c"):
        raise refuse(f"scipy.ndimage.{name} is not supported for an empty input, or with this cval")

    def by(weights: Array) -> list[Array]:
        parts = [(x.real, cval.real), (x.imag, cval.imag)] if x.dtype.kind == "c" else [(x, cval)]
        return [real_filter(part, weights, fill, real_of(dtype)) for part, fill in parts]

    if weights.dtype.kind != "c":
        parts = by(weights)
    elif x.dtype.kind != "c":
        parts = by(weights.real) + by(weights.imag)
    else:
        (rr, ir), (ri, ii) = by(weights.real), by(weights.imag)
        parts = [rr - ii, ri + ir]
    new = copy_in_order(MakeComplex()(*parts) if dtype.kind == "c" else parts[0])
    return new if output is None or isinstance(output, type | np.dtype | str) else deliver(new, output, name)


def _as_output(total: Array, dtype: DType) -> Array:
    """A sum that is negative or too large wraps around in a narrow integer."""
    if dtype.kind in "iu" and dtype.name not in ("int32", "uint64"):
        total = cast(total, DTYPES["int32"] if dtype.itemsize < 4 else INT64)
    return cast(total, dtype)


def _needs_order(x: Array, weights: Array, cval: Array, dtype: DType) -> bool:
    """Sums of integers are exact in any order."""
    if dtype.kind not in "iu":
        return False
    return x.dtype.kind == "f" or weights.dtype.kind == "f" or bool(cval != xp.trunc(cval))


def _part(x: Array, axis: int, start: Extent, length: Extent) -> Array:
    return wrap(section(x._value, axis, start, length))


def _fixed_shape(weights: Array) -> tuple[int, ...]:
    shape = tuple(map(int, weights.shape))
    if math.prod(shape) > _MOST_ORDERED_TERMS:
        raise refuse(f"scipy.ndimage's filters to integers are supported for up to {_MOST_ORDERED_TERMS} weights")
    return shape


def _line_in_order(padded: Array, weights: Array, axis: int) -> Array:
    """Weights that mirror each other take their two elements at once, after the middle. Otherwise the last is first."""
    (count,) = _fixed_shape(weights)
    lines = [_part(padded, axis, k, padded._spec.shape[axis] - count + 1) for k in range(count)]
    middle = count // 2
    for join, differ in ((operator.add, operator.sub), (operator.sub, operator.add)) if count % 2 else ():
        if not (abs(differ(weights[:middle], weights[:middle:-1])) > _EPSILON).any():
            pairs = [join(lines[k], lines[-1 - k]) * weights[k] for k in range(middle)]
            return reduce(operator.add, pairs, lines[middle] * weights[middle])
    return reduce(operator.add, [lines[k] * weights[k] for k in range(-1, count - 1)])


def _block_in_order(padded: Array, weights: Array) -> Array:
    widths = _fixed_shape(weights)
    shape = tuple([length - width + 1 for length, width in zip(padded._spec.shape, widths, strict=True)])
    terms = [
        select(abs(weights[k]) > _EPSILON, Slice(k, (1,) * len(k), shape)(padded) * weights[k], 0)
        for k in np.ndindex(widths)
    ]
    return reduce(operator.add, terms)
