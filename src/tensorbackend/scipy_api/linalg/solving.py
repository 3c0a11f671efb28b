"""Linear systems, inverses and least squares."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorbackend import array_api as xp
from tensorbackend.array_api import linalg
from tensorbackend.array_api.matrices import default_rtol, solved, squares_of, stack_of, system
from tensorbackend.numpy_api.arguments import array_of, copy_in_order, one_of, require
from tensorbackend.numpy_api.empties import is_empty
from tensorbackend.ops.checks import Require
from tensorbackend.ops.linalg import Cholesky, PseudoInverse, SolveTriangular
from tensorbackend.ops.linalg.banded import SolveBanded, SolveByBandwidth
from tensorbackend.ops.linalg.base import adjoint, hermitian_from, rows
from tensorbackend.ops.linalg.drivers import LeastSquaresByDriver
from tensorbackend.ops.linalg.pivoting import SolvePacked
from tensorbackend.program.dtypes import FLOAT64, INT64
from tensorbackend.scipy_api.linalg.arguments import by_band, operands, plain_squares, with_columns
from tensorbackend.scipy_api.linalg.decompositions import singular_values
from tensorbackend.scipy_api.releases import as_scipys, like
from tensorbackend.tracing.array import Array, implements
from tensorbackend.tracing.convert import as_array, cast
from tensorbackend.tracing.layout import scalar_if_0d
from tensorbackend.tracing.trace import refuse

_TRIANGLES = {"lower triangular": True, "upper triangular": False}
_POSITIVE, _SYMMETRIC, _HERMITIAN = ("pos", "positive definite"), ("sym", "symmetric"), ("her", "hermitian")


@as_scipys
def solve_triangular(
    a: Any,
    b: Any,
    trans: Any = 0,
    lower: Any = False,
    unit_diagonal: Any = False,
    overwrite_b: Any = False,
    check_finite: Any = True,
) -> Array:
    one_of("trans", trans, (0, 1, 2, "N", "T", "C"))
    a, b = operands(check_finite, squares_of(a, "solve_triangular"), b)
    if not unit_diagonal:
        _pivots(a)
    if trans not in (0, "N"):
        a, lower = a.mT if trans in (1, "T") else adjoint(xp, a), not lower
    x = _by_triangle(a, b, bool(lower), bool(unit_diagonal))
    return copy_in_order(x, "F") if x.ndim == b.ndim == 2 else x


@as_scipys
def solve(
    a: Any,
    b: Any,
    lower: Any = False,
    overwrite_a: Any = False,
    overwrite_b: Any = False,
    check_finite: Any = True,
    assume_a: Any = None,
    transposed: Any = False,
) -> Array:
    a, b = plain_squares(a, "solve"), array_of(b)
    a, b = operands(check_finite, a if np.result_type(a.dtype, b.dtype).kind in "fc" else cast(a, FLOAT64), b)
    return _solved_as(assume_a, a, b, bool(lower), bool(transposed))


@as_scipys
def inv(
    a: Any, overwrite_a: Any = False, check_finite: Any = True, *, assume_a: Any = None, lower: Any = False
) -> Array:
    (a,) = operands(check_finite, squares_of(a, "inv"))
    if assume_a in (None, "gen", "general"):
        return linalg.inv(a)
    if assume_a == "diagonal":  # SciPy leaves the other entries as they are, which it does not promise.
        raise refuse("scipy.linalg.inv with assume_a='diagonal' is not supported")
    return _solved_as(assume_a, a, xp.eye(a.shape[-1], dtype=a.dtype), bool(lower), transposed=False)


@as_scipys
def det(a: Any, overwrite_a: Any = False, check_finite: Any = True) -> Array:
    (a,) = operands(check_finite, a)
    return scalar_if_0d(linalg.det(cast(a, np.promote_types(a.dtype, FLOAT64))))


@as_scipys
def cho_solve(c_and_lower: Any, b: Any, overwrite_b: Any = False, check_finite: Any = True) -> Array:
    factor, lower = c_and_lower
    factor, b = operands(check_finite, squares_of(factor, "cho_solve"), b)
    return _by_cholesky(factor, b, bool(lower))


@as_scipys
def lu_solve(lu_and_piv: Any, b: Any, trans: Any = 0, overwrite_b: Any = False, check_finite: Any = True) -> Array:
    one_of("trans", trans, (0, 1, 2))
    packed, swaps = lu_and_piv
    packed, b = operands(False, squares_of(packed, "lu_solve"), *operands(check_finite, b))
    solver, pairs = SolvePacked(bool(trans)), [(packed, 2), (cast(array_of(swaps), INT64), 1)]
    if trans == 1 and b.dtype.kind == "c":
        return xp.conj(with_columns("lu_solve", solver, xp.conj(b), *pairs))
    return with_columns("lu_solve", solver, b, *pairs)


@as_scipys
def pinv(a: Any, *, atol: Any = None, rtol: Any = None, return_rank: Any = False, check_finite: Any = True) -> Any:
    (a,) = operands(check_finite, stack_of(a, "pinv"))
    u, s, vh = singular_values(a, "thin")
    atol, rtol = as_array(0.0 if atol is None else atol), as_array(default_rtol(a) if rtol is None else rtol)
    if atol.ndim or rtol.ndim:
        raise refuse("scipy.linalg.pinv with arrays of tolerances is not supported")
    require(~((atol < 0) | (rtol < 0)), "atol and rtol must not be negative")
    is_kept = s > atol + s[..., :1] * rtol
    inverse = PseudoInverse()(a, u, s, vh, is_kept)
    return (inverse, scalar_if_0d(xp.count_nonzero(is_kept, axis=-1))) if return_rank else inverse


@implements("scipy.linalg.lstsq")
def lstsq(
    a: Any,
    b: Any,
    cond: Any = None,
    overwrite_a: Any = False,
    overwrite_b: Any = False,
    check_finite: Any = True,
    lapack_driver: Any = None,
) -> tuple[Any, ...]:
    import scipy.linalg

    given = array_of(a), array_of(b)
    a, b = operands(check_finite, *given)
    driver = scipy.linalg.lstsq.default_lapack_driver if lapack_driver is None else lapack_driver
    if driver not in ("gelsd", "gelss") or a.ndim != 2 or b.ndim not in (1, 2) or is_empty(a) or is_empty(b):
        raise refuse("scipy.linalg.lstsq is supported for one system that is not empty, by gelsd or gelss")
    cond = as_array(float(np.finfo(a.dtype).eps) if cond is None else cond, FLOAT64)
    x, residuals, rank, s = LeastSquaresByDriver(driver)(a, b[:, None] if b.ndim == 1 else b, cond)
    if b.ndim == 1:
        x, residuals = x[:, 0], residuals[0]
    # What stands for no residuals differs between releases, so SciPy is given a small system of the same kind.
    is_tall = bool(a.shape[0] > a.shape[1])
    has_residuals = is_tall and bool(rank == a.shape[1])
    small = np.eye(2 + is_tall, 2) * [1, has_residuals], np.ones((2 + is_tall, 2)[: b.ndim])
    theirs = scipy.linalg.lstsq(*[m.astype(x.dtype) for m, x in zip(small, given, strict=True)], lapack_driver=driver)
    if theirs[0].dtype != a.dtype:
        raise refuse(f"scipy.linalg.lstsq of {given[0].dtype} and {given[1].dtype} is not supported")
    if not has_residuals:
        residuals = xp.full(residuals.shape if theirs[1].size else 0, math.nan)
    return tuple(map(like, (x, residuals, rank, s), theirs))


def _solved_as(structure: Any, a: Array, b: Array, lower: bool, transposed: bool) -> Array:
    """Reads only that part of `a` which a matrix of that structure is known by."""
    if structure in _POSITIVE:
        return _by_cholesky(Cholesky(lower)(a), b, lower)
    if structure in _HERMITIAN:
        return solved(hermitian_from(xp, a, lower=lower), b)
    if structure in _SYMMETRIC:
        return solved(xp.where((xp.tril if lower else xp.triu)(xp.ones(a.shape[-2:], dtype=xp.bool)), a, a.mT), b)
    a = a.mT if transposed else a
    if structure in _TRIANGLES:
        _pivots(a)
        return _by_triangle(a, b, _TRIANGLES[structure] != transposed)
    if structure == "diagonal":
        return with_columns("solve", lambda a, sides: sides / rows(_pivots(a)), b, (a, 2))
    if structure == "tridiagonal":
        corner = xp.zeros((*a.shape[:-2], 1), dtype=a.dtype)
        above, main, below = (linalg.diagonal(a, offset=offset) for offset in (1, 0, -1))
        band = xp.stack([xp.concat([corner, above], axis=-1), main, xp.concat([below, corner], axis=-1)], axis=-2)
        return by_band("solve", SolveBanded(1), band, b)
    if structure == "banded":
        return by_band("solve", SolveByBandwidth(), a, b)
    if structure not in (None, "gen", "general"):
        raise refuse(f"scipy.linalg's assume_a={structure!r} is not supported")
    return solved(a, b)


def _pivots(a: Array) -> Array:
    diagonal = linalg.diagonal(a)
    Require("linalg", "singular matrix: there is a zero on the diagonal")(xp.all(diagonal != 0))
    return diagonal


def _by_triangle(a: Array, b: Array, lower: bool, unit_diagonal: bool = False) -> Array:
    x: Array = SolveTriangular(lower, unit_diagonal)(*system(a, b, "solve_triangular"))
    return x[..., 0] if b.ndim == 1 else x


def _by_cholesky(factor: Array, b: Array, lower: bool) -> Array:
    factor, columns = system(factor if lower else adjoint(xp, factor), b, "cho_solve")
    x = _by_triangle(adjoint(xp, factor), _by_triangle(factor, columns, lower=True), lower=False)
    return x[..., 0] if b.ndim == 1 else x
