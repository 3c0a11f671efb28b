"""A comprehension becomes a function with loops in it, which is defined just before its statement.

    [e for x in xs if c]    ->    def loop(items):
                                      out = []
                                      for x in items:
                                          if c:
                                              out.append(e)
                                      return out
                                  loop(xs)

    sum(e for x in xs)      ->    def loop(items, start):
                                      total = __flow__.total(start)
                                      for x in items:
                                          total = total + e
                                      return __flow__.summed(total)
                                  __flow__.consume(loop, xs, 0) if __flow__.is_builtin(sum, "sum") else sum(e for ...)

`any` and `all` return early. `min`, `max`, `list` and `tuple` are given the list.
"""

from __future__ import annotations

import ast
from typing import Any

from tensorbackend.frontend.rewriter.syntax import (
    BLOCK,
    LOAD,
    assign,
    at,
    call,
    constant,
    define,
    hook,
    is_call_of,
    load,
    only_if,
)

_ITEMS, _START, _OUT, _TOTAL = "<items>", "<start>", "<out>", "<total>"


def consumer_of(node: Any) -> str | None:
    """The name that `node` calls, if it is given a generator expression in a way that a loop can do as well."""
    if not is_call_of(node, ("sum", "any", "all", "min", "max", "list", "tuple")):
        return None
    name, (first, *others) = node.func.id, node.args or [None]
    keywords = [keyword.arg for keyword in node.keywords]
    if name == "sum":
        fits = [type(other) is not ast.Starred for other in others] + [key == "start" for key in keywords] in (
            [],
            [True],
        )
    elif name in ("min", "max") and keywords == ["default"]:
        fits = not others and type(node.keywords[0].value) is ast.Constant
    else:
        fits = not others and not keywords
    return name if fits and type(first) is ast.GeneratorExp else None


def as_function(node: ast.ListComp | ast.GeneratorExp, consumer: str) -> ast.FunctionDef:
    """It takes the outermost iterable, and for `sum` the start."""
    element = node.elt
    before: list[ast.stmt] = []
    if consumer == "sum":
        before.append(assign(node, _TOTAL, hook(node, "total", load(node, _START))))
        turn = assign(element, _TOTAL, at(element, ast.BinOp(load(element, _TOTAL), ast.Add(), element)))
        result: ast.expr = hook(node, "summed", load(node, _TOTAL))
    elif consumer in ("any", "all"):
        decisive = consumer == "any"
        turn = only_if(element, element, decisive, at(element, ast.Return(constant(element, decisive))))
        result = constant(node, consumer == "all")
    else:
        before.append(assign(node, _OUT, at(node, ast.List([], LOAD))))
        append = at(element, ast.Attribute(load(element, _OUT), "append", LOAD))
        turn = at(element, ast.Expr(call(element, append, element)))
        result = load(node, _OUT)
    for clause in reversed(node.generators):
        for test in reversed(clause.ifs):
            turn = only_if(test, test, True, turn)
        iterable = load(node, _ITEMS) if clause is node.generators[0] else clause.iter
        turn = ast.copy_location(ast.For(clause.target, iterable, [turn], []), clause.target)
    name = f"{BLOCK} comprehension {node.lineno}:{node.col_offset}>"
    names = [_ITEMS, _START] if consumer == "sum" else [_ITEMS]
    return define(node, name, names, [*before, turn, at(node, ast.Return(result))])


def guarded(original: ast.Call, consumer: str, loop: ast.expr, items: ast.expr, start: ast.expr | None) -> ast.expr:
    """In place of the call `original`, which is still made if its name does not mean the builtin."""
    arguments = [start or constant(original, 0)] if consumer == "sum" else []
    result: ast.expr = hook(original, "consume", loop, items, *arguments)
    if consumer in ("min", "max", "tuple"):
        result = ast.copy_location(ast.Call(original.func, [result], original.keywords), original)
    is_builtin = hook(original, "is_builtin", load(original, consumer), constant(original, consumer))
    return at(original, ast.IfExp(is_builtin, result, original))
