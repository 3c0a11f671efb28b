"""The methods and attributes of arrays that no function of the same name provides."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from tensorbackend.array_api.manipulation import flattened
from tensorbackend.errors import ArgumentError
from tensorbackend.numpy_api.arguments import array_of, deliver, is_fortran, kind_kept
from tensorbackend.numpy_api.creation import count_to
from tensorbackend.numpy_api.picking import put, write_flat
from tensorbackend.program.dtypes import DType
from tensorbackend.tracing.array import Array, Kind, implements, unchanged
from tensorbackend.tracing.convert import as_array, as_element
from tensorbackend.tracing.layout import copy, is_contiguous, reshape
from tensorbackend.tracing.numbers import as_number
from tensorbackend.tracing.symint import public, shape_of
from tensorbackend.tracing.trace import CURRENT, refuse
from tensorbackend.tracing.ufuncs import ufunc


@implements("ndarray.conj", "ndarray.conjugate")
def conjugate(x: Array, out: Any = None, /) -> Any:
    new = ufunc("conjugate", x) if x.dtype.kind == "c" else unchanged(x)
    return as_number(new) if x._kind is Kind.NUMBER else deliver(new, out, "conjugate")


@implements("ndarray.fill")
def fill(x: Array, /, value: Any) -> None:
    if as_array(value).ndim:
        raise ArgumentError("an array can only be filled with a scalar")
    x[...] = value


@implements("ndarray.is_integer")
def is_integer(x: Array) -> bool:
    if x._kind is Kind.ARRAY or x.dtype.kind not in "iuf":
        raise AttributeError(f"'{x.__class__.__name__}' object has no attribute 'is_integer'")
    return x.dtype.kind != "f" or bool(ufunc("isfinite", x) & (ufunc("trunc", x) == x))


@implements("ndarray.resize")
def resize(x: Array, /, *args: Any, **options: Any) -> None:
    raise refuse("an array cannot be resized in place while it is traced. Use np.resize")


@implements("ndarray.shape.set")
def set_shape(x: Array, shape: Any) -> None:
    if x._kind is not Kind.ARRAY:
        raise AttributeError("the shape of a scalar cannot be set")
    if x._storage.external is not None or x._storage.unwritable:
        raise refuse("cannot follow a change to the shape of an array that the traced function did not create")
    trace = CURRENT.get()
    if trace is not None and (x._storage.links(trace) or (trace.parent is not None and x._storage.home is not trace)):
        raise refuse("cannot follow a change to the shape of an array that passes through a loop or a branch")
    new = reshape(x, shape_of(shape))
    if new._storage is not x._storage:
        raise AttributeError("incompatible shape for in-place modification. Use `.reshape()` to make a copy")
    # Whether that was a view may depend on the sizes, which is guarded for what has been written to.
    x._storage.written = True
    x._take_back()
    x._view, x._spec, x._cache = new._view, new._spec, None


@implements("ndarray.flat.set")
def set_flat(x: Array, values: Any) -> None:
    Flat(x)[:] = values


@implements("ndarray.strides")
def strides(x: Array) -> tuple[int, ...]:
    # Gaps are known only to be there, and NumPy puts any stride on an axis of length 1.
    if (x._storage.packed is not None and not all(x._storage.packed)) or any(length <= 1 for length in x.shape):
        raise refuse("the strides of this array cannot be traced")
    return tuple([public(stride, x._storage.value.trace) * x.itemsize for stride in x._strides()])


@implements("ndarray.flags")
class Flags:
    """What can be known of `ndarray.flags`. Nothing can be set."""

    __slots__ = ("__weakref__", "base")
    base: Array

    def __init__(self, array: Array) -> None:
        object.__setattr__(self, "base", array)
        _note(self)

    def _for(self, real: Any) -> Any:
        return real.flags

    def __getattr__(self, name: str) -> bool:
        if name in ("c_contiguous", "contiguous"):
            return is_contiguous(self.base)
        if name in ("f_contiguous", "fortran"):
            return is_fortran(self.base)
        if name in ("fnc", "forc"):
            return not self.c_contiguous and self.f_contiguous if name == "fnc" else self.c_contiguous or self.fortran
        if name == "writeable":
            return self.base._writeable and self.base._kind is Kind.ARRAY
        if name.startswith("_"):
            raise AttributeError(name)
        raise refuse(f"the flag {name} cannot be traced")

    def __getitem__(self, key: str) -> bool:
        return getattr(self, {"C": "c_contiguous", "F": "f_contiguous", "W": "writeable"}.get(key, key.lower()))

    def __setattr__(self, name: str, value: Any) -> None:
        raise refuse("setting a flag cannot be traced")

    __setitem__ = __setattr__


@implements("ndarray.flat")
class Flat:
    """What `ndarray.flat` gives: the elements in C order, to read, to write and to iterate over."""

    def __init__(self, array: Array) -> None:
        self.base, self.index, self._home = array, 0, CURRENT.get()
        _note(self)

    def _for(self, real: Any) -> Any:
        flat = real.flat
        deque(islice(flat, self.index), 0)
        return flat

    @property
    def coords(self) -> tuple[int, ...]:
        flat = np.broadcast_to(0, tuple(map(int, self.base.shape)))
        return self._for(flat).coords

    def _seek(self, index: int) -> None:
        # A body is traced once, however often it runs.
        if index != self.index and CURRENT.get() is not self._home:
            raise refuse("cannot follow an iterator from ndarray.flat that is moved in a loop or a branch")
        self.index = index

    def __len__(self) -> int:
        return int(self.base.size)

    def __iter__(self) -> Iterator[Array]:
        return self

    def __next__(self) -> Array:
        if self.index >= self.base.size:
            raise StopIteration
        self._seek(self.index + 1)
        return flattened(self.base)[self.index - 1]

    def __getitem__(self, key: Any) -> Array:
        self._seek(0)
        chosen = flattened(self.base)[key]
        return kind_kept(copy(chosen), chosen)

    def __setitem__(self, key: Any, values: Any) -> None:
        self._seek(0)
        if as_array(values).ndim:
            put(self.base, count_to(self.base.size)[key], values)
        elif isinstance(key, int | np.integer):
            write_flat(self.base, key, _flat_element(values, self.base.dtype))
        else:
            write_flat(self.base, key, array_of(values, self.base.dtype))

    def copy(self) -> Array:
        return self[:]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        raise refuse("ndarray.flat cannot be traced as an array. Use ravel()")

    def _compare(self, other: Any) -> Any:
        return self.__array__()

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _compare


def _note(accessor: Flags | Flat) -> None:
    """Should plain Python take over, it turns into what `_for` gives for the real array."""
    if (trace := CURRENT.get()) is not None:
        trace.root.note(accessor)


def _flat_element(number: Any, dtype: DType) -> Array:
    """`x.flat[0] = number` reports every failure as a `ValueError`."""
    try:
        return array_of(as_element(number, dtype, overflow="value"))
    except (OverflowError, TypeError) as error:
        raise ArgumentError(f"Error setting single item of array: {error}") from None
