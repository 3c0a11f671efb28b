"""Records an `If` together with the rules for its derivatives."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tensorbackend.ops.control import If
from tensorbackend.program.dtypes import BOOL
from tensorbackend.program.spec import Spec
from tensorbackend.tracing.trace import Trace, Value
from tensorbackend.transforms.bodies import Body
from tensorbackend.transforms.compound import Compound, positions_in, pushed, slots
from tensorbackend.transforms.sweeps import Forward, Reverse


def record_if(trace: Trace, choice: Value, if_true: Body, if_false: Body) -> tuple[Value, ...]:
    return _IfEntry.record(trace, lambda closed: If(closed.programs, closed.sizes), [choice], if_true, if_false)


class _IfEntry(Compound):
    def pull(self, sweep: Reverse) -> None:
        operands = [sweep.values[number] for number in self.operands]
        moving = [self.moving_inside(recipe, sweep.active, sweep.cotangents) for recipe in self.recipes]
        read = {p for r, inside in zip(self.recipes, moving, strict=True) for p in positions_in(r.inputs, inside)}
        wanted = slots(sorted(read), self.operands, sweep.survey.reverse_channels)
        ends = slots(positions_in(self.results, sweep.cotangents), self.results, sweep.survey.reverse_channels)
        arrived = [sweep.total(self.results[position], channel) for position, channel in ends]
        has_zeros = sweep.take(self.results)[1]

        def branch(index: int, inner: Trace, _: list[Value]) -> list[Value]:
            recipe = self.recipes[index]
            back = Reverse(inner, recipe.replayed(inner, operands), moving[index], sweep.survey.body(self, index))
            for (position, channel), term in zip(ends, arrived, strict=True):
                back.give(recipe.outputs[position], channel, term, has_zeros=has_zeros)
            back.run(recipe.entries)
            return [back.total(recipe.inputs[position], channel) for position, channel in wanted]

        for (position, channel), term in zip(wanted, _choose(sweep.trace, operands[0], branch), strict=True):
            sweep.give(self.operands[position], channel, term, has_zeros=True)

    def push(self, sweep: Forward) -> None:
        operands = [sweep.values[number] for number in self.operands]
        moving = [self.moving_inside(recipe, sweep.tangents, sweep.needed) for recipe in self.recipes]
        inputs = slots(positions_in(self.operands, sweep.tangents), self.operands, sweep.survey.forward_channels)
        given = {(p, channel): sweep.total(self.operands[p], channel) for p, channel in inputs}
        wanted = slots(positions_in(self.results, sweep.needed), self.results, sweep.survey.forward_channels)

        def branch(index: int, inner: Trace, _: list[Value]) -> list[Value]:
            recipe = self.recipes[index]
            forward = pushed(inner, recipe, moving[index], sweep.survey.body(self, index), operands, given)
            return [forward.total(recipe.outputs[position], channel) for position, channel in wanted]

        for (position, channel), tangent in zip(wanted, _choose(sweep.trace, operands[0], branch), strict=True):
            sweep.give(self.results[position], channel, tangent)


def _choose(trace: Trace, choice: Value, branch: Callable[..., list[Value]]) -> tuple[Value, ...]:
    return record_if(trace, choice, *[Body(trace, [Spec(BOOL)], partial(branch, index)) for index in range(2)])
