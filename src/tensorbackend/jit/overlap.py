"""Arrays that share memory while one of them is written. They are traced as views of one flat input."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorbackend.ops.indexing import Gather, Scatter
from tensorbackend.program.dtypes import INT64
from tensorbackend.program.sizes import Shape, Symbol
from tensorbackend.program.spec import Spec
from tensorbackend.runtime.context import choose_context
from tensorbackend.tracing.apply import apply
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.convert import as_array, iota
from tensorbackend.tracing.layout import reshape
from tensorbackend.tracing.storage import Storage
from tensorbackend.tracing.trace import Value, refuse
from tensorbackend.tracing.views import ViewStep


class SpanWindow(NamedTuple):
    """Where an array lies in a span, in elements."""

    span: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Overlap(NamedTuple):
    windows: dict[str, SpanWindow]
    """By label, for the arrays that share memory."""
    spans: list[Any]


def shares_memory(written: Any, other: Any) -> bool:
    if type(written) is not type(other) and not (isinstance(written, np.ndarray) and isinstance(other, np.ndarray)):
        return False
    if not hasattr(written, "strides"):
        return written is other
    if not np.may_share_memory(written, other):
        return False
    try:
        return not isinstance(written, np.ndarray) or np.shares_memory(written, other, max_work=10_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def find_overlap(arrays: Mapping[str, Any], written: Collection[str]) -> Overlap | None:
    """How the written arrays overlap the others; None if they do not."""
    groups: list[list[str]] = []
    for label in sorted(written):
        group = {label} | {other for other in arrays if other != label and shares_memory(arrays[label], arrays[other])}
        if len(group) > 1:
            group.update(*(known for known in groups if group.intersection(known)))
            groups = [known for known in groups if not group.intersection(known)] + [sorted(group)]
    overlap = Overlap({}, [])
    for labels in groups:
        _add_span(overlap, {label: arrays[label] for label in labels})
    return overlap if groups else None


def _add_span(overlap: Overlap, arrays: dict[str, Any]) -> None:
    first = next(iter(arrays.values()))
    if not hasattr(first, "strides"):
        raise refuse(f"{' and '.join(arrays)} share memory")
    size = first.itemsize
    starts = {label: _address(array) - _address(first) for label, array in arrays.items()}
    reaches = {label: [(n - 1) * s for n, s in zip(a.shape, a.strides, strict=True)] for label, a in arrays.items()}
    low = min(starts[label] + sum(min(r, 0) for r in reaches[label]) for label in arrays)
    high = max(starts[label] + sum(max(r, 0) for r in reaches[label]) for label in arrays)
    engine = choose_context([first])._engine
    for label, array in arrays.items():
        is_even = not any(n % size for n in (starts[label], _address(array), *array.strides))
        if array.dtype != first.dtype or not array.dtype.isnative or not is_even or engine is None:
            raise refuse(f"{' and '.join(arrays)} share memory, but not element for element")
        strides = tuple(stride // size for stride in array.strides)
        overlap.windows[label] = SpanWindow(len(overlap.spans), (starts[label] - low) // size, array.shape, strides)
    assert engine is not None
    writable = next((array for array in arrays.values() if getattr(array.flags, "writeable", True)), first)
    start = low + _address(first) - _address(writable)
    overlap.spans.append(engine.view(writable, first.dtype, start, ((high - low) // size + 1,), (size,)))


def _address(array: Any) -> int:
    interface = array.__array_interface__ if isinstance(array, np.ndarray) else array.__cuda_array_interface__
    return interface["data"][0]


def shared_view(storage: Storage, window: SpanWindow) -> Array:
    span, dense = Array(storage), [math.prod(window.shape[axis + 1 :]) for axis in range(len(window.shape))]
    if all(n == 1 or stride == packed for n, stride, packed in zip(window.shape, window.strides, dense, strict=True)):
        flat = span[window.offset : window.offset + math.prod(window.shape)]
        return flat if len(window.shape) == 1 else reshape(flat, window.shape)
    return span._viewed(_Strided(window), Spec(span.dtype, window.shape))


@dataclass(frozen=True)
class _Strided(ViewStep):
    """Any strides at all over a flat base, by way of the position of each element."""

    window: SpanWindow

    def read(self, base: Value) -> Value:
        return apply(Gather(), base, self._positions())

    def write(self, base: Value, new: Value) -> Value:
        return apply(Scatter(), base, new, self._positions())

    def strides_from(self, strides: Shape) -> Shape:
        return self.window.strides

    def of_array(self, base: Any, sizes: dict[Symbol, int]) -> Any:
        engine, size = choose_context([base])._engine, base.itemsize
        assert engine is not None
        strides = tuple(stride * size for stride in self.window.strides)
        return engine.view(base, base.dtype, self.window.offset * size, self.window.shape, strides)

    def _positions(self) -> Value:
        positions = as_array(self.window.offset, INT64)
        for length, stride in zip(self.window.shape, self.window.strides, strict=True):
            positions = positions[..., None] + iota(length) * stride
        return positions._value
