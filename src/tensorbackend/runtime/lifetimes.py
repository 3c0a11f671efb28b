"""Which values of a program share memory while it is interpreted, and for how long."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from tensorbackend.compiler.stores import Store
from tensorbackend.ops.indexing import Scatter
from tensorbackend.ops.views import Reshape, Slice, Update
from tensorbackend.program.op import is_builtin
from tensorbackend.program.program import Node, Program

_BRIEF = 8
"""In nodes."""


class Lifetimes:
    """The lists have an entry for each of `nodes`, but for `borrowed`, which has one for each output."""

    def __init__(self, program: Program, nodes: Sequence[Node]) -> None:
        self._last_uses = {value: at for at, node in enumerate(nodes) for value in (*node.results, *node.operands)}
        self._last_uses.update(dict.fromkeys(program._outputs, len(nodes)))
        self.deaths: list[list[int]] = [[] for _ in nodes]
        for value, at in self._last_uses.items():
            if at < len(nodes):
                self.deaths[at].append(value)
        self.rescued: list[Sequence[int]] = []
        """The values that must be copied first, because the node stores to the input that they lie in."""
        self.in_place: set[int] = set()
        """The positions of the updates that may overwrite their base."""
        self.lingering: set[int] = set()
        """The positions of the slices that would keep a temporary alive for long."""
        self._follow_memory(nodes, {*program._inputs, *program._constants})
        self.borrowed = _borrowed(program, nodes)
        """Whether it may share memory with an input, a binding or an earlier output, or be read-only."""

    def _follow_memory(self, nodes: Sequence[Node], lasting: set[int]) -> None:
        owners: dict[int, set[int]] = {}
        views: defaultdict[int, list[int]] = defaultdict(list)
        # What an update gave is writable and ours, until an extension has seen it: that may keep it.
        updated: set[int] = set()
        slices: dict[int, int] = {}
        for at, node in enumerate(nodes):
            op, operands = node.op, node.operands
            needed = []
            if isinstance(op, Store | Update | Scatter):
                sharers = [operands[0], *views[operands[0]]]
                needed = [value for value in sharers if self._last_uses[value] > at or value in operands[1:]]
            self.rescued.append(needed if isinstance(op, Store) else ())
            if isinstance(op, Update | Scatter):
                if operands[0] in updated and not needed:
                    self.in_place.add(at)
                updated.update(node.results)
                continue
            if isinstance(op, Slice) and not owners.get(operands[0], {operands[0]}) <= lasting:
                slices[node.results[0]] = at
            elif isinstance(op, Store):
                lasting.update(node.results)
            if not is_builtin(op) or op.effects:
                updated.difference_update(*[owners.get(value, {value}) for value in operands])
            for position, value in enumerate(node.results):
                shared = [operands[op.aliases[position]]] if position in op.aliases else []
                shared += () if is_builtin(op) else operands
                if shared:
                    owners[value] = set().union(*[owners.get(operand, {operand}) for operand in shared])
                    for owner in owners[value]:
                        views[owner].append(value)
        # The last use of each value, or of a view of it.
        ends = dict(self._last_uses)
        for node in reversed(nodes):
            for result, operand in node.op.aliases.items():
                ends[node.operands[operand]] = max(ends[node.operands[operand]], ends[node.results[result]])
        self.lingering = {at for value, at in slices.items() if ends[value] - at > _BRIEF}


def _borrowed(program: Program, nodes: Sequence[Node]) -> list[bool]:
    owners: dict[int, int] = {}
    for node in nodes:
        if not isinstance(node.op, Store):
            owners.update({value: value for i, value in enumerate(node.results) if i not in node.op.aliases})
        if isinstance(node.op, Reshape) and node.operands[0] in owners:
            owners[node.results[0]] = owners[node.operands[0]]
    borrowed, taken = [], set()
    for value in program._outputs:
        borrowed.append(value not in owners or owners[value] in taken)
        taken.add(owners.get(value))
    return borrowed
