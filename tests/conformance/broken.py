"""Backends that are wrong on purpose, each in one way."""

import array_api_strict as strict
import numpy as np

import tensorbackend as tb
from array_api.strict_backend import StrictBackend


class Narrowing(StrictBackend):
    """Keeps the dtype of a float64, but only the digits of a float32."""

    def from_host(self, array, device):
        return super().from_host(array.astype("f").astype("d") if array.dtype == np.float64 else array, device)


class Retyping(StrictBackend):
    def from_host(self, array, device):
        return super().from_host(array.astype("f") if array.dtype == np.float64 else array, device)


class DroppingNegativeZero(StrictBackend):
    def from_host(self, array, device):
        return super().from_host(np.where(array == 0, np.zeros((), array.dtype), array), device)


class RowMajor(StrictBackend):
    """Reads the memory of a column-major array as if it were row-major."""

    def from_host(self, array, device):
        return super().from_host(array.ravel(order="A").reshape(array.shape), device)


class Mirrored(StrictBackend):
    """Holds matrices upside down, which no round trip shows."""

    def from_host(self, array, device):
        return super().from_host(array[::-1] if array.ndim == 2 else array, device)

    def to_host(self, array):
        host = super().to_host(array)
        return host[::-1] if host.ndim == 2 else host


class Absent(StrictBackend):
    def check(self):
        raise tb.BackendUnavailableError("plug in the device")


class _Changed:
    def __init__(self, functions):
        vars(self).update(functions)

    def __getattr__(self, name):
        return getattr(strict, name)


def with_functions(**functions):
    return type("Changed", (StrictBackend,), {"namespace": _Changed(functions)})()
