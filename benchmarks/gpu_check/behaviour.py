"""Checks of how compiled functions sit in a CuPy program. Each takes the module `cupy` and raises if it fails."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from array_api_compat import array_namespace

import tensorbackend as tb
from benchmarks.gpu_check.workloads import WORKLOADS

_DTYPES = "?bhilBHILefdFD"
_SPIN = """
extern "C" __global__ void spin_then_fill(float* x) {
    const long long start = clock64();
    while (clock64() - start < 1000000000) {}
    x[threadIdx.x] = 3;
}
"""


class NotRun(Exception):
    """This machine lacks what the check needs."""


def _affine(x: Any) -> Any:
    return 2 * x + 1


def workloads_agree_with_numpy(cupy: Any) -> None:
    for name, workload in WORKLOADS.items():
        arguments = workload.arguments(np.random.default_rng(0), workload.small)
        result = tb.jit(partial(workload.function, tb.array_api), strict=True)(*map(cupy.asarray, arguments))
        tolerance = 200 * np.finfo(workload.dtype).eps
        np.testing.assert_allclose(result.get(), workload.function(np, *arguments), tolerance, tolerance, err_msg=name)


def workloads_agree_with_cupy_at_full_size(cupy: Any) -> None:
    for name, workload in WORKLOADS.items():
        arguments = workload.arguments(cupy.random.default_rng(0), workload.large)
        result = tb.jit(partial(workload.function, tb.array_api), strict=True)(*arguments)
        wanted = workload.function(array_namespace(*arguments), *arguments)
        tolerance = 0 if workload.kind == "permute" else 200 * np.finfo(workload.dtype).eps
        assert abs(result - wanted).max() <= tolerance * abs(wanted).max(), name


def indices_reach_past_two_gibibytes(cupy: Any) -> None:
    x = cupy.random.default_rng(0).integers(-128, 128, (1000, 50_000)).astype(np.int8).repeat(50, axis=0)
    for number, function in enumerate([_affine, lambda x: x.T.copy(), lambda x: x.sum(0), lambda x: x.max(1)]):
        assert cupy.array_equal(tb.jit(function, strict=True)(x), function(x)), number


def overlapping_arguments_see_each_others_writes(cupy: Any) -> None:
    def update(a: Any, b: Any) -> Any:
        a += 10
        return a * b

    here, there = np.arange(7.0), cupy.arange(7.0)
    result = tb.jit(update, strict=True)(there[:5], there[2:])
    assert (result.get().tolist(), there.get().tolist()) == (update(here[:5], here[2:]).tolist(), here.tolist())


def scatters_keep_numpys_order(cupy: Any) -> None:
    def scattered(x: Any, index: Any, values: Any) -> Any:
        replaced, summed = x.copy(), x.copy()
        replaced[index] = values
        np.add.at(summed, index, values)
        return replaced, summed

    random = np.random.default_rng(0)
    arguments = np.zeros(50, np.complex64), random.integers(-50, 50, 3000), random.normal(size=3000).astype("F") * 1j
    results = tb.jit(scattered, strict=True)(*map(cupy.asarray, arguments))
    np.testing.assert_array_equal([result.get() for result in results], scattered(*arguments))


def round_trips_keep_every_bit(cupy: Any) -> None:
    host, device, random = tb.Context("numpy"), tb.Context("cupy"), np.random.default_rng(0)
    for dtype in map(np.dtype, _DTYPES):
        block = random.integers(0, 2 if dtype.kind == "b" else 256, (6, 5 * dtype.itemsize), np.uint8).view(dtype)
        for x in (block, block.T, block[::-2, 1:], block[2, 3, ...], block[:0]):
            there = device.reconstruct(tb.LogicalTensor.from_array(x))
            back = host.reconstruct(tb.LogicalTensor.from_array(there))
            assert isinstance(there, cupy.ndarray)
            assert (back.dtype, back.shape, back.tobytes()) == (x.dtype, x.shape, x.tobytes()), (dtype, x.strides)


def subnormals_survive_and_nothing_is_contracted(cupy: Any) -> None:
    def arithmetic(tiny: Any, a: Any, b: Any) -> Any:
        return tiny * 0.5 + tiny, a * b - b * (a + 0)

    arguments = np.array([[1e-40, 3e-45], [1.1e9, 0.3], [3.3e9, 0.7]], np.float32)
    results = tb.jit(arithmetic, strict=True)(*map(cupy.asarray, arguments))
    np.testing.assert_array_equal([result.get() for result in results], arithmetic(*arguments))


def arguments_are_not_copied(cupy: Any) -> None:
    function, x = tb.jit(_affine, strict=True), cupy.ones((512, 512), np.float32)[::2]
    function(x)
    sizes = []

    def counting(size: int) -> Any:
        sizes.append(size)
        return cupy.get_default_memory_pool().malloc(size)

    with cupy.cuda.using_allocator(counting):
        result = function(x)
    assert sizes == [result.nbytes], sizes


def work_follows_the_current_stream_without_waiting(cupy: Any) -> None:
    function, spin = tb.jit(_affine, strict=True), cupy.RawKernel(_SPIN, "spin_then_fill")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.zeros(32, np.float32)
        # Loading a module and growing the pool may wait for the device, so both happen first.
        spin.compile()
        function(x)
        stream.synchronize()
        spin((1,), (32,), (x,))
        result = function(x)
        assert not stream.done, "the call waited for the GPU"
        assert result.get().tolist() == [7] * 32, "the call overtook earlier work on its stream"


def a_bad_index_raises_and_touches_nothing(cupy: Any) -> None:
    # With no backend named, the index would wrap, as it does in CuPy.
    function, x = tb.jit(lambda x, index: x[index], strict=True, backend="cupy"), cupy.arange(5.0)
    np.testing.assert_raises(IndexError, function, x, cupy.asarray([1, 2**40]))
    assert function(x, cupy.asarray([-1, 1])).get().tolist() == [4, 1]


def a_singular_matrix_raises(cupy: Any) -> None:
    function = tb.jit(lambda a: np.linalg.inv(a), strict=True)
    np.testing.assert_raises(np.linalg.LinAlgError, function, cupy.ones((3, 3)))
    np.testing.assert_allclose(function(2 * cupy.eye(3)).get(), np.eye(3) / 2)


def running_out_of_memory_leaves_the_context_usable(cupy: Any) -> None:
    function = tb.jit(lambda x: x[:, None, None] * x[:, None] + x, strict=True)
    np.testing.assert_raises(MemoryError, function, cupy.ones(1 << 16))
    assert function(cupy.ones(3)).get().sum() == 54


def work_runs_on_the_arguments_device(cupy: Any) -> None:
    if cupy.cuda.runtime.getDeviceCount() < 2:
        raise NotRun("needs two GPUs")
    function, here = tb.jit(lambda x, y: x + y, strict=True), cupy.ones(4)
    with cupy.cuda.Device(1):
        there = cupy.ones(4)
    np.testing.assert_raises(tb.TensorBackendError, function, here, there)
    result = function(there, there)
    assert (result.device.id, cupy.cuda.runtime.getDevice(), result.get().sum()) == (1, 0, 8)


KERNEL_CHECKS: list[Callable[[Any], None]] = [
    workloads_agree_with_numpy,
    scatters_keep_numpys_order,
    a_bad_index_raises_and_touches_nothing,
]
"""Those that are repeated under compute-sanitizer."""

CHECKS = [
    *KERNEL_CHECKS,
    workloads_agree_with_cupy_at_full_size,
    indices_reach_past_two_gibibytes,
    overlapping_arguments_see_each_others_writes,
    round_trips_keep_every_bit,
    subnormals_survive_and_nothing_is_contracted,
    a_singular_matrix_raises,
    running_out_of_memory_leaves_the_context_usable,
    work_runs_on_the_arguments_device,
    arguments_are_not_copied,
    work_follows_the_current_stream_without_waiting,
]
