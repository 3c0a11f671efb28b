"""Counts what a trace costs, and says when it is to be given up, or begun again in another way."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any

from tensorbackend.frontend.watch import Place
from tensorbackend.jit import costs
from tensorbackend.jit.flight import Flight
from tensorbackend.jit.inputs import Lessons
from tensorbackend.jit.overlap import Overlap
from tensorbackend.jit.savepoints import Savepoints
from tensorbackend.jit.segment import Settings
from tensorbackend.jit.trace import JitTrace
from tensorbackend.ops.checks import Check
from tensorbackend.ops.creation import Constant
from tensorbackend.program.op import Op
from tensorbackend.tracing.trace import Trace, Value, refuse

# Even `strict` unrolls no more than this.
_MOST_NODES, _MOST_SCALAR_NODES, _MOST_CHECKS = 150_000, 15_000, 2_000


class Retrace(Exception):
    """The segment is to be traced anew, with what has been learned."""


class Limits(Savepoints):
    is_finishing = False
    """Nothing more is kept. The function goes on as plain Python if it can, and otherwise op by op."""

    def __init__(self, flight: Flight, settings: Settings, lessons: Lessons, overlap: Overlap | None) -> None:
        super().__init__(JitTrace(self._count), settings.backend, lessons, overlap)
        self.flight, self.settings, self.is_too_long = flight, settings, False
        self._allowance = settings.budget.allowance(0, 0)
        self._taped = self._longest_taped = 0.0
        self._names = self._nodes = self._scalar_nodes = self._checks = 0
        self._lesson: Callable[[], None] | None = None

    def _retrace(self, lesson: Callable[[], None]) -> Retrace:
        self._lesson, self.is_abandoned = lesson, True
        return Retrace()

    def is_left_outside(self, key: Hashable) -> bool:
        return self.watch.ask(lambda: key in self.lessons.left_outside or self.is_finishing)

    def leave_outside(self, key: Hashable) -> None:
        if self.flight.error is None:
            self._retrace(lambda: self.lessons.left_outside.add(key))

    def leave_outside_next_time(self, key: Hashable) -> None:
        if self.flight.error is None and self._lesson is None:
            self.flight.unfollowed = key

    def _spend(self, cost: float) -> None:
        self.cost += cost
        if self.trace.tape is not None:
            self._taped += cost
        elif self._taped:
            self._longest_taped, self._taped = max(self._longest_taped, self._taped), 0
        elif self.cost > self._allowance and self.repeats and not self.settings.strict and self.trace.replayed is None:
            self._allowance = self.settings.budget.allowance(self.plain_time(), self._longest_taped)
            if self.cost > self._allowance * 0.9:
                self._give_up()

    def _give_up(self) -> None:
        self._prefer_stepping(is_too_long=True)
        self.is_too_long = self.is_abandoned = True
        self.trace.refusal = None
        if self.flow.unrolling:
            raise refuse(
                f"a loop is too long to unroll, and cannot be compiled as one: {self.flow.unrolling[0].reason}"
            )
        raise refuse(
            "it takes too long to trace. It may call itself, or have a long loop whose source was not found or that is "
            "in a generator or in a dict or set comprehension"
        )

    def _prefer_stepping(self, *, is_too_long: bool, has_looped: bool = False) -> None:
        if (found := self.flow.to_step(is_too_long=is_too_long, has_looped=has_looped)) is not None:
            key = found.loop.key
            raise self._retrace(lambda: self.lessons.stepped.update({key: True}))

    def note_repeat(self, what: str, count: int = 1) -> None:
        self._spend(costs.REPEATED[what] * count)

    def note_unrolled(self, key: Hashable) -> None:
        if self.may_step(key):
            self.lessons.unrolled.add(key)

    def may_step(self, key: Hashable) -> bool:
        is_patient = self.repeats and self.trace.replayed is None and not self.settings.strict
        return is_patient and key not in self.lessons.stepped and self._can_hand_over()

    def steps(self, key: Hashable) -> bool:
        is_free = self.sees_each_call and self._can_hand_over()
        return is_free and self.watch.ask(lambda: self.lessons.stepped.get(key, False) and not self.is_finishing)

    def note_transfer(self) -> None:
        if not self.flow.bodies:
            self._prefer_stepping(is_too_long=False)
        elif any(body.scope.is_loop for body in self.flow.bodies) and not self.is_strict and self._can_hand_over():
            # Compiled, the loop would keep on the device all that plain code has there for one turn at a time.
            raise refuse("an array is copied between the host and a device")

    def _can_hand_over(self) -> bool:
        """Whether Python may run a loop here. Not in an `except`: a later call would have no exception there."""
        return not (self.following or self.is_differentiating) and sys.exception() is self.outer_exception

    def cannot_step(self, key: Hashable) -> None:
        if not self.is_abandoned and self.trace.replayed is None:
            self._retrace(lambda: self.lessons.stepped.update({key: False}))

    def stepper(self, key: Hashable) -> Callable[..., Any]:
        run = self.settings.stepper(key)
        return lambda *args: run(*args)  # Unlike a method, a function is a constant to traced code.

    def _count(self, op: Op, results: list[Value], trace: Trace) -> None:
        if trace.is_rolled:
            return self._spend(costs.TRACED_OP * costs.SHARE_IN_BODY)
        self._nodes += 1
        self._scalar_nodes += len(results) == 1 and not results[0].spec.shape and type(op) is not Constant
        self._checks += isinstance(op, Check)
        is_over = self._nodes > _MOST_NODES or self._scalar_nodes > _MOST_SCALAR_NODES or self._checks > _MOST_CHECKS
        if is_over and self.repeats:
            self._give_up()
        self._spend(costs.TRACED_OP)

    def shadow(self, place: Place, route: str | None = None) -> Any:
        self._spend(costs.TRACED_READ)
        return super().shadow(place, route)

    def fetched(self, value: Any, frame: FrameType) -> Any:
        self._names += 1
        self._spend(costs.TRACED_NAME)
        return super().fetched(value, frame)

    def plain_time(self) -> float:
        """What plain code takes, at least, for all that has been traced."""
        trace, names = self.trace, self._names * costs.NAME + self._longest_taped + self._taped
        earlier = sum(costs.OP + segment.runs.policy.plain for segment in self.flight.path if segment.runs.policy)
        try:
            return names + earlier + costs.plain_time(trace.recorder.freeze([]))(trace.sizes)[0]
        except KeyError:
            return names + earlier + self._nodes * costs.OP  # Some size has no example.
