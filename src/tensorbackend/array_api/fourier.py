"""What the standard's, NumPy's and SciPy's spellings of the Fourier transforms share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorbackend.errors import ArgumentError, DTypeError
from tensorbackend.ops.fft import OPPOSITE, Fft, InverseRealFft, RealFft
from tensorbackend.ops.views import Slice, Update
from tensorbackend.program.dtypes import DTYPES, FLOAT64
from tensorbackend.program.sizes import Extent
from tensorbackend.tracing.apply import apply, guards_of
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.convert import as_array, cast, filled
from tensorbackend.tracing.layout import failure, in_order, laid_out, memory_order, normal_axis
from tensorbackend.tracing.symint import extent_of, holds, smaller, trace_in
from tensorbackend.tracing.trace import Trace, Value

AxisTransform = tuple[int, Any]
"""An axis and the number of points along it; None for the default."""


def complex_transform(x: Array, steps: Sequence[AxisTransform], norm: str | None, *, inverse: bool) -> Array:
    """The last step comes first. With none, `x` itself."""
    if not steps:
        return x
    axes = [normal_axis(axis, x.ndim) for axis, _ in steps]
    if len(set(axes)) < len(axes):
        return complex_transform(
            complex_transform(x, steps[1:], norm, inverse=inverse), steps[:1], norm, inverse=inverse
        )
    order = memory_order(x)
    value = in_order(_as_complex(x), order)
    for axis, (_, n) in zip(axes, steps, strict=True):
        value = resized(value, order.index(axis), _points(x, n, x._spec.shape[axis]), trace_in(x, n))
    return laid_out(apply(Fft(tuple(map(order.index, axes)), inverse, checked_norm(norm)), value), order)


def from_real(x: Array, axis: int, n: Any, norm: str | None) -> Array:
    axis, order = normal_axis(axis, x.ndim), memory_order(x)
    if x.dtype.kind == "c":
        raise failure(DTypeError("needs real input"), "rfft", x)
    value = in_order(cast(x, np.promote_types(x.dtype, np.float32) if x.dtype.kind == "f" else FLOAT64), order)
    value = resized(value, order.index(axis), _points(x, n, x._spec.shape[axis]), trace_in(x, n))
    return laid_out(apply(RealFft(order.index(axis), checked_norm(norm)), value), order)


def to_real(x: Array, axis: int, n: Any, norm: str | None) -> Array:
    axis, order = normal_axis(axis, x.ndim), memory_order(x)
    length = _points(x, n, 2 * (x._spec.shape[axis] - 1))
    value = resized(in_order(_as_complex(x), order), order.index(axis), length // 2 + 1, trace_in(x, n))
    op = InverseRealFft(order.index(axis), length, checked_norm(norm))
    real = laid_out(apply(op, value, trace=trace_in(n)), order)
    return cast(real, x.dtype) if x.dtype == np.float16 else real


def steps_of(x: Array, s: Any, axes: Any) -> list[AxisTransform]:
    """From the arguments of a transform along several axes. A length of -1 is that of the input."""
    if axes is None:
        axes = range(-(x.ndim if s is None else len(s)), 0)
    axes = [normal_axis(axis, x.ndim) for axis in axes]
    if s is None:
        return [(axis, None) for axis in axes]
    if len(s) != len(axes):
        raise ArgumentError(f"Shape and axes have different lengths: {len(s)} and {len(axes)}")
    is_whole = [n is not None and not holds(extent_of(n) != -1, trace_in(n)) for n in s]
    return [(axis, x.shape[axis] if whole else n) for axis, n, whole in zip(axes, s, is_whole, strict=True)]


def checked_norm(norm: str | None) -> str:
    if norm is not None and norm not in OPPOSITE:
        raise ArgumentError(f'Invalid norm value {norm}; should be "backward", "ortho" or "forward".')
    return norm or "backward"


def _as_complex(x: Array) -> Array:
    return cast(x, DTYPES["complex64" if x.dtype.char in "efF" else "complex128"])


def _points(x: Array, n: Any, default: Extent) -> Extent:
    points = default if n is None else extent_of(n)
    if not holds(points >= 1, trace_in(x, n), "a Fourier transform"):
        raise failure(ArgumentError("Invalid number of FFT data points: there must be at least one"), "fft", x)
    return points


def resized(value: Value, axis: int, length: Extent, trace: Trace | None) -> Value:
    """Cropped or padded with zeros, without a guard on which."""
    shape, guards = value.spec.shape, trace.guards if trace else guards_of(value)
    starts, steps = (0,) * len(shape), (1,) * len(shape)
    kept = smaller(shape[axis], length, guards)
    if not guards._prove(kept == shape[axis]):
        value = apply(Slice(starts, steps, (*shape[:axis], kept, *shape[axis + 1 :])), value, trace=trace)
    if guards._prove(kept == length):
        return value
    zeros = filled((*shape[:axis], length, *shape[axis + 1 :]), as_array(0, value.spec.dtype)._value, trace)
    return apply(Update(starts, steps), zeros._value, value)
