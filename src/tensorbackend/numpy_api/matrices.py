"""Diagonals and triangles, and the indices of those."""

from __future__ import annotations

from typing import Any

from tensorbackend import array_api as xp
from tensorbackend.array_api.indexing import taken
from tensorbackend.array_api.manipulation import flattened
from tensorbackend.errors import ShapeError
from tensorbackend.numpy_api.arguments import array_of, copy_in_order, dtype_of, order_letter, same_shape, target_of
from tensorbackend.numpy_api.creation import count_to
from tensorbackend.numpy_api.joining import cycled
from tensorbackend.numpy_api.picking import put
from tensorbackend.numpy_api.reductions import cumprod, sum
from tensorbackend.numpy_api.views import diagonal
from tensorbackend.program.dtypes import BOOL, FLOAT64, INT64
from tensorbackend.program.guards import Guards
from tensorbackend.tracing.array import Array, implements
from tensorbackend.tracing.convert import as_array, cast, iota, size_value
from tensorbackend.tracing.diagonals import diagonal_view
from tensorbackend.tracing.layout import failure
from tensorbackend.tracing.symint import extent_of, larger, public, smaller, trace_in
from tensorbackend.tracing.trace import CURRENT
from tensorbackend.tracing.ufuncs import common_dtype, select, ufunc


@implements("eye")
def eye(
    N: Any, M: Any = None, k: Any = 0, dtype: Any = float, order: Any = "C", *, device: Any = None, like: Any = None
) -> Array:
    return copy_in_order(xp.eye(N, M, k=k, dtype=dtype_of(dtype), device=device), order_letter(order, "C", "CF"))


@implements("identity")
def identity(n: Any, dtype: Any = None, *, like: Any = None) -> Array:
    return eye(n, dtype=dtype)


@implements("trace")
def trace(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None, out: Any = None) -> Any:
    return sum(diagonal(a, offset, axis1, axis2), -1, dtype, out)


@implements("diag")
def diag(v: Any, k: Any = 0) -> Array:
    x = array_of(v)
    if x.ndim not in (1, 2):
        raise failure(ShapeError("input must be 1- or 2-d"), "diag", x)
    return diagonal(x, k) if x.ndim == 2 else diagflat(x, k)


@implements("diagflat")
def diagflat(v: Any, k: Any = 0) -> Array:
    x = flattened(array_of(v))
    size = x.shape[0] + abs(k)
    line = x if type(k) is int and k == 0 else taken(x, count_to(size) - max(k, 0), 0)
    return select(eye(size, k=k, dtype=BOOL), line, x.dtype.type(0))


@implements("fill_diagonal")
def fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    x = target_of(a, "fill_diagonal")
    values = flattened(as_array(val, x.dtype))
    if x.ndim < 2 or (x.ndim > 2 and not same_shape(x, x._spec.shape[:1] * x.ndim)):
        raise failure(ShapeError("the array must be 2-d, or have more axes all of one length"), "fill_diagonal", x)
    if x.ndim > 2 or wrap:
        step = x.shape[1] + 1 if x.ndim == 2 else 1 + as_array(x.shape[:-1]).cumprod().sum().item()
        put(x, count_to((x.size + step - 1) // step) * step, values)
    elif values._spec.shape == (1,) and x._storage.external is None and not x._storage.written:
        # As a choice for each element this fuses with what computes the array, which then need never be stored.
        x[eye(x.shape[0], x.shape[1], dtype=BOOL)] = values[0]
    elif values.size:
        line = diagonal_view(x, 0, 0, 1, writeable=True)
        line[...] = cycled(values, count_to(line.shape[0]))


@implements("tri")
def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float, *, like: Any = None) -> Array:
    return cast(count_to(N)[:, None] >= count_to(N if M is None else M) - k, dtype_of(dtype))


@implements("tril")
def tril(m: Any, k: Any = 0) -> Array:
    return xp.tril(m, k=k)


@implements("triu")
def triu(m: Any, k: Any = 0) -> Array:
    return xp.triu(m, k=k)


@implements("tril_indices")
def tril_indices(n: Any, k: Any = 0, m: Any = None) -> tuple[Array, Array]:
    return _lower_triangle(n, n if m is None else m, k, backwards=False)


@implements("triu_indices")
def triu_indices(n: Any, k: Any = 0, m: Any = None) -> tuple[Array, Array]:
    # Turned half way round, an upper triangle is a lower one.
    m = n if m is None else m
    rows, columns = _lower_triangle(n, m, m - n - k, backwards=True)
    return n - 1 - rows, m - 1 - columns


def _lower_triangle(n: Any, m: Any, k: Any, *, backwards: bool) -> tuple[Array, Array]:
    """The rows and columns in closed form, so that their number is a plain size and no mask is needed."""
    trace = CURRENT.get() or trace_in(n, m, k)
    guards = trace.guards if trace else Guards()
    rows, columns, offset = extent_of(n), larger(extent_of(m), 0, guards), extent_of(k)
    skipped, first_width = larger(-offset, 0, guards), larger(offset, 0, guards) + 1
    rows = larger(rows - skipped, 0, guards)
    # First come rows that each are one longer than the last, and then full ones.
    growing = rows if guards._prove(extent_of(n) + offset <= columns) else None
    if growing is None:
        growing = smaller(larger(columns - first_width + 1, 0, guards), rows, guards)
    slanted = growing * first_width + growing * (growing - 1) // 2
    count = slanted + (rows - growing) * columns
    place = iota(count, trace)
    place = size_value(count - 1, INT64, trace) - place if backwards else place

    odd = public(2 * first_width - 1, trace)
    row = cast((ufunc("sqrt", cast(8 * place + odd * odd, FLOAT64)) - odd) / 2, INT64)
    column = place - ((row * (row + odd)) >> 1)
    if growing is not rows:
        below, across = divmod(place - public(slanted, trace), public(columns, trace))
        row, column = select(below < 0, row, below + public(growing, trace)), select(below < 0, column, across)
    return row + public(skipped, trace), column


def _matrix(arr: Any, name: str) -> Array:
    if (x := array_of(arr)).ndim != 2:
        raise failure(ShapeError("input array must be 2-d"), name, x)
    return x


@implements("tril_indices_from")
def tril_indices_from(arr: Any, k: Any = 0) -> tuple[Array, Array]:
    n, m = _matrix(arr, "tril_indices_from").shape
    return tril_indices(n, k, m)


@implements("triu_indices_from")
def triu_indices_from(arr: Any, k: Any = 0) -> tuple[Array, Array]:
    n, m = _matrix(arr, "triu_indices_from").shape
    return triu_indices(n, k, m)


@implements("diag_indices")
def diag_indices(n: Any, ndim: Any = 2) -> tuple[Array, ...]:
    return (count_to(n),) * ndim


@implements("diag_indices_from")
def diag_indices_from(arr: Any) -> tuple[Array, ...]:
    x = array_of(arr)
    if x.ndim < 2 or not same_shape(x, x._spec.shape[:1] * x.ndim):
        raise failure(ShapeError("the array must have two or more axes, all of one length"), "diag_indices_from", x)
    return diag_indices(x.shape[0], x.ndim)


@implements("vander")
def vander(x: Any, N: Any = None, increasing: bool = False) -> Array:
    x = array_of(x)
    if x.ndim != 1:
        raise failure(ShapeError("x must be a one-dimensional array or sequence"), "vander", x)
    factors = select(xp.arange(x.shape[0] if N is None else N) == 0, 1, cast(x, common_dtype(x, as_array(0)))[:, None])
    return copy_in_order(cumprod(factors, 1)[:, :: 1 if increasing else -1])
