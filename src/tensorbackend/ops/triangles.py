"""The elements above a diagonal as a vector, which is how distances between pairs are kept."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorbackend.errors import DTypeError, ShapeError
from tensorbackend.ops.batching import Stackable
from tensorbackend.ops.indexing import Gather
from tensorbackend.ops.views import moved
from tensorbackend.program.dtypes import FLOAT64
from tensorbackend.program.guards import Guards
from tensorbackend.program.sizes import Extent
from tensorbackend.program.spec import Spec


@dataclass(frozen=True)
class UpperTriangle(Stackable):
    """Row by row, of each square matrix."""

    family = "tensorbackend.upper_triangle.v1"

    def infer(self, guards: Guards, x: Spec) -> Spec:
        if x.dtype != FLOAT64:
            raise DTypeError(f"needs float64, not {x.dtype}")
        if x.ndim < 2:
            raise ShapeError("needs a matrix or a stack of them")
        guards.require(x.shape[-2] == x.shape[-1], "the matrix must be square")
        return Spec(x.dtype, (*x.shape[:-2], pair_count(x.shape[-1])))

    def evaluate(self, xp: Any, x: Any) -> Any:
        positions = upper_positions(xp, xp.arange(pair_count(x.shape[-1]), device=xp.device), x.shape[-1])
        return xp.moveaxis(Gather().evaluate(xp, xp.moveaxis(x, (-2, -1), (0, 1)), *positions), 0, -1)

    def implementation(self, backend_name: str) -> Callable[..., Any] | None:
        return _by_mask if backend_name == "numpy" else None

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any) -> tuple[Any, ...]:
        columns = xp.arange(x.shape[-1])
        rows = columns[:, None]
        places = xp.where(rows < columns, row_offsets(rows, x.shape[-1]) + columns, -1)
        last = x.ndim - 1
        return (moved(moved(Gather()(moved(cotangent, last - 1, 0), places), 0, last), 0, last),)


def pair_count(side: Extent) -> Extent:
    return side * (side - 1) // 2


def upper_positions(xp: Any, places: Any, side: Any) -> tuple[Any, Any]:
    """The row and the column for each of some places in the vector."""
    back = side * (side - 1) // 2 - 1 - places
    # Counted from the end, the rows have 1, 2, 3... elements.
    later = xp.floor((xp.sqrt(8 * xp.astype(back, xp.float64) + 1) - 1) * 0.5)
    passed = xp.astype(later * (later + 1) * 0.5, xp.int64)
    return side - 2 - xp.astype(later, xp.int64), side - 1 - (back - passed)


def _by_mask(x: np.ndarray) -> np.ndarray:
    """NumPy copies each run that a mask picks at once."""
    *stack, side = x.shape[:-1]
    return x[np.broadcast_to(~np.tri(side, dtype=bool), x.shape)].reshape(*stack, side * (side - 1) // 2)


def row_offsets(rows: Any, side: Any) -> Any:
    """What to add to a column, for the place of that element of each row in the vector."""
    return rows * (2 * side - 3 - rows) // 2 - 1
