"""Times SciPy's calls with and without `jit`, and prints a Markdown table. Arguments choose among them by name."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import optree

import tensorbackend as tb
from benchmarks import scipy_filters, scipy_followed, scipy_linalg, scipy_sparse
from benchmarks.measure import median_time

WORKLOADS = scipy_sparse.WORKLOADS | scipy_filters.WORKLOADS | scipy_linalg.WORKLOADS | scipy_followed.WORKLOADS
_SECONDS, _ROUNDS = 0.3, 2
_IDLE = 0.2
"""The threads of SciPy's BLAS spin for about so many seconds after a call."""


def _median_time(call: Callable[[], Any]) -> float:
    time.sleep(_IDLE)
    return median_time(call, _SECONDS)


def _require_alike(name: str, ours: Any, theirs: Any) -> None:
    for got, want in zip(*[optree.tree_leaves(tree) for tree in (ours, theirs)], strict=True):
        got, want = (x.data if hasattr(x, "toarray") else np.asarray(x, complex) for x in (got, want))
        is_finite = np.isfinite(want)
        if not np.linalg.norm(got[is_finite] - want[is_finite]) <= 1e-4 * np.linalg.norm(want[is_finite]):
            raise SystemExit(f"{name}: our result differs from SciPy's")


def main() -> None:
    print("| Milliseconds | SciPy | tensorbackend | Speed-up | First call, s |\n|---|---:|---:|---:|---:|")
    for name, (function, make_args) in WORKLOADS.items():
        if sys.argv[1:] and not any(part in name for part in sys.argv[1:]):
            continue
        args = make_args()
        calls = partial(function, *args), partial(tb.jit(function, strict=True), *args)
        start = time.perf_counter()
        answer = calls[1]()
        first = time.perf_counter() - start
        _require_alike(name, answer, calls[0]())
        theirs, ours = map(min, zip(*[list(map(_median_time, calls)) for _ in range(_ROUNDS)], strict=True))
        print(f"| {name} | {theirs * 1e3:.3g} | {ours * 1e3:.3g} | {theirs / ours:.2f}x | {first:.2f} |", flush=True)


if __name__ == "__main__":
    main()
