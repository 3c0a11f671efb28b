"""Python's own containers, read or assigned to at an index, or searched for an item that changes from turn to turn."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorbackend.frontend.calls import varies
from tensorbackend.frontend.containers import List
from tensorbackend.frontend.control.cases import number_key
from tensorbackend.frontend.control.conditions import any_of, both
from tensorbackend.frontend.control.growing import Growing
from tensorbackend.frontend.control.patterns import Pattern, Scope, alternatives_of
from tensorbackend.frontend.control.slots import Grows
from tensorbackend.ops.views import Concatenate
from tensorbackend.tracing import nested
from tensorbackend.tracing.apply import apply
from tensorbackend.tracing.array import Array, Kind, wrap
from tensorbackend.tracing.convert import constant
from tensorbackend.tracing.nested import is_undecided, state_of
from tensorbackend.tracing.regions import constant_of
from tensorbackend.tracing.symint import SymInt, extent_of, is_from_data, public
from tensorbackend.tracing.trace import Value, current
from tensorbackend.tracing.views import reshaped

if TYPE_CHECKING:
    from tensorbackend.frontend.control.flow import Flow


_FEW_ITEMS = 3
"""Among so many arrays or objects, as with two buffers that take turns, each use is a branch."""


def item(flow: Flow, obj: Any, key: Any) -> Any:
    state = state_of(obj)
    is_sequence = isinstance(obj, list | tuple | range) if state is None else state.kind is list
    if not is_sequence or type(state) is Growing or not _varies(key):
        return obj[key]
    index = public(extent_of(key))
    if state is not None and (state.is_foreign or state.grows):
        return obj[index]
    items = list(obj if state is None else state.opened(obj))
    if items and all(map(_is_plain, items)):
        return _from_table(flow, items, index)
    if not 0 < len(items) <= _FEW_ITEMS or not flow.suppose(both(index >= -len(items), index < len(items))):
        return obj[index]
    # Merging them would copy an array, where the turn may touch one element.
    return flow.either([(len(items) == 1 or index % len(items) == at, each) for at, each in enumerate(items)])


def _from_table(flow: Flow, items: list[Any], index: Any) -> Any:
    pattern = Pattern(Scope(flow.capture, current(), None), items)
    columns = [wrap(_stacked(column)) for column in zip(*map(pattern.flatten, items), strict=True)]
    wrap(constant(np.zeros(len(items), bool)))[index]  # It raises as the list would.
    return pattern.build(iter([column[index]._value for column in columns]))


@dataclass
class Target:
    """A list of the traced code's own, in an assignment to one of its items."""

    flow: Flow
    items: list[Any]

    def __getitem__(self, key: Any) -> Any:
        return item(self.flow, self.items, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if _varies(key) and self.flow.bodies[-1].snapshot.has(self.items):
            raise Grows(self.items, [value], is_stored=True)
        self.items[key] = value


def contains(flow: Flow, item: Any, container: Any) -> Any:
    state = state_of(container)
    is_traced = is_undecided(item) or varies(item) or (type(item) is SymInt and is_from_data(item._extent))
    if not is_traced or not _is_plain(item):
        return item in container
    if type(container) is Array:
        return flow.truth((container == item).any())
    if type(container) is range and container and _varies(item):
        item, (low, high) = public(extent_of(item)), sorted((container[0], container[-1]))
        return both(both(item >= low, item <= high), (item - low) % abs(container.step) == 0)
    if type(state) is List and not (state.is_foreign or state.grows):
        container = state.opened(container)
    if type(container) not in (tuple, list, set, frozenset) or not all(map(_is_plain, container)):
        return item in container
    return any_of([item is each or flow.truth(item == each) for each in container])


def _varies(key: Any) -> bool:
    if type(key) is Array:
        return key._kind is not Kind.ARRAY and key.dtype.kind in "iub" and key._value.varies
    return is_undecided(key) or (type(key) is SymInt and is_from_data(key._extent))


def _is_plain(obj: Any) -> bool:
    """Whether a copy of it is as good."""
    return all(
        each is None
        or type(each) is str
        or number_key(each)
        or (nested.is_tuple(type(each)) and all(map(_is_plain, each)))
        for _, each in alternatives_of(obj)
    )


def _stacked(values: tuple[Value, ...]) -> Value:
    numbers = list(map(constant_of, values))
    if any(number is None for number in numbers):
        return apply(Concatenate(0), *[reshaped(value, (1,)) for value in values])
    return constant(np.array(numbers))
