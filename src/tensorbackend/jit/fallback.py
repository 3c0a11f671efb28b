"""Finishes a call that cannot be compiled, and tells the user why."""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tensorbackend.errors import (
    BackendUnavailableError,
    BodyError,
    FallbackWarning,
    NativeCodeError,
    TensorBackendError,
    UnsupportedError,
)
from tensorbackend.frontend import undoing
from tensorbackend.frontend.wrappers import INNER_JIT
from tensorbackend.jit import costs
from tensorbackend.jit.flight import Bailout, Flight
from tensorbackend.jit.inputs import Lessons
from tensorbackend.jit.segment import Segment, Settings
from tensorbackend.jit.tracer import go_on_plainly
from tensorbackend.program.sites import Site, site_of, user_site
from tensorbackend.runtime.fallback import warn_of
from tensorbackend.tracing import nested
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.symint import SymInt


class Fallback:
    def __init__(
        self, settings: Settings, lessons: Lessons, inside: Callable[..., Any] | None, on_drop: Callable[[], None]
    ) -> None:
        """`inside` compiles the gradients that plain Python takes. `on_drop` is called when a segment is dropped."""
        self._on_drop = on_drop
        self._settings, self._lessons, self._inside = settings, lessons, inside
        self.has_warned = False

    def finish(self, flight: Flight, failure: Any, is_fallback: bool, segment: Any, reason: str | None) -> Any:
        """Run the rest as plain Python. That also shows whether `failure` is the function's error or our limit."""
        # Traced arguments are a `ProgramBuilder`'s, and the function is then part of that program.
        if not is_fallback or (isinstance(failure, TensorBackendError) and not flight.path and _has_traced(flight)):
            return flight.function(*flight.args, **flight.kwargs)
        if segment is not None and segment.prefers_python:
            self._settings.report.fell_back()
            return flight.function(*flight.args, **flight.kwargs)
        flight.overhead += costs.CUT
        if type(failure) is Bailout:
            return self._take_over(flight, failure)
        strict, is_ours = self._settings.strict, isinstance(failure, UnsupportedError) and flight.error is None
        try:
            is_final = not isinstance(failure, Exception) or isinstance(failure, BackendUnavailableError | MemoryError)
            if failure is not None and (is_final or (strict and is_ours)):
                raise failure
            if flight.error is not None:
                failure, reason = None, f"it catches a {type(flight.error).__name__} from an outside call"
            is_known = is_ours and flight.can_start_again
            if is_known:
                self._announce(flight, failure, segment, reason)
            self._note_replay(flight)
            try:
                # The loops that have run need not run again, at a hundredth of the speed.
                has_looped = not is_ours and _has_looped_long(flight)
                result = self._run_plainly(flight, goes_on=has_looped or (strict and failure is not None))
            except Exception as own:
                # Our error says more. It replaces the function's own if the same `except` would catch it.
                is_telling = not (is_ours or type(failure) is BodyError)
                if isinstance(failure, TensorBackendError) and is_telling and isinstance(failure, _catchable(own)):
                    raise failure from None
                if segment is not None and not isinstance(failure, TensorBackendError):
                    self._keep(segment)  # Calls that raise alike need not be traced.
                raise
            if not is_known:
                self._announce(flight, failure, segment, reason)
            return result
        finally:
            del failure  # Its traceback leads to this frame, and that cycle would keep the arguments alive.

    def _note_replay(self, flight: Flight) -> None:
        """Count a call that fell back inside a derivative. It ends op by op, far slower than plain Python."""
        if not (flight.can_start_again or self._settings.strict) and flight.path[-1].ends_in_derivative:
            first = flight.path[0]
            first.replays += 1
            first.prefers_python = 2 * first.replays > first.runs.served

    def _take_over(self, flight: Flight, bailout: Bailout) -> Any:
        """Go on in Python from inside a loop. That mostly raises; a loop that keeps bailing out is left to Python."""
        segment, reason, is_saved = bailout.segment, bailout.reason, bailout.interrupted is not None
        try:
            goes_on = is_saved or _has_looped_long(flight)
            with undoing.counting(bailout.ledger):
                result = self._run_plainly(flight, goes_on=goes_on, bailout=bailout if is_saved else None)
        finally:
            bailout.interrupted = bailout.__traceback__ = None
        if segment.exits:
            self._announce(flight, UnsupportedError(segment.exits[0]), None, None)
        else:
            self._settings.report.fell_back(f"Python went on from inside a loop: {reason}")
        segment.bailouts += 1
        if segment.bailouts > segment.runs.served + 1 and not self._settings.strict:
            self._lessons.left_outside.update(segment.sites)
            segment.candidates.drop(segment)
            self._on_drop()
        return result

    def _run_plainly(self, flight: Flight, *, goes_on: bool, bailout: Bailout | None = None) -> Any:
        """Call the function from its start if that is harmless and `goes_on` is false; otherwise resume the call."""
        flight.is_plain_python = True
        token = INNER_JIT.set(self._inside)
        try:
            if goes_on or not flight.can_start_again:
                return go_on_plainly(flight, self._settings, self._lessons, bailout=bailout)
            return flight.function(*flight.args, **flight.kwargs)
        finally:
            INNER_JIT.reset(token)

    def _announce(self, flight: Flight, failure: Exception | None, segment: Any, reason: str | None) -> None:
        report = self._settings.report
        self._settings.budget.ran_plainly()
        if failure is None:
            return report.fell_back(reason)
        site = site_of(failure) or _definition(flight.function)
        is_ours = isinstance(failure, UnsupportedError)
        reason = str(failure) if is_ours else "".join(traceback.format_exception_only(failure)).strip()
        reason += f"\n  at {site}" if site and "\n  at " not in reason else ""
        report.fell_back(reason)
        if isinstance(failure, NativeCodeError):
            warn_of(failure)
        elif not self.has_warned and not self._settings.strict:
            where = site or user_site() or Site("<unknown>", 0)
            message = f"jit runs {report.name} as plain Python: {reason}"
            warnings.warn_explicit(message, FallbackWarning, where.filename, where.line)
            self.has_warned = True
        if segment is not None:
            self._keep(segment)

    def _keep(self, falling_back: Segment) -> None:
        if not self._settings.strict:
            falling_back.candidates.use(falling_back)


def _has_looped_long(flight: Flight) -> bool:
    programs = [segment.runs.program for segment in flight.path]
    return any(segment.sites for segment in flight.path) and costs.is_worth_replaying(programs, flight.variables)


def _has_traced(flight: Flight) -> bool:
    with suppress(RecursionError):
        return any(map(_is_traced, nested.leaves((flight.args, flight.kwargs))))
    return False


def _catchable(error: Exception) -> type:
    """The first class of `error` that is public, and so what a caller would name in `except`."""
    return next(kind for kind in type(error).__mro__ if not kind.__name__.startswith(("_", "UFunc")))


def _definition(function: Any) -> Site | None:
    code = getattr(function, "__code__", None)
    return None if code is None else Site(code.co_filename, code.co_firstlineno)


def _is_traced(leaf: Any) -> bool:
    return type(leaf) is SymInt or (type(leaf) is Array and leaf._storage.value.trace is not None)
