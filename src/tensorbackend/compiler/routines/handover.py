"""How values enter a body, and how its outputs reach the places where they are wanted."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Literal, NamedTuple

from tensorbackend.compiler.indices import dense_strides
from tensorbackend.compiler.places import Buffer, Place, fresh
from tensorbackend.compiler.routines.elements import Elements
from tensorbackend.compiler.routines.storage import Storage
from tensorbackend.compiler.routines.writer import Writer
from tensorbackend.kernels.routine import Swap
from tensorbackend.kernels.scalars import storage as scalar_type
from tensorbackend.program.guards import Guards
from tensorbackend.program.sizes import Extent, Shape, product
from tensorbackend.program.spec import Spec


class Lent(NamedTuple):
    """An array in memory, as one body tells another of it. Each has its own spelling of the shape."""

    memory: int
    access: Literal["read", "edit", "own"]
    """What is owned is all of a cell, in C order, and may be traded for another array of any size."""
    offset: Extent = 0
    strides: Shape = ()
    is_nested: bool = True
    lengths: Mapping[int, int] = MappingProxyType({})
    """For an output, the variable that takes the length of each axis that is not known outside."""

    @classmethod
    def at(cls, memory: int, access: Literal["read", "edit"], place: Place) -> Lent:
        return cls(memory, access, place.offset, place.strides, place.is_nested)

    def place(self, spec: Spec, known: Guards) -> Place:
        if self.access == "own":
            return fresh(spec.dtype, spec.shape)
        offset, *strides = map(known._simplify, (self.offset, *self.strides))
        return Place(Buffer(spec.dtype, spec.shape, "input"), offset, spec.shape, tuple(strides), self.is_nested)


class Variables(NamedTuple):
    """A tiny array that is carried, or comes out of a branch."""

    shape: Shape
    numbers: list[list[int]]

    @classmethod
    def new(cls, writer: Writer, spec: Spec) -> Variables:
        (dtype, parts), count = scalar_type(spec.dtype), product(spec.shape)
        assert isinstance(count, int)
        return cls(spec.shape, [[writer.variable(dtype) for _ in range(parts)] for _ in range(count)])

    def get(self, writer: Writer) -> Elements:
        return [list(map(writer.get, element)) for element in self.numbers]

    def set(self, writer: Writer, elements: Elements) -> None:
        for variables, parts in zip(self.numbers, elements, strict=True):
            for variable, part in zip(variables, parts, strict=True):
                writer.set(variable, part)


Given = Elements | Lent
Target = Variables | Lent


def deliver(storage: Storage, outputs: Sequence[tuple[Place, Lent]]) -> None:
    """Bring each array to its home, all at once: a home may hold another of them. Cells trade where they can."""
    placer, memories, writer = storage.placer, storage.memories, storage.writer
    sources = [storage.memory(place.buffer) for place, _ in outputs]
    homes = {home.memory for _, home in outputs}
    moves: dict[int, int] = {}
    copies: list[tuple[Place, Lent]] = []
    for (place, home), source in zip(outputs, sources, strict=True):
        for axis, variable in home.lengths.items():
            writer.set(variable, storage.sizes.wrapped(place.shape[axis]))
        wanted = home.place(Spec(place.buffer.dtype, place.shape), placer.known)
        if source == home.memory and place.offset == wanted.offset and place.has_strides(wanted.strides):
            moves[source] = source
    for (place, home), source in zip(outputs, sources, strict=True):
        if home.memory in moves:
            continue
        is_free = placer.is_movable(place) and place.buffer in placer.writable and source not in moves.values()
        if home.access == "own" and is_free:
            moves[home.memory] = source
        elif home.access == "own" and home.memory in sources:
            aside = placer.movable(Spec(place.buffer.dtype, place.shape))
            storage.copy(place, aside)
            moves[home.memory] = memories[aside.buffer]
        else:
            is_at_risk = source in homes and moves.get(source) != source
            copies.append((storage.copied(place) if is_at_risk else place, home))
    for place, home in copies:
        target = home.place(Spec(place.buffer.dtype, place.shape), placer.known)
        memories[target.buffer] = home.memory
        if home.access == "own":
            storage.reserve(home.memory, target.buffer)
        storage.copy(place, target)
    while moves:
        cell, source = moves.popitem()
        if cell != source:
            writer.add(Swap(cell, source))
            moves = {other: source if held == cell else held for other, held in moves.items()}


def whole(memory: int, shape: Shape) -> Lent:
    """For editing, all of a memory that cannot be traded."""
    return Lent(memory, "edit", 0, dense_strides(shape))
