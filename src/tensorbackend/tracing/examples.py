"""The example results of a trace: they are computed when Python looks, and held no longer than they must be."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from math import prod
from sys import getrefcount
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, ref

from tensorbackend.ops.transfer import Side
from tensorbackend.program.program import Node, symbols_read
from tensorbackend.program.regions import Nesting
from tensorbackend.program.sizes import Symbol
from tensorbackend.program.spec import Spec, concrete_shape

if TYPE_CHECKING:
    from tensorbackend.tracing.inferred import Inferred
    from tensorbackend.tracing.trace import Value

_TURNS = itertools.count()
_LARGE_BYTES, _LEAST_BACKLOG_BYTES = 1 << 16, 1 << 24


class _Source:
    """How to compute a node's example results, should Python look at them.

    It lets go of its operands once it has run, so examples live only as long as the user's own arrays would.
    """

    __slots__ = ("__weakref__", "inferred", "node", "operands", "results", "side", "specs", "turn")

    def __init__(
        self, node: Node, specs: Sequence[Spec], operands: Sequence[Value], inferred: Inferred | None = None
    ) -> None:
        self.node, self.specs, self.operands, self.inferred = node, specs, operands, inferred
        self.results: list[Any] | None = None
        self.side: Side | None = None
        self.turn = next(_TURNS)


class Backlog:
    """Nodes that have not run hold on to the examples that a look has computed. When those pile up, the nodes run."""

    def __init__(self) -> None:
        self.unrun: list[ref[_Source]] = []
        self._held: WeakKeyDictionary[_Source, int] = WeakKeyDictionary()
        """The bytes of each large example that is alive."""
        self._limit = _LEAST_BACKLOG_BYTES

    def note_run(self, source: _Source) -> None:
        size = sum([getattr(x, "nbytes", 0) for x in source.results or ()])
        if size >= _LARGE_BYTES and not source.node.op.aliases:
            self._held[source] = size

    def is_large(self) -> bool:
        return sum(self._held.values()) > self._limit

    def settle(self) -> None:
        """What is held now is the user's."""
        self._limit = max(2 * sum(self._held.values()), _LEAST_BACKLOG_BYTES)

    def holders(self, sizes: dict[Symbol, int]) -> Iterator[_Source]:
        """The nodes that follow from an example, but for those that must not run or would take more than they free."""
        most, holding, barred = sum(self._held.values()), set[_Source](), set[_Source]()
        self.unrun = [link for link in self.unrun if (source := link()) is not None and source.results is None]
        for source in filter(None, [link() for link in self.unrun]):
            node, earlier = source.node, [x.source for x in source.operands if x.source is not None]
            specs = [source.specs[value] for value in node.results]
            may_run = not (node.op.effects or isinstance(node.op, Nesting)) and barred.isdisjoint(earlier)
            if may_run and symbols_read(node, source.specs) <= sizes.keys():
                size = sum(prod(concrete_shape(spec, sizes)) * spec.dtype.itemsize for spec in specs)
                may_run = bool(node.op.aliases) or size <= most
            else:
                may_run = False
            if not may_run:
                barred.add(source)
            elif any(other.results is not None or other in holding for other in earlier):
                holding.add(source)
                yield source


def is_sole_holder(arrays: list[Any]) -> bool:
    """Whether the first is writable memory that nothing but this list refers to, not even through a view."""
    is_ours = getattr(arrays[0], "base", True) is None and getattr(arrays[0].flags, "writeable", True)
    alone = [object()]
    return is_ours and getrefcount(arrays[0]) == getrefcount(alone[0])
