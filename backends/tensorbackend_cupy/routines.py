"""What `Backend.call` can do without leaving the device."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensorbackend.ops.elementwise import UFUNCS, MakeComplex, special
from tensorbackend.ops.elementwise.conversions import make_complex
from tensorbackend.ops.indexing import gather, scatter
from tensorbackend.ops.linalg import eigen, exponential, least_squares, qr, solving, triangular
from tensorbackend.ops.order_statistics import order_statistics
from tensorbackend_cupy.library import Library
from tensorbackend_cupy.linalg import Linalg
from tensorbackend_cupy.namespace import Corrected, make_namespace
from tensorbackend_cupy.single_ops import SingleOps
from tensorbackend_cupy.ufuncs import Ufuncs

# Several of CuPy's special functions differ from SciPy's, so only those that have passed on a GPU are trusted.
_AGREEING_SPECIAL = ("gamma",)


class Routines:
    """A routine does on CuPy's arrays what an op's function does on NumPy's. It returns `NotImplemented` for operands
    that it leaves to the host."""

    def __init__(self, library: Library) -> None:
        self._library, self._cupy = library, library.cupy
        self._single_ops = SingleOps(library)
        self._ufuncs, linalg = Ufuncs(library, self._single_ops), Linalg(library)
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
            gather: self._single_ops.gather,
            scatter: self._scatter,
            make_complex: partial(self._single_ops.elementwise, MakeComplex()),
            special.special_function: self._special_function,
            eigen.eigh_upper: linalg.eigh_upper,
            exponential.expm: partial(exponential.scale_and_square, Corrected(self.namespace, {"device": None})),
            least_squares.least_squares: linalg.least_squares,
            qr.qr_triangle: linalg.qr_triangle,
            solving.lu_factor: linalg.lu_factor,
            solving.lu_inverse: linalg.lu_inverse,
            solving.lu_solve: linalg.lu_solve,
            triangular.cholesky_upper: linalg.cholesky_upper,
            triangular.lu: linalg.lu,
            triangular.solve_triangular: linalg.solve_triangular,
        }

    # An extension may call NumPy's functions with options that our ops never use.

    def _ufunc(self, name: str, *arrays: Any, **others: Any) -> Any:
        return NotImplemented if others else self._ufuncs.apply(name, *arrays)

    def _frexp(self, x: Any, **others: Any) -> Any:
        # A narrower subnormal would be flushed.
        return self._cupy.frexp(x) if x.dtype == np.float64 and not others else NotImplemented

    def _ordered(self, function: Callable[..., Any], x: Any, axis: int = -1, stable: bool = True, **others: Any) -> Any:
        return NotImplemented if others else function(x, axis=axis, kind="stable")

    def _partitioned(self, sort: Callable[..., Any], x: Any, kth: Any, **options: Any) -> Any:
        # A sorted array is partitioned at every place.
        return self._ordered(sort, x, **options)

    def _order_statistics(self, x: Any, ranks: Any) -> Any:
        return self._cupy.take_along_axis(self._ordered(self._cupy.sort, x), ranks, 1)

    def _extreme(self, function: Callable[..., Any], x: Any, axis: Any = None, **others: Any) -> Any:
        # Of several complex NaNs NumPy gives the first, and CuPy any.
        return NotImplemented if others or self._cupy.isnan(x).any() else function(x, axis=axis)

    def _isin(self, wanted: Any, members: Any, **others: Any) -> Any:
        # CuPy searches a sorted copy, in an order that complex NaNs upset.
        return NotImplemented if others or members.dtype.kind == "c" else self._cupy.isin(wanted, members)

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

    def _scatter(self, base: Any, new: Any, *indices: Any, combine: Any) -> Any:
        if combine is not None and base.dtype == np.float16:  # To a kernel these are mere bits.
            return NotImplemented
        return self._single_ops.scatter(base, new, *indices, combine=combine)

    def _special_function(self, *arrays: Any, name: str, output: int) -> Any:
        op, dtypes = special.Special(name, output), [x.dtype for x in arrays]
        if op.fuses(*dtypes):
            return self._single_ops.elementwise(op, *arrays)
        if name not in _AGREEING_SPECIAL or len(set(dtypes)) > 1 or dtypes[0].char not in "fd":
            return NotImplemented
        function = getattr(self._library.module("cupyx.scipy.special:"), name)
        return function(*arrays)
