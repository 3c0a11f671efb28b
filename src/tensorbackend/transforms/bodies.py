"""The bodies of `scan`, `while_loop` and `cond`: regions with a tape, so that they can be differentiated."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tensorbackend.errors import ShapeError
from tensorbackend.program.sites import user_site
from tensorbackend.program.sizes import Extent, symbols_of
from tensorbackend.program.spec import Spec
from tensorbackend.tracing import regions
from tensorbackend.tracing.regions import Region
from tensorbackend.tracing.trace import Trace, Value
from tensorbackend.transforms.sweeps import Entry, Values, replay
from tensorbackend.transforms.tape import Tape, tape_of

Function = Callable[[Trace, list[Value]], Sequence[Value]]
"""Takes the trace of a body and its inputs, and gives its outputs."""


class Body:
    """A function, traced once in a region of `parent`. With `turns`, it is that of a loop of at most that length."""

    def __init__(
        self, parent: Trace, specs: Iterable[Spec], function: Function, turns: tuple[Extent | None, ...] = ()
    ) -> None:
        self.trace = trace = Region(parent)
        self.tape = trace.tape = None if (outer := tape_of(parent)) is None else Tape(outer.depth)
        for length in turns:
            trace.count_turns(length)
        with trace.active():
            self.outputs = [trace.adopt(value) for value in function(trace, list(map(trace.take, specs)))]
            trace.guard_view_guesses()
        bound = {symbol for node in trace.recorder.nodes for symbol, _, _ in node.binds}
        if bound & symbols_of(extent for value in self.outputs for extent in value.spec.shape):
            raise ShapeError(
                "the result of a loop's body or of a branch cannot have a shape that depends on its data. "
                f"Use where, or reduce it first.\n  at {user_site()}"
            )

    def inputs_read(self) -> list[Value]:
        """On a tape that is each, since a derivative's rule may want any."""
        read = regions.values_read(regions.body_of(self.trace, self.outputs))
        return [value for value in self.trace.inputs if self.tape is not None or value.number in read]


class Recipe(NamedTuple):
    """A body as its derivatives need it."""

    entries: Sequence[Entry]
    inputs: tuple[int, ...]
    """One for each operand of the op."""
    outputs: tuple[int, ...]

    def replayed(self, trace: Trace, inputs: Sequence[Value]) -> Values:
        """All its values, recorded anew in `trace`."""
        values = dict(zip(self.inputs, inputs, strict=True))
        replay(trace, self.entries, values)
        return values


def close(*bodies: Body) -> tuple[regions.Closed, tuple[Recipe, ...]]:
    closed = regions.close([(body.trace, body.outputs) for body in bodies])
    return closed, tuple(
        Recipe(body.tape.entries if body.tape else (), inputs, tuple([value.number for value in body.outputs]))
        for body, inputs in zip(bodies, closed.inputs, strict=True)
    )
