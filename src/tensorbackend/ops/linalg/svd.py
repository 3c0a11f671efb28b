"""The singular value decomposition."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorbackend.errors import ArgumentError, LinAlgError
from tensorbackend.ops.batching import Stackable
from tensorbackend.ops.linalg.base import (
    adjoint,
    checked,
    column_products,
    columns,
    is_complex,
    new_shorter_side,
    or_zeros,
    require_like,
    require_matrices,
    rows,
    split,
    split_alike,
)
from tensorbackend.ops.linalg.degeneracy import UsesDegenerate, WarnDegenerate, reciprocal_unless
from tensorbackend.ops.linalg.resolvents import SingularResolvent, in_row, with_phases
from tensorbackend.program.dtypes import real_of
from tensorbackend.program.guards import Guards
from tensorbackend.program.spec import Spec

_WARNING = WarnDegenerate("the vectors of repeated or zero singular values")


@dataclass(frozen=True)
class Svd(Stackable):
    """`u`, `s` and `vh` if `mode` is "thin" or "full", and `s` alone if it is "values"."""

    family = "tensorbackend.svd.v1"
    _vjp_warns = True
    mode: str = "thin"

    def infer(self, guards: Guards, a: Spec) -> Spec | tuple[Spec, ...]:
        require_matrices(a)
        if self.mode not in ("thin", "full", "values"):
            raise ArgumentError(f"knows no mode {self.mode!r}")
        *batch, m, n = a.shape
        k = new_shorter_side(guards, a)
        s = Spec(real_of(a.dtype), (*batch, k))
        if self.mode == "values":
            return s
        left, right = (m, n) if self.mode == "full" else (k, k)
        return Spec(a.dtype, (*batch, m, left)), s, Spec(a.dtype, (*batch, right, n))

    def evaluate(self, xp: Any, a: Any) -> Any:
        try:
            if self.mode == "values":
                return xp.linalg.svdvals(a)
            return tuple(xp.linalg.svd(a, full_matrices=self.mode == "full"))
        except np.linalg.LinAlgError:
            return checked(xp.call, svd_by_qr_iteration, a, mode=self.mode)

    def vjp(self, xp: Any, cotangent: Any, result: Any, a: Any) -> tuple[Any, ...]:
        if self.mode == "values":
            cotangent, result = (None, cotangent, None), Svd()(a)
        (for_u, for_s, for_vh), (u, s, vh) = cotangent, result
        k = s.shape[-1]
        if for_u is None and for_vh is None:
            return ((split(u, k, -1)[0] * columns(for_s)) @ split(vh, k, -2)[0],)
        u, for_u = _leading(xp, u, or_zeros(xp, for_u, u), k)
        v, for_v = _leading(xp, adjoint(xp, vh), adjoint(xp, or_zeros(xp, for_vh, vh)), k)
        _WARNING(UsesDegenerate(zeros_too=True)(s, or_zeros(xp, for_s, s), for_u, for_v))
        left, right = SingularResolvent()(a, s, u, v, *_turning(xp, u, v, for_u, for_v))
        if for_s is not None:
            left = left + u * columns(for_s)
        return (SingularResolvent().outer(xp, (left, right), (u, v)),)


@dataclass(frozen=True)
class BroadenedSvd(Stackable):
    """The thin `Svd`. It also takes a broadening for each matrix: its derivative has `d / (d * d + that)` for `1 / d`.

    Each `d` is a singular value, or the sum or the difference of two.
    """

    family = "tensorbackend.broadened_svd.v1"

    def infer(self, guards: Guards, a: Spec, broadening: Spec) -> Any:
        results = Svd().infer(guards, a)
        require_like(guards, broadening, Spec(real_of(a.dtype), a.shape[:-2]))
        return results

    def evaluate(self, xp: Any, a: Any, broadening: Any) -> Any:
        return Svd().evaluate(xp, a)

    def vjp(self, xp: Any, cotangent: Any, result: Any, a: Any, broadening: Any) -> tuple[Any, ...]:
        (for_u, for_s, for_vh), (u, s, vh) = cotangent, result
        if for_u is None and for_vh is None:
            return (u * columns(for_s)) @ vh, None

        def over(d: Any) -> Any:
            square = d * d + broadening[..., None, None]
            return d * reciprocal_unless(xp, square == 0, square)

        v = adjoint(xp, vh)
        for_u, for_v = _turning(xp, u, v, or_zeros(xp, for_u, u), adjoint(xp, or_zeros(xp, for_vh, vh)))
        in_u, in_v, scale = adjoint(xp, u) @ for_u, vh @ for_v, over(columns(s))
        even = (in_u + in_v) * over(columns(s) - rows(s)) / 2
        odd = (in_u - in_v) * over(columns(s) + rows(s)) / 2
        left = u @ (even + odd - in_u * scale) + for_u * scale + u * columns(or_zeros(xp, for_s, s))
        right = v @ (even - odd - in_v * scale) + for_v * scale
        return SingularResolvent().outer(xp, (left, right), (u, v)), None


def _turning(xp: Any, u: Any, v: Any, for_u: Any, for_v: Any) -> tuple[Any, ...]:
    """The cotangents of thin singular vectors, given that their lengths are fixed and LAPACK picks their phases."""
    if is_complex(xp, u):
        is_tall = xp.asarray(u.shape[-2] - v.shape[-2]) >= 0
        anchors = in_row(xp, u, 0) & ~is_tall, in_row(xp, v, 0) & is_tall
        for_u, for_v = with_phases(xp, (u, v), (for_u, for_v), anchors)
    # Left in, the part along each vector would be divided by a small value and only then cancel.
    return tuple([g - x * columns(xp.real(column_products(xp, x, g))) for x, g in ((u, for_u), (v, for_v))])


def _leading(xp: Any, vectors: Any, cotangent: Any, k: Any) -> tuple[Any, Any]:
    """The first `k` vectors and their cotangent, which takes in that the others stay orthogonal to them."""
    (vectors, others), (cotangent, for_others) = split_alike([vectors, cotangent], k, -1)
    if others is None:
        return vectors, cotangent
    # One real vector has no freedom left; any more are an arbitrary basis.
    is_arbitrary = xp.asarray(others.shape[-1]) > (0 if is_complex(xp, others) else 1)
    _WARNING(xp.any(for_others != 0) & is_arbitrary)
    return vectors, cotangent - others @ (adjoint(xp, for_others) @ vectors)


def svd_by_qr_iteration(a: np.ndarray, *, mode: str) -> Any:
    """With gesvd, which is slower than NumPy's gesdd and converges on the rare matrices where that does not."""
    from scipy import linalg

    if not np.isfinite(a).all():
        raise LinAlgError("SVD did not converge: the matrix holds an infinity or a NaN", phase="run")
    if a.ndim > 2:  # Not every release of SciPy takes stacks.
        each = [svd_by_qr_iteration(matrix, mode=mode) for matrix in a]
        return np.stack(each) if mode == "values" else tuple(map(np.stack, zip(*each, strict=True)))
    found = linalg.svd(a, full_matrices=mode == "full", compute_uv=mode != "values", lapack_driver="gesvd")
    return found if mode == "values" else tuple(found)
