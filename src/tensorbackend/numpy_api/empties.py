"""Arrays with no elements. What NumPy and SciPy make of them changes from release to release, so they are asked."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tensorbackend.ops.installed import error_of
from tensorbackend.tracing.apply import guards_of
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.layout import trace_for
from tensorbackend.tracing.symint import holds


def reject_empty_like(function: Callable[[np.ndarray], Any], x: Array, axes: Iterable[int]) -> None:
    """Raise what the library's `function` raises if one of those axes of `x` is empty. The others get no guard."""
    for axis in axes:
        is_filled = x._spec.shape[axis] >= 1
        if not guards_of(x._storage.value)._prove(is_filled):
            error = error_of(function, np.zeros([int(each != axis) for each in range(x.ndim)], x.dtype))
            if error is not None and not holds(is_filled, trace_for(x), "an axis that is not empty"):
                raise error


def is_empty(x: Array, axes: Iterable[int] | None = None) -> bool:
    """Whether one of `axes`, or any, has length 0. It is guarded; with no examples to go by, it is just False."""
    guards = guards_of(x._storage.value)
    extents = x._spec.shape if axes is None else [x._spec.shape[axis] for axis in axes]
    return any(guards._decide(extent >= 1, "an axis that is not empty") is False for extent in extents)
