"""Square linear systems and inverses.

Some ops take `*factors`: nothing, or what `Factor` gave for the same matrix. Equal nodes are merged, so solutions,
determinants and all their derivatives then share one factorisation. The derivative goes to the matrix alone, and
a batch of matrices does without them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorbackend.errors import LinAlgError, ShapeError
from tensorbackend.ops.batching import as_more_columns
from tensorbackend.ops.linalg import entries, lapack
from tensorbackend.ops.linalg.base import adjoint, checked, require_like, require_square, require_system
from tensorbackend.ops.linalg.entries import Matrix, WrittenOut
from tensorbackend.ops.views import stacked
from tensorbackend.program.dtypes import INT64
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import Mapped, Op
from tensorbackend.program.spec import Spec

_LEAST_COLUMNS = 48
_SINGULAR = "Singular matrix"


@dataclass(frozen=True)
class Factor(Op):
    """One matrix's LU factors, packed and transposed, and the row, from 0, that each row was swapped with in turn."""

    family = "tensorbackend.factor.v1"

    def infer(self, guards: Guards, a: Spec) -> tuple[Spec, Spec]:
        require_square(guards, a)
        if a.ndim != 2:
            raise ShapeError("needs one matrix, not a stack")
        return a, Spec(INT64, a.shape[:1])

    def evaluate(self, xp: Any, a: Any) -> tuple[Any, Any]:
        return xp.call(lu_factor, a)

    def vjp(self, xp: Any, cotangent: Any, result: Any, a: Any) -> tuple[Any, ...]:
        return (None,)


@dataclass(frozen=True)
class Solve(WrittenOut):
    """The `x` for which `a @ x`, or the adjoint of `a` times `x`, is `b`."""

    family = "tensorbackend.solve.v1"
    failure = _SINGULAR
    _checks = True
    adjoint: bool = False

    def infer(self, guards: Guards, a: Spec, b: Spec, *factors: Spec) -> Spec:
        require_factors(guards, a, factors)
        require_system(guards, a, b)
        return b

    def evaluate(self, xp: Any, a: Any, b: Any, *factors: Any) -> Any:
        if factors:
            return xp.call(lu_solve, *factors, b, adjoint=self.adjoint)
        return checked(xp.linalg.solve, adjoint(xp, a) if self.adjoint else a, b)

    def entries(self, a: Matrix, b: Matrix) -> Sequence[Any]:  # type: ignore[override]
        return entries.solved(entries.adjoint(a) if self.adjoint else a, b)

    def vjp(self, xp: Any, cotangent: Any, result: Any, a: Any, b: Any, *factors: Any) -> tuple[Any, ...]:
        for_b = Solve(not self.adjoint)(a, cotangent, *factors)
        left, right = (result, for_b) if self.adjoint else (for_b, result)
        return -left @ adjoint(xp, right), for_b, *[None] * len(factors)

    def batch(self, xp: Any, mapped: Mapped, a: Any, b: Any, *factors: Any) -> Any:
        if mapped[0] or any(mapped[2:]):
            return self(*stacked(mapped, (a, b, *factors))[:2])
        return as_more_columns(lambda columns: self(a, columns, *factors), b)


@dataclass(frozen=True)
class Inverse(WrittenOut):
    family = "tensorbackend.inverse.v1"
    failure = _SINGULAR
    _checks = True

    def infer(self, guards: Guards, a: Spec) -> Spec:
        require_square(guards, a)
        return a

    def evaluate(self, xp: Any, a: Any) -> Any:
        return checked(xp.linalg.inv, a)

    def entries(self, a: Matrix) -> Sequence[Any]:  # type: ignore[override]
        return entries.solved(a, entries.identity(a))

    def vjp(self, xp: Any, cotangent: Any, result: Any, a: Any) -> tuple[Any, ...]:
        return (_through_inverse(xp, cotangent, result),)


@dataclass(frozen=True)
class TransposedInverse(WrittenOut):
    """The transpose of the inverse, as gradients need it, and NaNs for a singular matrix."""

    family = "tensorbackend.transposed_inverse.v1"

    def infer(self, guards: Guards, a: Spec, *factors: Spec) -> Spec:
        require_factors(guards, a, factors)
        return a

    def evaluate(self, xp: Any, a: Any, *factors: Any) -> Any:
        return xp.call(lu_inverse, *factors).mT if factors else inverse_or_nan(xp, a.mT)

    def entries(self, a: Matrix) -> Sequence[Any]:  # type: ignore[override]
        inverse, exists = entries.solved(entries.transposed(a), entries.identity(a))
        return [[[entries.choose(exists, x, entries.number(np.nan, x)) for x in row] for row in inverse]]

    def vjp(self, xp: Any, cotangent: Any, result: Any, a: Any, *factors: Any) -> tuple[Any, ...]:
        # A NaN that was dropped must add nothing.
        is_used = xp.any(cotangent != 0, axis=(-2, -1), keepdims=True)
        result = xp.where(xp.isnan(result) & ~is_used, 0, result)
        return _through_inverse(xp, cotangent, result).mT, *[None] * len(factors)

    def batch(self, xp: Any, mapped: Mapped, a: Any, *factors: Any) -> Any:
        return self(stacked(mapped, (a, *factors))[0])


def _through_inverse(xp: Any, cotangent: Any, inverse: Any) -> Any:
    inverse = adjoint(xp, inverse)
    return -(inverse @ cotangent @ inverse)


def require_factors(guards: Guards, a: Spec, factors: tuple[Spec, ...]) -> None:
    require_square(guards, a)
    if len(factors) not in (0, 2):
        raise ShapeError("needs both results of factor, or neither")
    for given, wanted in zip(factors, Factor().infer(guards, a) if factors else (), strict=True):
        require_like(guards, given, wanted)


def inverse_or_nan(xp: Any, a: Any) -> Any:
    try:
        return xp.linalg.inv(a)
    except np.linalg.LinAlgError:
        is_singular = xp.asarray(xp.linalg.slogdet(a)[0] == 0)[..., None, None]
        identity = xp.eye(a.shape[-1], dtype=a.dtype, device=xp.device)
        return xp.where(is_singular, identity * np.nan, checked(xp.linalg.inv, xp.where(is_singular, identity, a)))


def lu_factor(a: np.ndarray, empty: lapack.Allocate = np.empty) -> tuple[np.ndarray, np.ndarray]:
    n = len(a)
    packed, swaps = lapack.copied(a, "F", empty), np.empty(n, lapack.integer())
    if n:
        lapack.call("getrf", a.dtype, n, n, packed, n, swaps, 0)
    return packed.T, swaps.astype(INT64) - 1


def lu_solve(packed: np.ndarray, swaps: np.ndarray, b: np.ndarray, *, adjoint: bool) -> np.ndarray:
    if not packed.diagonal().all():
        raise LinAlgError(_SINGULAR, phase="run")
    x = np.array(b, order="F")
    if x.size:
        n, count = x.shape
        how = b"C" if adjoint else b"N"
        lapack.call("getrs", x.dtype, how, n, count, lapack.fortran(packed.T), n, _pivots(swaps), x, n, 0)
    return np.ascontiguousarray(x)


def lu_inverse(
    packed: np.ndarray, swaps: np.ndarray, empty: lapack.Allocate = np.empty, share: lapack.Share = lapack.in_turn
) -> np.ndarray:
    if not (n := len(packed)) or not packed.diagonal().all():
        return np.full_like(packed, np.nan)
    if n >= 4 * _LEAST_COLUMNS:
        return _inverse_in_bands(lapack.fortran(packed.T), swaps, empty, share)
    inverse, work = lapack.copied(packed.T, "F", empty), empty((64 * n,), packed.dtype)
    lapack.call("getri", packed.dtype, n, inverse, n, _pivots(swaps), work, len(work), 0)
    return inverse


def _inverse_in_bands(
    factors: np.ndarray, swaps: np.ndarray, empty: lapack.Allocate, share: lapack.Share
) -> np.ndarray:
    """Solves for the columns of the identity, as NumPy does, but leaves out the zeros above each band of them."""
    n, dtype, one = len(factors), factors.dtype, np.ones(1, factors.dtype)
    x, tasks = empty((n, n), dtype).T, []
    x[...] = 0
    np.fill_diagonal(x, 1)
    for band in lapack.bands(n, _LEAST_COLUMNS):
        j, count = band.start, band.stop - band.start
        forward = "trsm", dtype, b"L", b"L", b"N", b"U", n - j, count, one, factors[j:, j:], n, x[j:, band], n
        tasks.append([forward, ("trsm", dtype, b"L", b"U", b"N", b"N", n, count, one, factors, n, x[:, band], n)])
    share(tasks, 2 * n**3 // 3)
    rows = list(range(n))
    for row, other in enumerate((_pivots(swaps) - 1).tolist()):
        rows[row], rows[other] = rows[other], rows[row]
    inverse = empty((n, n), dtype)
    inverse[rows] = x.T
    return inverse.T


def _pivots(swaps: np.ndarray) -> np.ndarray:
    # LAPACK trusts them, and a program that was loaded from a file can pass anything.
    return (swaps.clip(0, len(swaps) - 1) + 1).astype(lapack.integer())
