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
from tensorbackend.tracing.apply import apply
from tensorbackend.tracing.array import Array, Kind, wrap
from tensorbackend.tracing.convert import constant
from tensorbackend.tracing.regions import select
from tensorbackend.tracing.storage import Storage
from tensorbackend.tracing.trace import CURRENT, Value, made_current, refuse

LISTED = "is in a list that grows in a loop"


class Listing:
    def __init__(self) -> None:
        self.home: Any = CURRENT.get()
        self._storages: list[ref[Storage]] = []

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
        elif other is not self:
            raise refuse("an array is put in two lists that grow in loops")
        storage.ticket[1]._storage.hold(ticket, trace)  # type: ignore[index]

    def enter(self, x: Array, new: Value, flow: Any) -> None:
        """`x` is being appended. `new` is a ticket that no array has."""
        trace: Any = CURRENT.get()
        links = (storage := x._storage).links(trace)
        if x._view and (links or storage.home in self.home.around() or not trace.ask(lambda: _is_alone(x))):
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


def listing_of(storage: Storage) -> Listing | None:
    """Not that of a list which was made in a body that is over."""
    return storage.ticket[0] if storage.ticket is not None and storage.ticket[0].home.open else None


def shared(known: dict[int, Any], ticket: Any, array: Any) -> Any:
    """The real array that has this ticket, which is `array` if it is the first."""
    return array if ticket < 0 else known.setdefault(int(ticket), array)


def _none() -> Value:
    return constant(np.array(-1, np.int64))


def _is_alone(x: Array) -> bool:
    """Whether nothing else shows its memory."""
    probe = SimpleNamespace(held=object())
    return x._storage.external is None and sys.getrefcount(x._storage) - sys.getrefcount(probe.held) <= 1
