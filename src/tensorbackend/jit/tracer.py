"""Traces a jitted call from where it stands. At each outside call, the segment so far is run and the call is made."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tensorbackend.errors import TensorBackendError, UnsupportedError
from tensorbackend.frontend import calls, trust
from tensorbackend.frontend.following import lazy_parts
from tensorbackend.frontend.leaves import Leaf, lying
from tensorbackend.frontend.results import Results
from tensorbackend.frontend.watch import Miss, Place
from tensorbackend.jit import costs
from tensorbackend.jit.flight import Bailout, Flight, Plainly
from tensorbackend.jit.handover import LOOP
from tensorbackend.jit.inputs import Lessons
from tensorbackend.jit.limits import Limits, Retrace
from tensorbackend.jit.overlap import Overlap, find_overlap
from tensorbackend.jit.segment import Candidates, Ending, Segment, Settings
from tensorbackend.jit.trace import Record
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.trace import CURRENT, made_current, refuse

_ARGUMENTS, _KEYWORDS = Place("args", "the number of arguments"), Place("kwargs", "the set of keywords")
_FUNCTION = Place("function", "the function")
_DIVERGED = "the function took another way when it was run again on the same values"
FAILS_AT_ONCE = "its new trace does not hold for the call that it was made from"
"""Rounding can tip a decision, and another thread may have changed what was read."""


class Traced(NamedTuple):
    segment: Segment | None
    """The call's last, which has yet to run. After a failure, one that falls back for calls like this."""
    failure: BaseException | None = None


def trace_on(flight: Flight, settings: Settings, lessons: Lessons, on_cut: Callable[[], None]) -> Traced:
    """Trace the rest of a call. `on_cut` is called before each outside call is made."""
    overlap: Overlap | None = None
    cost, defers_text = 0.0, lessons.defers_text
    while True:
        tracer = Tracer(flight, settings, lessons, overlap, on_cut)
        try:
            traced = tracer.trace_to_the_end()
            if traced is not None:
                lessons.defers_text |= defers_text and traced.failure is not None  # It was not the cause.
                return traced
            overlap = tracer.overlap
        finally:
            traced = None  # As in `failed`.
            cost += tracer.cost
            if tracer.is_over:
                settings.budget.traced(cost, tracer.plain_time(), is_given_up=tracer.is_too_long)
            tracer.release()


def go_on_plainly(
    flight: Flight,
    settings: Settings,
    lessons: Lessons,
    error: BaseException | None = None,
    bailout: Bailout | None = None,
) -> Any:
    """Finish a call without compiling the rest. `error` is raised from within it, as soon as it does anything more.

    `bailout` has the savepoint to go on from, if the call has come further than its last outside call.
    """
    tracer = Tracer(flight, settings, lessons, None, lambda: None)
    tracer.is_finishing, tracer.late_error, tracer.bailout = True, error, bailout
    try:
        return tracer.finish()
    finally:
        flight.overhead += tracer.cost
        tracer.release()
        del tracer, error, bailout  # As in `failed`.


class Tracer(Limits):
    late_error: BaseException | None = None
    _is_overdue = False
    """Plain Python was to take over at the latest outside call, and could not."""

    def __init__(
        self, flight: Flight, settings: Settings, lessons: Lessons, overlap: Overlap | None, on_cut: Callable[[], None]
    ) -> None:
        super().__init__(flight, settings, lessons, overlap)
        self.serves_copies, self.is_strict, self._start = settings.is_copy, settings.strict, Tracer._run.__code__
        self._on_cut, self.is_over = on_cut, False
        self._cut_failure: Exception | None = None

    # Running the function.

    def _run(self) -> Any:
        flight, watch = self.flight, self.watch
        self.trace.frontend = self
        watch.values = {"args": flight.args, "kwargs": flight.kwargs, "function": flight.function}
        self._begin()
        args, kwargs = watch.ask(lambda: (len(flight.args), list(flight.kwargs)))
        watch.demand(_ARGUMENTS, f"len(args) == {args}", of_type=True)
        watch.demand(_KEYWORDS, f"list(kwargs) == {watch.constant(kwargs)}" if kwargs else "not kwargs", of_type=True)
        self.note_owner(trust.package_of(flight.function))
        self.is_our_own_function = trust.is_ours(flight.function)

        def argument(expression: str, name: str) -> Any:
            return self.for_use(self.shadow(watch.read(expression, f"the argument {name}")._replace(is_argument=True)))

        names = _parameters(flight.function, args)
        given = [argument(f"args[{position}]", name) for position, name in enumerate(names)]
        keywords = {name: argument(f"kwargs[{watch.constant(name)}]", name) for name in kwargs}
        function = self.shadow(_FUNCTION) if self.serves_copies else self.root(flight.function)
        self.settle_context()
        self.depth = 1
        return self.for_use(function, True)(*given, **keywords)

    def _begin(self) -> None:
        """Replay the segment that begins here if the call has run it already."""
        path, trace, watch = self.flight.path, self.trace, self.watch
        trace.replayed = record = path[self.cuts].record if self.cuts < len(path) else None
        watch.is_live = self.bailout is not None and record is None
        if self.bailout is not None and watch.is_live:
            trace.replayed = record = self.bailout.segment.record
        trace.may_roll = record is not None or not self.is_finishing
        watch.replayed = None if record is None else iter(record.answers)
        if record is not None:
            trace.sizes.update(record.sizes)
        elif self.is_finishing:
            self.repeats = watch.is_kept = False
            trace.checks_at_once = True
        lessons = self.lessons
        self.defers_text, self.by_identity = watch.ask(
            lambda: (lessons.defers_text and self.repeats, lessons.by_identity)
        )

    def trace_to_the_end(self) -> Traced | None:
        """None if that has to begin again."""
        try:
            with self.trace.active():
                segment = self._last_segment(self._run())
            self.is_over = True
            return Traced(segment)
        except BaseException as error:
            # NumPy may have put its own error in the place of our refusal, and the function may have caught that.
            failure = error if not isinstance(error, Exception) else self._cut_failure or self.trace.refusal or error
            if self.flight.error is None and isinstance(failure, Exception) and self._learns_from(failure):
                return None
            self.is_over = True
            try:
                return Traced(self._falling_back(failure), failure)
            finally:
                del failure

    def _learns_from(self, failure: Exception) -> bool:
        if (
            self._lesson is None
            and self.has_text
            and self.defers_text
            and isinstance(failure, TypeError | UnsupportedError)
            and not self.is_too_long
        ):
            self.lessons.defers_text = False  # Compiled code may have wanted a true string.
            return self.trace.replayed is None and self.watch.replayed is None
        if self._lesson is not None:
            self._lesson()
        return self._lesson is not None

    def finish(self) -> Any:
        try:
            with self.trace.active():
                try:
                    returned = self._run()
                except BaseException as error:
                    if self.plain is not None:
                        self.plain.real(error)
                    elif self.trace.replayed is None:
                        with suppress(TensorBackendError):
                            self._run_last(None)  # What was done before an error stays done.
                    raise
                if self.plain is None:
                    return self._run_last(returned)
                if self.plain.error is not None:
                    raise self.plain.error
                return self.plain.real(returned)
        finally:
            if self.plain is not None:
                self.plain.push()
                self.plain.close()

    def _run_last(self, returned: Any) -> Any:
        if returned is None:
            self.trace.refusal = None
        return self._now(self._last_segment(returned))

    def _now(self, segment: Segment) -> Any:
        with made_current(None):
            answer = self.flight.run(segment)
        if type(answer) is Plainly and answer.failure is not None:
            raise answer.failure
        if type(answer) in (Miss, Plainly):
            raise refuse(f"{FAILS_AT_ONCE}: {answer}")
        return answer

    # Segments.

    def _require_sound(self) -> None:
        trace = self.trace
        if self.is_abandoned:
            raise self._cut_failure or trace.refusal or Retrace()
        if trace.refusal is not None:
            raise trace.refusal
        if trace.failure is not None:
            raise refuse(f"it catches an error that depends on data: {trace.failure}")
        is_first = self.repeats and trace.replayed is None and not self.cuts
        if is_first and self.compares_identity and not self.by_identity and self.has_twins():
            raise self._retrace(lambda: setattr(self.lessons, "by_identity", True))

    def _last_segment(self, returned: Any) -> Segment:
        self._require_sound()
        if self.trace.replayed is not None:
            raise refuse(_DIVERGED)
        results = Results(self, is_last=True)
        results.commit()
        answer = results.build(returned)
        lines = [*results.lines(), f"return {answer}"]
        outputs = [value.number for value in results.outputs]
        ending = Ending(outputs, results.writes, lines, self.aliases(results.changed), sides=results.sides)
        return self._segment(ending, self.leaves)

    def _segment(self, ending: Ending, leaves: list[Leaf]) -> Segment:
        self.cost += costs.SEGMENT
        segment = Segment(self, leaves, ending, self.settings, self._candidates())
        # Only now do we know which arrays are written, and so whether their overlap matters.
        arrays = {leaf.place.label: self.watch.value(leaf.place) for leaf in segment.leaves if leaf.kind == "array"}
        found, overlap = find_overlap(arrays, segment.written), self.overlap
        if (found and found.windows) == (overlap and overlap.windows):
            return segment
        if overlap is not None or self.cuts or not self.repeats:
            assert found or overlap
            raise refuse(f"{' and '.join((found or overlap).windows)} overlap in a way that cannot be followed")  # type: ignore[union-attr]
        raise self._retrace(lambda: setattr(self, "overlap", found))

    def _candidates(self) -> Candidates:
        return self.flight.path[-1].next if self.flight.path else self.settings.first

    def _falling_back(self, failure: BaseException) -> Segment | None:
        """A segment that takes the decisions that led here, and then has the call run as plain Python."""
        is_lasting = isinstance(failure, Exception) and not isinstance(failure, MemoryError) and not self.is_too_long
        if not is_lasting or self.flight.error is not None or self.trace.replayed is not None or self._is_cutting:
            return None
        if any(node.op.effects for node in self.trace.recorder.nodes):
            return None
        self.trace.view_guesses.clear()
        ending = Ending([], {}, [f"return {self.watch.constant(Plainly())}"], falls_back=True)
        with suppress(TensorBackendError, KeyError):
            return Segment(self, self.leaves, ending, self.settings, self._candidates())
        return None

    def end_loop(self) -> None:
        self.pause(LOOP)

    def has_returned(self) -> None:
        # Python could not take over beneath that call, and whatever cannot be traced may come next.
        if self._is_overdue and CURRENT.get() is self.trace and self._can_go_on_plainly(sys._getframe()):
            self.pause("a call")

    def make_real(self, shadow: Any) -> bool:
        if can_be := self.sees_each_call and not self.is_differentiating:
            calls.outside(self, calls.Call(len, (shadow,), {}, LOOP, holds=True, is_used=False))
        return can_be

    def note_loop(self, text: str) -> None:
        self.settings.report.note(text)

    def objection(self, call: calls.Call) -> str | None:
        why = super().objection(call)
        if why is None and self.settings.strict and not call.holds and self.watch.ask(lambda: not self.is_finishing):
            given = self.trace.from_arguments
            if any(type(x) is Array and x.ndim and x._storage.value.number in given for x in calls.handed(call)):
                return (
                    f"{call.name} cannot be traced, and strict=True allows no outside call on traced data. "
                    "Without strict it runs between the compiled parts; or write it as an Op"
                )
        return why

    def outside(self, call: calls.Call) -> Any:
        handled = sys.exception()
        if (
            self.repeats
            and isinstance(handled, KeyboardInterrupt | MemoryError)
            and handled is not self.outer_exception
        ):
            raise handled  # It is not the function's own. The call is replayed, and left from there.
        if self.repeats or self.is_abandoned:
            self._require_sound()
        self._prefer_stepping(is_too_long=False, has_looped=call.name == LOOP)
        if self.on_trial is not None and call.name != LOOP:
            raise refuse(f"{call.name} cannot be traced")
        if not self.repeats and lazy_parts(call) and self.objection(call) is None:
            return self._between_segments(call)
        return self._outside(call)

    def _between_segments(self, call: calls.Call) -> Any:
        """The callee may run a generator of the function's, as joblib does, so tracing must be able to go on in it."""
        assert call.via is not None
        held: list[Any] = []
        parts = call.function, call.args, call.kwargs
        self._outside(call._replace(function=lambda *real: held.extend(real), args=parts, kwargs={}, is_used=False))
        try:
            with made_current(None):
                answer = call.via(*held)
        except Exception:
            self.pause(call.name)
            raise
        return self._outside(call._replace(function=lambda: answer, args=(), kwargs={}))

    def _outside(self, call: calls.Call) -> Any:
        self._keeps_values = self.is_differentiating or CURRENT.get() is not self.trace
        try:
            return super().outside(call)
        except Exception as error:
            if self._is_cutting and not self.is_abandoned:
                self.is_abandoned, self._cut_failure = True, error  # The function may catch it, but cannot go on.
            raise

    def cut(self, results: Results, call: calls.Call, arguments: str) -> Place | None:
        trace, watch, flight = self.trace, self.watch, self.flight
        self._spend(costs.HANDOVER)
        self._is_cutting = True
        aliases = self.aliases(results.changed)
        is_harmless = call.name == LOOP and not self.hosted
        is_repeatable = (is_harmless or calls.is_repeatable(call)) and results.changes_nothing_outside
        ending, before, symbols = self._hand_over(results, call, arguments)
        ending = ending._replace(aliases=aliases)
        if trace.replayed is not None:
            if trace.replayed.values != len(trace.recorder.specs) or watch.is_live:
                raise refuse(_DIVERGED)
        else:
            examples = {number: np.array(data) for number, data in trace.examples.items()}
            record = Record(watch.answers, examples, dict(trace.sizes), len(trace.recorder.specs))
            segment = self._segment(ending, before)
            segment.record, segment.is_repeatable = record, is_repeatable
            try:
                cut = self._now(segment)
            except Bailout:
                segment.candidates.use(segment)
                raise
            if self.repeats:
                segment.candidates.use(segment)
                if call.name != LOOP:
                    self.settings.report.calls_outside(call.name)
            self._on_cut()
            watch.values = {}
            with made_current(None):
                flight.call_outside(cut)
            del cut
        self._is_cutting, self.overlap, self.spans = False, None, {}
        return self._next_segment(call, symbols)

    def _next_segment(self, call: calls.Call, symbols: list[Any]) -> Place | None:
        trace, watch, flight = self.trace, self.watch, self.flight
        watch.next_segment()
        trace.begin_segment(symbols)
        self.needs_current_device = False
        self.sizes, self.given = {}, self.variables(self.leaves)
        place = Place(watch.variable(), f"the result of {call.name}", is_result=True)
        is_live = self.cuts + 1 == len(flight.path)
        if is_live:
            trace.replayed = watch.replayed = None
        self.begin_segment({**flight.variables, place.name: flight.result} if is_live else {})
        self._begin()
        if is_live:
            if not watch.is_live:
                trace.take_sizes(flight.variables)
            memories = {leaf.number: leaf for leaf in self.leaves}
            for value in trace.values():
                if value.trace is trace and (leaf := memories.get(value.number)) is not None:
                    real = lying(watch.value(leaf.place), leaf.layout)
                    value.data = np.array(real) if leaf.kind == "number" else real
        watch.source.lines += [f"{place.name} = result"] * call.is_used
        return place

    def resume(self, call: calls.Call, place: Place | None) -> Any:
        flight, trace = self.flight, self.trace
        if trace.replayed is None:
            trace.held = []
            self._is_overdue = self.is_finishing and not self._can_go_on_plainly(sys._getframe())
            if self.is_finishing and not self._is_overdue:
                self._go_on_plainly(self.late_error)
            error, is_late = flight.error or self.late_error, flight.error is None
            if error is not None and not self.is_finishing:
                self.is_abandoned = True
                raise refuse(f"{call.name} raised {type(error).__name__}")
            if error is not None and not (is_late and self.plain is not None):
                flight.error = self.late_error = None
                if self.plain is None:
                    self.pull_mirrors()
                try:
                    raise error
                finally:
                    del error
            _share_examples(CURRENT.get())
        if self.plain is None:
            self.pull_mirrors()
        return super().resume(call, place if call.is_used else None)

    def release(self) -> None:
        super().release()
        self.trace.release()
        self.overlap = self.late_error = self.bailout = self._lesson = self._cut_failure = None
        self.spans, self._carried, self.leaves = {}, {}, []
        self.flight, self.is_abandoned, self.repeats = None, True, True  # type: ignore[assignment]


def _share_examples(trace: Any) -> None:
    """With the bodies of the loops that are being traced."""
    if trace is not None and trace.parent is not None:
        _share_examples(trace.parent)
        for outer, inner in trace.closure.values():
            inner.data = outer.data


def _parameters(function: Callable[..., Any], count: int) -> list[str]:
    """What the function calls its first `count` arguments."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][:count]
    return names + [f"at position {position}" for position in range(len(names), count)]
