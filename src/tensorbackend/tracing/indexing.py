"""`x[key]` and `x[key] = value`, with all of NumPy's kinds of key."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensorbackend.errors import DTypeError, IndexingError, ShapeError
from tensorbackend.kernels.form import Combine
from tensorbackend.ops.checks import CheckIndex
from tensorbackend.ops.indexing import Gather, Nonzero, Scatter
from tensorbackend.ops.reductions import Max, Min
from tensorbackend.ops.views import Concatenate, inverse
from tensorbackend.program.dtypes import BOOL, INT64
from tensorbackend.program.sites import user_site
from tensorbackend.program.sizes import Extent, Shape, product, symbols_of
from tensorbackend.tracing.apply import apply, unshared
from tensorbackend.tracing.array import Array, Kind, implements, result, wrap
from tensorbackend.tracing.convert import as_array, as_element, cast, constant, size_value
from tensorbackend.tracing.eager import eagerly
from tensorbackend.tracing.layout import (
    arranged,
    broadcast_to,
    failure,
    in_order,
    join_shapes,
    laid_out,
    memory_order,
    reshape,
    trace_for,
)
from tensorbackend.tracing.nested import is_undecided
from tensorbackend.tracing.numbers import look_at
from tensorbackend.tracing.slicing import basic_view, require_in_bounds
from tensorbackend.tracing.storage import Storage
from tensorbackend.tracing.symint import SymInt, can_assume, holds
from tensorbackend.tracing.trace import Value
from tensorbackend.tracing.ufuncs import select, store
from tensorbackend.tracing.views import reshaped

_EVERYTHING = slice(None)


class _Selection(NamedTuple):
    """A key taken apart: a view, and index arrays for its leading axes."""

    view: Array
    indices: list[Array]
    order: tuple[int, ...]
    """The axes of NumPy's result, in the order in which a gather gives them."""
    is_element: bool
    """An integer was given for every axis."""

    @property
    def shape(self) -> Shape:
        gathered = self.indices[0]._spec.shape + self.view._spec.shape[len(self.indices) :]
        return tuple([gathered[axis] for axis in inverse(self.order)])


def get(x: Array, key: Any) -> Array:
    items = _items(x, key)
    if len(items) == 1 and _is_mask(mask := items[0]) and mask.ndim > 1 and _covers(x, mask, 0):
        # One flat index is cheaper than one for each axis.
        x, items = reshape(x, (product(mask._spec.shape), *x._spec.shape[mask.ndim :])), [reshape(mask, (-1,))]
    chosen = _select(x, items, wants_view=True)
    if chosen.indices:
        return _gathered(chosen)
    return result(unshared(chosen.view._value)) if chosen.is_element else chosen.view


def _gathered(chosen: _Selection) -> Array:
    """NumPy lays out what an index picks as it lay in the array, and single elements as the indices lie."""
    view, count, rank = chosen.view, len(chosen.indices), chosen.indices[0].ndim
    outer, inner = tuple(range(rank)), list(range(count, view.ndim))
    if view._storage.value.side != "device":
        inner = [axis for axis in memory_order(view) if axis >= count]
        lying = memory_order(*chosen.indices)
        if lying != outer and can_assume(product(view._spec.shape[count:]) == 1, trace_for(view), "indexing"):
            outer = lying
    value = apply(Gather(), in_order(view, (*range(count), *inner)), *[in_order(i, outer) for i in chosen.indices])
    return laid_out(value, tuple([chosen.order[axis] for axis in (*outer, *[at - count + rank for at in inner])]))


def put(x: Array, key: Any, new: Any, combine: Combine | None = None) -> None:
    """`x[key] = new`; with `combine`, what `ufunc.at` does, in the dtype of `x`."""
    if x._is_standard_scalar:
        if x._storage.value.trace is None:
            x._storage, x._view = Storage(unshared(x._value)), ()  # Scalars may share their memory.
        return put(Array(x._storage, x._view, x._spec, Kind.ARRAY, x._writeable), key, new, combine)
    if x._kind is not Kind.ARRAY:
        raise DTypeError(f"a {x._kind.value} does not support item assignment")
    items = _items(x, key)
    is_advanced = any(type(item) is Array and (item.ndim or _is_mask(item)) for item in items)
    new = as_array(new, x.dtype) if is_advanced else as_element(new, x.dtype)
    mask = items[0] if combine is None and len(items) == 1 and _is_mask(items[0]) else None
    if mask is not None and mask.ndim == x.ndim and new.ndim > 1:
        problem = "boolean array indexing assignment requires a 0 or 1-dimensional input"
        raise failure(DTypeError(problem), "assignment", x, new)
    if mask is not None and new.ndim <= x.ndim - mask.ndim and _covers(x, mask, 0):
        # No size from data is needed when every chosen place gets the same.
        mask = arranged(mask, [*range(mask.ndim), *[None] * (x.ndim - mask.ndim)])
        return store(x, select(mask, broadcast_to(new, x._spec.shape, "assignment", trace_for(x)), x), "assignment")
    chosen = _select(x, items, wants_view=False)
    view = chosen.view
    if not chosen.indices and combine is not None:
        first = wrap(constant(np.zeros((), INT64)))
        chosen = _Selection(arranged(view, [None, *range(view.ndim)]), [first], tuple(range(view.ndim)), False)
        view = chosen.view
    if chosen.indices:
        new = arranged(_fitted(new, chosen.shape, view), chosen.order)
        view._write(apply(Scatter(combine), view._value, new._value, *[index._value for index in chosen.indices]))
    elif chosen.is_element and new.ndim:
        raise failure(ShapeError("setting an array element with a sequence"), "assignment", x, new)
    # `x[key] += y` ends by assigning the view to itself.
    elif not (new._storage is view._storage and new._view == view._view and view._writeable):
        view._write(_fitted(new, view._spec.shape, view)._value)


implements("ndarray.__getitem__")(partial(eagerly, get))
implements("ndarray.__setitem__")(partial(eagerly, put))


def _fitted(new: Array, shape: Shape, target: Array) -> Array:
    extra = new.ndim - len(shape)
    if extra > 0 and all(holds(extent == 1, trace_for(new)) for extent in new._spec.shape[:extra]):
        new = arranged(new, range(extra, new.ndim))
    return broadcast_to(new, shape, "assignment", trace_for(target))


def _items(x: Array, key: Any) -> list[Any]:
    """The parts of a key, each None, an ellipsis, a slice, an integer, or an `Array` of integers or bools."""
    items = []
    for item in key if isinstance(key, tuple) else (key,):
        if item is None or item is ... or type(item) in (slice, int, SymInt):
            items.append(item)
        elif is_undecided(item):
            items.append(as_array(item))
        elif type(item) is not Array and isinstance(item, np.integer | int) and not isinstance(item, bool):
            items.append(int(item))
        else:
            is_empty_list = isinstance(item, list | tuple | range) and not _holds_traced(item) and np.size(item) == 0
            index = (
                None if isinstance(item, str | float | complex) else as_array(item, INT64 if is_empty_list else None)
            )
            if index is None or index.dtype.kind not in "iub":
                problem = "only integers, slices, ellipsis, None and integer or boolean arrays are valid indices"
                raise failure(IndexingError(problem), "indexing", x, *([] if index is None else [index]))
            items.append(index)
    return items


def _holds_traced(item: Any) -> bool:
    return isinstance(item, list | tuple) and any(type(part) in (Array, SymInt) or _holds_traced(part) for part in item)


def _is_mask(item: Any) -> bool:
    return type(item) is Array and item.dtype == BOOL


def _select(x: Array, items: list[Any], *, wants_view: bool) -> _Selection:
    widths = [0 if item is None or item is ... else item.ndim if _is_mask(item) else 1 for item in items]
    if sum(item is ... for item in items) > 1:
        raise IndexingError("an index can only have a single ellipsis ('...')")
    if sum(widths) > x.ndim:
        problem = f"too many indices for array: array is {x.ndim}-dimensional, but {sum(widths)} were indexed"
        raise IndexingError(f"{problem}\n  at {user_site()}")
    picking = [i for i, item in enumerate(items) if not (item is None or item is ... or type(item) is slice)]
    arrays = [items[i] for i in picking if type(items[i]) is Array]
    all_integers = all(not item.ndim and item.dtype != BOOL for item in arrays)
    is_element = all_integers and len(picking) == len(items) == x.ndim
    # An integer scalar picks a view, so it has to become a size. Where no view is wanted it can stay on the device.
    is_rolled = (trace := trace_for(x)) is not None and trace.is_rolled
    as_sizes = all_integers and (is_rolled or (wants_view and not is_element))
    as_sizes &= all(item._kind is Kind.SCALAR for item in arrays)

    basic: list[Any] = []
    indices: dict[int, Array] = {}
    axis = rank = place = 0
    for position, item in enumerate(items):
        place = rank if picking and position == picking[0] else place
        if item is ...:
            width = x.ndim - sum(widths)
            basic += [_EVERYTHING] * width
            axis, rank = axis + width, rank + width
            continue
        if type(item) is not Array or as_sizes:
            basic.append(item)
            rank += item is None or type(item) is slice
        else:
            found = _positions(x, item, axis) if item.dtype == BOOL else [checked_index(item, axis, x)]
            indices.update(enumerate(found, rank))
            basic += [_EVERYTHING] * widths[position] or [None]
            rank += len(found)
        axis += widths[position]
    view = basic_view(x, basic + [_EVERYTHING] * (x.ndim - axis))
    if not indices:
        return _Selection(view, [], (), is_element)

    trace = trace_for(x, *indices.values())
    shape = join_shapes([index._spec.shape for index in indices.values()], trace, "indexing")
    if shape is None:
        problem = "shape mismatch: indexing arrays could not be broadcast together"
        raise failure(IndexingError(problem), "indexing", *indices.values())
    others = [axis for axis in range(view.ndim) if axis not in indices]
    # Index arrays that stand together put their axes where they stood; otherwise first.
    place = place if picking[-1] - picking[0] + 1 == len(picking) else 0
    order = (*range(place, place + len(shape)), *range(place), *range(place + len(shape), len(shape) + len(others)))
    stretched = [broadcast_to(index, shape, "indexing", trace) for index in indices.values()]
    return _Selection(arranged(view, [*indices, *others]), stretched, order, is_element)


def _covers(x: Array, mask: Array, first: int) -> bool:
    """Whether a mask has the lengths of `x` from axis `first` on. Any other length but 0 is an error."""
    if first + mask.ndim > x.ndim:
        raise failure(IndexingError("too many indices for array"), "indexing", x, mask)
    trace, covers = trace_for(x, mask), True
    for axis, extent in enumerate(mask._spec.shape, first):
        if extent == 0 or not holds(extent == x._spec.shape[axis], trace, "a boolean index"):
            covers = False
            if not holds(extent == 0, trace, "a boolean index"):
                problem = f"boolean index did not match indexed array along axis {axis}"
                raise failure(IndexingError(problem), "indexing", x, mask)
    return covers


def _positions(x: Array, mask: Array, first: int) -> list[Array]:
    _covers(x, mask, first)
    return nonzero(mask if mask.ndim else arranged(mask, [None]))


def nonzero(mask: Array) -> list[Array]:
    """For each axis of a bool array, the positions of its true elements."""
    shape, trace = mask._spec.shape, trace_for(mask)
    flat = wrap(apply(Nonzero(), reshaped(mask._value, (product(shape),))))
    found = []
    for extent in shape[:0:-1]:
        length = size_value(extent, INT64, trace)
        found.append(flat % length)
        flat = flat // length
    return [flat, *found[::-1]]


def checked_index(index: Array, axis: int, x: Array) -> Array:
    """`index` as int64 counted from the front, once it is sure to raise if it is out of bounds. CuPy's wraps."""
    index, extent, trace = cast(index, INT64), x._spec.shape[axis], trace_for(x, index)
    if x._storage.value.side == "device" and index._kind is Kind.ARRAY and can_assume(extent >= 1, trace, "an index"):
        return index % size_value(extent, INT64, trace)
    value = index._value
    if value.trace is None and trace is not None:
        index = wrap(value := trace.adopt(value))
    if not value.varies or trace is None:
        data = look_at(index)
        for end in (data.max(), data.min()) if data.size else ():
            require_in_bounds(int(end), axis, extent, trace)
        if not (data < 0).any():
            return index
    else:
        apply(CheckIndex(axis, extent), _extreme(Min, value, 0), _extreme(Max, value, -1))
    return select(index < 0, index + size_value(extent, INT64, trace), index)


def _extreme(kind: type[Min | Max], index: Value, harmless: int) -> Value:
    """The least or greatest index, or `harmless` if there are none."""
    count: Extent = product(index.spec.shape)
    assert index.trace is not None
    if not index.spec.shape:
        return index
    guards, from_data = index.trace.guards, any(symbol.from_data for symbol in symbols_of([count]))
    if not from_data and all(
        guards._decide(extent >= 1, "an index array that is not empty") for extent in index.spec.shape
    ):
        return apply(kind(tuple(range(index.spec.ndim))), index)
    padding = reshaped(index.trace.adopt(constant(np.array(harmless, INT64))), (1,))
    return apply(kind((0,)), apply(Concatenate(0), reshaped(index, (count,)), padding))
