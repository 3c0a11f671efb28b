"""The distances of `scipy.spatial.distance` between all pairs of points.

A metric is written for coordinates along the last axis. It fuses with the pairing, so no differences are stored.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from inspect import signature
from typing import Any

import numpy as np

from tensorbackend import array_api as xp
from tensorbackend.array_api import linalg
from tensorbackend.array_api.indexing import taken
from tensorbackend.errors import ArgumentError
from tensorbackend.numpy_api.arguments import array_of, copy_in_order, deliver, require, same_shape, target_of
from tensorbackend.numpy_api.empties import is_empty
from tensorbackend.ops.indexing import Gather
from tensorbackend.ops.linalg.lengths import Length
from tensorbackend.ops.triangles import UpperTriangle, pair_count, row_offsets, upper_positions
from tensorbackend.program.dtypes import FLOAT64, INT64
from tensorbackend.program.sizes import Extent, symbols_of
from tensorbackend.scipy_api.following import Follow, followed
from tensorbackend.tracing.array import Array, implements
from tensorbackend.tracing.convert import as_array, cast, iota
from tensorbackend.tracing.layout import is_contiguous, trace_for
from tensorbackend.tracing.numbers import expect, may_have_derivative
from tensorbackend.tracing.symint import can_assume, extent_of, holds, public
from tensorbackend.tracing.trace import refuse
from tensorbackend.tracing.ufuncs import elementwise, select

Pairing = Callable[[Callable[[Array], Array]], tuple[Array, Array]]
"""Applies a function to each matrix of points, and gives its rows for the first and the second point of every pair."""

_MOST_IN_A_SQUARE = 8192
"""Measuring each pair twice is faster than finding its two rows, but with more points the square is too large."""


def _same(points: Array) -> Array:
    return points


def _total(terms: Array, w: Array | None) -> Array:
    return (terms if w is None else w * terms).sum(-1)


def _root(squares: Array) -> Array:
    """As in a norm, its derivative at 0 is 0."""
    return elementwise(Length(), squares)


def _sqeuclidean(pairs: Pairing, w: Array | None = None) -> Array:
    u, v = pairs(_same)
    return _total((u - v) ** 2, w)


def _euclidean(pairs: Pairing, w: Array | None = None) -> Array:
    return _root(_sqeuclidean(pairs, w))


def _cityblock(pairs: Pairing, w: Array | None = None) -> Array:
    u, v = pairs(_same)
    return _total(abs(u - v), w)


def _chebyshev(pairs: Pairing, w: Array | None = None) -> Array:
    u, v = pairs(_same)
    return (abs(u - v) if w is None else select(w > 0, abs(u - v), 0)).max(-1)


def _minkowski(pairs: Pairing, p: Any = 2.0, w: Array | None = None) -> Array:
    if not p > 0:
        raise refuse("the Minkowski distance is supported only for p > 0")
    for order, metric in (1, _cityblock), (2, _euclidean), (math.inf, _chebyshev):
        if (order == math.inf or not may_have_derivative(p)) and p == order:
            return metric(pairs, w)
    u, v = pairs(_same)
    total = _total(abs(u - v) ** p, w)
    return select(total == 0, 0, select(total == 0, 1, total) ** (1 / p))


@implements("scipy.spatial.distance.minkowski")
def minkowski(u: Any, v: Any, p: Any = 2, w: Any = None) -> Any:
    """At p = 1 and p = 2, SciPy's own code takes the root of the weights without p, and so without its derivative."""
    if w is None or not may_have_derivative(p) or not (p == 1 or p == 2):
        return NotImplemented
    return Follow(_with_weights, (u, v, p, w))


@followed
def _with_weights(u: Any, v: Any, p: Any, w: Any) -> Any:
    from scipy.spatial import distance

    distance.minkowski(u, v, 1, w)  # For its checks.
    roots = np.asarray(w, np.float64) ** (1 / p)
    return distance.minkowski(roots * (np.asarray(u) - np.asarray(v)), np.zeros_like(roots), p)


def _seuclidean(pairs: Pairing, V: Array) -> Array:
    return _euclidean(pairs, 1 / V)


def _mahalanobis(pairs: Pairing, VI: Array) -> Array:
    # The product is taken of each point, not of each pair. Moving the points near the origin first keeps the digits.
    centres: list[Array] = []

    def weighted(points: Array) -> Array:
        centres.append(points[:1])
        return (points - centres[0]) @ VI

    (u, v), (s, t) = pairs(_same), pairs(weighted)
    return _root(((u - v) * (s - t)).sum(-1))


def _angle(pairs: Pairing, prepare: Callable[[Array], Array]) -> Array:
    u, v = pairs(lambda points: (z := prepare(points)) / xp.sqrt((z * z).sum(1, keepdims=True)))
    return 1 - xp.clip((u * v).sum(-1), -1, 1)


def _cosine(pairs: Pairing) -> Array:
    return _angle(pairs, _same)


def _correlation(pairs: Pairing) -> Array:
    return _angle(pairs, lambda points: points - points.mean(1, keepdims=True))


def _braycurtis(pairs: Pairing, w: Array | None = None) -> Array:
    u, v = pairs(_same)
    return _total(abs(u - v), w) / _total(abs(u + v), w)


def _canberra(pairs: Pairing, w: Array | None = None) -> Array:
    u, v = pairs(_same)
    sizes = abs(u) + abs(v)
    return _total(abs(u - v) / select(sizes == 0, 1, sizes), w)


def _hamming(pairs: Pairing, w: Array | None = None) -> Array:
    u, v = pairs(_same)
    return _total(cast(u != v, FLOAT64), w) / (u.shape[-1] if w is None else w.sum())


def _jaccard(pairs: Pairing, w: Array | None = None) -> Array:
    u, v = pairs(lambda points: points != 0)
    either = _total(cast(u | v, FLOAT64), w)
    return _total(cast(u != v, FLOAT64), w) / select(either == 0, 1, either)


_ALIASES: dict[Callable[..., Array], str] = {
    _braycurtis: "braycurtis",
    _canberra: "canberra",
    _chebyshev: "chebyshev chebychev cheby cheb ch",
    _cityblock: "cityblock cblock cb c",
    _correlation: "correlation co",
    _cosine: "cosine cos",
    _euclidean: "euclidean euclid eu e",
    _hamming: "hamming matching hamm ha h",
    _jaccard: "jaccard jacc ja j",
    _mahalanobis: "mahalanobis mahal mah",
    _minkowski: "minkowski mi m pnorm",
    _seuclidean: "seuclidean se s",
    _sqeuclidean: "sqeuclidean sqeuclid sqe",
}
_METRICS = {alias: metric for metric, aliases in _ALIASES.items() for alias in aliases.split()}


@implements("scipy.spatial.distance.cdist")
def cdist(XA: Any, XB: Any, metric: Any = "euclidean", *, out: Any = None, **kwargs: Any) -> Any:
    a, b = _points("cdist", XA), _points("cdist", XB)
    if not holds(a._spec.shape[1] == b._spec.shape[1], trace_for(a, b)):
        raise ArgumentError(f"cdist needs one number of columns, but got {a.shape[1]} and {b.shape[1]}")
    return _delivered("cdist", _measured("cdist", [a, b], _all_pairs(a, b), metric, kwargs), out)


@implements("scipy.spatial.distance.pdist")
def pdist(X: Any, metric: Any = "euclidean", *, out: Any = None, **kwargs: Any) -> Any:
    x = _points("pdist", X)
    if can_assume(x._spec.shape[0] <= _MOST_IN_A_SQUARE, trace_for(x), "the way to pair points"):
        return _delivered("pdist", UpperTriangle()(_measured("pdist", [x], _all_pairs(x, x), metric, kwargs)), out)
    first, second = _upper_positions(x)
    distances = _measured("pdist", [x], lambda f: (taken(f(x), first, 0), taken(f(x), second, 0)), metric, kwargs)
    return _delivered("pdist", distances, out)


def _all_pairs(a: Array, b: Array) -> Pairing:
    return lambda f: (f(a)[:, None], f(b)[None])


def _delivered(name: str, distances: Array, out: Any) -> Any:
    if out is not None and not (target_of(out, name).dtype == FLOAT64 and is_contiguous(as_array(out))):
        raise refuse(f"scipy.spatial.distance.{name} needs an out of float64 in C order")
    return deliver(copy_in_order(distances), out, name)


def _points(name: str, given: Any) -> Array:
    x = array_of(given)
    if x.ndim != 2:
        raise ArgumentError(f"{name} needs a row for each point, but got an array of {x.ndim} axes")
    if x.dtype.kind == "c" or is_empty(x):
        raise refuse(f"scipy.spatial.distance.{name} is not supported for complex numbers or empty arrays")
    return cast(x, FLOAT64)


def _measured(name: str, sets: list[Array], pairs: Pairing, metric: Any, options: dict[str, Any]) -> Array:
    what = f"scipy.spatial.distance.{name} with metric={metric!r}"
    measure = _METRICS.get(metric.lower()) if isinstance(metric, str) else None
    if measure is None or options.keys() - list(signature(measure).parameters)[1:]:
        raise refuse(f"{what} and the options {sorted(options)} is not supported")
    if measure in (_seuclidean, _mahalanobis) and all(option is None for option in options.values()):
        options = _from_spread(what, xp.concat(sets), measure)
    for key, rank in ("w", 1), ("V", 1), ("VI", 2):
        if options.get(key) is not None:
            given = array_of(options[key])
            if given.dtype.kind == "c" or not same_shape(given, sets[0]._spec.shape[1:] * rank):
                raise refuse(f"{what} needs a real {key} that fits the number of columns")
            options[key] = cast(given, FLOAT64)
    if options.get("w") is not None:
        require(~(options["w"] < 0), "Input weights should be all non-negative")
    # Releases differ in what the first makes of other numbers. SciPy's maximum passes over some NaNs, by their place.
    if measure is _jaccard and not all(expect(((x == 0) | (x == 1)).all()) for x in sets):
        raise refuse(f"{what} is supported only for zeros and ones")
    is_maximum = measure is _chebyshev or options.get("p") == math.inf
    if is_maximum and not all(expect(xp.isfinite(x).all()) for x in sets):
        raise refuse(f"{what} is not supported for NaNs and infinities")
    return measure(pairs, **options)


def _from_spread(what: str, points: Array, measure: Callable[..., Array]) -> dict[str, Array]:
    if measure is _seuclidean:
        return {"V": points.var(0, ddof=1)}
    if points.shape[0] <= points.shape[1]:
        raise ArgumentError(f"{what} needs more points than columns, or else VI")
    centred = points - points.mean(0)
    return {"VI": linalg.inv(centred.T @ centred / (points.shape[0] - 1))}


@implements("scipy.spatial.distance.squareform")
def squareform(X: Any, force: Any = "no", checks: Any = True) -> Array:
    x = array_of(X)
    if x.ndim not in {"tomatrix": [1], "tovector": [2]}.get(force.lower(), [1, 2]):
        raise refuse(f"scipy.spatial.distance.squareform with force={force!r} cannot take {x.ndim} axes")
    if x.ndim == 1:
        count = _side(x)
        columns = iota(count, trace_for(x))
        rows, offsets = columns[:, None], row_offsets(columns, public(count, trace_for(x)))
        places = select(rows < columns, offsets[:, None] + columns, offsets + rows)
        return copy_in_order(taken(x, select(rows == columns, -1, places), 0))
    if not same_shape(x, x._spec.shape[::-1]):
        raise ArgumentError(f"squareform needs a square matrix, but got the shape {x.shape}")
    if checks:
        require(x == x.T, "Distance matrix 'X' must be symmetric.")
        require(linalg.diagonal(x) == 0, "Distance matrix 'X' diagonal must be zero.")
    return UpperTriangle()(x) if x.dtype == FLOAT64 else Gather()(x, *_upper_positions(x))


def _upper_positions(x: Array) -> tuple[Array, Array]:
    return upper_positions(xp, iota(pair_count(x._spec.shape[0]), trace_for(x)), x.shape[0])


def _side(condensed: Array) -> Extent:
    """The number of points that have so many pairs."""
    (pairs,), trace = condensed._spec.shape, trace_for(condensed)
    for symbol in symbols_of([pairs]):
        if pair_count(symbol.size) == pairs and holds(symbol.size >= 1, trace):  # As `pdist` gives it.
            return symbol.size
    count = extent_of(cast(xp.sqrt(as_array(public(2 * pairs, trace), FLOAT64)), INT64) + 1)
    if not holds(count * (count - 1) == 2 * pairs, trace):
        raise ArgumentError(f"no number of points has {condensed.shape[0]} pairs")
    return count
