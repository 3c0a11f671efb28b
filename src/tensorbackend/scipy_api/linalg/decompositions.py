"""Factorisations, eigenvalues and singular values."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorbackend import array_api as xp
from tensorbackend.array_api.matrices import squares_of, stack_of
from tensorbackend.errors import ArgumentError
from tensorbackend.numpy_api.arguments import array_of, one_of, require
from tensorbackend.ops import installed
from tensorbackend.ops.linalg import Cholesky, Eigh, Expm, Lu, Qr, Svd
from tensorbackend.ops.linalg.drivers import EighByDriver, SvdByDriver
from tensorbackend.ops.linalg.pivoting import PackedLu, PivotedQr
from tensorbackend.program.dtypes import FLOAT64, real_of
from tensorbackend.program.sizes import Extent
from tensorbackend.scipy_api.linalg.arguments import operands, plain_matrices, plain_squares, stacked_alike
from tensorbackend.scipy_api.releases import as_scipys
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.convert import as_array, cast
from tensorbackend.tracing.symint import extent_of, holds, trace_in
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
    (a,) = operands(check_finite, stack_of(a, "lu"))
    places, lower, upper = Lu()(a)
    if permute_l:
        return xp.take_along_axis(lower, places[..., None], axis=-2), upper
    if p_indices:
        return xp.astype(places, xp.int32), lower, upper
    return cast(places[..., None] == xp.arange(a.shape[-2]), real_of(a.dtype)), lower, upper


@as_scipys
def lu_factor(a: Any, overwrite_a: Any = False, check_finite: Any = True) -> tuple[Array, Array]:
    packed, swaps = PackedLu()(*operands(check_finite, plain_matrices(a, "lu_factor")))
    return packed.mT, swaps


@as_scipys
def cholesky(a: Any, lower: Any = False, overwrite_a: Any = False, check_finite: Any = True) -> Array:
    (a,) = operands(check_finite, plain_squares(a, "cholesky"))
    return Cholesky(not lower)(a.mT).mT  # This lies in Fortran's order, as SciPy's does.


@as_scipys
def cho_factor(a: Any, lower: Any = False, overwrite_a: Any = False, check_finite: Any = True) -> tuple[Array, Any]:
    (a,) = operands(check_finite, given := plain_squares(a, "cho_factor"))
    if a.ndim != 2:
        raise refuse("scipy.linalg.cho_factor of a stack is not supported")
    factor = Cholesky(bool(lower))(a)
    if installed.cho_factor_keeps_other_triangle(given.dtype):
        factor = xp.where((xp.tril if lower else xp.triu)(xp.ones(a.shape, dtype=xp.bool)), factor, a)
    return factor, bool(lower)


@as_scipys
def svd(
    a: Any,
    full_matrices: Any = True,
    compute_uv: Any = True,
    overwrite_a: Any = False,
    check_finite: Any = True,
    lapack_driver: Any = "gesdd",
) -> Any:
    one_of("lapack_driver", lapack_driver, ("gesdd", "gesvd"))
    (a,) = operands(check_finite, stack_of(a, "svd"))
    return singular_values(a, "values" if not compute_uv else "full" if full_matrices else "thin", lapack_driver)


@as_scipys
def svdvals(a: Any, overwrite_a: Any = False, check_finite: Any = True) -> Array:
    return svd(a, compute_uv=False, check_finite=check_finite)


def singular_values(a: Array, mode: str, driver: Any = "gesdd") -> Any:
    return (Svd(mode) if driver == "gesdd" and _is_double(a) else SvdByDriver(mode, driver))(a)


@as_scipys
def qr(
    a: Any,
    overwrite_a: Any = False,
    lwork: Any = None,
    mode: Any = "full",
    pivoting: Any = False,
    check_finite: Any = True,
) -> tuple[Array, ...]:
    if mode not in ("full", "qr", "economic", "r"):
        raise refuse(f"scipy.linalg.qr with mode={mode!r} is not supported")
    (a,) = operands(check_finite, stack_of(a, "qr"))
    ours: Any = {"economic": "reduced", "r": "r"}.get(mode, "complete")
    found = PivotedQr(ours)(a) if pivoting else Qr(ours)(a)
    if mode != "r":
        return found
    r, *order = found if pivoting else [found]
    whole = xp.zeros(a.shape, dtype=a.dtype)
    whole[..., : r.shape[-2], :] = r
    return whole, *order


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
    if turbo is not None or eigvals is not None or (b is not None and type not in (1, 2, 3)):
        raise refuse("scipy.linalg.eigh with turbo, eigvals or an unknown type is not supported")
    given = [(plain_squares(x, "eigh"), 2) for x in ((a,) if b is None else (a, b))]
    matrices = operands(check_finite, *stacked_alike("eigh", *given))
    if subset_by_value is not None:
        # The bounds' rounding would show in the signs of vectors, and a stack's counts would differ.
        if not eigvals_only or subset_by_index is not None or matrices[0].ndim > 2:
            raise refuse("scipy.linalg.eigh with subset_by_value is supported only for one matrix's values")
        low, high = (as_array(bound, real_of(matrices[0].dtype)) for bound in subset_by_value)
        require(low < high, "subset_by_value needs a lower bound below the upper")
        values = eigh(*matrices, lower=lower, eigvals_only=True, type=type, check_finite=False)
        return values[(values > low) & (values <= high)]
    subset = None if subset_by_index is None else _subset(matrices[0], *subset_by_index)
    driver = driver or ("evr" if b is None else "gvx" if subset else "gvd")
    one_of("driver", driver, ("ev", "evd", "evr", "evx") if b is None else ("gv", "gvd", "gvx"))
    if b is None and not subset and _is_double(matrices[0]) and (eigvals_only or driver == "evd"):
        return Eigh(bool(lower), not eigvals_only)(*matrices)
    problem: Any = 1 if b is None else int(type)
    return EighByDriver(driver, bool(lower), not eigvals_only, problem, subset)(*matrices)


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


def _subset(a: Array, low: Any, high: Any) -> tuple[Extent, Extent]:
    """The first and the count."""
    first, last, trace = extent_of(low), extent_of(high), trace_in(a, low, high)
    if not all(holds(each, trace, "subset_by_index") for each in (first >= 0, first <= last, last < a._spec.shape[-1])):
        raise ArgumentError("subset_by_index needs two ascending indices of eigenvalues")
    return first, last - first + 1


def _is_double(a: Array) -> bool:
    """NumPy factors single precision in double, which takes longer and ends with other signs."""
    return a.dtype.char in "dD"
