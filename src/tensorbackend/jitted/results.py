"""Turns what a traced call returned and changed into program outputs, and into code that builds it from them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from tensorbackend.capture.changes import assign
from tensorbackend.capture.functions import Globals
from tensorbackend.capture.objects import can_shadow, state_of
from tensorbackend.capture.origins import is_immutable
from tensorbackend.capture.shadows import DICTS
from tensorbackend.capture.watch import MISSING
from tensorbackend.jitted.inputs import Inputs
from tensorbackend.ops.views import inverse
from tensorbackend.program.sizes import Size, Symbol, symbols_of
from tensorbackend.runtime.context import owner_of_array
from tensorbackend.tracing.array import Array, Kind
from tensorbackend.tracing.convert import as_array, size_value
from tensorbackend.tracing.layout import in_order, memory_order
from tensorbackend.tracing.storage import Storage
from tensorbackend.tracing.symint import SymInt
from tensorbackend.tracing.trace import Value, refuse
from tensorbackend.tracing.views import Step


class Results:
    """The outputs of a trace, and the lines that follow the run: they take `out` and end by returning the result."""

    def __init__(self, inputs: Inputs, returned: Any) -> None:
        self._inputs, self._constant = inputs, inputs.watch.constant
        self.outputs: list[int] = []
        self.lines: list[str] = []
        self._built: dict[int, tuple[Any, str]] = {}
        self._whole: dict[int, str] = {}
        changes = inputs.changes()
        self._sharers = Counter(
            id(x._storage) for x in self._arrays_in([returned, *(change.value for change in changes)], {})
        )
        self.writes = {leaf: self._output(held.value) for leaf, held in inputs.storages.items() if held.written}
        """For each leaf that was written, the output that it is to hold."""
        self.changed = [change.name for change in changes if change.kind != "item"]
        """The names of the objects that are changed."""
        # Everything is built before anything is assigned: the values are those that the function left behind.
        values = [self._build(change.value) for change in changes]
        answer = self._build(returned)
        for change, value in zip(changes, values, strict=True):
            self.lines.append(f"{self._constant(assign)}({change.kind!r}, {change.name}, {change.key!r}, {value})")
        self.lines.append(f"return {answer}")

    def _arrays_in(self, obj: Any, seen: dict[int, Any]) -> Iterator[Array]:
        obj = self._inputs.made.get(id(obj), obj)
        if id(obj) in seen or (id(obj) in self._inputs.origins and type(obj) is not Array):
            return
        seen[id(obj)] = obj
        if type(obj) is Array:
            yield obj
        elif type(obj) is not SymInt:
            for part in _parts(obj) or ():
                yield from self._arrays_in(part, seen)

    def _output(self, value: Value) -> int:
        self.outputs.append(self._inputs.trace.adopt(value).number)
        return len(self.outputs) - 1

    def _build(self, obj: Any) -> str:
        """A name or expression for the real counterpart of `obj`. One object is built once."""
        obj = self._inputs.made.get(id(obj), obj)
        if (origin := self._inputs.origins.get(id(obj))) is not None:
            return self._constant(origin.real) if origin.place is None else origin.place.name
        if id(obj) not in self._built:
            self._built[id(obj)] = obj, ""
            expression, name = self._expression(obj), f"r{len(self.lines)}"
            self.lines.append(f"{name} = {expression}")
            self._built[id(obj)] = obj, name
        if not self._built[id(obj)][1]:
            raise refuse("cannot return a container that holds itself")
        return self._built[id(obj)][1]

    def _expression(self, obj: Any) -> str:
        kind, constant = type(obj), self._constant
        if kind is SymInt:
            return f"int(out[{self._output(as_array(obj)._value)}])"
        if kind is Array or (owner_of_array(obj) is not None and not isinstance(obj, np.generic)):
            array = self._array(x := as_array(obj) if kind is not Array else obj)
            array = array if x._writeable else f"{constant(_read_only)}({array})"
            is_wrapped = self._inputs.wraps_results and (kind is not Array or obj._kind is not Kind.NUMBER)
            return f"{constant(as_array)}({array})" if is_wrapped else array
        parts = _parts(obj)
        if parts is None:
            is_fixed = (
                obj is None or obj is MISSING or is_immutable(obj) or isinstance(obj, type | ModuleType | np.ufunc)
            )
            if not (is_fixed or (kind is FunctionType and type(obj.__globals__) is not Globals)):
                raise refuse(f"cannot return or store a {kind.__name__} from a traced function")
            return constant(obj)
        items = "".join(f"{self._build(part)}, " for part in parts)
        if isinstance(obj, tuple):
            return f"({items})" if kind is tuple else f"tuple.__new__({constant(kind)}, ({items}))"
        if kind is slice:
            return f"slice({items})"
        if kind in (list, set):
            return f"{kind.__name__}([{items}])"
        if kind in DICTS:
            empty = obj.copy()
            empty.clear()
            return f"{constant(_filled)}({constant(empty)}, ({items}))"
        return f"{constant(_instance)}({constant(kind)}, {tuple(state_of(obj))}, ({items}))"

    def _array(self, x: Array) -> str:
        storage = x._storage
        if x._kind is not Kind.ARRAY:
            element = f"out[{self._output(x._value)}]"
            return (
                f"{element}[()]"
                if x._kind is Kind.SCALAR
                else f"{'complex' if x.dtype.kind == 'c' else 'float'}({element})"
            )
        if storage.external is None and self._sharers[id(storage)] <= 1:
            # Nobody else can see the rest of its storage, so only what the view shows is computed.
            order = memory_order(x) if hasattr(self._inputs.trace.array_type, "strides") else tuple(range(x.ndim))
            array = f"out[{self._output(in_order(x, order))}]"
            return array if order == tuple(range(x.ndim)) else f"{array}.transpose({inverse(order)})"
        if not x._view:
            return self._storage(storage)
        symbols = sorted(_symbols(x._view), key=lambda symbol: symbol.name)
        sizes = "".join(f"out[{self._output(size_value(symbol.size)._value)}], " for symbol in symbols)
        return f"{self._constant(_view)}({self._storage(storage)}, {self._constant((x._view, symbols))}, ({sizes}))"

    def _storage(self, storage: Storage) -> str:
        if storage.external is not None:
            leaf = self._inputs.leaves[storage.external]
            return leaf.place.name if leaf.layout is None else f"{leaf.place.name}.transpose({leaf.layout.order})"
        if id(storage) not in self._whole:
            self._whole[id(storage)] = f"out[{self._output(storage.value)}]"
        return self._whole[id(storage)]


def _parts(obj: Any) -> list[Any] | None:
    """What a container or a plain object holds; None for anything else."""
    kind = type(obj)
    if kind in (list, tuple, set) or (isinstance(obj, tuple) and hasattr(kind, "_fields")):
        return list(obj)
    if kind is slice:
        return [obj.start, obj.stop, obj.step]
    if kind in DICTS:
        return [part for pair in obj.items() for part in pair]
    is_plain = kind is not object and not isinstance(obj, type | ModuleType) and not hasattr(kind, "_member_map_")
    return list(state_of(obj).values()) if is_plain and can_shadow(obj) else None


def _instance(kind: Any, names: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    obj = object.__new__(kind) if kind.__base__ is object and kind.__module__ != "types" else kind.__new__(kind)
    for name, value in zip(names, values, strict=True):
        object.__setattr__(obj, name, value)
    return obj


def _read_only(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        array = array.view()
        array.flags.writeable = False
    return array


def _filled(empty: Any, entries: tuple[Any, ...]) -> Any:
    mapping = empty.copy()
    mapping.update(zip(entries[::2], entries[1::2], strict=True))
    return mapping


def _symbols(view: tuple[Step, ...]) -> frozenset[Symbol]:
    fields = [value if type(value) is tuple else (value,) for step in view for value in vars(step).values()]
    return symbols_of(item for field in fields for item in field if type(item) is Size)


def _view(base: Any, plan: tuple[tuple[Step, ...], list[Symbol]], values: tuple[Any, ...]) -> Any:
    sizes = dict(zip(plan[1], map(int, values), strict=True))
    for step in plan[0]:
        base = step.of_array(base, sizes)
    return base
