"""The function that `jit` returns: it picks the segments for each call, traces new ones, or falls back."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Hashable, Iterable
from types import CodeType, MethodType
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, Self, TypeVar, overload

from tensorbackend.errors import (
    DTypeError,
    TensorBackendError,
    UnsupportedError,
)
from tensorbackend.frontend import followed, trust
from tensorbackend.frontend.rewriter import register, sources_for
from tensorbackend.frontend.watch import Miss
from tensorbackend.frontend.wrappers import INNER_JIT, P, R, is_pickling_by_value, name_taken_by
from tensorbackend.jit import costs, error_state
from tensorbackend.jit.costs import Budget
from tensorbackend.jit.fallback import Fallback
from tensorbackend.jit.flight import UNFINISHED, Cut, Flight, Plainly, failed
from tensorbackend.jit.inputs import Lessons
from tensorbackend.jit.report import Report, Stats
from tensorbackend.jit.resting import FIRST, Nothing, Resting
from tensorbackend.jit.runs import NOT_YET
from tensorbackend.jit.segment import Candidates, Settings
from tensorbackend.jit.tracer import FAILS_AT_ONCE, go_on_plainly, trace_on
from tensorbackend.runtime.backend import Backend
from tensorbackend.runtime.context import Context
from tensorbackend.tracing.trace import CURRENT

_COPIED_FUNCTIONS, _COPIED_TRACES = 32, 8
_TRACES_OF_A_TURN = 6
_Instance = TypeVar("_Instance")
_Rest = ParamSpec("_Rest")


class Jitted(Generic[P, R]):
    """A function that runs as compiled kernels. See `jit`."""

    __name__: str
    __qualname__: str

    def __init__(
        self,
        function: Callable[P, R],
        backend: str | Backend | Context | None,
        strict: bool,
        shared: Candidates | None = None,
        report: Report | None = None,
    ) -> None:
        """If it was unpickled, it has the traces in `shared` in common with other copies."""
        if not callable(function):
            raise DTypeError(f"jit takes a function, not {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function: Callable[..., Any] = function
        report = report or Report(getattr(function, "__qualname__", None) or repr(function))
        budget = Budget(self._savings, self._rest)
        stepper = functools.cache(lambda key: _Stepper(backend, report).run)
        self._settings = Settings(backend, strict, shared is not None, shared or Candidates(), budget, report, stepper)
        self._lessons = Lessons()
        self._latest: Any = Nothing()
        self._fallback = Fallback(
            self._settings, self._lessons, None if function is _apply else self._compiled_inside, self._wake
        )
        self._tracing = _Lock()
        self._inner: Jitted | None = None

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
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

    # For type checkers: a class method, a method on its class, a method, and a static method.
    @overload
    def __get__(  # type: ignore[misc]
        self: Callable[Concatenate[type[_Instance], _Rest], R], instance: _Instance | None, owner: type[_Instance]
    ) -> Jitted[_Rest, R]: ...
    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: Callable[Concatenate[_Instance, _Rest], R], instance: _Instance, owner: type | None = None
    ) -> Jitted[_Rest, R]: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Self: ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        function, settings = self._function, self._settings
        if name := name_taken_by(self):
            return name
        sources = sources_for(function) if is_pickling_by_value() else ()
        return _unpickled, (function, settings.backend, settings.strict, sources)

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
                    return self._fallback.finish(flight, *answers.pop())
                if kind is Cut:
                    flight.call_outside(answers.pop())
                    flight.overhead += costs.CUT
                    tried = next(iter(flight.path[-1].next.segments), None)
                    answers.append(Plainly() if flight.error is not None else flight.run(tried) if tried else FIRST)
                else:
                    answers.append(self._search(flight, tried, answers.pop()))
            return answers[0]
        except BaseException as error:
            if not flight.path or flight.is_plain_python:
                raise
            answers.append(error)
        finally:
            # A call that was traced does not show what recurs, unless no more will be.
            if not settings.strict and (settings.report.traces == traces or settings.budget.has_given_up):
                settings.budget.spend(flight.overhead)
        # Ctrl-C, say. The function may be inside a `with`, which must be left.
        flight.is_plain_python = True
        return go_on_plainly(flight, self._settings, self._lessons, answers.pop())

    def _search(self, flight: Flight, tried: Any, miss: Miss) -> Any:
        """The answer of another segment, or of a new one."""
        settings, seen = self._settings, [tried]
        candidates = flight.path[-1].next if flight.path else settings.first
        self._learn(flight, miss, tried)
        flight.overhead += costs.OP * len(candidates.segments)
        while True:
            for segment in candidates.segments:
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
                if all(segment in seen for segment in candidates.segments):
                    settings.report.traced(self._described(miss))
                    new, failure = trace_on(flight, settings, self._lessons, release)
                    if failure is None:
                        self._use(flight, new)
                    elif self._leaves_outside(flight) or self._unrolls(flight, failure):
                        if not flight.can_start_again:
                            reason, failure = str(failure), None
                            return Plainly(reason=reason)  # Only this call, so there is nothing to warn of.
                        flight.start_again()
                        candidates = settings.first
                        seen += candidates.segments
                        continue
                    break
        try:
            return self._first_run(flight, new) if failure is None else Plainly(failure, segment=new)
        finally:
            del failure  # Its traceback leads to this frame, and that cycle would keep the arguments alive.

    def _leaves_outside(self, flight: Flight) -> bool:
        """Whether the traces that led here are dropped, since a library's Python turned out not to be traceable."""
        key, flight.unfollowed = flight.unfollowed, None
        if key is None or self._settings.strict or not flight.path or key in self._lessons.left_outside:
            return False
        self._drop_traces(flight, [key])
        return True

    def _unrolls(self, flight: Flight, failure: BaseException) -> bool:
        """Whether the call is to be traced again, since what it does after a loop may need the loop unrolled."""
        sites = {site for segment in flight.path for site in segment.sites}
        if not sites or not isinstance(failure, UnsupportedError) or not flight.can_start_again:
            return False
        if not self._settings.strict and any(segment.is_long for segment in flight.path):
            return False
        self._drop_traces(flight, sites)
        return True

    def _drop_traces(self, flight: Flight, left_outside: Iterable[Hashable]) -> None:
        """Those that the call has gone through. Their successors will not compile these calls or loops."""
        self._lessons.left_outside.update(left_outside)
        self._settings.first.drop(flight.path[0])
        self._wake()

    def _learn(self, flight: Flight, miss: Miss, segment: Any) -> None:
        flight.overhead += costs.MISS
        if miss.varying is not None:
            self._lessons.varying.add(miss.varying)
        if miss.is_decision and (policy := segment.runs.policy) is not None:
            if policy.has_compiled:
                flight.overhead += costs.FAILED_RUN + policy.plain / 4
            else:
                self._settings.budget.left -= policy.ops * costs.INTERPRETED_OP
            if self._settings.budget.left <= 0 and not segment.runs.served and self._latest is segment:
                self._latest = Nothing()

    def _without_tracing(self, flight: Flight, miss: Miss) -> Any:
        """The answer for a call that is not to be traced; otherwise None."""
        settings = self._settings
        if error_state.asks_for_errors() and not trust.is_ours(flight.function):
            return error_state.ASKED
        if settings.strict or settings.budget.can_trace():
            return None
        if settings.budget.has_given_up:
            return Plainly()
        if unrolled := self._lessons.unrolled - self._lessons.stepped.keys():
            self._lessons.stepped.update(dict.fromkeys(unrolled, True))
            settings.budget.allow_one_more()
            return None
        settings.budget.has_given_up = True
        return Plainly(
            UnsupportedError(f"it needs a new trace for nearly every call: {self._described(miss)}\n{_STEADIER}")
        )

    def _described(self, miss: Miss) -> str:
        return "this part of the function has no trace yet" if miss is FIRST and self.stats().traces else str(miss)

    def _savings(self) -> float:
        return sum(segment.runs.take_savings() for segment in self._settings.first.all_segments())

    def _rest(self, calls: int) -> None:
        settings = self._settings
        settings.report.rests()
        self._latest = Resting(calls, settings, self._wake)

    def _wake(self) -> None:
        self._latest = Nothing()

    def _first_run(self, flight: Flight, segment: Any) -> Any:
        answer = flight.run(segment)
        for new in (*flight.path, segment):
            new.runs.settle_in()
        if type(answer) is not Miss:
            return answer
        return Plainly(UnsupportedError(f"{FAILS_AT_ONCE}: {answer}"))

    def _use(self, flight: Flight, segment: Any) -> None:
        segment.candidates.use(segment)
        if type(self._latest) is not Resting:
            self._latest = flight.path[0] if flight.path else segment

    def _compiled_inside(self, gradient: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A gradient would otherwise run op by op, which is far slower than the function around it."""
        if self._inner is None:
            self._inner = Jitted(_apply, None, False)
            self._inner._fallback.has_warned = True
        token = INNER_JIT.set(None)
        try:
            return self._inner(gradient, *args, **kwargs)
        finally:
            INNER_JIT.reset(token)


class _Stepper(Jitted):
    """Runs a loop in Python with each turn as a jitted call, unless they are too small for that to pay."""

    def __init__(self, backend: str | Backend | Context | None, report: Report) -> None:
        super().__init__(self.run, backend, False, Candidates(), report)
        self._lessons.is_turn = True
        self._is_futile = False
        """Its turns keep needing new traces."""

    def run(self, loop: Callable[[Iterable[Any]], Any], iterable: Iterable[Any]) -> Any:
        items, report = iter(iterable), self._settings.report
        first = report.traces
        for done, item in enumerate(() if self._is_futile else items):
            flight, latest = Flight(loop, ((item,),), {}), self._latest
            if (signal := self._go_on(flight, [flight.run(latest)], latest)) is not None:
                return signal
            del flight, item
            self._is_futile = report.traces - first > _TRACES_OF_A_TURN + done // 8
            if self._is_futile or (done & (done + 1) == 0 and not self._pays()):
                break
        return loop(items)

    def _pays(self) -> bool:
        if type(self._latest) is Resting or self._settings.budget.has_given_up:
            self._wake()
            return False
        return any(segment.runs.is_worth_a_turn for segment in self._settings.first.all_segments())


_STEADIER = "Pass what changes as an array, and choose between results with np.where"


def _apply(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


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


def _unpickled(
    function: Callable[..., Any],
    backend: str | Backend | Context | None,
    strict: bool,
    sources: tuple[tuple[CodeType, str], ...] = (),
) -> Jitted:
    """A worker may be sent a function anew with every task, so its copies share their traces.

    Such a trace is handed the function with each call, and checks all that it reads through it. So sharing one with a
    function that merely looks alike costs a check, and never gives a wrong answer.
    """
    for defined, source in sources:
        register(defined, source)
    inner = function
    while isinstance(inner, functools.partial) or hasattr(inner, "__wrapped__"):
        inner = inner.func if isinstance(inner, functools.partial) else inner.__wrapped__
    code: Any = getattr(inner, "__code__", type(inner))
    return Jitted(function, backend, strict, _shared(code, backend, strict))


@functools.lru_cache(maxsize=_COPIED_FUNCTIONS)
def _shared(code: Hashable, backend: Hashable, strict: bool) -> Candidates:
    return Candidates(_COPIED_TRACES)


class _Decorator(Protocol):
    def __call__(self, f: Callable[P, R], /) -> Jitted[P, R]: ...


@overload
def jit(f: Callable[P, R], *, backend: str | Backend | Context | None = None, strict: bool = False) -> Jitted[P, R]: ...
@overload
def jit(*, backend: str | Backend | Context | None = None, strict: bool = False) -> _Decorator: ...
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
