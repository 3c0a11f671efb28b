"""Ops on bits and on truth values."""

from __future__ import annotations

from typing import ClassVar

from tensorbackend.kernels.scalars import Element, Scalar
from tensorbackend.ops.elementwise.base import Predicate, Ufunc
from tensorbackend.ops.elementwise.scalar_math import is_signed, truth, width
from tensorbackend.program.dtypes import DTYPES, DType


class _Bitwise(Ufunc):
    arity, kinds, standard_kinds = 2, "biu", "biu"
    operation: ClassVar[str]

    def on_integer(self, x: Scalar, *others: Scalar) -> Scalar:
        return x.call(self.operation, *others)

    on_bool = on_integer


class BitwiseAnd(_Bitwise):
    family = "tensorbackend.bitwise_and.v1"
    operation = "and"


class BitwiseOr(_Bitwise):
    family = "tensorbackend.bitwise_or.v1"
    operation = "or"


class BitwiseXor(_Bitwise):
    family = "tensorbackend.bitwise_xor.v1"
    operation = "xor"


class Invert(_Bitwise):
    family = "tensorbackend.invert.v1"
    arity, operation, standard = 1, "not", "bitwise_invert"


class _Logical(Predicate):
    arity, standard_kinds = 2, "b"
    operation: ClassVar[str]

    def on_bool(self, x: Element, *others: Element) -> Scalar:
        return truth(x).call(self.operation, *map(truth, others))

    on_integer = on_real = on_complex = on_bool


class LogicalAnd(_Logical):
    family = "tensorbackend.logical_and.v1"
    operation = "and"


class LogicalOr(_Logical):
    family = "tensorbackend.logical_or.v1"
    operation = "or"


class LogicalXor(_Logical):
    family = "tensorbackend.logical_xor.v1"
    operation = "xor"


class LogicalNot(_Logical):
    family = "tensorbackend.logical_not.v1"
    arity, operation = 1, "not"


class LeftShift(Ufunc):
    """A count that is negative, or the width or more, shifts every bit out. The array API promises neither."""

    family = "tensorbackend.left_shift.v1"
    arity, kinds, standard_kinds = 2, "iu", ""

    def on_integer(self, x: Scalar, count: Scalar) -> Scalar:
        return _within_width(count).select(x << (count & (width(x) - 1)), 0)


class RightShift(Ufunc):
    """A count that is negative, or the width or more, leaves only the sign."""

    family = "tensorbackend.right_shift.v1"
    arity, kinds, standard_kinds = 2, "iu", ""

    def on_integer(self, x: Scalar, count: Scalar) -> Scalar:
        within = _within_width(count)
        shifted = x >> within.select(count, width(x) - 1)
        return shifted if is_signed(x) else within.select(shifted, 0)


class BitwiseCount(Ufunc):
    """The number of ones in the absolute value."""

    family = "tensorbackend.bitwise_count.v1"
    kinds, standard_kinds, work = "iu", "", 14

    def result_dtype(self, *dtypes: DType) -> DType:
        return DTYPES["uint8"]

    def on_integer(self, x: Scalar) -> Scalar:
        counts = ((x < 0).select(-x, x) if is_signed(x) else x).cast(f"uint{width(x)}")
        span = 1
        while span < width(x):
            # Add neighbouring fields of `span` bits, each of which holds its own count.
            fields = (2 ** width(x) - 1) // (2**span + 1)
            counts = (counts & fields) + ((counts >> span) & fields)
            span *= 2
        return counts.cast("uint8")


def _within_width(count: Scalar) -> Scalar:
    return count.cast(f"uint{width(count)}") < width(count)
