"""An engine's worker threads: how many, and their start and end. What they run is in `driver`."""

from __future__ import annotations

import ctypes
import math
import os
import time
import weakref
from array import array
from contextlib import suppress
from pathlib import Path

from tensorbackend.errors import ArgumentError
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


def default_threads() -> int:
    """`TENSORBACKEND_NUM_THREADS`, else the least of the affinity, the cgroup's quota and `OMP_NUM_THREADS`."""
    named = os.environ.get("TENSORBACKEND_NUM_THREADS", "").strip()
    if named:
        if not named.isdecimal() or int(named) < 1:
            raise ArgumentError(f"TENSORBACKEND_NUM_THREADS must be a positive integer, not {named!r}", phase="run")
        return int(named)
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    with suppress(ValueError):
        limits.append(int(os.environ.get("OMP_NUM_THREADS", "").split(",")[0]))
    with suppress(OSError):
        limits += cgroup_quotas(Path("/proc/self/cgroup").read_text(), Path("/sys/fs/cgroup"))
    return min(limit for limit in limits if limit > 0)


def cgroup_quotas(membership: str, root: Path) -> list[int]:
    """The cores allowed by each of the process's cgroups and their ancestors, in either version of cgroups."""
    quotas = []
    for line in membership.splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        top, names = (root / "cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us")) if controllers else (root, ("cpu.max",))
        path = Path(group.lstrip("/"))
        for folder in (path, *path.parents):
            with suppress(OSError, ValueError, ZeroDivisionError):
                quota, period = " ".join((top / folder / name).read_text() for name in names).split()
                if int(quota) > 0:
                    quotas.append(math.ceil(int(quota) / int(period)))
    return quotas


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
            weakref.finalize(self, _dismiss, words, self._address, os.getpid()).atexit = False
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


def _dismiss(words: memoryview, address: int, process: int) -> None:
    if process != os.getpid():
        return
    words[Shared.JOB] = -1
    for index in range(1, words[Shared.THREADS]):
        seat = _seat(words, index)
        while seat[Seat.ALIVE]:
            driver().wake(address, words[Shared.THREADS])
            time.sleep(1e-4)
        _free_lock(seat[Seat.ALARM])
    _api["Py_DecRef"](ctypes.py_object(words))


def _forget_all() -> None:
    for workers in _all_workers:
        workers.forget()


_all_workers: weakref.WeakSet[Workers] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_all)
