"""What the batching rules share. See `Op.batch`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorbackend.ops.views import Reshape, moved, stacked
from tensorbackend.program.op import Mapped, Op


class Stackable(Op):
    """An op that takes any number of leading axes, the same on all operands. A batch is just one more."""

    def batch(self, xp: Any, mapped: Mapped, *operands: Any) -> Any:
        return self(*stacked(mapped, operands))


def as_more_rows(function: Callable[[Any], Any], x: Any) -> Any:
    """`function` of each in a batch of matrices, if it treats each row by itself. One call then takes all the rows."""
    size, *stack, rows, columns = x._spec.shape
    y = function(Reshape((*stack, size * rows, columns))(moved(x, 0, len(stack))))
    return moved(Reshape((*stack, size, rows, y._spec.shape[-1]))(y), len(stack), 0)


def as_more_columns(function: Callable[[Any], Any], x: Any) -> Any:
    return as_more_rows(lambda rows: function(rows.mT).mT, x.mT).mT
