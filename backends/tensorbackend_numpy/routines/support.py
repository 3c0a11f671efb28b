"""The native functions that all routines share: calling Python, looking for Ctrl-C, and starting large launches.

A call begins with the GIL, and lets go of it once it has run for a while.
"""

from __future__ import annotations

import ctypes
from functools import cache

from tensorbackend_numpy.native.driver import Shared, driver, holding_blas, python_imports
from tensorbackend_numpy.native.ir import WORD, Function, Module, Value, Variable
from tensorbackend_numpy.native.machine import Code, host
from tensorbackend_numpy.native.table import PARALLEL_NS, POLL_NS, Header, Record
from tensorbackend_numpy.routines.state import GIL_NS, MOST_TILES, LaunchSite, Locks, Service, State
from tensorbackend_numpy.routines.teams import define_teams


def _true(code: Function, value: bool = True) -> Value:
    return code.constant(int(value), "i1")


def _define_gil(module: Module) -> None:
    with module.function("take_gil", "ptr") as code:
        (state,) = code.arguments
        with code.when(state[State.THREAD].ne(0)):
            code.call("PyEval_RestoreThread", state.pointer(State.THREAD))
            state[State.THREAD] = 0
    with module.function("drop_gil", "ptr") as code:
        (state,) = code.arguments
        with code.when(state[State.THREAD].eq(0)):
            state[State.THREAD] = code.call("PyEval_SaveThread", returns="ptr")


def _define_locks(module: Module) -> None:
    """Both need the GIL. `lock` says whether all went well: a signal can end its wait."""
    with module.function("lock", "ptr", returns="i1") as code:
        locks = code.arguments[0].pointer(State.LOCKS)
        with code.when(locks.ne(0)), code.range(locks[Locks.HELD], locks[Locks.COUNT]) as index:
            with code.when(~_called(locks.pointer(index * 2 + Locks.END.value))):
                code.give(_true(code, False))
            locks[Locks.HELD] = index + 1
        code.give(_true(code))
    with module.function("unlock", "ptr") as code:
        locks, error = code.arguments[0].pointer(State.LOCKS), code.reserve("[3 x i64]")
        with code.when(locks.ne(0)):
            code.call("PyErr_Fetch", *map(error.word, range(3)))
            with code.range(0, locks[Locks.HELD]) as index:
                _called(locks.pointer(index * 2 + (Locks.END + 1)))
            locks[Locks.HELD] = 0
            code.call("PyErr_Restore", *map(error.pointer, range(3)))


def _called(function: Value) -> Value:
    """Whether it raised nothing."""
    function.code.call("Py_DecRef", result := function.code.call("PyObject_CallNoArgs", function, returns="ptr"))
    return result.ne(0)


def _pending(state: Value) -> list[Value]:
    return [state.pointer(State.PENDING + word) for word in range(3)]


def _define_entry_and_exit(module: Module) -> None:
    with module.function("find_arrays", "ptr") as code:
        (state,) = code.arguments
        with code.range(0, state[State.ARRAY_COUNT]) as index:
            array = code.call("PyList_GetItem", state.pointer(State.ARRAYS), index, returns="ptr")
            # An array's data pointer comes right after the header of an object.
            state[index * 2 + State.END] = (array + object.__basicsize__)[0]
    with module.function("finish", "ptr") as code:
        (state,) = code.arguments
        code.call("take_gil", state)
        code.call("unlock", state)
        with code.when(state[State.PENDING].ne(0)):
            code.call("PyErr_Restore", *_pending(state))
            state[State.PENDING] = 0


def _define_poll(module: Module) -> None:
    """Gives the time until the next, or -1 if something was raised."""
    with module.function("poll", "ptr", returns="i64") as code:
        (state,) = code.arguments
        locks, has_run_long = state.pointer(State.LOCKS), state[State.THREAD].ne(0)
        code.call("take_gil", state)
        with code.when(state[State.PENDING].ne(0)):
            code.give(code.constant(-1))
        code.call("unlock", state)
        with (
            code.when(has_run_long & locks.ne(0)),
            code.when(locks[Locks.PAUSE].ne(0)),
            code.when(~_called(locks.pointer(Locks.PAUSE))),
        ):
            code.give(code.constant(-1))
        with code.when(code.call("PyErr_CheckSignals", returns="i32").ne(0)):
            code.give(code.constant(-1))
        with code.when(~code.call("lock", state, returns="i1")):
            code.give(code.constant(-1))
        code.call("drop_gil", state)
        code.give(code.constant(POLL_NS))


def _define_ask(module: Module) -> None:
    """Both say whether all went well. `ask` keeps the GIL, since one request is likely to follow another."""
    with module.function("ask", "ptr", "i64", "i64", "i64", "i64", returns="i1") as code:
        state, *words = code.arguments
        for index, word in enumerate(words, State.SERVICE):
            state[index] = word
        code.call("take_gil", state)
        code.call("unlock", state)
        with code.when(~_called(state.pointer(State.ANSWER))):
            code.give(_true(code, False))
        code.call("find_arrays", state)
        code.give(code.call("lock", state, returns="i1"))
    with module.function("serve", "ptr", "i64", "i64", "i64", "i64", returns="i1") as code:
        state = code.arguments[0]
        was_free = state[State.THREAD].ne(0)
        with code.when(~code.call("ask", *code.arguments, returns="i1")):
            # Any Python code may run a signal's handler. Its error waits for the next poll, where a savepoint holds.
            with code.when(state[State.PENDING].ne(0)):
                code.give(_true(code, False))
            code.call("PyErr_Fetch", *[state.word(State.PENDING + word) for word in range(3)])
            with code.when(~code.call("ask", *code.arguments, returns="i1")):
                code.give(_true(code, False))
        with code.when(was_free):
            code.call("drop_gil", state)
        code.give(_true(code))


def _serve(state: Value, service: Service, *arguments: Value) -> None:
    """Returns false from the function if that fails."""
    code = state.code
    words = [*[argument.convert("ptrtoint", "i64") for argument in arguments], 0, 0, 0][:3]
    with code.when(~code.call("serve", state, service.value, *words, returns="i1")):  # type: ignore[arg-type]
        code.give(_true(code, False))


def _define_run_table(module: Module) -> None:
    with module.function("run_table", "ptr", "ptr", "ptr", "ptr", returns="i1") as code:
        state, site, frame, numbers = code.arguments
        is_stale = Variable(site[LaunchSite.TABLE].eq(0))
        with code.when(~is_stale.get()), code.range(0, site[LaunchSite.KEY_LENGTH]) as index:
            is_stale.set(is_stale.get() | site.pointer(LaunchSite.KEY)[index].ne(numbers[index]))
        with code.when(is_stale.get()):
            _serve(state, Service.TABLE, site, numbers)
        first = site.pointer(LaunchSite.TABLE)
        first[Header.COUNTDOWN] = first[Header.COUNTDOWN] - 1
        with code.when(first[Header.COUNTDOWN].eq(0)):
            _serve(state, Service.ATTEND, site)
        table = first[Header.SUCCESSOR].eq(0).select(first, first.pointer(Header.SUCCESSOR))
        with code.when(table[Header.WORKERS].ne(0)):
            _start_workers(state)
        data = code.reserve_words(table[Header.BUFFERS] + 2)
        data[0] = data[1] = 0
        with code.range(0, table[Header.BUFFERS]) as index:
            data[index + 2] = frame[table[index + Header.END]]
        with code.when(table[Header.SCRATCH_BYTES].ne(0)):
            data[0] = code.call("PyMem_RawMalloc", table[Header.SCRATCH_BYTES], returns="ptr")
            with code.when(data[0].eq(0)):
                code.call("take_gil", state)
                code.call("PyErr_NoMemory", returns="ptr")
                code.give(_true(code, False))
        with code.when(table[Header.NANOSECONDS] > GIL_NS):
            code.call("drop_gil", state)
        with holding_blas(table.pointer(Header.BLAS)):
            thread = (state[State.THREAD] * state[State.MAY_POLL]).convert("inttoptr", "ptr")
            raised = code.call("run_steps", table, data, thread, returns="i1")
        code.call("PyMem_RawFree", data.pointer(0))
        code.give(~raised)


def _start_workers(state: Value) -> None:
    with state.code.when(state.pointer(State.WORKERS)[Shared.THREADS].eq(0)):
        _serve(state, Service.WORKERS)


def _define_run_tiles(module: Module) -> None:
    """Runs a step that is one tile to a chunk, with the workers if there are any to be had."""
    with module.function("run_tiles", "ptr", "ptr", "ptr", "i64", returns="i1") as code:
        state, step, data, tiles = code.arguments
        step[Record.TILES], step[Record.CHUNK_TILES], step[Record.CUTS] = tiles, 1, 1
        shared = state.pointer(State.WORKERS)
        with code.when(shared.ne(0) & (tiles > 1)):
            _start_workers(state)
            with code.when(code.call("share", shared, step, data, 0, tiles, returns="i1")):
                code.give(_true(code))
        with code.range(0, tiles) as tile:
            code.call("run_chunk", step, data, tile)
        code.give(_true(code))


def _define_start(module: Module) -> None:
    """A launch that is too long for one tile. Where it is cut depends on its sizes alone."""
    with module.function("start", "ptr", "ptr", "ptr", "ptr", "i64", returns="i1") as code:
        state, site, frame, numbers, nanoseconds = code.arguments
        with code.when(~(nanoseconds < site[LaunchSite.MOST_CUT_NS])):
            code.give(code.call("run_table", state, site, frame, numbers, returns="i1"))
        pointers, axes, axis, unit, phase = (
            site[w] for w in (LaunchSite.POINTERS, LaunchSite.AXES, LaunchSite.AXIS, LaunchSite.UNIT, LaunchSite.PHASE)
        )
        extent, wanted = numbers[axis], (nanoseconds // (PARALLEL_NS // 4)).at_most(MOST_TILES)
        block = ((extent + wanted - 1) // wanted + unit - 1) // unit * unit
        tiles = (extent + block - 1) // block
        step = code.reserve_words(pointers * 3 + site[LaunchSite.NUMBERS] + (Record.END + 3))
        totals = code.reserve_words(site[LaunchSite.PART_BYTES] * (MOST_TILES // WORD))
        step[Record.FUNCTION], step[Record.POINTERS], step[Record.AXES] = site[LaunchSite.FUNCTION], pointers, axes
        step[Record.THREADS] = (nanoseconds // (PARALLEL_NS // 2)).at_most(tiles)
        step[Record.WHILE_WAITING] = 0
        cut = step.word(pointers * 2 + Record.END)
        cut[0], cut[1], cut[2] = tiles, axis, block
        with code.range(0, pointers) as index:
            step[index * 2 + Record.END], step[index * 2 + (Record.END + 1)], cut[index + 3] = index, 0, 0
            with code.when(site[index + LaunchSite.END] > -1):
                cut[index + 3] = numbers[site[index + LaunchSite.END]] * block
        own = cut.word(pointers + 3)
        with code.range(0, site[LaunchSite.NUMBERS]) as index:
            own[index] = numbers[index]
        own[axes + axis] = block
        with code.when(phase.ne(0)):
            frame[pointers - 1], cut[pointers + 2], own[phase + 2] = totals, site[LaunchSite.PART_BYTES], 1
        with code.when(~code.call("run_tiles", state, step, frame, tiles, returns="i1")):
            code.give(_true(code, False))
        with code.when(phase.ne(0)):
            numbers[phase], numbers[phase + 1] = 0, tiles
            code.call(site.pointer(LaunchSite.FUNCTION), frame, numbers)
        code.give(_true(code))


def support_module() -> Module:
    module = Module()
    _define_gil(module)
    _define_locks(module)
    _define_entry_and_exit(module)
    _define_poll(module)
    _define_ask(module)
    _define_run_table(module)
    _define_run_tiles(module)
    _define_start(module)
    define_teams(module)
    return module


EXPORTS = "find_arrays", "finish", "poll", "ask", "serve", "start", "share_turns", "look", "lock", "drop_gil"


@cache
def support() -> Code:
    """Never freed, as the driver is not."""
    module = support_module()
    code = Code(str(module), host(), EXPORTS, python_imports(module) | driver().addresses, optimise=False)
    ctypes.pythonapi["Py_IncRef"](ctypes.py_object(code))
    return code
