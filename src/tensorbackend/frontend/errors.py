"""The user's own exception classes. Python raises and catches no shadow, so traced code holds the real ones."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

from tensorbackend.frontend import calls, trust
from tensorbackend.frontend.objects import Member, bound, of_class
from tensorbackend.frontend.watch import same

if TYPE_CHECKING:
    from tensorbackend.frontend.capture import Capture


def is_watched(capture: Capture, obj: Any) -> bool:
    is_error = issubclass(type(obj), type) and issubclass(obj, BaseException)
    return is_error and capture.watch.is_kept and not capture.is_library(obj.__module__)


def constructor(capture: Capture, kind: Any) -> Callable[..., BaseException] | None:
    """One that follows the class's own `__init__`. Its other methods may read only what `watch_data` watches."""

    def make(*args: Any, **kwargs: Any) -> BaseException:
        if unseen := [name for name, value in _named(kind) if not _is_lasting(value)]:
            capture.not_repeatable(f"cannot follow the methods of the exception {kind.__name__}, which use {unseen[0]}")
        if "__init__" not in methods:
            return kind(*args, **kwargs)
        error = kind.__new__(kind, *args, **kwargs)
        bound(capture, kind, "__init__", Member.FUNCTION, error)(*args, **kwargs)
        return error

    return make if (methods := trust.own_methods(kind)) else None


def _named(kind: type) -> Iterator[tuple[str, Any]]:
    """The globals and closure variables of the methods that are not followed."""
    for name, member in trust.own_methods(kind).items():
        if name != "__init__":
            found = inspect.getclosurevars(trust.function_of(member))
            yield from {**found.globals, **found.nonlocals}.items()


def _is_lasting(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return trust.is_trusted(value.__name__)
    return trust.is_value(value) or (isinstance(value, type) and issubclass(value, BaseException))


def watch_data(capture: Capture, kind: type) -> None:
    """Its instances give its class attributes as they are."""
    watch = capture.watch
    if data := watch.ask(lambda: _data(kind)):
        place = watch.fixed(kind, f"an attribute of {kind.__name__}")
        watch.demand(place, f"{watch.constant(same)}({watch.constant(_data)}({{0}}), {watch.constant(data)})")


def _data(kind: type) -> list[tuple[str, Any]]:
    members = [item for base in kind.__mro__ if trust.is_python(base) for item in vars(base).items()]
    return [(name, value) for name, value in (*members, *_named(kind)) if name[:2] != "__" and trust.is_value(value)]


class Attributes:
    """Stands for such a class before a dot."""

    def __init__(self, capture: Capture, kind: type) -> None:
        object.__setattr__(self, "_of", (capture, kind))

    def __getattribute__(self, name: str) -> Any:
        capture, kind = object.__getattribute__(self, "_of")
        if name[:2] != "__":
            return _outside(self, getattr, name)
        return of_class(capture, kind, name) if name in trust.own_methods(kind) else getattr(kind, name)

    def __setattr__(self, name: str, value: Any) -> None:
        _outside(self, setattr, name, value)

    def __delattr__(self, name: str) -> None:
        _outside(self, delattr, name)


def _outside(attributes: Attributes, function: Callable[..., Any], name: str, *rest: Any) -> Any:
    capture, kind = object.__getattribute__(attributes, "_of")
    return calls.outside(capture, calls.Call(function, (kind, name, *rest), {}, f"{kind.__name__}.{name}", holds=True))
