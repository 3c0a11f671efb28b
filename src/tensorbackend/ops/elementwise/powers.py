"""Powers and roots."""

from __future__ import annotations

from typing import Any

from tensorbackend.loops.scalars import Scalar
from tensorbackend.ops.elementwise.base import Ufunc
from tensorbackend.ops.elementwise.chain import Smooth


class Sqrt(Smooth):
    family = "tensorbackend.sqrt.v1"
    function, work = "sqrt", 8

    def derivative(self, xp: Any, result: Any, x: Any) -> Any:
        return 0.5 / result


class Power(Ufunc):
    family = "tensorbackend.power.v1"
    arity, kinds, standard, work = 2, "iufc", "pow", 60

    def on_real(self, x: Scalar, y: Scalar) -> Scalar:
        return x.call("pow", y)
