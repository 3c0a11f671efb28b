"""Which arrays a loop or a branch may overwrite, so that an edit costs what it changes and not the whole array."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorbackend.compiler.kinds import Inline
from tensorbackend.ops.control import Loop
from tensorbackend.ops.indexing import Scatter
from tensorbackend.ops.views import Concatenate, Copy, Reshape, Slice, Transpose, Update
from tensorbackend.program.op import Op
from tensorbackend.program.program import Node, Program
from tensorbackend.program.regions import ControlFlow
from tensorbackend.program.sizes import Extent, symbols_of


class Lease(NamedTuple):
    """What a caller allows a loop or a branch, by the positions of operands and results."""

    donated: frozenset[int] = frozenset()
    """Operands that are its own from now on. They share memory with no other."""
    kept: tuple[tuple[int, int], ...] = ()
    """Results that must end up in the memory of an operand, each with that operand."""
    unused: frozenset[int] = frozenset()
    """Results for which None will do."""


@dataclass(frozen=True)
class Extend(Op):
    """Its operand, which it uses up, with further rows that hold anything. Over many calls it costs those rows."""

    family = "tensorbackend.extend.v1"
    _can_be_saved = False
    length: Extent

    def evaluate(self, xp: Any, x: Any) -> Any:
        key, rows = id(x), x.shape[0]
        block = _blocks.pop(key)[1] if key in _blocks else None
        if block is None or block.shape[0] < self.length:
            block = xp.empty((max(self.length, 2 * rows), *x.shape[1:]), dtype=x.dtype, device=xp.device)
            block[:rows, ...] = x
        longer = block[: self.length, ...]
        key = id(longer)
        _blocks[key] = weakref.ref(longer, lambda _: _blocks.pop(key, None)), block
        return longer


@dataclass(frozen=True)
class Once(ControlFlow):
    """Runs its one body as a routine, and so on the host."""

    family = "tensorbackend.once.v1"
    _can_be_saved = False


_blocks: dict[int, tuple[object, Any]] = {}
"""By the id of each living result of `Extend`, the array whose first rows it is."""
_origins: weakref.WeakKeyDictionary[Program, Mapping[int, int]] = weakref.WeakKeyDictionary()


def origins(body: Program) -> Mapping[int, int]:
    """For each value that on some path is an input with some changes, the position of that input."""
    if body not in _origins:
        found = {value: position for position, value in enumerate(body._inputs)}
        for node in body.nodes:
            for result, operand in _sources(node.op).items():
                if node.operands[operand] in found:
                    found[node.results[result]] = found[node.operands[operand]]
        _origins[body] = found
    return _origins[body]


def _sources(op: Op) -> Mapping[int, int]:
    if isinstance(op, ControlFlow):
        return edits(op)
    drops = isinstance(op, Slice) and _is_front(op)
    return (
        {0: 0} if appends(op) or drops or isinstance(op, Update | Scatter | Extend | Reshape | Transpose | Copy) else {}
    )


def appends(op: Op) -> bool:
    return isinstance(op, Concatenate) and op.axis == 0


def _is_front(op: Slice) -> bool:
    """Whether it may be what is left of a stack that shrinks."""
    is_whole = set(op.starts) == {0} and set(op.steps) == {1}
    return is_whole and any(symbol.from_data for symbol in symbols_of(op.shape[:1]))


def edits(op: ControlFlow) -> dict[int, int]:
    """The results that are best made in the memory of an operand, each with another operand."""
    found: dict[int, int] = {}
    for body in op.bodies:
        for result, value in enumerate(body._outputs):
            operand = origins(body).get(value)
            if operand is None or operand in found.values():
                continue
            if not isinstance(op, Loop) or result == operand < op.carries:
                found.setdefault(result, operand)
    return found


def wanted(op: ControlFlow) -> list[int]:
    """The operands that it must copy, at least on some path, unless they are its own."""
    if isinstance(op, Loop):
        return list(range(op.carries))
    return sorted({origins(body)[value] for body in op.bodies for value in body._outputs if value in origins(body)})


def consumed(node: Node) -> list[int]:
    """The values that a library call would like to use up."""
    if isinstance(node.op, Inline):
        return list(node.op.overwrites)
    if isinstance(node.op, ControlFlow):
        return [node.operands[position] for position in wanted(node.op)]
    return [node.operands[0]] if isinstance(node.op, Extend) else []


def aliased_results(program: Program, writes: Mapping[int, int]) -> frozenset[int]:
    """The results of loops and branches that are made in the memory of the written input that they edit.

    That takes savepoints: without them, a run that fails must have written nothing.
    """
    if not writes or not any(
        isinstance(node.op, ControlFlow) and "savepoint" in node.op.effects for node in program.nodes
    ):
        return frozenset()
    producers = {value: node for node in program.nodes for value in node.results}
    found = set()
    for position, output in writes.items():
        given, value = (program._inputs + program._constants)[position], program._outputs[output]
        while (node := producers.get(value)) and isinstance(node.op, Update | Scatter):
            value = node.operands[0]
        if node and isinstance(node.op, ControlFlow) and "savepoint" in node.op.effects:
            operand = edits(node.op).get(node.results.index(value))
            is_alike = program._specs[value] == program._specs[given] and program._specs[given].ndim
            if operand is not None and node.operands[operand] == given and is_alike:
                found.add(value)
    return frozenset(found)
