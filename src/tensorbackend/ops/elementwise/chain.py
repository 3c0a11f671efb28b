"""The multiplication that derivatives are made of."""

from __future__ import annotations

import math
from typing import Any, ClassVar

from tensorbackend.kernels.scalars import Complex, Scalar
from tensorbackend.ops.elementwise import complex_math
from tensorbackend.ops.elementwise.base import Elementwise, Ufunc
from tensorbackend.ops.elementwise.scalar_math import is_zero


class ChainMultiply(Elementwise):
    """A product in which zero times anything, even an infinity or a NaN, is zero.

    So a branch that `where` drops adds nothing to a gradient. Its derivative is a plain product's: were it written
    with `where`, second derivatives and forward mode would vanish wherever a cotangent happens to be zero.
    """

    family = "tensorbackend.chain_multiply.v1"
    arity, kinds, work = 2, "fc", 3

    def evaluate(self, xp: Any, x: Any, y: Any) -> Any:
        return xp.where((x == 0) | (y == 0), xp.zeros((), dtype=x.dtype, device=xp.device), x * y)

    def on_real(self, x: Scalar, y: Scalar) -> Scalar:
        return (is_zero(x) | is_zero(y)).select(0, x * y)

    def on_complex(self, z: Complex, w: Complex) -> Complex:
        vanishes = is_zero(z) | is_zero(w)
        return Complex(*(vanishes.select(0, part) for part in complex_math.multiply(z, w)))

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any, y: Any) -> tuple[Any, ...]:
        return chain(xp, cotangent, y), chain(xp, cotangent, x)


class Smooth(Ufunc):
    """A function of one operand that the loop form has for reals, and that states just its derivative."""

    kinds, work = "fc", 20
    function: ClassVar[str]
    """Its name in the loop form."""

    def on_real(self, x: Scalar) -> Scalar:
        return x.call(self.function)

    def derivative(self, xp: Any, result: Any, x: Any) -> Any:
        raise NotImplementedError

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any) -> tuple[Any, ...]:
        return (chain(xp, cotangent, self.derivative(xp, result, x)),)


def chain(xp: Any, cotangent: Any, derivative: Any) -> Any:
    """The cotangent of an operand, from the result's and the derivative of the result with respect to it."""
    if derivative.dtype.kind == "c":
        return ChainMultiply()(cotangent, xp.conj(derivative))
    # Losses begin with constant factors. Beside one that is neither zero nor infinite, a plain product does the same.
    first, second = (x._repeated_number() for x in (cotangent, derivative))
    if first == 1 or second == 1:
        return derivative if first == 1 else cotangent
    if any(number and math.isfinite(number) for number in (first, second)):
        return cotangent * derivative
    return ChainMultiply()(cotangent, derivative)
