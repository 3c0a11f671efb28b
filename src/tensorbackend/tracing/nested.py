"""Walks nested arguments and results: tuples, lists and dicts, or the shadows that traced code holds for them."""

from __future__ import annotations

import copy
import operator
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import optree

DICTS = (dict, OrderedDict, defaultdict)


class Shadow:
    """What traced code holds in the place of an object from outside. The front end gives it its behaviour."""

    __slots__ = ()


class Undecided(Shadow):
    """The shadow of one of several objects, of which only the data say which. Its state does each thing for each."""

    __slots__ = ()


def is_undecided(obj: Any) -> bool:
    return issubclass(type(obj), Undecided) and hasattr(state_of(obj), "alternatives")


def state_of(obj: Any) -> Any:
    """What the front end knows of a shadow, which passes every attribute on. None for anything else."""
    return object.__getattribute__(obj, "_shadow_state") if issubclass(type(obj), Shadow) else None


def is_tuple(kind: type) -> bool:
    return kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_fields"))


def parts_of(obj: Any) -> list[Any] | None:
    """What a container holds, with a dict's keys and values in turns. None for anything else, shadows too."""
    kind = type(obj)
    if kind in (list, deque, set) or is_tuple(kind):
        return list(obj)
    if kind in DICTS or kind is Counter:
        return [part for pair in obj.items() for part in pair]
    return [obj.start, obj.stop, obj.step] if kind is slice else None


def refill(container: Any, parts: Iterable[Any]) -> Any:
    """Give a mutable container other contents."""
    parts = list(parts)
    container.clear()
    if isinstance(container, dict):
        container.update(dict(zip(parts[::2], parts[1::2], strict=True)))
    else:
        (container.update if isinstance(container, set) else container.extend)(parts)
    return container


def are_identical(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def mapped(change: Callable[[Any], Any], tree: Any, *, opens: bool = True, copies: bool = False) -> Any:
    """`tree` with `change` applied to each leaf. A container in which nothing changes is kept, unless `copies`.

    With `opens`, the shadow of a list or a dict is read whole, and gives a plain one. Otherwise it is a leaf.
    """
    if opens and (state := state_of(tree)) is not None:
        tree = state.opened(tree)
    if (parts := parts_of(tree)) is None:
        return change(tree)
    kind, new = type(tree), list(parts)
    for position in range(1, len(parts), 2) if issubclass(kind, dict) else range(len(parts)):
        new[position] = mapped(change, parts[position], opens=opens, copies=copies)
    if not copies and are_identical(new, parts):
        return tree
    if kind is slice:
        return slice(*new)
    return tuple.__new__(kind, new) if issubclass(kind, tuple) else refill(copy.copy(tree), new)


def leaves(tree: Any, *, opens: bool = True) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    mapped(note, tree, opens=opens)
    return found


def opened(tree: Any) -> Any:
    """`tree` with plain lists and dicts."""
    return mapped(lambda leaf: leaf, tree)


def flatten(tree: Any) -> tuple[list[Any], optree.PyTreeSpec]:
    """The leaves, in the order that programs and files use, and how to nest others like them."""
    return optree.tree_flatten(opened(tree))
