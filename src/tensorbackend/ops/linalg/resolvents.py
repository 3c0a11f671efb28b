"""How the vectors of a Hermitian matrix, or the singular vectors of any, respond to a change in the matrix.

An eigenvector moves by `pinv(value - a) @ change @ vector`. Written out, that involves every other vector, so its own
derivative would fail on repeated values that are not even used. As a primitive it is differentiated with respect to
the matrix and that one value, and to any order the unused vectors play no part.

Singular vectors, left above right, are the eigenvectors of `[[0, a], [a^H, 0]]`. So a vector here is a tuple of blocks:
one for `eigh` and two for `svd`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from tensorbackend.errors import ShapeError
from tensorbackend.ops.batching import Stackable
from tensorbackend.ops.linalg.base import (
    adjoint,
    column_products,
    columns,
    epsilon,
    onto_triangle,
    or_zeros,
    require_like,
    require_matrices,
    rows,
    shorter_side,
)
from tensorbackend.ops.linalg.degeneracy import inverse_gaps, noise_floor, reciprocal_unless
from tensorbackend.program.dtypes import real_of
from tensorbackend.program.guards import Guards
from tensorbackend.program.spec import Spec

Blocks = tuple[Any, ...]


class _Resolvent(Stackable):
    """Takes the matrix, its values, the blocks of its vectors, then as many blocks to work on, column by column."""

    count: ClassVar[int]

    def infer(self, guards: Guards, a: Spec, values: Spec, *blocks: Spec) -> Spec | tuple[Spec, ...]:
        require_matrices(a)
        if len(blocks) != 2 * self.count:
            raise ShapeError(f"needs {2 * self.count} blocks of vectors, but got {len(blocks)}")
        batch, k = a.shape[:-2], shorter_side(guards, a)
        require_like(guards, values, Spec(real_of(a.dtype), (*batch, k)))
        for block, length in zip(blocks, a.shape[-2:][: self.count] * 2, strict=True):
            require_like(guards, block, Spec(a.dtype, (*batch, length, k)))
        return blocks[-1] if self.count == 1 else blocks[self.count :]

    def outer(self, xp: Any, left: Blocks, right: Blocks) -> Any:
        """The cotangent of the matrix, when that of the Hermitian one it stands for is `left @ right^H`."""
        raise NotImplementedError

    def vjp(self, xp: Any, cotangent: Any, result: Any, a: Any, values: Any, *blocks: Any) -> tuple[Any, ...]:
        vectors, given = blocks[: self.count], blocks[self.count :]
        result = _as_blocks(result)
        cotangent = tuple([or_zeros(xp, *pair) for pair in zip(_as_blocks(cotangent), result, strict=True)])

        def resolved(x: Blocks) -> Blocks:
            return _as_blocks(self(a, values, *vectors, *x))

        def along_vectors(x: Blocks) -> Blocks:
            share = inner_products(xp, vectors, x) / self.count
            return tuple([block * columns(share) for block in vectors])

        for_given = resolved(cotangent)
        for_a = (
            self.outer(xp, for_given, result)
            - self.outer(xp, resolved(for_given), along_vectors(given))
            - self.outer(xp, along_vectors(cotangent), resolved(result))
        )
        return for_a, -xp.real(inner_products(xp, result, for_given)), *[None] * self.count, *for_given


@dataclass(frozen=True)
class EigenResolvent(_Resolvent):
    family = "tensorbackend.eigen_resolvent.v1"
    count = 1
    lower: bool

    def evaluate(self, xp: Any, a: Any, values: Any, v: Any, given: Any) -> Any:
        if (used := _used_columns(xp, given)) is None:
            return xp.zeros_like(given)
        inside = (adjoint(xp, v) @ given[..., used]) * inverse_gaps(xp, values, used)
        return _widened(xp, v @ inside, used, given)

    def outer(self, xp: Any, left: Blocks, right: Blocks) -> Any:
        return onto_triangle(xp, left[0] @ adjoint(xp, right[0]), lower=self.lower)


@dataclass(frozen=True)
class SingularResolvent(_Resolvent):
    family = "tensorbackend.singular_resolvent.v1"
    count = 2

    def evaluate(self, xp: Any, a: Any, s: Any, u: Any, v: Any, upper: Any, lower: Any) -> Blocks:
        if (used := _used_columns(xp, upper, lower)) is None:
            return xp.zeros_like(upper), xp.zeros_like(lower)
        floor, own = noise_floor(xp, s), s[..., used]
        sums = columns(own) + rows(s)
        in_u, in_v = adjoint(xp, u) @ upper[..., used], adjoint(xp, v) @ lower[..., used]
        # The eigenvalues are s, then -s (whose diagonal is the phase term), then zeros for the longer side.
        even = (in_u + in_v) * (0.5 * inverse_gaps(xp, s, used))
        odd = (in_u - in_v) * reciprocal_unless(xp, sums <= rows(floor), 2.0 * sums)

        def expanded(basis: Any, inside: Any, given: Any, given_inside: Any) -> Any:
            if basis.shape[-2] == basis.shape[-1]:
                return _widened(xp, basis @ inside, used, given)
            scale = columns(reciprocal_unless(xp, own <= floor, own))
            return _widened(xp, basis @ (inside - given_inside * scale) + given[..., used] * scale, used, given)

        return expanded(u, even + odd, upper, in_u), expanded(v, even - odd, lower, in_v)

    def outer(self, xp: Any, left: Blocks, right: Blocks) -> Any:
        return left[0] @ adjoint(xp, right[1]) + right[0] @ adjoint(xp, left[1])


def _used_columns(xp: Any, *blocks: Any) -> slice | None:
    """The span of the columns that are not all zeros, which after a truncation is short; None if there are none."""
    first, *others = [xp.any(block != 0, axis=tuple(range(block.ndim - 1))) for block in blocks]
    (places,) = xp.nonzero(first | others[0] if others else first)
    return slice(int(places[0]), int(places[-1]) + 1) if places.shape[0] else None


def _widened(xp: Any, part: Any, used: slice, like: Any) -> Any:
    if part.shape == like.shape:
        return part
    whole = xp.zeros(like.shape, dtype=like.dtype, device=xp.device)
    whole[..., used] = part
    return whole


def _as_blocks(results: Any) -> Blocks:
    return results if isinstance(results, tuple) else (results,)


def inner_products(xp: Any, left: Blocks, right: Blocks) -> Any:
    first, *others = [column_products(xp, x, y) for x, y in zip(left, right, strict=True)]
    return sum(others, first)


def with_phases(xp: Any, vectors: Blocks, cotangents: Blocks, anchors: Blocks) -> Blocks:
    """Cotangents of complex vectors, adjusted for how LAPACK picks phases: it keeps the `anchors` elements real.

    A loss that ignores the phases is unaffected. Where an anchor is near zero the phase jumps, and is left out.
    """
    turn = columns(xp.imag(inner_products(xp, vectors, cotangents)))
    adjusted = []
    for block, cotangent, is_anchor in zip(vectors, cotangents, anchors, strict=True):
        small = epsilon(xp, block) ** (1 / 3)
        holds = is_anchor & (xp.abs(xp.real(block)) > small) & (xp.abs(xp.imag(block)) < small * small)
        adjusted.append(cotangent - 1j * turn * reciprocal_unless(xp, ~holds, xp.real(block)))
    return tuple(adjusted)


def in_row(xp: Any, vectors: Any, row: Any) -> Any:
    return xp.arange(vectors.shape[-2])[:, None] == row
