"""Functions that combine elements along axes. Each takes NumPy's steps in NumPy's order and dtypes."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorbackend.array_api.creation import full
from tensorbackend.array_api.dispatch import standard
from tensorbackend.array_api.manipulation import Axes, broadcast_to, concat, flattened, reduction_axes
from tensorbackend.errors import ArgumentError, DTypeError, ShapeError
from tensorbackend.ops.cumulative import Cumulative, CumulativeProd, CumulativeSum
from tensorbackend.ops.reductions import Max, Min, Prod, Sum
from tensorbackend.program.dtypes import BOOL, DTYPES, FLOAT64, INT64, DType, DTypeLike, as_dtype
from tensorbackend.program.sizes import product
from tensorbackend.tracing.apply import apply
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.convert import as_array, cast, size_value
from tensorbackend.tracing.layout import failure, in_order, laid_out, memory_order, normal_axes, normal_axis, trace_for
from tensorbackend.tracing.symint import holds
from tensorbackend.tracing.ufuncs import reduced, select, ufunc


@standard
def all(x: Array, /, *, axis: Axes | None = None, keepdims: bool = False) -> Array:
    """Whether no element along `axis` is zero."""
    x = as_array(x, BOOL)
    return reduced(Min, x, reduction_axes(axis, x.ndim), keepdims=keepdims)


@standard
def any(x: Array, /, *, axis: Axes | None = None, keepdims: bool = False) -> Array:
    """Whether some element along `axis` is not zero."""
    x = as_array(x, BOOL)
    return reduced(Max, x, reduction_axes(axis, x.ndim), keepdims=keepdims)


@standard
def max(x: Array, /, *, axis: Axes | None = None, keepdims: bool = False) -> Array:
    """The greatest element along `axis`, or NaN if there is one. An empty axis raises `ValueError`."""
    return _extreme(Max, as_array(x), axis, keepdims)


@standard
def min(x: Array, /, *, axis: Axes | None = None, keepdims: bool = False) -> Array:
    """The least element along `axis`, or NaN if there is one. An empty axis raises `ValueError`."""
    return _extreme(Min, as_array(x), axis, keepdims)


@standard
def sum(x: Array, /, *, axis: Axes | None = None, dtype: DTypeLike | None = None, keepdims: bool = False) -> Array:
    """The sum along `axis`, computed in `dtype`. By default, bools and integers are widened to 64 bits."""
    x = widened(as_array(x), dtype)
    axes = reduction_axes(axis, x.ndim)
    if not axes and x.dtype.kind in "fc":
        return x + 0  # Even a sum of one term starts from 0.0, which shows in the sign of a zero.
    return reduced(Max if x.dtype == BOOL else Sum, x, axes, keepdims=keepdims)


@standard
def prod(x: Array, /, *, axis: Axes | None = None, dtype: DTypeLike | None = None, keepdims: bool = False) -> Array:
    """The product along `axis`, computed in `dtype`. By default, bools and integers are widened to 64 bits."""
    x = widened(as_array(x), dtype)
    axes = reduction_axes(axis, x.ndim)
    if not axes and x.dtype.kind == "c":
        return 1 * x  # The product starts from 1, which shows beside an infinite part.
    return reduced(Min if x.dtype == BOOL else Prod, x, axes, keepdims=keepdims)


@standard
def mean(x: Array, /, *, axis: Axes | None = None, keepdims: bool = False) -> Array:
    """The arithmetic mean along `axis`; NaN if that is empty. Bools and integers give float64."""
    return mean_of(as_array(x), axis, keepdims)


@standard
def var(x: Array, /, *, axis: Axes | None = None, correction: float = 0.0, keepdims: bool = False) -> Array:
    """The sum of squared distances from the mean along `axis`, over their number less `correction`."""
    return variance_of(as_array(x), axis, keepdims, correction)


@standard
def std(x: Array, /, *, axis: Axes | None = None, correction: float = 0.0, keepdims: bool = False) -> Array:
    """The square root of `var`."""
    return root_of(var(x, axis=axis, correction=correction, keepdims=keepdims))


@standard
def cumulative_sum(
    x: Array, /, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Array:
    """The sums so far along `axis`, which a vector need not name; with `include_initial`, after a 0."""
    return _cumulative(CumulativeSum, 0, widened(as_array(x), dtype), axis, include_initial)


@standard
def cumulative_prod(
    x: Array, /, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Array:
    """The products so far along `axis`, which a vector need not name; with `include_initial`, after a 1."""
    return _cumulative(CumulativeProd, 1, widened(as_array(x), dtype), axis, include_initial)


@standard
def diff(
    x: Array, /, *, axis: int = -1, n: int = 1, prepend: Array | None = None, append: Array | None = None
) -> Array:
    """Each element less the one before it along `axis`, `n` times over, once `prepend` and `append` are joined on."""
    x = as_array(x)
    if n == 0:
        return x
    if n < 0:
        raise ArgumentError(f"order must be non-negative but got {n}")
    if not x.ndim:
        raise failure(ShapeError("needs at least one axis"), "diff", x)
    axis = normal_axis(axis, x.ndim)
    parts = [as_array(part) for part in (prepend, x, append) if part is not None]
    if len(parts) > 1:
        edge = _edge_shape(x, axis)
        x = concat([part if part.ndim else broadcast_to(part, edge) for part in parts], axis=axis)
    leading = (slice(None),) * axis
    for _ in range(n):
        x = ufunc("not_equal" if x.dtype == BOOL else "subtract", x[*leading, 1:], x[*leading, :-1])
    return x


def widened(x: Array, dtype: Any = None) -> Array:
    """`x` in `dtype`, or else in the dtype in which NumPy adds or multiplies it up."""
    return cast(x, as_dtype(reduction_loop(np.add, x.dtype)[0] if dtype is None else dtype))


def reduction_loop(function: np.ufunc, given: DType, wanted: Any = None, stored: Any = None) -> tuple[Any, ...]:
    """The dtypes in which a ufunc reduces, for the dtypes of its operand, of `dtype=` and of `out=`."""
    signature: Any = (wanted, None, None)
    return function.resolve_dtypes((stored, given, None), signature=signature, casting="unsafe", reduction=True)


def root_of(variance: Array) -> Array:
    """The standard deviation, in the dtype of the variance."""
    if variance.ndim and variance.dtype.kind not in "fc":
        raise failure(DTypeError(f"cannot hold a square root in {variance.dtype}"), "std", variance)
    return cast(ufunc("sqrt", variance), variance.dtype)


def accumulated(kind: type[Cumulative], x: Array, axis: int) -> Array:
    """`ufunc.accumulate` along a normalised axis, in the dtype of `x` and laid out like it."""
    order = memory_order(x)
    numbers = in_order(cast(x, INT64) if x.dtype == BOOL else x, order)
    return cast(laid_out(apply(kind(order.index(axis)), numbers), order), x.dtype)


def mean_of(x: Array, axis: Axes | None, keepdims: bool, dtype: Any = None, where: Array | None = None) -> Array:
    """`np.mean`, with its `dtype` and `where`."""
    axes = normal_axes(axis, x.ndim)
    is_half = dtype is None and x.dtype == np.float16
    total = _total(x, axes, keepdims, DTYPES["float32"] if is_half else _inexact(x, dtype), where)
    quotient = total / _count(x, axes, keepdims, where)
    # An array is divided in place, and so is rounded once more than a scalar.
    return cast(cast(quotient, total.dtype) if total.ndim else quotient, x.dtype if is_half else total.dtype)


def variance_of(
    x: Array,
    axis: Axes | None,
    keepdims: bool,
    correction: Any,
    dtype: Any = None,
    where: Array | None = None,
    centre: Array | None = None,
) -> Array:
    """`np.var`, with its `dtype` and `where`; `centre` is its `mean`."""
    axes, dtype = normal_axes(axis, x.ndim), _inexact(x, dtype)
    if centre is None:
        total = _total(x, axes, True, dtype, where)
        centre = cast(total / _count(x, axes, True, where), total.dtype)
    distance = x - centre
    squares = distance.real * distance.real
    if distance.dtype.kind == "c":
        squares = squares + distance.imag * distance.imag
    total = _total(squares, axes, keepdims, dtype, where)
    return cast(total / ufunc("maximum", _count(x, axes, keepdims, where) - correction, 0), total.dtype)


def _inexact(x: Array, dtype: Any) -> Any:
    return FLOAT64 if dtype is None and x.dtype.kind in "biu" else dtype


def _total(x: Array, axes: tuple[int, ...], keepdims: bool, dtype: Any, where: Array | None) -> Array:
    chosen = x if where is None else select(broadcast_to(where, x.shape), x, x.dtype.type(0))
    return sum(chosen, axis=axes, dtype=dtype, keepdims=keepdims)


def _count(x: Array, axes: tuple[int, ...], keepdims: bool, where: Array | None) -> Array:
    if where is not None:
        return sum(broadcast_to(where, x.shape), axis=axes, keepdims=keepdims)
    return size_value(product(x._spec.shape[axis] for axis in axes), INT64, trace_for(x))


def _extreme(kind: type[Max | Min], x: Array, axis: Axes | None, keepdims: bool) -> Array:
    axes = reduction_axes(axis, x.ndim)
    for each in axes:
        if not holds(x._spec.shape[each] >= 1, trace_for(x), kind.combine):
            problem = f"zero-size array to reduction operation {kind.combine}imum which has no identity"
            raise failure(ShapeError(problem), kind.combine, x)
    return reduced(kind, x, axes, keepdims=keepdims)


def _cumulative(kind: type[Cumulative], initial: int, x: Array, axis: int | None, include_initial: bool) -> Array:
    if axis is None and x.ndim > 1:
        raise failure(ArgumentError("an array with several axes needs an axis"), "cumulative", x)
    x = x if x.ndim else flattened(x)
    axis = normal_axis(0 if axis is None else axis, x.ndim)
    running = accumulated(kind, x, axis)
    if not include_initial:
        return running
    return concat([full(_edge_shape(x, axis), initial, dtype=x.dtype), running], axis=axis)


def _edge_shape(x: Array, axis: int) -> tuple[int, ...]:
    return (*x.shape[:axis], 1, *x.shape[axis + 1 :])
