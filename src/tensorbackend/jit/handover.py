"""What becomes of traced values at an outside call: inputs of the next segment, or real objects for plain Python."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from types import CodeType
from typing import Any

import numpy as np

from tensorbackend.compiler.numbers import host_values
from tensorbackend.frontend import calls
from tensorbackend.frontend.control.listing import shared, side_for
from tensorbackend.frontend.leaves import Leaf
from tensorbackend.frontend.origins import is_shared
from tensorbackend.frontend.plain import Plain
from tensorbackend.frontend.results import Results, read_only, symbols_of_view, viewed
from tensorbackend.frontend.watch import Place
from tensorbackend.jit.inputs import Inputs, Lessons
from tensorbackend.jit.overlap import Overlap
from tensorbackend.jit.segment import Ending
from tensorbackend.jit.trace import JitTrace
from tensorbackend.ops.transfer import Side
from tensorbackend.program.sizes import evaluate
from tensorbackend.runtime.context import choose_context
from tensorbackend.tracing.array import Array, Kind
from tensorbackend.tracing.convert import as_array
from tensorbackend.tracing.storage import Storage
from tensorbackend.tracing.trace import CURRENT
from tensorbackend.transforms.derivatives import Derivative

LOOP = "a loop"
"""The name of the pause that follows a compiled loop, in which nothing is called."""
_TRANSPARENT = ("tensorbackend.frontend", "tensorbackend.jit", "tensorbackend.transforms.mapping")
"""Modules whose code works on real arrays as on traced ones, so Python may take over beneath their frames."""
_RELAYS = (Array.__getattr__.__code__, Derivative.__call__.__code__)
"""So may it beneath these functions, which only return what they are given."""
_NEED_TRACED = frozenset(
    ["_as_it_is", "as_array", "joined", "narrowed", "_append", "_store", "item_at", "_from_table"]
    + [f"tensorbackend.frontend.control.{name}" for name in ("cases", "listing", "merging", "patterns", "stacks")]
)
"""The exceptions: functions and modules of the front end that need their operands to stay traced."""


class Handover(Inputs):
    _start: CodeType
    """The code of the frame that calls the user's function."""

    def __init__(self, trace: JitTrace, backend: Any, lessons: Lessons, overlap: Overlap | None) -> None:
        super().__init__(trace, backend, lessons, overlap)
        self._carried: dict[int, Leaf] = {}
        """By their numbers, the values that were handed to this segment apart from any memory."""
        self._is_cutting = False
        self._keeps_values = False
        """A derivative or a loop is being traced, which knows values by their numbers."""

    def at_home(self, expression: str) -> str:
        if not self._is_cutting or not self.is_away:
            return expression
        return f"{self.watch.constant(self._home().asarray)}({expression})"

    def where_it_belongs(self, expression: str, x: Array) -> str:
        if not self.is_away:
            return super().where_it_belongs(expression, x)
        return f"{self.watch.constant(self._home().asarray)}({expression})"

    def _home(self) -> Any:
        return self.home or choose_context([np.empty(0)])

    def _made_real(self, storage: Storage, data: Any) -> Any:
        """A copy of `data`, where plain code would have that memory."""
        if self.trace.sides is None:
            return self._home().asarray(data).copy()
        context = self.trace.context_of(side_for(storage) if storage.value.spec.ndim else storage.value.side or "host")
        return (data if context._backend.owns(data) else context.asarray(data)).copy()

    def has_pending(self) -> bool:
        # A savepoint holds all that is alive, which would then have to be on the loop's side.
        def is_mixed() -> bool:
            storages = [x._storage for x in self.trace.arrays().values() if x.ndim]
            has_own = any(each.external is None and each.value.varies for each in storages)
            return has_own and len({each.value.side or "device" for each in storages}) > 1

        return super().has_pending() or (self.trace.sides is not None and self.watch.ask(is_mixed))

    @property
    def is_away(self) -> bool:
        context = self.trace.context
        return self.trace.sides is None and context is not None and context._backend is not self._home()._backend

    def _hand_over(self, results: Results, call: calls.Call, arguments: str) -> tuple[Ending, list[Leaf], list[Any]]:
        """End a segment. Whatever Python still holds becomes real, and an input of the next.

        Gives how it ends, its inputs, and the sizes that it has given values to.
        """
        trace, watch = self.trace, self.watch
        for position in watch.ask(self._texts_in_use):
            results.build(self.texts[position])
        self.texts = []
        alive = watch.ask(lambda: list(trace.arrays()))
        if not self._keeps_values:
            self._make_real(results, alive, is_seen=call.name != LOOP)
        trace.keep_arrays(alive)
        symbols = [*self.sizes, *(symbol for node in trace.recorder.nodes for symbol, _, _ in node.binds)]
        sizes = [f"variables[{symbol.name!r}] = {results.size(symbol.size)}" for symbol in symbols]
        lines = [*results.lines(), *self.prepare_mirrors(), f"call = {arguments}"]
        trace.guard_view_guesses()
        outputs, sides = [value.number for value in results.outputs], results.sides
        results.outputs.clear()
        self.spans.clear()

        before = self.leaves
        memories = [leaf for leaf in before + results.leaves if leaf.storage is not None]
        self.leaves = list(map(self._read_again, self.prune(memories)))
        for leaf in memories:
            leaf.storage = leaf.committed = None
        trace.drop_examples()
        lines = [*self._carry(before, outputs, sides, is_seen=call.name != LOOP), *lines]

        kept, old = self.variables(self.leaves), self.given
        lines += [f"del variables[{name!r}]" for name in old if name not in kept]
        lines += [*sizes, *(f"variables[{name!r}] = {name}" for name in kept if name not in old)]
        return Ending(outputs, results.writes, lines, via=call.via, sides=sides), before, symbols

    def _texts_in_use(self) -> list[int]:
        """Their positions. The others are dropped from the last, since a text holds the earlier ones it is made of."""
        for position in reversed(range(len(self.texts))):
            if not is_shared(self.texts, position):
                self.texts[position] = None
        return [position for position, text in enumerate(self.texts) if text is not None]

    def _make_real(self, results: Results, positions: list[int], *, is_seen: bool) -> None:
        """Later segments can then write to those arrays in place. `is_seen` says that foreign code runs next."""
        for x in map(self.trace.arrays().__getitem__, positions):
            if x._kind is Kind.ARRAY and x._storage.value.varies and x._storage.value.trace is self.trace:
                (results.true_memory if is_seen else results.memory)(x._storage, "an array that the function made")

    def _read_again(self, old: Leaf) -> Leaf:
        """The outside call may change any memory, but must leave alone what has a derivative."""
        trace, storage = self.trace, old.storage
        assert storage is not None
        value = trace.input(storage.value.spec)
        value.side = storage.value.side
        if storage.value.number in trace.from_arguments:
            trace.from_arguments.add(value.number)
        if not (storage.value.has_derivative and self._keeps_values):
            storage.value, storage.written = value, False
        # Labels tell arrays apart.
        label = old.place.label if old.is_carried or old.place.is_argument else f"{old.place.label} ({old.place.name})"
        new = Leaf.for_storage(old.place._replace(label=label), storage, old.layout)
        new.number, new.is_carried, new.is_own = value.number, True, old.is_own
        return new

    def _carry(self, before: list[Leaf], outputs: list[int], sides: list[Side], *, is_seen: bool) -> list[str]:
        """Make inputs of the values that are held apart from any memory: numbers, and what a derivative will need."""
        trace, lines = self.trace, []
        own = {leaf.number for leaf in self.leaves}
        numbers = self.watch.ask(lambda: sorted({v.number for v in trace.values() if v.trace is trace} - own))
        known = {leaf.number: leaf for leaf in before if leaf.kind == "number" or leaf.number in self._carried}
        self._carried = {}
        if trace.sides is not None:
            self._leave_numbers_on_host(before, numbers)
            for number in self._fetch_numbers() if is_seen else ():
                known.pop(number, None)
        on_device = {value.number for value in trace.values() if value.trace is trace and value.side == "device"}
        for number in numbers:
            if (leaf := known.get(number)) is None:
                place = Place(name := self.watch.variable(), f"a value that the function made ({name})")
                lines.append(f"{name} = out[{len(outputs)}]")
                outputs.append(number)
                sides.append("device" if number in on_device else "host")
                leaf = Leaf(place, "array", number)
            leaf.is_carried = True
            self._carried[number] = leaf
            self.leaves.append(leaf)
        needed = own.union(numbers)
        trace.keep_values([value for value in trace.values() if value.number in needed or value.trace is not trace])
        return lines

    def _leave_numbers_on_host(self, leaves: list[Leaf], carried: list[int]) -> None:
        """A loop on the device leaves there only the numbers that have come from its arrays."""
        values = [x for x in self.trace.values() if x.trace is self.trace and not x.spec.ndim]
        free = {x.number for x in values if x.side != "device"}
        given = tuple([leaf.number for leaf in leaves if leaf.kind == "number" or leaf.number in free])
        found = host_values(replace(self.trace.recorder.freeze(()), _inputs=given), range(len(given)))
        for x in values:
            if x.side == "device" and x.number in found and x.number in carried:
                x.side = None

    def _fetch_numbers(self) -> list[int]:
        """Gives the Python numbers that were on the device, and are now to be on the host.

        Plain code has waited for them, so what comes next may use the arrays that they came from on another stream.
        """

        def find() -> list[int]:
            values = [x._storage.value for x in self.trace.arrays().values() if x._kind is Kind.NUMBER]
            on_device = [x for x in values if x.trace is self.trace and x.side == "device"]
            return sorted({x.number for x in on_device if not x.has_derivative})

        numbers = self.watch.ask(find)
        for x in self.trace.values():
            if x.trace is self.trace and x.number in numbers:
                x.side = None
        return numbers

    def _can_go_on_plainly(self, frame: Any) -> bool:
        """Whether nothing of ours is at work on traced arrays, on the stack from the function's call to `frame`."""
        while frame.f_code is not self._start:
            module = frame.f_globals.get("__name__", "")
            is_ours = module.startswith("tensorbackend.") and not hasattr(frame.f_globals, "is_users")
            is_transparent = module.startswith(_TRANSPARENT) or frame.f_code in _RELAYS
            if is_ours and (not is_transparent or not _NEED_TRACED.isdisjoint((module, frame.f_code.co_name))):
                return False
            frame = frame.f_back
        return not self.is_differentiating

    def _go_on_plainly(self, error: BaseException | None, memories: dict[Storage, Any] | None = None) -> None:
        """`memories` has the real one of each storage, unless the trace is at the start of a segment."""
        trace, arrays = self.trace, self.trace.arrays().values()
        if memories is None:
            memories = {}
            for storage in [x._storage for x in arrays if x._storage.value.trace is trace]:
                if (data := storage.value.data) is not None:  # Otherwise nothing but a cycle holds it.
                    memories[storage] = data if storage.external else self._made_real(storage, data)
        for link in [link for each in reversed(list((CURRENT.get() or trace).around())) for link in each.links]:
            ours, other, condition = link.storage(), link.other(), memories.get(link.condition._storage)
            if link.view is not None and ours in memories and other in memories and condition:
                memories[ours] = viewed(memories[other], link.view, trace.sizes)
        listed: dict[Any, dict[int, Any]] = {}
        for storage in sorted(memories, key=lambda storage: storage.external is None or storage.external.is_own):
            if storage.ticket is not None and (ticket := memories.get(storage.ticket[1]._storage)) is not None:
                memories[storage] = shared(listed.setdefault(storage.ticket[0], {}), ticket, memories[storage])
        known = trace.sizes.keys()
        reals: list[tuple[Any, Any]] = []
        for x in arrays:
            if x._storage in memories and symbols_of_view(x._view) <= known:
                with suppress(ValueError):  # A variable may have held this view, but does not, and it does not fit.
                    reals.append((x, self._real_array(x, memories)))
        reals += [
            (x, evaluate(x._extent, trace.sizes)) for x in trace.symbolic_ints().values() if x._extent.symbols <= known
        ]
        (changes := _Changes(self, is_last=False)).commit_objects()
        CURRENT.set(None)
        trace.open = False
        trace.keep_arrays([])
        wraps = self.trace.takes_our_arrays
        replaced = [(x, as_array(real) if wraps and hasattr(real, "shape") else real) for x, real in reals]
        bases = {id(x): real for x, real in replaced}
        replaced += [(each, each._for(bases[id(each.base)])) for each in trace.accessors() if id(each.base) in bases]
        Plain(self, error, replaced, changes.stores, listed)
        self.leaves = []

    def _real_array(self, x: Array, memories: dict[Storage, Any]) -> Any:
        if (origin := self.origins.get(id(x))) is not None:
            return self.watch.value(origin.place)
        real = viewed(memories[x._storage], x._view, self.trace.sizes)
        if x._kind is Kind.ARRAY:
            return real if x._writeable else read_only(real)
        return real[()] if x._kind is Kind.SCALAR else real.item()


class _Changes(Results):
    """What the function has assigned to outside objects, to be stored at once rather than by generated code."""

    def __init__(self, capture: Any, *, is_last: bool) -> None:
        super().__init__(capture, is_last=is_last)
        self.stores: list[tuple[Place, Callable[..., Any], tuple[Any, ...]]] = []

    def store(self, place: Place, function: Callable[..., Any], *args: Any) -> None:
        self.stores.append((place, function, args))

    def _can_store(self, place: Place, values: list[Any]) -> bool:
        return True
