"""Exchange of eager arrays with other libraries, by DLPack."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorbackend.array_api.creation import asarray
from tensorbackend.array_api.devices import DeviceLike, context_for
from tensorbackend.array_api.inspection import Info
from tensorbackend.runtime.context import owner_of_array
from tensorbackend.tracing.array import Array, Kind, implements
from tensorbackend.tracing.trace import CURRENT

_HOST = 1
"""DLPack's number for the CPU."""


def from_dlpack(x: Any, /, *, device: DeviceLike | None = None, copy: bool | None = None) -> Array:
    """An array over the memory of any object that exports DLPack, on the device where that is unless one is given.

    `copy=None` copies only to reach `device`; `copy=False` then raises `ValueError`.
    """
    if not hasattr(x, "__dlpack__"):
        raise AttributeError(f"{type(x).__name__!r} object has no attribute '__dlpack__'")
    source = x if type(x) is Array or owner_of_array(x) is not None else _imported(x, copy)
    stays_on_host = device is None and type(source) is np.ndarray and CURRENT.get() is None
    return asarray(source, device="cpu" if stays_on_host else device, copy=copy)


def _imported(x: Any, copy: bool | None) -> Any:
    """`x` as the array of a backend that can reach its memory, or else of the host."""
    place = tuple(x.__dlpack_device__())
    if place[0] == _HOST:
        return np.from_dlpack(x)
    for context in map(context_for, Info().devices()):
        if tuple(context.asarray(np.zeros(1)).__dlpack_device__()) == place:
            return context._xp.from_dlpack(x)
    return np.from_dlpack(x, device="cpu", copy=copy)


@implements("ndarray.__dlpack__")
def _export(x: Array, **options: Any) -> Any:
    data = (x if x._kind is Kind.ARRAY else asarray(x))._concrete()
    if not x._writeable and isinstance(data, np.ndarray):
        data = data.view()
        data.flags.writeable = False
    # An older library knows only some of the options.
    return data.__dlpack__(**{name: value for name, value in options.items() if value is not None})


@implements("ndarray.__dlpack_device__")
def _place(x: Array, /) -> tuple[int, int]:
    return x._concrete().__dlpack_device__()
