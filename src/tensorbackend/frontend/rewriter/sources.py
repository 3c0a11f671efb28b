"""Finds the syntax tree of a function. A source is trusted only if compiling it gives the very code that is running."""

from __future__ import annotations
import __future__

import ast
import dis
import io
import linecache
import os
import warnings
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, reduce
from operator import or_
from types import CodeType
from typing import Any, NamedTuple

from tensorbackend.frontend.bytecode import with_nested
from tensorbackend.frontend.rewriter.syntax import Function, children, suites, walk

_FUTURE_FLAGS = reduce(or_, (getattr(__future__, name).compiler_flag for name in __future__.all_feature_names[1:]))
_FUTURE_FLAGS &= ~__future__.nested_scopes.compiler_flag
_LOAD_CONST = dis.opmap["LOAD_CONST"]
_FIRST_FOLDER = ""
"""A file's name may be relative to it, and the program may have moved since."""
with suppress(OSError):
    _FIRST_FOLDER = os.getcwd()
_registered: dict[CodeType, str] = {}
"""Texts that came from another process. The name of their file may not have come with them."""
_texts: dict[str, tuple[list[str], str]] = {}
"""By the name of a file, the lines that `linecache` last gave for it, and those joined."""
_declared: dict[int, Definition] = {}


class Definition(NamedTuple):
    node: Function | ast.Lambda
    """It is shared, and must not be changed."""
    owner: str
    """The innermost class around it, for which its private names are mangled. Empty if there is none."""
    source: str
    top: ast.stmt
    """The statement of the file that holds it."""


def source_of(code: CodeType) -> str | None:
    """A text that `register` takes in another process. It has no more of the file than the statement that is needed."""
    return _excerpt(code, code.co_qualname, candidates(code))


@lru_cache(maxsize=256)
def _excerpt(code: CodeType, name: str, texts: tuple[str, ...]) -> str | None:
    if (found := definition_of(code, texts)) is None:
        return None
    before = _first_line(found.top) - 1
    lines = io.StringIO(found.source, newline=None).readlines()[before : found.top.end_lineno]
    aliases = [alias for node in _parsed(found.source)[1] for alias in node.names]
    imported = {alias.asname or alias.name.partition(".")[0] for alias in aliases}
    named = {node.id for node in walk(found.top) if type(node) is ast.Name}
    # Which names are imported bears on the code. These statements are compiled, and never run.
    return "\n" * before + "".join(lines) + "".join(f"\nimport {name}" for name in sorted(imported & named))


def register(code: CodeType, source: str) -> None:
    """Offer a text for `code`, and for any code that is equal to it or to a part of it."""
    _registered.update(dict.fromkeys(with_nested(code), source))


def declare(code: CodeType, definition: Definition) -> None:
    """For code that was compiled from a tree of ours."""
    _declared[id(code)] = definition
    weakref.finalize(code, _declared.pop, id(code)).atexit = False


def candidates(code: CodeType) -> tuple[str, ...]:
    filename = code.co_filename
    lines = linecache.getlines(filename) or linecache.getlines(os.path.join(_FIRST_FOLDER, filename))
    # A text that is the same object as before is quick to hash and to compare.
    if (known := _texts.get(filename)) is None or known[0] is not lines:
        known = _texts[filename] = lines, "".join(lines)
    return tuple(filter(None, [known[1], _registered.get(code)]))


def definition_of(code: CodeType, texts: tuple[str, ...]) -> Definition | None:
    if id(code) in _declared:
        return _declared[id(code)]
    for source in texts:
        for position, top in enumerate(_parsed(source)[0]):
            if not _first_line(top) <= code.co_firstlineno <= (top.end_lineno or 0):
                continue
            # A call such as `np.sum(x)` compiles differently where `np` is seen to be imported. A notebook compiles
            # each statement by itself.
            for has_imports in (True, False):
                module = _compiled(source, position, has_imports, code.co_flags & _FUTURE_FLAGS)
                if module is not None and (found := _matching(code, module, top)) is not None:
                    return Definition(*found, source, top)
    return None


def compile_like(statements: list[ast.stmt], filename: str, flags: int) -> CodeType:
    with warnings.catch_warnings(action="ignore"):  # They were given when the file was imported.
        return compile(ast.Module(statements, []), filename, "exec", flags & _FUTURE_FLAGS, dont_inherit=True)


def places(code: CodeType) -> Iterator[tuple[CodeType, tuple[Any, ...]]]:
    """All code within `code`, each with the line and column of its definition, which tell lambdas apart."""
    for parent in with_nested(code):
        if any(type(constant) is CodeType for constant in parent.co_consts):
            instructions, argument = parent.co_code, 0
            for opcode, low, place in zip(instructions[::2], instructions[1::2], parent.co_positions(), strict=False):
                argument |= low
                if opcode == _LOAD_CONST and type(child := parent.co_consts[argument]) is CodeType:
                    yield child, (place[0], place[2])
                argument = argument << 8 if opcode == dis.EXTENDED_ARG else 0


@lru_cache(maxsize=32)
def _parsed(source: str) -> tuple[list[ast.stmt], list[ast.Import | ast.ImportFrom]]:
    """The statements of a file, and the imports into its globals."""
    try:
        with warnings.catch_warnings(action="ignore"):
            body = ast.parse(source).body
    except (SyntaxError, ValueError):
        return [], []
    return body, list(_imports(body))


def _imports(statements: list[ast.stmt]) -> Iterator[ast.Import | ast.ImportFrom]:
    for node in statements:
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield node
        elif not isinstance(node, Function | ast.ClassDef):
            for suite in suites(node):
                yield from _imports(suite)


@lru_cache(maxsize=64)
def _compiled(source: str, position: int, has_imports: bool, flags: int) -> CodeType | None:
    body, imports = _parsed(source)
    try:
        return compile_like([*(imports if has_imports else ()), body[position]], "", flags)
    except (SyntaxError, ValueError):
        return None


def _matching(code: CodeType, module: CodeType, top: ast.stmt) -> tuple[Function | ast.Lambda, str] | None:
    if not any(part == code and part.co_qualname == code.co_qualname for part in with_nested(module)):
        return None
    found = list(_defined_on(code.co_firstlineno, code.co_name, top, ""))
    if len(found) > 1:
        wanted = {place for part, place in places(module) if part == code}
        found = [(node, owner) for node, owner in found if (node.lineno, node.col_offset) in wanted]
    return found[0] if len(found) == 1 else None


def _defined_on(line: int, name: str, top: ast.AST, owner: str) -> Iterator[tuple[Function | ast.Lambda, str]]:
    pending: list[tuple[Any, str]] = [(top, owner)]
    while pending:
        node, owner = pending.pop()
        if isinstance(node, ast.stmt) and not _first_line(node) <= line <= (node.end_lineno or 0):
            continue
        if isinstance(node, Function | ast.Lambda) and (_first_line(node), getattr(node, "name", "<lambda>")) == (
            line,
            name,
        ):
            yield node, owner
        is_class = type(node) is ast.ClassDef
        pending += [
            (child, node.name if is_class and isinstance(child, ast.stmt) else owner) for child in children(node)
        ]


def _first_line(node: Any) -> int:
    return (getattr(node, "decorator_list", None) or [node])[0].lineno
