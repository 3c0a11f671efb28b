"""Matrix products through cuBLAS, on operands where they lie. `cupy.matmul` would copy those that are strided."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorbackend.errors import UnsupportedError
from tensorbackend.kernels.launch import Product, Window
from tensorbackend_cupy.library import Library

_PREFIXES = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}
_ONES = {dtype: np.ones(1, dtype) for dtype in _PREFIXES}
_ZERO = np.zeros(1, np.complex128)
_LARGEST_INT = (1 << 31) - 1


class _BatchAxis(NamedTuple):
    extent: int
    strides: tuple[int, ...]
    """In bytes, for each operand."""


def prepare_product(library: Library, product: Product) -> Callable[[Sequence[Any]], None]:
    """A function of the buffers. cuBLAS is column-major, so it is asked for `out.T = right.T @ left.T`."""
    cublas, get_handle = library.cublas, library.cupy.cuda.device.get_cublas_handle
    m, n, k, size = product.m, product.n, product.k, np.dtype(product.dtype).itemsize
    windows = first, second, out = product.right, product.left, product.out
    (first_turned, lda), (second_turned, ldb) = _layout(first, k, n, size), _layout(second, m, k, size)
    op_a, op_b = (cublas.CUBLAS_OP_T if turned else cublas.CUBLAS_OP_N for turned in (first_turned, second_turned))
    *others, (count, strides) = _batch_axes(product.batch, windows)
    if max(m, n, k, lda, ldb, count) > _LARGEST_INT:
        raise UnsupportedError(
            f"cuBLAS counts in 32 bits, too few for {count} products of {m} x {k} by {k} x {n}. Do it in pieces.",
            phase="run",
        )
    gemm = getattr(cublas, _PREFIXES[product.dtype] + ("gemm" if count == 1 else "gemmStridedBatched"))
    one, zero = _ONES[product.dtype].ctypes.data, _ZERO.ctypes.data
    step_a, step_b, step_c = (stride // size for stride in strides)
    starts = [[window.offset for window in windows]]
    for axis in others:
        starts = [
            [at + index * stride for at, stride in zip(start, axis.strides, strict=True)]
            for start in starts
            for index in range(axis.extent)
        ]

    def run(buffers: Sequence[Any]) -> None:
        handle = get_handle()
        base_a, base_b, base_c = (
            buffers[first.buffer].data.ptr,
            buffers[second.buffer].data.ptr,
            buffers[out.buffer].data.ptr,
        )
        for at_a, at_b, at_c in starts:
            a, b, c = base_a + at_a, base_b + at_b, base_c + at_c
            if count == 1:
                gemm(handle, op_a, op_b, n, m, k, one, a, lda, b, ldb, zero, c, n)
            else:
                gemm(handle, op_a, op_b, n, m, k, one, a, lda, step_a, b, ldb, step_b, zero, c, n, step_c, count)

    return run


def _layout(window: Window, rows: int, columns: int, size: int) -> tuple[bool, int]:
    """Whether a matrix is column-major, and its leading dimension."""
    down, across = (stride // size for stride in window.strides[-2:])
    if (columns == 1 or across == 1) and (rows == 1 or down >= columns):
        return False, down if rows > 1 else columns
    return True, across if columns > 1 else rows


def _batch_axes(batch: tuple[int, ...], windows: Sequence[Window]) -> list[_BatchAxis]:
    """At least one, merged where strides allow, with the longest last: that one is left to cuBLAS."""
    axes: list[_BatchAxis] = []
    for number, extent in enumerate(batch):
        strides = tuple(window.strides[number] for window in windows)
        if axes and axes[-1].strides == tuple(stride * extent for stride in strides):
            axes[-1] = _BatchAxis(axes[-1].extent * extent, strides)
        elif extent > 1:
            axes.append(_BatchAxis(extent, strides))
    return sorted(axes) or [_BatchAxis(1, (0, 0, 0))]
