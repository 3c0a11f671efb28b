"""cuSOLVER's factorisations through CuPy, failing as NumPy's do. Left alone, CuPy's give nonsense in silence."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from tensorbackend.errors import LinAlgError
from tensorbackend_cupy.library import Library

_SINGULAR, _NOT_DEFINITE = "Singular matrix", "Matrix is not positive definite"
_NO_EIGENVALUES, _NO_SVD = "Eigenvalues did not converge", "SVD did not converge"
_FAILURES = {
    "solve": _SINGULAR, "inv": _SINGULAR, "cholesky": _NOT_DEFINITE,
    "eigh": _NO_EIGENVALUES, "eigvalsh": _NO_EIGENVALUES, "eig": _NO_EIGENVALUES, "eigvals": _NO_EIGENVALUES,
    "svd": _NO_SVD, "svdvals": _NO_SVD, "lstsq": _NO_SVD,
}  # fmt: skip
# NumPy raises on NaNs in these, where cuSOLVER promises nothing.
_NEED_FINITE = ("eig", "eigvals", "svd", "svdvals", "lstsq")
# A call of cuSOLVER for one matrix, with its waits, is taken to cost as much as eliminating so many columns of a stack.
_COLUMNS_FOR_A_CALL = 4


class Linalg:
    """Its public methods are among the `DeviceFunctions`."""

    def __init__(self, library: Library) -> None:
        self._library, self._cupy = library, library.cupy
        self._linalg = library.module("array_api_compat.cupy.linalg:")
        self.corrections = {name: self._raising(name) for name in _FAILURES}
        """For the namespace's `linalg`."""

    def _raising(self, name: str) -> Callable[..., Any]:
        errstate = self._library.module("cupyx:").errstate

        def function(a: Any, *others: Any, **options: Any) -> Any:
            if name in _NEED_FINITE:
                self._require_finite(name, a)
            if name in ("eig", "eigvals") and a.size == 0:
                a = a.astype(np.promote_types(a.dtype, np.complex64))  # Only then would the results be real.
            try:
                with errstate(linalg="raise"):
                    return getattr(self._linalg, name)(a, *others, **options)
            except np.linalg.LinAlgError as error:
                if "Error reported by" not in str(error):  # A wrong shape.
                    raise
                raise LinAlgError(_FAILURES[name], phase="run") from error

        return function

    def _require_finite(self, name: str, a: Any) -> None:
        if not self._cupy.isfinite(a).all():
            raise LinAlgError(f"{_FAILURES[name]}: the matrix holds an infinity or a NaN", phase="run")

    @property
    def _scipy(self) -> Any:
        return self._library.module("cupyx.scipy.linalg:")

    def cholesky_upper(self, a: Any) -> Any:
        # The transpose's lower triangle stands for the conjugate matrix, whose factor is the transpose of ours.
        return self.corrections["cholesky"](a.mT).mT

    def eigh_upper(self, a: Any, *, vectors: bool) -> Any:
        result = self.corrections["eigh" if vectors else "eigvalsh"](a, UPLO="U")
        return tuple(result) if vectors else result

    def qr_triangle(self, a: Any) -> Any:
        return self._cupy.linalg.qr(a, mode="r")

    def least_squares(self, a: Any, b: Any, *, rcond: float) -> Any:
        cupy, (m, n), count = self._cupy, a.shape, b.shape[1]
        if a.size == 0:  # CuPy refuses an empty matrix.
            residuals = (abs(b) ** 2).sum(axis=0)
            return cupy.zeros((n, count), a.dtype), residuals, cupy.zeros((), np.int64), residuals[:0].copy()
        if count == 0:
            x, residuals, rank, s = self.least_squares(a, cupy.zeros((m, 1), b.dtype), rcond=rcond)
            return x[:, :0].copy(), residuals[:0].copy(), rank, s
        x, residuals, rank, s = self.corrections["lstsq"](a, b, rcond)
        return x, residuals if residuals.size else cupy.zeros(count, s.dtype), rank.astype(np.int64), s

    def solve_triangular(self, a: Any, b: Any, *, lower: bool, unit_diagonal: bool) -> Any:
        if b.size == 0:
            return b.copy()
        return self._scipy.solve_triangular(a, b, lower=lower, unit_diagonal=unit_diagonal, check_finite=False)

    def svd_by_qr_iteration(self, a: Any, *, mode: str) -> Any:
        """The host's is the last resort for a matrix on which cuSOLVER did not converge."""
        self._require_finite("svd", a)
        return NotImplemented

    def slogdet_from_pivots(self, pivots: Any, swaps: Any) -> Any:
        cupy, sizes = self._cupy, abs(pivots)
        flips = (swaps != cupy.arange(len(swaps))).sum() & 1
        units = pivots / sizes if pivots.dtype.kind == "c" else cupy.where(pivots < 0, -1, 1)
        sign, total, is_regular = units.prod() * (1 - 2 * flips), cupy.log(sizes.astype(np.float64)).sum(), sizes.all()
        return (
            cupy.where(is_regular, sign, 0).astype(pivots.dtype),
            cupy.where(is_regular, total, -np.inf).astype(sizes.dtype),
        )

    def lu(self, a: Any) -> Any:
        cupy, (*batch, m, n) = self._cupy, a.shape
        count, k = prod(batch), min(m, n)
        stack = a.reshape(count, m, n)
        if a.size and (a.ndim == 2 or k > _COLUMNS_FOR_A_CALL * count):
            factors = [cupy.stack(each) for each in zip(*map(self._lu_of_one, stack), strict=True)]
        else:
            factors = self._lu_by_elimination(stack)
        return tuple(each.reshape((*batch, *each.shape[1:])) for each in factors)

    def _lu_of_one(self, a: Any) -> Any:
        permutation, lower, upper = _without_warning(self._scipy.lu, a)
        if upper.diagonal().all():  # CuPy's factors of a singular matrix may hold NaNs.
            return permutation.argmax(axis=1), lower, upper
        return [each[0] for each in self._lu_by_elimination(a[None])]

    def _lu_by_elimination(self, stack: Any) -> Any:
        cupy, (_, m, n) = self._cupy, stack.shape
        packed, _, places = _eliminate(cupy, stack)
        k = min(m, n)
        is_below = cupy.arange(m)[:, None] > cupy.arange(n)
        lower = cupy.where(is_below[:, :k], packed[:, :, :k], cupy.eye(m, k, dtype=stack.dtype))
        return places, lower, cupy.where(is_below[:k], 0, packed[:, :k])

    def lu_factor(self, a: Any) -> Any:
        if a.size:
            packed, swaps = _without_warning(self._scipy.lu_factor, a)
            if packed.diagonal().all():
                return packed.T, swaps.astype(np.int64)
        packed, swaps, _ = _eliminate(self._cupy, a[None])
        return packed[0].T, swaps[0]

    def packed_lu(self, a: Any) -> Any:
        if a.ndim != 2 or a.size == 0:
            return NotImplemented
        packed, swaps = _without_warning(self._scipy.lu_factor, a)
        # The host also gives the warning for a singular matrix.
        return (packed.T, swaps.astype(np.int64)) if packed.diagonal().all() else NotImplemented

    def solve_packed(self, packed: Any, swaps: Any, b: Any, *, adjoint: bool) -> Any:
        return self._substituted(packed.T, swaps, b, adjoint=adjoint) if packed.ndim == 2 else NotImplemented

    def svd_by_driver(self, a: Any, *, mode: str, driver: str) -> Any:
        """Only the host has SciPy's signs, but values have none."""
        return self.corrections["svdvals"](a) if mode == "values" else NotImplemented

    def eigh_by_driver(self, a: Any, *b: Any, op: Any) -> Any:
        if b or op.vectors or op.subset:
            return NotImplemented
        return self.corrections["eigvalsh"](a, UPLO="L" if op.lower else "U")

    def lu_solve(self, packed: Any, swaps: Any, b: Any, *, adjoint: bool) -> Any:
        if not packed.diagonal().all():
            raise LinAlgError(_SINGULAR, phase="run")
        return self._substituted(packed, swaps, b, adjoint=adjoint)

    def _substituted(self, packed: Any, swaps: Any, b: Any, *, adjoint: bool) -> Any:
        if b.size == 0:
            return b.copy()
        # cuSOLVER trusts the swaps, and a program from a file may hold any.
        factors = packed.T, swaps.clip(0, len(swaps) - 1).astype(np.int32)
        transposition = (2 if b.dtype.kind == "c" else 1) if adjoint else 0
        return self._scipy.lu_solve(factors, b, trans=transposition, check_finite=False)

    def lu_inverse(self, packed: Any, swaps: Any) -> Any:
        inverse = self._substituted(packed, swaps, self._cupy.eye(len(packed), dtype=packed.dtype), adjoint=False)
        return self._cupy.where(packed.diagonal().all(), inverse, np.nan)


def _eliminate(cupy: Any, stack: Any) -> tuple[Any, Any, Any]:
    """LAPACK's `getrf` for a whole stack, a column at a time and with no wait.

    Gives the packed factors, the row that each row was swapped with in turn, and the place where each row ends.
    """
    packed, (count, m, n) = stack.copy(), stack.shape
    each, swaps = cupy.arange(count), cupy.zeros((count, min(m, n)), np.int64)
    rows = cupy.zeros((count, 1), np.int64) + cupy.arange(m)
    for j in range(min(m, n) if count else 0):
        column = packed[:, j:, j]
        sizes = abs(column.real) + abs(column.imag) if stack.dtype.kind == "c" else abs(column)
        swaps[:, j] = chosen = sizes.argmax(axis=1) + j
        for swapped in (packed, rows):
            taken = swapped[each, chosen]
            swapped[each, chosen] = swapped[:, j].copy()
            swapped[:, j] = taken
        pivots, below = packed[:, j, j, None], packed[:, j + 1 :, j]
        below /= cupy.where(pivots == 0, 1, pivots)  # Below a zero pivot there are only zeros.
        packed[:, j + 1 :, j + 1 :] -= below[:, :, None] * packed[:, j, None, j + 1 :]
    places = cupy.empty_like(rows)
    places[each[:, None], rows] = cupy.arange(m)
    return packed, swaps, places


def _without_warning(factorise: Callable[..., Any], a: Any) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Diagonal number", RuntimeWarning)
        return factorise(a, check_finite=False)
