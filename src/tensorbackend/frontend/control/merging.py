"""Passes the contents of several slots through a loop or a branch, and keeps track of which arrays are one."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import ref

from tensorbackend.frontend.control import conditions
from tensorbackend.frontend.control.conditions import Condition
from tensorbackend.frontend.control.patterns import Pattern, Scope, require_unshared
from tensorbackend.program.spec import Spec
from tensorbackend.tracing.array import Array, Kind, wrap
from tensorbackend.tracing.layout import arranged
from tensorbackend.tracing.storage import Link, Storage
from tensorbackend.tracing.trace import Value, current, refuse
from tensorbackend.tracing.views import ViewStep

Objects = Mapping[Any, Any]


class Alias(NamedTuple):
    """An array in a slot, and one that it may be: another such, or a view of a storage from outside."""

    path: Hashable
    other: Hashable | Storage
    view: tuple[ViewStep, ...] | None = ()
    """None if it is not known how the two lie in each other."""


class Merge:
    def __init__(self, scope: Scope, patterns: dict[Any, Pattern], aliases: Sequence[Alias] = ()) -> None:
        self.scope, self.patterns = scope, patterns
        self.aliases = dict.fromkeys(aliases)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Merge) and (self.patterns, self.aliases.keys()) == (
            other.patterns,
            other.aliases.keys(),
        )

    def specs(self) -> list[Spec]:
        flags = [Spec("bool")] * len(self.aliases)
        return [spec for pattern in self.patterns.values() for spec in pattern.specs()] + flags

    def note(self, objects: Objects) -> None:
        """Learn which of the arrays in `objects` may be others."""
        require_unshared(self.scope, list(objects.values()))
        self.aliases.update(dict.fromkeys(self._aliases_in(objects)))

    def flatten(self, objects: Objects) -> list[Value]:
        found = self._aliases_in(objects)
        values = [value for key, pattern in self.patterns.items() for value in pattern.flatten(objects[key])]
        return values + [conditions.value_of(found.get(alias, False)) for alias in self.aliases]

    def build(self, values: Iterator[Value]) -> dict[Any, Any]:
        objects = {key: pattern.build(values) for key, pattern in self.patterns.items()}
        storages = {path: x._storage for path, _, x in self._arrays(objects)}
        trace = current()
        for (path, other, view), value in zip(self.aliases, values, strict=False):
            target = other if isinstance(other, Storage) else storages.get(other)
            if path in storages and target is not None and conditions.condition_of(value) is not False:
                kept = self.scope.capture.arrays_over(target)
                trace.links.append(Link(ref(storages[path]), ref(target), view, wrap(value, Kind.NUMBER), kept))
        return objects

    def _arrays(self, objects: Objects) -> Iterator[tuple[Hashable, Condition, Array]]:
        """Those that are taken by value, with their axes as they will lie."""
        for key, pattern in self.patterns.items():
            for path, condition, x, case in pattern.arrays(objects[key]):
                yield (key, path), condition, arranged(x, case.order)

    def _aliases_in(self, objects: Objects) -> dict[Alias, Condition]:
        scope, trace = self.scope, current()
        found: dict[Alias, Condition] = {}

        def add(alias: Alias, condition: Condition) -> None:
            found[alias] = conditions.any_of([found.get(alias, False), condition])

        earlier: list[tuple[Hashable, Condition, Array]] = []
        for path, is_there, x in self._arrays(objects):
            storage, view = x._storage, x._view
            is_known = not view or scope.has(x)
            others: list[tuple[Any, Condition, tuple[ViewStep, ...] | None]] = [(storage, True, ())]
            for link in storage.links(trace):
                is_ours = link.storage() is storage
                way = link.view if is_ours or link.view == () else None
                others.append((link.other() if is_ours else link.storage(), link.condition, way))
            for other, condition, way in others:
                if scope.owns(other) and not scope.is_private(other):
                    if not is_known or (way and view and scope.is_loop):
                        raise refuse("a variable is left holding part of an array, in a way that cannot be followed")
                    add(Alias(path, other, None if way is None else way + view), conditions.both(is_there, condition))
                for before, was_there, y in earlier:
                    if y._storage is other and before != path:
                        is_alike = way == () and view == y._view
                        if not is_alike and not scope.owns(other):
                            raise refuse("two variables are left holding parts of one new array")
                        together = conditions.both(conditions.both(is_there, was_there), condition)
                        add(Alias(path, before, () if is_alike else None), together)
            earlier.append((path, is_there, x))
        return {alias: condition for alias, condition in found.items() if condition is not False}
