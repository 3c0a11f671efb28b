"""Shadows of the user's objects and modules. Attributes are read, and so watched, only as they are used."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from functools import cached_property
from types import BuiltinFunctionType, FunctionType, MethodType, MethodWrapperType, ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from tensorbackend.capture.changes import Assignment, assign
from tensorbackend.capture.watch import MISSING, Place
from tensorbackend.tracing.trace import refuse

if TYPE_CHECKING:
    from tensorbackend.capture.shadows import Capture

_NOT_FORWARDED = frozenset(
    {"__init__", "__new__", "__del__", "__getattr__", "__getattribute__", "__setattr__", "__delattr__"}
    | {"__init_subclass__", "__class_getitem__", "__set_name__", "__post_init__"}
)
_DESCRIPTIVE = ("__class__", "__dataclass_fields__", "__array_ufunc__", "__array_priority__", "__match_args__")


def can_shadow(obj: Any) -> bool:
    """Whether all of the object's state is in its attributes."""
    bases = type(obj).__mro__[:-1]
    return isinstance(obj, ModuleType) or all(base is SimpleNamespace or _is_python(base) for base in bases)


def state_of(obj: Any) -> dict[str, Any]:
    """The attributes of an object, whether in its dict or in slots."""
    state: Any = object.__getstate__(obj)
    return {
        name: value for part in (state if isinstance(state, tuple) else [state]) for name, value in (part or {}).items()
    }


def can_construct(kind: type) -> bool:
    """Whether an instance is a bare object that `__init__` fills in by plain assignment."""
    is_plain = kind.__new__ is object.__new__ and kind.__setattr__ is object.__setattr__
    return is_plain and type(kind).__call__ is type.__call__ and all(map(_is_python, kind.__mro__[:-1]))


def construct(capture: Capture, kind: type, /, *args: Any, **kwargs: Any) -> Any:
    """A new instance of a class of the user's, behind a shadow so that its methods are rebuilt."""
    made: Any = object.__new__(kind)
    attributes = OwnAttributes(capture, made, capture.watch.fixed(kind, kind.__name__))
    shadow = capture.remember(attributes.shadow, made, None)
    capture.made[id(shadow)] = made
    initialise = attributes._on_class("__init__")
    if isinstance(initialise, FunctionType):
        capture.root(initialise)(shadow, *args, **kwargs)
    else:
        kind(*args, **kwargs)  # It takes no arguments, and says so.
    return shadow


def _is_python(kind: type) -> bool:
    return bool(kind.__flags__ & (1 << 9)) and not kind.__flags__ & (1 << 8)  # A heap type that is not immutable.


class Attributes:
    """What the traced code has read from one object and written to it."""

    def __init__(self, capture: Capture, real: Any, place: Place) -> None:
        self.capture, self.real, self.place = capture, real, place
        self._read: dict[str, Any] = {}
        self._written: dict[str, Any] = {}
        self.shadow = _shadow_class(self)()

    def get(self, name: str) -> Any:
        capture, real = self.capture, self.real
        if name in _DESCRIPTIVE or not capture.trace.open:
            return getattr(real, name)
        if isinstance(found := self._on_class(name), property) and found.fget is not None:
            return capture.root(found.fget)(self.shadow)
        if name in self._read.get("__dict__", ()) and not isinstance(real, type):
            return self._read["__dict__"][name]  # It may have been assigned that way.
        if name not in self._written and name not in self._read:
            self._read[name] = self._fetch(name)
        value = self._written[name] if name in self._written else self._read[name]
        if value is MISSING:
            raise AttributeError(f"{type(real).__name__!r} object has no attribute {name!r}")
        return value

    def set(self, name: str, value: Any) -> None:
        if not self.capture.trace.open:
            return setattr(self.real, name, value)
        found = self._on_class(name)
        if isinstance(found, property) and found.fset is not None and value is not MISSING:
            return self.capture.root(found.fset)(self.shadow, value)
        is_plain = not isinstance(self._on_class("__setattr__"), FunctionType) and "__dict__" not in self._read
        if not is_plain or (hasattr(type(found), "__set__") and not inspect.ismemberdescriptor(found)):
            raise refuse(f"cannot follow this assignment to {self.place.label}.{name}")
        self._written[name] = value

    def changes(self) -> Iterator[Assignment]:
        for name, value in self._written.items():
            yield Assignment("attribute", self.place.name, self.real, name, value)

    def _on_class(self, name: str) -> Any:
        return next((vars(base)[name] for base in type(self.real).__mro__ if name in vars(base)), None)

    def _fetch(self, name: str) -> Any:
        watch, label = self.capture.watch, f"{self.place.label}.{name}"
        value = getattr(self.real, name, MISSING)
        is_own_builtin = isinstance(value, BuiltinFunctionType | MethodWrapperType) and value.__self__ is self.real
        if (is_own_builtin and not isinstance(self.real, ModuleType)) or (name == "__dict__" and self._written):
            raise refuse(f"cannot follow {label}")
        place = watch.read(f"getattr({self.place.name}, {name!r}, MISSING)", label, is_argument=self.place.is_argument)
        return self.capture.shadow(value, place)


class OwnAttributes(Attributes):
    """Of an object made while tracing. Only what it gets from its class, which is at `place`, is watched."""

    def get(self, name: str) -> Any:
        found = self._on_class(name)
        if name == "__dict__" or name in getattr(self.real, "__dict__", ()) or inspect.ismemberdescriptor(found):
            return getattr(self.real, name)
        return super().get(name)

    def set(self, name: str, value: Any) -> None:
        super().set(name, value)
        if name in self._written and self._written.pop(name) is value:
            assign("attribute", self.real, name, value)

    def _fetch(self, name: str) -> Any:
        capture, found = self.capture, self._on_class(name)
        if isinstance(found, cached_property):
            setattr(self.real, name, value := capture.root(found.func)(self.shadow))
            return value
        if isinstance(self._on_class("__getattr__"), FunctionType) and found is None:
            raise refuse(f"cannot follow {self.place.label}.{name}")
        place = capture.watch.read(f"getattr({self.place.name}, {name!r}, MISSING)", f"{self.place.label}.{name}")
        value = capture.shadow(getattr(type(self.real), name, MISSING), place)
        return MethodType(value, self.shadow) if isinstance(found, FunctionType) else value


def _shadow_class(attributes: Attributes) -> type:
    """Python looks operators up on the class, so each shadow has one with those of the real class."""
    kind, capture = type(attributes.real), attributes.capture

    def forward(function: FunctionType) -> Any:
        return lambda self, *args, **kwargs: capture.root(function)(self, *args, **kwargs)

    members: dict[str, Any] = {"__slots__": (), "__module__": __name__}
    for base in reversed(kind.__mro__):
        for name, member in vars(base).items():
            if name.startswith("__") and name not in _NOT_FORWARDED and isinstance(member, FunctionType):
                members[name] = forward(member)
            elif name in _DESCRIPTIVE and base is not object:
                members[name] = member
    members["__getattribute__"] = lambda _, name: capture.fetched(attributes.get(name), sys._getframe(1))
    members["__setattr__"] = lambda _, name, value: attributes.set(name, value)
    members["__delattr__"] = lambda _, name: attributes.set(name, MISSING)
    return type(kind.__name__, (), members)


class Super:
    """What `super()` gives in a rebuilt method: the parent's methods, rebuilt too."""

    def __init__(self, capture: Capture, kind: type, instance: Any) -> None:
        self._state = capture, super(kind, instance), instance

    def __getattribute__(self, name: str) -> Any:
        capture, parent, instance = object.__getattribute__(self, "_state")
        value = getattr(parent, name)
        is_method = inspect.ismethod(value) and value.__self__ is instance
        return capture.root(value.__func__).__get__(instance) if is_method else value
