"""Functions that pick elements by position."""

from __future__ import annotations

from typing import Any

from tensorbackend.array_api import statistics
from tensorbackend.array_api.creation import full
from tensorbackend.array_api.dispatch import standard
from tensorbackend.array_api.manipulation import along, flattened, joined_to, repeated
from tensorbackend.errors import DTypeError, IndexingError, ShapeError
from tensorbackend.ops.checks import Require
from tensorbackend.ops.indexing import Gather, Scatter
from tensorbackend.ops.views import inverse
from tensorbackend.program.dtypes import INT64
from tensorbackend.tracing.apply import apply, unshared
from tensorbackend.tracing.array import Array, result, wrap
from tensorbackend.tracing.convert import as_array, cast, iota
from tensorbackend.tracing.indexing import checked_index
from tensorbackend.tracing.layout import (
    broadcast_to,
    failure,
    in_order,
    join_shapes,
    laid_out,
    memory_order,
    normal_axis,
    reshape,
    trace_for,
)
from tensorbackend.tracing.symint import extent_of, holds, public, trace_in
from tensorbackend.tracing.ufuncs import weak_type
from tensorbackend.tracing.views import transposed

_BAD_REPEATS = "repeats may not contain negative values, or add up to more than an array can hold"


@standard
def take(x: Array, indices: Array, /, *, axis: int | None = None) -> Array:
    """The elements at `indices` along `axis`; with no axis, of `x` flattened. One out of range raises `IndexError`."""
    x, axis = one_axis(as_array(x), axis)
    return taken(x, checked_index(_integers(indices, "take"), axis, x), axis)


@standard
def take_along_axis(x: Array, indices: Array, /, *, axis: int = -1) -> Array:
    """From each line of `x` along `axis`, the elements at that line of `indices`. The other axes broadcast."""
    x, indices = as_array(x), as_array(indices)
    axis, trace = normal_axis(axis, x.ndim), trace_for(x, indices)
    if indices.dtype.kind not in "iu":
        raise failure(IndexingError("indices must be an integer array"), "take_along_axis", x, indices)
    if indices.ndim != x.ndim:
        raise failure(ShapeError("needs as many axes in the indices as in the array"), "take_along_axis", x, indices)
    lines = (*x._spec.shape[:axis], 1, *x._spec.shape[axis + 1 :])
    shape = join_shapes([lines, indices._spec.shape], trace, "take_along_axis")
    if shape is None:
        raise failure(IndexingError("the other axes could not be broadcast together"), "take_along_axis", x, indices)
    positions = [
        checked_index(indices, axis, x) if each == axis else along(iota(extent, trace), each, x.ndim)
        for each, extent in enumerate(lines)
    ]
    stretched = [broadcast_to(index, shape, "take_along_axis", trace) for index in positions]
    order = tuple(range(x.ndim)) if x._value.side == "device" else memory_order(stretched[axis])
    return laid_out(apply(Gather(), x._value, *[in_order(index, order) for index in stretched]), order)


@standard
def repeat(x: Array, repeats: int | Array, /, *, axis: int | None = None) -> Array:
    """Each element along `axis` so many times in a row: one number for all, or one each. With no axis, as if flat."""
    x, axis = one_axis(joined_to(as_array(x), trace_in(repeats)), axis)
    if weak_type(repeats) is not int:
        counts, length = _integers(repeats, "repeat"), x._spec.shape[axis]
        if counts.ndim > 1:
            raise failure(ShapeError("repeats must be a number or a vector"), "repeat", x, counts)
        if counts._spec.shape not in ((), (1,)):
            each = broadcast_to(counts, (length,), "repeat", trace_for(x))
            return taken(x, _owners(each), axis)
        repeats = reshape(counts, ())
    return wrap(unshared(repeated(x._value, axis, extent_of(repeats), whole=False)))


def one_axis(x: Array, axis: int | None) -> tuple[Array, int]:
    """`x`, only to be read, and `axis` counted from 0. As in NumPy, it is flattened if 0-d or given no axis."""
    x = flattened(x) if axis is None or not x.ndim else x
    return x, normal_axis(0 if axis is None else axis, x.ndim)


def taken(x: Array, positions: Array, axis: int) -> Array:
    """`take` for int64 positions that need no check. One outside the axis reads as 0."""
    front = transposed(x._value, (axis, *range(axis), *range(axis + 1, x.ndim)))
    value, rank = apply(Gather(), front, positions._value), positions.ndim
    if not (axis and rank):
        return result(value)
    order = (*range(axis, axis + rank), *range(axis), *range(axis + rank, value.spec.ndim))
    return wrap(unshared(transposed(value, inverse(order))))


def _owners(counts: Array) -> Array:
    """Each position of `counts`, as many times as it says."""
    ends = statistics.cumulative_sum(counts)
    is_sound = statistics.all((counts >= 0) & (ends >= 0))
    apply(Require("value", _BAD_REPEATS), is_sound._value)
    trace, total = trace_for(counts), extent_of(statistics.sum(counts))
    if not holds(total >= 0, trace, "repeat"):
        raise failure(ShapeError(_BAD_REPEATS), "repeat", counts)
    # The owner of a place is the number of runs that have ended by then.
    none, one = full(public(total, trace), 0), full(counts.shape, 1)
    return statistics.cumulative_sum(wrap(apply(Scatter("sum"), none._value, one._value, ends._value)))


def _integers(given: Any, name: str) -> Array:
    # NumPy converts Python's data, such as an empty list, straight to integers.
    x = as_array(given, None if hasattr(given, "dtype") else INT64)
    if x.dtype.kind not in "biu":
        raise failure(DTypeError(f"cannot cast {x.dtype} to integers safely"), name, x)
    return cast(x, INT64)
