"""Sparse matrices, against dense NumPy. Patterns are constants of the rows, so that batches leave them as they are."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tensorbackend.ops.sparse import (
    SparseAssemble,
    SparseCombine,
    SparseFactors,
    SparseProduct,
    SparseRearrange,
    SparseSolve,
)
from tensorbackend.program.dtypes import NAMES
from tensorbackend_conformance.rows import WITHOUT_HALF, Row
from tensorbackend_conformance.rules import near
from tensorbackend_conformance.samples import Sample, plain, spaced

ANY = [name for name in NAMES if name != "float16"]

# Of 4 rows and 5 columns. One row is empty, one place comes twice, and two entries lie outside.
STARTS, ROWS, COLUMNS = [0, 3, 3, 7, 9], [0, 0, 0, 2, 2, 2, 2, 3, 3], [4, 0, 4, 1, 5, -1, 3, 2, 0]
# Of 4 rows and 4 columns, in order.
SQUARE = [0, 2, 4, 7, 9], [0, 0, 1, 1, 2, 2, 2, 3, 3], [0, 2, 1, 3, 0, 2, 3, 1, 3]
VALUES = plain((9,))
HEAVY_DIAGONAL = Sample(lambda dtype: (spaced(dtype, (9,)) + 3 * np.equal(*SQUARE[1:])).astype(dtype))


def _dense(values: np.ndarray, rows: Any = ROWS, columns: Any = COLUMNS, width: int = 5) -> np.ndarray:
    a = np.zeros((4, width), values.dtype)
    inside = np.isin(columns, range(width))
    np.add.at(a, (np.array(rows)[inside], np.array(columns)[inside]), values[inside])
    return a


def _square(values: np.ndarray) -> np.ndarray:
    return _dense(values, *SQUARE[1:], 4)


def _compressed(a: np.ndarray, dtype: str) -> tuple[np.ndarray, ...]:
    starts = np.append(0, np.cumsum(np.count_nonzero(a, axis=1)))
    return starts.astype(dtype), np.nonzero(a)[1].astype(dtype), a[a != 0]


def _spread(starts: np.ndarray, columns: np.ndarray, values: np.ndarray) -> tuple[np.ndarray]:
    """What all the ways of storing a matrix share."""
    return (_dense(values, np.repeat(range(len(starts) - 1), np.diff(starts)), columns),)


def _on(op: Callable[..., Any], first: Any, columns: Any, dtype: str) -> Callable[..., Any]:
    return lambda *operands: op(np.array(first, dtype), np.array(columns, dtype), *operands)


def _products(index: str, dtypes: Any, rest: tuple[int, ...]) -> Iterator[Row]:
    ways = {"plain": (None, 5, np.asarray), "transposed": (5, 4, np.transpose)}
    for note, (length, inner, turned) in ways.items():
        yield Row(
            _on(SparseProduct(length), STARTS, COLUMNS, index),
            [VALUES, plain((inner, *rest), 1)],
            lambda values, x, turned=turned: turned(_dense(values)) @ x,
            dtypes,
            near(16),
            primitive=SparseProduct,
            note=f"{note}, with {index}",
        )


def _solves(index: str, dtypes: Any, rest: tuple[int, ...], *, transposed: bool) -> Iterator[Row]:
    def solve(starts: Any, columns: Any, values: Any, b: Any) -> Any:
        return SparseSolve(transposed)(starts, columns, values, b, SparseFactors()(starts, columns, values))

    yield Row(
        _on(solve, *SQUARE[::2], index),
        [HEAVY_DIAGONAL, plain((4, *rest), 1)],
        lambda values, b: np.linalg.solve(_square(values).T if transposed else _square(values), b),
        dtypes,
        near(64),
        primitive=SparseSolve,
        note=f"with {index}",
    )


def _patterns(index: str, dtypes: Any) -> Iterator[Row]:
    def row(op: Any, apply: Any, expected: Any, note: str, dtypes: Any = ("float64",)) -> Row:
        wanted = lambda values: _compressed(expected(_square(values)), index)  # noqa: E731
        return Row(apply, [VALUES], wanted, dtypes, near(16), primitive=op, note=note, invariants=_spread, shift=None)

    def rearranged(how: Any, *taken: Any) -> Any:
        op = SparseRearrange(how, 4)
        return _on(lambda *matrix: op(*matrix, *map(np.array, taken)), *SQUARE[::2], index)

    def combined(how: Any) -> Any:
        return _on(lambda *matrix: SparseCombine(how, 4)(*matrix, *matrix), *SQUARE[::2], index)

    def summed(values: np.ndarray) -> tuple[np.ndarray, ...]:
        starts, columns, _ = _compressed(places := _dense(np.ones(9)), index)
        return starts, columns, _dense(values)[places > 0]

    apply = _on(SparseAssemble(4, 5), ROWS, COLUMNS, index)
    yield Row(apply, [VALUES], summed, dtypes, near(16), primitive=SparseAssemble, note=f"with {index}")
    apply = _on(SparseFactors(), STARTS, COLUMNS, index)
    yield Row(apply, [VALUES], lambda _: np.zeros(1, "int64"), dtypes, primitive=SparseFactors, shift=None)
    yield row(SparseRearrange, rearranged("transpose"), np.transpose, "transpose")
    yield row(SparseRearrange, rearranged("nonzero"), np.asarray, "nonzero", dtypes)
    yield row(SparseRearrange, rearranged("rows", [3, 0, 3]), lambda a: a[[3, 0, 3]], "rows")
    yield row(SparseRearrange, rearranged("columns", [3, 0, 3]), lambda a: a[:, [3, 0, 3]], "columns")
    yield row(SparseCombine, combined("add"), lambda a: a + a, "add", dtypes)
    yield row(SparseCombine, combined("multiply"), lambda a: a * a, "multiply")
    yield row(SparseCombine, combined("matmul"), lambda a: a @ a, "matmul")


SPARSE = [
    *_products("int32", WITHOUT_HALF, ()),
    *_products("int64", ["float64"], (3,)),
    *_solves("int32", WITHOUT_HALF, (), transposed=False),
    *_solves("int64", ["complex128"], (3,), transposed=True),
    *_patterns("int32", ANY),
    *_patterns("int64", ["float64"]),
]
