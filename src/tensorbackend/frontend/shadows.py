"""The objects that traced code holds in the place of real ones. Each passes all that is done to it on to its state."""

from __future__ import annotations

import copy
import math
import operator
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from types import FrameType, MethodType
from typing import TYPE_CHECKING, Any

from tensorbackend.frontend.trust import is_python
from tensorbackend.frontend.watch import MISSING, Place
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.nested import Shadow, state_of
from tensorbackend.tracing.symint import SymInt

if TYPE_CHECKING:
    from tensorbackend.frontend.capture import Capture
    from tensorbackend.frontend.results import Results


def _method(name: str) -> Callable[..., Any]:
    return lambda obj, /, *args, **kwargs: getattr(type(obj), name)(obj, *args, **kwargs)


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda obj, other: function(other, obj)


_ARITHMETIC = (
    "add",
    "sub",
    "mul",
    "matmul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "lshift",
    "rshift",
    "and",
    "or",
    "xor",
)
_REFLECTED = {f"__r{name}__": _reflected(getattr(operator, f"__{name}__")) for name in _ARITHMETIC}

OPERATORS: dict[str, Callable[..., Any]] = {
    **{f"__{prefix}{name}__": getattr(operator, f"__{prefix}{name}__") for name in _ARITHMETIC for prefix in ("", "i")},
    **{f"__{name}__": getattr(operator, name) for name in ("lt", "le", "eq", "ne", "gt", "ge", "neg", "pos", "invert")},
    **{f"__{name}__": getattr(operator, name) for name in ("getitem", "setitem", "delitem", "contains", "index")},
    **{f"__{f.__name__}__": f for f in (abs, bool, int, float, complex, str, repr, format, bytes, hash, round, pow)},
    **{f"__{f.__name__}__": f for f in (len, dir, iter, next, reversed, divmod, math.floor, math.ceil, math.trunc)},
    **{name: _method(name) for name in ("__enter__", "__exit__", "__array__")},
    **_REFLECTED,
    "__rdivmod__": _reflected(divmod),
    "__call__": operator.call,
    "__fspath__": os.fspath,
    "__copy__": copy.copy,
    "__array_ufunc__": lambda obj, ufunc, method, /, *args, **kwargs: getattr(ufunc, method)(*args, **kwargs),
    "__array_function__": lambda obj, function, types, args, kwargs: function(*args, **kwargs),
}
"""For each special method, how to ask that of a real object."""


class NotReal(Exception):
    """A shadow holds values of a body that is over, which nothing can use any more."""


class State:
    """What is known of one object, and what has been done to it. It never holds its shadow, which it is handed."""

    def __init__(self, capture: Capture, kind: type, place: Place | None) -> None:
        self.capture, self.kind = capture, kind
        self.place = place
        """None for an object that was made while tracing, until it is made for real."""

    @property
    def is_foreign(self) -> bool:
        """Whether only code that is outside can make sense of the object."""
        return True

    def get(self, shadow: Any, name: str, frame: FrameType) -> Any:
        """An attribute, which `frame` is loading."""
        raise NotImplementedError

    def set(self, shadow: Any, name: str, value: Any) -> None:
        """MISSING deletes."""
        raise NotImplementedError

    def operate(self, shadow: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """A special method."""
        raise NotImplementedError

    def opened(self, shadow: Any) -> Any:
        """A plain copy of a list or a dict; otherwise the shadow."""
        return shadow

    def pending(self, shadow: Any) -> list[Any]:
        """What has been stored in the shadow, and not yet in the real object."""
        return []

    def containers(self, shadow: Any) -> list[tuple[Any, Callable[[Any], Any] | None, dict[Any, Any]]]:
        """The dicts and lists that hold what traced code has changed, for a loop or a branch to keep track of.

        Each comes with a function that reads the real object at a key, and with what it held at first.
        """
        return []

    def parts(self, shadow: Any) -> list[Any]:
        """Whatever else traced code can reach through it, and has not got from outside."""
        return []

    def made_real(self, plain: Any) -> Any:
        """When Python takes over: the object that the shadow has stood for. MISSING for an instance."""
        return MISSING

    def commit(self, shadow: Any, results: Results) -> None:
        """Have the real object changed as the shadow was, and forget what was read of it."""


def forwarders(names: frozenset[str]) -> dict[str, Any]:
    """The members of a shadow's class. Python looks special methods up there, so it has those that are named."""

    def forward(name: str) -> Callable[..., Any]:
        return lambda self, /, *args, **kwargs: state_of(self).operate(self, name, *args, **kwargs)

    members: dict[str, Any] = {name: forward(name) for name in names}
    members.setdefault("__hash__", None if "__eq__" in names else object.__hash__)
    members["__getattribute__"] = lambda self, name: state_of(self).get(self, name, sys._getframe(1))
    members["__setattr__"] = lambda self, name, value: state_of(self).set(self, name, value)
    members["__delattr__"] = lambda self, name: state_of(self).set(self, name, MISSING)
    return {**members, "__slots__": (), "__module__": __name__}


def special_methods(kind: type) -> frozenset[str]:
    return _special_methods(kind) if is_python(kind) else _of_compiled(kind)


def _special_methods(kind: type) -> frozenset[str]:
    found = {name: member for base in kind.__mro__[-2::-1] for name, member in vars(base).items() if name in OPERATORS}
    names = {name for name, member in found.items() if member is not None}
    if "__eq__" not in names:
        names.discard("__hash__")  # It goes by identity, and one object has one shadow.
    if issubclass(kind, type):
        return frozenset(names - {"__or__", "__ror__"} | {"__getitem__", "__instancecheck__", "__subclasscheck__"})
    # An array on the left may know what to do with the object.
    return frozenset(names.union(_REFLECTED, ["__str__", "__repr__", "__format__", "__dir__"]))


_of_compiled = lru_cache(maxsize=256)(_special_methods)


class _OfObject(Shadow):
    """Its dict holds the attributes that have been assigned, even by `object.__setattr__`."""

    __slots__ = ("__dict__", "__weakref__", "_shadow_state")


class _OfClass(type, Shadow):
    """A class itself, as `isinstance` and `match` demand."""

    def __new__(cls, name: str, bases: tuple[type, ...], members: dict[str, Any], **options: Any) -> Any:
        if not bases:
            return super().__new__(cls, name, bases, members)
        # Traced code derives a class of its own.
        return type(name, tuple(state_of(b).as_base() if state_of(b) else b for b in bases), members, **options)


@lru_cache(maxsize=512)
def _shadow_class(base: type, name: str, names: frozenset[str], pattern: Any) -> type:
    kind = type(name, (base,), forwarders(names))
    return kind if pattern is None else pattern.register(kind)


def new_shadow(state: State) -> Any:
    kind = state.kind
    if issubclass(kind, type):
        return _shadow_class(_OfClass, "type", special_methods(kind), None)("class", (), {"_shadow_state": state})
    shadow = (_class_for(kind) if is_python(kind) else _class_for_compiled(kind))()
    object.__setattr__(shadow, "_shadow_state", state)
    return shadow


def _class_for(kind: type) -> type:
    # `match` asks the type itself whether it is a sequence or a mapping.
    is_sequence = issubclass(kind, Sequence) and not issubclass(kind, str | bytes | bytearray)
    pattern = Sequence if is_sequence else Mapping if issubclass(kind, Mapping) else None
    return _shadow_class(_OfObject, kind.__name__, special_methods(kind), pattern)


_class_for_compiled: Callable[[type], type] = lru_cache(maxsize=256)(_class_for)


def replace_state(shadow: Any, state: State) -> None:
    (type if issubclass(type(shadow), type) else object).__setattr__(shadow, "_shadow_state", state)


def assigned_to(shadow: Any) -> dict[str, Any]:
    return {} if issubclass(type(shadow), type) else object.__getattribute__(shadow, "__dict__")


def bound_method(shadow: Any, name: str) -> MethodType:
    """Of the shadow of a list or a dict. It asks for the state on each call, since that may have been replaced."""
    return MethodType(partial(_call_method, name), shadow)


def _call_method(name: str, shadow: Any, /, *args: Any, **kwargs: Any) -> Any:
    return state_of(shadow).method(shadow, name, *args, **kwargs)


def real_method(method: Any) -> str | None:
    """The name, if `bound_method` gave it."""
    function = method.__func__
    return function.args[0] if type(function) is partial and function.func is _call_method else None


def real_part(plain: Any, obj: Any) -> Any:
    if type(real := plain.real(obj)) in (Array, SymInt) and state_of(obj) is None:
        raise NotReal
    return real
