"""The stand-in can fail: our own kernels, each with one fault put in, and calls that CuPy would refuse or misread."""

import numpy as np
import pytest

from cupy_stand_in.mirror import wrap
from cupy_stand_in.shim import Fault
from sketch import Sketch
from tensorbackend_cupy import modules
from tensorbackend_cupy.kernels import source


def copy(x):
    sketch = Sketch.on_device(x.shape, range(x.ndim))
    sketch.store(wrap(np.zeros(x.shape, x.dtype)), range(x.ndim), sketch.load(wrap(x), range(x.ndim)))
    return sketch


def vector():
    return copy(np.arange(12.0)[1:])


def transpose():
    return copy(np.arange(4096.0).reshape(64, 64).T)


def sums():
    x, sketch = np.ones((3, 1200), np.int32), Sketch.on_device((3, 1200), "0")
    sketch.store(wrap(np.zeros(3, np.int32)), "0", sketch.over("1", lambda: sketch.load(wrap(x), "01"), "sum"))
    return sketch


def overflowing():
    x, sketch = np.full(1, 2**31 - 1, np.int32), Sketch.on_device((1,), "0")
    sketch.store(wrap(x), "0", sketch.load(wrap(x), "0") + 1)
    return sketch


FAULTS = {
    "no barrier before a tile is read": (transpose, "__syncthreads();\n    }\n}", "}}", "a race"),
    "no barrier before a tile is reused": (transpose, "__syncthreads();\n        if (turn", "if (turn", "a race"),
    "no barrier between warps": (sums, "x;\n        __syncthreads();", "x;", "a race"),
    "a barrier in a branch": (sums, "other]);\n        __sync", "other]); if (thread) __sync", "barrier that part"),
    "a shuffle in a branch": (sums, "if (mask & bit)", "if (mask & bit && thread)", "shuffle that part"),
    "a store past the end": (vector, "if (n / PARTS < count", "if (n / PARTS <= count", "out of bounds"),
    "a load past the end": (vector, "n < PARTS || n / PARTS < count", "true", "out of bounds"),
    "a tile without its padding": (transpose, "[TILE + TILE / WARP]", "[TILE]", "index out of bounds"),
    "a vector at any address": (vector, "return N == 1 ||", "return true ||", "misaligned"),
    "every member stores": (sums, "live && member == 0) store", "live) store", "a race"),
    "signed addition": (overflowing, "T(typename Unsigned<T>::Type(a) + b)", "a + b", "signed overflow"),
    "a size that the host leaves out": (vector, "struct Sizes {", "struct Sizes { i64 more;", "bytes, but got"),
    "a parameter that the host leaves out": (vector, "const Sizes s)", "const Sizes s, int more)", "4 arguments"),
}


@pytest.mark.parametrize("case", FAULTS)
def test_a_fault_is_caught(backend, order, monkeypatch, case):
    make, old, new, message = FAULTS[case]
    monkeypatch.setattr("tensorbackend_cupy.kernels.tiles._MIN_BLOCKS", 1)
    make().run(backend._engine(None, 0))

    def broken(strategy):
        assert old in source(strategy)
        return source(strategy).replace(old, new)

    monkeypatch.setattr(modules, "source", broken)
    with pytest.raises(Fault, match=message):
        make().run(backend._engine(None, 0))


def test_a_host_array_is_no_pointer(engine):
    sketch = vector()
    sketch.arrays[0] = np.zeros(11)
    with pytest.raises(Fault, match=r"takes a char\*"):
        sketch.run(engine)


MISUSES = {
    "a name that only NumPy has": (lambda cupy, x: cupy.errstate, AttributeError),
    "a keyword that only NumPy has": (lambda cupy, x: cupy.argsort(x, stable=True), TypeError),
    "a keyword of a ufunc": (lambda cupy, x: cupy.add(x, x, where=True), TypeError),
    "a keyword of a method": (lambda cupy, x: x.sum(initial=0), TypeError),
    "an attribute that only NumPy has": (lambda cupy, x: x.ctypes, AttributeError),
    "a host array": (lambda cupy, x: cupy.add(x, np.ones(3)), TypeError),
    "a silent download": (lambda cupy, x: np.asarray(x), TypeError),
}


@pytest.mark.parametrize("case", MISUSES)
def test_what_cupy_refuses_is_refused(backend, case):
    misuse, error = MISUSES[case]
    with pytest.raises(error):
        misuse(backend.gpu.cupy, wrap(np.ones(3)))


def test_cublas_calls_are_held_to_its_signatures(backend):
    with pytest.raises(TypeError, match="missing a required argument: 'ldc'"):
        backend.gpu.cublas.dgemm(*range(13))
