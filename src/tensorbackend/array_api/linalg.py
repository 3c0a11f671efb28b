"""The standard's linear algebra extension. Every function takes stacks of matrices, and on NumPy gives its results."""

from __future__ import annotations

import operator
from typing import Any, Literal

from numpy.linalg._linalg import EighResult, EigResult, QRResult, SlogdetResult, SVDResult

from tensorbackend.array_api import norms
from tensorbackend.array_api.creation import eye
from tensorbackend.array_api.dispatch import standard
from tensorbackend.array_api.manipulation import stack
from tensorbackend.array_api.matrices import (
    default_rtol,
    inexact_dtype,
    matrices,
    pseudo_inverse,
    rank_from,
    shared_factors,
    solved,
    squares_of,
)
from tensorbackend.array_api.products import matmul, matrix_transpose, tensordot, vecdot
from tensorbackend.array_api.statistics import sum
from tensorbackend.errors import ArgumentError, DTypeError, ShapeError
from tensorbackend.ops.linalg import Cholesky, Det, Eig, Eigh, Inverse, Qr, SlogDet, Svd
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.convert import as_array, cast
from tensorbackend.tracing.layout import (
    arranged,
    broadcast_to,
    copy,
    failure,
    normal_axes,
    normal_axis,
    scalar_if_0d,
    trace_for,
)
from tensorbackend.tracing.symint import holds

__all__ = [
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]


def __dir__() -> list[str]:
    return __all__


@standard
def cholesky(x: Array, /, *, upper: bool = False) -> Array:
    """The triangular `L` with `x == L @ L^H`, or with `upper` its adjoint. Only that triangle of `x` is read.

    Raises `LinAlgError` unless `x` is positive definite.
    """
    return Cholesky(lower=not upper)(matrices(x, "cholesky", square=True))


@standard
def cross(x1: Array, x2: Array, /, *, axis: int = -1) -> Array:
    """The cross products of vectors of length 3 along `axis`. The other axes broadcast."""

    def components(x: Array) -> list[Array]:
        along = normal_axis(axis, x.ndim)
        if not holds(x._spec.shape[along] == 3, trace_for(x), "cross"):
            raise failure(ShapeError("both operands must hold 3-dimensional vectors"), "cross", x)
        return [x[(*[slice(None)] * along, i, ...)] for i in range(3)]

    a, b = components(as_array(x1)), components(as_array(x2))
    last = stack([a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)], axis=-1)
    axes = list(range(last.ndim - 1))
    axes.insert(normal_axis(axis, last.ndim), last.ndim - 1)
    return arranged(last, axes)


@standard
def det(x: Array, /) -> Array:
    """The determinant of each square matrix. Its derivative holds for singular ones too."""
    return scalar_if_0d(Det()(matrices(x, "det", square=True)))


@standard
def diagonal(x: Array, /, *, offset: int = 0) -> Array:
    """A read-only view of each matrix's diagonal, or of the one `offset` places above it."""
    return as_array(x).diagonal(offset, -2, -1)


@standard
def eig(x: Array, /) -> EigResult:
    """The `eigenvalues` of each square matrix, and its unit `eigenvectors` as columns. Both are always complex."""
    return EigResult(*Eig()(matrices(x, "eig", square=True)))


@standard
def eigh(x: Array, /) -> EighResult:
    """The ascending `eigenvalues` of each Hermitian matrix, and its `eigenvectors` as columns.

    Only the lower triangle is read.
    """
    return EighResult(*Eigh()(matrices(x, "eigh", square=True)))


@standard
def eigvals(x: Array, /) -> Array:
    """The eigenvalues of each square matrix, complex and in no particular order."""
    return Eig(vectors=False)(matrices(x, "eigvals", square=True))


@standard
def eigvalsh(x: Array, /) -> Array:
    """The ascending eigenvalues of each Hermitian matrix. Only the lower triangle is read."""
    return Eigh(vectors=False)(matrices(x, "eigvalsh", square=True))


@standard
def inv(x: Array, /) -> Array:
    """The inverse of each square matrix. Raises `LinAlgError` if one is singular."""
    return Inverse()(matrices(x, "inv", square=True))


@standard
def matrix_norm(x: Array, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] | None = "fro") -> Array:
    """The norm of each matrix.

    `ord` is "fro", "nuc", or for the largest column sum, singular value or row sum, 1, 2 or `inf`; their negatives give
    the smallest.
    """
    return norms.norm(x, ord, normal_axes((-2, -1), as_array(x).ndim), of_matrices=True, keepdims=keepdims)


@standard
def matrix_power(x: Array, n: int, /) -> Array:
    """Each square matrix to an integer power, by repeated squaring. A negative power inverts first."""
    x = squares_of(x, "matrix_power")
    try:
        n = operator.index(n)
    except TypeError:
        raise DTypeError(f"the exponent must be an integer, not {n!r}") from None
    if n == 0:
        return copy(
            broadcast_to(eye(x.shape[-1], dtype=x.dtype), x._spec.shape, trace=trace_for(x)), tuple(range(x.ndim))
        )
    if n < 0:
        x, n = inv(x), -n
    if n == 3:
        return x @ x @ x
    power = None
    for bit in range(n.bit_length()):
        x = x @ x if bit else x
        if n >> bit & 1:
            power = x if power is None else power @ x
    assert power is not None
    return power


@standard
def matrix_rank(x: Array, /, *, rtol: float | Array | None = None) -> Array:
    """How many singular values of each matrix exceed `rtol` times the largest.

    By default `rtol` is the dtype's epsilon times the longer side.
    """
    x = matrices(x, "matrix_rank")
    return rank_from(x, svdvals(x), rtol)


@standard
def outer(x1: Array, x2: Array, /) -> Array:
    """The matrix of each element of one vector times each element of another."""
    x1, x2 = as_array(x1), as_array(x2)
    if x1.ndim != 1 or x2.ndim != 1:
        raise failure(ShapeError("input arrays must be one-dimensional"), "outer", x1, x2)
    return x1[:, None] * x2


@standard
def pinv(x: Array, /, *, rtol: float | Array | None = None) -> Array:
    """The pseudo-inverse of each matrix. Singular values count as zero just as in `matrix_rank`."""
    x = matrices(x, "pinv")
    return pseudo_inverse(x, Svd()(x), default_rtol(x) if rtol is None else rtol)


@standard
def qr(x: Array, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QRResult:
    """`Q` with orthonormal columns and upper triangular `R`, whose product is `x`. In "complete" mode `Q` is square."""
    if mode not in ("reduced", "complete"):
        raise ArgumentError(f'Unrecognized mode {mode!r}. Use "reduced" or "complete".')
    return QRResult(*Qr(mode)(matrices(x, "qr")))


@standard
def slogdet(x: Array, /) -> SlogdetResult:
    """The `sign` of each determinant and `logabsdet`, the logarithm of its magnitude. Singular gives 0 and `-inf`."""
    x = matrices(x, "slogdet", square=True)
    sign, logarithm = SlogDet()(x, *shared_factors(x))
    return SlogdetResult(scalar_if_0d(sign), scalar_if_0d(logarithm))


@standard
def solve(x1: Array, x2: Array, /) -> Array:
    """The `x` with `x1 @ x == x2`, where `x2` is one vector or a stack of matrices.

    Raises `LinAlgError` if a matrix is singular.
    """
    x1, x2 = squares_of(x1, "solve"), as_array(x2)
    dtype = inexact_dtype("solve", x1, x2)
    return solved(cast(x1, dtype), cast(x2, dtype))


@standard
def svd(x: Array, /, *, full_matrices: bool = True) -> SVDResult:
    """`U`, the descending singular values `S`, and `Vh`. With `full_matrices`, `U` and `Vh` are square."""
    return SVDResult(*Svd("full" if full_matrices else "thin")(matrices(x, "svd")))


@standard
def svdvals(x: Array, /) -> Array:
    """The singular values of each matrix, descending."""
    return Svd("values")(matrices(x, "svdvals"))


@standard
def trace(x: Array, /, *, offset: int = 0, dtype: Any = None) -> Array:
    """The sum of each matrix's diagonal, or of the one `offset` places above it. Integers widen as in `sum`."""
    return sum(diagonal(x, offset=offset), axis=-1, dtype=dtype)


@standard
def vector_norm(
    x: Array, /, *, axis: int | tuple[int, ...] | None = None, keepdims: bool = False, ord: float = 2
) -> Array:
    """`sum(abs(x) ** ord) ** (1 / ord)` along `axis`, by default along all.

    An infinite `ord` gives the largest or smallest magnitude, and 0 the number of elements that are not zero.
    """
    return norms.norm(x, ord, normal_axes(axis, as_array(x).ndim), of_matrices=False, keepdims=keepdims)
