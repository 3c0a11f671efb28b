"""Doubles in LLVM IR with Python's operators, so that a distribution reads as its formula. Nothing is regrouped."""

from __future__ import annotations

from tensorbackend_numpy.native.ir import Value


class Real(Value):
    """Comparisons are false for a NaN."""

    __slots__ = ()

    def __init__(self, value: Value) -> None:
        value = value if value.scalar == "double" else value.convert("sitofp", "double")
        super().__init__(value.code, "double", 0, value.text)

    def number(self, other: Value | float) -> Real:
        return Real(other if isinstance(other, Value) else self.code.real(other))

    def math(self, name: str, *others: Value | float) -> Real:
        """A function of the C library, which is the one that NumPy's generators call."""
        return Real(self.code.call(name, self, *map(self.number, others), returns="double", attributes="nobuiltin"))

    def sqrt(self) -> Real:
        return Real(self.code.intrinsic("sqrt", self))

    def compared(self, how: str, other: Value | float) -> Value:
        return self.binary(f"fcmp {how}", self.number(other), "i1")

    def __add__(self, other: Value | float) -> Real:
        return Real(self.binary("fadd", self.number(other)))

    def __sub__(self, other: Value | float) -> Real:
        return Real(self.binary("fsub", self.number(other)))

    def __mul__(self, other: Value | float) -> Real:
        return Real(self.binary("fmul", self.number(other)))

    def __truediv__(self, other: Value | float) -> Real:
        return Real(self.binary("fdiv", self.number(other)))

    def __rsub__(self, other: float) -> Real:
        return self.number(other) - self

    def __rtruediv__(self, other: float) -> Real:
        return self.number(other) / self

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Real:
        return Real(self.code.let("double", 0, f"fneg {self}"))

    def __pow__(self, other: Value | float) -> Real:
        return self.math("pow", other)

    def __lt__(self, other: Value | float) -> Value:
        return self.compared("olt", other)

    def __le__(self, other: Value | float) -> Value:
        return self.compared("ole", other)

    def __gt__(self, other: Value | float) -> Value:
        return self.compared("ogt", other)

    def eq(self, other: Value | float) -> Value:
        return self.compared("oeq", other)
