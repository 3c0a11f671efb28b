"""The stages of a plan with their sizes filled in, ready to run on a context's engine."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from tensorbackend.compiler.kinds import HostOp
from tensorbackend.compiler.places import Place
from tensorbackend.compiler.plan import LibraryStep, Plan, Run
from tensorbackend.compiler.savepoints import LookForSignals, Release
from tensorbackend.ops.control import Savepoint
from tensorbackend.program.dtypes import DType
from tensorbackend.program.op import Op, is_builtin
from tensorbackend.program.payload import size_resolver, symbols_in
from tensorbackend.program.regions import ControlFlow
from tensorbackend.program.sizes import Symbol, evaluate
from tensorbackend.runtime.context import Context
from tensorbackend.runtime.engine import QueueingEngine
from tensorbackend.runtime.interpreter import run_node
from tensorbackend.runtime.launches import Launcher, Sliding, checked
from tensorbackend.runtime.leases import Nester
from tensorbackend.runtime.numbers import as_array, as_number, host_namespace

Slots = list[Any]
"""The array that each buffer of a plan is, during one call. The last two are for savepoints."""
Action = Callable[[Slots, dict[Symbol, int]], None]

_FUNCTIONS_KEPT = 32


class ReadyRun(NamedTuple):
    enter: Callable[..., None]
    """Takes the run's given buffers, then an array for each allocation."""
    allocations: list[tuple[Callable[..., Any], tuple[int, ...], DType]]
    """A function and its arguments for each buffer that the run makes, and then for its arena if it needs one."""


class Binder:
    """Binds stages to one context and one set of sizes."""

    def __init__(
        self,
        plan: Plan,
        launchers: Mapping[int, Launcher],
        context: Context,
        sizes: dict[Symbol, int],
        on_build: Callable[[], None],
        nester: Nester,
    ) -> None:
        """`launchers` has one for the `id` of each run."""
        engine = context._engine
        assert engine is not None
        self.plan, self.launchers, self.context, self.engine = plan, launchers, context, engine
        self.sizes, self.on_build, self.nester = sizes, on_build, nester

    def knowing(self, sizes: dict[Symbol, int]) -> Binder:
        return Binder(self.plan, self.launchers, self.context, sizes, self.on_build, self.nester)

    def action(self, stage: Run | LibraryStep) -> Action:
        if isinstance(stage, LibraryStep):
            if isinstance(stage.node.op, Savepoint | Release | LookForSignals):
                return self._savepoint_action(stage)
            if isinstance(stage.node.op, HostOp):
                return self._host_action(stage)
            return self._nested_action(stage) if isinstance(stage.node.op, ControlFlow) else self._library_action(stage)
        return self._run_action(stage, self.ready_run(stage))

    def sliding_action(self, run: Sliding) -> Action:
        engine, moving = self.engine, [self.plan.slots[buffer] for buffer in run.shifted]
        assert isinstance(engine, QueueingEngine)

        def shifted(slots: Slots, sizes: dict[Symbol, int]) -> list[Any]:
            return [engine.shifted(slots[slot], at) for slot, at in zip(moving, run.offsets(sizes), strict=True)]

        return self._run_action(run.run, self._ready(run.launcher), shifted)

    def _run_action(self, stage: Run, ready: ReadyRun, more: Callable[..., list[Any]] | None = None) -> Action:
        enter, allocations = ready
        given = [self.plan.slots[buffer] for buffer in stage.given]
        made = [self.plan.slots[life.buffer] for life in stage.made]

        def run(slots: Slots, sizes: dict[Symbol, int]) -> None:
            arrays = [allocate(shape, dtype) for allocate, shape, dtype in allocations]
            enter(*[slots[slot] for slot in given], *(more(slots, sizes) if more else ()), *arrays)
            for slot, array in zip(made, arrays, strict=False):
                slots[slot] = array

        return run

    def ready_run(self, run: Run) -> ReadyRun:
        return self._ready(self.launchers[id(run)])

    def _ready(self, launcher: Launcher) -> ReadyRun:
        allocations, steps = launcher(self.sizes)
        engine = self.engine
        calls = [(engine.zeros if is_zero else engine.allocate, shape, dtype) for shape, dtype, is_zero in allocations]
        return ReadyRun(engine.prepare(steps, self.on_build), calls)

    def getter(self, place: Place) -> Callable[[Slots], Any]:
        """Gives the array that `place` describes."""
        slot, dtype = self.plan.slots[place.buffer], place.buffer.dtype
        if self.plan.is_array(place):
            return lambda slots: slots[slot]
        view, shape = self.engine.view, checked(tuple([evaluate(extent, self.sizes) for extent in place.shape]), dtype)
        offset, *strides = [evaluate(extent, self.sizes) * dtype.itemsize for extent in (place.offset, *place.strides)]
        layout = offset if math.prod(shape) else 0, shape, tuple(strides)
        return lambda slots: view(slots[slot], dtype, *layout)

    def _savepoint_action(self, step: LibraryStep) -> Action:
        """The last slot has the savepoint that holds, and the one before it that at the head of the turn.

        Ctrl-C can come when none holds. The head's arrays are then at worst some assignments ahead.
        """
        op, getters = step.node.op, list(map(self.getter, step.operands))

        def note_head(slots: Slots, sizes: dict[Symbol, int]) -> None:
            slots[-2] = slots[-1]

        def hold(slots: Slots, sizes: dict[Symbol, int]) -> None:
            assert isinstance(op, Savepoint)
            slots[-1] = op.point, [get(slots) for get in getters], tuple([evaluate(x, sizes) for x in op.sizes])

        def release(slots: Slots, sizes: dict[Symbol, int]) -> None:
            slots[-1] = None

        return note_head if isinstance(op, LookForSignals) else hold if isinstance(op, Savepoint) else release

    def _host_action(self, step: LibraryStep) -> Action:
        node, specs, xp = step.node, self.plan.specs, host_namespace()
        assert isinstance(node.op, HostOp)
        resolve, getters = size_resolver(node.op.op), list(map(self.getter, step.operands))
        (target,) = [self.plan.slots[buffer] for buffer in step.results]

        @np.errstate(all="ignore")
        def run(slots: Slots, sizes: dict[Symbol, int]) -> None:
            function = partial(resolve(sizes).evaluate, xp)
            (slots[target],) = run_node(node, specs, xp, [get(slots) for get in getters], sizes, function)

        return run

    def _nested_action(self, step: LibraryStep) -> Action:
        node, specs, context = step.node, self.plan.specs, self.context
        nested, getters = self.nester(node, specs, step.lease), list(map(self.getter, step.operands))
        empty = step.lease.unused.union(dict(step.lease.kept))
        targets = [
            (at, self.plan.slots[buffer], as_number if buffer.origin == "host" else _as_result)
            for at, buffer in enumerate(step.results)
            if at not in empty
        ]

        def run(slots: Slots, sizes: dict[Symbol, int]) -> None:
            results = nested([get(slots) for get in getters], sizes)
            for symbol, position, axis in node.binds:
                sizes[symbol] = results[position].shape[axis]
            for position, slot, convert in targets:
                slots[slot] = convert(context, results[position])

        return run

    def _library_action(self, step: LibraryStep) -> Action:
        node, specs, xp = step.node, self.plan.specs, self.context._xp
        op, function_for = node.op, self._library_function(node.op)
        getters = list(map(self.getter, step.operands))
        targets = [self.plan.slots[buffer] for buffer in step.results]
        adopt = partial(adopted, self.context)
        shared = [position in op.aliases for position in range(len(targets))]

        def call_ours(slots: Slots, sizes: dict[Symbol, int]) -> None:
            results = run_node(node, specs, xp, [get(slots) for get in getters], sizes, function_for(sizes))
            for slot, is_shared, result in zip(targets, shared, results, strict=True):
                slots[slot] = adopt(result, is_shared)

        def call_extension(slots: Slots, sizes: dict[Symbol, int]) -> None:
            operands = [_read_only(get(slots)) for get in getters]
            results = run_node(node, specs, xp, operands, sizes, function_for(sizes))
            for slot, is_shared, result in zip(targets, shared, results, strict=True):
                # Its word is not taken for it: a view, or an array that it gave twice, is not fresh.
                slots[slot] = adopt(result, is_shared or not looks_fresh(result, operands + results))

        return call_ours if is_builtin(op) else call_extension

    def _library_function(self, op: Op) -> Callable[[dict[Symbol, int]], Callable[..., Any]]:
        """What to call for some sizes. Those that were not known beforehand seldom change."""
        symbols, resolve = tuple(symbols_in(op)), size_resolver(op)

        @lru_cache(maxsize=_FUNCTIONS_KEPT)
        def function(*values: int) -> Callable[..., Any]:
            sized = resolve(dict(zip(symbols, values, strict=True)))
            ours = sized.implementation(self.context._backend.name) or partial(sized.evaluate, self.context._xp)
            return self.engine.library_call(sized, ours)

        if all(symbol in self.sizes for symbol in symbols):
            only = function(*[self.sizes[symbol] for symbol in symbols])
            return lambda sizes: only
        return lambda sizes: function(*[sizes[symbol] for symbol in symbols])


def _as_result(context: Context, x: Any) -> Any:
    return as_array(context, x) if isinstance(x, np.generic) else adopted(context, x, False)


def _read_only(array: Any) -> Any:
    """A view that the holder cannot write through, where the library has such a thing."""
    if hasattr(array, "setflags"):
        array = array.view()
        array.setflags(write=False)
    return array


def looks_fresh(array: Any, all_arrays: list[Any]) -> bool:
    is_writable = getattr(array.flags, "writeable", True)
    return array.base is None and is_writable and sum(other is array for other in all_arrays) == 1


def adopted(context: Context, array: Any, is_shared: bool) -> Any:
    """A library's result as later steps expect it: in C order, writable, and in memory of its own."""
    flags = array.flags
    if not is_shared and flags.c_contiguous and getattr(flags, "writeable", True) and array.dtype.isnative:
        return array
    assert context._engine is not None
    copy = context._engine.allocate(tuple(array.shape), context._xp.dtype_of(array))
    copy[...] = array
    return copy
