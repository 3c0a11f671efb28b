"""NumPy behind the backend protocol. LLVM is loaded only when a kernel is needed."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorbackend.errors import ArgumentError
from tensorbackend.kernels.form import Kernel
from tensorbackend.program.dtypes import NAMES
from tensorbackend.runtime.backend import Backend
from tensorbackend.runtime.engine import Engine

# Besides its ufuncs and dtypes, NumPy has these just as the standard does.
_STANDARD = frozenset(
    {"reshape", "permute_dims", "broadcast_to", "concat", "empty", "arange", "where"}
    | {"sum", "prod", "max", "min", "any", "all", *NAMES}
)


class _Namespace:
    """array-api-compat's NumPy. Importing that takes longer than most first calls, so it waits until it is needed."""

    def __getattr__(self, name: str) -> Any:
        if name in _STANDARD or isinstance(vars(np).get(name), np.ufunc):
            return getattr(np, name)
        import array_api_compat.numpy

        return getattr(array_api_compat.numpy, name)


class NumpyBackend(Backend):
    name = "numpy"
    _has_routines = True

    @property
    def namespace(self) -> Any:
        return _Namespace()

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
