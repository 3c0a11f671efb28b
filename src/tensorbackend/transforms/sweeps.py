"""The two passes over a tape. Each appends ordinary ops to the current trace."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence

from tensorbackend.ops.elementwise import Elementwise, Where
from tensorbackend.ops.indexing import Gather, Scatter
from tensorbackend.ops.views import Broadcast, Copy, Reshape, Slice, Transpose, Update, inverse
from tensorbackend.program.dtypes import BOOL
from tensorbackend.program.op import Op
from tensorbackend.program.program import Node
from tensorbackend.program.sizes import Shape
from tensorbackend.program.spec import Spec
from tensorbackend.tracing.array import Array, wrap
from tensorbackend.tracing.trace import Prunable, Trace, Value
from tensorbackend.transforms import masks
from tensorbackend.transforms.cotangents import Cotangent, zeros
from tensorbackend.transforms.survey import Channel, Survey

_DROPPING = (Where, Slice, Update, Gather, Scatter)

Values = dict[int, Value]
"""By its number on a tape, a value as the current trace can reach it: the same one, or one that was computed again."""


class Entry(ABC):
    """A part of a tape. It holds numbers and no values, so it can be recorded again, in any trace."""

    operands: tuple[int, ...]
    results: tuple[int, ...]
    is_node = False
    """It is one node, whose values the tape keeps."""
    may_raise = False
    """`activate` raises if a derivative reaches it in a way that it cannot follow."""

    @abstractmethod
    def activate(self, active: set[int]) -> None:
        """`active` holds what a derivative can reach. Add the results that it reaches through this entry."""

    def spread(self, touched: set[int]) -> None:
        """Add the results that are computed from any of `touched`, with a derivative or without."""
        if not touched.isdisjoint(self.operands):
            touched.update(self.results)

    def demand(self, needed: set[int], active: set[int]) -> None:
        """Add the `active` operands from which a derivative passes to a `needed` result."""
        if not needed.isdisjoint(self.results):
            needed.update(active.intersection(self.operands))

    @abstractmethod
    def outline(self, survey: Survey) -> None:
        """Tell `survey` how its results follow from its operands, if they have a derivative."""

    @abstractmethod
    def again(self, trace: Trace, values: Values) -> None:
        """Record it anew, on the operands in `values`, and add the results to them."""

    @abstractmethod
    def pull(self, sweep: Reverse) -> None:
        """Take the cotangents of the results, and add to those of the active operands."""

    @abstractmethod
    def push(self, sweep: Forward) -> None:
        """Set the tangents of the needed results."""

    @property
    def reads(self) -> tuple[int, ...]:
        """All the values from elsewhere that its rules may look at."""
        return self.operands

    @property
    def view(self) -> Node | None:
        """Its node, if that gives all the elements of its operand in another arrangement."""
        return None

    @property
    def is_rolled(self) -> bool:
        return False

    @property
    def kept(self) -> tuple[int, ...]:
        """The results that one trace must not compute twice."""
        return ()

    def ops(self) -> Iterator[Op]:
        """Every op in it, at any depth."""
        return iter(())

    @property
    def leaves_zeros(self) -> bool:
        """Whether it may drop elements of an operand, whose cotangent is then zero there."""
        return any(isinstance(op, _DROPPING) for op in self.ops())


class Inert(Entry):
    """An entry that no derivative passes."""

    operands = results = ()

    def activate(self, active: set[int]) -> None:
        pass

    def outline(self, survey: Survey) -> None:
        pass

    def again(self, trace: Trace, values: Values) -> None:
        pass

    def pull(self, sweep: Reverse) -> None:
        pass

    def push(self, sweep: Forward) -> None:
        pass


def reached(entries: Sequence[Entry], sources: Iterable[int]) -> set[int]:
    """The values that have a derivative with respect to `sources`."""
    active = set(sources)
    for entry in entries:
        entry.activate(active)
    return active


def demanded(entries: Sequence[Entry], active: set[int], outputs: Iterable[int]) -> set[int]:
    """The `active` values that the derivatives of `outputs` pass through."""
    needed = active.intersection(outputs)
    for entry in reversed(entries):
        entry.demand(needed, active)
    return needed


def replay(trace: Trace, entries: Sequence[Entry], values: Values) -> None:
    """Record `entries` again. Their checks and effects have happened once, so what goes unused is dropped."""
    with trace.pruning(Prunable.ALL):
        for entry in entries:
            entry.again(trace, values)


class Reverse:
    """A reverse pass."""

    def __init__(self, trace: Trace, values: Values, active: set[int], survey: Survey | None = None) -> None:
        self.trace, self.values, self.active, self.survey = trace, values, active, survey or Survey()
        self.cotangents: dict[int, Cotangent] = {}
        self.live: dict[int, Cotangent | Array] = {}
        """The `LIVE` masks. One that is full takes no more adding to."""
        self.kept: dict[int, tuple[Entry, Value]] = {}
        """By result, the entries that have been pulled and their cotangents, if the survey asks to keep them."""
        self._views: dict[int, Node] = {}
        """In a loop, by its result, each node that only rearranges an array."""
        self.start = 0 if trace.tape is None else len(trace.tape.entries)
        """Where the pass begins on the tape of an enclosing derivative."""

    def sum_for(self, number: int, *, has_zeros: bool = False) -> Cotangent:
        if number not in self.cotangents:
            self.cotangents[number] = Cotangent(self.values[number].spec)
        self.cotangents[number].has_zeros |= has_zeros
        return self.cotangents[number]

    def add(self, number: int, term: Value | None, *, has_zeros: bool = False) -> None:
        if term is not None and number in self.active:
            self.sum_for(number, has_zeros=has_zeros).add(term)

    def take(self, numbers: Iterable[int]) -> tuple[list[Value | None], bool]:
        """The finished cotangents of those values, None where nothing came; and whether any has dropped parts."""
        sums = [self.cotangents.pop(number, None) for number in numbers]
        return [None if s is None else s.total() for s in sums], any(s.has_zeros for s in sums if s is not None)

    def total(self, number: int, channel: Channel = Channel.DERIVATIVE) -> Value:
        if channel is Channel.DERIVATIVE:
            return self.sum_for(number).total()
        live = self._live(number)
        return zeros(_mask_spec(self.values[number])) if live is None else live._value

    def add_part(self, number: int, add: Callable[[Cotangent], None]) -> None:
        """`add` adds to a small part of a sum. That of a view is taken from its array, lest it be a whole new one."""
        nodes = self._way_to(number)
        self._borrow(nodes)
        add(self.sum_for(number, has_zeros=True))
        for node in reversed(nodes):
            (base,), (total,) = node.operands, self.take(node.results)[0]
            assert total is not None
            back = Transpose(inverse(node.op.axes)) if isinstance(node.op, Transpose) else Reshape(self._shape(base))
            self.add(base, self.trace.record(back, [total]), has_zeros=True)

    def _way_to(self, number: int) -> list[Node]:
        """The views that lead to a value from the nearest that has a sum. None are given if there is no such one."""
        nodes = []
        while number not in self.cotangents:
            if number not in self._views or self.survey[number].watched or self.survey[number].keeps_cotangent:
                return []
            nodes.append(self._views[number])
            number = nodes[-1].operands[0]
        return nodes[::-1]

    def _borrow(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            (total,), has_zeros = self.take(node.operands)
            assert total is not None
            self.add(node.results[0], self.trace.record(node.op, [total]), has_zeros=has_zeros)

    def _shape(self, number: int) -> Shape:
        return self.values[number].spec.shape

    def has(self, number: int, channel: Channel) -> bool:
        if channel is Channel.DERIVATIVE:
            return number in self.cotangents or bool(self._way_to(number))
        return number in self.live

    def lend(self, number: int, channel: Channel) -> Value:
        """The sum so far, for a loop or a branch to add to and `give` back. A new one would cost a whole array."""
        self._borrow(self._way_to(number) if channel is Channel.DERIVATIVE else ())
        total = self.total(number, channel)
        if channel is Channel.DERIVATIVE:
            self.cotangents[number].clear()
        elif isinstance(self.live.get(number), Cotangent):
            del self.live[number]
        return total

    def give(self, number: int, channel: Channel, term: Value, *, has_zeros: bool) -> None:
        """Add to either of the things that it carries."""
        if channel is Channel.DERIVATIVE:
            self.add(number, term, has_zeros=has_zeros)
        else:
            self.add_live(number, wrap(term))

    def add_live(self, number: int, mask: Array, read: Op | None = None, indices: Sequence[Value] = ()) -> None:
        """`mask` is for the whole value, or else for the part that a slice or a gather has `read`."""
        if read is None and masks.is_full(mask):
            self.live[number] = mask
        elif isinstance(live := self.live.setdefault(number, Cotangent(_mask_spec(self.values[number]))), Cotangent):
            if isinstance(read, Slice):
                live.add_slice(read, mask._value)
            elif indices:
                live.add_at(indices, mask._value)
            else:
                live.add(mask._value)

    def take_live(self, number: int) -> Array | None:
        live = self._live(number)
        self.live.pop(number, None)
        return live

    def _live(self, number: int) -> Array | None:
        live = self.live.get(number)
        return wrap(live.total()) if isinstance(live, Cotangent) else live

    def note_rule(
        self, entry: Entry, start: int, cotangents: Iterable[Value | None], terms: Iterable[Value | None]
    ) -> None:
        """See if a user's rule, whose nodes begin at `start`, made `terms` from `cotangents` element by element."""
        apart = {value.number for value in cotangents if value is not None and value.trace is self.trace}
        for node in self.trace.recorder.nodes[start:]:
            if not apart.isdisjoint(node.operands):
                if not isinstance(node.op, Elementwise | Copy | Broadcast):
                    return
                apart.update(node.results)
        is_elementwise = all(x is None or (x.trace is self.trace and x.number in apart) for x in terms)
        self.survey[entry.results[0]].is_elementwise = is_elementwise

    def run(self, entries: Sequence[Entry], prunable: Prunable = Prunable.CHECKS_WITH_RESULTS) -> None:
        if getattr(self.trace.guards, "counters", None):
            nodes = [node for entry in entries if (node := entry.view) is not None and node.results[0] in self.active]
            self._views.update({node.results[0]: node for node in nodes})
        with self.trace.pruning(prunable):
            for entry in reversed(entries):
                if any(number in self.cotangents for number in entry.results):
                    entry.pull(self)


class Forward:
    """A forward pass. A value with no entry in `tangents` has a tangent of zero."""

    def __init__(
        self, trace: Trace, values: Values, tangents: Values, needed: set[int], survey: Survey | None = None
    ) -> None:
        self.trace, self.values, self.tangents, self.needed = trace, values, tangents, needed
        self.survey = survey or Survey()
        self.masks: dict[tuple[int, Channel], Value] = {}

    def total(self, number: int, channel: Channel = Channel.DERIVATIVE) -> Value:
        if channel is Channel.DERIVATIVE:
            return self.tangents.get(number) or zeros(self.values[number].spec)
        return self.masks.get((number, channel)) or zeros(_mask_spec(self.values[number]))

    def give(self, number: int, channel: Channel, value: Value) -> None:
        if channel is Channel.DERIVATIVE:
            self.tangents[number] = value
        else:
            self.masks[number, channel] = value

    def mask(self, number: int, channel: Channel) -> Array | None:
        return wrap(self.masks[number, channel]) if (number, channel) in self.masks else None

    def passes(self, entry: Entry) -> bool:
        return not self.needed.isdisjoint(entry.results) and any(n in self.tangents for n in entry.operands)

    def run(self, entries: Sequence[Entry]) -> None:
        with self.trace.pruning(Prunable.CHECKS_WITH_RESULTS):
            for entry in filter(self.passes, entries):
                entry.push(self)


def _mask_spec(value: Value) -> Spec:
    return Spec(BOOL, value.spec.shape)
