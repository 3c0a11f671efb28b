"""Gives places to the arrays of one body of a routine."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from tensorbackend.compiler.facts import Facts
from tensorbackend.compiler.fusion import fuse
from tensorbackend.compiler.kinds import Inline
from tensorbackend.compiler.lending import donatable, lend
from tensorbackend.compiler.ownership import Extend, Lease
from tensorbackend.compiler.placement import Placer
from tensorbackend.compiler.places import Buffer, Place, fresh
from tensorbackend.compiler.plan import LibraryStep
from tensorbackend.compiler.routines.registers import is_tiny
from tensorbackend.ops.indexing import Scatter
from tensorbackend.ops.views import Update
from tensorbackend.program.guards import Guards
from tensorbackend.program.program import Node, Program
from tensorbackend.program.regions import ControlFlow
from tensorbackend.program.spec import Spec


class BodyPlacer(Placer):
    """The step of an `Inline` node has the node inside it, and the places of those operands that are in memory.

    A value in registers has a buffer too, in case a kernel reads it.
    """

    def __init__(
        self, program: Program, known: Guards, inputs: Mapping[int, Place], registers: Collection[int]
    ) -> None:
        facts = Facts(program, inputs)
        super().__init__(program, facts, known, fuse(program, facts, known, for_routine=True).steps, inputs)
        self.registers = registers
        self.spills = {place.buffer: value for value, place in inputs.items() if value in registers}
        """The value in registers that each of these buffers is for."""
        self._growing: set[Buffer] = set()

    def is_local(self, buffer: Buffer) -> bool:
        return is_tiny(buffer.shape) and buffer not in self._growing and buffer not in self.donated

    def is_movable(self, place: Place) -> bool:
        # A cell may have more room than its array needs, so a stack shrinks where it lies.
        is_ours = place.buffer.origin in ("plan", "library") or place.buffer in self.donated
        return is_ours and place.is_front and not self.is_local(place.buffer)

    def movable(self, spec: Spec) -> Place:
        """A new array, in a cell however small it is."""
        place = fresh(spec.dtype, spec.shape)
        self._growing.add(place.buffer)
        return place

    def own_copy(self, value: int, is_movable: bool = False) -> Place:
        place = super().own_copy(value)
        if is_movable:
            self._growing.add(place.buffer)
        return place

    def call(self, node: Node) -> None:
        assert isinstance(node.op, Inline)
        inner, specs, lease = node.op.node, self.facts.specs, Lease()
        if isinstance(inner.op, ControlFlow):
            arrays = {at: value for at, value in enumerate(inner.operands) if value not in self.registers}
            places, results, lease = lend(self, inner, arrays)
            operands = [places[at] for at in arrays]
        elif isinstance(inner.op, Update | Scatter) and node.op.overwrites:
            base = self.locate(node.operands[0])
            base = base if self.is_free(base) and not base.repeats else self.own_copy(node.operands[0])
            operands, results = [self.claim(node.results[0], base)], ()
        else:
            is_extended = isinstance(inner.op, Extend)
            operands = [donatable(self, value) if is_extended else self.locate(value) for value in node.operands]
            made = [
                self.claim(value, fresh(specs[value].dtype, specs[value].shape, "library")) for value in node.results
            ]
            results = tuple([place.buffer for place in made])
            self._growing.update(results if is_extended else ())
        for value, buffer in zip(node.results, results, strict=False):
            if value in self.registers:
                self.spills[buffer] = value
                self.writable.discard(buffer)
            else:
                self.writable.add(buffer)
        self.steps.append(LibraryStep(inner, tuple(operands), results, lease))
