"""Medians and quantiles."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from tensorbackend import array_api as xp
from tensorbackend.errors import DTypeError, IndexingError, ShapeError
from tensorbackend.numpy_api.arguments import (
    array_of,
    copy_in_order,
    deliver,
    one_of,
    require,
    unboxed,
)
from tensorbackend.numpy_api.empties import is_empty, reject_empty_like
from tensorbackend.numpy_api.reductions import mean
from tensorbackend.ops import installed
from tensorbackend.ops.order_statistics import OrderStatistics
from tensorbackend.program.dtypes import FLOAT64, INT64, DType
from tensorbackend.tracing.array import Array, Kind, implements
from tensorbackend.tracing.convert import as_array, cast
from tensorbackend.tracing.layout import arranged, copy, failure, normal_axes, trace_for
from tensorbackend.tracing.symint import holds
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


class _Groups:
    """The groups of elements that quantiles are taken of, one in each row of a matrix."""

    def __init__(self, a: Any, axis: Any, *, skips_nans: bool) -> None:
        self.x = x = array_of(a)
        self.axes = normal_axes(axis, x.ndim)
        self.kept = [axis for axis in range(x.ndim) if axis not in self.axes]
        self.shape = tuple([x.shape[axis] for axis in self.kept])
        self.length = math.prod(x.shape[axis] for axis in self.axes)
        self.rows = xp.reshape(arranged(x, [*self.kept, *self.axes]), (math.prod(self.shape), self.length))
        self.skips_nans = skips_nans
        counts_numbers = skips_nans and x.dtype.kind in "fc"
        self.count = (self.rows == self.rows).sum(1, keepdims=True) if counts_numbers else as_array(self.length)

    def have_elements(self) -> bool:
        return all(holds(self.x._spec.shape[axis] >= 1, trace_for(self.x), "a quantile") for axis in self.axes)

    def at(self, *places: Array) -> list[Array]:
        """For each of `places`, the elements of those ranks: a row for each group, and a column for each quantile."""
        shape = xp.broadcast_shapes((self.rows.shape[0], 1), places[0].shape)
        ranks = xp.concat([xp.broadcast_to(cast(place, INT64), shape) for place in places], axis=1)
        ranks = ufunc("maximum", ufunc("minimum", ranks, self.count - 1), 0)
        if self.x.dtype.kind in "fc" and not self.skips_nans:
            # A NaN ranks last, and is every quantile of its group.
            ranks = select(ufunc("isnan", self.rows).any(1, keepdims=True), self.length - 1, ranks)
        found = xp.reshape(OrderStatistics()(self.rows, ranks), (shape[0], len(places), shape[1]))
        return [found[:, number] for number in range(len(places))]

    def finished(self, found: Array, own: tuple[int, ...], keepdims: Any, out: Any, name: str) -> Any:
        """NumPy's result, in which the quantiles' `own` shape comes before that of the groups."""
        lengths = [1 if axis in self.axes else n for axis, n in enumerate(self.x.shape)] if keepdims else self.shape
        found = xp.reshape(found, (*lengths, *own))
        found = arranged(found, [*range(len(lengths), found.ndim), *range(len(lengths))])
        # The versions that skip NaNs fill in the quantiles of one group after another.
        return deliver(unboxed(copy(found) if self.skips_nans else copy_in_order(found)), out, name)


def _median(groups: _Groups, keepdims: Any, out: Any) -> Any:
    if not groups.have_elements():
        return mean(groups.x, groups.axes, None, out, keepdims)
    low, high = groups.at((groups.count - 1) >> 1, groups.count >> 1)
    middle = mean(xp.stack([low, high]), 0)
    # The sum of an element with itself could overflow.
    return groups.finished(select(groups.count & 1, cast(low, middle.dtype), middle), (), keepdims, out, "median")


@implements("median")
def median(a: Any, axis: Any = None, out: Any = None, overwrite_input: bool = False, keepdims: Any = False) -> Any:
    groups = _Groups(a, axis, skips_nans=False)
    reject_empty_like(partial(np.median, axis=groups.axes), groups.x, groups.kept)
    return _median(groups, keepdims, out)


@implements("nanmedian")
def nanmedian(a: Any, axis: Any = None, out: Any = None, overwrite_input: bool = False, keepdims: Any = False) -> Any:
    return _median(_Groups(a, axis, skips_nans=True), keepdims, out)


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
        interpolation: Any = None,
    ) -> Any:
        if weights is not None or interpolation is not None:
            raise refuse(f"np.{name} is not supported with weights= or interpolation=")
        one_of("method", method, (*_METHODS, *_ROUNDINGS, *_PLOTTING_POSITIONS))
        groups = _Groups(a, axis, skips_nans=skips_nans)
        if groups.x.dtype.kind == "c":
            raise failure(DTypeError("a must be an array of real numbers"), name, groups.x)
        fraction = _fraction(q, whole, groups.x.dtype)
        if fraction.ndim > 1 and is_empty(fraction):
            raise failure(ShapeError("a q with several axes cannot be empty"), name, fraction)
        require((fraction >= 0) & (fraction <= 1), f"{name} needs q in the range [0, {whole}]")
        if skips_nans and (is_empty(groups.x) or not groups.have_elements()):
            return mean(groups.x, groups.axes, None, out, keepdims)
        if not skips_nans:
            reject_empty_like(partial(np.quantile, q=0.5, axis=groups.axes), groups.x, groups.kept)
        if not groups.have_elements():
            raise failure(IndexingError("there are no elements to take it of"), name, groups.x)
        is_weak = bool(weak_type(q))
        found = _quantile(groups, xp.reshape(fraction, (1, fraction.size)), method, is_weak=is_weak)
        return groups.finished(found, fraction.shape, keepdims, out, name)


def _fraction(q: Any, whole: int, dtype: DType) -> Array:
    if dtype.kind != "f" or not installed.narrows_quantiles():
        return as_array(q) if whole == 1 else as_array(q) / whole
    if whole != 1:
        return ufunc("divide", q, dtype.type(whole))
    fraction = as_array(q)
    is_float = fraction._kind is Kind.SCALAR and fraction.dtype == FLOAT64
    return cast(fraction, dtype) if is_float or weak_type(q) else fraction


def _quantile(groups: _Groups, fraction: Array, method: str, *, is_weak: bool) -> Array:
    count = cast(groups.count, fraction.dtype if fraction.dtype.kind == "f" else INT64)
    place = (count - 1) * fraction
    if method in _ROUNDINGS or (method == "linear" and place.dtype == INT64):
        return groups.at(ufunc(_ROUNDINGS.get(method, "floor"), place))[0]
    if method == "inverted_cdf":
        return groups.at(ufunc("ceil", count * fraction - 1))[0]
    if method == "closest_observation":
        return groups.at(ufunc("rint", count * fraction) - 1)[0]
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
    low, high = groups.at(below, below + 1)
    share = cast(share, common_dtype(low, 0.0)) if is_weak else share
    # Measured from the nearer end, the result is exact at both.
    return select(share >= 0.5, high - (high - low) * (1 - share), low + (high - low) * share)


_quantiles("quantile", whole=1, skips_nans=False)
_quantiles("percentile", whole=100, skips_nans=False)
_quantiles("nanquantile", whole=1, skips_nans=True)
_quantiles("nanpercentile", whole=100, skips_nans=True)
