"""Drives one call of a loop, keeping ahead of the engine: it waits only for a condition that the engine has."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorbackend.errors import TensorBackendError
from tensorbackend.ops.control import Loop, Savepoint
from tensorbackend.ops.views import copy_of
from tensorbackend.program.regions import Interrupted
from tensorbackend.program.sizes import Symbol, evaluate
from tensorbackend.runtime.bodies import Body, Calls, Path, Turn
from tensorbackend.runtime.graphs import TURNS, Graphs
from tensorbackend.runtime.numbers import as_array

_MOST_UNCHECKED = 1024
"""In turns. A loop may have no end but its error."""
_MOST_SAVED_BYTES = 1 << 26
"""To copy more takes longer than to wait."""


class _Checkpoint(NamedTuple):
    """The loop after the last turn whose checks are known to have passed."""

    done: int
    numbers: Sequence[Any]
    carries: list[tuple[int, Any, Any]]
    """The slot of each array, the array, and a copy."""


class _CheckFailed(Exception):
    pass


class LoopDriver:
    """The engine's checks only clear a flag, which is read now and then. If one has failed, the turns since the
    checkpoint are run again, waiting for each check, so that the error leaves what it would in the program's order."""

    def __init__(self, op: Loop, body: Body, calls: Calls, values: list[Any], sizes: dict[Symbol, int]) -> None:
        """The sizes of `op` are ints. `values` has the operands, and the carries among them are ours."""
        assert op.length is None or isinstance(op.length, int)
        self._op, self._body, self._calls, self._sizes = op, body, calls, sizes
        self._length = math.inf if op.length is None else op.length
        xp = self._xp = calls.context._xp
        self._stacks = list(enumerate(values))[op.carries : op.carries + op.sliced]
        self._rows = [xp.empty(x.shape, dtype=xp.native_dtype(x.dtype), device=xp.device) for x in op.stacked]
        self._arrays = [slot for slot in range(op.carries) if slot not in body.made_numbers]
        # These three are always as the turns that have been queued leave them.
        self._values: list[Any] = [*values, None, *self._rows]
        self._numbers: Sequence[Any] = [values[slot] for slot in body.made_numbers]
        self._done = 0
        self._checkpoint: _Checkpoint | None = None
        self._waits_for_checks = False
        can_run_ahead = not (self._stacks or self._rows or (op.stops and 0 in self._arrays))
        self._graphs = Graphs.if_they_pay(
            calls, [*self._arrays, body.flag], self._values, self._length if can_run_ahead else 0
        )

    def run(self) -> list[Any]:
        """The loop's results."""
        try:
            try:
                self._run_on()
            except BaseException as error:
                if not isinstance(error, _CheckFailed) and (self._checkpoint is None or self._values[self._body.flag]):
                    raise
                self._go_back()
            if self._waits_for_checks:
                self._run_on()
        except BaseException as error:
            if isinstance(error, TensorBackendError) or self._body.head is None:
                raise
            raise self._interruption() from error
        return [*self._operands()[: self._op.carries], *self._rows]

    def _run_on(self) -> None:
        op, body, values, sizes = self._op, self._body, self._values, self._sizes
        make_turn = body.whole_turn if self._waits_for_checks else body.turn
        count, numbers, waiting = self._done, self._numbers, list[Turn]()
        stops, is_stopped_by_host, counter = op.stops, 0 not in self._arrays, body.counter
        assert counter is not None
        self._note_lengths()
        while count < self._length and (not stops or (numbers[0] if is_stopped_by_host else values[0])):
            sizes[counter] = self._index(count)
            turn = make_turn(numbers, values, sizes)
            count += 1
            if self._graphs is not None and turn[0].can_wait:
                waiting.append(turn)
                numbers = turn[3]
                if len(waiting) == TURNS:
                    self._queue_all(waiting)
            else:
                self._queue_all(waiting)
                self._queue(turn)
                numbers = self._numbers
        self._queue_all(waiting)
        self._look_at_checks()

    def _index(self, count: int) -> int:
        return int(self._length) - 1 - count if self._op.reverse else count

    def _note_lengths(self) -> None:
        for symbol, slot, axis in self._body.lengths:
            self._sizes[symbol] = self._values[slot].shape[axis]

    def _queue_all(self, turns: list[Turn]) -> None:
        """As a graph if that pays. It empties `turns`."""
        graph = None
        if len(turns) == TURNS and self._graphs is not None and all(map(self._may_run, {turn[0] for turn in turns})):
            graph = self._graphs.ready(turns, self._values, self._sizes, self._done)
        if graph is None:
            for turn in turns:
                self._queue(turn)
        else:
            # Ctrl-C is seen only when a call returns, and most often this one, so the turns are counted first.
            launch, self._values[:] = graph
            self._numbers, self._done = turns[-1][3], self._done + TURNS
            launch()
        turns.clear()

    def _queue(self, turn: Turn) -> None:
        values, body = self._values, self._body
        if (self._checkpoint is not None or turn[0].notes_checks) and not self._may_run(turn[0]):
            turn = body.whole_turn(self._numbers, values, self._sizes_now())
        index = self._index(self._done), ...
        for slot, stack in self._stacks:
            values[slot] = stack[index]
        self._numbers = self._calls.run(turn, values, self._sizes)
        for slot, rows in enumerate(self._rows, body.flag + 1):
            rows[index] = values[slot]
        self._done += 1
        self._note_lengths()

    def _may_run(self, path: Path) -> bool:
        """Whether `path` may be next. First this reads the flag or makes a checkpoint, if it must."""
        if self._checkpoint is not None and (not path.is_pure or self._done >= self._checkpoint.done + _MOST_UNCHECKED):
            self._look_at_checks()
        if path.notes_checks and self._checkpoint is None:
            arrays = [(slot, self._values[slot]) for slot in self._arrays]
            if sum([x.nbytes for _, x in arrays]) > _MOST_SAVED_BYTES:
                return False
            carries = [(slot, x, copy_of(self._xp, x)) for slot, x in arrays]
            self._values[self._body.flag] = as_array(self._calls.context, np.True_)
            self._checkpoint = _Checkpoint(self._done, self._numbers, carries)
        return True

    def _look_at_checks(self) -> None:
        if self._checkpoint is not None and not self._values[self._body.flag]:
            raise _CheckFailed
        self._checkpoint = None

    def _go_back(self) -> None:
        assert self._checkpoint is not None
        self._done, self._numbers, carries = self._checkpoint
        self._checkpoint, self._graphs, self._waits_for_checks = None, None, True
        for slot, array, copy in carries:
            array[...] = copy
            self._values[slot] = array

    def _operands(self) -> list[Any]:
        numbers = dict(zip(self._body.made_numbers, self._numbers, strict=True))
        return [np.asarray(numbers[slot]) if slot in numbers else x for slot, x in enumerate(self._values)]

    def _sizes_now(self) -> dict[Symbol, int]:
        """`_sizes` may be those of a later turn."""
        assert self._body.counter is not None
        return self._sizes | {self._body.counter: self._index(self._done)}

    def _interruption(self) -> Interrupted:
        """At the head of the turn that is next, whose arrays are at worst some assignments ahead."""
        head, inputs = self._body.head, self._body.program._inputs
        assert head is not None and isinstance(head.op, Savepoint)
        self._note_lengths()
        operands, sizes = self._operands(), self._sizes_now()
        for slot, stack in self._stacks:
            operands[slot] = stack[self._index(min(self._done, len(stack) - 1)), ...]
        values = [operands[inputs.index(value)] for value in head.operands]
        return Interrupted(head.op.point, values, tuple([evaluate(size, sizes) for size in head.op.sizes]))
