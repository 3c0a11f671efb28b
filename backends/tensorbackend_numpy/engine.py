"""The NumPy backend's engine: compiled kernels, pooled buffers and worker threads."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorbackend.loops.launch import Launch, Product
from tensorbackend_numpy.buffers import BufferPool
from tensorbackend_numpy.kernels import CompiledKernel, KernelCache
from tensorbackend_numpy.native.driver import driver
from tensorbackend_numpy.native.machine import LOCK, Processor, host
from tensorbackend_numpy.native.table import Header, Step, address_of, encode
from tensorbackend_numpy.native.workers import Workers, default_threads
from tensorbackend_numpy.products.steps import product_steps

# A run may get kernels that suit its sizes better once it has had so many calls and taken so long.
_PATIENCE_CALLS, _PATIENCE_NS = 10, 50_000_000


class NumpyEngine:
    """Implements `Engine`. LLVM is loaded by the first `prepare`. `processor` is the host's unless given."""

    def __init__(self, threads: int | None, processor: Processor | None = None) -> None:
        self._workers = Workers(default_threads() if threads is None else threads)
        self._buffers = BufferPool()
        self._kernels = KernelCache(processor, on_drop=self._buffers.clear)
        self.allocate = self._buffers.allocate

    def view(
        self, array: np.ndarray, dtype: np.dtype[Any], offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> np.ndarray:
        if 0 in shape:
            return np.empty(shape, dtype)
        if array.flags.forc and offset >= 0:
            try:
                return np.ndarray(shape, dtype, array, offset, strides)
            except (TypeError, ValueError):
                pass  # The view reaches outside `array`, into memory that belongs to its base.
        return np.asarray(_Memory(array, dtype, offset, shape, strides))

    def prepare(self, steps: Sequence[Launch | Product], on_build: Callable[[], None]) -> Callable[..., None]:
        kernels = [self._kernels.get(step.kernel) if isinstance(step, Launch) else None for step in steps]
        run = _Run(list(zip(steps, kernels, strict=True)), self._workers, on_build)
        return driver().builtin(address_of(run.table), run.attend)

    def stats(self) -> dict[str, int]:
        return {
            "threads": self._workers.threads,
            "kernels": len(self._kernels),
            "compiles": self._kernels.compiles,
            "pooled_bytes": self._buffers.idle_bytes(),
        }

    def clear(self) -> None:
        self._kernels.clear()
        self._buffers.clear()


class _Memory:
    """Any part of an array's memory, in the form that NumPy makes a view of."""

    def __init__(
        self, array: np.ndarray, dtype: np.dtype[Any], offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> None:
        self.base = array
        address, read_only = array.__array_interface__["data"]
        data = address + offset, read_only
        self.__array_interface__ = {
            "version": 3,
            "data": data,
            "typestr": dtype.str,
            "shape": shape,
            "strides": strides,
        }


class _Run:
    """A table for the driver, and all that it points to."""

    def __init__(
        self, work: list[tuple[Launch | Product, CompiledKernel | None]], workers: Workers, on_build: Callable[[], None]
    ) -> None:
        self._work, self._workers, self._on_build = work, workers, on_build
        self._kept: list[object] = []
        self._has_improved = False
        self.table = self._encode()

    def _encode(self) -> array[int]:
        steps: list[Step] = []
        for item, kernel in self._work:
            if isinstance(item, Product):
                steps += product_steps(item, host())
            elif kernel is not None:
                steps += kernel.steps(item, self._on_build)
        # A call takes a microsecond however little it does.
        patience = max(_PATIENCE_CALLS, int(_PATIENCE_NS / (1000 + sum([step.nanoseconds for step in steps]))))
        table = encode(steps, patience, self._workers.address)
        self._kept += [table, *(step.keep for step in steps if step.keep is not None)]
        return table

    def attend(self) -> None:
        """Called by the driver when its patience has run out, or when it needs workers that have not been started."""
        table = self.table
        if table[Header.PATIENCE] <= 0 and not self._has_improved:
            self._has_improved = True
            with LOCK:
                for item, kernel in self._work:
                    if isinstance(item, Launch) and kernel is not None:
                        kernel.improve(item, self._on_build)
            table = self._encode()
            self.table[Header.SUCCESSOR] = address_of(table)
        if table[Header.WORKERS] or self._has_improved:
            self._workers.start()
