"""Math functions on LLVM vectors, as IR text to paste into a kernel's module."""

from __future__ import annotations

from tensorbackend_numpy.vector_math.c_library import lane_by_lane

__all__ = ["math_function"]


def math_function(name: str, dtype: str, lanes: int, fma: bool) -> tuple[str, dict[str, str]]:
    """The symbol of an internal function on `<lanes x T>`, and the IR that it needs, by symbol."""
    return lane_by_lane(name, dtype, lanes)
