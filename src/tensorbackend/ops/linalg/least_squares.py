"""The pseudo-inverse and least squares."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorbackend.errors import ShapeError
from tensorbackend.ops.batching import Stackable
from tensorbackend.ops.linalg.base import (
    adjoint,
    checked,
    columns,
    require_like,
    require_matrices,
    require_system,
    rows,
    shorter_side,
)
from tensorbackend.ops.linalg.degeneracy import reciprocal_unless
from tensorbackend.ops.linalg.resolvents import SingularResolvent
from tensorbackend.ops.linalg.svd import Svd
from tensorbackend.ops.views import Reshape, moved, repeated
from tensorbackend.program.dtypes import BOOL, FLOAT64, INT64, real_of
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import Mapped, Op
from tensorbackend.program.spec import Spec


@dataclass(frozen=True)
class PseudoInverse(Stackable):
    """Takes a matrix, its thin SVD, and which singular values to keep.

    The derivative goes to the matrix alone, and not through the factors, so repeated values do no harm.
    """

    family = "tensorbackend.pseudo_inverse.v1"

    def infer(self, guards: Guards, a: Spec, u: Spec, s: Spec, vh: Spec, is_kept: Spec) -> Spec:
        require_matrices(a)
        (*batch, m, n), k = a.shape, shorter_side(guards, a)
        require_like(guards, u, Spec(a.dtype, (*batch, m, k)))
        require_like(guards, s, Spec(real_of(a.dtype), (*batch, k)))
        require_like(guards, vh, Spec(a.dtype, (*batch, k, n)))
        require_like(guards, is_kept, Spec(BOOL, s.shape))
        return Spec(a.dtype, (*batch, n, m))

    def evaluate(self, xp: Any, a: Any, u: Any, s: Any, vh: Any, is_kept: Any) -> Any:
        return adjoint(xp, vh) @ (rows(reciprocal_unless(xp, ~is_kept, s)) * adjoint(xp, u))

    def vjp(self, xp: Any, cotangent: Any, result: Any, a: Any, *factors: Any) -> tuple[Any, ...]:
        u, s, vh, is_kept = factors
        # First for the kept part of the matrix, whose rank is constant.
        g, p, ph = adjoint(xp, cotangent), result, adjoint(xp, result)
        left, right = (g @ p) @ ph, ph @ (p @ g)
        total = left - a @ (p @ left) + right - (right @ p) @ a - ph @ cotangent @ ph
        # Then for how the dropped part turns the kept vectors. This is zero unless values other than zero were dropped.
        dropped, v = (u * columns(xp.where(is_kept, 0, s))) @ vh, adjoint(xp, vh)
        for_u = dropped @ (adjoint(xp, total) @ xp.where(columns(is_kept), u, 0))
        for_v = adjoint(xp, dropped) @ (total @ xp.where(columns(is_kept), v, 0))
        resolvent = SingularResolvent()
        return total + resolvent.outer(xp, resolvent(a, s, u, v, for_u, for_v), (u, v)), *[None] * len(factors)


@dataclass(frozen=True)
class LeastSquares(Op):
    """Takes one system and `rcond`. Gives the solution, the squared residuals, the rank and the singular values.

    The residuals are zeros where NumPy gives none.
    """

    family = "tensorbackend.least_squares.v1"

    def infer(self, guards: Guards, a: Spec, b: Spec, rcond: Spec) -> tuple[Spec, ...]:
        require_system(guards, a, b)
        require_like(guards, rcond, Spec(FLOAT64))
        if a.ndim != 2:
            raise ShapeError("needs one matrix, not a stack")
        real, count = real_of(a.dtype), b.shape[1]
        return (
            Spec(a.dtype, (a.shape[1], count)),
            Spec(real, [count]),
            Spec(INT64),
            Spec(real, [shorter_side(guards, a)]),
        )

    def evaluate(self, xp: Any, a: Any, b: Any, rcond: Any) -> tuple[Any, ...]:
        return checked(xp.call, least_squares, a, b, rcond=float(rcond))

    def vjp(self, xp: Any, cotangent: Any, result: Any, a: Any, b: Any, rcond: Any) -> tuple[Any, ...]:
        (for_x, for_residuals, _, for_s), (x, _, rank, _) = cotangent, result
        for_a, for_b = xp.zeros_like(a), xp.zeros_like(b)
        u, s, vh = Svd()(a)
        if for_x is not None:
            operands = a, u, s, vh, xp.arange(s.shape[0]) < rank
            inverse = PseudoInverse()(*operands)
            for_a = PseudoInverse().vjp(xp, for_x @ adjoint(xp, b), inverse, *operands)[0]
            for_b = adjoint(xp, inverse) @ for_x
        if for_residuals is not None:
            weighted = 2 * (b - a @ x) * for_residuals
            for_a, for_b = for_a - weighted @ adjoint(xp, x), for_b + weighted
        if for_s is not None:
            for_a = for_a + (u * for_s) @ vh
        return for_a, for_b, None

    def batch(self, xp: Any, mapped: Mapped, a: Any, b: Any, rcond: Any) -> Any:
        if mapped != (False, True, False):
            return NotImplemented
        size, rows, count = b._spec.shape
        x, residuals, rank, s = self(a, Reshape((rows, size * count))(moved(b, 0, 1)), rcond)
        x = moved(Reshape((a._spec.shape[1], size, count))(x), 1, 0)
        return x, Reshape((size, count))(residuals), repeated(rank, size), repeated(s, size)


def pseudo_inverse(xp: Any, a: Any, floor: float) -> Any:
    """Without the singular values up to `floor`."""
    u, s, vh = Svd()(a)
    return PseudoInverse()(a, u, s, vh, s > floor)


def least_squares(a: np.ndarray, b: np.ndarray, *, rcond: float) -> tuple[np.ndarray, ...]:
    x, residuals, rank, s = np.linalg.lstsq(a, b, rcond)
    return x, residuals if residuals.size else np.zeros(b.shape[1], s.dtype), np.asarray(rank, INT64), s
