"""The arrays and numbers that a jitted function reaches, as inputs of the segment that is being traced."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensorbackend.frontend.capture import Capture
from tensorbackend.frontend.leaves import Form, Leaf, lying
from tensorbackend.frontend.origins import Origin
from tensorbackend.frontend.shadows import new_shadow
from tensorbackend.frontend.text import Text
from tensorbackend.frontend.watch import Place
from tensorbackend.jit.overlap import Overlap, shared_view
from tensorbackend.jit.trace import JitTrace
from tensorbackend.program.sizes import Symbol
from tensorbackend.program.spec import Spec
from tensorbackend.runtime.backend import Backend
from tensorbackend.runtime.context import Context, choose_context
from tensorbackend.tracing.array import Array, Kind, wrap
from tensorbackend.tracing.convert import as_array, with_layout
from tensorbackend.tracing.nested import state_of
from tensorbackend.tracing.storage import Storage
from tensorbackend.tracing.symint import public
from tensorbackend.tracing.trace import Value


@dataclass
class Lessons:
    """What earlier traces of a function have shown."""

    varying: set[str] = field(default_factory=set)
    """The labels of captured numbers, shapes and texts that have changed, and so are no longer taken for constants."""
    left_outside: set[Hashable] = field(default_factory=set)
    """The calls that could not be followed, and the loops and branches that are better not compiled as such."""
    unrolled: set[Hashable] = field(default_factory=set)
    """The loops that Python could run instead, should they keep needing new traces."""
    stepped: dict[Hashable, bool] = field(default_factory=dict)
    """True for each loop that Python is to run. False for one where that failed, for the sake of its variables."""
    defers_text: bool = True
    is_turn: bool = False
    """The function is one iteration of a loop that Python runs, so that loop's variables count as arguments."""
    by_identity: bool = False
    """The function compares arrays with `is`, so a trace must check which of them are the same object."""


class Inputs(Capture):
    repeats = True
    trace: JitTrace

    def __init__(self, trace: JitTrace, backend: Any, lessons: Lessons, overlap: Overlap | None) -> None:
        super().__init__(trace)
        self.backend, self.lessons, self.overlap = backend, lessons, overlap
        self.keeps_sides = backend is None
        self.needs_current_device = False
        """This segment holds only where its arrays are on the current device."""
        self.home: Context | None = None
        """Where the caller's arrays are."""
        self.sizes: dict[Symbol, str] = {}
        """An expression for each size that an input of this segment gives."""
        self.names: dict[str, str] = {}
        """By its own name, what the user would call each size."""
        self.given: list[str] = []
        """The variables that earlier segments have left for this one."""
        self.by_identity = self.is_our_own_function = False
        self.spans: dict[int, Storage] = {}
        self._labels: Counter[str] = Counter()

    def is_varying(self, label: str) -> bool:
        lessons = self.lessons
        return self.watch.ask(
            lambda: label in lessons.varying or (lessons.is_turn and label.startswith("the variable"))
        )

    def _is_constant(self, place: Place) -> bool:
        return not (place.is_argument or place.is_result or place.is_data or self.is_varying(place.label))

    def settle_context(self) -> None:
        """Call once the arguments are read: if none was an array, the current context decides."""
        if self.trace.context is None:
            self.trace.context = context = self.watch.ask(lambda: choose_context([], self.backend))
            self.keeps_sides &= context._backend.owns(np.empty(0))

    def meet_device(self, device: Context) -> None:
        super().meet_device(device)
        storages = [x._storage for x in self.trace.arrays().values() if x._kind is Kind.ARRAY]
        for value in [*[each.value for each in storages], *[each for each in self.trace.values() if each.spec.ndim]]:
            value.side = "host"

    def keeps_to_current_device(self) -> bool:
        def ask() -> bool:
            arrays = [self.watch.value(leaf.place) for leaf in self.leaves if leaf.kind == "array"]
            return on_current_device(self.trace.context_of("device")._backend, arrays)

        self.needs_current_device |= (answer := self.watch.ask(ask))
        return answer

    def number(self, place: Place, kind: type) -> Any:
        watch, trace, number = self.watch, self.trace, self.watch.look(place)
        if self._is_constant(place):
            return watch.same_value(place, number, varying=True)
        watch.same_type(place, kind)
        if kind is int:
            symbol = trace.size_input(number)
            self.leaves.append(Leaf(place, "int", trace.recorder.inputs[-1]))
            self.sizes[symbol], self.names[symbol.name] = place.name, _short(place.label)
            return public(symbol.size, trace)
        value = trace.input(Spec(np.result_type(number)), np.array(number))
        self.leaves.append(Leaf(place, "number", value.number))
        return self.remember(wrap(value, Kind.SCALAR if isinstance(number, np.generic) else Kind.NUMBER), place)

    def text(self, place: Place) -> Any:
        if not (self.defers_text and place.is_result and self.is_varying(place.label)):
            return super().text(place)
        self.watch.same_type(place, str)
        return self.remember(new_shadow(Text(self, place)), place)

    def may_differ(self, origin: Origin) -> bool:
        return not self.by_identity and not self.cuts and origin.shadow._kind is Kind.ARRAY

    def has_twins(self) -> bool:
        """Whether one array has two shadows."""
        arrays = [id(self.watch.value(origin.place)) for origin in self.origins.values() if is_array(origin)]
        return len(set(arrays)) < len(arrays)

    def array(self, given: Place, place: Place, form: Form) -> Array:
        watch, trace = self.watch, self.trace
        if given is not place:
            self.trace.takes_our_arrays |= place.is_argument
            self.uses_own_functions |= not place.is_argument  # Plain code would answer with one of ours.
            watch.same_type(place, form.kind)
        # Arrays are told apart by label, and closures from one factory or globals of two modules may share one.
        self._labels[place.label] += 1
        if self._labels[place.label] > 1:
            place = place._replace(label=f"{place.label} ({self._labels[place.label]})")
        if self.home is None and not self.cuts:
            self.home, trace.context = watch.look(
                place, lambda x: (choose_context([x]), choose_context([x], self.backend))
            )
            trace.array_type = np.ndarray if issubclass(form.kind, np.ndarray) else form.kind
        leaf = Leaf(place, "array", layout=form.layout, is_static=self._is_constant(place))
        if leaf.is_static:
            watch.demand(place, f"{{0}}.dtype == {watch.constant(form.dtype)}", of_type=True)
            watch.demand(place, f"{{0}}.shape == {form.shape}", varying=True)
        self.leaves.append(leaf)
        window = watch.ask(lambda: self.overlap and self.overlap.windows.get(place.label))
        if window is None:
            x = with_layout(self._input(leaf, form), form.layout)
            leaf.storage, leaf.committed, x._storage.external = x._storage, x._storage.value, leaf
        else:
            x = shared_view(self._span(window.span, place), window)
        if not leaf.is_static:
            trace.from_arguments.add(x._storage.value.number)
        x._writeable = form.is_writeable
        return self.remember(x, given)

    def _input(self, leaf: Leaf, form: Form) -> Value:
        trace, place, shape = self.trace, leaf.place, []
        for axis in range(len(form.shape)) if form.layout is None else form.layout.order:
            if leaf.is_static:
                shape.append(form.shape[axis])
            else:
                shape.append((symbol := trace.new_symbol(form.shape[axis])).size)  # type: ignore[arg-type]
                self.sizes[symbol] = f"{place.name}.shape[{axis}]"
                self.names[symbol.name] = f"{_short(place.label)}.shape[{axis}]"
        example = None if self.watch.replayed is not None else lying(self.watch.value(place), form.layout)
        value = trace.input(Spec(form.element, shape), example)
        leaf.number = value.number
        return value

    def _span(self, index: int, member: Place) -> Storage:
        if index not in self.spans:
            watch, overlap = self.watch, self.overlap
            place = Place(watch.variable(), member.label)
            if watch.replayed is None and overlap is not None:
                watch.values[place.name] = overlap.spans[index]
            form = watch.look(place, Form.of)
            example = watch.values.get(place.name)
            self.spans[index] = Storage(self.trace.input(Spec(form.element, form.shape), example))
            self.leaves.append(leaf := Leaf.for_storage(place, self.spans[index]))
            leaf.kind, leaf.span = "span", index
        return self.spans[index]

    def as_given(self, expression: str, kind: Kind) -> str:
        is_wrapped = self.trace.takes_our_arrays and kind is not Kind.NUMBER
        return f"{self.watch.constant(as_array)}({expression})" if is_wrapped else expression

    def size_of(self, symbol: Symbol) -> str | None:
        return f"variables[{symbol.name!r}]" if symbol in self.trace.earlier else self.sizes.get(symbol)

    def aliases(self, changed: set[str]) -> list[list[str]]:
        """Groups of variables that must hold different objects, since some are changed or may be compared."""
        groups: dict[Any, dict[str, None]] = {}
        known = self.watch.values
        for origin in self.origins.values():
            place, state = origin.place, state_of(origin.shadow)
            is_mutable = state is not None or origin.mirror is not None or (self.compares_identity and is_array(origin))
            if is_mutable and (place.is_fixed or place.name in known):
                groups.setdefault(type(self.watch.value(place)), {})[place.name] = None
        return [
            list(names)
            for names in groups.values()
            if sum(name in known for name in names)
            and len(names) > 1
            and (self.compares_identity or changed & set(names))
        ]


def on_current_device(backend: Backend, arrays: Iterable[Any]) -> bool:
    return {backend.device_of(x) for x in arrays if backend.owns(x)} <= {backend.device(None)}


def is_array(origin: Origin) -> bool:
    return type(origin.shadow) is Array and origin.shadow._kind is Kind.ARRAY


def _short(label: str) -> str:
    for prefix in ("the argument ", "the global "):
        label = label.removeprefix(prefix)
    return f"({label})" if " " in label else label
