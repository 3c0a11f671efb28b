"""The margins that filters give an array. Unlike `np.pad`'s, one trace serves whether or not they outgrow it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorbackend import array_api as xp
from tensorbackend.array_api.indexing import taken
from tensorbackend.numpy_api.joining import SOURCES
from tensorbackend.ops.views import Update
from tensorbackend.program.sizes import Extent
from tensorbackend.tracing.apply import apply
from tensorbackend.tracing.array import Array, wrap
from tensorbackend.tracing.convert import as_array, filled, iota
from tensorbackend.tracing.layout import trace_for
from tensorbackend.tracing.symint import public

Widths = Sequence[tuple[Extent, Extent]]
"""For each axis, how many elements go before it and after it."""


def extended(x: Array, widths: Widths, mode: str = "constant", fill: Any = 0) -> Array:
    """`x`, only to be read, with margins in one of `np.pad`'s modes."""
    trace = trace_for(x)
    if mode == "constant":
        shape = tuple([before + length + after for (before, after), length in zip(widths, x._spec.shape, strict=True)])
        ground = filled(shape, as_array(fill, x.dtype)._value, trace)
        return wrap(apply(Update(tuple([before for before, _ in widths]), (1,) * x.ndim), ground._value, x._value))
    for axis, (before, after) in enumerate(widths):
        if before != 0 or after != 0:
            length = x.shape[axis]
            places = iota(before, trace) - public(before, trace), iota(after, trace) + length
            head, tail = (taken(x, SOURCES[mode](each, length), axis) for each in places)
            x = xp.concat([head, x, tail], axis=axis)
    return x
