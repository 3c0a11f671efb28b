"""What `Backend.call` can do without leaving the device."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tensorbackend.ops.elementwise import UFUNCS, MakeComplex, special
from tensorbackend.ops.elementwise.conversions import make_complex
from tensorbackend.ops.indexing import gather, scatter
from tensorbackend.ops.linalg import (
    determinants,
    drivers,
    eigen,
    exponential,
    least_squares,
    pivoting,
    qr,
    solving,
    svd,
    triangular,
)
from tensorbackend.ops.order_statistics import order_statistics
from tensorbackend_cupy.library import Library
from tensorbackend_cupy.linalg import Linalg
from tensorbackend_cupy.namespace import Corrected, make_namespace
from tensorbackend_cupy.single_ops import SingleOps
from tensorbackend_cupy.special import SpecialFunctions
from tensorbackend_cupy.ufuncs import Ufuncs


class DeviceFunctions:
    """Each does on CuPy's arrays what an op's function does on NumPy's. It returns `NotImplemented` for operands
    that it leaves to the host."""

    def __init__(self, library: Library) -> None:
        self._cupy = library.cupy
        self._single_ops = SingleOps(library)
        self._ufuncs, linalg = Ufuncs(library, self._single_ops), Linalg(library)
        functions = SpecialFunctions(library, self._single_ops, self._ufuncs)
        self.namespace = make_namespace(library, self._ufuncs, linalg)
        self.by_function: dict[Callable[..., Any], Callable[..., Any]] = {
            **{getattr(np, name): partial(self._ufunc, name) for name in UFUNCS},
            np.frexp: self._frexp,
            np.maximum.accumulate: partial(self._accumulate, "maximum"),
            np.minimum.accumulate: partial(self._accumulate, "minimum"),
            np.sort: partial(self._ordered, self._cupy.sort),
            np.argsort: partial(self._ordered, self._cupy.argsort),
            np.partition: partial(self._partitioned, self._cupy.sort),
            np.argpartition: partial(self._partitioned, self._cupy.argsort),
            order_statistics: self._order_statistics,
            np.max: partial(self._extreme, self._cupy.max),
            np.min: partial(self._extreme, self._cupy.min),
            np.matmul: self._matmul,
            np.isin: self._isin,
            np.searchsorted: self._searchsorted,
            gather: self._single_ops.gather,
            scatter: self._single_ops.scatter,
            make_complex: partial(self._single_ops.elementwise, MakeComplex()),
            special.special_function: functions.as_in_scipy,
            special.native_special_function: functions.as_in_cupy,
            determinants.slogdet_from_pivots: linalg.slogdet_from_pivots,
            drivers.eigh_by_driver: linalg.eigh_by_driver,
            drivers.svd_by_driver: linalg.svd_by_driver,
            eigen.eigh_upper: linalg.eigh_upper,
            exponential.expm: partial(exponential.scale_and_square, Corrected(self.namespace, {"device": None})),
            least_squares.least_squares: linalg.least_squares,
            pivoting.packed_lu: linalg.packed_lu,
            pivoting.solve_packed: linalg.solve_packed,
            qr.qr_triangle: linalg.qr_triangle,
            solving.lu_factor: linalg.lu_factor,
            solving.lu_inverse: linalg.lu_inverse,
            solving.lu_solve: linalg.lu_solve,
            svd.svd_by_qr_iteration: linalg.svd_by_qr_iteration,
            triangular.cholesky_upper: linalg.cholesky_upper,
            triangular.lu: linalg.lu,
            triangular.solve_triangular: linalg.solve_triangular,
        }

    # An extension may call NumPy's functions with options that our ops never use.

    def _ufunc(self, name: str, *arrays: Any, **others: Any) -> Any:
        return NotImplemented if others else self._ufuncs.apply(name, *arrays)

    def _frexp(self, x: Any, **others: Any) -> Any:
        if others or x.dtype.kind != "f":
            return NotImplemented
        # CuPy would flush a narrower subnormal.
        mantissa, exponent = self._cupy.frexp(self._ufuncs.astype(x, np.float64, copy=False))
        return self._ufuncs.astype(mantissa, x.dtype, copy=False), exponent

    def _ordered(self, function: Callable[..., Any], x: Any, axis: int = -1, stable: bool = True, **others: Any) -> Any:
        return NotImplemented if others else function(x, axis=axis, kind="stable")

    def _partitioned(self, sort: Callable[..., Any], x: Any, kth: Any, **options: Any) -> Any:
        # A sorted array is partitioned at every place.
        return self._ordered(sort, x, **options)

    def _order_statistics(self, x: Any, ranks: Any) -> Any:
        return self._cupy.take_along_axis(self._ordered(self._cupy.sort, x), ranks, 1)

    def _extreme(self, function: Callable[..., Any], x: Any, axis: Any = None, **others: Any) -> Any:
        if others or x.size == 0:
            return NotImplemented if others else function(x, axis=axis)
        axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
        kept = [each for each in range(x.ndim) if each not in axes]
        rows = x.transpose(*kept, *sorted(axes)).reshape(-1, prod(x.shape[each] for each in axes))
        # Of several complex NaNs NumPy gives the first, and CuPy any.
        first = self._cupy.take_along_axis(rows, self._cupy.isnan(rows).argmax(axis=1, keepdims=True), 1)[:, 0]
        extremes = self._cupy.where(self._cupy.isnan(first), first, function(rows, axis=1))
        return extremes.reshape([x.shape[each] for each in kept])

    def _isin(self, wanted: Any, members: Any, **others: Any) -> Any:
        if others or members.dtype.kind != "c":
            return NotImplemented if others else self._cupy.isin(wanted, members)
        if members.size == 0:
            return self._cupy.zeros(wanted.shape, bool)
        ascending = self._ordered(self._cupy.sort, members.ravel())
        return ascending[self._searchsorted(ascending, wanted).clip(0, members.size - 1)] == wanted

    def _searchsorted(self, ascending: Any, wanted: Any, side: str = "left", **others: Any) -> Any:
        """By sorting both together, since CuPy's sort has NumPy's order for complex NaNs and its search does not."""
        if others:
            return NotImplemented
        cupy, is_left = self._cupy, side == "left"
        # Among equals, what comes first stays first.
        both = [wanted.ravel(), ascending] if is_left else [ascending, wanted.ravel()]
        order = self._ordered(cupy.argsort, cupy.concatenate(both))
        counts = cupy.empty(order.shape, np.int64)
        counts[order] = cupy.cumsum(order >= wanted.size if is_left else order < ascending.size, dtype=np.int64)
        return (counts[: wanted.size] if is_left else counts[ascending.size :]).reshape(wanted.shape).copy()

    def _matmul(self, left: Any, right: Any, **others: Any) -> Any:
        return NotImplemented if others else self._cupy.matmul(left, right)

    def _accumulate(self, name: str, x: Any, axis: int = 0, **others: Any) -> Any:
        if others:
            return NotImplemented
        result = x.copy()
        along, reach = self._cupy.moveaxis(result, axis, 0), 1
        # Each round doubles the stretch that an element has taken in.
        while reach < len(along):
            along[reach:] = self._ufuncs.apply(name, along[:-reach], along[reach:])
            reach *= 2
        return result
