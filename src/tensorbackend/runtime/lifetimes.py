"""Which values of a program share memory while it is interpreted, and for how long."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from tensorbackend.compiler.ownership import Lease, appends, edits, wanted
from tensorbackend.compiler.savepoints import fails
from tensorbackend.compiler.stores import Store
from tensorbackend.ops.control import Callback, Loop, Savepoint
from tensorbackend.ops.indexing import Scatter
from tensorbackend.ops.random import Draw
from tensorbackend.ops.views import Reshape, Slice, Update
from tensorbackend.program.op import is_builtin
from tensorbackend.program.program import Node, Program
from tensorbackend.program.regions import ControlFlow

_BRIEF = 8
"""In nodes."""


class Lifetimes:
    """The lists have an entry for each of `nodes`, but for `borrowed`, which has one for each output.

    The values in `owned` are inputs that may be overwritten. If a savepoint outside `is_holding` them, that must wait
    until no failure can reach it. For `aliased`, see `aliased_results`.
    """

    def __init__(
        self,
        program: Program,
        nodes: Sequence[Node],
        owned: Collection[int] = (),
        is_holding: bool = False,
        aliased: Collection[int] = (),
    ) -> None:
        self._specs, self._aliased = program._specs, aliased
        self._last_uses = {value: at for at, node in enumerate(nodes) for value in (*node.results, *node.operands)}
        self._last_uses.update(dict.fromkeys(program._outputs, len(nodes)))
        self.deaths: list[list[int]] = [[] for _ in nodes]
        for value, at in self._last_uses.items():
            if at < len(nodes):
                self.deaths[at].append(value)
        self.copied_first: list[Sequence[int]] = [()] * len(nodes)
        """The values that must be copied first, because the node overwrites the array that they lie in."""
        self.in_place: set[int] = set()
        """The positions of the updates and concatenations that may use up their first operand."""
        self.long_lived_slices: set[int] = set()
        """The positions of the slices that would keep a temporary alive for long."""
        self.leases: dict[int, tuple[Lease, bool]] = {}
        """By its position, what each loop or branch is allowed, and whether a savepoint holds some of that."""
        self._owners: dict[int, set[int]] = {}
        self._views: defaultdict[int, list[int]] = defaultdict(list)
        self._ours = set(owned)
        """What an update gave is writable and ours, until an extension has seen it: that may keep it."""
        self._carried = set(owned)
        """Arrays that are edited again and again, so that it is better to copy their views than themselves."""
        self._held = set(owned) if is_holding else set()
        self._shown: set[int] = set()
        self._follow_memory(nodes, {*program._inputs, *program._constants})
        self.borrowed = _borrowed(program, nodes, owned, self._shown if owned else ())
        """Whether it may share memory with an input, a binding or an earlier output, or be read-only."""

    def _follow_memory(self, nodes: Sequence[Node], lasting: set[int]) -> None:
        owners, slices = self._owners, dict[int, int]()
        for at, node in enumerate(nodes):
            op, operands = node.op, node.operands
            if isinstance(op, Savepoint):
                self._held = set().union(*[owners.get(value, {value}) for value in operands])
            elif isinstance(op, Store):
                self.copied_first[at] = self._needed(at, operands, 0)
                lasting.update(node.results)
            elif isinstance(op, ControlFlow):
                self._lend(nodes, at, op)
            elif isinstance(op, Update | Scatter) or (appends(op) and operands[0] in self._carried):
                if self._take(nodes, at, 0):
                    self.in_place.add(at)
                self._ours.update(node.results)
                self._carried.update(node.results if operands[0] in self._carried else ())
            elif isinstance(op, Slice) and not owners.get(operands[0], {operands[0]}) <= lasting:
                slices[node.results[0]] = at
            if not is_builtin(op) or (op.effects and not isinstance(op, Savepoint | Callback | Draw | ControlFlow)):
                self._shown.update(node.results, *[owners.get(value, {value}) for value in operands])
                self._ours -= self._shown
            for position, value in enumerate(node.results):
                shared = [operands[op.aliases[position]]] if position in op.aliases else []
                shared += () if is_builtin(op) else operands
                if shared:
                    owners[value] = set().union(*[owners.get(operand, {operand}) for operand in shared])
                    for owner in owners[value]:
                        self._views[owner].append(value)
        # The last use of each value, or of a view of it.
        ends = dict(self._last_uses)
        for node in reversed(nodes):
            for result, operand in node.op.aliases.items():
                ends[node.operands[operand]] = max(ends[node.operands[operand]], ends[node.results[result]])
        self.long_lived_slices = {at for value, at in slices.items() if ends[value] - at > _BRIEF}

    def _needed(self, at: int, operands: Sequence[int], position: int) -> list[int]:
        """The values in the memory of one operand that are read later, or as other operands."""
        base, others = operands[position], [*operands[:position], *operands[position + 1 :]]
        return [value for value in (base, *self._views[base]) if self._last_uses[value] > at or value in others]

    def _take(self, nodes: Sequence[Node], at: int, position: int, is_aliased: bool = False) -> bool:
        """Whether the node may overwrite an operand. If so, what else lies there is copied first."""
        node = nodes[at]
        needed = self._needed(at, node.operands, position)
        if not is_aliased and (base := node.operands[position]) not in self._ours:
            return False
        if not is_aliased and needed and (base in needed or base not in self._carried):
            return False
        if node.operands[position] in self._held and self._is_exposed(nodes, at):
            return False
        self.copied_first[at] = [*self.copied_first[at], *needed]
        return True

    def _is_exposed(self, nodes: Sequence[Node], at: int) -> bool:
        """Whether something may fail after this node has begun to write, and before the next savepoint."""
        for node in nodes[at + (not isinstance(nodes[at].op, Loop)) :]:
            if isinstance(node.op, Savepoint):
                return False
            if fails(node, self._specs):
                return True
        return False

    def _lend(self, nodes: Sequence[Node], at: int, op: ControlFlow) -> None:
        node = nodes[at]
        aliases = [(result, operand) for result, operand in edits(op).items() if node.results[result] in self._aliased]
        kept = {result: operand for result, operand in aliases if self._take(nodes, at, operand, is_aliased=True)}
        arrays = [p for p in wanted(op) if self._specs[node.operands[p]].ndim and p not in kept.values()]
        donated = frozenset([position for position in arrays if self._take(nodes, at, position)])
        is_held = any(node.operands[position] in self._held for position in [*donated, *kept.values()])
        self.leases[at] = Lease(donated, tuple(kept.items())), is_held
        self._ours.update(node.results)
        self._carried.update(node.results)


def _borrowed(program: Program, nodes: Sequence[Node], owned: Collection[int], shown: Collection[int]) -> list[bool]:
    owners = {value: value for value in owned}
    for node in nodes:
        if not isinstance(node.op, Store):
            owners.update({value: value for i, value in enumerate(node.results) if i not in node.op.aliases})
        if isinstance(node.op, Reshape) and node.operands[0] in owners:
            owners[node.results[0]] = owners[node.operands[0]]
    borrowed, taken = [], set[int | None](shown)
    for value in program._outputs:
        borrowed.append(value not in owners or owners[value] in taken)
        taken.add(owners.get(value))
    return borrowed
