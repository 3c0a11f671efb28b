"""Exponentials and logarithms."""

from __future__ import annotations

import math
from typing import Any, ClassVar

from tensorbackend.kernels.scalars import Complex, Scalar
from tensorbackend.ops.elementwise import complex_math
from tensorbackend.ops.elementwise.base import Elementwise, Ufunc
from tensorbackend.ops.elementwise.chain import Smooth, chain

_LN2, _LN10 = math.log(2), math.log(10)


class Exp(Smooth):
    family = "tensorbackend.exp.v1"
    function = "exp"
    on_complex = staticmethod(complex_math.exp)

    def derivative(self, xp: Any, result: Any, x: Any) -> Any:
        return result


class Phase(Elementwise):
    """`exp` of complex numbers whose real parts are all zero or NaN, as in `exp(1j * x)`. It takes half the time."""

    family = "tensorbackend.phase.v1"
    kinds, work = "c", 10

    def evaluate(self, xp: Any, z: Any) -> Any:
        return xp.exp(z)

    def on_complex(self, z: Complex) -> Complex:
        size = z.real + 1
        return Complex(size * z.imag.call("cos"), z.imag.eq(0).select(z.imag, size * z.imag.call("sin")))

    def vjp(self, xp: Any, cotangent: Any, result: Any, z: Any) -> tuple[Any, ...]:
        return (chain(xp, cotangent, result),)


class Exp2(Smooth):
    family = "tensorbackend.exp2.v1"
    function, standard_kinds = "exp2", ""

    def on_complex(self, z: Complex) -> Complex:
        return complex_math.exp(complex_math.scaled(z, _LN2))

    def derivative(self, xp: Any, result: Any, x: Any) -> Any:
        return result * _LN2


class Expm1(Smooth):
    family = "tensorbackend.expm1.v1"
    function = "expm1"

    def derivative(self, xp: Any, result: Any, x: Any) -> Any:
        # `result + 1` has no digits left where x is far below zero.
        return xp.exp(x)


class Log(Smooth):
    family = "tensorbackend.log.v1"
    function = "log"
    on_complex = staticmethod(complex_math.log)

    def derivative(self, xp: Any, result: Any, x: Any) -> Any:
        return 1 / x


class Log2(Smooth):
    family = "tensorbackend.log2.v1"
    function = "log2"

    def on_complex(self, z: Complex) -> Complex:
        return complex_math.scaled(complex_math.log(z), 1 / _LN2)

    def derivative(self, xp: Any, result: Any, x: Any) -> Any:
        return (1 / _LN2) / x


class Log10(Smooth):
    family = "tensorbackend.log10.v1"
    function = "log10"

    def on_complex(self, z: Complex) -> Complex:
        return complex_math.scaled(complex_math.log(z), math.log10(math.e))

    def derivative(self, xp: Any, result: Any, x: Any) -> Any:
        return (1 / _LN10) / x


class Log1p(Smooth):
    family = "tensorbackend.log1p.v1"
    function = "log1p"

    def derivative(self, xp: Any, result: Any, x: Any) -> Any:
        return 1 / (1 + x)


class _LogAddExp(Ufunc):
    arity, kinds, work = 2, "f", 50
    exponential: ClassVar[str]
    log_base: ClassVar[float]

    def on_real(self, x: Scalar, y: Scalar) -> Scalar:
        gap = x - y
        excess = (-abs(gap)).call(self.exponential).call("log1p") * (1 / self.log_base)
        # Equal infinities have no gap.
        return x.eq(y).select(x + _LN2 / self.log_base, (gap > 0).select(x, y) + excess)

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any, y: Any) -> tuple[Any, ...]:
        # From the gap and not from the result, which may be so large that it has rounded the gap away.
        gap = xp.where((x == y) & xp.isinf(x), 0, x - y) * self.log_base
        return chain(xp, cotangent, 1 / (1 + xp.exp(-gap))), chain(xp, cotangent, 1 / (1 + xp.exp(gap)))


class LogAddExp(_LogAddExp):
    family = "tensorbackend.logaddexp.v1"
    exponential, log_base = "exp", 1.0


class LogAddExp2(_LogAddExp):
    family = "tensorbackend.logaddexp2.v1"
    exponential, log_base, standard_kinds = "exp2", _LN2, ""
