"""Eigenvalues and eigenvectors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorbackend.ops.batching import Stackable
from tensorbackend.ops.linalg.base import (
    adjoint,
    checked,
    columns,
    epsilon,
    is_complex,
    may_exceed,
    on_diagonal,
    onto_triangle,
    or_zeros,
    require_square,
)
from tensorbackend.ops.linalg.degeneracy import UsesDegenerate, WarnDegenerate, inverse_gaps
from tensorbackend.ops.linalg.resolvents import EigenResolvent, in_row, with_phases
from tensorbackend.ops.linalg.solving import Solve
from tensorbackend.program.dtypes import real_of
from tensorbackend.program.guards import Guards
from tensorbackend.program.spec import Spec

_WARNING = WarnDegenerate("the vectors of repeated eigenvalues")


@dataclass(frozen=True)
class Eigh(Stackable):
    """The ascending values, and the vectors if asked, of the Hermitian matrix that one triangle stands for."""

    family = "tensorbackend.eigh.v1"
    _vjp_warns = True
    lower: bool = True
    vectors: bool = True

    def infer(self, guards: Guards, a: Spec) -> Spec | tuple[Spec, Spec]:
        require_square(guards, a)
        values = Spec(real_of(a.dtype), a.shape[:-1])
        return (values, a) if self.vectors else values

    def evaluate(self, xp: Any, a: Any) -> Any:
        if not self.lower:
            return checked(xp.call, eigh_upper, a, vectors=self.vectors)
        return tuple(checked(xp.linalg.eigh, a)) if self.vectors else checked(xp.linalg.eigvalsh, a)

    def vjp(self, xp: Any, cotangent: Any, result: Any, a: Any) -> tuple[Any, ...]:
        if not self.vectors:
            cotangent, result = (cotangent, None), Eigh(self.lower)(a)
        (for_values, for_v), (values, v) = cotangent, result
        left = None if for_values is None else v * columns(for_values)
        if for_v is not None:
            _WARNING(UsesDegenerate(zeros_too=False)(values, or_zeros(xp, for_values, values), for_v))
            if is_complex(xp, a):
                (for_v,) = with_phases(xp, (v,), (for_v,), (in_row(xp, v, 0 if self.lower else v.shape[-2] - 1),))
            turning = EigenResolvent(self.lower)(a, values, v, for_v)
            left = turning if left is None else left + turning
        return (onto_triangle(xp, left @ adjoint(xp, v), lower=self.lower),)


@dataclass(frozen=True)
class Eig(Stackable):
    """The values, and the unit vectors if asked, of any square matrix. Both are always complex."""

    family = "tensorbackend.eig.v1"
    _vjp_warns = True
    _checks = True
    vectors: bool = True

    def infer(self, guards: Guards, a: Spec) -> Spec | tuple[Spec, Spec]:
        require_square(guards, a)
        dtype = np.promote_types(a.dtype, np.complex64)
        values = Spec(dtype, a.shape[:-1])
        return (values, Spec(dtype, a.shape)) if self.vectors else values

    def evaluate(self, xp: Any, a: Any) -> Any:
        return tuple(checked(xp.linalg.eig, a)) if self.vectors else checked(xp.linalg.eigvals, a)

    def vjp(self, xp: Any, cotangent: Any, result: Any, a: Any) -> tuple[Any, ...]:
        if not may_exceed(a.shape[-1], 0):
            return (None,)
        if self.vectors:
            (for_values, for_v), (values, v) = cotangent, result
        else:
            values, v = Eig()(a)
            for_values, for_v = _reordered(xp, cotangent, result, values), None
        for_values = or_zeros(xp, for_values, values)
        diagonal, overlaps = on_diagonal(xp, v), adjoint(xp, v) @ v
        is_parallel = ~diagonal & (xp.abs(overlaps) >= 1 - 16 * epsilon(xp, v))
        WarnDegenerate("the eigenvalues of a defective matrix")(xp.any(is_parallel & (columns(for_values) != 0)))
        inner = xp.where(diagonal, columns(for_values), 0)
        if for_v is not None:
            # In a second derivative at a multiple of the identity, all that reaches the vectors cancels.
            uses = xp.where(xp.any(for_v != 0), for_v, 1)
            _WARNING(UsesDegenerate(zeros_too=False)(values, for_values, uses))
            (for_v,) = with_phases(xp, (v,), (for_v,), (_anchors(xp, v),))
            mixing = adjoint(xp, v) @ for_v
            mixing = mixing - overlaps * columns(xp.real(xp.linalg.diagonal(mixing)))
            inner = inner + mixing * xp.conj(inverse_gaps(xp, values))
        total = Solve(adjoint=True)(v, inner @ adjoint(xp, v))
        return (total if is_complex(xp, a) else xp.real(total),)


def _anchors(xp: Any, v: Any) -> Any:
    """LAPACK makes the largest element of each vector real."""
    return in_row(xp, v, xp.argmax(xp.abs(v), axis=-2, keepdims=True))


def _reordered(xp: Any, cotangent: Any, values: Any, again: Any) -> Any:
    """The cotangent of `values`, for the same values as found `again`: with vectors, their order may differ."""
    distances = xp.abs(again[..., :, None] - columns(values))
    in_place = xp.linalg.diagonal(distances) <= epsilon(xp, values) ** 0.5 * xp.abs(values)
    places = xp.where(in_place, xp.arange(values.shape[-1]), xp.argmin(distances, axis=-1))
    return xp.take_along_axis(cotangent, places, axis=-1)


def eigh_upper(a: np.ndarray, *, vectors: bool) -> Any:
    return tuple(np.linalg.eigh(a, "U")) if vectors else np.linalg.eigvalsh(a, "U")
