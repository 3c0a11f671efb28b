"""Where Python takes over from a compiled loop: what a savepoint holds, and how a call goes on from one.

The segment is traced again from its record, as far as that savepoint. There each traced value becomes the real one
that the run has left, and the function goes on as plain Python. So it raises its own errors, from where they happen.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import FrameType
from typing import Any

from tensorbackend.compiler.stores import write_changes
from tensorbackend.errors import TensorBackendError
from tensorbackend.frontend.control.bodies import Body
from tensorbackend.frontend.leaves import lying
from tensorbackend.frontend.results import symbols_of_view
from tensorbackend.jit.flight import Bailout, Flight
from tensorbackend.jit.handover import Handover
from tensorbackend.ops.control import Savepoint
from tensorbackend.program.respelling import age_of
from tensorbackend.program.sizes import Symbol
from tensorbackend.tracing.storage import Storage
from tensorbackend.tracing.trace import Trace


class Savepoints(Handover):
    flight: Flight
    bailout: Bailout | None = None
    """The failure that this call is to be resumed from."""

    def can_resume(self, frame: FrameType) -> bool:
        return self.repeats and not self.spans and self._can_go_on_plainly(frame)

    def savepoint(self, point: int, bodies: Sequence[Body]) -> None:
        region = bodies[-1].region
        storages, symbols = self._live(region, {key for body in bodies for key in body.replaced})
        if self.bailout is None or not self.watch.is_live or self.bailout.interrupted.point != point:
            region.record(Savepoint(point, tuple([symbol.size for symbol in symbols])), [x.value for x in storages])
            return
        interrupted, self.bailout = self.bailout.interrupted, None
        self._take_sizes(dict(zip(symbols, interrupted.sizes, strict=True)))
        memories = self._memories(dict(zip(storages, interrupted.values, strict=True)))
        cause, interrupted.values = interrupted.__cause__, ()
        self._go_on_plainly(None, memories)
        # A failed check is found again by the code that it stood for. Anything else came from outside, at this point.
        if cause is not None and not isinstance(cause, TensorBackendError):
            try:
                raise cause
            finally:
                del cause, interrupted

    def _live(self, region: Trace, replaced: set[int]) -> tuple[list[Storage], list[Symbol]]:
        """The memory and the sizes from data that Python can still reach, but for the caller's as it is."""
        trace, traces = self.trace, list(region.around())
        bound = {symbol for each in traces for node in each.recorder.nodes for symbol, _, _ in node.binds}
        bound.update(*[getattr(each, "own_symbols", ()) for each in traces])
        positions, sizes = self.watch.ask(lambda: (list(trace.arrays()), list(trace.symbolic_ints())))
        arrays = [x for x in map(trace.arrays().__getitem__, positions) if id(x) not in replaced]
        storages = [x._storage for x in arrays] + [leaf.storage for leaf in self.leaves if leaf.storage is not None]
        symbols = {s for size in map(trace.symbolic_ints().__getitem__, sizes) for s in size._extent.symbols}
        symbols.update(*[symbols_of_view(x._view) for x in arrays])

        def is_needed(storage: Storage) -> bool:
            return storage.value.trace in traces and (
                storage.external is None or storage.value is not storage.external.committed
            )

        return list(filter(is_needed, dict.fromkeys(storages))), sorted(symbols & bound, key=age_of)

    def _take_sizes(self, inside: dict[Symbol, int]) -> None:
        """Those of this call, in the place of those that the segment was traced with."""
        trace, watch = self.trace, self.watch
        sizes = {symbol: self.flight.variables[symbol.name] for symbol in trace.earlier}
        sizes |= {
            symbol: eval(expression, watch.source.scope, watch.values) for symbol, expression in self.sizes.items()
        }
        trace.sizes.clear()
        trace.sizes.update(sizes | inside)

    def _memories(self, data: dict[Storage, Any]) -> dict[Storage, Any]:
        """The real memory of each storage. The caller's is brought up to date."""
        leaves = [leaf for leaf in self.leaves if leaf.storage is not None]
        reals: dict[Any, Any] = {leaf.storage: lying(self.watch.value(leaf.place), leaf.layout) for leaf in leaves}
        copies = {s: self._made_real(s, x) for s, x in data.items() if s not in reals or not _is_same(x, reals[s])}
        for storage in copies.keys() & reals.keys():
            write_changes(reals[storage], reals[storage], copies[storage])
        return copies | reals


def _is_same(x: Any, y: Any) -> bool:
    face = "__array_interface__" if hasattr(y, "__array_interface__") else "__cuda_array_interface__"
    if x is y or type(x) is not type(y) or not hasattr(y, face):
        return x is y
    return (getattr(x, face)["data"][0], x.strides) == (getattr(y, face)["data"][0], y.strides)
