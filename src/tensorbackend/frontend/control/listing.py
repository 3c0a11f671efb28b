"""Which arrays are in a list that grows.

Its rows are copies. So an array gets a *ticket* when it is first appended, which each of its rows has too, and cannot
be written from then on. When the list is made for real, all that have one ticket become one array.
"""

from __future__ import annotations

import sys
from types import SimpleNamespace
from typing import Any
from weakref import ref

import numpy as np

from tensorbackend.frontend.control import conditions
from tensorbackend.ops.elementwise import UFUNCS
from tensorbackend.ops.transfer import Side
from tensorbackend.tracing.apply import apply
from tensorbackend.tracing.array import Array, Kind, wrap
from tensorbackend.tracing.convert import constant
from tensorbackend.tracing.nested import state_of
from tensorbackend.tracing.regions import select
from tensorbackend.tracing.storage import Storage
from tensorbackend.tracing.trace import CURRENT, Value, made_current, refuse
from tensorbackend.tracing.views import Window

LISTED = "is in a list that grows in a loop"
COLUMN = "holds the items of a list"


class Listing:
    def __init__(self) -> None:
        self.home: Any = CURRENT.get()
        self._storages: list[ref[Storage]] = []
        self._kept: list[Any] = []
        self._lists: list[ref[Any]] = []

    def serve(self, shadow: Any) -> None:
        """It is that of the list, or of a slice of it."""
        self._lists.append(ref(shadow))

    def lists(self) -> list[Any]:
        """Those that Python can still reach. All must be made for real at once."""
        trace: Any = CURRENT.get()
        links = self._lists

        def is_there(shadow: Any) -> bool:
            return getattr(state_of(shadow), "home", None) is trace

        return [links[at]() for at in trace.ask(lambda: [at for at, link in enumerate(links) if is_there(link())])]

    def ticket_of(self, storage: Storage) -> Value:
        """Less than 0 if it has none."""
        return storage.ticket[1]._value if listing_of(storage) is self else _none()  # type: ignore[index]

    def give(self, storage: Storage, ticket: Value) -> None:
        trace: Any = CURRENT.get()
        if (other := listing_of(storage)) is None:
            # It is a storage too, so that a loop or a branch carries it as it does the array's own contents.
            with made_current(storage.home if storage.external is None and storage.home else trace.root):
                storage.ticket = self, wrap(_none(), Kind.SCALAR)
            self._storages.append(ref(storage))
            self._kept += trace.root.frontend.arrays_over(storage)
        elif other is not self:
            raise refuse("an array is put in two lists that grow in loops")
        storage.ticket[1]._storage.hold(ticket, trace)  # type: ignore[index]

    def enter(self, x: Array, new: Value, flow: Any) -> None:
        """`x` is being appended. `new` is a ticket that no array has."""
        trace: Any = CURRENT.get()
        links = (storage := x._storage).links(trace)
        if is_partial(x) and (links or storage.home in self.home.around() or not trace.ask(lambda: _is_alone(x))):
            raise refuse("a list grows in a loop by views of other arrays")
        if any(link.view != () for link in links):
            raise refuse("a list grows in a loop by an array that may be a view of another")
        if listing_of(storage) is not None:
            old = self.ticket_of(storage)
            new = select(trace, apply(UFUNCS["less"], old, constant(np.array(0))), new, old)
        self.give(storage, new)
        for link in links:
            other: Any = link.other() if link.storage() is storage else link.storage()
            self.give(other, conditions.chosen([(link.condition, new), (True, self.ticket_of(other))]))
        flow.freeze(storage, LISTED)

    def storages(self) -> list[Storage]:
        """Those that may have a ticket and that Python can still reach; the caller's first."""
        trace: Any = CURRENT.get()
        links, traces = self._storages, list(trace.around())

        def is_there(storage: Any) -> bool:
            return storage is not None and listing_of(storage) is self and storage.ticket[1]._value.trace in traces

        found: list[Any] = [
            links[at]() for at in trace.ask(lambda: [at for at, link in enumerate(links) if is_there(link())])
        ]
        return sorted(found, key=lambda storage: storage.external is None or storage.external.is_own)


def is_partial(x: Array) -> bool:
    """Whether it is a view, other than of all its memory in another order."""
    first = x._view[0] if x._view else None
    is_whole = len(x._view) == 1 and type(first) is Window and first.whole and len(first.axes) == len(first.lengths)
    return bool(x._view) and not (is_whole and None not in first.axes)  # type: ignore[union-attr]


def listing_of(storage: Storage) -> Listing | None:
    """Not that of a list which was made in a body that is over."""
    return storage.ticket[0] if storage.ticket is not None and storage.ticket[0].home.open else None


def side_for(storage: Storage) -> Side:
    """Where memory is made real. The user's arrays that have no side follow the device; a list's numbers do not."""
    return storage.value.side or ("host" if storage.unwritable == COLUMN else "device")


def shared(known: dict[int, Any], ticket: Any, array: Any) -> Any:
    """The real array that has this ticket, which is `array` if it is the first."""
    return array if ticket < 0 else known.setdefault(int(ticket), array)


def _none() -> Value:
    return constant(np.array(-1, np.int64))


def _is_alone(x: Array) -> bool:
    """Whether nothing else shows its memory."""
    probe = SimpleNamespace(held=object())
    return x._storage.external is None and sys.getrefcount(x._storage) - sys.getrefcount(probe.held) <= 1
