"""NumPy as an array API namespace: its own functions, but for the few that are not the standard's."""

from __future__ import annotations

import importlib
from functools import partial
from typing import Any

import numpy as np


class Standardised:
    """One of NumPy's modules. The functions `from_compat`, and those that it lacks, are array-api-compat's.

    Importing that takes longer than most first calls, so it waits until it is needed.
    """

    def __init__(self, module: Any, from_compat: set[str], **corrections: Any) -> None:
        self._module, self._from_compat = module, from_compat
        self.__dict__.update(corrections)

    def __getattr__(self, name: str) -> Any:
        if name in self._from_compat or not hasattr(self._module, name):
            return getattr(importlib.import_module(f"array_api_compat.{self._module.__name__}"), name)
        return getattr(self._module, name)


def _astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Any:
    return x.astype(dtype, copy=copy)


def _broadcast_arrays(*arrays: Any) -> tuple[Any, ...]:
    # NumPy's own lets elements that share memory be written to.
    shape = np.broadcast(*arrays).shape
    return tuple([x if x.shape == shape else np.broadcast_to(x, shape) for x in map(np.asarray, arrays)])


def _clip(x: Any, /, min: Any = None, max: Any = None) -> Any:
    return np.clip(x, min, max).astype(x.dtype, copy=False)


def _count_nonzero(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Any:
    return np.asarray(np.count_nonzero(x, axis, keepdims=keepdims))[()]


def _nonzero(x: Any, /) -> Any:
    if not x.ndim:
        raise ValueError("nonzero needs an array with at least one axis")  # NumPy 2.0 only warns.
    return np.nonzero(x)


def _rounded(function: Any, x: Any, /) -> Any:
    # For integers, some releases of NumPy give floats, or `x` itself.
    return np.positive(x) if x.dtype.kind in "iu" else function(x)


def make_namespace() -> Standardised:
    return Standardised(
        np,
        {"argsort", "sort", "take_along_axis", "__array_namespace_info__"},
        astype=_astype,
        broadcast_arrays=_broadcast_arrays,
        clip=_clip,
        count_nonzero=_count_nonzero,
        nonzero=_nonzero,
        **{name: partial(_rounded, getattr(np, name)) for name in ("ceil", "floor", "round", "trunc")},
        unique_values=partial(np.unique, equal_nan=False),  # NumPy's own need not be sorted.
        fft=Standardised(np.fft, {"fftfreq", "rfftfreq"}),
        linalg=Standardised(np.linalg, {"eig", "eigvals"}, pinv=partial(np.linalg.pinv, rtol=None)),
    )
