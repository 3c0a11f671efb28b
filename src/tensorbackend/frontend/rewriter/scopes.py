"""Which names each statement of a function reads and binds, and how it can be left."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tensorbackend.frontend.rewriter.flow import BREAK, CONTINUE, RETURN
from tensorbackend.frontend.rewriter.simplify import always_fails, simplify, spell_super
from tensorbackend.frontend.rewriter.syntax import (
    Comprehension,
    Function,
    at,
    children,
    is_call_of,
    mangled,
    parameters,
    suites,
)

CONSUMERS = ("sum", "any", "all", "min", "max", "list", "tuple", "set", "frozenset", "dict", "sorted")
"""They are done with a generator when they return."""
JUMPS = {ast.Continue: CONTINUE, ast.Break: BREAK, ast.Return: RETURN}
_FRAME_READERS = ("locals", "vars", "dir", "eval", "exec", "super")
_FRAME_GETTERS = ("_getframe", "currentframe")


class Usage:
    """Of some expressions, patterns or targets that are evaluated together."""

    __slots__ = ("binds", "captures", "kills", "reads", "suspends")

    def __init__(self) -> None:
        self.reads: set[str] = set()
        self.binds: set[str] = set()
        self.kills: set[str] = set()
        """Those of `binds` that are sure to be bound."""
        self.captures: set[str] = set()
        """May be read at any later time."""
        self.suspends = False

    def before(self, live: set[str]) -> set[str]:
        """The variables that are live before it, if those are after it."""
        return (live - self.kills) | self.reads


class Facts(NamedTuple):
    """Of a statement with all that is in it, or of several in a row."""

    binds: frozenset[str] = frozenset()
    jumps: frozenset[int] = frozenset()
    """The kinds that leave it."""
    falls: bool = True
    """It may go on to the next statement."""
    signals: bool = False
    """One of its jumps leaves an `if` or a loop, and so becomes a signal."""
    suspends: bool = False


class Scope:
    """Of one function, whose statements it simplifies first. Names are mangled for the class `owner`."""

    def __init__(self, node: Function | ast.Lambda | ast.ClassDef, owner: str) -> None:
        self.owner = owner
        self.globals: set[str] = set()
        self.nonlocals: set[str] = set()
        self.deleted: set[str] = set()
        self.inner: dict[ast.AST, Scope] = {}
        """Of the functions and classes that it defines."""
        self.usage: dict[ast.AST, Usage] = {}
        """Of each statement or clause, without the statements in it. The target of a `for` has its own."""
        self.facts: dict[ast.AST, Facts] = {}
        self.reads_frame = self.has_walrus = False
        self._consumers: set[str] = set()
        self._lent: set[str] = set()
        """What the generators read that are given to those."""

        is_class = isinstance(node, ast.ClassDef)
        names = [] if isinstance(node, ast.ClassDef) else parameters(node.args)
        self.parameters = {mangled(parameter.arg, owner) for parameter in names}
        if isinstance(node, ast.Lambda):
            usage = self._use(node, node.body)
            whole = Facts(frozenset(usage.binds), suspends=usage.suspends)
        else:
            if isinstance(node, Function):
                simplify(node.body, node)
                if owner:
                    spell_super(node)
            whole = self._suite(node.body)
            if whole.signals and whole.falls:
                # So that the signal of the whole function is always a `RETURN`.
                node.body.append(at(node.body[-1], ast.Return(None)))
                self._suite(node.body[-1:])
        self.suspends = whole.suspends or isinstance(node, ast.AsyncFunctionDef)
        self.locals = (self.parameters | whole.binds) - self.globals - self.nonlocals
        self.captured = self.nonlocals.union(*[usage.captures for usage in self.usage.values()])
        if self._consumers & (self.locals | self.nonlocals):
            self.captured |= self._lent
        self.reads_frame |= "super" in self.locals
        used = self.captured.union(*[usage.reads for usage in self.usage.values()])
        # The methods of a class do not see its variables.
        self.free = used if is_class else used - self.locals - self.globals

    def of(self, statements: Sequence[ast.stmt]) -> Facts:
        """Statements that were added since the analysis bind nothing of the user's."""
        parts = [self.facts[statement] for statement in statements if statement in self.facts]
        return parts[0] if len(parts) == 1 else _joined(parts, all(part.falls for part in parts))

    def _suite(self, statements: list[ast.stmt]) -> Facts:
        for statement in statements:
            self.facts[statement] = self._statement(statement)
        return self.of(statements)

    def _statement(self, node: Any) -> Facts:
        kind = type(node)
        if kind is ast.Global or kind is ast.Nonlocal:
            declared = self.globals if kind is ast.Global else self.nonlocals
            declared.update(mangled(name, self.owner) for name in node.names)
        if isinstance(node, Function | ast.ClassDef) or not (inner := suites(node)):
            usage = self._use(node, node)
            jumps = frozenset([JUMPS[kind]] if kind in JUMPS else [])
            return Facts(frozenset(usage.binds), jumps, not jumps and not always_fails(node), False, usage.suspends)

        heads = self._heads(node)
        parts = [self._suite(suite) for suite in inner]
        own = [Facts(frozenset(usage.binds), suspends=usage.suspends) for usage in heads]
        own.append(Facts(suspends=kind is ast.AsyncFor or kind is ast.AsyncWith))
        if kind is ast.If:
            facts = _joined(parts + own, parts[0].falls or parts[1].falls)
            return facts._replace(signals=bool(facts.jumps))
        if kind is ast.For or kind is ast.While or kind is ast.AsyncFor:
            body, orelse = parts
            falls = BREAK in body.jumps or (orelse.falls and not is_endless(node))
            facts = _joined([body._replace(jumps=body.jumps & {RETURN}), orelse, *own], falls)
            return facts._replace(signals=bool(facts.jumps))
        if kind is ast.Try or kind is ast.TryStar:
            body, orelse, final, *handlers = parts
            falls = final.falls and ((body.falls and orelse.falls) or any(handler.falls for handler in handlers))
            return _joined([body, orelse, final._replace(signals=False), *handlers, *own], falls)
        return _joined(parts + own, True)  # A `with` may swallow an error, and a `match` may find no case.

    def _heads(self, node: Any) -> list[Usage]:
        if isinstance(node, ast.If | ast.While):
            return [self._use(node, node.test)]
        if isinstance(node, ast.For | ast.AsyncFor):
            return [self._use(node, node.iter), self._use(node.target, node.target)]
        if isinstance(node, ast.With | ast.AsyncWith):
            return [self._use(node, *node.items)]
        if isinstance(node, ast.Match):
            clauses = [self._use(part, part) for case in node.cases for part in (case.pattern, case.guard) if part]
            return [self._use(node, node.subject), *clauses]
        usages = [self._use(handler, handler.type) for handler in node.handlers]
        for usage, handler in zip(usages, node.handlers, strict=True):
            if handler.name:
                self._bind(handler.name, usage)
                self.deleted.add(mangled(handler.name, self.owner))
        return usages

    def _use(self, key: ast.AST, *nodes: ast.AST | None) -> Usage:
        usage = self.usage[key] = self._apart(nodes)
        return usage

    def _apart(self, nodes: Iterable[ast.AST | None]) -> Usage:
        usage = Usage()
        for node in nodes:
            if node is not None:
                self._scan(node, usage)
        return usage

    def _bind(self, name: str, usage: Usage) -> None:
        usage.binds.add(name := mangled(name, self.owner))
        usage.kills.add(name)

    def _scan(self, node: Any, usage: Usage) -> None:
        kind = type(node)
        if kind is ast.Name:
            self._name(node, usage)
        elif kind is not ast.Constant:
            for child in (_RULES.get(kind.__name__) or Scope._plain)(self, node, usage):
                self._scan(child, usage)

    def _name(self, node: ast.Name, usage: Usage) -> None:
        context = type(node.ctx)
        if context is not ast.Store:
            usage.reads.add(mangled(node.id, self.owner))  # `del` too needs a value.
            self.reads_frame |= node.id in _FRAME_READERS
        if context is not ast.Load:
            self._bind(node.id, usage)
        if context is ast.Del:
            self.deleted.add(mangled(node.id, self.owner))

    # Each of these notes what is special about a node, and gives the nodes that are still to be scanned.

    def _plain(self, node: ast.AST, usage: Usage) -> list[Any]:
        return children(node)

    def _attribute(self, node: ast.Attribute, usage: Usage) -> list[Any]:
        self.reads_frame |= node.attr in _FRAME_GETTERS
        return [node.value]

    def _call(self, node: Any, usage: Usage) -> list[Any]:
        if is_call_of(node, ("vars", "dir", "super")) and node.args and type(node.args[0]) is not ast.Starred:
            usage.reads.add(node.func.id)
            return [*node.args, *node.keywords]
        if is_call_of(node, CONSUMERS) and len(node.args) in (1, 2) and type(node.args[0]) is ast.GeneratorExp:
            self._consumers.add(node.func.id)
            self._comprehension(node.args[0], usage, is_consumed=True)
            return [node.func, node.args[0].generators[0].iter, *node.args[1:], *node.keywords]
        return children(node)

    def _comprehension(self, node: Comprehension, usage: Usage, is_consumed: bool = False) -> list[Any]:
        first, *others = node.generators
        targets = self._apart(clause.target for clause in node.generators).binds
        elements = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        inside = self._apart([first.target, *first.ifs, *others, *elements])
        reads, binds = inside.reads - targets, inside.binds - targets
        usage.reads |= reads
        usage.binds |= binds
        usage.captures |= inside.captures - targets
        usage.suspends |= inside.suspends or any(clause.is_async for clause in node.generators)
        if type(node) is ast.GeneratorExp:
            (self._lent if is_consumed else usage.captures).update(reads | binds)
        return [first.iter]

    def _conditional(self, node: Any, usage: Usage) -> list[Any]:
        """Only the first operand is sure to be evaluated, and it is evaluated first."""
        first, *others = children(node)
        head, tail = self._apart([first]), self._apart(others)
        usage.reads |= head.before(tail.reads)
        usage.kills |= head.kills
        usage.binds |= head.binds | tail.binds
        usage.captures |= head.captures | tail.captures
        usage.suspends |= head.suspends or tail.suspends
        return []

    def _compare(self, node: ast.Compare, usage: Usage) -> list[Any]:
        return children(node) if len(node.ops) == 1 else self._conditional(node, usage)

    def _assert(self, node: ast.Assert, usage: Usage) -> list[Any]:
        self._conditional(node, usage)
        usage.kills.clear()  # It does not run under -O.
        return []

    def _walrus(self, node: ast.NamedExpr, usage: Usage) -> list[Any]:
        self.has_walrus = True
        return children(node)

    def _suspension(self, node: ast.AST, usage: Usage) -> list[Any]:
        usage.suspends = True
        return children(node)

    def _augmented(self, node: ast.AugAssign, usage: Usage) -> list[Any]:
        if type(node.target) is ast.Name:
            usage.reads.add(mangled(node.target.id, self.owner))
        return children(node)

    def _annotated(self, node: ast.AnnAssign, usage: Usage) -> list[Any]:
        if type(node.target) is not ast.Name or node.value is not None:
            return children(node)
        if node.simple and node.target.id.isidentifier():
            usage.binds.add(mangled(node.target.id, self.owner))
        return [node.annotation]

    def _alias(self, node: ast.alias, usage: Usage) -> list[Any]:
        self._bind(node.asname or node.name.partition(".")[0], usage)
        return []

    def _pattern(self, node: Any, usage: Usage) -> list[Any]:
        if name := node.rest if type(node) is ast.MatchMapping else node.name:
            self._bind(name, usage)
        return children(node)

    def _type_alias(self, node: Any, usage: Usage) -> list[Any]:
        self._later([*node.type_params, node.value], usage)
        return [node.name]

    def _later(self, nodes: Iterable[ast.AST | None], usage: Usage) -> None:
        lazy = self._apart(nodes)
        usage.captures |= lazy.reads | lazy.captures

    def _definition(self, node: Any, usage: Usage) -> list[Any]:
        is_class = type(node) is ast.ClassDef
        inner = self.inner[node] = Scope(node, node.name if is_class else self.owner)
        usage.captures |= inner.free
        self.deleted |= inner.deleted & inner.nonlocals
        if type(node) is not ast.Lambda:
            self._bind(node.name, usage)
            # From Python 3.14, annotations are evaluated when they are asked for.
            notes = [] if is_class else [node.returns, *(parameter.annotation for parameter in parameters(node.args))]
            self._later([*notes, *getattr(node, "type_params", ())], usage)
        given = [*node.bases, *node.keywords] if is_class else [*node.args.defaults, *node.args.kw_defaults]
        return [*getattr(node, "decorator_list", ()), *filter(None, given)]


_RULES: dict[str, Any] = {
    "Attribute": Scope._attribute,
    "Call": Scope._call,
    "Compare": Scope._compare,
    "Assert": Scope._assert,
    "NamedExpr": Scope._walrus,
    "AugAssign": Scope._augmented,
    "AnnAssign": Scope._annotated,
    "alias": Scope._alias,
    "TypeAlias": Scope._type_alias,
    **dict.fromkeys(("ListComp", "SetComp", "DictComp", "GeneratorExp"), Scope._comprehension),
    **dict.fromkeys(("BoolOp", "IfExp"), Scope._conditional),
    **dict.fromkeys(("Yield", "YieldFrom", "Await"), Scope._suspension),
    **dict.fromkeys(("MatchAs", "MatchStar", "MatchMapping"), Scope._pattern),
    **dict.fromkeys(("FunctionDef", "AsyncFunctionDef", "Lambda", "ClassDef"), Scope._definition),
}


def is_endless(loop: ast.stmt) -> bool:
    return type(loop) is ast.While and type(loop.test) is ast.Constant and bool(loop.test.value)


def _joined(parts: list[Facts], falls: bool) -> Facts:
    if not parts:
        return Facts(falls=falls)
    binds, jumps, _, signals, suspends = zip(*parts, strict=True)
    return Facts(frozenset().union(*binds), frozenset().union(*jumps), falls, any(signals), any(suspends))
