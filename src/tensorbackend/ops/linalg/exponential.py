"""The matrix exponential and its derivatives."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorbackend.ops.batching import Stackable
from tensorbackend.ops.linalg.base import adjoint, require_like, require_square
from tensorbackend.program.guards import Guards
from tensorbackend.program.spec import Spec

# The degree 13 Padé approximant, and the 1-norm up to which it and its derivative are exact in double precision
# (Al-Mohy and Higham, "Computing the Fréchet derivative of the matrix exponential", 2009).
_PADE = [math.comb(13, j) / math.perm(26, j) for j in range(14)]
_LARGEST_NORM = 4.74

Jet = list[Any]
"""A matrix and its mixed derivatives: item i is the derivative along the directions whose bits are set in i."""


@dataclass(frozen=True)
class Expm(Stackable):
    """The exponential of the first operand; given more operands, its mixed derivative along those."""

    family = "tensorbackend.expm.v1"

    def infer(self, guards: Guards, a: Spec, *directions: Spec) -> Spec:
        require_square(guards, a)
        for direction in directions:
            require_like(guards, direction, a)
        return a

    def evaluate(self, xp: Any, a: Any, *directions: Any) -> Any:
        if 0 in a.shape:
            return xp.zeros_like(a)
        with np.errstate(all="ignore"):
            return scale_and_square(xp, a, *directions) if directions else xp.call(expm, a)

    def vjp(self, xp: Any, cotangent: Any, result: Any, *operands: Any) -> tuple[Any, ...]:
        # Paired with a cotangent this is a higher derivative of the trace of the exponential, so it is symmetric.
        a, *directions = [adjoint(xp, x) for x in operands]
        others = [directions[:i] + directions[i + 1 :] for i in range(len(directions))]
        return tuple([self(a, cotangent, *rest) for rest in [directions, *others]])


def expm(a: np.ndarray) -> np.ndarray:
    from scipy import linalg

    return linalg.expm(a)


def scale_and_square(xp: Any, a: Any, *directions: Any) -> Any:
    """What `Expm` gives, in any namespace. The scaling follows `a` alone, so it is exactly linear in each direction."""
    norm = xp.max(xp.sum(xp.abs(a), axis=-2, keepdims=True), axis=-1, keepdims=True)
    is_finite = xp.isfinite(norm)
    halvings = xp.ceil(xp.log2(xp.where(is_finite & (norm > _LARGEST_NORM), norm / _LARGEST_NORM, 1.0)))
    scale, zeros = 0.5**halvings, xp.zeros_like(a)
    jet = [xp.where(is_finite, a, zeros) * scale] + [zeros] * (2 ** len(directions) - 1)
    for bit, direction in enumerate(directions):
        jet[1 << bit] = direction * scale
    jet = _pade(xp, jet)
    for done in range(int(xp.max(halvings))):
        jet = [xp.where(halvings > done, new, old) for new, old in zip(_times(jet, jet), jet, strict=True)]
    return xp.where(is_finite, jet[-1], zeros + math.nan)


def _pade(xp: Any, x: Jet) -> Jet:
    identity = xp.eye(x[0].shape[-1], dtype=x[0].dtype, device=xp.device)
    x2 = _times(x, x)
    x4 = _times(x2, x2)
    x6 = _times(x4, x2)

    def in_squares(c: list[float]) -> Jet:
        """The polynomial in `x2` with seven coefficients."""
        low, high = (
            [p * c[i] + q * c[i + 1] + r * c[i + 2] for p, q, r in zip(x2, x4, x6, strict=True)] for i in (1, 4)
        )
        low[0] = low[0] + identity * c[0]
        return [p + q for p, q in zip(low, _times(x6, high), strict=True)]

    even, odd = in_squares(_PADE[0::2]), _times(x, in_squares(_PADE[1::2]))
    below = [p - q for p, q in zip(even, odd, strict=True)]
    # The denominator is well conditioned at these norms, and one inverse serves every item.
    inverse = xp.linalg.inv(below[0])
    quotient: Jet = []
    for i in range(len(x)):
        known = sum(below[part] @ quotient[i ^ part] for part in _subsets(i))
        quotient.append(inverse @ (even[i] + odd[i] - known))
    return quotient


def _times(x: Jet, y: Jet) -> Jet:
    """Leibniz's rule."""
    return [sum((x[part] @ y[i ^ part] for part in _subsets(i)), x[0] @ y[i]) for i in range(len(x))]


def _subsets(bits: int) -> list[int]:
    """All but the empty one."""
    return [part for part in range(1, bits + 1) if part & bits == part]
