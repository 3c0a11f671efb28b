"""Sizes as kernels receive them: structures of 64-bit words, passed by value.

Each structure's declaration and the function that lists its words must keep the same order.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from tensorbackend.kernels.form import Kernel
from tensorbackend.kernels.launch import Launch

BLOCK = 256
WARP = 32

# Short of 2**31, so that a counter may pass the end by a grid's worth of threads.
_NARROW_LIMIT = (1 << 31) - (1 << 24)


class Configuration(NamedTuple):
    """One launch of an entry point."""

    entry: str
    grid: tuple[int, ...]
    structures: tuple[np.ndarray, ...]
    """The last arguments."""
    threads: int = BLOCK
    """In a block."""


class Schedule(NamedTuple):
    calls: tuple[Configuration, ...]
    scratch_bytes: int | None = None
    """The memory that the calls share, passed after the accesses. None if they have no such argument."""


def ceil_divide(a: int, b: int) -> int:
    return -(-a // b)


def structure(words: Sequence[int]) -> np.ndarray:
    """An array of one element that holds `words`, which is what CuPy passes by value."""
    return np.array(words, np.int64).view(f"V{8 * len(words)}")


def is_wide(launch: Launch, nests: Iterable[Sequence[int]]) -> bool:
    """Whether it takes 64-bit indices to count the points of one of `nests`, or to span the bytes of an access."""
    kernel, extents = launch.kernel, launch.extents
    if any(prod(extents[axis] for axis in axes) > _NARROW_LIMIT for axes in nests):
        return True
    for access, window in zip(kernel.accesses, launch.windows, strict=True):
        steps = zip(access.axes, window.strides, strict=True)
        if sum(abs(stride) * max(extents[axis] - 1, 0) for axis, stride in steps) > _NARROW_LIMIT:
            return True
    return False


def launch_fields(kernel: Kernel) -> list[str]:
    """Declares the extents, the offset and strides of each access, and the parameters."""
    groups = [[f"extent{axis}" for axis in range(kernel.axis_count)]]
    for number, access in enumerate(kernel.accesses):
        groups.append([f"offset{number}", *(f"stride{number}_{axis}" for axis in access.axes)])
    groups.append([f"param{number}" for number in range(kernel.param_count)])
    return [f"i64 {', '.join(group)};" for group in groups if group]


def launch_words(launch: Launch) -> list[int]:
    words = list(launch.extents)
    for window in launch.windows:
        words += (window.offset, *window.strides)
    return [*words, *launch.params]


def nest_field(name: str, axes: Sequence[int]) -> str:
    return f"Nest<{max(len(axes), 1)}> {name};"


def nest_words(launch: Launch, axes: Sequence[int], lanes: int, wide: bool) -> list[int]:
    """A `Nest` over `axes`, the last in chunks of `lanes`. Its first word is the number of chunks in all."""
    extents = [launch.extents[axis] for axis in axes] or [1]
    extents[-1] = ceil_divide(extents[-1], lanes)
    return [prod(extents), *(word for extent in extents for word in divisor_words(extent, wide))]


def divisor_words(extent: int, wide: bool) -> tuple[int, int, int]:
    """A `Divisor`, by Granlund and Montgomery's method: exact for every dividend that is not negative."""
    extent = max(extent, 1)
    shift = (extent - 1).bit_length()
    magic = (((1 << shift) - extent) << (64 if wide else 32)) // extent + 1
    return extent, magic - (magic >> 63 << 64), shift
