"""Replays many turns of a loop with one launch. A graph fixes addresses, so it has arrays of its own to work in."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorbackend.compiler.plan import Run
from tensorbackend.kernels.launch import Launch, Product
from tensorbackend.ops.views import copy_of
from tensorbackend.program.sizes import Symbol
from tensorbackend.runtime.bodies import Calls, Path, Turn
from tensorbackend.runtime.caches import keep
from tensorbackend.runtime.engine import Graph, QueueingEngine
from tensorbackend.runtime.launches import Allocation
from tensorbackend.runtime.runner import Runner

TURNS = 24
"""In one graph. Arrays that change places every 2, 3 or 4 turns end up where they began."""
_LEAST_LAUNCHES = 3
"""Recording a turn and building its graph take about twice as long as launching it."""
_MOST_BYTES = 1 << 26
"""Of the arrays that graphs work in. Kernels on more take longer than their launches."""
_MOST_GRAPHS = 8
_MOST_SEEN = 64

_Work = tuple[Sequence[Launch | Product], Sequence[Any]]


class _Replay(NamedTuple):
    graph: Graph
    before: dict[int, Any]
    after: dict[int, Any]
    """By slot, the arrays in which it expects carries, and those in which it leaves them."""
    addresses: set[int]
    """Of all the arrays that it may read as carries or overwrite."""
    table: Any
    """Where it reads the numbers that change, if it takes any."""
    record: np.dtype[Any]
    """Their layout there."""


class Graphs:
    """Those of one call of a loop. They are dropped with it, so no memory stays behind."""

    def __init__(self, calls: Calls, engine: QueueingEngine, carries: Sequence[int], length: float) -> None:
        self._calls, self._engine, self._carries, self._length = calls, engine, carries, length
        self._graphs: dict[Hashable, _Replay | None] = {}
        self._seen: dict[Hashable, int] = {}
        """How many turns had been done when those last came."""
        self._arrays: list[Any] = []
        """What they work in. None of it matters between launches, but for the carries."""
        self._bound: dict[Hashable, tuple[Runner, list[tuple[list[Allocation], list[Launch | Product]]]] | None] = {}

    @classmethod
    def if_they_pay(cls, calls: Calls, carries: Sequence[int], values: Sequence[Any], length: float) -> Graphs | None:
        """`carries` are slots. Where the caller is capturing a graph, all launches go into that."""
        engine = calls.context._engine
        if length < _LEAST_LAUNCHES * TURNS or not isinstance(engine, QueueingEngine):
            return None
        size = sum([values[slot].nbytes for slot in carries if values[slot] is not None])
        return None if 2 * size > _MOST_BYTES or engine.is_capturing() else cls(calls, engine, carries, length)

    def ready(
        self, turns: Sequence[Turn], values: list[Any], sizes: dict[Symbol, int], done: int
    ) -> tuple[Callable[[], None], list[Any]] | None:
        """What queues `turns`, and the values after that. None if they are better queued one by one."""
        key = tuple([(path, varying) for path, _, varying, _ in turns])
        if key not in self._graphs:
            if not self._pays(key, done):
                return None
            self._graphs[key] = self._recorded(turns, values, sizes)
        if (replay := self._graphs[key]) is None:
            return None
        self._move_in(replay, values)
        if replay.table is not None:
            self._engine.write(replay.table, np.array(tuple([x for turn in turns for x in turn[1]]), replay.record))
        return replay.graph.launch, [replay.after.get(slot, x) for slot, x in enumerate(values)]

    def _pays(self, key: tuple[Hashable, ...], done: int) -> bool:
        """Whether those turns will come often enough, going by how soon they have come again."""
        is_steady = key[: TURNS // 2] == key[TURNS // 2 :] and self._length < math.inf
        period = TURNS if is_steady else done - self._seen.get(key, done)
        keep(self._seen, key, done, _MOST_SEEN)
        return 0 < _LEAST_LAUNCHES * period <= self._length - done and len(self._graphs) < _MOST_GRAPHS

    def _move_in(self, replay: _Replay, values: list[Any]) -> None:
        """Put each carry where the graph expects it, or else out of its way."""
        astray = [s for s in self._carries if values[s] is not None and values[s] is not replay.before.get(s)]
        for slot in astray:
            if self._engine.address(values[slot]) in replay.addresses:
                values[slot] = copy_of(self._calls.context._xp, values[slot])
        for slot in replay.before.keys() & astray:
            replay.before[slot][...] = values[slot]
            values[slot] = replay.before[slot]

    def _recorded(self, turns: Sequence[Turn], values: Sequence[Any], sizes: dict[Symbol, int]) -> _Replay | None:
        engine, now = self._engine, list(values)
        numbers = [x for turn in turns for x in turn[1]]
        record = np.dtype([("", x.dtype) for x in numbers], align=True)
        table = engine.allocate((record.itemsize,), np.dtype(np.uint8)) if numbers else None
        places = iter(
            [engine.view(table, dtype, offset, (), ()) for dtype, offset, *_ in (record.fields or {}).values()]
        )
        slots = {slot for path, *_ in turns for slot in (*path.reads, *path.writes)}.intersection(self._carries)
        before, work = {slot: values[slot] for slot in slots}, list[_Work]()
        known = set(map(engine.address, self._arrays))
        self._arrays += [x for x in before.values() if x.flags.c_contiguous and engine.address(x) not in known]
        for path, fed, varying, _ in turns:
            inputs = path.inputs(now, [next(places) for _ in fed], sizes, varying)
            taken = {engine.address(now[slot]) for slot in self._carries if now[slot] is not None}
            if (outputs := self._record_turn(path, inputs, taken, work)) is None:
                return None
            for slot, x in zip(path.writes, outputs, strict=True):
                now[slot] = x
        if (graph := engine.graph(work, self._calls.on_build)) is None:
            return None
        addresses = set(map(engine.address, [*self._arrays, *before.values()]))
        return _Replay(graph, before, {slot: now[slot] for slot in slots}, addresses, table, record)

    def _record_turn(self, path: Path, inputs: list[Any], taken: set[int], work: list[_Work]) -> list[Any] | None:
        """Add its runs to `work`, and give its outputs. `taken` has the addresses of the arrays in use."""
        key = path, *[x if type(x) is int else x.strides for x in inputs]
        if key not in self._bound:
            runner, sizes = path.for_graphs.runner(self._calls.context, inputs)
            self._bound[key] = (runner, runner.launches(sizes)) if runner and runner.is_only_runs else None
        if (bound := self._bound[key]) is None:
            return None
        plan = bound[0].plan
        arrays = {place.buffer: x for place, x in zip(plan.inputs, inputs, strict=True)}
        for run, (allocations, launches) in zip(plan.stages, bound[1], strict=True):
            assert isinstance(run, Run)
            made = [None if is_zero else self._spare(shape, dtype, taken) for shape, dtype, is_zero in allocations]
            if any(x is None for x in made):
                return None
            work.append((launches, [*[arrays[buffer] for buffer in run.given], *made]))
            arrays.update(zip([life.buffer for life in run.made], made, strict=False))
        return [arrays[place.buffer] for place in plan.outputs]

    def _spare(self, shape: tuple[int, ...], dtype: np.dtype[Any], taken: set[int]) -> Any:
        """An array that is not taken, and now is. None if that would be too much memory."""
        address = self._engine.address
        x = next((x for x in self._arrays if (x.shape, x.dtype) == (shape, dtype) and address(x) not in taken), None)
        if x is None:
            if sum([each.nbytes for each in self._arrays]) + dtype.itemsize * math.prod(shape) > _MOST_BYTES:
                return None
            self._arrays.append(x := self._engine.allocate(shape, dtype))
        taken.add(address(x))
        return x
