"""From an equation and its operands to a network: sizes are matched, and what concerns one operand alone is done."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorbackend.einsum.equation import Equation, Label, Term, spelled
from tensorbackend.einsum.paths import choose_pairs, guard_path, strategy_of
from tensorbackend.einsum.steps import contract_pairs, likely_size, tensor_of
from tensorbackend.errors import ShapeError
from tensorbackend.ops.reductions import Max, Sum
from tensorbackend.program.dtypes import BOOL
from tensorbackend.program.guards import Guards
from tensorbackend.program.sites import user_site
from tensorbackend.program.sizes import Extent, Shape
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.diagonals import diagonal_view
from tensorbackend.tracing.layout import arranged, join_shapes, trace_for
from tensorbackend.tracing.symint import holds
from tensorbackend.tracing.trace import Trace
from tensorbackend.tracing.ufuncs import reduced

# With more labels than this, an intermediate could have more axes than an array may. Those of length 1 have to go.
_MANY_LABELS = 56
_LONGEST_EQUATION_SHOWN = 60


class Labelled(NamedTuple):
    array: Array
    labels: Term

    def viewed(self, labels: Sequence[Label]) -> Array:
        """With those axes; a label that it lacks gets length 1."""
        return arranged(self.array, [self.labels.index(label) if label in self.labels else None for label in labels])


class LabelSizes:
    """The size of each label of an equation. The operands' lengths are checked, and guarded."""

    def __init__(self, equation: Equation, shapes: Sequence[Shape], dtypes: Sequence[Any], trace: Trace | None) -> None:
        self._equation, self._shapes, self._dtypes, self.trace = equation, shapes, dtypes, trace
        self._guards = trace.guards if trace else Guards()
        self.sizes: dict[Label, Extent] = {}
        self._origins: dict[Label, int] = {}
        for position, lengths in enumerate([self._own_lengths(position) for position in range(len(shapes))]):
            for label, extent in lengths.items():
                self._match(label, extent, position)

    def _own_lengths(self, position: int) -> dict[Label, Extent]:
        """Within one operand, nothing broadcasts."""
        lengths: dict[Label, Extent] = {}
        for label, extent in zip(self._equation.terms[position], self._shapes[position], strict=True):
            known = lengths.setdefault(label, extent)
            if known is not extent and not holds(known == extent, self.trace, f"einsum's label {spelled([label])}"):
                raise self._mismatch(label, (known, extent), [position])
        return lengths

    def _match(self, label: Label, extent: Extent, position: int) -> None:
        known = self.sizes.setdefault(label, extent)
        origin = self._origins.setdefault(label, position)
        if known is not extent:
            joined = join_shapes([(known,), (extent,)], self.trace, f"einsum's label {spelled([label])}")
            if joined is None:
                raise self._mismatch(label, (known, extent), [origin, position])
            if joined[0] != known:
                self.sizes[label], self._origins[label] = joined[0], position

    def _mismatch(self, label: Label, extents: Sequence[Extent], positions: Sequence[int]) -> ShapeError:

        text, got = str(self._equation), " and ".join(str(self._guards._shown(extent)) for extent in extents)
        is_short = len(text) <= _LONGEST_EQUATION_SHOWN
        name = f'einsum "{text}"' if is_short else "einsum"
        lines = [f"{name} needs one size for {spelled([label])}, but got {got}."]
        for position in positions:
            term, shape = self._equation.terms[position], self._shapes[position]
            spec = f"{self._dtypes[position]}{list(map(self._guards._shown, shape))}"
            lines.append(f"  operand {position}: {spec}" + ("" if is_short else f", labelled {spelled(term)}"))
        return ShapeError("\n".join([*lines, *([f"  at {site}"] if (site := user_site()) else [])]))


class Operands(LabelSizes):
    """The operands of an equation as views in which no label repeats."""

    def __init__(self, equation: Equation, arrays: Sequence[Array]) -> None:
        super().__init__(equation, [x._spec.shape for x in arrays], [x.dtype for x in arrays], trace_for(*arrays))
        self.tensors = list(map(_without_repeats, arrays, equation.terms))

    def without_ones(self) -> list[Labelled]:
        """The tensors without the axes that are known to have length 1, among them all that broadcast."""
        tensors = []
        for x, labels in self.tensors:
            kept = [
                axis for axis, extent in enumerate(x._spec.shape) if not self._is_one(extent, self.sizes[labels[axis]])
            ]
            tensors.append(Labelled(arranged(x, kept) if len(kept) < x.ndim else x, tuple([labels[a] for a in kept])))
        return tensors

    def _is_one(self, extent: Extent, size: Extent) -> bool:
        guards = self._guards
        if isinstance(extent := guards._simplify(extent), int):
            return extent == 1
        if any(symbol.from_data for symbol in extent.symbols):
            # Guards make such sizes equal without making them alike, so one may be 1 only by way of another.
            must_ask = not guards._prove(extent == size) and not guards._guess(size == 1)
        else:
            must_ask = len(self.sizes) > _MANY_LABELS
        if must_ask and guards._hint(extent) == 1:
            return bool(guards._decide(extent == 1, "einsum"))
        return bool(guards._prove(extent == 1))


def contract(equation: Equation, arrays: Sequence[Array], optimize: Any, *, keeps_order: bool = False) -> Array:
    """The contraction of arrays of one dtype. With several of them it is new, and in C order if `keeps_order`.

    With one, it may be a view.
    """
    operands = Operands(equation, arrays)
    tensors, trace = operands.without_ones(), operands.trace
    uses = Counter([*equation.output, *(label for tensor in tensors for label in tensor.labels)])
    tensors = [_summed(tensor, [label for label in tensor.labels if uses[label] == 1]) for tensor in tensors]
    live = dict.fromkeys(label for tensor in tensors for label in tensor.labels)
    numbers = {label: number for number, label in enumerate(live)}
    extents = [trace.guards._simplify(operands.sizes[label]) if trace else operands.sizes[label] for label in live]
    kept = tuple([label for label in equation.output if label in live])
    *terms, output = [tuple([numbers[label] for label in term]) for term in (*(t.labels for t in tensors), kept)]

    strategy = strategy_of(optimize)
    sizes = {number: likely_size(extent, trace) for number, extent in enumerate(extents)}
    pairs = choose_pairs(Equation(tuple(terms), output), sizes, strategy)
    if not pairs:
        return tensors[0].viewed(equation.output)
    # Only jit can answer a guard that fails. Any other program keeps its path for all sizes.
    if isinstance(strategy, str) and trace is not None and trace.root.can_retrace:
        guard_path(terms, output, pairs, extents, trace)
    lying = [tensor_of(tensor.array, term) for tensor, term in zip(tensors, terms, strict=True)]
    result = contract_pairs(lying, output, pairs, extents, trace, keeps_order=keeps_order)
    return Labelled(result, kept).viewed(equation.output)


def _without_repeats(x: Array, term: Term) -> Labelled:
    labels = list(term)
    while len(set(labels)) < len(labels):
        label = next(label for label in labels if labels.count(label) > 1)
        first, second = [axis for axis, other in enumerate(labels) if other == label][:2]
        x = diagonal_view(x, 0, first, second, writeable=True)
        labels = [other for axis, other in enumerate(labels) if axis not in (first, second)] + [label]
    return Labelled(x, tuple(labels))


def _summed(tensor: Labelled, labels: Sequence[Label]) -> Labelled:
    if not labels:
        return tensor
    kind = Max if tensor.array.dtype == BOOL else Sum
    total = reduced(kind, tensor.array, [tensor.labels.index(label) for label in labels])
    return Labelled(total, tuple([label for label in tensor.labels if label not in labels]))
