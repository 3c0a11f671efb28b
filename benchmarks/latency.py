"""What tracing and compiling cost, and what fusion saves in memory: `python -m benchmarks.latency`.

Each figure comes from a new process with an empty kernel cache.
"""

from __future__ import annotations

import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from typing import Any

import numpy as np

import tensorbackend as tb
from benchmarks.functions import pair_energy
from benchmarks.measure import median_time


def leapfrog(steps: int, q: Any, p: Any) -> Any:
    """Five ops a step."""
    for _ in range(steps):
        q = q + 0.01 * p
        p = p - 0.01 * np.sin(q)
    return q, p


def diffuse(u: Any) -> None:
    for _ in range(20):
        u[1:-1, 1:-1] += 0.1 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])


def first_call(ops: int) -> str:
    start = time.perf_counter()
    tb.jit(partial(leapfrog, ops // 5), strict=True)(np.ones(1000), np.ones(1000))
    return f"{time.perf_counter() - start:.2f} s"


def peak_memory() -> str:
    tb.jit(partial(pair_energy, np))(np.random.default_rng(0).standard_normal((20_000, 3)))
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB"


def in_place_stencil() -> str:
    u = np.random.default_rng(0).random((500, 500))
    plain, ours = (median_time(partial(function, u), 0.5) for function in (diffuse, tb.jit(diffuse)))
    return f"{ours * 1e3:.1f} ms; NumPy {plain * 1e3:.0f} ms"


FIGURES = {
    "First call of 20 ops, loading LLVM included": partial(first_call, 20),
    "First call of 10,000 unrolled ops": partial(first_call, 10_000),
    "Peak memory of the process, `pair_energy` of 20,000 particles": peak_memory,
    "20 in-place steps of a stencil on 500x500": in_place_stencil,
}


def main() -> None:
    if sys.argv[1:]:
        print(f"| {sys.argv[1]} | {FIGURES[sys.argv[1]]()} |")
        return
    print("| | |\n|---|---:|", flush=True)
    for name in FIGURES:
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"TENSORBACKEND_CACHE_DIR": cache}
            subprocess.run([sys.executable, "-m", "benchmarks.latency", name], env=environment, check=True)


if __name__ == "__main__":
    main()
