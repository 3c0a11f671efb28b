"""Ops on sparse matrices, whose patterns are data.

A matrix is three vectors, as in CSR: row `i` has the entries from `starts[i]` to `starts[i + 1]` of `columns` and
`values`. Entries at one place add up. No op trusts a pattern: an entry that lies outside the matrix counts as absent,
and `starts` that descend or point outside give some result without leaving any array.

What makes a new pattern, and what solves, is SciPy's work on the host.
"""

from __future__ import annotations

import warnings
import weakref
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tensorbackend.errors import ArgumentError, DTypeError, ShapeError
from tensorbackend.ops.base import require_lengths, require_same_dtype, require_shape
from tensorbackend.ops.batching import as_more_columns
from tensorbackend.ops.creation import SizeValue
from tensorbackend.ops.elementwise.chain import chain
from tensorbackend.ops.indexing import Gather, Scatter, gather, scatter
from tensorbackend.ops.sorting import SearchSorted
from tensorbackend.ops.views import stacked
from tensorbackend.program.dtypes import INT64
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import Mapped, Op
from tensorbackend.program.sizes import Extent
from tensorbackend.program.spec import AtMost, Spec

INEXACT = ("float32", "float64", "complex64", "complex128")
INDICES = ("int32", "int64")

_factors: dict[int, dict[Any, Any]] = {}
"""By the id of each living result of `SparseFactors`, the factorisation that its first user has made."""


@dataclass(frozen=True)
class SparseProduct(Op):
    """The matrix times a dense vector or matrix `x`. With `transposed_to`, its transpose, which has that many rows."""

    family = "tensorbackend.sparse_product.v1"
    transposed_to: Extent | None = None

    def infer(self, guards: Guards, starts: Spec, columns: Spec, values: Spec, x: Spec) -> Spec:
        rows = _require_matrix(guards, starts, columns, values)
        _require_dense(values, x)
        if self.transposed_to is None:
            return Spec(x.dtype, (rows, *x.shape[1:]))
        require_lengths(guards, (self.transposed_to,))
        require_shape(guards, x.shape[:1], (rows,))
        return Spec(x.dtype, (self.transposed_to, *x.shape[1:]))

    def evaluate(self, xp: Any, starts: Any, columns: Any, values: Any, x: Any) -> Any:
        is_plain = self.transposed_to is None
        if isinstance(x, np.ndarray):
            matrix = _on_host(starts, columns, values, len(x) if is_plain else self.transposed_to)
            return (matrix if is_plain else matrix.T) @ x
        turns = xp.arange(values.shape[0], dtype=xp.int64, device=xp.device)
        rows = xp.astype(xp.searchsorted(xp.astype(starts, xp.int64), turns, side="right"), xp.int64) - 1
        targets, sources = (rows, xp.astype(columns, xp.int64))[:: 1 if is_plain else -1]
        terms = (values if x.ndim == 1 else values[:, None]) * xp.call(gather, x, sources)
        length = starts.shape[0] - 1 if is_plain else self.transposed_to
        zeros = xp.zeros((length, *x.shape[1:]), dtype=x.dtype, device=xp.device)
        return xp.call(scatter, zeros, terms, targets, combine="sum")

    def vjp(self, xp: Any, cotangent: Any, result: Any, starts: Any, columns: Any, values: Any, x: Any) -> Any:
        is_plain = self.transposed_to is None
        for_x = SparseProduct(x._spec.shape[0] if is_plain else None)(starts, columns, xp.conj(values), cotangent)
        return None, None, _outer(xp, starts, columns, cotangent, x, not is_plain), for_x

    def batch(self, xp: Any, mapped: Mapped, starts: Any, columns: Any, values: Any, x: Any) -> Any:
        if any(mapped[:2]):
            return NotImplemented
        if not mapped[2]:
            return _for_each(lambda more: self(starts, columns, values, more), x)
        values, x = stacked(mapped[2:], (values, x))
        places = rows_of_entries(xp, starts, columns), xp.astype(columns, INT64)
        targets, sources = places if self.transposed_to is None else places[::-1]
        length = starts._spec.shape[0] - 1 if self.transposed_to is None else self.transposed_to
        weights = values.mT if x.ndim == 2 else values.mT[..., None]
        return xp.moveaxis(summed_at(xp, weights * Gather()(xp.moveaxis(x, 0, 1), sources), targets, length), 0, 1)


@dataclass(frozen=True)
class SparseAssemble(Op):
    """The matrix with `values` at `rows` and `columns`. It has each place once, in order, and keeps zeros."""

    family = "tensorbackend.sparse_assemble.v1"
    height: Extent
    width: Extent

    def infer(self, guards: Guards, rows: Spec, columns: Spec, values: Spec) -> tuple[Spec, ...]:
        _require_entries(guards, rows, columns, values)
        require_shape(guards, rows.shape, values.shape)
        require_lengths(guards, (self.height, self.width))
        return _new_matrix(self.height, columns, values, AtMost(values.shape[0]))

    def evaluate(self, xp: Any, rows: Any, columns: Any, values: Any) -> tuple[Any, ...]:
        return xp.call(assemble, rows, columns, values, shape=(self.height, self.width))

    def vjp(self, xp: Any, cotangent: Any, result: Any, rows: Any, columns: Any, values: Any) -> Any:
        return None, None, values_at(xp, *result[:2], cotangent[2], self.width, rows, columns)


@dataclass(frozen=True)
class SparseRearrange(Op):
    """Some of the entries of a matrix that is `width` wide, at other places.

    "rows" and "columns" take those that a fourth operand names. There is no derivative: to move values that have one,
    move their positions, and gather.
    """

    family = "tensorbackend.sparse_rearrange.v1"
    how: Literal["transpose", "nonzero", "rows", "columns"]
    width: Extent

    def infer(self, guards: Guards, starts: Spec, columns: Spec, values: Spec, *taken: Spec) -> tuple[Spec, ...]:
        height = _require_matrix(guards, starts, columns, values)
        require_lengths(guards, (self.width,))
        operands = {"transpose": 0, "nonzero": 0, "rows": 1, "columns": 1}.get(self.how)
        if [(x.dtype, x.ndim) for x in taken] != [(INT64, 1)] * (operands or 0) or operands is None:
            raise ArgumentError(f"cannot do {self.how!r} with {taken}")
        height = self.width if self.how == "transpose" else taken[0].shape[0] if self.how == "rows" else height
        return _new_matrix(height, columns, values, None if taken else AtMost(values.shape[0]))

    def evaluate(self, xp: Any, *arrays: Any) -> tuple[Any, ...]:
        return xp.call(rearrange, *arrays, how=self.how, width=self.width)


@dataclass(frozen=True)
class SparseCombine(Op):
    """Arithmetic between two matrices, of which the second is `width` wide.

    It leaves out the entries that come to zero, and so has no derivative.
    """

    family = "tensorbackend.sparse_combine.v1"
    how: Literal["add", "subtract", "multiply", "matmul"]
    width: Extent

    def infer(self, guards: Guards, *specs: Spec) -> tuple[Spec, ...]:
        if len(specs) != 6 or self.how not in ("add", "subtract", "multiply", "matmul"):
            raise ArgumentError(f"cannot do {self.how!r} with {len(specs)} operands")
        height, other_height = _require_matrix(guards, *specs[:3]), _require_matrix(guards, *specs[3:])
        require_same_dtype(specs[2], specs[5])
        require_lengths(guards, (self.width,))
        if self.how != "matmul":
            require_shape(guards, (height,), (other_height,))
        return _new_matrix(height, specs[1], specs[2], None)

    def evaluate(self, xp: Any, *arrays: Any) -> tuple[Any, ...]:
        return xp.call(combine, *arrays, how=self.how, width=self.width)


@dataclass(frozen=True)
class SparseFactors(Op):
    """A token for a matrix. Equal nodes are merged, so its solves and their derivatives share one factorisation.

    That is no array, and is kept beside the token for as long as this lives. With a copy, a solve makes its own.
    """

    family = "tensorbackend.sparse_factors.v1"

    def infer(self, guards: Guards, starts: Spec, columns: Spec, values: Spec) -> Spec:
        _require_matrix(guards, starts, columns, values)
        return Spec(INT64, (1,))

    def evaluate(self, xp: Any, starts: Any, columns: Any, values: Any) -> Any:
        token = xp.from_host(np.zeros(1, INT64))
        if isinstance(token, np.ndarray):
            _factors[id(token)] = {}
            weakref.finalize(token, _factors.pop, id(token))
        return token


@dataclass(frozen=True)
class SparseSolve(Op):
    """The `x` for which the square matrix, or its transpose, times `x` is `b`. A singular one warns and gives NaNs."""

    family = "tensorbackend.sparse_solve.v1"
    transposed: bool = False
    ordering: str | None = None
    """SuperLU's name for an order of the columns."""

    def infer(self, guards: Guards, starts: Spec, columns: Spec, values: Spec, b: Spec, token: Spec) -> Spec:
        require_shape(guards, b.shape[:1], (_require_matrix(guards, starts, columns, values),))
        _require_dense(values, b)
        if token != Spec(INT64, (1,)):
            raise DTypeError(f"needs the token of its matrix, not {token}")
        return b

    def evaluate(self, xp: Any, *arrays: Any) -> Any:
        return xp.call(solve, *arrays, transposed=self.transposed, ordering=self.ordering)

    def vjp(self, xp: Any, cotangent: Any, x: Any, starts: Any, columns: Any, values: Any, b: Any, token: Any) -> Any:
        back = SparseSolve(not self.transposed, self.ordering)
        for_b = xp.conj(back(starts, columns, values, xp.conj(cotangent), token))
        return None, None, -_outer(xp, starts, columns, for_b, x, self.transposed), for_b, None

    def batch(self, xp: Any, mapped: Mapped, starts: Any, columns: Any, values: Any, b: Any, token: Any) -> Any:
        if any(mapped[:3]) or mapped[4]:
            return NotImplemented
        return _for_each(lambda more: self(starts, columns, values, more, token), b)


# Traced code.


def rows_of_entries(xp: Any, starts: Any, columns: Any) -> Any:
    """The row of each entry. For one past the last row's end, it is the number of rows."""
    ends = xp.astype(starts[1:], INT64)
    return xp.cumulative_sum(Scatter("sum")(xp.zeros_like(columns, dtype=INT64), xp.ones_like(ends), ends))


def summed_at(xp: Any, terms: Any, places: Any, length: Extent) -> Any:
    """An array of that length, to which each of `terms` has been added at its place."""
    from_zero = xp.zeros((length, *terms._spec.shape[1:]), dtype=terms.dtype)
    return Scatter("sum")(from_zero, terms, places)


def values_at(xp: Any, starts: Any, columns: Any, values: Any, width: Extent, *places: Any) -> Any:
    """What a matrix that has each place once, in order, holds at some rows and columns."""
    rows, wanted_columns = (xp.astype(place, INT64) for place in places)
    stride = width if isinstance(width, int) else SizeValue(width)()
    keys, wanted = rows_of_entries(xp, starts, columns) * stride + columns, rows * stride + wanted_columns
    found = SearchSorted(right=False)(keys, wanted)
    is_there = (Gather()(keys, found) == wanted) & (wanted_columns >= 0) & (wanted_columns < stride)
    return Gather()(values, xp.where(is_there, found, -1))


def _outer(xp: Any, starts: Any, columns: Any, left: Any, right: Any, transposed: bool) -> Any:
    """`left` times the adjoint of `right`, or the transpose of that, at the entries alone."""
    places = rows_of_entries(xp, starts, columns), xp.astype(columns, INT64)
    first, second = places[::-1] if transposed else places
    terms = chain(xp, Gather()(left, first), Gather()(right, second))
    return terms if terms.ndim == 1 else xp.sum(terms, axis=1)


def _for_each(function: Any, stack: Any) -> Any:
    return function(stack.mT).mT if stack.ndim == 2 else as_more_columns(function, stack)


# Types.


def _require_entries(guards: Guards, first: Spec, columns: Spec, values: Spec) -> None:
    if (first.ndim, columns.ndim, values.ndim) != (1, 1, 1):
        raise ShapeError("needs a sparse matrix as three vectors")
    if first.dtype.name not in INDICES or columns.dtype.name not in INDICES or values.dtype == "float16":
        raise DTypeError(f"has no sparse matrix of {values.dtype} with indices of {first.dtype} and {columns.dtype}")
    require_shape(guards, columns.shape, values.shape)


def _require_matrix(guards: Guards, starts: Spec, columns: Spec, values: Spec) -> Extent:
    """Gives the number of rows."""
    _require_entries(guards, starts, columns, values)
    guards.require(starts.shape[0] >= 1)
    return starts.shape[0] - 1


def _require_dense(values: Spec, x: Spec) -> None:
    require_same_dtype(values, x)
    if x.dtype.name not in INEXACT:
        raise DTypeError(f"needs one of {', '.join(INEXACT)}, not {x.dtype}")
    if x.ndim not in (1, 2):
        raise ShapeError(f"needs a vector or a matrix, but got {x.ndim} axes")


def _new_matrix(height: Extent, columns: Spec, values: Spec, count: AtMost | None) -> tuple[Spec, ...]:
    return Spec(columns.dtype, (height + 1,)), Spec(columns.dtype, [count]), Spec(values.dtype, [count])


# On the host. SciPy's routines check no index, so they get only what has been checked here.


def assemble(rows: np.ndarray, columns: np.ndarray, values: np.ndarray, *, shape: tuple[int, int]) -> Any:
    from scipy import sparse

    try:
        entries = sparse.coo_array((values, (rows, columns)), shape=shape)
    except ValueError:  # This constructor does check.
        inside = (rows >= 0) & (rows < shape[0]) & (columns >= 0) & (columns < shape[1])
        entries = sparse.coo_array((values[inside], (rows[inside], columns[inside])), shape=shape)
    return _parts(entries.tocsr(), columns.dtype)


def rearrange(starts: Any, columns: Any, values: Any, *taken: np.ndarray, how: str, width: int) -> Any:
    matrix = _on_host(starts, columns, values, width)
    if how == "transpose":
        matrix = matrix.tocsc()
    elif how == "nonzero":
        (matrix := matrix.copy()).eliminate_zeros()
    else:
        matrix = matrix[taken[0], :] if how == "rows" else matrix[:, taken[0]]
    return _parts(matrix, columns.dtype)


def combine(starts: Any, columns: Any, values: Any, *second: Any, how: str, width: int) -> Any:
    right = _on_host(*second, width=width)  # type: ignore[misc]
    left = _on_host(starts, columns, values, right.shape[0] if how == "matmul" else width)
    method = {"add": "__add__", "subtract": "__sub__", "multiply": "multiply", "matmul": "__matmul__"}[how]
    return _parts(getattr(left, method)(right), columns.dtype)


def solve(starts: Any, columns: Any, values: Any, b: Any, token: Any, *, transposed: bool, ordering: Any) -> Any:
    from scipy.sparse import linalg

    if not b.size:
        return b.copy()
    kept = _factors.get(id(token), {})
    if ordering not in kept:
        # SuperLU takes columns, so it gets the transpose. That is a copy, since it would be sorted in place.
        matrix = _on_host(starts, columns, values.copy(), len(b)).T
        matrix.indices, matrix.indptr = (
            _narrowed(x, np.dtype(np.intc)).copy() for x in (matrix.indices, matrix.indptr)
        )
        try:
            kept[ordering] = linalg.splu(matrix, permc_spec=ordering)
        except RuntimeError as error:
            if "singular" not in str(error):
                raise
            kept[ordering] = None
            warnings.warn("Matrix is exactly singular", linalg.MatrixRankWarning, stacklevel=1)
    return np.full_like(b, np.nan) if kept[ordering] is None else kept[ordering].solve(b, "N" if transposed else "T")


def _on_host(starts: Any, columns: Any, values: Any, width: Any) -> Any:
    """SciPy's matrix, without what lies outside."""
    from scipy import sparse

    if starts[0] != 0 or starts[-1] != len(values) or (starts[1:] < starts[:-1]).any():
        starts = np.maximum.accumulate(np.clip(starts, 0, len(values)))
        used = slice(starts[0], starts[-1])
        starts, columns, values = starts - starts[0], columns[used], values[used]
    if len(columns) and int(columns.view(f"u{columns.itemsize}").max()) >= min(width, np.iinfo(columns.dtype).max):
        inside = (columns >= 0) & (columns < width)
        starts, columns, values = np.append(0, np.cumsum(inside))[starts], columns[inside], values[inside]
    return sparse.csr_array((values, columns, starts), shape=(len(starts) - 1, width))


def _parts(matrix: Any, dtype: np.dtype[Any]) -> tuple[np.ndarray, ...]:
    if max(matrix.shape) > np.iinfo(dtype).max:
        raise ArgumentError(f"a sparse matrix of shape {matrix.shape} needs wider indices than {dtype}", phase="run")
    return _narrowed(matrix.indptr, dtype), matrix.indices.astype(dtype, copy=False), matrix.data


def _narrowed(indices: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    if indices.itemsize > dtype.itemsize and indices.max(initial=0) > np.iinfo(dtype).max:
        raise ArgumentError(f"a sparse matrix has outgrown its indices of {dtype}", phase="run")
    return indices.astype(dtype, copy=False)
