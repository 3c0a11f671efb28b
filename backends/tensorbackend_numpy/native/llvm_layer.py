"""What `llvm_direct` offers, through llvmlite's public Python layer: for the releases whose C functions we do not know.

The kernels are the same. The first one comes later, and they are built one at a time.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import llvmlite
from llvmlite import binding

binding.initialize_native_target()
binding.initialize_native_asmprinter()

opening = nullcontext


def version() -> str:
    return f"{llvmlite.__version__} {binding.llvm_version_info}"


def host() -> tuple[str, str, str]:
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:
        features = ""
    return binding.get_process_triple(), binding.get_host_cpu_name(), features


class Machine:
    def __init__(self, triple: str, name: str, features: str, optimise: bool) -> None:
        self._triple, target = triple, binding.Target.from_triple(triple)
        self._machine = target.create_target_machine(name, features, 2 if optimise else 0, "pic", "small")

    def compile(self, source: str) -> bytes:
        with (
            binding.create_context() as context,
            binding.parse_assembly(source, context) as module,
            binding.create_pipeline_tuning_options(1) as options,
            binding.create_pass_builder(self._machine, options) as builder,
            binding.create_new_module_pass_manager() as passes,
        ):
            module.triple, module.data_layout = self._triple, str(self._machine.target_data)
            module.verify()
            passes.add_always_inliner_pass()
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
            passes.add_dead_code_elimination_pass()
            passes.run(module, builder)
            return bytes(self._machine.emit_object(module))


def create_linker() -> Any:
    return binding.create_lljit_compiler(use_jit_link=True)


def dispose_linker(linker: Any) -> None:
    linker.close()


def link(
    linker: Any, name: str, image: bytes, imports: Mapping[str, int], exports: Sequence[str]
) -> tuple[Any, dict[str, int]]:
    builder = binding.JITLibraryBuilder().add_object_img(image).add_current_process()
    for symbol, address in imports.items():
        builder.import_symbol(symbol, address)
    for symbol in exports:
        builder.export_symbol(symbol)
    library = builder.link(linker, name)
    return library, {symbol: library[symbol] for symbol in exports}


def unload(library: Any) -> None:
    library.close()
