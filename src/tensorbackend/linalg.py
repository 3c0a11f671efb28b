"""Linear algebra beyond NumPy's, which traces, compiles and differentiates.

Each function also works by itself: plain NumPy or CuPy arrays in, the same kind out.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorbackend import array_api as xp
from tensorbackend.array_api.matrices import above, matrices
from tensorbackend.errors import ArgumentError, ShapeError
from tensorbackend.numpy_api.arguments import require
from tensorbackend.ops.checks import Require
from tensorbackend.ops.linalg import Svd
from tensorbackend.scipy_api import linalg as scipy_linalg
from tensorbackend.tracing.array import Array, Kind
from tensorbackend.tracing.indexing import nonzero
from tensorbackend.tracing.layout import failure
from tensorbackend.tracing.symint import extent_of, holds, trace_in
from tensorbackend.tracing.trace import CURRENT

__all__ = ["expm", "lu", "solve_triangular", "truncated_svd"]


def __dir__() -> list[str]:
    return __all__


def truncated_svd(a: Any, *, max_rank: int | None = None, cutoff: float = 0.0) -> tuple[Any, Any, Any, Any]:
    """The leading part `u, s, vh` of a matrix's SVD, and the sum of the squares of the singular values left out.

    It keeps the values that exceed `cutoff` times the largest, but no more than `max_rank`. In a compiled function the
    rank is found anew on each call, and a new one compiles nothing.
    """
    x = matrices(a, "truncated_svd")
    if x.ndim != 2:
        raise failure(ShapeError("needs one matrix, as each of a stack would have its own rank"), "truncated_svd", x)
    if max_rank is not None and not holds(extent_of(max_rank) >= 0, trace_in(max_rank), "max_rank"):
        raise ArgumentError(f"max_rank must not be negative, but is {max_rank}")
    require(xp.asarray(cutoff) >= 0, "truncated_svd needs a cutoff that is not negative")
    u, s, vh = Svd()(x)
    # An infinity in the matrix gives NaNs, which must not pass for values below the cutoff.
    Require("linalg", "SVD did not converge: the matrix is not finite")(xp.all(xp.isfinite(s)))
    rank = nonzero(above(s[:max_rank], cutoff))[0].shape[0]
    discarded = xp.sum(xp.where(xp.arange(s.shape[0]) < rank, 0, s * s))
    return _like_given((u[:, :rank], s[:rank], vh[:rank], discarded), a, max_rank, cutoff)


def expm(A: Any) -> Any:
    """The exponential of each square matrix, as `scipy.linalg.expm`."""
    return _like_given(scipy_linalg.expm(A), A)


def lu(
    a: Any, permute_l: bool = False, overwrite_a: bool = False, check_finite: bool = True, p_indices: bool = False
) -> tuple[Any, ...]:
    """`p, l, u` with `a == p @ l @ u` for each matrix, as `scipy.linalg.lu`. `a` is never overwritten.

    With `permute_l`, just `p @ l` and `u`. With `p_indices`, `p` holds indices such that `a == l[p] @ u`.
    """
    return _like_given(scipy_linalg.lu(a, permute_l, overwrite_a, check_finite, p_indices), a)


def solve_triangular(
    a: Any,
    b: Any,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Any:
    """The `x` with `a @ x == b`, reading one triangle of each `a`, as `scipy.linalg.solve_triangular`.

    `trans` 1 or "T" solves with the transpose, and 2 or "C" with the adjoint. `b` is never overwritten. Raises
    `LinAlgError` for a zero on the diagonal.
    """
    return _like_given(
        scipy_linalg.solve_triangular(a, b, trans, lower, unit_diagonal, overwrite_b, check_finite), a, b
    )


def _like_given(results: Any, *given: Any) -> Any:
    """The library's own arrays, unless the caller is being traced or uses ours."""
    if CURRENT.get() is not None or any(type(x) is Array for x in given):
        return results
    if isinstance(results, tuple):
        return tuple([_like_given(x) for x in results])
    data = results._concrete()
    return data[()] if results._kind is Kind.SCALAR and isinstance(data, np.ndarray) else data
