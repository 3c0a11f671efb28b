"""The functions of `scipy.linalg` that our primitives do, with SciPy's checks.

An `overwrite_*` argument is a permission, which these never use.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorbackend import array_api as xp
from tensorbackend.array_api import linalg
from tensorbackend.array_api.matrices import scalar_if_0d, solved, squares_of, stack_of, system
from tensorbackend.numpy_api.arguments import array_of, copy_in_order, one_of, require
from tensorbackend.ops import installed
from tensorbackend.ops.checks import Require
from tensorbackend.ops.linalg import Cholesky, Eigh, Expm, Lu, Qr, SolveTriangular, Svd
from tensorbackend.ops.linalg.base import adjoint, hermitian_from
from tensorbackend.program.dtypes import FLOAT64, DType, real_of
from tensorbackend.scipy_api.releases import as_scipys
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.convert import cast
from tensorbackend.tracing.trace import refuse


@as_scipys
def expm(A: Any) -> Array:
    a = array_of(A)
    if a.ndim < 2 and a.size == 1:
        a = xp.reshape(a, (1, 1))
    a = squares_of(a, "expm")
    return Expm()(cast(a, np.promote_types(a.dtype, np.float32) if a.dtype.kind in "fc" else FLOAT64))


@as_scipys
def lu(
    a: Any, permute_l: Any = False, overwrite_a: Any = False, check_finite: Any = True, p_indices: Any = False
) -> tuple[Array, ...]:
    (a,) = _operands(check_finite, stack_of(a, "lu"))
    places, lower, upper = Lu()(a)
    if permute_l:
        return xp.take_along_axis(lower, places[..., None], axis=-2), upper
    if p_indices:
        return xp.astype(places, xp.int32), lower, upper
    return cast(places[..., None] == xp.arange(a.shape[-2]), real_of(a.dtype)), lower, upper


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
    a, b = _operands(check_finite, squares_of(a, "solve_triangular"), b)
    if not unit_diagonal:
        Require("linalg", "singular matrix: there is a zero on the diagonal")(xp.all(linalg.diagonal(a) != 0))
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
    a, b = _plain_squares(a, "solve"), array_of(b)
    a, b = _operands(check_finite, a if np.result_type(a.dtype, b.dtype).kind in "fc" else cast(a, FLOAT64), b)
    if transposed or assume_a not in (None, "gen", "general", "pos", "positive definite", "her", "hermitian"):
        raise refuse(f"scipy.linalg.solve with assume_a={assume_a!r} and transposed={transposed} is not supported")
    if assume_a in ("pos", "positive definite"):
        return _by_cholesky(Cholesky(bool(lower))(a), b, bool(lower))
    return solved(hermitian_from(xp, a, lower=bool(lower)) if assume_a in ("her", "hermitian") else a, b)


@as_scipys
def inv(
    a: Any, overwrite_a: Any = False, check_finite: Any = True, *, assume_a: Any = None, lower: Any = False
) -> Array:
    if assume_a not in (None, "gen", "general"):
        raise refuse(f"scipy.linalg.inv with assume_a={assume_a!r} is not supported")
    return linalg.inv(*_operands(check_finite, a))


@as_scipys
def det(a: Any, overwrite_a: Any = False, check_finite: Any = True) -> Array:
    (a,) = _operands(check_finite, a)
    return scalar_if_0d(linalg.det(cast(a, np.promote_types(a.dtype, FLOAT64))))


@as_scipys
def cholesky(a: Any, lower: Any = False, overwrite_a: Any = False, check_finite: Any = True) -> Array:
    return Cholesky(bool(lower))(*_operands(check_finite, _plain_squares(a, "cholesky")))


@as_scipys
def cho_factor(a: Any, lower: Any = False, overwrite_a: Any = False, check_finite: Any = True) -> tuple[Array, Any]:
    (a,) = _operands(check_finite, given := _plain_squares(a, "cho_factor"))
    if a.ndim != 2:
        raise refuse("scipy.linalg.cho_factor of a stack is not supported")
    factor = Cholesky(bool(lower))(a)
    if installed.cho_factor_keeps_other_triangle(given.dtype):
        factor = xp.where((xp.tril if lower else xp.triu)(xp.ones(a.shape, dtype=xp.bool)), factor, a)
    return factor, bool(lower)


@as_scipys
def cho_solve(c_and_lower: Any, b: Any, overwrite_b: Any = False, check_finite: Any = True) -> Array:
    factor, lower = c_and_lower
    factor, b = _operands(check_finite, squares_of(factor, "cho_solve"), b)
    return _by_cholesky(factor, b, bool(lower))


@as_scipys
def svd(
    a: Any,
    full_matrices: Any = True,
    compute_uv: Any = True,
    overwrite_a: Any = False,
    check_finite: Any = True,
    lapack_driver: Any = "gesdd",
) -> Any:
    (a,) = _operands(check_finite, a)
    if not compute_uv:
        return linalg.svdvals(a)
    if lapack_driver != "gesdd":
        raise refuse(f"scipy.linalg.svd with lapack_driver={lapack_driver!r} is not supported")
    _require_double(a, "svd")
    return Svd("full" if full_matrices else "thin")(a)


@as_scipys
def svdvals(a: Any, overwrite_a: Any = False, check_finite: Any = True) -> Array:
    return linalg.svdvals(*_operands(check_finite, a))


@as_scipys
def qr(
    a: Any,
    overwrite_a: Any = False,
    lwork: Any = None,
    mode: Any = "full",
    pivoting: Any = False,
    check_finite: Any = True,
) -> tuple[Array, ...]:
    if pivoting or mode not in ("full", "economic", "r"):
        raise refuse(f"scipy.linalg.qr with mode={mode!r} and pivoting={pivoting} is not supported")
    q, r = Qr("reduced" if mode == "economic" else "complete")(*_operands(check_finite, a))
    return (r,) if mode == "r" else (q, r)


@as_scipys
def eigh(
    a: Any,
    b: Any = None,
    *,
    lower: Any = True,
    eigvals_only: Any = False,
    overwrite_a: Any = False,
    overwrite_b: Any = False,
    type: Any = 1,
    check_finite: Any = True,
    subset_by_index: Any = None,
    subset_by_value: Any = None,
    driver: Any = None,
    turbo: Any = None,
    eigvals: Any = None,
) -> Any:
    is_standard = type == 1 and all(option is None for option in (b, subset_by_index, subset_by_value, turbo, eigvals))
    if not is_standard or driver not in (None, "ev", "evd", "evr", "evx"):
        raise refuse("scipy.linalg.eigh is supported only for all eigenvalues of a standard problem")
    # The signs of the vectors depend on the driver, and SciPy's default is not NumPy's.
    if not eigvals_only and driver != "evd":
        raise refuse('the vectors of scipy.linalg.eigh are supported only with driver="evd"; or use np.linalg.eigh')
    (a,) = _operands(check_finite, squares_of(a, "eigh"))
    if eigvals_only:
        return Eigh(bool(lower), vectors=False)(a)
    _require_double(a, "eigh")
    return Eigh(bool(lower))(a)


@as_scipys
def eigvalsh(
    a: Any,
    b: Any = None,
    *,
    lower: Any = True,
    overwrite_a: Any = False,
    overwrite_b: Any = False,
    type: Any = 1,
    check_finite: Any = True,
    subset_by_index: Any = None,
    subset_by_value: Any = None,
    driver: Any = None,
    turbo: Any = None,
    eigvals: Any = None,
) -> Array:
    return eigh(**locals(), eigvals_only=True)


def _require_double(a: Array, name: str) -> None:
    """NumPy factors single precision in double, which ends with other signs."""
    if a.dtype.char not in "dD":
        raise refuse(f"the vectors of scipy.linalg.{name} are not supported for {a.dtype}; use np.linalg.{name}")


def _operands(check_finite: Any, *operands: Any) -> list[Array]:
    """At the narrowest of LAPACK's dtypes that holds them all."""
    arrays = [array_of(x) for x in operands]
    for x in arrays if check_finite else ():
        require(xp.isfinite(x), "array must not contain infs or NaNs")
    dtype: DType = np.result_type(np.float32, *[x.dtype for x in arrays])
    return [cast(x, dtype) for x in arrays]


def _plain_squares(a: Any, name: str) -> Array:
    if (a := array_of(a)).ndim < 2:
        raise refuse(f"scipy.linalg.{name} of a vector or a number is not supported")
    return squares_of(a, name)


def _by_triangle(a: Array, b: Array, lower: bool, unit_diagonal: bool = False) -> Array:
    x: Array = SolveTriangular(lower, unit_diagonal)(*system(a, b, "solve_triangular"))
    return x[..., 0] if b.ndim == 1 else x


def _by_cholesky(factor: Array, b: Array, lower: bool) -> Array:
    factor, columns = system(factor if lower else adjoint(xp, factor), b, "cho_solve")
    x = _by_triangle(adjoint(xp, factor), _by_triangle(factor, columns, lower=True), lower=False)
    return x[..., 0] if b.ndim == 1 else x
