"""Watches what cannot be shadowed: a class of the user's, and all that its methods could read.

Where a class is used other than by calling it, its methods may run as they are. We cannot see what those read, and take
everything that they name to be read.
"""

from __future__ import annotations

import array
import copy
import io
import random
from collections import deque
from enum import Enum
from functools import partial
from types import BuiltinMethodType, FunctionType, MappingProxyType, MethodType, MethodWrapperType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorbackend.capture import snapshots
from tensorbackend.capture.bytecode import assigned_globals, loaded_globals, names_in
from tensorbackend.capture.origins import is_immutable, is_stream, module_name
from tensorbackend.capture.watch import Place
from tensorbackend.runtime.context import owner_of_array

if TYPE_CHECKING:
    from tensorbackend.capture.shadows import Capture


_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_CONTAINERS = (list, tuple, dict, deque, MappingProxyType, *_VIEWS)
# Their objects are data. Those of other libraries may be loggers, pools or connections, which are best left alone.
_WATCHED = ("numpy", "scipy", "cupy", "cupyx", "sklearn", "collections", "argparse", "_thread")
_DEEPEST = 3
"""How many of a library's objects are followed, one inside the other."""


def pin(capture: Capture, obj: Any, place: Place, names: frozenset[str] = frozenset(), depth: int = 0) -> None:
    """Demand that `obj` is still at `place`, with the same contents. Of a module, only `names` count."""
    watch = capture.watch
    if isinstance(obj, BuiltinMethodType | MethodWrapperType | MethodType):
        return _pin_method(capture, obj, place, depth)
    if is_immutable(obj) and not (isinstance(obj, Enum) and not capture.is_library(module_name(obj))):
        return watch.same_value(place, obj)
    watch.same_object(place, obj)
    if (key := (id(obj), names if isinstance(obj, ModuleType) else None)) in capture.pinned:
        return
    capture.pinned.add(key)
    if is_stream(obj):
        _pin_stream(capture, obj, place, depth)
    elif isinstance(obj, np.ndarray) or owner_of_array(obj) is not None:
        watch.same_contents(obj)
        capture.keep(snapshots.of_array, place.label, obj)
    elif isinstance(obj, _CONTAINERS):
        _pin_items(capture, obj, place, depth)
    elif isinstance(obj, set | bytearray | array.array):
        watch.demand(place, f"{{0}} == {watch.constant(copy.copy(obj))}")
        capture.keep(snapshots.of_contents, place.label, obj)
    elif isinstance(obj, staticmethod | classmethod | property):
        attribute = "fget" if isinstance(obj, property) else "__func__"
        pin(capture, getattr(obj, attribute), watch.part(place, f".{attribute}", place.label))
    elif isinstance(obj, FunctionType) and isinstance(getattr(obj, "registry", None), MappingProxyType):
        pin(capture, vars(obj)["registry"], watch.part(place, ".registry"))  # Of `functools.singledispatch`.
    elif capture.is_library(module_name(obj)):
        _pin_state(capture, obj, place, depth)
    elif isinstance(obj, FunctionType):
        _pin_function(capture, obj, place)
    elif hasattr(obj, "__dict__"):
        _pin_members(capture, obj, place, names)


def _pin_method(capture: Capture, method: Any, place: Place, depth: int) -> None:
    """Such as `table.get`, which reads its owner. It is made anew each time that it is fetched."""
    capture.watch.same_value(place, method)
    if isinstance(method, MethodType):
        pin(capture, method.__func__, capture.watch.fixed(method.__func__, place.label))
    if not isinstance(method.__self__, ModuleType | None):
        pin(capture, method.__self__, capture.watch.fixed(method.__self__, place.label), depth=depth)


def _pin_stream(capture: Capture, stream: Any, place: Place, depth: int) -> None:
    # Each of SciPy's distributions holds a generator, which matters only if it is drawn from.
    if depth and (type(stream) is random.Random or type(stream).__name__ in ("Generator", "RandomState")):
        capture.keep(snapshots.of_generator, place.label, stream)
    elif not isinstance(stream, io.IOBase) or not depth:
        capture.not_reusable(f"{place.label} is a random generator or an iterator")


def _pin_items(capture: Capture, obj: Any, place: Place, depth: int) -> None:
    watch = capture.watch
    if isinstance(obj, list | dict | deque):
        capture.keep(snapshots.of_contents, place.label, obj)
    if isinstance(obj, dict | MappingProxyType):
        watch.demand(place, f"list({{0}}) == {watch.constant(list(obj))}")
        for key, item in obj.items():
            pin(capture, item, watch.part(place, f"[{watch.constant(key)}]", f"{place.label}[{key!r}]"), depth=depth)
    elif isinstance(obj, list | tuple | deque):
        watch.demand(place, f"len({{0}}) == {len(obj)}")
        for position, item in enumerate(obj):
            pin(capture, item, watch.part(place, f"[{position}]"), depth=depth)
    else:
        _pin_items(capture, obj.mapping, watch.part(place, ".mapping", place.label), depth)
    if not capture.is_library(type(obj).__module__) and hasattr(obj, "__dict__"):
        _pin_members(capture, obj, place, frozenset())


def _pin_state(capture: Capture, obj: Any, place: Place, depth: int) -> None:
    """Of a library's object, such as a sparse matrix or a spline. Its code is trusted, but its data may change."""
    is_data = type(obj).__module__.partition(".")[0] in _WATCHED and hasattr(obj, "__dict__")
    if not is_data or type(obj) in (np.ufunc, type(np.sum)) or depth == _DEEPEST:
        return
    capture.keep(partial(snapshots.of_attributes, may_gain_private=True), place.label, obj)
    for name, member in list(vars(obj).items()):
        if not name.startswith("__"):
            found = capture.watch.part(place, f".__dict__[{name!r}]", f"{place.label}.{name}")
            pin(capture, member, found, depth=depth + 1)


def _pin_function(capture: Capture, function: FunctionType, place: Place) -> None:
    watch, names = capture.watch, frozenset(names_in(function.__code__))
    if "default_rng" in names:
        capture.not_reusable(f"{function.__qualname__} may draw random numbers")
    # A function that was defined while tracing has our globals, which watch for themselves.
    for name in (
        sorted(loaded_globals(function.__code__) & function.__globals__.keys())
        if type(function.__globals__) is dict
        else ()
    ):
        found = watch.read(f"{watch.constant(function.__globals__)}[{name!r}]", f"the global {name}")
        capture.pinned.add((id(function.__globals__), name))
        pin(capture, dict.__getitem__(function.__globals__, name), found, names)
    for name in assigned_globals(function.__code__):
        capture.keep(partial(snapshots.of_item, key=name), f"the global {name}", function.__globals__)
    for position, cell in enumerate(function.__closure__ or ()):
        if cell != type(cell)():
            capture.pinned.add((id(cell), None))
            capture.keep(snapshots.of_cell, f"a variable of {function.__qualname__}", cell)
            pin(capture, cell.cell_contents, watch.part(place, f".__closure__[{position}].cell_contents"), names)


def _pin_members(capture: Capture, obj: Any, place: Place, names: frozenset[str]) -> None:
    if not isinstance(obj, ModuleType | Enum):
        capture.keep(snapshots.of_attributes, place.label, obj)
        if not isinstance(obj, type):
            capture.watch.demand(place, f"len({{0}}.__dict__) == {len(vars(obj))}")
    for name, member in list(vars(obj).items()):
        is_bookkeeping = name.startswith(("__", "_abc_", "_value2member")) and not isinstance(member, FunctionType)
        if not is_bookkeeping and (name in names or not isinstance(obj, ModuleType)):
            pin(capture, member, capture.watch.part(place, f".__dict__[{name!r}]", f"{place.label}.{name}"), names)
    for kind in obj.__bases__ if isinstance(obj, type) else [type(obj)]:
        pin_class(capture, kind)


def pin_class(capture: Capture, kind: type) -> None:
    if (id(kind), None) not in capture.pinned and not capture.is_library(kind.__module__):
        pin(capture, kind, capture.watch.fixed(kind, kind.__name__))
