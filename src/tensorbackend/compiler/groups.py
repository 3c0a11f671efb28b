"""A kernel while it is being fused: the elements that it computes, loads and stores."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable
from dataclasses import dataclass, field

from tensorbackend.compiler.indices import Affine, Index, Scope, axes_of, innermost
from tensorbackend.kernels.form import Combine
from tensorbackend.program.program import Node
from tensorbackend.program.sizes import Shape

# Larger kernels take long to build, and gain nothing.
_MOST_OPS = 400
_MOST_ARRAYS = 40
# A product of tiny matrices asks for up to eight elements for each entry, before it is seen that they repeat.
_ENTRIES_PER_ALLOWANCE = _MOST_ARRAYS // 8


@dataclass(eq=False, slots=True)
class Term:
    """One element of a value, which a kernel needs at each point of its axes."""

    group: Group
    value: int
    index: Index
    may_stray: bool = False
    """The index can leave the array, at points where the element is not used."""
    node: Node | None = None
    """What computes it from `operands`. Without one, the term equals its operand, or else is loaded."""
    operands: tuple[Term, ...] = ()
    loop: Scope | None = None

    @property
    def scope(self) -> Scope:
        return innermost(axes_of(self.index), self.group.rows)


@dataclass(frozen=True)
class Write:
    """Stores `term` at `index` of `value`, seen as an array of `shape`."""

    value: int
    shape: Shape
    index: Index
    term: Term
    positions: tuple[Term, ...] = ()
    """For a scatter, the positions along the leading axes; `index` then has the others."""
    combine: Combine | None = None
    mask: Term | None = None
    """Where it is false, nothing is stored."""


@dataclass(eq=False)
class Group:
    rank: int
    """Steps are made from last to first, so one of higher rank runs earlier."""
    position: int
    """Of the node at which it runs."""
    update: Node | None = None
    """The update or scatter that the first write does."""
    rows: Scope = field(default_factory=Scope)
    points: list[Index] = field(default_factory=list)
    """Where in its domain it stores: one index, or one for each element of a short axis."""
    computed: list[Term] = field(default_factory=list)
    """The terms that are computed from others, each before its operands."""
    writes: list[Write] = field(default_factory=list)
    reads: list[int] = field(default_factory=list)
    """The values that it needs in memory."""
    sources: int = 0
    across: bool | None = None
    """Whether its reductions walk outer axes rather than inner ones."""
    arrays: int = 0
    """The terms that are loaded or stored, or may yet be."""
    is_split: bool = False
    entries: int = 0
    """Of the matrices that each row works on, if it is the kernel of an `Entries`. Their code cannot be split."""

    def is_full(self, is_stretched: bool) -> bool:
        allowance = (3 if is_stretched else 1) + self.entries // _ENTRIES_PER_ALLOWANCE
        return len(self.computed) >= allowance * _MOST_OPS or self.arrays >= allowance * _MOST_ARRAYS

    @property
    def scatters(self) -> bool:
        return bool(self.writes and self.writes[0].positions)

    def span(self, shape: Shape, unrolled: int | None = None) -> None:
        """Make `shape` the domain. The short axis `unrolled` gets a point for each of its elements."""
        index = self.rows.span([1 if axis == unrolled else extent for axis, extent in enumerate(shape)])
        count = 1 if unrolled is None else shape[unrolled]
        assert isinstance(count, int)
        self.points = [tuple([Affine(k) if a == unrolled else p for a, p in enumerate(index)]) for k in range(count)]

    def split_rows(self, term: Term) -> None:
        """If `term` varies along just the leading rows, make the others a loop, so that it is computed once."""
        axes, inner = axes_of(term.index), self.rows
        count = len(axes)
        if self.is_split or self.scatters or not 0 < count < len(inner.axes) or axes != set(inner.axes[:count]):
            return
        self.rows = inner.parent = Scope()
        self.rows.axes, inner.axes, inner.level = inner.axes[:count], inner.axes[count:], math.inf
        for axis in axes:
            axis.scope = self.rows
        self.is_split = True

    def can_loop(self, term: Term, key: Hashable) -> bool:
        """Whether the loop form lets the reduction `term` have a loop here, and it would run once an element."""
        scope = term.scope
        if self.scatters or len(axes_of(term.index)) != len(scope.bound_axes()):
            return False
        return bool(scope.axes) or not scope.loops or key in scope.loops

    def open_loop(self, term: Term, extents: Shape, level: int) -> Index:
        """Give `term` a loop over `extents`, which it shares with independent reductions like it."""
        scope = term.scope
        if (extents, level) not in scope.loops:
            loop = Scope(scope, level)
            scope.loops[extents, level] = loop, loop.span(extents)
        term.loop, index = scope.loops[extents, level]
        return index


def every_index(shape: Shape) -> list[Index]:
    """For a shape of constants, in C order."""
    ranges = [range(extent) for extent in shape if isinstance(extent, int)]
    return [tuple(map(Affine, point)) for point in itertools.product(*ranges)]
