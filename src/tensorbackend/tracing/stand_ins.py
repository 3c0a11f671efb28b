"""Nested arguments with other leaves, for a function that may change the containers themselves."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import optree

Change = tuple[int, list[Any]]
"""Which container, and its new items. A dict's keys and values take turns."""


class StandIns:
    """`tree` is the original with `replace` applied to each leaf. Lists, dicts and deques are copies."""

    def __init__(self, original: Any, replace: Callable[[Any], Any]) -> None:
        self.pairs: list[tuple[Any, Any]] = []
        """Each leaf that was replaced, and what stands in for it."""
        self._replace = replace
        self._originals: dict[int, tuple[Any, Any]] = {}
        self._containers: list[tuple[Any, Any, list[Any]]] = []
        self.tree = self._rebuilt(original)

    def changes(self) -> list[Change]:
        """What has become of the lists and dicts that were changed, with stand-ins turned back into the originals."""
        found = []
        for position, (_, copy, before) in enumerate(self._containers):
            now = _items(copy)
            if len(now) != len(before) or any(new is not old for new, old in zip(now, before, strict=True)):
                found.append((position, optree.tree_map(self._original, now, is_leaf=self._is_stand_in)))
        return found

    def apply(self, changes: Sequence[Change]) -> None:
        """Make those changes to the original containers."""
        for position, items in changes:
            container = self._containers[position][0]
            items = optree.tree_map(lambda x: x.item if type(x) is _Kept else x, items)
            container.clear()
            if isinstance(container, dict):
                container.update(zip(items[::2], items[1::2], strict=True))
            else:
                container.extend(items)

    def _rebuilt(self, node: Any) -> Any:
        if optree.tree_is_leaf(node):
            if (new := self._replace(node)) is not node:
                self.pairs.append((node, new))
        else:
            children, nesting = optree.tree_flatten(node, is_leaf=lambda child: child is not node)
            rebuilt = [self._rebuilt(child) for child in children]
            is_same = all(new is old for new, old in zip(rebuilt, children, strict=True))
            new = node if is_same and not isinstance(node, list | dict | deque) else nesting.unflatten(rebuilt)
            if isinstance(node, list | dict | deque):
                self._containers.append((node, new, _items(new)))
        if new is not node:
            self._originals[id(new)] = new, node
        return new

    def _is_stand_in(self, item: Any) -> bool:
        return id(item) in self._originals

    def _original(self, item: Any) -> Any:
        return _Kept(self._originals[id(item)][1]) if self._is_stand_in(item) else item


class _Kept:
    """Hides one of the caller's own objects from `tree_map`, which would copy a container."""

    def __init__(self, item: Any) -> None:
        self.item = item


def _items(container: Any) -> list[Any]:
    return [part for pair in container.items() for part in pair] if isinstance(container, dict) else list(container)
