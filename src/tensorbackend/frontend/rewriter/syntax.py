"""Walking syntax trees, and making the nodes that the passes share.

A node of ours has the user's line but no columns. `bytecode` tells a callee by the columns of the expressions around
it, so it sees the user's own calls as they were, and none of ours.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from tensorbackend.frontend.rewriter.flow import FLOW

BLOCK = "<block"
"""Starts the name of each function of ours, and of the last parameter of each lambda. No name of the user's can."""
LOOP = f"{BLOCK} loop>"
MAX_DEPTH = 48
"""Of blocks within blocks. Each takes several frames of the stack, so what lies deeper stays as it is."""

Function = ast.FunctionDef | ast.AsyncFunctionDef
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
Node = TypeVar("Node", bound=ast.AST)
LOAD, STORE = ast.Load(), ast.Store()

_NO_NODES = ("ctx", "op", "ops", "id", "attr", "arg", "kind", "type_comment", "conversion", "is_async", "simple")
_SUITES = ("body", "orelse", "finalbody")


class _Fields(dict[type, tuple[str, ...]]):
    """By class, the fields that may hold nodes worth a visit."""

    def __missing__(self, kind: Any) -> tuple[str, ...]:
        fields = self[kind] = () if kind is ast.Constant else tuple(f for f in kind._fields if f not in _NO_NODES)
        return fields


_FIELDS = _Fields()


def children(node: ast.AST) -> list[Any]:
    found = []
    for field in _FIELDS[type(node)]:
        value = getattr(node, field, None)
        if type(value) is list:
            found += [item for item in value if isinstance(item, ast.AST)]
        elif isinstance(value, ast.AST):
            found.append(value)
    return found


def walk(node: ast.AST) -> Iterator[Any]:
    pending = [node]
    while pending:
        yield (node := pending.pop())
        pending += children(node)


def replace_children(node: Node, change: Callable[[Any], Any]) -> Node:
    members = node.__dict__
    for field in _FIELDS[type(node)]:
        value = members.get(field)
        if type(value) is list:
            members[field] = [change(item) if isinstance(item, ast.AST) else item for item in value]
        elif isinstance(value, ast.AST):
            members[field] = change(value)
    return node


def copy(node: Node) -> Node:
    new = ast.AST.__new__(type(node))
    new.__dict__.update(node.__dict__)
    return replace_children(new, copy) if _FIELDS[type(node)] else new


def suites(node: ast.stmt) -> list[list[ast.stmt]]:
    """The lists of statements that are directly in a statement."""
    members = node.__dict__
    clauses = members.get("handlers") or members.get("cases") or ()
    return [members[field] for field in _SUITES if field in members] + [clause.body for clause in clauses]


def parameters(arguments: ast.arguments) -> list[ast.arg]:
    every = (*arguments.posonlyargs, *arguments.args, arguments.vararg, *arguments.kwonlyargs, arguments.kwarg)
    return [parameter for parameter in every if parameter is not None]


def mangled(name: str, owner: str) -> str:
    """A name as the compiler spells it within the class `owner`."""
    if name[:2] != "__" or name[-2:] == "__" or not owner.strip("_"):
        return name
    return f"_{owner.lstrip('_')}{name}"


def at(place: Any, node: Node) -> Node:
    members = node.__dict__
    members["lineno"] = members["end_lineno"] = place.lineno
    members["col_offset"] = members["end_col_offset"] = -1
    return node


def constant(place: ast.AST, value: Any) -> ast.expr:
    return at(place, ast.Constant(value))


def load(place: ast.AST, name: str) -> ast.expr:
    return at(place, ast.Name(name, LOAD))


def assign(place: ast.AST, target: str | ast.expr, value: ast.expr) -> ast.stmt:
    return at(place, ast.Assign([at(place, ast.Name(target, STORE)) if isinstance(target, str) else target], value))


def only_if(place: ast.AST, test: ast.expr, truth: bool, statement: ast.stmt) -> ast.stmt:
    node = ast.If(test, [statement], []) if truth else ast.If(test, [at(place, ast.Pass())], [statement])
    return ast.copy_location(node, place)


def call(place: ast.AST, function: ast.expr, *arguments: ast.expr) -> ast.Call:
    return at(place, ast.Call(function, list(arguments), []))


def hook(place: ast.AST, name: str, *arguments: ast.expr) -> ast.Call:
    return call(place, at(place, ast.Attribute(load(place, FLOW), name, LOAD)), *arguments)


def define(place: ast.AST, name: str, names: Sequence[str], body: list[ast.stmt]) -> ast.FunctionDef:
    fields: dict[str, Any] = {"name": name, "args": _arguments(place, names), "body": body, "decorator_list": []}
    if "type_params" in ast.FunctionDef._fields:
        fields["type_params"] = []
    return at(place, ast.FunctionDef(**fields))


def thunk(body: ast.expr, *names: str) -> ast.expr:
    arguments = _arguments(body, names)
    arguments.vararg = at(body, ast.arg(f"{BLOCK}>"))  # A lambda has no name to know it by.
    return at(body, ast.Lambda(arguments, body))


def _arguments(place: ast.AST, names: Sequence[str]) -> ast.arguments:
    return ast.arguments([], [at(place, ast.arg(name)) for name in names], None, [], [], None, [])


def is_call_of(node: ast.AST, names: Sequence[str]) -> bool:
    return type(node) is ast.Call and type(node.func) is ast.Name and node.func.id in names
