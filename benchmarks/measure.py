"""Times one engine in this process, and prints a line of JSON for each workload."""

from __future__ import annotations

import json
import os
import signal
import statistics
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.engines import ENGINES
from benchmarks.suites import PLAIN, Workload, workloads

CEILINGS = "ceilings"


def median_time(run: Callable[[], Any], seconds: float) -> float:
    """Of passes that each take at least 5 ms, after two to warm up."""

    def timed(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        return (time.perf_counter() - start) / repeats

    timed(1)
    repeats, times, deadline = max(1, int(0.005 / timed(1))), [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < deadline:
        times.append(timed(repeats))
    return statistics.median(times)


def measure(name: str, workload: Workload, seconds: float) -> dict[str, Any]:
    engine = ENGINES[name](workload.suite)
    function = engine.port(workload) if workload.suite in PLAIN else partial(workload.function, engine.xp)
    function = engine.compile(engine.grad(function) if workload.suite in ("grad", "adjoint") else function)
    arrays = workload.calls()
    calls, wait = [[engine.load(x) if type(x) is np.ndarray else x for x in call] for call in arrays], engine.wait

    def run() -> Any:
        for call in calls:
            result = wait(function(*call))
        return result

    start = time.perf_counter()
    run()
    first = time.perf_counter() - start
    steady = first if workload.suite == "shapes" else median_time(run, seconds)
    result = np.asarray(wait(function(*calls[-1])))
    sample = result.reshape(-1)[np.linspace(0, result.size - 1, 64).astype(int)]
    return {
        "seconds": steady,
        "first": first,
        "bytes": sum(np.asarray(x).nbytes for x in arrays[-1]) + result.nbytes,
        "sample": [*sample.real.tolist(), *sample.imag.tolist()],
    }


def ceilings(seconds: float) -> dict[str, float]:
    """Bytes read and written each second by a large copy on every core, and flops of a large float64 product."""
    import tensorbackend as tb

    x, a = np.ones(1 << 24), np.ones((1500, 1500))
    copy = tb.jit(np.copy, strict=True)
    copying = min(median_time(partial(copy, x), seconds), median_time(partial(np.copyto, x.copy(), x), seconds))
    return {"bytes": 2 * x.nbytes / copying, "flops": 2 * len(a) ** 3 / median_time(partial(np.matmul, a, a), seconds)}


def main() -> None:
    engine, seconds, timeout, instances, *names = sys.argv[1:]
    if engine == CEILINGS:
        print(json.dumps({CEILINGS: ceilings(float(seconds))}))
    for name in names:
        limit = threading.Timer(int(timeout), os.killpg, (os.getpid(), signal.SIGKILL))
        limit.daemon = True
        limit.start()
        try:
            found = measure(engine, workloads(Path(instances) if instances else None)[name], float(seconds))
        except Exception as error:  # A peer that is missing or cannot run this is left out of the comparison.
            found = {"error": f"{type(error).__name__}: {error}"[:200]}
        limit.cancel()
        print(json.dumps({name: found}), flush=True)


if __name__ == "__main__":
    main()
