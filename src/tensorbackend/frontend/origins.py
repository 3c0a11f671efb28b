"""Where each shadow came from, and which of them traced code still holds."""

from __future__ import annotations

import sys
from collections import Counter
from typing import Any, NamedTuple

from tensorbackend.frontend.leaves import Leaf
from tensorbackend.frontend.mirrors import Mirror
from tensorbackend.frontend.watch import Place
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.nested import state_of


class Origin(NamedTuple):
    shadow: Any
    place: Place
    serial: int
    mirror: Mirror | None = None
    settings: dict[str, Any] | None = None
    """Of a function: its name, defaults and the like, when it and the real one were last alike."""


def in_use(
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
