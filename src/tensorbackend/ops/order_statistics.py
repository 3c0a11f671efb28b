"""Elements by rank, which medians and quantiles need. A few are found in linear time, with no sort."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorbackend.errors import DTypeError, ShapeError
from tensorbackend.ops.base import require_shape
from tensorbackend.ops.batching import as_more_rows
from tensorbackend.ops.indexing import Scatter
from tensorbackend.ops.sorting import ArgSort
from tensorbackend.ops.views import Reshape, stacked
from tensorbackend.program.dtypes import INT64
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import Mapped, Op
from tensorbackend.program.spec import Spec

# NumPy sorts a row this short in registers, about as fast as it selects from one.
_SHORTEST_SELECTION = 256
# Each doubling of the ranks is one more pass over the row, and a sort is a handful of them.
_MOST_RANKS = 32
# From this length, a row's work outweighs a turn of a Python loop.
_SHORTEST_LONE_ROW = 4096


@dataclass(frozen=True)
class OrderStatistics(Op):
    """From each row of a matrix, what a sort would put at the positions in that row of `ranks`, which must exist."""

    family = "tensorbackend.order_statistics.v1"

    def infer(self, guards: Guards, x: Spec, ranks: Spec) -> Spec:
        if x.ndim != 2 or ranks.ndim != 2:
            raise ShapeError(f"needs two matrices, but got {x} and {ranks}")
        if ranks.dtype != INT64:
            raise DTypeError(f"needs ranks of int64, not {ranks.dtype}")
        require_shape(guards, ranks.shape[:1], x.shape[:1])
        return Spec(x.dtype, ranks.shape)

    def evaluate(self, xp: Any, x: Any, ranks: Any) -> Any:
        return xp.call(order_statistics, x, ranks)

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any, ranks: Any) -> tuple[Any, None]:
        places = xp.take_along_axis(ArgSort(1, stable=True)(x), ranks, axis=1)
        rows = xp.broadcast_to(xp.arange(x.shape[0])[:, None], places.shape)
        return Scatter("sum")(xp.zeros(x.shape, dtype=cotangent.dtype), cotangent, rows, places), None

    def batch(self, xp: Any, mapped: Mapped, *operands: Any) -> Any:
        x, ranks = stacked(mapped, operands)
        size, rows, count = ranks._spec.shape
        return as_more_rows(lambda matrix: self(matrix, Reshape((size * rows, count))(ranks)), x)


def order_statistics(x: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    rows = x.copy()
    if rows.shape[1] >= _SHORTEST_SELECTION and (ranks == ranks[:1]).all():
        _select(rows, np.unique(ranks[:1]))
    elif rows.shape[1] >= _SHORTEST_LONE_ROW:
        for row, wanted in zip(rows, ranks, strict=True):
            _select(row, np.unique(wanted))
    else:
        rows.sort()
    return np.take_along_axis(rows, ranks, 1)


def _select(x: np.ndarray, ranks: np.ndarray) -> None:
    """Partition the last axis at those ascending places. It goes one at a time, as only that is vectorised in NumPy."""
    if not len(ranks):
        return
    if x.shape[-1] < _SHORTEST_SELECTION or len(ranks) > _MOST_RANKS:
        return x.sort()
    middle = len(ranks) // 2
    x.partition(place := ranks[middle])
    _select(x[..., :place], ranks[:middle])
    _select(x[..., place + 1 :], ranks[middle + 1 :] - (place + 1))
