"""The standard's functions of dtypes. Its dtype objects are NumPy's, and so is promotion between kinds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorbackend.array_api.devices import DeviceLike, to_device
from tensorbackend.array_api.dispatch import standard
from tensorbackend.errors import ArgumentError
from tensorbackend.program.dtypes import DType, DTypeLike, as_dtype
from tensorbackend.tracing import layout
from tensorbackend.tracing.array import Array, Kind
from tensorbackend.tracing.convert import as_array, cast
from tensorbackend.tracing.ufuncs import weak_type


@dataclass(frozen=True)
class FloatInfo:
    """The limits of a floating dtype, or of a complex one's parts, as Python numbers."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


@dataclass(frozen=True)
class IntegerInfo:
    """The limits of an integer dtype."""

    bits: int
    max: int
    min: int
    dtype: DType


@standard
def astype(x: Array, dtype: DTypeLike, /, *, copy: bool = True, device: DeviceLike | None = None) -> Array:
    """`x` converted to `dtype`, whatever is lost. Without `copy`, `x` itself if nothing has to change."""
    x = as_array(x)
    new = cast(x if device is None else to_device(x, device), as_dtype(dtype))
    if new is x and not copy:
        return new
    if x._kind is not Kind.ARRAY:
        return new.__copy__() if new is x else new
    order = layout.kept_order(x)
    return layout.copy(new, order) if new is x or order != layout.memory_order(new) else new


def can_cast(from_: DTypeLike | Array, to: DTypeLike, /) -> bool:
    """Whether promotion can take `from_` to the dtype `to`."""
    return bool(np.can_cast(_dtype_of(from_), as_dtype(to)))


def finfo(type: DTypeLike | Array, /) -> FloatInfo:
    """The limits of a floating or complex dtype, or of an array's."""
    info = np.finfo(_dtype_of(type))
    eps, greatest, smallest_normal = float(info.eps), float(info.max), float(info.smallest_normal)
    return FloatInfo(info.bits, eps, greatest, -greatest, smallest_normal, as_dtype(info.dtype))


def iinfo(type: DTypeLike | Array, /) -> IntegerInfo:
    """The limits of an integer dtype, or of an array's."""
    info = np.iinfo(_dtype_of(type))
    return IntegerInfo(info.bits, info.max, info.min, as_dtype(info.dtype))


def isdtype(dtype: DTypeLike, kind: DTypeLike | str | tuple[DTypeLike | str, ...]) -> bool:
    """Whether `dtype` is a given dtype or of a named kind, such as "integral"; or any of a tuple of those."""
    return np.isdtype(dtype, kind)


def result_type(*arrays_and_dtypes: Array | complex | DTypeLike) -> DType:
    """The dtype that these promote to. A Python number adds its kind, but not its width."""
    if not arrays_and_dtypes:
        raise ArgumentError("at least one array or dtype is required")
    return as_dtype(np.result_type(*[weak(0) if (weak := weak_type(x)) else _dtype_of(x) for x in arrays_and_dtypes]))


def _dtype_of(x: Any) -> DType:
    return as_dtype(x) if isinstance(x, np.dtype | type | str) else as_array(x).dtype
