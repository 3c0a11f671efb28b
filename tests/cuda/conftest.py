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
