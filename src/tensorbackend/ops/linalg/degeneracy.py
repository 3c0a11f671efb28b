"""Repeated eigenvalues and singular values: telling them apart, and warning when a derivative depends on them."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

from tensorbackend.errors import DegenerateSpectrumWarning
from tensorbackend.ops.base import require_kind, require_shape
from tensorbackend.ops.checks import Check
from tensorbackend.ops.linalg.base import columns, epsilon, require_like, require_matrices, rows
from tensorbackend.program.dtypes import BOOL
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import Op
from tensorbackend.program.spec import Spec

NOISE = 16
"""Rounding moves a value by up to about this many epsilons of the largest."""


@dataclass(frozen=True)
class WarnDegenerate(Check):
    """Warns if a bool is true."""

    family = "tensorbackend.warn_degenerate.v1"
    cause: str

    def infer(self, guards: Guards, condition: Spec) -> tuple[()]:
        require_kind(condition, "b")
        require_shape(guards, condition.shape, ())
        return ()

    def evaluate(self, xp: Any, condition: Any) -> tuple[()]:
        if condition:
            warnings.warn(
                f"a derivative passes through {self.cause}, so it may be incomplete. It is right along directions "
                "that keep the degeneracy, such as those of a symmetry; check others against finite differences.",
                DegenerateSpectrumWarning,
                stacklevel=2,
            )
        return ()


@dataclass(frozen=True)
class UsesDegenerate(Op):
    """Whether cotangents depend on which vectors were chosen for repeated values, or for zeros if `zeros_too`.

    Takes the values, their cotangent, and the cotangents of vectors, as columns.
    """

    family = "tensorbackend.uses_degenerate.v1"
    zeros_too: bool

    def infer(self, guards: Guards, values: Spec, for_values: Spec, *for_vectors: Spec) -> Spec:
        require_kind(values, "fc")
        require_like(guards, for_values, values)
        for cotangent in for_vectors:
            require_matrices(cotangent)
            require_shape(guards, (*cotangent.shape[:-2], cotangent.shape[-1]), values.shape)
        return Spec(BOOL)

    def evaluate(self, xp: Any, values: Any, for_values: Any, *for_vectors: Any) -> Any:
        if 0 in values.shape:
            return xp.zeros((), dtype=xp.bool, device=xp.device)
        is_repeat = are_close(xp, values) & ~xp.eye(values.shape[-1], dtype=xp.bool, device=xp.device)
        is_zero = (xp.abs(values) <= noise_floor(xp, values)) & self.zeros_too
        if not (xp.any(is_repeat) or xp.any(is_zero)):
            return xp.zeros((), dtype=xp.bool, device=xp.device)
        is_used = xp.zeros_like(is_zero)
        for cotangent in for_vectors:
            is_used = is_used | xp.any(cotangent != 0, axis=-2)
        # In `u * s` a zero value hides its vector from the cotangent. That shows in the values' own cotangent, which
        # for a smooth function of the spectrum alone is equal for equal values, and zero at a zero singular value.
        slack = epsilon(xp, values) ** 0.5 * xp.max(xp.abs(for_values), axis=-1, keepdims=True)
        differ = xp.abs(rows(for_values) - columns(for_values)) > rows(slack)
        uses_zero = xp.any(is_zero & (is_used | (xp.abs(for_values) > slack)))
        return uses_zero | xp.any(is_repeat & (columns(is_used) | differ))


def noise_floor(xp: Any, values: Any) -> Any:
    """For each spectrum, which is not empty, the size below which a value or a gap is mere rounding."""
    return NOISE * epsilon(xp, values) * xp.max(xp.abs(values), axis=-1, keepdims=True)


def are_close(xp: Any, values: Any) -> Any:
    """The matrix of which pairs are equal but for rounding, here or in the steps that led here."""
    tolerance = xp.maximum(epsilon(xp, values) ** 0.75 * xp.abs(values), noise_floor(xp, values))
    return xp.abs(columns(values) - rows(values)) <= xp.maximum(columns(tolerance), rows(tolerance))


def reciprocal_unless(xp: Any, is_zero: Any, x: Any) -> Any:
    return xp.where(is_zero, 0.0, 1.0 / xp.where(is_zero, 1.0, x))


def inverse_gaps(xp: Any, values: Any) -> Any:
    """Element (i, j) is one over value j minus value i, and zero where those are close."""
    return reciprocal_unless(xp, are_close(xp, values), columns(values) - rows(values))
