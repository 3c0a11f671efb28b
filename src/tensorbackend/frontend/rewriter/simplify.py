"""Spells some statements by others, which mean the same in any block.

    assert c, m        ->  if c: pass
                           else: assert False, m
    c and f()          ->  if c: f()                  (as a statement, so that the call stays one)
    del a, b           ->  del a; del b
    x: T = v           ->  x = v                      (a `nonlocal` name cannot be annotated)
    match s: case 1: A ->  if s == 1: A                (if all its patterns are values, or `_`)
    super()            ->  super(__class__, self)     (a block has no `self` of its own)

It runs before the analyses, which then have fewer cases.
"""

from __future__ import annotations

import ast
from typing import Any

from tensorbackend.frontend.rewriter.syntax import (
    STORE,
    Comprehension,
    Function,
    assign,
    at,
    children,
    constant,
    is_call_of,
    load,
    only_if,
    suites,
    walk,
)


def simplify(statements: list[ast.stmt], function: Function) -> None:
    """In place, and not within the functions and classes that they define."""
    statements[:] = [simpler for statement in statements for simpler in _simpler(statement, function)]
    for statement in statements:
        if not isinstance(statement, Function | ast.ClassDef):
            for suite in suites(statement):
                simplify(suite, function)


def always_fails(node: ast.stmt) -> bool:
    is_false = type(node) is ast.Assert and type(node.test) is ast.Constant and not node.test.value
    return type(node) is ast.Raise or (is_false and __debug__)


def _simpler(node: ast.stmt, function: Function) -> list[ast.stmt]:
    if type(node) is ast.Assert and __debug__ and not always_fails(node):
        return [only_if(node, node.test, False, ast.copy_location(ast.Assert(constant(node, False), node.msg), node))]
    if type(node) is ast.AnnAssign and type(node.target) is ast.Name and node.value is not None:
        # The annotation is never evaluated, but the names in it count among the function's free variables.
        note = at(node, ast.AnnAssign(at(node, ast.Name("<note>", STORE)), node.annotation, None, 1))
        return [note, assign(node, node.target, node.value)]
    if type(node) is ast.Expr and type(value := node.value) is ast.IfExp:
        return [ast.copy_location(ast.If(value.test, [_dropped(value.body)], [_dropped(value.orelse)]), node)]
    if type(node) is ast.Expr and type(value := node.value) is ast.BoolOp:
        *tests, last = value.values
        test = tests[0] if len(tests) == 1 else ast.copy_location(ast.BoolOp(value.op, tests), value)
        return [only_if(node, test, type(value.op) is ast.And, _dropped(last))]
    if type(node) is ast.Match and all(_is_of_values(case.pattern) for case in node.cases):
        if any(is_call_of(each, ("locals", "vars", "dir")) for each in walk(function)):
            return [node]  # They would show the variable that holds the subject.
        name, rest = f"<subject {node.lineno}>", list[ast.stmt]()
        for case in reversed(node.cases):
            tests = [*_tests(case.pattern, name), *filter(None, [case.guard])]
            tests = [ast.copy_location(ast.BoolOp(ast.And(), tests), case.pattern)] if len(tests) > 1 else tests
            rest = [ast.copy_location(ast.If(test, case.body, rest), case.pattern) for test in tests] or case.body
        return [assign(node, name, node.subject), *rest]
    if type(node) is ast.Delete and len(node.targets) > 1:
        return [ast.copy_location(ast.Delete([target]), node) for target in node.targets]
    return [node]


def _is_of_values(pattern: ast.pattern) -> bool:
    if type(pattern) is ast.MatchOr:
        return all(type(each) is ast.MatchValue for each in pattern.patterns)
    return type(pattern) is ast.MatchValue or (type(pattern) is ast.MatchAs and not (pattern.name or pattern.pattern))


def _tests(pattern: Any, subject: str) -> list[ast.expr]:
    """One, or none if anything matches."""
    values = [] if type(pattern) is ast.MatchAs else getattr(pattern, "patterns", [pattern])
    tests: list[ast.expr] = [at(x, ast.Compare(load(x, subject), [ast.Eq()], [x.value])) for x in values]
    return [ast.copy_location(ast.BoolOp(ast.Or(), tests), pattern)] if len(tests) > 1 else tests


def _dropped(value: ast.expr) -> ast.stmt:
    return ast.copy_location(ast.Expr(value), value)


def spell_super(function: Function) -> None:
    """For a function that is within a class."""
    positional = [*function.args.posonlyargs, *function.args.args]
    pending: list[ast.AST] = list(function.body) if positional else []
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Call) and is_call_of(node, ("super",)) and not node.args and not node.keywords:
            node.args = [load(node, "__class__"), load(node, positional[0].arg)]
        elif isinstance(node, Comprehension):
            pending.append(node.generators[0].iter)
        elif not isinstance(node, Function | ast.Lambda | ast.ClassDef):
            pending += children(node)
