"""Chooses the routine for a call of a loop or a branch, and runs it."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from tensorbackend.compiler.ownership import Lease
from tensorbackend.compiler.places import Layout
from tensorbackend.compiler.routines.plan import FAILED_CHECK, FIRST_SIZE, SAVEPOINT, RoutinePlan
from tensorbackend.compiler.routines.planner import plan_routine
from tensorbackend.compiler.routines.versions import Fixed, Versions
from tensorbackend.errors import GuardError
from tensorbackend.kernels.routine import Activation
from tensorbackend.ops.views import copy_of
from tensorbackend.program.program import Node
from tensorbackend.program.sizes import Symbol
from tensorbackend.program.spec import Spec
from tensorbackend.runtime.caches import keep
from tensorbackend.runtime.calls import layouts_of
from tensorbackend.runtime.context import Context
from tensorbackend.runtime.leases import Nested, settled
from tensorbackend.runtime.requests import Exchange

_MOST_PLANS = 32
_MOST_CALLS = 64

_strides_of = attrgetter("strides")


class Routines:
    """The routines of a loop or a branch: one for each way in which its operands have been laid out."""

    def __init__(self, node: Node, specs: Sequence[Spec], lease: Lease, can_sample: Callable[[str], bool]) -> None:
        self._can_sample = can_sample
        self.versions = Versions(node, specs, lease.unused)
        self._operand_count, self.lease, self.symbols = len(node.operands), lease, self.versions.symbols
        self.used = [position for position in range(len(node.results)) if position not in lease.unused]
        self.result_count = len(node.results)
        self._plans: dict[Hashable, RoutinePlan] = {}
        self._loaded: WeakKeyDictionary[Context, dict[RoutinePlan, _Loaded]] = WeakKeyDictionary()

    def plan(self, layouts: tuple[Layout, ...] | None = None, fixed: Fixed = frozenset()) -> RoutinePlan:
        """By default, for operands in C order."""
        layouts = (Layout(),) * self._operand_count if layouts is None else layouts
        if (plan := self._plans.get((layouts, fixed))) is None:
            program = self.versions.program(fixed)
            kept = {self.used.index(result): operand for result, operand in self.lease.kept}
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
                self._loaded.clear()
            plan = self._plans[layouts, fixed] = plan_routine(
                program, layouts, self.lease.donated, kept, self._can_sample
            )
        return plan

    def on(self, context: Context, on_build: Callable[[], None]) -> Nested:
        calls: dict[Hashable, tuple[_Loaded, array[int]]] = {}
        sizes_of = itemgetter(*self.symbols) if self.symbols else lambda sizes: None

        def call(operands: Sequence[Any], sizes: dict[Symbol, int]) -> Sequence[Any]:
            key = sizes_of(sizes), *map(_strides_of, operands)
            if (ready := calls.get(key)) is None:
                assert all(isinstance(x, np.ndarray) for x in operands)
                strides: dict[Symbol, int] = {}
                if (layouts := layouts_of(operands, strides)) is None:
                    packed = [x if layouts_of([x], {}) else copy_of(context._xp, x) for x in operands]
                    return settled(context._xp, self.lease, operands, call(packed, sizes))
                ready = keep(calls, key, self._ready(context, on_build, layouts, sizes, strides), _MOST_CALLS)
            return ready[0].run(context, self, operands, ready[1])

        return call

    def _ready(
        self,
        context: Context,
        on_build: Callable[[], None],
        layouts: tuple[Layout, ...],
        sizes: dict[Symbol, int],
        strides: dict[Symbol, int],
    ) -> tuple[_Loaded, array[int]]:
        """The code for a call, and the first words of its frame."""
        if too_large := self.versions.too_large(sizes):
            raise GuardError(f"an integer must fit in int64, but a loop or a branch got {too_large[0]}")
        plan = self.plan(layouts, self.versions.to_fix(sizes))
        loaded = self._loaded.setdefault(context, {})
        if plan not in loaded:
            assert context._engine is not None
            loaded[plan] = _Loaded(plan, context._engine.load(plan.routine, on_build))
        words = (
            [0] * FIRST_SIZE
            + [sizes[s] for s in self.symbols]
            + [strides[s] for s in plan.symbols[len(self.symbols) :]]
        )
        return loaded[plan], array("q", words)


class _Call(Exchange):
    """An activation, with what is worth keeping for its next use."""

    def __init__(self, activation: Activation, plan: RoutinePlan, context: Context, positions: Sequence[int]) -> None:
        super().__init__(activation, plan.requests, context)
        given = [(at, x) for at, x in zip(positions, plan.outputs, strict=True) if x is not None]
        self.tiny = [(at, self.in_frame(x)) for at, x in given if x.shape is not None]
        self.arrays = [(at, x) for at, x in given if x.shape is None]


class _Loaded:
    """A plan on one context, which it must not keep alive."""

    def __init__(self, plan: RoutinePlan, activate: Callable[[], Activation]) -> None:
        self._plan, self._activate = plan, activate
        self._idle: list[_Call] = []

    def run(self, context: Context, routines: Routines, operands: Sequence[Any], first: array[int]) -> list[Any]:
        try:
            call = self._idle.pop()
        except IndexError:
            call = _Call(self._activate(), self._plan, context, routines.used)
        activation, words, (donated, kept, _) = call.activation, call.words, routines.lease
        words[: len(first)] = first
        for position in donated:
            if operands[position].flags.c_contiguous:
                activation.hold(1 + position, operands[position])
        try:
            activation.run(operands, partial(call.answer, context))
            if words[FAILED_CHECK]:
                call.fail(words[FAILED_CHECK] - 1)
        except BaseException as error:
            if words[SAVEPOINT]:
                raise call.interruption(words[SAVEPOINT] - 1) from error
            raise
        results: list[Any] = [None] * routines.result_count
        for position, view in call.tiny:
            results[position] = view.copy()
        for position, (dtype, word, ndim, _) in call.arrays:
            results[position] = activation.take(words[word], words[word + 2 : word + 2 + ndim].tolist(), dtype)
        for result, operand in kept:
            results[result] = operands[operand]
        activation.reset()
        self._idle.append(call)
        return results
