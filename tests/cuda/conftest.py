"""These checks need Linux, g++, CuPy and NVRTC, but no GPU. They are skipped without those, except in CI."""

import importlib.util
import os
import shutil
import sys

import pytest

NEEDS = {"Linux": sys.platform == "linux", "g++": shutil.which("g++"), "CuPy": importlib.util.find_spec("cupy")}
MISSING = [name for name, found in NEEDS.items() if not found]


class UncheckedModule(pytest.Module):
    def collect(self):
        reason = f"the CUDA checks need {' and '.join(MISSING)}"
        if os.environ.get("CI") == "true" and sys.platform == "linux":
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason, allow_module_level=True)


def pytest_pycollect_makemodule(module_path, parent):
    return UncheckedModule.from_parent(parent, path=module_path) if MISSING else None


@pytest.fixture(scope="session")
def shim(tmp_path_factory):
    from cupy_stand_in.shim import Shim

    return Shim(tmp_path_factory.mktemp("shim"))


@pytest.fixture
def backend(shim, monkeypatch, tmp_path):
    """A new stand-in, which is also what the name "cupy" finds."""
    from cupy_stand_in import StandIn
    from tensorbackend.runtime import registry

    monkeypatch.setenv("TENSORBACKEND_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(registry._loaded, "cupy", stand_in := StandIn(shim))
    return stand_in


@pytest.fixture
def gpu(backend):
    """Under this, `cupy`, its `linalg`, `fft`, `random` and `cuda`, and `cupyx.scipy`'s `ndimage`, `special`, `fft` and
    `linalg` are the stand-in, with two devices. So a test is an ordinary CuPy program, run plainly or under `tb.jit`.

    Say `import cupy` and `cupy.sin`: a name that was imported, or a kernel or a stream that was made, outside the test
    is the real one. `cupyx.scipy.linalg` can be imported only inside the test. A `RawKernel` runs on the shim. The C of
    an `ElementwiseKernel` or a `ReductionKernel` is read as Python: assignments, arithmetic and math functions.

    `gpu.log` lists `(kind, stream, device, name, size)`, and has `.clear()`, `.kinds` and `.of(*kinds)`:

    upload, download, peer   a transfer of `size` bytes. A download that blocks is followed by a wait
    wait                     the host blocks: a download, `float(x)`, `synchronize`, a mask, `nonzero`, `unique`
    launch                   a kernel of ours or the user's, by `name`
    library                  a function of CuPy's, such as "cupy.add", or "cublas.gemm". Views and `empty` are not work
    record, wait_event       of an event; "query" is `.done`
    capture, captured        a capture begins; work goes into its graph, and is not done
    graph                    a graph of `size` nodes is launched

    Transfers, waits, cuBLAS, cuSOLVER and cuRAND raise in a capture. `x.host` is an array's memory, for looking at it
    with nothing logged. `gpu.build_ahead(functions)` saves time in g++.
    """
    with backend.gpu.as_cupy():
        yield backend.gpu


@pytest.fixture
def engine(backend):
    return backend._engine(None, 0)


@pytest.fixture(params=["forwards", "backwards"])
def order(request, shim, monkeypatch):
    """Blocks, warps and lanes take their turns in both orders."""
    monkeypatch.setattr(shim, "backwards", request.param == "backwards")


@pytest.fixture(params=[32, 64])
def bits(request, monkeypatch):
    """The width of indices, which small arrays would always leave at 32."""
    if request.param == 64:
        monkeypatch.setattr("tensorbackend_cupy.kernels.sizes._NARROW_LIMIT", 1)
    return request.param
