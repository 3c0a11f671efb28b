"""The compiled functions with which `scipy.interpolate` evaluates its splines."""

from __future__ import annotations

import math
from typing import Any

from tensorbackend import array_api as xp
from tensorbackend.ops.indexing import Gather
from tensorbackend.tracing.array import Array, implements
from tensorbackend.tracing.convert import as_array
from tensorbackend.tracing.trace import refuse


@implements("scipy.interpolate._ppoly.evaluate")
def piecewise_polynomial(c: Any, breaks: Any, x: Any, order: Any, extrapolate: Any, out: Any) -> None:
    """`c[0, i]` is the leading coefficient on the interval `i`, for each column of `out`."""
    c, breaks, x, order = as_array(c), as_array(breaks), as_array(x), _order(order)
    sign = xp.where(breaks[-1] >= breaks[0], 1.0, -1.0)
    interval = _interval(breaks * sign, x * sign, 0, breaks.shape[0] - 2)
    offset = (x - _picked(breaks, interval))[:, None]
    # From the lowest power up, as SciPy adds them.
    total, power, count = xp.zeros(out.shape, dtype=c.dtype), xp.ones_like(offset), int(c.shape[0])
    for degree in range(order, count):
        total = total + _picked(c[count - 1 - degree], interval) * power * math.perm(degree, order)
        power = power * offset
    out[...] = _where_defined(total, x * sign, breaks[0] * sign, breaks[-1] * sign, extrapolate)


@implements("scipy.interpolate._dierckx.evaluate_spline", "scipy.interpolate._bspl.evaluate_spline")
def b_spline(t: Any, c: Any, k: Any, x: Any, order: Any, extrapolate: Any, out: Any = None) -> Array:
    """Some releases pass `out`, and others use the result."""
    t, c, k, x, order = as_array(t), as_array(c), int(k), as_array(x), _order(order)
    if order > k + 1:
        raise refuse("a spline's derivative is of so high an order that SciPy's releases differ")
    count = t.shape[0] - k - 1
    interval = _interval(t, x, k, count - 1)
    knots = {shift: _picked(t, interval + shift) for shift in range(1 - k, k + 1)}
    # The Cox-de Boor recursion, for the splines that are not zero there. Its last steps differentiate.
    basis = [xp.full_like(x, float(order <= k))]
    for degree in range(1, k + 1):
        raised = [xp.zeros_like(x)]
        for position, spline in enumerate(basis, 1):
            left, right = knots[position - degree], knots[position]
            weight = xp.where(left == right, 0.0, spline / xp.where(left == right, 1.0, right - left))
            falls, rises = (right - x, x - left) if degree <= k - order else (-degree, degree)
            raised[-1:] = raised[-1] + weight * falls, weight * rises
        basis = raised
    total = sum(_picked(c, interval + (position - k)) * spline[:, None] for position, spline in enumerate(basis))
    total = _where_defined(total, x, t[k], t[count], extrapolate)
    if out is not None:
        out[...] = total
    return total


@implements("scipy.interpolate.splev")
def splev(x: Any, tck: Any, der: Any = 0, ext: Any = 0) -> Array:
    """FITPACK's, which `UnivariateSpline` calls too."""
    t, c, k = tck if isinstance(tck, tuple | list) and len(tck) == 3 else (None, None, 0)
    if any(type(each) is not Array or each.ndim != 1 for each in (t, c)) or not 0 <= der <= k or ext not in (0, 1):
        raise refuse("splev is compiled only for the tuple of one spline, with ext 0 or 1")
    t, c, x = (as_array(each, xp.float64) for each in (t, c, x))
    flat = xp.reshape(x, (-1,))
    values = b_spline(t, c[:, None], k, flat, der, True)[:, 0]
    return xp.asarray(xp.reshape(xp.where((flat < t[k]) | (flat > t[-k - 1]), 0.0, values) if ext else values, x.shape))


def _order(order: Any) -> int:
    if int(order) < 0:
        raise refuse("the order of a spline's derivative is negative")
    return int(order)


def _interval(breaks: Array, x: Array, first: Any, last: Any) -> Array:
    return xp.minimum(xp.maximum(xp.searchsorted(breaks, x, side="right") - 1, first), last)


def _picked(table: Array, index: Array) -> Array:
    """The indices are in range, so need no check."""
    return Gather()(table, index)


def _where_defined(values: Any, x: Array, low: Array, high: Array, extrapolate: Any) -> Array:
    is_defined = ~xp.isnan(x) if extrapolate else (x >= low) & (x <= high)
    return xp.where(is_defined[:, None], values, math.nan)
