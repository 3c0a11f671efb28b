"""Finds, before a sweep, where the chain rule might multiply zero by infinity and hide the answer.

Rules take that product to be zero. This is right if the zero stays zero nearby, as that of a dropped element does, or
shrinks faster than the infinity grows. It is wrong in `cbrt(x) ** 3`. The survey says which roots and poles could be
undone like that, and the sweeps check those at run time. What it cannot prove, is checked: so the survey
decides what a derivative costs, and between a right result and NaN.

The bodies of loops and branches are part of one graph, in which each carry has an edge back.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tensorbackend.ops.elementwise import ChainMultiply
from tensorbackend.ops.views import Copy
from tensorbackend.program.op import Op
from tensorbackend.program.spec import Spec
from tensorbackend.transforms import singularities
from tensorbackend.transforms.facts import (
    ROUNDING,
    Fact,
    Link,
    deduce,
    is_deep,
    is_steep,
    is_steeper_than_sqrt,
    powers_used,
    rate_used,
    set_constant,
    strength,
)
from tensorbackend.transforms.singularities import FINITE, NONE, Singular


class Channel(enum.Enum):
    """What a sweep carries for a value. All but the derivative are masks."""

    DERIVATIVE = enum.auto()
    LIVE = enum.auto()
    """A derivative of zero may be zero at this point only."""
    LOST = enum.auto()
    """The tangent has been through a singularity that a later op may undo."""
    LOST_HIGHER = enum.auto()
    """The same, for the derivatives of the tangent."""


class Survey:
    """The facts about the values of one tape, or of one body on it, for a derivative of the given `order`."""

    def __init__(self, order: int = 1, *, is_forward: bool = False) -> None:
        self.order = order
        # An earlier sweep checked its own products, but counts on this one for the curvature that they have at a kink.
        self._trusts_products = order == 1 or not is_forward
        self.facts: dict[int, Fact] = {}
        self.links: list[Link] = []
        self._bodies: dict[tuple[int, int], Survey] = {}
        self._group: tuple[object, ...] = ()
        self.constant_of: Callable[[int], Any] = lambda number: None

    def __getitem__(self, number: int) -> Fact:
        if number not in self.facts:
            self.facts[number] = fact = Fact(number)
            set_constant(fact, self.constant_of(number))
        return self.facts[number]

    def body(self, owner: int, index: int = 0) -> Survey:
        if (key := (owner, index)) not in self._bodies:
            body = self._bodies[key] = Survey(self.order)
            body.links, body._group = self.links, (*self._group, key)
        return self._bodies[key]

    @contextmanager
    def grouping(self, checkpoint: object) -> Iterator[None]:
        self._group += (checkpoint,)
        yield
        self._group = self._group[:-1]

    def add(self, op: Op | None, operands: Iterable[int], results: Iterable[int], specs: Sequence[Spec] = ()) -> None:
        link = self._link(op, [self[n] for n in operands], [self[n] for n in results], self._group, False)
        is_active = any(x.is_active for x in link.operands)
        for result in link.results:
            result.maker = link
            result.is_active = is_active and (not specs or specs[result.number].dtype.kind in "fc")
        if len(link.results) == 1 and specs:
            deduce(link, specs[link.results[0].number])

    def join(self, source: Fact, target: Fact, *, is_only: bool = False, is_row: bool = False) -> None:
        """`target` takes the value of `source`: always if `is_only`, and otherwise on some turn or branch."""
        link = self._link(Copy(), [source], [target], None if is_row else self._group, True)
        target.is_active |= source.is_active
        if is_only:
            deduce(link, None)

    def _link(self, op: Op | None, operands: list[Fact], results: list[Fact], group: Any, is_edge: bool) -> Link:
        self.links.append(link := Link(op, operands, results, len(self.links), group, is_edge))
        for x in operands:
            x.users.append(link)
        return link

    def finish(self, outputs: Iterable[int]) -> None:
        for number in outputs:
            self[number].is_wanted, self[number].power, self[number].least_power = True, 1, 1
        links = [link for link in self.links if any(result.is_active for result in link.results)]
        has_loops = any(link.is_edge for link in links)
        for step, direction in (_look_back, 1), (self._look_ahead, -1), (self._suspect, 1), (self._feed, -1):
            while sum([step(link) for link in links[::direction]]) and has_loops:
                pass

    def reaches(self, power: float) -> bool:
        """Whether this power of a change in the input shows in the derivative."""
        return power <= self.order + ROUNDING

    def shows(self, result: Fact) -> bool:
        """Whether a singular op can show in the derivative. The root in `sqrt(x) ** 3` does only in the second."""
        found, link = result.singularity, result.maker
        assert found is not None and link is not None
        inputs = link.operands if found.kind == Singular.KINK else [link.operands[found.position]]
        return self.reaches(strength(result) * (min(x.degree for x in inputs) if found.is_at_zero else 1))

    def reverse_channels(self, number: int) -> list[Channel]:
        return [Channel.LIVE] * bool(self[number].watched)

    def forward_channels(self, number: int) -> list[Channel]:
        fact = self[number]
        losses = [Channel.LOST, Channel.LOST_HIGHER][: self.order] if fact.watched else []
        return [Channel.LIVE] * fact.feeds_steep + losses

    def _look_ahead(self, link: Link) -> bool:
        results, changed = link.results, False
        is_wanted = any(result.is_wanted for result in results) and not self._is_trusted(link)
        undone = _union(result.undone for result in results) & singularities.passes(link.op)
        for position, x in enumerate(link.operands):
            if not x.is_active or all(result.power == math.inf for result in results):
                continue
            before = x.is_wanted, x.undone, x.power, x.least_power, x.decay, x.rate
            if is_wanted:
                x.is_wanted, x.undone = True, x.undone | undone | link.undoes(position)
            used = *powers_used(link, position), rate_used(link, position)
            x.power, x.least_power, x.decay, x.rate = map(min, before[2:], used)
            changed |= before != (x.is_wanted, x.undone, x.power, x.least_power, x.decay, x.rate)
        return changed

    def _suspect(self, link: Link) -> bool:
        result, found = link.results[0], link.results[0].singularity
        watched, is_rough = _inherited(link, "watched"), any(x.is_rough for x in link.operands)
        if found and found.kind & (Singular.ROOT | Singular.LOG):
            is_rough |= found.exponent > 1 or not self.shows(result)
        if found and result.is_wanted and self.shows(result):
            is_undone = bool(result.undone & found.kind)
            if found.kind == Singular.ROOT and 1 < found.exponent <= result.least_power * found.exponent:
                # A cotangent of zero then vanishes at least linearly, which is worth one more power.
                is_undone &= self.reaches(found.exponent + 1)
            if self.order > 1:
                result.is_suspect = is_undone or is_deep(result) or (found.kind == Singular.ROOT and found.exponent < 1)
            elif found.kind != Singular.KINK and not link.operands[found.position].is_magnitude:
                result.is_suspect = is_undone or is_steep(result)
            watched |= found.kind if result.is_suspect else NONE
        watched = NONE if self._is_trusted(link) else watched
        return _raised(link.results, "watched", watched) | _raised(link.results, "is_rough", is_rough)

    def _feed(self, link: Link) -> bool:
        feeds = any(x.feeds_steep or (x.is_suspect and (self.order > 1 or is_steep(x))) for x in link.results)
        if not feeds or self._is_trusted(link):
            return False
        is_steeper = any(x.feeds_cube_root or (x.is_suspect and is_steeper_than_sqrt(x)) for x in link.results)
        return _raised(link.operands, "feeds_steep", True) | _raised(link.operands, "feeds_cube_root", is_steeper)

    def _is_trusted(self, link: Link) -> bool:
        return self._trusts_products and isinstance(link.op, ChainMultiply)


def _look_back(link: Link) -> bool:
    found = link.results[0].singularity
    return _raised(link.results, "after", _inherited(link, "after") | (found.kind if found else NONE))


def _inherited(link: Link, name: str) -> Singular:
    """The singularities that a result has from its operands. An infinity, once made finite, is as a root."""
    kinds = NONE
    for position, x in enumerate(link.operands):
        if own := getattr(x, name) & singularities.passes(link.op):
            kinds |= own | (Singular.ROOT if own & link.undoes(position) & ~FINITE else NONE)
    return kinds


def _union(kinds: Iterable[Singular]) -> Singular:
    union = NONE
    for kind in kinds:
        if kind:
            union |= kind
    return union


def _raised(facts: Sequence[Fact], name: str, flags: Any) -> bool:
    """Add `flags` to that field of each of `facts`. Whether any was new."""
    changed = False
    for fact in facts if flags else ():
        before = getattr(fact, name)
        if fact.is_active and before | flags != before:
            setattr(fact, name, before | flags)
            changed = True
    return changed
