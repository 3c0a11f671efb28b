"""Records a `Loop` together with the rules for its derivatives."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorbackend.errors import UnsupportedError
from tensorbackend.ops.control import Loop
from tensorbackend.ops.views import Concatenate, Slice
from tensorbackend.program.sizes import Extent, product
from tensorbackend.program.spec import Spec
from tensorbackend.tracing.apply import apply
from tensorbackend.tracing.regions import Closed
from tensorbackend.tracing.trace import Trace, Value
from tensorbackend.tracing.views import reshaped
from tensorbackend.transforms.bodies import Body, Recipe
from tensorbackend.transforms.checkpoints import Checkpoint
from tensorbackend.transforms.compound import Compound, positions_in, pushed, slots
from tensorbackend.transforms.cotangents import zeros
from tensorbackend.transforms.survey import Channel
from tensorbackend.transforms.sweeps import Forward, Reverse

Turn = Callable[[Trace, list[Value], list[Value]], tuple[list[Value], list[Value]]]
"""Takes a body's trace, the carries and a row of each stack. Gives the next carries and the rows to stack."""

_LEAST_CHUNK = 64
"""Of turns between the carries that a reverse pass keeps, when one program must serve for any number of turns."""


def trace_turn(
    trace: Trace, turn: Turn, carries: Sequence[Value], stacks: Sequence[Value], length: Extent | None
) -> Body:
    def function(inner: Trace, inputs: list[Value]) -> list[Value]:
        following, rows = turn(inner, inputs[: len(carries)], inputs[len(carries) :])
        return following + rows

    specs = [x.spec for x in carries] + [Spec(x.spec.dtype, x.spec.shape[1:]) for x in stacks]
    return Body(trace, specs, function, (length,))


def record_loop(
    trace: Trace, body: Body, carries: Sequence[Value], stacks: Sequence[Value], length: Extent | None, reverse: bool
) -> tuple[list[Value], list[Value]]:
    """With no `length`, it goes on for as long as its first carry is true."""
    count, inputs, used = len(carries), body.trace.inputs, body.inputs_read()
    # A stack that the body ignores need never be computed.
    read = [(stack, row) for stack, row in zip(stacks, inputs[count:], strict=True) if row in used]
    inputs[count:] = [row for _, row in read]

    def make(closed: Closed) -> Loop:
        return Loop(closed.programs, closed.sizes, count, length, length is None, len(read), reverse)

    results = _LoopEntry.record(trace, make, [*carries, *[stack for stack, _ in read]], body)
    return list(results[:count]), list(results[count:])


def _scan(
    trace: Trace, turn: Turn, carries: Sequence[Value], stacks: Sequence[Value], length: Extent | None, reverse: bool
) -> tuple[list[Value], list[Value]]:
    return record_loop(trace, trace_turn(trace, turn, carries, stacks, length), carries, stacks, length, reverse)


class _Stretch(NamedTuple):
    """Turns of a loop, as a reverse pass needs them."""

    advance: Turn
    """Gives the next carries alone."""
    retreat: Turn
    """Its carries are cotangents. Its rows are the turn's first carries, rows of `stacks` and rows of `arrived`."""
    length: Extent
    stacks: list[Value]
    arrived: list[Value]
    """Cotangents of the stacked results."""
    is_chunked: bool = False

    def starts(self, trace: Trace, carries: list[Value], reverse: bool) -> tuple[list[Value], list[Value]]:
        """The last carries, and stacks of those that each turn began with."""

        def turn(inner: Trace, carries: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
            return self.advance(inner, carries, rows)[0], carries

        return _scan(trace, turn, carries, self.stacks, self.length, reverse)

    def back(
        self, trace: Trace, starts: list[Value], sums: list[Value], reverse: bool
    ) -> tuple[list[Value], list[Value]]:
        """The final `sums`, and the cotangents of the stacks with a row for each of the loop's own turns."""
        sums, rows = _scan(trace, self.retreat, sums, starts + self.stacks + self.arrived, self.length, not reverse)
        if self.is_chunked:
            rows = [reshaped(x, (product(x.spec.shape[:2]), *x.spec.shape[2:])) for x in rows]
        return sums, rows

    def part(self, start: Extent, shape: tuple[Extent, ...]) -> _Stretch:
        """The turns from `start` on, with their stacks' leading axis split into `shape`."""

        def rows(stack: Value) -> Value:
            rest = stack.spec.shape[1:]
            window = Slice((start, *[0] * len(rest)), (1,) * stack.spec.ndim, (product(shape), *rest))
            return reshaped(apply(window, stack), shape + rest)

        return self._replace(
            length=shape[0], stacks=list(map(rows, self.stacks)), arrived=list(map(rows, self.arrived))
        )

    def in_chunks(self, size: int, reverse: bool) -> _Stretch:
        """As many whole chunks as there are, each as one turn that runs its own turns again on the way back."""

        def advance(trace: Trace, carries: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
            return _scan(trace, self.advance, carries, rows, size, reverse)

        def retreat(trace: Trace, sums: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
            arrived = len(rows) - len(self.arrived)
            stacks = arrived - len(self.stacks)
            chunk = self._replace(length=size, stacks=rows[stacks:arrived], arrived=rows[arrived:])
            return chunk.back(trace, chunk.starts(trace, rows[:stacks], reverse)[1], sums, reverse)

        return self.part(0, (self.length // size, size))._replace(advance=advance, retreat=retreat, is_chunked=True)


class _LoopEntry(Compound):
    def pull(self, sweep: Reverse) -> None:
        op, trace = self.node.op, sweep.trace
        assert isinstance(op, Loop)
        if op.length is None:
            raise UnsupportedError(
                "a reverse pass cannot go through while_loop: it would have to keep every turn, and their number is "
                "not known. Use scan with a fixed length, give the loop a derivative with custom_vjp, or use jvp."
                f"\n  at {self.node.site}"
            )
        recipe, is_checkpointed = _opened(self.recipes[0])
        moving = self.moving_inside(recipe, sweep.active, sweep.cotangents)
        carries, stacks, rest = map(list, op.split([sweep.values[number] for number in self.operands]))
        survey = sweep.survey.body(self)
        positions = positions_in(recipe.inputs, moving, op.carries, op.carries + op.sliced)
        sliced = slots(positions, recipe.inputs, survey.reverse_channels)
        # The reverse loop carries the cotangents of the carries, and the running sums for what every turn reads.
        others = [position for position in positions_in(recipe.inputs, moving) if position not in positions]
        carried = slots(others, recipe.inputs, survey.reverse_channels)
        stacked = slots(
            positions_in(self.results, sweep.cotangents, op.carries), recipe.outputs, survey.reverse_channels
        )
        ends = [(recipe.outputs[p] if p < op.carries else recipe.inputs[p], channel) for p, channel in carried]
        ends += [(recipe.outputs[p], channel) for p, channel in stacked]
        arrived = [sweep.total(self.results[p], channel) for p, channel in stacked]
        sums = [
            sweep.total(self.results[p], channel)
            if p < op.carries
            else _nothing(sweep.values[self.operands[p]], channel)
            for p, channel in carried
        ]
        has_zeros = sweep.take(self.results)[1] | self.leaves_zeros

        def advance(inner: Trace, carries: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
            values = recipe.replayed(inner, carries + rows + rest)
            return [values[number] for number in recipe.outputs[: op.carries]], []

        def retreat(inner: Trace, sums: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
            count = op.carries + op.sliced
            back = Reverse(inner, recipe.replayed(inner, rows[:count] + rest), moving, survey)
            for (number, channel), term in zip(ends, sums + rows[count:], strict=True):
                back.give(number, channel, term, has_zeros=has_zeros)
            back.run(recipe.entries)
            totals = [back.total(recipe.inputs[p], channel) for p, channel in carried + sliced]
            return totals[: len(carried)], totals[len(carried) :]

        whole = _Stretch(advance, retreat, op.length, stacks, arrived)
        terms = _reverse(trace, _chunked(trace, whole, op.reverse) if is_checkpointed else [whole], carries, sums, op)
        for (position, channel), term in zip(carried + sliced, terms, strict=True):
            sweep.give(self.operands[position], channel, term, has_zeros=has_zeros)

    def push(self, sweep: Forward) -> None:
        op, (recipe, _) = self.node.op, _opened(self.recipes[0])
        assert isinstance(op, Loop)
        moving = self.moving_inside(recipe, sweep.tangents, sweep.needed)
        carries, stacks, rest = map(list, op.split([sweep.values[number] for number in self.operands]))
        survey = sweep.survey.body(self)
        inputs = slots(positions_in(recipe.inputs, moving), recipe.inputs, survey.forward_channels)
        carried = [slot for slot in inputs if slot[0] < op.carries]
        sliced = [slot for slot in inputs if op.carries <= slot[0] < op.carries + op.sliced]
        stacked = slots(positions_in(recipe.outputs, moving, op.carries), recipe.outputs, survey.forward_channels)
        given = {(p, channel): sweep.total(self.operands[p], channel) for p, channel in inputs}

        def turn(inner: Trace, state: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
            tangents = given | dict(zip(carried + sliced, state[op.carries :] + rows[op.sliced :], strict=True))
            forward = pushed(inner, recipe, moving, survey, state[: op.carries] + rows[: op.sliced] + rest, tangents)
            following = [forward.values[number] for number in recipe.outputs[: op.carries]]
            following += [forward.total(recipe.outputs[p], channel) for p, channel in carried]
            return following, [forward.total(recipe.outputs[p], channel) for p, channel in stacked]

        state, rows = carries + [given[slot] for slot in carried], stacks + [given[slot] for slot in sliced]
        last, tangents = _scan(sweep.trace, turn, state, rows, op.length, op.reverse)
        for (position, channel), tangent in zip(carried + stacked, last[op.carries :] + tangents, strict=True):
            sweep.give(self.results[position], channel, tangent)


def _nothing(value: Value, channel: Channel) -> Value:
    return zeros(value.spec if channel is Channel.DERIVATIVE else Spec("bool", value.spec.shape))


def _opened(recipe: Recipe) -> tuple[Recipe, bool]:
    """`recipe`, and whether it has a checkpoint. A lone one is taken apart, as each turn is computed again anyway."""
    groups = [entry for entry in recipe.entries if isinstance(entry, Checkpoint)]
    if len(groups) == 1:
        entries = [part for entry in recipe.entries for part in (groups[0].entries if entry is groups[0] else [entry])]
        recipe = recipe._replace(entries=entries)
    return recipe, bool(groups)


def _chunked(trace: Trace, whole: _Stretch, reverse: bool) -> list[_Stretch]:
    """Chunks of about the square root of the number of turns, and the turns that are left over."""
    if isinstance(whole.length, int):
        size = max(math.isqrt(whole.length), 1)
    else:
        size = max(math.isqrt(trace.guards._hint(whole.length) or 0), _LEAST_CHUNK)
    left = whole.length % size
    return [whole.in_chunks(size, reverse), *[whole.part(whole.length - left, (left,))] * bool(left != 0)]


def _reverse(trace: Trace, parts: list[_Stretch], carries: list[Value], sums: list[Value], op: Loop) -> list[Value]:
    """The final `sums`, and then the cotangents of the stacks. `parts` are in the order of the stacks' rows."""
    order = range(len(parts))[:: -1 if op.reverse else 1]
    starts, pieces = {}, {}
    for i in order:
        carries, starts[i] = parts[i].starts(trace, carries, op.reverse)
    for i in reversed(order):
        sums, pieces[i] = parts[i].back(trace, starts[i], sums, op.reverse)
    columns = zip(*[pieces[i] for i in sorted(pieces)], strict=True)
    return sums + [apply(Concatenate(0), *rows) if len(rows) > 1 else rows[0] for rows in columns]
