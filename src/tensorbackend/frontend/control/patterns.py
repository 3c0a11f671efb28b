"""What several objects have in common, so that one can be taken apart into values and another made from those.

The arms of a branch leave different objects in a variable, and so do the turns of a loop. A pattern has a case for each
sort of object among them. With more than one case, the values say which it is.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorbackend.frontend.control import conditions
from tensorbackend.frontend.control.cases import (
    Case,
    Found,
    Known,
    Number,
    Part,
    Record,
    Same,
    Tensor,
    are_same,
    fields_of,
    fitted,
    number_key,
)
from tensorbackend.frontend.control.conditions import Condition
from tensorbackend.frontend.control.listing import Listing, is_partial, listing_of
from tensorbackend.frontend.control.slots import UNBOUND, Slot, Snapshot
from tensorbackend.frontend.objects import Object
from tensorbackend.frontend.rewriter import Jump
from tensorbackend.frontend.shadows import assigned_to, new_shadow
from tensorbackend.program.sizes import Extent, Size, product, symbols_of
from tensorbackend.program.spec import Spec
from tensorbackend.tracing import nested
from tensorbackend.tracing.array import Array, Kind
from tensorbackend.tracing.convert import constant, filled
from tensorbackend.tracing.layout import memory_order
from tensorbackend.tracing.nested import is_undecided, state_of
from tensorbackend.tracing.regions import choose
from tensorbackend.tracing.storage import Storage
from tensorbackend.tracing.symint import SymInt
from tensorbackend.tracing.trace import Trace, Value, current, refuse
from tensorbackend.tracing.views import Window

if TYPE_CHECKING:
    from tensorbackend.frontend.capture import Capture

Alternatives = list[tuple[Condition, Any]]
"""Objects, each with the condition under which it is the one. Exactly one holds."""
_MOST_CASES, _MOST_PARTS = 8, 3


class Scope:
    """The trace around a body, as that which the body's objects must make sense in."""

    def __init__(self, capture: Capture, trace: Trace, snapshot: Snapshot | None) -> None:
        self.capture, self.trace, self.snapshot = capture, trace, snapshot
        self._first = _serial(trace.fresh_name("k"))
        self.is_loop = False
        self.replaced: set[int] = set()
        """The ids of what one slot alone held, which the region assigns to. Nothing can tell those from copies."""
        self.listing: Listing | None = None

    def for_lists(self, listing: Listing) -> Scope:
        """For the items of a list that grows, which are all taken by value."""
        scope = copy.copy(self)
        scope.snapshot, scope.listing = None, listing
        return scope

    def knows(self, *extents: Extent) -> bool:
        return not any(symbol.from_data and _serial(symbol.name) > self._first for symbol in symbols_of(extents))

    def owns(self, storage: Storage) -> bool:
        return storage.external is not None or storage.home is None or storage.home in self.trace.around()

    def has(self, obj: Any) -> bool:
        """Whether `obj` is the same inside and outside."""
        if type(obj) is Array:
            fields = [e for step in obj._view for part in vars(step).values() if type(part) is tuple for e in part]
            return self.owns(obj._storage) and self.knows(*obj._spec.shape, *[e for e in fields if type(e) is Size])
        if type(obj) is SymInt:
            return self.knows(obj._extent)
        if self.snapshot is not None and self.snapshot.has(obj):
            return True
        if isinstance(obj, tuple) and state_of(obj) is None:
            return all(map(self.has, obj))
        return obj is UNBOUND or (state_of(obj) is None and self.capture.is_constant(obj))

    def note_assigned(self, slots: Iterable[Slot]) -> None:
        """A branch may have changed a container in the arm that leaves it in its slot, but a loop has replaced it."""
        assert self.snapshot is not None
        for obj in filter(self.snapshot.is_private, [slot.holder.before.get(slot.key) for slot in slots]):
            self.replaced.update([id(obj._storage)] if type(obj) is Array else [id(obj)] * self.is_loop)

    def is_private(self, obj: Any) -> bool:
        return self.snapshot is not None and id(obj._storage if type(obj) is Array else obj) in self.replaced


def _serial(name: str) -> int:
    return int(name[1:]) if name[1:].isdigit() else -1


class Pattern:
    """That of `objects`. With `varies`, even one number or array stands for any like it."""

    def __init__(self, scope: Scope, objects: Sequence[Any], *, varies: bool = False) -> None:
        self.scope = scope
        self._has_parts = False
        if not varies and scope.has(objects[0]) and all(are_same(obj, objects[0]) for obj in objects):
            self.cases: dict[Hashable, Case] = {None: Same(objects[0])}
            return
        arrays = [x for obj in objects for _, x in alternatives_of(obj) if _has_array([x])]
        self._has_parts = scope.snapshot is not None and _are_parts(scope, arrays)
        groups: dict[Hashable, list[Any]] = {}
        for obj in objects:
            for _, each in alternatives_of(obj):
                groups.setdefault(self._key(each), []).append(each)
        if len(groups) > _MOST_CASES or sum(key[0] == "part" for key in groups) > _MOST_PARTS:  # type: ignore[index]
            raise refuse("a variable holds too many different things, depending on data")
        self.cases = {key: self._case(key, group, varies) for key, group in groups.items()}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pattern) and list(self.cases.items()) == list(other.cases.items())

    def specs(self) -> list[Spec]:
        flags = [Spec("bool")] * len(self.cases) if len(self.cases) > 1 else []
        return flags + [spec for group in self._sharing() for spec in group[0][1].specs()]

    def flatten(self, obj: Any) -> list[Value]:
        if None in self.cases:
            return []
        found = [(self._key(each), condition, each) for condition, each in alternatives_of(obj)]
        flags = [conditions.any_of(condition for other, condition, _ in found if other == key) for key in self.cases]
        values = list(map(conditions.value_of, flags)) if len(flags) > 1 else []
        for group in self._sharing():
            own = [(when, case, each) for key, case in group for other, when, each in found if other == key]
            specs = group[0][1].specs()
            if any(spec.ndim for spec in specs) and own:
                values += map(fitted, _flattened_one(own), [spec.shape for spec in specs])
            else:
                rows = zip(*[[(when, x) for x in case.flatten(each)] for when, case, each in own], strict=True)
                values += [conditions.chosen(list(row)) for row in rows] if own else map(blank, specs)
        return values

    def build(self, values: Iterator[Value]) -> Any:
        flags = [conditions.condition_of(next(values)) for _ in self.cases] if len(self.cases) > 1 else [True]
        built = {}
        for group in self._sharing():
            own = [next(values) for _ in group[0][1].specs()]
            built.update({key: case.build(iter(own)) for key, case in group})
        return self.scope.capture.flow.either(list(zip(flags, map(built.get, self.cases), strict=True)))

    def reals(self, columns: Iterator[Any], count: int, known: Known) -> list[Any]:
        flags = {key: next(columns).tolist() for key in self.cases} if len(self.cases) > 1 else {}
        made = {}
        for group in self._sharing():
            own = [next(columns) for _ in group[0][1].specs()]
            present = [(key, case) for key, case in group if not flags or any(flags[key])]
            made.update({key: case.reals(iter(own), count, known) for key, case in present})
        items: list[Any] = made.popitem()[1] if made else []
        for key, others in made.items():
            items = [other if is_it else item for item, other, is_it in zip(items, others, flags[key], strict=True)]
        return items

    def detached(self) -> Pattern:
        other = object.__new__(Pattern)
        other.cases = {key: case.detached() for key, case in self.cases.items()}
        return other

    def arrays(self, obj: Any) -> Iterator[Found]:
        """Those in `obj` that it takes by value, each with the condition under which it is there."""
        for outer, each in alternatives_of(obj) if None not in self.cases else ():
            for path, condition, x, case in self.cases[key := self._key(each)].arrays(each):
                yield (key, *path), conditions.both(outer, condition), x, case

    def widened(self, narrow: Pattern, columns: Iterator[Value], length: Extent) -> list[Value]:
        """Columns for this pattern, from those for one that has some of its cases. All are numbers or constants."""
        is_there = filled((length,), conditions.value_of(True))._value
        flags = {key: next(columns) if len(narrow.cases) > 1 else is_there for key in narrow.cases}
        numbers = {spec.dtype: next(columns) for group in narrow._sharing() for spec in group[0][1].specs()}
        wanted: list[Any] = [(flags.get(key), "bool") for key in self.cases] if len(self.cases) > 1 else []
        wanted += [(numbers.get(spec.dtype), spec.dtype) for group in self._sharing() for spec in group[0][1].specs()]
        return [blank(Spec(dtype, (length,))) if column is None else column for column, dtype in wanted]

    def mixes_arrays(self) -> bool:
        """Whether each use of one of its arrays would need a branch, for its dtype or its layout."""
        inner = [pattern for case in self.cases.values() if isinstance(case, Record) for pattern in case.patterns]
        return sum(key[0] == "array" for key in self.cases if type(key) is tuple) > 1 or any(
            map(Pattern.mixes_arrays, inner)
        )

    def covers(self, obj: Any) -> bool:
        """Whether `obj` has a case here. The lengths of its arrays are checked when it is taken apart."""
        if None in self.cases:
            return self.cases[None] == Same(obj)
        for _, each in alternatives_of(obj):
            case = self.cases.get(self._key(each))
            if case is None or (isinstance(case, Same) and case != Same(each)):
                return False
            if isinstance(case, Record) and not all(map(Pattern.covers, case.patterns, fields_of(each).values())):
                return False
        return True

    def _sharing(self) -> list[list[tuple[Hashable, Case]]]:
        """A float and a float64 have their bits in one value."""
        groups: dict[Hashable, list[tuple[Hashable, Case]]] = {}
        for key, case in self.cases.items():
            groups.setdefault(case.dtype if isinstance(case, Number) else (key,), []).append((key, case))
        return list(groups.values())

    def _key(self, obj: Any) -> Any:
        kind, scope = type(obj), self.scope
        if (number := number_key(obj)) is not None:
            return number
        if kind is Array and self._has_parts and not obj._view:
            return "same", id(obj)
        if kind is Array and scope.snapshot is not None and (self._has_parts or _is_part(scope, obj)):
            return "part", id(obj._storage), obj._view[0].steps, obj._view[0].axes, obj._writeable
        if kind is Array:
            return "array", obj.dtype.name, obj.ndim, obj._writeable, _layout_of(obj)
        if kind is Jump:
            return "jump", obj.kind
        is_new = not scope.has(obj) or scope.is_private(obj) or (nested.is_tuple(kind) and state_of(obj) is None)
        if is_new and scope.snapshot is not None and scope.capture.flow.is_listed(obj):
            raise refuse(f"a {obj.__class__.__name__} is put in a list in a loop, and is used after that turn")
        if is_new and (state := state_of(obj)) is not None and hasattr(state, "case_key"):
            return state.case_key()
        if is_new and _is_record(obj):
            return "record", getattr(state_of(obj), "kind", kind), tuple(fields_of(obj))
        if is_new:
            raise refuse(f"a {obj.__class__.__name__} is made in a loop or a branch, and is used after it")
        return ("text", obj) if kind is str else ("same", id(obj))

    def _case(self, key: Any, group: list[Any], varies: bool) -> Case:
        scope, first = self.scope, group[0]
        is_kept = not varies and scope.has(first) and not (type(first) is Array and scope.is_private(first))
        if key[0] in ("same", "text") or (is_kept and all(are_same(x, first) for x in group)):
            return Same(first)
        if key[0] == "number":
            return Number(np.dtype(key[1]), key[2])
        if key[0] in ("array", "part"):
            return (_as_part if key[0] == "part" else _as_tensor)(scope, group)
        if key[0] not in ("jump", "record"):
            return state_of(first).case_of(scope, group)
        columns = zip(*[fields_of(obj).values() for obj in group], strict=True)
        patterns = [
            Pattern(scope, column, varies=varies and not (scope.snapshot and _has_array(column))) for column in columns
        ]
        return Record(key[1], tuple(fields_of(first)), patterns, _maker(scope.capture, first))


def _flattened_one(alternatives: list[tuple[Condition, Case, Any]]) -> list[Value]:
    (condition, case, obj), *others = alternatives
    if not others:
        return case.flatten(obj)
    return choose(current(), conditions.value_of(condition), lambda: case.flatten(obj), lambda: _flattened_one(others))


def require_unshared(scope: Scope, objects: Sequence[Any]) -> None:
    """A new container that is met twice would be two afterwards."""
    seen: set[int] = set()
    waiting = list(objects)
    while waiting:
        for _, obj in alternatives_of(waiting.pop()):
            if type(obj) is not Array and not scope.has(obj) and (_is_record(obj) or state_of(obj) is not None):
                if id(obj) in seen and not issubclass(type(obj), tuple):
                    raise refuse(f"a {obj.__class__.__name__} is made in a loop or a branch, and kept in two places")
                seen.add(id(obj))
                waiting += fields_of(obj).values() if _is_record(obj) else ()


def _has_array(objects: Sequence[Any]) -> bool:
    return any(type(obj) is Array and obj._kind is Kind.ARRAY for obj in objects)


def alternatives_of(obj: Any) -> Alternatives:
    return state_of(obj).alternatives if is_undecided(obj) else [(True, obj)]


def blank(spec: Spec) -> Value:
    """For a case that does not apply."""
    return filled(
        tuple([0 if extent is None else extent for extent in spec.shape]), constant(np.zeros((), spec.dtype))
    )._value


def common_length(scope: Scope, extents: Sequence[Extent]) -> Extent | None:
    first, guards = extents[0], scope.trace.guards
    if not scope.knows(*extents):
        return None
    from_data = any(symbol.from_data for symbol in symbols_of(extents))
    decide = guards._prove if from_data else guards._decide
    if all(decide(first == other) for other in extents[1:]):
        return next((extent for extent in extents if isinstance(extent, int)), first)
    return None


def _as_tensor(scope: Scope, group: list[Array]) -> Tensor:
    order, packed = _layout_of(group[0])
    shape = tuple([common_length(scope, [x._spec.shape[axis] for x in group]) for axis in order])
    unwritable = next((x._storage.unwritable for x in group if x._storage.unwritable), None)
    listings = {scope.listing} if scope.listing else {listing_of(x._storage) for x in group} - {None}
    listings = {each for each in listings if each is scope.listing or each.home in scope.trace.around()}  # type: ignore[union-attr]
    if len(listings) > 1 or (
        listings and not scope.listing and any(is_partial(x) and listing_of(x._storage) for x in group)
    ):
        raise refuse("a variable holds arrays of a list that grows, in a way that cannot be followed")
    listing = next(iter(listings), None)
    side, *others = {x._storage.value.side for x in group} - {None} or [None]
    if others:
        raise refuse("a variable holds an array on the host or one on a device, depending on data")
    return Tensor(group[0].dtype, order, shape, packed, group[0]._writeable, unwritable, bool(listing), listing, side)


def _layout_of(x: Array) -> tuple[tuple[int, ...], tuple[bool, ...] | None]:
    """The order of its axes in memory, and as `Layout.packed` if it has gaps. Whether a reshape copies goes by both."""
    if not x._view:
        return tuple(range(x.ndim)), x._storage.packed
    order, strides, packed, span = memory_order(x), x._strides(), [], product(())
    for axis in reversed(order):
        length, gap = x._spec.shape[axis], strides[axis] - span
        packed.append((is_single := isinstance(length, int) and length == 1) or (isinstance(gap, int) and gap == 0))
        span = span if is_single else strides[axis] * length
    return order, None if all(packed) else tuple(packed[::-1])


def _are_parts(scope: Scope, arrays: list[Array]) -> bool:
    """Whether all are arrays from outside or slices of them, as when a variable is narrowed turn by turn."""
    views = [x._view for x in arrays if x._view]
    return (
        bool(views)
        and all(scope.owns(x._storage) for x in arrays)
        and all(len(view) == 1 and type(view[0]) is Window and not view[0].whole for view in views)
    )


def _is_part(scope: Scope, x: Any) -> bool:
    return scope.owns(x._storage) and not scope.has(x) and len(x._view) == 1 and type(x._view[0]) is Window


def _as_part(scope: Scope, group: list[Array]) -> Part:
    storage, windows = group[0]._storage, [x._view[0] for x in group]
    first: Any = windows[0]

    def common(name: str) -> Any:
        rows = zip(*[getattr(window, name) for window in windows], strict=True)
        return tuple([row[0] if scope.knows(*row) and len(set(row)) == 1 else None for row in rows])

    return Part(
        storage, Window(common("starts"), first.steps, common("lengths"), first.axes, False), group[0]._writeable
    )


def _is_record(obj: Any) -> bool:
    if (state := state_of(obj)) is not None:
        return type(state) is Object and state.place is None and "__dict__" not in assigned_to(obj)
    return type(obj) in (list, dict, SimpleNamespace) or nested.is_tuple(type(obj))


def _maker(capture: Capture, like: Any) -> Callable[[dict[Any, Any]], Any]:
    kind, jump, state = type(like), like.kind if type(like) is Jump else None, state_of(like)
    real = state and state.kind

    def instance(parts: dict[Any, Any]) -> Any:
        assigned_to(shadow := new_shadow(Object(capture, real, None))).update(parts)
        return shadow

    if state is not None:
        return instance
    if kind is Jump:
        return lambda parts: Jump(jump, parts["value"])
    if kind in (dict, SimpleNamespace):
        return dict if kind is dict else lambda parts: SimpleNamespace(**parts)
    return (lambda parts: list(parts.values())) if kind is list else lambda parts: tuple.__new__(kind, parts.values())
