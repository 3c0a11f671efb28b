"""The variables, attributes and items that a body can reach, so that what it does to them can be found and undone."""

from __future__ import annotations

import sys
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import optree

from tensorbackend.frontend import mirrors, trust
from tensorbackend.frontend.containers import Stores
from tensorbackend.frontend.functions import builtins_of
from tensorbackend.frontend.objects import is_record
from tensorbackend.frontend.watch import MISSING, same
from tensorbackend.program.dtypes import is_supported
from tensorbackend.tracing import nested
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.nested import are_identical, state_of
from tensorbackend.tracing.symint import SymInt
from tensorbackend.tracing.trace import refuse

if TYPE_CHECKING:
    from tensorbackend.frontend.capture import Capture

UNBOUND: Any = object()
"""What a variable holds that has not been assigned."""

_LEAVES = frozenset({Array, SymInt, bool, int, float, complex, str, type(None), object, optree.PyTreeSpec})


@dataclass(eq=False)
class Holder:
    """A cell, a list or a dict of the traced code's own, or one in which a shadow keeps what was assigned."""

    container: Any
    before: dict[Any, Any]
    real: Callable[[Any], Any] | None = None
    """Gives the shadow of what the real object has under a key that has not been assigned, or MISSING."""
    is_outside: bool = False
    """What it holds outlives the call."""

    def read(self) -> dict[Any, Any]:
        return _items(self.container)

    def restore(self) -> None:
        container = self.container
        if type(container) is Stores:
            nested.refill(container, [part for pair in (container.given | self.before).items() for part in pair])
        elif isinstance(container, dict):
            nested.refill(container, [part for pair in self.before.items() for part in pair])
        else:
            _refill(container, [item for item in self.before.values() if item is not UNBOUND])


class Slot(NamedTuple):
    holder: Holder
    key: Hashable

    def get(self) -> Any:
        items = self.holder.read()
        if self.key in items:
            return items[self.key]
        if self.holder.real is None or (found := self.holder.real(self.key)) is MISSING:
            raise refuse(f"{self.key!r} is set on some turns or in one branch only, and has no value before")
        return found

    def set(self, obj: Any) -> None:
        if type(container := self.holder.container) is CellType:
            _refill(container, [] if obj is UNBOUND else [obj])
        else:
            container[self.key] = obj


class _Attributes:
    """Of a class, a function or an error. No loop can carry them, so a change is only found and undone."""

    def __init__(self, obj: Any) -> None:
        self.obj = obj
        self.before = self._read()

    def _read(self) -> dict[str, Any]:
        if isinstance(self.obj, type):
            return {name: member for name, member in vars(self.obj).items() if name[:2] != "__"}
        name = "args" if isinstance(self.obj, BaseException) else "__defaults__"
        return {name: getattr(self.obj, name)}

    def has_changed(self) -> bool:
        return not _are_alike(self._read(), self.before)

    def restore(self) -> None:
        for name in self._read().keys() - self.before.keys():
            delattr(self.obj, name)
        for name, value in self.before.items():
            setattr(self.obj, name, value)


class _Elements:
    """As `_Attributes`, for an array of objects or strings, which traced code holds as it is."""

    def __init__(self, obj: np.ndarray) -> None:
        self.obj, self.before = obj, obj.copy()

    def has_changed(self) -> bool:
        now, before = self.obj.ravel().tolist(), self.before.ravel().tolist()
        return not (are_identical if self.obj.dtype == object else same)(now, before)

    def restore(self) -> None:
        self.obj[...] = self.before


class Grows(BaseException):
    """A list from outside the body has been given items that it has no place for yet."""

    def __init__(self, items: Any, added: list[Any], *, is_stored: bool = False) -> None:
        self.items, self.added, self.is_stored = items, added, is_stored


class Snapshot:
    """All that can be reached from some functions and from the shadows of outside objects, as it is now."""

    def __init__(self, capture: Capture, roots: Iterable[Any]) -> None:
        self._capture = capture
        self.holders: dict[int, Holder] = {}
        self._uncarried: list[_Attributes | _Elements] = []
        self._seen: dict[int, Any] = {}
        self._serials: set[int] = set()
        self._walk(list(roots))
        self._walk_origins(is_new=False)
        self._private = self._find_private()

    def has(self, obj: Any) -> bool:
        """Whether `obj` was there before the body."""
        if id(obj) not in self._seen:
            self._walk_origins(is_new=True)
        return id(obj) in self._seen or id(obj) in self._capture.origins

    def is_private(self, obj: Any) -> bool:
        """Whether one slot alone holds it. Once that is assigned to, nothing can tell it from a copy."""
        return id(obj) in self._private

    def changes(self) -> list[Slot]:
        self._walk_origins(is_new=True)
        for each in self._uncarried:
            if each.has_changed():
                raise refuse(f"a loop or a branch changes a {type(each.obj).__name__} in a way that cannot be followed")
        found = []
        for holder in self.holders.values():
            now, before, kind = holder.read(), holder.before, type(holder.container)
            if _are_alike(now, before):
                continue
            if (
                kind is list
                and len(now) > len(before)
                and are_identical(list(now.values())[: len(before)], list(before.values()))
            ):
                raise Grows(holder.container, list(now.values())[len(before) :])
            is_rearranged = list(now)[: len(before)] != list(before) or (kind is list and len(now) > len(before))
            if kind in (set, deque, Counter) or is_rearranged:
                raise refuse(f"a {kind.__name__} gains or loses items in a way that depends on data")
            found += [Slot(holder, key) for key, item in now.items() if before.get(key, MISSING) is not item]
        return found

    def restore(self) -> None:
        self._walk_origins(is_new=True)
        for holder in self.holders.values():
            if not _are_alike(holder.read(), holder.before):
                holder.restore()
        for each in self._uncarried:
            if each.has_changed():
                each.restore()

    def slots_of(self, box: list[Any]) -> list[Slot] | None:
        """All that refer to the list in `box`; None if anything else does. The snapshot is of no more use."""
        wanted, probe = id(box[0]), [object()]
        slots = [Slot(h, key) for h in self.holders.values() for key, item in h.before.items() if id(item) == wanted]
        self._seen.clear()
        self.holders.pop(wanted).container = None
        for holder, key in slots:
            holder.before[key] = None
        others = sys.getrefcount(box[0]) - sys.getrefcount(probe[0]) - len(slots)
        return None if self._capture.watch.ask(lambda: others) else slots

    def _find_private(self) -> set[int]:
        held = [h.before for h in self.holders.values() if not h.is_outside]
        places = [(items, key) for items in held for key, item in items.items() if type(item) in (Array, list, dict)]

        def alone() -> list[int]:
            # A container, its copy here and `_seen` each refer to it. A list or a dict is also a holder's own.
            probe = {0: object()}
            return [
                position
                for position, (items, key) in enumerate(places)
                if sys.getrefcount(items[key]) - sys.getrefcount(probe[0]) == 2 + (type(items[key]) is not Array)
                and (type(items[key]) is not Array or _owns_memory(items[key]))
            ]

        return {id(items[key]) for items, key in map(places.__getitem__, self._capture.watch.ask(alone))}

    def _walk_origins(self, *, is_new: bool) -> None:
        """A shadow that the body was the first to reach had nothing assigned to it."""
        for origin in [each for each in self._capture.origins.values() if each.serial not in self._serials]:
            self._serials.add(origin.serial)
            if origin.mirror is not None:
                if is_new:
                    self._hold(origin.shadow, _items(_like(origin.shadow, origin.mirror.agreed)))
                else:
                    self._walk([origin.shadow])
                self.holders[id(origin.shadow)].is_outside = True
            elif (state := state_of(origin.shadow)) is not None and is_new:
                for container, real, blank in state.containers(origin.shadow):
                    self._hold(container, dict(blank), real).is_outside = True
                    for item in blank.values():
                        if type(item) is list:
                            self._hold(item, {}).is_outside = True
            elif state is not None:
                self._walk([origin.shadow])

    def _hold(self, container: Any, before: dict[Any, Any], real: Callable[[Any], Any] | None = None) -> Holder:
        self._seen[id(container)] = container
        return self.holders.setdefault(id(container), Holder(container, before, real))

    def _walk(self, waiting: list[Any]) -> None:
        while waiting:
            if id(obj := waiting.pop()) not in self._seen:
                self._seen[id(obj)] = obj
                if type(obj) not in _LEAVES:
                    waiting += self._inside(obj)

    def _inside(self, obj: Any) -> Iterable[Any]:
        kind, capture = type(obj), self._capture
        if (state := state_of(obj)) is not None:
            parts: list[Any] = []
            for container, real, _ in state.containers(obj):
                holder = self._hold(container, _items(container), real)
                holder.is_outside = state.place is not None
                parts += holder.before.values()
            return parts + state.parts(obj)
        if kind is CellType or (nested.parts_of(obj) is not None and not issubclass(kind, tuple | slice)):
            return self._hold(obj, _items(obj)).before.values()
        if issubclass(kind, tuple | frozenset):
            return obj
        if kind is FunctionType and builtins_of(obj) is not None:
            if obj.__defaults__:
                self._uncarried.append(_Attributes(obj))
            return *(obj.__closure__ or ()), obj.__defaults__, obj.__kwdefaults__, vars(obj)
        if kind is np.ndarray:
            if obj.flags.writeable and not is_supported(obj.dtype):
                self._uncarried.append(_Elements(obj))
            return obj.ravel().tolist() if obj.dtype == object else ()
        if issubclass(kind, type) and "<locals>" in obj.__qualname__ and id(obj) not in capture.trusted:
            self._uncarried.append(_Attributes(obj))
            return [*obj.__bases__, *_members(obj)]
        if kind in (MethodType, BuiltinMethodType):
            return () if isinstance(obj.__self__, ModuleType) else (obj.__self__, getattr(obj, "__func__", None))
        if kind is partial:
            return obj.func, obj.args, obj.keywords
        if kind is slice or obj is MISSING or capture.is_constant(obj) or kind is type:
            return ()
        if trust.is_ours(kind):
            # What `grad`, `jit` and their like give holds functions of the user's.
            return filter(callable, vars(obj).values()) if hasattr(obj, "__wrapped__") else ()
        has_only_dict = kind.__dictoffset__ and not any(vars(base).get("__slots__") for base in kind.__mro__)
        if is_error := isinstance(obj, BaseException):
            self._uncarried.append(_Attributes(obj))
        if is_error or (has_only_dict and (kind is SimpleNamespace or is_record(kind))):
            return vars(obj), kind
        raise refuse(f"a loop or a branch uses a {kind.__name__}, and what it does to that cannot be followed")


def _members(kind: type) -> Iterable[Any]:
    """The methods and the data of a class that traced code has defined."""
    for name, member in vars(kind).items():
        if type(member) is property:
            yield from (member.fget, member.fset)
        elif type(member) in (FunctionType, staticmethod, classmethod):
            yield trust.function_of(member)
        elif name[:2] != "__" and name != "_abc_impl" and not hasattr(type(member), "__get__"):
            yield member


def _are_alike(now: dict[Any, Any], before: dict[Any, Any]) -> bool:
    return list(now) == list(before) and are_identical(list(now.values()), list(before.values()))


def empty(cells: Iterable[CellType]) -> None:
    for cell in cells:
        _refill(cell, [])


def _refill(container: Any, parts: list[Any]) -> None:
    if parts or mirrors.contents(container):
        mirrors.refill(container, parts)


def _like(container: Any, parts: list[Any]) -> Any:
    new: Any = CellType() if type(container) is CellType else {} if isinstance(container, dict) else []
    _refill(new, parts)
    return new


def _items(container: Any) -> dict[Any, Any]:
    if type(container) is CellType:
        return {0: next(iter(mirrors.contents(container)), UNBOUND)}
    if type(container) is Stores:
        return {key: item for key, item in container.items() if container.given.get(key, MISSING) is not item}
    return dict(container) if isinstance(container, dict) else dict(enumerate(container))


def _owns_memory(x: Array) -> bool:
    probe = SimpleNamespace(held=object())
    return x._storage.external is None and sys.getrefcount(x._storage) == sys.getrefcount(probe.held)
