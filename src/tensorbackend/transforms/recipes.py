"""A body as its derivatives need it: the entries of its tape, which can be recorded again in another region.

They keep their symbols there. So whoever records them must give the counter, and each length that a turn changes.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from tensorbackend.compiler.routines.plan import LONGEST
from tensorbackend.ops.checks import AsSize, Position
from tensorbackend.ops.creation import SizeValue
from tensorbackend.ops.views import Concatenate
from tensorbackend.program.dtypes import INT64
from tensorbackend.program.sizes import Extent, Relation, Size, Symbol, product
from tensorbackend.program.spec import Spec
from tensorbackend.tracing.convert import constant, filled
from tensorbackend.tracing.regions import Region, Traced, refitted, unchecked
from tensorbackend.tracing.symint import int64_of
from tensorbackend.tracing.trace import CURRENT, Trace, Value
from tensorbackend.transforms.checkpoints import Checkpoint
from tensorbackend.transforms.sweeps import Entry, Values, replay

Omitted = Mapping[int, tuple[int, ...]]
"""By its position, each output whose data nothing needs. It is passed on as the lengths of these axes alone."""


class Recipe(NamedTuple):
    entries: Sequence[Entry]
    inputs: tuple[int, ...]
    """One for each operand of the op."""
    outputs: tuple[int, ...]
    specs: list[Spec]
    counter: Symbol | None
    changing: frozenset[Symbol]
    """The lengths of carries that change from turn to turn."""
    facts: tuple[Relation, ...]
    """What holds wherever it runs."""
    is_rolled: bool = False
    omitted: Omitted = MappingProxyType({})

    @classmethod
    def of(cls, body: Traced) -> Recipe:
        region = body.region
        assert region.tape is not None
        changing = frozenset(region.own_symbols - {region.counter})
        parts = region.recorder.specs, region.counter, changing, tuple(region.assumed), region.is_rolled
        return cls(region.tape.entries, body.inputs, body.outputs, *parts)

    def replayed(self, trace: Region, inputs: Sequence[Value]) -> Values:
        """All its values, recorded anew in `trace`."""
        return self.replayed_on(trace, dict(zip(self.inputs, inputs, strict=True)))

    def replayed_on(self, trace: Region, values: Values) -> Values:
        """`values` has the inputs, and may have the results of nodes, which are then not recorded."""
        for fact in self.facts:
            trace.assume(fact)
        replay(trace, self.entries, values)
        return values

    def opened(self, *, wholly: bool = False) -> Recipe:
        """With a lone checkpoint taken apart, as each turn is computed again anyway; or `wholly`, with every one."""
        count = sum(isinstance(entry, Checkpoint) for entry in self.entries)
        if not count or (count > 1 and not wholly):
            return self
        entries = [x for entry in self.entries for x in (entry.entries if isinstance(entry, Checkpoint) else [entry])]
        return self._replace(entries=entries).opened(wholly=True) if wholly else self._replace(entries=entries)

    def new_value(self, spec: Spec) -> int:
        self.specs.append(spec)
        return len(self.specs) - 1

    def changing_axes(self, position: int) -> tuple[int, ...]:
        """Of a carry."""
        shape = self.specs[self.inputs[position]].shape
        return tuple([axis for axis, n in enumerate(shape) if isinstance(n, Size) and n.atom in self.changing])

    def loose_spec(self, position: int) -> Spec:
        """That of a carry, with None for the lengths that change."""
        spec, axes = self.specs[self.inputs[position]], self.changing_axes(position)
        return Spec(spec.dtype, [None if axis in axes else length for axis, length in enumerate(spec.shape)])

    def carry_specs(self, count: int) -> list[Spec]:
        """Of the inputs of a region in which it is to be a loop's body."""
        return self.packed_specs([self.specs[number] for number in self.inputs[:count]])

    def carried(self, trace: Region, passed: Sequence[Value], count: int) -> list[Value]:
        """Its first `count` inputs, from those of a region that has taken its `carry_specs`."""
        for position in set(range(count)).difference(self.omitted):
            for axis in self.changing_axes(position):
                trace.own(self.specs[self.inputs[position]].shape[axis].atom)  # type: ignore[union-attr, arg-type]
        return self.unpacked(trace, iter(passed), [self.specs[number] for number in self.inputs[:count]])

    def packed(self, values: Iterable[Value]) -> list[Value]:
        """Its carries or its outputs, as they are passed."""
        passed = []
        for position, x in enumerate(values):
            passed += [number_of(x.spec.shape[a]) for a in self.omitted[position]] if position in self.omitted else [x]
        return passed

    def packed_specs(self, specs: Iterable[Spec]) -> list[Spec]:
        passed = []
        for position, spec in enumerate(specs):
            passed += [Spec(INT64)] * len(self.omitted[position]) if position in self.omitted else [spec]
        return passed

    def unpacked(self, trace: Trace, passed: Iterator[Value], specs: Iterable[Spec]) -> list[Value]:
        """Values with those specs, from what `packed` gave."""
        values = []
        for position, spec in enumerate(specs):
            for axis in self.omitted.get(position, ()):
                give(trace, spec.shape[axis].atom, size_from(trace, next(passed)))  # type: ignore[union-attr, arg-type]
            values.append(placeholder(spec) if position in self.omitted else next(passed))
        return values


def placeholder(spec: Spec) -> Value:
    """Stands for an array of which only the spec is used."""
    return filled(spec.shape, constant(np.array(math.nan if spec.dtype.kind in "fc" else 0, spec.dtype)))._value


def appended(trace: Trace, flat: Value, value: Value) -> Value:
    return trace.record(Concatenate(0), [flat, refitted(trace, value, (product(value.spec.shape),))])


def number_of(length: Extent) -> Value:
    """An int64 of the current trace."""
    trace = CURRENT.get()
    assert trace is not None
    return unchecked(trace, SizeValue(length), [], Spec(INT64)) if isinstance(length, Size) else int64_of(length)


def give(trace: Trace, symbol: Symbol, value: Extent) -> Size:
    """From here on `symbol` is `value`, which lies in its range."""
    unchecked(
        trace, Position(value, LONGEST if symbol.bound is None else symbol.bound, "forward"), [], Spec(INT64), symbol
    )
    return symbol.size


def named(trace: Trace, length: Extent) -> Size:
    """A symbol for `length`, which is not negative."""
    return give(trace, Symbol(trace.fresh_name("k"), from_data=True), length)


def size_from(trace: Trace, number: Value, kind: type[AsSize] = AsSize) -> Size:
    symbol = Symbol(trace.fresh_name("k"), signed=True, from_data=True)
    unchecked(trace, kind(), [number], Spec(INT64), symbol)
    return symbol.size
