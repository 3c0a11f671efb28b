"""Orders the nodes of a program so that kernels stay together, and so that a failure leaves little to undo."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tensorbackend.compiler.kinds import Kind, can_fail, kind_of
from tensorbackend.compiler.stores import Store
from tensorbackend.ops.checks import Check
from tensorbackend.program.program import Node, Program
from tensorbackend.program.spec import Spec

_MOST_PASSED = 2
"""Work that is put off keeps its operands alive, so it passes only so many library calls."""


def ordered(program: Program, failures_first: bool) -> Program:
    """With `failures_first`, whatever can raise comes before the writes to inputs that it does not depend on."""
    nodes, specs = list(program.nodes), program._specs
    parts = _split_at_last_failure(nodes, specs) if failures_first else [nodes]
    return replace(program, nodes=tuple(node for part in parts for node in _defer_checks(part, specs)))


def _split_at_last_failure(nodes: list[Node], specs: Sequence[Spec]) -> list[list[Node]]:
    """The nodes that can raise, with all that they need; and the rest."""
    needed: set[int] = set()
    early: list[Node] = []
    late: list[Node] = []
    stays, calls = False, 0
    for node in reversed(nodes):
        fails = can_fail(node, specs)
        if not (stays or fails or not needed.isdisjoint(node.results)):
            late.append(node)
            continue
        calls += fails and not isinstance(node.op, Check)
        stays |= calls > _MOST_PASSED
        if isinstance(node.op, Store):
            # What comes before it may read what it overwrites, and so stays there.
            node, stays = node._replace(op=replace(node.op, saves=True)), True
        needed.update(node.operands)
        early.append(node)
    return [early[::-1], late[::-1]]


def _defer_checks(nodes: list[Node], specs: Sequence[Spec]) -> list[Node]:
    """Put each check off until the next library call or store, so that it does not part two kernels."""
    found: list[Node] = []
    waiting: list[Node] = []
    for node in nodes:
        if isinstance(node.op, Check):
            waiting.append(node)
            continue
        if waiting and (isinstance(node.op, Store) or kind_of(node, specs) is Kind.LIBRARY):
            found += waiting
            waiting.clear()
        found.append(node)
    return found + waiting
