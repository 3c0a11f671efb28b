"""The same elements in another arrangement. These are views wherever NumPy's are."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np

from tensorbackend import array_api as xp
from tensorbackend.array_api.manipulation import flattened
from tensorbackend.errors import ArgumentError, AxisError, DTypeError, ShapeError
from tensorbackend.numpy_api.arguments import (
    MISSING,
    array_of,
    axes_in_order,
    is_sequence,
    on_axis,
    order_letter,
)
from tensorbackend.numpy_api.conversion import with_rank
from tensorbackend.program.sizes import product
from tensorbackend.tracing import layout
from tensorbackend.tracing.array import Array, implements
from tensorbackend.tracing.convert import as_array
from tensorbackend.tracing.layout import arranged, failure, normal_axes, normal_axis, trace_for
from tensorbackend.tracing.once import before_warning
from tensorbackend.tracing.symint import SymInt, extent_of, holds, public, smaller
from tensorbackend.tracing.ufuncs import weak_type
from tensorbackend.tracing.views import Overlapping, Stretched

implements("broadcast_shapes")(xp.broadcast_shapes)
implements("matrix_transpose")(xp.matrix_transpose)
implements("unstack")(xp.unstack)


def _operand(a: Any) -> Array:
    """Where NumPy calls a method, its own scalars stay scalars and Python's become arrays."""
    return array_of(a) if weak_type(a) or type(a) is bool else as_array(a)


def _unpacked(given: tuple[Any, ...]) -> Any:
    """A method takes `(2, 3)` or `2, 3`."""
    return given[0] if len(given) == 1 else given


@implements("reshape")
def reshape(
    a: Any, shape: Any = MISSING, order: Any = "C", *, newshape: Any = MISSING, copy: bool | None = None
) -> Array:
    # Not every release has these keywords.
    if newshape is not MISSING:
        before_warning()
        np.reshape(0, newshape=())  # type: ignore[call-overload]
    if copy is not None:
        np.zeros(1).reshape(1, copy=copy)
    if (shape is MISSING) == (newshape is MISSING):
        raise DTypeError("reshape() takes exactly one shape")
    x, letter = _operand(a), order_letter(order, "C", "CFA")
    shape = newshape if shape is MISSING else shape
    lengths = tuple(shape) if is_sequence(shape) else (shape,)
    if letter == "F" or axes_in_order(x, letter) != tuple(range(x.ndim)):
        return transpose(xp.reshape(transpose(x), lengths[::-1], copy=copy))
    return xp.reshape(x, lengths, copy=copy)


@implements("ndarray.reshape")
def _reshape_method(x: Array, /, *shape: Any, order: Any = "C", copy: bool | None = None) -> Array:
    if not shape:
        raise DTypeError("reshape() takes exactly 1 argument (0 given)")
    return reshape(x, _unpacked(shape), order, copy=copy)


@implements("ravel")
def ravel(a: Any, order: Any = "C") -> Array:
    x = _in_reading_order(array_of(a), order)
    return layout.reshape(x, (product(x._spec.shape),), copy=not layout.is_contiguous(x))


@implements("ndarray.flatten")
def flatten(x: Array, /, order: Any = "C") -> Array:
    return layout.copy(flattened(_in_reading_order(x, order)))


def _in_reading_order(x: Array, order: Any) -> Array:
    letter = order_letter(order, "C")
    return arranged(x, layout.memory_order(x) if letter == "K" else axes_in_order(x, letter))


@implements("transpose")
def transpose(a: Any, axes: Any = None) -> Array:
    x = _operand(a)
    return x.T if axes is None else xp.permute_dims(x, axes)


@implements("ndarray.transpose")
def _transpose_method(x: Array, /, *axes: Any) -> Array:
    return transpose(x, _unpacked(axes) if axes else None)


@implements("swapaxes")
def swapaxes(a: Any, axis1: Any, axis2: Any) -> Array:
    x = array_of(a)
    axes, first, second = list(range(x.ndim)), normal_axis(axis1, x.ndim), normal_axis(axis2, x.ndim)
    axes[first], axes[second] = second, first
    return arranged(x, axes)


@implements("moveaxis")
def moveaxis(a: Any, source: Any, destination: Any) -> Array:
    return xp.moveaxis(array_of(a), source, destination)


@implements("rollaxis")
def rollaxis(a: Any, axis: Any, start: int = 0) -> Array:
    x = array_of(a)
    if not -x.ndim <= start <= x.ndim:
        raise AxisError(f"start must be from {-x.ndim} to {x.ndim}, but got {start}")
    axis, start = normal_axis(axis, x.ndim), start + x.ndim if start < 0 else start
    return moveaxis(x, axis, start - 1 if axis < start else start)


@implements("squeeze")
def squeeze(a: Any, axis: Any = None) -> Array:
    return xp.squeeze(_operand(a), axis)


@implements("expand_dims")
def expand_dims(a: Any, axis: Any) -> Array:
    return xp.expand_dims(array_of(a), axis)


def _each(arrays: list[Array]) -> Any:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


@implements("atleast_1d")
def atleast_1d(*arys: Any) -> Any:
    return _each([with_rank(array_of(a), 1) for a in arys])


@implements("atleast_2d")
def atleast_2d(*arys: Any) -> Any:
    return _each([with_rank(array_of(a), 2) for a in arys])


@implements("atleast_3d")
def atleast_3d(*arys: Any) -> Any:
    return _each([x if x.ndim >= 3 else with_rank(x, 2)[:, :, None] for x in map(array_of, arys)])


@implements("broadcast_to")
def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Array:
    return xp.broadcast_to(array, shape)


@implements("broadcast_arrays")
def broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Array, ...]:
    sources = [array_of(x) for x in args]
    return tuple([_as_writeable(*pair) for pair in zip(xp.broadcast_arrays(*sources), sources, strict=True)])


def _as_writeable(view: Array, source: Array) -> Array:
    """Unlike `broadcast_to`, NumPy leaves these views as writeable as their sources."""
    if view is source or not view._view or type(last := view._view[-1]) is not Stretched:
        return view
    steps = (*view._view[:-1], Overlapping(last.shape, last.repeated))
    return Array(view._storage, steps, view._spec, writeable=source._writeable)


@implements("flip")
def flip(m: Any, axis: Any = None) -> Array:
    return xp.flip(m, axis=axis)


@implements("flipud")
def flipud(m: Any) -> Array:
    return flip(m, 0)


@implements("fliplr")
def fliplr(m: Any) -> Array:
    return flip(m, 1)


@implements("rot90")
def rot90(m: Any, k: Any = 1, axes: Any = (0, 1)) -> Array:
    x = array_of(m)
    if len(pair := normal_axes(axes, x.ndim)) != 2:
        raise ArgumentError("len(axes) must be 2")
    turns = int(k % 4)
    flipped = flip(x, [(), pair[1], pair, pair[0]][turns])
    return swapaxes(flipped, *pair) if turns % 2 else flipped


@implements("array_split")
def array_split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Array]:
    x = array_of(ary)
    length = x.shape[axis]
    if is_sequence(indices_or_sections):
        cuts = list(indices_or_sections)
    elif (count := int(indices_or_sections)) <= 0:
        raise ArgumentError("number sections must be larger than 0")
    else:
        # The first `extra` pieces are one longer.
        each, extra = length // count, length % count
        cuts = [i * each + _smaller(extra, i) for i in range(1, count)]
    return _pieces(x, axis, [0, *cuts, length])


def _smaller(a: Any, b: int) -> int:
    if type(a) is not SymInt:
        return min(a, b)
    return public(smaller(a._extent, b, a._trace.guards), a._trace)


def _pieces(x: Array, axis: Any, cuts: list[Any]) -> list[Array]:
    return [x[on_axis(normal_axis(axis, x.ndim), slice(start, stop))] for start, stop in pairwise(cuts)]


@implements("split")
def split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Array]:
    x = array_of(ary)
    if is_sequence(indices_or_sections) or (count := int(indices_or_sections)) < 0:
        return array_split(x, indices_or_sections, axis)
    if not holds(extent_of(x.shape[axis] % count) == 0, trace_for(x), "split"):
        raise failure(ShapeError("array split does not result in an equal division"), "split", x)
    return _pieces(x, axis, [i * (x.shape[axis] // count) for i in range(count + 1)])


def _split_along(name: str, ary: Any, indices_or_sections: Any, axis: int, least: int) -> list[Array]:
    x = array_of(ary)
    if x.ndim < least:
        raise failure(ShapeError(f"only works on arrays of {least} or more dimensions"), name, x)
    return split(x, indices_or_sections, min(axis, x.ndim - 1))


@implements("vsplit")
def vsplit(ary: Any, indices_or_sections: Any) -> list[Array]:
    return _split_along("vsplit", ary, indices_or_sections, axis=0, least=2)


@implements("hsplit")
def hsplit(ary: Any, indices_or_sections: Any) -> list[Array]:
    return _split_along("hsplit", ary, indices_or_sections, axis=1, least=1)


@implements("dsplit")
def dsplit(ary: Any, indices_or_sections: Any) -> list[Array]:
    return _split_along("dsplit", ary, indices_or_sections, axis=2, least=3)
