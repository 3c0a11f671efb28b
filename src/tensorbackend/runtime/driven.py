"""Loops and branches that Python drives, running one body's plan after another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorbackend.compiler.canonical import canonicalised, given_symbols
from tensorbackend.compiler.numbers import host_positions
from tensorbackend.compiler.ownership import Lease
from tensorbackend.errors import NativeCodeError
from tensorbackend.ops.control import Loop
from tensorbackend.ops.views import copy_of
from tensorbackend.program.payload import size_resolver
from tensorbackend.program.program import Node
from tensorbackend.program.sizes import Symbol
from tensorbackend.program.spec import Spec
from tensorbackend.runtime.bodies import Body, Calls
from tensorbackend.runtime.calls import layouts_of
from tensorbackend.runtime.context import Context
from tensorbackend.runtime.fallback import after_effect
from tensorbackend.runtime.leases import Nested, owned_by, settled
from tensorbackend.runtime.loop_driver import LoopDriver
from tensorbackend.runtime.numbers import as_array, is_number

if TYPE_CHECKING:
    from tensorbackend.runtime.executable import Executable


class Driven:
    """A loop or a branch whose bodies are plans. An operand may be a number on the host, and so may a result."""

    def __init__(self, node: Node, specs: Sequence[Spec], lease: Lease, executable: type[Executable]) -> None:
        program = self._program = canonicalised(node, specs, lease.unused, {})
        self._symbols = list(zip(given_symbols(node, specs), [s for _, s in program._size_inputs], strict=True))
        self._lease, self._count, self._executable = lease, len(node.results), executable
        self._ours = {program._inputs[position] for position in owned_by(lease)}
        self._known: dict[frozenset[int], list[Body]] = {}
        for inner in program.nodes:
            self._resolve = size_resolver(inner.op)
            self._owned = [at for at, value in enumerate(inner.operands) if value in self._ours]

    @property
    def bodies(self) -> list[Executable]:
        """Those that have run, or else those for operands that are all the engine's."""
        found = [body for bodies in self._known.values() for body in bodies]
        found = found or [body for node in self._program.nodes for body in self._bodies(node.op, frozenset())]
        return [path.executable for body in found for path in body.usual_paths()]

    def _bodies(self, op: Any, numbers: frozenset[int]) -> list[Body]:
        if numbers not in self._known:
            on_host, varying = host_positions(op, numbers), [new for old, new in self._symbols if old.from_data]
            self._known[numbers] = [Body(op, x, self._owned, on_host, varying, self._executable) for x in op.bodies]
        return self._known[numbers]

    def on(self, context: Context, on_build: Callable[[], None]) -> Nested:
        return partial(self._run, Calls(context, on_build))

    def _run(self, calls: Calls, operands: Sequence[Any], sizes: dict[Symbol, int]) -> Sequence[Any]:
        program, xp = self._program, calls.context._xp
        values, free = dict(zip(program._inputs, operands, strict=False)), set(self._ours)
        for node in program.nodes:
            inside = {new: sizes[old] for old, new in self._symbols}
            try:
                made = self._run_bodies(calls, node.op, [values[value] for value in node.operands], inside)
            except NativeCodeError as error:
                if not node.op.effects:
                    raise
                raise after_effect(error) from error
            values.update(zip(node.results, made, strict=True))
            free.update(node.results)
        results, numbers, outputs = [None] * self._count, {}, iter(program._outputs)
        for position in range(self._count):
            if position not in self._lease.unused:
                x = values[value := next(outputs)]
                if is_number(x):
                    numbers[position] = x[()]
                else:
                    results[position] = x if value in free else copy_of(xp, x)
                free.discard(value)
        return [numbers.get(at, x) for at, x in enumerate(settled(xp, self._lease, operands, results))]

    @np.errstate(all="ignore")
    def _run_bodies(self, calls: Calls, op: Any, operands: list[Any], sizes: dict[Symbol, int]) -> Sequence[Any]:
        bodies = self._bodies(op, frozenset([at for at, x in enumerate(operands) if is_number(x)]))
        body = bodies[0 if isinstance(op, Loop) or operands[0] else 1]
        values = [self._taken(calls.context, body, at, x) for at, x in enumerate(operands)]
        if isinstance(op, Loop):
            loop = self._resolve(sizes)
            assert isinstance(loop, Loop)
            return LoopDriver(loop, body, calls, values, sizes).run()
        positions = range(len(body.program._outputs))
        values += [None] * (1 + len(positions))
        numbers = iter(calls.run(body.turn((), values, sizes), values, sizes))
        return [next(numbers) if at in body.made_numbers else values[body.slot(at)] for at in positions]

    def _taken(self, context: Context, body: Body, position: int, x: Any) -> Any:
        """An operand as the body takes it."""
        if is_number(x):
            return np.array(x) if position in body.given_numbers else as_array(context, x)
        is_borrowed = position < body.carries and position not in self._owned
        return copy_of(context._xp, x) if is_borrowed or layouts_of([x], {}) is None else x
