"""Takes the turns of a loop in reverse order, in bounded memory.

The loop is run again, keeping the carries of each turn and writing its logs. When those outgrow a limit, they are
dropped and the carries are saved as a checkpoint, from which that chunk of turns is run once more when it is due. The
limit is the size of all checkpoints so far. So the two grow alike, as the square root of the number of turns, which
need not be known.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from tensorbackend.compiler.routines.plan import LONGEST
from tensorbackend.compiler.routines.registers import is_tiny
from tensorbackend.ops.checks import Budget, Holds
from tensorbackend.ops.control import Loop
from tensorbackend.ops.elementwise import UFUNCS
from tensorbackend.ops.views import Concatenate, Slice
from tensorbackend.program.dtypes import BOOL, INT64
from tensorbackend.program.sizes import Extent, Relation, Shape, maximum, minimum, product
from tensorbackend.program.spec import Spec
from tensorbackend.tracing.convert import as_array
from tensorbackend.tracing.regions import Region, refitted, unchecked
from tensorbackend.tracing.trace import Trace, Value
from tensorbackend.transforms import logs
from tensorbackend.transforms.bodies import record_if, record_loop, trace_arms, trace_turn
from tensorbackend.transforms.cotangents import zeros
from tensorbackend.transforms.recipes import Recipe, appended, give, named, number_of, size_from
from tensorbackend.transforms.sweeps import Values

BackwardTurn = Callable[[Region, Recipe, Values, Extent, list[Value]], list[Value]]
"""Takes a turn's trace, recipe, values and number, and the sums after it. Gives the sums before it."""

LEAST_LIMIT = 1 << 22
"""In bytes. A loop that keeps less is not run a second time."""


class _Chunk(NamedTuple):
    """Turns that have just been run."""

    start: Extent
    turns: Extent
    carries: list[Value]
    """After the last."""
    rows: list[Value]
    """For each carry of the body that is played, a stack of what the turns began with, and what the last gave."""
    logs: list[Value]


class Reversal:
    def __init__(
        self,
        op: Loop,
        recipe: Recipe,
        operands: Sequence[Value],
        backward_turn: BackwardTurn,
        sum_specs: list[Spec],
        reusable: Collection[int],
    ) -> None:
        """The outputs that are `reusable` may be read from the next turn's inputs."""
        self._op, self._backward_turn, self._sum_specs, self._reusable = op, backward_turn, sum_specs, reusable
        self._writing, self._playing, self._logs = logs.split(recipe, op)
        self._carries, self._stacks, self._rest = map(list, op.split(operands))
        self._firsts = self._writing.packed(self._carries)
        self._specs = self._writing.packed_specs(map(recipe.loose_spec, range(op.carries)))
        self._row_specs = self._playing.carry_specs(op.carries + len(self._logs))

    def run(self, trace: Trace, sums: list[Value]) -> list[Value]:
        """The sums before the first turn, from those after the last."""
        if isinstance(trace, Region):
            return self._all(trace, sums)
        # In a loop of one turn, the compiler sees which logs are used, and their lengths stay inside it.
        body = trace_turn(trace, lambda inner, sums, _: (self._all(inner, sums), []), self._sum_specs, [], 1)
        return record_loop(trace, body, sums, [], 1)[0]

    def _all(self, trace: Region, sums: list[Value]) -> list[Value]:
        length, row = self._op.length, _bytes(self._row_specs)
        is_light = all(is_tiny(spec.shape) for spec in self._row_specs) and all(log.is_tiny for log in self._logs)
        is_inner = any(counter.bound != 0 for counter in trace.guards.counters)
        is_short = isinstance(length, int) and isinstance(row, int) and not self._logs and length * row <= LEAST_LIMIT
        if is_short or (is_light and is_inner):
            count = None if length is None else trace.guards._extreme("max", length, 0)
            return self._back(trace, self._forward(trace, self._firsts, 0, count, None), sums)
        return self._in_chunks(trace, sums)

    def _in_chunks(self, trace: Trace, sums: list[Value]) -> list[Value]:
        """Each turn runs a chunk from the last checkpoint. If that reaches `end`, it goes back through it."""
        op, specs = self._op, [Spec(INT64), *self._specs]
        checkpoints = _Checkpoints.empty(specs).pushed(trace, [number_of(0), *self._firsts])

        def turn(inner: Region, state: list[Value], _: list[Value]) -> tuple[list[Value], list[Value]]:
            checkpoints, sums = _Checkpoints(specs, state[2 : -len(self._sum_specs)]), state[-len(self._sum_specs) :]
            start, *carries = checkpoints.top(inner)
            first, end = named(inner, size_from(inner, start)), named(inner, size_from(inner, state[1]))
            most = named(inner, maximum((end if op.length is None else minimum(end, op.length)) - first, 0))
            limit = maximum(checkpoints.bytes([start, *carries]), LEAST_LIMIT)
            limit = named(inner, size_from(inner, number_of(limit), Budget))
            chunk = self._forward(inner, carries, first, most, limit)
            is_short = _holds(inner, chunk.turns != most)
            # With no limit a chunk is never cut short. Saying so lets an export see that there is only one.
            for also in [_holds(inner, limit < LONGEST), *chunk.carries[: op.stops]]:
                is_short = inner.record(UFUNCS["logical_and"], [is_short, also])

            def arm(index: int, region: Region) -> list[Value]:
                if index == 0:
                    more = checkpoints.pushed(region, [number_of(first + chunk.turns), *chunk.carries])
                    return [*state[:2], *more.stacks, *sums]
                fewer = checkpoints.popped(region, [start, *carries])
                return [_holds(region, first >= 1), start, *fewer.stacks, *self._back(region, chunk, sums)]

            return record_if(inner, is_short, *trace_arms(inner, arm)), []

        state = [as_array(True)._value, number_of(LONGEST), *checkpoints.stacks]
        stacks = [Spec(x.spec.dtype, (None,)) for x in checkpoints.stacks]
        body = trace_turn(trace, turn, [Spec(BOOL), Spec(INT64), *stacks, *self._sum_specs], [], None)
        return record_loop(trace, body, state + sums, [], None)[0][len(state) :]

    def _forward(
        self, trace: Trace, carries: list[Value], start: Extent, most: Extent | None, limit: Extent | None
    ) -> _Chunk:
        """Run at `most` so many turns from `start` on, and fewer if they keep more bytes than the `limit`."""
        op, recipe, count = self._op, self._writing, self._op.carries + 2 * len(self._logs)
        state, row = carries + logs.empty_logs(self._logs), _bytes(self._row_specs)
        if most is not None and limit is not None and not self._logs:
            most, limit = named(trace, minimum(most, limit // (row + 1) + 1)), None
        # If the number of turns shows only afterwards, the loop begins with a flag and a count.
        stops = op.stops or limit is not None
        head = [carries[0] if op.stops else as_array(True)._value, number_of(0)] if stops else []

        def turn(inner: Region, given: list[Value], _: list[Value]) -> tuple[list[Value], list[Value]]:
            assert inner.counter is not None
            inputs, done = recipe.carried(inner, given[len(head) :], count), inner.counter.size + 1
            stacks = self._with_rows(inner, given[len(head) + len(state) :], given[len(head) :])
            values = recipe.replayed_on(inner, self._values(inner, recipe, inputs, start))
            following = recipe.packed([values[number] for number in recipe.outputs[:count]])
            return self._head(inner, following, done, limit)[: len(head)] + following + stacks, []

        stacks = [zeros(Spec(spec.dtype, (0, *spec.shape))) for spec in self._row_specs]
        loose = [Spec(spec.dtype, (None, *spec.shape)) for spec in self._row_specs]
        body = trace_turn(trace, turn, [*head, *recipe.carry_specs(count), *loose], [], most)
        last = record_loop(trace, body, head + state + stacks, [], most, stops=stops)[0]
        turns = named(trace, size_from(trace, last[1])) if stops else most
        assert turns is not None
        state, stacks = last[len(head) : len(head) + len(state)], last[len(head) + len(state) :]
        rows = [refitted(trace, x, (turns + 1, *x.spec.shape[1:])) for x in self._with_rows(trace, stacks, state)]
        return _Chunk(start, turns, state[: len(carries)], rows, state[len(carries) + 1 :: 2])

    def _with_rows(self, trace: Trace, stacks: list[Value], state: list[Value]) -> list[Value]:
        """`state` is what the body that writes logs takes. Each stack gains what the one that plays them would."""
        given, rows = iter(state), []
        for position in range(self._op.carries):
            if position in self._writing.omitted:
                rows += [next(given) for _ in self._writing.omitted[position]]
            else:
                x, axes = next(given), self._playing.omitted.get(position)
                rows += [x] if axes is None else [number_of(x.spec.shape[axis]) for axis in axes]
        rows += list(given)[: 2 * len(self._logs) : 2]
        return [
            trace.record(Concatenate(0), [stack, refitted(trace, x, (1, *stack.spec.shape[1:]))])
            for stack, x in zip(stacks, rows, strict=True)
        ]

    def _head(self, trace: Trace, state: list[Value], done: Extent, limit: Extent | None) -> list[Value]:
        """Whether to go on after so many turns are `done`, and that number."""
        goes_on = state[0] if self._op.stops else as_array(True)._value
        if limit is not None:
            cursors = zip(state[len(self._firsts) :: 2], self._logs, strict=True)
            logged = sum(named(trace, size_from(trace, cursor)) * log.dtype.itemsize for cursor, log in cursors)
            has_room = _holds(trace, done * _bytes(self._row_specs) + logged <= limit)
            goes_on = trace.record(UFUNCS["logical_and"], [goes_on, has_room])
        return [goes_on, number_of(done)]

    def _back(self, trace: Trace, chunk: _Chunk, sums: list[Value]) -> list[Value]:
        recipe, count = self._playing, self._op.carries + len(self._logs)

        def turn(inner: Region, sums: list[Value], _: list[Value]) -> tuple[list[Value], list[Value]]:
            assert inner.counter is not None and recipe.counter is not None
            before, after = ([row_of(inner, x, inner.counter.size + step) for x in chunk.rows] for step in (0, 1))
            carries = recipe.carried(inner, before, count)
            # These cursors need not be kept. Often that leaves nothing for an inner loop to keep.
            for position, stride in logs.cursor_steps(recipe, count).items():
                turns, is_ours = inner.counter.size, position >= self._op.carries
                moved = number_of(stride * (turns if is_ours else chunk.start + turns))
                carries[position] = moved if is_ours else inner.record(UFUNCS["add"], [self._carries[position], moved])
            values = self._values(inner, recipe, carries, chunk.start, chunk.logs)
            # What a turn gives is what the next began with, and need not be computed again.
            for position, number in enumerate(recipe.outputs[: self._op.carries]):
                if number in self._reusable and position not in recipe.omitted:
                    place = len(recipe.carry_specs(position))
                    values[number] = refitted(inner, after[place], recipe.specs[number].shape)
            return self._backward_turn(inner, recipe, recipe.replayed_on(inner, values), recipe.counter.size, sums), []

        body = trace_turn(trace, turn, self._sum_specs, [], chunk.turns)
        return record_loop(trace, body, sums, [], chunk.turns, reverse=True)[0]

    def _values(
        self, trace: Region, recipe: Recipe, carries: list[Value], start: Extent, logs: Sequence[Value] = ()
    ) -> Values:
        """The inputs of a turn in the chunk that begins at `start`. The counter is given the value that it had."""
        assert trace.counter is not None and recipe.counter is not None
        op, number = self._op, start + trace.counter.size
        number = give(trace, recipe.counter, op.length - 1 - number if op.reverse else number)  # type: ignore[operator]
        trace.guards.counters.append(recipe.counter)
        rows = [row_of(trace, stack, number) for stack in self._stacks]
        return dict(zip(recipe.inputs, [*carries, *rows, *self._rest, *logs], strict=True))


class _Checkpoints(NamedTuple):
    """A stack of sets of values. Each value has a flat array to itself, and so has each of its lengths that changes."""

    specs: list[Spec]
    stacks: list[Value]

    @classmethod
    def empty(cls, specs: list[Spec]) -> _Checkpoints:
        dtypes = [dtype for spec in specs for dtype in (*[INT64] * spec.shape.count(None), spec.dtype)]
        return cls(specs, [zeros(Spec(dtype, (0,))) for dtype in dtypes])

    def bytes(self, top: Sequence[Value]) -> Extent:
        """As if all were like the last. By their own lengths, the stacks that nothing needs would all be kept."""
        return self.stacks[0].spec.shape[0] * _bytes([x.spec for x in top])

    def pushed(self, trace: Trace, values: Sequence[Value]) -> _Checkpoints:
        pairs = zip(self.stacks, self._parts(trace, values), strict=True)
        return self._replace(stacks=[appended(trace, stack, x) for stack, x in pairs])

    def popped(self, trace: Trace, top: Sequence[Value]) -> _Checkpoints:
        pairs = zip(self.stacks, self._parts(trace, top), strict=True)
        return self._replace(stacks=[_part(trace, x, 0, (x.spec.shape[0] - product(y.spec.shape),)) for x, y in pairs])

    def top(self, trace: Trace) -> list[Value]:
        stacks = iter(self.stacks)

        def last(shape: Shape) -> Value:
            stack = next(stacks)
            return _part(trace, stack, stack.spec.shape[0] - product(shape), shape)

        return [
            last(tuple([named(trace, size_from(trace, last(()))) if n is None else n for n in spec.shape]))
            for spec in self.specs
        ]

    def _parts(self, trace: Trace, values: Sequence[Value]) -> list[Value]:
        parts = []
        for spec, x in zip(self.specs, values, strict=True):
            parts += [number_of(x.spec.shape[axis]) for axis, n in enumerate(spec.shape) if n is None] + [x]
        return parts


def row_of(trace: Trace, stack: Value, index: Extent) -> Value:
    shape = stack.spec.shape[1:]
    window = Slice((index, *[0] * len(shape)), (1,) * stack.spec.ndim, (1, *shape))
    return refitted(trace, unchecked(trace, window, [stack], Spec(stack.spec.dtype, window.shape)), shape)


def _part(trace: Trace, flat: Value, start: Extent, shape: Shape) -> Value:
    window = Slice((start,), (1,), (product(shape),))
    return refitted(trace, unchecked(trace, window, [flat], Spec(flat.spec.dtype, window.shape)), shape)


def _bytes(specs: Sequence[Spec]) -> Extent:
    return sum(product(spec.shape) * spec.dtype.itemsize for spec in specs)


def _holds(trace: Trace, relation: Relation | bool) -> Value:
    if not isinstance(relation, Relation):
        return as_array(relation)._value
    return trace.record(Holds(relation.left, relation.operator, relation.right), [])  # type: ignore[arg-type]
