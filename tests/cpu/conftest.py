import pytest

from tensorbackend_numpy.engine import NumpyEngine
from tensorbackend_numpy.native.machine import host


@pytest.fixture
def engine():
    return NumpyEngine(2)


@pytest.fixture(params=["host", "oldest"])
def any_engine(request):
    """For this processor, and for the oldest of its family: on x86, SSE2 with no masked moves."""
    return NumpyEngine(3, host() if request.param == "host" else host()._replace(name="generic", features=""))


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORBACKEND_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
