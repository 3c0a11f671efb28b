"""A GPU for tests that have none: the real `CupyBackend`, with a stand-in behind its one door to CuPy.

Kernels run on the CPU from their CUDA text (shim.py); CuPy's functions are checked against the installed CuPy and then
done by NumPy (mirror.py). It cannot show speed, streams, or what CUDA's own math functions and libraries compute.
"""

import importlib
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import cupy
import numpy as np

from cupy_stand_in.installed import check_call, installed
from cupy_stand_in.mirror import Device, DeviceArray, Mirror, at_address
from cupy_stand_in.quirks import QUIRKS
from tensorbackend_cupy import CupyBackend
from tensorbackend_cupy.library import Library

HOST_MODULES = {
    "cupy": "numpy",
    "cupyx.scipy.linalg": "scipy.linalg",
    "cupyx.scipy.special": "scipy.special",
    "array_api_compat.cupy": "array_api_compat.numpy",
    "array_api_compat.cupy.linalg": "array_api_compat.numpy.linalg",
}


MOST_DRY_LAUNCHES = 2000


class Runaway(BaseException):
    """A loop whose condition no kernel computes need never end."""


class StandIn(CupyBackend):
    def __init__(self, shim):
        super().__init__()
        self._library = self.gpu = Gpu(shim)

    def owns(self, array):
        return isinstance(array, DeviceArray)


class Gpu(Library):
    def __init__(self, shim):
        self.shim = shim
        self.texts = {}
        """The source of each module loaded, as keys."""
        self.launches = Counter()
        """By entry point."""
        self.is_dry = False
        self.overrides = {
            "cupy.ndarray": DeviceArray,
            "cupy.RawModule": partial(RawModule, self),
            "cupy.RawKernel": partial(RawKernel, self),
            "cupy.cuda.Device": Device,
            "cupy.cuda.alloc": lambda size: DeviceArray((size,), np.uint8).data,
            "cupy.cuda.device.get_cublas_handle": lambda: 1,
            "cupy.cuda.runtime.getDevice": lambda: 0,
            "cupy.cuda.runtime.getDeviceCount": lambda: 1,
            "cupy.get_default_memory_pool": lambda: SimpleNamespace(free_bytes=int, free_all_blocks=int),
            **QUIRKS,
            **{f"cupy.cuda.nvrtc.{name}": function for name, function in NVRTC.items()},
            **{f"cupy.cuda.cublas.{name}": function for name, function in CUBLAS.items()},
        }

    def build_ahead(self, functions):
        """Call each with launches that do nothing, to learn its kernels: g++ builds many together far faster."""
        self.is_dry = True
        for function in functions:
            with suppress(Exception, Runaway):
                function()
            self.launches.clear()
        self.is_dry = False
        self.shim.build(self.texts)

    def module(self, name):
        path = name.replace(":", ".").rstrip(".")
        host = importlib.import_module(HOST_MODULES[path]) if path in HOST_MODULES else None
        return Mirror(path, installed(name), host, self.overrides)


class RawModule:
    def __init__(self, gpu, *, path):
        check_call(cupy.RawModule, (), {"path": path})
        self.get_function = partial(RawKernel, gpu, Path(path).read_text().removesuffix("\0"))


class RawKernel:
    def __init__(self, gpu, code, name):
        self._gpu, self._code, self._name = gpu, code, name
        gpu.texts[code] = None

    def __call__(self, grid, block, arguments):
        assert type(grid) is type(block) is tuple
        self._gpu.launches[self._name] += 1
        if not self._gpu.is_dry:
            pointers = [each.data if isinstance(each, DeviceArray) else each for each in arguments]
            self._gpu.shim.launch(self._code, self._name, grid, block, pointers)
        elif self._gpu.launches.total() > MOST_DRY_LAUNCHES:
            raise Runaway

    kernel = property(lambda self: self)


# The "machine code" of a text is the text.
NVRTC = {
    "getVersion": lambda: "stand-in",
    "getSupportedArchs": lambda: (80, 90),
    "createProgram": lambda source, *_: source,
    "compileProgram": lambda *_: None,
    "getCUBIN": str.encode,
    "getProgramLog": lambda _: "",
    "destroyProgram": lambda _: None,
}


def _batched_gemm(
    dtype, handle, op_a, op_b, m, n, k, alpha, a, lda, step_a, b, ldb, step_b, beta, c, ldc, step_c, count
):
    """As the cuBLAS manual defines it: column-major, with operation 0 for none and 1 for the transpose."""
    size = np.dtype(dtype).itemsize

    def matrices(address, op, rows, columns, leading, step):
        stored = (columns, rows) if op else (rows, columns)
        assert op in (0, 1) and leading >= stored[0], "CUBLAS_STATUS_INVALID_VALUE"
        array = at_address(address, dtype, (count, *stored), (step * size, size, leading * size))
        return array.mT if op else array

    assert [at_address(scalar, dtype, (), None) for scalar in (alpha, beta)] == [1, 0]
    matrices(c, 0, m, n, ldc, step_c)[...] = matrices(a, op_a, m, k, lda, step_a) @ matrices(b, op_b, k, n, ldb, step_b)


def _gemm(dtype, handle, op_a, op_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
    _batched_gemm(dtype, handle, op_a, op_b, m, n, k, alpha, a, lda, 0, b, ldb, 0, beta, c, ldc, 0, 1)


CUBLAS = {
    prefix + name: partial(function, dtype)
    for prefix, dtype in zip("sdcz", "fdFD", strict=True)
    for name, function in {"gemm": _gemm, "gemmStridedBatched": _batched_gemm}.items()
}
