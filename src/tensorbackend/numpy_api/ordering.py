"""Sorting and searching, and arrays as sets."""

from __future__ import annotations

import math
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from tensorbackend import array_api as xp
from tensorbackend.array_api.indexing import one_axis, taken
from tensorbackend.array_api.manipulation import flattened
from tensorbackend.array_api.sets import Runs
from tensorbackend.errors import ArgumentError, DTypeError, ShapeError
from tensorbackend.numpy_api.arguments import array_of, lacking, one_of, require
from tensorbackend.numpy_api.joining import concatenate
from tensorbackend.ops.partition import ArgPartition, Partition
from tensorbackend.program.dtypes import DTYPES, INT64
from tensorbackend.tracing.apply import apply
from tensorbackend.tracing.array import Array, implements, wrap
from tensorbackend.tracing.convert import as_array, cast
from tensorbackend.tracing.layout import copy, failure, in_order, laid_out, memory_order, normal_axis
from tensorbackend.tracing.numbers import expect, may_have_derivative
from tensorbackend.tracing.storage import Storage
from tensorbackend.tracing.symint import shape_of
from tensorbackend.tracing.trace import refuse
from tensorbackend.tracing.ufuncs import common_dtype, select

_TRIMMED = "has had differentiated zeros trimmed off"
_WHOLE: WeakKeyDictionary[Storage, Array] = WeakKeyDictionary()


def _require_ascending(descending: Any) -> None:
    if descending:
        raise refuse("sorting with descending=True is not supported: flip the ascending result")


def _is_stable(kind: Any, order: Any, stable: Any, descending: Any) -> bool:
    _require_ascending(descending)
    _no_fields(order)
    if kind is not None and stable is not None:
        raise ArgumentError("`kind` and keyword parameters can't be provided at the same time")
    if kind is not None:
        one_of("the first letter of kind", kind[:1].lower(), tuple("qhms"))
    return bool(stable) if kind is None else kind[0].lower() in "ms"


def _no_fields(order: Any) -> None:
    if order is not None:
        raise ArgumentError("cannot specify order when the array has no fields")


@implements("sort")
def sort(
    a: Any, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None, descending: Any = None
) -> Array:
    x = flattened(array_of(a)) if axis is None else array_of(a)
    return xp.sort(x, axis=-1 if axis is None else axis, stable=_is_stable(kind, order, stable, descending))


@implements("ndarray.sort")
def _sort_in_place(
    x: Array, /, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None, descending: Any = None
) -> None:
    x[...] = sort(x, normal_axis(axis, x.ndim), kind, order, stable=stable, descending=descending)


@implements("argsort")
def argsort(
    a: Any, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None, descending: Any = None
) -> Array:
    return xp.argsort(a, axis=axis, stable=_is_stable(kind, order, stable, descending))


@implements("sort_complex")
def sort_complex(a: Any) -> Array:
    x = sort(a)
    is_small = x.dtype.kind in "iu" and x.itemsize <= 2
    return x if x.dtype.kind == "c" else cast(x, DTYPES["complex64" if is_small else "complex128"])


@implements("lexsort")
def lexsort(keys: Any, axis: Any = -1) -> Array:
    columns = [array_of(key) for key in keys]
    if not columns:
        raise DTypeError("need sequence of keys with len > 0 in lexsort")
    if any(key.shape != columns[0].shape for key in columns):
        raise failure(ShapeError("all keys need to be the same shape"), "lexsort", *columns)
    if not columns[0].ndim:
        return as_array(0)
    order = xp.argsort(columns[0], axis=axis)
    for key in columns[1:]:
        order = xp.take_along_axis(order, xp.argsort(xp.take_along_axis(key, order, axis=axis), axis=axis), axis=axis)
    return order


def _pivots(kth: Any, kind: Any, order: Any, descending: Any) -> tuple[Any, ...]:
    _require_ascending(descending)
    _no_fields(order)
    one_of("kind", kind, ("introselect",))
    return shape_of(kth)


@implements("partition")
def partition(
    a: Any, kth: Any, axis: Any = -1, kind: Any = "introselect", order: Any = None, descending: Any = None
) -> Array:
    x = flattened(array_of(a)) if axis is None else array_of(a)
    axes = memory_order(x)
    op = Partition(axes.index(normal_axis(-1 if axis is None else axis, x.ndim)), _pivots(kth, kind, order, descending))
    return laid_out(apply(op, in_order(x, axes)), axes) if x.size else copy(x)


@implements("ndarray.partition")
def _partition_in_place(
    x: Array, kth: Any, /, axis: Any = -1, kind: Any = "introselect", order: Any = None, descending: Any = None
) -> None:
    x[...] = partition(x, kth, normal_axis(axis, x.ndim), kind, order, descending)


@implements("argpartition")
def argpartition(
    a: Any, kth: Any, axis: Any = -1, kind: Any = "introselect", order: Any = None, descending: Any = None
) -> Array:
    x, axis = one_axis(array_of(a), axis)
    op = ArgPartition(axis, _pivots(kth, kind, order, descending))
    return wrap(apply(op, x._value)) if x.size else xp.zeros(x.shape, dtype=INT64)


@implements("searchsorted")
def searchsorted(a: Any, v: Any, side: Any = "left", sorter: Any = None) -> Array:
    return xp.searchsorted(a, as_array(v), side=side, sorter=sorter)


@implements("digitize")
def digitize(x: Any, bins: Any, right: bool = False) -> Array:
    x, edges = as_array(x), array_of(bins)
    if "c" in (x.dtype.kind, edges.dtype.kind):
        raise failure(DTypeError("the values may not be complex"), "digitize", x, edges)
    if edges.ndim != 1:
        raise failure(ShapeError("bins must be a vector"), "digitize", x, edges)
    side: Any = "left" if right else "right"
    # Edges that rise are taken for granted wherever there are no data to look at.
    if expect(~(edges[:-1] > edges[1:]).any()):
        return xp.searchsorted(edges, x, side=side)
    require(edges[:-1] >= edges[1:], "bins must be monotonically increasing or decreasing")
    return edges.size - xp.searchsorted(edges[::-1], x, side=side)


@implements("unique")
def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    x = array_of(ar)
    if axis is None or (normal_axis(axis, x.ndim) == 0 and x.ndim == 1):
        runs = Runs(x, stable=return_index if return_index or return_inverse else None, equal_nan=equal_nan)
        values = runs.values
    else:
        axis = normal_axis(axis, x.ndim)
        runs = Runs(_ranks_of_layers(xp.moveaxis(x, axis, 0)), stable=True, equal_nan=False)
        values = xp.moveaxis(taken(xp.moveaxis(x, axis, 0), runs.indices, 0), 0, axis)
    wanted = {"indices": return_index, "inverse_indices": return_inverse, "counts": return_counts}
    extras = [getattr(runs, name) for name, is_wanted in wanted.items() if is_wanted]
    return (values, *extras) if extras else values


def _ranks_of_layers(x: Array) -> Array:
    """A number for each `x[i]`, which orders them as words in a dictionary and is equal only for equal ones."""
    rows = xp.reshape(x, (x.shape[0], math.prod(x.shape[1:])))
    order = lexsort(rows.T[::-1]) if rows.shape[1] else xp.arange(x.shape[0])
    ascending = taken(rows, order, 0)
    ranks = xp.zeros_like(order)
    ranks[order] = xp.cumulative_sum((ascending != xp.roll(ascending, 1, axis=0)).any(1))
    return ranks


@implements("unique_values")
def unique_values(x: Any) -> Array:
    """NumPy promises no order for these. Ours ascend."""
    return xp.unique_values(x)


def _as_numpys(function: Any, fields: tuple[Array, ...]) -> Any:
    """`fields` in the named tuple that `function` returns, which NumPy does not export."""
    return type(function(np.zeros(0)))(*fields)


@implements("unique_counts")
def unique_counts(x: Any) -> Any:
    return _as_numpys(np.unique_counts, xp.unique_counts(x))


@implements("unique_inverse")
def unique_inverse(x: Any) -> Any:
    return _as_numpys(np.unique_inverse, xp.unique_inverse(x))


@implements("unique_all")
def unique_all(x: Any) -> Any:
    return _as_numpys(np.unique_all, xp.unique_all(x))


@implements("isin")
def isin(
    element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False, *, kind: Any = None
) -> Array:
    one_of("kind", kind, (None, "sort", "table"))
    wanted, members = array_of(element), array_of(test_elements)
    if kind == "table" and not {wanted.dtype.kind, members.dtype.kind} <= set("biu"):
        raise ArgumentError("the 'table' method is only supported for boolean or integer arrays")
    return array_of(xp.isin(wanted, members, invert=invert))


@implements("union1d")
def union1d(ar1: Any, ar2: Any) -> Array:
    return unique(concatenate([ar1, ar2], None))


@implements("setdiff1d")
def setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Array:
    x = flattened(array_of(ar1)) if assume_unique else unique(ar1)
    return x[isin(x, ar2, invert=True)]


@implements("setxor1d")
def setxor1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Array:
    both = concatenate([array_of(x) if assume_unique else unique(x) for x in (ar1, ar2)], None)
    runs = Runs(both, equal_nan=False)
    return runs.values[runs.counts == 1]


@implements("intersect1d")
def intersect1d(ar1: Any, ar2: Any, assume_unique: bool = False, return_indices: bool = False) -> Any:
    (left, left_places), (right, right_places) = (unique(x, return_index=True) for x in (ar1, ar2))
    shared = isin(left, right)
    values = cast(left, common_dtype(left, right))[shared]
    return (values, left_places[shared], right_places[isin(right, left)]) if return_indices else values


@implements("trim_zeros")
def trim_zeros(filt: Any, trim: str = "fb", axis: Any = None) -> Any:
    """`np.poly1d` calls it too."""
    span = nonzero_span(filt, trim, axis)
    if not may_have_derivative(x := array_of(filt)):
        return filt[span]
    if (count := x[span].size) == 0 and with_leading_zeros(x).size:
        raise refuse("np.trim_zeros or np.poly1d would drop all of a differentiated array of zeros. Use np.polyval")
    if count == x.size:
        return filt[:]
    stop = x.size if span.stop is None else span.stop
    marked = lacking(x[span], concatenate([x[: span.start or 0], x[stop:]]))
    if type(filt) is not Array:
        return type(filt)(marked)
    x._storage.unwritable = _TRIMMED  # NumPy gives a view.
    return shortened(marked, lacking(x[:stop], x[stop:]))


def shortened(kept: Array, whole: Array) -> Array:
    """Note that `kept` is `whole` without leading zeros. A polynomial's value has derivatives in those too."""
    kept._storage.unwritable, _WHOLE[kept._storage] = _TRIMMED, whole
    return kept


def with_leading_zeros(p: Array) -> Array:
    return _WHOLE.get(p._storage, p) if p._storage.unwritable == _TRIMMED and not p._view else p


def nonzero_span(filt: Any, trim: str, axis: Any = None) -> slice:
    one_of("trim", trim.lower(), ("fb", "bf", "f", "b"))
    x = array_of(filt)
    if x.ndim != 1 or axis not in (None, 0, -1):
        raise refuse("np.trim_zeros is supported only for vectors")
    places = xp.arange(x.size)
    start = select(x != 0, places, x.size).min(initial=x.size).item() if "f" in trim.lower() else None
    stop = select(x != 0, places + 1, 0).max(initial=0).item() if "b" in trim.lower() else None
    return slice(start, stop)
