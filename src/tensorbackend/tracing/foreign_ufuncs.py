"""Ufuncs that NumPy's namespace does not name: those of `scipy.special`, and the one behind `ndarray.clip`."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from tensorbackend.ops.elementwise.special import NativeSpecial, Special, scipy_ufuncs
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.convert import as_array
from tensorbackend.tracing.sides import side_of
from tensorbackend.tracing.ufuncs import elementwise, promoted, store, ufunc


def foreign_ufunc(function: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    """NotImplemented for any other ufunc, method or option."""
    name = function.__name__
    is_clip = function is np._core.umath.clip  # type: ignore[attr-defined]
    # If SciPy has not been imported, the ufunc is not one of its own.
    is_special = "scipy.special" in sys.modules and scipy_ufuncs().get(name) is function
    if method != "__call__" or not (is_clip or is_special) or options.keys() - {"out"}:
        return NotImplemented
    results = [ufunc("clip", *inputs)] if is_clip else _special(function, inputs)
    for position, target in enumerate(options.get("out", ())):
        if target is not None:
            store(as_array(target), results[position], name)
            results[position] = target
    return tuple(results) if function.nout > 1 else results[0]


def _special(function: np.ufunc, inputs: tuple[Any, ...]) -> list[Array]:
    operands = promoted(function, *inputs)
    name = function.__name__
    # Only a program that was written for CuPy has arrays with that side.
    kind = NativeSpecial if any(type(x) is Array and side_of(x) == "device" for x in inputs) else Special
    return [elementwise(kind(name, output), *operands, name=name) for output in range(function.nout)]
