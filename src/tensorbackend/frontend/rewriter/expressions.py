"""Expressions that take a decision become calls, with a lambda for each operand that may be skipped.

    a if c else b      ->  __flow__.choose(site, c, lambda: a, lambda: b)
    a and b            ->  __flow__.and_(site, a, lambda: b)
    if a and b:        ->  if __flow__.choose(site, a, lambda: __flow__.truth(b), lambda: False):
    not a              ->  __flow__.not_(a)
    a < b < c          ->  (lambda l, r: __flow__.and_(site, l < r, lambda: r < c))(a, b)
    a is b             ->  __flow__.is_(a, b)                 (and `in` alike)
    xs[i]              ->  __flow__.item(xs, i)
    for x in f(g(a)):  ->  for x in __flow__.source(f, __flow__.source(g, a)):
    x                  ->  __flow__.local("x", lambda: x)      (only if it may have no value)

An expression stays native if a lambda would change it: one with a walrus, a `yield` or an `await` in such an operand.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from tensorbackend.frontend.rewriter import comprehensions
from tensorbackend.frontend.rewriter.flow import Site
from tensorbackend.frontend.rewriter.scopes import Scope
from tensorbackend.frontend.rewriter.syntax import (
    MAX_DEPTH,
    Comprehension,
    Function,
    at,
    call,
    constant,
    copy,
    hook,
    is_call_of,
    load,
    mangled,
    replace_children,
    suites,
    thunk,
    walk,
)
from tensorbackend.frontend.rewriter.text import TEXT, TEXT_VALUE

_NO_SOURCES = ("len", "super", "type", "bytes", "bytearray", "memoryview", TEXT, TEXT_VALUE)
"""Calls that stay as they are in the head of a loop. Most need to be seen as calls when their name is loaded."""
_OF_THE_FRAME = (ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await)


class Expressions:
    """Of one function. `define` rewrites a function or class in it, given its scope."""

    def __init__(self, scope: Scope, unbound: set[str], define: Callable[[Any, Scope], None]) -> None:
        self._scope, self._unbound, self._define = scope, unbound, define
        self._hoisted: list[ast.stmt] | None = None
        """Goes before the current statement. None within a lambda or a comprehension, whose variables it cannot see."""
        self._depth = 0
        self._heads: dict[ast.expr, ast.expr] = {}
        """For a test that stayed native, what takes its truth only once."""
        self._calls: set[ast.expr] = set()
        """The user's own."""

    def suite(self, statements: list[ast.stmt]) -> None:
        done: list[ast.stmt] = []
        for node in statements:
            self._hoisted = done
            self._statement(node)
            done.append(node)
            if not isinstance(node, Function | ast.ClassDef):
                for suite in suites(node):
                    self.suite(suite)
        statements[:] = done

    def tested(self, test: ast.expr) -> ast.expr:
        """A rewritten test, as the argument of a hook."""
        return self._heads.get(test, test)

    def iterated(self, node: Any) -> ast.expr:
        """A rewritten iterable, as the argument of `for_`."""
        if node not in self._calls or is_call_of(node, _NO_SOURCES):
            return node
        source = hook(node, "source", node.func, *map(self.iterated, node.args))
        source.keywords = node.keywords
        return source

    def _statement(self, node: Any) -> None:
        kind = type(node)
        if kind is ast.If or kind is ast.While:
            node.test = self._test(node.test)
        elif kind is ast.For or kind is ast.AsyncFor:
            node.target, node.iter = self.value(node.target), self.value(node.iter)
        elif kind is ast.With or kind is ast.AsyncWith:
            node.items = list(map(self.value, node.items))
        elif kind is ast.Match:
            node.subject = hook(node.subject, "known", self.value(node.subject))
            for case in node.cases:
                case.guard = case.guard and self._test(case.guard)
        elif isinstance(node, Function | ast.ClassDef):
            self._define(node, self._scope.inner[node])
        elif kind is ast.AnnAssign:
            node.target, node.value = self.value(node.target), node.value and self.value(node.value)
        elif kind in (ast.Assign, ast.AugAssign, ast.Expr, ast.Return, ast.Raise, ast.Delete, ast.Assert):
            replace_children(node, self.value)
            for target in node.targets if kind is ast.Delete else [node.target] if kind is ast.AugAssign else []:
                if type(target) is ast.Name and self._may_be_unbound(target) and self._hoisted is not None:
                    self._hoisted.append(at(node, ast.Expr(self.value(load(node, target.id)))))

    def value(self, node: Any) -> Any:
        kind = type(node)
        if kind is ast.Name:
            if self._unbound and type(node.ctx) is ast.Load and self._may_be_unbound(node):
                return hook(node, "local", constant(node, mangled(node.id, self._scope.owner)), thunk(node))
            return node
        if kind is ast.Constant:
            return node
        if kind is ast.Call:
            return self._call(node)
        if kind is ast.Subscript:
            replace_children(node, self.value)
            if type(node.ctx) is ast.Store and not _is_fixed(node.slice):
                node.value = hook(node, "target", node.value)
            is_plain = type(node.ctx) is not ast.Load or _is_fixed(node.slice)
            return node if is_plain else hook(node, "item", node.value, node.slice)
        if kind is ast.Lambda:
            return self._lambda(node)
        if isinstance(node, Comprehension):
            return self._comprehension(node)
        if (decided := self._decision(node, self.value)) is not None:
            return decided
        if kind is ast.Compare and len(node.ops) == 1:
            return _comparison(node, self.value(node.left), node.ops[0], self.value(node.comparators[0]))
        if kind is ast.IfExp:
            node.test, node.body, node.orelse = self._test(node.test), self.value(node.body), self.value(node.orelse)
            return node
        return replace_children(node, self.value)

    def _may_be_unbound(self, node: ast.Name) -> bool:
        return self._hoisted is not None and mangled(node.id, self._scope.owner) in self._unbound

    # Decisions.

    def _test(self, node: ast.expr) -> ast.expr:
        """Only the truth of the result is wanted, and is taken by whoever gets it."""
        if (decided := self._decision(node, self._truth)) is not None:
            return decided
        if not _decides(node):
            return self.value(node)
        # As a value, it would have the truth of an operand taken a second time.
        replace_children(node, self.value if type(node) is ast.Compare else self._test)
        self._heads[node] = at(node, ast.IfExp(node, constant(node, True), constant(node, False)))
        return node

    def _operand(self, node: ast.expr) -> ast.expr:
        return self.tested(self._test(node))

    def _truth(self, node: ast.expr) -> ast.expr:
        is_bool = _decides(node)
        return self._operand(node) if is_bool else hook(node, "truth", self.value(node))

    def _decision(self, node: Any, result: Callable[[ast.expr], ast.expr]) -> ast.expr | None:
        """None if it is none, or stays native. `result` rewrites an operand that may be the result."""
        if not _decides(node):
            return None
        if type(node) is ast.UnaryOp:
            return hook(node, "not_", self._operand(node.operand))
        is_choice, is_chain = type(node) is ast.IfExp, type(node) is ast.Compare
        skipped = [node.body, node.orelse] if is_choice else node.comparators[1:] if is_chain else node.values[1:]
        levels = 1 if is_choice else len(skipped)
        if self._depth + levels > MAX_DEPTH or not self._can_move(skipped):
            return None
        self._depth += levels
        if is_choice:
            arms = thunk(result(node.body)), thunk(result(node.orelse))
            made: ast.expr = hook(node, "choose", _site(node, node.test), self._operand(node.test), *arms)
        elif is_chain:
            made = self._chain(node, self.value(node.left), 0, result == self._truth)
        else:
            *firsts, made = node.values
            made, is_test = result(made), result == self._truth
            for left in reversed(firsts):
                site = _site(left, left)
                left = self._operand(left) if is_test else self.value(left)
                made = _either(site, left, made, type(node.op) is ast.And, is_test)
        self._depth -= levels
        return made

    def _chain(self, node: ast.Compare, left: ast.expr, position: int, is_test: bool) -> ast.expr:
        op, operand = node.ops[position], node.comparators[position]
        site, right = _site(operand, operand), self.value(operand)
        if position == len(node.ops) - 1:
            last = _comparison(node, left, op, right)
            return hook(node, "truth", last) if is_test else last
        names = f"<left {position}>", f"<right {position}>"
        first = _comparison(node, load(node, names[0]), op, load(node, names[1]))
        others = self._chain(node, load(node, names[1]), position + 1, is_test)
        return call(node, thunk(_either(site, first, others, True, is_test), *names), left, right)

    def _can_move(self, nodes: list[ast.expr]) -> bool:
        """Whether they would mean the same in a function of their own."""
        if not (self._scope.has_walrus or self._scope.suspends):
            return True
        parts = (part for node in nodes for part in walk(node))
        return not any(isinstance(part, _OF_THE_FRAME) or getattr(part, "is_async", False) for part in parts)

    # Calls, and expressions with a scope of their own.

    def _call(self, node: Any) -> ast.expr:
        consumer = comprehensions.consumer_of(node)
        if consumer is not None and self._hoisted is not None and self._can_move([node]):
            original, starts = copy(node), [*node.args[1:], *(keyword.value for keyword in node.keywords)]
            start = self.value(starts[0]) if starts and consumer == "sum" else None
            return comprehensions.guarded(original, consumer, *self._hoist(node.args[0], consumer), start)
        # Without its subscript, the table in `table[key](x)` would look like the callee.
        is_entry = type(node.func) is ast.Subscript
        node.func = replace_children(node.func, self.value) if is_entry else self.value(node.func)
        node.args, node.keywords = list(map(self.value, node.args)), list(map(self.value, node.keywords))
        self._calls.add(node)
        return node

    def _hoist(self, node: ast.ListComp | ast.GeneratorExp, consumer: str) -> tuple[ast.expr, ast.expr]:
        """Gives the function that it has become, and its outermost iterable."""
        assert self._hoisted is not None
        items = self.iterated(self.value(node.generators[0].iter))
        function = comprehensions.as_function(node, consumer)
        self._define(function, Scope(function, self._scope.owner))
        self._hoisted.append(function)
        return load(node, function.name), items

    def _comprehension(self, node: Comprehension) -> ast.expr:
        if type(node) is ast.ListComp and self._hoisted is not None and self._can_move([node]):
            return call(node, *self._hoist(node, "list"))
        first = node.generators[0]
        first.iter = self.value(first.iter)
        hoisted, self._hoisted = self._hoisted, None
        for clause in node.generators:
            clause.iter = clause.iter if clause is first else self.value(clause.iter)
            clause.ifs = list(map(self._test, clause.ifs))
        for field in ("key", "value") if type(node) is ast.DictComp else ("elt",):
            setattr(node, field, self.value(getattr(node, field)))
        self._hoisted = hoisted
        return node

    def _lambda(self, node: ast.Lambda) -> ast.expr:
        if not (scope := self._scope.inner[node]).reads_frame:
            node.body = Expressions(scope, set(), self._define).value(node.body)
        return node


def _comparison(place: ast.expr, left: ast.expr, op: ast.cmpop, right: ast.expr) -> ast.expr:
    if not isinstance(op, ast.Is | ast.IsNot | ast.In | ast.NotIn):
        return at(place, ast.Compare(left, [op], [right]))
    found = hook(place, "is_" if isinstance(op, ast.Is | ast.IsNot) else "in_", left, right)
    return found if isinstance(op, ast.Is | ast.In) else hook(place, "not_", found)


def _decides(node: Any) -> bool:
    kind = type(node)
    if kind is ast.Compare:
        return len(node.ops) > 1
    return kind is ast.BoolOp or kind is ast.IfExp or (kind is ast.UnaryOp and type(node.op) is ast.Not)


def _either(site: ast.expr, left: ast.expr, right: ast.expr, is_and: bool, is_test: bool) -> ast.expr:
    if not is_test:
        return hook(site, "and_" if is_and else "or_", site, left, thunk(right))
    arms = (right, constant(site, False)) if is_and else (constant(site, True), right)
    return hook(site, "choose", site, left, *map(thunk, arms))


def _site(place: ast.expr, operand: ast.expr) -> ast.expr:
    """Where the deciding operand ends. Many decisions may start in one place."""
    return constant(place, tuple(Site(operand.end_lineno or operand.lineno, operand.end_col_offset or 0)))


def _is_fixed(key: ast.expr) -> bool:
    return isinstance(key.operand if type(key) is ast.UnaryOp else key, ast.Constant | ast.Slice | ast.Tuple)
