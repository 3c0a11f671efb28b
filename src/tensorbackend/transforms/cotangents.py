"""Adds up what reaches one value in a reverse pass."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tensorbackend.ops.elementwise import UFUNCS
from tensorbackend.ops.indexing import Scatter
from tensorbackend.ops.views import Slice, Update
from tensorbackend.program.sizes import Shape, Symbol, evaluate, product, symbols_of
from tensorbackend.program.spec import Spec
from tensorbackend.tracing.apply import apply
from tensorbackend.tracing.convert import constant, filled
from tensorbackend.tracing.trace import Value

_LARGE_SHARE = 4
"""A slice with more than one in this many of the elements is large."""


class Cotangent:
    """A running sum, to which a small part can be added at the cost of that part."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._sum: Value | None = None
        self._hole: tuple[Value, Slice] | None = None
        """A further term, but for a slice that an update has replaced. After `x[1:] += y`, it is filled again."""
        self._large: dict[Slice, Value] = {}
        """Further terms, for large slices."""
        self.has_zeros = False
        """Whether a mask, a slice or the like may have left parts of it exactly zero."""

    def add(self, term: Value) -> None:
        self._sum = _plus(self._sum, term)

    def add_around(self, window: Slice, term: Value) -> None:
        """All of `term` but that slice."""
        self._close_hole()
        self._hole = term, window

    def add_slice(self, window: Slice, term: Value) -> None:
        if self._hole is not None and self._hole[1] == window:
            self._close_hole(term)
        elif is_large(window.shape, self._spec.shape):
            self._large[window] = _plus(self._large.get(window), term)
        else:
            self._close_hole()
            self._add_in_place(window, term)

    def add_at(self, indices: Sequence[Value], term: Value) -> None:
        self._sum = apply(Scatter("sum"), self.total(), term, *indices)

    def clear(self) -> None:
        self._sum, self._hole, self._large = None, None, {}

    def total(self) -> Value:
        self._close_hole()
        large, self._large = self._large, {}
        # Padded with zeros, several large slices fuse into one loop. One is better added to what a loop carries.
        is_carried = len(large) == 1 and self._sum is not None and self._sum.source is None
        for window, term in large.items():
            self._add_in_place(window, term) if is_carried else self.add(_updated(zeros(self._spec), window, term))
        return zeros(self._spec) if self._sum is None else self._sum

    def _add_in_place(self, window: Slice, term: Value) -> None:
        if self._sum is None:
            self._sum = _updated(zeros(self._spec), window, term)
        else:
            self._sum = _updated(self._sum, window, _plus(apply(window, self._sum), term))

    def _close_hole(self, filling: Value | None = None) -> None:
        if self._hole is not None:
            (term, window), self._hole = self._hole, None
            self.add(_updated(term, window, filling or zeros(Spec(self._spec.dtype, window.shape))))


def _plus(total: Value | None, term: Value) -> Value:
    return term if total is None else apply(UFUNCS["add"], total, term)


def _updated(base: Value, window: Slice, new: Value) -> Value:
    return apply(Update(window.starts, window.steps), base, new)


def zeros(spec: Spec) -> Value:
    return filled(spec.shape, constant(np.zeros((), spec.dtype)))._value


def is_large(part: Shape, whole: Shape) -> bool:
    """Whether a slice is likely to be a good share of its array. Not if its length follows a counter or data."""
    if any(symbol.from_data for symbol in symbols_of(part) - symbols_of(whole)):
        return False
    typical = defaultdict[Symbol, int](lambda: 1, dict.fromkeys(symbols_of(whole), 1000))
    return _LARGE_SHARE * evaluate(product(part), typical) > evaluate(product(whole), typical)
