"""Gives each object that traced code reaches its shadow."""

from __future__ import annotations

import copy
import sys
from abc import ABCMeta
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, Self

import numpy as np

from tensorbackend.capture import origins
from tensorbackend.capture.bytecode import attribute_wanted, is_calling
from tensorbackend.capture.changes import Assignment, assign
from tensorbackend.capture.functions import Cell, Globals, rebuild
from tensorbackend.capture.libraries import LibraryModule, stand_in
from tensorbackend.capture.objects import Attributes, Super, can_construct, can_shadow, construct
from tensorbackend.capture.pins import pin, pin_class
from tensorbackend.capture.snapshots import Snapshot
from tensorbackend.capture.watch import MISSING, Place, Watch
from tensorbackend.program.dtypes import is_supported
from tensorbackend.program.op import Op
from tensorbackend.runtime.context import owner_of_array
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.convert import as_array
from tensorbackend.tracing.once import SingleUseTrace
from tensorbackend.tracing.symint import SymInt
from tensorbackend.tracing.trace import CURRENT, Trace, refuse

DICTS = (dict, OrderedDict, defaultdict)
_METACLASSES = (type, ABCMeta)
_INDEXED = {id(getattr(np, name)): f"numpy.{name}" for name in ("r_", "c_", "mgrid", "ogrid")}


class Origin(NamedTuple):
    shadow: Any
    real: Any
    place: Place | None


class Capture:
    """The shadows of one trace. Here an array becomes a constant; `jit` has a subclass that makes it an input."""

    serves_copies = False
    """The watch is to pass for another unpickled copy of the function, whose code, globals and wrappers are its own."""

    def __init__(self, trace: Trace, *, reused: bool) -> None:
        self.trace = trace
        self.reused = reused
        """The program will run again, so nothing may be frozen into it that should differ next time."""
        self.watch = Watch()
        self.cells: dict[int, Cell] = {}
        self.stand_ins: dict[tuple[int, str], Any] = {}
        self.pinned: set[Any] = set()
        self.compares_identity = False
        """Some of the code may ask whether two arrays or containers are one."""
        self.origins: dict[int, Origin] = {}
        """By the id of the shadow."""
        self.made: dict[int, Any] = {}
        """Likewise, the objects that were made while tracing."""
        self._shadows: dict[int, Origin] = {}
        self._scopes: dict[int, Globals] = {}
        self._objects: list[Attributes] = []
        self._classes: dict[int, Attributes] = {}
        self._containers: list[tuple[Origin, list[Any]]] = []
        self._logs: set[int] = set()
        self._own_packages: set[str] = set()

    def __enter__(self) -> Self:
        self.trace.capture_of_python = self
        return self

    def __exit__(self, *exception: object) -> None:
        self.trace.capture_of_python = None

    def release(self) -> None:
        """After the trace: shadows are full of cycles, and the caller's arrays must not wait for their collection."""
        for scope in self._scopes.values():
            scope.release()
        for held in (self.cells, self.origins, self.made, self._shadows, self._scopes, self._objects, self._containers):
            held.clear()

    @contextmanager
    def reusing(self, reused: bool) -> Iterator[None]:
        before, self.reused = self.reused, self.reused or reused
        try:
            yield
        finally:
            self.reused = before

    def root(self, obj: Any) -> Any:
        """The shadow of something that we hold on to, rather than find again on each call."""
        if id(obj) in self._shadows:
            return self._shadows[id(obj)].shadow
        self.note_owner(obj)
        return self.for_use(self.shadow(obj, self.watch.fixed(obj, getattr(obj, "__name__", "the function"))), True)

    def note_owner(self, f: Any) -> None:
        """The package of the first function to be traced is the user's own, even if it is installed."""
        if not self._own_packages and (package := _package_of(f)) != "tensorbackend":
            self._own_packages.add(package)

    def shadow(self, obj: Any, place: Place) -> Any:
        """What traced code gets for `obj`. The watch demands of `place` whatever this choice depended on."""
        kind, watch = type(obj), self.watch
        if kind is SymInt or id(obj) in self.origins or _is_traced(obj):
            return obj  # Made during this trace.
        if obj is None or obj is MISSING or kind is bool:
            watch.same_object(place, obj)
            return obj
        if kind in (int, float, complex) or (isinstance(obj, np.generic) and is_supported(obj.dtype)):
            return self.number(obj, place)
        if kind is Array or (owner_of_array(obj) is not None and not isinstance(obj, np.generic)):
            return self._array(obj, place)
        if (known := self._shadows.get(id(obj))) is not None and known.place is not None and kind is not tuple:
            watch.demand(place, f"{{0}} is {known.place.name}")
            return known.shadow
        if kind in (list, tuple, *DICTS) or (isinstance(obj, tuple) and hasattr(kind, "_fields")):
            return self._container(obj, place)
        if kind in (partial, MethodType):
            return self._bound(obj, place)
        if kind is FunctionType and type(obj.__globals__) is Globals:
            return obj
        if self.serves_copies and kind.__module__.startswith("tensorbackend.") and hasattr(obj, "__wrapped__"):
            return self._wrapper(obj, place._replace(is_argument=False))
        if origins.is_stream(obj):
            watch.same_type(place, obj)
            self.not_reusable(f"{place.label} is a random generator or an iterator, which a trace would freeze")
            return obj
        is_users = not self.is_library(_home(obj))
        if is_users and kind is FunctionType:
            return rebuild(self, obj, place)
        has_attributes = not isinstance(obj, type | Op | BaseException) and can_shadow(obj) and not _is_enum(obj)
        if has_attributes and (is_users or kind is SimpleNamespace):
            watch.same_type(place, obj)
            self._objects.append(attributes := Attributes(self, obj, place))
            return self.remember(attributes.shadow, obj, place)
        if place.is_argument and not (callable(obj) or isinstance(obj, ModuleType) or origins.is_immutable(obj)):
            watch.same_type(place, obj)
            self.not_reusable(f"{place.label} is a {kind.__name__}, in which we cannot follow changes")
        elif isinstance(obj, type):
            watch.same_object(place, obj)  # What more to watch depends on its use.
        else:
            pin(self, obj, place)
        if (name := _INDEXED.get(id(obj))) is not None:
            return stand_in(self, obj, False, name)
        return stand_in(self, obj, False) if isinstance(obj, ModuleType) else obj

    def for_use(self, shadow: Any, is_called: bool = False) -> Any:
        """A class or a library's function has its stand-in chosen where it is fetched, which may be a call or not."""
        if not callable(shadow) or id(shadow) in self.origins or not self.trace.open:
            return shadow
        if self.is_library(_home(shadow)):
            return stand_in(self, shadow, is_called)
        # An op's methods run with the program, not with the trace.
        if isinstance(shadow, type) and not issubclass(shadow, Op):
            if is_called and can_construct(shadow):
                return partial(construct, self, shadow)
            pin_class(self, shadow)
        return shadow

    def fetched(self, shadow: Any, frame: FrameType) -> Any:
        """As `for_use`, for what `frame` is loading."""
        if type(shadow) in _METACLASSES and (members := self.members_of(shadow, {attribute_wanted(frame)})) is not None:
            return members
        return self.for_use(shadow, is_calling(frame))

    def members_of(self, kind: Any, names: Collection[str | None]) -> Any:
        """A shadow for a user's class, if code does no more than read these `names` from it. Otherwise None."""
        if type(kind) not in _METACLASSES or not self.trace.open or self.is_library(kind.__module__):
            return None
        for name in names:
            if name is None or (name.startswith("__") and type(getattr(kind, name, None)) is not FunctionType):
                return None
        if id(kind) not in self._classes:
            self._classes[id(kind)] = Attributes(self, kind, self.watch.fixed(kind, kind.__name__))
        return self._classes[id(kind)].shadow

    def keep(self, take: Callable[[str, Any], Snapshot], label: str, obj: Any) -> None:
        """Hear of an object that traced code may change for real. That matters only if the change must be repeated."""

    def number(self, number: Any, place: Place) -> Any:
        return number

    def array(self, array: Any, place: Place) -> Any:
        if (known := self._shadows.get(id(array))) is not None:
            return known.shadow
        token = CURRENT.set(self.trace)
        try:
            shadow = self.trace.borrow(array) if isinstance(self.trace, SingleUseTrace) else as_array(array)
            return self.remember(shadow, array, place)
        finally:
            CURRENT.reset(token)

    def remember(self, shadow: Any, real: Any, place: Place | None) -> Any:
        self.origins[id(shadow)] = origin = Origin(shadow, real, place)
        if place is not None:
            self._shadows[id(real)] = origin
        return shadow

    def payload(self, item: Any) -> Any:
        """An item of an op's payload as the op will need it when the program runs."""
        origin = self.origins.get(id(item))
        if origin is None or origin.place is None or type(item) is SymInt:
            return item if origin is None or type(item) is SymInt else origin.real
        if type(item) is Array and item._storage.written:
            return item
        pin(self, origin.real, origin.place)
        return origin.real

    def scope(self, real: dict[str, Any], function: Place) -> Globals:
        if id(real) not in self._scopes:
            self._scopes[id(real)] = Globals(self, real, self._place_of_globals(real, function))
        return self._scopes[id(real)]

    def _place_of_globals(self, real: dict[str, Any], function: Place) -> Place:
        label, module = f"the module of {function.label}", real.get("__name__")
        if not self.serves_copies or getattr(sys.modules.get(module or ""), "__dict__", None) is real:
            return self.watch.fixed(real, label)
        place = self.watch.read(f"{function.name}.__globals__", label)
        self.watch.demand(place, f"{{0}}.get('__name__') == {self.watch.constant(module)}")
        for other in self._scopes.values():
            self.watch.demand(place, f"{{0}} is not {other.place.name}")
        return place

    def module(self, module: ModuleType) -> Any:
        if (key := (id(module), "")) not in self.stand_ins:
            self.stand_ins[key] = self.remember(LibraryModule(self, module), module, None)
        return self.stand_ins[key]

    def super_of(self, *args: Any) -> Super:
        if not args:
            frame = sys._getframe(1)
            args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        return Super(self, *args)

    def log(self, obj: Any) -> bool:
        """Whether a list that code only appends to can be handed over as it is. Like printing, that is an effect."""
        self._logs.add(id(obj))
        return type(obj) is list

    def is_library(self, module: str) -> bool:
        return origins.is_library(module, self._own_packages)

    def not_reusable(self, why: str) -> None:
        if self.reused:
            raise refuse(why)

    def changes(self) -> list[Assignment]:
        """Every assignment that the traced code made to something from outside it."""
        holders: list[Globals | Cell | Attributes] = [*self._scopes.values(), *self.cells.values(), *self._objects]
        found = [change for holder in holders for change in holder.changes()]
        for origin, before in self._containers:
            assert origin.place is not None
            if id(origin.real) in self._logs:
                self.not_reusable(f"{origin.place.label} is both appended to and read")
            now = _entries(origin.shadow)
            if len(now) != len(before) or any(new is not old for new, old in zip(now, before, strict=True)):
                found.append(Assignment("contents", origin.place.name, origin.real, None, origin.shadow.copy()))
        return found

    def write_back(self) -> None:
        def real(value: Any) -> Any:
            origin = self.origins.get(id(value))
            return value if origin is None else origin.real

        for kind, _, target, key, value in self.changes():
            if kind == "contents":
                value = {k: real(v) for k, v in value.items()} if isinstance(value, dict) else list(map(real, value))
            assign(kind, target, key, real(value))

    def _array(self, array: Any, place: Place) -> Any:
        is_subclass = isinstance(array, np.ndarray) and type(array) not in (np.ndarray, np.memmap)
        if not is_subclass and (not isinstance(array.dtype, np.dtype) or is_supported(array.dtype)):
            return self.array(array, place)
        if place.is_argument:
            self.watch.same_type(place, array)
            self.watch.demand(place, f"{{0}}.dtype == {self.watch.constant(array.dtype)}", of_type=True)
            what = f"a {type(array).__name__}, which has a meaning of its own" if is_subclass else f"of {array.dtype}"
            raise refuse(f"{place.label} is {what}")
        pin(self, array, place)
        return array

    def _container(self, obj: Any, place: Place) -> Any:
        watch = self.watch
        watch.same_type(place, obj)
        if not (place.is_fixed and isinstance(obj, tuple)):
            has_keys = isinstance(obj, dict) and obj
            watch.demand(
                place, f"list({{0}}) == {watch.constant(list(obj))}" if has_keys else f"len({{0}}) == {len(obj)}"
            )
        if isinstance(obj, tuple):
            self.for_use(type(obj))  # A named tuple may have methods.
            items = [self.for_use(self.shadow(x, watch.lasting_part(place, f"[{i}]", x))) for i, x in enumerate(obj)]
            return tuple(items) if type(obj) is tuple else tuple.__new__(type(obj), items)
        shadow = self.remember(copy.copy(obj), obj, place)
        for key in obj if isinstance(obj, dict) else range(len(obj)):
            found = watch.part(
                place, f"[{key if type(key) is int else watch.constant(key)}]", f"{place.label}[{key!r}]"
            )
            shadow[key] = self.for_use(self.shadow(obj[key], found))
        self._containers.append((self.origins[id(shadow)], _entries(shadow)))
        return shadow

    def _wrapper(self, obj: Any, place: Place) -> Any:
        """What `jit`, `grad` or their like made, around the shadows of all that decides how it is traced."""
        self.watch.same_type(place, obj)
        shadow = self.remember(object.__new__(type(obj)), obj, place)
        vars(shadow).update(vars(obj))
        for name in getattr(obj, "_traced_parts", None) or [name for name in vars(obj) if not name.startswith("__")]:
            vars(shadow)[name] = self.shadow(vars(obj)[name], self.watch.part(place, f".{name}"))
        return shadow

    def _bound(self, obj: Any, place: Place) -> Any:
        def part(name: str) -> Any:
            shadow = self.shadow(value := getattr(obj, name), self.watch.lasting_part(place, f".{name}", value))
            return self.for_use(shadow, name in ("func", "__func__"))

        self.watch.same_type(place, obj)
        if type(obj) is MethodType:
            return MethodType(part("__func__"), part("__self__"))
        return partial(part("func"), *part("args"), **part("keywords"))


def _entries(container: Any) -> list[Any]:
    return [part for pair in container.items() for part in pair] if isinstance(container, dict) else list(container)


def _is_traced(obj: Any) -> bool:
    return type(obj) is Array and obj._storage.value.trace is not None


def _is_enum(obj: Any) -> bool:
    return hasattr(type(obj), "_member_map_")


def _home(obj: Any) -> str:
    """The module whose code this is. `functools.wraps` may have given a function another's name."""
    return dict.get(obj.__globals__, "__name__", "") if type(obj) is FunctionType else origins.module_name(obj)


def _package_of(f: Any) -> str:
    while isinstance(f, partial | MethodType) or hasattr(f, "__wrapped__"):
        f = f.func if isinstance(f, partial) else f.__func__ if isinstance(f, MethodType) else f.__wrapped__
    package = _home(f).partition(".")[0]
    return "__main__" if package in sys.stdlib_module_names else package
