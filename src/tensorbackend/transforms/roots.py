"""Derivatives where a magnitude or a square root is exactly zero.

`cos(norm(x))` is smooth at zero though the norm is not, and the chain rule gives it no curvature there. For a root
`r` with cotangent `c`, the cotangent of `r * r` is `c / (2 * r)`, which tends to half the slope of `c` along `r`. That
slope comes from a short forward pass over the reverse one. Where it cannot be had, or is not enough, the result is NaN.
A gradient needs it only for a square root whose operand may cross zero, as in `cos(sqrt(x))`.
"""

from __future__ import annotations

import heapq
import math
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tensorbackend import array_api as xp
from tensorbackend.ops.elementwise import ChainMultiply, Elementwise
from tensorbackend.ops.elementwise.powers import Hypot, Sqrt
from tensorbackend.ops.products import MatMul
from tensorbackend.ops.views import Concatenate, Copy, Slice, Update
from tensorbackend.program.op import Op, is_builtin
from tensorbackend.program.regions import ControlFlow
from tensorbackend.tracing.array import Array, wrap
from tensorbackend.tracing.trace import Prunable, Value
from tensorbackend.transforms import masks
from tensorbackend.transforms.facts import Fact, Link, is_deep
from tensorbackend.transforms.indeterminate import at_singularity, is_plain, unknown
from tensorbackend.transforms.singularities import CLAMPS, FINITE, MOVING, VIEWS, Singular, where_singular
from tensorbackend.transforms.survey import Survey
from tensorbackend.transforms.sweeps import Entry, Forward, Reverse, Values, demanded, reached

_REACH = 16
"""How many elementwise ops of the function are followed from a root. Without a bound, time would be quadratic."""


class _Near(NamedTuple):
    """The part of a function that uses a root element by element. Past a sum, its elements could not be told apart."""

    values: dict[Fact, tuple[Op | None, ...]]
    """For each, the ops that have moved its elements from where they were in the root. The root comes first."""
    exits: list[tuple[Fact, Fact | None]]
    """Those that bend the function in ways that are not followed: always, or only if another root is zero too."""


def has_curvature(link: Link, result: Value) -> bool:
    """Whether `link` is a root that this module's rule is for."""
    found = link.results[0].singularity
    is_real_sqrt = isinstance(link.op, Sqrt) and result.spec.dtype.kind == "f"
    return found is not None and (found.kind == Singular.KINK or is_real_sqrt)


def plan_limits(survey: Survey) -> None:
    """For a gradient, note the square roots that `limit` may save from NaN, and the cotangents that it will need."""
    for link in survey.links if survey.order == 1 else ():
        if isinstance(link.op, Sqrt) and (root := link.results[0]).is_suspect and root.undone & Singular.ROOT:
            near = _near(root, 1)
            # An earlier sweep has multiplied zero by infinity in its chain rule, which no slope can see through.
            is_hidden = any(x.maker is None or isinstance(x.maker.op, ChainMultiply) for x in near.values)
            root.has_limit = not is_hidden and (root, None) not in near.exits
            for fact in list(near.values)[1:] if root.has_limit else ():
                fact.keeps_cotangent = True


def limit(sweep: Reverse, link: Link, bend: Callable[[Reverse, int, list[int]], tuple[Value, Values]]) -> Array | None:
    """What the cotangent of a square root's operand tends to, if that of the root tends to zero. NaN if not known.

    `bend` gives the slope of the root's cotangent, and those of the values that follow the root.
    """
    fact = link.results[0]  # Every op is asked, and a factorisation has several.
    if not fact.has_limit or sweep.values[fact.number].spec.dtype.kind != "f":
        return None
    near = _near(fact, 1)
    later = list(near.values)[1:]
    if any(_value(sweep, x) is None or x.number not in sweep.kept for x in later):
        return None
    slope, tangents = bend(sweep, fact.number, [x.number for x in later])
    # In a body, the values have other numbers than on the tape.
    tangents = {sweep.values[number].number: tangent for number, tangent in tangents.items()}
    corners = [_for_root(sweep, near, x, mask) for x in later if (mask := _corner(sweep, x)) is not None]
    is_unknown = masks.either(~xp.isfinite(wrap(slope)), _leaks(sweep, near, tangents), *corners)
    return xp.where(is_unknown, math.nan, wrap(slope) * 0.5)  # type: ignore[arg-type]


def _corner(sweep: Reverse, fact: Fact) -> Array | None:
    """Where the op that makes `fact` has no second derivative, though its value is finite."""
    assert fact.maker is not None and fact.maker.op is not None
    operands = [wrap(sweep.values[x.number]) for x in fact.maker.operands]
    if fact.singularity is not None and fact.singularity.kind & FINITE:
        return where_singular(fact.maker.op, fact.singularity, wrap(sweep.values[fact.number]), operands)
    return operands[0] == operands[1] if isinstance(fact.maker.op, CLAMPS) else None


def add_curvature(
    sweep: Reverse,
    link: Link,
    cotangent: Array,
    live: Array | None,
    tape: Sequence[Entry],
    values: Values,
    detach: Callable[[Value], Value],
) -> None:
    """Add what the rule of a root leaves out at zero. `tape` and `values` are those of the enclosing derivative."""
    (fact,), order = link.results, sweep.survey.order
    found, root = fact.singularity, wrap(sweep.values[fact.number])
    assert found is not None
    if not sweep.survey.shows(fact):
        return
    near, is_zero = _near(fact, order), root == 0
    with sweep.trace.pruning(Prunable.ALL):
        tangents = _along_root(sweep, near, tape, values, is_zero, root._value, cotangent._value)
    unproved: list[Array | None] = []
    if (steep := tangents.get(cotangent._value.number)) is not None and cotangent._value.trace is sweep.trace:
        unproved.append(~xp.isfinite(wrap(steep)) & (cotangent == 0))
        slope = xp.where(is_zero & xp.isfinite(wrap(steep)), wrap(steep), 0)
        # Were the slope differentiated, that of each root would pass through those of all later ones.
        slope = slope if order == 3 else wrap(detach(slope._value))
        for x in link.operands:
            value = wrap(sweep.values[x.number])
            term = slope * 0.5 if found.exponent < 1 else ChainMultiply()(xp.astype(slope, value.dtype), value)
            sweep.add(x.number, term._value)
    if not fact.is_suspect:
        return
    if found.kind == Singular.KINK and is_deep(fact):
        unproved.append(cotangent != 0)
    # A cotangent other than zero makes a corner, which has no second derivative to get wrong.
    is_smooth = None if live is None else masks.both(live, cotangent == 0)
    if found.kind == Singular.KINK and order > 3:
        unproved.append(live)
    elif found.kind != Singular.KINK and (
        order > 2 or (link.operands[0].after & FINITE and not is_plain(link.operands[0]))
    ):
        unproved.append(is_smooth)
    elif is_smooth is not None and (leaks := _leaks(sweep, near, tangents)) is not None:
        unproved.append(is_smooth & leaks)
    operands = [wrap(sweep.values[x.number]) for x in link.operands]
    where, is_unknown = at_singularity(link, root, operands), masks.either(*unproved)
    for x, value in zip(link.operands, operands, strict=True):
        if is_unknown is not None:
            keeps_value = found.exponent == 1 and is_plain(x)
            sweep.add(x.number, unknown(where & is_unknown, value, order, keeps_value=keeps_value)._value)
        if found.kind != Singular.KINK and is_smooth is not None:
            # The slope gives the first derivative by the operand. That is all, unless the operand has a slope too.
            sweep.add(x.number, unknown(where & is_smooth, value, order, keeps_value=True)._value)


def _along_root(
    sweep: Reverse, near: _Near, tape: Sequence[Entry], values: Values, is_zero: Array, root: Value, cotangent: Value
) -> Values:
    """By their numbers on `tape`, the slopes of the `cotangent` and of the exits, along the zeros of `root`."""
    if root.trace is not sweep.trace:
        return {}
    numbers = {fact: value.number for fact in near.values if (value := _value(sweep, fact)) is not None}
    followed = set(numbers.values())
    used = {x.number for fact in sweep.survey.facts.values() if fact.power < math.inf and (x := _value(sweep, fact))}
    # A rule's op may have been merged with an earlier one: of another sweep, or one that the function had no use for.
    entries = [
        entry
        for entry in tape[: sweep.start]
        if entry.is_node
        and (followed.intersection(entry.results) or (used.isdisjoint(entry.results) and _is_simple(entry)))
    ]
    entries += [entry for entry in tape[sweep.start :] if _is_simple(entry)]
    goals = [numbers[fact] for fact, _ in near.exits if fact in numbers]
    goals += [cotangent.number] * (cotangent.trace is sweep.trace)
    needed = demanded(entries, reached(entries, [root.number]), goals)
    own: Any = ChainMap({}, values)  # A loop's derivative puts its results in the place of the loop's.
    forward = Forward(sweep.trace, own, {root.number: xp.astype(is_zero, root.spec.dtype)._value}, needed)
    forward.run(entries)
    return forward.tangents


def _value(sweep: Reverse, fact: Fact) -> Value | None:
    """None if it is inside a checkpoint or a body, or outside the one that the sweep is in."""
    value = sweep.values.get(fact.number) if sweep.survey.facts.get(fact.number) is fact else None
    return value if value is not None and value.trace is sweep.trace else None


def _leaks(sweep: Reverse, near: _Near, tangents: Values) -> Array | None:
    """Where a zero of the root may move one of the exits."""
    leaks = []
    for fact, other in near.exits:
        if (value := _value(sweep, fact)) is None:
            return xp.asarray(True)
        if value.number in tangents:
            beside = other and _value(sweep, other)
            moves = wrap(tangents[value.number]) != 0
            leaks.append(_for_root(sweep, near, fact, moves & (wrap(beside) == 0) if beside else moves))
    return masks.either(*leaks)


def _for_root(sweep: Reverse, near: _Near, fact: Fact, mask: Array) -> Array:
    """A mask on `fact`, as one on the root: element by element if they line up, and otherwise all or none."""
    root = sweep.values[next(iter(near.values)).number]
    return mask if not near.values[fact] and mask._spec.shape == root.spec.shape else xp.any(mask)


def _near(root: Fact, order: int) -> _Near:
    moves: dict[Fact, tuple[Op | None, ...]] = {root: ()}
    exits: list[tuple[Fact, Fact | None]] = []
    waiting, seen, count = sorted({link.position: link for link in root.users}.items()), set(), 0
    while waiting:
        position, link = heapq.heappop(waiting)
        if position in seen or all(result.power == math.inf for result in link.results):
            continue
        seen.add(position)
        used, result = [x for x in link.operands if x in moves], link.results[0]
        bends_later = any(each.undone & FINITE for each in link.results)
        bends = bends_later or any(link.undoes(p) for p, x in enumerate(link.operands) if x in moves)
        bends &= any(each.is_wanted for each in link.results)
        if count >= _REACH or not _is_followed(link, root):
            is_sum_of_squares = order > 1 and isinstance(link.op, MatMul) and result.degree > 1 and not bends_later
            exits += [(x, None) for x in used if bends and not is_sum_of_squares]
            continue
        count += isinstance(link.op, Elementwise)
        place = moves[used[0]] + (link.op,) * (not isinstance(link.op, Elementwise | Copy))
        # Where two roots meet, or two elements of one, each has a slope along the other. Not so under `hypot`.
        others = [x for x in link.operands if x.after & FINITE and moves.get(x) != moves[used[0]]]
        if bends and isinstance(link.op, Elementwise) and not isinstance(link.op, Hypot):
            exits += [(used[0], x if _is_lone_root(x) else None) for x in others]
        if moves.setdefault(result, place) != place:
            exits.append((used[0], None))
        for user in result.users:
            heapq.heappush(waiting, (user.position, user))
    return _Near(moves, list(dict.fromkeys(exits)))


def _is_followed(link: Link, root: Fact) -> bool:
    assert root.maker is not None and root.maker.group is not None
    if link.group is None or link.group[: len(root.maker.group)] != root.maker.group:
        return False
    if root.maker.is_in_body and isinstance(link.op, Update | Concatenate):
        return False  # What is read from that array may come from a log.
    # Beside `maximum(x, 0)`, as in a softplus, the corner of `abs(x)` may be gone from here on.
    ties = [x.maker for x in link.operands if x.maker and isinstance(x.maker.op, CLAMPS)]
    is_mended = any(root.maker.operands[0] in tie.operands for tie in ties)
    return isinstance(link.op, (Elementwise, *MOVING)) and not is_mended


def _is_lone_root(fact: Fact) -> bool:
    """Whether `fact` repeats a root that comes from no other, so that it is zero wherever it has a corner."""
    while fact.maker and isinstance(fact.maker.op, (*VIEWS, Slice)):
        fact = fact.maker.operands[0]
    is_root = fact.singularity is not None and fact.singularity.is_at_zero and fact.singularity.kind & FINITE
    return bool(is_root and fact.maker and not any(x.after & FINITE for x in fact.maker.operands))


def _is_simple(entry: Entry) -> bool:
    return entry.is_node and all(is_builtin(op) and not isinstance(op, ControlFlow) for op in entry.ops())
