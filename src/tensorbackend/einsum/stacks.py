"""The classes of structured tensors as `vmap` and `scan` take them apart along an axis, or stack them.

Only the classes change. The caller takes or stacks the payloads, along the axes that it is told.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from tensorbackend.einsum.structured import is_structured, unchecked
from tensorbackend.errors import ArgumentError, AxisError
from tensorbackend.tracing import nested

Reclassed = tuple[Any, dict[int, int]]
"""A nested value; and for each structured tensor, by its place among the leaves, the stack's axis in its payload."""


def unstacked(tree: Any, axes: Iterable[int | None]) -> Reclassed:
    """With the classes of one row. `axes` has that of the stack for each leaf, or None."""
    return _reclassed(tree, axes, _without_axis)


def stacked(tree: Any, axes: Iterable[int | None]) -> Reclassed:
    """With the classes of a stack of such values."""
    return _reclassed(tree, axes, _with_axis)


def _reclassed(tree: Any, axes: Iterable[int | None], change: Callable[..., tuple[list[int], int]]) -> Reclassed:
    leaves, nesting = nested.flatten(tree, is_leaf=is_structured)
    inner = {}
    for place, (x, axis) in enumerate(zip(leaves, axes, strict=False)):
        if axis is not None and is_structured(x):
            classes, inner[place] = change(x.axis_classes, axis)
            leaves[place] = unchecked(x.payload, classes)
    return nesting.unflatten(leaves) if inner else tree, inner


def _without_axis(classes: tuple[int, ...], axis: int) -> tuple[list[int], int]:
    if not -len(classes) <= axis < len(classes):
        raise AxisError(f"cannot go along axis {axis} of a StructuredTensor with {len(classes)} axes")
    if classes.count(gone := classes[axis]) > 1:
        raise ArgumentError(
            f"cannot go along axis {axis} of a StructuredTensor with the classes {classes}, since other axes share its "
            "class. Give that axis a class of its own, or pass the tensor whole"
        )
    return [number - (number > gone) for number in classes if number != gone], gone


def _with_axis(classes: tuple[int, ...], axis: int) -> tuple[list[int], int]:
    if not -len(classes) - 1 <= axis <= len(classes):
        raise AxisError(f"cannot stack a StructuredTensor with {len(classes)} axes along axis {axis}")
    new = len(set(classes[: (axis := axis % (len(classes) + 1))]))
    others = [number + (number >= new) for number in classes]
    return [*others[:axis], new, *others[axis:]], new
