"""Records the steps of a network as reshapes, transposes, products and sums."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorbackend.einsum.layouts import plan_steps
from tensorbackend.einsum.network import Matrices, Multiply, Network, Order, Pair, Product, runs
from tensorbackend.ops.elementwise import UFUNCS
from tensorbackend.ops.products import MatMul
from tensorbackend.ops.reductions import Max, Sum
from tensorbackend.ops.views import Broadcast, Transpose, inverse
from tensorbackend.program.dtypes import BOOL
from tensorbackend.program.sizes import Extent, Shape, Symbol, evaluate, product, symbols_of
from tensorbackend.tracing.apply import apply
from tensorbackend.tracing.array import Array, wrap
from tensorbackend.tracing.layout import arranged, in_order, memory_order
from tensorbackend.tracing.trace import Trace, Value
from tensorbackend.tracing.views import reshaped, transposed

_GUESSED_SIZE = 32


class Tensor(NamedTuple):
    """Elements in the order of `labels`. The value may have several labels to an axis."""

    value: Value
    labels: Order


def tensor_of(x: Array, labels: Sequence[int]) -> Tensor:
    """`x`, whose axes have those labels, as it will lie in memory."""
    order = memory_order(x)
    value = in_order(x, order)
    lying = [labels[axis] for axis in order]
    # A copy that only permutes is never made if its user can do without it.
    if value.source is not None and isinstance(op := value.source.node.op, Transpose):
        undone = inverse(op.axes)
        return Tensor(transposed(value, undone), tuple([lying[axis] for axis in undone]))
    return Tensor(value, tuple(lying))


def likely_size(extent: Extent, trace: Trace | None) -> int:
    """The example's size if it is at hand; otherwise its bound, or a guess. Nothing is computed or guarded."""
    known = {} if trace is None else trace.sizes

    def likely(symbol: Symbol) -> int:
        if symbol in known:
            return known[symbol]
        return _GUESSED_SIZE if symbol.bound is None else likely_size(symbol.bound, trace)

    # An axis that is 0 or 1 in the example may well be longer later.
    return max(evaluate(extent, {symbol: likely(symbol) for symbol in symbols_of([extent])}), 2)


def contract_pairs(
    tensors: Sequence[Tensor],
    output: Order,
    pairs: Sequence[Pair],
    extents: Sequence[Extent],
    trace: Trace | None,
    *,
    keeps_order: bool,
) -> Array:
    """A new array with the axes of `output`, in C order if `keeps_order`. `extents` has the size of each label.

    There are at least two tensors, of one dtype, and their labels are as `Network` wants them.
    """
    sizes = tuple([likely_size(extent, trace) for extent in extents])
    network = Network(tuple([tensor.labels for tensor in tensors]), output, tuple(pairs), sizes)
    steps = _Steps(tensors, extents)
    for number, step in enumerate(plan_steps(network, keeps_order), len(tensors)):
        steps.tensors[number] = steps.product(step) if isinstance(step, Product) else steps.multiply(step)
    (last,) = steps.tensors.values()
    order = output if keeps_order else last.labels
    result = wrap(steps.grouped(last, [(label,) for label in order]))
    return arranged(result, [order.index(label) for label in output])


class _Steps:
    """Each step uses as few axes as it can, so that many kernels are alike."""

    def __init__(self, tensors: Sequence[Tensor], extents: Sequence[Extent]) -> None:
        self.tensors = dict(enumerate(tensors))
        """Those that no step has used yet."""
        self.extents = extents

    def shape(self, groups: Sequence[Order]) -> Shape:
        return tuple([product([self.extents[label] for label in group]) for group in groups])

    def grouped(self, tensor: Tensor, groups: Sequence[Order]) -> Value:
        """With an axis for each group of labels. That of a group which the tensor lacks has length 1."""
        groups = [group if group and group[0] in tensor.labels else () for group in groups]
        wanted = [label for group in groups for label in group]
        value = tensor.value
        if tuple(wanted) != tensor.labels:
            pieces = runs(tensor.labels, *groups)
            axes = sorted(range(len(pieces)), key=lambda axis: wanted.index(pieces[axis][0]))
            value = transposed(reshaped(value, self.shape(pieces)), tuple(axes))
        return reshaped(value, self.shape(groups))

    def spread(self, tensor: Tensor, groups: Sequence[Order]) -> Value:
        """As `grouped`, but repeated along the groups that the tensor lacks."""
        value, shape = self.grouped(tensor, groups), self.shape(groups)
        return value if value.spec.shape == shape else apply(Broadcast(shape), value)

    def multiply(self, step: Multiply) -> Tensor:
        operands = self.tensors.pop(step.left), self.tensors.pop(step.right)
        groups = runs(step.order, step.inner, *[tensor.labels for tensor in operands])
        value = apply(UFUNCS["multiply"], *[self.spread(tensor, groups) for tensor in operands])
        return _summed(Tensor(value, step.order), groups, step.inner)

    def product(self, step: Product) -> Tensor:
        stack = runs(step.stack, step.late, *[self.tensors[side.tensor].labels for side in (step.left, step.right)])

        def matrices(side: Matrices, must_sum_rows: bool) -> Value:
            groups = (step.inner, side.free) if side.sums_rows else (side.free, step.inner)
            value, rank = self.spread(self.tensors.pop(side.tensor), [*stack, *groups]), len(stack)
            return value if side.sums_rows == must_sum_rows else transposed(value, (*range(rank), rank + 1, rank))

        value = apply(MatMul(), matrices(step.left, False), matrices(step.right, True))
        return _summed(Tensor(value, (*step.stack, *step.left.free, *step.right.free)), stack, step.late)


def _summed(tensor: Tensor, groups: Sequence[Order], labels: Order) -> Tensor:
    """Over `labels`, which make up some of the `groups` that are its leading axes."""
    value = tensor.value
    if axes := tuple([axis for axis, group in enumerate(groups) if group[0] in labels]):
        value = apply((Max if value.spec.dtype == BOOL else Sum)(axes), value)
    return Tensor(value, tuple([label for label in tensor.labels if label not in labels]))
