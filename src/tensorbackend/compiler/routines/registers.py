"""Decides which values of a body live in registers, and marks the nodes that the routine does itself.

A value with a few elements, at constant lengths, is in registers unless it is indexed at places that vary or must be
edited where it lies. A `Copy` takes a value from memory to registers, or back.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from weakref import WeakKeyDictionary

from tensorbackend.compiler.editor import Editor
from tensorbackend.compiler.kinds import Inline, Kind, kind_of
from tensorbackend.compiler.ownership import Extend, edits, origins, wanted
from tensorbackend.compiler.savepoints import LookForSignals, Release
from tensorbackend.ops.checks import AsSize, CheckIndex, CheckSizes, Holds, Position, Require
from tensorbackend.ops.control import Loop, Savepoint
from tensorbackend.ops.creation import SizeValue
from tensorbackend.ops.cumulative import CumulativeProd, CumulativeSum
from tensorbackend.ops.indexing import Gather, Nonzero, Scatter
from tensorbackend.ops.sorting import SearchSorted
from tensorbackend.ops.sparse import SparseProduct
from tensorbackend.ops.views import Barrier, Copy, Slice, Update
from tensorbackend.program.op import Op
from tensorbackend.program.program import Node, Program
from tensorbackend.program.regions import ControlFlow
from tensorbackend.program.sizes import Shape, symbols_of
from tensorbackend.program.spec import Spec

TINY = 16
ON_SIZES = AsSize, CheckIndex, CheckSizes, Holds, LookForSignals, Position, Require, SizeValue

_indexed: WeakKeyDictionary[Program, frozenset[int]] = WeakKeyDictionary()


def is_tiny(shape: Shape) -> bool:
    lengths = [extent for extent in shape if isinstance(extent, int)]
    return len(lengths) == len(shape) and 1 <= math.prod(lengths) <= TINY


def picks_by_data(op: Op) -> bool:
    return isinstance(op, Gather | Scatter) or (isinstance(op, Slice | Update) and bool(symbols_of(op.starts)))


def is_sequential(node: Node, specs: Sequence[Spec]) -> bool:
    """Whether `write_sequential` can do it."""
    if not isinstance(node.op, CumulativeSum | CumulativeProd | SearchSorted):
        return isinstance(node.op, Nonzero)
    x = specs[node.operands[-1]]
    if isinstance(node.op, SearchSorted):
        return x.dtype.kind in "iuf" and x.dtype != "float16" and is_tiny(x.shape)
    return x.dtype != "float16" and (x.dtype.kind != "c" or isinstance(node.op, CumulativeSum))


def indexed_inputs(body: Program) -> frozenset[int]:
    if body not in _indexed:
        values = [node.operands[0] for node in body.nodes if picks_by_data(node.op)]
        for node in body.nodes:
            if isinstance(node.op, ControlFlow):
                values += [node.operands[position] for inner in node.op.bodies for position in indexed_inputs(inner)]
        _indexed[body] = frozenset([origins(body)[value] for value in values if value in origins(body)])
    return _indexed[body]


def inlined(
    program: Program, registers: Collection[int], lent: Collection[int], wanted_shapes: Sequence[Shape | None]
) -> tuple[Program, set[int], list[int]]:
    """The program to fuse, whose outputs are those in memory; its values in registers; and all the outputs.

    The inputs in `registers` arrive there, and those in `lent` are to be edited in memory. An output with a shape in
    `wanted_shapes` must end up in registers.
    """
    marker = _Marker(program, registers, lent)
    for node in program.nodes:
        marker.visit(node)
    pairs = zip(program._outputs, wanted_shapes, strict=True)
    outputs = [marker.stored(value) if shape is None else marker.loaded(value, shape) for value, shape in pairs]
    return marker.finished([value for value in outputs if value not in marker.registers]), marker.registers, outputs


class _Marker(Editor):
    def __init__(self, program: Program, registers: Collection[int], lent: Collection[int]) -> None:
        super().__init__(program)
        self.registers, self.lent = set(registers), set(lent)
        self._loaded: dict[tuple[int, Shape], int] = {}

    def visit(self, node: Node) -> None:
        op, kind = node.op, kind_of(node, self.specs)
        small_operands = [is_tiny(self.specs[value].shape) for value in node.operands]
        is_small = all(is_tiny(self.specs[value].shape) for value in node.results)
        if isinstance(op, ControlFlow):
            self._control_flow(node, op)
        elif isinstance(op, ON_SIZES):
            self._compute(node)
        elif isinstance(op, Barrier):
            self.nodes.append(node)
        elif isinstance(op, Extend):
            self._inline(node._replace(operands=(base := self.stored(node.operands[0]),)), (base,))
        elif is_sequential(node, self.specs):
            self._inline(node._replace(operands=(self.stored(node.operands[0]), *map(self.loaded, node.operands[1:]))))
            self.registers.update(node.results if isinstance(op, SearchSorted) else ())
        elif isinstance(op, SparseProduct):
            self._inline(node._replace(operands=tuple(map(self.stored, node.operands))), is_brief=False)
        elif kind is Kind.LIBRARY:
            self._inline(node, is_brief=isinstance(op, Savepoint | Release))
        elif kind in (Kind.UPDATE, Kind.SCATTER):
            self._edit(node, small_operands)
        elif not is_small or kind is Kind.ENTRIES:
            self.nodes.append(node)
        elif kind is Kind.SOURCE or (
            kind is Kind.VIEW and node.operands[0] in self.registers and not picks_by_data(op)
        ):
            # A kernel may want to see what it is made of.
            self.nodes.append(node)
            self.registers.update(node.results)
        elif kind in (Kind.VIEW, Kind.GATHER) and all(small_operands[1:]):
            self._inline(node._replace(operands=(self.stored(node.operands[0]), *map(self.loaded, node.operands[1:]))))
            self.registers.update(node.results)
        elif all(small_operands):
            self._compute(node)
        else:
            self.nodes.append(node)

    def _inline(self, node: Node, overwrites: tuple[int, ...] = (), is_brief: bool = True) -> None:
        operands = tuple([value for value in node.operands if value not in self.registers])
        self.nodes.append(node._replace(op=Inline(node, overwrites, is_brief), operands=operands))

    def _compute(self, node: Node) -> None:
        self._inline(node._replace(operands=tuple(map(self.loaded, node.operands))))
        self.registers.update(node.results)

    def _edit(self, node: Node, small_operands: list[bool]) -> None:
        base, *others = node.operands
        if base in self.lent:
            self.lent.update(node.results)
        if not all(small_operands[1:]):
            self.nodes.append(node)
        elif small_operands[0] and base not in self.lent and not picks_by_data(node.op):
            self._compute(node)
        else:
            operands = self.stored(base), *map(self.loaded, others)
            self._inline(node._replace(operands=operands), operands[:1])

    def _control_flow(self, node: Node, op: ControlFlow) -> None:
        edited: Mapping[int, int] = edits(op)
        carries, stacks = (op.carries, op.sliced) if isinstance(op, Loop) else (0, 0)
        operands = []
        for at, value in enumerate(node.operands):
            shapes = [self.specs[value].shape, *[body._specs[body._inputs[at]].shape for body in op.bodies]]
            shapes += [self.specs[node.results[at]].shape] if at < carries else []
            stays = any(at in indexed_inputs(body) for body in op.bodies) or (
                value in self.lent and at in edited.values()
            )
            in_memory = not all(map(is_tiny, shapes)) or carries <= at < carries + stacks or (stays and any(shapes))
            operands.append(self.stored(value) if in_memory else self.loaded(value))
        for at, value in enumerate(node.results):
            source = at if at < carries else edited.get(at)
            if source is not None and operands[source] not in self.registers:
                self.lent.update([value] if node.operands[source] in self.lent else [])
            elif at < carries or (not isinstance(op, Loop) and is_tiny(self.specs[value].shape)):
                self.registers.add(value)
        overwrites = tuple([operands[at] for at in wanted(op) if operands[at] not in self.registers])
        is_brief = all(value in self.registers for value in operands + list(node.results))
        self._inline(node._replace(operands=tuple(operands)), overwrites, is_brief)

    def _copied(self, value: int, shape: Shape) -> int:
        copy = self.value(Spec(self.specs[value].dtype, shape))
        self._inline(Node(Copy(), (value,), (copy,)))
        return copy

    def loaded(self, value: int, shape: Shape | None = None) -> int:
        """Its own shape may be spelled with symbols, if `shape` is given."""
        if value in self.registers:
            return value
        key = value, self.specs[value].shape if shape is None else shape
        if key not in self._loaded:
            self._loaded[key] = self._copied(*key)
            self.registers.add(self._loaded[key])
        return self._loaded[key]

    def stored(self, value: int) -> int:
        return self._copied(value, self.specs[value].shape) if value in self.registers else value
