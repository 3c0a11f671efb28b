"""Functions that find elements."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import numpy as np

from tensorbackend.array_api import statistics
from tensorbackend.array_api.dispatch import standard
from tensorbackend.array_api.indexing import one_axis, taken
from tensorbackend.array_api.manipulation import Axes, along, concat, section
from tensorbackend.errors import ArgumentError, DTypeError, ShapeError
from tensorbackend.ops.checks import Require
from tensorbackend.ops.reductions import FindFirst
from tensorbackend.ops.sorting import SearchSorted
from tensorbackend.program.dtypes import BOOL, INT64
from tensorbackend.program.sizes import minimum
from tensorbackend.tracing import indexing
from tensorbackend.tracing.apply import apply
from tensorbackend.tracing.array import Array, result, wrap
from tensorbackend.tracing.convert import as_array, cast, iota, operand_of, size_value
from tensorbackend.tracing.layout import copy, failure, trace_for, with_kept_axes
from tensorbackend.tracing.symint import holds
from tensorbackend.tracing.ufuncs import common_dtype, select, ufunc
from tensorbackend.tracing.views import reshaped

_BLOCK = 1024


@standard
def argmax(x: Array, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    """The position along `axis` of the first NaN, or else of the first greatest element; with no axis, as if flat."""
    return _first_extreme(statistics.max, as_array(x), axis, keepdims)


@standard
def argmin(x: Array, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    """The position along `axis` of the first NaN, or else of the first least element; with no axis, as if flat."""
    return _first_extreme(statistics.min, as_array(x), axis, keepdims)


@standard
def count_nonzero(x: Array, /, *, axis: Axes | None = None, keepdims: bool = False) -> Array:
    """How many elements along `axis` are not zero."""
    return statistics.sum(as_array(x, BOOL), axis=axis, keepdims=keepdims)


@standard
def nonzero(x: Array, /) -> tuple[Array, ...]:
    """For each axis, the positions of the elements that are not zero, in row-major order."""
    x = as_array(x)
    if not x.ndim:
        raise failure(ShapeError("needs at least one axis"), "nonzero", x)
    return tuple(indexing.nonzero(cast(x, BOOL)))


@standard
def searchsorted(
    x1: Array, x2: Array | float, /, *, side: Literal["left", "right"] = "left", sorter: Array | None = None
) -> Array:
    """Where each of `x2` would go in the ascending vector `x1`: on that `side` of its equals.

    `x1` need not ascend if `sorter` has the positions that sort it.
    """
    if side not in ("left", "right"):
        raise ArgumentError(f"search side must be 'left' or 'right', not {side!r}")
    ascending = as_array(x1) if sorter is None else _sorted_by(as_array(x1), as_array(sorter))
    wanted = as_array(x2)
    dtype = common_dtype(ascending, wanted)
    return result(apply(SearchSorted(side == "right"), cast(ascending, dtype)._value, cast(wanted, dtype)._value))


@standard
def where(condition: Array, x1: Array | complex, x2: Array | complex, /) -> Array:
    """`x1` where `condition` holds, and `x2` elsewhere. All three broadcast."""
    dtype = common_dtype(x1, x2)
    return select(condition, *[operand_of(x, dtype, lambda n: np.where(True, n, dtype.type(0))) for x in (x1, x2)])


def _first_extreme(extreme: Callable[..., Array], x: Array, axis: int | None, keepdims: bool) -> Array:
    lines, along_axis = one_axis(x, axis)
    length, trace = lines._spec.shape[along_axis], trace_for(x)
    if not holds(length >= 1, trace, f"arg{extreme.__name__}"):
        raise failure(ShapeError("the sequence is empty"), f"arg{extreme.__name__}", x)
    is_argument = trace is not None and not trace.is_single_use and x._storage.value.source is None
    if x.dtype == BOOL and along_axis == lines.ndim - 1:
        first = result(apply(FindFirst(extreme is statistics.max), lines._value))
    elif is_argument and lines.ndim == 1 and x.dtype.kind != "c":
        first = _by_blocks(extreme, lines)
    else:
        first = _in_two_passes(extreme, lines, along_axis)
    if first._view:
        first = copy(first, tuple(range(first.ndim)))
    if not (keepdims and x.ndim):
        return first
    return with_kept_axes(first, range(x.ndim) if axis is None else [along_axis], x.ndim)


def _in_two_passes(extreme: Callable[..., Array], x: Array, axis: int) -> Array:
    """Both fuse with whatever computes `x`."""
    found = x == extreme(x, axis=axis, keepdims=True)
    if x.dtype.kind in "fc":
        found = found | ufunc("isnan", x)
    positions = along(iota(x._spec.shape[axis], trace_for(x)), axis, x.ndim)
    return statistics.min(select(found, positions, np.iinfo(INT64).max), axis=axis)


def _by_blocks(extreme: Callable[..., Array], x: Array) -> Array:
    """For a vector that is in memory already: one pass finds the block, and only that is read again."""
    (length,), trace = x._spec.shape, trace_for(x)
    count, width = length // _BLOCK, minimum(length, _BLOCK)
    whole = wrap(reshaped(section(x._value, 0, 0, count * _BLOCK), (count, _BLOCK)))
    # The last block ends with the vector, and may overlap the one before.
    last = wrap(section(x._value, 0, length - width, width))
    peaks = concat([extreme(whole, axis=1), extreme(last, keepdims=True)])
    start = ufunc("minimum", _in_two_passes(extreme, peaks, 0) * _BLOCK, size_value(length - width, INT64, trace))
    return start + _in_two_passes(extreme, taken(x, start + iota(width, trace), 0), 0)


def _sorted_by(x: Array, sorter: Array) -> Array:
    if sorter.dtype.kind not in "iu":
        raise failure(DTypeError("sorter must only contain integers"), "searchsorted", x, sorter)
    if not (x.ndim == sorter.ndim == 1 and holds(x._spec.shape[0] == sorter._spec.shape[0], trace_for(x, sorter))):
        raise failure(ShapeError("needs a vector, and a sorter as long as it"), "searchsorted", x, sorter)
    sorter = cast(sorter, INT64)
    inside = statistics.all((sorter >= 0) & (sorter < x.shape[0]))
    apply(Require("value", "Sorter index out of range."), inside._value)
    return taken(x, sorter, 0)
