"""LLVM IR as text, written with Python's operators and `with` blocks.

llvmlite has a builder of its own, but importing and printing it take longer than compiling a kernel.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

WORD = 8
"""Bytes in an int64, which is what tables, counters and addresses are made of."""

BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "float": 32, "double": 64, "ptr": 64}
_MANGLED = {"float": "f32", "double": "f64", "ptr": "p0"}


def type_of(scalar: str, lanes: int) -> str:
    """`lanes` is 0 for a plain scalar."""
    return f"<{lanes} x {scalar}>" if lanes else scalar


class Value:
    """An SSA value or a constant. The operators are those of signed integers; adding to a pointer counts bytes."""

    __slots__ = ("code", "lanes", "scalar", "text")

    def __init__(self, code: Function, scalar: str, lanes: int, text: str) -> None:
        self.code, self.scalar, self.lanes, self.text = code, scalar, lanes, text

    @property
    def type(self) -> str:
        return type_of(self.scalar, self.lanes)

    @property
    def mangled(self) -> str:
        """The type as it is spelt in the name of an intrinsic."""
        return (f"v{self.lanes}" if self.lanes else "") + _MANGLED.get(self.scalar, self.scalar)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("a value is not known while code is generated; use `when`")

    def like(self, literal: object) -> Value:
        """A constant of this type."""
        return self.code.constant(literal, self.scalar, self.lanes)

    def binary(self, op: str, other: Value | int, result: str | None = None) -> Value:
        right = other if isinstance(other, Value) else self.like(other)
        lanes = self.lanes or right.lanes
        return self.code.let(result or self.scalar, lanes, f"{op} {self.spread(lanes)}, {right.spread(lanes).text}")

    def convert(self, op: str, scalar: str) -> Value:
        return self.code.let(scalar, self.lanes, f"{op} {self} to {type_of(scalar, self.lanes)}")

    def select(self, if_true: Value, if_false: Value) -> Value:
        lanes = self.lanes or if_true.lanes or if_false.lanes
        return self.code.let(if_true.scalar, lanes, f"select {self}, {if_true.spread(lanes)}, {if_false.spread(lanes)}")

    def at_most(self, other: Value | int) -> Value:
        return self.code.intrinsic("smin", self, other if isinstance(other, Value) else self.like(other))

    def spread(self, lanes: int) -> Value:
        """This value in every lane, unless it is a vector already."""
        if self.lanes or not lanes:
            return self
        if not self.text.startswith("%"):
            return self.code.constant(self.text, self.scalar, lanes)
        return self.code.vector([self]).shuffle([0] * lanes)

    def lane(self, index: int) -> Value:
        return self.code.let(self.scalar, 0, f"extractelement {self}, i32 {index}") if self.lanes else self

    def shuffle(self, indices: Iterable[int], other: Value | None = None) -> Value:
        picks = [f"i32 {index}" for index in indices]
        second = f"{self.type} poison" if other is None else other
        text = f"shufflevector {self}, {second}, <{len(picks)} x i32> <{', '.join(picks)}>"
        return self.code.let(self.scalar, len(picks), text)

    def load(self, scalar: str, lanes: int = 0) -> Value:
        return self.code.let(scalar, lanes, f"load {type_of(scalar, lanes)}, {self}, align {BITS[scalar] // 8}")

    def store(self, value: Value) -> None:
        self.code.do(f"store {value}, {self}, align {BITS[value.scalar] // 8}")

    def word(self, index: Value | int) -> Value:
        """The address of an int64 in the table that this points to."""
        return self + index * WORD

    def pointer(self, index: Value | int) -> Value:
        return self.word(index).load("ptr")

    def __getitem__(self, index: Value | int) -> Value:
        return self.word(index).load("i64")

    def __setitem__(self, index: Value | int, value: Value | int) -> None:
        self.word(index).store(self.code.value(value))

    def __add__(self, other: Value | int) -> Value:
        if self.scalar != "ptr":
            return self.binary("add", other)
        offset = self.code.value(other)
        return self.code.let("ptr", self.lanes or offset.lanes, f"getelementptr i8, {self}, {offset}")

    def __sub__(self, other: Value | int) -> Value:
        return self.binary("sub", other)

    def __mul__(self, other: Value | int) -> Value:
        return self.binary("mul", other)

    def __floordiv__(self, other: Value | int) -> Value:
        return self.binary("udiv", other)

    def __mod__(self, other: Value | int) -> Value:
        return self.binary("urem", other)

    def __and__(self, other: Value | int) -> Value:
        return self.binary("and", other)

    def __or__(self, other: Value | int) -> Value:
        return self.binary("or", other)

    def __invert__(self) -> Value:
        return self.binary("xor", -1)

    def __lt__(self, other: Value | int) -> Value:
        return self.binary("icmp slt", other, "i1")

    def __gt__(self, other: Value | int) -> Value:
        return self.binary("icmp sgt", other, "i1")

    def eq(self, other: Value | int) -> Value:
        return self.binary("icmp eq", other, "i1")

    def ne(self, other: Value | int) -> Value:
        return self.binary("icmp ne", other, "i1")


class Variable:
    """A value that can be assigned again. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self.scalar, self.lanes = initial.scalar, initial.lanes
        self._address = initial.code.reserve(initial.type)
        self.set(initial)

    def get(self) -> Value:
        code = self._address.code
        return code.let(self.scalar, self.lanes, f"load {type_of(self.scalar, self.lanes)}, {self._address}")

    def set(self, value: Value) -> None:
        self._address.code.do(f"store {value.spread(self.lanes)}, {self._address}")


class Module:
    def __init__(self) -> None:
        self.definitions: dict[str, str] = {}
        """The text that declares or defines each symbol."""

    @contextmanager
    def function(self, name: str, *parameters: str, returns: str = "void", attributes: str = "") -> Iterator[Function]:
        code = Function(self, parameters)
        yield code
        code.do("ret void" if returns == "void" else "unreachable")
        header = f"define {returns} @{name}({', '.join(map(str, code.arguments))}) nounwind {attributes} {{"
        self.definitions[name] = "\n".join([header, *code.reserved, *code.lines, "}"])

    def __str__(self) -> str:
        return "\n".join(self.definitions.values()) + "\n"


class Function:
    """The body of a function while it is written."""

    def __init__(self, module: Module, parameters: tuple[str, ...]) -> None:
        self.module = module
        self.arguments = [Value(self, scalar, 0, f"%a{i}") for i, scalar in enumerate(parameters)]
        self.reserved: list[str] = []
        self.lines: list[str] = []
        self._names = 0

    def name(self) -> str:
        """A fresh name, for a value or a label."""
        self._names += 1
        return f"v{self._names}"

    def do(self, instruction: str) -> None:
        self.lines.append(instruction)

    def let(self, scalar: str, lanes: int, instruction: str) -> Value:
        value = Value(self, scalar, lanes, "%" + self.name())
        self.lines.append(f"{value.text} = {instruction}")
        return value

    def constant(self, literal: object, scalar: str = "i64", lanes: int = 0) -> Value:
        text = "null" if scalar == "ptr" and literal == 0 else str(literal)
        return Value(self, scalar, lanes, f"splat ({scalar} {text})" if lanes else text)

    def real(self, number: float) -> Value:
        return self.constant("0x" + struct.pack(">d", number).hex(), "double")

    def value(self, value: Value | int) -> Value:
        return value if isinstance(value, Value) else self.constant(value)

    def vector(self, scalars: list[Value]) -> Value:
        vector = Value(self, scalars[0].scalar, len(scalars), "poison")
        for lane, scalar in enumerate(scalars):
            vector = self.let(vector.scalar, vector.lanes, f"insertelement {vector}, {scalar}, i32 {lane}")
        return vector

    def iota(self, lanes: int, scalar: str = "i64") -> Value:
        return Value(self, scalar, lanes, "<" + ", ".join(f"{scalar} {lane}" for lane in range(lanes)) + ">")

    def reserve(self, type: str) -> Value:
        """The address of a place on the stack."""
        address = Value(self, "ptr", 0, "%" + self.name())
        self.reserved.append(f"{address.text} = alloca {type}")
        return address

    def reserve_words(self, count: Value) -> Value:
        """Like `reserve`, for a size known at run time. Not for use in a loop."""
        return self.let("ptr", 0, f"alloca i64, {count}")

    def call(
        self, callee: str | Value, *arguments: Value | int, returns: str = "void", lanes: int = 0, attributes: str = ""
    ) -> Value:
        """Call a function by address or by name. A name that the module lacks is declared."""
        values = [self.value(argument) for argument in arguments]
        result = type_of(returns, lanes)
        if isinstance(callee, str) and callee not in self.module.definitions:
            self.module.definitions[callee] = f"declare {result} @{callee}({', '.join(x.type for x in values)})"
        target = f"@{callee}" if isinstance(callee, str) else callee.text
        instruction = f"call {result} {target}({', '.join(map(str, values))}) {attributes}"
        if returns != "void":
            return self.let(returns, lanes, instruction)
        self.do(instruction)
        return Value(self, "void", 0, "")

    def intrinsic(self, name: str, *operands: Value) -> Value:
        """An intrinsic whose operands and result have one type."""
        lanes = max(operand.lanes for operand in operands)
        spread = [operand.spread(lanes) for operand in operands]
        return self.call(f"llvm.{name}.{spread[0].mangled}", *spread, returns=spread[0].scalar, lanes=lanes)

    def prefetch(self, address: Value) -> None:
        """Ask for a line to be brought into the second-level cache. Never faults."""
        self.call("llvm.prefetch.p0", address, *(self.constant(flag, "i32") for flag in (0, 2, 1)))

    def place(self, label: str) -> None:
        """Put `label` here, and go on from it."""
        self.lines += [f"br label %{label}", f"{label}:"]

    def jump(self, label: str) -> None:
        self.lines += [f"br label %{label}", f"{self.name()}:"]

    def jump_if(self, condition: Value, label: str) -> None:
        otherwise = self.name()
        self.lines += [f"br {condition}, label %{label}, label %{otherwise}", f"{otherwise}:"]

    def give(self, result: Value | None = None) -> None:
        """Return from the function."""
        self.lines += [f"ret {'void' if result is None else result}", f"{self.name()}:"]

    @contextmanager
    def when(self, condition: Value, is_rare: bool = False) -> Iterator[None]:
        inside, after = self.name(), self.name()
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' * is_rare
        self.lines += [f"br {condition}, label %{inside}, label %{after}{weights}", f"{inside}:"]
        yield
        self.place(after)

    @contextmanager
    def forever(self, may_unroll: bool = True) -> Iterator[str]:
        """Repeat the block. Gives the label that leaves it."""
        again, after = self.name(), self.name()
        self.place(again)
        yield after
        if not may_unroll:
            self.module.definitions["!0"] = '!0 = distinct !{!0, !{!"llvm.loop.unroll.disable"}}'
        self.lines += [f"br label %{again}{'' if may_unroll else ', !llvm.loop !0'}", f"{after}:"]

    @contextmanager
    def range(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """Like Python's, for a positive step."""
        counter = Variable(self.value(start))
        with self.when(self.value(start) < stop):
            again = self.name()
            self.place(again)
            position = counter.get()
            yield position
            following = position.binary("add nsw", step)
            counter.set(following)
            self.jump_if(following < stop, again)
