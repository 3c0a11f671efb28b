"""What is known of an integer before the program runs: an interval, perhaps around a sum of unknowns.

The unknowns keep what intervals alone forget: `x[i : i + 3]` has three elements, whatever the counter `i` is.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

import numpy as np

from tensorbackend.program.dtypes import DType


@dataclass(frozen=True, eq=False)
class Unknown:
    """One integer, such as a loop's counter, that lies between those ends."""

    low: int
    high: int


class Span:
    """The sum of `terms`, which are unknowns with their coefficients, and of something from `start` to `stop`."""

    __slots__ = ("high", "low", "start", "stop", "terms")

    def __init__(self, start: int, stop: int | None = None, terms: Mapping[Unknown, int] | None = None) -> None:
        self.low = self.start = start
        self.high = self.stop = start if stop is None else stop
        self.terms = {unknown: scale for unknown, scale in terms.items() if scale} if terms else {}
        for unknown, scale in self.terms.items():
            self.low += min(scale * unknown.low, scale * unknown.high)
            self.high += max(scale * unknown.low, scale * unknown.high)

    @property
    def value(self) -> int | None:
        """The integer, if it can be only one."""
        return self.low if self.low == self.high else None

    def __add__(self, other: Span) -> Span:
        terms = self.terms | {unknown: self.terms.get(unknown, 0) + scale for unknown, scale in other.terms.items()}
        return Span(self.start + other.start, self.stop + other.stop, terms)

    def __sub__(self, other: Span) -> Span:
        return self + other.scaled(-1)

    def __mul__(self, other: Span) -> Span:
        for a, b in sorted([(self, other), (other, self)], key=lambda pair: len(pair[1].terms)):
            if b.value is not None:
                return a.scaled(b.value)
        corners = [a * b for a, b in product((self.low, self.high), (other.low, other.high))]
        return Span(min(corners), max(corners))

    def __floordiv__(self, other: Span) -> Span:
        """Dividing by zero gives 0."""
        if other.low <= 0 <= other.high:
            most = 0 if other.value == 0 else max(-self.low, self.high)
            return Span(0 if min(self.low, other.low) >= 0 else -most, most)
        corners = [a // b for a, b in product((self.low, self.high), (other.low, other.high))]
        return Span(min(corners), max(corners))

    def __or__(self, other: Span) -> Span:
        """One or the other."""
        if self.terms == other.terms:
            return Span(min(self.start, other.start), max(self.stop, other.stop), self.terms)
        return Span(min(self.low, other.low), max(self.high, other.high))

    def scaled(self, factor: int) -> Span:
        start, stop = sorted([self.start * factor, self.stop * factor])
        return Span(start, stop, {unknown: scale * factor for unknown, scale in self.terms.items()})

    def lies_in(self, other: Span) -> bool:
        return other.low <= self.low and self.high <= other.high


ZERO = FALSE = Span(0)
ONE = TRUE = Span(1)
EITHER = Span(0, 1)


def any_of(dtype: DType) -> Span:
    """For an integer dtype, or for bool."""
    return EITHER if dtype.kind == "b" else Span(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def least(a: Span, b: Span) -> Span:
    if (gap := b - a).low >= 0 or gap.high <= 0:
        return a if gap.low >= 0 else b
    if a.terms == b.terms:
        return Span(min(a.start, b.start), min(a.stop, b.stop), a.terms)
    return Span(min(a.low, b.low), min(a.high, b.high))


def greatest(a: Span, b: Span) -> Span:
    return least(a.scaled(-1), b.scaled(-1)).scaled(-1)


def compared(a: Span, operator: str, b: Span) -> Span:
    """As a bool. The operator is that of a `Relation`."""
    gap = b - a if operator == "<=" else a - b
    if operator in ("<=", ">="):
        return Span(int(gap.low >= 0), int(gap.high >= 0))
    is_equal = Span(int(gap.value == 0), int(gap.low <= 0 <= gap.high))
    return is_equal if operator == "==" else ONE - is_equal
