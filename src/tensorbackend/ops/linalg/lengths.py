"""The last step of a Euclidean norm."""

from __future__ import annotations

from typing import Any

from tensorbackend.kernels.scalars import Scalar
from tensorbackend.ops.elementwise import ChainMultiply, Elementwise


class Length(Elementwise):
    """The root of a sum of squares. At zero its derivative is zero, as that of `abs` is."""

    family = "tensorbackend.length.v1"
    kinds, work = "f", 8

    def evaluate(self, xp: Any, squares: Any) -> Any:
        return xp.sqrt(squares)

    def on_real(self, squares: Scalar) -> Scalar:
        return squares.call("sqrt")

    def vjp(self, xp: Any, cotangent: Any, result: Any, squares: Any) -> tuple[Any, ...]:
        return (ChainMultiply()(cotangent, xp.where(result == 0, 0, 0.5 / xp.where(result == 0, 1, result))),)


class SquaredLength(Elementwise):
    """`Length` squared, to the bit. It is smooth at zero, which the chain rule through the root cannot see."""

    family = "tensorbackend.squared_length.v1"
    kinds, work = "f", 9

    def takes(self, *dtypes: Any) -> bool:
        return dtypes[0].itemsize > 2  # In half precision the root would have to be rounded too.

    def evaluate(self, xp: Any, squares: Any) -> Any:
        return xp.square(xp.sqrt(squares))

    def on_real(self, squares: Scalar) -> Scalar:
        root = squares.call("sqrt")
        return root * root

    def vjp(self, xp: Any, cotangent: Any, result: Any, squares: Any) -> tuple[Any, ...]:
        return (cotangent,)
