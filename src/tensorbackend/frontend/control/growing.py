"""A list that a loop or a branch appends to. What it gains there lies in stacks, with a row for each item."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorbackend.frontend.control import conditions
from tensorbackend.frontend.control.cases import Case, Known, Number, Record, Tensor, fitted, number_key
from tensorbackend.frontend.control.listing import Listing
from tensorbackend.frontend.control.patterns import Pattern, Scope, alternatives_of, common_length
from tensorbackend.frontend.control.slots import Grows
from tensorbackend.frontend.control.stacks import Repeated, Run, Stack, flat_stack
from tensorbackend.frontend.shadows import OPERATORS, State, bound_method, new_shadow, real_part
from tensorbackend.ops.views import Concatenate, inverse
from tensorbackend.program.sizes import Extent
from tensorbackend.program.source import as_tuple
from tensorbackend.program.spec import Spec
from tensorbackend.tracing.apply import apply
from tensorbackend.tracing.array import Array, Kind, wrap
from tensorbackend.tracing.convert import as_array, cast, filled, size_value
from tensorbackend.tracing.layout import arranged, copy, normal_axis, reshape
from tensorbackend.tracing.nested import parts_of, state_of
from tensorbackend.tracing.sides import inside, on_side
from tensorbackend.tracing.symint import extent_of, fix, public
from tensorbackend.tracing.trace import CURRENT, Value, current, refuse

if TYPE_CHECKING:
    from tensorbackend.frontend.capture import Capture
    from tensorbackend.frontend.results import Results

_JOINING = ("stack", "vstack", "hstack", "dstack", "column_stack", "concatenate", "concat", "block")
_CONVERTING = ("array", "asarray", "asanyarray", "ascontiguousarray", "asfortranarray")
_MOST_ARRAYS = 1024
"""In one item."""


class Growing(State):
    def __init__(self, capture: Capture, items: list[Any]) -> None:
        super().__init__(capture, list, None)
        self.home, self.listing = CURRENT.get(), Listing()
        self.has_looped = self._is_stored_in = False
        self.runs: list[Run] = [items] if items else []
        """The items, in order."""

    @property
    def is_foreign(self) -> bool:
        return False

    def make_room(self, scope: Scope, added: list[Any], *, is_stored: bool) -> None:
        """For items like those: at the end, or if they are stored, anywhere."""
        if is_stored or self._is_stored_in:
            self._is_stored_in, self.runs = True, [flat_stack(scope.for_lists(self.listing), self.runs, added)]
            return
        last = self.runs[-1] if self.runs else None
        if isinstance(last, Stack) and last.length == 0:
            added = self.runs.pop().samples + added  # type: ignore[union-attr]
        elif isinstance(last, Stack):
            added = last.samples + added
        self.runs.append(Stack(Pattern(scope.for_lists(self.listing), added, varies=True), added))

    def containers(self, shadow: Any) -> list[tuple[Any, Any, dict[Any, Any]]]:
        return [
            (run.columns if isinstance(run, Stack) else run, None, {}) for run in self.runs if type(run) is not Repeated
        ]

    def pending(self, shadow: Any) -> list[Any]:
        return [x for run in self.runs for x in (run.columns.values() if isinstance(run, Stack) else run)]

    def get(self, shadow: Any, name: str, frame: FrameType) -> Any:
        if name == "__class__" or not hasattr(list, name):
            return list if name == "__class__" else getattr([], name)
        return bound_method(shadow, name)

    def method(self, shadow: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if name == "append":
            return self._append(shadow, *args, **kwargs)
        if name == "extend":
            return _extend(shadow, *args, **kwargs)
        return getattr(shadow if self.is_made_real(shadow) else self._open(), name)(*args, **kwargs)

    def operate(self, shadow: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        answer = self.special(shadow, name, args, kwargs)
        return int(answer) if name == "__len__" else answer

    def special(self, shadow: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name == "__len__":
            return public(self.length)
        if name == "__iadd__":
            shadow.extend(*args)
            return shadow
        if name == "__setitem__" and type(args[0]) is not slice and self._store(shadow, *args):
            return None
        is_read = name == "__getitem__" and not any(run.can_change for run in self._stacks())
        if is_read and type(args[0]) is not slice:
            return self.item_at(extent_of(args[0]))
        if is_read and len(self.runs) == 1 and isinstance(stack := self.runs[0], Stack):
            return grown(
                self.capture, Stack(stack.pattern, stack.samples, [x[args[0]]._value for x in stack.columns.values()])
            )
        if self.is_made_real(shadow):
            return state_of(shadow).special(shadow, name, args, kwargs)
        others = [state_of(x).opened(x) if name != "__setitem__" and state_of(x) else x for x in args]
        answer = OPERATORS[name](whole := self._open(), *others)
        return shadow if answer is whole else answer

    @property
    def length(self) -> Extent:
        return sum(map(_length, self.runs))

    def item_at(self, index: Extent) -> Any:
        flow, runs, length = self.capture.flow, self.runs, self.length

        def find(position: int, index: Extent) -> Any:
            """`index` counts from the start of that run."""
            if position == 0:
                if not flow.suppose(public(index) >= 0):
                    raise IndexError("list index out of range")
                return _item(flow, runs[0], index)
            arms = (
                lambda: _item(flow, runs[position], index),
                lambda: find(position - 1, index + _length(runs[position - 1])),
            )
            return flow.fork(public(index) >= 0, arms, self.pending(None))

        def from_start(index: Extent) -> Any:
            if not runs or not flow.suppose(public(index) < public(length)):
                raise IndexError("list index out of range")
            return find(len(runs) - 1, index - length + _length(runs[-1]))

        return flow.fork(
            public(index) >= 0, (lambda: from_start(index), lambda: from_start(index + length)), self.pending(None)
        )

    def opened(self, shadow: Any) -> Any:
        return state_of(shadow).opened(shadow) if self.is_made_real(shadow) else list(self._open())

    def as_array(self, shadow: Any) -> Any:
        """As `np.array` gives it. The array has no axes but the first if the list is empty."""
        if all(type(run) is list for run in self.runs):
            return self._open()
        pieces = list(map(_array_of, self.runs))
        dtype = np.result_type(*[piece.dtype for piece in pieces])
        widest = sum(piece._spec.shape[0] for piece in pieces if piece.dtype == dtype)
        is_usual = dtype == np.float64 and pieces[0].ndim == 1 and len(pieces) == 1
        if not is_usual and not self.capture.flow.suppose(public(widest) >= 1):
            return self._open()
        values = [cast(piece, dtype)._value for piece in pieces]
        return wrap(apply(Concatenate(0), *values) if len(values) > 1 else values[0])

    def joined(self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What NumPy's function of that name gives for the list as its first argument, unless that takes each item."""
        x = function and (self._stacks() or name in _CONVERTING) and self.as_array(args[0])
        if type(x) is not Array:
            return None
        wanted = kwargs.get("dtype", args[1] if name in _CONVERTING and len(args) > 1 else None)
        if wanted is not None and (dtype := np.dtype(wanted)).kind in "iu" and not x.dtype == dtype == np.int64:
            return None  # Each item must fit, and none may pass through a float.
        if name not in _JOINING:
            return function(x, *args[1:], **kwargs)
        options = {"axis": 0, **dict(zip(["axis"], args[1:], strict=False)), **kwargs}
        if len(options) > 1 or len(args) > 2 or not self.capture.flow.suppose(public(self.length) >= 1):
            return None
        return _joined(name, x, options["axis"])

    def real_one(self, results: Results) -> str:
        """An expression for a new list of the real items."""
        parts = []
        for run in self.runs:
            if isinstance(run, Stack):
                columns = as_tuple(
                    results.capture.at_home(f"out[{results.output(x._value)}]") for x in run.columns.values()
                )
                known = results.known(run.listing) if run.has_tickets else "{}"
                parts.append(f"*{results.constant(_real_items)}({results.constant(run.real)}, {columns}, {known})")
            elif isinstance(run, Repeated):
                parts.append(f"*[{results.build(run.item)}] * {results.size(extent_of(run.length))}")
            else:
                parts += map(results.build, run)
        return f"[{', '.join(parts)}]"

    def made_real(self, plain: Any) -> Any:
        def items(run: Run) -> list[Any]:
            if isinstance(run, Stack):
                return _real_items(
                    run.real, [real_part(plain, x) for x in run.columns.values()], plain.known(run.listing)
                )
            reals = [real_part(plain, item) for item in run]
            return reals[:1] * reals[1] if isinstance(run, Repeated) else reals

        return [item for run in self.runs for item in items(run)]

    # As a case of a pattern.

    def case_key(self) -> Hashable:
        if len(self.runs) != 1 or not isinstance(self.runs[0], Stack):
            raise refuse("a list is made and filled in a loop or a branch, in a way that cannot be followed")
        return "grown", tuple(self.runs[0].pattern.cases)

    def case_of(self, scope: Scope, group: list[Any]) -> Case:
        stacks: list[Stack] = [state_of(each).runs[0] for each in group]
        if any(scope.owns(storage) for stack in stacks for storage in stack.listing.storages()):
            raise refuse("a list is made in a loop or a branch, and is given arrays from outside it")
        samples = [x for stack in stacks for x in stack.samples]
        pattern = Pattern(scope.for_lists(Listing()), samples, varies=True)
        if any(stack.pattern != pattern for stack in stacks):
            raise refuse("a variable holds lists of different things, depending on data")
        return Grown(pattern, common_length(scope, [stack.length for stack in stacks]), samples, self.capture)

    def _append(self, shadow: Any, item: Any, /) -> None:
        last = self.runs[-1] if self.runs else None
        if CURRENT.get() is self.home:
            last.append(item) if isinstance(last, list) else self.runs.append([item])
        elif isinstance(last, Stack) and last.listing is self.listing and last.pattern.covers(item):
            flow = self.capture.flow
            self.has_looped |= any(body.scope.is_loop for body in flow.bodies)
            for container in _containers_in(item):
                flow.note_listed(container)
            for position, (_, _, x, _) in enumerate(last.pattern.arrays(item)):
                self.listing.enter(x, size_value(self.length * _MOST_ARRAYS + position)._value, flow)
            last.append(item)
        else:
            raise Grows(shadow, [item])

    def _store(self, shadow: Any, key: Any, item: Any) -> bool:
        """Gives whether that could be done without opening it."""
        is_ready = len(self.runs) == 1 and isinstance(stack := self.runs[0], Stack) and stack.is_flat
        if not (is_ready and stack.pattern.covers(item)):  # type: ignore[union-attr]
            if CURRENT.get() is not self.home:
                raise Grows(shadow, [item], is_stored=True)
            if (not self._stacks() and all(type(run) is list for run in self.runs)) or not is_flat(item):
                return False
            if not all(run.is_flat if isinstance(run, Stack) else all(map(is_flat, run)) for run in self.runs):
                return False
            self.make_room(Scope(self.capture, current(), None), [item], is_stored=True)
        index, length = public(extent_of(key)), public(self.length)
        if not self.capture.flow.suppose(conditions.both(index >= -length, index < length)):
            raise IndexError("list assignment index out of range")
        self.has_looped |= any(body.scope.is_loop for body in self.capture.flow.bodies)
        self.runs[0].store(index, item)  # type: ignore[union-attr]
        return True

    @property
    def can_be_folded(self) -> bool:
        """Tuples are compared by Python, which needs their values."""
        return not any(
            isinstance(case, Record | Grown) for stack in self._stacks() for case in stack.pattern.cases.values()
        )

    def listings(self) -> list[Listing]:
        return [stack.listing for stack in self._stacks() if stack.has_tickets]

    def _stacks(self) -> list[Stack]:
        return [run for run in self.runs if isinstance(run, Stack)]

    def is_made_real(self, shadow: Any) -> bool:
        """Have it made for real if that can be, when it is needed whole. It may be long, and of any length."""
        return self.has_looped and bool(self._stacks()) and self.capture.make_real(shadow)

    def _open(self) -> list[Any]:
        """Its items, for which its length must be known. From then on they are all that it has."""
        if len(self.runs) != 1 or type(self.runs[0]) is not list:
            if (trace := CURRENT.get()) is not self.home:
                raise refuse("a loop or a branch needs the whole of a list that has grown, or a list or dict in it")
            self.runs = [
                [_item(self.capture.flow, run, k) for run in self.runs for k in range(fix(_length(run), trace))]
            ]
        return self.runs[0]  # type: ignore[return-value]


@dataclass(eq=False)
class Grown(Case):
    """A list that a body has made and filled."""

    pattern: Pattern
    length: Extent | None
    samples: list[Any]
    capture: Any
    can_change = True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Grown) and (self.pattern, self.length) == (other.pattern, other.length)

    def specs(self) -> list[Spec]:
        return [Spec(spec.dtype, (self.length, *spec.shape)) for spec in [*self.pattern.specs(), Spec("bool")]]

    def flatten(self, obj: Any) -> list[Value]:
        return [fitted(x, spec.shape) for x, spec in zip(state_of(obj).runs[0].values, self.specs(), strict=True)]

    def build(self, values: Iterator[Value]) -> Any:
        pattern = Pattern(self.pattern.scope.for_lists(Listing()), self.samples, varies=True)
        return grown(self.capture, Stack(pattern, self.samples, [next(values) for _ in self.specs()]))

    def reals(self, columns: Iterator[Any], count: int, known: Known) -> list[Any]:
        own = [next(columns) for _ in self.specs()]
        return [_real_items(self.pattern, [column[row] for column in own], {}) for row in range(count)]

    def detached(self) -> Case:
        return Grown(self.pattern.detached(), self.length, [], None)


def grown(capture: Capture, stack: Stack) -> Any:
    (state := Growing(capture, [])).runs.append(stack)
    state.has_looped, shadow = True, new_shadow(state)
    stack.listing.serve(shadow)
    state.listing.serve(shadow)
    return capture.flow.note_made(shadow)


def repeated(capture: Capture, item: Any, length: Any) -> Any:
    """`[item] * length`, for a length that is traced."""
    (state := Growing(capture, [])).runs.append(
        Repeated(item, public(current().guards._extreme("max", length._extent, 0)))
    )
    state.listing.serve(shadow := new_shadow(state))
    return capture.flow.note_made(shadow)


def is_flat(item: Any) -> bool:
    return all(each is None or type(each) is str or number_key(each) for _, each in alternatives_of(item))


def _array_of(run: Run) -> Array:
    if isinstance(run, Repeated):
        return copy(filled((_length(run),), as_array(run.item)._value), None)
    return _as_array(run.pattern, run.values, 1) if isinstance(run, Stack) else as_array(run)


def _extend(shadow: Any, items: Any, /) -> None:
    for item in list(items) if items is shadow else items:
        shadow.append(item)  # Taking an item may have made it real.


def _length(run: Run) -> Extent:
    return len(run) if isinstance(run, list) else extent_of(run.length) if isinstance(run, Repeated) else run.length


def _item(flow: Any, run: Run, index: Extent) -> Any:
    if isinstance(run, Repeated):
        return run.item
    return run.item(public(index)) if isinstance(run, Stack) else flow.item(run, public(index))


def _real_items(pattern: Pattern, columns: Sequence[Any], known: Known) -> list[Any]:
    return pattern.reals(iter(columns), len(columns[0]), known)


def _containers_in(item: Any) -> Iterator[Any]:
    for _, each in alternatives_of(item):
        if type(each) in (list, dict) or type(state_of(each)) is Growing:
            yield each
        for part in parts_of(each) or ():
            yield from _containers_in(part)


def _as_array(pattern: Pattern, columns: Iterator[Value], rank: int) -> Array:
    """The items of a stack as one array. The first `rank` axes of each column count items."""
    cases = list(pattern.cases.values())
    if all(isinstance(case, Number) for case in cases):
        with inside():
            numbers = _of_numbers(pattern, cases, columns)
        is_pythons = numbers._value.side and all(case.kind is not Kind.SCALAR for case in cases)  # type: ignore[attr-defined]
        return wrap(on_side(numbers._value, "host")) if is_pythons else numbers
    if len(cases) == 1 and isinstance(case := cases[0], Tensor):
        column, _ = next(columns), next(columns)
        return copy(arranged(wrap(column), [*range(rank), *[rank + axis for axis in inverse(case.order)]]), None)
    if len(cases) == 1 and isinstance(case := cases[0], Grown):
        return (_as_array(case.pattern, columns, rank + 1), next(columns))[0]
    if len(cases) == 1 and isinstance(case := cases[0], Record) and case.patterns and case.kind is not dict:
        parts = [_as_array(each, columns, rank) for each in case.patterns]
        dtype = np.result_type(*[part.dtype for part in parts])
        rows = [arranged(cast(x, dtype), [*range(rank), None, *range(rank, x.ndim)])._value for x in parts]
        return wrap(apply(Concatenate(rank), *rows))
    raise refuse("a list that has grown in a loop holds things that make no array")


def _of_numbers(pattern: Pattern, cases: list[Any], columns: Iterator[Value]) -> Array:
    flags = [wrap(next(columns)) for _ in cases] if len(cases) > 1 else []
    values = {dtype: wrap(next(columns)) for dtype in dict.fromkeys(case.dtype for case in cases)}
    widest = np.result_type(*values)
    if len(values) == 1:
        return values[widest]

    def has(dtype: Any) -> bool:
        witnesses: list[Any] = [np.any(flag) for flag, case in zip(flags, cases, strict=True) if case.dtype == dtype]
        return flow.suppose(conditions.any_of(witnesses))

    flow = pattern.scope.capture.flow
    if not has(widest):
        widest = np.result_type(*(list(filter(has, values)) or [np.float64]))
    rows = [
        (flag, values[case.dtype]) for flag, case in zip(flags, cases, strict=True) if np.can_cast(case.dtype, widest)
    ]
    total: Any = cast(rows[0][1], widest)
    for flag, value in rows[1:]:
        total = np.where(flag, cast(value, widest), total)
    return total


def _joined(name: str, x: Array, axis: Any) -> Array | None:
    """`x` has a row for each array that is joined."""
    rank = x.ndim - 1
    is_new_axis = name == "stack" or (rank == 1 and name in ("vstack", "column_stack"))
    if type(axis) is not int or name in ("dstack", "block") or not (rank or is_new_axis):
        return x if name == "hstack" else None
    if name in ("hstack", "column_stack"):
        axis = int(is_new_axis or rank > 1)
    axis = normal_axis(axis, rank + is_new_axis)
    x = copy(arranged(x, [*range(1, axis + 1), 0, *range(axis + 1, x.ndim)]), tuple(range(x.ndim)))
    shape = x._spec.shape
    return x if is_new_axis else reshape(x, (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]))
