"""The rewriter's hooks while a function is traced. On what is known they act as plain Python."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from itertools import count, islice
from types import CellType
from typing import TYPE_CHECKING, Any

from tensorbackend.frontend import calls, rewriter
from tensorbackend.frontend.control import conditions, lookups, sources
from tensorbackend.frontend.control.bodies import Body, WentOn, current
from tensorbackend.frontend.control.either import merged
from tensorbackend.frontend.control.loops import BetterUnrolled, Turns, record_loop
from tensorbackend.frontend.control.patterns import alternatives_of
from tensorbackend.frontend.control.rolling import Refused, Rolling
from tensorbackend.frontend.control.signals import DONE, ending, falls_through, jump_of
from tensorbackend.frontend.control.slots import UNBOUND, cells_of, empty
from tensorbackend.frontend.control.sources import Source
from tensorbackend.frontend.libraries import StandIn
from tensorbackend.frontend.mirrors import contents
from tensorbackend.frontend.rewriter import BREAK, RETURN, Jump, Site
from tensorbackend.program.regions import Nesting
from tensorbackend.program.respelling import free_symbols
from tensorbackend.program.sizes import Extent
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.nested import is_undecided, state_of
from tensorbackend.tracing.numbers import is_bool, truth_of
from tensorbackend.tracing.symint import SymInt, is_from_data, public
from tensorbackend.tracing.trace import CURRENT, refuse

if TYPE_CHECKING:
    from tensorbackend.frontend.capture import Capture

# A loop with a constant number of turns is unrolled, so that kernels reach across its turns, if that comes to few ops.
_FEW_TURNS, _FEW_OPS, _FEW_OPS_INSIDE = 3, 1000, 200
# So many turns of a `while` on constants are run while tracing. From as many on, a loop is not worth unrolling.
_MANY_TURNS = 100


class Construct:
    """A loop or a branch of the user's, with its variables."""

    def __init__(self, site: tuple[Any, ...], *blocks: Any) -> None:
        self.site = Site(*site)
        self.blocks = [block for block in blocks if block is not None]
        self.key: Hashable = self.blocks[0].__code__.co_filename, self.site.line, self.site.column, len(blocks)
        self.cells = cells_of(self.blocks)
        self.live = [self.cells[name] for name in self.site.live]
        self.dead: list[CellType] = [self.cells[name] for name in self.site.assigned if name not in self.site.live]


class Flow(Rolling, rewriter.Flow):
    def __init__(self, capture: Capture) -> None:
        Rolling.__init__(self, capture)
        rewriter.Flow.__init__(self, lambda f: f if capture.plain else capture.for_use(f, True))
        self.turns_ahead = 1
        """How many turns the loops that are being unrolled have, together."""
        self._light: set[Hashable] = set()

    # Expressions.

    def truth(self, value: Any) -> Any:
        kind = type(value)
        if kind is bool or not self.is_on:
            return bool(value)
        if kind is Array and value._storage.value.varies:
            return truth_of(value)
        if kind is SymInt:
            return value != 0
        if is_undecided(value):
            return self._of_each(value, self.truth)
        if getattr(state := state_of(value), "kind", None) is list:
            return state.special(value, "__len__", (), {}) != 0
        return bool(value)

    def not_(self, value: Any) -> Any:
        return conditions.negated(self.truth(value))

    def is_(self, left: Any, right: Any) -> Any:
        if (plain := self.capture.plain) is not None:
            return plain.behind(left) is plain.behind(right)
        for one, other in (left, right), (right, left):
            if is_undecided(one):
                return self._of_each(one, lambda each, other=other: self.is_(each, other))  # type: ignore[misc]
            if type(one) is Array and is_bool(one) and is_bool(other):
                return one == other
        if type(left) is type(right) is Array and (trace := CURRENT.get()) is not None:
            for link in left._storage.links(trace):
                if {link.storage(), link.other()} == {left._storage, right._storage}:
                    if link.view != () or left._view or right._view:
                        raise refuse("cannot tell whether two views are one, after a loop or a branch has moved them")
                    return link.condition
        return left is right

    def in_(self, item: Any, container: Any) -> Any:
        return lookups.contains(self, item, container) if self.is_on else item in container

    def known(self, subject: Any) -> Any:
        if self.capture.plain is not None:
            return self.capture.plain.wrapped(self.capture.plain.behind(subject))
        subject = state_of(subject).decided() if is_undecided(subject) else subject
        return bool(subject) if is_bool(subject) else subject

    def _of_each(self, undecided: Any, test: Callable[[Any], Any]) -> Any:
        if not self.is_on or not self.suppose(state_of(undecided).when(lambda each: each is not UNBOUND)):
            return test(state_of(undecided).decided())
        pairs = [(condition, each) for condition, each in alternatives_of(undecided) if each is not UNBOUND]
        return merged(self.capture, [(condition, test(each)) for condition, each in pairs])

    def choose(self, site: tuple[Any, ...], test: Any, then: Any, orelse: Any) -> Any:
        return self._fork(self.truth(test), site, then, orelse)

    def and_(self, site: tuple[Any, ...], left: Any, right: Any) -> Any:
        return self._fork(self.truth(left), site, right, None, (right, lambda: left), left)

    def or_(self, site: tuple[Any, ...], left: Any, right: Any) -> Any:
        return self._fork(self.truth(left), site, right, None, (lambda: left, right), left)

    def item(self, obj: Any, key: Any) -> Any:
        return lookups.item(self, obj, key) if self.bodies and self.is_on else obj[key]

    def total(self, start: Any) -> Any:
        return super().total(start) if self.capture.plain is not None else sum((), start)

    def source(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        real = function.real if type(function) is StandIn else function
        if not self.is_on:
            return self.callee(function)(*map(sources.real, args), **kwargs)
        return sources.made_by(real, self.callee(function), args, kwargs)

    # Statements.

    def branch(self, site: tuple[Any, ...], test: Any, then: Any, orelse: Any) -> Any:
        return self._fork(self.truth(test), site, then, orelse)

    def then(self, site: tuple[Any, ...], signal: Any, rest: Any) -> Any:
        if not is_undecided(signal):
            return rest() if signal is None else signal
        return self._fork(falls_through(signal), site, rest, None, (rest, lambda: jump_of(signal)), signal)

    def returned(self, signal: Any) -> Any:
        return next(jump.value for _, jump in alternatives_of(signal) if jump is not None and jump.kind == RETURN)

    def _fork(
        self, condition: Any, site: tuple[Any, ...], first: Any, second: Any, arms: Any = None, held: Any = None
    ) -> Any:
        arms = arms or (first, second or _nothing)
        if type(condition) is not Array:
            return arms[not condition]()
        construct = Construct(site, first, second)
        raising = construct.site.raises.index(True) if any(construct.site.raises) else None
        return self.fork(condition, arms, [*construct.blocks, held], construct.key, construct.dead, raising)

    def for_(self, site: tuple[Any, ...], iterable: Any, body: Any, orelse: Any) -> Any:
        if not self.is_on:
            return super().for_(site, sources.real(iterable), body, orelse)
        if is_undecided(iterable):
            iterable = state_of(iterable).decided()
        loop, source = Construct(site, body, orelse, None), sources.source_of(iterable)
        is_few = source is not None and isinstance(source.length, int) and source.length <= _FEW_TURNS
        if source is None or not source.may_roll or is_few:
            signal = self._unrolled(loop, iterable, body, 0, is_pure=source is not None)
        else:
            signal = self._counted(loop, source, body, 0)
        return self._after(loop, signal, orelse)

    def while_(self, site: tuple[Any, ...], test: Any, body: Any, orelse: Any) -> Any:
        if not self.is_on:
            return super().while_(site, test, body, orelse)
        loop, arms = Construct(site, body, orelse, test), (body, lambda: Jump(DONE))

        def turn(_: Any) -> Any:
            return self.fork(self.truth(test()), arms, loop.blocks, (loop.key, "test"), loop.dead)

        def is_constant(body: Body) -> bool:
            if _draws(body):
                return False
            region = body.region
            return is_fresh and not region.closure and free_symbols(region.recorder.freeze([])) <= region.own_symbols

        is_fresh = not any(type(x) in (Array, SymInt) or is_undecided(x) for cell in loop.live for x in contents(cell))
        signal, has_failed = None, False
        for done in count():
            if done in (0, 1 if has_failed else _MANY_TURNS) and self.may_try(loop.key):
                try:
                    signal = self._rolled(loop, None, turn, is_constant if not done else lambda body: False)
                    if signal is not None or self.capture.plain is None:
                        break
                except Refused as error:
                    has_failed = True
                    if done:
                        self._give_up(loop, str(error))
                except BetterUnrolled:
                    pass
            signal = self._decided(ending(self, arms[not self.decide(self.truth(test()))]()))
            if signal is not None:
                break
        return self._after(loop, signal, orelse)

    def _counted(self, loop: Construct, source: Source, body: Any, start: int) -> Any:
        """From the turn `start` on."""
        length = None if source.length is None else source.length - start
        size = None if length is None else public(length)
        limit = _FEW_OPS_INSIDE if self.bodies else _FEW_OPS

        def turn(number: Any) -> Any:
            signal = body(source.item(number + start))
            if self.capture.plain is None and any(state.length != known for state, known in lists):
                raise refuse("a list grows while a loop goes through it")
            return signal

        def is_light(body: Body) -> bool:
            if _draws(body) and not self.bodies:
                return False  # Each would be an outside call.
            nodes = body.region.recorder.nodes
            is_straight = not is_undecided(body.answer) and not any(isinstance(node.op, Nesting) for node in nodes)
            return isinstance(length, int) and is_straight and length * max(len(nodes), 1) <= limit

        def rest() -> Any:
            return self._counted(loop, source, body, 1)

        def after_first() -> Any:
            with self._unrolling(length):
                signal = ending(self, turn(0))
            if not is_undecided(signal):
                return rest() if signal is None else signal
            arms = rest, lambda: jump_of(signal)
            return self.fork(falls_through(signal), arms, [*loop.blocks, signal], (loop.key, "rest"), loop.dead)

        lists = [(state, state.length) for part in source.parts if (state := state_of(part)) is not None]
        if self.may_try(loop.key) and (loop.key, length, limit) not in self._light:
            try:
                return self._rolled(loop, size, turn, is_light, source.parts)
            except BetterUnrolled:
                self._light.add((loop.key, length, limit))
            except Refused as error:
                if not start and self.capture.plain is None:
                    self.failed[loop.key, "whole"] = str(error)
                    # The first turn may set something up.
                    arms = after_first, _nothing
                    return self.fork(size is None or size >= 1, arms, loop.blocks, (loop.key, "first"), loop.dead)
                self._give_up(loop, str(error))
        return self._unrolled(loop, source, body, start, is_pure=source.length is not None)

    def _rolled(
        self, loop: Construct, size: Any, turn: Callable[[Any], Any], is_light: Callable[[Body], bool], parts: Any = ()
    ) -> Any:
        """`size` is the most turns that it takes. If Python takes over in an endless one, it gives None."""
        capture, trace = self.capture, current()
        length: Extent | None = size._extent if type(size) is SymInt else size
        empty(loop.dead)
        if not self.bodies:
            example = _example_of(length)
            self.is_long = (example is None or example >= _MANY_TURNS) and not capture.is_strict
            if trace.parent is None and capture.deferred:
                capture.end_loop()  # What has been printed must show before the wait.
                if capture.plain is not None:
                    raise BetterUnrolled
        turns = Turns(length, turn, loop.cells, loop.live, loop.dead, is_light)

        def record(scope: Any) -> Any:
            if calls.is_in_handler():
                self.note_effect(is_needed=False)
            return record_loop(self, scope, turns, loop.key)

        try:
            return self.region(record, [*loop.blocks, *parts], loop.key, is_loop=True)
        except WentOn as went_on:
            signal = ending(self, went_on.answer)
        for number in range(int(turns.number) + 1, int(size)) if size is not None else count(int(turns.number) + 1):
            if signal is not None:
                break
            signal = ending(self, turn(number))
        return signal

    def _give_up(self, loop: Construct, reason: str) -> None:
        self.failed[loop.key] = reason
        self.capture.note_loop(reason)

    def _unrolled(self, loop: Construct, iterable: Any, body: Any, start: int, *, is_pure: bool) -> Any:
        """`is_pure` says that it ends, and that taking an item does nothing, so turns after a `break` can be traced."""
        try:
            real = sources.real(iterable)
            items: Iterator[Any] = islice(real, start, None)
        except Exception:
            if self.bodies and loop.key in self.failed:
                raise refuse(self.failed[loop.key]) from None
            raise
        signal = None
        with self._unrolling(getattr(sources.source_of(iterable), "length", None)):
            for item in items:
                if signal is None:
                    signal = ending(self, body(item))
                else:
                    arms = lambda: ending(self, body(item)), lambda: jump_of(signal)  # noqa: B023
                    signal = self.fork(
                        falls_through(signal), arms, [*loop.blocks, item, signal], (loop.key, "next"), loop.dead
                    )
                signal = signal if is_pure else self._decided(signal)
                if signal is not None and not is_undecided(signal):
                    break
        return signal

    @contextmanager
    def _unrolling(self, length: Extent | None) -> Iterator[None]:
        before = self.turns_ahead
        self.turns_ahead *= _example_of(length) or 1
        try:
            yield
        finally:
            self.turns_ahead = before

    def _decided(self, signal: Any) -> Any:
        if not is_undecided(signal):
            return signal
        return None if self.decide(falls_through(signal)) else jump_of(signal)

    def _after(self, loop: Construct, signal: Any, orelse: Any) -> Any:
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


def _draws(body: Body) -> bool:
    return any("draw" in node.op.effects for node in body.region.recorder.nodes)


def _example_of(length: Extent | None) -> int | None:
    """Unless that would take running anything."""
    trace = CURRENT.get()
    return None if trace is None or length is None or is_from_data(length) else trace.guards._hint(length)


def _nothing() -> None:
    pass
