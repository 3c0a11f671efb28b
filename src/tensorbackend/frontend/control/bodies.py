"""Runs the user's statements in a region, and takes back what they did to Python's objects."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tensorbackend.frontend.control.cases import contents_of
from tensorbackend.frontend.control.patterns import Scope
from tensorbackend.frontend.control.slots import Slot, Snapshot
from tensorbackend.tracing.nested import are_identical
from tensorbackend.tracing.regions import Region
from tensorbackend.tracing.storage import Storage
from tensorbackend.tracing.trace import CURRENT, Value, refuse

if TYPE_CHECKING:
    from tensorbackend.frontend.control.rolling import Rolling


class WentOn(BaseException):
    """Python has taken over inside a body, and has come to its end with `answer`."""

    def __init__(self, answer: Any) -> None:
        self.answer = answer


class Body:
    def __init__(self, flow: Rolling, scope: Scope) -> None:
        assert scope.snapshot is not None
        self.flow, self.scope = flow, scope
        flow.unclosed.append(self)
        self.snapshot: Snapshot = scope.snapshot
        self.region = Region(scope.trace, is_rolled=True)
        self.slots: dict[Slot, Any] = {}
        """What it left in those that it changed."""
        self.storages: dict[Storage, Value] = {}
        self.answer: Any = None
        self._texts = len(flow.capture.texts)
        self.listed: dict[int, tuple[Any, list[Any]]] = {}
        """By their ids, the containers that it has made and put in a growing list, and what they held then."""
        self.replaced: set[int] = set()
        """The ids of the arrays that a loop's carries began as, and that Python can no longer reach."""

    @contextmanager
    def entered(self) -> Iterator[Region]:
        """Inside, memory is as the body last left it. Outside, all is as it was before."""
        flow, region = self.flow, self.region
        token = CURRENT.set(region)
        flow.bodies.append(self)
        for storage, value in self.storages.items():
            storage.value = value
        try:
            yield region
        finally:
            flow.bodies.pop()
            if flow.capture.plain is None:
                CURRENT.reset(token)
                self.storages = {storage: storage.value for storage in region.written}
                for storage, value in region.written.items():
                    storage.value = value
                self.snapshot.restore()

    def run(self, function: Any, *args: Any) -> None:
        self.answer = function(*args)
        if self.flow.capture.plain is not None:
            raise WentOn(self.answer)
        if self.region.refusal is not None:
            raise self.region.refusal  # The user's own `except` has swallowed it.
        self.region.guard_view_guesses()

    def note_changes(self) -> None:
        for container, held in self.listed.values():
            if not are_identical(contents_of(container), held):
                raise refuse(f"a {container.__class__.__name__} is changed after a loop has put it in a list")
        self.slots = {slot: slot.get() for slot in self.snapshot.changes()}

    def close(self) -> None:
        """Its values are of no more use. Cycles must not keep the caller's arrays alive."""
        region = self.region
        region.open, region.refusal, region.tape = False, None, None
        self.flow.unclosed.remove(self)
        del self.flow.capture.texts[self._texts :]
        for held in (region.written, region.links, region.memo, region.closure, self.slots, self.storages, self.listed):
            held.clear()
