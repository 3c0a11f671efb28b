"""CuPy behind the backend protocol."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorbackend.errors import ArgumentError
from tensorbackend.kernels.form import Kernel
from tensorbackend.runtime.backend import Backend
from tensorbackend.runtime.engine import Engine
from tensorbackend_cupy.library import Library

if TYPE_CHECKING:
    from tensorbackend_cupy.device_functions import DeviceFunctions


class CupyBackend(Backend):
    """Devices are CUDA's device numbers. All work goes to the caller's current stream and CuPy's memory pool."""

    name = "cupy"
    _has_loop_kernels = True

    def __init__(self) -> None:
        self._library = Library()

    @property
    def namespace(self) -> Any:
        return self._functions.namespace

    @cached_property
    def _functions(self) -> DeviceFunctions:
        from tensorbackend_cupy.device_functions import DeviceFunctions

        self.check()
        return DeviceFunctions(self._library)

    def owns(self, array: object) -> bool:
        # No CuPy array exists before its class does; another thread may be halfway through the import.
        return isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))

    def from_host(self, array: np.ndarray, device: Any) -> Any:
        with self.on_device(device):
            return self._library.upload(array)

    def to_host(self, array: Any) -> np.ndarray:
        return array.get(order="A")

    def check(self) -> None:
        _ = self._library.device_count

    def device(self, requested: Any) -> int:
        count = self._library.device_count
        cuda = self._library.cupy.cuda
        if requested is None:
            return cuda.runtime.getDevice()
        number = requested.id if isinstance(requested, cuda.Device) else requested
        if isinstance(number, bool) or not isinstance(number, Integral) or not 0 <= int(number) < count:
            raise ArgumentError(
                f"a device of the cupy backend is a cupy.cuda.Device or a number from 0 to {count - 1}, "
                f"but got {requested!r}",
                phase="run",
            )
        return int(number)

    def device_of(self, array: Any) -> int:
        return array.data.device_id

    def on_device(self, device: Any) -> AbstractContextManager[Any]:
        return self._library.cupy.cuda.Device(device)

    def call(self, function: Callable[..., Any], device: Any, *arrays: Any, **options: Any) -> Any:
        on_device = self._functions.by_function.get(function) if isinstance(function, Hashable) else None
        result = NotImplemented if on_device is None else on_device(*arrays, **options)
        return super().call(function, device, *arrays, **options) if result is NotImplemented else result

    @property
    def _array_type(self) -> type:
        return self._library.cupy.ndarray

    def _wait(self, device: Any) -> None:
        with self.on_device(device):
            self._library.cupy.cuda.get_current_stream().synchronize()

    def _engine(self, threads: int | None, device: Any) -> Engine:
        from tensorbackend_cupy.engine import CudaEngine

        return CudaEngine(self._library, device)

    def _kernel_source(self, kernel: Kernel) -> str:
        from tensorbackend_cupy.kernels import source, strategy_for

        return source(strategy_for(kernel))
