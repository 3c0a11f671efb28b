"""The order of the passes over one function."""

from __future__ import annotations

import ast

from tensorbackend.frontend.rewriter.expressions import Expressions
from tensorbackend.frontend.rewriter.liveness import Liveness
from tensorbackend.frontend.rewriter.scopes import Scope
from tensorbackend.frontend.rewriter.statements import Statements
from tensorbackend.frontend.rewriter.syntax import Function


def rewrite(node: Function | ast.ClassDef, scope: Scope) -> None:
    """In place, with the functions that it defines."""
    # No block could see the variables of a class, and none has the frame that `locals()` would show.
    if isinstance(node, ast.ClassDef) or scope.reads_frame:
        for inner, its_scope in scope.inner.items():
            if isinstance(inner, Function | ast.ClassDef):
                rewrite(inner, its_scope)
        return
    liveness = Liveness(scope, node.body)
    unbound = ((liveness.at_entry - scope.parameters) | scope.deleted) & scope.locals
    expressions = Expressions(scope, unbound, rewrite)
    expressions.suite(node.body)
    node.body = Statements(scope, liveness, expressions.tested, expressions.iterated).function(node)
