import gc
import os
import signal

import pytest
import threadpoolctl

from tensorbackend.runtime import disk_cache


def pytest_configure(config):
    config.addinivalue_line("markers", "exhaustive: a slow repeat, which runs only with --exhaustive")
    # On a busy machine, BLAS threads that wait for each other make small factorisations a hundred times slower. A test
    # that is about those threads asks for more. The variables reach children, and libraries that are not loaded yet.
    os.environ["OPENBLAS_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
    threadpoolctl.threadpool_limits(1, "blas")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also do the slow repeats that `make test` leaves out")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("exhaustive"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("exhaustive")])
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    """Tests neither use nor fill the user's cache. The workers of one run share theirs."""
    disk_cache._TRIM_EVERY = 256  # It lists the folder, which a run fills with many thousands of kernels.
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    os.environ["TENSORBACKEND_CACHE_DIR"] = str(folder / "kernels")


@pytest.fixture(scope="module", autouse=True)
def fewer_full_collections():
    """Going through all that earlier files have left would take half a second each time, and a tenth of the run."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(*gc.get_threshold()[:2], 100)


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_interrupts():
    """A shell starts a background job with SIGINT ignored, and then Python, and each child of it, leaves it so."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)
