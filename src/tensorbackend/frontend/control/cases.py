"""The sorts of object that pass through a loop or a branch, each taken apart into values and put together again."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import methodcaller
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorbackend.frontend.control.conditions import Condition
from tensorbackend.frontend.control.listing import Listing, side_for
from tensorbackend.frontend.rewriter import Jump
from tensorbackend.frontend.shadows import assigned_to
from tensorbackend.frontend.watch import same
from tensorbackend.ops.transfer import Side
from tensorbackend.ops.views import inverse
from tensorbackend.program.dtypes import INT64, DType, is_supported
from tensorbackend.program.sizes import Extent
from tensorbackend.program.spec import Spec
from tensorbackend.tracing import nested
from tensorbackend.tracing.array import Array, Kind, wrap
from tensorbackend.tracing.convert import constant
from tensorbackend.tracing.layout import arranged, in_order
from tensorbackend.tracing.nested import state_of
from tensorbackend.tracing.sides import on_side
from tensorbackend.tracing.storage import Storage
from tensorbackend.tracing.symint import SymInt, extent_of, int64_of, public
from tensorbackend.tracing.trace import Value, refuse
from tensorbackend.tracing.views import Window, reshaped

if TYPE_CHECKING:
    from tensorbackend.frontend.control.patterns import Pattern

Found = tuple[tuple[Hashable, ...], Condition, Array, "Tensor"]
"""An array in an object: the keys that lead to it, the condition under which it is there, and its case."""


Known = dict[int, Any]
"""Real arrays by their tickets. See `listing`."""


_copy_of = methodcaller("copy")


class Case:
    """One sort of object. Subclasses are dataclasses, so that a loop can tell when its pattern has settled."""

    @property
    def can_change(self) -> bool:
        """Whether it is a container that can be written to."""
        return False

    def specs(self) -> list[Spec]:
        """A length that differs between the objects is None."""
        return []

    def flatten(self, obj: Any) -> list[Value]:
        return []

    def build(self, values: Iterator[Value]) -> Any:
        raise NotImplementedError

    def reals(self, columns: Iterator[Any], count: int, known: Known) -> list[Any]:
        """Real objects, from a backend's array with a row of each value for each."""
        raise NotImplementedError

    def arrays(self, obj: Any) -> Iterator[Found]:
        return iter(())

    def detached(self) -> Case:
        """One that holds nothing of the trace, for `reals`."""
        return self


@dataclass(eq=False)
class Same(Case):
    obj: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and are_same(self.obj, other.obj)

    def build(self, values: Iterator[Value]) -> Any:
        return self.obj

    def reals(self, columns: Iterator[Any], count: int, known: Known) -> list[Any]:
        return [self.obj] * count


@dataclass
class Number(Case):
    dtype: DType
    kind: Kind | None
    """None for a Python int."""

    def specs(self) -> list[Spec]:
        return [Spec(self.dtype)]

    def flatten(self, obj: Any) -> list[Value]:
        if self.kind is None:
            return [int64_of(extent_of(obj))]
        return [obj._value if type(obj) is Array else constant(np.array(obj, self.dtype))]

    def build(self, values: Iterator[Value]) -> Any:
        x = wrap(next(values), self.kind or Kind.SCALAR)
        return x if self.kind is not None else public(extent_of(x)) if x._value.varies else int(x)

    def reals(self, columns: Iterator[Any], count: int, known: Known) -> list[Any]:
        return list(next(columns)) if self.kind is Kind.SCALAR else next(columns).tolist()


@dataclass
class Tensor(Case):
    """An array by its value. `merging` keeps track of which others it may be."""

    dtype: DType
    order: tuple[int, ...]
    shape: tuple[Extent | None, ...]
    """In that order."""
    packed: tuple[bool, ...] | None
    is_writeable: bool
    unwritable: str | None
    has_ticket: bool
    listing: Listing | None = field(compare=False)
    side: Side | None = None

    def specs(self) -> list[Spec]:
        return [Spec(self.dtype, self.shape), *[Spec(INT64)] * self.has_ticket]

    def flatten(self, obj: Array) -> list[Value]:
        tickets = [self.listing.ticket_of(obj._storage)] if self.listing else []
        value = fitted(in_order(obj, self.order), self.shape)
        return [on_side(value, side_for(obj._storage)) if self.listing else value, *tickets]

    def build(self, values: Iterator[Value]) -> Array:
        value = next(values)
        value.side = self.side or value.side
        x = Array(Storage(value, self.packed), writeable=self.is_writeable)
        x._storage.unwritable = self.unwritable
        if self.listing:
            self.listing.give(x._storage, next(values))
        return x if self.order == tuple(range(x.ndim)) else arranged(x, inverse(self.order))

    def reals(self, columns: Iterator[Any], count: int, known: Known) -> list[Any]:
        column, tickets, axes = next(columns), next(columns).tolist(), inverse(self.order)
        copies = map(_copy_of, column if self.order else [column[position, ...] for position in range(count)])
        rows: list[Any] = [
            row if ticket < 0 else known.setdefault(ticket, row) for ticket, row in zip(tickets, copies, strict=True)
        ]
        for row in rows if not self.is_writeable and isinstance(column, np.ndarray) else ():
            row.flags.writeable = False
        if axes == tuple(range(len(axes))):
            return rows
        views = {id(row): row.transpose(axes) for row in rows}
        return [views[id(row)] for row in rows]

    def detached(self) -> Case:
        return replace(self, listing=None)

    def arrays(self, obj: Array) -> Iterator[Found]:
        yield (), True, obj, self


@dataclass
class Part(Case):
    """A slice of an array from outside, by where it lies."""

    storage: Storage
    window: Window
    """With None for what differs."""
    is_writeable: bool

    def specs(self) -> list[Spec]:
        return [Spec(INT64) for extent in (*self.window.starts, *self.window.lengths) if extent is None]

    def flatten(self, obj: Array) -> list[Value]:
        theirs: Any = obj._view[0]
        pairs = zip((*self.window.starts, *self.window.lengths), (*theirs.starts, *theirs.lengths), strict=True)
        return [int64_of(extent) for ours, extent in pairs if ours is None]

    def build(self, values: Iterator[Value]) -> Array:
        def known(extents: Sequence[Extent | None]) -> tuple[Extent, ...]:
            return tuple([extent_of(wrap(next(values), Kind.SCALAR)) if e is None else e for e in extents])

        window = Window(
            known(self.window.starts), self.window.steps, known(self.window.lengths), self.window.axes, False
        )
        return Array(
            self.storage, (window,), Spec(self.storage.value.spec.dtype, window.shape), Kind.ARRAY, self.is_writeable
        )


@dataclass
class Record(Case):
    """A tuple, a jump, or a container or an instance that is new on each way."""

    kind: Any
    keys: tuple[Hashable, ...]
    patterns: list[Pattern]
    make: Callable[[dict[Any, Any]], Any] = field(compare=False)

    @property
    def can_change(self) -> bool:
        return not nested.is_tuple(self.kind)

    def specs(self) -> list[Spec]:
        return [spec for pattern in self.patterns for spec in pattern.specs()]

    def flatten(self, obj: Any) -> list[Value]:
        return [
            x
            for pattern, part in zip(self.patterns, fields_of(obj).values(), strict=True)
            for x in pattern.flatten(part)
        ]

    def build(self, values: Iterator[Value]) -> Any:
        return self.make({key: pattern.build(values) for key, pattern in zip(self.keys, self.patterns, strict=True)})

    def reals(self, columns: Iterator[Any], count: int, known: Known) -> list[Any]:
        parts = [pattern.reals(columns, count, known) for pattern in self.patterns]
        rows = zip(*parts, strict=True) if parts else [()] * count
        if self.kind in (tuple, list):
            return list(map(self.kind, rows))
        return [self.make(dict(zip(self.keys, row, strict=True))) for row in rows]

    def arrays(self, obj: Any) -> Iterator[Found]:
        for pattern, (key, part) in zip(self.patterns, fields_of(obj).items(), strict=True):
            yield from (((key, *path), when, x, case) for path, when, x, case in pattern.arrays(part))

    def detached(self) -> Case:
        if not (self.kind in (list, dict) or nested.is_tuple(self.kind)):
            raise refuse("a list that grows in a loop can hold only numbers, arrays, constants and containers of them")
        return replace(self, patterns=[pattern.detached() for pattern in self.patterns])


def number_key(obj: Any) -> tuple[str, str, Kind | None] | None:
    kind = type(obj)
    if kind in (int, SymInt):
        return "number", "int64", None
    if kind is Array:
        return None if obj._kind is Kind.ARRAY else ("number", obj.dtype.name, obj._kind)
    if kind in (bool, float, complex):
        return "number", np.dtype(kind).name, Kind.NUMBER
    is_scalar = issubclass(kind, np.generic) and is_supported(obj.dtype)
    return ("number", obj.dtype.name, Kind.SCALAR) if is_scalar else None


def are_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is SymInt:
        return bool(a._extent == b._extent)
    if type(a) is Array:
        return (
            a._kind is b._kind is not Kind.ARRAY and a._storage.value is b._storage.value and not (a._view or b._view)
        )
    return (type(a) is str or number_key(a) is not None) and same(a, b)


def fitted(value: Value, shape: Sequence[Extent | None]) -> Value:
    """`value`, whose lengths are known to be those, with them spelled so."""
    return reshaped(
        value, tuple([own if wanted is None else wanted for own, wanted in zip(value.spec.shape, shape, strict=True)])
    )


def fields_of(obj: Any) -> dict[Any, Any]:
    if type(obj) is Jump:
        return {"value": obj.value}
    if state_of(obj) is not None:
        return assigned_to(obj)
    return vars(obj) if type(obj) is SimpleNamespace else obj if type(obj) is dict else dict(enumerate(obj))


def contents_of(container: Any) -> list[Any]:
    state = state_of(container)
    return nested.parts_of(container) or [] if state is None else state.pending(container)
