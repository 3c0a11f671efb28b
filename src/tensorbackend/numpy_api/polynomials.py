"""Polynomials as vectors of coefficients, the highest power first unless a function says otherwise."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorbackend import array_api as xp
from tensorbackend.errors import ArgumentError, DTypeError, IndexingError
from tensorbackend.numpy_api.arguments import array_of, lacking
from tensorbackend.numpy_api.calculus import convolve
from tensorbackend.numpy_api.conversion import with_rank
from tensorbackend.numpy_api.creation import count_to, zeros, zeros_like
from tensorbackend.numpy_api.empties import is_empty
from tensorbackend.numpy_api.joining import concatenate
from tensorbackend.numpy_api.linalg import are_real, lstsq
from tensorbackend.numpy_api.matrices import vander
from tensorbackend.numpy_api.ordering import nonzero_span, shortened, with_leading_zeros
from tensorbackend.tracing.array import Array, implements
from tensorbackend.tracing.convert import as_array, cast
from tensorbackend.tracing.indexing import nonzero
from tensorbackend.tracing.layout import arranged, copy, failure
from tensorbackend.tracing.nested import are_identical
from tensorbackend.tracing.numbers import as_integer, may_have_derivative
from tensorbackend.tracing.trace import refuse
from tensorbackend.tracing.ufuncs import ufunc, weak_type


def _plain(obj: Any) -> Any:
    """For an operand that would make the result a `poly1d`, if it were one."""
    if isinstance(obj, np.poly1d):
        raise refuse("a result that is a poly1d is not supported. Pass its coefficients")
    return obj


def _in_both_forms(function: Callable[..., Array], *given: Any) -> Array:
    """`function` of polynomials. Where they have lost differentiated zeros, it is done with those too."""
    kept = [array_of(_plain(p)) for p in given]
    whole = list(map(with_leading_zeros, kept))
    return function(*kept) if are_identical(kept, whole) else shortened(copy(function(*kept)), function(*whole))


@implements("polyval")
def polyval(p: Any, x: Any) -> Array:
    x = array_of(_plain(x))
    y = zeros_like(x)
    for coefficient in with_leading_zeros(array_of(p)):
        y = y * x + coefficient
    return y


@implements("polyder")
def polyder(p: Any, m: Any = 1) -> Array:
    if m < 0:
        raise ArgumentError("the order of a derivative must not be negative: see polyint")
    return _in_both_forms(lambda p: _derivative(p, m), p)


def _derivative(p: Array, m: int) -> Array:
    if p.ndim > 1:
        raise refuse("polynomials with several axes are not supported")
    for _ in range(m):
        p = p[:-1] * count_to(p.shape[0])[:0:-1]
    return p


def _aligned(a1: Array, a2: Array) -> list[Array]:
    """Two polynomials with as many coefficients as each other."""
    pair = [with_rank(a, 1) for a in (a1, a2)]
    if any(p.ndim > 1 for p in pair):
        raise refuse("polynomials with several axes are not supported")
    longest = max(p.shape[0] for p in pair)
    return [concatenate([zeros(longest - p.shape[0], p.dtype), p]) for p in pair]


@implements("polyadd")
def polyadd(a1: Any, a2: Any) -> Array:
    return _in_both_forms(lambda *pair: xp.add(*_aligned(*pair)), a1, a2)


@implements("polysub")
def polysub(a1: Any, a2: Any) -> Array:
    return _in_both_forms(lambda *pair: xp.subtract(*_aligned(*pair)), a1, a2)


@implements("polymul")
def polymul(a1: Any, a2: Any) -> Array:
    # Leading zeros are dropped, but one coefficient always stays.
    pair = [with_rank(array_of(_plain(a)), 1) for a in (a1, a2)]
    if any(p.ndim > 1 for p in pair):
        raise failure(ArgumentError("the coefficients must be vectors"), "polymul", *pair)
    pair = [zeros(1, p.dtype) if is_empty(p) else p for p in pair]
    product = convolve(*map(_without_leading_zeros, pair))
    if not any(map(may_have_derivative, pair)):
        return product
    first, second = map(with_leading_zeros, pair)
    is_whole = product.size == first.size + second.size - 1
    return product if is_whole else shortened(product, convolve(first, second))


def _without_leading_zeros(p: Array) -> Array:
    kept = concatenate([p[:-1][nonzero_span(p[:-1], "f")], p[-1:]])
    return lacking(kept, p[: p.shape[0] - kept.shape[0]]) if may_have_derivative(p) else kept


@implements("polyint")
def polyint(p: Any, m: Any = 1, k: Any = None) -> Array:
    p, constants = array_of(_plain(p)), with_rank(array_of(0.0 if k is None else k), 1)
    if m < 0 or (constants.shape[0] != 1 and constants.shape[0] < m):
        raise ArgumentError("the order must not be negative, and k must be a scalar or have as many elements")
    for turn in range(m):
        place = turn % constants.shape[0]
        p = concatenate([p / (p.shape[0] - count_to(p.shape[0])), constants[place : place + 1]])
    return p


@implements("roots")
def roots(p: Any) -> Array:
    """The eigenvalues of the companion matrix, and a zero for each trailing zero."""
    p = with_rank(array_of(p), 1)
    if p.ndim != 1:
        raise failure(ArgumentError("the coefficients must be a vector"), "roots", p)
    (present,) = nonzero(p != 0)
    if not present.size:
        return zeros(0)
    first, last = as_integer(present[0]), as_integer(present[-1])
    kept = p[first : last + 1] if p.dtype.kind in "fc" else p[first : last + 1] + 0.0
    found = zeros(0)
    if (degree := kept.shape[0] - 1) > 0:
        companion = xp.eye(degree, k=-1, dtype=kept.dtype)
        companion[0] = -kept[1:] / kept[0]
        found = xp.linalg.eigvals(companion)
        found = found.real if are_real(companion, found) else found
    found = concatenate([found, zeros(p.shape[0] - last - 1, found.dtype)])
    return (
        lacking(found, cast(concatenate([p[:first], p[last + 1 :]]), found.dtype)) if may_have_derivative(p) else found
    )


@implements("polyfit")
def polyfit(x: Any, y: Any, deg: Any, rcond: Any = None, full: bool = False, w: Any = None, cov: Any = False) -> Any:
    if cov and not full:
        raise refuse("np.polyfit is not supported with cov=")
    x, y = array_of(x) + 0.0, array_of(y) + 0.0
    if deg < 0:
        raise ArgumentError("expected deg >= 0")
    weights = None if w is None else array_of(w) + 0.0
    if (
        x.ndim != 1
        or not x.size
        or y.shape[:1] != x.shape
        or y.ndim > 2
        or (weights is not None and weights.shape != x.shape)
    ):
        raise failure(DTypeError("x and w must be vectors as long as y, and not empty"), "polyfit", x, y)
    rcond = x.size * np.finfo(x.dtype).eps if rcond is None else rcond
    powers = vander(x, deg + 1)
    if weights is not None:
        powers, y = powers * weights[:, None], (y.T * weights).T
    # Columns of one length make the problem better conditioned.
    lengths = ufunc("sqrt", (powers * powers).sum(0))
    scaled, *diagnostics = lstsq(powers / lengths, y, rcond)
    coefficients = (scaled.T / lengths).T
    return (coefficients, *diagnostics, rcond) if full else coefficients


@implements("polynomial.polynomial.polyval")
def ascending_polyval(x: Any, c: Any, tensor: bool = True) -> Array:
    """The lowest power comes first."""
    x, c = x if weak_type(x) else as_array(_plain(x)), with_rank(array_of(c), 1)
    c = c + 0.0 if c.dtype.kind in "biu" else c
    if tensor and type(x) is Array:
        c = arranged(c, [*range(c.ndim), *[None] * x.ndim])
    if not len(c):
        raise failure(IndexingError("needs at least one coefficient"), "polyval", c)
    *lower, highest = c
    y = highest + x * 0
    for coefficient in reversed(lower):
        y = coefficient + y * x
    return y
