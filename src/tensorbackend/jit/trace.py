"""The trace of a jitted call. It is cut into segments at outside calls, and its beginning can be replayed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple
from weakref import ref

import numpy as np

from tensorbackend.errors import UnsupportedError
from tensorbackend.numpy_api.methods import Flags, Flat
from tensorbackend.program.op import Op
from tensorbackend.program.program import Program
from tensorbackend.program.sizes import Extent, Symbol
from tensorbackend.program.spec import Spec
from tensorbackend.runtime.context import Context, to_host
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.examples import Computation
from tensorbackend.tracing.symint import SymInt
from tensorbackend.tracing.trace import Trace, Value


class Record(NamedTuple):
    """All that Python learned during a segment, from which it can be run through that segment again."""

    answers: list[Any]
    examples: dict[int, np.ndarray]
    sizes: dict[Symbol, int]
    values: int
    """How many the trace had at the end, to check the replay by."""


class JitTrace(Trace):
    can_retrace = compiles_loops = True

    def __init__(self, on_node: Callable[[Op, Any, Trace], None]) -> None:
        super().__init__()
        self.array_type = np.ndarray
        self.failure: Exception | None = None
        """What the example data raised. If the function goes on, it has taken a decision that nothing checks."""
        self.replayed: Record | None = None
        self.checks_at_once = False
        self.from_arguments: set[int] = set()
        """The values that follow from the caller's arrays, as opposed to captured ones."""
        self.examples: dict[int, np.ndarray] = {}
        self.earlier: dict[Symbol, Extent] = {}
        """The sizes of earlier segments, as simply as they could be spelled when this one began."""
        self.first_guard = 0
        self.held: list[Any] = []
        """While replaying, every traced object, so that none dies sooner than it did on the first run."""
        self._notes: dict[type, list[ref[Any]]] = {Array: [], Value: [], SymInt: [], Flags: [], Flat: []}
        self._on_node = on_node

    def note(self, traced: Any) -> None:
        if self.replayed is not None:
            self.held.append(traced)
        self._notes[type(traced)].append(ref(traced))

    def arrays(self) -> dict[int, Array]:
        """Those that are alive, by the order in which they were made."""
        return {position: x for position, link in enumerate(self._notes[Array]) if (x := link()) is not None}

    def keep_arrays(self, positions: Iterable[int]) -> None:
        self._notes[Array] = [self._notes[Array][position] for position in positions]

    def symbolic_ints(self) -> dict[int, SymInt]:
        return {position: size for position, link in enumerate(self._notes[SymInt]) if (size := link()) is not None}

    def accessors(self) -> list[Flags | Flat]:
        return [each for link in self._notes[Flags] + self._notes[Flat] if (each := link()) is not None]

    def values(self) -> list[Value]:
        return [value for link in self._notes[Value] if (value := link()) is not None]

    def keep_values(self, values: list[Value]) -> None:
        self._notes[Value] = list(map(ref, values))

    def input(self, spec: Spec, example: Any = None) -> Value:
        self.note(value := super().input(spec, example))
        return value

    def _results(self, position: int, operands: Sequence[Value], *, is_new: bool) -> list[Value]:
        results = super()._results(position, operands, is_new=is_new)
        for value in results:
            self.note(value)
        if not self.from_arguments.isdisjoint([value.number for value in operands]):
            self.from_arguments.update([value.number for value in results])
        return results

    def count(self, op: Op, results: list[Value], trace: Trace) -> None:
        self._on_node(op, results, trace)

    def _must_run(self, source: Computation) -> None:
        super()._must_run(source)
        if self.checks_at_once:
            try:
                self.run_checks()
            except Exception:
                self.recorder.retract(source.node)  # What came before it is still to be run.
                raise

    def run_checks(self) -> None:
        if self.replayed is None:
            super().run_checks()

    def example(self, value: Value) -> Any:
        if self.replayed is not None:
            return self.replayed.examples[value.number]
        self.examples[value.number] = data = to_host(super().example(value))
        return data

    def _example_size(self, symbol: Symbol) -> int | None:
        return super()._example_size(symbol) if self.replayed is None else self.sizes.get(symbol)

    def _compute(self, source: Computation, operands: list[Any], context: Context) -> list[Any]:
        try:
            return super()._compute(source, operands, context)
        except UnsupportedError:
            raise  # It is noted as a refusal, which a loop may take back.
        except Exception as error:
            self.failure = None if self.checks_at_once else self.failure or error
            raise

    def program(self, outputs: Sequence[int]) -> Program:
        """Of this segment, with its own guards alone."""
        self.guard_view_guesses()
        return self.recorder.freeze(outputs, first_guard=self.first_guard)

    def drop_examples(self) -> None:
        """Let go of all that is held only for the sake of looking at data."""
        for x in self.arrays().values():
            x._cache = None
        for value in self.values():
            value.data = value.source = None
        self._unrun_checks, self._backlog.unrun = [], []
        for held in (self._size_sources, self.memo, self.view_guesses):
            held.clear()
        if self.tape is None:
            self.texts.clear()  # Until then one may be parsed, and its derivative lost.

    def begin_segment(self, symbols: Iterable[Symbol]) -> None:
        """`symbols` are those that the last one gave values to."""
        self.recorder.forget()
        if self.sides is not None:
            self.sides.waited_for = None
        self.recorder.size_inputs.clear()
        self.earlier = {symbol: self.guards._simplify(symbol.size) for symbol in (*self.earlier, *symbols)}
        self.first_guard, self.examples = len(self.guards._guards), {}

    def take_sizes(self, variables: dict[str, Any]) -> None:
        """Those of the call in flight, for all earlier segments."""
        self.sizes.clear()
        self.sizes.update({symbol: variables[symbol.name] for symbol in self.earlier})

    def release(self) -> None:
        self.drop_examples()
        self.homes.clear()
        self.refusal = self.failure = None
        self.examples, self.held, self.links = {}, [], []
        self._on_node = lambda op, results, trace: None
