"""Memory as the traced code sees it: something that views share and writes change."""

from __future__ import annotations

from itertools import takewhile
from typing import Any, NamedTuple
from weakref import ref

from tensorbackend.errors import ArgumentError
from tensorbackend.ops.checks import Require
from tensorbackend.ops.elementwise import UFUNCS
from tensorbackend.ops.transfer import Transfer
from tensorbackend.ops.views import Update
from tensorbackend.program.sizes import Extent, Shape
from tensorbackend.tracing.apply import apply, trace_of
from tensorbackend.tracing.regions import choose
from tensorbackend.tracing.trace import CURRENT, Trace, Value, check_alive, made_current, refuse
from tensorbackend.tracing.views import ViewStep, Window, reshaped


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


class Link(NamedTuple):
    """After a loop or a branch, an array may be one that was there before, or one that another variable holds."""

    storage: ref[Storage]
    other: ref[Storage]
    view: tuple[ViewStep, ...] | None
    """From the other's memory to this one's, if that can be said."""
    condition: Any
    """A traced bool: whether it is."""
    kept: Any = None
    """Keeps the other alive if it is the caller's, who can see it even when no variable holds it."""


_PARTLY = "an array is written that overlaps another"


class Storage:
    """A block of memory. `value` is what it holds now, with its axes in the order in which they lie."""

    __slots__ = ("__weakref__", "external", "home", "is_lent", "packed", "ticket", "unwritable", "value", "written")

    def __init__(self, value: Value, packed: tuple[bool, ...] | None = None) -> None:
        self.value = value
        self.packed = packed
        self.written = False
        self.is_lent = False
        """It is eager, and the library may hold views of it that we do not know of."""
        self.home = CURRENT.get() or value.trace
        """The trace in which it was made."""
        self.external: Any = None
        """Set by `jit` when the memory is the caller's, to say whose."""
        self.unwritable: str | None = None
        """Why it may not be written, when something that we do not model shares it."""
        self.ticket: tuple[Any, Any] | None = None
        """Set by the front end when it may be in a list that grows in a loop."""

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
        trace = trace_of([self.value, new])
        if trace is not None:
            self.hold(self._with(view, new), trace)
            for link in self.links(trace):
                self._write_through(link, view, new, trace)
            return
        self.written = True
        if len(view) == 1 and isinstance(window := view[0], Window):
            self._write_now(Update(window.starts, window.steps), window.as_slice(new))
        else:
            rank = self.value.spec.ndim
            self._write_now(Update((0,) * rank, (1,) * rank), self._with(view, new))

    def hold(self, value: Value, trace: Trace) -> None:
        """Replace all of it. The bodies that lie between `trace` and its home must be able to take that back."""
        if self.is_outside(trace):
            between = takewhile(self.is_outside, trace.around())
            if CURRENT.get() is not None and not all(region.is_rolled for region in between):
                raise refuse("cannot follow a write to an array from outside the function being traced")
            if trace.is_rolled and self.external is not None:
                trace.root.frontend.flow.note_write()
            trace.written.setdefault(self, self.value)
        trace.is_dirty |= trace.is_rolled
        value, side = trace.adopt(value), self.value.side
        if side is not None and value.side != side:
            is_label = side == "host" and value.side is None
            value = value.labelled(side) if is_label else trace.record(Transfer(value.side, side), [value])
        self.value, self.written = value, True

    def is_outside(self, trace: Trace) -> bool:
        """Whether it was there before `trace` began."""
        if self.value.trace is None or self.home is None:
            return True
        return trace.parent is not None if self.external is not None else trace not in self.home.around()

    def links(self, trace: Trace) -> list[Link]:
        """Those between it and other storages that are alive."""
        links = [link for around in trace.around() for link in around.links]
        if not links:
            return []

        def positions() -> list[int]:
            ends = [(link.storage(), link.other()) for link in links]
            return [position for position, pair in enumerate(ends) if self in pair and None not in pair]

        return [links[position] for position in trace.ask(positions)]

    def _write_through(self, link: Link, view: tuple[ViewStep, ...], new: Value, trace: Trace) -> None:
        """Do a write to the other end of `link` too, if the two are one."""
        is_part, condition, way = link.storage() is self, link.condition._value, link.view
        other = link.other() if is_part else link.storage()
        assert other is not None
        if is_decided := condition.trace is trace.root:
            with made_current(trace.root):
                if not link.condition:
                    return
        if way is None and not is_decided:
            return apply(Require("body", _PARTLY), apply(UFUNCS["logical_not"], condition))
        if way is None or other.unwritable:
            raise refuse(f"cannot follow a write to an array that {other.unwritable or 'may overlap another'}")

        def written() -> list[Value]:
            value = other._with(way + view, new) if is_part or not way else self.read(way)
            return [reshaped(value, other.value.spec.shape)]

        other.hold((written() if is_decided else choose(trace, condition, written, lambda: [other.value]))[0], trace)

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
