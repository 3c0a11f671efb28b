"""The QR factorisation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorbackend.errors import ArgumentError
from tensorbackend.ops.batching import Stackable
from tensorbackend.ops.linalg.base import (
    adjoint,
    columns,
    epsilon,
    hermitian_from,
    new_shorter_side,
    on_diagonal,
    or_zeros,
    require_matrices,
    rows,
    split,
    split_alike,
)
from tensorbackend.ops.linalg.degeneracy import NOISE, WarnDegenerate
from tensorbackend.ops.linalg.least_squares import pseudo_inverse
from tensorbackend.ops.linalg.triangular import SolveTriangular
from tensorbackend.program.guards import Guards
from tensorbackend.program.spec import Spec


@dataclass(frozen=True)
class Qr(Stackable):
    """`q` and `r` if `mode` is "reduced" or "complete", and the reduced `r` alone if it is "r"."""

    family = "tensorbackend.qr.v1"
    _vjp_warns = True
    mode: str = "reduced"

    def infer(self, guards: Guards, a: Spec) -> Spec | tuple[Spec, Spec]:
        require_matrices(a)
        if self.mode not in ("reduced", "complete", "r"):
            raise ArgumentError(f"Unrecognized mode {self.mode!r}")
        *batch, m, n = a.shape
        k = m if self.mode == "complete" else new_shorter_side(guards, a)
        r = Spec(a.dtype, (*batch, k, n))
        return r if self.mode == "r" else (Spec(a.dtype, (*batch, m, k)), r)

    def evaluate(self, xp: Any, a: Any) -> Any:
        return xp.call(qr_triangle, a) if self.mode == "r" else tuple(xp.linalg.qr(a, mode=self.mode))

    def vjp(self, xp: Any, cotangent: Any, result: Any, a: Any) -> tuple[Any, ...]:
        if self.mode == "r":
            cotangent, result = (None, cotangent), Qr()(a)
        (for_q, for_r), (q, r) = cotangent, result
        for_r = None if for_r is None else xp.triu(for_r)
        if self.mode == "complete":
            k = xp.linalg.diagonal(r).shape[-1]
            q, for_q = (split(q, k, -1)[0], None) if for_q is None else _leading(xp, q, for_q, k)
            r, for_r = split(r, k, -2)[0], None if for_r is None else split(for_r, k, -2)[0]
        k = q.shape[-1]
        (r, _), (_, beside), *parts = split_alike([r, a] if for_r is None else [r, a, for_r], k, -1)
        if beside is None:
            return (_through_tall(xp, q, r, for_q, for_r),)
        if for_r is None:
            return (xp.concat([_through_tall(xp, q, r, for_q, None), xp.zeros_like(beside)], axis=-1),)
        # The columns of a wide matrix beyond its leading square are merely multiplied by the adjoint of `q`.
        for_r, for_beside = parts[0]
        for_q = or_zeros(xp, for_q, q) + beside @ adjoint(xp, for_beside)
        return (xp.concat([_through_tall(xp, q, r, for_q, for_r), q @ for_beside], axis=-1),)


def _through_tall(xp: Any, q: Any, r: Any, for_q: Any, for_r: Any) -> Any:
    """The cotangent of a matrix whose `r` is square."""
    turn, is_used = 0, False
    if for_r is not None:
        # `q @ for_r` is kept out of the division by `r`. It holds for dependent columns too.
        inner = r @ adjoint(xp, for_r)
        turn, is_used = hermitian_from(xp, inner, lower=True) - adjoint(xp, inner), xp.any(for_r != 0, axis=-1)
    if for_q is not None:
        turn = turn - hermitian_from(xp, adjoint(xp, for_q) @ q, lower=True)
        is_used = is_used | xp.any(for_q != 0, axis=-2)
    pivots = xp.linalg.diagonal(r)
    is_independent = xp.all(NOISE * epsilon(xp, r) * xp.abs(r) < columns(xp.abs(pivots)), axis=-2)
    # Each column of `q` is built on those before it.
    WarnDegenerate("the QR factors of dependent columns")(xp.any(xp.triu(rows(~is_independent) & columns(is_used))))
    total = q @ turn if for_q is None else q @ turn + for_q
    r = xp.where(on_diagonal(xp, r) & (r == 0), 1, r)
    total = SolveTriangular(lower=False, from_right=True).by_adjoint(xp, r, total)
    return total if for_r is None else total + q @ for_r


def _leading(xp: Any, q: Any, for_q: Any, k: Any) -> tuple[Any, Any]:
    """The first `k` columns and their cotangent, which takes in how the others follow from them."""
    (q, others), (for_q, for_others) = split_alike([q, for_q], k, -1)
    if others is None:
        return q, for_q
    # The whole is a product of `k` reflections, so less the identity it has rank `k`: its lower rows are
    # `slope` times its upper rows. That fixes how the other columns turn among themselves.
    top, bottom = split(q, k, -2)
    slope = bottom @ pseudo_inverse(xp, xp.where(on_diagonal(xp, top), top - 1, top), NOISE * epsilon(xp, q))
    turn = others @ (adjoint(xp, others) @ (for_others @ slope) - adjoint(xp, for_others) @ (others @ slope))
    back = adjoint(xp, others @ slope) @ turn
    return q, for_q - others @ (adjoint(xp, for_others) @ q) + turn - q @ back / 2


def qr_triangle(a: np.ndarray) -> Any:
    return np.linalg.qr(a, mode="r")
