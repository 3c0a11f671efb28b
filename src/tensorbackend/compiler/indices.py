"""Positions in an array as affine functions of a kernel's axes, and what views do to them."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from tensorbackend.ops.views import Broadcast, Reshape, Slice, Transpose, inverse
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import Op
from tensorbackend.program.sizes import Extent, Shape, divide_exactly, never_negative, product

_serials = itertools.count()


class Scope:
    """One level of a kernel's loop nest: its rows, or a loop."""

    def __init__(self, parent: Scope | None = None, level: float = 0) -> None:
        self.parent = parent
        self.level = level
        """A loop runs after its siblings of lower level, whose results it may use."""
        self.axes: list[Axis] = []
        self.loops: dict[Hashable, tuple[Scope, Index]] = {}
        """The reduction loops directly inside, each with its position along the reduced axes."""

    def span(self, shape: Iterable[Extent]) -> Index:
        """An index that visits every element of `shape`, along new axes of this scope."""
        index = []
        for extent in shape:
            if extent != 1:
                self.axes.append(Axis(extent, self))
            index.append(ZERO if extent == 1 else Affine(0, ((self.axes[-1], 1),)))
        return tuple(index)

    def outward(self) -> list[Scope]:
        """This scope and those around it."""
        scopes = [self]
        while scopes[-1].parent:
            scopes.append(scopes[-1].parent)
        return scopes

    def bound_axes(self) -> list[Axis]:
        return [axis for scope in self.outward() for axis in scope.axes]


class Axis:
    __slots__ = ("extent", "parts", "scope", "serial")

    def __init__(self, extent: Extent, scope: Scope) -> None:
        self.extent, self.scope = extent, scope
        self.serial = next(_serials)
        self.parts: Affine | None = None

    def split(self, outer_extent: Extent, inner_extent: Extent) -> None:
        """Give way to two axes. Indices that name this one go stale, until `resolve` renews them."""
        outer, inner = Axis(outer_extent, self.scope), Axis(inner_extent, self.scope)
        position = self.scope.axes.index(self)
        self.scope.axes[position : position + 1] = outer, inner
        self.parts = Affine(0, ((outer, inner_extent), (inner, 1)))


class Affine(NamedTuple):
    """A constant plus a multiple of each of some axes."""

    constant: Extent
    terms: tuple[tuple[Axis, Extent], ...] = ()


Index = tuple[Affine, ...]
ZERO = Affine(0)


def combine(positions: Iterable[Affine], scales: Iterable[Extent], constant: Extent = 0) -> Affine:
    """`constant` plus each position times its scale."""
    sums: dict[Axis, Extent] = {}
    for position, scale in zip(positions, scales, strict=True):
        if position.constant != 0:
            constant = constant + position.constant * scale
        for axis, coefficient in position.terms:
            term = scale if coefficient == 1 else coefficient * scale
            sums[axis] = sums[axis] + term if axis in sums else term
    terms = [term for term in sums.items() if term[1] != 0]
    return Affine(constant, tuple(sorted(terms, key=lambda term: term[0].serial)))


def resolve(index: Index) -> Index:
    """`index` in terms of the axes that have not been split."""
    while any(axis.parts for position in index for axis, _ in position.terms):
        index = tuple(
            combine([axis.parts or Affine(0, ((axis, 1),)) for axis, _ in terms], [c for _, c in terms], constant)
            for constant, terms in index
        )
    return index


def axes_of(index: Index) -> set[Axis]:
    return {axis for position in index for axis, _ in position.terms}


def innermost(axes: Iterable[Axis], rows: Scope) -> Scope:
    """The outermost scope in which all of `axes` are bound."""
    scope = rows
    for axis in axes:
        if axis.scope is not scope and scope in axis.scope.outward():
            scope = axis.scope
    return scope


def limits(position: Affine) -> tuple[Extent, Extent] | None:
    """The least and greatest values that `position` takes, if that can be said."""
    low = high = position.constant
    for axis, coefficient in position.terms:
        if never_negative(coefficient, {}):
            high = high + coefficient * (axis.extent - 1)
        elif never_negative(-coefficient, {}):
            low = low + coefficient * (axis.extent - 1)
        else:
            return None
    return low, high


def visits_each_once(index: Index, shape: Shape, scope: Scope) -> bool:
    """Whether `index` meets each element of `shape` exactly once as `scope` and those around it run."""
    used = []
    for position, extent in zip(index, shape, strict=True):
        reach: Extent = 1
        terms = list(position.terms)
        while term := next((term for term in terms if term[1] == reach), None):
            terms.remove(term)
            used.append(term[0])
            reach = reach * term[0].extent
        if terms or position.constant != 0 or reach != extent:
            return False
    return len(used) == len(set(used)) and set(used) == set(scope.bound_axes())


def within(index: Index, starts: Shape, steps: Sequence[int]) -> Index:
    """The place in an array of an element of its slice."""
    return tuple(
        position if step == 1 and start == 0 else combine([position], [step], start)
        for position, start, step in zip(index, starts, steps, strict=True)
    )


def through_view(op: Op, index: Index, operand: Shape, known: Guards) -> Index | None:
    """Where the operand of a view holds the element at `index`; None if that is not affine."""
    if isinstance(op, Broadcast):
        return tuple([ZERO if extent == 1 else position for position, extent in zip(index, operand, strict=True)])
    if isinstance(op, Transpose):
        return tuple([index[axis] for axis in inverse(op.axes)])
    if isinstance(op, Slice):
        return within(index, op.starts, op.steps)
    assert isinstance(op, Reshape)
    result = [ZERO] * len(operand)
    for old, new in matching_axes(operand, op.shape):
        flat = combine([index[axis] for axis in new], dense_strides(tuple([op.shape[axis] for axis in new])))
        for axis in old[:0:-1]:
            if (digits := _divide(flat, operand[axis], known)) is None:
                return None
            flat, result[axis] = digits
        if old:
            result[old[0]] = flat
    return resolve(tuple(result))


def matching_axes(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The runs of axes that hold the same elements before and after a reshape. Axes of extent 1 are left out."""
    olds, news = ([axis for axis, extent in enumerate(shape) if extent != 1] for shape in (old, new))
    if 0 in old or 0 in new:
        return [(olds, news)]
    ends = {product(new[: axis + 1]): count for count, axis in enumerate(news[:-1], 1)}
    runs = []
    old_start = new_start = 0
    for count, axis in enumerate(olds[:-1], 1):
        if end := ends.get(product(old[: axis + 1])):
            runs.append((olds[old_start:count], news[new_start:end]))
            old_start, new_start = count, end
    return [*runs, (olds[old_start:], news[new_start:])]


@lru_cache(maxsize=1024)
def dense_strides(shape: Shape) -> Shape:
    """In elements, for C order."""
    strides: list[Extent] = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def _divide(flat: Affine, radix: Extent, known: Guards) -> tuple[Affine, Affine] | None:
    """The quotient and remainder of `flat`, if splitting an axis can make them affine."""
    if radix == 0:
        return None
    (flat,) = resolve((flat,))
    for axis, coefficient in flat.terms:
        inner = divide_exactly(radix, coefficient)
        outer = None if inner is None or inner == 1 else divide_exactly(axis.extent, inner)
        if inner is not None and outer is not None and outer != 1 and _are_lengths(known, outer, inner):
            axis.split(outer, inner)
            (flat,) = resolve((flat,))
            break
    high = {axis: share for axis, c in flat.terms if (share := divide_exactly(c, radix)) is not None}
    carried = divide_exactly(flat.constant, radix)
    if carried is None:
        carried = flat.constant // radix if isinstance(flat.constant, int) and isinstance(radix, int) else 0
    remainder = Affine(flat.constant - carried * radix, tuple([term for term in flat.terms if term[0] not in high]))
    ends = limits(remainder)
    if ends is None or not _are_lengths(known, ends[0], radix - 1 - ends[1]):
        return None
    return Affine(carried, tuple(high.items())), remainder


def _are_lengths(known: Guards, *extents: Extent) -> bool:
    return all(known._prove(extent >= 0) for extent in extents)
