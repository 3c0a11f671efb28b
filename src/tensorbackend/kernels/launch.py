"""Work for an engine: kernels and matrix products with their sizes filled in."""

from __future__ import annotations

from typing import NamedTuple

from tensorbackend.kernels.form import Kernel


class Window(NamedTuple):
    """Where an operand lies. Numbers are bytes, multiples of the scalar's size, and may be negative or zero."""

    buffer: int
    """Which of the arrays that the run is called with."""
    offset: int
    """From that array's first element."""
    strides: tuple[int, ...]


class Launch(NamedTuple):
    kernel: Kernel
    extents: tuple[int, ...]
    """One for each axis of the kernel."""
    windows: tuple[Window, ...]
    """One for each access, with a stride for each of its axes."""
    params: tuple[int, ...] = ()


class Product(NamedTuple):
    """`out[*batch, m, n] = left[*batch, m, k] @ right[*batch, k, n]`, in float32, float64, complex64 or complex128.

    No extent is 0. Each matrix has a stride of one element along one axis and, along the other, a stride that spans
    it (an axis of extent 1 may have any stride). A batch stride may be 0. `out` is C-contiguous and overlaps nothing.
    """

    dtype: str
    batch: tuple[int, ...]
    m: int
    n: int
    k: int
    left: Window
    right: Window
    out: Window
