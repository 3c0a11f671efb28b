"""Scalar expressions in the loop form's vocabulary, written with Python's operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

_COMPARISONS = frozenset({"lt", "le", "eq", "ne"})


class Emitter(Protocol):
    """Whoever collects the statements of a kernel."""

    def let(self, dtype: str, op: str, operands: tuple[int, ...] = (), literal: int = 0) -> int:
        """The number of the value that a `Let` with these fields defines."""


class Scalar:
    """One real value in a kernel. A Python number beside it takes its type."""

    __slots__ = ("dtype", "emitter", "number")

    def __init__(self, emitter: Emitter, number: int, dtype: str) -> None:
        self.emitter, self.number, self.dtype = emitter, number, dtype

    def constant(self, value: float, dtype: str | None = None) -> Scalar:
        """A constant in the same kernel, by default of the same type."""
        return constant(self.emitter, value, dtype or self.dtype)

    def call(self, op: str, *others: Scalar | float) -> Scalar:
        """Any operation of the vocabulary whose operands have one type, with this value first."""
        return self._let("bool" if op in _COMPARISONS else self.dtype, op, self, *map(self._coerce, others))

    def cast(self, dtype: str) -> Scalar:
        return self if dtype == self.dtype else self._let(dtype, "cast", self)

    def bitcast(self, dtype: str) -> Scalar:
        return self if dtype == self.dtype else self._let(dtype, "bitcast", self)

    def select(self, if_true: Scalar | float, if_false: Scalar | float) -> Scalar:
        """Choose by this bool. At least one of the two must be a `Scalar`."""
        typed = if_true if isinstance(if_true, Scalar) else if_false
        assert self.dtype == "bool" and isinstance(typed, Scalar)
        return self._let(typed.dtype, "select", self, typed._coerce(if_true), typed._coerce(if_false))

    def eq(self, other: Scalar | float) -> Scalar:
        return self.call("eq", other)

    def ne(self, other: Scalar | float) -> Scalar:
        return self.call("ne", other)

    def _coerce(self, other: Scalar | float) -> Scalar:
        if not isinstance(other, Scalar):
            return self.constant(other)
        assert other.dtype == self.dtype, (self.dtype, other.dtype)
        return other

    def _let(self, dtype: str, op: str, *operands: Scalar) -> Scalar:
        return Scalar(self.emitter, self.emitter.let(dtype, op, tuple(x.number for x in operands)), dtype)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while the kernel is built; use select")

    def __neg__(self) -> Scalar:
        return self.call("neg")

    def __invert__(self) -> Scalar:
        return self.call("not")

    def __abs__(self) -> Scalar:
        return self.call("abs")

    def __add__(self, other: Scalar | float) -> Scalar:
        return self.call("add", other)

    def __radd__(self, other: float) -> Scalar:
        return self.constant(other) + self

    def __sub__(self, other: Scalar | float) -> Scalar:
        return self.call("sub", other)

    def __rsub__(self, other: float) -> Scalar:
        return self.constant(other) - self

    def __mul__(self, other: Scalar | float) -> Scalar:
        return self.call("mul", other)

    def __rmul__(self, other: float) -> Scalar:
        return self.constant(other) * self

    def __truediv__(self, other: Scalar | float) -> Scalar:
        return self.call("div", other)

    def __rtruediv__(self, other: float) -> Scalar:
        return self.constant(other) / self

    def __and__(self, other: Scalar | int) -> Scalar:
        return self.call("and", other)

    def __or__(self, other: Scalar | int) -> Scalar:
        return self.call("or", other)

    def __xor__(self, other: Scalar | int) -> Scalar:
        return self.call("xor", other)

    def __lshift__(self, other: Scalar | int) -> Scalar:
        return self.call("shl", other)

    def __rshift__(self, other: Scalar | int) -> Scalar:
        return self.call("shr", other)

    def __lt__(self, other: Scalar | float) -> Scalar:
        return self.call("lt", other)

    def __le__(self, other: Scalar | float) -> Scalar:
        return self.call("le", other)

    def __gt__(self, other: Scalar | float) -> Scalar:
        return self._coerce(other) < self

    def __ge__(self, other: Scalar | float) -> Scalar:
        return self._coerce(other) <= self


class Complex(NamedTuple):
    real: Scalar
    imag: Scalar


Element = Scalar | Complex
"""One element of an array. A float16 is a uint16 `Scalar` that holds its bits."""

Parts = Sequence[Scalar]
"""The same as a sequence: one scalar, or a real and an imaginary part."""


def constant(emitter: Emitter, value: Any, dtype: str) -> Scalar:
    number = np.array(value, dtype)
    literal = number.view(f"u{number.itemsize}") if number.dtype.kind == "f" else number
    return Scalar(emitter, emitter.let(dtype, "const", (), int(literal)), dtype)


def storage(dtype: np.dtype[Any]) -> tuple[str, int]:
    """The scalar type that holds an array's elements, and how many of it make one."""
    if dtype.kind == "c":
        return f"float{dtype.itemsize * 4}", 2
    return "uint16" if dtype == np.float16 else dtype.name, 1
