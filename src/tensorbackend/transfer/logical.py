"""An array's contents with no tie to a backend, a device or a layout."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorbackend.errors import ElementCountError, ShapeError
from tensorbackend.program.dtypes import DType, as_dtype
from tensorbackend.program.spec import check_addressable
from tensorbackend.runtime.context import to_host


@dataclass(frozen=True, init=False, repr=False)
class LogicalTensor:
    """An immutable snapshot on the host. Two are equal if they have the same shape, dtype and bits."""

    shape: tuple[int, ...]
    dtype: DType
    _bytes: bytes

    def __init__(self, shape: Iterable[int], data: Any) -> None:
        """`data` is flat and column-major: the first index moves fastest. It is copied."""
        try:
            shape = tuple(map(operator.index, shape))
        except TypeError:
            raise ShapeError(f"a shape is a sequence of ints, but got {shape!r}", phase="run") from None
        if any(length < 0 for length in shape):
            raise ShapeError(f"negative dimensions are not allowed, but got {shape}", phase="run")
        flat = to_host(data)
        dtype = as_dtype(flat.dtype)
        check_addressable(list(shape), dtype, shape, phase="run")
        if flat.size != math.prod(shape):
            raise ElementCountError(f"shape {shape} has {math.prod(shape)} elements, but got {flat.size}", phase="run")
        if flat.ndim > 1:
            raise ShapeError(
                f"data must be flat, but has shape {flat.shape}. Use LogicalTensor.from_array.", phase="run"
            )
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "dtype", dtype)
        object.__setattr__(self, "_bytes", flat.astype(dtype, copy=False).tobytes())

    @classmethod
    def from_array(cls, x: Any) -> LogicalTensor:
        """A snapshot of any backend's array, whatever its strides or byte order."""
        host = to_host(x)
        return cls(host.shape, host.ravel(order="F"))

    @property
    def data(self) -> np.ndarray:
        """The elements as a read-only flat array, column-major."""
        return np.frombuffer(self._bytes, self.dtype)

    def _copy(self) -> np.ndarray:
        return self.data.reshape(self.shape, order="F").copy(order="C")

    def __repr__(self) -> str:
        return f"<LogicalTensor {self.dtype}{list(self.shape)}>"
