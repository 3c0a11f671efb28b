"""Traces one turn of a loop, again and again until it is known what a turn hands to the next."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from types import CellType
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorbackend.frontend.control import conditions
from tensorbackend.frontend.control.bodies import Body
from tensorbackend.frontend.control.cases import fitted, number_key
from tensorbackend.frontend.control.merging import Merge
from tensorbackend.frontend.control.patterns import Pattern, Scope, alternatives_of
from tensorbackend.frontend.control.signals import ending, falls_through
from tensorbackend.frontend.control.slots import Slot, empty
from tensorbackend.ops.control import Loop
from tensorbackend.program.dtypes import BOOL
from tensorbackend.program.sizes import Extent
from tensorbackend.program.spec import Spec
from tensorbackend.tracing.array import Array, Kind
from tensorbackend.tracing.regions import record_control_flow, refitted
from tensorbackend.tracing.storage import Storage
from tensorbackend.tracing.symint import public
from tensorbackend.tracing.trace import Value, refuse

if TYPE_CHECKING:
    from tensorbackend.frontend.control.rolling import Rolling

_MOST_PASSES = 10
_SIGNAL = None
"""The key of what a turn gives, beside those of the slots."""


class BetterUnrolled(BaseException):
    pass


@dataclass
class Hints:
    """What the last tracing of a loop found, by the names of its variables. Inner loops are traced many times."""

    numbers: dict[str, list[Any]] = field(default_factory=dict)
    rebound: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)


@dataclass
class Turns:
    """A loop, as the user wrote it."""

    length: Extent | None
    turn: Callable[[Any], Any]
    """Takes the number of the turn, and gives its signal."""
    cells: dict[str, CellType]
    live: list[CellType]
    """The variables that it assigns, and that are read later."""
    dead: list[CellType]
    is_light: Callable[[Body], bool]
    """Whether it had better be unrolled, going by one turn."""
    is_first: bool
    """No turn has been taken yet. If this is refused, the first will be traced by itself."""
    number: Any = None
    """Of the turn that is being traced."""


class _Carries:
    """The slots and the storages that a turn changes, with all that has been seen in them."""

    def __init__(self, scope: Scope, turns: Turns) -> None:
        assert scope.snapshot is not None
        self.scope, holders = scope, scope.snapshot.holders
        self._names = {Slot(holders[id(cell)], 0): name for name, cell in turns.cells.items()}
        self.first: dict[Any, Any] = {_SIGNAL: None}
        self.seen: dict[Hashable, list[Any]] = {_SIGNAL: [None]}
        self.varying: set[Hashable] = set()
        self.storages: list[Storage] = []
        for cell in turns.live:
            self.add(slot := Slot(holders[id(cell)], 0))
            if not _is_array(self.first[slot]):
                self.varying.add(slot)

    def add(self, slot: Slot) -> None:
        if slot not in self.first:
            self.first[slot] = slot.get()
            self.seen[slot] = [self.first[slot]]

    def merge(self, before: Merge | None) -> Merge:
        self.scope.note_assigned([key for key, seen in self.seen.items() if self._is_assigned(key, seen)])  # type: ignore[misc]
        patterns = {key: Pattern(self.scope, seen, varies=key in self.varying) for key, seen in self.seen.items()}
        merge = Merge(self.scope, patterns, list(before.aliases) if before else ())
        merge.note(self.first)
        return merge

    def _is_assigned(self, key: Hashable, seen: list[Any]) -> bool:
        is_hinted = key in self.varying and _is_array(seen[0])
        return key is not _SIGNAL and (is_hinted or any(obj is not seen[0] for obj in seen))

    def signature(self) -> Hashable:
        return tuple([tuple(_sort_of(x) for _, x in alternatives_of(slot.get())) for slot in self._names])

    def take(self, hints: Hints) -> None:
        for slot, name in self._names.items():
            if slot in self.seen:
                self.seen[slot] += hints.numbers.get(name, [])
                self.varying.update([slot] * (name in hints.rebound))
            if name in hints.written and _is_array(x := slot.get()) and x._storage not in self.storages:
                self.storages.append(x._storage)

    def hints(self) -> Hints:
        hints = Hints()
        for slot, name in self._names.items():
            seen = [x for obj in self.seen.get(slot, ()) for _, x in alternatives_of(obj)]
            hints.numbers[name] = [_sample(*key[1:]) for key in dict.fromkeys(filter(None, map(number_key, seen)))]
            if _is_array(x := slot.get()):
                hints.rebound.update([name] * any(other is not x for other in seen))
                hints.written.update([name] * (x._storage in self.storages))
        return hints


def record_loop(flow: Rolling, scope: Scope, turns: Turns, key: Hashable) -> Any:
    """Gives the signal that ended it, or None if it ran out."""
    scope.is_loop = True
    carries = _Carries(scope, turns)
    key = key, carries.signature()
    carries.take(flow.hints.get(key) or Hints())
    merge = carries.merge(None)
    for attempt in range(_MOST_PASSES):
        body = Body(flow, scope)
        try:
            ends = _trace_turn(body, turns, carries, merge)
            if attempt == 0 and turns.is_light(body):
                raise BetterUnrolled
            for slot in body.slots:
                carries.add(slot)
            ends = {key: ends.get(key, body.slots.get(key)) for key in carries.first}
            for each, obj in ends.items():
                carries.seen[each].append(obj)
            following = carries.merge(merge)
            if turns.is_first and any(pattern.mixes_arrays() for pattern in following.patterns.values()):
                raise refuse("an array has another dtype or layout after the first turn")
            with body.entered():
                following.note(ends)
            # At the start of a turn there is no signal, so a new one changes nothing that has been traced.
            is_settled = _without_signal(following) == _without_signal(merge)
            if is_settled and set(body.storages) <= set(carries.storages):
                flow.hints[key] = carries.hints()
                return _record(body, turns, carries, merge, following, ends)
            written = [storage for storage, value in body.storages.items() if value not in body.region.inputs]
            carries.storages = list(dict.fromkeys([*(carries.storages if is_settled else ()), *written]))
            merge = following
        finally:
            body.close()
    raise refuse("what a turn of this loop hands to the next keeps changing its form")


def _without_signal(merge: Merge) -> Merge:
    patterns = {key: pattern for key, pattern in merge.patterns.items() if key is not _SIGNAL}
    return Merge(merge.scope, patterns, [each for each in merge.aliases if each.path[0] is not _SIGNAL])  # type: ignore[index]


def _trace_turn(body: Body, turns: Turns, carries: _Carries, merge: Merge) -> dict[Any, Any]:
    flow, head = body.flow, _without_signal(merge)
    with body.entered() as region:
        turns.number = public(region.count_turns(turns.length))
        for storage in carries.storages:
            storage.hold(region.take(storage.value.spec, storage.value.side), region)
        for slot, obj in head.build(iter([region.take(spec) for spec in head.specs()])).items():
            slot.set(obj)
        obj = None
        body.replaced = {
            id(x)
            for slot in head.patterns
            if body.snapshot.is_private(x := carries.first[slot]) and slot.get() is not x
        }
        if any(slot.holder.is_outside for slot in head.patterns):
            flow.note_effect(is_needed=False)
        flow.save()
        body.run(turns.turn, turns.number)
        empty(turns.dead)
        body.note_changes()
        if any(storage.unwritable for storage, value in region.written.items() if storage.value not in region.inputs):
            raise refuse("an array is written that is in a list, which grows in the same loop")
        return {_SIGNAL: ending(flow, body.answer), **{slot: slot.get() for slot in head.patterns}}


def _record(body: Body, turns: Turns, carries: _Carries, head: Merge, merge: Merge, ends: dict[Any, Any]) -> Any:
    trace, region, storages = body.scope.trace, body.region, carries.storages
    signal, head = ends[_SIGNAL], _without_signal(head)
    tail = Merge(
        merge.scope, {_SIGNAL: merge.patterns[_SIGNAL]}, [each for each in merge.aliases if each not in head.aliases]
    )
    # The turn was traced without the inputs that only carry the signal out of the loop.
    whole = Merge(merge.scope, {**head.patterns, **tail.patterns}, [*head.aliases, *tail.aliases])
    stops = len(tail.patterns[_SIGNAL].cases) > 1
    if turns.length is None and not stops:
        body.flow.note_effect(is_needed=False)  # Only an error or Ctrl-C ends it, and it has no results to be kept for.
    shapes = [storage.value.spec.shape for storage in storages]
    with body.entered():
        taken, count = list(region.inputs), len(region.inputs) - len(head.aliases)
        flag, own, aliases = (
            [region.take(Spec(BOOL))] * stops,
            tail.patterns[_SIGNAL].specs(),
            [Spec(BOOL)] * len(tail.aliases),
        )
        region.inputs = [*flag, *taken[:count], *map(region.take, own), *taken[count:], *map(region.take, aliases)]
        goes_on = falls_through(signal)
        values = [fitted(storage.value, shape) for storage, shape in zip(storages, shapes, strict=True)]
        outputs = list(map(region.adopt, [conditions.value_of(goes_on)] * stops + values + whole.flatten(ends)))
    firsts = (
        [conditions.value_of(True)] * stops + [storage.value for storage in storages] + whole.flatten(carries.first)
    )
    make = partial(Loop, carries=len(outputs), length=turns.length, stops=stops)
    results = record_control_flow(trace, make, firsts, [(region, outputs)])
    if (trace.parent is not None or trace.tape is not None) and turns.length is not None and not stops:
        results = [
            _with_known_length(body.scope, turns.length, *each)
            for each in zip(results, firsts, region.inputs, outputs, strict=True)
        ]
    lasts = iter(results[stops:])
    for storage in storages:
        storage.hold(next(lasts), trace)
    objects = whole.build(lasts)
    for slot in head.patterns:
        slot.set(objects[slot])
    return objects[_SIGNAL]


def _with_known_length(scope: Scope, turns: Extent, last: Value, first: Value, taken: Value, given: Value) -> Value:
    """A stack that gains as many rows on each turn has a length that the loop around it can know."""
    if (
        not last.spec.ndim
        or scope.knows(taken.spec.shape[0])
        or not scope.knows(gain := given.spec.shape[0] - taken.spec.shape[0])
    ):
        return last
    length = first.spec.shape[0] + gain * scope.trace.guards._extreme("max", turns, 0)
    if scope.trace.parent is None:  # A guard would run the loop, to see whether it holds.
        return refitted(scope.trace, last, (length, *last.spec.shape[1:]))
    scope.trace.guards.require(last.spec.shape[0] == length)
    return fitted(last, (length, *[None] * (last.spec.ndim - 1)))


def _is_array(obj: Any) -> bool:
    return type(obj) is Array and obj._kind is Kind.ARRAY


def _sort_of(obj: Any) -> Any:
    return number_key(obj) or ((obj.dtype, obj.ndim) if type(obj) is Array else type(obj))


def _sample(dtype: str, kind: Kind | None) -> Any:
    number = np.dtype(dtype).type()
    return number if kind is Kind.SCALAR else number.item()
