"""Shadows of classes, and `super()`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from types import (
    FrameType,
    FunctionType,
    SimpleNamespace,
)
from typing import TYPE_CHECKING, Any, Protocol

from tensorbackend.frontend import calls, following, trust
from tensorbackend.frontend.objects import DESCRIPTIVE, Member, Object, bound, is_record, lookup, member_of
from tensorbackend.frontend.shadows import new_shadow
from tensorbackend.frontend.trust import is_python
from tensorbackend.frontend.watch import MISSING, Place
from tensorbackend.tracing.array import FUNCTIONS
from tensorbackend.tracing.nested import is_bunch, is_tuple, state_of
from tensorbackend.tracing.trace import refuse

if TYPE_CHECKING:
    from tensorbackend.frontend.capture import Capture


class Class(Object):
    is_instance = False

    def __init__(self, capture: Capture, real: type, place: Place) -> None:
        super().__init__(capture, type(real), place)
        self.real = real
        self._is_foreign = capture.is_library(real.__module__)

    def get(self, shadow: Any, name: str, frame: FrameType) -> Any:
        if name in (*DESCRIPTIVE, "__name__", "__qualname__", "__module__"):
            return getattr(self.real, name)
        return super().get(shadow, name, frame)

    def attribute(self, shadow: Any, name: str) -> Any:
        assert self.place is not None
        if name not in self._read:
            if name == "__new__" and self.real.__new__ is object.__new__:
                return bare_instance
            self._read[name] = self.capture.shadow(self.capture.watch.attribute(self.place, name))
        return self._read[name]

    def set(self, shadow: Any, name: str, value: Any) -> None:
        # Instances and subclasses see it, so all that was read has to be read again.
        self._outside(*((delattr, shadow, name) if value is MISSING else (setattr, shadow, name, value)), holds=True)

    def special(self, shadow: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name == "__instancecheck__" and Protocol in self.real.__bases__:
            return isinstance(args[0], self.real)  # It may go by the attributes of the instance.
        if name == "__instancecheck__":
            return issubclass(args[0].__class__ if state_of(args[0]) is None else state_of(args[0]).kind, self.real)
        if name == "__subclasscheck__":
            return issubclass(real_class(args[0]), self.real)
        if name == "__getitem__" and not hasattr(self.kind, name):
            return shadow  # Its parameters are for type checkers.
        if name != "__call__":
            return super().special(shadow, name, args, kwargs)
        call = calls.Call(shadow, args, kwargs, trust.full_name(self.real))
        if (is_tuple(self.real) or is_bunch(self.real)) and "__new__" not in trust.own_methods(self.real):
            return self.capture.twin(self.real)(*args, **kwargs)
        if self._has_own_new() and self.capture.objection(call) is not None:
            make = partial(self._construct_by_new, shadow, args, kwargs)
            return following.follow(self.capture, call, make) if self.is_foreign else make()
        if not self._is_simply_made() or trust.is_standard(self.real.__module__):
            return calls.outside(self.capture, call)
        if not self.is_foreign or (trust.scipy_name(lookup(self.real.__mro__, "__init__")[1]) or "") in FUNCTIONS:
            return self._construct(args, kwargs)
        return following.follow(self.capture, call, lambda: self._construct(args, kwargs))

    def as_base(self) -> type:
        if self.capture.watch.is_kept:
            raise refuse(f"cannot follow a class that derives from {self.real.__name__} inside the function")
        return self.real

    def _is_simply_made(self) -> bool:
        """Whether an instance is a bare object that `__init__` fills in, and has no `__del__`."""
        real = self.real
        is_bare = real.__new__ is object.__new__ and type(real).__call__ is type.__call__
        return is_bare and is_record(real) and not hasattr(real, "__del__") and not inspect.isabstract(real)

    def _has_own_new(self) -> bool:
        real = self.real
        is_python_code = type(real.__new__) is FunctionType and not trust.is_standard(trust.home_of(real.__new__))
        return is_python_code and type(real).__call__ is type.__call__ and is_record(real)

    def _construct_by_new(self, shadow: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        made = self.attribute(shadow, "__new__")(shadow, *args, **kwargs)
        if (state := state_of(made)) is not None and issubclass(state.kind, self.real):
            member, owner = state.member("__init__")
            if owner is not object:
                bound(self.capture, state.kind, "__init__", member, made)(*args, **kwargs)
        return made

    def _construct(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        shadow = new_shadow(state := Object(self.capture, self.real, None))
        member, owner = state.member("__init__")
        if owner is object:
            self.real(*args, **kwargs)  # It takes no arguments, and says so.
        else:
            bound(self.capture, self.real, "__init__", member, shadow)(*args, **kwargs)
        return shadow


def bare_instance(kind: Any) -> Any:
    """`object.__new__`, which would make an instance of a class's shadow itself."""
    if (state := state_of(kind)) is None:
        return object.__new__(kind)
    if state.capture.plain is None and is_record(state.real) and not hasattr(state.real, "__del__"):
        return new_shadow(Object(state.capture, state.real, None))
    return calls.outside(state.capture, calls.Call(object.__new__, (kind,), {}, "object.__new__"))


def _set_past_hooks(obj: Any, name: str, value: Any = MISSING) -> None:
    """`object.__setattr__` or `object.__delattr__`, which would miss the properties of what a shadow stands for."""
    if type(state := state_of(obj)) is Object and state.capture.plain is None:
        state.set_past_hooks(obj, name, value)
    else:
        object.__delattr__(obj, name) if value is MISSING else object.__setattr__(obj, name, value)


OBJECT = SimpleNamespace(__new__=bare_instance, __setattr__=_set_past_hooks, __delattr__=_set_past_hooks)
"""What traced code fetches these methods of `object` from."""


def real_class(kind: Any) -> Any:
    state = state_of(kind)
    return kind if state is None else state.real


def twin_of(capture: Capture, kind: type) -> type:
    """A subclass of a named tuple whose methods are followed. Its instances must be true tuples, so are no shadows."""

    def forward(name: str) -> Callable[..., Any]:
        return lambda self: bound(
            capture, kind, name, capture.watch.ask(lambda: member_of(kind.__mro__, name))[0], self
        )

    names = [name for name in trust.own_methods(kind) if name != "__new__"]
    if is_bunch(kind):  # A library's have methods too, such as `confidence_interval`.
        names += [name for name in dir(kind) if name[0] != "_" and inspect.isfunction(getattr(kind, name))]
    members: dict[str, Any] = {name: property(forward(name)) for name in names}
    return type(kind.__name__, (kind,), {**members, "__slots__": (), "__module__": kind.__module__})


class Super:
    """What `super()` gives in a method that is followed."""

    def __init__(self, capture: Capture, after: type, instance: Any) -> None:
        self._state = capture, after, instance

    def __getattribute__(self, name: str) -> Any:
        capture, after, instance = object.__getattribute__(self, "_state")
        state = state_of(instance)
        if capture.plain is not None:
            return getattr(capture.plain.call(super, after, instance), name)
        own = capture.twins.get(type(instance), type(instance))
        kind = own if state is None else state.real if isinstance(state, Class) else state.kind
        bases = kind.__mro__[kind.__mro__.index(after) + 1 :]
        member, owner = capture.watch.ask(lambda: member_of(bases, name))
        if member is Member.ABSENT:
            raise AttributeError(f"'super' object has no attribute {name!r}")
        if owner is object and name == "__new__":
            return bare_instance
        if owner is object and name in ("__setattr__", "__delattr__") and type(state) is Object:
            return partial(state.set_past_hooks, instance)
        if (owner is object and not isinstance(state, Class)) or (state is None and not is_python(owner)):
            return vars(owner)[name].__get__(instance)
        return bound(capture, kind, name, member, instance, after)
