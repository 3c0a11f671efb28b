"""The view of an array's diagonal."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tensorbackend.errors import ArgumentError, ShapeError
from tensorbackend.ops.creation import Iota
from tensorbackend.ops.indexing import Gather, Scatter
from tensorbackend.program.sizes import Extent, Shape, Symbol
from tensorbackend.program.spec import Spec
from tensorbackend.tracing.apply import apply, guards_of
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.layout import arranged, failure, normal_axis
from tensorbackend.tracing.symint import smaller
from tensorbackend.tracing.trace import Value
from tensorbackend.tracing.views import ViewStep, transposed


@dataclass(frozen=True)
class Diagonal(ViewStep):
    """The diagonal of the first two axes, which becomes the last axis."""

    length: Extent

    def read(self, base: Value) -> Value:
        index = apply(Iota(self.length), trace=base.trace)
        return transposed(apply(Gather(), base, index, index), (*range(1, base.spec.ndim - 1), 0))

    def write(self, base: Value, new: Value) -> Value:
        index, last = apply(Iota(self.length), trace=base.trace), new.spec.ndim - 1
        return apply(Scatter(), base, transposed(new, (last, *range(last))), index, index)

    def strides_from(self, strides: Shape) -> Shape:
        return (*strides[2:], strides[0] + strides[1])

    def of_array(self, base: Any, sizes: dict[Symbol, int]) -> Any:
        return base.diagonal()


def diagonal_view(x: Array, offset: Any, axis1: Any, axis2: Any, *, writeable: bool) -> Array:
    if x.ndim < 2:
        raise failure(ShapeError("diag requires an array of at least two dimensions"), "diagonal", x)
    pair = normal_axis(axis1, x.ndim), normal_axis(axis2, x.ndim)
    if pair[0] == pair[1]:
        raise ArgumentError("axis1 and axis2 cannot be the same")
    x = arranged(x, [*pair, *(axis for axis in range(x.ndim) if axis not in pair)])
    x = x[:, offset:] if offset >= 0 else x[-offset:]
    length = smaller(x._spec.shape[0], x._spec.shape[1], guards_of(x._storage.value))
    return x._viewed(Diagonal(length), Spec(x.dtype, (*x._spec.shape[2:], length)), writeable=writeable)
