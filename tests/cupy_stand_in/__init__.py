"""A GPU for tests that have none: the real `CupyBackend`, with a stand-in behind its one door to CuPy.

Kernels run on the CPU from their CUDA text (shim.py); CuPy's functions are checked against the installed CuPy and then
done by NumPy (mirror.py); streams, graphs and transfers are logged (driver.py). It cannot show speed, races between
streams, or what CUDA's own math functions and libraries compute.
"""

import importlib
import sys
from contextlib import contextmanager, suppress
from functools import partial
from types import ModuleType, SimpleNamespace

import cupy
import numpy as np
from array_api_compat.common import _helpers

from cupy_stand_in import mirror, user_kernels
from cupy_stand_in.draws import RANDOM
from cupy_stand_in.driver import Device, Event, Graph, Stream, at_address, driver
from cupy_stand_in.installed import installed, members, original
from cupy_stand_in.mirror import DeviceArray
from cupy_stand_in.quirks import QUIRKS
from cupy_stand_in.user_kernels import Launcher, Runaway
from tensorbackend_cupy import CupyBackend
from tensorbackend_cupy.library import Library

HOST_MODULES = {
    **{f"cupy{name}": f"numpy{name}" for name in ("", ".linalg", ".fft")},
    **{f"cupyx.scipy.{name}": f"scipy.{name}" for name in ("linalg", "special", "fft", "ndimage")},
    **{f"array_api_compat.cupy{name}": f"array_api_compat.numpy{name}" for name in ("", ".linalg", ".fft")},
}
PATCHED = (*HOST_MODULES, "cupy.random", "cupy.cuda", "cupy.cuda.runtime", "cupy.cuda.stream", "cupy.cuda.device")


class StandIn(CupyBackend):
    def __init__(self, shim):
        super().__init__()
        self._library = self.gpu = Gpu(shim)

    def owns(self, array):
        return isinstance(array, DeviceArray)


class Gpu(Launcher, Library):
    def __init__(self, shim):
        super().__init__(shim)
        driver.reset(device_count=1)
        self.log, self._made = driver.log, {}
        self.overrides = dict(OVERRIDES)
        """By dotted name, what takes the place of a function or a class as it is. QUIRKS work on NumPy's arrays."""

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
        return Mirror(self, name.replace(":", ".").rstrip("."), installed(name))

    def member(self, module, name, real):
        """The stand-in for `real`, which that module has under that name. Aliases stay the same object."""
        if isinstance(real, ModuleType):
            return Mirror(self, f"{module}.{name}", real)
        if not callable(real):
            return real
        if id(real) not in self._made:
            own = getattr(real, "__name__", name).removeprefix("cupy_")
            self._made[id(real)] = self._make(
                *(("cupy", own) if members(cupy).get(own) is real else (module, name)), real
            )
        return self._made[id(real)]

    def _make(self, module, name, real):
        path = f"{module}.{name}"
        if (override := self.overrides.get(path)) is not None:
            return override if isinstance(real, type) else mirror.checked(real, override)
        host = getattr(importlib.import_module(HOST_MODULES[module]), name, None) if module in HOST_MODULES else None
        return real if isinstance(real, type) or real is host else mirror.mirrored(path, real, QUIRKS.get(path, host))

    @contextmanager
    def as_cupy(self):
        """While this lasts, CuPy's own modules hold the stand-ins, and there are two devices."""
        driver.device_count = 2
        modules = {name: installed(f"{name}:") for name in PATCHED}
        linalg = ModuleType("cupyx.scipy.linalg")  # The real one needs cuBLAS.
        changes = [(sys.modules, {linalg.__name__: linalg}), (vars(installed("cupyx.scipy:")), {"linalg": linalg})]
        for path, module in modules.items():
            names = [
                name for name, x in members(module).items() if name[0] != "_" and not issubclass(type(x), ModuleType)
            ]
            ours = {name: self.member(path, name, original(module, name)) for name in names}
            changes.append((vars(linalg if path == linalg.__name__ else module), ours))
        before = [(scope, {name: scope[name] for name in ours if name in scope}, ours) for scope, ours in changes]
        for scope, ours in changes:
            scope.update(ours)
        _helpers._issubclass_fast.cache_clear()
        try:
            yield self
        finally:
            for scope, theirs, ours in before:
                for name in ours.keys() - theirs.keys():
                    del scope[name]
                scope.update(theirs)
            _helpers._issubclass_fast.cache_clear()


class Mirror:
    """The module `real`, with stand-ins behind its names."""

    def __init__(self, gpu, name, real):
        self.__name__, self._gpu, self._real = name, gpu, real

    def __dir__(self):
        return dir(self._real)

    def __getattr__(self, name):
        self.__dict__[name] = value = self._gpu.member(self.__name__, name, original(self._real, name))
        return value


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

    driver.now("library", "cublas.gemm")
    assert [at_address(scalar, dtype, (), None) for scalar in (alpha, beta)] == [1, 0]
    matrices(c, 0, m, n, ldc, step_c)[...] = matrices(a, op_a, m, k, lda, step_a) @ matrices(b, op_b, k, n, ldb, step_b)


def _gemm(dtype, handle, op_a, op_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
    _batched_gemm(dtype, handle, op_a, op_b, m, n, k, alpha, a, lda, 0, b, ldb, 0, beta, c, ldc, 0, 1)


CUBLAS = {
    prefix + name: partial(function, dtype)
    for prefix, dtype in zip("sdcz", "fdFD", strict=True)
    for name, function in {"gemm": _gemm, "gemmStridedBatched": _batched_gemm}.items()
}

CUDA = {
    "Device": Device,
    "Stream": Stream,
    "Event": Event,
    "Graph": Graph,
    "get_current_stream": driver.stream,
    "get_elapsed_time": lambda start, end: 1.0,
    "get_device_id": lambda: driver.current.device,
    "get_cublas_handle": lambda: 1,
    "is_available": lambda: True,
    "alloc": lambda size: DeviceArray((size,), np.uint8).data,
}
OVERRIDES = {
    "cupy.ndarray": DeviceArray,
    "cupy.ufunc": mirror.Ufunc,
    "cupy.is_available": lambda: True,
    "cupy.asanyarray": mirror.asarray,
    "cupy.get_default_memory_pool": lambda: SimpleNamespace(free_bytes=int, free_all_blocks=int),
    "cupy.cuda.runtime.getDevice": lambda: driver.current.device,
    "cupy.cuda.runtime.setDevice": lambda number: Device(number).use(),
    "cupy.cuda.runtime.getDeviceCount": lambda: driver.device_count,
    "cupy.cuda.runtime.deviceSynchronize": driver.synchronize,
    "cupyx.errstate": installed("cupyx:").errstate,
    "array_api_compat.cupy.asarray": lambda obj, *, dtype=None, device=None, copy=None: mirror.array(obj, dtype, copy),
    **{f"cupy.{name}": getattr(mirror, name) for name in ("array", "asarray", "asnumpy", "get_array_module")},
    **{
        f"cupy.{name}": getattr(user_kernels, name)
        for name in ("RawKernel", "RawModule", "ElementwiseKernel", "ReductionKernel", "fuse")
    },
    **{f"cupy.cuda{part}.{name}": each for part in ("", ".stream", ".device") for name, each in CUDA.items()},
    **{f"cupy.random.{name}": each for name, each in RANDOM.items()},
    **{f"cupy.cuda.nvrtc.{name}": each for name, each in NVRTC.items()},
    **{f"cupy.cuda.cublas.{name}": each for name, each in CUBLAS.items()},
}
