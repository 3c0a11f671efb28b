"""The function that `jit` returns: it picks the segments for each call, traces new ones, or falls back."""

from __future__ import annotations

import functools
import os
import threading
import traceback
import warnings
from collections.abc import Callable, Hashable
from contextlib import suppress
from types import MethodType
from typing import Any, overload

import numpy as np

from tensorbackend.errors import (
    BackendUnavailableError,
    DTypeError,
    FallbackWarning,
    NativeCodeError,
    TensorBackendError,
    UnsupportedError,
)
from tensorbackend.frontend import followed, trust
from tensorbackend.frontend.watch import Miss
from tensorbackend.frontend.wrappers import INNER_JIT, name_taken_by
from tensorbackend.jitted import costs, error_state
from tensorbackend.jitted.costs import Budget
from tensorbackend.jitted.flight import UNFINISHED, Cut, Flight, Plainly, failed
from tensorbackend.jitted.inputs import Lessons
from tensorbackend.jitted.report import Report, Stats
from tensorbackend.jitted.runs import NOT_YET
from tensorbackend.jitted.segment import Branch, Segment, Settings
from tensorbackend.jitted.tracer import go_on_plainly, trace_on
from tensorbackend.program.sites import Site, site_of, user_site
from tensorbackend.runtime.backend import Backend
from tensorbackend.runtime.context import Context
from tensorbackend.runtime.fallback import warn_of
from tensorbackend.tracing import nested
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.symint import SymInt
from tensorbackend.tracing.trace import CURRENT

_FIRST = Miss("the first call", progress=-1)
_COPIED_FUNCTIONS, _COPIED_TRACES = 32, 8


class Jitted:
    """A function that runs as compiled kernels. See `jit`."""

    def __init__(
        self,
        function: Callable[..., Any],
        backend: str | Backend | Context | None,
        strict: bool,
        shared: Branch | None = None,
    ) -> None:
        """If it was unpickled, it has the traces in `shared` in common with other copies."""
        if not callable(function):
            raise DTypeError(f"jit takes a function, not {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        report = Report(getattr(function, "__qualname__", None) or repr(function))
        budget = Budget(self._savings, self._rest)
        self._settings = Settings(backend, strict, shared is not None, shared or Branch(), budget, report)
        self._lessons = Lessons()
        self._latest: Any = _Nothing()
        self._warned = False
        self._tracing = _Lock()
        self._inner: Jitted | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if CURRENT.get() is not None:
            return followed(self._function)(*args, **kwargs)
        latest = self._latest
        try:
            answer = latest.call(args, kwargs, self._function)
        except TensorBackendError as error:
            answer = failed(error, latest)
        if type(answer) not in UNFINISHED:
            return answer
        if answer is NOT_YET:
            return self._function(*args, **kwargs)
        flight, answers = Flight(self._function, args, kwargs), [answer]
        del answer  # It may hold arrays that the function is done with, or an error whose traceback leads here.
        return self._go_on(flight, answers, latest)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return name_taken_by(self) or (_unpickled, (self._function, self._settings.backend, self._settings.strict))

    def __repr__(self) -> str:
        return f"<jitted {self._settings.report.name}>"

    def stats(self) -> Stats:
        """Counts of `traces`, `compiles` (kernels built) and `fallbacks` (calls that ran as plain Python)."""
        return self._settings.report.stats()

    def explain(self) -> str:
        """Why each trace and each fallback happened, and which calls are made outside, with the line behind each."""
        return self._settings.report.explain()

    def _go_on(self, flight: Flight, answers: list[Any], tried: Any) -> Any:
        """Take a call to its end. `answers` holds the latest answer, so that it can be let go of."""
        settings = self._settings
        traces = settings.report.traces
        try:
            while (kind := type(answers[0])) in UNFINISHED:
                if kind is Plainly:
                    return self._plainly(flight, *answers.pop())
                if kind is Cut:
                    flight.call_outside(answers.pop())
                    flight.overhead += costs.CUT
                    tried = next(iter(flight.path[-1].next.segments), None)
                    answers.append(Plainly() if flight.error is not None else flight.run(tried) if tried else _FIRST)
                else:
                    answers.append(self._search(flight, tried, answers.pop()))
            return answers[0]
        except BaseException as error:
            if not flight.path or flight.is_left:
                raise
            answers.append(error)
        finally:
            # A call that was traced does not show what recurs, unless no more will be.
            if not settings.strict and (settings.report.traces == traces or settings.budget.has_given_up):
                settings.budget.spend(flight.overhead)
        # Ctrl-C, say. The function may be inside a `with`, which must be left.
        flight.is_left = True
        return go_on_plainly(flight, self._settings, self._lessons, answers.pop())

    def _search(self, flight: Flight, tried: Any, miss: Miss) -> Any:
        """The answer of another segment, or of a new one."""
        settings, seen = self._settings, [tried]
        branch = flight.path[-1].next if flight.path else settings.first
        self._learn(flight, miss, tried)
        flight.overhead += costs.OP * len(branch.segments)
        while True:
            for segment in branch.segments:
                # Trying a trace costs time too, so once that is short, only those are tried that have been of use.
                if segment not in seen and (settings.strict or settings.budget.left > 0 or segment.runs.served):
                    seen.append(segment)
                    if type(answer := flight.run(segment)) is not Miss:
                        self._use(flight, segment)
                        return answer
                    self._learn(flight, answer, segment)
                    miss = max(miss, answer, key=_closeness)
            if (answer := self._without_tracing(flight, miss)) is not None:
                return answer
            with self._tracing as release:
                # Another thread may have traced this very call while we waited.
                if all(segment in seen for segment in branch.segments):
                    settings.report.traced(self._described(miss))
                    new, failure = trace_on(flight, settings, self._lessons, release)
                    if failure is None:
                        self._use(flight, new)
                    break
        try:
            return self._first_run(flight, new) if failure is None else Plainly(failure, segment=new)
        finally:
            del failure  # Its traceback leads to this frame, and that cycle would keep the arguments alive.

    def _learn(self, flight: Flight, miss: Miss, segment: Any) -> None:
        flight.overhead += costs.MISS
        if miss.varying is not None:
            self._lessons.varying.add(miss.varying)
        if miss.is_decision and (patience := segment.runs.patience) is not None:
            if patience.has_compiled:
                flight.overhead += costs.FAILED_RUN + patience.plain / 4
            else:
                self._settings.budget.left -= patience.ops * costs.INTERPRETED_OP
            if self._settings.budget.left <= 0 and not segment.runs.served and self._latest is segment:
                self._latest = _Nothing()

    def _without_tracing(self, flight: Flight, miss: Miss) -> Any:
        """The answer for a call that is not to be traced; otherwise None."""
        settings = self._settings
        if error_state.asks_for_errors() and not trust.is_ours(self._function):
            return error_state.ASKED
        if settings.strict or settings.budget.can_trace():
            return None
        if settings.budget.has_given_up:
            return Plainly()
        settings.budget.has_given_up = True
        return Plainly(
            UnsupportedError(f"it needs a new trace for nearly every call: {self._described(miss)}\n{_STEADIER}")
        )

    def _described(self, miss: Miss) -> str:
        return "no earlier trace got so far" if miss is _FIRST and self.stats().traces else str(miss)

    def _savings(self) -> float:
        return sum(segment.runs.take_savings() for segment in self._settings.first.all_segments())

    def _rest(self, calls: int) -> None:
        settings = self._settings
        settings.report.rests()
        self._latest = _Resting(calls, settings, self._wake)

    def _wake(self) -> None:
        self._latest = _Nothing()

    def _first_run(self, flight: Flight, segment: Any) -> Any:
        answer = flight.run(segment)
        for new in (*flight.path, segment):
            new.runs.settle_in()
        if type(answer) is not Miss:
            return answer
        # Rounding can tip a decision, and another thread may have changed what was read.
        return Plainly(UnsupportedError(f"its new trace does not hold for the call that it was made from: {answer}"))

    def _use(self, flight: Flight, segment: Any) -> None:
        segment.branch.use(segment)
        if type(self._latest) is not _Resting:
            self._latest = flight.path[0] if flight.path else segment

    def _plainly(self, flight: Flight, failure: Any, is_fallback: bool, segment: Any, reason: str | None) -> Any:
        """Run the rest as plain Python. That also shows whether `failure` was the function's own or our inability."""
        if not is_fallback or (isinstance(failure, TensorBackendError) and not flight.path and _has_traced(flight)):
            return self._function(*flight.args, **flight.kwargs)  # The second is for the values of a `ProgramBuilder`.
        flight.overhead += costs.CUT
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
            try:
                result = self._run_plainly(flight, is_strict=strict and failure is not None)
            except Exception as own:
                # Ours says more, and is good wherever the function's own would be caught.
                if isinstance(failure, TensorBackendError) and not is_ours and isinstance(failure, _catchable(own)):
                    raise failure from None
                if segment is not None and not isinstance(failure, TensorBackendError):
                    self._keep(segment)  # Calls that raise alike need not be traced.
                raise
            if not is_known:
                self._announce(flight, failure, segment, reason)
            return result
        finally:
            del failure  # As in `_search`.

    def _run_plainly(self, flight: Flight, *, is_strict: bool) -> Any:
        flight.is_left = True
        token = INNER_JIT.set(None if self._function is _apply else self._compiled_inside)
        try:
            if is_strict or not flight.can_start_again:
                return go_on_plainly(flight, self._settings, self._lessons)
            return self._function(*flight.args, **flight.kwargs)
        finally:
            INNER_JIT.reset(token)

    def _compiled_inside(self, gradient: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A gradient would otherwise run op by op, which is far slower than the function around it."""
        if self._inner is None:
            self._inner = Jitted(_apply, None, False)
            self._inner._warned = True
        token = INNER_JIT.set(None)
        try:
            return self._inner(gradient, *args, **kwargs)
        finally:
            INNER_JIT.reset(token)

    def _announce(self, flight: Flight, failure: Exception | None, segment: Any, reason: str | None) -> None:
        report = self._settings.report
        self._settings.budget.ran_plainly()
        if failure is None:
            return report.fell_back(reason)
        site = site_of(failure) or _definition(self._function)
        is_ours = isinstance(failure, UnsupportedError)
        reason = str(failure) if is_ours else "".join(traceback.format_exception_only(failure)).strip()
        reason += f"\n  at {site}" if site and "\n  at " not in reason else ""
        report.fell_back(reason)
        if isinstance(failure, NativeCodeError):
            warn_of(failure)
        elif not self._warned and not self._settings.strict:
            where = site or user_site() or Site("<unknown>", 0)
            message = f"jit runs {report.name} as plain Python: {reason}"
            warnings.warn_explicit(message, FallbackWarning, where.filename, where.line)
            self._warned = True
        if segment is not None:
            self._keep(segment)

    def _keep(self, falling_back: Segment) -> None:
        if not self._settings.strict:
            falling_back.branch.use(falling_back)


_STEADIER = "Pass what changes as an array, and choose between results with np.where, tb.cond or tb.while_loop"


def _apply(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


class _Nothing:
    """Stands for the latest segment while there is none."""

    def call(self, *_: Any) -> Miss:
        return _FIRST


class _Resting:
    """Stands for it while the function runs as it is. A far larger argument ends that early."""

    def __init__(self, calls: int, settings: Settings, wake: Callable[[], None]) -> None:
        self._calls, self._wake = calls, wake
        self._size: int | None = None
        self._budget, self._report = settings.budget, settings.report
        self._is_fallback = settings.budget.has_given_up

    def call(self, args: tuple[Any, ...], *_: Any) -> Any:
        self._calls -= 1
        if self._size is None:
            self._size = 4 * _largest(args)
        if self._calls < 0 or _largest(args) > self._size:
            self._wake()
            return _FIRST
        self._budget.ran_plainly()
        if self._is_fallback:
            self._report.fell_back()
        return NOT_YET


def _largest(args: tuple[Any, ...]) -> int:
    largest = 0
    for x in args:
        if type(x) is np.ndarray and x.size > largest:
            largest = x.size
    return largest


def _closeness(miss: Miss) -> tuple[bool, float]:
    return miss.is_decision, miss.progress


class _Lock:
    """Lets one thread trace at a time, until it makes an outside call, which may wait for the others.

    A forked child starts afresh: the holder may have been left behind.
    """

    def __init__(self) -> None:
        self._lock, self._process = threading.Lock(), os.getpid()
        self._holder: int | None = None

    def __enter__(self) -> Callable[[], None]:
        if self._process != os.getpid():
            self._lock, self._process, self._holder = threading.Lock(), os.getpid(), None
        if self._holder != threading.get_ident():
            self._lock.acquire()
            self._holder = threading.get_ident()
        return self._release

    def __exit__(self, *exception: object) -> None:
        self._release()

    def _release(self) -> None:
        if self._holder == threading.get_ident():
            self._holder = None
            self._lock.release()


def _unpickled(function: Callable[..., Any], backend: str | Backend | Context | None, strict: bool) -> Jitted:
    """A worker may be sent a function anew with every task, so its copies share their traces.

    Such a trace is handed the function with each call, and checks all that it reads through it. So sharing one with a
    function that merely looks alike costs a check, and never gives a wrong answer.
    """
    inner = function
    while isinstance(inner, functools.partial) or hasattr(inner, "__wrapped__"):
        inner = inner.func if isinstance(inner, functools.partial) else inner.__wrapped__
    code: Any = getattr(inner, "__code__", type(inner))
    return Jitted(function, backend, strict, _shared(code, backend, strict))


@functools.lru_cache(maxsize=_COPIED_FUNCTIONS)
def _shared(code: Hashable, backend: Hashable, strict: bool) -> Branch:
    return Branch(_COPIED_TRACES)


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


@overload
def jit(f: Callable[..., Any], *, backend: str | Backend | Context | None = None, strict: bool = False) -> Jitted: ...
@overload
def jit(*, backend: str | Backend | Context | None = None, strict: bool = False) -> Callable[..., Jitted]: ...
def jit(
    f: Callable[..., Any] | None = None, *, backend: str | Backend | Context | None = None, strict: bool = False
) -> Any:
    """`f`, traced once and run as fused kernels, with the results, writes and errors that `f` itself has.

    It runs on `backend`, else where its arrays are, else on the current context. A new array size needs no new trace.
    Python floats and ints are run-time values until Python needs them; bools, strings and None are static.
    A call that cannot be traced is made for real between the compiled parts. What cannot be compiled at all runs as
    plain Python after one `FallbackWarning`. `strict` raises for that, and for such a call on traced data.
    """
    return functools.partial(jit, backend=backend, strict=strict) if f is None else Jitted(f, backend, strict)
