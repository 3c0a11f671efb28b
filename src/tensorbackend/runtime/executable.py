"""A program made ready to run on any context."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any

import numpy as np

from tensorbackend.compiler.assignments import with_stores
from tensorbackend.compiler.ownership import Lease, aliased_results
from tensorbackend.compiler.places import Layout
from tensorbackend.compiler.plan import LibraryStep, Plan
from tensorbackend.compiler.planner import make_plan
from tensorbackend.compiler.routines.plan import RoutinePlan
from tensorbackend.compiler.routines.sparse import with_products_as_routines
from tensorbackend.compiler.routines.whole import as_one_routine
from tensorbackend.errors import NativeCodeError
from tensorbackend.ops.views import in_c_order
from tensorbackend.program.guards import Guards
from tensorbackend.program.program import Node, Program
from tensorbackend.program.regions import ControlFlow
from tensorbackend.program.sizes import Symbol
from tensorbackend.program.spec import Spec
from tensorbackend.runtime.backend import Backend
from tensorbackend.runtime.calls import layouts_of, size_binder
from tensorbackend.runtime.context import Context
from tensorbackend.runtime.fallback import warn_of
from tensorbackend.runtime.interpreter import Interpreter
from tensorbackend.runtime.leases import Nested
from tensorbackend.runtime.regions import planned, plans_of
from tensorbackend.runtime.runner import Prepared, Runner

_CALLS_KEPT = 64
_PLANS_KEPT = 32
_CONTEXTS_KEPT = 8


class Executable:
    """A program with its plans, one for each way in which its inputs have been laid out.

    Inputs are as `gather_inputs` gives them. `writes` maps the position of an input to that of the output which must
    end up in its memory. Only the elements that the program assigns to are stored, and a run that raises leaves them
    as they were. `by_value` lists the inputs that arrive as 0-d NumPy arrays on the host, whatever the backend. Other
    outputs are new, writable and in C order, or else are among the `donated` inputs, which may be overwritten.
    Those listed in `numbers` may be 0-d NumPy arrays instead, if the host can compute them. `varying` has the symbols
    of the last inputs, if these may differ from one call of a prepared function to the next, with shapes that follow.
    """

    def __init__(
        self,
        program: Program,
        writes: Mapping[int, int] = MappingProxyType({}),
        by_value: Collection[int] = (),
        donated: Collection[int] = (),
        numbers: Collection[int] = (),
        varying: Sequence[Symbol] = (),
    ) -> None:
        self.program = program
        self.writes = dict(writes)
        self.by_value, self._donated = frozenset(by_value), donated
        self._numbers, self._varying = numbers, varying
        self._runners: dict[Hashable, Runner] = {}
        self._calls: dict[Hashable, Prepared] = {}
        self._interpreted: dict[Hashable, Prepared] = {}
        self._unbuildable: dict[Hashable, str] = {}
        self._binder: Callable[[Sequence[Any]], dict[Symbol, int]] | None = None

    def bind_sizes(self, inputs: Sequence[Any]) -> dict[Symbol, int]:
        """Raises `GuardError` if the program does not hold for `inputs`."""
        if self._binder is None:
            self._binder = size_binder(self.program)
        return self._binder(inputs)

    def plan(self, has_routines: bool = False) -> Plan:
        """The plan for inputs in C order."""
        return self._runner(has_routines, (Layout(),) * len(self.program._inputs + self.program._constants)).plan

    def plans(self, backend: Backend) -> list[Plan | RoutinePlan]:
        """That plan, and then those of the loops and branches that it runs on `backend`."""
        plans: list[Plan | RoutinePlan] = [plan := self.plan(backend._has_routines)]
        for step in plan.stages:
            if isinstance(step, LibraryStep) and isinstance(step.node.op, ControlFlow):
                plans += plans_of(planned(step.node, plan.specs, step.lease, backend, Executable), backend)
        return plans

    def prepare(self, context: Context, inputs: Sequence[Any], on_build: Callable[[], None]) -> Prepared:
        """A function from inputs to outputs, for any inputs with the shapes, strides and ints of these.

        Raises `GuardError` if the program does not hold for them. Both this and the function may raise
        `NativeCodeError`, the function only before it writes: all writes are in the last run.
        """
        runner, sizes = self.runner(context, inputs)
        if runner is None:
            return self.interpreted(context, sizes, on_build)
        try:
            with context._backend.on_device(context._device):
                return _on_device(context, runner.prepare(context, sizes, on_build, partial(nested, context, on_build)))
        except NativeCodeError as error:
            _remember(self._unbuildable, context, str(error), _CONTEXTS_KEPT)  # Failing takes as long as compiling.
            raise

    def runner(self, context: Context, inputs: Sequence[Any]) -> tuple[Runner | None, dict[Symbol, int]]:
        """The plan for those inputs, unless they can only be interpreted, and their sizes."""
        sizes = self.bind_sizes(inputs)
        if reason := self._unbuildable.get(context):
            raise NativeCodeError(reason)
        layouts = None if context._engine is None else layouts_of(inputs, sizes)
        if layouts is None:
            return None, sizes
        runner = self._runner(context._backend._has_routines, layouts)
        if short := frozenset([each for each in runner.plan.to_fix(sizes) if each[0] not in self._varying]):
            runner = self._runner(context._backend._has_routines, layouts, short)
        return runner, sizes

    def prepared(self, context: Context, inputs: Sequence[Any], on_build: Callable[[], None]) -> Prepared:
        """As `prepare`. The latest preparations are kept, with the `on_build` that they were made with."""
        key = context, *[x if type(x) is int else (tuple(x.shape), getattr(x, "strides", None)) for x in inputs]
        call = self._calls.get(key)
        if call is None:
            call = self.prepare(context, inputs, on_build)
            _remember(self._calls, key, call, _CALLS_KEPT)
        return call

    def run(self, context: Context, inputs: Sequence[Any], on_build: Callable[[], None]) -> tuple[Any, ...]:
        """Prepare and call.

        A program that writes to no input is interpreted, with a warning, if its machine code cannot be had.
        """
        call = None
        try:
            call = self.prepared(context, inputs, on_build)
            return call(*inputs)
        except NativeCodeError as error:
            may_have_acted = call is not None and any(node.op.effects for node in self.program.nodes)
            if self.writes or may_have_acted:
                raise
            warn_of(error)
        with context._backend.on_device(context._device):
            return tuple(Interpreter(self.program).run(context._xp, inputs))

    @cached_property
    def _as_one_routine(self) -> Program:
        return as_one_routine(with_products_as_routines(self.program), self.writes)

    def _runner(
        self, has_routines: bool, layouts: tuple[Layout, ...], fixed: frozenset[tuple[Symbol, int]] = frozenset()
    ) -> Runner:
        program = self._as_one_routine if has_routines else self.program
        runner = self._runners.get((program, layouts, fixed))
        if runner is None:
            numbers = None if has_routines else self._numbers
            plan = make_plan(program, layouts, self.writes, self.by_value, dict(fixed), self._donated, numbers)
            runner = Runner(plan, self.program.guards, self._varying)
            _remember(self._runners, (program, layouts, fixed), runner, _PLANS_KEPT)
        return runner

    def interpreted(self, context: Context, sizes: dict[Symbol, int], on_build: Callable[[], None] | None) -> Prepared:
        """As `prepare`, for inputs with those sizes, but on the library's own calls.

        Only loops are compiled, and with no `on_build` not even those.
        """
        call = self._interpreted.get((context, on_build))
        if call is None:
            call = _on_device(context, self._interpreter(context, on_build))
            _remember(self._interpreted, (context, on_build), call, _CONTEXTS_KEPT)
        return partial(call, sizes)

    def _interpreter(self, context: Context, on_build: Callable[[], None] | None) -> Prepared:
        xp, writes, by_value = context._xp, self.writes, self.by_value
        program, stored = self.program, frozenset[int]()
        with context._backend.on_device(context._device):
            # A library without strides need not have views to write through.
            if writes and hasattr(xp.from_host(np.empty(0, bool)), "strides"):
                program, stored = with_stores(program, writes, Guards._knowing(program.guards))
        interpreter = Interpreter(
            program,
            lambda op: op.implementation(context._backend.name) if on_build else None,
            [writes[position] for position in stored],
            nester=partial(nested, context, on_build) if on_build and context._engine else None,
            aliased=aliased_results(self.program, writes),
        )

        @np.errstate(all="ignore")
        def call(sizes: dict[Symbol, int], *inputs: Any) -> tuple[Any, ...]:
            given = [xp.from_host(x) if i in by_value else x for i, x in enumerate(inputs)] if by_value else inputs
            outputs = interpreter.run(xp, given, sizes)
            for position, output in writes.items():
                if position not in stored and outputs[output] is not inputs[position]:
                    inputs[position][...] = outputs[output]
                outputs[output] = inputs[position]
            return tuple([x if i in written else in_c_order(xp, x) for i, x in enumerate(outputs)])

        written = frozenset(writes.values())
        return call


def nested(context: Context, on_build: Callable[[], None], node: Node, specs: Sequence[Spec], lease: Lease) -> Nested:
    """A loop or a branch, compiled. Its first call builds all of it, before anything else is done."""
    return planned(node, specs, lease, context._backend, Executable).on(context, on_build)


def _on_device(context: Context, call: Prepared) -> Prepared:
    enter, device = context._backend.on_device, context._device
    if isinstance(enter(device), nullcontext):
        return call

    def call_on_device(*inputs: Any) -> tuple[Any, ...]:
        with enter(device):
            return call(*inputs)

    return call_on_device


def _remember(cache: dict[Hashable, Any], key: Hashable, value: Any, most: int) -> None:
    """Add an entry, and drop the oldest beyond `most`. Safe when threads race."""
    cache[key] = value
    for oldest in list(cache)[:-most]:
        cache.pop(oldest, None)
