"""The specification: a program's ops evaluated one by one, through whichever array API namespace it is given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorbackend.errors import ShapeError, TensorBackendError
from tensorbackend.ops.views import Reshape, copy_of
from tensorbackend.program.guards import Guard, SizeCheck, checker
from tensorbackend.program.op import is_builtin, name_of
from tensorbackend.program.payload import size_resolver, with_sizes
from tensorbackend.program.program import Node, Program, ancestors
from tensorbackend.program.sizes import Symbol, evaluate
from tensorbackend.program.spec import Spec, concrete_shape
from tensorbackend.runtime.backend import Backend
from tensorbackend.runtime.calls import bind_sizes, check_well_formed, gather_inputs, nest_outputs
from tensorbackend.runtime.context import Context
from tensorbackend.runtime.namespace import Namespace


def interpret(program: Program, *args: Any, backend: str | Backend | Context | None = None) -> Any:
    """Run `program` op by op with the backend's own library. On NumPy the results have NumPy's bits.

    Inputs with a default may be left out. The results are new arrays, nested as they were traced.
    """
    check_well_formed(program)
    context, inputs = gather_inputs(program, args, backend)
    with context._backend.on_device(context._device):
        return nest_outputs(program, Interpreter(program).run(context._xp, inputs))


class Interpreter:
    """A program with what is worth working out once: the nodes that are needed, and when each value dies."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.nodes = ancestors(program)
        alive = set(program._outputs)
        self.deaths: list[set[int]] = []
        for node in reversed(self.nodes):
            self.deaths.append({*node.operands, *node.results} - alive)
            alive.update(node.operands)
        self.deaths.reverse()
        self.resolvers = [size_resolver(node.op) for node in self.nodes]
        self.checks = late_checks(program.guards, self.nodes)
        self.borrowed = self._borrowed_outputs()

    def run(self, xp: Namespace, inputs: Sequence[Any]) -> list[Any]:
        """The outputs, which share memory with nothing. `inputs` is as `gather_inputs` gives it."""
        program = self.program
        sizes = bind_sizes(program, inputs)
        values = dict(zip(program._inputs + program._constants, inputs, strict=True))
        for node, resolve, check, deaths in zip(self.nodes, self.resolvers, self.checks, self.deaths, strict=True):
            implementation = partial(resolve(sizes).evaluate, xp)
            results = run_node(node, program._specs, xp, [values[v] for v in node.operands], sizes, implementation)
            values.update(zip(node.results, results, strict=True))
            if check is not None:
                check(sizes)
            for value in deaths:
                del values[value]
        outputs = [values[value] for value in program._outputs]
        return [copy_of(xp, x) if borrowed else x for x, borrowed in zip(outputs, self.borrowed, strict=True)]

    def _borrowed_outputs(self) -> list[bool]:
        """Which outputs may share memory with an input, a binding or an earlier output, or be read-only."""
        owners: dict[int, int] = {}
        for node in self.nodes:
            owners.update({value: value for i, value in enumerate(node.results) if i not in node.op.aliases})
            if isinstance(node.op, Reshape) and node.operands[0] in owners:
                owners[node.results[0]] = owners[node.operands[0]]
        borrowed, taken = [], set()
        for value in self.program._outputs:
            borrowed.append(value not in owners or owners[value] in taken)
            taken.add(owners.get(value))
        return borrowed


def run_node(
    node: Node,
    specs: Sequence[Spec],
    xp: Namespace,
    operands: Sequence[Any],
    sizes: dict[Symbol, int],
    implementation: Callable[..., Any] | None = None,
) -> list[Any]:
    """The results of one node. Sizes that it gives are added to `sizes`."""
    try:
        results = implementation(*operands) if implementation else with_sizes(node.op, sizes).evaluate(xp, *operands)
    except TensorBackendError as error:
        error.phase = "run"
        if node.site and "\n  at " not in str(error):
            error.args = (f"{error}\n  at {node.site}",)
        raise
    results = as_arrays(xp, results)
    trusted = is_builtin(node.op)
    if not trusted:
        _check_kinds(node, specs, xp, results)
    for symbol, position, axis in node.binds:
        sizes[symbol] = int(results[position]) if axis is None else results[position].shape[axis]
    if not trusted:
        _check_shapes(node, specs, results, sizes)
    return results


def as_arrays(xp: Namespace, results: Any) -> list[Any]:
    """What an `evaluate` returned, as a list of arrays: NumPy gives scalars where others give 0-d arrays."""
    results = () if results is None else results if isinstance(results, tuple) else (results,)
    return [xp.from_host(np.asarray(x)) if isinstance(x, np.generic) else x for x in results]


def late_checks(guards: Sequence[Guard], nodes: Sequence[Node | None]) -> list[SizeCheck | None]:
    """For each of `nodes`, run in this order: a check of the guards for which it gives the last missing size."""
    given_at = {symbol: at for at, node in enumerate(nodes) if node is not None for symbol, _, _ in node.binds}
    due: dict[int, list[Guard]] = {}
    for guard in guards:
        if places := [given_at[symbol] for symbol in guard.symbols if symbol in given_at]:
            due.setdefault(max(places), []).append(guard)
    return [checker(due[at]) if at in due else None for at in range(len(nodes))]


# Kernels trust specs, so an extension op that breaks its own must not get past here.


def _check_kinds(node: Node, specs: Sequence[Spec], xp: Namespace, results: list[Any]) -> None:
    if len(results) != len(node.results):
        raise _broken(node, f"{len(results)} results", len(node.results))
    for result, value in zip(results, node.results, strict=True):
        if not xp._backend.owns(result):
            raise _broken(node, f"a {type(result).__name__}", f"a {xp._backend.name} array")
        if xp.dtype_of(result) != specs[value].dtype or result.ndim != specs[value].ndim:
            raise _broken(node, f"{xp.dtype_of(result)}{list(result.shape)}", specs[value])


def _check_shapes(node: Node, specs: Sequence[Spec], results: list[Any], sizes: dict[Symbol, int]) -> None:
    for result, value in zip(results, node.results, strict=True):
        if tuple(result.shape) != (shape := concrete_shape(specs[value], sizes)):
            raise _broken(node, f"shape {tuple(result.shape)}", shape)
    for symbol, _, _ in node.binds:
        if symbol.bound is not None and sizes[symbol] > (bound := evaluate(symbol.bound, sizes)):
            raise _broken(node, f"an axis of length {sizes[symbol]}", f"at most {bound}")


def _broken(node: Node, gave: object, promised: object) -> ShapeError:
    return ShapeError(f"{name_of(node.op)} gave {gave}, but its infer promised {promised}", phase="run")
