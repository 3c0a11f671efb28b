import pytest

from processors import RUNNABLE
from tensorbackend_numpy.engine import NumpyEngine


@pytest.fixture(params=RUNNABLE)
def engine(request):
    return NumpyEngine(3, RUNNABLE[request.param])


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORBACKEND_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
