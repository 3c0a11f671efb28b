"""Ops that move elements without changing them. In a kernel they are index arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorbackend.errors import ArgumentError, ShapeError
from tensorbackend.ops.base import require_axes, require_lengths, require_same_dtype, require_shape
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import Mapped, Op
from tensorbackend.program.sizes import Extent, Nonpolynomial, Shape, Size, minimum, product, symbols_of
from tensorbackend.program.spec import Spec


@dataclass(frozen=True)
class Copy(Op):
    """The operand again. Evaluated, it is in memory of its own, in C order; a plan needs no step for it."""

    family = "tensorbackend.copy.v1"

    def infer(self, guards: Guards, x: Spec) -> Spec:
        return x

    def evaluate(self, xp: Any, x: Any) -> Any:
        return copy_of(xp, x)

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any) -> tuple[Any, ...]:
        return (cotangent,)

    def batch(self, xp: Any, mapped: Mapped, x: Any) -> Any:
        return self(x)


@dataclass(frozen=True)
class Barrier(Op):
    """Its first `count` operands again, once all the others are there. No work moves or merges across it."""

    family = "tensorbackend.barrier.v1"
    count: int

    if not TYPE_CHECKING:

        @property
        def aliases(self):
            return {position: position for position in range(self.count)}

    def infer(self, guards: Guards, *specs: Spec) -> tuple[Spec, ...]:
        if not 0 <= self.count <= len(specs):
            raise ArgumentError(f"cannot pass on {self.count} of {len(specs)} operands")
        return specs[: self.count]

    def evaluate(self, xp: Any, *arrays: Any) -> tuple[Any, ...]:
        return arrays[: self.count]

    def batch(self, xp: Any, mapped: Mapped, *arrays: Any) -> Any:
        return self(*stacked(mapped, arrays))


@dataclass(frozen=True)
class Broadcast(Op):
    """Repeats the operand along those of its axes that are the constant 1. The rank stays."""

    family = "tensorbackend.broadcast.v1"
    aliases = {0: 0}  # noqa: RUF012
    shape: Shape

    def infer(self, guards: Guards, x: Spec) -> Spec:
        if x.ndim != len(self.shape):
            raise ShapeError(f"needs {len(self.shape)} axes, but got {x.ndim}")
        for extent, wanted in zip(x.shape, self.shape, strict=True):
            guards.require(wanted >= 0 if extent == 1 else extent == wanted)
        return Spec(x.dtype, self.shape)

    def evaluate(self, xp: Any, x: Any) -> Any:
        return xp.broadcast_to(x, self.shape)

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any) -> tuple[Any, ...]:
        axes = tuple(axis for axis, extent in enumerate(x._spec.shape) if extent == 1 and self.shape[axis] != 1)
        return (xp.sum(cotangent, axis=axes, keepdims=True),)

    def batch(self, xp: Any, mapped: Mapped, x: Any) -> Any:
        return Broadcast((x._spec.shape[0], *self.shape))(x)


@dataclass(frozen=True)
class Reshape(Op):
    """The same elements in row-major order."""

    family = "tensorbackend.reshape.v1"
    aliases = {0: 0}  # noqa: RUF012
    shape: Shape

    def infer(self, guards: Guards, x: Spec) -> Spec:
        if self.shape != (product(x.shape),):
            require_lengths(guards, self.shape)
        guards.require(product(x.shape) == product(self.shape), "the number of elements cannot change")
        return Spec(x.dtype, self.shape)

    def evaluate(self, xp: Any, x: Any) -> Any:
        return xp.reshape(x, self.shape)

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any) -> tuple[Any, ...]:
        return (Reshape(x._spec.shape)(cotangent),)

    def batch(self, xp: Any, mapped: Mapped, x: Any) -> Any:
        size, *shape = x._spec.shape
        if is_list(shape) and self.shape and self.shape[1:] == tuple(shape[1:]):
            return _on_lists(Reshape((self.shape[0], size, *shape[1:])), x)
        return Reshape((size, *self.shape))(x)


@dataclass(frozen=True)
class Transpose(Op):
    """Axis i of the result is axis `axes[i]` of the operand."""

    family = "tensorbackend.transpose.v1"
    aliases = {0: 0}  # noqa: RUF012
    axes: tuple[int, ...]

    def infer(self, guards: Guards, x: Spec) -> Spec:
        require_axes(x, self.axes)
        if len(self.axes) != x.ndim:
            raise ShapeError(f"axes {self.axes} don't match an array of dimension {x.ndim}")
        return Spec(x.dtype, [x.shape[axis] for axis in self.axes])

    def evaluate(self, xp: Any, x: Any) -> Any:
        return xp.permute_dims(x, self.axes)

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any) -> tuple[Any, ...]:
        return (Transpose(inverse(self.axes))(cotangent),)

    def batch(self, xp: Any, mapped: Mapped, x: Any) -> Any:
        return Transpose((0, *shifted(self.axes)))(x)


@dataclass(frozen=True)
class Slice(Op):
    """Along each axis, `shape` elements from `starts`, `steps` apart. All lie in the operand, unless there are none."""

    family = "tensorbackend.slice.v1"
    aliases = {0: 0}  # noqa: RUF012
    starts: Shape
    steps: tuple[int, ...]
    shape: Shape

    def infer(self, guards: Guards, x: Spec) -> Spec:
        _require_inside(guards, x, self.starts, self.steps, self.shape)
        return Spec(x.dtype, self.shape)

    def evaluate(self, xp: Any, x: Any) -> Any:
        return x[python_slices(self.starts, self.steps, self.shape)]

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any) -> tuple[Any, ...]:
        return (Update(self.starts, self.steps)(xp.zeros_like(x), cotangent),)

    def batch(self, xp: Any, mapped: Mapped, x: Any) -> Any:
        size, *shape = x._spec.shape
        if is_list(shape):
            return _on_lists(Slice(_second(0, self.starts), _second(1, self.steps), _second(size, self.shape)), x)
        return Slice((0, *self.starts), (1, *self.steps), (size, *self.shape))(x)


@dataclass(frozen=True)
class Update(Op):
    """The first operand with a slice replaced by the second. The planner does it in place where it can."""

    family = "tensorbackend.update.v1"
    starts: Shape
    steps: tuple[int, ...]

    def infer(self, guards: Guards, base: Spec, new: Spec) -> Spec:
        require_same_dtype(base, new)
        _require_inside(guards, base, self.starts, self.steps, new.shape)
        return base

    def evaluate(self, xp: Any, base: Any, new: Any) -> Any:
        return self.evaluate_in_place(xp, copy_of(xp, base), new)

    def evaluate_in_place(self, xp: Any, base: Any, new: Any) -> Any:
        base[python_slices(self.starts, self.steps, new.shape)] = new
        return base

    def vjp(self, xp: Any, cotangent: Any, result: Any, base: Any, new: Any) -> tuple[Any, ...]:
        return self(cotangent, xp.zeros_like(new)), Slice(self.starts, self.steps, new._spec.shape)(cotangent)

    def batch(self, xp: Any, mapped: Mapped, *arrays: Any) -> Any:
        stacks = stacked(mapped, arrays)
        if is_list(stacks[0]._spec.shape[1:]):
            return _on_lists(Update(_second(0, self.starts), _second(1, self.steps)), *stacks)
        return Update((0, *self.starts), (1, *self.steps))(*stacks)


@dataclass(frozen=True)
class Concatenate(Op):
    family = "tensorbackend.concatenate.v1"
    axis: int

    def infer(self, guards: Guards, first: Spec, *others: Spec) -> Spec:
        require_axes(first, [self.axis])
        require_same_dtype(first, *others)
        before, after = first.shape[: self.axis], first.shape[self.axis + 1 :]
        for other in others:
            require_shape(guards, other.shape, before + other.shape[self.axis : self.axis + 1] + after)
        return Spec(first.dtype, (*before, sum(x.shape[self.axis] for x in (first, *others)), *after))

    def evaluate(self, xp: Any, *arrays: Any) -> Any:
        return xp.concat(arrays, axis=self.axis)

    def vjp(self, xp: Any, cotangent: Any, result: Any, *arrays: Any) -> tuple[Any, ...]:
        starts: list[Any] = [0] * result.ndim
        pieces = []
        for array in arrays:
            pieces.append(Slice(tuple(starts), (1,) * result.ndim, array._spec.shape)(cotangent))
            starts[self.axis] += array._spec.shape[self.axis]
        return tuple(pieces)

    def batch(self, xp: Any, mapped: Mapped, *arrays: Any) -> Any:
        stacks = stacked(mapped, arrays)
        if self.axis == 0 and is_list(stacks[0]._spec.shape[1:]):
            return _on_lists(self, *stacks)
        return Concatenate(self.axis + 1)(*stacks)


def is_list(shape: Sequence[Extent]) -> bool:
    """Whether it may be the shape of a list that grows and shrinks in a loop.

    That happens in place only along the outermost axis, so a batch of lists is kept with the batch's axis second. The
    transposes to and from that order cancel, provided that every op on the list has them.
    """
    return any(symbol.from_data for symbol in symbols_of(shape[:1]))


def _on_lists(op: Op, *stacks: Any) -> Any:
    return moved(op(*[moved(x, 0, 1) for x in stacks]), 1, 0)


def _second(item: Any, items: Sequence[Any]) -> tuple[Any, ...]:
    return items[0], item, *items[1:]


def inverse(axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def shifted(axes: tuple[int, ...]) -> tuple[int, ...]:
    """The same axes behind a new first one."""
    return tuple([axis + 1 for axis in axes])


def moved(x: Any, source: int, destination: int) -> Any:
    """A traced array with one axis in another place. Both count from the front."""
    axes = [axis for axis in range(x.ndim) if axis != source]
    return x if source == destination else Transpose((*axes[:destination], source, *axes[destination:]))(x)


def repeated(x: Any, size: Extent) -> Any:
    """A traced array, so many times along a new first axis. Unlike NumPy's broadcasting, this never guards a size."""
    return Broadcast((size, *x._spec.shape))(Reshape((1, *x._spec.shape))(x))


def stacked(mapped: Mapped, operands: Sequence[Any]) -> list[Any]:
    """The operands of a batching rule, now all with the batch's axis."""
    size = operands[mapped.index(True)]._spec.shape[0]
    return [x if is_mapped else repeated(x, size) for x, is_mapped in zip(operands, mapped, strict=True)]


def copy_of(xp: Any, x: Any) -> Any:
    """A writable copy in C order."""
    if isinstance(x, np.ndarray) and x.size > 1 and not any(x.strides) and not any(x.flat[0].tobytes()):
        return np.zeros(x.shape, x.dtype)  # This touches no page.
    copy = xp.empty(x.shape, dtype=x.dtype, device=xp.device)
    copy[...] = x
    return copy


def in_c_order(xp: Any, x: Any) -> Any:
    """`x` itself if it is in C order or its library has no orders, and else a copy."""
    return x if not hasattr(x, "flags") or x.flags.c_contiguous else copy_of(xp, x)


def python_slices(starts: Any, steps: tuple[int, ...], shape: Any) -> tuple[Any, ...]:
    """The index that picks a `Slice` whose sizes are ints. No bound overshoots, which the standard leaves undefined."""
    index = []
    for start, step, length in zip(starts, steps, shape, strict=True):
        stop = start + (length - 1) * step + (1 if step > 0 else -1)
        index.append(slice(start, stop if stop >= 0 else None, step) if length else slice(0, 0))
    return (*index, ...)


def _if_not_empty(length: Extent) -> Extent:
    """A simpler spelling of `length` that is right whenever it is not 0."""
    atom = length.atom if isinstance(length, Size) else None
    is_clipped = (
        isinstance(atom, Nonpolynomial) and atom.function == "max" and len(atom.arguments) == 2 and 0 in atom.arguments
    )
    return sum(atom.arguments) if isinstance(atom, Nonpolynomial) and is_clipped else length


def _require_inside(guards: Guards, x: Spec, starts: Shape, steps: tuple[int, ...], shape: Shape) -> None:
    if not len(starts) == len(steps) == len(shape) == x.ndim or 0 in steps:
        raise ArgumentError(f"needs a start, a length and a step other than 0 for each of {x.ndim} axes")
    for start, step, length, extent in zip(starts, steps, shape, x.shape, strict=True):
        if length is extent and step == 1 and start == 0:
            continue
        guards.require(length >= 0)
        low, high = (start, start + (_if_not_empty(length) - 1) * step)[:: 1 if step > 0 else -1]
        for slack in (low, extent - 1 - high):
            # Kernels trust this. The product lets an empty slice start anywhere.
            if not guards._prove(slack >= 0):
                guards.require(minimum(length, 1) * slack >= 0, "a slice must lie inside its array")
