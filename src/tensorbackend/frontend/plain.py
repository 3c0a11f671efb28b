"""Lets a function go on as plain Python from the middle, when it cannot be run again from the start.

Its frames hold shadows and traced arrays. From now on each passes everything on to the real object at once. Whatever
could keep one of them is called with the real objects, so that none gets out.
"""

from __future__ import annotations

import builtins
import gc
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from functools import partial
from operator import attrgetter, methodcaller
from types import (
    BuiltinFunctionType,
    CellType,
    FrameType,
    FunctionType,
    GeneratorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np

from tensorbackend.frontend import calls, mirrors, python_builtins, trust
from tensorbackend.frontend.bytecode import is_before_dot, is_calling, is_loading
from tensorbackend.frontend.containers import view_of
from tensorbackend.frontend.functions import builtins_of, members_of, real_function
from tensorbackend.frontend.leaves import is_native_array
from tensorbackend.frontend.libraries import StandIn
from tensorbackend.frontend.objects import is_record
from tensorbackend.frontend.origins import is_shared
from tensorbackend.frontend.shadows import (
    OPERATORS,
    NotReal,
    State,
    assigned_to,
    forwarders,
    new_shadow,
    real_method,
    replace_state,
    special_methods,
)
from tensorbackend.frontend.watch import MISSING, Place
from tensorbackend.tracing import nested
from tensorbackend.tracing.nested import Shadow, state_of

if TYPE_CHECKING:
    from tensorbackend.frontend.capture import Capture

_AS_THEY_ARE = frozenset(
    {
        int,
        float,
        complex,
        bool,
        str,
        bytes,
        range,
        type(None),
        type(NotImplemented),
        np.ndarray,
        *np.sctypeDict.values(),
    }
)
_SEE_THROUGH = (type, memoryview, bytes, bytearray)
"""Classes that cannot be given a shadow."""
_NAME_THEIR_CALLER = ("logging", "warnings", "_warnings")
_OF_AN_ERROR = ("args", "value", "code", "filename", "exceptions", "__cause__", "__context__")
_OF_THE_FRAME = ("locals", "vars", "dir", "eval", "exec")


class Forwarding(State):
    def __init__(self, plain: Plain, real: Any) -> None:
        super().__init__(plain.capture, type(real), None)
        self.plain, self.real = plain, real

    def get(self, shadow: Any, name: str, frame: FrameType) -> Any:
        value = self.plain.in_step(getattr, self.real, name)
        # `isinstance`, `match` and NumPy ask for special attributes too, and must get the real ones.
        is_special = name[:2] == "__" and name != "__dict__" and not is_loading(frame, name)
        return value if is_special else self.plain.wrapped(value)

    def set(self, shadow: Any, name: str, value: Any) -> None:
        self.plain.call(*((delattr, self.real, name) if value is MISSING else (setattr, self.real, name, value)))

    def operate(self, shadow: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if name == "__call__":
            return self.plain.call(self.real, *args, **kwargs)
        if name == "__instancecheck__":
            return isinstance(self.plain.real(args[0]), self.real)
        if name == "__subclasscheck__":
            return issubclass(self.plain.real(args[0]), self.real)
        return self.plain.call(OPERATORS[name], shadow, *args, **kwargs)

    def special(self, shadow: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.operate(shadow, name, *args, **kwargs)

    def method(self, shadow: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self.plain.call(getattr(self.real, name), *args, **kwargs)

    def opened(self, shadow: Any) -> Any:
        return self.real if self.kind in (list, *nested.DICTS) else shadow

    def as_array(self, shadow: Any) -> Any:
        return self.real

    def as_base(self) -> Any:
        return self.real


class Plain:
    """The variables of `capture` must hold the real objects."""

    def __init__(
        self,
        capture: Capture,
        error: BaseException | None = None,
        replaced: Iterable[tuple[Any, Any]] = (),
        stores: Iterable[tuple[Place, Callable[..., Any], tuple[Any, ...]]] = (),
        known: dict[Any, dict[int, Any]] | None = None,
    ) -> None:
        """`replaced` has each traced array and size with its real one. `stores` are the changes that were put off.

        `known` has the real arrays that are in growing lists, by their listings and tickets.
        """
        self.capture = capture
        self.error = error
        """To be raised by the next thing that the function does, so that its `with` and `finally` blocks are left."""
        self._reals: dict[int, tuple[Any, Any]] = {}
        """By the id of a function or a container of the trace: that, and the real one."""
        self._mirrors: list[tuple[Any, Any, list[Any]]] = []
        self._shadows: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._lasting: dict[int, Any] = {}
        self._lent: list[Any] = []
        """The function's own objects that others may have kept. It may yet put a shadow in one."""
        self._lent_limit = 16
        self._builtins = vars(builtins)
        self._known = known or {}
        origins = [(origin, capture.watch.value(origin.place)) for origin in capture.origins.values()]
        for origin, real in origins:
            if state_of(origin.shadow) is not None:
                replace_state(origin.shadow, Forwarding(self, real))
                self._shadows[id(real)] = origin.shadow
            elif not hasattr(type(origin.shadow), "_storage"):
                self._reals[id(origin.shadow)] = origin.shadow, real
        self._scopes = [(scope, state_of(scope.given["__builtins__"].entries).real) for scope in capture.scopes]
        capture.plain, capture.watch.is_kept, capture.watch.replayed = self, False, None
        for ours, real in replaced:
            self.replace(ours, real)
        for shadow in capture.flow.made():
            with suppress(NotReal):
                self.real(shadow)
        for place, function, args in stores:
            function(capture.watch.value(place), *map(self.real, args))
        for origin, real in origins:
            if origin.mirror is not None:
                self._mirrors.append((origin.shadow, real, self._pull(origin.shadow, real)))

    def known(self, listing: Any) -> dict[int, Any]:
        return self._known.setdefault(listing, {})

    def replace(self, traced: Any, real: Any) -> None:
        """Turn a traced array or size into a stand-in for `real`, wherever it is held."""
        members = forwarders(special_methods(type(real)) | (OPERATORS.keys() & vars(type(traced)).keys()))
        members["__getattr__"] = lambda _, name: getattr(real, name)
        members["_shadow_state"] = Forwarding(self, real)
        if type(real) in _AS_THEY_ARE:
            unwrapped = self.real
            for name in members.keys() & OPERATORS.keys() - {"__array_ufunc__", "__array_function__", "__array__"}:
                members[name] = staticmethod(_directly(OPERATORS[name], real, unwrapped))
        if type(real) is np.ndarray:
            members.update({name: getattr(real, name) for name in ("__getitem__", "__setitem__", "__len__")})
        else:
            members["__array__"] = staticmethod(lambda dtype=None, copy=None: np.array(real, dtype))
        vars(object)["__class__"].__set__(traced, type(type(real).__name__, (type(traced), Shadow), members))

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.error is not None and function is not OPERATORS["__exit__"]:
            error, self.error = self.error, None
            raise error
        real = self.real
        function = real(function)
        args = tuple([x if type(x) in _AS_THEY_ARE else real(x) for x in args])
        kwargs = kwargs and {name: real(value) for name, value in kwargs.items()}
        # Compiled code that is given only numbers and arrays cannot reach a variable.
        if _is_compiled(function) and function is not warnings.warn and all(type(x) in _AS_THEY_ARE for x in args):
            answer = function(*args, **kwargs)
        elif trust.home_of(function.__func__ if type(function) is MethodType else function) in _NAME_THEIR_CALLER:
            answer = self.in_step(calls.as_the_user, function, args, kwargs)
        else:
            answer = self.in_step(function, *args, **kwargs)
        if type(answer) is np.ndarray and answer.dtype.hasobject:
            self._lend(answer)
        return answer if type(answer) in _AS_THEY_ARE else self.wrapped(answer)

    def in_step(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """For code that may read or assign the function's variables."""
        self.push()
        try:
            return function(*args, **kwargs)
        finally:
            self._pull_all()

    def find_global(self, scope: dict[str, Any], name: str, frame: FrameType) -> Any:
        value = scope[name] if name in scope else self._builtins[name]
        if type(value) in _AS_THEY_ARE:
            return value
        if value is super:
            return lambda *args: self.call(super, *(args or python_builtins.super_arguments()))
        if value is globals:
            return lambda: self.wrapped(scope)
        if type(value) is type and value in _SEE_THROUGH and is_calling(frame):
            return partial(self.call, value)
        if type(value) is type and is_before_dot(frame) and self._is_harmless(value):
            return new_shadow(Forwarding(self, value))  # `object.__setattr__` must reach the real object.
        return value if name in _OF_THE_FRAME and name not in scope else self.wrapped(value)

    def wrapped(self, obj: Any) -> Any:
        """What the function gets for a real object."""
        kind = type(obj)
        if kind in _AS_THEY_ARE:
            return obj
        if (known := self._lasting.get(id(obj))) is not None:
            return known[0]
        if kind is MethodType or (kind is BuiltinFunctionType and type(obj.__self__) is not ModuleType):
            return new_shadow(Forwarding(self, obj))  # It is made anew each time, so there is no need to know it again.
        if nested.is_tuple(kind):
            return tuple.__new__(kind, map(self.wrapped, obj))
        if (shadow := self._shadows.get(id(obj))) is None:
            if self._is_harmless(obj):
                shadow = obj
            else:
                shadow = self._shadows[id(obj)] = new_shadow(Forwarding(self, obj))
        if kind is ModuleType or (callable(obj) and kind is not partial):
            self._lasting[id(obj)] = shadow, obj
        return shadow

    def _is_harmless(self, obj: Any) -> bool:
        """Whether it keeps nothing that it is given, or must be the real one to be of any use."""
        if isinstance(obj, type):
            return issubclass(obj, BaseException) or trust.is_trusted(trust.full_name(obj))
        is_array = is_native_array(obj)
        return is_array or isinstance(obj, BaseException | np.ufunc) or trust.is_value(obj) or obj is MISSING

    def behind(self, obj: Any) -> Any:
        """The real object that `obj` stands for, if there is one yet."""
        if (state := state_of(obj)) is not None:
            return getattr(state, "real", obj)
        return obj.real if type(obj) is StandIn else self._reals.get(id(obj), (obj, obj))[1]

    def real(self, obj: Any, seen: set[int] | None = None) -> Any:
        """The real object for what the function holds. A container of its own is changed in place."""
        kind = type(obj)
        if kind in _AS_THEY_ARE and not (kind is np.ndarray and obj.dtype.hasobject):
            return obj
        if (found := self.behind(obj)) is not obj:
            return found
        if (state := state_of(obj)) is not None and (real := state.made_real(self)) is not MISSING:
            replace_state(obj, Forwarding(self, real))
            self._shadows[id(real)] = obj
            return real
        if state is not None:
            return self._made(obj, state.kind)
        if kind is MethodType and (name := real_method(obj)):
            return getattr(self.real(obj.__self__), name)
        if kind is GeneratorType:
            return self._generator(obj) if obj.gi_frame and _is_followed(obj.gi_frame) else obj
        if _is_iterator(obj):
            return map(self.real, obj) if _leads_to_shadow(obj, set()) else obj
        if kind is FunctionType:
            return obj if (found := builtins_of(obj)) is None else self._function(obj, state_of(found.entries).real)
        seen = set() if seen is None else seen
        if (whole := self._taken_apart(obj)) is not None:
            make, parts = whole
            reals = [self.real(part, seen) for part in parts]
            return obj if nested.are_identical(parts, reals) and kind not in self.capture.twins else make(*reals)
        if id(obj) not in seen and self._fill(obj, seen):
            self._lend(obj)
        return obj

    def _taken_apart(self, obj: Any) -> tuple[Callable[..., Any], list[Any]] | None:
        """For what cannot be changed in place: a function that makes one like it, and its parts."""
        kind = type(obj)
        if nested.is_tuple(kind):
            return lambda *items: tuple.__new__(self.capture.twins.get(kind, kind), items), list(obj)
        if nested.is_bunch(kind):
            make = partial(nested.bunch, self.capture.twins.get(kind, kind), tuple(vars(obj)))
            return make, nested.parts_of(obj) or []
        if kind is frozenset:
            return lambda *items: frozenset(items), list(obj)
        if kind is slice:
            return slice, [obj.start, obj.stop, obj.step]
        if kind is MethodType:
            return MethodType, [obj.__func__, obj.__self__]
        if kind is partial:
            return lambda f, args, keywords: partial(f, *args, **keywords), [obj.func, obj.args, obj.keywords]
        if kind is BuiltinFunctionType and type(obj.__self__) is not ModuleType:
            return attrgetter(obj.__name__), [obj.__self__]
        return None if (view := view_of(obj)) is None else (methodcaller(view[1]), [view[0]])

    def _fill(self, obj: Any, seen: set[int]) -> bool:
        """Put real objects in the place of the shadows that `obj` holds. Gives whether it could hold any."""
        seen.add(id(obj))
        if (parts := nested.parts_of(obj)) is not None:
            if not nested.are_identical(parts, reals := [self.real(part, seen) for part in parts]):
                nested.refill(obj, reals)
        elif type(obj) is np.ndarray:
            for index, part in np.ndenumerate(obj) if obj.dtype == object else ():
                if (real := self.real(part, seen)) is not part:
                    obj[index] = real
        elif isinstance(obj, BaseException):
            for name in _OF_AN_ERROR:
                if (part := getattr(obj, name, None)) is not None and (real := self.real(part, seen)) is not part:
                    with suppress(AttributeError):  # A group's cannot be replaced, but have been changed in place.
                        object.__setattr__(obj, name, real)
            self._fill(vars(obj), seen)
        elif _has_no_shadow(type(obj)):
            self._fill(vars(obj), seen)
        else:
            return False
        return True

    def _lend(self, obj: Any) -> None:
        self._lent.append(obj)
        if len(self._lent) > self._lent_limit:
            lent = self._lent = list({id(item): item for item in self._lent}.values())
            self._lent = [lent[position] for position in range(len(lent)) if is_shared(lent, position)]
            self._lent_limit = 2 * len(self._lent) + 16

    def _generator(self, inner: Any) -> Any:
        """Runs one that the function has made, and gives and takes real objects."""

        def relay() -> Generator[Any, Any, Any]:
            resume, given = inner.send, (yield) if inner.gi_suspended else None
            while True:
                try:
                    item = self.real(resume(given))
                except StopIteration as stop:
                    return self.real(stop.value)
                finally:
                    self.push()
                try:
                    resume, given = inner.send, self.wrapped((yield item))
                except BaseException as error:
                    if handed_out() is None:
                        return None  # It was dropped, not closed, and the function may go on with its own.
                    resume, given = inner.throw, error
                self._pull_all()

        outer: Any = relay()
        handed_out = weakref.ref(outer)
        outer.__name__, outer.__qualname__ = inner.__name__, inner.__qualname__
        if inner.gi_suspended:
            next(outer)
        return outer

    def _made(self, shadow: Any, kind: type) -> Any:
        real: Any = object.__new__(kind)
        replace_state(shadow, Forwarding(self, real))
        self._shadows[id(real)] = shadow
        for name, value in assigned_to(shadow).items():
            object.__setattr__(real, name, self.real(value))
        return real

    def _function(self, function: FunctionType, scope: dict[str, Any]) -> FunctionType:
        """Like one that the function has defined, with real cells that mirror its own."""
        new = [cell for cell in function.__closure__ or () if id(cell) not in self._reals]
        self._reals.update({id(cell): (cell, CellType()) for cell in new})
        closure = tuple([self._reals[id(cell)][1] for cell in function.__closure__ or ()])
        real = real_function(function.__code__, scope, closure, *map(self.real, members_of(function)))
        self._reals[id(function)] = function, real
        for cell in new:
            real_cell = self._reals[id(cell)][1]
            if held := self.real(mirrors.contents(cell)):
                real_cell.cell_contents = held[0]
            self._mirrors.append((cell, real_cell, [mirrors.contents(cell), held]))
        return real

    def push(self) -> None:
        """Make what the function has assigned to its variables and its own containers real."""
        for scope, real in self._scopes:
            if len(scope) > len(scope.given):
                for name in scope.keys() - scope.given.keys():
                    real[name] = self.real(scope.pop(name))
        for ours, real, agreed in list(self._mirrors):
            if not nested.are_identical(now := mirrors.contents(ours), agreed[0]):
                agreed[:] = now, [self.real(part) for part in now]
                mirrors.refill(real, agreed[1])

    def _pull_all(self) -> None:
        for ours, real, agreed in self._mirrors:
            if not nested.are_identical(mirrors.contents(real), agreed[1]):
                agreed[:] = self._pull(ours, real)

    def _pull(self, ours: Any, real: Any) -> list[Any]:
        """Gives what each of the two then holds."""
        held = mirrors.contents(real)
        if (parts := list(map(self.wrapped, held))) or mirrors.contents(ours):
            mirrors.refill(ours, parts)
        return [parts, held]

    def close(self) -> None:
        """Once the function has returned. What it has left behind may still be used, but is not kept in step."""
        seen: set[int] = set()
        for obj in list(self._lent):
            self._fill(obj, seen)
        self._mirrors, self._scopes, self._lasting, self._lent, self.error = [], [], {}, [], None


def _has_no_shadow(kind: type) -> bool:
    """Whether the function may have got this class as it is, and so have made a real instance with attributes."""
    is_real = kind is SimpleNamespace or kind.__module__ == "collections" or "<locals>" in kind.__qualname__
    return is_real and is_record(kind) and bool(kind.__dictoffset__) and not trust.is_ours(kind)


def _is_iterator(obj: Any) -> bool:
    return type(obj).__module__ in ("builtins", "itertools", "collections") and issubclass(type(obj), Iterator)


def _leads_to_shadow(obj: Any, seen: set[int]) -> bool:
    """Whether an iterator may give one. Python's own show what they hold only to the collector."""
    if state_of(obj) is not None or builtins_of(obj) is not None or type(obj) is StandIn:
        return True
    if type(obj) is GeneratorType:
        return obj.gi_frame is not None and _is_followed(obj.gi_frame)
    if id(obj) in seen or not (_is_iterator(obj) or isinstance(obj, list | tuple | dict | set | deque)):
        return False
    seen.add(id(obj))
    return any(_leads_to_shadow(part, seen) for part in gc.get_referents(obj))


def _is_followed(frame: FrameType) -> bool:
    """Whether it runs the function's code, or goes through a shadow for it."""
    is_ours = frame.f_globals.get("__name__") in (view_of.__module__, "collections.abc", "_collections_abc")
    return is_ours or hasattr(frame.f_globals, "is_users")


def _is_compiled(function: Any) -> bool:
    return type(function) is BuiltinFunctionType or type(function).__module__.startswith(("numpy", "_cython"))


def _directly(function: Callable[..., Any], real: Any, unwrapped: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda *args: function(real, *[x if type(x) in _AS_THEY_ARE else unwrapped(x) for x in args])
