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
from tensorbackend.ops.linalg.base import conjugate
from tensorbackend.ops.linalg.pivoting import FullPivotLu
from tensorbackend.ops.linalg.svd import BroadenedSvd
from tensorbackend.program.dtypes import real_of
from tensorbackend.scipy_api.linalg import decompositions, solving
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.convert import as_array, cast, like_given
from tensorbackend.tracing.indexing import nonzero
from tensorbackend.tracing.layout import failure
from tensorbackend.tracing.symint import extent_of, holds, trace_in
from tensorbackend.transforms.custom import stop_gradient

__all__ = ["expm", "full_pivot_lu", "lu", "solve_triangular", "truncated_svd"]

# Entries of a singular vector count as equal if they differ by so many epsilons.
_TIE = 256


def __dir__() -> list[str]:
    return __all__


def truncated_svd(
    a: Any,
    *,
    max_rank: int | None = None,
    cutoff: float = 0.0,
    fix_gauge: bool = False,
    broadening: float | None = None,
) -> tuple[Any, Any, Any, Any]:
    """The leading part `u, s, vh` of a matrix's SVD, and the sum of the squares of the singular values left out.

    It keeps the values that exceed `cutoff` times the largest, but no more than `max_rank`. In a compiled function the
    rank is found anew on each call, and a new one compiles nothing.

    `fix_gauge` makes the largest entry of each column of `u` real and positive, whichever library factors the matrix.
    With a `broadening`, the derivative has `d / (d * d + broadening)` for each `1 / d`, where `d` is a singular value,
    or the sum or the difference of two.
    """
    x = matrices(a, "truncated_svd")
    if x.ndim != 2:
        raise failure(ShapeError("needs one matrix, as each of a stack would have its own rank"), "truncated_svd", x)
    if max_rank is not None and not holds(extent_of(max_rank) >= 0, trace_in(max_rank), "max_rank"):
        raise ArgumentError(f"max_rank must not be negative, but is {max_rank}")
    require(xp.asarray(cutoff) >= 0, "truncated_svd needs a cutoff that is not negative")
    if broadening is None:
        u, s, vh = Svd()(x)
    else:
        require(xp.asarray(broadening) >= 0, "truncated_svd needs a broadening that is not negative")
        u, s, vh = BroadenedSvd()(x, as_array(broadening, real_of(x.dtype)))
    # An infinity in the matrix gives NaNs, which must not pass for values below the cutoff.
    Require("linalg", "SVD did not converge: the matrix is not finite")(xp.all(xp.isfinite(s)))
    rank = nonzero(above(s[:max_rank], cutoff))[0].shape[0]
    discarded = xp.sum(xp.where(xp.arange(s.shape[0]) < rank, 0, s * s))
    u, vh = _in_gauge(u[:, :rank], vh[:rank]) if fix_gauge else (u[:, :rank], vh[:rank])
    return like_given((u, s[:rank], vh, discarded), a, max_rank, cutoff, broadening)


def _in_gauge(u: Array, vh: Array) -> tuple[Array, Array]:
    def peaks(u: Array) -> Array:
        return xp.max(xp.concat([xp.zeros((1, u.shape[1]), dtype=real_of(u.dtype)), abs(u)]), axis=0)

    # A symmetry makes entries equal, and then rounding must not choose among them. The first is taken.
    is_near = abs(u) >= (1 - _TIE * float(np.finfo(u.dtype).eps)) * peaks(u)
    is_anchor = is_near & (xp.cumulative_sum(xp.astype(is_near, xp.int64), axis=0) == 1)
    anchors = xp.sum(xp.where(is_anchor, u, 0), axis=0)
    phases = anchors / abs(anchors)
    u = u * conjugate(xp, phases)
    # The last bits are mended, so that the anchor is exactly real and no entry exceeds it.
    return xp.where(is_anchor, u.real + stop_gradient(peaks(u) - u.real), u), vh * phases[:, None]


def full_pivot_lu(a: Any) -> tuple[Any, Any, Any, Any]:
    """`p, l, u, q` with `p @ a @ q.T == l @ u` for each matrix, where `p` and `q` are permutations.

    Each pivot is an entry of the greatest modulus in all that is left, so the diagonal of `u` shows the rank, and the
    leading rows of `p` and `q` pick the rows and columns of a cross interpolation.
    """
    x = matrices(a, "full_pivot_lu")
    require(xp.isfinite(x), "array must not contain infs or NaNs")
    rows, lower, upper, columns = FullPivotLu()(x)
    p, q = (cast(order[..., None] == xp.arange(order.shape[-1]), real_of(x.dtype)) for order in (rows, columns))
    return like_given((p, lower, upper, q), a)


def expm(A: Any) -> Any:
    """The exponential of each square matrix, as `scipy.linalg.expm`."""
    return like_given(decompositions.expm(A), A)


def lu(
    a: Any, permute_l: bool = False, overwrite_a: bool = False, check_finite: bool = True, p_indices: bool = False
) -> tuple[Any, ...]:
    """`p, l, u` with `a == p @ l @ u` for each matrix, as `scipy.linalg.lu`. `a` is never overwritten.

    With `permute_l`, just `p @ l` and `u`. With `p_indices`, `p` holds indices such that `a == l[p] @ u`.
    """
    return like_given(decompositions.lu(a, permute_l, overwrite_a, check_finite, p_indices), a)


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
    return like_given(solving.solve_triangular(a, b, trans, lower, unit_diagonal, overwrite_b, check_finite), a, b)
