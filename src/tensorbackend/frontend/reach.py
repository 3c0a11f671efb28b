"""Whether an outside call could compute with a differentiated value that the function has stored somewhere."""

from __future__ import annotations

import gc
import sys
from collections.abc import Hashable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorbackend.frontend import calls, trust
from tensorbackend.frontend.bytecode import with_nested
from tensorbackend.frontend.functions import builtins_of
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.nested import state_of
from tensorbackend.tracing.symint import SymInt

if TYPE_CHECKING:
    from tensorbackend.frontend.capture import Capture


def reaches_derivative(capture: Capture, call: calls.Call) -> bool:
    """The search goes through the real objects that the callee gets, and the globals that the user's code names."""
    if not (marks := set(_marks(capture))):
        return False
    watch, search = capture.watch, _Search(capture, marks)
    for leaf in calls.reached(call):
        if (state := state_of(leaf)) is not None and state.place is not None:
            search.waiting.append(watch.value(state.place))
        elif (found := builtins_of(leaf)) is not None and found.capture is capture:
            search.add_globals(watch.value(found.real), leaf.__code__)
    return search.finds_mark()


def holds_derivative(capture: Capture, obj: Any) -> bool:
    """Whether an object that is no array or container has a differentiated value among its attributes."""
    if not capture.is_differentiating or callable(obj) or type(obj) is SymInt or trust.is_value(obj):
        return False
    if state_of(obj) is not None:
        call = calls.Call(None, (obj,), {}, "")
        is_instance = getattr(state_of(obj), "is_instance", False)
        return is_instance and (_holds_derivative(obj) or capture.watch.ask(lambda: reaches_derivative(capture, call)))
    # One that a library has made by itself holds our arrays as they are.
    search = _Search(capture, set())
    search.waiting.append(obj)
    return search.finds_mark()


def _marks(capture: Capture) -> Iterator[Hashable]:
    """The ids of the real objects that hold such a value, or are about to. A global's comes with its name."""
    value = capture.watch.value
    for leaf in capture.leaves:
        if leaf.storage is not None and leaf.storage.value.has_derivative:
            yield id(_owner(value(leaf.place)))
    for origin in capture.origins.values():
        if type(origin.shadow) is Array:
            if origin.shadow._storage.value.has_derivative:
                yield id(_owner(value(origin.place)))
        elif (state := state_of(origin.shadow)) is not None and _holds_derivative(state.pending(origin.shadow)):
            yield (real := id(value(origin.place)))
            stored = getattr(state, "stored", {})
            yield from ((real, name) for name, item in stored.items() if _holds_derivative(item))


def _holds_derivative(tree: Any) -> bool:
    leaves = calls.handed(calls.Call(None, (tree,), {}, ""))
    return any(type(x) is Array and x._storage.value.has_derivative for x in leaves)


def _owner(obj: Any) -> Any:
    """Of an array's memory."""
    while issubclass(type(obj), np.ndarray) and obj.base is not None:
        obj = obj.base
    return obj


class _Search:
    def __init__(self, capture: Capture, marks: set[Hashable]) -> None:
        self.waiting: list[Any] = []
        self._is_library, self._marks, self._is_found = capture.is_library, marks, False

    def add_globals(self, scope: dict[str, Any], code: CodeType) -> None:
        names = {name for part in with_nested(code) for name in part.co_names}
        modules = [found for name in names if type(found := scope.get(name)) is ModuleType]
        for entries in (scope, *(vars(module) for module in modules if not self._is_library(module.__name__))):
            self._is_found |= any((id(entries), name) in self._marks for name in names)
            self.waiting += map(entries.get, names)

    def finds_mark(self) -> bool:
        seen: dict[int, Any] = {}
        while self.waiting and not self._is_found:
            if id(obj := self.waiting.pop()) not in seen and not _is_scope(obj):
                seen[id(obj)] = obj
                self._is_found = id(_owner(obj)) in self._marks or (type(obj) is Array and _holds_derivative(obj))
                self._add_parts(obj)
        return self._is_found

    def _add_parts(self, obj: Any) -> None:
        kind = type(obj)
        if kind is FunctionType:
            self.waiting += [obj.__closure__, obj.__defaults__, obj.__kwdefaults__, vars(obj)]
            if not self._is_library(trust.home_of(obj)):
                self.add_globals(obj.__globals__, obj.__code__)
        elif str(kind.__module__).startswith("tensorbackend"):
            self.waiting.append(None if state_of(obj) or kind is Array else getattr(obj, "__wrapped__", None))
        elif not issubclass(kind, type):
            self.waiting += gc.get_referents(obj)
        elif not self._is_library(trust.home_of(obj)):
            self.waiting += [*vars(obj).values(), *obj.__bases__]


def _is_scope(obj: Any) -> bool:
    """Everything can be reached from those."""
    if type(obj) is dict and type(name := obj.get("__name__")) is str:
        return "__builtins__" in obj or name in sys.modules
    return issubclass(type(obj), ModuleType | FrameType)
