"""Turns the terms of a group into scalar statements."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, reduce
from itertools import islice
from typing import Any, cast

import numpy as np

from tensorbackend.compiler.builder import Builder, Reference
from tensorbackend.compiler.facts import Facts
from tensorbackend.compiler.fusion import piece_starts
from tensorbackend.compiler.groups import Group, Term, Write
from tensorbackend.compiler.indices import ZERO, Affine, Index, Scope, axes_of, combine, innermost, limits, resolve
from tensorbackend.compiler.places import Buffer, Place
from tensorbackend.compiler.plan import KernelStep, Operand, ProductStep
from tensorbackend.compiler.tiny import Entries
from tensorbackend.kernels.form import Combine
from tensorbackend.kernels.scalars import Complex, Emitter, Parts, Scalar, constant, storage
from tensorbackend.ops.creation import Constant, Iota, SizeValue
from tensorbackend.ops.elementwise import Elementwise
from tensorbackend.ops.elementwise.arithmetic import Add, Subtract
from tensorbackend.ops.elementwise.complex_math import multiply_unfused
from tensorbackend.ops.linalg.entries import entry_of, parts_of
from tensorbackend.ops.reductions import Reduce
from tensorbackend.ops.views import Concatenate, Update
from tensorbackend.program.dtypes import BOOL, DType
from tensorbackend.program.guards import Guards
from tensorbackend.program.program import Node
from tensorbackend.program.sizes import Extent, Shape
from tensorbackend.program.spec import Spec


class Lowering:
    """The body of a group's kernel. Its loads are known at once, so that its stores can be placed with them in mind."""

    def __init__(self, group: Group, facts: Facts, known: Guards, locate: Callable[[int], Place]) -> None:
        self.builder = Builder(group.rows)
        self._facts, self._known, self._locate = facts, known, locate
        self._elements: dict[Term, Parts] = {}
        self._matrices: Sequence[Any] = ()
        """The results of its `Entries`. No kernel has two."""
        self._indices: dict[tuple[Buffer, Affine], tuple[Place, Index]] = {}
        """Where in its array each plain load lies, by its address."""
        for term in reversed(group.computed):
            self._element(term)
        for write in group.writes:
            for term in write.term, *write.positions, *filter(None, [write.mask]):
                self._element(term)

    def target(self, write: Write, place: Place) -> Reference:
        """What `write` would touch, if its value lay at `place`."""
        index = resolve(write.index)
        if write.positions:
            address = combine(index, place.strides[len(write.positions) :], place.offset)
            return Reference(place.buffer, address, self.builder.rows, False)
        scope = innermost(axes_of(index), self.builder.rows)
        return Reference(place.buffer, combine(index, place.strides, place.offset), scope)

    def conflicts(self, write: Write, place: Place) -> bool:
        """Whether `write`, with its value at `place`, could change an element that the kernel has yet to load."""
        target = self.target(write, place)
        loads = [load for load in self.builder.loads if load.buffer is target.buffer]
        if not target.is_plain:
            return bool(loads)
        return any(load != target and not self._misses(load, resolve(write.index), place) for load in loads)

    def _misses(self, load: Reference, index: Index, place: Place) -> bool:
        """Whether along some axis all that is loaded lies to one side of `index`."""
        array, loaded = self._indices.get((load.buffer, load.address), (None, ()))
        if array != place or not load.is_plain:
            return False
        for ours, theirs in zip(map(limits, index), map(limits, loaded), strict=True):
            if (
                ours
                and theirs
                and any(self._known._prove(a[0] - b[1] >= 1) for a, b in ((ours, theirs), (theirs, ours)))
            ):
                return True
        return False

    def store(self, write: Write, place: Place) -> None:
        offset, mask = self._offset(place, write.positions) if write.positions else (None, None)
        if write.mask is not None:
            (mask,) = self._element(write.mask)
        self.builder.store(self.target(write, place), self._element(write.term), offset, mask, write.combine)

    def _element(self, term: Term) -> Parts:
        """Loads and constants are made at their first use, so that a kernel's text depends on its own ops alone."""
        term = _settled(term)
        if term not in self._elements:
            if term.node is None:
                self._elements[term] = self._load(term, self._locate(term.value), term.index)
            else:
                self._elements[term] = self._compute(term, term.node, list(map(self._element, term.operands)))
        return self._elements[term]

    def _load(self, term: Term, place: Place, index: Index, positions: Sequence[Term] = ()) -> Parts:
        index, leading = resolve(index), len(positions)
        walked, offset, conditions = self._gathered(place, positions)
        if term.may_stray:
            for position, extent, stride in zip(index, place.shape[leading:], place.strides[leading:], strict=True):
                # Along an axis that repeats one element, any position will do, unless there is no such element.
                if stride != 0 or extent == 0:
                    conditions += self._between(position, 0, extent)
        address = combine(walked + index, place.strides, place.offset)
        scope = innermost(axes_of(walked + index), self.builder.rows)
        if offset is None and not conditions:
            self._indices[place.buffer, address] = place, walked + index
        return self.builder.load(place.buffer, address, scope, offset, _all(conditions))

    def _gathered(self, place: Place, positions: Sequence[Term]) -> tuple[Index, Scalar | None, list[Scalar]]:
        """Leading positions as an index plus an offset in elements, and the conditions for them to lie in the array.

        The more of them is an index, the more a backend can read as whole vectors: `x[i[:, None] + arange(m)]`.
        """
        walked, offsets, conditions = [], [], []
        for term, extent, stride in zip(positions, place.shape, place.strides, strict=False):
            counted, others = _summands(term)
            walked.append(counted)
            for other, is_added in others:
                offset = self._scaled(other, stride)
                offsets.append(offset if is_added else -offset)
            conditions += self._inside(term, extent) if others else self._between(counted, 0, extent)
        return tuple(walked), reduce(operator.add, offsets) if offsets else None, conditions

    def _offset(self, place: Place, positions: Sequence[Term]) -> tuple[Scalar, Scalar | None]:
        """How far in elements some leading positions lead, and whether they lie in the array."""
        offsets, conditions = [], []
        for term, extent, stride in zip(positions, place.shape, place.strides, strict=False):
            offsets.append(self._scaled(term, stride))
            conditions += self._inside(term, extent)
        return reduce(operator.add, offsets), _all(conditions)

    def _scaled(self, term: Term, stride: Extent) -> Scalar:
        (position,) = self._element(term)
        return position if stride == 1 else position * self.builder.size(stride)

    def _inside(self, term: Term, extent: Extent) -> list[Scalar]:
        (position,) = self._element(term)
        return [position >= 0, position < self.builder.size(extent)]

    def _between(self, position: Affine, start: Extent, stop: Extent) -> list[Scalar]:
        """The comparisons in `start <= position < stop` that cannot be proved."""
        ends = limits(position)
        # With the constant on the other side, shifted positions share their varying part.
        varying, shift = position._replace(constant=0), position.constant
        conditions = []
        if ends is None or not self._known._prove(ends[0] - start >= 0):
            conditions.append(self.builder.position(varying) >= self.builder.size(start - shift))
        if ends is None or not self._known._prove(stop - 1 - ends[1] >= 0):
            conditions.append(self.builder.position(varying) < self.builder.size(stop - shift))
        return conditions

    def _compute(self, term: Term, node: Node, operands: list[Parts]) -> Parts:
        op, specs = node.op, self._facts.specs
        if isinstance(op, Elementwise):
            return applied(op, [specs[value] for value in node.operands], operands)
        if isinstance(op, Constant):
            return constant_parts(self.builder, op.value)
        if isinstance(op, SizeValue):
            return [self.builder.size(op.size)]
        if isinstance(op, Reduce):
            if term.loop is None:
                return [fold(op.combine, column) for column in zip(*operands, strict=True)]
            return [self.builder.reduce(term.loop, op.combine, part) for part in operands[0]]
        index = resolve(term.index)
        if isinstance(op, Entries):
            return self._entry(op, node, operands, term.value, index)
        if isinstance(op, Iota):
            return [self.builder.position(index[0])]
        if isinstance(op, Update):
            return self._choose(index, op.starts, specs[node.operands[1]].shape, operands[1], operands[0])
        if isinstance(op, Concatenate):
            chosen = operands[0]
            for starts, piece in zip(piece_starts(node, self._facts)[1:], operands[1:], strict=True):
                position = index[op.axis]
                beyond = self.builder.size(starts[op.axis] - position.constant)
                chosen = _select(self.builder.position(position._replace(constant=0)) >= beyond, piece, chosen)
            return chosen
        trailing = index[specs[node.operands[1]].ndim :]
        return self._load(term, self._locate(node.operands[0]), trailing, term.operands)

    def _entry(self, op: Entries, node: Node, operands: list[Parts], value: int, index: Index) -> Parts:
        specs = self._facts.specs
        if not self._matrices:
            given = map(entry_of, operands)
            sides = [cast(tuple[int, int], specs[operand].shape[-2:]) for operand in node.operands]
            self._matrices = op.op.entries(*[[list(islice(given, n)) for _ in range(m)] for m, n in sides])
        found = self._matrices[node.results.index(value)]
        for position in index[specs[node.operands[0]].ndim - 2 :]:
            found = found[position.constant]
        return [part.cast(storage(specs[value].dtype)[0]) for part in parts_of(found)]

    def _choose(self, index: Index, starts: Shape, shape: Shape, inside: Parts, outside: Parts) -> Parts:
        conditions = []
        for position, start, length in zip(index, starts, shape, strict=True):
            conditions += self._between(position, start, start + length)
        condition = _all(conditions)
        return inside if condition is None else _select(condition, inside, outside)


def _settled(term: Term) -> Term:
    """The term that `term` equals, which is computed or loaded."""
    while term.node is None and term.operands:
        (term,) = term.operands
    return term


def _summands(term: Term, depth: int = 4) -> tuple[Affine, list[tuple[Term, bool]]]:
    """An int64 as a function of the axes, and other terms that are each added to it or else subtracted."""
    term = _settled(term)
    op = term.node and term.node.op
    if isinstance(op, Iota):
        return resolve(term.index)[0], []
    if isinstance(op, Add | Subtract) and depth:
        (left, firsts), (right, seconds) = (_summands(operand, depth - 1) for operand in term.operands)
        if left != ZERO or right != ZERO:
            adds = isinstance(op, Add)
            others = firsts + [(other, is_added == adds) for other, is_added in seconds]
            return combine([left, right], [1, 1 if adds else -1]), others
    return ZERO, [(term, True)]


def copy_step(source: Place | None, target: Place, mask: Place | None = None) -> KernelStep:
    """Copy `source`, or else zeros, to `target`; with a `mask`, only where that is true."""
    places = [place for place in (source, mask, target) if place is not None]
    strides = source and source.strides, mask and mask.strides, target.strides
    step = _copy_pattern(target.buffer.dtype, target.shape, *strides, places[0].buffer.origin == "host")
    operands = [Operand(p.buffer, p.offset, operand.strides) for p, operand in zip(places, step.operands, strict=True)]
    return KernelStep(step.kernel, step.extents, tuple(operands), ())


@lru_cache(maxsize=256)
def _copy_pattern(
    dtype: DType, shape: Shape, source: Shape | None, mask: Shape | None, target: Shape, from_host: bool
) -> KernelStep:
    """A copy between buffers that stand in for any with these strides."""
    rows = Scope()
    builder, index = Builder(rows), rows.span(shape)
    if source is None:
        parts = constant_parts(builder, dtype.type(0))
    else:
        parts = builder.load(Buffer(dtype, shape, "host" if from_host else "plan"), combine(index, source), rows)
    chosen = None if mask is None else builder.load(Buffer(BOOL, shape), combine(index, mask), rows)[0]
    builder.store(Reference(Buffer(dtype, shape), combine(index, target), rows), parts, mask=chosen)
    return builder.finish()


def product_kernel(step: ProductStep) -> KernelStep:
    """The same product, as a sum for each element."""
    rows = Scope()
    builder, loop = Builder(rows), Scope(rows, 1)
    (*batch, i, j), (k,) = rows.span(step.shape[:-1]), loop.span(step.shape[-1:])
    factors = []
    for (buffer, offset, strides), index in zip(step.operands, [(*batch, i, k), (*batch, k, j)], strict=False):
        factors.append(builder.load(buffer, combine(index, strides, offset), innermost(axes_of(index), rows)))
    buffer, offset, strides = step.operands[2]
    totals = [builder.reduce(loop, "sum", part) if loop.axes else part for part in multiplied(*factors)]
    builder.store(Reference(buffer, combine((*batch, i, j), strides, offset), rows), totals)
    return builder.finish()


def applied(op: Elementwise, specs: Sequence[Spec], operands: Sequence[Parts]) -> Parts:
    elements = [parts[0] if len(parts) == 1 else Complex(*parts) for parts in operands]
    element = op.element(tuple([spec.dtype for spec in specs]), *elements)
    return element if isinstance(element, Complex) else [element]


def multiplied(a: Parts, b: Parts) -> Parts:
    """As BLAS does it, with no care for infinities."""
    return [a[0] * b[0]] if len(a) == 1 else multiply_unfused(Complex(*a), Complex(*b))


def constant_parts(builder: Emitter, value: np.generic) -> Parts:
    dtype, _ = storage(value.dtype)
    return [constant(builder, part, dtype) for part in np.array([value]).view(dtype)]


def _all(conditions: Iterable[Scalar]) -> Scalar | None:
    conditions = list(conditions)
    return reduce(operator.and_, conditions) if conditions else None


def _select(condition: Scalar, if_true: Parts, if_false: Parts) -> Parts:
    return [condition.select(a, b) for a, b in zip(if_true, if_false, strict=True)]


def fold(how: Combine, scalars: Sequence[Scalar]) -> Scalar:
    """What a loop's reduction would give."""
    is_float = scalars[0].dtype.startswith("float")
    if how == "sum":
        return reduce(operator.add, scalars, scalars[0].constant(0))
    if how == "prod":
        return reduce(operator.mul, scalars)
    if scalars[0].dtype == "bool":
        return reduce(operator.or_ if how == "max" else operator.and_, scalars)

    def extreme(a: Scalar, b: Scalar) -> Scalar:
        wins = a > b if how == "max" else a < b
        return (wins | a.ne(a) if is_float else wins).select(a, b)

    return reduce(extreme, scalars)
