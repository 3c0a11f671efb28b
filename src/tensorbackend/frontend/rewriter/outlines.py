"""Makes a function of one loop, with its statements as the user wrote them, so that Python can run it at full speed.

    for x in xs: A      ->    def loop(items):
                                  for x in items: A
                                  else: return None
                                  return BREAK, None

    while c: A          ->    the same, with `if not c: return DONE, None` before A

    return v            ->    return RETURN, v

Given one item, it takes one turn.
"""

from __future__ import annotations

import ast
from functools import lru_cache
from types import CodeType
from typing import Any

from tensorbackend.frontend.rewriter import assembly, sources
from tensorbackend.frontend.rewriter.flow import BREAK, DONE, RETURN, Site
from tensorbackend.frontend.rewriter.scopes import Scope
from tensorbackend.frontend.rewriter.syntax import (
    LOAD,
    STORE,
    Function,
    at,
    constant,
    define,
    load,
    only_if,
    suites,
    walk,
)

_ITEMS = "<items>"


def outlined(block: CodeType, site: Site, variables: tuple[str, ...]) -> CodeType | None:
    """The loop at `site`, whose blocks have those free variables. None for that of a comprehension."""
    code = assembly.original(block)
    return _outlined(code, code.co_filename, code.co_qualname, site, variables)


@lru_cache(maxsize=256)
def _outlined(code: CodeType, filename: str, name: str, site: Site, variables: tuple[str, ...]) -> CodeType | None:
    if (definition := sources.definition_of(code, sources.candidates(code))) is None:
        return None
    scope = Scope(whole := assembly.bare(definition.node, code), definition.owner)
    loops = [node for node in walk(whole) if isinstance(node, ast.For | ast.While)]
    loop = next((node for node in loops if (node.lineno, node.col_offset) == (site.line, site.column)), None)
    if loop is None:
        return None
    _tag_returns(body := loop.body)
    if isinstance(loop, ast.While):
        body = [only_if(loop, loop.test, False, _leave(loop, DONE)), *body]
    target = loop.target if isinstance(loop, ast.For) else at(loop, ast.Name("<turn>", STORE))
    turns = ast.copy_location(ast.For(target, load(loop, _ITEMS), body, [at(loop, ast.Return(None))]), loop)
    declared = [
        at(loop, each) for each in (ast.Global(sorted(scope.globals)), ast.Nonlocal([*site.live])) if each.names
    ]
    function = define(whole, whole.name, [_ITEMS], [*declared, turns, _leave(loop, BREAK)])
    made = assembly.part_of(function, definition.owner, code, variables)
    sources.declare(made, definition._replace(node=function))
    return made


def _leave(place: ast.AST, kind: int, value: ast.expr | None = None) -> ast.stmt:
    pair = ast.Tuple([constant(place, kind), value or constant(place, None)], LOAD)
    return at(place, ast.Return(at(place, pair)))


def _tag_returns(statements: list[Any]) -> None:
    for position, node in enumerate(statements):
        if isinstance(node, ast.Return):
            statements[position] = _leave(node, RETURN, node.value)
        elif not isinstance(node, Function | ast.ClassDef):
            for suite in suites(node):
                _tag_returns(suite)
