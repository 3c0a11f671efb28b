"""Loops and branches whose bodies are functions of values: those of `scan` and `cond`, and of derivatives."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from tensorbackend.ops.control import If, Loop
from tensorbackend.program.dtypes import BOOL
from tensorbackend.program.sizes import Extent, Symbol
from tensorbackend.program.spec import Spec
from tensorbackend.tracing import regions
from tensorbackend.tracing.regions import Region
from tensorbackend.tracing.trace import Trace, Value

Function = Callable[[Region, list[Value]], Sequence[Value]]
"""Takes the trace of a body and its inputs, and gives its outputs."""
Turn = Callable[[Region, list[Value], list[Value]], tuple[list[Value], list[Value]]]
"""Takes a body's trace, the carries and a row of each stack. Gives the next carries and the rows to stack."""


class Body:
    """A function, traced once in a region of `parent`. With `turns`, it is that of a loop of at most that length."""

    def __init__(
        self,
        parent: Trace,
        specs: Iterable[Spec],
        function: Function,
        turns: tuple[Extent | None, ...] = (),
        counter: Symbol | None = None,
    ) -> None:
        self.trace = trace = Region(parent)
        for length in turns:
            trace.count_turns(length, counter)
        with trace.active():
            self.outputs = [trace.adopt(value) for value in function(trace, list(map(trace.take, specs)))]
            trace.guard_view_guesses()

    def inputs_read(self) -> list[Value]:
        """On a tape that is each, since a derivative's rule may want any."""
        read = regions.values_read(regions.body_of(self.trace, self.outputs))
        return [value for value in self.trace.inputs if self.trace.tape is not None or value.number in read]


def trace_turn(
    trace: Trace,
    turn: Turn,
    carries: Sequence[Value | Spec],
    stacks: Sequence[Value],
    length: Extent | None,
    counter: Symbol | None = None,
) -> Body:
    """A spec among `carries` has None for each length that changes from turn to turn."""

    def function(inner: Region, inputs: list[Value]) -> list[Value]:
        for taken, given in zip(inputs, [*carries, *stacks], strict=True):
            taken.side = None if isinstance(given, Spec) else given.side
        following, rows = turn(inner, inputs[: len(carries)], inputs[len(carries) :])
        return following + rows

    specs = [x if isinstance(x, Spec) else x.spec for x in carries]
    specs += [Spec(x.spec.dtype, x.spec.shape[1:]) for x in stacks]
    return Body(trace, specs, function, (length,), counter)


def record_loop(
    trace: Trace,
    body: Body,
    carries: Sequence[Value],
    stacks: Sequence[Value],
    length: Extent | None,
    reverse: bool = False,
    stops: bool = False,
) -> tuple[list[Value], list[Value]]:
    """If it `stops`, or has no `length`, it goes on for as long as its first carry is true."""
    count, inputs, used = len(carries), body.trace.inputs, body.inputs_read()
    # A stack that the body ignores need never be computed.
    read = [(stack, row) for stack, row in zip(stacks, inputs[count:], strict=True) if row in used]
    inputs[count:] = [row for _, row in read]
    make = partial(Loop, carries=count, length=length, stops=stops or length is None, sliced=len(read), reverse=reverse)
    results = regions.record_control_flow(
        trace, make, [*carries, *[stack for stack, _ in read]], [(body.trace, body.outputs)]
    )
    return results[:count], results[count:]


def record_if(trace: Trace, choice: Value, if_true: Body, if_false: Body) -> list[Value]:
    return regions.record_control_flow(
        trace, If, [choice], [(body.trace, body.outputs) for body in (if_true, if_false)]
    )


def trace_arms(trace: Trace, arm: Callable[[int, Region], Sequence[Value]]) -> list[Body]:
    """`arm` takes 0 for the true one and 1 for the false one, and its trace."""
    return [Body(trace, [Spec(BOOL)], lambda inner, _, index=index: arm(index, inner)) for index in range(2)]  # type: ignore[misc]
