"""From CUDA text to machine code. CuPy's own compile step is not used, because it flushes float32 subnormals."""

from __future__ import annotations

from typing import NamedTuple

from tensorbackend.errors import BackendUnavailableError, UnsupportedError
from tensorbackend.runtime.disk_cache import cached
from tensorbackend_cupy.library import INSTALL, Library

_OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")


class Build(NamedTuple):
    image: bytes
    log: str


def architecture(library: Library, capability: int) -> str:
    """What to build for on a device of this compute capability (90 for 9.0)."""
    try:
        known = library.nvrtc.getSupportedArchs()
    except RuntimeError as error:
        raise BackendUnavailableError(f"the cupy backend could not load NVRTC ({error}).\nRun {INSTALL}.") from error
    if capability in known:
        return f"sm_{capability}"
    if capability < min(known):
        raise BackendUnavailableError(
            f"this NVRTC builds for compute capability {min(known) / 10} and up, but the GPU has {capability / 10}.\n"
            "CUDA 12 supports older GPUs, whatever version nvidia-smi shows: uninstall CuPy, "
            'then run pip install ".[cuda12]" in your clone of tensorbackend.'
        )
    # The driver finishes PTX for a device that is newer than the compiler.
    return f"compute_{max(number for number in known if number < capability)}"


def build(library: Library, source: str, architecture: str, *options: str) -> Build:
    nvrtc = library.nvrtc
    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*_OPTIONS, f"--gpu-architecture={architecture}", *options])
        image = nvrtc.getCUBIN(program) if architecture.startswith("sm_") else nvrtc.getPTX(program)
        # CuPy drops the last byte of either, a zero.
        return Build(image + b"\0", nvrtc.getProgramLog(program))
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(program)
        raise UnsupportedError(f"NVRTC could not build a kernel for {architecture}:\n{log}", phase="compile") from error
    finally:
        nvrtc.destroyProgram(program)


def image(library: Library, source: str, architecture: str) -> bytes:
    """The machine code for `source`, from the disk cache if it is there."""
    key = repr(("nvrtc", library.nvrtc.getVersion(), _OPTIONS, architecture, source))
    return cached(key, lambda: build(library, source, architecture).image)
