"""A call in flight, and what a segment answers when the call is not yet over."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorbackend.errors import (
    ArgumentError,
    BackendUnavailableError,
    BodyError,
    GuardError,
    IndexingError,
    LinAlgError,
    NativeCodeError,
    TensorBackendError,
    UnsupportedError,
)
from tensorbackend.frontend.watch import Miss
from tensorbackend.program.regions import Interrupted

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
    """False if nothing failed, and the work is just too small to compile yet."""
    segment: Segment | None = None
    """One that sends later calls like this straight to Python."""
    reason: str | None = None
    """For `explain`, if nothing failed."""


class Bailout(Exception):
    """A compiled loop or branch has failed. Python takes over, from a savepoint or else from the segment's start."""

    def __init__(self, segment: Segment, error: TensorBackendError) -> None:
        self.segment = segment
        self.interrupted: Any = error if isinstance(error, Interrupted) else None
        self.ledger = getattr(error, "ledger", None)
        """Under a derivative, the count of the calls that it has made."""
        self.reason = in_own_words(str(error.__cause__ if self.interrupted else error), segment.names)


UNFINISHED = frozenset({Miss, Cut, Plainly})


def in_own_words(message: str, names: Mapping[str, str]) -> str:
    """A guard's message with the user's names for sizes. What follows its first line is the user's code already."""
    first, newline, rest = message.partition("\n")
    return re.sub(r"\b[ink]\d+\b", lambda found: names.get(found[0], "a size from data"), first) + newline + rest


def failed(error: TensorBackendError, segment: Segment) -> Miss | Plainly:
    """The answer of a run that raised `error`. Unless it was left from a savepoint, it has written nothing."""
    is_decision = isinstance(error, GuardError) and not isinstance(error, BodyError)
    if segment.sites and not is_decision and not isinstance(error, NativeCodeError | BackendUnavailableError):
        return Plainly(Bailout(segment, error))
    if is_decision:
        return Miss(in_own_words(str(error), segment.names), is_decision=True)
    is_known = isinstance(
        error, UnsupportedError | BodyError | IndexingError | LinAlgError | ArgumentError | OverflowError
    )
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

    __slots__ = (
        "args",
        "error",
        "function",
        "is_plain_python",
        "kwargs",
        "overhead",
        "path",
        "result",
        "unfollowed",
        "variables",
    )

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.path: list[Segment] = []
        self.variables: dict[str, Any] = {}
        self.result: Any = None
        self.error: BaseException | None = None
        """What the last outside call raised."""
        self.overhead = 0.0
        """The time that it is thought to have lost, apart from tracing."""
        self.is_plain_python = False
        """The function itself has taken over."""
        self.unfollowed: Hashable | None = None
        """The call of a library's that could not be followed to its end."""

    @property
    def can_start_again(self) -> bool:
        return all(segment.is_repeatable for segment in self.path)

    def start_again(self) -> None:
        self.path, self.variables, self.result = [], {}, None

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
