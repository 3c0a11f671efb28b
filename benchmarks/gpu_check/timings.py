"""Times the workloads on the GPU, with one engine at a time."""

from __future__ import annotations

import importlib
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import tensorbackend as tb
from benchmarks.gpu_check.behaviour import NotRun
from benchmarks.gpu_check.loops import LOOPS
from benchmarks.gpu_check.workloads import WORKLOADS, Workload

OURS = "tensorbackend"
ENGINES = (OURS, "cupy", "cupy.fuse", "torch.compile", "jax")
_ROUNDS, _CALLS = 3, 10
_COPY_BYTES = 1 << 28


def measure(cupy: Any, engine: str) -> Iterator[dict[str, Any]]:
    """A record for each workload, with `seconds` for a call and the `bytes` that it must move, or else an `error`."""
    if engine == OURS:
        yield {"name": "copy", "seconds": _copy_seconds(cupy), "bytes": 2 * _COPY_BYTES}
        yield {"name": "host", "seconds": _host_seconds(cupy)}
    for name, workload in WORKLOADS.items():
        arguments = workload.arguments(cupy.random.default_rng(0), workload.large)
        cupy.cuda.runtime.deviceSynchronize()
        try:
            call = _prepare(cupy, engine, workload, arguments)
            moved = call().nbytes + sum(x.nbytes for x in arguments)
            yield {
                "name": name,
                "seconds": _by_clock(call) if engine == "jax" else _by_events(cupy, call),
                "bytes": moved,
            }
        except NotRun:
            raise
        except Exception as error:  # cupy.fuse, for one, cannot do every workload.
            yield {"name": name, "error": repr(error)[:200]}
    # Last, because a loop that is not compiled as it should be would use up the time.
    if engine in (OURS, "cupy"):
        yield from _measure_loops(cupy, engine)


def _measure_loops(cupy: Any, engine: str) -> Iterator[dict[str, Any]]:
    for name, loop in LOOPS.items():
        function = tb.jit(partial(loop.function, cupy), strict=True) if engine == OURS else partial(loop.peer, cupy)
        call = partial(function, *loop.arguments(cupy, *loop.large))
        try:
            call()
            yield {"name": name, "seconds": _by_events(cupy, call)}
        except Exception as error:
            yield {"name": name, "error": repr(error)[:200]}


def _prepare(cupy: Any, engine: str, workload: Workload, arguments: Sequence[Any]) -> Callable[[], Any]:
    if engine == OURS:
        return partial(tb.jit(partial(workload.function, tb.array_api), strict=True), *arguments)
    if engine == "torch.compile":
        torch, xp = _peer("torch"), _peer("array_api_compat.torch")
        if not torch.cuda.is_available():
            raise NotRun("this PyTorch has no CUDA")
        torch.compiler.reset()
        return partial(torch.compile(partial(workload.function, xp), dynamic=False), *map(torch.from_dlpack, arguments))
    if engine == "jax":
        jax = _peer("jax")
        jax.config.update("jax_enable_x64", True)
        if jax.default_backend() != "gpu":
            raise NotRun("this JAX has no CUDA")
        return partial(jax.jit(partial(workload.function, jax.numpy)), *map(jax.numpy.from_dlpack, arguments))
    xp = _peer("array_api_compat.cupy")

    def function(*arrays: Any) -> Any:
        return workload.function(xp, *arrays)

    return partial(cupy.fuse(function) if engine == "cupy.fuse" else function, *arguments)


def _peer(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise NotRun(f"{module} is not installed") from error


def _by_events(cupy: Any, call: Callable[[], Any]) -> float:
    """CuPy and PyTorch both default to CUDA's null stream, so CuPy's events time either."""
    start, end, rounds = cupy.cuda.Event(), cupy.cuda.Event(), []
    for _ in range(_ROUNDS):
        start.record()
        for _ in range(_CALLS):
            call()
        end.record()
        end.synchronize()
        rounds.append(cupy.cuda.get_elapsed_time(start, end) / 1000)
    return min(rounds) / _CALLS


def _by_clock(call: Callable[[], Any]) -> float:
    """For JAX, whose stream takes no events of ours."""
    rounds = []
    for _ in range(_ROUNDS):
        call().block_until_ready()
        start = time.perf_counter()
        for _ in range(_CALLS):
            result = call()
        result.block_until_ready()
        rounds.append(time.perf_counter() - start)
    return min(rounds) / _CALLS


def _copy_seconds(cupy: Any) -> float:
    source, target = cupy.arange(_COPY_BYTES // 8), cupy.empty(_COPY_BYTES // 8, np.int64)
    return _by_events(cupy, partial(cupy.copyto, target, source))


def _host_seconds(cupy: Any) -> float:
    """The host's time for a call of one kernel, in runs too short to fill the queue of launches."""
    add, x, rounds = tb.jit(lambda x, y: x + y, strict=True), cupy.ones(8), []
    for _ in range(_ROUNDS):
        add(x, x)
        cupy.cuda.runtime.deviceSynchronize()
        start = time.perf_counter()
        for _ in range(200):
            add(x, x)
        rounds.append((time.perf_counter() - start) / 200)
    return min(rounds)
