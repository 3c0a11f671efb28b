"""Branches, loops and jumps become blocks, and calls that are given them.

    if c: A                  def then(): A
    else: B            ->    def orelse(): B
                             __flow__.branch(site, c, then, orelse)

    for x in xs: A     ->    def body(item): x = item; A
                             __flow__.for_(site, xs, body, None)

    while c: A         ->    def test(): return c
                             def body(): A
                             __flow__.while_(site, test, body, None)

    break              ->    return __flow__.jump(BREAK)

    S (may jump)       ->    def rest(): B
    B                        return __flow__.then(site, S, rest)

    if c: break        ->    if c: break
    B                        else: B

Each block declares `nonlocal` what its construct assigns. The function itself ends in `__flow__.returned(signal)` from
the first statement on that has a `return` in a block.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tensorbackend.frontend.rewriter.flow import Site
from tensorbackend.frontend.rewriter.liveness import Liveness
from tensorbackend.frontend.rewriter.scopes import JUMPS, Scope
from tensorbackend.frontend.rewriter.simplify import always_fails
from tensorbackend.frontend.rewriter.syntax import (
    BLOCK,
    LOOP,
    MAX_DEPTH,
    STORE,
    Function,
    assign,
    at,
    call,
    constant,
    define,
    hook,
    load,
    suites,
)

_ITEM, _SIGNAL = "<item>", "<signal>"


class _Where(NamedTuple):
    depth: int = 0
    """How many blocks are around."""
    keeps_jumps: bool = False
    """A signal could not be handed on from here, so whatever a jump leaves must stay native."""
    in_native_loop: bool = False


class Statements:
    """`tested` and `iterated` rewrite the head of a construct, once it is known not to stay native."""

    def __init__(
        self,
        scope: Scope,
        liveness: Liveness,
        tested: Callable[[ast.expr], ast.expr],
        iterated: Callable[[ast.expr], ast.expr],
    ) -> None:
        self._scope, self._liveness, self._tested, self._iterated = scope, liveness, tested, iterated

    def function(self, node: Function) -> list[ast.stmt]:
        scope = self._scope
        start = int(ast.get_docstring(node, clean=False) is not None)
        declared = self._declarations(node, sorted(scope.nonlocals))
        # An annotation makes a name local without giving it a value.
        for name in sorted(scope.locals - scope.parameters):
            declared.append(at(node, ast.AnnAssign(at(node, ast.Name(name, STORE)), constant(node, 0), None, 1)))
        # What follows a `return` in a generator may yield, and so cannot be a block.
        return node.body[:start] + declared + self._suite(node.body[start:], _Where(keeps_jumps=scope.suspends))

    def _suite(self, statements: list[ast.stmt], where: _Where) -> list[ast.stmt]:
        if where.depth >= MAX_DEPTH:
            where = where._replace(keeps_jumps=True)
        done: list[ast.stmt] = []
        for position, node in enumerate(statements):
            if where.keeps_jumps or not self._scope.of([node]).signals:
                done += self._statement(node, where)
                continue
            rest = statements[position + 1 :]
            if where.depth and not rest and not isinstance(node, ast.If | ast.For | ast.While):
                return done + self._native(node, where)
            signal = self._signal(node, rest, where, done)
            return [*done, at(node, ast.Return(signal if where.depth else hook(node, "returned", signal)))]
        return done

    def _statement(self, node: Any, where: _Where) -> list[ast.stmt]:
        """One that gives no signal, though it may itself be a jump."""
        kind = type(node)
        if kind is ast.If or kind is ast.For or kind is ast.While:
            facts = self._scope.facts[node]
            if not (facts.jumps or facts.suspends or where.depth >= MAX_DEPTH):
                blocks: list[ast.stmt] = []
                made = self._branch(node, [], where, blocks) if kind is ast.If else self._loop(node, where, blocks)
                return [*blocks, at(node, ast.Expr(made))]
        if kind in JUMPS and where.depth and (kind is ast.Return or not where.in_native_loop):
            value = [node.value] if kind is ast.Return and node.value else []
            return [at(node, ast.Return(hook(node, "jump", constant(node, JUMPS[kind]), *value)))]
        if kind is ast.Global or kind is ast.Nonlocal:
            return [at(node, ast.Pass())]
        if kind is ast.AnnAssign and type(node.target) is ast.Name:
            node.target.id = "<note>"  # The function has declared it.
        return [node] if isinstance(node, Function | ast.ClassDef) else self._native(node, where)

    def _native(self, node: Any, where: _Where) -> list[ast.stmt]:
        if isinstance(node, ast.Try | ast.TryStar):
            return self._try(node, where)
        is_loop = isinstance(node, ast.For | ast.While | ast.AsyncFor)
        for suite in suites(node):
            is_body = is_loop and suite is node.body
            suite[:] = self._suite(suite, _Where(where.depth, True, True) if is_body else where)
        return [node]

    def _try(self, node: ast.Try | ast.TryStar, where: _Where) -> list[ast.stmt]:
        if node.orelse and not where.keeps_jumps and self._scope.of(node.body).signals:
            # To return the body's signal would skip the `else`, even if it fell through.
            body: list[ast.stmt] = []
            orelse: list[ast.stmt] = []
            block = self._block(node, "try", self._assigned(node.body), node.body, where, body)
            signal = self._then(node.body, load(node, _SIGNAL), node.orelse, where, orelse)
            node.body = [*body, assign(node, _SIGNAL, call(node, block))]
            node.orelse = [*orelse, at(node, ast.Return(signal))]
        else:
            node.body, node.orelse = self._suite(node.body, where), self._suite(node.orelse, where)
        for handler in node.handlers:
            handler.body = self._suite(handler.body, where)
        # To return from here, even None, would swallow the error or the jump that is under way.
        node.finalbody = self._suite(node.finalbody, where._replace(keeps_jumps=True))
        return [node]

    # These give an expression for a signal, and add the blocks that it needs to `blocks`.

    def _signal(self, node: ast.stmt, rest: list[ast.stmt], where: _Where, blocks: list[ast.stmt]) -> ast.expr:
        if isinstance(node, ast.If):
            if self._scope.of(node.body).falls != self._scope.of(node.orelse).falls:
                return self._branch(node, rest, where, blocks)
            signal = self._branch(node, [], where, blocks)
        elif isinstance(node, ast.For | ast.While):
            signal = self._loop(node, where, blocks)
        else:
            signal = call(node, self._block(node, "first", self._assigned([node]), [node], where, blocks))
        return self._then([node], signal, rest, where, blocks) if rest else signal

    def _then(
        self, first: list[ast.stmt], signal: ast.expr, rest: list[ast.stmt], where: _Where, blocks: list[ast.stmt]
    ) -> ast.expr:
        node, assigned = first[-1], self._assigned(rest)
        site = _site(node, assigned, self._liveness.leaving(first + rest))
        return hook(node, "then", site, signal, self._block(rest[0], "rest", assigned, rest, where, blocks))

    def _branch(self, node: ast.If, rest: list[ast.stmt], where: _Where, blocks: list[ast.stmt]) -> ast.expr:
        """`rest` goes into the one arm that can reach it."""
        then, orelse = (arm + rest if self._scope.of(arm).falls else arm for arm in (node.body, node.orelse))
        assigned = self._assigned(then + orelse)
        site = _site(node, assigned, self._liveness.leaving([node, *rest]), (self._raises(then), self._raises(orelse)))
        arms = [self._block(node, name, assigned, arm, where, blocks) for name, arm in (("if", then), ("else", orelse))]
        return hook(node, "branch", site, self._tested(node.test), *arms)

    def _loop(self, node: ast.For | ast.While, where: _Where, blocks: list[ast.stmt]) -> ast.expr:
        repeated = self._scope.usage[node.target if isinstance(node, ast.For) else node]
        assigned = sorted({*self._assigned(node.body + node.orelse), *(repeated.binds - self._scope.globals)})
        site = _site(node, assigned, self._liveness.around(node))
        declared, inside = self._declarations(node, assigned), _Where(where.depth + 1)
        if isinstance(node, ast.For):
            name, head = "for_", self._iterated(node.iter)
            first = assign(node, node.target, load(node, _ITEM))
            blocks.append(define(node, LOOP, [_ITEM], [*declared, first, *self._suite(node.body, inside)]))
        else:
            name, head = "while_", load(node, f"{BLOCK} test>")
            blocks.append(
                define(node, f"{BLOCK} test>", [], [*declared, at(node, ast.Return(self._tested(node.test)))])
            )
            blocks.append(define(node, LOOP, [], declared + self._suite(node.body, inside)))
        orelse = self._block(node, "else", assigned, node.orelse, where, blocks)
        return hook(node, name, site, head, load(node, LOOP), orelse)

    def _block(
        self, node: ast.stmt, role: str, assigned: list[str], body: list[ast.stmt], where: _Where, into: list[ast.stmt]
    ) -> ast.expr:
        if not body:
            return constant(node, None)
        name, inside = f"{BLOCK} {role}>", self._suite(body, _Where(where.depth + 1))
        into.append(define(node, name, [], self._declarations(node, assigned) + inside))
        return load(node, name)

    def _declarations(self, node: ast.stmt, nonlocals: list[str]) -> list[ast.stmt]:
        every = ast.Global(sorted(self._scope.globals)), ast.Nonlocal(nonlocals)
        return [at(node, declaration) for declaration in every if declaration.names]

    def _assigned(self, statements: list[ast.stmt]) -> list[str]:
        return sorted(self._scope.of(statements).binds - self._scope.globals)

    def _raises(self, arm: list[ast.stmt]) -> bool:
        for node in arm:
            if self._scope.of([node]).jumps:
                return False
            if always_fails(node) or (type(node) is ast.If and self._raises(node.body) and self._raises(node.orelse)):
                return True
        return False


def _site(node: ast.stmt, assigned: Sequence[str], live: set[str], raises: Any = (False, False)) -> ast.expr:
    kept = tuple(name for name in assigned if name in live)
    return constant(node, tuple(Site(node.lineno, node.col_offset, tuple(assigned), kept, raises)))
