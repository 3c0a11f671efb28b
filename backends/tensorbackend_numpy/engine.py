"""The NumPy backend's engine: compiled kernels, pooled buffers and worker threads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorbackend.kernels.launch import Launch, Product
from tensorbackend.kernels.routine import Activation, Routine
from tensorbackend.ops.fft import Fft, InverseRealFft, RealFft
from tensorbackend.program.op import Op
from tensorbackend_numpy.buffers import BufferPool
from tensorbackend_numpy.cores import default_threads
from tensorbackend_numpy.fourier import in_vectors

if TYPE_CHECKING:
    from tensorbackend.ops.linalg.lapack import Task
    from tensorbackend_numpy.native.machine import Processor
    from tensorbackend_numpy.runs import Runner


class NumpyEngine:
    """Implements `Engine`. The first `prepare` loads LLVM. Code is for the host, unless `processor` is given."""

    def __init__(self, threads: int | None, processor: Processor | None = None) -> None:
        self._threads = default_threads() if threads is None else threads
        self._processor = processor
        self.buffers = BufferPool()
        self._runner: Runner | None = None
        self.allocate = self.buffers.allocate

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        return np.zeros(shape, dtype)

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
        return (self._runner or self._start()).prepare(steps, on_build)

    def load(self, routine: Routine, on_build: Callable[[], None]) -> Callable[[], Activation]:
        runner = self._runner or self._start()
        from tensorbackend_numpy.routines.activations import LoadedRoutine, NativeActivation

        return partial(NativeActivation, LoadedRoutine(routine, runner, self.allocate, on_build))

    def _start(self) -> Runner:
        from tensorbackend_numpy.native.machine import LOCK
        from tensorbackend_numpy.runs import Runner

        with LOCK:
            # The buffers that were kept for a function should go when it does.
            self._runner = self._runner or Runner(self._threads, self._processor, on_drop=self.buffers.clear)
            return self._runner

    def library_call(self, op: Op, evaluate: Callable[..., Any]) -> Callable[..., Any]:
        from tensorbackend_numpy.factorisations import tuned

        if op.effects:
            self.prepare((), lambda: None)  # If no code can be loaded, say so before the effect, not after.
        if isinstance(op, Fft | RealFft | InverseRealFft):
            return in_vectors(op, evaluate)
        return tuned(op, evaluate, self._threads, self.allocate, self._share)

    def _share(self, tasks: Sequence[Task], work: int) -> None:
        runner = self._runner or self._start()
        from tensorbackend_numpy.products.tasks import share

        share(tasks, work, runner.workers, runner.processor)

    def stats(self) -> dict[str, int]:
        runner = self._runner
        return {
            "threads": self._threads,
            "kernels": len(runner.kernels) if runner else 0,
            "compiles": runner.kernels.compiles if runner else 0,
            "pooled_bytes": self.buffers.idle_bytes(),
        }

    def clear(self) -> None:
        if self._runner:
            self._runner.kernels.clear()
        self.buffers.clear()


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
