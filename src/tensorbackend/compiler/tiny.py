"""Stacks of many tiny matrices. A library would take longer to set up for each than a kernel takes to compute it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorbackend.ops.linalg.entries import WrittenOut
from tensorbackend.ops.products import MatMul
from tensorbackend.program.op import Op
from tensorbackend.program.program import Node, Program
from tensorbackend.program.sizes import Extent, Shape, Symbol, evaluate, product, symbols_of
from tensorbackend.program.spec import Spec

MANY = 64
"""With fewer matrices, the library's call takes little more than a launch, and a kernel never repays its building."""
_LONGEST_PRODUCT = 4
"""Of the sides of a product. Past it, the engine's routine has whole vectors to work on."""


@dataclass(frozen=True)
class Entries(Op):
    """`op` as scalar code, in a kernel with a row for each matrix. If it can fail, a last result says where not."""

    family = "tensorbackend.entries.v1"
    _can_be_saved = False
    op: WrittenOut


class Stack(NamedTuple):
    """The sizes of an op on matrices."""

    matrices: Extent
    sides: Shape
    longest: int

    @classmethod
    def of(cls, node: Node, specs: Sequence[Spec]) -> Stack | None:
        """None for an op that is never written out."""
        if not isinstance(node.op, WrittenOut | MatMul):
            return None
        operands = [specs[value] for value in node.operands]
        # The operands that are not of the first one's dtype are a factorisation, which is of one large matrix.
        if operands[0].dtype.char not in "fdFD" or any(x.dtype != operands[0].dtype for x in operands):
            return None
        sides = tuple([side for x in operands for side in x.shape[-2:]])
        return cls(product(operands[0].shape[:-2]), sides, getattr(node.op, "longest", _LONGEST_PRODUCT))

    @property
    def is_tiny(self) -> bool:
        return all(isinstance(side, int) and 1 <= side <= self.longest for side in self.sides)

    @property
    def may_be_many(self) -> bool:
        return not isinstance(self.matrices, int) or self.matrices >= MANY

    def to_fix(self, sizes: Mapping[Symbol, int]) -> frozenset[Symbol]:
        """The symbols that a plan for these sizes had better take as constants."""
        is_many = evaluate(self.matrices, sizes) >= MANY
        is_tiny = all(1 <= evaluate(side, sizes) <= self.longest for side in self.sides)
        return symbols_of(self.sides) if is_many and is_tiny else frozenset()


def stacks_in(program: Program) -> frozenset[Stack]:
    """Those that the sizes of a call may show to be tiny."""
    stacks = filter(None, [Stack.of(node, program._specs) for node in program.nodes])
    return frozenset(
        stack
        for stack in stacks
        if stack.may_be_many
        and symbols_of(stack.sides)
        and not any(symbol.from_data for symbol in symbols_of([stack.matrices, *stack.sides]))
    )
