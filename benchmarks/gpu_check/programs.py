"""Checks that whole CuPy programs do under `tb.jit` what they did without it. Each takes the module `cupy`."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal, assert_raises

import tensorbackend as tb
from benchmarks.gpu_check.loops import LOOPS, diffuse

DELAY = 50_000_000
"""Dependent multiplications, which keep a stream busy for long enough that work out of order would overtake it."""
KERNELS = """
extern "C" __global__ void slowly_double(const double* x, double* out, double one, int turns) {
    double value = x[threadIdx.x];
    for (int turn = 0; turn < turns; ++turn) value *= one;
    out[threadIdx.x] = 2 * value;
}
"""
_LENGTH = 32
_CALLS = 3  # The first traces, and later ones take the path that lasts.


def _values(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(1, 100, _LENGTH).astype(float)


def host_and_device_values_share_a_function(cupy: Any) -> None:
    def mixed(x: Any, h: Any, picks: Any) -> Any:
        scaled = x * cupy.asarray(h * 2) + h[0] + cupy.arange(len(h))
        return scaled[picks], np.cumsum(scaled.get()) + h, scaled.sum(), x[cupy.asarray(picks) + len(h)]

    compiled = tb.jit(mixed, strict=True)
    for seed in range(_CALLS):
        arguments = cupy.asarray(_values(seed)), _values(seed + 1), np.array([3, -1, seed])
        for got, wanted in zip(compiled(*arguments), mixed(*arguments), strict=True):
            assert type(got) is type(wanted)
            assert_array_equal(cupy.asnumpy(got), cupy.asnumpy(wanted), strict=True)
    assert_raises(TypeError, tb.jit(lambda x, h: x + h), *arguments[:2])


def streams_and_events_keep_their_order(cupy: Any) -> None:
    slowly_double, event = cupy.RawKernel(KERNELS, "slowly_double"), cupy.cuda.Event()
    first, second = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)

    def relay(x: Any) -> Any:
        with first:
            late = cupy.zeros(_LENGTH)
            slowly_double((1,), (_LENGTH,), (x + 1, late, np.float64(1), np.int32(DELAY)))
            handed = late * 3
            event.record()
        with second:
            second.wait_event(event)
            result = handed - x
        second.synchronize()
        return result

    compiled = tb.jit(relay)
    for seed in range(_CALLS):
        x = cupy.asarray(_values(seed))
        cupy.cuda.runtime.deviceSynchronize()
        assert_array_equal(compiled(x).get(), 5 * _values(seed) + 6)
        assert cupy.cuda.get_current_stream() == cupy.cuda.Stream.null


def users_kernels_run_between_compiled_parts(cupy: Any) -> None:
    slowly_double = cupy.RawKernel(KERNELS, "slowly_double")
    squared_gap = cupy.ElementwiseKernel("T x, T y", "T z", "z = (x - y) * (x - y)", "squared_gap")

    def sandwich(x: Any) -> Any:
        doubled = cupy.zeros_like(x)
        slowly_double((1,), (_LENGTH,), (x[::-1] + 1, doubled, np.float64(1), np.int32(DELAY)))
        doubled -= 2
        return squared_gap(doubled, x * 3) + doubled

    compiled = tb.jit(sandwich)
    with cupy.cuda.Stream(non_blocking=True):
        for seed in range(_CALLS):
            x = cupy.asarray(_values(seed))
            assert_array_equal(compiled(x).get(), sandwich(x).get())


def a_users_graph_captures_a_compiled_function(cupy: Any) -> None:
    def step(x: Any, rate: float) -> None:
        x += rate * (x[::-1] - x.max()) + 1

    compiled, expected = tb.jit(step, strict=True), _values(0)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.asarray(expected)
        compiled(x, 0.25)
        stream.begin_capture()
        try:
            compiled(x, 0.25)
        finally:
            graph = stream.end_capture()
        # A later call must not change the numbers that the graph holds.
        compiled(cupy.ones(_LENGTH), 0.5)
        for _ in range(_CALLS):
            graph.launch()
        for _ in range(1 + _CALLS):
            step(expected, 0.25)
        assert_array_equal(x.get(), expected)


def a_replayed_loop_follows_its_arguments_and_stream(cupy: Any) -> None:
    compiled, side, steps = tb.jit(partial(diffuse, cupy), strict=True), 40, 200
    kept = []
    for seed, stream in enumerate([cupy.cuda.Stream.null, *[cupy.cuda.Stream(non_blocking=True)] * 2]):
        start = np.random.default_rng(seed).random((side, side))
        with stream:
            result = compiled(cupy.asarray(start), steps + seed)
            # These take any memory that a graph still uses but has given back.
            kept.append((start, steps + seed, result, [cupy.ones(start.shape) for _ in range(4)]))
            stream.synchronize()
    for start, count, result, bystanders in kept:
        assert_array_equal(result.get(), diffuse(np, start, count))
        assert all((each.get() == 1).all() for each in bystanders)


def loops_agree_with_their_peers(cupy: Any) -> None:
    _compare_loops(cupy, {name: loop.small for name, loop in LOOPS.items()})


def loops_agree_with_their_peers_at_full_size(cupy: Any) -> None:
    _compare_loops(cupy, {name: loop.large for name, loop in LOOPS.items()})


def _compare_loops(cupy: Any, sizes: dict[str, tuple[int, ...]]) -> None:
    for name, loop in LOOPS.items():
        arguments = loop.arguments(cupy, *sizes[name])
        result = tb.jit(partial(loop.function, cupy), strict=True)(*arguments)
        assert cupy.array_equal(result, loop.peer(cupy, *arguments)), name


def a_bad_index_in_a_loop_kernel_raises(cupy: Any) -> None:
    def shifted(x: Any, shift: int) -> Any:
        out = cupy.zeros_like(x)
        for i in range(len(x) - 1):
            out[i] = x[i + shift]
        return out

    compiled, x = tb.jit(shifted), _values(0)
    assert_array_equal(compiled(cupy.asarray(x), 1).get(), [*x[1:], 0])
    assert_raises(IndexError, compiled, cupy.asarray(x), 3)


def a_loops_gradient_is_the_cpus(cupy: Any) -> None:
    def energy(x: Any, steps: int) -> Any:
        for _ in range(steps):
            x = x + 0.01 * np.sin(x[::-1]) * x
        return (x * x).sum()

    gradient, x = tb.jit(tb.grad(energy), strict=True), _values(0) / 50
    for steps in (3, 40):
        assert_allclose(gradient(cupy.asarray(x), steps).get(), tb.grad(energy)(x, steps), 1e-11)


KERNEL_CHECKS = [loops_agree_with_their_peers, a_bad_index_in_a_loop_kernel_raises]
"""Those that are repeated under compute-sanitizer."""

CHECKS = [
    host_and_device_values_share_a_function,
    streams_and_events_keep_their_order,
    users_kernels_run_between_compiled_parts,
    a_replayed_loop_follows_its_arguments_and_stream,
    a_loops_gradient_is_the_cpus,
    *KERNEL_CHECKS,
    loops_agree_with_their_peers_at_full_size,
    # A capture that fails may spoil all that follows.
    a_users_graph_captures_a_compiled_function,
]
