"""Plain Python loops over CuPy's arrays, each with what it is held against. All take the module `cupy` first."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

_THREADS = 256
KERNELS = """
extern "C" __global__ void escape_times(const double* re, const double* im, long long* out, int columns, int most) {
    const int row = blockIdx.y, column = blockIdx.x * blockDim.x + threadIdx.x;
    if (column >= columns) return;
    const double a = re[column], b = im[row];
    double x = 0, y = 0;
    int turns = 0;
    for (; turns < most && x * x + y * y <= 4; ++turns) {
        const double next = x * x - y * y + a;
        y = 2 * x * y + b;
        x = next;
    }
    out[row * columns + column] = turns;
}

extern "C" __global__ void blur(const double* image, double* out, int columns) {
    const int row = blockIdx.y + 1, column = blockIdx.x * blockDim.x + threadIdx.x;
    if (column < 1 || column >= columns - 1) return;
    const int at = row * columns + column;
    out[at] = 0.5 * image[at] + 0.125 * (image[at - columns] + image[at + columns] + image[at - 1] + image[at + 1]);
}
"""
# Python's arithmetic has no fused multiply-add, and with one the counts of turns would differ.
OPTIONS = ("--fmad=false",)


def diffuse(cupy: Any, start: Any, steps: int) -> Any:
    u = start.copy()
    for _ in range(steps):
        u[1:-1, 1:-1] += 0.1 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4.0 * u[1:-1, 1:-1])
    return u


def escape_times(cupy: Any, re: Any, im: Any, most: int) -> Any:
    out = cupy.zeros((len(im), len(re)), np.int64)
    for row in range(len(im)):
        for column in range(len(re)):
            x, y, turns = 0.0, 0.0, 0
            while turns < most and x * x + y * y <= 4.0:
                x, y = x * x - y * y + re[column], 2.0 * x * y + im[row]
                turns += 1
            out[row, column] = turns
    return out


def blur(cupy: Any, image: Any) -> Any:
    out = cupy.zeros_like(image)
    for i in range(1, image.shape[0] - 1):
        for j in range(1, image.shape[1] - 1):
            around = image[i - 1, j] + image[i + 1, j] + image[i, j - 1] + image[i, j + 1]
            out[i, j] = 0.5 * image[i, j] + 0.125 * around
    return out


# The same two, with a kernel in place of the loops.


def escape_times_by_hand(cupy: Any, re: Any, im: Any, most: int) -> Any:
    out = cupy.zeros((len(im), len(re)), np.int64)
    arguments = re, im, out, np.int32(len(re)), np.int32(most)
    _kernel(cupy.RawKernel, "escape_times")((-(-len(re) // _THREADS), len(im)), (_THREADS,), arguments)
    return out


def blur_by_hand(cupy: Any, image: Any) -> Any:
    out, (rows, columns) = cupy.zeros_like(image), image.shape
    _kernel(cupy.RawKernel, "blur")((-(-columns // _THREADS), rows - 2), (_THREADS,), (image, out, np.int32(columns)))
    return out


@cache
def _kernel(kind: Any, name: str) -> Any:
    return kind(KERNELS, name, OPTIONS)


def _field(cupy: Any, side: int) -> Any:
    return cupy.asarray(np.random.default_rng(0).random((side, side)))


def _plane(cupy: Any, side: int, most: int) -> tuple[Any, ...]:
    return cupy.asarray(np.linspace(-2, 0.6, side)), cupy.asarray(np.linspace(-1.2, 1.2, side)), most


class Loop(NamedTuple):
    function: Callable[..., Any]
    peer: Callable[..., Any]
    """Gives the same bits without `tb.jit`."""
    arguments: Callable[..., tuple[Any, ...]]
    """From `cupy` and one of the two sets of sizes."""
    large: tuple[int, ...]
    small: tuple[int, ...]


LOOPS = {
    "diffuse": Loop(diffuse, diffuse, lambda cupy, side, steps: (_field(cupy, side), steps), (256, 1000), (6, 7)),
    "escape_times": Loop(escape_times, escape_times_by_hand, _plane, (4096, 256), (19, 30)),
    "blur": Loop(blur, blur_by_hand, lambda cupy, side: (_field(cupy, side),), (6144,), (19,)),
}
