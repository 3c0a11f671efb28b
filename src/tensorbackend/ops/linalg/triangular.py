"""Triangular systems, and the factorisations into triangles."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tensorbackend.ops.batching import Stackable, as_more_columns, as_more_rows
from tensorbackend.ops.linalg import entries, lapack
from tensorbackend.ops.linalg.base import (
    adjoint,
    checked,
    new_shorter_side,
    on_diagonal,
    onto_triangle,
    or_zeros,
    require_matrices,
    require_square,
    require_system,
    split_alike,
)
from tensorbackend.ops.linalg.degeneracy import WarnDegenerate
from tensorbackend.ops.linalg.entries import Matrix, WrittenOut
from tensorbackend.ops.views import stacked
from tensorbackend.program.dtypes import INT64
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import Mapped
from tensorbackend.program.spec import Spec

# Each task copies the triangle, which takes this many right-hand sides to repay.
_LEAST_COLUMNS = 96


@dataclass(frozen=True)
class SolveTriangular(WrittenOut):
    """The inverse of one triangle of `a`, times `b`, from the left or the right. A zero pivot gives infinities."""

    family = "tensorbackend.solve_triangular.v1"
    lower: bool
    unit_diagonal: bool = False
    from_right: bool = False

    def infer(self, guards: Guards, a: Spec, b: Spec) -> Spec:
        require_square(guards, a)
        require_system(guards, a, Spec(b.dtype, (*b.shape[:-2], *b.shape[:-3:-1])) if self.from_right else b)
        return b

    def evaluate(self, xp: Any, a: Any, b: Any) -> Any:
        return self.through(partial(xp.call, solve_triangular), a, b)

    def through(self, routine: Callable[..., Any], a: Any, b: Any) -> Any:
        """The result, given a routine like `solve_triangular`."""
        if self.from_right:
            return routine(a.mT, b.mT, lower=not self.lower, unit_diagonal=self.unit_diagonal).mT
        return routine(a, b, lower=self.lower, unit_diagonal=self.unit_diagonal)

    def entries(self, a: Matrix, b: Matrix) -> Sequence[Any]:  # type: ignore[override]
        turned = entries.transposed if self.from_right else list
        lower = self.lower != self.from_right
        return [turned(entries.substituted(turned(a), turned(b), lower=lower, unit_diagonal=self.unit_diagonal))]

    def vjp(self, xp: Any, cotangent: Any, result: Any, a: Any, b: Any) -> tuple[Any, ...]:
        for_b = self.by_adjoint(xp, a, cotangent)
        for_a = -(adjoint(xp, result) @ for_b if self.from_right else for_b @ adjoint(xp, result))
        skipped = int(self.unit_diagonal)
        return xp.tril(for_a, k=-skipped) if self.lower else xp.triu(for_a, k=skipped), for_b

    def batch(self, xp: Any, mapped: Mapped, a: Any, b: Any) -> Any:
        if mapped[0]:
            return self(*stacked(mapped, (a, b)))
        return (as_more_rows if self.from_right else as_more_columns)(partial(self, a), b)

    def by_adjoint(self, xp: Any, a: Any, b: Any) -> Any:
        """The same, with the adjoint of the triangle."""
        return replace(self, lower=not self.lower)(adjoint(xp, a), b)


@dataclass(frozen=True)
class Cholesky(WrittenOut):
    """Reads only the triangle that it gives."""

    family = "tensorbackend.cholesky.v1"
    failure = "Matrix is not positive definite"
    _checks = True
    lower: bool = True

    def infer(self, guards: Guards, a: Spec) -> Spec:
        require_square(guards, a)
        return a

    def evaluate(self, xp: Any, a: Any) -> Any:
        # The standard does not say which triangle `upper` reads, and libraries differ.
        return checked(xp.linalg.cholesky, a) if self.lower else checked(xp.call, cholesky_upper, a)

    def entries(self, a: Matrix) -> Sequence[Any]:  # type: ignore[override]
        factor, exists = entries.cholesky(a if self.lower else entries.transposed(a))
        return factor if self.lower else entries.transposed(factor), exists

    def vjp(self, xp: Any, cotangent: Any, result: Any, a: Any) -> tuple[Any, ...]:
        if not self.lower:
            cotangent, result = adjoint(xp, cotangent), adjoint(xp, result)
        inner = adjoint(xp, result) @ xp.tril(cotangent)
        inner = xp.where(on_diagonal(xp, inner), inner / 2, xp.tril(inner))
        solve = SolveTriangular(lower=True)
        half = solve.by_adjoint(xp, result, inner)
        return (onto_triangle(xp, solve.by_adjoint(xp, result, adjoint(xp, half)), lower=self.lower),)


@dataclass(frozen=True)
class Lu(Stackable):
    """`places`, `lower` and `upper`, such that `a` is `lower[places] @ upper`."""

    family = "tensorbackend.lu.v1"
    _vjp_warns = True

    def infer(self, guards: Guards, a: Spec) -> tuple[Spec, ...]:
        require_matrices(a)
        *batch, m, n = a.shape
        k = new_shorter_side(guards, a)
        return Spec(INT64, (*batch, m)), Spec(a.dtype, (*batch, m, k)), Spec(a.dtype, (*batch, k, n))

    def evaluate(self, xp: Any, a: Any) -> tuple[Any, ...]:
        return xp.call(lu, a)

    def vjp(self, xp: Any, cotangent: Any, result: Any, a: Any) -> tuple[Any, ...]:
        places, lower, upper = result
        k = upper.shape[-2]
        (lower, below), (for_lower, for_below) = split_alike([lower, or_zeros(xp, cotangent[1], lower)], k, -2)
        (upper, beside), (for_upper, for_beside) = split_alike([upper, or_zeros(xp, cotangent[2], upper)], k, -1)
        by_lower = SolveTriangular(lower=True, unit_diagonal=True)
        # What lies below or beside the leading square is solved from that square's factors.
        if below is not None:
            for_below = _over_pivots(xp, upper, for_below)
            for_upper = for_upper - adjoint(xp, below) @ for_below
        if beside is not None:
            for_beside = by_lower.by_adjoint(xp, lower, for_beside)
            for_lower = for_lower - for_beside @ adjoint(xp, beside)
        inner = xp.tril(adjoint(xp, lower) @ for_lower - xp.triu(for_upper) @ adjoint(xp, upper), k=-1)
        inner = xp.triu(for_upper) + _over_pivots(xp, upper, inner)
        total = xp.zeros_like(a)
        total[..., :k, :k] = by_lower.by_adjoint(xp, lower, inner)
        if below is not None:
            total[..., k:, :k] = for_below
        if beside is not None:
            total[..., :k, k:] = for_beside
        return (xp.take_along_axis(total, xp.broadcast_to(places[..., None], a.shape), axis=-2),)


def _over_pivots(xp: Any, upper: Any, x: Any) -> Any:
    """`x` times the inverse of the adjoint of `upper`. A zero pivot does no harm if it divides only zeros."""
    is_zero = on_diagonal(xp, upper) & (upper == 0)
    quotient = SolveTriangular(lower=False, from_right=True).by_adjoint(xp, xp.where(is_zero, 1, upper), x)
    is_divided = xp.any(is_zero, axis=-2, keepdims=True) & (quotient != 0)
    WarnDegenerate("the LU factors after a zero pivot")(xp.any(is_divided))
    return quotient


def cholesky_upper(a: np.ndarray) -> np.ndarray:
    return np.linalg.cholesky(a, upper=True)


def lu(a: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    from scipy import linalg

    places, lower, upper = linalg.lu(a, p_indices=True, check_finite=False)
    if not a.size:
        places = np.broadcast_to(np.arange(a.shape[-2]), a.shape[:-1])
    return places.astype(INT64), lower, upper


def solve_triangular(
    a: np.ndarray,
    b: np.ndarray,
    *,
    lower: bool,
    unit_diagonal: bool,
    empty: lapack.Allocate = np.empty,
    share: lapack.Share = lapack.in_turn,
) -> np.ndarray:
    # Either order in memory will do, and a derivative often hands over a transposed view.
    x = lapack.copied(b, "F" if b.ndim == 2 and b.flags.f_contiguous else "C", empty)
    count = math.prod(a.shape[:-2])
    if count > x.shape[-2] and x.size < 1024 * count:
        _substitute(a, x, lower, unit_diagonal)
    elif x.size:
        for index in np.ndindex(a.shape[:-2]):
            _solve_in_place(a[index], x[index], lower, unit_diagonal, share)
    return x


def _substitute(a: np.ndarray, x: np.ndarray, lower: bool, unit_diagonal: bool) -> None:
    """A row at a time for the whole stack, which for many small systems beats a call for each."""
    if not lower:
        a, x = a[..., ::-1, ::-1], x[..., ::-1, :]
    with np.errstate(all="ignore"):
        for i in range(a.shape[-1]):
            x[..., i, :] -= np.einsum("...j,...jk->...k", a[..., i, :i], x[..., :i, :])
            if not unit_diagonal:
                x[..., i, :] /= a[..., i, i, None]


def _solve_in_place(a: np.ndarray, x: np.ndarray, lower: bool, unit_diagonal: bool, share: lapack.Share) -> None:
    # To Fortran, a matrix in C order is its own transpose.
    flips_a, flips_x = not a.flags.f_contiguous, not x.flags.f_contiguous
    a, one = lapack.fortran(a.T if flips_a else a), np.ones(1, x.dtype)
    side, triangle = b"R" if flips_x else b"L", b"L" if lower != flips_a else b"U"
    how, diagonal = b"T" if flips_a != flips_x else b"N", b"U" if unit_diagonal else b"N"
    (n, count), tasks = x.shape, []
    for band in lapack.bands(count, _LEAST_COLUMNS):
        part, stride = (x[:, band].T, count) if flips_x else (x[:, band], n)
        tasks.append([("trsm", x.dtype, side, triangle, how, diagonal, *part.shape, one, a, n, part, stride)])
    share(tasks, n * n * count // 2)
