"""How often a loop turns, and what its carries can be meanwhile.

The state of a loop is a fact for each carry, and then a span for each axis that changes its length. A few passes over
the body find what holds on every turn: most of the state stays, or moves by a bounded step. Only if that leaves a
length without a bound are the turns followed one by one.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorbackend.compiler.routines.plan import LONGEST
from tensorbackend.export.facts import NO_ELEMENTS, Fact, Facts, Known, joined, of_dtype, own_symbols, span_of
from tensorbackend.export.spans import ONE, TRUE, ZERO, Span, Unknown, any_of, greatest, least
from tensorbackend.ops.control import Loop
from tensorbackend.program.program import Node

LARGEST_BOUND = 2**30
"""A bound on a length is of no use beyond this. It mostly comes from the range of a dtype."""

_MOST_CHANGES = 4
"""A span that has grown so often is taken to grow for ever."""
_MOST_TURNS_FOLLOWED = 2**16

State = list[Fact]


class Turns(NamedTuple):
    number: Span
    body: Facts | None
    """They hold on every turn. None if there is no turn."""
    last: State


class _Invariant(NamedTuple):
    state: State
    """At the start of any turn."""
    steps: dict[int, Span]
    """What each turn adds, for the parts of the state that move so."""
    erratic: set[int]
    """The parts that were taken to grow for ever."""


def analyse_loop(outer: Facts, node: Node) -> tuple[Turns, list[Known]]:
    loop = _Loop(outer, node)
    turns, op = loop.turns(), loop.op
    results = loop.carries(turns.last)
    for value in op.bodies[0]._outputs[op.carries :]:
        fact = NO_ELEMENTS if turns.body is None else turns.body.values[value]
        results.append(Known(_plain(fact), ()))
    return turns, results


def changing_axes(op: Loop) -> list[tuple[int, int]]:
    """Each as the position of a carry, and an axis of it."""
    (body,) = op.bodies
    return [(at, axis) for at, value in enumerate(body._inputs[: op.carries]) for axis, _ in own_symbols(body, value)]


class _Loop:
    def __init__(self, outer: Facts, node: Node) -> None:
        assert isinstance(node.op, Loop)
        self.op, self._outer = node.op, outer
        self._firsts, stacks, rest = self.op.split(list(map(outer.known, node.operands)))
        self._others = [*(Known(x.fact, x.shape[1:]) for x in stacks), *rest]
        self._axes = changing_axes(self.op)
        self._specs = [outer.program._specs[value] for value in node.operands[: self.op.carries]]
        self._first = self._state(self._firsts)
        self._length = Span(LONGEST) if self.op.length is None else greatest(outer.span(self.op.length), ZERO)

    def turns(self) -> Turns:
        op, number = self.op, self._length
        if op.stops and self._flag(self._first) != 1:
            number = ZERO if self._flag(self._first) == 0 else Span(0, number.high)
        if number.high == 0:
            return Turns(ZERO, None, self._first)
        if op.stops or number.high == 1:
            body, following = self._turn(self._first, ZERO)
            if number.high == 1 or self._flag(following) == 0:
                return Turns(least(number, ONE), body, following if number.low else _join(self._first, following))
        invariant = self._invariant(number.high)
        if op.stops and self._flag_after(invariant, Span(0, number.high - 2)) != 1:
            if (most := self._most_turns(invariant, number.high)) < number.high:
                invariant = self._invariant(most)
            goes_on = self._flag_after(invariant, Span(0, most - 2)) == 1
            number = Span(min(number.low, most if goes_on else 1), most)
        lengths = range(op.carries, len(self._first))
        if any(at in invariant.erratic or span_of(invariant.state[at]).high > LARGEST_BOUND for at in lengths):
            return self._one_by_one(number, invariant) or self._summed_up(number, invariant)
        return self._summed_up(number, invariant)

    def carries(self, state: State) -> list[Known]:
        shapes = [list(x.shape) for x in self._firsts]
        for (position, axis), length in zip(self._axes, state[self.op.carries :], strict=True):
            shapes[position][axis] = span_of(length)
        return [Known(fact, tuple(shape)) for fact, shape in zip(state, shapes, strict=False)]

    def _state(self, carries: Sequence[Known]) -> State:
        return [x.fact for x in carries] + [carries[position].shape[axis] for position, axis in self._axes]

    def _flag(self, state: State) -> int | None:
        return span_of(state[0]).value

    def _turn(self, state: State, counter: Span, *, goes_on: bool = False) -> tuple[Facts, State]:
        """With `goes_on`, a turn that another follows. Unlike the last, it is sure to do all the loop's work."""
        op = self.op
        inputs = self.carries([TRUE, *state[1:]] if op.stops else state) + self._others
        body = self._outer.body(op, 0, inputs, counter, assumed={0: True} if op.stops and goes_on else None)
        return body, self._state([body.known(value) for value in body.program._outputs[: op.carries]])

    def _any_turn(self, state: State, most: int, *, goes_on: bool = False) -> tuple[Facts, State, State]:
        """Each integer is given as an unknown, so that what the turn adds to it shows. Gives that state too."""
        given = [_unknown(span_of(x)) if self._is_integer(at) else _plain(x) for at, x in enumerate(state)]
        body, following = self._turn(given, _unknown(Span(0, most - 1)), goes_on=goes_on)
        return body, given, following

    def _invariant(self, most: int) -> _Invariant:
        """It is guessed, and widened until a turn keeps it."""
        state, changes = list(map(_plain, self._first)), [0] * len(self._first)
        while True:
            _, given, following = self._any_turn(state, most, goes_on=True)
            steps = {
                at: span_of(_plain(span_of(following[at]) - span_of(given[at])))
                for at, x in enumerate(given)
                if self._is_integer(at) and span_of(x).terms.items() <= span_of(following[at]).terms.items()
            }
            reached = [
                self._moved(at, Span(0, most - 1), steps) if at in steps else x for at, x in enumerate(following)
            ]
            wider = [self._clipped(at, _plain(x)) for at, x in enumerate(_join(state, reached))]
            if not (changed := [at for at, x in enumerate(wider) if not _is_same(x, state[at])]):
                erratic = {at for at, count in enumerate(changes) if count > _MOST_CHANGES}
                return _Invariant(state, steps, erratic)
            for at in changed:
                changes[at] += 1
                state[at] = self._widened(at, state[at], wider[at]) if changes[at] > _MOST_CHANGES else wider[at]

    def _is_integer(self, at: int) -> bool:
        """Whether that part of the state is one integer."""
        return at >= self.op.carries or (not self._specs[at].ndim and self._specs[at].dtype.kind in "iu")

    def _limits(self, at: int) -> Span:
        return Span(0, LONGEST) if at >= self.op.carries else any_of(self._specs[at].dtype)

    def _clipped(self, at: int, fact: Fact) -> Fact:
        if at >= self.op.carries:
            return greatest(least(span_of(fact), Span(LONGEST)), ZERO)
        return fact if fact is NO_ELEMENTS else of_dtype(fact, self._specs[at].dtype)

    def _widened(self, at: int, old: Fact, new: Fact) -> Fact:
        if not isinstance(old, Span) or not isinstance(new, Span):
            return new
        limits = self._limits(at)
        return Span(limits.low if new.low < old.low else new.low, limits.high if new.high > old.high else new.high)

    def _moved(self, at: int, turns: Span, steps: dict[int, Span]) -> Fact:
        """That part of the state after so many turns."""
        return self._clipped(at, span_of(self._first[at]) + turns * steps[at])

    def _after(self, invariant: _Invariant, turn: Span) -> State:
        """The state at the end of that turn, counted from the first."""
        steps = invariant.steps
        state = [self._moved(at, turn, steps) if at in steps else x for at, x in enumerate(invariant.state)]
        return self._turn(state, self._counter(turn))[1]

    def _counter(self, turn: Span) -> Span:
        return greatest(self._length - ONE - turn, ZERO) if self.op.reverse else turn

    def _flag_after(self, invariant: _Invariant, turn: Span) -> int | None:
        return self._flag(self._after(invariant, turn))

    def _most_turns(self, invariant: _Invariant, most: int) -> int:
        """Any turn after which the loop is sure to stop gives a bound. The search is for an early one."""

        def stops(turn: int) -> bool:
            return self._flag_after(invariant, Span(turn)) == 0

        if not stops(last := min(most, LARGEST_BOUND) - 1):
            return most
        late = next((2**power for power in range(last.bit_length()) if stops(2**power)), last)
        return bisect_left(range(late), True, late // 2, key=stops) + 1

    def _summed_up(self, number: Span, invariant: _Invariant) -> Turns:
        last = self._after(invariant, greatest(number - ONE, ZERO))
        body = self._any_turn(invariant.state, number.high)[0]
        return Turns(number, body, last if number.low else _join(self._first, last))

    def _one_by_one(self, number: Span, invariant: _Invariant) -> Turns | None:
        """None if that finds no end."""
        state = during = self._first
        ends: list[tuple[int, State]] = []
        for turn in range(_MOST_TURNS_FOLLOWED):
            flag = 0 if turn == number.high else self._flag(state) if self.op.stops else 1
            if flag != 1 or turn >= self._length.low:
                ends.append((turn, state))
            if flag == 0:
                last = [joined(parts) for parts in zip(*[each for _, each in ends], strict=True)]
                return Turns(Span(ends[0][0], turn), self._any_turn(during, turn)[0], last)
            during, before = _join(during, state), state
            state = self._turn(state, self._counter(Span(turn)))[1]
            # Counters have been searched already, so once data decide, only some other constant can still end it.
            is_news = (
                isinstance(x, np.generic) or (at in invariant.erratic and span_of(x).value is not None)
                for at, x in enumerate(state)
                if not _is_same(x, before[at])
            )
            if flag is None and number.high > _MOST_TURNS_FOLLOWED and not any(is_news):
                break
        return None


def _unknown(span: Span) -> Span:
    return Span(0, 0, {Unknown(span.low, span.high): 1})


def _plain(fact: Fact) -> Fact:
    """Without its unknowns."""
    return Span(fact.low, fact.high) if isinstance(fact, Span) and fact.terms else fact


def _join(a: State, b: State) -> State:
    return [joined(pair) for pair in zip(a, b, strict=True)]


def _is_same(a: Fact, b: Fact) -> bool:
    if isinstance(a, Span) and isinstance(b, Span):
        return (a.low, a.high) == (b.low, b.high)
    return a is b or (isinstance(a, np.generic) and isinstance(b, np.generic) and a.tobytes() == b.tobytes())
