"""Views as steps from a storage's value to an array's, each of which can be read through and written back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorbackend.ops.elementwise import Imag, MakeComplex, Real
from tensorbackend.ops.views import Broadcast, Reshape, Slice, Transpose, Update, inverse, python_slices
from tensorbackend.program.sizes import Extent, Shape, Symbol, evaluate
from tensorbackend.tracing.apply import apply
from tensorbackend.tracing.trace import Value, refuse


class ViewStep:
    """One step of a view. Subclasses are frozen dataclasses."""

    def read(self, base: Value) -> Value:
        raise NotImplementedError

    def write(self, base: Value, new: Value) -> Value:
        """`base` with `new` in the place of what `read` gives."""
        raise NotImplementedError

    def strides_from(self, strides: Shape) -> Shape:
        """The view's strides in elements, given its base's."""
        raise NotImplementedError

    def of_array(self, base: Any, sizes: dict[Symbol, int]) -> Any:
        """The same view of a NumPy or CuPy array, for a result that must share memory."""
        raise NotImplementedError


@dataclass(frozen=True)
class Window(ViewStep):
    """Any run of slices, integer indices, new axes and transposes. As one step, a write through it costs the slice."""

    starts: Shape
    steps: tuple[int, ...]
    lengths: Shape
    """These three have an entry for each axis of the base."""
    axes: tuple[int | None, ...]
    """The base's axis behind each of the view's, or None for a new one. Those left out have length 1."""
    whole: bool
    """Every element of the base is in it, in order along each axis."""

    @classmethod
    def over(cls, shape: Shape, axes: tuple[int | None, ...]) -> Window:
        return cls((0,) * len(shape), (1,) * len(shape), shape, axes, True)

    @property
    def shape(self) -> Shape:
        return tuple([1 if axis is None else self.lengths[axis] for axis in self.axes])

    @property
    def is_identity(self) -> bool:
        return self.whole and self.axes == tuple(range(len(self.lengths)))

    def then(self, other: Window) -> Window | None:
        """This and then `other`, as one; None if `other` empties one of the new axes."""
        starts, steps, lengths = list(self.starts), list(self.steps), list(self.lengths)
        for axis, start, step, length in zip(self.axes, other.starts, other.steps, other.lengths, strict=True):
            if axis is not None:
                starts[axis], steps[axis], lengths[axis] = (
                    starts[axis] + start * steps[axis],
                    steps[axis] * step,
                    length,
                )
            elif length != 1:
                return None
        axes = tuple([None if axis is None else self.axes[axis] for axis in other.axes])
        return Window(tuple(starts), tuple(steps), tuple(lengths), axes, self.whole and other.whole)

    def read(self, base: Value) -> Value:
        value = base if self.whole else apply(Slice(self.starts, self.steps, self.lengths), base)
        value = transposed(value, self._order())
        return value if len(self.axes) == len(self.lengths) and None not in self.axes else reshaped(value, self.shape)

    def write(self, base: Value, new: Value) -> Value:
        new = self.as_slice(new)
        return new if self.whole else apply(Update(self.starts, self.steps), base, new)

    def as_slice(self, new: Value) -> Value:
        """`new`, which has the view's axes, with the base's."""
        order = self._order()
        return transposed(reshaped(new, tuple([self.lengths[axis] for axis in order])), inverse(order))

    def strides_from(self, strides: Shape) -> Shape:
        return tuple([0 if axis is None else strides[axis] * self.steps[axis] for axis in self.axes])

    def of_array(self, base: Any, sizes: dict[Symbol, int]) -> Any:
        if self.whole and sorted(self._kept()) == list(range(base.ndim)) and None not in self.axes:
            return base.transpose(self.axes)
        starts, lengths, shape = ([evaluate(e, sizes) for e in es] for es in (self.starts, self.lengths, self.shape))
        return base[python_slices(starts, self.steps, lengths)].transpose(self._order()).reshape(shape)

    def _kept(self) -> list[int]:
        return [axis for axis in self.axes if axis is not None]

    def _order(self) -> tuple[int, ...]:
        # Dropped axes stay where they are, so that indexing alone transposes nothing.
        kept = iter(self._kept())
        return tuple([next(kept) if axis in self.axes else axis for axis in range(len(self.lengths))])


@dataclass(frozen=True)
class Reshaped(ViewStep):
    shape: Shape
    strides: Shape

    def read(self, base: Value) -> Value:
        return reshaped(base, self.shape)

    def write(self, base: Value, new: Value) -> Value:
        return reshaped(new, base.spec.shape)

    def strides_from(self, strides: Shape) -> Shape:
        return self.strides

    def of_array(self, base: Any, sizes: dict[Symbol, int]) -> Any:
        return base.reshape([evaluate(extent, sizes) for extent in self.shape])


@dataclass(frozen=True)
class Stretched(ViewStep):
    """A broadcast of the same rank, which is read-only."""

    shape: Shape
    repeated: tuple[bool, ...]

    def read(self, base: Value) -> Value:
        ones = tuple([1 if repeated else e for e, repeated in zip(base.spec.shape, self.repeated, strict=True)])
        return apply(Broadcast(self.shape), reshaped(base, ones))

    def strides_from(self, strides: Shape) -> Shape:
        return tuple([0 if repeated else stride for stride, repeated in zip(strides, self.repeated, strict=True)])

    def of_array(self, base: Any, sizes: dict[Symbol, int]) -> Any:
        return np.broadcast_to(base, [evaluate(extent, sizes) for extent in self.shape])


@dataclass(frozen=True)
class Overlapping(Stretched):
    """A broadcast that NumPy would let the user write to, as one from `np.broadcast_arrays`."""

    def write(self, base: Value, new: Value) -> Value:
        raise refuse("cannot follow a write to a broadcast array, whose elements share memory. Copy it first")

    def of_array(self, base: Any, sizes: dict[Symbol, int]) -> Any:
        return np.broadcast_arrays(base, super().of_array(base, sizes))[0]


@dataclass(frozen=True)
class ComplexPart(ViewStep):
    """The real or the imaginary parts of complex elements."""

    imaginary: bool

    def read(self, base: Value) -> Value:
        return apply(Imag() if self.imaginary else Real(), base)

    def write(self, base: Value, new: Value) -> Value:
        other = ComplexPart(not self.imaginary).read(base)
        return apply(MakeComplex(), *((other, new) if self.imaginary else (new, other)))

    def strides_from(self, strides: Shape) -> Shape:
        return tuple([2 * stride for stride in strides])

    def of_array(self, base: Any, sizes: dict[Symbol, int]) -> Any:
        return base.imag if self.imaginary else base.real


def extended(view: tuple[ViewStep, ...], step: ViewStep) -> tuple[ViewStep, ...]:
    """`view` and then `step`, in as few steps as can say it."""
    last = view[-1] if view else None
    if isinstance(step, Window) and isinstance(last, ComplexPart):
        return *extended(view[:-1], step), last  # A write then costs the window, not the whole array.
    if isinstance(step, Window) and isinstance(last, Window) and (joined := last.then(step)):
        view, step = view[:-1], joined
    elif isinstance(step, Reshaped) and isinstance(last, Reshaped):
        view = view[:-1]
    return view if isinstance(step, Window) and step.is_identity else (*view, step)


def reshaped(value: Value, shape: tuple[Extent, ...]) -> Value:
    return value if value.spec.shape == shape else apply(Reshape(shape), value)


def transposed(value: Value, axes: tuple[int, ...]) -> Value:
    return value if axes == tuple(range(len(axes))) else apply(Transpose(axes), value)
