"""`tensorbackend demo`: one NumPy function, traced once, checked and timed at several sizes."""

from __future__ import annotations

import argparse
import inspect
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorbackend.jit.function import jit

_SIZES = (100, 300, 1000, 2000)


def energy(r: np.ndarray) -> Any:
    d = r[:, None] - r[None, :]
    s = 1 / (np.sum(d * d, axis=-1) + 0.5)
    return np.sum(s * s * s)


def register(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", help="default: the environment's, or numpy")
    parser.set_defaults(command=run)


def run(options: argparse.Namespace) -> int:
    print(f"The energy of a cloud of particles, in ordinary NumPy:\n\n{inspect.getsource(energy)}")
    compiled = jit(energy, backend=options.backend, strict=True)
    rng = np.random.default_rng(0)
    first, _ = _timed(compiled, rng.standard_normal((500, 3)), repeats=1)
    print(f"The first call traces and compiles: {first * 1e3:.0f} ms. Then, with no new trace:\n")
    print(f"{'particles':>9} {'NumPy':>10} {'tb.jit':>10} {'speed-up':>9} {'relative error':>15}")
    agrees = True
    for size in _SIZES:
        r = rng.standard_normal((size, 3))
        (plain, want), (ours, got) = _timed(energy, r), _timed(compiled, r)
        error = abs(got - want) / abs(want)
        agrees &= error < 1e-12
        print(f"{size:9} {plain * 1e3:7.2f} ms {ours * 1e3:7.2f} ms {plain / ours:8.1f}x {error:15.1e}")
    stats = compiled.stats()
    verdict = "Every result agrees with NumPy" if agrees else "A RESULT DIFFERS FROM NUMPY"
    print(f"\n{verdict}. Traces: {stats.traces}. Kernels built: {stats.compiles}.")
    return 0 if agrees else 1


def _timed(function: Callable[[np.ndarray], Any], r: np.ndarray, repeats: int = 3) -> tuple[float, float]:
    """The best time, and the result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = float(function(r))
        times.append(time.perf_counter() - start)
    return min(times), result
