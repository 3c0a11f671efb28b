"""The few functions of llvmlite's shared library that we call.

Its Python layer takes longer to import than two kernels take to compile, and lets only one thread in at a time. The
price of going round it is that the signatures here are those of one release series; others get `llvm_layer`.
LLVM needs no lock between threads that share neither a context, nor a machine, nor a linker.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from typing import Any

import llvmlite
from llvmlite.utils import get_library_name

from tensorbackend.errors import BackendUnavailableError

_PATH = os.path.join(os.path.dirname(llvmlite.__file__), "binding", get_library_name())
# The text is already vectorised and hoisted, so few passes are worth their time.
_PASSES = ("AlwaysInliner", "SROA", "SimplifyCFG", "DCE")
_OBJECT_FILE, _THIS_PROCESS = 2, 3

_P, _TEXT, _OUT = c_void_p, c_char_p, ctypes.POINTER(c_char_p)
# The result, then the arguments. `_OUT` receives a new string: an answer or an error.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "GetVersionInfo": (ctypes.c_uint,),
    "InitializeNativeTarget": (None,),
    "InitializeNativeAsmPrinter": (None,),
    "DisposeString": (None, _TEXT),
    "GetProcessTriple": (None, _OUT),
    "GetHostCPUName": (None, _OUT),
    "GetHostCPUFeatures": (c_int, _OUT),
    "GetTargetFromTriple": (_P, _TEXT, _OUT),
    "CreateTargetMachine": (_P, _P, _TEXT, _TEXT, _TEXT, c_int, _TEXT, _TEXT, c_int, c_int, _TEXT),
    "CreateTargetMachineData": (_P, _P),
    "CopyStringRepOfTargetData": (None, _P, _OUT),
    "DisposeTargetData": (None, _P),
    "ContextCreate": (_P,),
    "ContextDispose": (None, _P),
    "ParseAssembly": (_P, _P, _TEXT, _OUT),
    "DisposeModule": (None, _P),
    "SetTarget": (None, _P, _TEXT),
    "SetDataLayout": (None, _P, _TEXT),
    "VerifyModule": (c_bool, _P, _OUT),
    "CreatePipelineTuningOptions": (_P,),
    "DisposePipelineTuningOptions": (None, _P),
    "CreatePassBuilder": (_P, _P, _P),
    "DisposePassBuilder": (None, _P),
    "CreateNewModulePassManager": (_P,),
    "DisposeNewModulePassManger": (None, _P),
    **{f"module_Add{name}Pass": (None, _P) for name in _PASSES},
    "RunNewModulePassManager": (None, _P, _P, _P),
    "TargetMachineEmitToMemory": (_P, _P, _P, c_int, _OUT),
    "GetBufferStart": (_P, _P),
    "GetBufferSize": (c_size_t, _P),
    "DisposeMemoryBuffer": (None, _P),
    "CreateLLJITCompiler": (_P, _P, c_bool, c_bool, _OUT),
    "LLJITDispose": (None, _P),
    "LLJIT_Link": (_P, _P, _TEXT, _P, c_size_t, _P, c_size_t, _P, c_size_t, _OUT),
    "LLJIT_Dylib_Tracker_Dispose": (c_bool, _P, _OUT),
}
# Only these give up the GIL: getting it back from a busy thread takes milliseconds.
_SLOW = {"ParseAssembly", "RunNewModulePassManager", "TargetMachineEmitToMemory"}


@contextmanager
def opening() -> Iterator[None]:
    """Have another core open the library meanwhile. Python would hold the GIL for that, and it is large."""
    with ExitStack() as stack:
        with suppress(AttributeError, OSError, RuntimeError):  # It is then opened in the usual way.
            if sys.platform == "linux":
                thread = threading.Thread(target=ctypes.CDLL(None).dlopen, args=(os.fsencode(_PATH), os.RTLD_NOW))
                thread.start()
                stack.callback(thread.join)
        yield


@cache
def _functions() -> dict[str, Callable[..., Any]]:
    try:
        library = ctypes.CDLL(_PATH)
    except OSError as error:
        raise BackendUnavailableError(f"llvmlite's library failed to load: {error}. Reinstall llvmlite.") from error
    functions: dict[str, Callable[..., Any]] = {
        name: (ctypes.CFUNCTYPE if name in _SLOW else ctypes.PYFUNCTYPE)(*signature)((f"LLVMPY_{name}", library))
        for name, signature in SIGNATURES.items()
    }
    functions["InitializeNativeTarget"]()
    functions["InitializeNativeAsmPrinter"]()
    return functions


def _call(name: str, *arguments: object) -> Any:
    return _functions()[name](*arguments)


def _call_for_text(name: str, *arguments: object) -> tuple[Any, str]:
    """The result, and the string that it gave through its last argument."""
    out = c_char_p()
    result = _call(name, *arguments, ctypes.byref(out))
    text = out.value
    if text is not None:
        _call("DisposeString", out)
    return result, (text or b"").decode(errors="replace")


def _made(name: str, *arguments: object) -> int:
    address, error = _call_for_text(name, *arguments)
    if not address:
        raise RuntimeError(f"LLVM failed in {name}: {error}")
    return int(address)


def version() -> str:
    """Of llvmlite and of its LLVM."""
    return f"{llvmlite.__version__} {_call('GetVersionInfo'):x}"


def host() -> tuple[str, str, str]:
    """The triple, the processor's name and its features. Where LLVM cannot ask for those, the name implies them."""
    triple, name, features = (_call_for_text(f"Get{x}")[1] for x in ("ProcessTriple", "HostCPUName", "HostCPUFeatures"))
    return triple, name, ",".join(sorted(filter(None, features.split(","))))


class Machine:
    """Compiles for one processor, on one thread at a time. It is slow the first time, and is never freed."""

    def __init__(self, triple: str, name: str, features: str, optimise: bool) -> None:
        self._triple = triple.encode()
        target = _made("GetTargetFromTriple", self._triple)
        settings = self._triple, name.encode(), features.encode(), 2 if optimise else 0, b"pic", b"small", 0, 0, b""
        self._machine = _call("CreateTargetMachine", target, *settings)
        if not self._machine:
            raise RuntimeError(f"LLVM cannot compile for {name} on {triple}")
        data = _call("CreateTargetMachineData", self._machine)
        self._layout = _call_for_text("CopyStringRepOfTargetData", data)[1].encode()
        _call("DisposeTargetData", data)

    def compile(self, source: str) -> bytes:
        """The object file for IR text."""
        with ExitStack() as stack:

            def owned(address: int, dispose: str) -> int:
                stack.callback(_call, dispose, address)
                return address

            # A context of its own, because a context keeps every type and constant that it has seen.
            context = owned(_call("ContextCreate"), "ContextDispose")
            module = owned(_made("ParseAssembly", context, source.encode()), "DisposeModule")
            _call("SetTarget", module, self._triple)
            _call("SetDataLayout", module, self._layout)
            is_broken, error = _call_for_text("VerifyModule", module)
            if is_broken:
                raise RuntimeError(f"LLVM refuses the kernel: {error}")
            # A builder serves once: a run leaves it with pointers into that run's stack.
            options = owned(_call("CreatePipelineTuningOptions"), "DisposePipelineTuningOptions")
            builder = owned(_call("CreatePassBuilder", self._machine, options), "DisposePassBuilder")
            passes = owned(_call("CreateNewModulePassManager"), "DisposeNewModulePassManger")
            for name in _PASSES:
                _call(f"module_Add{name}Pass", passes)
            _call("RunNewModulePassManager", passes, module, builder)
            buffer = owned(_made("TargetMachineEmitToMemory", self._machine, module, 1), "DisposeMemoryBuffer")
            return ctypes.string_at(_call("GetBufferStart", buffer), _call("GetBufferSize", buffer))


class LinkElement(ctypes.Structure):
    _fields_ = (("kind", ctypes.c_uint8), ("value", c_char_p), ("length", c_size_t))


class SymbolAddress(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("address", ctypes.c_uint64))


def create_linker() -> int:
    # JITLink keeps an object's code and constants together, which the small code model relies on.
    return _made("CreateLLJITCompiler", None, False, True)


def dispose_linker(linker: int) -> None:
    """Only after its libraries."""
    _call("LLJITDispose", linker)


def link(
    linker: int, name: str, image: bytes, imports: Mapping[str, int], exports: Sequence[str]
) -> tuple[int, dict[str, int]]:
    """Load an object file as a library with a new name. Gives the library, and the address of each export."""
    elements = (LinkElement * 2)(LinkElement(_OBJECT_FILE, image, len(image)), LinkElement(_THIS_PROCESS, b"", 0))
    given = (SymbolAddress * len(imports))(*[SymbolAddress(key.encode(), value) for key, value in imports.items()])
    wanted = (SymbolAddress * len(exports))(*[SymbolAddress(symbol.encode(), 0) for symbol in exports])
    library = _made("LLJIT_Link", linker, name.encode(), elements, 2, given, len(given), wanted, len(wanted))
    return library, {symbol: found.address for symbol, found in zip(exports, wanted, strict=True)}


def unload(library: int) -> None:
    failed, error = _call_for_text("LLJIT_Dylib_Tracker_Dispose", library)
    if failed:
        raise RuntimeError(f"LLVM failed to unload a kernel: {error}")
