"""Shadows of lists and dicts. Only what is read is watched, and only what is written is written back."""

from __future__ import annotations

import gc
import operator
from collections import OrderedDict, defaultdict
from collections.abc import Callable, ItemsView, Iterator, KeysView, MutableMapping, ValuesView
from types import FrameType, GeneratorType
from typing import TYPE_CHECKING, Any

from tensorbackend.frontend import calls, trust
from tensorbackend.frontend.objects import Object
from tensorbackend.frontend.shadows import OPERATORS, bound_method
from tensorbackend.frontend.text import forced
from tensorbackend.frontend.watch import MISSING, Place
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.nested import mapped, state_of
from tensorbackend.tracing.symint import SymInt
from tensorbackend.tracing.trace import refuse

if TYPE_CHECKING:
    from tensorbackend.frontend.capture import Capture
    from tensorbackend.frontend.results import Results

_MOST_READ = 1000
_READERS, _WRITERS = ("copy", "count", "index"), ("__setitem__", "__delitem__", "__imul__")


class Container(Object):
    place: Place
    is_history = False
    """A compiled loop has filled it."""

    def __init__(self, capture: Capture, kind: type, place: Place) -> None:
        super().__init__(capture, kind, place)
        self._size_label = f"the length of {place.label}"
        self._looks: tuple[int, bool, bool] | None = None
        self._is_appended_to = False
        self._edits = 0
        """Even those that were undone would have been seen through another name for the object."""

    @property
    def is_foreign(self) -> bool:
        """Whether it is too long to be read whole, or is a history, which would take a new trace on every call."""
        capture = self.capture
        if self._looks is None or self._looks[0] != capture.cuts:
            is_long = capture.watch.is_kept and capture.watch.look(self.place, len) > _MOST_READ
            self._looks = capture.cuts, is_long, capture.is_varying(self._size_label)
        _, is_long, grows = self._looks
        return is_long or self.is_history or (grows and (self._is_appended_to or not self.place.is_argument))

    def commit(self, shadow: Any, results: Results) -> None:
        if self._edits:
            results.changed.add(self.place.name)

    def _real_length(self) -> int:
        watch = self.capture.watch
        length = watch.look(self.place, len)
        watch.demand(self.place._replace(label=self._size_label), f"len({{0}}) == {length}", varying=True)
        return length

    def _varies(self, key: Any) -> bool:
        """Whether `key` is a number that the trace need not be tied to. Storing under it is then an outside call."""
        if not self.capture.can_call_with(key):
            return False
        return type(key) is Array or (type(key) is SymInt and type(key._trace.guards._simplify(key._extent)) is not int)

    def _for_real(self, shadow: Any, name: str, *args: Any) -> Any:
        call = calls.Call(OPERATORS[name], (shadow, *args), {}, f"{self.kind.__name__}.{name}", holds=True)
        return calls.outside(self.capture, call)


class List(Container):
    """While it is only indexed and appended to, it may have any length."""

    def __init__(self, capture: Capture, kind: type, place: Place) -> None:
        super().__init__(capture, kind, place)
        self._forget()

    def _forget(self) -> None:
        self._length: int | None = None
        """Of the real list, once that is demanded."""
        self._items: dict[int, Any] = {}
        self._stored: dict[int, Any] = {}
        self._lists: dict[str, Any] = {"appended": [], "whole": None}
        """A loop that appends to one of these puts a growing list in its place."""

    @property
    def _appended(self) -> list[Any]:
        return self._lists["appended"]

    @property
    def _whole(self) -> list[Any] | None:
        """All the items, once they were needed. From then on it alone is changed."""
        return self._lists["whole"]

    @property
    def grows(self) -> bool:
        return any(map(state_of, self._lists.values()))

    def containers(self, shadow: Any) -> list[tuple[Any, Callable[[Any], Any] | None, dict[Any, Any]]]:
        return [(self._stored, self._read_item, {}), (self._lists, None, self._lists)]

    def get(self, shadow: Any, name: str, frame: FrameType) -> Any:
        if name.startswith("__") or not hasattr(list, name):
            return super().get(shadow, name, frame)
        return bound_method(shadow, name)

    def method(self, shadow: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        self._edits += name not in _READERS
        if name == "extend" and len(args) == 1 and type(args[0]) is GeneratorType:
            for item in args[0]:  # It may look at the list.
                shadow.append(item)
            return None
        if name == "extend" and len(args) == 1:
            args = (list(args[0]),)
        if name in ("append", "extend"):
            self._is_appended_to = True
            return getattr(self._appended if self._whole is None else self._whole, name)(*args, **kwargs)
        if self.is_foreign and self._whole is None:
            call = calls.Call(getattr(list, name), (shadow, *args), kwargs, f"list.{name}", holds=True)
            return calls.outside(self.capture, call)
        return getattr(self._open(is_changed=name not in _READERS), name)(*args, **kwargs)

    def special(self, shadow: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._edits += name in _WRITERS
        if name == "__iter__":
            if self.is_history and self._whole is None:
                self.capture.note_repeat("item", self._count())  # Without that count, each would add a guard.
            return _items_of(shadow)
        if name == "__iadd__":
            shadow.extend(*args)
            return shadow
        if name in ("__str__", "__repr__", "__format__"):
            return self._for_real(shadow, name, *args)
        if self._whole is None:
            if name == "__len__":
                return self._size()
            if name == "__getitem__" and (item := self._item(args[0])) is not MISSING:
                return item
            is_sliced = name == "__getitem__" and self.is_history and not self.capture.flow.bodies
            if is_sliced or (name == "__setitem__" and self._varies(args[0])):
                return self._for_real(shadow, name, *args)
            if name == "__setitem__" and type(args[0]) is not slice:
                return self._store(operator.index(args[0]), args[1])
        others = [state_of(x).opened(x) if name != "__setitem__" and state_of(x) else x for x in args]
        answer = OPERATORS[name](whole := self._open(is_changed=name in _WRITERS), *others)
        return shadow if answer is whole else answer

    def opened(self, shadow: Any) -> Any:
        return list(self._open())

    def as_array(self, shadow: Any) -> Any:
        return mapped(forced, shadow)

    def pending(self, shadow: Any) -> list[Any]:
        if self.grows:
            return [*self._stored.values(), *self._lists.values()]
        if self._whole is None:
            return [*self._stored.values(), *self._appended]
        return [item for index, item in enumerate(self._whole) if self._items.get(index, MISSING) is not item]

    def commit(self, shadow: Any, results: Results) -> None:
        super().commit(shadow, results)
        if state_of(self._whole) is not None:
            results.store(self.place, operator.setitem, slice(None), self._whole)
        elif self._whole is not None:
            results.update(self.place, [self._items[i] for i in range(self._count())], self._whole)
        else:
            for index, item in self._stored.items():
                results.store(self.place, operator.setitem, index, item)
            if state_of(self._appended) is not None or self._appended:
                results.store(self.place, list.extend, self._appended)
        self._forget()

    def _size(self) -> Any:
        if self._length is None and self.is_foreign:
            length = self.capture.shadow(self.capture.watch.read("len({0})", self._size_label, self.place))
            return length + length_of(self._appended)
        return self._count() + length_of(self._appended)

    def _count(self) -> int:
        if self._length is None:
            self._length = self._real_length()
            self._items = {index % self._length: item for index, item in self._items.items()}
        return self._length

    def _item(self, key: Any) -> Any:
        """MISSING if that takes the whole list."""
        watch, appended = self.capture.watch, self._appended
        if type(key) is slice:
            is_tail = type(key.start) is int and key.start < 0 and key.stop is None and key.step is None
            if not is_tail or self._stored:
                return MISSING
            tail = self.capture.shadow(watch.part(self.place._replace(is_result=True), f"[{key.start}:]"))
            return [*tail, *appended][key]
        if state_of(key) is not None or not hasattr(type(key), "__index__"):
            return MISSING
        index = operator.index(key)
        if index < 0 and self.capture.flow.suppose(length_of(appended) >= -index):
            return appended[index]
        index += len(appended) * (index < 0)
        if self._length is not None or not watch.look(self.place, lambda items: -len(items) <= index < len(items)):
            if index >= (length := self._count()):
                return appended[index - length]
            index = range(length)[index]
        return self._stored[index] if index in self._stored else self._read_item(index)

    def _read_item(self, index: int) -> Any:
        if index not in self._items:
            self._items[index] = self.capture.for_use(
                self.capture.shadow(self.capture.watch.part(self.place, f"[{index}]"))
            )
        return self._items[index]

    def _store(self, index: int, item: Any) -> None:
        length = self._count()
        if not -length - len(self._appended) <= index < length + len(self._appended):
            raise IndexError("list assignment index out of range")
        index %= length + len(self._appended)
        if index < length:
            self._stored[index] = item
        else:
            self._appended[index - length] = item

    def _open(self, *, is_changed: bool = False) -> list[Any]:
        if self._whole is not None:
            return self._whole
        real = [self._read_item(index) for index in range(self._count())]
        whole = [*[self._stored.get(index, item) for index, item in enumerate(real)], *self._appended]
        if not self.capture.flow.bodies:
            self._lists["whole"] = whole
        elif is_changed:
            raise refuse(f"{self.place.label} is rearranged in a loop or a branch on data")
        return whole


def length_of(items: Any) -> Any:
    """Of a list or its shadow, still traced."""
    return len(items) if (state := state_of(items)) is None else state.special(items, "__len__", (), {})


def _items_of(shadow: Any) -> Iterator[Any]:
    """As a list's own iterator, it sees changes."""
    index = 0
    while index < len(shadow):
        yield shadow[index]
        index += 1


class Stores(dict[Any, Any]):
    """The items that were stored in a dict. Python can use it as the globals of a function that is followed."""

    is_users = True
    given: dict[str, Any] = {}  # noqa: RUF012
    """As globals, the entries that Python looks for in it directly."""


class _View:
    """Of the shadow of a dict."""

    _mapping: Any

    def __reversed__(self: Any) -> Iterator[Any]:
        return reversed(list(self))

    def __repr__(self: Any) -> str:
        return f"{type(self).__name__}({list(self)!r})"


_MAPPING_METHODS: dict[str, Any] = {
    "update": MutableMapping.update,
    **{
        name: type(f"dict_{name}", (_View, base), {})
        for name, base in {"keys": KeysView, "values": ValuesView, "items": ItemsView}.items()
    },
}
_VIEWS = {
    kind: name
    for name in ("keys", "values", "items")
    for kind in (_MAPPING_METHODS[name], type(getattr({}, name)()), type(getattr(OrderedDict(), name)()))
}


def view_of(obj: Any) -> tuple[Any, str] | None:
    """If `obj` is a view of a dict or of its shadow: that, and the name of the method that gave it."""
    if (name := _VIEWS.get(type(obj))) is None:
        return None
    return obj._mapping if isinstance(obj, _View) else gc.get_referents(obj)[0], name


class Dict(Container):
    def __init__(self, capture: Capture, kind: type, place: Place) -> None:
        super().__init__(capture, kind, place)
        self.stored = Stores()
        self._deleted: dict[Any, None] = {}
        self._items: dict[Any, Any] = {}
        self._keys: list[Any] | None = None

    def get(self, shadow: Any, name: str, frame: FrameType) -> Any:
        is_known = name in _MAPPING_METHODS or name in ("get", "setdefault", "pop", "copy", "clear")
        return bound_method(shadow, name) if is_known else super().get(shadow, name, frame)

    def method(self, shadow: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if name == "copy":
            return self.opened(shadow)
        if name == "clear":
            for key in list(shadow):
                del shadow[key]
            return None
        if name in _MAPPING_METHODS:
            return _MAPPING_METHODS[name](shadow, *args, **kwargs)
        key, *default = (*args, *kwargs.values())
        if (item := self.item(key)) is not MISSING:
            if name == "pop":
                del shadow[key]
            return item
        if name == "pop" and not default:
            raise KeyError(key)
        item = default[0] if default else None
        if name == "setdefault":
            shadow[key] = item
        return item

    def special(self, shadow: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        match name, *args:
            case "__contains__", key:
                return self.item(key) is not MISSING
            case "__getitem__", key:
                if (item := self.item(key)) is MISSING and self.kind is not defaultdict:
                    raise KeyError(key)
                return self._for_real(shadow, name, key) if item is MISSING else item
            case "__setitem__", key, item if not self._varies(key):
                self.stored[_key(key)] = item
                self._edits += 1
            case "__delitem__", key:
                if self.item(key := _key(key)) is MISSING:
                    raise KeyError(key)
                self.stored.pop(key, None)
                self._edits += 1
                if self._real_item(key) is not MISSING:
                    self._deleted[key] = None
            case "__ior__", other:
                shadow.update(other)
                return shadow
            case "__len__", *_:
                return len(self._all_keys())
            case "__iter__" | "__reversed__", *_:
                return self._iterate(shadow, list(OPERATORS[name](self._all_keys())))
            case "__setitem__" | "__str__" | "__repr__" | "__format__", *_:
                return self._for_real(shadow, name, *args)
            case _:
                return OPERATORS[name](
                    self.opened(shadow), *[state_of(x).opened(x) if state_of(x) else x for x in args]
                )
        return None

    def item(self, key: Any, label: str | None = None, route: str | None = None) -> Any:
        """MISSING if there is none. `route` is the dotted name by which a module's member is fetched."""
        key = _key(key)
        if key in self.stored and self.stored.given.get(key, MISSING) is not self.stored[key]:
            return self.stored[key]
        return MISSING if key in self._deleted else self._real_item(key, label, route)

    def opened(self, shadow: Any) -> Any:
        plain = self.kind()
        if self.kind is defaultdict:
            plain.default_factory = self.capture.shadow(self.capture.watch.part(self.place, ".default_factory"))
        plain.update([(key, self.capture.for_use(self.item(key))) for key in self._all_keys()])
        return plain

    def pending(self, shadow: Any) -> list[Any]:
        return list(self._changes().values())

    def containers(self, shadow: Any) -> list[tuple[Any, Callable[[Any], Any] | None, dict[Any, Any]]]:
        return [(self.stored, self.item, {}), (self._deleted, None, {})]

    def commit(self, shadow: Any, results: Results) -> None:
        super().commit(shadow, results)
        for key in self._deleted:
            results.store(self.place, operator.delitem, key)
        for key, item in self._changes().items():
            results.store(self.place, operator.setitem, key, item)
        self.stored.clear()
        self.stored.update(self.stored.given)
        self._deleted, self._items, self._keys = {}, {}, None
        self._read.clear()

    def _iterate(self, shadow: Any, keys: list[Any]) -> Iterator[Any]:
        for key in keys:
            edits = self._edits
            yield key
            if (self._edits != edits or self.capture.plain) and len(shadow) != len(keys):
                raise RuntimeError("dictionary changed size during iteration")

    def _changes(self) -> dict[Any, Any]:
        return {key: item for key, item in self.stored.items() if self.stored.given.get(key, MISSING) is not item}

    def _real_item(self, key: Any, label: str | None = None, route: str | None = None) -> Any:
        if key not in self._items:
            capture = self.capture
            label = label or f"{self.place.label}[{repr(key) if trust.is_value(key) else '...'}]"
            if (spelled := capture.spelling(key)) is None:
                return MISSING  # It was made while tracing, and is equal to nothing else.
            self._items[key] = capture.shadow(
                capture.watch.read(f"{{0}}.get({spelled}, MISSING)", label, self.place), route
            )
        return self._items[key]

    def _all_keys(self) -> list[Any]:
        if self._keys is None:
            self._real_length()
            self._keys = keys_of(self.capture, self.place)
        kept = dict.fromkeys(key for key in self._keys if key not in self._deleted)
        return list(kept | self._changes())


def keys_of(capture: Capture, place: Place) -> list[Any]:
    watch = capture.watch
    listed = watch.read("tuple({0})", f"the keys of {place.label}", place)
    if (keys := watch.look(listed, lambda keys: keys if trust.is_value(keys) else None)) is None:
        return [_key(key) for key in capture.shadow(listed)]
    if all(type(key) is str for key in keys):
        watch.demand(listed, f"{{0}} == {watch.constant(keys)}")
        return list(keys)
    return list(watch.same_value(listed, keys))


def _key(key: Any) -> Any:
    """With the values of traced numbers and texts."""

    def value(leaf: Any) -> Any:
        if type(leaf) is SymInt:
            return int(leaf)
        if type(leaf) is Array:
            hash(leaf)
            return leaf.__class__(leaf)
        return forced(leaf)

    hash(key := key if type(key) is str else mapped(value, key, opens=False))
    return key
