"""Picks one of three ways for each loop: compiled as a loop, unrolled, or stepped by Python."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tensorbackend.frontend import calls
from tensorbackend.frontend.control import conditions, sources, stepping
from tensorbackend.frontend.control.bodies import Body, WentOn
from tensorbackend.frontend.control.constructs import Construct
from tensorbackend.frontend.control.growing import Growing
from tensorbackend.frontend.control.loops import BetterUnrolled, Turns, record_loop
from tensorbackend.frontend.control.patterns import alternatives_of
from tensorbackend.frontend.control.rolling import FEW_MEETINGS, Refused, Rolling
from tensorbackend.frontend.control.signals import ending, falls_through, jump_of
from tensorbackend.frontend.control.slots import empty
from tensorbackend.frontend.control.sources import Source
from tensorbackend.frontend.control.stepping import Unrolling
from tensorbackend.frontend.mirrors import contents
from tensorbackend.frontend.rewriter import BREAK, DONE, Jump
from tensorbackend.program.regions import ControlFlow
from tensorbackend.program.respelling import free_symbols
from tensorbackend.program.sizes import Extent, Size
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.nested import is_undecided, state_of
from tensorbackend.tracing.symint import SymInt, is_from_data, public
from tensorbackend.tracing.trace import CURRENT, current, refuse

if TYPE_CHECKING:
    from tensorbackend.frontend.capture import Capture

# A loop with a constant number of turns is unrolled, so that kernels reach across its turns, if that comes to few ops.
_FEW_TURNS, _FEW_OPS, _FEW_OPS_INSIDE = 3, 1000, 200
# So many turns of a `while` on constants are run while tracing. From as many on, a loop is not worth unrolling.
_MANY_TURNS = 100
# Without `jit`, so many ops take about as long one by one, with their derivatives, as it takes to compile a loop.
_WORTH_COMPILING = 2000
_FOR_EVER = Source(None, lambda turn: None, sources.Recipe(itertools.repeat, (None,), {}), ())
_OF_OBJECTS = "it goes through something other than a range or an array"


class Looping(Rolling):
    """Each method that runs a loop gives the signal that ended it, or None if it ran out."""

    def __init__(self, capture: Capture) -> None:
        super().__init__(capture)
        self._light: set[Hashable] = set()
        self._compiled = 0

    def run_for(self, loop: Construct, iterable: Any, body: Any) -> Any:
        source = sources.source_of(iterable) if self.is_on else None
        is_few = source is not None and isinstance(source.length, int) and source.length <= _FEW_TURNS
        if source is None or not source.may_roll or is_few:
            return self._unrolled(loop, iterable, body, 0, is_pure=source is not None)
        done = 0
        if current().is_single_use:
            signal, done = self._while_cheap(source.length, lambda number: body(source.item(number)))
            if signal is not None or (isinstance(source.length, int) and done >= source.length):
                return signal
        return self._counted(loop, source, body, done)

    def run_while(self, loop: Construct, test: Callable[[], Any], body: Any) -> Any:
        """`test` gives a condition."""
        arms = body, lambda: Jump(DONE)

        def turn(_: Any) -> Any:
            return self.fork(test(), arms, loop.blocks, (loop.key, "test"), loop.dead)

        def decided_turn(_: Any) -> Any:
            return arms[not self.decide(test())]()

        def is_constant(body: Body) -> bool:
            region = body.region
            is_closed = is_fresh and not region.closure and not _draws(body)
            return is_closed and free_symbols(region.recorder.freeze([])) <= region.own_symbols

        is_fresh = not any(type(x) in (Array, SymInt) or is_undecided(x) for cell in loop.live for x in contents(cell))
        done = 0
        if self.is_on and current().is_single_use:
            signal, done = self._while_cheap(None, decided_turn)
            if signal is not None:
                return signal
        next_attempt = done
        while self.may_try(loop.key):
            if done == next_attempt:
                try:
                    return self._rolled(
                        loop, _FOR_EVER, 0, turn, is_constant if not done else lambda body: False, not done
                    )
                except Refused as error:
                    if done:
                        self.failed[loop.key] = str(error)
                        break
                    next_attempt = 1  # The first turn may set something up.
                except BetterUnrolled:
                    next_attempt = _MANY_TURNS
            if (signal := self._decided(ending(self, decided_turn(None)))) is not None:
                return signal
            done += 1
        return self._unrolled(loop, _FOR_EVER, decided_turn, 0, is_pure=False)

    def after(self, loop: Construct, signal: Any, orelse: Any) -> Any:
        """The signal of the whole statement, with its `else`."""

        def is_over(each: Any) -> bool:
            return each is None or each.kind == DONE

        def left() -> Any:
            """By `return`, or else as if it had ended."""
            returns = [pair for pair in alternatives_of(signal) if not is_over(pair[1]) and pair[1].kind != BREAK]
            goes_on = conditions.negated(conditions.any_of(condition for condition, _ in returns))
            return self.either([(goes_on, None), *returns])

        if orelse is None:
            return left()
        ran_out = state_of(signal).when(is_over) if is_undecided(signal) else is_over(signal)
        return self.fork(ran_out, (orelse, left), [orelse, signal], (loop.key, "else"), loop.dead)

    def _while_cheap(self, length: Extent | None, turn: Callable[[int], Any]) -> tuple[Any, int]:
        """In a trace for one call: take turns until the rest seem worth compiling. Gives the signal and a count."""

        def work() -> int:
            return len(recorder.specs) + self._compiled * _WORTH_COMPILING // 2

        recorder, done = current().recorder, 0
        start = work()
        while not isinstance(length, int) or done < length:
            ahead = length - done if isinstance(length, int) else done
            if (work() - start) * ahead > _WORTH_COMPILING * done and ahead > _FEW_TURNS:
                break
            if (signal := self._decided(ending(self, turn(done)))) is not None:
                return signal, done
            done += 1
        return None, done

    def _counted(self, loop: Construct, source: Source, body: Any, start: int) -> Any:
        """From the turn `start` on."""
        length = None if source.length is None else source.length - start
        limit = _FEW_OPS_INSIDE if self.bodies else _FEW_OPS

        def turn(number: Any) -> Any:
            signal = body(source.item(number + start))
            if self.capture.plain is None and any(state.length != known for state, known in lists):
                raise refuse("a list grows while a loop goes through it")
            return signal

        def is_light(body: Body) -> bool:
            nodes = body.region.recorder.nodes
            if _draws(body) and not self.bodies:
                return False  # Each would be an outside call.
            is_straight = not is_undecided(body.answer) and not any(isinstance(node.op, ControlFlow) for node in nodes)
            return isinstance(length, int) and is_straight and length * max(len(nodes), 1) <= limit

        def rest() -> Any:
            return self._counted(loop, source, body, 1)

        def after_first() -> Any:
            signal = ending(self, turn(0))
            if not is_undecided(signal):
                return rest() if signal is None else signal
            arms = rest, lambda: jump_of(signal)
            return self.fork(falls_through(signal), arms, [*loop.blocks, signal], (loop.key, "rest"), loop.dead)

        lists = [(state, state.length) for part in source.parts if type(state := state_of(part)) is Growing]
        refusal = None
        if self.may_try(loop.key) and (loop.key, length, limit) not in self._light:
            try:
                return self._rolled(loop, source, start, turn, is_light, not start)
            except BetterUnrolled:
                self._light.add((loop.key, length, limit))
            except Refused as error:
                refusal = str(error)
        if refusal is not None and not start and self.capture.plain is None:
            # The first turn may set something up.
            has_turns, arms = length is None or public(length) >= 1, (after_first, lambda: None)
            return self.fork(has_turns, arms, loop.blocks, (loop.key, "first"), loop.dead)
        if refusal is not None:
            self.failed[loop.key] = refusal
        return self._unrolled(loop, source, body, start, is_pure=source.length is not None)

    def _rolled(
        self,
        loop: Construct,
        source: Source,
        start: int,
        turn: Callable[[Any], Any],
        is_light: Callable[[Body], bool],
        is_first: bool,
    ) -> Any:
        capture, trace = self.capture, current()
        length = None if source.length is None else source.length - start
        size = None if length is None else public(length)
        empty(loop.dead)
        if not self.bodies:
            example = _example_of(length)
            self.is_long = (example is None or example >= _MANY_TURNS) and not capture.is_strict
            if trace.parent is None and capture.deferred:
                capture.end_loop()  # What has been printed must show before the wait.
                if capture.plain is not None:
                    raise BetterUnrolled
            self._compiled += 1
        turns = Turns(length, turn, loop.cells, loop.live, loop.dead, is_light, is_first)

        def record(scope: Any) -> Any:
            if calls.is_in_handler():
                self.note_effect(is_needed=False)
            return record_loop(self, scope, turns, loop.key)

        try:
            return self.region(record, [*loop.blocks, *source.parts], loop.key, is_loop=True)
        except WentOn as went_on:
            if (signal := ending(self, went_on.answer)) is not None:
                return signal
        done = int(turns.number) + 1
        if (function := stepping.as_function(loop)) is not None:
            return stepping.go_on(self, function, sources.items_from(source, start + done))
        for number in itertools.count(done) if size is None else range(done, int(size)):
            if (signal := ending(self, turn(number))) is not None:
                break
        return signal

    def _unrolled(self, loop: Construct, iterable: Any, body: Any, start: int, *, is_pure: bool) -> Any:
        """`is_pure` says that it ends, and that taking an item does nothing, so turns after a `break` can be traced."""
        if self.is_on and not self.bodies and self.capture.steps(loop.key):
            signal = stepping.step(self, loop, iterable, start)
            self.capture.note_loop(f"Python runs a loop: {self.failed.get(loop.key, _OF_OBJECTS)}")
            return signal
        with self._unrolling(loop, iterable):
            try:
                items: Iterator[Any] = itertools.islice(sources.real(iterable), start, None)
            except Exception:
                if self.bodies and loop.key in self.failed:
                    raise refuse(self.failed[loop.key]) from None
                raise
            signal, done = None, 0
            while signal is None or is_undecided(signal):
                if self.capture.plain is not None and (function := stepping.as_function(loop)) is not None:
                    return stepping.go_on(self, function, items)
                if (item := next(items, items)) is items:
                    break
                if self.bodies and (done := done + 1) > _MANY_TURNS:
                    self.capture.note_repeat("turn")
                if signal is None:
                    signal = ending(self, body(item))
                else:
                    arms = lambda: ending(self, body(item)), lambda: jump_of(signal)  # noqa: B023
                    roots = [*loop.blocks, item, signal]
                    signal = self.fork(falls_through(signal), arms, roots, (loop.key, "next"), loop.dead)
                signal = signal if is_pure else self._decided(signal)
        if loop.key in self.failed and self.is_on:
            self.capture.note_loop(f"unrolled loop: {self.failed[loop.key]}")
        return signal

    @contextmanager
    def _unrolling(self, loop: Construct, iterable: Any) -> Iterator[None]:
        capture, depth = self.capture, len(self.unrolling)
        if self.is_on and not self.bodies and capture.sees_each_call:
            reason = self.failed.get(loop.key, _OF_OBJECTS)
            self.unrolling.append(Unrolling(loop, _turns_of(iterable), reason, capture.cuts, capture.cost))
        try:
            yield
            for each in self.unrolling[depth:]:
                if each.turns > _FEW_TURNS and stepping.as_function(loop) is not None:
                    capture.note_unrolled(loop.key)
        finally:
            del self.unrolling[depth:]

    def _decided(self, signal: Any) -> Any:
        if not is_undecided(signal):
            return signal
        return None if self.decide(falls_through(signal)) else jump_of(signal)

    def to_step(self, *, is_too_long: bool, has_looped: bool) -> Unrolling | None:
        """The loop that had better be stepped, now that the trace has grown too long or a segment is to end."""
        capture = self.capture
        fresh = [each for each in self.unrolling if each.cuts == capture.cuts and each.turns > _FEW_TURNS]
        if is_too_long:
            found = [each for each in reversed(fresh) if each.cost <= capture.cost / 2] + fresh
        else:
            found = [each for each in fresh if each.turns >= (FEW_MEETINGS + 1 if has_looped else _MANY_TURNS)]
        return next(
            (each for each in found if capture.may_step(each.loop.key) and stepping.as_function(each.loop)), None
        )


def _draws(body: Body) -> bool:
    return any("draw" in node.op.effects for node in body.region.recorder.nodes)


def _turns_of(iterable: Any) -> int:
    """Roughly. If the next call may have another number, or nothing says when it ends, it counts as many."""
    if (source := sources.source_of(iterable)) is None:
        is_foreign = (state := state_of(iterable)) is not None and state.is_foreign
        return _MANY_TURNS if is_foreign else _FEW_TURNS + 1
    if not source.may_roll:
        return min(map(sources.rough_length, source.parts), default=0)
    example = _example_of(source.length)
    return _MANY_TURNS if example is None or (isinstance(source.length, Size) and example > _FEW_TURNS) else example


def _example_of(length: Extent | None) -> int | None:
    """Unless that would take running anything."""
    trace = CURRENT.get()
    return None if trace is None or length is None or is_from_data(length) else trace.guards._hint(length)
