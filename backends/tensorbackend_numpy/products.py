"""Matrix products as steps: tiles that our threads each give to a single-threaded BLAS."""

from __future__ import annotations

import os
from functools import cache
from math import prod

import numpy as np

from tensorbackend.loops.launch import Product, Window
from tensorbackend_numpy.blas import Blas
from tensorbackend_numpy.native.ir import Module
from tensorbackend_numpy.native.machine import Code, host
from tensorbackend_numpy.native.table import Cut, Step

_LETTERS = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}


@cache
def _gemm_code() -> Code:
    module = Module()
    with module.function("gemm", "ptr", "ptr") as code:
        frame, numbers = code.arguments
        sizes = code.reserve("[2 x i64]")
        sizes[0] = (numbers[1] - frame[3]).at_most(numbers[3])
        sizes[1] = (numbers[2] - frame[4]).at_most(numbers[4])
        w = numbers.word
        code.call(
            numbers.pointer(0),
            w(8),
            w(6),
            sizes.word(1),
            sizes,
            w(5),
            w(11),
            frame.pointer(1),
            w(9),
            frame.pointer(0),
            w(7),
            w(13),
            frame.pointer(2),
            w(10),
        )
    return Code(str(module), host(), ("gemm",), optimise=False)


def _layout(window: Window, rows: int, columns: int, size: int) -> tuple[int, int]:
    down, across = window.strides[-2:]
    if (columns == 1 or across == size) and (rows == 1 or down >= columns * size):
        return ord("N"), columns if rows == 1 else down // size
    return ord("T"), rows if columns == 1 else across // size


def product_steps(p: Product, library: Blas) -> list[Step]:
    size = np.dtype(p.dtype).itemsize
    one = np.ones(1, p.dtype).tobytes().ljust(16, b"\0")
    ns = prod(p.batch) * (p.m * p.n * p.k * size / 130 + 200)
    mb, nb = p.m, p.n
    if library.threads is not None and ns > 30000 and prod(p.batch) < 4:
        if p.m >= p.n:
            mb = -(-p.m // (os.cpu_count() or 1))
        else:
            nb = -(-p.n // (os.cpu_count() or 1))
    cuts = [
        Cut(-(-p.m // mb), 0, mb, [mb * p.left.strides[-2], 0, mb * p.n * size]),
        Cut(-(-p.n // nb), 1, nb, [0, nb * p.right.strides[-1], nb * size]),
    ]
    cuts += [
        Cut(n, 2, 0, [w.strides[i] for w in (p.left, p.right, p.out)]) for i, n in reversed(list(enumerate(p.batch)))
    ]
    numbers = [
        library.routines[_LETTERS[p.dtype] + "gemm"],
        p.m,
        p.n,
        mb,
        nb,
        p.k,
        *_layout(p.left, p.m, p.k, size),
        *_layout(p.right, p.k, p.n, size),
        p.n,
        *np.frombuffer(one, np.int64).tolist(),
        0,
        0,
    ]
    return [
        Step(
            _gemm_code().addresses["gemm"],
            [w[:2] for w in (p.left, p.right, p.out)],
            3,
            numbers,
            ns,
            cuts,
            ordered=library.threads is None,
        )
    ]
