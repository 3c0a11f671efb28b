"""One program at many sizes: empty, around the widths of vectors and blocks, and long enough for every core."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

import tensorbackend as tb
from tensorbackend.program.dtypes import DTYPES
from tensorbackend_conformance import rules
from tensorbackend_conformance.case import MODES, download
from tensorbackend_conformance.layouts import Layout

SHAPES = [(0, 5), (5, 0), (1, 1), *((3, n) for n in (2, 7, 8, 15, 33, 64, 65, 257)), (1025, 3), (259, 517)]


def _mixed(x: Any, row: Any) -> tuple[Any, ...]:
    y = x * row + x
    return y, np.sum(y, axis=0), np.sum(y, axis=1)


def check_lengths(dtype: str, layout: Layout, context: tb.Context) -> Iterator[str]:
    program = tb.trace(_mixed, tb.Spec(dtype, ["m", "n"]), tb.Spec(dtype, ["n"]))
    random = np.random.default_rng(0)
    for shape in SHAPES:
        # Small whole numbers, whose sums are exact in any order.
        operands = [random.integers(-9, 10, each).astype(DTYPES[dtype]) for each in (shape, shape[1:])]
        for mode in MODES:
            results = mode(program, *[layout(context, x) for x in operands], backend=context)
            for got, wanted in zip(results, _mixed(*operands), strict=True):
                if problem := rules.fault(download(context, got), wanted, rules.equal):
                    yield f"{list(shape)}, {mode.__name__}: {problem}"
