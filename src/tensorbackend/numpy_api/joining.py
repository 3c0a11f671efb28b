"""Arrays made of other arrays: joined, repeated, rolled, padded, or with parts put in or left out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorbackend import array_api as xp
from tensorbackend.array_api.indexing import one_axis, taken
from tensorbackend.array_api.manipulation import flattened, layers, section
from tensorbackend.errors import ArgumentError, DTypeError, ShapeError
from tensorbackend.numpy_api import reductions
from tensorbackend.numpy_api.arguments import (
    array_of,
    axes_in_order,
    check_cast,
    copy_in_order,
    deliver,
    dtype_of,
    indices_of,
    is_sequence,
    on_axis,
    same_shape,
    unboxed,
)
from tensorbackend.numpy_api.conversion import with_rank
from tensorbackend.numpy_api.creation import linspace
from tensorbackend.numpy_api.quantiles import median
from tensorbackend.numpy_api.shapes import atleast_3d, broadcast_to, moveaxis, reshape
from tensorbackend.program.dtypes import BOOL, INT64
from tensorbackend.program.sizes import product
from tensorbackend.tracing.array import Array, implements, wrap
from tensorbackend.tracing.convert import as_array, as_element, cast, iota
from tensorbackend.tracing.layout import copy, failure, normal_axis, trace_for
from tensorbackend.tracing.slicing import require_in_bounds
from tensorbackend.tracing.symint import SymInt, can_assume, extent_of, holds, shape_of
from tensorbackend.tracing.trace import refuse
from tensorbackend.tracing.ufuncs import common_dtype, select, ufunc, weak_type


def _sequence(arrays: Any) -> list[Any]:
    if not hasattr(arrays, "__getitem__"):
        raise DTypeError("the arrays to join must be passed as a sequence, such as a list or a tuple")
    if not (items := list(arrays)):
        raise ArgumentError("need at least one array to join")
    return items


@implements("concatenate")
def concatenate(
    arrays: Any, /, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    if out is not None and dtype is not None:
        raise DTypeError("concatenate() only takes `out` or `dtype` as an argument, but both were provided")
    items = [x if weak_type(x) else as_array(x) for x in _sequence(arrays)]
    wanted = dtype_of(out.dtype if out is not None else common_dtype(*items) if dtype is None else dtype)
    for x in items:
        check_cast(common_dtype(x, np.zeros((), wanted)) if weak_type(x) else x.dtype, wanted, casting)
    parts = [x if weak_type(x) and dtype is None and out is None else cast(as_array(x), wanted) for x in items]
    return deliver(xp.concat(parts, axis=axis), out, "concatenate")


@implements("stack")
def stack(arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    return concatenate(layers(_sequence(arrays), axis), axis, out, dtype=dtype, casting=casting)


@implements("vstack", "row_stack")
def vstack(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Array:
    return concatenate([with_rank(array_of(x), 2) for x in _sequence(tup)], 0, dtype=dtype, casting=casting)


@implements("hstack")
def hstack(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Array:
    parts = [with_rank(array_of(x), 1) for x in _sequence(tup)]
    return concatenate(parts, 0 if parts[0].ndim == 1 else 1, dtype=dtype, casting=casting)


@implements("dstack")
def dstack(tup: Any) -> Array:
    return concatenate([atleast_3d(x) for x in _sequence(tup)], 2)


@implements("column_stack")
def column_stack(tup: Any) -> Array:
    return concatenate([x if x.ndim >= 2 else with_rank(x, 2).T for x in map(array_of, _sequence(tup))], 1)


@implements("block")
def block(arrays: Any) -> Array:
    depth, rank = _nesting(arrays)
    rank = max(rank, depth)

    def joined(item: Any, axis: int) -> Array:
        return concatenate([joined(part, axis + 1) for part in item], axis) if axis else with_rank(array_of(item), rank)

    return joined(arrays, -depth) if depth else copy_in_order(array_of(arrays))


def _nesting(item: Any) -> tuple[int, int]:
    """How deep the lists go, and the highest rank of an array in them."""
    if type(item) is tuple:
        raise DTypeError("only lists can be used to arrange blocks, not tuples")
    if type(item) is not list:
        return 0, as_array(item).ndim
    depths, ranks = zip(*map(_nesting, _sequence(item)), strict=True)
    if len(set(depths)) > 1:
        raise ArgumentError(f"list depths are mismatched: {depths}")
    return depths[0] + 1, max(ranks)


@implements("apply_along_axis")
def apply_along_axis(func1d: Callable[..., Any], axis: Any, arr: Any, *args: Any, **kwargs: Any) -> Array:
    """The function is traced once for each line, so the program is good for that number of lines alone."""
    x = array_of(arr)
    axis = normal_axis(axis, x.ndim)
    lines = moveaxis(x, axis, -1)
    outer = tuple(map(int, lines.shape[:-1]))
    # The function may give the same buffer each time.
    results = [copy(array_of(func1d(lines[index], *args, **kwargs))) for index in np.ndindex(outer)]
    first = _sequence(results)[0]
    results = [each if each.ndim >= first.ndim else broadcast_to(each, first.shape) for each in results]
    stacked = reshape(copy_in_order(stack(results, dtype=first.dtype, casting="unsafe")), outer + first.shape)
    own = range(len(outer), stacked.ndim)
    return moveaxis(stacked, own, range(axis, axis + len(own)))


@implements("append")
def append(arr: Any, values: Any, axis: Any = None) -> Array:
    return concatenate([array_of(arr), array_of(values)], axis)


@implements("insert")
def insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Array:
    x, axis = one_axis(array_of(arr), axis)
    length, values = x.shape[axis], array_of(values, x.dtype)
    places = xp.arange(length)[obj] if type(obj) is slice else indices_of(obj)
    places = xp.nonzero(places)[0] if places.dtype == BOOL else places
    if places.ndim > 1:
        raise ArgumentError("the index to insert at must be one dimensional or scalar")
    if places.size == 1:
        place = _place(obj if not is_sequence(obj) and type(obj) is not slice else places[0], x, axis, may_be_end=True)
        values = with_rank(values, x.ndim) if places.ndim else moveaxis(with_rank(values, x.ndim), 0, axis)
        layer = broadcast_to(values, (*x.shape[:axis], values.shape[axis], *x.shape[axis + 1 :]))
        joined = concatenate([x[on_axis(axis, slice(place))], layer, x[on_axis(axis, slice(place, None))]], axis)
    else:
        places = select(places < 0, places + length, places)
        # Each new element is pushed along by those that go in before it.
        places = places + xp.argsort(xp.argsort(places))
        is_old = xp.ones(length + places.size, dtype=BOOL)
        is_old[places] = False
        joined = taken(x, xp.cumulative_sum(is_old) - 1, axis)
        joined[on_axis(axis, places)] = values
    return _in_fortran_order_like(joined, x)


@implements("delete")
def delete(arr: Any, obj: Any, axis: Any = None) -> Array:
    x, axis = one_axis(array_of(arr), axis)
    if not is_sequence(obj) and type(obj) is not slice and indices_of(obj).dtype.kind in "iu":
        place = _place(obj, x, axis, may_be_end=False)
        kept = concatenate([x[on_axis(axis, slice(place))], x[on_axis(axis, slice(place + 1, None))]], axis)
        return _in_fortran_order_like(kept, x)
    keep = xp.ones(x.shape[axis], dtype=BOOL)
    places = obj if type(obj) is slice else indices_of(obj)
    if type(places) is Array and places.dtype == BOOL and not same_shape(places, keep._spec.shape):
        raise failure(ShapeError("a boolean index must be one dimensional and match the axis"), "delete", x, places)
    keep[places] = False
    return _in_fortran_order_like(x[on_axis(axis, keep)], x) if type(obj) is slice else x[on_axis(axis, keep)]


def _place(index: Any, x: Array, axis: int, may_be_end: bool) -> Any:
    """One position counted from the front."""
    index = index if type(index) in (int, SymInt) else as_array(index).item()
    length = x.shape[axis]
    if not (may_be_end and index == length):
        require_in_bounds(extent_of(index), axis, extent_of(length), trace_for(x))
    return index + length if index < 0 else index


def _in_fortran_order_like(new: Array, x: Array) -> Array:
    return copy(new, axes_in_order(x, "A"))


@implements("repeat")
def repeat(a: Any, repeats: Any, axis: Any = None) -> Array:
    return xp.repeat(a, repeats, axis=axis)


@implements("tile")
def tile(A: Any, reps: Any) -> Array:
    return xp.tile(array_of(A), reps)


@implements("resize")
def resize(a: Any, new_shape: Any) -> Array:
    x, shape = flattened(array_of(a)), shape_of(new_shape)
    if not all(holds(extent >= 0, trace_for(x)) for extent in shape):
        raise ShapeError("all elements of `new_shape` must be non-negative")
    return reshape(cycled(x, iota(product(shape), trace_for(x))), new_shape)


def cycled(values: Array, index: Array) -> Array:
    """The elements at those positions of a vector that repeats for ever. An empty one gives zeros."""
    return taken(values, index % values.shape[0], 0)


@implements("roll")
def roll(a: Any, shift: Any, axis: Any = None) -> Array:
    shifts = shift if isinstance(shift, tuple | list) else [shift]
    others = [array_of(each) for each in shifts if type(each) not in (int, SymInt)]
    if any(each.dtype.kind == "f" and each.size for each in others):
        np.roll(np.zeros(2), 1.0)  # type: ignore[call-overload]  # Not every release takes it.
        shift = cast(array_of(shift), INT64)
    return xp.roll(array_of(a), shift, axis=axis)


def _bounced(place: Array, period: Any, mirror: Any) -> Array:
    place = place % period
    return ufunc("minimum", place, mirror - place)


SOURCES: dict[str, Callable[[Array, Any], Array]] = {
    "edge": lambda place, length: ufunc("clip", place, 0, length - 1),
    "wrap": lambda place, length: place % length,
    "reflect": lambda place, length: _bounced(place, 2 * length - 2, 2 * length - 2),
    "symmetric": lambda place, length: _bounced(place, 2 * length, 2 * length - 1),
}
"""For each mode of padding, the element that a place outside the axis gets."""

_STATISTICS: dict[str, Callable[..., Any]] = {
    "maximum": reductions.max,
    "minimum": reductions.min,
    "mean": reductions.mean,
    "median": median,
}
_PAD_OPTIONS = {
    "constant": "constant_values",
    "linear_ramp": "end_values",
    **dict.fromkeys(("edge", "wrap", "empty"), ""),
    **dict.fromkeys(("reflect", "symmetric"), "reflect_type"),
    **dict.fromkeys(_STATISTICS, "stat_length"),
}


@implements("pad")
def pad(array: Any, pad_width: Any, mode: Any = "constant", **kwargs: Any) -> Array:
    x = padded = array_of(array)
    if callable(mode) or kwargs.get("reflect_type", "even") != "even":
        raise refuse("np.pad is not supported with a function, or with odd reflection")
    if mode not in _PAD_OPTIONS or kwargs.keys() - {_PAD_OPTIONS[mode]}:
        raise ArgumentError(f"mode {mode!r} is not supported with the keywords {sorted(kwargs)}")
    if isinstance(pad_width, dict):
        np.pad(np.zeros(1), {0: 0})  # Not every release takes a dict.
        by_axis = {normal_axis(axis, x.ndim): _pairs(width, 1)[0] for axis, width in pad_width.items()}
        pad_width = [by_axis.get(axis, (0, 0)) for axis in range(x.ndim)]
    settings = _pairs(kwargs.get(_PAD_OPTIONS[mode], None if mode in _STATISTICS else 0), x.ndim)
    for axis, widths in enumerate(_pairs(pad_width, x.ndim)):
        if not all(holds(extent_of(width) >= 0, trace_for(x)) for width in widths):
            raise ArgumentError("the widths of padding cannot be negative")
        before, after = (
            [] if type(width) is int and not width else [_margin(padded, axis, mode, side, width, settings[axis][side])]
            for side, width in enumerate(widths)
        )
        padded = concatenate([*before, padded, *after], axis) if before or after else padded
    return _in_fortran_order_like(padded, x)


def _pairs(given: Any, count: int) -> list[list[Any]]:
    """`given` broadcast to a value for each end of each axis. Its numbers stay as they are, so sizes stay symbolic."""

    def stretched(items: Any, length: int) -> list[Any]:
        items = list(items) if is_sequence(items) else [items]
        if len(items) not in (1, length):
            raise ShapeError(f"could not broadcast {given} to a pair for each of {count} axes")
        return items * (length // len(items))

    is_nested = is_sequence(given) and any(map(is_sequence, given))
    return [stretched(row, 2) for row in stretched(given if is_nested else [given], count)]


def _sliced_margin(x: Array, axis: int, mode: str, side: int, width: Any) -> Array | None:
    """The usual margin, which is narrower than the array. As a slice it fuses, where a gather would have `x` stored."""
    length, trace = x._spec.shape[axis], trace_for(x)
    count, skipped = 1 if mode == "edge" else extent_of(width), int(mode == "reflect")
    if not can_assume(count + skipped <= length, trace, "a margin that is narrower than its array"):
        return None
    start = length - count - skipped if side != (mode == "wrap") else skipped
    near = wrap(section(x._value, axis, start, count))
    return near if mode == "wrap" else xp.flip(near, axis=axis)


def _margin(x: Array, axis: int, mode: str, side: int, width: Any, setting: Any) -> Array:
    """What goes before the axis (side 0) or after it (side 1)."""
    length, shape = x.shape[axis], (*x.shape[:axis], width, *x.shape[axis + 1 :])
    if mode in ("constant", "empty"):
        return broadcast_to(as_element(unboxed(as_array(setting)), x.dtype), shape)
    if length == 0 and width:
        raise failure(ShapeError(f"can't extend empty axis {axis} using mode {mode!r}"), "pad", x)
    if mode in SOURCES and (near := _sliced_margin(x, axis, mode, side, width)) is not None:
        return broadcast_to(near, shape)
    if mode in SOURCES:
        places = iota(extent_of(width), trace_for(x)) + (length if side else -width)
        return taken(x, SOURCES[mode](places, length), axis)
    if mode == "linear_ramp":
        edge = x[on_axis(axis, -side)]
        ramp = linspace(as_array(setting), edge, width, endpoint=False, dtype=x.dtype, axis=axis)
        return ramp[on_axis(axis, slice(None, None, -1 if side else 1))]
    if setting is not None:
        x = x[on_axis(axis, slice(length - min(setting, length), None) if side else slice(setting))]
    statistic = _STATISTICS[mode](x, axis, keepdims=True)
    return broadcast_to(cast(xp.round(statistic) if x.dtype.kind in "iu" else statistic, x.dtype), shape)
