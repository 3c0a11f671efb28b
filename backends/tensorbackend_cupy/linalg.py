"""cuSOLVER's factorisations through CuPy, failing as NumPy's do. Left alone, CuPy's give nonsense in silence."""

from __future__ import annotations

import warnings
from collections.abc import Callable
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


class Linalg:
    """Public methods are routines, as `Routines` describes them."""

    def __init__(self, library: Library) -> None:
        self._library, self._cupy = library, library.cupy
        self._linalg = library.module("array_api_compat.cupy.linalg:")
        self.corrections = {name: self._raising(name) for name in _FAILURES}
        """For the namespace's `linalg`."""

    def _raising(self, name: str) -> Callable[..., Any]:
        errstate = self._library.module("cupyx:").errstate

        def function(a: Any, *others: Any, **options: Any) -> Any:
            if name in _NEED_FINITE and not self._cupy.isfinite(a).all():
                raise LinAlgError(f"{_FAILURES[name]}: the matrix holds an infinity or a NaN", phase="run")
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
        if a.size == 0 or b.size == 0:
            return NotImplemented
        x, residuals, rank, s = self.corrections["lstsq"](a, b, rcond)
        return x, residuals if residuals.size else self._cupy.zeros(b.shape[1], s.dtype), rank.astype(np.int64), s

    def solve_triangular(self, a: Any, b: Any, *, lower: bool, unit_diagonal: bool) -> Any:
        if b.size == 0:
            return b.copy()
        return self._scipy.solve_triangular(a, b, lower=lower, unit_diagonal=unit_diagonal, check_finite=False)

    def lu(self, a: Any) -> Any:
        if a.ndim > 2 or a.size == 0:
            return NotImplemented
        permutation, lower, upper = _without_warning(self._scipy.lu, a)
        if not upper.diagonal().all():  # CuPy's factors of a singular matrix may hold NaNs.
            return NotImplemented
        return permutation.argmax(axis=1), lower, upper

    def lu_factor(self, a: Any) -> Any:
        if a.size == 0:
            return NotImplemented
        packed, swaps = _without_warning(self._scipy.lu_factor, a)
        return (packed.T, swaps.astype(np.int64)) if packed.diagonal().all() else NotImplemented

    def lu_solve(self, packed: Any, swaps: Any, b: Any, *, adjoint: bool) -> Any:
        if b.size == 0 or not packed.diagonal().all():
            return NotImplemented
        # cuSOLVER trusts the swaps, and a program from a file may hold any.
        factors = packed.T, swaps.clip(0, len(swaps) - 1).astype(np.int32)
        transposition = (2 if b.dtype.kind == "c" else 1) if adjoint else 0
        return self._scipy.lu_solve(factors, b, trans=transposition, check_finite=False)

    def lu_inverse(self, packed: Any, swaps: Any) -> Any:
        return self.lu_solve(packed, swaps, self._cupy.eye(len(packed), dtype=packed.dtype), adjoint=False)


def _without_warning(factorise: Callable[..., Any], a: Any) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Diagonal number", RuntimeWarning)
        return factorise(a, check_finite=False)
