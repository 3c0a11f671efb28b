"""Which variables hold a value that may still be read: a backward dataflow analysis of one function.

A tracer forgets the others, so the answer may have too many names but never too few.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorbackend.frontend.rewriter.flow import BREAK, CONTINUE
from tensorbackend.frontend.rewriter.scopes import Scope, is_endless


class _Exits(NamedTuple):
    """What is live where a statement may go, other than to the next."""

    broken: set[str]
    continued: set[str]
    always: set[str]
    """What handlers and `finally` clauses read. An error may come at any point."""


class Liveness:
    def __init__(self, scope: Scope, body: list[ast.stmt]) -> None:
        self._scope = scope
        self._after: dict[ast.stmt, tuple[set[str], _Exits]] = {}
        self._heads: dict[ast.stmt, set[str]] = {}
        self._within: dict[ast.stmt, set[str]] = {}
        # To settle each loop by itself would take time that is exponential in their depth.
        self._is_settled = False
        while not self._is_settled:
            self._is_settled = True
            self.at_entry = self._suite(body, set(), _Exits(set(), set(), set()))

    def leaving(self, statements: Sequence[ast.stmt]) -> set[str]:
        """On any way out of statements that follow each other."""
        facts = self._scope.of(statements)
        after, exits = self._after[statements[-1]]
        live = self._scope.captured | exits.always
        for is_taken, names in (facts.falls, after), (BREAK in facts.jumps, exits.broken):
            live |= names if is_taken else set()
        return live | exits.continued if CONTINUE in facts.jumps else live

    def around(self, loop: ast.stmt) -> set[str]:
        """At its head, in its `else`, or once it is left."""
        return self.leaving([loop]) | self._heads[loop] | self._within[loop]

    def _suite(self, statements: list[ast.stmt], live: set[str], exits: _Exits) -> set[str]:
        for statement in reversed(statements):
            self._after[statement] = live, exits
            live = self._statement(statement, live, exits)
        return live | exits.always

    def _statement(self, node: Any, after: set[str], exits: _Exits) -> set[str]:
        kind, usage = type(node), self._scope.usage
        if kind is ast.If:
            return usage[node].before(self._suite(node.body, after, exits) | self._suite(node.orelse, after, exits))
        if kind is ast.For or kind is ast.While or kind is ast.AsyncFor:
            return self._loop(node, after, exits)
        if kind is ast.Try or kind is ast.TryStar:
            return self._try(node, after, exits)
        if kind is ast.With or kind is ast.AsyncWith:
            # It may swallow an error from any point, even one of its own later items.
            inside = exits._replace(always=exits.always | after)
            return usage[node].before(self._suite(node.body, after, inside)) | after
        if kind is ast.Match:
            live = after
            for case in reversed(node.cases):
                chosen = self._suite(case.body, after, exits)
                live = live | usage[case.pattern].before(usage[case.guard].before(chosen) if case.guard else chosen)
            return usage[node].before(live)
        if kind is ast.Break or kind is ast.Continue:
            return exits.broken if kind is ast.Break else exits.continued
        return usage[node].before(after if self._scope.facts[node].falls else set())

    def _loop(self, node: Any, after: set[str], exits: _Exits) -> set[str]:
        usage = self._scope.usage
        known = self._heads.setdefault(node, set())
        done = self._suite(node.orelse, after, exits)
        turn = self._suite(node.body, known, _Exits(after, known, exits.always))
        if type(node) is ast.While:
            head = usage[node].before(turn if is_endless(node) else turn | done)
            # What the test assigns has to last until the body or the `else` reads it.
            self._within[node] = (turn | done) & usage[node].binds
        else:
            head = usage[node.target].before(turn) | done
            self._within[node] = set()
        if not head <= known:
            self._heads[node], self._is_settled = head | known, False
        return head if type(node) is ast.While else usage[node].before(head)

    def _try(self, node: Any, after: set[str], exits: _Exits) -> set[str]:
        if node.finalbody:
            reads = self._suite(node.finalbody, set(), exits)
            # The clause also runs on the way to wherever a jump goes.
            self._suite(node.finalbody, after | exits.broken | exits.continued, exits)
            exits = exits._replace(always=reads)
        caught: set[str] = set()
        for handler in reversed(node.handlers):
            # The handlers of a group run one after another, whether or not they raise.
            inside = exits._replace(always=exits.always | caught) if type(node) is ast.TryStar else exits
            caught = caught | self._scope.usage[handler].before(self._suite(handler.body, after, inside))
        passed = self._suite(node.orelse, after, exits)
        return self._suite(node.body, passed, exits._replace(always=exits.always | caught))
