"""Quicker calls to LAPACK for compiled graphs.

OpenBLAS shares out even small factorisations, which makes them slower, and its workers then spin and take cores from
our kernels. So those run on one thread, and their independent parts on our workers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from tensorbackend.ops import linalg
from tensorbackend.ops.linalg import lapack
from tensorbackend.ops.linalg.resolvents import EigenResolvent, SingularResolvent
from tensorbackend.ops.linalg.solving import lu_factor, lu_inverse
from tensorbackend.ops.linalg.triangular import solve_triangular
from tensorbackend.program.op import Op
from tensorbackend_numpy.gufuncs import direct

# Work is about the number of multiplications in one matrix. Below the least, OpenBLAS stays on one thread by itself.
_LEAST_WORK = 24**3
# Eig is left out, because a change in rounding reorders its values.
_MOST_WORK_ALONE: dict[type[Op], int] = {
    **dict.fromkeys([linalg.Svd, linalg.Eigh, linalg.LeastSquares, linalg.PseudoInverse], 200**3),
    **dict.fromkeys([SingularResolvent, EigenResolvent], 200**3),
    **dict.fromkeys([linalg.Qr, linalg.SolveTriangular, linalg.Solve, linalg.Inverse, linalg.Cholesky], 300**3),
    **dict.fromkeys([linalg.Factor, linalg.TransposedInverse, linalg.Det, linalg.SlogDet], 450**3),
}

_LEAST_SHARED_WORK = 100**3
_BLOCK, _LEAST_COLUMNS = 128, 64


def tuned(
    op: Op,
    evaluate: Callable[..., Any],
    threads: int,
    empty: lapack.Allocate = np.empty,
    share: lapack.Share = lapack.in_turn,
) -> Callable[..., Any]:
    """What to call in place of `evaluate`, which does `op` on NumPy arrays."""
    if (most := _MOST_WORK_ALONE.get(type(op))) is None:
        return evaluate

    def share_if_worthwhile(tasks: Sequence[lapack.Task], work: int) -> None:
        (share if threads > 1 and len(tasks) > 1 and work >= _LEAST_SHARED_WORK else lapack.in_turn)(tasks, work)

    evaluate = direct(op, _pooled(op, evaluate, empty, share_if_worthwhile))

    def call(*operands: np.ndarray) -> Any:
        work = _work(op, *operands)
        if work < _LEAST_WORK or (work > most and threads > 1):
            return evaluate(*operands)
        return _alone()(evaluate, operands)

    return call


def _pooled(op: Op, plain: Callable[..., Any], empty: lapack.Allocate, share: lapack.Share) -> Callable[..., Any]:
    """`plain`, with memory from `empty` and threads from `share` where it is we who call LAPACK."""
    match op:
        case linalg.Qr("reduced"):
            return partial(_qr, plain, empty)
        case linalg.Svd("thin"):
            return partial(_svd, plain, empty)
        case linalg.Factor():
            return partial(lu_factor, empty=empty)
        case linalg.TransposedInverse():
            return lambda a, *factors: lu_inverse(factors[0], factors[1], empty, share).T if factors else plain(a)
        case linalg.SolveTriangular():
            return partial(op.through, partial(solve_triangular, empty=empty, share=share))
    return plain


def _work(op: Op, a: np.ndarray, *others: np.ndarray) -> int:
    m, n = a.shape[-2:]
    if not isinstance(op, linalg.Solve | linalg.SolveTriangular):
        return m * n * min(m, n)
    b, *factors = others
    must_factor = isinstance(op, linalg.Solve) and not factors
    return m * n * (b.shape[-1] + must_factor * n // 3)


@cache
def _alone() -> Callable[[Callable[..., Any], tuple[np.ndarray, ...]], Any]:
    """Makes a call with BLAS held at one thread, counting holders together with the native driver."""
    from tensorbackend_numpy.native.driver import driver
    from tensorbackend_numpy.native.table import address_of
    from tensorbackend_numpy.products.blas import blas

    if (threads := blas().threads) is None:
        return lambda function, operands: function(*operands)
    hold, release, state = driver().hold_blas, driver().release_blas, address_of(threads)

    def call(function: Callable[..., Any], operands: tuple[np.ndarray, ...]) -> Any:
        try:
            hold(state)  # Inside, because Python raises for Ctrl-C just after a call.
            return function(*operands)
        finally:
            release(state)

    return call


def _svd(plain: Callable[..., Any], empty: lapack.Allocate, a: np.ndarray) -> Any:
    """The call to gesdd that NumPy makes for a real matrix."""
    if a.ndim != 2 or a.dtype != np.float64 or not 2**13 <= a.size <= 2**20:
        return plain(a)
    (m, n), k = a.shape, min(a.shape)
    copy, u, s, vh = lapack.copied(a, "F", empty), empty((k, m), a.dtype).T, np.empty(k), empty((n, k), a.dtype).T
    status, integers = np.zeros(1, lapack.integer()), np.empty(8 * k, lapack.integer())

    def gesdd(work: np.ndarray, length: int) -> None:
        lapack.call("gesdd", a.dtype, b"S", m, n, copy, m, s, u, m, vh, k, work, length, integers, status)

    gesdd(wanted := np.empty(1), -1)
    gesdd(work := empty((int(wanted[0]),), a.dtype), len(work))
    return plain(a) if status[0] else (u, s, vh)


def _qr(plain: Callable[..., Any], empty: lapack.Allocate, a: np.ndarray) -> Any:
    """The same reflections as NumPy's geqrf, which applies its last 128 one by one, but all in blocks."""
    if a.ndim != 2 or not _LEAST_COLUMNS <= a.shape[1] < a.shape[0] or a.size < 2**15:
        return plain(a)
    (m, n), dtype = a.shape, np.promote_types(a.dtype, np.float64)
    block = min(n, _BLOCK)
    packed, blocks = lapack.copied(a.astype(dtype, copy=False), "F", empty), empty((n, block), dtype).T
    lapack.call("geqrt", dtype, m, n, block, packed, m, blocks, block, empty((block * n,), dtype), 0)
    r = lapack.copied(packed[:n], "C", empty)
    _clear_below(r)
    if not _is_settled(r, blocks[np.arange(n) % block, np.arange(n)]):
        return plain(a)
    q = empty((m, n), dtype)
    for j in reversed(range(0, n, block)):
        count = min(block, n - j)
        _reflect(packed[j:, j : j + count], blocks[:count, j : j + count], q[j:, j:])
    return q.astype(a.dtype, copy=False), r.astype(a.dtype, copy=False)


def _reflect(v: np.ndarray, t: np.ndarray, q: np.ndarray) -> None:
    """Multiply `q` by `1 - v t v^H`, taking its first rows and columns to be the identity's. Overwrites `v` and `t`."""
    count = len(t)
    top = v[:count]
    _clear_below(top.T)
    np.fill_diagonal(top, 1)
    _clear_below(t)
    minus_t = np.negative(t, out=t)
    if q.shape[1] > count:
        q[:count, count:] = 0
        q[:, count:] += v @ (minus_t @ (v[count:].T.conj() @ q[count:, count:]))
    np.matmul(v, minus_t @ top.T.conj(), out=q[:, :count])
    q[np.diag_indices(count)] += 1


def _clear_below(square: np.ndarray) -> None:
    np.copyto(square, 0, where=np.tri(len(square), k=-1, dtype=bool))


def _is_settled(r: np.ndarray, scales: np.ndarray) -> bool:
    """Whether rounding, which differs from NumPy's, can have chosen no column's direction or sign.

    A reflection's scale is 1 when the column's first element is zero, and 2 when all the others are.
    """
    sizes = np.abs(r)
    return bool(np.all((sizes.diagonal() > 1e-3 * sizes.max(axis=0)) & (np.abs(scales.real - 1.5) < 0.5 - 1e-9)))
