"""Containers for which Python accepts no shadow: closure cells, a function's dict, and lists that traced code made.

Traced code has one of its own, which is brought into line with the real one on either side of an outside call.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from types import CellType
from typing import TYPE_CHECKING, Any

from tensorbackend.frontend.containers import keys_of
from tensorbackend.frontend.watch import MISSING, Place
from tensorbackend.tracing import nested
from tensorbackend.tracing.nested import are_identical

if TYPE_CHECKING:
    from tensorbackend.frontend.capture import Capture
    from tensorbackend.frontend.results import Results


def contents(container: Any) -> list[Any]:
    if type(container) is not CellType:
        return nested.parts_of(container) or []
    try:
        return [container.cell_contents]
    except ValueError:
        return []


def refill(container: Any, parts: Sequence[Any]) -> None:
    if type(container) is not CellType:
        nested.refill(container, parts)
    elif parts:
        container.cell_contents = parts[0]
    else:
        del container.cell_contents


def _still_holds(container: Any, parts: list[Any]) -> bool:
    return are_identical(contents(container), parts)


class Mirror:
    def __init__(self, ours: Any, place: Place) -> None:
        self.ours, self.place = ours, place
        self.agreed = contents(ours)
        """What ours held when the two were last alike."""
        self.real_contents: str | None = None
        """The variable for what the real one held before the latest outside call."""

    def pull(self, capture: Capture) -> None:
        """Read the real one."""
        watch, place, before = capture.watch, self.place, self.real_contents
        if before is not None and watch.look(place, lambda real: _still_holds(real, watch.values[before])):
            watch.demand(place, f"{watch.constant(_still_holds)}({{0}}, {before})")
            return
        length = watch.look(place, lambda real: len(contents(real)))
        if type(self.ours) is CellType:
            places = [watch.part(place, ".cell_contents", place.label)] if length else []
            if not length:
                watch.demand(place, f"not {watch.constant(contents)}({{0}})")
            parts = [capture.shadow(found) for found in places]
        elif isinstance(self.ours, dict):
            if not length:
                watch.demand(place, "not {0}")
            keys = keys_of(capture, place) if length else []
            found = [watch.part(place, f"[{capture.spelling(key)}]", f"{place.label}.{key}") for key in keys]
            parts = [part for pair in zip(keys, map(capture.shadow, found), strict=True) for part in pair]
        else:
            parts = list(capture.shadow(watch.read("tuple({0})", place.label, place)))
        self.agreed = [capture.for_use(part) for part in parts]
        refill(self.ours, self.agreed)

    def push(self, results: Results) -> None:
        """Have the real one changed as ours was."""
        now = contents(self.ours)
        if are_identical(now, self.agreed):
            return
        if type(self.ours) is list:
            results.update(self.place, self.agreed, now)
        elif isinstance(self.ours, dict) and are_identical(now[: len(self.agreed) : 2], self.agreed[::2]):
            before = dict(zip(self.agreed[::2], self.agreed[1::2], strict=True))
            for key, item in self.ours.items():
                if before.get(key, MISSING) is not item:
                    results.store(self.place, operator.setitem, key, item)
        else:
            results.store(self.place, refill, tuple(now))
        self.agreed = now
