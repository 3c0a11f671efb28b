"""Repeated eigenvalues and singular values: telling them apart, and warning when a derivative depends on them."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

from tensorbackend.errors import DegenerateSpectrumWarning
from tensorbackend.ops.base import require_kind, require_shape
from tensorbackend.ops.checks import Check
from tensorbackend.ops.linalg.base import columns, epsilon, is_complex, require_like, require_matrices, rows
from tensorbackend.ops.views import repeated, stacked
from tensorbackend.program.dtypes import BOOL
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import Mapped, Op
from tensorbackend.program.spec import Spec

NOISE = 16
"""Rounding moves a value by up to about this many epsilons of the largest."""

_ALL = slice(None)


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

    def batch(self, xp: Any, mapped: Mapped, condition: Any) -> Any:
        return self(xp.any(condition))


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
        if 0 in values.shape or _are_apart(xp, values, self.zeros_too):
            return xp.zeros((), dtype=xp.bool, device=xp.device)
        is_repeat = _gaps(xp, values, _ALL)[1] & ~xp.eye(values.shape[-1], dtype=xp.bool, device=xp.device)
        is_zero = (xp.abs(values) <= noise_floor(xp, values)) & self.zeros_too
        is_used = xp.zeros_like(is_zero)
        for cotangent in for_vectors:
            is_used = is_used | xp.any(cotangent != 0, axis=-2)
        # In `u * s` a zero value hides its vector from the cotangent. That shows in the values' own cotangent, which
        # for a smooth function of the spectrum alone is equal for equal values, and zero at a zero singular value.
        slack = epsilon(xp, values) ** 0.5 * xp.max(xp.abs(for_values), axis=-1, keepdims=True)
        differ = xp.abs(rows(for_values) - columns(for_values)) > rows(slack)
        uses_zero = xp.any(is_zero & (is_used | (xp.abs(for_values) > slack)))
        return uses_zero | xp.any(is_repeat & (columns(is_used) | differ))

    def batch(self, xp: Any, mapped: Mapped, *operands: Any) -> Any:
        # The answer only ever leads to one warning, so that for the whole batch will do for each.
        stacks = stacked(mapped, operands)
        return repeated(self(*stacks), stacks[0]._spec.shape[0])


def noise_floor(xp: Any, values: Any) -> Any:
    """For each spectrum, which is not empty, the size below which a value or a gap is mere rounding."""
    return NOISE * epsilon(xp, values) * xp.max(xp.abs(values), axis=-1, keepdims=True)


def _tolerances(xp: Any, values: Any) -> Any:
    """How near to each value another must be to count as equal, given rounding here and in the steps before."""
    return xp.maximum(epsilon(xp, values) ** 0.75 * xp.abs(values), noise_floor(xp, values))


def _gaps(xp: Any, values: Any, among: slice) -> tuple[Any, Any]:
    """Each of some values, as columns, minus every value; and which of those differences count as zero."""
    gaps, tolerances = columns(values[..., among]) - rows(values), _tolerances(xp, values)
    return gaps, xp.abs(gaps) <= xp.maximum(columns(tolerances[..., among]), rows(tolerances))


def _are_apart(xp: Any, values: Any, zeros_too: bool) -> bool:
    """A quick test that nothing is degenerate. Real values are sorted, so only neighbours can be close."""
    if is_complex(xp, values):
        return False
    tolerances = _tolerances(xp, values)
    are_near = xp.abs(values[..., 1:] - values[..., :-1]) <= 2 * tolerances[..., 1:]
    return not (xp.any(are_near) or (zeros_too and xp.any(values <= tolerances)))


def reciprocal_unless(xp: Any, is_zero: Any, x: Any) -> Any:
    return xp.where(is_zero, 0.0, 1.0 / xp.where(is_zero, 1.0, x))


def inverse_gaps(xp: Any, values: Any, among: slice = _ALL) -> Any:
    """Element (i, j) is one over value j minus value i, and zero where those are close. `among` picks the columns."""
    gaps, are_close = _gaps(xp, values, among)
    return reciprocal_unless(xp, are_close, gaps)
