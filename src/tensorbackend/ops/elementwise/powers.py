"""Powers and roots."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from tensorbackend.kernels.scalars import Complex, Scalar
from tensorbackend.ops import installed
from tensorbackend.ops.elementwise import complex_math
from tensorbackend.ops.elementwise.base import Elementwise, Ufunc
from tensorbackend.ops.elementwise.chain import ChainMultiply, Smooth, chain
from tensorbackend.ops.elementwise.scalar_math import choose, fma, is_zero, two_product
from tensorbackend.ops.views import stacked
from tensorbackend.program.dtypes import DType
from tensorbackend.program.op import Mapped

T = TypeVar("T")
_Pair = tuple[Scalar, Scalar | None]
"""A rounded value and the small correction that it needs, if any."""


class Sqrt(Smooth):
    family = "tensorbackend.sqrt.v1"
    function, work = "sqrt", 8
    on_complex = staticmethod(complex_math.sqrt)

    def derivative(self, xp: Any, result: Any, x: Any) -> Any:
        return 0.5 / result


class Cbrt(Smooth):
    family = "tensorbackend.cbrt.v1"
    function, kinds, standard_kinds = "cbrt", "f", ""

    def derivative(self, xp: Any, result: Any, x: Any) -> Any:
        # Inverted first, so that the next derivative is infinite at zero too.
        inverse = 1 / result
        return inverse * inverse * (1 / 3)


class Hypot(Ufunc):
    family = "tensorbackend.hypot.v1"
    arity, kinds, work = 2, "f", 20

    def on_real(self, x: Scalar, y: Scalar) -> Scalar:
        return x.call("hypot", y)

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any, y: Any) -> tuple[Any, ...]:
        # Zero at the origin, to every order, as for `abs`.
        radius = xp.where(result == 0, math.inf, result)
        return chain(xp, cotangent, x / radius), chain(xp, cotangent, y / radius)


@dataclass(frozen=True)
class Power(Ufunc):
    """Integers and complex numbers go to the library, whose loops stop at each exponent's last bit."""

    family = "tensorbackend.power.v1"
    arity, kinds, standard, work = 2, "iufc", "pow", 60
    one_exponent: bool = False
    """The exponent is one number, repeated. NumPy then treats 2, -1 and 0.5 as the exact operations."""

    def evaluate(self, xp: Any, x: Any, y: Any) -> Any:
        if self.one_exponent and y.size:
            # NumPy knows a repeated number by its stride, which a plan's own copy would not have.
            y = y[(0,) * y.ndim]
        if xp.dtype_of(y).kind == "i":
            # The namespace checks for negative exponents, but a plan may put that check off.
            y = xp.maximum(y, 0)
        if self.one_exponent and not installed.power_has_shortcuts():
            # The program was traced with a later NumPy.
            return xp.where(y == 0.5, xp.sqrt(x), super().evaluate(xp, x, y))
        return super().evaluate(xp, x, y)

    def on_real(self, x: Scalar, y: Scalar) -> Scalar:
        power = x.call("pow", y)
        if not self.one_exponent:
            return power
        return y.eq(2).select(x * x, y.eq(-1).select(1 / x, y.eq(0.5).select(x.call("sqrt"), power)))

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any, y: Any) -> tuple[Any, ...]:
        # x**0 does not change with x, nor 0**y with y, though the other factor is then infinite.
        by_base = ChainMultiply()(y, self(x, y - 1))
        by_exponent = ChainMultiply()(result, xp.log(xp.where(x == 0, 1, x)))
        return chain(xp, cotangent, by_base), chain(xp, cotangent, by_exponent)

    def batch(self, xp: Any, mapped: Mapped, x: Any, y: Any) -> Any:
        return Power(self.one_exponent and not mapped[1])(*stacked(mapped, (x, y)))


@dataclass(frozen=True)
class IntegerPower(Elementwise):
    """`x ** n` for a constant `n`. A kernel multiplies, yet is about as accurate as `pow`."""

    family = "tensorbackend.integer_power.v1"
    kinds = "iufc"
    n: int

    def takes(self, *dtypes: DType) -> bool:
        if type(self.n) is not int:
            return False
        # NumPy stops multiplying complex numbers at 100.
        return 0 <= self.n <= np.iinfo(dtypes[0]).max if dtypes[0].kind in "iu" else abs(self.n) < 100

    def evaluate(self, xp: Any, x: Any) -> Any:
        return xp.pow(x, xp.from_host(np.asarray(self.n, xp.dtype_of(x))))

    def on_integer(self, x: Scalar) -> Scalar:
        return _by_squaring(x, self.n, Scalar.__mul__) if self.n else x.constant(1)

    def on_real(self, x: Scalar) -> Scalar:
        if self.n == 0:
            return x.constant(1)
        # Inverting last would overflow on the way to a tiny result.
        return _rounded(_pair_power((x, None) if self.n > 0 else _inverse(x), abs(self.n)))

    def on_complex(self, z: Complex) -> Complex:
        one = Complex(z.real.constant(1), z.real.constant(0))
        if self.n == 0:
            return one
        # NumPy's own order of products, which decides where infinities turn into NaN.
        power = _by_squaring(z, abs(self.n), complex_math.multiply_unfused, None if 0 < self.n <= 3 else one)
        of_zero = z.real.constant(0 if self.n > 0 else math.nan)
        return choose(is_zero(z), Complex(of_zero, of_zero), power if self.n > 0 else complex_math.divide(one, power))

    def cost(self, *dtypes: DType) -> int:
        return 5 * abs(self.n).bit_length() + 8 * (self.n < 0)

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any) -> tuple[Any, ...]:
        return (chain(xp, cotangent, self.n * x ** (self.n - 1)) if self.n else None,)


@dataclass(frozen=True)
class HalfIntegerPower(Elementwise):
    """`x ** (n / 2)` for a constant odd `n` other than 1, as in `r2 ** -1.5`. A kernel takes a root and multiplies."""

    family = "tensorbackend.half_integer_power.v1"
    kinds = "f"
    n: int

    def takes(self, *dtypes: DType) -> bool:
        return type(self.n) is int and self.n % 2 == 1 and self.n != 1 and abs(self.n) < 100

    def evaluate(self, xp: Any, x: Any) -> Any:
        return xp.pow(x, self.n / 2)

    def on_real(self, x: Scalar) -> Scalar:
        # Unlike sqrt, pow ignores the signs of zero and of infinity.
        x = x.eq(-math.inf).select(math.inf, x + 0)
        root = x.call("sqrt")
        # The exact root is `root - half_excess / root`.
        half_excess = fma(root, root, -x) * 0.5
        if self.n > 0:
            high, low = two_product(x, root)
            power: _Pair = high, fma(-half_excess, root, low)
            return _rounded(_by_squaring((x, None), self.n // 2 - 1, _multiply_pairs, power))
        high, low = _inverse(root)
        low = fma(half_excess * high * high, high, low)
        return _rounded(_pair_power((high, low), -self.n))

    def cost(self, *dtypes: DType) -> int:
        return 8 + 5 * abs(self.n).bit_length() + 12 * (self.n < 0)

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any) -> tuple[Any, ...]:
        return (chain(xp, cotangent, self.n / 2 * x ** (self.n / 2 - 1)),)


def _by_squaring(base: T, n: int, multiply: Callable[[T, T], T], start: T | None = None) -> T:
    """`start` times the `n`th power of `base`. Without a `start`, `n` must be positive."""
    total = start
    for bit in range(n.bit_length()):
        base = multiply(base, base) if bit else base
        if n >> bit & 1:
            total = base if total is None else multiply(total, base)
    assert total is not None
    return total


def _inverse(x: Scalar) -> tuple[Scalar, Scalar]:
    high = 1 / x
    return high, fma(-high, x, 1) * high


def _rounded(pair: _Pair) -> Scalar:
    high, low = pair
    # Zeros, infinities and NaNs fail the comparison, and `high` is then what pow gives.
    return high if low is None else (abs(low) < abs(high)).select(high + low, high)


def _pair_power(base: _Pair, n: int) -> _Pair:
    return _by_squaring(base, n, _multiply_pairs)


def _multiply_pairs(x: _Pair, y: _Pair) -> _Pair:
    high, low = two_product(x[0], y[0])
    for value, correction in ((x[0], y[1]), (y[0], x[1])):
        if correction is not None:
            low = fma(value, correction, low)
    return high, low
