"""Partial sorts. Only NumPy's own routine leaves the elements between the pivots in NumPy's order."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorbackend.ops.base import require_axes
from tensorbackend.ops.sorting import ArgSort
from tensorbackend.program.dtypes import INT64
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import Mapped, Op
from tensorbackend.program.sizes import Shape
from tensorbackend.program.spec import Spec


@dataclass(frozen=True)
class Partition(Op):
    """Along `axis`, each place in `pivots` holds what a sort would put there, with nothing greater before it."""

    family = "tensorbackend.partition.v1"
    axis: int
    pivots: Shape

    def infer(self, guards: Guards, x: Spec) -> Spec:
        _require_pivots(guards, x, self.axis, self.pivots)
        return x

    def evaluate(self, xp: Any, x: Any) -> Any:
        return xp.call(np.partition, x, kth=np.array(self.pivots, INT64), axis=self.axis)

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any) -> tuple[Any, ...]:
        # An element has the same rank before and after.
        order = ArgSort(self.axis, stable=True)
        places = xp.take_along_axis(order(result), order(order(x)), axis=self.axis)
        return (xp.take_along_axis(cotangent, places, axis=self.axis),)

    def batch(self, xp: Any, mapped: Mapped, x: Any) -> Any:
        return replace(self, axis=self.axis + 1)(x)


@dataclass(frozen=True)
class ArgPartition(Op):
    """Positions along `axis` that partition the operand."""

    family = "tensorbackend.argpartition.v1"
    axis: int
    pivots: Shape

    def infer(self, guards: Guards, x: Spec) -> Spec:
        _require_pivots(guards, x, self.axis, self.pivots)
        return Spec(INT64, x.shape)

    def evaluate(self, xp: Any, x: Any) -> Any:
        return xp.call(np.argpartition, x, kth=np.array(self.pivots, INT64), axis=self.axis)

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any) -> tuple[None]:
        return (None,)

    def batch(self, xp: Any, mapped: Mapped, x: Any) -> Any:
        return replace(self, axis=self.axis + 1)(x)


def _require_pivots(guards: Guards, x: Spec, axis: int, pivots: Shape) -> None:
    require_axes(x, [axis])
    for pivot in pivots:
        guards.require(pivot < x.shape[axis], "kth must lie inside the axis")
        guards.require(pivot >= -x.shape[axis], "kth must lie inside the axis")
