"""Circular and hyperbolic functions, and their inverses. The inverses of complex numbers are library calls."""

from __future__ import annotations

import math
from typing import Any

from tensorbackend.kernels.scalars import Scalar
from tensorbackend.ops.elementwise import complex_math
from tensorbackend.ops.elementwise.base import Ufunc
from tensorbackend.ops.elementwise.chain import Smooth, chain


class Sin(Smooth):
    family = "tensorbackend.sin.v1"
    function = "sin"
    on_complex = staticmethod(complex_math.sin)

    def derivative(self, xp: Any, result: Any, x: Any) -> Any:
        return xp.cos(x)


class Cos(Smooth):
    family = "tensorbackend.cos.v1"
    function = "cos"
    on_complex = staticmethod(complex_math.cos)

    def derivative(self, xp: Any, result: Any, x: Any) -> Any:
        return -xp.sin(x)


class Tan(Smooth):
    family = "tensorbackend.tan.v1"
    function = "tan"
    on_complex = staticmethod(complex_math.tan)

    def derivative(self, xp: Any, result: Any, x: Any) -> Any:
        return 1 + result * result


class Sinh(Smooth):
    family = "tensorbackend.sinh.v1"
    function = "sinh"
    on_complex = staticmethod(complex_math.sinh)

    def derivative(self, xp: Any, result: Any, x: Any) -> Any:
        return xp.cosh(x)


class Cosh(Smooth):
    family = "tensorbackend.cosh.v1"
    function = "cosh"
    on_complex = staticmethod(complex_math.cosh)

    def derivative(self, xp: Any, result: Any, x: Any) -> Any:
        return xp.sinh(x)


class Tanh(Smooth):
    family = "tensorbackend.tanh.v1"
    function = "tanh"
    on_complex = staticmethod(complex_math.tanh)

    def derivative(self, xp: Any, result: Any, x: Any) -> Any:
        return (1 - result) * (1 + result)


class ArcSin(Smooth):
    family = "tensorbackend.arcsin.v1"
    function = standard = "asin"

    def derivative(self, xp: Any, result: Any, x: Any) -> Any:
        return 1 / xp.sqrt((1 - x) * (1 + x))


class ArcCos(Smooth):
    family = "tensorbackend.arccos.v1"
    function = standard = "acos"

    def derivative(self, xp: Any, result: Any, x: Any) -> Any:
        return -1 / xp.sqrt((1 - x) * (1 + x))


class ArcTan(Smooth):
    family = "tensorbackend.arctan.v1"
    function = standard = "atan"

    def derivative(self, xp: Any, result: Any, x: Any) -> Any:
        return 1 / (1 + x * x)


class ArcSinh(Smooth):
    family = "tensorbackend.arcsinh.v1"
    function = standard = "asinh"

    def derivative(self, xp: Any, result: Any, x: Any) -> Any:
        return 1 / (xp.sqrt(1 + x * x) if x.dtype.kind == "c" else xp.hypot(x, 1))


class ArcCosh(Smooth):
    family = "tensorbackend.arccosh.v1"
    function = standard = "acosh"

    def derivative(self, xp: Any, result: Any, x: Any) -> Any:
        # One root of the product would have the wrong sign in the left half of the plane.
        return 1 / (xp.sqrt(x - 1) * xp.sqrt(x + 1))


class ArcTanh(Smooth):
    family = "tensorbackend.arctanh.v1"
    function = standard = "atanh"

    def derivative(self, xp: Any, result: Any, x: Any) -> Any:
        return 1 / ((1 - x) * (1 + x))


class ArcTan2(Ufunc):
    family = "tensorbackend.arctan2.v1"
    arity, kinds, standard, work = 2, "f", "atan2", 40

    def on_real(self, y: Scalar, x: Scalar) -> Scalar:
        return y.call("atan2", x)

    def vjp(self, xp: Any, cotangent: Any, result: Any, y: Any, x: Any) -> tuple[Any, ...]:
        # Dividing twice never forms the square, which may overflow. At the origin all derivatives are zero.
        radius = xp.hypot(x, y)
        radius = xp.where(radius == 0, math.inf, radius)
        return chain(xp, cotangent, x / radius / radius), chain(xp, cotangent, -y / radius / radius)
