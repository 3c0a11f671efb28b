"""Lets a loop with effects run again from its start, for where Python could not go on from inside it.

That is under a derivative. After a failure its generators are put back, and the calls that it has made are left out
the second time. Where the derivative is inside a loop, they are put back to that loop's last savepoint.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from tensorbackend.errors import TensorBackendError
from tensorbackend.ops.control import HOST
from tensorbackend.ops.random import restore_state, state_of
from tensorbackend.program.regions import Interrupted


@dataclass
class Ledger:
    """Counts the calls that only show or write something."""

    due: int = 0
    made: int = 0


_LEDGER: ContextVar[Ledger | None] = ContextVar("tensorbackend.ledger", default=None)


@contextmanager
def counting(ledger: Ledger | None = None) -> Iterator[Ledger]:
    token = _LEDGER.set(ledger := ledger or _LEDGER.get() or Ledger())
    try:
        yield ledger
    finally:
        _LEDGER.reset(token)


def at_most_once(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        if (ledger := _LEDGER.get()) is not None:
            ledger.due += 1
            if ledger.due <= ledger.made:
                return None
            ledger.made = ledger.due
        return function(*args)

    return call


@contextmanager
def hosting(find: Callable[[int], Any], undone: type[Exception]) -> Iterator[None]:
    """`find` gives the function or the generator at a position. An error that is `undone` is given the `ledger`."""
    host = _Host(find)
    token = HOST.set(host)  # type: ignore[arg-type]
    with counting() as ledger:
        due = ledger.due
        try:
            yield
        except undone as error:
            # After Ctrl-C, or an error from a call, nothing is run again.
            is_over = isinstance(error, Interrupted) and not isinstance(error.__cause__, TensorBackendError)
            for generator, state in () if is_over else host.states:
                restore_state(generator, state)
            ledger.due, error.ledger = due, ledger  # type: ignore[attr-defined]
            raise
        finally:
            HOST.reset(token)


def remember() -> None:
    """Undo no draw that has been made by now."""
    host: Any = HOST.get()
    host.states = [(generator, state_of(generator)) for generator, _ in host.states]


class _Host(dict[int, Any]):
    def __init__(self, find: Callable[[int], Any]) -> None:
        self._find = find
        self.states: list[tuple[Any, Any]] = []

    def __missing__(self, position: int) -> Any:
        self[position] = found = self._find(position)
        if not callable(found):
            # One generator may have two names, so the earliest state is put back last.
            self.states.insert(0, (found, state_of(found)))
        return found
