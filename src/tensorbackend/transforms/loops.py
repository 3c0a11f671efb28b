"""The derivatives of a `Loop`. Tangents go along with the carries, and cotangents go back turn by turn."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tensorbackend.ops.control import Loop
from tensorbackend.ops.views import Update
from tensorbackend.program.dtypes import BOOL
from tensorbackend.program.op import Op
from tensorbackend.program.sizes import Extent
from tensorbackend.program.spec import Spec
from tensorbackend.tracing.regions import Region, refitted, unchecked
from tensorbackend.tracing.trace import Trace, Value
from tensorbackend.transforms import draws
from tensorbackend.transforms.bodies import Body, trace_turn
from tensorbackend.transforms.compound import Compound, positions_in, pushed, slots
from tensorbackend.transforms.cotangents import zeros
from tensorbackend.transforms.recipes import Recipe
from tensorbackend.transforms.reversal import Reversal, row_of
from tensorbackend.transforms.singularities import FINITE
from tensorbackend.transforms.survey import Channel
from tensorbackend.transforms.sweeps import Forward, Reverse, Values
from tensorbackend.transforms.tape import OpEntry, Tape


class _LoopEntry(Compound):
    @property
    def op(self) -> Loop:
        assert isinstance(self.node.op, Loop)
        return self.node.op

    def traced_again(self, trace: Trace, operands: list[Value]) -> tuple[Callable[..., Op], list[Value], list[Body]]:
        op, (recipe,) = self.op, self.recipes
        carries, stacks, rest = map(list, op.split(operands))
        firsts, specs = recipe.packed(carries), recipe.carry_specs(op.carries)

        def turn(inner: Region, state: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
            values = recipe.replayed(inner, recipe.carried(inner, state, op.carries) + rows + rest)
            outputs = [values[number] for number in recipe.outputs]
            return recipe.packed(outputs[: op.carries]), outputs[op.carries :]

        body = trace_turn(trace, turn, specs, stacks, op.length, recipe.counter)
        return self._maker(len(firsts), op.sliced), firsts + stacks, [body]

    def pull(self, sweep: Reverse) -> None:
        op, trace, (recipe,) = self.op, sweep.trace, self.recipes
        moving, survey = self.moving_inside(recipe, sweep.active, sweep.cotangents), self.survey_of(sweep.survey)
        operands = [sweep.values[number] for number in self.operands]
        # The reverse loop carries the cotangents of the carries, and the running sums for what the turns read.
        carried = slots(positions_in(recipe.inputs, moving), recipe.inputs, survey.reverse_channels)
        stacked = slots(
            positions_in(self.results, sweep.cotangents, op.carries), recipe.outputs, survey.reverse_channels
        )
        arrived = [sweep.total(self.results[p], channel) for p, channel in stacked]
        sums = [
            sweep.total(self.results[p], channel)
            if p < op.carries
            else _nothing(operands[p].spec, channel)
            if p in self.sliced
            else sweep.lend(self.operands[p], channel)
            for p, channel in carried
        ]
        specs = [
            Spec(x.spec.dtype, recipe.loose_spec(p).shape) if p < op.carries else x.spec
            for (p, _), x in zip(carried, sums, strict=True)
        ]
        has_zeros = sweep.take(self.results)[1] | self.leaves_zeros

        def backward_turn(
            inner: Region, played: Recipe, values: Values, turn: Extent, sums: list[Value]
        ) -> list[Value]:
            back = Reverse(inner, values, moving, survey)
            for (p, channel), term in zip(carried, sums, strict=True):
                if p not in self.sliced:
                    number = recipe.outputs[p] if p < op.carries else recipe.inputs[p]
                    back.give(number, channel, refitted(inner, term, values[number].spec.shape), has_zeros=has_zeros)
            for (p, channel), stack in zip(stacked, arrived, strict=True):
                back.give(recipe.outputs[p], channel, row_of(inner, stack, turn), has_zeros=has_zeros)
            back.run(played.entries)
            totals = [back.total(recipe.inputs[p], channel) for p, channel in carried]
            return [
                _with_row(inner, stack, turn, total) if p in self.sliced else total
                for (p, _), stack, total in zip(carried, sums, totals, strict=True)
            ]

        if carried:
            # The curvature at a root is found from the ops that follow it, so those have to be there.
            made = [x.results for x in recipe.opened().entries if type(x) is OpEntry and not x.node.binds]
            reusable = {x[0] for x in made if len(x) == 1 and not (trace.tape and survey[x[0]].after & FINITE)}
            sums = Reversal(op, recipe, operands, backward_turn, specs, reusable).run(trace, sums)
        for (position, channel), term in zip(carried, sums, strict=True):
            term = refitted(trace, term, operands[position].spec.shape)
            sweep.give(self.operands[position], channel, term, has_zeros=has_zeros)

    def push(self, sweep: Forward) -> None:
        op, trace, recipe = self.op, sweep.trace, self.recipes[0].opened()
        moving, survey = self.moving_inside(recipe, sweep.tangents, sweep.needed), self.survey_of(sweep.survey)
        carries, stacks, rest = map(list, op.split([sweep.values[number] for number in self.operands]))
        inputs = slots(positions_in(recipe.inputs, moving), recipe.inputs, survey.forward_channels)
        carried = [slot for slot in inputs if slot[0] < op.carries]
        sliced = [slot for slot in inputs if slot[0] in self.sliced]
        stacked = slots(positions_in(recipe.outputs, moving, op.carries), recipe.outputs, survey.forward_channels)
        given = {(p, channel): sweep.total(self.operands[p], channel) for p, channel in inputs}

        def turn(inner: Region, state: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
            primals = recipe.carried(inner, state[: op.carries], op.carries)
            tangents = given | dict(zip(sliced, rows[op.sliced :], strict=True))
            for slot, tangent in zip(carried, state[op.carries :], strict=True):
                tangents[slot] = refitted(inner, tangent, primals[slot[0]].spec.shape)
            forward = pushed(inner, recipe, moving, survey, primals + rows[: op.sliced] + rest, tangents)
            outputs = [forward.values[number] for number in recipe.outputs]
            return (
                outputs[: op.carries] + [forward.total(recipe.outputs[p], channel) for p, channel in carried],
                outputs[op.carries :] + [forward.total(recipe.outputs[p], channel) for p, channel in stacked],
            )

        state, rows = carries + [given[slot] for slot in carried], stacks + [given[slot] for slot in sliced]
        specs = recipe.carry_specs(op.carries)
        specs += [Spec(given[slot].spec.dtype, recipe.loose_spec(slot[0]).shape) for slot in carried]
        body = trace_turn(trace, turn, specs, rows, op.length, recipe.counter)
        self.push_through(sweep, self._maker(len(state), len(rows)), state + rows, [body], carried + stacked)

    def _maker(self, carries: int, sliced: int) -> Callable[..., Op]:
        op = self.op
        return partial(Loop, carries=carries, length=op.length, stops=op.stops, sliced=sliced, reverse=op.reverse)


def _nothing(spec: Spec, channel: Channel) -> Value:
    return zeros(spec if channel is Channel.DERIVATIVE else Spec(BOOL, spec.shape))


def _with_row(trace: Trace, stack: Value, index: Extent, row: Value) -> Value:
    update = Update((index, *[0] * row.spec.ndim), (1,) * stack.spec.ndim)
    return unchecked(trace, update, [stack, refitted(trace, row, (1, *stack.spec.shape[1:]))], stack.spec)


Tape.recorders[Loop] = partial(draws.record, _LoopEntry)
