"""Norms of vectors and matrices, in NumPy's order of operations. At zero, their derivative is zero."""

from __future__ import annotations

import math
from typing import Any

from tensorbackend.array_api.matrices import matrices
from tensorbackend.errors import ArgumentError
from tensorbackend.ops.linalg import Svd
from tensorbackend.ops.linalg.lengths import Length
from tensorbackend.ops.reductions import Max, Min, Sum
from tensorbackend.program.dtypes import FLOAT64, real_of
from tensorbackend.tracing.array import Array, result
from tensorbackend.tracing.convert import as_array, cast, filled
from tensorbackend.tracing.layout import arranged, trace_for, with_kept_axes
from tensorbackend.tracing.numbers import may_have_derivative
from tensorbackend.tracing.symint import holds
from tensorbackend.tracing.ufuncs import elementwise, reduced, ufunc


def norm(obj: Any, order: Any, axes: tuple[int, ...], *, of_matrices: bool, keepdims: bool) -> Array:
    """Along normalised `axes`, which for matrices are those of the rows and of the columns."""
    x = as_array(obj)
    x = x if x.dtype.kind in "fc" else cast(x, FLOAT64)
    total = _of_matrices(x, order, *axes) if of_matrices else _of_vectors(x, order, axes)
    if keepdims and x.ndim:
        return with_kept_axes(total, axes, x.ndim)
    return total if total.ndim else result(total._value)


def _of_vectors(x: Array, order: Any, axes: tuple[int, ...]) -> Array:
    if isinstance(order, str):
        raise ArgumentError(f"Invalid norm order {order!r} for vectors")
    is_constant = not may_have_derivative(order)
    if order is None or (is_constant and order == 2):
        squares = x * x if x.dtype.kind == "f" else (ufunc("conjugate", x) * x).real
        return elementwise(Length(), reduced(Sum, squares, axes))
    if order == 0:
        return reduced(Sum, cast(x != 0, real_of(x.dtype)), axes)
    if is_constant and order == 1:
        return reduced(Sum, abs(x), axes)
    if abs(order) == math.inf:
        return _largest(abs(x), axes) if order > 0 else reduced(Min, abs(x), axes)
    dtype = real_of(x.dtype)
    total = reduced(Sum, cast(abs(x) ** order, dtype), axes)
    exponent = ufunc("reciprocal", as_array(order, dtype))
    return ufunc("power", total, exponent)


def _of_matrices(x: Array, order: Any, row: int, column: int) -> Array:
    if order is None or (isinstance(order, str) and order in ("fro", "f")):
        return _of_vectors(x, 2, (row, column))
    if order == "nuc" if isinstance(order, str) else abs(order) == 2:
        x = arranged(x, [*(axis for axis in range(x.ndim) if axis not in (row, column)), row, column])
        lengths, last = Svd("values")(matrices(x, "norm")), x.ndim - 2
        if isinstance(order, str):
            return reduced(Sum, lengths, (last,))
    elif not isinstance(order, str) and (abs(order) == 1 or abs(order) == math.inf):
        summed, last = (row, column) if abs(order) == 1 else (column, row)
        lengths, last = reduced(Sum, abs(x), (summed,)), last - (last > summed)
    else:
        raise ArgumentError(f"Invalid norm order {order!r} for matrices")
    return _largest(lengths, (last,)) if order > 0 else reduced(Min, lengths, (last,))


def _largest(x: Array, axes: tuple[int, ...]) -> Array:
    """Zero if there are no elements."""
    shape, trace = x._spec.shape, trace_for(x)
    if all(holds(shape[axis] >= 1, trace, "norm") for axis in axes):
        return reduced(Max, x, axes)
    kept = tuple([extent for axis, extent in enumerate(shape) if axis not in axes])
    return filled(kept, as_array(0, x.dtype)._value, trace)
