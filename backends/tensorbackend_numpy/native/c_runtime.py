"""What machine code takes from the system's C library."""

from __future__ import annotations

import ctypes
import os
from functools import cache

from tensorbackend.kernels.form import FUNCTIONS

# Vector math calls the first by name. LLVM calls the others where the processor has no instruction for them.
_MATH = (*FUNCTIONS, "fmod", "fma", "floor", "ceil", "trunc", "rint")
C_FUNCTIONS = (*_MATH, *(name + "f" for name in _MATH), "memcpy", "memmove", "memset")
"""All that a kernel may call. Each is in C99, so every system has it."""

# Microsoft's headers define this one inline.
_ON_WINDOWS = {"hypotf": "_hypotf"}


def function_address(function: object) -> int:
    """Of a function from a `ctypes` library."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


@cache
def named_imports() -> dict[str, int]:
    """The addresses that the linker is not left to find: a Windows process has several C libraries, some very old."""
    if os.name != "nt":
        return {}
    library = ctypes.CDLL("ucrtbase")
    return {name: function_address(library[_ON_WINDOWS.get(name, name)]) for name in C_FUNCTIONS}


def yield_core() -> int:
    """The address of the function that lets another thread run."""
    return function_address(
        ctypes.CDLL("kernel32").SwitchToThread if os.name == "nt" else ctypes.CDLL(None).sched_yield
    )
