"""Sums, extremes and moments along axes, and their versions that leave out NaNs."""

from __future__ import annotations

import builtins
import math
from typing import Any

import numpy as np

from tensorbackend import array_api as xp
from tensorbackend.array_api.indexing import one_axis
from tensorbackend.array_api.statistics import mean_of, root_of, variance_of
from tensorbackend.errors import ArgumentError, DTypeError
from tensorbackend.numpy_api.arguments import MISSING, array_of, deliver, mask_of, require, unboxed
from tensorbackend.numpy_api.ufunc_methods import accumulate, call, reduce
from tensorbackend.ops import installed
from tensorbackend.program.dtypes import BOOL, INT64
from tensorbackend.tracing.array import Array, implements
from tensorbackend.tracing.convert import as_array, cast
from tensorbackend.tracing.numbers import as_number
from tensorbackend.tracing.symint import SymInt
from tensorbackend.tracing.trace import refuse
from tensorbackend.tracing.ufuncs import select, ufunc


@implements("sum")
def sum(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = MISSING,
    where: Any = True,
) -> Any:
    return reduce(np.add, a, axis, dtype, out, keepdims, initial, where)


@implements("prod")
def prod(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = MISSING,
    where: Any = True,
) -> Any:
    is_plain = axis is None and dtype is None and out is None and not keepdims and initial is MISSING and where is True
    if is_plain and isinstance(a, tuple | list) and {type(length) for length in a} - {int} == {SymInt}:
        # The product of a shape stays a size, so that an array of that length needs no data to be read.
        return as_array(math.prod(a))
    return reduce(np.multiply, a, axis, dtype, out, keepdims, initial, where)


@implements("max", "amax")
def max(
    a: Any, axis: Any = None, out: Any = None, keepdims: Any = False, initial: Any = MISSING, where: Any = True
) -> Any:
    return reduce(np.maximum, a, axis, None, out, keepdims, initial, where)


@implements("min", "amin")
def min(
    a: Any, axis: Any = None, out: Any = None, keepdims: Any = False, initial: Any = MISSING, where: Any = True
) -> Any:
    return reduce(np.minimum, a, axis, None, out, keepdims, initial, where)


@implements("any")
def any(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False, *, where: Any = True) -> Any:
    return reduce(np.logical_or, a, axis, BOOL, out, keepdims, MISSING, where)


@implements("all")
def all(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False, *, where: Any = True) -> Any:
    return reduce(np.logical_and, a, axis, BOOL, out, keepdims, MISSING, where)


@implements("ptp")
def ptp(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Any:
    return call(np.subtract, max(a, axis, out, keepdims), min(a, axis, None, keepdims), out=out)


@implements("count_nonzero")
def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    count = xp.count_nonzero(a, axis=axis, keepdims=keepdims)
    return as_number(count) if axis is None and not keepdims and installed.counts_as_python_int() else count


@implements("argmax")
def argmax(a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Any:
    return deliver(xp.argmax(a, axis=axis, keepdims=keepdims), out, "argmax")


@implements("argmin")
def argmin(a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Any:
    return deliver(xp.argmin(a, axis=axis, keepdims=keepdims), out, "argmin")


@implements("cumsum")
def cumsum(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    return accumulate(np.add, *one_axis(array_of(a), axis), dtype, out)


@implements("cumprod")
def cumprod(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    return accumulate(np.multiply, *one_axis(array_of(a), axis), dtype, out)


@implements("cumulative_sum")
def cumulative_sum(
    x: Any, /, *, axis: Any = None, dtype: Any = None, out: Any = None, include_initial: bool = False
) -> Any:
    return deliver(xp.cumulative_sum(as_array(x), axis=axis, dtype=dtype, include_initial=include_initial), out, "sum")


@implements("cumulative_prod")
def cumulative_prod(
    x: Any, /, *, axis: Any = None, dtype: Any = None, out: Any = None, include_initial: bool = False
) -> Any:
    totals = xp.cumulative_prod(as_array(x), axis=axis, dtype=dtype, include_initial=include_initial)
    return deliver(totals, out, "prod")


@implements("mean")
def mean(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: Any = False, *, where: Any = True
) -> Any:
    _refuse_coarse(out, "mean")
    return deliver(mean_of(as_array(a), axis, keepdims, dtype, _mask(where)), out, "mean")


@implements("var")
def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
    *,
    where: Any = True,
    mean: Any = MISSING,
    correction: Any = MISSING,
) -> Any:
    centre = None if mean is MISSING else mean
    _refuse_coarse(out, "var")
    return deliver(
        variance_of(as_array(a), axis, keepdims, _ddof(ddof, correction), dtype, _mask(where), centre), out, "var"
    )


def _mask(where: Any) -> Array | None:
    return None if where is True else mask_of(where)


def _refuse_coarse(out: Any, name: str) -> None:
    # NumPy would round the sum to the dtype of `out` before it divides.
    if out is not None and (out.dtype.kind not in "fc" or out.dtype == np.float16):
        raise refuse(f"np.{name} is not supported with an output array of {out.dtype}")


@implements("std")
def std(a: Any, axis: Any = None, dtype: Any = None, out: Any = None, *args: Any, **options: Any) -> Any:
    return _root(var(a, axis, dtype, out, *args, **options), out)


def _root(variance: Any, out: Any) -> Any:
    return root_of(variance) if out is None else call(np.sqrt, variance, out=variance)


def _ddof(ddof: Any, correction: Any) -> Any:
    if correction is not MISSING and ddof != 0:
        raise ArgumentError("ddof and correction can't be provided simultaneously")
    return ddof if correction is MISSING else correction


def _divided(total: Any, count: Array, out: Any) -> Any:
    """The quotient in the dtype of `total`, which is `out` if there is one."""
    return deliver(cast(ufunc("divide", total, count), total.dtype), out, "mean")


def _without_nans(a: Any, replacement: float) -> Array:
    x = as_array(a)
    return select(ufunc("isnan", x), replacement, x) if x.dtype.kind in "fc" else x


@implements("nansum")
def nansum(a: Any, *args: Any, **options: Any) -> Any:
    return sum(_without_nans(a, 0), *args, **options)


@implements("nanprod")
def nanprod(a: Any, *args: Any, **options: Any) -> Any:
    return prod(_without_nans(a, 1), *args, **options)


@implements("nancumsum")
def nancumsum(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    return cumsum(_without_nans(a, 0), axis, dtype, out)


@implements("nancumprod")
def nancumprod(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    return cumprod(_without_nans(a, 1), axis, dtype, out)


@implements("nanmax")
def nanmax(a: Any, axis: Any = None, out: Any = None, *args: Any, **options: Any) -> Any:
    return reduce(np.fmax, a, axis, None, out, *args, **options)


@implements("nanmin")
def nanmin(a: Any, axis: Any = None, out: Any = None, *args: Any, **options: Any) -> Any:
    return reduce(np.fmin, a, axis, None, out, *args, **options)


@implements("nanargmax")
def nanargmax(a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Any:
    return argmax(_with_numbers(a, axis, -np.inf), axis, out, keepdims=keepdims)


@implements("nanargmin")
def nanargmin(a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Any:
    return argmin(_with_numbers(a, axis, np.inf), axis, out, keepdims=keepdims)


def _with_numbers(a: Any, axis: Any, replacement: float) -> Array:
    x = as_array(a)
    if x.dtype.kind in "fc":
        require(any(x == x, axis), "All-NaN slice encountered")
    return _without_nans(x, replacement)


@implements("nanmean")
def nanmean(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: Any = False, *, where: Any = True
) -> Any:
    x = as_array(a)
    if x.dtype.kind not in "fc":
        return mean(x, axis, dtype, out, keepdims, where=where)
    _require_inexact(dtype, out)
    total = nansum(x, axis, dtype, out, keepdims, where=where)
    return _divided(total, sum(x == x, axis, INT64, None, keepdims, where=where), out)


@implements("nanvar")
def nanvar(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
    *,
    where: Any = True,
    mean: Any = MISSING,
    correction: Any = MISSING,
) -> Any:
    x = as_array(a)
    if x.dtype.kind not in "fc":
        return var(x, axis, dtype, out, ddof, keepdims, where=where, mean=mean, correction=correction)
    _require_inexact(dtype, out)
    if mean is MISSING:
        mean = nanmean(x, axis, dtype, None, True, where=where)
    deviation = select(x == x, cast(ufunc("subtract", x, mean), x.dtype), 0)
    squares = (deviation * ufunc("conjugate", deviation)).real
    freedom = sum(x == x, axis, INT64, None, keepdims, where=where) - _ddof(ddof, correction)
    variance = _divided(sum(squares, axis, dtype, None, keepdims, where=where), freedom, None)
    return deliver(unboxed(select(freedom <= 0, np.nan, variance)), out, "nanvar")


@implements("nanstd")
def nanstd(a: Any, axis: Any = None, dtype: Any = None, out: Any = None, *args: Any, **options: Any) -> Any:
    return _root(nanvar(a, axis, dtype, out, *args, **options), out)


def _require_inexact(dtype: Any, out: Any) -> None:
    dtypes = [np.dtype(given) for given in (dtype, getattr(out, "dtype", None)) if given is not None]
    if builtins.any(given.kind not in "fc" for given in dtypes):
        raise DTypeError("if the array is inexact, then dtype and out must be inexact")
