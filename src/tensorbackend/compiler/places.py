"""Where stored values lie: buffers, and offsets and strides in them, all counted in elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

from tensorbackend.compiler.indices import dense_strides, matching_axes
from tensorbackend.ops.views import Broadcast, Reshape, Slice, Transpose, Update
from tensorbackend.program.dtypes import DType
from tensorbackend.program.op import Op
from tensorbackend.program.sizes import Extent, Shape, Symbol, magnitude, product
from tensorbackend.program.spec import Spec

LAZY_ZERO_BYTES = 1 << 22
"""Fewer zeros than this are quicker to write into memory at hand than to get as fresh pages."""


@dataclass(eq=False)
class Buffer:
    """The memory of one array. All but the caller's are C-contiguous."""

    dtype: DType
    shape: Shape
    origin: Literal["input", "host", "library", "plan"] = "plan"
    """"host" is a single number that stays on the host whatever the backend, as a Python number does."""
    starts_zero: bool = False
    """Its first step fills it with zeros. A large one is allocated as zeros instead, which touches no page."""


class Place(NamedTuple):
    buffer: Buffer
    offset: Extent
    shape: Shape
    strides: Shape
    is_nested: bool = True
    """Each stride is 0, or is positive and spans the axes with smaller ones."""

    @property
    def is_whole(self) -> bool:
        """Whether this is all of its buffer, in C order."""
        return self.is_front and bool(product(self.shape) == product(self.buffer.shape))

    @property
    def is_front(self) -> bool:
        """Whether this is the first part of its buffer, in C order."""
        return bool(self.offset == 0) and self.has_strides(dense_strides(self.shape))

    @property
    def repeats(self) -> bool:
        return any(stride == 0 and extent != 1 for extent, stride in zip(self.shape, self.strides, strict=True))

    def has_strides(self, strides: Shape) -> bool:
        return all(n == 1 or ours == theirs for n, ours, theirs in zip(self.shape, self.strides, strides, strict=True))

    def sliced(self, starts: Shape, steps: Sequence[int], shape: Shape) -> Place:
        offset = self.offset + sum(start * stride for start, stride in zip(starts, self.strides, strict=True))
        strides = tuple([stride * step for stride, step in zip(self.strides, steps, strict=True)])
        return Place(self.buffer, offset, shape, strides, self.is_nested and all(step > 0 for step in steps))

    def reshaped(self, shape: Shape) -> Place | None:
        """None if that takes a copy."""
        strides: list[Extent] = [0] * len(shape)
        for old, new in matching_axes(self.shape, shape):
            if any(self.strides[a] != self.strides[b] * self.shape[b] for a, b in pairwise(old)):
                return None
            for axis, stride in zip(new, dense_strides(tuple([shape[axis] for axis in new])), strict=True):
                strides[axis] = stride * (self.strides[old[-1]] if old else 1)
        return self._replace(shape=shape, strides=tuple(strides))

    def viewed(self, op: Op) -> Place | None:
        """None if that takes a copy."""
        if isinstance(op, Reshape):
            return self.reshaped(op.shape)
        if isinstance(op, Slice):
            return self.sliced(op.starts, op.steps, op.shape)
        if isinstance(op, Transpose):
            shape, strides = (tuple([items[axis] for axis in op.axes]) for items in (self.shape, self.strides))
            return self._replace(shape=shape, strides=strides)
        assert isinstance(op, Broadcast)
        strides = tuple([0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True)])
        return self._replace(shape=op.shape, strides=strides)

    def holds_matrices(self) -> bool:
        """Whether BLAS can read the last two axes where they lie."""
        strides = [stride for extent, stride in zip(self.shape[-2:], self.strides[-2:], strict=True) if extent != 1]
        return self.is_nested and 0 not in strides and (len(strides) < 2 or 1 in strides)


def fresh(dtype: DType, shape: Shape, origin: Literal["library", "plan"] = "plan") -> Place:
    """All of a new buffer."""
    return Place(Buffer(dtype, shape, origin), 0, shape, dense_strides(shape))


def fresh_like(place: Place) -> Place:
    """All of a new buffer, with the axes in the order of `place` if that has no gaps."""
    new = fresh(place.buffer.dtype, place.shape)
    order = sorted(range(len(place.shape)), key=lambda axis: -magnitude(place.strides[axis]))
    strides = _strides_in_order(place.shape, order)
    return new._replace(strides=strides) if place.has_strides(strides) and not place.has_strides(new.strides) else new


def margins_of(op: Update | Slice, whole: Shape, part: Shape) -> list[tuple[Shape, Shape]] | None:
    """The starts and shapes of slices that cover what an update leaves, if that is only a thin frame."""
    starts: list[Extent] = [0] * len(whole)
    extents = list(whole)
    frame = []
    for axis, (start, step, extent, length) in enumerate(zip(op.starts, op.steps, whole, part, strict=True)):
        after = extent - length - start
        if step != 1 or not isinstance(start, int) or not isinstance(after, int) or min(start, after) < 0:
            return None
        if isinstance(length, int) and start + after > length // 4:
            return None
        for starts[axis], extents[axis] in (0, start), (start + length, after):
            if extents[axis] != 0:
                frame.append((tuple(starts), tuple(extents)))
        starts[axis], extents[axis] = start, length
    return frame


def _strides_in_order(shape: Shape, order: Sequence[int]) -> Shape:
    by_axis = dict(zip(order, dense_strides(tuple([shape[axis] for axis in order])), strict=True))
    return tuple([by_axis[axis] for axis in range(len(shape))])


class Layout(NamedTuple):
    """What a plan may assume about the strides of an input. The default is C order."""

    order: tuple[int, ...] | None = None
    """The axes from outermost to innermost, for an array that has no gaps but is not in C order."""
    strided: bool = False
    """The strides are known only when the program runs."""
    unit: int | None = None
    """The axis of a strided array along which elements are neighbours."""
    nested: bool = False
    """The strides are positive, and each spans the axes with smaller ones."""

    @classmethod
    def of(cls, shape: Sequence[int], strides: Sequence[int]) -> Layout:
        """The class of an array with these strides, in elements."""
        axes = sorted((axis for axis in range(len(shape)) if shape[axis] != 1), key=lambda axis: -abs(strides[axis]))
        if not math.prod(shape):
            return cls()
        spans = [strides[axis] * shape[axis] for axis in axes[1:]] + [1]
        if all(strides[axis] == span for axis, span in zip(axes, spans, strict=False)):
            if axes == sorted(axes):
                return cls()
            # An axis of extent 1 can go anywhere. Guess Fortran order if that fits, as other sizes will have it.
            backwards = tuple(range(len(shape)))[::-1]
            singles = [axis for axis in backwards if axis not in axes]
            return cls(backwards if axes == sorted(axes, reverse=True) else (*singles, *axes))
        nested = all(strides[axis] >= span > 0 for axis, span in zip(axes, spans, strict=True))
        return cls(None, True, next((axis for axis in axes if strides[axis] == 1), None), nested)

    def stride_symbols(self, position: int, rank: int) -> dict[int, Symbol]:
        """The symbol for each stride that input `position` must supply, by axis."""
        axes = [axis for axis in range(rank) if self.strided and axis != self.unit]
        return {axis: Symbol(f"stride{position}[{axis}]", signed=not self.nested) for axis in axes}

    def place(self, position: int, spec: Spec, on_host: bool) -> Place:
        buffer = Buffer(spec.dtype, spec.shape, "host" if on_host else "input")
        if not self.strided:
            return Place(buffer, 0, spec.shape, _strides_in_order(spec.shape, self.order or range(spec.ndim)))
        symbols = self.stride_symbols(position, spec.ndim)
        strides = tuple([symbols[axis].size if axis in symbols else 1 for axis in range(spec.ndim)])
        return Place(buffer, 0, spec.shape, strides, self.nested)
