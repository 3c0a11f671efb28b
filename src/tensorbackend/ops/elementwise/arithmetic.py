"""The four operations, signs and magnitudes."""

from __future__ import annotations

from typing import Any

from tensorbackend.kernels.scalars import Complex, Scalar
from tensorbackend.ops.elementwise import complex_math
from tensorbackend.ops.elementwise.base import Elementwise, Ufunc
from tensorbackend.ops.elementwise.chain import chain
from tensorbackend.ops.elementwise.conversions import Cast, MakeComplex
from tensorbackend.ops.elementwise.scalar_math import is_signed
from tensorbackend.program.dtypes import DType, real_of


class Add(Ufunc):
    family = "tensorbackend.add.v1"
    arity = 2

    def on_bool(self, x: Scalar, y: Scalar) -> Scalar:
        return x | y

    def on_real(self, x: Scalar, y: Scalar) -> Scalar:
        return x + y

    on_integer = on_real

    def on_complex(self, z: Complex, w: Complex) -> Complex:
        return Complex(z.real + w.real, z.imag + w.imag)

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any, y: Any) -> tuple[Any, ...]:
        return cotangent, cotangent


class Subtract(Ufunc):
    family = "tensorbackend.subtract.v1"
    arity, kinds = 2, "iufc"

    def on_real(self, x: Scalar, y: Scalar) -> Scalar:
        return x - y

    on_integer = on_real

    def on_complex(self, z: Complex, w: Complex) -> Complex:
        return Complex(z.real - w.real, z.imag - w.imag)

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any, y: Any) -> tuple[Any, ...]:
        return cotangent, -cotangent


class Multiply(Ufunc):
    family = "tensorbackend.multiply.v1"
    arity = 2

    def on_bool(self, x: Scalar, y: Scalar) -> Scalar:
        return x & y

    def on_real(self, x: Scalar, y: Scalar) -> Scalar:
        return x * y

    on_integer = on_real
    on_complex = staticmethod(complex_math.multiply)

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any, y: Any) -> tuple[Any, ...]:
        return chain(xp, cotangent, y), chain(xp, cotangent, x)


class Divide(Ufunc):
    family = "tensorbackend.divide.v1"
    arity, kinds, work = 2, "fc", 8

    def on_real(self, x: Scalar, y: Scalar) -> Scalar:
        return x / y

    on_complex = staticmethod(complex_math.divide)

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any, y: Any) -> tuple[Any, ...]:
        over_y = chain(xp, cotangent, 1 / y)
        return over_y, -chain(xp, over_y, result)


class Reciprocal(Ufunc):
    family = "tensorbackend.reciprocal.v1"
    kinds, standard_kinds, work = "iufc", "fc", 8

    def on_real(self, x: Scalar) -> Scalar:
        return 1 / x

    on_complex = staticmethod(complex_math.reciprocal)

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any) -> tuple[Any, ...]:
        return (-chain(xp, chain(xp, cotangent, result), result),)


class Negative(Ufunc):
    family = "tensorbackend.negative.v1"
    kinds = "iufc"

    def on_real(self, x: Scalar) -> Scalar:
        return -x

    on_integer = on_real

    def on_complex(self, z: Complex) -> Complex:
        return Complex(-z.real, -z.imag)

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any) -> tuple[Any, ...]:
        return (-cotangent,)


class Conjugate(Ufunc):
    family = "tensorbackend.conjugate.v1"
    kinds, standard = "c", "conj"

    def on_complex(self, z: Complex) -> Complex:
        return Complex(z.real, -z.imag)

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any) -> tuple[Any, ...]:
        return (self(cotangent),)


class Absolute(Ufunc):
    family = "tensorbackend.absolute.v1"
    standard = "abs"

    def result_dtype(self, *dtypes: DType) -> DType:
        return real_of(dtypes[0])

    def on_bool(self, x: Scalar) -> Scalar:
        return x

    def on_integer(self, x: Scalar) -> Scalar:
        return (x < 0).select(-x, x) if is_signed(x) else x

    def on_real(self, x: Scalar) -> Scalar:
        return abs(x)

    on_complex = staticmethod(complex_math.absolute)

    def cost(self, *dtypes: DType) -> int:
        return 24 if dtypes[0].kind == "c" else super().cost(*dtypes)

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any) -> tuple[Any, ...]:
        return (chain(xp, Cast(x.dtype)(cotangent), xp.conj(xp.sign(x))),)


class AbsoluteSquare(Elementwise):
    """`abs(x) ** 2`, to the bit. It is smooth at zero, which the chain rule through `abs` cannot see."""

    family = "tensorbackend.absolute_square.v1"
    kinds = "fc"

    def result_dtype(self, *dtypes: DType) -> DType:
        return real_of(dtypes[0])

    def cost(self, *dtypes: DType) -> int:
        return Absolute().cost(*dtypes) + 1

    def evaluate(self, xp: Any, x: Any) -> Any:
        return xp.square(xp.abs(x))

    def on_real(self, x: Scalar) -> Scalar:
        return x * x

    def on_complex(self, z: Complex) -> Scalar:
        return self.on_real(complex_math.absolute(z))

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any) -> tuple[Any, ...]:
        return (chain(xp, Cast(x.dtype)(cotangent), xp.conj(x + x)),)


class Sign(Ufunc):
    """Of a complex number, its direction."""

    family = "tensorbackend.sign.v1"
    # Libraries divide a complex number by its size in ways of their own.
    kinds, standard_kinds, work = "iufc", "iuf", 4

    def on_integer(self, x: Scalar) -> Scalar:
        return (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)

    def on_real(self, x: Scalar) -> Scalar:
        return (x > 0).select(1, (x < 0).select(-1, x.eq(0).select(0, x)))

    on_complex = staticmethod(complex_math.sign)

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any) -> tuple[Any, ...]:
        if x.dtype.kind != "c":
            return (None,)
        # Only a move across the direction changes it.
        across = chain(xp, xp.imag(chain(xp, cotangent, result)), 1 / xp.abs(x))
        return (chain(xp, MakeComplex()(xp.zeros_like(across), across), xp.conj(result)),)
