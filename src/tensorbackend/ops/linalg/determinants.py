"""Determinants, with derivatives that hold for singular matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorbackend.ops.elementwise import ChainMultiply
from tensorbackend.ops.linalg import entries
from tensorbackend.ops.linalg.base import adjoint, columns, conjugate, is_complex, on_diagonal, require_square, rows
from tensorbackend.ops.linalg.entries import Matrix, WrittenOut
from tensorbackend.ops.linalg.solving import TransposedInverse, inverse_or_nan, require_factors
from tensorbackend.ops.linalg.svd import Svd
from tensorbackend.ops.views import stacked
from tensorbackend.program.dtypes import real_of
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import Mapped
from tensorbackend.program.spec import Spec


@dataclass(frozen=True)
class Det(WrittenOut):
    family = "tensorbackend.det.v1"

    def infer(self, guards: Guards, a: Spec) -> Spec:
        require_square(guards, a)
        return Spec(a.dtype, a.shape[:-2])

    def evaluate(self, xp: Any, a: Any) -> Any:
        return xp.linalg.det(a)

    def entries(self, a: Matrix) -> Sequence[Any]:  # type: ignore[override]
        return [entries.determinant(a)]

    def vjp(self, xp: Any, cotangent: Any, result: Any, a: Any) -> tuple[Any, ...]:
        return (_each_times(xp, cotangent, adjoint(xp, Adjugate()(a))),)


@dataclass(frozen=True)
class SlogDet(WrittenOut):
    """The sign of the determinant, and the logarithm of its magnitude."""

    family = "tensorbackend.slogdet.v1"

    def infer(self, guards: Guards, a: Spec, *factors: Spec) -> tuple[Spec, Spec]:
        require_factors(guards, a, factors)
        return Spec(a.dtype, a.shape[:-2]), Spec(real_of(a.dtype), a.shape[:-2])

    def evaluate(self, xp: Any, a: Any, *factors: Any) -> tuple[Any, ...]:
        if factors:
            packed, swaps = factors
            return xp.call(slogdet_from_pivots, xp.linalg.diagonal(packed), swaps)
        return tuple(xp.linalg.slogdet(a))

    def entries(self, a: Matrix) -> Sequence[Any]:  # type: ignore[override]
        return entries.sign_and_logarithm(a)

    def vjp(self, xp: Any, cotangent: Any, result: Any, a: Any, *factors: Any) -> tuple[Any, ...]:
        for_sign, total = cotangent
        if for_sign is not None and is_complex(xp, a):
            turn = 1j * xp.imag(xp.conj(result[0]) * for_sign)
            total = turn if total is None else total + turn
        if total is None:
            return (None,) * (1 + len(factors))
        return _each_times(xp, total, conjugate(xp, TransposedInverse()(a, *factors))), *[None] * len(factors)

    def batch(self, xp: Any, mapped: Mapped, a: Any, *factors: Any) -> Any:
        return self(stacked(mapped, (a, *factors))[0])


@dataclass(frozen=True)
class Adjugate(WrittenOut):
    """The determinant times the inverse, which is a polynomial and so exists for singular matrices too."""

    family = "tensorbackend.adjugate.v1"
    longest = 4  # It takes a determinant for each entry.

    def infer(self, guards: Guards, a: Spec) -> Spec:
        require_square(guards, a)
        return a

    def evaluate(self, xp: Any, a: Any) -> Any:
        with np.errstate(all="ignore"):
            det = xp.asarray(xp.linalg.det(a))[..., None, None]
            quick = det * inverse_or_nan(xp, a)
            # However near to singular, the errors of these two cancel. Only leaving the range of floats does harm.
            is_good = xp.isfinite(quick) & (xp.abs(det) >= xp.finfo(a.dtype).smallest_normal)
            is_finite = xp.all(xp.isfinite(a), axis=(-2, -1), keepdims=True)
            is_good = xp.all(is_good, axis=(-2, -1), keepdims=True) | ~is_finite
            if xp.all(is_good):
                return quick
            u, s, vh = Svd().evaluate(xp, xp.where(is_finite, a, xp.zeros_like(a)))
            sign = xp.asarray(xp.linalg.det(u @ vh))[..., None, None]
            return xp.where(is_good, quick, sign * adjoint(xp, (u * columns(_product_of_others(xp, s))) @ vh))

    def entries(self, a: Matrix) -> Sequence[Any]:  # type: ignore[override]
        return [entries.adjugate(a)]

    def vjp(self, xp: Any, cotangent: Any, result: Any, a: Any) -> tuple[Any, ...]:
        # Between the singular vectors the matrix is diagonal, and each minor is a product of all values but two.
        u, s, vh = Svd()(a)
        diagonal = on_diagonal(xp, a)
        minors = xp.where(diagonal, 0, _product_of_others(xp, xp.where(diagonal, 1, columns(s))))
        inner = vh @ cotangent @ u
        along = xp.sum(minors * columns(xp.linalg.diagonal(inner)), axis=-1)
        inner = xp.where(diagonal, rows(along), -minors * inner)
        sign = Det()(u @ vh)[..., None, None]
        return (conjugate(xp, sign) * (u @ inner @ vh),)


def _each_times(xp: Any, numbers: Any, matrices: Any) -> Any:
    return ChainMultiply()(
        xp.broadcast_to(xp.astype(numbers, matrices.dtype)[..., None, None], matrices.shape), matrices
    )


def _product_of_others(xp: Any, x: Any) -> Any:
    """For each element, the product of the others along the last axis, without dividing."""
    before = xp.cumulative_prod(x, axis=-1, include_initial=True)
    after = xp.cumulative_prod(xp.flip(x, axis=-1), axis=-1, include_initial=True)
    return before[..., :-1] * xp.flip(after[..., :-1], axis=-1)


def slogdet_from_pivots(pivots: np.ndarray, swaps: np.ndarray) -> tuple[np.generic, np.generic]:
    """One pivot at a time and with the C library's logarithm, as NumPy does it."""
    sign, total = -1.0 if np.count_nonzero(swaps != np.arange(len(swaps))) % 2 else 1.0, 0.0
    if not pivots.all():
        return pivots.dtype.type(0), pivots.real.dtype.type(-np.inf)
    for pivot, magnitude in zip(pivots.tolist(), np.hypot(pivots.real, pivots.imag).tolist(), strict=True):
        sign *= pivot / magnitude if isinstance(pivot, complex) else -1.0 if pivot < 0 else 1.0
        total += math.log(magnitude)
    return pivots.dtype.type(sign), pivots.real.dtype.type(total)
