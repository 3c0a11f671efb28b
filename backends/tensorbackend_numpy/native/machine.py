"""Turn LLVM IR into machine code and load it. Whatever keeps that from working is a `NativeCodeError`."""

from __future__ import annotations

import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from typing import NamedTuple

from tensorbackend.errors import NativeCodeError
from tensorbackend.runtime.disk_cache import cached
from tensorbackend_numpy.native.c_runtime import named_imports

try:
    import llvmlite
    from llvmlite import binding
except Exception as error:
    raise NativeCodeError(f"llvmlite failed to load ({type(error).__name__}: {error}). Reinstall it.") from error

# Raise this when the same IR would compile to something else: after a change to `compile_object`.
_PIPELINE_VERSION = 3

LOCK = threading.RLock()
"""Held while LLVM works or a table of its products changes, and across a fork, so that a child finds neither torn."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK._at_fork_reinit)  # type: ignore[attr-defined]

_library_numbers = itertools.count()
_discarded: list[binding.ResourceTracker] = []


class Processor(NamedTuple):
    """What code is generated for, in LLVM's words."""

    triple: str
    name: str
    features: str
    vector_bytes: int
    """The size of a register that the code assumes. Any is right, since LLVM splits vectors that are too wide."""

    @classmethod
    def of(cls, triple: str, name: str, features: str) -> Processor:
        present = features.split(",")
        return cls(triple, name, features, 64 if "+avx512f" in present else 32 if "+avx" in present else 16)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_windows(self) -> bool:
        return "-windows" in self.triple

    @property
    def has_fma(self) -> bool:
        return "+fma" in self.features.split(",") or not self.is_x86


@contextmanager
def _using_llvm(action: str) -> Iterator[None]:
    try:
        with LOCK:
            yield
    except (OSError, RuntimeError) as error:
        raise NativeCodeError(f"LLVM could not {action}: {str(error).strip()}") from error


@cache
def host() -> Processor:
    with _using_llvm("start"):
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        # Where LLVM cannot ask for the features, there are none here, and the name implies them.
        features = binding.get_host_cpu_features().flatten()
        processor = Processor.of(binding.get_process_triple(), binding.get_host_cpu_name(), features)
    # Tables and masks are laid out for such words, and LLVM makes ELF for Windows only on x86.
    if sys.maxsize < 2**32 or sys.byteorder != "little" or (processor.is_windows and not processor.is_x86):
        raise NativeCodeError(f"kernels need a 64-bit little-endian system, and x86 on Windows, not {processor.triple}")
    return processor


@cache
def _machine(processor: Processor, optimise: bool) -> binding.TargetMachine:
    # Windows has only the older linker, which may put an object's sections far apart, and knows ELF best.
    suffix, addressing = ("-elf", ("static", "large")) if processor.is_windows else ("", ("pic", "small"))
    target = binding.Target.from_triple(processor.triple + suffix)
    return target.create_target_machine(processor.name, processor.features, 2 if optimise else 0, *addressing)


def compile_object(source: str, processor: Processor, optimise: bool = True, is_plain: bool = False) -> bytes:
    """The object file for IR text. Text that `is_plain` scalar code gets all of LLVM's optimiser."""
    with (
        _using_llvm("build a kernel"),
        # A context of its own, because a context keeps every type and constant that it has seen.
        binding.create_context() as context,
        binding.parse_assembly(source, context) as module,
        _tuning(is_plain) as options,
        # A builder serves once: a run leaves it with pointers into that run's stack.
        binding.create_pass_builder(machine := _machine(processor, optimise), options) as builder,
        builder.getModulePassManager() if is_plain else _few_passes() as passes,
    ):
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        passes.run(module, builder)
        return bytes(machine.emit_object(module))


def _tuning(is_plain: bool) -> binding.PipelineTuningOptions:
    options = binding.create_pipeline_tuning_options(2 if is_plain else 1)
    # Packing a turn's scalars into vectors puts shuffles on the path that the next turn waits for.
    options.loop_vectorization, options.slp_vectorization = is_plain, False
    return options


def _few_passes() -> binding.ModulePassManager:
    """A kernel's text is already vectorised and hoisted, so few are worth their time."""
    passes = binding.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_dead_code_elimination_pass()
    return passes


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
        is_plain: bool = False,
    ) -> None:
        def build() -> bytes:
            image = compile_object(source, processor, optimise, is_plain)
            if on_build is not None:
                on_build()
            return image

        versions = _PIPELINE_VERSION, llvmlite.__version__, binding.llvm_version_info
        target = processor.triple, processor.name, processor.features
        image = cached(f"{versions} {target} {optimise} {is_plain}\n{source}", build)
        with _using_llvm("load a kernel"):
            _dispose_of_discarded()
            library = _link(image, {**named_imports(), **(imports or {})}, exports)
        # Not at exit, when a daemon thread may still be running it.
        weakref.finalize(self, _discard, library).atexit = False
        self.addresses: dict[str, int] = {symbol: library[symbol] for symbol in exports}


def _link(image: bytes, imports: Mapping[str, int], exports: tuple[str, ...]) -> binding.ResourceTracker:
    binding.check_jit_execution()  # The linker would only say that it failed.
    builder = binding.JITLibraryBuilder().add_object_img(image).add_current_process()
    for symbol, address in imports.items():
        builder.import_symbol(symbol, address)
    for symbol in exports:
        builder.export_symbol(symbol)
    number = next(_library_numbers)
    return builder.link(_linker(number // 64), f"library{number}")


@lru_cache(maxsize=1)
def _linker(generation: int) -> binding.LLJIT:
    """A linker keeps a few kilobytes for each library that it ever loaded, so each serves only some.

    Its libraries keep it alive.
    """
    # JITLink keeps an object's code and constants together, which the small code model relies on.
    return binding.create_lljit_compiler(use_jit_link=not host().is_windows)


def _discard(library: binding.ResourceTracker) -> None:
    """A finaliser, which must not wait for `LOCK`: its holder may be waiting for this thread."""
    _discarded.append(library)
    if LOCK.acquire(blocking=False):
        try:
            _dispose_of_discarded()
        finally:
            LOCK.release()


def _dispose_of_discarded() -> None:
    while _discarded:
        with suppress(IndexError):  # A finaliser on this very thread may have emptied it.
            _discarded.pop().close()
