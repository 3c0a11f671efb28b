"""Arrays whose lengths are known only when the program runs. XLA holds each in a tensor as large as it can get."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tensorbackend.errors import UnsupportedError
from tensorbackend.export.module import Module, Tensor, shape_of
from tensorbackend.export.tensors import Index, fit, full, number, positions
from tensorbackend.program.op import Op
from tensorbackend.program.sizes import Extent


class Padded(NamedTuple):
    """The array is the leading corner of the tensor, and the rest may hold anything."""

    tensor: Tensor
    lengths: tuple[Index, ...]
    """One that is an int is the tensor's too."""

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.tensor)

    def inside(self, axes: Iterable[int] | None = None) -> Tensor:
        """Which elements lie in the array along `axes`, by default along all."""
        mask = number(True, self.tensor, "bool")
        for axis in range(len(self.lengths)) if axes is None else axes:
            if not isinstance(length := self.lengths[axis], int):
                mask &= positions(self.tensor, axis) < length
        return full(self.shape, mask)

    def filled(self, value: Any, axes: Iterable[int]) -> Tensor:
        """The tensor, with `value` beyond the ends of those axes."""
        axes = [axis for axis in axes if not isinstance(self.lengths[axis], int)]
        return self.inside(axes).select(self.tensor, number(value, self.tensor)) if axes else self.tensor

    def fitted(self, shape: Sequence[int]) -> Padded:
        return Padded(fit(self.tensor, shape), self.lengths)

    def fixed_length(self, axis: int) -> int:
        if not isinstance(length := self.lengths[axis], int):
            raise UnsupportedError("it needs a fixed length there, and this one varies")
        return length


class Target(NamedTuple):
    """The result that a rule is to make, and what it may ask of the program around it."""

    module: Module
    lengths: tuple[Index, ...]
    shape: tuple[int, ...]
    """The bounds of the lengths. Along an axis that varies, any tensor will do that holds the array."""
    size: Callable[[Extent], Index]
    require: Callable[[Tensor], None]


Rule = Callable[..., Tensor]
"""Takes an op, its target and its padded operands."""

RULES: dict[type[Op], Rule] = {}


def rule(*kinds: type[Op]) -> Callable[[Rule], Rule]:
    """Registers how those ops and their subclasses are written."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, function))
        return function

    return register


def alike(operands: Sequence[Padded]) -> list[Padded]:
    """Arrays of one shape, in tensors of one shape."""
    shape = list(map(min, zip(*[x.shape for x in operands], strict=True)))
    return [x.fitted(shape) for x in operands]
