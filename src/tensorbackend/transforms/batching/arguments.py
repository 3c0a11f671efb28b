"""What `in_axes` and `out_axes` say of nested arguments and results."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple

import optree

from tensorbackend.einsum.stacks import stacked, unstacked
from tensorbackend.einsum.structured import is_structured
from tensorbackend.errors import ArgumentError, AxisError, DTypeError, ShapeError
from tensorbackend.tracing import nested
from tensorbackend.tracing.convert import is_numeric
from tensorbackend.tracing.nested import Template
from tensorbackend.tracing.symint import extent_of, holds
from tensorbackend.tracing.trace import CURRENT

_EVERYTHING = slice(None)


class _Part(NamedTuple):
    """What one axis of `in_axes` applies to."""

    template: Template | None
    """None if it is not mapped. It is then passed on as it is."""
    given: Any


class Arguments(NamedTuple):
    """Those of a call of a mapped function."""

    nesting: optree.PyTreeSpec
    """Of `(args, kwargs)`, as far down as `in_axes` goes."""
    parts: tuple[_Part, ...]
    arrays: tuple[Any, ...]
    """Those that are mapped."""
    axes: tuple[int, ...]

    @classmethod
    def of(cls, in_axes: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        in_axes = nested.opened(in_axes)
        each = tuple(in_axes) if isinstance(in_axes, tuple | list) else (in_axes,) * len(args)
        if len(each) != len(args):
            raise ArgumentError(f"in_axes has {len(each)} entries, but the call has {len(args)} positional arguments")
        for position, (axes, argument) in enumerate(zip(each, args, strict=True)):
            if not (prefix := axes_in(axes, "in_axes")[1]).is_leaf():
                nested.leaves_like(prefix, argument, f"argument {position}, to match in_axes,")
        chosen, nesting = axes_in((each, dict.fromkeys(kwargs, 0)), "in_axes")
        parts, arrays, found, names = [], list[Any](), list[int](), list[Any]()
        for axis, accessor, is_field in zip(chosen, nesting.accessors(), nested.in_dataclass(nesting), strict=True):
            given = accessor((args, kwargs))
            is_mapped = axis is not None and (not is_field or any(map(_has_axes, nested.flatten(given)[0])))
            example, inner = unstacked(given, repeat(axis)) if is_mapped else (given, {})
            leaves, template = Template.of(example, _has_axes) if is_mapped else ([], None)
            parts.append(_Part(template, given))
            root = accessor[2:].codify(f"argument {accessor[1].entry}")
            for x, name, place in zip(leaves, template.names(root), template.places, strict=True) if template else ():
                arrays.append(x)
                found.append(_mapped_axis(x, inner.get(place, axis), name))
                names.append(name)
        _require_one_size(arrays, found, names)
        return cls(nesting, tuple(parts), tuple(arrays), tuple(found))

    @property
    def size(self) -> int:
        return self.arrays[0].shape[self.axes[0]]

    def filled(self, rows: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments for one example, from its row of each array."""
        remaining, ours = iter(rows), set(map(id, rows))

        def is_new(x: Any) -> bool:
            return id(x) in ours or is_structured(x)

        return self.nesting.unflatten(
            [
                given if template is None else nested.sharing(given, template.filled(remaining), is_new)
                for template, given in self.parts
            ]
        )

    def at(self, index: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self.filled([x[(*[_EVERYTHING] * axis, index)] for x, axis in zip(self.arrays, self.axes, strict=True)])


def axes_in(tree: Any, what: str) -> tuple[list[int | None], optree.PyTreeSpec]:
    """The leaves of `in_axes` or `out_axes`. A dataclass may keep its defaults in the fields that are no arrays."""
    leaves, nesting = nested.flatten(tree, none_is_leaf=True)
    axes: list[int | None] = []
    for leaf, is_field in zip(leaves, nested.in_dataclass(nesting), strict=True):
        is_axis = hasattr(leaf, "__index__") and not isinstance(leaf, bool) and not _rank(leaf)
        if not is_axis and leaf is not None and not is_field:
            raise DTypeError(f"{what} holds an int or None for each array, but not {leaf!r}")
        axes.append(operator.index(leaf) if is_axis else None)
    return axes, nesting


class Results(NamedTuple):
    """The form of what the function gives for each example."""

    template: Template
    axes: tuple[int | None, ...]
    """For each array, where the batch's axis goes."""
    stacked: Template
    """That of the whole batch. It differs in the classes of structured tensors."""

    @classmethod
    def of(cls, out_axes: Any, returned: Any) -> tuple[list[Any], Results]:
        """Its arrays and numbers, and their form."""
        leaves, template = Template.of(returned, is_numeric)
        chosen, prefix = axes_in(out_axes, "out_axes")
        parts = nested.leaves_like(prefix, returned, "result, to match out_axes,")
        spread = [axis for axis, part in zip(chosen, parts, strict=True) for _ in nested.flatten(part)[0]]
        batch, inner = stacked(returned, spread)
        axes = [inner.get(place, spread[place]) for place in template.places]
        for place, (x, axis) in enumerate(zip(leaves, axes, strict=True)):
            if axis is not None and not -_rank(x) - 1 <= axis <= _rank(x):
                name = template.names("the result")[place]
                raise AxisError(f"out_axes is {axis} for {name}, which has {_rank(x) + 1} axes with that of the batch")
            axes[place] = axis and axis % (_rank(x) + 1)
        return leaves, cls(template, tuple(axes), Template.of(batch, is_numeric)[1] if inner else template)


def _rank(x: Any) -> int:
    return getattr(x, "ndim", 0)


def _has_axes(x: Any) -> bool:
    return is_numeric(x) and _rank(x) > 0


def _mapped_axis(x: Any, axis: Any, name: str) -> int:
    if not _has_axes(x):
        kind = "has no axes" if is_numeric(x) else f"is a {x.__class__.__name__}"
        raise (AxisError if is_numeric(x) else DTypeError)(
            f"vmap cannot map {name}, which {kind}. Give it None in in_axes. "
            "A list holds several arrays: np.asarray makes it one"
        )
    if not -x.ndim <= axis < x.ndim:
        raise AxisError(f"in_axes is {axis} for {name}, which has {x.ndim} axes")
    return axis % x.ndim


def _require_one_size(arrays: Sequence[Any], axes: Sequence[int], names: Sequence[str]) -> None:
    if not arrays:
        raise ArgumentError("vmap needs an array to map, but in_axes chooses none")
    sizes = [x.shape[axis] for x, axis in zip(arrays, axes, strict=True)]
    if not all(holds(extent_of(size) == extent_of(sizes[0]), CURRENT.get(), "vmap") for size in sizes[1:]):
        lines = [f"\n  {name}: {size} along axis {axis}" for name, size, axis in zip(names, sizes, axes, strict=True)]
        raise ShapeError(f"vmap needs one size for the batch, but got several:{''.join(lines)}")
