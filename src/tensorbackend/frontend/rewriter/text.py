"""What makes a string or needs a true one.

    f"loss {x:.3f}"    ->  __text__("concatenate", "loss ", __text__("field", x, -1, ".3f"))
    "loss %.3f" % x    ->  __text__("percent", "loss %.3f", x)
    template.format    ->  __text_method__(template, "format")
    name in line       ->  __text_value__(name) in line

Only a trace that defers text asks for this pass.
"""

from __future__ import annotations

import ast
import dis
from functools import lru_cache
from types import CodeType
from typing import Any

from tensorbackend.frontend.bytecode import with_nested
from tensorbackend.frontend.rewriter.syntax import LOAD, replace_children

TEXT, TEXT_METHOD, TEXT_VALUE = "__text__", "__text_method__", "__text_value__"
_BY_NAME = ("getattr", "setattr", "hasattr", "delattr")
_SEARCHES = (
    *("count", "endswith", "find", "index", "lstrip", "partition", "removeprefix", "removesuffix", "replace"),
    *("rfind", "rindex", "rpartition", "rsplit", "rstrip", "split", "startswith", "strip"),
)
"""Methods of a string that take only true strings."""
_METHODS = ("format", "join")
_FORMATS = frozenset(opcode for name, opcode in dis.opmap.items() if name.startswith("FORMAT_"))


@lru_cache(maxsize=1024)
def is_needed(code: CodeType) -> bool:
    return any(
        any(name in _METHODS for name in part.co_names)
        or any(type(constant) is str and "%" in constant for constant in part.co_consts)
        or not _FORMATS.isdisjoint(part.co_code[::2])
        for part in with_nested(code)
    )


def rewrite(node: Any) -> Any:
    rule = _RULES.get(type(node).__name__)
    return replace_children(node, rewrite) if rule is None else rule(node)


def _joined(node: ast.JoinedStr) -> ast.expr:
    return _hook(node, TEXT, "concatenate", *map(rewrite, node.values))


def _field(node: ast.FormattedValue) -> ast.expr:
    specification = "" if node.format_spec is None else rewrite(node.format_spec)
    return _hook(node, TEXT, "field", rewrite(node.value), node.conversion, specification)


def _percent(node: ast.BinOp) -> ast.expr:
    # Any other `%` is far more likely to be arithmetic, which should cost no call.
    left = node.left
    is_text = isinstance(left, ast.JoinedStr) or (isinstance(left, ast.Constant) and type(left.value) is str)
    replace_children(node, rewrite)
    return _hook(node, TEXT, "percent", node.left, node.right) if is_text and isinstance(node.op, ast.Mod) else node


def _call(node: ast.Call) -> ast.expr:
    replace_children(node, rewrite)
    if isinstance(method := node.func, ast.Attribute) and method.attr in _METHODS:
        node.func = _hook(method, TEXT_METHOD, method.value, method.attr)
    elif isinstance(method, ast.Attribute) and method.attr in _SEARCHES:
        node.args = list(map(_by_value, node.args))
    elif isinstance(node.func, ast.Name) and node.func.id in _BY_NAME:
        node.args[1:2] = map(_by_value, node.args[1:2])
    return node


def _compare(node: ast.Compare) -> ast.expr:
    replace_children(node, rewrite)
    if isinstance(node.ops[0], ast.In | ast.NotIn):
        node.left = _by_value(node.left)
    return node


def _dict(node: ast.Dict) -> ast.expr:
    replace_children(node, rewrite)
    node.keys = [key and _by_value(key) for key in node.keys]
    return node


def _dict_comprehension(node: ast.DictComp) -> ast.expr:
    replace_children(node, rewrite)
    node.key = _by_value(node.key)
    return node


_RULES: dict[str, Any] = {
    "JoinedStr": _joined,
    "FormattedValue": _field,
    "BinOp": _percent,
    "Call": _call,
    "Compare": _compare,
    "Dict": _dict,
    "DictComp": _dict_comprehension,
    "TemplateStr": lambda node: node,  # Its format specifications must stay f-strings.
}


def _by_value(node: ast.expr) -> ast.expr:
    return node if isinstance(node, ast.Constant | ast.Starred) else _hook(node, TEXT_VALUE, node)


def _hook(node: ast.expr, name: str, *arguments: ast.expr | str | int) -> ast.expr:
    given = [x if isinstance(x, ast.expr) else ast.copy_location(ast.Constant(x), node) for x in arguments]
    return ast.copy_location(ast.Call(ast.copy_location(ast.Name(name, LOAD), node), given, []), node)
