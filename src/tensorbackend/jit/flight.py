"""A call in flight, and what a segment answers when the call is not yet over."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorbackend.errors import (
    ArgumentError,
    GuardError,
    IndexingError,
    LinAlgError,
    TensorBackendError,
    UnsupportedError,
)
from tensorbackend.frontend.watch import Miss

if TYPE_CHECKING:
    from tensorbackend.jit.segment import Segment


class Cut(NamedTuple):
    """A segment has run, and an outside call is next."""

    segment: Segment
    variables: dict[str, Any]
    via: Callable[..., Any]
    arguments: tuple[Any, ...]


class Plainly(NamedTuple):
    """The rest of the call is to run as plain Python. The segment has done nothing."""

    failure: BaseException | None = None
    is_fallback: bool = True
    """Otherwise kernels would not pay yet."""
    segment: Segment | None = None
    """One that gives this answer for calls like this, should they turn out not to raise."""
    reason: str | None = None
    """For `explain`, if nothing failed."""


UNFINISHED = frozenset({Miss, Cut, Plainly})


def in_own_words(message: str, names: Mapping[str, str]) -> str:
    """A guard's message with the user's names for sizes. What follows its first line is the user's code already."""
    first, newline, rest = message.partition("\n")
    return re.sub(r"\b[ink]\d+\b", lambda found: names.get(found[0], "a size from data"), first) + newline + rest


def failed(error: TensorBackendError, segment: Segment) -> Miss | Plainly:
    """The answer of a run that raised `error`, and so has written nothing."""
    if isinstance(error, GuardError):
        return Miss(in_own_words(str(error), segment.names), is_decision=True)
    is_known = isinstance(error, UnsupportedError | IndexingError | LinAlgError | ArgumentError | OverflowError)
    if is_known and segment.can_run_again:
        return Plainly(error)
    try:
        raise error
    finally:
        del error  # Its traceback leads to this frame, and that cycle would keep the arguments alive.


class Flight:
    """The journal of one call: the segments that have run, and what the next one needs of them.

    Each outside call is made once. To trace on from here, or to go on as plain Python, the function is replayed up to
    the last one from the records of those segments.
    """

    __slots__ = ("args", "error", "function", "is_left", "kwargs", "overhead", "path", "result", "variables")

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.path: list[Segment] = []
        self.variables: dict[str, Any] = {}
        self.result: Any = None
        self.error: BaseException | None = None
        """What the last outside call raised."""
        self.overhead = 0.0
        """The time that it is thought to have lost, apart from tracing."""
        self.is_left = False
        """The function itself has taken over."""

    @property
    def can_start_again(self) -> bool:
        return all(segment.is_repeatable for segment in self.path)

    def run(self, segment: Segment) -> Any:
        try:
            if self.path:
                return segment.call(self.variables, self.result)
            return segment.call(self.args, self.kwargs, self.function)
        except TensorBackendError as error:
            return failed(error, segment)

    def call_outside(self, cut: Cut) -> None:
        self.path.append(cut.segment)
        self.variables, self.result = cut.variables, None
        try:
            self.result = cut.via(*cut.arguments)
        except BaseException as error:
            self.error = error
