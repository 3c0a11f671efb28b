"""Comparisons, and the extremes that rest on them. Complex numbers are ordered by their real parts first."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from tensorbackend.kernels.scalars import Complex, Element, Scalar
from tensorbackend.ops.elementwise.base import Predicate, Ufunc, widened
from tensorbackend.ops.elementwise.scalar_math import choose, is_nan, is_signed
from tensorbackend.program.dtypes import DType
from tensorbackend.program.op import name_of


class _Comparison(Predicate):
    """Besides operands of one dtype it takes int64 against uint64, which no dtype holds both of."""

    arity, standard_kinds = 2, "iuf"
    relation: ClassVar[str]
    """One of the loop form's four."""
    swapped: ClassVar[bool] = False

    def takes(self, *dtypes: DType) -> bool:
        return dtypes[0] == dtypes[1] or {dtype.name for dtype in dtypes} == {"int64", "uint64"}

    def evaluate(self, xp: Any, x: Any, y: Any) -> Any:
        return super().evaluate(xp, x, y) if x.dtype == y.dtype else xp.call(getattr(np, name_of(self)), x, y)

    def fuses(self, *dtypes: DType) -> bool:
        return True

    def element(self, dtypes: tuple[DType, ...], *operands: Element) -> Scalar:
        x, y = map(widened, dtypes, operands)
        return compare(self.relation, y, x) if self.swapped else compare(self.relation, x, y)


class Equal(_Comparison):
    family = "tensorbackend.equal.v1"
    relation, standard_kinds = "eq", "biufc"


class NotEqual(_Comparison):
    family = "tensorbackend.not_equal.v1"
    relation, standard_kinds = "ne", "biufc"


class Less(_Comparison):
    family = "tensorbackend.less.v1"
    relation = "lt"


class LessEqual(_Comparison):
    family = "tensorbackend.less_equal.v1"
    relation = "le"


class Greater(_Comparison):
    family = "tensorbackend.greater.v1"
    relation, swapped = "lt", True


class GreaterEqual(_Comparison):
    family = "tensorbackend.greater_equal.v1"
    relation, swapped = "le", True


class _Extreme(Ufunc):
    arity, standard_kinds, work = 2, "iuf", 3
    greatest: ClassVar[bool]
    spreads_nan: ClassVar[bool] = True

    def fuses(self, *dtypes: DType) -> bool:
        return True

    def element(self, dtypes: tuple[DType, ...], *operands: Any) -> Element:
        x, y = map(widened, dtypes, operands)
        # Ties show in the sign of a zero. NumPy's vector loops give the second operand and its others the first.
        relation = "le" if dtypes[0].kind == "c" or dtypes[0] == np.float16 else "lt"
        first = compare(relation, y, x) if self.greatest else compare(relation, x, y)
        if dtypes[0].kind in "fc":
            first |= is_nan(x if self.spreads_nan else y)
        return choose(first, *operands) if isinstance(x, Complex) else first.select(*operands)

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any, y: Any) -> tuple[Any, ...]:
        # A tie gives half to each, as central differences do.
        share = xp.where(x == y, cotangent * 0.5, cotangent)
        chosen = [
            (operand == result) | xp.isnan(operand) if self.spreads_nan else operand == result for operand in (x, y)
        ]
        return tuple(xp.where(mask, share, 0) for mask in chosen)


class Maximum(_Extreme):
    family = "tensorbackend.maximum.v1"
    greatest = True


class Minimum(_Extreme):
    family = "tensorbackend.minimum.v1"
    greatest = False


class FMax(_Extreme):
    family = "tensorbackend.fmax.v1"
    greatest, spreads_nan, standard_kinds = True, False, ""


class FMin(_Extreme):
    family = "tensorbackend.fmin.v1"
    greatest, spreads_nan, standard_kinds = False, False, ""


def compare(relation: str, x: Any, y: Any) -> Scalar:
    """`relation` between two elements of any kind."""
    if isinstance(x, Complex):
        return _compare_complex(relation, x, y)
    if x.dtype == "bool":
        return {"eq": lambda: ~(x ^ y), "ne": lambda: x ^ y, "lt": lambda: ~x & y, "le": lambda: ~x | y}[relation]()
    if x.dtype == y.dtype:
        return x.call(relation, y)
    negative = (x if is_signed(x) else y) < 0
    unsigned = x.cast("uint64").call(relation, y.cast("uint64"))
    holds_if_negative = relation == "ne" or (relation != "eq" and is_signed(x))
    return unsigned | negative if holds_if_negative else unsigned & ~negative


def _compare_complex(relation: str, z: Complex, w: Complex) -> Scalar:
    if relation == "ne":
        return z.real.ne(w.real) | z.imag.ne(w.imag)
    by_imag = z.real.eq(w.real) & z.imag.call(relation, w.imag)
    return by_imag if relation == "eq" else by_imag | ((z.real < w.real) & ~is_nan(z.imag) & ~is_nan(w.imag))
