"""Ufuncs that NumPy's namespace does not name: those of `scipy.special`, and the one behind `ndarray.clip`."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from tensorbackend.ops.elementwise.special import Special, scipy_ufuncs
from tensorbackend.tracing.array import Array, implements
from tensorbackend.tracing.convert import as_array
from tensorbackend.tracing.protocols import leave_to
from tensorbackend.tracing.ufuncs import elementwise, promoted, select, store, ufunc


@implements("ufunc.foreign")
def foreign_ufunc(function: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    name = function.__name__
    is_clip = function is np._core.umath.clip  # type: ignore[attr-defined]
    # If SciPy has not been imported, the ufunc is not one of its own.
    is_special = "scipy.special" in sys.modules and scipy_ufuncs().get(name) is function
    if method != "__call__" or not (is_clip or is_special) or options.keys() - {"out"}:
        return leave_to(getattr(function, method), f"the ufunc {name}", inputs, options)
    results = [ufunc("clip", *inputs)] if is_clip else _special(function, inputs)
    for position, target in enumerate(options.get("out", ())):
        if target is not None:
            store(as_array(target), results[position], name)
            results[position] = target
    return tuple(results) if function.nout > 1 else results[0]


@implements("scipy.special.polygamma")
def polygamma(n: Any, x: Any) -> Array:
    """SciPy's is a Python function that asks for plain arrays."""
    from scipy import special

    n, x = as_array(n), as_array(x)
    higher = (-1.0) ** (n + 1) * special.gamma(n + 1.0) * special.zeta(n + 1, x)
    return select(n == 0, special.psi(x), higher)


def _special(function: np.ufunc, inputs: tuple[Any, ...]) -> list[Array]:
    operands = promoted(function, *inputs)
    name = function.__name__
    return [elementwise(Special(name, output), *operands, name=name) for output in range(function.nout)]
