"""Turn LLVM IR into machine code and load it. The only module that uses llvmlite."""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from types import ModuleType
from typing import Any, NamedTuple

import llvmlite

from tensorbackend.runtime.disk_cache import cached

# Raise this when the same IR would compile to something else: after a change to `compile_object`.
_PIPELINE_VERSION = 1

LOCK = threading.RLock()
"""Held while LLVM works or a table of its products changes, and across a fork, so that a child finds neither torn."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK._at_fork_reinit)  # type: ignore[attr-defined]

_library_numbers = itertools.count()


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


@cache
def _target_machine(processor: Processor, optimise: bool) -> Any:
    target = _llvm().Target.from_triple(processor.triple)
    return target.create_target_machine(processor.name, processor.features, 2 if optimise else 0, "pic", "small")


@lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    """A linker keeps a few kilobytes for each library that it ever loaded, so each serves only some."""
    # JITLink keeps an object's code and constants together, which the small code model relies on.
    return _llvm().create_lljit_compiler(use_jit_link=True)


def compile_object(source: str, processor: Processor, optimise: bool = True) -> bytes:
    """The object file for IR text. The text is already vectorised and hoisted, so few passes are worth their time."""
    with LOCK:
        llvm = _llvm()
        machine = _target_machine(processor, optimise)
        # A context of its own, because a context keeps every type and constant that it has seen.
        with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
            module.triple, module.data_layout = processor.triple, str(machine.target_data)
            module.verify()
            _simplify(module, machine)
            return bytes(machine.emit_object(module))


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


class Code:
    """Loaded machine code, which stays in memory as long as this object does."""

    def __init__(
        self,
        source: str,
        processor: Processor,
        exports: tuple[str, ...],
        imports: Mapping[str, int] | None = None,
        on_build: Callable[[], None] | None = None,
        optimise: bool = True,
    ) -> None:
        def build() -> bytes:
            image = compile_object(source, processor, optimise)
            if on_build is not None:
                on_build()
            return image

        key = f"{_PIPELINE_VERSION} {llvmlite.__version__} {_llvm().llvm_version_info} {processor} {optimise}\n{source}"
        image = cached(key, build)
        with LOCK:
            builder = _llvm().JITLibraryBuilder().add_object_img(image).add_current_process()
            for name, address in (imports or {}).items():
                builder.import_symbol(name, address)
            for name in exports:
                builder.export_symbol(name)
            number = next(_library_numbers)
            linker = _linker(number // 64)
            library = builder.link(linker, f"library{number}")
        self.addresses: dict[str, int] = {name: library[name] for name in exports}
        # Not at exit, when a daemon thread may still be running it.
        weakref.finalize(self, _unload, library, linker).atexit = False


def _unload(library: Any, linker: Any) -> None:
    """The linker must outlive its library."""
    with LOCK:
        library.close()
