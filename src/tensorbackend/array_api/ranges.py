"""Evenly spaced numbers, computed step for step as NumPy computes them, so that they have its bits."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorbackend.array_api.devices import DeviceLike, placed
from tensorbackend.array_api.dispatch import standard
from tensorbackend.array_api.manipulation import along
from tensorbackend.errors import ArgumentError, DTypeError, ShapeError
from tensorbackend.ops.reductions import Max
from tensorbackend.program.dtypes import BOOL, DTYPES, FLOAT64, INT64, DType, DTypeLike, as_dtype
from tensorbackend.program.sizes import Extent
from tensorbackend.tracing.apply import guards_of
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.convert import as_array, cast, iota
from tensorbackend.tracing.layout import trace_for
from tensorbackend.tracing.numbers import as_integer, expect
from tensorbackend.tracing.slicing import not_below_zero
from tensorbackend.tracing.symint import SymInt, extent_of, holds, larger, public, trace_in
from tensorbackend.tracing.trace import Trace, refuse
from tensorbackend.tracing.ufuncs import common_dtype, reduced, select, ufunc


@standard
def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
) -> Array:
    """The numbers from `start`, `step` apart, that come before `stop`. One argument alone is `stop`."""
    start, stop = (0, start) if stop is None else (start, stop)
    given = [as_array(x, FLOAT64 if type(x) is int and abs(x) >= 2**64 else None) for x in (start, stop, step)]
    if any(x.ndim for x in given):
        raise DTypeError("arange takes numbers, not arrays with axes")
    if any(x.dtype.kind == "c" for x in given):
        raise refuse("arange of complex numbers is not supported")
    trace = trace_for(*given)
    dtype = as_dtype(np.result_type(INT64, *[x.dtype for x in given]) if dtype is None else dtype)
    if trace is not None and all(x.dtype.kind in "iu" for x in given) and trace_in(start, stop, step):
        length = _exact_length(extent_of(stop) - extent_of(start), extent_of(step), trace)
    else:
        length = _rounded_length(stop - start, step)
    if dtype == BOOL and not holds(length <= 2, trace):
        raise DTypeError("arange() is only supported for booleans when the result has at most length 2")
    with placed(device):
        return _counted(iota(length, trace), start, step, dtype)


@standard
def linspace(
    start: complex,
    stop: complex,
    /,
    num: int,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    endpoint: bool = True,
) -> Array:
    """`num` evenly spaced numbers from `start` to `stop`, which is the last unless `endpoint` is off."""
    with placed(device):
        return spaced(start, stop, num, endpoint, None if dtype is None else as_dtype(dtype))[0]


def spaced(start: Any, stop: Any, num: int, endpoint: bool, wanted: DType | None) -> tuple[Array, Array]:
    """The samples of `linspace`, along a new first axis if the ends are arrays, and the step between two."""
    count, dtype = extent_of(num), common_dtype(start, stop, 0.0)
    start, stop = as_array(start, dtype), as_array(stop, dtype)
    trace = trace_for(start, stop) or trace_in(num)
    if not holds(count >= 0, trace, "linspace"):
        raise ShapeError(f"Number of samples, {num}, must be non-negative.")
    # With no interval the only sample is the start, and any divisor will do.
    intervals = count - 1 if endpoint else count
    divisor = public(larger(intervals, 1, trace.guards) if trace else max(intervals, 1), trace)
    span = stop - start
    step = span / divisor
    index = along(iota(count, trace), 0, span.ndim + 1)
    position = cast(index, dtype)
    underflows = reduced(Max, step == 0, range(step.ndim))
    samples = select(underflows, position / divisor * span, position * step) + start
    samples = select(index == divisor, stop, samples) if endpoint else samples
    if wanted is not None:
        samples = cast(ufunc("floor", samples) if wanted.kind in "iu" else samples, wanted)
    return samples, step


def _exact_length(span: Extent, step: Extent, trace: Trace) -> Extent:
    if not holds(step != 0, trace, "arange"):
        raise ZeroDivisionError("division by zero")
    if not holds(step > 0, trace, "the sign of a step"):
        span, step = -span, -step
    return (not_below_zero(span, trace.guards) + step - 1) // step


def _rounded_length(span: Any, step: Any) -> Extent:
    steps = span / step
    if type(steps) is Array:
        steps = as_array(steps, FLOAT64)
    fits = np.abs(steps) < np.float64(2**63)
    if not (expect(fits) if type(fits) is Array else fits):
        raise ArgumentError("arange: cannot compute length")
    # A step so long that the quotient underflows still leaves room for the start.
    vanished = (steps == 0) & np.not_equal(span, 0) & ~np.signbit(steps)
    length = np.maximum(np.ceil(steps), vanished)
    return extent_of(as_integer(length)) if type(length) is Array else int(length)


def _counted(index: Array, start: Any, step: Any, dtype: DType) -> Array:
    """NumPy converts the first two numbers to `dtype`, and goes on by their difference."""
    if type(start) is int and type(step) is int and (start, step) == (0, 1):
        return cast(index, dtype)
    first, second = _element(start, 0, index, dtype), _element(start + step, 1, index, dtype)
    wide = DTYPES["float32"] if dtype in (BOOL, np.float16) else dtype
    rest = cast(cast(first, wide) + cast(index, wide) * (cast(second, wide) - cast(first, wide)), dtype)
    return rest if dtype.kind in "iub" else select(index == 0, first, select(index == 1, second, rest))


def _element(number: Any, position: int, index: Array, dtype: DType) -> Array:
    """`number` as `dtype`. It has to fit an integer dtype, but only if the range reaches `position`."""
    if dtype.kind not in "iu" or (dtype == INT64 and type(number) is SymInt):
        return as_array(number, dtype)
    is_free = type(number) is int and np.iinfo(dtype).min <= number <= np.iinfo(dtype).max
    if not is_free and guards_of(index._value)._decide(index._spec.shape[0] > position, "arange") is False:
        return as_array(0, dtype)
    return as_array(as_integer(number) if type(number) is Array else number, dtype)
