"""What a traced function returns, on its way back to a caller who knows of no shadows."""

from __future__ import annotations

from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import optree

from tensorbackend.capture.objects import can_shadow, state_of
from tensorbackend.capture.shadows import Capture
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.once import SingleUseTrace
from tensorbackend.tracing.symint import SymInt


def unshadowed(capture: Capture, result: Any) -> Any:
    """`result` with the real object for each shadow, at any depth. Arrays stay traced.

    A trace for one call is told of the attributes that hold them, so that it can put their data there.
    """
    seen: set[int] = set()

    def is_traced(item: Any) -> bool:
        return type(item) in (Array, SymInt)

    def is_shadow(item: Any) -> bool:
        return id(item) in capture.origins and not (is_traced(item) or isinstance(item, tuple))

    def real(leaf: Any) -> Any:
        if is_traced(leaf):
            return leaf
        if is_shadow(leaf) and id(leaf) not in capture.made:
            return capture.origins[id(leaf)].real
        obj = capture.made.get(id(leaf), leaf)
        if id(obj) not in seen and _is_record(capture, obj):
            seen.add(id(obj))
            for name, value in state_of(obj).items():
                settle(obj, name, value)
        return obj

    def settle(obj: Any, name: str, value: Any) -> None:
        leaves, nesting = optree.tree_flatten(value, is_leaf=is_shadow)
        reals = list(map(real, leaves))
        if any(map(is_shadow, leaves)):
            object.__setattr__(obj, name, nesting.unflatten(reals))
        if any(map(is_traced, leaves)) and isinstance(capture.trace, SingleUseTrace):
            capture.trace.attributes.append((obj, name))

    return optree.tree_map(real, result, is_leaf=is_shadow)


def _is_record(capture: Capture, obj: Any) -> bool:
    """Whether the traced code may have put arrays in the attributes of `obj`."""
    kind = type(obj)
    return (
        kind is SimpleNamespace or is_dataclass(kind) or (can_shadow(obj) and not capture.is_library(kind.__module__))
    )
