"""Finds the numbers that a loop carries only so that their last values outlive it, as Python's variables do.

    for j in range(m):
        for n in range(most): ...
        out[j] = n

Here `n` passes from one `j` to the next, but that shows only if `most` is less than 1.
"""

from __future__ import annotations

from typing import NamedTuple

from tensorbackend.compiler.routines.registers import is_tiny
from tensorbackend.ops.control import Loop
from tensorbackend.ops.creation import Constant
from tensorbackend.program.program import Program, symbols_read
from tensorbackend.program.sizes import Extent, Symbol, symbols_of


class Overwritten(NamedTuple):
    carries: frozenset[int]
    """The tiny ones that no turn takes from the one before."""
    lengths: tuple[Extent, ...]
    """That holds if each of these is at least 1. They are known before the call."""


def overwritten(op: Loop) -> Overwritten:
    """For a canonical loop."""
    (body,) = op.bodies
    needed, lengths = _needs(body)
    tiny = [at for at in range(op.stops, op.carries) if is_tiny(body._specs[body._inputs[at]].shape)]
    carries = frozenset([at for at in tiny if body._inputs[at] not in needed])
    return Overwritten(carries, tuple(lengths) if carries else ())


def _needs(body: Program) -> tuple[set[int], list[Extent]]:
    """The values that matter, provided that some lengths are at least 1."""
    values, symbols, lengths = set(body._outputs), set[Symbol](), list[Extent]()
    true = {node.results[0] for node in body.nodes if isinstance(node.op, Constant) and node.op.value}
    for node in reversed(body.nodes):
        op, skipped = node.op, frozenset[int]()
        is_used = not (values.isdisjoint(node.results) and symbols.isdisjoint([bound[0] for bound in node.binds]))
        if not (is_used or op.effects or op._checks):
            continue
        if isinstance(op, Loop) and (not op.stops or node.operands[0] in true):
            length = 1 if op.length is None else op.length
            if not any(symbol.from_data for symbol in symbols_of([length])):
                skipped, inner = overwritten(op)
                lengths += [length, *inner] if skipped else []
        values.update([value for at, value in enumerate(node.operands) if at not in skipped])
        symbols.update(symbols_read(node, body._specs))
    return values, lengths
