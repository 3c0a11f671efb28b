"""Functions rebuilt over globals and closures that hold shadows."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Iterator
from types import CellType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from tensorbackend.capture.bytecode import (
    assigned_globals,
    attributes_used,
    compares_identity,
    is_calling,
    only_appended_to,
)
from tensorbackend.capture.changes import Assignment
from tensorbackend.capture.libraries import stand_in
from tensorbackend.capture.snapshots import of_attributes
from tensorbackend.capture.watch import MISSING, Place

if TYPE_CHECKING:
    from tensorbackend.capture.shadows import Capture


class Globals(dict[str, Any]):
    """A module's globals as a rebuilt function sees them.

    Python reads a global through `__getitem__`, but stores one straight into the dict. The dict's own entries are a
    copy of the real ones, for class bodies and imports, which read them directly.
    """

    def __init__(self, capture: Capture, real: dict[str, Any], place: Place) -> None:
        super().__init__(real, __builtins__={**vars(builtins), "__import__": self._import})
        self._capture, self._real, self.place = capture, real, place
        self._assignable: set[str] = set()
        self._read: dict[str, Any] = {}

    def expect_assignment(self, names: frozenset[str]) -> None:
        for name in names - self._assignable:
            self.pop(name, None)  # From now on, an entry is one that the function stored.
        self._assignable |= names

    def release(self) -> None:
        """Drop shadows and the copies of data. A function that outlives the trace reads the real globals."""
        self._read.clear()
        for name, value in list(self.items()):
            if not (name in self._assignable or name.startswith("__") or callable(value) or type(value) is ModuleType):
                del self[name]

    def __getitem__(self, name: str) -> Any:
        if name in self._assignable and name in self:
            return super().__getitem__(name)
        capture, frame = self._capture, sys._getframe(1)
        value = self._real.get(name, MISSING)
        if value is MISSING:
            value = vars(builtins)[name]
            if not self.place.is_fixed and name not in self._read:
                self._read[name] = value
                capture.watch.demand(self.place, f"{name!r} not in {{0}}")
            if name == "super" and capture.trace.open:
                return capture.super_of
            return stand_in(capture, value, is_calling(frame)) if capture.trace.open else value
        if not capture.trace.open:
            return value
        if name in only_appended_to(frame.f_code) and capture.log(value):
            return value
        if name not in self._read:
            place = capture.watch.read(f"{self.place.name}[{name!r}]", f"the global {name}")
            self._read[name] = capture.shadow(value, place)
        return capture.fetched(self._read[name], frame)

    def get(self, name: str, default: Any = None, /) -> Any:
        """For `globals().get(name)`."""
        if name in self._real and not name.startswith("__"):
            return self[name]
        if not name.startswith("__") and self._capture.trace.open:
            self._capture.watch.demand(self.place, f"{name!r} not in {{0}}")
        return super().get(name, default)

    def changes(self) -> Iterator[Assignment]:
        for name in sorted(self._assignable & self.keys()):
            yield Assignment("item", self.place.name, self._real, name, super().__getitem__(name))

    def _import(self, name: str, globals: Any = None, *args: Any, **kwargs: Any) -> Any:
        module = builtins.__import__(name, self._real, *args, **kwargs)
        return self._capture.root(module) if self._capture.trace.open else module


def rebuild(capture: Capture, function: FunctionType, place: Place) -> FunctionType:
    """`function` over shadows. Another function with the same code and globals serves a later call as well."""
    watch, code = capture.watch, function.__code__
    scope = capture.scope(function.__globals__, place)
    same_globals = f" and {{0}}.__globals__ is {scope.place.name}" * (not place.is_fixed)
    watch.demand(
        place, f"{{0}}.__code__ {'==' if capture.serves_copies else 'is'} {watch.constant(code)}{same_globals}"
    )
    scope.expect_assignment(assigned_globals(code))
    real_cells = function.__closure__ or ()
    new = [cell for cell in real_cells if id(cell) not in capture.cells]
    capture.cells.update({id(cell): Cell(cell) for cell in new})
    classes = [
        capture.members_of(_contents(cell), attributes_used(code).get(name, {None}))
        for name, cell in zip(code.co_freevars, real_cells, strict=True)
    ]
    closure = tuple(
        capture.cells[id(cell)].ours if members is None else CellType(members)
        for cell, members in zip(real_cells, classes, strict=True)
    )
    rebuilt = FunctionType(code, scope, function.__name__, None, closure)
    rebuilt.__qualname__, rebuilt.__doc__ = function.__qualname__, function.__doc__
    capture.compares_identity |= compares_identity(code)
    # Remembered before its closure is filled, which may hold the function itself.
    capture.remember(rebuilt, function, place)
    if any(not name.startswith("__") for name in vars(function)):
        rebuilt.__dict__ = capture.shadow(vars(function), watch.read(f"{place.name}.__dict__", place.label))
    else:
        vars(rebuilt).update(vars(function))
        capture.keep(of_attributes, place.label, rebuilt)
    for position, (name, cell) in enumerate(zip(code.co_freevars, real_cells, strict=True)):
        label = f"the variable {name} of {function.__qualname__}"
        holder = watch.read(f"{place.name}.__closure__[{position}]", label)
        if classes[position] is None:
            capture.cells[id(cell)].fill(capture, holder, name in only_appended_to(code))
        else:
            watch.same_object(watch.part(holder, ".cell_contents", label), cell.cell_contents)
    for kind in ("__defaults__", "__kwdefaults__"):
        if (defaults := getattr(function, kind)) is not None:
            found = watch.read(f"{place.name}.{kind}", f"the defaults of {function.__qualname__}")
            setattr(rebuilt, kind, capture.shadow(defaults, found))
    return rebuilt


class Cell:
    """A closure variable: the real cell, and ours, which functions that share the one share too."""

    def __init__(self, real: CellType) -> None:
        self.real, self.ours = real, CellType()
        self._holder: Place | None = None
        self._given = MISSING
        self._is_log = False

    def fill(self, capture: Capture, holder: Place, only_appended: bool) -> None:
        if self._holder is not None:
            capture.watch.demand(holder, f"{{0}} is {self._holder.name}")
            if not self._is_log or only_appended:
                return
        self._holder = holder
        if (value := _contents(self.real)) is not MISSING:
            self._is_log = only_appended and capture.log(value)
            if not self._is_log:
                value = capture.for_use(
                    capture.shadow(value, capture.watch.part(holder, ".cell_contents", holder.label))
                )
            self._given = self.ours.cell_contents = value

    def changes(self) -> Iterator[Assignment]:
        if self._holder is not None and (value := _contents(self.ours)) is not self._given:
            yield Assignment("attribute", self._holder.name, self.real, "cell_contents", value)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING
