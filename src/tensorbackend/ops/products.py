"""The matrix product."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorbackend.errors import ShapeError
from tensorbackend.ops.base import require_same_dtype, require_shape
from tensorbackend.ops.batching import as_more_rows
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import Mapped, Op
from tensorbackend.program.spec import Spec


@dataclass(frozen=True)
class MatMul(Op):
    """`[*batch, m, k] @ [*batch, k, n]`."""

    family = "tensorbackend.matmul.v1"

    def infer(self, guards: Guards, left: Spec, right: Spec) -> Spec:
        require_same_dtype(left, right)
        if min(left.ndim, right.ndim) < 2:
            raise ShapeError("needs matrices or stacks of them")
        require_shape(guards, right.shape[:-2], left.shape[:-2])
        guards.require(left.shape[-1] == right.shape[-2], "the inner dimensions must agree")
        return Spec(left.dtype, (*left.shape[:-1], right.shape[-1]))

    def evaluate(self, xp: Any, left: Any, right: Any) -> Any:
        return xp.call(np.matmul, left, right) if left.dtype == xp.bool else xp.matmul(left, right)

    def vjp(self, xp: Any, cotangent: Any, result: Any, left: Any, right: Any) -> tuple[Any, ...]:
        return self(cotangent, xp.conj(right).mT), self(xp.conj(left).mT, cotangent)

    def batch(self, xp: Any, mapped: Mapped, left: Any, right: Any) -> Any:
        if all(mapped):
            return self(left, right)
        if mapped[0]:
            return as_more_rows(lambda rows: self(rows, right), left)
        return as_more_rows(lambda rows: self(rows, left.mT), right.mT).mT

    def without_dropped(self, xp: Any, cotangent: Any, left: Any, right: Any) -> list[Any]:
        """The operands for `vjp`, with zeros for the infinities and NaNs that reach only unused results.

        One such element spoils a whole row or column of the product, so it is harmless only if all of that is unused.
        """
        return [
            xp.where(xp.isfinite(x) | xp.any(cotangent != 0, axis=axis, keepdims=True), x, 0)
            for x, axis in ((left, -1), (right, -2))
        ]
