"""Functions that rearrange, join and repeat arrays. What is a view in NumPy is a view here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorbackend.array_api.dispatch import standard
from tensorbackend.errors import ArgumentError, DTypeError, ShapeError
from tensorbackend.ops.views import Broadcast, Concatenate, Slice
from tensorbackend.program.sizes import Extent, maximum, product
from tensorbackend.tracing import layout
from tensorbackend.tracing.apply import apply, trace_of, unshared
from tensorbackend.tracing.array import Array, Kind, unchanged, wrap
from tensorbackend.tracing.convert import as_array, cast, operand_of
from tensorbackend.tracing.layout import (
    arranged,
    failure,
    in_order,
    laid_out,
    memory_order,
    normal_axes,
    normal_axis,
    trace_for,
)
from tensorbackend.tracing.symint import can_assume, decide, holds, public, shape_of, trace_in
from tensorbackend.tracing.trace import CURRENT, Trace, Value
from tensorbackend.tracing.ufuncs import common_dtype, weak_type
from tensorbackend.tracing.views import reshaped

Axes = int | Sequence[int]


@standard
def broadcast_arrays(*arrays: Array) -> tuple[Array, ...]:
    """Views of the arrays that all have one shape. Those that are repeated are read-only."""
    given = [x if (x := as_array(item))._kind is Kind.ARRAY else layout.copy(x) for item in arrays]
    shape = layout.broadcast_shape(given, "broadcast_arrays")
    return tuple([layout.broadcast_to(x, shape, "broadcast_arrays", trace_for(*given)) for x in given])


def broadcast_shapes(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that arrays of these shapes broadcast to."""
    extents = [shape_of(shape) for shape in shapes]
    trace = CURRENT.get() or trace_in(shapes)
    if not all(holds(extent >= 0, trace, "a length") for shape in extents for extent in shape):
        raise ShapeError("negative dimensions are not allowed")
    joined = layout.join_shapes(extents, trace, "broadcast_shapes")
    if joined is None:
        raise ShapeError(f"shapes {', '.join(map(str, shapes))} cannot be broadcast to a single shape")
    return tuple([public(extent, trace) for extent in joined])


@standard
def broadcast_to(x: Array, /, shape: tuple[int, ...]) -> Array:
    """A read-only view of `x`, repeated to `shape`."""
    stretched = layout.broadcast_to(as_array(x), shape_of(shape), trace=trace_in(shape))
    view = arranged(stretched, range(stretched.ndim))
    view._writeable = False
    return view


@standard
def concat(arrays: Sequence[Array], /, *, axis: int | None = 0) -> Array:
    """The arrays joined along an axis that they have; for None, flattened and then joined."""
    items = [x if weak_type(x) else as_array(x) for x in arrays]
    if not items:
        raise ArgumentError("need at least one array to concatenate")
    dtype = common_dtype(*items)

    def alone(number: int) -> Any:
        return np.concatenate([np.zeros(0, dtype), number], None)[0]

    given = [operand_of(x, dtype, alone) if weak_type(x) else x for x in items]
    if axis is None:
        given, axis = [flattened(x) for x in given], 0
    if not given[0].ndim or any(x.ndim != given[0].ndim for x in given):
        raise failure(ShapeError("needs arrays with one number of axes, and at least one axis"), "concat", *given)
    axis = normal_axis(axis, given[0].ndim)
    order = memory_order(*given)
    return laid_out(apply(Concatenate(order.index(axis)), *[in_order(cast(x, dtype), order) for x in given]), order)


@standard
def expand_dims(x: Array, /, axis: Axes) -> Array:
    """A view with new axes of length 1, at those positions of the result."""
    x = as_array(x)
    rank = x.ndim + (len(axis) if isinstance(axis, tuple | list) else 1)
    new, old = normal_axes(_not_none(axis), rank), iter(range(x.ndim))
    return arranged(x, [None if position in new else next(old) for position in range(rank)])


@standard
def flip(x: Array, /, *, axis: Axes | None = None) -> Array:
    """A view with those axes reversed; by default, all."""
    x = as_array(x)
    axes = normal_axes(axis, x.ndim)
    return x[tuple([slice(None, None, -1 if position in axes else 1) for position in range(x.ndim)])]


@standard
def moveaxis(x: Array, source: Axes, destination: Axes, /) -> Array:
    """A view with the axes `source` at the positions `destination`, and the others in their order."""
    x = as_array(x)
    sources, destinations = normal_axes(_not_none(source), x.ndim), normal_axes(_not_none(destination), x.ndim)
    if len(sources) != len(destinations):
        raise failure(ShapeError(f"cannot move axes {sources} to {destinations}: their numbers differ"), "moveaxis", x)
    moved = dict(zip(destinations, sources, strict=True))
    others = (axis for axis in range(x.ndim) if axis not in sources)
    return permute_dims(
        x, tuple([moved[position] if position in moved else next(others) for position in range(x.ndim)])
    )


@standard
def permute_dims(x: Array, /, axes: tuple[int, ...]) -> Array:
    """A view whose axis i is axis `axes[i]` of `x`."""
    x = as_array(x)
    order = normal_axes(_not_none(axes), x.ndim)
    if len(order) != x.ndim:
        raise failure(ShapeError(f"axes {order} don't match array"), "permute_dims", x)
    return arranged(x, order) if x._kind is Kind.ARRAY else unchanged(x)


@standard
def reshape(x: Array, /, shape: tuple[int, ...], *, copy: bool | None = None) -> Array:
    """The elements of `x`, in row-major order, with another shape, one of whose lengths may be -1.

    It is a view if the layout of `x` allows; `copy=False` raises `ValueError` if it does not.
    """
    x, extents = as_array(x), shape_of(shape)
    if not extents and x._kind is not Kind.ARRAY:
        return unchanged(x)
    return layout.reshape(joined_to(x, trace_in(shape)), extents, copy=copy)


@standard
def roll(x: Array, /, shift: Axes, *, axis: Axes | None = None) -> Array:
    """A copy moved `shift` places along `axis`, coming round at the end. With no axis, it moves as if flat."""
    x = joined_to(as_array(x), trace_in(shift))
    if axis is None:
        return layout.reshape(roll(flattened(x), shift, axis=0), x._spec.shape)
    # Unlike elsewhere an axis may come twice, and then its shifts add up.
    axes = [normal_axis(each, x.ndim) for each in (axis if np.ndim(axis) else [axis])]  # type: ignore[union-attr]
    if getattr(shift, "ndim", 0) > 1:
        raise failure(ShapeError("the shifts must be a number or a vector"), "roll", x)
    shifts = shape_of(shift)
    if len(axes) != len(shifts) and 1 not in (len(axes), len(shifts)):
        raise failure(ShapeError(f"got {len(shifts)} shifts for {len(axes)} axes"), "roll", x)
    order = memory_order(x)
    value = unshared(in_order(x, order))
    for each, places in zip(axes * len(shifts), shifts * len(axes) if len(shifts) == 1 else shifts, strict=False):
        value = _rolled(value, order.index(each), places)
    return laid_out(value, order) if x.ndim else wrap(value)


@standard
def squeeze(x: Array, /, axis: Axes) -> Array:
    """A view without those axes, which must have length 1."""
    x = as_array(x)
    shape, trace = x._spec.shape, trace_for(x)
    if axis is None:
        axis = [position for position, extent in enumerate(shape) if decide(extent == 1, trace)]
    axes = reduction_axes(axis, x.ndim)
    if not all(holds(shape[each] == 1, trace, "squeeze") for each in axes):
        raise failure(ShapeError("cannot select an axis to squeeze out which has size not equal to one"), "squeeze", x)
    return arranged(x, [each for each in range(x.ndim) if each not in axes]) if axes else unchanged(x)


@standard
def stack(arrays: Sequence[Array], /, *, axis: int = 0) -> Array:
    """Arrays of one shape, joined along a new axis."""
    return concat(layers(arrays, axis), axis=axis)


def layers(arrays: Sequence[Array], axis: int) -> list[Array]:
    """Arrays of one shape, each with the new axis along which they are to be stacked."""
    given = [as_array(x) for x in arrays]
    if not given:
        raise ArgumentError("need at least one array to stack")
    if any(x.ndim != given[0].ndim for x in given):
        raise failure(ShapeError("all input arrays must have the same shape"), "stack", *given)
    return [expand_dims(x, normal_axis(axis, x.ndim + 1)) for x in given]


@standard
def tile(x: Array, repetitions: tuple[int, ...], /) -> Array:
    """Copies of `x` side by side, so many along each axis. The shorter of the two is padded with leading 1s."""
    x, counts = joined_to(as_array(x), trace_in(repetitions)), shape_of(repetitions)
    x = arranged(x, [*[None] * (len(counts) - x.ndim), *range(x.ndim)])
    if all(count == 1 for count in counts):
        return layout.copy(x)
    value = x._value
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        value = repeated(value, axis, count, whole=True)
    return wrap(unshared(value))


@standard
def unstack(x: Array, /, *, axis: int = 0) -> tuple[Array, ...]:
    """The views of `x` at each position of an axis. A trace is then good for that axis's length alone."""
    x = as_array(x)
    if not x.ndim:
        raise failure(ShapeError("needs at least one axis"), "unstack", x)
    return tuple(moveaxis(x, axis, 0))


def along(vector: Array, axis: int, rank: int) -> Array:
    """A view of `vector` as that axis among `rank`; the others have length 1."""
    return arranged(vector, [0 if position == axis else None for position in range(rank)])


def flattened(x: Array) -> Array:
    """The elements of `x` as a vector, only to be read: it is neither a view that follows writes nor a copy."""
    return wrap(reshaped(x._value, (product(x._spec.shape),)))


def joined_to(x: Array, trace: Trace | None) -> Array:
    """`x` as an array of `trace`. Only a `ProgramBuilder`'s trace needs this, since it is never the current one."""
    return x if trace is None or trace_for(x) is not None else wrap(trace.adopt(x._value))


def reduction_axes(axes: Axes | None, ndim: int) -> tuple[int, ...]:
    """As `normal_axes`, but a 0-d array may be asked for axis 0 or -1, as in NumPy's reductions."""
    return () if not ndim and isinstance(axes, int | np.integer) and axes in (0, -1) else normal_axes(axes, ndim)


def repeated(value: Value, axis: int, count: Extent, *, whole: bool) -> Value:
    """`value` with the whole of an axis, or else each element of it, `count` times over. It may share memory."""
    if not holds(count >= 0, trace_of([value]), "a number of repeats"):
        raise ShapeError("negative dimensions are not allowed")
    if count == 1:
        return value
    shape, place = value.spec.shape, axis if whole else axis + 1
    spread = apply(
        Broadcast((*shape[:place], count, *shape[place:])), reshaped(value, (*shape[:place], 1, *shape[place:]))
    )
    return reshaped(spread, (*shape[:axis], shape[axis] * count, *shape[axis + 1 :]))


def section(value: Value, axis: int, start: Extent, length: Extent) -> Value:
    """`length` elements along one axis, which must lie inside it."""
    shape, rank = value.spec.shape, value.spec.ndim
    starts = tuple([start if position == axis else 0 for position in range(rank)])
    return apply(Slice(starts, (1,) * rank, (*shape[:axis], length, *shape[axis + 1 :])), value)


def _rolled(value: Value, axis: int, shift: Extent) -> Value:
    length, trace = value.spec.shape[axis], trace_of([value])
    # One guard spares a stencil's sizes the remainder.
    if isinstance(shift, int) and can_assume(length >= abs(shift), trace, "roll"):
        tail = shift if shift >= 0 else length + shift
    else:
        tail = shift % maximum(length, 1)
    if tail == 0:
        return value
    return apply(Concatenate(axis), section(value, axis, length - tail, tail), section(value, axis, 0, length - tail))


def _not_none(axes: Any) -> Any:
    if axes is None:
        raise DTypeError("an axis must be an integer, not None")
    return axes
