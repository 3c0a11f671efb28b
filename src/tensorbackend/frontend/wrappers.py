"""What the functions that take a function and return one share."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import MethodType
from typing import Any, ParamSpec, TypeVar

from tensorbackend.errors import DTypeError

P = ParamSpec("P")
R = TypeVar("R")
"""The parameters and the result of a function that is wrapped."""


INNER_JIT: ContextVar[Callable[..., Any] | None] = ContextVar("tensorbackend.inner_jit", default=None)
"""While `jit` runs a function as plain Python: calls a gradient inside it, compiled by itself."""


class Wrapper:
    """Passes for `f`: it has its name, binds as a method, and pickles if `f` does or if it has taken its place."""

    __name__: str
    __qualname__: str

    def __init__(self, f: Callable[..., Any]) -> None:
        require_callable(f)
        functools.update_wrapper(self, f, updated=())  # type: ignore[arg-type]
        self._f = f

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)  # type: ignore[arg-type]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return name_taken_by(self) or super().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {getattr(self, '__qualname__', self._f)}>"


def require_callable(f: Any) -> None:
    if not callable(f):
        raise DTypeError(f"expected a function, but got a {type(f).__name__}")


def name_taken_by(wrapper: Any) -> str | None:
    """A decorator's result takes its function's name: it can be pickled by that name, and the function cannot."""
    name = getattr(wrapper, "__qualname__", "")
    found: Any = sys.modules.get(wrapper.__module__)
    for part in name.split("."):
        found = getattr(found, part, None)
    return name if found is wrapper and (wrapper.__module__ != "__main__" or not is_pickling_by_value()) else None


def is_pickling_by_value() -> bool:
    """Whether cloudpickle is at work, which sends what `__main__` defines by value."""
    frame: Any = sys._getframe()
    while frame is not None and "cloudpickle" not in frame.f_globals.get("__name__", ""):
        frame = frame.f_back
    return frame is not None
