"""Rewrites the syntax that no shadow can intercept: what makes a string or needs a true one, and `is`.

    f"loss {x:.3f}"    ->  __text__("concatenate", "loss ", __text__("field", x, -1, ".3f"))
    "loss %.3f" % x    ->  __text__("percent", "loss %.3f", x)
    template.format    ->  __text_method__(template, "format")
    name in line       ->  __text_value__(name) in line
    old is new         ->  __identity__(old) is __identity__(new)

A source is trusted only if compiling it gives the very code that is running. Without one, code is left as it is.
"""

from __future__ import annotations
import __future__

import ast
import dis
import linecache
import os
import warnings
from contextlib import suppress
from functools import lru_cache, reduce
from operator import or_
from types import CodeType
from weakref import WeakKeyDictionary

from tensorbackend.frontend.bytecode import compares_identity, with_nested

TEXT, TEXT_METHOD, TEXT_VALUE, IDENTITY = "__text__", "__text_method__", "__text_value__", "__identity__"
_BY_NAME = ("getattr", "setattr", "hasattr", "delattr")
_SEARCHES = (
    *("count", "endswith", "find", "index", "lstrip", "partition", "removeprefix", "removesuffix", "replace"),
    *("rfind", "rindex", "rpartition", "rsplit", "rstrip", "split", "startswith", "strip"),
)
"""Methods of a string that take only true strings."""
_METHODS = ("format", "join")
_FUTURE_FLAGS = reduce(or_, (getattr(__future__, name).compiler_flag for name in __future__.all_feature_names[1:]))
_FIRST_FOLDER = ""
"""A file's name may be relative to it, and the program may have moved since."""
with suppress(OSError):
    _FIRST_FOLDER = os.getcwd()
_originals: WeakKeyDictionary[CodeType, CodeType] = WeakKeyDictionary()


def rewritten(code: CodeType) -> CodeType:
    if not _makes_text(code) and not compares_identity(code):
        return code
    lines = linecache.getlines(code.co_filename) or linecache.getlines(os.path.join(_FIRST_FOLDER, code.co_filename))
    source = "".join(lines)
    return _rewritten_file(source, code.co_filename, code.co_flags & _FUTURE_FLAGS).get(code, code)


def original(code: CodeType) -> CodeType:
    return _originals.get(code, code)


@lru_cache(maxsize=1024)
def _makes_text(code: CodeType) -> bool:
    return any(
        any(name in _METHODS for name in part.co_names)
        or any(type(constant) is str and "%" in constant for constant in part.co_consts)
        or any(dis.opname[opcode].startswith("FORMAT_") for opcode in part.co_code[::2])
        for part in with_nested(code)
    )


@lru_cache(maxsize=64)
def _rewritten_file(source: str, filename: str, flags: int) -> dict[CodeType, CodeType]:
    """For each function of a file, its code as it is and as rewritten."""
    try:
        with warnings.catch_warnings(action="ignore"):  # They were given when the file was imported.
            tree = ast.parse(source)
            before = compile(tree, filename, "exec", flags, dont_inherit=True)
            after = compile(ast.fix_missing_locations(_Hooks().visit(tree)), filename, "exec", flags, dont_inherit=True)
    except (SyntaxError, ValueError):
        return {}
    olds, news = list(with_nested(before)), list(with_nested(after))
    if list(map(_outline, olds)) != list(map(_outline, news)):
        return {}
    _originals.update({new: old for old, new in zip(olds, news, strict=True) if new != old})
    return dict(zip(olds, news, strict=True))


def _outline(code: CodeType) -> tuple[object, ...]:
    return code.co_qualname, code.co_firstlineno, code.co_freevars


class _Hooks(ast.NodeTransformer):
    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        parts = [self.visit(part) for part in node.values]
        return _hook(node, TEXT, ast.Constant("concatenate"), *parts)

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.expr:
        specification = ast.Constant("") if node.format_spec is None else self.visit(node.format_spec)
        return _hook(
            node, TEXT, ast.Constant("field"), self.visit(node.value), ast.Constant(node.conversion), specification
        )

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        # Any other `%` is far more likely to be arithmetic, which should cost no call.
        left = node.left
        is_text = isinstance(left, ast.JoinedStr) or (isinstance(left, ast.Constant) and type(left.value) is str)
        self.generic_visit(node)
        if not (is_text and isinstance(node.op, ast.Mod)):
            return node
        return _hook(node, TEXT, ast.Constant("percent"), node.left, node.right)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if isinstance(method := node.func, ast.Attribute) and method.attr in _METHODS:
            node.func = _hook(method, TEXT_METHOD, method.value, ast.Constant(method.attr))
        elif isinstance(method, ast.Attribute) and method.attr in _SEARCHES:
            node.args = list(map(_by_value, node.args))
        elif isinstance(node.func, ast.Name) and node.func.id in _BY_NAME:
            node.args[1:2] = map(_by_value, node.args[1:2])
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.ops[0], ast.In | ast.NotIn):
            node.left = _by_value(node.left)
        sides = [node.left, *node.comparators]
        is_identity = all(isinstance(op, ast.Is | ast.IsNot) for op in node.ops)
        if is_identity and not any(isinstance(side, ast.Constant) for side in sides):
            node.left, *node.comparators = (_hook(side, IDENTITY, side) for side in sides)
        return node

    def visit_Dict(self, node: ast.Dict) -> ast.expr:
        self.generic_visit(node)
        node.keys = [key and _by_value(key) for key in node.keys]
        return node

    def visit_DictComp(self, node: ast.DictComp) -> ast.expr:
        self.generic_visit(node)
        node.key = _by_value(node.key)
        return node

    def visit_TemplateStr(self, node: ast.AST) -> ast.AST:
        return node  # Its format specifications must stay f-strings.


def _by_value(node: ast.expr) -> ast.expr:
    return node if isinstance(node, ast.Constant | ast.Starred) else _hook(node, TEXT_VALUE, node)


def _hook(node: ast.expr, name: str, *arguments: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Call(ast.Name(name, ast.Load()), list(arguments), []), node)
