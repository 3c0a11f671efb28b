"""Where each shadow came from, and which of them traced code still holds."""

from __future__ import annotations

import itertools
import sys
from collections import Counter
from types import CellType, FunctionType
from typing import Any, NamedTuple

from tensorbackend.frontend.functions import settings_of
from tensorbackend.frontend.leaves import Leaf
from tensorbackend.frontend.mirrors import Mirror, contents
from tensorbackend.frontend.watch import Place, Watch
from tensorbackend.tracing.array import Array, Kind
from tensorbackend.tracing.nested import state_of
from tensorbackend.tracing.storage import Storage


class Origin(NamedTuple):
    shadow: Any
    place: Place
    serial: int
    mirror: Mirror | None = None
    settings: dict[str, Any] | None = None
    """Of a function: its name, defaults and the like, when it and the real one were last alike."""


class Origins:
    """Finds the real object for a shadow, and the shadow for a real object."""

    def __init__(self, watch: Watch) -> None:
        self.watch = watch
        self.origins: dict[int, Origin] = {}
        """By the id of the shadow."""
        self.by_place: dict[str, Origin] = {}
        self._places: dict[int, str] = {}
        """By the id of the real object."""
        self._serials = itertools.count()

    @property
    def is_differentiating(self) -> bool:
        raise NotImplementedError

    def arrays_over(self, storage: Storage) -> list[Any]:
        """The shadows of the outside arrays that show it."""
        if storage.external is None or storage.external.is_own:
            return []
        return [
            storage,
            *[o.shadow for o in self.origins.values() if type(o.shadow) is Array and o.shadow._storage is storage],
        ]

    def place_of(self, real: Any) -> str | None:
        """The variable that holds an object, if it has a shadow."""
        return self._places.get(id(real))

    def cell(self, place: Place) -> tuple[CellType, Mirror | None]:
        """Ours for the closure cell at `place`, and if it is new, its mirror, which has yet to read it."""
        if (known := self.watch.look(place, self.place_of)) is not None:
            self.watch.demand(place, f"{{0}} is {known}")
            return self.by_place[known].shadow, None
        return (ours := CellType()), self.mirror(ours, place)

    def mirror(self, ours: Any, place: Place) -> Mirror:
        self.remember(ours, place, mirror := Mirror(ours, place))
        return mirror

    def remember(self, shadow: Any, place: Place, mirror: Mirror | None = None) -> Any:
        settings = settings_of(shadow) if type(shadow) is FunctionType else None
        self.origins[id(shadow)] = origin = Origin(shadow, place, next(self._serials), mirror, settings)
        self._note_place(origin)
        return shadow

    def _note_place(self, origin: Origin) -> None:
        place, watch = origin.place, self.watch
        self.by_place.setdefault(place.name, origin)
        is_known = watch.replayed is None and (place.is_fixed or place.name in watch.values)
        # Equal numbers may be one object by chance.
        is_number = type(origin.shadow) is Array and origin.shadow._kind is not Kind.ARRAY
        if is_known and (not is_number or origin.shadow._storage.value.has_derivative):
            self._places.setdefault(id(watch.value(place)), place.name)

    def find_again(self, values: dict[str, Any]) -> None:
        """From now on the variables hold `values`."""
        self.watch.values = values
        self._places.clear()
        self.by_place.clear()
        for origin in self.origins.values():
            self._note_place(origin)

    def prepare_mirrors(self) -> list[str]:
        """Lines that note what each real container holds before the call."""
        lines = []
        for origin in self.origins.values():
            if origin.mirror is not None:
                origin.mirror.real_contents = name = self.watch.variable()
                lines.append(f"{name} = {self.watch.constant(contents)}({origin.place.name})")
        return lines

    def prune(self, leaves: list[Leaf]) -> list[Leaf]:
        """Forget the shadows that traced code has let go of, so that their objects go when plain code's would.

        Gives those of `leaves` whose memory is still in use.
        """
        self._places.clear()
        self.by_place.clear()
        serials, positions = self.watch.ask(lambda: _in_use(self.origins, leaves, self.is_differentiating))
        self.origins = {key: origin for key, origin in self.origins.items() if origin.serial in serials}
        return [leaves[position] for position in positions]

    def variables(self, leaves: list[Leaf]) -> list[str]:
        """Those that later segments may need."""
        places = [origin.place for origin in self.origins.values()] + [leaf.place for leaf in leaves]
        snapshots = [origin.mirror.real_contents for origin in self.origins.values() if origin.mirror is not None]
        return list(dict.fromkeys([*(place.name for place in places if not place.is_fixed), *filter(None, snapshots)]))


def _in_use(
    origins: dict[int, Origin], leaves: list[Leaf], is_differentiating: bool
) -> tuple[frozenset[int], tuple[int, ...]]:
    """The serials of the origins, and the positions of the leaves, that are still needed. It drops the others."""
    while True:
        unused = [key for key, origin in origins.items() if not _is_held(origin, is_differentiating)]
        live = set()
        if leaves:
            idle = Counter(_storage_id(origins[key].shadow) for key in unused)
            live = {id(leaf.storage) for leaf in leaves if _references(leaf, "storage") > idle[id(leaf.storage)]}
            # An array that is fetched again must be known for the memory that its views still use.
            unused = [key for key in unused if _storage_id(origins[key].shadow) not in live]
        if not unused:
            positions = tuple([i for i, leaf in enumerate(leaves) if id(leaf.storage) in live])
            return frozenset(origin.serial for origin in origins.values()), positions
        for key in unused:
            del origins[key]


def _is_held(origin: Origin, is_differentiating: bool) -> bool:
    if _references(origin, "shadow") > (origin.mirror is not None):
        return True
    if (state := state_of(origin.shadow)) is not None:
        return bool(state.pending(origin.shadow))
    return is_differentiating and type(origin.shadow) is Array and origin.shadow._storage.value.has_derivative


def _storage_id(shadow: Any) -> int | None:
    return id(shadow._storage) if type(shadow) is Array else None


def is_shared(items: list[Any], position: int) -> bool:
    """Whether anything but the list holds that item."""
    return _references(_Holder(items[position]), "held") > 1


class _Holder(NamedTuple):
    held: Any


_ALONE = _Holder(object())


def _references(holder: Any, name: str) -> int:
    """How many others refer to what `holder` has under `name`. Lists and cells take no weak references."""
    return sys.getrefcount(getattr(holder, name)) - sys.getrefcount(getattr(_ALONE, "held"))  # noqa: B009
