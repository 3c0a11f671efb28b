"""Factorisations that give their choice of pivots. A derivative holds that choice fixed."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from tensorbackend.errors import ArgumentError
from tensorbackend.ops.batching import Stackable, as_more_columns
from tensorbackend.ops.linalg import lapack
from tensorbackend.ops.linalg.base import (
    adjoint,
    columns,
    for_each,
    new_shorter_side,
    or_zeros,
    require_like,
    require_matrices,
    require_square,
    require_system,
    split,
    transposed,
)
from tensorbackend.ops.linalg.degeneracy import WarnDegenerate
from tensorbackend.ops.linalg.qr import Qr
from tensorbackend.ops.linalg.triangular import Lu, SolveTriangular
from tensorbackend.program.dtypes import INT64
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import Mapped
from tensorbackend.program.spec import Spec

# Elimination leaves its finished rows in place, as zeros, until they are this share of all.
_MOST_IDLE = 0.15


@dataclass(frozen=True)
class PackedLu(Stackable):
    """Both factors of `Lu` in one matrix, transposed, and the row, from 0, that each row was swapped with in turn."""

    family = "tensorbackend.packed_lu.v1"
    _vjp_warns = True
    _checks = True  # It gives SciPy's warning for a singular matrix.

    def infer(self, guards: Guards, a: Spec) -> tuple[Spec, Spec]:
        require_matrices(a)
        return transposed(a), Spec(INT64, (*a.shape[:-2], new_shorter_side(guards, a)))

    def evaluate(self, xp: Any, a: Any) -> Any:
        return xp.call(packed_lu, a)

    def vjp(self, xp: Any, cotangent: Any, result: Any, a: Any) -> tuple[Any, ...]:
        factors = Lu()(a)
        k, packed = factors[2].shape[-2], cotangent[0].mT
        for_lower, for_upper = split(xp.tril(packed, k=-1), k, -1)[0], split(xp.triu(packed), k, -2)[0]
        return Lu().vjp(xp, (None, for_lower, for_upper), factors, a)


@dataclass(frozen=True)
class SolvePacked(Stackable):
    """As `Solve`, given the matrix's packed factors and swaps. A zero pivot gives infinities."""

    family = "tensorbackend.solve_packed.v1"
    _checks = True
    adjoint: bool = False

    def infer(self, guards: Guards, packed: Spec, swaps: Spec, b: Spec) -> Spec:
        require_square(guards, packed)
        require_like(guards, swaps, Spec(INT64, packed.shape[:-1]))
        require_system(guards, packed, b)
        return b

    def evaluate(self, xp: Any, packed: Any, swaps: Any, b: Any) -> Any:
        return xp.call(solve_packed, packed, swaps, b, adjoint=self.adjoint)

    def vjp(self, xp: Any, cotangent: Any, result: Any, packed: Any, swaps: Any, b: Any) -> tuple[Any, ...]:
        for_b = SolvePacked(not self.adjoint)(packed, swaps, cotangent)
        # The matrix's cotangent is `-inv(a)^H @ left @ right^H`. In those of its factors the swaps cancel.
        left, right = (b, for_b) if self.adjoint else (cotangent, result)
        halfway = SolveTriangular(lower=False).by_adjoint(xp, packed, left)
        swapped = SolveTriangular(lower=True, unit_diagonal=True).by_adjoint(xp, packed, halfway)
        for_lower, for_upper = swapped @ adjoint(xp, xp.triu(packed) @ right), halfway @ adjoint(xp, right)
        return -(xp.tril(for_lower, k=-1) + xp.triu(for_upper)), None, for_b

    def batch(self, xp: Any, mapped: Mapped, *operands: Any) -> Any:
        if any(mapped[:2]):
            return super().batch(xp, mapped, *operands)
        return as_more_columns(partial(self, *operands[:2]), operands[2])


@dataclass(frozen=True)
class FullPivotLu(Stackable):
    """`rows`, `lower`, `upper` and `columns`, such that `a[rows][:, columns]` is `lower @ upper`.

    Each pivot is an entry of the greatest modulus in all that is left. Once that is zero, so is the rest of `upper`.
    """

    family = "tensorbackend.full_pivot_lu.v1"
    _vjp_warns = True

    def infer(self, guards: Guards, a: Spec) -> tuple[Spec, ...]:
        return *Lu().infer(guards, a), Spec(INT64, (*a.shape[:-2], a.shape[-1]))

    def evaluate(self, xp: Any, a: Any) -> Any:
        return xp.call(full_pivot_lu, a)

    def vjp(self, xp: Any, cotangent: Any, result: Any, a: Any) -> tuple[Any, ...]:
        rows, lower, upper, order = result
        # Any change to a block of zeros picks its own pivots, unless the block is a single entry.
        is_open = (xp.linalg.diagonal(upper) == 0) & (
            (xp.arange(1, upper.shape[-2] + 1) < a.shape[-2]) | (xp.arange(1, upper.shape[-2] + 1) < a.shape[-1])
        )
        is_used = xp.any(xp.triu(or_zeros(xp, cotangent[2], upper)) != 0, axis=-1)
        WarnDegenerate("the LU factors after a zero pivot")(xp.any(is_open & is_used))
        (total,) = Lu().vjp(xp, cotangent[:3], (xp.argsort(rows), lower, upper), a)
        return (_in_order(xp, total, xp.argsort(order)),)


@dataclass(frozen=True)
class PivotedQr(Stackable):
    """What `Qr` gives for `a[:, order]`, and then `order`, which always takes the longest column that is left."""

    family = "tensorbackend.pivoted_qr.v1"
    _vjp_warns = True
    mode: Literal["reduced", "complete", "r"] = "reduced"

    def infer(self, guards: Guards, a: Spec) -> tuple[Spec, ...]:
        factors = Qr(self.mode).infer(guards, a)
        return *(factors if isinstance(factors, tuple) else [factors]), Spec(INT64, (*a.shape[:-2], a.shape[-1]))

    def evaluate(self, xp: Any, a: Any) -> Any:
        return xp.call(pivoted_qr, a, mode=self.mode)

    def vjp(self, xp: Any, cotangent: Any, result: Any, a: Any) -> tuple[Any, ...]:
        if self.mode == "r":
            return PivotedQr().vjp(xp, (None, *cotangent), PivotedQr()(a), a)
        (total,) = Qr(self.mode).vjp(xp, cotangent[:2], result[:2], _in_order(xp, a, result[2]))
        return (_in_order(xp, total, xp.argsort(result[2])),)


def _in_order(xp: Any, a: Any, order: Any) -> Any:
    return xp.take_along_axis(a, xp.broadcast_to(columns(order), a.shape), axis=-1)


def packed_lu(a: np.ndarray) -> Any:
    def one(a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        packed, swaps, zero = lapack.scipys("getrf", a.dtype)(a)
        if zero:
            from scipy.linalg import LinAlgWarning

            warnings.warn(f"Diagonal number {zero} is exactly zero. Singular matrix.", LinAlgWarning, stacklevel=2)
        return packed.T, swaps.astype(INT64)

    return for_each(one, [(a.shape[:-3:-1], a.dtype), ((min(a.shape[-2:]),), INT64)], a)


def require_swaps(swaps: Any) -> None:
    """LAPACK would follow them out of the matrix."""
    if swaps.size and swaps.view(np.uint64).max() >= swaps.shape[-1]:
        raise ArgumentError("a pivot of the LU factorisation is not a row of the matrix", phase="run")


def solve_packed(packed: np.ndarray, swaps: np.ndarray, b: np.ndarray, *, adjoint: bool) -> Any:
    def one(packed: np.ndarray, swaps: np.ndarray, b: np.ndarray) -> Any:
        return lapack.scipys("getrs", b.dtype)(packed, np.array(swaps, np.int32), b, trans=2 * adjoint)[0]

    require_swaps(swaps)
    return for_each(one, [(b.shape[-2:], b.dtype)], packed, swaps, b)


def pivoted_qr(a: np.ndarray, *, mode: str) -> Any:
    *batch, m, n = a.shape
    k = m if mode == "complete" else min(m, n)
    if not a.size:
        q, order = np.zeros((*batch, m, k), a.dtype) + np.eye(m, k, dtype=a.dtype), _unmoved(batch, n)
        return (q, np.zeros((*batch, k, n), a.dtype), order)[mode == "r" :]

    def one(a: np.ndarray) -> tuple[np.ndarray, ...]:
        # "raw" is the mode that neither forms `q` nor pads `r`.
        name = {"reduced": "economic", "complete": "full", "r": "raw"}[mode]
        q, r, order = lapack.for_one_matrix("qr")(a, mode=name, pivoting=True, check_finite=False)
        return (q, r, order.astype(INT64))[mode == "r" :]

    return for_each(one, [((m, k), a.dtype), ((k, n), a.dtype), ((n,), INT64)][mode == "r" :], a)


def _unmoved(batch: list[int], count: int) -> np.ndarray:
    return np.zeros((*batch, count), INT64) + np.arange(count)


def full_pivot_lu(a: np.ndarray) -> Any:
    *batch, m, n = a.shape
    k = min(m, n)
    results = [((m,), INT64), ((m, k), a.dtype), ((k, n), a.dtype), ((n,), INT64)]
    with np.errstate(all="ignore"):
        rows, lower, upper, order = for_each(_eliminate, results, a)
    return (rows, lower, upper, order) if a.size else (_unmoved(batch, m), lower, upper, _unmoved(batch, n))


def _eliminate(a: np.ndarray) -> tuple[np.ndarray, ...]:
    """LAPACK's `getc2` takes only square matrices, and alters small pivots.

    What is left of the matrix is kept in one piece of memory, so that a step is one search and one update by BLAS.
    """
    from scipy.linalg import blas

    (m, n), k, is_real = a.shape, min(a.shape), a.dtype.kind == "f"
    update = blas.get_blas_funcs("ger" if is_real else "geru", dtype=a.dtype)
    largest = (blas.isamax if a.dtype == np.float32 else blas.idamax) if is_real else lambda x: np.abs(x).argmax()
    # Here rows are swapped and columns stay. The factors are filled in by the original places, and ordered at the end.
    rest, rows, kept, taken = np.array(a, order="C"), np.arange(m), np.arange(n), []
    lower, upper, is_free = np.zeros((k, m), a.dtype), np.zeros((k, n), a.dtype), np.ones(n, bool)
    for step in range(k):
        if len(kept) - (n - step) > _MOST_IDLE * len(kept) + 8:
            rest, kept = rest.compress(is_free[kept], axis=1), kept[is_free[kept]]
        i, j = divmod(int(largest(rest.reshape(-1))), len(kept))
        row = rest[i].copy()
        if row[j] == 0 or not is_free[kept[j]]:  # The second takes a NaN.
            break
        rest[i], rows[step], rows[step + i] = rest[0], rows[step + i], rows[step]
        rest = rest[1:]
        upper[step][kept], is_free[kept[j]] = row, False
        taken.append(kept[j])
        if len(rest):
            lower[step][rows[step + 1 :]] = multipliers = rest[:, j] / row[j]
            update(-1, row, multipliers, a=rest.T, overwrite_a=True)
            rest[:, j] = 0
    order = np.concatenate([np.array(taken, INT64), np.flatnonzero(is_free)])
    lower = lower.take(rows, axis=1).T
    np.fill_diagonal(lower, 1)
    return rows, lower, upper.take(order, axis=1), order
