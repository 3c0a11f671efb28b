"""All in which `jit`, a derivative outside it and a `Program` differ. The defaults are those of the last two."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any

from tensorbackend.frontend import calls
from tensorbackend.frontend.control.bodies import Body
from tensorbackend.frontend.leaves import Form
from tensorbackend.frontend.origins import Origin
from tensorbackend.frontend.results import Results
from tensorbackend.frontend.watch import Place, Watch
from tensorbackend.program.sizes import Symbol
from tensorbackend.tracing.array import Array, Kind
from tensorbackend.tracing.trace import Trace, Value


class Policy:
    """What the front end leaves to the subclasses of `Capture`."""

    trace: Trace
    watch: Watch

    serves_copies = False
    """The watch is to pass for another unpickled copy of the function, whose code, globals and wrappers are its own."""
    repeats = False
    """Later calls will do again what this one does."""
    is_pure = False
    """The trace is to be a program, whose inputs have no values to show or to store."""
    defers_text = is_strict = False
    has_views = True
    keeps_sides = False
    """Arrays are where plain code would have them, on the host or on a device. Otherwise all are on one backend."""

    def number(self, place: Place, kind: type) -> Any:
        return self.watch.look(place)

    def text(self, place: Place) -> Any:
        value = self.watch.same_value(place, self.watch.look(place), varying=place.is_result)
        if not place.is_result:
            self.trace.other_texts[id(value)] = value
        return value

    def array(self, given: Place, place: Place, form: Form) -> Array:
        """`given` holds the array at `place`, or else one of our eager arrays around it."""
        raise NotImplementedError

    def cut(self, results: Results, call: calls.Call, arguments: str) -> Place | None:
        """Run the segment, make `call` with those arguments, and say where its result is."""
        raise NotImplementedError

    def as_given(self, expression: str, kind: Kind) -> str:
        """A backend's array as the caller has them."""
        return expression

    def at_home(self, expression: str) -> str:
        """An output of the program where plain code would have it."""
        return expression

    @property
    def is_away(self) -> bool:
        """Whether the program runs on another backend than plain code would."""
        return False

    def size_of(self, symbol: Symbol) -> str | None:
        """An expression for a size, unless it comes from the program."""
        return None

    def has_data(self, value: Value) -> bool:
        """Whether there is one real value for it in each call."""
        return value.trace is None or value.trace is self.trace

    def is_varying(self, label: str) -> bool:
        return False

    def is_left_outside(self, key: Hashable) -> bool:
        return False

    def leave_outside(self, key: Hashable) -> None:
        """Trace again, and do not follow that call."""

    def leave_outside_next_time(self, key: Hashable) -> None:
        """As `leave_outside`, for a call that began in a segment that has run."""

    def note_transfer(self) -> None:
        """An array is about to be copied between the host and a device."""

    def can_resume(self, frame: FrameType) -> bool:
        """Whether the function could go on as plain Python from `frame`."""
        return False

    def savepoint(self, point: int, bodies: Sequence[Body]) -> None:
        raise NotImplementedError

    def hosting(self) -> AbstractContextManager[None]:
        """While a loop or a branch is traced under a derivative, should it be run at once."""
        return nullcontext()

    def end_loop(self) -> None:
        """What has been traced so far is never to run twice in a call."""

    def make_real(self, shadow: Any) -> bool:
        """Have an object that traced code made be one from outside from now on. Gives whether it can be."""
        return False

    def note_loop(self, text: str) -> None:
        """Of the loop that the user's code is at."""

    def note_repeat(self, what: str, count: int = 1) -> None:
        """Something is traced that would better be traced once for all. `what` is a key of `costs.REPEATED`."""

    def note_unrolled(self, key: Hashable) -> None:
        """That loop could be stepped instead."""

    def may_step(self, key: Hashable) -> bool:
        return False

    def steps(self, key: Hashable) -> bool:
        """Whether Python is to run that loop."""
        return False

    def cannot_step(self, key: Hashable) -> None:
        """Trace again, and unroll it after all."""

    def stepper(self, key: Hashable) -> Callable[..., Any]:
        """Takes the loop as a function of its items, and the items."""
        raise NotImplementedError

    def may_differ(self, origin: Origin) -> bool:
        """Whether an array that is met again gets an input of its own, so that a later call may pass two."""
        return False
