"""The example results of a trace: they are computed when Python looks, and held no longer than they must be."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from math import prod
from operator import attrgetter
from sys import getrefcount
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, ref

import numpy as np

from tensorbackend.compiler.ownership import Lease
from tensorbackend.errors import NativeCodeError
from tensorbackend.ops.indexing import Scatter
from tensorbackend.ops.transfer import Side
from tensorbackend.ops.views import Update
from tensorbackend.program.payload import symbols_in, with_sizes
from tensorbackend.program.program import Node, symbols_read
from tensorbackend.program.regions import ControlFlow, has_loop
from tensorbackend.program.sizes import Symbol
from tensorbackend.program.spec import Spec, concrete_shape
from tensorbackend.runtime.context import Context, current_context
from tensorbackend.runtime.executable import nested
from tensorbackend.runtime.fallback import warn_of
from tensorbackend.runtime.interpreter import run_node

if TYPE_CHECKING:
    from tensorbackend.tracing.inferred import Inferred
    from tensorbackend.tracing.trace import Trace, Value

_ORDER = itertools.count()
_LARGE_BYTES, _LEAST_BACKLOG_BYTES = 1 << 16, 1 << 24


class Computation:
    """How to compute a node's example results, should Python look at them.

    It lets go of its operands once it has run, so examples live only as long as the user's own arrays would.
    """

    __slots__ = ("__weakref__", "inferred", "node", "operands", "results", "serial", "side", "specs")

    def __init__(
        self, node: Node, specs: Sequence[Spec], operands: Sequence[Value], inferred: Inferred | None = None
    ) -> None:
        self.node, self.specs, self.operands, self.inferred = node, specs, operands, inferred
        self.results: list[Any] | None = None
        self.side: Side | None = None
        self.serial = next(_ORDER)


class Backlog:
    """Bounds the memory of examples. A node that has not run keeps its operands', so when those pile up, it is run."""

    def __init__(self) -> None:
        self.unrun: list[ref[Computation]] = []
        self._held: WeakKeyDictionary[Computation, int] = WeakKeyDictionary()
        """The bytes of each large example that is alive."""
        self._limit = _LEAST_BACKLOG_BYTES

    def note_run(self, source: Computation) -> None:
        size = sum([getattr(x, "nbytes", 0) for x in source.results or ()])
        if size >= _LARGE_BYTES and not source.node.op.aliases:
            self._held[source] = size

    def is_large(self) -> bool:
        return sum(self._held.values()) > self._limit

    def settle(self) -> None:
        """After those nodes have run: what is still held belongs to the user's own arrays, so allow for it."""
        self._limit = max(2 * sum(self._held.values()), _LEAST_BACKLOG_BYTES)

    def holders(self, sizes: dict[Symbol, int]) -> Iterator[Computation]:
        """The nodes that follow from an example, but for those that must not run or would take more than they free."""
        most, holding, barred = sum(self._held.values()), set[Computation](), set[Computation]()
        self.unrun = [link for link in self.unrun if (source := link()) is not None and source.results is None]
        for source in filter(None, [link() for link in self.unrun]):
            node, earlier = source.node, [x.source for x in source.operands if x.source is not None]
            specs = [source.specs[value] for value in node.results]
            may_run = not (node.op.effects or isinstance(node.op, ControlFlow)) and barred.isdisjoint(earlier)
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


class Evaluator:
    """The part of a `Trace` that computes examples."""

    root: Trace
    is_single_use = False
    """Its examples are the only data that it will ever run on."""
    compiles_loops = False
    """Its loops are worth compiling just to compute examples."""

    def __init__(self, context: Context | None, sizes: dict[Symbol, int]) -> None:
        self.context = context
        """Where the examples are."""
        self.sizes = sizes
        """Example values of symbols."""
        self._size_sources: dict[Symbol, Computation] = {}
        self._unrun_checks: list[Computation] = []
        self._backlog = Backlog()

    def example(self, value: Value) -> Any:
        """What `value` is for the example inputs, computed by the interpreter. Nothing is guarded."""
        if value.varies and self.context is not None:
            self.root.run_checks()  # Past a failed check, the data mean nothing.
        if value.source is not None:
            self._run([value.source])
        return self._known(value)

    def context_of(self, side: Side | None) -> Context:
        """Where the examples of that side are."""
        if (sides := self.root.sides) is None:
            return self.context or current_context()
        return sides.contexts[side or "device"]

    def run_checks(self) -> None:
        """Raise whatever the checks so far raise for the example inputs."""
        is_behind = self._backlog.is_large()
        checks, self._unrun_checks = self._unrun_checks[::-1], []
        while checks:
            self._run([checks.pop()])
        if is_behind:
            self._run(self._backlog.holders(self.sizes))
            self._backlog.settle()

    def _must_run(self, source: Computation) -> None:
        if source.node.op._checks and not source.node.op.effects:
            self._unrun_checks.append(source)

    def _example_size(self, symbol: Symbol) -> int | None:
        if symbol not in self.sizes and symbol in self._size_sources and self.context is not None:
            self.run_checks()
            self._run([self._size_sources[symbol]])
        return self.sizes.get(symbol)

    def _run(self, goals: Iterable[Computation]) -> None:
        """Compute `goals` and all that they need, in the order of recording, keeping nothing that is done with."""
        waiting = self._unrun_ancestors(goals)
        sides = {} if self.root.sides is None else _sides_for(waiting)
        with np.errstate(all="ignore"):
            while waiting:
                context = self.context_of(side := sides.get(waiting[-1]))
                with context._backend.on_device(context._device):
                    while waiting and (not sides or sides.get(waiting[-1]) == side):
                        sides.pop(source := waiting.pop(), None)
                        if source.inferred is None and not symbols_in(source.node.op) <= self.sizes.keys():
                            raise self._no_data()
                        self._run_one(source, context)
                        if not self.is_single_use:
                            self._backlog.note_run(source)

    def _unrun_ancestors(self, goals: Iterable[Computation]) -> list[Computation]:
        """The latest first."""
        found: set[Computation] = set()
        stack = list(goals)
        while stack:
            source = stack.pop()
            if source.results is None and source not in found:
                found.add(source)
                for value in source.operands:
                    if value.source is not None:
                        stack.append(value.source)
                if sized := self.root._size_sources:
                    stack += [sized[symbol] for symbol in symbols_in(source.node.op) if symbol in sized]
        return sorted(found, key=attrgetter("serial"), reverse=True)

    def _run_one(self, source: Computation, context: Context) -> None:
        operands, op = [self._known(x, context) for x in source.operands], source.node.op
        if isinstance(op, Update | Scatter):
            source.operands = ()
        if isinstance(op, Update | Scatter) and _is_sole_holder(operands):
            source.results = [with_sizes(op, self.sizes).evaluate_in_place(context._xp, *operands)]  # type: ignore[attr-defined]
        else:
            source.results = self.root._compute(source, operands, context)
        source.operands = ()

    def _run_node(self, source: Computation, operands: list[Any], context: Context) -> list[Any]:
        node, op = source.node, source.node.op
        run = partial(run_node, node, source.specs, context._xp, operands, self.sizes)
        if self.compiles_loops and has_loop(op) and context._engine is not None:
            loop = nested(context, lambda: None, node, source.specs, Lease())
            try:
                return run(lambda *given: tuple(loop(given, self.sizes)))
            except NativeCodeError as error:
                warn_of(error)
        return run()

    def _known(self, value: Value, context: Context | None = None) -> Any:
        """Its example. With sides, that is on `context`, or else wherever it was computed."""
        is_computed = value.source is not None and value.source.results is not None
        data = value.source.results[value.position] if is_computed else value.data  # type: ignore[union-attr, index]
        if data is None:
            raise self._no_data()
        if self.root.sides is None:
            return data if is_computed else self.context_of(None).asarray(data)
        return data if context is None else context.asarray(data)

    def _no_data(self) -> Exception:
        """The error for a value that has no example."""
        raise NotImplementedError


def _sides_for(sources: list[Computation]) -> dict[Computation, Side | None]:
    """What has no side is computed on that of its last user. `sources` has the latest first."""
    sides: dict[Computation, Side | None] = {}
    for source in sources:
        side = sides[source] = source.side or sides.get(source) or "host"
        sides.update({x.source: x.side or side for x in source.operands if x.source and x.source not in sides})
    return {source: sides[source] for source in sources}


def _is_sole_holder(arrays: list[Any]) -> bool:
    """Whether the first is writable memory that nothing but this list refers to, not even through a view."""
    is_ours = getattr(arrays[0], "base", True) is None and getattr(arrays[0].flags, "writeable", True)
    alone = [object()]
    return is_ours and getrefcount(arrays[0]) == getrefcount(alone[0])
