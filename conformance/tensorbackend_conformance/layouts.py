"""Ways for the same elements to lie in memory. Each makes a new array on a context, by the backend's own views."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import tensorbackend as tb

Layout = Callable[[tb.Context, np.ndarray], Any]


def contiguous(context: tb.Context, x: np.ndarray) -> Any:
    return context.asarray(x.copy())


def strided(context: tb.Context, x: np.ndarray) -> Any:
    """Every other element, backwards, of an array with a margin."""
    if 0 in x.shape or not x.ndim:
        return contiguous(context, x)
    padded = np.ones([2 * length + 1 for length in x.shape], x.dtype)
    picked = (slice(-2, None, -2),) * x.ndim
    padded[picked] = x
    return context.asarray(padded)[picked]


def transposed(context: tb.Context, x: np.ndarray) -> Any:
    return context._xp.permute_dims(contiguous(context, x.T), tuple(reversed(range(x.ndim))))


# The rest lie oddly on the host, so that the upload must cope.


def column_major(context: tb.Context, x: np.ndarray) -> Any:
    return context.asarray(x.copy(order="F"))


def reversed_on_host(context: tb.Context, x: np.ndarray) -> Any:
    backwards: tuple[Any, ...] = (*[slice(None, None, -1)] * x.ndim, ...)
    return context.asarray(x[backwards].copy()[backwards])


def byte_swapped(context: tb.Context, x: np.ndarray) -> Any:
    return context.asarray(x.byteswap().view(x.dtype.newbyteorder()))


def unaligned(context: tb.Context, x: np.ndarray) -> Any:
    return context.asarray(np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape))


LAYOUTS: tuple[Layout, ...] = (contiguous, strided, transposed, column_major, reversed_on_host, byte_swapped, unaligned)
