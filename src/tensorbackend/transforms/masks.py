"""How a boolean mask passes through an op, beside the derivative that it describes.

A mask follows the pattern of the op's Jacobian and ignores its numbers. Only what is dropped stops it, or a factor of
zero that has nothing to do with the singularity.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from tensorbackend import array_api as xp
from tensorbackend.ops.elementwise import ChainMultiply, Elementwise
from tensorbackend.ops.elementwise.arithmetic import Divide, Multiply
from tensorbackend.ops.products import MatMul
from tensorbackend.ops.reductions import Reduce, Sum
from tensorbackend.ops.views import Concatenate
from tensorbackend.program.op import is_builtin
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.convert import as_array, filled
from tensorbackend.transforms.facts import Link
from tensorbackend.transforms.singularities import FINITE, FOURIER, MOVING, VIEWS, selects


def full(like: Array, value: bool = True) -> Array:
    return filled(like._spec.shape, as_array(value)._value)


def is_full(mask: Array | None) -> bool:
    """Whether it is plain to see that all of `mask` is true. Most masks are so, and then cost nothing."""
    return mask is not None and bool(mask._repeated_number())


def nonzero(x: Array) -> Array:
    return full(x) if x._repeated_number() else x != 0


def either(*masks: Array | None) -> Array | None:
    given = [mask for mask in masks if mask is not None]
    for mask in filter(is_full, given):
        return mask
    return reduce(xp.logical_or, given) if given else None


def both(first: Array, second: Array) -> Array:
    return second if is_full(first) else first if is_full(second) else first & second


def pulled(link: Link, position: int, mask: Array, result: Array, operands: Sequence[Array], order: int) -> Array:
    """The elements of an operand that `mask`, on `result`, depends on."""
    op, x = link.op, operands[position]
    if is_full(mask) and isinstance(op, (*VIEWS, Sum, Concatenate)):
        return full(x)
    if isinstance(op, MOVING):
        return xp.astype(op.vjp(xp, mask, mask, *map(full, operands))[position], xp.bool)
    if op is not None and selects(op):
        # The op's own rule counts the masked elements that each operand goes to.
        return op.vjp(xp, xp.astype(mask, result.dtype), result, *operands)[position] != 0
    if isinstance(op, Elementwise):
        # A smooth factor counts as a constant: `y * sqrt(x)` is too flat at the origin for a second derivative.
        is_fixed = order <= 2 and not link.operands[position - 1].after & FINITE and stays_flat(link)
        return both(mask, nonzero(operands[1 - position])) if _has_factor(link, position, is_fixed) else mask
    if isinstance(op, MatMul):
        other = None if link.operands[1 - position].is_active else operands[1 - position].mT
        if position == 0:
            return _of_product(mask, other, x)
        return _of_product(mask.mT, None if other is None else other.mT, x.mT).mT
    return _mixed(link, mask, operands[0], x)


def pushed(
    link: Link, position: int, given: Sequence[Array | None], result: Array, operands: Sequence[Array], *, lax: bool
) -> Array | None:
    """The elements of `result` that depend on the mask `given` for one operand, of an op that does not just select.

    With `lax`, a factor of zero stops the mask unless it is masked itself. Otherwise only a constant one does.
    """
    if (mask := given[position]) is None:
        return None
    if isinstance(link.op, Elementwise):
        if not _has_factor(link, position, lax or isinstance(link.op, ChainMultiply)):
            return mask
        factor = either(nonzero(operands[1 - position]), given[1 - position])
        return both(mask, factor)  # type: ignore[arg-type]
    if isinstance(link.op, MatMul):
        other = None if link.operands[1 - position].is_active else operands[1 - position]
        if position == 0:
            return _of_product(mask, other, result)
        return _of_product(mask.mT, None if other is None else other.mT, result.mT).mT
    return _mixed(link, mask, operands[0], result)


def stays_flat(link: Link) -> bool:
    """Whether no later root can make a slope of a product of zeros, as one does in `sqrt(x * sqrt(x))`."""
    return link.results[0].least_power >= 1


def _has_factor(link: Link, position: int, is_fixed: bool) -> bool:
    """Whether an operand is multiplied by another that may be zero, and that is constant or `is_fixed`."""
    if not (isinstance(link.op, Multiply | ChainMultiply) or (isinstance(link.op, Divide) and position == 1)):
        return False
    other = link.operands[1 - position]
    return (is_fixed or not other.is_active) and not other.is_positive


def _of_product(mask: Array, constant: Array | None, like: Array) -> Array:
    """The pattern of `mask @ other`. That of the other factor counts only if it is a `constant`."""
    if constant is None:
        return full(like) if is_full(mask) else xp.broadcast_to(xp.any(mask, axis=-1, keepdims=True), like.shape)
    if is_full(mask):
        return xp.broadcast_to(xp.any(constant != 0, axis=-2, keepdims=True), like.shape)
    return xp.astype(mask, xp.float32) @ xp.astype(constant != 0, xp.float32) != 0


def _mixed(link: Link, mask: Array, first: Array, like: Array) -> Array:
    """For an op that mixes all its elements, but for the leading axes along which it is batched."""
    if is_full(mask):
        return full(like)
    if (op := link.op) is None or not is_builtin(op):
        if link.results[0].is_elementwise and mask._spec.shape == like._spec.shape:
            return mask
        batch = 0
    elif isinstance(op, (*FOURIER, Reduce)) or hasattr(op, "axis"):
        batch = min(op.axes if hasattr(op, "axes") else [op.axis], default=0)
    else:
        batch = max(first.ndim - 2, 0)
    batch = min(batch, mask.ndim, like.ndim)
    rows = xp.any(mask, axis=tuple(range(batch, mask.ndim)))
    return xp.broadcast_to(rows[(..., *[None] * (like.ndim - batch))], like.shape)
