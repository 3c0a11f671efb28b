"""Calls routines, and does for them what takes Python: library calls, and making the errors that they leave with."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from operator import attrgetter, itemgetter
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from tensorbackend.compiler.kinds import SHORT
from tensorbackend.compiler.ownership import Lease
from tensorbackend.compiler.places import Layout
from tensorbackend.compiler.routines.plan import (
    FAILED_CHECK,
    FIRST_SIZE,
    LONGEST,
    SAVEPOINT,
    Parcel,
    Request,
    RoutinePlan,
)
from tensorbackend.compiler.routines.planner import plan_routine, specialisable
from tensorbackend.compiler.tidying import given_symbols, tidied
from tensorbackend.errors import GuardError
from tensorbackend.kernels.routine import Activation
from tensorbackend.ops.control import Callback, Savepoint
from tensorbackend.ops.views import copy_of
from tensorbackend.program.op import is_builtin
from tensorbackend.program.payload import size_resolver, with_sizes
from tensorbackend.program.program import Node, Program
from tensorbackend.program.regions import Interrupted, Nesting
from tensorbackend.program.sizes import Symbol
from tensorbackend.program.spec import Spec
from tensorbackend.runtime.calls import layouts_of
from tensorbackend.runtime.context import Context
from tensorbackend.runtime.interpreter import run_node
from tensorbackend.runtime.leases import Nested, settled
from tensorbackend.runtime.stages import adopted

_MOST_PLANS = 32
_MOST_CALLS = 64
_SIZES_KEPT = 32

_strides_of = attrgetter("strides")


class Routines:
    """The routines of a loop or a branch: one for each way in which its operands have been laid out."""

    def __init__(self, node: Node, specs: Sequence[Spec], lease: Lease, can_sample: Callable[[str], bool]) -> None:
        assert isinstance(node.op, Nesting)
        self._can_sample = can_sample
        # Twins, because this is kept for as long as the bodies live.
        self._node = node._replace(op=replace(node.op, bodies=tuple(map(replace, node.op.bodies))))
        self._specs, self.lease, self.symbols = specs, lease, given_symbols(node, specs)
        self.used = [position for position in range(len(node.results)) if position not in lease.unused]
        self.result_count = len(node.results)
        self._plans: dict[Hashable, RoutinePlan] = {}
        self._loaded: WeakKeyDictionary[Context, dict[RoutinePlan, _Loaded]] = WeakKeyDictionary()

    @cached_property
    def _general(self) -> Program:
        return tidied(self._node, self._specs, self.lease.unused, {})

    @cached_property
    def _specialisable(self) -> list[list[Symbol]]:
        outside = dict(zip([symbol for _, symbol in self._general._size_inputs], self.symbols, strict=True))
        return [[outside[symbol] for symbol in symbols] for symbols in specialisable(self._general)]

    def plan(
        self, layouts: tuple[Layout, ...] | None = None, fixed: frozenset[tuple[Symbol, int]] = frozenset()
    ) -> RoutinePlan:
        """By default, for operands in C order."""
        layouts = (Layout(),) * len(self._node.operands) if layouts is None else layouts
        if (plan := self._plans.get((layouts, fixed))) is None:
            program = tidied(self._node, self._specs, self.lease.unused, dict(fixed)) if fixed else self._general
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
                if len(calls) >= _MOST_CALLS:
                    calls.clear()
                ready = calls[key] = self._ready(context, on_build, layouts, sizes, strides)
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
        for symbol in self.symbols:
            if not (-(2**63) <= sizes[symbol] < 2**63 if symbol.signed else 0 <= sizes[symbol] <= LONGEST):
                raise GuardError(f"an integer must fit in int64, but a loop or a branch got {sizes[symbol]}")
        short = [s for each in self._specialisable if all(1 <= sizes[s] <= SHORT for s in each) for s in each]
        plan = self.plan(layouts, frozenset([(symbol, sizes[symbol]) for symbol in short]))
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


class _Call:
    """An activation, with what is worth keeping for its next use."""

    def __init__(self, activation: Activation, outputs: Sequence[Parcel | None], positions: Sequence[int]) -> None:
        self.activation, self.words = activation, activation.frame.data.cast("B").cast("q")
        given = [(at, parcel) for at, parcel in zip(positions, outputs, strict=True) if parcel is not None]
        self.tiny = [(at, _in_frame(activation.frame, x, x.shape)) for at, x in given if x.shape is not None]
        self.arrays = [(at, parcel) for at, parcel in given if parcel.shape is None]


class _Loaded:
    """A plan on one context, which it must not keep alive."""

    def __init__(self, plan: RoutinePlan, activate: Callable[[], Activation]) -> None:
        self._plan, self._activate = plan, activate
        self._idle: list[_Call] = []
        self._functions: dict[int, Callable[..., Callable[..., Any]]] = {}

    def run(self, context: Context, routines: Routines, operands: Sequence[Any], first: array[int]) -> list[Any]:
        try:
            call = self._idle.pop()
        except IndexError:
            call = _Call(self._activate(), self._plan.outputs, routines.used)
        activation, words, (donated, kept, _) = call.activation, call.words, routines.lease
        words[: len(first)] = first
        for position in donated:
            if operands[position].flags.c_contiguous:
                activation.hold(1 + position, operands[position])
        try:
            activation.run(operands, lambda number: self._answer(context, activation, number))
            if words[FAILED_CHECK]:
                request = self._plan.requests[words[FAILED_CHECK] - 1]
                given = [_unpacked(context, activation, parcel) for parcel in request.operands]
                run_node(request.node, request.specs, context._xp, given, _sizes(request, activation.frame))
                raise AssertionError(f"{request.node.op} failed in a routine alone")
        except BaseException as error:
            if not words[SAVEPOINT]:
                raise
            request = self._plan.requests[words[SAVEPOINT] - 1]
            op = with_sizes(request.node.op, _sizes(request, activation.frame))
            assert isinstance(op, Savepoint)
            values = [_unpacked(context, activation, parcel) for parcel in request.operands]
            raise Interrupted(op.point, values, op.sizes) from error  # type: ignore[arg-type]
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

    def _answer(self, context: Context, activation: Activation, number: int) -> None:
        request, frame = self._plan.requests[number], activation.frame
        node, sizes = request.node, _sizes(request, frame)
        operands = [_unpacked(context, activation, parcel) for parcel in request.operands]
        if not (is_ours := is_builtin(node.op)):
            # It may keep them, and their memory will be used again.
            operands = [copy_of(context._xp, x) for x in operands]
        if number not in self._functions:
            self._functions[number] = _library_function(context, request)
        function = self._functions[number](*sizes.values())
        results = run_node(node, request.specs, context._xp, operands, sizes, function)
        for word, (symbol, _, _) in enumerate(node.binds, request.word + len(request.symbols)):
            frame[word] = sizes[symbol]
        for position, (parcel, result) in enumerate(zip(request.results, results, strict=True)):
            if parcel.shape is not None:
                _in_frame(frame, parcel, parcel.shape)[...] = result
            else:
                is_shared = position in node.op.aliases or not is_ours or isinstance(node.op, Callback)
                activation.hold(frame.item(parcel.word), adopted(context, result, is_shared))


def _library_function(context: Context, request: Request) -> Callable[..., Callable[..., Any]]:
    """A function from the values of the request's symbols to one of its operands."""
    resolve, xp, engine, name = size_resolver(request.node.op), context._xp, context._engine, context._backend.name
    assert engine is not None

    @lru_cache(maxsize=_SIZES_KEPT)
    def function(*values: int) -> Callable[..., Any]:
        op = resolve(dict(zip(request.symbols, values, strict=True)))
        return engine.library_call(op, op.implementation(name) or partial(op.evaluate, xp))

    return function


def _sizes(request: Request, frame: np.ndarray) -> dict[Symbol, int]:
    return dict(zip(request.symbols, frame[request.word : request.word + len(request.symbols)].tolist(), strict=True))


def _in_frame(frame: np.ndarray, parcel: Parcel, shape: tuple[int, ...]) -> np.ndarray:
    return np.ndarray(shape, parcel.dtype, frame, parcel.word * frame.itemsize)


def _unpacked(context: Context, activation: Activation, parcel: Parcel) -> np.ndarray:
    if parcel.shape is not None:
        return _in_frame(activation.frame, parcel, parcel.shape).copy()
    which, offset, *numbers = activation.frame[parcel.word : parcel.word + 2 + 2 * parcel.ndim].tolist()
    shape, strides = tuple(numbers[: parcel.ndim]), tuple(numbers[parcel.ndim :])
    assert context._engine is not None
    return context._engine.view(activation.arrays[which], parcel.dtype, offset, shape, strides)
