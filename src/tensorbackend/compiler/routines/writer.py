"""Collects the statements of a routine."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorbackend.compiler.routines.overwritten import Overwritten
from tensorbackend.compiler.routines.plan import Request
from tensorbackend.kernels.form import Kernel, Let
from tensorbackend.kernels.routine import Branch, Get, Read, Repeat, Set, Statement, Which, Write
from tensorbackend.kernels.scalars import Parts, Scalar, storage
from tensorbackend.program.dtypes import DType
from tensorbackend.program.sizes import Extent, Symbol


class Counted(NamedTuple):
    """One of the program's loops."""

    counter: Symbol
    length: Extent | None
    overwritten: Overwritten


@dataclass
class Thread:
    """What is noted of code that one thread of a device runs alone. It cannot allocate, nor reach Python."""

    room: Scalar
    """The bytes of each cell."""
    reserved: list[Extent] = field(default_factory=list)
    """The bytes that cells are asked for."""
    loops: dict[int, Counted] = field(default_factory=dict)
    """By the value that counts their turns."""


class Writer:
    """An `Emitter` that defines a value only if no equal one is in reach."""

    def __init__(self, arguments: int, frame_words: int, can_sample: Callable[[str], bool]) -> None:
        self.can_sample = can_sample
        self.thread: Thread | None = None
        self.statements: list[Statement] = []
        self.variables: list[str] = []
        self.memories: list[int | None] = [None] * (1 + arguments)
        self.frame_words = frame_words
        self.requests: list[Request] = []
        self.loops = 0
        """How many the next statement is in."""
        self.lines: list[str] = []
        self.kernels: dict[Kernel, int] = {}
        self.in_reach: dict[Hashable, Scalar] = {}
        """Values that later statements may use, by what they are."""
        self.lets: dict[int, Let] = {}
        """By their results."""
        self._numbers = itertools.count()
        self._idle: dict[int, Hashable] = {}
        self._depth = 1

    def add(self, statement: Statement) -> None:
        self.statements.append(statement)

    def note(self, line: str) -> None:
        self.lines.append("  " * self._depth + line)

    def value(self, dtype: str) -> Scalar:
        """A new one, for the caller's next statement to define."""
        return Scalar(self, next(self._numbers), dtype)

    def let(self, dtype: str, op: str, operands: tuple[int, ...] = (), literal: int = 0) -> int:
        key = dtype, op, operands, literal
        if key not in self.in_reach:
            value = self.in_reach[key] = self.value(dtype)
            self.lets[value.number] = Let(value.number, *key)
            self.add(self.lets[value.number])
        return self.in_reach[key].number

    def integer(self, number: int, bits: int = 64) -> Scalar:
        """It wraps."""
        half, dtype = 1 << bits - 1, f"int{bits}"
        return Scalar(self, self.let(dtype, "const", (), (number + half) % (2 * half) - half), dtype)

    @contextmanager
    def block(self, heading: str | None = None) -> Iterator[list[Statement]]:
        """Gathers the statements of a nested body."""
        outside, known = self.statements, len(self.in_reach)
        self.statements = []
        if heading:
            self.note(heading)
        self._depth += 1
        yield self.statements
        self._depth -= 1
        self.statements = outside
        while len(self.in_reach) > known:
            self.in_reach.popitem()

    @contextmanager
    def when(self, condition: Scalar, is_rare: bool = False) -> Iterator[None]:
        with self.block() as body:
            yield
        self.add(Branch(condition.number, tuple(body), (), is_rare))

    @contextmanager
    def counting(self, length: Scalar, going: int | None = None) -> Iterator[Scalar]:
        """A loop within one op. It has no poll: Ctrl-C never finds one of NumPy's own functions half done."""
        with self.block() as body:
            yield (counter := self.value("int64"))
        self.add(Repeat(counter.number, length.number, going, tuple(body)))

    # Variables.

    def variable(self, dtype: str) -> int:
        self.variables.append(dtype)
        return len(self.variables) - 1

    def started(self, first: Scalar) -> int:
        """A new variable with that value."""
        self.set(variable := self.variable(first.dtype), first)
        return variable

    def get(self, variable: int) -> Scalar:
        value = self.value(self.variables[variable])
        self.add(Get(value.number, variable))
        return value

    def set(self, variable: int, value: Scalar) -> None:
        assert self.variables[variable] == value.dtype, (self.variables[variable], value.dtype)
        self.add(Set(variable, value.number))

    # Memory.

    def read(self, dtype: DType, memory: int, offset: Scalar) -> Parts:
        """`offset` counts elements."""
        scalar, count = storage(dtype)
        parts = []
        for place in _places(offset, count):
            parts.append(value := self.value(scalar))
            self.add(Read(value.number, scalar, memory, place.number))
        return parts

    def write(self, parts: Parts, memory: int, offset: Scalar) -> None:
        for part, place in zip(parts, _places(offset, len(parts)), strict=True):
            self.add(Write(part.number, part.dtype, memory, place.number))

    def which(self, memory: int) -> Scalar:
        value = self.value("int64")
        self.add(Which(value.number, memory))
        return value

    def words(self, count: int) -> int:
        """The first of so many words of the frame. It is aligned for any element."""
        first = self.frame_words + self.frame_words % 2
        self.frame_words = first + count
        return first

    def local(self, size: int) -> int:
        self.memories.append(size)
        return len(self.memories) - 1

    def take_cell(self, kind: Hashable) -> int:
        """An idle one if there is any, and best one that held this kind of array."""
        if not self._idle:
            self.memories.append(None)
            return len(self.memories) - 1
        cell = next((cell for cell, held in reversed(self._idle.items()) if held == kind), next(iter(self._idle)))
        del self._idle[cell]
        return cell

    def free_cell(self, cell: int, kind: Hashable) -> None:
        # In CUDA, one memory must not be read as two types.
        if self.thread is None:
            self._idle[cell] = kind


def _places(offset: Scalar, parts: int) -> list[Scalar]:
    return [offset] if parts == 1 else [offset * 2, offset * 2 + 1]
