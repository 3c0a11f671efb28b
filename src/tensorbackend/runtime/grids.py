"""Runs a loop whose turns are independent as one kernel."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from tensorbackend.compiler.ownership import Lease
from tensorbackend.compiler.places import Layout
from tensorbackend.compiler.routines.grids import GridPlan, plan_grid
from tensorbackend.compiler.routines.survey import at_most
from tensorbackend.kernels.launch import Launch, Window
from tensorbackend.kernels.routine import touched
from tensorbackend.ops.control import Loop
from tensorbackend.ops.views import copy_of
from tensorbackend.program.program import Program
from tensorbackend.program.sizes import Symbol, evaluate, product
from tensorbackend.runtime.calls import layouts_of
from tensorbackend.runtime.context import Context
from tensorbackend.runtime.launches import checked
from tensorbackend.runtime.leases import owned_by, settled
from tensorbackend.runtime.numbers import as_array, is_number

Attempt = Callable[[Sequence[Any]], Sequence[Any] | None]
"""From the operands to the results. If a check fails it gives None, and the loop can be run again in order."""

_MOST_THREADS = 1 << 38
_MOST_ROOM = 1 << 20
"""For all the arrays that one turn makes."""
_STATUS = np.dtype(np.int32)


class Grid:
    """A canonical loop, with a kernel for each way in which its operands have been laid out."""

    def __init__(self, program: Program, lease: Lease, result_count: int, has_savepoints: bool) -> None:
        (self._node,), self._program, self._lease = program.nodes, program, lease
        assert isinstance(self._node.op, Loop)
        self._has_savepoints, self._result_count = has_savepoints, result_count
        self._positions = list(map(program._inputs.index, self._node.operands))
        self._carries = self._positions[: self._node.op.carries]
        self._borrowed = set(self._carries) - owned_by(lease)
        self._plans: dict[Hashable, GridPlan | None] = {}

    def plan(
        self, layouts: tuple[Layout, ...] | None = None, by_value: frozenset[int] = frozenset()
    ) -> GridPlan | None:
        """By default, for operands in C order. None if the turns cannot run at once."""
        layouts = layouts or (Layout(),) * (len(self._program._inputs) - len(self._program._size_inputs))
        if (layouts, by_value) not in self._plans:
            self._plans[layouts, by_value] = plan_grid(self._program, layouts, by_value)
        return self._plans[layouts, by_value]

    def prepare(
        self, context: Context, on_build: Callable[[], None], operands: Sequence[Any], sizes: dict[Symbol, int]
    ) -> tuple[Attempt, bool] | None:
        """For operands like these, an attempt and whether it can fail. `sizes` are in the program's own symbols."""
        as_given = set(self._positions) - self._borrowed
        by_value = frozenset([at for at in as_given.difference(self._carries) if is_number(operands[at])])
        sizes = dict(sizes)
        # An int stands for an array in C order, as a copy is.
        layouts = layouts_of([x if at in as_given else 0 for at, x in enumerate(operands)], sizes)
        if layouts is None or (plan := self.plan(layouts, by_value)) is None:
            return None
        if any(evaluate(length, sizes) < 1 for length in plan.positive):
            return None
        kernel, extents = plan.kernel, plan.extents(sizes)
        room = max([at_most(size, sizes, 16 * longest_axis(operands)) for size in plan.reserved], default=0)
        if product(extents) > _MOST_THREADS or room * len(kernel.cells) > _MOST_ROOM:
            return None
        windows = tuple([Window(number, 0, ()) for number in range(len(kernel.accesses))])
        launch = Launch(kernel, tuple(extents), windows, (*[sizes[symbol] for symbol in plan.symbols], room))
        assert context._engine is not None
        enter = context._engine.prepare([launch] if extents[0] else [], on_build)
        specs = [self._program._specs[value] for value in self._node.results[len(self._carries) :]]
        stacks = [(checked(tuple([evaluate(e, sizes) for e in x.shape]), x.dtype), x.dtype) for x in specs]
        saved = None
        if kernel.can_fail:
            # What no turn reads cannot change the error, but a savepoint would show it.
            read, _ = touched(kernel.routine.body)
            seen = [at for memory, at in enumerate(self._carries, 1) if self._has_savepoints or memory in read]
            saved = [at for at in seen if at not in self._borrowed and not is_number(operands[at])]
        return partial(self._attempt, context, enter, stacks, saved), kernel.can_fail

    def _attempt(
        self,
        context: Context,
        enter: Callable[..., None],
        stacks: Sequence[tuple[tuple[int, ...], np.dtype[Any]]],
        saved: Sequence[int] | None,
        operands: Sequence[Any],
    ) -> Sequence[Any] | None:
        xp, engine = context._xp, context._engine
        assert engine is not None
        given = [operands[at] for at in self._positions]
        for memory, at in enumerate(self._carries):
            x = operands[at]
            given[memory] = as_array(context, x) if is_number(x) else copy_of(xp, x) if at in self._borrowed else x
        made = [engine.allocate(shape, dtype) for shape, dtype in stacks]
        if saved is None:
            enter(*given, *made)
        else:
            before, status = {at: copy_of(xp, operands[at]) for at in saved}, engine.zeros((1,), _STATUS)
            has_failed = True
            try:
                enter(*given, *made, status)
                has_failed = context._backend.to_host(status)[0]
            finally:  # Also for Ctrl-C during the wait.
                for at, x in before.items() if has_failed else ():
                    operands[at][...] = x
            if has_failed:
                return None
        ours = [*given[: len(self._carries)], *made]
        results: list[Any] = [None] * self._result_count
        for position, (is_ours, at, is_copied) in self._sources.items():
            x = ours[at] if is_ours else operands[at]
            results[position] = x[()] if is_number(x) else copy_of(xp, x) if is_copied else x
        return settled(xp, self._lease, operands, results)

    @cached_property
    def _sources(self) -> dict[int, tuple[bool, int, bool]]:
        """For each result that is used: whether the kernel makes it, which result or operand it is, and if a copy."""
        program, made = self._program, self._node.results
        free = {*made, *[program._inputs[at] for at in owned_by(self._lease)]}
        used = [position for position in range(self._result_count) if position not in self._lease.unused]
        sources = {}
        for position, value in zip(used, program._outputs, strict=True):
            at = made.index(value) if value in made else program._inputs.index(value)
            sources[position] = value in made, at, value not in free
            free.discard(value)
        return sources


def longest_axis(operands: Sequence[Any]) -> int:
    """A guess at the most that a length from the data can be."""
    return max([length for x in operands for length in x.shape], default=1)
