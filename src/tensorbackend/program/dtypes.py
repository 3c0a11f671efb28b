"""The 14 dtypes that programs hold."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorbackend.errors import DTypeError, UnsupportedError

DType = np.dtype[Any]
DTypeLike = DType | type[np.generic]

NAMES = (
    "bool",
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
DTYPES: dict[str, DType] = {name: np.dtype(name) for name in NAMES}
BOOL, INT64, FLOAT64 = DTYPES["bool"], DTYPES["int64"], DTYPES["float64"]
_CANONICAL = {either: dtype for dtype in DTYPES.values() for either in (dtype, dtype.newbyteorder())}


class UnsupportedDTypeError(UnsupportedError, TypeError):
    """A dtype that NumPy has and programs do not."""


def as_dtype(dtype: Any) -> DType:
    """The one of the 14 that `dtype` names, in native byte order."""
    if not isinstance(dtype, np.dtype):
        try:
            dtype = np.dtype(dtype)
        except TypeError as error:
            raise DTypeError(f"{dtype!r} is not a dtype. Use one of: {', '.join(NAMES)}.") from error
    try:
        return _CANONICAL[dtype]
    except KeyError:
        raise UnsupportedDTypeError(f"dtype {dtype} is not supported. Use one of: {', '.join(NAMES)}.") from None


def is_supported(dtype: DType) -> bool:
    return dtype in _CANONICAL


def real_of(dtype: DType) -> DType:
    """The dtype of a complex dtype's parts; any other is its own."""
    return DTYPES[f"float{dtype.itemsize * 4}"] if dtype.kind == "c" else dtype
