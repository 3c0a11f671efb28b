"""Weighted means and covariances."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from tensorbackend import array_api as xp
from tensorbackend.errors import ArgumentError, DTypeError, ShapeError
from tensorbackend.numpy_api.arguments import (
    MISSING,
    array_of,
    copy_in_order,
    dtype_of,
    require,
    same_shape,
    unboxed,
)
from tensorbackend.numpy_api.conversion import with_rank
from tensorbackend.numpy_api.empties import reject_empty_like
from tensorbackend.numpy_api.reductions import mean, sum
from tensorbackend.numpy_api.views import diagonal
from tensorbackend.program.dtypes import FLOAT64
from tensorbackend.tracing.array import Array, implements
from tensorbackend.tracing.convert import as_array, cast
from tensorbackend.tracing.layout import arranged, failure, normal_axes
from tensorbackend.tracing.numbers import expect
from tensorbackend.tracing.trace import refuse
from tensorbackend.tracing.ufuncs import common_dtype, ufunc


@implements("average")
def average(a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: Any = False) -> Any:
    x = array_of(a)
    axes = normal_axes(axis, x.ndim)
    if weights is None:
        reject_empty_like(partial(np.average, axis=axes), x, [each for each in range(x.ndim) if each not in axes])
        centre = mean(x, axes, keepdims=keepdims)
        total = as_array(math.prod(x.shape[each] for each in axes), centre.dtype)
    else:
        weights = _laid_along(array_of(weights), x, None if axis is None else axes)
        dtype = common_dtype(x, weights, *[as_array(0.0)] * (x.dtype.kind in "biu"))
        total = sum(weights, axes, dtype, None, keepdims)
        if not expect((total != 0).all()):
            raise ZeroDivisionError("Weights sum to zero, can't be normalized")
        centre = sum(cast(x, dtype) * cast(weights, dtype), axes, None, None, keepdims) / total
    return (centre, unboxed(copy_in_order(xp.broadcast_to(total, centre.shape)))) if returned else centre


def _laid_along(weights: Array, x: Array, axes: tuple[int, ...] | None) -> Array:
    """Weights for all of `x`, or for some of its axes, ready to broadcast with it."""
    if weights.ndim == x.ndim and weights.shape == x.shape:
        return weights
    if axes is None:
        raise failure(DTypeError("an axis must be given when the shapes differ"), "average", x, weights)
    if not same_shape(weights, tuple([x._spec.shape[axis] for axis in axes])):
        raise failure(ShapeError(f"the weights must have the shape of axes {axes}"), "average", x, weights)
    return arranged(weights, [axes.index(axis) if axis in axes else None for axis in range(x.ndim)])


@implements("cov")
def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Array:
    given = [array_of(x) for x in (m, y) if x is not None]
    if any(x.ndim > 2 for x in given) or (ddof is not None and ddof % 1):
        raise failure(ArgumentError("needs at most two axes, and a whole number for ddof"), "cov", *given)
    dtype = common_dtype(*given, as_array(0.0)) if dtype is None else dtype_of(dtype)
    rows = [with_rank(cast(x, dtype), 2) for x in given]
    if not rowvar:
        rows = [rows[0].T if given[0].ndim != 1 else rows[0], *[x.T if x.shape[0] != 1 else x for x in rows[1:]]]
    if rows[0].shape[0] == 0:
        return xp.zeros((0, 0))
    samples = xp.concat(rows) if len(rows) > 1 else rows[0]
    ddof = int(not bias) if ddof is None else ddof
    counts, reliability = (_weights_of_samples(weights, samples) for weights in (fweights, aweights))
    if counts is not None and not expect((counts == ufunc("rint", counts)).all()):
        raise DTypeError("fweights must be integer")
    weights = reliability if counts is None else counts if reliability is None else counts * reliability

    deviations = cast(samples - average(samples, 1, weights)[:, None], dtype)
    if weights is None:
        freedom = as_array(samples.shape[1] - ddof)
    else:
        freedom = weights.sum() - (
            ddof if reliability is None else ddof * (weights * reliability).sum() / weights.sum()
        )
    products = deviations @ (deviations if weights is None else deviations * weights).T.conj()
    products *= 1 / ufunc("maximum", freedom, 0)
    return products.squeeze()


def _weights_of_samples(given: Any, samples: Array) -> Array | None:
    if given is None:
        return None
    weights = array_of(given, FLOAT64)
    if not same_shape(weights, samples._spec.shape[1:]):
        raise RuntimeError(f"cov needs one weight for each of {samples.shape[1]} samples, but got {weights.shape}")
    require(~(weights < 0), "weights cannot be negative")
    return weights


@implements("corrcoef")
def corrcoef(
    x: Any, y: Any = None, rowvar: bool = True, bias: Any = MISSING, ddof: Any = MISSING, *, dtype: Any = None
) -> Array:
    if bias is not MISSING or ddof is not MISSING:
        raise refuse("np.corrcoef is not supported with bias= or ddof=, which have no effect")
    covariance = cov(x, y, rowvar, dtype=dtype)
    if not covariance.ndim:
        return covariance / covariance
    spread = ufunc("sqrt", diagonal(covariance).real)
    correlation = covariance / spread[:, None] / spread
    # Rounding may carry a coefficient past 1.
    for part in [correlation.real, correlation.imag] if correlation.dtype.kind == "c" else [correlation]:
        part[...] = ufunc("clip", part, -1, 1)
    return correlation
