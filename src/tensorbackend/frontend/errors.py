"""The user's own exception classes. Python raises and catches no shadow, so traced code holds the real ones."""

from __future__ import annotations

from collections.abc import Callable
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
    """One that follows the class's own `__init__`, if it has one."""

    def make(*args: Any, **kwargs: Any) -> BaseException:
        error = kind.__new__(kind, *args, **kwargs)
        bound(capture, kind, "__init__", Member.FUNCTION, error)(*args, **kwargs)
        return error

    return make if "__init__" in trust.own_methods(kind) else None


def watch_data(capture: Capture, kind: type) -> None:
    """Its instances give its class attributes as they are."""
    watch = capture.watch
    if data := watch.ask(lambda: _data(kind)):
        place = watch.fixed(kind, f"an attribute of {kind.__name__}")
        watch.demand(place, f"{watch.constant(same)}({watch.constant(_data)}({{0}}), {watch.constant(data)})")


def _data(kind: type) -> list[tuple[str, Any]]:
    members = [item for base in kind.__mro__ if trust.is_python(base) for item in vars(base).items()]
    return [(name, value) for name, value in members if name[:2] != "__" and trust.is_value(value)]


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
