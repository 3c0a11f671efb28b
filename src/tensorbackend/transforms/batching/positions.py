"""`x[i]` for an integer that differs along the batch.

For one example that is a view, whose start is a size. For the batch the size becomes an array, and the view a gather.
"""

from __future__ import annotations

from collections.abc import Sequence, Set

from tensorbackend import array_api as xp
from tensorbackend.ops.checks import AsSize, CheckIndex, Position
from tensorbackend.ops.creation import SizeValue
from tensorbackend.ops.indexing import Gather, Scatter
from tensorbackend.ops.views import Reshape, Slice, Transpose, Update, inverse, stacked
from tensorbackend.program.op import Mapped, Op
from tensorbackend.program.program import Node
from tensorbackend.program.sizes import Extent, Shape, Symbol, symbols_of
from tensorbackend.program.spec import Spec
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.convert import size_value


def is_positional(node: Node, specs: Sequence[Spec], ragged: Set[Symbol]) -> bool:
    """Whether the `ragged` sizes serve `node` only as the positions of elements."""

    def is_offset(extent: Extent) -> bool:
        found = symbols_of([extent]) & ragged
        return len(found) == 1 and ragged.isdisjoint(symbols_of([extent - next(iter(found)).size]))

    op = node.op
    if not ragged.isdisjoint(symbols_of(e for number in node.operands + node.results for e in specs[number].shape)):
        return False
    if isinstance(op, Position):
        return op.role == "element" and is_offset(op.index) and ragged.isdisjoint(symbols_of([op.extent]))
    if isinstance(op, Slice | Update):
        lengths = op.shape if isinstance(op, Slice) else specs[node.operands[1]].shape
        pairs = zip(op.starts, lengths, strict=True)
        return all(ragged.isdisjoint(symbols_of([start])) or (is_offset(start) and n == 1) for start, n in pairs)
    return isinstance(op, AsSize) or (isinstance(op, SizeValue) and is_offset(op.size))


class Positions:
    def __init__(self) -> None:
        self.arrays: dict[Symbol, Array] = {}
        """What each ragged size is for each example."""

    def batch(self, op: Op, mapped: Mapped, operands: Sequence[Array]) -> Array:
        """The result of an op that `is_positional`."""
        if isinstance(op, Position):
            index = self._array(op.index)
            CheckIndex(op.axis, op.extent).batch(xp, (True, True), index, index)
            return xp.where(index < 0, index + size_value(op.extent), index)
        if isinstance(op, Slice):
            window, indices, order = self._window(op.starts, op.steps, op.shape, operands[0], mapped[0])
            rows = Gather().batch(xp, (mapped[0], *[True] * len(indices)), order(window(operands[0])), *indices)
            return Reshape((rows._spec.shape[0], *op.shape))(rows)
        if isinstance(op, Update):
            return self._updated(op, mapped, operands)
        return self._array(op.size) if isinstance(op, SizeValue) else operands[0]

    def _updated(self, op: Update, mapped: Mapped, operands: Sequence[Array]) -> Array:
        like = self.arrays[next(iter(symbols_of(op.starts) & self.arrays.keys()))]
        base, new, _ = stacked((*mapped, True), [*operands, like])
        window, indices, order = self._window(op.starts, op.steps, new._spec.shape[1:], base, True)
        part = order(window(base))
        rows = Reshape(part._spec.shape[:1] + part._spec.shape[1 + len(indices) :])(new)
        part = Scatter().batch(xp, (True,) * (2 + len(indices)), part, rows, *indices)
        return Update(window.starts, window.steps)(base, Transpose(inverse(order.axes))(part))

    def _window(
        self, starts: Shape, steps: tuple[int, ...], shape: Shape, x: Array, is_mapped: bool
    ) -> tuple[Slice, list[Array], Transpose]:
        """The slice of the other axes, the indices along the ragged ones, and what puts those first."""
        lead, whole = int(is_mapped), x._spec.shape
        picks = [(0, 1, whole[0])] * lead + list(zip(starts, steps, shape, strict=True))
        axes = [axis for axis, pick in enumerate(picks) if not symbols_of(pick[:1]).isdisjoint(self.arrays)]
        indices = [self._array(picks[axis][0]) for axis in axes]
        window = Slice(
            *zip(*[(0, 1, whole[axis]) if axis in axes else pick for axis, pick in enumerate(picks)], strict=True)
        )
        others = [axis for axis in range(lead, x.ndim) if axis not in axes]
        return window, indices, Transpose((*range(lead), *axes, *others))

    def _array(self, extent: Extent) -> Array:
        (symbol,) = symbols_of([extent]) & self.arrays.keys()
        offset = extent - symbol.size
        return self.arrays[symbol] if offset == 0 else self.arrays[symbol] + size_value(offset)
