"""Runs rewritten code by itself, with no tracer."""

import builtins
import itertools
import linecache
import warnings
from types import FunctionType

from tensorbackend.frontend import rewriter
from tensorbackend.frontend.rewriter import BREAK, CONTINUE, FLOW, RETURN, Flow, Site

_serials = itertools.count()


class Forgetful(Flow):
    """Empties every variable that a site does not call live, as a tracer may, and holds sites to what else they say."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def _forget(self, site, block):
        site = Site(*site)
        cells = dict(zip(block.__code__.co_freevars, block.__closure__ or (), strict=True))
        for name in site.assigned:
            cell = cells[name]
            if name not in site.live:
                del cell.cell_contents

    def branch(self, site, test, then, orelse):
        self.seen.append(("branch", Site(*site)))
        is_true = bool(test)
        signal = super().branch(site, is_true, then, orelse)
        assert not Site(*site).raises[not is_true]
        self._forget(site, then)
        return signal

    def then(self, site, signal, rest):
        self.seen.append(("then", Site(*site)))
        signal = super().then(site, signal, rest)
        self._forget(site, rest)
        return signal

    def for_(self, site, iterable, body, orelse):
        self.seen.append(("for", Site(*site)))
        return self._loop(site, ((item,) for item in iterable), body, orelse)

    def while_(self, site, test, body, orelse):
        self.seen.append(("while", Site(*site)))
        return self._loop(site, None, body, orelse, test=test)

    def _loop(self, site, turns, body, orelse, test=None):
        self._forget(site, body)
        while (arguments := next(turns, None) if test is None else () if test() else None) is not None:
            self._forget(site, body)
            signal = body(*arguments)
            self._forget(site, body)
            if signal is not None and signal.kind != CONTINUE:
                return None if signal.kind == BREAK else signal
        self._forget(site, body)
        signal = None if orelse is None else orelse()
        self._forget(site, body)
        return signal

    def returned(self, signal):
        assert signal.kind == RETURN
        return signal.value


def defined(source, *, registers=True, **names):
    """The globals after running a text, which is where `linecache` can find it."""
    filename = f"<text {next(_serials)}>"
    if registers:
        linecache.cache[filename] = len(source), None, source.splitlines(True), filename
    scope = {"__name__": "text", "__builtins__": dict(vars(builtins)), **names}
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):  # For jumps out of a `finally`.
        exec(compile(source, filename, "exec", dont_inherit=True), scope)
    return scope


def rewrite_all(scope, flow):
    """In place: each function among the globals that `defined` gave, and each method of a class there."""
    scope["__builtins__"][FLOW] = flow
    members = [member for kind in scope.values() if isinstance(kind, type) for member in vars(kind).values()]
    for function in {f for f in (*scope.values(), *members) if type(f) is FunctionType and f.__globals__ is scope}:
        function.__code__ = rewriter.rewritten(function.__code__)
    return scope
