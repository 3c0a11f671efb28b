"""The arrays and numbers that a jitted function reaches, as inputs of its program."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tensorbackend.capture.shadows import Capture, Origin
from tensorbackend.capture.snapshots import Snapshot
from tensorbackend.capture.watch import Place
from tensorbackend.jitted.overlap import Overlap, shared_view, shares_memory
from tensorbackend.ops.checks import Check
from tensorbackend.ops.creation import Constant
from tensorbackend.program.op import Op
from tensorbackend.program.payload import symbols_in
from tensorbackend.program.spec import Spec
from tensorbackend.runtime.context import Context, choose_context, owner_of_array
from tensorbackend.tracing.array import Array, Kind, wrap
from tensorbackend.tracing.convert import with_layout
from tensorbackend.tracing.storage import Layout, Storage, layout_of
from tensorbackend.tracing.symint import public
from tensorbackend.tracing.trace import Trace, Value, refuse

# Past these, running the function itself is better than unrolling it.
_MOST_NODES = 150_000
_MOST_SCALAR_NODES = 15_000
_MOST_CHECKS = 2_000


@dataclass(eq=False)
class Leaf:
    """One input of the program, and where each call finds it."""

    place: Place
    kind: Literal["array", "number", "int", "span"]
    """A span is the memory that several arrays share."""
    number: int
    """Its value in the program; -1 for an array that is read through a span."""
    dtype: Any = None
    ndim: int = 0
    layout: Layout | None = None
    is_host: bool = True
    is_static: bool = False
    """The watch already demands its dtype and shape."""


def is_array(origin: Origin) -> bool:
    return type(origin.shadow) is Array and origin.shadow._kind is Kind.ARRAY


class JitTrace(Trace):
    def __init__(self) -> None:
        super().__init__()
        self.steady: set[int] = set()
        """The inputs that are captured rather than passed, and have not been seen to change."""
        self.array_type = np.ndarray
        self._scalar_nodes = self._check_nodes = 0
        self.failure: Exception | None = None
        """What the example data raised. If the function goes on, it has taken a decision that nothing checks."""
        self._given: list[Value] = []

    def input(self, spec: Spec, example: Any = None) -> Value:
        self._given.append(value := super().input(spec, example))
        return value

    def note_example(self, value: Value) -> None:
        self._given.append(value)

    def release(self) -> None:
        """Let go of the examples, and of all that was computed from them."""
        for value in self._given:
            value.data = value.source = None
        self._given, self._unrun_checks, self.refusal = [], [], None
        self._size_sources.clear()
        self.memo.clear()
        self.doubts.clear()

    def record(self, op: Op, operands: Sequence[Value], *, merge: bool = True) -> Any:
        before = len(self.recorder.nodes)
        results = super().record(op, operands, merge=merge)
        if len(self.recorder.nodes) > before:
            self._scalar_nodes += type(results) is Value and not results.spec.shape and type(op) is not Constant
            self._check_nodes += isinstance(op, Check)
            if before > _MOST_NODES or self._scalar_nodes > _MOST_SCALAR_NODES or self._check_nodes > _MOST_CHECKS:
                raise refuse("this loop is too long to unroll. Write it with whole arrays, or with scan")
        return results

    def _compute(self, source: Any, operands: list[Any], context: Context) -> list[Any]:
        try:
            return super()._compute(source, operands, context)
        except Exception as error:
            self.failure = self.failure or error
            raise

    def is_steady(self, value: Value) -> bool:
        needed = {value.number}
        for node in reversed(self.recorder.nodes):
            if not needed.isdisjoint(node.results):
                if node.op.effects or any(symbol.from_data for symbol in symbols_in(node.op)):
                    return False
                needed.update(node.operands)
        return needed.intersection(self.recorder.inputs) <= self.steady

    def capture(self, array: Any) -> Value:
        # It reached us through code that we could not rebuild, so we do not know where to find it again.
        self.capture_of_python.watch.same_contents(array)
        return super().capture(array)


class Inputs(Capture):
    """Makes inputs of arguments and captured arrays.

    A captured number, or a captured array's shape, is a constant unless its label is in `varying`.
    """

    trace: JitTrace

    def __init__(self, backend: Any, varying: Collection[str], overlap: Overlap | None) -> None:
        super().__init__(JitTrace(), reused=True)
        self.leaves: list[Leaf] = []
        self.examples: list[Any] = []
        self.storages: dict[int, Storage] = {}
        """By position in `leaves`."""
        self.wraps_results = False
        """An argument was one of our own eager arrays, so the results are too."""
        self.overlap = overlap
        self._backend, self._varying = backend, varying
        self._spans: dict[int, Storage] = {}
        self._snapshots: list[Snapshot] = []
        self._labels: Counter[str] = Counter()

    def keep(self, take: Callable[[str, Any], Snapshot], label: str, obj: Any) -> None:
        self._snapshots.append(take(label, obj))

    def undo_changes(self) -> list[str]:
        """Put back what the traced code changed for real, and give the labels of those objects."""
        kept, self._snapshots = self._snapshots, []
        return [snapshot.label for snapshot in reversed(kept) if snapshot.undo()]

    def changed_behind_pins(self) -> str | None:
        """Something whose shadow was changed, while code that has no shadows may have read the real one."""
        for change in self.changes():
            if (id(change.target), change.key if change.kind == "item" else None) in self.pinned:
                return f"a {type(change.target).__name__}" if change.key in (None, "cell_contents") else change.key
        for leaf, storage in self.storages.items():
            if storage.written and any(shares_memory(self.examples[leaf], x) for x in self.watch.compared_arrays()):
                return self.leaves[leaf].place.label
        return None

    def has_twins(self) -> bool:
        """Whether one array has two shadows."""
        arrays = [id(origin.real) for origin in self.origins.values() if is_array(origin)]
        return len(set(arrays)) < len(arrays)

    def release(self) -> None:
        assert isinstance(self.trace, JitTrace)
        self.trace.release()
        self.examples, self.storages, self._spans, self.overlap = [], {}, {}, None
        super().release()

    def settle_context(self) -> None:
        """Call once the arguments are read: if none was an array, the current context decides."""
        self.trace.context = self.trace.context or choose_context([], self._backend)

    def number(self, number: Any, place: Place) -> Any:
        if not place.is_argument and place.label not in self._varying:
            self.watch.same_value(place, number, varying=True)
            return number
        self.watch.same_type(place, number)
        if type(number) is int:
            symbol = self.trace.size_input(number)
            self._add(Leaf(place, "int", self.trace.recorder.inputs[-1]), number)
            return public(symbol.size, self.trace)
        value = self.trace.input(Spec(np.result_type(number)), np.array(number))
        self._add(Leaf(place, "number", value.number), number)
        return self.remember(wrap(value, Kind.SCALAR if isinstance(number, np.generic) else Kind.NUMBER), number, place)

    def array(self, array: Any, place: Place) -> Array:
        watch, given, real = self.watch, place, array
        if self.compares_identity and (known := self._shadows.get(id(array))) is not None and known.place is not None:
            watch.demand(place, f"{{0}} is {known.place.name}")
            return known.shadow
        watch.same_type(place, array)
        if type(array) is Array:
            self.wraps_results |= place.is_argument
            array, place = array._concrete(), watch.part(place, "._concrete()", place.label)
            watch.same_type(place, array)
        # Arrays are told apart by label, and closures from one factory or globals of two modules may share one.
        self._labels[place.label] += 1
        if self._labels[place.label] > 1:
            place = place._replace(label=f"{place.label} ({self._labels[place.label]})")
        if not any(leaf.kind == "array" for leaf in self.leaves):
            self.trace.context = choose_context([array], self._backend)
            self.trace.array_type = np.ndarray if isinstance(array, np.ndarray) else type(array)
        is_static = not place.is_argument and place.label not in self._varying
        if is_static:
            watch.demand(place, f"{{0}}.dtype == {watch.constant(array.dtype)}", of_type=True)
            watch.demand(place, f"{{0}}.shape == {tuple(array.shape)}", varying=True)
        leaf = Leaf(
            place, "array", -1, array.dtype, array.ndim, layout_of(array), isinstance(array, np.ndarray), is_static
        )
        self._add(leaf, array)
        if self.overlap is not None and place.label in self.overlap.windows:
            x = self._in_span(place, array)
        else:
            x = with_layout(self._input(leaf, array), leaf.layout)
            self._own(x._storage)
        x._writeable = getattr(getattr(array, "flags", None), "writeable", True)
        return self.remember(x, real, given)

    def _input(self, leaf: Leaf, array: Any) -> Value:
        lying = array if leaf.layout is None else array.transpose(leaf.layout.order)
        owner = owner_of_array(array)
        dtype = array.dtype if isinstance(array.dtype, np.dtype) else choose_context([array], owner)._xp.dtype_of(array)
        shape = [length if leaf.is_static else self.trace.new_symbol(length).size for length in lying.shape]
        value = self.trace.input(Spec(dtype, shape), lying)
        leaf.number = value.number
        if leaf.is_static:
            self.trace.steady.add(value.number)
        return value

    def _in_span(self, place: Place, array: Any) -> Array:
        assert self.overlap is not None
        window = self.overlap.windows[place.label]
        if window.span not in self._spans:
            span = self.overlap.spans[window.span]
            value = self.trace.input(Spec(span.dtype, span.shape), span)
            self._add(Leaf(Place(f"spans[{window.span}]", place.label), "span", value.number), span)
            self._spans[window.span] = self._own(Storage(value))
        return shared_view(self._spans[window.span], window)

    def _add(self, leaf: Leaf, example: Any) -> None:
        self.leaves.append(leaf)
        self.examples.append(example)

    def _own(self, storage: Storage) -> Storage:
        """Mark `storage` as the memory of the latest leaf."""
        storage.external = len(self.leaves) - 1
        self.storages[storage.external] = storage
        return storage

    def arrays(self) -> Mapping[str, Any]:
        """The example of each array, by label."""
        pairs = zip(self.leaves, self.examples, strict=True)
        return {leaf.place.label: example for leaf, example in pairs if leaf.kind == "array"}
