"""Basic indexing with symbolic sizes: from ints, slices and new axes to a view."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from tensorbackend.errors import ArgumentError, IndexingError
from tensorbackend.ops.checks import Position
from tensorbackend.program.guards import AN_INDEX, Guards
from tensorbackend.program.sites import user_site
from tensorbackend.program.sizes import Extent, Size, maximum
from tensorbackend.program.spec import Spec
from tensorbackend.tracing.apply import apply
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.layout import trace_for
from tensorbackend.tracing.regions import LocalGuards
from tensorbackend.tracing.symint import extent_of, holds, is_from_data, larger, smaller, trace_in
from tensorbackend.tracing.trace import Trace
from tensorbackend.tracing.views import Window

_PLAIN = (int, type(None))


def basic_view(x: Array, key: Sequence[Any]) -> Array:
    """`x[key]`, where `key` has None for each new axis and a slice or an integer for every axis of `x`."""
    trace = trace_for(x) or trace_in([[k.start, k.stop] if type(k) is slice else k for k in key])
    if trace is None or not all(type(part) in _PLAIN for k in key for part in _parts(k)):
        window = _window(x, key, trace)
    else:
        # An unrolled loop takes the same slices on every turn.
        if (known := (x._spec.shape, *map(_parts, key))) not in trace.memo:
            trace.memo[known] = _window(x, key, trace)
        window = trace.memo[known]
    return x._viewed(window, Spec(x.dtype, window.shape))


def _parts(item: Any) -> tuple[Any, ...]:
    return (item.start, item.stop, item.step) if type(item) is slice else (item,)


def _window(x: Array, key: Sequence[Any], trace: Trace | None) -> Window:
    picks: list[tuple[Extent, int, Extent]] = []
    axes: list[int | None] = []
    for item in key:
        if item is None:
            axes.append(None)
        elif type(item) is slice:
            axes.append(len(picks))
            picks.append(_range(item, x._spec.shape[len(picks)], trace))
        else:
            picks.append((_position(extent_of(item), len(picks), x._spec.shape[len(picks)], trace), 1, 1))
    starts, steps, lengths = (tuple([pick[field] for pick in picks]) for field in range(3))
    whole = lengths == x._spec.shape and all(start == 0 for start in starts) and all(step == 1 for step in steps)
    return Window(starts, steps, lengths, tuple(axes), whole)  # type: ignore[arg-type]


def require_in_bounds(index: Extent, axis: int, extent: Extent, trace: Trace | None) -> None:
    if not (holds(index < extent, trace, AN_INDEX) and holds(index >= -extent, trace, AN_INDEX)):
        index, extent = (index, extent) if trace is None else map(trace.guards._shown, (index, extent))
        raise IndexingError(f"index {index} is out of bounds for axis {axis} with size {extent}\n  at {user_site()}")


def _varies_by_turn(trace: Trace | None, *extents: Extent) -> bool:
    return trace is not None and trace.parent is not None and is_from_data(*extents)


def _placed(op: Position) -> Extent:
    return apply(op).source.node.binds[0][0].size


def _position(index: Extent, axis: int, extent: Extent, trace: Trace | None) -> Extent:
    if trace is not None and _varies_by_turn(trace, index, extent):
        decide = trace.guards._decide
        if decide(index >= 0, AN_INDEX) and decide(index < extent, AN_INDEX):
            return index
        if decide(index < 0, AN_INDEX) and decide(index >= -extent, AN_INDEX):
            return index + extent
        return _placed(Position(index, extent, "element", axis))
    require_in_bounds(index, axis, extent, trace)
    counts_forward = index >= 0 if trace is None else trace.guards._decide(index >= 0, "the sign of an index")
    return index % extent if counts_forward is None else index if counts_forward else index + extent


def _range(item: slice, extent: Extent, trace: Trace | None) -> tuple[Extent, int, Extent]:
    """The start, step and length that a slice picks. The start of an empty one means nothing."""
    step = 1 if item.step is None else operator.index(item.step)
    if step == 0:
        raise ArgumentError("slice step cannot be zero")
    if item.start is None and item.stop is None and step == 1:
        return 0, 1, extent
    guards = trace.guards if trace else Guards()
    # Going backwards, the places run from one before the first to the last.
    lowest, highest = (0, extent) if step > 0 else (-1, extent - 1)

    def place(given: Any, is_low_end: bool) -> Extent:
        if given is None:
            return lowest if is_low_end else highest
        # Each end is clipped on its outer side alone: past the inner one, the slice is empty anyway.
        index = extent_of(given)
        if _varies_by_turn(trace, index):
            if not guards._decide(index >= 0, "the sign of a slice's end"):
                return _placed(Position(index, extent, "forward" if step > 0 else "backward")) + lowest
            guards._decide(index <= highest, "a slice that does not run out")
        if holds(index >= 0, trace, "the sign of a slice's end"):
            return index if is_low_end else smaller(index, highest, guards)
        return larger(index + extent, lowest, guards) if is_low_end else index + extent

    start, stop = place(item.start, step > 0), place(item.stop, step < 0)
    span = not_below_zero(stop - start if step > 0 else start - stop, guards)
    length = (span + abs(step) - 1) // abs(step)
    return (0, 1, 0) if length == 0 else (start, 1 if length == 1 else step, length)


def not_below_zero(span: Extent, guards: Guards) -> Extent:
    if not isinstance(span, Size) or is_from_data(span):
        if isinstance(guards, LocalGuards):
            guards._decide(span >= 0, "a slice that does not run out")
        return larger(span, 0, guards)
    # A guard keeps the size a plain polynomial, at the price of a new trace if the slice ever runs out.
    verdict = guards._decide(span >= 0, "a slice that does not run out")
    return maximum(span, 0) if verdict is None else span if verdict else 0
