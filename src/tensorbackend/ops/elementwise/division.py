"""Division with a whole quotient. An integer divided by zero gives 0, as in NumPy."""

from __future__ import annotations

from typing import Any

from tensorbackend.kernels.scalars import Scalar
from tensorbackend.ops.elementwise.base import Stepwise, Ufunc
from tensorbackend.ops.elementwise.chain import chain
from tensorbackend.ops.elementwise.scalar_math import copysign, is_signed


class FloorDivide(Stepwise):
    family = "tensorbackend.floor_divide.v1"
    arity, kinds, work = 2, "iuf", 40

    def on_integer(self, x: Scalar, y: Scalar) -> Scalar:
        quotient = x / _harmless(y)
        if is_signed(x):
            floored = _needs_step(x - quotient * _harmless(y), y).select(quotient - 1, quotient)
            quotient = y.eq(-1).select(-x, floored)
        return y.eq(0).select(0, quotient)

    def on_real(self, x: Scalar, y: Scalar) -> Scalar:
        # Not floor(x / y): that quotient may have been rounded up to a whole number.
        rest = x.call("rem", y)
        near = (x - rest) / y
        near = _needs_step(rest, y).select(near - 1, near)
        floor = near.call("floor")
        whole = (near - floor > 0.5).select(floor + 1, floor)
        return y.eq(0).select(x / y, near.eq(0).select(copysign(0, x / y), whole))


class Remainder(Ufunc):
    """Has the sign of the divisor."""

    family = "tensorbackend.remainder.v1"
    arity, kinds, work = 2, "iuf", 30

    def on_integer(self, x: Scalar, y: Scalar) -> Scalar:
        rest = x.call("rem", _harmless(y))
        return _needs_step(rest, y).select(rest + y, rest) if is_signed(x) else rest

    def on_real(self, x: Scalar, y: Scalar) -> Scalar:
        rest = x.call("rem", y)
        return rest.eq(0).select(copysign(0, y), _needs_step(rest, y).select(rest + y, rest))

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any, y: Any) -> tuple[Any, ...]:
        return cotangent, -chain(xp, cotangent, x // y)


class FMod(Ufunc):
    """Has the sign of the dividend."""

    family = "tensorbackend.fmod.v1"
    arity, kinds, standard_kinds, work = 2, "iuf", "", 30

    def on_integer(self, x: Scalar, y: Scalar) -> Scalar:
        return x.call("rem", _harmless(y))

    def on_real(self, x: Scalar, y: Scalar) -> Scalar:
        return x.call("rem", y)

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any, y: Any) -> tuple[Any, ...]:
        return cotangent, -chain(xp, cotangent, xp.round((x - result) / y))


class Gcd(Ufunc):
    family = "tensorbackend.gcd.v1"
    arity, kinds, standard_kinds, work = 2, "iu", "", 200


class Lcm(Ufunc):
    family = "tensorbackend.lcm.v1"
    arity, kinds, standard_kinds, work = 2, "iu", "", 200


def _harmless(divisor: Scalar) -> Scalar:
    """1 in place of the divisors that can trap. The remainder, 0, is then already right."""
    traps = divisor.eq(0) | divisor.eq(-1) if is_signed(divisor) else divisor.eq(0)
    return traps.select(1, divisor)


def _needs_step(rest: Scalar, divisor: Scalar) -> Scalar:
    """Whether C's quotient, which left `rest`, is one above the floor."""
    return rest.ne(0) & ((rest < 0) ^ (divisor < 0))
