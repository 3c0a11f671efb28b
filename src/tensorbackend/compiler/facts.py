"""What fusion needs to know about each value's past, found in one forward sweep."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from tensorbackend.compiler.kinds import Kind, is_short, kind_of
from tensorbackend.compiler.ownership import consumed
from tensorbackend.compiler.places import Place, fresh, fresh_like, margins_of
from tensorbackend.compiler.stores import Store
from tensorbackend.ops.creation import Constant
from tensorbackend.ops.elementwise import Elementwise
from tensorbackend.ops.views import Broadcast, Update
from tensorbackend.program.program import Node, Program
from tensorbackend.program.sizes import Shape, divide_exactly, product

_MOST_PIECES = 4
_CONE_LIMIT = 128


class Cone(NamedTuple):
    """What computing one element of a value takes, starting from what is stored or reduced."""

    nodes: int
    work: int
    loads: int
    cached_loads: int
    """Of smaller arrays, which are broadcast."""
    reductions: list[Node]


class Facts:
    def __init__(self, program: Program, inputs: Mapping[int, Place]) -> None:
        self.specs = program._specs
        self.producers: dict[int, Node] = {}
        self.kinds: dict[int, Kind] = {}
        self.places = dict(inputs)
        """Where each value would lie if all but the views were stored."""
        self.bases = {value: value for value in inputs}
        """The value in whose memory each would then lie."""
        self.resident = set(inputs)
        """Values that are expected to be in memory, whatever fusion decides."""
        self.overwritten: dict[int, tuple[int, Kind]] = {}
        """For the base of an update or a scatter, the position of that node."""
        self.shortened: set[int] = set()
        """The slices that are the front of an array, and that a loop or a branch then uses up."""
        self.levels = dict.fromkeys(inputs, 0)
        """The most reductions on a path to each value. Reductions of one level are independent."""
        self.sources = {value: 1 << bit if self.specs[value].ndim else 0 for bit, value in enumerate(inputs)}
        """A bit for each array in memory that a value comes from."""
        self.uniform: set[int] = set()
        """Values whose elements are all one number."""
        self.zeros: set[int] = set()
        """Values that have no bit set."""
        self.spread: set[int] = set()
        """Values that come from smaller ones alone, by broadcasting."""
        self.pair_sums: set[int] = set()
        """Values that come from reducing an array larger than its sources."""
        self.last_uses = {value: at for at, node in enumerate(program.nodes) for value in node.operands}
        self.last_uses.update(dict.fromkeys(program._outputs, len(program.nodes)))
        self._input_sizes = {product(place.shape) for place in inputs.values()}
        self._outgrowing: dict[Shape, bool] = {}
        for position, node in enumerate(program.nodes):
            kind = kind_of(node, self.specs)
            for value in node.results:
                self.producers[value], self.kinds[value] = node, kind
                self._locate(value, node, kind)
                self._trace(value, node, kind)
            self._note_residents(position, node, kind)
        self.resident.update(self.bases[value] for value in program._outputs if self.places[value].is_whole)

    def is_always_stored(self, value: int) -> bool:
        """Whether no kernel can compute `value` for its own use."""
        if (node := self.producers.get(value)) is None or isinstance(node.op, Store):
            return True
        # Padding, filling all but a frame, and joining a few pieces can be a choice between operands at each element.
        if isinstance(node.op, Update):
            base, new = node.operands
            if base in self.uniform:
                return any(step != 1 for step in node.op.steps)
            return new not in self.uniform or margins_of(node.op, self.specs[base].shape, self.specs[new].shape) is None
        if self.kinds[value] is Kind.CONCATENATE:
            return len(node.operands) > _MOST_PIECES
        return self.kinds[value] in (Kind.SCATTER, Kind.ENTRIES, Kind.PRODUCT, Kind.LIBRARY)

    def outgrows(self, value: int) -> bool:
        """Whether `value` is asymptotically larger than what it comes from, as an array of pairs is."""
        if value not in self.spread:
            return False
        shape = self.specs[value].shape
        if shape not in self._outgrowing:
            fits = any(divide_exactly(size, product(shape)) is not None for size in self._input_sizes)
            self._outgrowing[shape] = not fits and sum(not is_short(extent) for extent in shape) > 1
        return self._outgrowing[shape]

    def cone(self, value: int) -> Cone | None:
        """None if it is too large to think of computing twice."""
        seen, waiting = {value}, [value]
        work = loads = cached_loads = 0
        reductions = []
        while waiting:
            if len(seen) > _CONE_LIMIT:
                return None
            current = waiting.pop()
            kind = self.kinds.get(current)
            if kind is not Kind.SOURCE and current != value and current in self.resident:
                loads += 1
                continue
            node = self.producers[current]
            if kind is Kind.REDUCE:
                reductions.append(node)
                loads += 1
            elif isinstance(node.op, Broadcast):  # Its operand is weighed on its own.
                cached_loads += current not in self.uniform
            else:
                work += self._work(node, kind)
                waiting += [operand for operand in dict.fromkeys(node.operands) if operand not in seen]
                seen.update(node.operands)
        return Cone(len(seen), work, loads, cached_loads, reductions)

    def _work(self, node: Node, kind: Kind | None) -> int:
        if isinstance(node.op, Elementwise):
            return node.op.cost(*[self.specs[value].dtype for value in node.operands])
        return 0 if kind in (Kind.VIEW, Kind.SOURCE) else 8 if kind is Kind.GATHER else 4

    def _locate(self, value: int, node: Node, kind: Kind) -> None:
        view = self.places[node.operands[0]].viewed(node.op) if kind is Kind.VIEW else None
        self.bases[value] = value if view is None else self.bases[node.operands[0]]
        if isinstance(node.op, Store):
            self.places[value] = self.places[node.operands[0]]
        elif kind in (Kind.UPDATE, Kind.SCATTER):
            self.places[value] = fresh_like(self.places[node.operands[0]])
        else:
            self.places[value] = view or fresh(self.specs[value].dtype, self.specs[value].shape)

    def _trace(self, value: int, node: Node, kind: Kind) -> None:
        operands = node.operands
        self.levels[value] = max([self.levels[operand] for operand in operands], default=0) + (kind is Kind.REDUCE)
        if kind in (Kind.PRODUCT, Kind.LIBRARY, Kind.SCATTER, Kind.ENTRIES):
            self.sources[value] = 1 << len(self.sources)
            return
        is_zero = isinstance(node.op, Constant) and not any(node.op.value.tobytes())
        if is_zero or (kind is Kind.VIEW and operands[0] in self.zeros):
            self.zeros.add(value)
        self.sources[value] = 0
        for operand in operands:
            self.sources[value] |= self.sources[operand]
        shape = self.specs[value].shape
        if all(type(extent) is int and extent == 1 for extent in shape) or (
            kind is Kind.VIEW and operands[0] in self.uniform
        ):
            self.uniform.add(value)
        widens = isinstance(node.op, Broadcast) and any(
            old == 1 and not is_short(new) for old, new in zip(self.specs[operands[0]].shape, shape, strict=True)
        )
        if widens or self.spread.issuperset(operands) or (kind is Kind.VIEW and self.specs[operands[0]].ndim == 0):
            self.spread.add(value)
        if not self.pair_sums.isdisjoint(operands) or (kind is Kind.REDUCE and self.outgrows(operands[0])):
            self.pair_sums.add(value)

    def _note_residents(self, position: int, node: Node, kind: Kind) -> None:
        stored = [value for value in node.results if self.is_always_stored(value)]
        self.resident.update(stored)
        in_place = bool(stored) and (kind in (Kind.UPDATE, Kind.SCATTER) or isinstance(node.op, Store))
        whole_call = kind in (Kind.PRODUCT, Kind.LIBRARY)
        if in_place:
            self.overwritten[self.bases[node.operands[0]]] = position, kind
        for value in consumed(node):
            self.overwritten[self.bases[value]] = position, Kind.SCATTER
            while self.bases[value] != value and self.places[value].is_front:
                self.shortened.add(value)
                value = self.producers[value].operands[0]
        operands = node.operands if whole_call else node.operands[: in_place or kind is Kind.GATHER]
        self.resident.update(self.bases[value] for value in operands)
