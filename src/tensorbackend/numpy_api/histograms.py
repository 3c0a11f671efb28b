"""Counts of values in bins."""

from __future__ import annotations

import math
from typing import Any

from tensorbackend import array_api as xp
from tensorbackend.array_api.indexing import taken
from tensorbackend.array_api.manipulation import along, flattened
from tensorbackend.errors import ArgumentError, DTypeError, ShapeError
from tensorbackend.numpy_api.arguments import array_of, check_cast, indices_of, is_sequence, require, same_shape
from tensorbackend.numpy_api.conversion import with_rank
from tensorbackend.numpy_api.creation import linspace
from tensorbackend.ops.indexing import Scatter
from tensorbackend.program.dtypes import BOOL, DTYPES, FLOAT64, INT64
from tensorbackend.tracing.apply import apply
from tensorbackend.tracing.array import Array, implements, wrap
from tensorbackend.tracing.convert import as_array, cast
from tensorbackend.tracing.layout import failure
from tensorbackend.tracing.trace import refuse
from tensorbackend.tracing.ufuncs import common_dtype, select, ufunc


def _tally(shape: tuple[int, ...], bins: list[Array], weights: Array | None) -> Array:
    """The sum of the weights in each bin, or else the count. What falls outside `shape` is left out."""
    amounts = xp.ones_like(bins[0]) if weights is None else weights
    totals = xp.zeros(shape, dtype=amounts.dtype)
    return wrap(apply(Scatter("sum"), totals._value, amounts._value, *(index._value for index in bins)))


def _weights_like(weights: Any, x: Array, name: str) -> Array | None:
    if weights is not None and not same_shape(weights := array_of(weights), x._spec.shape):
        raise failure(ShapeError("the weights must have the shape of the values"), name, x, weights)
    return None if weights is None else flattened(weights)


@implements("bincount")
def bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Array:
    x = indices_of(x)
    check_cast(x.dtype, INT64, "same_kind")
    x, weights = cast(x, INT64), _weights_like(weights, x, "bincount")
    if x.ndim != 1 or minlength < 0:
        raise failure(ArgumentError("needs a vector, and a minlength that is not negative"), "bincount", x)
    if weights is not None:
        check_cast(weights.dtype, FLOAT64, "safe")
        weights = weights if x.size else None  # With nothing to count, NumPy gives integers.
    require(x >= 0, "the values that bincount counts must not be negative")
    length = ufunc("maximum", x.max(initial=-1) + 1, minlength).item()
    return _tally((length,), [x], None if weights is None else cast(weights, FLOAT64))


def _edges(x: Array, bins: Any, limits: Any, *also: Array) -> Array:
    """The edges that `bins` gives or, if it is a number, spreads evenly. `also` takes part in their dtype."""
    if isinstance(bins, str):
        raise refuse(f"a histogram cannot be traced with bins={bins!r}. Give their number or their edges")
    if is_sequence(bins):
        edges = array_of(bins)
        if edges.ndim != 1:
            raise failure(ShapeError("`bins` must be 1d, when an array"), "histogram", edges)
        require(~(edges[:-1] > edges[1:]), "`bins` must increase monotonically, when an array")
        return edges
    if as_array(bins).dtype.kind not in "iu":
        raise DTypeError("`bins` must be an integer, a string, or an array")
    if bins < 1:
        raise ArgumentError("`bins` must be positive, when an integer")
    low, high = limits if limits is not None else (0, 1) if x.size == 0 else (x.min(), x.max())
    dtype = common_dtype(low, high, *also, 0.0)
    low, high = (as_array(end, common_dtype(low, high, 0.0)) for end in (low, high))
    require((low <= high) & ufunc("isfinite", low) & ufunc("isfinite", high), "the range must be finite, and ascend")
    margin = cast(low == high, low.dtype) * 0.5
    return linspace(low - margin, high + margin, bins + 1, dtype=dtype)


def _bins_of(x: Array, edges: Array) -> Array:
    """The bin of each value; the last has both its edges."""
    return xp.searchsorted(edges, x, side="right") - 1 - cast(x == edges[-1], INT64)


def _counts_between(x: Array, edges: Array) -> Array:
    """To sort the values and search for the edges is several times as fast as to search for each value."""
    ascending = xp.sort(x, stable=False)
    ends = [xp.searchsorted(ascending, edges[:-1]), xp.searchsorted(ascending, edges[-1:], side="right")]
    return xp.diff(xp.concat(ends))


def _even_bins_of(x: Array, edges: Array) -> Array:
    """As `_bins_of` for evenly spaced edges. A division is at most one bin off, and it fuses, unlike a search."""
    x, last = cast(x, edges.dtype), edges.size - 2
    guess = cast(ufunc("clip", (x - edges[0]) / (edges[-1] - edges[0]) * (last + 1), 0, last), INT64)
    found = guess - (x < taken(edges, guess, 0)) + ((x >= taken(edges, guess + 1, 0)) & (guess != last))
    return select((x >= edges[0]) & (x <= edges[-1]), found, -1)


def _values(a: Any) -> Array:
    x = array_of(a)
    if x.dtype.kind == "c":
        raise refuse("a histogram of complex numbers is not supported")
    return cast(x, DTYPES["uint8"]) if x.dtype == BOOL else x


@implements("histogram_bin_edges")
def histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Array:
    x = _values(a)
    _weights_like(weights, x, "histogram")
    edges = _edges(x, bins, range, x)
    if not is_sequence(bins):
        require(edges[:-1] < edges[1:], "too many bins for the range of the data")
    return edges


@implements("histogram")
def histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    x = _values(a)
    edges, weights = histogram_bin_edges(x, bins, range), _weights_like(weights, x, "histogram")
    if weights is None and is_sequence(bins):
        totals = _counts_between(flattened(x), edges)
    elif weights is None:
        totals = _tally((edges.size - 1,), [_even_bins_of(flattened(x), edges)], None)
    else:
        found = (_bins_of if is_sequence(bins) else _even_bins_of)(flattened(x), edges)
        wide = common_dtype(weights, as_array(0.0 if weights.dtype.kind in "fc" else 0))
        totals = cast(_tally((edges.size - 1,), [found], cast(weights, wide)), weights.dtype)
    return totals / cast(xp.diff(edges), FLOAT64) / totals.sum() if density else totals, edges


@implements("histogramdd")
def histogramdd(sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    points = _values(sample)
    if points.ndim > 2 or (points.ndim == 2 and hasattr(sample, "shape") and points.shape[1] == 0):
        raise failure(ShapeError("needs a matrix with at least one coordinate"), "histogramdd", points)
    columns = list(points.T if hasattr(sample, "shape") and points.ndim == 2 else with_rank(points, 2))
    each = list(bins) if is_sequence(bins) else [bins] * len(columns)
    limits = [None] * len(columns) if range is None else list(range)
    if not len(each) == len(limits) == len(columns):
        raise failure(ShapeError("bins and range need an entry for each coordinate"), "histogramdd", points)
    edges = [_edges(*given) for given in zip(columns, each, limits, strict=True)]
    found = [_bins_of(*given) for given in zip(columns, edges, strict=True)]
    weights = _weights_like(weights, columns[0], "histogramdd")
    shape = tuple([line.size - 1 for line in edges])
    totals = cast(_tally(shape, found, None if weights is None else cast(weights, FLOAT64)), FLOAT64)
    if density:
        totals = (
            totals / math.prod(along(xp.diff(line), axis, len(edges)) for axis, line in enumerate(edges)) / totals.sum()
        )
    return totals, edges


@implements("histogram2d")
def histogram2d(x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    if is_sequence(bins) and (bins.shape[0] if hasattr(bins, "shape") else len(bins)) > 2:
        bins = [bins, bins]
    totals, edges = histogramdd([x, y], bins, range, density, weights)
    return totals, *edges
