"""The matrix product."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tensorbackend.errors import ShapeError
from tensorbackend.ops.base import require_same_dtype, require_shape
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import Op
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
        return xp.matmul(left, right)

    def vjp(self, xp: Any, cotangent: Any, result: Any, left: Any, right: Any) -> tuple[Any, ...]:
        return self(cotangent, xp.conj(right).mT), self(xp.conj(left).mT, cotangent)
