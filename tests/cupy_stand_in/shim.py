"""Builds CUDA text with g++ and launches it on the CPU, as device.cpp describes."""

import ctypes
import math
import re
import subprocess
import threading
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tensorbackend_cupy.kernels.writer import header

HERE = Path(__file__).parent
HEADERS = [header(name) for name in ("prelude", "teams", "tiles", "scatter")]
ENTRY = re.compile(r"(?:ENTRY|__global__) void (\w+)\(([^)]*)\)")
KERNEL_FLAGS = [
    *("-std=c++17", "-O0", "-w", "-fPIC", "-pipe", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-exceptions"),
    *("-fno-gnu-unique", "-fno-asynchronous-unwind-tables", "-fno-stack-protector"),
    "-fsanitize=thread,bounds-strict,signed-integer-overflow,shift-exponent,integer-divide-by-zero",
    "--param=tsan-instrument-func-entry-exit=0",
]
MAX_PARAMETER_BYTES = 32_764


class Fault(AssertionError):
    """What would be a crash or undefined on a GPU."""


class Pointer:
    """Stands in for `MemoryPointer`. A kernel may touch only the bytes of the array that it came from."""

    def __init__(self, array, offset=0, device_id=0):
        self.array, self.ptr, self.device_id = array, array.ctypes.data + offset, device_id

    def __add__(self, offset):
        assert self.array.size or not offset, "CuPy refuses to add to a null pointer"
        return Pointer(self.array, self.ptr - self.array.ctypes.data + offset, self.device_id)

    @property
    def bounds(self):
        return np.lib.array_utils.byte_bounds(self.array) if self.array.size else (0, 0)


class Launch(ctypes.Structure):
    _fields_ = (
        ("entry", ctypes.c_void_p),
        ("arguments", ctypes.c_void_p),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("threads", ctypes.c_int),
        ("backwards", ctypes.c_int),
        ("buffer_count", ctypes.c_int),
        ("buffers", ctypes.c_void_p),
        ("segments", ctypes.c_size_t * 4),
    )


class Entry(NamedTuple):
    address: int
    parameters: list[tuple[str, int]]
    """The type and size of each."""
    segments: tuple[int, ...]


class Shim:
    def __init__(self, folder):
        self.folder, self.backwards = folder, False
        self.built = {}
        """The entry points of each text."""
        self._numbers, self._lock = count(), threading.RLock()
        self._runtime = folder / "device.so"
        _run(
            "g++",
            "-std=c++17",
            "-O2",
            "-U_FORTIFY_SOURCE",
            "-shared",
            "-fPIC",
            HERE / "device.cpp",
            "-o",
            self._runtime,
        )
        self._launch = ctypes.CDLL(self._runtime).shim_launch
        self._launch.restype = ctypes.c_char_p

    def build(self, texts):
        """Build those of `texts` that are new, all in one translation unit."""
        with self._lock:
            if new := [text for text in dict.fromkeys(texts) if text not in self.built]:
                self._build(new)

    def _build(self, texts):
        unit, signatures = joined(texts, _trampoline)
        stem = self.folder / f"kernels{next(self._numbers)}"
        source, objects, shared = (stem.with_suffix(suffix) for suffix in (".cpp", ".o", ".so"))
        source.write_text(
            f'#include "{HERE / "cuda.h"}"\n{unit}\n'
            'extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[], __bss_start[], _end[];\n'
            "char* segments[] = {__ehdr_start, __bss_start, __bss_start, _end};\n"
        )
        _run("g++", *KERNEL_FLAGS, "-c", source, "-o", objects)
        _run("g++", "-shared", "-nostdlib", "-Wl,-Bsymbolic", objects, self._runtime, "-lm", "-o", shared)
        library = ctypes.CDLL(shared)
        segments = tuple((ctypes.c_size_t * 4).in_dll(library, "segments"))
        for number, (text, entries) in enumerate(zip(texts, signatures, strict=True)):
            self.built[text] = {}
            for name, types in entries.items():
                sizes = (ctypes.c_int * len(types)).in_dll(library, f"sizes_{name}_{number}")
                address = ctypes.cast(library[f"run_{name}_{number}"], ctypes.c_void_p).value
                self.built[text][name] = Entry(address, list(zip(types, sizes, strict=True)), segments)

    def launch(self, text, name, grid, block, arguments):
        """Arguments are pointers, None and NumPy data of one element, and must match the entry point's signature."""
        self.build([text])
        entry = self.built[text][name]
        threads, block, grid = math.prod(block), (*block, 1, 1)[:3], (*grid, 1, 1)[:3]
        if not (1 <= threads <= 1024 and 1 <= grid[0] < 2**31 and 1 <= grid[1] < 2**16 and grid[2] == 1):
            raise Fault(f"{name} cannot be launched on grid {grid} with block {block}")
        values = _checked(name, entry.parameters, arguments)
        addresses = np.array([value.ctypes.data for value in values], np.uintp)
        buffers = np.array([each.bounds for each in arguments if isinstance(each, Pointer)], np.uintp)
        launch = Launch(
            entry.address,
            addresses.ctypes.data,
            grid,
            block,
            threads,
            self.backwards,
            len(buffers),
            buffers.ctypes.data,
        )
        launch.segments = entry.segments
        with self._lock:
            if fault := self._launch(ctypes.byref(launch)):
                raise Fault(f"{name} made {fault.decode()}")


def joined(texts, addition=lambda name, types: ""):
    """One translation unit in which entry point `f` of text 3 is `f_3`, and the parameter types of each text's.

    Our headers appear once; apart from that, each text is there unchanged.
    """
    shared = [known for known in HEADERS if any(known in text for text in texts)]
    if not all(HEADERS[0] in text for text in texts):
        shared = []
    pieces, signatures = [*shared], []
    for number, text in enumerate(texts):
        for known in shared:
            text = text.replace(known, "")
        entries = {name: _types(parameters) for name, parameters in ENTRY.findall(text)}
        pieces += [f"namespace text{number} {{", *(f"#define {name} {name}_{number}" for name in entries), text]
        pieces += [addition(f"{name}_{number}", types) for name, types in entries.items()]
        pieces += [*(f"#undef {name}" for name in entries), "}"]
        signatures.append(entries)
    return "\n".join(pieces), signatures


def _types(parameters):
    return [
        re.sub(r"\s*(__restrict__ )?\w+$", "", parameter.strip()) for parameter in re.split(r",(?![^<]*>)", parameters)
    ]


def _trampoline(name, types):
    arguments = ", ".join(f"*({each}*)a[{place}]" for place, each in enumerate(types))
    return (
        f'extern "C" __attribute__((no_sanitize("thread"))) void run_{name}(void** a) {{ {name}({arguments}); }}\n'
        f'extern "C" const int sizes_{name}[] = {{{", ".join(f"sizeof({each})" for each in types)}}};'
    )


def _checked(name, parameters, arguments):
    """The bytes of each argument. CuPy checks none of this."""
    if len(arguments) != len(parameters):
        raise Fault(f"{name} takes {len(parameters)} arguments, but got {len(arguments)}")
    if sum(size for _, size in parameters) > MAX_PARAMETER_BYTES:
        raise Fault(f"{name} has too many bytes of parameters")
    values = []
    for (declared, size), argument in zip(parameters, arguments, strict=True):
        if declared.endswith("*") and (argument is None or isinstance(argument, Pointer)):
            values.append(np.array(argument.ptr if argument else 0, np.uintp))
        elif type(argument) is int and re.search(r"(int|long|unsigned|size_t)$", declared):
            values.append(np.array(argument, np.int64))  # A narrower parameter gets the low bytes.
        elif type(argument) is float and declared.endswith("double"):
            values.append(np.array(argument))
        elif not declared.endswith("*") and isinstance(argument, np.ndarray | np.generic) and argument.size == 1:
            if argument.nbytes != size:
                raise Fault(f"{name} takes a {declared} of {size} bytes, but got {argument.nbytes}")
            values.append(np.array(argument))
        else:
            raise Fault(f"{name} takes a {declared}, but got a {type(argument).__name__}")
    return values


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:4000]
