"""The attributes of `Array` that rest on the namespace's functions."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from tensorbackend.array_api import elementwise, statistics
from tensorbackend.array_api.manipulation import permute_dims
from tensorbackend.errors import ArgumentError, DTypeError
from tensorbackend.tracing.array import Array, Kind, implements

VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")


@implements("ndarray.__array_namespace__")
def _namespace(x: Array, api_version: str | None) -> ModuleType:
    if api_version is not None and api_version not in VERSIONS:
        raise ArgumentError(f"version {api_version!r} of the array API is not supported. Use one of {VERSIONS}.")
    ours, trace = sys.modules["tensorbackend.array_api"], x._storage.value.trace if x._data is None else None
    return ours if trace is None or trace.root.frontend is None else trace.root.frontend.namespace_of(x, ours)


@implements("ndarray.T")
def _reversed_axes(x: Array) -> Array:
    return permute_dims(x, tuple(reversed(range(x.ndim))))


@implements("ndarray.__contains__")
def _contains(x: Array, item: Any) -> bool:
    if x._kind is not Kind.ARRAY:
        raise DTypeError(f"argument of type '{x._kind.value}' is not iterable")
    return bool(statistics.any(x == item))


@implements("ndarray.real.set")
def _set_real(x: Array, new: Any) -> None:
    elementwise.real(_with_views(x, "real"))[...] = new


@implements("ndarray.imag.set")
def _set_imag(x: Array, new: Any) -> None:
    if x.dtype.kind != "c":
        raise DTypeError("array does not have imaginary part to set")
    elementwise.imag(_with_views(x, "imag"))[...] = new


def _with_views(x: Array, name: str) -> Array:
    if x._kind is not Kind.ARRAY:
        raise AttributeError(f"attribute {name!r} of a {x._kind.value} is not writable")
    return x
