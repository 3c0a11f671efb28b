"""Finds which savepoints a failure can reach, and keeps what they hold from being overwritten until then."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tensorbackend.compiler.kinds import HostOp, can_fail
from tensorbackend.compiler.ownership import Extend
from tensorbackend.ops.checks import AsSize, Holds, Position
from tensorbackend.ops.control import Loop, Savepoint
from tensorbackend.ops.indexing import Scatter
from tensorbackend.ops.views import Update
from tensorbackend.program.op import Op
from tensorbackend.program.program import Node, Program, without_dead_nodes
from tensorbackend.program.regions import ControlFlow
from tensorbackend.program.spec import Spec


@dataclass(frozen=True)
class Release(Op):
    """Takes the operands of the savepoint before it, after the last thing that can fail while that holds."""

    family = "tensorbackend.release.v1"
    _can_be_saved = False
    effects = ("savepoint",)

    def evaluate(self, xp: Any, *arrays: Any) -> tuple[()]:
        return ()


@dataclass(frozen=True)
class LookForSignals(Op):
    """Where a loop can be stopped."""

    family = "tensorbackend.look_for_signals.v1"
    _can_be_saved = False
    _checks = True

    def evaluate(self, xp: Any) -> tuple[()]:
        return ()


def fails(node: Node, specs: Sequence[Spec]) -> bool:
    """Whether it can raise an error that no savepoint of its own takes."""
    op = node.op
    if isinstance(op, ControlFlow):
        ends = isinstance(op, Loop)
        return any(
            not all(guard.is_given for guard in body.guards)
            or fails_early(body.nodes, lambda inner, specs=body._specs: fails(inner, specs), ends)  # type: ignore[misc]
            for body in op.bodies
        )
    if isinstance(op, Position | HostOp):
        return op._checks
    return not isinstance(op, Savepoint | Release | Holds | AsSize | Extend) and can_fail(node, specs)


def fails_early(nodes: Sequence[Node], can_raise: Callable[[Node], bool], is_loop: bool) -> bool:
    """Whether a body can fail before its first savepoint. A loop that has none can still be stopped."""
    for node in nodes:
        if isinstance(node.op, Savepoint):
            return False
        if can_raise(node):
            return True
    return is_loop


def _intervals(nodes: Sequence[Node]) -> Iterator[Sequence[Node]]:
    """Each but the first starts with a savepoint."""
    starts = [at for at, node in enumerate(nodes) if isinstance(node.op, Savepoint)]
    return (nodes[start:stop] for start, stop in zip([0, *starts], [*starts, len(nodes)], strict=True))


def with_needed_savepoints(nodes: Sequence[Node], can_raise: Callable[[Node], bool]) -> list[Node]:
    """`nodes` without each savepoint after which nothing can fail before the next."""
    first, *others = _intervals(nodes)
    return [*first, *[node for part in others for node in (part if any(map(can_raise, part[1:])) else part[1:])]]


def with_releases(program: Program) -> Program:
    """`program` with a `Release` for each savepoint that something can fail after, and without the others."""
    first, *others = _intervals(program.nodes)
    if not others:
        return program
    nodes = list(first)
    for savepoint, *rest in others:
        end = max([at + 1 for at, node in enumerate(rest) if fails(node, program._specs)], default=0)
        if end:
            early, late = _edits_last(rest[:end], program._specs)
            nodes += [savepoint, *early, Node(Release(), savepoint.operands, ()), *late]
        nodes += rest[end:]
    return without_dead_nodes(replace(program, nodes=tuple(nodes)))


def _edits_last(nodes: Sequence[Node], specs: Sequence[Spec]) -> tuple[list[Node], list[Node]]:
    """The edits that no failure depends on, with their users, come second: after the release they can be in place."""
    needed: set[int] = set()
    for node in reversed(nodes):
        if node.binds or node.op.effects or fails(node, specs) or not needed.isdisjoint(node.results):
            needed.update(node.operands)
    early, late = [], []
    waiting: set[int] = set()
    for node in nodes:
        is_edit = isinstance(node.op, Update | Scatter | Extend) and needed.isdisjoint(node.results)
        if is_edit or not waiting.isdisjoint(node.operands):
            late.append(node)
            waiting.update(node.results)
        else:
            early.append(node)
    return early, late
