"""What tracing and compiling cost, and what fusion saves in memory: `python -m benchmarks.latency`.

Each figure comes from a new process with an empty kernel cache.
"""

from __future__ import annotations

import io
import itertools
import logging
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import tensorbackend as tb
from benchmarks.functions import pair_energy
from benchmarks.measure import median_time


def leapfrog(steps: list[float], q: Any, p: Any) -> Any:
    """Five ops a step. A loop over a list is unrolled."""
    for dt in steps:
        q = q + dt * p
        p = p - dt * np.sin(q)
    return q, p


def diffuse(u: Any) -> None:
    for _ in range(20):
        u[1:-1, 1:-1] += 0.1 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])


def first_call(ops: int) -> str:
    start = time.perf_counter()
    tb.jit(partial(leapfrog, [0.01] * (ops // 5)), strict=True)(np.ones(1000), np.ones(1000))
    return f"{time.perf_counter() - start:.2f} s"


def peak_memory() -> str:
    tb.jit(partial(pair_energy, np))(np.random.default_rng(0).standard_normal((20_000, 3)))
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB"


def in_place_stencil() -> str:
    u = np.random.default_rng(0).random((500, 500))
    plain, ours = (median_time(partial(function, u), 0.5) for function in (diffuse, tb.jit(diffuse)))
    return f"{ours * 1e3:.1f} ms; NumPy {plain * 1e3:.0f} ms"


def training_step() -> str:
    rng, log = np.random.default_rng(0), logging.Logger("training")
    log.addHandler(logging.StreamHandler(io.StringIO()))
    x, y, steps = rng.random((256, 64)), rng.random(256), itertools.count()

    def loss(weights: Any) -> Any:
        return np.mean((np.tanh(x @ weights[0]) @ weights[1] - y) ** 2)

    def timed(extra: Callable[[int, Any], Any]) -> float:
        @tb.jit
        def step(weights: Any, number: int) -> None:
            value, slopes = tb.value_and_grad(loss)(weights)
            extra(number, value)
            weights[0] -= 1e-3 * slopes[0]
            weights[1] -= 1e-3 * slopes[1]

        weights = [rng.random((64, 32)) / 64, rng.random(32)]
        return median_time(lambda: step(weights, next(steps)), 0.5) * 1e6

    extras = (lambda *_: None), (lambda *line: log.warning("step %d: loss %.3f", *line)), (lambda *_: rng.random())
    return "; ".join(f"{timed(extra):.0f} us" for extra in extras)


FIGURES = {
    "First call of 20 ops, loading LLVM included": partial(first_call, 20),
    "First call of 10,000 unrolled ops": partial(first_call, 10_000),
    "Peak memory of the process, `pair_energy` of 20,000 particles": peak_memory,
    "20 in-place steps of a stencil on 500x500": in_place_stencil,
    "A small training step: alone; with a log line; with an outside call": training_step,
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
