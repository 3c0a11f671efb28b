"""What rewritten code calls in place of its control flow. Here each call acts as plain Python; a tracer overrides them.

A *block* is a nested function that holds some of the user's statements, and shares their variables through its closure.
It gives a *signal*: None if it fell through, or else a `Jump`. Rewritten code only hands signals on, and never looks
at one, so a tracer may give a jump whose kind is not known yet.
"""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

FLOW = "__flow__"
"""The builtin name under which rewritten code finds a `Flow`."""
CONTINUE, BREAK, RETURN, DONE = 1, 2, 3, 4
"""The kinds of jump. A turn of a `while` gives the last if its test fails."""


class Jump(NamedTuple):
    kind: Any
    value: Any = None


class Site(NamedTuple):
    """What is known of a construct before it runs. Hooks get it as a plain tuple, which is a constant of the code."""

    line: int
    column: int
    assigned: tuple[str, ...] = ()
    """The variables that its blocks assign or delete. Each of the blocks has all of them among its `co_freevars`."""
    live: tuple[str, ...] = ()
    """Those of them whose value may be read once it is left, or for a loop, from the start of a turn."""
    raises: tuple[bool, bool] = (False, False)
    """For each arm of a branch, whether it always raises."""


Signal = Jump | None
Block = Callable[[], Signal]
Thunk = Callable[[], Any]


class Flow:
    def __init__(self, callee: Callable[[Any], Any] = lambda function: function) -> None:
        self.callee = callee
        """What to call in place of a function or class that was loaded as an argument."""

    # Statements.

    def jump(self, kind: int, value: Any = None) -> Jump:
        return Jump(kind, value)

    def branch(self, site: tuple[Any, ...], test: Any, then: Block, orelse: Block | None) -> Signal:
        if test:
            return then()
        return None if orelse is None else orelse()

    def for_(self, site: tuple[Any, ...], iterable: Any, body: Callable[[Any], Signal], orelse: Block | None) -> Signal:
        for item in iterable:
            if (signal := body(item)) is not None and signal.kind != CONTINUE:
                return None if signal.kind == BREAK else signal
        return None if orelse is None else orelse()

    def while_(self, site: tuple[Any, ...], test: Thunk, body: Block, orelse: Block | None) -> Signal:
        while test():
            if (signal := body()) is not None and signal.kind != CONTINUE:
                return None if signal.kind == BREAK else signal
        return None if orelse is None else orelse()

    def then(self, site: tuple[Any, ...], signal: Signal, rest: Block) -> Signal:
        return rest() if signal is None else signal

    def returned(self, signal: Jump) -> Any:
        return signal.value

    # Expressions.

    def choose(self, site: tuple[Any, ...], test: Any, then: Thunk, orelse: Thunk) -> Any:
        return then() if test else orelse()

    def and_(self, site: tuple[Any, ...], left: Any, right: Thunk) -> Any:
        return left and right()

    def or_(self, site: tuple[Any, ...], left: Any, right: Thunk) -> Any:
        return left or right()

    def not_(self, value: Any) -> Any:
        return not value

    def truth(self, value: Any) -> Any:
        return bool(value)

    def is_(self, left: Any, right: Any) -> Any:
        return left is right

    def in_(self, item: Any, container: Any) -> Any:
        return item in container

    def known(self, subject: Any) -> Any:
        """What a `match` looks at."""
        return subject

    def item(self, obj: Any, key: Any) -> Any:
        return obj[key]

    def target(self, obj: Any) -> Any:
        """What an item is assigned to."""
        return obj

    def source(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A call whose result a loop goes through, or which is an argument of such a call."""
        return self.callee(function)(*args, **kwargs)

    def local(self, name: str, read: Thunk) -> Any:
        """A variable that may have no value. To a block it is a free variable, for which Python has another error."""
        try:
            return read()
        except NameError:
            pass
        raise UnboundLocalError(f"cannot access local variable '{name}' where it is not associated with a value")

    # Generator expressions.

    def is_builtin(self, function: Any, name: str) -> bool:
        real = getattr(builtins, name)
        return function is real or function is self.callee(real)

    def consume(self, loop: Callable[..., Any], /, *args: Any) -> Any:
        """Run the function that a generator expression has become."""
        try:
            return loop(*args)
        except StopIteration as stop:
            raise RuntimeError("generator raised StopIteration") from stop

    def total(self, start: Any) -> Any:
        """What the terms of a `sum` are added to, one by one with `+`."""
        start = sum((), start)  # It refuses strings.
        return _Terms(start) if sys.version_info >= (3, 12) and _is_number(start) else start

    def summed(self, total: Any) -> Any:
        return total.sum() if type(total) is _Terms else total


class _Terms:
    """From Python 3.12, `sum` makes up for rounding errors until it meets something other than a Python number."""

    def __init__(self, start: Any) -> None:
        self.start, self.terms = start, list[Any]()

    def __add__(self, term: Any) -> Any:
        if not _is_number(term):
            return self.sum() + term
        self.terms.append(term)
        return self

    def sum(self) -> Any:
        return sum(self.terms, self.start)


def _is_number(value: Any) -> bool:
    return type(value) in (bool, int, float, complex)
