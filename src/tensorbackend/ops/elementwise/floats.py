"""Ops that classify floats, round them, or work on their signs and exponents."""

from __future__ import annotations

from typing import Any, ClassVar

from tensorbackend.loops.scalars import Complex, Scalar
from tensorbackend.ops.elementwise.base import Predicate, Stepwise, Ufunc
from tensorbackend.ops.elementwise.scalar_math import copysign, is_finite, is_infinite, is_nan, sign_bit


class _Classification(Predicate):
    of_integers: ClassVar[bool] = False

    def on_integer(self, x: Scalar) -> Scalar:
        return x.constant(self.of_integers, "bool")

    on_bool = on_integer


class IsNan(_Classification):
    family = "tensorbackend.isnan.v1"
    on_real = on_complex = staticmethod(is_nan)


class IsInf(_Classification):
    family = "tensorbackend.isinf.v1"
    on_real = on_complex = staticmethod(is_infinite)


class IsFinite(_Classification):
    family = "tensorbackend.isfinite.v1"
    of_integers = True
    on_real = on_complex = staticmethod(is_finite)


class SignBit(Predicate):
    family = "tensorbackend.signbit.v1"
    kinds = "f"
    on_real = staticmethod(sign_bit)


class CopySign(Ufunc):
    family = "tensorbackend.copysign.v1"
    arity, kinds = 2, "f"
    on_real = staticmethod(copysign)

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any, y: Any) -> tuple[Any, ...]:
        return xp.where(x == 0, 0, xp.where(x == result, cotangent, -cotangent)), None


class _Rounding(Stepwise):
    kinds, standard_kinds = "biuf", "iuf"
    operation: ClassVar[str]

    def on_integer(self, x: Scalar) -> Scalar:
        return x

    on_bool = on_integer

    def on_real(self, x: Scalar) -> Scalar:
        return x.call(self.operation)


class Floor(_Rounding):
    family = "tensorbackend.floor.v1"
    operation = "floor"


class Ceil(_Rounding):
    family = "tensorbackend.ceil.v1"
    operation = "ceil"


class Trunc(_Rounding):
    family = "tensorbackend.trunc.v1"
    operation = "trunc"


class Rint(_Rounding):
    family = "tensorbackend.rint.v1"
    kinds, operation, standard, standard_kinds = "fc", "rint", "round", "fc"

    def on_complex(self, z: Complex) -> Complex:
        return Complex(*map(self.on_real, z))
