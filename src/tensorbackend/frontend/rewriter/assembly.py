"""Compiles one rewritten function by itself, and names its parts as Python named the original's.

    class Owner:                      (if it is within one, so that private names are mangled)
        def outer(free, variables):
            def function(...): ...

Only the code of the innermost function is kept.
"""

from __future__ import annotations

import ast
import inspect
import weakref
from collections import defaultdict
from collections.abc import Sequence
from types import CodeType
from typing import Any

from tensorbackend.frontend.bytecode import BLOCK_SUFFIX, with_nested
from tensorbackend.frontend.rewriter.sources import compile_like, places
from tensorbackend.frontend.rewriter.syntax import BLOCK, Function, at, copy, define, parameters

_NAME = "<function>"
"""Under its own name, a function that calls itself would take that for a variable of `outer`."""
_originals: dict[int, CodeType] = {}
"""By the id of the rewritten code. Equal code may come from different files."""


def original(code: CodeType) -> CodeType:
    """The user's code, for a function or a block that rewritten code has defined."""
    return _originals.get(id(code), code)


def bare(node: Function | ast.Lambda, code: CodeType) -> Function:
    """A copy of a definition, without what is evaluated outside the function."""
    copied: Any = copy(node)
    function = define(
        node, _NAME, [], [at(copied.body, ast.Return(copied.body))] if type(copied) is ast.Lambda else copied.body
    )
    function.lineno = function.end_lineno = code.co_firstlineno
    function.args = arguments = copied.args
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    for parameter in parameters(arguments):
        parameter.annotation = None
    return ast.AsyncFunctionDef(**vars(function)) if type(copied) is ast.AsyncFunctionDef else function


def assembled(function: Function, owner: str, code: CodeType) -> CodeType | None:
    """The code of `function`, which takes the place of `code`. None if it could not share the same closure."""
    made = _compiled(function, owner, code, code.co_freevars)
    pairs = [(made, code), *_pairs(made, code)]
    if any(new.co_freevars != old.co_freevars for new, old in pairs if _can_escape(old)):
        return None
    return _named(made, code, {id(new): old for new, old in pairs})


def part_of(function: Function, owner: str, code: CodeType, variables: Sequence[str]) -> CodeType:
    """The code of `function`, which holds some statements of `code` as they are, and shares those variables."""

    def named(part: CodeType) -> CodeType:
        constants = tuple([named(x) if type(x) is CodeType else x for x in part.co_consts])
        qualified = code.co_qualname + part.co_qualname.partition(_NAME)[2]
        return part.replace(
            co_consts=constants, co_name=part.co_name.replace(_NAME, code.co_name), co_qualname=qualified
        )

    return named(_compiled(function, owner, code, variables))


def _compiled(function: Function, owner: str, code: CodeType, variables: Sequence[str]) -> CodeType:
    outer: Any = define(function, "<outer>", variables, [function])
    if owner:
        generic: Any = {"type_params": []} if "type_params" in ast.ClassDef._fields else {}
        outer = at(
            function, ast.ClassDef(name=owner, bases=[], keywords=[], body=[outer], decorator_list=[], **generic)
        )
    module = compile_like([outer], code.co_filename, code.co_flags)
    return next(part for part in with_nested(module) if part.co_name == _NAME)


def _pairs(made: CodeType, code: CodeType) -> list[tuple[CodeType, CodeType]]:
    """Each part of `made` that is the user's, with its original."""
    olds = defaultdict(list)
    for old in list(with_nested(code))[1:]:
        olds[old.co_name, old.co_firstlineno].append(old)
    news = [new for new in list(with_nested(made))[1:] if not _is_ours(new)]
    is_ambiguous = any(len(group) > 1 for group in olds.values())
    where = {id(part): place for root in (made, code) for part, place in places(root)} if is_ambiguous else {}
    return [
        (new, old)
        for new in news
        for old in olds[new.co_name, new.co_firstlineno]
        if len(olds[new.co_name, new.co_firstlineno]) == 1 or where.get(id(new)) == where.get(id(old))
    ]


def _is_ours(code: CodeType) -> bool:
    return code.co_name.startswith(BLOCK) or f"{BLOCK}>" in code.co_varnames


def _can_escape(code: CodeType) -> bool:
    """Whether a function can be made of it that outlives its definition."""
    return code.co_name == "<lambda>" or (code.co_name.isidentifier() and bool(code.co_flags & inspect.CO_NEWLOCALS))


def _named(code: CodeType, parent: CodeType, olds: dict[int, CodeType]) -> CodeType:
    """`parent` is the innermost code of the user's around it."""
    old = olds.get(id(code))
    constants = [_named(x, old or parent, olds) if type(x) is CodeType else x for x in code.co_consts]
    if _is_ours(code):
        names: Any = {"co_name": parent.co_name, "co_qualname": parent.co_qualname + BLOCK_SUFFIX}
        return _known_as(
            parent, code.replace(co_consts=tuple(constants), co_flags=code.co_flags & ~inspect.CO_VARARGS, **names)
        )
    if old is None:
        return code.replace(co_consts=tuple(constants))
    # The body of a class holds its qualified name as a constant.
    constants = [old.co_qualname if type(x) is str and x == code.co_qualname != code.co_name else x for x in constants]
    return _known_as(old, code.replace(co_consts=tuple(constants), co_name=old.co_name, co_qualname=old.co_qualname))


def _known_as(old: CodeType, named: CodeType) -> CodeType:
    _originals[id(named)] = old
    weakref.finalize(named, _originals.pop, id(named)).atexit = False
    return named
