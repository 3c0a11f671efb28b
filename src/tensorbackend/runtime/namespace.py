"""The `xp` that an op's `evaluate` receives."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np

from tensorbackend.errors import UnsupportedError
from tensorbackend.program.dtypes import DTYPES, DType, as_dtype
from tensorbackend.runtime.backend import Backend


class Namespace:
    """A backend's array API namespace on one device, with the few additions that our primitives need."""

    def __init__(self, backend: Backend, device: Any) -> None:
        self._backend = backend
        self.device = device

    @cached_property
    def _library(self) -> Any:
        return self._backend.namespace

    @cached_property
    def _dtypes(self) -> list[tuple[Any, DType]]:
        return [(getattr(self._library, name), dtype) for name, dtype in DTYPES.items() if hasattr(self._library, name)]

    def __getattr__(self, name: str) -> Any:
        value = self.__dict__[name] = attrgetter(name)(self._library)
        return value

    def from_host(self, array: np.ndarray) -> Any:
        return self._backend.from_host(array, self.device)

    def call(self, function: Callable[..., Any], *arrays: Any, **options: Any) -> Any:
        """Do on the backend what `function` does on NumPy arrays."""
        return self._backend.call(function, self.device, *arrays, **options)

    def native_dtype(self, dtype: DType) -> Any:
        """The library's own object for `dtype`."""
        for native, ours in self._dtypes:
            if ours == dtype:
                return native
        raise UnsupportedError(f"the {self._backend.name} backend has no {dtype}", phase="run")

    def dtype_of(self, array: Any) -> DType:
        """NumPy's name for the dtype of one of the library's arrays."""
        dtype = array.dtype
        return as_dtype(dtype) if isinstance(dtype, np.dtype) else next(d for n, d in self._dtypes if n == dtype)
