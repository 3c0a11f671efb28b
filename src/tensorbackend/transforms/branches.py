"""The derivatives of an `If`: another, each of whose arms computes the original's again and then its derivative."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tensorbackend.ops.control import If
from tensorbackend.program.op import Op
from tensorbackend.tracing.regions import Region, refitted
from tensorbackend.tracing.trace import Trace, Value
from tensorbackend.transforms import draws
from tensorbackend.transforms.bodies import Body, record_if, trace_arms
from tensorbackend.transforms.compound import Compound, positions_in, pushed, slots
from tensorbackend.transforms.sweeps import Forward, Reverse
from tensorbackend.transforms.tape import Tape


class _IfEntry(Compound):
    def traced_again(self, trace: Trace, operands: list[Value]) -> tuple[Callable[..., Op], list[Value], list[Body]]:
        def arm(index: int, inner: Region) -> list[Value]:
            recipe = self.recipes[index]
            values = recipe.replayed(inner, operands)
            return recipe.packed([values[number] for number in recipe.outputs])

        return If, operands[:1], trace_arms(trace, arm)

    def pull(self, sweep: Reverse) -> None:
        trace, operands = sweep.trace, [sweep.values[number] for number in self.operands]
        moving = [self.moving_inside(recipe, sweep.active, sweep.cotangents) for recipe in self.recipes]
        read = {p for r, inside in zip(self.recipes, moving, strict=True) for p in positions_in(r.inputs, inside)}
        wanted = slots(sorted(read), self.operands, sweep.survey.reverse_channels)
        ends = slots(positions_in(self.results, sweep.cotangents), self.results, sweep.survey.reverse_channels)
        arrived = [sweep.total(self.results[position], channel) for position, channel in ends]
        has_zeros = sweep.take(self.results)[1]
        lent = {(p, c): sweep.lend(self.operands[p], c) for p, c in wanted if sweep.has(self.operands[p], c)}

        def arm(index: int, inner: Region) -> list[Value]:
            recipe = self.recipes[index]
            active = moving[index].union([recipe.inputs[position] for position, _ in lent])
            back = Reverse(inner, recipe.replayed(inner, operands), active, self.survey_of(sweep.survey, index))
            for (position, channel), total in lent.items():
                back.give(recipe.inputs[position], channel, total, has_zeros=False)
            for (position, channel), term in zip(ends, arrived, strict=True):
                number = recipe.outputs[position]
                back.give(number, channel, refitted(inner, term, back.values[number].spec.shape), has_zeros=has_zeros)
            back.run(recipe.entries)
            return [back.total(recipe.inputs[position], channel) for position, channel in wanted]

        for (position, channel), term in zip(
            wanted, record_if(trace, operands[0], *trace_arms(trace, arm)), strict=True
        ):
            term = refitted(trace, term, operands[position].spec.shape)
            sweep.give(self.operands[position], channel, term, has_zeros=True)

    def push(self, sweep: Forward) -> None:
        trace, operands = sweep.trace, [sweep.values[number] for number in self.operands]
        moving = [self.moving_inside(recipe, sweep.tangents, sweep.needed) for recipe in self.recipes]
        inputs = slots(positions_in(self.operands, sweep.tangents), self.operands, sweep.survey.forward_channels)
        given = {(p, channel): sweep.total(self.operands[p], channel) for p, channel in inputs}
        wanted = slots(positions_in(self.results, sweep.needed), self.results, sweep.survey.forward_channels)

        def arm(index: int, inner: Region) -> list[Value]:
            recipe = self.recipes[index]
            forward = pushed(inner, recipe, moving[index], self.survey_of(sweep.survey, index), operands, given)
            tangents = [forward.total(recipe.outputs[position], channel) for position, channel in wanted]
            return [forward.values[number] for number in recipe.outputs] + tangents

        self.push_through(sweep, If, operands[:1], trace_arms(trace, arm), wanted)


Tape.recorders[If] = partial(draws.record, _IfEntry)
