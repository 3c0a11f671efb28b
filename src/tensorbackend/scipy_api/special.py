"""The functions of `scipy.special` that are not ufuncs."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from tensorbackend import array_api as xp
from tensorbackend.errors import DTypeError
from tensorbackend.numpy_api.arguments import array_of, unboxed
from tensorbackend.numpy_api.conversion import with_rank
from tensorbackend.numpy_api.empties import reject_empty_like
from tensorbackend.tracing.array import Array, implements
from tensorbackend.tracing.convert import as_array
from tensorbackend.tracing.layout import failure, normal_axes
from tensorbackend.tracing.trace import refuse
from tensorbackend.tracing.ufuncs import select, ufunc


@implements("scipy.special.softmax")
def softmax(x: Any, axis: Any = None) -> Array:
    x = array_of(x)
    weights = ufunc("exp", x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


@implements("scipy.special.log_softmax")
def log_softmax(x: Any, axis: Any = None) -> Array:
    x = array_of(x)
    if x.dtype.kind == "b":
        raise failure(DTypeError("cannot subtract bools"), "log_softmax", x)
    peak = x.max(axis, keepdims=True)
    shifted = x - select(ufunc("isfinite", peak), peak, 0)
    return shifted - ufunc("log", ufunc("exp", shifted).sum(axis, keepdims=True))


@implements("scipy.special.logsumexp")
def logsumexp(a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False) -> Array:
    from scipy import special

    given = with_rank(array_of(a), 1)
    dtype = special.logsumexp(np.zeros(1, given.dtype)).dtype
    if b is not None or return_sign or dtype.kind == "c":
        raise refuse("logsumexp is not supported with weights, signs or complex numbers")
    x = array_of(given, dtype)
    axes = None if axis is None else normal_axes(axis, x.ndim)
    reject_empty_like(partial(special.logsumexp, axis=axes, keepdims=bool(keepdims)), given, range(x.ndim))
    peak = x.max(axis, keepdims=True, initial=-np.inf)
    shift = select(ufunc("isfinite", peak), peak, 0)
    # One peak's term, which is 1, is kept out of the sum, so that a small rest is not rounded away.
    terms, is_peak = ufunc("exp", x - shift), x == shift
    below, peaks = (select(is_peak, *pair).sum(axis, keepdims=True) for pair in ((0, terms), (terms, 0)))
    total = ufunc("log1p", below + (peaks - 1)) + shift
    return total if keepdims else unboxed(xp.squeeze(total, tuple(range(x.ndim)) if axis is None else axis))


@implements("scipy.special.polygamma")
def polygamma(n: Any, x: Any) -> Array:
    """SciPy's is a Python function that asks for plain arrays."""
    from scipy import special

    n, x = as_array(n), as_array(x)
    higher = (-1.0) ** (n + 1) * special.gamma(n + 1.0) * special.zeta(n + 1, x)
    return select(n == 0, special.psi(x), higher)
