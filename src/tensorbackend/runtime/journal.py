"""What a call has overwritten in its inputs, kept in case it fails."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorbackend.compiler.stores import write_changes
from tensorbackend.ops.views import copy_of
from tensorbackend.runtime.namespace import Namespace

Restore = Callable[[Any], Any]
"""Takes back some stores, in the array that it is given."""

_MOST_COPIES = 3
"""An array's entries are merged when they hold so many times its own size."""
_LEAST_MERGED_BYTES = 1 << 20


class Journal:
    def __init__(self, xp: Namespace) -> None:
        self._xp = xp
        self._entries: dict[int, tuple[Any, list[Restore], int]] = {}
        """By its id, each array, what restores it in order of writing, and the bytes that this holds."""

    def add(self, array: Any, restore: Restore, size: int) -> None:
        _, restores, held = self._entries.get(id(array)) or (array, [], 0)
        restores.append(restore)
        held += size
        self._entries[id(array)] = array, restores, held
        if held > _LEAST_MERGED_BYTES and held > _MOST_COPIES * array.nbytes:
            now = copy_of(self._xp, array)
            original = copy_of(self._xp, now)
            for earlier in reversed(restores):
                earlier(original)
            self._entries[id(array)] = array, [lambda target: write_changes(target, now, original)], 2 * array.nbytes

    def undo(self) -> None:
        for array, restores, _ in self._entries.values():
            for restore in reversed(restores):
                restore(array)
