"""Trading time for memory: parts of a function that a reverse pass computes again."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tensorbackend.frontend import followed
from tensorbackend.frontend.wrappers import P, R, Wrapper
from tensorbackend.ops.views import Barrier, Broadcast, Copy
from tensorbackend.program.op import Op
from tensorbackend.tracing import nested
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.trace import CURRENT, Trace, Value
from tensorbackend.transforms.survey import Survey
from tensorbackend.transforms.sweeps import Entry, Forward, Reverse, Values, replay
from tensorbackend.transforms.tape import OpEntry, Tape, change_last, tape_of


def checkpoint(f: Callable[P, R]) -> Callable[P, R]:
    """`f`, but a reverse pass computes its intermediate arrays again rather than keeping them."""
    return Checkpointed(f)


class Checkpointed(Wrapper):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        trace = CURRENT.get()
        with grouping(trace):
            outputs = followed(self._f)(*args, **kwargs)
        if trace is not None:
            trace.catch_up(x._storage.value for x in nested.leaves(outputs, opens=False) if type(x) is Array)
        return outputs


@contextmanager
def grouping(trace: Trace | None) -> Iterator[None]:
    """Make one entry of all that is recorded meanwhile, and let go of the values that it can compute again."""
    if trace is None or (outer := tape_of(trace)) is None:
        yield
        return
    tape = trace.tape = Tape(outer.depth, is_body=outer.is_body)
    try:
        yield
    finally:
        trace.tape = outer
        group = Checkpoint(tape.entries)
        outer.append(group, [tape.values[number] for number in group.operands + group.kept])


class Checkpoint(Entry):
    """A run of entries. All that it computes counts as its results, since later code may use any of it."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = entries
        self.results = tuple([number for entry in entries for number in entry.results])
        inside = set(self.results)
        self.operands = tuple({number: None for entry in entries for number in entry.operands if number not in inside})

    @property
    def kept(self) -> tuple[int, ...]:
        return tuple([number for entry in self.entries for number in entry.kept])

    @property
    def is_rolled(self) -> bool:
        return any(entry.is_rolled for entry in self.entries)

    def ops(self) -> Iterator[Op]:
        return (op for entry in self.entries for op in entry.ops())

    def activate(self, active: set[int]) -> None:
        for entry in self.entries:
            entry.activate(active)

    def spread(self, touched: set[int]) -> None:
        for entry in self.entries:
            entry.spread(touched)

    def demand(self, needed: set[int], active: set[int]) -> None:
        for entry in reversed(self.entries):
            entry.demand(needed, active)

    def outline(self, survey: Survey) -> None:
        with survey.grouping(id(self)):
            for entry in self.entries:
                entry.outline(survey)

    def again(self, trace: Trace, values: Values) -> None:
        with grouping(trace):
            replay(trace, self.entries, values)

    def pull(self, sweep: Reverse) -> None:
        arrived = [sweep.total(number) for number in self.results if number in sweep.cotangents]
        sweep.trace.catch_up(map(sweep.total, sweep.cotangents))
        values = self._start(sweep.values)
        # Behind a barrier, the work can neither be merged with its first run nor begin before it is needed.
        if held := [number for number in self.operands if _is_worth_holding(values[number])]:
            released = sweep.trace.record(Barrier(len(held)), [values[n] for n in held] + arrived, merge=False)
            change_last(sweep.trace, _Release)
            values.update(zip(held, released, strict=True))
        replay(sweep.trace, self.entries, values)
        inner = Reverse(sweep.trace, values, sweep.active, sweep.survey)
        inner.cotangents, inner.live = sweep.cotangents, sweep.live
        inner.run(self.entries)

    def push(self, sweep: Forward) -> None:
        values = self._start(sweep.values)
        replay(sweep.trace, self.entries, values)
        inner = Forward(sweep.trace, values, sweep.tangents, sweep.needed, sweep.survey)
        inner.masks = sweep.masks
        inner.run(self.entries)

    def _start(self, values: Values) -> Values:
        return {number: values[number] for number in self.operands + self.kept}


def _is_worth_holding(value: Value) -> bool:
    """A barrier would spell out a repeated number, and its operands are to be had without one."""
    return value.varies and not (value.source is not None and isinstance(value.source.node.op, Broadcast))


class _Release(OpEntry):
    """A barrier, through which each result has the derivative of its own operand alone."""

    def _pairs(self) -> Iterator[tuple[int, int]]:
        return zip(self.operands, self.results, strict=False)

    def activate(self, active: set[int]) -> None:
        active.update([result for operand, result in self._pairs() if operand in active])

    def demand(self, needed: set[int], active: set[int]) -> None:
        needed.update([operand for operand, result in self._pairs() if result in needed and operand in active])

    def outline(self, survey: Survey) -> None:
        for operand, result in self._pairs():
            survey.add(Copy(), [operand], [result], self.specs)

    def pull(self, sweep: Reverse) -> None:
        cotangents, has_zeros = sweep.take(self.results)
        for operand, cotangent in zip(self.operands, cotangents, strict=False):
            sweep.add(operand, cotangent, has_zeros=has_zeros)

    def push(self, sweep: Forward) -> None:
        sweep.tangents.update({result: sweep.tangents[x] for x, result in self._pairs() if x in sweep.tangents})
