"""Loops and branches that Python drives, running one body's plan after another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from tensorbackend.compiler.ownership import Lease
from tensorbackend.compiler.savepoints import LookForSignals
from tensorbackend.compiler.tidying import given_symbols, tidied
from tensorbackend.errors import NativeCodeError, TensorBackendError
from tensorbackend.ops.control import Loop, Savepoint
from tensorbackend.ops.views import copy_of
from tensorbackend.program.payload import size_resolver
from tensorbackend.program.program import Node, Program, symbols_read
from tensorbackend.program.regions import Nesting
from tensorbackend.program.sizes import Symbol, symbols_of
from tensorbackend.program.spec import Spec
from tensorbackend.runtime.context import Context
from tensorbackend.runtime.leases import Nested, owned_by, owned_inside, settled, with_own_carries

if TYPE_CHECKING:
    from tensorbackend.runtime.executable import Executable


class Driven:
    """A loop or a branch whose bodies are plans, which Python runs one after another."""

    def __init__(self, node: Node, specs: Sequence[Spec], lease: Lease, executable: type[Executable]) -> None:
        program = self._program = tidied(node, specs, lease.unused, {})
        self._symbols = list(zip(given_symbols(node, specs), [s for _, s in program._size_inputs], strict=True))
        self._lease, self._count = lease, len(node.results)
        self._ours = {program._inputs[position] for position in owned_by(lease)}
        self.bodies: list[Executable] = []
        for inner in program.nodes:
            op = inner.op
            assert isinstance(op, Nesting)
            self._resolve = size_resolver(op)
            self._owned = [at for at, value in enumerate(inner.operands) if value in self._ours]
            self.bodies = [
                executable(_without_polls(body), donated=owned_inside(op, self._owned)) for body in op.bodies
            ]
            self._counts = isinstance(op, Loop) and _reads(op.bodies[0], op.bodies[0]._size_inputs[-1][1])
            self._is_steady = isinstance(op, Loop) and not self._counts and not inner.binds

    def on(self, context: Context, on_build: Callable[[], None]) -> Nested:
        return partial(self._run, context, on_build)

    def _run(
        self, context: Context, on_build: Callable[[], None], operands: Sequence[Any], sizes: dict[Symbol, int]
    ) -> Sequence[Any]:
        program, xp = self._program, context._xp
        values, free = dict(zip(program._inputs, operands, strict=False)), set(self._ours)
        for node in program.nodes:
            op: Any = self._resolve({new: sizes[old] for old, new in self._symbols})
            given = with_own_carries(xp, op, self._owned, [values[value] for value in node.operands])
            values.update(zip(node.results, self._run_bodies(op, context, on_build, given), strict=True))
            free.update(node.results)
        results, outputs = [], iter(program._outputs)
        for position in range(self._count):
            value = None if position in self._lease.unused else next(outputs)
            results.append(None if value is None else values[value] if value in free else copy_of(xp, values[value]))
            free.discard(value)
        return settled(xp, self._lease, operands, results)

    def _run_bodies(
        self, op: Nesting, context: Context, on_build: Callable[[], None], operands: list[Any]
    ) -> Sequence[Any]:
        latest: list[Callable[..., Any]] = []
        is_loop = isinstance(op, Loop)
        is_steady = self._is_steady and all(x.flags.c_contiguous for x in operands[: getattr(op, "carries", 0)])

        def run(body: Executable, *inputs: Any) -> Sequence[Any]:
            if not (latest and is_steady):
                # A counter that nothing reads would only make each turn a new size.
                inputs = (*inputs[:-1], 0) if is_loop and not self._counts else inputs
                latest[:] = [body.prepared(context, inputs, on_build)]
            return latest[0](*inputs)

        try:
            return op.run(context._xp, [partial(run, body) for body in self.bodies], operands)
        except NativeCodeError as error:
            if not (latest and op.effects):
                raise
            message = f"an op with effects has run, so the call cannot start again without its kernels: {error}"
            raise TensorBackendError(message, phase="compile") from error


def _without_polls(body: Program) -> Program:
    """Python looks for signals by itself. One that follows a savepoint marks that as the head of a turn."""
    if any(isinstance(node.op, Savepoint) for node in body.nodes):
        return body
    return replace(body, nodes=tuple([node for node in body.nodes if not isinstance(node.op, LookForSignals)]))


def _reads(body: Program, symbol: Symbol) -> bool:
    shapes = [extent for value in body._inputs for extent in body._specs[value].shape]
    return symbol in symbols_of(shapes) or any(symbol in symbols_read(node, body._specs) for node in body.nodes)
