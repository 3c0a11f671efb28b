"""NumPy behind the backend protocol. LLVM is loaded only when a kernel is needed."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorbackend.errors import ArgumentError
from tensorbackend.kernels.form import Kernel
from tensorbackend.runtime.backend import Backend
from tensorbackend.runtime.engine import Engine
from tensorbackend_numpy.namespace import make_namespace


class NumpyBackend(Backend):
    name = "numpy"
    _has_routines = _is_numpy = True

    @property
    def namespace(self) -> Any:
        return make_namespace()

    def owns(self, array: object) -> bool:
        return isinstance(array, np.ndarray | np.generic)

    def from_host(self, array: np.ndarray, device: Any) -> np.ndarray:
        return array

    def to_host(self, array: Any) -> np.ndarray:
        return np.asarray(array)

    def device(self, requested: Any) -> str:
        if requested is not None and requested != "cpu":
            raise ArgumentError(f'the numpy backend has one device, "cpu", but got {requested!r}', phase="run")
        return "cpu"

    def _engine(self, threads: int | None, device: Any) -> Engine:
        from tensorbackend_numpy.engine import NumpyEngine

        return NumpyEngine(threads)

    def _can_sample(self, sampler: str) -> bool:
        from tensorbackend_numpy.random.agreement import agreeing_way

        return agreeing_way(sampler) is not None

    def _kernel_source(self, kernel: Kernel) -> str:
        from tensorbackend_numpy.kernels import general_source

        return general_source(kernel)
