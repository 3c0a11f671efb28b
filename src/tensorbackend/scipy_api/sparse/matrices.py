"""Sparse matrices of traced arrays, and their arithmetic. Patterns come out as SciPy's would, entry for entry."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from tensorbackend import array_api as xp
from tensorbackend.numpy_api.arguments import lacking
from tensorbackend.ops.indexing import Gather, Scatter
from tensorbackend.ops.sparse import (
    INEXACT,
    SparseAssemble,
    SparseCombine,
    SparseProduct,
    SparseRearrange,
    rows_of_entries,
    summed_at,
    values_at,
)
from tensorbackend.program.dtypes import INT64, DType
from tensorbackend.program.sizes import Extent
from tensorbackend.tracing.apply import guards_of
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.convert import cast, iota
from tensorbackend.tracing.layout import trace_for
from tensorbackend.tracing.numbers import may_have_derivative
from tensorbackend.tracing.symint import can_assume, extent_of, larger, public, smaller

_TRANSPOSED = {"csr": "csc", "csc": "csr"}


class Matrix(NamedTuple):
    format: str
    shape: tuple[Extent, Extent]
    pattern: tuple[Array, ...]
    """For "csr" and "csc", `indptr` and `indices`. For "coo", `row` and `col`. For "dia", `offsets`."""
    values: Array
    is_canonical: Any = False
    """It is known to have each place once, in order. For "coo" this may be a traced bool."""
    with_zeros: Matrix | None = None
    """SciPy drops entries that come to zero, but they still have derivatives. This is the matrix with all of them."""

    @property
    def whole(self) -> Matrix:
        return self.with_zeros or self

    @property
    def width(self) -> Extent:
        """What `indices` count."""
        return self.shape[self.format == "csr"]

    @property
    def compressed(self) -> tuple[Array, Array, Array]:
        """As ops take it. A program does not know that two lengths from data are equal."""
        (starts, indices), values = self.pattern, self.values
        first, second, trace = indices._spec.shape[0], values._spec.shape[0], trace_for(values)
        if trace is None or can_assume(first == second, trace, "the entries of a sparse matrix"):
            return starts, indices, values
        count = public(smaller(first, second, trace.guards), trace)
        return starts, indices[:count], values[:count]

    def mapped(self, function: Callable[[Array], Array]) -> Matrix:
        """With `function` of its values, which must keep zero zero."""
        return self._replace(values=function(self.values), with_zeros=self.with_zeros and self.whole.mapped(function))


def is_differentiated(*matrices: Matrix) -> bool:
    return any(may_have_derivative(m.whole.values) for m in matrices)


# Formats.


def entries(m: Matrix) -> tuple[Array, Array, Array]:
    """The row, the column and the value of each."""
    if m.format == "coo":
        return m.pattern[0], m.pattern[1], m.values
    if m.format == "dia":
        return entries(converted(m, "csr").whole)
    starts, minor, values = m.compressed
    major = cast(rows_of_entries(xp, starts, minor), minor.dtype)
    return (major, minor, values) if m.format == "csr" else (minor, major, values)


def assembled(format: str, shape: tuple[Extent, Extent], rows: Array, columns: Array, values: Array) -> Matrix:
    """Entries at one place are summed."""
    step = 1 if format == "csr" else -1
    *pattern, values = SparseAssemble(*shape[::step])(*(rows, columns)[::step], values)
    return Matrix(format, shape, tuple(pattern), values, True)


def canonical(m: Matrix) -> Matrix:
    if m.is_canonical is True or m.format == "dia":
        return m
    summed = assembled("csc" if m.format == "csc" else "csr", m.shape, *entries(m))
    return converted(summed, m.format)._replace(with_zeros=m.with_zeros)


def is_in_order(m: Matrix) -> Array:
    """Whether a compressed matrix is canonical: its indices ascend, but where a row begins."""
    starts, indices, _ = m.compressed
    first = cast(starts[:-1], INT64)
    at_starts = (first > 0) & (first < starts[1:]) & (Gather()(indices, first) <= Gather()(indices, first - 1))
    turns = iota(indices._spec.shape[0])
    return xp.sum(at_starts) == xp.sum((turns > 0) & (indices <= Gather()(indices, turns - 1)))


def converted(m: Matrix, format: str) -> Matrix:
    """In any format but "dia"."""
    if format == m.format:
        return m
    if m.format == "dia":
        return converted(_from_diagonals(m, "csc" if format == "csc" else "csr"), format)
    if format == "coo":
        *pattern, values = entries(m)
        new = Matrix(format, m.shape, tuple(pattern), values, m.is_canonical and m.format == "csr")
    elif m.format == "coo":
        new = assembled(format, m.shape, *entries(m))
    else:
        new = _rearranged(m, "transpose")._replace(format=format, is_canonical=m.is_canonical)
    return new._replace(with_zeros=m.with_zeros and converted(m.whole, format))


def without_zeros(m: Matrix) -> Matrix:
    """Of a compressed matrix."""
    pruned = _rearranged(m, "nonzero")
    if not is_differentiated(m):
        return pruned._replace(is_canonical=m.is_canonical)
    return _with_derivative(pruned._replace(is_canonical=m.is_canonical), m.whole)


def transposed(m: Matrix) -> Matrix:
    """In any format but "dia". It shares the arrays."""
    zeros = m.with_zeros and transposed(m.whole)
    if m.format == "coo":
        return Matrix("coo", m.shape[::-1], m.pattern[::-1], m.values, False, zeros)
    return m._replace(format=_TRANSPOSED[m.format], shape=m.shape[::-1], with_zeros=zeros)


def taken(m: Matrix, axis: int, places: Array) -> Matrix:
    """Some rows or columns of a compressed matrix."""
    new = _rearranged(m, "rows" if axis == (m.format == "csc") else "columns", places)
    length = places._spec.shape[0]
    shape = (m.shape[0], length) if axis else (length, m.shape[1])
    return new._replace(shape=shape, with_zeros=m.with_zeros and taken(m.whole, axis, places))


def _rearranged(m: Matrix, how: Any, *places: Array) -> Matrix:
    starts, indices, values = m.compressed
    by_position = how != "nonzero" and is_differentiated(m)
    carried = iota(values._spec.shape[0]) if by_position else values
    *pattern, moved = SparseRearrange(how, m.width)(starts, indices, carried, *places)
    return Matrix(m.format, m.shape, tuple(pattern), Gather()(values, moved) if by_position else moved)


def _bands(m: Matrix, format: str) -> tuple[Array, Array]:
    """The index and the value of what each diagonal has in each row, or for "csc" in each column.

    Where a diagonal has left the matrix, so has its index, and its value is zero.
    """
    offsets = cast(m.pattern[0], INT64)
    order = xp.argsort(offsets if format == "csr" else -offsets)
    major = iota(m.shape[format == "csc"])[:, None]
    minor = major + Gather()(offsets if format == "csr" else -offsets, order)
    which, column = xp.broadcast_arrays(order, minor if format == "csr" else major)
    is_inside = (minor >= 0) & (minor < public(m.shape[format == "csr"]))
    return minor, Gather()(m.values, xp.where(is_inside, which, -1), column)


def _from_diagonals(m: Matrix, format: str) -> Matrix:
    minor, values = _bands(m, format)
    starts = iota(m.shape[format == "csc"] + 1) * minor.shape[1]
    pattern = cast(starts, m.pattern[0].dtype), cast(minor.ravel(), m.pattern[0].dtype)
    banded = Matrix(format, m.shape, pattern, values.ravel())
    return without_zeros(canonical(banded) if is_differentiated(m) else banded)._replace(is_canonical=True)


# Arithmetic.


def combined(how: Any, a: Matrix, b: Matrix, format: str, dtype: DType) -> Matrix:
    """The sum, difference or either product of two matrices, in a compressed format."""
    a, b = (converted(m, format).mapped(lambda x: cast(x, dtype)) for m in (a, b))
    if format == "csc":
        first, second = (b, a) if how == "matmul" else (a, b)
        return transposed(combined(how, transposed(first), transposed(second), "csr", dtype))
    *pattern, values = SparseCombine(how, b.width)(*a.compressed, *b.compressed)
    is_canonical = how != "matmul" and a.is_canonical and b.is_canonical
    pruned = Matrix(format, (a.shape[0], b.shape[1]), tuple(pattern), values, is_canonical)
    if not is_differentiated(a, b):
        return pruned
    return _with_derivative(pruned, assembled(format, pruned.shape, *_terms(how, a.whole, b.whole)))


def added_diagonals(a: Matrix, b: Matrix, dtype: DType) -> Matrix:
    """Two with the same offsets keep them. Otherwise they ascend, and are as long as the last needs."""
    (ours,), (theirs,) = a.pattern, b.pattern
    union = xp.unique_values(xp.concat([cast(ours, INT64), cast(theirs, INT64)]))
    turns, count = iota(union._spec.shape[0]), xp.asarray(union.shape[0])
    has_all = [count == m.pattern[0].shape[0] for m in (a, b)]
    is_same = has_all[0] & has_all[1] & xp.all(Gather()(ours, turns) == Gather()(theirs, turns))
    offsets = xp.where(is_same, Gather()(ours, turns), union)
    keeps_length = (has_all[0] | has_all[1]) & (xp.asarray(a.values.shape[1]) == b.values.shape[1])
    needed = xp.minimum(public(a.shape[0]) + Gather()(union, count - 1), public(a.shape[1]))
    columns = iota(larger(extent_of(xp.where(keeps_length, a.values.shape[1], needed)), 0, guards_of(count._value)))

    def spread(m: Matrix) -> Array:
        is_there = offsets[:, None] == m.pattern[0]
        which = xp.sum(is_there * (iota(m.values._spec.shape[0]) + 1), axis=1) - 1
        return cast(Gather()(m.values, *xp.broadcast_arrays(which[:, None], columns)), dtype)

    return Matrix("dia", a.shape, (offsets,), spread(a) + spread(b))


def _terms(how: str, a: Matrix, b: Matrix) -> tuple[Array, Array, Array]:
    """Entries that add up to what `combined` gives."""
    rows, columns, values = entries(a)
    if how == "multiply":
        return rows, columns, values * _values_at(canonical(b), rows, columns)
    if how != "matmul":
        others = entries(b.mapped(xp.negative) if how == "subtract" else b)
        return tuple([xp.concat(pair) for pair in zip((rows, columns, values), others, strict=True)])  # type: ignore[return-value]
    starts, other_columns, other_values = b.compressed
    inner, starts = cast(columns, INT64), cast(starts, INT64)
    counts = xp.maximum(Gather()(starts[1:] - starts[:-1], inner), 0)
    left = xp.repeat(iota(values._spec.shape[0]), counts)
    right = iota(left._spec.shape[0]) + Gather()(Gather()(starts[1:], inner) - xp.cumulative_sum(counts), left)
    products = Gather()(values, left) * Gather()(other_values, right)
    return Gather()(rows, left), Gather()(other_columns, right), products


def _with_derivative(pruned: Matrix, whole: Matrix) -> Matrix:
    """`pruned` with the values that `whole` has there."""
    return beside(pruned._replace(values=_values_at(canonical(whole), *entries(pruned)[:2])), whole)


def beside(pruned: Matrix, whole: Matrix) -> Matrix:
    """`pruned`, with `whole` as its `with_zeros`.

    What reads its own values instead, such as `.data` or a loop that carries it, would miss the derivatives of the
    zeros. So those become NaN then.
    """
    zeros = xp.where(whole.values == 0, whole.values, 0)
    return pruned._replace(values=lacking(pruned.values, zeros), with_zeros=whole)


def _values_at(m: Matrix, rows: Array, columns: Array) -> Array:
    """Of a canonical compressed matrix."""
    starts, indices = m.pattern
    return values_at(xp, starts, indices, m.values, m.width, *(rows, columns)[:: 1 if m.format == "csr" else -1])


# Dense results.


def times(m: Matrix, x: Array) -> Array:
    """The product with a vector or a matrix, in the dtype of that."""
    m = m.whole.mapped(lambda values: cast(values, x.dtype))
    if m.format in _TRANSPOSED and x.dtype.name in INEXACT:
        return SparseProduct(None if m.format == "csr" else m.shape[0])(*m.compressed, x)
    spread = (..., None) if x.ndim == 2 else ...
    if m.format == "dia" and x.dtype.kind != "b":
        offsets = cast(m.pattern[0], INT64)[:, None]
        which, columns = xp.broadcast_arrays(iota(offsets._spec.shape[0])[:, None], iota(m.shape[0]) + offsets)
        values = Gather()(m.values[:, : x.shape[0]], which, columns)
        return xp.sum(values[spread] * Gather()(x[: m.values.shape[1]], columns), axis=0, dtype=x.dtype)
    rows, columns, values = entries(m)
    return summed_at(xp, values[spread] * Gather()(x, cast(columns, INT64)), cast(rows, INT64), m.shape[0])


def dense(m: Matrix) -> Array:
    rows, columns, values = entries(m.whole)
    zeros = xp.zeros(tuple(map(public, m.shape)), dtype=values.dtype)
    return Scatter("sum")(zeros, values, cast(rows, INT64), cast(columns, INT64))


def diagonal(m: Matrix, k: int) -> Array:
    rows, columns, values = entries(m.whole)
    rows, columns = cast(rows, INT64), cast(columns, INT64)
    guards = guards_of(values._value)
    length = larger(smaller(m.shape[0] + min(k, 0), m.shape[1] - max(k, 0), guards), 0, guards)
    return summed_at(xp, values, xp.where(columns - rows == k, rows if k >= 0 else columns, -1), length)
