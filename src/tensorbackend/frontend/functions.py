"""Functions rebuilt over globals and closures that hold shadows."""

from __future__ import annotations

import builtins
import sys
from operator import attrgetter
from types import CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorbackend.frontend import rewriter
from tensorbackend.frontend.bytecode import compares_identity, deletes_globals, singletons_tested
from tensorbackend.frontend.containers import Stores
from tensorbackend.frontend.mirrors import contents
from tensorbackend.frontend.watch import MISSING, Place
from tensorbackend.tracing.nested import are_identical, state_of
from tensorbackend.tracing.trace import refuse

if TYPE_CHECKING:
    from tensorbackend.frontend.capture import Capture
    from tensorbackend.frontend.results import Results


class Builtins(dict[str, Any]):
    """Where a rebuilt function finds a name that it has not assigned: in its real globals, or else the real builtins.

    Python stores a global straight into the dict, so that dict holds nothing else.
    """

    def __init__(self, capture: Capture, entries: Any, real: Place, name: str) -> None:
        super().__init__(capture.hooks, __import__=self._import)
        self.capture, self.entries, self.real, self.name = capture, entries, real, name

    def __missing__(self, name: str) -> Any:
        capture, frame = self.capture, sys._getframe(1)
        if capture.plain is not None:
            return capture.plain.find_global(state_of(self.entries).real, name, frame)
        value = state_of(self.entries).item(name, f"the global {name}")
        if value is MISSING:
            route = f"builtins.{name}"
            value = state_of(capture.builtins).item(name, f"the builtin {name}", route)
        if value is MISSING:
            raise KeyError(name)
        return capture.fetched(value, frame)

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        module: ModuleType = builtins.__import__(
            name, vars(sys.modules[self.name]) if level else None, None, fromlist, level
        )
        return self.capture.root(module) if self.capture.plain is None else self.capture.plain.wrapped(module)


class _Parts(NamedTuple):
    code: CodeType
    scope: dict[str, Any] | None
    """Its globals, if every call will have these."""
    module: str
    names: dict[str, Any]
    defaults: list[str]


def rebuild(capture: Capture, place: Place) -> FunctionType:
    """The function at `place`, over shadows. Another with the same code and globals serves a later call as well."""
    watch = capture.watch
    parts = watch.look(place, lambda function: _parts_of(function, capture.serves_copies))
    code, qualified = parts.code, parts.names["__qualname__"]
    if deletes_globals(code) and watch.is_kept:
        raise refuse(f"cannot follow {qualified}, which deletes a global")
    watch.demand(place, f"{{0}}.__code__ {'==' if capture.serves_copies else 'is'} {watch.constant(code)}")
    label = f"the module {parts.module}"
    if parts.scope is None:
        entries = capture.shadow(watch.member(place, ".__globals__", label))
        watch.demand(place, f"{{0}}.__globals__.get('__name__') == {watch.constant(parts.module)}")
    else:
        entries = capture.root(parts.scope, label)
        if not place.is_fixed:
            watch.demand(place, f"{{0}}.__globals__ is {watch.constant(parts.scope)}")
    capture.compares_identity |= compares_identity(code)
    if not rewriter.has_source(code):
        capture.flow.note_unseen_tests(singletons_tested(code))

    # The closure may hold the function itself, so its cells are read last.
    holders = [
        watch.member(place, f".__closure__[{position}]", f"the variable {name}")
        for position, name in enumerate(code.co_freevars)
    ]
    cells = [capture.cell(holder) for holder in holders]
    followed = rewriter.rewritten(code, with_text=capture.defers_text or capture.trace.is_single_use)
    rebuilt = FunctionType(followed, _scope(capture, entries, parts.module), None, None, tuple(c for c, _ in cells))
    for name, value in parts.names.items():
        setattr(rebuilt, name, value)
    settings = capture.origins[id(capture.remember(rebuilt, place))].settings or {}
    for _, mirror in cells:
        if mirror is not None:
            mirror.pull(capture)
    capture.mirror(vars(rebuilt), watch.member(place, ".__dict__", qualified)).pull(capture)
    for name in parts.defaults:
        found = watch.member(place, f".{name}", f"the defaults of {qualified}")
        defaults = capture.shadow(found)
        setattr(rebuilt, name, defaults if type(defaults) is tuple else dict(defaults))
    settings.update(settings_of(rebuilt))
    return rebuilt


def _parts_of(function: FunctionType, serves_copies: bool) -> _Parts:
    scope = function.__globals__
    module = scope.get("__name__") or ""
    is_shared = not serves_copies or getattr(sys.modules.get(module), "__dict__", None) is scope
    names = {name: getattr(function, name) for name in ("__name__", "__qualname__", "__doc__", "__module__")}
    defaults = [name for name in ("__defaults__", "__kwdefaults__") if getattr(function, name) is not None]
    return _Parts(function.__code__, scope if is_shared else None, module, names, defaults)


def _scope(capture: Capture, entries: Any, module: str) -> Stores:
    state = state_of(entries)
    if not state.stored.given:
        state.stored.given = {"__name__": module, "__builtins__": Builtins(capture, entries, state.place, module)}
        state.stored.update(state.stored.given)
        state.stored.is_users = not capture.is_library(module)
        capture.scopes.append(state.stored)
    return state.stored


def builtins_of(function: Any) -> Builtins | None:
    """If `function` was rebuilt, or defined by one that was."""
    is_followed = type(function) is FunctionType and type(function.__globals__) is Stores
    return function.__globals__.given["__builtins__"] if is_followed else None


def real_function(code: CodeType, scope: dict[str, Any], closure: tuple[Any, ...], *members: Any) -> FunctionType:
    """One like a function that traced code defined. `members` are as `members_of` gives them."""
    function = FunctionType(rewriter.original(code), scope, None, None, closure)
    for name, value in zip(_MEMBERS, members, strict=True):
        setattr(function, name, value)
    return function


_MEMBERS = ("__name__", "__qualname__", "__doc__", "__module__", "__defaults__", "__kwdefaults__", "__dict__")
_SETTINGS = attrgetter(*_MEMBERS[:-1])


def members_of(function: FunctionType) -> list[Any]:
    return [getattr(function, name) for name in _MEMBERS]


def settings_of(function: FunctionType) -> dict[str, Any]:
    """Its members other than its dict, which has a mirror."""
    settings = dict(zip(_MEMBERS, _SETTINGS(function), strict=False))
    if (keywords := function.__kwdefaults__) is not None:
        settings["__kwdefaults__"] = dict(keywords)
    return settings


def push_settings(function: FunctionType, agreed: dict[str, Any], place: Place, results: Results) -> None:
    """Have the real function, which is at `place`, changed as ours was."""
    for name, value in settings_of(function).items():
        old = agreed[name]
        if value is not old and not (type(value) is type(old) is dict and are_identical(*map(contents, (value, old)))):
            results.store(place, setattr, name, value)
            agreed[name] = value
