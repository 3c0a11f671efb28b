"""The native code that runs a table of steps: a CPython builtin, and the loop of its worker threads.

It needs nothing from the system but Python's C API, whose threads and locks work without the GIL.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import cache

import numpy as np

from tensorbackend_numpy.native.c_runtime import function_address, yield_core
from tensorbackend_numpy.native.ir import Function, Module, Value, Variable
from tensorbackend_numpy.native.machine import Code, Processor, host
from tensorbackend_numpy.native.table import POLL_NS, Header, Record

# Shorter runs keep the GIL: getting it back from a busy thread takes milliseconds.
_KEEP_GIL_NS = 10_000
# About 100 microseconds, which bridges the Python between two runs.
_SPINS = 4000
# After a run with new sizes the next is likely to be new too, and preparing it takes less than waking a worker loses.
_EXTRA_SPINS = 30_000
_METH_FASTCALL = 0x80


class Shared(IntEnum):
    """The words that a caller and its workers share, spaced so that those written often have a cache line each."""

    THREADS = 0  # With the caller. 0 until the workers are started.
    OWNED = 1  # A caller is using the workers.
    JOB = 16  # Odd while a job is open; negative tells the workers to end.
    STEP = 17
    DATA = 18
    TEAM = 19  # How many threads the job is for.
    LINGER = 20  # How many extra spins to wait for the next.
    ACTIVE = 32  # Workers inside the job.
    SEATS = 48  # One seat for each thread, the caller's first.


class Seat(IntEnum):
    NEXT = 0  # The chunks from NEXT to STOP are this thread's, unless another gets to them first.
    STOP = 1
    ASLEEP = 8
    ALARM = 9  # The lock that it sleeps on.
    SHARED = 10
    INDEX = 11
    ALIVE = 12
    END = 16


class BlasThreads(IntEnum):
    """Holds BLAS at one thread while any call uses it."""

    GET = 0
    SET = 1
    HOLDERS = 2
    SAVED = 3
    LOCKED = 4  # Guards the last two. Only a Python without the GIL ever has to wait for it.


def _read(address: Value) -> Value:
    return address.code.let("i64", 0, f"load atomic i64, {address} seq_cst, align 8")


def update(address: Value, op: str, operand: Value | int) -> Value:
    """Atomically, giving the old value."""
    return address.code.let("i64", 0, f"atomicrmw {op} {address}, {address.code.value(operand)} seq_cst")


def _seat(shared: Value, index: Value) -> Value:
    return shared.word(index * Seat.END + Shared.SEATS)


def _pause(code: Function, processor: Processor) -> None:
    if processor.is_x86:
        code.call("llvm.x86.sse2.pause")
    elif processor.triple.startswith(("aarch64", "arm64")):
        code.call("llvm.aarch64.isb", code.constant(15, "i32"))


def _define_run_chunk(module: Module) -> None:
    with module.function("run_chunk", "ptr", "ptr", "i64") as code:
        step, data, chunk = code.arguments
        pointer_count, cut_count, axis_count = step[Record.POINTERS], step[Record.CUTS], step[Record.AXES]
        pointers = step.word(Record.END)
        cuts = pointers.word(pointer_count * 2)
        numbers = cuts.word(cut_count * (pointer_count + 3))
        frame = code.reserve_words(pointer_count + axis_count)
        origins = frame.word(pointer_count)
        first = chunk * step[Record.CHUNK_TILES]
        with code.range(first, (first + step[Record.CHUNK_TILES]).at_most(step[Record.TILES])) as tile:
            with code.range(0, pointer_count) as i:
                frame[i] = data[pointers[i * 2]] + pointers[i * 2 + 1]
            with code.range(0, axis_count) as i:
                origins[i] = 0
            rest = Variable(tile)
            with code.range(0, cut_count) as c:
                cut = cuts.word(c * (pointer_count + 3))
                tiles, axis, block = cut[0], cut[1], cut[2]
                outer = rest.get() // tiles
                position = rest.get() - outer * tiles
                rest.set(outer)
                origins[axis] = origins[axis] + position * block
                with code.range(0, pointer_count) as i:
                    frame[i] = frame[i] + position * cut[i + 3]
            code.call(step.pointer(Record.FUNCTION), frame, numbers)


def _define_take_chunks(module: Module) -> None:
    """A thread does its own share first, so that it meets the same data in each step, and then helps the others."""
    with module.function("take_chunks", "ptr", "i64") as code:
        shared, own = code.arguments
        threads = shared[Shared.TEAM]
        with code.when(own < threads), code.range(0, threads) as turn:
            seat = _seat(shared, (own + turn) % threads)
            with code.forever() as done:
                chunk = update(seat.word(Seat.NEXT), "add", 1)
                code.jump_if(~(chunk < seat[Seat.STOP]), done)
                code.call("run_chunk", shared.pointer(Shared.STEP), shared.pointer(Shared.DATA), chunk)


def _define_wake(module: Module) -> None:
    with module.function("wake", "ptr", "i64") as code:
        shared, threads = code.arguments
        with code.range(1, threads) as index:
            seat = _seat(shared, index)
            with (
                code.when(_read(seat.word(Seat.ASLEEP)).ne(0)),
                code.when(update(seat.word(Seat.ASLEEP), "xchg", 0).ne(0)),
            ):
                code.call("PyThread_release_lock", seat.pointer(Seat.ALARM))


def _define_work(module: Module, processor: Processor) -> None:
    with module.function("work", "ptr") as code:
        (seat,) = code.arguments
        shared = seat.pointer(Seat.SHARED)
        seen, spins = Variable(code.constant(0)), Variable(code.constant(0))
        with code.forever() as dismissed:
            job = _read(shared.word(Shared.JOB))
            code.jump_if(job < 0, dismissed)
            with code.when(job.ne(seen.get())):
                seen.set(job)
                with code.when((job & 1).ne(0)):
                    # The caller closes the job and then waits for ACTIVE to be 0, so one of the two sees the other.
                    update(shared.word(Shared.ACTIVE), "add", 1)
                    with code.when(_read(shared.word(Shared.JOB)).eq(job)):
                        code.call("take_chunks", shared, seat[Seat.INDEX])
                        spins.set((seat[Seat.INDEX] < shared[Shared.TEAM]).select(code.constant(0), spins.get()))
                    update(shared.word(Shared.ACTIVE), "sub", 1)
            _pause(code, processor)
            spins.set(spins.get() + 1)
            with code.when(spins.get() > _read(shared.word(Shared.LINGER)) + _SPINS):
                _sleep(seat, job)
                spins.set(code.constant(0))
        update(seat.word(Seat.ALIVE), "xchg", 0)


def _sleep(seat: Value, job: Value) -> None:
    """Wait for a job after `job`. Whoever else clears ASLEEP releases the alarm, which must then be taken."""
    code, awake = seat.code, seat.code.name()
    update(seat.word(Seat.ASLEEP), "xchg", 1)
    with code.when(_read(seat.pointer(Seat.SHARED).word(Shared.JOB)).ne(job)):
        code.jump_if(update(seat.word(Seat.ASLEEP), "xchg", 0).ne(0), awake)
    code.call("PyThread_acquire_lock", seat.pointer(Seat.ALARM), code.constant(1, "i32"), returns="i32")
    code.place(awake)


def _define_share(module: Module, processor: Processor) -> None:
    """Run a range of chunks with the workers, unless another caller has them. Says whether it did."""
    with module.function("share", "ptr", "ptr", "ptr", "i64", "i64", returns="i1") as code:
        shared, step, data, first, count = code.arguments
        with code.when(shared[Shared.THREADS].eq(0)):  # A signal handler forked in the middle of this step.
            code.give(code.constant(0, "i1"))
        with code.when(update(shared.word(Shared.OWNED), "xchg", 1).ne(0)):
            code.give(code.constant(0, "i1"))
        threads = shared[Shared.THREADS].at_most(step[Record.THREADS])
        shared[Shared.STEP], shared[Shared.DATA], shared[Shared.TEAM] = step, data, threads
        with code.range(0, threads) as index:
            seat = _seat(shared, index)
            seat[Seat.NEXT] = first + count * index // threads
            seat[Seat.STOP] = first + count * (index + 1) // threads
        update(shared.word(Shared.JOB), "add", 1)
        code.call("wake", shared, threads)
        code.call("take_chunks", shared, 0)
        update(shared.word(Shared.JOB), "add", 1)
        spins = Variable(code.constant(0))
        with code.forever() as finished:
            code.jump_if(_read(shared.word(Shared.ACTIVE)).eq(0), finished)
            _pause(code, processor)
            spins.set(spins.get() + 1)
            with code.when(spins.get() > _SPINS // 8):  # The worker may be waiting for this very core.
                code.call("yield_core", returns="i32")
                with code.when((spins.get() % _SPINS).eq(0) & step[Record.WHILE_WAITING].ne(0)):
                    code.call(step.pointer(Record.WHILE_WAITING), data)
        update(shared.word(Shared.OWNED), "xchg", 0)
        code.give(code.constant(1, "i1"))


def _define_run_steps(module: Module) -> None:
    """Says whether a signal handler raised. `thread` is the saved thread state, or null if the GIL is held."""
    with module.function("run_steps", "ptr", "ptr", "ptr", returns="i1") as code:
        table, data, thread = code.arguments
        cursor = Variable(table.word(table[Header.BUFFERS] + Header.END))
        unpolled = Variable(code.constant(0))
        with code.range(0, table[Header.STEPS]):
            step = cursor.get()
            cursor.set(step.word(step[Record.LENGTH]))
            chunks, chunk_ns = step[Record.CHUNKS], step[Record.CHUNK_NS]
            batch, threads = Variable(chunks), Variable(code.constant(1))
            with code.when(step[Record.THREADS] > 1):
                started = table.pointer(Header.WORKERS)[Shared.THREADS]
                # They may not have been started yet.
                threads.set(started.eq(0).select(threads.get(), started.at_most(step[Record.THREADS])))
            with code.when(chunks > 1):
                batch.set((code.constant(POLL_NS) // chunk_ns + 1) * threads.get())
            with code.range(0, chunks, batch.get()) as first:
                count = (chunks - first).at_most(batch.get())
                _run_batch(table, step, data, first, count, threads.get() > 1)
                unpolled.set(unpolled.get() + count * chunk_ns)
                with code.when((unpolled.get() > POLL_NS) & thread.ne(0)):
                    unpolled.set(code.constant(0))
                    code.call("PyEval_RestoreThread", thread)
                    raised = code.call("PyErr_CheckSignals", returns="i32")
                    code.call("PyEval_SaveThread", returns="ptr")
                    with code.when(raised.ne(0)):
                        code.give(code.constant(1, "i1"))
        code.give(code.constant(0, "i1"))


def _run_batch(table: Value, step: Value, data: Value, first: Value, count: Value, parallel: Value) -> None:
    code, done = table.code, table.code.name()
    with code.when(parallel):
        code.jump_if(code.call("share", table.pointer(Header.WORKERS), step, data, first, count, returns="i1"), done)
    with code.range(first, first + count) as chunk:
        code.call("run_chunk", step, data, chunk)
    code.place(done)


def _define_entry(module: Module) -> None:
    """The builtin. Its `self` is a tuple: the address of the table, and a function that attends to it."""
    with module.function("entry", "ptr", "ptr", "i64", returns="ptr") as code:
        self, arguments, argument_count = code.arguments
        null = code.constant(0, "ptr")
        table = _current_table(self)
        data = _data_pointers(table, arguments, argument_count)
        data[0] = data[1] = 0
        with code.when(table[Header.SCRATCH_BYTES].ne(0)):
            data[0] = code.call("PyMem_RawMalloc", table[Header.SCRATCH_BYTES], returns="ptr")
            with code.when(data[0].eq(0)):
                code.give(code.call("PyErr_NoMemory", returns="ptr"))
        with holding_blas(table.pointer(Header.BLAS)):
            thread = Variable(null)
            with code.when(table[Header.NANOSECONDS] > _KEEP_GIL_NS):
                thread.set(code.call("PyEval_SaveThread", returns="ptr"))
            raised = code.call("run_steps", table, data, thread.get(), returns="i1")
            with code.when(thread.get().ne(0)):
                code.call("PyEval_RestoreThread", thread.get())
        with code.when(data[0].ne(0)):
            code.call("PyMem_RawFree", data.pointer(0))
        with code.when(raised):
            code.give(null)
        code.call("Py_IncRef", _object(code, "none"))
        code.give(_object(code, "none"))


def _object(code: Function, name: str) -> Value:
    code.module.definitions[name] = f"@{name} = external global i8"
    return code.constant("@" + name, "ptr")


def _current_table(self: Value) -> Value:
    code = self.code

    def item(index: int) -> Value:
        return code.call("PyTuple_GetItem", self, index, returns="ptr")

    def latest() -> Value:
        successor = first.pointer(Header.SUCCESSOR)
        return successor.eq(0).select(first, successor)

    first = code.call("PyLong_AsVoidPtr", item(0), returns="ptr")
    first[Header.COUNTDOWN] = first[Header.COUNTDOWN] - 1
    needs_python = Variable(first[Header.COUNTDOWN].eq(0))
    shared = latest().pointer(Header.WORKERS)
    with code.when(shared.ne(0)):
        shared[Shared.LINGER] = first[Header.IS_NEW] * _EXTRA_SPINS
        first[Header.IS_NEW] = 0
        needs_python.set(needs_python.get() | shared[Shared.THREADS].eq(0))
    with code.when(needs_python.get()):
        result = code.call("PyObject_CallNoArgs", item(1), returns="ptr")
        with code.when(result.eq(0)):
            code.give(result)
        code.call("Py_DecRef", result)
    return latest()


def _data_pointers(table: Value, arguments: Value, argument_count: Value) -> Value:
    """The address of each array's first element, from index 2. Raises `TypeError` unless they are arrays."""
    code = table.code

    def refuse() -> None:
        code.call("PyErr_BadArgument", returns="i32")
        code.give(code.constant(0, "ptr"))

    with code.when(argument_count < table[Header.ARGUMENTS]):
        refuse()
    data = code.reserve_words(table[Header.BUFFERS] + 2)
    with code.range(0, table[Header.BUFFERS]) as i:
        # An object's header ends with its type, and an array's data pointer comes right after it.
        fields = arguments.pointer(table[i + Header.END]) + object.__basicsize__
        kind, ndarray = fields.pointer(-1), _object(code, "ndarray")
        with code.when(kind.ne(ndarray)), code.when(code.call("PyType_IsSubtype", kind, ndarray, returns="i32").eq(0)):
            refuse()
        data[i + 2] = fields[0]
    return data


@contextmanager
def locked(lock: Value) -> Iterator[None]:
    """Its holder stays attached to the interpreter, so no fork finds it held."""
    with lock.code.forever() as taken:
        lock.code.jump_if(update(lock, "xchg", 1).eq(0), taken)
        lock.code.call("yield_core", returns="i32")
    yield
    update(lock, "xchg", 0)


@contextmanager
def holding_blas(state: Value) -> Iterator[None]:
    """`state` is the address of a `BlasThreads`, or null."""
    with state.code.when(state.ne(0)):
        state.code.call("hold_blas", state)
    yield
    with state.code.when(state.ne(0)):
        state.code.call("release_blas", state)


def _define_blas_holders(module: Module) -> None:
    with module.function("hold_blas", "ptr") as code:
        (state,) = code.arguments
        with locked(state.word(BlasThreads.LOCKED)):
            state[BlasThreads.HOLDERS] = state[BlasThreads.HOLDERS] + 1
            with code.when(state[BlasThreads.HOLDERS].eq(1)):
                threads = code.call(state.pointer(BlasThreads.GET), returns="i32")
                state[BlasThreads.SAVED] = threads.convert("sext", "i64")
                code.call(state.pointer(BlasThreads.SET), code.constant(1, "i32"))
    with module.function("release_blas", "ptr") as code:
        (state,) = code.arguments
        with locked(state.word(BlasThreads.LOCKED)):
            state[BlasThreads.HOLDERS] = state[BlasThreads.HOLDERS] - 1
            with code.when(state[BlasThreads.HOLDERS].eq(0)):
                code.call(state.pointer(BlasThreads.SET), state[BlasThreads.SAVED].convert("trunc", "i32"))


def driver_module(processor: Processor) -> Module:
    module = Module()
    _define_run_chunk(module)
    _define_take_chunks(module)
    _define_wake(module)
    _define_work(module, processor)
    _define_share(module, processor)
    _define_run_steps(module)
    _define_blas_holders(module)
    _define_entry(module)
    return module


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def python_imports(module: Module) -> dict[str, int]:
    """The functions of Python's C API that it calls."""
    return {name: function_address(ctypes.pythonapi[name]) for name in module.definitions if name[:2] == "Py"}


def driver_imports(module: Module) -> dict[str, int]:
    return python_imports(module) | {"yield_core": yield_core(), "none": id(None), "ndarray": id(np.ndarray)}


class Driver:
    """The loaded driver. There is one, and it is never freed: workers and builtins outlive every module at exit."""

    def __init__(self) -> None:
        module = driver_module(host())
        exports = "entry", "work", "wake", "hold_blas", "release_blas", "run_steps", "run_chunk", "share"
        self._code = Code(str(module), host(), exports, driver_imports(module), optimise=False)
        self.addresses = self._code.addresses
        self._method = _MethodDefinition(b"run", self._code.addresses["entry"], _METH_FASTCALL, None)
        new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        self._new_builtin = new_builtin(("PyCFunction_NewEx", ctypes.pythonapi))
        self.work = self._code.addresses["work"]
        self.wake = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(self._code.addresses["wake"])
        self.hold_blas = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(self._code.addresses["hold_blas"])
        self.release_blas = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(self._code.addresses["release_blas"])
        ctypes.pythonapi["Py_IncRef"](ctypes.py_object(self))

    def builtin(self, table: int, attend: Callable[[], None]) -> Callable[..., None]:
        """The function that runs a table. `attend` keeps the table alive, and is called when it needs Python."""
        function: Callable[..., None] = self._new_builtin(ctypes.addressof(self._method), (table, attend), None)
        return function


@cache
def driver() -> Driver:
    return Driver()
