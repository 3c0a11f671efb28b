"""Ops that convert, pick, split or join elements."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorbackend.kernels.scalars import Complex, Element, Scalar, storage
from tensorbackend.ops.elementwise.base import Elementwise, widened
from tensorbackend.ops.elementwise.half import to_half
from tensorbackend.ops.elementwise.scalar_math import choose, truth
from tensorbackend.program.dtypes import DType, as_dtype, real_of


@dataclass(frozen=True)
class Cast(Elementwise):
    """`astype`. A complex number that becomes a real one loses its imaginary part, without a warning."""

    family = "tensorbackend.cast.v1"
    dtype: DType

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", as_dtype(self.dtype))

    def result_dtype(self, *dtypes: DType) -> DType:
        return self.dtype

    def evaluate(self, xp: Any, x: Any) -> Any:
        if xp.dtype_of(x).kind == "c" and self.dtype.kind != "c":
            x = x != 0 if self.dtype.kind == "b" else xp.real(x)
        return xp.astype(x, xp.native_dtype(self.dtype), copy=True)

    def fuses(self, *dtypes: DType) -> bool:
        return True

    def element(self, dtypes: tuple[DType, ...], *operands: Element) -> Element:
        if dtypes[0] == self.dtype:
            return operands[0]
        x = widened(dtypes[0], operands[0])
        target = storage(self.dtype)[0]
        if self.dtype.kind == "b":
            return truth(x)
        real = x.real if isinstance(x, Complex) else x
        if self.dtype.kind == "c":
            return Complex(real.cast(target), x.imag.cast(target) if isinstance(x, Complex) else x.constant(0, target))
        if self.dtype == np.float16:
            # An integer that float32 would round is far beyond float16, so nothing is rounded twice.
            return to_half(real if real.dtype == "float64" else real.cast("float32"))
        if self.dtype.kind in "iu" and dtypes[0].kind in "fc":
            return _truncate(real, target)
        return real.cast(target)

    def cost(self, *dtypes: DType) -> int:
        return 12 if np.float16 in (self.dtype, *dtypes) else 1

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any) -> tuple[Any, ...]:
        return (Cast(x.dtype)(cotangent) if x.dtype.kind in "fc" and self.dtype.kind in "fc" else None,)


class Where(Elementwise):
    """Takes a condition and the values for true and for false. Keeps every bit."""

    family = "tensorbackend.where.v1"
    arity, kinds = 3, "b"

    def takes(self, *dtypes: DType) -> bool:
        return dtypes[1] == dtypes[2]

    def result_dtype(self, *dtypes: DType) -> DType:
        return dtypes[1]

    def evaluate(self, xp: Any, condition: Any, x: Any, y: Any) -> Any:
        return xp.where(condition, x, y)

    def fuses(self, *dtypes: DType) -> bool:
        return True

    def element(self, dtypes: tuple[DType, ...], *operands: Any) -> Element:
        condition, x, y = operands
        return choose(condition, x, y) if isinstance(x, Complex) else condition.select(x, y)

    def vjp(self, xp: Any, cotangent: Any, result: Any, condition: Any, x: Any, y: Any) -> tuple[Any, ...]:
        return None, xp.where(condition, cotangent, 0), xp.where(condition, 0, cotangent)


class _Part(Elementwise):
    aliases = {0: 0}  # noqa: RUF012
    kinds, work = "c", 0

    def result_dtype(self, *dtypes: DType) -> DType:
        return real_of(dtypes[0])


class Real(_Part):
    family = "tensorbackend.real.v1"

    def evaluate(self, xp: Any, z: Any) -> Any:
        return xp.real(z)

    def on_complex(self, z: Complex) -> Scalar:
        return z.real

    def vjp(self, xp: Any, cotangent: Any, result: Any, z: Any) -> tuple[Any, ...]:
        return (Cast(z.dtype)(cotangent),)


class Imag(_Part):
    family = "tensorbackend.imag.v1"

    def evaluate(self, xp: Any, z: Any) -> Any:
        return xp.imag(z)

    def on_complex(self, z: Complex) -> Scalar:
        return z.imag

    def vjp(self, xp: Any, cotangent: Any, result: Any, z: Any) -> tuple[Any, ...]:
        return (MakeComplex()(xp.zeros_like(cotangent), cotangent),)


class MakeComplex(Elementwise):
    """Joins two float32 or two float64 parts. Unlike `x + 1j * y`, it keeps infinities and the signs of zeros."""

    family = "tensorbackend.make_complex.v1"
    arity, kinds, work = 2, "f", 0

    def takes(self, *dtypes: DType) -> bool:
        return dtypes[0] == dtypes[1] != np.float16

    def result_dtype(self, *dtypes: DType) -> DType:
        return np.promote_types(dtypes[0], np.complex64)

    def evaluate(self, xp: Any, real: Any, imag: Any) -> Any:
        return xp.call(make_complex, real, imag)

    def on_real(self, real: Scalar, imag: Scalar) -> Complex:
        return Complex(real, imag)

    def vjp(self, xp: Any, cotangent: Any, result: Any, real: Any, imag: Any) -> tuple[Any, ...]:
        return Real()(cotangent), Imag()(cotangent)


def make_complex(real: np.ndarray, imag: np.ndarray) -> np.ndarray:
    result = real.astype(np.promote_types(real.dtype, np.complex64))
    result.imag = imag
    return result


def _truncate(x: Scalar, target: str) -> Scalar:
    """A float as an integer.

    C leaves open what happens out of range, but programs lean on what NumPy does on x86-64: narrow types wrap, and
    NaN or a huge value becomes the least int32 or int64.
    """
    bits = 64 if target in ("uint32", "int64", "uint64") else 32
    if target == "uint64":
        high = x >= 2.0**63
        low = _truncate(high.select(x - 2.0**63, x), "int64").cast(target)
        return high.select(low ^ 2**63, low)
    fits = abs(x) < 2.0 ** (bits - 1)
    return fits.select(x.cast(f"int{bits}"), -(2 ** (bits - 1))).cast(target)
