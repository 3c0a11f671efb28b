"""What a trace read from Python, written down as code that reads it again and checks it."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import numpy as np

from tensorbackend.program.sites import Site, user_site
from tensorbackend.runtime.context import to_host

MISSING: Any = object()
"""Stands for a variable or attribute that is not set."""


class Place(NamedTuple):
    """Where an object was found."""

    name: str
    """The variable that holds it in the generated code."""
    label: str
    """The way to it in the user's terms, such as "global CONFIG['dt']"."""
    is_argument: bool = False
    is_fixed: bool = False
    """We hold the object itself, so there is no need to look for it again."""


class Miss(NamedTuple):
    """Why a trace does not serve a call."""

    reason: str
    site: Site | None = None
    varying: str | None = None
    """The label of a number or shape that was taken for a constant and has changed."""
    unsettled: bool = False
    """Values are to blame rather than types or shapes, so there may be no end to new traces."""
    is_decision: bool = False
    """It took running the program to find out."""


class Watch:
    """Lines of Python that return a `Miss` unless all is as it was."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[str, Any] = {"MISSING": MISSING}
        self._constants: dict[int, str] = {}
        self._contents: dict[int, _Contents] = {}

    def constant(self, value: Any) -> str:
        """A name by which the code can refer to `value`."""
        if id(value) not in self._constants:
            self._constants[id(value)] = name = f"c{len(self.names)}"
            self.names[name] = value
        return self._constants[id(value)]

    def read(self, expression: str, label: str, *, is_argument: bool = False) -> Place:
        place = Place(f"v{len(self.lines)}", label, is_argument)
        self.lines.append(f"{place.name} = {expression}")
        return place

    def fixed(self, value: Any, label: str) -> Place:
        return Place(self.constant(value), label, is_fixed=True)

    def lasting_part(self, whole: Place, suffix: str, value: Any) -> Place:
        """As `part`, of an object whose parts cannot be replaced."""
        return self.fixed(value, whole.label + suffix) if whole.is_fixed else self.part(whole, suffix)

    def part(self, whole: Place, suffix: str, label: str | None = None) -> Place:
        """An item or attribute of what is at `whole`."""
        return self.read(whole.name + suffix, label or whole.label + suffix, is_argument=whole.is_argument)

    def demand(self, place: Place, condition: str, *, varying: bool = False, of_type: bool = False) -> None:
        """`condition` refers to the object as `{0}`."""
        reason = f"{place.label} has changed{' its type' * of_type}"
        miss = Miss(reason, user_site(), place.label if varying else None, not of_type)
        self.lines.append(f"if not ({condition.format(place.name)}): return {self.constant(miss)}")

    def same_type(self, place: Place, value: Any) -> None:
        if not place.is_fixed:
            self.demand(place, f"type({{0}}) is {self.constant(type(value))}", of_type=True)

    def same_object(self, place: Place, value: Any) -> None:
        if not place.is_fixed:
            self.demand(place, f"{{0}} is {self.constant(value)}", of_type=value is None or type(value) is bool)

    def same_value(self, place: Place, value: Any, *, varying: bool = False) -> None:
        name = self.constant(value)
        self.demand(place, f"{{0}} is {name} or {self.constant(_equal)}({{0}}, {name})", varying=varying)

    def same_contents(self, array: Any) -> None:
        """For an array whose data went into the program as they were. It is compared on each call while it lives."""
        while type(base := getattr(array, "base", None)) is type(array):
            array = base
        known = self._contents.get(id(array))
        if known is None or known.array() is not array:
            self._contents[id(array)] = _Contents(array)

    def compared_arrays(self) -> list[Any]:
        return [array for contents in self._contents.values() if (array := contents.array()) is not None]

    def forget_contents(self) -> None:
        self._contents.clear()

    def finish(self) -> list[str]:
        for contents in self._contents.values():
            if contents.array() is not None:
                miss = Miss("an array that untraced code used has changed", contents.site, None, True)
                self.lines.append(f"if not {self.constant(contents)}.unchanged(): return {self.constant(miss)}")
        self._contents.clear()
        return self.lines


class _Contents:
    def __init__(self, array: Any) -> None:
        try:
            self.array: Any = weakref.ref(array)
        except TypeError:
            self.array = lambda: array
        self.site = user_site()
        self._bytes = to_host(array).tobytes()

    def unchanged(self) -> bool:
        array = self.array()
        return array is None or to_host(array).tobytes() == self._bytes


def _equal(new: Any, old: Any) -> bool:
    if type(new) is not type(old):
        return False
    if isinstance(old, float | complex | np.generic):
        return np.asarray(new).tobytes() == np.asarray(old).tobytes()
    return bool(new == old)
