"""A plan: the steps that run a program, with symbolic sizes and no bindings."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tensorbackend.compiler.kinds import SHORT
from tensorbackend.compiler.ownership import Lease
from tensorbackend.compiler.places import Buffer, Place
from tensorbackend.compiler.tiny import Stack
from tensorbackend.kernels.form import Kernel
from tensorbackend.program.guards import Guard
from tensorbackend.program.program import Node
from tensorbackend.program.sizes import Extent, Shape, Symbol
from tensorbackend.program.spec import Spec


class Operand(NamedTuple):
    """A `Window` whose numbers are symbolic, and count elements."""

    buffer: Buffer
    offset: Extent
    strides: Shape


class KernelStep(NamedTuple):
    """A `Launch` with symbolic sizes."""

    kernel: Kernel
    extents: Shape
    operands: tuple[Operand, ...]
    params: Shape


class ProductStep(NamedTuple):
    """A `Product` with symbolic sizes."""

    shape: Shape
    """The batch, then m, n and k."""
    operands: tuple[Operand, ...]
    """Left, right and out."""
    if_empty: KernelStep
    """Writes the zeros that a product over nothing gives."""


class LibraryStep(NamedTuple):
    node: Node
    operands: tuple[Place, ...]
    results: tuple[Buffer, ...]
    lease: Lease = Lease()
    """For a loop or a branch. A result that is kept in an operand, or is unused, leaves its buffer empty."""


Step = KernelStep | ProductStep | LibraryStep


def buffers_of(step: Step) -> list[Buffer]:
    return [operand.buffer for operand in step.operands] + list(step.results if isinstance(step, LibraryStep) else ())


class Scratch(NamedTuple):
    """A buffer that lives only from one step of a run to another."""

    buffer: Buffer
    first: int
    last: int


class Run(NamedTuple):
    """Consecutive steps, for which the engine is entered once."""

    steps: tuple[KernelStep | ProductStep, ...]
    given: tuple[Buffer, ...]
    """Those that exist beforehand."""
    made: tuple[Scratch, ...]
    """Those that it allocates one by one: they outlive it, or start as zeros."""
    scratch: tuple[Scratch, ...]


Stage = Run | LibraryStep


@dataclass(frozen=True, eq=False)
class Plan:
    inputs: tuple[Place, ...]
    stages: tuple[Stage, ...]
    released: tuple[tuple[Buffer, ...], ...]
    """For each stage, the buffers that no later one needs."""
    undo: tuple[tuple[LibraryStep, ...], ...]
    """For each stage, the steps that take back its writes to inputs if a later stage fails. The last comes first."""
    outputs: tuple[Place, ...]
    slots: Mapping[Buffer, int]
    """A number for each buffer, the inputs first."""
    guards: tuple[Guard, ...]
    specs: tuple[Spec, ...]
    specialisable: frozenset[Symbol]
    """Sizes for which a better plan exists if they are short."""
    stacks: frozenset[Stack]
    """The ops for which one exists if their matrices are tiny and many."""

    def to_fix(self, sizes: Mapping[Symbol, int]) -> frozenset[tuple[Symbol, int]]:
        """The sizes of a call that a second plan should take as constants."""
        short = {symbol for symbol in self.specialisable if 1 <= sizes[symbol] <= SHORT}
        return frozenset([(s, sizes[s]) for s in short.union(*[stack.to_fix(sizes) for stack in self.stacks])])

    def kernels(self) -> list[Kernel]:
        """The distinct kernels, in order of first use."""
        return list(dict.fromkeys(step.kernel for step in self.steps() if isinstance(step, KernelStep)))

    def steps(self) -> Iterator[Step]:
        for stage in self.stages:
            yield from stage.steps if isinstance(stage, Run) else (stage,)

    def is_array(self, place: Place) -> bool:
        """Whether `place` is just the array in its buffer's slot, so that it takes no view."""
        if place.buffer.origin == "input":
            return place == self.inputs[self.slots[place.buffer]]
        return place.shape == place.buffer.shape and place.is_whole
