"""Ops that classify floats, round them, or work on their signs and exponents."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from tensorbackend.kernels.scalars import Complex, Scalar
from tensorbackend.ops.elementwise.base import Elementwise, Predicate, Stepwise, Ufunc
from tensorbackend.ops.elementwise.scalar_math import clamp, copysign, is_finite, is_infinite, is_nan, sign_bit
from tensorbackend.program.dtypes import DTYPES, INT64, DType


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
    kinds = "f"
    operation: ClassVar[str]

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
    kinds, operation, standard = "fc", "rint", "round"

    def on_complex(self, z: Complex) -> Complex:
        return Complex(*map(self.on_real, z))


class NextAfter(Ufunc):
    family = "tensorbackend.nextafter.v1"
    arity, kinds = 2, "f"

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any, toward: Any) -> tuple[Any, ...]:
        return cotangent, None


class Spacing(Stepwise):
    family = "tensorbackend.spacing.v1"
    kinds, standard_kinds = "f", ""


class Ldexp(Ufunc):
    """A float times 2 to the power of an int32 or an int64, rounded once."""

    family = "tensorbackend.ldexp.v1"
    arity, kinds, standard_kinds, work = 2, "f", "", 20

    def takes(self, *dtypes: DType) -> bool:
        return dtypes[1] in (DTYPES["int32"], INT64)

    def on_real(self, x: Scalar, exponent: Scalar) -> Scalar:
        info = np.finfo(x.dtype)
        highest, lowest = info.maxexp - 1, info.minexp
        # A step down stops short by a whole mantissa, so only the last product can round to other than zero.
        down = lowest + info.nmant + 1
        for _ in range(2):
            over, under = exponent > highest, exponent < lowest
            x = x * over.select(2.0**highest, under.select(2.0**down, x.constant(1)))
            exponent = exponent - over.select(highest, under.select(down, exponent.constant(0)))
        biased = clamp(exponent, lowest, highest).cast(f"int{info.bits}") + highest
        return x * (biased << info.nmant).bitcast(x.dtype)

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any, exponent: Any) -> tuple[Any, ...]:
        return self(cotangent, exponent), None


class BinaryExponent(Elementwise):
    """The second result of `frexp`."""

    family = "tensorbackend.binary_exponent.v1"
    kinds = "f"

    def result_dtype(self, *dtypes: DType) -> DType:
        return DTYPES["int32"]

    def evaluate(self, xp: Any, x: Any) -> Any:
        return xp.call(np.frexp, x)[1]
