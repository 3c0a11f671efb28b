"""The start and end of an engine's worker threads. What they run is in `driver`."""

from __future__ import annotations

import ctypes
import os
import time
import weakref
from array import array

from tensorbackend_numpy.native.driver import Seat, Shared, driver
from tensorbackend_numpy.native.ir import WORD
from tensorbackend_numpy.native.machine import LOCK
from tensorbackend_numpy.native.table import address_of

_MOST_THREADS = 1024
_LINE_WORDS = 8

_pointer, _api = ctypes.c_void_p, ctypes.pythonapi
_new_lock = ctypes.PYFUNCTYPE(_pointer)(("PyThread_allocate_lock", _api))
_take_lock = ctypes.PYFUNCTYPE(ctypes.c_int, _pointer, ctypes.c_int)(("PyThread_acquire_lock", _api))
_free_lock = ctypes.PYFUNCTYPE(None, _pointer)(("PyThread_free_lock", _api))
_start_thread = ctypes.PYFUNCTYPE(ctypes.c_long, _pointer, _pointer)(("PyThread_start_new_thread", _api))


class Workers:
    """Threads that start when first needed, again after a fork, and end when this object is dropped."""

    def __init__(self, threads: int) -> None:
        self.threads = min(threads, _MOST_THREADS)
        memory = array("q", bytes(WORD * (Shared.SEATS + self.threads * Seat.END + _LINE_WORDS)))
        skipped = -address_of(memory) // WORD % _LINE_WORDS
        self._words = memoryview(memory)[skipped:]
        self._address = address_of(memory) + skipped * WORD
        self.address = self._address if self.threads > 1 else 0
        """Of the state that the driver shares with the workers, or 0 if there are to be none."""
        _all_workers.add(self)

    def start(self) -> None:
        with LOCK:
            words = self._words
            if words[Shared.THREADS] or self.threads == 1:
                return
            # Until `_dismiss` has seen the workers out, their memory must outlive even the interpreter.
            _api["Py_IncRef"](ctypes.py_object(words))
            weakref.finalize(self, _dismiss, words, self._address, self.threads, os.getpid()).atexit = False
            started = 1
            try:
                while started < self.threads and self._start_one(started):
                    started += 1
            finally:
                words[Shared.THREADS] = started

    def _start_one(self, index: int) -> bool:
        """False if the system refuses, in which case fewer threads do the work."""
        seat = _seat(self._words, index)
        alarm = _new_lock()
        if not alarm:
            return False
        _take_lock(alarm, 1)
        seat[Seat.ALARM], seat[Seat.SHARED], seat[Seat.INDEX], seat[Seat.ALIVE] = alarm, self._address, index, 1
        if _start_thread(driver().work, self._address + WORD * (Shared.SEATS + index * Seat.END)) == -1:
            seat[Seat.ALIVE] = 0
            return False
        return True

    def forget(self) -> None:
        """After a fork, which copies no thread but the one that called it."""
        for index in range(len(self._words)):
            self._words[index] = 0


def _seat(words: memoryview, index: int) -> memoryview:
    return words[Shared.SEATS + index * Seat.END :]


def _dismiss(words: memoryview, address: int, threads: int, process: int) -> None:
    if process != os.getpid():
        return
    words[Shared.JOB] = -1
    for index in range(1, threads):
        seat = _seat(words, index)
        while seat[Seat.ALIVE]:
            driver().wake(address, threads)
            time.sleep(1e-4)
        if seat[Seat.ALARM]:
            _free_lock(seat[Seat.ALARM])
    _api["Py_DecRef"](ctypes.py_object(words))


def _forget_all() -> None:
    for workers in _all_workers:
        workers.forget()


_all_workers: weakref.WeakSet[Workers] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_all)
