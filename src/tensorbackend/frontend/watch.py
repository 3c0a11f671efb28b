"""What a trace reads from Python, written down as code that reads it again and checks it."""

from __future__ import annotations

import itertools
import math
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tensorbackend.errors import UnsupportedError
from tensorbackend.program.payload import exact
from tensorbackend.program.sites import Site, user_site
from tensorbackend.program.source import Source

_T = TypeVar("_T")

MISSING: Any = object()
"""Stands for a variable, an attribute or an item that is not there."""


class Place(NamedTuple):
    """Where an object was found."""

    name: str
    """The variable that holds it in the generated code."""
    label: str
    """The way to it in the user's terms, such as "the global CONFIG['dt']"."""
    is_argument: bool = False
    is_result: bool = False
    """An outside call gave it."""
    is_fixed: bool = False
    """We hold the object itself, so there is no need to look for it again."""
    is_data: bool = False
    """Its sizes and numbers are never taken for constants."""


class Miss(NamedTuple):
    """Why a trace does not serve a call."""

    reason: str
    site: Site | None = None
    varying: str | None = None
    """The label of a number, shape or text that was taken for a constant and has changed."""
    progress: float = math.inf
    """How many checks had passed. The trace that came nearest to serving a call explains best why none did."""
    is_decision: bool = False
    """It took running the program to find out."""

    def __str__(self) -> str:
        return self.reason + (f"\n  at {self.site}" if self.site else "")


class Watch:
    """Lines of Python that return a `Miss` unless all is as it was.

    Shadows hold places and no real objects. They learn about those through `ask` alone, so that the Python of a call
    can be run again up to any outside call, from the answers, when the objects have long changed.
    """

    def __init__(self, *, is_kept: bool) -> None:
        self.is_kept = is_kept
        """Later calls will be checked."""
        self.source = Source()
        self.source.scope["MISSING"] = MISSING
        self.values: dict[str, Any] = {}
        """What the variables hold in this call."""
        self.answers: list[Any] = []
        self.replayed: Iterator[Any] | None = None
        self.is_live = False
        """The segment that is being replayed is the one that the call is in, so its objects can be read again."""
        self._numbers = itertools.count()

    def ask(self, question: Callable[[], _T]) -> _T:
        """The answer, which must hold nothing of the trace and should hold no data."""
        if self.replayed is not None:
            if (answer := next(self.replayed, self)) is self:
                raise UnsupportedError("the function took another way when it was run again on the same values")
            return answer  # type: ignore[return-value]
        answer = question()
        if self.is_kept:
            self.answers.append(answer)
        return answer

    def look(self, place: Place, question: Callable[[Any], Any] = lambda obj: obj) -> Any:
        """`ask`, about the object at `place`."""
        if not self.is_kept and self.replayed is None:
            return question((self.source.scope if place.is_fixed else self.values)[place.name])
        return self.ask(lambda: question(self.value(place)))

    def value(self, place: Place) -> Any:
        return (self.source.scope if place.is_fixed else self.values)[place.name]

    def constant(self, value: Any) -> str:
        """A name by which the code can refer to `value`."""
        return self.source.name(value)

    def variable(self) -> str:
        return f"v{next(self._numbers)}"

    def fixed(self, value: Any, label: str) -> Place:
        return Place(self.constant(value), label, is_fixed=True)

    def read(self, expression: str, label: str, whole: Place | None = None, *, is_argument: bool = True) -> Place:
        """`expression` has no effects. It may refer to the object at `whole` as `{0}`."""
        name = self.variable()
        if self.replayed is None or self.is_live:
            # Without the name of `whole`, which may differ from call to call, the text is compiled only once.
            self.values["whole"] = whole and self.value(whole)
            try:
                code = _compiled(expression if whole is None else expression.format("whole"))
                self.values[name] = eval(code, self.source.scope, self.values)
            finally:
                del self.values["whole"]
        self.source.lines.append(f"{name} = {expression if whole is None else expression.format(whole.name)}")
        if whole is None:
            return Place(name, label)
        return Place(name, label, whole.is_argument and is_argument, whole.is_result, False, whole.is_data)

    def part(self, whole: Place, suffix: str, label: str | None = None) -> Place:
        """An item or attribute of what is at `whole`."""
        return self.read("{0}" + suffix, label or whole.label + suffix, whole)

    def member(self, function: Place, suffix: str, label: str) -> Place:
        """A part of a function. It is no argument, even if the function is."""
        return self.read("{0}" + suffix, label, function, is_argument=False)

    def attribute(self, whole: Place, name: str, label: str | None = None) -> Place:
        """One that may be missing."""
        expression = f"getattr({{0}}, {self.constant(name)}, MISSING)"
        return self.read(expression, label or f"{whole.label}.{name}", whole)

    def demand(self, place: Place, condition: str, *, varying: bool = False, of_type: bool = False) -> None:
        """`condition` refers to the object as `{0}`."""
        if self.is_kept:
            reason = f"{place.label} has changed{' its type' * of_type}"
            miss = Miss(reason, user_site(), place.label if varying else None, len(self.source.lines))
            self.source.lines.append(f"if not ({condition.format(place.name)}): return {self.constant(miss)}")

    def same_type(self, place: Place, kind: type) -> None:
        if self.is_kept and not place.is_fixed:
            self.demand(place, f"type({{0}}) is {self.constant(kind)}", of_type=True)

    def same_object(self, place: Place, value: _T) -> _T:
        if self.is_kept and not place.is_fixed:
            self.demand(place, f"{{0}} is {self.constant(value)}")
        return value

    def same_value(self, place: Place, value: _T, *, varying: bool = False) -> _T:
        if self.is_kept and not place.is_fixed:
            name = self.constant(value)
            self.demand(place, f"{{0}} is {name} or {self.constant(same)}({{0}}, {name})", varying=varying)
        return value

    def same_contents(self, place: Place, shortcut: str = "") -> None:
        """For an op, or a part of one. `shortcut` begins the condition."""
        if self.is_kept:
            self.demand(place, f"{shortcut}{self.constant(exact)}({{0}}) == {self.constant(self.look(place, exact))}")

    def next_segment(self) -> tuple[list[str], list[Any]]:
        """Give the lines and the answers so far, and begin anew."""
        done = self.source.lines, self.answers
        self.source.lines, self.answers = [], []
        return done

    def function(self, parameters: Sequence[str], lines: list[str], result: str | None = None) -> Callable[..., Any]:
        source = Source()
        source.scope, source.lines = self.source.scope, lines
        return source.function(parameters, result)


def variables_in(lines: Sequence[str]) -> dict[str, None]:
    return dict.fromkeys(re.findall(r"\bv\d+\b", "\n".join(lines)))


@lru_cache(maxsize=4096)
def _compiled(expression: str) -> CodeType:
    return compile(expression, "<tensorbackend>", "eval")


def same(new: Any, old: Any) -> bool:
    """Whether no code could tell two values apart. Equality will not do: 1 == 1.0 == True, and 0.0 == -0.0."""
    kind = type(old)
    if new is old or type(new) is not kind:
        return new is old
    if kind is float:
        return struct.pack("d", new) == struct.pack("d", old)
    if kind in (str, int, bytes):
        return new == old
    if kind in (tuple, list, frozenset):
        return len(new) == len(old) and all(map(same, new, old))
    if kind in (slice, range):
        return same((new.start, new.stop, new.step), (old.start, old.stop, old.step))
    if isinstance(old, complex | np.generic):
        new, old = np.asarray(new), np.asarray(old)
        return new.dtype == old.dtype and new.tobytes() == old.tobytes()
    return bool(new == old)
