"""Runs kernels and products on one device, on the caller's current stream, without waiting for them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorbackend.errors import UnsupportedError
from tensorbackend.kernels.form import Kernel
from tensorbackend.kernels.launch import Launch, Product
from tensorbackend.kernels.routine import Activation, Routine
from tensorbackend.program.op import Op
from tensorbackend.runtime.engine import Graph, QueueingEngine
from tensorbackend_cupy.graphs import captured
from tensorbackend_cupy.kernels.scatter import SortedSchedule
from tensorbackend_cupy.kernels.sizes import BLOCK, Schedule
from tensorbackend_cupy.library import Library
from tensorbackend_cupy.modules import WRITE_BYTES, Module, load, write_bytes
from tensorbackend_cupy.products import prepare_product

Enqueue = Callable[[Sequence[Any]], None]

_BLOCK = (BLOCK,)


class _Shifted(NamedTuple):
    data: Any


class CudaEngine(QueueingEngine):
    """All memory, scratch included, comes from CuPy's allocator. Its pool reuses a freed block only on the stream
    that it was allocated on, which is why scratch may be dropped while its kernels are still queued."""

    def __init__(self, library: Library, device: int) -> None:
        self._library, self._cupy, self._device = library, library.cupy, device
        self._modules: dict[Kernel, Module] = {}
        self._lock = threading.Lock()
        self._compiles = 0

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        return self._cupy.ndarray(shape, dtype)

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        return self._cupy.zeros(shape, dtype)

    def view(
        self, array: Any, dtype: np.dtype[Any], offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> Any:
        # An empty array has a null pointer, to which CuPy refuses to add.
        return self._cupy.ndarray(shape, dtype, array.data if 0 in shape else array.data + offset, strides)

    def prepare(self, steps: Sequence[Launch | Product], on_build: Callable[[], None]) -> Callable[..., None]:
        prepared = [
            prepare_product(self._library, step) if isinstance(step, Product) else self._prepare(step, on_build)
            for step in steps
        ]

        def run(*buffers: Any) -> None:
            for step in prepared:
                step(buffers)

        return run

    def write(self, array: Any, content: np.ndarray) -> None:
        entry, data = write_bytes(self._library, self._device), content.tobytes()
        for start in range(0, len(data), WRITE_BYTES):
            piece = data[start : start + WRITE_BYTES]
            padded = np.frombuffer(piece.ljust(WRITE_BYTES), f"V{WRITE_BYTES}")
            entry((1,), _BLOCK, [array.data + start, padded, np.int64(len(piece))])

    def address(self, array: Any) -> int:
        return array.data.ptr

    def shifted(self, array: Any, offset: int) -> Any:
        return _Shifted(array.data + offset) if array.size else array

    def is_capturing(self) -> bool:
        return self._cupy.cuda.get_current_stream().is_capturing()

    def graph(
        self, work: Sequence[tuple[Sequence[Launch | Product], Sequence[Any]]], on_build: Callable[[], None]
    ) -> Graph | None:
        bound: dict[int, tuple[Module, Schedule, Any, Any]] = {}
        launches = []
        for steps, buffers in work:
            for step in steps:
                if id(step) not in bound:
                    # CuPy refuses to capture cuBLAS, and its sort may wait.
                    if isinstance(step, Product):
                        return None
                    module = self._module(step.kernel, on_build)
                    if not isinstance(schedule := module.strategy.schedule(step), Schedule):
                        return None
                    size = schedule.scratch_bytes
                    scratch = [] if size is None else [self._cupy.cuda.alloc(size) if size else None]
                    bound[id(step)] = module, schedule, _memory_of(step), scratch
                module, schedule, memory_of, scratch = bound[id(step)]
                memory = memory_of(buffers) + scratch
                launches += [
                    (module.entries[x.entry], x.grid, x.threads, [*memory, *x.structures]) for x in schedule.calls
                ]
        return captured(self._cupy, launches)

    def load(self, routine: Routine, on_build: Callable[[], None]) -> Callable[[], Activation]:
        raise UnsupportedError("on a GPU, loops and branches are driven from the host", phase="compile")

    def library_call(self, op: Op, evaluate: Callable[..., Any]) -> Callable[..., Any]:
        return evaluate

    def stats(self) -> dict[str, int]:
        with self._cupy.cuda.Device(self._device):
            pooled = self._cupy.get_default_memory_pool().free_bytes()
        return {"threads": 1, "kernels": len(self._modules), "compiles": self._compiles, "pooled_bytes": pooled}

    def clear(self) -> None:
        with self._lock:
            self._modules.clear()
        with self._cupy.cuda.Device(self._device):
            self._cupy.get_default_memory_pool().free_all_blocks()

    def _module(self, kernel: Kernel, on_build: Callable[[], None]) -> Module:
        if module := self._modules.get(kernel):
            return module
        # Built outside the lock, so that other threads' kernels need not wait. A race costs a second build.
        built = load(self._library, self._device, kernel)
        with self._lock:
            module = self._modules.setdefault(kernel, built)
            self._compiles += module is built
        if module is built:
            on_build()
        return module

    def _prepare(self, launch: Launch, on_build: Callable[[], None]) -> Enqueue:
        module = self._module(launch.kernel, on_build)
        schedule = module.strategy.schedule(launch)
        if isinstance(schedule, SortedSchedule):
            return self._sorted_scatter(module, schedule, _memory_of(launch))
        return self._calls(module, schedule, _memory_of(launch))

    def _calls(self, module: Module, schedule: Schedule, memory_of: Callable[[Sequence[Any]], list[Any]]) -> Enqueue:
        calls = [
            (module.entries[call.entry], call.grid, (call.threads,), list(call.structures)) for call in schedule.calls
        ]
        scratch_bytes, allocate = schedule.scratch_bytes, self._cupy.cuda.alloc

        def run(buffers: Sequence[Any]) -> None:
            memory = memory_of(buffers)
            if scratch_bytes is not None:
                memory.append(allocate(scratch_bytes) if scratch_bytes else None)
            for entry, grid, block, structures in calls:
                entry(grid, block, memory + structures)

        return run

    def _sorted_scatter(
        self, module: Module, schedule: SortedSchedule, memory_of: Callable[[Sequence[Any]], list[Any]]
    ) -> Enqueue:
        cupy, allocate = self._cupy, self._cupy.cuda.alloc
        note, arrange, apply = (module.entries[name] for name in ("note", "arrange", "apply"))

        def run(buffers: Sequence[Any]) -> None:
            memory = memory_of(buffers)
            for count, (_, grid, (sizes,), _) in schedule.batches:
                keys, values = cupy.ndarray((count,), np.int64), allocate(count * schedule.value_bytes)
                note(grid, _BLOCK, [*memory, keys.data, values, sizes])
                order = cupy.argsort(keys, kind="stable")
                new_keys, new_values = allocate(keys.nbytes), allocate(count * schedule.value_bytes)
                arrange(grid, _BLOCK, [order.data, keys.data, values, new_keys, new_values, sizes])
                apply(grid, _BLOCK, [memory[schedule.target], new_keys, new_values, sizes])

        return run


def _memory_of(launch: Launch) -> Callable[[Sequence[Any]], list[Any]]:
    """A function from the buffers to an argument for each access: a pointer, or the bytes of a host number."""
    numbers = [window.buffer for window in launch.windows]
    by_value = [
        (place, np.dtype(f"V{access.itemsize}"), window.offset)
        for place, (access, window) in enumerate(zip(launch.kernel.accesses, launch.windows, strict=True))
        if access.by_value
    ]

    def memory_of(buffers: Sequence[Any]) -> list[Any]:
        # CuPy passes a pointer much faster than an array, whose shape and strides it would pack too.
        memory = [buffers[number].data for number in numbers]
        for place, dtype, offset in by_value:
            memory[place] = np.frombuffer(memory[place], dtype, 1, offset)
        return memory

    return memory_of
