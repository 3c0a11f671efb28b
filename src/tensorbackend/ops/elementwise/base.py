"""What all elementwise ops share."""

from __future__ import annotations

from dataclasses import dataclass

from tensorbackend.loops.scalars import Element
from tensorbackend.program.dtypes import DType
from tensorbackend.program.op import Op


@dataclass(frozen=True)
class Elementwise(Op):
    """Operands of one shape, and one result of that shape whose every element depends on theirs at its place alone."""

    def fuses(self, *dtypes: DType) -> bool:
        """Whether `element` handles operands of these dtypes. If not, a plan calls `evaluate`."""
        raise NotImplementedError

    def element(self, dtypes: tuple[DType, ...], *operands: Element) -> Element:
        """One element of the result, in the loop form's vocabulary."""
        raise NotImplementedError

    def cost(self, *dtypes: DType) -> int:
        """Rough time for an element, counted in additions: the planner weighs computing it again against storing it."""
        raise NotImplementedError
