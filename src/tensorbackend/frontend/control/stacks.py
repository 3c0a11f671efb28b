"""The items of a list as arrays with a row for each, which a loop can carry."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from tensorbackend.frontend.control import conditions
from tensorbackend.frontend.control.cases import Case, Number, Record, Same, Tensor
from tensorbackend.frontend.control.listing import COLUMN, LISTED
from tensorbackend.frontend.control.patterns import Pattern, Scope, blank
from tensorbackend.ops.views import Concatenate
from tensorbackend.program.sizes import Extent
from tensorbackend.program.spec import Spec
from tensorbackend.tracing.apply import apply
from tensorbackend.tracing.array import Array, wrap
from tensorbackend.tracing.convert import filled
from tensorbackend.tracing.sides import inside
from tensorbackend.tracing.symint import extent_of
from tensorbackend.tracing.trace import Value, refuse
from tensorbackend.tracing.views import reshaped


class Stack:
    """Items of one pattern. There is an array for each of its values, and one more that only counts the rows."""

    def __init__(self, pattern: Pattern, samples: list[Any], columns: Sequence[Value] | None = None) -> None:
        self.listing: Any = pattern.scope.listing
        specs = [*pattern.specs(), Spec("bool")]
        if any(None in spec.shape for spec in specs):
            raise refuse("a list grows in a loop by arrays whose shapes differ")
        self.pattern, self.samples, self.real = pattern, samples, pattern.detached()
        values = columns or [blank(Spec(spec.dtype, (0, *spec.shape))) for spec in specs]
        self.columns = dict(enumerate(map(_column, values)))

    @property
    def length(self) -> Extent:
        return self.columns[0]._spec.shape[0]

    def append(self, item: Any) -> None:
        for key, row in enumerate([*self.pattern.flatten(item), conditions.value_of(True)]):
            column = self.columns[key]._value
            self.columns[key] = _column(apply(Concatenate(0), column, reshaped(row, (1, *column.spec.shape[1:]))))

    @property
    def values(self) -> Iterator[Value]:
        return (column._value for column in self.columns.values())

    @property
    def has_tickets(self) -> bool:
        return any(isinstance(case, Tensor) for case in _cases_in(self.pattern))

    @property
    def can_change(self) -> bool:
        """Whether an item may hold a list or a dict. Reading it would give a copy."""
        return any(case.can_change for case in _cases_in(self.pattern))

    @property
    def is_flat(self) -> bool:
        """Whether it holds only numbers and constants."""
        return all(isinstance(case, Number | Same) for case in self.pattern.cases.values())

    @inside()
    def store(self, index: Any, item: Any) -> None:
        for key, row in enumerate(self.pattern.flatten(item)):
            (column := wrap(self.columns[key]._value))[index] = wrap(row)
            self.columns[key] = _column(column._value)

    @inside()
    def item(self, index: Any) -> Any:
        item = self.pattern.build(iter([column[index]._value for column in self.columns.values()]))
        for _, _, x, _ in self.pattern.arrays(item):
            x._storage.unwritable = LISTED
        return item


def _column(value: Value) -> Array:
    (x := wrap(value))._storage.unwritable = COLUMN
    return x


class Repeated(NamedTuple):
    """From `[item] * length`."""

    item: Any
    length: Any
    """An int, which may be traced."""


Run = list[Any] | Stack | Repeated


def flat_stack(scope: Scope, runs: list[Run], added: list[Any]) -> Stack:
    """One with all the items of `runs`, and room for those like `added`."""
    samples = [
        x
        for run in runs
        for x in (run.samples if isinstance(run, Stack) else run[:1] if type(run) is Repeated else run)
    ]
    samples = list({id(x): x for x in [*samples, *added]}.values())
    stack = Stack(pattern := Pattern(scope, samples, varies=True), samples)
    if not stack.is_flat or not all(run.is_flat for run in runs if isinstance(run, Stack)):
        raise refuse("a loop or a branch assigns to a list at an index that varies, and it holds more than numbers")
    pieces = [list(stack.values)]
    for run in runs:
        if isinstance(run, Stack):
            pieces.append([*pattern.widened(run.pattern, run.values, run.length), list(run.values)[-1]])
        else:
            for item, length in [run] if isinstance(run, Repeated) else _repeats_in(run):
                pieces.append(
                    [
                        filled((extent_of(length),), x)._value
                        for x in [*pattern.flatten(item), conditions.value_of(True)]
                    ]
                )
    return Stack(pattern, samples, [apply(Concatenate(0), *column) for column in zip(*pieces, strict=True)])


def _repeats_in(items: list[Any]) -> Iterator[Repeated]:
    groups = [list(group) for _, group in groupby(items, id)]
    return (Repeated(group[0], len(group)) for group in groups)


def _cases_in(pattern: Pattern) -> Iterator[Case]:
    for case in pattern.cases.values():
        yield case
        for inner in case.patterns if isinstance(case, Record) else ():
            yield from _cases_in(inner)
