"""Kernels that are built and loaded on a device."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from tensorbackend.kernels.form import Kernel
from tensorbackend_cupy import nvrtc
from tensorbackend_cupy.kernels import Strategy, source, strategy_for
from tensorbackend_cupy.library import Library

Entry = Callable[[tuple[int, ...], tuple[int, ...], list[Any]], None]
"""Launches on the current stream, given the grid, the block and the arguments."""


class Module(NamedTuple):
    strategy: Strategy
    entries: dict[str, Entry]


def load(library: Library, device: int, kernel: Kernel) -> Module:
    strategy = strategy_for(kernel)
    return Module(strategy, _entries(library, device, source(strategy), strategy.entries))


WRITE_BYTES = 1024
_WRITE = f"""
struct Bytes {{ char at[{WRITE_BYTES}]; }};

extern "C" __global__ void write_bytes(char* target, const Bytes bytes, const long long count) {{
    for (long long i = threadIdx.x; i < count; i += blockDim.x) target[i] = bytes.at[i];
}}
"""


def write_bytes(library: Library, device: int) -> Entry:
    """A kernel of one block that stores some of the bytes that it is given by value."""
    return _entries(library, device, _WRITE, ("write_bytes",))["write_bytes"]


# CuPy keeps every module that it loads until the process ends, so each is loaded only once, whatever the context.
@cache
def _entries(library: Library, device: int, text: str, names: tuple[str, ...]) -> dict[str, Entry]:
    with library.cupy.cuda.Device(device) as current, tempfile.TemporaryDirectory() as folder:
        # RawModule takes machine code only from a file.
        path = Path(folder, "kernel.cubin")
        path.write_bytes(nvrtc.image(library, text, nvrtc.architecture(library, int(current.compute_capability))))
        module = library.cupy.RawModule(path=str(path))
        # A RawKernel's `kernel` is the same function, without the look-up of the device at each launch.
        return {name: module.get_function(name).kernel for name in names}
