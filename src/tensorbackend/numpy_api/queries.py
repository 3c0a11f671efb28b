"""Questions about an array's shape, dtype and memory. None of them reads its data."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorbackend.errors import DTypeError
from tensorbackend.tracing.array import Array, Kind, implements
from tensorbackend.tracing.convert import as_array
from tensorbackend.tracing.layout import normal_axes
from tensorbackend.tracing.symint import SymInt
from tensorbackend.tracing.trace import CURRENT, refuse
from tensorbackend.tracing.ufuncs import weak_type
from tensorbackend.tracing.views import Reshaped, Window


def _sample(x: Any) -> Any:
    """Something that NumPy takes to be of the same type and dtype as `x`."""
    if weak := weak_type(x):
        return weak(0)
    if type(x) is Array:
        return np.zeros(1, x.dtype) if x._kind is Kind.ARRAY else x.dtype.type(0)
    return x


def _is_ours(x: Any) -> bool:
    return any(map(_is_ours, x)) if type(x) in (list, tuple) else type(x) in (Array, SymInt)


@implements("shape")
def shape(a: Any) -> tuple[int, ...]:
    return as_array(a).shape if _is_ours(a) else np.shape(a)


@implements("ndim")
def ndim(a: Any) -> int:
    return len(shape(a))


@implements("size")
def size(a: Any, axis: Any = None) -> int:
    lengths = shape(a)
    return math.prod(lengths[axis] for axis in normal_axes(axis, len(lengths)))


@implements("isscalar")
def isscalar(element: Any) -> bool:
    return np.isscalar(_sample(element))


@implements("iterable")
def iterable(y: Any) -> bool:
    return y.ndim > 0 if type(y) is Array else np.iterable(y)


@implements("iscomplexobj")
def iscomplexobj(x: Any) -> bool:
    return as_array(x).dtype.kind == "c" if _is_ours(x) else np.iscomplexobj(x)


@implements("isrealobj")
def isrealobj(x: Any) -> bool:
    return not iscomplexobj(x)


@implements("isfortran")
def isfortran(a: Any) -> bool:
    return a.flags.fnc


@implements("result_type")
def result_type(*arrays_and_dtypes: Any) -> np.dtype[Any]:
    return np.result_type(*map(_sample, arrays_and_dtypes))


@implements("common_type")
def common_type(*arrays: Any) -> type:
    return np.common_type(*map(_sample, arrays))


@implements("can_cast")
def can_cast(from_: Any, to: Any, casting: Any = "safe") -> bool:
    if type(to) is Array:
        raise DTypeError("cannot construct a dtype from an array")
    return np.can_cast(_sample(from_), to, casting)


@implements("shares_memory", "may_share_memory")
def shares_memory(a: Any, b: Any, /, max_work: Any = None) -> bool:
    x, y = as_array(a), as_array(b)
    if x._kind is not Kind.ARRAY or y._kind is not Kind.ARRAY:
        return False
    if x._storage is y._storage and (_shows_all(x) or _shows_all(y)):
        return x.size != 0 and y.size != 0
    if x._storage is y._storage or not (_is_unshared(x) or _is_unshared(y)):
        raise refuse("whether these two arrays overlap in memory cannot be traced")
    return False


def _is_unshared(x: Array) -> bool:
    """Whether the function made its memory, and no loop or branch may have left it in another array's."""
    storage = x._storage
    if storage.value.trace is None or storage.external is not None or storage.unwritable:
        return False
    return not storage.links(CURRENT.get() or storage.value.trace)


def _shows_all(x: Array) -> bool:
    return all(type(step) is Reshaped or (type(step) is Window and step.whole) for step in x._view)


@implements("ma.isMaskedArray")
def is_masked_array(x: Any) -> bool:
    return isinstance(x, np.ma.MaskedArray)
