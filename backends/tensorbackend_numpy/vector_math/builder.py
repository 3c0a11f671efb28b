"""Write an LLVM function on vectors as Python arithmetic.

Each operator appends one instruction to the function that its operand belongs to. A Python number stands for a
vector with that value in every lane. Nothing carries fast-math flags, so LLVM keeps each rounding as written.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, TypeVar


class Format(NamedTuple):
    """A binary floating-point type."""

    llvm: str
    width: int
    fraction_bits: int
    bias: int

    def rounded(self, value: float) -> float:
        return struct.unpack("f", struct.pack("f", value))[0] if self.width == 32 else float(value)

    def bits(self, value: float) -> int:
        return int.from_bytes(struct.pack("<f" if self.width == 32 else "<d", value), "little")

    @property
    def least_normal(self) -> float:
        return 2.0 ** (1 - self.bias)


SINGLE = Format("float", 32, 23, 127)
DOUBLE = Format("double", 64, 52, 1023)
FORMATS = {"float32": SINGLE, "float64": DOUBLE}


class Function:
    """The vector version of the C function `name`, while it is being written."""

    def __init__(self, name: str, arity: int, dtype: str, lanes: int, has_fma: bool) -> None:
        self.name, self.dtype, self.lanes, self.has_fma = name, dtype, lanes, has_fma
        self.arguments = [Float(self, FORMATS[dtype], f"%x{i}") for i in range(arity)]
        self.needs: dict[str, str] = {}
        """The definitions and declarations of what it calls, by symbol."""
        self._lines: list[str] = []
        self._block = "entry"

    @property
    def lane_bits(self) -> str:
        """The type of an integer with a bit for each lane."""
        return f"i{self.lanes}"

    def emit(self, instruction: str) -> str:
        name = f"%v{len(self._lines)}"
        self._lines.append(f"  {name} = {instruction}")
        return name

    def intrinsic(self, symbol: str, type: str, *operands: str) -> str:
        """Call an intrinsic whose operands have the type of its result."""
        self.needs[symbol] = f"declare {type} @{symbol}({', '.join(type for _ in operands)})\n"
        return self.emit(f"call {type} @{symbol}({', '.join(f'{type} {operand}' for operand in operands)})")

    def rarely(self, mask: Mask, usual: Sequence[Float], mend: Callable[[], Sequence[Float]]) -> list[Float]:
        """`mend()` if any lane of `mask` is set, else `usual`. Mending must leave the other lanes as they were."""
        taken = self.emit(f"icmp ne {self.lane_bits} {mask.packed()}, 0")
        taken = self.intrinsic("llvm.expect.i1", "i1", taken, "false")
        before, rare, after = self._block, f"rare{len(self._lines)}", f"after{len(self._lines)}"
        self._lines.append(f"  br i1 {taken}, label %{rare}, label %{after}")
        self._start(rare)
        mended = mend()
        rare = self._block
        self._lines.append(f"  br label %{after}")
        self._start(after)
        return [
            a.new(f"phi {a.type} [{a.text}, %{before}], [{b.text}, %{rare}]")
            for a, b in zip(usual, mended, strict=True)
        ]

    def finish(self, symbol: str, result: Float, attributes: str) -> str:
        parameters = ", ".join(map(str, self.arguments))
        header = f"define internal {result.type} @{symbol}({parameters}) {attributes} {{"
        return "\n".join([header, "entry:", *self._lines, f"  ret {result}", "}", ""])

    def _start(self, block: str) -> None:
        self._lines.append(f"{block}:")
        self._block = block


class Vector:
    """A value in a function. `str` gives it with its type, as LLVM writes an operand."""

    def __init__(self, function: Function, format: Format, text: str) -> None:
        self.function, self.format, self.text = function, format, text

    @property
    def element(self) -> str:
        raise NotImplementedError

    @property
    def type(self) -> str:
        return f"<{self.function.lanes} x {self.element}>"

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def new(self, instruction: str) -> Self:
        """The result of an instruction that gives this vector's type."""
        return type(self)(self.function, self.format, self.function.emit(instruction))

    def _convert(self, opcode: str, kind: Callable[[Function, Format, str], V], format: Format) -> V:
        target = kind(self.function, format, "")
        return target.new(f"{opcode} {self} to {target.type}")

    def _mask(self, instruction: str) -> Mask:
        return Mask(self.function, self.format, self.function.emit(instruction))


V = TypeVar("V", bound=Vector)


class Mask(Vector):
    element = "i1"

    def __and__(self, other: Mask) -> Mask:
        return self.new(f"and {self}, {other.text}")

    def __or__(self, other: Mask) -> Mask:
        return self.new(f"or {self}, {other.text}")

    def __invert__(self) -> Mask:
        return self.new(f"xor {self}, splat (i1 true)")

    def packed(self) -> str:
        """As the function's `lane_bits`."""
        return self.function.emit(f"bitcast {self} to {self.function.lane_bits}")

    def select(self, if_true: Float | float, if_false: Float | float) -> Float:
        """Between two numbers, the result has the format of what was compared."""
        vectors = [x for x in (if_true, if_false) if isinstance(x, Float)]
        model = vectors[0] if vectors else Float(self.function, self.format, "")
        return model.new(f"select {self}, {model.like(if_true)}, {model.like(if_false)}")


class Bits(Vector):
    """Unsigned integers as wide as the floats of `format`. Arithmetic wraps."""

    @property
    def element(self) -> str:
        return f"i{self.format.width}"

    def _operands(self, other: Bits | int) -> str:
        if isinstance(other, Bits):
            return f"{self}, {other.text}"
        return f"{self}, splat ({self.element} {other % (1 << self.format.width)})"

    def __add__(self, other: Bits | int) -> Bits:
        return self.new(f"add {self._operands(other)}")

    def __sub__(self, other: Bits | int) -> Bits:
        return self.new(f"sub {self._operands(other)}")

    def __and__(self, other: Bits | int) -> Bits:
        return self.new(f"and {self._operands(other)}")

    def __or__(self, other: Bits | int) -> Bits:
        return self.new(f"or {self._operands(other)}")

    def __xor__(self, other: Bits | int) -> Bits:
        return self.new(f"xor {self._operands(other)}")

    def __lshift__(self, count: int) -> Bits:
        return self.new(f"shl {self._operands(count)}")

    def __rshift__(self, count: int) -> Bits:
        return self.new(f"lshr {self._operands(count)}")

    def __ge__(self, other: Bits | int) -> Mask:
        return self._mask(f"icmp uge {self._operands(other)}")

    def as_float(self) -> Float:
        return self._convert("bitcast", Float, self.format)


class Float(Vector):
    """Floats. A comparison with NaN is false, so `~(x < limit)` holds for NaN where `x >= limit` does not."""

    @property
    def element(self) -> str:
        return self.format.llvm

    def like(self, value: Float | float) -> Float:
        """`value` as a vector of this type."""
        if isinstance(value, Float):
            return value
        # LLVM spells a constant of either width with the bits of a double.
        bits = DOUBLE.bits(self.format.rounded(value))
        return Float(self.function, self.format, f"splat ({self.element} 0x{bits:016X})")

    def _operands(self, other: Float | float) -> str:
        return f"{self}, {self.like(other).text}"

    def __add__(self, other: Float | float) -> Float:
        return self.new(f"fadd {self._operands(other)}")

    def __sub__(self, other: Float | float) -> Float:
        return self.new(f"fsub {self._operands(other)}")

    def __mul__(self, other: Float | float) -> Float:
        return self.new(f"fmul {self._operands(other)}")

    def __truediv__(self, other: Float | float) -> Float:
        return self.new(f"fdiv {self._operands(other)}")

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> Float:
        return self.like(other) - self

    def __neg__(self) -> Float:
        return self.new(f"fneg {self}")

    def __abs__(self) -> Float:
        return self.apply("fabs")

    def __lt__(self, other: Float | float) -> Mask:
        return self._mask(f"fcmp olt {self._operands(other)}")

    def __gt__(self, other: Float | float) -> Mask:
        return self._mask(f"fcmp ogt {self._operands(other)}")

    def equals(self, other: Float | float) -> Mask:
        return self._mask(f"fcmp oeq {self._operands(other)}")

    def at_most(self, limit: float) -> Float:
        """NaN stays."""
        return (self > limit).select(limit, self)

    def at_least(self, limit: float) -> Float:
        """NaN stays."""
        return (self < limit).select(limit, self)

    def apply(self, intrinsic: str, *others: Float | float) -> Float:
        symbol = f"llvm.{intrinsic}.v{self.function.lanes}f{self.format.width}"
        operands = (self.like(x).text for x in (self, *others))
        return Float(self.function, self.format, self.function.intrinsic(symbol, self.type, *operands))

    def bits(self) -> Bits:
        return self._convert("bitcast", Bits, self.format)

    def widened(self) -> Float:
        return self._convert("fpext", Float, DOUBLE)

    def narrowed(self) -> Float:
        return self._convert("fptrunc", Float, SINGLE)
