"""Weighted means, covariances and quantiles."""

from __future__ import annotations

import math
from typing import Any

from tensorbackend import array_api as xp
from tensorbackend.array_api.manipulation import along
from tensorbackend.errors import ArgumentError, DTypeError, ShapeError
from tensorbackend.numpy_api.arguments import (
    array_of,
    copy_in_order,
    deliver,
    dtype_of,
    one_of,
    require,
    same_shape,
    unboxed,
)
from tensorbackend.numpy_api.conversion import with_rank
from tensorbackend.numpy_api.reductions import mean, sum
from tensorbackend.numpy_api.views import diagonal
from tensorbackend.program.dtypes import FLOAT64, INT64
from tensorbackend.tracing.array import Array, implements
from tensorbackend.tracing.convert import as_array, cast
from tensorbackend.tracing.layout import arranged, copy, failure, normal_axes
from tensorbackend.tracing.numbers import expect
from tensorbackend.tracing.trace import refuse
from tensorbackend.tracing.ufuncs import common_dtype, select, ufunc, weak_type

_PLOTTING_POSITIONS = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (0.5, 0.5),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
"""Hyndman and Fan's alpha and beta for the methods that interpolate, other than "linear"."""

_ROUNDINGS = {"lower": "floor", "higher": "ceil", "nearest": "rint"}
_METHODS = ("linear", "midpoint", "inverted_cdf", "averaged_inverted_cdf", "closest_observation")


@implements("average")
def average(a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: Any = False) -> Any:
    x = array_of(a)
    axes = normal_axes(axis, x.ndim)
    if weights is None:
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
    counts, trust = (_weights_of_samples(weights, samples) for weights in (fweights, aweights))
    if counts is not None and not expect((counts == ufunc("rint", counts)).all()):
        raise DTypeError("fweights must be integer")
    weights = trust if counts is None else counts if trust is None else counts * trust

    deviations = cast(samples - average(samples, 1, weights)[:, None], dtype)
    if weights is None:
        freedom = as_array(samples.shape[1] - ddof)
    else:
        freedom = weights.sum() - (ddof if trust is None else ddof * (weights * trust).sum() / weights.sum())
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
def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Array:
    covariance = cov(x, y, rowvar, dtype=dtype)
    if not covariance.ndim:
        return covariance / covariance
    spread = ufunc("sqrt", diagonal(covariance).real)
    correlation = covariance / spread[:, None] / spread
    # Rounding may carry a coefficient past 1.
    for part in [correlation.real, correlation.imag] if correlation.dtype.kind == "c" else [correlation]:
        part[...] = ufunc("clip", part, -1, 1)
    return correlation


class _Sorted:
    """Each group of elements that a quantile is taken of, ascending along the last axis."""

    def __init__(self, a: Any, axis: Any, *, skips_nans: bool) -> None:
        self.x = x = array_of(a)
        self.axes = normal_axes(axis, x.ndim)
        self.kept = [axis for axis in range(x.ndim) if axis not in self.axes]
        length = math.prod(x.shape[axis] for axis in self.axes)
        groups = xp.reshape(arranged(x, [*self.kept, *self.axes]), (*[x.shape[axis] for axis in self.kept], length))
        self.values = xp.sort(groups, stable=False)
        self.by_group = skips_nans
        self.skips_nans = skips_nans and x.dtype.kind in "fc"
        self.count = (groups == groups).sum(-1) if self.skips_nans else as_array(length)

    def at(self, places: Array) -> Array:
        """The element of each group at `places`, which may have axes of its own before those of the groups."""
        shape = self.values.shape[:-1]
        lines = [along(xp.arange(length), axis, len(shape)) for axis, length in enumerate(shape)]
        places = ufunc("maximum", ufunc("minimum", cast(places, INT64), self.count - 1), 0)
        return self.values[(*lines, array_of(places))]

    def finished(self, found: Array, keepdims: Any, out: Any, name: str) -> Any:
        if self.x.dtype.kind in "fc" and not self.skips_nans:
            last = self.values[..., -1]
            found = select(last != last, cast(last, found.dtype), found)
        own = found.ndim - len(self.kept)
        if keepdims:
            places = [own + self.kept.index(axis) if axis in self.kept else None for axis in range(self.x.ndim)]
            found = arranged(found, [*range(own), *places])
        # The versions that skip NaNs fill in the quantiles of one group after another.
        axes = range(found.ndim)
        order = (*axes[own:], *axes[:own]) if self.by_group else tuple(axes)
        return deliver(unboxed(copy(found, order)), out, name)


def _median(groups: _Sorted, keepdims: Any, out: Any) -> Any:
    if groups.values.shape[-1] == 0:
        return mean(groups.x, groups.axes, None, out, keepdims)
    low, high = groups.at((groups.count - 1) >> 1), groups.at(groups.count >> 1)
    middle = mean(xp.stack([low, high]), 0)
    # The sum of an element with itself could overflow.
    return groups.finished(select(groups.count & 1, cast(low, middle.dtype), middle), keepdims, out, "median")


@implements("median")
def median(a: Any, axis: Any = None, out: Any = None, overwrite_input: bool = False, keepdims: Any = False) -> Any:
    return _median(_Sorted(a, axis, skips_nans=False), keepdims, out)


@implements("nanmedian")
def nanmedian(a: Any, axis: Any = None, out: Any = None, overwrite_input: bool = False, keepdims: Any = False) -> Any:
    return _median(_Sorted(a, axis, skips_nans=True), keepdims, out)


def _quantiles(name: str, *, whole: int, skips_nans: bool) -> None:
    """Register the function that takes its fractions as parts of `whole`."""

    @implements(name)
    def quantile(
        a: Any,
        q: Any,
        axis: Any = None,
        out: Any = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: Any = False,
        *,
        weights: Any = None,
    ) -> Any:
        if weights is not None:
            raise refuse(f"np.{name} is not supported with weights")
        one_of("method", method, (*_METHODS, *_ROUNDINGS, *_PLOTTING_POSITIONS))
        groups = _Sorted(a, axis, skips_nans=skips_nans)
        if groups.x.dtype.kind == "c":
            raise failure(DTypeError("a must be an array of real numbers"), name, groups.x)
        if skips_nans and groups.x.size == 0:
            return mean(groups.x, groups.axes, None, out, keepdims)
        fraction = as_array(q) if whole == 1 else as_array(q) / whole
        require((fraction >= 0) & (fraction <= 1), f"{name} needs q in the range [0, {whole}]")
        fraction = arranged(fraction, [*range(fraction.ndim), *[None] * len(groups.kept)])
        return groups.finished(_quantile(groups, fraction, method, is_weak=bool(weak_type(q))), keepdims, out, name)


def _quantile(groups: _Sorted, fraction: Array, method: str, *, is_weak: bool) -> Array:
    count = cast(groups.count, fraction.dtype if fraction.dtype.kind == "f" else INT64)
    place = (count - 1) * fraction
    if method in _ROUNDINGS or (method == "linear" and place.dtype == INT64):
        return groups.at(ufunc(_ROUNDINGS.get(method, "floor"), place))
    if method == "inverted_cdf":
        return groups.at(ufunc("ceil", count * fraction - 1))
    if method == "closest_observation":
        return groups.at(ufunc("rint", count * fraction) - 1)
    if method in _PLOTTING_POSITIONS:
        alpha, beta = _PLOTTING_POSITIONS[method]
        place = count * fraction + (alpha + fraction * (1 - alpha - beta)) - 1
    elif method == "averaged_inverted_cdf":
        place = count * fraction - 1
    below = ufunc("floor", place)
    share = place - below
    if method == "midpoint":
        share = cast(share != 0, share.dtype) * 0.5
    elif method == "averaged_inverted_cdf":
        share = 1 - cast(share == 0, share.dtype) * 0.5
    low, high = groups.at(below), groups.at(below + 1)
    share = cast(share, common_dtype(low, 0.0)) if is_weak else share
    # Measured from the nearer end, the result is exact at both.
    return select(share >= 0.5, high - (high - low) * (1 - share), low + (high - low) * share)


_quantiles("quantile", whole=1, skips_nans=False)
_quantiles("percentile", whole=100, skips_nans=False)
_quantiles("nanquantile", whole=1, skips_nans=True)
_quantiles("nanpercentile", whole=100, skips_nans=True)
