"""Turn LLVM IR into machine code and load it. The only module that uses llvmlite."""

from __future__ import annotations

import ctypes
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from types import ModuleType
from typing import Any, NamedTuple

import llvmlite

from tensorbackend.runtime.disk_cache import look_up, store

# Raise this when the same IR would compile to something else: after a change to `_Build`.
_PIPELINE_VERSION = 1

LOCK = threading.RLock()
"""Held while LLVM works or a table of its products changes, and across a fork, so that a child finds neither torn."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK._at_fork_reinit)  # type: ignore[attr-defined]

_library_numbers = itertools.count()
_idle_machines: dict[tuple[Processor, bool], list[Any]] = {}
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


@contextmanager
def library_opening() -> Iterator[None]:
    """Have another core open LLVM's shared library meanwhile. Python would hold the GIL for that, and it is large."""
    path = os.path.join(os.path.dirname(llvmlite.__file__), "binding", "libllvmlite.so")
    with LOCK:
        thread = None
        with suppress(AttributeError, OSError, RuntimeError):  # It is then opened in the usual way.
            if sys.platform == "linux" and "llvmlite.binding" not in sys.modules:
                arguments = os.fsencode(path), os.RTLD_NOW | os.RTLD_LOCAL
                (opener := threading.Thread(target=ctypes.CDLL(None).dlopen, args=arguments)).start()
                thread = opener
        try:
            yield
        finally:
            if thread is not None:
                thread.join()


@cache
def _llvm() -> ModuleType:
    import llvmlite.binding

    llvmlite.binding.initialize_native_target()
    llvmlite.binding.initialize_native_asmprinter()
    return llvmlite.binding


@cache
def host() -> Processor:
    with LOCK:
        llvm = _llvm()
        try:
            features = llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM cannot ask on every system. The processor's name then implies them.
            features = ""
        return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


@lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    """A linker keeps a few kilobytes for each library that it ever loaded, so each serves only some."""
    # JITLink keeps an object's code and constants together, which the small code model relies on.
    return _llvm().create_lljit_compiler(use_jit_link=True)


class _Build:
    """IR text on its way to an object file. It is already vectorised and hoisted, so few passes are worth their time.

    Call its methods with `LOCK` held. Nearly all of the time goes to `_emit`, which any thread may do without it.
    """

    def __init__(self, source: str, processor: Processor, optimise: bool) -> None:
        llvm = _llvm()
        # A machine emits for one thread at a time, and is slow the first time.
        self._idle = _idle_machines.setdefault((processor, optimise), [])
        self._machine = self._idle.pop() if self._idle else _target_machine(processor, optimise)
        # A context of its own, because a context keeps every type and constant that it has seen.
        self._context = llvm.create_context()
        self._module = llvm.parse_assembly(source, self._context)
        # A module must go before its context, which the collector of cycles would not respect.
        self._close = weakref.finalize(self, _close_in_order, self._module, self._context)
        self._close.atexit = False
        self._module.triple, self._module.data_layout = processor.triple, str(self._machine.target_data)
        self._module.verify()
        _simplify(self._module, self._machine)
        self._image: bytes | None = None
        self._thread: threading.Thread | None = None

    def start(self, turns: threading.Semaphore) -> None:
        """Emit on a new thread, when one of `turns` is free."""

        def emit() -> None:
            with turns, suppress(Exception):  # `image` tries again, and raises for the caller.
                self._emit()

        with suppress(RuntimeError):  # The system has no more threads, or the interpreter is ending.
            (thread := threading.Thread(target=emit, name="tensorbackend build")).start()
            self._thread = thread

    def _emit(self) -> None:
        self._image = _emit_object(self._machine, self._module)
        self._idle.append(self._machine)

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def image(self) -> bytes:
        self.wait()
        if self._image is None:
            self._emit()
        self._close()
        assert self._image is not None
        return self._image


def _close_in_order(module: Any, context: Any) -> None:
    module.close()
    context.close()


def compile_object(source: str, processor: Processor, optimise: bool = True) -> bytes:
    """The object file for IR text."""
    with LOCK:
        return _Build(source, processor, optimise).image()


def _target_machine(processor: Processor, optimise: bool) -> Any:
    target = _llvm().Target.from_triple(processor.triple)
    return target.create_target_machine(processor.name, processor.features, 2 if optimise else 0, "pic", "small")


def _emit_object(machine: Any, module: Any) -> bytes:
    """`machine.emit_object`, outside the lock that llvmlite puts around every call if this version lets us.

    LLVM needs no lock between threads that share neither a context nor a machine.
    """
    ffi = _llvm().ffi
    emit = getattr(getattr(ffi.lib, "LLVMPY_TargetMachineEmitToMemory", None), "_cfn", None)
    if emit is None or len(emit.argtypes or ()) != 4:
        return bytes(machine.emit_object(module))
    with ffi.OutputString() as error:
        if not (buffer := emit(machine, module, 1, error)):
            raise RuntimeError(str(error))
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


def _simplify(module: Any, machine: Any) -> None:
    llvm = _llvm()
    # A builder serves once: a run leaves it with pointers into that run's stack.
    with (
        llvm.create_pipeline_tuning_options(1) as options,
        llvm.create_pass_builder(machine, options) as builder,
        llvm.create_new_module_pass_manager() as passes,
    ):
        passes.add_always_inliner_pass()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_dead_code_elimination_pass()
        passes.run(module, builder)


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
            versions = f"{_PIPELINE_VERSION} {llvmlite.__version__} {_llvm().llvm_version_info}"
            self._key = f"{versions} {processor} {optimise}\n{source}"
            self._image: bytes | _Build = look_up(self._key) or _Build(source, processor, optimise)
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
        builder = _llvm().JITLibraryBuilder().add_object_img(self._image).add_current_process()
        for name, address in self._imports.items():
            builder.import_symbol(name, address)
        for name in self._exports:
            builder.export_symbol(name)
        number = next(_library_numbers)
        linker = _linker(number // 64)
        library = builder.link(linker, f"library{number}")
        # Not at exit, when a daemon thread may still be running it.
        weakref.finalize(self, _unload, library, linker).atexit = False
        return {name: library[name] for name in self._exports}


def _unload(library: Any, linker: Any) -> None:
    """The linker must outlive its library."""
    with LOCK:
        library.close()
