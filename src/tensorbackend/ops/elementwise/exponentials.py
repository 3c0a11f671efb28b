"""Exponentials and logarithms."""

from __future__ import annotations

from typing import Any

from tensorbackend.ops.elementwise.chain import Smooth


class Exp(Smooth):
    family = "tensorbackend.exp.v1"
    function = "exp"

    def derivative(self, xp: Any, result: Any, x: Any) -> Any:
        return result


class Log(Smooth):
    family = "tensorbackend.log.v1"
    function = "log"

    def derivative(self, xp: Any, result: Any, x: Any) -> Any:
        return 1 / x
