"""Functions that make arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from tensorbackend.array_api.devices import DeviceLike, device_of, placed, to_device
from tensorbackend.array_api.dispatch import standard
from tensorbackend.array_api.manipulation import along, broadcast_arrays
from tensorbackend.errors import ArgumentError, DTypeError, ShapeError
from tensorbackend.ops.views import inverse
from tensorbackend.program.dtypes import DTypeLike, as_dtype
from tensorbackend.program.sizes import Extent, Shape
from tensorbackend.program.spec import check_addressable
from tensorbackend.runtime.context import current_context, owner_of_array
from tensorbackend.tracing import layout
from tensorbackend.tracing.array import Array, Kind
from tensorbackend.tracing.convert import as_array, cast, filled, iota, operand_of
from tensorbackend.tracing.layout import arranged, broadcast_to, failure, kept_order, trace_for
from tensorbackend.tracing.symint import extent_of, holds, shape_of, trace_in
from tensorbackend.tracing.trace import CURRENT, Trace
from tensorbackend.tracing.ufuncs import select, weak_type

ShapeLike = int | Sequence[int]


@standard
def asarray(
    obj: Any, /, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None, copy: bool | None = None
) -> Array:
    """`obj` as an array: any backend's array, a buffer, a number, or nested sequences of those.

    With no `device`, NumPy's arrays and Python's data go to the current context, and other arrays stay where they are.
    `copy=None` shares memory where it can, and `copy=False` raises `ValueError` where it cannot.
    """
    is_ours = type(obj) is Array
    if not is_ours and _is_buffer(obj):
        obj = np.asarray(obj)
    is_native = not is_ours and not isinstance(obj, np.generic) and owner_of_array(obj) is not None
    if is_ours or is_native:
        source = as_array(obj)
        if device is None and is_native and isinstance(obj, np.ndarray) and CURRENT.get() is None:
            device = current_context()
        x = as_array(source if device is None else to_device(source, device), dtype)
        is_shared = x is source and x._kind is Kind.ARRAY
    else:
        with placed(device):
            x, is_shared = as_array(obj, dtype), False
    if copy is False and not is_shared:
        raise ArgumentError(f"unable to avoid a copy while making an array of {x.dtype} from {type(obj).__name__}")
    return layout.copy(x, kept_order(x)) if (copy and is_shared) or x._kind is not Kind.ARRAY else x


@standard
def full(
    shape: ShapeLike, fill_value: complex, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> Array:
    """An array with `fill_value` everywhere; by default, of that value's dtype."""
    with placed(device):
        return _full(shape_of(shape), fill_value, dtype, trace_in(shape))


@standard
def zeros(shape: ShapeLike, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None) -> Array:
    """An array of zeros, float64 by default."""
    return full(shape, 0.0, dtype=dtype, device=device)


@standard
def ones(shape: ShapeLike, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None) -> Array:
    """An array of ones, float64 by default."""
    return full(shape, 1.0, dtype=dtype, device=device)


@standard
def empty(shape: ShapeLike, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None) -> Array:
    """An array whose elements are yet to be written, float64 by default."""
    return zeros(shape, dtype=dtype, device=device)


@standard
def full_like(
    x: Array, /, fill_value: complex, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> Array:
    """An array with `fill_value` everywhere, and the shape, memory order, dtype and device of `x`."""
    x = as_array(x)
    with placed(device_of(x) if device is None else device):
        return _full(x._spec.shape, fill_value, x.dtype if dtype is None else dtype, trace_for(x), kept_order(x))


@standard
def zeros_like(x: Array, /, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None) -> Array:
    """Zeros with the shape, memory order, dtype and device of `x`."""
    return full_like(x, 0, dtype=dtype, device=device)


@standard
def ones_like(x: Array, /, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None) -> Array:
    """Ones with the shape, memory order, dtype and device of `x`."""
    return full_like(x, 1, dtype=dtype, device=device)


@standard
def empty_like(x: Array, /, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None) -> Array:
    """An array like `x` whose elements are yet to be written."""
    return zeros_like(x, dtype=dtype, device=device)


@standard
def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
) -> Array:
    """A matrix with ones on the diagonal that lies `k` above the main one, and zeros elsewhere."""
    rows, columns = extent_of(n_rows), extent_of(n_rows if n_cols is None else n_cols)
    with placed(device):
        return cast(diagonal_numbers(rows, columns, trace_in(n_rows, n_cols)) == k, as_dtype(dtype))


@standard
def tril(x: Array, /, *, k: int = 0) -> Array:
    """Each matrix of `x` with zeros above its diagonal `k`."""
    x = as_array(x)
    return select(_diagonals_of(x, "tril") <= k, x, x.dtype.type(0))


@standard
def triu(x: Array, /, *, k: int = 0) -> Array:
    """Each matrix of `x` with zeros below its diagonal `k`."""
    x = as_array(x)
    return select(_diagonals_of(x, "triu") >= k, x, x.dtype.type(0))


@standard
def meshgrid(*arrays: Array, indexing: Literal["xy", "ij"] = "xy") -> tuple[Array, ...]:
    """Each vector repeated over the grid that they all span. "xy" swaps the grid's first two axes."""
    grids = broadcast_arrays(*grid_lines(arrays, indexing)) if arrays else ()
    return tuple([layout.copy(grid, tuple(range(grid.ndim))) for grid in grids])


def grid_lines(arrays: Sequence[Array], indexing: str) -> list[Array]:
    """Each array as a line along its own axis of the grid."""
    if indexing not in ("xy", "ij"):
        raise ArgumentError(f"indexing must be 'xy' or 'ij', not {indexing!r}")
    rank = len(arrays)
    axes = (1, 0, *range(2, rank)) if indexing == "xy" and rank > 1 else range(rank)
    return [along(layout.reshape(as_array(x), (-1,)), axis, rank) for x, axis in zip(arrays, axes, strict=True)]


def diagonal_numbers(rows: Extent, columns: Extent, trace: Trace | None) -> Array:
    """For each place in a matrix, how far above the main diagonal it is."""
    return along(iota(columns, trace), 1, 2) - along(iota(rows, trace), 0, 2)


def _diagonals_of(x: Array, name: str) -> Array:
    if not x.ndim:
        raise failure(DTypeError("needs a matrix or a stack of them"), name, x)
    # NumPy takes a vector for every row of a square matrix.
    return diagonal_numbers(x._spec.shape[-min(x.ndim, 2)], x._spec.shape[-1], trace_for(x))


def _full(shape: Shape, fill: Any, dtype: Any, trace: Trace | None, order: tuple[int, ...] | None = None) -> Array:
    if weak_type(fill) is int and dtype is not None:
        element = operand_of(fill, as_dtype(dtype), lambda number: np.full((), number, dtype))
    else:
        element = as_array(as_array(fill), dtype)  # Anything else is cast, whatever that loses.
    trace = trace_for(element) or trace
    if not all(holds(extent >= 0, trace, "a length") for extent in shape):
        raise failure(ShapeError("negative dimensions are not allowed"), "full")
    check_addressable([extent if isinstance(extent, int) else 1 for extent in shape], element.dtype, shape)
    order = tuple(range(len(shape))) if order is None else order
    if element.ndim:
        return layout.copy(broadcast_to(element, shape, "full", trace), order)
    return arranged(filled(tuple([shape[axis] for axis in order]), element._value, trace), inverse(order))


def _is_buffer(obj: Any) -> bool:
    if isinstance(obj, np.ndarray | np.generic | bytes):
        return False
    try:
        memoryview(obj).release()
    except TypeError:
        return False
    return True
