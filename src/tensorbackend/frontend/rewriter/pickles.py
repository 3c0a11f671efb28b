"""The sources that go along with a function that is pickled by value, to a process that may not have its file."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from tensorbackend.frontend.bytecode import has_control_flow, with_nested
from tensorbackend.frontend.rewriter import text
from tensorbackend.frontend.rewriter.sources import source_of


def sources_for(function: Any) -> tuple[tuple[CodeType, str], ...]:
    """Arguments for `register`: for `function`, and the helpers and methods that it names."""
    found: dict[CodeType, str] = {}
    seen: dict[int, Any] = {}
    pending = [function]
    while pending:
        if id(obj := pending.pop()) in seen:
            continue
        seen[id(obj)] = obj
        pending += _parts(obj)
        if type(obj) is FunctionType and not _is_importable(obj):
            code = obj.__code__
            if (has_control_flow(code) or text.is_needed(code)) and (source := source_of(code)) is not None:
                found[code] = source
    return tuple(found.items())


def _parts(obj: Any) -> Iterator[Any]:
    """What may lead to more functions. Containers are not searched, since they may be large."""
    kind = type(obj)
    if kind is FunctionType:
        if not _is_importable(obj):
            scope = obj.__globals__
            yield from (scope[name] for part in with_nested(obj.__code__) for name in part.co_names if name in scope)
            yield from (*(obj.__defaults__ or ()), *(obj.__kwdefaults__ or {}).values())
            for cell in obj.__closure__ or ():
                with suppress(ValueError):
                    yield cell.cell_contents
    elif kind is partial:
        yield from (obj.func, *obj.args, *obj.keywords.values())
    elif kind is MethodType:
        yield from (obj.__func__, obj.__self__)
    elif kind in (staticmethod, classmethod):
        yield obj.__func__
    elif kind is property:
        yield from (obj.fget, obj.fset)
    elif issubclass(kind, type):
        if not _is_importable(obj):
            yield from (*obj.__bases__, *vars(obj).values())
    else:
        yield kind
        with suppress(AttributeError):
            yield object.__getattribute__(obj, "__wrapped__")


def _is_importable(obj: Any) -> bool:
    """If so it is pickled by its name, and the other process has the file."""
    if obj.__module__ == "builtins":
        return True
    found: Any = None if obj.__module__ == "__main__" else sys.modules.get(obj.__module__)
    for name in obj.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found is obj
