"""An array's contents with no tie to a backend, a device or a layout."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorbackend.einsum.structured import StructuredTensor, checked_classes, is_structured
from tensorbackend.errors import ElementCountError, ShapeError
from tensorbackend.program.dtypes import DType, as_dtype
from tensorbackend.program.spec import check_addressable
from tensorbackend.runtime.context import to_host


@dataclass(frozen=True, init=False, repr=False)
class LogicalTensor:
    """An immutable snapshot on the host. Two are equal if they have the same shape, classes, dtype and bits."""

    shape: tuple[int, ...]
    dtype: DType
    _bytes: bytes
    axis_classes: tuple[int, ...] | None = None
    """Those of a `StructuredTensor`, whose payload alone is kept. None for an array."""

    def __init__(self, shape: Iterable[int], data: Any, axis_classes: Iterable[int] | None = None) -> None:
        """`data` is flat and column-major: the first index moves fastest. It is copied."""
        try:
            shape = tuple(map(operator.index, shape))
        except TypeError:
            raise ShapeError(f"a shape is a sequence of ints, but got {shape!r}", phase="run") from None
        if any(length < 0 for length in shape):
            raise ShapeError(f"negative dimensions are not allowed, but got {shape}", phase="run")
        classes = None if axis_classes is None else checked_classes(axis_classes)
        flat, held = to_host(data), _held_shape(shape, classes)
        dtype = as_dtype(flat.dtype)
        check_addressable(list(held), dtype, held, phase="run")
        if flat.size != math.prod(held):
            what = f"shape {shape}" if classes is None else f"the payload for shape {shape} and classes {classes}"
            raise ElementCountError(f"{what} has {math.prod(held)} elements, but got {flat.size}", phase="run")
        if flat.ndim > 1:
            raise ShapeError(
                f"data must be flat, but has shape {flat.shape}. Use LogicalTensor.from_array.", phase="run"
            )
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "axis_classes", classes)
        object.__setattr__(self, "dtype", dtype)
        object.__setattr__(self, "_bytes", flat.astype(dtype, copy=False).tobytes())

    @classmethod
    def from_array(cls, x: Any) -> LogicalTensor:
        """A snapshot of any backend's array, whatever its strides or byte order, or of a `StructuredTensor`."""
        if is_structured(x):
            return cls(x.shape, to_host(x.payload).ravel(order="F"), x.axis_classes)
        host = to_host(x)
        return cls(host.shape, host.ravel(order="F"))

    @property
    def data(self) -> np.ndarray:
        """The elements, or those of the payload, as a read-only flat array, column-major."""
        return np.frombuffer(self._bytes, self.dtype)

    @property
    def _held(self) -> np.ndarray:
        return self.data.reshape(_held_shape(self.shape, self.axis_classes), order="F")

    def _copy(self, place: Callable[[np.ndarray], Any] = np.asarray) -> Any:
        """What it was taken of, with a new array that `place` has put where it belongs."""
        array = place(self._held.copy(order="C"))
        return array if self.axis_classes is None else StructuredTensor(array, self.axis_classes)

    def __repr__(self) -> str:
        classes = "" if self.axis_classes is None else f", classes {self.axis_classes}"
        return f"<LogicalTensor {self.dtype}{list(self.shape)}{classes}>"


def _held_shape(shape: tuple[int, ...], classes: tuple[int, ...] | None) -> tuple[int, ...]:
    if classes is None:
        return shape
    lengths = dict(zip(classes, shape, strict=False))
    if len(classes) != len(shape) or tuple(map(lengths.get, classes)) != shape:
        raise ShapeError(
            f"shape {shape} does not fit the classes {classes}: each axis has one, and each class one length",
            phase="run",
        )
    return tuple([lengths[number] for number in range(len(lengths))])
