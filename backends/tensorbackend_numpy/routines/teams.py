"""The native functions by which the workers share the turns of a parallel loop.

A batch of turns runs as a step whose tiles take a context, and for numbers the first turn, the end and a tile's count.
The context starts with the words of `Batch`. The values that the turns take from outside follow.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from tensorbackend_numpy.native.driver import locked
from tensorbackend_numpy.native.ir import Function, Module, Value
from tensorbackend_numpy.native.table import PARALLEL_NS, Record
from tensorbackend_numpy.routines.state import GIL_NS, MOST_TILES, State

NO_TURN = 2**63 - 1
# After Ctrl-C a batch is finished, so that no turn is left half done, unless that takes more polls than this.
_GRACE = 1


class Batch(IntEnum):
    STATE = 0
    OWNER = 1  # The thread that may run the handlers of signals.
    SPENT = 2  # The fuel of all the tiles.
    LATE_POLLS = 3  # Since a handler raised.
    FAILED = 4  # The lowest turn in which a check has failed.
    LOCK = 5  # Guards that, and the frame.
    END = 6


def is_abandoned(context: Value) -> Value:
    return context[Batch.LATE_POLLS.value] > _GRACE


@contextmanager
def if_lowest_failure(context: Value, turn: Value) -> Iterator[None]:
    with locked(context.word(Batch.LOCK.value)), context.code.when(turn < context[Batch.FAILED.value]):
        context[Batch.FAILED.value] = turn
        yield


def _thread(code: Function) -> Value:
    if os.name == "nt":  # Where a C long has 32 bits.
        return code.call("PyThread_get_thread_ident", returns="i32").convert("zext", "i64")
    return code.call("PyThread_get_thread_ident", returns="i64")


def define_teams(module: Module) -> None:
    _define_look(module)
    _define_share_turns(module)


def _define_look(module: Module) -> None:
    """`look` is the poll of a tile. It says whether to go on with the given turn."""
    with module.function("watch", "ptr") as code:
        context = code.arguments[0].pointer(0)
        state = context.pointer(Batch.STATE)
        is_owner = _thread(code).eq(context[Batch.OWNER])
        with code.when(is_owner & state[State.PENDING].eq(0)):
            code.call("take_gil", state)
            with code.when(code.call("PyErr_CheckSignals", returns="i32").ne(0)):
                code.call("PyErr_Fetch", *[state.word(State.PENDING + word) for word in range(3)])
            code.call("drop_gil", state)
    with module.function("look", "ptr", "i64", returns="i1") as code:
        frame, turn = code.arguments
        context = frame.pointer(0)
        code.call("watch", frame)
        with code.when(context.pointer(Batch.STATE)[State.PENDING].ne(0)):
            context[Batch.LATE_POLLS] = context[Batch.LATE_POLLS] + 1
        code.give(~is_abandoned(context) & (turn < context[Batch.FAILED]))


def _define_share_turns(module: Module) -> None:
    """Says whether all went well, as `serve` does. What the turns did is in the context."""
    with module.function("share_turns", "ptr", "ptr", "ptr", "i64", "i64", "i64", returns="i1") as code:
        state, function, context, first, count, nanoseconds = code.arguments
        context[Batch.STATE], context[Batch.FAILED] = state, NO_TURN
        context[Batch.OWNER] = _thread(code)
        context[Batch.SPENT] = context[Batch.LATE_POLLS] = context[Batch.LOCK] = 0
        wanted = (nanoseconds // (PARALLEL_NS // 2) + 2).at_most(4 * MOST_TILES)
        block = (count + wanted - 1) // wanted
        tiles = (count + block - 1) // block
        step, data = code.reserve(f"[{Record.END + 9} x i64]"), code.reserve("ptr")
        data[0] = context
        step[Record.FUNCTION], step[Record.POINTERS], step[Record.AXES] = function, 1, 1
        step[Record.THREADS] = (nanoseconds // PARALLEL_NS + 2).at_most(tiles)
        step[Record.WHILE_WAITING] = code.constant("@watch", "ptr")
        # The pointer, the cut and the numbers.
        for index, word in enumerate([0, 0, tiles, 0, block, 0, first, first + count, block], Record.END):
            step[index] = word  # type: ignore[assignment]
        with code.when(nanoseconds > GIL_NS):
            code.call("drop_gil", state)
        code.give(code.call("run_tiles", state, step, data, tiles, returns="i1"))
