"""Places the stores to inputs: the part of a `Placer` that writes to the caller's memory, and can take that back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from tensorbackend.compiler.groups import Group
from tensorbackend.compiler.indices import dense_strides
from tensorbackend.compiler.kinds import Kind
from tensorbackend.compiler.lowering import Lowering, copy_step
from tensorbackend.compiler.places import Buffer, Place, fresh, margins_of
from tensorbackend.compiler.plan import LibraryStep, Step
from tensorbackend.compiler.stores import Path, Store, place_at
from tensorbackend.program.dtypes import BOOL
from tensorbackend.program.program import Node
from tensorbackend.program.sizes import product

if TYPE_CHECKING:
    from tensorbackend.compiler.placement import Placer


class Storer:
    """An input's contents stay in its own memory, its home, with one exception.

    A stencil replaces nearly all of an array by reading it. That goes to a new array, and so do the slices that are
    assigned after it. They are copied home at the end, or before a store of another sort.
    """

    def __init__(self, placer: Placer, inputs: Mapping[int, Place]) -> None:
        self.placer = placer
        self.undo: dict[int, LibraryStep] = {}
        """By the index of a step that saved some elements of an input, the step that puts them back."""
        self._homes = dict(inputs)
        self._owed: defaultdict[Buffer, dict[Path, None]] = defaultdict(dict)
        """For each home, the slices that have newer contents elsewhere."""
        self._saved: set[tuple[Buffer, Path, int]] = set()
        self._logs: dict[tuple[Buffer, int], Buffer] = {}

    def kernel(self, group: Group, node: Node, op: Store) -> tuple[Lowering, list[Step]]:
        """The kernel's body with its first write done, and the steps that must follow it."""
        placer, write, base = self.placer, group.writes[0], node.operands[0]
        home = self._homes[write.value] = self._homes[base]
        window, place = op.window, placer.locate(base)
        if window is None:
            place = self._come_home(base, op.saves)
        body, target = placer.lowered(group), _at(place, op.path)
        conflicts, is_home = body.conflicts(write, target), place.buffer is home.buffer
        margins = None if window is None else margins_of(window, place.shape, window.shape)
        if margins is not None and (conflicts or self.is_needed(place.buffer) or (op.saves and is_home)):
            place, conflicts, is_home = placer.copied_around(place, margins), False, False
            target = _at(place, op.path)
        elif conflicts and write.positions:
            self.move_out(place.buffer)
            body, conflicts = placer.lowered(group), False
        elif self.is_needed(place.buffer):
            self.move_out(place.buffer)
        if not is_home:
            self._owed[home.buffer][op.path] = None
        elif op.saves:
            self._save(home, op.path)
        placer.claim(write.value, place)
        if not conflicts:
            body.store(write, target)
            return body, []
        new, mask = fresh(home.buffer.dtype, write.shape), None if write.mask is None else fresh(BOOL, write.shape)
        body.store(replace(write, mask=None), new)
        if write.mask is not None and mask is not None:
            body.store(replace(write, term=write.mask, mask=None), mask)
        return body, [copy_step(new, target, mask)]

    def call(self, node: Node, op: Store) -> None:
        """A store that the backend's library does."""
        placer, (base, *others), (value,) = self.placer, node.operands, node.results
        home = self._homes[value] = self._come_home(base, op.saves)
        places = [placer.copied(p) if p.buffer is home.buffer else p for p in map(placer.on_device, others)]
        if self.is_needed(home.buffer):
            self.move_out(home.buffer)
        saved = [fresh(place.buffer.dtype, place.shape, "library") for place in places] if op.saves else []
        if op.saves:
            self.undo[len(placer.steps)] = LibraryStep(Node(op.undoing, (), ()), (home, *saved), ())
        placer.steps.append(LibraryStep(node, (home, *places), tuple([place.buffer for place in saved])))
        placer.claim(value, home)

    def finish(self, value: int) -> None:
        """Leave an input with its final contents."""
        self.placer.claim(value, self._come_home(value, saves=False))

    def _come_home(self, value: int, saves: bool) -> Place:
        placer, home = self.placer, self._homes[value]
        if owed := self._owed.pop(home.buffer, None):
            if self.is_needed(home.buffer, after=placer.now - 1):
                self.move_out(home.buffer)
            for path in owed:
                if saves:
                    self._save(home, path)
                placer.steps.append(copy_step(_at(placer.locate(value), path), _at(home, path)))
        return home

    def is_needed(self, buffer: Buffer, after: int | None = None) -> bool:
        """Whether a later step reads what `buffer` holds now."""
        placer = self.placer
        holder = placer.holders[buffer]
        is_there = placer.places[holder].buffer is buffer
        return is_there and placer.last_reads.get(holder, -1) > (placer.now if after is None else after)

    def move_out(self, buffer: Buffer) -> None:
        """Let the steps to come read a copy of what `buffer` holds now."""
        placer, holder = self.placer, self.placer.holders[buffer]
        for value, place in list(placer.places.items()):
            if place.buffer is not buffer or placer.base(value) != holder:
                continue
            if value == holder:
                placer.claim(value, placer.copied_around(place))
            elif placer.facts.kinds[value] is Kind.VIEW:
                del placer.places[value]
            else:
                placer.places[value] = placer.copied(place)

    def _save(self, home: Place, path: Path) -> None:
        if (key := (home.buffer, path, self.placer.run)) in self._saved:
            return
        self._saved.add(key)
        steps, old = self.placer.steps, _at(home, path)
        # One buffer takes all that a run saves of an input.
        log = self._logs.setdefault((home.buffer, self.placer.run), Buffer(home.buffer.dtype, (0,)))
        saved = Place(log, log.shape[0], old.shape, dense_strides(old.shape))
        log.shape = (log.shape[0] + product(old.shape),)
        self.undo[len(steps)] = LibraryStep(Node(Store(path), (), ()), (home, saved), ())
        steps.append(copy_step(old, saved))


def _at(place: Place, path: Path) -> Place:
    view = place_at(place, path)
    assert view is not None
    return view
