"""Adds up what reaches one value in a reverse pass."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tensorbackend.ops.elementwise import UFUNCS
from tensorbackend.ops.indexing import Scatter
from tensorbackend.ops.views import Slice, Update
from tensorbackend.program.sizes import Shape, evaluate, product, symbols_of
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
        self.has_zeros = False
        """Whether a mask, a slice or the like may have left parts of it exactly zero."""

    def add(self, term: Value) -> None:
        self._sum = term if self._sum is None else apply(UFUNCS["add"], self._sum, term)

    def add_slice(self, window: Slice, term: Value) -> None:
        update = Update(window.starts, window.steps)
        # Padded with zeros, a few large slices fuse into one loop. Many small ones are better added in place.
        if self._sum is None or is_large(window.shape, self._spec.shape):
            self.add(apply(update, zeros(self._spec), term))
        else:
            self._sum = apply(update, self._sum, apply(UFUNCS["add"], apply(window, self._sum), term))

    def add_at(self, indices: Sequence[Value], term: Value) -> None:
        self._sum = apply(Scatter("sum"), self.total(), term, *indices)

    def clear(self) -> None:
        self._sum = None

    def total(self) -> Value:
        return zeros(self._spec) if self._sum is None else self._sum


def zeros(spec: Spec) -> Value:
    return filled(spec.shape, constant(np.zeros((), spec.dtype)))._value


def is_large(part: Shape, whole: Shape) -> bool:
    """Whether a slice is likely to be a good share of its array. A size that the array's lacks is taken to be small."""
    typical = defaultdict(lambda: 1, dict.fromkeys(symbols_of(whole), 1000))
    return _LARGE_SHARE * evaluate(product(part), typical) > evaluate(product(whole), typical)
