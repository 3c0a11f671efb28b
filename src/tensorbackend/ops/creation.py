"""Ops without operands."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorbackend.ops.base import require_lengths
from tensorbackend.program.dtypes import INT64
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import Op
from tensorbackend.program.sizes import Extent, Size, symbols_of, terms_of
from tensorbackend.program.spec import Spec


@dataclass(frozen=True)
class Constant(Op):
    """One number. Larger constants are bindings."""

    family = "tensorbackend.constant.v1"
    value: np.generic

    def infer(self, guards: Guards) -> Spec:
        return Spec(self.value.dtype)

    def evaluate(self, xp: Any) -> Any:
        return xp.from_host(np.asarray(self.value))


@dataclass(frozen=True)
class SizeValue(Op):
    """A size as an int64 number."""

    family = "tensorbackend.size_value.v1"
    size: Extent

    def infer(self, guards: Guards) -> Spec:
        # The length of an axis, give or take a little, always fits.
        is_length = all(
            len(monomial) == 1 and abs(c) == 1 if monomial else abs(c) < 2**32 for monomial, c in terms_of(self.size)
        )
        was_number = isinstance(self.size, Size) and getattr(self.size.atom, "from_data", False)
        if not was_number and (not is_length or any(symbol.signed for symbol in symbols_of([self.size]))):
            guards.require(self.size <= 2**63 - 1, "an integer must fit in int64")
            guards.require(self.size >= -(2**63), "an integer must fit in int64")
        return Spec(INT64)

    def evaluate(self, xp: Any) -> Any:
        return xp.from_host(np.asarray(self.size, INT64))


@dataclass(frozen=True)
class Iota(Op):
    """0, 1, ..., `length` - 1, as int64."""

    family = "tensorbackend.iota.v1"
    length: Extent

    def infer(self, guards: Guards) -> Spec:
        require_lengths(guards, (self.length,))
        return Spec(INT64, (self.length,))

    def evaluate(self, xp: Any) -> Any:
        return xp.arange(self.length, dtype=xp.int64, device=xp.device)
