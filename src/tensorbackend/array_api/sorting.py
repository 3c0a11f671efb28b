"""Sorting. NaNs count as greater than every number."""

from __future__ import annotations

from tensorbackend.array_api.dispatch import standard
from tensorbackend.array_api.indexing import one_axis
from tensorbackend.array_api.manipulation import flip
from tensorbackend.ops.sorting import ArgSort, Sort
from tensorbackend.tracing.apply import apply
from tensorbackend.tracing.array import Array, wrap
from tensorbackend.tracing.convert import as_array
from tensorbackend.tracing.layout import copy, in_order, laid_out, memory_order, normal_axis


@standard
def argsort(x: Array, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    """The positions along `axis` that would sort `x`. If `stable`, equal elements keep their order."""
    x, axis = one_axis(as_array(x), axis)
    if descending:
        # Reversed before and after, equal elements end up as they began.
        return (x.shape[axis] - 1) - flip(argsort(flip(x, axis=axis), axis=axis, stable=stable), axis=axis)
    return wrap(apply(ArgSort(axis, bool(stable)), x._value))


@standard
def sort(x: Array, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    """A copy of `x`, sorted along `axis`. If `stable`, equal elements, such as 0.0 and -0.0, keep their order."""
    x = as_array(x)
    axis = normal_axis(axis, x.ndim)
    if descending:
        return copy(flip(sort(flip(x, axis=axis), axis=axis, stable=stable), axis=axis))
    order = memory_order(x)
    # Equal integers cannot be told apart, and the other sort is several times quicker.
    op = Sort(order.index(axis), bool(stable) and x.dtype.kind in "fc")
    return laid_out(apply(op, in_order(x, order)), order)
