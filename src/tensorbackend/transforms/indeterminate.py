"""Puts NaN where the chain rule has multiplied zero by infinity and cannot vouch for the product.

Both sweeps need to tell a derivative that was dropped from one that came out as zero. For that they carry a `LIVE`
mask, wherever the survey asks for one. A reverse pass then knows the answer when it reaches a root or a pole. A forward
pass meets the root first, so it marks what follows from there, and the outputs are judged at the end.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorbackend import array_api as xp
from tensorbackend.ops.elementwise import ChainMultiply, Elementwise
from tensorbackend.ops.elementwise.arithmetic import Multiply
from tensorbackend.ops.elementwise.powers import Power
from tensorbackend.ops.indexing import Gather
from tensorbackend.ops.linalg import Det
from tensorbackend.ops.products import MatMul
from tensorbackend.ops.reductions import Prod
from tensorbackend.ops.views import Slice
from tensorbackend.program.op import Op
from tensorbackend.tracing.array import Array, wrap
from tensorbackend.tracing.trace import Value
from tensorbackend.transforms import masks
from tensorbackend.transforms.facts import Fact, Link, is_deep, is_linear_or_less, is_steep, strength
from tensorbackend.transforms.singularities import FINITE, MOVING, Singular, selects, where_singular
from tensorbackend.transforms.survey import Channel
from tensorbackend.transforms.sweeps import Entry, Forward, Reverse


def unknown(where: Array, x: Array, order: int, *, keeps_value: bool = False) -> Array:
    """A term of the cotangent of `x` that is NaN `where` asked, as is its every derivative if `x` moves; else zero.

    With `keeps_value`, which needs `x` to be zero there, only its derivatives are NaN.
    """
    nan = xp.where(where, x.dtype.type(math.nan), x.dtype.type(0))
    if order == 1:
        return nan
    near = xp.where(where & xp.isfinite(x), x, 0)
    return ChainMultiply()(nan, xp.expm1(near) if keeps_value else xp.exp(near))


def is_plain(x: Fact) -> bool:
    """Whether `x` can be trusted to have a slope where it leaves zero."""
    return x.degree == 1 and not x.is_magnitude


def at_singularity(link: Link, result: Array, operands: list[Array]) -> Array:
    """Where a singular op is at its singularity. A value that a clamp holds there is a constant."""
    found = link.results[0].singularity
    assert link.op is not None and found is not None
    where = where_singular(link.op, found, result, operands)
    for bound in link.operands[found.position].bounds if found.kind != Singular.KINK or found.exponent < 1 else ():
        where = where & (operands[found.position] != bound)
    return where


def pull_masks(sweep: Reverse, entry: Entry, cotangents: Sequence[Value | None]) -> Array | None:
    """Pass `LIVE` from the results of `entry` to its operands. Gives that of the first result, if it has one."""
    link = sweep.survey[entry.results[0]].maker
    if link is None or not any(fact.watched for fact in link.results):
        return None
    lives = [sweep.take_live(number) for number in entry.results]
    operands = [wrap(sweep.values[number]) for number in entry.operands]
    for position, x in enumerate(link.operands):
        if not x.watched or x.number not in sweep.active:
            continue
        for number, live, cotangent in zip(entry.results, lives, cotangents, strict=True):
            # Up to the first op that may undo a singularity, every zero is one that stays.
            if cotangent is not None and link.undoes(position) & x.watched and not masks.is_full(live):
                live = masks.either(live, masks.nonzero(wrap(cotangent)))
            if live is None:
                continue
            if isinstance(link.op, Slice | Gather):
                sweep.add_live(x.number, live, link.op, [y._value for y in operands[1:]])
            else:
                result = wrap(sweep.values[number])
                sweep.add_live(x.number, masks.pulled(link, position, live, result, operands, sweep.survey.order))
    return lives[0]


def check_root(sweep: Reverse, link: Link, cotangent: Array, live: Array | None, limit: Array | None) -> None:
    """A root or a pole, whose cotangent has come out as zero. There its operand's is the `limit`, or else NaN."""
    result, order = link.results[0], sweep.survey.order
    found = result.singularity
    if found is None or live is None or not result.is_suspect or not result.undone & found.kind:
        return
    x, operands = link.operands[found.position], [wrap(sweep.values[x.number]) for x in link.operands]
    where = masks.both(live, at_singularity(link, wrap(sweep.values[result.number]), operands) & (cotangent == 0))
    if not found.exponent and found.kind & FINITE:
        where = where & (xp.real(operands[1]) * result.power <= order)
    keeps_value = not is_linear_or_less(strength(result)) and is_plain(x)
    term = unknown(where, operands[found.position], order, keeps_value=keeps_value)
    sweep.add(x.number, (term if limit is None else xp.where(where, limit, 0))._value)


def check_power(sweep: Reverse, link: Link, cotangent: Array) -> None:
    """A power or a magnitude at zero, whose cotangent a later root has made infinite, as in `cbrt(x ** 3)`."""
    result, order = link.results[0], sweep.survey.order
    is_kink = result.singularity is not None and result.singularity.kind == Singular.KINK
    if not result.feeds_steep or not isinstance(link.op, Elementwise):
        return
    for x, position in {x: position for position, x in enumerate(link.operands)}.items():
        power = link.raises_to(position) or (math.inf if isinstance(link.op, Power) and position == 0 else 1)
        if x.number not in sweep.active or (power <= 1 and not is_kink) or not sweep.survey.reaches(x.least_power):
            continue
        # An even function has no slope, and the rule of a square is right about its curvature.
        has_slope = is_linear_or_less(x.least_power) and not (result.is_magnitude or is_kink)
        if has_slope or (order > 1 and not (power == 2 and is_plain(x))):
            value = wrap(sweep.values[x.number])
            where = (wrap(sweep.values[result.number]) == 0) & (value == 0) & ~xp.isfinite(cotangent)
            sweep.add(x.number, unknown(where, value, order, keeps_value=is_plain(x) and not has_slope)._value)


def check_product(sweep: Reverse, link: Link, cotangent: Array) -> None:
    """The same for different factors that are zero together, as in `cbrt(x * y * z)`."""
    result, order = link.results[0], sweep.survey.order
    if not (result.feeds_cube_root or (order > 1 and result.feeds_steep and result.least_power < 1)):
        return
    factors = [wrap(sweep.values[x.number]) for x in link.operands]
    if isinstance(link.op, Prod):
        is_flat = xp.sum(factors[0] == 0, axis=link.op.axes) > 1
        where = link.op.spread(xp, is_flat & ~xp.isfinite(cotangent), factors[0]) & (factors[0] == 0)
    elif isinstance(link.op, Det):
        where = xp.broadcast_to(~xp.isfinite(cotangent)[..., None, None], factors[0].shape)
    elif isinstance(link.op, Multiply) and result.base is None and all(x.is_active for x in link.operands):
        where = (factors[0] == 0) & (factors[1] == 0) & ~xp.isfinite(cotangent)
    else:
        return
    for x, value in zip(link.operands, factors, strict=True):
        sweep.add(x.number, unknown(where, value, order, keeps_value=not result.feeds_cube_root)._value)


def push_masks(sweep: Forward, entry: Entry) -> None:
    """Set the masks of the results of `entry`, whose tangents have just been found."""
    link = sweep.survey[entry.results[0]].maker
    if link is None or not any(fact.watched or fact.feeds_steep for fact in link.results):
        return
    operands = [wrap(sweep.values[number]) for number in entry.operands]
    for fact in link.results:
        if fact.number not in sweep.tangents:
            continue
        result = wrap(sweep.values[fact.number])
        born = _losses(sweep, link, result, operands) if fact.is_suspect else {}
        for channel in sweep.survey.forward_channels(fact.number):
            given = [_given(sweep, link, position, channel) for position in range(len(operands))]
            if selects(link.op):
                passed = [_selected(sweep, entry, link.op, given)]
            else:
                lax = channel is Channel.LIVE or (sweep.survey.order <= 2 and masks.stays_flat(link))
                passed = [masks.pushed(link, p, given, result, operands, lax=lax) for p in range(len(operands))]
            if (mask := masks.either(born.get(channel), *passed)) is not None:
                sweep.masks[fact.number, channel] = mask._value


def _given(sweep: Forward, link: Link, position: int, channel: Channel) -> Array | None:
    x, result = link.operands[position], link.results[0]
    mask = sweep.mask(x.number, channel)
    is_product = isinstance(link.op, Multiply | MatMul) and all(each.is_active for each in link.operands)
    if channel is not Channel.LIVE or x.number not in sweep.tangents or not (is_product or link.undoes(position)):
        return mask
    # The difference of a point from itself is a tangent that came out as zero, and yet stays zero.
    is_distance = result.is_magnitude and is_plain(x)
    return masks.either(None if is_distance else mask, masks.nonzero(wrap(sweep.tangents[x.number])))


def _selected(sweep: Forward, entry: Entry, op: Op | None, given: Sequence[Array | None]) -> Array | None:
    operands = [wrap(sweep.values[number]) for number in entry.operands]
    if all(mask is None for mask in given):
        return None
    if isinstance(op, MOVING):
        if all(map(masks.is_full, given)):
            return masks.full(wrap(sweep.values[entry.results[0]]))
        if isinstance(op, Gather):
            return op(given[0], *operands[1:])
        return op(*[masks.full(x, False) if mask is None else mask for x, mask in zip(operands, given, strict=True)])
    # The op's own rule counts the masked elements that each result takes.
    counts = {
        number: xp.astype(mask, sweep.values[number].spec.dtype)._value
        for number, mask in zip(entry.operands, given, strict=True)
        if mask is not None
    }
    Forward(sweep.trace, sweep.values, counts, set(entry.results)).run([entry])
    return wrap(counts[entry.results[0]]) != 0 if entry.results[0] in counts else None


def _losses(sweep: Forward, link: Link, result: Array, operands: list[Array]) -> dict[Channel, Array]:
    """Where a singular op's tangent, or the derivatives of that, will say too little about what follows."""
    (fact,) = link.results
    found = fact.singularity
    assert found is not None
    inputs = link.operands if found.kind == Singular.KINK else [link.operands[found.position]]
    x, is_undone = inputs[0], bool(fact.undone & found.kind)
    moves = masks.either(*[masks.nonzero(wrap(sweep.tangents[y.number])) for y in inputs if y.number in sweep.tangents])
    if moves is None:
        return {}
    live = masks.either(*[sweep.mask(y.number, Channel.LIVE) for y in inputs])
    creeps = None if live is None else live & ~moves
    lost = {}
    if found.kind != Singular.KINK and not x.is_magnitude and is_linear_or_less(strength(fact)):
        lost[Channel.LOST] = masks.either(moves if is_undone else None, creeps if is_steep(fact) else None)
    if sweep.survey.order > 1 and (is_undone or is_deep(fact) or found.kind != Singular.KINK):
        is_corner = found.kind == Singular.KINK and all(map(is_plain, inputs))
        lost[Channel.LOST_HIGHER] = masks.either(moves if is_undone else None, None if is_corner else creeps)
    where = at_singularity(link, result, operands)
    if not found.exponent and found.kind & FINITE:
        where = where & (xp.real(operands[1]) * fact.power <= sweep.survey.order)
    return {channel: masks.both(mask, where) for channel, mask in lost.items() if mask is not None}
