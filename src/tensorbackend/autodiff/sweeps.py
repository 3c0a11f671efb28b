"""The two passes over a tape. Each appends ordinary ops to the current trace."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

from tensorbackend.autodiff.cotangents import Cotangent, zeros
from tensorbackend.ops.elementwise import Where
from tensorbackend.ops.indexing import Gather, Scatter
from tensorbackend.ops.views import Slice, Update
from tensorbackend.program.op import Op
from tensorbackend.tracing.trace import Spare, Trace, Value

_DROPPING = (Where, Slice, Update, Gather, Scatter)

Values = dict[int, Value]
"""By its number on a tape, a value as the current trace can reach it: the same one, or one that was computed again."""


class Entry(ABC):
    """A part of a tape. It holds numbers and no values, so it can be recorded again, in any trace."""

    operands: tuple[int, ...]
    results: tuple[int, ...]
    is_step = False
    """It is one node, whose values the tape keeps."""

    @abstractmethod
    def activate(self, active: set[int]) -> None:
        """`active` holds what a derivative can reach. Add the results that it reaches through this entry."""

    def demand(self, needed: set[int], active: set[int]) -> None:
        """Add the `active` operands from which a derivative passes to a `needed` result."""
        if not needed.isdisjoint(self.results):
            needed.update(active.intersection(self.operands))

    @abstractmethod
    def again(self, trace: Trace, values: Values) -> None:
        """Record it anew, on the operands in `values`, and add the results to them."""

    @abstractmethod
    def pull(self, sweep: Reverse) -> None:
        """Take the cotangents of the results, and add to those of the active operands."""

    @abstractmethod
    def push(self, sweep: Forward) -> None:
        """Set the tangents of the needed results."""

    @property
    def kept(self) -> tuple[int, ...]:
        """The results that one trace must not compute twice."""
        return ()

    def ops(self) -> Iterator[Op]:
        """Every op in it, at any depth."""
        return iter(())

    @property
    def leaves_gaps(self) -> bool:
        """Whether it may drop elements of an operand, whose cotangent is then zero there."""
        return any(isinstance(op, _DROPPING) for op in self.ops())


def reached(entries: Sequence[Entry], sources: Iterable[int]) -> set[int]:
    """The values that have a derivative with respect to `sources`."""
    active = set(sources)
    for entry in entries:
        entry.activate(active)
    return active


def demanded(entries: Sequence[Entry], active: set[int], outputs: Iterable[int]) -> set[int]:
    """The `active` values that the derivatives of `outputs` pass through."""
    needed = active.intersection(outputs)
    for entry in reversed(entries):
        entry.demand(needed, active)
    return needed


def replay(trace: Trace, entries: Sequence[Entry], values: Values) -> None:
    """Record `entries` again. What they check or do has been seen to, so what goes unused is dropped."""
    with trace.sparing(Spare.ALL):
        for entry in entries:
            entry.again(trace, values)


class Reverse:
    """A reverse pass."""

    def __init__(self, trace: Trace, values: Values, active: set[int]) -> None:
        self.trace, self.values, self.active = trace, values, active
        self.cotangents: dict[int, Cotangent] = {}
        self.start = 0 if trace.tape is None else len(trace.tape.entries)
        """Where the pass begins on the tape of an enclosing derivative."""

    def sum_for(self, number: int, *, gaps: bool = False) -> Cotangent:
        if number not in self.cotangents:
            self.cotangents[number] = Cotangent(self.values[number].spec)
        self.cotangents[number].has_gaps |= gaps
        return self.cotangents[number]

    def add(self, number: int, term: Value | None, *, gaps: bool = False) -> None:
        if term is not None and number in self.active:
            self.sum_for(number, gaps=gaps).add(term)

    def take(self, numbers: Iterable[int]) -> tuple[list[Value | None], bool]:
        """The finished cotangents of those values, None where nothing came; and whether any has gaps."""
        sums = [self.cotangents.pop(number, None) for number in numbers]
        return [None if s is None else s.total() for s in sums], any(s.has_gaps for s in sums if s is not None)

    def total(self, number: int) -> Value:
        return self.sum_for(number).total()

    def run(self, entries: Sequence[Entry], spare: Spare = Spare.CHECKS_WITH_RESULTS) -> None:
        with self.trace.sparing(spare):
            for entry in reversed(entries):
                if any(number in self.cotangents for number in entry.results):
                    entry.pull(self)


class Forward:
    """A forward pass. A value with no entry in `tangents` has a tangent of zero."""

    def __init__(self, trace: Trace, values: Values, tangents: Values, needed: set[int]) -> None:
        self.trace, self.values, self.tangents, self.needed = trace, values, tangents, needed

    def total(self, number: int) -> Value:
        return self.tangents.get(number) or zeros(self.values[number].spec)

    def run(self, entries: Sequence[Entry]) -> None:
        with self.trace.sparing(Spare.CHECKS_WITH_RESULTS):
            for entry in entries:
                if not self.needed.isdisjoint(entry.results) and any(n in self.tangents for n in entry.operands):
                    entry.push(self)
