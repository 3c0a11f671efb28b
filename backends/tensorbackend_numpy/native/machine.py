"""Turn LLVM IR into machine code and load it."""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple

import llvmlite

from tensorbackend.runtime.disk_cache import look_up, store

if TYPE_CHECKING or llvmlite.__version__.startswith("0.50."):
    from tensorbackend_numpy.native import llvm_direct as llvm
else:
    from tensorbackend_numpy.native import llvm_layer as llvm

# Raise this when the same IR would compile to something else: after a change to `llvm.Machine`.
_PIPELINE_VERSION = 1

LOCK = threading.RLock()
"""Held while LLVM works or a table of its products changes, and across a fork, so that a child finds neither torn."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK._at_fork_reinit)  # type: ignore[attr-defined]

_library_numbers = itertools.count()
_idle_machines: dict[tuple[Processor, bool], list[llvm.Machine]] = {}
_discarded: list[tuple[Callable[[int], None], int, object]] = []
_batches: list[_Batch] = []
"""The one that is open, if any."""


class Processor(NamedTuple):
    """What code is generated for, in LLVM's words."""

    triple: str
    name: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}," in self.features + ","

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and not self.has("avx512f") else 32

    @property
    def has_fma(self) -> bool:
        return self.has("fma") or not self.is_x86


@cache
def host() -> Processor:
    with LOCK:
        return Processor(*llvm.host())


class _Linker:
    def __init__(self) -> None:
        self.address = llvm.create_linker()
        weakref.finalize(self, _discard, llvm.dispose_linker, self.address).atexit = False


@lru_cache(maxsize=1)
def _linker(generation: int) -> _Linker:
    """A linker keeps a few kilobytes for each library that it ever loaded, so each serves only some."""
    return _Linker()


def compile_object(source: str, processor: Processor, optimise: bool = True) -> bytes:
    """The object file for IR text. Some thread must hold `LOCK` meanwhile, if the process may fork."""
    idle = _idle_machines.setdefault((processor, optimise), [])
    try:
        machine = idle.pop()
    except IndexError:
        machine = llvm.Machine(*processor, optimise)
    try:
        return machine.compile(source)
    finally:
        idle.append(machine)


class _Build:
    """An object file that is made on another thread if that is started, and otherwise when it is asked for."""

    def __init__(self, make: Callable[[], bytes]) -> None:
        self._make = make
        self._image: bytes | None = None
        self._thread: threading.Thread | None = None

    def start(self, turns: threading.Semaphore) -> None:
        def make() -> None:
            with turns, suppress(Exception):  # `image` tries again, and raises for the caller.
                self._image = self._make()

        with suppress(RuntimeError):  # The system has no more threads, or the interpreter is ending.
            (thread := threading.Thread(target=make, name="tensorbackend build")).start()
            self._thread = thread

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def image(self) -> bytes:
        self.wait()
        return self._image or self._make()


class _Batch(NamedTuple):
    turns: threading.Semaphore
    builds: dict[Code, _Build]


@contextmanager
def side_by_side(threads: int) -> Iterator[None]:
    """Compile each `Code` that is made inside on a thread of its own, so many at a time. None outlives the block."""
    with LOCK:
        if threads == 1 or _batches:
            yield
            return
        batch = _Batch(threading.Semaphore(threads), {})
        try:
            _batches.append(batch)
            yield
            # Some are loaded while the others are still being compiled.
            for code in sorted(batch.builds, key=lambda code: batch.builds[code].is_running):
                code.load()
        finally:
            _batches.clear()
            for build in batch.builds.values():
                build.wait()


class Code:
    """Machine code, which stays in memory as long as this object does."""

    def __init__(
        self,
        source: str,
        processor: Processor,
        exports: tuple[str, ...],
        imports: Mapping[str, int] | None = None,
        on_build: Callable[[], None] | None = None,
        optimise: bool = True,
    ) -> None:
        self._exports, self._imports = exports, imports or {}
        self._addresses: dict[str, int] = {}
        with LOCK:
            self._key = f"{_PIPELINE_VERSION} {llvm.version()} {processor} {optimise}\n{source}"
            self._image = look_up(self._key) or _Build(partial(compile_object, source, processor, optimise))
            if isinstance(self._image, _Build):
                for batch in _batches:
                    batch.builds[self] = self._image
                    self._image.start(batch.turns)
                if on_build is not None:
                    on_build()

    @property
    def addresses(self) -> dict[str, int]:
        """Of the exports. The first use waits for the compiler, and loads the code."""
        return self._addresses or self.load()

    def load(self) -> dict[str, int]:
        with LOCK:
            self._addresses = self._addresses or self._link()
            self._key, self._image = "", b""
            return self._addresses

    def _link(self) -> dict[str, int]:
        if isinstance(self._image, _Build):
            self._image = self._image.image()
            store(self._key, self._image)
        _dispose_of_discarded()
        number = next(_library_numbers)
        linker = _linker(number // 64)
        library, addresses = llvm.link(linker.address, f"library{number}", self._image, self._imports, self._exports)
        # Not at exit, when a daemon thread may still be running it.
        weakref.finalize(self, _discard, llvm.unload, library, linker).atexit = False
        return addresses


def _discard(dispose: Callable[[int], None], address: int, kept: object = None) -> None:
    """A finaliser, which must not wait for `LOCK`: its holder may be waiting for this thread. `kept` goes later."""
    _discarded.append((dispose, address, kept))
    if LOCK.acquire(blocking=False):
        try:
            _dispose_of_discarded()
        finally:
            LOCK.release()


def _dispose_of_discarded() -> None:
    while _discarded:
        with suppress(IndexError):  # A finaliser on this very thread may have emptied it.
            dispose, address, _kept = _discarded.pop()
            dispose(address)
