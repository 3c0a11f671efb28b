"""The values of one body while its code is written: where each lies, and the code that moves it."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any

from tensorbackend.compiler.lowering import copy_step, product_kernel
from tensorbackend.compiler.places import LAZY_ZERO_BYTES, Buffer, Place, fresh
from tensorbackend.compiler.plan import KernelStep, Operand, ProductStep
from tensorbackend.compiler.routines.elements import Elements, computed, points
from tensorbackend.compiler.routines.placement import BodyPlacer
from tensorbackend.compiler.routines.registers import is_tiny
from tensorbackend.compiler.routines.sizes import Sizes
from tensorbackend.compiler.routines.writer import Writer
from tensorbackend.kernels.form import Kernel, Let, Load, Store
from tensorbackend.kernels.routine import Branch, Leave, Reserve, Span, Start
from tensorbackend.kernels.scalars import Scalar
from tensorbackend.program.sizes import Extent, Shape, product, symbols_of
from tensorbackend.program.spec import Spec

# A product of other sizes than the last waits for Python. Up to so many multiplications, times the size of an element,
# a plain kernel is done sooner.
_SMALL_PRODUCT_BYTES = 1 << 21


class Storage:
    def __init__(self, writer: Writer, sizes: Sizes, placer: BodyPlacer) -> None:
        self.writer, self.sizes, self.placer, self.specs = writer, sizes, placer, placer.facts.specs
        self.registers: dict[int, Elements] = {}
        self.memories: dict[Buffer, int] = {}
        self.label: int | None = None
        """The exit of the savepoint that holds."""
        self._cells: set[Buffer] = set()
        """Those whose cell is idle once they are dead."""

    def elements(self, value: int) -> Elements:
        if value in self.registers:
            return self.registers[value]
        node = self.placer.facts.producers[value]
        operands = list(map(self.elements, node.operands))
        return computed(self.writer, node.op, [self.specs[operand] for operand in node.operands], operands)

    # Buffers.

    def memory(self, buffer: Buffer) -> int:
        """Makes room for a buffer at its first use, and spills registers to one that stands for them."""
        if buffer not in self.memories and self.assign(buffer):
            self.reserve(self.memories[buffer], buffer)
        if buffer in self.placer.spills:
            for offset, parts in enumerate(self.elements(self.placer.spills[buffer])):
                self.writer.write(parts, self.memories[buffer], self.writer.integer(offset))
        return self.memories[buffer]

    def assign(self, buffer: Buffer) -> bool:
        """Give it a memory. Says whether that is a cell, which may be too small as yet."""
        if self.placer.is_local(buffer):
            self.memories[buffer] = self.writer.local(math.prod(buffer.shape) * buffer.dtype.itemsize)  # type: ignore[arg-type]
            return False
        self.memories[buffer] = self.writer.take_cell((buffer.dtype.itemsize, buffer.shape))
        self._cells.add(buffer)
        return True

    def reserve(self, cell: int, buffer: Buffer, kept: Buffer | None = None, is_zero: bool = False) -> None:
        if thread := self.writer.thread:
            thread.reserved.append(size := product(buffer.shape) * buffer.dtype.itemsize)
            if _changes([size]):
                with self.writer.when(thread.room < self.bytes(buffer), is_rare=True):
                    self.writer.add(Leave(None))
            return
        old = None if kept is None else self.bytes(kept).number
        self.writer.add(Reserve(cell, self.bytes(buffer).number, self.label, old, is_zero))

    def bytes(self, buffer: Buffer) -> Scalar:
        return self.sizes.bytes(buffer.shape, buffer.dtype.itemsize)

    def pass_on(self, old: Buffer, new: Buffer) -> None:
        self.memories[new] = self.memories[old]
        if old in self._cells:
            self._cells.remove(old)
            self._cells.add(new)

    def release(self, buffers: Sequence[Buffer] | None = None) -> None:
        """By default, all."""
        for buffer in list(self.memories) if buffers is None else buffers:
            if buffer in self._cells:
                self._cells.remove(buffer)
                self.writer.free_cell(self.memories[buffer], (buffer.dtype.itemsize, buffer.shape))

    # Elements.

    @contextmanager
    def points(self, shape: Shape, going: int | None = None) -> Iterator[list[Scalar]]:
        """Loops over all of `shape`."""
        lengths = list(map(self.sizes.wrapped, shape))
        with ExitStack() as loops:
            yield [loops.enter_context(self.writer.counting(length, going)) for length in lengths]

    def offset(self, place: Place, point: Sequence[Scalar]) -> Scalar:
        steps = [index * self.sizes.wrapped(stride) for index, stride in zip(point, place.strides, strict=True)]
        return reduce(operator.add, steps, self.sizes.wrapped(place.offset))

    def offsets(self, place: Place, shift: Scalar | None = None) -> list[Scalar]:
        """Of each element of a place whose lengths are constants."""
        first = self.sizes.wrapped(place.offset)
        first = first if shift is None else first + shift
        steps = [sum(map(operator.mul, point, place.strides)) for point in points(place.shape)]  # type: ignore[arg-type]
        return [first if step == 0 else first + self.sizes.wrapped(step) for step in steps]

    def load(self, place: Place, shift: Scalar | None = None) -> Elements:
        memory = self.memory(place.buffer)
        return [self.writer.read(place.buffer.dtype, memory, offset) for offset in self.offsets(place, shift)]

    def store(self, elements: Elements, place: Place, shift: Scalar | None = None) -> None:
        memory = self.memory(place.buffer)
        for parts, offset in zip(elements, self.offsets(place, shift), strict=True):
            self.writer.write(parts, memory, offset)

    # Kernels and products.

    def copy(self, source: Place, target: Place) -> None:
        self.launch(copy_step(source, target._replace(shape=source.shape)))

    def copied(self, source: Place) -> Place:
        self.copy(source, target := fresh(source.buffer.dtype, source.shape))
        return target

    def launch(self, step: KernelStep) -> None:
        target = step.operands[-1].buffer
        if self.writer.thread or not (target.starts_zero and target not in self.memories and self.assign(target)):
            self._launch(step)
            return
        with self.writer.block() as large:
            self.reserve(self.memories[target], target, is_zero=True)
        with self.writer.block() as small:
            self.reserve(self.memories[target], target)
            self._launch(step)
        self.writer.add(Branch((self.bytes(target) >= LAZY_ZERO_BYTES).number, tuple(large), tuple(small)))

    def _launch(self, step: KernelStep) -> None:
        kernel = step.kernel
        is_plain = all(
            isinstance(s, Let) or (isinstance(s, Load | Store) and s[2:4] == (None, None)) for s in kernel.body
        )
        if is_plain and is_tiny(step.extents):
            self._written_out(step)
            return
        self._start(kernel, step.extents, step.operands, step.params)
        target, text = (
            step.operands[-1].buffer,
            f"kernel {self.writer.kernels.setdefault(kernel, len(self.writer.kernels))}",
        )
        is_copy = [type(statement) for statement in kernel.body] == [Load, Store]
        if is_copy and self.writer.loops and product(step.extents) == product(target.shape):
            text += f": copies a whole array, {Spec(target.dtype, target.shape)},"
        self.writer.note(f"{text} over {list(step.extents)}")

    def multiply(self, step: ProductStep) -> None:
        if self.writer.thread:
            self._launch(product_kernel(step))
            return
        out = step.operands[-1].buffer
        self.writer.note(f"product of {list(step.shape)}")
        if _changes([*step.shape, *[stride for operand in step.operands for stride in operand.strides]]):
            for operand in step.operands:
                self.memory(operand.buffer)
            with self.writer.block() as small:
                self._launch(product_kernel(step))
            with self.writer.block() as large:
                self._start(out.dtype.name, step.shape, step.operands, ())
            is_small = self.sizes.bytes(step.shape, out.dtype.itemsize) < _SMALL_PRODUCT_BYTES
            self.writer.add(Branch(is_small.number, tuple(small), tuple(large)))
            return
        self._start(out.dtype.name, step.shape, step.operands, ())
        if self.sizes.range(step.shape[-1])[0] <= 0:
            with self.writer.when(self.sizes.wrapped(step.shape[-1]).eq(0), is_rare=True):
                if self.placer.is_local(out):
                    self._launch(step.if_empty)
                else:
                    self.reserve(self.memories[out], out, is_zero=True)

    def _start(self, work: Kernel | str, extents: Shape, operands: Sequence[Operand], params: Shape) -> None:
        def numbers(sizes: Shape, scale: int = 1) -> tuple[int, ...]:
            return tuple([self.sizes.wrapped(extent * scale).number for extent in sizes])

        memories = {buffer: self.memory(buffer) for buffer in dict.fromkeys([operand.buffer for operand in operands])}
        spans = []
        for buffer, offset, strides in operands:
            first, *steps = numbers((offset, *strides), buffer.dtype.itemsize)
            spans.append(Span(memories[buffer], first, tuple(steps)))
        is_steady = not _changes([*extents, *params, *[stride for operand in operands for stride in operand.strides]])
        known = tuple([extent if isinstance(extent, int) else None for extent in extents])
        self.writer.add(Start(work, numbers(extents), tuple(spans), numbers(params), self.label, known, is_steady))

    def _written_out(self, step: KernelStep) -> None:
        """A kernel with a few points, as scalar code."""
        writer = self.writer
        memories = [self.memory(operand.buffer) for operand in step.operands]
        for point in points(step.extents):  # type: ignore[arg-type]
            values: dict[int, Scalar] = {}
            for statement in step.kernel.body:
                if isinstance(statement, Let):
                    values[statement.result] = self._let(statement, values, point, step.params)
                    continue
                assert isinstance(statement, Load | Store)
                buffer, offset, strides = step.operands[statement.access]
                along = [point[axis] for axis in step.kernel.accesses[statement.access].axes]
                place = self.sizes.wrapped(reduce(operator.add, map(operator.mul, along, strides), offset))
                if isinstance(statement, Load):
                    parts = writer.read(buffer.dtype, memories[statement.access], place)
                    values.update(zip(statement.results, parts, strict=True))
                else:
                    writer.write([values[value] for value in statement.values], memories[statement.access], place)

    def _let(self, let: Let, values: dict[int, Scalar], point: Any, params: Shape) -> Scalar:
        if let.op in ("param", "index"):
            return self.sizes.wrapped((params if let.op == "param" else point)[let.literal])
        operands = tuple([values[operand].number for operand in let.operands])
        return Scalar(self.writer, self.writer.let(let.dtype, let.op, operands, let.literal), let.dtype)


def _changes(extents: Sequence[Extent]) -> bool:
    """Whether any may change during a call."""
    return any(symbol.from_data for symbol in symbols_of(extents))
