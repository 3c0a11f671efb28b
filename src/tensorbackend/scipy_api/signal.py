"""The convolutions and linear filters of `scipy.signal`.

The ways to a convolution agree but for rounding, and for how far a NaN or an infinity spreads. So we choose our own,
and leave the call to SciPy if the result is not finite and its way may have been another.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorbackend import array_api as xp
from tensorbackend.array_api.manipulation import along
from tensorbackend.errors import ArgumentError
from tensorbackend.numpy_api.arguments import array_of, copy_in_order, is_sequence, one_of, require, same_shape
from tensorbackend.numpy_api.conversion import with_rank
from tensorbackend.numpy_api.empties import is_empty
from tensorbackend.numpy_api.shapes import broadcast_to, moveaxis
from tensorbackend.ops.filters import RecursiveFilter
from tensorbackend.program.dtypes import FLOAT64, DType
from tensorbackend.program.sizes import Extent, product
from tensorbackend.scipy_api import convolution
from tensorbackend.scipy_api.convolution import Part
from tensorbackend.scipy_api.margins import extended
from tensorbackend.tracing.apply import guards_of
from tensorbackend.tracing.array import Array, implements
from tensorbackend.tracing.convert import as_array, cast
from tensorbackend.tracing.layout import normal_axis, trace_for
from tensorbackend.tracing.numbers import expect
from tensorbackend.tracing.symint import can_assume, decide, holds, larger, public
from tensorbackend.tracing.trace import refuse

_BOUNDARIES = {"fill": "constant", "pad": "constant", "wrap": "wrap", "circular": "wrap"}
_BOUNDARIES |= dict.fromkeys(("symm", "symmetric"), "symmetric")

_MOST_SUMMED = 96
"""With more products than this for each element, Fourier transforms are faster."""
_FEW_PRODUCTS = 500_000
"""So many in all take no longer than starting the transforms."""


@implements("scipy.signal.convolve")
def convolve(in1: Any, in2: Any, mode: Any = "full", method: Any = "auto") -> Array:
    one_of("method", method, ("auto", "direct", "fft"))
    given = x, kernel = _operands("convolve", in1, in2)
    if not x.ndim:
        return x * kernel
    dtype, axes = _summed_dtype("convolve", x, kernel), range(x.ndim)
    x, kernel, part = _arranged(x, kernel, mode, axes)
    if method == "direct" or _suits_sums(x, kernel, part) or (dtype.kind in "iu" and not _is_exact(x, kernel, dtype)):
        if method == "fft" and dtype.kind in "iu" and not _is_exact(x, kernel, dtype):
            raise refuse('scipy.signal.convolve is not supported with method="fft" for integers that may overflow')
        y = _by_sums(cast(x, dtype), cast(kernel, dtype), part, mode)
        if _is_finite(y) or _only_signal_is_not_finite(*given, mode, method):
            return copy_in_order(y)
    else:
        y = _by_fourier(x, kernel, part, axes)
        if _is_finite(y):
            return copy_in_order(cast(xp.round(y) if dtype.kind in "iu" else y, dtype))
    raise refuse(f"scipy.signal.convolve with method={method!r} is not supported for these NaNs or infinities")


@implements("scipy.signal.correlate")
def correlate(in1: Any, in2: Any, mode: Any = "full", method: Any = "auto") -> Array:
    return convolve(in1, xp.flip(array_of(in2).conj()), mode, method)


@implements("scipy.signal.fftconvolve")
def fftconvolve(in1: Any, in2: Any, mode: Any = "full", axes: Any = None) -> Array:
    x, kernel = _operands("fftconvolve", in1, in2)
    if not x.ndim:
        return x * kernel
    axes = _long_axes(x, kernel, axes)
    y = convolution.by_transform(*_arranged(x, kernel, mode, axes), axes)
    return copy_in_order(y, "C" if axes else "K")


@implements("scipy.signal.oaconvolve")
def oaconvolve(in1: Any, in2: Any, mode: Any = "full", axes: Any = None) -> Array:
    x, kernel = _operands("oaconvolve", in1, in2)
    if not x.ndim:
        return x * kernel
    axes = _long_axes(x, kernel, axes)
    x, kernel, part = _arranged(x, kernel, mode, axes)
    if len(axes) == x.ndim and x.dtype == kernel.dtype and x.dtype.char in "fdFD" and _suits_sums(x, kernel, part):
        y = _by_sums(x, kernel, part, mode)
    else:
        y = _by_fourier(x, kernel, part, axes)
    if not _is_finite(y):
        raise refuse("scipy.signal.oaconvolve is not supported for NaNs and infinities")
    return copy_in_order(y)


@implements("scipy.signal.convolve2d")
def convolve2d(in1: Any, in2: Any, mode: Any = "full", boundary: Any = "fill", fillvalue: Any = 0) -> Array:
    return _in_the_plane("convolve2d", array_of(in1), array_of(in2), mode, boundary, fillvalue)


@implements("scipy.signal.correlate2d")
def correlate2d(in1: Any, in2: Any, mode: Any = "full", boundary: Any = "fill", fillvalue: Any = 0) -> Array:
    return _in_the_plane("correlate2d", array_of(in1), xp.flip(array_of(in2).conj()), mode, boundary, fillvalue)


def _in_the_plane(name: str, x: Array, kernel: Array, mode: Any, boundary: Any, fillvalue: Any) -> Array:
    if not x.ndim == kernel.ndim == 2:
        raise ArgumentError(f"{name} needs two matrices, but got {x.ndim} and {kernel.ndim} axes")
    dtype, fill = _summed_dtype(name, *_operands(name, x, kernel)), as_array(fillvalue)
    if dtype.kind in "iu":
        fits = isinstance(fillvalue, int) and np.iinfo(dtype).min <= fillvalue <= np.iinfo(dtype).max
    else:
        fits = not fill.ndim and np.can_cast(fill.dtype, dtype, "same_kind")
    if boundary not in _BOUNDARIES or not fits:
        raise refuse(f"scipy.signal.{name} is not supported with this boundary or fillvalue")
    first = cast(x, dtype)
    x, kernel, part = _arranged(first, cast(kernel, dtype), mode, (0, 1))
    if name == "correlate2d" and x is not first:  # SciPy conjugates the smaller one, whichever that is.
        x, kernel = x.conj(), kernel.conj()
    if name == "correlate2d" and mode == "same":  # Of an even kernel, it takes the other middle.
        part = [(width // 2, length) for length, width in zip(x._spec.shape, kernel._spec.shape, strict=True)]
    return copy_in_order(convolution.by_sums(x, kernel, part, _BOUNDARIES[boundary], fillvalue))


def _operands(name: str, in1: Any, in2: Any) -> tuple[Array, Array]:
    x, kernel = array_of(in1), array_of(in2)
    if x.ndim != kernel.ndim:
        raise ArgumentError(f"{name} needs two arrays with one number of axes, but got {x.ndim} and {kernel.ndim}")
    if is_empty(x) or is_empty(kernel) or np.float16 in (x.dtype, kernel.dtype):
        raise refuse(f"scipy.signal.{name} is not supported for empty arrays or float16")
    return x, kernel


def _summed_dtype(name: str, x: Array, kernel: Array) -> DType:
    if x.dtype.kind == kernel.dtype.kind == "b":
        raise refuse(f"scipy.signal.{name} of two arrays of bools is not supported")
    return np.promote_types(x.dtype, kernel.dtype)


def _long_axes(x: Array, kernel: Array, axes: Any) -> list[int]:
    """Those that need a transform. Along an axis of length 1, a convolution is a product."""
    axes = [normal_axis(a, x.ndim) for a in (range(x.ndim) if axes is None else axes if is_sequence(axes) else [axes])]
    if not 0 < len(axes) == len(set(axes)):
        raise ArgumentError(f"the axes of a convolution must be distinct, and at least one, but are {axes}")
    return [axis for axis in axes if x.shape[axis] != 1 and kernel.shape[axis] != 1]


def _arranged(x: Array, kernel: Array, mode: Any, axes: Sequence[int]) -> tuple[Array, Array, Part]:
    """The operands, with the larger one first if the mode is "valid", and the part of the result that it asks for."""
    one_of("mode", mode, ("full", "same", "valid"))
    trace = trace_for(x, kernel)

    def covers(x: Array, kernel: Array) -> bool:
        return all(holds(x._spec.shape[axis] >= kernel._spec.shape[axis], trace) for axis in axes)

    if mode == "valid" and not covers(x, kernel):
        if not covers(kernel, x):
            raise ArgumentError('for mode="valid", one array must be at least as large as the other along every axis')
        x, kernel = kernel, x
    part: list[tuple[Extent, Extent]] = []
    for axis, (length, width) in enumerate(zip(x._spec.shape, kernel._spec.shape, strict=True)):
        if axis in axes:
            full = length + width - 1
        elif decide(width == 1, trace) or decide(length == 1, trace) or holds(length == width, trace):
            full = width if decide(length == 1, trace) else length
        else:
            raise ArgumentError(f"the shapes {x.shape} and {kernel.shape} do not broadcast along axis {axis}")
        count = length if mode == "same" else length - width + 1 if mode == "valid" and axis in axes else full
        part.append(((full - count) // 2, count))
    return x, kernel, part


def _is_short(extent: Extent, most: Extent, x: Array) -> bool:
    return can_assume(extent <= most, trace_for(x), "the choice of a way to convolve")


def _suits_sums(x: Array, kernel: Array, part: Part) -> bool:
    counts = [product(shape) for shape in (kernel._spec.shape, x._spec.shape, [count for _, count in part])]
    is_small = _is_short(counts[0] * counts[2], _FEW_PRODUCTS, x)
    return is_small or any(_is_short(count, _MOST_SUMMED * x.ndim, x) for count in counts)


def _by_sums(x: Array, kernel: Array, part: Part, mode: str) -> Array:
    # Each element costs a product for each of the kernel's, so that should be the smaller, unless both are small.
    if mode == "full" and not _is_short(product(kernel._spec.shape), product(x._spec.shape) + _MOST_SUMMED, x):
        x, kernel = kernel, x
    return convolution.by_sums(x, kernel, part)


def _by_fourier(x: Array, kernel: Array, part: Part, axes: Sequence[int]) -> Array:
    for long, short in ((x, kernel), (kernel, x)) if len(axes) == 1 else ():
        if _is_short(4 * convolution.WIDTHS_PER_BLOCK * short._spec.shape[axes[0]], long._spec.shape[axes[0]], x):
            return convolution.by_blocks(long, short, part, axes[0])
    return convolution.by_transform(x, kernel, part, axes)


def _is_finite(y: Array) -> bool:
    return y.dtype.kind in "iu" or expect(xp.all(xp.isfinite(y)))


def _is_exact(x: Array, kernel: Array, dtype: DType) -> bool:
    """Whether rounding the result of Fourier transforms is sure to give the sums of these integers."""
    bound = abs(cast(x, FLOAT64)).max() * abs(cast(kernel, FLOAT64)).sum()
    return bool(bound <= min(2.0**44, np.iinfo(dtype).max))


def _only_signal_is_not_finite(x: Array, kernel: Array, mode: str, method: str) -> bool:
    """Whether SciPy too takes sums of products, and none of them is of a margin and a number that is not finite."""
    from scipy import signal

    if method == "auto" and x.dtype.kind in "fc" and kernel.dtype.kind in "fc":
        shapes = [tuple(map(int, operand.shape)) for operand in (x, kernel)]
        method = signal.choose_conv_method(*[np.broadcast_to(0.0, shape) for shape in shapes], mode)
    return (
        method == "direct" and kernel.size <= x.size and _is_finite(cast(kernel, np.promote_types(kernel.dtype, "f")))
    )


@implements("scipy.signal.lfilter")
def lfilter(b: Any, a: Any, x: Any, axis: Any = -1, zi: Any = None) -> Any:
    b, a, x = with_rank(array_of(b), 1), with_rank(array_of(a), 1), array_of(x)
    dtype = _filter_dtype("lfilter", b, a, x, zi)
    if not a.ndim == b.ndim == 1 or is_empty(a) or is_empty(b):
        raise ArgumentError("the coefficients of lfilter must be vectors that are not empty")
    b, a, x, axis = cast(b, dtype), cast(a, dtype), cast(x, dtype), normal_axis(axis, x.ndim)
    (ahead,), (back,) = b._spec.shape, a._spec.shape
    taps = larger(ahead, back, guards_of(b._value, a._value))
    state = xp.zeros((*x.shape[:axis], public(taps - 1, trace_for(x)), *x.shape[axis + 1 :]), dtype=dtype)
    if zi is not None:
        given = array_of(zi, dtype)
        if given.ndim != x.ndim or given.shape[axis] != state.shape[axis]:
            raise refuse("scipy.signal.lfilter needs a zi with the axes of x, and one element for each delay")
        state = broadcast_to(given, state.shape)
    if a.shape[0] == 1:
        y, last = _without_feedback(b / a[0], x, axis, None if zi is None else state)
    else:
        if not expect(a[0] != 0):
            raise refuse("scipy.signal.lfilter needs a[0] to differ from 0")
        b, a = (extended(z, [(0, taps - count)]) / a[0] for z, count in ((b, ahead), (a, back)))
        y, last = RecursiveFilter(axis)(b[None], a[None, 1:], x, state[..., None])
        last = copy_in_order(last[..., 0])
    return y if zi is None else (y, last)


def _without_feedback(b: Array, x: Array, axis: int, state: Array | None) -> tuple[Array, Array]:
    """SciPy convolves each line, and gives views of an array in which `axis` is the innermost."""
    lines, length = moveaxis(x, axis, -1), x.shape[axis]
    *others, steps = lines._spec.shape
    part = [*[(0, count) for count in others], (0, steps + b._spec.shape[0] - 1)]
    if not _is_finite(b):
        raise refuse("scipy.signal.lfilter is not supported for coefficients that are not finite")
    full = convolution.by_sums(lines, along(b, x.ndim - 1, x.ndim), part)
    if state is not None:
        full[..., : b.shape[0] - 1] += moveaxis(state, axis, -1)
    return moveaxis(full[..., :length], -1, axis), moveaxis(full[..., length:], -1, axis)


@implements("scipy.signal.sosfilt")
def sosfilt(sos: Any, x: Any, axis: Any = -1, zi: Any = None) -> Any:
    sos, x = with_rank(array_of(sos), 2), array_of(x)
    dtype = _filter_dtype("sosfilt", sos, sos, x, zi)
    if sos.ndim != 2 or sos.shape[1] != 6 or is_empty(sos):
        raise refuse("scipy.signal.sosfilt needs a row of 6 coefficients for each section")
    require(sos[:, 3] == 1, "sos[:, 3] should be all ones")
    sos, axis = cast(sos, dtype), normal_axis(axis, x.ndim)
    zeros = xp.zeros((sos.shape[0], *x.shape[:axis], 2, *x.shape[axis + 1 :]), dtype=dtype)
    state = zeros if zi is None else array_of(zi, dtype)
    if not same_shape(state, zeros._spec.shape):
        raise ArgumentError(f"zi must have the shape {zeros.shape}, not {state.shape}")
    lines, state = moveaxis(cast(x, dtype), axis, -1), moveaxis(state, (axis + 1, 0), (-2, -1))
    y, last = RecursiveFilter(x.ndim - 1)(sos[:, :3], sos[:, 4:], lines, state)
    y = moveaxis(y, -1, axis)
    return y if zi is None else (y, moveaxis(copy_in_order(last.mT), (-2, -1), (0, axis + 1)))


def _filter_dtype(name: str, b: Array, a: Array, x: Array, zi: Any) -> DType:
    dtype = np.result_type(b.dtype, a.dtype, x.dtype, *([] if zi is None else [array_of(zi).dtype]))
    if dtype.char not in "fdFD" or not x.ndim or is_empty(x):
        raise refuse(f"scipy.signal.{name} is not supported for {dtype}, or for a signal that is empty or a number")
    return dtype
