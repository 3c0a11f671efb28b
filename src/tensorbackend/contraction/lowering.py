"""A contraction as sums, transposes and matrix products."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from tensorbackend.contraction.equation import Equation, Label, Term, spelled
from tensorbackend.contraction.paths import choose_pairs
from tensorbackend.errors import ShapeError
from tensorbackend.numpy_api.views import diagonal_view
from tensorbackend.ops.products import MatMul
from tensorbackend.ops.reductions import Max, Sum
from tensorbackend.program.dtypes import BOOL
from tensorbackend.program.sizes import Extent, product
from tensorbackend.tracing.apply import apply, guards_of
from tensorbackend.tracing.array import Array, wrap
from tensorbackend.tracing.layout import arranged, failure, join_shapes, memory_order, trace_for
from tensorbackend.tracing.symint import holds
from tensorbackend.tracing.ufuncs import reduced, ufunc
from tensorbackend.tracing.views import reshaped

_GUESSED_SIZE = 64


class Tensor(NamedTuple):
    array: Array
    labels: Term

    def viewed(self, labels: Sequence[Label]) -> Array:
        """With those axes; a label that it lacks gets length 1."""
        return arranged(self.array, [self.labels.index(label) if label in self.labels else None for label in labels])


def contract(equation: Equation, operands: Sequence[Array], optimize: Any) -> Array:
    """The contraction of operands of one dtype. With one operand and nothing to sum, it is a view."""
    tensors = [_without_repeats(x, term, operands) for x, term in zip(operands, equation.terms, strict=True)]
    sizes = _sizes(tensors, operands)
    guards = guards_of(*(x._storage.value for x in operands))
    tensors = [_without_ones(tensor, sizes, guards) for tensor in tensors]
    hints = {label: _GUESSED_SIZE if (hint := guards._hint(size)) is None else hint for label, size in sizes.items()}
    uses = Counter([*equation.output, *(label for tensor in tensors for label in tensor.labels)])
    tensors = [_summed(tensor, [label for label in tensor.labels if uses[label] == 1]) for tensor in tensors]
    live = {label for tensor in tensors for label in tensor.labels}
    network = Equation(tuple(t.labels for t in tensors), tuple(label for label in equation.output if label in live))
    for first, second in choose_pairs(network, hints, optimize):
        left, right = sorted((tensors[first], tensors[second]), key=lambda t: -product(map(hints.get, t.labels)))  # type: ignore[arg-type]
        uses.subtract(set(left.labels) & set(right.labels))
        tensors.append(_pair(left, right, [label for label in left.labels if uses[label] == 1], sizes))
    return tensors[-1].viewed(equation.output)


def _without_repeats(x: Array, term: Term, operands: Sequence[Array]) -> Tensor:
    labels = list(term)
    while repeated := [label for label, count in Counter(labels).items() if count > 1]:
        first, second = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        if not holds(x._spec.shape[first] == x._spec.shape[second], trace_for(x), "einsum"):
            raise failure(
                ShapeError(f"needs one size for the repeated label {spelled(repeated[:1])}"), "einsum", *operands
            )
        x = diagonal_view(x, 0, first, second, writeable=True)
        labels = [label for axis, label in enumerate(labels) if axis not in (first, second)] + repeated[:1]
    order = memory_order(x)
    return Tensor(arranged(x, order), tuple(labels[axis] for axis in order))


def _sizes(tensors: Sequence[Tensor], operands: Sequence[Array]) -> dict[Label, Extent]:
    sizes: dict[Label, Extent] = {}
    trace = trace_for(*operands)
    for position, tensor in enumerate(tensors):
        for label, extent in zip(tensor.labels, tensor.array._spec.shape, strict=True):
            joined = join_shapes([(sizes.get(label, 1),), (extent,)], trace, f"einsum's label {spelled([label])}")
            if joined is None:
                others = [i for i, other in enumerate(tensors[:position]) if label in other.labels]
                problem = (
                    f"needs one size for the label {spelled([label])}, but operands {others[-1]} and {position} differ"
                )
                raise failure(ShapeError(problem), "einsum", *operands)
            sizes[label] = joined[0]
    return sizes


def _without_ones(tensor: Tensor, sizes: dict[Label, Extent], guards: Any) -> Tensor:
    """Drop the axes that are known to have length 1, among them all that broadcast."""
    kept = [axis for axis, extent in enumerate(tensor.array._spec.shape) if not guards._prove(extent == 1)]
    return Tensor(arranged(tensor.array, kept), tuple(tensor.labels[axis] for axis in kept))


def _summed(tensor: Tensor, labels: Collection[Label]) -> Tensor:
    if not labels:
        return tensor
    kind = Max if tensor.array.dtype == BOOL else Sum
    total = reduced(kind, tensor.array, [tensor.labels.index(label) for label in labels])
    return Tensor(total, tuple(label for label in tensor.labels if label not in labels))


def _pair(left: Tensor, right: Tensor, inner: list[Label], sizes: dict[Label, Extent]) -> Tensor:
    batch = [label for label in left.labels if label in right.labels and label not in inner]
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]
    if not inner or not (rows or columns):
        labels = (*left.labels, *columns)
        return _summed(Tensor(ufunc("multiply", left.viewed(labels), right.viewed(labels)), labels), inner)

    def matrices(tensor: Tensor, first: list[Label], second: list[Label]) -> Any:
        shape = [*(sizes[label] for label in batch), *(product(sizes[label] for label in g) for g in (first, second))]
        return reshaped(tensor.viewed([*batch, *first, *second])._value, tuple(shape))

    labels = (*batch, *rows, *columns)
    value = apply(MatMul(), matrices(left, rows, inner), matrices(right, inner, columns))
    return Tensor(wrap(reshaped(value, tuple(sizes[label] for label in labels))), labels)
