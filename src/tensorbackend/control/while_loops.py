"""A loop that runs until its data say so, and its forward derivative."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tensorbackend.control.bodies import Body, Recipe, close
from tensorbackend.control.branches import truth_of
from tensorbackend.control.carries import Carry
from tensorbackend.control.compound import Compound, positions_in, pushed, slots
from tensorbackend.control.ops import While
from tensorbackend.errors import UnsupportedError
from tensorbackend.frontend import followed, traced_call
from tensorbackend.frontend.wrappers import require_callable
from tensorbackend.tracing.trace import Trace, Value
from tensorbackend.transforms.sweeps import Forward, Reverse


def while_loop(cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any) -> Any:
    """`while cond_fun(carry): carry = body_fun(carry)`, from `init_val`, which may be nested. Gives the last carry.

    Both functions are traced once, so the carry must keep its shapes and dtypes. `jvp` passes through it; a reverse
    pass cannot.
    """
    require_callable(cond_fun)
    require_callable(body_fun)

    def call(trace: Trace, init: Any) -> Any:
        carry = Carry(init)

        def turn(_: Trace, state: list[Value]) -> list[Value]:
            return carry.flat(followed(body_fun)(carry.nested(state)))

        def goes_on(_: Trace, state: list[Value]) -> list[Value]:
            return [truth_of(followed(cond_fun)(carry.nested(state)), "the condition of a while_loop")]

        body = carry.settled(lambda: Body(trace, [x.spec for x in carry.values], turn))
        return carry.final(_record(trace, Body(trace, [x.spec for x in carry.values], goes_on), body, carry.values))

    return traced_call(call, init_val)


def _record(trace: Trace, condition: Body, body: Body, carries: Sequence[Value]) -> tuple[Value, ...]:
    closed = close(condition, body)
    return _WhileStep.record(trace, While(closed.programs, closed.sizes, len(carries)), carries, closed)


class _WhileStep(Compound):
    @property
    def sources(self) -> Sequence[Recipe]:
        return self.recipes[1:]

    def pull(self, sweep: Reverse) -> None:
        raise UnsupportedError(
            "a reverse pass cannot go through while_loop: it would have to keep every turn, and their number is not "
            "known. Use scan with a fixed length, give the loop a derivative with custom_vjp, or use jvp."
            f"\n  at {self.node.site}"
        )

    def push(self, sweep: Forward) -> None:
        (condition, recipe), count = self.recipes, self.carries
        moving = self.moving_inside(recipe, sweep.tangents, sweep.needed)
        operands = [sweep.values[number] for number in self.operands]
        survey = sweep.survey.body(self)
        inputs = slots(positions_in(recipe.inputs, moving), recipe.inputs, survey.forward_channels)
        given = {(p, channel): sweep.total(self.operands[p], channel) for p, channel in inputs}
        carried = [slot for slot in inputs if slot[0] < count]

        def goes_on(inner: Trace, state: list[Value]) -> list[Value]:
            return [condition.replayed(inner, state[:count] + operands[count:])[condition.outputs[0]]]

        def turn(inner: Trace, state: list[Value]) -> list[Value]:
            tangents = given | dict(zip(carried, state[count:], strict=True))
            step = pushed(inner, recipe, moving, survey, state[:count] + operands[count:], tangents)
            following = [step.values[number] for number in recipe.outputs]
            return following + [step.total(recipe.outputs[p], channel) for p, channel in carried]

        first = operands[:count] + [given[slot] for slot in carried]
        test, body = (Body(sweep.trace, [x.spec for x in first], function) for function in (goes_on, turn))
        last = _record(sweep.trace, test, body, first)
        for (position, channel), tangent in zip(carried, last[count:], strict=True):
            sweep.give(self.results[position], channel, tangent)
