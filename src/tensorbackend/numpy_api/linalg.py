"""`numpy.linalg`: the standard's functions under NumPy's keywords, and those that the standard lacks."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.linalg._linalg import EighResult, EigResult, SVDResult

from tensorbackend import array_api as xp
from tensorbackend.array_api import linalg, norms
from tensorbackend.array_api.matrices import (
    default_rtol,
    inexact_dtype,
    longer_side,
    matrices,
    pseudo_inverse,
    rank_from,
    stack_of,
)
from tensorbackend.errors import ArgumentError, DTypeError, LinAlgError, ShapeError
from tensorbackend.numpy_api.arguments import MISSING, array_of, deliver, one_of
from tensorbackend.numpy_api.empties import is_empty, reject_empty_like
from tensorbackend.numpy_api.products import dot
from tensorbackend.ops import installed
from tensorbackend.ops.linalg import Eigh, LeastSquares, Qr, TransposedInverse
from tensorbackend.ops.linalg.base import adjoint, columns, hermitian_from
from tensorbackend.program.dtypes import FLOAT64
from tensorbackend.program.sizes import product
from tensorbackend.tracing.apply import guards_of
from tensorbackend.tracing.array import Array, implements
from tensorbackend.tracing.convert import as_array, cast
from tensorbackend.tracing.indexing import nonzero
from tensorbackend.tracing.layout import arranged, failure, normal_axes, reshape, scalar_if_0d, trace_for
from tensorbackend.tracing.numbers import as_number
from tensorbackend.tracing.symint import holds
from tensorbackend.tracing.trace import refuse

for _name in (
    *("cholesky", "cross", "diagonal", "matmul", "matrix_transpose", "outer", "svdvals"),
    *("tensordot", "trace", "vecdot"),
):
    implements(f"linalg.{_name}")(getattr(linalg, _name))


@implements("linalg.det")
def det(a: Any) -> Array:
    return linalg.det(a)


@implements("linalg.slogdet")
def slogdet(a: Any) -> Any:
    return linalg.slogdet(a)


@implements("linalg.inv")
def inv(a: Any) -> Array:
    return linalg.inv(a)


@implements("linalg.solve")
def solve(a: Any, b: Any) -> Array:
    return linalg.solve(a, b)


@implements("linalg.matrix_power")
def matrix_power(a: Any, n: Any) -> Array:
    return linalg.matrix_power(a, n)


@implements("linalg.qr")
def qr(a: Any, mode: Any = "reduced") -> Any:
    if mode in ("raw", "e", "economic", "f", "full"):
        raise refuse(f"np.linalg.qr with mode={mode!r} is not supported")
    return Qr("r")(matrices(a, "qr")) if mode == "r" else linalg.qr(a, mode=mode)


@implements("linalg.eigh")
def eigh(a: Any, UPLO: str = "L") -> Any:
    return EighResult(*Eigh(_is_lower(UPLO))(matrices(a, "eigh", square=True)))


@implements("linalg.eigvalsh")
def eigvalsh(a: Any, UPLO: str = "L") -> Array:
    return Eigh(_is_lower(UPLO), vectors=False)(matrices(a, "eigvalsh", square=True))


def _is_lower(triangle: str) -> bool:
    one_of("UPLO", triangle.upper(), ("L", "U"))
    return triangle.upper() == "L"


@implements("linalg.eig")
def eig(a: Any) -> Any:
    values, vectors = found = linalg.eig(a)
    return EigResult(values.real, vectors.real) if installed.gives_real_eigenvalues() and are_real(a, values) else found


@implements("linalg.eigvals")
def eigvals(a: Any) -> Array:
    values = linalg.eigvals(a)
    return values.real if installed.gives_real_eigenvalues() and are_real(a, values) else values


def are_real(a: Any, values: Any) -> bool:
    """NumPy's dtype depends on the data, so this is a decision, which every call checks."""
    return as_array(a).dtype.kind != "c" and bool(xp.all(values.imag == 0))


@implements("linalg.svd")
def svd(a: Any, full_matrices: Any = True, compute_uv: Any = True, hermitian: Any = False) -> Any:
    if not hermitian:
        return linalg.svd(a, full_matrices=full_matrices) if compute_uv else linalg.svdvals(a)
    if not compute_uv:
        return xp.sort(abs(eigvalsh(a)))[..., ::-1]
    values, u = eigh(a)
    order = xp.argsort(abs(values))[..., ::-1]
    values, u = xp.take_along_axis(values, order), xp.take_along_axis(u, columns(order))
    return SVDResult._make((u, abs(values), adjoint(xp, xp.where(columns(xp.signbit(values)), -u, u))))


@implements("linalg.pinv")
def pinv(a: Any, rcond: Any = None, hermitian: Any = False, *, rtol: Any = MISSING) -> Array:
    if rcond is not None and rtol is not MISSING:
        raise ArgumentError("`rtol` and `rcond` can't be both set.")
    if (a := stack_of(a, "pinv")).dtype.char not in "fdFD" and is_empty(a, (-2, -1)):
        # Some releases of NumPy return before they convert.
        return xp.zeros(a.mT.shape, dtype=np.linalg.pinv(np.empty((0, 0), a.dtype)).dtype)
    a = matrices(a, "pinv")
    if rcond is None:
        rcond = 1e-15 if rtol is MISSING else default_rtol(a) if rtol is None else rtol
    factors = svd(a, full_matrices=False, hermitian=hermitian)
    return pseudo_inverse(hermitian_from(xp, a, lower=True) if hermitian else a, factors, rcond)


@implements("linalg.matrix_rank")
def matrix_rank(A: Any, tol: Any = None, hermitian: Any = False, *, rtol: Any = None) -> Any:
    if tol is not None and rtol is not None:
        raise ArgumentError("`tol` and `rtol` can't be both set.")
    a = array_of(A)
    if a.ndim < 2:
        return as_number(xp.astype(xp.any(a != 0), xp.int64))
    s = svd(a, compute_uv=False, hermitian=hermitian)
    if tol is not None:
        return xp.sum(s > array_of(tol)[..., None], axis=-1)
    reject_empty_like(np.linalg.matrix_rank, a, (a.ndim - 2, a.ndim - 1))
    return rank_from(matrices(a, "matrix_rank"), s, rtol)


@implements("linalg.lstsq")
def lstsq(a: Any, b: Any, rcond: Any = None) -> tuple[Array, ...]:
    a, given = array_of(a), array_of(b)
    b = given[:, None] if given.ndim == 1 else given
    if a.ndim != 2 or b.ndim != 2:
        raise failure(LinAlgError("the arrays must be two-dimensional"), "lstsq", a, given)
    if not holds(a._spec.shape[0] == b._spec.shape[0], trace_for(a, b), "lstsq"):
        raise failure(LinAlgError("Incompatible dimensions"), "lstsq", a, given)
    dtype = inexact_dtype("lstsq", a, b)
    rcond = longer_side(a) * float(np.finfo(FLOAT64).eps) if rcond is None else as_array(rcond, FLOAT64)
    x, residuals, rank, s = LeastSquares()(cast(a, dtype), cast(b, dtype), rcond)
    # There are residuals only if the columns are independent and fewer than the rows.
    m, n = a.shape
    (present,) = nonzero(xp.broadcast_to((rank == n) & (rank < m), residuals.shape))
    residuals = residuals[: present.shape[0]]
    return x[:, 0] if given.ndim == 1 else x, residuals, scalar_if_0d(xp.astype(rank, xp.int32)), s


@implements("linalg.norm")
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Array:
    x = array_of(x)
    if isinstance(axis, list):
        raise DTypeError("'axis' must be None, an integer or a tuple of integers")
    axes = normal_axes(axis, x.ndim)
    if len(axes) not in (1, 2) and not (axis is None and ord is None):
        raise failure(ArgumentError("Improper number of dimensions to norm"), "norm", x)
    if type(ord) in (int, float):
        reject_empty_like(partial(np.linalg.norm, ord=ord, axis=axes), x, axes)
    return norms.norm(x, ord, axes, of_matrices=len(axes) == 2, keepdims=bool(keepdims))


@implements("linalg.matrix_norm")
def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Array:
    return norm(x, ord, (-2, -1), keepdims)


@implements("linalg.vector_norm")
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Array:
    x = array_of(x)
    if type(ord) in (int, float):
        axes = normal_axes(axis, x.ndim)
        reject_empty_like(partial(np.linalg.vector_norm, axis=axes, ord=ord), x, axes)
    return linalg.vector_norm(x, axis=axis, keepdims=keepdims, ord=ord)


@implements("linalg.cond")
def cond(x: Any, p: Any = None) -> Array:
    x = matrices(x, "cond")
    if not holds(product(x._spec.shape[-2:]) >= 1, trace_for(x), "cond"):
        raise failure(LinAlgError("cond is not defined on empty arrays"), "cond", x)
    if p is None or (not isinstance(p, str) and abs(p) == 2):
        s = linalg.svdvals(x)
        ratio = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
    else:
        inverse = TransposedInverse()(matrices(x, "cond", square=True)).mT
        ratio = linalg.matrix_norm(x, ord=p) * linalg.matrix_norm(inverse, ord=p)
        ratio = cast(ratio, np.linalg.cond(np.eye(1, dtype=x.dtype), 1).dtype)  # Complex, in some releases.
    return scalar_if_0d(xp.where(xp.isnan(ratio) & ~xp.any(xp.isnan(x), axis=(-2, -1)), math.inf, ratio))


@implements("linalg.tensorsolve")
def tensorsolve(a: Any, b: Any, axes: Any = None) -> Array:
    a, b = array_of(a), array_of(b)
    if axes is not None:
        moved = normal_axes(tuple(axes), a.ndim)
        a = arranged(a, [*(axis for axis in range(a.ndim) if axis not in moved), *moved])
    shape = a._spec.shape[b.ndim - a.ndim :]
    side = product(shape)
    if not holds(product(a._spec.shape) == side * side, trace_for(a), "tensorsolve"):
        raise failure(LinAlgError("the axes beyond those of b must hold as many elements as b"), "tensorsolve", a, b)
    return reshape(solve(reshape(a, (side, side)), reshape(b, (-1,))), shape)


@implements("linalg.tensorinv")
def tensorinv(a: Any, ind: Any = 2) -> Array:
    a, ind = array_of(a), operator.index(ind)
    if ind <= 0:
        raise ArgumentError(f"Invalid ind argument: it must be positive, not {ind}")
    if is_empty(a):
        raise failure(ShapeError("cannot invert an array with no elements"), "tensorinv", a)
    before, after = a._spec.shape[:ind], a._spec.shape[ind:]
    return reshape(inv(reshape(a, (product(after), product(before)))), after + before)


@implements("linalg.multi_dot")
def multi_dot(arrays: Any, *, out: Any = None) -> Any:
    chain = [array_of(x) for x in arrays]
    if len(chain) < 2:
        raise ArgumentError("Expecting at least two arrays.")
    if len(chain) == 2:
        return dot(chain[0], chain[1], out)
    first, last = chain[0], chain[-1]
    chain[0], chain[-1] = first[None] if first.ndim == 1 else first, last[:, None] if last.ndim == 1 else last
    if any(x.ndim != 2 for x in chain):
        raise failure(LinAlgError("the arrays must be two-dimensional"), "multi_dot", *chain)
    total = deliver(_cheapest_product(chain), out, "multi_dot", "no")
    if first.ndim == 2 and last.ndim == 2:
        return total
    return total[0 if first.ndim == 1 else slice(None), 0 if last.ndim == 1 else slice(None)]


def _cheapest_product(chain: Sequence[Array]) -> Array:
    """In the order with the fewest multiplications at the example sizes. Any order is right, so nothing is guarded."""
    guards = guards_of(*[x._storage.value for x in chain])
    sides = [guards._hint(extent) or 1 for extent in [chain[0]._spec.shape[0], *[x._spec.shape[1] for x in chain]]]
    # For each run of matrices, its least cost and where to cut it.
    best = {(start, start + 1): (0, start) for start in range(len(chain))}
    for length in range(2, len(chain) + 1):
        for start, stop in enumerate(range(length, len(chain) + 1)):
            best[start, stop] = min(
                (best[start, cut][0] + best[cut, stop][0] + sides[start] * sides[cut] * sides[stop], cut)
                for cut in range(start + 1, stop)
            )

    def multiplied(start: int, stop: int) -> Array:
        cut = best[start, stop][1]
        return chain[start] if stop == start + 1 else multiplied(start, cut) @ multiplied(cut, stop)

    return multiplied(0, len(chain))
