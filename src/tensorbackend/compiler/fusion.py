"""Decides which values are stored, and which kernel computes what.

One sweep from the last node to the first. By the time it reaches a value, every user has asked for the elements that
it needs, as terms. The value is then either computed inside those kernels, which passes the terms on to its operands,
or stored, which starts a kernel or joins one.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from tensorbackend.compiler import costs
from tensorbackend.compiler.facts import Facts
from tensorbackend.compiler.groups import Group, Term, Write, every_index
from tensorbackend.compiler.indices import Index, resolve, through_view, visits_each_once, within
from tensorbackend.compiler.kinds import Inline, Kind, is_short
from tensorbackend.compiler.ownership import consumed
from tensorbackend.compiler.stores import Store
from tensorbackend.ops.creation import Iota
from tensorbackend.ops.elementwise.arithmetic import Add
from tensorbackend.ops.indexing import Scatter
from tensorbackend.ops.reductions import Reduce
from tensorbackend.ops.views import Broadcast, Concatenate, Reshape, Slice, Update
from tensorbackend.program.guards import Guards
from tensorbackend.program.program import Node, Program
from tensorbackend.program.sizes import Extent, Shape, Size, Symbol, magnitude, product

# Putting work off past other steps keeps its operands alive meanwhile, so there are limits.
_NEAR = 2
_FAR = 8
_PIECES_PER_KERNEL = 16


class Fused(NamedTuple):
    steps: list[Group | Node]
    """In order. A node is a product or a library call."""
    specialisable: frozenset[Symbol]
    """Sizes that, if they were short constants, would spare storing an array larger than its sources."""


def fuse(program: Program, facts: Facts, known: Guards, *, for_routine: bool = False) -> Fused:
    fuser = _Fuser(program, facts, known)
    fuser.dense -= {value for value in program._outputs if for_routine and facts.places[value].is_front}
    for position in reversed(range(len(program.nodes))):
        fuser.visit(position, program.nodes[position])
    for value in program._inputs + program._constants:
        fuser.load(fuser.take(value))
    return Fused(fuser.steps[::-1], frozenset(fuser.specialisable))


def piece_starts(node: Node, facts: Facts) -> list[Shape]:
    """Where each operand of a concatenation begins."""
    assert isinstance(node.op, Concatenate)
    starts: list[Extent] = [0] * facts.specs[node.results[0]].ndim
    found = []
    for value in node.operands:
        found.append(tuple(starts))
        starts[node.op.axis] += facts.specs[value].shape[node.op.axis]
    return found


class _Fuser:
    def __init__(self, program: Program, facts: Facts, known: Guards) -> None:
        self.facts, self.known, self.specs = facts, known, program._specs
        self.steps: list[Group | Node] = []
        self.counted = [0]
        """For each rank, how many steps before it are more than scalar code."""
        self.position = 0
        self.last_update = -1
        self.terms: dict[int, dict[tuple[Group, Index], Term]] = {}
        self.deadlines = dict.fromkeys(program._outputs, -1)
        """For each value that must be in memory, the rank of the first step that reads it there."""
        self.last_reads = dict.fromkeys(program._outputs, len(program.nodes))
        """And the position of the last."""
        self.dense = {value for value in program._outputs if not facts.places[value].is_whole} - facts.zeros
        """Views that are better stored than left to be copied."""
        self.latest: dict[Shape, Group] = {}
        self.specialisable: set[Symbol] = set()
        self.input_count = len(program._inputs + program._constants)
        makers = [bool(n.results) and facts.kinds[n.results[0]] in (Kind.PRODUCT, Kind.LIBRARY) for n in program.nodes]
        makers = [makes and not _is_brief(node) for makes, node in zip(makers, program.nodes, strict=True)]
        self.calls_before = [0, *itertools.accumulate(makers)]
        """For each position, how many products and library calls have made their arrays by then."""

    def visit(self, position: int, node: Node) -> None:
        self.position = position
        kind = self.facts.kinds[node.results[0]] if node.results else Kind.LIBRARY
        if kind in (Kind.PRODUCT, Kind.LIBRARY):
            self.call(node, kind)
            return
        if kind is Kind.ENTRIES:
            self.store_entries(node)
            return
        (value,) = node.results
        terms = self.take(value)
        if kind is Kind.VIEW:
            self.view(node, terms)
        elif kind is Kind.SOURCE:
            for term in terms:
                self.expand(term)
            if value in self.deadlines:
                self.store(node, [])
        elif value in self.deadlines or self.facts.is_always_stored(value) or not self.fits_inline(node, terms):
            self.store(node, terms)
        else:
            for term in terms:
                self.expand(term)

    # Terms.

    def ask(self, group: Group, value: int, index: Index, may_stray: bool = False) -> Term:
        asked = self.terms.setdefault(value, {})
        term = asked.get((group, index))
        if term is None:
            term = asked[group, index] = Term(group, value, index, may_stray)
            group.arrays += 1
        term.may_stray &= may_stray
        return term

    def take(self, value: int) -> list[Term]:
        """The distinct terms that were asked of `value`."""
        distinct: dict[tuple[Group, Index], Term] = {}
        for term in self.terms.pop(value, {}).values():
            term.index = resolve(term.index)
            first = distinct.setdefault((term.group, term.index), term)
            if first is not term:
                first.may_stray &= term.may_stray
                self.settle(term, (first,))
        return list(distinct.values())

    def settle(self, term: Term, operands: tuple[Term, ...], node: Node | None = None) -> None:
        term.node, term.operands = node, operands
        term.group.arrays -= 1
        if node and operands:
            term.group.computed.append(term)

    def load(self, terms: list[Term]) -> None:
        for term in terms:
            self.read(term.group, term.value)

    def read(self, group: Group, value: int) -> None:
        group.reads.append(value)
        self.need(value, group.rank, group.position)

    def need(self, value: int, rank: int, position: int) -> None:
        self.deadlines[value] = max(self.deadlines.get(value, rank), rank)
        self.last_reads[value] = max(self.last_reads.get(value, position), position)

    def expand(self, term: Term) -> None:
        """Compute `term` in its kernel."""
        node, kind = self.facts.producers[term.value], self.facts.kinds[term.value]
        op, group, index = node.op, term.group, term.index
        stray = term.may_stray
        if isinstance(op, Reduce):
            operands = [self.ask(group, node.operands[0], at, stray) for at in self.reduced_indices(term, op, kind)]
        elif kind is Kind.GATHER:
            x, *positions = node.operands
            self.read(group, x)
            group.arrays += 1
            operands = [self.ask(group, value, index[: self.specs[value].ndim], stray) for value in positions]
        elif kind is Kind.ENTRIES:
            row = index[: self.specs[node.operands[0]].ndim - 2]
            operands = [
                self.ask(group, x, row + at) for x in node.operands for at in every_index(self.specs[x].shape[-2:])
            ]
        elif isinstance(op, Concatenate):
            pieces = zip(node.operands, piece_starts(node, self.facts), strict=True)
            operands = [self.ask(group, value, _from(starts, index), True) for value, starts in pieces]
        elif isinstance(op, Update):
            base, new = node.operands
            operands = [self.ask(group, base, index, stray), self.ask(group, new, _from(op.starts, index), True)]
        else:
            operands = [self.ask(group, value, index, stray) for value in node.operands]
        self.settle(term, tuple(operands), node)

    def reduced_indices(self, term: Term, op: Reduce, kind: Kind) -> list[Index]:
        extents, level = self.loop_key(term.value)
        if kind is Kind.FOLD:
            inner = every_index(extents)
        else:
            inner = [term.group.open_loop(term, extents, level)]
            if (across := self.walks_across(term.value)) is not None:
                term.group.across = across
        indices = []
        for reduced in inner:
            along, others = dict(zip(op.axes, reduced, strict=True)), iter(term.index)
            indices.append(tuple([along.get(axis) or next(others) for axis in range(len(along) + len(term.index))]))
        return indices

    def loop_key(self, value: int) -> tuple[Shape, int]:
        node = self.facts.producers[value]
        assert isinstance(node.op, Reduce)
        return tuple([self.specs[node.operands[0]].shape[axis] for axis in node.op.axes]), self.facts.levels[value]

    def walks_across(self, value: int) -> bool | None:
        """Whether a reduction leaves the innermost axis. None if that matters little."""
        node = self.facts.producers[value]
        assert isinstance(node.op, Reduce)
        axes = [axis for axis, extent in enumerate(self.specs[node.operands[0]].shape) if extent != 1]
        if node.operands[0] in self.facts.spread or set(axes) <= set(node.op.axes):
            return None
        return axes[-1] not in node.op.axes

    # Decisions.

    def distance(self, group: Group) -> int:
        """How many steps run between here and `group`."""
        return self.counted[-1] - self.counted[group.rank + 1]

    def is_near(self, group: Group) -> bool:
        return self.distance(group) <= _NEAR and group.rank >= self.last_update

    def has_room(self, term: Term) -> bool:
        """Whether the kernel of `term` could compute it."""
        group = term.group
        if group.is_full(is_stretched=self.facts.outgrows(term.value)):
            return False
        if self.facts.kinds[term.value] is not Kind.REDUCE:
            return True
        across = self.walks_across(term.value)
        if term.may_stray or not self.is_near(group) or (None not in (across, group.across) and across != group.across):
            return False
        group.split_rows(term)
        return group.can_loop(term, self.loop_key(term.value))

    def reads_too_late(self, node: Node, terms: list[Term]) -> bool:
        """Whether leaving `node` to its users would keep an update of its operand from happening in place."""
        for operand in node.operands:
            if (found := self.facts.overwritten.get(self.facts.bases[operand])) and found[0] > self.position:
                # An update copes with reading what it overwrites, at the cost of its slice. A scatter cannot.
                latest = max([self.last_reads.get(node.results[0], 0), *[term.group.position for term in terms]])
                if operand not in self.facts.uniform and latest > found[0] - (found[1] is Kind.SCATTER):
                    return True
        return False

    def holds_too_long(self, node: Node, terms: list[Term]) -> bool:
        """Whether leaving `node` to its users would keep results of calls alive, past further calls, for less data."""
        facts, (value,) = self.facts, node.results
        latest = max([self.last_reads.get(value, 0), *[term.group.position for term in terms]])
        if self.calls_before[latest] - self.calls_before[self.position] <= _NEAR:
            return False
        held = {x for x in node.operands if facts.sources[x] >> self.input_count and x not in facts.spread}
        held = {x for x in held if self.calls_before[facts.last_uses[x]] < self.calls_before[latest]}
        return sum(_count(self.specs[x].shape) for x in held) >= 2 * _count(self.specs[value].shape) > 0

    def keeps_memory(self, node: Node, terms: list[Term]) -> bool:
        return self.reads_too_late(node, terms) or self.holds_too_long(node, terms)

    def fits_inline(self, node: Node, terms: list[Term]) -> bool:
        facts, (value,) = self.facts, node.results
        if not all(map(self.has_room, terms)) or self.keeps_memory(node, terms):
            self.suggest_specialising(value, [node] if facts.kinds[value] is Kind.REDUCE else [])
            return False
        if self.slides(node):
            return True
        if costs.times_computed(terms) <= 1 and len({term.group for term in terms}) == 1:
            is_far = self.distance(terms[0].group) >= _FAR
            return not is_far or sum(operand not in facts.spread for operand in set(node.operands)) < 2
        cone = facts.cone(value)
        if cone is None:
            return False
        if cone.reductions and len(terms) == 1:
            terms[0].group.split_rows(terms[0])
            if costs.times_computed(terms) <= 1:
                return True
        if facts.kinds[value] is not Kind.REDUCE and costs.recomputing_pays(terms, cone, facts.outgrows(value)):
            return True
        self.suggest_specialising(value, cone.reductions)
        return False

    def slides(self, node: Node) -> bool:
        """Whether it adds two counters. A gather at their sum reads whole vectors, but not once that is stored."""
        if not isinstance(node.op, Add):
            return False
        sources = [self.facts.producers.get(value) for value in node.operands]
        for place, source in enumerate(sources):
            while source is not None and isinstance(source.op, Broadcast | Reshape):
                source = sources[place] = self.facts.producers.get(source.operands[0])
        return all(source is not None and isinstance(source.op, Iota) for source in sources)

    def suggest_specialising(self, value: int, reductions: list[Node]) -> None:
        for node in reductions if self.facts.outgrows(value) else ():
            for extent in self.loop_key(node.results[0])[0]:
                if isinstance(extent, Size) and isinstance(extent.atom, Symbol) and not extent.atom.from_data:
                    self.specialisable.add(extent.atom)

    def view(self, node: Node, terms: list[Term]) -> None:
        facts, (value,), (operand,) = self.facts, node.results, node.operands
        is_view = facts.bases[value] != value
        is_read = isinstance(node.op, Slice) and value not in facts.shortened
        if value in self.dense or (is_read and self.keeps_memory(node, terms)):
            self.store(node, terms)
            return
        # Memory needs no axis split to follow a reshape.
        will_be_stored = facts.is_always_stored(facts.bases[value]) if is_view else value in self.deadlines
        in_memory = isinstance(node.op, Reshape) and will_be_stored
        for term in terms:
            shape = self.specs[operand].shape
            index = None if in_memory else through_view(node.op, resolve(term.index), shape, self.known)
            if index is None:
                self.load([term])
            else:
                self.settle(term, (self.ask(term.group, operand, index, term.may_stray),))
        if value in self.deadlines and is_view:
            self.need(operand, self.deadlines[value], self.last_reads[value])
        elif value in self.deadlines:
            self.store(node, [])

    # Steps.

    def call(self, node: Node, kind: Kind) -> None:
        for value in node.results:
            self.load(self.take(value))
        for value in node.operands:
            self.need(value, len(self.steps), self.position)
            place = self.facts.places[value]
            if kind is Kind.PRODUCT and not place.holds_matrices() and not place.repeats:
                self.dense.add(value)
        if isinstance(node.op, Store) or any(self.specs[value].ndim for value in consumed(node)):
            self.last_update = len(self.steps)
        self.steps.append(node)
        self.counted.append(self.counted[-1] + (not _is_brief(node)))

    def start(self, shape: Shape, update: Node | None = None, unrolled: int | None = None) -> Group:
        group = Group(len(self.steps), self.position, update)
        group.span(shape, unrolled)
        self.steps.append(group)
        self.counted.append(self.counted[-1] + 1)
        return group

    def write(self, group: Group, write: Write) -> None:
        group.writes.append(write)
        group.arrays += 1
        group.sources |= self.facts.sources[write.term.value]

    def store(self, node: Node, terms: list[Term]) -> None:
        """Put the result of `node` in memory, from where `terms` are loaded."""
        (value,) = node.results
        kind, shape = self.facts.kinds[value], self.specs[value].shape
        if (own := self.term_to_keep(value, terms)) is not None:
            self.load([term for term in terms if term is not own])
            self.write(own.group, Write(value, shape, own.index, own))
            self.expand(own)
            return
        self.load(terms)
        if kind in (Kind.UPDATE, Kind.SCATTER):
            self.store_update(node)
        elif kind is Kind.CONCATENATE:
            self.store_pieces(node)
        elif kind is Kind.VIEW:
            self.store_view(node)
        else:
            group = self.group_for(value, shape)
            for index in map(resolve, group.points):
                term = Term(group, value, index)
                group.arrays += 1
                self.write(group, Write(value, shape, index, term))
                self.expand(term)

    def term_to_keep(self, value: int, terms: list[Term]) -> Term | None:
        """A term that visits all of `value` in the first step to need it, which can then store it in passing."""
        if not terms or self.facts.kinds[value] not in (Kind.MAP, Kind.FOLD, Kind.REDUCE, Kind.GATHER):
            return None
        term = max(terms, key=lambda term: term.group.rank)
        group = term.group
        if group.rank <= self.deadlines.get(value, -1) or sum(other.group is group for other in terms) > 1:
            return None
        if group.scatters or not self.is_near(group) or not self.has_room(term):
            return None
        if not visits_each_once(term.index, self.specs[value].shape, term.scope):
            return None
        term.may_stray = False
        return term

    def group_for(self, value: int, shape: Shape) -> Group:
        """A kernel to store `value`: one that comes soon and reads the same arrays over `shape`, or a new one."""
        group = self.latest.get(shape)
        if group and group.rank > self.deadlines[value] and self.is_near(group):
            is_related = bool(group.sources & self.facts.sources[value]) or not group.rows.axes
            if is_related and self.has_room(Term(group, value, resolve(group.points[0]))):
                return group
        short = [axis for axis, extent in enumerate(shape) if extent != 1 and is_short(extent)]
        # Written out, the components of a force share the work on each pair.
        unrolled = short[-1] if short and value in self.facts.pair_sums else None
        self.latest[shape] = self.start(shape, unrolled=unrolled)
        return self.latest[shape]

    def store_view(self, node: Node) -> None:
        (value,), (operand,) = node.results, node.operands
        is_reshape = isinstance(node.op, Reshape)
        shape = self.specs[operand if is_reshape else value].shape
        group = self.group_for(value, shape)
        for index in map(resolve, group.points):
            source = index if is_reshape else through_view(node.op, index, self.specs[operand].shape, self.known)
            assert source is not None
            self.write(group, Write(value, shape, index, self.ask(group, operand, source)))

    def store_entries(self, node: Node) -> None:
        for value in node.results:
            self.load(self.take(value))
        group = self.start(self.specs[node.operands[0]].shape[:-2])
        group.entries = sum(_count(self.specs[value].shape[-2:]) for value in node.operands)
        (row,) = group.points
        for value in filter(self.deadlines.__contains__, node.results):
            shape = self.specs[value].shape
            for at in every_index(shape[len(row) :]):
                term = Term(group, value, row + at)
                group.arrays += 1
                self.write(group, Write(value, shape, term.index, term))
                self.expand(term)

    def store_pieces(self, node: Node) -> None:
        (value,) = node.results
        groups: dict[Shape, Group] = {}
        for piece, starts in zip(node.operands, piece_starts(node, self.facts), strict=True):
            shape = self.specs[piece].shape
            if shape not in groups or len(groups[shape].writes) >= _PIECES_PER_KERNEL:
                groups[shape] = self.start(shape)
            group = groups[shape]
            (index,) = group.points
            target = within(index, starts, (1,) * len(starts))
            self.write(group, Write(value, self.specs[value].shape, target, self.ask(group, piece, index)))

    def store_update(self, node: Node) -> None:
        op, (value,), (base, new, *positions) = node.op, node.results, node.operands
        group = self.start(self.specs[new].shape, node)
        self.last_update = group.rank
        self.read(group, base)
        (index,) = group.points
        term, shape = self.ask(group, new, index), self.specs[value].shape
        if isinstance(op, Update):
            self.write(group, Write(value, shape, within(index, op.starts, op.steps), term))
            return
        if isinstance(op, Store) and op.picks != "indices":
            mask = self.ask(group, positions[0], index) if positions else None
            self.write(group, Write(value, self.specs[new].shape, index, term, mask=mask))
            return
        assert isinstance(op, Scatter | Store)
        rank = self.specs[positions[0]].ndim
        leading = tuple([self.ask(group, position, index[:rank]) for position in positions])
        self.write(group, Write(value, shape, index[rank:], term, leading, op.combine))


def _is_brief(node: Node) -> bool:
    return isinstance(node.op, Inline) and node.op.is_brief


def _count(shape: Shape) -> int:
    return magnitude(product(shape))


def _from(starts: Shape, index: Index) -> Index:
    """`index` as a piece that begins at `starts` sees it."""
    return within(index, tuple([-start for start in starts]), (1,) * len(starts))
