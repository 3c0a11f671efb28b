"""Turns what traced code returns, stores and hands outside into outputs of the program, and code that rebuilds it."""

from __future__ import annotations

import copy
import operator
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from types import BuiltinMethodType, CellType, CoroutineType, MethodType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorbackend.frontend import mirrors, trust
from tensorbackend.frontend.calls import Call, ShownArray, called
from tensorbackend.frontend.containers import List, view_of
from tensorbackend.frontend.control.listing import Listing, listing_of, shared, side_for
from tensorbackend.frontend.devices import ArrayDevice
from tensorbackend.frontend.functions import builtins_of, members_of, push_settings, real_function
from tensorbackend.frontend.leaves import Leaf, is_native_array
from tensorbackend.frontend.libraries import StandIn
from tensorbackend.frontend.objects import is_record
from tensorbackend.frontend.scipy_code import Frozen
from tensorbackend.frontend.shadows import assigned_to, real_method, replace_state
from tensorbackend.frontend.text import Text
from tensorbackend.frontend.watch import MISSING, Place
from tensorbackend.ops.transfer import Side
from tensorbackend.ops.views import inverse
from tensorbackend.program.sizes import Size, Symbol, evaluate, symbols_of
from tensorbackend.program.source import as_tuple
from tensorbackend.tracing import nested
from tensorbackend.tracing.array import Array, Kind
from tensorbackend.tracing.convert import size_value
from tensorbackend.tracing.layout import in_order, memory_order
from tensorbackend.tracing.nested import is_undecided, state_of
from tensorbackend.tracing.storage import Storage
from tensorbackend.tracing.symint import SymInt
from tensorbackend.tracing.trace import Value, refuse
from tensorbackend.tracing.views import ViewStep

if TYPE_CHECKING:
    from tensorbackend.frontend.capture import Capture


class Results:
    """The outputs of a segment, and the lines that follow its run, which gave `out`.

    If the function goes on afterwards, whatever is built for real is from then on an object from outside.
    """

    def __init__(self, capture: Capture, *, is_last: bool) -> None:
        self.capture, self.is_last = capture, is_last
        self.constant = capture.watch.constant
        self.outputs: list[Value] = []
        self.sides: list[Side] = []
        """Where each of them is wanted, if the trace keeps sides apart."""
        self.writes: dict[Leaf, int] = {}
        """For each leaf that was written, the output that it is to hold."""
        self.changed: set[str] = set()
        """The variables of the objects that are changed."""
        self.leaves: list[Leaf] = []
        """The memory that traced code made and that is real from now on."""
        self._builds: list[str] = []
        self._actions: list[str] = []
        self._built: dict[int, tuple[Any, str]] = {}
        self._arrays: list[tuple[int, Place, Array]] = []
        self._may_not_fit: set[int] = set()
        """The positions of the views that may lie outside their arrays."""
        self._originals: dict[Storage, list[str]] = defaultdict(list)
        """The caller's arrays that a storage may be, if they are not simply their memory."""
        self._listings: set[Listing] = set()
        self._memory: list[str] = []
        self._whole: dict[Storage, str] = {}

    def commit(self) -> None:
        """Have everything done that has been put off."""
        capture = self.capture
        for leaf in capture.leaves:
            if leaf.storage and (value := leaf.storage.value) is not leaf.committed and capture.has_data(value):
                self.writes[leaf] = self.output(value, side_for(leaf.storage))
        self.commit_objects()
        self._actions += [f"{self.constant(call.via)}{self.arguments(call)}" for call in capture.deferred]
        capture.deferred.clear()

    def commit_objects(self) -> None:
        capture = self.capture
        capture.members.clear()
        for origin in list(capture.origins.values()):
            if origin.mirror is not None:
                if self._can_store(origin.place, mirrors.contents(origin.shadow)):
                    origin.mirror.push(self)
            elif origin.settings is not None:
                push_settings(origin.shadow, origin.settings, origin.place, self)
            elif (state := state_of(origin.shadow)) and self._can_store(origin.place, state.pending(origin.shadow)):
                state.commit(origin.shadow, self)

    @property
    def changes_nothing_outside(self) -> bool:
        return not self._actions and all(leaf.is_own for leaf in self.writes)

    def _can_store(self, place: Place, values: list[Any]) -> bool:
        if not values or all(map(self.capture.can_call_with, nested.leaves(values, opens=False))):
            return True
        if self.is_last and not self.capture.is_pure:
            raise refuse(
                f"a value from the body of a scan, while_loop or cond is stored in {place.label}, but a body is traced "
                "once for all turns. Return the value from the body instead"
            )
        return False

    def store(self, place: Place, function: Callable[..., Any], *args: Any) -> None:
        """Call `function` on the object at `place`."""
        self._actions.append(f"{self.constant(function)}({', '.join([place.name, *map(self.build, args)])})")
        self.changed.add(place.name)

    def update(self, place: Place, before: list[Any], after: list[Any]) -> None:
        """Change the list at `place` in as few slots as will do. Other threads may own the rest."""
        if len(after) < len(before):
            self.store(place, operator.delitem, slice(len(after), len(before)))
        for index, (old, new) in enumerate(zip(before, after, strict=False)):
            if new is not old:
                self.store(place, operator.setitem, index, new)
        for item in after[len(before) :]:
            self.store(place, list.append, item)

    def arguments(self, call: Call) -> str:
        """An expression for what `call.via` takes."""
        keywords = ", ".join(f"{self.constant(name)}: {self.build(value)}" for name, value in call.kwargs.items())
        return f"({self.build(call.function)}, {as_tuple(map(self.build, call.args))}, {{{keywords}}})"

    def lines(self) -> list[str]:
        """Call once, when all has been built. Everything is built before anything is changed."""
        sharers = Counter(x._storage for _, _, x in self._arrays)
        for position, place, x in self._arrays:
            is_alone = self.is_last and sharers[x._storage] == 1 and position not in self._may_not_fit
            expression = self._array(x, is_alone=is_alone and x._storage not in self._whole)
            if originals := self._originals.get(x._storage):
                expression = f"{self.constant(_original_of)}({expression}, {as_tuple(originals)})"
            if not x._writeable and x._kind is Kind.ARRAY:
                expression = f"{self.constant(read_only)}({expression})"
            expression = self.capture.as_given(expression, x._kind)
            if position in self._may_not_fit:
                expression = f"{self.constant(_if_it_fits)}(lambda: {expression})"
            self._builds[position] = f"{place.name} = {expression}"
        self._arrays, self._built, self._whole = [], {}, {}
        return [*self._memory, *self._builds, *self._actions]

    def output(self, value: Value, usually: Side = "host") -> int:
        """`usually` is for a value that has no side."""
        self.sides.append(value.side or usually)
        self.outputs.append(self.capture.trace.adopt(value))
        return len(self.outputs) - 1

    def number(self, value: Value) -> str:
        """An expression for a value that Python reads. The host may have it without asking the device."""
        position = self.output(value)
        self.sides[position] = "host"
        return f"out[{position}]"

    def size(self, extent: Size | int) -> str:
        """An expression for its value."""
        if not isinstance(extent, Size):
            return f"{extent:d}"
        if type(extent.atom) is not Symbol:
            return f"{self.constant(evaluate)}({self.constant(extent)}, {self._sizes(extent.symbols)})"
        return self.capture.size_of(extent.atom) or f"int({self.number(size_value(extent)._value)})"

    def _sizes(self, symbols: Iterable[Symbol]) -> str:
        return f"{{{', '.join(f'{self.constant(s)}: {self.size(s.size)}' for s in sorted(symbols, key=_name))}}}"

    def memory(self, storage: Storage, label: str) -> str:
        """An expression for all of `storage`, with its axes in the order in which they lie."""
        # What was made real only for a pause is a result like any other, and those stay on a named backend.
        is_result = self.is_last and storage.external is not None and storage.external.is_own and self.capture.is_away
        if storage.external is not None and not is_result:
            return str(storage.external.lying)
        if storage not in self._whole:
            place = Place(self.capture.watch.variable(), label)
            output = self.output(storage.value, side_for(storage))
            self._memory.append(f"{place.name} = {self.capture.at_home(f'out[{output}]')}")
            self._whole[storage] = place.name
            if not self.is_last:
                self.leaves.append(leaf := Leaf.for_storage(place, storage))
                leaf.is_own = True
        return self._whole[storage]

    def true_memory(self, storage: Storage, label: str) -> str:
        """As `memory`, for what is seen from outside. If a loop has left it in another array's memory, it is that."""
        name, trace = self.memory(storage, label), self.capture.trace
        links = [link for link in storage.links(trace) if link.storage() is storage and link.view is not None]
        trace.links[:] = [link for link in trace.links if not any(link is each for each in links)]
        for link in links:
            self._originals[storage] += [self.build(x) for x in link.kept or () if type(x) is Array and x._view]
            other = self._viewed(self.true_memory(link.other(), label), link.view)  # type: ignore[arg-type]
            self._memory.append(f"{name} = {other} if {self.number(link.condition._value)} else {name}")
            if not self.is_last:
                storage.external.is_own = False
                self._memory.append(f"variables[{name!r}] = {name}")
        return name

    def known(self, listing: Listing) -> str:
        """An expression for the real arrays that are in a growing list, by their tickets. Like ones become one."""
        if id(listing) not in self._built:
            known = self.capture.watch.variable()
            self._built[id(listing)] = listing, known
            self._memory.append(f"{known} = {{}}")
            for storage in listing.storages():
                name, ticket = self.true_memory(storage, "an array that the function made"), listing.ticket_of(storage)
                first = f"{self.constant(shared)}({known}, {self.number(ticket)}, {name})"
                is_own = storage.external is None or storage.external.is_own
                self._memory.append(f"{name} = {first}" if is_own else first)
                if not self.is_last:
                    self._memory += [f"variables[{name!r}] = {name}"] * is_own
                    storage.external.is_own, storage.unwritable, storage.ticket = False, None, None
        return self._built[id(listing)][1]

    def _build_lists(self, listing: Listing) -> None:
        if listing not in self._listings:
            self._listings.add(listing)
            for shadow in listing.lists():
                self.build(shadow)

    def one_of(self, obj: Any) -> str:
        """As `build`, for what is there only if some condition holds. A view that is not may lie outside its array."""
        first, built = len(self._arrays), self.build(obj)
        self._may_not_fit.update([position for position, _, x in self._arrays[first:] if x._view])
        return built

    def _viewed(self, memory: str, view: tuple[ViewStep, ...]) -> str:
        if not view:
            return memory
        return f"{self.constant(viewed)}({memory}, {self.constant(view)}, {self._sizes(symbols_of_view(view))})"

    def build(self, obj: Any) -> str:
        """A name for the real counterpart of `obj`. One object is built once."""
        capture, kind = self.capture, type(obj)
        if (origin := capture.origins.get(id(obj))) is not None:
            return origin.place.name
        if id(obj) in self._built:
            return self._built[id(obj)][1]
        if kind is ShownArray:
            is_unchanged = obj.array._storage.value is obj.held and obj.array._storage.external and not self.writes
            return self.build(obj.array) if is_unchanged else self._new_array(obj.copy, is_kept=False)
        if kind is StandIn:
            return self.constant(obj.real)
        if kind is ArrayDevice:
            return self._let(obj, f"{self.build(obj.array)}.device")
        if kind is SymInt:
            return self._let(obj, self.size(obj._extent))
        if kind is Array:
            return self._new_array(obj)
        if is_undecided(obj):
            return self._let(obj, state_of(obj).real_one(self))
        if (state := state_of(obj)) is not None:
            return self._made(obj, state)
        if obj is MISSING or capture.is_constant(obj):
            return self.constant(obj)
        if (parts := nested.parts_of(obj)) is not None or kind is CellType:
            return self._container(obj, parts)
        if kind is frozenset:
            return self._let(obj, f"frozenset({self.build(tuple(obj))})")
        if (view := view_of(obj)) is not None:
            return self._let(obj, f"{self.build(view[0])}.{view[1]}()")
        if kind is CoroutineType and capture.repeats:
            obj.close()  # It will be made again, and this one would warn that it was never awaited.
        if (expression := self._callable(obj)) is not None:
            return self._let(obj, expression)
        if self.is_last and capture.repeats and is_native_array(obj) and _holds_only_values(obj):
            return self._let(obj, f"{self.constant(copy.deepcopy)}({self.constant(copy.deepcopy(obj))})")
        if is_record(kind) and (kind is SimpleNamespace or is_dataclass(kind) or self._is_plain(kind)):
            return self._record(obj)
        capture.not_repeatable(f"cannot return a {kind.__name__} from a traced function, store it or hand it on")
        return self.constant(obj)

    def _is_plain(self, kind: type) -> bool:
        return (self.is_last and self.capture.repeats) or not self.capture.is_library(kind.__module__)

    def _let(self, obj: Any, expression: str) -> str:
        name = self.capture.watch.variable()
        self._builds.append(f"{name} = {expression}")
        self._built[id(obj)] = obj, name
        return name

    def _escaped(self, obj: Any, expression: str) -> Place:
        return Place(self._let(obj, expression), f"a {obj.__class__.__name__} that the function made", is_result=True)

    def _container(self, obj: Any, parts: list[Any] | None) -> str:
        kind, constant = type(obj), self.constant
        if issubclass(kind, tuple | slice):
            items, kind = as_tuple(map(self.build, parts or ())), self.capture.twins.get(kind, kind)
            self._require_lasting(kind)
            if nested.is_bunch(kind):
                return self._let(obj, f"{constant(partial(nested.bunch, kind, tuple(vars(obj))))}(*{items})")
            make = "{1}" if kind is tuple else "slice{1}" if kind is slice else "tuple.__new__({0}, {1})"
            return self._let(obj, make.format(constant(kind), items))
        options = [obj.default_factory] if kind is defaultdict else [(), obj.maxlen] if kind is deque else []
        # It is made before its contents, which may lead back to it.
        place = self._escaped(obj, constant(kind) + as_tuple(map(self.build, options)))
        if items := as_tuple(map(self.build, mirrors.contents(obj))).removeprefix("()"):
            fill = f"{place.name} += {items}" if kind is list else f"{constant(mirrors.refill)}({place.name}, {items})"
            self._builds.append(fill)
        if not self.is_last:
            self.capture.mirror(obj, place)
        return place.name

    def _made(self, shadow: Any, state: Any) -> str:
        """Of an instance or a text that traced code made."""
        if state.capture is not self.capture:
            return self.constant(state.real)
        listings = state.listings() if state.kind is list and not self.is_last else []
        if state.kind is list:
            place = self._escaped(shadow, state.real_one(self))
            if not self.is_last:
                has_looped, state = state.has_looped, List(self.capture, list, place)
                state.is_history = has_looped and self.capture.repeats and not self.capture.is_differentiating
                replace_state(shadow, state)
        elif isinstance(state, Text):
            assert state.recipe is not None
            place = self._escaped(shadow, self.constant(called) + self.arguments(state.recipe))
            state.recipe = None
        elif isinstance(state, Frozen):
            place = self._escaped(shadow, self.constant(called) + self.arguments(state.recipe))
            assigned_to(shadow).clear()
        else:
            place = self._instance(shadow, state.kind, assigned := assigned_to(shadow))
            assigned.clear()
            place = place._replace(is_result=False)
        if not self.is_last:
            state.place = place
            self.capture.remember(shadow, place)
        for listing in listings:
            self._build_lists(listing)
        return place.name

    def _record(self, obj: Any) -> str:
        """Of an instance whose class traced code got as it is."""
        self._require_lasting(type(obj))
        state: Any = object.__getstate__(obj)
        parts = state if isinstance(state, tuple) else [state]
        place = self._instance(obj, type(obj), {name: value for part in parts for name, value in (part or {}).items()})
        if not self.is_last:
            self.capture.remember(obj, place)
            if type(obj).__dictoffset__:
                self.capture.mirror(vars(obj), Place(self._let(vars(obj), f"{place.name}.__dict__"), place.label))
        return place.name

    def _instance(self, obj: Any, kind: type, attributes: dict[str, Any]) -> Place:
        new = SimpleNamespace.__new__ if issubclass(kind, SimpleNamespace) else object.__new__
        place = self._escaped(obj, f"{self.constant(new)}({self.constant(kind)})")
        for name, value in attributes.items():
            self._builds.append(f"object.__setattr__({place.name}, {self.constant(name)}, {self.build(value)})")
        return place

    def _require_lasting(self, kind: type) -> None:
        if any(builtins_of(member) for base in kind.__mro__ for member in vars(base).values()):
            self.capture.not_repeatable(f"the class {kind.__name__} is defined inside the function, and outlives it")

    def _callable(self, obj: Any) -> str | None:
        kind, constant, build = type(obj), self.constant, self.build
        if kind is MethodType:
            if (name := real_method(obj)) is not None:
                return f"getattr({build(obj.__self__)}, {constant(name)})"
            return f"{constant(MethodType)}({build(obj.__func__)}, {build(obj.__self__)})"
        if kind is BuiltinMethodType:
            return f"getattr({build(obj.__self__)}, {constant(obj.__name__)})"
        if kind is partial:
            return f"{constant(partial)}({build(obj.func)}, *{build(obj.args)}, **{build(obj.keywords)})"
        if (found := builtins_of(obj)) is None or found.capture is not self.capture:
            return None
        # Its cells are made empty first, since they may hold the function.
        cells = [cell for cell in obj.__closure__ or () if id(cell) not in self.capture.origins | self._built]
        places = [self._escaped(cell, f"{constant(CellType)}()") for cell in cells]
        closure = as_tuple(map(build, obj.__closure__ or ()))
        parts = as_tuple([constant(obj.__code__), found.real.name, closure, *map(build, members_of(obj))])
        place = self._escaped(obj, constant(real_function) + parts)
        for cell, holder in zip(cells, places, strict=True):
            self._builds += [f"{holder.name}.cell_contents = {build(item)}" for item in mirrors.contents(cell)]
            if not self.is_last:
                self.capture.mirror(cell, holder)
        if not self.is_last:
            self.capture.remember(obj, place)
        return place.name

    def _new_array(self, x: Array, *, is_kept: bool = True) -> str:
        if x._storage.value.trace is None and not self.capture.repeats:
            return self.constant(x)
        if not self.is_last and (listing := listing_of(x._storage)) is not None:
            self._build_lists(listing)  # The callee may write to it.
        place = self._escaped(x, "")._replace(label="an array that the function made")
        self._arrays.append((len(self._builds) - 1, place, x))
        # A number that comes back with its derivative must be known again.
        if is_kept and not self.is_last and (x._kind is Kind.ARRAY or x._storage.value.has_derivative):
            self.capture.remember(x, place)
        return place.name

    def _array(self, x: Array, *, is_alone: bool) -> str:
        storage, capture = x._storage, self.capture
        if x._kind is not Kind.ARRAY:
            element = self.number(x._value) if x._kind is Kind.NUMBER else f"out[{self.output(x._value)}]"
            if x._kind is Kind.SCALAR:
                return f"{element if self.is_last else capture.at_home(element)}[()]"
            return f"{type(x.dtype.type().item()).__name__}({element})"
        has_strides = hasattr(capture.trace.array_type, "strides")
        is_alone = is_alone and not storage.links(capture.trace)
        if (storage.external is None and is_alone) or (x._view and not capture.has_views):
            # Nobody else can see the rest of its storage, so only what the view shows is computed.
            order = memory_order(x) if has_strides else tuple(range(x.ndim))
            array = f"out[{self.output(in_order(x, order), side_for(storage))}]"
            return array if order == tuple(range(x.ndim)) else f"{array}.transpose({inverse(order)})"
        return self._viewed(self.true_memory(storage, "an array that the function made"), x._view)


def _if_it_fits(view: Callable[[], Any]) -> Any:
    with suppress(ValueError, IndexError):
        return view()
    return object()


def _original_of(view: Any, originals: tuple[Any, ...]) -> Any:
    faces = ("__array_interface__", "__cuda_array_interface__")
    alike = (x for x in originals if all(getattr(x, face, None) == getattr(view, face, None) for face in faces))
    return next(alike, view) if any(hasattr(view, face) for face in faces) else view


def _holds_only_values(array: Any) -> bool:
    return not getattr(array.dtype, "hasobject", False) or trust.is_value(tuple(array.ravel().tolist()))


def _name(symbol: Symbol) -> str:
    return symbol.name


def symbols_of_view(view: tuple[ViewStep, ...]) -> frozenset[Symbol]:
    fields = [value if type(value) is tuple else (value,) for step in view for value in vars(step).values()]
    return symbols_of(item for field in fields for item in field if type(item) is Size)


def read_only(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        array = array.view()
        array.flags.writeable = False
    return array


def viewed(base: Any, view: tuple[ViewStep, ...], sizes: dict[Symbol, int]) -> Any:
    for step in view:
        base = step.of_array(base, sizes)
    return base
