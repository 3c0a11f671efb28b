"""Memory as the traced code sees it: something that views share and writes change."""

from __future__ import annotations

from typing import Any, NamedTuple

from tensorbackend.errors import ArgumentError
from tensorbackend.ops.views import Update
from tensorbackend.program.sizes import Extent, Shape
from tensorbackend.tracing.apply import trace_of
from tensorbackend.tracing.trace import CURRENT, Value, check_alive, refuse
from tensorbackend.tracing.views import ViewStep, Window


class Layout(NamedTuple):
    """All that tracing may depend on of a real array's strides."""

    order: tuple[int, ...]
    """Its axes, from the outermost in memory to the innermost."""
    packed: tuple[bool, ...]
    """For each in that order: whether its stride is exactly the span of what lies inside it."""


def layout_of(array: Any) -> Layout | None:
    """None for C order, and for a library that has no strides."""
    if not hasattr(array, "strides") or array.flags.c_contiguous:
        return None
    shape, strides = array.shape, array.strides
    moving = [axis for axis in range(array.ndim) if shape[axis] != 1 and strides[axis]]
    by_stride = iter(sorted(moving, key=lambda axis: -abs(strides[axis])))
    order = tuple([next(by_stride) if axis in moving else axis for axis in range(array.ndim)])
    packed, span = [], array.itemsize
    for axis in reversed(order):
        packed.append(shape[axis] == 1 or strides[axis] == span)
        span = span if shape[axis] == 1 else strides[axis] * shape[axis]
    return Layout(order, tuple(packed[::-1]))


class Storage:
    """A block of memory. `value` is what it holds now, with its axes in the order in which they lie."""

    __slots__ = ("external", "packed", "unwritable", "value", "written")

    def __init__(self, value: Value, packed: tuple[bool, ...] | None = None) -> None:
        self.value = value
        self.packed = packed
        self.written = False
        self.external: Any = None
        """Set by `jit` when the memory is the caller's, to say whose."""
        self.unwritable: str | None = None
        """Why it may not be written, when something that we do not model shares it."""

    def strides(self) -> Shape:
        """In elements. Where there are gaps the numbers are made up, but such that no axes merge across one."""
        strides: list[Extent] = []
        span: Extent = 1
        for axis in reversed(range(self.value.spec.ndim)):
            strides.append(span if self.packed is None or self.packed[axis] else 2 * span + 3)
            span = strides[-1] * self.value.spec.shape[axis]
        return tuple(strides[::-1])

    def read(self, view: tuple[ViewStep, ...]) -> Value:
        value = self.value
        for step in view:
            value = step.read(value)
        return value

    def write(self, view: tuple[ViewStep, ...], new: Value) -> None:
        """Put `new`, which has the view's spec, where the view looks."""
        check_alive(self.value.trace)
        if self.unwritable:
            raise refuse(f"cannot follow a write to an array that {self.unwritable}")
        if CURRENT.get() not in (None, self.value.trace):
            raise refuse("cannot follow a write to an array from outside the function being traced")
        trace = trace_of([self.value, new])
        self.written = True
        if trace is not None:
            self.value = trace.adopt(self._with(view, new))
        elif len(view) == 1 and isinstance(window := view[0], Window):
            self._write_now(Update(window.starts, window.steps), window.as_slice(new))
        else:
            rank = self.value.spec.ndim
            self._write_now(Update((0,) * rank, (1,) * rank), self._with(view, new))

    def _with(self, view: tuple[ViewStep, ...], new: Value) -> Value:
        bases = [self.value]
        for step in view[:-1]:
            bases.append(step.read(bases[-1]))
        for step, base in reversed(list(zip(view, bases, strict=False))):
            new = step.write(base, new)
        return new

    def _write_now(self, update: Update, new: Value) -> None:
        # Eager memory may be shared with another library's array, which must see the write.
        context = self.value.context
        assert context is not None
        with context._backend.on_device(context._device):
            try:
                update.evaluate_in_place(context._xp, self.value.data, context.asarray(new.data))
            except ValueError as error:
                raise ArgumentError(str(error), phase="run") from error
