"""Circular and hyperbolic functions, and their inverses."""

from __future__ import annotations

from typing import Any

from tensorbackend.ops.elementwise.chain import Smooth


class Sin(Smooth):
    family = "tensorbackend.sin.v1"
    function = "sin"

    def derivative(self, xp: Any, result: Any, x: Any) -> Any:
        return xp.cos(x)


class Cos(Smooth):
    family = "tensorbackend.cos.v1"
    function = "cos"

    def derivative(self, xp: Any, result: Any, x: Any) -> Any:
        return -xp.sin(x)


class Tanh(Smooth):
    family = "tensorbackend.tanh.v1"
    function = "tanh"

    def derivative(self, xp: Any, result: Any, x: Any) -> Any:
        return (1 - result) * (1 + result)
