"""Ops that read or write at positions that are data.

None of them ever leaves its array: a position outside reads as 0 and is not written. The namespace wraps negative
indices and puts a `CheckIndex` first, which is what raises.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tensorbackend.errors import ArgumentError, DTypeError, ShapeError
from tensorbackend.ops.base import require_kind, require_same_dtype, require_shape
from tensorbackend.ops.creation import Iota
from tensorbackend.ops.elementwise.chain import chain
from tensorbackend.ops.views import Broadcast, Reshape, copy_of, stacked
from tensorbackend.program.dtypes import INT64
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import Mapped, Op
from tensorbackend.program.sizes import Shape, product
from tensorbackend.program.spec import AtMost, Spec

_JOIN = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


@dataclass(frozen=True)
class Gather(Op):
    """`x[i, j, ...]` for int64 arrays of one shape, which index the leading axes of `x`."""

    family = "tensorbackend.gather.v1"

    def infer(self, guards: Guards, x: Spec, *indices: Spec) -> Spec:
        return Spec(x.dtype, _picked_shape(guards, x, indices))

    def evaluate(self, xp: Any, x: Any, *indices: Any) -> Any:
        return xp.call(gather, x, *indices)

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any, *indices: Any) -> tuple[Any, ...]:
        return Scatter("sum")(xp.zeros_like(x), cotangent, *indices), *[None] * len(indices)

    def batch(self, xp: Any, mapped: Mapped, x: Any, *indices: Any) -> Any:
        if not mapped[0]:
            return self(x, *stacked(mapped[1:], indices))
        x, *stacks = stacked(mapped, (x, *indices))
        return self(x, places_in_batch(stacks[0]), *stacks)


@dataclass(frozen=True)
class Scatter(Op):
    """`base` after `base[i, j, ...] = new`, the last write winning; with `combine`, after a `ufunc.at`."""

    family = "tensorbackend.scatter.v1"
    combine: Literal["sum", "prod", "max", "min"] | None = None

    def infer(self, guards: Guards, base: Spec, new: Spec, *indices: Spec) -> Spec:
        if self.combine is not None and self.combine not in _JOIN:
            raise ArgumentError(f"cannot combine by {self.combine!r}")
        require_same_dtype(base, new)
        require_shape(guards, new.shape, _picked_shape(guards, base, indices))
        return base

    def evaluate(self, xp: Any, base: Any, new: Any, *indices: Any) -> Any:
        return self.evaluate_in_place(xp, copy_of(xp, base), new, *indices)

    def evaluate_in_place(self, xp: Any, base: Any, new: Any, *indices: Any) -> Any:
        """May write to `base`; the result is what counts."""
        return xp.call(scatter, base, new, *indices, combine=self.combine)

    def vjp(self, xp: Any, cotangent: Any, result: Any, base: Any, new: Any, *indices: Any) -> tuple[Any, ...]:
        def picked(x: Any) -> Any:
            return Gather()(x, *indices)

        unmoved = [None] * len(indices)
        if self.combine == "sum":
            return cotangent, picked(cotangent), *unmoved
        if self.combine is None:
            # Of the writes to one place, only the last reaches the result.
            turn = xp.reshape(xp.arange(indices[0].size), indices[0].shape)
            rest, taken = (..., *[None] * (base.ndim - len(indices))), picked(cotangent)
            digits = np.finfo(base.dtype).nmant
            if digits > 50 or (type(count := product(indices[0]._spec.shape)) is int and count <= 2**digits):
                # Those places are about to be cleared, so they can hold the turns. Another array would cost its size.
                turn = xp.broadcast_to(xp.astype(turn, base.dtype)[rest], new.shape)
                won = picked(cotangent := self(cotangent, turn, *indices)) == turn
            else:
                last = Scatter("max")(xp.zeros(base.shape[: len(indices)], dtype=INT64), turn, *indices)
                won = (picked(last) == turn)[rest]
            return self(cotangent, xp.zeros_like(new), *indices), xp.where(won, taken, 0), *unmoved
        if self.combine == "prod":
            for_base, for_new = self._other_factors(xp, base, new, indices)
            return chain(xp, cotangent, for_base), chain(xp, picked(cotangent), for_new), *unmoved
        # Ties share the cotangent equally, as they do in a reduction.
        kept, won = base == result, new == picked(result)
        share = cotangent / Scatter("sum")(xp.astype(kept, base.dtype), xp.astype(won, base.dtype), *indices)
        return xp.where(kept, share, 0), xp.where(won, picked(share), 0), *unmoved

    def batch(self, xp: Any, mapped: Mapped, *operands: Any) -> Any:
        base, new, *indices = stacked(mapped, operands)
        return self(base, new, places_in_batch(indices[0]), *indices)

    def _other_factors(self, xp: Any, base: Any, new: Any, indices: tuple[Any, ...]) -> list[Any]:
        """For each factor, the product of the others at its place. `result / factor` would fail at zeros."""

        def parts(x: Any) -> tuple[Any, Any, Any]:
            return xp.where(x == 0, 1, x), xp.astype(x == 0, INT64), xp.where(x == 0, x, 0)

        def others(x: Any, product: Any, zeros: Any, zero: Any) -> Any:
            own_factor, own_count, own_zero = parts(x)
            # A lone zero stays in as a factor, for the sake of second derivatives.
            rest = xp.where(zeros == own_count, 1, xp.where(zeros == own_count + 1, zero - own_zero, 0))
            return product / own_factor * rest

        joins = self, Scatter("sum"), Scatter("sum")
        totals = [join(old, part, *indices) for join, old, part in zip(joins, parts(base), parts(new), strict=True)]
        return [others(base, *totals), others(new, *[Gather()(total, *indices) for total in totals])]


@dataclass(frozen=True)
class Nonzero(Op):
    """The positions at which a bool vector is true. Their number is known only once this has run."""

    family = "tensorbackend.nonzero.v1"

    def infer(self, guards: Guards, mask: Spec) -> Spec:
        require_kind(mask, "b")
        if mask.ndim != 1:
            raise ShapeError(f"needs a vector, but got {mask.ndim} axes")
        return Spec(INT64, [AtMost(mask.shape[0])])

    def evaluate(self, xp: Any, mask: Any) -> Any:
        return xp.astype(xp.nonzero(mask)[0], xp.int64, copy=False)


def places_in_batch(index: Any) -> Any:
    """For each element of a traced array, its place along the first axis."""
    size, *rest = shape = index._spec.shape
    return Broadcast(shape)(Reshape((size, *[1] * len(rest)))(Iota(size)()))


def gather(x: np.ndarray, *indices: np.ndarray) -> np.ndarray:
    inside = _inside(x, indices)
    if inside is None:
        # An index that is 0-d would give a view.
        return x[indices] if indices[0].ndim else np.array(x[indices])
    result = np.zeros(inside.shape + x.shape[len(indices) :], x.dtype)
    result[inside] = x[tuple(index[inside] for index in indices)]
    return result


def scatter(base: np.ndarray, new: np.ndarray, *indices: np.ndarray, combine: str | None) -> np.ndarray:
    if (inside := _inside(base, indices)) is not None:
        new, indices = new[inside], tuple(index[inside] for index in indices)
    if not base.flags.writeable:
        base = base.copy()
    if combine is None:
        # NumPy visits the positions in the order of their memory, and the last write is the last in C order.
        base[tuple(np.asarray(index, order="C") for index in indices)] = np.asarray(new, order="C")
    else:
        _JOIN[combine].at(base, indices, new)
    return base


def _inside(x: np.ndarray, indices: tuple[np.ndarray, ...]) -> np.ndarray | None:
    """Which positions lie in `x`; None if all do."""
    inside = np.ones(indices[0].shape, bool)
    for index, extent in zip(indices, x.shape, strict=False):
        inside &= index.view(np.uint64) < extent
    return None if inside.all() else inside


def _picked_shape(guards: Guards, x: Spec, indices: tuple[Spec, ...]) -> Shape:
    if not 1 <= len(indices) <= x.ndim:
        raise ShapeError(f"needs from 1 to {x.ndim} index arrays, but got {len(indices)}")
    for index in indices:
        if index.dtype != INT64:
            raise DTypeError(f"needs int64 indices, not {index.dtype}")
        require_shape(guards, index.shape, indices[0].shape)
    return indices[0].shape + x.shape[len(indices) :]
