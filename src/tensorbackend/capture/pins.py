"""Watches what cannot be shadowed: a class of the user's, and all that its methods could read.

Where a class is used other than by calling it, its methods may run as they are. We cannot see what those read, and take
everything that they name to be read.
"""

from __future__ import annotations

from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorbackend.capture.bytecode import loaded_globals, names_in
from tensorbackend.capture.origins import is_immutable, is_stream, module_name
from tensorbackend.capture.watch import Place
from tensorbackend.runtime.context import owner_of_array

if TYPE_CHECKING:
    from tensorbackend.capture.shadows import Capture


def pin(capture: Capture, obj: Any, place: Place, names: frozenset[str] = frozenset()) -> None:
    """Demand that `obj` is still at `place`, with the same contents. Of a module, only `names` count."""
    watch = capture.watch
    if is_immutable(obj):
        return watch.same_value(place, obj)
    watch.same_object(place, obj)
    if (id(obj), names if isinstance(obj, ModuleType) else None) in capture.pinned:
        return
    capture.pinned.add((id(obj), names if isinstance(obj, ModuleType) else None))
    if is_stream(obj):
        capture.not_reusable(f"{place.label} is a random generator or an iterator")
    elif isinstance(obj, np.ndarray) or owner_of_array(obj) is not None:
        watch.same_contents(obj)
    elif isinstance(obj, list | tuple | dict):
        watch.demand(place, f"len({{0}}) == {len(obj)}")
        for key in obj if isinstance(obj, dict) else range(len(obj)):
            pin(capture, obj[key], watch.part(place, f"[{watch.constant(key)}]", f"{place.label}[{key!r}]"))
    elif isinstance(obj, set | bytearray):
        watch.demand(place, f"{{0}} == {watch.constant(obj.copy())}")
    elif isinstance(obj, staticmethod | classmethod | property):
        attribute = "fget" if isinstance(obj, property) else "__func__"
        pin(capture, getattr(obj, attribute), watch.part(place, f".{attribute}", place.label))
    elif capture.is_library(module_name(obj)):
        return
    elif isinstance(obj, FunctionType):
        _pin_function(capture, obj, place)
    elif hasattr(obj, "__dict__"):
        _pin_members(capture, obj, place, names)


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
        pin(capture, dict.__getitem__(function.__globals__, name), found, names)
    for position, cell in enumerate(function.__closure__ or ()):
        if cell != type(cell)():
            pin(capture, cell.cell_contents, watch.part(place, f".__closure__[{position}].cell_contents"), names)


def _pin_members(capture: Capture, obj: Any, place: Place, names: frozenset[str]) -> None:
    for name, member in list(vars(obj).items()):
        is_bookkeeping = name.startswith(("__", "_abc_")) and not isinstance(member, FunctionType)
        if not is_bookkeeping and (name in names or not isinstance(obj, ModuleType)):
            pin(capture, member, capture.watch.part(place, f".__dict__[{name!r}]", f"{place.label}.{name}"), names)
    for kind in obj.__bases__ if isinstance(obj, type) else [type(obj)]:
        pin_class(capture, kind)


def pin_class(capture: Capture, kind: type) -> None:
    if (id(kind), None) not in capture.pinned and not capture.is_library(kind.__module__):
        pin(capture, kind, capture.watch.fixed(kind, kind.__name__))
